"""What regret is measured against."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from woulda._base.arrays import Array

if TYPE_CHECKING:
    from woulda.scm_core.noise import Noise

_NORMAL_QUANTILE = 1.96

Recommend: TypeAlias = Callable[[Array, Array, Array], Array]
"""`recommend(obs, intent, t)` gives each run's best guess. A blind agent's ignores the intent.

Finite observations may be columns `[question, 1]`, which give actions `[question, run]`.
"""
Judge: TypeAlias = Callable[[Recommend, int, int], dict[str, Array]]


@dataclass(frozen=True)
class Optimum:
    """Three values of a problem: a mean reward for a bandit, or else the expected discounted return of an episode.

    `observational` is that of acting on intent, `interventional` that of the best policy blind to intent, and
    `counterfactual` that of the best policy that sees it. `kind` says what they are: "exact", an "estimate" with a
    `stderr`, an "upper bound", or "unavailable" (NaN), and `note` says why.
    """

    observational: float = math.nan
    interventional: float = math.nan
    counterfactual: float = math.nan
    kind: str = "unavailable"
    stderr: float = 0.0
    note: str = ""


class Regret(NamedTuple):
    """What some actions lose against the counterfactual optimum, and what is known of that.

    `edge` is what the step adds to the difference between the two optima: interventional regret subtracts it. `error`
    is the standard error that estimated means leave in `gap`, where it does not average out over steps and runs.
    """

    gap: Array
    edge: Array
    error: Array | None = None


@dataclass(frozen=True, eq=False)
class Truth:
    """A problem's optima and, where they are known, the regret of every action.

    `table` holds the regret of each `[situation, arm]`, where a situation indexes the finite variables in `situation`.
    Its `edge` may have one column for all arms. Where episodes can end early, `future[situation, arm]` is the
    discounted optimal value of the next state, which an episode loses by being cut off there.
    Without a table, `regret(values, actions, noise)` gives that of each row, from the variables in `record`.
    With neither, `no_regret` says why.
    `judge(recommend, runs, steps)` gives the metrics of what agents recommend after `steps`, and as `METRIC_error`
    the standard error of one that is estimated. It asks about each `t` only where the optimum depends on that, and
    `judge_by_step` always does.
    """

    optimum: Optimum
    random_value: float = math.nan
    situation: tuple[str, ...] = ()
    table: Regret | None = None
    future: Array | None = None
    record: tuple[str, ...] = ()
    regret: Callable[[Mapping[str, Array], Array, "Noise"], Regret] | None = None
    no_regret: str = ""
    edge_error: float = 0.0  # the standard error of a step's edge
    judge: Judge | None = None
    judge_by_step: Judge | None = None

    @classmethod
    def unavailable(cls, reason: str) -> "Truth":
        """No optima and no regret."""
        return cls(Optimum(note=reason), no_regret=reason)


def cross_fit(first: Array, second: Array) -> tuple[Array, Array]:
    """The value of the best action along the last axis of two independent estimates, and an error that covers its bias.

    The highest estimate is the luckiest, and so too high. Here each estimate values the action that the other prefers
    (van Hasselt, 2010), which is too low by what those actions fall short. The truth lies between the two on average,
    and the error makes a 95% interval reach both.

    >>> value, error = cross_fit(np.array([3.0, 1.0]), np.array([2.0, 0.0]))
    >>> float(value), float(error)
    (2.5, 0.0)
    """
    crossed = _at_best(first, second) + _at_best(second, first)
    return crossed / 2, (first.max(axis=-1) + second.max(axis=-1) - crossed) / 2 / _NORMAL_QUANTILE


def _at_best(values: Array, judge: Array) -> Array:
    return np.take_along_axis(values, judge.argmax(axis=-1)[..., None], axis=-1)[..., 0]
