"""A log by context and action: its steps, numbered by their own values, and the tables that estimators work from."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.rows import first_rows
from woulda.envs.logs.histories import Encoded
from woulda.envs.logs.log import LARGEST, Log, episodes_of
from woulda.envs.naming import next_column
from woulda.envs.situations import STEP
from woulda.envs.step import Step
from woulda.errors import WouldaError, whole

MAX_TABLE_ENTRIES = 400_000_000
ENDED, UNSEEN = -1, -2  # in place of a next state
_FEW_CELLS = 16


class Tabulation:
    """A log's `episodes`, in which an action is an index into `actions`, and an observation a row of `contexts`.

    A row's context is also called its `cell`. In a sequential log that is the state, and `next_obs` is the next one:
    ENDED after an ending, and UNSEEN where the log stops and does not show it. Where the log has a `horizon`, the step
    `t` is part of the state, and states are numbered in order of time.

    Tables have the `shape` (contexts, actions), and lie in memory one action after another, since sums over a short
    last axis are slow. `pair` is each row's place in that order.
    """

    def __init__(self, log: Log, context: Sequence[str]) -> None:
        self.log, self.sequential = log, log.sequential
        self.actions, action = columns.encode(log.table[log.action])
        self.episodes = episodes_of(log, action=action)
        if len(self.actions) > max(100, len(log) / 3):
            raise WouldaError(
                f"The action {log.action!r} has {len(self.actions):,} values in {len(log):,} rows, so few are ever "
                "repeated. Cut it into ranges with bins (--bins 5)."
            )
        columns.vet_labels(log.table[log.action], self.actions)
        self.horizon = log.horizon if self.sequential else 1
        for name in context:
            if name in log.table:
                columns.vet_text(log.table[name])
        states = self._states(context)
        rows, repeats = max(states.height, len(log)), _repeats(states)
        count, codes = columns.encode_rows(reversed(states.get_columns()), rows) if repeats else (rows, np.arange(rows))
        if count * len(self.actions) > MAX_TABLE_ENTRIES:
            raise WouldaError(
                f"{count:,} contexts times {len(self.actions):,} actions is above the limit of {MAX_TABLE_ENTRIES:,}. "
                "Round the context's numbers, or bin the action."
            )
        self.shape, self.cell = (count, len(self.actions)), codes[: len(log)]
        self.contexts = states[first_rows(codes, count)] if repeats and states.width else states
        self.pair = action * count + self.cell if count > 1 else action
        following = self._following(codes[len(log) :]) if self.sequential else None
        self.episodes = replace(self.episodes, steps=self.steps._replace(obs=self.cell, next_obs=following))

    @property
    def steps(self) -> Step:
        """The rows of the episodes."""
        return self.episodes.steps

    @property
    def encoded(self) -> dict[str, Encoded]:
        """The log's columns that it has coded."""
        contexts = {column.name: (column, self.cell) for column in self.contexts if column.name in self.log.table}
        return contexts | {self.log.action: (self.actions, self.steps.action)}

    @cached_property
    def counts(self) -> Array:
        """How many rows have each context and action."""
        return self.totals(None)

    def totals(self, terms: Array | None) -> Array:
        """The table of the sums of the rows' terms."""
        return np.bincount(self.pair, terms, self.shape[0] * self.shape[1]).reshape(self.shape, order="F")

    def at(self, table: Array) -> Array:
        """Each row's entry in a table, which may be one row that is broadcast to every context."""
        return np.asarray(table.ravel("F").take(self.pair) if table.strides[0] else table[0].take(self.steps.action))

    @cached_property
    def sizes(self) -> Array:
        """How many rows have each context."""
        return self.counts.sum(axis=1) if self.shape[0] <= _FEW_CELLS else np.bincount(self.cell, None, self.shape[0])

    @cached_property
    def tabular(self) -> bool:
        """Whether contexts repeat often enough to be estimated one by one."""
        if self.shape[0] <= _FEW_CELLS:
            return True
        if self.sequential or self.shape[0] == len(self.log):
            return self.shape[0] <= len(self.log) / 5
        return bool(self.sizes @ (self.sizes < 5 * self.shape[1]) <= 0.02 * len(self.log))

    def by_episode(self, terms: Array) -> Array:
        """The sum of the rows' terms in each episode."""
        return np.add.reduceat(terms, self.episodes.starts) if self.sequential else terms

    def running_product(self, factors: Array) -> Array:
        """For each row, the product of the factors of its episode so far."""
        if not self.sequential:
            return factors
        with np.errstate(divide="ignore"):
            logs, rows, left = np.log(factors), self.episodes.starts, self.episodes.lengths
        if left.max() > len(rows):  # loop over whichever are fewer: episodes or steps
            logs = np.concatenate([np.cumsum(part) for part in np.split(logs, rows[1:])])
        else:
            for step in range(1, int(left.max())):
                rows, left = rows[left > step] + 1, left[left > step]
                logs[rows] += logs[rows - 1]
        return np.asarray(np.exp(np.minimum(logs, np.log(LARGEST))))

    def at_end(self, running: Array) -> Array:
        """The value in each episode's last row."""
        return running[self.episodes.ends] if self.sequential else running

    def _following(self, shown: Array) -> Array:
        """Each row's next state, given those that the log shows after the episodes that were cut off."""
        following = np.roll(self.cell, -1)
        following[self.episodes.ends] = ENDED
        following[self.episodes.cut_off] = shown if len(shown) else UNSEEN if self.contexts.width else 0
        return following

    def _states(self, context: Sequence[str]) -> pl.DataFrame:
        """The context of every row, then what followed each episode that was cut off, if the log shows that."""
        log, names = self.log, [name for name in context if name in self.log.table]
        timed = (STEP in context and STEP not in names) or (self.sequential and self.horizon)
        steps = [pl.Series("(step)" if STEP in names else STEP, self.steps.t)] if timed else []
        states = pl.DataFrame([*log.table.select(names), *steps])
        if not (
            self.sequential and len(self.episodes.cut_off) and all(next_column(name) in log.table for name in names)
        ):
            return states
        following = [columns.named(log.table, next_column(name), "next context").alias(name) for name in names]
        following += [step + 1 for step in steps]
        return pl.concat(
            [states, pl.DataFrame([column[self.episodes.cut_off] for column in following])], how="vertical_relaxed"
        )


def _repeats(states: pl.DataFrame) -> bool:
    """Whether contexts repeat enough to be worth numbering, to judge from a sample."""
    sample = states[np.arange(0, states.height, 1 + states.height // 5_000)] if states.height > 1000 else ()
    return not any(column.n_unique() > max(0.95 * len(column), 1000) for column in sample)


def bin_edges(action: pl.Series, bins: int | Sequence[float]) -> Array:
    """The edges of `bins` ranges that hold equally many rows, or the given edges if they hold every row."""
    values = columns.floats(columns.numbers(action))
    if not isinstance(bins, Iterable) or isinstance(bins, str):
        edges = np.unique(np.quantile(values, np.linspace(0, 1, whole("bins", bins, 1000, 2) + 1), method="higher"))
        return edges if len(edges) > 1 else np.repeat(edges, 2)
    edges = np.asarray(bins, dtype=float)
    if len(edges) < 2 or not (np.diff(edges) > 0).all():
        raise WouldaError(f"The bins' edges {list(bins)} must rise. Give two or more, from the least to the greatest.")
    outside = pl.Series((values < edges[0]) | (values > edges[-1]))
    columns.refuse_cells(action, outside, f"That is outside the bins, {edges[0]:g} to {edges[-1]:g}. Widen them.")
    return edges


def binned(values: pl.Series, edges: Array) -> pl.Series:
    """The label of each number's range. A number outside all the ranges is its own label.

    >>> binned(pl.Series([2, 4, 9, 12]), np.array([2.0, 4.0, 9.0])).to_list()
    ['[2, 4)', '[4, 9]', '[4, 9]', '12']
    """
    number = values.cast(pl.Float64, strict=False).to_numpy()
    digits = next(d for d in range(4, 18) if len({f"{edge:.{d}g}" for edge in edges}) == len(set(edges)))
    shown = [f"{float(f'{edge:.{digits}g}'):.15g}" for edge in edges]
    labels = [f"[{low}, {high}{']' if high == shown[-1] else ')'}" for low, high in pairwise(shown)]
    inside = pl.Series(values.name, labels).gather(np.searchsorted(edges[1:-1], number, side="right"))
    return inside.zip_with(pl.Series((number >= edges[0]) & (number <= edges[-1])), values.cast(pl.String))
