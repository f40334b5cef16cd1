"""Discrete draws summed over instead of sampled, so that a probability of one in a million counts as exactly that."""

import math
from collections.abc import Mapping

from woulda._base.arrays import Array
from woulda.envs.truth.means import count_uses
from woulda.scm_core.finite.means import shape_of
from woulda.scm_core.language.expression import DISCRETE, Expr, Site, constant, variable
from woulda.scm_core.system import System

WEIGHTED = "@weighted"
_ALL_COMBINATIONS = 256  # of outcomes, where they leave nothing to sample
_SOME_COMBINATIONS = 8  # where each multiplies the cost of a sample


def enumerate_draws(system: System, name: str, probe: Mapping[str, Array]) -> tuple[System, dict[str, int]]:
    """A system in which some discrete draws take each outcome equally often, and how many outcomes each site has.

    Its variable `WEIGHTED` is `name` times the likelihood ratio. Over every combination of those outcomes, that has the
    mean of `name`. The draws nearest to `name` come first, since they add the most variance.
    """
    outcomes = _chosen_sites(system, probe)
    equations = {}
    ratios = []
    for each, expr in system.equations.items():
        equations[each], ratio = _made_uniform(expr, outcomes)
        ratios += ratio
    equations[WEIGHTED] = _product([variable(name), *ratios])
    return System(equations, system.declared), outcomes


def _chosen_sites(system: System, probe: Mapping[str, Array]) -> dict[str, int]:
    uses = count_uses(system)
    sites = set[str]()
    candidates: dict[str, int] = {}
    for expr in reversed(system.equations.values()):
        sites |= expr.sites
        for draw in expr.walk():
            if draw.op in DISCRETE and not draw.value.shape and uses[draw.value.name] == 1:
                shape = shape_of(draw.args[0], probe)
                if draw.op == "bernoulli" and not shape:
                    candidates[draw.value.name] = 2
                elif draw.op != "bernoulli" and len(shape) == 1:
                    candidates[draw.value.name] = shape[0]
    if len(candidates) == len(sites) and math.prod(candidates.values()) <= _ALL_COMBINATIONS:
        return candidates
    chosen: dict[str, int] = {}
    for site, count in candidates.items():
        if math.prod(chosen.values()) * count <= _SOME_COMBINATIONS:
            chosen[site] = count
    return chosen


def _made_uniform(expr: Expr, outcomes: Mapping[str, int]) -> tuple[Expr, list[Expr]]:
    """The expression with uniform draws, and the factors of its likelihood ratio. That of a branch not taken is 1."""
    if expr.sites.isdisjoint(outcomes):
        return expr, []
    args, ratios = zip(*(_made_uniform(arg, outcomes) for arg in expr.args), strict=True)
    rewritten = expr.over(*args)
    if expr.op == "if":
        return rewritten, [*ratios[0], Expr("if", (args[0], _product(ratios[1]), _product(ratios[2])))]
    if expr.op in ("and", "or"):
        factors = list(ratios[0])
        for place in range(1, len(args)):
            so_far = expr.over(*args[:place]) if place > 1 else args[0]
            reached = so_far if expr.op == "and" else Expr("not", (so_far,))
            factors.append(Expr("if", (reached, _product(ratios[place]), constant(1))))
        return rewritten, factors
    factors = [factor for ratio in ratios for factor in ratio]
    if expr.op not in DISCRETE or expr.value.name not in outcomes:
        return rewritten, factors
    count = outcomes[expr.value.name]
    site = Site(expr.value.name)
    probabilities = args[0]
    if expr.op == "bernoulli":
        outcome = Expr("bernoulli", (constant(0.5),), site)
        probability = Expr("if", (outcome, probabilities, Expr("+", (constant(1), Expr("neg", (probabilities,))))))
        possible = rewritten
    else:
        outcome = Expr("categorical", (constant([1 / count] * count),), site)
        probability = Expr("index", (probabilities, outcome))
        possible = Expr("categorical", (probabilities,), site)
    # An impossible outcome has no weight, but the equations that read it might fail, so a possible one stands in.
    value = Expr("if", (Expr(">", (probability, constant(0))), outcome, possible))
    return value, [*factors, Expr("*", (constant(count), probability))]


def _product(factors: list[Expr]) -> Expr:
    if not factors:
        return constant(1)
    return factors[0] if len(factors) == 1 else Expr("*", tuple(factors))
