"""A clone as a table: in each cell, the actions that the expert took there."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.imitation.inputs import CloneInputs


class Demonstrations(NamedTuple):
    """One decision's logged rows, in its own terms and in order of run. Rewards are not among them."""

    obs: Array
    t: Array
    action: Array
    weight: Array
    run: Array


class CloneRule(Protocol):
    """What the expert does at one decision, as each run has estimated it. Coded inputs are `[run, question]`."""

    def code(self, obs: Array, t: Array) -> Array:
        """Some rows as its inputs. Zeros are valid ones."""

    def probabilities(self, inputs: Array) -> Array:
        """Those of finite actions, along a last axis."""

    def amounts(self, inputs: Array, uniform: Array | None) -> Array:
        """Continuous actions, drawn by one more `uniform` number each than they have entries, or else their mean."""


class _RowGroups(NamedTuple):
    """Sorted rows, in groups of so many keys: each group's `number`, `first` row, and `mean` of a one-hot or amount."""

    width: int
    number: Array
    first: Array
    mean: Array


class CloneTable:
    """The shares of `arms` finite actions, or with none the logged amounts, in only the cells that a run's logs have.

    Any other cell takes those of all steps, or failing that those of all cells.
    """

    def __init__(self, inputs: CloneInputs, logged: Demonstrations, arms: int) -> None:
        self.code = inputs.cell
        self._size = inputs.cells * inputs.steps
        keys = logged.run.astype(np.int64) * self._size + inputs.cell(logged.obs, logged.t)
        order = np.argsort(keys, kind="stable")
        self._actions, weights = logged.action[order], logged.weight[order]
        self._totals = np.cumsum(np.append(0, weights))
        self._levels = []
        for width in sorted({1, inputs.steps, self._size}, reverse=True):
            number, first, group = np.unique(keys[order] // width, return_index=True, return_inverse=True)
            if arms:
                sums = np.bincount(group * arms + self._actions, weights, len(first) * arms).reshape(-1, arms)
            else:
                sums = np.add.reduceat(weights[:, None] * self._actions, first)
            mean = sums / np.bincount(group, weights)[:, None]
            self._levels.append(_RowGroups(width, number, np.append(first, len(keys)), mean))

    def probabilities(self, inputs: Array) -> Array:
        return self._look_up(inputs, lambda cells, at: cells.mean[at])

    def amounts(self, inputs: Array, uniform: Array | None) -> Array:
        if uniform is None:
            return self._look_up(inputs, lambda cells, at: cells.mean[at])
        first, end = (self._look_up(inputs, lambda cells, at, k=k: cells.first[at + k]) for k in (0, 1))
        drawn = self._totals[first] + uniform[..., 0] * (self._totals[end] - self._totals[first])
        return np.asarray(self._actions[np.clip(np.searchsorted(self._totals, drawn, "right") - 1, first, end - 1)])

    def _look_up(self, inputs: Array, read: Callable[..., Array]) -> Array:
        """`read(cells, group)` of the narrowest group with rows for each question. The widest is the whole run."""
        runs = np.broadcast_to(np.arange(len(inputs))[:, None], inputs.shape)
        found = read(self._levels[0], runs)
        for cells in self._levels[1:]:
            number = (runs * self._size + inputs) // cells.width
            at = np.searchsorted(cells.number[:-1], number)
            is_logged = cells.number[at] == number
            found[is_logged] = read(cells, at[is_logged])
        return found
