"""What discovery returns: a graph in which some directions may be unknown, such as a CPDAG or a PAG."""

from __future__ import annotations

import os
import random
from dataclasses import dataclass, replace
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

from woulda._base.arrays import Array
from woulda.errors import WouldaError, listing
from woulda.offline.discovery.marks import CIRCLE, HEAD, TAIL
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.graphs.notation import written
from woulda.scm_core.graphs.separation import is_adjustment
from woulda.scm_core.language.expression import current
from woulda.scm_core.walks import reach

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from woulda.scm_core.graphs.drawing import Drawing

MEANINGS = {
    "--": "one causes the other, and the data do not say which",
    "o-o": "either causes the other, or a hidden cause links them",
    "o->": "the left causes the right, or a hidden cause links them",
    "<->": "a hidden cause links them",
}
_KINDS = {(TAIL, HEAD): "->", (TAIL, TAIL): "--", (HEAD, HEAD): "<->", (CIRCLE, HEAD): "o->", (CIRCLE, CIRCLE): "o-o"}
_DETERMINED = ("->", "<->")
_RIGHTWARD = ("->", "o->")
_EITHER_WAY = ("--", "o-o")


class Edge(NamedTuple):
    """Two variables, and the `kind` of edge from `left` to `right`: "->", "--", "<->", "o->" or "o-o"."""

    left: str
    kind: str
    right: str

    def __str__(self) -> str:
        return f"{written(self.left)} {self.kind} {written(self.right)}"


def edges_of(names: tuple[str, ...], marks: Array) -> tuple[Edge, ...]:
    """The edges that a matrix of marks stands for."""
    edges = []
    for i, j in combinations(range(len(names)), 2):
        if marks[i, j]:
            left, right = (i, j) if (marks[i, j], marks[j, i]) in _KINDS else (j, i)
            edges.append(Edge(names[left], _KINDS[marks[left, right], marks[right, left]], names[right]))
    return tuple(sorted(edges))


@dataclass(frozen=True, repr=False)
class LearnedGraph:
    """The graph that `woulda.discover` found.

    Attributes:
        nodes: The columns that were searched.
        edges: The edges, each with its `left`, `kind` and `right`.
        notes: The assumptions that they rest on, and the tests of those that failed.
        targets: An arrow from each setting to each variable that it was found to change, beyond its known target.

    Examples:
        >>> learned = LearnedGraph(("X", "Y", "Z"), (Edge("X", "->", "Y"), Edge("Y", "--", "Z")))
        >>> learned.compare("X -> Y -> Z")
        {'shd': 1, 'missing': 0, 'extra': 0, 'wrong': 0, 'undetermined': 1, 'sid': 3, 'effects': 6}
    """

    nodes: tuple[str, ...]
    edges: tuple[Edge, ...]
    notes: tuple[str, ...] = ()
    targets: tuple[Edge, ...] = ()

    @property
    def graph(self) -> Graph:
        """The whole graph, if no edge is undetermined. So `woulda.fit` takes such a result as it is."""
        if self.undetermined:
            raise WouldaError(
                f"The data leave {listing(map(str, self.undetermined))} open. Settle them with require= or forbid=, "
                "or at random with guess(seed)."
            )
        return self.guess()

    @property
    def undetermined(self) -> tuple[Edge, ...]:
        """The edges whose direction or nature the data leave open."""
        return tuple(edge for edge in self.edges if edge.kind not in _DETERMINED)

    def guess(self, seed: int = 0) -> Graph:
        """One graph that fits, with each undetermined edge settled at random. Only `edges` is what the data say.

        New colliders are avoided wherever possible, by taking sinks away in turn (Dor and Tarsi, 1992).

        Args:
            seed: Decides how the edges are settled.

        Returns:
            A whole graph, as identification, POMIS and fitting need.
        """
        parents = {node: self._parents(node) for node in self.nodes}
        joined = {frozenset((edge.left, edge.right)): edge.kind for edge in self.edges}
        remaining = random.Random(seed).sample(self.nodes, len(self.nodes))

        def harm(sink: str) -> tuple[bool, int]:
            near = [other for other in remaining if frozenset((sink, other)) in joined]
            free = {other for other in near if joined[frozenset((sink, other))] in _EITHER_WAY}
            colliders = sum(
                not free.isdisjoint(pair) and frozenset(pair) not in joined for pair in combinations(near, 2)
            )
            return any(sink in parents[other] for other in near), colliders

        order: list[str] = []
        while remaining:
            sink = min(remaining, key=harm)
            remaining.remove(sink)
            order.insert(0, sink)
        directed = [sorted(pair, key=order.index) for pair, kind in joined.items() if kind != "<->"]
        return Graph(self.nodes, directed, [pair for pair, kind in joined.items() if kind == "<->"])

    def compare(self, truth: Graph | str) -> dict[str, int]:
        """Distances to the true graph.

        The structural intervention distance is that of Peters and Bühlmann (2015), extended to undetermined edges as
        by Henckel, Würtzen and Weichwald (2024).

        Args:
            truth: The true graph over the same variables, or its text.

        Returns:
            `shd` counts the pairs whose edge is `missing`, `extra`, `wrong` or `undetermined`. `sid` counts the ordered
            pairs, out of `effects`, for which adjusting for the learned parents gives a wrong effect, or none.
        """
        truth = Graph.parse(truth) if isinstance(truth, str) else truth
        idle = [name for name in truth.nodes if name not in self.nodes and current(name) != name]
        extra = [name for name in self.nodes if name not in truth.nodes and current(name) != name]
        if idle or extra:  # A graph over time shows only the earlier values that it needs.
            truth = Graph([*truth.nodes, *extra], truth.directed, truth.bidirected)
            return replace(self, nodes=(*self.nodes, *idle)).compare(truth)
        odd = sorted(set(truth.nodes) ^ set(self.nodes))
        if odd:
            raise WouldaError(
                f"{listing(odd)} must be both a column and a variable of the true graph. Choose the columns, "
                "or hide a variable of the graph with graph.project(keep)."
            )
        verdicts = [_verdict(edge, truth) for edge in self.edges]
        true_pairs = {*map(frozenset, truth.directed), *truth.bidirected}
        counts = {"missing": len(true_pairs - {frozenset((edge.left, edge.right)) for edge in self.edges})}
        counts |= {verdict: verdicts.count(verdict) for verdict in ("extra", "wrong", "undetermined")}
        sid = sum(self._wrong_effects(cause, truth) for cause in self.nodes)
        effects = len(self.nodes) * (len(self.nodes) - 1)
        return {"shd": sum(counts.values()), **counts, "sid": sid, "effects": effects}

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw with matplotlib. An undetermined end of an edge is bare, or a circle.

        Args:
            ax: The axes to draw on. By default, new ones.

        Returns:
            The axes.
        """
        return self._drawing().plot(ax)

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write the picture to a file.

        Args:
            path: A .png, .svg or .pdf file.
        """
        self._drawing().save(os.fspath(path))

    def _repr_svg_(self) -> str:
        return self._drawing().svg()

    _repr_html_ = _repr_svg_

    def __repr__(self) -> str:
        return "; ".join(map(str, self.edges)) or "no edges"

    def _drawing(self) -> Drawing:
        from woulda.scm_core.graphs.drawing import Drawing

        tips = {(edge.left, edge.right): edge.kind[0] + edge.kind[-1] for edge in self.edges}
        return Drawing(self.guess(), tips={(b, a): ends[::-1] for (a, b), ends in tips.items()} | tips)

    def _parents(self, node: str) -> frozenset[str]:
        return frozenset(edge.left for edge in self.edges if edge.right == node and edge.kind in _RIGHTWARD)

    def _wrong_effects(self, cause: str, truth: Graph) -> int:
        steps = [edge for edge in self.edges if edge.kind != "<->"]
        steps += [Edge(right, kind, left) for left, kind, right in steps if kind in _EITHER_WAY]

        def onward(node: str) -> list[str]:
            return [step.right for step in steps if step.left == node and step.right != cause]

        unknown = reach([step.right for step in steps if step.left == cause and step.kind != "->"], onward)
        parents = self._parents(cause)
        adjusted = set(self.nodes) - unknown - parents - {cause}
        biased = [name for name in adjusted if not is_adjustment(truth, cause, name, parents)]
        return len(unknown | (parents & truth.descendants(cause))) + len(biased)


def _verdict(edge: Edge, truth: Graph) -> str:
    forward = (edge.left, edge.right) in truth.directed
    backward = (edge.right, edge.left) in truth.directed
    confounded = frozenset((edge.left, edge.right)) in truth.bidirected
    if not (forward or backward or confounded):
        return "extra"
    fits = {
        "->": forward,
        "<->": not (forward or backward),
        "--": forward or backward,
        "o->": not backward,
        "o-o": True,
    }
    if not fits[edge.kind]:
        return "wrong"
    return "right" if edge.kind in _DETERMINED else "undetermined"
