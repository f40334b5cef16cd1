"""NOTEARS, and the measure of how much the units of the columns tell it.

Zheng, Aragam, Ravikumar and Xing (2018), "DAGs with NO TEARS: Continuous Optimization for Structure Learning".
"""

import numpy as np
from scipy.linalg import expm

from woulda._base.arrays import Array
from woulda.offline.discovery.knowledge import Knowledge
from woulda.offline.discovery.marks import paths
from woulda.offline.discovery.work import Work

_SPARSITY = 0.1
THRESHOLD = 0.3  # of a weight that is kept
_TOLERANCE = 1e-8  # of the measure of cycles
_STEEPEST = 1e16  # penalty on it


def notears(rows: Array, knowledge: Knowledge, work: Work) -> Array:
    """The arrows whose weights pass the threshold. Should they hold a cycle, its weakest arrow is left out."""
    sizes = np.abs(_weights(np.cov(rows.T, ddof=0), knowledge, work))
    arrows = knowledge.required.copy()
    for cause, effect in sorted(np.argwhere(sizes > THRESHOLD).tolist(), key=lambda pair: -sizes[tuple(pair)]):
        arrows[cause, effect] = not paths(arrows)[effect, cause]
    return arrows


def _weights(covariance: Array, knowledge: Knowledge, work: Work) -> Array:
    """Least squares with an L1 penalty, subject to `tr exp(W∘W) = d`, by an augmented Lagrangian.

    The unknowns are the positive and negative parts of the weights. Each round scales them by the curvature of its
    loss, which leaves the problem as it is and saves most of the steps.
    """
    from scipy.optimize import Bounds, minimize

    size = len(covariance)
    identity = np.eye(size)
    free = np.flatnonzero(~knowledge.forbidden & (identity == 0))
    prices = np.tile(_SPARSITY * ~knowledge.required.ravel()[free], 2)

    def matrix(parts: Array) -> Array:
        weights = np.zeros(size * size)
        weights[free] = parts[: len(free)] - parts[len(free) :]
        return weights.reshape(size, size)

    def cycles_of(weights: Array) -> tuple[float, Array]:
        walks = expm(weights * weights)
        return walks.trace() - size, walks.T

    def loss(scaled: Array, scales: Array, penalty: float, multiplier: float) -> tuple[float, Array]:
        parts = scaled * scales
        weights = matrix(parts)
        cycles, walks = cycles_of(weights)
        errors = covariance @ (weights - identity)
        value = np.vdot(weights - identity, errors) / 2 + (penalty * cycles / 2 + multiplier) * cycles + prices @ parts
        slopes = (errors + 2 * (penalty * cycles + multiplier) * walks * weights).ravel()[free]
        return value, (np.concatenate([slopes, -slopes]) + prices) * scales

    parts = np.zeros(2 * len(free))
    penalty, multiplier, cycles = 1.0, 0.0, np.inf
    while len(free) and cycles > _TOLERANCE and penalty < _STEEPEST:
        work.reach(np.log(penalty) / np.log(_STEEPEST))
        now, walks = cycles_of(matrix(parts))
        curvatures = covariance.diagonal()[:, None] + 2 * (penalty * now + multiplier) * walks
        scales = np.tile(curvatures.ravel()[free] ** -0.5, 2)
        arguments = scales, penalty, multiplier
        found = scales * minimize(loss, parts / scales, arguments, "L-BFGS-B", jac=True, bounds=Bounds(0, np.inf)).x
        reached = cycles_of(matrix(found))[0]
        if np.isfinite(reached) and reached <= cycles / 4:
            parts, cycles = found, reached
            multiplier += penalty * cycles
        else:
            penalty *= 10
    return matrix(parts)


def varsortability(rows: Array, arrows: Array) -> float:
    """The share of directed paths along which the variance rises (Reisach, Seiler and Weichwald, 2021).

    A pair counts once for each length of path between them, and a tie counts half.
    """
    variances = rows.var(axis=0)
    ratios = variances / variances[:, None]
    rises = np.where(np.abs(ratios - 1) < 1e-9, 0.5, ratios > 1)
    counts = np.zeros(arrows.shape)
    joined = arrows
    for _ in arrows:
        counts += joined
        joined = joined @ arrows
    return float((counts * rises).sum() / counts.sum())
