"""Cloning where noise in the expert's actions lasts, and so moves both the state and the next action."""

import math
from collections.abc import Mapping
from itertools import combinations_with_replacement
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda.agents.imitation.cloning import Imitator, demonstrations, imitator
from woulda.agents.imitation.inputs import CloneInputs
from woulda.agents.protocol import BatchRng, require
from woulda.envs.briefing import Briefing

_HIGHEST_DEGREE = 3  # that it tries by itself
_MOST_TERMS = 500
_LEVEL = 0.001  # of the test of a degree
_BLOCK = 10  # times the lag. Sums over so many steps are nearly independent.
_WEAK = 10  # The first stage's F statistic, by the rule of thumb of Staiger and Stock (1997)
_TAIL = 0.01  # of the fitted states at each end, which say too little of a curve
_ROUNDING = 1e-9


class _TwoStages(NamedTuple):
    """One run's `weights[term, entry]`, whether the logs reject them, and whether the instrument is weak."""

    weights: Array
    is_rejected: bool
    is_weak: bool


@imitator("instrumented-cloning")
class InstrumentedClone(Imitator):
    """Clone continuous actions, with the state `lag` steps earlier as the instrument (Swamy et al., 2022).

    It suits logged actions that are a policy plus noise, which is forgotten after `lag` steps, and it plays that policy
    without the noise. The policy is a polynomial, fitted by two-stage least squares. By default its `degree` is the
    lowest up to 3 that Hansen's test accepts. It says so if none is, or if the instrument is weak. With `lag = 0`
    it is plain regression. In the outer 1% of states, a curve gives way to a straight line through the logged actions,
    which is level beyond the logs. It reads no reward.
    """

    def __init__(
        self,
        briefing: Briefing,
        rng: BatchRng,
        lag: Annotated[int, Field(ge=0, le=1000)] = 1,
        degree: Annotated[int, Field(ge=1, le=9)] | None = None,
    ) -> None:
        super().__init__(briefing)
        logged = demonstrations(briefing)
        require(briefing.arms.bounds is not None and not briefing.arms.stages, "one continuous action. Use 'cloning'")
        self._reads = CloneInputs(briefing.observations, list(briefing.observations.shapes), 1)
        states = self._reads.flat(logged.steps.obs, logged.steps.t).astype(float)
        fitting = [
            d for d in range(1, (degree or _HIGHEST_DEGREE) + 2) if math.comb(states.shape[1] + d, d) <= _MOST_TERMS
        ]
        require(
            (degree or 1) in fitting, f"at most {_MOST_TERMS} terms in its polynomial. Observe less, or use 'cloning'"
        )
        self._degree = degree or min(fitting[-1], _HIGHEST_DEGREE)
        sizes = [math.comb(states.shape[1] + d, d) for d in ([degree] if degree else range(1, self._degree + 1))]
        earlier = np.maximum(np.arange(logged.rows) - lag, 0)  # A step whose action was imposed leaves a gap.
        has_past = (logged.episode[earlier] == logged.episode) & (logged.steps.t[earlier] == logged.steps.t - lag)
        self._standard = np.empty((2, briefing.runs, states.shape[1]))  # the mean and the scale
        self._weights = np.zeros((briefing.runs, sizes[-1], logged.steps.action.shape[1]))
        self._trusted = np.full_like(self._standard, np.inf) * [[[-1]], [[1]]]  # the least and greatest scaled state
        self._reached = self._trusted.copy()  # the same among all that were logged
        self._lines = np.zeros((briefing.runs, 4 * states.shape[1], logged.steps.action.shape[1]))  # between the two
        self._faults = np.zeros((2, briefing.runs), bool)
        for run in range(briefing.runs):
            rows = np.flatnonzero(has_past & (logged.run == run))
            require(len(rows) > sizes[-1], f"more logged steps that come {lag} or more into an episode. Use 'cloning'")
            own = states[logged.run == run]
            self._standard[:, run] = own.mean(axis=0), own.std(axis=0) + _ROUNDING
            terms = _powers(self._scaled(states[rows], run), self._degree)
            instruments = _basis(_powers(self._scaled(states[rows - lag], run), fitting[-1]))
            fits = (_two_stages(terms[:, :size], instruments, logged.steps.action[rows], lag) for size in sizes)
            first = next(fits)
            fit = next((each for each in fits if not each.is_rejected), first) if first.is_rejected else first
            self._weights[run, : len(fit.weights)] = fit.weights
            self._faults[:, run] = fit.is_rejected, fit.is_weak
            if len(fit.weights) > 1 + states.shape[1]:
                self._trusted[:, run] = np.quantile(self._scaled(states[rows], run), [_TAIL, 1 - _TAIL], axis=0)
                self._reached[:, run] = np.quantile(self._scaled(own, run), [0, 1], axis=0)
                curve, beyond = self._features(own, run)
                left = logged.steps.action[logged.run == run] - curve @ self._weights[run]
                # A ridge keeps the line level where few states show its slope.
                self._lines[run] = np.linalg.solve(beyond.T @ beyond + np.eye(beyond.shape[1]), beyond.T @ left)

    def conclude(self) -> Mapping[str, Array]:
        rejected = "The logs reject its polynomial. Raise `degree`, or `lag` if the noise lasts longer."
        return {rejected: self._faults[0], "The earlier state says little of the present one.": self._faults[1]}

    def recommend_each(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        states = self._reads.flat(obs.reshape(t.size, *obs.shape[2:]), t.ravel()).reshape(*t.shape, -1)
        curve, beyond = self._features(states, slice(None))
        actions = (curve[..., None] * self._weights).sum(axis=2) + (beyond[..., None] * self._lines).sum(axis=2)
        assert self.briefing.arms.bounds is not None
        return np.asarray(np.clip(actions, *self.briefing.arms.bounds))

    def _features(self, states: Array, runs: int | slice) -> tuple[Array, Array]:
        """The polynomial's terms at the nearest trusted state, and if and how far each entry is below or above that."""
        scaled = np.clip(self._scaled(states, runs), *self._reached[:, runs])
        nearest = np.clip(scaled, *self._trusted[:, runs])
        excess = np.maximum(np.concatenate([nearest - scaled, scaled - nearest], axis=-1), 0)
        beyond = np.concatenate([excess > 0, excess], axis=-1)
        return _powers(nearest, self._degree), beyond

    def _scaled(self, states: Array, runs: int | slice) -> Array:
        mean, scale = self._standard[:, runs]
        return np.asarray((states - mean) / scale)


def _powers(states: Array, degree: int) -> Array:
    """Every product of up to so many entries along the last axis, lowest degree first."""
    entries = range(states.shape[-1])
    products = [list(each) for size in range(degree + 1) for each in combinations_with_replacement(entries, size)]
    return np.stack([states[..., each].prod(axis=-1) for each in products], axis=-1)


def _basis(columns: Array) -> Array:
    """Orthonormal columns with the same span."""
    vectors, lengths, _ = np.linalg.svd(columns, full_matrices=False)
    return np.asarray(vectors[:, lengths > _ROUNDING * lengths[0]])


def _two_stages(terms: Array, instruments: Array, actions: Array, lag: int) -> _TwoStages:
    """Solve E[action - policy(state) | earlier state] = 0, and test that it holds (Hansen, 1982)."""
    from scipy.special import chdtrc

    explained, targets = instruments.T @ terms, instruments.T @ actions
    weights = np.linalg.lstsq(explained, targets, rcond=_ROUNDING)[0]
    spanned = _basis(terms)
    spare = instruments.shape[1] - spanned.shape[1]
    correlation = np.linalg.svd(instruments.T @ spanned, compute_uv=False)[-1] if spare >= 0 else 0
    is_weak = correlation**2 * len(terms) < _WEAK * instruments.shape[1] * (1 - correlation**2)
    unmoved = np.linalg.svd(instruments.T @ spanned)[0][:, spanned.shape[1] :]  # moments that no weights can change
    is_rejected = False
    for residuals, logged in zip((actions - terms @ weights).T, actions.T, strict=True):
        if spare > 0 and residuals.std() > 1e-5 * logged.std():
            sums = np.add.reduceat(
                instruments @ unmoved * residuals[:, None], range(0, len(terms), _BLOCK * max(lag, 1))
            )
            total = sums.sum(axis=0)
            is_rejected |= chdtrc(spare, total @ np.linalg.pinv(sums.T @ sums) @ total) < _LEVEL / actions.shape[1]
    return _TwoStages(weights, bool(is_rejected), bool(is_weak))
