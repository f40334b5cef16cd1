"""A target policy set against a log: its importance weights, and how much of it the log supports."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.estimation import Classifier, Regressor, effective_size, mean_unless_one
from woulda.offline.learners import Learner
from woulda.offline.offpolicy.balance import Difference, differences
from woulda.offline.offpolicy.estimate import Comparison, Scored
from woulda.offline.offpolicy.nuisance import CellMeans, LearnedModels
from woulda.offline.offpolicy.tabulation import Tabulation, is_one_row
from woulda.offline.user_models import require_estimator

UNCONFOUNDED = "no confounder outside the context"
NEEDS_CONTEXT = "It cannot be asked among rows that are picked by their action."


@dataclass(frozen=True)
class TargetTable:
    """The target policy's probability of each logged action in each context, or some part of that.

    A row sums to less than 1 where the policy takes `unlogged` actions. `among` says which rows are asked about.
    """

    data: Tabulation
    probabilities: Array
    unlogged: Sequence[object] = ()
    among: Array | None = None

    def where(self, kept: Array) -> "TargetTable":
        """The part of it that lies in some cells."""
        return self if kept.all() else replace(self, probabilities=self.probabilities * kept)

    @cached_property
    def lost(self) -> Array:
        """In each context, the probability that the policy takes an action outside the table."""
        distinct = self.probabilities[:1] if is_one_row(self.probabilities) else self.probabilities
        lost = 1 - distinct.sum(axis=1)
        return np.broadcast_to(np.where(lost > 1e-9, lost, 0), len(self.probabilities))

    @cached_property
    def share_lost(self) -> float:
        """The share of the decisions asked about at which it does."""
        if not self.lost.any():
            return 0.0
        if self.among is None:
            return float(self.data.sizes @ self.lost) / len(self.data.log)
        return float(self.lost[self.data.context[self.among]].mean())


@dataclass(frozen=True)
class OffPolicyTask:
    """What every estimator is given.

    Attributes:
        data: The log.
        target: The target policy, as far as it takes logged actions.
        discount: The worth of a step's reward, as a share of the one before.
        groups: The number of each episode's cluster.
        cap: The largest importance weight allowed.
        given_range: The least and the most that a step can pay, if the user said so.
        seen_range: Those of the rewards that were seen, where the log has weighted ones in their place.
        reward_weights: There, how many rows each row's reward stands for.
        seed: That of the folds and of resampling.
        outcome_model: A scikit-learn estimator of each action's reward, in place of the default.
        propensity_model: A scikit-learn classifier of the actions, likewise.
        progress: Whether a long fit shows a bar.
        among: Whether each row is asked about. By default all are.
        among_share: The probability of that, given the row's context, if it depends on the action too.
        allowed: Which actions each row allows, as `[row, action]`, if the log has a mask.
    """

    data: Tabulation
    target: TargetTable
    discount: float = 1.0
    groups: Array | None = None
    cap: float | None = None
    given_range: tuple[float, float] | None = None
    seen_range: tuple[float, float] | None = None
    reward_weights: Array | None = None
    seed: int = 0
    outcome_model: Regressor | Classifier | None = None
    propensity_model: Classifier | None = None
    progress: bool = False
    among: Array | None = None
    among_share: Array | None = None
    allowed: Array | None = None

    def __post_init__(self) -> None:
        require_estimator(self.outcome_model, "outcome_model", "predict")
        require_estimator(self.propensity_model, "propensity_model", "predict_proba")
        if self.target.among is not self.among:
            vars(self)["target"] = replace(self.target, among=self.among)

    def asking(
        self, target: TargetTable, among: Array | None = None, among_share: Array | None = None
    ) -> "OffPolicyTask":
        """The task of another policy or other rows, which shares this one's nuisance models."""
        task = replace(self, target=target, among=among, among_share=among_share)
        vars(task)["nuisance"] = self.nuisance
        return task

    @cached_property
    def nuisance(self) -> CellMeans:
        """The models of the reward and of the behaviour policy."""
        if self.data.tabular and self.outcome_model is None and self.propensity_model is None:
            return CellMeans(self.data, self.groups, self.seed)
        return LearnedModels(
            self.data, self.groups, self.seed, self.outcome_model, self.propensity_model, self.progress
        )

    def learner_of(self, rows: Array) -> Learner:
        """A learner of some rows, in the folds of those models."""
        features = self.nuisance.features.take(self.data.context[rows])
        return Learner(features, self.nuisance.fold[rows], self.seed, self.progress)

    @cached_property
    def propensity(self) -> Array:
        """The probability of each row's action: as logged, or else estimated from the context."""
        logged = self.data.episodes.propensity
        return self.nuisance.taken_propensities if logged is None else logged

    @cached_property
    def reward_range(self) -> tuple[float, float]:
        """The least and the most that one step can pay: as given, or else as logged."""
        rewards = self.data.steps.reward
        return self.given_range or self.seen_range or (float(rewards.min()), float(rewards.max()))

    @property
    def reward_span(self) -> float:
        """The width of that range."""
        least, most = self.reward_range
        return most - least

    @cached_property
    def discounts(self) -> Array:
        """The discount on each row's reward."""
        return np.asarray((self.discount ** np.arange(self.data.episodes.lengths.max()))[self.data.steps.t])

    @cached_property
    def returns(self) -> Array:
        """Each episode's discounted return."""
        rewards = self.data.steps.reward
        return self.data.by_episode(self.discounts * rewards) if self.data.sequential else np.asarray(rewards)

    @cached_property
    def compare(self) -> Comparison:
        """Pairs estimates with the logged returns."""
        seen = None if self.data.sequential else self.reward_weights
        return Comparison(self.mean(self.returns), self.groups, self.among, seen)

    def mean(self, terms: Array, weighted: Array | None = None) -> Scored:
        """The mean of some terms in the episodes asked about, plus that of `weighted` terms in all."""
        if self.among is not None:
            terms = terms * self.among / self.among.mean()
        return self.weighted_mean(terms if weighted is None else terms + weighted)

    def weighted_mean(self, terms: Array) -> Scored:
        """The mean of terms whose weights stand for the episodes asked about. The count of those has its own error."""
        found = Scored.mean(terms)
        if self.among is None:
            return found
        return Scored(found.value, terms - found.value * (self.among / self.among.mean() - 1))

    @property
    def relevance(self) -> Array | float:
        """The probability that a row with each row's context is asked about."""
        if self.among is None:
            return 1.0
        return self.among * 1.0 if self.among_share is None else self.among_share

    @property
    def assumption(self) -> str:
        """What importance weighting rests on."""
        return "the logged propensities are right" if self.data.log.propensity else UNCONFOUNDED

    @cached_property
    def observed(self) -> TargetTable:
        """The part of the target policy whose actions the log shows in their contexts."""
        if self.data.log.propensity and not self.data.tabular:
            return self.target
        if self.among is None or self.among_share is None:
            return self.target.where(self.nuisance.supported)
        # Where only one action is asked about, the rows show its reward themselves, however rare they are.
        alone = self.data.totals(self.among & (self.among_share <= self.propensity)) > 0
        return self.target.where(self.nuisance.supported | alone)

    @property
    def supported(self) -> TargetTable:
        """The part of the target policy for which positivity holds. Logged propensities vouch for rare actions too."""
        return self.target if self.data.log.propensity else self.observed

    def completed(self, part: TargetTable) -> Array:
        """A whole policy: `part`, and the behaviour policy wherever that is short, so that nothing is valued at 0."""
        if not part.share_lost:
            return part.probabilities
        return np.asarray(part.probabilities + part.lost[:, None] * self.nuisance.propensities)

    @cached_property
    def evaluated(self) -> Array:
        """The policy that the weights stand for."""
        return self.completed(self.supported)

    @cached_property
    def ratios(self) -> Array:
        """Each row's probability under that policy over its propensity, reweighted to the rows asked about."""
        return self.ratios_of(self.evaluated)

    def ratios_of(self, policy: Array) -> Array:
        """The same for any policy."""
        return self.reweighted(self.data.at(policy) / self.propensity)

    def reweighted(self, weights: Array) -> Array:
        """Weights that stand for all rows, made to stand for those asked about."""
        return weights if self.among is None else np.asarray(weights * self.relevance / self.among.mean())

    @cached_property
    def effective_rows(self) -> float:
        """The effective size of the weights of single steps."""
        return effective_size(self.ratios if self.data.sequential else self.weights)

    @cached_property
    def uncapped(self) -> Array:
        """Each row's importance weight: the product of its episode's ratios so far."""
        return self.data.running_product(self.ratios)

    @cached_property
    def weights(self) -> Array:
        """The importance weights, under any cap."""
        return self.uncapped if self.cap is None else np.minimum(self.uncapped, self.cap)

    @cached_property
    def mean_ratio(self) -> float | None:
        """The mean ratio if it is clearly not 1, as it would be with positivity and right propensities."""
        terms = self.ratios if self.reward_weights is None else self.ratios * self.reward_weights
        if self.among is not None:
            terms = terms + 1 - self.among / self.among.mean()
        return mean_unless_one(terms, self._row_groups)

    @cached_property
    def mean_weight(self) -> float | None:
        """Likewise the mean weight of whole episodes, which falls short where the heavy ones are too rare to show."""
        if not self.data.sequential:
            return self.mean_ratio
        return mean_unless_one(self.data.at_end(self.uncapped), self.groups)

    @cached_property
    def balance(self) -> list[Difference]:
        """The standardised differences between the rows that follow the policy and the rows asked about."""
        data = self.data
        asked = np.ones(len(data.log)) if self.among is None else self.among
        followed = data.at(self.evaluated) * (self.relevance > 0)
        return differences(self.nuisance.features, data.context, asked, followed, self.ratios, self._row_groups)

    @property
    def _row_groups(self) -> Array | None:
        if self.groups is not None and self.data.sequential:
            return np.asarray(self.groups[self.data.episodes.episode])
        return self.groups
