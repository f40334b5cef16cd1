"""A doubly robust check of what a regression says each action does, by the learners that `evaluate` uses.

A clear gap is closed by moving the actions' weights, as in van der Laan and Rubin (2006), "Targeted Maximum Likelihood
Learning". A smaller one goes into their error.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from woulda.offline.features import Features
from woulda.offline.fitting.forms import SEPARATE_ACTIONS, Inputs
from woulda.offline.fitting.regression import Correction, Predictor, Target
from woulda.offline.learners import FOLDS, Learner

_CHECKED_ROWS = 20_000
_FEWEST_ROWS = 20  # of each action
_CONFOUNDED = 4.0  # in held-out log-likelihood of the actions
_LEAST_CHANCE = 0.02  # as a share of an action's overall one. Rows with less cannot check it.
_CLEAR_GAP = 3.0  # standard errors
_NEWTON_STEPS = 5


def correction(inputs: Inputs, target: Target, predict: Predictor, rng: np.random.Generator) -> Correction | None:
    """That of a regression. None is needed if the other parents say nothing about the action."""
    action = next((parent for parent in inputs.parents if parent.name == inputs.action), None)
    if action is None or len(inputs.parents) == 1 or not 1 < action.size <= SEPARATE_ACTIONS:
        return None
    is_common = np.bincount(action.data, minlength=action.size) >= _FEWEST_ROWS * max(
        len(action.data) / _CHECKED_ROWS, 1
    )
    if is_common.sum() < 2:
        return None
    rows = rng.permutation(np.flatnonzero(is_common[action.data]))
    left_out = max(1 - _CHECKED_ROWS / len(rows), 0)
    rows = rows[:_CHECKED_ROWS]
    checked, codes = np.unique(action.data[rows], return_inverse=True)
    others = [each[rows] for each in inputs.variables if each is not action]
    features = Features.of(pl.DataFrame([other.column() for other in others]))
    learner = Learner(features, np.arange(len(rows)) % FOLDS)
    chances = learner.chances(codes)
    taken = np.eye(len(checked), dtype=bool)[codes]
    shares = taken.mean(axis=0)
    if np.log((chances / shares)[taken]).sum() < _CONFOUNDED:
        return None

    values = target.values[rows, None]
    sums = np.column_stack([predict([*others, replace(action, data=np.full(len(rows), code))]) for code in checked])
    means = target.means(sums)
    learnt, unresolved = learner.stack(values[:, 0], codes)
    if np.sum((values - means)[taken] ** 2) < np.sum((values - learnt)[taken] ** 2):
        learnt, unresolved = means, None
    inside = chances > _LEAST_CHANCE * shares
    inside = inside / inside.sum(axis=0)
    weights = inside * taken / chances.clip(1e-9)
    weights /= weights.sum(axis=0).clip(1e-300)
    gaps = (inside * (learnt - means) + weights * (values - learnt)).sum(axis=0)
    errors = np.linalg.norm(weights * (values - learnt), axis=0)
    is_clear = (np.abs(gaps[:, None] - gaps) > _CLEAR_GAP * np.hypot(errors[:, None], errors)).any()

    shifts = np.zeros(len(checked))
    for _ in range(_NEWTON_STEPS):
        moved = target.means(sums + shifts)
        slopes = (inside * target.slopes(moved)).sum(axis=0) + 1e-12
        step = (gaps - (inside * (moved - means)).sum(axis=0)) / slopes
        shifts += is_clear * (step if target.link == "identity" else step.clip(-0.5, 0.5))
    # A sample's own noise says nothing against a fit to many more rows.
    doubts = np.diag(errors) if is_clear else gaps[None] * (1 - left_out)
    if unresolved is not None:
        doubts = np.vstack([doubts, ((inside - weights) * unresolved).sum(axis=0)])
    indicators = (action.data[:, None] == checked) * 1.0
    return Correction(indicators, shifts, doubts / slopes)
