"""kl-UCB within the causal bounds that confounded logs put on each arm."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda.agents.bandits.counts import PLAYS, TOTAL, CountingAgent, Counts, Forgetting, logged_cells, mean_rewards
from woulda.agents.bandits.optimism import Weight, kl_state, score_kl_ucb
from woulda.agents.kernel_agent import ARM, ROW, Turn, pick_best
from woulda.agents.protocol import Dice, require
from woulda.agents.registry import agent
from woulda.envs.briefing import Briefing
from woulda.offline.bounds import manski_bounds


class _Capped(NamedTuple):
    counts: Counts
    optimism: Any
    cap: Array  # [run, observation, arm], as a share of the reward's range; -inf where the arm is ruled out


@agent("b-kl-ucb", logs=True)
def b_kl_ucb(
    briefing: Briefing,
    dice: Dice,
    c: Weight = 3.0,
    confidence: Annotated[float, Field(gt=0, lt=1)] | None = None,
    forgetting: Forgetting = 1.0,
) -> CountingAgent:
    """kl-UCB within the causal bounds that observational logs put on each arm (Zhang and Bareinboim, 2017).

    A wrong cap can cost regret at every step, so the bounds of sampled logs are widened until all hold with
    `confidence`, by default 1 - 1/steps. Experimental logs count as plays.
    """
    require(not briefing.intent, "to be blind, as its bounds are. Remove intent = true, or use 'causal-thompson'")
    logs = briefing.logs
    require(logs and len(logs.observational.run), "logs. Grant logs = { observational = 1000 }, or use 'kl-ucb'")
    assert logs
    counts = Counts.of(briefing, forgetting, [logs.experimental])
    optimism = kl_state(counts, c)
    seen = logged_cells(briefing, logs.observational)
    risk = (1 - confidence if confidence else 1 / briefing.steps) / briefing.contexts
    low, high = manski_bounds(seen[..., PLAYS], seen[..., TOTAL], (0, 1), None if logs.expected else 1 - min(risk, 0.5))
    possible = high >= low.max(axis=2, keepdims=True) - 1e-12
    cap = np.where(possible, high, -np.inf)

    def guess(context: Array, t: Array) -> Array:
        now = np.arange(briefing.runs), context
        return np.where(possible[now], mean_rewards(counts.at(context), 0.0).clip(low[now], high[now]), -np.inf)

    return CountingAgent(briefing, dice, _Capped(counts, optimism, cap), _choose, guess=guess)


@inplace_kernel
def _choose(state: _Capped, turn: Turn) -> None:
    """As in kl-UCB, each arm that is still possible is played once first."""
    score_kl_ucb(state.optimism, turn)
    scores, row, arm = turn.scores.flat, turn.lanes[ROW], turn.lanes[ARM]
    for lane in range(len(row)):
        score, cap = scores[lane], state.cap[row[lane], np.uint32(turn.context[row[lane]]), arm[lane]]
        scores[lane] = min(score, cap) if score < np.inf or cap == -np.inf else score
    pick_best(turn)
