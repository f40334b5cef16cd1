"""Linear, logistic and neural regressions, written out as expressions.

So a fitted equation is simulated, inverted and saved like any other, and needs no library once it is written.
"""

import math
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_NESTING, MAX_OBJECTS
from woulda.errors import WouldaError
from woulda.offline.estimation import quiet_sklearn
from woulda.offline.fitting.variables import FittedVariable

Regressors: TypeAlias = dict[str, Array]
"""Expressions, and the value of each in every row."""

LOGIT_OUTCOMES = MAX_NESTING // 2  # Each nests the expression of the others, by up to two levels.
_RIDGE = 0.01  # keeps the weights finite where the outcomes are separable
_UNITS = 16
_OBJECTS_A_WEIGHT = 30  # about its characters in an expression
_FEWEST_NETWORK_ROWS = 50
_NETWORK_ROWS = 20_000  # More would not improve so small a network.
_WEIGHT_DECAY = 0.2
_ROUNDS = 4
_ITERATIONS_A_ROUND = 100
_LEAST_GAIN = 0.01  # the share of the held-out error that a round must remove, for another to follow


class _Design:
    """The regressors at mean 0 and spread 1, as a `table` with a row for each row."""

    def __init__(self, regressors: Regressors, rows: int) -> None:
        self.texts = list(regressors)
        table = np.array(list(regressors.values()), dtype=float).reshape(len(regressors), rows)
        self._middle = table.mean(axis=1)
        table -= self._middle[:, None]
        self._spread = np.sqrt(np.einsum("tr,tr->t", table, table) / rows)
        self._spread[self._spread <= 1e-12 * np.abs(self._middle)] = np.inf  # A constant gets no weight.
        table /= self._spread[:, None]
        self.table = table.T

    def least_squares(self, values: Array) -> tuple[Array, int]:
        """The weights that best explain values of mean 0, and how many of the regressors are independent."""
        weights, _, rank, _ = np.linalg.lstsq(self.table.T @ self.table, self.table.T @ values, rcond=1e-12)
        return weights, int(rank)

    def written(self, intercept: float, weights: Array) -> str:
        """An affine function of the table, as an expression in the regressors themselves."""
        own = weights / self._spread
        return f"{intercept - own @ self._middle:.12g}{_added(own, self.texts)}"


def _added(weights: Array, texts: Iterable[str]) -> str:
    """Terms to append to a sum.

    >>> "1" + _added(np.array([-0.5, 2]), ["x", "y"])
    '1 - 0.5 * x + 2 * y'
    """
    pairs = zip(weights, texts, strict=True)
    return "".join(f" {'-' if weight < 0 else '+'} {abs(weight):.12g} * {text}" for weight, text in pairs)


def rank_of(regressors: Regressors, rows: int) -> int:
    """How many of the regressors are linearly independent."""
    if not regressors:
        return 0
    table = _Design(regressors, rows).table
    return int(np.linalg.matrix_rank(table.T @ table, rtol=1e-10, hermitian=True))


def gaussian(child: FittedVariable, regressors: Regressors) -> str:
    """Least squares, with normal noise."""
    rows = len(child.data)
    design = _Design(regressors, rows)
    mean = child.data.mean()
    centred = child.data - mean
    weights, rank = design.least_squares(centred)
    freedom = rows - rank - 1
    if freedom < 1:
        raise WouldaError(f"{rows} rows are too few to fit {child.name!r} to its parents. Add rows.")
    errors = centred - design.table @ weights
    return f"normal({design.written(mean, weights)}, {math.sqrt(errors @ errors / freedom):.9g})"


def logits(child: FittedVariable, regressors: Regressors) -> str:
    """A continuation-ratio logit: a logistic regression for each value, on the rows that passed the others."""
    if child.size > LOGIT_OUTCOMES:
        raise WouldaError(f"{child.name!r} has over {LOGIT_OUTCOMES} values, too many to regress. Merge some.")
    design = _Design(regressors, len(child.data))
    order = np.arange(child.size)
    if child.labelled:  # The commonest comes last, so that the fit does not depend on how labels happen to be sorted.
        order = np.argsort(-np.bincount(child.data, minlength=child.size), kind="stable")
    last, *others = order.tolist()
    text = ""
    remaining = np.ones(len(child.data), bool)
    for place in reversed(others):
        intercept, weights = _logistic(design.table[remaining], child.data[remaining] == place)
        text += f"{child.literal(place)} if bernoulli(sigmoid({design.written(intercept, weights)})) else "
        remaining &= child.data != place
    return text + child.literal(last)


def _logistic(table: Array, hits: Array) -> tuple[float, Array]:
    """The intercept and the weights. Where there is nothing to regress, they give the frequency, just off 0 and 1."""
    from sklearn.linear_model import LogisticRegression

    if hits.all() or not hits.any() or not table.any():
        return math.log((hits.sum() + _RIDGE) / ((~hits).sum() + _RIDGE)), np.zeros(table.shape[1])
    # It stops when the gradient is a small fraction of its own sampling error.
    tolerance = 0.01 * math.sqrt(min(hits.sum(), (~hits).sum())) / len(hits)
    with quiet_sklearn():
        model = LogisticRegression(C=1 / _RIDGE, solver="newton-cholesky", tol=tolerance).fit(table, hits)
    return model.intercept_.item(), model.coef_.ravel()


def neural(child: FittedVariable, regressors: Regressors, seed: int) -> str:
    """An additive-noise mechanism: a line, and a network of one hidden layer for the rest. Hoyer and others (2008).

    It trains in rounds, and keeps the weights that do best on a held-out fifth of the rows, which also give the noise.
    """
    from sklearn.neural_network import MLPRegressor

    widest = MAX_OBJECTS // (_OBJECTS_A_WEIGHT * _UNITS)
    if len(regressors) > widest or len(child.data) < _FEWEST_NETWORK_ROWS:
        raise WouldaError(
            f"A network needs at least {_FEWEST_NETWORK_ROWS} rows and at most {widest} inputs. Use the kind 'auto'."
        )
    design = _Design(regressors, len(child.data))
    mean = child.data.mean()
    line, _ = design.least_squares(child.data - mean)
    rest = child.data - mean - design.table @ line
    scale = rest.std() or 1.0
    rng = np.random.default_rng(seed)
    rows = rng.permutation(len(rest))[:_NETWORK_ROWS]
    inputs = design.table[rows].astype(np.float32)
    targets = (rest[rows] / scale).astype(np.float32)
    held_out = len(rows) // 5

    network = MLPRegressor(
        hidden_layer_sizes=(_UNITS,),
        activation="tanh",
        solver="lbfgs",
        alpha=_WEIGHT_DECAY,
        max_iter=_ITERATIONS_A_ROUND,
        warm_start=True,
        random_state=int(rng.integers(2**32)),
    )
    least_error = float(np.mean(targets[:held_out] ** 2))
    best = design.written(mean, line)
    with quiet_sklearn():
        for _ in range(_ROUNDS):
            network.fit(inputs[held_out:], targets[held_out:])
            error = float(np.mean((network.predict(inputs[:held_out]) - targets[:held_out]) ** 2))
            gain = 1 - error / (least_error or 1.0)
            if error < least_error:
                least_error = error
                inner, outer = (layer.astype(float) for layer in network.coefs_)
                biases, offset = (layer.astype(float) for layer in network.intercepts_)
                hidden = zip(biases, inner.T, strict=True)
                units = [f"tanh({design.written(bias, weights)})" for bias, weights in hidden]
                best = design.written(mean + scale * offset.item(), line) + _added(scale * outer.ravel(), units)
            if gain < _LEAST_GAIN:
                break
    return f"normal({best}, {scale * math.sqrt(least_error):.9g})"
