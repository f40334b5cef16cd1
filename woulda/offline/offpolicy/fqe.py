"""Fitted Q evaluation (FQE), solved for its fixed point at once. Le, Voloshin and Yue (2019).

Its error comes from the influence function of Hao and others (2021): each temporal-difference error, weighted by how
often the target policy would visit its state and action.
"""

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda._base.rows import first_rows
from woulda.errors import WouldaError
from woulda.offline.estimation import POSITIVITY_TOLERANCE, divide
from woulda.offline.offpolicy.estimate import Comparison, Estimate, Scored, noted, widened
from woulda.offline.offpolicy.nuisance import LearnedModels
from woulda.offline.offpolicy.task import UNCONFOUNDED, OffPolicyTask

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MARKOV = f"{UNCONFOUNDED}, and the context is the whole state"
_ALMOST_ONE = 1 - 1e-13  # A discount that keeps the equations solvable where an episode never ends.
_ENDLESS_STEPS = 1e8
_SHORT_HORIZON = 100  # Up to this, backward induction is faster than solving the equations.
_BLOCK_ROWS = 8192
_RIDGE = 0.1
_CANCELLING = 0.5  # the share of the positive weights that negative ones may cancel
_CANCELLING_IF_LONGER = 0.2
_NUMBERS_A_PAIR = 8  # of coefficients, while they are solved for


class EndlessEpisodes(WouldaError):
    """The fitted process never ends and is not discounted."""

    def __init__(self) -> None:
        super().__init__("The policy may never end an episode, so its total reward has no limit. Give a discount.")


class LoggedTransitions:
    """The empirical MDP: the logged transitions between finitely many states, with alike rows taken together.

    With `by_reward`, rows are alike only if they pay the same.

    Attributes:
        kind: The number of each row's transition. Arrays that are not tables have an entry for each.
        rewards: The mean reward of its rows.
        sizes: The number of its rows. One that does not show what followed counts for nothing.
        shares: The probability of one of its rows under the target policy, given the state.
        counts: The table of those numbers by state and action.
        behaviour: The table of the behaviour policy's probabilities.
        first: The first state of each episode.
        start: The distribution of the first state.
    """

    def __init__(self, task: OffPolicyTask, by_reward: bool = False) -> None:
        self.task = task
        data = task.data
        steps = data.steps
        keys = [data.pair, steps.terminated.astype(np.uint8), data.has_next.astype(np.uint8), steps.next_obs]
        if by_reward:
            keys.append(steps.reward)
        count, self.kind = columns.encode_rows(map(pl.Series, keys), len(data.log))
        rows = first_rows(self.kind, count)
        self.state = data.context[rows]
        self.action = steps.action[rows]
        self.pair = data.pair[rows]
        self.next_state = steps.next_obs[rows]
        self.has_next = data.has_next[rows]
        sizes = np.bincount(self.kind)
        self.rewards = steps.reward[rows] if by_reward else np.bincount(self.kind, steps.reward) / sizes
        self.sizes = np.where(data.complete[rows], sizes, 0)
        self.counts = self.totals(1.0)
        self.behaviour = divide(self.counts, self.counts.sum(axis=1, keepdims=True))
        self.first = data.context[data.episodes.starts]
        self.start = np.bincount(self.first, minlength=len(self.counts)) / len(self.first)
        self._supported = task.target.where(self.counts > 0)
        # Where the log is silent, the target policy acts as the behaviour policy.
        self.shares = self._shares(self._supported.probabilities + self._supported.lost[:, None] * self.behaviour)

    def totals(self, terms: Array | float) -> Array:
        """The sum over the rows of each state and action."""
        states, actions = self.task.data.shape
        return np.bincount(self.pair, terms * self.sizes, states * actions).reshape(states, actions, order="F")

    def at(self, table: Array) -> Array:
        """Each transition's entry in a table."""
        return np.asarray(table[self.state, self.action])

    @cached_property
    def compare(self) -> Comparison:
        """Pairs estimates with the behaviour policy's value, which is fitted too if episodes were cut off."""
        if not self.task.data.has_cut_offs:
            return self.task.compare
        shares = self._shares(self.behaviour)
        weights = self.visits(shares)[self.state] * shares
        values = self.values(shares)
        return Comparison(self.scored(values, weights, self.outcomes(values) - values[self.state]), self.task.groups)

    def moves(self, weights: Array | float, origin: Array, origins: int) -> "csr_array":
        """The rows' weights, summed by `origin` and next state."""
        from scipy import sparse

        totals = weights * self.sizes
        on = np.flatnonzero(self.has_next & (totals != 0))
        return sparse.csr_array((totals[on], (origin[on], self.next_state[on])), shape=(origins, len(self.counts)))

    def values(self, shares: Array) -> Array:
        """Each state's value, when rows follow their states with these shares."""
        rewards = self.totals(shares * self.rewards).sum(axis=1)
        return self._discounted_sum(rewards, self.moves(shares, self.state, len(self.counts)))

    def visits(self, shares: Array) -> Array:
        """Each state's discounted number of visits, which is its value in the reversed chain that pays `start`."""
        visits = self._discounted_sum(self.start, self.moves(shares, self.state, len(self.counts)).T)
        if visits.sum() > _ENDLESS_STEPS:
            raise EndlessEpisodes
        return np.asarray(np.maximum(visits, 0))

    def outcomes(self, values: Array) -> Array:
        """The reward plus the discounted value of the next state."""
        return np.asarray(self.rewards + self.task.discount * np.where(self.has_next, values[self.next_state], 0))

    def centred(self, outcomes: Array) -> Array:
        """Outcomes less the mean for their state and action."""
        return np.asarray(outcomes - self.at(divide(self.totals(outcomes), self.counts)))

    def scored(self, values: Array, weights: Array, errors: Array) -> Scored:
        """The value of the first state, given each transition's weight and its error at its mean reward."""
        data = self.task.data
        first = values[self.first]
        terms = weights[self.kind] * ((errors - self.rewards)[self.kind] + data.steps.reward)
        return Scored(float(first.mean()), first + len(first) * data.by_episode(terms))

    def by_episode(self, weights: Array) -> Array:
        """The sum of each episode's weights."""
        return self.task.data.by_episode(weights[self.kind])

    def allowing_for_gaps(self, row: Estimate, visits: Array) -> Estimate:
        """The row, allowing for the probability that the target policy goes where the log has no transition."""
        data = self.task.data
        share = min(float(visits @ self._supported.lost), 1.0)
        if share > POSITIVITY_TOLERANCE:
            note = f"Unsupported: with probability about {share:.0%} the policy takes a step that was never logged."
            return Estimate(row.estimator, odds_ratio=row.odds_ratio, assumption=row.assumption, note=note)
        row = widened(row, share * float(visits.sum()) * self.task.reward_span)
        used = self.sizes.sum()
        if used < len(data.log):
            unused = len(data.log) - used
            row = noted(row, f"The last steps of {unused:,} cut-off episodes show no next state (next_NAME columns).")
        if data.has_cut_offs:
            row = noted(row, f"It uses {used:,} of {len(data.log):,} transitions.")
        return row

    def _shares(self, policy: Array) -> Array:
        """A row's probability under a policy, given its state."""
        return np.where(self.sizes > 0, self.at(divide(policy, self.counts)), 0)

    def _discounted_sum(self, rewards: Array, moves: "csr_array") -> Array:
        """The values of a Markov reward process, which is an MDP with one action."""
        from scipy import sparse

        from woulda.envs.truth import dynamic

        same_state = sparse.eye_array(len(rewards), format="csr")
        process = dynamic.MDP(rewards[:, None], moves, same_state, self.task.discount * _ALMOST_ONE)
        horizon = self.task.data.horizon
        if horizon and horizon <= _SHORT_HORIZON:
            return dynamic.plan(process, horizon, stages=1).ravel()
        return dynamic.evaluate(process, np.ones((len(rewards), 1))).ravel()


def fitted_q(task: OffPolicyTask) -> Estimate:
    """The policy's value under Q(state, action) fitted to the logged transitions. A cut-off is not an ending."""
    try:
        if isinstance(task.nuisance, LearnedModels) and not task.data.tabular:
            return _learned(task, task.nuisance)
        return _tabular(task)
    except EndlessEpisodes as error:
        return Estimate("fitted-q", assumption=_MARKOV, note=str(error))


def _tabular(task: OffPolicyTask) -> Estimate:
    mdp = LoggedTransitions(task)
    visits = mdp.visits(mdp.shares)
    values = mdp.values(mdp.shares)
    weights = visits[mdp.state] * mdp.shares
    found = mdp.scored(values, weights, mdp.centred(mdp.outcomes(values)))
    return mdp.allowing_for_gaps(mdp.compare.point("fitted-q", found, mdp.by_episode(weights), _MARKOV), visits)


def control_variates(task: OffPolicyTask, nuisance: LearnedModels) -> Array:
    """For each row, a term with mean 0 that moves with its weighted reward. Without a fitted Q, the reward serves."""
    data = task.data
    try:
        fit = _lstd(task, nuisance.state_features, task.evaluated)
        q = nuisance.means if _extrapolates(task, fit.weights) else fit.q
    except WouldaError:
        q = nuisance.means
    before = np.where(data.steps.t == 0, 1.0, np.roll(task.weights, 1))
    values = np.einsum("ca,ca->c", q, task.evaluated)[data.context]
    return np.asarray(task.discounts * (task.weights * data.at(q) - before * values))


def _learned(task: OffPolicyTask, nuisance: LearnedModels) -> Estimate:
    assumption = f"{_MARKOV}, and Q is linear in the learned features"
    fit = _lstd(task, nuisance.state_features, task.evaluated)
    if _extrapolates(task, fit.weights):
        note = "Unsupported: the policy goes to states unlike the logged ones, where the fitted Q only extrapolates."
        return Estimate("fitted-q", assumption=assumption, note=note)
    compare = task.compare
    if task.data.has_cut_offs:
        compare = Comparison(_lstd(task, nuisance.state_features, nuisance.propensities).value, task.groups)
    return compare.point("fitted-q", fit.value, task.data.by_episode(fit.weights), assumption)


def _extrapolates(task: OffPolicyTask, weights: Array) -> bool:
    """The weights stand for the policy's visits to the rows, so they are negative only as far as the fit extrapolates.

    Less of that is allowed where they add up, with no discount, to longer episodes than any that was logged.
    """
    episodes = task.data.episodes
    is_longer = task.discount == 1 and weights.sum() / episodes.count > episodes.lengths.max() + 1
    allowed = _CANCELLING_IF_LONGER if is_longer else _CANCELLING
    return bool(-weights[weights < 0].sum() > allowed * weights[weights > 0].sum())


class _LinearQ(NamedTuple):
    """The table of Q, the policy's value, and each row's weight in that."""

    q: Array
    value: Scored
    weights: Array


def _lstd(task: OffPolicyTask, features: Array, policy: Array) -> _LinearQ:
    """The fixed point that is linear in the states' features, by LSTD-Q. Lagoudakis and Parr (2003)."""
    data = task.data
    steps = data.steps
    actions = len(data.actions)
    width = features.shape[1]
    if _NUMBERS_A_PAIR * (actions * width) ** 2 > MAX_TABLE_NUMBERS:
        raise WouldaError(f"Fitted Q would need {actions * width:,} coefficients. Name fewer context columns.")
    if len(data.episodes.cut_off) == data.episodes.count and task.discount == 1:
        raise EndlessEpisodes
    complete = data.complete
    onward = np.where(data.has_next, task.discount, 0)
    system = np.zeros((actions, width, actions, width))
    rewards = np.zeros((actions, width))
    for action in range(actions):
        alike = np.flatnonzero(complete & (steps.action == action))
        for rows in np.split(alike, range(_BLOCK_ROWS, len(alike), _BLOCK_ROWS)):
            here = features[data.context[rows]]
            there = features[steps.next_obs[rows]]
            for next_action, probability in enumerate(policy[steps.next_obs[rows]].T * onward[rows]):
                system[action, :, next_action] -= (here.T * probability) @ there
            system[action, :, action] += here.T @ here
            rewards[action] += steps.reward[rows] @ here
    ridge = np.append(1e-9, np.full(width - 1, _RIDGE))  # The constant is not shrunk.
    square = system.reshape(rewards.size, -1) + np.diag(np.tile(ridge, actions))
    first = data.context[data.episodes.starts]
    start = policy[first].T @ features[first]
    q = features @ np.linalg.solve(square, rewards.ravel()).reshape(actions, width).T
    visits = features @ np.linalg.solve(square.T, start.ravel()).reshape(actions, width).T
    values = (q * policy).sum(axis=1)
    weights = np.where(complete, data.at(visits), 0)
    errors = steps.reward + onward * values[steps.next_obs] - data.at(q)
    return _LinearQ(q, Scored(float(values[first].mean()), values[first] + data.by_episode(weights * errors)), weights)
