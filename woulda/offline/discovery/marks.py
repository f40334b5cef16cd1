"""Partly directed graphs as matrices, and what their arrows imply.

`marks[i, j]` is the mark at i's end of the edge between i and j, or 0 if there is none. A matrix of `arrows` is true at
`[cause, effect]`.
"""

from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike

from woulda._base.arrays import Array

# As causal-learn numbers them.
TAIL = -1
HEAD = 1
CIRCLE = 2


def marks_of(arrows: Array, directed: Array) -> Array:
    """The edges of `arrows`, of which only the `directed` keep their direction."""
    return np.where((arrows & directed).T, HEAD, TAIL * (arrows | arrows.T))


def arrows_of(marks: Array) -> Array:
    """The edges with a head at one end only."""
    return np.asarray((marks != HEAD) & (marks.T == HEAD))


def opened(marks: Array, edges: Array, unknown: int = TAIL) -> Array:
    """The marks, with the `unknown` one at both ends of some edges."""
    return np.where((edges | edges.T) & (marks != 0), unknown, marks)


def members(row: ArrayLike) -> list[int]:
    """The places at which a row is not 0."""
    return list(np.asarray(row).nonzero()[0].tolist())


def paths(arrows: Array) -> Array:
    """Whether a chain of arrows leads from one variable to another."""
    found = arrows.copy()
    for between in range(len(found)):
        found |= found[:, [between]] & found[between]
    return found


def in_colliders(marks: Array) -> Array:
    """Whether `[a, b]` is half of some `a *-> b <-* c` in which a and c are not adjacent."""
    heads = marks.T == HEAD
    apart = (marks == 0) & ~np.eye(len(marks), dtype=bool)
    return np.asarray(heads & (apart.astype(float) @ heads > 0))


def relations(marks: Array) -> tuple[list[set[int]], list[set[int]], list[set[int]]]:
    """For each node: all that are adjacent to it, its parents, and its neighbours by undirected edges."""
    adjacent: list[set[int]] = [set() for _ in marks]
    parents: list[set[int]] = [set() for _ in marks]
    neighbours: list[set[int]] = [set() for _ in marks]
    ends = marks.tolist()
    for a, b in np.argwhere(marks).tolist():
        adjacent[a].add(b)
        if ends[b][a] == TAIL:
            (parents if ends[a][b] == HEAD else neighbours)[a].add(b)
    return adjacent, parents, neighbours


def is_clique(nodes: set[int], adjacent: list[set[int]]) -> bool:
    return all(b in adjacent[a] for a, b in combinations(nodes, 2))


def completed(marks: Array) -> Array:
    """With every arrow that the four rules of Meek (1995) compel. An edge compelled both ways gets two heads."""
    marks = marks.copy()
    while True:
        adjacent, parents, neighbours = relations(marks)
        compelled = [
            (a, b)
            for a in range(len(marks))
            for b in neighbours[a]
            if parents[a] - adjacent[b]
            or any(a in parents[between] for between in parents[b])
            or not is_clique(neighbours[a] & parents[b], adjacent)
            or any((parents[between] & neighbours[a]) - adjacent[b] for between in parents[b] & adjacent[a])
        ]
        if not compelled:
            return marks
        for a, b in compelled:
            marks[b, a] = HEAD
