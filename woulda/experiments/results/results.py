"""`Results`: the tables, statistics and figures of an experiment, each built when it is asked for."""

import functools
import itertools
import logging
import math
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from woulda._base import statistics
from woulda._base.arrays import Array
from woulda._base.saving import write_whole
from woulda.errors import WouldaError, listing, printable, suggest
from woulda.experiments.results.blocks import Block, missing
from woulda.experiments.results.cell import Cell, grouped, sign, why_absent
from woulda.experiments.results.manifest import Manifest, Notes, Published
from woulda.experiments.results.store import Folder, Store

if TYPE_CHECKING:
    import polars as pl
    from matplotlib.figure import Figure

_ALSO_SHOWN = ("reward", "final_return", "success_rate")

_log = logging.getLogger("woulda")


class Means(NamedTuple):
    """How many runs a cell has finished, and each metric's mean and standard error.

    That includes the `shared_errors`, which estimated means leave in all runs alike. `absent` is a block's.
    """

    runs: int
    metrics: dict[str, tuple[float, float]]
    shared_errors: dict[str, float]
    absent: dict[str, str]

    @classmethod
    def of(cls, block: Block) -> "Means":
        shared = {name: float(block.shared_error(name)[-1]) for name in block.finals}
        metrics = {
            name: (float(values.mean()), math.hypot(statistics.stderr(values), shared[name]))
            for name, values in block.finals.items()
        }
        return cls(len(block.runs), metrics, shared, block.absent)


class Results:
    """What `woulda.run` measured. Tables are polars frames, and each swept parameter is a column of them.

    Where a method takes a `metric`, the default is each problem's headline: the experiment's `metric`, or else the
    regret that suits the problem's objective, or else its return. Intervals are at 95%.

    >>> import woulda
    >>> results = woulda.run("greedy-casino", ["thompson", "natural"], runs=20, steps=100)
    >>> results.summary().columns
    ['problem', 'agent', 'metric', 'mean', 'stderr', 'runs', 'steps']
    >>> results.ranking()["agent"].to_list()
    ['thompson', 'natural']
    """

    def __init__(self, cells: list[Cell], store: Store, notes: Callable[[], Notes], failed: Collection[Cell]) -> None:
        self._planned, self._store, self._notes = cells, store, notes
        self.cells = [cell for cell in cells if cell not in failed]

    @classmethod
    def of_manifest(cls, manifest: Manifest, folder: Folder) -> "Results":
        """All that a folder holds."""
        cells = [Cell.restore(stored) for stored in manifest.cells]
        names = {(mishap.problem, mishap.agent) for mishap in manifest.notes.failures}
        results = cls(cells, folder, lambda: manifest.notes, {c for c in cells if (c.contest, c.entrant) in names})
        results.manifest = manifest
        return results

    @functools.cached_property
    def notes(self) -> Notes:
        """The pairs that were `skipped`, the `failures` with their tracebacks, and the choices made by `tuning`."""
        return self._notes()

    @functools.cached_property
    def manifest(self) -> Manifest:
        """The resolved experiment, its hashes and the libraries' versions."""
        from woulda.experiments.results.ledger import describe

        return describe(self._planned, self.notes)

    def scores(self, cells: list[Cell] | None = None) -> Iterator[tuple[Cell, Block]]:
        """Each cell with its scores. They are read one at a time, so that a large grid needs little memory."""
        for cell in self.cells if cells is None else cells:
            if block := self._store.scores(cell):
                yield cell, block

    @functools.cached_property
    def means(self) -> dict[Cell, Means]:
        """The means of each cell that has any runs."""
        return {cell: Means.of(block) for cell, block in self.scores()}

    def contests(self, metric: str | None, cells: list[Cell] | None = None) -> Iterator[tuple[str, dict[Cell, Array]]]:
        """For each problem, at each point of the sweep: one metric, and its value in each run of each agent."""
        for rivals in grouped(cells or self.means, "contest").values():
            name = self.shared_metric(rivals, metric)
            yield name, {cell: block.finals[name] for cell, block in self.scores(rivals) if name in block.finals}

    def summary(self) -> "pl.DataFrame":
        """One row for each problem, agent and metric: the mean over runs, and its standard error."""
        return self._frame(
            [
                (cell, {"metric": metric, "mean": mean, "stderr": error, "runs": runs, "steps": cell.steps})
                for cell, (runs, metrics, *_) in self.means.items()
                for metric, (mean, error) in metrics.items()
            ],
            ["metric", "mean", "stderr", "runs", "steps"],
        )

    def mean(self, agent: str, metric: str | None = None, problem: str | None = None) -> float:
        """One number of the summary."""
        cell = self._cell(agent, problem)
        name, metrics = self.shared_metric([cell], metric), self.means[cell].metrics
        if name not in metrics:
            reason = why_absent(name, self.means[cell].absent)
            raise WouldaError(f"{agent!r} has no metric {name!r} on {cell.contest!r}. {reason}")
        return metrics[name][0]

    def per_run(self) -> "pl.DataFrame":
        """One row for each problem, agent, metric and run: its final `value`."""
        return self._stacked(
            (cell, {"metric": metric, "run": np.arange(len(values)), "value": values})
            for cell, block in self.scores()
            for metric, values in block.finals.items()
        )

    def curves(self) -> "pl.DataFrame":
        """One row for each problem, agent, metric and `step`, at up to 100 steps: the mean and its standard error.

        A curve over episodes starts once every run has finished one.
        """

        def piece(block: Block, metric: str) -> dict[str, Any]:
            mean, error = block.curve(metric)
            known = ~np.isnan(mean)
            return {"metric": metric, "step": block.checkpoints[known], "mean": mean[known], "stderr": error[known]}

        return self._stacked((cell, piece(block, metric)) for cell, block in self.scores() for metric in block.sums)

    def table(self, metric: str | None = None, cells: list[Cell] | None = None) -> "pl.DataFrame":
        """A table to read or print: one row a cell, with mean ± standard error, and any published value beside it."""
        from woulda._base.printing import frame, plus_minus

        rows = []
        for cell in cells or self.means:
            headline, metrics = self.shared_metric([cell], metric), self.means[cell].metrics
            if headline in metrics:
                row: dict[str, Any] = {"problem": cell.contest, "agent": cell.entrant}
                row[headline] = plus_minus(*metrics[headline])
                for entry in self.published(cell):
                    name = entry.metric or cell.headline(metrics)
                    if name in metrics:
                        column = "published" if name == headline else f"published {name}"
                        row |= {name: plus_minus(*metrics[name]), column: entry.value}
                rows.append(row | {name: plus_minus(*metrics[name]) for name in _ALSO_SHOWN if name in metrics})
        first = ["problem", "agent", *dict.fromkeys(list(row)[2] for row in rows)]
        return frame(rows, first + ["published"] * any("published" in row for row in rows))

    def published(self, cell: Cell) -> list[Published]:
        """The values that papers give for a cell."""
        swept = cell.sweep | cell.varied
        return [
            entry
            for entry in self.notes.published
            if entry.agent == cell.agent
            and entry.problem in (None, cell.problem)
            and entry.sweep.get("steps", entry.steps) in (None, cell.steps)
            and all(swept.get(key) == value for key, value in entry.sweep.items())
        ]

    def spread(self, metric: str | None = None) -> "pl.DataFrame":
        """How runs differ: the interquartile mean with its interval, the standard deviation, and quantiles."""
        return self._frame(
            [
                (cell, {"metric": name, **statistics.spread(values)})
                for name, finals in self.contests(metric)
                for cell, values in finals.items()
            ]
        )

    def compare(self, baseline: str, metric: str | None = None) -> "pl.DataFrame":
        """Each agent against a baseline, run by run on the same noise.

        `difference` is the agent's mean minus the baseline's, and `improvement` is the probability that one run of
        the agent is the better of the pair. Each has an interval.
        """
        bases = self._matching(baseline, None)
        if len(names := grouped(bases, "entrant")) > 1:
            raise WouldaError(f"Several results match. Name the baseline as one of {listing(names)}.")
        rows = []
        for name, finals in self.contests(metric):
            for base, (cell, values) in itertools.product(finals.keys() & bases, finals.items()):
                if cell is not base:
                    paired = statistics.paired(values, finals[base], sign(name), self.shared_error(name, cell, base))
                    rows.append((cell, {"baseline": base.entrant, "metric": name, **paired}))
        return self._frame(rows)

    def ranking(self, metric: str | None = None) -> "pl.DataFrame":
        """Agents from best to worst, by the share of rivals that each `beats` on a problem, averaged over problems."""
        from woulda._base.printing import frame

        shares = statistics.win_shares(
            statistics.Contest(
                {cell.entrant: sign(name) * values for cell, values in finals.items()},
                [self.shared_error(name, cell) for cell in finals],
                next(iter(finals)).seed,
            )
            for name, finals in self.contests(metric)
            if sign(name) and len(finals) > 1
        )
        rows = [{"agent": name, **share.columns("beats"), "problems": n} for name, (share, n) in shares.items()]
        return frame(sorted(rows, key=lambda row: -row["beats"]), ["agent", "beats", "beats_low", "beats_high"])

    def plot(self, metric: str | None = None, problem: str | None = None, against: str | None = None) -> "Figure":
        """A figure with a panel for each problem: curves, or final values `against` a swept parameter.

        A sweep is plotted against its first parameter; `against="step"` asks for its curves. Bands are 95% intervals.
        """
        from woulda.experiments.results.plots import plot

        return plot(self, self._matching(None, problem), metric, against)

    def trace(self, agent: str, run: int = 0, problem: str | None = None) -> "pl.DataFrame":
        """One run played again, with a row for each step. Hidden variables are included."""
        from woulda.experiments.play import trace
        from woulda.experiments.runner.grid import rebuild

        cell = self._cell(agent, problem)
        if not isinstance(run, int | np.integer) or not 0 <= run < cell.runs:
            raise WouldaError(f"There is no run {run!r}. The runs are numbered from 0 to {cell.runs - 1}.")
        steps = trace(cell.setting or rebuild(cell), int(run))
        kept = next(self.scores([cell]))[1].finals["reward"]
        if run < len(kept) and not math.isclose(steps["reward"].to_numpy().mean(), kept[run], abs_tol=1e-9):
            raise WouldaError(
                f"Run {run} of {cell.entrant!r} does not come out as it did. Its code or woulda has changed since, or "
                "it draws from another generator than the one it is given. Run the experiment again."
            )
        return steps

    def export(self, path: str | os.PathLike[str], table: "pl.DataFrame | None" = None) -> None:
        """Write a table as .csv, .md or .tex. By default CSV gets `summary()`, and the others `table()`."""
        from woulda._base.printing import export

        if table is None:
            table = self.summary() if Path(path).suffix.lower() == ".csv" else self.table()
        export(table, Path(path))

    def report(self, path: str | os.PathLike[str], metric: str | None = None) -> None:
        """Write one self-contained HTML page."""
        from woulda.experiments.report.page import page

        write_whole(Path(path), page(self, metric).encode())

    def shared_metric(self, cells: list[Cell], asked: str | None) -> str:
        """The metric asked for, which some of these cells may lack, or else the headline of those that all have."""
        common = [name for name in self._metrics if all(name in self.means[cell].metrics for cell in cells)]
        chosen = [name for cell in cells for name in self.means[cell].metrics if name == cell.metric]
        name = asked or cells[0].headline(common + chosen)
        if name not in self._metrics:
            reason = why_absent(name, self.means[cells[0]].absent)
            raise WouldaError(f"These results have no metric {name!r}. {reason} They have {listing(self._metrics)}.")
        return name

    def shared_error(self, metric: str, *cells: Cell) -> float:
        """The standard error that estimated means leave in one cell's metric, or in the difference between two."""
        return math.hypot(*(self.means[cell].shared_errors[metric] for cell in cells))

    def absences(self, cells: list[Cell] | None = None) -> list[str]:
        """A sentence for each reason why `table` lacks a metric that it would show."""
        lacking: dict[tuple[str, str], list[Cell]] = {}
        for cell in cells or self.means:
            means = self.means[cell]
            preferred = cell.headlines[: cell.headlines.index(cell.headline(means.metrics))]
            missed = [name for name in preferred if name in means.absent or name == cell.metric]
            missed += [name for name in _ALSO_SHOWN if name in means.absent]
            first_of_each: dict[str, str] = {}
            for name in missed:
                first_of_each.setdefault(why_absent(name, means.absent), name)
            for reason, name in first_of_each.items():
                lacking.setdefault((name, reason), []).append(cell)
        return [
            f"No {name} for {listing(grouped(own, 'agent'))} on {listing(grouped(own, 'problem'))}. {reason}"
            for (name, reason), own in lacking.items()
        ]

    def __repr__(self) -> str:
        from woulda._base.printing import to_terminal

        return "\n".join([to_terminal(self.table()), *map(printable, self.absences())])

    def _repr_html_(self) -> str:
        from woulda.experiments.report.page import notebook_view

        return notebook_view(self)

    @functools.cached_property
    def _metrics(self) -> list[str]:
        return list(dict.fromkeys(name for means in self.means.values() for name in means.metrics))

    def _matching(self, agent: str | None, problem: str | None) -> list[Cell]:
        cells = list(self.means)
        for kind, given, title in (("problem", problem, "contest"), ("agent", agent, "entrant")):
            known = grouped(cells, kind)
            cells = [cell for cell in cells if given in (None, getattr(cell, kind), getattr(cell, title))]
            if not cells:
                raise WouldaError(f"These results have no {kind} {given!r}. {suggest(given, known)}")
        return cells

    def _cell(self, agent: str, problem: str | None) -> Cell:
        cells = self._matching(agent, problem)
        for keyword, title in (("problem", "contest"), ("agent", "entrant")):
            if len(names := grouped(cells, title)) > 1:
                raise WouldaError(f"Several results match. Name the {keyword} as one of {listing(names)}.")
        return cells[0]

    def _frame(self, rows: list[tuple[Cell, dict[str, Any]]], columns: Collection[str] = ()) -> "pl.DataFrame":
        from woulda._base.printing import frame

        named = [{"problem": c.problem, "agent": c.agent, **row, **c.sweep, **c.varied} for c, row in rows]
        return frame(named, ["problem", "agent", *(columns or (rows[0][1] if rows else ()))])

    def _stacked(self, pieces: Iterator[tuple[Cell, dict[str, Any]]]) -> "pl.DataFrame":
        """Pieces that hold a metric's name and some arrays of one length, one below another."""
        import polars as pl

        cells, arrays = [], []
        for cell, piece in pieces:
            cells.append((cell, {"metric": piece.pop("metric")}))
            arrays.append(piece)
        if not arrays:
            return self._frame([], ["metric"])
        numbers = [pl.Series(key, np.concatenate([one[key] for one in arrays]), nan_to_null=True) for key in arrays[0]]
        names = self._frame(cells)[np.repeat(np.arange(len(cells)), [len(one[numbers[0].name]) for one in arrays])]
        return names[:, :3].hstack(numbers).hstack(names.get_columns()[3:])


def load(folder: str | os.PathLike[str]) -> Results:
    """Reopen the results that `woulda.run(..., out=folder)` or `woulda run --out` kept. It runs none of their code.

    >>> import tempfile, woulda
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     results = woulda.run("greedy-casino", ["random"], runs=4, steps=10, out=folder)
    ...     woulda.load(folder).summary().equals(results.summary())
    True
    """
    store = Folder(Path(folder))
    manifest = store.manifest()
    if manifest is None:
        raise WouldaError(f"{folder} has no manifest.json. Give the --out folder of a race between agents.")
    results = Results.of_manifest(manifest, store)
    if unfinished := sum(any(missing(store.finished(cell), cell.runs, cell.runs)) for cell in results.cells):
        _log.warning(f"{unfinished} cells in {folder} are unfinished, and show only the runs that they have so far.")
    return results
