"""Equations that have no table, as arithmetic on registers. What that does not suit is left to the evaluator."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Mapping

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.scm_core.finite.network import Network
from woulda.scm_core.kernels import program as op
from woulda.scm_core.kernels.frame import Call, Frame, Place
from woulda.scm_core.kernels.registers import Registers, TooLargeError
from woulda.scm_core.language.evaluator import SUM_TOLERANCE, Evaluator
from woulda.scm_core.language.expression import DISTRIBUTIONS, Expr
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.system import PROBE_ROWS, System, probe_noise

_SPARE_OPERATIONS = 5_000  # for work on lists, in a whole program
_OPERATIONS_OF_A_PART = 10  # that each part of an expression adds to those
_MOST_SEARCHED = 256  # values of a finite variable

_UNARY = {
    "abs": op.ABSOLUTE, "sqrt": op.SQRT, "exp": op.EXP, "log": op.LOG, "sin": op.SIN, "cos": op.COS, "tanh": op.TANH,
}  # fmt: skip
_BINARY = {
    "*": op.MULTIPLY, "/": op.DIVIDE, "//": op.FLOOR_DIVIDE, "%": op.MODULO, "**": op.POWER, "^": op.XOR, "&": op.AND,
    "|": op.OR, "min": op.LEAST, "max": op.MOST, "<": op.LESS, "<=": op.AT_MOST, "==": op.EQUAL,
}  # fmt: skip


class Calculator:
    """Adds systems' variables to a program. `places` says where those of the present system are kept."""

    def __init__(self, registers: Registers) -> None:
        self.registers, self._assembler, self._room = registers, registers.assembler, float(_SPARE_OPERATIONS)
        self._scopes: list[tuple[int, System, dict[str, Place]]] = []

    def use(self, system: System, network: Network, probe: Mapping[str, Array], places: Mapping[str, Place]) -> None:
        """Go on with another system. Its inputs that are not finite, and any of its variables, have these `places`."""
        self._system, self._network, self._probe = system, network, probe
        self.places = {name: Place(self._assembler.slot(name), values) for name, values in network.values.items()}
        self.places |= places
        self._scopes.append((len(self._assembler.operations), system, self.places))
        self.registers.forget()
        self._parts: dict[str, list[str]] = {}
        for node in network.nodes:
            self._parts.setdefault(node.partition("#")[0], []).append(node)

    def compute(self, names: Iterable[str]) -> None:
        """Compute these variables in order: each by its tables if it has them."""
        for name in names:
            parts, values, expr = (
                self._parts.get(name, []),
                self._network.values.get(name),
                self._system.equations[name],
            )
            if values is not None and all(self._network.nodes[part].kind != "opaque" for part in parts):
                self._assembler.compute(self._network, parts)
            elif values is not None:
                self.registers.store(
                    self._equation(name, Expr("position", (Expr("listed", (expr,), values),), values)), name
                )
            elif expr.op == "name" and expr.value in self._system.equations and name not in self.places:
                self.places[name] = self.places[expr.value]
            else:
                value = self._equation(name, expr)
                place = self.places[name] = self.places.get(name) or self.registers.place(self._probe[name])
                self.registers.copy(value, place.first, name)

    def read(self, name: str) -> Array:
        """Registers that hold a variable's value."""
        place = self.places[name]
        return place.registers if place.values is None else self.registers.load(place.first, place.values)

    def combine(self, name: str, values: list[Array]) -> Array:
        """An operator or function of the language, other than a sum, on values in registers."""
        apply, constant, first, last = self.registers.apply, self.registers.constant, values[0], values[-1]
        if name == "**" and len(values) == 2 and self._fixed(last) == 2:
            return apply(op.MULTIPLY, first, first)
        if name in ("min", "max") and len(values) == 1:
            values = list(first.ravel())
        if name in _UNARY:
            return apply(_UNARY[name], first)
        if name in _BINARY:
            return functools.reduce(functools.partial(apply, _BINARY[name]), values)
        if name in ("and", "or"):
            order = 1 if name == "and" else -1
            return functools.reduce(lambda left, right: apply(op.WHERE, left, *(right, left)[::order]), values)
        derived = {
            "list": lambda: np.stack(values),
            "if": lambda: apply(op.WHERE, *values),
            "not": lambda: apply(op.EQUAL, first, constant(0)),
            ">": lambda: apply(op.LESS, last, first),
            ">=": lambda: apply(op.AT_MOST, last, first),
            "!=": lambda: apply(op.EQUAL, apply(op.EQUAL, first, last), constant(0)),
            "clip": lambda: apply(op.LEAST, apply(op.MOST, first, values[1]), last),
            "sigmoid": lambda: apply(
                op.DIVIDE, constant(1), self._sum([(1, constant(1)), (1, apply(op.EXP, self._sum([(-1, first)])))])
            ),
        }
        return derived[name]()

    def error(self, status: int, frame: Frame, count: int) -> WouldaError:
        """What a fault in a frame's first rows was. The evaluator, given the same parents, says it best."""
        _, system, places = self._scopes[bisect.bisect(self._scopes, status >> 16, key=lambda scope: scope[0]) - 1]
        if (name := self._assembler.culprit(status)) in system.equations:
            parents = {each: frame.read(places[each])[:count] for each in system.equations[name].names}
            try:
                system.run(parents, count, frame.noise(frame.state[:, :count]), [name])
            except WouldaError as error:
                return error
        return self._assembler.error(status)

    def _equation(self, name: str, expr: Expr) -> Array:
        registers, start, self._name = self.registers, len(self._assembler.operations), name
        registers.room = self._room + _OPERATIONS_OF_A_PART * sum(1 for _ in expr.walk())
        try:
            return self._value(expr)
        except TooLargeError:
            self._assembler.rewind(start)
            registers.forget()
            return self._evaluated(expr)
        finally:
            self._room, registers.room = min(registers.room, _SPARE_OPERATIONS), math.inf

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
        if name == "index":
            return self._index(args[0], [self._value(index) for index in args[1:]])
        if name == "position":
            listed = args[0].op == "listed" and args[0].value is expr.value
            return self._position(args[0].args[0] if listed else args[0], expr.value)
        if name == "listed":
            return self.registers.search(op.LOOK_UP, expr.value, self._position(args[0], expr.value))
        if name in ("+", "neg") or (name == "*" and _factor(expr)[1] is not expr):
            terms = map(_factor, args if name == "+" else [expr])
            return self._sum(
                (weight, self._value(term) if term else self.registers.constant(1)) for weight, term in terms
            )
        if name in ("%", "//", "^", "&", "|") and _has_product(expr) and self._example(expr).dtype.kind == "i":
            raise TooLargeError  # A register would lose the low bits of a long product.
        return self.combine(name, [self._value(arg) for arg in args])

    def _sum(self, terms: Iterable[tuple[float, Array]]) -> Array:
        """Values times their weights, added from the left."""
        total = zero = self.registers.constant(0)
        for weight, value in terms:
            alone = total is zero and weight == 1
            total = value if alone else self.registers.apply(op.ADD, value, total, numbers=(weight,))
        return total

    def _index(self, table: Expr, indices: list[Array]) -> Array:
        """One look-up in a constant table, and otherwise a chain of conditions."""
        apply, constant = self.registers.apply, self.registers.constant
        if any(index.ndim for index in indices):
            raise TooLargeError
        if table.op == "constant":
            entries, levels = table.value[0], len(indices)
            flat = self._sum(
                (math.prod(entries.shape[level + 1 : levels]), self._within(index, entries.shape[level]))
                for level, index in enumerate(indices)
            )
            columns = entries.reshape(math.prod(entries.shape[:levels]), -1).T
            return np.array([self.registers.search(op.LOOK_UP, each, flat) for each in columns]).reshape(
                entries.shape[levels:]
            )
        items = self._value(table)
        for index in indices:
            if (fixed := self._fixed(index)) in range(len(items)):
                items = np.array(items[int(fixed)])
                continue
            chosen = self._within(index, len(items))  # It stays only where it is a fault.
            for place, item in enumerate(items):
                chosen = apply(op.WHERE, apply(op.EQUAL, index, constant(place)), item, chosen)
            items = chosen
        return items

    def _draw(self, draw: Expr) -> Array:
        (site, shape), values = draw.value, [self._value(arg) for arg in draw.args]
        apply, noise, a, b = self.registers.apply, self.registers.draw, values[0], values[-1]
        if draw.op in ("uniform", "normal"):
            scale = b if draw.op == "normal" else self._sum([(1, b), (-1, a)])
            drawn = noise(draw.op, site, shape or np.broadcast_shapes(a.shape, b.shape))  # type: ignore[arg-type]
            if self._fixed(scale) >= 0:
                spread = self._fixed(scale), drawn
            else:
                spread = 1, apply(op.MULTIPLY, self._between(scale, 0, np.inf), drawn)
            return self._sum([spread] if self._fixed(a) == 0 else [(1, a), spread])
        p = self._between(a, -1e-12, 1 + 1e-12)
        if draw.op == "bernoulli":
            return apply(op.LESS, noise("uniform", site, shape or p.shape), p)
        if shape or p.ndim > 1:
            raise TooLargeError
        p = apply(op.MOST, p, self.registers.constant(0))
        total = self._between(self._sum((1, each) for each in p), 1 - SUM_TOLERANCE, 1 + SUM_TOLERANCE)
        p = apply(op.DIVIDE, p, total)
        if draw.op == "gumbel_max":  # The largest p * exp(g), which unlike log(p) + g allows a p of 0.
            scores = apply(op.MULTIPLY, p, apply(op.EXP, noise("gumbel", site, p.shape)))
            return self._sum(enumerate(apply(op.EQUAL, scores, self.combine("max", [scores]))))
        sums = np.array([*itertools.accumulate(p, lambda left, right: self._sum([(1, left), (1, right)]))])
        passed = apply(op.AT_MOST, apply(op.DIVIDE, sums, sums[-1]), noise("uniform", site, ()))
        return self._sum((1, each) for each in passed)

    def _position(self, expr: Expr, values: Array) -> Array:
        """Where an expression's value stands among `values`. For labels, a number is a position already."""
        value = self._value(expr)
        if (is_text(values) and not is_text(self._example(expr))) or np.array_equal(values, np.arange(len(values))):
            return self._within(value, len(values))
        if len(values) > _MOST_SEARCHED:
            raise TooLargeError
        return self.registers.search(op.FIND, values, value)

    def _within(self, index: Array, size: int) -> Array:
        return self.registers.apply(op.BETWEEN, index, numbers=(0, size - 1, False))

    def _between(self, value: Array, low: float, high: float) -> Array:
        inside = low <= self._fixed(value) <= high
        return value if inside else self.registers.apply(op.BETWEEN, value, numbers=(low, high, True))

    def _fixed(self, value: Array) -> float:
        """The number that a value always is, or NaN."""
        return math.nan if value.ndim else self.registers.fixed.get(int(value), math.nan)


def _factor(expr: Expr) -> tuple[float, Expr | None]:
    """An expression as a constant times the rest, if there is any. Their product has the same bits."""
    if expr.op == "constant" and expr.value.ndim == 1:
        return float(expr.value[0]), None
    if expr.op == "neg":
        weight, rest = _factor(expr.args[0])
        return -weight, rest
    if expr.op == "*" and len(expr.args) == 2:
        for one, other in (expr.args, expr.args[::-1]):
            if one.op == "constant" and one.value.ndim == 1:
                return float(one.value[0]), other
    return 1.0, expr


def _has_product(expr: Expr) -> bool:
    return any(part.op in ("*", "**") for part in expr.walk())
