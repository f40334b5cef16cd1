"""Every arm's mean from one sample, by importance weights on the reward's parents."""

import functools
import math
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda.agents.kernel_agent import KernelAgent, Turn, draw_uniform
from woulda.agents.protocol import DENSE, BatchRng, require, require_room
from woulda.agents.registry import agent
from woulda.agents.state import restorable
from woulda.agents.structural.parents import feedback_digits, read_groups, told_laws
from woulda.envs.briefing import Briefing
from woulda.envs.parent_laws import ParentLaws

_POINTS = 10_000  # values of the parents that stand for them all, where their law is not one table
_ROUNDS = 300


@restorable(skipped="values probabilities product")
class _Weighting(NamedTuple):
    totals: Array  # [run, arm]: the sum of weighted rewards
    shares: Array  # [arm]: the behaviour policy
    cumulative: Array  # its cut points
    weights: Array  # and `factors`, as in `ParentLaws`
    factors: Array
    digits: Array  # see `feedback_digits`
    low: float  # the least reward, from which all are measured
    limit: float  # of a ratio
    values: Array  # [group, run]; it and the rest are scratch space
    probabilities: Array
    product: Array


@agent("importance-bandit", observe=False, feedback=True, parents=True, waits=True)
def importance_bandit(
    briefing: Briefing,
    rng: BatchRng,
    watch: Annotated[float, Field(gt=0, lt=1)] | None = None,
    clip: bool = False,
) -> KernelAgent:
    """Draw arms from one law, and reweigh each round to every arm (Lattimore, Lattimore and Reid, 2016, Algorithm 2).

    It serves simple regret, and is told the law of the reward's parents under each arm. `watch` fixes the share of
    rounds that set nothing; the other shares minimise the worst variance. `clip` caps the ratios at the paper's
    threshold, which biases the estimates of rare arms downwards.
    """
    laws = told_laws(briefing)
    arms = len(briefing.arms)
    low, _ = briefing.reward_range
    require(math.isfinite(low), "rewards with a known range. Use 'c-thompson'")
    require_room(arms, "arms", DENSE * _POINTS, "Pass arms = 'pomis', or use 'c-thompson'")
    require(briefing.logs is None, "to have drawn each arm itself, so it cannot use logs. Remove logs = true")
    require(watch is None or (arms > 1 and not briefing.arms[0]), "an arm that sets nothing for `watch`. Remove it")
    shares, hardness = best_shares(laws, watch)
    limit = math.sqrt(hardness * briefing.steps / math.log(2 * briefing.steps * arms))
    state = _Weighting(
        totals=np.zeros((briefing.runs, arms)),
        shares=shares,
        cumulative=np.cumsum(shares)[:-1],
        weights=laws.weights,
        factors=_scaled(laws),
        digits=feedback_digits(briefing, laws),
        low=low,
        limit=limit if clip else math.inf,
        values=np.zeros((len(laws.groups), briefing.runs), np.int32),
        probabilities=np.zeros(arms),
        product=np.zeros(arms),
    )
    # Estimates that differ only by rounding are ties.
    return KernelAgent(briefing, rng, state, _draw, _reweigh, lambda context, t: _rounded(state.totals))


@functools.lru_cache(maxsize=8)
def best_shares(laws: ParentLaws, watch: float | None = None) -> tuple[Array, float]:
    """The law over arms that minimises m = max over arms of E[P(parents | arm) / Q(parents)], and that m.

    Q is the law of the parents under it. This is convex. Multiplicative steps move the shares to lower a weighted
    mean over arms, and the weights towards the worst arms, and the best law met is kept.
    """
    probabilities, mass = _support(laws)
    squares = probabilities**2 * mass[:, None]
    shares = worst = np.full(probabilities.shape[1], 1 / probabilities.shape[1])
    best, least = shares, math.inf
    for _ in range(_ROUNDS):
        if watch:
            shares = np.concatenate([[watch], shares[1:] * (1 - watch) / shares[1:].sum()])
        mixed = probabilities @ shares
        hardness = (1 / mixed) @ squares
        if hardness.max() < least:
            best, least = shares, float(hardness.max())
        worst = _normalised(worst * np.sqrt(hardness))
        shares = _normalised(shares * np.sqrt((squares @ worst / mixed**2) @ probabilities))
    return best, least


def _normalised(weights: Array) -> Array:
    floored = np.maximum(weights / weights.sum(), 1e-9)
    return np.asarray(floored / floored.sum())


def _support(laws: ParentLaws) -> tuple[Array, Array]:
    """P[point, arm], each row at any scale, and masses that turn sums over the points into sums over all values."""
    components, groups, _, arms = laws.factors.shape
    if (components, groups) == (1, 1):
        table = laws.factors[0, 0][laws.factors[0, 0].any(axis=1)]
        return table, np.ones(len(table))
    rng = np.random.default_rng(0)
    factors = _scaled(laws)
    arm = np.repeat(np.arange(arms), max(2, _POINTS // arms))

    def draw(probabilities: Array) -> Array:
        return np.asarray((probabilities.cumsum(axis=1) > rng.random((len(arm), 1))).argmax(axis=1))

    component = draw(laws.weights[:, arm].T)
    values = [draw(laws.factors[component, group, :, arm]) for group in range(groups)]
    probabilities = np.zeros((len(arm), arms))
    for weights, tables in zip(laws.weights, factors, strict=True):
        probabilities += weights * math.prod(table[value] for table, value in zip(tables, values, strict=True))
    return probabilities / probabilities.mean(axis=1, keepdims=True), np.full(len(arm), 1 / len(arm))


@functools.lru_cache(maxsize=8)
def _scaled(laws: ParentLaws) -> Array:
    """The factors over their largest, which leaves ratios between arms alone and keeps long products from vanishing."""
    return np.asarray(laws.factors / np.maximum(laws.factors.max(axis=(0, 3), keepdims=True), 1e-300))


def _rounded(totals: Array) -> Array:
    return np.asarray(np.round(totals / np.maximum(np.abs(totals).max(axis=1, keepdims=True), 1e-300), 7))


@inplace_kernel
def _draw(state: _Weighting, turn: Turn) -> None:
    for run in range(len(turn.action)):
        turn.top[run] = draw_uniform(turn, run, 0)
        turn.action[run] = 0
    for cut in state.cumulative:
        for run in range(len(turn.action)):
            turn.action[run] += turn.top[run] >= cut


@inplace_kernel
def _reweigh(state: _Weighting, turn: Turn) -> None:
    read_groups(state.digits, turn, state.values)
    probabilities = state.probabilities
    product = state.product
    arms = len(state.probabilities)
    for run in range(len(turn.action)):
        reward = turn.reward[run] - state.low
        if reward == 0:
            continue
        probabilities[:] = 0
        for component in range(len(state.weights)):
            for arm in range(arms):
                product[arm] = state.weights[component, arm]
            for group in range(len(state.values)):
                factor = state.factors[component, group, state.values[group, run]]
                for arm in range(arms):
                    product[arm] *= factor[arm]
            for arm in range(arms):
                probabilities[arm] += product[arm]
        mixed = 0.0
        totals = state.totals[run]
        for arm in range(arms):
            mixed += state.shares[arm] * probabilities[arm]
        for arm in range(arms):
            totals[arm] += reward * min(probabilities[arm] / mixed, state.limit)
