"""A column as a variable of the fitted model, and how an equation refers to it."""

import keyword
import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from woulda._base import columns, dtypes
from woulda._base.arrays import Array
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda.errors import WouldaError
from woulda.scm_core.language.expression import current, previous
from woulda.scm_core.language.labels import index_of, is_text

_NUMBERS_A_CELL = 32  # of a table that is written into a model
TABLE_CELLS = MAX_TABLE_NUMBERS // _NUMBERS_A_CELL
TABLE_SIDE = math.isqrt(TABLE_CELLS)  # A variable may need a table over its own earlier value.
_WIDEST_COUNT = 1000  # Whole numbers that span more are continuous.
_MILLISECONDS_A_DAY = 86_400_000
_FEW_COUNTS = 5  # So few whole numbers each get a regression of their own.


@dataclass(frozen=True)
class FittedVariable:
    """Each row's value in `data`; or if the variable is finite, its position among the `values`."""

    name: str
    data: Array
    values: Array | None = None
    categorical: bool = False  # Its values, even if they are numbers, are not amounts.
    span: range | None = None  # the values of a count that has too many to be a parent of a table
    is_date: bool = False  # Its amounts are days since 1970.

    @classmethod
    def of(cls, column: pl.Series, most_values: int, counts: bool = False) -> "FittedVariable":
        """A column is finite if it holds labels, or at most `most_values` numbers. It may be taken for `counts`."""
        columns.vet_text(columns.filled(column))
        is_date = column.dtype in (pl.Date, pl.Datetime)
        if dtypes.is_quantity(column) and not columns.has_few_values(column, most_values):
            data = columns.floats(column)
            low, high = float(data.min()), float(data.max())
            is_count = counts and high - low < _WIDEST_COUNT and high < 2**53 and not (data % 1).any()
            return cls(column.name, data, span=range(int(low), int(high) + 1) if is_count else None, is_date=is_date)
        values, codes = columns.encode(column)
        if len(values) > TABLE_SIDE:
            raise WouldaError(
                f"{column.name!r} has {len(values):,} labels; the limit is {TABLE_SIDE:,}. Merge rare ones."
            )
        return cls(column.name, codes, columns.to_array(values), not dtypes.is_quantity(column), is_date=is_date)

    def renamed(self, name: str) -> "FittedVariable":
        """The same rows under another name."""
        return replace(self, name=name)

    def __getitem__(self, rows: Array | slice) -> "FittedVariable":
        return replace(self, data=self.data[rows])

    @property
    def size(self) -> int:
        """How many values it has, or 0 if it is continuous."""
        return 0 if self.values is None else len(self.values)

    @property
    def labelled(self) -> bool:
        """Whether its values are text."""
        return self.values is not None and is_text(self.values)

    @property
    def is_count(self) -> bool:
        """Whether it is finite, and its values are a fair run of whole numbers."""
        if self.values is None or self.categorical or self.size <= _FEW_COUNTS:
            return False
        return not (self.values % 1).any() and bool(np.median(np.diff(self.values)) == 1)

    @property
    def levels(self) -> Array:
        """What stands for each of its values among the `amounts`."""
        assert self.values is not None
        return np.arange(self.size) if self.categorical else self.values.astype(float)

    @cached_property
    def amounts(self) -> Array:
        """Each row's number, or the position of its category."""
        return self.data if self.values is None or self.categorical else self.levels[self.data]

    def column(self) -> pl.Series:
        """Its amounts, in the type that tells a learner what they are."""
        column = pl.Series(self.name, self.amounts)
        if self.is_date:
            return (column * _MILLISECONDS_A_DAY).round().cast(pl.Int64).cast(pl.Datetime("ms"))
        return dtypes.categorical(column) if self.categorical else column

    def counted(self) -> "FittedVariable":
        """A count as a finite variable, with every value in its span."""
        assert self.span is not None
        return FittedVariable(self.name, (self.data - self.span.start).astype(int), np.array(self.span))

    @property
    def text(self) -> str:
        """Its value, in an expression."""
        name = current(self.name)
        return quoted(name) if name == self.name else previous(quoted(name))

    @property
    def index(self) -> str:
        """Its position among its values, in an expression. A label indexes a table by itself."""
        assert self.values is not None
        return index_of(self.text, self.values)

    @property
    def listed(self) -> list[object]:
        """Its values."""
        assert self.values is not None
        return list(self.values.tolist())

    def written(self, row: int) -> str:
        """Its value in a row, in an expression."""
        if self.size:
            return self.literal(self.data[row])
        return repr(int(self.data[row]) if self.span else float(self.data[row]))

    def literal(self, place: int) -> str:
        """One of its values, in an expression."""
        assert self.values is not None
        return repr(self.values[place].item())


def quoted(name: str) -> str:
    """A name as an expression spells it."""
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"`{name}`"
