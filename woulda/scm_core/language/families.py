"""The families of laws beyond the uniform and the normal, in one table that every method reads.

A draw is a rising function of one standard draw, so it keeps its rank in every world. A count reads a uniform draw, as
`categorical` does. A continuous law reads a normal one, which unlike a uniform one has all its digits in both tails.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from woulda._base.arrays import Array
from woulda.scm_core.noise import Law

_TINY = 1e-300  # Smaller values count as 0, to which they may have been rounded.
_BELOW_ONE = 1 - 2.0**-53

T = TypeVar("T")


class Domain(NamedTuple):
    """The values that a parameter may have, ends included, and how to `say` that."""

    low: float
    high: float
    say: str
    is_whole: bool = False

    def holds(self, value: Array) -> Array:
        """Which values are inside."""
        inside = (value >= self.low) & (value <= self.high)
        return inside & (value == np.floor(value)) if self.is_whole else inside


REAL = Domain(-1e308, 1e308, "finite")
_POSITIVE = Domain(_TINY, 1e308, "above 0")
SPREAD = Domain(0, 1e308, "at 0 or more")  # At 0, the draw is a constant.
_RATE = Domain(0, 1e15, "within [0, 1e15]")
_TRIALS = Domain(0, 1e15, "a whole number within [0, 1e15]", is_whole=True)
PROBABILITY = Domain(-1e-12, 1 + 1e-12, "within [0, 1]")


def _special() -> Any:
    import scipy.special  # Models with none of these laws start sooner without it.

    return scipy.special


@dataclass(frozen=True, kw_only=True)
class Family:
    """A draw is `loc + scale * x`, where the law of x has the other parameters, its *shapes*.

    Attributes:
        parameters: The domain of each, in order.
        defaults: The values of those that may be left out.
        mean: An expression that reads no parameter twice.
        support: The ends of x.
        tail: The parameter from which on the moments are infinite, if any are.
        below: `below(x, *shapes)` is the probability of x or less.
        above: That of more than x, with all its digits where it is small.
    """

    noise: ClassVar[Law]
    parameters: Mapping[str, Domain]
    defaults: Mapping[str, float] = field(default_factory=dict)
    mean: str
    support: tuple[float, float] = (0, math.inf)
    tail: str = ""
    below: Callable[..., Array]
    above: Callable[..., Array]

    def parts(self, arguments: Sequence[T]) -> tuple[T | None, T | None, list[T]]:
        """A call's location and scale, if it has them, and its shapes."""
        named = dict(zip(self.parameters, arguments, strict=True))
        return named.pop("loc", None), named.pop("scale", None), list(named.values())

    def quantile(self, noise: Array, *shapes: Array) -> Array:
        """The x that has the rank of a standard draw."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Continuous(Family):
    """A family with a density. `from_below` and `from_above` are the inverses of `below` and `above`."""

    noise: ClassVar[Law] = "normal"
    from_below: Callable[..., Array]
    from_above: Callable[..., Array]
    log_density: Callable[..., Array]

    def quantile(self, noise: Array, *shapes: Array) -> Array:
        noise, *shapes_by_row = np.broadcast_arrays(noise, *shapes)
        tail = _special().ndtr(-np.abs(noise))
        x = np.empty(noise.shape)
        for side, inverse in ((noise <= 0, self.from_below), (~(noise <= 0), self.from_above)):
            x[side] = inverse(tail[side], *(shape[side] for shape in shapes_by_row))
        return x

    def noise_given(self, x: Array, prior: Array, *shapes: Array) -> Array:
        """The standard draw that gives x, or NaN. Of the many that round to an end, the `prior` draw picks one."""
        special = _special()
        at_zero, at_one, lower, upper = self._tails(x, shapes)
        share = special.ndtr(prior)
        lower, upper = np.where(at_zero, lower * share, lower), np.where(at_one, upper * share, upper)
        noise = np.where((lower < upper) & ~at_one | at_zero, special.ndtri(lower), -special.ndtri(upper))
        return np.where((x >= self.support[0]) & (x <= self.support[1]), noise, np.nan)

    def slope(self, noise: Array, *shapes: Array) -> Array:
        """The derivative of `quantile`. At an end, the probability of rounding to it stands for the density."""
        x = self.quantile(noise, *shapes)
        at_zero, at_one, lower, upper = self._tails(x, shapes) if self.support[0] == 0 else (False, False, 1, 1)
        log_density = np.where(at_zero, np.log(lower), np.where(at_one, np.log(upper), self.log_density(x, *shapes)))
        slope = np.exp(-0.5 * noise**2 - 0.5 * math.log(math.tau) - log_density)
        return np.where(self.is_fixed(*shapes), 0, slope)

    def is_fixed(self, *shapes: Array) -> Array:
        """Where a shape of 0 leaves x just one value."""
        domains = self.parts(list(self.parameters.values()))[2]
        zeros = [shape == 0 for domain, shape in zip(domains, shapes, strict=True) if domain is SPREAD]
        return zeros[0] if zeros else np.zeros(1, bool)

    def _tails(self, x: Array, shapes: Sequence[Array]) -> tuple[Any, Any, Any, Any]:
        """Where x is at the end 0, and at the end 1, and the probabilities below and above it, with those ends."""
        at_zero = (x <= _TINY) & (self.support[0] == 0)
        at_one = (x == 1) & (self.support[1] == 1)
        inside = np.where(at_zero, _TINY, np.where(at_one, _BELOW_ONE, x))
        upper = self.above(inside, *shapes)
        if at_one.any():  # Half of the last gap rounds up to 1, and near 1 the tail is a power of the distance.
            upper = np.where(at_one, upper * upper / self.above(2 * inside - 1, *shapes), upper)
        return at_zero, at_one, self.below(inside, *shapes), upper


@dataclass(frozen=True, kw_only=True)
class Count(Family):
    """A family of whole numbers. `as_binomial(*shapes)` gives its mean, p and n, which may be 0 and infinite."""

    noise: ClassVar[Law] = "uniform"
    as_binomial: Callable[..., tuple[Any, Any, Any]]

    def quantile(self, noise: Array, *shapes: Array) -> Array:
        """The least count whose `below` is over the draw, by steps from a normal guess with a term for skewness."""
        size = np.broadcast_shapes(noise.shape, *(shape.shape for shape in shapes))
        u, *flat = (np.broadcast_to(each, size).ravel() for each in (noise.clip(_TINY, _BELOW_ONE), *shapes))
        mean, p, n = self.as_binomial(*flat)
        z = _special().ndtri(u)
        count = np.floor(mean + np.sqrt(mean * (1 - p)) * z + (1 - 2 * p) * (z * z - 1) / 6 + 0.5).clip(0, n)
        rows = np.arange(len(u))
        while len(rows := rows[self.below(count[rows], *(each[rows] for each in flat)) <= u[rows]]):
            count[rows] += 1
        rows = np.arange(len(u))
        while len(rows := rows[self.below(count[rows] - 1, *(each[rows] for each in flat)) > u[rows]]):
            count[rows] -= 1
        return np.asarray(np.nan_to_num(count).astype(np.int64).reshape(size))

    def between(self, first: Array, last: Array, *shapes: Array) -> Array:
        """The probability of the counts from `first` to `last`, taken from the nearer tail."""
        before = self.below(first - 1, *shapes)
        from_above = self.above(first - 1, *shapes) - self.above(last, *shapes)
        return np.asarray(np.where(before < 0.5, self.below(last, *shapes) - before, from_above).clip(0, 1))

    def largest(self, *shapes: Array) -> Array:
        """A count past which all probability is under 1e-300, by Bernstein's inequality."""
        mean, p, n = self.as_binomial(*shapes)
        third = -math.log(_TINY) / 3
        return np.asarray(np.minimum(np.ceil(mean + third + np.sqrt(third**2 + 6 * third * mean * (1 - p))), n))


@np.errstate(all="ignore")
def _poisson_tail(function: Any, before_all: float, count: Array, rate: Array) -> Array:
    """Far above a large rate, SciPy's series stops short, so the expansion of Temme (1979) takes over."""
    a = np.maximum(count, 0) + 1.0
    is_far = (a > 1e5) & (rate > 0) & (rate < a - 4 * np.sqrt(a))
    tail = np.where(count < 0, before_all, function(a, np.where(is_far, 0, rate)))
    if not is_far.any():
        return tail
    gap = (rate - a) / a
    z = np.sqrt(2 * a * (gap - np.log1p(gap)))
    above = _special().ndtr(-z) - np.exp(-z * z / 2) / math.sqrt(math.tau) * (1 / (gap * np.sqrt(a)) + 1 / z)
    return np.where(is_far, above if before_all else 1 - above, tail)


def _binomial_tail(function: Any, before_all: float, count: Array, n: Array, p: Array) -> Array:
    inside = function(np.maximum(count, 0) + 1, np.maximum(n - count, 1), p.clip(0, 1))
    return np.where(count < 0, before_all, np.where(count < n, inside, 1 - before_all))


def _laplace_below(x: Array) -> Array:
    return np.where(x < 0, np.exp(x) / 2, 1 - np.exp(-x) / 2)


def _student_log_density(x: Array, df: Array) -> Array:
    return np.asarray(-(df + 1) / 2 * np.log1p(x * x / df) - 0.5 * np.log(df) - _special().betaln(0.5, df / 2))


COUNTS = {
    "poisson": Count(
        parameters={"rate": _RATE},
        mean="rate",
        below=lambda k, rate: _poisson_tail(_special().gammaincc, 0, k, rate),
        above=lambda k, rate: _poisson_tail(_special().gammainc, 1, k, rate),
        as_binomial=lambda rate: (rate, 0, math.inf),
    ),
    "binomial": Count(
        parameters={"n": _TRIALS, "p": PROBABILITY},
        mean="n * p",
        below=lambda k, n, p: _binomial_tail(_special().betaincc, 0, k, n, p),
        above=lambda k, n, p: _binomial_tail(_special().betainc, 1, k, n, p),
        as_binomial=lambda n, p: (n * p.clip(0, 1), p.clip(0, 1), n),
    ),
}
CONTINUOUS = {
    "exponential": Continuous(
        parameters={"scale": SPREAD},
        mean="scale",
        below=lambda x: -np.expm1(-x),
        above=lambda x: np.exp(-x),
        from_below=lambda p: -np.log1p(-p),
        from_above=lambda p: -np.log(p),
        log_density=lambda x: -x,
    ),
    "gamma": Continuous(
        parameters={"shape": SPREAD, "scale": SPREAD},
        mean="shape * scale",
        below=lambda x, k: _special().gammainc(k, x),
        above=lambda x, k: _special().gammaincc(k, x),
        from_below=lambda p, k: np.where(k == 0, 0, _special().gammaincinv(k, p)),
        from_above=lambda p, k: np.where(k == 0, 0, _special().gammainccinv(k, p)),
        log_density=lambda x, k: _special().xlogy(k - 1, x) - x - _special().gammaln(k),
    ),
    "beta": Continuous(
        parameters={"a": _POSITIVE, "b": _POSITIVE},
        mean="1 / (1 + b / a)",
        support=(0, 1),
        below=lambda x, a, b: _special().betainc(a, b, x),
        above=lambda x, a, b: _special().betaincc(a, b, x),
        from_below=lambda p, a, b: _special().betaincinv(a, b, p),
        from_above=lambda p, a, b: _special().betainccinv(a, b, p),
        log_density=lambda x, a, b: (a - 1) * np.log(x) + (b - 1) * np.log1p(-x) - _special().betaln(a, b),
    ),
    "lognormal": Continuous(
        parameters={"mean": REAL, "sigma": SPREAD},
        mean="exp(mean + sigma ** 2 / 2)",
        below=lambda x, mean, sigma: _special().ndtr((np.log(x) - mean) / sigma),
        above=lambda x, mean, sigma: _special().ndtr((mean - np.log(x)) / sigma),
        from_below=lambda p, mean, sigma: np.exp(mean + sigma * _special().ndtri(p)),
        from_above=lambda p, mean, sigma: np.exp(mean - sigma * _special().ndtri(p)),
        log_density=lambda x, mean, sigma: -(((np.log(x) - mean) / sigma) ** 2) / 2 - np.log(x * sigma * math.tau**0.5),
    ),
    "laplace": Continuous(
        parameters={"loc": REAL, "scale": SPREAD},
        mean="loc",
        support=(-math.inf, math.inf),
        below=_laplace_below,
        above=lambda x: _laplace_below(-x),
        from_below=lambda p: np.log(2 * p),
        from_above=lambda p: -np.log(2 * p),
        log_density=lambda x: -np.abs(x) - math.log(2),
    ),
    "student_t": Continuous(
        parameters={"df": _POSITIVE, "loc": REAL, "scale": SPREAD},
        defaults={"loc": 0, "scale": 1},
        mean="loc",
        support=(-math.inf, math.inf),
        tail="df",
        below=lambda x, df: _special().stdtr(df, x),
        above=lambda x, df: _special().stdtr(df, -x),
        from_below=lambda p, df: -np.abs(_special().stdtrit(df, p)),
        from_above=lambda p, df: np.abs(_special().stdtrit(df, p)),
        log_density=_student_log_density,
    ),
    "pareto": Continuous(
        parameters={"shape": _POSITIVE, "scale": SPREAD},
        defaults={"scale": 1},
        mean="scale / (1 - 1 / shape)",
        support=(1, math.inf),
        tail="shape",
        below=lambda x, shape: np.maximum(-np.expm1(-shape * np.log(x)), _TINY),
        above=lambda x, shape: x**-shape,
        from_below=lambda p, shape: np.exp(-np.log1p(-p) / shape),
        from_above=lambda p, shape: np.exp(-np.log(p) / shape),
        log_density=lambda x, shape: np.log(shape) - (shape + 1) * np.log(x),
    ),
}
FAMILIES: dict[str, Family] = {**COUNTS, **CONTINUOUS}
