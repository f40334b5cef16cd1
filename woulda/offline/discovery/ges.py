"""Greedy equivalence search, for any decomposable score.

Chickering (2002), "Optimal Structure Identification with Greedy Search". It moves from one CPDAG to the next by the
operators Insert and Delete.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.discovery.marks import HEAD, TAIL, completed, in_colliders, is_clique, marks_of, relations
from woulda.offline.discovery.work import Work
from woulda.scm_core.walks import reach

LocalScore = Callable[[int, Sequence[int]], float]  # of a variable, given its parents; higher is better
OPERATIONS_A_MOVE = 100


class _Operator(NamedTuple):
    """What a move adds to the score, the edges that it removes, and the arrows that it adds or directs."""

    gain: float
    removed: list[tuple[int, int]]
    arrows: list[tuple[int, int]]


class Ges:
    """A search over `size` variables."""

    def __init__(self, size: int, score: LocalScore, work: Work) -> None:
        self.nodes = range(size)
        self.marks: Array = np.zeros((size, size), int)
        self._score = cache(score)
        self._gain = cache(self._gain_of)
        self._work = work

    def run(self) -> Array:
        """The marks of the CPDAG: insert edges while that raises the score, and then delete them while that does."""
        for operators in (self._insertions, self._deletions):
            while True:
                best = max(operators(), key=lambda operator: operator.gain, default=None)
                if best is None or best.gain <= 0:
                    break
                self._apply(best)
                self._work.reach(1 - 0.5 ** (np.count_nonzero(self.marks) / len(self.marks) / 2))
        return self.marks

    def _insertions(self) -> Iterator[_Operator]:
        """Insert(x, y, T) adds x -> y, and directs the edges from T into y. Theorem 15 says when that is valid.

        The search for a path is slow, so only a move that beats all before it is checked and given.
        """
        adjacent, parents, neighbours = relations(self.marks)
        onward = [adjacent[node] - parents[node] for node in self.nodes]

        def has_semi_directed_path(start: int, end: int, blocked: set[int]) -> bool:
            return end in reach([start], lambda node: onward[node] - blocked)

        best = 0.0
        for x, y in permutations(self.nodes, 2):
            if x in adjacent[y]:
                continue
            shared = neighbours[y] & adjacent[x]
            for tails in self._subsets(neighbours[y] - adjacent[x]):
                clique = shared | tails
                if not is_clique(clique, adjacent):
                    continue
                gain = self._gain(x, y, frozenset(clique | parents[y]))
                if gain > best and not has_semi_directed_path(y, x, clique):
                    best = gain
                    yield _Operator(gain, removed=[], arrows=[(node, y) for node in (x, *tails)])

    def _deletions(self) -> Iterator[_Operator]:
        """Delete(x, y, H) parts x from y, and directs the edges from both into H. Theorem 17 says when it is valid."""
        adjacent, parents, neighbours = relations(self.marks)
        for x, y in permutations(self.nodes, 2):
            if x not in parents[y] and x not in neighbours[y]:
                continue
            shared = neighbours[y] & adjacent[x]
            for heads in self._subsets(shared):
                clique = shared - heads
                if is_clique(clique, adjacent):
                    gain = -self._gain(x, y, frozenset(clique | parents[y]) - {x})
                    arrows = [(end, node) for end in (x, y) for node in heads & neighbours[end]]
                    yield _Operator(gain, removed=[(x, y)], arrows=arrows)

    def _gain_of(self, x: int, y: int, others: frozenset[int]) -> float:
        """What x adds to the score as a parent of y, beside some others."""
        return self._score(y, tuple(sorted(others | {x}))) - self._score(y, tuple(sorted(others)))

    def _apply(self, operator: _Operator) -> None:
        """Move to the next CPDAG, which has the skeleton and the v-structures that the operator leaves."""
        for a, b in operator.removed:
            self.marks[a, b] = self.marks[b, a] = 0
        for a, b in operator.arrows:
            self.marks[a, b], self.marks[b, a] = TAIL, HEAD
        self.marks = completed(marks_of(self.marks != 0, in_colliders(self.marks)))

    def _subsets(self, nodes: set[int]) -> Iterator[set[int]]:
        for size in range(len(nodes) + 1):
            for subset in combinations(sorted(nodes), size):
                self._work.spend(OPERATIONS_A_MOVE, "moves")
                yield set(subset)
