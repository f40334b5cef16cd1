"""Writing manifests: describing an experiment, and deciding whether it may join what a folder already holds."""

import dataclasses
import functools
import math
import platform
import re
import sys
from collections.abc import Callable, Collection, Iterable
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, TypeVar

from woulda.errors import WouldaError
from woulda.experiments.results import paths
from woulda.experiments.results.blocks import missing
from woulda.experiments.results.cell import Cell, grouped, version
from woulda.experiments.results.manifest import (
    FORMAT,
    CellNote,
    Declaration,
    Declared,
    Manifest,
    Notes,
    ProblemFacts,
    TuningChoice,
)
from woulda.experiments.results.store import DamagedFile, Folder

if TYPE_CHECKING:
    from woulda.experiments.play import Setting

_LIBRARIES = ("woulda", "numpy", "numba", "scipy", "gymnasium", "polars")
_SHARED_BY_RIVALS = ("problem's model", "steps", "seed", "delay", "batch", "version of woulda")
_WITH_PATHS = ("problem", "agent", "model", "logs")  # of a recipe
_EXTENDED = re.compile(r" \(runs=\d+\)$")  # ends the problem's title where a cell failed to grow
_OPTIMA = ("observational", "interventional", "counterfactual")

Titles = tuple[str, str]  # a cell's `titles`
_Note = TypeVar("_Note", CellNote, TuningChoice)


def describe(
    cells: list[Cell], notes: Notes, declared: Declared, known: dict[str, ProblemFacts] | None = None
) -> Manifest:
    """The manifest of some cells. `known` holds the facts of problems that were loaded from a folder."""
    problems = facts_of(cells, known)
    libraries = [*_LIBRARIES, *(name for name in ("torch", "stable_baselines3", "sb3_contrib") if name in sys.modules)]
    versions = {name: version(name) for name in libraries} | {"python": platform.python_version()}
    return Manifest(
        format=FORMAT,
        notes=notes,
        cells=[cell.stored() for cell in cells],
        problems=problems,
        declared=declared,
        versions=versions,
    )


def facts_of(cells: list[Cell], known: dict[str, ProblemFacts] | None = None) -> dict[str, ProblemFacts]:
    """The facts of their problems, by hash."""
    problems: dict[str, ProblemFacts] = {}
    for cell in cells:
        key = cell.recipe.problem_hash
        if key not in problems:
            problems[key] = _facts(cell.setting) if cell.setting else (known or {})[key]
    return problems


def _facts(setting: "Setting") -> ProblemFacts:
    """Where each run has an instance of its own, the graph is the first one's, and there are no optima to give."""
    problem = setting.problem

    def number(value: float) -> float | None:
        return value if math.isfinite(value) and not setting.instances else None

    optimum = problem.optimum
    fitted = problem.scm and problem.scm.fitted
    return ProblemFacts(
        name=paths.scrubbed(problem.name),
        graph="" if problem.scm is None else str(problem.scm.graph),
        optima={name: number(getattr(optimum, name)) for name in _OPTIMA},
        optimum_kind=optimum.kind,
        random_value=number(problem.random_value),
        fitted_rows=fitted.rows if fitted else None,
        optimum_stderr=number(optimum.stderr) if fitted and optimum.kind != "unavailable" else None,
    )


def baselines(cells: list[Cell]) -> dict[str, str]:
    """The title of each problem's first agent."""
    return dict(cell.titles for cell in reversed(cells))


def opened(manifest: Manifest, folder: Path) -> Manifest:
    """A folder's manifest with its files located. What an earlier version wrote loses the author's folders too."""
    manifest = _with_recipes(manifest, lambda text: paths.located(text, folder))
    if manifest.declared:
        return manifest
    notes = manifest.notes.model_dump()
    notes["experiments"] = paths.in_texts(notes["experiments"], _file_name)
    if notes["name"].endswith(" on the suite") and notes["description"].startswith("The woulda suite"):
        parts = notes["experiments"][-1].get("parts", [])
        notes["capabilities"] = {part["description"]: [one["label"] for one in part["problems"]] for part in parts}
    cells = [dataclasses.replace(cell, **paths.in_texts(cell.position(), paths.scrubbed)) for cell in manifest.cells]
    return manifest.model_copy(update={"notes": Notes(**paths.in_texts(notes, paths.scrubbed)), "cells": cells})


def _file_name(text: str) -> str:
    return PureWindowsPath(text).name if paths.is_absolute(text) else text  # It knows both kinds of slash.


def _with_recipes(manifest: Manifest, change: Callable[[str], str]) -> Manifest:
    """The manifest with a change to each text of its recipes that may be a path."""
    change = functools.cache(change)
    cells = []
    for cell in manifest.cells:
        recipe = cell.recipe
        forms = {key: paths.in_texts(getattr(recipe, key), change) for key in _WITH_PATHS}
        tasks = [
            task.model_copy(update={"problem": paths.in_texts(task.problem, change)}) for task in recipe.curriculum
        ]
        cells.append(dataclasses.replace(cell, recipe=recipe.model_copy(update=forms | {"curriculum": tasks})))
    return manifest.model_copy(update={"cells": cells})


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
        self._stored: list[Cell] = []
        self._dropped: set[str] = set()  # the titles of the problems that lost cells to a clash
        self.shorter: dict[Titles, Cell] = {}  # the old cells whose runs are only made longer
        self.kept: dict[Titles, Cell] = {}  # the old cells with finished runs, as far as they are to stay
        if self._old:
            self._old = opened(self._old, folder.path)
            failed = {(note.problem, note.agent) for note in self._old.notes.failures}
            self._stored = list(map(Cell.restore, self._old.cells))
            self.kept = {
                cell.titles: cell for cell in self._stored if folder.finished(cell) and cell.titles not in failed
            }

    def admit(self, cells: list[Cell]) -> None:
        """Refuse new cells whose hashes clash with old ones, or with `replace`, drop those."""
        self.shorter = {cell.titles: old for cell in cells if (old := self.kept.get(cell.titles)) and _grows(old, cell)}
        clashes = _clashes(self.kept, cells) if cells else {}
        clashes = {key: reason for key, reason in clashes.items() if key not in self.shorter}
        if clashes and not self._replace:
            raise refusal(self._folder, next(iter(clashes.values())))
        if clashes:
            self._folder.discard_plot()
        self._dropped = {problem for problem, _ in clashes}
        self.kept = {key: cell for key, cell in self.kept.items() if key not in clashes and key not in self.shorter}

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

    def merged(self, cells: list[Cell], notes: Notes, declared: Declared) -> Manifest:
        """The folder's manifest once these cells have joined it, as it is saved."""
        manifest = self._grown(self._old, cells, notes, declared) if self._old else describe(cells, notes, declared)
        return _with_recipes(manifest, lambda text: paths.stored(text, self._folder.path))

    def _grown(self, old: Manifest, cells: list[Cell], notes: Notes, declared: Declared) -> Manifest:
        new = {cell.titles: cell for cell in cells}
        others = {key: cell for key, cell in self.kept.items() if key not in new or cell.runs > new[key].runs}
        earlier = others.keys() - new
        held = list((new | others).values())
        if earlier:  # The old cells keep their places, and each problem's cells stay together.
            places = {cell.titles: place for place, cell in enumerate(self._stored)}
            held.sort(key=lambda cell: places.get(cell.titles, len(places)))
            held = [cell for rivals in grouped(held, "problem_title").values() for cell in rivals]
        unchanged = self._unchanged_problems(held)
        asked = {*new, *map(_titles, notes.failures + notes.skipped)}
        asked |= {("", agent) for _, agent in asked}  # An agent that lacks its extra is noted with no problem.

        def carried(entries: list[_Note]) -> list[_Note]:
            return [entry for entry in entries if (entry.problem, entry.agent) in earlier]

        def standing(entries: list[CellNote]) -> list[CellNote]:
            return [entry for entry in entries if unchanged(_titles(entry)[0]) and _titles(entry) not in asked]

        failures = standing(old.notes.failures) + notes.failures
        known = {*new, *others, *map(_titles, failures)}
        first = baselines(self._stored) | old.notes.baselines
        published = [one for one in old.notes.published if earlier and one not in notes.published]
        changes = {
            "baselines": notes.baselines | dict(pair for pair in first.items() if pair in known and unchanged(pair[0])),
            "capabilities": notes.capabilities or (old.notes.capabilities if earlier else {}),
            "published": [one for one in published if one.agent not in grouped(cells, "agent")] + notes.published,
            "tuning": [one for one in carried(old.notes.tuning) if one not in notes.tuning] + notes.tuning,
            "unverified": carried(old.notes.unverified) + notes.unverified,
            "failures": failures,
            "skipped": standing(old.notes.skipped) + notes.skipped,
        }
        before = old.declared or Declared()
        parts = _narrowed(before.parts, earlier) + _narrowed(declared.parts, new)
        texts = before.models | declared.models
        both = Declared(parts=parts, models={name: texts[name] for part in parts for name in part.models})
        manifest = describe(held, notes.model_copy(update=changes), both, old.problems)
        versions = _joined(old.versions, manifest.versions) if self.kept or self.shorter else manifest.versions
        return manifest.model_copy(update={"seconds": old.seconds, "versions": versions})

    def _unchanged_problems(self, held: list[Cell]) -> Callable[[str], bool]:
        """Whether what was noted of a problem, by its title, still holds once the folder has just these cells."""
        then, now = grouped(self._stored, "problem_title"), grouped(held, "problem_title")
        same = {title for title in then.keys() & now if not _changes(then[title][0], now[title], _SHARED_BY_RIVALS)}
        same |= {problem for problem, _ in self.shorter}
        return lambda title: title in same if title in now else bool(same) and title not in self._dropped


def _joined(then: dict[str, str], now: dict[str, str]) -> dict[str, str]:
    """Each library with every version that may have played some of the runs.

    >>> _joined({"numpy": "2.3", "torch": "2.9"}, {"numpy": "2.4"})
    {'numpy': '2.3 and 2.4', 'torch': '2.9'}
    """
    both = {name: [*then.get(name, "").split(" and "), now.get(name, "")] for name in then | now}
    return {name: " and ".join(dict.fromkeys(filter(None, versions))) for name, versions in both.items()}


def _grows(old: Cell, new: Cell) -> bool:
    """Whether a cell has all of an old one's runs, and only makes them longer."""
    is_longer = old.steps < new.steps and old.runs <= new.runs
    return is_longer and old.recipe.key_of_any_length() == new.recipe.key_of_any_length()


def _titles(note: CellNote) -> Titles:
    return _EXTENDED.sub("", note.problem), note.agent


def _narrowed(declarations: list[Declaration], cells: Collection[Titles]) -> list[Declaration]:
    """Those that declare any of these cells, and without their others."""
    narrowed = (one.model_copy(update={"cells": [key for key in one.cells if key in cells]}) for one in declarations)
    return [one for one in narrowed if one.cells]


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
