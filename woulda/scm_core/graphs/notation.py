"""Graphs as text: `a -> b; b <-> c`, or DOT or dagitty."""

import json
import re
from collections.abc import Iterator

from woulda.errors import WouldaError
from woulda.scm_core.graphs.dot import COMMENT, QUOTED, Diagram, read_dot

_ARROWS = {"->": "->", "→": "->", "<-": "<-", "←": "<-", "<->": "<->", "↔": "<->"}
_UNDETERMINED = r"--(?!>)| o-[>o]|<-o(?= +[^\s;#<-])|@-|<?-@"
_SUBSCRIPT = r"(?<=[_^])\{\w*\}"
_BARE = rf'(?:{_SUBSCRIPT}|(?!{_UNDETERMINED}|//|/\*| ~|~ )[^-<>;,"#={{}}\r\n→←↔]|-(?![->@]))++'
_TOKEN = re.compile(
    rf"(?P<undetermined>{_UNDETERMINED})|(?P<arrow><->|->|<-|[→←↔])|(?P<comment>{COMMENT})|(?P<end>[;\r\n])"
    rf"|(?P<quoted>{QUOTED})|(?P<bare>{_BARE})|(?P<stray>.)",
    re.DOTALL,
)
_FAULTS = {"end": "an arrow leads to no name", "undetermined": "this edge's direction is undetermined"}
_HOW = "Write edges as `a -> b; b <-> c`, and put a name with punctuation in double quotes."

_NOT_SYNTAX = re.compile(rf'{QUOTED}|".*|{COMMENT}|/\*.*|{_SUBSCRIPT}', re.DOTALL)
_HEADER = re.compile(r"\s*+(?:strict\s++)?(?:digraph|graph|dag|pdag|mag|pag)\b\s*+[\w.]*+\s*+\{", re.IGNORECASE)
_FLAG = r"(?:latent|unobserved|hidden|exposure|outcome|adjusted|selected)\s*+[],;\s]"
_DOT_SYNTAX = re.compile(rf"[{{}}]|\[\s*+{_FLAG}|\[[^][=]*+=|(?:^|[;\n])[ \t]*+\[", re.IGNORECASE)
_TWO_NAMES = re.compile(r"\s\s|\t|^(\S+) \1$")
_SHORT_FLAG = re.compile(r"(.*\S) *\[[aelosu]\]")


def read_graph(text: str) -> Diagram:
    """The nodes and edges of a text. One with braces or attributes is DOT or dagitty.

    >>> read_graph("a <- b <-> c; d")
    Diagram(nodes=['a', 'b', 'c', 'd'], directed=[('b', 'a')], bidirected=[('b', 'c')], latent=[])
    """
    if not isinstance(text, str):
        raise WouldaError(f"A graph is read from text, such as 'a -> b', not from {text!r:.60}.")
    text = text.removeprefix("\ufeff")
    syntax = _NOT_SYNTAX.sub(" ", text)
    if _DOT_SYNTAX.search(syntax):
        return read_dot(text, has_header=bool(_HEADER.match(syntax)))
    nodes: dict[str, None] = {}
    diagram = Diagram([], [], [], [])
    for names, arrows in _chains(text):
        nodes |= dict.fromkeys(names)
        for left, arrow, right in zip(names, arrows, names[1:], strict=False):
            edges = diagram.bidirected if arrow == "<->" else diagram.directed
            edges.append((right, left) if arrow == "<-" else (left, right))
    for name in nodes:
        flagged = _SHORT_FLAG.fullmatch(name)
        if flagged and flagged[1] in nodes and name in syntax:
            raise WouldaError(
                f"Cannot tell whether {name!r:.60} is a name or a mark of dagitty's. Put a name in double quotes, or "
                "the whole graph in dag { }."
            )
    return diagram._replace(nodes=list(nodes))


def written(name: str) -> str:
    """A name as `read_graph` reads it back."""
    is_bare = name == name.strip() and name.isprintable() and re.fullmatch(_BARE, name)
    if is_bare and not re.search(r"[-~]$|^[o~]-|^~|\[", name):  # These would mean more beside an arrow or another name.
        return name
    return json.dumps(name, ensure_ascii=False)


def _chains(text: str) -> Iterator[tuple[list[str], list[str]]]:
    """Each statement's names, and the arrows between them."""
    names: list[str] = []
    arrows: list[str] = []
    start = 0
    was_quoted = False
    for token in _TOKEN.finditer(text + "\n"):
        kind = token.lastgroup
        word = token.group().strip()
        wants_name = len(names) == len(arrows)
        if kind == "comment" or (kind == "bare" and not word):
            continue
        if kind in ("bare", "quoted") and wants_name:
            names.append(_unquoted(word) if kind == "quoted" else word)
            was_quoted = kind == "quoted"
        elif kind == "arrow" and not wants_name:
            if arrows and not was_quoted and _TWO_NAMES.search(names[-1]):
                raise WouldaError(f"Cannot tell whether {names[-1]!r:.60} is one name, or parts two edges. {_HOW}")
            arrows.append(_ARROWS[word])
        elif kind == "end" and not (arrows and wants_name):
            yield names, arrows
            names, arrows = [], []
            start = token.end()
        else:
            place = text[start : token.end()].strip()[-60:]
            cause = _FAULTS.get(str(kind), f"{word[:60]!r} is out of place")
            raise WouldaError(f"Cannot read the graph at {place!r}: {cause}. {_HOW}")


def _unquoted(word: str) -> str:
    try:
        return str(json.loads(word))
    except ValueError as error:
        raise WouldaError(f"Cannot read the name {word[:60]}. Inside quotes, write a backslash twice.") from error
