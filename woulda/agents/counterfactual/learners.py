"""What a search improves. Its input may hold a memory of the episode, which a `Policy`'s cannot."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.briefed import count_stages
from woulda.agents.counterfactual.practice import ScenarioSource
from woulda.agents.counterfactual.regret import matched
from woulda.agents.protocol import BatchRng
from woulda.agents.state import restorable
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

    def metrics(self) -> dict[str, Array]:
        """Each run's numbers from its last round."""


class Examples(NamedTuple):
    """Steps in a model, in order of `run`, with the `weights` of their actions. None in `allowed` stands for all."""

    inputs: Array
    run: Array
    actions: Array
    weights: Array
    allowed: Array | None = None


class PolicyLearner(Protocol):
    """The parameters of each run's policy over numbered arms. `run` is each row's, and never falls."""

    def reader(self, rows: int) -> Reader:
        """What turns the steps of these rows into inputs."""

    def probabilities(self, inputs: Array, run: Array, allowed: Array | None) -> Array:
        """Each action's probability, as `[row, action]`."""

    def fit(self, examples: Examples, progress: float) -> Array | None:
        """Make the actions likelier by their weights, and give each run's loss if there is one.

        `progress` runs from 0 to 1 over the search.
        """


class TableLearner:
    """Weighted counts for each step, observation and intent, of which each fit forgets the share `rate`."""

    def __init__(self, briefing: Briefing, rate: float) -> None:
        self.briefing = briefing
        self.rate = rate
        self.counts = _empty_table(briefing)

    def reader(self, rows: int) -> Reader:
        return _table_reader(self.briefing)

    def probabilities(self, inputs: Array, run: Array, allowed: Array | None) -> Array:
        counts = self.counts[run, inputs] + _PRIOR
        return within(counts / counts.sum(axis=1, keepdims=True), allowed)

    def fit(self, examples: Examples, progress: float) -> None:
        inputs, run, actions, weights, _ = examples
        self.counts[run, inputs] *= 1 - self.rate
        np.add.at(self.counts, (run, inputs, actions), weights)


class RegretLearner:
    """Regret matching for each step, observation and intent. A weight is an advantage over its action's probability.

    Each fit forgets the share `rate`, or by default so much that round n counts n times as much as the first.
    """

    def __init__(self, briefing: Briefing, rate: float | None) -> None:
        self.briefing = briefing
        self.rate = rate
        self.regrets = _empty_table(briefing)
        self._fits = 0

    def reader(self, rows: int) -> Reader:
        return _table_reader(self.briefing)

    def probabilities(self, inputs: Array, run: Array, allowed: Array | None) -> Array:
        regrets = self.regrets[run, inputs]
        if allowed is not None:
            regrets = np.where(allowed, regrets, -np.inf)
        most = regrets.max(axis=1, keepdims=True)
        shares = np.where(most > 0, np.maximum(regrets, 0), regrets == most)
        return np.asarray(shares / shares.sum(axis=1, keepdims=True))

    def fit(self, examples: Examples, progress: float) -> None:
        inputs, run, actions, weights, allowed = examples
        cells, arms = self.regrets.shape[1:]
        visited, place = np.unique(run * cells + inputs, return_inverse=True)
        at = np.divmod(visited, cells)
        gains = np.bincount(place * arms + actions, weights, len(visited) * arms).reshape(-1, arms)
        if allowed is None:
            gains -= (gains * self.probabilities(at[1], at[0], None)).sum(axis=1, keepdims=True)
        else:  # The mask can differ between the visits of one cell.
            own = weights * self.probabilities(inputs, run, allowed)[np.arange(len(run)), actions]
            np.subtract.at(gains, place, own[:, None] * allowed)
        self._fits += 1
        self.regrets[at] = self.regrets[at] * (1 - (self.rate or 1 / self._fits)) + gains


def within(probabilities: Array, allowed: Array | None) -> Array:
    """The probabilities given that an arm is allowed. Where none of those has any, they are equal."""
    return probabilities if allowed is None else matched(probabilities, allowed)


def _empty_table(briefing: Briefing) -> Array:
    return np.zeros((briefing.runs, count_stages(briefing) * briefing.contexts, len(briefing.arms)))


def _table_reader(briefing: Briefing) -> Reader:
    return partial(_cell, briefing, count_stages(briefing))


def _cell(briefing: Briefing, stages: int, obs: Array, intent: Array | None, action: Array, t: Array) -> Array:
    return np.asarray(t % stages * briefing.contexts + briefing.context(obs, intent))


@restorable(growing="action")
class Reading:
    """A policy's inputs for some rows, whose last `action` is kept here."""

    def __init__(self, briefing: Briefing, improver: Improver, rows: int) -> None:
        self.read = improver.reader(rows)
        self.action = briefing.arms.untouched(rows)

    def __call__(self, obs: Array, intent: Array | None, t: Array) -> Array:
        return self.read(obs, intent, self.action, t)


class VectorReader:
    """A network's inputs: the problem's features if it has any, and else the observation. Indices are one-hot."""

    def __init__(self, briefing: Briefing, rows: int) -> None:
        self._briefing = briefing
        self._encode = Encoding(briefing.observations, briefing.arms, briefing.intent)
        self._features = briefing.features(rows) if briefing.features else None

    def __call__(self, obs: Array, intent: Array | None, action: Array, t: Array) -> Array:
        briefing = self._briefing
        if self._features is None:
            encoded = self._encode(obs, intent)
            return encoded if encoded.ndim > 1 else _one_hot(encoded, briefing.contexts)
        remembered = self._features(obs, action, t)
        if intent is None:
            return remembered
        return np.hstack([remembered, intent if intent.ndim > 1 else _one_hot(intent, briefing.intents)], dtype="f4")


def input_width(briefing: Briefing, read: Reader) -> int:
    """That of a reader of one row."""
    blank = np.zeros(1, np.int32)
    obs = blank if briefing.observations.count else np.zeros((1, briefing.observations.width))
    action = briefing.arms.untouched(1)
    return int(read(obs, action if briefing.intent else None, action, blank).shape[1])


def _one_hot(indices: Array, count: int) -> Array:
    return np.asarray(indices[:, None] == np.arange(count), np.float32)
