"""The PC algorithm (Spirtes, Glymour and Scheines, 2000), whose first steps FCI and PCMCI share."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, permutations

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.discovery.knowledge import Knowledge, imposed
from woulda.offline.discovery.marks import HEAD, TAIL, completed, members
from woulda.offline.discovery.work import Work

Independent = Callable[[int, int, Sequence[int]], bool]


class Pc:
    """A search in which no test holds more than `depth` variables fixed.

    Those from `present` on lie in the past: they are neither joined to each other nor held fixed.
    """

    unknown = TAIL
    hidden_causes = False

    def __init__(
        self, independent: Independent, depth: int, knowledge: Knowledge, work: Work, present: int | None = None
    ) -> None:
        size = len(knowledge.chosen)
        self.nodes = range(size)
        self.independent = independent
        self.depth = depth
        self.work = work
        self.present = present or size
        self.known = knowledge.marks(self.hidden_causes)
        together = np.outer(knowledge.chosen, knowledge.chosen) & knowledge.forbidden & knowledge.forbidden.T
        self.kept = knowledge.required | knowledge.required.T | together
        self.marks: Array = self.unknown * (1 - np.eye(size, dtype=int))
        self.marks[self.present :, self.present :] = 0
        self.separators: dict[frozenset[int], set[int]] = {}
        self.overruled: set[int] = set()  # colliders by the tests, which are known not to be
        self.chosen = knowledge.chosen
        self.unsure: Array = np.zeros((size, size), bool)  # the ends of triples that may or may not be colliders
        self.cut_short = False  # whether a greater depth would have made more tests

    def run(self) -> Array:
        """The marks of the CPDAG. An edge that the tests direct both ways has two heads."""
        self._separate_by_neighbours()
        self.cut_short = bool(np.count_nonzero(self.marks[:, : self.present], axis=1).max() > self.depth + 1)
        self._orient_colliders()
        return np.where(
            self.unsure, 0, completed(np.where(self.unsure, HEAD, self.marks))
        )  # Two heads shield a triple.

    def _neighbours(self, node: int) -> list[int]:
        return members(self.marks[node])

    def _edges(self) -> list[tuple[int, int]]:
        return [(a, b) for a, b in np.argwhere(np.triu(self.marks)).tolist()]

    def _removable(self) -> list[tuple[int, int]]:
        return [edge for edge in self._edges() if not self.kept[edge]]

    def _triples(self) -> Iterator[tuple[int, int, int]]:
        """Each path a, b, c, both ways round."""
        for b in self.nodes:
            for a, c in permutations(self._neighbours(b), 2):
                yield a, b, c

    def _remove(self, a: int, b: int, separator: set[int]) -> None:
        self.marks[a, b] = self.marks[b, a] = 0
        self.separators[frozenset((a, b))] = separator

    def _separate_by_neighbours(self) -> None:
        """Neighbours are fixed for each size of set, so order does not matter (Colombo and Maathuis, 2014)."""
        sizes = range(min(self.depth, self.present - 1) + 1)
        for size in sizes:
            neighbours = [members(row) for row in self.marks[: self.present, : self.present]]
            edges = self._removable()
            for done, (a, b) in enumerate(edges):
                self.work.reach((size + done / len(edges)) / (len(sizes) + self.hidden_causes))
                sides = ([c for c in neighbours[end] if c not in (a, b)] for end in (a, b) if end < self.present)
                tried = {given for side in sides for given in combinations(side, size)}
                found = [given for given in tried if self.independent(a, b, given)]
                if found:
                    self._remove(a, b, set[int]().union(*found))

    def _orient_colliders(self) -> None:
        """Forget all marks, and set those of colliders and those that are known.

        An intervention often leaves a variable's law as it was. So it makes a collider only where holding that variable
        fixed links it to the other end.
        """
        self.marks[self.marks != 0] = self.unknown
        self.overruled = set()
        for a, b, c in self._triples():
            separator = self.separators.get(frozenset((a, c)), {b})
            if b >= self.present or b in separator:
                continue
            if self.chosen[[a, b, c]].any() and self.independent(a, c, sorted({*separator, b})):
                self.unsure[a, c] = True
            elif TAIL in (self.known[b, a], self.known[b, c]):
                self.overruled.add(b)
            else:
                self.marks[b, a] = HEAD
        self.marks = imposed(self.marks, self.known)
