"""Writing manifests: describing an experiment, and deciding whether it may join what a folder already holds."""

import math
import platform
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

from woulda.errors import WouldaError
from woulda.experiments.results.blocks import missing
from woulda.experiments.results.cell import Cell, grouped, version
from woulda.experiments.results.manifest import FORMAT, CellNote, Manifest, Notes, ProblemFacts, TuningChoice
from woulda.experiments.results.store import DamagedFile, Folder

if TYPE_CHECKING:
    from woulda.experiments.play import Setting

_LIBRARIES = ("woulda", "numpy", "numba", "scipy", "gymnasium", "polars")
_SHARED_BY_RIVALS = ("problem's model", "steps", "seed", "delay", "batch", "version of woulda")
_OPTIMA = ("observational", "interventional", "counterfactual")

Titles = tuple[str, str]  # a cell's `titles`
_Note = TypeVar("_Note", CellNote, TuningChoice)


def describe(cells: list[Cell], notes: Notes, known: dict[str, ProblemFacts] | None = None) -> Manifest:
    """The manifest of some cells. `known` holds the facts of problems that were loaded from a folder."""
    problems: dict[str, ProblemFacts] = {}
    for cell in cells:
        key = cell.recipe.problem_hash
        if key not in problems:
            problems[key] = _facts(cell.setting) if cell.setting else (known or {})[key]
    libraries = [*_LIBRARIES, *(name for name in ("torch", "stable_baselines3", "sb3_contrib") if name in sys.modules)]
    versions = {name: version(name) for name in libraries} | {"python": platform.python_version()}
    return Manifest(
        format=FORMAT, notes=notes, cells=[cell.stored() for cell in cells], problems=problems, versions=versions
    )


def _facts(setting: "Setting") -> ProblemFacts:
    """Where each run has an instance of its own, the graph is the first one's, and there are no optima to give."""
    problem = setting.problem

    def number(value: float) -> float | None:
        return value if math.isfinite(value) and not setting.instances else None

    optimum = problem.optimum
    fitted = problem.scm and problem.scm.fitted
    return ProblemFacts(
        name=problem.name,
        graph="" if problem.scm is None else str(problem.scm.graph),
        optima={name: number(getattr(optimum, name)) for name in _OPTIMA},
        optimum_kind=optimum.kind,
        random_value=number(problem.random_value),
        fitted_rows=fitted.rows if fitted else None,
        optimum_stderr=number(optimum.stderr) if fitted and optimum.kind != "unavailable" else None,
    )


def refusal(folder: Folder, difference: str) -> WouldaError:
    """The error for results that a new experiment would contradict."""
    return WouldaError(
        f"{folder.path} holds a different experiment: {difference}. "
        "Choose another folder, or drop the old results that differ with --replace (replace=True in Python)."
    )


class Ledger:
    """What a folder held when a command began. A folder only grows, unless `replace` is set."""

    def __init__(self, folder: Folder, replace: bool) -> None:
        self._folder = folder
        self._replace = replace
        try:
            self._old = folder.read_manifest()
        except DamagedFile:
            if not replace:
                raise
            self._old = None
        self.kept: dict[Titles, Cell] = {}  # the old cells with finished runs, as far as they are to stay
        if self._old:
            failed = {(note.problem, note.agent) for note in self._old.notes.failures}
            stored = map(Cell.restore, self._old.cells)
            self.kept = {cell.titles: cell for cell in stored if folder.finished(cell) and cell.titles not in failed}

    def admit(self, cells: list[Cell]) -> None:
        """Refuse new cells whose hashes clash with old ones, or with `replace`, drop those."""
        clashes = _clashes(self.kept, cells) if cells else {}
        if clashes and not self._replace:
            raise refusal(self._folder, next(iter(clashes.values())))
        if clashes:
            self._folder.discard_plot()
        self.kept = {key: cell for key, cell in self.kept.items() if key not in clashes}

    def drop(self, doubted: Callable[[Cell], bool], spared: list[Cell]) -> None:
        """Drop the old cells that have lost their blocks, and all that are `doubted` but the `spared`."""
        safe = {cell.titles for cell in spared}
        self.kept = {
            key: cell
            for key, cell in self.kept.items()
            if self._folder.finished(cell) and (key in safe or not doubted(cell))
        }

    def earlier_runs(self) -> dict[Titles, int]:
        """How many runs each old cell has finished, up to the first that is missing."""
        counts = {}
        for key, cell in self.kept.items():
            gap = next(missing(self._folder.finished(cell), cell.runs, cell.runs), None)
            counts[key] = cell.runs if gap is None else gap.start
        return {key: count for key, count in counts.items() if count}

    def merged(self, cells: list[Cell], notes: Notes) -> Manifest:
        """The folder's manifest once these cells have joined it."""
        if self._old is None:
            return describe(cells, notes)
        old = self._old
        new = {cell.titles: cell for cell in cells}
        others = {key: cell for key, cell in self.kept.items() if key not in new or cell.runs > new[key].runs}
        if others:
            earlier = others.keys() - new

            def carried(entries: list[_Note]) -> list[_Note]:
                return [entry for entry in entries if (entry.problem, entry.agent) in earlier]

            experiments = [one for one in old.notes.experiments if one not in notes.experiments]
            notes = notes.model_copy(
                update={
                    "experiments": experiments + notes.experiments,
                    "tuning": [one for one in carried(old.notes.tuning) if one not in notes.tuning] + notes.tuning,
                    "unverified": carried(old.notes.unverified) + notes.unverified,
                }
            )
        manifest = describe(list((new | others).values()), notes, old.problems)
        return manifest.model_copy(update={"seconds": old.seconds})


def _clashes(old: dict[Titles, Cell], cells: list[Cell]) -> dict[Titles, str]:
    """The old cells that cannot stand beside the new ones, with the reason for each."""
    by_titles = {cell.titles: cell for cell in cells}
    by_problem = grouped(cells, "problem_title")
    related = {cell.problem for cell in cells} & {cell.problem for cell in old.values()}
    doubtful = {kind: _without_match(old.values(), cells, kind) for kind in ("problem", "agent")}
    clashes = {}
    for titles, cell in old.items():
        if titles in by_titles:
            changed = _changes(cell, [by_titles[titles]], cell.recipe.identity())
        else:
            changed = _changes(cell, by_problem.get(cell.problem_title, []), _SHARED_BY_RIVALS)
        doubtful_labels = [getattr(cell, kind) for kind in doubtful if getattr(cell, kind) in doubtful[kind]]
        if changed:
            clashes[titles] = f"for {cell.title}, the {' and the '.join(changed)} changed"
        elif not related:
            clashes[titles] = f"it ran {cell.problem!r}, and shares no problem with this one"
        elif doubtful_labels:
            clashes[titles] = (
                f"{doubtful_labels[0]!r} has changed, or keeps none of its old parameters to show that it has not"
            )
    return clashes


def _changes(old: Cell, new: list[Cell], parts: Iterable[str]) -> list[str]:
    """Those parts of an old cell's identity in which all of some new cells differ from it."""
    if not new:
        return []
    then = old.recipe.identity()
    now = [cell.recipe.identity() for cell in new]
    changed = [part for part in parts if all(then[part] != identity[part] for identity in now)]
    if "version of woulda" in changed:  # Another version may hash and seed the same experiment otherwise.
        return ["version of woulda"]
    return changed


def _without_match(old: Iterable[Cell], new: Iterable[Cell], kind: str) -> set[str]:
    """The labels of problems or agents that both sides use, though never for the same one.

    A sweep's points have hashes of their own, so only a point that they share can show that the file is unchanged.
    """

    def labelled_hashes(cells: Iterable[Cell]) -> set[tuple[str, str]]:
        return {(getattr(cell, kind), getattr(cell.recipe, f"{kind}_hash")) for cell in cells}

    then, now = labelled_hashes(old), labelled_hashes(new)
    shared_labels = {label for label, _ in then} & {label for label, _ in now}
    return shared_labels - {label for label, _ in then & now}
