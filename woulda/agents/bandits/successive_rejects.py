"""Best-arm identification on a fixed budget."""

from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.bandits.counts import PLAYS, TOTAL, CountingAgent, Counts, mean_rewards
from woulda.agents.kernel_agent import Turn, roll
from woulda.agents.protocol import Dice, require
from woulda.agents.registry import agent
from woulda.envs.briefing import Briefing


class _Tournament(NamedTuple):
    """In each run and context, the first `left` of `order` are still in, and the one at `next` is the next to play."""

    counts: Counts
    quota: Array  # by the number of arms left
    order: Array
    left: Array
    next: Array
    luck: Array  # [arm]: scratch space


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
    order = np.repeat(dice.uniform(arms).argsort(axis=1, kind="stable")[:, None], shape[1], axis=1)
    state = _Tournament(counts, quota, order, np.full(shape, arms), np.zeros(shape, np.int64), np.zeros(arms))

    def survivors(context: Array, t: Array) -> Array:
        runs = np.arange(briefing.runs)
        still_in = order[runs, context].argsort(axis=-1) < state.left[runs, context, None]
        return np.where(still_in, mean_rewards(counts.at(context), -1e300), -np.inf)

    return CountingAgent(briefing, dice, state, _choose, guess=survivors)


@inline_kernel
def _rank(cells: Array, order: Array, luck: Array, turn: Turn, run: int) -> float:
    """Put arms in order of falling mean, and ties at random, by Shell's sort. Returns the fewest plays of any."""
    means, fewest, gap = turn.scores[:, run], np.inf, len(order)
    for arm in order:
        means[arm], luck[arm] = cells[arm, TOTAL] / cells[arm, PLAYS], roll(turn, run, arm)
        fewest = min(fewest, cells[arm, PLAYS])
    while gap > 1:
        gap = gap // 3 + 1 if gap > 2 else 1
        for start in range(gap, len(order)):
            arm, place = order[start], start
            while place >= gap and (means[order[place - gap]], luck[order[place - gap]]) < (means[arm], luck[arm]):
                order[place], place = order[place - gap], place - gap
            order[place] = arm
    return fewest


@inplace_kernel
def _choose(state: _Tournament, turn: Turn) -> None:
    """At the end of a phase, the worst arms drop out until the rest are owed more plays."""
    for run in range(len(turn.action)):
        context = turn.context[run]
        order, left, place = state.order[run, context], state.left[run, context], state.next[run, context]
        cells = state.counts.cells[run, context]
        while left > 1 and cells[order[place], PLAYS] >= state.quota[left]:
            place += 1
            fewest = _rank(cells, order[:left], state.luck, turn, run) if place == left else -1.0
            while left > 1 and fewest >= state.quota[left]:
                left, place = left - 1, 0
        turn.action[run], state.left[run, context], state.next[run, context] = order[place], left, place
