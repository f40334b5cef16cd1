"""Discovery that put the variables in order one at a time, and then keep the arrows that matter.

Each gives a cost to every variable that is left. The cheapest is the next root, or the next leaf.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from scipy import linalg

from woulda._base.arrays import Array
from woulda.offline.discovery.knowledge import Knowledge
from woulda.offline.discovery.marks import members, paths
from woulda.offline.discovery.regressions import ColumnFits, squared_distances, thinned
from woulda.offline.discovery.work import Work
from woulda.offline.estimation import one_thread, quiet_sklearn

Costs = Callable[[Sequence[int]], Array]  # of each variable that is left

_DENSITY_ROWS = 1000  # SCORE takes time cubic in the rows.
_STEIN_RIDGE = 0.001
_NOISE_KEPT = np.cumprod(1 - np.linspace(1e-4, 0.02, 100))  # of the rows' variance, after each step of the diffusion
_COPIES = 300  # of each row, under fresh noise
_BATCH = 256
_VOTES = 4


def ordered_arrows(
    costs: Costs, leaves: bool, fits: ColumnFits, level: float, knowledge: Knowledge, work: Work
) -> Array:
    """The arrows of the graph. Where a forbidden one turns up, the search is run again with its ends the other way."""
    costs = cache(costs)
    before = knowledge.required.copy()
    while True:
        order = _order(costs, before.T, work)[::-1] if leaves else _order(costs, before, work)
        arrows = _pruned(order, fits, level, knowledge.required, np.zeros_like(before))
        if not (arrows & knowledge.forbidden).any():
            return arrows
        known = before.sum()
        for cause, effect in np.argwhere(arrows & knowledge.forbidden & ~knowledge.forbidden.T):
            before[effect, cause] = not paths(before)[cause, effect]
        if before.sum() == known:
            return _pruned(order, fits, level, knowledge.required, knowledge.forbidden)


def _order(costs: Costs, before: Array, work: Work) -> list[int]:
    left = list(range(len(before)))
    order: list[int] = []
    while left:
        work.reach(len(order) / len(before))
        free = members(~before[np.ix_(left, left)].any(axis=0))
        order.append(left.pop(free[costs(tuple(left))[free].argmin()] if len(free) > 1 else free[0]))
    return order


def _pruned(order: list[int], fits: ColumnFits, level: float, required: Array, forbidden: Array) -> Array:
    arrows = np.zeros_like(required)
    for place, effect in enumerate(order):
        causes = [cause for cause in order[:place] if not forbidden[cause, effect]]
        arrows[fits.pruned(effect, causes, level, members(required[:, effect])), effect] = True
    return arrows


def _unexplained(rows: Array, left: Sequence[int]) -> Array:
    """The residuals of the columns that are left, on all others. The columns have mean 0."""
    own, others = rows[:, list(left)], np.delete(rows, left, axis=1)
    return np.asarray(own - others @ np.linalg.lstsq(others.T @ others, others.T @ own)[0])


def residual_variances(rows: Array, left: Sequence[int]) -> Array:
    """If all noises have one variance, a root has the least (Chen, Drton and Wang, 2019)."""
    return np.asarray(_unexplained(rows, left).var(axis=0))


def dependence_on_residuals(rows: Array, left: Sequence[int]) -> Array:
    """DirectLiNGAM (Shimizu et al., 2011), by the likelihood ratios of pairs (Hyvärinen and Smith, 2013)."""
    columns = _unexplained(rows - rows.mean(axis=0), left).T
    columns = np.ascontiguousarray(columns / columns.std(axis=1, keepdims=True).clip(1e-12))
    correlations = columns @ columns.T / len(rows)
    entropies = _entropies(columns)[:, None] + [
        _entropies((columns - np.outer(slopes, cause)) / np.sqrt((1 - slopes**2).clip(1e-12))[:, None])
        for cause, slopes in zip(columns, correlations, strict=True)
    ]
    return np.asarray(np.square((entropies - entropies.T).clip(0)).sum(axis=1))


def _entropies(columns: Array) -> Array:
    """Of variables with mean 0 and variance 1, less that of a normal one, as Hyvärinen (1998) approximates them."""
    columns = columns.astype(np.float32)
    size = np.abs(columns)
    log_cosh = (size + np.log(1 + np.exp(-2 * size))).mean(axis=1, dtype=float) - np.log(2)
    skew = (columns * np.exp(-columns * columns / 2)).mean(axis=1, dtype=float)
    return np.asarray(-79.047 * (log_cosh - 0.37457) ** 2 - 7.4129 * skew**2)


def curvatures(derivatives: Callable[[Array], Array], fits: ColumnFits, left: Sequence[int]) -> Array:
    """How much each second derivative of the log density varies. A leaf's does not (Rolland et al., 2022).

    The variance favours columns with much noise, and the variance over the squared mean those with little. Where the
    two name different leaves, the additive model that fits better decides. Several estimates vote.
    """
    points = thinned(fits.rows, _DENSITY_ROWS)[:, list(left)]
    estimates = derivatives(points).reshape(-1, *points.shape)
    spreads = estimates.var(axis=1)
    plain, relative = (
        (each / each.sum(axis=1, keepdims=True)).mean(axis=0) - np.bincount(each.argmin(axis=1), minlength=len(left))
        for each in (spreads, spreads / estimates.mean(axis=1) ** 2)
    )
    a, b = left[plain.argmin()], left[relative.argmin()]
    rest = [each for each in left if each not in (a, b)]

    def misfit(last: int, before: int) -> float:
        return float(fits.residual(last, [before, *rest]).var() * fits.residual(before, rest).var())

    return np.asarray(plain if a == b or misfit(a, b) < misfit(b, a) else relative)


def second_derivatives(points: Array) -> Array:
    """SCORE: those of the log density at each point, along each column, by Stein's identity."""
    distances = squared_distances(points, points)
    squared_width = np.median(distances) or distances.mean() or 1.0
    kernel = np.exp(-distances / (2 * squared_width)) / np.sqrt(squared_width)
    total, first, second = kernel.sum(axis=1, keepdims=True), kernel @ points, kernel @ points**2
    slopes = (first - points * total) / squared_width
    bends = (points**2 * total - 2 * points * first + second) / squared_width**2 - total / squared_width
    factor = linalg.cho_factor(kernel + _STEIN_RIDGE * np.eye(len(points)))
    return np.asarray(linalg.cho_solve(factor, bends) - linalg.cho_solve(factor, slopes) ** 2)


def diffusion_derivatives(seed: int, points: Array) -> Array:
    """DiffAN (Sanchez et al., 2023): the same up to a factor, from a network that undoes several levels of noise.

    The network is trained anew on the columns that are left. One that sees zeros for the others picks wrong leaves.
    """
    from sklearn.neural_network import MLPRegressor

    rng = np.random.default_rng(seed)

    def inputs(values: Array, steps: Array) -> Array:
        return np.column_stack([values, 2 * steps / len(_NOISE_KEPT) - 1]).astype(np.float32)

    copies = np.tile(points, (_COPIES, 1))
    steps = rng.integers(len(_NOISE_KEPT), size=len(copies))
    noise = rng.standard_normal(copies.shape, np.float32)
    noisy = np.sqrt(_NOISE_KEPT)[steps, None] * copies + np.sqrt(1 - _NOISE_KEPT)[steps, None] * noise
    network = MLPRegressor(
        hidden_layer_sizes=(64, 64),
        activation="tanh",
        batch_size=_BATCH,
        learning_rate_init=0.003,
        shuffle=False,
        random_state=int(rng.integers(2**32)),
    )
    with quiet_sklearn(), one_thread():
        network.partial_fit(inputs(noisy, steps), noise)

        def slopes(step: int, column: int) -> Array:
            nudge = 0.01 * np.eye(points.shape[1])[column]
            up, down = (network.predict(inputs(points + by, np.full(len(points), step))) for by in (nudge, -nudge))
            return np.asarray((up - down)[:, column])

        levels = np.linspace(0, len(_NOISE_KEPT) - 1, _VOTES).astype(int)
        return np.array([np.column_stack([slopes(step, each) for each in range(points.shape[1])]) for step in levels])
