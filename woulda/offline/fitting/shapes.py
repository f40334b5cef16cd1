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
_TAIL_ROWS = 3  # that lie beyond the outermost of those
_FAR = 6.0  # standard deviations below the mean, where a positive noise reaches 0
_LEAST_SLOPE = 1e-4  # as a share of the noise's spread. Where it were flat, the noise could not be inferred.
_MEANS = (4, 32)  # the fewest and the most for which a count has a distribution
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
        levels = [0, *map(_NORMAL.cdf, inner), 1]
        knots = np.array([-edge, *inner, edge])
        values = np.quantile(noise, levels, weights=weights, method="inverted_cdf")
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

    def log_densities(self, noise: Array) -> Array:
        """That of each value, up to a constant that is 0 for standard normal noise."""
        piece = np.searchsorted(self.values[1:-1], noise)
        intercepts, slopes = self._lines()
        return np.asarray(-(((noise - intercepts[piece]) / slopes[piece]).clip(-8, 8) ** 2) / 2 - np.log(slopes[piece]))

    def written(self, draw: str) -> str:
        """Its expression, which reads a variable that is standard normal."""
        knots = self.knots.round(3)
        lines = [[float(f"{x:.9g}") for x in line] for line in zip(*self._replace(knots=knots)._lines(), strict=True)]
        *first, last = (written_sum([draw], line) for line in lines)
        branches = [
            f"{line} if {draw} < {knot!r} else " for line, knot in zip(first, knots[1:-1].tolist(), strict=True)
        ]
        return f"0 if {draw} < {-_FAR!r} else " * self.positive + "".join(branches) + last


class CountTables(NamedTuple):
    """A count's distribution for each of some evenly spaced means, from `first` on and `spacing` apart."""

    first: float
    spacing: float
    tables: Array

    @classmethod
    def of(cls, values: Array, codes: Array, means: Array, cells: int) -> "CountTables":
        """Each is that of the rows whose fitted means are nearest, tilted until it has exactly its own mean.

        There are about so many `cells` in all.
        """
        low, high = float(means.min()), float(means.max())
        room = (high - low) / 2 + 0.05 * float(values[codes].std())  # for the means of other actions
        span = float(values[-1] - values[0])
        low = max(low - room, values[0] + max((low - values[0]) / 4, 1e-4 * span))
        high = min(high + room, values[-1] - max((values[-1] - high) / 4, 1e-4 * span))
        count = int(np.clip(cells // len(values), *_MEANS))
        first = float(f"{low:.9g}")
        spacing = float(f"{max(high - low, 1e-5 * span) / (count - 1):.6g}")
        order = np.argsort(means)
        means, codes = means[order], codes[order]
        overall = np.bincount(codes, minlength=len(values)) + 1 / len(values)
        tables = []
        for mean in first + spacing * np.arange(count):
            start, middle, end = np.searchsorted(means, [mean - spacing / 2, mean, mean + spacing / 2])
            middle = np.clip(middle, _NEAREST_ROWS // 2, max(len(means) - _NEAREST_ROWS // 2, _NEAREST_ROWS // 2))
            near = codes[min(start, middle - _NEAREST_ROWS // 2) : max(end, middle + _NEAREST_ROWS // 2)]
            tables.append(_tilted(np.bincount(near, minlength=len(values)) + overall / overall.sum(), values, mean))
        return cls(first, spacing, np.array(tables))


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
