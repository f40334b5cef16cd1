"""Pruning, planning and contraction of a whole elimination in one kernel, for tables so small that NumPy's calls
would cost more than their sums. `elimination.py` does the same on any factors, and needs no compiling."""

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel, kernel

FREE = -1
_MOST_CELLS = 2**23  # of one table
_MOST_TOTAL_CELLS = 2**28
_MOST_NEIGHBOURS = 23
_MOST_STEPS = 8192  # The order takes room for every pair of variables.


@inplace_kernel
def _link(a: int, b: int, linked: Array, around: Array, degree: Array) -> None:
    linked[a, b] = linked[b, a] = True
    around[a, degree[a]], around[b, degree[b]] = b, a
    degree[a] += 1
    degree[b] += 1


@inplace_kernel
def _fill_cost(v: int, size: Array, linked: Array, around: Array, degree: Array) -> float:
    """The weight of the links that eliminating `v` would add. Ties go to the smaller table."""
    if degree[v] > _MOST_NEIGHBOURS:
        return 1e30
    fill, cells = 0, 1.0
    for i in range(degree[v]):
        a = around[v, i]
        cells *= size[a]
        for j in range(i):
            fill += 0 if linked[a, around[v, j]] else size[a] * size[around[v, j]]
    return float(fill + cells / _MOST_CELLS)


@inplace_kernel
def _order(size: Array, linked: Array, around: Array, degree: Array, cost: Array, rank: Array, order: Array) -> None:
    """Choose the order by least fill-in (Kjaerulff, 1990). `around[v]` is left as it was when `v` was eliminated."""
    steps = len(order) - 1
    for step in range(steps):
        v, least = 0, np.inf
        for u in range(steps):
            if cost[u] < 0:
                cost[u] = _fill_cost(u, size, linked, around, degree)
            if cost[u] < least:
                v, least = u, cost[u]
        order[step], rank[v], cost[v] = v, step, np.inf
        if degree[v] > _MOST_NEIGHBOURS:
            return
        for i in range(degree[v]):
            a = around[v, i]
            degree[a] -= 1
            for j in range(degree[a]):
                if around[a, j] == v:
                    around[a, j] = around[a, degree[a]]
        for i in range(degree[v]):
            a = around[v, i]
            cost[a] = -1
            for j in range(i):
                if not linked[a, around[v, j]]:
                    for k in range(degree[a]):
                        if linked[around[v, j], around[a, k]]:
                            cost[around[a, k]] = -1
                    _link(a, around[v, j], linked, around, degree)


@inplace_kernel
def _multiply(product: Array, source: Array, offset: int, axes: Array, size: Array, stride: Array, at: Array) -> None:
    """Multiply a bucket, whose first axis changes fastest, by the factor that has these strides, and clear them."""
    at[0], cells = offset, 1
    for axis in axes:
        more, step = at[cells:], np.uint32(stride[axis])
        for cell in range(cells * (size[axis] - 1)):
            more[cell] = at[cell] + step
        cells *= size[axis]
        stride[axis] = 0
    total = 0.0
    for cell in range(cells):
        product[cell] *= source[at[cell]]
        total += product[cell]
    for cell in range(cells if 0 < total < 1e-50 or total > 1e50 else 0):
        product[cell] /= total


@kernel
def marginal(nodes: Array, scopes: Array, tables: Array, state: Array, cut: Array, targets: Array, out: Array) -> bool:
    """Set `out` in proportion to the distribution of `targets`. Returns False if that needs too large a table.

    Nodes are in causal order. `nodes[v]` holds its size, where its scope starts and ends in `scopes`, and where its
    table starts in `tables`. `state[v]` is a position or `FREE`; a node that is `cut` was set to it, not seen at it.
    """
    count = len(nodes)
    needed, local = np.zeros(count, np.bool_), np.zeros(count, np.int64)
    for v in targets:
        needed[v], local[v] = True, -1
    steps = 0
    for v in range(count - 1, -1, -1):
        needed[v] = (needed[v] or state[v] != FREE) and not cut[v]
        if needed[v]:
            for link in range(nodes[v, 1], nodes[v, 2]):
                needed[scopes[link]] = True
            if state[v] == FREE and local[v] == 0:
                local[v], steps = steps, steps + 1
    if steps > _MOST_STEPS:
        return False
    # Variables below `steps` are summed out. The one at `steps` has a single value, and its bucket is the answer.
    width = steps + 1 + len(targets)
    size, degree, stride = np.zeros(width, np.int64), np.zeros(width, np.int64), np.zeros(width, np.int64)
    rank, order, cost = np.zeros(width, np.int64), np.zeros(steps + 1, np.int64), np.zeros(width)
    linked, around = np.zeros((width, width), np.bool_), np.empty((width, width + 1), np.int16)
    for v in range(width):
        size[v], rank[v], cost[v] = 1, steps, -1
    for i in range(len(targets)):
        local[targets[i]] = width - 1 - i
    for v in range(count):
        if needed[v] and state[v] == FREE:
            size[local[v]] = nodes[v, 0]
        for i in range(nodes[v, 1], nodes[v, 2] if needed[v] else 0):
            for j in range(nodes[v, 1], i if state[scopes[i]] == FREE else 0):
                if state[scopes[j]] == FREE and not linked[local[scopes[i]], local[scopes[j]]]:
                    _link(local[scopes[i]], local[scopes[j]], linked, around, degree)
    _order(size, linked, around, degree, cost, rank, order)
    order[steps], degree[steps] = steps, len(targets)
    for i in range(len(targets)):
        around[steps, i] = steps + 1 + i

    starts, largest, work = np.zeros(steps + 2, np.int64), 1, 0
    for v in range(steps + 1):
        if degree[v] > _MOST_NEIGHBOURS:
            return False
        cells = size[v]
        for i in range(degree[v]):
            cells *= size[around[v, i]]
            if cells > _MOST_CELLS or work > _MOST_TOTAL_CELLS or starts[v] > 4 * _MOST_CELLS:
                return False
        starts[v + 1], work = starts[v] + cells // size[v], work + cells
        largest = cells if cells > largest else largest
        around[v, degree[v]] = v
    messages, product, at = np.zeros(starts[-1]), np.zeros(largest), np.empty(largest, np.uint32)

    # Each bucket is a linked list of factors: 1 + v is a node's table, and 1 + count + v the message of variable v.
    head, following = np.zeros(steps + 1, np.int64), np.zeros(count + steps + 1, np.int64)
    for factor in range(count + steps):
        first = steps
        if factor >= count:
            for u in around[factor - count, : degree[factor - count]]:
                first = rank[u] if rank[u] < first else first
        elif needed[factor]:
            for v in scopes[nodes[factor, 1] : nodes[factor, 2]]:
                first = rank[local[v]] if state[v] == FREE and rank[local[v]] < first else first
        else:
            continue
        following[1 + factor], head[first] = head[first], 1 + factor
    for step in range(steps + 1):
        v, factor = order[step], head[step] - 1
        cells = starts[v + 1] - starts[v]
        for cell in range(cells * size[v]):
            product[cell] = 1
        while factor >= 0:
            span = 1
            if factor >= count:
                source, offset = messages, starts[factor - count]
                for u in around[factor - count, : degree[factor - count]]:
                    stride[u], span = span, span * size[u]
            else:
                source, offset = tables, nodes[factor, 3]
                for link in range(nodes[factor, 2] - 1, nodes[factor, 1] - 1, -1):
                    if state[scopes[link]] == FREE:
                        stride[local[scopes[link]]] = span
                    else:
                        offset += span * state[scopes[link]]
                    span *= nodes[scopes[link], 0]
            _multiply(product, source, offset, around[v, : degree[v] + 1], size, stride, at)
            factor = following[1 + factor] - 1
        message = out if step == steps else messages[starts[v] :]
        for value in range(size[v]):
            part = product[value * cells :]
            for cell in range(cells):
                message[cell] += part[cell]
    return True
