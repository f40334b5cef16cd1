"""The logs that a study grants, and their sources.

To add a source, subclass `LogSource`, give `LogSizes` a key for it, and list it in `LogSizes.granted`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from woulda._base.arrays import Array
from woulda._base.files import Schema
from woulda._base.fingerprint import fingerprint
from woulda._base.limits import MAX_OBJECTS, MAX_STORED_NUMBERS
from woulda.envs.briefing import Logs
from woulda.envs.caching import cached_in_owner
from woulda.envs.episodes import Episodes, join_by_run, join_steps
from woulda.envs.interface import BaseProblem
from woulda.envs.intervened import PHASE, IntervenedModel
from woulda.envs.observations import STEP
from woulda.envs.policies import Natural, Uniform
from woulda.envs.problem import Problem, require_model
from woulda.envs.roles import Names
from woulda.envs.rollout import rollout
from woulda.envs.simulator import Options
from woulda.envs.step import MASK, NEXT_MASK, Step
from woulda.errors import WouldaError, suggest
from woulda.scm_core.finite.elimination import Factor, TooWideError, joint
from woulda.scm_core.noise import noise_key

_COPIES = 10  # of a logged number, while it is drawn, sorted, and read by an agent
_LANE_NUMBERS = 1000  # that one episode counts as, since all of a run's are simulated side by side
_USUAL_LENGTH = 100  # the most that an episode counts as, if it can end early
_CELLS_OF_AN_OUTCOME = 100  # in the dense table from which a step's outcomes are read

_MOST_EPISODES = 10**9

DATA_KEYS = {"data": None, "observational": "natural", "experimental": "imposed"}
"""The keys that take a log, a table or a path, and the kind of action that each states."""


def is_size(value: object) -> bool:
    """Whether one of the `DATA_KEYS` holds no table."""
    return value is None or isinstance(value, Real)


def _size_or_table(value: Any) -> Any:
    if value is not None and not isinstance(value, Real | list | tuple):
        return value
    if not (isinstance(value, Real) and 0 <= float(value) <= _MOST_EPISODES and value % 1 == 0):
        raise ValueError(f"give a table, a file, or a whole number of episodes from 0 to {_MOST_EPISODES:,}")
    return int(float(value))


def _table(value: Any) -> Any:
    if isinstance(value, Real):
        raise ValueError("give a table or a file")
    return value


class LogSource(ABC):
    """Something that gives each run some past episodes."""

    needs_natural_action = True

    @abstractmethod
    def rows(self, problem: BaseProblem) -> int:
        """About how many rows it gives each run."""

    @abstractmethod
    def draw(self, problem: BaseProblem, runs: range, seed: int) -> Episodes:
        """The episodes of these runs, in order of run. Those of a run do not depend on its batch."""


@dataclass(frozen=True, eq=False)
class GivenRows:
    """A user's log in a problem's numbers: its `parts` of each kind, and the `file` that it came from, if any.

    `randomised` holds what a trial set, beyond what its actions say.
    """

    parts: tuple[Episodes, ...]
    file: str | None
    randomised: frozenset[str]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that agents get of it."""
        return fingerprint([(tuple(part.steps), part.weight, part.natural, part.propensity) for part in self.parts])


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
        drawn = [_OwnEpisodes(f"{key}{where}", size, key == "observational", expected) for key, size in sizes.items()]
        return [*drawn, *(_Copies(part) for rows in self.given.values() for part in rows.parts)]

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
            variables = [name for name in own.scm.graph.nodes if name in own.scm.equations]
        for key, names in {"differs": self.differs or (), "randomised": self.randomised}.items():
            for name in names:
                if name not in variables:
                    raise WouldaError(
                        f"{key} names {name!r}, which is no variable of the graph. For a hidden cause, name its effects. "
                        f"{suggest(name, variables)}"
                    )
        if self.problem is not None:
            self._compare(require_model(own, "to compare another domain with"))

    def _compare(self, own: Problem) -> None:
        other = require_model(self.problem, "to draw logs from")
        ours, theirs = _terms(own), _terms(other)
        for what in ours:
            if ours[what] != theirs[what]:
                raise WouldaError(
                    f"{other.name!r} differs from {own.name!r} in its {what}. Give both the same roles, and list the "
                    "same values under [values]."
                )
        low, high = own.reward_range
        if not low <= other.reward_range[0] <= other.reward_range[1] <= high:
            raise WouldaError(f"{other.name!r} can pay outside {own.name!r}'s range, {low:g} to {high:g}. Clip it.")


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
        "length of an episode": [problem.horizon, problem.time_limit, problem.can_end],
    }


class LogSizes(LogKeys):
    """The past episodes that a study grants to each run. Those that are drawn may be `expected` counts instead."""

    expected: bool = False
    sources: tuple[LogDomain, ...] = ()

    def granted(self) -> list[LogSource]:
        """The sources that give anything."""
        found = self.sources_of("", self.expected)
        for number, domain in enumerate(self.sources, 1):
            there = domain.sources_of(f" in domain {number}", self.expected)
            found += [_Elsewhere(each, domain.problem, number, each.needs_natural_action) for each in there]
        return found


def grant_logs(problem: BaseProblem, sizes: LogSizes, runs: range, seed: int) -> Logs:
    """Each run's logs, from one source or more."""
    numbers = logged_numbers(problem, sizes)
    if numbers * _COPIES > MAX_STORED_NUMBERS:
        raise WouldaError(
            f"Each run's logs of {problem.name!r} would hold about {numbers:,} numbers, and the limit is "
            f"{MAX_STORED_NUMBERS // _COPIES:,}. Grant fewer episodes."
        )
    by_kind: dict[tuple[int, bool], list[Episodes]] = {}
    for source in sizes.granted():
        part = source.draw(problem, runs, seed)
        by_kind.setdefault((int(part.domain[0]), bool(part.natural.any())), []).append(part)
    domains = dict(enumerate(sizes.sources, 1))
    return Logs(
        tuple(map(join_by_run, by_kind.values())),
        sizes.expected,
        differs={number: domain.set_elsewhere.union(domain.differs or ()) for number, domain in domains.items()},
        randomised={number: domain.set_elsewhere for number, domain in domains.items()},
    )


def logged_numbers(problem: BaseProblem, sizes: LogSizes) -> int:
    """About how many numbers the logs of one run hold."""
    return sum(source.rows(problem) for source in sizes.granted()) * _row_numbers(problem)


def _row_numbers(problem: BaseProblem) -> int:
    return 8 + len(problem.feedback) + 2 * problem.observations.width + problem.masked * len(problem.arms) // 4


@dataclass(frozen=True)
class _OwnEpisodes(LogSource):
    """Episodes of the problem itself, with natural or uniform actions, from a stream of noise of their own.

    Those of a small finite bandit, or of a few finite decisions, are kept as counts: one weighted episode for each
    outcome of the model's one step.
    """

    stream: str
    episodes: int
    natural: bool
    expected: bool

    def rows(self, problem: BaseProblem) -> int:
        outcomes = self._outcomes(problem)
        if outcomes is not None:
            return outcomes.rows
        longest = problem.horizon or problem.time_limit or _USUAL_LENGTH
        return self.episodes * (min(longest, _USUAL_LENGTH) if problem.can_end else longest)

    def draw(self, problem: BaseProblem, runs: range, seed: int) -> Episodes:
        outcomes = self._outcomes(problem)
        if outcomes is not None:
            return self._counted(outcomes, runs, seed)
        if self.expected:
            raise WouldaError(
                f"Expected counts need a finite bandit, or finite decisions, with at most {MAX_OBJECTS:,} outcomes, "
                f"unlike {problem.name!r}. Remove expected = true, to sample the logs."
            )
        return self._simulated(problem, runs, seed)

    def _outcomes(self, problem: BaseProblem) -> Episodes | None:
        return _step_outcomes(problem.intervened, self.natural) if isinstance(problem, Problem) else None

    def _counted(self, outcomes: Episodes, runs: range, seed: int) -> Episodes:
        length = outcomes.rows // outcomes.count
        probabilities = outcomes.weight[::length]
        if self.expected:
            counts = np.tile(self.episodes * probabilities, (len(runs), 1))
        else:
            key = int(noise_key(seed, self.stream)) % 2**64
            rngs = (np.random.default_rng([key, run]) for run in runs)
            counts = np.array([rng.multinomial(self.episodes, probabilities) for rng in rngs], float)
        run, outcome = np.nonzero(counts)
        drawn = outcomes.at((outcome[:, None] * length + np.arange(length)).ravel(), np.full(len(run), length))
        return replace(drawn, weight=counts[run, outcome].repeat(length), run=run.repeat(length), runs=len(runs))

    def _simulated(self, problem: BaseProblem, runs: range, seed: int) -> Episodes:
        if self.episodes * _LANE_NUMBERS > MAX_STORED_NUMBERS:
            most = MAX_STORED_NUMBERS // _LANE_NUMBERS
            raise WouldaError(f"Logs of {problem.name!r} can have at most {most:,} episodes. Ask for fewer.")
        numbers = np.arange(self.episodes) * (problem.drift_cycle or 1)  # so that all fall in the first phase
        found = rollout(
            problem,
            Natural() if self.natural else Uniform(),
            np.repeat(runs, self.episodes),
            seed,
            Options(stream=self.stream, episode=np.tile(numbers, len(runs))),
            most_steps=len(runs) * MAX_STORED_NUMBERS // _COPIES // _row_numbers(problem),
        )
        feedback = dict(found.steps.feedback)  # as values, which share no array with the problem
        return replace(
            found,
            steps=found.steps._replace(feedback=feedback),
            weight=np.ones(found.rows),
            run=found.episode // self.episodes,
            runs=len(runs),
            propensity=None if self.natural else found.propensity,
        )


@dataclass(frozen=True)
class _Copies(LogSource):
    """The same episodes for every run. Only the runs of one batch have their copies at a time."""

    episodes: Episodes
    needs_natural_action = False

    def rows(self, problem: BaseProblem) -> int:
        return self.episodes.rows

    def draw(self, problem: BaseProblem, runs: range, seed: int) -> Episodes:
        copies = self.episodes.take(np.tile(np.arange(self.episodes.count), len(runs)))
        run = np.arange(len(runs)).repeat(self.episodes.rows)
        return replace(copies, weight=np.array(copies.weight), run=run, runs=len(runs))


@dataclass(frozen=True)
class _Elsewhere(LogSource):
    """What a source gives in another domain, which has this `number`, and may have a problem of its own."""

    source: LogSource
    domain: BaseProblem | None
    number: int
    needs_natural_action: bool

    def rows(self, problem: BaseProblem) -> int:
        return self.source.rows(self.domain or problem)

    def draw(self, problem: BaseProblem, runs: range, seed: int) -> Episodes:
        drawn = self.source.draw(self.domain or problem, runs, seed)
        return replace(drawn, domain=np.broadcast_to(self.number, drawn.rows))


@cached_in_owner
def _step_outcomes(model: IntervenedModel, natural: bool) -> Episodes | None:
    """Every possible episode of a small finite model, weighted by its probability under natural or uniform actions."""
    network = model.network
    stages = model.stages
    arms = [stage.arm for stage in stages]
    seen = [name for stage in stages for name in stage.observations.shapes]
    names = list(dict.fromkeys([*arms, *seen, model.reward, *model.feedback]))
    intents = [stage.intent for stage in stages if stage.intent]
    if (model.sequential and not model.roles.decisions) or not network.covers([*names, *intents]):
        return None
    intents_and_arms = len(model.arms) ** 2 if intents else 0
    if max(math.prod(network.sizes(names)), intents_and_arms) > _CELLS_OF_AN_OUTCOME * MAX_OBJECTS:
        return None
    if model.masked and model.allowed is None:
        return None
    try:
        table = joint(network, names, _behaviour(model, natural))
    except TooWideError:
        return None
    cells = np.nonzero(table)
    count = len(cells[0])
    if count * len(stages) > MAX_OBJECTS:
        return None
    codes = dict(zip(names, cells, strict=True))
    values = {name: network.values[name][code] for name, code in codes.items()}
    steps = steps_in_turn(model, values, [codes[arm].astype(np.int32) for arm in arms])
    choices = model.mask(steps.obs).sum(axis=1) if model.has_mask else np.full(len(steps.t), len(model.arms))
    weight = (table[cells] / table.sum()).repeat(len(stages))
    return Episodes.of(steps, weight=weight, natural=natural, propensity=None if natural else 1 / choices)


def steps_in_turn(model: IntervenedModel, values: Mapping[str, Array], actions: Sequence[Array]) -> Step:
    """The steps that the simulator gives where one step of the model has these values, episode after episode."""
    count, turns = len(actions[0]), len(actions)
    listed = model.network.values
    unrevealed = {name: listed[name][0] if name in listed else 0 for name in model.feedback}
    clocks = [np.full(count, turn, np.int32) for turn in range(turns)]
    views = [model.observations.encode({**values, STEP: t} if turns > 1 else values, count) for t in clocks]
    steps = []
    for turn, action in enumerate(actions):
        is_last = turn == turns - 1
        following = views[turn if is_last else turn + 1]
        feedback = {
            name: values[name] if is_last else np.full_like(values[name], blank) for name, blank in unrevealed.items()
        }
        if model.masked:
            feedback |= {MASK: model.mask(views[turn]), NEXT_MASK: model.mask(following)}
        step = Step(
            obs=views[turn],
            intent=None,
            action=action,
            reward=values[model.reward].astype(float) if is_last else np.zeros(count),
            feedback=feedback,
            next_obs=following,
            next_intent=None,
            terminated=np.full(count, is_last),
            truncated=np.zeros(count, bool),
            t=clocks[turn],
        )
        steps.append(step)
    return join_steps(steps, np.arange(count * turns).reshape(turns, count).T.ravel())


def _behaviour(model: IntervenedModel, natural: bool) -> list[Factor]:
    """The factors that choose the arms, and that keep a drifting problem in its first phase."""
    factors: list[Factor] = []
    if PHASE in model.network.nodes:
        factors.append(((PHASE,), np.eye(model.phases)[0]))
    first = 0
    for stage in model.stages:
        arms = len(stage.arms)
        view = stage.observations
        if natural and stage.intent:
            factors.append(((stage.intent, stage.arm), np.eye(arms)))
        elif natural:
            factors.append(((stage.arm,), np.arange(arms) == 0))
        elif model.masked:
            allowed = model.mask(first + np.arange(view.count))[:, :arms]
            shares = allowed / allowed.sum(axis=1, keepdims=True).clip(1)
            scope = (*view.shapes, stage.arm)
            factors.append((scope, shares.reshape(model.network.sizes(scope))))
        else:
            factors.append(((stage.arm,), np.ones(arms)))
        first += view.count
    return factors
