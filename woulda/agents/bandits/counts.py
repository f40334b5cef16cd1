"""What count-based learners remember: the plays and rewards of each arm, in each context of each run."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from woulda.agents.kernel_agent import ARM, ROW, KernelAgent, Turn
from woulda.agents.protocol import MAX_DENSE_CELLS, Dice, require_finite
from woulda.arrays import Array
from woulda.compiled import inline_kernel, inplace_kernel, kernel
from woulda.envs.briefing import Briefing, Records

PLAYS, TOTAL, SQUARES = range(3)

Forgetting = Annotated[float, Field(gt=0, le=1)]


class Counts(NamedTuple):
    """`cells[run, context, arm]` holds PLAYS, and the TOTAL and SQUARES of their rewards.

    `low` and `high` are the reward's range or, where that is unknown, the extremes that each run has seen. Every step
    multiplies all counts by `forgetting`. So that it need not visit them, they are kept in units of `worth[0]`.
    """

    cells: Array
    rounds: Array  # [run, context]: the plays of all arms
    present: Array  # [statistic, lane]: the counts in each run's context, after `recall`
    low: Array
    high: Array
    bounded: bool
    forgetting: float
    worth: Array

    @classmethod
    def of(cls, briefing: Briefing, forgetting: float = 1.0, logs: list[Records] | None = None) -> "Counts":
        """Counts that start from `logs`, or else the briefing's, as if the agent had played those steps itself."""
        require_finite(briefing)
        runs, arms, (low, high) = briefing.runs, len(briefing.arms), briefing.reward_range
        cells, rounds = np.zeros((runs, briefing.contexts, arms, 3)), np.zeros((runs, briefing.contexts))
        bounded = math.isfinite(high - low)
        lows, highs = np.full(runs, low if bounded else np.inf), np.full(runs, high if bounded else -np.inf)
        for records in logs or briefing.own_logs:
            run, steps = records.run, records.steps
            place = run.astype(int) * briefing.contexts + briefing.context(steps.obs, steps.action)
            np.add.at(rounds.ravel(), place, records.weight)
            for power in (PLAYS, TOTAL, SQUARES):
                np.add.at(
                    cells.ravel()[power:], (place * arms + steps.action) * 3, records.weight * steps.reward**power
                )
            np.minimum.at(lows, run, steps.reward)
            np.maximum.at(highs, run, steps.reward)
        present = cells[:, 0].T.copy().reshape(3, -1)
        return cls(cells, rounds, present, lows, highs, bounded, float(forgetting), np.ones(1))

    def at(self, context: Array) -> Array:
        """The counts in each run's context, as `[..., run, arm, statistic]`."""
        runs, contexts, arms, _ = self.cells.shape
        cells = self.cells.reshape(-1, arms, 3).take(np.arange(runs) * contexts + context, axis=0)
        return cells if self.forgetting == 1 else np.asarray(cells * self.worth)


def logged_cells(briefing: Briefing, records: Records) -> Array:
    """The statistics of some logs, as `[run, observation, arm, statistic]`."""
    require_finite(briefing, MAX_DENSE_CELLS)
    return Counts.of(replace(briefing, intent=False), logs=[records]).cells


def mean_rewards(cells: Array, unplayed: float = np.nan) -> Array:
    """The mean reward of each cell."""
    plays = cells[..., PLAYS]
    return np.where(plays > 0, cells[..., TOTAL] / np.where(plays > 0, plays, 1), unplayed)


class CountingAgent(KernelAgent):
    """A learner whose state starts with its `Counts`. By default it only counts, and recommends the best mean."""

    def __init__(
        self,
        briefing: Briefing,
        dice: Dice,
        state: tuple[Any, ...],
        choose: Callable[[Any, Turn], None],
        learn: Callable[[Any, Turn], None] | None = None,
        guess: Callable[[Array, Array], Array] | None = None,
    ) -> None:
        self.counts: Counts = state[0]
        super().__init__(briefing, dice, state, choose, learn or _only_count, guess or self._best_mean)

    @property
    def plays(self) -> Array:
        """How often each arm was played, as `[run, context, arm]`."""
        return np.asarray(self.counts.cells[..., PLAYS] * self.counts.worth)

    @property
    def means(self) -> Array:
        """Each arm's mean reward, as `[run, context, arm]`; NaN before its first play."""
        return mean_rewards(self.counts.cells)

    def _best_mean(self, context: Array, t: Array) -> Array:
        return mean_rewards(self.counts.at(context), -np.inf)


@inline_kernel
def recall(counts: Counts, turn: Turn) -> None:
    """Fill `counts.present`. With one context and no forgetting, `count` has kept it up to date."""
    cells, (_, contexts, arms, _), worth, context = counts.cells.flat, counts.cells.shape, counts.worth[0], turn.context
    plays, total, squares, runs = counts.present[PLAYS], counts.present[TOTAL], counts.present[SQUARES], len(context)
    row, arm, first = turn.lanes[ROW], turn.lanes[ARM], turn.ties
    if contexts == 1 and counts.forgetting == 1:
        return
    for run in range(runs):
        first[run] = (run * contexts + context[run]) * arms
    for lane in range(len(row)):
        cell = 3 * (first[row[lane]] + np.int64(arm[lane]))
        plays[lane], total[lane] = cells[cell + PLAYS] * worth, cells[cell + TOTAL] * worth
        squares[lane] = cells[cell + SQUARES] * worth


@inline_kernel
def credit(cell: Array, reward: float) -> None:
    """Count one play, for a learner that keeps its own books."""
    cell[PLAYS] += 1
    cell[TOTAL] += reward
    cell[SQUARES] += reward * reward


@partial(kernel, inline="always")  # Compiled on its own too, it would slow the first run.
def count(counts: Counts, turn: Turn) -> None:
    """Count the step just played."""
    cells, reward, low, high, worth = counts.cells, turn.reward, counts.low, counts.high, counts.worth
    worth[0] *= counts.forgetting
    if worth[0] < 1e-100:
        for index in range(cells.size):
            cells.flat[index] *= worth[0]
        for index in range(counts.rounds.size):
            counts.rounds.flat[index] *= worth[0]
        worth[0] = 1
    weight, (runs, contexts, arms, _), flat, rounds = 1 / worth[0], cells.shape, cells.flat, counts.rounds.flat
    for run in range(runs):
        place, paid = run * contexts + turn.context[run], reward[run]
        cell = 3 * (place * arms + turn.action[run])
        rounds[place] += weight
        flat[cell + PLAYS] += weight
        flat[cell + TOTAL] += weight * paid
        flat[cell + SQUARES] += weight * paid * paid
    for run in range(runs if contexts == 1 else 0):
        cell, lane = 3 * (run * arms + turn.action[run]), np.uint64(turn.action[run] * runs + run)
        for statistic in range(3):
            counts.present[statistic, lane] = flat[cell + statistic]
    for run in range(0 if counts.bounded else len(reward)):
        low[run], high[run] = min(low[run], reward[run]), max(high[run], reward[run])


@inplace_kernel
def _only_count(state: tuple[Any, ...], turn: Turn) -> None:
    count(state[0], turn)
