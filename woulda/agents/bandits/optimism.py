"""Learners that play the arm with the highest upper confidence bound."""

import math
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.bandits.counts import PLAYS, SQUARES, TOTAL, CountingAgent, Counts, Forgetting, even_shares, recall
from woulda.agents.kernel_agent import Turn, pick_best, spread
from woulda.agents.protocol import BatchRng, require
from woulda.agents.registry import agent
from woulda.agents.rewards import deviation_of_total, is_constant, undersampled
from woulda.agents.state import restorable
from woulda.envs.briefing import Briefing
from woulda.scm_core.philox import ATANH, logarithm

_ATANH = ATANH[-6:]  # for logarithms to ten places
Weight = Annotated[float, Field(ge=0)]


@restorable(skipped="scratch")
class UcbState(NamedTuple):
    """What `score_ucb` works on."""

    counts: Counts
    c: float
    anytime: bool
    log_steps: float  # stands for log t, unless `anytime`
    scratch: Array  # [arm, run]


class KlUcbState(NamedTuple):
    """What `score_kl_ucb` works on. The arrays are scratch space, with an item for each lane."""

    counts: Counts
    c: float
    means: Array
    budgets: Array
    spare: Array
    bounds: Array

    @classmethod
    def of(cls, counts: Counts, c: float) -> "KlUcbState":
        """The state that goes with some counts."""
        require(counts.scale.bounded, "rewards with a known range. Use 'ucb' or 'thompson'")
        means, budgets, spare, bounds = np.zeros((4, counts.present.shape[1]))
        return cls(counts, c, means, budgets, spare, bounds)


@agent("ucb", waits=True, masks=True)
def ucb(
    briefing: Briefing, rng: BatchRng, c: Weight = 1.0, anytime: bool = True, forgetting: Forgetting = 1.0
) -> CountingAgent:
    """Play the best mean plus `c` sqrt(log t / n), in units of the reward's range (Auer et al., 2002).

    Their UCB1 has c = sqrt(2). Unless `anytime`, t is the length of the run. Where the range is unknown, twice the
    arm's standard deviation takes its place, and unless c is 0, each arm is played at least sqrt(t / arms) times.
    """
    counts = Counts.of_rounds(briefing, forgetting)
    log_steps = 0.0 if anytime else math.log(briefing.steps)
    state = UcbState(counts, c, anytime, log_steps, np.empty((len(briefing.arms), briefing.runs)))
    return CountingAgent(briefing, rng, state, _choose_ucb if counts.scale.bounded else _choose_by_deviation)


@agent("kl-ucb", waits=True, masks=True)
def kl_ucb(briefing: Briefing, rng: BatchRng, c: Weight = 3.0, forgetting: Forgetting = 1.0) -> CountingAgent:
    """Play the arm with the highest u for which n KL(mean, u) <= log t + `c` log log t (Garivier and Cappé, 2011)."""
    return CountingAgent(briefing, rng, KlUcbState.of(Counts.of_rounds(briefing, forgetting), c), _choose_kl_ucb)


@inline_kernel
def _log(x: float) -> float:
    return logarithm(x, np.float64, _ATANH)  # type: ignore[no-any-return]


@inline_kernel
def _log_rounds(counts: Counts, turn: Turn, out: Array) -> None:
    """log t, where t counts the plays in each run's context."""
    for run in range(len(out)):
        out[run] = counts.rounds[run, np.uint32(turn.context[run])] * counts.worth[0]
    for run in range(len(out)):
        out[run] = _log(max(out[run], 1.0))


@inline_kernel
def score_ucb(state: UcbState, turn: Turn) -> None:
    """Set `turn.scores` to each arm's bound."""
    counts = state.counts
    width = turn.top
    recall(counts, turn)
    _log_rounds(counts, turn, width)
    for run in range(len(width)):
        width[run] = state.c * math.sqrt(width[run] if state.anytime else state.log_steps)
    spread(width, turn.scores)
    scores = turn.scores.flat
    plays, total = counts.present[PLAYS], counts.present[TOTAL]
    for lane in range(len(plays)):
        bound = (total[lane] + scores[lane] * math.sqrt(plays[lane])) / plays[lane]
        scores[lane] = bound if plays[lane] > 0 else np.inf


@inplace_kernel
def _choose_ucb(state: UcbState, turn: Turn) -> None:
    score_ucb(state, turn)
    pick_best(turn)


@inplace_kernel
def _choose_by_deviation(state: UcbState, turn: Turn) -> None:
    """The range of the rewards seen counts as one more observation. As the whole width, it would grow too fast."""
    counts, c, scratch = state.counts, state.c, state.scratch
    width = turn.top
    recall(counts, turn)
    _log_rounds(counts, turn, width)
    for run in range(len(width)):
        width[run] = 2 * c * math.sqrt(width[run] if state.anytime else state.log_steps)
    spread(width, turn.scores)
    for run in range(len(width)):
        width[run] = (counts.scale.high[run] - counts.scale.low[run]) / 2
    spread(width, scratch)
    scores = turn.scores.flat
    reach = scratch.flat
    plays, total, squares = counts.present[PLAYS], counts.present[TOTAL], counts.present[SQUARES]
    for lane in range(len(plays)):
        share = 1 / plays[lane]
        deviation = deviation_of_total(share, total[lane], squares[lane], reach[lane])
        bound = (total[lane] + scores[lane] * deviation) * share
        scores[lane] = bound if plays[lane] > 1e-100 else np.inf
    if c > 0:
        even_shares(counts, turn, scratch)
        for lane in range(len(plays)):
            owed = undersampled(plays[lane], scratch.flat[lane], is_constant(plays[lane], total[lane], squares[lane]))
            scores[lane] = np.inf if owed else scores[lane]
    pick_best(turn)


@inplace_kernel
def kl_bounds(means: Array, budgets: Array, spare: Array, out: Array) -> None:
    """Set `out` to the highest u with KL(mean, u) <= budget, for Bernoulli laws. All four are overwritten.

    Newton's method runs on y = -log(1 - u), in which the divergence is convex and nearly straight, from an upper bound.
    Each of its fixed steps is a loop of its own, so that it vectorises and the processor overlaps the items.
    """
    levels, ys = budgets, out  # Solve (1 - p) y - p log u = level.
    for i in range(len(out)):
        p = min(max(means[i], 1e-12), 1 - 1e-12)
        budget = max(budgets[i], 1e-12)
        means[i] = p
        levels[i] = budget - p * _log(p) - (1 - p) * _log(1 - p)
        out[i] = p + math.sqrt(2 * budget) * min(0.5, math.sqrt(p + budget / 2) + math.sqrt(budget / 2))
    for i in range(len(out)):
        ys[i] = min(levels[i] / (1 - means[i]), -_log(max(1 - out[i], 1e-300)), 30.0)
    for _ in range(4):
        for i in range(len(out)):
            spare[i] = 1 - _exp_of_minus(ys[i])
        for i in range(len(out)):
            p, y, u = means[i], ys[i], spare[i]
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
def score_kl_ucb(state: KlUcbState, turn: Turn) -> None:
    """Set `turn.scores` to each arm's bound, as a share of the reward's range."""
    counts, c, means, budgets, bounds = state.counts, state.c, state.means, state.budgets, state.bounds
    plays, total = counts.present[PLAYS], counts.present[TOTAL]
    budget = turn.top
    scores = turn.scores.flat
    recall(counts, turn)
    _log_rounds(counts, turn, budget)
    for run in range(len(budget)):
        budget[run] = budget[run] + c * _log(max(budget[run], 1.0)) if budget[run] > 1 else 1.0
    spread(budget, turn.scores)
    for lane in range(len(plays)):
        means[lane] = total[lane] / plays[lane]
        budgets[lane] = scores[lane] / plays[lane]
    kl_bounds(means, budgets, state.spare, bounds)
    for lane in range(len(plays)):
        scores[lane] = bounds[lane] if plays[lane] > 0 else np.inf


@inplace_kernel
def _choose_kl_ucb(state: KlUcbState, turn: Turn) -> None:
    score_kl_ucb(state, turn)
    pick_best(turn)
