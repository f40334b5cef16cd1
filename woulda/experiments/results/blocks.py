"""Blocks: the scores of consecutive runs of one cell.

A block keeps each run's final values, but only the moments of the curves, so its size does not grow with the steps.
Moments are merged along one fixed binary tree over the runs' numbers. Floating-point addition is not associative, and
this is what makes a curve the same to the last bit however the runs were cut into blocks.
"""

import functools
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from woulda._base.arrays import Array

if TYPE_CHECKING:
    from woulda.experiments.play import Scores

_ABSENT = "absent:"  # starts the keys of a file's metadata that hold reasons
_CONCLUDED = "concluded:"  # and of those that count the runs with a conclusion


class RunMoments(NamedTuple):
    """Over some runs, at each checkpoint: the sum of their values, and of their squared deviations from their mean.

    Sums of plain squares would lose the variance to rounding where the mean is large.
    """

    runs: int
    total: Array
    squared_deviations: Array

    @classmethod
    def of(cls, rows: Array) -> "RunMoments":
        """The moments of one row a run. Neighbours are merged level by level, and an odd one out joins at the end."""
        level = cls(1, np.asarray(rows, float), np.broadcast_to(0.0, rows.shape))
        odd_ones = []
        while len(level.total) > 1:
            if len(level.total) % 2:
                odd_ones.append(level._rows(-1))
            level = level._rows(slice(0, -1, 2)).merged(level._rows(slice(1, None, 2)))
        return functools.reduce(lambda later, earlier: earlier.merged(later), [*odd_ones, level._rows(0)])

    def merged(self, other: "RunMoments") -> "RunMoments":
        """The moments of both sets of runs, by the pairwise formula of Chan, Golub and LeVeque (1979)."""
        runs = self.runs + other.runs
        # The squared gap between the two means, times n m / (n + m). In place, since short runs spend much time here.
        squared_deviations = self.total * (other.runs / self.runs)
        squared_deviations -= other.total
        squared_deviations *= squared_deviations
        squared_deviations *= self.runs / (other.runs * runs)
        if runs > 2:  # A single run has none of its own.
            squared_deviations += self.squared_deviations
            squared_deviations += other.squared_deviations
        return RunMoments(runs, self.total + other.total, squared_deviations)

    def _rows(self, index: int | slice) -> "RunMoments":
        return RunMoments(self.runs, self.total[index], self.squared_deviations[index])


@dataclass(frozen=True)
class Block:
    """`finals` maps a metric to one value a run, and `curves` to its moments at the `checkpoints`.

    `errors` sums, over runs, the standard error that estimated means leave in a metric at each checkpoint. `absent`
    says why a metric is missing. `concluded` counts the runs in which the agent came to each conclusion.
    """

    runs: range
    checkpoints: Array
    finals: dict[str, Array]
    curves: dict[str, RunMoments]
    errors: dict[str, Array]
    absent: dict[str, str]
    concluded: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, scores: "Scores", runs: range) -> "Block":
        """Reduce the curves of some runs."""
        curves = {name: RunMoments.of(rows) for name, rows in scores.curves.items()}
        errors = {name: RunMoments.of(rows).total for name, rows in scores.errors.items()}
        checkpoints = np.asarray(scores.checkpoints)
        return cls(runs, checkpoints, dict(scores.finals), curves, errors, scores.absent, scores.concluded)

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
        absent = self.absent | later.absent
        finals = {
            name: np.concatenate([own, later.finals[name]]) for name, own in self.finals.items() if name not in absent
        }
        curves = {name: own.merged(later.curves[name]) for name, own in self.curves.items() if name not in absent}
        errors = {name: self._error_sum(name) + later._error_sum(name) for name in self.errors | later.errors}
        runs = range(self.runs.start, later.runs.stop)
        return Block(runs, self.checkpoints, finals, curves, errors, absent, self.concluded + later.concluded)

    def to_parquet(self) -> bytes:
        """A table of fixed-size lists, with a row for each metric. docs/folders.md describes its columns."""
        import polars as pl

        zeros = np.zeros(len(self.checkpoints))
        curves = [self.curves.get(name, RunMoments(len(self.runs), zeros, zeros)) for name in self.finals]
        totals = np.array([moments.total for moments in curves])
        squared_deviations = np.array([moments.squared_deviations for moments in curves])
        columns = {
            "metric": list(self.finals),
            "final": np.array(list(self.finals.values()), float),
            "has_curve": [name in self.curves for name in self.finals],
            "step": np.tile(self.checkpoints, (len(curves), 1)),
            "sum": totals,
            "sum_of_squares": squared_deviations + totals**2 / len(self.runs),
            "sum_of_squared_deviations": squared_deviations,
        }
        if self.errors:
            columns["sum_of_errors"] = np.array([self._error_sum(name) for name in self.finals])
        reasons = {f"{_ABSENT}{name}": reason for name, reason in self.absent.items()}
        reasons |= {f"{_CONCLUDED}{sentence}": str(count) for sentence, count in sorted(self.concluded.items())}
        file = io.BytesIO()
        pl.DataFrame(columns).write_parquet(file, compression="lz4", statistics=False, metadata=reasons)
        return file.getvalue()

    @classmethod
    def read(cls, path: Path, runs: range) -> "Block":
        """The block that `to_parquet` wrote. An older file has no squared deviations, so they come from its squares."""
        import polars as pl

        content = path.read_bytes()
        table = pl.read_parquet(content)
        metrics = table["metric"].to_list()
        finals = dict(zip(metrics, table["final"].to_numpy().reshape(len(table), len(runs)), strict=True))
        totals = table["sum"].to_numpy()
        if "sum_of_squared_deviations" in table.columns:
            squared_deviations = table["sum_of_squared_deviations"].to_numpy()
        else:
            squared_deviations = np.maximum(table["sum_of_squares"].to_numpy() - totals**2 / len(runs), 0)
        curves = {
            metrics[row]: RunMoments(len(runs), totals[row], squared_deviations[row])
            for row, has_curve in enumerate(table["has_curve"].to_list())
            if has_curve
        }
        errors = {}
        if "sum_of_errors" in table.columns:
            errors = dict(zip(metrics, table["sum_of_errors"].to_numpy(), strict=True))
        metadata = pl.read_parquet_metadata(content)
        absent = {key.removeprefix(_ABSENT): reason for key, reason in metadata.items() if key.startswith(_ABSENT)}
        concluded = {key.removeprefix(_CONCLUDED): int(n) for key, n in metadata.items() if key.startswith(_CONCLUDED)}
        return cls(runs, table["step"].to_numpy()[0], finals, curves, errors, absent, Counter(concluded))

    def _error_sum(self, metric: str) -> Array:
        return self.errors.get(metric, np.zeros(len(self.checkpoints)))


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
