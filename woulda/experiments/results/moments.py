"""The moments of curves over runs.

They are merged along one fixed binary tree over the runs' numbers. Floating-point addition is not associative, and this
is what makes a curve the same to the last bit however the runs were cut into blocks.
"""

from typing import Any, NamedTuple

from woulda._base.arrays import Array


class RunMoments(NamedTuple):
    """Over some runs, at each checkpoint: the sum of their values, and of their squared deviations from their mean.

    Sums of plain squares would lose the variance to rounding where the mean is large.
    """

    runs: int
    total: Array
    squared_deviations: Array

    def merged(self, other: "RunMoments") -> "RunMoments":
        """The moments of both sets of runs."""
        return RunMoments(*merge(self, other))


def merge(one: Any, other: Any) -> tuple[int, Any, Any]:
    """The pairwise formula of Chan, Golub and LeVeque (1979), on the fields of `RunMoments`: arrays or numbers."""
    runs, total, squared_deviations = one
    other_runs, other_total, other_squared_deviations = other
    both = runs + other_runs
    gap = total * (other_runs / runs) - other_total
    between = gap * gap * (runs / (other_runs * both))  # the squared gap between the means, times n m / (n + m)
    return both, total + other_total, between + squared_deviations + other_squared_deviations
