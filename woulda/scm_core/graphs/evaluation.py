"""Evaluating an identification formula on the distributions that it reads: finite models', or those of tables' rows.

Where positivity fails, a conditional probability is NaN. It is harmless when multiplied by zero, and otherwise spreads
to the answer, which is then refused: no value is ever made up for it.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda._base.tables import TableLike, read_table
from woulda.errors import WouldaError, listing, suggest
from woulda.scm_core.base import BaseSCM
from woulda.scm_core.finite.elimination import Factor, TooWideError, contract, joint
from woulda.scm_core.graphs.terms import Distribution, Probability, Product, Sum, Term, free, mentions
from woulda.scm_core.transforms import intervene

_NUMBERS_A_CELL = 6  # a table, its conditional form, and each of those with its NaNs filled in two ways
_KEPT_GAPS = 100  # of one conditional probability, as examples for a message


class ModelDistribution:
    """The exact distribution of a finite model's observed variables, with some of them `randomised` uniformly."""

    def __init__(self, scm: BaseSCM, weight: object, randomised: Iterable[str]) -> None:
        if weight is not None or scm.sequential:
            raise WouldaError("A formula takes a model of one step, with no weight. Otherwise, pass a table of rows.")
        self._scm = scm
        self.names = set(scm.observed)
        levels = {name: self.values(name) for name in sorted(randomised)}
        if levels:
            coins = {name: f"{each}[categorical({[1 / len(each)] * len(each)})]" for name, each in levels.items()}
            self._scm = intervene(scm, coins)

    def values(self, name: str) -> list[object]:
        """The values of a variable, in the order of its axis."""
        if name not in self.names:
            raise WouldaError(f"The formula needs {name!r}, which is not observed. {suggest(name, self._scm.observed)}")
        if name not in self._scm.network.values:
            raise WouldaError(f"{name!r} is not finite, and formulas are evaluated by counting. Put it into bins.")
        return list(self._scm.network.values[name].tolist())

    def joint(self, names: tuple[str, ...]) -> Array:
        """The probability of each combination of values, one axis a variable."""
        if not self._scm.network.covers(names):
            raise WouldaError(f"{listing(names)} depend on something continuous. Pass rows instead: scm.sample(n).")
        return joint(self._scm.network, names)


class EmpiricalDistribution:
    """The distribution of a table's rows."""

    def __init__(self, source: TableLike, weight: str | Iterable[float] | None) -> None:
        self._table = read_table(source)
        if not self._table.height:
            raise WouldaError("The table has no rows. A formula needs at least one.")
        self.names = set(self._table.columns)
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


class Known:
    """Some distributions on common axes, with the variables that are `read` in each."""

    axes: tuple[str, ...] = ()  # that every table has after those of its variables

    def __init__(
        self,
        read: Mapping[Distribution, set[str]],
        sources: Mapping[Distribution, ModelDistribution | EmpiricalDistribution],
    ) -> None:
        self._read = read
        self._sources = sources
        self._values: dict[str, list[object]] = {}

    @classmethod
    def read_by(cls, product: Product, domains: tuple[str, ...], data: Any, weight: Any) -> "Known":
        """Those that a product reads. With `domains`, the data come in a dict by those."""
        read = mentions(product)
        sources: dict[Distribution, ModelDistribution | EmpiricalDistribution] = {}
        if domains:
            _require_each(data, weight, domains, [source.name for source in read])
        for source in read:
            own, weights = data, weight
            if domains:
                own = data[source.name]
                for_tables = None if isinstance(own, BaseSCM) else weight
                weights = weight.get(source.name) if isinstance(weight, Mapping) else for_tables
            with blaming(source):
                if isinstance(own, BaseSCM):
                    sources[source] = ModelDistribution(own, weights, source.do)
                else:
                    sources[source] = EmpiricalDistribution(own, weights)
        return Known(read, sources)

    def lacks(self, name: str) -> bool:
        """Whether a variable is neither read nor recorded by the named sources, so that any value of it will do."""
        return all(
            source.name and name not in self._read[source] and name not in known.names
            for source, known in self._sources.items()
        )

    def values(self, name: str) -> list[object]:
        """The values that a variable has in any source that is read for it, in the order of its axis."""
        if name not in self._values:
            readers = [source for source, names in self._read.items() if name in names]
            holders = [source for source, known in self._sources.items() if name in known.names]
            found = {}
            for source in readers or holders or self._sources:
                with blaming(source):
                    found[source.name] = self._sources[source].values(name)
            self._values[name] = _united(name, found)
        return self._values[name]

    def joint(self, source: Distribution, names: tuple[str, ...]) -> Array:
        """The weight of each combination of values in one source, one axis a variable."""
        with blaming(source):
            return self.aligned(source, names, self._sources[source].joint(names))

    def aligned(self, source: Distribution, names: tuple[str, ...], own: Array) -> Array:
        """A table over one source's `own` values, as one over those of all."""
        known = self._sources[source]
        if all(known.values(name) == self.values(name) for name in names):
            return own
        table = np.zeros([*(len(self.values(name)) for name in names), *own.shape[len(names) :]])
        places = [{value: place for place, value in enumerate(self.values(name))} for name in names]
        axes = ([place[value] for value in known.values(name)] for name, place in zip(names, places, strict=True))
        table[np.ix_(*axes)] = own
        return table


@contextmanager
def blaming(source: Distribution) -> Iterator[None]:
    """Put a source's name, if it has one, before an error."""
    try:
        yield
    except WouldaError as error:
        if source.name:
            error.args = (f"Source {source.name!r}: {error}",)
        raise


def _require_each(data: object, weight: object, domains: tuple[str, ...], read: list[str]) -> None:
    if not isinstance(data, Mapping) or not data.keys() >= set(read):
        wanted = ", ".join(f"{name!r}: ..." for name in read)
        raise WouldaError(f"The formula needs a table or a model for each source that it reads. Give {{{wanted}}}.")
    if not isinstance(weight, str | Mapping | None):
        raise WouldaError("With several sources, weight is the name of a column, or a dict by source. Give one.")
    for name in [*data, *(weight if isinstance(weight, Mapping) else ())]:
        if name not in domains:
            raise WouldaError(f"The selection diagram has no source {name!r}. {suggest(name, domains)}")


def _united(name: str, found: Mapping[str, list[Any]]) -> list[object]:
    """The values of a variable in all sources, which must code it alike."""
    (first, values), *others = found.items()
    for source, theirs in others:
        if isinstance(values[0], str) != isinstance(theirs[0], str):
            raise WouldaError(
                f"{name!r} has values like {values[0]!r} in {first!r}, but like {theirs[0]!r} in {source!r}. Code it "
                "alike in both."
            )
    every = set(values).union(*found.values())
    return values if len(every) == len(values) else sorted(every)


class EffectTable:
    """A product's value at every combination of its `conditions`, set or seen, and its `outcome`."""

    def __init__(self, product: Product, conditions: tuple[str, ...], outcome: tuple[str, ...], known: Known) -> None:
        self._observed = known
        self._idle = set(filter(known.lacks, conditions))
        self._conditions = tuple(name for name in conditions if name not in self._idle)
        self._outcome = outcome
        self._factor = cache(self._evaluate)
        self._gaps: list[tuple[str, dict[str, object]]] = []  # the conditions that never occur, and in which source
        self._names = self._conditions + outcome
        self.array = self._contract(product, self._names + known.axes)

    def table(self) -> pl.DataFrame:
        if "probability" in self._names:
            raise WouldaError("The table's last column is called 'probability'. Rename the variable of that name.")
        places = np.unravel_index(np.arange(self.array.size), self.array.shape)
        cases = [
            pl.Series(v, self._observed.values(v), strict=False).gather(at)
            for v, at in zip(self._names, places, strict=True)
        ]
        return pl.DataFrame([*cases, pl.Series("probability", self.array.ravel(), nan_to_null=True)])

    def probability(self, at: Mapping[str, object]) -> float:
        return float(self._select(self._names, at))

    def mean(self, at: Mapping[str, object]) -> float:
        outcome = self._outcome
        values = np.asarray(self._observed.values(outcome[0]))
        if len(outcome) > 1 or values.dtype.kind not in "biuf":
            raise WouldaError(f"A mean needs one numeric outcome, unlike {listing(outcome)}. Use probability or table.")
        return float(self._select(self._conditions, at) @ values)

    def _select(self, names: tuple[str, ...], at: Mapping[str, object]) -> Array:
        if set(at) - self._idle != set(names):
            raise WouldaError(
                f"Give a value for exactly these variables: {listing(names)}. Got {listing(at) or 'none'}."
            )
        for name in names:
            values = self._observed.values(name)
            if at[name] not in values:
                raise WouldaError(f"{name}={at[name]!r} is never observed. {suggest(at[name], values)}")
        found = np.asarray(self.array[tuple(self._observed.values(name).index(at[name]) for name in names)])
        if np.isnan(found).any():
            fitting = [each for each in self._gaps if all(each[1].get(name, at[name]) == at[name] for name in names)]
            example = ""
            if self._gaps:
                source, gap = (fitting or self._gaps)[0]
                example = ", such as " + ", ".join(f"{v}={value!r}" for v, value in gap.items())
                example += f" in {source!r}" if source else ""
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
            raise TooWideError(
                f"The formula needs a table of more than {room:,} cells over {listing(sizes)}; {widest!r} has "
                f"{sizes[widest]:,} values. Formulas are evaluated by counting, so put many-valued columns into bins."
            )
        return tuple(sizes.values())

    def _evaluate(self, term: Term) -> Factor:
        if isinstance(term, Probability):
            names = term.given + term.of + self._observed.axes
            self._shape(names)
            table = self._observed.joint(term.source, term.given + term.of)
        else:
            names = (*sorted(term.free), *self._observed.axes)
            table = self._contract(term.body, names)
        if isinstance(term, Sum):
            return names, table
        total = table.sum(axis=tuple(map(names.index, term.of)), keepdims=True)
        if isinstance(term, Probability) and term.given:
            for gap in np.argwhere(total == 0)[:_KEPT_GAPS]:
                values = {v: self._observed.values(v)[at] for v, at in zip(term.given, gap, strict=False)}
                self._gaps.append((term.source.name, values))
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
