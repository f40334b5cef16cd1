"""Packing a network's tables into a `Program`."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.scm_core.finite.network import Network, Node
from woulda.scm_core.kernels import program as op
from woulda.scm_core.kernels.program import FIRST_FREE_SLOT, Program
from woulda.scm_core.language.evaluator import cut_points
from woulda.scm_core.noise import Law, noise_key
from woulda.scm_core.system import fault_in


class Draw(NamedTuple):
    """The noise of one operation, whose elements have these `columns` in `Program.given`."""

    operation: int
    site: str
    law: Law
    columns: range


class Assembler:
    """Builds a `Program` stage by stage. `slots` says where each name's position is kept."""

    def __init__(self, slots: Mapping[str, int], first_free: int = FIRST_FREE_SLOT) -> None:
        self.slots, self.size = dict(slots), first_free
        self.operations: list[list[int]] = []
        self.integers, self.numbers = _Pool(np.int32), _Pool(float)
        self.draws: list[Draw] = []
        self._faults: dict[int, tuple[str, tuple[str, ...]]] = {}

    def slot(self, name: str) -> int:
        """The slot of a name, made on first use."""
        if name not in self.slots:
            self.slots[name], self.size = self.size, self.size + 1
        return self.slots[name]

    def compute(self, network: Network, names: Iterable[str]) -> None:
        """Compute these nodes, in the order given."""
        for name in names:
            node = network.nodes[name]
            parents = dict(zip(node.parents, network.sizes(node.parents), strict=True))
            if node.kind == "table":
                self.translate(parents, node.table, name)
                self.blame(name, node.faults)
            elif node.kind != "input":
                self._draw(name, node, parents)

    def index(self, sizes: Mapping[str, int], out: str) -> None:
        """Set `out` to the mixed-radix index of some names, the first most significant. With one, that is a copy."""
        self._on_tables(op.INDEX, out, sizes, 0, 0)

    def translate(self, sizes: Mapping[str, int], table: Array, out: str) -> None:
        """Set `out` to `table[names]`."""
        if np.array_equal(table.ravel(), np.arange(table.size)):
            self.index(sizes, out)
        elif (table == table.flat[0]).all() and table.flat[0] == 0:
            self.index({}, out)
        else:
            self._on_tables(op.TABLE, out, sizes, self.integers.add(table), int(table.min() < 0))

    def pay(self, name: str, values: Array) -> None:
        """Set `reals[PAID]` to a node's value."""
        self._on_tables(op.AMOUNT, name, {name: len(values)}, self.numbers.add(values), 0)

    def emit(self, kind: int, out: int, a: int = 0, b: int = 0, c: int = 0, offset: int = 0) -> None:
        """Add one operation."""
        self.operations.append([kind, out, a, b, c, offset, 0, 0])

    def read_noise(self, site: str, law: Law, elements: int) -> None:
        """Let the last operation draw at a site."""
        self.operations[-1][op.COLUMN] = first = self.columns
        self.draws.append(Draw(len(self.operations) - 1, site, law, range(first, first + elements)))

    @property
    def columns(self) -> int:
        """How many elements all draws have."""
        return self.draws[-1].columns.stop if self.draws else 0

    def rewind(self, count: int) -> None:
        """Keep the first `count` operations."""
        del self.operations[count:]
        while self.draws and self.draws[-1].operation >= count:
            self.draws.pop()

    def blame(self, name: str, faults: tuple[str, ...]) -> None:
        """Say whose the last operation's faults are."""
        self._faults[len(self.operations) - 1] = name, faults

    def end_stage(self) -> int:
        """Close a stage, and return where the next one starts."""
        self.emit(op.STOP, 0)
        return len(self.operations)

    @cached_property
    def packed(self) -> Program:
        """The finished program, with no noise yet."""
        operations = np.array(self.operations, np.int64)
        return Program(operations, self.integers.packed(), self.numbers.packed(), np.empty((0, 0, 0)))

    def program(self, seed: int, stream: str, given: Mapping[str, Array] | None = None) -> Program:
        """The program, drawing from one stream. `given[site][row, step]` replaces that site's noise."""
        operations = self.packed.operations.copy()
        for draw in self.draws:
            operations[draw.operation, op.KEY] = noise_key(seed, stream, draw.site)
        arrays = {draw.columns.start: given[draw.site] for draw in self.draws if given and draw.site in given}
        rows, steps = (max((array.shape[axis] for array in arrays.values()), default=0) for axis in (0, 1))
        noise = np.full((self.columns, steps, rows), np.nan)
        for first, array in arrays.items():
            columns = array.reshape(*array.shape[:2], -1).T
            noise[first:][: len(columns), : array.shape[1]] = columns
        return self.packed._replace(operations=operations, given=noise)

    def culprit(self, status: int) -> str:
        """The variable behind a non-zero result of `execute`."""
        return self._faults[status >> 16][0]

    def error(self, status: int) -> WouldaError:
        """The fault behind a non-zero result of `execute`."""
        name, faults = self._faults[status >> 16]
        return fault_in(name, faults[(status & 0xFFFF) - 1])

    def _draw(self, name: str, node: Node, parents: Mapping[str, int]) -> None:
        if (np.count_nonzero(node.table, axis=-1) == 1).all():  # Nothing is left to chance.
            self.translate(parents, node.table.argmax(axis=-1), name)
            return
        if node.kind == "gumbel_max":
            with np.errstate(divide="ignore"):
                kind, numbers = op.GUMBEL_MAX, np.log(node.table)
        elif node.kind == "bernoulli":
            kind, numbers = op.BERNOULLI, node.table[..., 1:]
        else:
            kind, numbers = op.CATEGORICAL, cut_points(node.table)
        self._on_tables(kind, name, parents, self.numbers.add(numbers), numbers.shape[-1])
        if kind == op.GUMBEL_MAX:
            self.read_noise(node.site, "gumbel", numbers.shape[-1])
        else:
            self.read_noise(node.site, "uniform", 1)

    def _on_tables(self, kind: int, out: str, parents: Mapping[str, int], offset: int, width: int) -> None:
        sizes = list(parents.values())
        links = [(self.slot(name), math.prod(sizes[place + 1 :])) for place, name in enumerate(parents)]
        self.emit(kind, self.slot(out), self.integers.add(np.array(links)), len(links), width, offset)


class _Pool:
    """Tables, end to end."""

    def __init__(self, dtype: type) -> None:
        self._parts: list[Array] = [np.empty(0, dtype)]
        self._length = 0

    def add(self, array: Array) -> int:
        self._parts.append(array.ravel().astype(self._parts[0].dtype, copy=False))
        self._length += array.size
        return self._length - array.size

    def packed(self) -> Array:
        self._parts = [np.concatenate(self._parts)]
        return self._parts[0]
