"""What a planner knows: counts of steps, and the model that they estimate."""

import math
from typing import Any

import numpy as np
from scipy import sparse

from woulda.arrays import Array
from woulda.envs.briefing import Briefing, Records
from woulda.envs.step import Step
from woulda.envs.truth.dynamic import MDP


class Experience:
    """The steps of a batch of runs, as one large process in which no run leads to another.

    `plays`, `totals` and `squares` count steps and their rewards by `[run and context, arm]`. `followed` leaves out the
    last step of a horizon, which says nothing of what would have come next, and `moves` counts where the others led.
    `low` and `high` are each run's range of rewards: the problem's, or else what the run has seen.
    """

    def __init__(self, briefing: Briefing) -> None:
        self.briefing, shape = briefing, (briefing.runs * briefing.contexts, len(briefing.arms))
        self.plays, self.totals, self.squares, self.followed = np.zeros((4, *shape))
        self.moves = sparse.csr_array((self.plays.size, briefing.runs * briefing.observations.count))
        low, high = briefing.reward_range
        self.low, self.high = (np.full(briefing.runs, end if math.isfinite(end) else -end) for end in (low, high))

    def add(self, records: Records) -> None:
        """Count steps. One with no intent was natural, so its action is its intent."""
        briefing, steps, run = self.briefing, records.steps, records.run.astype(np.int64)
        intent = (steps.action if steps.intent is None else steps.intent) * briefing.intent
        cell = (steps.obs.astype(np.int64) * briefing.intents + intent) * len(briefing.arms) + steps.action
        cells, followed = self.plays.size // briefing.runs, steps.t + 1 != (briefing.horizon or 0)
        amounts = np.ones(len(run)), steps.reward, steps.reward**2, followed
        for sums, amount in zip((self.plays, self.totals, self.squares, self.followed), amounts, strict=True):
            sums += records.total(cell, cells, amount).reshape(sums.shape)
        on = ~steps.terminated
        ends = (run * cells + cell)[on], (run * briefing.observations.count + steps.next_obs)[on]
        self.moves = self.moves + sparse.csr_array((records.weight[on], ends), self.moves.shape)
        np.minimum.at(self.low, run, steps.reward)
        np.maximum.at(self.high, run, steps.reward)

    def add_steps(self, steps: list[Step]) -> None:
        """Count steps that every run has played."""
        fields: dict[str, Any] = {
            name: np.stack([getattr(step, name) for step in steps], axis=1).ravel()
            for name in Step._fields
            if isinstance(getattr(steps[0], name), np.ndarray)
        }
        run = np.repeat(np.arange(self.briefing.runs), len(steps))
        self.add(Records(self.briefing.runs, run, np.ones(len(run)), steps[0]._replace(**fields)))

    def reward_range(self) -> tuple[Array, Array]:
        """The least and greatest reward, as `[run and context, 1]`; 0 and 1 until two rewards have differed."""
        low = np.where(np.isfinite(self.low), self.low, 0)
        high = np.where(self.high > low, self.high, low + 1)
        return low.repeat(self.briefing.contexts)[:, None], high.repeat(self.briefing.contexts)[:, None]

    def evidence(self, t: int) -> Array:
        """How many steps bear on each Q at step `t`."""
        return np.asarray(self.plays if t + 1 == self.briefing.horizon else self.followed)

    def model(self, doubt: float = 1e-9) -> MDP:
        """The frequencies as probabilities. Every intent counts as seen a further `doubt` times."""
        met = (self.plays.sum(axis=1) + doubt).reshape(-1, self.briefing.intents)
        chances, starts = met / met.sum(axis=1, keepdims=True), np.arange(0, met.size + 1, met.shape[1])
        arrive = sparse.csr_array((chances.ravel(), np.arange(met.size), starts))
        moves = self.moves.copy()
        moves.data /= self.followed.ravel().repeat(np.diff(moves.indptr))
        return MDP(self.totals / np.maximum(self.plays, 1e-300), moves, arrive, self.briefing.discount)
