"""Gamma draws, from which Beta and Dirichlet draws follow. They are where posterior sampling spends its time.

The method is Marsaglia and Tsang's (2000). A first pass makes the first attempt for every draw without a branch, so it
vectorises. The few that its quick test leaves undecided are gathered, and finished from that same attempt on.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel, kernel
from woulda.agents.state import restorable
from woulda.scm_core.philox import ATANH, SINE, logarithm, philox, polynomial, uniform, unit

_ATANH, _SINE = tuple(map(np.float32, ATANH[-4:])), tuple(map(np.float32, SINE[-6:]))
_ONE, _TWO, _THIRD, _HALF_PI = map(np.float32, (1, 2, 1 / 3, math.pi / 2))
_SIDE, _LANE, _RUN, _ELEMENT = range(4)  # of `GammaPairs.pending`
_BOOST = -1  # the attempt whose noise scales a shape below 1


@restorable(skipped="shapes draws run pending retried_shapes retried_draws")
class GammaPairs(NamedTuple):
    """Room for `elements` pairs of draws in each run. `shapes` and `draws` are `[side, element * runs + run]`."""

    shapes: Array
    draws: Array
    run: Array
    element: Array
    pending: Array  # scratch space: the side, lane, run and element of each unfinished draw
    retried_shapes: Array  # scratch space for the same draws
    retried_draws: Array

    @classmethod
    def of(cls, runs: Array, elements: int) -> "GammaPairs":
        """Room for the runs with these numbers."""
        lanes = elements * len(runs)
        return cls(
            shapes=np.ones((2, lanes), np.float32),
            draws=np.ones((2, lanes), np.float32),
            run=np.tile(runs, elements),
            element=np.arange(elements, dtype=np.int32).repeat(len(runs)),
            pending=np.empty((4, 2 * lanes), np.int32),
            retried_shapes=np.empty(2 * lanes),
            retried_draws=np.empty(2 * lanes),
        )


@inline_kernel
def normals_and_uniforms(key: Any, run: Any, clock: Any, element: Any, attempt: Any) -> tuple[Any, Any, Any, Any]:
    """Two normal and two uniform draws, in single precision, from one block of the generator."""
    w, x, y, z = philox(key, run, clock, element, attempt + 1)
    radius = np.sqrt(-_TWO * logarithm(unit(w, np.uint64(2**31)), np.float32, _ATANH))
    angle = np.float32(np.int32(x)) * np.float32(math.pi / 2**32)  # half of an angle on the circle
    other = _HALF_PI - abs(angle)
    sine, cosine = angle * polynomial(_SINE, angle * angle), other * polynomial(_SINE, other * other)
    u, v = np.float32(np.int32(y >> np.uint64(8))), np.float32(np.int32(z >> np.uint64(8)))
    scale = np.float32(2.0**-24)
    return radius * _TWO * sine * cosine, radius * (_ONE - _TWO * sine * sine), u * scale, v * scale


@inline_kernel
def _quick(shape: Any, x: Any, u: Any) -> Any:
    """The proposal if it is surely accepted, or else -1.

    Its log probability of acceptance is at least -3 d y^4 / (4 min(1, 1 + y)): a tighter squeeze than the paper's.
    """
    d = shape - _THIRD
    y = x / np.sqrt(np.float32(9) * d)
    root = _ONE + y
    sure = (np.float32(0.75) * d * (y * y) * (y * y) < (_ONE - u) * min(_ONE, root)) & (shape >= _ONE)
    return d * root * root * root if sure else -_ONE


@inline_kernel
def _full(shape: float, x: float, u: float) -> float:
    """The proposal if the full test accepts it, or else -1. A shape below 1 is raised by 1."""
    d = (shape + 1 if shape < 1 else shape) - 1 / 3
    root = 1 + x / math.sqrt(9 * d)
    log_acceptance = x * x / 2 + d * (1 - root * root * root + 3 * logarithm(abs(root), np.float64, ATANH))
    accepted = (logarithm(u + 2.0**-25, np.float32, _ATANH) < log_acceptance) & (root > 0)
    refused = -1.0 if 0 < d < np.inf else 0.0  # A file can hold a count at which no attempt would ever succeed.
    return d * root * root * root if accepted else refused


@partial(kernel, inline="always")  # Compiled on its own too, it would slow the first run.
def _finish(pairs: GammaPairs, key: Any, clock: int, count: int) -> None:
    """Make one attempt after another for the first `count` pending draws, until each is accepted."""
    side, lane = pairs.pending[_SIDE], pairs.pending[_LANE]
    run, element = pairs.pending[_RUN], pairs.pending[_ELEMENT]
    shape, result = pairs.retried_shapes, pairs.retried_draws
    attempt = 0
    while count:
        for at in range(count):
            run[at] = pairs.run[lane[at]]
            element[at] = pairs.element[lane[at]]
            shape[at] = pairs.shapes[side[at], lane[at]]
        for at in range(count):
            x, y, u, v = normals_and_uniforms(key, run[at], clock, element[at], attempt)
            result[at] = _full(shape[at], np.float64(y if side[at] else x), np.float64(v if side[at] else u))
        refused = 0
        for at in range(count):
            if shape[at] < 1 and result[at] >= 0:
                boost = uniform(key, run[at], clock, element[at], _BOOST - side[at]) ** (1 / shape[at])
                result[at] = max(result[at] * boost, 1e-37) if shape[at] > 0 else 0.0
            pairs.draws[side[at], lane[at]] = result[at]
            side[refused] = side[at]
            lane[refused] = lane[at]
            refused += result[at] < 0
        count = refused
        attempt += 1


@inplace_kernel
def draw_betas(pairs: GammaPairs, key: Any, clock: int, out: Array) -> None:
    """Fill `out[element, run]` with Beta draws, from Gamma draws of `pairs.shapes`. A shape of 0 gives 0."""
    shapes, draws, run, element, pending = pairs.shapes, pairs.draws, pairs.run, pairs.element, pairs.pending
    shape_a, shape_b = shapes[0], shapes[1]
    draw_a, draw_b = draws[0], draws[1]
    for lane in range(len(run)):
        x, y, u, v = normals_and_uniforms(key, run[lane], clock, element[lane], 0)
        draw_a[lane] = _quick(shape_a[lane], x, u)
        draw_b[lane] = _quick(shape_b[lane], y, v)
    count = 0
    for lane in range(len(run)):
        if min(draw_a[lane], draw_b[lane]) < 0:
            for side in range(2):
                pending[_SIDE, count] = side
                pending[_LANE, count] = lane
                count += draws[side, lane] < 0
    _finish(pairs, key, clock, count)
    for lane in range(len(run)):
        out.flat[lane] = draw_a[lane] / (draw_a[lane] + draw_b[lane])


@inline_kernel
def draw_gammas(shapes: Array, first: int, key: Any, run: int, clock: int, out: Array) -> None:
    """Gamma draws of one run, whose elements count up from `first`. The shapes are at least 1."""
    for at in range(len(out)):
        x, _, u, _ = normals_and_uniforms(key, run, clock, first + at, 0)
        out[at] = _quick(np.float32(shapes[at]), x, u)
    for at in range(len(out)):
        attempt = 0
        while out[at] < 0:
            x, _, u, _ = normals_and_uniforms(key, run, clock, first + at, attempt)
            out[at] = _full(shapes[at], np.float64(x), np.float64(u))
            attempt += 1
