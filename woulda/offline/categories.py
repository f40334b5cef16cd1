"""A category with many levels as features: each level's mean and slopes, from the other folds, shrunk towards none."""

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.estimation import divide
from woulda.offline.features import Features, standardised

_LEVEL = 0.002  # of the tests that levels differ


def level_means(features: Features, residuals: Array, action: Array, fold: Array, every: bool) -> dict[str, Array]:
    """A feature for each category that explains some of the residuals, or for `every` one, by the column's name."""
    found = {name: _shrunk_means(codes, residuals, action, fold, every) for name, codes in features.levels.items()}
    return {name: standardised(each) for name, each in found.items() if each is not None}


def level_slopes(features: Features, residuals: Array, fold: Array, sample: Array) -> list[Array]:
    """A feature for each category whose levels differ in the slope of another feature, as a `sample` of rows shows."""
    from scipy import sparse
    from scipy.special import chdtri

    if not (features.levels and features.values.shape[1]):
        return []
    products = features.values[sample] * residuals[sample, None].astype(np.float32)
    tests = len(features.levels) * products.shape[1]
    found = []
    for codes in features.levels.values():
        members = sparse.csr_array((np.ones(len(sample), np.float32), (codes[sample], np.arange(len(sample)))))
        statistics = divide((members @ products) ** 2, members @ products**2).sum(axis=0)
        if statistics.max() > chdtri(len(np.unique(codes[sample])), _LEVEL / tests):
            column = features.values[:, statistics.argmax()]
            slopes = _shrunk_means(codes, residuals * column[: len(residuals)], np.zeros(len(residuals), np.intp), fold)
            if slopes is not None:
                found.append(standardised(slopes * column))
    return found


def _shrunk_means(codes: Array, residuals: Array, action: Array, fold: Array, always: bool = False) -> Array | None:
    """For each row, the mean residual of its level in the other folds, shrunk as a random effect is.

    Unless `always`, there are none if the levels differ by no more than chance.
    """
    levels = int(codes.max()) + 1
    known = codes[: len(residuals)]
    sizes = np.bincount(known, minlength=levels)
    for _ in range(5 if action.any() else 1):  # Take out the actions' effects, as measured within levels.
        within = residuals - divide(np.bincount(known, residuals, levels), sizes)[known]
        residuals = residuals - divide(np.bincount(action, within), np.bincount(action))[action]
    residuals = residuals - residuals.mean()
    if not (always or _levels_differ(known, residuals)):
        return None
    seen = np.count_nonzero(sizes)
    noise = within @ within / max(len(within) - seen, 1) + 1e-12 * residuals.var()
    between = float(divide(np.bincount(known, residuals, levels) ** 2, sizes).sum())
    prior_rows = divide(np.array(noise * len(within)), np.array(between - noise * (seen - 1)), len(within))
    return other_folds_means(codes, residuals, fold, float(prior_rows))


def _levels_differ(codes: Array, residuals: Array) -> bool:
    """Whether rows of one level have like residuals. Only pairs count, so a level that is just noisy shows nothing."""
    from scipy.special import chdtri

    sizes, totals, squares, fourths = (np.bincount(codes, residuals**power) for power in (0, 1, 2, 4))
    shared = np.count_nonzero(sizes > 1)
    agreement = divide(totals**2 - squares, sizes).sum()
    variance = 2 * divide(np.maximum(squares**2 - fourths, 0), sizes**2).sum()
    return bool(shared > 1 and agreement > (chdtri(shared, _LEVEL) - shared) * np.sqrt(variance / (2 * shared)))


def other_folds_means(codes: Array, residuals: Array, fold: Array, prior_rows: float = 0.0) -> Array:
    """For each row, the mean residual of its level in the other folds, as if `prior_rows` more of them were 0."""
    levels = int(codes.max()) + 1
    folds = int(fold.max()) + 1
    slot = (codes * folds + fold)[: len(residuals)]
    totals, counts = (np.bincount(slot, terms, levels * folds).reshape(levels, folds) for terms in (residuals, None))
    other_counts = counts.sum(axis=1, keepdims=True) - counts
    return np.asarray(divide(totals.sum(axis=1, keepdims=True) - totals, other_counts + prior_rows)[codes, fold])
