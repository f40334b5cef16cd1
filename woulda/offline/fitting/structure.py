"""Which variables each fitted equation reads, so that the model answers interventions as the graph says it must.

Variables joined by `<->` edges form a district. The observed distribution factorises into one term for each variable,
given its district so far and that district's parents. Setting a variable changes the terms of other districts, and
leaves those of its own as they were, provided that none of its children is in it (Tian and Pearl, 2002). So a
confounded variable gets a hidden copy, its natural value, and its own district reads that copy.
"""

from collections.abc import Collection
from itertools import filterfalse

from woulda.errors import WouldaError, listing
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.language.expression import current
from woulda.scm_core.walks import reach


def inputs(graph: Graph, action: str | None) -> dict[str, dict[str, bool]]:
    """For each variable, in causal order: what its equation reads, and whether it reads the natural value."""
    # The fitted steps make the links among `prev` values by themselves, and no equation depends on those links.
    earlier = {name for name in graph.nodes if current(name) != name}
    directed, bidirected = (filterfalse(earlier.issuperset, edges) for edges in (graph.directed, graph.bidirected))
    graph = Graph(graph.nodes, directed, bidirected)
    if lasting := [name for name in graph.in_order(earlier) if graph.spouses(name) or graph.parents(name)]:
        raise WouldaError(
            f"{listing(lasting)} may only be a cause, as in `prev(V) -> W`: a fit has no hidden cause that lasts from "
            "one step to the next. Remove the other edges, or use `woulda evaluate`."
        )
    for name in [action] if action else graph.nodes:
        if tied := [child for child in graph.children(name) if child in _district(graph, name, graph.nodes)]:
            raise WouldaError(
                f"Hidden causes link {name!r} to its own effect {listing(tied)}, so many models fit the data equally "
                f"well and disagree on what setting {name!r} does. `woulda evaluate` gives bounds that hold for all."
            )
    later = graph.descendants(action) if action else frozenset()
    found: dict[str, dict[str, bool]] = {}
    for name in sorted(graph.nodes, key=lambda name: name in later):
        district = _district(graph, name, {*found, name})
        reads = {other for member in district for other in (member, *graph.parents(member))}
        natural = _district(graph, name, graph.nodes) - set(graph.parents(name))
        found[name] = {other: other in natural for other in found if other in reads}
    return {name: reads for name, reads in found.items() if current(name) == name}


def _district(graph: Graph, name: str, among: Collection[str]) -> set[str]:
    return set(reach([name], lambda member: [spouse for spouse in graph.spouses(member) if spouse in among]))
