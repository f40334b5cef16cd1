"""Reachability and causal order, for models and graphs alike. Neither recurses, so depth is no limit.

networkx has both, but importing it and building its graphs would slow an exact query by over a tenth.
"""

import graphlib
import heapq
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import TypeVar

from woulda.errors import WouldaError

NodeT = TypeVar("NodeT", bound=Hashable)


def reach(start: Iterable[NodeT], neighbours: Callable[[NodeT], Iterable[NodeT]]) -> set[NodeT]:
    """The start, and everything that steps to a neighbour lead to. No graph need be built for it.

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
    """The topological order that always takes the earliest name that is ready. Parents that are not keys do not count.

    `subject` starts the error for a cycle.

    >>> causal_order({"a": ["c"], "b": ["input"], "c": []}, "These form")
    ('b', 'c', 'a')
    """
    places = {name: place for place, name in enumerate(parents)}
    if all(places.get(parent, -1) < place for name, place in places.items() for parent in parents[name]):
        return tuple(parents)  # as most of the systems that a query builds are
    sorter = graphlib.TopologicalSorter({name: [p for p in parents[name] if p in places] for name in parents})
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        _, cycle = error.args
        raise WouldaError(
            f"{subject} a cycle: {' -> '.join(cycle[:30])}. Remove one of these dependences, or write prev(V) for an "
            "effect that takes a step."
        ) from None
    order = []
    ready: list[tuple[int, str]] = []
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, (places[name], name))
        _, earliest = heapq.heappop(ready)
        order.append(earliest)
        sorter.done(earliest)
    return tuple(order)
