"""Exact sums over a network, by variable elimination."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from woulda.arrays import Array
from woulda.errors import WouldaError
from woulda.scm_core.finite.network import Network, Node
from woulda.scm_core.system import fault_in

MAX_FACTOR_CELLS = 2**26

Factor = tuple[tuple[str, ...], Array]


class TooWideError(WouldaError):
    """An exact sum would need a table past `MAX_FACTOR_CELLS`. It is raised before that table is allocated."""


def joint(network: Network, names: Sequence[str], weights: Iterable[Factor] = ()) -> Array:
    """The probability of each combination of `names`, with one axis for each, times any further factors.

    An input has no distribution: listing it conditions on it.

    >>> from woulda import SCM
    >>> joint(SCM(equations={"A": "bernoulli(0.25)", "B": "1 - A"}).network, ["B"]).tolist()
    [0.25, 0.75]
    """
    extra = list(weights)
    needed = network.ancestors([*names, *(name for scope, _ in extra for name in scope)])
    factors = [_factor(name, network.nodes[name]) for name in needed]
    return contract([*factors, *extra], names, dict(zip(needed, network.sizes(needed), strict=True)))


def contract(factors: Sequence[Factor], keep: Sequence[str], sizes: Mapping[str, int]) -> Array:
    """Multiply factors and sum out all but `keep`, always taking next the variable whose table is smallest."""
    pool = dict(enumerate(factors))
    for number, (members, scope) in enumerate(_plan([scope for scope, _ in factors], keep, sizes), len(factors)):
        pool[number] = scope, _product([pool.pop(member) for member in members], scope)
    return _product(list(pool.values()), keep)


def refuse_reachable_faults(network: Network) -> None:
    """Raise the first fault that has a positive probability, for any value of the inputs.

    A fault behind a variable with no table, or too wide to sum over, is left to the simulator to meet.
    """
    for name, node in network.nodes.items():
        if node.faults and network.covers([name]):
            try:
                reached = node.table[(node.table < 0) & (joint(network, node.parents) > 0)]
            except TooWideError:
                continue
            if reached.size:
                raise fault_in(name, node.faults[-1 - reached[0]])


def _factor(name: str, node: Node) -> Factor:
    if node.kind == "input":
        return (name,), np.ones(len(node.values))
    if node.kind != "table":
        return (*node.parents, name), node.table
    _require_room(node.table.size * len(node.values))
    return (*node.parents, name), (node.table[..., None] == np.arange(len(node.values))).astype(float)


def _plan(
    scopes: list[tuple[str, ...]], keep: Sequence[str], sizes: Mapping[str, int]
) -> list[tuple[list[int], tuple[str, ...]]]:
    """For each elimination, the numbers of the factors that it multiplies, and the scope of the one that it makes."""
    holders: defaultdict[str, set[int]] = defaultdict(set)
    for number, scope in enumerate(scopes):
        for name in scope:
            holders[name].add(number)

    def neighbours(name: str) -> tuple[str, ...]:
        return tuple(sorted({other for number in holders[name] for other in scopes[number]} - {name}))

    def cost(name: str) -> int:
        return math.prod(sizes[other] for other in neighbours(name))

    _require_room(math.prod(sizes[name] for name in keep))
    costs = {name: cost(name) for name in holders if name not in keep}
    queue = sorted((cells, name) for name, cells in costs.items())
    plan = []
    while queue:
        cells, name = heapq.heappop(queue)
        if costs.get(name) != cells:
            continue
        _require_room(cells * sizes[name])
        scope, members = neighbours(name), holders.pop(name)
        del costs[name]
        plan.append((sorted(members), scope))
        scopes.append(scope)
        for other in scope:
            holders[other] = holders[other] - members | {len(scopes) - 1}
        for other in scope:
            if other in costs:
                costs[other] = cost(other)
                heapq.heappush(queue, (costs[other], other))
    return plan


def _product(factors: list[Factor], scope: Sequence[str]) -> Array:
    """The product of factors, summed down to `scope`."""
    axes = list(dict.fromkeys([*scope, *(name for names, _ in factors for name in names)]))
    total = np.ones([1] * len(axes))
    for names, table in sorted(factors, key=lambda factor: factor[1].size):
        order = sorted(range(len(names)), key=lambda axis: axes.index(names[axis]))
        total = total * table.transpose(order).reshape([table.shape[names.index(a)] if a in names else 1 for a in axes])
    return np.asarray(total.sum(axis=tuple(range(len(scope), len(axes)))))


def _require_room(cells: int) -> None:
    if cells > MAX_FACTOR_CELLS:
        raise TooWideError(
            f"An exact answer needs a table of over {MAX_FACTOR_CELLS:,} cells. Ask about fewer variables."
        )
