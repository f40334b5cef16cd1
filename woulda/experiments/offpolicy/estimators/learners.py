"""The models of reward and of the logging policy that estimators lean on: cell means, or additive regressions."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import polars as pl

from woulda.arrays import Array
from woulda.envs.logs import columns
from woulda.errors import WouldaError
from woulda.experiments.offpolicy.estimate import Terms, divide

FOLDS = 5
MAX_TABLE_ENTRIES = 400_000_000
MAX_FEATURES = 1_000
_FEW_VALUES = 10
_RIDGE = 0.1

Predictions = tuple[Array | Terms, Array | Terms]


class CellMeans:
    """Averages within each (context, action) cell: exact in the limit, and usable while the cells are well filled.

    Tables have the shape (contexts, actions). `pair` is each row's index into a flattened table.
    """

    description = "cell averages"

    def __init__(self, cell: Array, action: Array, pair: Array, counts: Array) -> None:
        self.cell, self.action, self.pair, self.counts = cell, action, pair, counts

    def totals(self, terms: Array) -> Array:
        """The sum of the rows' terms in each cell."""
        return np.bincount(self.pair, terms, self.counts.size).reshape(self.counts.shape)

    @cached_property
    def propensities(self) -> Array:
        """The logging policy."""
        return divide(self.counts, self.counts.sum(axis=1, keepdims=True))

    def explained(self, terms: Array) -> Array:
        """The part of inverse-weighted terms that estimating the propensities takes out of their mean's error."""
        totals = self.totals(terms)
        by_context = divide(totals.sum(axis=1, keepdims=True), self.counts.sum(axis=1, keepdims=True))
        return (divide(totals, self.counts) - by_context).take(self.pair)

    def means(self, rewards: Array) -> Array:
        """The expected reward."""
        return _cell_means(self.totals(rewards), self.counts)

    def implied_weights(self, target: Array) -> Array:
        """The weight that the regression estimate of `target` gives to a row's reward."""
        return divide(target, self.propensities)

    def cross_fitted(self, rewards: Array, fold: Array, target: Array) -> Predictions:
        """For each row, the expected reward of its action and of the target policy, learnt from the other folds."""
        slot, shape = self.pair * FOLDS, (*self.counts.shape, FOLDS)
        slot += fold
        totals, counts = (np.bincount(slot, part, np.prod(shape)).reshape(shape) for part in (rewards, None))
        means = _cell_means(*(part.sum(axis=2, keepdims=True) - part for part in (totals, counts)))
        followed = np.repeat((means * target[..., None]).sum(axis=1), shape[1], axis=0)
        return Terms(len(slot), lambda rows: means.take(slot[rows])), Terms(
            len(slot), lambda rows: followed.take(slot[rows])
        )


def _cell_means(totals: Array, counts: Array) -> Array:
    """An empty cell takes its action's mean, or else the mean of all."""
    overall = divide(totals.sum(axis=(0, 1)), counts.sum(axis=(0, 1)))
    return divide(totals, counts, divide(totals.sum(axis=0), counts.sum(axis=0), overall))


class Additive(CellMeans):
    """For sparse or continuous contexts: a ridge regression for each action, and a multinomial logit of the actions.

    Both add one term for each context column, with no interactions among the columns.
    """

    description = "additive regressions"

    def __init__(
        self, cell: Array, action: Array, pair: Array, counts: Array, contexts: pl.DataFrame, sizes: Array
    ) -> None:
        super().__init__(cell, action, pair, counts)
        self.sizes = sizes
        self.features = _features(contexts, self.sizes)
        self.ridge = np.full(self.features.shape[1], _RIDGE)
        self.ridge[0] = 1e-9  # the intercept is not shrunk

    @cached_property
    def propensities(self) -> Array:
        """The logging policy, by Newton's method with step halving."""
        theta = np.zeros((self.counts.shape[1], self.features.shape[1]))
        counts = np.ascontiguousarray(self.counts.T, dtype=float)
        theta[:, 0] = np.log(counts.sum(axis=1))

        def fit(theta: Array) -> tuple[Array, float]:
            logits = theta @ self.features.T
            logits -= logits.max(axis=0)
            odds = np.exp(logits)
            total = odds.sum(axis=0)
            loss = self.sizes @ np.log(total) - np.vdot(counts, logits) + (self.ridge * theta**2).sum() / 2
            return odds / total, float(loss)

        chances, loss = fit(theta)
        for _ in range(50):
            slope = (counts - self.sizes * chances) @ self.features - self.ridge * theta
            step = self._solve(chances, slope, 0.05)
            last = np.vdot(step, slope) < 1  # the step is within one standard error, and the next would be far less
            while (trial := fit(theta + step))[1] > loss + 1e-9 * abs(loss):
                step = step / 2
            theta, (chances, loss) = theta + step, trial
            if last:
                break
        return np.ascontiguousarray(chances.T)

    def _solve(self, chances: Array, right: Array, tolerance: float) -> Array:
        """The logit's inverse Hessian times `right` (actions, features), by conjugate gradients."""
        from scipy.sparse.linalg import LinearOperator, cg

        expected = self.sizes * chances
        scale = expected.sum(axis=1, keepdims=True) + self.ridge

        def curve(flat: Array) -> Array:
            theta = flat.reshape(right.shape)
            moved = theta @ self.features.T
            moved -= np.einsum("ac,ac->c", moved, chances)
            moved *= expected
            return np.ravel(moved @ self.features + self.ridge * theta)

        shape = right.size, right.size
        scaled = LinearOperator(shape, lambda flat: flat / scale.ravel(), dtype=float)
        solution, _ = cg(
            LinearOperator(shape, curve, dtype=float), right.ravel(), rtol=tolerance, maxiter=100, M=scaled
        )
        return np.asarray(solution).reshape(right.shape)

    def explained(self, terms: Array) -> Array:
        """The projection of the terms on the logit's score. Robins, Rotnitzky and Zhao (1994)."""
        totals, chances = self.totals(terms).T, np.ascontiguousarray(self.propensities.T)
        moved = self._solve(chances, (totals - chances * totals.sum(axis=0)) @ self.features, 0.05) @ self.features.T
        return np.asarray((moved - (moved * chances).sum(axis=0)).T.take(self.pair))

    def means(self, rewards: Array) -> Array:
        """The expected reward."""
        return self._smooth(self.totals(rewards))

    def implied_weights(self, target: Array) -> Array:
        """The weight that the regression estimate of `target` gives to a row's reward."""
        return self._smooth(self.sizes[:, None] * target)

    def _smooth(self, totals: Array) -> Array:
        theta = np.linalg.solve(self._grams, (totals.T @ self.features)[..., None])[..., 0]
        return np.asarray(self.features @ theta.T)

    @cached_property
    def _grams(self) -> Array:
        blocks = self._blocks(self.action, self.counts.shape[1])
        return np.stack([block.T @ block + np.diag(self.ridge) for _, block in blocks])

    def _blocks(self, key: Array, count: int) -> Iterator[tuple[Array, Array]]:
        """The rows with each value of `key`, and their features."""
        order = np.argsort(key.astype(np.min_scalar_type(count)), kind="stable")
        for rows in np.split(order, np.cumsum(np.bincount(key, minlength=count))[:-1]):
            yield rows, self.features.take(self.cell[rows], axis=0)

    def cross_fitted(self, rewards: Array, fold: Array, target: Array) -> Predictions:
        """For each row, the expected reward of its action and of the target policy, learnt from the other folds."""
        actions, width, middle = self.counts.shape[1], self.features.shape[1], rewards.mean()
        if actions * FOLDS * width**2 > MAX_TABLE_ENTRIES:
            raise WouldaError(f"{actions:,} actions with {width} features are too many to fit. Name fewer contexts.")
        blocks = self._blocks(self.action * FOLDS + fold, actions * FOLDS)
        parts = [np.column_stack([x.T @ x, x.T @ (rewards[rows] - middle)]) for rows, x in blocks]
        moments = np.reshape(parts, (actions, FOLDS, width, width + 1))
        others = moments.sum(axis=1, keepdims=True) - moments
        theta = np.linalg.solve(others[..., :-1] + np.diag(self.ridge), others[..., -1:])[..., 0]
        taken, followed = np.empty(len(rewards)), np.empty(len(rewards))
        for held_out, (rows, block) in enumerate(self._blocks(fold, FOLDS)):
            means = block @ theta[:, held_out].T + middle
            taken[rows] = means.take(np.arange(len(rows)) * actions + self.action[rows])
            followed[rows] = np.einsum("ra,ra->r", means, target.take(self.cell[rows], axis=0))
        return taken, followed


def _features(contexts: pl.DataFrame, sizes: Array) -> Array:
    """An intercept, then uncorrelated combinations of each label's indicator and each number's linear spline."""
    coded = [_knots(column) or columns.encode(column) for column in contexts]
    ends = np.cumsum([1, *(len(marks) for marks, _ in coded)])
    if ends[-1] > MAX_FEATURES or ends[-1] * len(sizes) > MAX_TABLE_ENTRIES:
        widest = contexts.columns[np.diff(ends).argmax()]
        raise WouldaError(
            f"The context needs {ends[-1]:,} features, {np.diff(ends).max():,} of them for {widest!r}, which is too "
            "many to fit. If that column identifies people or places, name it as the group instead."
        )
    raw = np.empty((ends[-1], len(sizes)))
    raw[0] = 1
    for (marks, values), terms in zip(coded, np.split(raw, ends)[1:], strict=False):
        if isinstance(marks, pl.Series):
            np.equal(values, np.arange(len(marks))[:, None], out=terms)
        else:
            np.maximum(values, marks[:, None], out=terms)
    moments = (raw if (sizes == 1).all() else raw * sizes) @ raw.T / sizes.sum()
    covariance = moments[1:, 1:] - np.outer(moments[0, 1:], moments[0, 1:])
    scale = divide(np.ones(len(covariance)), np.sqrt(np.maximum(np.diag(covariance) - 1e-12 * np.diag(moments)[1:], 0)))
    variances, axes = np.linalg.eigh(covariance * np.outer(scale, scale))
    mixing = scale[:, None] * axes[:, variances > 1e-9] / np.sqrt(variances[variances > 1e-9])
    return np.asarray(raw.T @ np.block([[1, -moments[0, 1:] @ mixing], [np.zeros((len(mixing), 1)), mixing]]))


def _knots(column: pl.Series) -> tuple[Array, Array] | None:
    """For a number with many values: where its spline bends, at the quartiles, and the number, less its median."""
    if not column.dtype.is_numeric() or (
        column.head(500).n_unique() <= _FEW_VALUES and column.n_unique() <= _FEW_VALUES
    ):
        return None
    number = column.cast(pl.Float64).to_numpy()
    quartiles = np.quantile(number[:: 1 + len(number) // 5000], [0.25, 0.5, 0.75])
    return np.append(-np.inf, np.unique(quartiles - quartiles[1])), number - quartiles[1]
