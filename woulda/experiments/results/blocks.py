"""Blocks: the scores of consecutive runs of one cell.

A block keeps each run's final values, the moments of the curves, and the curves themselves of a cell's first runs.
"""

import io
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from woulda._base.arrays import Array
from woulda.experiments.metric_names import lacking_in_some
from woulda.experiments.results.moments import RunMoments

if TYPE_CHECKING:
    import polars as pl

    from woulda.experiments.play import Scores

_ABSENT = "absent:"  # starts the keys of a file's metadata that hold reasons
_CONCLUDED = "concluded:"  # and of those that count the runs with a conclusion
_EPISODE = "episode_"  # starts the names of the columns of curves by episode
_CURVES_OF_A_CELL = 2000  # runs whose own curves are kept
_CURVES_OF_AN_EXPERIMENT = 40_000


def runs_with_curves(cells: int) -> int:
    """How many of each cell's first runs keep their own curves, in an experiment of so many cells."""
    return min(_CURVES_OF_A_CELL, _CURVES_OF_AN_EXPERIMENT // max(cells, 1))


@dataclass(frozen=True)
class Block:
    """`finals` maps a metric to one value a run, and `curves` to its moments at the `checkpoints`.

    `errors` sums, over runs, the standard error that estimated means leave in a metric at each checkpoint. `absent`
    says why a metric is missing. `concluded` counts the runs in which the agent came to each conclusion.
    `kept` has the curves of its first runs, in pieces of `[run, checkpoint]`. Where there are episodes, `by_episode`
    has curves whose checkpoints count those.
    """

    runs: range
    checkpoints: Array
    finals: dict[str, Array]
    curves: dict[str, RunMoments]
    errors: dict[str, Array]
    absent: dict[str, str]
    concluded: Counter[str] = field(default_factory=Counter)
    kept: dict[str, list[Array]] = field(default_factory=dict)
    by_episode: "Block | None" = None

    @classmethod
    def of(cls, scores: "Scores", runs: range, kept: int = 0) -> "Block":
        """Reduce the curves of some runs. Those whose numbers are below `kept` keep their own too."""
        from woulda.experiments.results.reduction import moments_of

        count = max(kept - runs.start, 0)
        return cls(
            runs=runs,
            checkpoints=np.asarray(scores.checkpoints),
            finals=dict(scores.finals),
            curves={name: moments_of(rows) for name, rows in scores.curves.items()},
            errors={name: moments_of(rows).total for name, rows in scores.errors.items()},
            absent=scores.absent,
            concluded=scores.concluded,
            kept={name: [_first(rows, count)] for name, rows in scores.curves.items() if count},
            by_episode=cls.of(scores.by_episode, runs, kept) if scores.by_episode else None,
        )

    @property
    def kept_runs(self) -> int:
        """How many of its runs have their own curves."""
        return max((sum(map(len, pieces)) for pieces in self.kept.values()), default=0)

    def each_run(self, metric: str) -> Array:
        """Those curves of one metric, as `[run, checkpoint]`."""
        return np.concatenate(self.kept[metric])

    @property
    def numbers(self) -> int:
        """About how many it holds."""
        own = len(self.runs) * len(self.finals) + (2 + self.kept_runs) * len(self.checkpoints) * len(self.curves)
        return own + (self.by_episode.numbers if self.by_episode else 0)

    def along(self, axis: str) -> "Block | None":
        """The curves by "step" or by "episode", if there are any. Each step of a bandit is an episode."""
        has_episodes = "episode_return" in self.finals or "episode_return" in self.absent
        return self.by_episode if axis == "episode" and has_episodes else self

    def curve(self, metric: str) -> tuple[Array, Array]:
        """The mean and its standard error at each checkpoint. One run gives no error, which is NaN."""
        runs, total, squared_deviations = self.curves[metric]
        if runs == 1:
            return total, np.full_like(total, np.nan)
        variance_of_mean = squared_deviations / (runs * (runs - 1))
        return total / runs, np.sqrt(variance_of_mean + self.shared_error(metric) ** 2)

    def shared_error(self, metric: str) -> Array:
        """The standard error at each checkpoint that all runs share, so that more of them would not lessen it."""
        return self._error_sum(metric) / len(self.runs)

    def joined(self, later: "Block") -> "Block":
        """This block and the next as one, without the metrics that either lacks."""
        absent = lacking_in_some([self.finals, later.finals]) | self.absent | later.absent
        shared = [name for name in self.curves if name in later.curves]
        kept = {name: self.kept[name] for name in shared if self.kept}
        if self.kept_runs == len(self.runs) and later.kept:
            kept = {name: pieces + later.kept[name] for name, pieces in kept.items()}
        return Block(
            runs=range(self.runs.start, later.runs.stop),
            checkpoints=self.checkpoints,
            finals={
                name: np.concatenate([own, later.finals[name]])
                for name, own in self.finals.items()
                if name not in absent
            },
            curves={name: self.curves[name].merged(later.curves[name]) for name in shared},
            errors={name: self._error_sum(name) + later._error_sum(name) for name in self.errors | later.errors},
            absent=absent,
            concluded=self.concluded + later.concluded,
            kept=kept,
            by_episode=self.by_episode and later.by_episode and self.by_episode.joined(later.by_episode),
        )

    def to_parquet(self) -> bytes:
        """A table of fixed-size lists, with a row for each metric. docs/folders.md describes its columns."""
        import polars as pl

        metrics = list(self.finals)
        columns = {"metric": metrics, "final": np.array(list(self.finals.values()), float)} | self._columns(metrics)
        if self.by_episode:
            columns |= {_EPISODE + name: column for name, column in self.by_episode._columns(metrics).items()}
        reasons = {f"{_ABSENT}{name}": reason for name, reason in self.absent.items()}
        reasons |= {f"{_CONCLUDED}{sentence}": str(count) for sentence, count in sorted(self.concluded.items())}
        file = io.BytesIO()
        pl.DataFrame(columns).write_parquet(file, compression="lz4", statistics=False, metadata=reasons)
        return file.getvalue()

    def _columns(self, metrics: list[str]) -> dict[str, Any]:
        """Those of its curves, with zeros for a metric that has none."""
        zeros = np.zeros(len(self.checkpoints))
        curves = [self.curves.get(name, RunMoments(len(self.runs), zeros, zeros)) for name in metrics]
        columns = {
            "has_curve": [name in self.curves for name in metrics],
            "step": np.tile(self.checkpoints, (len(curves), 1)),
            "sum": np.array([moments.total for moments in curves]),
            "sum_of_squared_deviations": np.array([moments.squared_deviations for moments in curves]),
        }
        if self.errors:
            columns["sum_of_errors"] = np.array([self._error_sum(name) for name in metrics])
        if self.kept:
            each_run = np.zeros((len(metrics), self.kept_runs, len(zeros)))
            for name, pieces in self.kept.items():
                np.concatenate(pieces, out=each_run[metrics.index(name)])
            columns["each_run"] = each_run.reshape(len(metrics), -1)
        return columns

    @classmethod
    def read(cls, path: Path, runs: range) -> "Block":
        """The block that `to_parquet` wrote."""
        import polars as pl

        content = path.read_bytes()
        table = pl.read_parquet(content)
        finals = dict(zip(table["metric"], table["final"].to_numpy().reshape(len(table), len(runs)), strict=True))
        metadata = pl.read_parquet_metadata(content)
        absent = {key.removeprefix(_ABSENT): reason for key, reason in metadata.items() if key.startswith(_ABSENT)}
        concluded = {key.removeprefix(_CONCLUDED): int(n) for key, n in metadata.items() if key.startswith(_CONCLUDED)}
        by_episode = cls._of_columns(table, runs, _EPISODE) if f"{_EPISODE}step" in table.columns else None
        block = cls._of_columns(table, runs, "")
        return replace(block, finals=finals, absent=absent, concluded=Counter(concluded), by_episode=by_episode)

    @classmethod
    def _of_columns(cls, table: "pl.DataFrame", runs: range, prefix: str) -> "Block":
        """The curves alone. An older file has no squared deviations, so they come from its squares."""
        columns = {name.removeprefix(prefix): table[name] for name in table.columns if name.startswith(prefix)}
        metrics = table["metric"].to_list()
        rows = {metrics[row]: row for row, has_curve in enumerate(columns["has_curve"].to_list()) if has_curve}
        checkpoints = columns["step"].to_numpy()[0]
        totals = columns["sum"].to_numpy()
        if "sum_of_squared_deviations" in columns:
            squared_deviations = columns["sum_of_squared_deviations"].to_numpy()
        else:
            squared_deviations = np.maximum(columns["sum_of_squares"].to_numpy() - totals**2 / len(runs), 0)
        curves = {name: RunMoments(len(runs), totals[row], squared_deviations[row]) for name, row in rows.items()}
        errors = {}
        if "sum_of_errors" in columns:
            errors = dict(zip(metrics, columns["sum_of_errors"].to_numpy(), strict=True))
        kept = {}
        if "each_run" in columns:
            each_run = columns["each_run"].to_numpy().reshape(len(metrics), -1, len(checkpoints))
            kept = {name: [each_run[row]] for name, row in rows.items()}
        return cls(runs, checkpoints, {}, curves, errors, {}, kept=kept)

    def _error_sum(self, metric: str) -> Array:
        return self.errors.get(metric, np.zeros(len(self.checkpoints)))


def _first(rows: Array, count: int) -> Array:
    """So many rows, with no hold on the memory of the others."""
    return rows if count >= len(rows) else rows[:count].copy("K")


def pooled(blocks: list[Block]) -> Block:
    """One block from consecutive ones, cut where the tree cuts: at the run whose number ends in the most zero bits."""
    if len(blocks) == 1:
        return blocks[0]
    cut = max(range(1, len(blocks)), key=lambda index: _lowest_set_bit(blocks[index].runs.start))
    return pooled(blocks[:cut]).joined(pooled(blocks[cut:]))


def _lowest_set_bit(number: int) -> int:
    return number & -number


def chain(finished: Iterable[range], runs: int) -> list[range]:
    """Of the finished blocks, those that serve the first `runs` runs, in order and without overlap.

    >>> chain([range(8, 10), range(0, 8), range(8, 12), range(12, 20)], runs=16)
    [range(0, 8), range(8, 12)]
    """
    chosen: list[range] = []
    covered = 0
    for block in sorted(finished, key=lambda block: (block.start, -block.stop)):
        if block.start >= covered and block.stop <= runs:
            chosen.append(block)
            covered = block.stop
    return chosen


def missing(finished: Iterable[range], runs: int, size: int) -> Iterator[range]:
    """The blocks still to be played. They end at multiples of `size`.

    >>> list(missing([range(0, 3)], runs=10, size=4))
    [range(3, 4), range(4, 8), range(8, 10)]
    """
    start = 0
    for block in [*chain(finished, runs), range(runs, runs)]:
        while start < block.start:
            stop = min(block.start, (start // size + 1) * size)
            yield range(start, stop)
            start = stop
        start = block.stop
