"""A table as the discovery methods need it, and the tests and the score that they work out on it thousands of times.

Columns are sorted by name, so that their order in a file cannot matter. The tests and the score equal causal-learn's,
without its overhead for each call.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import special

from woulda._base import columns as cells
from woulda._base.arrays import Array
from woulda._base.dtypes import is_quantity
from woulda._base.limits import MAX_COMBINATIONS, MAX_TABLE_NUMBERS
from woulda.errors import WouldaError, listing

DISCRETE_LEVELS = 10  # a column of numbers with more distinct values is continuous
_COUNTABLE_LABELS = 50  # with more, a chi-square test has too few rows for each
_SPARE_ROWS = 20  # beyond one for each column
_NUMBERS_A_CELL = 6  # of a contingency table, while it is tested
_NO_NOISE = 1e-4  # as a share of a standard deviation
_LEAVE_OUT = "Leave it out by naming the columns to use."


@dataclass(frozen=True)
class Sample:
    """The chosen columns of a table."""

    names: tuple[str, ...]
    columns: tuple[pl.Series, ...]

    @classmethod
    def read(cls, table: pl.DataFrame, chosen: Sequence[str]) -> "Sample":
        """Read and check the columns; no row is dropped."""
        found = {column.name: column for column in (cells.named(table, name, "search") for name in chosen)}
        widest = round(math.cbrt(MAX_COMBINATIONS))  # The searches go through triples of columns.
        if not 2 <= len(found) <= widest:
            raise WouldaError(f"Discovery takes 2 to {widest} columns, not {len(found)}. Name the columns to use.")
        least = _SPARE_ROWS + len(found)
        if table.height < least:
            raise WouldaError(f"Discovery on {len(found)} columns needs at least {least} rows, not {table.height}.")
        names = tuple(sorted(found))
        return cls(names, tuple(_checked(found[name]) for name in names))

    @property
    def discrete(self) -> bool:
        """Whether every column holds labels or a few numbers."""
        return all(not is_quantity(column) or cells.has_few_values(column, DISCRETE_LEVELS) for column in self.columns)

    def codes(self) -> Array:
        """Each value's index among its column's values."""
        return np.column_stack([codes_of(column) for column in self.columns])

    def numbers(self) -> Array:
        """The columns in their own units, with mean 0."""
        for column in self.columns:
            if not is_quantity(column) and column.n_unique() > 2:
                raise WouldaError(
                    f"Column {column.name!r} holds labels such as {column[0]!r}, but this search needs numbers. "
                    "Put the continuous columns into bins, or leave the column out by naming the others. "
                    f"If no column has over {_COUNTABLE_LABELS} values, test='chisq' counts them all as labels."
                )
        numbers = [cells.floats(c) if is_quantity(c) else cells.encode(c)[1] for c in self.columns]
        matrix = np.array(numbers, dtype=float).T
        matrix -= matrix.mean(axis=0)
        scaled = standardised(matrix)
        spreads, directions = np.linalg.eigh(scaled.T @ scaled / len(matrix))
        if spreads[0] < 1e-10:
            tied = [name for name, weight in zip(self.names, directions[:, 0], strict=True) if abs(weight) > 1e-4]
            raise WouldaError(f"One of {listing(tied)} is a linear function of the rest, without noise. {_LEAVE_OUT}")
        return np.asarray(matrix)


def standardised(numbers: Array) -> Array:
    """Columns of mean 0, scaled to variance 1 so that units cannot matter."""
    return np.asarray(numbers / np.sqrt(np.einsum("ij,ij->j", numbers, numbers) / len(numbers)))


def codes_of(column: pl.Series) -> Array:
    """Each value's index among its column's values."""
    if not cells.has_few_values(column, _COUNTABLE_LABELS):
        raise WouldaError(f"Column {column.name!r} has over {_COUNTABLE_LABELS} values to count. Put it into bins.")
    return cells.encode(column)[1]


def _checked(column: pl.Series) -> pl.Series:
    cells.vet_text(column)
    if cells.has_few_values(column, 1):
        raise WouldaError(f"Column {column.name!r} never varies, so it says nothing about causes. {_LEAVE_OUT}")
    if not is_quantity(column) and column.n_unique() > _COUNTABLE_LABELS:
        raise WouldaError(
            f"Column {column.name!r} has {column.n_unique():,} labels, like a name or a date. {_LEAVE_OUT}"
        )
    return column


class ContingencyTables:
    """Counts over columns of codes."""

    def __init__(self, rows: Array) -> None:
        self.codes = np.ascontiguousarray(rows.T, np.int32)
        self.sizes = (rows.max(axis=0) + 1).tolist()

    def table(self, given: Sequence[int], *of: int) -> Array:
        """The counts of some columns' values, for each combination of the `given` ones that occurs."""
        cell = np.zeros(self.codes.shape[1], np.int32)  # of each row
        count = 1
        limit = MAX_TABLE_NUMBERS // _NUMBERS_A_CELL
        for column in (*given, *of):
            if count > min(len(cell), 100_000) and column not in of[1:]:
                count, cell = cells.encode_rows([pl.Series(cell)], len(cell))  # Only those that occur stay.
            cell *= self.sizes[column]
            cell += self.codes[column]
            count *= self.sizes[column]
            if count > limit:
                raise WouldaError(
                    f"A test would count over {limit:,} combinations of values. Merge values, or lower the depth."
                )
        table = np.bincount(cell, minlength=count).reshape(-1, *(self.sizes[column] for column in of))
        return np.asarray(table[table.reshape(len(table), -1).any(axis=1)])

    def p_value(self, x: int, y: int, given: Sequence[int]) -> float:
        """Pearson's chi-square test of independence within each combination. Values absent there add no freedom."""
        statistic, freedom = self._chi_square(x, y, given)
        return float(special.chdtrc(freedom, statistic)) if freedom else 1.0

    def strength(self, x: int, y: int, given: Sequence[int]) -> float:
        """The part of that statistic that is not chance, on the scale of a correlation."""
        statistic, freedom = self._chi_square(x, y, given)
        return math.sqrt(max(statistic - freedom, 0) / self.codes.shape[1])

    def determines(self, given: Sequence[int], x: int) -> bool:
        """Whether a column has one value in each combination."""
        return bool(np.count_nonzero(self.table(given, x), axis=1).max() == 1)

    def _chi_square(self, x: int, y: int, given: Sequence[int]) -> tuple[float, int]:
        table = self.table(given, x, y)
        first, second = table.sum(axis=2), table.sum(axis=1)
        expected = first[:, :, None] * (second / first.sum(axis=1)[:, None])[:, None]
        freedom = ((first > 0).sum(axis=1) - 1) @ ((second > 0).sum(axis=1) - 1)
        return float(((table - expected) ** 2 / np.maximum(expected, 1e-300)).sum()), int(freedom)

    def score(self, child: int, parents: Sequence[int]) -> float:
        """The BDeu score of Heckerman, Geiger and Chickering (1995), with a prior of one row and about one parent."""
        table = self.table(parents, child)
        prior = 1 / math.prod(self.sizes[parent] for parent in parents)  # for each combination of the parents

        def log_rising(counts: Array, start: float) -> float:
            return float((special.gammaln(counts + start) - special.gammaln(start)).sum())

        log_likelihood = log_rising(table, prior / self.sizes[child]) - log_rising(table.sum(axis=1), prior)
        return log_likelihood - len(parents) * math.log(max(len(self.sizes) - 2, 1))


class Correlations:
    """Correlations among columns of numbers with mean 0 and variance 1."""

    def __init__(self, rows: Array) -> None:
        self.matrix = rows.T @ rows / len(rows)
        self.rows = len(rows)

    def p_value(self, x: int, y: int, given: Sequence[int]) -> float:
        """Fisher's z test of a partial correlation."""
        shared, own = self._last_row([*given, x, y])[-2:]
        return math.erfc(math.asinh(abs(shared) / own) * math.sqrt((self.rows - len(given) - 3) / 2))

    def strength(self, x: int, y: int, given: Sequence[int]) -> float:
        """The partial correlation."""
        shared, own = self._last_row([*given, x, y])[-2:]
        return shared / math.hypot(shared, own)

    def determines(self, given: Sequence[int], x: int) -> bool:
        """Whether a column is a linear function of some others, with next to no noise."""
        return self._last_row([*given, x])[-1] < _NO_NOISE

    def score(self, child: int, parents: Sequence[int]) -> float:
        """The Bayesian information criterion of a normal regression."""
        return -self.rows * math.log(self._last_row([*parents, child])[-1]) - len(parents) * math.log(self.rows) / 2

    def _last_row(self, chosen: list[int]) -> list[float]:
        """Of the Cholesky factor: the last column in terms of what each of the others adds."""
        return list(np.linalg.cholesky(self.matrix.take(chosen, axis=0).take(chosen, axis=1))[-1].tolist())
