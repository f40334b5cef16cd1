"""How runs spread, and how agents compare and rank. Every interval is two-sided at 95%.

The interquartile mean and the probability of improvement are those that Agarwal et al. (2021) recommend, in "Deep
Reinforcement Learning at the Edge of the Statistical Precipice". Runs are paired here, which narrows the intervals.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.statistics import IntervalEstimate, critical_value, deviation, mean, stderr

_QUANTILES = {"min": 0, "p01": 0.01, "p25": 0.25, "median": 0.5, "p75": 0.75, "p99": 0.99, "max": 1}
NORMAL_QUANTILE = 1.959964  # at 97.5%
_RESAMPLES = 400
_RESAMPLED_GROUPS = 1000
_FEWEST_PROBLEMS = 10  # of one run each, that are worth resampling
_ROUNDING = 1e-12  # Scores that differ by less than this share of their size are equal.


def interquartile_mean(values: Array) -> IntervalEstimate:
    """The mean of the middle half, with the interval of Tukey and McLaughlin (1963) from the winsorised variance.

    >>> interquartile_mean(np.array([0, 2, 4, 1000])).value
    3.0
    """
    middle = _middle_half(values)
    error = stderr(np.clip(values, middle[0], middle[-1])) * len(values) / len(middle)
    return IntervalEstimate.of(float(middle.mean()), error, len(middle))


def _middle_half(values: Array) -> Array:
    count = len(values)
    return np.sort(values)[count // 4 : count - count // 4]


def probability_of_improvement(gains: Array) -> IntervalEstimate:
    """How often a paired gain is positive, with a tie counting half, and Wilson's interval if there are several.

    >>> probability_of_improvement(np.array([3, 1, 0, -9])).value
    0.625
    """
    share = float(np.sign(gains).mean() + 1) / 2
    if len(gains) == 1:
        return IntervalEstimate(share, math.nan, math.nan)
    shrinkage = NORMAL_QUANTILE**2 / len(gains)
    margin = math.sqrt(shrinkage * share * (1 - share) + shrinkage**2 / 4)
    low = (share + shrinkage / 2 - margin) / (1 + shrinkage)
    high = (share + shrinkage / 2 + margin) / (1 + shrinkage)
    return IntervalEstimate(share, min(max(low, 0.0), share), max(min(high, 1.0), share))


def spread(values: Array) -> dict[str, float]:
    """How the runs of one agent differ."""
    quantiles = dict(zip(_QUANTILES, np.quantile(values, list(_QUANTILES.values())).tolist(), strict=True))
    iqm = interquartile_mean(values)
    middle = _middle_half(values)
    if len(values) > 1 and middle[-1] - middle[0] <= _ROUNDING * abs(middle[0]):
        iqm = _between_quartiles(iqm.value, values)
    return {**iqm.columns("iqm"), "sd": deviation(values), **quantiles}


def _between_quartiles(value: float, values: Array) -> IntervalEstimate:
    """From the lower limit of the first quartile to the upper limit of the third, by the binomial law of their ranks.

    It serves where the middle half is all alike, so that the winsorised variance is 0 however few the runs.
    """
    from scipy.special import bdtr

    count, ordered = len(values), np.sort(values)
    outside = max(0, int(np.count_nonzero(bdtr(np.arange(count // 4 + 1), count, 0.25) <= 0.025)) - 1)
    return IntervalEstimate(value, min(value, float(ordered[outside])), max(value, float(ordered[-1 - outside])))


def paired(values: Array, baseline: Array, sign: int, shared_error: float = 0.0) -> dict[str, float]:
    """An agent against a baseline, over the runs that both have. `sign` is -1 where less is better, 0 if neither."""
    runs = min(len(values), len(baseline))
    difference = values[:runs] - baseline[:runs]
    difference[np.abs(difference) < _ROUNDING * np.abs(baseline[:runs])] = 0
    if sign:
        improvement = probability_of_improvement(sign * difference)
    else:
        improvement = IntervalEstimate(math.nan, math.nan, math.nan)
    return {
        **mean(difference, shared_error).columns("difference"),
        **improvement.columns("improvement"),
        "p_value": _p_value(difference, shared_error),
        "runs": runs,
    }


def _p_value(difference: Array, shared_error: float) -> float:
    """Of Student's two-sided test that the mean is 0. It is below 0.05 just where the mean's interval leaves out 0."""
    from scipy.special import stdtr

    size, error = abs(float(difference.mean())), math.hypot(stderr(difference), shared_error)
    return float(size == 0) if error == 0 else 2 * float(stdtr(len(difference) - 1, -size / error))


def holm(p_values: Array) -> Array:
    """P-values adjusted for their number (Holm, 1979). NaN stands for a test that was not made, and does not count.

    >>> holm(np.array([0.04, 0.01, np.nan, 0.03])).tolist()
    [0.06, 0.03, nan, 0.06]
    """
    made = np.argsort(p_values)[: np.count_nonzero(~np.isnan(p_values))]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[made] = np.minimum(1, np.maximum.accumulate(p_values[made] * np.arange(len(made), 0, -1)))
    return adjusted


class ProblemScores(NamedTuple):
    """Each agent's `scores` on a problem, higher being better, the standard `errors` its runs share, and the `seed`."""

    scores: Mapping[str, Array]
    errors: list[float]
    seed: int


def win_shares(problems: Iterable[ProblemScores]) -> dict[str, tuple[IntervalEstimate, int]]:
    """For each agent, the share of its rivals whose mean it beats, averaged over its problems, and their number.

    The interval is a percentile bootstrap over runs, with one resampling for all that share a seed. One run cannot be
    resampled, so the problems that have only one are resampled instead. If those are few or all alike, or if an agent
    with one run has rivals with more, there is no interval.
    """
    totals: dict[str, Array] = defaultdict(lambda: np.zeros(1 + _RESAMPLES))
    counts: dict[str, int] = defaultdict(int)
    of_single_runs: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))  # by agent and seed
    unknown: set[str] = set()
    for problem in problems:
        sizes = {len(values) for values in problem.scores.values()}
        has_one_run = sizes == {1}
        if 1 in sizes and not has_one_run:
            unknown.update(problem.scores)
        for agent, shares in zip(problem.scores, _resampled_shares(problem), strict=True):
            totals[agent] += shares
            counts[agent] += 1
            if has_one_run:
                of_single_runs[agent][problem.seed] += shares[0]
    ranked = {}
    for agent, total in totals.items():
        singles = np.array(list(of_single_runs[agent].values()))
        if len(singles):
            total = total + (_resampled_means(singles, seed=0) - singles.mean()) * len(singles)
        shares = total / counts[agent]
        if agent in unknown or (len(singles) and (len(singles) < _FEWEST_PROBLEMS or not np.ptp(singles))):
            low = high = math.nan
        else:
            low, high = np.quantile(shares[1:], [0.025, 0.975]).tolist()
        ranked[agent] = IntervalEstimate(float(shares[0]), low, high), counts[agent]
    return ranked


def _resampled_shares(problem: ProblemScores) -> Array:
    """A row for each agent: the share of its rivals that it beats as measured, and then in each resample."""
    shifts = np.random.default_rng(problem.seed).normal(size=(1 + _RESAMPLES, len(problem.errors))) * problem.errors
    shifts[0] = 0
    resamples = np.array([_resampled_means(values, problem.seed) for values in problem.scores.values()]).T + shifts
    beaten: Array = np.array([_beaten(means) for means in resamples]).T
    return beaten / (len(problem.scores) - 1)


def _beaten(means: Array) -> Array:
    """How many of the others each one exceeds, with a tie counting half."""
    ordered = np.sort(means)
    slack = _ROUNDING * np.abs(means)
    return (ordered.searchsorted(means - slack, "left") + ordered.searchsorted(means + slack, "right") - 1) / 2


def _resampled_means(scores: Array, seed: int) -> Array:
    """The mean itself, then that of each resample. Past a thousand runs, groups of runs are resampled.

    Resamples of few runs spread too little, so they are widened to match Student's interval.
    """
    starts = np.linspace(0, len(scores), min(len(scores), _RESAMPLED_GROUPS) + 1).astype(int)
    weights = _weights(len(starts) - 1, seed)
    means: Array = weights @ np.add.reduceat(scores, starts[:-1]) / (weights @ np.diff(starts))
    if (count := len(scores)) > 1:
        means[1:] += (means[1:] - means[0]) * (critical_value(count) / NORMAL_QUANTILE / math.sqrt(1 - 1 / count) - 1)
    return means


@functools.lru_cache(maxsize=4)
def _weights(count: int, seed: int) -> Array:
    draws = np.random.default_rng([seed, count]).multinomial(count, np.full(count, 1 / count), size=_RESAMPLES)
    return np.vstack([np.ones(count), draws])
