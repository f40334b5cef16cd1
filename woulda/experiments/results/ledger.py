"""Writing manifests: describing an experiment, and deciding whether it may join what a folder already holds."""

import math
import platform
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from woulda.envs.interface import BaseProblem
from woulda.errors import WouldaError
from woulda.experiments.results.blocks import missing
from woulda.experiments.results.cell import Cell, grouped, version
from woulda.experiments.results.manifest import FORMAT, Manifest, Notes, ProblemFacts
from woulda.experiments.results.store import DamagedFile, Folder

_LIBRARIES = ("woulda", "numpy", "numba", "scipy", "gymnasium", "polars")
_SHARED_BY_RIVALS = ("problem's model", "steps", "seed", "version of woulda")
_OPTIMA = ("observational", "interventional", "counterfactual")

Names = tuple[str, str]  # a cell's contest and entrant


def describe(cells: list[Cell], notes: Notes, known: dict[str, ProblemFacts] | None = None) -> Manifest:
    """The manifest of some cells. `known` holds the facts of problems that were loaded from a folder."""
    problems: dict[str, ProblemFacts] = {}
    for cell in cells:
        if (key := cell.recipe.problem_hash) not in problems:
            problems[key] = _facts(cell.setting.problem) if cell.setting else (known or {})[key]
    libraries = [*_LIBRARIES, *(name for name in ("torch", "stable_baselines3") if name in sys.modules)]
    versions = {name: version(name) for name in libraries} | {"python": platform.python_version()}
    return Manifest(
        format=FORMAT, notes=notes, cells=[cell.stored() for cell in cells], problems=problems, versions=versions
    )


def _facts(problem: BaseProblem) -> ProblemFacts:
    def number(value: float) -> float | None:
        return value if math.isfinite(value) else None

    return ProblemFacts(
        name=problem.name,
        graph="" if problem.scm is None else str(problem.scm.graph),
        optima={name: number(getattr(problem.optimum, name)) for name in _OPTIMA},
        optimum_kind=problem.optimum.kind,
        random_value=number(problem.random_value),
    )


def refuse_strangers(folder: Path, owner: str) -> None:
    """Refuse a folder that holds results, unless it also holds the file `owner`, which accounts for them."""
    if not (folder / owner).exists():
        for name in ("manifest.json", "study.json", "summary.csv", "plot.png"):
            if (folder / name).exists():
                raise WouldaError(f"{folder} already holds other results ({name}). Choose another folder.")


def refusal(folder: Folder, difference: str) -> WouldaError:
    """The error for results that a new experiment would contradict."""
    return WouldaError(
        f"{folder.path} holds a different experiment: {difference}. "
        "Choose another folder, or drop the old results that differ with --replace (replace=True in Python)."
    )


class Ledger:
    """What a folder held when a command began. A folder only grows, unless `replace` is set."""

    def __init__(self, folder: Folder, replace: bool) -> None:
        self._folder, self._replace = folder, replace
        try:
            self._old = folder.read_manifest()
        except DamagedFile:
            if not replace:
                raise
            self._old = None
        self.kept: dict[Names, Cell] = {}  # the old cells with finished runs, as far as they are to stay
        if self._old:
            failed = {(mishap.problem, mishap.agent) for mishap in self._old.notes.failures}
            stored = map(Cell.restore, self._old.cells)
            self.kept = {names(cell): cell for cell in stored if folder.finished(cell) and names(cell) not in failed}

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
        safe = set(map(names, spared))
        self.kept = {
            key: cell
            for key, cell in self.kept.items()
            if self._folder.finished(cell) and (key in safe or not doubted(cell))
        }

    def earlier_runs(self) -> dict[Names, int]:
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
        old, asked = self._old, {names(cell): cell for cell in cells}
        others = {key: cell for key, cell in self.kept.items() if key not in asked or cell.runs > asked[key].runs}
        if others:
            earlier = others.keys() - asked

            def carried(entries: list[Any]) -> list[Any]:
                return [entry for entry in entries if (entry.problem, entry.agent) in earlier]

            experiments = [one for one in old.notes.experiments if one not in notes.experiments]
            notes = notes.model_copy(
                update={
                    "experiments": experiments + notes.experiments,
                    "tuning": [one for one in carried(old.notes.tuning) if one not in notes.tuning] + notes.tuning,
                    "unverified": carried(old.notes.unverified) + notes.unverified,
                }
            )
        manifest = describe(list((asked | others).values()), notes, old.problems)
        return manifest.model_copy(update={"seconds": old.seconds})


def names(cell: Cell) -> Names:
    """What a folder knows a cell by."""
    return cell.contest, cell.entrant


def title(cell: Cell) -> str:
    """What a message calls a cell."""
    return f"{cell.entrant!r} on {cell.contest!r}"


def _clashes(old: dict[Names, Cell], cells: list[Cell]) -> dict[Names, str]:
    """The old cells that cannot stand beside the new ones, with the reason for each."""
    by_names, by_contest = {names(cell): cell for cell in cells}, grouped(cells, "contest")
    related = {cell.problem for cell in cells} & {cell.problem for cell in old.values()}
    doubtful = {kind: _without_match(old.values(), cells, kind) for kind in ("problem", "agent")}
    clashes = {}
    for key, cell in old.items():
        rivals = [by_names[key]] if key in by_names else by_contest.get(cell.contest, [])
        then, now = cell.recipe.identity(), [rival.recipe.identity() for rival in rivals]
        parts = then if key in by_names else _SHARED_BY_RIVALS
        if now and (changed := [part for part in parts if all(then[part] != one[part] for one in now)]):
            if "version of woulda" in changed:  # Another version may hash and seed the same experiment otherwise.
                changed = ["version of woulda"]
            clashes[key] = f"for {title(cell)}, the {' and the '.join(changed)} changed"
        elif not related:
            clashes[key] = f"it ran {cell.problem!r}, and shares no problem with this one"
        elif labels := [getattr(cell, kind) for kind in doubtful if getattr(cell, kind) in doubtful[kind]]:
            clashes[key] = f"{labels[0]!r} has changed, or keeps none of its old parameters to show that it has not"
    return clashes


def _without_match(old: Iterable[Cell], new: Iterable[Cell], kind: str) -> set[str]:
    """The labels of problems or agents that both sides use, though never for the same one.

    A sweep's points have hashes of their own, so only a point that they share can show that the file is unchanged.
    """
    then, now = ({(getattr(c, kind), getattr(c.recipe, f"{kind}_hash")) for c in cells} for cells in (old, new))
    return (dict(then).keys() & dict(now).keys()) - dict(then & now).keys()
