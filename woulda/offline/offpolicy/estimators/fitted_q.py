"""Fitted Q evaluation, solved for its fixed point at once. Le, Voloshin and Yue (2019).

Its error comes from the influence function of Hao and others (2021): each temporal-difference error, weighted by how
often the policy would visit its state and action.
"""

from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.rows import first_rows
from woulda.errors import WouldaError
from woulda.offline.offpolicy.estimate import Comparison, Estimate, Scored, divide
from woulda.offline.offpolicy.estimators.learners import Additive
from woulda.offline.offpolicy.tabulation import UNSEEN
from woulda.offline.offpolicy.trial import MOST_UNSUPPORTED, UNCONFOUNDED, Trial

MARKOV = f"{UNCONFOUNDED}, and the context is the whole state"
MAX_COEFFICIENTS = 4_000
_MOST_FACTORISED = 200


class Endless(WouldaError):
    """The fitted process never ends and is not discounted."""

    def __init__(self) -> None:
        super().__init__("The policy may never end an episode, so its total reward has no limit. Give a discount.")


class Chain:
    """The logged transitions between finitely many states, with alike rows taken together.

    `kind` numbers each row's transition. Other arrays have an entry for each kind, such as `rewards`, their mean, and
    `sizes`, their number; a row whose next state is unseen counts for nothing. With `by_reward`, rows are alike only
    if they pay the same.
    """

    def __init__(self, trial: Trial, by_reward: bool = False) -> None:
        self.trial, data = trial, trial.data
        keys = [data.pair, data.steps.next_obs - UNSEEN, *[data.steps.reward] * by_reward]
        count, self.kind = columns.encode_rows(map(pl.Series, keys), len(data.log))
        rows, sizes = first_rows(self.kind, count), np.bincount(self.kind)
        self.cell, self.action, self.pair, self.after = (
            each[rows] for each in (data.cell, data.steps.action, data.pair, data.steps.next_obs)
        )
        self.rewards = data.steps.reward[rows] if by_reward else np.bincount(self.kind, data.steps.reward) / sizes
        self.sizes = sizes * (self.after != UNSEEN)
        self.counts = self.totals(1.0)
        self.frequencies = divide(self.counts, self.counts.sum(axis=1, keepdims=True))
        self.first = data.cell[data.episodes.starts]
        self.start = np.bincount(self.first, minlength=data.shape[0]) / len(self.first)
        self.seen = trial.asked.where(self.counts > 0)
        # Where the log is silent, the policy acts as the logger.
        self.shares = self._shares(self.seen.chances + self.seen.lost[:, None] * self.frequencies)

    def totals(self, terms: Array | float) -> Array:
        """The sum over the rows of each state and action."""
        shape = self.trial.data.shape
        return np.bincount(self.pair, terms * self.sizes, shape[0] * shape[1]).reshape(shape, order="F")

    def _shares(self, policy: Array) -> Array:
        """A row's probability under a policy, given its state."""
        return np.asarray(divide(policy, self.counts)[self.cell, self.action] * (self.sizes > 0))

    @cached_property
    def compare(self) -> Comparison:
        """Pairs estimates with the logging policy's value, which is fitted too if episodes were cut off."""
        if not len(self.trial.data.episodes.cut_off):
            return self.trial.compare
        shares = self._shares(self.frequencies)
        values, visits = self.solve(shares)
        errors = self.outcomes(values) - values[self.cell]
        return Comparison(self.scored(values, visits[self.cell] * shares, errors), self.trial.groups)

    def moves(self, weights: Array | float, origin: Array, origins: int) -> Any:
        """The rows' weights, summed by `origin` and next state, as a sparse matrix."""
        from scipy import sparse

        totals = weights * self.sizes
        on = np.flatnonzero((self.after >= 0) & (totals != 0))
        return sparse.csr_array((totals[on], (origin[on], self.after[on])), shape=(origins, len(self.counts)))

    def solve(self, shares: Array) -> tuple[Array, Array]:
        """Each state's value and discounted number of visits, when rows follow their states with these shares."""
        from scipy.sparse import eye_array
        from scipy.sparse.linalg import bicgstab, splu

        states = len(self.counts)
        system = eye_array(states) - self.trial.discount * (1 - 1e-13) * self.moves(shares, self.cell, states)
        rewards = self.totals(shares * self.rewards).sum(axis=1)
        solved, triangular = None, bool(self.trial.data.horizon)
        if states > _MOST_FACTORISED and not triangular:  # factors fill in, so try iterating first
            tries = [bicgstab(a, b, rtol=1e-10, maxiter=1000) for a, b in ((system, rewards), (system.T, self.start))]
            solved = None if any(failed for _, failed in tries) else [solution for solution, _ in tries]
        if solved is None:
            factors = splu(system.tocsc(), "NATURAL" if triangular else "COLAMD")
            solved = [factors.solve(rewards), factors.solve(self.start, trans="T")]
        if solved[1].sum() > 1e8:
            raise Endless
        return solved[0], np.maximum(solved[1], 0)

    def outcomes(self, values: Array) -> Array:
        """The reward plus the discounted value of the next state."""
        return np.asarray(self.rewards + self.trial.discount * np.append(values, [0.0, 0.0])[self.after])

    def centred(self, outcomes: Array) -> Array:
        """Outcomes less the mean for their state and action."""
        return np.asarray(outcomes - divide(self.totals(outcomes), self.counts)[self.cell, self.action])

    def scored(self, values: Array, weights: Array, errors: Array) -> Scored:
        """The value of the first state, given each kind's weight and its error at its mean reward."""
        data, first = self.trial.data, values[self.first]
        terms = (errors - self.rewards).take(self.kind)
        terms += data.steps.reward
        terms *= weights.take(self.kind)
        return Scored(float(first.mean()), first + len(first) * data.by_episode(terms))

    def by_episode(self, weights: Array) -> Array:
        """The sum of each episode's weights."""
        return self.trial.data.by_episode(weights.take(self.kind))

    def checked(self, row: Estimate, visits: Array) -> Estimate:
        """The row, allowing for the chance that the policy goes where the log has no transition."""
        share, data = min(float(visits @ self.seen.lost), 1.0), self.trial.data
        if share > MOST_UNSUPPORTED:
            note = f"Unsupported: with probability about {share:.0%} the policy takes a step that was never logged."
            return Estimate(row.estimator, odds_ratio=row.odds_ratio, assumption=row.assumption, note=note)
        steps = float(visits.sum())
        row = row.widened(share * steps * float(np.ptp(self.trial.reward_range)))
        if unseen := len(data.log) - self.sizes.sum():
            row = row.noted(f"The last steps of {unseen:,} cut-off episodes show no next state (next_NAME columns).")
        return (
            row.noted(f"It uses {self.sizes.sum():,} of {len(data.log):,} transitions.")
            if len(data.episodes.cut_off)
            else row
        )


def fitted_q(trial: Trial) -> Estimate:
    """The policy's value under Q(state, action) fitted to the logged transitions. A cut-off is not an ending."""
    try:
        return _tabular(Chain(trial)) if trial.data.tabular else _linear(trial)
    except Endless as error:
        return Estimate("fitted-q", assumption=MARKOV, note=str(error))


def _tabular(chain: Chain) -> Estimate:
    values, visits = chain.solve(chain.shares)
    weights = visits[chain.cell] * chain.shares
    found = chain.scored(values, weights, chain.centred(chain.outcomes(values)))
    return chain.checked(chain.compare.point("fitted-q", found, chain.by_episode(weights), MARKOV), visits)


def _linear(trial: Trial) -> Estimate:
    data = trial.data
    found, weights = _least_squares(trial, trial.target)
    compare = trial.compare
    if len(data.episodes.cut_off):
        compare = Comparison(_least_squares(trial, trial.learner.propensities)[0], trial.groups)
    return compare.point("fitted-q", found, data.by_episode(weights), f"{MARKOV}, and Q is additive in it")


def _least_squares(trial: Trial, policy: Array) -> tuple[Scored, Array]:
    """With a linear model, the fixed point is that of LSTD-Q. Lagoudakis and Parr (2003)."""
    assert isinstance(trial.learner, Additive)
    data, learner = trial.data, trial.learner
    actions, width = data.shape[1], len(learner.features)
    if actions * width > MAX_COEFFICIENTS:
        raise WouldaError(f"Fitted Q would need {actions * width:,} coefficients. Name fewer context columns.")
    if len(data.episodes.cut_off) == data.episodes.count and trial.discount == 1:
        raise Endless
    usable, onward = data.steps.next_obs != UNSEEN, trial.discount * (data.steps.next_obs >= 0)
    system, rewards = np.zeros((actions, width, actions, width)), np.zeros((actions, width))
    for action, rows, here in learner.by_action(np.flatnonzero(usable)):
        there = learner.features.take(data.steps.next_obs[rows], axis=1).astype(float)
        for following, chance in enumerate(policy[data.steps.next_obs[rows]].T * onward[rows]):
            system[action, :, following] -= (here * chance) @ there.T
        system[action, :, action] += here @ here.T
        rewards[action] += here @ data.steps.reward[rows]
    first, square = data.cell[data.episodes.starts], system.reshape(rewards.size, -1)
    square += np.diag(np.tile(learner.ridge, actions))
    start = learner.project(policy * np.bincount(first, minlength=len(policy))[:, None])
    q, visits = (
        learner.predict(np.linalg.solve(matrix, right.ravel()).reshape(rewards.shape))
        for matrix, right in ((square, rewards), (square.T, start))
    )
    values, weights = (q * policy).sum(axis=1), data.at(visits) * usable
    errors = data.steps.reward + onward * values[data.steps.next_obs] - data.at(q)
    return Scored(float(values[first].mean()), values[first] + data.by_episode(weights * errors)), weights
