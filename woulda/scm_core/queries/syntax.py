"""Cutting the text of a query into its parts, before any of them is read as an expression."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from woulda._base.limits import MAX_NESTING
from woulda.errors import WouldaError
from woulda.scm_core.language.parser import NAME, STRING, require_short

ASSIGNMENT = re.compile(rf"\s*+(?P<name>{NAME})\s*+=(?!=)(?P<value>.*)", re.DOTALL)

_LEVELS_A_BRACKET = 3  # It may open a world, whose settings are expressions again.
_DEPTH_CHANGE = {"(": 1, "[": 1, ")": -1, "]": -1}
_MARKS = re.compile(rf"""{STRING}|`[^`]++`|[][(),|"'`]""")
_WHOLE = re.compile(r"(?P<kind>P|E|Var)\s*+(?P<body>\(.*\)|\[.*\])", re.DOTALL)
_ANOTHER = re.compile(r"\s*+[-+*/,]")
_DO = re.compile(r"do\s*+\((.*)\)", re.DOTALL)
_UNMATCHED = "its brackets or quotes do not match"
_FORMS = "Write one P(...), E[...] or Var[...], such as P(Y=1 | do(X=0), Z=1) or E[Y[X=1] - Y[X=0]]."


class Query(NamedTuple):
    """`kind(targets | do(settings), conditions)`, each part as text."""

    kind: str
    targets: Sequence[str]
    settings: Sequence[str] = ()
    conditions: Sequence[str] = ()


def read_query(text: str) -> Query:
    """The parts of a query.

    >>> read_query("P(Y[X=0, Z=1]=1 | do(W=1), X=1)")
    Query(kind='P', targets=['Y[X=0, Z=1]=1'], settings=['W=1'], conditions=['X=1'])
    """
    whole = _WHOLE.fullmatch(text.strip()) if isinstance(text, str) else None
    if not whole:
        raise WouldaError(f"Cannot read the query {text!r:.80}. {_FORMS}")
    kind, body = whole["kind"], whole["body"]
    if _ANOTHER.match(body, closing(body, 0) + 1):
        raise WouldaError(f"{text!r:.80} joins several queries. Ask for each, or for a contrast: E[Y[X=1] - Y[X=0]].")
    asked, *given = split(body[1:-1], "|")
    if len(given) > 1:
        raise WouldaError(f"The query {text!r:.80} has more than one |. Join conditions with commas, or with `or`.")
    targets = split(asked, ",")
    if kind != "P" and len(targets) > 1:
        raise WouldaError(f"{kind}[...] takes one expression, but {text!r:.80} has {len(targets)}. Ask for each.")
    if not given:
        return Query(kind, targets)
    settings, conditions = read_conditions(given[0])
    return Query(kind, targets, settings, conditions)


def read_conditions(text: str) -> tuple[list[str], list[str]]:
    """What follows the bar: the settings inside any `do(...)`, and the conditions."""
    settings, conditions = [], []
    for item in split(text, ","):
        if inside := _DO.fullmatch(item):
            settings += split(inside[1], ",")
        else:
            conditions.append(item)
    return settings, conditions


def read_settings(items: Iterable[str]) -> dict[str, str]:
    """The text that each `X=1` sets its variable to."""
    settings: dict[str, str] = {}
    for item in items:
        match = ASSIGNMENT.fullmatch(item)
        if not match:
            raise WouldaError(f"Cannot read the intervention {item!r:.80}. Write NAME=VALUE, such as X=1.")
        name = match["name"].strip("`")
        text = match["value"].strip()
        if settings.setdefault(name, text) != text:
            raise WouldaError(f"{name} is set twice in one world. For two worlds, write Y[{name}=...] for each.")
    return settings


def split(text: str, separator: str) -> list[str]:
    """Cut at each separator outside brackets and quotes."""
    require_short(text, "The query", "Move its formulas into the model")
    deepest = MAX_NESTING // _LEVELS_A_BRACKET
    parts = []
    start = depth = 0
    for match in _MARKS.finditer(text):
        mark = match[0]
        if mark == separator and not depth:
            parts.append(text[start : match.start()].strip())
            start = match.end()
        depth += _DEPTH_CHANGE.get(mark, 0)
        if depth > deepest:
            raise WouldaError(f"The query nests over {deepest} brackets deep. Move its formulas into the model.")
        if depth < 0 or mark in ("'", '"', "`"):
            raise _unreadable(text, _UNMATCHED)
    parts.append(text[start:].strip())
    if depth:
        raise _unreadable(text, _UNMATCHED)
    if not all(parts):
        raise _unreadable(text, "a part of it is empty")
    return parts


def closing(text: str, opening: int) -> int:
    """Where the bracket at `opening` closes, or else the end of the text."""
    depth = 0
    for match in _MARKS.finditer(text, opening):
        depth += _DEPTH_CHANGE.get(match[0], 0)
        if not depth:
            return match.start()
    return len(text)


def _unreadable(text: str, cause: str) -> WouldaError:
    return WouldaError(f"Cannot read {text!r:.80} in the query: {cause}. {_FORMS}")
