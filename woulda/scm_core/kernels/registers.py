"""Writing operations on registers into a program.

A value is an integer array of its own shape, which names one register for each element. A negative number is a
temporary: it is written once, and `finish` gives it a register, which is used again after its last reader.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.scm_core.kernels import program as op
from woulda.scm_core.kernels.assembler import Assembler
from woulda.scm_core.kernels.frame import Call, Frame, Labels, Place, aligned
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.noise import Law, Noise

MAX_BATCH_CELLS = 1_000_000_000
_LAWS = {"uniform": op.UNIFORM, "normal": op.NORMAL, "gumbel": op.GUMBEL}
_FAULT = "the result is not finite or not a listed value, or an index or probability is out of range. Guard against it."


class TooLargeError(Exception):
    """An expression would take more operations than there is `room` for, so the evaluator does better."""


class Registers:
    """The registers of one program, and the operations on them."""

    def __init__(self, assembler: Assembler) -> None:
        self.assembler, self.size, self.used, self.room = assembler, 0, False, math.inf
        self.labels, self.calls = Labels(), list[Call]()
        self.fixed: dict[int, float] = {}  # what the constant registers hold
        self._constants: dict[float, int] = {}
        self._known: dict[tuple[Any, ...], int] = {}  # results that stand in a register already
        self._temporaries = 0

    def reserve(self, shape: tuple[int, ...]) -> Array:
        """Fresh registers, side by side."""
        self.size += math.prod(shape)
        return Place(self.size - math.prod(shape), shape=shape).registers

    def place(self, example: Array) -> Place:
        """Fresh registers for a variable whose rows are like these."""
        dtype = np.dtype(float) if example.dtype.kind == "f" and example.dtype != np.float32 else example.dtype
        place = Place(self.size, None, example.shape[1:], dtype, self.labels if is_text(example) else None)
        self.size += math.prod(place.shape)
        return place

    def constant(self, values: Any) -> Array:
        """Registers that hold numbers or labels."""
        numbers = self.labels.encode(np.asarray(values))
        self._spend(numbers.size - 1)
        for number in numbers.ravel().tolist():
            if number not in self._constants:
                self._constants[number], self.fixed[self.size] = self.size, number
                self.size += 1
        return np.array([self._constants[number] for number in numbers.ravel().tolist()]).reshape(numbers.shape)

    def apply(self, kind: int, *values: Array, numbers: tuple[float, ...] = ()) -> Array:
        """One operation on each element, unless it has been done already."""
        elements, results = np.broadcast(*values), []
        self._spend(elements.size)
        for operands in zip(*(map(int, each) for each in elements.iters), strict=True):
            if (key := (kind, numbers, *operands)) not in self._known:
                self._known[key] = self._compute(kind, (operands * 3)[:3], numbers)
            results.append(self._known[key])
        return np.array(results).reshape(elements.shape)

    def search(self, kind: int, table: Array, value: Array) -> Array:
        """`LOOK_UP` the entry at a position, or `FIND` the position of an entry."""
        self._spend(1)
        return np.array(self._compute(kind, (int(value), 0, len(table)), self.labels.encode(table)))

    def draw(self, law: Law, site: str, shape: tuple[int, ...]) -> Array:
        """Standard draws."""
        self._spend(math.prod(shape) // 8)
        out = self.reserve(shape) if shape else np.array(self._temporary())
        self._emit(_LAWS[law], out.item(0), c=out.size)
        self.assembler.read_noise(site, law, out.size)
        return out

    def call(self, call: Call) -> Array:
        """What the evaluator gives."""
        self._emit(op.CALL, 0, c=len(self.calls))
        self.calls.append(call)
        return call.out.registers

    def load(self, slot: int, values: Array | None = None) -> Array:
        """The number in a slot, or its entry among `values`."""
        if (key := (op.LOAD, slot, values is None)) not in self._known:
            table = () if values is None else self.labels.encode(values)
            self._known[key] = self._compute(op.LOAD, (0, slot, len(table)), table)
        return np.array(self._known[key])

    def store(self, position: Array, name: str) -> None:
        """Put a position into a name's slot."""
        self._emit(op.STORE, 0, int(position), self.assembler.slot(name))
        self.assembler.blame(name, (_FAULT,))

    def copy(self, source: Array, first: int, name: str) -> None:
        """Copy a variable, which must be finite, to the registers from `first`."""
        flat = source.ravel()
        starts = [0, *(1 + np.flatnonzero((flat[1:] != flat[:-1] + 1) | (flat[:-1] < 0))).tolist()]
        for start, stop in itertools.pairwise([*starts, len(flat)] if len(flat) else []):
            self._emit(op.CHECK, first + start, flat.item(start), c=stop - start)
            self.assembler.blame(name, (_FAULT,))

    def pay(self, value: Array) -> None:
        """Set `reals[PAID]`."""
        self._emit(op.PAY, 0, int(value))

    def forget(self) -> None:
        """Reuse no earlier result: its operands have changed, or it was never computed."""
        self._known.clear()

    def finish(self) -> None:
        """Give the temporaries their registers: the one freed last, which is still in the processor's cache."""
        operations, named = self.assembler.operations, slice(op.OUT, op.OFFSET)
        last = {each: number for number, operation in enumerate(operations) for each in operation[named] if each < 0}
        free, given = list[int](), dict[int, int]()
        for number, operation in enumerate(operations if last else ()):
            fields = operation[named]
            if fields[0] < 0:  # Never an operand's register, since a loop over both would not vectorise.
                given[fields[0]] = free.pop() if free else int(self.reserve(()))
            operation[named] = [given.get(each, each) for each in fields]
            free += [given[each] for each in set(fields) if last.get(each) == number]

    def require_room(self, rows: int) -> None:
        """Refuse a batch that is too large."""
        if (width := self.assembler.size + self.size) * rows > MAX_BATCH_CELLS:
            raise WouldaError(f"{rows:,} rows of {width:,} numbers are too many at once. Use fewer runs or copies.")

    def frame(self, rows: int, noise: Callable[[Array], Noise]) -> Frame:
        """Memory for a batch, with the constants in place."""
        self.require_room(rows)
        registers = aligned(self.size + 1, rows) if self.used else None
        if registers is not None:
            registers[[*self.fixed]] = np.array([*self.fixed.values()])[:, None]
        return Frame(aligned(self.assembler.size, rows, np.int32), registers, self.calls, noise)

    def _compute(self, kind: int, fields: tuple[int, ...], numbers: Any) -> int:
        offset = self.assembler.numbers.add(np.array(numbers)) if len(numbers) else 0
        self._emit(kind, self._temporary(), *fields, offset)
        return self._temporaries

    def _temporary(self) -> int:
        self._temporaries -= 1
        return self._temporaries

    def _emit(self, *operation: int, **named: int) -> None:
        self.assembler.emit(*operation, **named)
        self.used = True

    def _spend(self, operations: int) -> None:
        if operations > self.room:
            raise TooLargeError
        self.room -= operations
