"""An identified effect: a formula over the observed distribution, to read or to evaluate."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from woulda.scm_core.graphs.terms import Probability, Product, Sum

if TYPE_CHECKING:
    import polars as pl

    from woulda.scm_core.graphs.evaluation import Effect

_LATEX_SPECIAL = {"\\": r"\backslash ", "^": r"\wedge ", "~": r"\sim ", " ": r"\ ", "<": r"\lt ", ">": r"\gt "}


@dataclass(frozen=True, eq=False, repr=False)
class Formula:
    """P(outcome | do, given) in terms of observations alone. `Graph.identify` makes one, and `method` says how.

    `data` below is a table of rows (polars, pandas, or a dict of columns), or a finite SCM, of which only the observed
    distribution is used. `weight` names a column of counts or probabilities, or is an array of them.

    >>> from woulda.scm_core.graphs.graph import Graph
    >>> formula = Graph.parse("Z -> X -> Y; Z -> Y").identify("Y", do="X")
    >>> rows = {"Z": [0, 0, 1, 1], "X": [0, 1, 0, 1], "Y": [0, 0, 0, 1], "count": [5, 1, 1, 1]}
    >>> formula.probability(rows, {"Y": 1, "X": 1}, weight="count")
    0.25
    """

    outcome: tuple[str, ...]
    do: tuple[str, ...]
    given: tuple[str, ...]
    method: str
    product: Product

    def table(self, data: Any, weight: Any = None) -> pl.DataFrame:
        """A `probability` for every combination of values; it is null where the data do not determine it."""
        return self._evaluated(data, weight).table()

    def probability(self, data: Any, at: Mapping[str, object], weight: Any = None) -> float:
        """The probability at one value of each outcome, treatment and condition."""
        return self._evaluated(data, weight).probability(at)

    def mean(self, data: Any, at: Mapping[str, object], weight: Any = None) -> float:
        """The mean of a single numeric outcome, at one value of each treatment and condition."""
        return self._evaluated(data, weight).mean(at)

    @property
    def latex(self) -> str:
        """The formula as LaTeX, without dollar signs."""
        return self._written(_Latex())

    @staticmethod
    def title(outcome: tuple[str, ...], do: tuple[str, ...], given: tuple[str, ...]) -> str:
        """The left-hand side."""
        return _Text().effect(outcome, do, given)

    def __repr__(self) -> str:
        return self._written(_Text())

    def _repr_latex_(self) -> str:
        return f"$\\displaystyle {self.latex}$"

    def _written(self, style: _Text) -> str:
        asked = dict.fromkeys(self.outcome + self.do + self.given, 0)
        return f"{style.effect(self.outcome, self.do, self.given)} = {style.product(self.product, asked)}"

    def _evaluated(self, data: Any, weight: Any) -> Effect:
        from woulda.scm_core.graphs.evaluation import Effect

        return Effect(self, data, weight)


class _Text:
    """Writes formulas. A summed variable whose name is already in use gets a prime; `primes` counts them."""

    bar, do = " | ", "do({})"
    sum, bracket, ratio = "sum_{{{}}} {}", "[{}]", "[{}] / [{}]"

    def name(self, name: str) -> str:
        return name

    def names(self, names: tuple[str, ...], primes: Mapping[str, int]) -> str:
        return ", ".join(self.name(name) + "'" * primes.get(name, 0) for name in names)

    def probability(self, of: str, given: str) -> str:
        return f"P({of}{self.bar}{given})" if given else f"P({of})"

    def effect(self, outcome: tuple[str, ...], do: tuple[str, ...], given: tuple[str, ...]) -> str:
        conditions = [self.do.format(self.names(do, {})) if do else "", self.names(given, {})]
        return self.probability(self.names(outcome, {}), ", ".join(filter(None, conditions)))

    def product(self, product: Product, primes: Mapping[str, int]) -> str:
        parts = []
        terms = sorted(product, key=lambda term: not isinstance(term, Probability))
        for term in terms:
            if isinstance(term, Probability):
                parts.append(self.probability(self.names(term.of, primes), self.names(term.given, primes)))
            elif isinstance(term, Sum):
                text = self.summed(term.over, term.body, primes)
                parts.append(text if term is terms[-1] else self.bracket.format(text))
            else:
                parts.append(
                    self.ratio.format(self.product(term.body, primes), self.summed(term.of, term.body, primes))
                )
        return " ".join(parts)

    def summed(self, over: tuple[str, ...], body: Product, primes: Mapping[str, int]) -> str:
        inner = {**primes, **{name: primes.get(name, -1) + 1 for name in over}}
        return self.sum.format(self.names(over, inner), self.product(body, inner))


class _Latex(_Text):
    bar, do = r" \mid ", r"\mathrm{{do}}({})"
    sum, bracket, ratio = r"\sum_{{{}}} {}", r"\left[{}\right]", r"\frac{{{}}}{{{}}}"

    def name(self, name: str) -> str:
        escaped = re.sub(r"[\\^~ <>{}$&#%_]", lambda found: _LATEX_SPECIAL.get(found[0], "\\" + found[0]), name)
        return escaped if len(name) == 1 else rf"\mathit{{{escaped}}}"
