"""What a search fits to weighted actions. Its input may hold a memory of the episode, which a `Policy`'s cannot."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.briefed import count_stages
from woulda.envs.briefing import Briefing

Reader: TypeAlias = Callable[[Array, Array | None, Array, Array], Array]
"""`read(obs, intent, last_action, t)` gives a policy's input. It is called once a step, so it may remember."""

_PRIOR = 0.01  # the weight that every action keeps, so that none is ruled out


class PolicyLearner(Protocol):
    """The parameters of a stochastic policy, and the way to improve them."""

    def reader(self, rows: int) -> Reader:
        """What turns the steps of these rows into inputs."""

    def probabilities(self, inputs: Array) -> Array:
        """Each action's probability, as `[row, action]`."""

    def fit(self, inputs: Array, actions: Array, weights: Array, progress: float) -> None:
        """Make the weighted actions likelier. `progress` runs from 0 to 1 over the search."""


class TableLearner:
    """Weighted counts for each step, observation and intent, of which each fit forgets the share `rate`."""

    def __init__(self, briefing: Briefing, rate: float) -> None:
        self.briefing = briefing
        self.rate = rate
        self.stages = count_stages(briefing)
        self.counts = np.zeros((self.stages * briefing.contexts, len(briefing.arms)))

    def reader(self, rows: int) -> Reader:
        briefing = self.briefing
        return lambda obs, intent, action, t: t % self.stages * briefing.contexts + briefing.context(obs, intent)

    def probabilities(self, inputs: Array) -> Array:
        counts = self.counts[inputs] + _PRIOR
        return np.asarray(counts / counts.sum(axis=1, keepdims=True))

    def fit(self, inputs: Array, actions: Array, weights: Array, progress: float) -> None:
        self.counts[inputs] *= 1 - self.rate
        np.add.at(self.counts, (inputs, actions), weights)
