"""The noise behind a discrete draw's outcome, and when a value counts as the one observed."""

from typing import Any

import numpy as np

from woulda.arrays import Array
from woulda.scm_core.language.evaluator import cut_points
from woulda.scm_core.language.labels import is_text


def intervals(kind: str, probabilities: Array) -> tuple[Array, Array]:
    """Where each outcome's share of a uniform draw starts and ends. Outcomes run along the last axis.

    >>> [ends.tolist() for ends in intervals("bernoulli", np.array([0.75, 0.25]))]
    [[0.25, 0.0], [1.0, 0.25]]
    """
    cuts = probabilities[..., 1:] if kind == "bernoulli" else cut_points(probabilities)
    zero = np.zeros((*cuts.shape[:-1], 1))
    low, high = np.concatenate([zero, cuts], axis=-1), np.concatenate([cuts, zero + 1], axis=-1)
    return (low[..., ::-1], high[..., ::-1]) if kind == "bernoulli" else (low, high)


def noise_given(kind: str, probabilities: Array, outcome: Array, prior: Array) -> Array:
    """Turn a discrete draw's `prior` noise into noise from its posterior, given `outcome[row]`.

    `probabilities[row]` lists every outcome's, both of a `bernoulli` too. Gumbel noise is drawn from the top down:
    Oberst and Sontag (2019), "Counterfactual Off-Policy Evaluation with Gumbel-Max Structural Causal Models".

    >>> noise_given("categorical", np.array([[0.5, 0.5]]), np.array([1]), np.array([0.5])).tolist()
    [0.75]
    """
    rows = np.arange(len(outcome))
    if kind != "gumbel_max":
        low, high = (ends[rows, outcome] for ends in intervals(kind, probabilities))
        return np.asarray(np.minimum(low + (high - low) * prior, np.nextafter(high, 0)))
    arrivals = np.exp(-prior)  # A Gumbel draw is the logarithm of a waiting time. All others wait for the first.
    first = arrivals[rows, outcome]
    arrivals[rows, outcome] = 0
    with np.errstate(divide="ignore"):
        return np.asarray(-np.log(arrivals + probabilities * first[:, None]))


def matches(found: Array, observed: Any) -> Array:
    """Where values equal an observed one. Fractions may be off by rounding."""
    if "f" in (found.dtype.kind, np.asarray(observed).dtype.kind) and not is_text(found):
        return np.asarray(np.abs(found - observed) <= 1e-12 + 1e-9 * np.abs(observed))
    return np.asarray(found == observed)
