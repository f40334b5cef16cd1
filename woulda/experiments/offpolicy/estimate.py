"""One row of an evaluation, and the one way that its intervals are made."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse, special

from woulda.arrays import Array

CONFIDENCE = 0.95
FEWEST_EFFECTIVE_ROWS = 30
FEWEST_EFFECTIVE_GROUPS = 8
_RESAMPLES = 200
_BLOCKS = 400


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
class Scored:
    """A value and its influence terms, one an episode: the value's error is, to first order, that of their mean."""

    value: float
    scores: Array

    @classmethod
    def mean(cls, scores: Array) -> "Scored":
        """A plain mean, whose terms are its own influence."""
        return cls(float(scores.mean()), scores)


def effective_size(weights: Array) -> float:
    """How many equally weighted rows would give the same variance. Kish (1965), "Survey Sampling".

    >>> effective_size(np.array([2.0, 0.0, 2.0]))
    2.0
    """
    squares = float(weights @ weights)
    return float(weights.sum()) ** 2 / squares if squares else 0.0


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
        errors = self._centred(found.scores)
        squares, products = float(errors @ errors), float(errors @ self._logged_errors)
        paired = max(squares - 2 * products + self._logged_squares, 0.0)
        scale = len(errors) / max(len(errors) - 1, 1) / len(found.scores) ** 2
        estimate = self._row(name, found.value, math.sqrt(squares * scale), math.sqrt(paired * scale), ess, weights)
        if estimate.reliable and squares <= 1e-20 * self._logged_squares + 1e-28 * len(errors) * found.value**2:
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
        rng, episodes = np.random.default_rng(seed), len(self.logged.scores)
        units = np.arange(episodes) if self.groups is None else self.groups
        blocks = min(_BLOCKS, int(units.max()) + 1)
        block = (rng.permutation(int(units.max()) + 1) % blocks)[units]
        where = tallies.kind, block[tallies.episode]
        counts, totals = (sparse.csr_array((part, where)) for part in (np.ones(len(tallies.kind)), tallies.rewards))
        draws = rng.multinomial(blocks, np.full(blocks, 1 / blocks), _RESAMPLES).astype(float)
        value, *values = (tallies.statistic(counts @ draw, totals @ draw) for draw in (np.ones(blocks), *draws))
        logged = draws @ np.bincount(block, self.logged.scores) / (draws @ np.bincount(block))
        stderr, paired = float(np.std(values, ddof=1)), float(np.std(values - logged, ddof=1))
        return dataclasses.replace(self._row(name, value, stderr, paired, ess, None), assumption=assumption)

    def _row(
        self, name: str, value: float, stderr: float, paired: float, ess: float, weights: Array | None
    ) -> Estimate:
        gain = value - self.logged.value
        doubt, size = self._doubt(ess, weights)
        row = Estimate(name, value, stderr, ess=ess, difference=gain, difference_stderr=paired)
        if doubt:
            return row.doubted(doubt)
        t = float(special.stdtrit(size - 1, (1 + CONFIDENCE) / 2))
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

    def _centred(self, scores: Array) -> Array:
        errors = scores - scores.mean()
        return errors if self.groups is None else np.bincount(self.groups, errors)

    @cached_property
    def _logged_errors(self) -> Array:
        return self._centred(self.logged.scores)

    @cached_property
    def _logged_squares(self) -> float:
        return float(self._logged_errors @ self._logged_errors)


@dataclass(frozen=True)
class Tallies:
    """A `statistic` of how many rows there are of each kind and of their total rewards, and each row's part in it."""

    statistic: Callable[[Array, Array], float]
    kind: Array
    rewards: Array
    episode: Array


def divide(top: Array, bottom: Array, otherwise: Array | float = 0.0) -> Array:
    """`top / bottom`, and `otherwise` where there is nothing to divide by."""
    return np.where(bottom > 0, top / np.where(bottom > 0, bottom, 1), otherwise)
