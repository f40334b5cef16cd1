"""Observed distributions, as identification formulas read them: the values of a variable, and joint tables."""

import math
from functools import cache
from typing import Any, cast

import numpy as np
import polars as pl

from woulda._base.arrays import Array
from woulda.errors import WouldaError, listing, suggest
from woulda.scm_core.finite.elimination import joint
from woulda.scm_core.model import SCM

MOST_CELLS = 20_000_000


def require_small(sizes: dict[str, int]) -> None:
    """Refuse a table over these variables before it is allocated, if it is too large."""
    if math.prod(sizes.values()) > MOST_CELLS:
        widest = max(sizes, key=sizes.__getitem__)
        raise WouldaError(
            f"The formula needs a table of more than {MOST_CELLS:,} cells over {listing(sizes)}; {widest!r} has "
            f"{sizes[widest]:,} values. Formulas are evaluated by counting, so put many-valued columns into bins."
        )


class Model:
    """The exact distribution of a finite model's observed variables."""

    def __init__(self, scm: SCM, weight: Any) -> None:
        if weight is not None or scm.sequential:
            raise WouldaError("A formula takes a model of one step, with no weight. Otherwise, pass a table of rows.")
        self._scm, self._observed = scm, set(scm.observed)

    def values(self, name: str) -> list[Any]:
        """The values of a variable, in the order of its axis."""
        if name not in self._observed:
            raise WouldaError(f"The formula needs {name!r}, which is not observed. {suggest(name, self._scm.observed)}")
        if name not in self._scm.network.values:
            raise WouldaError(f"{name!r} is not finite, and formulas are evaluated by counting. Put it into bins.")
        return list(self._scm.network.values[name].tolist())

    def joint(self, names: tuple[str, ...]) -> Array:
        """The probability of each combination of values, one axis a variable."""
        if not self._scm.network.covers(names):
            raise WouldaError(f"{listing(names)} depend on something continuous. Pass rows instead: scm.sample(n).")
        return joint(self._scm.network, names)


class Rows:
    """The distribution of a table's rows."""

    def __init__(self, data: Any, weight: Any) -> None:
        data = data.collect() if isinstance(data, pl.LazyFrame) else data
        if not hasattr(data, "columns") and not isinstance(data, dict):
            raise WouldaError(f"A formula needs a table, a dict of columns or an SCM, not a {type(data).__name__}.")
        self._data = data
        self._names = list(data if isinstance(data, dict) else self._data.columns)
        self._height: int | None = None
        self._coded = cache(self._code)
        self._weight = None if weight is None else self._weights(weight)

    def values(self, name: str) -> list[Any]:
        """The values of a variable, in the order of its axis."""
        return self._coded(name)[0]

    def joint(self, names: tuple[str, ...]) -> Array:
        """The weight of each combination of values, one axis a variable."""
        cell = np.zeros(1, dtype=np.intp)
        for name in names:
            values, codes = self._coded(name)
            cell = cell * len(values) + codes
        shape = [len(self.values(name)) for name in names]
        return np.bincount(cell, self._weight, math.prod(shape)).reshape(shape)

    def _code(self, name: str) -> tuple[list[Any], Array]:
        column = self._column(name)
        values = column.unique().sort()
        return values.to_list(), column.replace_strict(values, np.arange(len(values))).to_numpy()

    def _column(self, name: str) -> pl.Series:
        if name not in self._names:
            raise WouldaError(f"The formula needs {name!r}, which has no column. {suggest(name, self._names)}")
        return self._checked(f"Column {name!r}", self._data[name])

    def _checked(self, place: str, column: Any) -> pl.Series:
        if not isinstance(column, pl.Series):
            array = column.to_numpy(na_value=None) if getattr(column, "hasnans", False) else np.asarray(column)
            column = pl.Series(array.tolist() if array.dtype == object else array, strict=False)
        self._height = self._height or len(column)
        if not len(column) or len(column) != self._height:
            raise WouldaError(f"{place} has {len(column)} rows. Every column needs the same number, and at least one.")
        empty = (column.fill_nan(None) if column.dtype.is_float() else column).is_null()
        if empty.any():
            raise WouldaError(f"{place} is empty in row {empty.arg_true()[0] + 1}. Fill the cell or drop the row.")
        return cast(pl.Series, column)

    def _weights(self, weight: Any) -> Array:
        column = self._column(weight) if isinstance(weight, str) else self._checked("The weight", weight)
        weights = column.cast(pl.Float64, strict=False).to_numpy()
        bad = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
        if len(bad):
            raise WouldaError(f"The weight in row {bad[0] + 1} is {column[int(bad[0])]!r}. Give a number, 0 or more.")
        return weights
