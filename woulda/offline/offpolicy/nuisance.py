"""The nuisance models that estimators lean on: an outcome model of the reward, and the behaviour policy.

Where contexts repeat, both are cell averages. Otherwise they are cross-fitted learners. Neither depends on the target
policy. Tables have the shape (contexts, actions), and those named `row_` have (rows, actions).
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from woulda._base.arrays import Array
from woulda.offline import overlap
from woulda.offline.estimation import Classifier, Regressor, divide
from woulda.offline.features import Features, standardised
from woulda.offline.learners import FOLDS, Learner, Stack
from woulda.offline.neural import Predicted
from woulda.offline.offpolicy.tabulation import Tabulation

_SPARE_ROWS = 15  # that even the least likely row may stand for


@dataclass(frozen=True)
class CellMeans:
    """Averages within each (context, action) cell: exact in the limit, and usable while the cells are well filled.

    Attributes:
        data: The log.
        groups: The number of each episode's cluster.
        seed: That of the folds.
    """

    data: Tabulation
    groups: Array | None = None
    seed: int = 0

    @property
    def description(self) -> str:
        """How the propensities are estimated."""
        return "cell averages"

    @cached_property
    def fold(self) -> Array:
        """Each row's fold. An episode or a group stays in one."""
        data = self.data
        rng = np.random.default_rng(self.seed)
        if self.groups is None:
            fold: Array = rng.integers(FOLDS, size=data.episodes.count, dtype=np.uint16).astype(np.intp)
        else:
            fold = (rng.permutation(int(self.groups.max()) + 1) % FOLDS)[self.groups]
        return fold[data.episodes.episode] if data.sequential else fold

    @cached_property
    def features(self) -> Features:
        """Those of each context."""
        return Features.of(self.data.contexts)

    @cached_property
    def propensities(self) -> Array:
        """The behaviour policy."""
        return divide(self.data.counts, self.data.sizes[:, None])

    @cached_property
    def supported(self) -> Array:
        """Whether the log shows each action in each context, or in contexts like it."""
        return self.data.counts > 0

    @cached_property
    def row_propensities(self) -> Array:
        """Each action's probability in each row."""
        return np.asarray(self.propensities[self.data.context])

    @cached_property
    def taken_propensities(self) -> Array:
        """The probability of each row's own action."""
        return self.data.at(self.propensities)

    @cached_property
    def row_means(self) -> Array:
        """Each action's expected reward in each row, learnt from the other folds."""
        return np.asarray(self._means_by_fold[self.data.context, :, self.fold])

    @cached_property
    def networks(self) -> dict[str, Predicted]:
        """The predictions of each network that has been trained on the log, by its name."""
        return {}

    def fitted(self, target: Array) -> tuple[Array, Array]:
        """For each row, the expected reward of its action and of a policy. Cell averages take all rows for this."""
        data = self.data
        means = _cell_means(data.totals(data.steps.reward), data.counts)
        return data.at(means), np.einsum("ca,ca->c", means, target)[data.context]

    def cross_fitted(self, target: Array) -> tuple[Array, Array]:
        """For each row, the expected reward of its action and of a policy, learnt from the other folds."""
        data = self.data
        means = self._means_by_fold
        taken = means.ravel("F").take(data.pair + data.counts.size * self.fold)
        return taken, (means * target[..., None]).sum(axis=1)[data.context, self.fold]

    def predicting(self, rewards: Array) -> Self:
        """The same models of other rewards."""
        other = replace(self, data=self.data.paying(rewards))
        vars(other).update({name: vars(self)[name] for name in ("fold", "features", "learner") if name in vars(self)})
        return other

    def expected(self, values: Array) -> Stack:
        """What the context alone predicts of each row's value, as a table of one column."""
        data = self.data
        return Stack(divide(data.totals(values).sum(axis=1), data.sizes).take(data.context)[:, None], None)

    def explained(self, terms: Array) -> Array:
        """The part of inverse-weighted terms that estimating the propensities takes out of their mean's error."""
        data = self.data
        totals = data.totals(terms)
        return data.at(divide(totals, data.counts) - divide(totals.sum(axis=1), data.sizes)[:, None])

    @cached_property
    def _means_by_fold(self) -> Array:
        data = self.data
        cells = data.counts.size
        slot = data.pair + cells * self.fold

        def other_folds(terms: Array | None) -> Array:
            sums = np.bincount(slot, terms, cells * FOLDS).reshape(*data.shape, FOLDS, order="F")
            return np.asarray(sums.sum(axis=2, keepdims=True) - sums)

        return _cell_means(other_folds(data.steps.reward), other_folds(None))


def _cell_means(totals: Array, counts: Array) -> Array:
    """An empty cell takes its action's mean, or else the mean of all."""
    overall = divide(totals.sum(axis=(0, 1)), counts.sum(axis=(0, 1)))
    return divide(totals, counts, divide(totals.sum(axis=0), counts.sum(axis=0), overall))


@dataclass(frozen=True)
class LearnedModels(CellMeans):
    """For sparse or continuous contexts, or where the user gives an estimator: learners that are cross-fitted.

    Attributes:
        outcome_model: The user's estimator of each action's reward.
        propensity_model: The user's classifier of the actions.
        progress: Whether a long fit shows a bar.
    """

    outcome_model: Regressor | Classifier | None = None
    propensity_model: Classifier | None = None
    progress: bool = False

    @property
    def description(self) -> str:
        """How the propensities are estimated."""
        model = self.propensity_model
        return "a cross-fitted stack of learners" if model is None else f"a cross-fitted {type(model).__name__}"

    @cached_property
    def learner(self) -> Learner:
        """It predicts the log's rows, and after them any states that only follow a cut-off."""
        rows = self._contexts
        in_order = len(rows) == self.data.shape[0] and (rows[1:] > rows[:-1]).all()
        fold = np.pad(self.fold, (0, len(rows) - len(self.fold)))
        return Learner(self.features if in_order else self.features.take(rows), fold, self.seed, self.progress)

    @cached_property
    def propensities(self) -> Array:
        """The behaviour policy."""
        return self._by_context(self._chances)

    @cached_property
    def supported(self) -> Array:
        """Whether each action is outside any gap, and likely enough that a log of this length could show it."""
        data = self.data
        if data.tabular:
            return data.counts > 0
        rows = len(data.log)
        logged = self.features.take(data.context) if len(self._contexts) > rows else self.learner.features
        groups = None if data.sequential else self.groups
        outside_gaps = overlap.supported(logged, data.steps.action, self._chances[:rows], groups)
        found = np.ones(data.shape, bool, order="F")
        if self.propensity_model is None:  # Some classifiers, such as forests, give 0 by chance.
            found = self.propensities > overlap.least_chances(self._shares, rows)
        row, action = np.nonzero(~outside_gaps)
        found[data.context[row], action] = False
        return found

    @cached_property
    def row_propensities(self) -> Array:
        """Each action's probability in each row, learnt from the other folds.

        None is below 5 / (sqrt(n) log n), or less for a rare action, so that no error of the model can dominate.
        Gruber, Phillips, Lee and van der Laan (2022). Nor does a row stand for many more rows than are as unlikely.
        """
        rows = len(self.data.log)
        chances = self._chances[:rows]
        least = np.full(chances.shape, min(5 / (np.sqrt(rows) * np.log(rows + 1)), 0.1))
        for column, floor in zip(chances.T, least.T, strict=True):
            count = min(int(1 / floor[0]), rows)
            extreme = np.argpartition(column, count - 1)[:count]
            ranks = np.searchsorted(np.sort(column), column[extreme], "right")
            floor[extreme] = np.maximum(floor[extreme], 1 / (ranks + _SPARE_ROWS))
        return np.asarray(np.maximum(chances, least * np.minimum(2 * self._shares, 1)))

    @cached_property
    def taken_propensities(self) -> Array:
        """The probability of each row's own action."""
        return self._of_own_action(self.row_propensities)

    @cached_property
    def means(self) -> Array:
        """The expected reward."""
        return self._by_context(self._stack.means)

    @cached_property
    def row_means(self) -> Array:
        """Each action's expected reward in each row, learnt from the other folds."""
        return self._stack.means[: len(self.data.log)]

    @cached_property
    def state_features(self) -> Array:
        """For each state of a sequential log: a 1, and uncorrelated features that a value function may be linear in.

        They span the expected rewards, and the terms that predict the next reward or the rest of the episode's.
        """
        data = self.data
        rewards = np.asarray(data.steps.reward, float)
        later = [np.where(data.has_next, np.roll(rewards, -1), 0), data.to_go(rewards)]
        expected = map(standardised, self._stack.means.T)
        levels = self.learner.level_means(later[1], data.steps.action)
        table = self._by_context(np.column_stack([self.learner.terms([rewards, *later]), *expected, *levels]))
        table -= table.mean(axis=0)
        variances, axes = np.linalg.eigh(table.T @ table / len(table))
        kept = variances > 1e-4
        return np.column_stack([np.ones(len(table)), table @ (axes[:, kept] / np.sqrt(variances[kept]))])

    def fitted(self, target: Array) -> tuple[Array, Array]:
        """The same as `cross_fitted`, since a learner's errors on its own rows are too small."""
        return self.cross_fitted(target)

    def cross_fitted(self, target: Array) -> tuple[Array, Array]:
        """For each row, the expected reward of its action and of a policy, learnt from the other folds."""
        return self._of_own_action(self.row_means), np.einsum("ra,ra->r", self.row_means, target[self.data.context])

    def unresolved(self, target: Array) -> tuple[Array, Array] | None:
        """What the learners may have missed of each of those, if the rewards' surface is rough."""
        if self._stack.unresolved is None:
            return None
        table = self._stack.unresolved[: len(self.data.log)]
        return self._of_own_action(table), np.einsum("ra,ra->r", table, target[self.data.context])

    def expected(self, values: Array) -> Stack:
        """What the context alone predicts of each row's value in a one-step log, learnt from the other folds."""
        model = None if hasattr(self.outcome_model, "predict_proba") else self.outcome_model
        return self.learner.stack(np.asarray(values, float), model=model)

    def explained(self, terms: Array) -> Array:
        """Nothing: propensities from other folds do not absorb the chance imbalance of a row's own."""
        return np.zeros(len(terms))

    @cached_property
    def _contexts(self) -> Array:
        return np.append(self.data.context, np.flatnonzero(self.data.sizes == 0))

    @cached_property
    def _shares(self) -> Array:
        return np.bincount(self.data.steps.action) / len(self.data.log)

    @cached_property
    def _chances(self) -> Array:
        return self.learner.chances(self.data.steps.action, self.propensity_model)

    @cached_property
    def _stack(self) -> Stack:
        steps = self.data.steps
        return self.learner.stack(np.asarray(steps.reward, float), steps.action, self.outcome_model)

    def _of_own_action(self, table: Array) -> Array:
        return np.asarray(table[np.arange(len(table)), self.data.steps.action])

    def _by_context(self, table: Array) -> Array:
        """The mean of each context's rows."""
        sizes = np.bincount(self._contexts)
        return np.array([np.bincount(self._contexts, column) / sizes for column in table.T]).T
