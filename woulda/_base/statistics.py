"""Standard errors, and two-sided intervals at 95% by Student's t. One value gives neither, which is NaN."""

import functools
import math
from typing import NamedTuple

from woulda._base.arrays import Array


class IntervalEstimate(NamedTuple):
    """A value and its interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, value: float, error: float, count: int) -> "IntervalEstimate":
        """Student's interval around a value whose standard error was estimated from `count` observations."""
        margin = critical_value(count) * error
        return cls(value, value - margin, value + margin)

    def columns(self, name: str) -> dict[str, float]:
        """As three columns of a table."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


@functools.cache
def critical_value(count: int) -> float:
    """How many standard errors wide half of an interval is.

    >>> round(critical_value(5), 3)
    2.776
    """
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, 0.975)) if count > 1 else math.nan


def deviation(values: Array) -> float:
    """The sample standard deviation."""
    return float(values.std(ddof=1)) if len(values) > 1 else math.nan


def stderr(values: Array) -> float:
    """The standard error of the mean."""
    return deviation(values) / math.sqrt(len(values))


def mean(values: Array, shared_error: float = 0.0) -> IntervalEstimate:
    """The mean, with its interval. `shared_error` is a standard error that is common to all the values."""
    return IntervalEstimate.of(float(values.mean()), math.hypot(stderr(values), shared_error), len(values))
