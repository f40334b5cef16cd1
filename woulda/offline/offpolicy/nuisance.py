"""The nuisance models that estimators lean on: an outcome model of the reward, and the behaviour policy.

Where contexts repeat, both are cell averages. Otherwise they are the scikit-learn estimators that `outcome_model` and
`propensity_model` make, fitted to `features`. Tables have the shape (contexts, actions).
"""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import polars as pl

from woulda._base import columns, dtypes
from woulda._base.arrays import Array
from woulda._base.limits import MAX_STORED_NUMBERS, MAX_TABLE_NUMBERS
from woulda._base.rows import first_rows
from woulda.errors import WouldaError
from woulda.offline.estimation import Classifier, Regressor, divide, quiet_sklearn, regression_fits
from woulda.offline.offpolicy.tabulation import Tabulation

FOLDS = 5
_RIDGE = 0.1
_FEW_VALUES = 10  # A column of numbers with no more is taken as labels.
_LEAST_PROPENSITY = 1e-18  # One of 0 could not be divided by.
_BLOCK_ROWS = 4096  # contexts that stay in the processor's cache while they are worked on


def outcome_model() -> Regressor:
    """A model of one action's reward."""
    from sklearn.linear_model import Ridge

    model: Regressor = Ridge(alpha=_RIDGE)
    return model


def propensity_model(counts: Array) -> Classifier:
    """A model of the behaviour policy, for a log that takes each action so many times."""
    from sklearn.linear_model import LogisticRegression

    # It stops when the gradient is a fraction of its own sampling error, even for the rarest action. A short log is
    # cheap to fit more closely.
    rows = counts.sum()
    tolerance = min(0.25 * np.sqrt(counts.min()) / rows, 1e-9 * rows)
    # Two actions get one set of coefficients: the difference of two, whose penalty is half as much.
    penalty = _RIDGE / 2 if len(counts) == 2 else _RIDGE
    model: Classifier = LogisticRegression(C=1 / penalty, tol=tolerance, max_iter=300)
    return model


class CellMeans:
    """Averages within each (context, action) cell: exact in the limit, and usable while the cells are well filled."""

    description = "cell averages"

    def __init__(self, data: Tabulation) -> None:
        self.data = data

    @cached_property
    def propensities(self) -> Array:
        """The behaviour policy."""
        return divide(self.data.counts, self.data.sizes[:, None])

    @cached_property
    def means(self) -> Array:
        """The expected reward."""
        return _cell_means(self.data.totals(self.data.steps.reward), self.data.counts)

    def expected(self, values: Array) -> Array:
        """What the context alone predicts of each row's value."""
        data = self.data
        return np.asarray(divide(data.totals(values).sum(axis=1), data.sizes).take(data.context))

    def cross_fitted(self, fold: Array, target: Array) -> tuple[Array, Array]:
        """For each row, the expected reward of its action and of the target policy, learnt from the other folds."""
        data = self.data
        cells = data.counts.size
        slot = data.pair + cells * fold

        def other_folds(terms: Array | None) -> Array:
            sums = np.bincount(slot, terms, cells * FOLDS).reshape(*data.shape, FOLDS, order="F")
            return np.asarray(sums.sum(axis=2, keepdims=True) - sums)

        means = _cell_means(other_folds(data.steps.reward), other_folds(None))
        return means.ravel("F").take(slot), (means * target[..., None]).sum(axis=1)[data.context, fold]

    def explained(self, terms: Array) -> Array:
        """The part of inverse-weighted terms that estimating the propensities takes out of their mean's error."""
        data = self.data
        totals = data.totals(terms)
        return data.at(divide(totals, data.counts) - divide(totals.sum(axis=1), data.sizes)[:, None])

    def implied_weights(self, target: Array) -> Array:
        """The weight that the regression estimate of `target` gives to each row's reward."""
        return self.data.at(divide(target, self.propensities))


def _cell_means(totals: Array, counts: Array) -> Array:
    """An empty cell takes its action's mean, or else the mean of all."""
    overall = divide(totals.sum(axis=(0, 1)), counts.sum(axis=(0, 1)))
    return divide(totals, counts, divide(totals.sum(axis=0), counts.sum(axis=0), overall))


class Additive(CellMeans):
    """For sparse or continuous contexts: a regression for each action, and a classifier of the actions.

    `propensities`, `means` and `cross_fitted` take any estimators. The other methods rest on their being linear in the
    features.
    """

    description = "additive regressions"

    @cached_property
    def features(self) -> Array:
        """A row for each context, whose first column is all ones."""
        return features(self.data)

    @cached_property
    def ridge(self) -> Array:
        """The penalty on each feature's coefficient. The intercept is not shrunk."""
        return np.append(1e-9, np.full(self.features.shape[1] - 1, _RIDGE))

    @cached_property
    def propensities(self) -> Array:
        """The behaviour policy."""
        data = self.data
        table = np.ones(data.shape, np.float32, order="F")
        if len(data.actions) == 1:
            return table
        if (data.sizes == 1).all():
            design = self.features
            actions = data.steps.action[first_rows(data.context, len(design))]
            counts = None
        else:
            contexts, actions = np.nonzero(data.counts)
            design = self.features.take(contexts, axis=0)
            counts = data.counts[contexts, actions]
        with quiet_sklearn():
            model = propensity_model(np.bincount(data.steps.action))
            model.fit(design, actions, sample_weight=counts)
            for block in _blocks(len(table)):
                table[block] = model.predict_proba(self.features[block])
        return np.asarray(np.maximum(table, _LEAST_PROPENSITY, out=table))

    @cached_property
    def means(self) -> Array:
        """The expected reward."""
        predict = self._outcome_predictor(held_out=np.arange(0))
        table = np.empty(self.data.shape, order="F")
        for block in _blocks(len(table)):
            table[block] = predict(self.features[block].astype(float))
        return table

    def cross_fitted(self, fold: Array, target: Array) -> tuple[Array, Array]:
        """For each row, the expected reward of its action and of the target policy, learnt from the other folds."""
        taken = np.empty(len(fold))
        followed = np.empty(len(fold))
        for each in range(FOLDS):
            held_out = np.flatnonzero(fold == each)
            predict = self._outcome_predictor(held_out)
            for action, rows, design in self.by_action(held_out):
                means = predict(design)
                taken[rows] = means[:, action]
                followed[rows] = np.einsum("ra,ra->r", means, target[self.data.context[rows]])
        return taken, followed

    def expected(self, values: Array) -> Array:
        """What the context alone predicts of each row's value. The features are orthonormal, so this projects."""
        data = self.data
        totals = np.bincount(data.context, values - values.mean(), data.shape[0])
        coefficients = self.project(totals[:, None]) / len(values)
        return np.asarray(self.combine(coefficients)[data.context, 0] + values.mean())

    def explained(self, terms: Array) -> Array:
        """The projection of the terms on the logit's score. Robins, Rotnitzky and Zhao (1994).

        It works in single precision, and solves by conjugate gradients. Each action's own Gram matrix is close to its
        block of the Hessian, so with those a few steps are enough.
        """
        from scipy.sparse.linalg import LinearOperator, cg

        design = self.features.T
        propensities = self.propensities.T
        sizes = self.data.sizes.astype(np.float32)
        inverses = np.linalg.inv(self._grams)
        unit = np.abs(terms).max() or 1.0
        totals = self.data.totals(terms / unit).T.astype(np.float32)
        covariance = (totals - propensities * totals.sum(axis=0)) @ design.T

        def score(direction: Array, block: slice) -> Array:
            """How fast the logarithms of the propensities change as the coefficients move that way."""
            moved = direction.reshape(covariance.shape).astype(np.float32) @ design[:, block]
            return np.asarray(moved - np.einsum("ac,ac->c", moved, propensities[:, block]))

        def times_hessian(direction: Array) -> Array:
            product = self.ridge * direction.reshape(covariance.shape)
            for block in _blocks(len(sizes)):
                product += (score(direction, block) * propensities[:, block] * sizes[block]) @ design[:, block].T
            return np.asarray(product)

        shape = covariance.size, covariance.size
        hessian = LinearOperator(shape, times_hessian, dtype=float)
        preconditioner = LinearOperator(shape, lambda flat: inverses @ flat.reshape(len(inverses), -1, 1), dtype=float)
        direction, _ = cg(hessian, covariance.ravel().astype(float), rtol=0.05, maxiter=100, M=preconditioner)
        return np.asarray(self.data.at(score(direction, slice(None)).T).astype(float) * unit)

    def implied_weights(self, target: Array) -> Array:
        """The weight that the regression estimate of `target` gives to each row's reward."""
        wanted = self.project(np.multiply(self.data.sizes[:, None], target, order="F"))
        return self.data.at(self.combine(np.linalg.solve(self._grams, wanted[..., None])[..., 0]))

    def features_of(self, contexts: Array) -> Array:
        """The features of some contexts, in double precision."""
        return self.features.take(contexts, axis=0).astype(float)

    def by_action(self, rows: Array) -> Iterator[tuple[int, Array, Array]]:
        """Some rows, in blocks that share an action: the action, the block's rows, and their features."""
        data = self.data
        actions = data.steps.action[rows].astype(np.min_scalar_type(len(data.actions)))  # These sort much faster.
        ordered = rows[np.argsort(actions, kind="stable")]
        for action, alike in enumerate(np.split(ordered, np.cumsum(np.bincount(actions))[:-1])):
            for block in _blocks(len(alike)):
                yield action, alike[block], self.features_of(data.context[alike[block]])

    def combine(self, coefficients: Array) -> Array:
        """For each context, its features times each row of coefficients."""
        table = np.empty((len(self.features), len(coefficients)), order="F")
        for block in _blocks(len(table)):
            table[block] = (coefficients @ self.features[block].astype(float).T).T
        return table

    def project(self, table: Array) -> Array:
        """For each column of a table with a row for each context, its sum of products with each feature."""
        return np.asarray(sum(table[block].T @ self.features[block].astype(float) for block in _blocks(len(table))))

    def _outcome_predictor(self, held_out: Array) -> Callable[[Array], Array]:
        """From features to each action's expected reward, by the other rows. An action with none gets the mean."""
        from sklearn.dummy import DummyRegressor
        from sklearn.linear_model import Ridge

        steps = self.data.steps
        if isinstance(outcome_model(), Ridge):  # Its sums are shared by all folds, which is three times as fast.
            moments = self._moments - self._summed(held_out)
            coefficients = np.linalg.solve(moments[:, :-1] + np.diag(self.ridge), moments[:, -1, :, None])[..., 0]
            coefficients[:, 0] += steps.reward.mean()
            return lambda design: (coefficients @ design.T).T

        kept = np.delete(np.arange(len(steps.action)), held_out)
        models = []
        with quiet_sklearn():
            for action in range(len(self.data.actions)):
                rows = kept[steps.action[kept] == action]
                if len(rows):
                    models.append(outcome_model().fit(self.features_of(steps.obs[rows]), steps.reward[rows]))
                else:
                    models.append(DummyRegressor().fit(self.features[:1], [steps.reward.mean()]))
        return lambda design: np.column_stack([model.predict(design) for model in models])

    def _summed(self, rows: Array) -> Array:
        """For each action, the sums of the features' products with each other, then with the reward less its mean."""
        rewards = self.data.steps.reward
        mean = rewards.mean()
        sums = np.zeros((len(self.data.actions), len(self.ridge) + 1, len(self.ridge)))
        for action, alike, design in self.by_action(rows):
            sums[action, :-1] += design.T @ design
            sums[action, -1] += (rewards[alike] - mean) @ design
        return sums

    @cached_property
    def _moments(self) -> Array:
        return self._summed(np.arange(len(self.data.log)))

    @cached_property
    def _grams(self) -> Array:
        return np.asarray(self._moments[:, :-1] + np.diag(self.ridge))


def features(data: Tabulation) -> Array:
    """For each context: a 1, and uncorrelated combinations of its terms that have mean 0 and variance 1.

    The terms are an indicator for each label and a linear spline for each number, with no interactions. The table is
    in single precision, which halves its memory and the time to read it.
    """
    bases = [_Basis(column) for column in data.contexts]
    widths = [basis.width for basis in bases]
    _require_room(data, widths)
    table = np.zeros((data.shape[0], 1 + sum(widths)), np.float32)
    table[:, 0] = 1
    for basis, end in zip(bases, 1 + np.cumsum(widths, dtype=int), strict=True):
        basis.fill(table[:, end - basis.width : end])
    moments = np.zeros((table.shape[1], table.shape[1]))
    for block in _blocks(len(table)):
        weighted = table[block] * np.sqrt(data.sizes[block, None] / len(data.log))
        moments += weighted.T @ weighted
    mixing = _whitening(moments)
    for block in _blocks(len(table)):
        table[block, : len(mixing)] = table[block].astype(float) @ mixing.T
    return np.ascontiguousarray(table[:, : len(mixing)])


class _Basis:
    """A column's terms: indicators or, for a number with many values, a spline that bends at the quartiles.

    They sum to 1, so the first is left out, and `width` remain.
    """

    def __init__(self, column: pl.Series) -> None:
        from sklearn.preprocessing import OneHotEncoder, SplineTransformer

        if dtypes.is_quantity(column) and not columns.has_few_values(column, _FEW_VALUES):
            self._values = columns.floats(column)
            sample = np.sort(self._values[:: 1 + len(column) // 5000])
            quartiles = sample[np.arange(1, 4) * len(sample) // 4]
            self._marks = np.unique([self._values.min(), *quartiles, self._values.max()])
            knots = self._marks[:, None]
            self._encoder = SplineTransformer(degree=1, knots=knots, extrapolation="continue", sparse_output=True)
        else:
            labels, self._values = columns.encode(column)
            self._marks = np.arange(len(labels))
            self._encoder = OneHotEncoder()
        self.width = len(self._marks) - 1

    def fill(self, zeros: Array) -> None:
        """Write the terms into a table of zeros."""
        with quiet_sklearn():
            terms = self._encoder.fit(self._marks[:, None]).transform(self._values[:, None]).tocoo()
        kept = terms.col > 0
        zeros[terms.row[kept], terms.col[kept] - 1] = terms.data[kept]


def _require_room(data: Tabulation, widths: list[int]) -> None:
    contexts, actions = data.shape
    width = 1 + sum(widths)
    cells = min(len(data.log), contexts * actions)
    if (
        not regression_fits(contexts, width)
        or cells * width > MAX_STORED_NUMBERS
        or 3 * actions * width**2 > MAX_TABLE_NUMBERS  # the Gram matrices, their inverses and a copy
    ):
        widest = data.contexts.columns[np.argmax(widths)]
        raise WouldaError(
            f"The context needs {width:,} features, {max(widths):,} of them for {widest!r}, which is too many to fit. "
            "If that column identifies people or places, name it as the group instead."
        )


def _whitening(moments: Array) -> Array:
    """How to combine a 1 and terms that have these second moments. A term that the others determine is dropped."""
    means = moments[0, 1:]
    covariance = moments[1:, 1:] - np.outer(means, means)
    spreads = np.sqrt(np.maximum(np.diag(covariance) - 1e-12 * np.diag(moments)[1:], 0))
    scale = divide(np.ones(len(means)), spreads)
    variances, axes = np.linalg.eigh(covariance * np.outer(scale, scale))
    kept = variances > 1e-9
    mixing = (scale[:, None] * axes[:, kept] / np.sqrt(variances[kept])).T
    return np.vstack([np.eye(1, len(moments)), np.column_stack([-mixing @ means, mixing])])


def _blocks(rows: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK_ROWS) for start in range(0, rows, _BLOCK_ROWS))
