"""Thresholds on continuous noise as coins: `uniform(0, 1) < p` is `bernoulli(p)`, whose mean needs no sampling."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import DISTRIBUTIONS, Expr, Function, constant
from woulda.scm_core.system import PROBE_ROWS, System, probe_noise


class _Affine(NamedTuple):
    """`centre + scale * z`, where z is standard normal or uniform on (-1/2, 1/2), as the `draw` is."""

    draw: Expr
    centre: Expr
    scale: Expr


def thresholds_as_coins(system: System, kept: Collection[str], probe: Mapping[str, Array]) -> System:
    """`system`, with a `bernoulli` for each comparison that is linear in a continuous draw which nothing else reads.

    The variables that only handed such a draw on are gone, but never those in `kept`. The rest keep their joint law.
    """
    equations = dict(system.equations)
    readers = count_uses(system)
    absorbed: set[str] = set()

    def affine(expr: Expr, passed: list[str]) -> _Affine | None:
        args = expr.args
        if expr.op == "name":
            name = expr.value
            if name not in equations or name in kept or name in system.declared or readers[name] > 1:
                return None
            if found := affine(equations[name], passed):
                passed.append(name)
            return found
        if expr.op in ("normal", "uniform"):
            if expr.value.shape or readers[expr.value.name] > 1 or any(arg.sites for arg in args):
                return None
            if expr.op == "normal":
                return _Affine(expr, *args)
            return _Affine(expr, Expr("/", (Expr("+", args), constant(2))), _difference(args[1], args[0]))
        for place in _linear_places(expr):
            if found := affine(args[place], passed):
                before, after = args[:place], args[place + 1 :]
                scale = found.scale if expr.op == "+" else expr.over(*before, found.scale, *after)
                return _Affine(found.draw, expr.over(*before, found.centre, *after), scale)
        return None

    def as_coin(expr: Expr) -> Expr:
        if expr.op not in ("<", "<=", ">", ">="):
            return expr
        larger, smaller = expr.args if expr.op in (">", ">=") else expr.args[::-1]
        passed: list[str] = []
        found = affine(_difference(larger, smaller), passed)
        if found is None or shape_of(expr, probe):
            return expr
        absorbed.update(passed)
        return Expr("bernoulli", (_chance_above_zero(found, strictly=expr.op in ("<", ">")),), found.draw.value)

    for name in equations:
        equations[name] = equations[name].rewrite(as_coin)
    if equations == system.equations:
        return system
    return System({name: expr for name, expr in equations.items() if name not in absorbed}, system.declared)


def count_uses(system: System) -> Counter[str]:
    """How often each variable is read, and each site drawn: `a < draw < b` holds one draw twice."""
    uses: Counter[str] = Counter()
    for expr in system.equations.values():
        for part in expr.walk():
            if part.op == "name":
                uses[part.value] += 1
            elif part.op in DISTRIBUTIONS:
                uses[part.value.name] += 1
    return uses


def shape_of(expr: Expr, probe: Mapping[str, Array]) -> tuple[int, ...]:
    """The shape of an expression's value in one row."""
    return Evaluator(probe, PROBE_ROWS, probe_noise, lenient=True).unchecked(expr).shape[1:]


def _linear_places(expr: Expr) -> range:
    """The arguments in which an expression is linear, where the others can be written twice without drawing twice."""
    if expr.op in ("+", "neg"):
        return range(len(expr.args))
    if expr.op == "*" and sum(bool(arg.sites) for arg in expr.args) <= 1:
        drawing = [place for place, arg in enumerate(expr.args) if arg.sites]
        return range(drawing[0], drawing[0] + 1) if drawing else range(len(expr.args))
    if expr.op == "/" and not expr.args[1].sites:
        return range(1)
    return range(0)


def _difference(left: Expr, right: Expr) -> Expr:
    return Expr("+", (left, Expr("neg", (right,))))


def _chance_above_zero(value: _Affine, strictly: bool) -> Expr:
    """A Python equation, since the language has no normal distribution function and would read `centre` twice."""
    constants = {"law": value.draw.op, "strictly": strictly}
    return Expr("python", (value.centre, value.scale), Function(_above_zero, ("centre", "scale"), constants))


def _above_zero(centre: Array, scale: Array, law: str, strictly: bool) -> Array:
    from scipy.special import ndtr

    standard = centre / np.where(scale == 0, 1, np.abs(scale))
    chance = ndtr(standard) if law == "normal" else np.clip(0.5 + standard, 0, 1)
    return np.where(scale != 0, chance, centre > 0 if strictly else centre >= 0)
