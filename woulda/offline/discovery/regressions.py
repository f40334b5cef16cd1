"""Regressions of columns on each other by lines or additive splines, and tests and entropies of the residuals."""

from collections.abc import Collection, Sequence
from functools import cache

import numpy as np
from scipy import special

from woulda._base.arrays import Array
from woulda.offline.discovery.sample import DISCRETE_LEVELS

_KNOTS = 8  # of a spline, and the pieces of a post-nonlinear transform
_ROWS_A_TERM = 3  # at least, with every column in one regression
_LANDMARKS = 10  # at which a kernel on one column is evaluated
_JOINT_LANDMARKS = 50  # on several
_SPREAD_KNOTS = np.linspace(-2, 2, 7)  # as normal scores
_SPREAD_STEPS = 4  # of Fisher scoring
_ENTROPY_REACH = 0.4  # A gap spans this power of the number of rows, on each side.
_RIDGE = 1e-9


class ColumnFits:
    """Least squares among columns of numbers. Where they are `curved`, each cause acts through a cubic spline."""

    def __init__(self, rows: Array, curved: bool) -> None:
        self.rows = np.asfortranarray(rows - rows.mean(axis=0))
        self.knots = min(_KNOTS, len(rows) // (_ROWS_A_TERM * rows.shape[1]) - 1) if curved else 0
        self.is_discrete = cache(lambda column: len(np.unique(self.rows[:, column])) <= DISCRETE_LEVELS)
        self._terms = cache(self._terms_of)
        self._scores = cache(lambda column: _normal_scores(self.rows[:, column]))
        self._features = cache(lambda column: _kernel_features(self._scores(column))[0])

    def residual(self, effect: int, causes: Sequence[int]) -> Array:
        values = self.rows[:, effect]
        return np.asarray(values - _projected(values, self._design(causes)))

    def p_values(self, effect: int, causes: Sequence[int]) -> Array:
        """For each cause, the F-test of its terms beside those of the others."""
        return self._f_tests(effect, *self._normal_equations(effect, causes))

    def _normal_equations(self, effect: int, causes: Sequence[int]) -> tuple[Array, Array, Array]:
        """The products of the causes' terms with each other and with the effect, and how many terms each cause has."""
        design = self._design(causes)
        sizes = np.array([self._terms(cause).shape[1] for cause in causes], int)
        return design.T @ design, design.T @ self.rows[:, effect], sizes

    def _f_tests(self, effect: int, gram: Array, moments: Array, sizes: Array) -> Array:
        values = self.rows[:, effect]
        inverse = np.linalg.inv(gram + _RIDGE * len(values) * np.eye(len(gram)))
        weights = inverse @ moments
        freedom = len(values) - len(gram) - 1
        variance = max(values @ values - weights @ moments, _RIDGE) / freedom
        owners = np.repeat(np.arange(len(sizes)), sizes)
        within = np.where(owners[:, None] == owners, inverse, 0)
        gains = np.bincount(owners, weights * np.linalg.solve(within, weights), len(sizes))
        p_values = special.fdtrc(sizes, freedom, gains / (np.maximum(sizes, 1) * variance))
        return np.where(sizes > 0, p_values, 1.0)

    def pruned(self, effect: int, causes: Sequence[int], level: float, kept: Collection[int] = ()) -> list[int]:
        """The causes that remain when the least significant is dropped, again and again."""
        causes = list(causes)
        gram, moments, sizes = self._normal_equations(effect, causes)
        while causes:
            p_values = self._f_tests(effect, gram, moments, sizes) * [cause not in kept for cause in causes]
            if p_values.max() < level:
                break
            stays = np.arange(len(causes)) != p_values.argmax()
            terms = np.repeat(stays, sizes)
            gram, moments, sizes = gram[terms][:, terms], moments[terms], sizes[stays]
            del causes[p_values.argmax()]
        return causes

    def additive(self, effect: int, cause: int, others: Sequence[int]) -> float:
        """The p-value of the claim that the effect is a function of the causes, plus noise that is free of this one.

        It is NaN for an effect with few values. That cannot have such noise, so a failure would tell no direction.
        """
        if self.is_discrete(effect):
            return np.nan
        design = self._design([cause, *others])
        values = self.rows[:, effect]
        return _hsic(values - _projected(values, design), self._features(cause), design)

    def post_nonlinear(self, effect: int, cause: int, others: Sequence[int]) -> float:
        """Likewise, for some rising transform of the effect (Zhang and Hyvärinen, 2009)."""
        if self.is_discrete(effect):
            return np.nan
        return _hsic(self._transformed(effect, [cause, *others])[1], self._features(cause))

    def additive_entropy(self, effect: int, causes: Sequence[int]) -> float:
        """Minus the mean log likelihood of the effect given the causes, with added noise of any one law."""
        entropy = _entropy(self.residual(effect, causes))
        if self.knots > 1 and causes:
            # Where lines suffice, the error of a spline would blur a sharp edge of the noise.
            values = self.rows[:, effect]
            return min(entropy, _entropy(values - _projected(values, self.rows[:, list(causes)])))
        return entropy

    def post_nonlinear_entropy(self, effect: int, causes: Sequence[int]) -> float:
        """Likewise, where the noise is added before a rising transform."""
        if not causes:
            return self.additive_entropy(effect, causes)
        values, residual = self._transformed(effect, causes)
        entropy = _entropy(residual) + _entropy(self.rows[:, effect]) - _entropy(values)
        return min(entropy + _KNOTS / (2 * len(values)), self.additive_entropy(effect, causes))

    def location_scale_entropy(self, effect: int, causes: Sequence[int], by: int | None, alpha: float) -> float:
        """Likewise, where the log of the noise's spread is a curve in the effect's mean, plus one in the cause `by`.

        It is infinite unless the spread changes, by Glejser's test. Each term pays for what it gains by chance.
        """
        if not causes:
            return np.inf
        values, residual = self.rows[:, effect], self.residual(effect, causes)
        drivers = [] if by is None else [self._scores(by)]
        if by is None or len(causes) > 1:
            drivers.append(_normal_scores(values - residual))
        terms = np.hstack([_pieces(each, _SPREAD_KNOTS) for each in drivers])
        terms = terms @ _whitening(terms.T @ terms / len(terms))
        sizes = np.abs(residual)
        if np.square(sizes @ terms).sum() <= special.chdtri(terms.shape[1], alpha) * len(sizes) * sizes.var():
            return np.inf
        design = np.column_stack([np.ones(len(values)), self._design(causes)])
        spreads = np.full(len(values), sizes.mean())
        for _ in range(_SPREAD_STEPS):
            step = np.abs(residual) / spreads - 1
            spreads *= np.exp((step.mean() + terms @ (step @ terms) / len(step)).clip(-1, 1))
            residual = values - spreads * _projected(values / spreads, design / spreads[:, None])
        return float(_entropy(residual / spreads) + np.log(spreads).mean() + terms.shape[1] / (2 * len(values)))

    def _transformed(self, effect: int, causes: Sequence[int]) -> tuple[Array, Array]:
        """A rising transform of the effect, and its residual on the causes.

        The transform is piecewise linear, so that its slopes of greatest likelihood solve a convex problem.
        """
        from scipy.optimize import minimize

        scores = self._scores(effect)
        knots = np.unique(np.quantile(scores, np.linspace(0, 1, _KNOTS + 1), method="nearest"))
        shares = np.histogram(scores, knots)[0] / len(scores)
        pieces = _pieces(scores, knots)
        residuals = pieces - _projected(pieces, self._design(causes))
        spread = residuals.T @ residuals / len(scores) + _RIDGE * np.eye(len(shares))

        def loss(slopes: Array) -> tuple[float, Array]:
            return slopes @ spread @ slopes / 2 - shares @ np.log(slopes), spread @ slopes - shares / slopes

        slopes = minimize(loss, np.ones(len(shares)), jac=True, bounds=[(_RIDGE, None)] * len(shares)).x
        return pieces @ slopes, residuals @ slopes

    def p_value(self, x: int, y: int, given: Sequence[int]) -> float:
        """A test of conditional independence on a few kernel features: RCoT (Strobl, Zhang and Visweswaran, 2019)."""
        features = np.hstack([self._features(x), self._features(y)])
        design = self._design(given)
        if len(given) > 1:  # They may interact.
            points = self.rows[:, list(given)] / self.rows[:, list(given)].std(axis=0).clip(_RIDGE)
            landmarks = thinned(points, min(_JOINT_LANDMARKS, len(points) // 10))
            bumps = np.exp(-squared_distances(points, landmarks) / (2 * len(given)))
            design = np.hstack([design, bumps - bumps.mean(axis=0)])
        first, second = np.hsplit(features - _projected(features, design), [self._features(x).shape[1]])
        products = (first[:, :, None] * second[:, None]).reshape(len(first), -1)
        freedom = len(first) - design.shape[1]
        return _tail(np.square(products.sum(axis=0)).sum(), products.T @ products * len(first) / freedom)

    def _design(self, causes: Sequence[int]) -> Array:
        return np.hstack([self.rows[:, :0], *map(self._terms, causes)])

    def _terms_of(self, column: int) -> Array:
        """Uncorrelated terms of mean 0 and variance 1."""
        terms = self.rows[:, [column]]
        if self.knots > 1 and np.ptp(terms):
            from scipy.interpolate import BSpline

            ordered = np.sort(terms[:, 0])
            knots = np.unique(ordered[np.linspace(0, len(ordered) - 1, self.knots).round().astype(int)])
            terms = BSpline(np.r_[[knots[0]] * 3, knots, [knots[-1]] * 3], np.eye(len(knots) + 2), 3)(terms[:, 0])
            terms -= terms.mean(axis=0)
        return np.asarray(terms @ _whitening(terms.T @ terms / len(terms)))


def thinned(rows: Array, most: int) -> Array:
    """At most so many of the rows, evenly spaced."""
    return rows if len(rows) <= most else rows[np.arange(most) * len(rows) // most]


def squared_distances(points: Array, others: Array) -> Array:
    """From each of some rows to each of the others."""
    lengths = np.square(points).sum(axis=1)[:, None] + np.square(others).sum(axis=1)
    return np.asarray((lengths - 2 * points @ others.T).clip(0))


def _projected(values: Array, design: Array) -> Array:
    gram = design.T @ design + _RIDGE * len(design) * np.eye(design.shape[1])
    return np.asarray(design @ np.linalg.solve(gram, design.T @ values))


def _whitening(gram: Array) -> Array:
    spreads, directions = np.linalg.eigh(gram)
    kept = spreads > 1e-7 * max(spreads[-1], 1e-100)
    return np.asarray(directions[:, kept] / np.sqrt(spreads[kept]))


def _normal_scores(values: Array) -> Array:
    _, place, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(special.ndtri((counts.cumsum() - counts / 2) / len(values))[place])


def _pieces(values: Array, knots: Array) -> Array:
    """The centred terms of a piecewise linear curve."""
    pieces = np.clip(values, knots[:-1, None], knots[1:, None]).T
    return np.asarray(pieces - pieces.mean(axis=0))


def _entropy(values: Array) -> float:
    """From the gaps between sorted values (Vasicek, 1976). Tied values are spread out towards their neighbours."""
    levels, counts = np.unique(values, return_counts=True)
    edges = np.r_[levels[0], (levels[:-1] + levels[1:]) / 2, levels[-1]]
    places, reach = np.arange(len(values) + 1), round(len(values) ** _ENTROPY_REACH)
    ordered = np.interp(places, np.r_[0, counts.cumsum()], edges)
    below, above = (places - reach).clip(0), (places + reach).clip(max=len(values))
    return float(np.log((ordered[above] - ordered[below]).clip(_RIDGE) * len(values) / (above - below)).mean())


def _kernel_features(values: Array) -> tuple[Array, Array]:
    """Centred features whose products are nearly a Gaussian kernel (Nyström's method), and their mean slopes."""
    ordered = np.sort(values)
    quartiles = ordered[[len(values) // 4, -1 - len(values) // 4]]
    width = np.ptp(quartiles) / np.sqrt(2) or values.std() or 1.0  # about the median distance between two values
    landmarks = ordered[(special.ndtr(np.linspace(-2.5, 2.5, _LANDMARKS)) * len(values)).astype(int)] / width
    whitening = _whitening(np.exp(-np.square(landmarks[:, None] - landmarks) / 2))
    offsets = landmarks[:, None] - values / width
    bumps = np.exp(-np.square(offsets) / 2)
    slopes = np.einsum("ij,ij->i", offsets, bumps) / (width * len(values))
    return (bumps - bumps.mean(axis=1, keepdims=True)).T @ whitening, slopes @ whitening


def _hsic(residual: Array, other: Array, design: Array | None = None) -> float:
    """The p-value of HSIC (Gretton et al., 2008), between a residual and the kernel features of a cause.

    A fit on the `design` moves the residuals along it. Unless that is allowed for, noise with heavy tails fails too
    often (Sen and Sen, 2014).
    """
    own, slopes = _kernel_features(residual)
    parts = [(own, other)]
    if design is not None:
        along = _projected(other, design)
        parts = [(own, other - along), (own - np.outer(residual, slopes), along)]
    covariance = sum(np.kron(a.T @ a, b.T @ b) for a, b in parts) / len(own)
    return _tail(np.square(own.T @ other).sum(), np.asarray(covariance))


def _tail(squared_length: float, covariance: Array) -> float:
    """The chance that a normal vector is longer still, from the chi-square law with the same three moments."""
    square = covariance @ covariance
    first, second, third = np.trace(covariance), np.trace(square), (square * covariance).sum()
    if third <= 0:
        return 1.0
    scale = third / second
    freedom = second / scale**2
    return float(special.chdtrc(freedom, max((squared_length - first) / scale + freedom, 0)))
