"""Contextual bandits whose mean reward is linear in what they observe, with one ridge regression for each arm."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda._base.compiled import BoundKernel, inline_kernel, inplace_kernel, kernel
from woulda.agents.bandits.counts import PLAYS, SQUARES, TOTAL, credit
from woulda.agents.base import allowed_arms
from woulda.agents.checked import CheckedAgent
from woulda.agents.protocol import BatchRng, require, require_numbered, require_room
from woulda.agents.registry import agent
from woulda.agents.rewards import Scale, is_constant, measure, undersampled
from woulda.agents.state import restorable
from woulda.agents.waiting import best_to_play
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.envs.step import Step
from woulda.scm_core.language.labels import is_text

_BATCH = 128  # runs

Width = Annotated[float, Field(ge=0)]
Ridge = Annotated[float, Field(gt=0)]


@agent("linucb", batch=_BATCH, waits=True, masks=True)
def linucb(
    briefing: Briefing, rng: BatchRng, alpha: Width | None = None, ridge: Ridge = 1.0, intercept: bool = True
) -> "LinearAgent":
    """Play the best linear prediction plus `alpha` times its error for noise 1 (Li, Chu, Langford and Schapire, 2010).

    By default `alpha` is twice the noise that each arm's regression has shown. `ridge` is the weight, in rounds, of the
    belief that features of size 1 do not matter.
    """
    return LinearAgent(briefing, rng, lambda: 2.0 if alpha is None else 1.0, alpha, ridge, intercept)


@agent("linear-thompson", batch=_BATCH, waits=True, masks=True)
def linear_thompson(
    briefing: Briefing, rng: BatchRng, sd: Width | None = None, ridge: Ridge = 1.0, intercept: bool = True
) -> "LinearAgent":
    """Play the best draw from Gaussian posteriors over linear rewards with noise `sd` (Agrawal and Goyal, 2013).

    By default `sd` is the noise that each arm's regression has shown. `ridge` is as in `linucb`.
    """
    return LinearAgent(briefing, rng, lambda: rng.normal(len(briefing.arms)), sd, ridge, intercept)


class _Regressions(NamedTuple):
    """One for each run and arm, on measured rewards. With no intercept, they keep their own zero."""

    covariance: Array  # [run, arm, feature, feature], for noise 1
    slopes: Array  # [run, arm, feature]
    cells: Array  # [run, arm, statistic], as in `Counts`
    residuals: Array  # [run, arm]: their sum of squares, with the ridge's penalty
    rounds: Array  # one item: how many it has played
    scale: Scale
    ridge: float
    intercept: bool
    learns_noise: bool
    noise: float  # its standard deviation, unless that is learned


@restorable(skipped="_played")
class LinearAgent(CheckedAgent):
    """It scores each arm `deviations()` standard deviations above its prediction, for a `noise` given or estimated.

    Numbers are features as they are. A label, and the intent, is one feature for each of its values. Intercepts shrink
    towards the run's mean reward. Unless the noise is 0, an arm is also played wherever it is undersampled.
    """

    def __init__(
        self,
        briefing: Briefing,
        rng: BatchRng,
        deviations: Callable[[], Array | float],
        noise: float | None,
        ridge: float,
        intercept: bool,
    ) -> None:
        require_numbered(briefing)
        require(len(briefing.decisions) == 1, "a single decision. Use 'q-learning' or 'ppo'")
        super().__init__(briefing)
        self.rng = rng
        self.deviations = deviations
        self.intercept = intercept
        seen = briefing.observations
        runs = briefing.runs
        arms = len(briefing.arms)
        labels = sum(len(values) - 1 for values in seen.values.values() if is_text(values))
        width = int(intercept) + seen.width + labels + (arms if briefing.intent else 0)
        self.width = width
        require(width, "something to observe, or intercept = true")
        require_room(arms * width**2, "arms times features squared", _BATCH, "Observe less")
        self._numbers_only = not (seen.count or briefing.intent or any(map(is_text, seen.values.values())))
        scale = Scale.of(briefing, briefing.own_logs)
        self.state = _Regressions(
            covariance=np.tile(np.eye(width) / ridge, (runs, arms, 1, 1)),
            slopes=np.zeros((runs, arms, width)),
            cells=np.zeros((runs, arms, 3)),
            residuals=np.zeros((runs, arms)),
            rounds=np.zeros(1),
            scale=scale,
            ridge=float(ridge),
            intercept=intercept,
            learns_noise=noise is None,
            noise=(noise or 0.0) / scale.unit,
        )
        if briefing.logs:
            self._fit(briefing.own_logs)
        # The kernels' arguments and results stay in place, so that calling them is quick.
        self._rows = np.zeros((runs, width))
        self._played = np.zeros(runs, int)
        self._paid = np.zeros(runs)
        self._deviations = np.zeros((runs, arms))
        self._scores = np.zeros((runs, arms))
        self._predict = BoundKernel(_score, self.state, self._rows, self._deviations, self._scores, False)
        self._explore = BoundKernel(_score, self.state, self._rows, self._deviations, self._scores, noise != 0)
        self._learn = BoundKernel(
            _add_rows, self.state, self._rows, self._played, self._paid, np.zeros(runs), np.zeros(width)
        )

    def scores(self, obs: Array, intent: Array | None, deviations: Array | float) -> Array:
        """Each arm's prediction plus some standard deviations, as `[run, arm]` and as rewards are measured."""
        self._rows[:] = self._features(obs, intent)
        self._deviations[:] = deviations
        self._predict()
        return np.array(self._scores)

    def act_checked(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        self._rows[:] = self._features(obs, intent)
        self._deviations[:] = self.deviations()
        self._explore()
        return best_to_play(self.briefing, self.rng, self._scores, allowed_arms(self.briefing, obs, mask))

    def recommend_checked(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        """Each run's best prediction."""
        scores = [self.scores(obs[row], None if intent is None else intent[row], 0.0) for row in range(len(t))]
        return self.rng.best(np.array(scores), allowed_arms(self.briefing, obs, mask))

    def update_checked(self, step: Step) -> None:
        """Add one row to the played arm's regression."""
        self._rows[:] = self._features(step.obs, step.intent)
        self._played[:] = step.action
        self._paid[:] = step.reward
        self._learn()

    def _fit(self, logs: list[Episodes]) -> None:
        """Start every regression from the logs."""
        state = self.state
        gram = state.covariance * state.ridge**2
        moments = np.zeros_like(state.slopes)
        for episodes in logs:
            if len(episodes.run):
                steps = episodes.steps
                paid = state.scale.measured(episodes)
                cell = (episodes.run, steps.action)
                target = paid if self.intercept else steps.reward / state.scale.unit
                features = self._features(steps.obs, steps.action if self.briefing.intent else None)
                weighted = episodes.weight[:, None] * features
                np.add.at(moments, cell, target[:, None] * weighted)
                np.add.at(state.residuals, cell, episodes.weight * target**2)
                for power in (PLAYS, TOTAL, SQUARES):
                    np.add.at(state.cells[..., power], cell, episodes.weight * paid**power)
                for row in range(self.width):
                    np.add.at(gram[:, :, row], cell, features[:, row, None] * weighted)
        state.covariance[:] = np.linalg.inv(gram)
        state.slopes[:] = np.linalg.solve(gram, moments[..., None])[..., 0]
        state.residuals[:] = np.maximum(state.residuals - (state.slopes * moments).sum(axis=2), 0)

    def _features(self, obs: Array, intent: Array | None) -> Array:
        seen = self.briefing.observations
        rows = len(obs)
        if self._numbers_only:
            features = np.ones((rows, self.width))
            features[:, int(self.intercept) :] = obs
            return features
        columns = [np.ones((rows, int(self.intercept)))]
        for name, value in seen.decode(obs).items():
            columns.append(value[:, None] == seen.values[name] if is_text(value) else value.reshape(rows, -1))
        if intent is not None:
            columns.append(intent[:, None] == np.arange(len(self.briefing.arms)))
        return np.ascontiguousarray(np.concatenate(columns, axis=1, dtype=float))


@partial(kernel, fastmath={"reassoc"})  # so that its sums vectorise; their order is the same in any batch
def _score(state: _Regressions, features: Array, deviations: Array, out: Array, forcing: bool) -> None:
    """Fill `out[run, arm]`. If `forcing`, an arm scores infinity where it is undersampled.

    A prediction is worth as many plays as would give its variance. That is about its arm's plays over the features.
    """
    runs, arms, width = state.slopes.shape
    flat = state.covariance.flat
    cells = state.cells
    scale = state.scale
    pairs = np.empty(width * width)
    share = state.rounds[0] / (arms * width * width)
    for run in range(runs):
        for i in range(width):
            for j in range(width):
                pairs[np.uint64(i * width + j)] = features[run, i] * features[run, j]
        plays = paid = 0.0
        for arm in range(arms):
            plays += cells[run, arm, PLAYS]
            paid += cells[run, arm, TOTAL]
        pull = state.ridge * paid / plays if state.intercept and plays > 0 else 0.0
        reach = max(scale.high[run] - scale.low[run], 0.0) / 2
        for arm in range(arms):
            first = (run * arms + arm) * len(pairs)
            variance = 0.0
            total = 0.0
            cell = cells[run, arm]
            for pair in range(len(pairs)):
                variance += flat[first + pair] * pairs[pair]
            for i in range(width):
                total += (state.slopes[run, arm, i] + pull * flat[first + i]) * features[run, i]
            noise = state.noise**2
            if state.learns_noise:
                noise = (state.residuals[run, arm] + reach * reach) / max(cell[PLAYS], 1.0)
            constant = is_constant(cell[PLAYS], cell[TOTAL], cell[SQUARES])
            owed = forcing and undersampled(1 / variance, share, constant)
            out[run, arm] = np.inf if owed else total + deviations[run, arm] * math.sqrt(max(variance, 0.0) * noise)


@inline_kernel
def add_row(
    covariance: Array, slopes: Array, seen: Array, target: float, noise: float, gain: Array
) -> tuple[float, float]:
    """One step of recursive least squares, by Sherman and Morrison's formula, for a `noise` of that variance.

    It returns the residual before the step, and the variance of that.
    """
    variance = 0.0
    residual = target
    for i in range(len(gain)):
        total = 0.0
        for j in range(len(gain)):
            total += covariance[i, j] * seen[j]
        gain[i] = total
        variance += total * seen[i]
        residual -= slopes[i] * seen[i]
    variance = noise + max(variance, 0.0)
    share = 1 / variance
    for i in range(len(gain)):
        slopes[i] += gain[i] * share * residual
        for j in range(len(gain)):
            covariance[i, j] -= gain[i] * gain[j] * share
    return residual, variance


@inplace_kernel
def _add_rows(state: _Regressions, features: Array, action: Array, reward: Array, paid: Array, gain: Array) -> None:
    state.rounds[0] += 1
    measure(state.scale, reward, paid)
    for run, arm in enumerate(action):
        credit(state.cells[run, arm], paid[run])
        target = paid[run] if state.intercept else reward[run] / state.scale.unit
        residual, variance = add_row(
            state.covariance[run, arm], state.slopes[run, arm], features[run], target, 1.0, gain
        )
        state.residuals[run, arm] += residual * residual * (1 / variance)
