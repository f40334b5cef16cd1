"""What an agent can do, and how an action is written as numbers."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from gymnasium import spaces

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS, MAX_TABLE_NUMBERS
from woulda.errors import WouldaError, suggest
from woulda.scm_core.language.labels import position


@dataclass(frozen=True, eq=False)
class Arms:
    """The actions of a problem.

    Where every target is finite, an action is a row of `table`, which holds for each target a position in its `values`,
    or -1 to leave it alone. If targets are `optional`, row 0 leaves them all alone, and small sets come first.

    Otherwise an action is a vector: one number within `bounds` for each target and, if they are `optional`, before
    those a switch for each, which sets it when above 0.

    Several decisions each have arms of their own, in `stages`. Action k is then the k-th value of the present decision,
    or its last if it has fewer. If any is continuous, an action is a vector with one number for each decision, of which
    a step reads only its own. For a finite decision, that is rounded to a position among its values.

    >>> arms = Arms.finite({"X": np.array([0, 1]), "Z": np.array(["off", "on"])}, optional=True)
    >>> len(arms), arms[0], arms[4], arms.index(X=1, Z="off")
    (9, {}, {'Z': 'on'}, 7)
    """

    targets: tuple[str, ...]
    optional: bool
    values: Mapping[str, Array]
    table: Array
    bounds: Array | None = None  # (2, the vector's length)
    edges: Array | None = None  # of the ranges that a fit cut the action into, for which the arms stand
    stages: tuple["Arms", ...] = ()

    @classmethod
    def finite(cls, values: Mapping[str, Array], optional: bool, most: int | None = None) -> "Arms":
        """List finite arms.

        Args:
            values: Each target's values.
            optional: Whether an arm sets any subset of the targets. If not, there is one target.
            most: The most targets that one arm sets.

        Returns:
            An arm for every value of the one target, or for every way to set some of them.
        """
        sizes = [len(listed) for listed in values.values()]
        set_sizes = range(min(most or len(sizes), len(sizes)) + 1) if optional else [1]
        limit = min(MAX_OBJECTS, MAX_TABLE_NUMBERS // 2 // len(sizes))  # The table is made in blocks, and then joined.
        if _count_arms(sizes, set_sizes, limit + 1) > limit:
            raise WouldaError(f"there are more than {limit:,} arms. Intervene on fewer variables, or set max_targets.")
        blocks = []
        for set_size in set_sizes:
            for chosen in itertools.combinations(range(len(sizes)), set_size):
                settings = list(itertools.product(*(range(sizes[target]) for target in chosen)))
                block = np.full((len(settings), len(sizes)), -1, np.int32)
                block[:, chosen] = settings
                blocks.append(block)
        return cls(tuple(values), optional, values, np.concatenate(blocks))

    @classmethod
    def continuous(cls, bounds: Mapping[str, tuple[float, float]], optional: bool) -> "Arms":
        """Make continuous arms.

        Args:
            bounds: Each target's least and greatest value.
            optional: Whether an arm sets any subset of the targets.

        Returns:
            Arms that take any values within the bounds.
        """
        for name, (low, high) in bounds.items():
            if low >= high:
                raise WouldaError(f"the bounds of {name} must be [low, high], with low below high.")
        switches = [(-1.0, 1.0) for _ in bounds] if optional else []
        box = np.array([*switches, *bounds.values()]).T
        return cls(tuple(bounds), optional, {}, np.empty((0, len(bounds)), np.int32), box)

    @classmethod
    def in_turn(cls, stages: Sequence["Arms"]) -> "Arms":
        """Join the arms of several decisions.

        Args:
            stages: Those of each decision, which sets one target.

        Returns:
            Arms that serve every step.
        """
        targets = tuple(stage.targets[0] for stage in stages)
        values = {name: listed for stage in stages for name, listed in stage.values.items()}
        sizes = np.array([len(stage) for stage in stages], np.int32)
        if sizes.all():
            table = np.minimum(np.arange(sizes.max(), dtype=np.int32)[:, None], sizes - 1)
            return cls(targets, False, values, table, stages=tuple(stages))
        box = np.array([(-0.5, len(stage) - 0.5) if stage.bounds is None else stage.bounds[:, 0] for stage in stages])
        return cls(targets, False, values, np.empty((0, len(stages)), np.int32), box.T, stages=tuple(stages))

    def __len__(self) -> int:
        """How many there are, or 0 if they are continuous."""
        return len(self.table)

    def __getitem__(self, arm: int) -> dict[str, str | float]:
        """The variables that a finite arm sets, with their values."""
        row = zip(self.targets, self.table[arm].tolist(), strict=True)
        return {name: self.values[name][place].item() for name, place in row if place >= 0}

    def index(self, /, **settings: object) -> int:
        """Find a finite arm.

        Args:
            **settings: The variables that it sets, with their values.

        Returns:
            The number of the arm that sets exactly those.
        """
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
        """Keep some of the finite arms.

        Args:
            kept: Their numbers.

        Returns:
            Those arms, numbered afresh.
        """
        return replace(self, table=self.table[kept])

    def untouched(self, rows: int) -> Array:
        """The action that sets nothing, where targets are optional.

        Args:
            rows: How many times to give it.

        Returns:
            That action for each row.
        """
        return np.zeros(rows, np.int32) if self.bounds is None else self.bounds[:1].repeat(rows, axis=0)

    def cost(self, actions: Array, costs: Mapping[str, float]) -> Array:
        """Price some actions.

        Args:
            actions: Actions that `check` has passed.
            costs: The price of setting each target, which is 1 where it is silent.

        Returns:
            For each action, the sum over the targets that it sets.
        """
        is_set = self.table[actions] >= 0 if len(self) else (actions[:, : len(self.targets)] > 0) | (not self.optional)
        return np.asarray((is_set * [costs.get(name, 1.0) for name in self.targets]).sum(axis=1))

    def space(self) -> spaces.Discrete | spaces.Box:
        """The Gymnasium space.

        Returns:
            A `Discrete` of the arms' numbers, or a `Box` of their vectors.
        """
        if self.bounds is None:
            return spaces.Discrete(len(self))
        low, high = self.bounds.astype(np.float32)
        return spaces.Box(low, high)

    def check(self, actions: object, runs: int) -> Array:
        """Refuse anything but one valid action for each run.

        Args:
            actions: What an agent gave.
            runs: How many actions there must be.

        Returns:
            The actions, as a new array.
        """
        try:
            given = np.asarray(actions)
        except ValueError:
            raise invalid_actions(self, actions, runs) from None
        is_whole = given.shape == (runs,) and given.dtype.kind in "biu"
        if self.bounds is None:
            if is_whole and 0 <= given.item(given.argmin()) <= given.item(given.argmax()) < len(self.table):
                return given.astype(np.int32)
        elif given.size == runs * self.bounds.shape[1] and given.dtype.kind in "biuf":
            vectors = given.reshape(runs, -1).astype(float)
            if runs == 1 and self._holds(vectors[0].tolist()):
                return vectors
            clipped = np.minimum(np.maximum(vectors, self.bounds[0]), self.bounds[1])
            if np.count_nonzero(np.abs(clipped - vectors) <= self._slack) == given.size:
                return np.asarray(clipped)
        raise invalid_actions(self, given if is_whole else actions, runs)

    def _holds(self, vector: list[float]) -> bool:
        """Whether one action is within the bounds. For a single environment, Python is quicker here than NumPy."""
        return all(low <= amount <= high for amount, (low, high) in zip(vector, self._limits, strict=True))

    @cached_property
    def _limits(self) -> list[list[float]]:
        assert self.bounds is not None
        return list(self.bounds.T.tolist())

    @cached_property
    def _slack(self) -> Array:
        """How far past its bounds rounding to single precision can take an action."""
        assert self.bounds is not None
        return np.asarray(1e-6 * np.abs(self.bounds).max(axis=0))


def own_actions(arms: Arms, stage: int, actions: Array) -> Array:
    """Checked actions, as the arms of one of several decisions have them."""
    own = arms.stages[stage]
    if not len(own):
        return actions[:, stage : stage + 1]
    positions = actions if len(arms) else np.floor(actions[:, stage] + 0.5).astype(np.int32)
    return np.minimum(positions, len(own) - 1)


def joint_actions(arms: Arms, stage: int, actions: Array) -> Array:
    """The other way round. The numbers of a vector that the step does not read are midway between their bounds."""
    if arms.bounds is None:
        return actions
    vectors = np.tile(arms.bounds.mean(axis=0), (len(actions), 1))
    vectors[:, stage] = actions.reshape(len(actions))
    return vectors


def invalid_actions(arms: Arms, actions: object, runs: int) -> WouldaError:
    """The error for actions that `Arms.check` refuses."""
    if arms.bounds is not None:
        if isinstance(actions, np.ndarray) and actions.shape == (runs, 1) == (runs, arms.bounds.shape[1]):
            low, high = arms.bounds[:, 0].tolist()
            if actions.dtype.kind == "f" and len(outside := actions[(actions < low) | (actions > high)]):
                return WouldaError(
                    f"Invalid action {outside[0]:g}. Keep it from {low!r} to {high!r}, as by clip(x, low, high), or "
                    "give the problem wider `bounds`."
                )
        wanted = f"a vector from {arms.bounds[0].tolist()} to {arms.bounds[1].tolist()}"
    else:
        wanted = f"a whole number from 0 to {len(arms) - 1}"
        if isinstance(actions, np.ndarray) and actions.shape == (runs,) and actions.dtype.kind in "iu":
            actions = actions[(actions < 0) | (actions >= len(arms))].item(0)
    if runs > 1:
        wanted += f" for each of {runs} runs"
    return WouldaError(f"Invalid action {actions!r:.60}. Give {wanted}.")


def _count_arms(sizes: Sequence[int], set_sizes: Sequence[int], enough: int) -> int:
    """The ways to set so many targets, which have these numbers of values. It counts no further than `enough`."""
    ways = [1] + [0] * max(set_sizes)  # to set 0, 1, ... of the targets so far
    for size in sizes:
        ways = [min(enough, here + size * fewer) for here, fewer in zip(ways, [0, *ways], strict=False)]
    return sum(ways[set_size] for set_size in set_sizes)


def action_values(arms: Arms, actions: Array) -> Array:
    """The simulator's actions as an expression reads them. Where arms set any subset, one is `do(X=1, Z=0)`."""
    if not len(arms):
        return actions[:, 0] if actions.shape[1] == 1 else actions
    if not arms.optional:
        return np.asarray(arms.values[arms.targets[0]][arms.table[actions, 0]])
    settings = (", ".join(f"{name}={value}" for name, value in arms[arm].items()) for arm in range(len(arms)))
    return np.asarray(np.array([f"do({setting})" for setting in settings])[actions])
