"""An observation and an intent as the one value that outside learners take."""

from typing import Any

import numpy as np
from gymnasium import spaces

from woulda._base.arrays import Array
from woulda.envs.arms import Arms
from woulda.envs.observations import Observations, unbounded_box


class Encoding:
    """With `intent`, an index becomes `obs * arms + intent`, and a vector gains the intent, one-hot if it is finite.

    The space is always a `Discrete` from 0 or a flat `Box`, so the names of variables never reach a learner.
    """

    def __init__(self, observations: Observations, arms: Arms, intent: bool) -> None:
        self.observations, self.intent = observations, intent
        self.intents = len(arms) if intent else 1
        self._indices = observations.count * self.intents
        self._width = (observations.count or observations.width) + intent * (len(arms) or 1)

    def space(self) -> spaces.Space[Any]:
        """The Gymnasium space."""
        return spaces.Discrete(self._indices) if self._indices else unbounded_box(self._width)

    def __call__(self, obs: Array, intent: Array | None) -> Array:
        """A batch of observations, as the space has them."""
        if self._indices:
            return (obs * self.intents + intent if self.intent and intent is not None else obs).astype(np.int64)
        if not self.intent:
            return obs.astype(np.float32)
        parts = [obs if obs.ndim > 1 else np.arange(self.observations.count) == obs[:, None]]
        if intent is not None:
            parts.append(intent if intent.ndim > 1 else np.arange(self.intents) == intent[:, None])
        return np.concatenate(parts, axis=1, dtype=np.float32)
