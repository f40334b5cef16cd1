"""Frequencies and means for each combination of some finite parents, and their losses on held-out rows."""

import math
from collections.abc import Sequence

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.estimation import divide
from woulda.offline.fitting.forms import Folds
from woulda.offline.fitting.variables import FittedVariable, quoted

_UNSEEN_ROWS = 0.5  # that the outcomes which a cell never shows count as, together


class Cells:
    """The combinations of some parents: each row's `cell`, and the `counts` of rows in each.

    A cell that no row shows gets the estimate from all rows.
    """

    def __init__(self, parents: Sequence[FittedVariable], rows: int) -> None:
        self.parents = parents
        self.shape = [parent.size for parent in parents]
        codes = [parent.data for parent in parents]
        self.cell = np.asarray(np.ravel_multi_index(codes, self.shape)) if parents else np.zeros(rows, int)
        self.counts = np.bincount(self.cell, minlength=math.prod(self.shape))

    def frequencies(self, codes: Array, size: int) -> Array:
        """The distribution of the outcomes in each cell. One that the cell never shows has a small chance."""
        return _smoothed(self._joint(self.cell, codes, size))

    def means(self, values: Array) -> Array:
        """That of each cell."""
        return divide(np.bincount(self.cell, values, len(self.counts)), self.counts, float(values.mean()))

    def errors(self, values: Array) -> Array:
        """The standard errors of those. A cell's variance is shrunk by one row towards that of all cells."""
        squares = np.bincount(self.cell, (values - self.means(values)[self.cell]) ** 2, len(self.counts))
        freedom = len(values) - np.count_nonzero(self.counts)
        pooled = squares.sum() / freedom if freedom else values.var()
        return np.asarray(np.sqrt(divide(squares + pooled, self.counts**2, float(values.var()))))

    def log_loss(self, codes: Array, size: int, folds: Folds) -> float:
        """That of the frequencies."""
        cell, codes = self.cell[folds.searched], codes[folds.searched]
        whole = self._joint(cell, codes, size)
        scored = (self._joint(cell[held_out], codes[held_out], size) for held_out in folds.held_out())
        return -sum(float(np.sum(joint * np.log(_smoothed(whole - joint)))) for joint in scored)

    def squared_loss(self, values: Array, folds: Folds) -> float:
        """That of the means."""
        cell, values = self.cell[folds.searched], values[folds.searched]
        total = 0.0
        for held_out in folds.held_out():
            sums, counts = (np.bincount(cell, each * ~held_out, len(self.counts)) for each in (values, 1.0))
            means = divide(sums, counts, sums.sum() / max(counts.sum(), 1))
            total += float(np.sum((values[held_out] - means[cell[held_out]]) ** 2))
        return total

    def shaped(self, table: Array, digits: int = 9) -> object:
        """A table with an entry for each cell, as nested lists with a level for each parent."""
        if table.dtype.kind == "f":
            table = np.reshape([float(f"{number:.{digits}g}") for number in table.ravel().tolist()], table.shape)
        return table.reshape((*self.shape, *table.shape[1:])).tolist()

    def looked_up(self, name: str) -> str:
        """An expression that looks up such a constant by the parents' values."""
        return quoted(name) + "".join(f"[{parent.index}]" for parent in self.parents)

    def _joint(self, cell: Array, codes: Array, size: int) -> Array:
        return np.bincount(cell * size + codes, minlength=len(self.counts) * size).reshape(-1, size)


def _smoothed(joint: Array) -> Array:
    unseen = (joint == 0) * (joint.sum(axis=0) + 1 / joint.shape[1])
    counts = joint + _UNSEEN_ROWS * divide(unseen, unseen.sum(axis=1, keepdims=True))
    return np.asarray(counts / counts.sum(axis=1, keepdims=True))
