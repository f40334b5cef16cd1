"""Generalised linear regressions, and a stepwise search for their terms.

They are written out as expressions, so a fitted equation is simulated, inverted and saved like any other.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.fitting.terms import Term, TermTable, written
from woulda.offline.fitting.variables import FittedVariable
from woulda.scm_core.fitted import REFITS, WeightedSum

Link: TypeAlias = Literal["identity", "log", "logit"]
Proposal: TypeAlias = Callable[[Sequence[Term], Array], list[Term]]
"""From the terms so far and their residuals, to more that may help."""

_RIDGE = {"identity": 1e-9, "log": 1e-3, "logit": 1e-2}  # It keeps weights finite where outcomes are separable.
_NEWTON_STEPS = 30
_SETTLED = 1e-2  # the square of a step, in standard errors
_ROUNDS = 8
_SHORTLIST = 60  # terms that a round weighs against each other
_LEAST_STATISTIC = 8.0
_ROWS_A_TERM = 10  # that the search adds
_PRECISION = 1e-6  # of a written term, as a share of the target's spread


@dataclass(frozen=True)
class Target:
    """The `values` that a regression explains, and the `link` from their mean to its sum of terms."""

    values: Array
    link: Link

    def __getitem__(self, rows: Array | slice) -> "Target":
        return Target(self.values[rows], self.link)

    def means(self, sums: Array) -> Array:
        """The link's inverse."""
        if self.link == "identity":
            return sums
        if self.link == "log":
            return np.asarray(np.exp(np.minimum(sums, math.log(self.values.max() or 1.0) + 1)))
        return np.asarray(1 / (1 + np.exp(-sums.clip(-30, 30))))

    def slopes(self, means: Array) -> Array:
        """How fast each mean moves with its sum."""
        if self.link == "identity":
            return np.ones_like(means)
        return means if self.link == "log" else means * (1 - means)

    def start(self, width: int) -> Array:
        """The weights of a constant."""
        mean = float(self.values.mean())
        if self.link != "identity":
            mean = max(mean, 1e-9)
            mean = math.log(mean if self.link == "log" else mean / max(1 - mean, 1e-9))
        return np.append(mean, np.zeros(width - 1))

    def losses(self, means: Array) -> Array:
        """The log loss of chances, and otherwise the squared error."""
        if self.link == "logit":
            return np.asarray(-np.log(np.where(self.values > 0, means, 1 - means).clip(1e-6)))
        return np.asarray((self.values - means) ** 2)


def solve(design: Array, target: Target, used: Array, start: Array | None = None) -> Array:
    """The weights of the greatest quasi-likelihood in the `used` rows. Nelder and Wedderburn (1972)."""
    return _newton(lambda: [(design, target, used)], target, target.start(design.shape[1]) if start is None else start)


def _newton(blocks: Callable[[], Iterable[tuple[Array, Target, Array]]], whole: Target, weights: Array) -> Array:
    unit = float(whole.values.mean()) or 1.0 if whole.link == "log" else 1.0
    ridge = _RIDGE[whole.link] * unit * np.append(1e-3, np.ones(len(weights) - 1))
    dispersion = float(whole.values.var()) / unit if whole.link == "log" else 1.0
    for _ in range(_NEWTON_STEPS):
        hessian = np.diag(ridge)
        gradient = -ridge * np.append(0, weights[1:])
        designs = []
        for design, target, used in blocks():
            means = target.means(design @ weights)
            scaled = design * np.sqrt(target.slopes(means) * used)[:, None]
            hessian += scaled.T @ scaled
            gradient += ((target.values - means) * used) @ design
            designs = [design]
        step = np.linalg.solve(hessian + 1e-12 * np.diag(np.diag(hessian)), gradient)
        if whole.link == "identity" or step @ gradient <= _SETTLED * dispersion:
            return np.asarray(weights + step)
        # A full step can overshoot where it moves many rows far.
        weights = weights + step / max(1.0, float(np.sqrt(np.mean((designs[0] @ step) ** 2))) / 1.5)
    return weights


def searched(
    basis: TermTable, target: Target, used: Array, terms: Sequence[Term], fixed: int, propose: Proposal
) -> list[Term]:
    """The `fixed` first terms, and those of the others and the proposed ones that are of use in the `used` rows."""
    chosen = list(terms)
    most = int(used.sum()) // _ROWS_A_TERM
    for _ in range(_ROUNDS):
        design = basis.design(chosen)
        weights = solve(design, target, used)
        sums = design @ weights
        means = target.means(sums)
        residuals = (target.values - means) * used
        slopes = target.slopes(means) * used
        offered = [term for term in dict.fromkeys(propose(chosen, residuals)) if term not in chosen]
        dispersion = residuals @ residuals / slopes.sum() * used.sum() / max(used.sum() - len(chosen), 1)
        if not offered or dispersion <= 1e-14 * target.values.var():
            break
        if target.link == "logit":
            dispersion = 1.0
        needed = max(_LEAST_STATISTIC, 2 * math.log(len(offered)) + 3)
        columns = basis.rough(offered)
        statistics, inflation = _score_tests(design, columns, residuals, slopes)
        best = np.argsort(-statistics / inflation, kind="stable")[:_SHORTLIST]
        if statistics[best[0]] < needed * dispersion * inflation[best[0]]:
            break
        pool = [*chosen[fixed:], *(offered[place] for place in best)]
        table = np.hstack([design, basis.design(pool[len(chosen) - fixed :])[:, 1:]])
        # A term that separates the outcomes looks useless to a Wald test (Hauck and Donner, 1977), so it stays.
        separates = (np.abs(weights[fixed + 1 :]) > 1) & (target.link != "identity")
        thresholds = needed * np.append(np.where(separates, 1e-9, 1), inflation[best])
        quadratic = _partialled(table, slopes, residuals + slopes * (sums - sums.mean()), fixed + 1)
        left = residuals @ residuals / slopes.sum() * used.sum() if target.link == "identity" else None
        picked = _stepwise(quadratic, len(chosen) - fixed, thresholds, most, dispersion, left)
        found = [*chosen[:fixed], *(pool[place] for place in picked)]
        if found == chosen:
            break
        chosen = found
    return chosen


def _score_tests(design: Array, columns: Array, residuals: Array, slopes: Array) -> tuple[Array, Array]:
    """What each column would explain beside the design, and how far unequal variances inflate that."""
    unit = math.sqrt(residuals @ residuals)
    scaled = (residuals / unit).astype(np.float32)
    shares = (slopes / slopes.sum()).astype(np.float32)
    weighted = design * (slopes / slopes.sum())[:, None]
    crossed = (weighted.astype(np.float32).T @ columns).astype(float)
    squares = columns * columns
    total = shares @ squares + 1e-12
    own = total - np.einsum(
        "tc,tc->c", crossed, np.linalg.solve(weighted.T @ design + 1e-7 * np.eye(len(crossed)), crossed)
    )
    statistics = np.where(own > 1e-4 * total, (unit * (scaled @ columns).astype(float)) ** 2 / own.clip(1e-12), 0)
    return statistics / slopes.sum(), np.maximum((scaled**2) @ squares / total, 1)


def _partialled(table: Array, slopes: Array, moments: Array, fixed: int) -> Array:
    """The weighted sums of products of the later columns, bordered by their `moments`, given the `fixed` first ones."""
    scaled = table * np.sqrt(slopes)[:, None]
    border = (moments @ table)[:, None]
    whole = np.block([[scaled.T @ scaled, border], [border.T, np.zeros((1, 1))]])
    given = whole[:fixed, :fixed] + 1e-9 * slopes.sum() * np.eye(fixed)
    return np.asarray(whole[fixed:, fixed:] - whole[fixed:, :fixed] @ np.linalg.solve(given, whole[:fixed, fixed:]))


def _stepwise(
    quadratic: Array, start: int, thresholds: Array, most: int, dispersion: float, left: float | None
) -> list[int]:
    """The columns that stay when they are added and dropped one at a time, from the first few. Efroymson (1960).

    If the sum of squares that is `left` is known, the dispersion falls with it.
    """
    is_in = np.zeros(len(thresholds), bool)
    least = 1e-5 * np.diag(quadratic)[:-1] + 1e-300

    def sweep(place: int) -> None:
        pivot, column = quadratic[place, place], quadratic[:, place].copy()
        quadratic[:] -= np.outer(column, column) / pivot
        quadratic[place] = quadratic[:, place] = column / abs(pivot)
        quadratic[place, place] = -1 / pivot
        is_in[place] = not is_in[place]

    for place in range(start):
        if quadratic[place, place] > least[place]:
            sweep(place)
    at_start = quadratic[-1, -1]
    for _ in range(4 * len(is_in)):
        noise = dispersion * (max(1 + (quadratic[-1, -1] - at_start) / left, 1e-10) if left else 1)
        pivots = np.abs(np.diag(quadratic)[:-1])
        usable = is_in | (pivots > least)
        worth = np.where(usable, quadratic[:-1, -1] ** 2 / np.where(usable, pivots, 1) / thresholds / noise, 0)
        if (worth[is_in] < 0.9).any():
            sweep(int(np.where(is_in, worth, np.inf).argmin()))
        elif (worth[~is_in] > 1).any() and is_in.sum() < most:
            sweep(int(np.where(is_in, 0, worth).argmax()))
        else:
            break
    return np.flatnonzero(is_in).tolist()


class Correction(NamedTuple):
    """`shifts` for the sums of some groups of rows, and rows of `doubts`: independent errors of those shifts."""

    indicators: Array
    shifts: Array
    doubts: Array


Predictor: TypeAlias = Callable[[Sequence[FittedVariable]], Array]
"""From some rows of a regression's parents, to its sum in each."""
Check: TypeAlias = Callable[[Predictor], Correction | None]


class Regression(NamedTuple):
    """A fitted sum of terms, and its value in each row."""

    sum: WeightedSum
    values: Array


def regress(
    basis: TermTable,
    parents: Sequence[FittedVariable],
    target: Target,
    terms: Sequence[Term],
    rng: np.random.Generator,
    check: Check,
) -> Regression:
    """A regression on all rows, a block at a time. Its errors allow for unequal variances (White, 1980)."""
    rows = len(target.values)
    parts = [np.s_[start : start + basis.rows] for start in range(0, rows, basis.rows)]
    read = {factor.source for term in terms for factor in term}
    parents = [parent for parent in parents if parent.name in read or "" in read] or parents[:1]
    first = basis.design(terms, [parent[parts[0]] for parent in parents])

    def blocks() -> Iterable[tuple[Array, Target, Array]]:
        for part in parts:
            design = first if part is parts[0] else basis.design(terms, [parent[part] for parent in parents])
            yield design, target[part], np.ones(len(design))

    weights = _newton(blocks, target, target.start(len(terms) + 1))
    sums = np.empty(rows)
    bread = np.zeros((len(weights), len(weights)))
    meat = np.zeros_like(bread)
    for part, (design, own, _) in zip(parts, blocks(), strict=True):
        sums[part] = design @ weights
        means = own.means(sums[part])
        for total, factors in ((bread, np.sqrt(own.slopes(means))), (meat, own.values - means)):
            scaled = design * factors[:, None]
            total += scaled.T @ scaled
    inverse = np.linalg.pinv(bread + (target.link == "logit") * _RIDGE["logit"] * np.eye(len(bread)), 1e-11, True)
    covariance = inverse @ meat @ inverse * rows / max(rows - len(weights), 1)
    if found := check(lambda others: basis.design(terms, others) @ weights):
        directions, *_ = np.linalg.lstsq(first, found.indicators[parts[0]])
        weights += directions @ found.shifts
        sums += found.indicators @ found.shifts
        covariance += directions @ found.doubts.T @ found.doubts @ directions.T
    variances, axes = np.linalg.eigh(covariance)
    deviations = (_balanced(rng, len(weights)) * np.sqrt(variances.clip(0))) @ axes.T

    middles, spreads = np.reshape([basis.scale(term) for term in terms], (-1, 2)).T
    unit = _PRECISION * (float(target.values.std()) or 1.0 if target.link == "identity" else 1.0)
    table = np.vstack([weights, weights + deviations])
    table[:, 1:] = _to_within(table[:, 1:] / spreads, unit / np.where(np.isfinite(spreads), spreads, 1))
    table[:, :1] = _to_within(table[:, :1] - table[:, 1:] @ middles[:, None], np.array([unit]))
    kept = np.append(True, table[0, 1:] != 0)
    texts = [written(term) for term, keep in zip(terms, kept[1:], strict=True) if keep]
    fitted, *refitted = table[:, kept].tolist()
    return Regression(
        WeightedSum(terms=texts, weights=fitted, refits=[" ".join(map(repr, each)) for each in refitted]), sums
    )


def _balanced(rng: np.random.Generator, width: int) -> Array:
    """Normal draws for each refit, whose means and, as far as they can be, whose covariances are exact."""
    draws = rng.normal(size=(REFITS, width))
    left, _, right = np.linalg.svd(draws - draws.mean(axis=0), full_matrices=False)
    rank = min(width, REFITS - 1)
    return np.asarray(left[:, :rank] @ right[:rank] * math.sqrt((REFITS - 1) * width / rank))


def _to_within(table: Array, errors: Array) -> Array:
    """Each column in as few digits as its error allows."""
    digits = np.ceil(-np.log10(errors)).astype(int).tolist()
    return np.reshape([round(x, d) for row in table.tolist() for x, d in zip(row, digits, strict=True)], table.shape)
