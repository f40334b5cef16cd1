"""Estimators that weight or regress the logged rewards. On a bandit log, an episode is one row."""

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.offpolicy.estimate import Estimate, Scored, Terms
from woulda.offline.offpolicy.estimators.learners import FOLDS
from woulda.offline.offpolicy.trial import MOST_UNSUPPORTED, UNCONFOUNDED, Trial


def logged(trial: Trial) -> Estimate:
    """What the logging policy earned."""
    return trial.compare.point("logged", trial.compare.logged, None, "none")


def naive(trial: Trial) -> Estimate:
    """The mean return of the episodes that happened to follow the policy, with no weighting."""
    data = trial.data
    followed = data.at_end(data.running_product(data.at(trial.asked.chances)))
    found = _weighted_mean(trial.returns, followed)
    return trial.compare.point("naive", found, followed, "actions were chosen uniformly at random")


def ipw(trial: Trial) -> Estimate:
    """Inverse propensity weighting of whole returns. Horvitz and Thompson (1952)."""
    weights, returns = trial.data.at_end(trial.weights), trial.returns
    scores = Terms(len(weights), lambda rows: weights[rows] * returns[rows])
    return _weighted(trial, "ipw", Scored(float(weights @ returns) / len(weights), scores), weights)


def snipw(trial: Trial) -> Estimate:
    """Weighting that divides by the sum of the weights, and so stays in the rewards' range. Hájek (1971)."""
    weights = trial.data.at_end(trial.weights)
    return _weighted(trial, "snipw", _weighted_mean(trial.returns, weights), weights)


def per_decision(trial: Trial) -> Estimate:
    """Each reward weighted by the decisions up to it only. Precup, Sutton and Singh (2000)."""
    data = trial.data
    terms = trial.weights * trial.discounts * data.steps.reward
    found = Scored.mean(data.by_episode(terms))
    if not data.log.propensity:  # a step's propensity bears on its own term and on all later ones
        later = np.cumsum(terms[::-1])[::-1]
        to_go = later - np.append(later[data.episodes.starts[1:]], 0)[data.episodes.episode]
        found = Scored(found.value, found.scores[:] - data.by_episode(trial.learner.explained(to_go)))
    return trial.compare.point("per-decision", found, trial.data.at_end(trial.weights), trial.assumption)


def regression(trial: Trial) -> Estimate:
    """The policy's mean reward under a fitted model of the reward: the direct method."""
    data = trial.data
    part = trial.seen if data.tabular else trial.asked
    assumption = UNCONFOUNDED if data.tabular else f"{UNCONFOUNDED}, and rewards are additive in it"
    share = part.share_lost
    if share > MOST_UNSUPPORTED:
        note = f"Unsupported: {share:.0%} of the policy's actions were never logged in their context."
        return Estimate("regression", assumption=assumption, note=note)
    target, means = trial.mended(part), trial.learner.means
    followed, weights = np.einsum("ca,ca->c", means, target), trial.learner.implied_weights(target)
    fitted = data.at(means)
    scores = Terms(
        len(weights), lambda rows: followed[data.cell[rows]] + weights[rows] * (data.steps.reward[rows] - fitted[rows])
    )
    found = Scored(float(data.sizes @ followed) / len(data.log), scores)
    extra = max(share - trial.supported.share_lost, 0) if data.tabular else 0
    return trial.compare.point("regression", found, weights, assumption).widened(extra * np.ptp(trial.reward_range))


def doubly_robust(trial: Trial) -> Estimate:
    """A reward model, corrected by weighting its errors. The model is learnt on other folds, split by group.

    Dudík, Langford and Li (2011); cross-fitting as in Chernozhukov and others (2018).
    """
    data, rng = trial.data, np.random.default_rng(trial.seed)
    if trial.groups is None:
        fold: Array = rng.integers(FOLDS, size=len(data.log), dtype=np.uint16).astype(np.intp)
    else:
        fold = (rng.permutation(int(trial.groups.max()) + 1) % FOLDS)[trial.groups]
    taken, followed = trial.learner.cross_fitted(fold, trial.target)
    scores = Terms(
        len(fold), lambda rows: followed[rows] + trial.weights[rows] * (data.steps.reward[rows] - taken[rows])
    )
    return trial.compare.point("doubly-robust", Scored.mean(scores), trial.weights, trial.assumption)


def _weighted_mean(values: Array, weights: Array) -> Scored:
    typical = float(weights.mean()) or 1.0
    value = float(weights @ values) / len(values) / typical
    return Scored(value, Terms(len(values), lambda rows: (values[rows] - value) * weights[rows] * (1 / typical)))


def _weighted(trial: Trial, name: str, found: Scored, weights: Array) -> Estimate:
    """Estimated propensities absorb chance imbalance, so the interval would be too wide if it ignored them."""
    data = trial.data
    if not data.log.propensity:
        scores = found.scores[:]
        terms = scores[data.episodes.episode] if data.sequential else scores
        found = Scored(found.value, scores - data.by_episode(trial.learner.explained(terms)))
    return trial.compare.point(name, found, weights, trial.assumption)
