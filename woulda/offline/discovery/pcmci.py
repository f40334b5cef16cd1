"""PCMCI, for episodes and time series.

Runge, Nowack, Kretschmer, Flaxman and Sejdinovic (2019), "Detecting and quantifying causal associations in large
nonlinear time series datasets". Edges within a step are found as in PCMCI+ (Runge, 2020).

With `size` variables, column `lag * size + v` holds variable v that many steps earlier.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.offline.discovery.checks import PValue
from woulda.offline.discovery.marks import members
from woulda.offline.discovery.sample import ContingencyTables, Correlations
from woulda.scm_core.language.expression import previous

_SCREEN = 0.2  # the level at which candidates are dropped
_SPARE_ROWS = 20


def lagged_names(names: Sequence[str], lags: int) -> tuple[str, ...]:
    """The names, then each `prev(V)`, then each `prev(prev(V))` and so on."""
    return (*names, *lagged_names([previous(name) for name in names], lags - 1)) if lags else tuple(names)


def lagged_rows(rows: Array, steps: Array, lags: int) -> Array:
    """Each row beside the `2 * lags` before it, as the parents of a parent need. None reaches into another episode."""
    late = np.flatnonzero(steps >= 2 * lags)
    least = _SPARE_ROWS + rows.shape[1] * (2 * lags + 1)
    if len(late) < least:
        raise WouldaError(
            f"pcmci sets aside the first {2 * lags} rows of each episode, and then needs {least}, not {len(late)}. "
            "Give longer episodes or more of them, or lower the lags."
        )
    return np.hstack([rows[late - lag] for lag in range(2 * lags + 1)])


def lasting(rows: Array, steps: Array) -> list[int]:
    """The variables that never change within an episode, such as a patient's sex."""
    return members((rows[1:] == rows[:-1])[steps[1:] > 0].all(axis=0))


class Pcmci:
    """Picks each variable's likely parents in the past, and then tests links beside those."""

    def __init__(
        self, size: int, lags: int, depth: int, p_value: PValue, statistics: ContingencyTables | Correlations
    ) -> None:
        self.size = size
        self.lags = lags
        self.depth = depth
        self.p_value = p_value
        self.strength = statistics.strength
        self._determines = cache(statistics.determines)
        self.parents: list[list[int]] = []

    def screen(self, required: Array, reach: Callable[[float], None]) -> None:
        """PC1: test each candidate beside the 0, 1, 2 and more strongest others, and drop those that fail."""
        for target in range(self.size):
            reach(target / self.size / 2)
            weakest = dict.fromkeys(range(self.size, self.size * (self.lags + 1)), np.inf)
            count = 0
            while count < len(weakest) and count <= self.depth:
                kept = {}
                for candidate, before in weakest.items():
                    given = [other for other in weakest if other != candidate][:count]
                    if required[candidate, target] or self.p_value(candidate, target, given) <= _SCREEN:
                        kept[candidate] = min(before, abs(self.strength(candidate, target, given)))
                weakest = dict(sorted(kept.items(), key=lambda item: -item[1]))
                count += 1
            self.parents.append(list(weakest))

    def conditions(self, a: int, b: int, given: Sequence[int] = ()) -> list[int]:
        """What the momentary test (MCI) of two columns holds fixed: the parents of each, shifted by its lag.

        An earlier value that has no noise of its own would not vary beside its parents, so those are left out.
        """
        now, then = sorted((a, b))
        held = {*given, *self.parents[now]} - {a, b}
        both = held.union(then - then % self.size + parent for parent in self.parents[then % self.size]) - {a, b}
        return sorted(held if then >= self.size and self._determines(tuple(sorted(both)), then) else both)

    def unexplained(self, marks: Array, alpha: float) -> list[int]:
        """The variables that depend on steps before the last lag, even given all their neighbours."""
        older = range(self.size * (self.lags + 1), self.size * (2 * self.lags + 1))
        level = alpha / len(older) / self.size

        def is_unexplained(target: int) -> bool:
            given = sorted({*self.parents[target], *members(marks[target])})
            sets = [self.parents[target], given]  # A neighbour in the same step may be a cause or an effect.
            return any(all(self.p_value(column, target, each) < level for each in sets) for column in older)

        return list(filter(is_unexplained, range(self.size)))
