"""Pruning, planning and contraction of a whole elimination in one kernel: the fast path of single-world queries.

It is for tables so small that NumPy's calls would cost more than their sums. `elimination` does the same on any
factors, and needs no compiling.
"""

from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel, kernel

FREE = -1
SIZE, SCOPE_START, SCOPE_END, TABLE_START = range(4)  # the columns of `nodes`

# Past any of these, the work is left to `elimination`.
_TABLE_CELLS = 2**23
_MESSAGE_CELLS = 2**25
_TOTAL_CELLS = 2**28
_NEIGHBOURS = 23
_STEPS = 8192  # The order takes room for every pair of variables.

_STALE = -1.0  # a cost that must be worked out again
_NO_FACTOR = -1


class _Moral(NamedTuple):
    """The moral graph of the free variables. The neighbours of `v` are `around[v, :degree[v]]`."""

    size: Array
    linked: Array
    around: Array
    degree: Array


@inplace_kernel
def _link(graph: _Moral, a: int, b: int) -> None:
    _, linked, around, degree = graph
    linked[a, b] = True
    linked[b, a] = True
    around[a, degree[a]] = b
    around[b, degree[b]] = a
    degree[a] += 1
    degree[b] += 1


@inplace_kernel
def _fill_cost(graph: _Moral, v: int) -> float:
    """The weight of the links that eliminating `v` would add. Ties go to the smaller table."""
    size, linked, around, degree = graph
    if degree[v] > _NEIGHBOURS:
        return 1e30
    fill = 0
    cells = 1.0
    for i in range(degree[v]):
        a = around[v, i]
        cells *= size[a]
        for j in range(i):
            fill += 0 if linked[a, around[v, j]] else size[a] * size[around[v, j]]
    return float(fill + cells / _TABLE_CELLS)


@inplace_kernel
def _order(graph: _Moral, steps: int, cost: Array, rank: Array, order: Array) -> bool:
    """Order the first `steps` variables by least fill-in (Kjaerulff, 1990), unless one has too many neighbours.

    `around[v]` is left as it was when `v` was eliminated.
    """
    _, linked, around, degree = graph
    for step in range(steps):
        v = 0
        least = np.inf
        for u in range(steps):
            if cost[u] == _STALE:
                cost[u] = _fill_cost(graph, u)
            if cost[u] < least:
                v = u
                least = cost[u]
        if degree[v] > _NEIGHBOURS:
            return False
        order[step] = v
        rank[v] = step
        cost[v] = np.inf
        for i in range(degree[v]):
            a = around[v, i]
            degree[a] -= 1
            for j in range(degree[a]):
                if around[a, j] == v:
                    around[a, j] = around[a, degree[a]]
        for i in range(degree[v]):
            a = around[v, i]
            cost[a] = _STALE
            for j in range(i):
                if not linked[a, around[v, j]]:
                    for k in range(degree[a]):
                        if linked[around[v, j], around[a, k]]:
                            cost[around[a, k]] = _STALE
                    _link(graph, a, around[v, j])
    return True


@inplace_kernel
def _prune(nodes: Array, scopes: Array, state: Array, cut: Array, targets: Array, needed: Array, local: Array) -> int:
    """Mark the nodes whose tables are `needed`, and number those that are summed out. Returns how many those are."""
    for v in targets:
        needed[v] = True
    steps = 0
    for v in range(len(nodes) - 1, -1, -1):
        needed[v] = (needed[v] or state[v] != FREE) and not cut[v]
        if needed[v]:
            for link in range(nodes[v, SCOPE_START], nodes[v, SCOPE_END]):
                needed[scopes[link]] = True
            is_target = False
            for target in targets:
                is_target |= target == v
            if state[v] == FREE and not is_target:
                local[v] = steps
                steps += 1
    return steps


@inplace_kernel
def _moralise(nodes: Array, scopes: Array, state: Array, needed: Array, local: Array, graph: _Moral) -> None:
    for v in range(len(nodes)):
        if not needed[v]:
            continue
        if state[v] == FREE:
            graph.size[local[v]] = nodes[v, SIZE]
        for i in range(nodes[v, SCOPE_START], nodes[v, SCOPE_END]):
            if state[scopes[i]] != FREE:
                continue
            for j in range(nodes[v, SCOPE_START], i):
                if state[scopes[j]] == FREE and not graph.linked[local[scopes[i]], local[scopes[j]]]:
                    _link(graph, local[scopes[i]], local[scopes[j]])


@inplace_kernel
def _lay_out(graph: _Moral, starts: Array) -> int:
    """Set where each variable's message starts. Returns the cells of the largest bucket, or 0 if there are too many."""
    size, _, around, degree = graph
    largest = 1
    total = 0
    for v in range(len(starts) - 1):
        if degree[v] > _NEIGHBOURS:
            return 0
        cells = size[v]
        for i in range(degree[v]):
            cells *= size[around[v, i]]
            if cells > _TABLE_CELLS or total > _TOTAL_CELLS or starts[v] > _MESSAGE_CELLS:
                return 0
        starts[v + 1] = starts[v] + cells // size[v]
        total += cells
        if cells > largest:
            largest = cells
        around[v, degree[v]] = v  # the bucket's last axis
    return largest


@inplace_kernel
def _multiply(product: Array, source: Array, offset: int, axes: Array, size: Array, stride: Array, at: Array) -> None:
    """Multiply a bucket, whose first axis changes fastest, by the factor that has these strides, and clear them."""
    at[0] = offset
    cells = 1
    for axis in axes:
        more = at[cells:]
        step = np.uint32(stride[axis])
        for cell in range(cells * (size[axis] - 1)):
            more[cell] = at[cell] + step
        cells *= size[axis]
        stride[axis] = 0
    total = 0.0
    for cell in range(cells):
        product[cell] *= source[at[cell]]
        total += product[cell]
    if 0 < total < 1e-50 or total > 1e50:
        for cell in range(cells):
            product[cell] /= total


@kernel
def marginal(nodes: Array, scopes: Array, tables: Array, state: Array, cut: Array, targets: Array, out: Array) -> bool:
    """Set `out` in proportion to the distribution of `targets`. Returns False if that needs too large a table.

    Nodes are in causal order. `nodes[v]` holds its size, where its scope starts and ends in `scopes`, and where its
    table starts in `tables`. `state[v]` is a position or `FREE`; a node that is `cut` was set to it, not seen at it.
    """
    count = len(nodes)
    needed = np.zeros(count, np.bool_)
    local = np.zeros(count, np.int64)  # each free node's number in the graph
    steps = _prune(nodes, scopes, state, cut, targets, needed, local)
    if steps > _STEPS:
        return False

    # Variables below `steps` are summed out. The one at `steps` has a single value, and its bucket is the answer.
    width = steps + 1 + len(targets)
    size = np.zeros(width, np.int64)
    degree = np.zeros(width, np.int64)
    around = np.empty((width, width + 1), np.int16)
    graph = _Moral(size, np.zeros((width, width), np.bool_), around, degree)
    rank = np.zeros(width, np.int64)
    cost = np.zeros(width)
    for v in range(width):
        size[v] = 1
        rank[v] = steps
        cost[v] = _STALE
    for i in range(len(targets)):
        local[targets[i]] = width - 1 - i
        around[steps, i] = steps + 1 + i
    degree[steps] = len(targets)
    _moralise(nodes, scopes, state, needed, local, graph)
    order = np.zeros(steps + 1, np.int64)
    order[steps] = steps
    if not _order(graph, steps, cost, rank, order):
        return False
    starts = np.zeros(steps + 2, np.int64)
    largest = _lay_out(graph, starts)
    if not largest:
        return False

    # Each bucket is a linked list of factors: v is a node's table, and count + v the message of variable v.
    head = np.zeros(steps + 1, np.int64)
    following = np.zeros(count + steps, np.int64)
    for step in range(steps + 1):
        head[step] = _NO_FACTOR
    for factor in range(count + steps):
        bucket = steps
        if factor >= count:
            for u in around[factor - count, : degree[factor - count]]:
                if rank[u] < bucket:
                    bucket = rank[u]
        elif needed[factor]:
            for v in scopes[nodes[factor, SCOPE_START] : nodes[factor, SCOPE_END]]:
                if state[v] == FREE and rank[local[v]] < bucket:
                    bucket = rank[local[v]]
        else:
            continue
        following[factor] = head[bucket]
        head[bucket] = factor

    messages = np.zeros(starts[-1])
    product = np.zeros(largest)
    at = np.empty(largest, np.uint32)
    stride = np.zeros(width, np.int64)
    for step in range(steps + 1):
        v = order[step]
        cells = starts[v + 1] - starts[v]
        for cell in range(cells * size[v]):
            product[cell] = 1
        factor = head[step]
        while factor != _NO_FACTOR:
            span = 1
            if factor >= count:
                source = messages
                offset = starts[factor - count]
                for u in around[factor - count, : degree[factor - count]]:
                    stride[u] = span
                    span *= size[u]
            else:
                source = tables
                offset = nodes[factor, TABLE_START]
                for link in range(nodes[factor, SCOPE_END] - 1, nodes[factor, SCOPE_START] - 1, -1):
                    if state[scopes[link]] == FREE:
                        stride[local[scopes[link]]] = span
                    else:
                        offset += span * state[scopes[link]]
                    span *= nodes[scopes[link], SIZE]
            _multiply(product, source, offset, around[v, : degree[v] + 1], size, stride, at)
            factor = following[factor]
        message = out if step == steps else messages[starts[v] :]
        for value in range(size[v]):
            part = product[value * cells :]
            for cell in range(cells):
                message[cell] += part[cell]
    return True
