"""From text or a Python function to an `Expr`. Text is checked against a white list, and never run."""

import ast
import functools
import inspect
import itertools
import re
import unicodedata
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from woulda.errors import WouldaError, suggest
from woulda.scm_core.language.expression import (
    DISTRIBUTIONS,
    MAX_LIST_ITEMS,
    Expr,
    Function,
    Site,
    constant,
    previous,
    variable,
)
from woulda.scm_core.language.spelling import NAME, STRING

MAX_LENGTH = 200_000
MAX_DEPTH = 100
_MOST_REMEMBERED = 500  # characters

_OPERATORS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "+", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**",
    ast.BitXor: "^", ast.BitAnd: "&", ast.BitOr: "|", ast.And: "and", ast.Or: "or", ast.Not: "not", ast.USub: "neg",
    ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
}  # fmt: skip
_SIGNATURES = {
    **dict.fromkeys(["abs", "exp", "log", "sqrt", "sin", "cos", "tanh", "sigmoid"], ("x",)),
    "clip": ("x", "low", "high"),
    "bernoulli": ("p",),
    "categorical": ("ps",),
    "gumbel_max": ("ps",),
    "uniform": ("a", "b"),
    "normal": ("mean", "sd"),
}
_TOKEN = re.compile(rf"{STRING}|(?P<comment>#.*)|(?P<name>{NAME})")


def parse(text: str, owner: str = "") -> Expr:
    """The tree of an expression. Its draws get the sites `owner#0`, `owner#1`, and so on.

    A name that is not an identifier goes between backticks.

    >>> parse("bernoulli(0.2 + 0.6 * `is old`) ^ prev(Z)", "X").names
    ('is old', 'prev(Z)')
    """
    if len(text) > MAX_LENGTH:
        raise WouldaError(f"the expression is over {MAX_LENGTH:,} characters long. Move its tables to [constants].")
    return (_parse_once if len(text) <= _MOST_REMEMBERED else _parse)(text, owner)


def _parse(text: str, owner: str) -> Expr:
    quoted: dict[str, str] = {}

    def placeholder(match: re.Match[str]) -> str:
        """Hide from Python the names that it cannot read, or would respell."""
        name = match["name"] or ""
        if not name.startswith("`") and unicodedata.is_normalized("NFKC", name):
            return "" if match["comment"] else match[0]
        quoted[f"_quoted_{match.start()}"] = name.strip("`")
        return f" _quoted_{match.start()} "

    source = _TOKEN.sub(placeholder, text).replace("\n", " ").replace("\r", " ").strip()
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source, mode="eval")
        if isinstance(tree.body, ast.Tuple) and not source.startswith("("):
            raise WouldaError(f"{text!r:.80} has a stray comma. Write a fraction as 0.5, and a list in brackets.")
        return _Reader(owner, quoted).read(tree.body, 0)
    except (SyntaxError, ValueError) as error:
        cause, hint = getattr(error, "msg", error), ", in which == compares" * bool(re.search("[^<>=!]=[^=]", source))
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
    names = (previous(name[5:]) if name.startswith("prev_") else name for name in parents)
    return Expr("python", tuple(map(variable, names)), Function(code, parents, fixed))


class _Reader:
    def __init__(self, owner: str, quoted: Mapping[str, str]) -> None:
        self.owner, self.quoted, self.calls = owner, quoted, itertools.count()

    def read(self, node: ast.expr, depth: int) -> Expr:
        if depth > MAX_DEPTH:
            raise WouldaError(f"the expression nests over {MAX_DEPTH} levels deep. Split it into several variables.")

        def parts(*nodes: ast.expr) -> tuple[Expr, ...]:
            if not nodes:
                raise WouldaError("a list or an index is empty. Give it at least one item.")
            return tuple(self.read(part, depth + 1) for part in nodes)

        match node:
            case ast.Constant(value=int() | float() | str() as value):
                return constant(value)
            case ast.Name(id=name):
                return variable(self.quoted.get(name, name))
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return parts(operand)[0]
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
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                return Expr("if", parts(test, body, otherwise))
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return Expr("list", parts(*items))
            case ast.Subscript(value=table, slice=index):
                base, indices = parts(table)[0], parts(*(index.elts if isinstance(index, ast.Tuple) else [index]))
                return Expr("index", (*(base.args if base.op == "index" else [base]), *indices))
            case ast.Call(func=ast.Name(id="prev"), args=[ast.Name(id=name)], keywords=[]):
                return variable(previous(self.quoted.get(name, name)))
            case ast.Call(func=ast.Name(id="min" | "max" as name), args=[_, *_] as args, keywords=[]):
                return Expr(name, parts(*(args[0].elts if len(args) == 1 and isinstance(args[0], ast.List) else args)))
            case ast.Call(func=ast.Name(id=name)) if name in _SIGNATURES:
                args, shape = _arguments(name, node)
                site = Site(f"{self.owner}#{next(self.calls)}", shape) if name in DISTRIBUTIONS else None
                return Expr(name, parts(*args), site)
            case ast.Call(func=ast.Name(id=name)) if name not in ("prev", "min", "max"):
                name = self.quoted.get(name, name)
                raise WouldaError(f"unknown function {name!r}. {suggest(name, [*DISTRIBUTIONS, *_SIGNATURES])}")
        raise WouldaError(
            f"{ast.unparse(node)!r:.80} is not part of the expression language. Use numbers, names, arithmetic, "
            "comparisons, `a if c else b`, lists, indexing, prev(V) and the built-in functions."
        )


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


def _arguments(name: str, call: ast.Call) -> tuple[list[ast.expr], tuple[int, ...]]:
    """A call's arguments in the order of its signature, and its `shape=`."""
    signature = _SIGNATURES[name]
    named = {keyword.arg: keyword.value for keyword in call.keywords}
    sizes = named.pop("shape", None) if name in DISTRIBUTIONS else None
    if len(call.args) > len(signature) or set(named) != set(signature[len(call.args) :]):
        raise WouldaError(f"{ast.unparse(call)!r:.80} has the wrong arguments. Write {name}({', '.join(signature)}).")
    shape: list[int] = []
    room = MAX_LIST_ITEMS
    for size in sizes.elts if isinstance(sizes, ast.List | ast.Tuple) else [sizes] if sizes else []:
        if not (isinstance(size, ast.Constant) and type(size.value) is int and 0 < size.value <= room) or shape[7:]:
            raise WouldaError(f"shape must list up to 8 whole numbers, whose product is at most {MAX_LIST_ITEMS:,}.")
        shape.append(size.value)
        room //= size.value
    return [*call.args, *(named[parameter] for parameter in signature[len(call.args) :])], tuple(shape)
