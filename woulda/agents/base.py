"""The one form in which every agent is played, and the one loop that plays it.

Built-in agents subclass `BaseAgent`. `adapters.py` puts a user's class into that form.
"""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from woulda._base.arrays import Array
from woulda.agents.saved import Origin, write_agent
from woulda.agents.state import Node, capture, restorable, restore
from woulda.agents.waiting import Mailbox, Pending, longest_wait
from woulda.envs.briefing import Briefing
from woulda.envs.simulator import Simulator
from woulda.envs.step import Step
from woulda.errors import WouldaError


class Environment(Protocol):
    """A batch of runs, as the agent that plays them meets it."""

    @property
    def finished(self) -> bool:
        """Whether no step is left."""

    @property
    def mask(self) -> Array | None:
        """Which arms are allowed now, as `[row, arm]`, where not all are."""

    def seen(self) -> tuple[Array, Array | None, Array]:
        """Each row's observation, intent and step within the episode."""

    def step(self, actions: ArrayLike) -> Step:
        """Play one action in each row."""

    def rest(self) -> None:
        """Say that the agent is between two steps, and has learned what it will from those before."""


def interact(env: Environment, act: Callable[..., ArrayLike], update: Callable[[Step], None] | None = None) -> None:
    """Play all the steps that are left. `act` takes `(obs, intent, t)`, and `mask` where there is one."""
    while not env.finished:
        step = env.step(act(*env.seen(), **with_mask(env.mask)))
        if update:
            update(step)
        env.rest()


def with_mask(mask: Array | None) -> Mapping[str, Array]:
    """The keyword that `act` and `recommend` get where a problem rules some actions out."""
    return {} if mask is None else {"mask": mask}


def may_get_mask(briefing: Briefing) -> bool:
    """Whether some arms are ruled out at some steps, or lie past the last value of some decision."""
    return briefing.masked or any(len(stage) < len(briefing.arms) for stage in briefing.arms.stages)


def allowed_arms(briefing: Briefing, obs: Array, mask: Array | None) -> Array | None:
    """The arms to choose among, as `[..., arm]`: those of the `mask`, or else the briefing's. None stands for all."""
    if mask is not None:
        return mask
    if briefing.allowed is not None:
        return np.asarray(briefing.allowed[obs])
    if briefing.masked:
        raise WouldaError("The agent cannot tell from its observation which arms are allowed. Pass them as `mask`.")
    return None


@restorable(skipped="origin remarks", of_the_run="pending")
class BaseAgent(ABC):
    """An `Agent` with every optional member filled in, so that no caller asks what kind of agent it has.

    A *row* is one copy of one run. A *question* is an observation, an intent and a step for each row.

    Attributes:
        copies: How many episodes of each run it plays side by side.
        remembers: Whether its recommendations are no fixed table, so that only whole episodes can judge them.
        answers_at_once: Whether `recommend_each` is quick and keeps no memory, so that test episodes can be played
            side by side.
        remarks: Conclusions that whatever built it drew from the briefing.
        origin: How it was built, which its `AgentSpec` fills in.
        pending: The steps on their way to `update`.
    """

    origin: Origin
    remarks: Mapping[str, Array] = {}
    copies = 1
    remembers = False
    answers_at_once = False

    def __init__(self, briefing: Briefing) -> None:
        self.briefing = briefing
        self.pending = Pending()

    @abstractmethod
    def act(self, obs: Array, intent: Array | None, t: Array) -> ArrayLike:
        """Each row's action."""

    @abstractmethod
    def update(self, step: Step) -> None:
        """Learn from one step of each row."""

    @abstractmethod
    def recommend(self, obs: Array, intent: Array | None, t: Array) -> ArrayLike:
        """Each row's best guess, without exploring or learning."""

    @property
    def unwrapped(self) -> object:
        """What a user is handed: the agent itself, or the object that it adapts."""
        return self

    @property
    def model_steps(self) -> Array | int | None:
        """The steps that it has simulated in a granted model, if it counts them."""
        return None

    @property
    def reads_t(self) -> bool:
        """Whether its recommendations may depend on the step, even where the best actions do not."""
        return "t" in self.briefing.state

    @property
    def conclusions(self) -> list[str]:
        """What it has concluded so far, in any of its runs."""
        return sorted(sentence for sentence, runs in self.findings().items() if runs.any())

    def findings(self) -> Mapping[str, Array]:
        """What it can `conclude`, and the `remarks` of whatever built it."""
        return {**self.conclude(), **self.remarks}

    def conclude(self) -> Mapping[str, Array]:
        """Sentences that a user should read, such as an assumption that failed, and whether each holds in each run."""
        return {}

    def metrics(self) -> Mapping[str, Any]:
        """Numbers that it reports as it learns, such as its loss: one for all runs, or one for each."""
        return {}

    def stand_in(self) -> "BaseAgent":
        """A copy that can be asked for recommendations in mid-run, whatever they draw or remember."""
        shared = [self.origin, self.pending, self.briefing, *vars(self.briefing).values()]
        return copy.deepcopy(self, {id(each): each for each in shared})

    def kept_randomness(self) -> Callable[[], None]:
        """A function that undoes any draws which a `stand_in` may make from this agent's own generators."""
        return lambda: None

    def why_not_judged(self) -> str:
        """Why its recommendations cannot be judged, or nothing if they can."""
        return ""

    def policy_tables(self) -> Array | None:
        """Where its recommendations are drawn from small tables, their probabilities as `[row, t, obs, arm]`.

        The last `t` serves all later steps. They let a policy that samples be scored exactly.
        """
        return None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write what it has learned to a file of plain data, for the option `load`."""
        write_agent(path, self.origin, self.snapshot(of_the_run=False), self.played)

    def snapshot(self, of_the_run: bool) -> Node:
        """Its state. A checkpoint also needs what is `of_the_run`: its randomness, and the episodes under way."""
        return capture(self, "agent", of_the_run=of_the_run)

    def restore(self, state: Node, of_the_run: bool) -> None:
        """Take a `snapshot` of another that was built alike. It must not have played yet."""
        restore(self, state, "agent", self.origin.briefing, of_the_run=of_the_run)

    @property
    def played(self) -> int:
        """How many steps it has behind it, for which it allows when it is loaded. By default, all that it was to."""
        return self.origin.briefing.steps

    def begin_run(self) -> None:  # noqa: B027
        """Get ready for new episodes, once it has been loaded."""

    def drive(self, env: Environment) -> None:
        """Play and learn until the steps are spent."""
        self._interact(env, self.act, self.update)

    def _interact(self, env: Environment, act: Callable[..., ArrayLike], update: Callable[[Step], None]) -> None:
        """`interact`, with each step as late as the briefing says."""
        if not longest_wait(self.briefing):
            interact(env, act, update)
            return
        mailbox = Mailbox(update, self.briefing, self.copies, self.pending)
        interact(env, act, mailbox.post)
        mailbox.empty()

    def recommend_each(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        """Valid best guesses, as `[question, row]`, for arguments with those axes."""
        answers = []
        for question in range(len(t)):
            intended = None if intent is None else intent[question].copy()
            allowed = None if mask is None else mask[question].copy()
            guesses = self.recommend(obs[question].copy(), intended, t[question].copy(), **with_mask(allowed))
            answers.append(self.briefing.arms.check(guesses, t.shape[1]))
        return np.array(answers)

    def tabulate(
        self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None
    ) -> tuple[Array, Array | bool]:
        """`recommend_each`, and for each row whether its answers are a fixed table, with no memory or randomness."""
        return self.recommend_each(obs, intent, t, mask), True


class FirstEpisodes:
    """An `Environment` that ends once each row of a simulator has played some `episodes`, or after `steps`.

    Attributes:
        playing: Whether each row has yet to end them all.
        completed: How many of those episodes each row has ended.
        returns: The sum of their discounted returns.
        successes: How many ended with the variable `success` true, which the simulator must record.
        cut: How many were cut off by the limit in its options.
        clock: The steps so far.
    """

    def __init__(self, simulator: Simulator, episodes: int, steps: int, success: str | None = None) -> None:
        self.simulator = simulator
        self.completed = np.zeros(simulator.size)
        self.returns = np.zeros(simulator.size)
        self.successes = np.zeros(simulator.size)
        self.cut = np.zeros(simulator.size)
        self.playing = np.ones(simulator.size, bool)
        self.clock = 0
        self._episodes = episodes
        self._steps = steps
        self._success = success
        self._return_so_far = np.zeros(simulator.size)

    @property
    def finished(self) -> bool:
        return self.clock == self._steps or not np.count_nonzero(self.playing)

    @property
    def mask(self) -> Array | None:
        return self.simulator.mask

    def seen(self) -> tuple[Array, Array | None, Array]:
        return self.simulator.obs, self.simulator.intent, self.simulator.t

    def rest(self) -> None:
        """Nothing is looked at between the steps of a test."""

    def step(self, actions: ArrayLike) -> Step:
        """Play checked actions. Rows that are no longer `playing` go on, but do not count."""
        step = self.simulator.step_checked(np.asarray(actions))
        self.clock += 1
        discount = self.simulator.task.discount
        self._return_so_far += step.reward if discount == 1 else step.reward * discount**step.t
        (ended,) = np.nonzero(step.terminated | step.truncated)
        if len(ended):
            counted = ended[self.playing[ended]]
            self.returns[counted] += self._return_so_far[counted]
            self.completed[counted] += 1
            self.cut[counted] += step.truncated[counted] & (step.t[counted] + 1 == self.simulator.options.time_limit)
            if self._success:
                self.successes[counted] += self.simulator.recorded[self._success][counted] != 0
            self._return_so_far[ended] = 0
            self.playing = self.completed < self._episodes
        return step
