"""What a search improves. Its input may hold a memory of the episode, which a `Policy`'s cannot."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.briefed import count_stages
from woulda.agents.counterfactual.practice import ScenarioSource
from woulda.agents.protocol import BatchRng
from woulda.envs.briefing import Briefing
from woulda.envs.views.common import Encoding

Reader: TypeAlias = Callable[[Array, Array | None, Array, Array], Array]
"""`read(obs, intent, last_action, t)` gives a policy's input. It is called once a step, so it may remember."""

_PRIOR = 0.01  # the weight that every action keeps, so that none is ruled out


class Improver(Protocol):
    """The policies of a batch of runs, and a way to improve them in a model. Each run has as many rows as the next.

    Attributes:
        wanted: The most real episodes of a run that a round reads.
    """

    wanted: int

    def reader(self, rows: int) -> Reader:
        """What turns the steps of these rows into inputs."""

    def choose(self, inputs: Array, allowed: Array | None, rng: BatchRng | None) -> Array:
        """Each row's action: a draw, or with no `rng` the likeliest."""

    def improve(self, sources: Sequence[ScenarioSource], before: float, progress: float) -> None:
        """Do the work of a round, in which the share of the real steps that are used rose from `before`."""


class PolicyLearner(Protocol):
    """The parameters of each run's policy over numbered arms. `run` is each row's, and never falls."""

    def reader(self, rows: int) -> Reader:
        """What turns the steps of these rows into inputs."""

    def probabilities(self, inputs: Array, run: Array) -> Array:
        """Each action's probability, as `[row, action]`."""

    def fit(self, inputs: Array, run: Array, actions: Array, weights: Array, progress: float) -> None:
        """Make the weighted actions likelier. `progress` runs from 0 to 1 over the search."""


class TableLearner:
    """Weighted counts for each step, observation and intent, of which each fit forgets the share `rate`."""

    def __init__(self, briefing: Briefing, rate: float) -> None:
        self.briefing = briefing
        self.rate = rate
        self.stages = count_stages(briefing)
        self.counts = np.zeros((briefing.runs, self.stages * briefing.contexts, len(briefing.arms)))

    def reader(self, rows: int) -> Reader:
        briefing = self.briefing
        return lambda obs, intent, action, t: t % self.stages * briefing.contexts + briefing.context(obs, intent)

    def probabilities(self, inputs: Array, run: Array) -> Array:
        counts = self.counts[run, inputs] + _PRIOR
        return np.asarray(counts / counts.sum(axis=1, keepdims=True))

    def fit(self, inputs: Array, run: Array, actions: Array, weights: Array, progress: float) -> None:
        self.counts[run, inputs] *= 1 - self.rate
        np.add.at(self.counts, (run, inputs, actions), weights)


class Reading:
    """A policy's inputs for some rows, whose last `action` is kept here."""

    def __init__(self, briefing: Briefing, improver: Improver, rows: int) -> None:
        self.read = improver.reader(rows)
        self.action = briefing.arms.untouched(rows)

    def __call__(self, obs: Array, intent: Array | None, t: Array) -> Array:
        return self.read(obs, intent, self.action, t)


def vector_reader(briefing: Briefing, rows: int) -> Reader:
    """A network's inputs: the problem's features if it has any, and else the observation. Indices are one-hot."""
    encode = Encoding(briefing.observations, briefing.arms, briefing.intent)
    features = briefing.features(rows) if briefing.features else None

    def read(obs: Array, intent: Array | None, action: Array, t: Array) -> Array:
        if features is None:
            encoded = encode(obs, intent)
            return encoded if encoded.ndim > 1 else _one_hot(encoded, briefing.contexts)
        remembered = features(obs, action, t)
        if intent is None:
            return remembered
        return np.hstack([remembered, intent if intent.ndim > 1 else _one_hot(intent, briefing.intents)], dtype="f4")

    return read


def input_width(briefing: Briefing, read: Reader) -> int:
    """That of a reader of one row."""
    blank = np.zeros(1, np.int32)
    obs = blank if briefing.observations.count else np.zeros((1, briefing.observations.width))
    action = briefing.arms.untouched(1)
    return int(read(obs, action if briefing.intent else None, action, blank).shape[1])


def _one_hot(indices: Array, count: int) -> Array:
    return np.asarray(indices[:, None] == np.arange(count), np.float32)
