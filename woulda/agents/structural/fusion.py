"""Counterfactual data fusion: observations, experiments and one's own play, combined for each intent."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.bandits.counts import PLAYS, TOTAL, CountingAgent, Counts, Forgetting, logged_cells, mean_rewards
from woulda.agents.bandits.thompson import BetaBeliefs, recall_beliefs
from woulda.agents.gamma import draw_betas
from woulda.agents.kernel_agent import Turn, pick_best
from woulda.agents.protocol import Dice, require
from woulda.agents.registry import agent
from woulda.envs.briefing import Briefing

VALUE, REST, VARIANCE, REST_VARIANCE = range(4)


class _Fusion(NamedTuple):
    """What the logs say, each as `[run, observation, arm]`, and scratch space for one run's arms."""

    counts: Counts
    beliefs: BetaBeliefs
    share: Array  # of the intents
    observed: Array  # mean reward of following the intent, or NaN
    tried: Array  # mean reward in experiments, or NaN
    parts: Array  # [VALUE ... REST_VARIANCE, arm]


@agent("data-fusion", intent=True, logs=True)
def data_fusion(briefing: Briefing, dice: Dice, seeded: bool = False, forgetting: Forgetting = 1.0) -> CountingAgent:
    """Thompson sampling for each intent, weighted by estimates from logs and experiments (Forney et al., 2017).

    An arm's experimental mean is an average over intents, so what it pays under the others gives its value under this
    one. `seeded` also starts the posterior of each intended arm from the logs, which the authors' code does not.
    """
    require(briefing.intent, "its intent. Remove intent = false, or use 'thompson'")
    require(briefing.binary_reward, "rewards of 0 and 1. Use 'thompson' with intent = true and logs = true")
    logs = briefing.logs
    require(
        logs and len(logs.observational.run) and len(logs.experimental.run),
        "both kinds of logs. Grant logs = { observational = 1000, experimental = 1000 }, or use 'causal-thompson'",
    )
    assert logs
    beliefs = BetaBeliefs.of(Counts.of(briefing if seeded else replace(briefing, logs=None), forgetting), dice)
    natural, imposed = (logged_cells(briefing, records) for records in (logs.observational, logs.experimental))
    share = natural[..., PLAYS] / np.maximum(natural[..., PLAYS].sum(axis=2, keepdims=True), 1e-300)
    parts = np.zeros((4, len(briefing.arms)))
    state = _Fusion(beliefs.counts, beliefs, share, mean_rewards(natural), mean_rewards(imposed), parts)
    return CountingAgent(briefing, dice, state, _choose, guess=beliefs.means)


@inline_kernel
def _posterior(counts: Counts, run: int, context: int, arm: int) -> tuple[float, float]:
    """The mean and variance of a Beta posterior from a uniform prior."""
    cell, worth = counts.cells[np.uint32(run), np.uint32(context), np.uint32(arm)], counts.worth[0]
    mean = (cell[TOTAL] * worth + 1) / (cell[PLAYS] * worth + 2)
    return mean, mean * (1 - mean) / (cell[PLAYS] * worth + 3)


@inline_kernel
def _split(state: _Fusion, run: int, obs: int, intent: int) -> None:
    """Each arm's VALUE under this intent, and the REST of its experimental mean that the other intents leave."""
    parts, arms = state.parts, state.parts.shape[1]
    for arm in range(arms):
        parts[REST, arm], parts[REST_VARIANCE, arm] = state.tried[run, obs, arm], 0
        for other in range(arms):
            mean, variance = _posterior(state.counts, run, obs * arms + other, arm)
            if other == arm and state.share[run, obs, arm] > 0:
                mean = state.observed[run, obs, arm]
            if other == intent:
                parts[VALUE, arm], parts[VARIANCE, arm] = mean, variance
            else:
                parts[REST, arm] -= mean * state.share[run, obs, other]
                parts[REST_VARIANCE, arm] += variance


@inline_kernel
def _across_arms(parts: Array, arm: int) -> tuple[float, float]:
    """An arm's value by proportion from each other arm's, and its variance; its own value if none is a probability."""
    total, precision, spread, kept = 0.0, 0.0, 0.0, 0
    for other in range(parts.shape[1]):
        estimate = parts[REST, arm] * parts[VALUE, other] / parts[REST, other]
        if other != arm and 0 <= estimate <= 1:
            variance = parts[REST_VARIANCE, arm] + parts[REST_VARIANCE, other] + parts[VARIANCE, other]
            total, precision = total + estimate / variance, precision + 1 / variance
            spread, kept = spread + variance, kept + 1
    if not kept:
        return parts[VALUE, arm], parts[VARIANCE, arm]
    return total / precision, spread / (kept * (2 * kept + 1))


@inplace_kernel
def _choose(state: _Fusion, turn: Turn) -> None:
    recall_beliefs(state.beliefs, turn)
    draw_betas(state.beliefs.pairs, turn.key, turn.clock[0], turn.scores)
    parts, (arms, runs) = state.parts, turn.scores.shape
    for run in range(runs):
        obs, intent = divmod(turn.context[run], arms)
        _split(state, run, obs, intent)
        for arm in range(arms):
            fallback = parts[VALUE, arm], parts[VARIANCE, arm]
            own = _posterior(state.counts, run, turn.context[run], arm)
            by_intent = parts[REST, arm] / state.share[run, obs, intent], parts[REST_VARIANCE, arm] / (arms - 1)
            by_intent = by_intent if 0 <= by_intent[0] <= 1 else fallback
            by_arm = fallback if arm == intent else _across_arms(parts, arm)
            total = own[0] / own[1] + by_intent[0] / by_intent[1] + by_arm[0] / by_arm[1]
            turn.scores[arm, run] *= total / (1 / own[1] + 1 / by_intent[1] + 1 / by_arm[1])
    pick_best(turn)
