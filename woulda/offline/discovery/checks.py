"""Tests of the assumptions behind each arrow. Each returns a matrix that is true at `[cause, effect]`."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import combinations, permutations

import numpy as np
from scipy import special

from woulda._base.arrays import Array
from woulda.offline.discovery.marks import HEAD, TAIL, arrows_of, members, paths
from woulda.offline.discovery.regressions import ColumnFits

PValue = Callable[[int, int, Sequence[int]], float]  # of a claim about two variables, beside some others
Entropy = Callable[[int, Sequence[int]], float]  # of an effect given its causes, under some model of the noise

_CLEARLY = 10  # times the p-value of the direction that fails, in the one that passes
_RARELY = 0.001  # the level of the tests of all colliders together
_NO_TRACE = 0.1  # of a dependence, as a p-value
_CLEAR_LOSS = 0.02  # in log likelihood for each row
_CLEAR_LEAD = 0.05


def one_way(forward: float, backward: float, alpha: float) -> bool:
    """Whether a model of the noise passes its test in the first direction, and clearly fails it in the second."""
    return backward < alpha < forward and _CLEARLY * backward < forward


def noise_tests(arrows: Array, fits: ColumnFits, alpha: float) -> tuple[Array, Array]:
    """The arrows whose noise depends on their cause, and those whose noise does so only when they are turned round."""
    failed, shown = np.zeros((2, *arrows.shape), bool)
    for cause, effect in np.argwhere(arrows).tolist():
        forward = fits.additive(effect, cause, [each for each in members(arrows[:, effect]) if each != cause])
        failed[cause, effect] = forward <= alpha
        if forward > alpha:
            backward = fits.additive(cause, effect, other_parents(arrows, cause, effect))
            shown[cause, effect] = one_way(forward, backward, alpha)
    return failed, shown


def changing_spreads(marks: Array, fits: ColumnFits, entropy: Entropy, alpha: float) -> Array:
    """The arrows that are less likely than their opposite, once that may have noise whose spread depends on its cause.

    Such noise fails its test in the true direction, and often passes in the false one. The likelihoods let each noise
    have any law: with normal ones, the opposite of an arrow with uniform or skewed noise would win. One false arrow
    gives others false parents, so where an edge clearly loses in each direction that it may have, the arrows
    linked to it must clearly win.
    """

    @cache
    def alone(node: int, others: tuple[int, ...]) -> float:
        return min(entropy(node, others), fits.location_scale_entropy(node, others, None, alpha))

    arrows = arrows_of(marks)
    leads = np.full(arrows.shape, np.inf)
    for cause, effect in np.argwhere(marks == TAIL).tolist():
        if fits.is_discrete(cause) or fits.is_discrete(effect):
            continue
        others = tuple(other_parents(arrows, cause, effect))
        turned = fits.location_scale_entropy(cause, [effect, *others], effect, alpha)
        if turned < np.inf:
            own = alone(cause, others) + entropy(effect, [cause, *others])
            leads[cause, effect] = alone(effect, others) + turned - own
    loses = leads < -_CLEAR_LOSS
    is_linked = (loses & (arrows | loses.T)).any(axis=0) @ paths(marks != 0)
    return np.asarray(arrows & (leads < np.where(is_linked, _CLEAR_LEAD, 0)))


def variance_tests(arrows: Array, fits: ColumnFits, alpha: float) -> tuple[Array, Array]:
    """The arrows in parts of the graph whose noises differ in variance, and those whose effect varies clearly more."""
    noises = np.square([fits.residual(effect, members(causes)) for effect, causes in enumerate(arrows.T)])
    unequal, shown = np.zeros((2, *arrows.shape), bool)
    for part in {tuple(members(row)) for row in paths(arrows | arrows.T) if row.any()}:
        means, weights = noises[list(part)].mean(axis=1), noises.shape[1] / noises[list(part)].var(axis=1)
        spread = weights @ (means - np.average(means, weights=weights)) ** 2
        unequal[list(part)] = special.chdtrc(len(part) - 1, spread) < alpha
    for cause, effect in np.argwhere(arrows).tolist():
        others = other_parents(arrows, cause, effect)
        excess = fits.residual(effect, others) ** 2 - fits.residual(cause, others) ** 2
        shown[cause, effect] = excess.mean() * np.sqrt(len(excess)) > -special.ndtri(alpha) * excess.std()
    return unequal & arrows, shown


def other_parents(arrows: Array, cause: int, effect: int) -> list[int]:
    """Those of either end of an arrow."""
    return [each for each in members(arrows[:, cause] | arrows[:, effect]) if each != cause]


def curved_colliders(marks: Array, separator: Callable[[int, int], Sequence[int]], fits: ColumnFits) -> Array:
    """The halves of each `a -> b <- c` in which a and c are uncorrelated but not independent, and all that follows."""
    heads = marks.T == HEAD
    pairs = [(a, c) for a, c in combinations(range(len(marks)), 2) if not marks[a, c] and (heads[a] & heads[c]).any()]
    false, sound = np.zeros((2, *marks.shape), bool)
    for a, c in pairs:
        given = separator(a, c)
        p_value = min(fits.p_values(a, [c, *given])[0], fits.p_values(c, [a, *given])[0])
        (false if 2 * len(pairs) * p_value < _RARELY**2 else sound)[[a, c]] |= heads[a] & heads[c]
    return np.asarray(following(false & ~sound, marks) & ~sound)


def cancelling(arrows: Array, size: int, p_value: PValue, alpha: float) -> Array:
    """Arrows a -> c <- b of a triangle in which a and c are independent until b is held fixed.

    Either two effects cancel, or the collider is b, and a hidden cause links it to c. From `size` on, the variables are
    settings, and such a b depends on the system.
    """
    found = np.zeros_like(arrows)
    for c in range(size):
        parents = members(arrows[:, c])
        for a, b in permutations(parents, 2):
            if a < size and (arrows[a, b] or arrows[b, a]):
                rest = [each for each in parents if each not in (a, b)]
                if p_value(a, c, rest) > _NO_TRACE and p_value(a, c, sorted([*rest, b])) < alpha * _RARELY:
                    found[[a, b], c] = True
    return found


def following(doubted: Array, marks: Array) -> Array:
    """Some arrows, and all that lie downstream of them."""
    arrows = arrows_of(marks)
    ends = doubted.any(axis=0)
    return np.asarray(doubted | (arrows & (ends | ends @ paths(arrows))[:, None]))
