"""Edges that are known before the search: those that a user requires or forbids, and those that a log rules out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from woulda._base import columns
from woulda._base.arrays import Array
from woulda.errors import WouldaError, listing, suggest
from woulda.offline.discovery.marks import HEAD, TAIL, members, paths
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.graphs.notation import read_graph

Arrows: TypeAlias = str | Graph | Sequence[str]
"""Arrows as the text of a graph, several such texts, or a graph."""

_EVERY = "*"


@dataclass(frozen=True)
class Knowledge:
    """Which arrows are `required` and `forbidden`, and which variables were `chosen` from outside the system."""

    required: Array
    forbidden: Array
    chosen: Array

    @classmethod
    def read(cls, names: Sequence[str], require: Arrows = (), forbid: Arrows = ()) -> "Knowledge":
        """What a user wrote. A required arrow is an exception to one that is forbidden with a star."""
        required, named, starred = np.zeros((3, len(names), len(names)), bool)
        for cause, effect in _pairs("require", require):
            if _EVERY in (cause, effect) and _EVERY not in names:
                raise WouldaError("Only forbid takes a star. Name both ends of each arrow that you require.")
            required[_place("require", cause, names), _place("require", effect, names)] = True
        for pair in _pairs("forbid", forbid):
            is_starred = [name == _EVERY and name not in names for name in pair]
            ends = [
                slice(None) if star else _place("forbid", n, names) for n, star in zip(pair, is_starred, strict=True)
            ]
            (starred if any(is_starred) else named)[ends[0], ends[1]] = True
        for cause, effect in np.argwhere(required & named):
            raise WouldaError(f"{names[cause]!r} -> {names[effect]!r} is both required and forbidden. Drop one.")
        after = paths(required)
        if looped := members(after.diagonal()):
            raise WouldaError(f"The required edges form a cycle through {listing(names[i] for i in looped)}. Drop one.")
        forbidden = (named | starred | after.T) & ~required & ~np.eye(len(names), dtype=bool)
        return cls(required, forbidden, np.zeros(len(names), bool))

    def __bool__(self) -> bool:
        return bool(self.forbidden.any())

    def __or__(self, other: "Knowledge") -> "Knowledge":
        """Both. This may be about only the first of the other's variables. What is required stays so."""
        extra = (0, len(other.chosen) - len(self.chosen))
        required = np.pad(self.required, extra) | other.required
        forbidden = (np.pad(self.forbidden, extra) | other.forbidden | required.T) & ~required
        return Knowledge(required, forbidden, np.pad(self.chosen, extra) | other.chosen)

    def with_effects(self, nodes: Sequence[int], among: int) -> "Knowledge":
        """The same, but that these may be effects of the first few variables, and are not their causes."""
        forbidden = self.forbidden.copy()
        forbidden[:among, nodes], forbidden[nodes, :among] = False, True
        return replace(self, forbidden=forbidden)

    def marks(self, hidden_causes: bool = False) -> Array:
        """The marks that an edge must have if it is there, and 0 where any will do."""
        one_way = self.forbidden.T & ~self.forbidden
        tails = self.required | (one_way & self.chosen[:, None]) if hidden_causes else one_way
        return np.asarray(HEAD * self.forbidden + TAIL * tails)


def imposed(marks: Array, known: Array) -> Array:
    """The marks, with the `known` ones in their place."""
    return np.where((marks != 0) & (known != 0), known, marks)


def _pairs(option: str, given: Arrows) -> Iterator[tuple[str, str]]:
    parts: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    for part in parts:
        read = part if isinstance(part, Graph) else read_graph(part)
        if read.bidirected or (read.nodes and not read.directed):
            raise WouldaError(f"{option} takes arrows, such as 'a -> b; b -> c', not {str(part)!r:.60}.")
        yield from read.directed


def _place(option: str, name: str, names: Sequence[str]) -> int:
    found = columns.find(names, name)
    if found is None:
        raise WouldaError(f"{option} names {name!r:.60}, which is not among the columns. {suggest(name, names)}")
    return names.index(found)
