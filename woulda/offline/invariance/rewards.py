"""Each action's reward, predicted from inputs that mean the same in every domain of some logs.

Saengkyongam, Thams, Peters and Pfister (2023), "Invariant Policy Learning: A Causal Perspective".
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from woulda._base.arrays import Array
from woulda.offline.invariance import icp, irm
from woulda.offline.invariance.terms import InputTerms, input_sets, unit_sized

_RAREST = 0.01  # of an even share: an estimated propensity counts as no less
_LEVELS = 0.01, 0.25  # the least and the most of the default level of a test
_LEVEL_ROWS = 100  # That level is this over the number of rows.
_UNCOVERED = 0.05  # of the rows, which may lack some action before that is worth a word


class LoggedChoices(NamedTuple):
    """One run's rows. A `propensity` is NaN where it is unknown, and a `part` numbers a domain's kind of action."""

    inputs: Array
    action: Array
    reward: Array
    copies: Array
    propensity: Array
    domain: Array
    part: Array


class RewardScores(NamedTuple):
    """Scores of the actions, which rank them as their predicted rewards do.

    Attributes:
        terms: The functions of the inputs that they are linear in.
        weights: As `[term, arm]`.
        is_logged: Whether each arm has any rows.
        is_invariant: False if the test rejected every set of inputs.
        is_as_pooled: Whether it accepted the set that fits the pooled rows best, and that has some input.
        has_overlap: Whether nearly every row could have taken every action.
    """

    terms: InputTerms
    weights: Array
    is_logged: Array
    is_invariant: bool
    is_as_pooled: bool
    has_overlap: bool


class RewardFits:
    """Regressions of the reward, one for each arm, in which rows are weighted as if their actions were uniform.

    Without that, an action that followed an unstable input would bring that input into every set.
    """

    def __init__(self, logged: LoggedChoices, is_label: Sequence[bool], arms: int, linear: bool) -> None:
        self.terms = InputTerms.of(logged.inputs, is_label, linear)
        design, self._sizes = unit_sized(self.terms.matrix(logged.inputs))
        domain = np.unique(logged.domain, return_inverse=True)[1]
        self._rows_by_domain = np.bincount(domain, logged.copies)
        self._is_logged = np.bincount(logged.action, minlength=arms) > 0
        self._is_binary = bool(np.isin(logged.reward, (0, 1)).all())
        propensity, uncovered = self._propensities(logged, design, arms)
        self._has_overlap = bool(self._is_logged.all() and uncovered <= _UNCOVERED * logged.copies.sum())
        reward = logged.reward if self._is_binary else icp.standardised(logged.reward)
        rows = icp.WeightedRows(design, reward, logged.copies, 1 / (arms * propensity), domain)
        self._arms = [rows.at(logged.action == arm) for arm in np.flatnonzero(self._is_logged)]

    def test_sets(self, alpha: float | None, max_size: int | None) -> RewardScores:
        """From the accepted set that fits best or, if there is none, from the one with the highest p-value.

        To keep an unstable input can cost far more than to drop a stable one. Few rows seldom show the first at a
        strict level, so by default they get a higher one.
        """
        if alpha is None:
            alpha = float(np.clip(_LEVEL_ROWS / self._rows_by_domain.sum(), *_LEVELS))
        sets = input_sets(len(self.terms.shapes), max_size)
        chosen = self.terms.within(sets, self._rows_by_domain.min() / len(self._arms))
        p_value, criterion = icp.compare_means(self._arms, sets, chosen, len(self._rows_by_domain))
        passed = np.flatnonzero(p_value > alpha)
        best = passed[criterion[passed].argmin()] if len(passed) else p_value.argmax()
        is_as_pooled = bool(len(passed) and best == criterion.argmin() and sets[best].any())
        weights = icp.best_weights(self._arms, chosen[best], self.terms.is_linear)
        return self._scores(weights, len(passed) > 0, is_as_pooled)

    def minimise_risk(self, penalty: float) -> RewardScores:
        """From every input, with the weights of IRM. Those of a reward of 0 or 1 give log-odds."""
        has = self.terms.is_linear
        weights = np.zeros((len(self._arms), len(has)))
        for own, arm in zip(weights, self._arms, strict=True):
            mass = arm.copies * arm.weight
            own[has] = irm.minimise_risk(arm.design[:, has], arm.target, mass, arm.domain, self._is_binary, penalty)
        return self._scores(weights, is_invariant=True, is_as_pooled=False)

    def _scores(self, found: Array, is_invariant: bool, is_as_pooled: bool) -> RewardScores:
        weights = np.zeros((len(self._sizes), len(self._is_logged)))
        weights[:, self._is_logged] = (found / self._sizes).T
        return RewardScores(self.terms, weights, self._is_logged, is_invariant, is_as_pooled, self._has_overlap)

    def _propensities(self, logged: LoggedChoices, design: Array, arms: int) -> tuple[Array, float]:
        """Each row's, by logistic regression in a part that lacks them, and how many rows had next to no choice."""
        found, uncovered = logged.propensity.copy(), 0.0
        every = np.ones((1, len(self.terms.shapes)), bool)
        for part in np.unique(logged.part[np.isnan(found)]):
            (rows,) = np.nonzero(logged.part == part)
            action, count = logged.action[rows], logged.copies[rows]
            own = design[rows][:, self.terms.within(every, count.sum() / arms)[0]]
            fits = [irm.minimise_risk(own, 1.0 * (action == arm), count, 0 * rows, True, 0) for arm in range(arms)]
            chances = expit(own @ np.transpose(fits))
            chances /= chances.sum(axis=1, keepdims=True)
            uncovered += count @ (chances.min(axis=1) < _RAREST / arms)
            found[rows] = np.maximum(chances[np.arange(len(rows)), action], _RAREST / arms)
        return found, uncovered + logged.copies @ (logged.propensity > 1 - _RAREST / arms)
