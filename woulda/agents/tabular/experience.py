"""What a planner knows: the rewards of each context and arm, and where their steps led."""

import math
from typing import NamedTuple

import numpy as np

from woulda.agents.bandits.counts import PLAYS, SQUARES, TOTAL, Counts, count
from woulda.agents.gamma import draw_gammas, normals_and_uniforms
from woulda.agents.kernel_agent import Turn
from woulda.arrays import Array
from woulda.compiled import inline_kernel, inplace_kernel
from woulda.envs.briefing import Briefing, Records
from woulda.scm_core.philox import ATANH, logarithm


class Experience(NamedTuple):
    """`Counts`, and for each cell (a context and an arm) a linked list of moves. Few of all possible moves ever happen.

    `target`, `weight` and `link` are `[run, move]`. A cell's list starts with the empty move of the same number, and
    ends at a link of 0. The last step of a horizon is no move, since it says nothing of what would have come next.
    """

    counts: Counts
    target: Array  # the next observation, or `states` for an ending
    weight: Array  # how often
    link: Array
    used: Array  # [run]: how many moves it has
    values: Array  # [2, target]: scratch space for plans
    states: int
    intents: int
    horizon: int

    @classmethod
    def of(cls, briefing: Briefing, logs: list[Records]) -> "Experience":
        """The experience of having played these logs. Their actions count as intents."""
        runs, cells, states = briefing.runs, briefing.contexts * len(briefing.arms), briefing.observations.count
        moves = (np.zeros((runs, cells), kind) for kind in (np.int32, float, np.int32))
        sizes = np.full(runs, cells), np.empty((2, states + 1)), states, briefing.intents, briefing.horizon or 0
        known = cls._make([Counts.of(briefing, logs=logs), *moves, *sizes])
        for records in logs:
            steps = records.steps
            cell = briefing.context(steps.obs, steps.action).astype(int) * len(briefing.arms) + steps.action
            rows = np.array([records.run, cell, steps.t, np.where(steps.terminated, states, steps.next_obs)], int)
            known = known.with_room(min(np.bincount(records.run).max(initial=0), cells * (states + 1)))
            _add_moves(known, rows, np.array(records.weight, float))
        return known

    @property
    def room(self) -> int:
        """How many more moves every run can hold."""
        return int(self.link.shape[1] - self.used.max())

    def with_room(self, moves: int) -> "Experience":
        """The same experience, able to hold at least so many more moves."""
        if self.room >= moves:
            return self
        extra = (0, 0), (0, moves + self.link.shape[1] // 2)
        target, weight, link = (np.pad(each, extra) for each in (self.target, self.weight, self.link))
        return self._replace(target=target, weight=weight, link=link)

    def imagined(self, turn: Turn) -> "Experience":
        """A model drawn from each run's posterior, as if it had been experienced."""
        counts = self.counts._replace(cells=np.ones_like(self.counts.cells), rounds=self.counts.rounds + 1)
        drawn = self._replace(counts=counts, weight=np.empty_like(self.weight))
        _imagine(self, turn, counts.cells, drawn.weight, np.empty(counts.cells[0].size // 3))
        return drawn


@inline_kernel
def reward_range(counts: Counts, run: int) -> tuple[float, float]:
    """The least and greatest reward; 0 and 1 until two rewards have differed."""
    low = counts.low[run] if counts.low[run] < np.inf else 0.0
    return low, counts.high[run] if counts.high[run] > low else low + 1


@inline_kernel
def _add_move(known: Experience, run: int, cell: int, t: int, target: int, weight: float) -> None:
    if t + 1 == known.horizon:
        return
    move = known.link[run, cell]
    while move and known.target[run, move] != target:
        move = known.link[run, move]
    if not move:
        move, known.used[run] = known.used[run], known.used[run] + 1
        known.target[run, move], known.link[run, move], known.link[run, cell] = target, known.link[run, cell], move
    known.weight[run, move] += weight


@inplace_kernel
def _add_moves(known: Experience, rows: Array, weight: Array) -> None:
    for row in range(len(weight)):
        _add_move(known, rows[0, row], rows[1, row], rows[2, row], rows[3, row], weight[row])


@inline_kernel
def remember(known: Experience, turn: Turn) -> None:
    """Count the step just played. There must be room for a move."""
    count(known.counts, turn)
    for run in range(len(turn.action)):
        target = known.states if turn.ended[run] == 1 else turn.next_context[run] // known.intents
        cell = turn.context[run] * len(turn.scores) + turn.action[run]
        _add_move(known, run, cell, turn.t[run], target, 1.0)


@inplace_kernel
def _imagine(known: Experience, turn: Turn, cells: Array, weight: Array, luck: Array) -> None:
    """Draw each cell's reward, as its TOTAL, and each move's weight. A cell's empty move stands for the prior."""
    key, clock, first = turn.key, turn.clock[0], len(luck)
    for run in range(len(cells)):
        (low, high), number, used = reward_range(known.counts, run), turn.run[run], known.used[run]
        seen, drawn, target, own = known.counts.cells[run].flat, cells[run].flat, known.target[run], weight[run]
        for cell in range(first):
            luck[cell], _, novelty, place = normals_and_uniforms(key, number, clock, cell, 0)
            own[cell] = -logarithm(novelty + 2.0**-25, np.float64, ATANH)
            target[cell] = np.int32(np.float64(place) * known.states)
        for cell in range(first):
            plays = seen[3 * cell + PLAYS] + 1
            mean = (seen[3 * cell + TOTAL] + (low + high) / 2) / plays
            spread = math.sqrt(max(seen[3 * cell + SQUARES] + (low**2 + high**2) / 2 - plays * mean**2, 0.0))
            drawn[3 * cell + TOTAL] = mean + luck[cell] * spread / plays
        draw_gammas(known.weight[run, first:used], first, key, number, clock, own[first:used])
