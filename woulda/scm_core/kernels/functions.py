"""Elementary functions as polynomials, since loops over the library's do not vectorise.

Each is good to about two units in the last place within its range, and has the same bits on any machine.
Arguments are reduced as by Cody and Waite (1980), "Software Manual for the Elementary Functions".
"""

import math

import numpy as np

from woulda._base.compiled import inline_kernel
from woulda.scm_core.philox import SINE, polynomial

_ROUNDER = 1.5 * 2**52  # Added to a number, it rounds it, and leaves that whole number in the low bits.
# These two are split into parts that multiply exactly.
_HALF_PI = (1.57079632673412561417, 6.07710050630396597660e-11, 2.02226624879595063154e-21)
_LOG_2 = (6.93147180369123816490e-01, 1.90821492927058770002e-10)
_SINE = SINE[-9:]
_COSINE = tuple((-1) ** power / math.factorial(2 * power) for power in reversed(range(9)))
_EXCESS = tuple(1 / math.factorial(power + 1) for power in reversed(range(13)))  # of (exp(x) - 1) / x


@inline_kernel
def sine(x: float, quarters: int) -> float:
    """The sine of `x` plus some quarter turns, for `x` within a million of 0."""
    rounded = x * (2 / math.pi) + _ROUNDER
    turns = rounded - _ROUNDER
    quadrant = np.float64(rounded).view(np.int64) + quarters
    rest = x - turns * _HALF_PI[0] - turns * _HALF_PI[1] - turns * _HALF_PI[2]
    odd = rest * polynomial(_SINE, rest * rest)
    even = polynomial(_COSINE, rest * rest)
    value: float = even if quadrant & 1 else odd
    return -value if quadrant & 2 else value


@inline_kernel
def exponential(x: float, less: float) -> float:
    """`exp(x) - less`, for `x` within 700 of 0. It keeps its precision near 0 where `less` is 1."""
    rounded = x * (1 / math.log(2)) + _ROUNDER
    rest = x - (rounded - _ROUNDER) * _LOG_2[0] - (rounded - _ROUNDER) * _LOG_2[1]
    scale = np.int64((np.float64(rounded).view(np.int64) + 1023) << 52).view(np.float64)
    value: float = scale * (rest * polynomial(_EXCESS, rest)) + (scale - less)
    return value


@inline_kernel
def tanh(x: float) -> float:
    """For `x` within 350 of 0."""
    excess = exponential(2 * abs(x), 1.0)
    return math.copysign(excess / (excess + 2), x)
