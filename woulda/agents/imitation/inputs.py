"""What one decision's clone reads of its observation, written as a table's cell or as a network's input."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS
from woulda.envs.observations import STEP, Observations, index_of
from woulda.scm_core.language.labels import positions

_HEAVY = 2.0  # A standard deviation of so many interquartile ranges marks a heavy tail. A normal law's is 0.74.
_SCORES = np.linspace(-4, 4, 65)
_LEVELS = np.array([math.erfc(-score / math.sqrt(2)) / 2 for score in _SCORES])


def entries_of(view: Observations) -> dict[str, tuple[str, int]]:
    """The name `V_k` of each entry of each observed vector, with that vector and k."""
    vectors = {name: shape[0] for name, shape in view.shapes.items() if len(shape) == 1}
    named = {f"{name}_{k}": (name, k) for name, length in vectors.items() for k in range(length)}
    return {name: entry for name, entry in named.items() if name not in view.shapes}


class CloneInputs:
    """Some `names` of a `view`: its variables, entries of its vectors, and `t`, which is below `steps`.

    Attributes:
        cells: How many combinations of values they have, less `t`, or 0 if they are not few.
        steps: How many values of `t` they tell apart.
    """

    def __init__(self, view: Observations, names: Sequence[str], steps: int) -> None:
        self.view = view
        self.names = [name for name in names if name != STEP or STEP in view.shapes]
        self.steps = steps if len(self.names) < len(names) else 1
        self._entries = {} if view.shapes.keys() >= set(self.names) else entries_of(view)
        self._values = {name: view.values[name] for name in self.names if name in view.values and not view.shapes[name]}
        cells = math.prod(len(self._values.get(name, ())) for name in self.names)
        self.cells = cells if cells <= MAX_COMBINATIONS else 0

    def cell(self, obs: Array, t: Array) -> Array:
        """Each row's combination of values, with `t` as its last digit."""
        index = index_of(self._values, self.view.decode(obs), len(obs)).astype(np.int64)
        return np.asarray(index * self.steps + np.minimum(t, self.steps - 1))

    def flat(self, obs: Array, t: Array) -> Array:
        """Each row's point of the `space`, flattened. It stays bytes if all its parts are."""
        parts = [part.reshape(len(obs), -1) for part in self._parts(obs, t)]
        return np.concatenate(parts, axis=1, dtype=np.result_type(*parts))

    def space(self, obs: Array, t: Array) -> spaces.Space[Any]:
        """The space of the parts, whose types some rows show."""
        return spaces.Tuple([spaces.Box(0, 255, part.shape[1:], part.dtype.type) for part in self._parts(obs, t)])

    def real_columns(self, obs: Array, t: Array) -> Array:
        """The columns of a flat point that are neither pixels nor flags, as some rows show."""
        return np.flatnonzero(
            np.hstack([np.full(part[0].size, part.dtype != np.uint8) for part in self._parts(obs, t)])
        )

    def _parts(self, obs: Array, t: Array) -> list[Array]:
        variables = self.view.decode(obs)
        parts = []
        for name in self.names:
            if name in self._values:
                listed = self._values[name]
                parts.append(positions(listed, variables[name])[:, None] == np.arange(len(listed)))
            elif name in self.view.parts and not isinstance(self.view.parts[name].space, spaces.Box):
                parts.append(self.view.parts[name].numbers(variables[name]))
            elif name in variables:
                parts.append(variables[name] if self.view.shapes[name] else variables[name][:, None])
            else:
                vector, k = self._entries[name]
                parts.append(variables[vector][:, k, None])
        if self.steps > 1 or not parts:
            parts.append(np.minimum(t, self.steps - 1)[:, None])
        return [part.astype(np.uint8 if part.dtype in (bool, np.uint8) else np.float32) for part in parts]


class NormalScores:
    """Replaces each of some `columns` by its normal scores, in the runs whose own inputs give it a heavy tail.

    Scaled by its standard deviation, such a column would be nearly constant in most rows.
    """

    def __init__(self, inputs: Sequence[Array], columns: Array) -> None:
        self._knots: dict[tuple[int, int], Array] = {}
        for run, own in enumerate(inputs):
            for column in columns:
                distinct = np.unique(own[:, column]).astype(float)
                spread = distinct[3 * len(distinct) // 4] - distinct[len(distinct) // 4]
                if distinct.std() > _HEAVY * spread:
                    self._knots[run, column] = np.quantile(distinct, _LEVELS)

    def replace_in(self, inputs: Sequence[Array] | Array) -> None:
        """Overwrite those columns in each run's flat inputs, which are `[row, column]`."""
        for (run, column), knots in self._knots.items():
            inputs[run][:, column] = np.interp(inputs[run][:, column], knots, _SCORES)
