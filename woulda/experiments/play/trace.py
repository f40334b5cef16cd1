"""One run again, step by step."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.step import Step
from woulda.experiments.play.match import Match
from woulda.experiments.play.setting import Setting
from woulda.experiments.play.tally import REGRET

if TYPE_CHECKING:
    import polars as pl


class _TracedMatch(Match):
    """A match that keeps a row for every step. `names` maps the model's variables to their columns."""

    def __init__(self, setting: Setting, run: int, names: Mapping[str, str]) -> None:
        super().__init__(setting, range(run, run + 1), record=tuple(names))
        self.names, self.rows = names, list[dict[str, Array]]()
        self._episode, self._patience = np.arange(self.player.copies), 0

    def step(self, actions: object) -> Step:
        regret, row = self.tally.totals[REGRET].copy(), {"step": self.clock + np.arange(self.player.copies)}
        step = super().step(actions)
        if self.setting.problem.sequential:
            row |= {"episode": self._episode, "t": step.t.copy()}
            self._episode = self._episode + self.player.copies * (step.terminated | step.truncated)
        row |= {"action": self.player.arms(actions), "reward": step.reward.copy()}
        if not self.truth.no_regret:
            row["regret"] = self.tally.totals[REGRET] - regret
        self.rows.append(row | {shown: self.simulator.recorded[name] for name, shown in self.names.items()})
        return step


def trace(setting: Setting, run: int) -> "pl.DataFrame":
    """A row for each step of one run: every variable, hidden ones included, and the regret of the action."""
    import polars as pl

    from woulda.scm_core.sampling import column

    names = setting.problem.traced
    match = _TracedMatch(setting, run, names)
    match.finish_by_steps()
    values = {shown: setting.problem.finite_values.get(name) for name, shown in names.items()}
    columns = (
        column(name, np.concatenate([row[name] for row in match.rows]), values.get(name)) for name in match.rows[0]
    )
    return pl.DataFrame(list(columns)).head(setting.steps)
