"""Equations rewritten so that a variable's mean needs no sampling of the noise that it is linear in.

Such noise is replaced by its mean. So are the two ways in which a fitted model keeps a column's shape: noise that is
linear in pieces of a standard normal variable, and a count that is drawn from one of two tables.
"""

import math
from collections.abc import Mapping
from itertools import pairwise
from statistics import NormalDist

import numpy as np

from woulda._base.arrays import Array
from woulda.scm_core.finite.network import MEAN
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import DISCRETE, DISTRIBUTIONS, Expr, constant, variable
from woulda.scm_core.language.families import FAMILIES, PROBABILITY, REAL, SPREAD, Domain
from woulda.scm_core.language.parser import parse
from woulda.scm_core.spans import Spans
from woulda.scm_core.system import PROBE_ROWS, System, probe_noise

_UNLISTED = ("normal", "uniform", *FAMILIES)  # the draws whose outcomes are not summed over


def mean_system(system: System, reward: str, known: set[str], probe: Mapping[str, Array] | None = None) -> System:
    """`system`, plus `REWARD@mean`: the reward with its linear noise averaged out, given the `known` variables.

    The reward must have a mean. Beside the families of laws, a parameter that is out of its domain is still a fault.
    With no `probe`, a draw is taken to have the shape of its mean.
    """
    unknown = [name for name in system.ancestors([reward]) if name not in known or name == reward]
    averaged: set[str] = set()  # What is a function of the known, such as the action, is as good as known.
    for name in unknown:
        expr = system.equations[name]
        if name not in known and (expr.sites or not averaged.isdisjoint(expr.names)):
            averaged.add(name)
    means: dict[str, Expr] = {}  # of the variables in which some noise can be averaged out
    spans = Spans(system) if system.families else None
    behind: dict[str, frozenset[str]] = {}  # the sites behind each variable that is averaged

    def draws(expr: Expr) -> frozenset[str]:
        return expr.sites.union(*(behind.get(name, ()) for name in expr.names))

    def factorises(factors: tuple[Expr, ...]) -> bool:
        """Whether the mean of a product is that of their means. Beside the families, independence is looked for."""
        unknown = [factor for factor in factors if not is_known(factor)]
        if len(unknown) <= 1 or spans is None:
            return len(unknown) <= 1
        sites = [site for factor in unknown for site in draws(factor)]
        return len(sites) == len(set(sites))

    def is_known(expr: Expr) -> bool:
        return not any(part.op in _UNLISTED for part in expr.walk()) and averaged.isdisjoint(expr.names)

    def mean(expr: Expr) -> Expr:
        args = expr.args
        if expr.op == "name":
            return variable(expr.value + MEAN) if expr.value in averaged and expr.value + MEAN in means else expr
        if spans and expr.op in (*FAMILIES, "normal", "bernoulli"):
            return _shaped_as(expr, mean(_mean_of_draw(expr, spans)), probe)
        if expr.op in DISTRIBUTIONS and expr.value.shape:
            return expr
        if expr.op in ("normal", "bernoulli"):
            return _shaped_as(expr, mean(args[0]), probe)
        if expr.op == "uniform":
            return Expr("/", (Expr("+", (mean(args[0]), mean(args[1]))), constant(2)))
        if expr.op in ("+", "neg", "list", "sum") or (expr.op in ("*", "dot") and factorises(args)):
            return _over(expr, *map(mean, args))
        if expr.op == "//" and _is_rounded_at_random(expr):
            return mean(args[0].args[0])
        if expr.op == "index" and (line := _line_of_means(expr)):
            first, spacing, row = line
            return Expr("+", (constant(first), Expr("*", (constant(spacing), mean(row)))))
        if expr.op in ("/", "index") and all(map(is_known, args[1:])):
            return _over(expr, mean(args[0]), *args[1:])
        if expr.op == "if" and is_known(args[0]):
            return _over(expr, args[0], mean(args[1]), mean(args[2]))
        if expr.op == "if" and len(expr.names) == 1 and expr.names[0] in averaged:
            return _mean_of_pieces(expr, system.equations[expr.names[0]])
        return expr

    for name in unknown:
        if spans and name in averaged:
            behind[name] = draws(system.equations[name])
        found = mean(system.equations[name])
        if found is not system.equations[name] or name == reward:
            means[name + MEAN] = found
    return System(system.equations | means, system.declared)


def checked(draw: Expr, spans: Spans) -> dict[str, Expr]:
    """A draw's parameters by name. Each is checked as the draw would, unless it is sure to be in its domain."""
    plain: dict[str, Mapping[str, Domain]] = {"bernoulli": {"p": PROBABILITY}, "normal": {"mean": REAL, "sd": SPREAD}}
    domains = plain.get(draw.op) or FAMILIES[draw.op].parameters
    parameters = {}
    for arg, (name, domain) in zip(draw.args, domains.items(), strict=True):
        span = spans.of(arg)
        is_inside = domain.low <= max(span.low, REAL.low) and (span.high <= domain.high or domain.high > 1)
        is_inside &= span.is_whole or not domain.is_whole
        parameters[name] = arg if is_inside else Expr("parameter", (arg,), (draw.op, name, domain))
    return parameters


def _mean_of_draw(draw: Expr, spans: Spans) -> Expr:
    """Its mean given its parameters. One that only needs checking counts for 0."""
    parameters = checked(draw, spans)
    formula = parse(FAMILIES[draw.op].mean if draw.op in FAMILIES else next(iter(parameters)))
    unread = [each for name, each in parameters.items() if name not in formula.names and each.op == "parameter"]
    mean = formula.substitute(parameters)
    return Expr("+", (mean, Expr("*", (constant(0), *unread)))) if unread else mean


def _shaped_as(draw: Expr, mean: Expr, probe: Mapping[str, Array] | None) -> Expr:
    """A draw's mean, as a list where its `shape` or a spread makes the draw one."""
    shape = draw.value.shape if probe is None else shape_of(draw, probe)
    return Expr("+", (mean, constant(np.zeros(shape)))) if shape else mean


def shape_of(expr: Expr, probe: Mapping[str, Array]) -> tuple[int, ...]:
    """The shape of an expression's value in one row."""
    return Evaluator(probe, PROBE_ROWS, probe_noise, lenient=True).unchecked(expr).shape[1:]


def _mean_of_pieces(expr: Expr, law: Expr) -> Expr:
    """The mean of `line if Z < a else line if Z < b else line` for standard normal Z. Any other stays as it is."""
    is_standard = law.op == "normal" and not law.value.shape and [_number(arg) for arg in law.args] == [0, 1]
    if not is_standard or expr.sites:
        return expr
    edges = [-math.inf]
    lines = []
    rest = expr
    while rest.op == "if":
        test, line, rest = rest.args
        if test.op != "<" or test.args[0].op != "name" or not _number(test.args[1]) > edges[-1]:
            return expr
        edges.append(_number(test.args[1]))
        lines.append(line)
    lines.append(rest)
    if not all(map(_is_line, lines)):
        return expr
    normal = NormalDist()
    total = 0.0
    for line, (low, high) in zip(lines, pairwise([*edges, math.inf]), strict=True):
        at_zero, at_one = Evaluator({expr.names[0]: np.array([0.0, 1.0])}, 2).result(line)
        total += at_zero * (normal.cdf(high) - normal.cdf(low))
        total += (at_one - at_zero) * (normal.pdf(low) - normal.pdf(high))
    return constant(total)


def _is_rounded_at_random(expr: Expr) -> bool:
    """Whether it is `(x + uniform(0, 1)) // 1`, which has the mean of x."""
    total, divisor = expr.args[:2]
    if len(expr.args) > 2 or _number(divisor) != 1 or total.op != "+" or len(total.args) > 2:
        return False
    draw = total.args[1]
    return draw.op == "uniform" and not draw.value.shape and [_number(arg) for arg in draw.args] == [0, 1]


def _line_of_means(expr: Expr) -> tuple[float, float, Expr] | None:
    """For a listed value that is drawn by a row of a table whose means are evenly spaced: that line, and the row."""
    values, draw = expr.args[:2]
    if len(expr.args) > 2 or values.op != "constant" or draw.op not in DISCRETE[1:] or draw.value.shape:
        return None
    lookup = draw.args[0]
    if lookup.op != "index" or len(lookup.args) > 2 or lookup.args[0].op != "constant" or lookup.args[1].op != "//":
        return None
    table, listed = lookup.args[0].value[0], values.value[0]
    if listed.dtype.kind not in "if" or table.shape[1:] != listed.shape or len(table) < 2:
        return None
    means = table @ listed
    line = np.linspace(means[0], means[-1], len(means))
    is_even = np.allclose(means, line, rtol=0, atol=1e-7 * np.abs(listed).max())
    return (line[0], line[1] - line[0], lookup.args[1]) if is_even else None


def _number(expr: Expr) -> float:
    """A constant's value, or NaN if it is not one number."""
    is_number = expr.op == "constant" and expr.value.ndim == 1 and expr.value.dtype.kind in "if"
    return float(expr.value[0]) if is_number else math.nan


def _is_line(expr: Expr) -> bool:
    if expr.op in ("+", "neg") or (expr.op == "*" and sum(bool(arg.names) for arg in expr.args) <= 1):
        return all(map(_is_line, expr.args))
    return expr.op == "name" or not math.isnan(_number(expr))


def _over(expr: Expr, *args: Expr) -> Expr:
    return expr if args == expr.args else expr.over(*args)
