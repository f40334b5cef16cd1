"""One row of an evaluation, and the one way that its intervals are made."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array

CONFIDENCE = 0.95
FEWEST_EFFECTIVE_ROWS = 30
FEWEST_EFFECTIVE_GROUPS = 8
_RESAMPLES = 200
_BLOCKS = 400
_CACHED_ROWS = 16_384


@dataclass(frozen=True)
class Estimate:
    """A policy's value by one method. A field is None where the method or the log cannot give it.

    `low` and `high` are a 95% interval, given only if the estimate is `reliable`; `note` says why if it is not. The
    `difference` is from the logged policy, paired row by row. A method that only bounds the value has `bound_low` and
    `bound_high` in place of `value`, and its intervals widen those bounds for sampling error.
    """

    estimator: str
    value: float | None = None
    stderr: float | None = None
    low: float | None = None
    high: float | None = None
    ess: float | None = None
    difference: float | None = None
    difference_stderr: float | None = None
    difference_low: float | None = None
    difference_high: float | None = None
    bound_low: float | None = None
    bound_high: float | None = None
    odds_ratio: float | None = None
    reliable: bool = False
    assumption: str = ""
    note: str = ""

    def noted(self, note: str, **changes: Any) -> "Estimate":
        """The estimate with one more sentence in its note."""
        return dataclasses.replace(self, note=f"{self.note} {note}".strip(), **changes)

    def doubted(self, reason: str) -> "Estimate":
        """The estimate marked unreliable, without its intervals."""
        return self.noted(reason, reliable=False, low=None, high=None, difference_low=None, difference_high=None)

    def widened(self, margin: float) -> "Estimate":
        """The estimate with its intervals longer by `margin` at each end."""
        ends = {"low": -margin, "high": margin, "difference_low": -margin, "difference_high": margin}
        moved: Any = {end: old + shift for end, shift in ends.items() if (old := getattr(self, end)) is not None}
        return dataclasses.replace(self, **moved)


@dataclass(frozen=True)
class Terms:
    """An array that is computed a slice at a time. On long logs, allocating it whole costs more than its arithmetic."""

    size: int
    formula: Callable[[slice], Array]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, rows: slice) -> Array:
        return self.formula(rows)


def slices(size: int, step: int = _CACHED_ROWS) -> Iterator[slice]:
    """Pieces of an array that fit the processor's cache."""
    return (slice(start, start + step) for start in range(0, size, step))


@dataclass(frozen=True)
class Scored:
    """A value and its influence terms, one an episode: the value's error is, to first order, that of their mean."""

    value: float
    scores: Array | Terms

    @classmethod
    def mean(cls, scores: Array | Terms) -> "Scored":
        """A plain mean, whose terms are its own influence."""
        return cls(sum(float(scores[rows].sum()) for rows in slices(len(scores))) / len(scores), scores)


def student(degrees: float) -> float:
    """Half the width of Student's interval, by Fisher's expansion: within 0.001 from 7 degrees of freedom up.

    >>> round(student(7), 2)
    2.36
    """
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    terms = (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return z + sum(term / degrees**power for power, term in enumerate(terms, start=1))


def effective_size(weights: Array) -> float:
    """How many equally weighted rows would give the same variance. Kish (1965), "Survey Sampling".

    >>> effective_size(np.array([2.0, 0.0, 2.0]))
    2.0
    """
    total, squares = float(weights.sum()), float(weights @ weights)
    return total**2 / squares if squares else 0.0


@dataclass(frozen=True)
class Comparison:
    """Turns values into rows with intervals, each paired with the `logged` policy and clustered by `groups`."""

    logged: Scored
    groups: Array | None = None

    def point(self, name: str, found: Scored, weights: Array | None, assumption: str) -> Estimate:
        """A point estimate whose episodes count by `weights` (None: equally). The interval is Student's."""
        ess = float(len(found.scores)) if weights is None else effective_size(weights)
        if not ess:
            return Estimate(name, ess=0.0, assumption=assumption, note="Unsupported: no logged row follows the policy.")
        stderr, paired = self._errors(found.scores)
        estimate = self._row(name, found.value, stderr, paired, ess, weights)
        if estimate.reliable and stderr <= 1e-10 * paired + 1e-14 * abs(found.value):
            estimate = estimate.doubted("Every row that it rests on has the same reward, so its error is unknown.")
        return dataclasses.replace(estimate, assumption=assumption)

    def bounds(self, name: str, lower: Scored, upper: Scored, weights: Array | None, assumption: str) -> Estimate:
        """Bounds on the value, each widened by its own sampling error."""
        least, most = (self.point(name, side, weights, assumption) for side in (lower, upper))
        row = Estimate(name, ess=least.ess, bound_low=lower.value, bound_high=upper.value, assumption=assumption)
        if doubt := self._doubt(least.ess or 0.0, weights)[0]:
            return row.doubted(doubt)
        moved = lower.value - self.logged.value, upper.value - self.logged.value
        return dataclasses.replace(
            row,
            low=lower.value if least.low is None else least.low,
            high=upper.value if most.high is None else most.high,
            difference_low=moved[0] if least.difference_low is None else least.difference_low,
            difference_high=moved[1] if most.difference_high is None else most.difference_high,
            reliable=True,
        )

    def bootstrapped(self, name: str, tallies: "Tallies", ess: float, assumption: str, seed: int) -> Estimate:
        """A point estimate with no handy influence terms, whose error comes from resampling episodes or groups.

        Episodes are dealt into at most 400 blocks, so the cost of resampling does not grow with the log.
        """
        from scipy import sparse

        rng, episodes = np.random.default_rng(seed), len(self.logged.scores)
        units = np.arange(episodes) if self.groups is None else self.groups
        blocks = min(_BLOCKS, int(units.max()) + 1)
        block = (rng.permutation(int(units.max()) + 1) % blocks)[units]
        pairs, pair = columns.encode(pl.Series(tallies.kind * blocks + block[tallies.episode]))
        where = np.divmod(pairs.to_numpy(), blocks)
        counts, totals = (sparse.csr_array((np.bincount(pair, part), where)) for part in (None, tallies.rewards))
        draws = rng.multinomial(blocks, np.full(blocks, 1 / blocks), _RESAMPLES).astype(float)
        samples = np.vstack([np.ones(blocks), draws])
        batches = (samples[batch] for batch in slices(1 + _RESAMPLES, tallies.batch))
        found = np.concatenate([tallies.statistic(batch @ counts.T, batch @ totals.T) for batch in batches])
        value, values = float(found[0]), found[1:]
        logged = draws @ np.bincount(block, self.logged.scores[:]) / (draws @ np.bincount(block))
        stderr, paired = float(np.std(values, ddof=1)), float(np.std(values - logged, ddof=1))
        return dataclasses.replace(self._row(name, value, stderr, paired, ess, None), assumption=assumption)

    def _row(
        self, name: str, value: float, stderr: float, paired: float, ess: float, weights: Array | None
    ) -> Estimate:
        gain = value - self.logged.value
        if max(abs(gain), paired) < 1e-13 * (abs(value) + stderr):  # the logged policy itself, but for rounding
            gain = paired = 0.0
        doubt, size = self._doubt(ess, weights)
        row = Estimate(name, value, stderr, ess=ess, difference=gain, difference_stderr=paired)
        if doubt:
            return row.doubted(doubt)
        t = student(size - 1)
        return dataclasses.replace(
            row,
            low=value - t * stderr,
            high=value + t * stderr,
            difference_low=gain - t * paired,
            difference_high=gain + t * paired,
            reliable=True,
        )

    def _doubt(self, ess: float, weights: Array | None) -> tuple[str, float]:
        """Why there is too little data for an interval, if so, and the effective number of independent units."""
        if ess < FEWEST_EFFECTIVE_ROWS:
            return f"Unreliable: it rests on {ess:.1f} effective rows, and needs {FEWEST_EFFECTIVE_ROWS}.", ess
        if self.groups is None:
            return "", ess
        size = effective_size(np.bincount(self.groups, weights).astype(float))
        if size < FEWEST_EFFECTIVE_GROUPS:
            return f"Unreliable: it rests on {size:.1f} effective groups, and needs {FEWEST_EFFECTIVE_GROUPS}.", size
        return "", size

    def _errors(self, scores: Array | Terms) -> tuple[float, float]:
        """The standard errors of the scores' mean, and of its difference from the logged policy's."""
        episodes, logged, middle = len(scores), self.logged.scores, self.logged.value
        if self.groups is not None:
            whole = scores[:]
            scores, logged = (np.bincount(self.groups, part - part.mean()) for part in (whole, logged[:]))
            middle = 0.0
        sums, pivot, units = np.zeros((2, 2)), scores[:_CACHED_ROWS].mean(), len(scores)
        for rows in slices(units):
            own = scores[rows] - pivot  # near the mean, so that the squares below do not cancel
            paired = own - logged[rows]
            paired += middle
            sums += (own.sum(), paired.sum()), (own @ own, paired @ paired)
        squares = np.maximum(sums[1] - sums[0] ** 2 / units, 0)
        stderr, paired_stderr = (np.sqrt(squares * units / max(units - 1, 1)) / episodes).tolist()
        return stderr, paired_stderr


@dataclass(frozen=True)
class Tallies:
    """A `statistic` of how many rows there are of each kind and of their total rewards, and each row's part in it.

    It takes up to `batch` resamples at once, along the first axis.
    """

    statistic: Callable[[Array, Array], Array]
    kind: Array
    rewards: Array
    episode: Array
    batch: int = 1


def divide(top: Array, bottom: Array, otherwise: Array | float = 0.0) -> Array:
    """`top / bottom`, and `otherwise` where there is nothing to divide by."""
    return np.where(bottom > 0, top / np.where(bottom > 0, bottom, 1), otherwise)
