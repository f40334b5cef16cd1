"""Contexts as the features of an additive regression: an indicator for each label, a linear spline for each number."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from woulda.arrays import Array
from woulda.envs.logs import columns
from woulda.errors import WouldaError
from woulda.experiments.offpolicy.estimate import divide, slices

MAX_FEATURES = 1_000
MAX_MOMENTS = 40_000_000
_FEW_VALUES = 10
_BLOCK_ENTRIES = 50_000  # a block of features stays in the processor's cache while it is used
_RIDGE = 0.1


class Features:
    """An intercept, and features that are uncorrelated in the log and have mean 0 and variance 1.

    They are `mixing @ raw`. Only coefficients and sums are ever mixed. The raw features are made for a block of
    contexts at a time, in the shape (raw features, contexts), which is as fast as reading them back from memory.
    `grams` and `paid` are the normal equations of each action's ridge regression of the reward less its mean.
    """

    def __init__(self, contexts: pl.DataFrame, cell: Array, action: Array, rewards: Array) -> None:
        self.cell, self.action, self.rewards, self.middle = cell, action, rewards, rewards.mean()
        self._coded = [_knots(column) or columns.encode(column) for column in contexts]
        self._ends = np.cumsum([1, *(len(marks) for marks, _ in self._coded)]).tolist()
        self._count, self._actions, width = contexts.height, int(action.max()) + 1, self._ends[-1]
        if width > MAX_FEATURES or self._actions * width**2 > MAX_MOMENTS:
            widths = np.diff(self._ends)
            raise WouldaError(
                f"The context needs {width:,} features, {widths.max():,} of them for "
                f"{contexts.columns[widths.argmax()]!r}, which is too many to fit for {self._actions:,} actions. If "
                "that column identifies people or places, name it as the group instead."
            )
        self._step = max(_BLOCK_ENTRIES // width, 1000)
        grams, paid = self.sums(np.arange(len(cell)))
        self.mixing = _whitening(grams.sum(axis=0) / len(cell))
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
                np.maximum(values, marks[:, None], out=raw[start : start + len(marks)])
        return raw

    def blocks(self) -> Iterator[tuple[slice, Array]]:
        """Every context, a slice at a time, with its raw features."""
        return ((cells, self.raw(cells)) for cells in slices(self._count, self._step))

    def by_action(self, rows: Array) -> Iterator[tuple[int, Array, Array]]:
        """Some rows, in blocks that share an action: the action, the block's rows, and their raw features."""
        actions = self.action[rows]
        ordered = rows[np.argsort(actions.astype(np.min_scalar_type(self._actions)), kind="stable")]
        for action, alike in enumerate(np.split(ordered, np.cumsum(np.bincount(actions))[:-1])):
            for part in slices(len(alike), self._step):
                yield action, alike[part], self.raw(self.cell[alike[part]])

    def sums(self, rows: Array) -> tuple[Array, Array]:
        """For each action, the raw features' products with each other and with the reward, summed over some rows."""
        sums = np.zeros((self._actions, self._ends[-1] + 1, self._ends[-1]))
        for action, block, raw in self.by_action(rows):
            sums[action] += np.vstack([raw, self.rewards[block] - self.middle]) @ raw.T
        return sums[:, :-1], sums[:, -1]

    def predict(self, theta: Array) -> Array:
        """For each context, the features times each row of `theta`."""
        weights, table = theta @ self.mixing, np.empty((len(theta), self._count))
        for cells, raw in self.blocks():
            table[:, cells] = weights @ raw
        return table.T

    def project(self, table: Array) -> Array:
        """For each column of a table with a row for each context, its sum of products with each feature."""
        return np.asarray(sum(table[cells].T @ raw.T for cells, raw in self.blocks()) @ self.mixing.T)


def _whitening(moments: Array) -> Array:
    """The mixing of raw features with these second moments. It drops what the others determine."""
    means = moments[0, 1:]
    covariance = moments[1:, 1:] - np.outer(means, means)
    scale = divide(np.ones(len(means)), np.sqrt(np.maximum(np.diag(covariance) - 1e-12 * np.diag(moments)[1:], 0)))
    variances, axes = np.linalg.eigh(covariance * np.outer(scale, scale))
    mixing = (scale[:, None] * axes[:, variances > 1e-9] / np.sqrt(variances[variances > 1e-9])).T
    return np.vstack([np.eye(1, len(moments)), np.column_stack([-mixing @ means, mixing])])


def _knots(column: pl.Series) -> tuple[Array, Array] | None:
    """For a number with many values: where its spline bends, at the quartiles, and the number, less its median."""
    if not column.dtype.is_numeric() or columns.has_few_values(column, _FEW_VALUES):
        return None
    number = columns.floats(column)
    quartiles = np.quantile(number[:: 1 + len(number) // 5000], [0.25, 0.5, 0.75])
    return np.append(-np.inf, np.unique(quartiles - quartiles[1])), number - quartiles[1]
