"""Whether groups of samples that a table pools have one law.

The statistic is Pearson's, with Bernstein's term beside each variance, so that one rare event is no alarm. Rewards are
compared by their means, against their own variance, so a wide range costs it little.
"""

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel

LEVEL = 1e-4  # the chance of a false alarm at one look, over all tables


def surprise(counts: Array, tests: Array, span: Array) -> Array:
    """-log p for one law in each row of some tables, as `[run, test]`.

    A test is the first cell of its table in `counts[run, cell]`, the numbers of its rows, groups and values, and
    whether those values are the moments of rewards, whose `span` each run gives.
    """
    from scipy.special import chdtrc

    statistic, freedom = np.zeros((2, len(counts), len(tests)))
    _pearson(counts, tests, span, np.empty(tests[:, 2].max()), statistic, freedom)
    p = chdtrc(np.maximum(freedom, 1), statistic)
    return np.where(p > 0, -np.log(np.maximum(p, 1e-300)), 700 + statistic)


@inline_kernel
def _deviance(found: Array, width: int, sizes: Array, mean: float, variance: float, reach: float) -> float:
    """The sum over groups of how far each one's total, at every `width`-th place, lies from its size times the mean."""
    total = 0.0
    for group in range(len(sizes)):
        if sizes[group] > 0:
            gap = abs(found[group * width] - sizes[group] * mean)
            total += gap * gap / (sizes[group] * variance + gap * reach / 3)
    return total


@inline_kernel
def _pooled(found: Array, width: int, groups: int) -> float:
    total = 0.0
    for group in range(groups):
        total += found[group * width]
    return total


@inplace_kernel
def _pearson(counts: Array, tests: Array, span: Array, scratch: Array, statistic: Array, freedom: Array) -> None:
    for run in range(len(counts)):
        for test in range(len(tests)):
            first, rows, groups = tests[test, 0], tests[test, 1], tests[test, 2]
            width, is_reward = tests[test, 3], tests[test, 4]
            sizes = scratch[:groups]
            for start in range(first, first + rows * groups * width, groups * width):
                row = counts[run, start:]
                total = 0.0
                met = 0
                for group in range(groups):
                    sizes[group] = _pooled(row[group * width :], 1, 1 if is_reward else width)
                    total += sizes[group]
                    met += sizes[group] > 0
                if met < 2 or total <= 1:
                    continue
                outcomes = is_reward
                for value in range(is_reward, width - is_reward):
                    mean = _pooled(row[value:], width, groups) / total
                    variance = _pooled(row[2:], width, groups) / total - mean * mean if is_reward else mean
                    reach = span[run] if is_reward else 1.0
                    if variance > 1e-9 * reach * reach + 1e-14 * mean * mean:
                        outcomes += 1
                        deviance = _deviance(row[value:], width, sizes, mean, variance, reach)
                        statistic[run, test] += deviance * (1 - 1 / total)
                freedom[run, test] += (met - 1) * (outcomes - 1)
