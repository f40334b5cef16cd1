"""The parallel bandit algorithm."""

from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.bandits.counts import PLAYS, CountingAgent, Counts, credit
from woulda.agents.kernel_agent import Turn, look_up, pick_best
from woulda.agents.protocol import Dice, require
from woulda.agents.registry import agent
from woulda.agents.rewards import measure
from woulda.envs.briefing import Briefing


class _State(NamedTuple):
    counts: Counts
    matching: Array  # [feedback variable, its position]: the arm that sets it so, or -1
    watch: int  # how many of a context's steps only observe
    clock: Array  # [run, context]: its steps so far
    owed: Array  # [run, context, arm]: plays still due to a rare arm


@agent("parallel-bandit", feedback=True)
def parallel_bandit(briefing: Briefing, dice: Dice) -> CountingAgent:
    """Observe for half the steps, then play the arms that rarely occurred (Lattimore et al., 2016, Algorithm 1).

    It serves simple regret, and assumes that seeing a variable's value is as good as setting it.
    """
    arms, finite = briefing.arms, list(briefing.finite_feedback)
    single = arms.optional and len(arms) > 1 and not arms[0] and (arms.table >= 0).sum(axis=1).max() == 1
    require(single, "arms that each set one variable, or none. Use intervene with max_targets = 1")
    require(set(arms.targets) <= set(finite), "to see every target after each round. List them under feedback")
    counts = Counts.of(briefing)
    matching = np.full((len(finite), max(len(values) for values in arms.values.values())), -1)
    arm, target = np.nonzero(arms.table >= 0)
    matching[np.array([finite.index(name) for name in arms.targets])[target], arms.table[arm, target]] = arm
    shape = counts.cells.shape[:3]
    watch = max(1, briefing.steps // briefing.contexts // 2)
    state = _State(counts, matching, watch, np.zeros(shape[:2], int), np.zeros(shape, np.int32))
    require(briefing.logs is None, "to observe for itself, so it takes no logs. Remove logs = true")
    return CountingAgent(briefing, dice, state, _choose, _learn)


@inplace_kernel
def _choose(state: _State, turn: Turn) -> None:
    """Arm 0 sets nothing, and is played whenever no rare arm is owed a play."""
    if turn.clock[0] < state.watch:
        turn.action[:] = 0
        return
    _, contexts, arms = state.owed.shape
    for run in range(len(turn.action)):
        turn.action[run] = (run * contexts + turn.context[run]) * arms
    look_up(state.owed, turn.action, turn)
    turn.scores[0, :] = 0.5
    pick_best(turn)


@inline_kernel
def _plan(cells: Array, watch: int, owed: Array) -> None:
    """Share out the second half among the rare arms: the most, k, that each matched under 1/k of the rounds."""
    rare = 0
    while True:
        fewer = 0
        for arm in range(len(cells)):
            fewer += cells[arm, PLAYS] * (rare + 1) < watch
        if fewer <= rare:
            break
        rare += 1
    for arm in range(len(cells)):
        rank = 0
        for other in range(len(cells)):
            rank += cells[other, PLAYS] <= cells[arm, PLAYS]
        owed[arm] = max(1, watch // rare) if rank <= rare or cells[arm, PLAYS] == 0 else 0
    for arm in range(len(cells)):
        if owed[arm]:
            cells[arm, :] = 0


@inplace_kernel
def _learn(state: _State, turn: Turn) -> None:
    measure(state.counts.scale, turn.reward, turn.top)
    for run in range(len(turn.action)):
        context, arm, reward = turn.context[run], turn.action[run], turn.top[run]
        cells = state.counts.cells[run, context]
        state.clock[run, context] += 1
        if arm:
            state.owed[run, context, arm] -= 1
            credit(cells[arm], reward)
        elif state.clock[run, context] <= state.watch:
            credit(cells[0], reward)
            for variable in range(len(state.matching)):
                seen = turn.feedback[variable, run]
                if seen < state.matching.shape[1] and state.matching[variable, seen] >= 0:
                    credit(cells[np.uint32(state.matching[variable, seen])], reward)
            if state.clock[run, context] == state.watch:
                _plan(cells, state.watch, state.owed[run, context])
