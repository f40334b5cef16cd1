"""Model-free learning of action values."""

import math
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.bandits.exploring import Share
from woulda.agents.briefed import count_stages, planning_discount
from woulda.agents.kernel_agent import KernelAgent, Turn, explore, look_up, pick_best
from woulda.agents.protocol import LOWEST, BatchRng, require, require_seen_mask
from woulda.agents.registry import agent
from woulda.agents.saved import varied
from woulda.agents.state import expect_below, restorable
from woulda.agents.tabular.histories import forgotten
from woulda.agents.tabular.shaping import Shaping, potential
from woulda.envs.briefing import Briefing
from woulda.envs.simulator.episodes import TERMINATED

_UNDISCOUNTED_REACH = 20.0
_FIRST_REWARDS = 20


@restorable(skipped="first following", changing="path")
class _QTable(NamedTuple):
    q: Array  # [run, stage * contexts + context, arm]
    visits: Array
    first: Array  # [run]: where its context starts in `q.flat`
    following: Array  # and its next context
    origin: Array  # [run]: what is taken from each reward
    adopts_origin: bool  # whether that is the best of the run's first rewards
    path: Array  # [run, decision]: the cells of the episode that is being learned, where there are several decisions
    bootstraps: bool  # whether a decision's target is the next one's value, or else the episode's reward
    stages: int
    horizon: int  # or 0
    discount: float
    epsilon: float
    rate: float  # 0 for a rate that falls with the visits
    reach: float

    def restored(self, briefing: Briefing) -> None:
        """See `restorable`."""
        expect_below(self.path, self.q.size)


@agent("q-learning", batch=1024, waits=True, masks=True)
def q_learning(
    briefing: Briefing,
    rng: BatchRng,
    epsilon: Share = 0.1,
    rate: Annotated[float, Field(gt=0, le=1)] | None = None,
    initial: float | None = None,
    discount: Annotated[float, Field(gt=0, le=1)] | None = None,
    stationary: bool = False,
    shaping: Shaping | None = None,
) -> KernelAgent:
    """Epsilon-greedy Q-learning (Watkins and Dayan, 1992), with a table for each step of a horizon.

    By default the `rate` of the nth visit is (H + 1) / (H + n), as in Jin et al. (2018), where H is the horizon or
    1 / (1 - discount). With `intent = true` it is the learner of Zhang and Bareinboim (2016).

    It learns with the problem's `discount` unless given its own. If `stationary`, all steps share one table.

    Q starts at `initial`. By default it starts at 0 where episodes can end early. Otherwise it starts as if each step
    paid the point of the reward's range that is nearest to 0 or, with no known range, the best of the first rewards.

    With `logs = true` and `shaping = "causal"`, rewards are shaped by the upper causal bound on each state's value (Li,
    Zhang and Bareinboim, 2025), which is the same as starting Q there. "naive" takes the logs for experiments.

    Where one of several decisions forgets something that matters, it learns from each episode's reward and does not
    bootstrap. It then finds a local optimum, among the policies that explore with `epsilon`.
    """
    require_seen_mask(briefing)
    require(
        briefing.logs is None or shaping,
        "to take each step itself, so it cannot use logs as steps. Add shaping = 'causal', or use 'ucbvi'",
    )
    stages = count_stages(varied(briefing, horizon=None, state=()) if stationary else briefing)
    discount = discount or briefing.discount
    runs = np.arange(briefing.runs)
    shape = briefing.runs, stages * briefing.contexts, len(briefing.arms)
    reach = briefing.horizon or (1 / (1 - discount) if discount < 1 else _UNDISCOUNTED_REACH)
    bootstraps = not forgotten(briefing)
    low, high = briefing.reward_range
    origin = 0.0
    if initial is None and not briefing.can_end:
        origin = min(max(low, 0.0), high) if math.isfinite(high - low) else -math.inf
    q = np.full(shape, float(initial or 0))
    if shaping:
        require(initial is None, "either `shaping` or `initial`, since both say where Q starts. Remove one")
        q[:] = potential(varied(briefing, discount=discount), shaping)[:, :stages].reshape(len(runs), -1, 1)
        origin = 0.0 if briefing.can_end else low
    if briefing.allowed is not None:  # so that no maximum picks an arm that is ruled out
        q[:, ~np.tile(briefing.allowed.repeat(briefing.intents, axis=0), (stages, 1))] = LOWEST
    decisions = len(briefing.decisions)
    table = _QTable(
        q=q,
        visits=np.zeros(shape),
        first=np.zeros_like(runs, np.int32),
        following=np.zeros_like(runs, np.int32),
        origin=np.full(len(runs), origin),
        adopts_origin=math.isinf(origin),
        path=np.zeros((len(runs), decisions), np.int32),
        bootstraps=bootstraps,
        stages=stages,
        horizon=briefing.horizon or 0,
        discount=planning_discount(varied(briefing, discount=discount)),
        epsilon=float(epsilon),
        rate=float(rate or 0),
        reach=float(reach),
    )

    def guess(context: Array, t: Array) -> Array:
        return np.asarray(table.q[runs, np.minimum(t, stages - 1) * briefing.contexts + context])

    return KernelAgent(briefing, rng, table, _choose, _learn if decisions == 1 else _learn_decisions, guess)


@inline_kernel
def _locate(table: _QTable, t: Array, context: Array, ahead: int, out: Array) -> None:
    _, size, arms = table.q.shape
    last = np.int32(table.stages - 1)
    contexts = size // table.stages
    for run in range(len(out)):
        out[run] = (run * size + min(t[run] + ahead, last) * contexts + context[run]) * arms


@inplace_kernel
def _choose(table: _QTable, turn: Turn) -> None:
    _locate(table, turn.t, turn.context, 0, table.first)
    look_up(table.q, table.first, turn)
    pick_best(turn)
    explore(turn, table.epsilon)


@inplace_kernel
def _learn(table: _QTable, turn: Turn) -> None:
    """Each part is a loop of its own, with few enough arrays to stay in the processor's registers."""
    q = table.q.flat
    visits = table.visits.flat
    ahead = turn.top
    ended = turn.ended
    arms = table.q.shape[2]
    first, following = table.first, table.following
    if table.adopts_origin and turn.learned[0] < _FIRST_REWARDS:
        for run in range(len(first)):
            table.origin[run] = max(table.origin[run], turn.reward[run])
    _locate(table, turn.t, turn.context, 0, first)
    _locate(table, turn.t, turn.next_context, 1, following)
    for run in range(len(first)):
        best = 0.0
        if ended[run] != TERMINATED and turn.t[run] + 1 != table.horizon:  # A truncated episode bootstraps too.
            place = following[run]
            best = max(q[place], q[place + arms - 1])
            for arm in range(1, arms - 1):
                best = max(best, q[place + arm])
        ahead[run] = best
    for run in range(len(first)):
        cell = first[run] + turn.action[run]
        visits[cell] += 1
        rate = table.rate or (table.reach + 1) / (table.reach + visits[cell])
        q[cell] += rate * (turn.reward[run] - table.origin[run] + table.discount * ahead[run] - q[cell])


@inplace_kernel
def _learn_decisions(table: _QTable, turn: Turn) -> None:
    """Once an episode has ended, pass its reward back through its decisions."""
    q = table.q.flat
    visits = table.visits.flat
    arms = table.q.shape[2]
    _locate(table, turn.t, turn.context, 0, table.first)
    for run in range(len(turn.t)):
        table.path[run, turn.t[run]] = table.first[run] + turn.action[run]
        if not turn.ended[run]:
            continue
        if table.adopts_origin and turn.learned[0] < _FIRST_REWARDS * table.horizon:
            table.origin[run] = max(table.origin[run], turn.reward[run])
        target = turn.reward[run] - table.origin[run]
        for cell in table.path[run, ::-1]:
            visits[cell] += 1
            q[cell] += (table.rate or (table.reach + 1) / (table.reach + visits[cell])) * (target - q[cell])
            if table.bootstraps:
                target = q[cell]
                for arm in range(arms):
                    target = max(target, q[cell - cell % arms + arm])
