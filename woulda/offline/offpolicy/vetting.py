"""The checks that keep an estimate from saying more than its log can."""

from typing import Any

import numpy as np

from woulda.errors import listing, suggest
from woulda.offline.offpolicy.estimate import Estimate
from woulda.offline.offpolicy.trial import MOST_UNSUPPORTED, Trial

USE_WEIGHTS = ("ipw", "snipw", "doubly-robust", "per-decision")
NEED_SUPPORT = (*USE_WEIGHTS, "naive", "regression", "fitted-q")
_LEAST_WEIGHT = 0.05


def lack_of_support(trial: Trial, unlogged: list[Any]) -> str:
    """Why weighting and regression have nothing to go on, if that is so."""
    actions = trial.data.actions
    if trial.asked.share_lost > MOST_UNSUPPORTED:
        return f"Unsupported: the log never takes the action {listing(unlogged)}. {suggest(unlogged[0], actions)}"
    # Logged propensities excuse an action that is missing by chance, unless the weights show that it is not.
    excused = trial.data.log.propensity and (trial.mean_ratio is None or trial.mean_ratio > 1)
    if not excused and (share := trial.seen.share_lost) > MOST_UNSUPPORTED:
        return f"Unsupported: in {share:.0%} of the rows, the policy takes an action never logged in that context."
    return ""


def vetted(trial: Trial, row: Estimate) -> Estimate:
    """A weighted estimate, with what its weights give away."""
    if row.estimator not in (*USE_WEIGHTS, "regression") and (row.odds_ratio is None or trial.data.sequential):
        return row
    if share := trial.supported.share_lost:
        steps = len(trial.data.log) / trial.data.episodes.count
        row = row.widened(share * steps**2 * float(np.ptp(trial.reward_range)))
        row = row.noted(
            f"At {100 * share:.2g}% of the decisions the policy is unsupported; the interval allows for that."
        )
    if row.estimator == "regression":
        return row
    if trial.cap is not None and row.odds_ratio is None:
        row = row.noted(
            f"{(trial.uncapped > trial.cap).sum():,} of {len(trial.ratios):,} rows were capped at {trial.cap:g}."
        )
    if row.estimator == "ipw" and trial.data.at_end(trial.uncapped).mean() < _LEAST_WEIGHT:
        note = "Unsupported: the weights are near 0, and would value the policy at about 0 whatever it earns."
        return Estimate("ipw", ess=row.ess, assumption=row.assumption, note=note)
    if trial.mean_ratio is not None:
        gap = ", or the log never tries part of the policy" if trial.mean_ratio < 1 else ""
        return row.doubted(
            f"Unreliable: the weights average {trial.mean_ratio:.3g}, not 1, so the propensities are wrong{gap}."
        )
    if trial.mean_weight is not None:
        return row.doubted(
            f"Unreliable: episodes' weights average {trial.mean_weight:.3g}, not 1. They are too long to weight."
        )
    return row


def remarks(trial: Trial) -> list[str]:
    """What the reader should know about how the log was taken."""
    data, log = trial.data, trial.data.log
    seen = f"the context {listing(data.contexts.columns)}" if data.contexts.width else "no context"
    said = [f"The log has {len(log):,} rows, {data.shape[1]:,} actions and {seen}."]
    if not log.propensity:
        said.append(f"Propensities are estimated, by {trial.learner.description}.")
        if not data.contexts.width:
            said.append("If anything swayed the logged actions, name it as context, or the estimates are confounded.")
    if data.sequential and not log.terminated:
        said.append("No column says which episodes ended, so all did. If some were only cut off, name `terminated`.")
    if data.sequential and len(data.episodes.cut_off):
        count = len(data.episodes.cut_off)
        said.append(f"{count:,} episodes were cut off. Weighting values the logged steps; fitted-q goes on.")
    return said
