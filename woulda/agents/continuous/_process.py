"""The Gaussian processes of Bayesian optimisation, on scikit-learn."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, DotProduct, WhiteKernel

from woulda.arrays import Array

_AVERAGED = 16  # rows of the adjustment set


class _OfSettings(RBF):  # type: ignore[misc]
    """RBF(x, x'), for rows that hold x and then s(x)."""

    def __call__(self, X: Array, Y: Array | None = None, eval_gradient: bool = False) -> Any:
        return super().__call__(X[:, :-1], None if Y is None else Y[:, :-1], eval_gradient)


class _OfDoubt(DotProduct):  # type: ignore[misc]
    """s(x) s(x'), for the same rows."""

    def __call__(self, X: Array, Y: Array | None = None, eval_gradient: bool = False) -> Any:
        return super().__call__(X[:, -1:], None if Y is None else Y[:, -1:], eval_gradient)

    def diag(self, X: Array) -> Array:
        return X[:, -1] ** 2


def posterior(points: Array, doubt: Array, tried: list[int], surprises: Array, noise: Array) -> tuple[Array, Array]:
    """The mean and standard deviation, at `points` in the unit box, of a process with kernel RBF + s(x) s(x').

    `doubt` is s, and `surprises` are the values seen at the points `tried`, with variances `noise`.
    """
    rows = np.column_stack([points, doubt])
    smooth = ConstantKernel(1.0, (0.01, 1000.0)) * _OfSettings(np.full(points.shape[1], 0.2), (0.01, 10.0))
    process = GaussianProcessRegressor(smooth + _OfDoubt(0.0, "fixed"), alpha=noise + 1e-6, optimizer=_most_probable)
    if tried:
        _fit(process, rows[tried], surprises)
    mean, sd = process.predict(rows, return_std=True)
    return mean, sd


def adjusted_effect(settings: Array, covariates: Array, rewards: Array, points: Array) -> tuple[Array, Array]:
    """E[reward | do(points)] and its standard deviation, from observations: a regression, averaged over covariates."""
    rows = np.column_stack([settings, covariates])
    centre, spread = rows.mean(axis=0), rows.std(axis=0) + 1e-12
    kernel = ConstantKernel(1.0, (0.01, 100.0)) * RBF(1.0, (0.1, 30.0)) + WhiteKernel(0.5, (1e-4, 2.0))
    process = _fit(GaussianProcessRegressor(kernel), (rows - centre) / spread, rewards - rewards.mean())
    some = covariates[: _AVERAGED if covariates.size else 1]
    asked = np.column_stack([points.repeat(len(some), axis=0), np.tile(some, (len(points), 1))])
    mean, sd = (each.reshape(len(points), -1) for each in process.predict((asked - centre) / spread, return_std=True))
    variance = np.maximum((sd**2).mean(axis=1) - process.kernel_.k2.noise_level, 0)
    return mean.mean(axis=1) + rewards.mean(), np.sqrt(variance)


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
