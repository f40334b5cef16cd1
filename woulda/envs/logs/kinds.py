"""How the actions of a user's log were chosen: naturally, or imposed in a way that is not confounded."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.rows import grouped
from woulda.envs.episodes import Episodes
from woulda.envs.interface import BaseProblem
from woulda.envs.logs.collect import spare_name
from woulda.envs.logs.histories import as_log, column_of, observed_columns
from woulda.envs.logs.log import Log, episodes_of
from woulda.envs.naming import matches, numbered
from woulda.envs.observations import STEP
from woulda.envs.problem import Problem
from woulda.errors import WouldaError, listing

_ROUNDING = 0.02  # by which the written probabilities of all actions may add up to more than 1


def with_kinds(problem: BaseProblem, rows: Log | pl.DataFrame, kind: str | None, randomised: Sequence[str]) -> Log:
    """The log, in which every row says how its action was chosen."""
    arms = problem.arms
    trial = [name for name in arms.targets if name in randomised]
    if arms.optional:
        return _with_arms(problem, rows, kind, randomised)
    log = as_log(problem, rows)
    if randomised and log.decisions and len(log.decisions) == len(arms.targets):
        table, marks = log.table, {}
        for name, stage in zip(arms.targets, log.stages, strict=True):
            marks[stage.action] = f"whether {name} was imposed"
            said = _of_kind(stage, "imposed" if name in trial else "natural")
            table = table.with_columns(pl.Series(marks[stage.action], ~said.natural))
        return log.replace(table, imposed=marks)
    log = _of_kind(log, ("imposed" if trial else "natural") if randomised else kind)
    if not log.stated.all():
        raise WouldaError(
            f"Row {log.stated.argmin() + 1} does not say whether its action came naturally or was imposed. Give the "
            "rows as `observational` or as `experimental`, or add a column 'imposed'."
        )
    return log


def _of_kind(log: Log, kind: str | None) -> Log:
    """`Log.of_kind`, with a remedy that suits the keys of `logs`."""
    for stage in log.stages:
        if kind and stage.imposed:
            is_other = stage.stated & (stage.natural != (kind == "natural"))
            remedy = f"The keys say that the action is {kind}. Give the rows as `data`, with nothing `randomised`."
            columns.refuse_cells(stage.table[stage.imposed], pl.Series(is_other), remedy)
    return log.of_kind(kind)


def _with_arms(problem: BaseProblem, rows: Log | pl.DataFrame, kind: str | None, randomised: Sequence[str]) -> Log:
    """An arm that may set any targets says itself whether it was imposed. With no column, it is what a trial set."""
    name = spare_name(problem, "arm")
    if isinstance(rows, pl.DataFrame) and not column_of(problem, rows.columns, name):
        if not (randomised or kind == "natural"):
            raise WouldaError(
                f"It does not say what was set. Add a column {name!r} with cells such as "
                f"do({problem.arms.targets[0]}=1), give the rows as `observational`, or give them as `data` and list "
                "what was `randomised`."
            )
        rows = rows.with_columns(_trial_arms(problem, rows, randomised).alias(name))
    log = as_log(problem, rows)
    arms = problem.arms
    actions = numbered(arms, log.table[log.action])
    sets = pl.Series(actions if len(arms) else actions[:, : len(arms.targets)].max(axis=1)) > 0
    if kind is None and not log.stated.all():
        return log.replace(log.table.with_columns(sets.alias("whether imposed")), imposed="whether imposed")
    log = _of_kind(log, kind)
    remedy = "An arm that sets something is not observational. Give the rows as `experimental`."
    columns.refuse_cells(log.table[log.action], sets & pl.Series(log.natural), remedy)
    return log


def _trial_arms(problem: BaseProblem, table: pl.DataFrame, randomised: Sequence[str]) -> pl.Series:
    """Each row's arm, if the problem has arms that set the targets which a trial set. Otherwise, do()."""
    arms = problem.arms
    targets = [name for name in arms.targets if name in set_by_arms(problem, randomised)]
    cells = []
    for name in targets:
        column = columns.named(table, column_of(problem, table.columns, name) or name, "trial")
        if name in arms.values:
            legend, codes = columns.encode(column)
            place = matches(legend, pl.Series(arms.values[name]))[codes]
            columns.refuse_cells(
                column, pl.Series(place < 0), f"Arms set {name} to {listing(arms.values[name].tolist())}."
            )
            column = pl.Series([str(value) for value in arms.values[name].tolist()]).gather(place)
        cells.append(f"{name}=" + (column if name in arms.values else columns.numbers(column)).cast(pl.String))
    inner = (
        pl.select(pl.concat_str(cells, separator=", ")).to_series() if cells else pl.repeat("", len(table), eager=True)
    )
    return "do(" + inner + ")"


def set_by_arms(problem: BaseProblem, randomised: Sequence[str]) -> frozenset[str]:
    """Those of a trial's variables that its rows' actions account for."""
    arms = problem.arms
    if not arms.optional:
        is_all = set(arms.targets) <= set(randomised)
        return frozenset(arms.targets if is_all else ())
    hard = frozenset(arms.targets).intersection(randomised).difference(arms.alternatives)
    most = problem.roles.max_targets if isinstance(problem, Problem) else None
    return hard if len(hard) <= (most or len(hard)) else frozenset()


def require_one_kind(log: Log) -> None:
    natural = np.column_stack([stage.natural for stage in log.stages])
    first = natural[log.starts, :1].repeat(log.lengths, axis=0)
    if len(mixed := np.flatnonzero((natural != first).any(axis=1))):
        remedy = (
            "Give it as a source, and list the decisions that were `randomised`" if log.decisions else "Leave it out"
        )
        raise WouldaError(f"The episode in row {mixed[0] + 1} has both natural and imposed actions. {remedy}.")


def require_blind(problem: BaseProblem, log: Log, episodes: Episodes) -> None:
    """Refuse imposed actions that may depend on more than agents observe, since they would be confounded."""
    observed = {*observed_columns(problem, log.table.columns, log.context).values(), *log.actions, STEP}
    source = episodes_of(log).domain
    for turn, stage in enumerate(log.stages):
        imposed = np.flatnonzero(~stage.natural)
        rows = imposed * len(log.stages) + turn
        more = [name for name in (*stage.context, stage.intent) if name and name not in observed]
        if not len(imposed):
            continue
        if stage.propensity and len(problem.arms):
            chances = columns.floats(stage.table[stage.propensity])[imposed]
            obs = episodes.steps.obs[rows] if problem.observations.count else np.zeros(len(rows), int)
            views = [source[imposed], episodes.steps.t[rows], obs]
            if _is_one_lottery(views, episodes.steps.action[rows], chances):
                continue
            if problem.observations.count:
                raise WouldaError(
                    f"Column {stage.propensity!r} shows that the imposed actions depended on more than agents of "
                    f"{problem.name!r} observe, so they may be confounded. Add that to what is observed. If it was "
                    "only earlier episodes, drop the column and give the rows as `experimental`."
                )
        if more:
            raise WouldaError(
                f"The imposed actions may have depended on {listing(more)}, which agents do not find in logs of "
                f"{problem.name!r}, so they may be confounded. If they did not, drop that from the log."
            )


def _is_one_lottery(views: list[Array], action: Array, chances: Array) -> bool:
    """Whether some policy that reads only the `views` gives these actions their `chances`."""
    _, view = grouped(views)
    first, choice = grouped([view, action])
    if np.abs(chances - chances[first][choice]).max() > _ROUNDING / 2:
        return False
    return bool(np.bincount(view[first], chances[first]).max() <= 1 + _ROUNDING)
