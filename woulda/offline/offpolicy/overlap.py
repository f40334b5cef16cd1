"""Overlap diagnostics: the checks of positivity and of the weights that keep an estimate within what its log shows."""

import numpy as np

from woulda._base import dtypes
from woulda.errors import WouldaError, listing, suggest
from woulda.offline.estimation import POSITIVITY_TOLERANCE
from woulda.offline.offpolicy.estimate import Estimate, noted, rests_on_few, unreliable, widened
from woulda.offline.offpolicy.nuisance import LearnedModels
from woulda.offline.offpolicy.task import OffPolicyTask

_USE_WEIGHTS = ("ipw", "snipw", "doubly-robust", "per-decision")
_USE_MODELS = ("regression", "matching", "stratification", "dragonnet")
NEED_POSITIVITY = (*_USE_WEIGHTS, *_USE_MODELS, "naive", "fitted-q", "cevae")
_LEAST_MEAN_WEIGHT = 0.05
_TELLING_SHIFT = 0.2  # standard deviations
_ROWS_A_LABEL = 4
_MOST_THIN_ROWS = 0.25


def require_allowed(task: OffPolicyTask) -> None:
    """Refuse a policy that takes a ruled-out action in a row that is asked about, and that it can reach."""
    if task.allowed is None:
        return
    data = task.data
    policy = task.target.probabilities
    breaks = (policy > 0)[data.context] & ~task.allowed
    if task.among is not None:
        breaks &= task.among[:, None]
    if data.sequential:
        followed = data.running_product((data.at(policy) > 0).astype(float))
        breaks &= ((data.steps.t == 0) | (np.roll(followed, 1) > 0))[:, None]
    if breaks.any():
        row, action = np.argwhere(breaks)[0].tolist()
        seen = ", ".join(f"{column.name} = {column[int(data.context[row])]!r:.40}" for column in data.contexts)
        raise WouldaError(
            f"The policy takes {data.log.action} = {data.actions[action]!r}, which `allowed` rules out in "
            f"{breaks.any(axis=1).sum():,} rows{seen and ', such as where '}{seen:.200}. Make it obey the condition."
        )


def positivity_violation(task: OffPolicyTask) -> str:
    """Why weighting and regression have nothing to go on, if that is so."""
    if task.target.share_lost > POSITIVITY_TOLERANCE:
        unlogged = task.target.unlogged
        nearest = suggest(unlogged[0], task.data.actions)
        return f"Unsupported: the log never takes the action {listing(unlogged)}. {nearest}"
    # Logged propensities excuse an action that is missing by chance, unless the weights show that it is not.
    if task.data.log.propensity and (task.mean_ratio is None or task.mean_ratio > 1):
        return ""
    share = task.observed.share_lost
    if share > POSITIVITY_TOLERANCE:
        rows = "the rows" if task.among is None else "the rows asked about"
        said = f"Unsupported: in {share:.0%} of {rows}, the policy takes an action never logged in that context."
        return said + _whereabouts(task)
    return ""


def _whereabouts(task: OffPolicyTask) -> str:
    """A sentence on the feature that sets the unsupported rows apart most, if any does."""
    features = task.nuisance.features
    rows = task.observed.lost * task.data.sizes
    shifts = (rows / rows.sum() - task.data.sizes / len(task.data.log)) @ features.values
    if not len(shifts) or np.abs(shifts).max() < _TELLING_SHIFT:
        return ""
    return f" Those rows differ most from the others in {features.names[np.abs(shifts).argmax()]!r}."


def failed_checks(task: OffPolicyTask) -> str:
    """Why the weights cannot be trusted although the log shows the policy's actions, if that is so."""
    if task.mean_ratio is not None:
        gap = ", or the log never tries part of the policy" if task.mean_ratio < 1 else ""
        mean = abs(round(task.mean_ratio, 6))
        return f"Unreliable: the weights average {mean:.3g}, not 1, so the propensities are wrong{gap}."
    rows = int(np.count_nonzero(task.ratios))
    if rests_on_few(task.effective_rows, rows):
        return f"Overlap is poor: {rows:,} rows follow the policy, but a few of them stand for nearly all the others."
    if task.data.log.propensity or not isinstance(task.nuisance, LearnedModels):
        return ""  # Cell averages balance every term exactly.
    if thin := _thin_labels(task):
        return thin
    failed = sorted((each for each in task.balance if each.failed), key=lambda each: -abs(each.after))
    if not failed:
        return ""
    return (
        f"Unreliable: weighting leaves {listing([each.term for each in failed[:3]])} out of balance, by up to "
        f"{abs(failed[0].after):.2f} standard deviations, so the propensities are wrong or overlap is poor."
    )


def _thin_labels(task: OffPolicyTask) -> str:
    """Rows whose label is all but their own have nothing to be compared with, so what it confounds stays confounded."""
    data = task.data
    for name, codes in task.nuisance.features.levels.items():
        if name not in data.contexts.columns or dtypes.is_quantity(data.contexts[name]):
            continue
        share = (np.bincount(codes, data.sizes)[codes] < _ROWS_A_LABEL) @ data.sizes / len(data.log)
        if share > _MOST_THIN_ROWS:
            return (
                f"Unreliable: {name!r} was read as labels, and {share:.0%} of the rows have one that fewer than "
                f"{_ROWS_A_LABEL} rows share, so it cannot be adjusted for. If it holds amounts, write them as plain "
                "numbers. Otherwise merge its labels, or leave it out of the context."
            )
    return ""


def diagnosed(task: OffPolicyTask, row: Estimate) -> Estimate:
    """An estimate, with what the overlap says of it. One that does not rest on overlap stays as it is."""
    if row.estimator in (*_USE_WEIGHTS, *_USE_MODELS):
        row = widened(row, _unresolved(task))
    is_one_step_sensitivity = row.odds_ratio is not None and not task.data.sequential
    if row.estimator in _USE_WEIGHTS or is_one_step_sensitivity:
        return _checked_weights(task, _allowing_for_gaps(task, row))
    if row.estimator not in _USE_MODELS:
        return row
    row = _allowing_for_gaps(task, row)
    reason = failed_checks(task) if isinstance(task.nuisance, LearnedModels) else ""
    return unreliable(row, reason) if reason else row


def _unresolved(task: OffPolicyTask) -> float:
    """The bias that the learners may have left: the part of what they may have missed that weights do not balance."""
    if task.data.log.propensity or not isinstance(task.nuisance, LearnedModels):
        return 0.0
    unresolved = task.nuisance.unresolved(task.evaluated)
    if unresolved is None:
        return 0.0
    taken, followed = unresolved
    steps = len(task.data.log) / task.data.episodes.count
    return steps * abs(task.mean(followed, -task.ratios * taken).value)


def _allowing_for_gaps(task: OffPolicyTask, row: Estimate) -> Estimate:
    share = task.supported.share_lost
    if not share:
        return row
    steps = len(task.data.log) / task.data.episodes.count
    row = widened(row, share * steps**2 * task.reward_span)
    return noted(
        row, f"At {100 * share:.2g}% of the decisions the policy is unsupported; the interval allows for that."
    )


def _checked_weights(task: OffPolicyTask, row: Estimate) -> Estimate:
    if task.cap is not None and row.odds_ratio is None:
        capped = (task.uncapped > task.cap).sum()
        row = noted(row, f"{capped:,} of {len(task.ratios):,} rows were capped at {task.cap:g}.")
    if row.estimator == "ipw" and task.data.at_end(task.uncapped).mean() < _LEAST_MEAN_WEIGHT:
        note = "Unsupported: the weights are near 0, and would value the policy at about 0 whatever it earns."
        return Estimate("ipw", ess=row.ess, assumption=row.assumption, note=note)
    if reason := failed_checks(task):
        return unreliable(row, reason)
    if task.mean_weight is not None:
        reason = f"Unreliable: episodes' weights average {task.mean_weight:.3g}, not 1. They are too long to weight."
        return unreliable(row, reason)
    return row
