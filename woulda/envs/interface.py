"""What every kind of problem offers. To add a kind, subclass `BaseProblem`, as `problem.py` and `external.py` do."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from woulda._base.arrays import Array
from woulda._base.fingerprint import scan
from woulda.envs.observations import Features
from woulda.envs.task import TaskSpec
from woulda.envs.truth.base import Optimum, Truth

if TYPE_CHECKING:
    from woulda.envs.simulator import Options, Simulator
    from woulda.scm_core.graphs.graph import Graph
    from woulda.scm_core.model import SCM

_PLAIN_DATA = (str, bytes, int, float, np.generic, np.ndarray, range, os.PathLike, type(None))


class BaseProblem(TaskSpec, ABC):
    """A task that can be simulated, which is all that an experiment needs.

    A kind of problem writes `simulate` and `fingerprint`, and sets whichever of the attributes it has.

    Attributes:
        scm: Its structural causal model.
        has_natural_action: Whether its simulator knows what would be done if the agent did not choose. Offline data
            need that.
        reveals_intent: Whether an agent may see that action.
        objective: "cumulative", or "simple" where only the final recommendation matters.
        costs: The price of setting each target.
        success: A variable that is true when an episode ends well.
        drift_cycle: The number of episodes after which a drifting problem is as it began, or None if it does not drift.
        features: What turns its observations into a policy's input.
        largest_batch: The most runs worth simulating at once, where each is an object of its own.
    """

    scm: SCM | None = None
    has_natural_action: bool = False
    reveals_intent: bool = False
    objective: str = "cumulative"
    costs: Mapping[str, float] = {}
    success: str | None = None
    drift_cycle: int | None = None
    features: Features | None = None
    largest_batch: int | None = None

    @abstractmethod
    def simulate(self, runs: Sequence[int] | Array, seed: int, options: Options | None = None) -> Simulator:
        """Start some runs, which are stepped together. Each is the same in any batch.

        Args:
            runs: The runs' numbers.
            seed: The seed of all exogenous noise.
            options: What to show and record, and which stream of noise to use.

        Returns:
            A simulator that is ready for the first actions.
        """

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash that changes when its behaviour may."""

    @cached_property
    def graph(self) -> Graph | None:
        """The causal graph that agents are given, if there is one."""
        return None

    @cached_property
    def has_blank_graph(self) -> bool:
        """Whether that graph was written with no edges."""
        return False

    @cached_property
    def truth(self) -> Truth:
        """What regret is measured against. No agent sees it."""
        return Truth.unavailable(f"{self.name!r} has no model.")

    @property
    def optimum(self) -> Optimum:
        """The values of acting on intent, of the best policy blind to intent, and of the best one that sees it."""
        return self.truth.optimum

    @property
    def random_value(self) -> float:
        """The value of choosing uniformly at random."""
        return self.truth.random_value

    @property
    def state(self) -> tuple[str, ...]:
        """What a step is known to take from earlier ones: `t`, `prev(V)`, or `prev(?)` if V is hidden."""
        return ()

    @property
    def traced(self) -> Mapping[str, str]:
        """The variables that its simulator can record for a trace, and the column of each."""
        return {}

    @property
    def calls_python(self) -> bool:
        """Whether a step runs Python code, whose cost is best shared by many runs."""
        return True

    @cached_property
    def foreign_parts(self) -> tuple[object, ...]:
        """The code and objects in it that are not woulda's, which a worker must be sent."""
        return tuple(foreign_among([type(self)]))


def foreign_among(values: Iterable[object]) -> Iterator[object]:
    """The items, at any depth, that are neither plain data nor woulda's own code."""
    for value in values:
        if type(value) is dict:
            yield from foreign_among(value.values())
        elif type(value) is list or type(value) is tuple:
            yield from foreign_among(value)
        elif not isinstance(value, _PLAIN_DATA) and not _is_wouldas(value):
            yield value


def _is_wouldas(value: object) -> bool:
    """A function of woulda's, or a method of one of its objects, that wraps none of the user's."""
    return (
        callable(value)
        and str(getattr(value, "__module__", "")).startswith("woulda.")
        and not scan(value).defining_modules
    )
