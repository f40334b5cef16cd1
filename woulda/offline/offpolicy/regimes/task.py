"""A regime set against a log: its weights, how much of it the log supports, and its iterated expectations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.estimation import POSITIVITY_TOLERANCE, effective_size, mean_unless_one
from woulda.offline.offpolicy.estimate import Comparison, Scored, rests_on_few
from woulda.offline.offpolicy.nuisance import LearnedModels
from woulda.offline.offpolicy.overlap import failed_checks, positivity_violation
from woulda.offline.offpolicy.scores import gaps
from woulda.offline.offpolicy.task import OffPolicyTask

UNCONFOUNDED_IN_TURN = "no confounder of a decision outside its history"


class RegimeStep(NamedTuple):
    """One decision of a regime.

    Attributes:
        task: Its rule, with the history as the context, among the rows that have followed the regime so far.
        supported: The same, without the actions that the log shows are not taken.
        before: Each row's importance weight, by the decisions before it.
        after: The same, with this one.
    """

    task: OffPolicyTask
    supported: OffPolicyTask
    before: Array
    after: Array

    @property
    def name(self) -> str:
        """The decision's column."""
        return self.task.data.log.action

    @property
    def share_lost(self) -> float:
        """The chance that the regime comes to this decision, and takes an action that the log does not support."""
        lost = self.supported.supported.lost
        return float(self.before @ lost[self.task.data.context] / self.before.sum()) if lost.any() else 0.0


class Iterated(NamedTuple):
    """Expectations of the reward, from the last decision back to the first.

    Attributes:
        value: Their mean at the first: the g-formula.
        robust: That, corrected by each decision's weighted errors.
        unresolved: The bias that the learners may have left.
    """

    value: float
    robust: Scored
    unresolved: float


@dataclass(frozen=True)
class RegimeTask:
    """What every estimator of a regime is given.

    Attributes:
        tasks: For each decision that the regime sets, its rule with the history as the context.
        rewards: Each row's.
        compare: Pairs estimates with those.
        reward_range: The least and the most that a row can pay.
        range_assumed: That, in words.
        cap: The largest importance weight allowed.
        confounding: Why the graph allows no adjustment, if it does not.
        unconfounded: How many of the decisions come before the first at which it does not.
    """

    tasks: Sequence[OffPolicyTask]
    rewards: Array
    compare: Comparison
    reward_range: tuple[float, float]
    range_assumed: str
    cap: float | None
    confounding: str = ""
    unconfounded: int = 0

    @cached_property
    def turns(self) -> list[RegimeStep]:
        """The decisions, for as long as any row follows the regime."""
        found = []
        weights = np.ones(len(self.rewards))
        for task in self.tasks:
            if not weights.any():
                break
            task = task.asking(task.target, None if weights.all() else weights > 0)
            supported = _without_gaps(task)
            ratios = task.data.at(supported.evaluated) / task.propensity
            found.append(RegimeStep(task, supported, weights, weights * ratios))
            weights = found[-1].after
        return found

    @property
    def uncapped(self) -> Array:
        """Each row's importance weight: the product of its decisions' ratios."""
        return self.turns[-1].after if self.turns else np.ones(len(self.rewards))

    @cached_property
    def weights(self) -> Array:
        """Those, under any cap."""
        return self._capped(self.uncapped)

    @cached_property
    def agreement(self) -> Array:
        """The chance that the regime takes all of each row's actions."""
        agreement = np.ones(len(self.rewards))
        for task in self.tasks:
            agreement *= task.data.at(task.target.probabilities)
        return agreement

    @property
    def has_propensities(self) -> bool:
        """Whether every decision's were logged."""
        return bool(self.tasks) and all(task.data.log.propensity for task in self.tasks)

    @property
    def assumption(self) -> str:
        """What weighting rests on."""
        return "the logged propensities are right" if self.has_propensities else UNCONFOUNDED_IN_TURN

    @cached_property
    def share_lost(self) -> float:
        """At most this share of the regime's episodes meet an action that the log does not support."""
        return min(sum(turn.share_lost for turn in self.turns), 1.0)

    @cached_property
    def violation(self) -> str:
        """Why weighting and regression have nothing to go on, if that is so."""
        if self.confounding:
            return self.confounding
        if self.share_lost > POSITIVITY_TOLERANCE:
            worst = max(self.turns, key=lambda turn: turn.share_lost)
            if worst.task.target.share_lost > POSITIVITY_TOLERANCE:
                return f"At {worst.name}: {positivity_violation(worst.task)}"
            return (
                f"Unsupported: in up to {self.share_lost:.0%} of its episodes, the policy takes an action never logged "
                f"after that history, most often at {worst.name}."
            )
        return "" if self.uncapped.any() else "Unsupported: no logged row follows the policy at every decision."

    @cached_property
    def failed_checks(self) -> str:
        """Why the weights cannot be trusted although the log shows the regime's actions, if that is so."""
        for turn in self.turns:
            if reason := failed_checks(turn.supported):
                return f"At {turn.name}: {reason}"
        weights = self.uncapped
        if (mean := mean_unless_one(weights, self.compare.groups)) is not None:
            return f"Unreliable: the weights of whole episodes average {mean:.3g}, not 1. Overlap is poor."
        rows = int(np.count_nonzero(weights))
        if rests_on_few(effective_size(self.weights), rows):
            return (
                f"Overlap is poor: {rows:,} rows follow the policy, but a few of them stand for nearly all the others."
            )
        return ""

    @cached_property
    def iterated(self) -> Iterated:
        """Bang and Robins (2005), "Doubly Robust Estimation in Missing Data and Causal Inference Models"."""
        expected = held_out = self.rewards
        corrections = np.zeros(len(self.rewards))
        unresolved = 0.0
        for turn in reversed(self.turns):
            policy = turn.supported.evaluated
            models = turn.task.nuisance
            if not np.array_equal(expected, turn.task.data.steps.reward):
                models = models.predicting(expected)
            taken, followed = models.cross_fitted(policy)
            corrections += self._capped(turn.after) * (held_out - taken)
            held_out = followed
            _, expected = models.fitted(policy)
            if isinstance(models, LearnedModels) and not self.has_propensities and (rough := models.unresolved(policy)):
                unresolved += abs(float(np.mean(turn.before * rough[1] - turn.after * rough[0])))
        robust = Scored.mean(held_out + corrections)
        value = float(expected.mean())
        if not (self.cap or any(_is_modelled(task) for task in self.tasks)):
            # Weights from the same cells cancel any outcome model, so the folds would only add noise to the value.
            robust = Scored(value, robust.scores)
        return Iterated(value, robust, unresolved)

    def _capped(self, weights: Array) -> Array:
        return weights if self.cap is None else np.minimum(weights, self.cap)


def _is_modelled(task: OffPolicyTask) -> bool:
    return bool(task.data.log.propensity) or isinstance(task.nuisance, LearnedModels)


def _without_gaps(task: OffPolicyTask) -> OffPolicyTask:
    """Logged propensities vouch for an action that is missing by chance, but not for one that a rule bars."""
    data = task.data
    if not data.log.propensity or data.counts.all():
        return task
    kept = np.ones(data.shape, bool, order="F")
    row, action = np.nonzero(gaps(task))
    kept[data.context[row], action] = False
    return task.asking(task.target.where(kept | (data.counts > 0)), task.among)
