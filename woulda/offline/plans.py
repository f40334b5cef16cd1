"""The exact optimal plan between two sets of points, under the squared distance, by the network simplex method.

Only a short list of pairs may enter the tree, and pairs join it until none would lower the cost. The first list comes
from the prices of a coarser problem.
"""

from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import kernel

_CHOICES = 8  # pairs of each point that are listed in a round
_COARSER = 3  # times fewer points
_FEWEST_TO_COARSEN = 100
_TOLERANCE = 1e-13  # of a reduced cost, where no cost is over 1
_BLOCK = 1024  # listed pairs, of which the best enters the tree


class _SpanningTree(NamedTuple):
    """A basis. The nodes are the starts, the ends and a root, and each has the arc to its parent.

    A start gives along that arc, and an end takes. Its `cost` is the sum of the two nodes' prices. The children of a
    node are a list that runs from its `first` by `after`, and back by `before`. No node is -1.
    """

    parent: Array
    first: Array
    after: Array
    before: Array
    depth: Array
    mass: Array
    cost: Array
    price: Array


def masses(given: Array, taken: Array) -> tuple[Array, Array]:
    """Two sets of weights as whole numbers with one sum. Counts keep their ratios exactly."""
    total = round(given.sum()) * round(taken.sum())
    total = total * (2**52 // total) if total < 2**52 else 2**52
    supply, demand = (np.rint(np.cumsum(each) * (total / each.sum())).astype(np.int64) for each in (given, taken))
    supply[-1] = demand[-1] = total
    return np.diff(supply, prepend=0), np.diff(demand, prepend=0)


def on_a_line(given: Array, taken: Array) -> tuple[Array, Array, Array]:
    """The plan between sorted points with these weights: where each mass comes from, where it goes, and its size."""
    supply, demand = map(np.cumsum, masses(given, taken))
    edges = np.union1d(supply, demand)
    return np.searchsorted(supply, edges), np.searchsorted(demand, edges), np.diff(edges, prepend=0)


def in_space(starts: Array, ends: Array, given: Array, taken: Array) -> tuple[Array, Array, Array]:
    """The same for points of several variables."""
    centred = [each - each.mean(axis=0) for each in (starts, ends)]  # No shift or scale of a set changes the plan.
    starts, ends = (each / (2 * np.linalg.norm(each, axis=1).max() or 1) for each in centred)
    tree = _solved(starts, ends, given, taken)
    nodes = np.flatnonzero(tree.mass)
    rows, columns = np.sort([nodes, tree.parent[nodes]], axis=0)
    return rows, columns - len(starts), tree.mass[nodes]


def _solved(starts: Array, ends: Array, given: Array, taken: Array) -> _SpanningTree:
    tree = _through_the_root(np.concatenate(masses(given, taken)))
    prices = tree.price
    if min(len(starts), len(ends)) > _FEWEST_TO_COARSEN:
        some = [each[::_COARSER] for each in (starts, ends)]
        pooled = [np.bincount(np.arange(len(each)) // _COARSER, each) for each in (given, taken)]
        coarse = _solved(*some, *pooled).price[len(some[0]) : -1]
        own = _least_costs(starts, some[1], coarse)
        prices = np.concatenate([own, _least_costs(ends, starts, own)])
    pairs, costs, _ = _cheapest_pairs(starts, ends, prices)
    while True:
        _pivot(tree, len(starts), pairs, costs)
        found, their_costs, reduced = _cheapest_pairs(starts, ends, tree.price)
        gains = reduced < -_TOLERANCE
        if not gains.any():
            return tree
        pairs, costs = np.concatenate([found[gains], pairs]), np.concatenate([their_costs[gains], costs])


def _through_the_root(mass: Array) -> _SpanningTree:
    """The first basis, in which all mass goes by way of the root, at a higher cost than any pair's."""
    root = len(mass)
    nodes = np.arange(root + 1)
    ones = (nodes < root).astype(np.int64)
    after = np.where(nodes < root - 1, nodes + 1, -1)
    return _SpanningTree(
        np.full(root + 1, root), -ones, after, nodes - 1, ones, np.append(mass, 0), ones * 1.0, ones * 1.0
    )


def _least_costs(points: Array, others: Array, prices: Array) -> Array:
    """Each point's least cost to another, less that one's price."""
    return np.asarray(_least(points, others, prices)[1].min(axis=1))


def _cheapest_pairs(starts: Array, ends: Array, prices: Array) -> tuple[Array, Array, Array]:
    """Some pairs of each node with low reduced costs, their costs, and those reduced costs."""
    count = len(starts)
    to_ends = _least(starts, ends, prices[count : count + len(ends)])[0]
    to_starts = _least(ends, starts, prices[:count])[0]
    rows = np.append(np.arange(count).repeat(to_ends.shape[1]), to_starts)
    columns = np.append(to_ends, np.arange(len(ends)).repeat(to_starts.shape[1]))
    costs = ((starts[rows] - ends[columns]) ** 2).sum(axis=1)
    return np.column_stack([rows, count + columns]), costs, costs - prices[rows] - prices[count + columns]


def _least(points: Array, others: Array, prices: Array) -> tuple[Array, Array]:
    """For each point and each of a few interleaved sets of the others, the least cost less price, and whose it is."""
    sets = min(_CHOICES, len(others))
    places = np.arange(-(-len(others) // sets) * sets).reshape(-1, sets).T % len(others)
    terms = np.vstack([-2 * others.T, (others**2).sum(axis=1) - prices])[:, places.ravel()]
    lifted = np.column_stack([points, np.ones(len(points))])
    best = np.empty((len(points), sets), np.int64)
    step = max(2**15 // len(others), 1)
    for first in range(0, len(points), step):
        best[first : first + step] = (lifted[first : first + step] @ terms).reshape(-1, *places.shape).argmin(axis=2)
    found = places[np.arange(sets), best]
    return found, ((points[:, None] - others[found]) ** 2).sum(axis=2) - prices[found]


@kernel
def _pivot(tree: _SpanningTree, starts: int, pairs: Array, costs: Array) -> None:
    """Bring listed pairs into the tree, until none would lower the cost."""
    place = idle = 0
    while idle < len(pairs):
        best, least = -1, -_TOLERANCE
        for _ in range(min(_BLOCK, len(pairs))):
            place = place + 1 if place + 1 < len(pairs) else 0
            reduced = costs[place] - tree.price[pairs[place, 0]] - tree.price[pairs[place, 1]]
            if reduced < least:
                best, least = place, reduced
        idle += _BLOCK
        if best >= 0:
            _enter(tree, starts, pairs[best, 0], pairs[best, 1], costs[best])
            idle = 0


@kernel
def _enter(tree: _SpanningTree, starts: int, start: int, end: int, cost: float) -> None:
    """Send all that can go round the pair's cycle. Of the arcs that empty, the last leaves, so no basis comes back."""
    parent, mass = tree.parent, tree.mass
    left, right = start, end
    left_mass = right_mass = 2**62
    left_arc = right_arc = -1
    while left != right:
        if tree.depth[left] > tree.depth[right]:
            if left < starts and mass[left] < left_mass:
                left_mass, left_arc = mass[left], left
            left = parent[left]
        else:
            if right >= starts and mass[right] <= right_mass:
                right_mass, right_arc = mass[right], right
            right = parent[right]
    sent = min(left_mass, right_mass)
    for node, change in ((start, sent), (end, -sent)):
        while node != left:
            mass[node] += -change if node < starts else change
            node = parent[node]
    top, above, leaving = (end, start, right_arc) if right_mass <= left_mass else (start, end, left_arc)
    node = top
    while above != leaving:  # The arcs from the new one to the leaving one turn round.
        following = parent[node]
        _hang(tree, node, above)
        mass[node], sent = sent, mass[node]
        tree.cost[node], cost = cost, tree.cost[node]
        above, node = node, following
    _reprice(tree, top)


@kernel
def _hang(tree: _SpanningTree, node: int, parent: int) -> None:
    """Move a node from its parent's children to another's."""
    before, after = tree.before[node], tree.after[node]
    if before < 0:
        tree.first[tree.parent[node]] = after
    else:
        tree.after[before] = after
    if after >= 0:
        tree.before[after] = before
    sibling = tree.first[parent]
    if sibling >= 0:
        tree.before[sibling] = node
    tree.parent[node], tree.first[parent], tree.before[node], tree.after[node] = parent, node, -1, sibling


@kernel
def _reprice(tree: _SpanningTree, top: int) -> None:
    """Set the depth and the price of a node and of all below it."""
    node = top
    while True:
        tree.depth[node] = tree.depth[tree.parent[node]] + 1
        tree.price[node] = tree.cost[node] - tree.price[tree.parent[node]]
        if tree.first[node] >= 0:
            node = tree.first[node]
            continue
        while node != top and tree.after[node] < 0:
            node = tree.parent[node]
        if node == top:
            return
        node = tree.after[node]
