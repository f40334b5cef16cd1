"""Invariant risk minimisation for a linear or logistic predictor.

Arjovsky, Bottou, Gulrajani and Lopez-Paz (2019), "Invariant Risk Minimization".
"""

import functools
import math

import numpy as np
from scipy import optimize, special

from woulda._base.arrays import Array
from woulda._base.progress import ProgressBar
from woulda.errors import WouldaError
from woulda.offline.invariance.terms import MAX_PRODUCTS, RIDGE

PENALTY = 1e4  # for a target of unit variance, or for log-odds
MAX_PENALTY = 1e12

_SHRINKAGE = 1e-7  # keeps log-odds finite where the inputs tell the target for sure
_STEPS = 200  # at each penalty
_USUAL_STEPS = 100  # in all


def penalties(last: float) -> list[float]:
    """None, and then tenfold steps up to the last. Started at zero under a large one, the weights would stay there."""
    steps = max(math.ceil(math.log10(last)), 0) + 1 if last else 0
    return [0.0, *(last / 10.0**power for power in reversed(range(steps)))]


def minimise_risk(
    design: Array,
    target: Array,
    mass: Array,
    domain: Array,
    logistic: bool,
    penalty: float,
    bar: ProgressBar | None = None,
) -> Array:
    """The weights of the predictor f that minimises the mean over domains of R(f) + penalty (dR(c f)/dc at 1)².

    R is the mean squared error, or the logistic loss of a target that is 0 or 1. Each penalty on the way starts from
    the optimum of the one before, so the result is a local optimum.
    """
    if (len(design) + 20 * design.shape[1]) * design.shape[1] ** 2 * _USUAL_STEPS > MAX_PRODUCTS:
        raise WouldaError(
            f"{len(design):,} rows of {design.shape[1]:,} terms are too many to minimise a risk on. Use fewer inputs "
            "or rows."
        )
    domain = np.unique(domain, return_inverse=True)[1]
    domains = domain.max() + 1
    share = mass / np.bincount(domain, mass)[domain]
    members = [np.flatnonzero(domain == number) for number in range(domains)]
    spreads, directions = np.linalg.eigh(design.T * share @ design / domains)
    varies = spreads > RIDGE * spreads[-1]
    whitening = directions[:, varies] / np.sqrt(spreads[varies])
    white = design @ whitening
    shrinkage = _SHRINKAGE * logistic

    @functools.lru_cache(1)
    def objective(point: tuple[float, ...], weight: float) -> tuple[float, Array, Array]:
        """Its value, gradient and Hessian, divided so that they stay of unit size."""
        at = np.array(point)
        f = white @ at
        loss, first, second, third = _logistic(f, target) if logistic else ((f - target) ** 2, 2 * (f - target), 2, 0)
        slope = np.bincount(domain, share * first * f)
        rises = share * (second * f + first)
        gradients = np.array([rises[own] @ white[own] for own in members])
        bend = share * (second + 2 * weight * slope[domain] * (third * f + 2 * second))
        value = share @ loss + weight * slope @ slope + shrinkage * at @ at
        gradient = share * first @ white + 2 * weight * slope @ gradients + 2 * shrinkage * at
        hessian = white.T * bend @ white + 2 * weight * gradients.T @ gradients + 2 * shrinkage * np.eye(len(at))
        size = domains * max(weight, 1)
        return value / size, gradient / size, hessian / size

    point = np.zeros(white.shape[1])
    for weight in penalties(penalty):
        point = optimize.minimize(
            lambda at, weight: objective(tuple(at), weight)[:2],
            point,
            (weight,),
            "trust-exact",
            jac=True,
            hess=lambda at, weight: objective(tuple(at), weight)[2],
            options={"gtol": 1e-6 / max(weight, 1), "maxiter": _STEPS},
        ).x
        if bar:
            bar.advance(1)
    return np.asarray(whitening @ point)


def _logistic(f: Array, target: Array) -> tuple[Array, Array, Array, Array]:
    """The loss of some log-odds, and its first three derivatives."""
    chance = special.expit(f)
    second = chance * (1 - chance)
    return np.logaddexp(0, f) - target * f, chance - target, second, second * (1 - 2 * chance)
