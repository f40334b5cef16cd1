"""What an agent sees before it acts, and how that is written as numbers."""

import itertools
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
from woulda.envs.spaces import SpacePart, assembled, parts_of
from woulda.errors import WouldaError
from woulda.scm_core.fitted import Mark
from woulda.scm_core.language.labels import is_text, positions

STEP = "t"  # the step within the episode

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
            A batch of them is an array of objects, with one for each run. Its parts are then the variables.
        dates: The variables that count days since 1970, which a policy may compare with a date.
        times: Those that are times of day or durations, in days, which it may compare with a time.
        missing: For the variables whose missing cells a fit filled in, what marks those.
        factors: Where one variable is itself the index of several choices, how many values each of those has.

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
    factors: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.structure is not None:
            object.__setattr__(self, "shapes", {name: part.shape for name, part in self.parts.items()})

    @cached_property
    def parts(self) -> dict[str, SpacePart]:
        """Those parts of the `structure` that are arrays or texts."""
        parts = {} if self.structure is None else parts_of(self.structure)
        return {name: part for name, part in parts.items() if part.is_array or part.is_text}

    @cached_property
    def has_fixed_size(self) -> bool:
        """Whether the variables hold all of an observation. They cannot hold a sequence or a graph."""
        return self.structure is None or len(self.parts) == len(parts_of(self.structure))

    @cached_property
    def count(self) -> int:
        """How many observations there are, or 0 if they are not indices."""
        count = math.prod(len(self.values.get(name, ())) for name in self.shapes)
        return count if count <= MAX_COMBINATIONS and self.structure is None else 0

    @cached_property
    def width(self) -> int:
        """The length of the vector."""
        return sum(math.prod(shape) for shape in self.shapes.values())

    @cached_property
    def columns(self) -> dict[str, slice]:
        """Where each variable stands in the vector."""
        ends = list(itertools.accumulate((math.prod(shape) for shape in self.shapes.values()), initial=0))
        return dict(zip(self.shapes, map(slice, ends, ends[1:]), strict=True))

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
        if self.structure is not None:
            require_fixed_size(self)
            columns = [list(map(part.point, variables[name])) for name, part in self.parts.items()]
            return as_objects([assembled(self.structure, iter(row)) for row in zip(*columns, strict=True)])
        return np.concatenate([_numbers(self, name, variables[name]) for name in self.shapes], axis=1, dtype=float)

    def decode(self, obs: ArrayLike) -> dict[str, Array]:
        """Read observations as the variables' values.

        Args:
            obs: One observation, or an array of them.

        Returns:
            Each variable's value in each.
        """
        if self.structure is not None:
            is_batch = isinstance(obs, np.ndarray) and obs.dtype == object
            points = np.asarray(obs) if is_batch else as_objects([obs]).reshape(())
            return {name: _stacked(part, points) for name, part in self.parts.items()}
        obs = np.asarray(obs)
        if self.count:
            return {name: self.values[name][place] for name, place in digits_of(self, obs).items()}
        variables = {}
        for name, shape in self.shapes.items():
            part = obs[..., self.columns[name]].reshape((*obs.shape[:-1], *shape))
            has_labels = name in self.values and is_text(self.values[name])
            variables[name] = self.values[name][part.astype(int)] if has_labels else part
        return variables

    def space(self) -> spaces.Space[object]:
        """The Gymnasium space.

        Returns:
            A `Discrete`, a flat `Box`, or the `structure`.
        """
        if self.structure is not None:
            return self.structure
        return spaces.Discrete(self.count) if self.count else unbounded_box(self.width)


@dataclass(frozen=True, eq=False)
class InformationSets(Observations):
    """The observations of several decisions, each of which has a view of its own, in `stages`.

    An index counts through the first decision's observations, then the second's, and so on. A vector holds `t` and then
    every variable that some decision sees, with 0 for those that the present one does not.

    >>> coin = Observations({"a": ()}, {"a": np.array([5, 7])})
    >>> sets = InformationSets.of([Observations(), coin])
    >>> sets.count, {name: int(value) for name, value in sets.decode(2).items()}
    (3, {'t': 1, 'a': 7})
    """

    stages: tuple[Observations, ...] = ()

    @classmethod
    def of(cls, stages: Sequence[Observations]) -> "InformationSets":
        """Join the views of several decisions.

        Args:
            stages: What each sees.

        Returns:
            Observations that serve every step.
        """
        shapes = {name: shape for stage in stages for name, shape in stage.shapes.items()}
        values = {name: listed for stage in stages for name, listed in stage.values.items()}
        return cls({STEP: (), **shapes}, {STEP: np.arange(len(stages)), **values}, stages=tuple(stages))

    @cached_property
    def count(self) -> int:
        """How many observations there are, or 0 if they are not indices."""
        counts = [stage.count for stage in self.stages]
        return sum(counts) if all(counts) and sum(counts) <= MAX_COMBINATIONS else 0

    @cached_property
    def offsets(self) -> Array:
        """The first index of each decision."""
        return np.cumsum([0, *(stage.count for stage in self.stages[:-1])]).astype(np.int32)

    def stage_of(self, obs: Array) -> Array:
        """Find whose turn it is.

        Args:
            obs: Some observations.

        Returns:
            The number of the decision that has each.
        """
        return np.asarray(np.searchsorted(self.offsets, obs, "right") - 1 if self.count else obs[..., 0].astype(int))

    def own(self, stage: int, obs: Array) -> Array:
        """Write one decision's observations as its own view has them.

        Args:
            stage: The decision's number.
            obs: Some of its observations.

        Returns:
            Each one's index or vector.
        """
        if self.count:
            return np.asarray(obs - self.offsets[stage])
        return self.stages[stage].encode(super().decode(obs), len(obs))

    def encode(self, variables: Mapping[str, Array], rows: int) -> Array:
        """Write the variables' values as observations.

        Args:
            variables: Each row's `t`, and its value of each variable that is seen then.
            rows: How many rows there are.

        Returns:
            Each row's index or vector.
        """
        obs = np.zeros(rows, np.int32) if self.count else np.zeros((rows, self.width))
        for stage, here in rows_by_stage(variables[STEP]):
            view = self.stages[stage]
            seen = {name: variables[name][here] for name in view.shapes}
            if self.count:
                obs[here] = self.offsets[stage] + view.encode(seen, len(here))
                continue
            obs[here, 0] = stage
            for name in view.shapes:
                obs[here, self.columns[name]] = _numbers(self, name, seen[name])
        return obs

    def decode(self, obs: ArrayLike) -> dict[str, Array]:
        """Read observations as the variables' values.

        Args:
            obs: One observation, or an array of them.

        Returns:
            The value in each of `t`, and of the variables that all of them show.
        """
        obs = np.asarray(obs)
        t = self.stage_of(obs)
        present = np.unique(t).tolist()
        shared = [name for name in self.shapes if all(name in self.stages[stage].shapes for stage in present)]
        if not self.count:
            variables = super().decode(obs)
            return {STEP: t, **{name: variables[name] for name in shared}}
        variables = {name: np.empty(obs.shape, self.values[name].dtype) for name in shared}
        for stage in present:
            seen = self.stages[stage].decode(obs[t == stage] - self.offsets[stage])
            for name in shared:
                variables[name][t == stage] = seen[name]
        return {STEP: t, **variables}


def rows_by_stage(t: Array) -> list[tuple[int, Array]]:
    """Each decision whose turn it is in some rows, and those rows."""
    return [(stage, np.flatnonzero(t == stage)) for stage in np.unique(t).tolist()]


def _numbers(observations: Observations, name: str, value: Array) -> Array:
    """A variable's part of each row's vector."""
    numbers = positions(observations.values[name], value) if is_text(value) else value
    return numbers.reshape(len(value), -1)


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


def _stacked(part: SpacePart, points: Array) -> Array:
    """One part of each of some structured observations."""
    values = [part.of(point) for point in points.flat]
    return np.array(values, str if part.is_text else part.space.dtype).reshape(points.shape + part.shape)


def require_fixed_size(observations: Observations) -> None:
    """Refuse observations that no table can hold."""
    if not observations.has_fixed_size:
        raise WouldaError(
            f"The observations {observations.structure!s:.200} have no fixed size, so no table can hold them. Wrap the "
            "environment in gymnasium.wrappers.TransformObservation, with a space that has one."
        )


def flattened(observations: Observations) -> Observations:
    """The vectors that stand for structured observations, for an agent that reads only numbers."""
    return Observations({name: (part.width,) for name, part in observations.parts.items()})


def as_vectors(observations: Observations, obs: Array) -> Array:
    """An array of structured observations, as `flattened` has them."""
    values = observations.decode(obs.ravel())
    vectors = np.concatenate([part.numbers(values[name]) for name, part in observations.parts.items()], 1, dtype=float)
    return vectors.reshape(*obs.shape, vectors.shape[1])


def unbounded_box(width: int) -> spaces.Box:
    """Vectors of any finite numbers."""
    largest = float(np.finfo(np.float32).max)
    return spaces.Box(-largest, largest, (width,), np.float32)
