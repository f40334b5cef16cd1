"""Best-arm identification on a fixed budget."""

from typing import NamedTuple

import numpy as np

from woulda.agents.bandits.counts import PLAYS, TOTAL, CountingAgent, Counts, mean_rewards
from woulda.agents.kernel_agent import Turn, roll
from woulda.agents.protocol import Dice, require
from woulda.agents.registry import agent
from woulda.arrays import Array
from woulda.compiled import inline_kernel, inplace_kernel
from woulda.envs.briefing import Briefing


class _Tournament(NamedTuple):
    """In each run and context, the first `left` of `order` are still in, and the one at `next` is the next to play."""

    counts: Counts
    quota: Array  # by the number of arms left
    order: Array
    left: Array
    next: Array


@agent("successive-rejects")
def successive_rejects(briefing: Briefing, dice: Dice) -> CountingAgent:
    """Play the remaining arms equally, and drop the worst after each phase (Audibert, Bubeck and Munos, 2010).

    It serves simple regret. Each context has its own tournament, on an equal share of the steps.
    """
    counts, arms = Counts.of(briefing), len(briefing.arms)
    budget = briefing.steps // briefing.contexts
    require(
        budget > arms, f"more steps than arms in each context. Ask for at least {(arms + 1) * briefing.contexts} steps"
    )
    left = np.maximum(np.arange(arms + 1), 1)
    quota = np.ceil((budget - arms) / ((0.5 + (1 / left[2:]).sum()) * left))
    shape = counts.cells.shape[:2]
    order = np.repeat(dice.uniform(arms).argsort(axis=1)[:, None], shape[1], axis=1)
    state = _Tournament(counts, quota, order, np.full(shape, arms), np.zeros(shape, np.int64))

    def survivors(context: Array, t: Array) -> Array:
        runs = np.arange(briefing.runs)
        still_in = order[runs, context].argsort(axis=-1) < state.left[runs, context, None]
        return np.where(still_in, mean_rewards(counts.at(context), -1e300), -np.inf)

    return CountingAgent(briefing, dice, state, _choose, guess=survivors)


@inline_kernel
def _worst(cells: Array, turn: Turn, run: int, order: Array, left: int) -> int:
    """The place in `order` of the lowest mean, with ties broken at random."""
    lowest, ties = np.inf, 0
    for place in range(left):
        mean = turn.scores[place, run] = cells[order[place], TOTAL] / cells[order[place], PLAYS]
        lowest, ties = min(lowest, mean), (0 if mean < lowest else ties) + (mean <= lowest)
    skip = int(roll(turn, run, left) * ties)
    for place in range(left):
        skip -= turn.scores[place, run] == lowest
        if skip < 0:
            break
    return place


@inplace_kernel
def _choose(state: _Tournament, turn: Turn) -> None:
    for run in range(len(turn.action)):
        context = turn.context[run]
        order, left, place = state.order[run, context], state.left[run, context], state.next[run, context]
        cells = state.counts.cells[run, context]
        while left > 1 and cells[order[place], PLAYS] >= state.quota[left]:
            place += 1
            if place == left:
                worst = _worst(cells, turn, run, order, left)
                left, place = left - 1, 0
                order[worst], order[left] = order[left], order[worst]
        turn.action[run], state.left[run, context], state.next[run, context] = order[place], left, place
