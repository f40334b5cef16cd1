"""The models of reward and of the logging policy that estimators lean on: cell means, or additive regressions."""

from functools import cached_property

import numpy as np

from woulda.arrays import Array
from woulda.experiments.offpolicy.decisions import Decisions
from woulda.experiments.offpolicy.estimate import divide
from woulda.experiments.offpolicy.estimators.features import Features
from woulda.experiments.offpolicy.estimators.logit import Logit

FOLDS = 5


class CellMeans:
    """Averages within each (context, action) cell: exact in the limit, and usable while the cells are well filled.

    Tables have the shape (contexts, actions).
    """

    description = "cell averages"

    def __init__(self, data: Decisions) -> None:
        self.data = data

    @cached_property
    def propensities(self) -> Array:
        """The logging policy."""
        return divide(self.data.counts, self.data.sizes[:, None])

    @cached_property
    def means(self) -> Array:
        """The expected reward."""
        return _cell_means(self.data.totals(self.data.rewards), self.data.counts)

    def expected(self, values: Array) -> Array:
        """What the context alone predicts of each row's value."""
        data = self.data
        return np.asarray(divide(np.bincount(data.cell, values, data.shape[0]), data.sizes)[data.cell])

    def explained(self, terms: Array) -> Array:
        """The part of inverse-weighted terms that estimating the propensities takes out of their mean's error."""
        data, totals = self.data, self.data.totals(terms)
        return data.at(divide(totals, data.counts) - divide(totals.sum(axis=1), data.sizes)[:, None])

    def implied_weights(self, target: Array) -> Array:
        """The weight that the regression estimate of `target` gives to each row's reward."""
        return self.data.at(divide(target, self.propensities))

    def cross_fitted(self, fold: Array, target: Array) -> tuple[Array, Array]:
        """For each row, the expected reward of its action and of the target policy, learnt from the other folds."""
        data, cells = self.data, self.data.counts.size
        slot, shape = data.pair + cells * fold, (*data.shape, FOLDS)
        totals, counts = (
            np.bincount(slot, each, cells * FOLDS).reshape(shape, order="F") for each in (data.rewards, None)
        )
        means = _cell_means(*(part.sum(axis=2, keepdims=True) - part for part in (totals, counts)))
        return means.ravel("F").take(slot), (means * target[..., None]).sum(axis=1)[data.cell, fold]


def _cell_means(totals: Array, counts: Array) -> Array:
    """An empty cell takes its action's mean, or else the mean of all."""
    overall = divide(totals.sum(axis=(0, 1)), counts.sum(axis=(0, 1)))
    return divide(totals, counts, divide(totals.sum(axis=0), counts.sum(axis=0), overall))


class Additive(CellMeans):
    """For sparse or continuous contexts: a ridge regression for each action, and a multinomial logit of the actions.

    Both add one term for each context column, with no interactions among the columns.
    """

    description = "additive regressions"

    @cached_property
    def features(self) -> Features:
        """What both are linear in."""
        return Features(self.data)

    @cached_property
    def _logit(self) -> Logit:
        return Logit(self.features)

    @cached_property
    def propensities(self) -> Array:
        """The logging policy."""
        return self._logit.chances.astype(float).T

    @cached_property
    def means(self) -> Array:
        """The expected reward."""
        means = self.features.predict(_solved(self.features.grams, self.features.paid))
        means += self.features.middle
        return means

    def expected(self, values: Array) -> Array:
        """What the context alone predicts of each row's value."""
        totals = np.bincount(self.data.cell, values, self.data.shape[0])[:, None]
        return np.asarray(self.features.predict(self.features.project(totals) / len(values))[self.data.cell, 0])

    def explained(self, terms: Array) -> Array:
        """The projection of the terms on the logit's score. Robins, Rotnitzky and Zhao (1994)."""
        data, chances = self.data, self.propensities
        scores = data.totals(terms)
        scores -= chances * scores.sum(axis=1, keepdims=True)
        moved = self.features.predict(self._logit.solve(self.features.project(scores)))
        moved -= np.einsum("ca,ca->c", moved, chances)[:, None]
        return data.at(moved)

    def implied_weights(self, target: Array) -> Array:
        """The weight that the regression estimate of `target` gives to each row's reward."""
        wanted = self.features.project(np.multiply(self.data.sizes[:, None], target, order="F"))
        return self.data.at(self.features.predict(_solved(self.features.grams, wanted)))

    def cross_fitted(self, fold: Array, target: Array) -> tuple[Array, Array]:
        """For each row, the expected reward of its action and of the target policy, learnt from the other folds."""
        features, mixing = self.features, self.features.mixing
        taken, followed = np.empty(len(fold)), np.empty(len(fold))
        for held_out in (np.flatnonzero(fold == each) for each in range(FOLDS)):
            grams, paid = features.sums(held_out)
            weights = _solved(features.grams - mixing @ grams @ mixing.T, features.paid - paid @ mixing.T) @ mixing
            weights[:, 0] += features.middle
            for action, rows, raw in features.by_action(held_out):
                means = weights @ raw
                taken[rows], followed[rows] = means[action], np.einsum("ar,ra->r", means, target[self.data.cell[rows]])
        return taken, followed


def _solved(grams: Array, right: Array) -> Array:
    return np.asarray(np.linalg.solve(grams, right[..., None])[..., 0])
