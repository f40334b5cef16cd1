"""Backward induction in the model that a planner's experience estimates, for its values and for its detours.

Values are in the units of the reward's `Scale`. They count from its origin too, unless episodes can end early: only
then does the level of rewards bear on what is best.
"""

import math
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.bandits.counts import PLAYS, SQUARES, TOTAL
from woulda.agents.kernel_agent import Turn, is_allowed
from woulda.agents.rewards import undersampled
from woulda.agents.tabular.experience import Experience, first_context, may_play, reward_range, states_at
from woulda.agents.waiting import with_pending

_NEARNESS = 0.95  # the discount of a route, so that of two equal goals the nearer comes first
_DETOUR_BUDGET = 2.0  # times sqrt(steps * cells): the most steps that go on following routes


class Objective(NamedTuple):
    """What to plan for: the rewards or, if there are `goals`, the best place to stop.

    An action that was never tried is as good as can be if `optimistic`, and otherwise as bad.
    """

    depth: int  # a fixed number of sweeps
    discount: float
    optimistic: bool = False
    c: float = 0.0  # the weight of the bonus, if optimistic
    ceiling: Array = np.empty((0, 0, 0, 0))  # on Q, or empty
    goals: Array = np.empty((0, 0))  # [run, context], as in `Experience`: what stopping there earns; or empty
    unfounded: Array = np.empty((0, 0, 0))  # [run, context, arm], likewise: plays that count as untried; or empty


def action_values(known: Experience, objective: Objective, stages: int) -> Array:
    """Q[stage, run, context, arm]. It is left at 0 in a context that never came up, where all arms are alike."""
    runs, _, arms, _ = known.counts.cells.shape
    q = np.zeros((stages, runs, known.states * known.intents, arms))
    backward_induction(known, objective, 0, runs, q)
    return q


@inline_kernel
def _look_ahead(known: Experience, run: int, cell: int, values: Array) -> tuple[float, float, float]:
    """How many transitions a cell has made, and the sums of the values that they led to, and of their squares."""
    count = total = squares = 0.0
    transition = np.uint32(cell)
    while True:
        weight = known.weight[run, transition]
        value = values[np.uint32(known.target[run, transition])]
        count += weight
        total += weight * value
        squares += weight * value * value
        transition = np.uint32(known.link[run, transition])
        if not transition:
            return count, total, squares


@inline_kernel
def _variance(cell: Array, mean: float, square: float, discount: float) -> float:
    """That of the reward plus the discounted next value, which has this `mean` and mean `square`."""
    reward = cell[TOTAL] / cell[PLAYS]
    of_reward = cell[SQUARES] / max(cell[PLAYS], 1.0) - reward**2
    return float(max(of_reward + discount**2 * (square - mean**2), 0.0))


@inplace_kernel
def backward_induction(known: Experience, objective: Objective, first: int, last: int, q: Array) -> None:
    """Fill `q[stage, run, context, arm]` for the runs from `first` up to `last`.

    A state's value is the mean over its intents, by how often each came up. Optimism counts each as seen once more.
    """
    stages, _, _, arms = q.shape
    discount, optimistic, ceiling, goals = objective.discount, objective.optimistic, objective.ceiling, objective.goals
    scale = known.counts.scale
    stopping = len(goals) > 0
    unfounded = objective.unfounded
    prior_visits = 1.0 if optimistic else 1e-9
    if stopping:
        prior_visits = 0.0
    for run in range(first, last):
        cells, rounds = known.counts.cells[run], known.counts.rounds[run]
        low, high = reward_range(scale, run)
        level = scale.origin[run] / scale.unit if known.can_end else 0.0
        untried_reward = 0.0 if stopping else level + (high if optimistic else low)
        caution = objective.c * math.log(2 + rounds.sum())
        later = 0.0  # the discounted number of steps that follow
        known.values[:] = 0
        for t in range(objective.depth - 1, -1, -1):
            values, ahead = known.values[t % 2], known.values[1 - t % 2]
            start = first_context(known, t)
            # The episode may end at any step.
            untried = untried_reward + (max(untried_reward, 0.0) if optimistic else min(untried_reward, 0.0)) * later
            first_state, last_state = states_at(known, t)
            for state in range(first_state, last_state):
                worth = visits = 0.0
                for context in range(state * known.intents, (state + 1) * known.intents):
                    place = np.uint32(start + context)
                    best = goals[run, place] if stopping else -np.inf
                    if rounds[place] == 0 and not len(ceiling):
                        best = untried
                    else:
                        for arm in range(arms):
                            if not may_play(known, state, arm):
                                continue
                            cell = cells[place, arm]
                            count, total, squares = _look_ahead(known, run, place * arms + arm, ahead)
                            evidence = cell[PLAYS] if t + 1 == known.horizon else count
                            value = untried
                            if evidence > 0 and stopping:
                                value = discount * total / evidence
                            elif evidence > 0:
                                share = 1 / evidence
                                value = level + cell[TOTAL] / cell[PLAYS] + discount * total * share
                                if optimistic:  # Bernstein's bonus
                                    rate = caution * min(share, 1.0)
                                    variance = _variance(cell, total * share, squares * share, discount)
                                    value = min(value + math.sqrt(variance * rate) + (high - low) * rate, untried)
                                elif len(unfounded):
                                    value += (untried - value) * unfounded[run, place, arm] / cell[PLAYS]
                            if len(ceiling):
                                value = min(value, ceiling[min(t, stages - 1), run, context, arm])
                            if t < stages or len(known.views):
                                q[min(t, stages - 1), run, context, arm] = value
                            best = max(best, value)
                    worth += (rounds[place] + prior_visits) * best
                    visits = visits + rounds[place] + prior_visits
                values[state] = worth / visits if visits > 0 else 0.0
            later = 0.0 if len(known.views) else discount * (1 + later)


class Detours(NamedTuple):
    """Forced exploration: each run's route to the actions that are owed most plays, followed until they have had them.

    A route is a problem of optimal stopping. Stopping in a context earns the plays that its arms are most owed.
    """

    objective: Objective
    q: Array  # [stage, run, context, arm]: the value of going on
    share: Array  # [run]: of the steps so far, for each arm of the contexts that have come up
    spent: Array  # [run]: steps that have followed a route
    budget: Array  # [run]: how far `spent` may rise under this plan
    begun: Array  # [run, context, arm]: plays, with those that are still to be heard of
    wait: int  # the most of those

    @classmethod
    def of(cls, known: Experience, stages: int, depth: int, runs: int, wait: int) -> "Detours":
        """No routes yet. An agent that takes no detours has them for 0 runs."""
        _, contexts, arms, _ = known.counts.cells.shape
        return cls(
            objective=Objective(depth, _NEARNESS, goals=np.zeros((runs, contexts))),
            q=np.zeros((stages, runs, known.states * known.intents, arms)),
            share=np.zeros(runs),
            spent=np.zeros(runs),
            budget=np.zeros(runs),
            begun=np.zeros((runs, contexts, arms)),
            wait=wait,
        )


@inplace_kernel
def plan_detours(detours: Detours, known: Experience, steps: int) -> None:
    """Find each run's route. The steps are shared among the contexts that came up, since others may be out of reach."""
    _, contexts, arms, _ = known.counts.cells.shape
    for run in range(len(detours.share)):
        rounds = known.counts.rounds[run]
        goals = detours.objective.goals[run]
        met = 0
        for context in range(contexts):
            met += rounds[context] > 0
        share = steps / (max(met, 1) * arms)
        has_goal = False
        for context in range(contexts):
            _, fewest = _least_played(detours, known, run, context)
            is_goal = rounds[context] > 0 and undersampled(fewest, share, False)
            goals[context] = math.sqrt(share) - fewest if is_goal else 0.0
            has_goal |= is_goal
        detours.share[run] = share
        detours.budget[run] = 0
        if has_goal:
            detours.budget[run] = _DETOUR_BUDGET * math.sqrt(steps * met * arms)
            backward_induction(known, detours.objective, run, run + 1, detours.q)


@inplace_kernel
def take_detours(detours: Detours, known: Experience, turn: Turn) -> None:
    """Replace each run's action by an undersampled one, or else by a step along its route."""
    for run in range(len(detours.share)):
        place = first_context(known, turn.t[run]) + turn.context[run]
        least, fewest = _least_played(detours, known, run, place)
        if undersampled(fewest, detours.share[run], False):
            turn.action[run] = least
        elif detours.spent[run] < detours.budget[run]:
            onward = detours.q[min(turn.t[run], len(detours.q) - 1), run, turn.context[run]]
            heading = least
            for arm in range(len(onward) - 1, -1, -1):
                if onward[arm] >= onward[heading] and is_allowed(turn, arm, run):
                    heading = arm
            goal = detours.objective.goals[run, place]
            if onward[heading] > goal:
                turn.action[run] = heading
                detours.spent[run] += 1
            elif goal > 0:  # It has arrived, and nothing more is owed here.
                detours.budget[run] = 0
        detours.begun[run, place, turn.action[run]] += 1


@inline_kernel
def _least_played(detours: Detours, known: Experience, run: int, context: int) -> tuple[int, float]:
    """That arm, and its plays."""
    cells, begun = known.counts.cells[run, context], detours.begun[run, context]
    state = context // known.intents % known.states
    least = -1
    for arm in range(len(cells)):
        begun[arm] = with_pending(cells[arm, PLAYS], begun[arm], detours.wait)
        if may_play(known, state, arm) and (least < 0 or begun[arm] < begun[least]):
            least = arm
    return least, begun[least]
