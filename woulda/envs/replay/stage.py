"""The exact posterior of one step, for many rows that have the same variables known.

It is bucket elimination (Dechter, 1999) with the evidence as a batch axis. A factor has one table for each distinct
combination of the known values that it reads, not one for each row, so a long log costs little more than its draws.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from woulda.arrays import Array
from woulda.scm_core.finite.distinct import distinct
from woulda.scm_core.finite.elimination import TooWideError, contract, plan
from woulda.scm_core.finite.network import Network, Node
from woulda.scm_core.kernels.assembler import Assembler
from woulda.scm_core.kernels.program import STEP, execute
from woulda.scm_core.system import System

MAX_CELLS = 2**24
_KEY, _CASE = "@key", "@case"


class Factor(NamedTuple):
    """`table[..., key[case]]` has one axis for each hidden node in `scope`."""

    scope: tuple[str, ...]
    table: Array
    key: Array


class Stage:
    """Rows of a network in which the nodes in `known` are at these positions.

    The rows fall into distinct cases: `case[row]`. With all else summed out, `link.table[incoming, outgoing, key]` is
    proportional to the probability of a case's evidence and of the hidden state that it hands on, given the one that
    it got. A case that is not `possible` has no probability under any hidden state.
    """

    def __init__(
        self, network: Network, known: Mapping[str, Array], rows: int, incoming: Sequence[str], outgoing: Sequence[str]
    ) -> None:
        self.network, self.incoming, self.outgoing = network, incoming, outgoing
        self.case, first = distinct(list(known.values()), network.sizes(known), rows)
        self.codes = {name: codes[first] for name, codes in known.items()}
        self.possible = np.ones(len(first), bool)
        self._needed = network.ancestors([*known, *incoming, *outgoing])
        self._sizes = dict(zip(self._needed, network.sizes(self._needed), strict=True))
        self._buckets: dict[str, Factor] = {}
        self.link = self._eliminate([factor for name in self._needed if (factor := self._factor(name))])

    def sample(self, ends: Mapping[str, Array], address: Array, seed: int) -> dict[str, tuple[Array, Array]]:
        """For each draw that the evidence bears on, each row's place in its table and its outcome.

        `ends` holds the positions of the incoming and outgoing nodes, and `address` each row's run, episode and step.
        """
        network, assembler = self._backwards(), Assembler({})
        inputs = {assembler.slot(name): codes for name, codes in {_CASE: self.case, **ends}.items()}
        draws = {name: node for name in self._needed if (node := self.network.nodes[name]).site}
        read = [*draws, *(parent for node in draws.values() for parent in node.parents)]
        with np.errstate(invalid="ignore"):  # A bucket's rows of zeros are never reached.
            assembler.compute(network, network.ancestors(read))
        for name, node in draws.items():
            assembler.index({parent: self._sizes[parent] for parent in node.parents}, f"{name}@row")
        assembler.end_stage()
        state, rows = np.empty((assembler.size, len(self.case)), np.int32), len(self.case)
        state[: STEP + 1] = address
        for slot, codes in inputs.items():
            state[slot] = codes
        execute(assembler.program(seed, "posterior"), 0, state, np.empty((3, rows)), state[STEP], rows, None)
        return {name: (state[assembler.slots[f"{name}@row"]], state[assembler.slots[name]]) for name in draws}

    def _factor(self, name: str) -> Factor | None:
        """A node's table, cut down to the evidence. A function of known nodes becomes known itself."""
        node, cases = self.network.nodes[name], len(self.possible)
        if node.kind == "input":
            return None if name in self.codes else Factor((name,), np.ones((len(node.values), 1)), np.zeros(cases, int))
        axes = (*node.parents, name) if node.site else node.parents
        if name not in self.outgoing and all(axis in self.codes for axis in axes):
            found = np.broadcast_to(node.table[tuple(self.codes[axis] for axis in axes)], cases)
            self.possible &= found > 0 if node.site else found == self.codes.setdefault(name, np.maximum(found, 0))
            return None
        given = [axis for axis in (*node.parents, name) if axis in self.codes]
        scope = tuple(axis for axis in (*node.parents, name) if axis not in self.codes)
        key, first = distinct([self.codes[axis] for axis in given], self.network.sizes(given), cases)
        self._require_room(scope, len(first))
        hidden_first = node.table.transpose(sorted(range(len(axes)), key=lambda axis: axes[axis] in self.codes))
        places: list[Any] = [self.codes[axis][first] for axis in axes if axis in self.codes]
        table = hidden_first[(..., *places)] if places else hidden_first[..., None]
        if not node.site and name in self.codes:
            table = table == self.codes[name][first]
        elif not node.site:
            table = table[..., None, :] == np.arange(len(node.values))[:, None]
        return Factor(scope, np.ascontiguousarray(table, float), key)

    def _eliminate(self, factors: list[Factor]) -> Factor:
        ends, pool = (*self.incoming, *self.outgoing), dict(enumerate(factors))
        order = plan([factor.scope for factor in factors], ends, self._sizes)
        for number, (members, scope) in enumerate(order, len(factors)):
            merged = [pool.pop(member) for member in members]
            name = next(each for each in merged[0].scope if each not in scope)
            self._buckets[name] = bucket = self._product(merged, (*scope, name))
            message = bucket.table.sum(axis=-2)
            largest = message.reshape(-1, message.shape[-1]).max(axis=0)
            self.possible &= largest[bucket.key] > 0
            pool[number] = Factor(scope, message / np.where(largest > 0, largest, 1), bucket.key)
        _, table, key = self._product([factor for factor in pool.values() if factor.scope], ends)
        return Factor(ends, table.reshape(math.prod(self.network.sizes(self.incoming)), -1, table.shape[-1]), key)

    def _product(self, factors: list[Factor], scope: tuple[str, ...]) -> Factor:
        counts = [factor.table.shape[-1] for factor in factors]
        key, first = distinct([factor.key for factor in factors], counts, len(self.possible))
        self._require_room(scope, len(first))
        parts = [((*factor.scope, _KEY), factor.table.take(factor.key[first], axis=-1)) for factor in factors]
        return Factor(scope, contract(parts, (*scope, _KEY), self._sizes | {_KEY: 1}), key)

    def _require_room(self, scope: Sequence[str], keys: int) -> None:
        if math.prod(self.network.sizes(scope)) * keys > MAX_CELLS:
            raise TooWideError(f"The exact posterior of one step needs a table of over {MAX_CELLS:,} cells.")

    def _backwards(self) -> Network:
        """The network that draws each hidden node from its bucket, the last one eliminated first."""
        nodes = self.network.nodes
        inputs = {name: nodes[name].values for name in (*self.incoming, *self.outgoing)}
        network = Network(System({}, {}), {_CASE: self.possible, **inputs}, {})
        network.nodes |= {name: Node("table", nodes[name].values, (_CASE,), at) for name, at in self.codes.items()}
        for name, (scope, table, key) in reversed(self._buckets.items()):
            network.nodes[name + _KEY] = Node("table", np.arange(table.shape[-1]), (_CASE,), key)
            parents = (name + _KEY, *scope[:-1])
            network.nodes[name] = Node("categorical", nodes[name].values, parents, np.moveaxis(table, -1, 0), name)
        return network
