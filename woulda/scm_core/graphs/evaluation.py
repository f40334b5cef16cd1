"""Evaluating an identification formula on an observed distribution.

A conditional probability whose condition never occurs is NaN. It is harmless when multiplied by zero, and otherwise
spreads to the answer, which is then refused: no value is ever made up for it.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from woulda._base.arrays import Array
from woulda.errors import WouldaError, listing, suggest
from woulda.scm_core.finite.elimination import Factor, contract
from woulda.scm_core.graphs.observations import Model, Rows, require_small
from woulda.scm_core.graphs.terms import Probability, Product, Sum, Term, free
from woulda.scm_core.model import SCM

if TYPE_CHECKING:
    from woulda.scm_core.graphs.formula import Formula


class Effect:
    """A formula's value at every combination of its treatments, conditions and outcomes."""

    def __init__(self, formula: Formula, data: Any, weight: Any) -> None:
        self._formula = formula
        self._observed = Model(data, weight) if isinstance(data, SCM) else Rows(data, weight)
        self._factor = cache(self._evaluate)
        self._gaps: list[dict[str, Any]] = []
        self._names = formula.do + formula.given + formula.outcome
        self._table = self._contract(formula.product, self._names)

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
            for gap in np.argwhere(total == 0)[:100]:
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
