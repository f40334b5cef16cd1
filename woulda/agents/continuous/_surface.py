"""What Bayesian optimisation believes of the reward: Gaussian processes over candidate settings, on scikit-learn."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Kernel, WhiteKernel

from woulda._base.arrays import Array
from woulda.envs.arms import Arms

_CANDIDATES = 256  # for each variable
_ALL_CANDIDATES = 1024  # however many variables there are
_LENGTH = 0.2  # the first guess at the length scale, in the unit box
_TREND = 1.0  # and where a causal prior holds the detail, and misses the trend beyond the range observed


class _OfSettings(RBF):  # type: ignore[misc]
    """An RBF kernel, for rows that hold a point and then its number."""

    def __call__(self, X: Array, Y: Array | None = None, eval_gradient: bool = False) -> Any:
        return super().__call__(X[:, :-1], None if Y is None else Y[:, :-1], eval_gradient)


class _Listed(Kernel):  # type: ignore[misc]
    """A fixed covariance of numbered points, for the same rows."""

    def __init__(self, look_up: Callable[[Array, Array], Array]) -> None:
        self.look_up = look_up

    def __call__(self, X: Array, Y: Array | None = None, eval_gradient: bool = False) -> Any:
        block = self.look_up(X[:, -1:].astype(int), (X if Y is None else Y)[:, -1].astype(int))
        return (block, np.empty((*block.shape, 0))) if eval_gradient else block

    def diag(self, X: Array) -> Array:
        return self.look_up(X[:, -1].astype(int), X[:, -1].astype(int))

    def is_stationary(self) -> bool:
        return False


def posterior(
    points: Array, covariance: Array | None, tried: Array, residuals: Array, noise: Array
) -> tuple[Array, Array]:
    """The mean and standard deviation of a process at `points` in the unit box.

    Its kernel is an RBF, plus the `covariance` of a causal prior. `residuals` are the values seen at the points
    `tried`, with variances `noise`.
    """
    rows = np.column_stack([points, np.arange(len(points))])
    lengths = np.full(points.shape[1], _LENGTH if covariance is None else _TREND)
    kernel = ConstantKernel(1.0, (0.001, 1000.0)) * _OfSettings(lengths, (0.01, 10.0))
    if covariance is not None:
        kernel += _Listed(lambda first, second: covariance[first, second])
    process = GaussianProcessRegressor(kernel, alpha=noise + 1e-6, optimizer=_most_probable)
    if len(tried):
        _fit(process, rows[tried], residuals)
    mean, sd = process.predict(rows, return_std=True)
    return mean, sd


def adjusted_effect(settings: Array, covariates: Array, rewards: Array, points: Array) -> tuple[Array, Array]:
    """The mean and covariance of E[reward | do(points)], from observations: a regression, averaged over covariates.

    An RBF kernel is a product over its inputs, so that average is a factor of the kernel.
    """
    rows = np.column_stack([settings, covariates])
    width = settings.shape[1]
    centre = rows.mean(axis=0)
    spread = rows.std(axis=0) + 1e-12
    level = rewards.mean()
    scale = rewards.std()
    rows = (rows - centre) / spread
    points = (points - centre[:width]) / spread[:width]
    kernel = ConstantKernel(0.5, (0.01, 100.0)) * RBF(1.0, (0.05, 30.0)) + WhiteKernel(0.5, (1e-4, 2.0))
    process = _fit(GaussianProcessRegressor(kernel, optimizer=_most_probable), rows, (rewards - level) / scale)
    smooth = process.kernel_.k1
    alike = smooth.k2(rows * (np.arange(rows.shape[1]) >= width)).mean(axis=0)
    across = smooth(points, rows[:, :width]) * alike
    explained = solve_triangular(process.L_, across.T, lower=True)
    covariance = smooth(points) * alike.mean() - explained.T @ explained
    return level + scale * (across @ process.alpha_), scale**2 * covariance


def _most_probable(loss: Callable[[Array], tuple[float, Array]], start: Array, bounds: Array) -> tuple[Array, float]:
    """Fit the logs of a kernel's parameters under a standard normal prior about `start`.

    The likelihood of a few trials alone often declares the surface flat, which ends the search.
    """

    def penalised(logs: Array) -> tuple[float, Array]:
        value, slope = loss(logs)
        return value + ((logs - start) ** 2).sum() / 2, slope + logs - start

    found = minimize(penalised, start, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-4)
    return found.x, found.fun


def _fit(process: Any, rows: Array, values: Array) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # A few points often put a parameter at its bound.
        return process.fit(rows, values)


class Surface:
    """Candidate `actions` that set `names`, at random `points` of the unit box, some of them on its edges.

    A finite target has an axis for each of its values (Garrido-Merchan and Hernandez-Lobato, 2020). Where it lists
    alternatives, its own equation is one more.
    """

    def __init__(self, arms: Arms, names: tuple[str, ...], rng: np.random.Generator) -> None:
        assert arms.bounds is not None
        amounts = [name for name in names if name not in arms.values]
        switches = np.array([arms.targets.index(name) for name in amounts], int)
        self.names = names
        self.columns = np.array([arms.column(name) for name in amounts], int)
        self.low, self.high = arms.bounds[:, self.columns]
        count = min(_CANDIDATES * len(names), _ALL_CANDIDATES) or 1
        points = rng.uniform(-0.1, 1.1, (count, len(amounts))).clip(0, 1)
        self.actions = arms.untouched(count)
        self.actions[:, switches] = 1
        self.actions[:, self.columns] = self.low + points * (self.high - self.low)
        for name in filter(arms.values.__contains__, names):
            choices = np.arange(name not in arms.alternatives, len(arms.values[name]) + 1)
            self.actions[:, arms.column(name)] = chosen = rng.choice(choices, count)
            points = np.column_stack([points, (chosen[:, None] == choices) * _LENGTH])
        if len(amounts) < len(names):
            self.actions, distinct = np.unique(self.actions, axis=0, return_index=True)
            points = points[distinct]
        self.points = points if names else np.zeros((1, 1))
        self.tried: list[int] = []
        self._prior_mean: Array | None = None  # of the candidates
        self._prior_covariance: Array | None = None
        self._results: list[tuple[int, float, float, float]] = []  # candidate, mean, its variance, and blur
        self._belief: tuple[Array, Array] | None = None

    def observe(self, settings: Array, covariates: Array, rewards: Array) -> None:
        """Start from the effect in observational rows, adjusted for the covariates."""
        candidates = self.actions[:, self.columns]
        self._prior_mean, self._prior_covariance = adjusted_effect(settings, covariates, rewards, candidates)

    def record(self, candidate: int, rewards: Array) -> None:
        """Learn from a trial of a candidate."""
        self.tried.append(candidate)
        self._add(candidate, rewards, 0.0)

    def learn_from_subset(self, settings: Array, rewards: Array) -> None:
        """Learn from a trial that left some variables to vary, as from one of the candidate nearest to their means.

        That is exact where the reward is linear. Elsewhere the error grows with the square of their distance from it.
        """
        points = (settings - self.low) / (self.high - self.low)
        nearest = int(((self.points - points.mean(axis=0)) ** 2).sum(axis=1).argmin())
        self._add(nearest, rewards, ((points - self.points[nearest]) ** 2).sum(axis=1).mean() / (2 * _LENGTH**2))

    def believe(self, level: float, scale: float) -> tuple[Array, Array]:
        """Each candidate's mean and standard deviation, for rewards that vary by `scale` about `level`."""
        if self._belief is None or not self._results:
            places, means, variances, blurs = np.array(self._results).reshape(-1, 4).T
            # A trial of one step cannot show its noise, so a share is assumed.
            noise = np.nan_to_num(variances / scale**2, nan=0.25) + blurs**2
            start = np.full(len(self.points), level) if self._prior_mean is None else self._prior_mean
            covariance = None if self._prior_covariance is None else self._prior_covariance / scale**2
            at = places.astype(int)
            mean, sd = posterior(self.points, covariance, at, (means - start[at]) / scale, noise)
            self._belief = start + scale * mean, scale * sd
        return self._belief

    def _add(self, candidate: int, rewards: Array, blur: float) -> None:
        variance = rewards.var(ddof=1) / len(rewards) if len(rewards) > 1 else math.nan
        self._results.append((candidate, rewards.mean(), variance, blur))
        self._belief = None
