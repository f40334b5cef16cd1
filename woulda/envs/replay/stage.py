"""The exact posterior of one step, for many rows that have the same variables known.

It is bucket elimination (Dechter, 1999) with the evidence as a batch axis. A factor has one table for each distinct
combination of the known values that it reads, not one for each row, so a long log costs little more than its draws.
"""

import contextlib
import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda._base.rows import grouped
from woulda.envs.replay.evidence import FLAG
from woulda.scm_core.finite.elimination import TooWideError, align, plan
from woulda.scm_core.finite.network import Network, Node
from woulda.scm_core.kernels import CompiledSystem, Index, Routine, compile_system

_NUMBERS_A_CELL = 8  # A step holds several tables at once.
_FEW_CASES = 2**14  # times hidden states
_KEY, _CASE = "@key", "@case"


class KeyedFactor(NamedTuple):
    """`table[..., key[case]]` has one axis for each hidden node in `scope`."""

    scope: tuple[str, ...]
    table: Array
    key: Array


class HiddenState(NamedTuple):
    """The hidden state of a step: the nodes that it hands on as it got them, and the others that come in and go out."""

    lasting: tuple[str, ...]
    incoming: tuple[str, ...]
    outgoing: tuple[str, ...]


class StepTables:
    """A `network` in which no node reads a mere copy of another, so that a copy costs no table of its own.

    Its node `FLAG` says whether the variable `flag` is other than 0, or is 1 if there is none.
    """

    def __init__(self, network: Network, flag: str | None) -> None:
        truth = (network.values[flag] != 0).astype(np.int32) if flag else np.array(1, np.int32)
        self.network = copy.copy(network)
        flagged = Node("table", np.arange(2), (flag,) if flag else (), truth)
        nodes = {**network.nodes, FLAG: flagged}
        self.network.nodes = nodes
        self._stages: dict[object, StepPosterior | None] = {}
        self.originals: dict[str, str] = {}
        self._inverses: dict[str, Array] = {}
        for name in nodes:
            node = self._reading_originals(nodes[name])
            nodes[name] = node
            if node.kind == "table" and len(node.parents) == 1:
                sound = np.flatnonzero(node.table >= 0)
                if np.array_equal(node.table, np.arange(len(node.values))):
                    self.originals[name] = node.parents[0]
                if len(np.unique(node.table[sound])) == len(sound):
                    self._inverses[name] = np.zeros(len(node.values), np.int32)
                    self._inverses[name][node.table[sound]] = sound

    def deduce(self, known: Mapping[str, Array], inputs: bool) -> dict[str, Array]:
        """A known one-to-one function of one node makes that node known, if it is no input or `inputs` is set."""
        codes = dict(known)
        nodes = self.network.nodes
        for name, inverse in reversed(self._inverses.items()):
            (parent,) = nodes[name].parents
            if name in codes and parent not in codes and (inputs or nodes[parent].kind != "input"):
                codes[parent] = codes[name] if name in self.originals else inverse.take(codes[name])
        return codes

    def stage(self, known: Mapping[str, Array], state: HiddenState) -> tuple["StepPosterior", Array]:
        """A stage that covers these rows, and each row's case in it. One with few cases holds all, and is kept."""
        sizes = self.network.sizes(known)
        key = (*known, state)
        if key not in self._stages:
            self._stages[key] = None
            hidden = self.network.sizes([*state.lasting, *state.incoming, *state.outgoing])
            if math.prod(sizes) * math.prod(hidden) <= _FEW_CASES:
                every = np.indices(sizes).reshape(len(sizes), -1)
                with contextlib.suppress(TooWideError):
                    self._stages[key] = StepPosterior(self, dict(zip(known, every, strict=True)), state)
        stage = self._stages[key]
        if stage:
            return stage, np.asarray(np.ravel_multi_index(tuple(known.values()), sizes))
        first, case = grouped(list(known.values()))
        return StepPosterior(self, {name: codes.take(first) for name, codes in known.items()}, state), case

    def _reading_originals(self, node: Node) -> Node:
        read = [self.originals.get(parent, parent) for parent in node.parents]
        parents = tuple(dict.fromkeys(read))
        if len(parents) == len(read):
            return replace(node, parents=parents)
        grid = np.indices(self.network.sizes(parents), sparse=True)
        return replace(node, parents=parents, table=node.table[tuple(grid[parents.index(name)] for name in read)])


class StepPosterior:
    """Cases of a network in which the nodes in `known`, of which there is at least one, are at these positions.

    With all else summed out, `link.table[lasting, incoming, outgoing, key]` is proportional to the probability of a
    case's evidence and of the state that it hands on, given the one that it got. A case that is not `possible` has no
    probability under any hidden state.
    """

    def __init__(self, tables: StepTables, known: Mapping[str, Array], state: HiddenState) -> None:
        self.network = tables.network
        self.codes = tables.deduce(known, inputs=False)
        self.possible = np.ones(len(next(iter(known.values()))), bool)
        self.got = [*state.lasting, *state.incoming]
        self.handed = list(state.lasting)
        for name in state.outgoing:
            original = tables.originals.get(name, name)
            self.handed.append(name if original in (*self.codes, *self.got, *self.handed) else original)
        self._ends = (*self.got, *self.handed[len(state.lasting) :])
        self._needed = self.network.ancestors([*known, *self._ends])
        nodes = self.network.nodes
        self._draws = {name: (*nodes[name].parents, name) for name in self._needed if nodes[name].site}
        self._buckets: dict[str, KeyedFactor] = {}
        self._scales: list[tuple[Array, Array]] = []  # what `link` leaves out: factors, and each case's place in them
        self._known_draws: list[str] = []
        factors = [self._factor(name) for name in self._needed]
        link = self._eliminate([factor for factor in factors if factor is not None])
        shape = [math.prod(self.network.sizes(part)) for part in state]
        self.link = link._replace(table=link.table.reshape(*shape, -1))

    def sample(self, case: Array, ends: Mapping[str, Array], address: Array, seed: int) -> dict[str, Array]:
        """For each draw that the evidence bears on, each row's cell in its table: its parents, and then its outcome.

        `ends` holds the positions of the nodes `got` and `handed`, and `address` each row's run, episode and step.
        """
        frame = self._compiled.frame(len(case), seed, "posterior")
        frame.address[:] = address
        for name, codes in {_CASE: case, **ends}.items():
            frame.positions(name)[:] = codes
        frame.run(len(case))
        return {name: frame.positions(f"{name}@cell") for name in self._draws}

    @cached_property
    def log_scale(self) -> Array:
        """For each case, the logarithm of the factor that turns its table in `link` into probabilities."""
        factors = [largest[key] for largest, key in self._scales]
        for name in self._known_draws:
            factors.append(self.network.nodes[name].table[tuple(self.codes[axis] for axis in self._draws[name])])
        with np.errstate(divide="ignore"):
            return sum(map(np.log, factors), np.zeros(len(self.possible)))

    def _factor(self, name: str) -> KeyedFactor | None:
        """A node's table, cut down to the evidence. A function of known nodes becomes known itself."""
        node = self.network.nodes[name]
        cases = len(self.possible)
        if node.kind == "input":
            if name in self.codes:
                return None
            return KeyedFactor((name,), np.ones((len(node.values), 1)), np.zeros(cases, int))
        axes = (*node.parents, name) if node.site else node.parents
        if name not in self._ends and all(axis in self.codes for axis in axes):
            found = node.table[tuple(self.codes[axis] for axis in axes)] if axes else np.full(cases, node.table)
            if node.site:
                self.possible &= found > 0
                self._known_draws.append(name)
            else:
                self.possible &= found == self.codes.setdefault(name, np.maximum(found, 0))
            return None
        given = [axis for axis in (*node.parents, name) if axis in self.codes]
        scope = tuple(axis for axis in (*node.parents, name) if axis not in self.codes)
        first, key = self._keyed([self.codes[axis] for axis in given], scope)
        hidden_first = node.table.transpose(sorted(range(len(axes)), key=lambda axis: axes[axis] in self.codes))
        places: list[Any] = [self.codes[axis][first] for axis in axes if axis in self.codes]
        table = hidden_first[(..., *places)] if places else hidden_first[..., None]
        if not node.site and name in self.codes:
            table = table == self.codes[name][first]
        elif not node.site:
            table = table[..., None, :] == np.arange(len(node.values))[:, None]
        return KeyedFactor(scope, np.ascontiguousarray(table, float), key)

    def _eliminate(self, factors: list[KeyedFactor]) -> KeyedFactor:
        pool = dict(enumerate(factors))
        sizes = dict(zip(self._needed, self.network.sizes(self._needed), strict=True))
        order = plan([factor.scope for factor in factors], self._ends, sizes)
        for number, (members, scope) in enumerate(order, len(factors)):
            merged = [pool.pop(member) for member in members]
            name = next(each for each in merged[0].scope if each not in scope)
            bucket = self._product(merged, (*scope, name))
            self._buckets[name] = bucket
            message = bucket.table.sum(axis=-2)
            largest = message.reshape(-1, message.shape[-1]).max(axis=0)
            self.possible &= largest[bucket.key] > 0
            self._scales.append((largest, bucket.key))
            pool[number] = KeyedFactor(scope, message / np.where(largest > 0, largest, 1), bucket.key)
        return self._product([factor for factor in pool.values() if factor.scope], self._ends)

    def _product(self, factors: list[KeyedFactor], scope: tuple[str, ...]) -> KeyedFactor:
        first, key = self._keyed([factor.key for factor in factors], scope)
        parts = [align(((*own, _KEY), table.take(at[first], axis=-1)), (*scope, _KEY)) for own, table, at in factors]
        return KeyedFactor(scope, reduce(np.multiply, sorted(parts, key=np.size) or [np.ones(1)]), key)

    def _keyed(self, columns: Sequence[Array], scope: Sequence[str]) -> tuple[Array, Array]:
        """The cases `grouped` by some columns, if there is room for a table over `scope` for each group."""
        first, key = grouped(columns or [np.zeros(len(self.possible), int)])
        room = MAX_TABLE_NUMBERS // _NUMBERS_A_CELL
        if math.prod(self.network.sizes(scope)) * len(first) > room:
            raise TooWideError(f"The exact posterior of one step needs a table of over {room:,} cells.")
        return first, key

    @cached_property
    def _compiled(self) -> CompiledSystem:
        """The program that draws each hidden node from its bucket, the last one eliminated first."""
        values = {name: self.network.nodes[name].values for name in (*self._needed, *self.codes)}
        nodes = {_CASE: Node("input", np.arange(len(self.possible)))}
        nodes |= {name: Node("input", values[name]) for name in self._ends}
        nodes |= {name: Node("table", values[name], (_CASE,), codes) for name, codes in self.codes.items()}
        for name, (scope, table, key) in reversed(self._buckets.items()):
            nodes[name + _KEY] = Node("table", np.arange(table.shape[-1]), (_CASE,), key)
            parents = (name + _KEY, *scope[:-1])
            nodes[name] = Node("categorical", values[name], parents, np.moveaxis(table, -1, 0), name)
        cells = {f"{name}@cell": Index(axes) for name, axes in self._draws.items()}
        with np.errstate(invalid="ignore"):  # A bucket's rows of zeros are never reached.
            return compile_system(Routine(Network.of_nodes(nodes), derived=cells), pinned=[_CASE, *self._ends])
