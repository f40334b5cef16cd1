"""The models of reward and of the logging policy that estimators lean on: cell means, or additive regressions."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.offpolicy.estimate import divide, slices
from woulda.offline.offpolicy.estimators.features import block_length, features
from woulda.offline.offpolicy.estimators.logit import Logit
from woulda.offline.offpolicy.tabulation import Tabulation

FOLDS = 5
_RIDGE = 0.1


class CellMeans:
    """Averages within each (context, action) cell: exact in the limit, and usable while the cells are well filled.

    Tables have the shape (contexts, actions).
    """

    description = "cell averages"

    def __init__(self, data: Tabulation) -> None:
        self.data = data

    @cached_property
    def propensities(self) -> Array:
        """The logging policy."""
        return divide(self.data.counts, self.data.sizes[:, None])

    @cached_property
    def means(self) -> Array:
        """The expected reward."""
        return _cell_means(self.data.totals(self.data.steps.reward), self.data.counts)

    def expected(self, values: Array) -> Array:
        """What the context alone predicts of each row's value."""
        data = self.data
        return np.asarray(divide(data.totals(values).sum(axis=1), data.sizes).take(data.cell))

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
            np.bincount(slot, each, cells * FOLDS).reshape(shape, order="F") for each in (data.steps.reward, None)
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
    def features(self) -> Array:
        """What both are linear in."""
        return features(self.data)

    @cached_property
    def ridge(self) -> Array:
        """The penalty on each coefficient. The intercept is not shrunk."""
        return np.append(1e-9, np.full(len(self.features) - 1, _RIDGE))

    @cached_property
    def propensities(self) -> Array:
        """The logging policy."""
        return self._logit.chances.T

    @cached_property
    def means(self) -> Array:
        """The expected reward."""
        return self.predict(self._regressions(self._moments))

    def expected(self, values: Array) -> Array:
        """What the context alone predicts of each row's value."""
        totals = np.bincount(self.data.cell, values - values.mean(), self.data.shape[0])[:, None]
        return np.asarray(self.predict(self.project(totals) / len(values))[self.data.cell, 0] + values.mean())

    def explained(self, terms: Array) -> Array:
        """The projection of the terms on the logit's score. Robins, Rotnitzky and Zhao (1994)."""
        return self.data.at(self._logit.explained(self.data.totals(terms).T).T)

    def implied_weights(self, target: Array) -> Array:
        """The weight that the regression estimate of `target` gives to each row's reward."""
        wanted = self.project(np.multiply(self.data.sizes[:, None], target, order="F"))
        return self.data.at(self.predict(np.linalg.solve(self._grams, wanted[..., None])[..., 0]))

    def cross_fitted(self, fold: Array, target: Array) -> tuple[Array, Array]:
        """For each row, the expected reward of its action and of the target policy, learnt from the other folds."""
        taken, followed = np.empty(len(fold)), np.empty(len(fold))
        for held_out in (np.flatnonzero(fold == each) for each in range(FOLDS)):
            theta = self._regressions(self._moments - self._summed(held_out))
            for action, rows, block in self.by_action(held_out):
                means = theta @ block
                taken[rows], followed[rows] = means[action], np.einsum("ar,ra->r", means, target[self.data.cell[rows]])
        return taken, followed

    def predict(self, theta: Array) -> Array:
        """For each context, the features times each row of `theta`."""
        table = np.empty((len(theta), self.data.shape[0]))
        for cells in slices(self.data.shape[0], block_length(self.features)):
            table[:, cells] = theta @ self.features[:, cells].astype(float)
        return table.T

    def project(self, table: Array) -> Array:
        """For each column of a table with a row for each context, its sum of products with each feature."""
        blocks = slices(len(table), block_length(self.features))
        return np.asarray(sum(table[cells].T @ self.features[:, cells].astype(float).T for cells in blocks))

    def by_action(self, rows: Array) -> Iterator[tuple[int, Array, Array]]:
        """Some rows, in blocks that share an action: the action, the block's rows, and their features."""
        actions = self.data.steps.action.astype(np.min_scalar_type(self.data.shape[1]))[rows]
        ordered = rows[np.argsort(actions, kind="stable")]
        for action, alike in enumerate(np.split(ordered, np.cumsum(np.bincount(actions))[:-1])):
            for block in (alike[part] for part in slices(len(alike), block_length(self.features))):
                yield action, block, self.features.take(self.data.cell[block], axis=1).astype(float)

    def _summed(self, rows: Array) -> Array:
        """For each action, the sums of the features' products with each other, then with the reward less its mean."""
        sums, middle = (
            np.zeros((self.data.shape[1], len(self.ridge) + 1, len(self.ridge))),
            self.data.steps.reward.mean(),
        )
        for action, alike, block in self.by_action(rows):
            sums[action] += np.vstack([block, self.data.steps.reward[alike] - middle]) @ block.T
        return sums

    def _regressions(self, moments: Array) -> Array:
        """Each action's coefficients. One with no rows gets the mean reward."""
        theta = np.linalg.solve(moments[:, :-1] + np.diag(self.ridge), moments[:, -1, :, None])[..., 0]
        theta[:, 0] += self.data.steps.reward.mean()
        return theta

    @cached_property
    def _moments(self) -> Array:
        return self._summed(np.arange(len(self.data.log)))

    @cached_property
    def _grams(self) -> Array:
        return np.asarray(self._moments[:, :-1] + np.diag(self.ridge))

    @cached_property
    def _logit(self) -> Logit:
        return Logit(self.features, self.data.sizes, self._grams, self.ridge)
