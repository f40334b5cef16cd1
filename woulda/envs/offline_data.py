"""The logs that a study grants, and their sources.

To add a source, subclass `LogSource`, give `LogSizes` a key for it, and list it in `LogSizes.sources`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from woulda._base.files import Schema
from woulda._base.limits import MAX_OBJECTS, MAX_STORED_NUMBERS
from woulda.envs.briefing import Logs
from woulda.envs.caching import cached_in_owner
from woulda.envs.episodes import Episodes
from woulda.envs.interface import BaseProblem
from woulda.envs.intervened import ARM, PHASE, IntervenedModel
from woulda.envs.policies import Natural, Uniform
from woulda.envs.problem import Problem
from woulda.envs.rollout import rollout
from woulda.envs.simulator import Options
from woulda.envs.step import Step
from woulda.errors import WouldaError
from woulda.scm_core.finite.elimination import Factor, TooWideError, joint
from woulda.scm_core.noise import noise_key

_COPIES = 10  # of a logged number, while it is drawn, sorted, and read by an agent
_LANE_NUMBERS = 1000  # that one episode counts as, since all of a run's are simulated side by side
_USUAL_LENGTH = 100  # the most that an episode counts as, if it can end early
_CELLS_OF_AN_OUTCOME = 100  # in the dense table from which a step's outcomes are read


class LogSource(ABC):
    """Something that gives each run some past episodes."""

    @abstractmethod
    def rows(self, problem: BaseProblem) -> int:
        """About how many rows it gives each run."""

    @abstractmethod
    def draw(self, problem: BaseProblem, runs: range, seed: int) -> Episodes:
        """The episodes of these runs, in order of run. Those of a run do not depend on its batch."""


class LogSizes(Schema):
    """How many past episodes of each kind a study grants to each run: sampled, or as `expected` counts."""

    observational: Annotated[int, Field(ge=0, le=10**9)] = 0
    experimental: Annotated[int, Field(ge=0, le=10**9)] = 0
    expected: bool = False

    def sources(self) -> list[LogSource]:
        """The sources that give anything."""
        kinds = [
            _OwnEpisodes("observational", self.observational, natural=True, expected=self.expected),
            _OwnEpisodes("experimental", self.experimental, natural=False, expected=self.expected),
        ]
        return [source for source in kinds if source.episodes]


def grant_logs(problem: BaseProblem, sizes: LogSizes, runs: range, seed: int) -> Logs:
    """Each run's logs, from one source or more."""
    numbers = logged_numbers(problem, sizes)
    if numbers * _COPIES > MAX_STORED_NUMBERS:
        raise WouldaError(
            f"Each run's logs of {problem.name!r} would hold about {numbers:,} numbers, and the limit is "
            f"{MAX_STORED_NUMBERS // _COPIES:,}. Ask for fewer episodes."
        )
    return Logs(tuple(source.draw(problem, runs, seed) for source in sizes.sources()), sizes.expected)


def logged_numbers(problem: BaseProblem, sizes: LogSizes) -> int:
    """About how many numbers the logs of one run hold."""
    return sum(source.rows(problem) for source in sizes.sources()) * _row_numbers(problem)


def _row_numbers(problem: BaseProblem) -> int:
    return 8 + len(problem.feedback) + 2 * problem.observations.width


@dataclass(frozen=True)
class _OwnEpisodes(LogSource):
    """Episodes of the problem itself, with natural or uniform actions, from a stream of noise of their own.

    Those of a small finite bandit are kept as counts: one weighted row for each outcome of a step.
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
                f"Expected counts need a finite bandit with at most {MAX_OBJECTS:,} outcomes of a step, which "
                f"{problem.name!r} is not. Remove expected = true, to sample the logs."
            )
        return self._simulated(problem, runs, seed)

    def _outcomes(self, problem: BaseProblem) -> Episodes | None:
        return _step_outcomes(problem.intervened, self.natural) if isinstance(problem, Problem) else None

    def _counted(self, outcomes: Episodes, runs: range, seed: int) -> Episodes:
        if self.expected:
            counts = np.tile(self.episodes * outcomes.weight, (len(runs), 1))
        else:
            key = int(noise_key(seed, self.stream)) % 2**64
            rngs = (np.random.default_rng([key, run]) for run in runs)
            counts = np.array([rng.multinomial(self.episodes, outcomes.weight) for rng in rngs], float)
        run, outcome = np.nonzero(counts)
        drawn = outcomes.at(outcome, lengths=np.ones(len(run), int))
        return replace(drawn, weight=counts[run, outcome], run=run.copy(), runs=len(runs))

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


@cached_in_owner
def _step_outcomes(model: IntervenedModel, natural: bool) -> Episodes | None:
    """Every possible step of a small finite bandit, weighted by its probability under natural or uniform actions."""
    network = model.network
    names = list(dict.fromkeys([ARM, *model.observations.shapes, model.reward, *model.feedback]))
    if model.sequential or not network.covers([*names, model.intent or ARM]):
        return None
    intents_and_arms = len(model.arms) ** 2 if model.intent else 0
    if max(math.prod(network.sizes(names)), intents_and_arms) > _CELLS_OF_AN_OUTCOME * MAX_OBJECTS:
        return None
    try:
        table = joint(network, names, _behaviour(model, natural))
    except TooWideError:
        return None
    cells = np.nonzero(table)
    codes = dict(zip(names, cells, strict=True))
    rows = len(codes[ARM])
    if rows > MAX_OBJECTS:
        return None
    values = {name: network.values[name][code] for name, code in codes.items()}
    obs = model.observations.encode(values, rows)
    steps = Step(
        obs=obs,
        intent=None,
        action=codes[ARM].astype(np.int32),
        reward=values[model.reward].astype(float),
        feedback={name: values[name] for name in model.feedback},
        next_obs=obs,
        next_intent=None,
        terminated=np.ones(rows, bool),
        truncated=np.zeros(rows, bool),
        t=np.zeros(rows, np.int32),
    )
    propensity = None if natural else np.full(rows, 1 / len(model.arms))
    return Episodes.of(steps, weight=table[cells] / table.sum(), natural=natural, propensity=propensity)


def _behaviour(model: IntervenedModel, natural: bool) -> list[Factor]:
    """The factors that choose the arm, and that keep a drifting problem in its first phase."""
    arms = len(model.arms)
    factors: list[Factor] = []
    if PHASE in model.network.nodes:
        factors.append(((PHASE,), np.eye(model.phases)[0]))
    if not natural:
        factors.append(((ARM,), np.ones(arms)))
    elif model.intent:
        factors.append(((model.intent, ARM), np.eye(arms)))
    else:
        factors.append(((ARM,), np.arange(arms) == 0))
    return factors
