"""Exact sums over a network, by variable elimination."""

import contextlib
import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OPERATIONS, MAX_TABLE_NUMBERS
from woulda.errors import WouldaError
from woulda.scm_core.finite.network import Network, Node
from woulda.scm_core.system import fault_in

_FACTOR_CELLS = MAX_TABLE_NUMBERS // 2  # A product is held beside the one that it is made from.
_TOTAL_CELLS = MAX_OPERATIONS // 4  # of all the tables of one elimination
_FEW_FAULTS = 8  # Past this many nodes with a fault, one sum for all comes first.
_FEW_CELLS = 2**16  # of a function's table of zeros and ones
_FEW_REMEMBERED = 2**14  # cells of a bucket
_FEW_KEPT = 64  # cells of a result, past which a second order of elimination is tried
_NONE_FIXED: Mapping[str, int] = MappingProxyType({})

Factor = tuple[tuple[str, ...], Array]
LazyFactor = tuple[tuple[str, ...], Array | Callable[[], Array]]  # A large table is made only when it is multiplied.
Steps = list[tuple[list[int], tuple[str, ...]]]


class TooWideError(WouldaError):
    """An exact sum would need too large a table. It is raised before that table is allocated."""


def joint(network: Network, names: Sequence[str], weights: Iterable[Factor] = ()) -> Array:
    """The probability of each combination of `names`, with one axis for each, times any further factors.

    An input has no distribution: listing it conditions on it.

    >>> from woulda import SCM
    >>> joint(SCM(equations={"A": "bernoulli(0.25)", "B": "1 - A"}).network, ["B"]).tolist()
    [0.25, 0.75]
    """
    extra: list[LazyFactor] = list(weights)
    needed = network.ancestors([*names, *(name for scope, _ in extra for name in scope)])
    sizes = dict(zip(needed, network.sizes(needed), strict=True))
    factors: list[LazyFactor] = []
    for name in reversed(needed):
        node = network.nodes[name]
        cells = node.table.size * len(node.values)
        # A function with many values is put into the tables that read it, if that is smaller.
        if node.kind == "table" and cells > _FEW_CELLS and name not in names:
            scopes = [{*scope, *node.parents} - {name} for scope, _ in extra + factors if name in scope]
            if all(math.prod(sizes[each] for each in scope) <= min(cells, _FACTOR_CELLS) for scope in scopes):
                extra = [_composed(factor, name, node) for factor in extra]
                factors = [_composed(factor, name, node) for factor in factors]
                continue
        factors.append(factor_of(name, node))
    return contract([*factors[::-1], *extra], names, sizes)


def _composed(factor: LazyFactor, name: str, node: Node) -> LazyFactor:
    """A factor that reads a function's parents in its place. It is 0 where the function is at fault."""
    if name not in factor[0]:
        return factor
    axes = tuple(dict.fromkeys([*(each for each in factor[0] if each != name), *node.parents]))
    scope, table = made(factor)
    at = {
        each: align(((each,), np.arange(size)), axes)
        for each, size in zip(scope, table.shape, strict=True)
        if each != name
    }
    at[name] = align((node.parents, node.table), axes)
    return axes, table[tuple(np.maximum(at[each], 0) for each in scope)] * (at[name] >= 0)


def contract(
    factors: Sequence[LazyFactor], keep: Sequence[str], sizes: Mapping[str, int], rescale: bool = False
) -> Array:
    """Multiply factors and sum out all but `keep`. With `rescale`, only proportions are kept: nothing underflows."""
    return Elimination(factors, keep, sizes, rescale).result


class Elimination:
    """Bucket elimination (Dechter, 1999). If it is told to `remember` its buckets, it can draw from their product."""

    def __init__(
        self,
        factors: Sequence[LazyFactor],
        keep: Sequence[str],
        sizes: Mapping[str, int],
        rescale: bool = False,
        remember: bool = False,
    ) -> None:
        pool = dict(enumerate(factors))
        self._buckets: list[LazyFactor] = []  # each with the eliminated variable first
        steps = plan([scope for scope, _ in factors], keep, sizes, _FACTOR_CELLS if remember else _TOTAL_CELLS)
        for number, (members, scope) in enumerate(steps, len(factors)):
            name = next(each for each in pool[members[0]][0] if each not in scope)
            product = partial(_product, [pool.pop(member) for member in members], (name, *scope), rescale)
            bucket = product()
            pool[number] = scope, bucket.sum(axis=0)
            if remember:  # A large bucket is made again when it is needed.
                self._buckets.append(((name, *scope), bucket if bucket.size <= _FEW_REMEMBERED else product))
        self.result = _product(list(pool.values()), keep, rescale)

    def draw(self, rows: int, rng: np.random.Generator) -> dict[str, Array]:
        """Joint draws of every variable's position, from the last one eliminated back to the first."""
        states: dict[str, Array] = {}
        for (name, *scope), bucket in map(made, reversed(self._buckets)):
            given = tuple(states[each] for each in scope)
            sums = np.array([part[given] for part in np.cumsum(bucket, axis=0)]).reshape(len(bucket), -1)
            states[name] = (rng.random(rows) * sums[-1] >= sums[:-1]).sum(axis=0)
        return states


def refuse_reachable_faults(network: Network) -> None:
    """Raise the first fault that has a positive probability, for any value of the inputs.

    A fault behind a variable with no table, or too wide to sum over, is left to the simulator to meet.
    """

    def probabilities(name: str) -> Array:
        try:
            return joint(network, network.nodes[name].parents)
        except TooWideError:
            return np.zeros(())

    refuse_faults(network, [name for name, node in network.tabulated().items() if node.faults], probabilities)


def refuse_faults(network: Network, names: Sequence[str], probabilities: Callable[[str], Array]) -> None:
    """Raise the first fault of these nodes that `probabilities(name)`, a table over its parents, makes possible."""
    with contextlib.suppress(TooWideError):
        if len(names) > _FEW_FAULTS and not _probability_of_any_fault(network, names):
            return
    for name in names:
        node = network.nodes[name]
        reached = node.table[(node.table < 0) & (probabilities(name) > 0)]
        if reached.size:
            raise fault_in(name, node.faults[-1 - reached[0]])


def _probability_of_any_fault(network: Network, names: Sequence[str]) -> float:
    """One elimination for them all: a flag is handed from node to node, and any fault raises it."""
    needed = network.ancestors(names)
    nodes = {name: network.nodes[name] for name in needed}
    flag = "@flag"
    sizes = {flag: 1}
    for name in needed:
        node = nodes[name]
        sizes[name] = len(node.values)
        if node.faults:
            raised = np.stack([node.table < 0, np.ones(node.table.shape, bool)])[: sizes[flag]]
            nodes[name] = replace(node, table=np.maximum(node.table, 0))
            nodes[f"{name}@flag"] = Node("table", np.arange(2), (flag, *node.parents), raised)
            flag = f"{name}@flag"
            sizes[flag] = 2
    return float(contract([factor_of(name, node) for name, node in nodes.items()], [flag], sizes, rescale=True)[1])


def factor_of(name: str, node: Node, fixed: Mapping[str, int] = _NONE_FIXED) -> LazyFactor:
    """A node's table of probabilities given its parents, without the axes of the nodes at `fixed` positions."""
    if node.kind == "input":
        return cut(((name,), np.ones(len(node.values))), fixed)
    if node.kind != "table":
        return cut(((*node.parents, name), node.table), fixed)
    parents, results = cut((node.parents, node.table), fixed)
    if name in fixed:
        return parents, np.asarray(results == fixed[name], float)
    require_room(results.size * len(node.values))
    return (*parents, name), lambda: (results[..., None] == np.arange(len(node.values))).astype(float)


def cut(factor: Factor, fixed: Mapping[str, int]) -> Factor:
    """A factor at the `fixed` positions of some of its nodes."""
    scope, table = factor
    if fixed.keys().isdisjoint(scope):
        return factor
    kept = tuple(name for name in scope if name not in fixed)
    return kept, np.asarray(table[tuple(fixed.get(name, slice(None)) for name in scope)])


def made(factor: LazyFactor) -> Factor:
    """A factor with its table."""
    scope, table = factor
    return scope, table() if callable(table) else table


def plan(
    scopes: list[tuple[str, ...]], keep: Sequence[str], sizes: Mapping[str, int], room: int = _TOTAL_CELLS
) -> Steps:
    """For each elimination, the numbers of the factors that it multiplies, and the scope of the one that it makes.

    All tables together may have `room` cells. A large kept axis, such as a bandit's arms, makes its neighbours look
    dear, so the order that overlooks it is tried too.
    """
    kept = math.prod(sizes[name] for name in keep)
    require_room(kept)
    cells, steps = _greedy(scopes, keep, sizes, room, overlooked=())
    if kept > _FEW_KEPT:
        other_cells, other_steps = _greedy(scopes, keep, sizes, room, overlooked=keep)
        if other_cells < cells:
            cells, steps = other_cells, other_steps
    if cells == math.inf:
        require_room(cells)
    return steps


def _greedy(
    scopes: list[tuple[str, ...]], keep: Sequence[str], sizes: Mapping[str, int], room: int, overlooked: Sequence[str]
) -> tuple[float, Steps]:
    """Eliminate the variable whose table is smallest next. Also returns all tables' cells, infinite if too many."""
    holders = defaultdict[str, set[int]](set)
    neighbours = defaultdict[str, set[str]](set)
    for number, scope in enumerate(scopes):
        for name in scope:
            holders[name].add(number)
            neighbours[name].update(scope)
    bits = {name: round(2**20 * math.log2(sizes[name])) for name in holders}  # Whole numbers add up in any order.
    bits |= dict.fromkeys(overlooked, 0)
    costs = {name: sum(bits[other] for other in neighbours[name]) - bits[name] for name in holders.keys() - set(keep)}
    queue = sorted((cost, name) for name, cost in costs.items())
    steps: Steps = []
    total = 0
    while queue:
        cost, name = heapq.heappop(queue)
        if costs.get(name) != cost:
            continue
        del costs[name]
        around = neighbours.pop(name) - {name}
        members = holders.pop(name)
        cells = math.prod(sizes[other] for other in around) * sizes[name]
        total += cells
        if cells > _FACTOR_CELLS or total > room:
            return math.inf, []
        for other in around:
            holders[other] -= members
            holders[other].add(len(scopes) + len(steps))
            if other in costs:
                costs[other] += sum(bits[new] for new in around - neighbours[other]) - bits[name]
                heapq.heappush(queue, (costs[other], other))
            neighbours[other] |= around
            neighbours[other].remove(name)
        steps.append((sorted(members), tuple(sorted(around))))
    return total, steps


def align(factor: Factor, axes: Sequence[str]) -> Array:
    """A factor's table with one axis for each of `axes`, of length 1 where it does not depend on it."""
    scope, table = factor
    order = sorted(range(len(scope)), key=lambda axis: axes.index(scope[axis]))
    return table.transpose(order).reshape([table.shape[scope.index(name)] if name in scope else 1 for name in axes])


def fits_in_factor(cells: float) -> bool:
    """Whether one table of an exact sum may have so many cells."""
    return cells <= _FACTOR_CELLS


def require_room(cells: float) -> None:
    """Refuse a table that is too large, before it is made."""
    if not fits_in_factor(cells):
        raise TooWideError(f"An exact answer needs a table of over {_FACTOR_CELLS:,} cells. Ask about fewer variables.")


def _product(factors: list[LazyFactor], axes: Sequence[str], rescale: bool) -> Array:
    total = np.ones([1] * len(axes))
    for number, factor in enumerate(sorted(map(made, factors), key=lambda factor: factor[1].size), 1):
        total = total * align(factor, axes)
        if rescale and (number == len(factors) or number % 4 == 0):
            largest = total.max()
            if largest and not 1e-20 < largest < 1e20:
                total = total / largest
    return np.asarray(total)
