"""An agent that drives its own loop, turned inside out.

Its `drive` runs in a thread of its own, but only while the user's thread waits for it. So no two things ever happen at
once, and a run is repeatable.
"""

import threading
import weakref
from collections.abc import Callable
from typing import NoReturn

import numpy as np
from numpy.typing import ArrayLike

from woulda._base.arrays import Array
from woulda._base.generators import IN_USE, kept_generators
from woulda.agents.base import BaseAgent
from woulda.envs.step import Step
from woulda.errors import WouldaError
from woulda.experiments.own_loop.terms import ActArguments


class Relay:
    """`act` and `update`, which must take turns, for an agent that is to `drive` so many `steps`.

    The agent hears of a step together with the next question, or at once if it is the last.
    """

    def __init__(self, agent: BaseAgent, steps: int, name: str) -> None:
        self._name = name
        self._env = _UsersLoop(agent, steps)
        self._is_broken = False
        weakref.finalize(self, self._env.abandon).atexit = False

    def act(self, question: ActArguments) -> Array:
        """The action that it takes next."""
        if self._env.finished:
            raise WouldaError(
                f"{self._name} has played the {self._env.steps:,} steps that it was made for, and learns no more. Ask "
                "`recommend`, or make it with more steps."
            )
        self._resume(question)
        return self._env.actions

    def update(self, step: Step) -> None:
        """Keep the step of the latest action."""
        env = self._env
        env.latest = step
        env.played += 1
        if env.finished:  # It asks what it sees next, though it will not act on that.
            self._resume(ActArguments(step.next_obs, step.next_intent, step.t + 1, env.mask))

    def __reduce__(self) -> NoReturn:
        raise WouldaError(f"{self._name} is in the middle of its own loop, which cannot be copied. Use its `save`.")

    def _resume(self, question: ActArguments) -> None:
        if self._is_broken:
            raise WouldaError(f"{self._name} was stopped by an error, and cannot go on learning. Make it again.")
        self._is_broken = True
        self._env.resume(question)
        self._is_broken = False


class _Abandoned(BaseException):
    """Unwinds the loop of an agent that nobody holds any more."""


class _UsersLoop:
    """The `Environment` that the agent drives. `resume` and `abandon` are for the user's thread.

    Each side has the global generators as it left them. Waiting gives up the lock that guards those.
    """

    question: ActArguments
    actions: Array
    latest: Step

    def __init__(self, agent: BaseAgent, steps: int) -> None:
        self.steps = steps
        self.played = 0
        self._agent = agent
        self._turn = threading.Condition(IN_USE)
        self._thread = threading.Thread(target=self._drive, name="woulda agent", daemon=True)
        self._is_agents_turn = False
        self._is_abandoned = False
        self._is_over = False
        self._error: BaseException | None = None
        self._restore_users: Callable[[], None] = lambda: None

    @property
    def finished(self) -> bool:
        return self.played >= self.steps

    @property
    def mask(self) -> Array | None:
        return self.question.mask

    def seen(self) -> tuple[Array, Array | None, Array]:
        return self.question[:3]

    def step(self, actions: ArrayLike) -> Step:
        """Hand the actions to the user, and wait for what came of them. A library may ask for one step too many."""
        if not (self.finished or self._is_abandoned):
            self.actions = np.array(actions)
            restore_own = kept_generators()
            self._hand_back()
            self._turn.wait_for(lambda: self._is_agents_turn)
            self._restore_users = kept_generators()
            restore_own()
        if self._is_abandoned:
            raise _Abandoned
        return self.latest

    def rest(self) -> None:
        """Nothing is looked at between steps."""

    def resume(self, question: ActArguments) -> None:
        """Let the agent run until it has acted, or has finished."""
        with self._turn:
            self.question = question
            if self._thread.ident is None:
                self._thread.start()
            self._wait_for_agent()
        if self._error:
            raise self._error

    def abandon(self) -> None:
        """End the agent's thread, unless it is at work: it then ends at its next step."""
        with self._turn:
            self._is_abandoned = True
            if self._thread.is_alive() and not self._is_agents_turn:
                self._wait_for_agent()

    def _wait_for_agent(self) -> None:
        self._is_agents_turn = not self._is_over
        self._turn.notify_all()
        self._turn.wait_for(lambda: not self._is_agents_turn)

    def _drive(self) -> None:
        with self._turn:
            self._restore_users = kept_generators()
            try:
                self._agent.drive(self)
            except BaseException as error:
                self._error = error
            self._is_over = True
            self._hand_back()

    def _hand_back(self) -> None:
        self._restore_users()
        self._is_agents_turn = False
        self._turn.notify_all()
