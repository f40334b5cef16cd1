"""What count-based learners remember: the plays and rewards of each arm, in each context of each run."""

import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from woulda.agents.kernel_agent import KernelAgent, Turn
from woulda.agents.protocol import Dice, require_finite
from woulda.arrays import Array
from woulda.compiled import inline_kernel, inplace_kernel
from woulda.envs.briefing import Briefing, Records

PLAYS, TOTAL, SQUARES = range(3)

Forgetting = Annotated[float, Field(gt=0, le=1)]


class Counts(NamedTuple):
    """`cells[run, context, arm]` holds PLAYS, and the TOTAL and SQUARES of their rewards.

    `low` and `high` are the reward's range or, where that is unknown, the extremes that each run has seen. Every step
    multiplies all cells by `forgetting`.
    """

    cells: Array
    low: Array
    high: Array
    bounded: bool
    forgetting: float

    @classmethod
    def of(cls, briefing: Briefing, forgetting: float = 1.0) -> "Counts":
        """Counts that start from the briefing's logs, if it has any, as if the agent had played those steps itself.

        A natural action shows its intent. Experiments do not, so only a blind agent can count them.
        """
        require_finite(briefing)
        runs, arms, (low, high) = briefing.runs, len(briefing.arms), briefing.reward_range
        cells, bounded = np.zeros((runs, briefing.contexts, arms, 3)), math.isfinite(high - low)
        lows, highs = np.full(runs, low if bounded else np.inf), np.full(runs, high if bounded else -np.inf)
        logs = briefing.logs
        for records in [] if logs is None else [logs.observational, logs.experimental][: 2 - briefing.intent]:
            by_intent, arm = cells.reshape(runs, -1, briefing.intents, arms, 3), np.arange(arms)
            by_intent[:, :, arm * briefing.intent, arm] += logged_cells(briefing, records)
            np.minimum.at(lows, records.run, records.steps.reward)
            np.maximum.at(highs, records.run, records.steps.reward)
        return cls(cells, lows, highs, bounded, float(forgetting))

    def at(self, context: Array) -> Array:
        """The cells of each run's context, as `[run, arm, statistic]`."""
        return np.asarray(self.cells[np.arange(len(context)), context])


def logged_cells(briefing: Briefing, records: Records) -> Array:
    """The statistics of some logs, as `[run, observation, arm, statistic]`."""
    steps, shape = records.steps, (briefing.observations.count, len(briefing.arms))
    cell = steps.obs.astype(int) * shape[1] + steps.action
    moments = [records.total(cell, math.prod(shape), steps.reward**moment) for moment in range(3)]
    return np.stack(moments, axis=-1).reshape(briefing.runs, *shape, 3)


def mean_rewards(cells: Array, unplayed: float = np.nan) -> Array:
    """The mean reward of each cell."""
    plays = cells[..., PLAYS]
    return np.asarray(np.divide(cells[..., TOTAL], plays, out=np.full(plays.shape, unplayed), where=plays > 0))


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
        return self.counts.cells[..., PLAYS].copy()

    @property
    def means(self) -> Array:
        """Each arm's mean reward, as `[run, context, arm]`; NaN before its first play."""
        return mean_rewards(self.counts.cells)

    def _best_mean(self, context: Array, t: Array) -> Array:
        return mean_rewards(self.counts.at(context), -np.inf)


@inline_kernel
def here(turn: Turn, run: int, arm: int) -> tuple[Any, Any, Any]:
    """An arm's index `[run, context, arm]` in a run's present context. Unsigned, it spares a check for negatives."""
    return np.uint64(run), np.uint32(turn.context[run]), np.uint64(arm)


@inline_kernel
def credit(cell: Array, reward: float) -> None:
    """Count one play."""
    cell[PLAYS] += 1
    cell[TOTAL] += reward
    cell[SQUARES] += reward * reward


@inline_kernel
def count(counts: Counts, turn: Turn) -> None:
    """Count the step just played."""
    cells, reward, low, high = counts.cells, turn.reward, counts.low, counts.high
    if counts.forgetting < 1:
        for index in range(cells.size):
            cells.flat[index] *= counts.forgetting
    for run in range(len(reward)):
        credit(counts.cells[here(turn, run, turn.action[run])], reward[run])
    for run in range(0 if counts.bounded else len(reward)):
        low[run], high[run] = min(low[run], reward[run]), max(high[run], reward[run])


@inplace_kernel
def _only_count(state: tuple[Any, ...], turn: Turn) -> None:
    count(state[0], turn)
