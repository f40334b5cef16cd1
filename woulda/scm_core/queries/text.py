"""Cutting the text of a query into its parts, before any of them is read as an expression."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from woulda.errors import WouldaError
from woulda.scm_core.language.parser import MAX_LENGTH
from woulda.scm_core.language.spelling import NAME, STRING

MAX_NESTING = 30

ASSIGNMENT = re.compile(rf"\s*+({NAME})\s*+=(?!=)(.*)", re.DOTALL)

_MARKS = re.compile(rf"""{STRING}|`[^`]++`|[][(),|"'`]""")
_WHOLE = re.compile(r"(P|E|Var)\s*+(\(.*\)|\[.*\])", re.DOTALL)
_ANOTHER = re.compile(r"\s*+[-+*/,]")
_DO = re.compile(r"do\s*+\((.*)\)", re.DOTALL)
_FORMS = "Write one P(...), E[...] or Var[...], such as P(Y=1 | do(X=0), Z=1) or E[Y[X=1] - Y[X=0]]."


class Question(NamedTuple):
    """`kind(targets | do(settings), conditions)`, each part as text."""

    kind: str
    targets: list[str]
    settings: list[str]
    conditions: list[str]


def read_question(text: str) -> Question:
    """The parts of a query.

    >>> read_question("P(Y[X=0, Z=1]=1 | do(W=1), X=1)")
    Question(kind='P', targets=['Y[X=0, Z=1]=1'], settings=['W=1'], conditions=['X=1'])
    """
    whole = _WHOLE.fullmatch(text.strip()) if isinstance(text, str) else None
    if not whole:
        raise WouldaError(f"Cannot read the query {text!r:.80}. {_FORMS}")
    if _ANOTHER.match(whole[2], closing(whole[2], 0) + 1):
        raise WouldaError(f"{text!r:.80} joins several queries. Ask for each, or for a contrast: E[Y[X=1] - Y[X=0]].")
    asked, *given = split(whole[2][1:-1], "|")
    if len(given) > 1:
        raise WouldaError(f"The query {text!r:.80} has more than one |. Join conditions with commas, or with `or`.")
    targets = split(asked, ",")
    if whole[1] != "P" and len(targets) > 1:
        raise WouldaError(f"{whole[1]}[...] takes one expression, but {text!r:.80} has {len(targets)}. Ask for each.")
    return Question(whole[1], targets, *(read_conditions(given[0]) if given else ([], [])))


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
        name, text = match[1].strip("`"), match[2].strip()
        if settings.setdefault(name, text) != text:
            raise WouldaError(f"{name} is set twice in one world. For two worlds, write Y[{name}=...] for each.")
    return settings


def split(text: str, separator: str) -> list[str]:
    """Cut at each separator outside brackets and quotes."""
    if len(text) > MAX_LENGTH:
        raise WouldaError(f"The query is over {MAX_LENGTH:,} characters long. Move its formulas into the model.")
    parts, start, depth = [], 0, 0
    for match in _MARKS.finditer(text):
        mark = match[0]
        if mark == separator and not depth:
            parts.append(text[start : match.start()].strip())
            start = match.end()
        depth += (mark in "([") - (mark in ")]")
        if depth > MAX_NESTING:
            raise WouldaError(f"The query nests over {MAX_NESTING} brackets deep. Move its formulas into the model.")
        if depth < 0 or mark in ("'", '"', "`"):
            depth = -1
            break
    parts.append(text[start:].strip())
    if depth or not all(parts):
        cause = "its brackets or quotes do not match" if depth else "a part of it is empty"
        raise WouldaError(f"Cannot read {text!r:.80} in the query: {cause}. {_FORMS}")
    return parts


def closing(text: str, opening: int) -> int:
    """Where the bracket at `opening` closes, or else the end of the text."""
    depth = 0
    for match in _MARKS.finditer(text, opening):
        depth += (match[0] in "([") - (match[0] in ")]")
        if not depth:
            return match.start()
    return len(text)
