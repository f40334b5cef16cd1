"""A smooth regression that chooses its own terms: curves and steps, products of two or three, and a kernel.

Terms enter by a score test on the residuals. Each has its own ridge penalty, which maximises the marginal likelihood by
MacKay's (1992) update, so a term that does not help is shrunk to nothing. Where the truth is linear, so is the fit.
"""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from woulda._base.arrays import Array

_Shape: TypeAlias = Literal["constant", "lines", "square", "bends", "slow", "fast", "fastest", "product", "surface"]
_WAVES: dict[_Shape, range] = {"slow": range(1, 5), "fast": range(5, 13), "fastest": range(13, 29)}
_CURVES: tuple[_Shape, ...] = ("square", "bends", *_WAVES)
NUMBERS_A_FEATURE = 48  # in each row, while terms are being chosen
_WIDEST = 480  # coefficients, whose number the time is cubic in
_ROUNDS = 5
_PAIRS_A_ROUND = 5
_KERNEL_FEATURES = 6
_KERNEL_CENTRES = 160
_ROWS_A_SIDE = 30  # of a step
_TRIPLE_FEATURES = 24
_TRIPLE_ROWS = 10_000
_QUANTILES = 64
_LEVEL = 0.01  # of the score tests. It can be lax, since a useless term is shrunk.
_UNPENALISED = 1e-6
_LINE_PENALTY = 0.01


class Term(NamedTuple):
    """Some columns of the design that share a penalty. With `by_action`, each action has its own coefficients.

    A step is whether its first features are above their `cuts`, times the factors of any other.
    """

    shape: _Shape | Literal["kernel", "position", "step"]
    features: tuple[int, ...] = ()
    by_action: bool = False
    cuts: tuple[float, ...] = ()


class _FeatureScale(NamedTuple):
    """Some quantiles of a feature, with the normal score of each, and its position from 0 to 1."""

    quantiles: Array
    normal: Array
    position: Array

    @classmethod
    def of(cls, values: Array) -> "_FeatureScale":
        from scipy.special import ndtri

        ordered = np.sort(values)
        quantiles = np.unique(ordered[np.linspace(0, len(ordered) - 1, _QUANTILES).astype(int)]).astype(float)
        rank = (np.searchsorted(ordered, quantiles) + np.searchsorted(ordered, quantiles, "right")) / (2 * len(ordered))
        # Halfway between the rank and the value itself, waves resolve both the crowded parts and the tails.
        low, high = np.interp([0.01, 0.99], rank, quantiles)
        return cls(quantiles, ndtri(rank), (rank + np.interp(quantiles, [low, high], [0, 1])) / 2)


class Basis:
    """The terms of some rows. Those that the basis is first made from set its scales, and `at` gives it for others."""

    def __init__(self, values: Array, original: "Basis | None" = None) -> None:
        self.values = values
        self._original = original or self
        self._known: dict[Term, Array] = {}
        self._kernels: dict[tuple[int, ...], Callable[[Array], Array]] = {}

    def at(self, values: Array) -> "Basis":
        """The same terms, of other rows."""
        return Basis(values, self)

    def __getitem__(self, term: Term) -> Array:
        """A term's columns, before any split by action."""
        term = term._replace(by_action=False)
        if term not in self._known:
            self._known[term] = np.asarray(self._columns(term), np.float32)
        return self._known[term]

    @cached_property
    def scales(self) -> list[_FeatureScale]:
        """That of each feature."""
        return (
            [_FeatureScale.of(column) for column in self.values.T] if self._original is self else self._original.scales
        )

    def curves(self, feature: int) -> list[Term]:
        """The curves that a feature has enough distinct values for."""
        distinct = len(self.scales[feature].quantiles)
        needed = {shape: _WAVES[shape].start + 2 if shape in _WAVES else 3 for shape in _CURVES}
        return [Term(shape, (feature,)) for shape in _CURVES if distinct >= needed[shape]]

    def factors(self, feature: int) -> Array:
        """What a surface takes from a feature: its slow waves, or else itself."""
        slow = Term("slow", (feature,))
        return self[slow] if len(self.scales[feature].quantiles) > 2 else self.values[:, [feature]]

    def _columns(self, term: Term) -> Array:
        values = self.values[:, term.features]
        if term.shape == "constant":
            return np.ones((len(values), 1))
        if term.shape == "lines":
            return values
        if term.shape == "square":
            return np.asarray(values**2 - 1)
        if term.shape == "bends":
            normal = self._normal(term.features)
            return np.hstack([normal, (normal**2 - 1) / 2, np.abs(values) - 0.8, np.arcsinh(values)])
        if term.shape == "product":
            return np.asarray(values.prod(axis=1, keepdims=True))
        if term.shape == "surface":
            first, second = map(self.factors, term.features)
            return np.asarray(first[:, :, None] * second[:, None]).reshape(len(values), -1)
        if term.shape == "step":
            stepped = len(term.cuts)
            sides = np.where(values[:, :stepped] > np.array(term.cuts), 1, -1).prod(axis=1, keepdims=True)
            return np.asarray(sides * self.factors(term.features[-1]) if stepped < len(term.features) else sides)
        if term.shape == "kernel":
            return self._original._kernel(term.features)(self._normal(term.features))
        if term.shape == "position":
            scale = self.scales[term.features[0]]
            return np.asarray(np.interp(values, scale.quantiles, scale.position))
        angles = np.float32(np.pi) * self[Term("position", term.features)]
        frequencies = np.array(_WAVES[term.shape], np.float32)
        return np.asarray(np.cos(angles * frequencies) * (frequencies[0] / frequencies))

    def _normal(self, features: Iterable[int]) -> Array:
        scales = self.scales
        return np.column_stack([np.interp(self.values[:, j], scales[j].quantiles, scales[j].normal) for j in features])

    def _kernel(self, features: tuple[int, ...]) -> Callable[[Array], Array]:
        from sklearn.kernel_approximation import Nystroem

        if features not in self._kernels:
            centres = min(_KERNEL_CENTRES, len(self.values) // 4 + 1)
            kernel = Nystroem(gamma=0.5 / len(features), n_components=centres, random_state=0)
            self._kernels[features] = kernel.fit(self._normal(features)).transform
        return self._kernels[features]


class SmoothRegression:
    """The regression of a target on the rows of a basis, and on their actions.

    All rows choose the terms and penalties. Each fold's coefficients come from the other folds alone.

    Attributes:
        terms: Those that were chosen.
    """

    def __init__(self, basis: Basis, target: Array, action: Array, actions: int) -> None:
        self._basis = basis
        self._target = target
        self._action = action
        self._actions = actions
        self.terms: list[Term] = []
        self._design = np.empty((len(target), 0))
        self._gram = np.empty((0, 0))
        self._moments = np.empty(0)
        self._variances = np.empty(0)
        self._residuals = target - target.mean()
        self._noise = float(target.var()) or 1.0

        features = range(basis.values.shape[1])
        strongest = np.argsort(-np.abs(self._residuals @ basis.values), kind="stable")[: _WIDEST // 2]
        self._add([Term("constant", by_action=True), *(Term("lines", (int(j),)) for j in strongest)])
        self._straight = self._design.shape[1]
        curves = [term for feature in features for term in basis.curves(feature)]
        for _ in range(_ROUNDS):
            curved = self._significant(curves)
            sharp = [term.features for term in curved if term.shape == "fast"]
            found = self._add([*curved, *(Term("step", each, cuts=(self._cut(*each),)) for each in sharp)])
            found |= self._add(self._interactions())
            found |= self._add(self._triples())
            found |= self._add(self._effect_modifiers())
            if not found:
                break
        self._add(self._kernel(), room=_WIDEST + _KERNEL_CENTRES)

    def without(self, held_out: Array) -> Callable[[Basis], Array]:
        """From rows to each action's mean there, with coefficients that some of the target's rows had no part in.

        It gives (rows, actions, 2): the fit of all the terms, and that of the straight lines alone.
        """
        left_out = self._design.T.take(np.flatnonzero(held_out), axis=1)
        moments = self._moments - left_out @ self._target[held_out]
        gram = self._gram - left_out @ left_out.T
        solved = np.zeros((len(moments), 2), np.float32)
        solved[:, 0] = np.linalg.solve(gram + np.diag(self._penalties()), moments)
        lines = slice(self._straight)
        solved[lines, 1] = np.linalg.solve(gram[lines, lines] + _LINE_PENALTY * np.eye(self._straight), moments[lines])
        coefficients = np.split(solved, np.cumsum(self._widths())[:-1])

        def predict(rows: Basis) -> Array:
            shared = np.zeros((len(rows.values), 2), np.float32)
            means = np.zeros((len(rows.values), self._actions, 2), np.float32)
            for term, own in zip(self.terms, coefficients, strict=True):
                if term.by_action:
                    means += np.tensordot(rows[term], own.reshape(self._actions, -1, 2), axes=(1, 1))
                else:
                    shared += np.dot(rows[term], own)
            return means + shared[:, None]

        return predict

    def neighbourhoods(self, most: int) -> list[tuple[int, ...]]:
        """Sets of features in which the fit may have missed something: a few that interact, then the `most` useful."""
        products = [term.features for term in self.terms if term.shape == "product"]
        return list(dict.fromkeys([*products[:3], self._most_useful(most)]))

    def _most_useful(self, count: int) -> tuple[int, ...]:
        """Features that interact or curve, and then the others by the strength of their lines."""
        curved = [j for term in self.terms if term.shape != "lines" for j in term.features]
        straight = [j for term in self.terms for j in term.features]
        return tuple(sorted(list(dict.fromkeys([*self._interacting(), *curved, *straight]))[:count]))

    def _interacting(self) -> list[int]:
        return list(dict.fromkeys(j for term in self.terms if term.shape == "product" for j in term.features))

    def _width(self, term: Term) -> int:
        return int(self._basis[term].shape[1]) * (self._actions if term.by_action else 1)

    def _widths(self) -> list[int]:
        return [self._width(term) for term in self.terms]

    def _penalties(self) -> Array:
        penalties = np.repeat(self._noise / self._variances, self._widths())
        penalties[: self._actions] = 0  # the constants
        return np.asarray(penalties + _UNPENALISED + 1e-10 * np.diag(self._gram))

    def _add(self, terms: Iterable[Term], room: int = _WIDEST) -> bool:
        """Fit again with those of the terms that are new and have room, and say whether there were any."""
        blocks: list[Array] = []
        for term in terms:
            width = self._design.shape[1] + sum(block.shape[1] for block in blocks) + self._width(term)
            if not self.terms or (term not in self.terms and width <= room + self._actions):
                self.terms.append(term)
                blocks.append(self._split(self._basis[term]) if term.by_action else self._basis[term])
        if not blocks:
            return False
        added = np.vstack([block.T for block in blocks], dtype=float).T  # Columns lie whole, so that they copy quickly.
        crossed = self._design.T @ added
        self._gram = np.block([[self._gram, crossed], [crossed.T, added.T @ added]])
        self._moments = np.append(self._moments, self._target @ added)
        self._design = np.vstack([self._design.T, added.T]).T
        self._variances = np.append(self._variances, np.full(len(blocks), 0.3 * self._noise))
        self._tune()
        return True

    def _split(self, block: Array) -> Array:
        split = np.zeros((len(block), self._actions, block.shape[1]), np.float32)
        split[np.arange(len(block)), self._action] = block
        return split.reshape(len(block), -1)

    def _tune(self) -> None:
        """Move each term's variance towards its squared coefficients, over the degrees of freedom that it uses."""
        from scipy.linalg import cholesky, lapack

        target = self._target
        moments = self._moments
        owner = np.repeat(np.arange(len(self.terms)), self._widths())
        for _ in range(4):
            penalties = self._penalties()
            root, _ = lapack.dtrtri(cholesky(self._gram + np.diag(penalties), check_finite=False))
            coefficients = root @ (root.T @ moments)
            freedom = 1 - penalties * np.einsum("ij,ij->i", root, root)
            errors = target @ target - coefficients @ (2 * moments - self._gram @ coefficients)
            self._noise = max(errors / max(len(target) - freedom.sum(), 1), 1e-9)
            variances = np.bincount(owner, coefficients**2) / np.maximum(np.bincount(owner, freedom), 1e-9)
            self._variances = np.maximum(variances, 1e-3 * self._noise / len(target))
        self._residuals = target - self._design @ coefficients

    def _significant(self, terms: Iterable[Term]) -> list[Term]:
        """The terms that explain some of the residuals, the clearest first."""
        from scipy.special import chdtri

        residuals = self._residuals.astype(np.float32)
        variances = self._row_variances()
        excess = {}
        for term in terms:
            if term in self.terms or self._width(term) > _WIDEST:
                continue
            block = self._split(self._basis[term]) if term.by_action else self._basis[term]
            statistic = np.sum((residuals @ block) ** 2 / (variances @ block**2 + 1e-9))
            excess[term] = statistic - chdtri(block.shape[1], _LEVEL)
        return sorted((term for term in excess if excess[term] > 0), key=lambda term: -excess[term])

    def _row_variances(self) -> Array:
        """What the score tests take each row's noise to be. Its own residual counts, or outliers would choose terms."""
        return np.asarray(0.8 * self._residuals**2 + 0.2 * self._noise, np.float32)

    @cached_property
    def _probes(self) -> tuple[Array, Array]:
        """A few shapes of each feature, and the feature of each."""
        basis = self._basis
        features = np.arange(basis.values.shape[1])
        curved = [j for j in features.tolist() if len(basis.scales[j].quantiles) > 2]
        waves = [basis.factors(j)[:, :2] - basis.factors(j)[:, :2].mean(axis=0) for j in curved]
        return np.hstack([basis.values, *waves]), np.append(features, np.repeat(curved, 2)).astype(int)

    def _interactions(self) -> list[Term]:
        """The terms of the pairs of features whose products explain most of the residuals."""
        from scipy.special import chdtri

        count = self._basis.values.shape[1]
        if count < 2:
            return []
        probes, feature = self._probes
        squares = probes**2 * np.sqrt(self._row_variances())[:, None]
        totals = probes.T @ (probes * self._residuals.astype(np.float32)[:, None])
        statistics = totals**2 / (squares.T @ squares + 1e-9)
        statistics[feature[:, None] >= feature] = 0
        first, second = np.nonzero(statistics > chdtri(1, min(_LEVEL / 9, 0.5 / len(feature) ** 2)))
        order = np.argsort(-statistics[first, second], kind="stable")
        pairs = dict.fromkeys(zip(feature[first[order]].tolist(), feature[second[order]].tolist(), strict=True))
        terms = []
        for pair in [pair for pair in pairs if Term("product", pair) not in self.terms][:_PAIRS_A_ROUND]:
            terms.append(Term("product", pair))
            if margins := [term for j in pair for term in self._basis.curves(j) if term.shape == "slow"]:
                terms += [Term("surface", pair), *margins, *self._steps(*pair)]
        return terms

    def _steps(self, first: int, second: int) -> list[Term]:
        """The terms of two features that interact by a threshold in either or both."""
        cuts = (self._cut(first, second), self._cut(second, first))
        terms = [Term("step", (first, second), cuts=cuts)]
        for pair, cut in (((first, second), cuts[0]), ((second, first), cuts[1])):
            terms += [Term("step", pair[:1], cuts=(cut,)), Term("step", pair, cuts=(cut,))]
        return terms

    def _cut(self, feature: int, other: int | None = None) -> float:
        """The value of a feature on whose two sides the residuals differ most, or their curves in some `other`."""
        order = np.argsort(self._basis.values[:, feature], kind="stable")
        ordered = self._basis.values[order, feature]
        limit = 3 * np.sqrt(self._noise)  # or a step would be fitted to outliers
        products = np.clip(self._residuals[order, None], -limit, limit)
        if other is not None:
            factors = self._basis.factors(other)[order]
            products = products * (factors - factors.mean(axis=0)) / (factors.std(axis=0) + 1e-9)
        sums = np.cumsum(products - products.mean(axis=0), axis=0)[:-1]
        below = np.arange(1, len(order))
        gains = (sums**2).sum(axis=1) / (below * (len(order) - below)) * (ordered[:-1] < ordered[1:])
        gains[np.minimum(below, len(order) - below) < _ROWS_A_SIDE] = 0
        return float(ordered[gains.argmax()])

    def _triples(self) -> list[Term]:
        """The product of three features that explains most of the residuals, if one clearly does."""
        from scipy.special import chdtri

        features = self._most_useful(_TRIPLE_FEATURES)
        if len(features) < 3:
            return []
        rows = slice(None, None, -(-len(self._target) // _TRIPLE_ROWS))
        values = np.clip(self._basis.values[rows][:, features], -2, 2)  # or a few rows would decide
        first, second = np.triu_indices(len(features), 1)
        pairs = values[:, first] * values[:, second] * self._residuals[rows, None].astype(np.float32)
        statistics = (pairs.T @ values) ** 2 / ((pairs**2).T @ values**2 + 1e-9)
        statistics[second[:, None] >= np.arange(len(features))] = 0
        pair, third = np.unravel_index(statistics.argmax(), statistics.shape)
        if statistics[pair, third] <= chdtri(1, _LEVEL / len(features) ** 3):
            return []
        return [Term("product", (features[first[pair]], features[second[pair]], features[third]))]

    def _effect_modifiers(self) -> list[Term]:
        """The terms that should differ by action."""
        count = self._basis.values.shape[1]
        if self._actions == 1 or not count:
            return []
        terms = [Term("lines", tuple(range(count))), *self.terms]
        return self._significant(term._replace(by_action=True) for term in terms)

    def _kernel(self) -> list[Term]:
        """A kernel of the features that interact."""
        features = tuple(self._interacting()[:_KERNEL_FEATURES])
        return [Term("kernel", features)] if any(map(self._basis.curves, features)) else []
