"""Contextual bandits whose mean reward is linear in what they observe, with one ridge regression for each arm."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from woulda.agents.checked import CheckedAgent
from woulda.agents.protocol import Dice, require
from woulda.agents.registry import agent
from woulda.arrays import Array
from woulda.compiled import kernel
from woulda.envs.briefing import Briefing, Records
from woulda.envs.step import Step
from woulda.scm_core.language.labels import is_text

MAX_NUMBERS = 1_000_000  # arms times features squared

Width = Annotated[float, Field(ge=0)]
Ridge = Annotated[float, Field(gt=0)]


@agent("linucb", batch=128)
def linucb(
    briefing: Briefing, dice: Dice, alpha: Width = 1.0, ridge: Ridge = 1.0, intercept: bool = True
) -> "LinearAgent":
    """Play the best linear prediction plus `alpha` standard deviations (Li, Chu, Langford and Schapire, 2010).

    The defaults suit features and rewards of about size 1.
    """
    return LinearAgent(briefing, dice, lambda: alpha, ridge, intercept)


@agent("linear-thompson", batch=128)
def linear_thompson(
    briefing: Briefing, dice: Dice, sd: Width = 1.0, ridge: Ridge = 1.0, intercept: bool = True
) -> "LinearAgent":
    """Play the best draw from Gaussian posteriors over linear rewards with noise `sd` (Agrawal and Goyal, 2013).

    The defaults suit features and rewards of about size 1.
    """
    return LinearAgent(briefing, dice, lambda: sd * dice.normal(len(briefing.arms)), ridge, intercept)


class LinearAgent(CheckedAgent):
    """It scores each arm `deviations()` standard deviations above its prediction.

    Numbers are features as they are. A label, and the intent, is one feature for each of its values.
    """

    def __init__(
        self, briefing: Briefing, dice: Dice, deviations: Callable[[], Array | float], ridge: float, intercept: bool
    ) -> None:
        require(len(briefing.arms), "a finite set of actions. List the action's values, or use 'sac' or 'bo'")
        super().__init__(briefing)
        self.dice, self.deviations, self.intercept = dice, deviations, intercept
        seen, arms = briefing.observations, len(briefing.arms)
        labels = sum(len(values) - 1 for values in seen.values.values() if is_text(values))
        width = intercept + seen.width + labels + arms * briefing.intent
        require(width, "something to observe, or intercept = true")
        require(arms * width**2 <= MAX_NUMBERS, f"arms times features squared of at most {MAX_NUMBERS:,}. Observe less")
        self.covariance: Array = np.tile(np.eye(width) / ridge, (briefing.runs, arms, 1, 1))
        self.slopes: Array = np.zeros((briefing.runs, arms, width))
        self._plain = not (seen.count or briefing.intent or any(map(is_text, seen.values.values())))
        if briefing.logs:
            gram, moments = self.covariance * ridge**2, np.zeros_like(self.slopes)
            for records in briefing.own_logs:
                self._read(records, gram, moments)
            self.covariance = np.linalg.inv(gram)
            self.slopes = np.linalg.solve(gram, moments[..., None])[..., 0].copy()

    def scores(self, obs: Array, intent: Array | None, deviations: Array | float) -> Array:
        """Each arm's prediction plus some standard deviations, as `[run, arm]`."""
        mean, sd = _predict(self.covariance, self.slopes, self._features(obs, intent))
        return np.asarray(mean + deviations * sd)

    def act_checked(self, obs: Array, intent: Array | None, t: Array) -> Array:
        return self.dice.best(self.scores(obs, intent, self.deviations()))

    def recommend_checked(self, obs: Array, intent: Array | None, t: Array) -> Array:
        """Each run's best prediction."""
        scores = [self.scores(obs[row], None if intent is None else intent[row], 0.0) for row in range(len(t))]
        return self.dice.best(np.array(scores))

    def update_checked(self, step: Step) -> None:
        """Add one row to the played arm's regression."""
        _add_rows(self.covariance, self.slopes, self._features(step.obs, step.intent), step.action, step.reward)

    def _read(self, records: Records, gram: Array, moments: Array) -> None:
        steps = records.steps
        if len(records.run):
            features = self._features(steps.obs, steps.action if self.briefing.intent else None)
            weighted = records.weight[:, None] * features
            np.add.at(moments, (records.run, steps.action), steps.reward[:, None] * weighted)
            for row in range(features.shape[1]):
                np.add.at(gram[:, :, row], (records.run, steps.action), features[:, row, None] * weighted)

    def _features(self, obs: Array, intent: Array | None) -> Array:
        seen, rows = self.briefing.observations, len(obs)
        if self._plain:
            features = np.ones((rows, self.slopes.shape[2]))
            features[:, int(self.intercept) :] = obs
            return features
        columns = [np.ones((rows, int(self.intercept)))]
        for name, value in seen.decode(obs).items():
            columns.append(value[:, None] == seen.values[name] if is_text(value) else value.reshape(rows, -1))
        if intent is not None:
            columns.append(intent[:, None] == np.arange(len(self.briefing.arms)))
        return np.ascontiguousarray(np.concatenate(columns, axis=1, dtype=float))


@partial(kernel, fastmath={"reassoc"})  # so that its sums vectorise; their order is the same in any batch
def _predict(covariance: Array, slopes: Array, features: Array) -> tuple[Array, Array]:
    runs, arms, width = slopes.shape
    mean, sd, pairs, flat = np.zeros((runs, arms)), np.zeros((runs, arms)), np.empty(width * width), covariance.flat
    for run in range(runs):
        for i in range(width):
            for j in range(width):
                pairs[np.uint64(i * width + j)] = features[run, i] * features[run, j]
        for arm in range(arms):
            first, variance, total = (run * arms + arm) * len(pairs), 0.0, 0.0
            for pair in range(len(pairs)):
                variance += flat[first + pair] * pairs[pair]
            for i in range(width):
                total += slopes[run, arm, i] * features[run, i]
            mean[run, arm], sd[run, arm] = total, np.sqrt(max(variance, 0.0))
    return mean, sd


@kernel
def _add_rows(covariance: Array, slopes: Array, features: Array, action: Array, reward: Array) -> None:
    """Recursive least squares, by Sherman and Morrison's formula."""
    lever = np.zeros(features.shape[1])
    for run, arm in enumerate(action):
        own, seen, variance, surprise = covariance[run, arm], features[run], 0.0, float(reward[run])
        for i in range(len(lever)):
            total = 0.0
            for j in range(len(lever)):
                total += own[i, j] * seen[j]
            lever[i], variance, surprise = total, variance + total * seen[i], surprise - slopes[run, arm, i] * seen[i]
        share = 1 / (1 + max(variance, 0.0))
        for i in range(len(lever)):
            slopes[run, arm, i] += lever[i] * share * surprise
            for j in range(len(lever)):
                own[i, j] -= lever[i] * lever[j] * share
