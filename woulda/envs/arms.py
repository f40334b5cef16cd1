"""What an agent can do, and how an action is written as numbers."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from woulda._base.arrays import Array
from woulda.errors import WouldaError, suggest
from woulda.scm_core.language.labels import position

MAX_ARMS = 100_000
MAX_ARM_CELLS = 50_000_000


@dataclass(frozen=True, eq=False)
class Arms:
    """The actions of a problem.

    Where every target is finite, an action is a row of `table`, which holds for each target a position in its `values`,
    or -1 to leave it alone. If targets are `optional`, row 0 leaves them all alone, and small sets come first.

    Otherwise an action is a vector: one number within `bounds` for each target and, if they are `optional`, before
    those a switch for each, which sets it when above 0.

    >>> arms = Arms.finite({"X": np.array([0, 1]), "Z": np.array(["off", "on"])}, optional=True)
    >>> len(arms), arms[0], arms[4], arms.index(X=1, Z="off")
    (9, {}, {'Z': 'on'}, 7)
    """

    targets: tuple[str, ...]
    optional: bool
    values: Mapping[str, Array]
    table: Array
    bounds: Array | None = None  # (2, the vector's length)

    @classmethod
    def finite(cls, values: Mapping[str, Array], optional: bool, most: int | None = None) -> "Arms":
        """Every value of the one target; or if `optional`, every way to set up to `most` of them."""
        sizes = [len(listed) for listed in values.values()]
        counts = range(min(most or len(sizes), len(sizes)) + 1) if optional else [1]
        limit = min(MAX_ARMS, MAX_ARM_CELLS // len(sizes))
        ways = [1] + [0] * max(counts)
        for size in sizes:
            ways = [min(limit + 1, here + size * fewer) for here, fewer in zip(ways, [0, *ways], strict=False)]
        if sum(ways[count] for count in counts) > limit:
            raise WouldaError(f"there are more than {limit:,} arms. Intervene on fewer variables, or set max_targets.")
        blocks = []
        for chosen in (each for count in counts for each in itertools.combinations(range(len(sizes)), count)):
            settings = list(itertools.product(*(range(sizes[target]) for target in chosen)))
            blocks.append(np.full((len(settings), len(sizes)), -1, np.int32))
            blocks[-1][:, chosen] = settings
        return cls(tuple(values), optional, values, np.concatenate(blocks))

    @classmethod
    def continuous(cls, bounds: Mapping[str, tuple[float, float]], optional: bool) -> "Arms":
        """Any values within the bounds."""
        for name, (low, high) in bounds.items():
            if low >= high:
                raise WouldaError(f"the bounds of {name} must be [low, high], with low below high.")
        box = np.array([(-1.0, 1.0)] * len(bounds) * optional + list(bounds.values())).T
        return cls(tuple(bounds), optional, {}, np.empty((0, len(bounds)), np.int32), box)

    def __len__(self) -> int:
        """How many there are, or 0 if they are continuous."""
        return len(self.table)

    def __getitem__(self, arm: int) -> dict[str, Any]:
        """The variables that a finite arm sets, with their values."""
        row = zip(self.targets, self.table[arm].tolist(), strict=True)
        return {name: self.values[name][place].item() for name, place in row if place >= 0}

    def index(self, /, **settings: Any) -> int:
        """The finite arm that sets exactly these variables to these values."""
        row = np.full(len(self.targets), -1)
        for name, value in settings.items():
            if name not in self.values:
                raise WouldaError(f"No arm sets {name!r}. {suggest(name, self.values)}")
            row[self.targets.index(name)] = position(name, self.values[name], value)
        found = np.flatnonzero((self.table == row).all(axis=1))
        if not len(found):
            raise WouldaError(f"No arm sets exactly {settings}. The first arms are {[self[0], self[1]]}.")
        return int(found[0])

    def subset(self, kept: Array) -> "Arms":
        """Some of the finite arms, numbered afresh."""
        return replace(self, table=self.table[kept])

    def natural(self, intent: Array | None, rows: int) -> Array:
        """The continuous action that follows an intent, or with none, sets nothing."""
        assert self.bounds is not None
        low, high = self.bounds[:1], self.bounds[1:]
        return low.repeat(rows, axis=0) if intent is None else np.minimum(np.maximum(intent[:, None], low), high)

    def cost(self, actions: Array, costs: Mapping[str, float]) -> Array:
        """What each checked action costs: the sum over the targets that it sets, at 1 where `costs` is silent."""
        is_set = self.table[actions] >= 0 if len(self) else (actions[:, : len(self.targets)] > 0) | (not self.optional)
        return np.asarray((is_set * [costs.get(name, 1.0) for name in self.targets]).sum(axis=1))

    def space(self) -> spaces.Space[Any]:
        """The Gymnasium space."""
        return spaces.Discrete(len(self)) if self.bounds is None else spaces.Box(*self.bounds.astype(np.float32))

    def check(self, actions: Any, runs: int) -> Array:
        """One valid action for each run, as a new array."""
        try:
            given = np.asarray(actions)
        except ValueError:
            given = np.asarray(None)
        if self.bounds is None:
            whole = given.shape == (runs,) and given.dtype.kind in "biu"
            if whole and 0 <= given.item(given.argmin()) <= given.item(given.argmax()) < len(self.table):
                return given.astype(np.int32)
        elif given.size == runs * self.bounds.shape[1] and given.dtype.kind in "biuf":
            vectors = given.reshape(runs, -1).astype(float)
            if runs == 1 and all(
                low <= x <= high for x, (low, high) in zip(vectors[0].tolist(), self._limits, strict=True)
            ):
                return vectors  # For one row, Python is quicker than NumPy.
            clipped = np.minimum(np.maximum(vectors, self.bounds[0]), self.bounds[1])
            if np.count_nonzero(np.abs(clipped - vectors) <= self._slack) == given.size:
                return np.asarray(clipped)
        raise self.invalid(given if given.shape == (runs,) and given.dtype.kind in "biu" else actions, runs)

    def invalid(self, actions: Any, runs: int) -> WouldaError:
        """The error for actions that `check` refuses."""
        if self.bounds is not None:
            wanted = f"a vector from {self.bounds[0].tolist()} to {self.bounds[1].tolist()}"
        else:
            wanted = f"a whole number from 0 to {len(self) - 1}"
            if isinstance(actions, np.ndarray) and actions.shape == (runs,) and actions.dtype.kind in "iu":
                actions = actions[(actions < 0) | (actions >= len(self))].item(0)
        return WouldaError(f"Invalid action {actions!r:.60}. Give {wanted}{f' for each of {runs} runs' * (runs > 1)}.")

    @cached_property
    def _limits(self) -> list[list[float]]:
        assert self.bounds is not None
        return list(self.bounds.T.tolist())

    @cached_property
    def _slack(self) -> Array:
        """How far past its bounds rounding to single precision can take an action."""
        assert self.bounds is not None
        return np.asarray(1e-6 * np.abs(self.bounds).max(axis=0))
