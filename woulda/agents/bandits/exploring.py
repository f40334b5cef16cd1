"""Learners that explore by mixing in uniform choices."""

import math
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from woulda.agents.bandits.counts import PLAYS, TOTAL, CountingAgent, Counts, Forgetting, count, here
from woulda.agents.kernel_agent import Turn, pick_best, roll
from woulda.agents.protocol import Dice, require
from woulda.agents.registry import agent
from woulda.arrays import Array
from woulda.compiled import inplace_kernel
from woulda.envs.briefing import Briefing

Share = Annotated[float, Field(ge=0, le=1)]


@agent("epsilon-greedy")
def epsilon_greedy(briefing: Briefing, dice: Dice, epsilon: Share = 0.1, forgetting: Forgetting = 1.0) -> CountingAgent:
    """Try each arm, then play the best mean, or with chance `epsilon` any arm (Sutton and Barto, 2018, section 2.2)."""
    return CountingAgent(briefing, dice, (Counts.of(briefing, forgetting), epsilon), _choose_greedily)


@agent("exp3")
def exp3(briefing: Briefing, dice: Dice, gamma: Share | None = None, forgetting: Forgetting = 1.0) -> CountingAgent:
    """Exponential weights on importance-weighted rewards (Auer, Cesa-Bianchi, Freund and Schapire, 2002).

    `gamma`, the share of uniform choices, defaults to the paper's value for the length of the run.
    """
    counts, arms = Counts.of(briefing, forgetting), len(briefing.arms)
    require(counts.bounded, "rewards with a known range. Use 'ucb' or 'thompson'")
    require(briefing.logs is None, "to have chosen each action itself, so it cannot use logs. Remove logs = true")
    if gamma is None:
        gamma = min(1.0, math.sqrt(arms * math.log(arms) * briefing.contexts / ((math.e - 1) * briefing.steps)))
    state = counts, gamma, np.ones(counts.cells.shape[:3]), np.zeros(briefing.runs)
    return CountingAgent(briefing, dice, state, _choose_by_weight, _reweigh)


@inplace_kernel
def explore(turn: Turn, epsilon: float) -> None:
    """With chance `epsilon`, replace each run's action by a uniform one."""
    arms, action = len(turn.scores), turn.action
    for run in range(len(action)):
        luck = roll(turn, run, 0)
        action[run] = np.int32(min(luck / epsilon * arms, arms - 1)) if luck < epsilon else action[run]


@inplace_kernel
def _choose_greedily(state: tuple[Counts, float], turn: Turn) -> None:
    counts, epsilon = state
    for arm in range(len(turn.scores)):
        scores = turn.scores[arm]
        for run in range(len(scores)):
            cell = counts.cells[here(turn, run, arm)]
            scores[run] = cell[TOTAL] / cell[PLAYS] if cell[PLAYS] > 0 else np.inf
    pick_best(turn)
    explore(turn, epsilon)


@inplace_kernel
def _choose_by_weight(state: tuple[Counts, float, Array, Array], turn: Turn) -> None:
    _, gamma, weights, total = state
    cumulative, luck, action = turn.scores, turn.top, turn.action
    total[:] = 0
    for arm in range(len(cumulative)):
        for run in range(len(total)):
            total[run] += weights[run, np.uint32(turn.context[run]), arm]
            cumulative[arm, run] = total[run]
    for run in range(len(total)):
        luck[run], action[run] = roll(turn, run, 1) * total[run], 0
    for arm in range(len(cumulative) - 1):
        for run in range(len(total)):
            action[run] += luck[run] >= cumulative[arm, run]
    explore(turn, gamma)


@inplace_kernel
def _reweigh(state: tuple[Any, ...], turn: Turn) -> None:
    counts, gamma, weights, total = state
    count(counts, turn)
    arms, low, width = weights.shape[2], counts.low[0], max(counts.high[0] - counts.low[0], 1e-300)
    for index in range(weights.size if counts.forgetting < 1 else 0):
        weights.flat[index] **= counts.forgetting
    for run in range(len(total)):
        own, arm = weights[run, turn.context[run]], turn.action[run]
        chance = (1 - gamma) * own[arm] / total[run] + gamma / arms
        own[arm] *= math.exp(gamma * (turn.reward[run] - low) / (width * arms * chance))
        for other in range(arms if total[run] > 1e100 else 0):
            own[other] = max(own[other] * 1e-100, 1e-200)
