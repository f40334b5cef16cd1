"""What an agent can do, and how an action is written as numbers."""

import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS, MAX_TABLE_NUMBERS
from woulda.errors import WouldaError, listing, suggest
from woulda.scm_core.language.labels import position


class Alternative(NamedTuple):
    """One of the things that `intervene` lists for a target.

    Attributes:
        setting: A plain value, or a mechanism's equation. In a briefing, the k-th alternative's equation is just `#k`.
        reads: The variables that a mechanism reads. The target itself stands for all that its own equation reads.
        is_mechanism: Whether it is more than a plain value.
    """

    setting: str | float
    reads: tuple[str, ...]
    is_mechanism: bool


def labels_of(alternatives: Sequence[Alternative]) -> Array:
    """What logs and policies call a target's alternatives: plain values as they are, and the k-th, if not one, `#k`."""
    return np.array([f"#{k}" if each.is_mechanism else each.setting for k, each in enumerate(alternatives, 1)])


@dataclass(frozen=True, eq=False)
class Arms:
    """The actions of a problem.

    Numbered arms are the rows of `table`, which holds for each target a position in its `values`, or -1 to leave it
    alone. If targets are `optional`, row 0 leaves them all alone, and small sets come first. A target that lists
    `alternatives` has their labels as its values.

    Where a target is continuous, or soft arms are too many to number, an action is a vector within `bounds`. If targets
    are `optional`, it starts with an entry for each, which sets it when above 0. That of a finite target is rounded,
    and k gives it its k-th value. Then comes an amount for each continuous target. If a vector would set more
    than the `most` that it may, the entries that lie furthest above their thresholds win, and of equals the first.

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
    alternatives: Mapping[str, tuple[Alternative, ...]] = field(default_factory=dict)
    most: int | None = None  # of the targets, that a vector sets, if that is not all of them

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
            remedy = f"Intervene on fewer variables, or {'lower' if most else 'set'} max_targets"
            raise WouldaError(f"there are more than {limit:,} arms. {remedy}.")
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
        return cls.vectors(tuple(bounds), {}, bounds, optional)

    @classmethod
    def vectors(
        cls,
        targets: tuple[str, ...],
        values: Mapping[str, Array],
        bounds: Mapping[str, tuple[float, float]],
        optional: bool,
    ) -> "Arms":
        """Make arms that have no numbers.

        Args:
            targets: The variables that they set.
            values: The values of the finite ones, which must be `optional`.
            bounds: The least and greatest value of each of the others, in the same order.
            optional: Whether an arm sets any subset of the targets.

        Returns:
            Arms whose actions are vectors.
        """
        for name, (low, high) in bounds.items():
            if low >= high:
                raise WouldaError(f"the bounds of {name} must be [low, high], with low below high.")
        entries = [(-0.5, len(values[name]) + 0.5) if name in values else (-1.0, 1.0) for name in targets]
        box = np.array([*(entries if optional else []), *bounds.values()]).T
        return cls(targets, optional, values, np.empty((0, len(targets)), np.int32), box)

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
        """How many have numbers, which is 0 if actions are vectors."""
        return len(self.table)

    def __str__(self) -> str:
        if self.unlisted:
            return f"{self.unlisted:,} arms, as vectors" if self.unlisted < 10**15 else "over 10^15 arms, as vectors"
        return f"{len(self)} arms" if len(self) else "mixed actions" if self._rounded else "continuous actions"

    @property
    def soft(self) -> bool:
        """Whether a target lists alternatives. What holds for hard interventions on any value may then be false."""
        return bool(self.alternatives)

    @cached_property
    def unlisted(self) -> int:
        """How many there are if they are finite but too many to number, and otherwise 0."""
        is_finite = len(self._rounded) == len(self.targets)
        return math.prod(len(listed) + 1 for listed in self.values.values()) if is_finite else 0

    @cached_property
    def briefed(self) -> "Arms":
        """The same arms, without the equations of their alternatives."""
        kept = {
            name: tuple(each._replace(setting=f"#{k}") if each.is_mechanism else each for k, each in enumerate(own, 1))
            for name, own in self.alternatives.items()
        }
        return replace(self, alternatives=kept) if kept else self

    def __getitem__(self, action: int | Sequence[float] | Array) -> dict[str, str | float]:
        """The variables that an arm or a vector sets, with their values or mechanisms, as `SCM.do` takes them."""
        if len(self):
            if not isinstance(action, int | np.integer) and np.ndim(action):
                raise WouldaError(f"These arms have numbers, from 0 to {len(self) - 1}. Give one, not {action!r:.60}.")
            places = zip(self.targets, self.table[np.asarray(action)].tolist(), strict=True)
            return {name: self._setting(name, place) for name, place in places if place >= 0}
        if isinstance(action, int | np.integer):
            raise _NoSuchArmError(f"These arms have no numbers, such as {action}. Give a vector, from arms.vector().")
        (vector,) = self.check([action], 1).tolist()
        is_set = {name: not self.optional or vector[place] > 0 for place, name in enumerate(self.targets)}
        entries = {name: vector[self.column(name)] for name in self.targets if is_set[name]}
        first = int(self.optional)
        return {n: self._setting(n, round(x) - first) if n in self.values else x for n, x in entries.items()}

    def index(self, /, **settings: object) -> int:
        """Find a numbered arm.

        Args:
            **settings: The variables that it sets, with their values. A mechanism is its equation or its label.

        Returns:
            The number of the arm that sets exactly those.
        """
        if not len(self):
            raise WouldaError("These arms have no numbers. Use arms.vector, which takes the same settings.")
        row = np.full(len(self.targets), -1)
        for name, value in settings.items():
            row[self._place(name)] = self._position(name, value)
        found = np.flatnonzero((self.table == row).all(axis=1))
        if not len(found):
            raise WouldaError(f"No arm sets exactly {settings}. The first arms are {[self[0], self[1]]}.")
        return int(found[0])

    def vector(self, /, **settings: object) -> Array:
        """`index`, for arms from `intervene` that have no numbers.

        Args:
            **settings: The variables to set, with their values. A mechanism is its equation or its label.

        Returns:
            The action that sets exactly those.
        """
        if len(self) or not self.optional:
            raise WouldaError("arms.vector is for arms from `intervene` that have no numbers. Use arms.index.")
        if self.most and len(settings) > self.most:
            raise WouldaError(f"That sets {listing(settings)}, but max_targets is {self.most}. Set fewer.")
        (vector,) = self.untouched(1)
        for name, value in settings.items():
            vector[self._place(name)] = self._position(name, value) + 1 if name in self.values else 1
            if name not in self.values:
                try:
                    vector[self.column(name)] = value
                except (TypeError, ValueError):
                    raise WouldaError(f"{name} is continuous. Give it a number, not {value!r:.60}.") from None
                low, high = self._limits[at := self.column(name)]
                if not low - self._slack[at] <= vector[at] <= high + self._slack[at]:
                    raise WouldaError(f"{name} = {value} is outside its bounds. Keep it from {low:g} to {high:g}.")
        return np.asarray(self.check([vector], 1)[0])

    def column(self, name: str) -> int:
        """Where a vector has a target's value.

        Args:
            name: The target.

        Returns:
            The place of its amount, or of its entry if it is finite.
        """
        if name in self.values or not self.optional:
            return self.targets.index(name)
        return len(self.targets) + [each for each in self.targets if each not in self.values].index(name)

    def choices(self, actions: Array) -> Array:
        """Take actions apart, where every target is finite and optional.

        Args:
            actions: Actions that `check` has passed.

        Returns:
            As `[action, target]`, 0 where it is left alone, and k for its k-th value or alternative.
        """
        return self.table[actions] + 1 if len(self) else actions

    def sets_any(self, most: int) -> bool:
        """Whether no numbered arm has been left out.

        Args:
            most: The most targets that one sets.

        Returns:
            Whether every way to set so many is among them.
        """
        return len(self) == _count_arms([len(each) for each in self.values.values()], range(most + 1), len(self) + 1)

    def _place(self, name: str) -> int:
        if name not in self.targets:
            raise WouldaError(f"No arm sets {name!r}. {suggest(name, self.targets)}")
        return self.targets.index(name)

    def _setting(self, name: str, place: int) -> str | float:
        return self.alternatives[name][place].setting if name in self.alternatives else self.values[name][place].item()

    def _position(self, name: str, value: object) -> int:
        for place, each in enumerate(self.alternatives.get(name, ())):
            if isinstance(value, str | numbers.Real) and value == each.setting:
                return place
        for place, each in enumerate(self.alternatives.get(name, ())):
            if each.is_mechanism and "".join(str(value).split()) == "".join(str(each.setting).split()):
                return place
        return position(name, self.values[name], value)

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
        if self.bounds is None:
            return np.zeros(rows, np.int32)
        return self._as_played(self.bounds[:1].copy()).repeat(rows, axis=0)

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

    def space(self) -> spaces.Discrete | spaces.MultiDiscrete | spaces.Box:
        """The Gymnasium space.

        Returns:
            A `Discrete` of the arms' numbers, or a `Box` of their vectors, or a `MultiDiscrete` if those are finite.
        """
        if self.bounds is None:
            return spaces.Discrete(len(self))
        if self.unlisted:
            return spaces.MultiDiscrete([len(self.values[name]) + 1 for name in self.targets])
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
                return self._as_played(vectors)
            clipped = np.minimum(np.maximum(vectors, self.bounds[0]), self.bounds[1])
            if np.count_nonzero(np.abs(clipped - vectors) <= self._slack) == given.size:
                return self._as_played(clipped)
        raise invalid_actions(self, given if is_whole else actions, runs)

    def capped(self, vectors: Array) -> Array:
        """Keep vectors to the `most` targets that they may set.

        Args:
            vectors: Actions within the bounds, along the last axis. They are changed in place.

        Returns:
            The same array.
        """
        if self.most:
            entries = vectors[..., : len(self.targets)]
            is_finite = np.array([name in self.values for name in self.targets])
            margins = np.where(is_finite, np.where(entries >= 0.5, (entries + 0.5) % 1, -1), entries)
            margins[~is_finite & (entries <= 0)] = -1
            ranks = np.argsort(-margins, axis=-1, kind="stable").argsort(axis=-1)
            np.copyto(entries, is_finite - 1.0, where=(ranks >= self.most) & (margins >= 0))
        return vectors

    def _as_played(self, vectors: Array) -> Array:
        """Vectors within the bounds, which are capped, and the entries of finite targets rounded, in place."""
        self.capped(vectors)
        if self._rounded:
            assert self.bounds is not None
            at = slice(None) if self.unlisted else self._rounded
            vectors[:, at] = np.minimum(np.floor(vectors[:, at] + 0.5), self.bounds[1, at] - 0.5)
            return vectors.astype(np.int32) if self.unlisted else vectors
        return vectors

    @cached_property
    def _rounded(self) -> list[int]:
        """The entries of a vector that choose for an optional finite target."""
        is_vector = self.optional and self.bounds is not None
        return [place for place, name in enumerate(self.targets) if is_vector and name in self.values]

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


class _NoSuchArmError(WouldaError, IndexError):
    """It also ends a loop over arms that have no numbers."""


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
    if arms.unlisted:
        wanted = f"a vector of {len(arms.targets)} whole numbers, each from 0 to its target's number of alternatives"
    elif arms.bounds is not None:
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
    return np.asarray(np.array([do_text(arms, arm) for arm in range(len(arms))])[actions])


def do_text(arms: Arms, action: int | Array) -> str:
    """An action of optional targets, as in `do(X=1, V=#1)`."""
    return f"do({', '.join(f'{name}={value}' for name, value in arms.briefed[action].items())})"
