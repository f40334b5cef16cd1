"""The nuisance models that estimators lean on: an outcome model of the reward, and the behaviour policy.

Where contexts repeat, both are cell averages. Otherwise they are the scikit-learn estimators that `outcome_model` and
`propensity_model` make, fitted to `features`. Tables have the shape (contexts, actions).
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.limits import MAX_STORED_NUMBERS, MAX_TABLE_NUMBERS
from woulda.errors import WouldaError
from woulda.offline.estimation import Classifier, Regressor, divide, quiet_sklearn, regression_fits
from woulda.offline.offpolicy.tabulation import Tabulation

FOLDS = 5
_RIDGE = 0.1
_FEW_VALUES = 10  # A column of numbers with no more is taken as labels.
_LEAST_PROPENSITY = 1e-18  # One of 0 could not be divided by.
_BLOCK_ROWS = 8192  # contexts that stay in the processor's cache while they are worked on


def outcome_model() -> Regressor:
    """A model of one action's reward."""
    from sklearn.linear_model import Ridge

    model: Regressor = Ridge(alpha=_RIDGE, copy_X=False)
    return model


def propensity_model(counts: Array) -> Classifier:
    """A model of the behaviour policy, for a log that takes each action so many times."""
    from sklearn.linear_model import LogisticRegression

    # It stops when the gradient is a fraction of its own sampling error, even for the rarest action. A short log is
    # cheap to fit more closely.
    rows = counts.sum()
    tolerance = min(0.25 * np.sqrt(counts.min()) / rows, 1e-9 * rows)
    classes = 2 if len(counts) == 2 else 1  # Two actions share one set of coefficients, which halves its penalty.
    model: Classifier = LogisticRegression(C=classes / _RIDGE, tol=tolerance, max_iter=300)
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

    `propensities`, `means` and `cross_fitted` only fit those and ask them to predict. The other methods rest on their
    being linear in the features.
    """

    description = "additive regressions"

    @cached_property
    def features(self) -> Array:
        """A row for each context, whose first column is all ones."""
        return features(self.data)

    @cached_property
    def ridge(self) -> Array:
        """The penalty on each feature's coefficient. The intercept is not shrunk."""
        return np.append(1e-10, np.full(self.features.shape[1] - 1, _RIDGE))

    @cached_property
    def propensities(self) -> Array:
        """The behaviour policy."""
        data = self.data
        table = np.ones(data.shape, np.float32, order="F")
        if len(data.actions) == 1:
            return table
        if data.sizes.max() == 1:
            contexts, actions, counts = data.context, data.steps.action, None
        else:
            contexts, actions = np.nonzero(data.counts)
            counts = data.counts[contexts, actions]
        with quiet_sklearn():
            model = propensity_model(np.bincount(data.steps.action))
            model.fit(self.features.take(contexts, axis=0), actions, sample_weight=counts)
            for block in _blocks(len(table)):
                table[block] = model.predict_proba(self.features[block])
        return np.asarray(np.maximum(table, _LEAST_PROPENSITY, out=table))

    @cached_property
    def means(self) -> Array:
        """The expected reward."""
        return self._predictions([self._fitted(rows) for rows in self.rows_by_action], np.arange(self.data.shape[0]))

    def cross_fitted(self, fold: Array, target: Array) -> tuple[Array, Array]:
        """For each row, the expected reward of its action and of the target policy, learnt from the other folds."""
        data = self.data
        taken = np.empty(len(fold))
        followed = np.empty(len(fold))
        for held_out in range(FOLDS):
            models = [self._fitted(rows[fold[rows] != held_out]) for rows in self.rows_by_action]
            in_fold = np.flatnonzero(fold == held_out)
            for block in _blocks(len(in_fold)):
                rows = in_fold[block]
                means = self._predictions(models, data.context[rows])
                taken[rows] = means[np.arange(len(rows)), data.steps.action[rows]]
                followed[rows] = np.einsum("ra,ra->r", means, target[data.context[rows]])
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

    @cached_property
    def rows_by_action(self) -> list[Array]:
        """The rows that take each action."""
        action = self.data.steps.action
        order = np.argsort(action.astype(np.min_scalar_type(len(self.data.actions))), kind="stable")
        return np.split(order, np.cumsum(np.bincount(action))[:-1])

    def features_of(self, contexts: Array) -> Array:
        """The features of some contexts, in double precision."""
        return self.features.take(contexts, axis=0).astype(float)

    def in_blocks(self, rows: Array) -> Iterator[tuple[Array, Array]]:
        """Some rows a block at a time, each with its features."""
        for block in _blocks(len(rows)):
            yield rows[block], self.features_of(self.data.context[rows[block]])

    def combine(self, coefficients: Array) -> Array:
        """For each context, its features times each row of coefficients."""
        table = np.empty((len(self.features), len(coefficients)), order="F")
        for block in _blocks(len(table)):
            table[block] = self.features[block].astype(float) @ coefficients.T
        return table

    def project(self, table: Array) -> Array:
        """For each column of a table with a row for each context, its sum of products with each feature."""
        return np.asarray(sum(table[block].T @ self.features[block].astype(float) for block in _blocks(len(table))))

    @cached_property
    def _grams(self) -> Array:
        """For each action, the sums of the features' products with each other, and the penalty."""
        grams = np.tile(np.diag(self.ridge), (len(self.data.actions), 1, 1))
        for gram, rows in zip(grams, self.rows_by_action, strict=True):
            for _, design in self.in_blocks(rows):
                gram += design.T @ design
        return grams

    def _fitted(self, rows: Array) -> Regressor:
        """An outcome model of some rows, in which those of one context are merged. With none, it is the mean reward."""
        from sklearn.dummy import DummyRegressor

        data = self.data
        if not len(rows):
            constant: Regressor = DummyRegressor().fit(self.features[:1], [data.steps.reward.mean()])
            return constant
        contexts = data.context[rows]
        rewards = data.steps.reward[rows]
        counts = None
        if data.shape[0] < len(data.log):
            contexts, context, counts = np.unique(contexts, return_inverse=True, return_counts=True)
            rewards = np.bincount(context, rewards) / counts
        with quiet_sklearn():
            return outcome_model().fit(self.features_of(contexts), rewards, sample_weight=counts)

    def _predictions(self, models: Sequence[Regressor], contexts: Array) -> Array:
        """A row for each of some contexts, and a column for each model."""
        table = np.empty((len(contexts), len(models)), order="F")
        with quiet_sklearn():
            for block in _blocks(len(table)):
                design = self.features_of(contexts[block])
                for column, model in enumerate(models):
                    table[block, column] = model.predict(design)
        return table


def features(data: Tabulation) -> Array:
    """For each context: a 1, and uncorrelated combinations of its terms that have mean 0 and variance 1.

    The terms are an indicator for each label and a linear spline for each number, with no interactions. The table is
    in single precision, which halves its memory and the time to read it.
    """
    from scipy import sparse

    with quiet_sklearn():
        terms = [_terms(column) for column in data.contexts]
    _require_room(data, [each.shape[1] for each in terms])
    ones = sparse.csr_array(np.ones((data.shape[0], 1)))
    design = sparse.hstack([ones, *terms], format="csr", dtype=np.float32).toarray()
    moments = np.zeros((design.shape[1], design.shape[1]))
    for block in _blocks(len(design)):
        weighted = design[block] * np.sqrt(data.sizes[block, None] / len(data.log))
        moments += weighted.T @ weighted
    mixing = _whitening(moments)
    table = np.empty((len(design), len(mixing)), np.float32)
    for block in _blocks(len(design)):
        table[block] = design[block].astype(float) @ mixing.T
    return table


def _terms(column: pl.Series) -> Array:
    """A sparse table of indicators or, for a number with many values, of a spline that bends at the quartiles."""
    from sklearn.preprocessing import OneHotEncoder, SplineTransformer

    terms: Array
    if not column.dtype.is_numeric() or columns.has_few_values(column, _FEW_VALUES):
        _, codes = columns.encode(column)
        terms = OneHotEncoder().fit_transform(codes[:, None])
        return terms
    numbers = columns.floats(column)
    sample = np.sort(numbers[:: 1 + len(numbers) // 5000])
    knots = np.unique([numbers.min(), *sample[np.arange(1, 4) * len(sample) // 4], numbers.max()])
    spline = SplineTransformer(degree=1, knots=knots[:, None], extrapolation="continue", sparse_output=True)
    terms = spline.fit_transform(numbers[:, None])[:, 1:]
    return terms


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
