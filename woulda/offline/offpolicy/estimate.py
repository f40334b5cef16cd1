"""One row of an evaluation, and the one way that its intervals are made."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda.offline.estimation import effective_size

CONFIDENCE = 0.95
FEWEST_EFFECTIVE_ROWS = 30
_FEWEST_EFFECTIVE_GROUPS = 8
_MOST_ROWS_AN_EFFECTIVE_ONE = 4
RESAMPLES = 200
_BLOCKS = 400


@dataclass(frozen=True)
class Estimate:
    """A target policy's value by one method. A field is None where the method or the log cannot give it.

    Attributes:
        estimator: The method's name.
        value: The estimate. A method that only bounds the value has none.
        stderr: Its standard error.
        low: The lower end of its 95% interval, which is given only if it is `reliable`. For bounds, the interval
            widens them for sampling error.
        high: The upper end.
        ess: The effective sample size, in episodes.
        difference: The value less that of the policy that it is set `against`, by default the behaviour policy. The
            two are paired episode by episode.
        difference_stderr: The standard error of that difference.
        difference_low: The lower end of its 95% interval.
        difference_high: The upper end.
        bound_low: The lower bound, of a method that only bounds the value.
        bound_high: The upper bound.
        odds_ratio: The strength Λ of hidden confounding that sensitivity bounds allow.
        reliable: Whether the log has enough rows and overlap for an interval.
        assumption: What the estimate rests on.
        note: Why it is not reliable or has no value, or anything else to know.
        coefficient: What one unit of the action adds to the reward, by an instrument.
        coefficient_stderr: Its standard error.
        coefficient_low: The lower end of its 95% interval, which holds for a weak instrument too, and may be infinite.
        coefficient_high: The upper end.
        difference_bound_low: The lower bound on the difference, of a method that only bounds it.
        difference_bound_high: The upper bound.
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
    coefficient: float | None = None
    coefficient_stderr: float | None = None
    coefficient_low: float | None = None
    coefficient_high: float | None = None
    difference_bound_low: float | None = None
    difference_bound_high: float | None = None


@dataclass(frozen=True)
class Scored:
    """A value and its influence function, one score an episode: its error is, to first order, that of their mean."""

    value: float
    scores: Array

    @classmethod
    def mean(cls, scores: Array) -> "Scored":
        """A plain mean, whose terms are their own influence."""
        return cls(float(scores.mean()), scores)


@dataclass(frozen=True, kw_only=True)
class _Pairable(Estimate):
    """An estimate that keeps what it takes to pair it with another policy's.

    Attributes:
        lower: The value, or its lower bound.
        upper: The value, or its upper bound.
        ends: Its bounds without sampling error, if it has any.
        resampled: Whether their scores are the values of resamples, and not an influence function.
        units: The effective number of independent episodes or groups.
        margin: What has been added to each end of its intervals.
    """

    lower: Scored = field(repr=False, compare=False)
    upper: Scored = field(repr=False, compare=False)
    ends: tuple[float, float] | None = None
    resampled: bool = False
    units: float
    margin: float = 0.0


def finished(row: Estimate) -> Estimate:
    """The estimate as users get it, without its scores."""
    return Estimate(**{each.name: getattr(row, each.name) for each in fields(Estimate)})


def noted(row: Estimate, note: str) -> Estimate:
    """The estimate with one more sentence in its note."""
    return replace(row, note=f"{row.note} {note}".strip())


def unreliable(row: Estimate, reason: str) -> Estimate:
    """The estimate marked unreliable, without its intervals."""
    row = replace(noted(row, reason), reliable=False, low=None, high=None)
    return replace(row, difference_low=None, difference_high=None)


def without_error(row: Estimate, reason: str) -> Estimate:
    """The estimate without its standard errors too, since they would be mistaken for its error."""
    return replace(unreliable(row, reason), stderr=None, difference_stderr=None)


def widened(row: Estimate, margin: float) -> Estimate:
    """The estimate with its intervals longer by `margin` at each end."""
    if row.low is not None and row.high is not None:
        row = replace(row, low=row.low - margin, high=row.high + margin)
    if row.difference_low is not None and row.difference_high is not None:
        row = replace(row, difference_low=row.difference_low - margin, difference_high=row.difference_high + margin)
    return replace(row, margin=row.margin + margin) if isinstance(row, _Pairable) else row


def without_difference(row: Estimate) -> Estimate:
    """The estimate of the value alone."""
    row = replace(row, difference=None, difference_stderr=None, difference_low=None, difference_high=None)
    return replace(row, difference_bound_low=None, difference_bound_high=None)


def paired_by(row: Estimate, lower: Scored, upper: Scored) -> Estimate:
    """Bounds whose difference from another policy's comes from these, which leave out what the two have in common."""
    return (
        replace(row, lower=lower, upper=upper, ends=(lower.value, upper.value)) if isinstance(row, _Pairable) else row
    )


def student(degrees: float) -> float:
    """Half the width of Student's interval, in standard errors. The degrees of freedom need not be whole.

    >>> round(student(7), 2)
    2.36
    """
    from scipy.special import stdtrit

    return float(stdtrit(degrees, (1 + CONFIDENCE) / 2))


def rests_on_few(effective: float, rows: int) -> bool:
    """Whether weights leave too few `effective` rows, and that is their fault and not that of a short log."""
    return effective < min(FEWEST_EFFECTIVE_ROWS, rows / _MOST_ROWS_AN_EFFECTIVE_ONE)


@dataclass(frozen=True)
class CountStatistic:
    """An estimate that depends only on how many rows there are of each kind, and on their total rewards.

    Attributes:
        function: Takes those counts and totals, as `[resample, kind]`, and gives a value for each resample.
        kind: The kind of each row.
        rewards: The reward of each row.
        episode: The episode of each row.
        batch: How many resamples the function takes at once.
    """

    function: Callable[[Array, Array], Array]
    kind: Array
    rewards: Array
    episode: Array
    batch: int = 1


@dataclass(frozen=True)
class Comparison:
    """Turns values into rows with intervals.

    Attributes:
        behaviour: The behaviour policy's value, which they are paired with.
        groups: Each episode's cluster.
        among: Whether each episode is asked about.
        seen: Where rewards are missing, how many episodes each one's reward stands for.
    """

    behaviour: Scored
    groups: Array | None = None
    among: Array | None = None
    seen: Array | None = None

    def point(self, name: str, found: Scored, weights: Array | None, assumption: str) -> Estimate:
        """A point estimate whose episodes count by `weights` (None: equally). The interval is Student's."""
        weights = self._counted(weights)
        ess = float(len(found.scores)) if weights is None else effective_size(weights)
        if not ess:
            note = "Unsupported: nothing in the log follows the policy from start to end."
            return Estimate(name, ess=0.0, assumption=assumption, note=note)
        stderr = self.stderr(found.scores)
        paired = self.stderr(found.scores, less=self.behaviour.scores)
        row = self._row(name, found, stderr, paired, ess, weights)
        if row.reliable and stderr <= 1e-10 * paired + 1e-14 * abs(found.value):
            row = unreliable(row, "Every row that it rests on has the same reward, so its error is unknown.")
        return replace(row, assumption=assumption)

    def bounds(self, name: str, lower: Scored, upper: Scored, weights: Array | None, assumption: str) -> Estimate:
        """Bounds on the value, each widened by its own sampling error."""
        least = self.point(name, lower, weights, assumption)
        most = self.point(name, upper, weights, assumption)
        shortage, units = self._units(least.ess or 0.0, self._counted(weights))
        row = _Pairable(name, ess=least.ess, assumption=assumption, lower=lower, upper=upper, units=units)
        bounded = self.with_bounds(row, (lower.value, upper.value))
        if shortage:
            return unreliable(bounded, shortage)
        return replace(
            bounded,
            low=least.low if least.reliable else lower.value,
            high=most.high if most.reliable else upper.value,
            difference_low=least.difference_low if least.reliable else lower.value - self.behaviour.value,
            difference_high=most.difference_high if most.reliable else upper.value - self.behaviour.value,
            reliable=True,
        )

    def with_bounds(self, row: Estimate, ends: tuple[float, float] | None) -> Estimate:
        """The row with these bounds inside its interval."""
        assert isinstance(row, _Pairable)
        if ends is None:
            row = replace(row, ends=None, bound_low=None, bound_high=None)
            return replace(row, difference_bound_low=None, difference_bound_high=None)
        low, high = ends
        logged = self.behaviour.value
        row = replace(row, ends=ends, bound_low=low, bound_high=high)
        return replace(row, difference_bound_low=low - logged, difference_bound_high=high - logged)

    def bootstrapped(self, name: str, statistic: CountStatistic, ess: float, assumption: str, seed: int) -> Estimate:
        """A point estimate with no handy influence function, whose error comes from resampling episodes or groups.

        Episodes are dealt into at most 400 blocks, so the cost of resampling does not grow with the log.
        """
        from scipy import sparse

        rng = np.random.default_rng(seed)
        units = np.arange(len(self.behaviour.scores)) if self.groups is None else self.groups
        blocks = min(_BLOCKS, int(units.max()) + 1)
        block = (rng.permutation(int(units.max()) + 1) % blocks)[units]
        pairs, pair = columns.encode(pl.Series(statistic.kind * blocks + block[statistic.episode]))
        kind_and_block = np.divmod(pairs.to_numpy(), blocks)
        counts = sparse.csr_array((np.bincount(pair), kind_and_block)).T
        totals = sparse.csr_array((np.bincount(pair, statistic.rewards), kind_and_block)).T

        draws = rng.multinomial(blocks, np.full(blocks, 1 / blocks), RESAMPLES).astype(float)
        samples = np.vstack([np.ones(blocks), draws])  # The first is the log itself.
        batches = np.split(samples, range(statistic.batch, len(samples), statistic.batch))
        values = np.concatenate([statistic.function(batch @ counts, batch @ totals) for batch in batches])
        behaviour = draws @ np.bincount(block, self.behaviour.scores) / (draws @ np.bincount(block))
        stderr = float(np.std(values[1:], ddof=1))
        paired = float(np.std(values[1:] - behaviour, ddof=1))
        row = self._row(name, Scored(float(values[0]), values[1:]), stderr, paired, ess, None, resampled=True)
        return replace(row, assumption=assumption)

    def contrast(self, row: Estimate, other: Estimate) -> Estimate:
        """One policy's estimate, with its difference from the `other` policy's by the same method.

        The difference of two pairs of bounds runs from one's lower less the other's upper, to the reverse.
        """
        row = without_difference(row)
        if not isinstance(row, _Pairable):
            return row
        remark = "" if other.note in row.note else f"For the policy that it is set against: {other.note}"
        if not isinstance(other, _Pairable):
            return unreliable(row, remark)
        least, least_stderr = self._less(row.lower, other.upper, row.resampled)
        most, most_stderr = self._less(row.upper, other.lower, row.resampled)
        row = replace(row, ess=min(row.ess or 0.0, other.ess or 0.0))
        if row.value is not None:
            row = replace(row, difference=least, difference_stderr=None if row.stderr is None else least_stderr)
        elif row.ends and other.ends:
            low, high = row.ends
            row = replace(row, difference_bound_low=low - other.ends[1], difference_bound_high=high - other.ends[0])
        if not (row.reliable and other.reliable):
            return unreliable(row, remark)
        t = student(min(row.units, other.units) - 1)
        margin = row.margin + other.margin
        row = replace(row, difference_low=least - t * least_stderr - margin)
        return noted(replace(row, difference_high=most + t * most_stderr + margin), remark)

    def _less(self, first: Scored, second: Scored, resampled: bool) -> tuple[float, float]:
        """The difference of two values, and its standard error."""
        if resampled:
            return first.value - second.value, float(np.std(first.scores - second.scores, ddof=1))
        return first.value - second.value, self.stderr(first.scores, less=second.scores)

    def _row(
        self,
        name: str,
        found: Scored,
        stderr: float,
        paired: float,
        ess: float,
        weights: Array | None,
        resampled: bool = False,
    ) -> Estimate:
        value = found.value
        difference = value - self.behaviour.value
        if max(abs(difference), paired) < 1e-13 * (abs(value) + stderr):  # the behaviour policy, but for rounding
            difference = paired = 0.0
        shortage, units = self._units(ess, weights)
        row = _Pairable(name, value, stderr, ess=ess, lower=found, upper=found, resampled=resampled, units=units)
        row = replace(row, difference=difference, difference_stderr=paired)
        if shortage:
            return unreliable(row, shortage)
        t = student(units - 1)
        return replace(
            row,
            low=value - t * stderr,
            high=value + t * stderr,
            difference_low=difference - t * paired,
            difference_high=difference + t * paired,
            reliable=True,
        )

    def _counted(self, weights: Array | None) -> Array | None:
        """How much each episode's reward counts."""
        if weights is None and self.among is not None:
            weights = self.among * 1.0
        if self.seen is None:
            return weights
        return self.seen if weights is None else weights * self.seen

    def _units(self, ess: float, weights: Array | None) -> tuple[str, float]:
        """Why there is too little data for an interval, if so, and the effective number of independent units."""
        if ess < FEWEST_EFFECTIVE_ROWS:
            return f"Unreliable: it rests on {ess:.1f} effective rows, and needs {FEWEST_EFFECTIVE_ROWS}.", ess
        if self.groups is None:
            return "", ess
        size = effective_size(np.bincount(self.groups, weights).astype(float))
        if size < _FEWEST_EFFECTIVE_GROUPS:
            return f"Unreliable: it rests on {size:.1f} effective groups, and needs {_FEWEST_EFFECTIVE_GROUPS}.", size
        return "", size

    def stderr(self, scores: Array, less: Array | float = 0.0) -> float:
        """The standard error of the mean of `scores - less`."""
        deviations: Array = scores - less
        deviations -= deviations.mean()
        if self.groups is not None:
            deviations = np.bincount(self.groups, deviations)
        units = len(deviations)
        return float(np.sqrt(deviations @ deviations * units / max(units - 1, 1)) / len(scores))
