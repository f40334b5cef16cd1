"""Checking that a folder's runs belong to the code as it is now, since a hash cannot see all that code depends on.

Before the first block of a cell with foreign parts, a short stretch of it is played, and the folder keeps a digest of
its scores. Before the cell's blocks are reused, the stretch is played again.
"""

import dataclasses
import functools
import hashlib
import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from woulda.agents.registry import built_in
from woulda.experiments.play import Scores, Setting, play
from woulda.experiments.results.cell import Cell
from woulda.experiments.results.ledger import refusal
from woulda.experiments.results.manifest import Stretch
from woulda.experiments.results.store import Folder
from woulda.experiments.runner import foreign
from woulda.experiments.runner.workers import Failure, Progress, Task, Workers

_STRETCH_STEPS = 10_000  # of all its runs together
_ONE_RUN_IN = 20
_WARNINGS_SHOWN = 5

_log = logging.getLogger("woulda")


@dataclass
class Verification:
    """What became of the cells that had runs to reuse."""

    verified: list[Cell] = field(default_factory=list)
    changed: list[Cell] = field(default_factory=list)
    unverified: dict[Cell, str] = field(default_factory=dict)  # with the reason
    failures: dict[Cell, Failure] = field(default_factory=dict)

    def doubts(self, old: Cell) -> bool:
        """Whether a stored cell may share what is behind a change, and no verified cell clears it."""
        return self._doubts_problem(old) or self._doubts_agent(old)

    def _doubts_problem(self, old: Cell) -> bool:
        if any(cell.problem == old.problem for cell in self.verified):
            return False
        return any(cell.problem == old.problem and _has_foreign_problem(cell) for cell in self.changed)

    def _doubts_agent(self, old: Cell) -> bool:
        if any(cell.recipe.agent_hash == old.recipe.agent_hash for cell in self.verified):
            return False
        changed = [cell for cell in self.changed if _has_foreign_agent(cell)]
        return any(cell.agent == old.agent or _origin(cell) == _origin(old) for cell in changed)


def verify(
    workers: Workers, folder: Folder, cells: list[Cell], protected: Iterable[Cell], replace: bool
) -> Verification:
    """Check the cells that have blocks, and keep a stretch for those that are about to get their first.

    The blocks of a cell that has changed are deleted, but if they are those of a `protected` cell, that takes
    `replace`. It also deletes the blocks that cannot be verified.
    """
    cells = [cell for cell in cells if _has_foreign_agent(cell) or _has_foreign_problem(cell)]
    found = _compare_stretches(workers, folder, [cell for cell in cells if folder.finished(cell)])
    if found.changed and not replace:
        _refuse_changes(folder, found.changed, protected)
    for cell in found.changed:
        folder.discard(cell)
    if replace:
        for cell in found.unverified:
            folder.discard(cell)
        found.unverified.clear()
    _warn(found.unverified)
    _record_stretches(workers, folder, [cell for cell in cells if not folder.finished(cell)])
    return found


def _compare_stretches(workers: Workers, folder: Folder, cells: list[Cell]) -> Verification:
    stored = {cell: stretch for cell in cells if (stretch := folder.stretch(cell))}
    played = _Stretches(stored)
    found = Verification(failures=played.play(workers))
    for cell in cells:
        if cell in found.failures:
            continue
        if cell not in stored:
            found.unverified[cell] = "the folder has no stretch to compare with"
        elif played.digests[cell] is None:
            found.unverified[cell] = (
                "it plays differently each time, which happens if its draws do not all come from `rng`"
            )
        elif played.digests[cell] == stored[cell].digest:
            found.verified.append(cell)
        else:
            found.changed.append(cell)
    return found


def _record_stretches(workers: Workers, folder: Folder, cells: list[Cell]) -> None:
    """A stretch that fails is not kept. If the cell's own runs fail too, they report it."""
    planned = {cell: _planned_stretch(cell) for cell in cells}
    played = _Stretches(planned)
    played.play(workers)
    for cell in cells:
        folder.discard(cell)
    for cell, digest in played.digests.items():
        folder.save_stretch(cell, planned[cell].model_copy(update={"digest": digest}))


def _planned_stretch(cell: Cell) -> Stretch:
    """Whole runs where they fit, so that the late steps and the final recommendations count too."""
    steps = min(cell.steps, _STRETCH_STEPS)
    runs = min(math.ceil(cell.runs / _ONE_RUN_IN), _STRETCH_STEPS // max(steps, 1))
    return Stretch(runs=runs, steps=steps, digest="")


class _Stretches:
    """The workload of some stretches. Each is one task, so it is played alike by any number of workers."""

    def __init__(self, stretches: dict[Cell, Stretch]) -> None:
        self.cells = list(stretches)
        self.settings = [_shortened(cell.live_setting, stretch.steps) for cell, stretch in stretches.items()]
        self.digests: dict[Cell, str | None] = {}
        self._stretches = stretches

    def play(self, workers: Workers) -> dict[Cell, Failure]:
        """Fill in the `digests`, and return the cells that raised an exception. With none, no worker is started."""
        return workers.complete(self, "Checking") if self.cells else {}

    def tasks(self, workers: int) -> Iterator[Task]:
        for number, (cell, stretch) in enumerate(self._stretches.items()):
            if cell not in self.digests:
                yield Task(number, range(stretch.runs), functools.partial(_play_stretch, stretch.digest))

    def keep(self, task: Task, outcome: str | None) -> None:
        self.digests[self.cells[task.setting]] = outcome


def _shortened(setting: Setting, steps: int) -> Setting:
    agent = setting.agent
    if agent.is_built_in and agent.options.get("save"):  # Only the cell's own runs are to leave their policies.
        agent = agent.with_options(save=None)
    tasks = [task._replace(steps=min(task.steps, _STRETCH_STEPS)) for task in setting.curriculum]
    curriculum = tuple(task._replace(steps=task.rounded()) for task in tasks)
    return dataclasses.replace(setting, agent=agent, steps=steps, curriculum=curriculum, board=None)


def _play_stretch(stored: str, setting: Setting, runs: range, progress: Progress) -> str | None:
    """The stretch's digest. One that differs from a `stored` one is tried again, and is None if it does not repeat."""
    digest = _digest(play(setting, runs, progress))
    if stored and digest != stored and _digest(play(setting, runs, None)) != digest:
        return None
    return digest


def _digest(scores: Scores) -> str:
    """Of single precision, so that another processor's last bits do not count, and with one NaN and one zero."""
    digest = hashlib.sha256()
    for metrics in (scores.finals, scores.curves):
        for name, values in sorted(metrics.items()):
            with np.errstate(over="ignore"):
                rounded = np.where(np.isnan(values), np.nan, values).astype("<f4") + 0
            digest.update(name.encode() + rounded.tobytes())
    return digest.hexdigest()[:16]


def _refuse_changes(folder: Folder, changed: list[Cell], protected: Iterable[Cell]) -> None:
    keys = {cell.recipe.key() for cell in protected}
    for cell in changed:
        if cell.recipe.key() in keys:
            cause = "plays otherwise than it did, so its code, or a file or library that it uses, has changed"
            if cell.live_setting.agent.may_round_by_batch:
                cause += ", or it ran on hardware that rounds differently"
            raise refusal(folder, f"{cell.title} {cause}")


def _warn(unverified: dict[Cell, str]) -> None:
    for cell, reason in list(unverified.items())[:_WARNINGS_SHOWN]:
        _log.warning(
            f"The stored runs of {cell.title} are kept, but cannot be verified: {reason}. "
            "To play them again, add --replace (replace=True in Python)."
        )
    if len(unverified) > _WARNINGS_SHOWN:
        _log.warning(f"The runs of {len(unverified) - _WARNINGS_SHOWN:,} more cells cannot be verified either.")


def _origin(cell: Cell) -> str:
    """Where a user's agent comes from: its module, or else its class. A built-in agent counts by its label."""
    name = str(cell.recipe.agent["name"])
    if name in built_in():
        return cell.agent
    module, _, _ = name.rpartition(":")
    return module or name


def _has_foreign_agent(cell: Cell) -> bool:
    agent = cell.live_setting.agent
    return bool(foreign.of_agent(agent) or agent.file_hashes())


def _has_foreign_problem(cell: Cell) -> bool:
    return bool(foreign.of_problems(cell.live_setting))
