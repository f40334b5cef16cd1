"""Equations that have no table, as arithmetic on registers. What that does not suit is left to the evaluator."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.scm_core.finite.network import Network
from woulda.scm_core.kernels import program as op
from woulda.scm_core.kernels.assembler import Registers, TooLargeError
from woulda.scm_core.kernels.places import Call, Place
from woulda.scm_core.language.evaluator import SUM_TOLERANCE, Evaluator, on_grid
from woulda.scm_core.language.expression import DISTRIBUTIONS, Expr, constant
from woulda.scm_core.language.families import CONTINUOUS, FAMILIES, Domain
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.noise import Law
from woulda.scm_core.system import PROBE_ROWS, System, probe_noise

_SPARE_OPERATIONS = 5_000  # for work on lists, in a whole program
_OPERATIONS_OF_A_PART = 10  # that each part of an expression adds to those
_LONGEST_SEARCH = 256  # among the values of a finite variable
_MOST_CASES = 16  # of a law's shapes, each of which gets polynomials for its quantile

_UNARY = {
    "abs": op.ABSOLUTE, "sqrt": op.SQRT, "exp": op.EXP, "log": op.LOG, "sin": op.SIN, "cos": op.COS, "tanh": op.TANH,
    "floor": op.FLOOR, "round": op.ROUND,
}  # fmt: skip
_BINARY = {
    "*": op.MULTIPLY, "/": op.DIVIDE, "//": op.FLOOR_DIVIDE, "%": op.MODULO, "**": op.POWER, "^": op.XOR, "&": op.AND,
    "|": op.OR, "min": op.LEAST, "max": op.MOST, "<": op.LESS, "<=": op.AT_MOST, "==": op.EQUAL,
}  # fmt: skip


class Calculator:
    """Adds systems' variables to a program. `places` says where those of the present system are kept."""

    def __init__(self, registers: Registers) -> None:
        self.registers = registers
        self._assembler = registers.assembler
        self._room = float(_SPARE_OPERATIONS)

    def use(self, system: System, network: Network, probe: Mapping[str, Array], places: Mapping[str, Place]) -> None:
        """Go on with another system. Its inputs that are not finite, and any of its variables, have these `places`."""
        self._system = system
        self._network = network
        self._probe = probe
        self.places = {name: Place(self._assembler.slot(name), values) for name, values in network.values.items()}
        self.places |= places
        self.registers.forget()
        self._parts: dict[str, list[str]] = {}
        for node in network.nodes:
            self._parts.setdefault(node.partition("#")[0], []).append(node)

    def compute(self, names: Iterable[str]) -> None:
        """Compute these variables in order: each by its tables if it has them."""
        for name in names:
            expr = self._system.equations[name]
            values = self._network.values.get(name)
            parts = self._parts.get(name, [])
            if values is not None and all(self._network.nodes[part].kind != "opaque" for part in parts):
                self._assembler.compute(self._network, parts)
            elif values is not None:
                position = Expr("position", (Expr("listed", (expr,), values),), values)
                self.registers.store(self._equation(name, position), name)
            elif expr.op == "name" and expr.value in self._system.equations and name not in self.places:
                self.places[name] = self.places[expr.value]
            else:
                value = self._equation(name, expr)
                if name not in self.places:
                    self.places[name] = self.registers.place(self._probe[name])
                self.registers.copy(value, self.places[name].first, name)

    def read(self, name: str) -> Array:
        """Registers that hold a variable's value."""
        place = self.places[name]
        return place.registers if place.values is None else self.registers.load(place.first, place.values)

    def combine(self, name: str, values: list[Array]) -> Array:
        """An operator or function of the language, other than a sum, on values in registers."""
        apply = self.registers.apply
        constant = self.registers.constant
        first, last = values[0], values[-1]
        if name == "**" and len(values) == 2 and self._fixed(last) == 2:
            return apply(op.MULTIPLY, first, first)
        if name in ("min", "max") and len(values) == 1:
            values = list(first.ravel())
        if name in _UNARY:
            return apply(_UNARY[name], first)
        if name in _BINARY:
            return functools.reduce(functools.partial(apply, _BINARY[name]), values)
        derived = {
            "and": lambda: functools.reduce(lambda left, right: apply(op.WHERE, left, right, left), values),
            "or": lambda: functools.reduce(lambda left, right: apply(op.WHERE, left, left, right), values),
            "list": lambda: np.stack(values),
            "if": lambda: apply(op.WHERE, *values),
            "not": lambda: apply(op.EQUAL, first, constant(0)),
            ">": lambda: apply(op.LESS, last, first),
            ">=": lambda: apply(op.AT_MOST, last, first),
            "!=": lambda: apply(op.EQUAL, apply(op.EQUAL, first, last), constant(0)),
            "clip": lambda: apply(op.LEAST, apply(op.MOST, first, values[1]), last),
            "sigmoid": lambda: self._sigmoid(first),
            "sum": lambda: self._sum((1, item) for item in first),
            "dot": lambda: self._dot(first, last),
            "argmax": lambda: self._argmax(first),
        }
        return derived[name]()

    def _equation(self, name: str, expr: Expr) -> Array:
        registers = self.registers
        start = len(self._assembler.operations)
        self._name = name
        registers.room = self._room + _OPERATIONS_OF_A_PART * sum(1 for _ in expr.walk())
        try:
            return self._value(expr)
        except TooLargeError:
            self._assembler.rewind(start)
            registers.forget()
            return self._evaluated(expr)
        finally:
            self._room = min(registers.room, _SPARE_OPERATIONS)
            registers.room = math.inf

    def _evaluated(self, expr: Expr) -> Array:
        parents = {parent: self.places[parent] for parent in expr.names}
        return self.registers.call(Call(self._name, expr, parents, self.registers.place(self._example(expr))))

    def _example(self, expr: Expr) -> Array:
        if expr is self._system.equations[self._name] and self._name not in self._network.values:
            return self._probe[self._name]
        return Evaluator(self._probe, PROBE_ROWS, probe_noise, lenient=True).unchecked(expr)

    def _value(self, expr: Expr) -> Array:
        name, args = expr.op, expr.args
        if name == "name":
            return self.read(expr.value)
        if name == "constant":
            return self.registers.constant(expr.value[0])
        if name == "python":
            return self._evaluated(expr)
        if name in DISTRIBUTIONS:
            return self._draw(expr)
        if name == "parameter":
            return self._inside(self._value(args[0]), expr.value[-1])
        if name == "index":
            return self._index(args[0], [self._value(index) for index in args[1:]])
        if name == "position":
            listed = args[0].op == "listed" and args[0].value is expr.value
            return self._position(args[0].args[0] if listed else args[0], expr.value)
        if name == "listed":
            return self.registers.search(op.LOOK_UP, expr.value, self._position(args[0], expr.value))
        if name == "guard":
            return self._sum([(1, self._value(args[0])), (1, self._within(self._value(args[1]), 1))])
        if name == "+":
            return self._sum(map(self._term, args))
        if name == "neg" or (name == "*" and _factor(expr).rest is not expr):
            return self._sum([self._term(expr)])
        if name in ("%", "//", "^", "&", "|") and _has_product(expr) and self._example(expr).dtype.kind == "i":
            raise TooLargeError  # A register would lose the low bits of a long product.
        return self.combine(name, [self._value(arg) for arg in args])

    def _term(self, expr: Expr) -> tuple[float, Array]:
        """An expression as a weight and a value, for `_sum`."""
        weight, rest = _factor(expr)
        return weight, self._value(rest) if rest else self.registers.constant(1)

    def _sum(self, terms: Iterable[tuple[float, Array]]) -> Array:
        """Values times their weights, added from the left."""
        zero = self.registers.constant(0)
        total = zero
        for weight, value in terms:
            alone = total is zero and weight == 1
            total = value if alone else self.registers.apply(op.ADD, value, total, numbers=(weight,))
        return total

    def _sigmoid(self, value: Array) -> Array:
        one = self.registers.constant(1)
        odds_against = self.registers.apply(op.EXP, self._sum([(-1, value)]))
        return self.registers.apply(op.DIVIDE, one, self._sum([(1, one), (1, odds_against)]))

    def _dot(self, left: Array, right: Array) -> Array:
        columns = np.moveaxis(left, -1, 0).reshape(len(right), *left.shape[:-1], *[1] * (right.ndim - 1))
        return self._sum((1, self.registers.apply(op.MULTIPLY, *pair)) for pair in zip(columns, right, strict=True))

    def _argmax(self, items: Array) -> Array:
        apply = self.registers.apply
        best = items[0]
        chosen = self._sum([(0, apply(op.EQUAL, best, best))])  # 0, unless the item is at fault
        for place, item in enumerate(items[1:], start=1):
            chosen = apply(op.WHERE, apply(op.LESS, best, item), self.registers.constant(place), chosen)
            best = apply(op.MOST, best, item)
        return chosen

    def _index(self, table: Expr, indices: list[Array]) -> Array:
        """One look-up in a constant table, and otherwise a chain of conditions."""
        if any(index.ndim for index in indices):
            raise TooLargeError
        if table.op == "constant":
            return self._look_up(table.value[0], indices)
        apply = self.registers.apply
        items = self._value(table)
        for index in indices:
            fixed = self._fixed(index)
            if fixed in range(len(items)):
                items = np.array(items[int(fixed)])
                continue
            chosen = self._within(index, len(items))  # It stays only where it is a fault.
            for place, item in enumerate(items):
                chosen = apply(op.WHERE, apply(op.EQUAL, index, self.registers.constant(place)), item, chosen)
            items = chosen
        return items

    def _look_up(self, entries: Array, indices: list[Array]) -> Array:
        indexed, rest = entries.shape[: len(indices)], entries.shape[len(indices) :]
        flat = self._sum(
            (math.prod(indexed[level + 1 :]), self._within(index, indexed[level]))
            for level, index in enumerate(indices)
        )
        columns = entries.reshape(math.prod(indexed), -1).T
        return np.array([self.registers.search(op.LOOK_UP, column, flat) for column in columns]).reshape(rest)

    def _draw(self, draw: Expr) -> Array:
        site, shape = draw.value
        parameters = [self._value(arg) for arg in draw.args]
        if draw.op in FAMILIES:
            return self._of_family(draw, parameters)
        if draw.op == "normal":
            mean, deviation = parameters
            return self._scaled_draw("normal", site, shape, mean, deviation)
        if draw.op == "uniform":
            low, high = parameters
            return self._scaled_draw("uniform", site, shape, low, self._sum([(1, high), (-1, low)]))
        p = self._between(parameters[0], -1e-12, 1 + 1e-12)
        if draw.op == "bernoulli":
            return self.registers.apply(op.LESS, self.registers.draw("uniform", site, shape or p.shape), p)
        if shape or p.ndim > 1:
            raise TooLargeError
        return self._outcome(draw.op, site, p)

    def _of_family(self, draw: Expr, parameters: list[Array]) -> Array:
        family = FAMILIES[draw.op]
        site, shape = draw.value
        checked = list(map(self._inside, parameters, family.parameters.values()))
        shape = shape or np.broadcast_shapes(*(each.shape for each in checked))
        if draw.op == "lognormal":
            return self.registers.apply(op.EXP, self._scaled_draw("normal", site, shape, *checked))
        location, scale, shapes = family.parts(checked)
        value = self.registers.quantile(
            draw.op, self.registers.draw(family.noise, site, shape), shapes, self._cases(draw)
        )
        value = value if scale is None else self.registers.apply(op.MULTIPLY, scale, value)
        return value if location is None else self._sum([(1, location), (1, value)])

    def _cases(self, draw: Expr) -> tuple[tuple[float, ...], ...]:
        """The values that a continuous law's shapes can take, if they are few."""
        if draw.op not in CONTINUOUS:
            return ()
        shapes = CONTINUOUS[draw.op].parts(draw.args)[2]
        if not shapes:
            return ((),)
        grid = on_grid(Expr("list", tuple(shapes)), self._network.values)
        if grid is None:
            return ()
        zeros = Expr("*", (constant(0), Expr("+", (constant(0), *shapes))))  # which broadcast each against the others
        columns = [grid.result(Expr("+", (each, zeros))) for each in shapes]
        cases = np.unique(np.stack(columns, axis=-1).reshape(-1, len(shapes)), axis=0)
        return tuple(map(tuple, cases.astype(float).tolist())) if len(cases) <= _MOST_CASES else ()

    def _scaled_draw(self, law: Law, site: str, shape: tuple[int, ...], location: Array, scale: Array) -> Array:
        noise = self.registers.draw(law, site, shape or np.broadcast_shapes(location.shape, scale.shape))
        terms = [] if self._fixed(location) == 0 else [(1.0, location)]
        if self._fixed(scale) >= 0:
            terms.append((self._fixed(scale), noise))
        else:
            terms.append((1.0, self.registers.apply(op.MULTIPLY, self._between(scale, 0, np.inf), noise)))
        return self._sum(terms)

    def _outcome(self, distribution: str, site: str, p: Array) -> Array:
        """A draw of `categorical` or `gumbel_max`."""
        apply = self.registers.apply
        p = apply(op.MOST, p, self.registers.constant(0))
        total = self._between(self._sum((1, each) for each in p), 1 - SUM_TOLERANCE, 1 + SUM_TOLERANCE)
        p = apply(op.DIVIDE, p, total)
        if distribution == "gumbel_max":  # The largest p * exp(g), which unlike log(p) + g allows a p of 0.
            scores = apply(op.MULTIPLY, p, apply(op.EXP, self.registers.draw("gumbel", site, p.shape)))
            return self._sum(enumerate(apply(op.EQUAL, scores, self.combine("max", [scores]))))
        sums = np.array(list(itertools.accumulate(p, lambda left, right: self._sum([(1, left), (1, right)]))))
        passed = apply(op.AT_MOST, apply(op.DIVIDE, sums, sums[-1]), self.registers.draw("uniform", site, ()))
        return self._sum((1, each) for each in passed)

    def _position(self, expr: Expr, values: Array) -> Array:
        """Where an expression's value stands among `values`. For labels, a number is a position already."""
        value = self._value(expr)
        if (is_text(values) and not is_text(self._example(expr))) or np.array_equal(values, np.arange(len(values))):
            return self._within(value, len(values))
        if len(values) > _LONGEST_SEARCH:
            raise TooLargeError
        return self.registers.search(op.FIND, values, value)

    def _within(self, index: Array, size: int) -> Array:
        return self.registers.apply(op.BETWEEN, index, numbers=(0, size - 1, False))

    def _inside(self, value: Array, domain: Domain) -> Array:
        if domain.holds(np.array(self._fixed(value))):
            return value
        return self.registers.apply(op.BETWEEN, value, numbers=(domain.low, domain.high, not domain.is_whole))

    def _between(self, value: Array, low: float, high: float) -> Array:
        inside = low <= self._fixed(value) <= high
        return value if inside else self.registers.apply(op.BETWEEN, value, numbers=(low, high, True))

    def _fixed(self, value: Array) -> float:
        """The number that a value always is, or NaN."""
        return math.nan if value.ndim else self.registers.fixed.get(int(value), math.nan)


class _Weighted(NamedTuple):
    weight: float
    rest: Expr | None


def _factor(expr: Expr) -> _Weighted:
    """An expression as a constant times the rest, if there is any. Their product has the same bits."""
    if expr.op == "constant" and expr.value.ndim == 1:
        return _Weighted(float(expr.value[0]), None)
    if expr.op == "neg":
        weight, rest = _factor(expr.args[0])
        return _Weighted(-weight, rest)
    if expr.op == "*" and len(expr.args) == 2:
        for one, other in (expr.args, expr.args[::-1]):
            if one.op == "constant" and one.value.ndim == 1:
                return _Weighted(float(one.value[0]), other)
    return _Weighted(1.0, expr)


def _has_product(expr: Expr) -> bool:
    return any(part.op in ("*", "**") for part in expr.walk())
