"""Complete identification of causal effects.

The general case is the algorithm of Tian and Pearl (2002), "A General Identification Condition for Causal Effects",
in loops, so a graph's depth is no limit. Conditions are handled as in IDC of Shpitser and Pearl (2006).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Set
from typing import TYPE_CHECKING

from woulda.errors import WouldaError, listing
from woulda.scm_core.graphs import separation
from woulda.scm_core.graphs.formula import Formula
from woulda.scm_core.graphs.terms import Probability, Product, Sum, Term, free, normalised, summed
from woulda.scm_core.graphs.walks import reach

if TYPE_CHECKING:
    from woulda.scm_core.graphs.graph import Graph

Nodes = frozenset[str]
MOST_LINKED = 200


class NotIdentifiable(WouldaError):
    """The observed distribution does not determine an effect. `hedge` holds the two nested sets that show why."""

    hedge: tuple[Nodes, Nodes]


def identify(graph: Graph, outcome: Nodes, do: Nodes, given: Nodes) -> Formula:
    """The formula for P(outcome | do, given), by the back or front door where one is open."""
    asked = graph.in_order(outcome), graph.in_order(do), graph.in_order(given)
    for name in asked[2]:  # rule 2 of the do-calculus: seeing it is the same as setting it
        if graph.cut(into=do, out_of=name).d_separated(name, outcome, (do | given) - {name}):
            do, given = do | {name}, given - {name}
    try:
        method, product = _effect(graph, outcome | given, do)
    except NotIdentifiable as error:
        error.args = (f"{Formula.title(*asked)} is not identifiable from observations. {error}",)
        raise
    if given:
        product = (normalised(asked[0], product),)
    return Formula(*asked, method, product)


def _effect(graph: Graph, outcome: Nodes, do: Nodes) -> tuple[str, Product]:
    do &= graph.cut(into=do).ancestors(outcome)  # rule 3: the others have no effect
    graph = graph.subgraph(graph.ancestors(outcome))
    everything, y, x = frozenset(graph.nodes), graph.in_order(outcome), graph.in_order(do)
    if not do:
        return "no effect", (Probability(y),)
    if (adjust := separation.backdoor(graph, do, outcome, everything)) is not None:
        z = graph.in_order(adjust)
        return "back door", (Sum(z, (Probability(y, x + z), Probability(z))) if z else Probability(y, x),)
    if mediators := separation.frontdoor(graph, do, outcome, everything):
        z = graph.in_order(mediators)
        return "front door", (Sum(z, (Probability(z, x), Sum(x, (Probability(y, x + z), Probability(x))))),)
    return "do-calculus", _by_districts(graph, outcome, do)


def _by_districts(graph: Graph, outcome: Nodes, do: Nodes) -> Product:
    """The effect is a product over the districts of what still leads to the outcome, and each is identified alone."""
    active = _closure(outcome, graph.parents, frozenset(graph.nodes) - do)
    everything = frozenset(graph.nodes)
    plans: list[list[Nodes]] = []
    done: set[str] = set()
    for name in graph.in_order(active):
        if name not in done:
            district = _closure([name], graph.spouses, active)
            done |= district
            plans.append(_narrowings(graph, _closure(district, graph.spouses, everything), district))
    observed = {whole: _observed_kernels(graph, whole) for whole in {plan[0] for plan in plans}}
    factors = [term for plan in plans for term in _district_factor(graph, plan, observed[plan[0]])]
    product = summed(graph.in_order(active - outcome), factors)
    idle = graph.in_order(free(product) - outcome - do)  # any of their values gives the same answer, so average
    return (Sum(idle, (Probability(idle), *product)),) if idle else product


def _narrowings(graph: Graph, whole: Nodes, target: Nodes) -> list[Nodes]:
    """From a district of the graph down to the target, by taking its ancestors and then its district, in turn."""
    plan = [whole]
    while (ancestors := _closure(target, graph.parents, plan[-1])) != target:
        if ancestors == plan[-1]:
            raise _hedge(graph, ancestors, target)
        plan += [ancestors, _closure(target, graph.spouses, ancestors)]
        if len(plan) > MOST_LINKED:
            raise _too_linked(whole)
    return [*plan, target]


def _observed_kernels(graph: Graph, district: Nodes) -> dict[str, Term]:
    """P(v | everything earlier) for each member, keeping only the conditions that the graph says can matter."""
    if len(district) > MOST_LINKED:
        raise _too_linked(district)
    kernels: dict[str, Term] = {}
    for name in graph.in_order(district):
        linked = _closure([name], graph.spouses, kernels.keys())
        blanket = linked.union(*map(graph.parents, linked)) - {name}
        kernels[name] = Probability([name], graph.in_order(blanket))
    return kernels


def _district_factor(graph: Graph, plan: list[Nodes], kernels: dict[str, Term]) -> Product:
    """The distribution of a plan's target when all else is set, from that of its first district, a kernel a member."""

    def marginal(keep: Set[str]) -> Product:
        return summed([name for name in kernels if name not in keep], kernels.values())

    for ancestors, district in zip(plan[1::2], plan[2::2], strict=False):
        order = graph.in_order(ancestors)
        kernels = {
            name: normalised([name], marginal(set(order[: place + 1])))
            for place, name in enumerate(order)
            if name in district
        }
    return marginal(plan[-1])


def _too_linked(district: Nodes) -> WouldaError:
    return WouldaError(
        f"Neither door is open, and hidden causes link {len(district):,} variables into one district; formulas are "
        f"written for at most {MOST_LINKED}. Hide variables that you do not need with graph.project(keep)."
    )


def _closure(start: Iterable[str], neighbours: Callable[[str], Iterable[str]], within: Set[str]) -> Nodes:
    return frozenset(reach(start, lambda node: [other for other in neighbours(node) if other in within]))


def _hedge(graph: Graph, outer: Nodes, inner: Nodes) -> NotIdentifiable:
    error = NotIdentifiable(
        f"Hidden causes link {listing(graph.in_order(outer))}, and arrows among these lead from each of them to "
        f"{listing(graph.in_order(inner))} (a hedge), so two models can agree on all observations and differ on this "
        "effect. Measure a confounder or a mediator, run an experiment, or settle for bounds."
    )
    error.hedge = (outer, inner)
    return error
