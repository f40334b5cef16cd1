"""What an agent is told about a step."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.scm_core.language.labels import positions

MASK = "mask"
NEXT_MASK = "next_mask"


class Step(NamedTuple):
    """One step of one run or, for a batched agent, of many, with an array in each field.

    For one run the fields are Python's own numbers, or vectors where observations or actions are continuous. Their
    types thus depend on the problem and the agent, and a type checker is told to accept any use of them.

    Attributes:
        obs: What was seen before acting.
        intent: The action that would have come naturally, or None for a blind agent.
        action: What was done.
        reward: What it earned.
        feedback: The variables that were revealed after the action, by name. Where a problem rules some arms out, it
            also has "mask" and "next_mask": which were allowed, before and after.
        next_obs: What was seen next. When an episode ends, it is its last observation, not the first of the next one.
        next_intent: The intent that goes with that.
        terminated: Whether the episode ended for good.
        truncated: Whether a time limit cut it off.
        t: The step within the episode, from 0.

    >>> import woulda
    >>> class Reporter:
    ...     def __init__(self, briefing, rng): ...
    ...     def act(self, obs, intent): return 1 - intent
    ...     def update(self, step): print(step.reward, step.terminated)
    >>> _ = woulda.train("inevitable-regret", Reporter, steps=1)
    1.0 True
    """

    obs: Any
    intent: Any
    action: Any
    reward: Any
    feedback: Mapping[str, Any]
    next_obs: Any
    next_intent: Any
    terminated: Any
    truncated: Any
    t: Any


class Coded(Mapping[str, Array]):
    """Finite variables kept as positions, one row of `codes` each, and turned into values when asked for."""

    def __init__(self, listed: Mapping[str, Array], codes: Array) -> None:
        self.listed = listed
        self.codes = codes
        self._rows: dict[str, int] = {}

    def __getitem__(self, name: str) -> Array:
        if not self._rows:
            self._rows = {each: row for row, each in enumerate(self.listed)}
        return np.asarray(self.listed[name][self.codes[self._rows[name]]])

    def __iter__(self) -> Iterator[str]:
        return iter(self.listed)

    def __len__(self) -> int:
        return len(self.listed)


def feedback_codes(feedback: Mapping[str, Array], listed: Mapping[str, Array], rows: int) -> Array:
    """The positions of the finite feedback in `listed`, as int32 `[variable, row]`."""
    if isinstance(feedback, Coded) and list(feedback) == list(listed):
        return feedback.codes
    return np.array([positions(values, feedback[name]) for name, values in listed.items()], np.int32).reshape(-1, rows)
