"""From what a user wrote to a `System`: names are checked, constants put in, and listed values applied."""

import numbers
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError, suggest
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import DISCRETE, DISTRIBUTIONS, Equation, Expr, constant, current, lookup
from woulda.scm_core.language.labels import is_text, order_labels
from woulda.scm_core.language.parser import from_function, parse
from woulda.scm_core.system import PROBE_ROWS, System, blame, probe_noise

MAX_VARIABLES = 100_000
BEFORE_DO = "_before_do"  # ends the name under which a shifted variable's own equation lives on


def bind(
    sources: Mapping[str, Equation],
    constants: Mapping[str, Expr],
    declared: Mapping[str, Array],
    inputs: Collection[str] = (),
    site_prefix: str = "",
) -> System:
    """The system of these equations, which may read each other, `constants` and `inputs`."""
    if len(sources) > MAX_VARIABLES:
        raise WouldaError(f"The model has {len(sources):,} variables, past the limit of {MAX_VARIABLES:,}.")
    fixed = {name: _plain(expr.value[0]) for name, expr in constants.items() if expr.op == "constant"}
    # The equation that lives on takes its noise along, and the shift gets new noise.
    moved = {name: name + BEFORE_DO for name in sources if name + BEFORE_DO in sources and BEFORE_DO not in name}
    owners, equations = moved | {new: old for old, new in moved.items()}, {}
    for name, source in sources.items():
        with blame(name):
            expr = read_equation(source, site_prefix + owners.get(name, name), fixed)
            for parent in expr.names:
                if parent not in sources and parent not in constants and parent not in inputs:
                    raise WouldaError(_unknown(parent, sources, constants))
            equations[name] = simplify(expr.substitute(constants), declared)
    listed = {name: declared[name] for name in sources if name in declared}
    if listed:
        equations |= {name: by_position(equations[name], values) for name, values in listed.items()}
    return System(equations, listed)


def simplify(expr: Expr, declared: Mapping[str, Array]) -> Expr:
    """`expr` with its constant parts computed, and its labelled variables ordered as `declared`."""

    def rule(part: Expr) -> Expr:
        if part.args and part.op not in (*DISTRIBUTIONS, "python") and all(arg.op == "constant" for arg in part.args):
            evaluator = Evaluator({}, 1, lenient=True)
            value = evaluator.result(part)
            unchosen_labels = part.op == "if" and is_text(value)  # They stay among the variable's values.
            return part if evaluator.faults or unchosen_labels else constant(value[0])
        return order_labels(part, declared)

    return expr.rewrite(rule)


def check_name(name: object, place: str) -> None:
    """Refuse a name that an expression could not refer to."""
    usable = isinstance(name, str) and name.strip() and name.isprintable() and current(name) == name
    if not usable or any(mark in str(name) for mark in "@#`"):
        raise WouldaError(f"{place}: {name!r} cannot be a name. Use letters, digits and underscores.")
    if not unicodedata.is_normalized("NFC", str(name)):
        raise WouldaError(f"{place}: {name!a} has an accent as a character of its own. Type the name again.")


def read_constant(name: str, value: object) -> Expr:
    """One entry of `[constants]`."""
    check_name(name, "[constants]")
    try:
        return constant(value)
    except WouldaError as error:
        raise WouldaError(f"In the constant {name}: {error}") from None


def read_values(name: str, listed: Sequence[Any] | Array) -> Array:
    """One entry of `[values]`."""
    try:
        values: Array = constant(listed).value[0]
    except WouldaError as error:
        raise WouldaError(f"In the values of {name}: {error}") from None
    if np.ndim(values) != 1 or len(np.unique(values)) < len(values):
        raise WouldaError(f"The values of {name} must be a flat list with no repeats, not {listed!r:.60}.")
    return values


def read_equation(source: Equation, owner: str, constants: Mapping[str, Any]) -> Expr:
    """One equation, whose draws get the sites of `owner`."""
    if isinstance(source, str):
        return parse(source, owner)
    if isinstance(source, numbers.Real | np.bool_):
        return constant(source)
    if callable(source):
        return from_function(source, constants)
    raise WouldaError(f"{source!r:.60} is not an equation. Write an expression in quotes, or pass a function.")


def _plain(value: Array) -> Any:
    return value if np.ndim(value) else value.item()


def _unknown(name: str, sources: Collection[str], constants: Collection[str]) -> str:
    if name != current(name) and current(name) in sources:
        return f"{name} has no value at the first step. Give {current(name)} an equation under [initial]."
    return f"unknown name {current(name)!r}. {suggest(current(name), [*sources, *constants])} A label goes in quotes."


def by_position(expr: Expr, values: Array) -> Expr:
    """Let a draw that gives a variable its value choose among the listed values, if it has as many outcomes."""
    if expr.op == "if":
        return expr.over(expr.args[0], *(by_position(branch, values) for branch in expr.args[1:]))
    if expr.op not in DISCRETE or (expr.op == "bernoulli" and set(values.tolist()) == {0, 1}):
        return expr
    outcomes = 2 if expr.op == "bernoulli" else _width(expr.args[0])
    return lookup(values, expr) if outcomes in (len(values), None) else expr


def _width(probabilities: Expr) -> int | None:
    """The length of a list of probabilities, where the expression alone shows it."""
    if not probabilities.names:
        return int(Evaluator({}, PROBE_ROWS, probe_noise, lenient=True).result(probabilities).shape[-1])
    if probabilities.op in ("index", "if"):
        return _width(probabilities.args[probabilities.op == "if"])
    if probabilities.op == "list":
        return len(probabilities.args) if probabilities.args[0].op != "list" else _width(probabilities.args[0])
    return None
