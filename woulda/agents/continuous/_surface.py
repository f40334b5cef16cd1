"""A belief about the mean reward of setting some variables, over a fixed list of candidate settings."""

import math

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.continuous._process import LENGTH, adjusted_effect, posterior
from woulda.envs.arms import Arms

_CANDIDATES = 256  # for each variable
_MOST_CANDIDATES = 1024


class Surface:
    """Candidate `actions` that set `names`, at random `points` of the unit box, some of them on its edges."""

    def __init__(self, arms: Arms, names: tuple[str, ...], rng: np.random.Generator) -> None:
        assert arms.bounds is not None
        switches = np.array([arms.targets.index(name) for name in names], int)
        self.names, self.columns = names, switches + len(arms.targets) * arms.optional
        self.low, self.high = arms.bounds[:, self.columns]
        count = min(_CANDIDATES * len(names), _MOST_CANDIDATES) or 1
        points = rng.uniform(-0.1, 1.1, (count, len(names))).clip(0, 1)
        self.actions = np.tile(arms.bounds[0], (count, 1))
        self.actions[:, switches] = 1
        self.actions[:, self.columns] = self.low + points * (self.high - self.low)
        self.points = points if names else np.zeros((1, 1))
        self.tried: list[int] = []
        self._prior: tuple[Array, Array] | None = None  # the candidates' mean and covariance
        self._results: list[tuple[int, float, float, float]] = []  # candidate, mean, its variance, and blur
        self._belief: tuple[Array, Array] | None = None

    def observe(self, settings: Array, covariates: Array, rewards: Array) -> None:
        """Start from the effect in observational rows, adjusted for the covariates."""
        self._prior = adjusted_effect(settings, covariates, rewards, self.actions[:, self.columns])

    def record(self, candidate: int, rewards: Array) -> None:
        """Learn from a trial of a candidate."""
        self.tried.append(candidate)
        self._add(candidate, rewards, 0.0)

    def overhear(self, settings: Array, rewards: Array) -> None:
        """Learn from a trial that left some variables to vary, as from one of the candidate nearest to their means.

        That is exact where the reward is linear. Elsewhere the error grows with the square of their distance from it.
        """
        points = (settings - self.low) / (self.high - self.low)
        nearest = int(((self.points - points.mean(axis=0)) ** 2).sum(axis=1).argmin())
        self._add(nearest, rewards, ((points - self.points[nearest]) ** 2).sum(axis=1).mean() / (2 * LENGTH**2))

    def believe(self, level: float, scale: float) -> tuple[Array, Array]:
        """Each candidate's mean and standard deviation, for rewards that vary by `scale` about `level`."""
        if self._belief is None or not self._results:
            places, means, variances, blurs = np.array(self._results).reshape(-1, 4).T
            # A trial of one step cannot show its noise, so a share is assumed.
            noise = np.nan_to_num(variances / scale**2, nan=0.25) + blurs**2
            start = self._prior[0] if self._prior else np.full(len(self.points), level)
            doubt, at = self._prior[1] / scale**2 if self._prior else None, places.astype(int)
            mean, sd = posterior(self.points, doubt, at, (means - start[at]) / scale, noise)
            self._belief = start + scale * mean, scale * sd
        return self._belief

    def _add(self, candidate: int, rewards: Array, blur: float) -> None:
        variance = rewards.var(ddof=1) / len(rewards) if len(rewards) > 1 else math.nan
        self._results.append((candidate, rewards.mean(), variance, blur))
        self._belief = None
