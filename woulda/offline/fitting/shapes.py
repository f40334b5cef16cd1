"""The shape of what a mean leaves unexplained: noise that is linear in pieces, and the tables of a count."""

import math
from itertools import pairwise
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.scm_core.fitted import written_sum

_NORMAL = NormalDist()
_KNOTS = np.array([-3.5, -3, -2.4, -1.8, -1.2, -0.6, 0, 0.6, 1.2, 1.8, 2.4, 3, 3.5])  # in standard deviations
_LEVELS = (np.arange(2000) + 0.5) / 2000  # of the quantiles that the pieces are fitted to
_DRAWS = np.array([_NORMAL.inv_cdf(level) for level in _LEVELS])
_TAIL_ROWS = 3  # that lie beyond the outermost of those
_FAR = 6.0  # standard deviations below the mean, where a positive noise reaches 0
_LEAST_SLOPE = 1e-4  # as a share of the noise's spread. Where it were flat, the noise could not be inferred.
_MEANS = (4, 128)  # the fewest and the most for which a count has a distribution
_COUNT_CELLS = 64_000  # in all of those
_SPACING = 0.4  # of those means, as a share of the count's spread there
_NEAREST_ROWS = 200  # that shape each of those


class Pieces(NamedTuple):
    """A rising function of a standard normal draw: the line through its `values` at some `knots`, carried on beyond."""

    knots: Array
    values: Array
    positive: bool = False

    @classmethod
    def of(cls, noise: Array, weights: Array | None = None) -> "Pieces":
        """That with the quantiles of some noise, and mean 0. With `weights`, it is positive and has mean 1."""
        rows = len(noise)
        edge = _NORMAL.inv_cdf(rows / (rows + 1)) if rows > 1 else 1.0
        inner = _KNOTS[[rows * _NORMAL.cdf(-abs(knot)) >= _TAIL_ROWS for knot in _KNOTS]]
        knots = np.array([-edge, *inner, edge])
        lowest, *quantiles, highest = np.quantile(
            noise, [0, *_LEVELS, 1 - 0.5 / rows], weights=weights, method="inverted_cdf"
        )
        # Chords would all lie on one side of a bend, so the inner values are those of least squares.
        hats = np.column_stack([np.interp(_DRAWS, knots, unit) for unit in np.eye(len(knots))])
        middle, *_ = np.linalg.lstsq(hats[:, 1:-1], quantiles - hats[:, [0, -1]] @ [lowest, highest])
        logged = np.interp(knots, _DRAWS, quantiles)
        middle = middle.clip((logged[:-2] + logged[1:-1]) / 2, (logged[1:-1] + logged[2:]) / 2)
        values = np.array([lowest, *middle, highest])
        least = _LEAST_SLOPE * (float(noise.std()) + 0.1)
        values = values[0] + np.append(0, np.cumsum(np.maximum(np.diff(values), least * np.diff(knots))))
        if weights is None:
            return cls(knots, values - cls(knots, values).mean())
        found = cls(np.append(-_FAR, knots), np.append(0, values + least * (values[0] <= 0)), positive=True)
        return found._replace(values=found.values / found.mean())

    def _lines(self) -> tuple[Array, Array]:
        """The intercept and the slope of each piece."""
        slopes = np.diff(self.values) / np.diff(self.knots)
        return self.values[:-1] - slopes * self.knots[:-1], slopes

    def mean(self) -> float:
        """That of the noise."""
        ends = pairwise([-math.inf, *self.knots[1:-1], math.inf])
        return math.fsum(
            intercept * (_NORMAL.cdf(high) - _NORMAL.cdf(low)) + slope * (_NORMAL.pdf(low) - _NORMAL.pdf(high))
            for intercept, slope, (low, high) in zip(*self._lines(), ends, strict=True)
        )

    def at(self, draw: float) -> float:
        """The noise of one draw."""
        piece = np.searchsorted(self.knots[1:-1], draw)
        intercepts, slopes = self._lines()
        return float(intercepts[piece] + slopes[piece] * draw)

    def draws(self, noise: Array) -> Array:
        """The draw that gives each value."""
        piece = np.searchsorted(self.values[1:-1], noise)
        intercepts, slopes = self._lines()
        return np.asarray((noise - intercepts[piece]) / slopes[piece])

    def log_densities(self, noise: Array) -> Array:
        """That of each value, up to a constant that is 0 for standard normal noise."""
        _, slopes = self._lines()
        piece = np.searchsorted(self.values[1:-1], noise)
        return np.asarray(-(self.draws(noise).clip(-8, 8) ** 2) / 2 - np.log(slopes[piece]))

    def rounded(self) -> "Pieces":
        """As it is written."""
        return self._replace(knots=self.knots.round(3))

    def written(self, draw: str) -> str:
        """Its expression, which reads a variable that is standard normal."""
        knots = self.rounded().knots
        lines = [[float(f"{x:.9g}") for x in line] for line in zip(*self.rounded()._lines(), strict=True)]
        *first, last = (written_sum([draw], line) for line in lines)
        branches = [
            f"{line} if {draw} < {knot!r} else " for line, knot in zip(first, knots[1:-1].tolist(), strict=True)
        ]
        return f"0 if {draw} < {-_FAR!r} else " * self.positive + "".join(branches) + last


class CountTables(NamedTuple):
    """A count's distribution for some means, which lie above an `origin` by `first` times powers of a `ratio`."""

    origin: float
    first: float
    ratio: float
    tables: Array

    @classmethod
    def of(cls, values: Array, codes: Array, means: Array) -> "CountTables":
        """Each is that of the rows whose fitted means are nearest, tilted until it has exactly its own mean.

        The means lie closest together where the count varies least.
        """
        order = np.argsort(means, kind="stable")
        means, codes = means[order], codes[order]
        residuals = values[codes] - means
        low, high = float(means[0]), float(means[-1])
        room = (high - low) / 2 + 0.05 * float(values[codes].std())  # for the means of other actions
        span = float(values[-1] - values[0])
        low = max(low - room, values[0] + max((low - values[0]) / 4, 1e-4 * span))
        high = min(high + room, values[-1] - max((values[-1] - high) / 4, 1e-4 * span))
        width = max(high - low, 1e-5 * span)

        tenth = len(means) // 10 + 1
        ends = [(means[rows].mean(), residuals[rows].std() + 1e-9) for rows in (np.s_[:tenth], np.s_[-tenth:])]
        (bottom, least), (top, most) = ends
        distance = least * (top - bottom) / (most - least) if most > least else math.inf  # to where no spread is left
        origin = float(f"{low - np.clip(low - bottom + distance, width / 500, 10 * width):.12g}")
        first = float(f"{low - origin:.9g}")
        growth = math.log1p(width / first)
        needed = growth * max(bottom - origin, first) / (_SPACING * least) + 2
        count = int(np.clip(min(needed, _COUNT_CELLS // len(values)), *_MEANS))
        ratio = float(f"{math.exp(growth / (count - 1)):.9g}")

        overall = np.bincount(codes, minlength=len(values)) + 1 / len(values)
        half = _NEAREST_ROWS // 2
        tables = []
        for above in first * ratio ** np.arange(count):
            mean = origin + above
            start, middle, end = np.searchsorted(means, origin + above * ratio ** np.array([-0.5, 0, 0.5]))
            middle = np.clip(middle, half, max(len(means) - half, half))
            near = np.s_[min(start, middle - half) : max(end, middle + half)]
            # A row whose own mean is far off would widen the distribution, so it lends only its residual.
            moved = mean + residuals[near] * above / np.maximum(means[near] - origin, first)
            is_far = np.abs(means[near] - mean) > residuals[near].std() / 2
            lent = np.where(is_far, np.searchsorted((values[1:] + values[:-1]) / 2, moved), codes[near])
            counts = np.bincount(lent, minlength=len(values))
            counts = counts + overall / overall.sum() * nearness(counts / counts.sum(), values)
            tables.append(_tilted(counts, values, mean))
        return cls(origin, first, ratio, np.array(tables))

    def place(self, mean: str) -> str:
        """An expression that draws one of the two tables on either side of a mean, so that the mean is kept."""
        above = f"max({mean} {'+' if self.origin < 0 else '-'} {abs(self.origin)!r}, {self.first!r})"
        steps = f"log({above} / {self.first!r} / uniform(1, {self.ratio!r})) / log({self.ratio!r})"
        return f"clip({steps} + 1, 0, {len(self.tables) - 1}) // 1"


def nearness(chances: Array, values: Array) -> Array:
    """For each value of some distributions, a weight that falls from 1 at the mean, faster than a square grows."""
    squares = (values - (chances @ values)[..., None]) ** 2
    return np.asarray((1 + squares / (9 * (chances * squares).sum(axis=-1, keepdims=True) + 1)) ** -2)


def _tilted(counts: Array, values: Array, mean: float) -> Array:
    """The distribution with a given mean that is nearest to some counts, in relative entropy."""
    scaled = (values - mean) / (values[-1] - values[0])
    low, high = -12.0, 12.0
    for _ in range(45):
        middle = (low + high) / 2
        logs = np.log(counts) + math.sinh(middle) * scaled
        chances = np.exp(logs - logs.max())
        low, high = (middle, high) if chances @ scaled < 0 else (low, middle)
    return np.asarray(np.maximum(chances / chances.sum(), 1e-12))
