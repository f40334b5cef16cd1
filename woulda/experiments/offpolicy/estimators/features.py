"""Contexts as the features of an additive regression: an indicator for each label, a linear spline for each number."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import polars as pl

from woulda.arrays import Array
from woulda.envs.logs import columns
from woulda.errors import WouldaError
from woulda.experiments.offpolicy.decisions import MAX_TABLE_ENTRIES, Decisions
from woulda.experiments.offpolicy.estimate import divide, slices

MAX_FEATURES = 1_000
MAX_MOMENTS = 40_000_000
_FEW_VALUES = 10
_BLOCK_ENTRIES = 50_000  # a block of features stays in the processor's cache while it is used
_RIDGE = 0.1


class Features:
    """An intercept, and features that are uncorrelated in the log and have mean 0 and variance 1.

    They are `mixing @ raw`, in the shape (features, contexts). Raw features exist only for a block of contexts at a
    time, and the `table` of mixed ones is in single precision, which they lose nothing by.
    `grams` and `paid` are the normal equations of each action's ridge regression of the reward less its mean.
    """

    def __init__(self, data: Decisions) -> None:
        self.data, self.middle = data, data.rewards.mean()
        self._coded = [_knots(column) or columns.encode(column) for column in data.contexts]
        self._ends = np.cumsum([1, *(len(marks) for marks, _ in self._coded)]).tolist()
        (count, actions), width = data.shape, self._ends[-1]
        if width > MAX_FEATURES or actions * width**2 > MAX_MOMENTS or width * count > MAX_TABLE_ENTRIES:
            widths = np.diff(self._ends)
            raise WouldaError(
                f"The context needs {width:,} features, {widths.max():,} of them for "
                f"{data.contexts.columns[widths.argmax()]!r}, which is too many to fit to this log. If "
                "that column identifies people or places, name it as the group instead."
            )
        self._step = max(_BLOCK_ENTRIES // width, 1000)
        grams, paid = self.sums()
        self.mixing = _whitening(grams.sum(axis=0) / len(data.log))
        self.ridge = np.append(1e-9, np.full(len(self.mixing) - 1, _RIDGE))  # the intercept is not shrunk
        self.grams, self.paid = self.mixing @ grams @ self.mixing.T + np.diag(self.ridge), paid @ self.mixing.T

    def raw(self, cells: Array | slice) -> Array:
        """The raw features of some contexts."""
        picked = [values[cells] for _, values in self._coded]
        raw = np.empty((self._ends[-1], len(picked[0])))
        raw[0] = 1
        for (marks, _), values, start in zip(self._coded, picked, self._ends, strict=False):
            if isinstance(marks, pl.Series):
                np.equal(values, np.arange(len(marks))[:, None], out=raw[start : start + len(marks)])
            else:
                middle = marks[len(marks) // 2]  # taken off, or the squares of a timestamp would swamp its variance
                np.maximum(values - middle, marks[:, None] - middle, out=raw[start : start + len(marks)])
        return raw

    @cached_property
    def table(self) -> Array:
        """The features of every context."""
        table = np.empty((len(self.mixing), self.data.shape[0]), np.float32)
        for cells in self.blocks():
            table[:, cells] = self.mixing @ self.raw(cells)
        return table

    def blocks(self) -> Iterator[slice]:
        """The contexts, a block at a time."""
        return slices(self.data.shape[0], self._step)

    def by_action(self, chosen: Array | None) -> Iterator[tuple[int, Array, Array]]:
        """The chosen rows or all, in blocks that share an action: the action, the rows, and their raw features."""
        actions = self.data.action.astype(np.min_scalar_type(self.data.shape[1]))
        actions = actions if chosen is None else actions[chosen]
        order = np.argsort(actions, kind="stable")
        for alike in np.split(order, np.flatnonzero(np.diff(actions[order])) + 1):
            for part in slices(len(alike), self._step):
                rows = alike[part] if chosen is None else chosen[alike[part]]
                yield int(actions[alike[0]]), rows, self.raw(self.data.cell[rows])

    def sums(self, chosen: Array | None = None) -> tuple[Array, Array]:
        """For each action, the raw features' products with each other and with the reward, summed over those rows."""
        sums = np.zeros((self.data.shape[1], self._ends[-1] + 1, self._ends[-1]))
        for action, block, raw in self.by_action(chosen):
            sums[action] += np.vstack([raw, self.data.rewards[block] - self.middle]) @ raw.T
        return sums[:, :-1], sums[:, -1]

    def predict(self, theta: Array) -> Array:
        """For each context, the features times each row of `theta`."""
        table = np.empty((len(theta), self.data.shape[0]))
        for cells in self.blocks():
            table[:, cells] = theta @ self.table[:, cells].astype(float)
        return table.T

    def project(self, table: Array) -> Array:
        """For each column of a table with a row for each context, its sum of products with each feature."""
        return np.asarray(sum(table[cells].T @ self.table[:, cells].astype(float).T for cells in self.blocks()))


def _whitening(moments: Array) -> Array:
    """The mixing of raw features with these second moments. It drops what the others determine."""
    means = moments[0, 1:]
    covariance = moments[1:, 1:] - np.outer(means, means)
    scale = divide(np.ones(len(means)), np.sqrt(np.maximum(np.diag(covariance) - 1e-12 * np.diag(moments)[1:], 0)))
    variances, axes = np.linalg.eigh(covariance * np.outer(scale, scale))
    mixing = (scale[:, None] * axes[:, variances > 1e-9] / np.sqrt(variances[variances > 1e-9])).T
    return np.vstack([np.eye(1, len(moments)), np.column_stack([-mixing @ means, mixing])])


def _knots(column: pl.Series) -> tuple[Array, Array] | None:
    """For a number with many values: where its spline bends, at the quartiles, and the number."""
    if not column.dtype.is_numeric() or columns.has_few_values(column, _FEW_VALUES):
        return None
    number = columns.floats(column)
    sample = np.sort(number[:: 1 + len(number) // 5000])
    quartiles = sample[np.arange(1, 4) * len(sample) // 4]
    return np.append(-np.inf, np.unique(quartiles)), number
