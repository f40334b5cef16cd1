"""Regret matching without a model, by outcome sampling (Lanctot et al., 2009).

Each step's value is divided by the chance that the agent's own actions had of reaching it. Only its difference from
earlier episodes' is (Schmid et al., 2019), so the level of the rewards adds no variance.
"""

from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda.agents.kernel_agent import KernelAgent, Turn, roll
from woulda.agents.protocol import Dice
from woulda.envs.briefing import Briefing


class _State(NamedTuple):
    regrets: Array  # [run, t, context, action]; they change only between episodes
    episodes: Array
    moves: Array  # [run, t]: the context and the action in the present episode
    trail: Array  # [run, t]: the action's chance under the policy and when played, all chances so far, and the reward
    baselines: Array  # [run, t]: the number of episodes that reached the step, and their mean value from there on
    discount: float


def outcome_sampling(briefing: Briefing, dice: Dice, regrets: Array) -> KernelAgent:
    """The agent, whose episode n explores with probability n^(-1/3)."""
    runs, steps = np.arange(briefing.runs), regrets.shape[:2]
    moves, trail = np.zeros((*steps, 2), np.int32), np.zeros((*steps, 4))
    state = _State(regrets, np.zeros(len(runs)), moves, trail, np.zeros((*steps, 2)), float(briefing.discount))
    return KernelAgent(briefing, dice, state, _choose, _learn, lambda context, t: regrets[runs, t, context])


@inplace_kernel
def _choose(state: _State, turn: Turn) -> None:
    for run in range(len(turn.t)):
        t, total = turn.t[run], 0.0
        regrets, exploring = state.regrets[run, t, turn.context[run]], 1 / np.cbrt(state.episodes[run] + 1)
        for regret in regrets:
            total += max(regret, 0.0)
        level, action, own, played = roll(turn, run, 0), -1, 0.0, 0.0
        while level >= 0 and action + 1 < len(regrets):
            action += 1
            own = max(regrets[action], 0.0) / total if total else 1 / len(regrets)
            played = (1 - exploring) * own + exploring / len(regrets)
            level -= played
        turn.action[run], trail = action, state.trail[run, t]
        trail[0], trail[1], trail[2] = own, played, played * (state.trail[run, t - 1, 2] if t else 1.0)


@inplace_kernel
def _learn(state: _State, turn: Turn) -> None:
    for run in range(len(turn.t)):
        moves, trail, last, ahead = state.moves[run], state.trail[run], turn.t[run], 0.0
        moves[last, 0], moves[last, 1], trail[last, 3] = turn.context[run], turn.action[run], turn.reward[run]
        if turn.ended[run]:
            state.episodes[run] += 1
            for t in range(last, -1, -1):
                own, played, reached, reward = trail[t]
                visits, baseline = state.baselines[run, t]
                value = reward + ahead
                baseline = baseline if visits else value
                regrets, surprise = state.regrets[run, t, moves[t, 0]], value - baseline
                for action in range(len(regrets)):
                    regrets[action] += surprise / reached * ((action == moves[t, 1]) - own)
                ahead = state.discount * (baseline + own / played * surprise)
                state.baselines[run, t, 0], state.baselines[run, t, 1] = visits + 1, baseline + surprise / (visits + 1)
