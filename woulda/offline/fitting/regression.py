"""Linear and logistic regressions, written out as expressions."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.offline.fitting.variables import Variable

MAX_LOGIT_OUTCOMES = 50
Terms = dict[str, Array]  # an expression, and its value in each row


def standardised(terms: Terms, rows: int) -> tuple[Array, Callable[[Array], Array]]:
    """A column of ones and the terms at mean 0 and spread 1, and the map from their weights to the terms' own."""
    design = np.stack([np.broadcast_to(1.0, rows), *terms.values()])
    middle = design[1:].mean(axis=1)
    design[1:] -= middle[:, None]
    spread = np.sqrt(np.einsum("tr,tr->t", design[1:], design[1:]) / rows)
    spread[spread <= 1e-12 * np.abs(middle)] = np.inf  # a constant term gets no weight
    design[1:] *= 1 / spread[:, None]
    return design.T, lambda weights: np.append(weights[0] - weights[1:] / spread @ middle, weights[1:] / spread)


def independent(terms: Terms) -> int:
    """How many of the terms are linearly independent."""
    if not terms:
        return 0
    design = standardised(terms, len(next(iter(terms.values()))))[0][:, 1:]
    return int(np.linalg.matrix_rank(design.T @ design, rtol=1e-10, hermitian=True))


def affine(weights: Array, texts: Sequence[str]) -> str:
    """An intercept and one weight for each term, as a sum.

    >>> affine(np.array([1.0, -0.5]), ["x"])
    '1 - 0.5 * x'
    """
    parts = (
        f" {'-' if weight < 0 else '+'} {abs(weight):.12g} * {text}"
        for weight, text in zip(weights[1:], texts, strict=True)
    )
    return f"{weights[0]:.12g}{''.join(parts)}"


def gaussian(child: Variable, terms: Terms) -> str:
    """Least squares, with normal noise."""
    design, restore = standardised(terms, len(child.data))
    weights, _, rank, _ = np.linalg.lstsq(design.T @ design, design.T @ child.data, rcond=1e-12)
    if len(design) <= rank:
        raise WouldaError(f"{len(design)} rows are too few to fit {child.name!r} to its parents. Add rows.")
    errors = design @ weights
    errors -= child.data
    return f"normal({affine(restore(weights), list(terms))}, {math.sqrt(errors @ errors / (len(errors) - rank)):.9g})"


def logits(child: Variable, terms: Terms) -> str:
    """A continuation-ratio logit: a logistic regression for each value, on the rows that passed the others."""
    if child.size > MAX_LOGIT_OUTCOMES:
        raise WouldaError(f"{child.name!r} has over {MAX_LOGIT_OUTCOMES} values, too many to regress. Merge some.")
    design, restore = standardised(terms, len(child.data))
    order = np.arange(child.size)
    if child.labelled:  # the commonest last, so that the fit does not depend on how labels happen to be sorted
        order = np.argsort(-np.bincount(child.data, minlength=child.size), kind="stable")
    text, rows = "", np.ones(len(child.data), bool)
    for place in order[:0:-1]:
        weights = restore(_logistic(design[rows], child.data[rows] == place))
        text += f"{child.literal(place)} if bernoulli(sigmoid({affine(weights, list(terms))})) else "
        rows &= child.data != place
    return text + child.literal(order[0])


def _logistic(design: Array, hits: Array) -> Array:
    """Newton's method, with a light ridge that keeps the weights finite where the outcomes are separable."""
    weights, ridge = np.zeros(design.shape[1]), 0.01
    weights[0] = math.log((hits.sum() + 0.5) / ((~hits).sum() + 0.5))
    for _ in range(100):
        chance = special.expit(design @ weights)
        slope = design.T @ (hits - chance) - ridge * weights
        scaled = design * np.sqrt(chance * (1 - chance))[:, None]
        step = np.linalg.solve(scaled.T @ scaled + ridge * np.eye(len(weights)), slope)
        weights += step / max(1, np.abs(step).max() / (2 + np.abs(weights).max()))
        if step @ slope < 1e-6:
            break
    return weights
