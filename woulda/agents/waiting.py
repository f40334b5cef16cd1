"""Delayed and batched feedback: when a step that was played reaches its agent.

Joulani, György and Szepesvári (2013), "Online Learning under Delayed Feedback", and Perchet, Rigollet, Chassang and
Snowberg (2016), "Batched Bandit Problems".
"""

from collections import deque
from collections.abc import Callable

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel
from woulda.agents.protocol import BatchRng
from woulda.envs.briefing import Briefing
from woulda.envs.step import Step


def longest_wait(briefing: Briefing) -> int:
    """The most steps that are played while one is waiting. It is 0 where each is learned at once."""
    return briefing.delay + briefing.batch - 1


@inline_kernel
def with_pending(heard: float, begun: float, wait: int) -> float:
    """An arm's plays, with those of the `begun` ones that can still be waiting. Forced exploration counts these."""
    return min(max(begun, heard), heard + wait)


def best_to_play(briefing: Briefing, rng: BatchRng, scores: Array, mask: Array | None = None) -> Array:
    """`rng.best` of `scores[run, arm]`. While steps wait, a tie can last, and so is broken afresh each time."""
    best = rng.best(scores, mask)
    if not longest_wait(briefing):
        return best
    is_tied = scores == np.take_along_axis(scores, best[:, None], axis=1)
    return rng.best(np.where(is_tied, rng.uniform(scores.shape[1]), -1), mask)


def steps_due(played: int, delay: int, batch: int) -> int:
    """How many steps have been handed over once so many are played: the whole batches that are `delay` steps old.

    >>> [steps_due(played, delay=1, batch=3) for played in range(1, 9)]
    [0, 0, 0, 3, 3, 3, 6, 6]
    """
    return max(played - delay, 0) // batch * batch


class Pending:
    """What a `Mailbox` holds, and how many steps have been posted to it."""

    def __init__(self) -> None:
        self.played = 0
        self.steps = deque[Step]()


class Mailbox:
    """Steps on their way to `update`, in order. Those of a run's `copies` arrive together, once the last is due."""

    def __init__(
        self, update: Callable[[Step], None], briefing: Briefing, copies: int, pending: Pending | None = None
    ) -> None:
        self._update = update
        self._briefing = briefing
        self._copies = copies
        self._pending = pending or Pending()

    def post(self, step: Step) -> None:
        """Add the step just played, and hand over those that are due."""
        pending = self._pending
        pending.steps.append(step)
        pending.played += self._copies
        early = pending.played - steps_due(pending.played, self._briefing.delay, self._briefing.batch)
        while (len(pending.steps) - 1) * self._copies >= early:
            self._update(pending.steps.popleft())

    def empty(self) -> None:
        """Hand over all that is left, as happens after the last step."""
        while self._pending.steps:
            self._update(self._pending.steps.popleft())
        self._pending.played = 0
