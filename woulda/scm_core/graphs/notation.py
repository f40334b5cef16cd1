"""Graphs as text: `a -> b; b <-> c`."""

import json
import re
from collections.abc import Iterator

from woulda.errors import WouldaError

_ARROWS = {"->": "->", "→": "->", "<-": "<-", "←": "<-", "<->": "<->", "↔": "<->"}
_BARE = r'(?:(?! o-[>o])[^-<>;,"#=\r\n→←↔]|-(?![->]))+'
_TOKEN = re.compile(
    r"(?P<undetermined>--(?!>)| o-[>o])|(?P<arrow><->|->|<-|[→←↔])|(?P<end>[;\r\n]|#.*)"
    rf'|(?P<quoted>"(?:[^"\\]|\\.)*")|(?P<bare>{_BARE}+)|(?P<stray>.)'
)
_FAULTS = {"end": "an arrow leads to no name", "undetermined": "this edge's direction is undetermined"}
_HOW = "Write edges as `a -> b; b <-> c`, and put a name with punctuation in double quotes."

Edge = tuple[str, str]


def read_edges(text: str) -> tuple[list[str], list[Edge], list[Edge]]:
    """The nodes, directed edges and bidirected edges of a text.

    >>> read_edges("a <- b <-> c; d")
    (['a', 'b', 'c', 'd'], [('b', 'a')], [('b', 'c')])
    """
    nodes: list[str] = []
    directed: list[Edge] = []
    bidirected: list[Edge] = []
    for names, arrows in _chains(text):
        nodes += names
        for left, arrow, right in zip(names, arrows, names[1:], strict=False):
            edges = bidirected if arrow == "<->" else directed
            edges.append((right, left) if arrow == "<-" else (left, right))
    return list(dict.fromkeys(nodes)), directed, bidirected


def written(name: str) -> str:
    """A name as `read_edges` reads it back."""
    plain = name == name.strip() and name.isprintable() and not name.endswith("-") and re.fullmatch(_BARE, name)
    return name if plain else json.dumps(name, ensure_ascii=False)


def _chains(text: str) -> Iterator[tuple[list[str], list[str]]]:
    names: list[str] = []
    arrows: list[str] = []
    start = 0
    for token in _TOKEN.finditer(text + "\n"):
        kind, word = token.lastgroup, token.group().strip()
        wants_name = len(names) == len(arrows)
        if kind == "bare" and not word:
            continue
        if kind in ("bare", "quoted") and wants_name:
            names.append(_unquoted(word) if kind == "quoted" else word)
        elif kind == "arrow" and not wants_name:
            arrows.append(_ARROWS[word])
        elif kind == "end" and not (arrows and wants_name):
            yield names, arrows
            names, arrows, start = [], [], token.end()
        else:
            place = text[start : token.end()].strip()[-60:]
            cause = _FAULTS.get(str(kind), f"{word[:60]!r} is out of place")
            raise WouldaError(f"Cannot read the graph at {place!r}: {cause}. {_HOW}")


def _unquoted(word: str) -> str:
    try:
        return str(json.loads(word))
    except ValueError as error:
        raise WouldaError(f"Cannot read the name {word[:60]}. Inside quotes, write a backslash twice.") from error
