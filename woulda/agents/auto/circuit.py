"""Formulas compiled into arithmetic on the cells of their tables, by variable elimination.

One pass forwards gives an arm's mean, and one backwards its gradient (Darwiche, 2003, "A Differential Approach to
Inference in Bayesian Networks").
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda.agents.auto.formulas import BanditView, Table, formulas, key_of, setting
from woulda.offline.mechanisms import Mechanism, TableLayout, cells_of
from woulda.scm_core.finite.elimination import Steps, TooWideError, plan

MOST_CELLS = MAX_TABLE_NUMBERS // 2**12  # in all tables, and again in the splits that test them
MOST_PRODUCTS = MAX_TABLE_NUMBERS // 64  # in all estimates
Registers = tuple[tuple[str, ...], Array]  # a factor's variables, and where its numbers lie, as `[estimate, *values]`


class Circuit(NamedTuple):
    """The arithmetic of each *estimate*, which is one formula for one arm in one context.

    Registers hold each cell of the tables, then the number 1, and then sums, the first of which is the result. Lists
    of lists are flat: those of item k run from `starts[k]` to `starts[k + 1]`.
    """

    place: Array  # [estimate]: its context times the length of the menu, plus its arm's place there
    formula: Array  # [estimate]
    naive: Array  # [formula]
    products: Array  # for each estimate, the registers (c, a, b) of each step c += a * b
    product_starts: Array
    rows: Array  # for each estimate, the first cell of each row that it reads
    row_starts: Array
    registers: Array  # [estimate]: how many it uses
    table: Array  # [cell]


@dataclass(frozen=True)
class Compiled:
    """The tables of a view, the numbers of those that each formula `uses`, and the circuit."""

    tables: list[Table]
    layout: TableLayout
    uses: list[list[int]]
    circuit: Circuit


def starts_of(lists: Iterable[Sized]) -> Array:
    """Where each list starts once they are joined, and then the length of all."""
    return np.cumsum([0, *map(len, lists)])


@functools.lru_cache(maxsize=4)
def compiled(view: BanditView | None) -> Compiled:
    """Compile the formulas that fit. The arms of the others are left with flat beliefs."""
    if view is None:
        return Compiled([], TableLayout.of([], {}), [], _joined([], [], TableLayout.of([], {})))
    _, regime_of_arm = view.regime_of_arm
    contexts = math.prod(view.sizes[name] for name in view.context)
    tables: dict[tuple[object, ...], Table] = {}
    chosen = []
    cells = products = 0
    for regime, formula in formulas(view):
        arms = np.flatnonzero(regime_of_arm[view.menu] == regime)
        new = {key_of(table): table for table in formula if key_of(table) not in tables}
        more_cells = sum(cells_of(table.mechanism, view.sizes) for table in new.values())
        steps, cost = _elimination([table.mechanism for table in formula], view)
        if cells + more_cells <= MOST_CELLS and products + cost * contexts * len(arms) <= MOST_PRODUCTS:
            cells += more_cells
            products += int(cost) * contexts * len(arms)
            tables |= new
            chosen.append((arms, formula, steps))
    number = {key: place for place, key in enumerate(tables)}
    mechanisms = [table.mechanism for table in tables.values()]
    layout = TableLayout.of(mechanisms, view.sizes)
    uses = [[number[key_of(table)] for table in formula] for _, formula, _ in chosen]
    parts = []
    for (arms, _, steps), used in zip(chosen, uses, strict=True):
        context, arm = (each.ravel() for each in np.meshgrid(np.arange(contexts), arms, indexing="ij"))
        free = {mechanisms[table].variable for table in used} - {view.reward}
        codes = functools.partial(_codes, view, context, view.menu[arm])
        factors = [_cells(mechanisms[table], layout.starts[table], free, codes, view, len(arm)) for table in used]
        parts.append((context * len(view.menu) + arm, *_unrolled(factors, steps, view, cells)))
    naive = [formula[0].naive for _, formula, _ in chosen]
    return Compiled(list(tables.values()), layout, uses, _joined(parts, naive, layout))


def _elimination(mechanisms: Sequence[Mechanism], view: BanditView) -> tuple[Steps, float]:
    """The order in which to sum out the variables of a formula, and how many products that takes."""
    free = {each.variable for each in mechanisms} - {view.reward}
    scopes = [tuple(name for name in (*each.given, each.variable) if name in free) for each in mechanisms]
    try:
        steps = plan(scopes, (), view.sizes, MOST_PRODUCTS) or [([0], ())]
    except TooWideError:
        return [], math.inf
    cost = 0
    for members, scope in steps:
        names = {name for member in members for name in scopes[member]}
        cost += max(len(members) - 1, 1) * math.prod(view.sizes[name] for name in names)
        scopes.append(scope)
    return steps, cost


def _codes(view: BanditView, context: Array, arm: Array, name: str) -> Array:
    """The position of a variable that the context or the arm decides."""
    if name in view.context:
        return np.unravel_index(context, [view.sizes[each] for each in view.context])[view.context.index(name)]
    if name in view.switches:
        return np.asarray(view.arms[arm, list(map(setting, view.targets)).index(name)] + 1)
    return np.asarray(view.arms[arm, view.targets.index(name)])


def _cells(
    mechanism: Mechanism, start: int, free: set[str], codes: Callable[[str], Array], view: BanditView, estimates: int
) -> tuple[Registers, Array]:
    """The cells of a table that each estimate reads, and the first of each row. A reward's mean is in its first."""
    names = (*mechanism.given, mechanism.variable)
    cell = np.zeros(estimates, np.int64)
    for name in mechanism.given:
        size = view.sizes[name]
        cell = size * cell[..., None] + np.arange(size) if name in free else (size * cell.T + codes(name)).T
    rows = start + cell * view.sizes[mechanism.variable]
    cells = rows[..., None] + np.arange(view.sizes[mechanism.variable]) if mechanism.variable in free else rows
    return (tuple(name for name in names if name in free), cells), rows.reshape(estimates, -1)


def _unrolled(
    tables: list[tuple[Registers, Array]], steps: Steps, view: BanditView, one: int
) -> tuple[Array, Array, int]:
    """The products `[estimate, step, 3]` and the rows of a formula, and how many registers it uses."""
    factors = [factor for factor, _ in tables]
    rows = np.concatenate([rows for _, rows in tables], axis=1)
    products = []
    used = one + 2
    for step, (members, kept) in enumerate(steps, 1):
        first, *others = sorted((factors[member] for member in members), key=lambda factor: factor[1].size)
        others = others or [((), np.array([one]))]
        for count, other in enumerate(others, 1):
            names = tuple(dict.fromkeys(first[0] + other[0]))
            scope = kept if count == len(others) else names
            shape = [view.sizes[name] for name in scope]
            is_result = step == len(steps) and count == len(others)
            made = scope, (one + 1 if is_result else used) + np.arange(math.prod(shape)).reshape(1, *shape)
            used += math.prod(shape)
            aligned = (_aligned(each, names, view.sizes, len(rows)) for each in (made, first, other))
            products.append(np.stack(list(aligned), axis=-1))
            first = made
        factors.append(first)
    return np.concatenate(products, axis=1), rows, used


def _aligned(factor: Registers, names: tuple[str, ...], sizes: Mapping[str, int], estimates: int) -> Array:
    """A factor's register for each estimate and each combination of some variables."""
    scope, registers = factor
    ordered = registers.transpose(0, *(1 + scope.index(name) for name in names if name in scope))
    spaced = ordered.reshape(len(ordered), *(sizes[name] if name in scope else 1 for name in names))
    whole = np.broadcast_to(spaced.astype(np.uint32), (estimates, *(sizes[name] for name in names)))
    return whole.reshape(estimates, -1)


def _joined(parts: list[tuple[Array, Array, Array, int]], naive: list[bool], layout: TableLayout) -> Circuit:
    """One circuit from each formula's places, products, rows and number of registers."""
    counts = [len(place) for place, *_ in parts]

    def each(numbers: Iterable[int]) -> Array:
        return np.repeat(np.array(list(numbers), np.int64), counts)

    return Circuit(
        place=np.concatenate([np.empty(0, np.int64), *(part[0] for part in parts)]),
        formula=each(range(len(parts))),
        naive=np.array(naive, bool),
        products=np.concatenate([np.empty((0, 3), np.uint32), *(part[1].reshape(-1, 3) for part in parts)]),
        product_starts=np.append(0, each(part[1].shape[1] for part in parts).cumsum()),
        rows=np.concatenate([np.empty(0, np.int64), *(part[2].ravel() for part in parts)]),
        row_starts=np.append(0, each(part[2].shape[1] for part in parts).cumsum()),
        registers=each(part[3] for part in parts),
        table=np.repeat(np.arange(len(layout.width)), np.diff(layout.starts)),
    )
