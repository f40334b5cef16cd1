"""Complete identification of causal effects, from one distribution or from several.

The general case is the algorithm of Tian and Pearl (2002), "A General Identification Condition for Causal Effects",
in loops, so a graph's depth is no limit. Conditions are handled as in IDC of Shpitser and Pearl (2006). With several
sources, each c-factor comes from the first that can give it, as in Lee, Correa and Bareinboim (2020), "General
Transportability: Synthesizing Observations and Experiments from Heterogeneous Domains".
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeAlias

from woulda._base.limits import MAX_OBJECTS
from woulda.errors import WouldaError, listing
from woulda.scm_core.graphs import separation
from woulda.scm_core.graphs.admg import ADMG, Nodes
from woulda.scm_core.graphs.terms import (
    OBSERVED,
    TARGET,
    Distribution,
    LatexWriter,
    Probability,
    Product,
    Sum,
    Term,
    TextWriter,
    free,
    mentions,
    normalised,
    summed,
)
from woulda.scm_core.walks import reach

if TYPE_CHECKING:
    import polars as pl

    from woulda._base.tables import TableLike
    from woulda.scm_core.base import BaseSCM
    from woulda.scm_core.graphs.evaluation import EffectTable

Evidence: TypeAlias = "TableLike | BaseSCM | Mapping[str, TableLike | BaseSCM]"
Experiments: TypeAlias = (
    "Mapping[str, TableLike | BaseSCM] | Mapping[tuple[str, ...], TableLike | BaseSCM]"
    " | Mapping[str | tuple[str, ...], TableLike | BaseSCM]"
)
Weights: TypeAlias = "str | Iterable[float] | Mapping[str, str | Iterable[float]] | None"

_MARK, _DOMAIN = "@mark", "@domain"  # nodes that no variable is named after


@dataclass(frozen=True, eq=False, repr=False)
class Formula:
    """P(outcome | do, given) in terms of distributions that are known. `Graph.identify` makes one.

    One from `SelectionDiagram.identify` is evaluated on a dict, with a table or a model for each of its `sources`. A
    model is randomised as its source says. `weight` is then a column of every table, or a dict by source too.

    Args:
        outcome: The variables whose distribution it gives.
        do: The variables that are set.
        given: The variables that are conditioned on.
        method: How it was found: "back door", "front door", "transport formula", "do-calculus" or "no effect".
        product: The terms of its right-hand side.
        domains: The names of all the sources that it could have read, if it is from a selection diagram.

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
    domains: tuple[str, ...] = ()

    @property
    def sources(self) -> tuple[str, ...]:
        """The `domains` that it reads."""
        read = {source.name for source in mentions(self.product)}
        return tuple(name for name in self.domains if name in read)

    def table(self, data: Evidence, weight: Weights = None) -> pl.DataFrame:
        """Evaluate it at every combination of values.

        Args:
            data: A table of rows or its file, or a finite `SCM`, of which only the observed distribution is used.
            weight: The name of a column of counts or probabilities, or one such number for each row.

        Returns:
            A column for each variable, and one of `probability`, which is null where positivity fails.
        """
        return self._evaluated(data, weight).table()

    def probability(self, data: Evidence, at: Mapping[str, object], weight: Weights = None) -> float:
        """Evaluate it at one combination of values. It is an error if positivity fails there.

        Args:
            data: A table of rows or its file, or a finite `SCM`, of which only the observed distribution is used.
            at: A value for each outcome, treatment and condition.
            weight: The name of a column of counts or probabilities, or one such number for each row.

        Returns:
            The plug-in probability.
        """
        return self._evaluated(data, weight).probability(at)

    def mean(self, data: Evidence, at: Mapping[str, object], weight: Weights = None) -> float:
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
        effect = writer.effect(self.outcome, self.do, self.given, TARGET if self.domains else "")
        return f"{effect} = {writer.product(self.product, primes)}"

    def _evaluated(self, data: Evidence, weight: Weights) -> EffectTable:
        from woulda.scm_core.graphs.evaluation import EffectTable, Known  # It loads polars.

        known = Known.read_by(self.product, self.domains, data, weight)
        return EffectTable(self.product, self.do + self.given, self.outcome, known)


class NotIdentifiable(WouldaError):
    """What is known does not determine an effect. For one distribution, `hedge` holds two nested sets that show why."""

    hedge: tuple[Nodes, Nodes]


def identify(
    graph: ADMG, outcome: Nodes, do: Nodes, given: Nodes, sources: Sequence[Distribution] = (OBSERVED,)
) -> Formula:
    """The formula for P(outcome | do, given) in the target, whose observations are the first of the `sources`."""
    if not outcome:
        raise WouldaError("An effect needs an outcome. Name at least one variable.")
    y, x, z = graph.in_order(outcome), graph.in_order(do), graph.in_order(given)
    for name in z:  # rule 2 of the do-calculus: seeing it is the same as setting it
        moved = frozenset([name])
        if separation.d_separated(graph.cut(into=do, out_of=name), moved, outcome, (do | given) - moved):
            do |= moved
            given -= moved
    domains = tuple(source.name for source in sources if source.name)
    try:
        method, product = _effect(graph, outcome | given, do, sources)
    except NotIdentifiable as error:
        verdict = "has no formula in these sources" if domains else "is not identifiable from observations"
        error.args = (f"{TextWriter().effect(y, x, z, sources[0].name)} {verdict}. {error}",)
        raise
    if given:
        product = (normalised(y, product),)
    return Formula(y, x, z, method, product, domains)


def _effect(graph: ADMG, outcome: Nodes, do: Nodes, sources: Sequence[Distribution]) -> tuple[str, Product]:
    """The method that identifies P(outcome | do), and its formula. The textbook's are tried first."""
    do &= graph.cut(into=do).ancestors(outcome)  # rule 3: the others have no effect
    graph = graph.subgraph(graph.ancestors(outcome))
    for source in sources:
        if source.among(outcome | do) == outcome | do:
            found = _by_doors(graph, outcome, do, source) or _by_reweighting(graph, outcome, do, source, sources[0])
            if found:
                return found
    return "do-calculus", _by_c_components(graph, outcome, do, sources)


def _by_doors(graph: ADMG, outcome: Nodes, do: Nodes, source: Distribution) -> tuple[str, Product] | None:
    """The formula of an open door, in a source that is the target as far as the graph goes."""
    if not (source.differs | source.do).isdisjoint(graph.nodes):
        return None
    p = partial(Probability, source=source)
    measured = source.among(graph.nodes)
    y, x = graph.in_order(outcome), graph.in_order(do)
    if not do:
        return "no effect", (p(y),)
    adjust = separation.backdoor(graph, do, outcome, measured)
    if adjust is not None:
        z = graph.in_order(adjust)
        return "back door", (Sum(z, (p(y, x + z), p(z))) if z else p(y, x),)
    mediators = separation.frontdoor(graph, do, outcome, measured)
    if mediators:
        z = graph.in_order(mediators)
        return "front door", (Sum(z, (p(z, x), Sum(x, (p(y, x + z), p(x))))),)
    return None


def _by_reweighting(
    graph: ADMG, outcome: Nodes, do: Nodes, source: Distribution, target: Distribution
) -> tuple[str, Product] | None:
    """A trial of the same treatment, in strata that separate what differs from the outcome, weighted as the target's.

    Such strata close the back doors of a node that hangs on the selection node (Pearl and Bareinboim, 2011).
    """
    if not do <= source.do:
        return None
    active = _closure(outcome, graph.parents, frozenset(graph.nodes) - do)
    if not active.isdisjoint(source.do):
        return None
    rest = graph.subgraph(active)
    marks = [(_MARK, name) for name in (_DOMAIN, *(source.differs & active))]
    marked = ADMG(rest.nodes, [*rest.directed, *marks], rest.bidirected)
    allowed = target.among(source.among(active - graph.descendants(do)))
    strata = separation.backdoor(marked, frozenset([_DOMAIN]), outcome, allowed)
    if strata is None:
        return None
    w = graph.in_order(strata)
    trial = Probability(graph.in_order(outcome), graph.in_order(do) + w, source)
    return "transport formula", (Sum(w, (trial, Probability(w, (), target))) if w else trial,)


def _by_c_components(graph: ADMG, outcome: Nodes, do: Nodes, sources: Sequence[Distribution]) -> Product:
    """The effect is a product over the c-components of what still leads to the outcome. Each is identified alone."""
    kept = outcome.union(do, *(source.among(graph.nodes) for source in sources))
    whole, graph = graph, graph.project(kept)
    suppliers = [_Supplier(graph, source, _first_effects(whole, source.differs, kept)) for source in sources]
    active = _closure(outcome, graph.parents, kept - do)
    plans: list[tuple[_Supplier, list[Nodes]]] = []
    done: set[str] = set()
    for name in graph.in_order(active):
        if name not in done:
            c_component = _closure([name], graph.spouses, active)
            done |= c_component
            plans.append(_first_plan(graph, c_component, suppliers))
    product = summed(graph.in_order(active - outcome), [term for each, plan in plans for term in each.c_factor(plan)])
    idle = free(product) - outcome - do  # any of their values gives the same answer, so average
    if not idle:
        return product
    weights = []
    left = idle
    for source, names in mentions(product).items():
        if left & names:
            weights.append(Probability(graph.in_order(left & names), (), source))
            left -= names
    return (Sum(graph.in_order(idle), (*weights, *product)),)


def _causes(graph: ADMG, names: Nodes) -> Nodes:
    return names.union(*map(graph.parents, names)) - names


def _first_effects(graph: ADMG, names: Nodes, kept: Nodes) -> Nodes:
    """The variables that stand for some others once only the `kept` ones are left."""
    start = names.intersection(graph.nodes)
    return kept.intersection(reach(start, lambda name: () if name in kept else graph.children(name)))


class _Supplier:
    """The c-factors that one source can give. The mechanisms of `differs` may be other than the target's there."""

    def __init__(self, graph: ADMG, source: Distribution, differs: Nodes) -> None:
        self.source = source
        self._target = graph
        self._differs = differs
        self._kernels: dict[Nodes, dict[str, Term]] = {}

    @cached_property
    def graph(self) -> ADMG:
        """The graph of its distribution."""
        graph = self._target
        randomised = self.source.do.intersection(graph.nodes)
        return (graph.cut(into=randomised) if randomised else graph).project(self.source.among(graph.nodes))

    @cached_property
    def _nodes(self) -> Nodes:
        return frozenset(self.graph.nodes)

    def obstacle(self, c_component: Nodes) -> str:
        """What keeps it from giving a c-factor, other than a hedge."""
        needed = c_component | _causes(self._target, c_component)
        for names, why in [
            (c_component & self._differs, "may differ"),
            (c_component & self.source.do, "was randomised"),
            (needed - self.source.among(needed), "was not measured"),
        ]:
            if names:
                return f"{self._target.in_order(names)[0]!r} {why}"
        return ""

    def plan(self, c_component: Nodes) -> list[Nodes]:
        """The narrowings that lead to a c-factor, or else the error of a hedge."""
        return _narrowings(self.graph, _closure(c_component, self.graph.spouses, self._nodes), c_component)

    def c_factor(self, plan: list[Nodes]) -> Product:
        """The formula that a plan leads to, or what a trial shows outright if it randomised all the causes."""
        causes = _causes(self._target, plan[-1])
        if self.source.do and causes <= self.source.do:
            return (Probability(self.graph.in_order(plan[-1]), self.graph.in_order(causes), self.source),)
        if plan[0] not in self._kernels:
            self._kernels[plan[0]] = _observed_kernels(self.graph, plan[0], self.source)
        return _c_factor(self.graph, plan, self._kernels[plan[0]])


def _first_plan(graph: ADMG, c_component: Nodes, suppliers: list[_Supplier]) -> tuple[_Supplier, list[Nodes]]:
    """The first source that gives a c-factor, and how. The error says why each does not."""
    reasons = []
    for supplier in suppliers:
        obstacle = supplier.obstacle(c_component)
        if not obstacle:
            try:
                return supplier, supplier.plan(c_component)
            except NotIdentifiable as error:
                if supplier.source is OBSERVED:
                    raise
                obstacle = f"hidden causes link {listing(graph.in_order(error.hedge[0]))} (a hedge)"
        reasons.append(f"In {supplier.source.name!r}, {obstacle}.")
    members = listing(graph.in_order(c_component))
    causes = graph.in_order(_causes(graph, c_component))
    remedy = f"a trial that randomises {listing(causes)}" if causes else "observations"
    raise NotIdentifiable(
        f"It needs the mechanism of {members}. {' '.join(reasons)} Add {remedy}, from a domain that shares that "
        "mechanism."
    )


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


def _observed_kernels(graph: ADMG, c_component: Nodes, source: Distribution) -> dict[str, Term]:
    """P(v | everything earlier) for each member, keeping only the conditions that the graph says can matter."""
    _require_room(len(c_component), c_component)
    kernels: dict[str, Term] = {}
    for name in graph.in_order(c_component):
        _, blanket = blanket_of(graph, name, kernels.keys())
        kernels[name] = Probability([name], graph.in_order(blanket), source)
    return kernels


def c_component_of(graph: ADMG, name: str, within: Set[str]) -> Nodes:
    """A variable, and those that a chain of `<->` edges `within` some others joins it to."""
    return _closure([name], graph.spouses, within)


def blanket_of(graph: ADMG, name: str, earlier: Set[str]) -> tuple[Nodes, Nodes]:
    """A variable's c-component among the `earlier` ones, and all of those that it can depend on, given the rest."""
    linked = c_component_of(graph, name, earlier)
    return linked, linked.union(*map(graph.parents, linked)) - {name}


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
        "effect. Measure a confounder or a mediator, run an experiment, or settle for `graph.bounds`."
    )
    error.hedge = (outer, inner)
    return error
