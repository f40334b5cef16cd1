"""Value iteration in the model that a planner's experience estimates, and the ceiling that logs put on it."""

import math
from typing import NamedTuple

import numpy as np

from woulda.agents.bandits.counts import PLAYS, SQUARES, TOTAL, logged_cells
from woulda.agents.bounds import bellman_step
from woulda.agents.tabular.experience import Experience, reward_range
from woulda.agents.tabular.stages import count_stages, planning_depth
from woulda.arrays import Array
from woulda.compiled import inline_kernel, inplace_kernel
from woulda.envs.briefing import Briefing, Records


class Outlook(NamedTuple):
    """How to plan. An action that was never tried is as good as can be if `hopeful`, and otherwise as bad."""

    depth: int  # A fixed number of sweeps.
    discount: float
    hopeful: bool = False
    c: float = 0.0  # the weight of the bonus, if hopeful
    ceiling: Array = np.empty((0, 0, 0, 0))  # on Q, or empty


def action_values(known: Experience, outlook: Outlook, stages: int) -> Array:
    """Q[stage, run, context, arm]. It is left at 0 in a context that never came up, where all arms are alike."""
    q = np.zeros((stages, *known.counts.cells.shape[:3]))
    plan_runs(known, outlook, 0, q.shape[1], q)
    return q


@inline_kernel
def _look_ahead(known: Experience, run: int, cell: int, values: Array) -> tuple[float, float, float]:
    """How many moves a cell has made, and the sums of the values that they led to, and of their squares."""
    moves, total, squares, move = 0.0, 0.0, 0.0, np.uint32(cell)
    while True:
        weight, value = known.weight[run, move], values[np.uint32(known.target[run, move])]
        moves, total, squares = moves + weight, total + weight * value, squares + weight * value * value
        move = np.uint32(known.link[run, move])
        if not move:
            return moves, total, squares


@inplace_kernel
def plan_runs(known: Experience, outlook: Outlook, first: int, last: int, q: Array) -> None:
    """Backward induction, with a Bernstein bonus if hopeful. Hope also counts every intent as seen once more."""
    (stages, _, _, arms), (depth, discount, hopeful, c, ceiling), scratch = q.shape, outlook, known.values
    for run in range(first, last):
        (low, high), cells, rounds = reward_range(known.counts, run), known.counts.cells[run], known.counts.rounds[run]
        caution, doubt, later = c * math.log(2 + rounds.sum()), 1.0 if hopeful else 1e-9, 0.0
        scratch[:] = 0
        for t in range(depth - 1, -1, -1):
            values, ahead = scratch[t % 2], scratch[1 - t % 2]
            extreme = (
                high + max(high, 0.0) * later if hopeful else low + min(low, 0.0) * later
            )  # It may end at any step.
            for state in range(known.states):
                worth = met = 0.0
                for context in range(state * known.intents, (state + 1) * known.intents):
                    alike = rounds[context] == 0 and not len(ceiling)
                    best = extreme if alike else -np.inf
                    for arm in range(0 if alike else arms):
                        cell, value = cells[np.uint32(context), arm], extreme
                        moves, total, squares = _look_ahead(known, run, context * arms + arm, ahead)
                        evidence = cell[PLAYS] if t + 1 == known.horizon else moves
                        if evidence > 0:
                            reward, share = cell[TOTAL] / cell[PLAYS], 1 / evidence
                            value = reward + discount * total * share
                        if evidence > 0 and hopeful:
                            noise = cell[SQUARES] / max(cell[PLAYS], 1.0) - reward**2
                            noise += discount**2 * (squares * share - (total * share) ** 2)
                            rate = caution * min(share, 1.0)
                            value = min(value + math.sqrt(max(noise, 0.0) * rate) + (high - low) * rate, extreme)
                        if len(ceiling):
                            value = min(value, ceiling[min(t, stages - 1), run, context, arm])
                        if t < stages:
                            q[t, run, context, arm] = value
                        best = max(best, value)
                    worth, met = worth + (rounds[context] + doubt) * best, met + rounds[context] + doubt
                values[state] = worth / met
            later = discount * (1 + later)


def causal_ceiling(briefing: Briefing, natural: Records, confidence: float) -> Array:
    """The upper causal Bellman bound that each run's natural logs put on Q[stage, run, observation, arm]."""
    from scipy import sparse

    steps, stages, depth, states = natural.steps, count_stages(briefing), planning_depth(briefing), briefing.contexts
    # A horizon's last step has no next state, which the bound would take for an ending.
    weight = natural.weight * (steps.t + 1 != briefing.horizon if stages > 1 else 1)
    logged, first = logged_cells(briefing, Records(natural.runs, natural.run, weight, steps)), natural.run * states
    counts, totals = logged[..., PLAYS].copy(), logged[..., TOTAL].copy()
    ends = (first + steps.obs) * len(briefing.arms) + steps.action, first + steps.next_obs
    moves = sparse.csr_array((weight * ~steps.terminated, ends), (counts.size, natural.runs * states))
    terms = briefing.reward_range, briefing.discount, briefing.can_end, 1 - (1 - confidence) / (states * depth)
    ceiling, values = np.empty((stages, *counts.shape)), np.zeros((natural.runs, states))
    for t in reversed(range(depth)):
        ceiling[min(t, stages - 1)] = q = bellman_step(counts, totals, moves, values, *terms)[1]
        values = q.max(axis=-1)
    return ceiling
