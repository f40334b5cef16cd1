"""A target policy set against a log: its importance weights, and how much of it the log supports."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.offpolicy.estimate import Comparison, Scored
from woulda.offline.offpolicy.nuisance import Additive, CellMeans
from woulda.offline.offpolicy.tabulation import Tabulation, is_one_row

UNCONFOUNDED = "no confounder outside the context"


@dataclass(frozen=True)
class TargetTable:
    """The target policy's probability of each logged action in each context, or some part of that.

    A row sums to less than 1 where the policy takes other actions.
    """

    data: Tabulation
    probabilities: Array

    def where(self, kept: Array) -> "TargetTable":
        """The part of it that lies in some cells."""
        return self if kept.all() else TargetTable(self.data, self.probabilities * kept)

    @cached_property
    def lost(self) -> Array:
        """In each context, the probability that the policy takes an action outside the table."""
        distinct = self.probabilities[:1] if is_one_row(self.probabilities) else self.probabilities
        lost = 1 - distinct.sum(axis=1)
        return np.broadcast_to(np.where(lost > 1e-9, lost, 0), len(self.probabilities))

    @cached_property
    def share_lost(self) -> float:
        """The share of the logged decisions at which it does."""
        return float(self.data.sizes @ self.lost) / len(self.data.log) if self.lost.any() else 0.0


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
        seed: That of the folds and of resampling.
    """

    data: Tabulation
    target: TargetTable
    discount: float = 1.0
    groups: Array | None = None
    cap: float | None = None
    given_range: tuple[float, float] | None = None
    seed: int = 0

    @cached_property
    def nuisance(self) -> CellMeans:
        """The models of the reward and of the behaviour policy."""
        return CellMeans(self.data) if self.data.tabular else Additive(self.data)

    @cached_property
    def propensity(self) -> Array:
        """The probability of each row's action: as logged, or else estimated from the context."""
        logged = self.data.episodes.propensity
        return self.data.at(self.nuisance.propensities) if logged is None else logged

    @cached_property
    def reward_range(self) -> tuple[float, float]:
        """The least and the most that one step can pay: as given, or else as logged."""
        return self.given_range or (float(self.data.steps.reward.min()), float(self.data.steps.reward.max()))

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
        return Comparison(Scored.mean(self.returns), self.groups)

    @property
    def assumption(self) -> str:
        """What importance weighting rests on."""
        return "the logged propensities are right" if self.data.log.propensity else UNCONFOUNDED

    @cached_property
    def observed(self) -> TargetTable:
        """The part of the target policy whose actions the log shows in their contexts."""
        if self.data.tabular:
            return self.target.where(self.data.counts > 0)
        if self.data.log.propensity:
            return self.target
        return self.target.where(self.nuisance.propensities > 1 / len(self.data.log))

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
        """Each row's probability under that policy, over its probability under the behaviour policy."""
        return np.asarray(self.data.at(self.evaluated) / self.propensity)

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
        groups = self.groups
        if groups is not None and self.data.sequential:
            groups = groups[self.data.episodes.episode]
        return _mean_unless_one(self.ratios, groups)

    @cached_property
    def mean_weight(self) -> float | None:
        """Likewise the mean weight of whole episodes, which falls short where the heavy ones are too rare to show."""
        if not self.data.sequential:
            return self.mean_ratio
        return _mean_unless_one(self.data.at_end(self.uncapped), self.groups)


def _mean_unless_one(terms: Array, groups: Array | None) -> float | None:
    mean = float(terms.mean())
    if abs(mean - 1) <= 0.02:
        return None
    deviations = terms - mean if groups is None else np.bincount(groups, terms - mean)
    stderr = np.sqrt(deviations @ deviations) / len(terms)
    return mean if abs(mean - 1) > 4 * stderr else None
