"""Choosing agents' options on noise that the reported runs never meet, with the same number of runs for each agent."""

import dataclasses
import logging

import numpy as np

from woulda.errors import WouldaError, listing
from woulda.experiments.results.cell import Cell, plain, sign, why_absent
from woulda.experiments.results.manifest import Choice
from woulda.experiments.results.store import Store
from woulda.experiments.runner.grid import Grid
from woulda.experiments.runner.workers import Failure, Workers

_TUNING_BIT = 1 << 30  # flipped in the seed

_log = logging.getLogger("woulda")


def tune(grid: Grid, store: Store, workers: Workers) -> tuple[list[Choice], dict[Cell, Failure]]:
    """Give each tuned cell its best candidate. A cell fails if any of its candidates raises an exception."""
    if untuned := dict.fromkeys(cell.agent for cell in grid.cells if cell not in grid.tuned):
        _log.warning(f"Not tuned: {listing(untuned)}. For a fair race, list the options of those that have some.")
    trials = {
        cell: [_trial(cell, options, tuning.budget // len(tuning.candidates)) for options in tuning.candidates]
        for cell, tuning in grid.tuned.items()
    }
    failed = workers.fill(store, [trial for tried in trials.values() for trial in tried], "Tuning")
    choices, failures = [], {}
    for cell, tried in trials.items():
        if failure := next((failed[trial] for trial in tried if trial in failed), None):
            failures[cell] = failure
        else:
            choices.append(_choose(cell, tried, store))
    return choices, failures


def _trial(cell: Cell, options: dict[str, object], runs: int) -> Cell:
    assert cell.setting is not None
    agent, seed = cell.setting.agent.with_options(**options), cell.setting.seed ^ _TUNING_BIT
    setting = dataclasses.replace(cell.setting, agent=agent, seed=seed)
    return dataclasses.replace(cell, varied=options, runs=runs, setting=setting)


def _choose(cell: Cell, tried: list[Cell], store: Store) -> Choice:
    blocks = [block for block in map(store.scores, tried) if block]
    metric = cell.metric or cell.headline(set.intersection(*(set(block.finals) for block in blocks)))
    for block in blocks:
        if metric not in block.finals:
            reason = why_absent(metric, block.absent)
            raise WouldaError(f"{cell.entrant!r} has no metric {metric!r} to be tuned by. {reason}")
    means = np.array([block.finals[metric].mean() for block in blocks])
    best = tried[int(np.argmax(sign(metric) * means))]
    assert cell.setting is not None and best.setting is not None
    cell.setting = dataclasses.replace(cell.setting, agent=best.setting.agent)
    return Choice(
        problem=cell.contest,
        agent=cell.entrant,
        chosen=plain(best.varied),
        metric=metric,
        seed=best.setting.seed,
        runs_each=best.runs,
        candidates=[plain(trial.varied) for trial in tried],
        means=means.tolist(),
    )
