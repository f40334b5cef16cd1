"""The optima of a fitted model, which are estimates however they were computed, and may lie beyond its rows."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace

from woulda._base.arrays import Array
from woulda.envs.arms import action_values
from woulda.envs.intervened import IntervenedModel
from woulda.envs.truth.bandit import bandit_truth
from woulda.envs.truth.base import Optimum
from woulda.envs.truth.continuous import best_sample, continuous_truth
from woulda.envs.truth.decisions import decisions_truth
from woulda.envs.truth.sequential import sequential_truth
from woulda.errors import printable
from woulda.scm_core.fitted import beyond_rows, spread
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import Expr
from woulda.scm_core.language.parser import parse

_EFFORT = 0.04  # Refitted models share their situations, so few show how they differ.

_logger = logging.getLogger("woulda")


def fitted_optimum(optimum: Optimum, model: IntervenedModel) -> Optimum:
    """`optimum`, called fitted, with an error that includes how the optima vary among refitted models."""
    scm, roles = model.scm, model.roles
    if scm.fitted is None or optimum.kind == "unavailable":
        return optimum
    others = [_rough_optimum(IntervenedModel(refit, roles), optimum) for refit in scm.refits]
    values = [(other.observational, other.interventional, other.counterfactual) for other in others]
    errors = [spread([value for value in each if math.isfinite(value)]) for each in zip(*values, strict=True)]
    note = f"Fitted to {scm.fitted.rows:,} rows. The best of many actions looks better than it is."
    if caution := _best_beyond_rows(model):
        _logger.warning("%s", printable(caution))
    notes = [note, caution, *scm.fitted.unsupported.values(), optimum.note]
    return replace(
        optimum,
        kind=optimum.kind if optimum.kind in ("upper bound", "local optimum") else "fitted",
        stderr=math.hypot(optimum.stderr, max(filter(math.isfinite, errors), default=math.nan)),
        note=" ".join(filter(None, notes)).removesuffix(" The observational value is exact."),
    )


def support_of(model: IntervenedModel, action: str) -> Expr | None:
    """The condition that holds where the rows of a fit show an action, if it has one that the model can still read."""
    text = model.scm.fitted.supported.get(action) if model.scm.fitted else None
    condition = parse(text) if text else None
    return condition if condition and set(condition.names) <= set(model.probe) else None


def share_beyond(condition: Expr, values: Mapping[str, Array]) -> float:
    """The share of some rows in which that condition fails."""
    return 1 - float(Evaluator(dict(values), max(map(len, values.values()))).result(condition).mean())


def _best_beyond_rows(model: IntervenedModel) -> str:
    actions = [model.roles.action] if model.roles.action else model.roles.decisions
    return " ".join(filter(None, (_action_beyond_rows(model, action) for action in actions)))


def _action_beyond_rows(model: IntervenedModel, action: str) -> str:
    condition = support_of(model, action)
    if condition is None:
        return ""
    is_one_step = not (model.sequential or model.roles.decisions)
    sample = best_sample(model, [name for name in condition.names if name != action]) if is_one_step else None
    if sample is None:
        return f"The best policy was not checked against the rows, and may take {action} beyond what they show."
    chosen = action_values(model.arms, sample.candidates[sample.means.argmax(axis=1)])
    return beyond_rows("The best policy", action, share_beyond(condition, sample.values | {action: chosen}))


def _rough_optimum(model: IntervenedModel, like: Optimum) -> Optimum:
    if model.roles.decisions:
        return decisions_truth(model, _EFFORT).optimum
    if model.sequential:
        return sequential_truth(model).optimum
    truth = bandit_truth(model) if like.kind == "exact" else None
    return (truth or continuous_truth(model, _EFFORT)).optimum
