"""Sparse distributions, pushed through a network one node at a time.

A draw splits rows. Once a variable is no longer needed it is dropped, and the rows that then agree are merged. So the
work follows the outcomes that can occur, and never the joint of all noise.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.scm_core.finite.network import Network, Node
from woulda.scm_core.finite.rows import grouped, keys_of
from woulda.scm_core.system import fault_in

MAX_TRANSITIONS = 5_000_000
_USUAL_WIDTH = 5  # variables in a row; a wider row counts as several transitions


class NoTablesError(WouldaError):
    """A problem is not finite, or is too large, to be written as tables."""


class Outcomes(NamedTuple):
    """Each row has a `chance` of following from the given row `origin`. `codes` are positions in each node's values."""

    origin: Array
    chance: Array
    codes: dict[str, Array]

    def take(self, rows: Array) -> "Outcomes":
        """Some of the rows."""
        return Outcomes(self.origin[rows], self.chance[rows], {name: code[rows] for name, code in self.codes.items()})


def push(network: Network, given: Mapping[str, Array], rows: int, wanted: Sequence[str]) -> Outcomes:
    """The joint distribution of `wanted` in each of `rows` cases, which fix the `given` nodes.

    >>> from woulda import SCM
    >>> coins = SCM(equations={"heads": "bernoulli(0.5) + bernoulli(0.5)"})
    >>> push(coins.network, {}, 1, ["heads"]).chance.tolist()
    [0.25, 0.5, 0.25]
    """
    order = needed_nodes(network, wanted, given)
    last_use = {parent: place for place, name in enumerate(order) for parent in network.nodes[name].parents}
    last_use |= dict.fromkeys(wanted, len(order))
    known = {name: code for name, code in given.items() if name in last_use}
    outcomes, random = Outcomes(np.arange(rows), np.ones(rows), known), set[str]()
    for place, name in enumerate(order):
        node = network.nodes[name]
        cell = mixed_radix(network, node.parents, outcomes.codes, len(outcomes.origin))
        if node.kind == "table":
            outcomes.codes[name] = _look_up(name, node, cell)
        else:
            outcomes = _draw(name, node, cell, outcomes)
        if node.kind != "table" or not random.isdisjoint(node.parents):
            random.add(name)
        spent = [parent for parent in node.parents if last_use[parent] == place]
        for parent in spent:
            del outcomes.codes[parent]
        if not random.isdisjoint(spent):
            first, group = grouped([outcomes.origin, *(code for n, code in outcomes.codes.items() if n in random)])
            outcomes = outcomes.take(first)._replace(chance=np.bincount(group, outcomes.chance))
    return outcomes


def needed_nodes(network: Network, wanted: Sequence[str], given: Collection[str]) -> list[str]:
    """The nodes between `given` and `wanted`, each as late as it can be, so that few are alive at a time."""
    rank = {name: place for place, name in enumerate(network.nodes)}
    order: dict[str, None] = {}
    stack = sorted(wanted, key=rank.__getitem__, reverse=True)
    while stack:
        name = stack[-1]
        missing = [parent for parent in network.nodes[name].parents if parent not in order and parent not in given]
        if name in given or not missing:
            order.setdefault(stack.pop())
        else:  # Plain noise waits until the other parents are ready.
            stack.append(min(missing, key=lambda parent: (not network.nodes[parent].parents, rank[parent])))
    return [name for name in order if name not in given]


def mixed_radix(network: Network, names: Sequence[str], codes: Mapping[str, Array], rows: int) -> Array:
    """One index for the positions of several nodes, the first most significant."""
    return keys_of([codes[name] for name in names], network.sizes(names), rows)[0]


def require_room(transitions: int) -> None:
    """Give up before making tables that are too large."""
    if transitions > MAX_TRANSITIONS:
        raise NoTablesError(f"Its tables would take the room of over {MAX_TRANSITIONS:,} transitions.")


def _look_up(name: str, node: Node, cell: Array) -> Array:
    codes: Array = node.table.ravel()[cell]
    if codes.min(initial=0) < 0:
        raise fault_in(name, node.faults[-1 - codes.min()])
    return codes


def _draw(name: str, node: Node, cell: Array, outcomes: Outcomes) -> Outcomes:
    table = node.table.reshape(-1, len(node.values))
    cells, codes = np.nonzero(table > 0)
    widths = np.bincount(cells, minlength=len(table))
    splits = widths[cell]
    require_room(int(splits.sum() * max(len(outcomes.codes) / _USUAL_WIDTH, 1)))
    rows = np.repeat(np.arange(len(cell)), splits)
    entry = np.arange(len(rows)) + (np.cumsum(widths)[cell] - np.cumsum(splits))[rows]
    origin, chance, known = outcomes.take(rows)
    return Outcomes(origin, chance * table[cells, codes][entry], known | {name: codes.astype(np.int32)[entry]})
