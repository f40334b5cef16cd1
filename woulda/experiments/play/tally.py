"""The running totals of a batch of runs, and the kernel that plays a whole experiment without returning to Python."""

from typing import Any, NamedTuple

import numpy as np

from woulda.agents.kernel_agent import Turn
from woulda.arrays import Array
from woulda.compiled import call_at, inline_kernel, inplace_kernel
from woulda.envs.simulator.episodes import ACTION, ENDED, INTENT, LAST_INTENT, LAST_OBS, OBS, SITUATION
from woulda.scm_core.kernels.program import PAID, STEP

REWARD, REGRET, EDGE, COST, RETURNS, EPISODES, RETURN, WEIGHT = range(8)


class Tally(NamedTuple):
    """`totals[row, run]` now, and `history[row, checkpoint, run]` for the first rows.

    The regret tables are a `Truth`'s, or empty.
    """

    totals: Array
    history: Array
    ends: Array  # the step count of each checkpoint
    gaps: Array
    edge: Array
    discount: float  # 0 for a bandit, whose returns are its rewards


class Wiring(NamedTuple):
    """How the simulator's slots become an agent's context, and its actions become arms."""

    obs_stride: int
    intent_stride: int
    menu: Array  # empty if they already are
    feedback: int  # the first slot


@inplace_kernel
def add_regret(totals: Array, gaps: Array, edges: Array, situation: Array, action: Array) -> None:
    """Count the regret of the actions about to be played."""
    regret, edge, arms, by_arm = totals[REGRET], totals[EDGE], gaps.shape[1], edges.shape[1] > 1
    for run in range(len(action) if len(edges) else 0):
        cell = situation[run] * arms + action[run]
        regret[run] += gaps.flat[cell]
        edge[run] += edges.flat[cell if by_arm else situation[run]]


@inplace_kernel
def add_reward(totals: Array, discount: float, reward: Array, ended: Array) -> None:
    """Count the rewards of a step, and the discounted return of each episode that it ends."""
    earned, returns, episodes = totals[REWARD], totals[RETURNS], totals[EPISODES]
    running, weight = totals[RETURN], totals[WEIGHT]
    for run in range(len(reward)):
        earned[run] += reward[run]
    for run in range(len(reward) if discount else 0):
        so_far, over = running[run] + weight[run] * reward[run], ended[run] != 0
        returns[run] += so_far * over
        episodes[run] += over
        running[run], weight[run] = so_far * (1 - over), 1.0 if over else weight[run] * discount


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
        for run in range(len(turn.action) if len(wiring.menu) else 0):
            state[ACTION, run] = wiring.menu[turn.action[run]]
        add_regret(tally.totals, tally.gaps, tally.edge, state[SITUATION], state[ACTION])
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
