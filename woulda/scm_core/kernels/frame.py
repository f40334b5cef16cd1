"""The memory in which a program runs on a batch, and its variables as the arrays that Python sees."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda.errors import WouldaError
from woulda.scm_core.kernels.callback import frames
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import Expr
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.noise import Noise
from woulda.scm_core.system import fault_in

_EXACT = 2.0**53  # Below this, a register holds every whole number.
_TILE = 32  # rows that are transposed together
_keys = itertools.count()


def aligned(width: int, rows: int, dtype: Any = float, make: Callable[..., Array] = np.zeros) -> Array:
    """An array that starts on a cache line, without which each of a loop's wide reads and writes would touch two."""
    if rows < 64:
        return make((width, rows), dtype)
    memory: Array = make(width * rows + 64, dtype)
    return memory[-memory.ctypes.data % 64 // memory.itemsize :][: width * rows].reshape(width, rows)


@inplace_kernel
def _all_whole(registers: Array, count: int, low: float, high: float) -> bool:
    whole = True
    for element in range(len(registers)):
        numbers = registers[element]
        for row in range(count):
            whole &= (low <= numbers[row]) & (numbers[row] <= high) & (numbers[row] == np.floor(numbers[row]))
    return whole


@inplace_kernel
def _gather(registers: Array, out: Array) -> None:
    """`out[:] = registers.T`, which NumPy does several times more slowly."""
    for start in range(0, len(out), _TILE):
        for element in range(len(registers)):
            source, tile = registers[element, start:], out[start:]
            for row in range(min(_TILE, len(tile))):
                tile[row, element] = source[row]


@functools.cache
def _range(dtype: np.dtype[Any]) -> tuple[float, float]:
    """The whole numbers that both this type and a register hold."""
    if dtype.kind == "b":
        return 0.0, 1.0
    return max(float(np.iinfo(dtype).min), 1 - _EXACT), min(float(np.iinfo(dtype).max), _EXACT - 1)


@inplace_kernel
def _scatter(values: Array, first: int, registers: Array) -> None:
    for start in range(0, len(values), _TILE):
        for element in range(values.shape[1]):
            tile, out = values[start:], registers[first + element, start:]
            for row in range(min(_TILE, len(tile))):
                out[row] = tile[row, element]


class Labels(dict[str, int]):
    """The numbers that stand for labels in registers. A label gets one when it is first met."""

    def __missing__(self, label: str) -> int:
        return self.setdefault(label, len(self))

    def encode(self, values: Array) -> Array:
        """Labels or numbers, as registers hold them."""
        if not is_text(values):
            return values.astype(float)
        kinds, places = np.unique(values, return_inverse=True)
        return np.asarray(np.array([self[kind] for kind in kinds.tolist()], float)[places.reshape(values.shape)])


class Place(NamedTuple):
    """Where a variable is: as a position among its `values` in the slot `first`, or in the registers from `first`."""

    first: int
    values: Array | None = None
    shape: tuple[int, ...] = ()
    dtype: np.dtype[Any] = np.dtype(float)
    labels: Labels | None = None

    @property
    def registers(self) -> Array:
        """The number of each element's register."""
        return self.first + np.arange(math.prod(self.shape)).reshape(self.shape)

    def read(self, state: Array, registers: Any, count: int, copy: bool = True) -> Array:
        """Its first rows, in the type that its equation gives, or as real numbers if that would change them."""
        first, values, shape, dtype, labels = self
        if values is not None:
            return values.take(state[first, :count])
        if not shape and dtype.char == "d":
            column: Array = registers[first, :count]
            return column.copy() if copy else column
        own = registers[first : first + math.prod(shape)]
        if labels is not None:
            dtype = np.dtype(np.intp)
        elif dtype.kind != "f" and not _all_whole(own, count, *_range(dtype)):
            dtype = np.dtype(float)
        _gather(own, out := np.empty((count, len(own)), dtype))
        return (out if labels is None else np.array([*labels])[out]).reshape(count, *shape)

    def write(self, registers: Array, count: int, value: Array) -> None:
        """Set the first rows of one that is not finite."""
        kind = value.dtype.kind
        if value.shape[1:] != self.shape or (kind == "U") != (self.labels is not None):
            wanted = f"{'labels' if self.labels is not None else 'numbers'} of shape {list(self.shape)}"
            raise WouldaError(f"a row is {value[0].tolist()!r:.60}, but others are {wanted}. Keep to one kind.")
        if self.labels is not None:
            value = self.labels.encode(value)
        elif (
            kind in "iu"
            and value.itemsize == 8
            and max(value.item(value.argmax()), -value.item(value.argmin())) >= _EXACT
        ):
            raise WouldaError(
                "a whole number is past 2 ** 53, so it would be rounded. Keep it smaller, or use a float."
            )
        if not self.shape:
            registers[self.first, :count] = value
        else:
            rows = value if len(value) == count else value.repeat(count, axis=0)
            _scatter(
                np.ascontiguousarray(rows, float if kind == "f" else None).reshape(count, -1), self.first, registers
            )


class Call(NamedTuple):
    """A part of a variable's equation that the evaluator computes: a Python function, or work on large arrays."""

    name: str
    expr: Expr
    parents: Mapping[str, Place]
    out: Place


class Frame:
    """The `state` and `registers` of a batch. `noise(state)` gives the draws of the rows in a state."""

    def __init__(self, state: Array, registers: Any, calls: Sequence[Call], noise: Callable[[Array], Noise]) -> None:
        self.__setstate__({"state": state, "registers": registers, "calls": calls, "noise": noise})

    state: Array
    registers: Any  # None where every variable has a table
    calls: Sequence[Call]
    noise: Callable[[Array], Noise]

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """Kernels find a frame, or a copy of one, by the key in its last register."""
        vars(self).update(attributes)
        if self.calls:
            self.registers[-1, :1] = key = next(_keys)
            frames[key] = self

    def read(self, place: Place) -> Array:
        """A variable's value in every row."""
        return place.read(self.state, self.registers, self.state.shape[1])

    def call(self, number: int, count: int) -> None:
        """Make one of the calls, for the first rows."""
        (name, expr, parents, out), state, registers = self.calls[number], self.state, self.registers
        values = {parent: place.read(state, registers, count) for parent, place in parents.items()}
        try:
            noise = None if expr.op == "python" else self.noise(state[:, :count])
            out.write(registers, count, Evaluator(values, count, noise).unchecked(expr))
        except WouldaError as error:
            raise fault_in(name, str(error)) from error.__cause__
