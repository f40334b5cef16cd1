"""The marginal sensitivity model: a hidden cause changes the odds of an action by at most a factor Λ. Tan (2006).

The worst case gives the most weight that Λ allows to the lowest 1/(1+Λ) of the outcomes, and the least to the rest.
For one step these are the sharp bounds of Dorn and Guo (2023); for several, with a confounder drawn afresh at each
step, the robust fitted Q evaluation of Bruns-Smith and Zhou (2023).
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.offline.offpolicy.estimate import Estimate, Scored, divide
from woulda.offline.offpolicy.estimators.fitted_q import Chain
from woulda.offline.offpolicy.trial import Trial

ODDS_RATIOS = (1.0, 1.25, 1.5, 2.0, 3.0, 4.0, 6.0, 10.0)
LARGEST_SEARCHED = 1000.0


class Ranking:
    """Outcomes sorted within strata, each with a mass, so that any quantile of every stratum is a quick look-up."""

    def __init__(self, outcomes: Array, stratum: Array, mass: Array) -> None:
        sizes = np.bincount(stratum)
        narrow = stratum.astype(np.min_scalar_type(len(sizes)))
        if len(sizes) < len(stratum) / 1000:  # sorting each stratum apart stays in the cache
            parts = np.split(np.argsort(narrow, kind="stable"), np.cumsum(sizes)[:-1])
            self.order = np.concatenate([rows[np.argsort(outcomes[rows], kind="stable")] for rows in parts])
        else:
            order = np.argsort(outcomes, kind="stable")
            self.order = order[np.argsort(narrow[order], kind="stable")]
        self.outcomes, self.stratum, self.mass = outcomes, stratum, mass
        self.cumulative = np.cumsum(mass[self.order])
        self.totals = np.bincount(stratum, mass)
        self.last = np.cumsum(sizes) - 1
        self.first, self.before = self.last + 1 - sizes, np.cumsum(self.totals) - self.totals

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
    """The doubly robust estimate, less the most that tilting each stratum's residuals can take from it."""

    def __init__(self, trial: Trial) -> None:
        data, means = trial.data, trial.learner.means
        self.trial, self.compare = trial, trial.compare
        self.residuals = data.steps.reward - data.at(means)
        self.centre = np.einsum("ca,ca->c", means, trial.target)[data.cell] + trial.ratios * self.residuals
        self.mass = trial.ratios * (1 - trial.propensity)
        self.ranking = Ranking(self.residuals, data.pair if data.tabular else data.steps.action, self.mass)

    def _shift(self, odds: float, sign: int) -> Array:
        """How far each row's tilt moves the estimate, up for `sign` 1 and down for -1, for each unit of its mass."""
        gap = self.residuals - self.ranking.quantile((odds if sign > 0 else 1) / (1 + odds))
        return np.asarray((np.maximum if sign > 0 else np.minimum)(gap * (odds - 1), gap * (1 / odds - 1)))

    def value(self, odds: float, sign: int) -> float:
        return float(self.centre.mean() + self.mass @ self._shift(odds, sign) / len(self.mass))

    def row(self, odds: float, assumption: str) -> Estimate:
        trial, sides = self.trial, []
        for sign in (-1, 1):
            shift = self._shift(odds, sign)
            side = Scored.mean(self.centre + self.mass * shift)
            if not trial.data.log.propensity:
                side = Scored(side.value, side.scores[:] - trial.learner.explained(trial.ratios * shift))
            sides.append(side)
        return self.compare.bounds("sensitivity", sides[0], sides[1], trial.ratios, assumption)


class _ManySteps:
    """Policy iteration for an adversary who reweights each state and action's transitions."""

    def __init__(self, trial: Trial) -> None:
        if not trial.data.tabular:
            raise WouldaError("Sensitivity over several steps needs states that repeat. Round the context's numbers.")
        self.chain = chain = Chain(trial, by_reward=True)
        self.compare, self.logged = chain.compare, chain.frequencies[chain.cell, chain.action]
        self.nominal, self.visits = chain.solve(chain.shares)

    def _worst(self, odds: float, sign: int) -> tuple[Array, Array, Array, Array]:
        """The states' values and visits, and for each transition, its stretch and its stratum's edge."""
        chain, values = self.chain, self.nominal
        for _ in range(100):
            ranking = Ranking(-sign * chain.outcomes(values), chain.pair, chain.sizes)
            stretch, before = 1 / odds + (odds - 1 / odds) * ranking.share_below(1 / (1 + odds)), values
            values, visits = chain.solve(chain.shares * (self.logged + (1 - self.logged) * stretch))
            if np.allclose(values, before, rtol=1e-9, atol=1e-9 * np.abs(values).max()):
                break
        return values, visits, stretch, -sign * ranking.quantile(1 / (1 + odds))

    def _scored(self, odds: float, sign: int) -> Scored:
        chain, (values, visits, stretch, edge) = self.chain, self._worst(odds, sign)
        beyond = chain.outcomes(values) - edge
        errors = chain.shares * chain.centred(edge + (self.logged + (1 - self.logged) * stretch) * beyond)
        # A row also raises its own action's propensity, which leaves the adversary less room there.
        by_action = chain.totals(chain.shares * beyond * (1 - stretch))
        moved = by_action - (by_action * chain.frequencies).sum(axis=1, keepdims=True)
        errors += divide(moved, chain.counts.sum(axis=1, keepdims=True))[chain.cell, chain.action]
        return chain.scored(values, visits[chain.cell] * (chain.sizes > 0), errors)

    def value(self, odds: float, sign: int) -> float:
        return float(self.chain.start @ self._worst(odds, sign)[0])

    def row(self, odds: float, assumption: str) -> Estimate:
        weights = self.chain.by_episode(self.visits[self.chain.cell] * self.chain.shares)
        sides = self._scored(odds, -1), self._scored(odds, 1)
        row = self.compare.bounds("sensitivity", *sides, weights, f"{assumption}, afresh at each step")
        return self.chain.checked(row, self.visits)


def sensitivity(trial: Trial, odds_ratios: Sequence[float] | None = None) -> list[Estimate]:
    """Bounds at each Λ. By default, at a range of them and at the `tipping-point`: the least Λ at which the bounds
    no longer say whether the policy beats the logged one.
    """
    model = _ManySteps(trial) if trial.data.sequential else _OneStep(trial)

    def row(odds: float) -> Estimate:
        found = model.row(odds, "a hidden cause changes an action's odds by at most the odds ratio")
        return dataclasses.replace(found, odds_ratio=float(odds))

    rows = [row(odds) for odds in odds_ratios or ODDS_RATIOS]
    if odds_ratios or rows[0].bound_low is None:
        return rows
    from scipy.optimize import brentq

    logged = model.compare.logged.value
    against = -1 if rows[0].bound_low > logged else 1

    def margin(log_odds: float) -> float:
        return against * (logged - model.value(math.exp(log_odds), against))

    if margin(math.log(LARGEST_SEARCHED)) > 0:
        note = f"The conclusion stands at every odds ratio up to {LARGEST_SEARCHED:g}."
        return [*rows, Estimate("tipping-point", reliable=rows[0].reliable, assumption=rows[0].assumption, note=note)]
    tipping = math.exp(brentq(margin, 0, math.log(LARGEST_SEARCHED), xtol=1e-6)) if margin(0) > 0 else 1.0
    return [*rows, dataclasses.replace(row(tipping), estimator="tipping-point")]
