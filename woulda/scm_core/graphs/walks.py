"""The one traversal that the graph algorithms share. It does not recurse, so depth is no limit."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def reach(start: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """The start, and everything that steps to a neighbour lead to.

    >>> sorted(reach([12], lambda n: [n // 2]))
    [0, 1, 3, 6, 12]
    """
    seen = set(start)
    frontier = list(seen)
    while frontier:
        for other in neighbours(frontier.pop()):
            if other not in seen:
                seen.add(other)
                frontier.append(other)
    return seen
