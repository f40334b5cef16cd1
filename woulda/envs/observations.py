"""What an agent sees before it acts, and how that is written as numbers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS
from woulda.scm_core.fitted import Mark
from woulda.scm_core.language.labels import is_text, positions

Features: TypeAlias = Callable[[int], Callable[[Array, Array, Array], Array]]
"""`features(rows)(obs, last_action, t)` gives a policy's input, and may remember each row's episode."""


@dataclass(frozen=True, eq=False)
class Observations:
    """The observed variables, and the form in which an agent gets them.

    If all are finite, with at most a million combinations, an observation is one index: their positions in mixed
    radix, the first most significant. Otherwise it is a vector of their values, flattened, with labels as positions.

    Attributes:
        shapes: The variables in order, with the shape of each.
        values: The values of the finite ones.
        structure: Instead of those, the space of observations that reach agents as they are, such as dicts or images.
            A batch of them is an array of objects, with one for each run.
        dates: The variables that count days since 1970, which a policy may compare with a date.
        times: Those that are times of day or durations, in days, which it may compare with a time.
        missing: For the variables whose missing cells a fit filled in, what marks those.

    >>> seen = Observations({"a": (), "b": ()}, {"a": np.array([0, 1]), "b": np.array([10, 20, 30])})
    >>> seen.count, seen.encode({"a": np.array([1]), "b": np.array([20])}, 1).tolist(), int(seen.decode(4)["b"])
    (6, [4], 20)
    """

    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    values: Mapping[str, Array] = field(default_factory=dict)
    structure: spaces.Space[object] | None = None
    dates: Sequence[str] = ()
    times: Sequence[str] = ()
    missing: Mapping[str, Mark] = field(default_factory=dict)

    @cached_property
    def count(self) -> int:
        """How many observations there are, or 0 if they are not indices."""
        count = math.prod(len(self.values.get(name, ())) for name in self.shapes)
        return count if count <= MAX_COMBINATIONS and self.structure is None else 0

    @cached_property
    def width(self) -> int:
        """The length of the vector."""
        return sum(math.prod(shape) for shape in self.shapes.values())

    def encode(self, variables: Mapping[str, Array], rows: int) -> Array:
        """Write the variables' values as observations.

        Args:
            variables: Each observed variable's value in each row.
            rows: How many rows there are.

        Returns:
            Each row's index or vector.
        """
        if self.count:
            return index_of({name: self.values[name] for name in self.shapes}, variables, rows)
        parts = []
        for name in self.shapes:
            numbers = positions(self.values[name], variables[name]) if is_text(variables[name]) else variables[name]
            parts.append(numbers.reshape(rows, -1))
        return np.concatenate(parts, axis=1, dtype=float)

    def decode(self, obs: ArrayLike) -> dict[str, Array]:
        """Read observations as the variables' values.

        Args:
            obs: One observation, or an array of them.

        Returns:
            Each variable's value in each.
        """
        obs = np.asarray(obs)
        if self.count:
            return {name: self.values[name][place] for name, place in digits_of(self, obs).items()}
        variables = {}
        start = 0
        for name, shape in self.shapes.items():
            end = start + math.prod(shape)
            part = obs[..., start:end].reshape((*obs.shape[:-1], *shape))
            has_labels = name in self.values and is_text(self.values[name])
            variables[name] = self.values[name][part.astype(int)] if has_labels else part
            start = end
        return variables

    def space(self) -> spaces.Space[object]:
        """The Gymnasium space.

        Returns:
            A `Discrete`, a flat `Box`, or the `structure`.
        """
        if self.structure is not None:
            return self.structure
        return spaces.Discrete(self.count) if self.count else unbounded_box(self.width)


def index_of(values: Mapping[str, Array], variables: Mapping[str, Array], rows: int) -> Array:
    """The mixed-radix index of some finite variables, the first most significant."""
    index = np.zeros(rows, np.int32)
    for name, listed in values.items():
        index = index * len(listed) + positions(listed, variables[name]).astype(np.int32)
    return index


def digits_of(observations: Observations, obs: Array) -> dict[str, Array]:
    """Each variable's position among its values, in observations that are indices."""
    sizes = [len(observations.values[name]) for name in observations.shapes]
    return dict(zip(observations.shapes, np.unravel_index(obs, sizes), strict=True)) if sizes else {}


def as_objects(points: Sequence[object]) -> Array:
    """A batch of structured observations."""
    return np.fromiter(points, object, len(points))


def unbounded_box(width: int) -> spaces.Box:
    """Vectors of any finite numbers."""
    largest = float(np.finfo(np.float32).max)
    return spaces.Box(-largest, largest, (width,), np.float32)
