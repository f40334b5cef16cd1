"""A table as the discovery methods need it: numbers, in columns sorted by name, so that file order cannot matter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from woulda._base import columns as cells
from woulda._base.arrays import Array
from woulda._base.tables import read_table
from woulda.envs.logs.log import Log
from woulda.errors import WouldaError, listing

MOST_COLUMNS = 100
_MOST_LEVELS = 10  # a column of numbers with more distinct values is continuous
_MOST_LABELS = 50
_LEAST_ROWS = 20
_LEAVE_OUT = "Leave it out by naming the columns to use."


@dataclass(frozen=True)
class Sample:
    """The chosen columns of a table."""

    names: tuple[str, ...]
    columns: tuple[pl.Series, ...]

    @classmethod
    def read(cls, data: Any, chosen: Sequence[str] | None) -> "Sample":
        """Read and check the columns; no row is dropped."""
        table = data.table if isinstance(data, Log) else read_table(data)
        chosen = chosen or _variables(table, data.roles if isinstance(data, Log) else {})
        chosen = [chosen] if isinstance(chosen, str) else chosen
        found = {column.name: column for column in (cells.named(table, name, "search") for name in chosen)}
        if not 2 <= len(found) <= MOST_COLUMNS:
            raise WouldaError(
                f"Discovery takes 2 to {MOST_COLUMNS} columns, not {len(found)}. Name the columns to use."
            )
        if table.height < (least := _LEAST_ROWS + len(found)):
            raise WouldaError(f"Discovery on {len(found)} columns needs at least {least} rows, not {table.height}.")
        names = tuple(sorted(found))
        return cls(names, tuple(_checked(found[name]) for name in names))

    @property
    def discrete(self) -> bool:
        """Whether every column holds labels or a few numbers."""
        return all(
            not column.dtype.is_numeric() or cells.has_few_values(column, _MOST_LEVELS) for column in self.columns
        )

    def codes(self) -> Array:
        """Each value's index among its column's values."""
        for column in self.columns:
            if not cells.has_few_values(column, _MOST_LABELS):
                raise WouldaError(f"Column {column.name!r} has over {_MOST_LABELS} values to count. Put it into bins.")
        return np.column_stack([cells.encode(column)[1] for column in self.columns])

    def standardised(self) -> Array:
        """Numbers with mean 0 and variance 1, so that units cannot matter."""
        for column in self.columns:
            if not column.dtype.is_numeric() and column.n_unique() > 2:
                raise WouldaError(
                    f"Column {column.name!r} holds labels such as {column[0]!r}, but this search needs numbers. "
                    "Put the continuous columns into bins, or leave the column out by naming the others."
                )
        numbers = [cells.floats(c) if c.dtype.is_numeric() else cells.encode(c)[1] for c in self.columns]
        matrix = np.array(numbers, dtype=float).T
        matrix = (matrix - matrix.mean(axis=0)) / matrix.std(axis=0)
        spreads, directions = np.linalg.eigh(matrix.T @ matrix / len(matrix))
        if spreads[0] < 1e-10:
            tied = [name for name, weight in zip(self.names, directions[:, 0], strict=True) if abs(weight) > 1e-4]
            raise WouldaError(f"One of {listing(tied)} is a linear function of the rest, without noise. {_LEAVE_OUT}")
        return np.asarray(matrix)


def _variables(table: pl.DataFrame, roles: Mapping[str, Any]) -> list[str]:
    """All columns, or those of a log that vary and are not its own. Whether an action was imposed is a cause of it."""
    if not roles and "imposed" not in table:
        return [name for name in table.columns if name != "propensity" or table[name].n_unique() > 1]
    own = {"propensity", "episode", roles.get("propensity"), roles.get("episode")}
    if "imposed" in table and table["imposed"].n_unique() > 1:
        own.add("source")
    return [name for name in table.columns if name not in own and table[name].n_unique() > 1]


def _checked(column: pl.Series) -> pl.Series:
    cells.vet_text(column)
    if cells.has_few_values(column, 1):
        raise WouldaError(f"Column {column.name!r} never varies, so it says nothing about causes. {_LEAVE_OUT}")
    if not column.dtype.is_numeric() and (distinct := column.n_unique()) > _MOST_LABELS:
        raise WouldaError(f"Column {column.name!r} has {distinct:,} labels, like a name or a date. {_LEAVE_OUT}")
    return column
