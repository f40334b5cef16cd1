"""Statistics over runs. Every interval is two-sided at 95%.

The interquartile mean and the probability of improvement are those that Agarwal et al. (2021) recommend, in "Deep
Reinforcement Learning at the Edge of the Statistical Precipice". Runs are paired here, which narrows the intervals.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array

_QUANTILES = {"min": 0, "p01": 0.01, "p25": 0.25, "median": 0.5, "p75": 0.75, "p99": 0.99, "max": 1}
_RESAMPLES = 400
_RESAMPLED_GROUPS = 1000


class Estimate(NamedTuple):
    """A value and its interval. One run gives no interval, which is NaN."""

    value: float
    low: float
    high: float

    def columns(self, name: str) -> dict[str, Any]:
        """As three columns of a table."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


@functools.cache
def critical_value(count: int) -> float:
    """How many standard errors wide half of an interval is, by Student's t.

    >>> round(critical_value(5), 3)
    2.776
    """
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, 0.975)) if count > 1 else math.nan


def deviation(values: Array) -> float:
    """The sample standard deviation."""
    return float(values.std(ddof=1)) if len(values) > 1 else math.nan


def stderr(values: Array) -> float:
    """The standard error of the mean."""
    return deviation(values) / math.sqrt(len(values))


def mean(values: Array, shared_error: float = 0.0) -> Estimate:
    """The mean, with Student's interval. `shared_error` is a standard error that is common to all the values."""
    return _around(float(values.mean()), critical_value(len(values)) * math.hypot(stderr(values), shared_error))


def interquartile_mean(values: Array) -> Estimate:
    """The mean of the middle half, with the interval of Tukey and McLaughlin (1963) from the winsorised variance.

    >>> interquartile_mean(np.array([0, 2, 4, 1000])).value
    3.0
    """
    count = len(values)
    middle = np.sort(values)[count // 4 : count - count // 4]
    error = stderr(np.clip(values, middle[0], middle[-1])) * count / len(middle)
    return _around(float(middle.mean()), critical_value(len(middle)) * error)


def probability_of_improvement(gains: Array) -> Estimate:
    """How often a paired gain is positive, with a tie counting half, and Wilson's interval.

    >>> probability_of_improvement(np.array([3, 1, 0, -9])).value
    0.625
    """
    count = len(gains)
    share = float(np.sign(gains).mean() + 1) / 2
    pull = 1.959964**2 / count
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = ((share + pull / 2 + side * half) / (1 + pull) for side in (-1, 1))
    return Estimate(share, min(max(low, 0.0), share), max(min(high, 1.0), share))


def spread(values: Array) -> dict[str, Any]:
    """How the runs of one agent differ."""
    quantiles = dict(zip(_QUANTILES, np.quantile(values, list(_QUANTILES.values())).tolist(), strict=True))
    return {**interquartile_mean(values).columns("iqm"), "sd": deviation(values), **quantiles}


def paired(values: Array, baseline: Array, sign: int, shared_error: float = 0.0) -> dict[str, Any]:
    """An agent against a baseline, over the runs that both have. `sign` is -1 where less is better, 0 if neither."""
    runs = min(len(values), len(baseline))
    difference = values[:runs] - baseline[:runs]
    improvement = probability_of_improvement(sign * difference) if sign else Estimate(math.nan, math.nan, math.nan)
    return {**mean(difference, shared_error).columns("difference"), **improvement.columns("improvement"), "runs": runs}


class Contest(NamedTuple):
    """Each agent's `scores`, where higher is better, the standard `errors` that its runs share, and their `seed`."""

    scores: Mapping[str, Array]
    errors: list[float]
    seed: int


def win_shares(contests: Iterable[Contest]) -> dict[str, tuple[Estimate, int]]:
    """For each agent, the share of its rivals whose mean it beats, averaged over its contests, and their number.

    The interval is a percentile bootstrap over runs, with one resampling for all that share a seed. One run cannot be
    resampled, so the problems that have only one are resampled instead, and a lone one gives no interval.
    """
    sums: dict[str, Array] = {}
    counts: dict[str, int] = {}
    single: dict[int, list[dict[str, float]]] = {}
    for scores, errors, seed in contests:
        luck = np.random.default_rng(seed).normal(size=(_RESAMPLES + 1, len(errors)))
        luck[0] = 0
        resamples = np.array([_resampled_means(values, seed) for values in scores.values()]).T + luck * errors
        shares = np.array([_beaten(means) for means in resamples]).T / (len(scores) - 1)
        for agent, share in zip(scores, shares, strict=True):
            sums[agent] = sums.get(agent, 0) + share
            counts[agent] = counts.get(agent, 0) + 1
        if all(len(values) == 1 for values in scores.values()):
            single.setdefault(seed, []).append(dict(zip(scores, shares[:, 0], strict=True)))
    found = {}
    for agent, total in sums.items():
        own = [[each[agent] for each in group if agent in each] for group in single.values()]
        if lone := [sum(shares) for shares in own if shares]:
            total = total + (_resampled_means(np.array(lone), 0) - np.mean(lone)) * len(lone)
        share = total / counts[agent]
        low, high = np.quantile(share[1:], [0.025, 0.975]).tolist() if len(lone) != 1 else (math.nan, math.nan)
        found[agent] = Estimate(float(share[0]), low, high), counts[agent]
    return found


def _beaten(means: Array) -> Array:
    """How many of the others each one exceeds, with a tie counting half."""
    ordered = np.sort(means)
    return (ordered.searchsorted(means, "left") + ordered.searchsorted(means, "right") - 1) / 2


def _resampled_means(scores: Array, seed: int) -> Array:
    """The mean itself, then that of each resample. Past a thousand runs, groups of runs are resampled."""
    starts = np.linspace(0, len(scores), min(len(scores), _RESAMPLED_GROUPS) + 1).astype(int)
    weights = _weights(len(starts) - 1, seed)
    means: Array = weights @ np.add.reduceat(scores, starts[:-1]) / (weights @ np.diff(starts))
    return means


@functools.lru_cache(maxsize=4)
def _weights(count: int, seed: int) -> Array:
    draws = np.random.default_rng([seed, count]).multinomial(count, np.full(count, 1 / count), size=_RESAMPLES)
    return np.vstack([np.ones(count), draws])


def _around(value: float, half: float) -> Estimate:
    return Estimate(value, value - half, value + half)
