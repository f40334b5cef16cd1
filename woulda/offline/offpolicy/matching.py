"""Matching and stratification on the propensity score. Rosenbaum and Rubin (1983).

Both lend each row the rewards of rows that took the policy's action and were as likely to take it. So both come to a
weight on each row that lends: the number of rows that it stands for. In these functions, `score` is the propensity of
one action, `wanted` is how much each row needs that action's reward, and `took` is whether it has it.
"""

import numpy as np

from woulda._base.arrays import Array

_FEWEST_STRATA = 5  # Cochran (1968). More rows get more, since the bias within a stratum would not shrink with them.
_FEWEST_LENDERS = 2  # in a stratum


def matching_weights(score: Array, wanted: Array, took: Array) -> Array:
    """Each row is matched, with replacement, to the lender with the nearest score. Tied lenders share it.

    >>> matching_weights(np.array([0.1, 0.2, 0.7, 0.8, 0.8]), np.ones(5), np.array([1, 0, 0, 1, 1], bool)).tolist()
    [2.0, 0.0, 0.0, 1.5, 1.5]
    """
    distinct = np.unique(score[took])
    return _shared(np.searchsorted((distinct[1:] + distinct[:-1]) / 2, score), wanted, took)


def stratification_weights(score: Array, wanted: Array, took: Array) -> Array:
    """The lenders in each quantile range of the score share its rows. A range with too few joins the next.

    >>> stratification_weights(np.repeat([0.5, 1.0], [4, 2]), np.ones(6), np.array([1, 0, 1, 0, 1, 1], bool)).tolist()
    [2.0, 0.0, 2.0, 0.0, 1.0, 1.0]
    """
    asking = score[wanted > 0]
    count = max(_FEWEST_STRATA, round(len(asking) ** (1 / 3)))
    edges = np.unique(np.quantile(asking, np.arange(1, count) / count, method="lower"))
    lenders = np.sort(score[took])
    kept = []
    used = 0
    for edge, through in zip(edges, np.searchsorted(lenders, edges, side="right"), strict=True):
        if min(through - used, len(lenders) - through) >= _FEWEST_LENDERS:
            kept.append(edge)
            used = through
    return _shared(np.searchsorted(kept, score), wanted, took)


def _shared(stratum: Array, wanted: Array, took: Array) -> Array:
    """What each stratum's rows want, in equal parts among its lenders."""
    return np.asarray(took * (np.bincount(stratum, wanted) / np.maximum(np.bincount(stratum, took), 1))[stratum])
