"""Equations that have no table, as arithmetic on registers.

The value of an expression is an integer array of the expression's shape, which names one register for each element.
A label is the number that `_code` gives it.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from woulda.arrays import Array
from woulda.scm_core.finite.network import Network
from woulda.scm_core.kernels import program as op
from woulda.scm_core.kernels.assembler import Assembler
from woulda.scm_core.language.evaluator import SUM_TOLERANCE, Evaluator
from woulda.scm_core.language.expression import DISTRIBUTIONS, Expr
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.system import PROBE_ROWS, System, probe_noise

MAX_OPERATIONS = 5_000  # Past this, as with large arrays, the evaluator does better.
_MOST_SEARCHED = 256  # values of a finite variable

_PLAIN = {
    "+": op.ADD, "*": op.MULTIPLY, "/": op.DIVIDE, "//": op.FLOOR_DIVIDE, "%": op.MODULO, "**": op.POWER,
    "^": op.XOR, "&": op.AND, "|": op.OR, "min": op.LEAST, "max": op.MOST, "<": op.LESS, "<=": op.AT_MOST,
    "==": op.EQUAL, "abs": op.ABSOLUTE, "sqrt": op.SQRT, "exp": op.EXP, "log": op.LOG, "sin": op.SIN, "cos": op.COS,
    "tanh": op.TANH,
}  # fmt: skip
_FAULT = "the result is not finite or not a listed value, or an index or probability is out of range. Guard against it."


class NoKernelError(Exception):
    """The model needs the evaluator: it calls Python, or is too large."""


class Calculator:
    """Adds a system's variables to a program. `registers` says where those that are not finite are kept."""

    def __init__(self, assembler: Assembler) -> None:
        self.assembler, self.size, self.used = assembler, 0, False
        self.registers: dict[str, Array] = {}
        self._constants: dict[str, int] = {}
        self._labels: dict[str, int] = {}
        self._scratch: list[int] = []  # registers that each equation may use afresh
        self._taken = 0
        self._known: dict[tuple[int, ...], int] = {}  # results that stand in a register already

    def use(self, system: System, network: Network, probe: Mapping[str, Array], inputs: Mapping[str, Array]) -> None:
        """Go on with another system, whose inputs that are not finite stand in these registers."""
        self._system, self._network, self._probe = system, network, probe
        self.registers, self._known = dict(inputs), {}
        self._parts: dict[str, list[str]] = {}
        for node in network.nodes:
            self._parts.setdefault(node.partition("#")[0], []).append(node)

    def compute(self, names: Iterable[str]) -> None:
        """Compute these variables in order: each by its tables if it has them."""
        for name in names:
            parts, values = self._parts.get(name, []), self._network.values.get(name)
            if values is not None and all(self._network.nodes[part].kind != "opaque" for part in parts):
                self.assembler.compute(self._network, parts)
                continue
            self._start_equation()
            expr = self._system.equations[name]
            if values is None:
                self.registers[name] = self.reserve(self._probe[name].shape[1:])
                self.copy(self._value(expr), self.registers[name], name)
            else:
                self.store(self._position(expr, values), name)

    def read(self, name: str) -> Array:
        """Registers that hold a variable's value."""
        values = self._network.values.get(name)
        return self.registers[name] if values is None else self.load(name, self._numbers(values))

    def load(self, slot: str, table: Array | None = None) -> Array:
        """A register that holds the number in a slot, or its entry in a table."""
        out, offset = self._take(), 0 if table is None else self.assembler.numbers.add(table)
        self._emit(op.LOAD, out, 0, self.assembler.slot(slot), int(table is not None), offset)
        return np.array(out)

    def use_slot(self, slot: str, name: str) -> None:
        """Give an input the number in a slot."""
        self.copy(self.load(slot), self.registers[name], name)

    def store(self, position: Array, slot: str) -> None:
        """Put a whole number into a slot."""
        self._emit(op.STORE, 0, int(position), self.assembler.slot(slot))
        self.assembler.blame(slot, (_FAULT,))

    def copy(self, source: Array, target: Array, name: str) -> None:
        """Copy finite numbers from some registers to others."""
        if source.size != target.size:
            raise NoKernelError
        for a, out in zip(source.flat, target.flat, strict=True):
            self._emit(op.CHECK, out, a)
            self.assembler.blame(name, (_FAULT,))

    def pay(self, name: str) -> None:
        """Set `reals[PAID]` to a variable's value."""
        self._emit(op.PAY, 0, int(self.read(name)))

    def is_true(self, name: str) -> Array:
        """A register that holds 1 where a variable is not 0."""
        return self._apply(op.WHERE, self.read(name), self._constant(1), self._constant(0))

    def reserve(self, shape: tuple[int, ...]) -> Array:
        """Fresh registers."""
        self.size += math.prod(shape)
        return np.arange(self.size - math.prod(shape), self.size).reshape(shape)

    def blank(self, rows: int) -> Array | None:
        """Registers for a batch, with the constants in place; None if the program has no use for them."""
        if not self.used:
            return None
        registers = np.zeros((max(self.size, 1), rows))
        registers[list(self._constants.values())] = np.array([float(text) for text in self._constants])[:, None]
        return registers

    def _value(self, expr: Expr) -> Array:
        name, args = expr.op, expr.args
        if name == "name":
            return self.read(expr.value)
        if name == "constant":
            return self._constant(self._numbers(expr.value[0]))
        if name in DISTRIBUTIONS:
            return self._draw(expr)
        if name == "index":
            return self._index(args[0], [self._value(index) for index in args[1:]])
        if name in ("position", "listed"):
            found = self._position(args[0], expr.value)
            return found if name == "position" else self._look_up(self._numbers(expr.value), found)
        if name == "python":
            raise NoKernelError
        return self._combine(name, [self._value(arg) for arg in args])

    def _combine(self, name: str, values: list[Array]) -> Array:
        apply, (zero, one), first, last = self._apply, map(self._constant, (0, 1)), values[0], values[-1]
        if name == "**" and len(values) == 2 and np.all(last == self._constants.get("2.0")):
            return apply(op.MULTIPLY, first, first)
        if name in ("min", "max") and len(values) == 1:
            values = list(first.ravel())
        if name in _PLAIN:
            unary = len(values) == 1 and name not in ("min", "max")
            return (
                apply(_PLAIN[name], first)
                if unary
                else functools.reduce(functools.partial(apply, _PLAIN[name]), values)
            )
        if name in ("and", "or"):
            order = 1 if name == "and" else -1
            return functools.reduce(lambda left, right: apply(op.WHERE, left, *(right, left)[::order]), values)
        derived = {
            "list": lambda: np.stack(values),
            "if": lambda: apply(op.WHERE, *values),
            "not": lambda: apply(op.EQUAL, first, zero),
            "neg": lambda: apply(op.MULTIPLY, first, self._constant(-1)),
            ">": lambda: apply(op.LESS, last, first),
            ">=": lambda: apply(op.AT_MOST, last, first),
            "!=": lambda: apply(op.EQUAL, apply(op.EQUAL, first, last), zero),
            "clip": lambda: apply(op.LEAST, apply(op.MOST, first, values[1]), last),
            "sigmoid": lambda: apply(op.DIVIDE, one, apply(op.ADD, one, apply(op.EXP, self._combine("neg", values)))),
        }
        return derived[name]()

    def _index(self, table: Expr, indices: list[Array]) -> Array:
        """One look-up in a constant table, and otherwise a chain of conditions."""
        if any(index.ndim for index in indices):
            raise NoKernelError
        if table.op == "constant":
            numbers, flat = self._numbers(table.value[0]), self._constant(0)
            for index, size in zip(indices, numbers.shape, strict=False):
                flat = self._apply(
                    op.ADD, self._apply(op.MULTIPLY, flat, self._constant(size)), self._within(index, size)
                )
            columns = numbers.reshape(math.prod(numbers.shape[: len(indices)]), -1).T
            return np.array([self._look_up(column, flat) for column in columns]).reshape(numbers.shape[len(indices) :])
        items = self._value(table)
        for index in indices:
            fixed = [place for place in range(len(items)) if self._constants.get(repr(float(place))) == index]
            chosen = np.array(items[fixed[0]]) if fixed else self._constant(np.nan)
            for place, item in enumerate([] if fixed else items):
                chosen = self._apply(op.WHERE, self._apply(op.EQUAL, index, self._constant(place)), item, chosen)
            items = chosen
        return items

    def _draw(self, draw: Expr) -> Array:
        apply, (site, shape), values = self._apply, draw.value, [self._value(arg) for arg in draw.args]
        a, b = values[0], values[-1]
        if draw.op in ("uniform", "normal"):
            shape = shape or np.broadcast_shapes(a.shape, b.shape)
            scale = b if draw.op == "normal" else apply(op.ADD, b, self._combine("neg", [a]))
            noise = self._noise(op.NORMAL if draw.op == "normal" else op.UNIFORM, site, shape)
            return apply(op.ADD, a, apply(op.MULTIPLY, self._between(scale, 0, np.inf), noise))
        p = self._between(a, -1e-12, 1 + 1e-12)
        if draw.op == "bernoulli":
            return apply(op.LESS, self._noise(op.UNIFORM, site, shape or p.shape), p)
        if shape or p.ndim > 1:
            raise NoKernelError
        p = apply(op.MOST, p, self._constant(0))
        p = apply(
            op.DIVIDE,
            p,
            self._between(self._combine("+", [*p, self._constant(0)]), *1 + SUM_TOLERANCE * np.array([-1, 1])),
        )
        if draw.op == "gumbel_max":  # The largest p * exp(g), which unlike log(p) + g allows a p of 0.
            scores = apply(op.MULTIPLY, p, apply(op.EXP, self._noise(op.GUMBEL, site, p.shape)))
            places = apply(
                op.MULTIPLY, apply(op.EQUAL, scores, self._combine("max", [scores])), self._constant(np.arange(len(p)))
            )
            return self._combine("max", [places])
        sums = [self._combine("+", [self._constant(0), *p[: count + 1]]) for count in range(len(p))]
        u = self._noise(op.UNIFORM, site, ())
        passed = [apply(op.AT_MOST, apply(op.DIVIDE, cut, sums[-1]), u) for cut in sums]
        return self._combine("+", [self._constant(0), *passed])

    def _position(self, expr: Expr, values: Array) -> Array:
        """Where an expression's value stands among `values`. For labels, a number is a position already."""
        value = self._value(expr)
        with np.errstate(all="ignore"):
            labelled = is_text(Evaluator(self._probe, PROBE_ROWS, probe_noise, lenient=True).evaluate(expr, None))
        if (is_text(values) and not labelled) or np.array_equal(values, np.arange(len(values))):
            return self._within(value, len(values))
        if len(values) > _MOST_SEARCHED:
            raise NoKernelError
        out = self._take()
        self._emit(op.FIND, out, int(value), 0, len(values), self.assembler.numbers.add(self._numbers(values)))
        return np.array(out)

    def _within(self, index: Array, size: int) -> Array:
        whole = self._apply(op.EQUAL, index, self._apply(op.FLOOR, index))
        return self._apply(op.WHERE, whole, self._between(index, 0, size - 1), self._constant(np.nan))

    def _between(self, value: Array, low: float, high: float) -> Array:
        if value.ndim == 0 and any(at == value and low <= float(text) <= high for text, at in self._constants.items()):
            return value
        clipped = self._combine("clip", [value, self._constant(low), self._constant(high)])
        return self._apply(op.WHERE, self._apply(op.EQUAL, clipped, value), value, self._constant(np.nan))

    def _look_up(self, table: Array, index: Array) -> Array:
        out = self._take()
        self._emit(op.LOOK_UP, out, int(index), offset=self.assembler.numbers.add(table))
        return np.array(out)

    def _noise(self, law: int, site: str, shape: tuple[int, ...]) -> Array:
        if math.prod(shape) > MAX_OPERATIONS:
            raise NoKernelError
        out = self.reserve(shape)
        self._emit(law, int(out.flat[0]), c=out.size)
        self.assembler.read_noise(site, out.size)
        return out

    def _apply(self, kind: int, *values: Array) -> Array:
        """One operation on each element. A slow one on lasting registers is done once for all equations."""
        elements = np.broadcast(*values)
        results = []
        for operands in zip(*elements.iters, strict=True):
            key = (kind, *map(int, operands))
            if key not in self._known:
                lasting = kind >= op.FLOOR_DIVIDE and not set(operands) & set(self._scratch)
                self._known[key] = int(self.reserve(())) if lasting else self._take()
                self._emit(kind, self._known[key], *(operands * 3)[:3])
            results.append(self._known[key])
        return np.array(results).reshape(elements.shape)

    def _start_equation(self) -> None:
        scratch, self._taken = set(self._scratch), 0
        self._known = {key: out for key, out in self._known.items() if out not in scratch}

    def _take(self) -> int:
        if self._taken == len(self._scratch):
            self._scratch.append(int(self.reserve(())))
        self._taken += 1
        return self._scratch[self._taken - 1]

    def _emit(self, *operation: Any, **named: int) -> None:
        if len(self.assembler.operations) > MAX_OPERATIONS + 4 * len(self._network.nodes):
            raise NoKernelError
        self.assembler.emit(*operation, **named)
        self.used = True

    def _constant(self, numbers: Any) -> Array:
        if np.size(numbers) > MAX_OPERATIONS:
            raise NoKernelError
        texts = [repr(float(number)) for number in np.ravel(numbers)]
        for text in texts:
            if text not in self._constants:
                self._constants[text] = int(self.reserve(()))
        return np.array([self._constants[text] for text in texts]).reshape(np.shape(numbers))

    def _numbers(self, values: Any) -> Array:
        array = np.asarray(values)
        return np.vectorize(self._code)(array) if is_text(array) else array.astype(float)

    def _code(self, label: str) -> float:
        return float(self._labels.setdefault(label, len(self._labels)))
