"""An agent that acts greedily on a plan."""

import math
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda.agents.bandits.counts import PLAYS
from woulda.agents.kernel_agent import KernelAgent, Turn, ignore, look_up, pick_best
from woulda.agents.protocol import MAX_DENSE_CELLS, Dice, require, require_finite
from woulda.agents.tabular.detours import Detours, plan_detours, take_detours
from woulda.agents.tabular.experience import Experience, first_context, remember
from woulda.agents.tabular.stages import count_stages, model_stages, planning_depth
from woulda.agents.tabular.values import Outlook, action_values, plan_runs
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes

_LEAST_WAIT = 5  # steps between plans, where there is no horizon
_LEAST_ROOM = 256  # moves, so that the kernels are seldom stopped to make more


class _Plan(NamedTuple):
    known: Experience
    sober: Outlook
    hoped: Array  # Q[stage, run, context, arm]
    expected: Array  # the same, in the runs that have needed it since the plan was made
    needed: Array  # [run]
    allowance: Array  # [run, context, arm], as in `known`: for how many more plays a hope is followed
    first: Array  # [run]: scratch space
    detours: Detours


class Planner(KernelAgent):
    """Follows a plan with a bonus of weight `c`, under any `ceiling`, or else one for a model that it draws.

    It plans again whenever its steps have grown by the share `patience`, in whole horizons. That is the same moment
    in every run, and the plans grow only with the logarithm of the steps. With no `patience`, it only exploits.
    A plan can stand for long, so a hope in it is followed only until the action's plays have doubled, which is when
    Jaksch, Ortner and Auer (2010) would plan again. From then on, the best expected action takes its place.

    Where the reward's range is unknown, no bonus or draw allows for a prize that it has not seen. So unless it only
    exploits, it also takes detours to undersampled actions.
    """

    def __init__(
        self,
        briefing: Briefing,
        dice: Dice,
        patience: float | None,
        c: float | None = None,
        ceiling: Array | None = None,
        logs: list[Episodes] | None = None,
    ) -> None:
        require_finite(briefing, MAX_DENSE_CELLS)
        cells = model_stages(briefing) * briefing.contexts * len(briefing.arms)
        require(
            cells <= MAX_DENSE_CELLS,
            f"at most {MAX_DENSE_CELLS:,} pairs of context and arm in all steps, not {cells:,}. Shorten the episodes",
        )
        self.stages, self.episode, self.patience = count_stages(briefing), briefing.horizon or _LEAST_WAIT, patience
        self.sober = Outlook(planning_depth(briefing), float(briefing.discount))
        ceiling = self.sober.ceiling if ceiling is None else ceiling
        self.hopeful = None if c is None else self.sober._replace(hopeful=True, c=float(c), ceiling=ceiling)
        known = Experience.of(briefing, logs or briefing.own_logs)
        shape, self.due, self._estimated = known.counts.cells.shape[:3], 0.0, (-1, np.empty(0))
        explores = patience is not None and c != 0 and not known.counts.scale.bounded
        detours = Detours.of(self.stages, briefing.runs if explores else 0, briefing.contexts)
        hoped, expected = np.zeros((2, self.stages, briefing.runs, briefing.contexts, len(briefing.arms)))
        needed, first = np.zeros(briefing.runs, bool), np.zeros(briefing.runs, int)
        state = _Plan(known, self.sober, hoped, expected, needed, np.zeros(shape), first, detours)
        super().__init__(briefing, dice, state, _choose, ignore if patience is None else _learn, self._guess)

    def prepare(self) -> int:
        """Plan if that is due, and make room for what the next steps will show."""
        clock, known = int(self.turn.clock[0]), self.state.known.with_room(_LEAST_ROOM)
        self.state = plan = self.state._replace(known=known)
        if clock >= self.due:
            model = known if self.hopeful or self.patience is None else known.imagined(self.turn)
            plan_runs(model, self.hopeful or self.sober, 0, len(plan.needed), plan.hoped)
            if len(plan.detours.share):
                plan_detours(plan.detours, known, self.sober.depth, clock)
            np.maximum(known.counts.cells[..., PLAYS], self.episode, out=plan.allowance)
            wait = math.inf if self.patience is None else max(1, int(clock * self.patience) // self.episode)
            self.due, plan.needed[:] = clock + self.episode * wait, False
        return int(min(self.due - clock, known.room))

    def _guess(self, context: Array, t: Array) -> Array:
        if self._estimated[0] != (clock := self.turn.clock[0]):
            self._estimated = clock, action_values(self.state.known, self.sober, self.stages)
        return np.asarray(self._estimated[1][np.minimum(t, self.stages - 1), np.arange(len(self.turn.run)), context])


@inplace_kernel
def _choose(plan: _Plan, turn: Turn) -> None:
    (stages, runs, contexts, arms), first, spent = plan.hoped.shape, plan.first, False
    for run in range(runs):
        first[run] = ((min(turn.t[run], stages - 1) * runs + run) * contexts + turn.context[run]) * arms
    look_up(plan.hoped, first, turn)
    pick_best(turn)
    for run in range(runs):
        cell = run, first_context(plan.known, turn.t[run]) + turn.context[run], turn.action[run]
        plan.allowance[cell] -= 1
        if plan.allowance[cell] < 0:
            plan_runs(plan.known, plan.sober, run, run + (not plan.needed[run]), plan.expected)
            plan.needed[run] = True
            for arm in range(arms):
                turn.scores[arm, run], spent = plan.expected.flat[first[run] + arm], True
    if spent:
        pick_best(turn)
    take_detours(plan.detours, plan.known, turn)


@inplace_kernel
def _learn(plan: _Plan, turn: Turn) -> None:
    remember(plan.known, turn)
