"""Cross-fitted learners: each row is predicted from the other folds, by the user's estimator or by the default stack.

The stack has a smooth regression that chooses its terms, nearest neighbours and gradient boosting where they find more,
and for actions a logit. A category with many levels enters by its shrunk means. The candidates' weights minimise the
held-out error, as in van der Laan, Polley and Hubbard (2007), "Super Learner".
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda._base.progress import ProgressBar
from woulda.offline import categories
from woulda.offline.estimation import Classifier, Regressor, one_thread, quiet_sklearn
from woulda.offline.features import Features, standardised
from woulda.offline.neighbours import MOST_FEATURES, local_correction
from woulda.offline.smoothing import NUMBERS_A_FEATURE, Basis, SmoothRegression
from woulda.offline.user_models import UserModel

if TYPE_CHECKING:
    from sklearn.ensemble import HistGradientBoostingRegressor

FOLDS = 5
_TRAINING_ROWS = 60_000  # The stack learns from a sample of a longer table.
_BLOCK_ROWS = 16_384  # that are predicted at once
_BOOSTED_ROWS = 300  # Trees find nothing in fewer.
_BOOSTED_ACTIONS = 6  # Trees cost as much again for each action.
_LEAST_GAIN = 0.004  # of the squared error, for which boosting is worth its time
_LEAST_CHANCE = 1e-9
_MOST_UNRESOLVED = 2  # times what is found: about what trees leave of a threshold that is not on one column


class Stack(NamedTuple):
    """Tables of (rows, actions).

    Attributes:
        means: The target's.
        unresolved: What they may still miss, if the surface is rough. Neighbours and trees find such a surface only in
            part, and we take the rest to confound as that part does.
    """

    means: Array
    unresolved: Array | None


@dataclass(frozen=True)
class Learner:
    """Predicts every row of some features. A target may stop short of the last rows, which are then only predicted.

    Attributes:
        features: The rows.
        fold: Each row's fold, below `FOLDS`.
        seed: That of the samples and of the estimators that have none.
        progress: Whether a long fit shows a bar.
    """

    features: Features
    fold: Array
    seed: int = 0
    progress: bool = False

    def means(self, target: Array, action: Array | None = None, model: Regressor | Classifier | None = None) -> Array:
        """The target's mean in each row, as (rows, actions). A `model` is fitted to each action's rows apart."""
        return self.stack(target, action, model).means

    def stack(self, target: Array, action: Array | None = None, model: Regressor | Classifier | None = None) -> Stack:
        """Those means, and what the default learners may have missed."""
        action = np.zeros(len(target), np.intp) if action is None else action
        if target.min() == target.max():
            return Stack(np.full((len(self.fold), action.max() + 1), float(target[0])), None)
        if model is not None:
            return Stack(self._means_by(model, target, action), None)
        scaled = standardised(target).astype(float)
        with self._working("Fitting means", 1) as bar:
            sample = self._sample(action)
            fits = _Candidates(self, sample, scaled, action, bar)
            fits.add_neighbours()
            fits.add_trees()
        candidates = fits.tables
        weights = _simplex_weights(
            np.column_stack([each[sample, action[sample]] for each in candidates]), scaled[sample]
        )
        stacked = np.stack(candidates, axis=-1) @ weights
        rough = stacked - candidates[0]
        errors = fits.residuals(stacked)[sample]
        found = rough[sample, action[sample]]
        # Where little is left of the target, little can be unresolved.
        multiple = _MOST_UNRESOLVED * min(1, (errors @ errors) / (found @ found + 1e-12))
        stacked = fits.unshrunk(stacked)
        unit = np.ptp(target) / np.ptp(scaled)
        means = np.clip(target.mean() + unit * stacked, target.min(), target.max())
        return Stack(means, unit * multiple * rough if len(candidates) > 1 else None)

    def chances(self, action: Array, model: Classifier | None = None) -> Array:
        """Each action's probability in each row, as (rows, actions)."""
        counts = np.bincount(action)
        if len(counts) == 1:
            return np.ones((len(self.fold), 1))
        if model is not None:
            return self._chances_by(model, action)
        modelled = range(1, 2) if len(counts) == 2 else range(len(counts))
        chances = np.empty((len(self.fold), len(counts)), order="F")
        with self._working("Fitting propensities", len(modelled)) as bar:
            sample = self._sample(action)
            weights = (counts / np.bincount(action[sample]))[action[sample]]
            logit = self._logit(sample, action)
            for each in modelled:
                taken = (action == each).astype(float)
                share = taken[sample].mean()
                fits = _Candidates(self, sample, taken - share, np.zeros_like(action), bar)
                if len(counts) <= _BOOSTED_ACTIONS:
                    fits.add_trees()
                else:
                    bar.advance(FOLDS)
                found = [share + table[:, 0] for table in fits.tables]
                odds = [_log_odds(logit[:, each], _LEAST_CHANCE), (found[0] - share) / (share * (1 - share))]
                odds += [_log_odds(chance, 0.06 * min(share, 1 - share)) for chance in found]
                chances[:, each] = _calibrated(np.column_stack(odds), sample, taken[sample], weights)
        if len(counts) == 2:
            chances[:, 0] = 1 - chances[:, 1]
        chances /= chances.sum(axis=1, keepdims=True)
        return chances

    def terms(self, targets: list[Array]) -> Array:
        """The columns that the smooth regression chooses for any of some targets, in every row."""
        same = np.zeros(len(targets[0]), np.intp)
        with self._working("Choosing terms", 1):
            sample = self._sample(same)
            basis = Basis(self.features.values[sample])
            fits = [SmoothRegression(basis, standardised(y)[sample].astype(float), same[sample], 1) for y in targets]
            chosen = dict.fromkeys(term for fit in fits for term in fit.terms)
            rows = basis.at(self.features.values)
            return np.hstack([rows[term] for term in chosen])

    def blocks(self, fold: int) -> Iterator[Array]:
        """A fold's rows, a few thousand at a time."""
        rows = np.flatnonzero(self.fold == fold)
        return (rows[start : start + _BLOCK_ROWS] for start in range(0, len(rows), _BLOCK_ROWS))

    def level_means(self, residuals: Array, action: Array, every: bool = False) -> list[Array]:
        """A feature for each category that explains some of the residuals, or for `every` one."""
        return list(categories.level_means(self.features, residuals, action, self.fold, every).values())

    @contextlib.contextmanager
    def _working(self, title: str, targets: int) -> Iterator[ProgressBar]:
        bar = ProgressBar(2 * FOLDS * targets, title, self.progress)
        with contextlib.closing(bar), quiet_sklearn(), one_thread():
            yield bar

    def _sample(self, action: Array) -> Array:
        """The rows to learn from. Where that is not all, rare actions keep theirs."""
        affordable = MAX_TABLE_NUMBERS // (NUMBERS_A_FEATURE * max(self.features.values.shape[1], 1))
        size = min(_TRAINING_ROWS, affordable)
        if len(action) <= size:
            return np.arange(len(action))
        counts = np.bincount(action)
        chance = np.maximum(size / len(action), size / (4 * len(counts) * np.maximum(counts, 1)))
        return np.flatnonzero(np.random.default_rng([self.seed, 1]).random(len(action)) < chance[action])

    def _logit(self, sample: Array, action: Array) -> Array:
        from sklearn.linear_model import LogisticRegression

        # Each fold starts from the coefficients of the one before.
        model = LogisticRegression(C=10, tol=0.03 / np.sqrt(len(sample)), max_iter=200, warm_start=True)
        values = self.features.values
        counts = np.bincount(action[sample])
        chances = np.tile((counts / len(sample)).astype(np.float32), (len(values), 1))
        for fold in range(FOLDS):
            rows = sample[self.fold[sample] != fold]
            if values.shape[1] and np.bincount(action[rows], minlength=len(counts)).all():
                model.fit(values[rows], action[rows])
                for block in self.blocks(fold):
                    chances[block] = model.predict_proba(values[block])
        return chances

    def _means_by(self, model: Regressor | Classifier, target: Array, action: Array) -> Array:
        values = np.column_stack([self.features.values, *self.level_means(target, action, every=True)])
        means = np.full((len(values), action.max() + 1), target.mean())
        for fold, rows in self._folds("Fitting means", len(target)):
            for each in np.unique(action[rows]):
                own = rows[action[rows] == each]
                predict = UserModel(model, "outcome_model", self.seed).mean_predictor(values[own], target[own])
                for block in self.blocks(fold):
                    means[block, each] = predict(values[block])
        return means

    def _chances_by(self, model: Classifier, action: Array) -> Array:
        counts = np.bincount(action)
        common = np.argsort(-counts, kind="stable")[: min(len(counts) - 1, _BOOSTED_ACTIONS)]
        same = np.zeros_like(action)
        encoded = [each for code in common for each in self.level_means((action == code) * 1.0, same, every=True)]
        values = np.column_stack([self.features.values, *encoded])
        chances = np.zeros((len(values), len(counts)))
        for fold, rows in self._folds("Fitting propensities", len(action)):
            predict = UserModel(model, "propensity_model", self.seed).chance_predictor(values[rows], action[rows])
            for block in self.blocks(fold):
                chances[np.ix_(block, np.unique(action[rows]))] = predict(values[block])
        return chances

    def _folds(self, title: str, known: int) -> Iterator[tuple[int, Array]]:
        """Each fold, and the rows that it learns from."""
        with contextlib.closing(ProgressBar(FOLDS, title, self.progress)) as bar:
            for fold in range(FOLDS):
                rows = np.flatnonzero(self.fold[:known] != fold)
                yield fold, rows if len(rows) else np.arange(known)
                bar.advance(1)


class _Candidates:
    """The stack's regressions of one target, which learn from a sample of the rows.

    Attributes:
        tables: Each one's predictions, as (rows, actions). The first is the smooth one.
    """

    def __init__(self, learner: Learner, sample: Array, target: Array, action: Array, bar: ProgressBar) -> None:
        self.learner = learner
        self.sample = sample
        self.target = target
        self.action = action
        self.bar = bar
        features = learner.features
        self.values = features.values

        smooth, fit = self._smooth()
        residuals = self.residuals(smooth)
        means = categories.level_means(features, residuals, action, learner.fold, every=False)
        erratic = [features.names[term.features[0]] for term in fit.terms if term.shape == "fastest"]
        self._categories = [codes for name, codes in features.levels.items() if name in means or name in erratic]
        if encoded := [*means.values(), *categories.level_slopes(features, residuals, learner.fold, sample)]:
            self.values = np.column_stack([self.values, *encoded])
            del fit  # It holds its design.
            bar.done -= FOLDS
            smooth, fit = self._smooth()
        self._neighbourhoods = fit.neighbourhoods(MOST_FEATURES)
        self._is_large = len(sample) >= _BOOSTED_ROWS and self.values.shape[1] > 0
        self.tables = [smooth]

    def unshrunk(self, table: Array) -> Array:
        """A table with the whole effect of each category that matters. The part shrunk away would still confound."""
        for codes in self._categories:
            table = table + categories.other_folds_means(codes, self.residuals(table), self.learner.fold)[:, None]
        return table

    def residuals(self, table: Array) -> Array:
        """What a table leaves of the target."""
        return np.asarray(self.target - table[np.arange(len(self.target)), self.action])

    def _smooth(self) -> tuple[Array, SmoothRegression]:
        """The smooth fit, mixed with its straight lines alone as far as its other terms fail on held-out rows."""
        sample = self.sample
        basis = Basis(self.values[sample])
        table = np.empty((len(self.values), self.action.max() + 1, 2), np.float32)
        fit = SmoothRegression(basis, self.target[sample], self.action[sample], table.shape[1])
        for fold in range(FOLDS):
            predict = fit.without(self.learner.fold[sample] == fold)
            if len(sample) == len(table):  # The basis has its terms already.
                np.copyto(table, predict(basis), where=self.learner.fold[:, None, None] == fold)
            else:
                for block in self.learner.blocks(fold):
                    table[block] = predict(basis.at(self.values[block]))
            self.bar.advance(1)
        weights = _simplex_weights(table[sample, self.action[sample]], self.target[sample])
        return table @ weights.astype(np.float32), fit

    def add_trees(self) -> None:
        """One more candidate, if boosting improves on the last."""
        done = self.bar.done + FOLDS
        if self._is_large:
            self.tables += self._boosted(self.tables[-1], is_rough=len(self.tables) > 1)
        self.bar.advance(done - self.bar.done)

    def add_neighbours(self) -> None:
        """One more candidate for each set of features in which nearest neighbours improve on the last."""
        for features in self._neighbourhoods if self._is_large else ():
            table = self.tables[-1]
            correction = local_correction(self.values, self.residuals(table), self.learner.fold, self.sample, features)
            if correction is not None:
                self.tables.append(table + correction[:, None].astype(np.float32))

    def _boosted(self, smooth: Array, is_rough: bool) -> list[Array]:
        """Boosting of the smooth fit's residuals, or of the target itself, if the first fold shows that it helps."""
        fold = self.learner.fold[self.sample]
        held_out = self.sample[fold == 0]
        if not 0 < len(held_out) <= len(self.sample) / 2:
            return []

        def trial(start: Array) -> tuple[float, int]:
            residuals = self.residuals(start)
            model = self._trees(start, residuals, self.sample[fold != 0], rounds=None)
            inputs = self._inputs(start, held_out, self.action[held_out])
            errors = [np.mean((residuals[held_out] - stage) ** 2) for stage in model.staged_predict(inputs)]
            return float(min(errors)), int(np.argmin(errors)) + 1

        start = smooth
        error, rounds = trial(smooth)
        needed = (1 - _LEAST_GAIN) * np.mean(self.residuals(smooth)[held_out] ** 2)
        if error > needed and not is_rough:
            return []
        flat = np.zeros_like(smooth)  # Trees fit steps better with no curve drawn through them.
        flat_error, flat_rounds = trial(flat)
        if min(error, flat_error) > needed:
            return []
        if flat_error < error:
            start = flat
            rounds = flat_rounds

        residuals = self.residuals(start)
        table = start.copy()
        for each in range(FOLDS):
            model = self._trees(start, residuals, self.sample[fold != each], rounds)
            for block in self.learner.blocks(each):
                if table.shape[1] > _BOOSTED_ACTIONS:
                    table[block] += model.predict(self._inputs(start, block, None))[:, None]
                    continue
                for action in range(table.shape[1]):
                    table[block, action] += model.predict(self._inputs(start, block, np.full(len(block), action)))
            self.bar.advance(1)
        return [table]

    def _inputs(self, start: Array, rows: Array, action: Array | None) -> Array:
        """What the trees see: the features, and unless actions are many, the action and the fit so far."""
        if action is None or start.shape[1] > _BOOSTED_ACTIONS:
            return np.asarray(self.values[rows])
        return np.column_stack([self.values[rows], start[rows, action], action])

    def _trees(
        self, start: Array, residuals: Array, rows: Array, rounds: int | None
    ) -> "HistGradientBoostingRegressor":
        """So many trees, or else as many as help."""
        from sklearn.ensemble import HistGradientBoostingRegressor

        model = HistGradientBoostingRegressor(
            learning_rate=0.2,
            max_iter=rounds or 80,
            max_leaf_nodes=8,
            l2_regularization=10,
            early_stopping=rounds is None,
            validation_fraction=0.15,
            n_iter_no_change=6,
            random_state=self.learner.seed % 2**32,
        )
        return model.fit(self._inputs(start, rows, self.action[rows]), residuals[rows])


def _simplex_weights(predictions: Array, target: Array) -> Array:
    """The weights, which are not negative and sum to 1, whose mixture has the least squared error."""
    from scipy.optimize import nnls

    errors = (predictions - target[:, None]) / np.sqrt(len(target))
    weights, _ = nnls(np.vstack([errors, np.ones(errors.shape[1])]), np.append(np.zeros(len(target)), 1))
    return np.asarray(weights / weights.sum())


def _log_odds(chance: Array, least: float) -> Array:
    kept = np.clip(chance.astype(float), least, 1 - least)
    return np.asarray(np.log(kept / (1 - kept)))


def _calibrated(odds: Array, sample: Array, taken: Array, weights: Array) -> Array:
    """Probabilities from the candidates' log odds, by a logit whose slopes may not be negative."""
    from scipy.optimize import minimize
    from scipy.special import expit, logit

    centre = odds[sample].mean(axis=0)
    design = np.column_stack([np.ones(len(sample)), odds[sample] - centre])
    share = np.average(taken, weights=weights)
    weights = weights / (weights.sum() * share * (1 - share))

    def loss(coefficients: Array) -> tuple[float, Array]:
        index = design @ coefficients
        return weights @ (np.logaddexp(0, index) - taken * index), (weights * (expit(index) - taken)) @ design

    start = np.append(logit(share), np.zeros(odds.shape[1]))
    bounds = [(None, None), *((0, 10) for _ in centre)]
    found = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"gtol": 1e-4}).x
    return np.asarray(np.clip(expit(found[0] + (odds - centre) @ found[1:]), _LEAST_CHANCE, 1 - _LEAST_CHANCE))
