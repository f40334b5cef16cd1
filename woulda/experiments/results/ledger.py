"""Writing manifests: describing an experiment, and deciding whether it may join what a folder already holds."""

import math
import platform
import sys
from collections.abc import Iterable
from pathlib import Path

from woulda.envs.problem import Problem
from woulda.errors import WouldaError
from woulda.experiments.results.cell import Cell, grouped, version
from woulda.experiments.results.manifest import FORMAT, Manifest, Notes, ProblemFacts
from woulda.experiments.results.store import Folder

_LIBRARIES = ("woulda", "numpy", "numba", "scipy", "gymnasium", "polars")
_SHARED_BY_RIVALS = ("problem's model", "steps", "seed", "version of woulda")
_OPTIMA = ("observational", "interventional", "counterfactual")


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


def _facts(problem: Problem) -> ProblemFacts:
    def number(value: float) -> float | None:
        return value if math.isfinite(value) else None

    return ProblemFacts(
        name=problem.name,
        graph="" if problem.simulator else str(problem.scm.graph),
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


def merged(folder: Folder, cells: list[Cell], notes: Notes, replace: bool) -> Manifest:
    """The folder's manifest once these cells have joined it. A folder only grows, unless `replace` is set."""
    old = folder.manifest()
    if old is None:
        return describe(cells, notes)
    failed = {(mishap.problem, mishap.agent) for mishap in old.notes.failures}
    stored = {(cell.contest, cell.entrant): cell for cell in map(Cell.restore, old.cells)}
    kept = {names: cell for names, cell in stored.items() if folder.finished(cell) and names not in failed}
    clashes = _clashes(kept, cells)
    if clashes and not replace:
        raise WouldaError(
            f"{folder.path} holds a different experiment: {next(iter(clashes.values()))}. "
            "Choose another folder, or drop the old results that differ with --replace (replace=True in Python)."
        )
    asked = {(cell.contest, cell.entrant): cell for cell in cells}
    others = {
        names: cell
        for names, cell in kept.items()
        if names not in clashes and (names not in asked or cell.runs > asked[names].runs)
    }
    if others:
        earlier = others.keys() - asked
        notes = notes.model_copy(
            update={
                "experiments": [one for one in old.notes.experiments if one not in notes.experiments]
                + notes.experiments,
                "tuning": [one for one in old.notes.tuning if (one.problem, one.agent) in earlier] + notes.tuning,
            }
        )
    manifest = describe(list((asked | others).values()), notes, old.problems)
    return manifest.model_copy(update={"seconds": old.seconds})


def _clashes(old: dict[tuple[str, str], Cell], cells: list[Cell]) -> dict[tuple[str, str], str]:
    """The old cells that cannot stand beside the new ones, with the reason for each."""
    by_names, by_contest = {(cell.contest, cell.entrant): cell for cell in cells}, grouped(cells, "contest")
    related = {cell.problem for cell in cells} & {cell.problem for cell in old.values()}
    doubtful = {kind: _without_match(old.values(), cells, kind) for kind in ("problem", "agent")}
    clashes = {}
    for names, cell in old.items():
        rivals = [by_names[names]] if names in by_names else by_contest.get(cell.contest, [])
        then, now = cell.recipe.identity(), [rival.recipe.identity() for rival in rivals]
        parts = then if names in by_names else _SHARED_BY_RIVALS
        if now and (changed := [part for part in parts if all(then[part] != one[part] for one in now)]):
            clashes[names] = f"for {cell.entrant!r} on {cell.contest!r}, the {' and the '.join(changed)} changed"
        elif not related:
            clashes[names] = f"it ran {cell.problem!r}, and shares no problem with this one"
        elif labels := [getattr(cell, kind) for kind in doubtful if getattr(cell, kind) in doubtful[kind]]:
            clashes[names] = f"{labels[0]!r} has changed, or keeps none of its old parameters to show that it has not"
    return clashes


def _without_match(old: Iterable[Cell], new: Iterable[Cell], kind: str) -> set[str]:
    """The labels of problems or agents that both sides use, though never for the same one.

    A sweep's points have hashes of their own, so only a point that they share can show that the file is unchanged.
    """
    then, now = ({(getattr(c, kind), getattr(c.recipe, f"{kind}_hash")) for c in cells} for cells in (old, new))
    return (dict(then).keys() & dict(now).keys()) - dict(then & now).keys()
