"""An agent that acts greedily on a plan."""

import math
from typing import NamedTuple

import numpy as np

from woulda.agents.bandits.counts import PLAYS
from woulda.agents.kernel_agent import ARM, ROW, KernelAgent, Turn, ignore, pick_best
from woulda.agents.protocol import Dice
from woulda.agents.tabular._experience import Experience, remember
from woulda.agents.tabular._values import Outlook, action_values
from woulda.agents.tabular.stages import count_stages, planning_depth
from woulda.arrays import Array
from woulda.compiled import inplace_kernel
from woulda.envs.briefing import Briefing, Records

_LEAST_WAIT = 5  # steps between plans, where there is no horizon
_LEAST_ROOM = 256  # moves, so that the kernels are seldom stopped to make more


class _Plan(NamedTuple):
    known: Experience
    hoped: Array  # Q[stage, run, context, arm]
    expected: Array
    allowance: Array  # [run, context, arm]: for how many more plays a hope is followed


class Planner(KernelAgent):
    """Follows a plan with a bonus of weight `c`, under any `ceiling`, or else one for a model that it draws.

    It plans again whenever its steps have grown by the share `patience`, in whole horizons. That is the same moment
    in every run, and the plans grow only with the logarithm of the steps. With no `patience`, it only exploits.
    A plan can stand for long, so a hope in it is followed only until the action's plays have doubled, which is when
    Jaksch, Ortner and Auer (2010) would plan again. From then on, the best expected action takes its place.
    """

    def __init__(
        self,
        briefing: Briefing,
        dice: Dice,
        patience: float | None,
        c: float | None = None,
        ceiling: Array | None = None,
        logs: list[Records] | None = None,
    ) -> None:
        self.stages, self.episode, self.patience = count_stages(briefing), briefing.horizon or _LEAST_WAIT, patience
        self.sober = Outlook(planning_depth(briefing), float(briefing.discount))
        ceiling = self.sober.ceiling if ceiling is None else ceiling
        self.hopeful = None if c is None else self.sober._replace(hopeful=True, c=float(c), ceiling=ceiling)
        known = Experience.of(briefing, logs or (briefing.logs.as_played(briefing.intent) if briefing.logs else []))
        self.due, self._estimated = 0.0, (-1, np.empty((0, 0, 0, 0)))
        unplanned = _Plan(known, self._estimated[1], self._estimated[1], np.empty((0, 0, 0)))
        super().__init__(briefing, dice, unplanned, _choose, ignore if patience is None else _learn, self._guess)

    def prepare(self) -> int:
        """Plan if that is due, and make room for what the next steps will show."""
        clock, known = int(self.turn.clock[0]), self.state.known.with_room(_LEAST_ROOM)
        if clock >= self.due:
            hoped = expected = self._estimate()
            if self.hopeful:
                hoped = action_values(known, self.hopeful, self.stages)
            elif self.patience is not None:
                hoped = action_values(known.imagined(self.turn), self.sober, self.stages)
            self.state = _Plan(known, hoped, expected, np.maximum(known.counts.cells[..., PLAYS], self.episode))
            wait = math.inf if self.patience is None else max(1, int(clock * self.patience) // self.episode)
            self.due = clock + self.episode * wait
        self.state = self.state._replace(known=known)
        return int(min(self.due - clock, known.room))

    def _estimate(self) -> Array:
        if self._estimated[0] != (clock := self.turn.clock[0]):
            self._estimated = clock, action_values(self.state.known, self.sober, self.stages)
        return self._estimated[1]

    def _guess(self, context: Array, t: Array) -> Array:
        return np.asarray(self._estimate()[np.minimum(t, self.stages - 1), np.arange(len(self.turn.run)), context])


@inplace_kernel
def _choose(plan: _Plan, turn: Turn) -> None:
    scores, row, arm, last = turn.scores.flat, turn.lanes[ROW], turn.lanes[ARM], len(plan.hoped) - 1
    for lane in range(len(row)):
        scores[lane] = plan.hoped[min(turn.t[row[lane]], last), row[lane], turn.context[row[lane]], arm[lane]]
    pick_best(turn)
    spent = False
    for run in range(len(turn.action)):
        stage, context = min(turn.t[run], last), turn.context[run]
        plan.allowance[run, context, turn.action[run]] -= 1
        if plan.allowance[run, context, turn.action[run]] < 0:
            for each in range(len(turn.scores)):
                turn.scores[each, run], spent = plan.expected[stage, run, context, each], True
    if spent:
        pick_best(turn)


@inplace_kernel
def _learn(plan: _Plan, turn: Turn) -> None:
    remember(plan.known, turn)
