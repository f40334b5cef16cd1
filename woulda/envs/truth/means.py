"""Equations rewritten so that the reward's mean needs no sampling of continuous noise.

Noise that only adds to a reward is replaced by its mean, and a threshold such as `uniform(0, 1) < p` by `bernoulli(p)`.
So are the two ways in which a fitted model keeps a column's shape: noise that is linear in pieces of a standard normal
variable, and a count that is drawn from one of two tables.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from itertools import pairwise
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.intervened import IntervenedModel
from woulda.scm_core.finite.network import MEAN, Network
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import DISCRETE, DISTRIBUTIONS, Expr, Function, constant, variable
from woulda.scm_core.system import PROBE_ROWS, System, probe_noise


def mean_network(model: IntervenedModel) -> tuple[Network, str]:
    """A network, and the name of a variable that has the reward's mean given any of the variables with tables.

    The network covers that variable if all continuous noise adds to the reward, or is only compared with a threshold.
    """
    roles = model.roles
    network = model.network
    reward = roles.reward
    if network.covers([reward]):
        return network, reward
    named = {reward, *roles.observe, *model.feedback, *filter(None, [model.intent, roles.terminal])}
    system = mean_system(thresholds_as_bernoullis(model.system, named, model.probe), reward, set(network.values))
    inputs = {name: node.values for name, node in network.nodes.items() if node.kind == "input"}
    return Network(system, inputs, system.probe(model.probe, lenient=True)), reward + MEAN


def mean_system(system: System, reward: str, known: set[str]) -> System:
    """`system`, plus `REWARD@mean`: the reward with its linear noise averaged out, given the `known` variables."""
    unknown = [name for name in system.ancestors([reward]) if name not in known or name == reward]
    averaged: set[str] = set()  # What is a function of the known, such as the action, is as good as known.
    for name in unknown:
        expr = system.equations[name]
        if name not in known and (expr.sites or not averaged.isdisjoint(expr.names)):
            averaged.add(name)
    means: dict[str, Expr] = {}  # of the variables in which some noise can be averaged out

    def is_known(expr: Expr) -> bool:
        return not any(part.op in ("normal", "uniform") for part in expr.walk()) and averaged.isdisjoint(expr.names)

    def mean(expr: Expr) -> Expr:
        args = expr.args
        if expr.op == "name":
            return variable(expr.value + MEAN) if expr.value in averaged and expr.value + MEAN in means else expr
        if expr.op in DISTRIBUTIONS and expr.value.shape:
            return expr
        if expr.op in ("normal", "bernoulli"):
            return mean(args[0])
        if expr.op == "uniform":
            return Expr("/", (Expr("+", (mean(args[0]), mean(args[1]))), constant(2)))
        if expr.op in ("+", "neg", "list") or (expr.op == "*" and sum(not is_known(arg) for arg in args) <= 1):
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
        found = mean(system.equations[name])
        if found is not system.equations[name] or name == reward:
            means[name + MEAN] = found
    return System(system.equations | means, system.declared)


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


class _Affine(NamedTuple):
    """`centre + scale * z`, where z is standard normal or uniform on (-1/2, 1/2), as the `draw` is."""

    draw: Expr
    centre: Expr
    scale: Expr


def thresholds_as_bernoullis(system: System, kept: Collection[str], probe: Mapping[str, Array]) -> System:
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
            found = affine(equations[name], passed)
            if found:
                passed.append(name)
            return found
        if expr.op in ("normal", "uniform"):
            if expr.value.shape or readers[expr.value.name] > 1 or any(arg.sites for arg in args):
                return None
            if expr.op == "normal":
                return _Affine(expr, centre=args[0], scale=args[1])
            low, high = args
            return _Affine(expr, centre=Expr("/", (Expr("+", args), constant(2))), scale=_difference(high, low))
        for place in _linear_places(expr):
            found = affine(args[place], passed)
            if found:
                before = args[:place]
                after = args[place + 1 :]
                scale = found.scale if expr.op == "+" else expr.over(*before, found.scale, *after)
                return _Affine(found.draw, expr.over(*before, found.centre, *after), scale)
        return None

    def as_bernoulli(expr: Expr) -> Expr:
        if expr.op not in ("<", "<=", ">", ">="):
            return expr
        larger, smaller = expr.args if expr.op in (">", ">=") else expr.args[::-1]
        passed: list[str] = []
        found = affine(_difference(larger, smaller), passed)
        if found is None or shape_of(expr, probe):
            return expr
        absorbed.update(passed)
        return Expr("bernoulli", (_probability_above_zero(found, strictly=expr.op in ("<", ">")),), found.draw.value)

    for name in equations:
        equations[name] = equations[name].rewrite(as_bernoulli)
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


def _linear_places(expr: Expr) -> list[int]:
    """The arguments in which an expression is linear, where the others can be written twice without drawing twice."""
    places = list(range(len(expr.args)))
    drawing = [place for place in places if expr.args[place].sites]
    if expr.op in ("+", "neg"):
        return places
    if expr.op == "*" and len(drawing) <= 1:
        return drawing or places
    if expr.op == "/" and not expr.args[1].sites:
        return [0]
    return []


def _difference(left: Expr, right: Expr) -> Expr:
    return Expr("+", (left, Expr("neg", (right,))))


def _probability_above_zero(value: _Affine, strictly: bool) -> Expr:
    """A Python equation, since the language has no normal distribution function and would read `centre` twice."""
    constants = {"law": value.draw.op, "strictly": strictly}
    return Expr("python", (value.centre, value.scale), Function(_above_zero, ("centre", "scale"), constants))


def _above_zero(centre: Array, scale: Array, law: str, strictly: bool) -> Array:
    from scipy.special import ndtr

    standard = centre / np.where(scale == 0, 1, np.abs(scale))
    probability = ndtr(standard) if law == "normal" else np.clip(0.5 + standard, 0, 1)
    return np.where(scale != 0, probability, centre > 0 if strictly else centre >= 0)
