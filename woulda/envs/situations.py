"""The situations that a policy is asked about: those of a problem, or the contexts of a log."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.arms import Arms, action_values, own_actions
from woulda.envs.observations import STEP, InformationSets, Observations, rows_by_stage
from woulda.errors import WouldaError
from woulda.scm_core.language.labels import is_text

if TYPE_CHECKING:
    import polars as pl

INTENT = "intent"  # what a policy calls the natural action

Outcome: TypeAlias = tuple[Array | float, Array]
"""A probability, and the values of the actions that are then taken. Each is for every row, or one for all."""


class Situations(ABC):
    """Some rows, in each of which an action is to be chosen.

    A policy is written either in the variables' values or in a problem's numbering. `by_value` and `by_number` turn
    what it says into a table `[row, action]` of probabilities.
    """

    mask: Array | None = None  # `[row, action]`: which actions are allowed, where not all are

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """The number of rows, and of actions, which is 0 if those are continuous."""

    @abstractmethod
    def variable(self, name: str) -> Array:
        """Each row's value of an observed variable, of `t` or of `intent`."""

    def missing(self, name: str) -> Array:
        """Whether a variable's cell is missing, in each row or in all. If so, `variable` gives a stand-in for it."""
        return np.zeros(1, bool)

    def dtype(self, name: str) -> "pl.DataType | None":
        """The type of a variable's column, which says whether its labels have an order, or its numbers are dates."""
        return None

    @abstractmethod
    def by_value(self, outcomes: Iterable[Outcome]) -> Array:
        """The table of a policy that has these outcomes."""

    @abstractmethod
    def by_number(self, policy: Callable[["Seen"], Array]) -> Array:
        """The table of a policy that gives the probability of each arm, from numbered observations."""


@dataclass(eq=False)
class Seen(Situations):
    """What the agents of a problem see, as its simulator numbers it. `intent` is None where it is not known."""

    arms: Arms
    observations: Observations
    obs: Array
    intent: Array | None
    t: Array
    mask: Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.t), len(self.arms)

    def by_decision(self) -> Iterator[tuple[int, Array, "Seen"]]:
        """With several decisions: the number of each whose turn it is, its rows, and those in its own terms."""
        observations = self.observations
        assert isinstance(observations, InformationSets)
        for stage, rows in rows_by_stage(observations.stage_of(self.obs)):
            arms = self.arms.stages[stage]
            obs = observations.own(stage, self.obs[rows])
            intent = None if self.intent is None else own_actions(self.arms, stage, self.intent[rows])
            mask = None if self.mask is None else self.mask[rows, : len(arms)]
            yield stage, rows, Seen(arms, observations.stages[stage], obs, intent, np.full(len(rows), stage), mask)

    def variable(self, name: str) -> Array:
        if name in self._observed:
            return self._observed[name]
        if name == STEP:
            return self.t
        if self.intent is None:
            raise WouldaError("The policy reads its intent, which is hidden here. Use a policy that is blind to it.")
        return action_values(self.arms, self.intent)

    def missing(self, name: str) -> Array:
        mark = self.observations.missing.get(name)
        if mark is None:
            return super().missing(name)
        if mark.variable not in self._observed:
            raise WouldaError(f"The policy asks `missing({name})`, which {mark.variable} tells. Add it to `observe`.")
        return np.asarray(self._observed[mark.variable] == mark.value)

    def dtype(self, name: str) -> "pl.DataType | None":
        import polars as pl

        if name in self.observations.dates:
            return pl.Datetime()
        if name in self.observations.times:
            return pl.Duration()
        listed = self.observations.values.get(name)
        return pl.Enum(listed.tolist()) if listed is not None and is_text(listed) else None

    def by_value(self, outcomes: Iterable[Outcome]) -> Array:
        from woulda.envs.naming import amounts, arm_probabilities

        if len(self.arms):
            return arm_probabilities(self.arms, outcomes, len(self.t))
        return amounts(self.arms, outcomes, len(self.t))

    def by_number(self, policy: Callable[["Seen"], Array]) -> Array:
        return policy(self)

    @cached_property
    def _observed(self) -> dict[str, Array]:
        return self.observations.decode(self.obs)
