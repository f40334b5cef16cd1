"""The quantiles of the families of laws, in a kernel of their own, which only programs that need it compile.

A continuous law whose shapes take few values is read from polynomials. Otherwise the kernel calls SciPy's C functions.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import binding  # type: ignore[import-untyped]
from scipy.special import cython_special

from woulda._base.arrays import Array
from woulda._base.compiled import address_of, inline_kernel, inplace_kernel
from woulda.scm_core.language.families import CONTINUOUS

LAWS = ("poisson", "binomial", "exponential", "gamma", "beta", "laplace", "student_t", "pareto")
POISSON, BINOMIAL, EXPONENTIAL, GAMMA, BETA, LAPLACE, STUDENT_T, PARETO = range(len(LAWS))

_REACH = 5  # The polynomials cover normal draws so far from 0, in pieces of equal width.
_PIECES = 160
_TERMS = 12
_TOLERANCE = 1e-12  # A piece with a larger relative error is left to the exact function.
_SMALL_MEAN = 16  # Below it, the probabilities of counts are added up from 0.


def _from_scipy(name: str, arguments: int) -> Any:
    """A special function of doubles, for kernels. Cython gives it a further argument, which is 0."""
    signature = f'"double ({"double, " * arguments}int __pyx_skip_dispatch)"'
    exported = next(
        key
        for key, capsule in cython_special.__pyx_capi__.items()
        if key.removeprefix("__pyx_fuse_").lstrip("0123456789_") == name and signature in repr(capsule)
    )
    binding.add_symbol(f"woulda_{name}", numba.extending.get_cython_function_address(cython_special.__name__, exported))
    return numba.types.ExternalFunction(f"woulda_{name}", numba.float64(*[numba.float64] * arguments, numba.intc))


_ndtri = _from_scipy("ndtri", 1)
_gammaincc, _gammaincinv, _gammainccinv, _stdtrit = (
    _from_scipy(name, 2) for name in ("gammaincc", "gammaincinv", "gammainccinv", "stdtrit")
)
_betaincc, _betaincinv, _betainccinv = (_from_scipy(name, 3) for name in ("betaincc", "betaincinv", "betainccinv"))


def tables(law: str, cases: Sequence[tuple[float, ...]]) -> Array:
    """The law, how many cases of its shapes have polynomials, two shapes for each, and then the polynomials."""
    pairs = [(*shapes, 0, 0)[:2] for shapes in cases]
    return np.concatenate([[LAWS.index(law), len(cases)], *pairs, *(_polynomials(law, shapes) for shapes in cases)])


@functools.lru_cache(maxsize=256)
@np.errstate(all="ignore")
def _polynomials(law: str, shapes: tuple[float, ...]) -> Array:
    """For each piece, the coefficients that interpolate the quantile at Chebyshev points, or NaN if they miss it."""
    nodes = np.polynomial.chebyshev.chebpts1(_TERMS)
    checks = np.array([-0.9999, 0, 0.9999])
    noise = (np.arange(_PIECES)[:, None] + (np.append(nodes, checks) + 1) / 2) * (2 * _REACH / _PIECES) - _REACH
    values = CONTINUOUS[law].quantile(noise, *map(np.array, shapes))
    coefficients = np.linalg.solve(np.vander(nodes), np.nan_to_num(values[:, :_TERMS], posinf=0, neginf=0).T)
    errors = np.abs((np.vander(checks, _TERMS) @ coefficients).T - values[:, _TERMS:])
    low, high = CONTINUOUS[law].support
    room = np.minimum(values - low, high - values)[:, _TERMS:]  # No error may carry a value past an end.
    size = np.abs(values[:, _TERMS:]) + (low < 0)
    is_close = (errors < np.minimum(_TOLERANCE * size, room / 1000 - 1e-16 * size)).all(axis=1)
    return np.where(is_close, coefficients, np.nan).T.ravel()


def address() -> int:
    """Where `_quantiles` lies in this process."""
    row = np.empty(0)
    return address_of(_quantiles, row, row, row, row, 0, row)


@inline_kernel
def _interpolated(table: Array, z: float, a: float, b: float) -> float:
    """NaN where there is no polynomial."""
    cases = int(table[1])
    found = -1
    for case in range(cases):
        found = case if (table[2 + 2 * case] == a) & (table[3 + 2 * case] == b) else found
    place = (z + _REACH) * (_PIECES / 2 / _REACH)
    if found < 0 or not 0 <= place < _PIECES:
        return np.nan
    piece = int(place)
    at = 2 * (place - piece) - 1
    first = np.uint64(2 + 2 * cases + (found * _PIECES + piece) * _TERMS)
    odd = even = 0.0  # Two short chains of operations overlap.
    for term in range(0, _TERMS, 2):
        odd = odd * (at * at) + table[first + np.uint64(term)]
        even = even * (at * at) + table[first + np.uint64(term + 1)]
    return odd * at + even


@inline_kernel
def _continuous(law: int, z: float, a: float, b: float) -> Any:
    tail = 0.5 * math.erfc(abs(z) / math.sqrt(2))
    if law == GAMMA:
        return 0.0 if a == 0 else _gammaincinv(a, tail, 0) if z <= 0 else _gammainccinv(a, tail, 0)
    if law == BETA:
        return _betaincinv(a, b, tail, 0) if z <= 0 else _betainccinv(a, b, tail, 0)
    if law == STUDENT_T:
        return math.copysign(_stdtrit(a, tail, 0), z)
    if law == LAPLACE:
        return math.copysign(math.log(2 * tail), z)
    waited = -math.log1p(-tail) if z <= 0 else -math.log(tail)
    return waited if law == EXPONENTIAL else math.exp(waited / a)


@inline_kernel
def _below(count: float, mean: float, p: float, n: float) -> Any:
    """As `Count.below`."""
    if not 0 <= count < n:
        return 0.0 if count < 0 else 1.0
    a = count + 1
    if n < np.inf:
        return _betaincc(a, n - count, p, 0)
    if not (a > 1e5 and 0 < mean < a - 4 * math.sqrt(a)):
        return _gammaincc(a, mean, 0)
    gap = (mean - a) / a
    z = math.sqrt(2 * a * (gap - math.log1p(gap)))
    correction = math.exp(-z * z / 2) / math.sqrt(math.tau) * (1 / (gap * math.sqrt(a)) + 1 / z)
    return 1 - (0.5 * math.erfc(z / math.sqrt(2)) - correction)


@inline_kernel
def _count(u: float, mean: float, p: float, n: float) -> float:
    """A binomial quantile, or with a p of 0 and an infinite n, a Poisson one.

    With a large mean, a Cornish-Fisher expansion is so close that only a value near a whole number needs checking.
    """
    if mean < _SMALL_MEAN and p < 0.9 and u < 1 - 1e-9:
        term = math.exp(-mean if n == np.inf else n * math.log1p(-p))
        total = term
        count = 0.0
        while total <= u and count < n:
            term *= (mean - count * p) / ((count + 1) * (1 - p))
            total += term
            count += 1
        return count
    z = _ndtri(u, 0)
    variance = mean * (1 - p)
    skew = 1 - 2 * p
    third = (1 - 6 * p * (1 - p)) * (z * z - 3) / 24 - skew * skew * (2 * z * z - 5) / 36 - 1 / 24
    guess = mean + math.sqrt(variance) * z + skew * (z * z - 1) / 6 + 0.5 + third * z / math.sqrt(max(variance, 1.0))
    count = min(max(np.floor(guess), 0.0), n)
    error = (2 + z**4) / (20 * variance) + 1e-15 * mean
    if error < guess - count < 1 - error and abs(z) < 4:
        return count
    while _below(count, mean, p, n) <= u:
        count += 1
    while _below(count - 1, mean, p, n) > u:
        count -= 1
    return count


@inplace_kernel
def _quantiles(table: Array, noise: Array, first: Array, second: Array, count: int, out: Array) -> int:
    """Fill `out` from each row's standard draw and its two shapes, which are 0 where the law has fewer."""
    law = int(table[0])
    if law > BINOMIAL:
        for row in range(count):
            out[row] = _interpolated(table, noise[row], first[row], second[row])
    for row in range(count):
        drawn, a, b = noise[row], first[row], second[row]
        if math.isnan(drawn + a + b):
            out[row] = np.nan
        elif law <= BINOMIAL:
            p = min(max(b, 0.0), 1.0)
            mean, n = (a, np.inf) if law == POISSON else (a * p, a)
            out[row] = _count(min(max(drawn, 1e-300), 1 - 2.0**-53), mean, p, n)
        elif math.isnan(out[row]):
            out[row] = _continuous(law, drawn, a, b)
    return 0
