"""The causal diagram."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

from woulda.errors import WouldaError, listing
from woulda.scm_core.graphs import identification, intervention_sets, separation
from woulda.scm_core.graphs.dot import Diagram
from woulda.scm_core.graphs.formula import Formula
from woulda.scm_core.graphs.intervention_sets import MOST_SETS
from woulda.scm_core.graphs.notation import read_graph, written
from woulda.scm_core.graphs.walks import Neighbours, causal_order, reach

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from woulda.scm_core.graphs.drawing import Drawing

Names = str | Iterable[str]
MOST_CONFOUNDED = 1_000_000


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
        self._nodes = causal_order(Neighbours(names, self._directed), "The graph has")
        self._place = {node: place for place, node in enumerate(self._nodes)}
        self._parents = Neighbours(self._nodes, self._directed)
        self._children = Neighbours(self._nodes, [(b, a) for a, b in self._directed])
        self._spouses = Neighbours(self._nodes, {*arcs, *((b, a) for a, b in arcs)})

    @classmethod
    def parse(cls, text: str) -> Graph:
        """Read edges (`->`, `<-`, `<->`, or chains of them) and lone names, parted by `;` or new lines.

        DOT and dagitty text is read too. Its latent nodes are projected out.

        >>> Graph.parse("X <- Z -> Y; prev(Y) -> X")
        Graph.parse('Z -> Y; Z -> X; prev(Y) -> X')
        >>> Graph.parse("dag { U [latent] U -> {X Y} X -> Y }")
        Graph.parse('X -> Y; X <-> Y')
        """
        return _without_latents(read_graph(text))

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
        return self._parents[name]

    def children(self, name: str) -> tuple[str, ...]:
        """The direct effects of a variable, in causal order."""
        return self._children[name]

    def spouses(self, name: str) -> tuple[str, ...]:
        """The variables that share a hidden cause with this one, in causal order."""
        return self._spouses[name]

    def ancestors(self, names: Names) -> frozenset[str]:
        """The given variables and all their causes."""
        return frozenset(reach(self._set(names), self._parents.__getitem__))

    def descendants(self, names: Names) -> frozenset[str]:
        """The given variables and all their effects."""
        return frozenset(reach(self._set(names), self._children.__getitem__))

    def in_order(self, names: Names) -> tuple[str, ...]:
        """The given variables in causal order."""
        return tuple(sorted(self._set(names), key=self._place.__getitem__))

    def with_edges(self, edges: Names) -> Graph:
        """This graph and more edges between its nodes, written as for `parse`, in one text or a list of texts."""
        directed, bidirected = [*self._directed], [*self._bidirected]
        for text in _listed(edges):
            diagram = read_graph(text)
            if shown := [name for name in diagram.latent if name in self._place]:
                raise WouldaError(f"{listing(shown)} cannot be both latent and in the graph. Hide it in the model.")
            added = _without_latents(diagram)
            self._set(added.nodes)
            directed += added.directed
            bidirected += added.bidirected
        return Graph(self._nodes, directed, bidirected)

    def cut(self, into: Names = (), out_of: Names = ()) -> Graph:
        """This graph without the edges into some variables, as after setting them, or without those out of some.

        >>> Graph.parse("Z -> X -> Y; X <-> Y").cut(into="X")
        Graph.parse('X -> Y; Z')
        """
        heads, tails = self._set(into), self._set(out_of)
        directed = [(a, b) for a, b in self._directed if a not in tails and b not in heads]
        return Graph(self._nodes, directed, filter(heads.isdisjoint, self._bidirected))

    def subgraph(self, keep: Names) -> Graph:
        """The kept variables and the edges between them. Paths through the rest are lost, unlike in `project`."""
        kept = self._set(keep)
        if len(kept) == len(self._nodes):
            return self
        directed, bidirected = filter(kept.issuperset, self._directed), filter(kept.issuperset, self._bidirected)
        return Graph(self.in_order(kept), directed, bidirected)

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
        bidirected: set[tuple[str, str]] = set()  # Most are in it both ways round.
        for left, right in sides:
            if max(len(bidirected), len(left) * len(right)) > 2 * MOST_CONFOUNDED:
                raise too_confounded()
            bidirected.update((a, b) for a in left for b in right if a != b)
        return Graph(self.in_order(kept), directed, bidirected)

    def d_separated(self, a: Names, b: Names, given: Names = ()) -> bool:
        """Whether the graph implies that `a` and `b` are independent, given some variables. Pearl (2009), 1.2.3.

        >>> collider = Graph.parse("A -> C <- B")
        >>> collider.d_separated("A", "B"), collider.d_separated("A", "B", given="C")
        (True, False)
        """
        return separation.d_separated(self, *self._roles(a, b, given))

    def backdoor(self, treatment: Names, outcome: Names, among: Names | None = None) -> frozenset[str] | None:
        """A minimal set to adjust for, taken from `among`, or None if there is none. Pearl (2009), 3.3.1.

        >>> Graph.parse("X <- Z -> Y; X -> Y").backdoor("X", "Y")
        frozenset({'Z'})
        """
        causes, effects = self._roles(treatment, outcome)
        return separation.backdoor(self, causes, effects, self._or_all(among))

    def is_backdoor(self, treatment: Names, outcome: Names, adjust: Names) -> bool:
        """Whether a set meets the back-door criterion."""
        return separation.is_backdoor(self, *self._roles(treatment, outcome, adjust))

    def frontdoor(self, treatment: Names, outcome: Names, among: Names | None = None) -> frozenset[str] | None:
        """A minimal front-door set, taken from `among`, or None if there is none. Pearl (2009), 3.3.2.

        >>> Graph.parse("X -> K -> Y; X <-> Y").frontdoor("X", "Y")
        frozenset({'K'})
        """
        causes, effects = self._roles(treatment, outcome)
        return separation.frontdoor(self, causes, effects, self._or_all(among))

    def is_frontdoor(self, treatment: Names, outcome: Names, mediators: Names) -> bool:
        """Whether a set meets the front-door criterion."""
        return separation.is_frontdoor(self, *self._roles(treatment, outcome, mediators))

    def identify(self, outcome: Names, do: Names, given: Names = ()) -> Formula:
        """P(outcome | do(...), given) as a formula over observations, or an error that says why none exists.

        The method is complete. Shpitser and Pearl (2006), "Identification of Conditional Interventional Distributions".

        >>> Graph.parse("X -> K -> Y; X <-> Y").identify("Y", do="X")
        P(Y | do(X)) = sum_{K} P(K | X) sum_{X'} P(Y | X', K) P(X')
        """
        if not self._set(outcome := _listed(outcome)):
            raise WouldaError("An effect needs an outcome. Name at least one variable.")
        return identification.identify(self, *self._roles(outcome, do, given))

    def minimal_intervention_sets(
        self, reward: str, manipulable: Names | None = None, limit: int = MOST_SETS
    ) -> set[frozenset[str]]:
        """The sets in which every variable still affects the reward when all are set. Lee and Bareinboim (2018).

        >>> sorted(map(sorted, Graph.parse("Z -> X -> Y").minimal_intervention_sets("Y")))
        [[], ['X'], ['Z']]
        """
        return intervention_sets.minimal_intervention_sets(self, reward, self._or_all(manipulable), limit)

    def pomis(self, reward: str, manipulable: Names | None = None, limit: int = MOST_SETS) -> set[frozenset[str]]:
        """The minimal sets that hold the best intervention in some model with this graph. Lee and Bareinboim (2018).

        >>> sorted(map(sorted, Graph.parse("Z -> X -> Y; X <-> Y").pomis("Y")))
        [['X'], ['Z']]
        """
        return intervention_sets.pomis(self, reward, self._or_all(manipulable), limit)

    def statements(self) -> list[str]:
        """Each edge, and each variable that has none, as `parse` reads it."""
        edges = [(a, "->", b) for a in self._nodes for b in self._children[a]]
        edges += [(a, "<->", b) for a in self._nodes for b in self._spouses[a] if self._place[a] < self._place[b]]
        lone = [v for v in self._nodes if not (self._parents[v] or self._children[v] or self._spouses[v])]
        return [*(f"{written(a)} {arrow} {written(b)}" for a, arrow, b in edges), *map(written, lone)]

    def to_networkx(self) -> Any:
        """A `networkx.DiGraph`, in which each `<->` is one more node, with `hidden=True` and two children."""
        import networkx

        digraph = networkx.DiGraph()
        digraph.add_nodes_from(self._nodes, hidden=False)
        digraph.add_edges_from(sorted(self._directed))
        for a, b in sorted(map(self.in_order, self._bidirected)):
            cause = f"U({a}, {b})"
            while cause in digraph:
                cause += "'"
            digraph.add_node(cause, hidden=True)
            digraph.add_edges_from([(cause, a), (cause, b)])
        return digraph

    @classmethod
    def from_networkx(cls, digraph: Any) -> Graph:
        """The graph of a `networkx.DiGraph`, with its nodes that have `hidden=True` projected out.

        >>> Graph.from_networkx(Graph.parse("X -> Y; X <-> Y").to_networkx())
        Graph.parse('X -> Y; X <-> Y')
        """
        if not (hasattr(digraph, "is_directed") and digraph.is_directed()):
            raise WouldaError(
                f"A causal graph needs directed edges. Pass a networkx.DiGraph, not a {type(digraph).__name__}."
            )
        if len(set(map(str, digraph))) < len(digraph):
            raise WouldaError("Two nodes have the same name when written as text, as 1 and '1' do. Rename one.")
        whole = cls(map(str, digraph), [(str(a), str(b)) for a, b in digraph.edges()])
        return whole.project(str(node) for node, hidden in digraph.nodes(data="hidden") if not hidden)

    def plot(self, ax: Axes | None = None, highlight: Names = ()) -> Axes:
        """Draw with matplotlib: causes to the left, and hidden common causes as dashed arcs."""
        return self._drawing(highlight).plot(ax)

    def draw(self, path: str | Path | None = None, highlight: Names = ()) -> Drawing:
        """The picture, which shows itself in a notebook. A path to a .png, .svg or .pdf file saves it too."""
        drawing = self._drawing(highlight)
        if path is not None:
            drawing.save(path)
        return drawing

    def _repr_svg_(self) -> str | None:
        from woulda.scm_core.graphs.drawing import drawable

        return self._drawing(()).svg() if drawable(self) else None

    _repr_html_ = _repr_svg_

    def _drawing(self, highlight: Names) -> Drawing:
        from woulda.scm_core.graphs.drawing import Drawing

        return Drawing(self, self._set(highlight))

    def _set(self, names: Names) -> frozenset[str]:
        listed = _listed(names)
        for name in listed:
            self._parents[name]  # refuses an unknown name
        return frozenset(listed)

    def _or_all(self, names: Names | None) -> frozenset[str]:
        return frozenset(self._nodes) if names is None else self._set(names)

    def _roles(self, *roles: Names) -> list[frozenset[str]]:
        sets = [self._set(names) for names in roles]
        for first, second in combinations(sets, 2):
            if shared := first & second:
                raise WouldaError(f"{listing(sorted(shared))} cannot have two roles in one question. Name it once.")
        return sets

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
        return "; ".join(self.statements())

    def __repr__(self) -> str:
        return f"Graph.parse({str(self)!r})"


def too_confounded() -> WouldaError:
    """The error for a graph with more than `MOST_CONFOUNDED` bidirected edges."""
    return WouldaError(
        f"Hidden causes or earlier steps confound over {MOST_CONFOUNDED:,} pairs of variables. Keep the causes that "
        "many share in the graph (in a model, list them under [equations]), or join variables into lists."
    )


def _without_latents(diagram: Diagram) -> Graph:
    whole = Graph(diagram.nodes, diagram.directed, diagram.bidirected)
    return whole.project(set(diagram.nodes).difference(diagram.latent))


def _pair(edge: Iterable[str]) -> tuple[str, str]:
    ends = () if isinstance(edge, str) else tuple(edge)
    if len(ends) != 2:
        raise WouldaError(f"An edge is a pair of names, not {edge!r}. To read text, use Graph.parse.")
    return ends[0], ends[1]


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
