"""The traversals that the graph algorithms share. None recurses, so depth is no limit."""

import heapq
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NoReturn, TypeVar

from woulda.errors import WouldaError, suggest

Node = TypeVar("Node", bound=Hashable)


class Neighbours(dict[str, tuple[str, ...]]):
    """For each node, the tails of the edges that point at it, in the order of `nodes`."""

    def __init__(self, nodes: Iterable[str], edges: Iterable[tuple[str, str]]) -> None:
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


def causal_order(names: list[str], edges: frozenset[tuple[str, str]]) -> tuple[str, ...]:
    """Kahn's sort, always taking the earliest name that is ready."""
    place = {name: i for i, name in enumerate(names)}
    parents = Neighbours(names, edges)
    children = Neighbours(names, [(b, a) for a, b in edges])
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
