"""Graphs to and from networkx, which has no bidirected edges: a hidden node stands for each."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from woulda.errors import WouldaError

if TYPE_CHECKING:
    from woulda.scm_core.graphs.graph import Graph


def to_networkx(graph: Graph) -> Any:
    """A DiGraph with the same d-separations among the graph's variables."""
    import networkx

    digraph = networkx.DiGraph()
    digraph.add_nodes_from(graph.nodes, hidden=False)
    digraph.add_edges_from(sorted(graph.directed))
    for a, b in sorted(map(graph.in_order, graph.bidirected)):
        cause = f"U({a}, {b})"
        while cause in digraph:
            cause += "'"
        digraph.add_node(cause, hidden=True)
        digraph.add_edges_from([(cause, a), (cause, b)])
    return digraph


def from_networkx(digraph: Any) -> tuple[list[str], list[tuple[str, str]], list[str]]:
    """The names, edges and observed names of a DiGraph."""
    if not (hasattr(digraph, "is_directed") and digraph.is_directed()):
        raise WouldaError(
            f"A causal graph needs directed edges. Pass a networkx.DiGraph, not a {type(digraph).__name__}."
        )
    names = [str(node) for node in digraph]
    if len(set(names)) < len(names):
        raise WouldaError("Two nodes have the same name when written as text, as 1 and '1' do. Rename one.")
    observed = [str(node) for node, hidden in digraph.nodes(data="hidden") if not hidden]
    return names, [(str(a), str(b)) for a, b in digraph.edges()], observed
