"""The likelihood of one observed value in each row, and the noise that explains it there."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.scm_core.inversion.isolation import Branch, ContinuousEquation
from woulda.scm_core.inversion.posterior import matches, noise_given, outcome_probabilities, prior_noise
from woulda.scm_core.inversion.roots import Point
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import Expr
from woulda.scm_core.language.families import COUNTS
from woulda.scm_core.language.labels import positions

_MARGIN = 4e-15  # of a count's share of the uniform draw, within which rounding could give its neighbour


class Solution(NamedTuple):
    """By site, the noise: solved where the weight is above 0, and otherwise as it was.

    A site is `pinned` in the rows where no other value of it, or for a discrete draw no other outcome, would do.
    """

    noise: dict[str, Array]
    log_weight: Array
    pinned: dict[str, Array]


class _Root(NamedTuple):
    site: str
    value: Array
    log_weight: Array


def solve_discrete(branches: Sequence[Branch], point: Point, seen: Array, uniform: Callable[[], Array]) -> Solution:
    """Sum the probabilities of a draw's outcomes that give the value `seen`, and choose among them by `uniform`."""
    found = Solution({}, np.zeros(point.rows), {})
    assert point.noise is not None
    for branch in branches:
        taken = functools.reduce(np.logical_and, map(point.value, branch.tests), np.ones(point.rows, bool))
        if branch.draw is None:
            found.log_weight[taken & ~matches(point.value(branch.expr), seen)] = -np.inf
            continue
        site = branch.draw.value.name
        if branch.draw.op in COUNTS:
            prior, noise, probability, is_only = _solve_count(branch.draw, branch.expr, point, seen)
        else:
            prior, noise, probability, is_only = _solve_outcome(branch.draw, branch.expr, point, seen, uniform)
        solved = taken & (probability > 0)
        found.noise[site] = np.where(solved, noise.T, found.noise.get(site, prior).T).T
        found.pinned[site] = found.pinned.get(site, False) | (solved & is_only)
        found.log_weight[:] += np.where(taken, np.log(probability), 0)
    return found


class _Outcome(NamedTuple):
    """A draw's noise before and after, the probability of the value seen, and where one outcome alone gives it."""

    prior: Array
    noise: Array
    probability: Array
    is_only: Array


def _solve_outcome(draw: Expr, expr: Expr, point: Point, seen: Array, uniform: Callable[[], Array]) -> _Outcome:
    """By trying each outcome."""
    assert point.noise is not None
    site = draw.value.name
    rows = np.arange(point.rows)
    p = outcome_probabilities(draw, Evaluator(point.values, point.rows, point.noise, lenient=True))
    outcomes = np.arange(p.shape[-1])
    p = np.broadcast_to(p, (point.rows, len(outcomes)))
    alone = expr.names == (site,) and not expr.sites
    results = Point({site: outcomes}, len(outcomes)).value(expr) if alone else np.empty(0)
    if len(np.unique(results)) == len(outcomes):
        outcome = positions(results, seen)
        probability = np.where(outcome >= 0, p[rows, outcome], 0)
    else:
        fits = [matches(point.at(site, np.full(point.rows, each)).value(expr), seen) for each in outcomes]
        outcome, probability = _choose(p.T * fits, uniform())
    prior = prior_noise(point.noise, draw.op, site, len(outcomes))
    return _Outcome(prior, noise_given(draw.op, p, outcome, prior), probability, probability == p[rows, outcome])


def _solve_count(draw: Expr, expr: Expr, point: Point, seen: Array) -> _Outcome:
    """`expr` is monotone in the count, so those that give the value are a range, which bisection finds."""
    assert point.noise is not None
    site = draw.value.name
    family = COUNTS[draw.op]
    shapes = Evaluator(point.values, point.rows, point.noise, lenient=True).arguments(draw)
    expr = expr.rewrite(lambda part: part.args[0] if part.op == "listed" and site in part.names else part)
    start = np.zeros(point.rows, np.int64)
    end = start + family.largest(*shapes).astype(np.int64)

    def value(count: Array) -> Array:
        return point.at(site, count).value(expr)

    def first_where(is_past: Callable[[Array], Array]) -> Array:
        low, high = start, end + 1
        while (low < high).any():
            middle = (low + high) // 2
            past = is_past(value(middle)) | (low == high)
            low, high = np.where(past, low, middle + 1), np.where(past, middle, high)
        return low

    if expr.op == "name":
        first = last = np.where(seen == np.floor(seen), seen, -1)
    else:
        sign = np.where(value(end) < value(start), -1, 1)
        first = first_where(lambda found: matches(found, seen) | (sign * found > sign * seen))
        last = first_where(lambda found: ~matches(found, seen) & (sign * found > sign * seen)) - 1
    low, high = family.below(first - 1, *shapes), family.below(last, *shapes)
    low, high = low * (1 + _MARGIN), high * (1 - _MARGIN)
    prior = point.noise(site, "uniform", ())
    probability = np.where(low < high, family.between(first, last, *shapes), 0)
    return _Outcome(prior, low + (high - low) * prior, probability, first == last)


def solve_continuous(
    equation: ContinuousEquation, point: Point, seen: Array, allowed: Mapping[str, Array], uniform: Callable[[], Array]
) -> tuple[Solution, Array]:
    """Estimate the density of the value `seen`. Also returns the rows in which that density is infinite.

    Each site is solved for in the rows where it is `allowed`, with the others as they were drawn. Several sites can
    reach one point, so each root counts by the balance heuristic (Veach and Guibas, 1995): 1 over the sum, over the
    sites, of the slope divided by the site's own density. One root is then chosen by its weight.
    """
    candidates: list[_Root] = []
    infinite = np.zeros(point.rows, bool)
    for site in equation.sites:
        earlier: list[Array] = []
        for root in point.roots(equation.expr, site, equation.laws[site], seen):
            inside = np.isfinite(root) if equation.laws[site] == "normal" else np.abs(root - 0.5) <= 0.5 + 1e-12
            valid = inside & allowed[site]
            for other in earlier:
                valid &= ~(np.abs(root - other) <= 1e-12 + 1e-9 * np.abs(root))
            if not valid.any():
                continue
            root = root if valid.all() else np.where(valid, root, point.values[site])
            there = point.at(site, root)
            slopes = there.slopes(equation.expr, equation.sites)
            if not equation.one_to_one:
                valid, is_flat = _checked(equation, there, site, seen, slopes[site], valid)
                infinite |= is_flat & ~moved(slopes, allowed)
                earlier.append(np.where(valid, root, np.nan))
            log_weight = -functools.reduce(np.logaddexp, _log_ratios(equation, there, slopes, allowed))
            candidates.append(_Root(site, root, np.where(valid & np.isfinite(log_weight), log_weight, -np.inf)))
    return _one_of(candidates, point, uniform), infinite


def moved(slopes: Mapping[str, Array], allowed: Mapping[str, Array]) -> Array:
    """The rows in which some site that may be solved for has a slope."""
    each = [(slope != 0) & allowed[site] for site, slope in slopes.items()]
    return np.asarray(functools.reduce(np.logical_or, each, np.zeros(1, bool)))


def _checked(
    equation: ContinuousEquation, there: Point, site: str, seen: Array, slope: Array, tried: Array
) -> tuple[Array, Array]:
    """The rows in which a root lies on its own piece, and those in which the equation turns or levels there.

    A root at the edge of a flat piece is neither: the value then has a probability, not a density.
    """
    expr = equation.expr
    root = there.values[site]
    size = np.abs(slope)
    on_piece = tried & (np.abs(there.value(expr) - seen) <= 1e-6 * size + 1e-13 * np.abs(seen))
    if on_piece.any() and (equation.monotone or (on_piece & (slope == 0)).any()):
        step = 1e-12 + 4e-15 * np.where(size > 0, np.abs(seen) / size, 0)
        for side in (root - step, root + step):
            on_piece &= there.at(site, side).slopes(expr, [site])[site] != 0
    return on_piece & (size > 0), on_piece & (size == 0)


def _log_ratios(
    equation: ContinuousEquation, there: Point, slopes: Mapping[str, Array], allowed: Mapping[str, Array]
) -> list[Array]:
    """The logarithm of each site's slope over its density."""
    ratios = []
    for site, slope in slopes.items():
        ratio = np.log(np.abs(slope))
        if equation.laws[site] == "normal":
            ratio = (ratio + 0.5 * math.log(math.tau)) + 0.5 * there.values[site] ** 2
        ratios.append(ratio if allowed[site].all() else np.where(allowed[site], ratio, -np.inf))
    return ratios


def _one_of(candidates: Sequence[_Root], point: Point, uniform: Callable[[], Array]) -> Solution:
    """Choose one root in each row, by its weight."""
    if not candidates:
        return Solution({}, np.full(point.rows, -np.inf), {})
    if len(candidates) == 1:
        only = candidates[0]
        solved = np.isfinite(only.log_weight)
        noise = only.value if solved.all() else np.where(solved, only.value, point.values[only.site])
        return Solution({only.site: noise}, only.log_weight, {only.site: solved})
    log_weights = np.stack([root.log_weight for root in candidates])
    top = log_weights.max(axis=0)
    count = np.isfinite(log_weights).sum(axis=0)
    chosen, total = _choose(np.exp(log_weights - np.where(count > 0, top, 0)), uniform())
    found = Solution({}, top + np.log(total), {})
    for place, root in enumerate(candidates):
        site = root.site
        taken = (chosen == place) & (count > 0)
        found.noise[site] = np.where(taken, root.value, found.noise.get(site, point.values[site]))
        found.pinned[site] = found.pinned.get(site, False) | (taken & (count == 1))
    return found


def _choose(weights: Array, uniform: Array) -> tuple[Array, Array]:
    """For `weights[option, row]`: each row's option, drawn in proportion to its weight, and the sum of its weights."""
    sums = np.cumsum(weights, axis=0)
    return np.minimum((sums <= uniform * sums[-1]).sum(axis=0), len(sums) - 1), sums[-1]
