"""What is asked of a log: a policy's value or its difference from another's, among some rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.offpolicy.estimate import Estimate
from woulda.offline.offpolicy.overlap import diagnosed, failed_checks, positivity_violation
from woulda.offline.offpolicy.task import OffPolicyTask

Estimator: TypeAlias = Callable[[OffPolicyTask], Estimate]


@dataclass(frozen=True)
class Question:
    """One policy's task, and that of any policy which it is set `against` in place of the behaviour policy.

    Attributes:
        task: That of the target policy.
        against: That of the other, which shares its rows and its nuisance models.
    """

    task: OffPolicyTask
    against: OffPolicyTask | None = None

    @property
    def tasks(self) -> Sequence[OffPolicyTask]:
        """One for each policy."""
        return [self.task] if self.against is None else [self.task, self.against]

    def among(self, rows: Array, share: Array | None = None) -> Self:
        """The same question about some one-step rows. Their context decides which, unless it gives their `share`."""
        task, *other = (each.asking(each.target, rows, share) for each in self.tasks)
        return replace(self, task=task, against=other[0] if other else None)

    @cached_property
    def violation(self) -> str:
        """Why weighting and regression have nothing to go on, if that is so."""
        return self._first(positivity_violation)

    @cached_property
    def failed_checks(self) -> list[str]:
        """Every reason to give no verdict by weighting or regression: a violation, or else weights that are wrong."""
        reason = self.violation or self._first(failed_checks)
        return [reason] if reason else []

    def answer(self, estimator: Estimator) -> Estimate:
        """An estimate with what the overlap says of it, and its difference from the other policy's."""
        row, *other = (diagnosed(task, estimator(task)) for task in self.tasks)
        return self.task.compare.contrast(row, other[0]) if other else row

    @cached_property
    def common(self) -> Array | None:
        """The probability with which both policies take each action. Such unseen rewards cancel in their difference."""
        if self.against is None or self.task.data.sequential:
            return None
        return np.asarray(np.minimum(self.task.target.probabilities, self.against.target.probabilities))

    def _first(self, check: Callable[[OffPolicyTask], str]) -> str:
        if reason := check(self.task):
            return reason
        reason = "" if self.against is None else check(self.against)
        return reason and f"For the policy that it is set against: {reason}"
