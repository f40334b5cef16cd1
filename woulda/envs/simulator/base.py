"""What a simulator offers, whether it runs a model or a Gymnasium environment."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.problem import Problem
from woulda.envs.simulator.episodes import ENDED, FRESH, LANE, SITUATION, TERMINATED, TRUNCATED
from woulda.envs.step import Step
from woulda.scm_core.kernels.program import EPISODE, RUN, STEP


@dataclass(frozen=True)
class Scenario:
    """Luck that is given, not drawn. That is all that replay is.

    `noise[site][run, step]` holds standard draws: uniform for `bernoulli`, `categorical` and `uniform`, normal for
    `normal`, one Gumbel for each outcome of `gumbel_max`. A site of `[initial]` has one step. NaN, a missing site and a
    step past the end are drawn as usual. `start[V][run]` sets `prev(V)` at the first step of the first episode.
    """

    noise: Mapping[str, Array] = field(default_factory=dict)
    start: Mapping[str, Array] = field(default_factory=dict)


class Options(NamedTuple):
    """How to simulate."""

    stream: str = "world"  # Streams of noise are independent.
    episode: Any = 0  # the number of the first episode, for all runs or for each
    intent: bool = False  # whether steps show the intent
    feedback: bool = True  # False saves computing it
    record: tuple[str, ...] = ()  # further variables for `recorded` and `peek`
    situation: tuple[str, ...] = ()  # finite variables, known before the action, that `situation` indexes
    scenario: Scenario | None = None
    time_limit: int | None = None  # truncates sooner than the problem does


class Simulator(ABC):
    """Runs of one problem. A run whose episode ends starts its next one in the same step.

    Every array that it hands out is new, so nothing in them leads back to hidden variables.
    """

    state: Array

    def __init__(self, problem: Problem, runs: Array, seed: int, options: Options) -> None:
        self.problem, self.seed, self.options, self.size = problem, seed, options, len(runs)
        self.state[LANE] = np.arange(self.size)
        self.reset(runs, options.episode)
        if options.scenario and options.scenario.start:
            self._carry(options.scenario.start)
            self.restart(False)

    def reset(self, runs: Array, episode: Any = 0) -> None:
        """Start afresh, as the runs with these numbers."""
        self.state[RUN], self.state[EPISODE] = runs.astype(np.uint32).view(np.int32), episode
        self.restart(True)

    def restart(self, which: Any, skip: Any = 0) -> None:
        """Take the runs in a mask back to the start of their episode, or of the one `skip` later."""
        self.state[FRESH] = which
        self.state[EPISODE] += self.state[FRESH] * skip
        self.state[STEP] *= 1 - self.state[FRESH]
        self._prepare()

    def step(self, actions: Any) -> Step:
        """Play one action in each run."""
        return self.step_checked(self.problem.arms.check(actions, self.size))

    def step_checked(self, checked: Array) -> Step:
        """`step`, for actions that `Arms.check` has passed."""
        obs, intent, t = self.obs, self.intent, self.t
        reward, feedback, next_obs, next_natural = self.play(checked)
        seen = next_obs, next_natural if self.options.intent else None
        ended = self.state[ENDED]
        return Step(obs, intent, checked, reward, feedback, *seen, ended == TERMINATED, ended == TRUNCATED, t)

    @property
    def t(self) -> Array:
        """Each run's step within its episode."""
        return np.array(self.state[STEP])

    @property
    def intent(self) -> Array | None:
        """The natural action of each run, if the options show it."""
        return self.natural if self.options.intent else None

    @property
    def ended(self) -> Array:
        """How the last step left each run's episode: 0, `TERMINATED` or `TRUNCATED`."""
        return np.array(self.state[ENDED])

    @property
    def situation(self) -> Array:
        """The mixed-radix index of `Options.situation` in each run."""
        return np.array(self.state[SITUATION])

    @property
    @abstractmethod
    def obs(self) -> Array:
        """What each run's agent sees now."""

    @property
    @abstractmethod
    def natural(self) -> Array:
        """The action that each run would take if left alone: the intent, or the arm that sets nothing."""

    @property
    @abstractmethod
    def recorded(self) -> Mapping[str, Array]:
        """The variables in `Options.record`, as they were in the step just played."""

    @abstractmethod
    def peek(self, name: str) -> Array:
        """The present value of `prev(V)`, or of a recorded variable that comes before the action."""

    @abstractmethod
    def play(self, actions: Array) -> tuple[Array, Mapping[str, Array], Array, Array]:
        """Play checked actions. Returns the reward, the feedback, and the next observation and natural action."""

    @abstractmethod
    def _prepare(self) -> None:
        """Start the `FRESH` runs, and compute all that comes before the action."""

    @abstractmethod
    def _carry(self, values: Mapping[str, Array]) -> None:
        """Set `prev(V)`."""
