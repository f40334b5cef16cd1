"""A log by context and action: its steps, numbered by their own values, and the tables that estimators work from."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS
from woulda._base.rows import first_rows
from woulda.envs.logs.histories import Encoded
from woulda.envs.logs.log import LARGEST, Log, episodes_of
from woulda.envs.naming import next_column
from woulda.envs.observations import STEP
from woulda.envs.step import Step
from woulda.errors import WouldaError
from woulda.offline.estimation import POSITIVITY_TOLERANCE, table_fits
from woulda.offline.features import codes_of
from woulda.offline.overlap import independent_rows

_FEW_CONTEXTS = 16
_MOST_ENTRIES = MAX_OBJECTS // 100  # of an array in the context, each of which becomes a column
_NEGLIGIBLE_SHARE = 0.002  # of the rows


class Tabulation:
    """A log as `Episodes`, in which an action is an index into `actions`, and an observation a row of `contexts`.

    In a sequential log the context is the state. Where the log has a `horizon`, the step `t` is part of the state, and
    states that repeat are numbered in order of time.

    Attributes:
        shape: That of every table, (contexts, actions). Tables lie in memory one action after another, since sums over
            a short last axis are slow.
        context: Each row's context.
        pair: Each row's place in a table, in the order of memory.
        has_next: In a sequential log, whether each row has a next state in `steps.next_obs`. It has none after an
            ending, or where the log stops and does not show it.
    """

    def __init__(self, log: Log, context: Sequence[str], groups: Array | None = None) -> None:
        self.log = log
        self._groups = groups
        self.sequential = log.sequential
        self.horizon = log.horizon if self.sequential else 1
        self.actions, action = _coded_actions(log)
        self.episodes = episodes_of(log, action=action)
        self.contexts, codes = _coded_states(_by_entry(self._states(context)), len(log))
        count = max(self.contexts.height, 1)
        if not table_fits(count, len(self.actions)):
            raise WouldaError(
                f"{count:,} contexts times {len(self.actions):,} actions is too large a table. Round the context's "
                "numbers, or bin the action."
            )
        self.shape = count, len(self.actions)
        self.context = codes[: len(log)]
        self.pair = action * count + self.context if count > 1 else action
        next_obs = None
        if self.sequential:
            next_obs, self.has_next = self._next_states(shown=codes[len(log) :])
        self.episodes = replace(self.episodes, steps=self.steps._replace(obs=self.context, next_obs=next_obs))

    def column(self, name: str) -> pl.Series:
        """A column's value in each context. In `contexts`, an array has a column for each entry instead."""
        if name in self.contexts:
            return self.contexts[name]
        dtype = self.log.table.schema[name]
        assert isinstance(dtype, pl.Array)
        entries = self.contexts[_entry_names(name, dtype)].to_numpy()
        return pl.Series(name, entries.reshape(-1, *dtype.shape))

    @property
    def steps(self) -> Step:
        """The rows of the episodes."""
        return self.episodes.steps

    @property
    def has_cut_offs(self) -> bool:
        """Whether any episode stopped without terminating."""
        return self.sequential and len(self.episodes.cut_off) > 0

    @property
    def complete(self) -> Array:
        """Whether each row of a sequential log shows what followed it: a next state, or an ending."""
        return np.asarray(self.has_next | self.steps.terminated)

    @property
    def encoded(self) -> dict[str, Encoded]:
        """The log's columns that it has coded."""
        contexts = {column.name: (column, self.context) for column in self.contexts if column.name in self.log.table}
        return contexts | {self.log.action: (self.actions, self.steps.action)}

    @cached_property
    def counts(self) -> Array:
        """How many rows have each context and action."""
        return self.totals(None)

    @cached_property
    def sizes(self) -> Array:
        """How many rows have each context."""
        return np.bincount(self.context, minlength=self.shape[0])

    @cached_property
    def tabular(self) -> bool:
        """Whether contexts repeat often enough to be estimated one by one. A group with one action is one case."""
        contexts, actions = self.shape
        if contexts <= _FEW_CONTEXTS:
            return True
        if self.sequential:
            return contexts <= len(self.log) / 5
        cases = self.sizes
        if self._groups is not None:
            cases = np.bincount(self.context[independent_rows(self.steps.action, self._groups)], minlength=contexts)
        if self.sizes[cases < 5 * actions].sum() > 0.02 * len(self.log):
            return False
        # A few small cells that lack an action do so by chance, and a learner can fill them in.
        lacking = (self.sizes * (cases < 25 * actions)) @ (self.counts == 0) / len(self.log)
        return bool(self.log.propensity) or not _NEGLIGIBLE_SHARE < lacking.max() <= POSITIVITY_TOLERANCE

    def paying(self, rewards: Array) -> Self:
        """The same steps with other rewards."""
        other = copy.copy(self)
        other.episodes = replace(self.episodes, steps=self.steps._replace(reward=rewards))
        return other

    def totals(self, terms: Array | None) -> Array:
        """The table of the sums of the rows' terms."""
        contexts, actions = self.shape
        return np.bincount(self.pair, terms, contexts * actions).reshape(self.shape, order="F")

    def at(self, table: Array) -> Array:
        """Each row's entry in a table."""
        if is_one_row(table):
            return np.asarray(table[0].take(self.steps.action))
        return table.ravel("F").take(self.pair)

    def by_episode(self, terms: Array) -> Array:
        """The sum of the rows' terms in each episode."""
        return np.add.reduceat(terms, self.episodes.starts) if self.sequential else terms

    def to_go(self, terms: Array) -> Array:
        """For each row, the sum of the terms from there to the end of its episode."""
        later = np.cumsum(terms[::-1])[::-1]
        return np.asarray(later - np.append(later[self.episodes.starts[1:]], 0)[self.episodes.episode])

    def running_product(self, factors: Array) -> Array:
        """For each row, the product of the factors of its episode so far."""
        if not self.sequential:
            return factors
        with np.errstate(divide="ignore"):
            logarithms = np.log(factors)
        rows = self.episodes.starts
        lengths = self.episodes.lengths
        if lengths.max() > len(rows):  # Loop over whichever are fewer: episodes or steps.
            logarithms = np.concatenate([np.cumsum(part) for part in np.split(logarithms, rows[1:])])
        else:
            for step in range(1, int(lengths.max())):
                rows = rows[lengths > step] + 1
                lengths = lengths[lengths > step]
                logarithms[rows] += logarithms[rows - 1]
        return np.asarray(np.exp(np.minimum(logarithms, np.log(LARGEST))))

    def at_end(self, running: Array) -> Array:
        """The value in each episode's last row."""
        return running[self.episodes.ends] if self.sequential else running

    def _states(self, context: Sequence[str]) -> pl.DataFrame:
        """The context of every row, then what followed each episode that was cut off, if the log shows that."""
        table = self.log.table
        names = [name for name in context if name in table]
        for name in names:
            if not _holds_numbers(table[name]):
                columns.vet_text(table[name], missing=True)
        clock = []
        if (STEP in context and STEP not in names) or (self.sequential and self.horizon):
            clock.append(pl.Series("(step)" if STEP in names else STEP, self.steps.t))
        states = pl.DataFrame([*table.select(names), *clock])
        if not (self.has_cut_offs and all(next_column(name) in table for name in names)):
            return states
        for name in names:
            if not table[name].has_nulls():
                columns.filled(table[next_column(name)])
        following = [table[next_column(name)].alias(name) for name in names]
        following += [step + 1 for step in clock]
        shown = pl.DataFrame([column[self.episodes.cut_off] for column in following])
        return pl.concat([states, shown], how="vertical_relaxed")

    def _next_states(self, shown: Array) -> tuple[Array, Array]:
        """Each row's next state or 0, and whether it has one, given those `shown` after the cut-off episodes."""
        next_obs = np.roll(self.context, -1)
        next_obs[self.episodes.ends] = 0
        has_next = np.ones(len(next_obs), bool)
        has_next[self.episodes.ends] = False
        if len(shown):
            next_obs[self.episodes.cut_off] = shown
        if len(shown) or not self.contexts.width:  # With no context, there is only the state 0.
            has_next[self.episodes.cut_off] = True
        return next_obs, has_next


def is_one_row(table: Array) -> bool:
    """Whether a table is one row that is broadcast to every context, as a policy that reads no column gives."""
    return table.strides[0] == 0


def _coded_actions(log: Log) -> Encoded:
    actions, codes = columns.encode(log.table[log.action])
    if len(actions) > max(100, len(log) / 3):
        raise WouldaError(
            f"The action {log.action!r} has {len(actions):,} values in {len(log):,} rows, so few are ever repeated. "
            "Cut it into ranges with bins (--bins 5)."
        )
    columns.vet_labels(log.table[log.action], actions)
    return actions, codes


def _holds_numbers(column: pl.Series) -> bool:
    """Whether each cell is an array of numbers of one shape, as a vector observation is."""
    return column.dtype == pl.Array and not column.has_nulls() and column.head(1).to_numpy().dtype.kind in "biuf"


def _entry_names(name: str, dtype: pl.Array) -> list[str]:
    if math.prod(dtype.shape) > _MOST_ENTRIES:
        raise WouldaError(
            f"Column {name!r} holds arrays of {math.prod(dtype.shape):,} numbers, and a context may have "
            f"{_MOST_ENTRIES:,} in one column. Put a few features of them in columns, and name those as the context."
        )
    return [name + "".join(f"[{each}]" for each in place) for place in np.ndindex(dtype.shape)]


def _by_entry(states: pl.DataFrame) -> pl.DataFrame:
    """The table with a column for each entry of an array."""
    for column in states:
        if isinstance(column.dtype, pl.Array):
            names = _entry_names(column.name, column.dtype)
            entries = pl.DataFrame(columns.to_array(column).reshape(len(column), -1), names, orient="row")
            states = states.with_columns(entries.fill_nan(None)).drop(column.name)
    return states


def _coded_states(states: pl.DataFrame, rows: int) -> tuple[pl.DataFrame, Array]:
    """The distinct states, and each row's index among them. Where hardly any repeat, each row counts as distinct."""
    if not states.width:
        return states, np.zeros(rows, np.intp)
    sample = states[np.arange(0, states.height, 1 + states.height // 5_000)]
    if any(column.n_unique() > max(0.95 * len(column), 1000) for column in sample):
        return states, np.arange(states.height)
    whole = [pl.Series(codes_of(column)) if column.has_nulls() else column for column in states]
    count, codes = columns.encode_rows(reversed(whole), states.height)
    return states[first_rows(codes, count)], codes
