"""The causal diagram."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping

from woulda.errors import WouldaError, suggest
from woulda.scm_core.graphs.notation import read_edges, written
from woulda.scm_core.graphs.walks import reach

Names = str | Iterable[str]


class Graph:
    """A causal diagram: `a -> b` is a direct effect, and `a <-> b` a hidden common cause. Immutable.

    Pearl (2009), "Causality", chapter 3, calls it semi-Markovian.

    >>> graph = Graph.parse("X -> K -> Y; X <-> Y")
    >>> graph.nodes, graph.parents("Y")
    (('X', 'K', 'Y'), ('K',))
    """

    def __init__(
        self,
        nodes: Iterable[str] = (),
        directed: Iterable[Iterable[str]] = (),
        bidirected: Iterable[Iterable[str]] = (),
    ) -> None:
        if isinstance(nodes, str):
            raise WouldaError(f"Graph takes a list of names. To read text, use Graph.parse({nodes[:60]!r}).")
        arrows = [_pair(edge) for edge in directed]
        arcs = [_pair(edge) for edge in bidirected]
        names = dict.fromkeys([*nodes, *sorted({end for edge in arrows + arcs for end in edge}, key=str)])
        for name in names:
            if not isinstance(name, str):
                raise WouldaError(f"A node's name must be a string, not {name!r}. Write {str(name)!r}.")
        for a, b in arcs:
            if a == b:
                raise WouldaError(f"The edge {a} <-> {b} joins a variable to itself. Remove it.")
        self._directed = frozenset(arrows)
        self._bidirected = frozenset(map(frozenset, arcs))
        self._nodes = _causal_order(list(names), self._directed)
        self._parents = _neighbours(self._nodes, self._directed)
        self._children = _neighbours(self._nodes, [(b, a) for a, b in self._directed])
        self._spouses = _neighbours(self._nodes, {*arcs, *((b, a) for a, b in arcs)})

    @classmethod
    def parse(cls, text: str) -> Graph:
        """Read edges (`->`, `<-`, `<->`, or chains of them) and lone names, parted by `;` or new lines.

        >>> Graph.parse("X <- Z -> Y; prev(Y) -> X")
        Graph.parse('Z -> Y; Z -> X; prev(Y) -> X')
        """
        return cls(*read_edges(text))

    @property
    def nodes(self) -> tuple[str, ...]:
        """Every name, causes first, and otherwise in the order given."""
        return self._nodes

    @property
    def directed(self) -> frozenset[tuple[str, str]]:
        """The (parent, child) pairs."""
        return self._directed

    @property
    def bidirected(self) -> frozenset[frozenset[str]]:
        """The pairs that share a hidden cause."""
        return self._bidirected

    def parents(self, name: str) -> tuple[str, ...]:
        """The direct causes of a variable, in causal order."""
        return self._parents[self._known(name)]

    def children(self, name: str) -> tuple[str, ...]:
        """The direct effects of a variable, in causal order."""
        return self._children[self._known(name)]

    def spouses(self, name: str) -> tuple[str, ...]:
        """The variables that share a hidden cause with this one, in causal order."""
        return self._spouses[self._known(name)]

    def ancestors(self, names: Names) -> frozenset[str]:
        """The given variables and all their causes."""
        return frozenset(reach(self._set(names), self._parents.__getitem__))

    def descendants(self, names: Names) -> frozenset[str]:
        """The given variables and all their effects."""
        return frozenset(reach(self._set(names), self._children.__getitem__))

    def with_edges(self, edges: Names) -> Graph:
        """This graph and more edges between its nodes, written as for `parse`, in one text or a list of texts."""
        names, directed, bidirected = read_edges(edges if isinstance(edges, str) else "\n".join(edges))
        self._set(names)
        return Graph(self._nodes, [*self._directed, *directed], [*self._bidirected, *bidirected])

    def project(self, keep: Names) -> Graph:
        """The graph of the kept variables, when the rest are hidden. Verma and Pearl (1990).

        >>> Graph.parse("U -> X -> M -> Y; U -> Y").project(["X", "Y"])
        Graph.parse('X -> Y; X <-> Y')
        """
        kept = self._set(keep)
        if len(kept) == len(self._nodes):
            return self
        shows_in: dict[str, set[str]] = {}  # the first kept variable on each path that starts at a node
        for node in reversed(self._nodes):
            shows_in[node] = {node} if node in kept else set().union(*(shows_in[c] for c in self._children[node]))
        directed = {(a, end) for a, b in self._directed if a in kept for end in shows_in[b]}
        forks = [(node, node) for node in self._nodes if node not in kept and kept.issuperset(self._parents[node])]
        sides = {(frozenset(shows_in[a]), frozenset(shows_in[b])) for a, b in [*forks, *self._bidirected]}
        bidirected = {(a, b) for left, right in sides for a in left for b in right if a != b}
        return Graph([node for node in self._nodes if node in kept], directed, bidirected)

    def _known(self, name: str) -> str:
        if name not in self._parents:
            raise WouldaError(f"The graph has no variable {name!r}. {suggest(name, self._nodes)}")
        return name

    def _set(self, names: Names) -> frozenset[str]:
        return frozenset(map(self._known, [names] if isinstance(names, str) else names))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Graph):
            return NotImplemented
        edges = (self._directed, self._bidirected)
        return self._parents.keys() == other._parents.keys() and edges == (other._directed, other._bidirected)

    def __hash__(self) -> int:
        return hash((frozenset(self._nodes), self._directed, self._bidirected))

    def __reduce__(self) -> tuple[object, ...]:
        return Graph, (self._nodes, sorted(self._directed), sorted(map(sorted, self._bidirected)))

    def __str__(self) -> str:
        place = {node: i for i, node in enumerate(self._nodes)}
        edges = [(a, "->", b) for a in self._nodes for b in self._children[a]]
        edges += [(a, "<->", b) for a in self._nodes for b in self._spouses[a] if place[a] < place[b]]
        lone = [v for v in self._nodes if not (self._parents[v] or self._children[v] or self._spouses[v])]
        return "; ".join([*(f"{written(a)} {arrow} {written(b)}" for a, arrow, b in edges), *map(written, lone)])

    def __repr__(self) -> str:
        return f"Graph.parse({str(self)!r})"


def _pair(edge: Iterable[str]) -> tuple[str, str]:
    ends = () if isinstance(edge, str) else tuple(edge)
    if len(ends) != 2:
        raise WouldaError(f"An edge is a pair of names, not {edge!r}. To read text, use Graph.parse.")
    return ends[0], ends[1]


def _neighbours(nodes: Iterable[str], edges: Iterable[tuple[str, str]]) -> dict[str, tuple[str, ...]]:
    """For each node, the tails of the edges that point at it, in the order of `nodes`."""
    heads: dict[str, list[str]] = {node: [] for node in nodes}
    tails: dict[str, list[str]] = {node: [] for node in heads}
    for tail, head in edges:
        heads[tail].append(head)
    for tail in heads:
        for head in heads[tail]:
            tails[head].append(tail)
    return {node: tuple(found) for node, found in tails.items()}


def _causal_order(names: list[str], edges: frozenset[tuple[str, str]]) -> tuple[str, ...]:
    """Kahn's sort, always taking the earliest name that is ready."""
    place = {name: i for i, name in enumerate(names)}
    parents = _neighbours(names, edges)
    children = _neighbours(names, [(b, a) for a, b in edges])
    waiting = {name: len(parents[name]) for name in names}
    ready = [place[name] for name in names if not waiting[name]]
    order = []
    while ready:
        order.append(names[heapq.heappop(ready)])
        for child in children[order[-1]]:
            waiting[child] -= 1
            if not waiting[child]:
                heapq.heappush(ready, place[child])
    if len(order) < len(names):
        stuck = {name: [p for p in parents[name] if waiting[p]] for name in names if waiting[name]}
        raise WouldaError(
            f"The graph has a cycle: {' -> '.join(_cycle(stuck))}. "
            "Remove one of these edges, or write prev(V) for an effect that takes a step."
        )
    return tuple(order)


def _cycle(parents: Mapping[str, list[str]]) -> list[str]:
    """A cycle among nodes that all have a parent."""
    path: dict[str, int] = {}
    node = next(iter(parents))
    while node not in path:
        path[node] = len(path)
        node = parents[node][0]
    return [node, *reversed(list(path)[path[node] :])]
