"""Gymnasium's spaces, taken apart: the parts of a point, and those as numbers."""

import functools
import math
import re
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS

OBS = "obs"  # what an environment's observation is called, and how the names of its parts start
_WORDS = 64  # the counts that stand for a text


class SpacePart(NamedTuple):
    """A space that is neither a `Dict` nor a `Tuple`, and the keys that lead to it."""

    path: tuple[str | int, ...]
    space: spaces.Space[Any]

    @property
    def is_text(self) -> bool:
        """Whether its points are strings, as those of `Text` and MiniGrid's missions are."""
        return self.space.dtype is not None and self.space.dtype.kind == "U"

    @property
    def is_array(self) -> bool:
        """Whether its points are numbers of one shape."""
        return isinstance(self.space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)

    @property
    def is_whole(self) -> bool:
        """Whether those are whole numbers."""
        return self.is_array and np.dtype(self.space.dtype).kind in "biu"

    @property
    def is_choice(self) -> bool:
        """Whether those stand for choices, and not for amounts."""
        return isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete)

    @property
    def is_one_hot(self) -> bool:
        """Whether they are choices, and so few that a vector can have an entry for each."""
        return self.is_choice and spaces.flatdim(self.space) <= MAX_OBJECTS

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one point. A text has none."""
        return tuple(map(int, self.space.shape or ()))

    @property
    def limits(self) -> Array:
        """The least and the greatest value of each number of an array, as two rows. They may be infinite."""
        space = self.space
        if isinstance(space, spaces.Box):
            low = np.where(space.bounded_below, space.low, -np.inf)
            return np.array([low.ravel(), np.where(space.bounded_above, space.high, np.inf).ravel()], float)
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            count = space.n if isinstance(space, spaces.Discrete) else space.nvec
            return np.array([np.ravel(space.start), np.ravel(space.start + (count - 1))], float)
        return np.array([np.zeros(self.shape).ravel(), np.ones(self.shape).ravel()])

    @property
    def width(self) -> int:
        """The length of a row of `numbers`."""
        if self.is_text:
            return _WORDS
        return int(spaces.flatdim(self.space)) if self.is_one_hot else math.prod(self.shape)

    def of(self, point: Any) -> Any:
        """This part of a point of the whole space."""
        for key in self.path:
            point = point[key]
        return point

    def numbers(self, rows: Array) -> Array:
        """Its values in some rows, as vectors. Choices are one-hot, and a text is the counts of its hashed words."""
        if self.is_text:
            return np.array([_word_counts(text) for text in rows.tolist()]).reshape(len(rows), self.width)
        flat = rows.reshape(len(rows), math.prod(self.shape))
        if not self.is_one_hot:
            return flat
        choices = (np.arange(low, high + 1) for low, high in self.limits.T)
        return np.concatenate([column[:, None] == each for column, each in zip(flat.T, choices, strict=True)], axis=1)

    def point(self, value: Any) -> Any:
        """A value in the type and the shape that the space has."""
        if self.is_text:
            return str(value)
        if isinstance(self.space, spaces.Discrete):
            return int(np.asarray(value).item())
        return np.array(value, self.space.dtype).reshape(self.shape)


def parts_of(space: spaces.Space[Any]) -> dict[str, SpacePart]:
    """The parts of a space in order, by the names that logs and policies give them.

    >>> list(parts_of(spaces.Dict(goal=spaces.Tuple([spaces.Discrete(2)] * 2), map=spaces.Box(0, 1, (3, 3)))))
    ['obs_goal_0', 'obs_goal_1', 'obs_map']
    """
    parts: dict[str, SpacePart] = {}
    for part in _walk(space, ()):
        name = re.sub(r"\W", "_", "_".join(map(str, (OBS, *part.path))))
        while name.casefold() in map(str.casefold, parts):
            name += "_"
        parts[name] = part
    return parts


def assembled(space: spaces.Space[Any], values: Iterator[Any]) -> Any:
    """The point that has these values as its parts, in order."""
    if isinstance(space, spaces.Dict):
        return {key: assembled(inner, values) for key, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assembled(inner, values) for inner in space.spaces)
    return next(values)


def _walk(space: spaces.Space[Any], path: tuple[str | int, ...]) -> Iterator[SpacePart]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield SpacePart(path, space)
        return
    for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
        yield from _walk(inner, (*path, key))


@functools.lru_cache(maxsize=4096)
def _word_counts(text: str) -> Array:
    words = np.array([zlib.crc32(word.encode()) % _WORDS for word in text.split()], int)
    return np.bincount(words, minlength=_WORDS)
