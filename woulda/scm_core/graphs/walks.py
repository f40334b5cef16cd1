"""The traversals that the graph algorithms share. None recurses, so depth is no limit."""

import graphlib
import heapq
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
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


def causal_order(parents: Mapping[str, Collection[str]], subject: str) -> tuple[str, ...]:
    """Kahn's sort, always taking the earliest name that is ready. Parents that are not keys do not count.

    `subject` starts the error for a cycle.

    >>> causal_order({"a": ["c"], "b": ["input"], "c": []}, "These form")
    ('b', 'c', 'a')
    """
    names = list(parents)
    places = {name: place for place, name in enumerate(names)}
    if all(places.get(parent, -1) < place for place, name in enumerate(names) for parent in parents[name]):
        return tuple(names)
    waiting = [0] * len(names)
    children: list[list[int]] = [[] for _ in names]
    for place, name in enumerate(names):
        for parent in parents[name]:
            if parent in places:
                waiting[place] += 1
                children[places[parent]].append(place)
    ready, order = [place for place, count in enumerate(waiting) if not count], []
    while ready:
        place = heapq.heappop(ready)
        order.append(names[place])
        for child in children[place]:
            waiting[child] -= 1
            if not waiting[child]:
                heapq.heappush(ready, child)
    try:
        graphlib.TopologicalSorter(parents if len(order) < len(names) else {}).prepare()
    except graphlib.CycleError as error:
        raise WouldaError(
            f"{subject} a cycle: {' -> '.join(error.args[1][:30])}. Remove one of these dependences, or write prev(V) "
            "for an effect that takes a step."
        ) from None
    return tuple(order)
