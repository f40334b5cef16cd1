"""Equations rewritten so that the reward's mean needs no sampling of continuous noise.

Noise that only adds to a reward is replaced by its mean, a threshold such as `uniform(0, 1) < p` by `bernoulli(p)`, and
any other Poisson draw by a table.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.intervened import IntervenedModel
from woulda.errors import WouldaError
from woulda.scm_core.finite.elimination import refuse_reachable_faults
from woulda.scm_core.finite.means import checked, shape_of
from woulda.scm_core.finite.means import mean_system as mean_system
from woulda.scm_core.finite.network import MEAN, Network
from woulda.scm_core.language.expression import DISTRIBUTIONS, Expr, Function, constant, previous
from woulda.scm_core.language.families import CONTINUOUS, COUNTS
from woulda.scm_core.spans import Span, Spans, has_heavy_draw
from woulda.scm_core.system import System

_CARRIED_STEPS = 8  # over which a heavy tail is followed from one variable that lasts to another


def mean_network(model: IntervenedModel) -> tuple[Network, str]:
    """A network, and the name of a variable that has the reward's mean given any of the variables with tables.

    The network covers that variable if all continuous noise adds to the reward, or is only compared with a threshold.
    """
    roles = model.roles
    network = model.network
    reward = roles.reward
    if network.covers([reward]) and not model.system.families & COUNTS.keys():
        return network, reward
    if reward_moments(model) <= 1:
        return network, reward
    named = {reward, *roles.observe, *model.feedback, *filter(None, [model.intent, roles.terminal])}
    system = thresholds_as_bernoullis(model.system, named, model.probe)
    inputs = {name: node.values for name, node in network.nodes.items() if node.kind == "input"}

    def tables(known: set[str], all_counts: bool) -> Network:
        averaged = mean_system(system, reward, known, model.probe)
        found = Network(averaged, inputs, averaged.probe(model.probe, lenient=True), all_counts=all_counts)
        if model.system.families and not model.scm.sequential:
            refuse_reachable_faults(found)
        return found

    found = tables(set(network.values), all_counts=False)
    finite = [name for name in network.values if name in system.equations]
    if system.families & COUNTS.keys() and not found.covers([reward + MEAN, *finite]):
        counted = Network(system, inputs, system.probe(model.probe, lenient=True), all_counts=True).values
        causes = system.ancestors([*finite, *model.feedback])
        with contextlib.suppress(WouldaError):  # The fault may lie too far out to be met.
            found = tables({*network.values, *(name for name in causes if name in counted)}, all_counts=True)
    return found, reward + MEAN


def reward_moments(model: IntervenedModel) -> float:
    """The order from which heavy tails may make the reward's moments infinite."""
    if not (has_heavy_draw(model.system) or has_heavy_draw(model.start)):
        return math.inf
    return _spans(model, model.system).of_name[model.roles.reward].moments


def heavy_tail(model: IntervenedModel) -> str:
    """Why heavy tails leave a problem no optima, if they do: the reward has no mean, or estimates have no variance."""
    reward = model.roles.reward
    order = reward_moments(model)
    if order <= 1:
        return "Its reward may have no mean, since a pareto or student_t draw has too heavy a tail. Clip the reward."
    if order <= 2:
        seen = [*model.observations.shapes, *(stage.intent for stage in model.stages if stage.intent)]
        averaged = mean_system(
            model.system, reward, {*model.network.values, *model.system.ancestors(seen)}, model.probe
        )
        if _spans(model, averaged).of_name[reward + MEAN].moments <= 2:
            return "Its reward's mean has no closed form, and a heavy tail leaves estimates of it no standard error."
    return ""


def _spans(model: IntervenedModel, system: System) -> Spans:
    """Of a variant of the model's step, under any action. What lasts keeps only its tails."""
    bounded = [stage for stage in model.stages if stage.arms.bounds is not None]
    inputs = {stage.arm: Span.of(np.asarray(stage.arms.bounds)) for stage in bounded}
    spans = Spans(model.start)
    for _ in range(1 + min(len(model.scm.carried), _CARRIED_STEPS)):
        for name in model.scm.carried:
            before, now = inputs.get(previous(name), Span()), spans.of_name[name]
            inputs[previous(name)] = Span(
                left=min(before.left, now.left), right=min(before.right, now.right), heavy=frozenset([name])
            ).within()
        spans = Spans(system, model.network.values, inputs)
    return spans


class _Affine(NamedTuple):
    """`centre + scale * z`, where z is standard normal or uniform on (-1/2, 1/2), as the `draw` is.

    For a draw from a family, z has that law, with no location or scale.
    """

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
    spans = Spans(System({}, {}))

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
        if expr.op in ("normal", "uniform", *CONTINUOUS):
            if expr.value.shape or readers[expr.value.name] > 1 or any(arg.sites for arg in args):
                return None
            if expr.op in CONTINUOUS:
                draw = expr.over(*checked(expr, spans).values())
                centre, scale, _ = CONTINUOUS[expr.op].parts(draw.args)
                return _Affine(draw, centre or constant(0), scale or constant(1))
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
    shapes = CONTINUOUS[value.draw.op].parts(value.draw.args)[2] if value.draw.op in CONTINUOUS else []
    names = ("centre", "scale", *(f"shape_{place}" for place in range(len(shapes))))
    return Expr("python", (value.centre, value.scale, *shapes), Function(_above_zero, names, constants))


def _above_zero(centre: Array, scale: Array, law: str, strictly: bool, **shapes: Array) -> Array:
    from scipy.special import ndtr

    standard = centre / np.where(scale == 0, 1, np.abs(scale))
    if law in CONTINUOUS:
        family, given = CONTINUOUS[law], list(shapes.values())
        edge = np.clip(-standard * np.sign(scale), *family.support)
        probability = np.where(scale > 0, family.above(edge, *given), family.below(edge, *given))
        is_fixed = family.is_fixed(*given)
        centre = np.where(is_fixed, centre + scale * family.quantile(np.zeros(1), *given), centre)
        scale = np.where(is_fixed, 0, scale)
    else:
        probability = ndtr(standard) if law == "normal" else np.clip(0.5 + standard, 0, 1)
    return np.where(scale != 0, probability, centre > 0 if strictly else centre >= 0)
