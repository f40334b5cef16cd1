"""How the rows of a table came about: which columns are variables, what was set in each row, and what came first."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import polars as pl

from woulda._base import columns as cells
from woulda._base.arrays import Array
from woulda._base.dtypes import is_quantity
from woulda._base.tables import TableLike, column_names, read_table
from woulda.envs.arms import Arms
from woulda.envs.interface import BaseProblem
from woulda.envs.logs.decisions import own_column
from woulda.envs.logs.log import Log, any_origin, is_collected
from woulda.envs.naming import next_column, numbered
from woulda.errors import WouldaError, listing
from woulda.offline.discovery.knowledge import Knowledge
from woulda.offline.discovery.sample import codes_of
from woulda.scm_core.language.expression import current, previous

Targets: TypeAlias = Mapping[str, str | Sequence[str] | None]
"""For each column that tells experiments apart, the variables that are set where it is true, or None if unknown."""

_TRACED = {"step", "action", "reward", "regret"}
_ASSIGNMENT = re.compile(r"(?:^|, )([^=,]+)=")


class SettingCodes(NamedTuple):
    """What was done in each row, as a code. That is 0 where a known `target` was left alone."""

    name: str
    codes: Array
    target: str | None = None
    is_hard: bool = False  # whether the target then has no causes


@dataclass
class Provenance:
    """A table, the `variables` to search in it, and what its roles say of them."""

    table: pl.DataFrame
    variables: list[str] = field(default_factory=list)
    settings: list[SettingCodes] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)  # the user's columns of settings
    context: list[str] = field(default_factory=list)  # seen before acting
    arm_context: list[str] = field(default_factory=list)  # the same, if the settings are arms
    rewards: list[str] = field(default_factory=list)
    backward: list[tuple[str, str]] = field(default_factory=list)  # arrows that would run against time
    certain: list[tuple[str, str]] = field(default_factory=list)  # arrows that need no test
    randomised: list[str] = field(default_factory=list)  # or else settled outside the system

    @classmethod
    def read(
        cls,
        data: Log | TableLike,
        chosen: Sequence[str] | None,
        targets: Targets,
        problem: BaseProblem | None,
        over_time: bool,
    ) -> "Provenance":
        """In a search `over_time`, an arm is a variable like any other, and a state is read from its next value."""
        log = data if isinstance(data, Log) else None
        source = cls(data.table if isinstance(data, Log) else read_table(data))
        source.variables = _variables(source.table, log.roles if log else {})
        is_trace = not log and set(source.table.columns) >= _TRACED
        states = source._read_states(log) if over_time and not is_trace else []
        if log:
            source._read_log(log, over_time, states)
        elif is_trace and problem:
            source._read_trace(problem)
        elif is_trace and not chosen:
            raise WouldaError("A trace only numbers its arms, and shows hidden variables. Give its problem too.")
        if not over_time:
            played = log.actions[0] if log else "action" if is_trace else "arm"
            source._read_arms(played, problem or (any_origin(log) if log else None), problem is not None)
        source._read_flags(targets)
        source._choose(chosen)
        earlier = [name for name in source.variables if current(name) != name]
        source.backward += product(set(source.variables) - set(earlier), earlier)
        return source

    def keep_fixed(self, fixed: Sequence[str], names: Sequence[str]) -> None:
        """Some of the `names` never change within an episode, so each has no cause but its own last value."""
        self.certain += [(previous(name), name) for name in fixed]
        self.backward += product(names, fixed)
        self.randomised += fixed

    def knowledge(self, names: Sequence[str]) -> Knowledge:
        """About the `names`, followed by the settings, which only what was seen before acting can have caused."""
        place = {name: index for index, name in enumerate(names)}
        outside = np.arange(len(names) + len(self.settings)) >= len(names)
        required = np.zeros((len(outside), len(outside)), bool)
        forbidden = required | outside
        context = [place[name] for name in self.arm_context if name in place]
        forbidden[context] = False
        forbidden[len(names) :, context] = True
        for index, setting in enumerate(self.settings, len(names)):
            if setting.target:
                forbidden[index] = True
                required[index, place[setting.target]] = True
        for cause, effect in self.certain:
            required[place[cause], place[effect]] = True
        for later, earlier in self.backward:
            if later in place and earlier in place:
                forbidden[place[later], place[earlier]] = True
        np.fill_diagonal(forbidden, False)
        outside[[place[name] for name in self.randomised if name in place]] = True
        return Knowledge(required, forbidden & ~required, outside)

    def _read_states(self, log: Log | None) -> list[str]:
        """Leave out what a log of episodes has for itself, and read V from the next `prev(V)`. Returns such V."""
        table = self.table
        following = {name: next_column(name) for name in table.columns if next_column(name) in table}
        shown = {current(name): table[column] for name, column in following.items() if current(name) != name}
        self.table = table.with_columns(**{name: shown[name] for name in shown if name not in table})
        own = {*following.values(), *map(previous, shown)}
        ending = []
        if log:
            own |= {name for name in (log.step, log.intent, log.imposed, log.terminated, "source") if name}
            own |= {name for name in log.context if current(name) != name}
            ends_early = (log.ended & (log.steps + 1 < log.lengths.max())).any()
            ending = [log.terminated] if log.terminated and ends_early else []
        elif "imposed" in table:
            own |= {"intent", "imposed", "terminated", "source"}
        states = [*shown, *ending]
        self.variables = list(dict.fromkeys([*(name for name in self.variables if name not in own), *states]))
        return states

    def _read_log(self, log: Log, over_time: bool, states: Sequence[str]) -> None:
        self.context, self.rewards = list(log.context), [log.reward]
        for stage in log.stages:
            is_imposed = not stage.natural.any()
            later = [log.reward, *([*log.feedback, *states] if is_imposed else [])]
            if is_imposed or over_time:
                self.backward += product(later, [stage.action])
                self.backward += product([stage.action, log.reward], stage.context)
            if stage.imposed:
                self.backward += product([stage.action, log.reward], [stage.imposed])
            if is_imposed and is_collected(log):
                self.randomised.append(stage.action)

    def _read_trace(self, problem: BaseProblem) -> None:
        if problem.scm is None:
            raise WouldaError(f"{problem.name!r} has no model, so its trace has no variables to search.")
        observed = cells.require_variables(self.table, problem.scm.observed, "problem")
        self.variables = [name for name in problem.scm.observed if observed[name].n_unique() > 1]
        self.context, self.rewards = list(problem.observations.shapes), [problem.reward]
        if not problem.arms.optional and not problem.arms.stages:
            self.backward += product(self.rewards, [*problem.arms.targets, *self.context])
            self.backward += product(problem.arms.targets, self.context)

    def _read_arms(self, played: str, problem: BaseProblem | None, is_needed: bool) -> None:
        """Settings, from a column of arms that set any of several variables."""
        arms = problem.arms if problem and problem.arms.optional else None
        if played not in self.table:
            if is_needed and arms is not None:
                raise WouldaError("The table has no column 'arm' in which to find the problem's arms.")
            return
        column = self.table[played]
        if problem and arms is not None and column.dtype.is_nested() and len(arms):
            raise WouldaError(f"The arms in column {played!r} are vectors, but those of {problem.name!r} are not.")
        if problem and arms is not None:
            self.context = self.context or list(problem.observations.shapes)
            self.settings = list(_settings_of_arms(arms, cells.filled(column)))
        elif column.dtype in (pl.String, pl.Categorical, pl.Enum) and _holds_arms(column):
            self.settings = list(_settings_of_texts(column))
        elif column.dtype.is_nested() and played == "arm" and played in self.variables and "imposed" in self.table:
            raise WouldaError("The arms in column 'arm' are vectors. Give the problem that they were played in.")
        else:
            return
        self.arm_context = self.context
        self.rewards = self.rewards or [problem.reward if problem else "reward"]
        self.variables = [name for name in self.variables if name not in (played, "imposed")]
        self.backward += product([setting.target or "" for setting in self.settings], self.context)

    def _read_flags(self, targets: Targets) -> None:
        if not isinstance(targets, Mapping):
            raise WouldaError(
                f"targets maps each column of settings to the variables that it sets, or to None if those are unknown, "
                f"as in {{'drug': 'X', 'site': None}}. It cannot be {targets!r:.60}."
            )
        known = {setting.target: setting for setting in self.settings}
        for name, names in targets.items():
            column = cells.named(self.table, str(name), "settings")
            self.flags.append(column.name)
            self.variables = [each for each in self.variables if each != column.name]
            if names is None:
                self.settings.append(SettingCodes(column.name, codes_of(column)))
            elif not (isinstance(names, str | list | tuple) and column_names(names, self.table.columns)):
                raise WouldaError(f"targets names no variables for {name!r}. Give them as text, or None if unknown.")
            for each in column_names(names, self.table.columns):
                target = cells.named(self.table, each, f"target of {name!r}").name
                is_set = cells.flags(column).to_numpy()
                before = known.get(target, SettingCodes(f"do({target})", np.zeros(len(is_set), int), target, True))
                known[target] = before._replace(codes=np.where(is_set, before.codes.max() + 1, before.codes))
        self.settings = [*(setting for setting in self.settings if not setting.target), *known.values()]

    def _choose(self, chosen: Sequence[str] | None) -> None:
        """A setting whose target is not searched has unknown ones among those that are. Such settings come first."""
        if chosen:
            chosen = [chosen] if isinstance(chosen, str) else chosen
            self.variables = list(dict.fromkeys(cells.named(self.table, name, "search").name for name in chosen))
            if both := [name for name in self.flags if name in self.variables]:
                raise WouldaError(f"{listing(both)} cannot hold both settings and a variable. Name it once.")
        else:
            self.variables = [name for name in self.variables if not self._repeats_a_variable(name)]
        settings = []
        for setting in self.settings:
            if setting.target not in self.variables:
                setting = SettingCodes(setting.name, setting.codes)
            elif setting.is_hard and setting.codes.all():
                others = [name for name in self.variables if name not in self.context]
                self.backward += product(others, [setting.target])
                self.randomised.append(setting.target)
                continue
            if np.ptp(setting.codes):
                settings.append(setting)
        self.settings = sorted(settings, key=lambda setting: (setting.target is not None, setting.name))

    def _repeats_a_variable(self, name: str) -> bool:
        """Whether it is a reward such as `-Y`."""
        if name != "reward" or name not in self.rewards:
            return False
        others = [other for other in self.variables if other != name and is_quantity(self.table[other])]
        return any(abs(self.table.select(pl.corr(name, other)).item() or 0) > 1 - 1e-12 for other in others)


def _variables(table: pl.DataFrame, roles: Mapping[str, Any]) -> list[str]:
    """All columns, or those of a log that vary and are not its own. Whether an action was imposed is a cause of it."""
    if not roles and "imposed" not in table:
        return [name for name in table.columns if name != "propensity" or table[name].n_unique() > 1]
    named = roles.get("propensity")
    own = {"propensity", "episode", roles.get("episode"), *(named.values() if isinstance(named, Mapping) else [named])}
    own |= {own_column("propensity", name) for name in table.columns}
    if "imposed" in table and table["imposed"].n_unique() > 1:
        own.add("source")
    return [name for name in table.columns if name not in own and table[name].n_unique() > 1]


def _holds_arms(column: pl.Series) -> bool:
    return not column.has_nulls() and column.unique().cast(pl.String).str.contains(r"^do\(.*\)$").all()


def _settings_of_texts(column: pl.Series) -> Iterator[SettingCodes]:
    """From arms as a log writes them: `do(X=1, Z=#2)` sets X, and gives Z another mechanism."""
    texts, arm = cells.encode(column)
    parts = [_ASSIGNMENT.split(text[3:-1])[1:] for text in texts.cast(pl.String)]
    values = [dict(zip(each[::2], each[1::2], strict=True)) for each in parts]
    for target in sorted(set().union(*values)):
        labels, codes = np.unique(["", *(each.get(target, "") for each in values)], return_inverse=True)
        is_hard = not any(label.startswith("#") for label in labels)
        yield SettingCodes(f"do({target})", (codes[1:].clip(max=1) if is_hard else codes[1:])[arm], target, is_hard)


def _settings_of_arms(arms: Arms, column: pl.Series) -> Iterator[SettingCodes]:
    actions = arms.check(column.to_numpy() if column.dtype.is_integer() else numbered(arms, column), len(column))
    choices = arms.choices(actions)
    for place, target in enumerate(arms.targets):
        is_hard = not any(each.is_mechanism for each in arms.alternatives.get(target, ()))
        codes = choices[:, place] > 0 if is_hard else choices[:, place]
        yield SettingCodes(f"do({target})", codes.astype(int), target, is_hard)
