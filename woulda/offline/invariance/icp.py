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
_SETTLED = 1e-12  # a p-value of the means, below which the variances cannot matter
_VARYING = 0.05  # a p-value, below which the variance is taken to move with the inputs
_ELEMENTWISE = 30  # multiplications in a matrix product that take as long as the work on one residual


class SetScores(NamedTuple):
    """For each set, the `p_value` of its invariance, and the information criterion of its fit."""

    p_value: Array
    criterion: Array


class ResidualScores(NamedTuple):
    """As `SetScores`, and the p-value `if_added`, which takes the noise's variance to be the same in all rows."""

    p_value: Array
    criterion: Array
    if_added: Array


def standardised(target: Array) -> Array:
    """With mean 0 and, unless it is constant, variance 1."""
    return np.asarray((target - target.mean()) / target.std() if np.ptp(target) else np.zeros(len(target)))


def residual_cost(chosen: Array, rows: int, domains: int) -> float:
    """About how many multiplications `compare_residuals` takes."""
    widths, terms = chosen.sum(axis=1, dtype=float), chosen.shape[1]
    fits = (_A_FIT / 4 + 4 * widths**3 + _ELEMENTWISE * domains * widths**2).sum()
    return float(fits + len(chosen) * rows * (terms + _ELEMENTWISE) + (rows + _ELEMENTWISE * domains) * terms**2)


def compare_residuals(design: Array, target: Array, sizes: Array, chosen: Array, bar: ProgressBar) -> ResidualScores:
    """Fit each set of `chosen[set, term]` to all rows, and compare each domain's residuals with the rest.

    Rows are in order of domain, with `sizes` in each, and terms are of about unit size. Means are compared by Welch's
    t-test, and variances by an F-test. The variance of a count, or of a target of 0 or 1, moves with its causes. So
    where it varies with the terms inside the domains, the squared residuals must also differ once it is allowed for.
    """
    target = standardised(target)
    rows, terms = design.shape
    grams = np.array([part.T @ part for part in np.split(design, np.cumsum(sizes)[:-1])]) / rows
    gram, moments = grams.sum(axis=0) + RIDGE * np.eye(terms), target @ design / rows
    p_values, mean_square = np.empty((2, len(chosen))), np.empty(len(chosen))
    step = max(_RESIDUALS // rows, 16)
    for first in range(0, len(chosen), step):
        batch = chosen[first : first + step]
        coefficients, leverage, inverses = np.zeros(batch.shape), np.empty((len(batch), len(sizes))), []
        for place, has in enumerate(batch):
            (own,) = has.nonzero()
            inverses.append(np.linalg.inv(gram.take(own, 0).take(own, 1)))
            coefficients[place, own] = inverses[-1] @ moments[own]
            leverage[place] = grams.take(own, 1).take(own, 2).reshape(len(sizes), -1) @ inverses[-1].ravel()
        squares, sides = _left_by(coefficients, design, target, sizes, leverage)
        spread = np.maximum(squares.mean(axis=1), RIDGE)
        kurtosis = np.einsum("ij,ij->i", squares, squares) / rows / spread**2
        of_means, of_variances = sides.of_means(), sides.of_variances(kurtosis)
        of_squares = np.zeros(len(batch))
        (again,) = np.nonzero((of_variances < of_means) & (of_means > _SETTLED))
        squares = squares[again] / spread[again, None]
        varies, fits = _variance_fits(squares, design, sizes, batch[again], [inverses[at] for at in again])
        again = again[varies]
        of_squares[again] = _left_by(fits[varies], design, squares[varies], sizes, leverage[again])[1].of_means()
        tests = 2 * len(sizes) if len(sizes) > 2 else 2  # Of two domains, each is the other's rest.
        found = np.minimum(tests * np.minimum(of_means, [np.maximum(of_variances, of_squares), of_variances]), 1)
        p_values[:, first : first + step] = np.where(spread > RIDGE, found, 1.0)
        mean_square[first : first + step] = spread
        bar.advance(len(batch))
    return ResidualScores(p_values[0], schwarz(mean_square, chosen.sum(axis=1), rows), p_values[1])


class _ResidualSides(NamedTuple):
    """The residuals of a domain and of the rest, as `[side, set, domain]`. Fitted terms cost degrees of `freedom`."""

    rows: Array
    freedom: Array
    mean: Array
    variance: Array

    def of_means(self) -> Array:
        """Each set's least p-value, by Welch's t-test."""
        error = self.variance / self.rows
        welch = error.sum(axis=0) ** 2 / (error**2 / self.freedom).sum(axis=0)
        gap = abs(self.mean[0] - self.mean[1]) / np.sqrt(error.sum(axis=0))
        return np.asarray(2 * special.stdtr(welch, -gap).min(axis=1))

    def of_variances(self, kurtosis: Array) -> Array:
        """Likewise by an F-test. Heavy tails would make it reject far too often, so they cost freedom (Box, 1953)."""
        own, rest = self.freedom * 2 / (np.maximum(kurtosis[:, None], 3) - 1)
        ratio = self.variance[0] / self.variance[1]
        return np.asarray(2 * np.minimum(special.fdtr(own, rest, ratio), special.fdtrc(own, rest, ratio)).min(axis=1))


def _left_by(
    coefficients: Array, design: Array, target: Array, sizes: Array, leverage: Array
) -> tuple[Array, _ResidualSides]:
    """The squared residuals `[set, row]` of some fits, and the residuals' summary."""
    starts = np.cumsum(sizes) - sizes
    residuals = coefficients @ design.T
    residuals -= target
    totals = np.add.reduceat(residuals, starts, axis=1)
    squares = np.square(residuals, out=residuals)
    sums = np.array([np.broadcast_to(sizes, totals.shape), leverage, totals, np.add.reduceat(squares, starts, axis=1)])
    rows, fitted, total, square = np.stack([sums, sums.sum(axis=2, keepdims=True) - sums], axis=1)
    freedom = np.maximum(rows - np.maximum(fitted, 1), 1)
    variance = np.maximum((square - total**2 / rows) / freedom, RIDGE)
    return squares, _ResidualSides(rows, freedom, total / rows, variance)


def _variance_fits(
    squares: Array, design: Array, sizes: Array, chosen: Array, inverses: list[Array]
) -> tuple[Array, Array]:
    """Whether each set's squared residuals vary with its terms inside the domains, by a score test, and their fit."""
    means = np.add.reduceat(squares, np.cumsum(sizes) - sizes, axis=1) / sizes
    inside = squares - means.repeat(sizes, axis=1)
    moments, inner = squares @ design / len(design), inside @ design / len(design)
    fits, explained = np.zeros(chosen.shape), np.empty(len(chosen))
    for place, (has, inverse) in enumerate(zip(chosen, inverses, strict=True)):
        fits[place, has] = inverse @ moments[place, has]
        explained[place] = inner[place, has] @ inverse @ inner[place, has]
    statistic = len(design) * explained / np.maximum(np.square(inside).mean(axis=1), RIDGE)
    return special.chdtrc(np.maximum(chosen.sum(axis=1) - 1, 1), statistic) < _VARYING, fits


class WeightedRows(NamedTuple):
    """Rows that each stand for some `copies`, and whose importance `weight` makes their actions uniform."""

    design: Array
    target: Array
    copies: Array
    weight: Array
    domain: Array  # numbered from 0

    def at(self, rows: Array) -> "WeightedRows":
        return WeightedRows(*(each[rows] for each in self))


def compare_means(arms: list[WeightedRows], sets: Array, chosen: Array, domains: int) -> SetScores:
    """Test whether each arm's mean target, given each of `sets[set, input]`, is the same in every domain.

    It is a score test of the `chosen[set, term]` times the domain, which takes no form for the noise (Wooldridge,
    1990). That spreads its power over every term of every arm. So half the level goes to a narrow test for each input:
    whether what it adds to the fit has one strength in all domains. A set must come after its subsets. Terms and
    target must be of about unit size.
    """
    widths = domains * chosen.sum(axis=1, dtype=float)
    cost = sum((_A_FIT + 6 * len(arm.copies) * widths**2 + 40 * widths**3).sum() for arm in arms)
    require_affordable(cost, MAX_RUN_PRODUCTS)
    fits: dict[bytes, Array] = {}
    p_value, squares = np.zeros((2, len(sets)))
    for place, (inputs, has) in enumerate(zip(sets, chosen, strict=True)):
        fits[inputs.tobytes()] = weights = np.zeros((len(arms), len(has)))
        smaller = [fits[each.tobytes()] for each in inputs & ~np.eye(len(inputs), dtype=bool)[inputs]]
        scores = []
        for own, arm in zip(weights, arms, strict=True):
            own[has], square, score = _domain_score(arm, has, domains)
            squares[place] += square
            scores.append(score)
        broad = _p_value(scores)
        narrow = [_p_value([_along(scores, (weights - without)[:, has], domains)]) for without in smaller]
        p_value[place] = min(2 * broad, 2 * len(narrow) * min(narrow), 1) if narrow else broad
    rows, total = sum(arm.copies.sum() for arm in arms), sum(arm.copies @ arm.weight for arm in arms)
    return SetScores(p_value, schwarz(squares / total, len(arms) * chosen.sum(axis=1), rows))


class _DomainScore(NamedTuple):
    """Sums of residuals times terms in each later domain, and two estimates of their `covariances`.

    The first takes each row's own residual. Where large ones are rare, a domain that had none would seem too sure. So
    the second has one variance for all rows, and a test must reject with both.
    """

    sums: Array
    covariances: Array
    rows: float


def _domain_score(arm: WeightedRows, has: Array, domains: int) -> tuple[Array, float, _DomainScore]:
    """The coefficients of one arm's fit to all domains, its sum of squared residuals, and its score."""
    design, mass = arm.design[:, has], arm.copies * arm.weight
    is_there = arm.domain[:, None, None] == np.arange(1, domains)[:, None]
    explained = np.column_stack([arm.target, (is_there * design[:, None]).reshape(len(design), -1)])
    coefficients = least_squares(design, explained, mass)
    left = explained - design @ coefficients
    products, residuals = left[:, 1:] * arm.weight[:, None], left[:, 0]
    variances = residuals**2, np.average(residuals**2, weights=mass * arm.weight)
    covariances = np.array([products.T * (arm.copies * each) @ products for each in variances])
    score = _DomainScore(arm.copies * residuals @ products, covariances, arm.copies.sum())
    return coefficients[:, 0], mass @ residuals**2, score


def _along(scores: list[_DomainScore], directions: Array, domains: int) -> _DomainScore:
    """The sum of the arms' scores, of one mixture `directions[arm]` of the terms."""
    sums, covariances = np.zeros(domains - 1), np.zeros((2, domains - 1, domains - 1))
    for score, direction in zip(scores, directions, strict=True):
        sums += score.sums.reshape(domains - 1, -1) @ direction
        covariances += direction @ (
            score.covariances.reshape(2, domains - 1, len(direction), domains - 1, -1) @ direction
        )
    return _DomainScore(sums, covariances, sum(score.rows for score in scores))


def _p_value(scores: list[_DomainScore]) -> float:
    """By the chi-square of some independent scores."""
    statistics, freedom = np.zeros(2), 0
    for score in scores:
        spreads, directions = np.linalg.eigh(score.covariances)
        varies = spreads > 10 * RIDGE * np.maximum(score.rows, spreads[:, -1:])
        statistics += ((score.sums @ directions) ** 2 / np.where(varies, spreads, np.inf)).sum(axis=1)
        freedom += varies[0].sum()
    return float(special.chdtrc(max(freedom, 1), statistics.min()))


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
