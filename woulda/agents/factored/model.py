"""All that follows from one graph: the layout of its tables, their priors and tests, and the lattice to plan in."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.factored.factors import Factors
from woulda.agents.factored.lattice import Lattice, work_of
from woulda.agents.factored.posterior import Priors
from woulda.agents.factored.records import Samples, add_counts
from woulda.agents.factored.shown import REWARD
from woulda.envs.briefing import Briefing
from woulda.offline.mechanisms import Mechanism, TableLayout, cells_of

MOST_CELLS = 2**18  # in the tables that one run plans on, and as many again in those that test them
MOST_WORK = 2**25  # products in one plan
_SHARPNESS = 2.0


def fits(briefing: Briefing, factors: Factors, times: int = 1) -> bool:
    """Whether the tables and the plans are within so many `times` the limits."""
    sizes = factors.shown.sizes
    cells = sum(cells_of(each, sizes) for each in factors.mechanisms)
    return cells <= times * MOST_CELLS and work_of(briefing, factors) <= times * MOST_WORK


@dataclass(frozen=True, eq=False)
class FactoredModel:
    """The tables of some factors.

    Attributes:
        factors: What they are of.
        layout: First those of the `priors`, and then the finer ones.
        priors: Of the mechanisms' tables, and of any coarser ones.
        main: The number of each mechanism's table, by its variable.
        finer: The number of each table that is given one more variable, by that variable and its own.
        natural: The numbers of the tables that natural actions inform.
        lattice: Where plans are made.
        places: The first cell of Q of each context.
    """

    factors: Factors
    layout: TableLayout
    priors: Priors
    main: dict[str, int]
    finer: dict[tuple[str, str], int]
    natural: Array
    lattice: Lattice
    places: Array

    @classmethod
    def of(cls, briefing: Briefing, factors: Factors, adapts: bool) -> "FactoredModel":
        """Lay out the tables. Only one that `adapts` has learned priors, and finer tables to test the graph."""
        sizes = factors.shown.sizes
        tables: list[Mechanism] = []
        main, natural, coarser = {}, [], []
        for mechanism in factors.mechanisms:
            first = len(tables)
            for table in (*(factors.coarser(mechanism) if adapts else ()), mechanism):
                coarser.append(
                    _cells_in(tables, table, sizes) if len(tables) > first else np.full(cells_of(table, sizes), -1)
                )
                tables.append(table)
            main[mechanism.variable] = len(tables) - 1
            natural += range(first, len(tables)) if factors.is_unconfounded(mechanism) else ()
        planned = len(tables)
        finer = {}
        for table in _finer(factors) if adapts else ():
            finer[table.given[-1], table.variable] = len(tables)
            tables.append(table)
        layout = TableLayout.of(tables, sizes)
        priors = Priors(
            starts=layout.starts[: planned + 1],
            width=layout.width[:planned],
            is_reward=np.array([table.variable == REWARD for table in tables[:planned]], np.int64),
            coarser=np.concatenate(coarser),
            learned=adapts,
            sharpness=_SHARPNESS if adapts else 1.0,
        )
        starts = {name: int(layout.starts[table]) for name, table in main.items()}
        return cls(
            factors, layout, priors, main, finer, np.array(natural, np.int64), *Lattice.of(briefing, factors, starts)
        )

    def count(self, samples: Samples, counts: Array, tables: Array | None = None) -> Array:
        """Add samples to `counts[run, cell]`, in some tables or all, and return those counts."""
        sources = self.factors.shown.sources
        tables = np.arange(len(self.layout.width)) if tables is None else tables
        codes = np.empty((len(sources), 1), np.int64)
        paid = list(sources).index(REWARD)
        add_counts(samples, np.array(list(sources.values())), self.layout, tables, paid, codes, counts)
        return counts

    def rows(self, cells: Array, table: int) -> Array:
        """One table's part of `cells[run, cell]`, as a view `[run, row, value]`."""
        start, end = self.layout.starts[table : table + 2]
        return cells[:, start:end].reshape(len(cells), -1, self.layout.width[table])


def _finer(factors: Factors) -> Iterator[Mechanism]:
    """The tables that add one variable which the graph leaves out, from the smallest on, while there is room."""
    sizes = factors.shown.sizes
    tables = [
        each._replace(given=(*each.given, name)) for each in factors.mechanisms for name in factors.left_out(each)
    ]
    room = MOST_CELLS
    for table in sorted(tables, key=lambda table: cells_of(table, sizes)):
        room -= cells_of(table, sizes)
        if room >= 0:
            yield table


def _cells_in(tables: list[Mechanism], fine: Mechanism, sizes: dict[str, int]) -> Array:
    """For each cell of a table, the one that holds it in the last of some `tables`, which is coarser."""
    *before, coarse = tables
    names = (*fine.given, fine.variable)
    shape = [sizes[name] if name in (*coarse.given, coarse.variable) else 1 for name in names]
    cells = sum(cells_of(table, sizes) for table in before) + np.arange(cells_of(coarse, sizes)).reshape(shape)
    return np.broadcast_to(cells, [sizes[name] for name in names]).ravel()
