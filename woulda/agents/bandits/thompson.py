"""Thompson sampling, plain and causal."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel, kernel
from woulda.agents.bandits.counts import (
    PLAYS,
    SQUARES,
    TOTAL,
    CountingAgent,
    Counts,
    Forgetting,
    even_shares,
    mean_rewards,
    recall,
)
from woulda.agents.gamma import GammaPairs, draw_betas, normals_and_uniforms
from woulda.agents.kernel_agent import ARM, ROW, RUN, Turn, is_allowed, pick_best, spread
from woulda.agents.protocol import BatchRng, require
from woulda.agents.registry import agent
from woulda.agents.rewards import deviation_of_total, is_constant, undersampled
from woulda.envs.briefing import Briefing


class BetaBeliefs(NamedTuple):
    """Beta posteriors over a known range, measured from 0 to 1: the counts, and a prior of one more win and loss.

    Expected counts take the prior's place, as in the papers: their zeros are true. `exact[context, arm]` says where.
    `natural[run, context]` is the logged mean reward of following the intent, or NaN. Either may be empty.
    """

    counts: Counts
    exact: Array
    natural: Array
    prior: Array  # [lane], in its run's context
    pairs: GammaPairs
    graded: bool  # whether a reward may lie between the ends of its range

    @classmethod
    def of(cls, counts: Counts, rng: BatchRng, expected: bool = False, graded: bool = False) -> "BetaBeliefs":
        """The beliefs that follow from some counts, which may be `expected` ones."""
        arms = counts.cells.shape[2]
        has_exact = expected and counts.forgetting == 1
        exact = counts.cells[0, :, :, PLAYS] > 0 if has_exact else np.empty((0, arms), bool)
        pairs = GammaPairs.of(rng.runs, arms)
        return cls(counts, exact, natural=np.empty((0, 0)), prior=np.ones(len(pairs.run)), pairs=pairs, graded=graded)

    def means(self, context: Array, t: Array) -> Array:
        """The posterior mean of each arm in each run's context, or the sample mean where rewards have been graded.

        The middle of a wide range can lie far above them all, and would favour the arms that were played least.
        """
        cells = self.counts.at(context)
        prior = ~self.exact[context] if len(self.exact) else 1
        means = np.asarray((cells[..., TOTAL] + prior) / (cells[..., PLAYS] + 2 * prior))
        if not self.graded:
            return means
        graded = (cells[..., SQUARES] < cells[..., TOTAL]).any(axis=-1, keepdims=True)
        return np.where(graded, mean_rewards(cells, -np.inf), means)


class GaussianBeliefs(NamedTuple):
    """Counts of rewards whose range is unknown, and scratch space."""

    counts: Counts
    normals: Array  # [2, half of the lanes]
    shares: Array  # [arm, run]


@agent("thompson", waits=True, masks=True)
def thompson(briefing: Briefing, rng: BatchRng, forgetting: Forgetting = 1.0) -> CountingAgent:
    """Play the arm whose draw from its posterior is best (Thompson, 1933).

    Rewards with a known range have Beta posteriors over it, narrowed to each arm's own variance. Others have Gaussian
    ones, with one pseudo-observation as wide as the rewards seen, and each arm is played at least sqrt(t / arms) times.
    """
    counts = Counts.of_rounds(briefing, forgetting)
    arms = len(briefing.arms)
    runs = briefing.runs
    if not counts.scale.bounded:
        state = GaussianBeliefs(counts, np.empty((2, (arms + 1) // 2 * runs)), np.empty((arms, runs)))
        return CountingAgent(briefing, rng, state, _choose_gaussian)
    expected = briefing.logs is not None and briefing.logs.expected
    beliefs = BetaBeliefs.of(counts, rng, expected, graded=not briefing.binary_reward)
    return CountingAgent(briefing, rng, beliefs, _choose_beta, guess=beliefs.means)


@agent("causal-thompson", intent=True, logs=True, waits=True, masks=True)
def causal_thompson(briefing: Briefing, rng: BatchRng, forgetting: Forgetting = 1.0) -> CountingAgent:
    """Thompson sampling for each intent, seeded and weighted by observational logs (Bareinboim et al., 2015).

    The logs say what following an intent pays. The draws on whichever side looks worse, the intended arm or the rest,
    shrink by the difference. With no logs it is `thompson` with intent.
    """
    require(briefing.intent, "its intent. Remove intent = false, or use 'thompson'")
    require(briefing.binary_reward, "rewards of 0 and 1. Use 'thompson' with intent = true and logs = true")
    beliefs = thompson(briefing, rng, forgetting).state
    if briefing.logs:
        contexts = np.arange(briefing.contexts)
        followed = beliefs.counts.cells[:, contexts, contexts % briefing.intents]
        beliefs = beliefs._replace(natural=np.ascontiguousarray(mean_rewards(followed)))
    return CountingAgent(briefing, rng, beliefs, _choose_beta, guess=beliefs.means)


@inline_kernel
def _concentration(plays: float, total: float, squares: float) -> float:
    """The variance of wins and losses with this mean, over that of the rewards. It is 1 if they are wins and losses."""
    mean = (total + 1) / (plays + 2)
    square = (squares + 1) / (plays + 2)
    return (mean - mean * mean) / max(square - mean * mean, 0.25 / (plays + 2))


@partial(kernel, inline="always")  # Compiled on its own too, it would slow the first run.
def recall_beliefs(beliefs: BetaBeliefs, turn: Turn) -> None:
    """Set `pairs.shapes` to each arm's posterior, for `draw_betas`."""
    recall(beliefs.counts, turn)
    prior = beliefs.prior
    row, arm = turn.lanes[ROW], turn.lanes[ARM]
    if len(beliefs.exact):
        for lane in range(len(prior)):
            prior[lane] = not beliefs.exact[np.uint32(turn.context[row[lane]]), arm[lane]]
    plays, total = beliefs.counts.present[PLAYS], beliefs.counts.present[TOTAL]
    wins, losses = beliefs.pairs.shapes[0], beliefs.pairs.shapes[1]
    for lane in range(len(prior)):
        wins[lane] = total[lane] + prior[lane]
        losses[lane] = plays[lane] - total[lane] + prior[lane]
    if beliefs.graded:
        squares = beliefs.counts.present[SQUARES]
        for lane in range(len(prior)):
            factor = _concentration(plays[lane], total[lane], squares[lane])
            wins[lane] *= factor
            losses[lane] *= factor


@inplace_kernel
def _choose_beta(beliefs: BetaBeliefs, turn: Turn) -> None:
    """The loop weighs the draws of `causal-thompson`. In a kernel of its own, all the rest would be compiled twice."""
    recall_beliefs(beliefs, turn)
    draw_betas(beliefs.pairs, turn.key, turn.clock[0], turn.scores)
    arms, runs = turn.scores.shape
    wins, losses = beliefs.pairs.shapes[0], beliefs.pairs.shapes[1]
    for run in range(len(beliefs.natural)):
        intent = np.uint32(turn.context[run]) % np.uint32(arms)
        switching = 0.0
        for arm in range(arms):
            lane = arm * runs + run
            mean = wins[lane] / (wins[lane] + losses[lane])
            switching = max(switching, mean if arm != intent and is_allowed(turn, arm, run) else 0.0)
        gain = switching - beliefs.natural[run, turn.context[run]]
        if math.isnan(gain):
            continue
        of_intent = 1 - max(gain, 0.0)
        of_others = 1 + min(gain, 0.0)
        for arm in range(arms):
            turn.scores[arm, run] *= of_intent if arm == intent else of_others
    pick_best(turn)


@inline_kernel
def score_gaussian(state: GaussianBeliefs, turn: Turn) -> None:
    """Set `turn.scores` to a draw from each arm's posterior. One block of the generator serves two arms."""
    counts, normals, shares = state.counts, state.normals, state.shares
    first, second = normals[0], normals[1]
    number, arm = turn.lanes[RUN], turn.lanes[ARM]
    key = turn.key
    clock = turn.clock[0]
    reach = turn.top
    for lane in range(len(first)):
        first[lane], second[lane], _, _ = normals_and_uniforms(key, number[lane], clock, arm[lane], 0)
    for run in range(len(reach)):
        reach[run] = (counts.scale.high[run] - counts.scale.low[run]) / 2
    spread(reach, turn.scores)
    even_shares(counts, turn, shares)
    recall(counts, turn)
    scores = turn.scores.flat
    plays, total, squares = counts.present[PLAYS], counts.present[TOTAL], counts.present[SQUARES]
    for lane in range(len(plays)):
        share = 1 / plays[lane]
        deviation = deviation_of_total(share, total[lane], squares[lane], scores[lane])
        draw = (total[lane] + deviation * normals.flat[lane]) * share
        owed = undersampled(plays[lane], shares.flat[lane], is_constant(plays[lane], total[lane], squares[lane]))
        scores[lane] = np.inf if owed | (plays[lane] <= 1e-100) else draw


@inplace_kernel
def _choose_gaussian(state: GaussianBeliefs, turn: Turn) -> None:
    score_gaussian(state, turn)
    pick_best(turn)
