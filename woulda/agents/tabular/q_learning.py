"""Model-free learning of action values."""

from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from woulda.agents.bandits.exploring import Share, explore
from woulda.agents.kernel_agent import ARM, ROW, KernelAgent, Turn, pick_best
from woulda.agents.protocol import Dice, require
from woulda.agents.registry import agent
from woulda.agents.tabular.stages import count_stages
from woulda.arrays import Array
from woulda.compiled import inplace_kernel
from woulda.envs.briefing import Briefing

_UNDISCOUNTED_REACH = 20.0


class _Table(NamedTuple):
    q: Array  # [run, stage * contexts + context, arm]
    visits: Array
    stride: int  # from one stage to the next, or 0 where there is only one
    discount: float
    epsilon: float
    rate: float  # 0 for a rate that falls with the visits
    reach: float


@agent("q-learning")
def q_learning(
    briefing: Briefing,
    dice: Dice,
    epsilon: Share = 0.1,
    rate: Annotated[float, Field(gt=0, le=1)] | None = None,
    initial: float = 0.0,
) -> KernelAgent:
    """Epsilon-greedy Q-learning (Watkins and Dayan, 1992), with a table for each step of a horizon.

    Q starts at `initial`. By default the `rate` of the nth visit is (H + 1) / (H + n), as in Jin et al. (2018), where H
    is the horizon or 1 / (1 - discount). With `intent = true` it is the learner of Zhang and Bareinboim (2016).
    """
    require(
        briefing.logs is None, "to take each step itself, so it cannot use logs. Remove logs = true, or use 'ucbvi'"
    )
    stages, discount, runs = count_stages(briefing), briefing.discount, np.arange(briefing.runs)
    shape, stride = (briefing.runs, stages * briefing.contexts, len(briefing.arms)), briefing.contexts * (stages > 1)
    reach = briefing.horizon or (1 / (1 - discount) if discount < 1 else _UNDISCOUNTED_REACH)
    settings = map(float, (discount, epsilon, rate or 0, reach))
    table = _Table(np.full(shape, float(initial)), np.zeros(shape), stride, *settings)
    return KernelAgent(briefing, dice, table, _choose, _learn, lambda context, t: table.q[runs, t * stride + context])


@inplace_kernel
def _choose(table: _Table, turn: Turn) -> None:
    scores, row, arm, place = turn.scores.flat, turn.lanes[ROW], turn.lanes[ARM], turn.ties
    for run in range(len(place)):
        place[run] = turn.t[run] * table.stride + turn.context[run]
    for lane in range(len(row)):
        scores[lane] = table.q[row[lane], np.uint32(place[row[lane]]), arm[lane]]
    pick_best(turn)
    explore(turn, table.epsilon)


@inplace_kernel
def _learn(table: _Table, turn: Turn) -> None:
    q, visits = table.q, table.visits
    for run in range(len(q)):
        stage, target = turn.t[run] * table.stride, turn.reward[run]
        if turn.ended[run] != 1:  # A time limit is not an ending, so it bootstraps too.
            following = np.uint64(stage + table.stride + turn.next_context[run])
            best = q[run, following, 0]
            for arm in range(1, q.shape[2]):
                best = max(best, q[run, following, arm])
            target += table.discount * best
        cell = run, np.uint64(stage + turn.context[run]), np.uint32(turn.action[run])
        visits[cell] += 1
        q[cell] += (table.rate or (table.reach + 1) / (table.reach + visits[cell])) * (target - q[cell])
