"""Greedy equivalence search, for any decomposable score.

Chickering (2002), "Optimal Structure Identification with Greedy Search". It moves from one CPDAG to the next by the
operators Insert and Delete. `marks[i, j]` is the mark at i's end of the edge between i and j, or 0 if there is none.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.discovery.learned import HEAD, TAIL
from woulda.scm_core.walks import reach

LocalScore = Callable[[int, Sequence[int]], float]  # of a variable, given its parents; higher is better


class _Operator(NamedTuple):
    """What a move adds to the score, the edges that it removes, and the arrows that it adds or directs."""

    gain: float
    removed: list[tuple[int, int]]
    arrows: list[tuple[int, int]]


class Ges:
    """A search over `size` variables."""

    def __init__(self, size: int, score: LocalScore) -> None:
        self.nodes = range(size)
        self.marks: Array = np.zeros((size, size), int)
        self._score = cache(score)

    def run(self) -> Array:
        """The marks of the CPDAG: insert edges while that raises the score, and then delete them while that does."""
        for operators in (self._insertions, self._deletions):
            while True:
                best = max(operators(), key=lambda operator: operator.gain, default=None)
                if best is None or best.gain <= 0:
                    break
                self._apply(best)
        return self.marks

    def _insertions(self) -> Iterator[_Operator]:
        """Insert(x, y, T) adds x -> y, and directs the edges from T into y. Theorem 15 says when that is valid."""
        adjacent, parents, neighbours = self._relations()
        onward = [adjacent[node] - parents[node] for node in self.nodes]

        def has_semi_directed_path(start: int, end: int, blocked: set[int]) -> bool:
            return end in reach([start], lambda node: onward[node] - blocked)

        for x, y in permutations(self.nodes, 2):
            if x in adjacent[y]:
                continue
            shared = neighbours[y] & adjacent[x]
            for tails in _subsets(neighbours[y] - adjacent[x]):
                clique = shared | tails
                if _is_clique(clique, adjacent) and not has_semi_directed_path(y, x, clique):
                    gain = self._gain(x, y, clique | parents[y])
                    yield _Operator(gain, removed=[], arrows=[(node, y) for node in (x, *tails)])

    def _deletions(self) -> Iterator[_Operator]:
        """Delete(x, y, H) parts x from y, and directs the edges from both into H. Theorem 17 says when it is valid."""
        adjacent, parents, neighbours = self._relations()
        for x, y in permutations(self.nodes, 2):
            if x not in parents[y] and x not in neighbours[y]:
                continue
            shared = neighbours[y] & adjacent[x]
            for heads in _subsets(shared):
                clique = shared - heads
                if _is_clique(clique, adjacent):
                    gain = -self._gain(x, y, (clique | parents[y]) - {x})
                    arrows = [(end, node) for end in (x, y) for node in heads & neighbours[end]]
                    yield _Operator(gain, removed=[(x, y)], arrows=arrows)

    def _gain(self, x: int, y: int, others: set[int]) -> float:
        """What x adds to the score as a parent of y, beside some others."""
        return self._score(y, tuple(sorted(others | {x}))) - self._score(y, tuple(sorted(others)))

    def _apply(self, operator: _Operator) -> None:
        """Move to the next CPDAG, which has the skeleton and the v-structures that the operator leaves."""
        for a, b in operator.removed:
            self.marks[a, b] = self.marks[b, a] = 0
        for a, b in operator.arrows:
            self._direct(a, b)
        adjacent, parents, _ = self._relations()
        self.marks[self.marks != 0] = TAIL
        for child in self.nodes:
            for a, b in permutations(parents[child], 2):
                if b not in adjacent[a]:
                    self._direct(a, child)
        while self._direct_compelled():
            pass

    def _direct_compelled(self) -> bool:
        """One pass of rules 1 to 3 of Meek (1995). Returns whether a mark changed."""
        adjacent, parents, neighbours = self._relations()
        compelled = [
            (a, b)
            for a in self.nodes
            for b in neighbours[a]
            if parents[a] - adjacent[b]
            or any(a in parents[between] for between in parents[b])
            or not _is_clique(neighbours[a] & parents[b], adjacent)
        ]
        for a, b in compelled:
            self._direct(a, b)
        return bool(compelled)

    def _direct(self, a: int, b: int) -> None:
        self.marks[a, b] = TAIL
        self.marks[b, a] = HEAD

    def _relations(self) -> tuple[list[set[int]], list[set[int]], list[set[int]]]:
        """For each node: all that are adjacent to it, its parents, and its neighbours by undirected edges."""
        undirected = (self.marks == TAIL) & (self.marks.T == TAIL)
        return _sets(self.marks != 0), _sets(self.marks == HEAD), _sets(undirected)


def _sets(related: Array) -> list[set[int]]:
    return [set(np.flatnonzero(row).tolist()) for row in related]


def _subsets(nodes: set[int]) -> Iterator[set[int]]:
    for size in range(len(nodes) + 1):
        yield from map(set, combinations(sorted(nodes), size))


def _is_clique(nodes: set[int], adjacent: list[set[int]]) -> bool:
    return all(b in adjacent[a] for a, b in combinations(nodes, 2))
