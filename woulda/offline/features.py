"""A table of contexts as numbers, for learners and for the checks of overlap and balance."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from woulda._base import columns, dtypes
from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.offline.estimation import regression_fits

_INDICATED_LABELS = 24  # A column with more labels gets no indicators.
_ROWS_A_LEVEL = 3  # Numbers that repeat this often may be the names of categories.


@dataclass(frozen=True)
class Features:
    """Columns with mean 0 and variance 1, and categories.

    A number is one column, in which a missing cell is the median. An indicator says which cells were missing. A label
    is an indicator, and missing is one more label. A date also gives its place in the week, the month and the year, and
    its time of day.

    Attributes:
        values: The table, in single precision.
        names: What each of its columns is.
        levels: The codes of each column that has too many labels for indicators, or numbers that repeat.
    """

    values: Array
    names: list[str]
    levels: dict[str, Array]

    @classmethod
    def of(cls, table: pl.DataFrame) -> Self:
        """The features of a table's columns. A constant gives none.

        >>> Features.of(pl.DataFrame({"age": [30, None, 50], "shop": ["a", "b", "c"], "year": 2026})).names
        ['age', 'age is missing', 'shop = a', 'shop = b', 'shop = c']
        """
        terms: list[tuple[str, Array]] = []
        levels = {}
        calendars = [part for each in table for part in _calendar(each)]
        for column in [*table, *calendars]:
            if dtypes.is_quantity(column):
                terms += _number_terms(column)
                if _repeats(column):
                    levels[column.name] = codes_of(column)
            elif column.n_unique() <= _INDICATED_LABELS:
                terms += _label_terms(column)
            else:
                levels[column.name] = codes_of(column)
            if not regression_fits(table.height, len(terms)):
                raise WouldaError(
                    f"The context needs {len(terms):,} features or more, which is too many to fit to "
                    f"{table.height:,} rows. Name fewer columns."
                )
        values = np.empty((table.height, len(terms)), np.float32, order="F")
        for place, (_, term) in enumerate(terms):
            values[:, place] = term
        return cls(values, [name for name, _ in terms], levels)

    def take(self, rows: Array) -> Self:
        """Some of the rows."""
        return replace(self, values=self.values[rows], levels={name: each[rows] for name, each in self.levels.items()})


def codes_of(column: pl.Series) -> Array:
    """Each cell's index among the column's values. Missing cells share the last."""
    if not column.has_nulls():
        return columns.encode(column)[1]
    values, present = columns.encode(column.drop_nulls())
    codes = np.full(len(column), len(values))
    codes[column.is_not_null().to_numpy()] = present
    return codes


def standardised(values: Array) -> Array:
    """Numbers with mean 0 and variance 1, in single precision. A constant becomes 0."""
    scaled = values / (np.abs(values).max() or 1.0)  # Squares of the numbers themselves could overflow.
    centred = scaled - scaled.mean()
    return np.asarray(centred / (centred.std() or 1.0), np.float32)


def _calendar(column: pl.Series) -> Iterator[pl.Series]:
    """Where a date lies in each cycle that the column goes round more than once."""
    if column.dtype not in (pl.Date, pl.Datetime) or column.is_null().all():
        return
    known = column.fill_null(strategy="min")
    days = np.ptp(columns.floats(known))
    if column.dtype == pl.Datetime and days > 1:
        yield (known.dt.hour() + known.dt.minute() / 60).alias(f"time of day of {column.name}")
    for cycle, length, place in (
        ("week", 7, known.dt.weekday),
        ("month", 31, known.dt.day),
        ("year", 366, known.dt.ordinal_day),
    ):
        if days > length:
            yield place().alias(f"day of the {cycle} of {column.name}")


def _number_terms(column: pl.Series) -> list[tuple[str, Array]]:
    values = columns.floats(column)
    missing = np.isnan(values)
    if missing.all():
        return []
    terms = [(column.name, values)]
    if missing.any():
        filled = np.where(missing, np.median(values[~missing]), values)
        terms = [(column.name, filled), (f"{column.name} is missing", missing.astype(float))]
    return [(name, standardised(term)) for name, term in terms if term.min() < term.max()]


def _label_terms(column: pl.Series) -> list[tuple[str, Array]]:
    codes = codes_of(column)
    labels, _ = columns.encode(column.drop_nulls())
    names = [f"{column.name} = {label}" for label in labels] + [f"{column.name} is missing"]
    count = int(codes.max()) + 1
    first = 0 if count > 2 else 1  # Of two indicators, one says it all.
    return [(names[code], standardised((codes == code).astype(float))) for code in range(first, count)]


def _repeats(column: pl.Series) -> bool:
    start = column.head(5000)
    return start.n_unique() < 0.99 * len(start) and 2 < column.n_unique() <= len(column) / _ROWS_A_LEVEL
