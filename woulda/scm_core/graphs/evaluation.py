"""Evaluating an identification formula on an observed distribution.

A conditional probability whose condition never occurs is NaN. It is harmless when multiplied by zero, and otherwise
spreads to the answer, which is then refused: no value is ever made up for it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl

from woulda.arrays import Array
from woulda.errors import WouldaError, listing, suggest
from woulda.scm_core.graphs.observations import Rows, require_small
from woulda.scm_core.graphs.terms import Probability, Sum, Term

if TYPE_CHECKING:
    from woulda.scm_core.graphs.formula import Formula


class _Factor(NamedTuple):
    names: tuple[str, ...]
    table: Array

    def along(self, names: tuple[str, ...]) -> Array:
        """The table with one axis for each of `names`, of length 1 where it does not depend on the variable."""
        table = self.table.transpose([self.names.index(name) for name in names if name in self.names])
        return np.expand_dims(table, [axis for axis, name in enumerate(names) if name not in self.names])


class Effect:
    """A formula's value at every combination of its treatments, conditions and outcomes."""

    def __init__(self, formula: Formula, data: Any, weight: Any) -> None:
        self._formula = formula
        self._observed = Rows(data, weight)
        self._factor = cache(self._evaluate)
        self._gaps: list[dict[str, Any]] = []
        self._names = formula.do + formula.given + formula.outcome
        shape = self._shape(self._names)
        factor = self._multiply([self._factor(term) for term in formula.product])
        self._table = np.broadcast_to(factor.along(self._names), shape)

    def table(self) -> pl.DataFrame:
        places = np.unravel_index(np.arange(self._table.size), self._table.shape)
        columns = [pl.Series(v, self._observed.values(v)).gather(at) for v, at in zip(self._names, places, strict=True)]
        if "probability" in self._names:
            raise WouldaError("The table's last column is called 'probability'. Rename the variable of that name.")
        return pl.DataFrame([*columns, pl.Series("probability", self._table.ravel(), nan_to_null=True)])

    def probability(self, at: Mapping[str, object]) -> float:
        return float(self._select(self._names, at))

    def mean(self, at: Mapping[str, object]) -> float:
        outcome = self._formula.outcome
        values = np.asarray(self._observed.values(outcome[0]))
        if len(outcome) > 1 or values.dtype.kind not in "biuf":
            raise WouldaError(f"A mean needs one numeric outcome, unlike {listing(outcome)}. Use probability or table.")
        return float(self._select(self._names[:-1], at) @ values)

    def _select(self, names: tuple[str, ...], at: Mapping[str, object]) -> Array:
        if set(at) != set(names):
            raise WouldaError(
                f"Give a value for exactly these variables: {listing(names)}. Got {listing(at) or 'none'}."
            )
        for name in names:
            if at[name] not in (values := self._observed.values(name)):
                raise WouldaError(f"{name}={at[name]!r} is never observed. {suggest(at[name], values)}")
        found = np.asarray(self._table[tuple(self._observed.values(name).index(at[name]) for name in names)])
        if np.isnan(found).any():
            gaps = [gap for gap in self._gaps if all(gap.get(name, at[name]) == at[name] for name in names)]
            examples = [", ".join(f"{v}={value!r}" for v, value in gap.items()) for gap in gaps or self._gaps]
            raise WouldaError(
                "The observations do not determine this value, because the formula conditions on something that never "
                f"occurs{f', such as {examples[0]}' if examples else ''}. Collect such rows, or merge rare values."
            )
        return found

    def _shape(self, names: tuple[str, ...]) -> tuple[int, ...]:
        sizes = {name: len(self._observed.values(name)) for name in names}
        require_small(sizes)
        return tuple(sizes.values())

    def _evaluate(self, term: Term) -> _Factor:
        if isinstance(term, Sum):
            return self._eliminate(term.over, [self._factor(inner) for inner in term.body])
        if isinstance(term, Probability):
            names = term.given + term.of
            self._shape(names)
            table = self._observed.joint(names)
        else:
            names, table = self._multiply([self._factor(inner) for inner in term.body])
        total = table.sum(axis=tuple(map(names.index, term.of)), keepdims=True)
        if isinstance(term, Probability) and term.given:
            for gap in np.argwhere(total == 0)[:100]:
                self._gaps.append({v: self._observed.values(v)[at] for v, at in zip(term.given, gap, strict=False)})
        with np.errstate(invalid="ignore"):
            return _Factor(names, table / total)

    def _multiply(self, factors: list[_Factor]) -> _Factor:
        names = tuple(dict.fromkeys(name for factor in factors for name in factor.names))
        self._shape(names)
        product = np.ones([1] * len(names))
        for factor in factors:
            table = factor.along(names)
            product = np.where((product == 0) | (table == 0), 0.0, product * table)
        return _Factor(names, product)

    def _eliminate(self, over: tuple[str, ...], factors: list[_Factor]) -> _Factor:
        """Sum out one variable at a time, always the one that needs the smallest table."""
        pool = dict(enumerate(factors))
        uses: dict[str, set[int]] = defaultdict(set)
        for key, factor in pool.items():
            for name in factor.names:
                uses[name].add(key)

        def cells(name: str) -> int:
            names = {other for key in uses[name] for other in pool[key].names}
            return math.prod(len(self._observed.values(other)) for other in names)

        cost = {name: cells(name) for name in over}
        while cost:
            name = min(cost, key=cost.__getitem__)
            del cost[name]
            keys = uses.pop(name)
            names, table = self._multiply([pool.pop(key) for key in sorted(keys)])
            rest = tuple(other for other in names if other != name)
            pool[min(keys)] = _Factor(rest, table.sum(axis=names.index(name)))
            for other in rest:
                uses[other] = uses[other] - keys | {min(keys)}
            cost |= {other: cells(other) for other in rest if other in cost}
        return self._multiply(list(pool.values()))
