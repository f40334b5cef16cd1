"""What regret is measured against."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from woulda.arrays import Array

MAX_TEST_STEPS = 1000  # of an episode that has no limit, when a recommended policy is judged

Recommend: TypeAlias = Callable[[Array, Array, Array], Array]
"""`recommend(obs, intent, t)` gives each run's best guess. A blind agent's ignores the intent.

Finite observations may be columns `[question, 1]`, which give actions `[question, run]`.
"""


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


@dataclass(frozen=True, eq=False)
class Truth:
    """A problem's optima and, where they are known, the regret of every action.

    With tables, `gaps[situation, arm]` is V* - Q*, where the situation indexes the finite variables in `situation`.
    `edge[situation]`, or `edge[situation, arm]`, is what a step adds to the gap between the two optima: interventional
    regret subtracts it.
    Without tables, `regret(values, actions)` gives both for each run, from the variables in `record`.
    `judge(recommend, runs, steps)` gives the metrics of what agents recommend after `steps`.
    """

    optimum: Optimum
    random_value: float = math.nan
    situation: tuple[str, ...] = ()
    gaps: Array | None = None
    edge: Array | None = None
    record: tuple[str, ...] = ()
    regret: Callable[[Mapping[str, Array], Array], tuple[Array, Array]] | None = None
    judge: Callable[[Recommend, int, int], dict[str, Array]] | None = None
