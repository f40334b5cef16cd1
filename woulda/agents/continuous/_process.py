"""The Gaussian processes of Bayesian optimisation, on scikit-learn."""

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

LENGTH = 0.2  # the first guess at the length scale, in the unit box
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


def posterior(points: Array, doubt: Array | None, tried: Array, surprises: Array, noise: Array) -> tuple[Array, Array]:
    """The mean and standard deviation of a process at `points` in the unit box.

    Its kernel is an RBF, plus `doubt`, the covariance of a causal prior. `surprises` are the values seen at the points
    `tried`, with variances `noise`.
    """
    rows = np.column_stack([points, np.arange(len(points))])
    lengths = np.full(points.shape[1], LENGTH if doubt is None else _TREND)
    kernel = ConstantKernel(1.0, (0.001, 1000.0)) * _OfSettings(lengths, (0.01, 10.0))
    if doubt is not None:
        kernel += _Listed(lambda first, second: doubt[first, second])
    process = GaussianProcessRegressor(kernel, alpha=noise + 1e-6, optimizer=_most_probable)
    if len(tried):
        _fit(process, rows[tried], surprises)
    mean, sd = process.predict(rows, return_std=True)
    return mean, sd


def adjusted_effect(settings: Array, covariates: Array, rewards: Array, points: Array) -> tuple[Array, Array]:
    """The mean and covariance of E[reward | do(points)], from observations: a regression, averaged over covariates.

    An RBF kernel is a product over its inputs, so that average is a factor of the kernel.
    """
    rows, width = np.column_stack([settings, covariates]), settings.shape[1]
    centre, spread, level, scale = rows.mean(axis=0), rows.std(axis=0) + 1e-12, rewards.mean(), rewards.std()
    rows, points = (rows - centre) / spread, (points - centre[:width]) / spread[:width]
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
