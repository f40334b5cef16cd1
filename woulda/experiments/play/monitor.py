"""What is looked at in mid-run: users' metrics, and the agent's recommendations. It also feeds TensorBoard."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda._base.generators import borrowed_generators
from woulda.experiments.play.boards import Board
from woulda.experiments.play.checkpoints import places_among
from woulda.experiments.play.judging import judge
from woulda.experiments.play.metrics import Scorer
from woulda.experiments.play.own_metrics import Reports, StepMeans
from woulda.experiments.play.setting import Player, Setting

_NEVER = 2**62


class Monitor:
    """Visits the checkpoints of a batch of runs, each once the agent has learned from the steps up to it.

    Attributes:
        due: The step from which there is a checkpoint to `visit`. The last one is left to `finish`.
    """

    def __init__(self, setting: Setting, player: Player, runs: range, scorer: Scorer) -> None:
        self._setting = setting
        self._player = player
        self._runs = runs
        self._scorer = scorer
        self._checkpoints = scorer.running.checkpoints
        self.step_means = StepMeans(setting.metrics, len(runs), self._checkpoints)
        self._reports = Reports(len(runs), len(self._checkpoints), setting.metrics)
        self._judged: dict[str, Array] = {}
        self._board = Board(setting.board, runs) if setting.board else None
        self._visited = 0
        self.due = self._next_due()

    def next_evaluation(self, clock: int) -> int:
        """The first step after `clock` at which the agent is judged."""
        every = self._setting.evaluate_every
        return (clock // every + 1) * every if every else _NEVER

    def visit(self, clock: int) -> None:
        """Look at the agent for all the checkpoints that the runs have newly reached."""
        reached = min(int(self._checkpoints.searchsorted(clock, "right")), len(self._checkpoints) - 1)
        new = slice(self._visited, reached)
        self._reports.add(self._player.agent.metrics(), new)
        if self._setting.evaluate_every:
            for checkpoint in range(self._visited, reached):
                if self._checkpoints[checkpoint] % self._setting.evaluate_every == 0:
                    self._keep_verdict(self._evaluate(int(self._checkpoints[checkpoint])), checkpoint)
        if self._board:
            self._scorer.flush()
            self._log(new, self._scorer.curves_at(new))
        self._visited = reached
        self.due = self._next_due()

    def finish(self, judged: Mapping[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
        """Visit the last checkpoint, where the agent was `judged`. Returns the curves, and each run's final values."""
        last = slice(self._visited, None)
        self._reports.add(self._player.agent.metrics(), last)
        self._judged = {name: curve for name, curve in self._judged.items() if name in judged}
        if self._setting.evaluate_every:
            self._keep_verdict(judged, -1)
        if self._board:
            final = {name: values[:, None] for name, values in judged.items()}
            self._log(last, self._scorer.curves_at(last) | final)
        means = {name: curve[:, -1].copy() for name, curve in self.step_means.curves.items()}
        return self._curves(), means | self._reports.latest

    def snapshot(self) -> object:
        """What it has seen, as plain data."""
        curves = self._judged, self.step_means.curves, self._reports.curves
        return self._checkpoints, curves, self.step_means.totals, self._reports.latest

    def restore(self, snapshot: Any, clock: int) -> None:
        """Go on from that of a run which is as long or shorter."""
        steps, curves, self.step_means.totals, self._reports.latest = snapshot
        places = places_among(self._checkpoints, steps, clock)
        for own, kept in zip((self._judged, self.step_means.curves, self._reports.curves), curves, strict=True):
            for name, curve in kept.items():
                own[name] = np.full((len(self._runs), len(self._checkpoints)), np.nan)
                own[name][:, : len(places)] = curve[:, places]
        self._visited = self.step_means.reached = len(places)
        self.due = self._next_due()

    def close(self) -> None:
        """Close TensorBoard's files."""
        if self._board:
            self._board.close()

    def _next_due(self) -> int:
        return int(self._checkpoints[self._visited]) if self._visited < len(self._checkpoints) - 1 else _NEVER

    def _evaluate(self, step: int) -> dict[str, Array]:
        """Judge a stand-in as if the runs ended here. Nothing that it draws or remembers reaches the agent."""
        agent = self._player.agent
        restore_randomness = agent.kept_randomness()
        with borrowed_generators():
            player = replace(self._player, agent=agent.stand_in())
            verdict = judge(replace(self._setting, steps=step), player, self._runs)
        restore_randomness()
        return verdict.scores

    def _keep_verdict(self, scores: Mapping[str, Array], checkpoint: int) -> None:
        for name, values in scores.items():
            if name not in self._judged:
                self._judged[name] = np.full((len(self._runs), len(self._checkpoints)), np.nan)
            self._judged[name][:, checkpoint] = values

    def _curves(self) -> dict[str, Array]:
        return self._judged | self.step_means.curves | self._reports.curves

    def _log(self, checkpoints: slice, scored: dict[str, Array]) -> None:
        assert self._board is not None
        curves = scored | {name: curve[:, checkpoints] for name, curve in self._curves().items()}
        self._board.write(self._checkpoints[checkpoints], curves)
