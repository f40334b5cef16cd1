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
from woulda.experiments.results.ledger import refusal, title
from woulda.experiments.results.manifest import Stretch
from woulda.experiments.results.store import Folder, Store
from woulda.experiments.runner import foreign
from woulda.experiments.runner.workers import Failure, Progress, Task, Workers

MAX_STRETCH_STEPS = 10_000  # of all its runs together
_ONE_RUN_IN = 20
_MOST_WARNINGS = 5

_log = logging.getLogger("woulda")


@dataclass
class Verdict:
    """What became of the cells that had runs to reuse."""

    verified: list[Cell] = field(default_factory=list)
    changed: list[Cell] = field(default_factory=list)
    unverified: dict[Cell, str] = field(default_factory=dict)  # with the reason
    failures: dict[Cell, Failure] = field(default_factory=dict)

    def doubts(self, old: Cell) -> bool:
        """Whether a stored cell may share what is behind a change, and no verified cell clears it."""
        if old.problem not in {cell.problem for cell in self.verified} and any(
            cell.problem == old.problem and foreign.of_problems(_setting(cell)) for cell in self.changed
        ):
            return True
        if any(cell.recipe.agent_hash == old.recipe.agent_hash for cell in self.verified):
            return False
        changed = [cell for cell in self.changed if _has_foreign_agent(_setting(cell))]
        return any(cell.agent == old.agent or _origin(cell) == _origin(old) for cell in changed)


def _origin(cell: Cell) -> str:
    """Where a user's agent comes from: its module, or else its class. A built-in agent counts by its label."""
    name = str(cell.recipe.agent["name"])
    return cell.agent if name in built_in() else name.rpartition(":")[0] or name


@dataclass(frozen=True)
class VerifyingWorkers(Workers):
    """Workers that reuse a folder's blocks only once they are verified. `replace` deletes those that are not."""

    replace: bool = False

    def fill(self, store: Store, cells: list[Cell], title: str = "Running") -> dict[Cell, Failure]:
        assert isinstance(store, Folder)
        failures = self.verify(store, cells, cells).failures
        return failures | super().fill(store, [cell for cell in cells if cell not in failures], title)

    def verify(self, folder: Folder, cells: list[Cell], protected: Iterable[Cell]) -> Verdict:
        """Check the cells that have blocks, and keep a stretch for those that are about to get their first.

        A change is an error if the blocks are those of a `protected` cell. Others are left over, and are deleted.
        """
        cells = [cell for cell in cells if _has_foreign_agent(_setting(cell)) or foreign.of_problems(_setting(cell))]
        verdict = self._judge(folder, [cell for cell in cells if folder.finished(cell)])
        keys = {cell.recipe.key() for cell in protected} if verdict.changed else set()
        for cell in verdict.changed:
            if cell.recipe.key() in keys and not self.replace:
                raise refusal(
                    folder,
                    f"{title(cell)} plays otherwise than it did, so its code, or a file or library that it uses, "
                    "has changed",
                )
        for cell in verdict.changed:
            folder.discard(cell)
        if self.replace:
            for cell in verdict.unverified:
                folder.discard(cell)
            verdict.unverified.clear()
        _announce(verdict.unverified)
        self._keep_stretches(folder, [cell for cell in cells if not folder.finished(cell)])
        return verdict

    def _judge(self, folder: Folder, cells: list[Cell]) -> Verdict:
        verdict = Verdict()
        stored = {cell: stretch for cell in cells if (stretch := folder.stretch(cell))}
        digests, verdict.failures = self._play(stored)
        for cell in cells:
            if cell in verdict.failures:
                continue
            if cell not in stored:
                verdict.unverified[cell] = "the folder has no stretch to compare with"
            elif digests[cell][0] == stored[cell].digest:
                verdict.verified.append(cell)
            elif digests[cell][0] == digests[cell][1]:
                verdict.changed.append(cell)
            else:
                verdict.unverified[cell] = (
                    "it plays differently each time, which happens if its draws do not all come from `rng`"
                )
        return verdict

    def _keep_stretches(self, folder: Folder, cells: list[Cell]) -> None:
        """A stretch that fails is not kept. If the cell's own runs fail too, they report it."""
        planned = {cell: _plan(cell) for cell in cells}
        digests, _ = self._play(planned)
        for cell in cells:
            folder.discard(cell)
        for cell, (digest,) in digests.items():
            folder.save_stretch(cell, planned[cell].model_copy(update={"digest": digest}))

    def _play(self, stretches: dict[Cell, Stretch]) -> tuple[dict[Cell, list[str]], dict[Cell, Failure]]:
        if not stretches:
            return {}, {}
        work = _Stretches(stretches)
        failures = self.do(work, "Checking")
        return work.digests, {work.cells[index]: failure for index, failure in failures.items()}


class _Stretches:
    """Each is one task, so it is played alike by any number of workers."""

    def __init__(self, stretches: dict[Cell, Stretch]) -> None:
        self.cells, self._stretches = list(stretches), stretches
        self.settings = [_shortened(_setting(cell), stretch.steps) for cell, stretch in stretches.items()]
        self.digests: dict[Cell, list[str]] = {}

    def tasks(self, workers: int) -> Iterator[Task]:
        for index, (cell, stretch) in enumerate(self._stretches.items()):
            if cell not in self.digests:
                yield Task(index, range(stretch.runs), functools.partial(_digests, stretch.digest))

    def keep(self, task: Task, outcome: list[str]) -> None:
        self.digests[self.cells[task.setting]] = outcome


def _plan(cell: Cell) -> Stretch:
    """Whole runs where they fit, so that the late steps and the final recommendations count too."""
    steps = min(cell.steps, MAX_STRETCH_STEPS)
    return Stretch(runs=min(math.ceil(cell.runs / _ONE_RUN_IN), MAX_STRETCH_STEPS // steps), steps=steps, digest="")


def _shortened(setting: Setting, steps: int) -> Setting:
    agent = setting.agent
    if agent.is_built_in and agent.options.get("save"):  # Only the cell's own runs are to leave their policies.
        agent = agent.with_options(save=None)
    return dataclasses.replace(setting, agent=agent, steps=steps)


def _digests(stored: str, setting: Setting, runs: range, progress: Progress) -> list[str]:
    """The stretch's digest, and if that is not the stored one, the digest of a second try."""
    first = _digest(play(setting, runs, progress))
    if not stored or first == stored:
        return [first]
    return [first, _digest(play(setting, runs, None))]


def _digest(scores: Scores) -> str:
    """Of single precision, so that another processor's last bits do not count, and with one NaN and one zero."""
    digest = hashlib.sha256()
    for metrics in (scores.finals, scores.curves):
        for name, values in sorted(metrics.items()):
            with np.errstate(over="ignore"):
                rounded = np.where(np.isnan(values), np.nan, values).astype("<f4") + 0
            digest.update(name.encode() + rounded.tobytes())
    return digest.hexdigest()[:16]


def _announce(unverified: dict[Cell, str]) -> None:
    for cell, reason in list(unverified.items())[:_MOST_WARNINGS]:
        _log.warning(
            f"The stored runs of {title(cell)} are kept, but cannot be verified: {reason}. "
            "To play them again, add --replace (replace=True in Python)."
        )
    if len(unverified) > _MOST_WARNINGS:
        _log.warning(f"The runs of {len(unverified) - _MOST_WARNINGS:,} more cells cannot be verified either.")


def _has_foreign_agent(setting: Setting) -> bool:
    return bool(foreign.of_agent(setting.agent) or setting.agent.file_hashes())


def _setting(cell: Cell) -> Setting:
    assert cell.setting is not None
    return cell.setting
