"""An equation as a function of its continuous draws, row by row: its slopes, and its roots in any one of them.

A draw stands in the expression as a name, its site, whose value is standard noise.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from woulda._base.arrays import Array
from woulda.scm_core.inversion.posterior import Tie, TiedEvaluator
from woulda.scm_core.language.expression import COMPARISONS, DISCRETE, DISTRIBUTIONS, Expr, variable
from woulda.scm_core.language.families import CONTINUOUS, COUNTS
from woulda.scm_core.noise import Law, Noise

SUPPORT: dict[Law, tuple[float, float]] = {"normal": (-8.0, 8.0), "uniform": (0.0, 1.0)}  # all but 1e-15 of each

_MOST_ROOTS = 64  # of one equation in one draw. Each is one more pass over all rows.
_ONE = np.ones(1)
_TRUTHS = (*COMPARISONS, "not", "bernoulli")
_STEPS = (*_TRUTHS, *DISCRETE, *COUNTS, "//", "^", "&", "|", "floor", "round", "argmax", "listed", "position")
_SLOPES: dict[str, Callable[[Array], Array]] = {
    "abs": lambda x: np.where(x < 0, -1.0, 1.0),
    "exp": np.exp,
    "log": lambda x: 1 / x,
    "sqrt": lambda x: 0.5 / np.sqrt(x),
    "tanh": lambda x: 1 / np.cosh(x) ** 2,
    "sigmoid": lambda x: 0.25 / np.cosh(x / 2) ** 2,
    "sin": np.cos,
    "cos": lambda x: -np.sin(x),
}
INVERSES: dict[str, Callable[[Array], Array]] = {
    "neg": np.negative,
    "exp": np.log,
    "log": np.exp,
    "sqrt": lambda y: np.where(y >= 0, y * y, np.nan),
    "tanh": np.arctanh,
    "sigmoid": lambda y: np.log(y / (1 - y)),
}

Polynomial = list[Array]  # its coefficients, the constant first


class UnsolvableError(Exception):
    """Not every root of an equation in this draw can be found."""


def smooth_places(expr: Expr) -> list[int]:
    """The arguments with which the value of `expr` can vary continuously."""
    if expr.op in _STEPS:
        return []
    if expr.op == "if":
        return [1, 2]
    if expr.op == "index":
        return [0]
    return list(range(len(expr.args)))


def abducted_place(expr: Expr) -> int | None:
    """The parent that a Python equation's own inverse returns, if it has one."""
    if not hasattr(expr.value.code, "abduct"):
        return None
    named = inspect.signature(expr.value.code.abduct).parameters
    return next((place for place, name in enumerate(expr.value.parameters) if name not in named), None)


class Point:
    """Some rows of `values`, and the `noise` of the draws that are not named. A result may have one row for all.

    >>> from woulda.scm_core.language.parser import parse
    >>> point, equation = Point({"x": np.array([1.0]), "z": np.array([0.5])}, 1), parse("x + abs(2 * z)")
    >>> [root.tolist() for root in point.roots(equation, "z", "normal", np.array([7.0]))]
    [[3.0], [-3.0]]
    >>> point.slopes(equation, ["z"])["z"].tolist()
    [2.0]
    """

    def __init__(
        self, values: Mapping[str, Array], rows: int, noise: Noise | None = None, ties: Sequence[Tie] = ()
    ) -> None:
        self.values = values
        self.rows = rows
        self.noise = noise
        self.ties = ties
        self._found: dict[Expr, Array] = {}

    def at(self, name: str, value: Array) -> "Point":
        """The same rows, with another value of one name."""
        moved = Point({**self.values, name: value}, self.rows, self.noise, self.ties)
        moved._found = {expr: found for expr, found in self._found.items() if name not in expr.names}
        return moved

    def value(self, expr: Expr) -> Array:
        """The value of an expression. A fault is not raised, since it may lie in a row that the evidence rules out."""
        if expr.op == "constant":
            return np.asarray(expr.value)
        if expr.op == "name":
            return self.values[expr.value]
        if expr not in self._found:
            self._found[expr] = TiedEvaluator(self.values, self.rows, self.noise, self.ties).unchecked(expr)
        return self._found[expr]

    def slopes(self, expr: Expr, sites: Collection[str]) -> dict[str, Array]:
        """The derivative of `expr` in each site, by the chain rule from the top down. None is solved for in a list."""
        terms: dict[str, list[Array]] = {site: [] for site in sites}
        waiting = [(expr, _ONE)]
        while waiting:
            part, outer = waiting.pop()
            if part.op == "name" and part.value in terms:
                terms[part.value].append(outer)
            for place in smooth_places(part):
                if part.op not in ("sum", "dot") and not terms.keys().isdisjoint(part.args[place].names):
                    waiting.append((part.args[place], _product(outer, self.partial(part, place))))
        return {site: _sum(parts) for site, parts in terms.items()}

    def partial(self, expr: Expr, place: int) -> Array:
        """The derivative of one operation in one of its arguments."""
        op = expr.op
        if op in ("+", "%"):
            return _ONE
        if op == "neg":
            return -_ONE
        if op == "*":
            return self._rest(expr, place, np.multiply)
        if op in ("if", "min", "max"):
            return self._chooses(expr, place).astype(float)
        x = self._number(expr.args[place])
        if op in _SLOPES:
            return _SLOPES[op](x)
        if op == "quantile":
            family, args = CONTINUOUS[expr.value], [self._number(arg) for arg in expr.args]
            if place == 0:
                return family.slope(*args)
            ends = (x + _small_step(x), x - _small_step(x))
            after, before = (family.quantile(*args[:place], end, *args[place + 1 :]) for end in ends)
            return np.asarray((after - before) / (2 * _small_step(x)))
        if op == "python":
            step = 1 + np.abs(x) if abducted_place(expr) is None else _small_step(x)
            return np.asarray((self._call(expr, place, x + step) - self._call(expr, place, x - step)) / (2 * step))
        other = self._number(expr.args[1 - place])
        if op == "/":
            return 1 / other if place == 0 else -other / x**2
        if place == 0:
            return np.where(other == 0, 0, other * x ** (other - 1))
        return np.where(other == 0, 0, other**x * np.log(other))

    def moves(self, expr: Expr, fixed: Callable[[str], bool]) -> Array:
        """The rows in which the value may vary continuously with a draw, or with a name that is not `fixed`."""
        if expr.op == "name":
            return np.full(1, not fixed(expr.value) and self.values[expr.value].dtype.kind == "f")
        moving = np.full(1, expr.op in DISTRIBUTIONS and expr.op not in _STEPS)
        for place in smooth_places(expr):
            inner = self.moves(expr.args[place], fixed)
            if inner.any() and expr.op in ("*", "if", "min", "max") and self._is_elementwise(expr):
                inner = inner & (self.partial(expr, place) != 0)
            moving = moving | inner
        return moving

    def roots(self, expr: Expr, site: str, law: Law, target: Array) -> list[Array]:
        """Values of the site, among which are all that make `expr` equal `target` with a slope other than 0.

        They are the roots of every piece of `expr`, whether or not they lie on that piece.
        """
        if expr.op == "name":
            return [target]
        places = [place for place in smooth_places(expr) if site in expr.args[place].names]
        if not places:
            return []
        if expr.op == "if" and site not in expr.args[0].names and len(places) == 2:
            of_then, of_otherwise = (self.roots(arg, site, law, target) for arg in expr.args[1:])
            pairs = itertools.zip_longest(of_then, of_otherwise, fillvalue=np.nan)
            taken = self._chooses(expr, 1)
            return [np.where(taken, then, otherwise) for then, otherwise in pairs]
        if expr.op == "if" or (expr.op in ("min", "max") and len(expr.args) > 1):
            inner = [(expr.args[place], target) for place in places]
        elif sum(site in arg.names for arg in expr.args) == 1:
            inner = [(expr.args[places[0]], each) for each in self._undo(expr, places[0], site, law, target)]
        else:
            leaves: list[Expr] = []
            pieces = self._pieces(expr, site, leaves)
            if any(leaf is expr for leaf in leaves):
                raise UnsolvableError
            inner = [(leaves[0], each) for piece in pieces for each in _polynomial_roots(piece, target)]
        found = [root for part, value in inner for root in self.roots(part, site, law, value)]
        if len(found) > _MOST_ROOTS:
            raise UnsolvableError
        return found

    def _number(self, expr: Expr) -> Array:
        return self.value(expr).astype(float, copy=False)

    def _rest(self, expr: Expr, place: int, combine: Callable[[Array, Array], Array]) -> Array:
        return functools.reduce(combine, [self._number(arg) for at, arg in enumerate(expr.args) if at != place])

    def _is_elementwise(self, expr: Expr) -> bool:
        return len(expr.args) > 1 and all(self.value(arg).ndim == 1 for arg in expr.args)

    def _chooses(self, expr: Expr, place: int) -> Array:
        """The rows in which a condition, `min` or `max` gives this argument. Of equal ones, it gives the first."""
        if expr.op == "if":
            return np.asarray((self.value(expr.args[0]) != 0) == (place == 1))
        own = self.value(expr.args[place])
        beats = np.less if expr.op == "min" else np.greater
        before = [beats(own, self.value(arg)) for arg in expr.args[:place]]
        after = [~beats(self.value(arg), own) for arg in expr.args[place + 1 :]]
        return np.asarray(functools.reduce(np.logical_and, before + after))

    def _undo(self, expr: Expr, place: int, site: str, law: Law, y: Array) -> list[Array]:
        """Each value of one argument that gives `y`. No other argument reads the site."""
        op = expr.op
        if op in INVERSES:
            return [INVERSES[op](y)]
        if op == "+":
            return [y - self._rest(expr, place, np.add)]
        if op == "*":
            return [y / self._rest(expr, place, np.multiply)]
        if op == "quantile" and place == 0:
            return [CONTINUOUS[expr.value].noise_given(y, *map(self._number, expr.args))]
        if op == "abs":
            return [np.where(y >= 0, y, np.nan), np.where(y > 0, -y, np.nan)]
        if op == "python":
            return [self._undo_function(expr, place, site, law, y)]
        if op in ("sin", "cos"):
            angles = (np.arcsin(y), math.pi - np.arcsin(y)) if op == "sin" else (np.arccos(y), -np.arccos(y))
            return [x for angle in angles for x in self._periods(expr.args[0], site, law, angle, np.full(1, math.tau))]
        if op not in ("/", "**", "%") or len(expr.args) != 2:
            raise UnsolvableError
        other = self._number(expr.args[1 - place])
        if op == "/":
            return [y * other if place == 0 else other / y]
        if op == "**":
            return _power_roots(expr.args[1], other, y) if place == 0 else [np.log(y) / np.log(other)]
        if place == 1:
            raise UnsolvableError
        return self._periods(expr.args[0], site, law, y, np.abs(other))

    def _periods(self, expr: Expr, site: str, law: Law, y: Array, period: Array) -> list[Array]:
        """`y` plus each whole number of periods that `expr`, which must be linear in pieces, can reach."""
        leaves: list[Expr] = []
        pieces = self._pieces(expr, site, leaves)
        if any(leaf.op != "name" for leaf in leaves) or any(len(piece) > 2 for piece in pieces):
            raise UnsolvableError
        ends = [piece[0] + piece[1] * end for piece in pieces if len(piece) == 2 for end in SUPPORT[law]]
        if not ends:
            return []
        first = np.ceil((functools.reduce(np.fmin, ends) - y) / period)
        more = np.floor((functools.reduce(np.fmax, ends) - y) / period) - first
        count = 1 + more[np.isfinite(more)].max(initial=0)
        if count > _MOST_ROOTS:
            raise UnsolvableError
        return [np.where(extra <= more, y + (first + extra) * period, np.nan) for extra in range(max(int(count), 2))]

    def _pieces(self, expr: Expr, site: str, leaves: list[Expr]) -> list[Polynomial]:
        """The polynomials that `expr` is made of. They are all in one part of it, which is put into `leaves`."""
        op, args = expr.op, expr.args
        if site not in expr.names:
            return [[self._number(expr)]]
        if op in _TRUTHS:
            return [[np.zeros(1)], [np.ones(1)]]
        if op == "listed" and expr.value.dtype.kind != "U":
            return [[np.full(1, float(value))] for value in expr.value]
        if op == "if" or (op in ("min", "max") and len(args) > 1):
            return [piece for place in smooth_places(expr) for piece in self._pieces(args[place], site, leaves)]
        if op in ("neg", "abs"):
            inner = self._pieces(args[0], site, leaves)
            negated = [[-each for each in piece] for piece in inner]
            return negated if op == "neg" else inner + negated
        if op == "/" and len(args) == 2 and site not in args[1].names:
            return [[each / self._number(args[1]) for each in piece] for piece in self._pieces(args[0], site, leaves)]
        if op == "**" and len(args) == 2 and args[1].op == "constant" and args[1].value[0] == 2:
            return [_times(piece, piece) for piece in self._pieces(args[0], site, leaves)]
        if op in ("+", "*"):
            parts = [self._pieces(arg, site, leaves) for arg in args]
            if math.prod(map(len, parts)) > _MOST_ROOTS:
                raise UnsolvableError
            return [functools.reduce(_plus if op == "+" else _times, each) for each in itertools.product(*parts)]
        if op in _STEPS or (leaves and not _alike(leaves[0], expr)):
            raise UnsolvableError
        leaves.append(expr)
        return [[np.zeros(1), np.ones(1)]]

    def _call(self, expr: Expr, place: int, changed: Array) -> Array:
        """A Python equation, with another value of one parent."""
        parameters = expr.value.parameters
        parents = {name: self.value(arg) for name, arg in zip(parameters, expr.args, strict=True)}
        parents[parameters[place]] = np.where(np.isfinite(changed), changed, parents[parameters[place]])
        return Point(parents, self.rows)._number(expr.over(*map(variable, parameters)))

    def _undo_function(self, expr: Expr, place: int, site: str, law: Law, y: Array) -> Array:
        """A Python equation is linear in this parent over all that the draw can give it, or has its own inverse."""
        arg = expr.args[place]
        if self.value(arg).ndim > 1 or self.value(arg).dtype.kind != "f" or self.value(expr).dtype.kind != "f":
            raise UnsolvableError
        if hasattr(expr.value.code, "abduct"):
            return self._abduct(expr, place, y)
        call = functools.partial(self._call, expr, place)
        now, base = self.value(arg), self.value(expr)
        slope = call(now + 1) - base
        root = now + (y - base) / slope
        lowest, highest = (self.at(site, np.full(self.rows, end)).value(arg) for end in SUPPORT[law])
        for x in (now - 1, root, lowest, highest):
            room = 1e-9 * (np.abs(base) + np.abs(slope)) * (1 + np.abs(x - now))
            on_line = np.abs(call(x) - base - slope * (x - now)) <= room
            if not on_line[np.broadcast_to(np.isfinite(x) & np.isfinite(base), on_line.shape)].all():
                raise UnsolvableError
        return np.asarray(root)

    def _abduct(self, expr: Expr, place: int, y: Array) -> Array:
        """The root by a Python equation's own inverse, which is checked against the equation."""
        if place != abducted_place(expr):
            raise UnsolvableError
        function = expr.value
        call = functools.partial(self._call, expr, place)
        known = {**function.constants, **dict(zip(function.parameters, map(self.value, expr.args), strict=True))}
        named = [name for name in list(inspect.signature(function.code.abduct).parameters)[1:] if name in known]

        def inverse(value: Array) -> Array:
            given = {name: known[name] for name in named}
            return np.broadcast_to(function.code.abduct(np.broadcast_to(value, self.rows), **given), self.rows)

        now, base = self.value(expr.args[place]), self.value(expr)
        back = inverse(base)
        between = call((now + back) / 2)  # It differs where two parents apart give one value.
        if (np.isfinite(back) & np.isclose(call(back), base) & ~np.isclose(between, base, equal_nan=True)).any():
            raise UnsolvableError
        root = inverse(y)
        found = call(root)
        step = _small_step(root)
        has_slope = (call(root - step) != found) & (call(root + step) != found)
        return np.where(np.isclose(found, y) & has_slope, root, np.nan)


def _small_step(x: Array) -> Array:
    return 1e-6 * (np.abs(x) + 1e-3)


def _product(outer: Array, inner: Array) -> Array:
    """A product that is 0 where a factor is, since a branch that is not taken may have no value."""
    if outer is _ONE or inner is _ONE:
        return inner if outer is _ONE else outer
    product = outer * inner
    return np.where((outer == 0) | (inner == 0), 0, product) if np.isnan(product).any() else product


def _sum(terms: list[Array]) -> Array:
    """A sum that is 0 where its terms cancel to within rounding."""
    if len(terms) < 2:
        return terms[0] if terms else np.zeros(1)
    total = functools.reduce(np.add, terms)
    return np.where(np.abs(total) < 1e-13 * functools.reduce(np.add, map(np.abs, terms)), 0, total)


def _alike(one: Expr, other: Expr) -> bool:
    if one.op != other.op or len(one.args) != len(other.args):
        return False
    same = np.array_equal(one.value, other.value) if isinstance(one.value, np.ndarray) else one.value == other.value
    return bool(same) and all(map(_alike, one.args, other.args))


def _power_roots(exponent: Expr, power: Array, y: Array) -> list[Array]:
    size = np.abs(y) ** (1 / power)
    first = np.where(power % 2 == 1, np.sign(y) * size, np.where(y >= 0, size, np.nan))
    if exponent.op == "constant" and power[0] % 2 != 0:
        return [first]
    return [first, np.where((power % 2 == 0) & (y > 0), -size, np.nan)]


def _plus(one: Polynomial, other: Polynomial) -> Polynomial:
    return [a + b for a, b in itertools.zip_longest(one, other, fillvalue=np.zeros(1))]


def _times(one: Polynomial, other: Polynomial) -> Polynomial:
    if len(one) + len(other) > 4:
        raise UnsolvableError
    product = [np.zeros(1)] * (len(one) + len(other) - 1)
    for (i, a), (j, b) in itertools.product(enumerate(one), enumerate(other)):
        product[i + j] = product[i + j] + a * b
    return product


def _polynomial_roots(piece: Polynomial, y: Array) -> list[Array]:
    """The roots of a line or a parabola, in the form that loses no digits."""
    if len(piece) < 3:
        return [(y - piece[0]) / slope for slope in piece[1:]]
    intercept, b, a = piece
    c = intercept - y
    q = -(b + np.copysign(np.sqrt(b * b - 4 * a * c), b)) / 2
    return [q / a, c / q]
