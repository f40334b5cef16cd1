"""The one form of recorded steps: a rollout, offline data, an agent's own episodes, or a log that has been coded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from woulda._base.arrays import Array
from woulda.envs.step import Coded, Step


@dataclass(frozen=True, eq=False)
class Episodes:
    """Steps as flat arrays with one row a step, episode after episode, and numbered as agents get them.

    Attributes:
        steps: What was seen, done and earned. A field is None if it was not recorded.
        lengths: The number of rows of each episode.
        weight: How many times each row counts.
        natural: Whether each row's action came naturally, and so is evidence about its hidden causes.
        domain: The number of the population that each row comes from. The problem's own is 0.
        run: The place in its batch of the run that each row belongs to.
        runs: The size of that batch.
        propensity: The behaviour policy's probability of each row's action, if that is known.
        recorded: Further variables, by name.
        has_next: Whether each row's `next_obs` is known, or None if all are. Only a terminated step can lack it.
    """

    steps: Step
    lengths: Array
    weight: Array
    natural: Array
    domain: Array
    run: Array
    runs: int = 1
    propensity: Array | None = None
    recorded: Mapping[str, Array] = field(default_factory=dict)
    has_next: Array | None = None

    @classmethod
    def of(
        cls,
        steps: Step,
        lengths: Array | None = None,
        *,
        weight: ArrayLike = 1.0,
        natural: ArrayLike = False,
        domain: ArrayLike = 0,
        run: ArrayLike = 0,
        runs: int = 1,
        propensity: Array | None = None,
        recorded: Mapping[str, Array] | None = None,
    ) -> "Episodes":
        """Episodes from their steps. One value stands for all rows, and takes no memory.

        Args:
            steps: The rows.
            lengths: The number of rows of each episode. By default, one starts wherever `t` is 0.
            weight: How many times each row counts.
            natural: Whether its action came naturally.
            domain: The number of its population.
            run: Its run's place in the batch.
            runs: The size of the batch.
            propensity: The probability of its action.
            recorded: Further variables, by name.

        Returns:
            The episodes.
        """
        rows = len(steps.t)
        return cls(
            steps,
            np.diff(np.flatnonzero(steps.t == 0), append=rows) if lengths is None else lengths,
            weight=_for_each_row(weight, rows),
            natural=_for_each_row(natural, rows),
            domain=_for_each_row(domain, rows),
            run=_for_each_row(run, rows),
            runs=runs,
            propensity=propensity,
            recorded=recorded or {},
        )

    @property
    def count(self) -> int:
        """How many episodes there are."""
        return len(self.lengths)

    @property
    def rows(self) -> int:
        """How many steps there are."""
        return len(self.steps.t)

    @cached_property
    def starts(self) -> Array:
        """The first row of each episode."""
        return np.asarray(np.cumsum(self.lengths) - self.lengths)

    @cached_property
    def ends(self) -> Array:
        """The last row of each episode."""
        return np.asarray(self.starts + self.lengths - 1)

    @cached_property
    def episode(self) -> Array:
        """The episode of each row, from 0."""
        return np.repeat(np.arange(self.count), self.lengths)

    @cached_property
    def cut_off(self) -> Array:
        """The last rows of the episodes that stopped without terminating."""
        return np.asarray(self.ends[~self.steps.terminated[self.ends]])

    def returns(self, discount: float) -> Array:
        """The discounted return of each episode.

        Args:
            discount: The worth of a step's reward, as a share of the one before.

        Returns:
            One number an episode.
        """
        return np.bincount(self.episode, self.steps.reward * discount**self.steps.t, self.count)

    def total(self, cell: Array, cells: int, amount: Array | float = 1.0) -> Array:
        """Weighted sums for each run.

        Args:
            cell: The cell that each row falls in, such as its action.
            cells: How many cells there are.
            amount: What each row adds. By default, rows are counted.

        Returns:
            The sums, as `[run, cell]`.
        """
        sums = np.bincount(self.run.astype(np.int64) * cells + cell, self.weight * amount, self.runs * cells)
        return sums.astype(float).reshape(self.runs, cells)

    def take(self, episodes: Array) -> "Episodes":
        """Some of the episodes.

        Args:
            episodes: Their numbers, in any order and with any repeats.

        Returns:
            Those episodes.
        """
        return self.at(rows_of(self, episodes), self.lengths[episodes])

    def at(self, rows: Array, lengths: Array | None = None) -> "Episodes":
        """Some of the rows.

        Args:
            rows: Their numbers.
            lengths: How they divide into episodes. By default, neighbours from one episode stay together.

        Returns:
            Those rows.
        """
        if lengths is None:
            firsts = np.flatnonzero(np.diff(self.episode[rows], prepend=-1))
            lengths = np.diff(firsts, append=len(rows))

        def picked(column: Array) -> Array:
            is_one_value = len(column) > 1 and column.strides[0] == 0
            return _for_each_row(column[0], len(rows)) if is_one_value else column[rows]

        return replace(
            self,
            steps=take_steps(self.steps, rows),
            lengths=lengths,
            weight=picked(self.weight),
            natural=picked(self.natural),
            domain=picked(self.domain),
            run=picked(self.run),
            propensity=None if self.propensity is None else self.propensity[rows],
            recorded={name: values[rows] for name, values in self.recorded.items()},
            has_next=None if self.has_next is None else self.has_next[rows],
        )


class EpisodeBuffer:
    """The steps of a batch of runs, kept until their episodes have ended and are read."""

    def __init__(self, runs: int) -> None:
        self._runs = runs
        self._present = np.arange(runs)  # Each episode has a ticket, and these are the ones under way.
        self._issued = runs
        self._steps: list[Step] = []
        self._tickets: list[Array] = []  # of the rows of those steps
        self._ended_tickets: list[int] = []
        self._ended_runs: list[int] = []

    def __len__(self) -> int:
        """How many episodes have ended since it was last read."""
        return len(self._ended_runs)

    def add(self, step: Step) -> None:
        """Keep one step of every run."""
        self._steps.append(step)
        self._tickets.append(self._present.copy())
        ended = np.flatnonzero(step.terminated | step.truncated)
        self._ended_tickets += self._present[ended].tolist()
        self._ended_runs += ended.tolist()
        self._present[ended] = self._issued + np.arange(len(ended))
        self._issued += len(ended)

    def abandon(self) -> None:
        """Give up the episodes under way, so that the next steps start others."""
        self._present = self._issued + np.arange(self._runs)
        self._issued += self._runs

    def read(self) -> Episodes:
        """The episodes that have ended, in the order in which they did. They are then forgotten."""
        steps = join_steps(self._steps)
        tickets = np.concatenate(self._tickets)
        ended = np.array(self._ended_tickets)
        is_over = np.isin(tickets, ended)
        rows = np.flatnonzero(is_over)
        by_ticket = np.argsort(ended)
        episode = by_ticket[np.searchsorted(ended, tickets[rows], sorter=by_ticket)]
        lengths = np.bincount(episode)
        run = np.repeat(self._ended_runs, lengths)
        self._steps = [] if is_over.all() else [take_steps(steps, np.flatnonzero(~is_over))]
        self._tickets = [tickets[~is_over]]
        self._ended_tickets = []
        self._ended_runs = []
        return Episodes.of(
            take_steps(steps, rows[np.argsort(episode, kind="stable")]), lengths, run=run, runs=self._runs
        )

    def under_way(self) -> Episodes | None:
        """The steps so far of the episodes that have not ended, if there are any. They are kept."""
        tickets = np.concatenate([np.zeros(0, int), *self._tickets])
        rows = np.flatnonzero(np.isin(tickets, self._present))
        if not len(rows):
            return None
        by_ticket = np.argsort(self._present)
        run = by_ticket[np.searchsorted(self._present, tickets[rows], sorter=by_ticket)]
        order = np.argsort(run, kind="stable")
        return Episodes.of(take_steps(join_steps(self._steps), rows[order]), run=run[order], runs=self._runs)


def rows_of(episodes: Episodes, chosen: Array) -> Array:
    """The rows of some episodes, one episode after another."""
    lengths = episodes.lengths[chosen]
    shifts = episodes.starts[chosen] - (np.cumsum(lengths) - lengths)
    return np.asarray(np.arange(lengths.sum()) + np.repeat(shifts, lengths))


def join_by_run(parts: Sequence[Episodes]) -> Episodes:
    """The episodes of several records of one batch, in order of run. Their steps must have the same fields.

    Propensities are kept if every record has them, and further variables are not.
    """
    if len(parts) == 1:
        return parts[0]
    propensities = [part.propensity for part in parts if part.propensity is not None]
    joined = Episodes(
        join_steps([part.steps for part in parts]),
        np.concatenate([part.lengths for part in parts]),
        weight=np.concatenate([part.weight for part in parts]),
        natural=np.concatenate([part.natural for part in parts]),
        domain=np.concatenate([part.domain for part in parts]),
        run=np.concatenate([part.run for part in parts]),
        runs=parts[0].runs,
        propensity=np.concatenate(propensities) if len(propensities) == len(parts) else None,
    )
    if any(part.has_next is not None for part in parts):
        known = [np.ones(part.rows, bool) if part.has_next is None else part.has_next for part in parts]
        joined = replace(joined, has_next=np.concatenate(known))
    return joined.take(np.argsort(joined.run[joined.starts], kind="stable"))


def take_steps(steps: Step, rows: Array) -> Step:
    """Some rows of a batch of steps."""
    return _field_by_field([steps], lambda arrays: arrays[0][rows])


def join_steps(batches: Sequence[Step], order: Array | None = None) -> Step:
    """The rows of several batches of steps, one batch after another or in the given `order`."""
    if order is not None:
        return _field_by_field(batches, lambda arrays: np.concatenate(arrays)[order])
    return batches[0] if len(batches) == 1 else _field_by_field(batches, np.concatenate)


def _field_by_field(batches: Sequence[Step], merge: Callable[[list[Array]], Array]) -> Step:
    """Apply `merge` to each field, and each variable of the feedback, across batches. What is coded stays so."""
    merged: list[object] = []
    for fields in zip(*batches, strict=True):
        first = fields[0]
        if first is None:
            merged.append(None)
        elif isinstance(first, Coded):
            merged.append(Coded(first.listed, merge([each.codes.T for each in fields]).T))
        elif isinstance(first, Mapping):
            merged.append({name: merge([each[name] for each in fields]) for name in first})
        else:
            merged.append(merge(list(fields)))
    return Step._make(merged)


def _for_each_row(value: ArrayLike, rows: int) -> Array:
    array = np.asarray(value)
    return array if array.ndim else np.broadcast_to(array, rows)
