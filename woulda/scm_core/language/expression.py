"""The tree that every equation becomes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from woulda.errors import WouldaError
from woulda.scm_core.language.families import FAMILIES

TABLE_LEVELS = 30  # the most that a list nests. With its batch and an outcome, NumPy can still broadcast it.

DISCRETE = ("bernoulli", "categorical", "gumbel_max")
DISTRIBUTIONS = (*DISCRETE, "uniform", "normal", *FAMILIES)
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")

Equation: TypeAlias = str | float | Callable[..., object]  # as a user writes it


class Site(NamedTuple):
    """The address of one call of a distribution, and the shape that it asks for."""

    name: str
    shape: tuple[int, ...] = ()


class Function(NamedTuple):
    """A Python equation: its parameters that take variables, in the order of the node's `args`, and its constants."""

    code: Callable[..., Any]
    parameters: tuple[str, ...]
    constants: Mapping[str, Any]


class Expr:
    """An operation on `args`, which never changes. It reads the variables `names`, in order of first use.

    `op` is an operator or function of the language, or one of these:

    | op | args | value |
    |---|---|---|
    | constant | | an array whose first axis, the batch, has length 1 |
    | name | | a variable, `prev(V)` or `t` |
    | list | the items | |
    | index | the table, then its indices | |
    | if | test, then, otherwise | |
    | position | a labelled expression | its labels, in order |
    | listed | a variable's whole equation | its values, which the result must be among |
    | python | the parents | a `Function` |
    | guard | a value, and 0 or the number of a fault | the faults' messages |
    | quantile | a standard normal draw, then a law's shapes | the name of a continuous family |
    | parameter | a value that must be in its domain | the names of a law and of its parameter, and the `Domain` |
    | a distribution | its parameters | a `Site` |
    """

    __slots__ = ("args", "names", "op", "value")

    def __init__(self, op: str, args: tuple["Expr", ...] = (), value: Any = None) -> None:
        self.op = op
        self.args = args
        self.value = value
        self.names: tuple[str, ...]
        if len(args) > 1:
            self.names = tuple({name: None for arg in args for name in arg.names})
        elif args:
            self.names = args[0].names
        else:
            self.names = (value,) if op == "name" else ()

    @property
    def sites(self) -> frozenset[str]:
        """The sites of its draws."""
        return frozenset(part.value.name for part in self.walk() if part.op in DISTRIBUTIONS)

    def walk(self) -> Iterator["Expr"]:
        """Itself and every part of it."""
        waiting = [self]
        while waiting:
            part = waiting.pop()
            yield part
            waiting += part.args[::-1]

    def over(self, *args: "Expr") -> "Expr":
        """The same operation on other arguments."""
        return Expr(self.op, args, self.value)

    def rewrite(self, rule: Callable[["Expr"], "Expr"]) -> "Expr":
        """Apply `rule` to every part, from the leaves up."""
        args = tuple([arg.rewrite(rule) for arg in self.args])
        return rule(self if args == self.args else self.over(*args))

    def substitute(self, replacements: Mapping[str, "Expr"]) -> "Expr":
        """Put expressions in the place of names. Draws keep their sites, and so their noise."""
        if not any(name in replacements for name in self.names):
            return self
        return self.rewrite(lambda part: replacements.get(part.value, part) if part.op == "name" else part)


def variable(name: str) -> Expr:
    """The value of a variable."""
    return Expr("name", value=name)


def lookup(table: Any, *indices: Expr) -> Expr:
    """`table[i][j]...`, for a constant table."""
    return Expr("index", (constant(table), *indices))


def written_out(expr: Expr) -> Expr:
    """`sum` or `dot` as `+` and `*`, if its lists are spelled out or constant. For `dot`, they must hold numbers."""
    lists = [_items(arg) for arg in expr.args] if expr.op in ("sum", "dot") else []
    if len({len(items) for items in lists}) != 1 or not lists[0]:
        return expr
    terms = lists[0] if expr.op == "sum" else [Expr("*", pair) for pair in zip(*lists, strict=True)]
    return Expr("+", (*terms, constant(0)) if len(terms) == 1 else tuple(terms))


def _items(expr: Expr) -> list[Expr]:
    if expr.op == "constant" and expr.value.ndim == 2:
        return [constant(item) for item in expr.value[0]]
    return list(expr.args) if expr.op == "list" else []


def constant(value: Any) -> Expr:
    """A number, a label, or a rectangular table of either."""
    try:
        array = np.array(value)
    except ValueError:
        raise WouldaError("its rows differ in length, or nest too deeply. Make it a rectangular table.") from None
    if array.dtype.kind not in "biufU" or (array.dtype.kind in "uf" and not (np.abs(array) < np.inf).all()):
        raise WouldaError(f"{value!r:.60} is not made of finite numbers or labels. Remove any NaN or huge number.")
    if array.dtype.kind == "U" and not all(isinstance(item, str) for item in np.array(value, dtype=object).ravel()):
        raise WouldaError(f"{value!r:.60} mixes numbers and labels. Use one kind.")
    if array.size == 0 or array.ndim > TABLE_LEVELS:
        raise WouldaError(f"a table needs at least one item, and at most {TABLE_LEVELS} levels of nesting.")
    if array.dtype.kind in "bi" or (array.dtype.kind == "u" and array.max() < 2**63):
        array = array.astype(np.int64, copy=False)
    elif array.dtype.kind != "U":
        array = array.astype(float, copy=False)
    table = array[None]
    table.flags.writeable = False
    return Expr("constant", value=table)


def previous(name: str) -> str:
    """The name under which a variable is read one step later."""
    return f"prev({name})"


def current(name: str) -> str:
    """V for `prev(V)`, and any other name as it is."""
    return name.removeprefix("prev(")[:-1] if name.startswith("prev(") else name
