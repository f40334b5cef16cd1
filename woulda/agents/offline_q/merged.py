"""The logged steps of a small finite problem, merged so that a backup can average over all of them."""

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes


class MergedSteps:
    """Logs with one row for each distinct transition, and their `reward`s summed.

    A *situation* is an observation and one of so many `steps`, which is its last digit.

    Attributes:
        counts: The logged steps that bear on each `[run, situation, arm]`. If it is `pessimistic`, a natural step bears
            on every arm.
    """

    def __init__(self, briefing: Briefing, logged: Episodes, reward: Array, steps: int, pessimistic: bool) -> None:
        situations, arms = briefing.observations.count * steps, len(briefing.arms)
        own, weight = logged.steps, logged.weight
        first = logged.run.astype(np.int64) * situations
        here = first + own.obs * steps + np.minimum(own.t, steps - 1)
        there = np.where(own.terminated, situations, own.next_obs * steps + np.minimum(own.t + 1, steps - 1))
        cell = here * arms + own.action
        _, kept, merged = np.unique(cell * (situations + 1) + there, return_index=True, return_inverse=True)
        self._shape = briefing.runs, situations, arms
        self._cell, self._run, self._there = cell[kept], logged.run[kept], there[kept]
        self._weight = np.bincount(merged, weight)
        self._rewards = self._total(cell, weight * reward)
        natural = self._total(cell, weight * logged.natural * pessimistic)
        self._passed_over = natural.sum(axis=2, keepdims=True) - natural
        self._stage = np.zeros(self._shape[:2], int)  # Under a horizon, each has its worst state.
        self._stage.flat[here] = own.t * bool(briefing.horizon)
        self._can_end = briefing.can_end
        self.counts = self._total(cell, weight) + self._passed_over

    def backup(self, worth: Array, least: Array) -> Array:
        """The mean target `[run, situation, arm]`, given each situation's discounted `worth` and the `least` reward."""
        later = np.pad(worth, ((0, 0), (0, 1)))[self._run, self._there]
        totals = self._rewards + self._total(self._cell, self._weight * later)
        if self._passed_over.any():
            worst = np.full((len(worth), self._stage.max() + 1), 0.0 if self._can_end else max(later.max(), 0.0))
            np.minimum.at(worst, (self._run, self._stage.flat[self._cell // self._shape[2]]), later)
            totals += self._passed_over * (least + np.take_along_axis(worst, self._stage, axis=1))[..., None]
        return np.asarray(totals / np.where(self.counts > 0, self.counts, 1))

    def _total(self, cell: Array, amount: Array) -> Array:
        return np.bincount(cell, amount, int(np.prod(self._shape))).reshape(self._shape)
