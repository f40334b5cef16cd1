"""Thompson sampling, plain and causal."""

import math
from typing import NamedTuple

import numpy as np

from woulda.agents.bandits.counts import PLAYS, SQUARES, TOTAL, CountingAgent, Counts, Forgetting, here, mean_rewards
from woulda.agents.gamma import GammaPairs, draw_betas, normals_and_uniforms
from woulda.agents.kernel_agent import Turn, pick_best
from woulda.agents.protocol import Dice, require
from woulda.agents.registry import agent
from woulda.arrays import Array
from woulda.compiled import inplace_kernel
from woulda.envs.briefing import Briefing


class BetaBeliefs(NamedTuple):
    """Beta posteriors over rewards of 0 and 1: the counts, and `prior[context, arm]` more wins and losses.

    `natural[run, context]` is the logged mean reward of following the intent, or NaN. Without it, there are no weights.
    """

    counts: Counts
    prior: Array
    pairs: GammaPairs
    natural: Array

    @classmethod
    def of(cls, briefing: Briefing, dice: Dice, forgetting: float) -> "BetaBeliefs":
        """Uniform priors. Expected counts take the prior's place, as in the papers: their zeros are true."""
        counts = Counts.of(briefing, forgetting)
        exact = briefing.logs is not None and briefing.logs.expected and forgetting == 1
        prior = np.where(exact & (counts.cells[0, ..., PLAYS] > 0), 0.0, 1.0)
        return cls(counts, prior, GammaPairs.of(dice.runs, len(briefing.arms)), np.empty((0, 0)))

    def means(self, context: Array, t: Array) -> Array:
        """The posterior mean of each arm in each run's context."""
        cells, prior = self.counts.at(context), self.prior[context]
        return np.asarray((cells[..., TOTAL] + prior) / (cells[..., PLAYS] + 2 * prior))


@agent("thompson")
def thompson(briefing: Briefing, dice: Dice, forgetting: Forgetting = 1.0) -> CountingAgent:
    """Play the arm whose draw from its posterior is best (Thompson, 1933).

    Rewards of 0 and 1 have Beta posteriors. Others have Gaussian ones, with each arm's own variance and one
    pseudo-observation as wide as the reward's range, so the scale of rewards does not matter.
    """
    if not briefing.binary_reward:
        state = Counts.of(briefing, forgetting), np.empty((3, briefing.runs))
        return CountingAgent(briefing, dice, state, _choose_gaussian)
    beliefs = BetaBeliefs.of(briefing, dice, forgetting)
    return CountingAgent(briefing, dice, beliefs, _choose_beta, guess=beliefs.means)


@agent("causal-thompson", intent=True, logs=True)
def causal_thompson(briefing: Briefing, dice: Dice, forgetting: Forgetting = 1.0) -> CountingAgent:
    """Thompson sampling for each intent, seeded and weighted by observational logs (Bareinboim et al., 2015).

    The logs say what following an intent pays. The draws on whichever side looks worse, the intended arm or the rest,
    shrink by the difference. With no logs it is `thompson` with intent.
    """
    require(briefing.intent, "its intent. Remove intent = false, or use 'thompson'")
    require(briefing.binary_reward, "rewards of 0 and 1. Use 'thompson' with intent = true and logs = true")
    beliefs = BetaBeliefs.of(briefing, dice, forgetting)
    if briefing.logs:
        contexts = np.arange(briefing.contexts)
        followed = beliefs.counts.cells[:, contexts, contexts % briefing.intents]
        beliefs = beliefs._replace(natural=np.ascontiguousarray(mean_rewards(followed)))
    return CountingAgent(briefing, dice, beliefs, _choose_beta, guess=beliefs.means)


@inplace_kernel
def sample_beliefs(beliefs: BetaBeliefs, turn: Turn) -> None:
    """Set `turn.scores` to one draw from each arm's posterior."""
    arms, runs = turn.scores.shape
    for arm in range(arms):
        wins, losses = beliefs.pairs.shapes[0][arm * runs :], beliefs.pairs.shapes[1][arm * runs :]
        for run in range(runs):
            cell, prior = beliefs.counts.cells[here(turn, run, arm)], beliefs.prior[np.uint32(turn.context[run]), arm]
            wins[run], losses[run] = cell[TOTAL] + prior, cell[PLAYS] - cell[TOTAL] + prior
    draw_betas(beliefs.pairs, turn.key, turn.clock[0], turn.scores)


@inplace_kernel
def _choose_beta(beliefs: BetaBeliefs, turn: Turn) -> None:
    sample_beliefs(beliefs, turn)
    arms, runs = turn.scores.shape
    wins, losses = beliefs.pairs.shapes[0], beliefs.pairs.shapes[1]
    for run in range(len(beliefs.natural)):
        intent, switching = np.uint32(turn.context[run]) % np.uint32(arms), 0.0
        for arm in range(arms):
            mean = wins[arm * runs + run] / (wins[arm * runs + run] + losses[arm * runs + run])
            switching = max(switching, mean * (arm != intent))
        gain = switching - beliefs.natural[run, turn.context[run]]
        for arm in range(0 if math.isnan(gain) else arms):
            turn.scores[arm, run] *= 1 - abs(gain) * ((arm == intent) == (gain > 0))
    pick_best(turn)


@inplace_kernel
def _choose_gaussian(state: tuple[Counts, Array], turn: Turn) -> None:
    (counts, scratch), (arms, runs), numbers = state, turn.scores.shape, turn.run
    plays, total, squares, key, clock = scratch[0], scratch[1], scratch[2], turn.key, turn.clock[0]
    for arm in range(arms):
        scores, spare, low, high = turn.scores[arm], turn.top, counts.low, counts.high
        for run in range(0 if arm % 2 else runs):  # One block of the generator serves two arms.
            scores[run], spare[run], _, _ = normals_and_uniforms(key, numbers[run], clock, arm, 0)
        for run in range(runs if arm % 2 else 0):
            scores[run] = spare[run]
        for run in range(runs):
            cell = counts.cells[here(turn, run, arm)]
            plays[run], total[run], squares[run] = cell[PLAYS], cell[TOTAL], cell[SQUARES]
        for run in range(runs):
            share, reach = 1 / plays[run], (high[run] - low[run]) / 2
            spread = math.sqrt(max(squares[run] - total[run] * total[run] * share, 0.0) + reach * reach)
            scores[run] = (total[run] + spread * scores[run]) * share if plays[run] > 1e-100 else np.inf
    pick_best(turn)
