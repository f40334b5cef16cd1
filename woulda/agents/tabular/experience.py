"""What a planner knows: the rewards of each context and arm, and where their steps led."""

import math
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.bandits.counts import PLAYS, SQUARES, TOTAL, Counts, count
from woulda.agents.gamma import draw_gammas, normals_and_uniforms
from woulda.agents.kernel_agent import Turn
from woulda.agents.rewards import Scale
from woulda.agents.tabular.stages import model_stages
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.scm_core.philox import ATANH, logarithm


class Experience(NamedTuple):
    """`Counts`, and for each cell (a context and an arm) a linked list of moves. Few of all possible moves ever happen.

    `target`, `weight` and `link` are `[run, move]`. A cell's list starts with the empty move of the same number, and
    ends at a link of 0. The last step of a horizon is no move, since it says nothing of what would have come next.
    Where the model has several `stages`, each has contexts of its own, as in `Counts.of`.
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
    stages: int
    can_end: bool

    @classmethod
    def of(cls, briefing: Briefing, logs: list[Episodes]) -> "Experience":
        """The experience of having played these logs. Their actions count as intents."""
        runs, arms, states = briefing.runs, len(briefing.arms), briefing.observations.count
        stages = model_stages(briefing)
        cells = stages * briefing.contexts * arms
        moves = (np.zeros((runs, cells), kind) for kind in (np.int32, float, np.int32))
        sizes = np.full(runs, cells), np.empty((2, states + 1)), states, briefing.intents, briefing.horizon or 0, stages
        known = cls._make([Counts.of(briefing, logs=logs, stages=stages), *moves, *sizes, briefing.can_end])
        for records in logs:
            steps = records.steps
            first = np.minimum(steps.t, stages - 1).astype(int) * briefing.contexts
            cell = (first + briefing.context(steps.obs, steps.action)) * arms + steps.action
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
def reward_range(scale: Scale, run: int) -> tuple[float, float]:
    """The least and greatest measured reward. Until two have differed, the range is as wide as the first is large."""
    if scale.high[run] > scale.low[run]:
        return scale.low[run], scale.high[run]
    return 0.0, abs(scale.origin[run]) or 1.0


@inline_kernel
def first_context(known: Experience, t: int) -> int:
    """Where the contexts of a step start."""
    return min(t, known.stages - 1) * known.states * known.intents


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
    """Count the step just played. There must be room for a move. It renumbers `turn.context` by stage."""
    for run in range(len(turn.action)):
        turn.context[run] += first_context(known, turn.t[run])
    count(known.counts, turn)
    for run in range(len(turn.action)):
        target = known.states if turn.ended[run] == 1 else turn.next_context[run] // known.intents
        cell = turn.context[run] * len(turn.scores) + turn.action[run]
        _add_move(known, run, cell, turn.t[run], target, 1.0)


@inplace_kernel
def _imagine(known: Experience, turn: Turn, cells: Array, weight: Array, luck: Array) -> None:
    """Draw each cell's reward, as its TOTAL, and each move's weight. A cell's empty move stands for the prior.

    Within a known range, n rewards leave room for an unseen prize with a chance of about log(t) / n. A normal's upper
    tail is too light for that, with as few draws as there are plans, so it is stretched once a cell has been tried.
    """
    key, clock, first = turn.key, turn.clock[0], len(luck)
    stretch = (math.log(2 + clock) / 12) ** 2 if known.counts.scale.bounded else 0.0
    for run in range(len(cells)):
        (low, high), number, used = reward_range(known.counts.scale, run), turn.run[run], known.used[run]
        seen, drawn, target, own = known.counts.cells[run].flat, cells[run].flat, known.target[run], weight[run]
        for cell in range(first):
            luck[cell], _, novelty, place = normals_and_uniforms(key, number, clock, cell, 0)
            own[cell] = -logarithm(novelty + 2.0**-25, np.float64, ATANH)
            target[cell] = np.int32(np.float64(place) * known.states)
        for cell in range(first):
            plays = seen[3 * cell + PLAYS] + 1
            mean = (seen[3 * cell + TOTAL] + (low + high) / 2) / plays
            spread = max(seen[3 * cell + SQUARES] + (low**2 + high**2) / 2 - plays * mean**2, 0.0)
            if luck[cell] > 1 and plays > 1:
                spread += stretch * (luck[cell] ** 2 - 1) * (high - mean) ** 2
            drawn[3 * cell + TOTAL] = mean + luck[cell] * math.sqrt(spread) / plays
        draw_gammas(known.weight[run, first:used], first, key, number, clock, own[first:used])
