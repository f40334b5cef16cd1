"""Where a program keeps a variable, and how it is read and written as the array that Python sees."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda.errors import WouldaError
from woulda.scm_core.language.expression import Expr
from woulda.scm_core.language.labels import is_text

_EXACT = 2.0**53  # Below this, a register holds every whole number.
_TILE = 32  # rows that are transposed together


class Labels(dict[str, int]):
    """The numbers that stand for labels in registers. A label gets one when it is first met."""

    def __missing__(self, label: str) -> int:
        return self.setdefault(label, len(self))

    def encode(self, values: Array) -> Array:
        """Labels or numbers, as registers hold them."""
        if not is_text(values):
            return values.astype(float)
        labels, codes = np.unique(values, return_inverse=True)
        numbers = np.array([self[label] for label in labels.tolist()], float)
        return np.asarray(numbers[codes.reshape(values.shape)])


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

    def read(self, state: Array, registers: Array, count: int, copy: bool = True) -> Array:
        """Its first rows, in the type that its equation gives, or as real numbers if that would change them."""
        if self.values is not None:
            return self.values.take(state[self.first, :count])
        dtype = self.dtype
        if not self.shape and dtype.char == "d":
            column: Array = registers[self.first, :count]
            return column.copy() if copy else column
        own = registers[self.first : self.first + math.prod(self.shape)]
        if self.labels is not None:
            dtype = np.dtype(np.intp)
        elif dtype.kind != "f" and not _all_whole(own, count, *_whole_range(dtype)):
            dtype = np.dtype(float)
        rows = np.empty((count, len(own)), dtype)
        _gather(own, rows)
        if self.labels is not None:
            rows = np.array(list(self.labels))[rows]
        return rows.reshape(count, *self.shape)

    def write(self, registers: Array, count: int, value: Array) -> None:
        """Set the first rows of one that is not finite."""
        kind = value.dtype.kind
        if value.shape[1:] != self.shape or (kind == "U") != (self.labels is not None):
            wanted = f"{'labels' if self.labels is not None else 'numbers'} of shape {list(self.shape)}"
            raise WouldaError(f"a row is {value[0].tolist()!r:.60}, but others are {wanted}. Keep to one kind.")
        if self.labels is not None:
            value = self.labels.encode(value)
        elif kind in "iu" and value.itemsize == 8 and _largest_size(value) >= _EXACT:
            raise WouldaError(
                "a whole number is past 2 ** 53, so it would be rounded. Keep it smaller, or use a float."
            )
        if not self.shape:
            registers[self.first, :count] = value
            return
        rows = value if len(value) == count else value.repeat(count, axis=0)
        rows = np.ascontiguousarray(rows, float if kind == "f" else None)
        _scatter(rows.reshape(count, -1), self.first, registers)


class Call(NamedTuple):
    """A part of a variable's equation that the evaluator computes: a Python function, or work on large arrays."""

    name: str
    expr: Expr
    parents: Mapping[str, Place]
    out: Place


def _largest_size(integers: Array) -> float:
    """The largest absolute value. On a few rows, `argmax` takes a fraction of the time of `max`."""
    return float(max(integers.item(integers.argmax()), -integers.item(integers.argmin())))


@functools.cache
def _whole_range(dtype: np.dtype[Any]) -> tuple[float, float]:
    """The whole numbers that both this type and a register hold."""
    if dtype.kind == "b":
        return 0.0, 1.0
    return max(float(np.iinfo(dtype).min), 1 - _EXACT), min(float(np.iinfo(dtype).max), _EXACT - 1)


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
        tile = out[start:]
        for element in range(len(registers)):
            source = registers[element, start:]
            for row in range(min(_TILE, len(tile))):
                tile[row, element] = source[row]


@inplace_kernel
def _scatter(values: Array, first: int, registers: Array) -> None:
    """`registers[first:] = values.T`, likewise."""
    for start in range(0, len(values), _TILE):
        tile = values[start:]
        for element in range(values.shape[1]):
            out = registers[first + element, start:]
            for row in range(min(_TILE, len(tile))):
                out[row] = tile[row, element]
