"""Estimators that weight, regress or replay the logged rewards. On a bandit log, an episode is one row."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.logs.histories import Encoded, column_of, history_of, unstated_parts
from woulda.envs.logs.log import Log
from woulda.envs.policies import PolicyLike
from woulda.envs.problem import Problem
from woulda.errors import listing
from woulda.offline.estimation import POSITIVITY_TOLERANCE, divide
from woulda.offline.offpolicy.estimate import Estimate, Scored, noted, widened
from woulda.offline.offpolicy.fqe import control_variates
from woulda.offline.offpolicy.matching import matching_weights, stratification_weights
from woulda.offline.offpolicy.nuisance import LearnedModels
from woulda.offline.offpolicy.task import UNCONFOUNDED, OffPolicyTask
from woulda.offline.replay import replay_history

_LEAST_PROPENSITY = 1e-12


def logged(task: OffPolicyTask) -> Estimate:
    """What the behaviour policy earned."""
    return task.compare.point("logged", task.compare.behaviour, None, "none")


def naive(task: OffPolicyTask) -> Estimate:
    """The mean return of the episodes that happened to follow the target policy, with no weighting."""
    data = task.data
    followed = data.at_end(data.running_product(data.at(task.target.probabilities)))
    if task.among is not None:
        followed = followed * (task.relevance > 0)
    found = weighted_mean(task.returns, followed)
    return task.compare.point("naive", found, followed, "actions were chosen uniformly at random")


def ipw(task: OffPolicyTask) -> Estimate:
    """Inverse propensity weighting of whole returns. Horvitz and Thompson (1952)."""
    weights = task.data.at_end(task.weights)
    return _weighted(task, "ipw", task.weighted_mean(weights * task.returns), weights)


def snipw(task: OffPolicyTask) -> Estimate:
    """Weighting that divides by the sum of the weights, and so stays in the rewards' range. Hájek (1971)."""
    weights = task.data.at_end(task.weights)
    return _weighted(task, "snipw", weighted_mean(task.returns, weights), weights)


def per_decision(task: OffPolicyTask) -> Estimate:
    """Each reward weighted by the decisions up to it only. Precup, Sutton and Singh (2000).

    Learned propensities are corrected by the fitted Q, as in Jiang and Li (2016), or their errors would be its own.
    """
    data = task.data
    terms = task.weights * task.discounts * data.steps.reward
    found = Scored.mean(data.by_episode(terms))
    if not data.log.propensity and isinstance(task.nuisance, LearnedModels):
        found = Scored.mean(data.by_episode(terms - control_variates(task, task.nuisance)))
    elif not data.log.propensity:  # A step's propensity bears on its own term and on all later ones.
        found = Scored(found.value, found.scores - data.by_episode(task.nuisance.explained(data.to_go(terms))))
    return task.compare.point("per-decision", found, data.at_end(task.weights), task.assumption)


def regression(task: OffPolicyTask) -> Estimate:
    """The target policy's mean reward under the outcome model: the direct method."""
    data = task.data
    part = task.observed
    if part.share_lost > POSITIVITY_TOLERANCE:
        note = f"Unsupported: {part.share_lost:.0%} of the policy's actions were never logged in their context."
        return Estimate("regression", assumption=UNCONFOUNDED, note=note)
    target = task.completed(part)
    taken, followed = task.nuisance.fitted(target)
    if isinstance(task.nuisance, LearnedModels):
        row = with_its_bias(task, "regression", task.mean(followed).value, task.weights, UNCONFOUNDED)
    else:
        weights = task.reweighted(data.at(divide(target, task.nuisance.propensities)))
        found = Scored(task.mean(followed).value, task.mean(followed, weights * (data.steps.reward - taken)).scores)
        row = task.compare.point("regression", found, weights, UNCONFOUNDED)
    missing_by_chance = max(part.share_lost - task.supported.share_lost, 0)
    return widened(row, missing_by_chance * task.reward_span)


def doubly_robust(task: OffPolicyTask) -> Estimate:
    """The outcome model, corrected by weighting its errors. It is learnt on other folds, split by group.

    Dudík, Langford and Li (2011); cross-fitting as in Chernozhukov and others (2018).
    """
    taken, followed = task.nuisance.cross_fitted(task.evaluated)
    found = task.mean(followed, task.weights * (task.data.steps.reward - taken))
    if not (task.data.log.propensity or task.cap or isinstance(task.nuisance, LearnedModels)):
        # Weights from the same cells cancel any outcome model, so the folds would only add noise to the value.
        found = Scored(task.mean(task.nuisance.fitted(task.evaluated)[1]).value, found.scores)
    return task.compare.point("doubly-robust", found, task.weights, task.assumption)


def matching(task: OffPolicyTask) -> Estimate:
    """Each row takes the reward of the row with the nearest propensity score, of those that took the policy's action.

    Its error is that of the rewards around the outcome model, each counted as often as it is used, as in Abadie and
    Imbens (2006, 2011). Resampling would not give it.
    """
    return _by_score(task, "matching", matching_weights)


def stratification(task: OffPolicyTask) -> Estimate:
    """Each row takes the mean reward of the policy's action in its range of the propensity score."""
    return _by_score(task, "stratification", stratification_weights)


def _by_score(task: OffPolicyTask, name: str, lent: Callable[[Array, Array, Array], Array]) -> Estimate:
    """The score is an action's propensity over how much the context needs it, which balances any policy and rows."""
    data = task.data
    asked = np.ones(len(data.log)) if task.among is None else task.among / task.among.mean()
    weights = np.zeros(len(data.log))
    for action, chosen in enumerate(task.evaluated.T):
        chosen = chosen[data.context]
        need = chosen * task.relevance
        rows = np.flatnonzero(need)
        wanted = (asked * chosen)[rows]
        took = data.steps.action[rows] == action
        if wanted.any() and took.any():
            score = np.log(np.maximum(task.nuisance.row_propensities[rows, action], _LEAST_PROPENSITY) / need[rows])
            weights[rows] += lent(score, wanted, took)
    value = weighted_mean(data.steps.reward, weights).value
    return with_its_bias(task, name, value, weights, UNCONFOUNDED)


def with_its_bias(task: OffPolicyTask, name: str, value: float, weights: Array, assumption: str) -> Estimate:
    """An estimate that rests on one model, whose errors it inherits. Its doubly robust form measures those."""
    taken, followed = task.nuisance.fitted(task.evaluated)
    corrected = task.mean(followed, weights * (task.data.steps.reward - taken))
    row = task.compare.point(name, Scored(value, corrected.scores), weights, assumption)
    return widened(row, abs(value - corrected.value))


def counterfactual(
    valued: Callable[[Array], Estimate],
    model: Problem,
    log: Log,
    policy: PolicyLike,
    intent: str | None,
    encoded: Mapping[str, Encoded],
    seed: int,
) -> Estimate:
    """Counterfactual policy evaluation: the mean return of replays in a model, each on its episode's exogenous noise.

    Every column that is one of the model's variables counts as evidence. `intent` is the column of the intent as it
    was logged, which a copy of the natural actions is not. `valued` makes a row of the returns. Buesing and others
    (2018).
    """
    named = {*log.actions, model.roles.action, model.roles.reward, *log.context, *log.feedback}
    others = [name for name in model.scm.observed if name not in named]
    free = [column for column in log.table.columns if column not in (*log.actions, log.reward, *log.context)]
    shown = [name for name in others if column_of(model, free, name)]
    if shown:
        log = log.replace(feedback=[*log.feedback, *shown])
    if intent != log.intent:
        log = log.replace(intent=intent)
    history = history_of(model, log, encoded)
    found = replay_history(model, history, unstated_parts(log, history), policy, seed=seed)
    row = replace(valued(found.returns[:, 0]), assumption="the model is right")
    if found.fit_error is not None:
        row = noted(widened(row, 2 * found.fit_error), "The model was fitted; the interval allows for its error.")
    if not found.stated and history.natural.any():
        row = noted(row, "The log does not say how its actions were chosen, so they are taken as natural.")
    if unseen := [name for name in others if name not in shown]:
        row = noted(row, f"The log has no column for the model's {listing(unseen)}, taken as unseen.")
    return row


def weighted_mean(values: Array, weights: Array) -> Scored:
    """A mean whose weights need not average 1."""
    mean_weight = float(weights.mean()) or 1.0
    value = float(weights @ values) / len(values) / mean_weight
    return Scored(value, (values - value) * weights / mean_weight)


def _weighted(task: OffPolicyTask, name: str, found: Scored, weights: Array) -> Estimate:
    """Estimated propensities absorb chance imbalance, so the interval would be too wide if it ignored them."""
    data = task.data
    is_modelled = isinstance(task.nuisance, LearnedModels) or task.among is not None
    if not data.log.propensity and not data.sequential and is_modelled:
        return with_its_bias(task, name, found.value, weights, task.assumption)
    if not data.log.propensity:
        terms = found.scores[data.episodes.episode] if data.sequential else found.scores
        found = Scored(found.value, found.scores - data.by_episode(task.nuisance.explained(terms)))
    return task.compare.point(name, found, weights, task.assumption)
