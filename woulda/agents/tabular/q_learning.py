"""Model-free learning of action values."""

from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from woulda.agents.bandits.exploring import Share
from woulda.agents.kernel_agent import KernelAgent, Turn, explore, look_up, pick_best
from woulda.agents.protocol import Dice, require
from woulda.agents.registry import agent
from woulda.agents.tabular.stages import count_stages
from woulda.arrays import Array
from woulda.compiled import inline_kernel, inplace_kernel
from woulda.envs.briefing import Briefing

_UNDISCOUNTED_REACH = 20.0


class _Table(NamedTuple):
    q: Array  # [run, stage * contexts + context, arm]
    visits: Array
    first: Array  # [run]: where its context starts in `q.flat`
    following: Array  # and its next context
    stride: int  # from one stage to the next, or 0 where there is only one
    horizon: int  # or 0
    discount: float
    epsilon: float
    rate: float  # 0 for a rate that falls with the visits
    reach: float


@agent("q-learning", batch=1024)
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
    arrays = (
        np.full(shape, float(initial)),
        np.zeros(shape),
        np.zeros_like(runs, np.int32),
        np.zeros_like(runs, np.int32),
    )
    table = _Table(*arrays, stride, briefing.horizon or 0, *map(float, (discount, epsilon, rate or 0, reach)))
    return KernelAgent(briefing, dice, table, _choose, _learn, lambda context, t: table.q[runs, t * stride + context])


@inline_kernel
def _locate(table: _Table, t: Array, context: Array, ahead: int, out: Array) -> None:
    _, size, arms = table.q.shape
    for run in range(len(out)):
        out[run] = (run * size + (t[run] + ahead) * table.stride + context[run]) * arms


@inplace_kernel
def _choose(table: _Table, turn: Turn) -> None:
    _locate(table, turn.t, turn.context, 0, table.first)
    look_up(table.q, table.first, turn)
    pick_best(turn)
    explore(turn, table.epsilon)


@inplace_kernel
def _learn(table: _Table, turn: Turn) -> None:
    """Each part is a loop of its own, with few enough arrays to stay in the processor's registers."""
    q, visits, ahead, ended, arms = table.q.flat, table.visits.flat, turn.top, turn.ended, table.q.shape[2]
    first, following = table.first, table.following
    _locate(table, turn.t, turn.context, 0, first)
    _locate(table, turn.t, turn.next_context, 1, following)
    for run in range(len(first)):
        best = 0.0
        if ended[run] != 1 and turn.t[run] + 1 != table.horizon:  # A time limit is no ending, so it bootstraps too.
            place = following[run]
            best = max(q[place], q[place + arms - 1])
            for arm in range(1, arms - 1):
                best = max(best, q[place + arm])
        ahead[run] = best
    for run in range(len(first)):
        cell = first[run] + turn.action[run]
        visits[cell] += 1
        rate = table.rate or (table.reach + 1) / (table.reach + visits[cell])
        q[cell] += rate * (turn.reward[run] + table.discount * ahead[run] - q[cell])
