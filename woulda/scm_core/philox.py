"""Random numbers as pure functions of a key and a counter, written so that loops over them vectorise.

Only integer and basic floating-point arithmetic is used, so a draw has the same bits in any batch and on any machine.
"""

import math
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel

UNIFORM, NORMAL, GUMBEL = range(3)
LAWS = {"uniform": UNIFORM, "normal": NORMAL, "gumbel": GUMBEL}

_WORD = np.uint64(0xFFFFFFFF)
_HALF = np.uint64(32)
_ONE = np.float64(1).view(np.uint64)
_SQRT_HALF = np.float64(math.sqrt(0.5)).view(np.uint64)

# Taylor coefficients, highest power first, of 2 atanh(s) / s in s^2 and of sin(x) / x in x^2. Cut short and in single
# precision, they serve agents' samplers.
ATANH = tuple(2 / (2 * power + 1) for power in reversed(range(10)))
SINE = tuple((-1) ** power / math.factorial(2 * power + 1) for power in reversed(range(11)))


@inline_kernel
def philox(key: Any, a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any, Any, Any]:
    """Four 32-bit words for one 64-bit key and four 32-bit counters: Philox4x32-10 (Salmon et al., 2011)."""
    low, high = np.uint64(key) & _WORD, np.uint64(key) >> _HALF
    w, x, y, z = np.uint64(a) & _WORD, np.uint64(b) & _WORD, np.uint64(c) & _WORD, np.uint64(d) & _WORD
    for _ in range(10):
        first, second = np.uint64(0xD2511F53) * (w & _WORD), np.uint64(0xCD9E8D57) * (y & _WORD)
        w, x, y, z = (second >> _HALF) ^ x ^ low, second, (first >> _HALF) ^ z ^ high, first
        low, high = low + np.uint64(0x9E3779B9), high + np.uint64(0xBB67AE85)
    return w & _WORD, x & _WORD, y & _WORD, z & _WORD


@inline_kernel
def unit(high: Any, low: Any) -> Any:
    """Two words as a number strictly between 0 and 1, with 52 random bits."""
    return np.uint64(_ONE | (high << np.uint64(20)) | (low >> np.uint64(12))).view(np.float64) - (1 - 2.0**-53)


@inline_kernel
def polynomial(coefficients: Any, x: Any) -> Any:
    """Horner's rule, in the precision of its arguments."""
    total = coefficients[0]
    for index in range(1, len(coefficients)):
        total = total * x + coefficients[index]
    return total


@inline_kernel
def logarithm(x: Any, real: Any, series: Any) -> Any:
    """The natural logarithm of a positive number, in the precision `real`. The library's does not vectorise."""
    bits = np.uint64(np.float64(x).view(np.uint64) + (_ONE - _SQRT_HALF))
    exponent = np.int32(np.int32(bits >> np.uint64(52)) - 1023)
    mantissa = np.uint64((bits & np.uint64(2**52 - 1)) + _SQRT_HALF).view(np.float64)
    excess = real(mantissa - 1)
    s = excess / (excess + real(2))
    return real(exponent) * real(math.log(2)) + s * polynomial(series, s * s)


@inline_kernel
def uniform(key: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """A uniform draw from (0, 1)."""
    w, x, _, _ = philox(key, a, b, c, d)
    return unit(w, x)


@inline_kernel
def _normals(key: Any, run: Array, episode: Array, step: Array, element: int, scratch: Array, out: Array) -> None:
    """Fill `out` with standard normal draws, by the transform of Box and Muller (1958).

    The processor overlaps more turns of two short loops than of one long one.
    """
    for row in range(len(out)):
        w, x, y, z = philox(key, run[row], episode[row], step[row], element)
        out[row] = unit(w, x)
        scratch[row] = unit(y, z)
    for row in range(len(out)):
        radius = math.sqrt(-2 * logarithm(out[row], np.float64, ATANH))
        angle = (scratch[row] - 0.5) * math.pi
        out[row] = radius * angle * polynomial(SINE, angle * angle)


@inline_kernel
def _gumbel(key: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """A standard Gumbel draw."""
    return -logarithm(-logarithm(uniform(key, a, b, c, d), np.float64, ATANH), np.float64, ATANH)


@inline_kernel
def draw(law: int, key: Any, run: Array, episode: Array, step: Array, element: int, scratch: Array, out: Array) -> None:
    """Fill `out` with one element of the draw at each row's address. `scratch` is at least as long."""
    if law == UNIFORM:
        for row in range(len(out)):
            out[row] = uniform(key, run[row], episode[row], step[row], element)
    elif law == NORMAL:
        _normals(key, run, episode, step, element, scratch, out)
    else:
        for row in range(len(out)):
            out[row] = _gumbel(key, run[row], episode[row], step[row], element)


@inplace_kernel
def fill(law: int, key: Any, run: Array, episode: Array, step: Array, scratch: Array, out: Array) -> None:
    """Set `out[element, row]` to the draw at that row's address."""
    for element in range(len(out)):
        draw(law, key, run, episode, step, element, scratch, out[element])
