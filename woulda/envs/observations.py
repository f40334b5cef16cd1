"""What an agent sees before it acts, and how that is written as numbers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from woulda._base.arrays import Array
from woulda.scm_core.language.labels import is_text, positions

MAX_INDEXED = 1_000_000


@dataclass(frozen=True, eq=False)
class Observations:
    """The observed variables, in order, with their `shapes` and, where finite, their `values`.

    If all are finite, with at most `MAX_INDEXED` combinations, an observation is one index: their positions in mixed
    radix, the first most significant. Otherwise it is a vector of their values, flattened, with labels as positions.

    >>> seen = Observations({"a": (), "b": ()}, {"a": np.array([0, 1]), "b": np.array([10, 20, 30])})
    >>> seen.count, seen.encode({"a": np.array([1]), "b": np.array([20])}, 1).tolist(), int(seen.decode(4)["b"])
    (6, [4], 20)
    """

    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    values: Mapping[str, Array] = field(default_factory=dict)

    @cached_property
    def count(self) -> int:
        """How many observations there are, or 0 if they are vectors."""
        count = math.prod(len(self.values.get(name, ())) for name in self.shapes)
        return count if count <= MAX_INDEXED else 0

    @cached_property
    def width(self) -> int:
        """The length of the vector."""
        return sum(math.prod(shape) for shape in self.shapes.values())

    def encode(self, variables: Mapping[str, Array], rows: int) -> Array:
        """The observation of each row."""
        if self.count:
            return index_of({name: self.values[name] for name in self.shapes}, variables, rows)
        parts = (
            positions(self.values[n], variables[n]) if is_text(variables[n]) else variables[n] for n in self.shapes
        )
        return np.concatenate([part.reshape(rows, -1) for part in parts], axis=1, dtype=float)

    def decode(self, obs: Any) -> dict[str, Array]:
        """The variables' values in one observation, or in an array of them."""
        if self.count:
            places = np.unravel_index(obs, [len(self.values[name]) for name in self.shapes]) if self.shapes else ()
            return {name: self.values[name][place] for name, place in zip(self.shapes, places, strict=True)}
        vectors, variables, start = np.asarray(obs), {}, 0
        for name, shape in self.shapes.items():
            part = vectors[..., start : start + math.prod(shape)].reshape((*vectors.shape[:-1], *shape))
            labelled = name in self.values and is_text(self.values[name])
            variables[name], start = self.values[name][part.astype(int)] if labelled else part, start + math.prod(shape)
        return variables

    def space(self) -> spaces.Space[Any]:
        """The Gymnasium space."""
        return spaces.Discrete(self.count) if self.count else unbounded_box(self.width)


def index_of(values: Mapping[str, Array], variables: Mapping[str, Array], rows: int) -> Array:
    """The mixed-radix index of some finite variables, the first most significant."""
    index = np.zeros(rows, np.int32)
    for name, listed in values.items():
        index = index * len(listed) + positions(listed, variables[name]).astype(np.int32)
    return index


def unbounded_box(width: int) -> spaces.Box:
    """Vectors of any finite numbers."""
    largest = float(np.finfo(np.float32).max)
    return spaces.Box(-largest, largest, (width,), np.float32)
