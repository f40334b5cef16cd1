"""The keys that say which logs a study grants, and the granting.

To add a source, subclass `LogSource`, give `LogSizes` a key for it, and list it in `LogSizes.granted`.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from woulda._base.arrays import Array
from woulda._base.files import Schema
from woulda._base.fingerprint import fingerprint
from woulda._base.limits import MAX_STORED_NUMBERS
from woulda.envs.briefing import Logs
from woulda.envs.episodes import Episodes, join_by_run
from woulda.envs.interface import BaseProblem
from woulda.envs.log_sources import COPIES, Elsewhere, LogSource, OwnEpisodes, SameEpisodes, row_numbers
from woulda.envs.problem import Problem, require_model
from woulda.envs.roles import Names
from woulda.envs.terms import require_same_terms
from woulda.errors import WouldaError, suggest

_MOST_EPISODES = 10**9

DATA_KEYS = {"data": None, "observational": "natural", "experimental": "imposed"}
"""The keys that take a log, a table or a path, and the kind of action that each states."""

ONE_TABLE = "Make one table of a list, with polars.DataFrame(records) or polars.concat(tables)"


def is_size(value: object) -> bool:
    """Whether one of the `DATA_KEYS` holds no table."""
    return value is None or isinstance(value, Real)


def _size_or_table(value: Any) -> Any:
    if isinstance(value, str) and value.isdecimal():
        return _size_or_table(int(value))
    if value is not None and not isinstance(value, Real):
        return _table(value)
    if value is True or not (isinstance(value, Real) and 0 <= float(value) <= _MOST_EPISODES and value % 1 == 0):
        raise ValueError(f"give a table, a file, or a whole number of episodes from 0 to {_MOST_EPISODES:,}")
    return int(float(value))


def _tables(value: Any) -> Any:
    if not (isinstance(value, list | tuple) and all(isinstance(each, Mapping | LogDomain) for each in value)):
        raise ValueError('give a list of tables, such as [{ data = "other.csv", differs = ["Y"] }]')
    return value


def _table(value: Any) -> Any:
    if isinstance(value, Real):
        raise ValueError("give a table or a file")
    if isinstance(value, list | tuple):
        raise ValueError(f"{ONE_TABLE}. It takes a table or a file")
    return value


@dataclass(frozen=True, eq=False)
class GivenRows:
    """A user's log in a problem's numbers: its `parts` of each kind, and the `file` that it came from, if any.

    `randomised` holds what a trial set, beyond what its actions say. `lacking` has the reward or feedback that was not
    logged, each with words that say so.
    """

    parts: tuple[Episodes, ...]
    file: str | None
    randomised: frozenset[str]
    lacking: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that agents get of it."""
        parts = [(tuple(part.steps), part.weight, part.natural, part.propensity, part.has_next) for part in self.parts]
        return fingerprint([*parts, *self.lacking])


class LogKeys(Schema):
    """The logs of one domain: numbers of episodes to draw, or tables, which the runner turns into `GivenRows`."""

    observational: Annotated[Any, BeforeValidator(_size_or_table)] = 0
    experimental: Annotated[Any, BeforeValidator(_size_or_table)] = 0
    data: Annotated[Any, BeforeValidator(_table)] = None
    randomised: Names = ()
    columns: dict[str, str] = Field(default_factory=dict)
    encoding: str | None = None
    sheet: str | None = None

    @property
    def given(self) -> dict[str, GivenRows]:
        """The user's rows, by key."""
        return {key: rows for key in DATA_KEYS if isinstance(rows := getattr(self, key), GivenRows)}

    def sources_of(self, where: str, expected: bool) -> list[LogSource]:
        """The sources that give anything. `where` tells their noise from that of other domains."""
        sizes = {key: size for key in DATA_KEYS if key not in self.given and (size := getattr(self, key))}
        drawn = [OwnEpisodes(f"{key}{where}", size, key == "observational", expected) for key, size in sizes.items()]
        return [*drawn, *(SameEpisodes(part) for rows in self.given.values() for part in rows.parts)]

    def recorded(self) -> dict[str, Any]:
        """What a manifest keeps: of the user's rows, only their file and their hash."""
        kept = {key: value for key, value in self if key in ("observational", "experimental") or value}
        return kept | {key: {"file": rows.file, "hash": rows.fingerprint} for key, rows in self.given.items()}


class LogDomain(LogKeys):
    """Another population that logs come from, and the variables in whose mechanisms it `differs`.

    Episodes that are not given are drawn from its `problem`.
    """

    problem: Any = None  # as it was written, until the runner has loaded it
    differs: Names | None = None

    @property
    def set_elsewhere(self) -> frozenset[str]:
        """What its trial set, beyond what the actions say."""
        return frozenset[str]().union(*(rows.randomised for rows in self.given.values()))

    def check(self, own: BaseProblem) -> None:
        """Refuse a domain whose logs an agent of this problem could not read."""
        sizes = [size for key in DATA_KEYS if is_size(size := getattr(self, key))]
        if len(sizes) == len(DATA_KEYS) and not any(sizes):
            raise WouldaError("it gives no episodes. Add observational = 1000, experimental = 1000, or a table.")
        if self.differs is None and not self.randomised:
            raise WouldaError(
                "the key 'differs' is missing. List the variables whose mechanisms may differ, or give []."
            )
        if (self.problem is None) == any(sizes):
            raise WouldaError(
                "a source has a `problem` just where episodes are to be drawn from it. Give both or neither."
            )
        variables = [*own.observations.shapes, *own.arms.targets, own.reward]
        if own.scm:
            variables = [name for name in own.scm.graph.nodes if name in own.scm.equations and name != own.reward]
            variables.append(own.reward)
        for key, names in {"differs": self.differs or (), "randomised": self.randomised}.items():
            for name in names:
                if name not in variables:
                    raise WouldaError(
                        f"{key} names {name!r}, which is no variable of the graph. For a hidden cause, name its "
                        f"effects. {suggest(name, variables)}"
                    )
        if self.problem is not None:
            self._compare(require_model(own, "to compare another domain with"))

    def _compare(self, own: Problem) -> None:
        other = require_model(self.problem, "to draw logs from")
        require_same_terms(other, own, _terms)
        low, high = own.reward_range
        if not low <= other.reward_range[0] <= other.reward_range[1] <= high:
            raise WouldaError(f"it can pay outside the range of {own.name!r}, {low:g} to {high:g}. Clip it.")


def _terms(problem: Problem) -> dict[str, object]:
    """What the numbers in a problem's logs stand for."""

    def listed(values: Mapping[str, Array], names: Iterable[str]) -> list[object]:
        return [(name, values[name].tolist() if name in values else None) for name in names]

    arms, seen, roles = problem.arms, problem.observations, problem.roles
    return {
        "actions": [arms.space(), listed(arms.values, roles.targets), roles.max_targets, roles.conditions],
        "observations": [seen.space(), problem.decisions, listed(seen.values, seen.values)],
        "feedback": listed(problem.finite_values, sorted(problem.feedback)),
        "reward's values": listed(problem.finite_values, [problem.reward]),
        "horizon": problem.horizon,
        "time_limit": problem.time_limit,
        "terminal": "set" if problem.can_end else None,
    }


class LogSizes(LogKeys):
    """The past episodes that a study grants to each run. Those that are drawn may be `expected` counts instead."""

    expected: bool = False
    sources: Annotated[tuple[LogDomain, ...], BeforeValidator(_tables)] = ()

    @property
    def lacking(self) -> dict[str, str]:
        """What some table of the user's lacks, as in `GivenRows`."""
        tables = [rows for keys in (self, *self.sources) for rows in keys.given.values()]
        return {name: words for rows in tables for name, words in rows.lacking.items()}

    def granted(self) -> list[LogSource]:
        """The sources that give anything."""
        found = self.sources_of("", self.expected)
        for number, domain in enumerate(self.sources, 1):
            there = domain.sources_of(f" in domain {number}", self.expected)
            found += [Elsewhere(each, domain.problem, number) for each in there]
        return found


def grant_logs(problem: BaseProblem, sizes: LogSizes, runs: range, seed: int) -> Logs:
    """Each run's logs, from one source or more."""
    numbers = logged_numbers(problem, sizes)
    if numbers * COPIES > MAX_STORED_NUMBERS:
        raise WouldaError(
            f"Each run's logs of {problem.name!r} would hold about {numbers:,} numbers, and the limit is "
            f"{MAX_STORED_NUMBERS // COPIES:,}. Ask for fewer episodes."
        )
    domains = dict(enumerate(sizes.sources, 1))
    return Logs(
        _by_kind(without_feedback(source.draw(problem, runs, seed), sizes.lacking) for source in sizes.granted()),
        sizes.expected,
        differs={number: domain.set_elsewhere.union(domain.differs or ()) for number, domain in domains.items()},
        randomised={number: domain.set_elsewhere for number, domain in domains.items()},
    )


def without_feedback(part: Episodes, names: Collection[str]) -> Episodes:
    """The same steps, in which these variables are not revealed."""
    feedback = part.steps.feedback
    if not any(name in names for name in feedback):
        return part
    return replace(
        part, steps=part.steps._replace(feedback={key: feedback[key] for key in feedback if key not in names})
    )


def pooled(logs: Logs) -> Logs:
    """The logs as a naive learner takes them: all from the problem itself, and each episode of one kind."""
    own = (replace(part, domain=0 * part.domain, natural=part.natural | part.natural.any()) for part in logs.parts)
    return Logs(_by_kind(own), logs.expected)


def _by_kind(parts: Iterable[Episodes]) -> tuple[Episodes, ...]:
    """One part for each domain and kind of action."""
    found: dict[tuple[int, bool], list[Episodes]] = {}
    for part in parts:
        found.setdefault((int(part.domain[0]), bool(part.natural.any())), []).append(part)
    return tuple(map(join_by_run, found.values()))


def logged_numbers(problem: BaseProblem, sizes: LogSizes) -> int:
    """About how many numbers the logs of one run hold."""
    return sum(source.rows(problem) for source in sizes.granted()) * row_numbers(problem)
