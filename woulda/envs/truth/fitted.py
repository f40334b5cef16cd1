"""The optima and values of a fitted model, which are estimates however they were computed."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Self

from woulda.envs.intervened import IntervenedModel
from woulda.envs.roles import Roles
from woulda.envs.truth.bandit import bandit_truth
from woulda.envs.truth.base import Optimum
from woulda.envs.truth.continuous import continuous_truth
from woulda.envs.truth.sequential import sequential_truth
from woulda.scm_core.fitted import spread
from woulda.scm_core.model import SCM

_EFFORT = 0.04  # Refitted models share their situations, so few show how they differ.


class FittedValue(float):
    """A number that was computed in a fitted model, and prints its `stderr`. `refitted` gives it in each refit."""

    def __new__(cls, value: float, rows: int, refitted: Callable[[], list[float]]) -> Self:
        return super().__new__(cls, value)

    def __init__(self, value: float, rows: int, refitted: Callable[[], list[float]]) -> None:
        self._rows = rows
        self._refitted = refitted

    @cached_property
    def stderr(self) -> float:
        """The standard error that the fit leaves in it."""
        return spread(self._refitted())

    def __repr__(self) -> str:
        return f"{float(self):.6g} (standard error {self.stderr:.2g}, in a model fitted to {self._rows:,} rows)"

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return float, (float(self),)


def fitted_optimum(optimum: Optimum, scm: SCM, roles: Roles) -> Optimum:
    """`optimum`, called fitted, with an error that includes how the optima vary among refitted models."""
    if scm.fitted is None or optimum.kind == "unavailable":
        return optimum
    others = [_rough_optimum(IntervenedModel(refit, roles), optimum) for refit in scm.refits]
    values = [(other.observational, other.interventional, other.counterfactual) for other in others]
    errors = [spread([value for value in each if math.isfinite(value)]) for each in zip(*values, strict=True)]
    note = f"Fitted to {scm.fitted.rows:,} rows. The best of many actions looks better than it is."
    return replace(
        optimum,
        kind=optimum.kind if optimum.kind == "upper bound" else "fitted",
        stderr=math.hypot(optimum.stderr, max(filter(math.isfinite, errors), default=math.nan)),
        note=f"{note} {optimum.note.removesuffix(' The observational value is exact.')}".strip(),
    )


def _rough_optimum(model: IntervenedModel, like: Optimum) -> Optimum:
    if model.sequential:
        return sequential_truth(model).optimum
    truth = bandit_truth(model) if like.kind == "exact" else None
    return (truth or continuous_truth(model, _EFFORT)).optimum
