"""The scores of an experiment's cells, from which every table, plot and report is made."""

import functools
import logging
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from woulda._base.arrays import Array
from woulda._base.statistics import stderr
from woulda.errors import WouldaError, listing, printable, suggest
from woulda.experiments.results.blocks import Block, chain, missing
from woulda.experiments.results.cell import Cell, grouped, why_absent
from woulda.experiments.results.ledger import describe
from woulda.experiments.results.manifest import Manifest, Notes, Published
from woulda.experiments.results.store import Folder, Store

_SURE = 4  # standard errors below 0, from which a regret shows that the optimum is wrong
_NEGLIGIBLE = 0.01  # of the optimum's lead over random play, for each step

_log = logging.getLogger("woulda")


@dataclass(frozen=True)
class CellSummary:
    """How many `runs` a cell has finished, and each metric's mean and standard error.

    The `errors` include the `shared_errors`, which estimated means leave in all runs alike. `absent` and `concluded`
    are a block's.
    """

    runs: int
    means: dict[str, float]
    errors: dict[str, float]
    shared_errors: dict[str, float]
    absent: dict[str, str]
    concluded: dict[str, int]

    @classmethod
    def of(cls, block: Block) -> "CellSummary":
        means = {name: float(values.mean()) for name, values in block.finals.items()}
        shared = {name: float(block.shared_error(name)[-1]) for name in block.finals}
        errors = {name: math.hypot(stderr(values), shared[name]) for name, values in block.finals.items()}
        return cls(len(block.runs), means, errors, shared, block.absent, block.concluded)


class Measurements:
    """The `cells` that did not fail, and the store that holds their blocks. All else is worked out on first use."""

    def __init__(self, cells: list[Cell], store: Store, notes: Callable[[], Notes], failed: Collection[Cell]) -> None:
        self.cells = [cell for cell in cells if cell not in failed]
        self._planned = cells
        self._store = store
        self._notes = notes

    @classmethod
    def of_manifest(cls, manifest: Manifest, folder: Folder) -> "Measurements":
        """All that a folder holds."""
        cells = [Cell.restore(stored) for stored in manifest.cells]
        failures = {(note.problem, note.agent) for note in manifest.notes.failures}
        measured = cls(cells, folder, lambda: manifest.notes, {cell for cell in cells if cell.titles in failures})
        measured.manifest = manifest
        return measured

    @classmethod
    def load(cls, path: Path) -> "Measurements":
        """The same, from the folder's path, with a warning if it is unfinished."""
        folder = Folder(path)
        manifest = folder.manifest()
        if manifest is None:
            raise WouldaError(f"{path} has no manifest.json. Give the --out folder of a race between agents.")
        measured = cls.of_manifest(manifest, folder)
        unfinished = sum(any(missing(folder.finished(cell), cell.runs, cell.runs)) for cell in measured.cells)
        if unfinished:
            _log.warning(f"{unfinished} cells in {path} are unfinished, and show only the runs that they have so far.")
        return measured

    @functools.cached_property
    def notes(self) -> Notes:
        """What is known of the experiment besides its scores."""
        return self._notes()

    @functools.cached_property
    def manifest(self) -> Manifest:
        """The resolved experiment, its hashes and the libraries' versions."""
        return describe(self._planned, self.notes)

    @functools.cached_property
    def summaries(self) -> dict[Cell, CellSummary]:
        """The summary of each cell that has any runs. It warns of regrets that are known to be wrong."""
        found = {cell: CellSummary.of(block) for cell, block in self.scores()}
        for note in self.beaten_optima(found).values():
            _log.warning("%s", printable(note))
        return found

    def beaten_optima(self, summaries: dict[Cell, CellSummary]) -> dict[str, str]:
        """A sentence for each problem, by its title, on which an agent did clearly better than an estimated optimum."""
        notes = {}
        for cell, own in summaries.items():
            for name, steps in (("counterfactual_regret", cell.steps), ("simple_regret", 1)):
                lead = -own.means.get(name, 0.0)
                if lead <= 0 or lead <= _SURE * own.errors[name]:
                    continue
                facts = self.manifest.problems[cell.recipe.problem_hash]
                best, usual = facts.optima.get("counterfactual"), facts.random_value
                is_estimate = facts.optimum_kind not in ("exact", "local optimum")
                if is_estimate and best is not None and lead / steps > _NEGLIGIBLE * abs(best - (usual or 0)):
                    notes[cell.problem_title] = (
                        f"{cell.agent_title!r} beat the estimated optimum of {cell.problem_title!r}, so every regret "
                        "on that problem is too low. Compare rewards instead."
                    )
        return notes

    def scores(self, cells: list[Cell] | None = None) -> Iterator[tuple[Cell, Block]]:
        """Each cell with its scores. They are read one at a time, so that a large grid needs little memory."""
        for cell in self.cells if cells is None else cells:
            if block := self._store.scores(cell):
                yield cell, block

    def curves(self, by: str, per_run: bool, cells: list[Cell] | None = None) -> Iterator[tuple[Cell, Block]]:
        """Each cell with its curves by "step" or by "episode". It says so where some were not kept."""
        if by not in ("step", "episode"):
            raise WouldaError(f"Curves go by 'step' or by 'episode', not by {by!r:.60}.")
        fewest = math.inf
        for cell, whole in self.scores(cells):
            block = whole.along(by)
            if cell.steps and (block is None or (per_run and not block.kept_runs)):
                raise WouldaError(
                    f"The curves of {cell.title} were not kept {'for each run' if block else 'by episode'}: its folder "
                    "is of an older format, or its experiment has too many cells. Run it again, with fewer cells."
                )
            if cell.steps and block:
                if per_run and block.kept_runs < len(block.runs):
                    fewest = min(fewest, block.kept_runs)
                yield cell, block
        if fewest < math.inf:
            _log.warning(f"In some cells, only the first {fewest:,} runs have kept their own curves.")

    def played_with(self, cell: Cell, run: int) -> range | None:
        """The runs of the block that a run's scores come from, or None if it is not finished."""
        return next((runs for runs in chain(self._store.finished(cell), cell.runs) if run in runs), None)

    def finals_by_problem(
        self, metric: str | None, cells: list[Cell] | None = None
    ) -> Iterator[tuple[str, dict[Cell, Array]]]:
        """For each problem, at each point of the sweep: one metric, and its value in each run of each agent."""
        for rivals in grouped(cells or self.summaries, "problem_title").values():
            name = self.shared_metric(rivals, metric)
            yield name, {cell: block.finals[name] for cell, block in self.scores(rivals) if name in block.finals}

    def shared_metric(self, cells: list[Cell], metric: str | None) -> str:
        """The given metric, which some of these cells may lack, or else the headline of those that all have."""
        common = [name for name in self._metrics if all(name in self.summaries[cell].means for cell in cells)]
        chosen = [name for cell in cells for name in self.summaries[cell].means if name == cell.metric]
        name = metric or cells[0].headline(common + chosen)
        if name not in self._metrics:
            reason = why_absent(name, self.summaries[cells[0]].absent, cells[0].steps)
            raise WouldaError(f"These results have no metric {name!r}. {reason} They have {listing(self._metrics)}.")
        return name

    def shared_error(self, metric: str, *cells: Cell) -> float:
        """The standard error that estimated means leave in one cell's metric, or in the difference between two."""
        return math.hypot(*(self.summaries[cell].shared_errors[metric] for cell in cells))

    def published(self, cell: Cell) -> list[Published]:
        """The values that papers give for a cell."""
        return [
            entry
            for entry in self.notes.published
            if entry.agent == cell.agent
            and entry.problem in (None, cell.problem)
            and entry.sweep.get("steps", entry.steps) in (None, cell.steps)
            and all(entry.sweep.get(key, getattr(entry, key)) == value for key, value in cell.lateness.items())
            and all(cell.swept.get(key) == value for key, value in entry.sweep.items())
        ]

    def sources(self, cells: list[Cell]) -> list[str]:
        """Where the published values of some cells come from."""
        return list(dict.fromkeys(entry.source for cell in cells for entry in self.published(cell)))

    def matching(self, agent: str | None, problem: str | None) -> list[Cell]:
        """The cells with runs that a user names by label or by title. None names them all."""
        cells = list(self.summaries)
        for kind, given in (("problem", problem), ("agent", agent)):
            labels = grouped(cells, kind)
            cells = [cell for cell in cells if given in (None, getattr(cell, kind), getattr(cell, f"{kind}_title"))]
            if not cells:
                raise WouldaError(f"These results have no {kind} {given!r}. {suggest(given, labels)}")
        return cells

    def only_match(self, agent: str, problem: str | None) -> Cell:
        """The one cell that a user names."""
        cells = self.matching(agent, problem)
        for kind in ("problem", "agent"):
            titles = grouped(cells, f"{kind}_title")
            if len(titles) > 1:
                raise WouldaError(f"Several results match. Name the {kind} as one of {listing(titles)}.")
        return cells[0]

    @functools.cached_property
    def _metrics(self) -> list[str]:
        return list(dict.fromkeys(name for summary in self.summaries.values() for name in summary.means))
