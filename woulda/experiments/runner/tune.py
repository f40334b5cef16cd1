"""Choosing agents' options on noise that the reported runs never meet, with the same number of runs for each agent."""

import dataclasses
import logging
from collections.abc import Callable

import numpy as np

from woulda.errors import WouldaError, listing
from woulda.experiments.results.cell import Cell, jsonable, sign, why_absent
from woulda.experiments.results.manifest import TuningChoice
from woulda.experiments.results.store import Store
from woulda.experiments.runner.grid import Grid
from woulda.experiments.runner.workers import Failure

_TUNING_BIT = 1 << 30  # flipped in the seed

_log = logging.getLogger("woulda")


def tune(
    grid: Grid, store: Store, play: Callable[[list[Cell]], dict[Cell, Failure]]
) -> tuple[list[TuningChoice], dict[Cell, Failure]]:
    """Give each tuned cell its best candidate. A cell fails if any of its candidates raises an exception.

    `play` plays some trials into the store, and returns those that failed.
    """
    if not grid.tuned:
        return [], {}
    untuned = dict.fromkeys(cell.agent for cell in grid.cells if cell not in grid.tuned)
    if untuned:
        _log.warning(f"Not tuned: {listing(untuned)}. For a fair race, list the options of those that have some.")
    trials = {
        cell: [_trial(cell, options, tuning.budget // len(tuning.candidates)) for options in tuning.candidates]
        for cell, tuning in grid.tuned.items()
    }
    failed = play([trial for tried in trials.values() for trial in tried])
    choices, failures = [], {}
    for cell, tried in trials.items():
        own_failures = [failed[trial] for trial in tried if trial in failed]
        if own_failures:
            failures[cell] = own_failures[0]
        else:
            choices.append(_choose(cell, tried, store))
    return choices, failures


def _trial(cell: Cell, options: dict[str, object], runs: int) -> Cell:
    setting = cell.live_setting
    agent = setting.agent.with_options(**options)
    setting = dataclasses.replace(
        setting, agent=agent, seed=setting.seed ^ _TUNING_BIT, board=None, evaluate_every=None
    )
    return dataclasses.replace(cell, varied=options, runs=runs, setting=setting)


def _choose(cell: Cell, tried: list[Cell], store: Store) -> TuningChoice:
    blocks = [block for block in map(store.scores, tried) if block]
    metric = cell.metric or cell.headline(set.intersection(*(set(block.finals) for block in blocks)))
    for block in blocks:
        if metric not in block.finals:
            reason = why_absent(metric, block.absent, cell.steps)
            raise WouldaError(f"{cell.agent_title!r} has no metric {metric!r} to be tuned by. {reason}")
    means = np.array([block.finals[metric].mean() for block in blocks])
    best = tried[int(np.argmax(sign(metric) * means))]
    cell.setting = dataclasses.replace(cell.live_setting, agent=best.live_setting.agent)
    return TuningChoice(
        problem=cell.problem_title,
        agent=cell.agent_title,
        chosen=jsonable(best.varied),
        metric=metric,
        seed=best.seed,
        runs_each=best.runs,
        candidates=[jsonable(trial.varied) for trial in tried],
        means=means.tolist(),
    )
