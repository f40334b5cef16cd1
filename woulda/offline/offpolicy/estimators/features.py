"""Contexts as the features of an additive regression: an indicator for each label, a linear spline for each number."""

import numpy as np
import polars as pl

from woulda._base import columns, dtypes
from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.offline.offpolicy.estimate import divide, slices
from woulda.offline.offpolicy.tabulation import MAX_TABLE_ENTRIES, Tabulation

MAX_FEATURES = 1_000
MAX_MOMENTS = 40_000_000
_FEW_VALUES = 10
_BLOCK_BYTES = 400_000


def block_length(table: Array) -> int:
    """How many of a table's columns stay in the processor's cache while they are worked on."""
    return max(_BLOCK_BYTES // (8 * len(table)), 1000)


def features(data: Tabulation) -> Array:
    """An intercept, and uncorrelated combinations of the terms with mean 0 and variance 1: (features, contexts).

    The table is in single precision, which halves its memory and the time to read it. Its sums are taken in double.
    """
    coded = [_knots(column) or columns.encode(column) for column in data.contexts]
    ends, (count, actions) = np.cumsum([1, *(len(marks) for marks, _ in coded)]), data.shape
    if ends[-1] > MAX_FEATURES or actions * ends[-1] ** 2 > MAX_MOMENTS or ends[-1] * count > MAX_TABLE_ENTRIES:
        widest = data.contexts.columns[np.diff(ends).argmax()]
        raise WouldaError(
            f"The context needs {ends[-1]:,} features, {np.diff(ends).max():,} of them for {widest!r}, which is too "
            "many to fit. If that column identifies people or places, name it as the group instead."
        )
    table = np.empty((ends[-1], count), np.float32)
    table[0] = 1
    for (marks, values), terms in zip(coded, np.split(table, ends)[1:], strict=False):
        if isinstance(marks, pl.Series):
            np.equal(values, np.arange(len(marks))[:, None], out=terms)
        else:
            np.maximum(values, marks[:, None], out=terms)
    blocks = list(slices(count, block_length(table)))
    sizes = data.sizes.astype(float)
    moments = sum((raw := table[:, cells].astype(float)) @ (raw * sizes[cells]).T for cells in blocks)
    mixing = _whitening(np.divide(moments, len(data.log)))
    for cells in blocks:
        table[: len(mixing), cells] = mixing @ table[:, cells].astype(float)
    return table[: len(mixing)]


def _whitening(moments: Array) -> Array:
    """How to combine terms that have these second moments. A term that the others determine is dropped."""
    means = moments[0, 1:]
    covariance = moments[1:, 1:] - np.outer(means, means)
    scale = divide(np.ones(len(means)), np.sqrt(np.maximum(np.diag(covariance) - 1e-12 * np.diag(moments)[1:], 0)))
    variances, axes = np.linalg.eigh(covariance * np.outer(scale, scale))
    mixing = (scale[:, None] * axes[:, variances > 1e-9] / np.sqrt(variances[variances > 1e-9])).T
    return np.vstack([np.eye(1, len(moments)), np.column_stack([-mixing @ means, mixing])])


def _knots(column: pl.Series) -> tuple[Array, Array] | None:
    """For a number with many values: where its spline bends, at the quartiles, and the number, both rescaled."""
    if not dtypes.is_quantity(column) or columns.has_few_values(column, _FEW_VALUES):
        return None
    number = columns.floats(column)
    sample = np.sort(number[:: 1 + len(number) // 5000])
    quartiles, unit = sample[np.arange(1, 4) * len(sample) // 4], 1 / np.ptp(number)
    scaled = np.multiply(number - quartiles[1], unit, out=np.empty(len(number), np.float32))
    return np.append(-np.inf, np.unique(quartiles - quartiles[1]) * unit).astype(np.float32), scaled
