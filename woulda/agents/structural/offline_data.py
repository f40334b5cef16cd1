"""Learners that start from confounded logs: within causal bounds if blind, and by data fusion if they see intent."""

from dataclasses import replace
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.bandits.counts import PLAYS, TOTAL, CountingAgent, Counts, Forgetting, logged_cells, mean_rewards
from woulda.agents.bandits.optimism import KlUcbState, Weight, score_kl_ucb
from woulda.agents.bandits.thompson import BetaBeliefs, recall_beliefs
from woulda.agents.gamma import draw_betas
from woulda.agents.kernel_agent import ARM, ROW, Turn, pick_best
from woulda.agents.protocol import BatchRng, require, require_seen_mask
from woulda.agents.registry import agent
from woulda.envs.briefing import Briefing
from woulda.offline.bounds import manski_bounds

VALUE, REST, VARIANCE, REST_VARIANCE = range(4)  # of `_Fusion.parts`


class _Capped(NamedTuple):
    counts: Counts
    optimism: KlUcbState
    cap: Array  # [run, observation, arm], as a share of the reward's range; -inf where the arm is ruled out


@agent("b-kl-ucb", logs=True, waits=True, masks=True)
def b_kl_ucb(
    briefing: Briefing,
    rng: BatchRng,
    c: Weight = 3.0,
    confidence: Annotated[float, Field(gt=0, lt=1)] | None = None,
    forgetting: Forgetting = 1.0,
) -> CountingAgent:
    """kl-UCB within the causal bounds that observational logs put on each arm (Zhang and Bareinboim, 2017).

    A wrong cap can cost regret at every step, so the bounds of sampled logs are widened until all hold with
    `confidence`, by default 1 - 1/steps. Experimental logs count as plays.
    """
    require(not briefing.intent, "to be blind, as its bounds are. Remove intent = true, or use 'causal-thompson'")
    require_seen_mask(briefing)
    logs = briefing.logs
    require(logs and len(logs.observational.run), "logs. Grant logs = { observational = 1000 }, or use 'kl-ucb'")
    assert logs
    counts = Counts.of_rounds(briefing, forgetting, [logs.experimental])
    optimism = KlUcbState.of(counts, c)
    seen = logged_cells(briefing, logs.observational)
    risk = (1 - confidence if confidence else 1 / briefing.steps) / briefing.contexts
    low, high = manski_bounds(seen[..., PLAYS], seen[..., TOTAL], (0, 1), None if logs.expected else 1 - min(risk, 0.5))
    possible = high >= low.max(axis=2, keepdims=True) - 1e-12
    cap = np.where(possible, high, -np.inf)

    def guess(context: Array, t: Array) -> Array:
        now = np.arange(briefing.runs), context
        return np.where(possible[now], mean_rewards(counts.at(context), 0.0).clip(low[now], high[now]), -np.inf)

    return CountingAgent(briefing, rng, _Capped(counts, optimism, cap), _choose_capped, guess=guess)


@inplace_kernel
def _choose_capped(state: _Capped, turn: Turn) -> None:
    """As in kl-UCB, each arm that is still possible is played once first."""
    score_kl_ucb(state.optimism, turn)
    scores = turn.scores.flat
    row, arm = turn.lanes[ROW], turn.lanes[ARM]
    for lane in range(len(row)):
        score = scores[lane]
        cap = state.cap[row[lane], np.uint32(turn.context[row[lane]]), arm[lane]]
        scores[lane] = min(score, cap) if score < np.inf or cap == -np.inf else score
    pick_best(turn)


class _Fusion(NamedTuple):
    """What the logs say, each as `[run, observation, arm]`, and scratch space for one run's arms."""

    counts: Counts
    beliefs: BetaBeliefs
    share: Array  # of the intents
    observed: Array  # mean reward of following the intent, or NaN
    tried: Array  # mean reward in experiments, or NaN
    parts: Array  # [VALUE ... REST_VARIANCE, arm]


@agent("data-fusion", intent=True, logs=True, waits=True)
def data_fusion(briefing: Briefing, rng: BatchRng, seeded: bool = False, forgetting: Forgetting = 1.0) -> CountingAgent:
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
    beliefs = BetaBeliefs.of(Counts.of_rounds(briefing if seeded else replace(briefing, logs=None), forgetting), rng)
    natural, imposed = (logged_cells(briefing, episodes) for episodes in (logs.observational, logs.experimental))
    share = natural[..., PLAYS] / np.maximum(natural[..., PLAYS].sum(axis=2, keepdims=True), 1e-300)
    parts = np.zeros((4, len(briefing.arms)))
    state = _Fusion(
        beliefs.counts, beliefs, share, observed=mean_rewards(natural), tried=mean_rewards(imposed), parts=parts
    )
    return CountingAgent(briefing, rng, state, _choose_fused, guess=beliefs.means)


@inline_kernel
def _beta_moments(counts: Counts, run: int, context: int, arm: int) -> tuple[float, float]:
    """The mean and variance of a Beta posterior from a uniform prior."""
    cell = counts.cells[np.uint32(run), np.uint32(context), np.uint32(arm)]
    worth = counts.worth[0]
    mean = (cell[TOTAL] * worth + 1) / (cell[PLAYS] * worth + 2)
    return mean, mean * (1 - mean) / (cell[PLAYS] * worth + 3)


@inline_kernel
def _split(state: _Fusion, run: int, obs: int, intent: int) -> None:
    """Each arm's VALUE under this intent, and the REST of its experimental mean that the other intents leave."""
    parts = state.parts
    arms = state.parts.shape[1]
    for arm in range(arms):
        parts[REST, arm] = state.tried[run, obs, arm]
        parts[REST_VARIANCE, arm] = 0
        for other in range(arms):
            mean, variance = _beta_moments(state.counts, run, obs * arms + other, arm)
            if other == arm and state.share[run, obs, arm] > 0:
                mean = state.observed[run, obs, arm]
            if other == intent:
                parts[VALUE, arm] = mean
                parts[VARIANCE, arm] = variance
            else:
                parts[REST, arm] -= mean * state.share[run, obs, other]
                parts[REST_VARIANCE, arm] += variance


@inline_kernel
def _across_arms(parts: Array, arm: int) -> tuple[float, float]:
    """An arm's value by proportion from each other arm's, and its variance; its own value if none is a probability."""
    total = precision = spread = 0.0
    kept = 0
    for other in range(parts.shape[1]):
        estimate = parts[REST, arm] * parts[VALUE, other] / parts[REST, other]
        if other != arm and 0 <= estimate <= 1:
            variance = parts[REST_VARIANCE, arm] + parts[REST_VARIANCE, other] + parts[VARIANCE, other]
            total += estimate / variance
            precision += 1 / variance
            spread += variance
            kept += 1
    if not kept:
        return parts[VALUE, arm], parts[VARIANCE, arm]
    return total / precision, spread / (kept * (2 * kept + 1))


@inplace_kernel
def _choose_fused(state: _Fusion, turn: Turn) -> None:
    recall_beliefs(state.beliefs, turn)
    draw_betas(state.beliefs.pairs, turn.key, turn.clock[0], turn.scores)
    parts = state.parts
    arms, runs = turn.scores.shape
    for run in range(runs):
        obs, intent = divmod(turn.context[run], arms)
        _split(state, run, obs, intent)
        for arm in range(arms):
            own, own_variance = _beta_moments(state.counts, run, turn.context[run], arm)
            by_intent = parts[REST, arm] / state.share[run, obs, intent]
            by_intent_variance = parts[REST_VARIANCE, arm] / (arms - 1)
            if not 0 <= by_intent <= 1:
                by_intent, by_intent_variance = parts[VALUE, arm], parts[VARIANCE, arm]
            if arm == intent:
                by_arm, by_arm_variance = parts[VALUE, arm], parts[VARIANCE, arm]
            else:
                by_arm, by_arm_variance = _across_arms(parts, arm)
            total = own / own_variance + by_intent / by_intent_variance + by_arm / by_arm_variance
            turn.scores[arm, run] *= total / (1 / own_variance + 1 / by_intent_variance + 1 / by_arm_variance)
    pick_best(turn)
