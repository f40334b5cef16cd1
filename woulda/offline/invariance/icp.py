"""Two tests of whether a regression is the same in every domain, for each of many sets of terms.

Peters, Bühlmann and Meinshausen (2016), "Causal Inference by Using Invariant Prediction".
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from woulda._base.arrays import Array
from woulda._base.progress import ProgressBar
from woulda.offline.invariance.terms import MAX_PRODUCTS, RIDGE, require_affordable, schwarz

MAX_RUN_PRODUCTS = MAX_PRODUCTS // 8  # for one run of an agent, of which a race has many

_A_FIT = 10**6  # multiplications that take as long as the least work on one set
_RESIDUALS = 2**17  # that are held at a time
_ELEMENTWISE = 30  # multiplications in a matrix product that take as long as the work on one residual


class SetScores(NamedTuple):
    """For each set, the `p_value` of its invariance, and the information criterion of its fit."""

    p_value: Array
    criterion: Array


def standardised(target: Array) -> Array:
    """With mean 0 and, unless it is constant, variance 1."""
    return np.asarray((target - target.mean()) / target.std() if np.ptp(target) else np.zeros(len(target)))


def residual_cost(chosen: Array, rows: int, domains: int) -> float:
    """About how many multiplications `compare_residuals` takes."""
    widths, terms = chosen.sum(axis=1, dtype=float), chosen.shape[1]
    fits = (_A_FIT / 4 + 4 * widths**3 + _ELEMENTWISE * domains * widths**2).sum()
    return float(fits + len(chosen) * rows * (terms + _ELEMENTWISE) + (rows + _ELEMENTWISE * domains) * terms**2)


def compare_residuals(design: Array, target: Array, sizes: Array, chosen: Array, bar: ProgressBar) -> SetScores:
    """Fit each set of `chosen[set, term]` to all rows, and compare each domain's residuals with the rest.

    Rows are in order of domain, with `sizes` in each, and terms are of about unit size. Means are compared by Welch's
    t-test, and variances by an F-test.
    """
    target = standardised(target)
    rows, terms = design.shape
    starts = np.cumsum(sizes) - sizes
    grams = np.array([part.T @ part for part in np.split(design, starts[1:])]) / rows
    gram, moments = grams.sum(axis=0) + RIDGE * np.eye(terms), target @ design / rows
    p_value, mean_square = np.empty((2, len(chosen)))
    step = max(_RESIDUALS // rows, 16)
    for first in range(0, len(chosen), step):
        batch = chosen[first : first + step]
        coefficients, leverage = np.zeros(batch.shape), np.empty((len(batch), len(sizes)))
        for place, has in enumerate(batch):
            (own,) = has.nonzero()
            inverse = np.linalg.inv(gram.take(own, 0).take(own, 1))
            coefficients[place, own] = inverse @ moments[own]
            leverage[place] = grams.take(own, 1).take(own, 2).reshape(len(sizes), -1) @ inverse.ravel()
        residuals = coefficients @ design.T
        residuals -= target
        totals = [np.add.reduceat(residuals, starts, axis=1)]
        squares = np.square(residuals, out=residuals)
        totals.append(np.add.reduceat(squares, starts, axis=1))
        spread = np.maximum(totals[1].sum(axis=1) / rows, RIDGE)
        kurtosis = np.einsum("ij,ij->i", squares, squares) / rows / spread**2
        counts = np.broadcast_to(sizes, leverage.shape)
        found = _against_the_rest(np.array([counts, leverage, *totals]), kurtosis[:, None])
        p_value[first : first + step] = np.where(spread > RIDGE, found, 1.0)
        mean_square[first : first + step] = spread
        bar.advance(len(batch))
    return SetScores(p_value, schwarz(mean_square, chosen.sum(axis=1), rows))


def _against_the_rest(sums: Array, kurtosis: Array) -> Array:
    """The least p-value times the number of tests, from each `[set, domain]`'s rows, leverage, total and squares.

    The F-test takes noise to be normal, and heavier tails would make it reject far too often. So they cost it degrees
    of freedom (Box, 1953), as does each domain's share of the fitted terms.
    """
    count, leverage, total, squares = np.stack([sums, sums.sum(axis=2, keepdims=True) - sums], axis=1)
    mean = total / count
    freedom = np.maximum(count - np.maximum(leverage, 1), 1)
    variance = np.maximum((squares - total * mean) / freedom, RIDGE)
    error = variance / count
    welch = error.sum(axis=0) ** 2 / (error**2 / freedom).sum(axis=0)
    of_means = 2 * special.stdtr(welch, -abs(mean[0] - mean[1]) / np.sqrt(error.sum(axis=0)))
    own, rest = freedom * 2 / (np.maximum(kurtosis, 3) - 1)
    ratio = variance[0] / variance[1]
    of_variances = 2 * np.minimum(special.fdtr(own, rest, ratio), special.fdtrc(own, rest, ratio))
    domains = sums.shape[2]
    tests = 2 * domains if domains > 2 else 2  # Of two domains, each is the other's rest.
    return np.asarray(np.minimum(tests * np.minimum(of_means, of_variances).min(axis=1), 1))


class WeightedRows(NamedTuple):
    """Rows that each stand for some `copies`, and whose importance `weight` makes their actions uniform."""

    design: Array
    target: Array
    copies: Array
    weight: Array
    domain: Array  # numbered from 0

    def at(self, rows: Array) -> "WeightedRows":
        return WeightedRows(*(each[rows] for each in self))


def compare_means(arms: list[WeightedRows], chosen: Array, domains: int) -> SetScores:
    """Test whether each arm's mean target, given each set of `chosen[set, term]`, is the same in every domain.

    It is a score test of the terms' products with the domain, which takes no form for the noise (Wooldridge, 1990).
    Where large residuals are rare, a domain that had none would seem too sure. So the test must also reject with one
    variance for all rows. Terms and target must be of about unit size.
    """
    widths = domains * chosen.sum(axis=1, dtype=float)
    cost = sum((_A_FIT + 6 * len(arm.copies) * widths**2 + 40 * widths**3).sum() for arm in arms)
    require_affordable(cost, MAX_RUN_PRODUCTS)
    statistic, (freedom, squares) = np.zeros((2, 2, len(chosen)))
    for arm in arms:
        mass = arm.copies * arm.weight
        is_there = arm.domain[:, None, None] == np.arange(1, domains)[:, None]
        for place, has in enumerate(chosen):
            design = arm.design[:, has]
            explained = np.column_stack([arm.target, (is_there * design[:, None]).reshape(len(design), -1)])
            left = explained - design @ least_squares(design, explained, mass)
            products, residuals = left[:, 1:] * arm.weight[:, None], left[:, 0]
            score = arm.copies * residuals @ products
            usual = np.average(residuals**2, weights=mass * arm.weight)
            own, rank = _quadratic_form(score, products, arm.copies * residuals**2)
            statistic[:, place] += own, _quadratic_form(score, products, arm.copies * usual)[0]
            freedom[place] += rank
            squares[place] += mass @ residuals**2
    rows, total = sum(arm.copies.sum() for arm in arms), sum(arm.copies @ arm.weight for arm in arms)
    p_value = special.chdtrc(np.maximum(freedom, 1), statistic.min(axis=0))
    return SetScores(p_value, schwarz(squares / total, len(arms) * chosen.sum(axis=1), rows))


def _quadratic_form(score: Array, products: Array, variances: Array) -> tuple[float, int]:
    """A score's chi-square, if it sums `products` times residuals of these variances, and its degrees of freedom."""
    spreads, directions = np.linalg.eigh(products.T * variances @ products)
    varies = spreads > 10 * RIDGE * max(len(products), variances.sum(), spreads[-1])
    return float(((score @ directions[:, varies]) ** 2 / spreads[varies]).sum()), int(varies.sum())


def least_squares(design: Array, target: Array, mass: Array) -> Array:
    """The coefficients of terms of about unit size, for rows of this mass."""
    weighted = design.T * (mass / mass.sum())
    return np.linalg.solve(weighted @ design + RIDGE * np.eye(design.shape[1]), weighted @ target)


def best_weights(arms: list[WeightedRows], has: Array, is_linear: Array) -> Array:
    """Each arm's weights on the terms that a set `has`, or on only the linear ones if those do as well."""
    rows, total = sum(arm.copies.sum() for arm in arms), sum(arm.copies @ arm.weight for arm in arms)
    fits = []
    for kept in (has & is_linear, has):
        weights, squares = np.zeros((len(arms), len(has))), 0.0
        for own, arm in zip(weights, arms, strict=True):
            own[kept] = least_squares(arm.design[:, kept], arm.target, arm.copies * arm.weight)
            squares += arm.copies * arm.weight @ (arm.target - arm.design @ own) ** 2
        fits.append((float(schwarz(squares / total, len(arms) * kept.sum(), rows)), weights))
    return min(fits, key=lambda fit: fit[0])[1]
