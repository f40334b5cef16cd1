"""A search on whole episodes: play each scenario several times, and fit the policy to the rollouts that earned most.

Mean advantages are linear in the returns, so they seek the best expected return, in any unit and from any level. The
paper's weights are exponential in the returns, and so favour the action that wins most often.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.counterfactual.learners import Examples, PolicyLearner, Reader, Reading, within
from woulda.agents.counterfactual.practice import ModelRollouts, ScenarioSource
from woulda.agents.protocol import BatchRng
from woulda.envs.briefing import Briefing
from woulda.envs.simulator.compiled import CompiledSimulator
from woulda.scm_core.language.evaluator import cut_points
from woulda.scm_core.language.expression import previous
from woulda.scm_core.noise import noise_key

_NEGLIGIBLE = 0.02  # of a scenario's weight
_LAST_EXPLORATION = 0.04  # the share of random actions that mean advantages end with


class _Visit(NamedTuple):
    """One step of the `rows` whose episodes have not ended. `chances` are those of the actions, under the planner."""

    inputs: Array
    actions: Array
    rows: Array
    chances: Array
    rewards: Array  # discounted from the start
    allowed: Array | None


@dataclass
class ReturnWeighting:
    """An `Improver` that plays `wanted` scenarios in each round. The other fields are the options of `cf-gps`."""

    briefing: Briefing
    rng: BatchRng
    learner: PolicyLearner
    wanted: int
    rollouts: int
    weights: Literal["mean", "scenario", "batch"]
    temperature: float
    fading: float
    _rounds: int = 0
    _exploration: float = 0.0
    _reported: dict[str, Array] = field(default_factory=dict)

    def reader(self, rows: int) -> Reader:
        return self.learner.reader(rows)

    def choose(self, inputs: Array, allowed: Array | None, rng: BatchRng | None) -> Array:
        runs = self.briefing.runs
        probabilities = self.learner.probabilities(inputs, np.arange(runs).repeat(len(inputs) // runs), allowed)
        if rng is None:
            return np.asarray(probabilities.argmax(axis=1))
        return _drawn(self._exploring(probabilities, allowed), rng.uniform(len(inputs) // runs).ravel())

    def improve(self, sources: Sequence[ScenarioSource], before: float, progress: float) -> None:
        for each in sources:
            each.prepare(self.wanted)
        rollouts = ModelRollouts(sources, self.wanted, self.rollouts)
        if self.weights == "mean":
            self._exploration = _LAST_EXPLORATION ** math.sqrt(progress)
        visits, returns, log_ratios = self._play(rollouts, math.exp(-self.fading * progress))
        inputs, actions, rows, chances = map(np.concatenate, zip(*(visit[:4] for visit in visits), strict=True))
        allowed = None
        if self.weights == "mean":
            weights = self._advantages(visits, len(returns)) / chances
            masks = [visit.allowed for visit in visits if visit.allowed is not None]
            allowed = np.concatenate(masks) if masks else None
            kept = np.arange(len(rows))
        else:
            weights = self._exponential(returns, log_ratios)[rows]
            kept = np.flatnonzero(weights > _NEGLIGIBLE)
        run = rollouts.run[rows]
        kept = kept[np.argsort(run[kept], kind="stable")]
        allowed = None if allowed is None else allowed[kept]
        loss = self.learner.fit(Examples(inputs[kept], run[kept], actions[kept], weights[kept], allowed), before)
        self._reported = {
            "model_return": returns.reshape(self.briefing.runs, -1).cumsum(axis=1)[:, -1] / rollouts.lanes
        }
        if loss is not None:
            self._reported["loss"] = loss

    def metrics(self) -> dict[str, Array]:
        return self._reported

    def _advantages(self, visits: list[_Visit], rows: int) -> Array:
        """For each step of the visits, what its rollout earned from then on, less the mean of its scenario's."""
        to_go, found = np.zeros(rows), []
        for visit in reversed(visits):
            to_go[visit.rows] += visit.rewards
            together = to_go.reshape(-1, self.rollouts)
            leads = together - together[:, :1]  # Equal returns then leave no rounding error to learn from.
            found.append((leads - leads.mean(axis=1, keepdims=True)).ravel()[visit.rows])
        return np.concatenate(found[::-1])

    def _exponential(self, returns: Array, log_ratios: Array) -> Array:
        """The paper's weight for each rollout."""
        if self.weights == "scenario":
            scores = (returns / self.temperature + log_ratios).reshape(-1, self.rollouts)
        else:
            scores = returns.reshape(self.briefing.runs, -1) / self.temperature
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        return np.asarray(weights / weights.sum(axis=1, keepdims=True) * scores.shape[1] / self.rollouts).ravel()

    def _exploring(self, probabilities: Array, allowed: Array | None) -> Array:
        if not self._exploration:
            return probabilities
        uniform = 1 / probabilities.shape[1] if allowed is None else allowed / allowed.sum(axis=1, keepdims=True)
        return np.asarray((1 - self._exploration) * probabilities + self._exploration * uniform)

    def _play(self, rollouts: ModelRollouts, share: float) -> tuple[list[_Visit], Array, Array]:
        """Play the planner: the policy, mixed with a `share` of any expert, and with any random actions.

        Returns its visits, and for each row the return and the log of policy / planner.
        """
        self._rounds += 1
        # A run's draws must not depend on how long the others' rollouts went on.
        rng = BatchRng(noise_key(int(self.rng.key), f"round {self._rounds}"), self.rng.runs)
        make_expert = self.briefing.model.hooks.expert if self.briefing.model else None
        experts = [(make_expert(_state(each)), each) for each in rollouts.simulators] if make_expert else []
        reading = Reading(self.briefing, self, len(rollouts.run))
        visits: list[_Visit] = []
        returns, log_ratios = np.zeros((2, len(rollouts.run)))
        while len(rows := np.flatnonzero(rollouts.playing)):
            obs, intent, t = rollouts.seen()
            inputs = reading(obs, intent, t)[rows]
            mask = rollouts.mask(obs)
            allowed = None if mask is None else mask[rows]
            mixed = own = self.learner.probabilities(inputs, rollouts.run[rows], allowed)
            if experts:
                advice = np.concatenate([expert(_state(simulator)) for expert, simulator in experts])
                mixed = (1 - share) * own + share * within(advice[rows], allowed)
            mixed = self._exploring(mixed, allowed)
            actions = _drawn(mixed, rng.uniform(rollouts.lanes).ravel()[rows])
            chosen = np.arange(len(rows)), actions
            log_ratios[rows] += np.log(np.maximum(own[chosen], 1e-30) / mixed[chosen])
            if mask is not None:  # The rows that have ended play on too.
                reading.action = mask.argmax(axis=1)
            reading.action[rows] = actions
            rewards, _ = rollouts.step(reading.action)
            earned = rewards[rows] * self.briefing.discount ** len(visits)
            returns[rows] += earned
            visits.append(_Visit(inputs, actions, rows, mixed[chosen], earned, allowed))
        return visits, returns, log_ratios


def _state(simulator: CompiledSimulator) -> dict[str, Array]:
    return {name: simulator.peek(previous(name)) for name in simulator.model.scm.carried}


def _drawn(probabilities: Array, uniform: Array) -> Array:
    return np.asarray((uniform[:, None] >= cut_points(probabilities)).sum(axis=1))
