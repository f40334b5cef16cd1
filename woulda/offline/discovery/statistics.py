"""The tests and the score that causal-learn's searches call thousands of times, without its overhead for each call."""

import math
from collections.abc import Sequence

import numpy as np
import polars as pl
from scipy import special

from woulda._base import columns
from woulda._base.arrays import Array
from woulda.errors import WouldaError

MAX_CELLS = 10_000_000


class Counts:
    """Columns of codes."""

    def __init__(self, rows: Array) -> None:
        self.codes, self.sizes = np.ascontiguousarray(rows.T, np.int32), (rows.max(axis=0) + 1).tolist()

    def table(self, given: Sequence[int], *of: int) -> Array:
        """The counts of some columns' values, for each combination of the `given` ones that occurs."""
        cell, count = np.zeros(self.codes.shape[1], np.int32), 1
        for column in (*given, *of):
            if count > min(len(cell), 100_000) and column not in of[1:]:
                count, cell = columns.encode_rows([pl.Series(cell)], len(cell))
            cell *= self.sizes[column]
            cell += self.codes[column]
            count *= self.sizes[column]
            if count > MAX_CELLS:
                raise WouldaError(
                    f"A test would count over {MAX_CELLS:,} combinations of values. Merge values, or lower the depth."
                )
        table = np.bincount(cell, minlength=count).reshape(-1, *(self.sizes[column] for column in of))
        return np.asarray(table[table.reshape(len(table), -1).any(axis=1)])

    def p_value(self, x: int, y: int, given: Sequence[int]) -> float:
        """Pearson's chi-square test of independence within each combination. Values absent there add no freedom."""
        table = self.table(given, x, y)
        first, second = table.sum(axis=2), table.sum(axis=1)
        expected = first[:, :, None] * (second / first.sum(axis=1)[:, None])[:, None]
        freedom = ((first > 0).sum(axis=1) - 1) @ ((second > 0).sum(axis=1) - 1)
        statistic = ((table - expected) ** 2 / np.maximum(expected, 1e-300)).sum()
        return float(special.chdtrc(freedom, statistic)) if freedom else 1.0

    def bdeu(self, child: int, parents: Sequence[int]) -> float:
        """The BDeu score of Heckerman, Geiger and Chickering (1995), with a prior of one row and about one parent."""
        table, prior = self.table(parents, child), 1 / math.prod(self.sizes[parent] for parent in parents)
        cells, rows = (
            (special.gammaln(counts + each) - special.gammaln(each)).sum()
            for counts, each in ((table, prior / self.sizes[child]), (table.sum(axis=1), prior))
        )
        return float(cells - rows - len(parents) * math.log(max(len(self.sizes) - 2, 1)))


class Correlations:
    """Columns of numbers with mean 0 and variance 1."""

    def __init__(self, rows: Array) -> None:
        self.matrix, self.rows = rows.T @ rows / len(rows), len(rows)

    def p_value(self, x: int, y: int, given: Sequence[int]) -> float:
        """Fisher's z test of a partial correlation."""
        chosen = [*given, x, y]
        shared, own = np.linalg.cholesky(self.matrix.take(chosen, axis=0).take(chosen, axis=1))[-1, -2:].tolist()
        return math.erfc(math.asinh(abs(shared) / own) * math.sqrt((self.rows - len(given) - 3) / 2))
