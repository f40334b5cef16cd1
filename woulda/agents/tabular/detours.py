"""Forced exploration for planners: playing undersampled actions, and going out of the way to reach them."""

import math
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.bandits.counts import PLAYS
from woulda.agents.kernel_agent import Turn
from woulda.agents.rewards import undersampled
from woulda.agents.tabular.experience import Experience, first_context
from woulda.agents.tabular.values import look_ahead

NOTHING, ONWARD, ARRIVED = range(3)  # what a route says in a context
_NEARNESS = 0.95  # the discount of a route, so that of two equal goals the nearer comes first
_BUDGET = 2.0  # times sqrt(steps * cells): the most steps that go on following routes


class Detours(NamedTuple):
    """Each run's route to the actions that are owed most plays. It is followed until they have had them."""

    status: Array  # [stage, run, context]
    heading: Array  # [stage, run, context]: the arm that leads onward
    share: Array  # [run]: of the steps so far, for each arm of the contexts that have come up
    spent: Array  # [run]: steps that have followed a route
    budget: Array  # [run]: how far `spent` may rise under this plan

    @classmethod
    def of(cls, stages: int, runs: int, contexts: int) -> "Detours":
        """No routes yet. An agent that takes no detours has them for 0 runs."""
        shape = stages, runs, contexts
        return cls(np.zeros(shape, np.int8), np.zeros(shape, np.int32), np.zeros(runs), np.zeros(runs), np.zeros(runs))


@inplace_kernel
def plan_detours(detours: Detours, known: Experience, depth: int, steps: int) -> None:
    """Find each run's route. The steps are shared among the contexts that came up, since others may be out of reach."""
    _, contexts, arms, _ = known.counts.cells.shape
    for run in range(len(detours.share)):
        cells, rounds, met, fewest = known.counts.cells[run], known.counts.rounds[run], 0, np.inf
        for context in range(contexts):
            if rounds[context] > 0:
                met += 1
                fewest = min(fewest, cells[context, _least_played(cells[context]), PLAYS])
        detours.share[run], detours.budget[run] = steps / (max(met, 1) * arms), 0
        if undersampled(fewest, detours.share[run], False):
            detours.budget[run] = _BUDGET * math.sqrt(steps * met * arms)
            _find_route(detours, known, run, depth)


@inplace_kernel
def take_detours(detours: Detours, known: Experience, turn: Turn) -> None:
    """Replace each run's action by an undersampled one, or else by a step along its route."""
    for run in range(len(detours.share)):
        cells = known.counts.cells[run, first_context(known, turn.t[run]) + turn.context[run]]
        here, arm = (min(turn.t[run], len(detours.status) - 1), run, turn.context[run]), _least_played(cells)
        if undersampled(cells[arm, PLAYS], detours.share[run], False):
            turn.action[run] = arm
        elif detours.status[here] == ARRIVED:
            detours.budget[run] = 0
        elif detours.status[here] == ONWARD and detours.spent[run] < detours.budget[run]:
            turn.action[run] = detours.heading[here]
            detours.spent[run] += 1


@inline_kernel
def _least_played(cells: Array) -> int:
    least = 0
    for arm in range(1, len(cells)):
        if cells[arm, PLAYS] < cells[least, PLAYS]:
            least = arm
    return least


@inline_kernel
def _find_route(detours: Detours, known: Experience, run: int, depth: int) -> None:
    """Optimal stopping, by backward induction. Stopping in a context earns the plays that its arms are most owed."""
    cells, rounds, share, scratch = known.counts.cells[run], known.counts.rounds[run], detours.share[run], known.values
    arms, stages = cells.shape[1], len(detours.status)
    scratch[:] = 0
    for t in range(depth - 1, -1, -1):
        values, ahead, start = scratch[t % 2], scratch[1 - t % 2], first_context(known, t)
        for state in range(known.states):
            worth = met = 0.0
            for context in range(state * known.intents, (state + 1) * known.intents):
                place, best, status, heading = start + context, 0.0, NOTHING, 0
                fewest = cells[place, _least_played(cells[place]), PLAYS]
                if rounds[place] > 0 and undersampled(fewest, share, False):
                    best, status = math.sqrt(share) - fewest, ARRIVED
                for arm in range(arms):
                    moves, total, _ = look_ahead(known, run, place * arms + arm, ahead)
                    if moves > 0 and _NEARNESS * total / moves > best:
                        best, status, heading = _NEARNESS * total / moves, ONWARD, arm
                if t < stages:
                    detours.status[t, run, context], detours.heading[t, run, context] = status, heading
                worth, met = worth + rounds[place] * best, met + rounds[place]
            values[state] = worth / met if met > 0 else 0.0
