"""From an experiment to its measurements: spread it into cells, tune them, and play them into memory or a folder."""

import functools
import logging
import time
from pathlib import Path

from woulda.errors import WouldaError
from woulda.experiments.results import paths
from woulda.experiments.results.cell import Cell, titled
from woulda.experiments.results.ledger import Ledger, baselines
from woulda.experiments.results.manifest import CellNote, Declared, Notes, TuningChoice
from woulda.experiments.results.measurements import Measurements
from woulda.experiments.results.store import Folder, Store, locked, refuse_other_results
from woulda.experiments.runner.experiment import Experiment
from woulda.experiments.runner.grid import Grid, spread
from woulda.experiments.runner.tune import tune
from woulda.experiments.runner.verify import verify
from woulda.experiments.runner.workers import Failure, Workers

_log = logging.getLogger("woulda")


def execute(experiment: Experiment, workers: Workers, out: Path | None = None, replace: bool = False) -> Measurements:
    """Play an experiment, in memory or into the folder `out`."""
    grid = spread(experiment)
    if out is None:
        return _in_memory(experiment, grid, workers)
    with locked(out):
        refuse_other_results(out, "manifest.json")
        return _into_folder(experiment, grid, workers, Folder(out), replace)


def _in_memory(experiment: Experiment, grid: Grid, workers: Workers) -> Measurements:
    store = Store()
    choices, failures = tune(grid, store, lambda trials: workers.fill(store, trials, "Tuning"))
    failures |= workers.fill(store, _without(grid.cells, failures))
    _announce(failures, grid)
    failed = [_cell_note(cell, failure) for cell, failure in failures.items()]
    notes = functools.partial(_notes, experiment, grid, choices, failed, [])
    return Measurements(grid.cells, store, notes, failures, functools.partial(_declared, grid))


def _into_folder(experiment: Experiment, grid: Grid, workers: Workers, folder: Folder, replace: bool) -> Measurements:
    """The manifest is written before the blocks, so that a folder that is left unfinished can be opened."""
    started = time.perf_counter()
    ledger = Ledger(folder, replace)
    for file in folder.discard_damaged():
        _log.warning(f"{file} was damaged, and is deleted. The experiment that needs its runs plays them again.")

    def play_trials(trials: list[Cell]) -> dict[Cell, Failure]:
        failed = verify(workers, folder, trials, trials, replace).failures
        return failed | workers.fill(folder, _without(trials, failed), "Tuning")

    choices, failures = tune(grid, folder, play_trials)
    ready = _without(grid.cells, failures)
    shorter = _take_shorter(ledger, ready)
    ledger.admit(ready)
    verification = verify(workers, folder, ready, ledger.kept.values(), replace)
    ledger.drop(verification.doubts, spared=ready)
    failures |= verification.failures
    if shorter:  # Their manifest stands until the longer runs are all there.
        failures |= workers.fill(folder, _without(ready, failures))
        _refuse_to_lose(shorter, failures, folder)
        folder.discard_plot()
    earlier = ledger.earlier_runs()
    declared = _declared(grid)

    def notes() -> Notes:
        """A cell that is named among the failures counts as having no runs, so one that keeps some is retitled."""
        failed = [_cell_note(cell, failure, extended=cell.titles in earlier) for cell, failure in failures.items()]
        unverified = [cell.note(reason) for cell, reason in verification.unverified.items()]
        return _notes(experiment, grid, choices, failed, unverified)

    def listed() -> list[Cell]:
        """The cells for the manifest. One that failed to grow is left to the ledger, which has its earlier runs."""
        return [cell for cell in ready if cell not in failures or cell.titles not in earlier]

    folder.save_manifest(ledger.merged(listed(), notes(), declared))
    folder.discard_summary()
    failures |= workers.fill(folder, _without(ready, failures))

    for cell in failures:
        if cell.titles in earlier:
            ledger.kept[cell.titles].runs = earlier[cell.titles]
            _log.warning(f"{folder.path} keeps the {earlier[cell.titles]:,} earlier runs of {cell.title}.")
    manifest = ledger.merged(listed(), notes(), declared)
    manifest = manifest.model_copy(update={"seconds": round(manifest.seconds + time.perf_counter() - started, 3)})
    folder.save_manifest(manifest)
    folder.discard_checkpoints(spared=[*ready, *ledger.kept.values()])
    measured = Measurements(grid.cells, folder, notes, failures, lambda: declared)
    _write_summary(folder, measured, Measurements.of_manifest(manifest, folder))
    _announce(failures, grid)
    return measured


def _take_shorter(ledger: Ledger, cells: list[Cell]) -> dict[Cell, Cell]:
    """For each cell that only makes the runs of an old one longer, that one, which leaves the ledger."""
    shorter = {}
    for cell in cells:
        old = ledger.kept.get(cell.titles)
        is_longer = old and old.steps < cell.steps and old.runs <= cell.runs
        if old and is_longer and old.recipe.key_of_any_length() == cell.recipe.key_of_any_length():
            shorter[cell] = ledger.kept.pop(cell.titles)
    return shorter


def _refuse_to_lose(shorter: dict[Cell, Cell], failures: dict[Cell, Failure], folder: Folder) -> None:
    for cell, failure in failures.items():
        if cell in shorter:
            raise WouldaError(
                f"{folder.path} keeps its results of {shorter[cell].steps:,} steps, since {cell.title} failed in the "
                f"longer runs: {failure.reason}\n{failure.traceback}".strip()
            )


def _without(cells: list[Cell], failures: dict[Cell, Failure]) -> list[Cell]:
    return [cell for cell in cells if cell not in failures]


def _write_summary(folder: Folder, requested: Measurements, held: Measurements) -> None:
    from woulda._base.printing import export
    from woulda.experiments.results.tables import summary

    if [(cell.titles, cell.runs) for cell in requested.cells] == [(cell.titles, cell.runs) for cell in held.cells]:
        export(summary(requested), folder.path / "summary.csv")
    else:
        _log.warning(f"{folder.path} also holds earlier runs or agents. Its summary, plot and report cover them all.")
        export(summary(held), folder.path / "summary.csv")


def _announce(failures: dict[Cell, Failure], grid: Grid) -> None:
    """Tell each distinct exception once. If no cell is left, there are no results to return."""
    distinct: dict[Failure, list[Cell]] = {}
    for cell, failure in failures.items():
        distinct.setdefault(failure, []).append(cell)
    messages = []
    for failure, (first, *rest) in distinct.items():
        place = f"{first.agent_title!r} failed on {first.problem_title!r}"
        if rest:
            place += f" and in {len(rest)} more cells"
        messages.append(f"{place}: {failure.reason}\n{failure.traceback}".strip())
    if len(failures) == len(grid.cells):
        raise WouldaError("\n".join(messages[:5]))
    for message in messages:
        _log.error(message)


def _cell_note(cell: Cell, failure: Failure, extended: bool = False) -> CellNote:
    note = cell.note(failure.reason, failure.traceback)
    return note.model_copy(update={"problem": titled(note.problem, {"runs": cell.runs})}) if extended else note


def _notes(
    experiment: Experiment, grid: Grid, choices: list[TuningChoice], failed: list[CellNote], unverified: list[CellNote]
) -> Notes:
    """They name none of the author's folders."""
    notes = Notes(
        name=experiment.name,
        description=experiment.description,
        capabilities=experiment.capabilities,
        published=experiment.published,
        tuning=choices,
        skipped=grid.skipped,
        failures=failed,
        unverified=unverified,
    )
    scrubbed = paths.in_texts(notes.model_dump(), lambda text: paths.scrubbed(text, grid.root))
    return Notes(**scrubbed | {"baselines": baselines(grid.cells)})


def _declared(grid: Grid) -> Declared:
    from woulda.experiments.runner.declaring import declare

    return declare(grid)
