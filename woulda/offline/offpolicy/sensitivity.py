"""The marginal sensitivity model: a hidden cause changes the odds of an action by at most a factor Λ. Tan (2006).

The worst case gives the most weight that Λ allows to the lowest 1/(1+Λ) of the outcomes, and the least to the rest.
For one step these are the sharp bounds of Dorn and Guo (2023); for several, with a confounder drawn afresh at each
step, the robust fitted Q evaluation of Bruns-Smith and Zhou (2023). A `sign` is -1 for the lower bound and 1 for the
upper.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.offline.estimation import divide
from woulda.offline.offpolicy.estimate import Estimate, Scored, paired_by
from woulda.offline.offpolicy.fqe import LoggedTransitions
from woulda.offline.offpolicy.question import Question
from woulda.offline.offpolicy.task import OffPolicyTask

_ASSUMPTION = "a hidden cause changes an action's odds by at most the odds ratio"
_ODDS_RATIOS = (1.0, 1.25, 1.5, 2.0, 3.0, 4.0, 6.0, 10.0)
_LARGEST_SEARCHED = 1000.0


def sensitivity_bounds(question: Question, odds_ratios: Sequence[float]) -> list[Estimate]:
    """Bounds at each Λ. With none given, at a range of them and at the `tipping-point`: the least Λ at which the
    bounds do not say whether the target policy beats the one that it is set against.
    """
    from scipy.optimize import brentq

    models = [_ManySteps(task) if task.data.sequential else _OneStep(task, question.common) for task in question.tasks]
    model, *others = models

    def row(odds: float) -> Estimate:
        def bounds(task: OffPolicyTask) -> Estimate:
            return replace(models[task is not question.task].row(odds), odds_ratio=float(odds))

        return question.answer(bounds)

    def difference(odds: float, sign: int) -> float:
        other = others[0].value(odds, -sign) if others else model.compare.behaviour.value
        return model.value(odds, sign) - other

    rows = [row(odds) for odds in odds_ratios or _ODDS_RATIOS]
    nominal = rows[0]
    if odds_ratios or nominal.difference_bound_low is None:
        return rows
    towards_zero = -1 if nominal.difference_bound_low > 0 else 1

    def margin(log_odds: float) -> float:
        return -towards_zero * difference(math.exp(log_odds), towards_zero)

    if margin(math.log(_LARGEST_SEARCHED)) > 0:
        note = f"The conclusion stands at every odds ratio up to {_LARGEST_SEARCHED:g}."
        return [*rows, Estimate("tipping-point", reliable=nominal.reliable, assumption=nominal.assumption, note=note)]
    tipping = math.exp(brentq(margin, 0, math.log(_LARGEST_SEARCHED), xtol=1e-6)) if margin(0) > 0 else 1.0
    return [*rows, replace(row(tipping), estimator="tipping-point")]


class _Quantiles:
    """Outcomes sorted within strata, each with a mass, so that any quantile of every stratum is a quick look-up."""

    def __init__(self, outcomes: Array, stratum: Array, mass: Array) -> None:
        self.outcomes = outcomes
        self.stratum = stratum
        self.mass = mass
        sizes = np.bincount(stratum)
        by_outcome = np.argsort(outcomes, kind="stable")
        narrow = stratum.astype(np.min_scalar_type(len(sizes)))  # NumPy sorts small whole numbers much faster.
        self.order = by_outcome[np.argsort(narrow[by_outcome], kind="stable")]
        self.cumulative = np.cumsum(mass[self.order])
        self.totals = np.bincount(stratum, mass)
        self.before = np.cumsum(self.totals) - self.totals
        self.last = np.cumsum(sizes) - 1
        self.first = self.last + 1 - sizes

    def quantile(self, level: float) -> Array:
        """For each row, that quantile of its stratum."""
        place = np.clip(np.searchsorted(self.cumulative, self.before + level * self.totals), self.first, self.last)
        return np.asarray(self.outcomes[self.order[place]][self.stratum])

    def share_below(self, level: float) -> Array:
        """How much of each row lies in that lowest part of its stratum: 1, 0, or a fraction at the edge."""
        through = np.empty(len(self.mass))
        through[self.order] = self.cumulative
        room = (self.before + level * self.totals)[self.stratum] - (through - self.mass)
        return np.asarray(np.clip(room / np.where(self.mass > 0, self.mass, 1), 0, 1))


class _OneStep:
    """The doubly robust estimate, less the most that tilting each stratum's residuals can take from it.

    Tilting the part of the policy that it has in `common` with another does nothing to their difference.
    """

    def __init__(self, task: OffPolicyTask, common: Array | None) -> None:
        self.task = task
        self.compare = task.compare
        taken, self.followed = task.nuisance.fitted(task.evaluated)
        self.residuals = task.data.steps.reward - taken
        self.nominal = task.mean(self.followed, task.ratios * self.residuals).value
        self.whole = _Tilt(task, task.evaluated, self.residuals)
        self.own = self.whole
        if common is not None and common.any():
            self.own = _Tilt(task, np.maximum(task.evaluated - common, 0), self.residuals)

    def value(self, odds: float, sign: int) -> float:
        return float(self.nominal + self.own.mass @ self.own.shift(odds, sign) / len(self.residuals))

    def row(self, odds: float) -> Estimate:
        lower, upper = (self._scored(self.whole, odds, sign) for sign in (-1, 1))
        row = self.compare.bounds("sensitivity", lower, upper, self.task.ratios, _ASSUMPTION)
        if self.own is self.whole:
            return row
        return paired_by(row, self._scored(self.own, odds, -1), self._scored(self.own, odds, 1))

    def _scored(self, tilt: "_Tilt", odds: float, sign: int) -> Scored:
        task = self.task
        data = task.data
        shift = tilt.shift(odds, sign)
        if data.log.propensity or not data.tabular:
            return task.mean(self.followed, task.ratios * self.residuals + tilt.mass * shift)
        # Estimated propensities make a cell's mass the count of the rows that lack its action.
        means = divide(data.totals(shift), data.counts)
        shifts = tilt.policy * means
        lacking = shifts.sum(axis=1)[data.context] - data.at(shifts)
        return task.mean(self.followed + lacking, task.ratios * self.residuals + tilt.mass * (shift - data.at(means)))


class _Tilt:
    """What a hidden cause can do to part of a policy. A row's `mass` is that of the unseen rewards it stands for."""

    def __init__(self, task: OffPolicyTask, policy: Array, residuals: Array) -> None:
        data = task.data
        self.policy = policy
        self.residuals = residuals
        seen = data.at(policy) if task.among is None else data.at(policy) * task.among / task.among.mean()
        self.mass = np.maximum(task.ratios_of(policy) - seen, 0)
        self.quantiles = _Quantiles(residuals, data.pair if data.tabular else data.steps.action, self.mass)

    def shift(self, odds: float, sign: int) -> Array:
        """How far each row's tilt moves the estimate, for each unit of its mass."""
        gap = self.residuals - self.quantiles.quantile((odds if sign > 0 else 1) / (1 + odds))
        further = np.maximum if sign > 0 else np.minimum
        return np.asarray(further(gap * (odds - 1), gap * (1 / odds - 1)))


class _WorstCase(NamedTuple):
    """What the adversary does to each transition, and the states' values under that."""

    values: Array
    stretch: Array  # the factor on its probability, among those who would have taken another action
    weight: Array  # the factor among all
    edge: Array  # the outcome at which the stretch of its state and action changes


class _ManySteps:
    """Policy iteration for an adversary who reweights each state and action's transitions."""

    def __init__(self, task: OffPolicyTask) -> None:
        if not task.data.tabular:
            raise WouldaError("Sensitivity over several steps needs states that repeat. Round the context's numbers.")
        self.mdp = LoggedTransitions(task, by_reward=True)
        self.compare = self.mdp.compare
        self.propensity = self.mdp.at(self.mdp.behaviour)
        self.visits = self.mdp.visits(self.mdp.shares)
        self.nominal = self.mdp.values(self.mdp.shares)

    def value(self, odds: float, sign: int) -> float:
        return float(self.mdp.start @ self._worst_case(odds, sign).values)

    def row(self, odds: float) -> Estimate:
        mdp = self.mdp
        weights = mdp.by_episode(self.visits[mdp.state] * mdp.shares)
        lower = self._scored(odds, -1)
        upper = self._scored(odds, 1)
        row = self.compare.bounds("sensitivity", lower, upper, weights, f"{_ASSUMPTION}, afresh at each step")
        return mdp.allowing_for_gaps(row, self.visits)

    def _scored(self, odds: float, sign: int) -> Scored:
        mdp = self.mdp
        worst = self._worst_case(odds, sign)
        beyond = mdp.outcomes(worst.values) - worst.edge
        errors = mdp.shares * mdp.centred(worst.edge + worst.weight * beyond)
        # A row also raises its own action's propensity, which leaves the adversary less room there.
        by_action = mdp.totals(mdp.shares * beyond * (1 - worst.stretch))
        moved = by_action - (by_action * mdp.behaviour).sum(axis=1, keepdims=True)
        errors += mdp.at(divide(moved, mdp.counts.sum(axis=1, keepdims=True)))
        visits = mdp.visits(mdp.shares * worst.weight)
        return mdp.scored(worst.values, np.where(mdp.sizes > 0, visits[mdp.state], 0), errors)

    def _worst_case(self, odds: float, sign: int) -> _WorstCase:
        mdp = self.mdp
        values = self.nominal
        for _ in range(100):
            before = values
            quantiles = _Quantiles(-sign * mdp.outcomes(values), mdp.pair, mdp.sizes)
            stretch = 1 / odds + (odds - 1 / odds) * quantiles.share_below(1 / (1 + odds))
            weight = self.propensity + (1 - self.propensity) * stretch
            values = mdp.values(mdp.shares * weight)
            if np.allclose(values, before, rtol=1e-9, atol=1e-9 * np.abs(values).max()):
                break
        return _WorstCase(values, stretch, weight, edge=-sign * quantiles.quantile(1 / (1 + odds)))
