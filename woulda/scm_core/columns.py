"""Kernels that draw one whole column of a sample.

A simulator spends one Philox block on each draw, since its rows have addresses of their own. A sample's rows are
consecutive, so here they share blocks and no word is wasted. A draw still depends on seed, site and row alone.
"""

import math
from typing import Any

import numpy as np

from woulda.arrays import Array
from woulda.compiled import inline_kernel, inplace_kernel
from woulda.scm_core.philox import ATANH, SINE, logarithm, philox, polynomial, unit

GROUP = 1024  # Columns start and end at multiples of this many rows.
_LANES = GROUP // 4
_FEW_ROWS = 8  # of a table, which are sooner compared with one by one than gathered from
_ATANH, _SINE = ATANH[-7:], SINE[-8:]  # Good to 1e-11, which no sample can tell from exact.


@inline_kernel
def _words(key: Any, first: int, element: int, half: int, out: Array) -> None:
    """The high (`half` 0) or low word of the uniform draw of each row in one group."""
    for lane in range(_LANES):
        w, x, y, z = philox(key, first // 4 + lane, element, half, 0)
        out[lane], out[_LANES + lane], out[2 * _LANES + lane], out[3 * _LANES + lane] = w, x, y, z


@inplace_kernel
def fill_uniform(key: Any, first: int, element: int, scratch: Array, out: Array) -> None:
    """Uniform draws for the rows from `first` on. `scratch` has two groups of 32-bit words."""
    for start in range(0, len(out), GROUP):
        for half in range(2):
            _words(key, first + start, element, half, scratch[half])
        group, high, low = out[start:], scratch[0], scratch[1]
        for row in range(GROUP):
            group[row] = unit(np.uint64(high[row]), np.uint64(low[row]))


@inplace_kernel
def fill_normal(key: Any, first: int, element: int, out: Array) -> None:
    """Standard normal draws for the rows from `first` on: both halves of Box and Muller's (1958) pair."""
    for start in range(0, len(out), GROUP):
        left, right = out[start:], out[start + GROUP // 2 :]
        for lane in range(GROUP // 2):  # Short loops let the processor overlap more of their turns than one long one.
            w, x, y, z = philox(key, (first + start) // 2 + lane, element, 0, 1)
            left[lane], right[lane] = unit(w, x), unit(y, z)
        for lane in range(GROUP // 2):
            left[lane] = math.sqrt(-2 * logarithm(left[lane], np.float64, _ATANH))
        for lane in range(GROUP // 2):
            radius, half_angle = left[lane], (right[lane] - 0.5) * math.pi
            sine = half_angle * polynomial(_SINE, half_angle * half_angle)
            left[lane] = radius * (1 - 2 * sine * sine)
            right[lane] = radius * 2 * sine * math.sqrt(abs(1 - sine * sine))


@inplace_kernel
def fill_linear(sources: Array, terms: Array, weights: Array, intercept: float, sd: float, out: Array) -> bool:
    """Turn standard draws into `intercept + sd * out + weights @ sources[terms]`. Returns whether all are finite."""
    broken = False
    for start in range(0, len(out), GROUP):
        group = out[start:]
        for row in range(GROUP):
            group[row] = intercept + sd * group[row]
        for term in range(len(terms)):
            source, weight = sources[terms[term], start:], weights[term]
            for row in range(GROUP):
                group[row] += weight * source[row]
        for row in range(GROUP):
            broken |= not abs(group[row]) < np.inf
    return not broken


@inline_kernel
def _gather(table: Array, cells: Array, out: Array) -> None:
    if len(table) > _FEW_ROWS:
        for row in range(GROUP):
            out[row] = table[cells[row]]
        return
    first = table[0]
    for row in range(GROUP):
        out[row] = first
    for cell in range(1, len(table)):
        change, wanted = np.uint32(table[cell] ^ first), np.uint32(cell)
        for row in range(GROUP):
            out[row] ^= change * np.uint32(cells[row] == wanted)


@inplace_kernel
def fill_finite(key: Any, first: int, states: Array, links: Array, cuts: Array, scratch: Array, out: Array) -> bool:
    """Count the `cuts[cut, row of the table]` that each uniform draw has passed, going by their high words alone.

    `links` lists each parent's row in `states`, and its size. Returns False if a draw ties with a cut, which happens
    once in 2^32 comparisons. `scratch` has three groups of 32-bit words.
    """
    words, cells, picked, tied = scratch[0], scratch[1], scratch[2], False
    for start in range(0, len(out), GROUP):
        _words(key, first + start, 0, 0, words)
        group = out[start:]
        for row in range(GROUP):
            cells[row], group[row] = 0, 0
        for link in range(len(links)):
            parent, size = states[links[link, 0], start:], np.uint32(links[link, 1])
            for row in range(GROUP):
                cells[row] = cells[row] * size + parent[row]
        for number in range(len(cuts)):
            _gather(cuts[number], cells, picked)
            for row in range(GROUP):
                group[row] += np.uint32(words[row] > picked[row])
                tied |= words[row] == picked[row]
    return not tied
