"""Whether groups of samples that a table pools have one law."""

import numpy as np

from woulda._base.arrays import Array

LEVEL = 1e-3  # the chance of a false alarm at one look, over all tables


def surprise(counts: Array, span: Array | None = None) -> Array:
    """Each run's -log p for one law in each row of `counts[run, row, group, cell]`.

    With a `span` of rewards for each run, the cells are their moments, and only their means are compared.
    The statistic is Pearson's, with Bernstein's term beside each variance, so that one rare event is no alarm.
    """
    from scipy.special import chdtrc

    sizes = counts.sum(axis=-1, keepdims=True) if span is None else counts[..., :1]
    total = np.maximum(sizes.sum(axis=2, keepdims=True), 1)
    pooled = counts.sum(axis=2, keepdims=True) / total
    if span is None:
        gap, variance, reach = np.abs(counts - sizes * pooled), pooled, np.ones(())
        outcomes = (pooled > 0).sum(axis=(2, 3)) - 1
    else:
        mean, reach = pooled[..., 1:2], span[:, None, None, None]
        gap, variance = np.abs(counts[..., 1:2] - sizes * mean), pooled[..., 2:] - mean**2
        variance = np.maximum(variance, 1e-12 * (mean**2 + reach**2))
        outcomes = (variance > 1e-9 * reach**2)[:, :, 0, 0]
    terms = gap**2 / np.maximum(sizes * variance + gap * reach / 3, 1e-300) * (1 - 1 / total)
    freedom = (np.maximum((sizes > 0).sum(axis=(2, 3)) - 1, 0) * np.maximum(outcomes, 0)).sum(axis=1)
    statistic = terms.sum(axis=(1, 2, 3))
    p = chdtrc(np.maximum(freedom, 1), statistic)
    return np.where(p > 0, -np.log(np.maximum(p, 1e-300)), 700 + statistic)
