"""Graphs as Graphviz (DOT) and dagitty write them. One grammar holds both, since dagitty's is a dialect of DOT."""

import re
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple, NoReturn

from woulda._base.limits import MAX_COMBINATIONS, MAX_NESTING
from woulda.errors import WouldaError
from woulda.scm_core.graphs.admg import Edge

QUOTED = r'"(?:[^"\\]|\\.)*+"'
COMMENT = r"#[^\r\n]*+|//[^\r\n]*+|/\*.*?\*/"
_TOKEN = re.compile(
    rf"(?P<space>\s++|{COMMENT})|(?P<unclosed>/\*)|(?P<quoted>{QUOTED})|(?P<arrow><->|->|<-|--|@-[->@]?|<?-@)"
    r"|(?P<word>prev\([\w.]++\)|(?<![\w.])-[\d.]++|(?:[\w.]|[^\x00-\x7f\s→←↔])++)|(?P<mark>.)",
    re.DOTALL,
)
_UNDETERMINED = "Settle each edge as `->` or `<->`, in a dag or a digraph."
_DIRECTIONS = {"->": "forward", "<-": "back", "<->": "both", "--": "none"}
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_KEYWORDS = ("node", "edge", "graph")
_LATENT = ("latent", "unobserved", "hidden", "l", "u")
_SELECTED = ("selected", "s")

Attributes = dict[str, str]


class Diagram(NamedTuple):
    """What a text lists. The `latent` nodes are among the others."""

    nodes: list[str]
    directed: list[Edge]
    bidirected: list[Edge]
    latent: list[str]


def read_dot(text: str, has_header: bool) -> Diagram:
    """The nodes and edges of a whole graph or, with no header, of the statements that would stand within its braces.

    >>> read_dot("dag { u [latent] u -> {a b} }", has_header=True)
    Diagram(nodes=['u', 'a', 'b'], directed=[('u', 'a'), ('u', 'b')], bidirected=[], latent=['u'])
    """
    reader = _DotReader(text)
    if has_header:
        reader.graph()
    else:
        reader.statements(_Subgraph(), depth=0)
    if reader.token.kind != "end":
        reader.refuse(f"{reader.token.text!r:.60} stands after the graph's end. Keep one graph, and check its braces.")
    return reader.diagram()


class _Token(NamedTuple):
    kind: str
    text: str
    start: int


class _DrawnEdge(NamedTuple):
    left: str
    arrow: str
    right: str
    attributes: Attributes


@dataclass
class _Subgraph:
    """Its nodes, and the attributes that `node [...]` and `edge [...]` give to those that follow."""

    members: dict[str, None] = field(default_factory=dict)
    defaults: dict[str, ChainMap[str, str]] = field(default_factory=lambda: {kind: ChainMap() for kind in _KEYWORDS})
    named: dict[str, "_Subgraph"] = field(default_factory=dict)


class _DotReader:
    """A recursive descent over the grammar at graphviz.org/doc/info/lang.html, with dagitty's arrows and flags."""

    def __init__(self, text: str) -> None:
        self.text = re.sub(r"\r\n?", "\n", text)
        self.kind = ""
        self.strict = False
        self.nodes: dict[str, Attributes] = {}
        self.edges: dict[object, _DrawnEdge] = {}
        self._tokens = self._scan()
        self.last = self.token = next(self._tokens)
        self._written = 0

    def graph(self) -> None:
        """`[strict] digraph [name] { statements }`"""
        self.strict = self._accept("strict")
        self.kind = self._take().text.lower()
        if self.kind in ("mag", "pag"):
            self.refuse(f"a {self.kind} stands for many causal graphs. {_UNDETERMINED}")
        if not self._at("{"):
            self._name()
        self._expect("{")
        self.statements(_Subgraph(), depth=1)
        self._expect("}")

    def statements(self, within: _Subgraph, depth: int) -> None:
        """All up to a closing brace or the end."""
        while self.token.kind != "end" and not self._at("}"):
            if self._accept(";"):
                continue
            self._statement(within, depth)
            parted = self.token.kind == "end" or self._at(";") or "\n" in self.text[self.last.start : self.token.start]
            if depth == 0 and not parted:
                self.refuse(f"{self.token.text!r:.60} is out of place. Put a name with spaces in double quotes.")

    def diagram(self) -> Diagram:
        """What was read, with the attributes turned into directions and latent nodes."""
        names = {node: _shown_name(node, attributes) for node, attributes in self.nodes.items()}
        if len(set(names.values())) < len(names):
            raise WouldaError("Cannot read the graph: a numbered node has the label of another node. Rename one.")
        latent = [names[node] for node, attributes in self.nodes.items() if _is_latent(node, attributes)]
        diagram = Diagram(list(names.values()), [], [], latent)
        for left, arrow, right, attributes in self.edges.values():
            if "invis" in attributes.get("style", ""):  # Such an edge only arranges the picture.
                continue
            into_left, into_right = _arrowheads(f"{names[left]} {arrow} {names[right]}", arrow, attributes)
            edges = diagram.bidirected if into_left and into_right else diagram.directed
            edges.append((names[left], names[right]) if into_right else (names[right], names[left]))
        return diagram

    def refuse(self, cause: str) -> NoReturn:
        """Raise an error about the line of the present token."""
        raise self._error_at(self.token.start, cause)

    def _statement(self, within: _Subgraph, depth: int) -> None:
        first = self.token
        if self._at_subgraph():
            ends = [self._subgraph(within, depth)]
        else:
            name = self._name()
            keyword = first.text.lower()
            if self._accept("="):
                self._name()
                return
            keywords = ("graph",) if self.kind == "dag" else _KEYWORDS  # dagitty has no others
            if first.kind == "word" and keyword in keywords and self._at("["):
                within.defaults[keyword] |= self._attributes()
                return
            ends = [self._nodes(name, within, in_edge=False)]
        arrows = []
        while self.token.kind == "arrow":
            if self.token.text not in _DIRECTIONS:
                self.refuse(f"the direction of {self.token.text} is undetermined. {_UNDETERMINED}")
            arrows.append(self._take().text)
            if self._at_subgraph():
                ends.append(self._subgraph(within, depth))
            else:
                ends.append(self._nodes(self._name(), within, in_edge=True))
        is_subgraph = self.last.kind == "mark"
        attributes = self._attributes()
        if (arrows or is_subgraph) and not attributes.keys().isdisjoint([*_LATENT, *_SELECTED, "observed"]):
            raise self._error_at(first.start, "only a node can be latent or selected. Mark it on a line of its own.")
        if not arrows and not is_subgraph:
            for name in ends[0]:
                self.nodes[name] |= attributes
        for lefts, arrow, rights in zip(ends, arrows, ends[1:], strict=False):
            self._join(lefts, arrow, rights, dict(within.defaults["edge"]), attributes)

    def _nodes(self, name: str, within: _Subgraph, in_edge: bool) -> Collection[str]:
        """A node and those that follow it after commas, without their ports."""
        names = [name]
        while self._at(":") or self._at(","):
            if self._take().text == ":":
                self._name()
            else:
                names.append(self._name())
        if len(names) > 1 and (in_edge or self.token.kind == "arrow") and self.kind not in ("digraph", "graph"):
            self.refuse("a comma is out of place. Part edges by `;`, and list nodes in braces, as in a -> {b c}.")
        for each in names:
            self.nodes.setdefault(each, dict(within.defaults["node"]))
            within.members[each] = None
        return names

    def _subgraph(self, within: _Subgraph, depth: int) -> Collection[str]:
        """`[subgraph [name]] { statements }`, which gives its nodes."""
        if depth >= MAX_NESTING:
            self.refuse(f"braces are nested over {MAX_NESTING} deep. Flatten them.")
        inner = _Subgraph(defaults={kind: given.new_child() for kind, given in within.defaults.items()})
        if self._accept("subgraph") and not self._at("{"):
            inner = within.named.setdefault(self._name(), inner)
        self._expect("{")
        self.statements(inner, depth + 1)
        self._expect("}")
        within.members |= inner.members
        return inner.members

    def _join(
        self, lefts: Collection[str], arrow: str, rights: Collection[str], defaults: Attributes, given: Attributes
    ) -> None:
        self._written += len(lefts) * len(rights)
        if self._written > MAX_COMBINATIONS:
            self.refuse(f"it has over {MAX_COMBINATIONS:,} edges. Keep a part of the graph.")
        attributes = defaults | given
        for left, right in product(lefts, rights):
            key = (left, arrow, right) if self.strict else len(self.edges)
            if key in self.edges:  # In a strict graph, an edge that is written again is the same edge.
                self.edges[key] = _DrawnEdge(left, arrow, right, self.edges[key].attributes | given)
            else:
                self.edges[key] = _DrawnEdge(left, arrow, right, attributes)

    def _attributes(self) -> Attributes:
        """Any number of `[key=value, flag]` lists."""
        attributes = {}
        while self._accept("["):
            while not self._accept("]"):
                key = self._name().lower()
                attributes[key] = self._name() if self._accept("=") else "true"
                if self._at(",") or self._at(";"):
                    self._take()
        return attributes

    def _name(self) -> str:
        if self.token.kind == "word":
            return self._take().text
        if self.token.kind != "quoted":
            self._refuse_token("a name")
        name = self._take().text
        while self._accept("+"):
            if self.token.kind != "quoted":
                self._refuse_token("a text in double quotes")
            name += self._take().text
        return name

    def _at(self, text: str) -> bool:
        return self.token.kind != "quoted" and self.token.text.lower() == text

    def _at_subgraph(self) -> bool:
        return self._at("{") or self._at("subgraph")

    def _take(self) -> _Token:
        self.last, self.token = self.token, next(self._tokens, self.token)
        return self.last

    def _accept(self, text: str) -> bool:
        found = self._at(text)
        if found:
            self._take()
        return found

    def _expect(self, text: str) -> None:
        if not self._accept(text):
            self._refuse_token(f"`{text}`")

    def _refuse_token(self, wanted: str) -> NoReturn:
        found = "the text ends" if self.token.kind == "end" else f"{self.token.text!r:.60} stands"
        self.refuse(f"{found} where {wanted} should be. Check the braces, and put a name with punctuation in quotes.")

    def _error_at(self, start: int, cause: str) -> WouldaError:
        line = self.text.count("\n", 0, start) + 1
        return WouldaError(f"Cannot read line {line} of the graph: {cause}")

    def _scan(self) -> Iterator[_Token]:
        at = 0
        while found := _TOKEN.match(self.text, at):
            kind = str(found.lastgroup)
            word = found.group()
            at = found.end()
            if kind == "unclosed":
                raise self._error_at(found.start(), "a comment never ends. Close it with */.")
            if kind == "quoted":
                word = re.sub(r'\\(?:(")|\n)|(\\.)', lambda escape: escape[1] or escape[2] or "", word[1:-1])
            elif word == "<":
                at = self._html_end(found.start())
                kind = "quoted"
                word = self.text[found.end() : at - 1]
            if kind != "space":
                yield _Token(kind, word, found.start())
        yield _Token("end", "", len(self.text.rstrip()))

    def _html_end(self, start: int) -> int:
        """The end of a text in angle brackets, which may nest."""
        depth = 0
        for bracket in re.compile("[<>]").finditer(self.text, start):
            depth += 1 if bracket.group() == "<" else -1
            if depth == 0:
                return bracket.end()
        raise self._error_at(start, "a `<` is never closed. Write edges as `a -> b` or `a <-> b`.")


def _shown_name(node: str, attributes: Attributes) -> str:
    """Programs that number their nodes put the names in the labels."""
    label = attributes.get("label", "")
    return label if node.isdecimal() and label not in ("", r"\N") else node


def _is_latent(node: str, attributes: Attributes) -> bool:
    """dagitty writes `latent`, DoWhy `observed="no"`, and `Graph.to_networkx` `hidden=True`."""
    flags = {}
    for key in attributes.keys() & {*_LATENT, *_SELECTED, "observed"}:
        if attributes[key].lower() not in _FLAGS:
            raise WouldaError(f"Cannot read the graph: {node} has {key}={attributes[key]!r:.60}. Write true or false.")
        flags[key] = _FLAGS[attributes[key].lower()]
    if any(flags.get(key) for key in _SELECTED):
        raise WouldaError(
            f"Cannot read the graph: {node} is marked as selected, but a graph here describes the whole population. "
            f"Remove the mark, and name {node} among the given variables."
        )
    return any(flags.get(key) for key in _LATENT) or not flags.get("observed", True)


def _arrowheads(edge: str, arrow: str, attributes: Mapping[str, str]) -> tuple[bool, bool]:
    """Whether an edge is drawn with an arrowhead at its left end, and at its right."""
    direction = attributes.get("dir") or _DIRECTIONS[arrow]
    if direction not in _DIRECTIONS.values():
        raise WouldaError(f"Cannot read the graph: {edge} has dir={direction!r:.60}. Write forward, back or both.")
    left = attributes.get("arrowtail", "normal") if direction in ("back", "both") else "none"
    right = attributes.get("arrowhead", "normal") if direction in ("forward", "both") else "none"
    if left == right == "none" or "dot" in left or "dot" in right:
        raise WouldaError(
            f"Cannot read the graph: {edge} is drawn with no arrowhead or with a circle, so its direction is "
            f"undetermined. {_UNDETERMINED}"
        )
    return left != "none", right != "none"
