"""Means in a linear model whose nodes each choose among mechanisms, and the choices that give the highest."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel

_SHORT = 50  # branches for each node, in a first search
_TIE = 1e-13  # of the range of a mean


class LinearGraph(NamedTuple):
    """Which nodes each mechanism reads. Its `weights` are an array with the shape of `parents`.

    Nodes are in causal order. Node 0 is the constant 1, which every mechanism reads first, and the last is the reward.
    A node's *choice* counts its mechanisms from 0, which is its own.
    """

    starts: Array  # The mechanisms of node k run from `starts[k]` to `starts[k + 1]`.
    parents: Array  # [mechanism, slot]
    widths: Array  # [mechanism]: the slots that it uses

    @classmethod
    def of(cls, reads: Mapping[str, Sequence[Sequence[str]]]) -> "LinearGraph":
        """From the parents of each mechanism of each variable. Those are nodes 1, 2 and so on."""
        nodes = {name: node for node, name in enumerate(reads, 1)}
        rows = [[0, *(nodes[name] for name in each)] for mechanisms in reads.values() for each in mechanisms]
        widths = np.array([len(row) for row in rows])
        parents = np.zeros((len(rows), widths.max()), int)
        for mechanism, row in enumerate(rows):
            parents[mechanism, : len(row)] = row
        return cls(np.cumsum([0, 0, *map(len, reads.values())]), parents, widths)

    @property
    def nodes(self) -> int:
        """How many there are, with the constant."""
        return len(self.starts) - 1


class ArmSearch(NamedTuple):
    """What `best_choices` works in. No arm sets more than `most` nodes."""

    most: int
    low: Array  # [node]: bounds on its mean, under any choices
    high: Array
    effects: Array  # [node]: on the goal, through the nodes that have chosen
    bounds: Array  # [mechanism]: on the goal, if it is chosen next; -inf once it is tried
    totals: Array  # [node]: the same, for the choices of the nodes after it
    used: Array  # [node]: how many of those are set
    picks: Array  # [node]: its mechanism
    spare: Array  # [node]: choices that are not wanted
    saved: Array  # [node, slot]: the effects of its parents, before it chose

    @classmethod
    def of(cls, graph: LinearGraph, most: int) -> "ArmSearch":
        """Room for one search at a time."""
        low, high, effects, totals = np.zeros((4, graph.nodes))
        used, picks, spare = np.zeros((3, graph.nodes), int)
        saved = np.zeros((graph.nodes, graph.parents.shape[1]))
        return cls(most, low, high, effects, np.zeros(len(graph.widths)), totals, used, picks, spare, saved)


@inline_kernel
def mechanism_mean(graph: LinearGraph, weights: Array, mechanism: int, means: Array) -> float:
    """Its mean, given those of its parents."""
    total = 0.0
    for slot in range(graph.widths[mechanism]):
        total += weights[mechanism, slot] * means[graph.parents[mechanism, slot]]
    return total


@inline_kernel
def fill_means(graph: LinearGraph, weights: Array, choices: Array, means: Array) -> None:
    """The mean of each node."""
    means[0] = 1.0
    for node in range(1, len(means)):
        means[node] = mechanism_mean(graph, weights, graph.starts[node] + choices[node], means)


@inplace_kernel
def fill_rewards(graph: LinearGraph, weights: Array, choices: Array, means: Array, out: Array) -> None:
    """The mean reward of each row of `choices`. It works in `means`."""
    for row in range(len(out)):
        fill_means(graph, weights, choices[row], means)
        out[row] = means[-1]


@inline_kernel
def fill_effects(graph: LinearGraph, weights: Array, choices: Array, effects: Array) -> None:
    """The total effect of each node on the reward."""
    effects[:] = 0.0
    effects[-1] = 1.0
    for node in range(len(effects) - 1, 0, -1):
        mechanism = graph.starts[node] + choices[node]
        for slot in range(graph.widths[mechanism]):
            effects[graph.parents[mechanism, slot]] += effects[node] * weights[mechanism, slot]


@inplace_kernel
def best_choices(graph: LinearGraph, weights: Array, search: ArmSearch, budget: int, out: Array) -> bool:
    """Improve the choices in `out`, and return whether about `budget` branches proved that none has a higher reward.

    If not, `search.high[-1]` is a bound. Where a short search fails, it finds the exact range of each earlier node in
    turn, which bounds the next, as in Russian doll search (Verfaillie, Lemaitre and Schiex, 1996).
    """
    low, high = search.low, search.high
    low[0] = high[0] = 1.0
    last = len(low) - 1
    for node in range(1, last + 1):
        _widest_range(graph, weights, search, node)
    short = min(budget, _SHORT * last)
    if _branch(graph, weights, search, last, 1.0, short, _ascend(graph, weights, search, out), out)[1]:
        return True
    for node in range(1, last):
        _widest_range(graph, weights, search, node)
        low[node] = -_branch(graph, weights, search, node, -1.0, budget // last, -np.inf, search.spare)[0]
        high[node] = _branch(graph, weights, search, node, 1.0, budget // last, -np.inf, search.spare)[0]
    _widest_range(graph, weights, search, last)
    high[last], proved = _branch(graph, weights, search, last, 1.0, budget, _ascend(graph, weights, search, out), out)
    if not proved:
        _ascend(graph, weights, search, out)
    return proved


@inline_kernel
def _widest_range(graph: LinearGraph, weights: Array, search: ArmSearch, node: int) -> None:
    """Bound a node's mean as if its parents could take any values within theirs."""
    low, high = np.inf, -np.inf
    for mechanism in range(graph.starts[node], graph.starts[node + 1]):
        least = most = 0.0
        for slot in range(graph.widths[mechanism]):
            least -= _most(search, graph.parents[mechanism, slot], -weights[mechanism, slot])
            most += _most(search, graph.parents[mechanism, slot], weights[mechanism, slot])
        low, high = min(low, least), max(high, most)
    search.low[node], search.high[node] = low, high


@inplace_kernel
def _ascend(graph: LinearGraph, weights: Array, search: ArmSearch, choices: Array) -> float:
    """Change one choice after another while that raises the mean reward, and return that."""
    means, effects = search.totals, search.effects
    means[0] = 1.0
    room = search.most
    for choice in choices:
        room -= choice > 0
    for _ in range(len(choices)):
        fill_effects(graph, weights, choices, effects)
        has_moved = False
        for node in range(1, len(choices)):
            first = graph.starts[node]
            means[node] = mechanism_mean(graph, weights, first + choices[node], means)
            for choice in range(graph.starts[node + 1] - first if choices[node] or room > 0 else 0):
                mean = mechanism_mean(graph, weights, first + choice, means)
                if (mean - means[node]) * effects[node] > 0:
                    room += (choices[node] > 0) - (choice > 0)
                    means[node], choices[node], has_moved = mean, choice, True
        if not has_moved:
            break
    return means[-1]  # type: ignore[no-any-return]


@inline_kernel
def _most(search: ArmSearch, node: int, weight: float) -> float:
    return max(weight * search.low[node], weight * search.high[node])  # type: ignore[no-any-return]


@inplace_kernel
def _branch(
    graph: LinearGraph, weights: Array, search: ArmSearch, goal: int, sign: float, budget: int, best: float, out: Array
) -> tuple[float, bool]:
    """A bound on `sign` times the goal's mean, and whether the choices in `out`, which are worth `best`, reach it.

    It is branch and bound, from the goal backwards. Once the later nodes have chosen, the goal is a weighted sum of the
    earlier ones, whose ranges bound it. Where all effects have one sign, the first descent ends the search.
    """
    effects, bounds, picks = search.effects, search.bounds, search.picks
    effects[:] = 0.0
    effects[goal] = sign
    search.totals[goal] = _most(search, goal, sign)
    search.used[goal] = 0
    tie = _TIE * max(abs(search.low[goal]), abs(search.high[goal]))
    unexplored = -np.inf
    node = goal
    is_new = True
    while node <= goal:
        if node == 0:
            if effects[0] > best:
                best = effects[0]
                for each in range(1, goal + 1):
                    out[each] = picks[each] - graph.starts[each]
            node, is_new = 1, False
        first, end = graph.starts[node], graph.starts[node + 1]
        effect = effects[node]
        if is_new:
            budget -= 1
            may_set = effect != 0 and search.used[node] < search.most
            for mechanism in range(first, end):
                bound = search.totals[node] - _most(search, node, effect)
                for slot in range(graph.widths[mechanism]):
                    parent = graph.parents[mechanism, slot]
                    bound += _most(search, parent, effects[parent] + effect * weights[mechanism, slot])
                    bound -= _most(search, parent, effects[parent])
                bounds[mechanism] = bound if may_set or mechanism == first else -np.inf
        else:
            for slot in range(graph.widths[picks[node]]):
                effects[graph.parents[picks[node], slot]] = search.saved[node, slot]
        pick = first
        for mechanism in range(first + 1, end):
            if bounds[mechanism] > bounds[pick]:
                pick = mechanism
        is_open = bounds[pick] > best + tie
        is_new = is_open and (budget > 0 or best == -np.inf)
        if not is_new:
            unexplored = max(unexplored, bounds[pick]) if is_open else unexplored
            node += 1
            continue
        picks[node] = pick
        for slot in range(graph.widths[pick]):
            search.saved[node, slot] = effects[graph.parents[pick, slot]]
            effects[graph.parents[pick, slot]] += effect * weights[pick, slot]
        search.totals[node - 1] = bounds[pick]
        search.used[node - 1] = search.used[node] + (pick > first)
        bounds[pick] = -np.inf
        node -= 1
    return max(best, unexplored), unexplored == -np.inf
