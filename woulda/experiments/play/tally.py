"""The running totals of a batch of runs, and the kernel that plays a whole experiment without returning to Python."""

from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import call_at, inline_kernel, inplace_kernel
from woulda.agents.kernel_agent import Turn
from woulda.envs.interface import BaseProblem
from woulda.envs.simulator.episodes import ACTION, ENDED, INTENT, LAST_INTENT, LAST_OBS, OBS, SITUATION
from woulda.scm_core.kernels.program import PAID, STEP

(
    REWARD,
    REGRET,
    EDGE,
    ERROR,  # of the regret
    COST,
    RECENT_RETURN,  # of the episodes that have ended, or NaN
    EPISODE_REGRET,  # likewise
    EPISODES,
    WEIGHT,  # From here on, rows describe the episode under way. This is the discount so far.
    RETURN,
    LOST,  # its discounted regret
    AT_STAKE,  # what it would also lose by being cut off now
    ROWS,
) = range(13)
_RECENT = 10  # `RECENT_RETURN` rests on about the last of so many parts of the episodes.


class Tally(NamedTuple):
    """`totals[row, run]` now, and `history[row, checkpoint, run]` for the first rows.

    The tables are a `Truth`'s, or empty.
    """

    totals: Array
    history: Array
    ends: Array  # the step count of each checkpoint
    gaps: Array
    edge: Array
    error: Array
    future: Array
    discount: float  # 0 for a bandit, whose returns are its rewards
    time_limit: int  # or 0


def start_tally(problem: BaseProblem, ends: Array, runs: int, copies: int) -> Tally:
    """The tally before the first step, with a history of only the rows that the problem needs."""
    truth = problem.truth
    found = (*(truth.table or [None] * 3), truth.future)
    tables = [np.empty((0, 0)) if each is None else np.require(each, float, ["C", "W"]) for each in found]
    gaps, edge, error, future = tables
    totals = np.zeros((ROWS, runs * copies))
    totals[WEIGHT], totals[RECENT_RETURN], totals[EPISODE_REGRET] = 1, np.nan, np.nan
    if problem.sequential:
        last = EPISODE_REGRET
    elif problem.costs:
        last = COST
    else:
        last = EDGE if truth.optimum.kind == "exact" else ERROR
    history, discount = np.empty((last + 1, len(ends), runs)), float(problem.discount) if problem.sequential else 0.0
    return Tally(totals, history, ends, gaps, edge, error, future, discount, problem.time_limit or 0)


class Wiring(NamedTuple):
    """How the simulator's slots become an agent's context, and its actions become arms."""

    obs_stride: int
    intent_stride: int
    menu: Array  # empty if they already are
    feedback: int  # the first slot


@inplace_kernel
def add_regret(tally: Tally, situation: Array, action: Array, t: Array) -> None:
    """Count the regret of the actions about to be played."""
    totals, gaps, edges, arms = tally.totals, tally.gaps, tally.edge, tally.gaps.shape[1]
    if len(gaps):
        regret, edge, by_arm = totals[REGRET], totals[EDGE], edges.shape[1] > 1
        for run in range(len(action)):
            cell = situation[run] * arms + action[run]
            regret[run] += gaps.flat[cell]
            edge[run] += edges.flat[cell if by_arm else situation[run]]
    if len(tally.error):
        for run in range(len(action)):
            totals[ERROR, run] += tally.error[situation[run], action[run]]
    if len(tally.future):
        weight, lost, at_stake = totals[WEIGHT], totals[LOST], totals[AT_STAKE]
        for run in range(len(action)):
            cell = situation[run] * arms + action[run]
            at_stake[run] = weight[run] * tally.future.flat[cell]
            lost[run] += weight[run] * gaps.flat[cell]
            if t[run] + 1 == tally.time_limit:
                lost[run] += at_stake[run]


@inplace_kernel
def add_reward(totals: Array, discount: float, reward: Array, ended: Array) -> None:
    """Count the rewards of a step, and each episode that it ends."""
    earned, running, weight = totals[REWARD], totals[RETURN], totals[WEIGHT]
    for run in range(len(reward)):
        earned[run] += reward[run]
    if discount:
        for run in range(len(reward)):
            running[run] += weight[run] * reward[run]
            weight[run] *= discount
        for run in range(len(reward)):
            if ended[run]:
                close_episode(totals, run)


@inline_kernel
def close_episode(totals: Array, run: int) -> None:
    """Add a run's episode to its averages.

    Their weights depend only on the number of episodes. A window of steps would favour the short ones.
    """
    totals[EPISODES, run] += 1
    count = totals[EPISODES, run]
    if count == 1:
        totals[RECENT_RETURN, run], totals[EPISODE_REGRET, run] = totals[RETURN, run], totals[LOST, run]
    else:
        rate = _RECENT / (count + _RECENT - 1)
        totals[RECENT_RETURN, run] += rate * (totals[RETURN, run] - totals[RECENT_RETURN, run])
        totals[EPISODE_REGRET, run] += (totals[LOST, run] - totals[EPISODE_REGRET, run]) / count
    totals[WEIGHT, run], totals[RETURN, run], totals[LOST, run], totals[AT_STAKE, run] = 1, 0, 0, 0


@inplace_kernel
def cut_off(totals: Array, which: Array) -> None:
    """End the episodes under way in some runs, with only what they have earned."""
    for run in range(len(which)):
        if which[run]:
            totals[LOST, run] += totals[AT_STAKE, run]
            close_episode(totals, run)


@inline_kernel
def _copy(source: Array, out: Array) -> None:
    for run in range(len(out)):
        out[run] = source[run]


@inline_kernel
def _context(wiring: Wiring, obs: Array, intent: Array, out: Array) -> None:
    for run in range(len(out)):
        out[run] = obs[run] * np.int32(wiring.obs_stride) + intent[run] * np.int32(wiring.intent_stride)


@inplace_kernel
def play_steps(
    kernels: tuple[int, int, int], world: Any, agent: Any, turn: Turn, wiring: Wiring, tally: Tally, steps: int
) -> int:
    """Play some steps, and fill the checkpoints that they reach. Returns 0, or a fault.

    `kernels` holds the addresses of the simulator's `advance`, whose arguments are `world`, `choose` and `learn`.
    """
    (advance, choose, learn), reals, state = kernels, world[2], world[3]
    checkpoint = 0
    while tally.ends[checkpoint] <= turn.clock[0]:
        checkpoint += 1
    for _ in range(steps):
        _context(wiring, state[OBS], state[INTENT], turn.context)
        _copy(state[STEP], turn.t)
        call_at(choose, (agent, turn))
        _copy(turn.action, state[ACTION])
        if len(wiring.menu):
            for run in range(len(turn.action)):
                state[ACTION, run] = wiring.menu[turn.action[run]]
        add_regret(tally, state[SITUATION], state[ACTION], state[STEP])
        status = call_at(advance, world)
        if status:
            return int(status)
        _copy(reals[PAID], turn.reward)
        _copy(state[ENDED], turn.ended)
        _context(wiring, state[LAST_OBS], state[LAST_INTENT], turn.next_context)
        for variable in range(len(turn.feedback)):
            _copy(state[wiring.feedback + variable], turn.feedback[variable])
        add_reward(tally.totals, tally.discount, turn.reward, turn.ended)
        call_at(learn, (agent, turn))
        turn.clock[0] += 1
        if turn.clock[0] == tally.ends[checkpoint]:
            for row in range(len(tally.history)):
                _copy(tally.totals[row], tally.history[row, checkpoint])
            checkpoint += 1
    return 0
