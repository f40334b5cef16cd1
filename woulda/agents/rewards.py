"""How learners measure rewards, so that their level and scale do not matter, and how few of them are too few."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes

CONSTANT_ARM_FACTOR = 3.0  # in `undersampled`


class Scale(NamedTuple):
    """A reward r is measured as (r - `origin[run]`) / `unit`. Sums of raw squares would lose the variance to rounding.

    A known range becomes 0 to 1. Otherwise the origin is the run's first reward, and `low` and `high` are the extremes
    that it has measured: inf and -inf before the first.
    """

    origin: Array
    unit: float
    low: Array
    high: Array
    bounded: bool

    @classmethod
    def of(cls, briefing: Briefing, logs: Sequence[Episodes] = ()) -> "Scale":
        """The scale of each run, once it has read these logs."""
        runs = briefing.runs
        low, high = briefing.reward_range
        if math.isfinite(high - low):
            unit = (high - low) or abs(low) or 1.0
            return cls(np.full(runs, float(low)), float(unit), low=np.zeros(runs), high=np.ones(runs), bounded=True)
        scale = cls(np.zeros(runs), 1.0, low=np.full(runs, np.inf), high=np.full(runs, -np.inf), bounded=False)
        for episodes in reversed(logs):
            run, first = np.unique(episodes.run, return_index=True)
            scale.origin[run] = episodes.steps.reward[first]
        for episodes in logs:
            measured = scale.measured(episodes)
            np.minimum.at(scale.low, episodes.run, measured)
            np.maximum.at(scale.high, episodes.run, measured)
        return scale

    def measured(self, episodes: Episodes) -> Array:
        """The measure of each logged reward."""
        return np.asarray((episodes.steps.reward - self.origin[episodes.run]) / self.unit)


@inline_kernel
def measure(scale: Scale, reward: Array, out: Array) -> None:
    """Set `out` to the measure of the reward that each run was just paid. An unknown range widens to hold it."""
    origin, unit, low, high = scale.origin, scale.unit, scale.low, scale.high
    if scale.bounded:
        for run in range(len(out)):
            out[run] = (reward[run] - origin[run]) / unit
        return
    for run in range(len(out)):
        origin[run] = reward[run] if low[run] > high[run] else origin[run]
        out[run] = reward[run] - origin[run]
    for run in range(len(out)):
        low[run] = min(low[run], out[run])
        high[run] = max(high[run], out[run])


@inline_kernel
def deviation_of_total(inverse_plays: float, total: float, squares: float, reach: float) -> float:
    """The standard deviation of an arm's total, with one pseudo-observation that lies `reach` from its mean."""
    return math.sqrt(max(squares - total * total * inverse_plays, 0.0) + reach * reach)


@inline_kernel
def is_constant(plays: float, total: float, squares: float) -> bool:
    """Whether there were several rewards, and all were the same."""
    return (plays > 1) & (total * total >= (1 - 1e-9) * plays * squares)


@inline_kernel
def undersampled(plays: float, share: float, constant: bool) -> bool:
    """Whether an arm is owed a play, however bad it looks. `share` is what an even split of the rounds would give it.

    With no known range, no sample rules out a rare prize. So each arm gets the square root of its share: that finds
    any prize in the end, for a regret of the order of sqrt(arms * rounds). An arm whose rewards have been `constant`
    gets a few times as many, since that is how a jackpot looks before it pays.
    """
    wanted = CONSTANT_ARM_FACTOR**2 * share if constant else share
    return (plays + 1) * (plays + 1) <= wanted
