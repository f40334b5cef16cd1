"""What count-based learners remember: the plays and rewards of each arm, in each context of each run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, NamedTuple, Protocol

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel, kernel
from woulda.agents.kernel_agent import ARM, ROW, KernelAgent, Turn, spread
from woulda.agents.protocol import DENSE, BatchRng, require_finite
from woulda.agents.rewards import Scale, measure
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes

PLAYS, TOTAL, SQUARES = range(3)

Forgetting = Annotated[float, Field(gt=0, le=1)]


class Counts(NamedTuple):
    """`cells[run, context, arm]` holds PLAYS, and the TOTAL and SQUARES of their rewards, as `scale` measures them.

    Every step multiplies all counts by `forgetting`. So that it need not visit them, they are kept in units of
    `worth[0]`.
    """

    cells: Array
    rounds: Array  # [run, context]: the plays of all arms
    present: Array  # [statistic, lane]: the counts in each run's context, after `recall`
    scale: Scale
    forgetting: float
    worth: Array

    @classmethod
    def of(
        cls, briefing: Briefing, forgetting: float = 1.0, logs: list[Episodes] | None = None, stages: int = 1
    ) -> "Counts":
        """Counts that start from `logs`, or else the briefing's, as if the agent had played those steps itself.

        With several `stages`, each step of an episode has contexts of its own, numbered after those of the step before.
        """
        require_finite(briefing)
        runs = briefing.runs
        contexts = stages * briefing.contexts
        arms = len(briefing.arms)
        cells = np.zeros((runs, contexts, arms, 3))
        rounds = np.zeros((runs, contexts))
        logs = logs or briefing.own_logs
        scale = Scale.of(briefing, logs)
        for episodes in logs:
            steps = episodes.steps
            paid = scale.measured(episodes)
            stage = episodes.run.astype(int) * stages + np.minimum(steps.t, stages - 1)
            place = stage * briefing.contexts + briefing.context(steps.obs, steps.action)
            np.add.at(rounds.ravel(), place, episodes.weight)
            for power in (PLAYS, TOTAL, SQUARES):
                np.add.at(cells.ravel()[power:], (place * arms + steps.action) * 3, episodes.weight * paid**power)
        present = cells[:, 0].T.copy().reshape(3, -1)
        return cls(cells, rounds, present, scale, float(forgetting), worth=np.ones(1))

    @classmethod
    def of_rounds(cls, briefing: Briefing, forgetting: float = 1.0, logs: list[Episodes] | None = None) -> "Counts":
        """`of`, for a learner that takes each step for a round. Every decision but the last then pays it 0."""
        if len(briefing.decisions) > 1:
            low, high = briefing.reward_range
            briefing = replace(briefing, reward_range=(min(low, 0.0), max(high, 0.0)))
        return cls.of(briefing, forgetting, logs)

    def at(self, context: Array) -> Array:
        """The counts in each run's context, as `[..., run, arm, statistic]`."""
        runs, contexts, arms, _ = self.cells.shape
        cells = self.cells.reshape(-1, arms, 3).take(np.arange(runs) * contexts + context, axis=0)
        return cells if self.forgetting == 1 else np.asarray(cells * self.worth)


def logged_cells(briefing: Briefing, episodes: Episodes) -> Array:
    """The statistics of some logs, as `[run, observation, arm, statistic]`."""
    require_finite(briefing, DENSE)
    return Counts.of_rounds(replace(briefing, intent=False), logs=[episodes]).cells


def mean_rewards(cells: Array, unplayed: float = np.nan) -> Array:
    """The mean of each cell's measured rewards."""
    plays = cells[..., PLAYS]
    return np.where(plays > 0, cells[..., TOTAL] / np.where(plays > 0, plays, 1), unplayed)


class CountingState(Protocol):
    """A named tuple for kernels, which holds `Counts`."""

    @property
    def counts(self) -> Counts: ...


class CountingAgent(KernelAgent):
    """A learner whose state holds its `Counts`. By default it only counts, and recommends the best mean."""

    def __init__(
        self,
        briefing: Briefing,
        rng: BatchRng,
        state: CountingState,
        choose: Callable[[Any, Turn], None],
        learn: Callable[[Any, Turn], None] | None = None,
        guess: Callable[[Array, Array], Array] | None = None,
    ) -> None:
        self.counts = state.counts
        super().__init__(briefing, rng, state, choose, learn or _only_count, guess or self._best_mean)

    @property
    def plays(self) -> Array:
        """How often each arm was played, as `[run, context, arm]`."""
        return np.asarray(self.counts.cells[..., PLAYS] * self.counts.worth)

    @property
    def means(self) -> Array:
        """Each arm's mean reward, as `[run, context, arm]`; NaN before its first play."""
        scale = self.counts.scale
        return np.asarray(scale.origin[:, None, None] + scale.unit * mean_rewards(self.counts.cells))

    def _best_mean(self, context: Array, t: Array) -> Array:
        return mean_rewards(self.counts.at(context), -np.inf)


@inline_kernel
def recall(counts: Counts, turn: Turn) -> None:
    """Fill `counts.present`. With one context and no forgetting, `count` has kept it up to date."""
    runs, contexts, arms, _ = counts.cells.shape
    if contexts == 1 and counts.forgetting == 1:
        return
    cells = counts.cells.flat
    worth = counts.worth[0]
    plays, total, squares = counts.present[PLAYS], counts.present[TOTAL], counts.present[SQUARES]
    row, arm = turn.lanes[ROW], turn.lanes[ARM]
    context = turn.context
    first = turn.ties
    for run in range(runs):
        first[run] = (run * contexts + context[run]) * arms
    for lane in range(len(row)):
        cell = 3 * (first[row[lane]] + np.int64(arm[lane]))
        plays[lane] = cells[cell + PLAYS] * worth
        total[lane] = cells[cell + TOTAL] * worth
        squares[lane] = cells[cell + SQUARES] * worth


@inline_kernel
def even_shares(counts: Counts, turn: Turn, out: Array) -> None:
    """Set `out[arm, run]` to each arm's share of the rounds in its run's context, for `undersampled`.

    Logs count as plays of their own arms, but earn the others none.
    """
    own = turn.top
    clock = float(turn.clock[0])
    part = 1 / len(out)
    for run in range(len(own)):
        own[run] = min(counts.rounds[run, np.uint32(turn.context[run])] * counts.worth[0], clock) * part
    spread(own, out)


@inline_kernel
def credit(cell: Array, reward: float) -> None:
    """Count one play with its measured reward, for a learner that keeps its own books."""
    cell[PLAYS] += 1
    cell[TOTAL] += reward
    cell[SQUARES] += reward * reward


@partial(kernel, inline="always")  # Compiled on its own too, it would slow the first run.
def count(counts: Counts, turn: Turn) -> None:
    """Count the step just played. It leaves the measured rewards in `turn.top`."""
    cells = counts.cells
    reward = turn.top
    worth = counts.worth
    measure(counts.scale, turn.reward, reward)
    worth[0] *= counts.forgetting
    if worth[0] < 1e-100:
        for index in range(cells.size):
            cells.flat[index] *= worth[0]
        for index in range(counts.rounds.size):
            counts.rounds.flat[index] *= worth[0]
        worth[0] = 1
    weight = 1 / worth[0]
    runs, contexts, arms, _ = cells.shape
    flat = cells.flat
    rounds = counts.rounds.flat
    for run in range(runs):
        place = run * contexts + turn.context[run]
        paid = reward[run]
        cell = 3 * (place * arms + turn.action[run])
        rounds[place] += weight
        flat[cell + PLAYS] += weight
        flat[cell + TOTAL] += weight * paid
        flat[cell + SQUARES] += weight * paid * paid
    if contexts == 1:
        for run in range(runs):
            cell = 3 * (run * arms + turn.action[run])
            lane = np.uint64(turn.action[run] * runs + run)
            for statistic in range(3):
                counts.present[statistic, lane] = flat[cell + statistic]


@inplace_kernel
def _only_count(state: CountingState, turn: Turn) -> None:
    count(state.counts, turn)
