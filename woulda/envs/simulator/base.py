"""What the simulator of every kind of problem offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.policies import ChosenActions, Policy
from woulda.envs.simulator.episodes import ENDED, FIRST_CARRIED, FRESH, SITUATION, TERMINATED, TRUNCATED
from woulda.envs.situations import Seen
from woulda.envs.step import MASK, NEXT_MASK, Step
from woulda.envs.task import TaskSpec
from woulda.errors import WouldaError, listing
from woulda.scm_core.kernels import EPISODE, RUN, STEP
from woulda.scm_core.noise import AddressedNoise, Noise


@dataclass(frozen=True)
class Scenario:
    """Exogenous noise that is given, not drawn. That is all that replay is.

    `noise[site][run, step]` holds standard draws: uniform for `bernoulli`, `categorical` and `uniform`, normal for
    `normal`, one Gumbel for each outcome of `gumbel_max`. A site of `[initial]` has one step. NaN, a missing site and a
    step past the end are drawn as usual. `start[V][run]` sets `prev(V)` at the first step of the first episode.
    """

    noise: Mapping[str, Array] = field(default_factory=dict)
    start: Mapping[str, Array] = field(default_factory=dict)

    def take(self, runs: Array) -> "Scenario":
        """That of some of the runs, in any order and with any repeats."""
        return Scenario(
            {site: draws.take(runs, axis=0) for site, draws in self.noise.items()},
            {name: values.take(runs, axis=0) for name, values in self.start.items()},
        )


class Options(NamedTuple):
    """How to simulate."""

    stream: str = "world"  # Streams of noise are independent.
    episode: Array | int = 0  # the number of the first episode, for all runs or for each
    intent: bool = False  # whether steps show the intent
    feedback: bool = True  # False saves computing it
    record: tuple[str, ...] = ()  # further variables for `recorded` and `peek`
    situation: tuple[tuple[str, ...], ...] = ()  # for each decision, finite variables that come before it
    scenario: Scenario | None = None
    time_limit: int | None = None  # truncates sooner than the problem does
    offered_mask: bool = False  # whether `mask` shows one that a Gymnasium environment offers, and does not enforce


class StepResult(NamedTuple):
    """What a step brought, and what was shown after it in the same episode."""

    reward: Array
    feedback: Mapping[str, Array]
    obs: Array
    natural: Array
    mask: Array | None = None


class Simulator(ABC):
    """Runs of one problem. A run whose episode ends starts its next one in the same step.

    Every array that it hands out is new, so nothing in them leads back to hidden variables.
    """

    state: Array  # `[slot, run]`

    def __init__(self, task: TaskSpec, runs: Sequence[int] | Array, seed: int, options: Options) -> None:
        self.task = task
        self.seed = seed
        self.options = options
        self.size = len(runs)
        self.reset(np.asarray(runs), options.episode)

    def reset(self, runs: Array, episode: Array | int = 0) -> None:
        """Start afresh, as the runs with these numbers."""
        self.state[RUN] = runs.astype(np.uint32).view(np.int32)
        self.state[EPISODE] = episode
        self.restart(True)

    def restart(self, which: Array | bool, skip: Array | int = 0) -> None:
        """Take some runs back to the start of their episode, or of the one `skip` later."""
        self.state[FRESH] = which
        self.state[EPISODE] += self.state[FRESH] * skip
        self.state[STEP] *= 1 - self.state[FRESH]
        self._prepare()

    def keep_only(self, lanes: Array) -> None:  # noqa: B027
        """Say that nothing more is read from the other places of the batch, so that they need not be stepped."""

    def snapshot(self) -> object:
        """Plain data from which another, made with the same arguments, can go on. It may share arrays with this."""
        raise WouldaError(f"The simulator of {self.task.name!r} cannot give its state.")

    def restore(self, snapshot: Any) -> None:
        """Go on from a `snapshot`. It must not have been stepped yet."""
        raise WouldaError(f"The simulator of {self.task.name!r} cannot take a state.")

    def seen_by(self, policy: Policy) -> Seen:
        """What a policy may know now."""
        natural = self.natural if policy.reads_intent else None
        return Seen(self.task.arms, self.task.observations, self.obs, natural, self.t, self.mask)

    def ask(self, policy: Policy) -> ChosenActions:
        """What a policy does now. Its own draws are addressed like any other noise."""
        return policy.sample(self.seen_by(policy), lambda shape: self.noise("@policy", "uniform", shape))

    def step(self, actions: object) -> Step:
        """Play one action in each run."""
        return self.step_checked(self.task.arms.check(actions, self.size))

    def step_checked(self, checked: Array) -> Step:
        """`step`, for actions that `Arms.check` has passed."""
        obs = self.obs
        intent = self.intent
        t = self.t
        mask = self.mask if self.task.masked else None
        self.require_allowed(checked, mask)
        after = self.play(checked)
        ended = self.state[ENDED]
        return Step(
            obs=obs,
            intent=intent,
            action=checked,
            reward=after.reward,
            feedback=after.feedback if mask is None else {**after.feedback, MASK: mask, NEXT_MASK: after.mask},
            next_obs=after.obs,
            next_intent=after.natural if self.options.intent else None,
            terminated=ended == TERMINATED,
            truncated=ended == TRUNCATED,
            t=t,
        )

    def require_allowed(self, checked: Array, mask: Array | None) -> None:
        """Refuse actions that the present mask rules out. One past a decision's last value stands for that value."""
        if mask is None or not self.task.masked:
            return
        arms = self.task.arms
        actions = arms.table[checked, self.state[STEP]] if arms.stages else checked
        allowed = mask[np.arange(len(actions)), actions]
        if not allowed.all():
            run = allowed.argmin()
            choices = listing(np.flatnonzero(mask[run]).tolist()) or "none"
            raise WouldaError(f"The action {checked[run]} is ruled out at this step. Its mask allows {choices}.")

    @property
    def t(self) -> Array:
        """Each run's step within its episode."""
        return np.array(self.state[STEP])

    @property
    def address(self) -> Array:
        """Each run's number, episode and step, as three rows."""
        return np.array(self.state[: STEP + 1])

    @property
    def noise(self) -> Noise:
        """Standard draws at the present step, with a row for each run. Each site gives others."""
        return AddressedNoise(self.seed, self.options.stream, self.address)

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
        """The mixed-radix index of `Options.situation` in each run. Each decision's follow those of the one before."""
        return np.array(self.state[SITUATION])

    @property
    @abstractmethod
    def obs(self) -> Array:
        """What each run's agent sees now."""

    @property
    def natural(self) -> Array:
        """The action that each run would take if left alone. It means nothing if the problem has none."""
        return np.zeros(self.size, np.int32)

    @property
    def mask(self) -> Array | None:
        """Which arms are allowed now and lie among the present decision's values, as `[run, arm]`, if not all do."""
        return None

    @property
    def recorded(self) -> Mapping[str, Array]:
        """The variables in `Options.record`, as they were in the step just played."""
        return {}

    @abstractmethod
    def play(self, actions: Array) -> StepResult:
        """Play checked actions, set `ENDED`, and start the next episodes."""

    @abstractmethod
    def _prepare(self) -> None:
        """Start the `FRESH` runs, and compute all that comes before the action."""


class PythonSimulator(Simulator):
    """A simulator that is written by hand, as `begin`, `observe` and `move`. It keeps the clock and the limits.

    A subclass sets up its own state before it calls `__init__`, which begins the first episodes. Any `natural` or
    `mask` of its own must give a new array each time.
    """

    def __init__(self, task: TaskSpec, runs: Sequence[int] | Array, seed: int, options: Options | None = None) -> None:
        self.state = np.zeros((FIRST_CARRIED, len(runs)), np.int32)
        super().__init__(task, runs, seed, options or Options())

    @abstractmethod
    def begin(self, lanes: Array) -> None:
        """Start an episode in these places of the batch."""

    @abstractmethod
    def observe(self) -> Array:
        """What each run's agent sees now."""

    @property
    def obs(self) -> Array:
        return np.array(self.observe())

    @abstractmethod
    def move(self, actions: Array) -> tuple[Array, Array, Array]:
        """Play one action in each run. Returns the rewards, and two Boolean arrays: terminated and truncated."""

    def play(self, actions: Array) -> StepResult:
        reward, terminated, truncated = self.move(actions)
        self.state[STEP] += 1
        if self.task.horizon:
            terminated = terminated | (self.state[STEP] == self.task.horizon)
        for limit in filter(None, [self.task.time_limit, self.options.time_limit]):
            truncated = truncated | (self.state[STEP] == limit)
        ended = self.state[ENDED]
        ended[:] = 0
        ended[np.asarray(truncated, bool)] = TRUNCATED
        ended[np.asarray(terminated, bool)] = TERMINATED
        result = StepResult(np.array(reward, float), {}, self.obs, self.natural, self.mask)
        if np.count_nonzero(ended):
            self.restart(ended != 0, skip=1)
        return result

    def _prepare(self) -> None:
        self.begin(np.flatnonzero(self.state[FRESH]))
