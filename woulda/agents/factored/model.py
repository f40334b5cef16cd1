"""All that follows from one graph: the layout of its tables, their priors and tests, and the lattice to plan in."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OPERATIONS, MAX_TABLE_NUMBERS
from woulda.agents.factored.factors import Factors
from woulda.agents.factored.lattice import Lattice, work_of
from woulda.agents.factored.posterior import Priors
from woulda.agents.factored.records import Logged, Samples, add_counts
from woulda.agents.factored.shown import ENDING, MOMENTS, REWARD
from woulda.envs.briefing import Briefing
from woulda.offline.mechanisms import Mechanism, TableLayout, cells_of

_MOST_WORK = MAX_OPERATIONS // 64  # products in one plan
_MOST_CELLS = MAX_TABLE_NUMBERS // 512


def most_cells(briefing: Briefing) -> int:
    """How many cells one run's mechanisms may have. Few contexts allow fewer, since more runs then share a batch."""
    return min(_MOST_CELLS // 8 + 64 * briefing.contexts * len(briefing.arms), _MOST_CELLS)


def fits(briefing: Briefing, factors: Factors, times: int = 1) -> bool:
    """Whether the tables and the plans are within so many `times` the limits."""
    sizes = factors.shown.sizes
    cells = sum(cells_of(each, sizes) for each in factors.mechanisms)
    return cells <= times * most_cells(briefing) and work_of(briefing, factors) <= times * _MOST_WORK


@dataclass(frozen=True, eq=False)
class FactoredModel:
    """The tables of some factors.

    Attributes:
        factors: What they are of.
        layout: First those of the `priors`, and then the finer ones.
        priors: Of the mechanisms' tables, and of any coarser ones.
        main: The number of each mechanism's table, by its variable.
        finer: The number of each table that is given more than the graph asks, by those causes and its variable.
        lattice: Where plans are made.
        places: The first cell of Q of each context.
    """

    factors: Factors
    layout: TableLayout
    priors: Priors
    main: dict[str, int]
    finer: dict[tuple[tuple[str, ...], str], int]
    lattice: Lattice
    places: Array

    @classmethod
    def of(cls, briefing: Briefing, factors: Factors, adapts: bool) -> "FactoredModel":
        """Lay out the tables. Only one that `adapts` has learned priors, and finer tables to test the graph."""
        sizes = factors.shown.sizes
        tables: list[Mechanism] = []
        main, coarser = {}, []
        for mechanism in factors.mechanisms:
            first = len(tables)
            for table in (*(factors.coarser(mechanism) if adapts else ()), mechanism):
                coarser.append(
                    _cells_in(tables, table, sizes) if len(tables) > first else np.full(cells_of(table, sizes), -1)
                )
                tables.append(table)
            main[mechanism.variable] = len(tables) - 1
        planned = len(tables)
        finer = {}
        for causes, table in _finer(factors, most_cells(briefing)) if adapts else ():
            finer[causes, table.variable] = len(tables)
            tables.append(table)
        layout = TableLayout.of(tables, sizes)
        priors = Priors(
            starts=layout.starts[: planned + 1],
            width=layout.width[:planned],
            is_reward=np.array([table.variable == REWARD for table in tables[:planned]], np.int64),
            coarser=np.concatenate(coarser),
            learned=adapts,
        )
        starts = {name: int(layout.starts[table]) for name, table in main.items()}
        return cls(factors, layout, priors, main, finer, *Lattice.of(briefing, factors, starts))

    def informed_by(self, log: Logged, without: Collection[str] = ()) -> Array:
        """The numbers of the mechanisms' tables of which a log has fair samples, and of their coarser ones."""
        factors = self.factors
        natural = factors.views if log.natural else ()
        kept = [each for each in factors.mechanisms if each.variable not in without]
        fair = [self.main[each.variable] for each in kept if factors.is_fair(each, natural, log.domain)]
        variables = self.layout.variable[: len(self.priors.width)]
        return np.flatnonzero(np.isin(variables, variables[fair]))

    def needing_last_states(self) -> list[str]:
        """The variables whose tables would be biased if the next state were known only where the episode went on."""
        shown = self.factors.shown

        def is_biased(table: Mechanism) -> bool:
            if {table.variable, *table.given}.isdisjoint(shown.carried.values()) or ENDING in table.given:
                return False
            given = [name for name in table.given if name in shown.graph.nodes]
            return table.variable == ENDING or not shown.graph.d_separated(table.variable, ENDING, given)

        return [table.variable for table in self.factors.mechanisms if is_biased(table)]

    def count(self, samples: Samples, counts: Array, tables: Array | None = None) -> Array:
        """Add samples to `counts[run, cell]`, in some tables or all, and return those counts."""
        sources = self.factors.shown.sources
        tables = np.arange(len(self.layout.width)) if tables is None else tables
        paid = list(sources).index(REWARD)
        add_counts(samples, np.array(list(sources.values())), self.layout, tables, paid, counts)
        return counts

    @cached_property
    def tests(self) -> Array:
        """Those of `surprise`, of whether each finer table's variable depends on the causes that it adds."""
        tests = []
        for (causes, name), table in self.finer.items():
            groups = math.prod(self.factors.shown.sources[cause].size for cause in causes)
            start, end, width = *self.layout.starts[table : table + 2], self.layout.width[table]
            tests.append([start, (end - start) // (groups * width), groups, width, name == REWARD])
        return np.array(tests)

    def rows(self, cells: Array, table: int) -> Array:
        """One table's part of `cells[run, cell]`, as a view `[run, row, value]`."""
        start, end = self.layout.starts[table : table + 2]
        return cells[:, start:end].reshape(len(cells), -1, self.layout.width[table])

    def outcomes(self, cells: Array, name: str) -> Array:
        """The `rows` of a variable's table. Of a `rescaled` reward they are just the shares of its least and most."""
        return self.rows(cells, self.main[name])[..., : 2 if name == REWARD else None]

    def rescaled(self, counts: Array, low: Array, span: Array) -> Array:
        """Turn the moments of rewards into the cells that `Priors` take, for each run's range. Returns the counts."""
        low, span = low[:, None], span[:, None]
        for table in np.flatnonzero(self.priors.is_reward).tolist():
            count, total, squares = (self.rows(counts, table)[..., moment] for moment in range(MOMENTS))
            high = np.minimum(np.maximum((total - low * count) / span, 0), count)
            squares[:] = np.maximum(high - (squares - 2 * low * total + low**2 * count) / span**2, 0)
            count -= high
            total[:] = high
        return counts


def _finer(factors: Factors, room: int) -> Iterator[tuple[tuple[str, ...], Mechanism]]:
    """What the graph leaves out, each with the table that adds it, from the smallest on, while there is room."""
    sizes = factors.shown.sizes
    tables = [
        (causes, each._replace(given=(*each.given, *causes)))
        for each in factors.mechanisms
        for causes in factors.left_out(each)
    ]
    for causes, table in sorted(tables, key=lambda pair: cells_of(pair[1], sizes)):
        room -= cells_of(table, sizes)
        if room >= 0:
            yield causes, table


def _cells_in(tables: list[Mechanism], fine: Mechanism, sizes: dict[str, int]) -> Array:
    """For each cell of a table, the one that holds it in the last of some `tables`, which is coarser."""
    *before, coarse = tables
    names = (*fine.given, fine.variable)
    shape = [sizes[name] if name in (*coarse.given, coarse.variable) else 1 for name in names]
    cells = sum(cells_of(table, sizes) for table in before) + np.arange(cells_of(coarse, sizes)).reshape(shape)
    return np.broadcast_to(cells, [sizes[name] for name in names]).ravel()
