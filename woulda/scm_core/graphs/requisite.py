"""What a decision needs to see, and whose rules it needs to know.

Lauritzen and Nilsson (2001), "Representing and Solving Decision Problems with Limited Information"; Koller and Milch
(2003), "Multi-Agent Influence Diagrams for Representing and Solving Games".
"""

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import TypeAlias

from woulda.scm_core.graphs.admg import ADMG, Nodes, without_causes
from woulda.scm_core.graphs.separation import touched_by

Views: TypeAlias = Mapping[str, tuple[str, ...]]
"""What each decision sees."""

_NOTHING: Views = MappingProxyType({})


def rewired(graph: ADMG, views: Views) -> ADMG:
    """The graph under a policy: a decision's only causes are what it sees."""
    directed = [edge for edge in graph.directed if edge[1] not in views]
    directed += [(seen, decision) for decision, view in views.items() for seen in view]
    return ADMG(graph.nodes, directed, filter(views.keys().isdisjoint, graph.bidirected))


def bearing_on(graph: ADMG, decision: str, rewards: Nodes, known: Collection[str]) -> set[str]:
    """What bears on a decision's rewards, given it and `known`. Of `known`, that is the part that is requisite."""
    own = rewards & graph.descendants(decision)
    given = frozenset([decision, *known])
    return touched_by(graph, own, given, graph.ancestors(own | given))


def requisite(graph: ADMG, views: Views, rewards: Nodes, kept: Views = _NOTHING) -> dict[str, tuple[str, ...]]:
    """The views, less every observation that no best policy needs and that is not to be `kept`.

    Dropping one can free others. The order makes no difference to the end, but the last decision first is quickest.
    """
    views = dict(views)
    current = rewired(graph, views)
    waiting = True
    while waiting:
        waiting = False
        for decision in reversed(current.in_order(views)):
            needed = bearing_on(current, decision, rewards, views[decision]).union(kept.get(decision, ()))
            if idle := frozenset(views[decision]) - needed:
                views[decision] = tuple(name for name in views[decision] if name in needed)
                current = without_causes(current, decision, idle)
                waiting = True
    return views


def editable(graph: ADMG, views: Views, rewards: Nodes, taught: Collection[str]) -> Nodes:
    """The variables whose equations do not bear on the best rule of any `taught` decision.

    Each gets a further parent, which stands for an edit. Li, Zhang and Bareinboim (2024), "Causally Aligned Curriculum
    Learning".
    """
    edits = {f"@edit {name}": name for name in graph.nodes if name not in views and name not in rewards}
    marked = rewired(ADMG(graph.nodes, [*graph.directed, *edits.items()], graph.bidirected), views)
    felt = set[str]().union(*(bearing_on(marked, decision, rewards, views[decision]) for decision in taught))
    return frozenset(name for edit, name in edits.items() if edit not in felt)


def reliance(graph: ADMG, views: Views, rewards: Nodes) -> dict[str, set[str]]:
    """For each decision of a `rewired` graph, the others whose rules can change which of its own is best."""
    relies_on = {}
    for decision, view in views.items():
        given = {decision, *view}
        unknown = bearing_on(graph, decision, rewards, view) - given
        causes = graph.ancestors(unknown | given)
        relies_on[decision] = {
            other for other in causes.intersection(views) if not unknown.isdisjoint([other, *views[other]])
        }
    return relies_on
