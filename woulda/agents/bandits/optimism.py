"""Learners that play the arm with the highest upper confidence bound."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from woulda.agents.bandits.counts import PLAYS, TOTAL, CountingAgent, Counts, Forgetting, here
from woulda.agents.kernel_agent import Turn, pick_best
from woulda.agents.protocol import Dice, require
from woulda.agents.registry import agent
from woulda.arrays import Array
from woulda.compiled import inline_kernel, inplace_kernel
from woulda.envs.briefing import Briefing
from woulda.scm_core.philox import ATANH, logarithm

Weight = Annotated[float, Field(ge=0)]


@agent("ucb")
def ucb(
    briefing: Briefing, dice: Dice, c: Weight = 1.0, anytime: bool = True, forgetting: Forgetting = 1.0
) -> CountingAgent:
    """Play the best mean plus `c` sqrt(log t / n), in units of the reward's range (Auer et al., 2002).

    Their UCB1 has c = sqrt(2). Unless `anytime`, t is the length of the run.
    """
    logs = np.full(briefing.runs, math.log(briefing.steps))
    state = Counts.of(briefing, forgetting), c, anytime, logs, np.zeros(briefing.runs)
    return CountingAgent(briefing, dice, state, _choose_ucb)


@agent("kl-ucb")
def kl_ucb(briefing: Briefing, dice: Dice, c: Weight = 3.0, forgetting: Forgetting = 1.0) -> CountingAgent:
    """Play the arm with the highest u for which n KL(mean, u) <= log t + `c` log log t (Garivier and Cappé, 2011)."""
    counts = Counts.of(briefing, forgetting)
    require(counts.bounded, "rewards with a known range. Use 'ucb' or 'thompson'")
    return CountingAgent(briefing, dice, (counts, c, np.zeros((3, briefing.runs))), _choose_kl_ucb)


@inline_kernel
def _log(x: float) -> float:
    return logarithm(x, np.float64, ATANH)  # type: ignore[no-any-return]


@inplace_kernel
def _log_plays(counts: Counts, turn: Turn, out: Array) -> None:
    """log t, where t counts the plays in each run's context."""
    out[:] = 0
    for arm in range(len(turn.scores)):
        for run in range(len(out)):
            out[run] += counts.cells[here(turn, run, arm)][PLAYS]
    for run in range(len(out)):
        out[run] = _log(max(out[run], 1.0))


@inplace_kernel
def _choose_ucb(state: tuple[Counts, float, bool, Array, Array], turn: Turn) -> None:
    counts, c, anytime, logs, width = state
    if anytime:
        _log_plays(counts, turn, logs)
    for run in range(len(width)):
        width[run] = c * (counts.high[run] - counts.low[run]) * math.sqrt(logs[run])
    for arm in range(len(turn.scores)):
        scores, plays = turn.scores[arm], turn.top
        for run in range(len(width)):
            cell = counts.cells[here(turn, run, arm)]
            plays[run], scores[run] = cell[PLAYS], cell[TOTAL]
        for run in range(len(width)):
            bound = (scores[run] + width[run] * math.sqrt(plays[run])) / plays[run]
            scores[run] = bound if plays[run] > 0 else np.inf
    pick_best(turn)


@inplace_kernel
def kl_bounds(means: Array, budgets: Array, out: Array) -> None:
    """Set `out` to the highest u with KL(mean, u) <= budget, for Bernoulli laws. Both inputs are overwritten.

    Newton's method runs on y = -log(1 - u), in which the divergence is convex and nearly straight, from an upper bound.
    Each of its fixed steps is a loop of its own, so that it vectorises and the processor overlaps the items.
    """
    levels, ys = budgets, out  # Solve (1 - p) y - p log u = level.
    for i in range(len(out)):
        p, budget = min(max(means[i], 1e-12), 1 - 1e-12), max(budgets[i], 1e-12)
        means[i], levels[i] = p, budget - p * _log(p) - (1 - p) * _log(1 - p)
        out[i] = p + math.sqrt(2 * budget) * min(0.5, math.sqrt(p + budget / 2) + math.sqrt(budget / 2))
    for i in range(len(out)):
        ys[i] = min(levels[i] / (1 - means[i]), -_log(max(1 - out[i], 1e-300)), 30.0)
    for _ in range(4):
        for i in range(len(out)):
            p, y, u = means[i], ys[i], 1 - _exp_of_minus(ys[i])
            ys[i] = min(y - ((1 - p) * y - p * _log(u) - levels[i]) * u / max(u - p, 1e-15), y)
    for i in range(len(out)):
        out[i] = 1 - _exp_of_minus(ys[i])


@inline_kernel
def _exp_of_minus(y: float) -> float:
    """exp(-y) for y up to 30, by squaring a Padé approximant."""
    x = y / 128
    value = (120 - x * (60 - x * (12 - x))) / (120 + x * (60 + x * (12 + x)))
    for _ in range(7):
        value *= value
    return value


@inplace_kernel
def score_kl_ucb(state: tuple[Counts, float, Array], turn: Turn) -> None:
    """Set `turn.scores` to each arm's bound, as a share of the reward's range."""
    counts, c, scratch = state
    budget, means, each = scratch[0], scratch[1], scratch[2]
    low, width = counts.low[0], max(counts.high[0] - counts.low[0], 1e-300)
    _log_plays(counts, turn, budget)
    for run in range(len(budget)):
        budget[run] = budget[run] + c * _log(max(budget[run], 1.0)) if budget[run] > 1 else 1.0
    for arm in range(len(turn.scores)):
        scores, plays = turn.scores[arm], turn.top
        for run in range(len(budget)):
            cell = counts.cells[here(turn, run, arm)]
            plays[run], means[run] = cell[PLAYS], cell[TOTAL]
        for run in range(len(budget)):
            means[run], each[run] = (means[run] / plays[run] - low) / width, budget[run] / plays[run]
        kl_bounds(means, each, scores)
        for run in range(len(budget)):
            scores[run] = scores[run] if plays[run] > 0 else np.inf


@inplace_kernel
def _choose_kl_ucb(state: tuple[Counts, float, Array], turn: Turn) -> None:
    score_kl_ucb(state, turn)
    pick_best(turn)
