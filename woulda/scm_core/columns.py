"""The noise of a sample.

A simulator spends one Philox block on each draw, since its rows have addresses of their own. A sample's rows are
consecutive, so here they share blocks and no word is wasted. A draw still depends on seed, site and row alone.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.scm_core.noise import Law, noise_key
from woulda.scm_core.philox import ATANH, GUMBEL, NORMAL, SINE, UNIFORM, logarithm, philox, polynomial, unit

GROUP = 1024  # rows, which share their blocks
_LANES, _MIDDLE = GROUP // 4, np.uint64(2**31)
_LAWS = {"uniform": UNIFORM, "normal": NORMAL, "gumbel": GUMBEL}
_ATANH, _SINE = ATANH[-7:], SINE[-8:]  # Good to 1e-11, which no sample can tell from exact.


@dataclass(frozen=True)
class RowNoise:
    """The noise of `rows` consecutive rows of a sample. `first` is a multiple of `GROUP`."""

    seed: int
    first: int
    rows: int

    def __call__(self, site: str, law: Law, shape: tuple[int, ...]) -> Array:
        draws = np.empty((math.prod(shape), self.rows))
        keys = np.array(columns(self.seed, site, law, len(draws)))
        fill(keys, self.first, self.rows, np.empty(GROUP), np.empty((0, 0)), draws)
        return draws.T.reshape(self.rows, *shape)


def columns(seed: int, site: str, law: Law, elements: int) -> list[tuple[int, int, int]]:
    """The law, key and element of each of a site's columns, for `fill`."""
    return [(_LAWS[law], int(noise_key(seed, "sample", site)), element) for element in range(elements)]


@inline_kernel
def _uniform(key: Any, first: int, element: int, count: int, out: Array) -> None:
    for lane in range(min(count, _LANES)):
        high, low = philox(key, first // 4 + lane, element, 0, 0), philox(key, first // 4 + lane, element, 1, 0)
        out[lane], out[_LANES + lane] = unit(high[0], low[0]), unit(high[1], low[1])
        out[2 * _LANES + lane], out[3 * _LANES + lane] = unit(high[2], low[2]), unit(high[3], low[3])


@inline_kernel
def _normal(key: Any, first: int, element: int, count: int, out: Array) -> None:
    """Both halves of Box and Muller's (1958) pair, from two words. That reaches 6.7 standard deviations."""
    left, right, pairs = out, out[GROUP // 2 :], min(count, GROUP // 2)
    for lane in range(min(count, _LANES)):  # Short loops let the processor overlap more of their turns than a long one.
        w, x, y, z = philox(key, first // 4 + lane, element, 0, 1)
        out[lane], out[_LANES + lane] = unit(w, _MIDDLE), unit(x, _MIDDLE)
        out[2 * _LANES + lane], out[3 * _LANES + lane] = unit(y, _MIDDLE), unit(z, _MIDDLE)
    for lane in range(pairs):
        left[lane] = math.sqrt(-2 * logarithm(left[lane], np.float64, _ATANH))
    for lane in range(pairs):
        radius, half_angle = left[lane], (right[lane] - 0.5) * math.pi
        sine = half_angle * polynomial(_SINE, half_angle * half_angle)
        left[lane] = radius * (1 - 2 * sine * sine)
        right[lane] = radius * 2 * sine * math.sqrt(abs(1 - sine * sine))


@inplace_kernel
def fill(columns: Array, first: int, rows: int, scratch: Array, table: Array, out: Array) -> None:
    """Set `out[column]` to the draws of the rows from `first` on. `scratch` has room for a group.

    Normal draws are worked out in those rows of `table`, the sample to be, as far as it goes. The wait for that memory
    then passes while the generator works, and not when the rows are written.
    """
    for column in range(len(columns)):
        law, key, element = columns[column, 0], columns[column, 1], columns[column, 2]
        for start in range(0, rows, GROUP):
            target, count = out[column, start:], min(rows - start, GROUP)
            direct = count == GROUP and (law != NORMAL or column >= len(table))
            group = target if direct else table[column, first + start :] if count == GROUP else scratch
            if law == NORMAL:
                _normal(key, first + start, element, count, group)
            else:
                _uniform(key, first + start, element, count, group)
            for row in range(count if law == GUMBEL else 0):
                group[row] = -logarithm(-logarithm(group[row], np.float64, ATANH), np.float64, ATANH)
            for row in range(0 if direct else count):
                target[row] = group[row]
