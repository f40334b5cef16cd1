"""The batched protocol of agents, and their source of randomness."""

from typing import Any, Protocol

import numpy as np

from woulda.arrays import Array
from woulda.envs.briefing import Briefing
from woulda.envs.step import Step
from woulda.errors import WouldaError
from woulda.scm_core.noise import AddressedNoise, Law


class Agent(Protocol):
    """An agent that plays a batch of runs at once, with one row of state for each.

    It is built as `Agent(briefing, dice, **parameters)`; a user's class says `batched = True`. Every argument has one
    item for each run, and `t` is the step within the episode. It may also have `recommend(obs, intent, t)`: its best
    guess, without exploring or learning.

    Four attributes are optional. `model_steps` counts the steps that it has simulated in a granted model.
    `copies = n` plays n episodes of each run side by side, as rows next to each other.
    `remembers = True` says that `recommend` keeps a memory, so it is judged on whole episodes. `drive(seen, step,
    finished)` takes the loop over, for a library that calls the environment itself.

    >>> import woulda
    >>> class Contrarians:
    ...     batched = True
    ...     def __init__(self, briefing, dice): ...
    ...     def act(self, obs, intent, t): return 1 - intent
    ...     def update(self, step): ...
    >>> woulda.run("inevitable-regret", [Contrarians], runs=5, steps=10).summary().select("metric", "mean").row(0)
    ('reward', 1.0)
    """

    def act(self, obs: Array, intent: Array | None, t: Array) -> Any:
        """Each run's action."""

    def update(self, step: Step) -> None:
        """Learn from the step just played."""


class Dice:
    """An agent's own randomness, with one row for each run. A run's draws do not depend on the rest of its batch."""

    def __init__(self, key: np.int64, runs: Array) -> None:
        self.key, self.runs = key, runs.astype(np.int32)
        self._first = np.stack([self.runs, 0 * self.runs, 0 * self.runs])
        self._address = self._first.copy()

    def uniform(self, *shape: int) -> Array:
        """Fresh uniform draws from (0, 1), of shape `(runs, *shape)`."""
        return self._draw("uniform", shape)

    def normal(self, *shape: int) -> Array:
        """Fresh standard normal draws, of shape `(runs, *shape)`."""
        return self._draw("normal", shape)

    def generator(self, row: int) -> np.random.Generator:
        """A NumPy generator for one run of the batch."""
        return np.random.default_rng([int(self.key) % 2**64, int(self.runs[row])])

    def best(self, scores: Array) -> Array:
        """Each run's highest-scoring arm. Ties go by a random order, fixed for the run, so asking uses no draw."""
        order = AddressedNoise(int(self.key), "ties", self._first)("", "uniform", scores.shape[-1:])
        return np.asarray(np.where(scores >= scores.max(axis=-1, keepdims=True), order, -1).argmax(axis=-1))

    def _draw(self, law: Law, shape: tuple[int, ...]) -> Array:
        self._address[1] += 1
        return AddressedNoise(int(self.key), "dice", self._address)("", law, shape)


def require(condition: object, need: str) -> None:
    """Refuse a problem that does not suit the agent. `need` finishes the sentence "It needs ...", remedy included."""
    if not condition:
        raise WouldaError(f"It needs {need}.")


def require_finite(briefing: Briefing) -> None:
    """Refuse a problem that a table cannot hold."""
    require(len(briefing.arms), "a finite set of actions. List the action's values, or use 'sac' or 'bo'")
    require(briefing.contexts, "finite observations. Pass observe = false to ignore them, or use 'linucb' or 'ppo'")
    cells = briefing.contexts * len(briefing.arms)
    require(cells <= 10**8, f"at most 100,000,000 pairs of context and arm, not {cells:,}. Observe less")
