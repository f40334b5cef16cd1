"""All that an agent is told before it starts. It is plain data: nothing in it leads back to the problem."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from gymnasium import spaces
from pydantic import Field

from woulda._base.arrays import Array
from woulda._base.files import Schema
from woulda.envs.arms import Arms
from woulda.envs.observations import Observations
from woulda.envs.parent_laws import ParentLaws
from woulda.envs.problem import Problem
from woulda.envs.state import state_variables
from woulda.envs.step import Step
from woulda.scm_core.graphs.graph import Graph


class LogSizes(Schema):
    """How many past episodes of each kind a study grants to each run: sampled, or as `expected` counts."""

    observational: Annotated[int, Field(ge=0, le=10**9)] = 0
    experimental: Annotated[int, Field(ge=0, le=10**9)] = 0
    expected: bool = False


@dataclass(frozen=True, eq=False)
class Records:
    """Logged steps of a batch of `runs`, as flat arrays in order of run. A row counts `weight` times.

    Sequential logs keep their episodes whole and in order. Intents are not logged, but a natural action is one.
    """

    runs: int
    run: Array
    weight: Array
    steps: Step

    def total(self, cell: Array, cells: int, amount: Array | float = 1.0) -> Array:
        """The sum of `amount` over each run's rows in each `cell`, as `[run, cell]`."""
        sums = np.bincount(self.run.astype(np.int64) * cells + cell, self.weight * amount, self.runs * cells)
        return sums.astype(float).reshape(self.runs, cells)


@dataclass(frozen=True, eq=False)
class Logs:
    """Episodes that took the natural action, and episodes whose actions were imposed uniformly at random."""

    observational: Records
    experimental: Records
    expected: bool = False  # whether the weights are expected counts, with no sampling error


@dataclass(frozen=True, eq=False)
class Briefing:
    """What an agent may know.

    `runs` is the size of its batch and `steps` the length of each run. `intent` says whether it will see its intent.
    `graph` may have more edges than the true one. `feedback` maps what is revealed after each action to its values, or
    to None if continuous. `logs` and `model` are None unless the study grants them and the agent asks for them, and
    `parents` unless the agent is one that assumes them known.

    >>> from woulda import Problem
    >>> Briefing.of(Problem.load("greedy-casino"), runs=1, steps=100).action_space
    Discrete(2)
    """

    runs: int
    steps: int
    arms: Arms
    observations: Observations
    intent: bool
    graph: Graph
    reward: str
    reward_range: tuple[float, float]
    binary_reward: bool
    feedback: Mapping[str, Array | None]
    horizon: int | None
    time_limit: int | None
    can_end: bool  # whether an episode may terminate before its horizon
    discount: float
    objective: str
    costs: Mapping[str, float]
    features: Callable[[int], Callable[[Array, Array, Array], Array]] | None = None
    logs: Logs | None = None
    model: Problem | None = None
    parents: ParentLaws | None = None
    state: tuple[str, ...] = ()  # what a step takes from earlier ones: `t`, `prev(V)`, or `prev(?)` if V is hidden

    @classmethod
    def of(cls, problem: Problem, runs: int, steps: int, intent: bool = False) -> "Briefing":
        """The briefing of a problem, with no logs or model."""
        values, roles = problem.played.network.values, problem.roles
        binary = roles.reward in values and set(values[roles.reward].tolist()) <= {0, 1}
        return cls(
            runs,
            steps,
            problem.arms,
            problem.observations,
            intent,
            problem.graph,
            roles.reward,
            (0.0, 1.0) if binary else problem.reward_range,
            binary,
            {name: values.get(name) for name in problem.feedback},
            problem.horizon,
            problem.time_limit,
            roles.terminal is not None or problem.simulator is not None,
            problem.discount,
            problem.objective,
            dict(roles.costs),
            problem.hooks.features,
            state=state_variables(problem),
        )

    @property
    def action_space(self) -> spaces.Space[Any]:
        """The Gymnasium space of actions."""
        return self.arms.space()

    @property
    def observation_space(self) -> spaces.Space[Any]:
        """The Gymnasium space of `obs`, which never holds the intent."""
        return self.observations.space()

    @property
    def intents(self) -> int:
        """How many intents the agent tells apart: 1 if it is blind."""
        return len(self.arms) if self.intent else 1

    @property
    def contexts(self) -> int:
        """The number of contexts, `obs * intents + intent`, or 0 if they are not finite."""
        return self.observations.count * self.intents

    @property
    def finite_feedback(self) -> dict[str, Array]:
        """The feedback that has values, in the order of `Turn.feedback`."""
        return {name: values for name, values in self.feedback.items() if values is not None}

    @property
    def own_logs(self) -> list[Records]:
        """The logs that count as its own steps. A natural action shows its intent, but an experiment does not."""
        return [self.logs.observational, self.logs.experimental][: 2 - self.intent] if self.logs else []

    def context(self, obs: Array, intent: Array | None) -> Array:
        """Each row's context. A blind agent's ignores any intent that it is handed."""
        return obs * self.intents + intent if self.intent and intent is not None else obs
