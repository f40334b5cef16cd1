"""Evaluating an identification formula on an observed distribution: a finite model's, or that of a table's rows.

Where positivity fails, a conditional probability is NaN. It is harmless when multiplied by zero, and otherwise spreads
to the answer, which is then refused: no value is ever made up for it.
"""

import math
from collections.abc import Iterable, Mapping
from functools import cache

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda._base.tables import TableLike, read_table
from woulda.errors import WouldaError, listing, suggest
from woulda.scm_core.base import BaseSCM
from woulda.scm_core.finite.elimination import Factor, contract, joint
from woulda.scm_core.graphs.terms import Probability, Product, Sum, Term, free

_NUMBERS_A_CELL = 6  # a table, its conditional form, and each of those with its NaNs filled in two ways
_KEPT_GAPS = 100  # of one conditional probability, as examples for a message


class _ModelDistribution:
    """The exact distribution of a finite model's observed variables."""

    def __init__(self, scm: BaseSCM, weight: object) -> None:
        if weight is not None or scm.sequential:
            raise WouldaError("A formula takes a model of one step, with no weight. Otherwise, pass a table of rows.")
        self._scm = scm
        self._observed = set(scm.observed)

    def values(self, name: str) -> list[object]:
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


class _EmpiricalDistribution:
    """The distribution of a table's rows."""

    def __init__(self, source: TableLike, weight: str | Iterable[float] | None) -> None:
        self._table = read_table(source)
        if not self._table.height:
            raise WouldaError("The table has no rows. A formula needs at least one.")
        self._values: dict[str, list[object]] = {}
        self._codes: dict[str, Array] = {}
        self._weights = None if weight is None else self._read_weights(weight)

    def values(self, name: str) -> list[object]:
        """The values of a variable, in the order of its axis."""
        if name not in self._values:
            values, self._codes[name] = columns.encode(self._column(name))
            self._values[name] = values.to_list()
        return self._values[name]

    def joint(self, names: tuple[str, ...]) -> Array:
        """The weight of each combination of values, one axis a variable."""
        shape = [len(self.values(name)) for name in names]
        cells = np.ravel_multi_index([self._codes[name] for name in names], shape)
        return np.bincount(cells, self._weights, math.prod(shape)).reshape(shape)

    def _column(self, name: str) -> pl.Series:
        if name not in self._table:
            raise WouldaError(f"The formula needs {name!r}, which has no column. {suggest(name, self._table.columns)}")
        column = self._table[name]
        empty = column.fill_nan(None).is_null() if column.dtype.is_float() else column.is_null()
        if empty.any():
            row = empty.arg_true()[0] + 1
            raise WouldaError(f"Column {name!r} is empty in row {row}. Fill the cell or drop the row.")
        return column

    def _read_weights(self, weight: str | Iterable[float]) -> Array:
        column = self._column(weight) if isinstance(weight, str) else read_table({"weight": weight}).to_series()
        if len(column) != self._table.height:
            raise WouldaError(f"There are {len(column):,} weights for {self._table.height:,} rows. Give one for each.")
        weights = column.cast(pl.Float64, strict=False).to_numpy()
        bad = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
        if len(bad):
            raise WouldaError(f"The weight in row {bad[0] + 1} is {column[int(bad[0])]!r}. Give a number, 0 or more.")
        return weights


class EffectTable:
    """A product's value at every combination of its `conditions`, set or seen, and its `outcome`."""

    def __init__(
        self,
        product: Product,
        conditions: tuple[str, ...],
        outcome: tuple[str, ...],
        data: TableLike | BaseSCM,
        weight: str | Iterable[float] | None,
    ) -> None:
        self._observed: _ModelDistribution | _EmpiricalDistribution
        if isinstance(data, BaseSCM):
            self._observed = _ModelDistribution(data, weight)
        else:
            self._observed = _EmpiricalDistribution(data, weight)
        self._conditions = conditions
        self._outcome = outcome
        self._factor = cache(self._evaluate)
        self._gaps: list[dict[str, object]] = []  # the conditions that never occur
        self._names = conditions + outcome
        self._table = self._contract(product, self._names)

    def table(self) -> pl.DataFrame:
        if "probability" in self._names:
            raise WouldaError("The table's last column is called 'probability'. Rename the variable of that name.")
        places = np.unravel_index(np.arange(self._table.size), self._table.shape)
        cases = [pl.Series(v, self._observed.values(v)).gather(at) for v, at in zip(self._names, places, strict=True)]
        return pl.DataFrame([*cases, pl.Series("probability", self._table.ravel(), nan_to_null=True)])

    def probability(self, at: Mapping[str, object]) -> float:
        return float(self._select(self._names, at))

    def mean(self, at: Mapping[str, object]) -> float:
        outcome = self._outcome
        values = np.asarray(self._observed.values(outcome[0]))
        if len(outcome) > 1 or values.dtype.kind not in "biuf":
            raise WouldaError(f"A mean needs one numeric outcome, unlike {listing(outcome)}. Use probability or table.")
        return float(self._select(self._conditions, at) @ values)

    def _select(self, names: tuple[str, ...], at: Mapping[str, object]) -> Array:
        if set(at) != set(names):
            raise WouldaError(
                f"Give a value for exactly these variables: {listing(names)}. Got {listing(at) or 'none'}."
            )
        for name in names:
            values = self._observed.values(name)
            if at[name] not in values:
                raise WouldaError(f"{name}={at[name]!r} is never observed. {suggest(at[name], values)}")
        found = np.asarray(self._table[tuple(self._observed.values(name).index(at[name]) for name in names)])
        if np.isnan(found).any():
            gaps = [gap for gap in self._gaps if all(gap.get(name, at[name]) == at[name] for name in names)]
            examples = [", ".join(f"{v}={value!r}" for v, value in gap.items()) for gap in gaps or self._gaps]
            example = f", such as {examples[0]}" if examples else ""
            raise WouldaError(
                "The observations do not determine this value, because the formula conditions on something that never "
                f"occurs{example}. Collect such rows, or merge rare values."
            )
        return found

    def _shape(self, names: tuple[str, ...]) -> tuple[int, ...]:
        """The shape of a table over these variables, if there is room for it."""
        sizes = {name: len(self._observed.values(name)) for name in names}
        room = MAX_TABLE_NUMBERS // _NUMBERS_A_CELL
        if math.prod(sizes.values()) > room:
            widest = max(sizes, key=sizes.__getitem__)
            raise WouldaError(
                f"The formula needs a table of more than {room:,} cells over {listing(sizes)}; {widest!r} has "
                f"{sizes[widest]:,} values. Formulas are evaluated by counting, so put many-valued columns into bins."
            )
        return tuple(sizes.values())

    def _evaluate(self, term: Term) -> Factor:
        if isinstance(term, Probability):
            names = term.given + term.of
            self._shape(names)
            table = self._observed.joint(names)
        else:
            names = tuple(sorted(term.free))
            table = self._contract(term.body, names)
        if isinstance(term, Sum):
            return names, table
        total = table.sum(axis=tuple(map(names.index, term.of)), keepdims=True)
        if isinstance(term, Probability) and term.given:
            for gap in np.argwhere(total == 0)[:_KEPT_GAPS]:
                self._gaps.append({v: self._observed.values(v)[at] for v, at in zip(term.given, gap, strict=False)})
        with np.errstate(invalid="ignore"):
            return names, table / total

    def _contract(self, product: Product, keep: tuple[str, ...]) -> Array:
        """Sum a product down to `keep`. A result is determined if it is the same with every NaN at 0 and at 1."""
        factors = [self._factor(term) for term in product]
        sizes = {name: len(self._observed.values(name)) for name in free(product).union(keep)}
        shape = self._shape(keep)
        low, high = (
            contract([(names, np.nan_to_num(table, nan=fill)) for names, table in factors], keep, sizes)
            for fill in (0.0, 1.0)
        )
        return np.broadcast_to(np.where(low == high, low, np.nan), shape)
