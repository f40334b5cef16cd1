"""An additive-noise mechanism whose mean is a small neural network. Hoyer and others (2008).

The network has one hidden layer and is written out as an expression, so it is simulated, inverted and saved like any
other equation.
"""

import math

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.offline.fitting.regression import Terms, affine, standardised

UNITS = 16
MAX_INPUTS = 200
_MOST_ROWS = 20_000
_PATIENCE = 50


def neural(values: Array, terms: Terms, seed: int) -> str:
    """Train by L-BFGS, and keep the weights that do best on a held-out fifth of the rows, which also give the noise."""
    from scipy.optimize import minimize

    if len(terms) > MAX_INPUTS or len(values) < 50:
        raise WouldaError(f"A network needs at least 50 rows and at most {MAX_INPUTS} inputs. Use the kind 'auto'.")
    rng, (design, restore) = np.random.default_rng(seed), standardised(terms, len(values))
    middle, scale = values.mean(), values.std() or 1.0
    rows = rng.permutation(len(values))[:_MOST_ROWS]
    held_out, training = ((design[part], (values[part] - middle) / scale) for part in np.split(rows, [len(rows) // 5]))
    width = design.shape[1]

    def parts(flat: Array) -> tuple[Array, Array, Array]:
        """The weights into the hidden units, out of them, and straight from the inputs."""
        return flat[: width * UNITS].reshape(width, UNITS), flat[width * UNITS : -width], flat[-width:]

    def errors(flat: Array, x: Array, y: Array) -> tuple[Array, Array]:
        inner, outer, straight = parts(flat)
        hidden = np.tanh(x @ inner)
        return hidden @ outer + x @ straight - y, hidden

    def loss(flat: Array) -> tuple[float, Array]:
        (x, _), (error, hidden) = training, errors(flat, *training)
        inner = (x.T * error) @ (1 - hidden**2) * parts(flat)[1]
        slope = np.concatenate([inner.ravel(), error @ hidden, error @ x]) + 0.01 * flat
        return float(error @ error + 0.01 * flat @ flat) / 2 / len(x), slope / len(x)

    tried: list[tuple[float, Array]] = []

    def remember(flat: Array) -> None:
        tried.append((float(np.mean(errors(flat, *held_out)[0] ** 2)), flat.copy()))
        if np.argmin([error for error, _ in tried]) < len(tried) - _PATIENCE:
            raise StopIteration

    start = np.concatenate([rng.normal(0, 1.5 / math.sqrt(width), width * UNITS), np.zeros(UNITS + width)])
    remember(start)
    minimize(loss, start, jac=True, method="L-BFGS-B", callback=remember, options={"maxiter": 600, "gtol": 1e-7})
    variance, best = min(tried, key=lambda each: each[0])
    inner, outer, straight = parts(best)
    weights = scale * np.append(restore(straight), outer)
    weights[0] += middle
    units = [f"tanh({affine(restore(unit), list(terms))})" for unit in inner.T]
    return f"normal({affine(weights, [*terms, *units])}, {scale * math.sqrt(variance):.9g})"
