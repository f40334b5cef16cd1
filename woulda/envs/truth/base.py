"""What regret is measured against."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError

if TYPE_CHECKING:
    from woulda.envs.policies import Policy
    from woulda.scm_core.noise import Noise

_NORMAL_QUANTILE = 1.96

Recommend: TypeAlias = Callable[[Array, Array, Array], Array]
"""`recommend(obs, intent, t)` gives each run's best guess. A blind agent's ignores the intent.

Finite observations may be columns `[question, 1]`, which give actions `[question, run]`.
"""

Judge: TypeAlias = Callable[[Recommend, int, int], dict[str, Array]]
"""`judge(recommend, runs, steps)` gives the metrics of what agents recommend after `steps`.

With one that is estimated, it gives the standard error as `METRIC_error`.
"""


@dataclass(frozen=True)
class Optimum:
    """Three values of a problem: a mean reward for a bandit, or else the expected discounted return of an episode.

    Attributes:
        observational: The value of acting on intent.
        interventional: That of the best policy that is blind to intent.
        counterfactual: That of the best policy that sees it.
        kind: "exact", "estimate", "fitted" for either in a fitted model, "upper bound", "local optimum", or
            "unavailable", where they are NaN.
        stderr: The standard error of estimates, with that of the fit if there was one.
        note: Why they are of that kind.
    """

    observational: float = math.nan
    interventional: float = math.nan
    counterfactual: float = math.nan
    kind: str = "unavailable"
    stderr: float = 0.0
    note: str = ""

    @property
    def policy(self) -> "Policy":
        """The best policy that is blind to intent. It prints as a table for each decision, and plays as any policy."""
        return self._best_policy(sees_intent=False)

    @property
    def policy_with_intent(self) -> "Policy":
        """The best policy that sees its intent."""
        return self._best_policy(sees_intent=True)

    def _best_policy(self, sees_intent: bool) -> "Policy":
        find: Callable[[bool], Policy] | None = vars(self).get("_find")
        if find is None:
            raise WouldaError("These optima belong to no model, so they have no policy. Use those of a Problem.")
        return find(sees_intent)


def with_policies(optimum: Optimum, find: Callable[[bool], "Policy"]) -> Optimum:
    """A copy whose policies come from `find(sees_intent)`. That is no field, so the optimum stays plain numbers."""
    found = replace(optimum)
    vars(found)["_find"] = find
    return found


class Regret(NamedTuple):
    """What some actions lose against the counterfactual optimum, and what is known of that.

    Attributes:
        gap: The expected loss.
        value_of_intent: What the step adds to the gap between the two optima. Interventional regret subtracts it.
        error: The standard error that estimated means leave in `gap`, where it does not average out over steps.
    """

    gap: Array
    value_of_intent: Array
    error: Array | None = None


class BestActions(NamedTuple):
    """The best actions in each situation that can arise.

    Attributes:
        seen: The value in each situation of all that a policy reads. It is empty if the situations are only a sample.
        actions: The actions, as the simulator takes them.
        is_best: Whether each `[situation, action]` is among the best.
    """

    seen: Mapping[str, Array]
    actions: Array
    is_best: Array


@dataclass(frozen=True, eq=False)
class Truth:
    """A problem's optima and, where they are known, the regret of every action.

    Attributes:
        optimum: The three optima.
        random_value: The value of the uniform policy.
        situation: For each decision, the finite variables whose mixed-radix index is a situation. Each decision's
            situations are numbered after those of the one before.
        table: The regret of each `[situation, arm]`. The value of intent may have one column for all arms.
        future: Where episodes can end early, the discounted optimal value of the state after each `[situation, arm]`,
            which an episode loses by being cut off there.
        record: The variables that `regret` reads.
        regret: Where there is no table, `regret(values, actions, noise)` gives the regret of each row.
        no_regret: Why there is neither.
        value_of_intent_error: The standard error of a step's value of intent.
        judge: What scores final policies. It asks about each `t` only where the optimum depends on that.
        judge_by_step: The same, but it always asks about each `t`.
        best_actions: `best_actions(sees_intent)` gives those behind an optimum, for each decision in its own terms, or
            nothing if no table holds them.
    """

    optimum: Optimum
    random_value: float = math.nan
    situation: tuple[tuple[str, ...], ...] = ()
    table: Regret | None = None
    future: Array | None = None
    record: tuple[str, ...] = ()
    regret: Callable[[Mapping[str, Array], Array, "Noise"], Regret] | None = None
    no_regret: str = ""
    value_of_intent_error: float = 0.0
    judge: Judge | None = None
    judge_by_step: Judge | None = None
    best_actions: Callable[[bool], Sequence[BestActions]] | None = None

    @classmethod
    def unavailable(cls, reason: str) -> "Truth":
        """The truth of a problem that has no optima and no regret.

        Args:
            reason: Why not, as a sentence.

        Returns:
            A truth that says so.
        """
        return cls(Optimum(note=reason), no_regret=reason)


def rounding_scale(values: Array) -> float:
    """The size of the terms that may have cancelled in a value near 0.

    That is the largest value's, but at most 1, so that a huge penalty makes no ties among the other actions.
    """
    return min(float(np.abs(values[np.isfinite(values)]).max(initial=0)), 1.0)


def near_best(values: Array) -> Array:
    """Which values along the last axis are the highest, to within rounding."""
    best = values.max(axis=-1, keepdims=True)
    return np.asarray(np.isclose(values, best, rtol=1e-12, atol=1e-12 * rounding_scale(values)))


def cross_fit(first: Array, second: Array) -> tuple[Array, Array]:
    """The value of the best action along the last axis of two independent estimates, and an error that covers its bias.

    The highest estimate has maximisation bias. Here each estimate values the action that the other prefers (van
    Hasselt, 2010), which is too low by what those actions fall short. The truth lies between the two on average, and
    the error makes a 95% interval reach both.

    >>> value, error = cross_fit(np.array([3.0, 1.0]), np.array([2.0, 0.0]))
    >>> float(value), float(error)
    (2.5, 0.0)
    """
    crossed = _at_best(first, second) + _at_best(second, first)
    return crossed / 2, (first.max(axis=-1) + second.max(axis=-1) - crossed) / 2 / _NORMAL_QUANTILE


def _at_best(values: Array, judge: Array) -> Array:
    return np.take_along_axis(values, judge.argmax(axis=-1)[..., None], axis=-1)[..., 0]
