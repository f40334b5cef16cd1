"""The batched protocol of agents, their source of randomness, and how they refuse a problem."""

import sys
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda.envs.briefing import Briefing
from woulda.envs.step import Step
from woulda.errors import WouldaError
from woulda.scm_core.noise import AddressedNoise, Law
from woulda.scm_core.philox import uniform

_DRAW_NUMBER = 1  # the row of an address that counts episodes in the world, and draws here
LOWEST = -sys.float_info.max  # the least score of an allowed arm, which still beats one that is ruled out
DENSE = 6  # numbers a cell, for an agent that fills in all its tables. Counts take memory only as they are used.


class Agent(Protocol):
    """An agent that plays a batch of runs at once, with one row of state for each.

    It is built as `Agent(briefing, rng, **parameters)`; a user's class says `batched = True`. `rng.uniform(*shape)` and
    `rng.normal(*shape)` draw a row for each run. Every argument has one item for each run, and `t` is the step within
    the episode. It may also have `recommend(obs, intent, t)`: its best guess, without exploring or learning.
    Either method gets which arms are allowed, as `[run, arm]`, if it has a parameter `mask`.

    Five attributes are optional. `model_steps` counts the steps that it has simulated in a granted model.
    `copies = n` plays n episodes of each run side by side, as rows next to each other.
    `remembers = True` says that `recommend` keeps a memory, so it is judged on whole episodes. `drive(seen, step,
    finished)` takes the loop over, for a library that calls the environment itself. `waits = True` says that
    `update` is right for a delayed step, although it reads what `act` sets.

    The built-in learners that `train` returns refuse a value or a shape that their problem could not have given.

    Examples:
        >>> import woulda
        >>> class Contrarians:
        ...     batched = True
        ...     def __init__(self, briefing, rng): ...
        ...     def act(self, obs, intent, t): return 1 - intent
        ...     def update(self, step): ...
        >>> woulda.run("inevitable-regret", [Contrarians], runs=5, steps=10).mean("Contrarians", "reward")
        1.0
    """

    def act(self, obs: Array, intent: Array | None, t: Array) -> Array | Sequence[float] | Sequence[Sequence[float]]:
        """Choose each run's action.

        Args:
            obs: Each run's observation.
            intent: The action that each was about to take, or None for a blind agent.
            t: Each run's step within its episode.

        Returns:
            An index for each run, or for continuous actions a row of amounts.
        """

    def update(self, step: Step) -> None:
        """Learn from the step just played.

        Args:
            step: What happened, with a row for each run in every field.
        """


class BatchRng:
    """A batched agent's random number generator, with one row for each run that does not depend on the others."""

    def __init__(self, key: np.int64, runs: Array) -> None:
        self.key = key
        self.runs = runs.astype(np.int32)
        self._address = np.stack([self.runs, np.zeros_like(self.runs), np.zeros_like(self.runs)])

    def uniform(self, *shape: int) -> Array:
        """Fresh uniform draws from (0, 1), of shape `(runs, *shape)`."""
        return self._draw("uniform", shape)

    def normal(self, *shape: int) -> Array:
        """Fresh standard normal draws, of shape `(runs, *shape)`."""
        return self._draw("normal", shape)

    def generator(self, row: int) -> np.random.Generator:
        """A NumPy generator for one run of the batch."""
        return np.random.default_rng([int(self.key) % 2**64, int(self.runs[row])])

    def best(self, scores: Array, mask: Array | None = None) -> Array:
        """The best arms of `scores[..., run, arm]` that a `mask` allows.

        Ties go by a random order of the run's, so it uses no draw.
        """
        if mask is not None:
            scores = np.where(mask, np.fmax(scores, LOWEST), -np.inf)
        questions = np.require(scores, float, ["C", "W"]).reshape(-1, *scores.shape[-2:])
        chosen = np.empty(questions.shape[:2], np.int64)
        _choose_best(questions, self.key, self.runs, np.empty(scores.shape[-1]), chosen)
        return chosen.reshape(scores.shape[:-1])

    def _draw(self, law: Law, shape: tuple[int, ...]) -> Array:
        self._address[_DRAW_NUMBER] += 1
        return AddressedNoise(int(self.key), "dice", self._address)("", law, shape)


@inplace_kernel
def _choose_best(scores: Array, key: Any, runs: Array, order: Array, out: Array) -> None:
    for run in range(scores.shape[1]):
        for arm in range(len(order)):
            order[arm] = uniform(key, runs[run], -1, arm, 0)  # No step has this number.
        for question in range(len(scores)):
            top = -np.inf
            rank = 0.0
            best = 0
            for arm in range(len(order)):
                score = scores[question, run, arm]
                if (score > top) | (score == top) & (order[arm] > rank):
                    top = score
                    rank = order[arm]
                    best = arm
            out[question, run] = best


def require(condition: object, need: str) -> None:
    """Refuse a problem that does not suit the agent. `need` finishes the sentence "It needs ...", remedy included."""
    if not condition:
        raise WouldaError(f"It needs {need}.")


def require_numbered(briefing: Briefing, remedy: str = "List the action's values, or use 'sac' or 'bo'") -> None:
    """Refuse actions that are vectors. The `remedy` is for continuous ones."""
    arms = briefing.arms
    require(not arms.unlisted, f"numbered arms, but there are {arms}. Set max_targets, or use 'linsem-thompson'")
    require(len(arms), f"a finite set of actions. {remedy}")


def require_finite(briefing: Briefing, numbers_a_cell: int = 1) -> None:
    """Refuse a problem that a table of contexts and arms cannot hold."""
    require_numbered(briefing)
    require(briefing.contexts, "finite observations. Pass observe = false to ignore them, or use 'linucb' or 'ppo'")
    remedy = "Pass intent = false, or observe less" if briefing.intent else "Observe less"
    require_room(briefing.contexts * len(briefing.arms), "pairs of context and arm", numbers_a_cell, remedy)


def require_seen_mask(briefing: Briefing) -> None:
    """Refuse a problem whose allowed arms can differ between two visits to one context."""
    require(
        not briefing.masked or briefing.allowed is not None,
        "to observe what decides which arms are allowed. Remove observe = false, or use 'thompson'",
    )


def require_room(count: int, things: str, numbers_each: int, remedy: str) -> None:
    """Refuse so many things that the agent's working tables would be too large."""
    most = MAX_TABLE_NUMBERS // numbers_each
    require(count <= most, f"at most {most:,} {things}, not {count:,}. {remedy}")
