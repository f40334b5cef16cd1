"""The mechanisms of a graph, and tables of counts for them.

Under any intervention, the law of what is observed is a product with one factor for each variable. That of V depends
only on its c-component among the variables up to V (Tian and Pearl, 2002, "A General Identification Condition for
Causal Effects"). So all arms and logs that have a factor in common estimate it together.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.walks import reach


class Mechanism(NamedTuple):
    """The law of `variable` given the rest of its c-component `component`, and that component's parents.

    Attributes:
        variable: The variable, which is the last of its component.
        component: The variables that hidden causes link it to, and itself.
        given: What its law is conditioned on, in causal order.
    """

    variable: str
    component: frozenset[str]
    given: tuple[str, ...]


def c_component(graph: Graph, name: str, among: Collection[str]) -> frozenset[str]:
    """The variables that bidirected edges link to one, without leaving those `among` which it is taken."""
    return frozenset(reach([name], lambda member: [spouse for spouse in graph.spouses(member) if spouse in among]))


def mechanism_of(graph: Graph, name: str, earlier: Collection[str]) -> Mechanism:
    """The factor of a variable that comes after the `earlier` ones. Those leave out any that are set."""
    component = c_component(graph, name, earlier)
    given = {other for member in component for other in (member, *graph.parents(member))} - {name}
    return Mechanism(name, component, graph.in_order(given))


def factorise(graph: Graph, wanted: Iterable[str], fixed: Collection[str] = ()) -> list[Mechanism]:
    """The factors, in causal order, of the `wanted` variables and their causes when the `fixed` ones are set.

    >>> graph = Graph.parse("Z -> X -> Y; Z <-> Y")
    >>> [(each.variable, each.given) for each in factorise(graph, ["Y"], fixed=["Z"])]
    [('X', ('Z',)), ('Y', ('X',))]
    >>> factorise(graph, ["Y"])[-1].given
    ('Z', 'X')
    """
    earlier: set[str] = set()
    factors = []
    for name in graph.in_order(graph.cut(into=fixed).ancestors(wanted).difference(fixed)):
        factors.append(mechanism_of(graph, name, earlier))
        earlier.add(name)
    return factors


def informs(graph: Graph, fixed: Collection[str], mechanism: Mechanism) -> bool:
    """Whether a row in which the `fixed` variables were set is a fair sample of a mechanism.

    >>> graph = Graph.parse("Z -> X -> Y; Z <-> Y")
    >>> of_x, of_y = factorise(graph, ["Y"], fixed=["X"]), factorise(graph, ["Y"], fixed=["Z"])
    >>> informs(graph, ["Z"], of_x[-1]), informs(graph, [], of_x[-1]), informs(graph, [], of_y[0])
    (True, False, True)
    """
    if not mechanism.component.isdisjoint(fixed):
        return False
    causes = graph.cut(into=fixed).ancestors(mechanism.component).difference(fixed)
    return c_component(graph, mechanism.variable, causes) == mechanism.component


class TableLayout(NamedTuple):
    """Where the tables of some mechanisms lie in one flat array of cells.

    A table has a row for each combination of what is given, the first most significant, and in it a cell for each value
    of its variable. Variables are numbered, and their values are positions.

    Attributes:
        variable: Each table's variable.
        width: Its number of values.
        starts: Each table's first cell, and then the number of all cells.
        given: The variables that are given, table after table.
        strides: How many cells further on each of them moves a row, for each of its values.
        given_starts: Where each table's part of those two starts, and then their length.
    """

    variable: Array
    width: Array
    starts: Array
    given: Array
    strides: Array
    given_starts: Array

    @classmethod
    def of(cls, mechanisms: Sequence[Mechanism], sizes: Mapping[str, int]) -> "TableLayout":
        """Lay the tables out. Variables are numbered in the order of `sizes`, which has how many values each has."""
        number = {name: place for place, name in enumerate(sizes)}
        given = []
        strides = []
        for each in mechanisms:
            shape = [sizes[name] for name in (*each.given, each.variable)]
            given += [number[name] for name in each.given]
            strides += [math.prod(shape[axis + 1 :]) for axis in range(len(each.given))]
        return cls(
            variable=np.array([number[each.variable] for each in mechanisms], np.int64),
            width=np.array([sizes[each.variable] for each in mechanisms], np.int64),
            starts=np.cumsum([0, *(cells_of(each, sizes) for each in mechanisms)]),
            given=np.array(given, np.int64),
            strides=np.array(strides, np.int64),
            given_starts=np.cumsum([0, *(len(each.given) for each in mechanisms)]),
        )


def cells_of(mechanism: Mechanism, sizes: Mapping[str, int]) -> int:
    """The size of a mechanism's table."""
    return math.prod(sizes[name] for name in (*mechanism.given, mechanism.variable))


@inline_kernel
def row_of(layout: TableLayout, table: int, codes: Array, column: int) -> int:
    """The first cell of the row of a table that `codes[variable, column]` falls in."""
    cell = layout.starts[table]
    for place in range(layout.given_starts[table], layout.given_starts[table + 1]):
        cell += layout.strides[place] * codes[layout.given[place], column]
    return int(cell)
