"""Complete identification of causal effects.

The general case is the algorithm of Tian and Pearl (2002), "A General Identification Condition for Causal Effects",
in loops, so a graph's depth is no limit. Conditions are handled as in IDC of Shpitser and Pearl (2006).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING

from woulda._base.limits import MAX_OBJECTS
from woulda.errors import WouldaError, listing
from woulda.scm_core.graphs import separation
from woulda.scm_core.graphs.admg import ADMG, Nodes
from woulda.scm_core.graphs.terms import (
    LatexWriter,
    Probability,
    Product,
    Sum,
    Term,
    TextWriter,
    free,
    normalised,
    summed,
)
from woulda.scm_core.walks import reach

if TYPE_CHECKING:
    import polars as pl

    from woulda._base.tables import TableLike
    from woulda.scm_core.base import BaseSCM
    from woulda.scm_core.graphs.evaluation import EffectTable


@dataclass(frozen=True, eq=False, repr=False)
class Formula:
    """P(outcome | do, given) in terms of the observed distribution alone. `Graph.identify` makes one.

    Args:
        outcome: The variables whose distribution it gives.
        do: The variables that are set.
        given: The variables that are conditioned on.
        method: How it was found: "back door", "front door", "do-calculus" or "no effect".
        product: The terms of its right-hand side.

    >>> from woulda import Graph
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

    def table(self, data: TableLike | BaseSCM, weight: str | Iterable[float] | None = None) -> pl.DataFrame:
        """Evaluate it at every combination of values.

        Args:
            data: A table of rows or its file, or a finite `SCM`, of which only the observed distribution is used.
            weight: The name of a column of counts or probabilities, or one such number for each row.

        Returns:
            A column for each variable, and one of `probability`, which is null where positivity fails.
        """
        return self._evaluated(data, weight).table()

    def probability(
        self, data: TableLike | BaseSCM, at: Mapping[str, object], weight: str | Iterable[float] | None = None
    ) -> float:
        """Evaluate it at one combination of values. It is an error if positivity fails there.

        Args:
            data: A table of rows or its file, or a finite `SCM`, of which only the observed distribution is used.
            at: A value for each outcome, treatment and condition.
            weight: The name of a column of counts or probabilities, or one such number for each row.

        Returns:
            The plug-in probability.
        """
        return self._evaluated(data, weight).probability(at)

    def mean(
        self, data: TableLike | BaseSCM, at: Mapping[str, object], weight: str | Iterable[float] | None = None
    ) -> float:
        """Average a single numeric outcome. It is an error if positivity fails there.

        Args:
            data: A table of rows or its file, or a finite `SCM`, of which only the observed distribution is used.
            at: A value for each treatment and condition.
            weight: The name of a column of counts or probabilities, or one such number for each row.

        Returns:
            The plug-in mean.
        """
        return self._evaluated(data, weight).mean(at)

    @property
    def latex(self) -> str:
        """The formula as LaTeX, without dollar signs."""
        return self._written(LatexWriter())

    def __repr__(self) -> str:
        return self._written(TextWriter())

    def _repr_latex_(self) -> str:
        return f"$\\displaystyle {self.latex}$"

    def _written(self, writer: TextWriter) -> str:
        primes = dict.fromkeys(self.outcome + self.do + self.given, 0)
        return f"{writer.effect(self.outcome, self.do, self.given)} = {writer.product(self.product, primes)}"

    def _evaluated(self, data: TableLike | BaseSCM, weight: str | Iterable[float] | None) -> EffectTable:
        from woulda.scm_core.graphs.evaluation import EffectTable  # It loads polars.

        return EffectTable(self.product, self.do + self.given, self.outcome, data, weight)


class NotIdentifiable(WouldaError):
    """The observed distribution does not determine an effect. `hedge` holds the two nested sets that show why."""

    hedge: tuple[Nodes, Nodes]


def identify(graph: ADMG, outcome: Nodes, do: Nodes, given: Nodes) -> Formula:
    """The formula for P(outcome | do, given), by the back or front door where one is open."""
    y, x, z = graph.in_order(outcome), graph.in_order(do), graph.in_order(given)
    for name in z:  # rule 2 of the do-calculus: seeing it is the same as setting it
        moved = frozenset([name])
        if separation.d_separated(graph.cut(into=do, out_of=name), moved, outcome, (do | given) - moved):
            do |= moved
            given -= moved
    try:
        method, product = _effect(graph, outcome | given, do)
    except NotIdentifiable as error:
        error.args = (f"{TextWriter().effect(y, x, z)} is not identifiable from observations. {error}",)
        raise
    if given:
        product = (normalised(y, product),)
    return Formula(y, x, z, method, product)


def _effect(graph: ADMG, outcome: Nodes, do: Nodes) -> tuple[str, Product]:
    """The method that identifies P(outcome | do), and its formula."""
    do &= graph.cut(into=do).ancestors(outcome)  # rule 3: the others have no effect
    graph = graph.subgraph(graph.ancestors(outcome))
    everything = frozenset(graph.nodes)
    y, x = graph.in_order(outcome), graph.in_order(do)
    if not do:
        return "no effect", (Probability(y),)
    adjust = separation.backdoor(graph, do, outcome, everything)
    if adjust is not None:
        z = graph.in_order(adjust)
        return "back door", (Sum(z, (Probability(y, x + z), Probability(z))) if z else Probability(y, x),)
    mediators = separation.frontdoor(graph, do, outcome, everything)
    if mediators:
        z = graph.in_order(mediators)
        return "front door", (Sum(z, (Probability(z, x), Sum(x, (Probability(y, x + z), Probability(x))))),)
    return "do-calculus", _by_c_components(graph, outcome, do)


def _by_c_components(graph: ADMG, outcome: Nodes, do: Nodes) -> Product:
    """The effect is a product over the c-components of what still leads to the outcome. Each is identified alone."""
    active = _closure(outcome, graph.parents, frozenset(graph.nodes) - do)
    everything = frozenset(graph.nodes)
    plans: list[list[Nodes]] = []
    done: set[str] = set()
    for name in graph.in_order(active):
        if name not in done:
            c_component = _closure([name], graph.spouses, active)
            done |= c_component
            plans.append(_narrowings(graph, _closure(c_component, graph.spouses, everything), c_component))
    observed = {whole: _observed_kernels(graph, whole) for whole in {plan[0] for plan in plans}}
    factors = [term for plan in plans for term in _c_factor(graph, plan, observed[plan[0]])]
    product = summed(graph.in_order(active - outcome), factors)
    idle = graph.in_order(free(product) - outcome - do)  # any of their values gives the same answer, so average
    return (Sum(idle, (Probability(idle), *product)),) if idle else product


def _narrowings(graph: ADMG, whole: Nodes, target: Nodes) -> list[Nodes]:
    """From a c-component of the graph down to the target, by taking its ancestors and its c-component in turn."""
    plan = [whole]
    while True:
        ancestors = _closure(target, graph.parents, plan[-1])
        if ancestors == target:
            return [*plan, target]
        if ancestors == plan[-1]:
            raise _hedge(graph, ancestors, target)
        plan += [ancestors, _closure(target, graph.spouses, ancestors)]
        _require_room(len(plan), whole)


def _observed_kernels(graph: ADMG, c_component: Nodes) -> dict[str, Term]:
    """P(v | everything earlier) for each member, keeping only the conditions that the graph says can matter."""
    _require_room(len(c_component), c_component)
    kernels: dict[str, Term] = {}
    for name in graph.in_order(c_component):
        linked = _closure([name], graph.spouses, kernels.keys())
        blanket = linked.union(*map(graph.parents, linked)) - {name}
        kernels[name] = Probability([name], graph.in_order(blanket))
    return kernels


def _c_factor(graph: ADMG, plan: list[Nodes], kernels: dict[str, Term]) -> Product:
    """The distribution of a plan's target when all else is set, from the kernels of its first c-component."""

    def marginal(keep: Set[str]) -> Product:
        return summed([name for name in kernels if name not in keep], kernels.values())

    for ancestors, c_component in zip(plan[1::2], plan[2::2], strict=False):
        order = graph.in_order(ancestors)
        kernels = {
            name: normalised([name], marginal(set(order[: place + 1])))
            for place, name in enumerate(order)
            if name in c_component
        }
    return marginal(plan[-1])


def _require_room(members: int, c_component: Nodes) -> None:
    """The kernel of each member may name every other one, and a parent of each."""
    largest = math.isqrt(MAX_OBJECTS // 2)
    if members > largest:
        raise WouldaError(
            f"Neither door is open, and hidden causes link {len(c_component):,} variables into one c-component; "
            f"formulas are written for at most {largest}. Hide variables that you do not need with graph.project(keep)."
        )


def _closure(start: Iterable[str], neighbours: Callable[[str], Iterable[str]], within: Set[str]) -> Nodes:
    return frozenset(reach(start, lambda node: [other for other in neighbours(node) if other in within]))


def _hedge(graph: ADMG, outer: Nodes, inner: Nodes) -> NotIdentifiable:
    error = NotIdentifiable(
        f"Hidden causes link {listing(graph.in_order(outer))}, and arrows among these lead from each of them to "
        f"{listing(graph.in_order(inner))} (a hedge), so two models can agree on all observations and differ on this "
        "effect. Measure a confounder or a mediator, run an experiment, or settle for bounds."
    )
    error.hedge = (outer, inner)
    return error
