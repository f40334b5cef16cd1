"""What equations show of their values without a sample: bounds, and how many moments heavy tails leave them.

Bounds may be too wide, and moments too few. Only tails that come from `pareto` and `student_t` count as heavy.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.scm_core.language.evaluator import on_grid
from woulda.scm_core.language.expression import COMPARISONS, Expr
from woulda.scm_core.language.families import CONTINUOUS, FAMILIES
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.system import System

_RISING: dict[str, Callable[[Array], Array]] = {
    "exp": np.exp, "tanh": np.tanh, "sigmoid": lambda x: 1 / (1 + np.exp(-x)), "floor": np.floor, "round": np.rint,
    "log": lambda x: np.log(x.clip(0)), "sqrt": lambda x: np.sqrt(x.clip(0)),
}  # fmt: skip


class Span(NamedTuple):
    """A value, or each item of a list. `left` and `right` are the orders from which a tail's moments are infinite.

    `heavy` holds the draws behind those tails.
    """

    low: float = -math.inf
    high: float = math.inf
    left: float = math.inf
    right: float = math.inf
    heavy: frozenset[str] = frozenset()
    is_whole: bool = False

    @classmethod
    def of(cls, values: Array) -> "Span":
        """That of some numbers."""
        if is_text(values) or not values.size:
            return cls()
        return cls(float(values.min()), float(values.max()), is_whole=bool((values % 1 == 0).all()))

    @property
    def moments(self) -> float:
        """Those of a lower order are finite: the mean needs over 1, and the variance over 2."""
        return min(self.left, self.right)

    def within(self, low: float = -math.inf, high: float = math.inf) -> "Span":
        """The same, inside further bounds. A side that has a bound has no tail."""
        low, high = float(np.fmax(self.low, low)), float(np.fmin(self.high, high))
        left, right = math.inf if low > -math.inf else self.left, math.inf if high < math.inf else self.right
        return Span(low, high, left, right, self.heavy if min(left, right) < math.inf else frozenset(), self.is_whole)


def has_heavy_draw(system: System) -> bool:
    """Whether it draws from a law that has only some moments."""
    return any(FAMILIES[law].tail for law in system.families)


class Spans:
    """The span of each variable of a system, in `of_name`, and of any expression in them.

    Args:
        system: The equations.
        values: All values of some names, which may be fewer than their equations give.
        limits: What else is known of some names. For an input, it is all that is known.
        settled: The sites of draws that evidence keeps out of their tails.
    """

    def __init__(
        self,
        system: System,
        values: Mapping[str, Array] | None = None,
        limits: Mapping[str, Span] | None = None,
        settled: Collection[str] = (),
    ) -> None:
        limits = limits or {}
        self._values = dict(values or {})
        self._settled = settled
        self.of_name = {**limits, **{name: Span.of(each) for name, each in self._values.items()}}
        for name, expr in system.equations.items():
            if name not in self._values:
                listed = system.declared.get(name, self._all_values(expr))
                if listed is not None and listed.ndim == 1:
                    self._values[name] = np.unique(listed)
                span = self.of(expr) if listed is None else Span.of(listed)
                self.of_name[name] = span.within(*limits.get(name, Span())[:2])

    @np.errstate(all="ignore")
    def of(self, expr: Expr) -> Span:
        """The span of an expression."""
        if expr.op == "name":
            return self.of_name.get(expr.value, Span())
        values = self._all_values(expr)
        if values is not None:
            return Span.of(values)
        args = [self.of(arg) for arg in expr.args]
        if expr.op in FAMILIES:
            return self._of_draw(expr, args).within()
        return _of_operation(expr, args).within()

    def _all_values(self, expr: Expr) -> Array | None:
        with contextlib.suppress(WouldaError):  # A Python equation may refuse values that it never gets.
            if evaluator := on_grid(expr, self._values):
                return np.asarray(evaluator.result(expr)[evaluator.faulty == 0])
        return None

    def _of_draw(self, draw: Expr, args: list[Span]) -> Span:
        family = FAMILIES[draw.op]
        if draw.op == "lognormal":
            return _rising("exp", _added(args[0], _multiplied(args[1], Span())))
        given = dict(zip(family.parameters, args, strict=True))
        location, scale, shapes = family.parts(args)
        if family.tail:
            order = math.inf if draw.value.name in self._settled else max(given[family.tail].low, 0)
            value = Span(*family.support, order, order, frozenset([draw.value.name]))
        else:  # It grows with its first shape.
            value = _joined(shapes[:1] or [Span()])._replace(low=family.support[0], high=family.support[1])
        value = value._replace(is_whole=draw.op not in CONTINUOUS).within(high=given.get("n", Span()).high)
        value = value if scale is None else _multiplied(scale.within(low=0), value)
        return value if location is None else _added(location, value)


def _of_operation(expr: Expr, args: list[Span]) -> Span:
    op, first, last = expr.op, args[0] if args else Span(), args[-1] if args else Span()
    match op:
        case "+":
            return functools.reduce(_added, args)
        case "*":
            return functools.reduce(_multiplied, args)
        case "/" | "//":
            quotient = functools.reduce(_multiplied, map(_reciprocal, args[1:]), first)
            return quotient if op == "/" else _rising("floor", quotient)
        case "**":
            return functools.reduce(_power, args)
        case "neg":
            return _negated(first)
        case "abs":
            return _most([first, _negated(first)]).within(low=0)
        case "max":
            return _most(args)
        case "min":
            return _least(args)
        case "clip":
            return _least([_most(args[:2]), last])
        case "%":
            return _joined([last, Span(0, 0)])
        case "if":
            can_be_zero = first.low <= 0 <= first.high
            return last if first[:2] == (0, 0) else _joined(args[1:] if can_be_zero else args[1:2])
        case "list" | "and" | "or" | "uniform":
            return _joined(args)._replace(is_whole=op != "uniform" and all(arg.is_whole for arg in args))
        case "index" | "guard" | "parameter":
            return first
        case "sum" | "dot":
            return _multiplied(functools.reduce(_multiplied, args), Span(1, math.inf, is_whole=True))
        case "normal":
            return _added(first, _multiplied(last, Span()))
        case "sin" | "cos":
            return Span(-1, 1)
        case "listed":
            return Span.of(expr.value)
        case "categorical" | "gumbel_max" | "argmax" | "position":
            return Span(0, is_whole=True)
    if op in (*COMPARISONS, "not", "bernoulli"):
        return Span(0, 1, is_whole=True)
    if op in _RISING:
        return _rising(op, first)
    unknown = _joined([Span(), *args])
    return unknown._replace(left=unknown.moments, right=unknown.moments)


def _joined(spans: Iterable[Span]) -> Span:
    lows, highs, lefts, rights, heavy, is_whole = zip(*spans, strict=True)
    return Span(min(lows), max(highs), min(lefts), min(rights), frozenset().union(*heavy), all(is_whole))


def _added(one: Span, other: Span) -> Span:
    return _joined([one, other])._replace(low=one.low + other.low, high=one.high + other.high).within()


def _negated(span: Span) -> Span:
    return span._replace(low=-span.high, high=-span.low, left=span.right, right=span.left)


def _most(spans: list[Span]) -> Span:
    return _joined(spans)._replace(low=max(each.low for each in spans), left=max(each.left for each in spans))


def _least(spans: list[Span]) -> Span:
    return _negated(_most([_negated(each) for each in spans]))


def _multiplied(one: Span, other: Span) -> Span:
    """Independent factors have the moments of the heavier. For others, Hölder's inequality tells."""
    ends = [a * b if a and b else 0 for a in one[:2] for b in other[:2]]
    order = min(one.moments, other.moments)
    if order and one.heavy & other.heavy:
        order = 1 / (1 / one.moments + 1 / other.moments)
    return Span(min(ends), max(ends), order, order, one.heavy | other.heavy, one.is_whole and other.is_whole).within()


def _reciprocal(span: Span) -> Span:
    if span.low < 0 <= span.high or span.high == 0:
        return Span()
    return Span(1 / span.high, 1 / span.low if span.low else math.inf)


def _power(base: Span, exponent: Span) -> Span:
    order = base.moments / exponent.high if exponent.high > 0 and base.heavy else math.inf
    order = 0 if exponent.heavy else order
    span = Span(left=order, right=order, heavy=base.heavy | exponent.heavy)
    if exponent.low == exponent.high and exponent.low % 2 == 0:
        base = _most([base, _negated(base)]).within(low=0)
    if base.low < 0:
        return span
    ends = np.float_power.outer(base[:2], exponent[:2])
    return span.within(ends.min(), ends.max())


def _rising(op: str, span: Span) -> Span:
    low, high = _RISING[op](np.array(span[:2], float)).tolist()
    right = {"exp": 0 if span.right < math.inf else math.inf, "log": math.inf, "sqrt": 2 * span.right}.get(
        op, span.right
    )
    return Span(low, high, math.inf if op == "log" else span.left, right, span.heavy, op in ("floor", "round")).within()
