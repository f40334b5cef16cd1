"""Equations as users write them: from text or a Python function to an `Expr`, and under other names.

Text is checked against a white list, and never run.
"""

import ast
import functools
import inspect
import itertools
import keyword
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from woulda._base.limits import MAX_NESTING, MAX_OBJECTS
from woulda.errors import WouldaError, suggest
from woulda.scm_core.language.expression import (
    DISTRIBUTIONS,
    Equation,
    Expr,
    Function,
    Site,
    constant,
    previous,
    variable,
    written_out,
)
from woulda.scm_core.language.families import FAMILIES

STRING = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
NAME = r"`[^`]++`|[^\W\d]\w*+"

_CHARACTERS_A_TOKEN = 2
_CACHED_LENGTH = 500  # characters
_SHAPE_LEVELS = 8

_OPERATORS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "+", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**",
    ast.BitXor: "^", ast.BitAnd: "&", ast.BitOr: "|", ast.And: "and", ast.Or: "or", ast.Not: "not", ast.USub: "neg",
    ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
}  # fmt: skip
_SIGNATURES = {
    **dict.fromkeys(["abs", "exp", "log", "sqrt", "sin", "cos", "tanh", "sigmoid", "floor"], ("x",)),
    "round": ("x", "digits"),
    "sum": ("xs",),
    "argmax": ("xs",),
    "dot": ("xs", "ys"),
    "clip": ("x", "low", "high"),
    "bernoulli": ("p",),
    "categorical": ("ps",),
    "gumbel_max": ("ps",),
    "uniform": ("a", "b"),
    "normal": ("mean", "sd"),
    **{name: tuple(family.parameters) for name, family in FAMILIES.items()},
}
_MOST_DIGITS = 308  # of `round`, past which a power of 10 overflows
_DEFAULTS = {"round": {"digits": 0}, **{name: family.defaults for name, family in FAMILIES.items()}}
_TOKEN = re.compile(rf"{STRING}|(?P<comment>#.*)|(?P<name>{NAME})")
_READ_NAME = re.compile(  # `other` follows the name of a function or of a keyword argument
    rf"{STRING}|#.*|\d[\w.]*+|prev\s*\(\s*(?P<prev>{NAME})\s*\)|(?P<name>{NAME})(?P<other>\s*(?:\(|=(?!=)))?"
)


def parse(text: str, owner: str = "") -> Expr:
    """The tree of an expression. Its draws get the sites `owner#0`, `owner#1`, and so on.

    A name that is not an identifier goes between backticks.

    >>> parse("bernoulli(0.2 + 0.6 * `is old`) ^ prev(Z)", "X").names
    ('is old', 'prev(Z)')
    """
    require_short(text, "the expression", "Move its tables to [constants]")
    return _parse_once(text, owner) if len(text) <= _CACHED_LENGTH else _parse(text, owner)


def require_short(text: str, subject: str, remedy: str) -> None:
    """Refuse a text with more tokens than can be read one at a time."""
    longest = _CHARACTERS_A_TOKEN * MAX_OBJECTS
    if len(text) > longest:
        raise WouldaError(f"{subject} is over {longest:,} characters long. {remedy}.")


def _parse(text: str, owner: str) -> Expr:
    placeholders: dict[str, str] = {}

    def placeholder(match: re.Match[str]) -> str:
        """Hide from Python the names that it cannot read, or would respell."""
        name = match["name"] or ""
        if not name.startswith("`") and unicodedata.is_normalized("NFKC", name):
            return "" if match["comment"] else match[0]
        placeholders[f"_quoted_{match.start()}"] = name.strip("`")
        return f" _quoted_{match.start()} "

    source = _TOKEN.sub(placeholder, text).replace("\n", " ").replace("\r", " ").strip()
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source, mode="eval")
        if isinstance(tree.body, ast.Tuple) and not source.startswith("("):
            raise WouldaError(f"{text!r:.80} has a stray comma. Write a fraction as 0.5, and a list in brackets.")
        return _ExpressionReader(owner, placeholders).read(tree.body, 0)
    except (SyntaxError, ValueError) as error:
        cause = getattr(error, "msg", error)
        hint = ", in which == compares" if re.search("[^<>=!]=[^=]", source) else ""
        raise WouldaError(f"cannot read {text!r:.80}: {cause}. Write it as a Python expression{hint}.") from None
    except (RecursionError, MemoryError):
        raise WouldaError("the expression nests too deeply. Split it into several variables.") from None


_parse_once = functools.lru_cache(maxsize=1024)(_parse)  # Each `do` and each point of a sweep reads a model again.


def from_function(code: Callable[..., Any], constants: Mapping[str, Any]) -> Expr:
    """The tree of a Python equation. Its parameters name parents or constants; `prev_V` stands for `prev(V)`."""
    try:
        parameters = inspect.signature(code).parameters.values()
    except ValueError:
        raise WouldaError(f"{code!r} does not name its parameters. Wrap it in a lambda that does.") from None
    if any(each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in parameters):
        raise WouldaError("the function must name each parent as a parameter. Remove *args, **kwargs and /.")
    parents = tuple(each.name for each in parameters if each.default is each.empty and each.name not in constants)
    fixed = {each.name: constants[each.name] for each in parameters if each.name in constants}
    args = tuple(variable(_read_by(parameter)) for parameter in parents)
    return Expr("python", args, Function(code, parents, fixed))


def _read_by(parameter: str) -> str:
    """The name that a Python equation's parameter stands for."""
    return previous(parameter.removeprefix("prev_")) if parameter.startswith("prev_") else parameter


class _ExpressionReader:
    """Turns Python's syntax tree into an `Expr`, and refuses whatever is not part of the language."""

    def __init__(self, owner: str, placeholders: Mapping[str, str]) -> None:
        self.owner = owner
        self.placeholders = placeholders
        self.calls = itertools.count()
        self.repeated = 0  # the parts that `in` has written out

    def read(self, node: ast.expr, depth: int) -> Expr:
        if depth > MAX_NESTING:
            raise WouldaError(f"the expression nests over {MAX_NESTING} levels deep. Split it into several variables.")

        def parts(*nodes: ast.expr) -> tuple[Expr, ...]:
            if not nodes:
                raise WouldaError("a list or an index is empty. Give it at least one item.")
            return tuple(self.read(part, depth + 1) for part in nodes)

        match node:
            case ast.Constant(value=int() | float() | str() as value):
                return constant(value)
            case ast.Name(id=name):
                return variable(self.placeholders.get(name, name))
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return self.read(operand, depth + 1)
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
                return constant(-number)
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return Expr(_OPERATORS[type(op)], parts(operand))
            case ast.BinOp(op=op) if type(op) in _OPERATORS:
                return Expr(_OPERATORS[type(op)], parts(*_chain(node)))
            case ast.BoolOp(op=op, values=operands):
                return Expr(_OPERATORS[type(op)], parts(*operands))
            case ast.Compare(left=left, ops=ops, comparators=rest) if all(type(op) in _OPERATORS for op in ops):
                return _comparison([_OPERATORS[type(op)] for op in ops], parts(left, *rest))
            case ast.Compare(left=left, ops=[ast.In() | ast.NotIn() as op], comparators=[listed]):
                if not isinstance(listed, ast.List | ast.Tuple | ast.Set):
                    raise WouldaError("`in` needs its items written out. Write a list, as in `x in ['a', 'b']`.")
                return self._membership(self.read(left, depth + 1), parts(*listed.elts), isinstance(op, ast.In))
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                return Expr("if", parts(test, body, otherwise))
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return Expr("list", parts(*items))
            case ast.Subscript(value=table, slice=index):
                base = self.read(table, depth + 1)
                indices = parts(*index.elts) if isinstance(index, ast.Tuple) else parts(index)
                if base.op == "index":  # table[i][j] is one look-up.
                    return base.over(*base.args, *indices)
                return Expr("index", (base, *indices))
            case ast.Call(func=ast.Name(id="min" | "max" as name), args=[ast.List(elts=items)], keywords=[]):
                return Expr(name, parts(*items))
            case ast.Call(func=ast.Name(id="prev"), args=[ast.Name(id=name)], keywords=[]):
                return variable(previous(self.placeholders.get(name, name)))
            case ast.Call(func=ast.Name(id="missing"), args=[ast.Name(id=name)], keywords=[]):
                return variable(f"missing({self.placeholders.get(name, name)})")
            case ast.Call(func=ast.Name(id="min" | "max" as name), args=[_, *_] as args, keywords=[]):
                return Expr(name, parts(*args))
            case ast.Call(func=ast.Name(id="round")):
                return _rounded(*parts(*_arguments("round", node)[0]))
            case ast.Call(func=ast.Name(id="sum")):
                return written_out(Expr("sum", parts(*_arguments("sum", node)[0])))
            case ast.Call(func=ast.Name(id=name)) if name in _SIGNATURES:
                args, shape = _arguments(name, node)
                site = Site(f"{self.owner}#{next(self.calls)}", shape) if name in DISTRIBUTIONS else None
                return Expr(name, parts(*args), site)
            case ast.Call(func=ast.Name(id=name)) if name not in ("prev", "min", "max"):
                name = self.placeholders.get(name, name)
                raise WouldaError(f"unknown function {name!r}. {suggest(name, [*DISTRIBUTIONS, *_SIGNATURES])}")
        raise WouldaError(
            f"{ast.unparse(node)!r:.80} is not part of the expression language. Use numbers, names, arithmetic, "
            "comparisons, `a if c else b`, lists, indexing, prev(V) and the built-in functions."
        )

    def _membership(self, sought: Expr, items: tuple[Expr, ...], is_in: bool) -> Expr:
        """`x in [a, b]` as `x == a or x == b`, and `x not in [a, b]` as `x != a and x != b`."""
        self.repeated += len(items) * sum(1 for _ in sought.walk())
        if self.repeated > MAX_OBJECTS:
            raise WouldaError("`in` makes too many comparisons. Shorten its lists, or index a table instead.")
        tests = tuple(Expr("==" if is_in else "!=", (sought, item)) for item in items)
        return tests[0] if len(tests) == 1 else Expr("or" if is_in else "and", tests)


def _chain(node: ast.BinOp) -> list[ast.expr]:
    """The operands of `a + b - c + ...` side by side, so that a long sum does not count as deep."""
    operands: list[ast.expr] = []
    left: ast.expr = node
    while isinstance(left, ast.BinOp) and _OPERATORS.get(type(left.op)) == _OPERATORS[type(node.op)]:
        operands.append(ast.UnaryOp(ast.USub(), left.right) if isinstance(left.op, ast.Sub) else left.right)
        left = left.left
    return [left, *reversed(operands)]


def _comparison(ops: list[str], operands: tuple[Expr, ...]) -> Expr:
    """`a < b < c` as `a < b and b < c`."""
    if any(middle.op in ("&", "|") for middle in operands[1:-1]):
        raise WouldaError("& and | bind tighter than a comparison. Join comparisons with `and` and `or`.")
    if any(part.op == "and" for middle in operands[1:-1] for part in middle.walk()):
        raise WouldaError("the middle of a chained comparison holds further conditions. Give it a variable of its own.")
    links = tuple(Expr(op, pair) for op, pair in zip(ops, itertools.pairwise(operands), strict=True))
    return links[0] if len(links) == 1 else Expr("and", links)


def _rounded(value: Expr, digits: Expr) -> Expr:
    """To a whole number, or as NumPy rounds to some digits."""
    if digits.op == "constant" and digits.value.tolist() == [0]:
        return Expr("round", (value,))
    if digits.op == "constant" and digits.value.dtype.kind in "if" and digits.value.max() > _MOST_DIGITS:
        raise WouldaError(f"round keeps at most {_MOST_DIGITS} digits. Ask for fewer.")
    factor = Expr("**", (constant(10), digits))
    return Expr("/", (Expr("round", (Expr("*", (value, factor)),)), factor))


def _arguments(name: str, call: ast.Call) -> tuple[list[ast.expr], tuple[int, ...]]:
    """A call's arguments in the order of its signature, and its `shape=`, unless that is one of the arguments."""
    signature = _SIGNATURES[name]
    defaults = _DEFAULTS.get(name, {})
    rest = signature[len(call.args) :]
    named: dict[str | None, ast.expr] = {each: ast.Constant(defaults[each]) for each in rest if each in defaults}
    named |= {keyword.arg: keyword.value for keyword in call.keywords}
    sizes = named.pop("shape", None) if name in DISTRIBUTIONS and "shape" not in rest else None
    if len(call.args) > len(signature) or set(named) != set(rest):
        usage = ", ".join(f"{each}={defaults[each]}" if each in defaults else each for each in signature)
        raise WouldaError(f"{ast.unparse(call)!r:.80} has the wrong arguments. Write {name}({usage}).")
    args = call.args + [named[parameter] for parameter in rest]
    return args, _shape(sizes) if sizes else ()


def _shape(written: ast.expr) -> tuple[int, ...]:
    items = written.elts if isinstance(written, ast.List | ast.Tuple) else [written]
    sizes = [item.value for item in items if isinstance(item, ast.Constant)]
    shape = tuple(size for size in sizes if type(size) is int and size > 0)
    if len(shape) < len(items) or len(shape) > _SHAPE_LEVELS or math.prod(shape) > MAX_OBJECTS:
        raise WouldaError(
            f"shape must list up to {_SHAPE_LEVELS} whole numbers, whose product is at most {MAX_OBJECTS:,}."
        )
    return shape


def quoted(name: str) -> str:
    """A variable's name as an expression spells it."""
    return name if name.isidentifier() and name.isascii() and not keyword.iskeyword(name) else f"`{name}`"


def shown(source: Equation) -> str:
    """An equation as text for people to read."""
    if callable(source):
        return f"Python function of ({', '.join(inspect.signature(source).parameters)})"
    return str(source)


def renamed(source: Equation, names: Mapping[str, str], step: int | None = None) -> Equation:
    """An equation that reads other `names`, and where a `step` is given, that number for `t`.

    >>> renamed("prev(S) + t", {"prev(S)": "S_2"}, step=3)
    'S_2 + (3)'
    """

    def rename(match: re.Match[str]) -> str:
        if match["other"]:
            return match[0]
        name = previous(match["prev"].strip("`")) if match["prev"] else (match["name"] or "").strip("`")
        if name == "t" and step is not None:
            return f"({step})"
        return quoted(names[name]) if name in names else match[0]

    if callable(source):
        return _renamed_function(source, names, step)
    return _READ_NAME.sub(rename, source) if isinstance(source, str) else source


def _renamed_function(
    code: Callable[..., Any], names: Mapping[str, str], step: int | None, kept: int = 0
) -> Callable[..., Any]:
    """`code` under a signature that names one step's variables. Its first `kept` parameters stay as they are."""
    parameters = list(inspect.signature(code).parameters.values())
    signature = parameters[:kept]
    new_names: dict[str, str] = {}
    reads_clock = False
    for each in parameters[kept:]:
        is_parent = each.default is each.empty
        if is_parent and each.name == "t" and step is not None:
            reads_clock = True
            continue
        new_names[each.name] = names.get(_read_by(each.name), each.name) if is_parent else each.name
        signature.append(each.replace(name=new_names[each.name]))

    def wrapper(*first: Any, **given: Any) -> Any:
        parents = {old: given[new] for old, new in new_names.items() if new in given}
        if not reads_clock:
            return code(*first, **parents)
        rows = next((len(parents[old]) for old in parents if new_names[old] != old), 1)
        result = code(*first, **parents, t=np.full(rows, step))
        return result[0] if rows == 1 and not first and np.ndim(result) == 1 else result

    wrapper.__signature__ = inspect.Signature(signature)  # type: ignore[attr-defined]
    if hasattr(code, "abduct"):
        wrapper.abduct = _renamed_function(code.abduct, names, step, kept=1)  # type: ignore[attr-defined]
    return wrapper
