"""`woulda.run`: from an experiment to its results."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from woulda.errors import WouldaError
from woulda.experiments.results.cell import Cell, plain, titled
from woulda.experiments.results.ledger import Ledger, names, refuse_strangers, title
from woulda.experiments.results.manifest import Choice, Mishap, Notes
from woulda.experiments.results.results import Results
from woulda.experiments.results.store import Folder, Store, locked
from woulda.experiments.runner.experiment import Experiment
from woulda.experiments.runner.grid import Grid, spread
from woulda.experiments.runner.tune import tune
from woulda.experiments.runner.verify import VerifyingWorkers
from woulda.experiments.runner.workers import Failure, Workers

_log = logging.getLogger("woulda")


def run(
    problem: Any,
    agents: Any,
    runs: int = 100,
    steps: int = 1000,
    seed: int = 0,
    jobs: int | None = 1,
    *,
    logs: Any = None,
    model: Any = None,
    sweep: Mapping[str, Any] | None = None,
    tune: Mapping[str, Any] | None = None,
    metric: str | None = None,
    out: str | os.PathLike[str] | None = None,
    replace: bool = False,
    cluster: Any = None,
    progress: bool = True,
) -> Results:
    """Race agents on one problem or a list of them. Run k of every agent meets the same noise.

    A problem is a `Problem`, a path, a catalogue name, or a dict of `name`, `label` and parameters. An agent is a
    name, a class, `"module:Class"`, or a dict of `name`, `label` and options. `logs`, `model`, `sweep`, `tune` and
    `metric` mean what they do in an experiment file (docs/experiments.md).

    With `out`, results are kept in that folder as they come, and only what it lacks is computed; `replace` drops
    old results that differ, where otherwise they are an error, and those that cannot be verified (docs/folders.md).
    `jobs` local processes play (-1: one a core; None: as many as prove worthwhile), or a Dask `cluster`: an address,
    a cluster or a client. The results do not depend on who plays.

    >>> results = run("greedy-casino", ["natural"], runs=4, steps=100)
    >>> round(results.mean("natural", "counterfactual_regret"), 6)
    30.0
    """
    listed = list(agents) if isinstance(agents, Sequence) and not isinstance(agents, str) else [agents]
    optional = {"logs": logs, "model": model, "sweep": sweep, "tune": tune, "metric": metric}
    table = {"problem": problem, "agents": listed, "runs": runs, "steps": steps, "seed": seed}
    experiment = Experiment.parse(table | {key: value for key, value in optional.items() if value is not None})
    return conduct(experiment, Workers(jobs, cluster, progress), None if out is None else Path(out), replace)


def conduct(experiment: Experiment, workers: Workers, out: Path | None = None, replace: bool = False) -> Results:
    """Play an experiment, in memory or into the folder `out`."""
    grid = spread(experiment)
    if out is None:
        store = Store()
        choices, failures = tune(grid, store, workers) if grid.tuned else ([], {})
        failures |= workers.fill(store, [cell for cell in grid.cells if cell not in failures])
        _announce(failures, grid)
        return Results(grid.cells, store, lambda: _notes(experiment, grid, choices, failures), failures)
    with locked(out):
        refuse_strangers(out, "manifest.json")
        return _into_folder(experiment, grid, workers, Folder(out), replace)


def _into_folder(experiment: Experiment, grid: Grid, workers: Workers, folder: Folder, replace: bool) -> Results:
    started = time.perf_counter()
    ledger = Ledger(folder, replace)
    for file in folder.discard_damaged():
        _log.warning(f"{file} was damaged, and is deleted. The experiment that needs its runs plays them again.")
    verifying = VerifyingWorkers(**vars(workers), replace=replace)
    choices, failures = tune(grid, folder, verifying) if grid.tuned else ([], {})
    ready = [cell for cell in grid.cells if cell not in failures]
    ledger.admit(ready)
    verdict = verifying.verify(folder, ready, ledger.kept.values())
    ledger.drop(verdict.doubts, spared=ready)
    failures |= verdict.failures
    earlier = ledger.earlier_runs()

    def notes() -> Notes:
        """A cell that is named among the failures counts as having no runs, so one that keeps some is retitled."""
        mishaps = [_mishap(cell, why, extended=names(cell) in earlier) for cell, why in failures.items()]
        unverified = [Mishap(problem=c.contest, agent=c.entrant, reason=why) for c, why in verdict.unverified.items()]
        return _notes(experiment, grid, choices, {}).model_copy(update={"failures": mishaps, "unverified": unverified})

    def listed() -> list[Cell]:
        """The cells for the manifest. One that failed to grow is left to the ledger, which has its earlier runs."""
        return [cell for cell in ready if cell not in failures or names(cell) not in earlier]

    folder.save_manifest(ledger.merged(listed(), notes()))
    folder.discard_summary()
    failures |= workers.fill(folder, [cell for cell in ready if cell not in failures])

    for cell in failures:
        if names(cell) in earlier:
            ledger.kept[names(cell)].runs = earlier[names(cell)]
            _log.warning(f"{folder.path} keeps the {earlier[names(cell)]:,} earlier runs of {title(cell)}.")
    manifest = ledger.merged(listed(), notes())
    manifest = manifest.model_copy(update={"seconds": round(manifest.seconds + time.perf_counter() - started, 3)})
    folder.save_manifest(manifest)
    results = Results(grid.cells, folder, notes, failures)
    _write_summary(folder, results, Results.of_manifest(manifest, folder))
    _announce(failures, grid)
    return results


def _write_summary(folder: Folder, asked: Results, held: Results) -> None:
    if [(names(cell), cell.runs) for cell in asked.cells] == [(names(cell), cell.runs) for cell in held.cells]:
        asked.export(folder.path / "summary.csv")
    else:
        _log.warning(f"{folder.path} also holds earlier runs or agents. Its summary, plot and report cover them all.")
        held.export(folder.path / "summary.csv")


def _mishap(cell: Cell, failure: Failure, extended: bool = False) -> Mishap:
    problem = titled(cell.contest, {"runs": cell.runs}) if extended else cell.contest
    return Mishap(problem=problem, agent=cell.entrant, **failure._asdict())


def _announce(failures: dict[Cell, Failure], grid: Grid) -> None:
    """Tell each distinct exception once. If no cell is left, there are no results to return."""
    distinct: dict[Failure, list[Cell]] = {}
    for cell, failure in failures.items():
        distinct.setdefault(failure, []).append(cell)
    messages = [
        f"{first.entrant!r} failed on {first.contest!r}{f' and in {len(rest)} more cells' if rest else ''}: "
        f"{failure.reason}\n{failure.traceback}".strip()
        for failure, (first, *rest) in distinct.items()
    ]
    if len(failures) == len(grid.cells):
        raise WouldaError("\n".join(messages[:5]))
    for message in messages:
        _log.error(message)


def _notes(experiment: Experiment, grid: Grid, choices: list[Choice], failures: dict[Cell, Failure]) -> Notes:
    return Notes(
        name=experiment.name,
        description=experiment.description,
        experiments=[plain(experiment.declared)],
        published=experiment.published,
        tuning=choices,
        skipped=grid.skipped,
        failures=[_mishap(cell, why) for cell, why in failures.items()],
    )
