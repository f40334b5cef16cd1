"""Backward induction one variable at a time, so that no array has a row and a column for each state.

A sample unfolds in *layers*, one for each action and each table. A layer's *nodes* are the combinations of the earlier
variables that it or a later layer still reads. Where a node holds more than its decision sees, the policy is improved
one decision at a time (Lauritzen and Nilsson, 2001). That is exact with perfect recall, and else a local optimum.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.briefed import model_stages, planning_depth
from woulda.agents.factored.factors import Factors
from woulda.agents.factored.shown import ENDING, REWARD, digits, views_of
from woulda.envs.briefing import Briefing
from woulda.envs.observations import STEP

_CHANCE, _CHOICE, _PAY, _GO_ON = range(4)
_IMPROVEMENTS = 20  # the most rounds over several decisions
_SETTLED = 1e-6  # a change of value, as a share of the largest, at which planning stops
_TREMBLE = 1e-9  # the least probability of a move, so that every view has a best action


class _Layer(NamedTuple):
    variable: str
    reads: tuple[str, ...]
    live: tuple[str, ...]  # the variables of its nodes


class Lattice(NamedTuple):
    """The layers of a problem, which all runs share. `row` and `child` have an item for each node."""

    kind: Array
    width: Array  # the number of its variable's values
    stride: Array  # how much further each of those moves the child
    t_stride: Array  # and each step the row
    first: Array  # its first node. After the layers come the next states, and then the number of all nodes.
    first_q: Array  # its first cell of Q, and then the number of all
    row: Array  # the first cell of the row of its table, or of Q
    child: Array  # the node that its variable's first value leads to
    allowed: Array  # [cell of Q]
    weighed: int  # how many layers lie before the last decision that sees less than its nodes hold
    last_t: int  # that has tables of its own
    depth: int
    discount: float  # 0 for several decisions, whose sweeps only improve the policy

    @classmethod
    def of(cls, briefing: Briefing, factors: Factors, starts: Mapping[str, int]) -> tuple["Lattice", Array]:
        """The lattice, for tables that lie at `starts`, and the first cell of Q of each context."""
        sizes = factors.shown.sizes
        layers = _layers(factors)
        following = [layer.live for layer in layers[1:]] + [_next_state(factors)]
        first = np.cumsum([0, *(_count(names, sizes) for names in (layers[0].live, *following))])
        choices = [_count((*reads, name), sizes) if name in factors.views else 0 for name, reads, _ in layers]
        first_q = np.cumsum([0, *choices])
        in_q = {layer.variable: int(first_q[number]) for number, layer in enumerate(layers)}
        kinds, strides, t_strides, rows, children = [], [], [], [], []
        weighed = 0
        for number, ((name, reads, live), after) in enumerate(zip(layers, following, strict=True)):
            in_table, in_child = _strides((*reads, name), sizes), _strides(after, sizes)
            kinds.append(_CHOICE if name in factors.views else {REWARD: _PAY, ENDING: _GO_ON}.get(name, _CHANCE))
            strides.append(in_child.get(name, 0))
            t_strides.append(in_table.get(STEP, 0))
            rows.append(starts.get(name, in_q[name]) + _offsets(live, in_table, sizes))
            children.append(first[number + 1] + _offsets(live, in_child, sizes))
            if name in factors.views and set(live) != set(reads):
                weighed = number

        places, allowed = _contexts(briefing, factors, in_q, int(first_q[-1]))
        lattice = cls(
            kind=np.array(kinds),
            width=np.array([sizes[layer.variable] for layer in layers]),
            stride=np.array(strides),
            t_stride=np.array(t_strides),
            first=first,
            first_q=first_q,
            row=np.concatenate(rows).astype(np.uint32),
            child=np.concatenate(children).astype(np.uint32),
            allowed=allowed,
            weighed=weighed,
            last_t=sizes.get(STEP, 1) - 1,
            depth=_depth(briefing, factors) if len(factors.views) == 1 else _IMPROVEMENTS if weighed else 1,
            discount=float(briefing.discount) if len(factors.views) == 1 else 0.0,
        )
        return lattice, places

    def plan(self, tables: Array, radii: Array | None, runs: Array, q: Array) -> None:
        """Fill `q[run, stage, cell]` for some `runs`, each from its own row of `tables`.

        A reward's row starts with its mean. With `radii`, each law is the best within that L1 distance of its row.
        """
        radii = np.empty((len(runs), 0)) if radii is None else radii
        _plan(self, tables, radii, runs, q, np.empty((2, self.first[-1])), np.empty((2, self.first_q[-1])))


def work_of(briefing: Briefing, factors: Factors) -> int:
    """About how many products one plan takes."""
    sizes = factors.shown.sizes
    sweep = sum(_count((*layer.live, layer.variable), sizes) for layer in _layers(factors))
    return sweep * (_depth(briefing, factors) if len(factors.views) == 1 else len(factors.views))


def _contexts(briefing: Briefing, factors: Factors, starts: Mapping[str, int], cells: int) -> tuple[Array, Array]:
    """The first cell of Q of each context, and whether each cell is allowed. Each action's cells lie at its start."""
    sizes = factors.shown.sizes
    allowed = np.zeros(cells, bool)
    places = []
    for turn, (action, view) in enumerate(factors.views.items()):
        seen, offset = views_of(briefing)[turn]
        obs = np.arange(offset, offset + seen.count).repeat(briefing.intents)
        found, strides = digits(briefing, turn), _strides((*view, action), sizes)
        places.append(sum((found[name] * strides[name] for name in view), np.full(len(obs), starts[action])))
        is_allowed = True if briefing.allowed is None else briefing.allowed[obs, : sizes[action]]
        allowed[places[-1][:, None] + np.arange(sizes[action])] = is_allowed
    return np.concatenate(places), allowed


def _depth(briefing: Briefing, factors: Factors) -> int:
    """The sweeps of an MDP. Without a horizon, they reach past the last step that has tables of its own."""
    return briefing.horizon or planning_depth(briefing) - model_stages(briefing) + factors.shown.sizes.get(STEP, 1)


def _next_state(factors: Factors) -> tuple[str, ...]:
    return tuple(factors.shown.carried[name] for name in factors.state)


def _layers(factors: Factors) -> list[_Layer]:
    """The layers in causal order. After the last decision, the next is always that which leaves the fewest nodes."""
    sizes = factors.shown.sizes
    reads = {**factors.views, **{each.variable: each.given for each in factors.mechanisms}}
    waiting = [name for name in sizes if name in reads]
    live = factors.state

    def left_after(name: str) -> tuple[str, ...]:
        needed = set(_next_state(factors)).union(*(reads[other] for other in waiting if other != name))
        return tuple(other for other in (*live, name) if other in needed)

    layers = []
    while waiting:
        name = waiting[0]
        if factors.views.keys().isdisjoint(waiting):
            ready = [other for other in waiting if other != ENDING and set(reads[other]).isdisjoint(waiting)]
            name = min(ready, key=lambda other: _count(left_after(other), sizes), default=ENDING)
        layers.append(_Layer(name, reads[name], live))
        live = left_after(name)
        waiting.remove(name)
    return layers


def _count(names: Sequence[str], sizes: Mapping[str, int]) -> int:
    return math.prod(sizes[name] for name in names)


def _strides(names: Sequence[str], sizes: Mapping[str, int]) -> dict[str, int]:
    return {name: _count(names[place + 1 :], sizes) for place, name in enumerate(names)}


def _offsets(names: Sequence[str], strides: Mapping[str, int], sizes: Mapping[str, int]) -> Array:
    """For each combination of some variables, the sum of their positions times their strides."""
    offsets = np.zeros(1, np.int64)
    for name in names:
        offsets = np.add.outer(offsets, strides.get(name, 0) * np.arange(sizes[name])).ravel()
    return offsets


@inline_kernel
def _reach(lattice: Lattice, table: Array, t: int, policy: Array, weight: Array) -> None:
    """Set each node's weight to its probability under the `policy`, from a uniform state."""
    for node in range(lattice.first[lattice.weighed + 1]):
        weight[node] = node < lattice.first[1]
    for layer in range(lattice.weighed):
        laws = policy if lattice.kind[layer] == _CHOICE else table[t * lattice.t_stride[layer] :]
        for node in range(lattice.first[layer], lattice.first[layer + 1]):
            for value in range(lattice.width[layer]):
                child = lattice.child[node] + value * lattice.stride[layer]
                weight[child] += weight[node] * max(laws[lattice.row[node] + value], _TREMBLE)


@inline_kernel
def _choose(lattice: Lattice, layer: int, weight: Array, values: Array, q: Array, policy: Array) -> None:
    """Set a decision's Q, its best `policy`, and the values of its nodes under that."""
    width, stride = lattice.width[layer], lattice.stride[layer]
    for cell in range(lattice.first_q[layer], lattice.first_q[layer + 1]):
        q[cell] = 0.0
    for node in range(lattice.first[layer], lattice.first[layer + 1]):
        share = weight[node] if layer <= lattice.weighed and lattice.weighed else 1.0
        for arm in range(width):
            q[lattice.row[node] + arm] += share * values[lattice.child[node] + arm * stride]
    for row in range(lattice.first_q[layer], lattice.first_q[layer + 1], width):
        best = row
        for cell in range(row, row + width):
            policy[cell] = 0.0
            if lattice.allowed[cell] and (q[cell] > q[best] or not lattice.allowed[best]):
                best = cell
        policy[best] = 1.0
    for node in range(lattice.first[layer], lattice.first[layer + 1]):
        total = 0.0
        for arm in range(width):
            total += policy[lattice.row[node] + arm] * values[lattice.child[node] + arm * stride]
        values[node] = total


@inline_kernel
def _hope(law: Array, values: Array, child: np.int64, stride: int, movable: float) -> float:
    """The mean value once probability has moved from the worst outcomes to the best. Equal hopes tie exactly."""
    best = -np.inf
    for outcome in range(len(law)):
        best = max(best, values[child + outcome * stride])
    shortfall = 0.0
    for outcome in range(len(law)):
        value = values[child + outcome * stride]
        worse = 0.0
        for other in range(len(law)):
            rival = values[child + other * stride]
            worse += law[other] * (rival < value or (rival == value and other < outcome))
        shortfall += min(max(worse + law[outcome] - movable, 0.0), law[outcome]) * (best - value)
    return best - shortfall


@inline_kernel
def _average(lattice: Lattice, layer: int, table: Array, radii: Array, values: Array) -> None:
    """Set the values of the nodes of a table's layer."""
    start, end = lattice.first[layer], lattice.first[layer + 1]
    rows, children, own = lattice.row[start:end], lattice.child[start:end], values[start:end]
    width, stride = np.uint64(lattice.width[layer]), np.uint64(lattice.stride[layer])
    if lattice.kind[layer] == _PAY:
        for node in range(len(own)):
            own[node] = table[rows[node]] + values[children[node]]
    elif lattice.kind[layer] == _GO_ON:
        for node in range(len(own)):
            own[node] = table[rows[node]] * values[children[node]]
    elif len(radii):
        for node in range(len(own)):
            law = table[rows[node] : rows[node] + width]
            own[node] = _hope(law, values, np.int64(children[node]), lattice.stride[layer], radii[rows[node]] / 2)
    elif width == 2:
        one = np.uint64(1)
        for node in range(len(own)):
            row, child = rows[node], children[node]
            own[node] = values[child] + table[row + one] * (values[child + stride] - values[child])
    else:
        for node in range(len(own)):
            total = 0.0
            for value in range(width):
                total += table[rows[node] + value] * values[children[node] + value * stride]
            own[node] = total


@inplace_kernel
def _plan(lattice: Lattice, tables: Array, radii: Array, runs: Array, q: Array, nodes: Array, cells: Array) -> None:
    values, weight, policy = nodes[0], nodes[1], cells[0]
    layers, stages = len(lattice.kind), q.shape[1]
    states, ahead = lattice.first[1], lattice.first[layers]
    for place in range(len(runs)):
        values[:states] = 0.0
        policy[:] = 1.0
        for t in range(lattice.depth - 1, -1, -1):
            for state in range(states):
                values[ahead + state] = lattice.discount * values[state]
            before = values[0]
            now = min(t, lattice.last_t)
            if lattice.weighed:
                _reach(lattice, tables[place], now, policy, weight)
            for layer in range(layers - 1, -1, -1):
                if lattice.kind[layer] == _CHOICE:
                    _choose(lattice, layer, weight, values, q[runs[place], min(t, stages - 1)], policy)
                else:
                    _average(lattice, layer, tables[place, now * lattice.t_stride[layer] :], radii[place], values)
            change = largest = 0.0
            for state in range(states):
                earlier = values[ahead + state] / lattice.discount if lattice.discount else before
                change = max(change, abs(values[state] - earlier))
                largest = max(largest, abs(values[state]))
            if stages == 1 and change <= _SETTLED * largest:
                break
