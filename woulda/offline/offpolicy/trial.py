"""A policy set against a log: its importance weights, and how much of it the log supports."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.offpolicy.estimate import Comparison, Scored
from woulda.offline.offpolicy.estimators.learners import Additive, CellMeans
from woulda.offline.offpolicy.tabulation import Tabulation

LOGGED = "the logged propensities are right"
UNCONFOUNDED = "no confounder outside the context"
MOST_UNSUPPORTED = 0.05


@dataclass(frozen=True)
class Part:
    """A policy's `chances` of each logged action in each context. They sum to less than 1 where it does otherwise."""

    data: Tabulation
    chances: Array

    def where(self, kept: Array) -> "Part":
        """The part of it that lies in some cells."""
        return self if kept.all() else Part(self.data, self.chances * kept)

    @cached_property
    def lost(self) -> Array:
        """In each context, the probability that the policy leaves this part."""
        lost = 1 - (self.chances if self.chances.strides[0] else self.chances[:1]).sum(axis=1)
        return np.broadcast_to(lost * (lost > 1e-9), len(self.chances))

    @cached_property
    def share_lost(self) -> float:
        """The share of the logged decisions at which it does."""
        return float(self.data.sizes @ self.lost) / len(self.data.log) if self.lost.any() else 0.0


@dataclass(frozen=True)
class Trial:
    """`asked` is the policy, as far as it takes logged actions. `groups` numbers each episode's cluster."""

    data: Tabulation
    asked: Part
    discount: float = 1.0
    groups: Array | None = None
    cap: float | None = None
    given_range: tuple[float, float] | None = None
    seed: int = 0

    @cached_property
    def learner(self) -> CellMeans:
        """The model of rewards and of the logging policy."""
        return (CellMeans if self.data.tabular else Additive)(self.data)

    @cached_property
    def propensity(self) -> Array:
        """The probability of each row's action: as logged, or else estimated from the context."""
        logged = self.data.episodes.propensity
        return self.data.at(self.learner.propensities) if logged is None else logged

    @cached_property
    def reward_range(self) -> tuple[float, float]:
        """The least and the most that one step can pay: as given, or else as logged."""
        return self.given_range or (float(self.data.steps.reward.min()), float(self.data.steps.reward.max()))

    @cached_property
    def discounts(self) -> Array:
        """The discount on each row's reward."""
        return np.asarray((self.discount ** np.arange(self.data.episodes.lengths.max()))[self.data.steps.t])

    @cached_property
    def returns(self) -> Array:
        """Each episode's discounted return."""
        data = self.data
        return data.by_episode(
            self.discounts * data.steps.reward if data.sequential and self.discount < 1 else data.steps.reward
        )

    @cached_property
    def compare(self) -> Comparison:
        """Pairs estimates with the logged returns."""
        return Comparison(Scored.mean(self.returns), self.groups)

    @property
    def assumption(self) -> str:
        """What importance weighting rests on."""
        return LOGGED if self.data.log.propensity else UNCONFOUNDED

    @cached_property
    def seen(self) -> Part:
        """The part of the policy whose actions the log shows in their contexts."""
        if self.data.tabular:
            return self.asked.where(self.data.counts > 0)
        if self.data.log.propensity:
            return self.asked
        return self.asked.where(self.learner.propensities > 1 / len(self.data.log))

    @property
    def supported(self) -> Part:
        """The part of the policy that weighting can reach. Logged propensities vouch for rare actions too."""
        return self.asked if self.data.log.propensity else self.seen

    def mended(self, part: Part) -> Array:
        """A whole policy: `part`, and the logging policy wherever that is short, so that nothing is valued at 0."""
        return part.chances + part.lost[:, None] * self.learner.propensities if part.share_lost else part.chances

    @cached_property
    def target(self) -> Array:
        """The policy that the weights stand for."""
        return self.mended(self.supported)

    @cached_property
    def ratios(self) -> Array:
        """Each row's probability under the policy, over its probability under the logging policy."""
        ratios = self.data.at(self.target)
        ratios /= self.propensity
        return ratios

    @cached_property
    def uncapped(self) -> Array:
        """Each row's importance weight: the product of its episode's ratios so far."""
        return self.data.running_product(self.ratios)

    @cached_property
    def weights(self) -> Array:
        """The importance weights, capped if that was asked for."""
        return self.uncapped if self.cap is None else np.minimum(self.uncapped, self.cap)

    @cached_property
    def mean_ratio(self) -> float | None:
        """The mean ratio if it is clearly not 1, as it would be with full support and right propensities."""
        return self._mean_unless_one(self.ratios, self.data.by_episode)

    @cached_property
    def mean_weight(self) -> float | None:
        """Likewise the mean weight of whole episodes, which falls short where the heavy ones are too rare to show."""
        if not self.data.sequential:
            return self.mean_ratio
        return self._mean_unless_one(self.data.at_end(self.uncapped), lambda terms: terms)

    def _mean_unless_one(self, terms: Array, by_episode: Callable[[Array], Array]) -> float | None:
        mean = float(terms.mean())
        if self.groups is None:
            squares = float(terms @ terms) - len(terms) * mean**2
        else:
            squares = float(np.square(np.bincount(self.groups, by_episode(terms - mean))).sum())
        return mean if abs(mean - 1) > max(0.02, 4 * max(squares, 0) ** 0.5 / len(terms)) else None
