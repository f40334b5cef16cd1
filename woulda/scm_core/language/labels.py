"""What a variable's list of values means in expressions: their order, and which of them exist."""

from collections.abc import Mapping

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError, suggest
from woulda.scm_core.language.expression import COMPARISONS, Expr, current


def is_text(array: Array) -> bool:
    """Whether an array holds labels, not numbers."""
    return array.dtype.kind == "U"


def positions(values: Array, found: object) -> Array:
    """Where each item of `found` stands in `values`, or -1. A number may be off by rounding.

    >>> positions(np.array([5, 0.3]), [0.1 + 0.2, 5, 7]).tolist()
    [1, 0, -1]
    """
    items = np.asarray(found)
    if is_text(items) != is_text(values) or items.dtype.kind == "O":
        return np.full(items.shape, -1)
    if values.dtype.kind == items.dtype.kind == "i" and np.array_equal(values, np.arange(len(values))):
        return np.where((items >= 0) & (items < len(values)), items, np.intp(-1))
    order = np.argsort(values)
    if "f" not in (values.dtype.kind, items.dtype.kind):
        nearest = order[np.searchsorted(values[order][:-1], items)]
        return np.where(values[nearest] == items, nearest, -1)
    ranked = values[order]
    above = np.searchsorted(ranked[:-1], items)
    nearest = order[np.where(np.abs(ranked[above - 1] - items) < np.abs(ranked[above] - items), above - 1, above)]
    return np.where(np.abs(values[nearest] - items) <= 1e-12 + 1e-9 * np.abs(values[nearest]), nearest, -1)


def position(name: str, values: Array, value: object) -> int:
    """Where a value that a user gave stands among a variable's values."""
    found = positions(values, value)
    if found.shape or found < 0:
        raise WouldaError(f"{value!r:.60} is not a value of {name}. {suggest(value, values.tolist())}")
    return int(found)


def index_of(text: str, values: Array) -> str:
    """An expression for the position of `text` among its values. A label indexes a table by itself.

    >>> index_of("dose", np.array([5, 10, 20]))
    '(dose > 7.5) + (dose > 15.0)'
    """
    if is_text(values) or np.array_equal(values, np.arange(len(values))):
        return text
    edges = (values[1:] + values[:-1]) / 2
    if np.array_equal(np.searchsorted(edges.round(9), values), np.arange(len(values))):
        edges = edges.round(9)  # easier to read, and they still part the values
    return " + ".join(f"({text} > {edge!r})" for edge in edges.tolist()) or "0"


def written_labels(expr: Expr) -> list[str]:
    """The labels that an expression spells out as its results, whether or not it can reach them."""
    if expr.op == "constant":
        return list(expr.value.ravel().tolist()) if is_text(expr.value) else []
    if expr.op == "if":
        return [label for branch in expr.args[1:] for label in written_labels(branch)]
    return []


def check_labels(expr: Expr, values: Mapping[str, Array]) -> None:
    """Refuse a comparison of a labelled variable with a label that it does not have."""
    if expr.op in COMPARISONS:
        for one, other in (expr.args, expr.args[::-1]):
            if one.op == "name" and one.value in values and other.op == "constant" and is_text(values[one.value]):
                for label in other.value.ravel().tolist():
                    position(one.value, values[one.value], label)


def order_labels(expr: Expr, declared: Mapping[str, Array]) -> Expr:
    """Let a labelled variable index a table, and compare by `<`, through the order in which its labels are listed."""

    def labels(part: Expr) -> Array | None:
        values = declared.get(current(part.value)) if part.op == "name" else None
        return values if values is not None and is_text(values) else None

    def ranked(part: Expr, values: Array | None) -> Expr:
        return part if values is None else Expr("position", (part,), values)

    if expr.op == "index":
        return expr.over(expr.args[0], *(ranked(index, labels(index)) for index in expr.args[1:]))
    if expr.op in ("<", "<=", ">", ">="):
        shared = next((values for values in map(labels, expr.args) if values is not None), None)
        return expr.over(*(ranked(side, shared) for side in expr.args))
    return expr
