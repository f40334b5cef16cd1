"""Return-weighted regression: play each scenario several times, and fit the policy to the rollouts that earned most."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.counterfactual.learners import PolicyLearner, Reader, Reading
from woulda.agents.counterfactual.practice import ModelRollouts, ScenarioSource
from woulda.agents.counterfactual.regret import matched
from woulda.agents.protocol import BatchRng
from woulda.envs.briefing import Briefing
from woulda.envs.simulator.compiled import CompiledSimulator
from woulda.scm_core.language.evaluator import cut_points
from woulda.scm_core.language.expression import previous
from woulda.scm_core.noise import noise_key

_NEGLIGIBLE = 0.02  # of a scenario's weight


class _Visit(NamedTuple):
    """One step of the `rows` whose episodes have not ended."""

    inputs: Array
    actions: Array
    rows: Array


@dataclass
class ReturnWeighting:
    """An `Improver` that plays `wanted` scenarios in each round. The other fields are the options of `cf-gps`."""

    briefing: Briefing
    rng: BatchRng
    learner: PolicyLearner
    wanted: int
    rollouts: int
    by_scenario: bool
    temperature: float
    fading: float
    _rounds: int = 0

    def reader(self, rows: int) -> Reader:
        return self.learner.reader(rows)

    def choose(self, inputs: Array, allowed: Array | None, rng: BatchRng | None) -> Array:
        runs = self.briefing.runs
        probabilities = self.learner.probabilities(inputs, np.arange(runs).repeat(len(inputs) // runs))
        probabilities = _within(probabilities, allowed)
        if rng is None:
            return np.asarray(probabilities.argmax(axis=1))
        return _drawn(probabilities, rng.uniform(len(inputs) // runs).ravel())

    def improve(self, sources: Sequence[ScenarioSource], before: float, progress: float) -> None:
        for each in sources:
            each.prepare(self.wanted)
        rollouts = ModelRollouts(sources, self.wanted, self.rollouts)
        visits, returns, log_ratios = self._play(rollouts, math.exp(-self.fading * progress))
        if self.by_scenario:
            scores = (returns / self.temperature + log_ratios).reshape(-1, self.rollouts)
        else:
            scores = returns.reshape(len(sources), -1) / self.temperature
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        weights = (weights / weights.sum(axis=1, keepdims=True) * scores.shape[1] / self.rollouts).ravel()
        kept = [_Visit(*(field[weights[visit.rows] > _NEGLIGIBLE] for field in visit)) for visit in visits]
        inputs, actions, rows = map(np.concatenate, zip(*kept, strict=True))
        order = np.argsort(rollouts.run[rows], kind="stable") if len(sources) > 1 else slice(None)
        self.learner.fit(inputs[order], rollouts.run[rows[order]], actions[order], weights[rows[order]], before)

    def _play(self, rollouts: ModelRollouts, share: float) -> tuple[list[_Visit], Array, Array]:
        """Play the planner: the policy, mixed with a `share` of the model's expert if it has one.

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
            mixed = own = _within(self.learner.probabilities(inputs, rollouts.run[rows]), allowed)
            if experts:
                advice = np.concatenate([expert(_state(simulator)) for expert, simulator in experts])
                mixed = (1 - share) * own + share * _within(advice[rows], allowed)
            actions = _drawn(mixed, rng.uniform(rollouts.lanes).ravel()[rows])
            chosen = np.arange(len(rows)), actions
            log_ratios[rows] += np.log(np.maximum(own[chosen], 1e-30) / mixed[chosen])
            if mask is not None:  # The rows that have ended play on too.
                reading.action = mask.argmax(axis=1)
            reading.action[rows] = actions
            rewards, _ = rollouts.step(reading.action)
            returns[rows] += rewards[rows] * self.briefing.discount ** len(visits)
            visits.append(_Visit(inputs, actions, rows))
        return visits, returns, log_ratios


def _state(simulator: CompiledSimulator) -> dict[str, Array]:
    return {name: simulator.peek(previous(name)) for name in simulator.model.scm.carried}


def _within(probabilities: Array, allowed: Array | None) -> Array:
    """The probabilities given that an arm is allowed. Where none of those has any, they are equal."""
    return probabilities if allowed is None else matched(probabilities, allowed)


def _drawn(probabilities: Array, uniform: Array) -> Array:
    return np.asarray((uniform[:, None] >= cut_points(probabilities)).sum(axis=1))
