"""A search over causal orders, for scores that know of interventions and for known edges.

Andrews, Ramsey, Sanchez-Romero, Camchong and Kummerfeld (2023), "Fast Scalable and Accurate Discovery of DAGs Using the
Best Order Score Search and Grow-Shrink Trees". The scores that it is given here can tell equivalent graphs apart, and
the moves of GES rely on their being equal.
"""

from collections.abc import Sequence
from functools import cache

import networkx
import numpy as np

from woulda._base.arrays import Array
from woulda.offline.discovery.ges import OPERATIONS_A_MOVE, LocalScore
from woulda.offline.discovery.knowledge import Knowledge
from woulda.offline.discovery.marks import members
from woulda.offline.discovery.work import Work

_ROUNDING = 1e-6


class OrderSearch:
    """Orders the first `size` variables. The others come before them all."""

    def __init__(self, size: int, score: LocalScore, knowledge: Knowledge, work: Work) -> None:
        self.size = size
        self.score = score
        self.work = work
        self.required = knowledge.required
        self.outside = frozenset(range(size, len(self.required)))
        self.allowed = [frozenset(members(~column)) for column in knowledge.forbidden.T]
        self._family = cache(self._best_family)

    def run(self, start: Sequence[int]) -> Array:
        """The arrows of the best graph: move each variable in turn to its best place, until none moves."""
        required = networkx.DiGraph(self.required[: self.size, : self.size])
        order = list(networkx.lexicographical_topological_sort(required, key=start.index))
        before: list[int] = []
        while order != before:
            before = order
            for node in before:
                order = self._moved(node, order)
        arrows = np.zeros_like(self.required)
        for place, node in enumerate(order):
            arrows[list(self._after(node, order[:place])[1]), node] = True
        return arrows

    def _moved(self, node: int, order: list[int]) -> list[int]:
        rest = [other for other in order if other != node]
        own = [self._after(node, rest[:place])[0] for place in range(len(order))]
        losses = [
            self._after(other, [*rest[:place], node])[0] - self._after(other, rest[:place])[0]
            for place, other in enumerate(rest)
        ]
        totals = own - np.cumsum([0, *losses])
        first = max(members(self.required[rest, node]), default=-1) + 1
        last = min(members(self.required[node, rest]), default=len(rest))
        best = first + int(totals[first : last + 1].argmax())
        if totals[best] < totals[order.index(node)] + _ROUNDING:
            return order
        return [*rest[:best], node, *rest[best:]]

    def _after(self, node: int, earlier: Sequence[int]) -> tuple[float, frozenset[int]]:
        return self._family(node, self.outside.union(earlier) & self.allowed[node])

    def _best_family(self, node: int, candidates: frozenset[int]) -> tuple[float, frozenset[int]]:
        """A variable's score and parents: add the best while that helps, and then drop the worst while that does."""
        parents = required = frozenset(members(self.required[:, node]))
        best = self.score(node, tuple(sorted(parents)))
        for is_growing in (True, False):
            while changes := sorted(candidates - parents if is_growing else parents - required):
                self.work.spend(OPERATIONS_A_MOVE * len(changes) // 10, "moves")
                score, change = max((self.score(node, tuple(sorted(parents ^ {each}))), each) for each in changes)
                if score <= best:
                    break
                best, parents = score, parents ^ {change}
        return best, parents
