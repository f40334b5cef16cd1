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
from woulda.envs.replay.evidence import FLAG
from woulda.scm_core.finite.distinct import distinct
from woulda.scm_core.finite.elimination import TooWideError, align, plan
from woulda.scm_core.finite.network import Network, Node
from woulda.scm_core.kernels.assembler import Assembler
from woulda.scm_core.kernels.program import STEP, execute
from woulda.scm_core.system import System

MAX_CELLS = 2**24
_FEW_CASES = 2**14  # times hidden states
_KEY, _CASE = "@key", "@case"


class Factor(NamedTuple):
    """`table[..., key[case]]` has one axis for each hidden node in `scope`."""

    scope: tuple[str, ...]
    table: Array
    key: Array


class State(NamedTuple):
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
        self.network.nodes = nodes = {**network.nodes, FLAG: flagged}
        self._stages: dict[object, Stage | None] = {}
        self.originals: dict[str, str] = {}
        self._inverses: dict[str, Array] = {}
        for name, node in nodes.items():
            nodes[name] = node = self._reading_originals(node)
            if node.kind == "table" and len(node.parents) == 1:
                sound = np.flatnonzero(node.table >= 0)
                if np.array_equal(node.table, np.arange(len(node.values))):
                    self.originals[name] = node.parents[0]
                if len(np.unique(node.table[sound])) == len(sound):
                    self._inverses[name] = np.zeros(len(node.values), np.int32)
                    self._inverses[name][node.table[sound]] = sound

    def deduce(self, known: Mapping[str, Array], inputs: bool) -> dict[str, Array]:
        """A known one-to-one function of one node makes that node known, if it is no input or `inputs` is set."""
        codes, nodes = dict(known), self.network.nodes
        for name, inverse in reversed(self._inverses.items()):
            (parent,) = nodes[name].parents
            if name in codes and parent not in codes and (inputs or nodes[parent].kind != "input"):
                codes[parent] = codes[name] if name in self.originals else inverse.take(codes[name])
        return codes

    def stage(self, known: Mapping[str, Array], rows: int, state: State) -> tuple["Stage", Array]:
        """A stage that covers these rows, and each row's case in it. One with few cases holds all, and is kept."""
        sizes, key = self.network.sizes(known), (*known, state)
        if key not in self._stages:
            self._stages[key] = None
            if math.prod(sizes + self.network.sizes(sum(state, ()))) <= _FEW_CASES:
                every = np.indices(sizes).reshape(len(sizes), -1)
                with contextlib.suppress(TooWideError):
                    self._stages[key] = Stage(self, dict(zip(known, every, strict=True)), state)
        if stage := self._stages[key]:
            return stage, np.asarray(np.ravel_multi_index(tuple(known.values()), sizes))
        case, first = distinct(list(known.values()), sizes, rows)
        return Stage(self, {name: codes.take(first) for name, codes in known.items()}, state), case

    def _reading_originals(self, node: Node) -> Node:
        read = [self.originals.get(parent, parent) for parent in node.parents]
        parents = tuple(dict.fromkeys(read))
        if len(parents) == len(read):
            return replace(node, parents=parents)
        grid = np.indices(self.network.sizes(parents), sparse=True)
        return replace(node, parents=parents, table=node.table[tuple(grid[parents.index(name)] for name in read)])


class Stage:
    """Cases of a network in which the nodes in `known`, of which there is at least one, are at these positions.

    With all else summed out, `link.table[lasting, incoming, outgoing, key]` is proportional to the probability of a
    case's evidence and of the state that it hands on, given the one that it got. A case that is not `possible` has no
    probability under any hidden state.
    """

    def __init__(self, tables: StepTables, known: Mapping[str, Array], state: State) -> None:
        self.network, self.codes = tables.network, tables.deduce(known, inputs=False)
        self.possible = np.ones(len(next(iter(known.values()))), bool)
        self.got, self.handed = [*state.lasting, *state.incoming], list(state.lasting)
        for name in state.outgoing:
            original = tables.originals.get(name, name)
            self.handed.append(name if original in (*self.codes, *self.got, *self.handed) else original)
        self._ends = (*self.got, *self.handed[len(state.lasting) :])
        self._needed = self.network.ancestors([*known, *self._ends])
        self._draws = {name: (*node.parents, name) for name in self._needed if (node := self.network.nodes[name]).site}
        self._buckets: dict[str, Factor] = {}
        self._scales: list[tuple[Array, Array]] = []  # what `link` leaves out: factors, and each case's place in them
        self._known_draws: list[str] = []
        _, table, key = self._eliminate([factor for name in self._needed if (factor := self._factor(name))])
        self.link = Factor(self._ends, table.reshape(*(math.prod(self.network.sizes(part)) for part in state), -1), key)

    def sample(self, case: Array, ends: Mapping[str, Array], address: Array, seed: int) -> dict[str, Array]:
        """For each draw that the evidence bears on, each row's cell in its table: its parents, and then its outcome.

        `ends` holds the positions of the nodes `got` and `handed`, and `address` each row's run, episode and step.
        """
        assembler, rows = self._assembler, len(case)
        state = np.empty((assembler.size, rows), np.int32)
        state[: STEP + 1] = address
        for name, codes in {_CASE: case, **ends}.items():
            state[assembler.slots[name]] = codes
        execute(assembler.program(seed, "posterior"), 0, state, np.empty((3, rows)), state[STEP], rows, None)
        return {name: state[assembler.slots[f"{name}@cell"]] for name in self._draws}

    @cached_property
    def log_scale(self) -> Array:
        """For each case, the logarithm of the factor that turns its table in `link` into probabilities."""
        factors = [largest[key] for largest, key in self._scales]
        for name in self._known_draws:
            factors.append(self.network.nodes[name].table[tuple(self.codes[axis] for axis in self._draws[name])])
        with np.errstate(divide="ignore"):
            return sum(map(np.log, factors), np.zeros(len(self.possible)))

    def _factor(self, name: str) -> Factor | None:
        """A node's table, cut down to the evidence. A function of known nodes becomes known itself."""
        node, cases = self.network.nodes[name], len(self.possible)
        if node.kind == "input":
            return None if name in self.codes else Factor((name,), np.ones((len(node.values), 1)), np.zeros(cases, int))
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
        pool, sizes = dict(enumerate(factors)), dict(zip(self._needed, self.network.sizes(self._needed), strict=True))
        order = plan([factor.scope for factor in factors], self._ends, sizes)
        for number, (members, scope) in enumerate(order, len(factors)):
            merged = [pool.pop(member) for member in members]
            name = next(each for each in merged[0].scope if each not in scope)
            self._buckets[name] = bucket = self._product(merged, (*scope, name))
            message = bucket.table.sum(axis=-2)
            largest = message.reshape(-1, message.shape[-1]).max(axis=0)
            self.possible &= largest[bucket.key] > 0
            self._scales.append((largest, bucket.key))
            pool[number] = Factor(scope, message / np.where(largest > 0, largest, 1), bucket.key)
        return self._product([factor for factor in pool.values() if factor.scope], self._ends)

    def _product(self, factors: list[Factor], scope: tuple[str, ...]) -> Factor:
        counts = [factor.table.shape[-1] for factor in factors]
        key, first = distinct([factor.key for factor in factors], counts, len(self.possible))
        self._require_room(scope, len(first))
        parts = [align(((*own, _KEY), table.take(at[first], axis=-1)), (*scope, _KEY)) for own, table, at in factors]
        return Factor(scope, reduce(np.multiply, sorted(parts, key=np.size) or [np.ones(1)]), key)

    def _require_room(self, scope: Sequence[str], keys: int) -> None:
        if math.prod(self.network.sizes(scope)) * keys > MAX_CELLS:
            raise TooWideError(f"The exact posterior of one step needs a table of over {MAX_CELLS:,} cells.")

    @cached_property
    def _assembler(self) -> Assembler:
        """The program that draws each hidden node from its bucket, the last one eliminated first."""
        nodes = self.network.nodes
        inputs = {name: nodes[name].values for name in self._ends}
        network = Network(System({}, {}), {_CASE: self.possible, **inputs}, {})
        network.nodes |= {name: Node("table", nodes[name].values, (_CASE,), at) for name, at in self.codes.items()}
        for name, (scope, table, key) in reversed(self._buckets.items()):
            network.nodes[name + _KEY] = Node("table", np.arange(table.shape[-1]), (_CASE,), key)
            parents = (name + _KEY, *scope[:-1])
            network.nodes[name] = Node("categorical", nodes[name].values, parents, np.moveaxis(table, -1, 0), name)
        assembler = Assembler({})
        for name in (_CASE, *self._ends):
            assembler.slot(name)
        with np.errstate(invalid="ignore"):  # A bucket's rows of zeros are never reached.
            assembler.compute(network, network.ancestors(axis for axes in self._draws.values() for axis in axes))
        for name, axes in self._draws.items():
            assembler.index(dict(zip(axes, network.sizes(axes), strict=True)), f"{name}@cell")
        assembler.end_stage()
        return assembler
