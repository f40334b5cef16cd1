"""Writing a `Program`: look-ups in a network's tables, and operations on registers."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from woulda._base.arrays import Array
from woulda.scm_core.finite.network import Network, Node
from woulda.scm_core.kernels import program as op
from woulda.scm_core.kernels.places import Call, Labels, Place
from woulda.scm_core.kernels.program import FIRST_FREE_SLOT, Program
from woulda.scm_core.language.evaluator import cut_points
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.noise import Law
from woulda.scm_core.philox import LAWS

_FAULT = "the result is not finite or not a listed value, or an index or probability is out of range. Guard against it."


class Operation(NamedTuple):
    """A row of `Program.operations`."""

    kind: int
    out: int = 0
    a: int = 0
    b: int = 0
    c: int = 0
    offset: int = 0
    column: int = 0
    key: int = 0


class NoiseRead(NamedTuple):
    """The noise of one operation, whose elements have these `columns` in `Program.given`."""

    operation: int
    site: str
    law: Law
    columns: range


class Blame(NamedTuple):
    """The variable that an operation works for, and the message of each fault that it can find."""

    name: str
    faults: tuple[str, ...]


class TooLargeError(Exception):
    """An expression would take more operations than there is `room` for, so the evaluator does better."""


class Assembler:
    """The operations of one program, and those on tables. `slots` says where each name's position is kept."""

    def __init__(self) -> None:
        self.slots: dict[str, int] = {}
        self.operations: list[Operation] = []
        self.integers = _Pool(np.int32)
        self.numbers = _Pool(float)
        self.draws: list[NoiseRead] = []
        self.blames: dict[int, Blame] = {}

    @property
    def size(self) -> int:
        """How many slots there are."""
        return FIRST_FREE_SLOT + len(self.slots)

    @property
    def columns(self) -> int:
        """How many elements all draws have."""
        return self.draws[-1].columns.stop if self.draws else 0

    def slot(self, name: str) -> int:
        """The slot of a name, made on first use."""
        if name not in self.slots:
            self.slots[name] = self.size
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
        self._on_tables(op.INDEX, out, sizes)

    def translate(self, sizes: Mapping[str, int], table: Array, out: str) -> None:
        """Set `out` to `table[names]`."""
        if np.array_equal(table.ravel(), np.arange(table.size)):
            self.index(sizes, out)
        elif not table.any():
            self.index({}, out)
        else:
            can_fail = int(table.min() < 0)
            self._on_tables(op.TABLE, out, sizes, self.integers.add(table), can_fail)

    def pay(self, name: str, values: Array) -> None:
        """Set `reals[PAID]` to a node's value."""
        self._on_tables(op.AMOUNT, name, {name: len(values)}, self.numbers.add(values))

    def read_noise(self, site: str, law: Law, elements: int) -> None:
        """Let the last operation draw at a site."""
        first = self.columns
        self.operations[-1] = self.operations[-1]._replace(column=first)
        self.draws.append(NoiseRead(len(self.operations) - 1, site, law, range(first, first + elements)))

    def blame(self, name: str, faults: tuple[str, ...]) -> None:
        """Say whose the last operation's faults are."""
        self.blames[len(self.operations) - 1] = Blame(name, faults)

    def rewind(self, count: int) -> None:
        """Keep the first `count` operations."""
        del self.operations[count:]
        while self.draws and self.draws[-1].operation >= count:
            self.draws.pop()

    def packed(self) -> Program:
        """The finished program, with no noise yet."""
        operations = np.array(self.operations, np.int64)
        return Program(operations, self.integers.packed(), self.numbers.packed(), np.empty((0, 0, 0)), all_given=False)

    def _draw(self, name: str, node: Node, parents: Mapping[str, int]) -> None:
        is_certain = (np.count_nonzero(node.table, axis=-1) == 1).all()
        if is_certain:
            self.translate(parents, node.table.argmax(axis=-1), name)
        elif node.kind == "gumbel_max":
            with np.errstate(divide="ignore"):
                logits = np.log(node.table)
            self._on_tables(op.GUMBEL_MAX, name, parents, self.numbers.add(logits), logits.shape[-1])
            self.read_noise(node.site, "gumbel", logits.shape[-1])
        else:
            kind = op.BERNOULLI if node.kind == "bernoulli" else op.CATEGORICAL
            cuts = node.table[..., 1:] if kind == op.BERNOULLI else cut_points(node.table)
            self._on_tables(kind, name, parents, self.numbers.add(cuts), cuts.shape[-1])
            self.read_noise(node.site, "uniform", 1)

    def _on_tables(self, kind: int, out: str, parents: Mapping[str, int], offset: int = 0, width: int = 0) -> None:
        sizes = list(parents.values())
        links = [(self.slot(name), math.prod(sizes[place + 1 :])) for place, name in enumerate(parents)]
        first_link = self.integers.add(np.array(links))
        self.operations.append(Operation(kind, self.slot(out), first_link, len(links), width, offset))


class Registers:
    """The registers of one program, and the operations on them.

    A value is an integer array of its own shape, which names one register for each element. A negative number is a
    temporary: it is written once, and `finish` gives it a register, which is used again after its last reader.
    """

    def __init__(self, assembler: Assembler) -> None:
        self.assembler = assembler
        self.size = 0
        self.used = False
        self.room = math.inf  # for further operations
        self.labels = Labels()
        self.calls: list[Call] = []
        self.fixed: dict[int, float] = {}  # what the constant registers hold
        self.quantiles_at: int | None = None  # the register that holds the address of their kernel, if one is needed
        self._constants: dict[float, int] = {}
        self._tables: dict[object, int] = {}  # where those of `quantile` start
        self._known: dict[tuple[object, ...], int] = {}  # results that stand in a register already
        self._last_temporary = 0

    def reserve(self, shape: tuple[int, ...]) -> Place:
        """Fresh registers for real numbers, side by side."""
        place = Place(self.size, shape=shape)
        self.size += math.prod(shape)
        return place

    def place(self, example: Array) -> Place:
        """Fresh registers for a variable whose rows are like these."""
        dtype = np.dtype(float) if example.dtype.kind == "f" and example.dtype != np.float32 else example.dtype
        return self.reserve(example.shape[1:])._replace(dtype=dtype, labels=self.labels if is_text(example) else None)

    def constant(self, values: ArrayLike) -> Array:
        """Registers that hold numbers or labels."""
        numbers = self.labels.encode(np.asarray(values))
        self._spend(numbers.size - 1)
        flat = numbers.ravel().tolist()
        for number in flat:
            if number not in self._constants:
                register = self.reserve(()).first
                self._constants[number] = register
                self.fixed[register] = number
        return np.array([self._constants[number] for number in flat]).reshape(numbers.shape)

    def apply(self, kind: int, *values: Array, numbers: tuple[float, ...] = ()) -> Array:
        """One operation on each element, unless it has been done already."""
        elements = np.broadcast(*values)
        self._spend(elements.size)
        results = []
        for operands in zip(*(map(int, each) for each in elements.iters), strict=True):
            key = (kind, numbers, *operands)
            if key not in self._known:
                self._known[key] = self._compute(kind, numbers, *operands)
            results.append(self._known[key])
        return np.array(results).reshape(elements.shape)

    def search(self, kind: int, table: Array, value: Array) -> Array:
        """`LOOK_UP` the entry at a position, or `FIND` the position of an entry."""
        self._spend(1)
        return np.array(self._compute(kind, self.labels.encode(table), a=int(value), c=len(table)))

    def draw(self, law: Law, site: str, shape: tuple[int, ...]) -> Array:
        """Standard draws."""
        self._spend(math.prod(shape) // 8)
        out = self.reserve(shape).registers if shape else np.array(self._temporary())
        self._emit(Operation(op.NOISE, out.item(0), b=LAWS[law], c=out.size))
        self.assembler.read_noise(site, law, out.size)
        return out

    def quantile(self, law: str, noise: Array, shapes: Sequence[Array], cases: tuple[tuple[float, ...], ...]) -> Array:
        """The values of a family's law that have the ranks of `noise`. It is fastest at these `cases` of shapes."""
        from woulda.scm_core.kernels import quantiles  # It loads SciPy.

        if self.quantiles_at is None:
            self.quantiles_at = self.reserve(()).first
        if (law, cases) not in self._tables:
            self._tables[law, cases] = self.assembler.numbers.add(quantiles.tables(law, cases))
        first, second = [*shapes, self.constant(0), self.constant(0)][:2]
        return self.apply(op.QUANTILE, noise, first, second, numbers=(self.quantiles_at, self._tables[law, cases]))

    def call(self, call: Call) -> Array:
        """What the evaluator gives."""
        self._emit(Operation(op.CALL, c=len(self.calls)))
        self.calls.append(call)
        return call.out.registers

    def load(self, slot: int, values: Array | None = None) -> Array:
        """The number in a slot, or its entry among `values`."""
        key = (op.LOAD, slot, values is None)
        if key not in self._known:
            table = () if values is None else self.labels.encode(values)
            self._known[key] = self._compute(op.LOAD, table, b=slot, c=len(table))
        return np.array(self._known[key])

    def store(self, position: Array, name: str) -> None:
        """Put a position into a name's slot."""
        self._emit(Operation(op.STORE, a=int(position), b=self.assembler.slot(name)))
        self.assembler.blame(name, (_FAULT,))

    def copy(self, source: Array, first: int, name: str) -> None:
        """Copy a variable, which must be finite, to the registers from `first`: one operation for each stretch."""
        flat = source.ravel()
        if not len(flat):
            return
        follows_on = (flat[1:] == flat[:-1] + 1) & (flat[:-1] >= 0)
        breaks = (1 + np.flatnonzero(~follows_on)).tolist()
        for start, stop in itertools.pairwise([0, *breaks, len(flat)]):
            self._emit(Operation(op.CHECK, first + start, a=flat.item(start), c=stop - start))
            self.assembler.blame(name, (_FAULT,))

    def pay(self, value: Array) -> None:
        """Set `reals[PAID]`."""
        self._emit(Operation(op.PAY, a=int(value)))

    def forget(self) -> None:
        """Reuse no earlier result: its operands have changed, or it was never computed."""
        self._known.clear()

    def finish(self) -> None:
        """Give the temporaries their registers: the one freed last, which is still in the processor's cache."""
        operations = self.assembler.operations
        last_use = {each: number for number, operation in enumerate(operations) for each in _temporaries(operation)}
        free: list[int] = []
        given: dict[int, int] = {}
        for number, operation in enumerate(operations):
            temporaries = _temporaries(operation)
            if not temporaries:
                continue
            if operation.out < 0:  # Never an operand's register, since a loop over both would not vectorise.
                given[operation.out] = free.pop() if free else self.reserve(()).first
            out, a, b, c = (given.get(each, each) for each in (operation.out, operation.a, operation.b, operation.c))
            operations[number] = operation._replace(out=out, a=a, b=b, c=c)
            free += [given[each] for each in temporaries if last_use[each] == number]

    def _compute(self, kind: int, numbers: Sequence[float] | Array, a: int = 0, b: int = 0, c: int = 0) -> int:
        offset = self.assembler.numbers.add(np.array(numbers)) if len(numbers) else 0
        out = self._temporary()
        self._emit(Operation(kind, out, a, b, c, offset))
        return out

    def _temporary(self) -> int:
        self._last_temporary -= 1
        return self._last_temporary

    def _emit(self, operation: Operation) -> None:
        self.assembler.operations.append(operation)
        self.used = True

    def _spend(self, operations: int) -> None:
        if operations > self.room:
            raise TooLargeError
        self.room -= operations


def _temporaries(operation: Operation) -> set[int]:
    return {each for each in (operation.out, operation.a, operation.b, operation.c) if each < 0}


class _Pool:
    """Tables, end to end."""

    def __init__(self, dtype: type) -> None:
        self._dtype = dtype
        self._parts: list[Array] = [np.empty(0, dtype)]
        self._length = 0

    def add(self, array: Array) -> int:
        """Append a table, and return where it starts."""
        start = self._length
        self._parts.append(array.ravel().astype(self._dtype, copy=False))
        self._length += array.size
        return start

    def packed(self) -> Array:
        self._parts = [np.concatenate(self._parts)]
        return self._parts[0]
