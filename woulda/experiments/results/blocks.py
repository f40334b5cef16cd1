"""Blocks: the scores of consecutive runs of one cell.

A block keeps each run's final values, but only the sums of the curves, so its size does not grow with the steps.
The sums follow one fixed binary tree over the runs' numbers. Floating-point addition is not associative, and this is
what makes a curve the same to the last bit however the runs were cut into blocks.
"""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from woulda._base.arrays import Array

if TYPE_CHECKING:
    from woulda.experiments.play import Scores

_ABSENT = "absent:"  # starts the keys of a file's metadata that hold reasons


@dataclass(frozen=True)
class Block:
    """`finals` maps a metric to one value a run; `sums` maps it to the sum of its curves, and of their squares.

    `errors` sums, over runs, the standard error that estimated means leave in a metric at each checkpoint. `absent`
    says why a metric is missing.
    """

    runs: range
    checkpoints: Array
    finals: dict[str, Array]
    sums: dict[str, Array]
    errors: dict[str, Array]
    absent: dict[str, str]

    @classmethod
    def of(cls, scores: "Scores", runs: range) -> "Block":
        """Sum the curves of some runs."""
        sums = {name: np.array([_tree_sum(rows), _tree_sum(rows * rows)]) for name, rows in scores.curves.items()}
        errors = {name: _tree_sum(rows) for name, rows in scores.errors.items()}
        return cls(runs, np.asarray(scores.checkpoints), dict(scores.finals), sums, errors, scores.absent)

    def curve(self, metric: str) -> tuple[Array, Array]:
        """The mean and its standard error at each checkpoint."""
        runs = len(self.runs)
        mean, mean_square = self.sums[metric] / runs
        variance = np.maximum(mean_square - mean * mean, 0) / (runs - 1 or np.nan)
        return mean, np.sqrt(variance + self.shared_error(metric) ** 2)

    def shared_error(self, metric: str) -> Array:
        """The standard error at each checkpoint that all runs share, so that more of them would not lessen it."""
        return self.errors.get(metric, np.zeros(len(self.checkpoints))) / len(self.runs)

    def to_parquet(self) -> bytes:
        """A table of fixed-size lists, with a row for each metric."""
        import polars as pl

        sums = np.array([self.sums.get(name, np.zeros((2, len(self.checkpoints)))) for name in self.finals])
        columns = {
            "metric": list(self.finals),
            "final": np.array(list(self.finals.values()), float),
            "has_curve": [name in self.sums for name in self.finals],
            "step": np.tile(self.checkpoints, (len(sums), 1)),
            "sum": sums[:, 0],
            "sum_of_squares": sums[:, 1],
        }
        if self.errors:
            columns["sum_of_errors"] = np.array([self.errors.get(name, 0 * self.checkpoints) for name in self.finals])
        file, notes = io.BytesIO(), {f"{_ABSENT}{name}": reason for name, reason in self.absent.items()}
        pl.DataFrame(columns).write_parquet(file, compression="lz4", statistics=False, metadata=notes)
        return file.getvalue()

    @classmethod
    def read(cls, path: Path, runs: range) -> "Block":
        """The block that `to_parquet` wrote."""
        import polars as pl

        content = path.read_bytes()
        table, notes = pl.read_parquet(content), pl.read_parquet_metadata(content)
        metrics, finals = table["metric"].to_list(), table["final"].to_numpy().reshape(len(table), len(runs))
        sums = np.stack([table["sum"].to_numpy(), table["sum_of_squares"].to_numpy()], axis=1)
        curved = {
            name: own for name, own, kept in zip(metrics, sums, table["has_curve"].to_list(), strict=True) if kept
        }
        errors = {}
        if "sum_of_errors" in table.columns:
            errors = dict(zip(metrics, table["sum_of_errors"].to_numpy(), strict=True))
        absent = {key.removeprefix(_ABSENT): reason for key, reason in notes.items() if key.startswith(_ABSENT)}
        return cls(runs, table["step"].to_numpy()[0], dict(zip(metrics, finals, strict=True)), curved, errors, absent)


def _tree_sum(rows: Array) -> Array:
    while len(rows) > 1:
        pairs = rows[:-1:2] + rows[1::2]
        rows = np.concatenate([pairs, rows[-1:]]) if len(rows) % 2 else pairs
    return np.asarray(rows[0], dtype=float)


def pooled(blocks: list[Block]) -> Block:
    """One block from consecutive ones, cut where the tree cuts: at the run whose number ends in the most zero bits."""
    if len(blocks) == 1:
        return blocks[0]
    cut = max(range(1, len(blocks)), key=lambda index: blocks[index].runs.start & -blocks[index].runs.start)
    left, right = pooled(blocks[:cut]), pooled(blocks[cut:])
    absent, none = left.absent | right.absent, np.zeros(len(left.checkpoints))
    return Block(
        range(left.runs.start, right.runs.stop),
        left.checkpoints,
        {
            name: np.concatenate([values, right.finals[name]])
            for name, values in left.finals.items()
            if name not in absent
        },
        {name: sums + right.sums[name] for name, sums in left.sums.items() if name not in absent},
        {name: left.errors.get(name, none) + right.errors.get(name, none) for name in left.errors | right.errors},
        absent,
    )


def chain(finished: Iterable[range], runs: int) -> list[range]:
    """Of the finished blocks, those that serve the first `runs` runs, in order and without overlap.

    >>> chain([range(8, 10), range(0, 8), range(8, 12), range(12, 20)], runs=16)
    [range(0, 8), range(8, 12)]
    """
    chosen: list[range] = []
    for block in sorted(finished, key=lambda block: (block.start, -block.stop)):
        if block.start >= (chosen[-1].stop if chosen else 0) and block.stop <= runs:
            chosen.append(block)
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
