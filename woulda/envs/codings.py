"""Between the points of a Gymnasium environment's spaces, and what agents see and choose."""

import copy
import functools
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS, MAX_OBJECTS
from woulda.envs.arms import Arms
from woulda.envs.observations import Observations, as_objects
from woulda.envs.spaces import OBS, SpacePart, assembled, parts_of
from woulda.errors import WouldaError


class _NumberedSpace:
    """A space whose parts are all arrays, as one row of numbers. If it has at most `most` points, each has an index."""

    def __init__(self, space: spaces.Space[Any], most: int) -> None:
        self.space = space
        self.parts = list(parts_of(space).values())
        limits = [part.limits for part in self.parts]
        self.low, self.high = np.concatenate([np.empty((2, 0)), *limits], axis=1)
        self.whole = np.repeat([part.is_whole for part in self.parts], [each.shape[1] for each in limits]).astype(bool)
        self._ends = np.cumsum([each.shape[1] for each in limits], dtype=int)
        sizes = self.high - self.low + 1
        is_small = self.whole.all() and np.log(sizes).sum() < math.log(most + 0.5)
        self.sizes = sizes.astype(int) if is_small else None
        self.count = int(sizes.prod()) if is_small else 0
        self._strides = self.count // np.cumprod(sizes.astype(int)) if is_small else None

    @property
    def values(self) -> Array:
        """What logs and policies call each index. A `Discrete` keeps its own numbers, from its start."""
        return np.arange(self.count) + (int(self.space.start) if isinstance(self.space, spaces.Discrete) else 0)

    def encode(self, point: Any) -> Any:
        """A point's index, or else its row. It raises a `ValueError` for an index outside the space."""
        if isinstance(self.space, spaces.Discrete) and self.count:
            index = point - self.space.start
            if isinstance(index, np.integer) and 0 <= index < self.count:
                return index
        row = np.concatenate([(), *(np.ravel(part.of(point)) for part in self.parts)], dtype=float)
        if row.shape != self.low.shape:
            raise ValueError("it has another shape")
        if not self.count:
            return row
        if ((row < self.low) | (row > self.high) | (row != row.round())).any():
            raise ValueError("it lies outside")
        return int((row - self.low) @ self._strides)

    def decode(self, code: Any) -> Any:
        """The point that has this index, or that is nearest to this row."""
        if isinstance(self.space, spaces.Discrete) and self.count:
            return int(code + self.space.start)
        if self.count:
            row = self.low + code // self._strides % self.sizes
        elif isinstance(self.space, spaces.Box) and not self.parts[0].is_whole:
            return self.parts[0].point(code)
        else:
            row = np.where(self.whole, np.floor(code + 0.5).clip(self.low, self.high), code)
        return assembled(self.space, map(SpacePart.point, self.parts, np.split(row, self._ends[:-1])))


class ActionCoding(_NumberedSpace):
    """Actions as one index where they are few, and otherwise as a vector, whose whole numbers are rounded."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        if not all(part.is_array and np.isfinite(part.limits).all() for part in parts_of(space).values()):
            raise WouldaError(
                f"Actions must be numbers within bounds, unlike {space!s:.200}. Wrap the environment in "
                "gymnasium.wrappers.TransformAction, with a space that has them."
            )
        super().__init__(space, MAX_OBJECTS)
        if self.count:
            self.arms = Arms.finite({"action": self.values}, optional=False)
            return
        rounding = 1e-6 * np.maximum(abs(self.low), abs(self.high))  # of bounds in single precision
        self._least, self._most = self.low - rounding, self.high + rounding
        limits = zip((self.low - self.whole / 2).tolist(), (self.high + self.whole / 2).tolist(), strict=True)
        self.arms = Arms.continuous({f"action {index}": limit for index, limit in enumerate(limits)}, optional=False)

    def encode(self, point: Any) -> Any:
        """An action's index or vector. It raises a `ValueError` for one that is not in the space."""
        code = super().encode(point)
        if not self.count and not ((code >= self._least) & (code <= self._most)).all():
            raise ValueError("it lies outside")
        return code

    def allowed(self, mask: Any) -> Array:
        """Whether each index is allowed, by a mask that has an entry for each value of each number in turn."""
        assert self.sizes is not None
        entries = np.concatenate([np.ravel(part) for part in mask]) if isinstance(mask, tuple) else np.ravel(mask)
        if len(entries) != self.sizes.sum():
            raise WouldaError(
                f"A mask of {self.space!s:.200} has {self.sizes.sum()} entries, but the environment gives "
                f"{mask!r:.80}. Correct one of the two."
            )
        return functools.reduce(np.logical_and.outer, np.split(entries != 0, self.sizes.cumsum()[:-1])).ravel()


class ObservationCoding:
    """Observations as one index where they are few. Other dicts, images and texts stay, and the rest are vectors."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.space = space
        parts = parts_of(space).values()
        numbers = _NumberedSpace(space, MAX_COMBINATIONS) if all(part.is_whole for part in parts) else None
        self._index = numbers if numbers and numbers.count else None
        if self._index:
            assert self._index.sizes is not None
            factors = tuple(self._index.sizes.tolist())
            self.observations = Observations({OBS: ()}, {OBS: self._index.values}, factors=factors)
        elif all(map(_is_plain, parts)):
            self.observations = Observations({OBS: (spaces.flatdim(space),)})
        else:
            self.observations = Observations(structure=space)

    def encode(self, point: Any) -> Any:
        """What an agent gets, which shares nothing with the environment's own arrays."""
        if self._index:
            return self._index.encode(point)
        if self.observations.structure is not None:
            return copy.deepcopy(point)
        flat = point if isinstance(self.space, spaces.Box) else spaces.flatten(self.space, point)
        return np.array(flat, float).reshape(self.observations.width)

    def decode(self, code: Any) -> Any:
        """The environment's own point."""
        if self._index:
            return self._index.decode(code)
        return code if self.observations.structure is not None else spaces.unflatten(self.space, code)

    def batch(self, codes: list[Any]) -> Array:
        """Some codes as one array."""
        if self.observations.structure is not None:
            return as_objects(codes)
        return np.array(codes, np.int32 if self._index else float)


def _is_plain(part: SpacePart) -> bool:
    """Whether it has a fixed size, and is no image, no text, in no dict, and no choice among too many to be one-hot."""
    is_image = len(part.shape) > 2 or (len(part.shape) == 2 and part.space.dtype == np.uint8)
    is_named = any(isinstance(key, str) for key in part.path)
    is_fixed = part.is_array or isinstance(part.space, spaces.OneOf)
    return is_fixed and not (is_image or is_named or (part.is_choice and not part.is_one_hot))
