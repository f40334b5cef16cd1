"""Frequencies and means for each combination of some finite parents, and their losses on held-out rows."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.estimation import divide
from woulda.offline.fitting.forms import Folds
from woulda.offline.fitting.shapes import nearness
from woulda.offline.fitting.variables import FittedVariable, quoted

_UNSEEN_ROWS = 0.5  # the most that the outcomes which a cell never shows count as, together
_PRIOR_ROWS = (0, 1, 4, 16, 64, 1024)
_FEW_VALUES = 20  # A parent with no more keeps its effect.
_SWEEPS = 3
_SPARSE_ROWS = 10  # a cell. With more, chance leaves under 4% of the cases in empty cells.


class Cells:
    """The combinations of some parents: each row's `cell`, and the `counts` of rows in each.

    A cell that no row shows gets the estimate from all rows. A table that `shrinks` adds to each cell some rows of a
    fit without interactions, as many as did best when its loss was taken. The `action` and the parents of few values
    keep their average effects. A table that `fills` gives its empty cells that fit, if it is so sparse that chance
    explains them.
    """

    def __init__(
        self,
        parents: Sequence[FittedVariable],
        rows: int,
        shrinks: bool = False,
        action: str | None = None,
        fills: bool = False,
    ) -> None:
        self.parents = parents
        self.shape = [parent.size for parent in parents]
        codes = [parent.data for parent in parents]
        self.cell = np.asarray(np.ravel_multi_index(codes, self.shape)) if parents else np.zeros(rows, int)
        self.counts = np.bincount(self.cell, minlength=math.prod(self.shape))
        self._kept = [axis for axis, each in enumerate(parents) if each.size <= _FEW_VALUES and each.name != action]
        self._kept += [axis for axis, each in enumerate(parents) if each.name == action]
        self._choices = _PRIOR_ROWS if shrinks else (0,)
        self._prior_rows = 0
        acts = [each for each in parents if each.name == action]
        fewest = min((each.size * np.bincount(each.data, minlength=each.size).min() for each in acts), default=rows)
        self.is_filled = fills and bool(0 < fewest < _SPARSE_ROWS * len(self.counts))

    def frequencies(self, codes: Array, size: int, is_count: bool = False) -> Array:
        """The distribution of the outcomes in each cell. One that the cell never shows has a small chance."""
        return self._chances(self._joint(self.cell, codes, size), self._prior_rows, is_count)

    def means(self, values: Array) -> Array:
        """That of each cell."""
        sums = np.bincount(self.cell, values, len(self.counts))
        return self._shrunk(sums[:, None], self.counts, self._prior_rows)[:, 0]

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
        scored = [self._joint(cell[held_out], codes[held_out], size) for held_out in folds.held_out()]
        return self._least(lambda rows: -sum(np.sum(own * np.log(self._chances(whole - own, rows))) for own in scored))

    def squared_loss(self, values: Array, folds: Folds) -> float:
        """That of the means."""
        cell, values = self.cell[folds.searched], values[folds.searched]

        def loss(prior_rows: int, held_out: Array) -> float:
            sums, counts = (np.bincount(cell, each * ~held_out, len(self.counts)) for each in (values, 1.0))
            means = self._shrunk(sums[:, None], counts, prior_rows)[:, 0]
            return float(np.sum((values[held_out] - means[cell[held_out]]) ** 2))

        return self._least(lambda rows: sum(loss(rows, held_out) for held_out in folds.held_out()))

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

    def _least(self, loss: Callable[[int], float]) -> float:
        least, self._prior_rows = min((float(loss(rows)), rows) for rows in self._choices)
        return least

    def _shrunk(self, sums: Array, counts: Array, prior_rows: int) -> Array:
        """The means of some sums, which are (cells, outcomes)."""
        counts = counts[:, None]
        overall = sums.sum(axis=0) / max(counts.sum(), 1)
        plain = np.where(counts > 0, sums / np.maximum(counts, 1), overall)
        if not prior_rows and not self.is_filled:
            return plain
        prior = self._raked(np.broadcast_to(overall, sums.shape), plain, counts)
        if not prior_rows:
            return np.where(counts > 0, plain, prior)
        return self._raked((sums + prior_rows * prior) / (counts + prior_rows), plain, counts)

    def _raked(self, table: Array, plain: Array, counts: Array) -> Array:
        """A table, moved until setting a kept parent gives the mean that it does in the `plain` one."""
        table, plain, counts = (each.reshape(*self.shape, -1) for each in (table, plain, counts))
        is_positive = plain.min() >= 0
        for axis in self._kept * _SWEEPS:
            others = tuple(other for other in range(len(self.shape)) if other != axis)
            weights = counts.sum(axis, keepdims=True) * (counts > 0)
            weights = weights / np.maximum(weights.sum(others, keepdims=True), 1)
            wanted, found = ((weights * each).sum(others, keepdims=True) for each in (plain, table))
            table = table * divide(wanted, found, 1.0) if is_positive else table + wanted - found
        return table.reshape(len(self.counts), -1)

    def _chances(self, joint: Array, prior_rows: int, is_count: bool = False) -> Array:
        counts = joint.sum(axis=1, keepdims=True)
        totals = joint.sum(axis=0) + 1 / joint.shape[1]
        shares = self._shrunk(joint, counts[:, 0], prior_rows)
        shares = divide(shares, shares.sum(axis=1, keepdims=True))
        unseen = (shares == 0) * totals
        # As many rows would show something new as now show something once. Good (1953).
        surprises = (np.count_nonzero(joint == 1) + _UNSEEN_ROWS) / max(int(np.count_nonzero(counts)), 1)
        added = np.minimum(
            min(surprises, _UNSEEN_ROWS) * divide(unseen, unseen.sum(axis=1, keepdims=True)),
            unseen * counts.clip(1) / totals.sum(),
        )
        if is_count:
            added *= nearness(shares, np.arange(joint.shape[1]))
        # What an outcome gains beyond half a row is taken from the cells that show it, so that it stays as rare.
        scales = np.minimum((totals + _UNSEEN_ROWS) / (totals + (added * (counts > 0)).sum(axis=0)), 1)
        rows = (shares * counts.clip(1) + added) * scales
        return np.asarray(rows / rows.sum(axis=1, keepdims=True))
