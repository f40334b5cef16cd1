"""Observations in a form that Stable-Baselines3 has a policy for."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from woulda._base.arrays import Array
from woulda.agents.state import restorable
from woulda.envs.briefing import Briefing
from woulda.envs.observations import unbounded_box
from woulda.envs.spaces import SpacePart
from woulda.envs.views.common import Encoding

_LEAST_SIDE = 36  # of an image that the library's convolutions can take
_MOST_ONE_HOT = 1024  # indices. Past that, the choices that make one up are given one by one.
_VECTOR = "vector"

Input: TypeAlias = Array | dict[str, Array]


@restorable(growing="last_action")
class PolicyInput:
    """What the network sees: the problem's own features if it has any, and else the Gymnasium observation.

    Attributes:
        policy: The name of the library's policy that suits its `space`.
    """

    def __init__(self, briefing: Briefing, rows: int) -> None:
        seen = briefing.observations
        self._encode: Encoding | _InParts = Encoding(seen, briefing.arms, briefing.intent)
        if seen.structure is not None or (len(seen.factors) > 1 and seen.count > _MOST_ONE_HOT):
            self._encode = _InParts(briefing)
        self._features = None if briefing.intent or briefing.time_limit else briefing.features
        self.remembers = self._features is not None
        self.space = self._encode.space()
        self.last_action: Array = np.zeros(rows, np.int32)
        if self._features:
            blank = np.zeros((1, seen.width)) if not seen.count else np.zeros(1, int)
            self.space = unbounded_box(self._features(1)(blank, np.zeros(1, int), np.zeros(1, int)).shape[1])
            self._memory = self._features(rows)
        shape = self.space.shape
        self.policy = "MultiInputPolicy" if shape is None else "CnnPolicy" if len(shape) == 3 else "MlpPolicy"

    def __call__(self, obs: Array, intent: Array | None, t: Array) -> Input:
        return self._memory(obs, self.last_action, t) if self._features else self._encode(obs, intent)


class _InParts:
    """Each image by itself, and one vector for all else, the intent included. Only several of those make a dict."""

    def __init__(self, briefing: Briefing) -> None:
        self._briefing = briefing
        seen, arms = briefing.observations, briefing.arms
        self._images = {name: side for name, part in seen.parts.items() if (side := _first_side(part)) is not None}
        blank = {name: np.zeros((1, *part.shape), part.space.dtype) for name, part in seen.parts.items()}
        self._example = self._of_variables(blank, np.zeros(1, int), arms.untouched(1))

    def space(self) -> spaces.Space[Any]:
        boxes: dict[str, spaces.Space[Any]] = {
            name: unbounded_box(rows.shape[1]) if name == _VECTOR else spaces.Box(0, 255, rows.shape[1:], np.uint8)
            for name, rows in self._example.items()
        }
        return spaces.Dict(boxes) if len(boxes) > 1 else next(iter(boxes.values()))

    def __call__(self, obs: Array, intent: Array | None) -> Input:
        variables = self._briefing.observations.decode(obs)
        if self._briefing.observations.structure is not None and not (
            isinstance(obs, np.ndarray) and obs.dtype == object
        ):
            variables = {name: values[None] for name, values in variables.items()}  # one point, in no batch
        inputs = self._of_variables(variables, obs, intent)
        return inputs if len(inputs) > 1 else next(iter(inputs.values()))

    def _of_variables(self, variables: dict[str, Array], obs: Array, intent: Array | None) -> dict[str, Array]:
        seen, arms = self._briefing.observations, self._briefing.arms
        inputs = {name: _image(seen.parts[name], variables[name], side) for name, side in self._images.items()}
        rest = [_scaled(part, variables[name]) for name, part in seen.parts.items() if name not in inputs]
        if seen.factors:
            rest += map(_one_hot, np.unravel_index(obs, seen.factors), seen.factors)
        if self._briefing.intent and intent is not None:
            rest.append(_one_hot(intent, len(arms)) if len(arms) else np.atleast_2d(intent))
        return inputs | ({_VECTOR: np.concatenate(rest, axis=1, dtype=np.float32)} if rest else {})


def rows_of(batch: Input, rows: Array) -> Iterable[Input]:
    """Some rows of a batch, one by one."""
    if isinstance(batch, dict):
        return [{name: values[row] for name, values in batch.items()} for row in rows]
    return batch[rows]


def _first_side(part: SpacePart) -> int | None:
    """The axis of an image's height, which its width follows, or None if it is no image or too small a one."""
    is_bytes = part.space.dtype == np.uint8
    if not (isinstance(part.space, spaces.Box) and part.space.is_bounded() and len(part.shape) > 2 - is_bytes):
        return None
    lesser = np.minimum(part.shape[:-1], part.shape[1:])
    return int(lesser.argmax()) if lesser.max() >= _LEAST_SIDE else None


def _image(part: SpacePart, rows: Array, side: int) -> Array:
    """Bytes, with every other axis as channels, and those first."""
    assert isinstance(part.space, spaces.Box)
    low, high = float(part.space.low.min()), float(part.space.high.max())
    if (low, high) != (0, 255) or rows.dtype != np.uint8:
        rows = ((rows - low) * (255 / (high - low or 1))).round().clip(0, 255).astype(np.uint8)
    moved = np.moveaxis(rows, (1 + side, 2 + side), (-2, -1))
    return moved.reshape(len(rows), -1, *moved.shape[-2:])


def _scaled(part: SpacePart, rows: Array) -> Array:
    """Bytes may be pixels up to 255, or codes up to 10 as in MiniGrid. Their logarithms suit a network either way."""
    numbers = part.numbers(rows)
    return np.log1p(numbers, dtype=np.float32) if numbers.dtype == np.uint8 else numbers


def _one_hot(indices: Array, count: int) -> Array:
    return np.asarray(np.reshape(indices, (-1, 1)) == np.arange(count))
