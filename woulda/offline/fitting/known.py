"""Equations that the user knows: whether they keep to the graph, and how well they match the rows."""

import logging
import math
from collections.abc import Mapping

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError, listing, suggest
from woulda.offline.fitting.variables import FittedVariable
from woulda.scm_core.fitted import Form
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import Expr, current
from woulda.scm_core.language.parser import parse
from woulda.scm_core.noise import AddressedNoise
from woulda.scm_core.system import blame

_ROWS = 20_000  # that check an equation
_CLOSE = 0.01  # as a share of the variable's spread, or of the rows
_STANDARD_ERRORS = 4

_logger = logging.getLogger("woulda")


def known_equations(known: Mapping[str, str | float] | None, graph: Graph) -> dict[str, str]:
    """Their text, if each reads only its variable's parents."""
    if not isinstance(known, Mapping | None):
        raise WouldaError(f"known must give each variable its equation, as in {{'y': '2 * x'}}, not {known!r:.60}.")
    found = {}
    for name, source in (known or {}).items():
        if name not in graph.nodes or current(name) != name:
            raise WouldaError(f"The graph has no variable {name!r} to know. {suggest(name, graph.nodes)}")
        if not isinstance(source, str | int | float):
            raise WouldaError(f"The known equation of {name!r} is {source!r:.60}. Write it as an expression, in text.")
        found[name] = str(source)
        with blame(name):
            reads = parse(found[name]).names
        if others := [other for other in reads if other not in graph.parents(name)]:
            raise WouldaError(
                f"The known equation of {name!r} reads {listing(others)}, but the graph has no such parent of it. "
                f"Correct the name, or add the edge `{others[0]} -> {name}`."
            )
        if graph.spouses(name):
            raise WouldaError(f"{name!r} has a hidden cause, which a known equation cannot read. Remove one of them.")
    return found


def checked(child: FittedVariable, equation: Expr, parents: list[FittedVariable]) -> Form:
    """A known equation's score, with a warning if the rows contradict it."""
    rows = np.s_[:: math.ceil(len(child.data) / _ROWS)]
    logged = _as_logged(child[rows])
    values = {parent.name: _as_logged(parent[rows]) for parent in parents}
    address = np.tile(np.arange(len(logged), dtype=np.int32), (3, 1))
    with blame(child.name):
        first, second = (
            Evaluator(values, len(logged), AddressedNoise(seed, "known", address)).result(equation) for seed in (0, 1)
        )
    if child.labelled != (first.dtype.kind == "U") or first.ndim > 1:
        raise WouldaError(f"The known equation of {child.name!r} gives {first[0].tolist()!r:.60}, unlike its column.")
    if child.labelled:
        errors, scores = (first != logged).astype(float) - (first != second), {}
        wrong = errors != 0
    else:
        errors = logged - first
        wrong = np.abs(errors) > _CLOSE * logged.std() + 1e-9 * np.abs(logged)
        scores = {"known": round(1 - float(np.mean(errors * (logged - second)) / (logged.var() or 1.0)), 4)}
    if not equation.sites and wrong.mean() > _CLOSE:
        _logger.warning("The known equation of %r is wrong in %.0f%% of the rows.", child.name, 100 * wrong.mean())
    elif equation.sites and abs(errors.mean()) > _STANDARD_ERRORS * errors.std() / math.sqrt(len(errors)):
        _logger.warning("The known equation of %r is off by %.3g on average.", child.name, -errors.mean())
    return Form(chosen="known", scores=scores)


def _as_logged(variable: FittedVariable) -> Array:
    return variable.data if variable.values is None else variable.values[variable.data]
