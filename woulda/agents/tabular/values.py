"""Value iteration in the model that a planner's experience estimates, and the ceiling that logs put on it.

Values are in the units of the reward's `Scale`. They count from its origin too, unless episodes can end early: only
then does the level of rewards bear on what is best.
"""

import math
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.bandits.counts import PLAYS, SQUARES, TOTAL
from woulda.agents.rewards import Scale
from woulda.agents.tabular.experience import Experience, first_context, reward_range
from woulda.agents.tabular.stages import count_stages, model_stages, planning_depth
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.offline.bounds import bellman_step


class Outlook(NamedTuple):
    """How to plan. An action that was never tried is as good as can be if `hopeful`, and otherwise as bad."""

    depth: int  # A fixed number of sweeps.
    discount: float
    hopeful: bool = False
    c: float = 0.0  # the weight of the bonus, if hopeful
    ceiling: Array = np.empty((0, 0, 0, 0))  # on Q, or empty


def action_values(known: Experience, outlook: Outlook, stages: int) -> Array:
    """Q[stage, run, context, arm]. It is left at 0 in a context that never came up, where all arms are alike."""
    q = np.zeros((stages, len(known.used), known.states * known.intents, known.counts.cells.shape[2]))
    plan_runs(known, outlook, 0, q.shape[1], q)
    return q


@inline_kernel
def look_ahead(known: Experience, run: int, cell: int, values: Array) -> tuple[float, float, float]:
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
    (stages, _, _, arms), (depth, discount, hopeful, c, ceiling) = q.shape, outlook
    scale, scratch = known.counts.scale, known.values
    for run in range(first, last):
        (low, high), cells, rounds = reward_range(scale, run), known.counts.cells[run], known.counts.rounds[run]
        level = scale.origin[run] / scale.unit if known.can_end else 0.0
        least, most = level + low, level + high
        caution, doubt, later = c * math.log(2 + rounds.sum()), 1.0 if hopeful else 1e-9, 0.0
        scratch[:] = 0
        for t in range(depth - 1, -1, -1):
            values, ahead, start = scratch[t % 2], scratch[1 - t % 2], first_context(known, t)
            # It may end at any step.
            extreme = most + max(most, 0.0) * later if hopeful else least + min(least, 0.0) * later
            for state in range(known.states):
                worth = met = 0.0
                for context in range(state * known.intents, (state + 1) * known.intents):
                    place = np.uint32(start + context)
                    alike = rounds[place] == 0 and not len(ceiling)
                    best = extreme if alike else -np.inf
                    for arm in range(0 if alike else arms):
                        cell, value = cells[place, arm], extreme
                        moves, total, squares = look_ahead(known, run, place * arms + arm, ahead)
                        evidence = cell[PLAYS] if t + 1 == known.horizon else moves
                        if evidence > 0:
                            reward, share = cell[TOTAL] / cell[PLAYS], 1 / evidence
                            value = level + reward + discount * total * share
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
                    worth, met = worth + (rounds[place] + doubt) * best, met + rounds[place] + doubt
                values[state] = worth / met
            later = discount * (1 + later)


def causal_ceiling(briefing: Briefing, natural: Episodes, confidence: float) -> Array:
    """The upper causal Bellman bound that each run's natural logs put on Q[stage, run, observation, arm]."""
    from scipy import sparse

    steps, stages, depth, scale = natural.steps, count_stages(briefing), planning_depth(briefing), Scale.of(briefing)
    shape = runs, states, arms = natural.runs, briefing.contexts, len(briefing.arms)
    level = scale.origin[0] / scale.unit if briefing.can_end else 0.0
    paid, first = level + scale.measured(natural), natural.run.astype(int) * states
    cell, target = (first + steps.obs) * arms + steps.action, first + steps.next_obs
    reach = level, level + (briefing.reward_range[1] - briefing.reward_range[0]) / scale.unit
    terms = reach, briefing.discount, briefing.can_end, 1 - (1 - confidence) / (states * depth)
    ceiling, values = np.empty((stages, *shape)), np.zeros((runs, states))
    for span, rows in reversed(_evidence(briefing, steps.t)):
        weight = natural.weight[rows]
        counts = np.bincount(cell[rows], weight, math.prod(shape)).reshape(shape)
        totals = np.bincount(cell[rows], weight * paid[rows], math.prod(shape)).reshape(shape)
        going_on = weight * ~steps.terminated[rows]
        moves = sparse.csr_array((going_on, (cell[rows], target[rows])), (counts.size, runs * states))
        for t in reversed(span):
            ceiling[min(t, stages - 1)] = q = bellman_step(counts, totals, moves, values, *terms)[1]
            values = q.max(axis=-1)
    return ceiling


def _evidence(briefing: Briefing, logged: Array) -> list[tuple[range, Array]]:
    """The steps of a plan, in spans, each with the rows of a log that bear on it. `logged` holds each row's step.

    A horizon's last step shows a reward but no move, so it bears only on a step after which nothing counts.
    """
    stages, depth, every = model_stages(briefing), planning_depth(briefing), np.arange(len(logged))
    if stages > 1:
        order = np.argsort(logged, kind="stable")
        *early, last = np.split(order, np.searchsorted(logged[order], np.arange(1, stages)))
        return [*((range(t, t + 1), rows) for t, rows in enumerate(early)), (range(stages - 1, depth), last)]
    if briefing.horizon:
        return [(range(depth - 1), every[logged < depth - 1]), (range(depth - 1, depth), every)]
    return [(range(depth), every)]
