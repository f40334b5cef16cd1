"""What gives each run its logs: the problem itself, a user's rows, or either of those in another domain."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from woulda._base.limits import MAX_OBJECTS, MAX_STORED_NUMBERS
from woulda.envs.episodes import Episodes
from woulda.envs.interface import BaseProblem
from woulda.envs.outcomes import step_outcomes
from woulda.envs.policies import Natural, Uniform
from woulda.envs.problem import Problem
from woulda.envs.rollout import rollout
from woulda.envs.simulator import Options
from woulda.errors import WouldaError
from woulda.scm_core.noise import noise_key

COPIES = 10  # of a logged number, while it is drawn, sorted, and read by an agent
_LANE_NUMBERS = 1000  # that one episode counts as, since all of a run's are simulated side by side
_USUAL_LENGTH = 100  # the most that an episode counts as, if it can end early


class LogSource(ABC):
    """Something that gives each run some past episodes."""

    @property
    def needs_natural_action(self) -> bool:
        """Whether it has the problem act naturally."""
        return False

    @abstractmethod
    def rows(self, problem: BaseProblem) -> int:
        """About how many rows it gives each run."""

    @abstractmethod
    def draw(self, problem: BaseProblem, runs: range, seed: int) -> Episodes:
        """The episodes of these runs, in order of run. Those of a run do not depend on its batch."""


def row_numbers(problem: BaseProblem) -> int:
    return 8 + len(problem.feedback) + 2 * problem.observations.width + problem.masked * len(problem.arms) // 4


@dataclass(frozen=True)
class OwnEpisodes(LogSource):
    """Episodes of the problem itself, with natural or uniform actions, from a stream of noise of their own.

    Those of a small finite bandit, or of a few finite decisions, are kept as counts: one weighted episode for each
    outcome of the model's one step.
    """

    stream: str
    episodes: int
    natural: bool
    expected: bool

    @property
    def needs_natural_action(self) -> bool:
        return self.natural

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
        return step_outcomes(problem.intervened, self.natural) if isinstance(problem, Problem) else None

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
            most_steps=len(runs) * MAX_STORED_NUMBERS // COPIES // row_numbers(problem),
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
class SameEpisodes(LogSource):
    """The same episodes for every run. Only the runs of one batch have their copies at a time."""

    episodes: Episodes

    def rows(self, problem: BaseProblem) -> int:
        return self.episodes.rows

    def draw(self, problem: BaseProblem, runs: range, seed: int) -> Episodes:
        copies = self.episodes.take(np.tile(np.arange(self.episodes.count), len(runs)))
        run = np.arange(len(runs)).repeat(self.episodes.rows)
        return replace(copies, weight=np.array(copies.weight), run=run, runs=len(runs))


@dataclass(frozen=True)
class Elsewhere(LogSource):
    """What a source gives in another domain, which has this `number`, and may have a problem of its own."""

    source: LogSource
    domain: BaseProblem | None
    number: int

    @property
    def needs_natural_action(self) -> bool:
        return self.source.needs_natural_action

    def rows(self, problem: BaseProblem) -> int:
        return self.source.rows(self.domain or problem)

    def draw(self, problem: BaseProblem, runs: range, seed: int) -> Episodes:
        drawn = self.source.draw(self.domain or problem, runs, seed)
        return replace(drawn, domain=np.broadcast_to(self.number, drawn.rows))
