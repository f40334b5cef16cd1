"""The acyclic directed mixed graph (ADMG): its nodes and edges, and the graphs that are cut or projected from it.

The algorithms of this package take an `ADMG`. Users meet its subclass `Graph`, which offers them as methods.
"""

from collections.abc import Iterable
from typing import NoReturn, Self, TypeAlias

from woulda._base.limits import MAX_COMBINATIONS
from woulda.errors import WouldaError, suggest
from woulda.scm_core.walks import causal_order, reach

Names: TypeAlias = str | Iterable[str]  # one variable or several
Nodes: TypeAlias = frozenset[str]
Edge: TypeAlias = tuple[str, str]


class Neighbours(dict[str, tuple[str, ...]]):
    """For each node, the tails of the edges that point at it, in the order of `nodes`."""

    def __init__(self, nodes: Iterable[str], edges: Iterable[Edge]) -> None:
        heads: dict[str, list[str]] = {node: [] for node in nodes}
        tails: dict[str, list[str]] = {node: [] for node in heads}
        for tail, head in edges:
            heads[tail].append(head)
        for tail in heads:
            for head in heads[tail]:
                tails[head].append(tail)
        super().__init__(zip(tails, map(tuple, tails.values()), strict=True))

    def __missing__(self, name: str) -> NoReturn:
        raise WouldaError(f"The graph has no variable {name!r}. {suggest(name, self)}")


class ADMG:
    """Variables, with directed edges that form no cycle, and bidirected ones. It never changes."""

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
        self._nodes = causal_order(Neighbours(names, self._directed), "The graph has")
        self._place = {node: place for place, node in enumerate(self._nodes)}
        self._parents = Neighbours(self._nodes, self._directed)
        self._children = Neighbours(self._nodes, [(b, a) for a, b in self._directed])
        self._spouses = Neighbours(self._nodes, {*arcs, *((b, a) for a, b in arcs)})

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
        """The direct causes of a variable.

        Args:
            name: The variable.

        Returns:
            Its parents, in causal order.
        """
        return self._parents[name]

    def children(self, name: str) -> tuple[str, ...]:
        """The direct effects of a variable.

        Args:
            name: The variable.

        Returns:
            Its children, in causal order.
        """
        return self._children[name]

    def spouses(self, name: str) -> tuple[str, ...]:
        """The variables that share a hidden cause with this one.

        Args:
            name: The variable.

        Returns:
            The other ends of its bidirected edges, in causal order.
        """
        return self._spouses[name]

    def ancestors(self, names: Names) -> frozenset[str]:
        """All causes of some variables.

        Args:
            names: One variable or several.

        Returns:
            The variables themselves, and all from which a directed path leads to one.
        """
        return frozenset(reach(self._known(names), self._parents.__getitem__))

    def descendants(self, names: Names) -> frozenset[str]:
        """All effects of some variables.

        Args:
            names: One variable or several.

        Returns:
            The variables themselves, and all to which a directed path leads from one.
        """
        return frozenset(reach(self._known(names), self._children.__getitem__))

    def in_order(self, names: Names) -> tuple[str, ...]:
        """Sort some variables topologically.

        Args:
            names: One variable or several.

        Returns:
            Each of them once, in the order of `nodes`.
        """
        return tuple(sorted(self._known(names), key=self._place.__getitem__))

    def cut(self, into: Names = (), out_of: Names = ()) -> Self:
        """Remove edges, as the rules of the do-calculus do.

        Args:
            into: The variables that lose their incoming and bidirected edges, as when they are set.
            out_of: The variables that lose their outgoing edges.

        Returns:
            The graph without those edges.

        >>> from woulda import Graph
        >>> Graph.parse("Z -> X -> Y; X <-> Y").cut(into="X")
        Graph.parse('X -> Y; Z')
        """
        heads, tails = self._known(into), self._known(out_of)
        directed = [(a, b) for a, b in self._directed if a not in tails and b not in heads]
        return type(self)(self._nodes, directed, filter(heads.isdisjoint, self._bidirected))

    def subgraph(self, keep: Names) -> Self:
        """The induced subgraph. Paths through the other variables are lost, unlike in `project`.

        Args:
            keep: The variables to keep.

        Returns:
            Those variables, and the edges between them.
        """
        kept = self._known(keep)
        if len(kept) == len(self._nodes):
            return self
        directed = filter(kept.issuperset, self._directed)
        bidirected = filter(kept.issuperset, self._bidirected)
        return type(self)(self.in_order(kept), directed, bidirected)

    def project(self, keep: Names) -> Self:
        """The latent projection of Verma and Pearl (1990).

        Args:
            keep: The variables that stay observed.

        Returns:
            Their graph when all others are hidden.

        >>> from woulda import Graph
        >>> Graph.parse("U -> X -> M -> Y; U -> Y").project(["X", "Y"])
        Graph.parse('X -> Y; X <-> Y')
        """
        kept = self._known(keep)
        if len(kept) == len(self._nodes):
            return self
        shows_in: dict[str, set[str]] = {}  # the first kept variable on each path that starts at a node
        for node in reversed(self._nodes):
            shows_in[node] = {node} if node in kept else set().union(*(shows_in[c] for c in self._children[node]))
        directed = {(a, end) for a, b in self._directed if a in kept for end in shows_in[b]}
        forks = [(node, node) for node in self._nodes if node not in kept and kept.issuperset(self._parents[node])]
        sides = {(frozenset(shows_in[a]), frozenset(shows_in[b])) for a, b in [*forks, *self._bidirected]}
        bidirected: set[Edge] = set()  # Most are in it both ways round.
        for left, right in sides:
            require_few_confounded(max(len(bidirected), len(left) * len(right)))
            bidirected.update((a, b) for a in left for b in right if a != b)
        return type(self)(self.in_order(kept), directed, bidirected)

    def _known(self, names: Names) -> Nodes:
        """The names as a set, if the graph has them all."""
        listed = [names] if isinstance(names, str) else list(names)
        for name in listed:
            self._parents[name]  # refuses an unknown name
        return frozenset(listed)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ADMG):
            return NotImplemented
        same_edges = self._directed == other._directed and self._bidirected == other._bidirected
        return same_edges and self._place.keys() == other._place.keys()

    def __hash__(self) -> int:
        return hash((frozenset(self._nodes), self._directed, self._bidirected))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._nodes, sorted(self._directed), sorted(map(sorted, self._bidirected)))


def without_causes(graph: ADMG, name: str, causes: Nodes) -> ADMG:
    """The graph less the arrows from `causes` to one variable. Its order still holds, so it is not built again."""
    smaller = object.__new__(ADMG)
    vars(smaller).update(vars(graph))
    smaller._directed = graph.directed - {(cause, name) for cause in causes}
    smaller._parents, smaller._children = Neighbours((), ()), Neighbours((), ())
    smaller._parents |= graph._parents | {name: tuple(each for each in graph.parents(name) if each not in causes)}
    smaller._children |= graph._children
    smaller._children |= {cause: tuple(each for each in graph.children(cause) if each != name) for cause in causes}
    return smaller


def require_few_confounded(ordered_pairs: int) -> None:
    """Refuse too many bidirected edges, before they are listed. Each is counted both ways round."""
    if ordered_pairs > 2 * MAX_COMBINATIONS:
        raise WouldaError(
            f"Hidden causes or earlier steps confound over {MAX_COMBINATIONS:,} pairs of variables. Keep the causes "
            "that many share in the graph (in a model, list them under [equations]), or join variables into lists."
        )


def _pair(edge: Iterable[str]) -> Edge:
    ends = () if isinstance(edge, str) else tuple(edge)
    if len(ends) != 2:
        raise WouldaError(f"An edge is a pair of names, not {edge!r}. To read text, use Graph.parse.")
    return ends
