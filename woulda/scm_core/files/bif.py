"""Bayesian networks in the Interchange Format (Cozman, 1998), as bnlearn, pgmpy and pyAgrum write it."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from woulda.arrays import Array
from woulda.errors import WouldaError, suggest
from woulda.files import read_text
from woulda.scm_core.binding import MAX_VARIABLES, check_name
from woulda.scm_core.finite.network import MAX_CELLS, MAX_TOTAL_CELLS, Network, Node
from woulda.scm_core.graphs.walks import causal_order
from woulda.scm_core.language.evaluator import SUM_TOLERANCE
from woulda.scm_core.language.spelling import quoted
from woulda.scm_core.model import SCM, UNKNOWN
from woulda.scm_core.system import System

MAX_PARENTS = 20

_COMMENT = re.compile(r'("[^"\n]*+")|(?<![^\s;{}])(?://[^\n]*+|/\*.*?(?:\*/|\Z))', re.DOTALL)
_PROPERTY = re.compile(r'()(?<=[;{])\s*+property\s++(?![,}])(?:"[^"\n]*+"|[^;])*+;?')
_BLOCK = re.compile(r"\s*+(network|variable|probability)\b([^{}]*+)\{((?:[^{}]++|\{[^{}]*+\})*+)\}[\s;]*+")
_STATES = re.compile(r"\s*+type\s++discrete\s*+\[\s*+(\d{1,9})\s*+\]\s*+\{([^{}]*+)\}[\s;]*+")
_ITEM = re.compile(r'"([^"]*+)"|([^\s,]++)')


def read_bif(path: Path) -> SCM:
    """The network as a model with one `categorical` draw for each variable, and no known coupling.

    States are labels, except that 0, 1, 2... in that order are numbers.
    """
    text = read_text(path)
    try:
        states, blocks = _read_blocks(text)
        tables, room = {}, MAX_TOTAL_CELLS
        for name, (parents, body) in blocks.items():
            tables[name] = _read_table(name, parents, body, states, min(room, MAX_CELLS))
            room -= tables[name].size
        return _model(path.stem, states, {name: blocks[name][0] for name in states}, tables)
    except WouldaError as error:
        raise WouldaError(f"{path}: {error}") from None


def _read_blocks(text: str) -> tuple[dict[str, list[str]], dict[str, tuple[list[str], str]]]:
    """Each variable's states, and its parents with the text of its table."""
    states: dict[str, list[str]] = {}
    blocks: dict[str, tuple[list[str], str]] = {}
    for kind, head, body in _blocks(text):
        if kind == "variable":
            name, listed = head.strip().strip('"'), _STATES.fullmatch(body)
            check_name(name, "variable")
            labels = _items(listed[2], int(listed[1])) if listed else []
            if not listed or not labels or not int(listed[1]) == len(labels) == len(set(labels)):
                raise WouldaError(f"Cannot read the states of {name}. Write: type discrete [ 2 ] {{ yes, no }};")
            if states.setdefault(name, labels) is not labels:
                raise WouldaError(f"The variable {name} is declared twice. Remove one.")
        elif kind == "probability":
            name, *parents = _items(head.strip().removeprefix("(").removesuffix(")").replace("|", ",")) or [""]
            if name in blocks:
                raise WouldaError(f"{name} has two probability blocks. Remove one.")
            blocks[name] = parents, body
    if not 0 < len(states) <= MAX_VARIABLES:
        raise WouldaError(f"It declares {len(states):,} variables. A network needs from 1 to {MAX_VARIABLES:,}.")
    for name in [*blocks, *(parent for parents, _ in blocks.values() for parent in parents), *states]:
        if name not in states:
            raise WouldaError(f"A probability block names {name!r:.60}, which is not declared. {suggest(name, states)}")
        if name not in blocks:
            raise WouldaError(f"{name} has no probability block. Add one, or check that the file is complete.")
    return states, blocks


def _blocks(text: str) -> Iterator[tuple[str, ...]]:
    for remark in [_COMMENT] * ("//" in text or "/*" in text) + [_PROPERTY] * ("property" in text):
        text = remark.sub(lambda match: match[1] or "\n" * match[0].count("\n") or " ", text)
    text, at = text.rstrip(), 0
    while at < len(text):
        block = _BLOCK.match(text, at)
        if not block:
            line = text.count("\n", 0, len(text) - len(text[at:].lstrip())) + 1
            raise WouldaError(
                f"Cannot read line {line}, {text[at : at + 200].strip()!r:.50}. BIF is a list of network, variable and "
                "probability blocks, each closed by a brace."
            )
        at = block.end()
        yield block.groups()


def _items(text: str, count: int = 0) -> list[str]:
    """Names, apart by commas or else by spaces. A `count` of 1 tells one name with spaces from several."""
    if '"' not in text and ("," in text or count == 1):
        return [item.strip() for item in text.split(",") if item.strip()]
    return [within or bare for within, bare in _ITEM.findall(text)]


def _read_table(name: str, parents: list[str], body: str, states: dict[str, list[str]], room: int) -> Array:
    """The probabilities, with one axis for each parent and then the variable's own. Rows go by their labels."""
    sizes, width = [len(states[parent]) for parent in parents[: MAX_PARENTS + 1]], len(states[name])
    if len(parents) > MAX_PARENTS or math.prod(sizes) * width > room or len(set(parents)) < len(parents):
        raise WouldaError(
            f"{name} repeats a parent, or is past the limits of {MAX_PARENTS} parents and {room:,} cells."
        )
    rows: dict[tuple[str, ...] | str, list[str]] = {}
    for statement in filter(None, map(str.strip, body.split(";"))):
        if statement[0] == "(":
            labels, _, numbers = statement[1:].rpartition(")")
            key: tuple[str, ...] | str = tuple(_items(labels, len(parents)))
        else:
            key, numbers = [*statement.split(None, 1), ""][:2]
        if key in rows:
            raise WouldaError(f"The table of {name} lists {key!r:.80} twice. Remove one.")
        rows[key] = numbers.replace(",", " ").split()
    if list(rows) == ["table"] and len(rows["table"]) == math.prod(sizes) * width:  # Its own state changes slowest.
        return _probabilities(name, rows["table"]).reshape(width, -1).T.reshape(*sizes, width)
    default = rows.pop("default", None)
    cases = list(itertools.product(*(states[parent] for parent in parents)))
    listed = [rows.pop(case, default) for case in cases]
    if rows:
        raise WouldaError(
            f"The table of {name} has the row {next(iter(rows))!r:.80}, which fits no case. Check its labels."
        )
    for case, row in zip(cases, listed, strict=True):
        if row is None or len(row) != width:
            raise WouldaError(f"The table of {name} needs {width} probabilities for ({', '.join(case)}). List them.")
    return _probabilities(name, listed).reshape(*sizes, width)


def _probabilities(name: str, numbers: object) -> Array:
    try:
        return np.array(numbers, float)
    except ValueError as error:
        raise WouldaError(f"In the table of {name}: {error!s:.100}. Write numbers such as 0.25.") from None


def _model(title: str, states: dict[str, list[str]], parents: dict[str, list[str]], tables: dict[str, Array]) -> SCM:
    """The tables are already what `SCM` would work out from the equations, so it is spared that work."""
    prefix = "p_"
    while any(name.startswith(prefix) for name in states):
        prefix = f"p{prefix}"
    values = {
        name: list(range(len(labels))) if all(label == str(at) for at, label in enumerate(labels)) else labels
        for name, labels in states.items()
    }
    network = Network(System({}, {}), {}, {})
    for name in causal_order(parents, "The variables form"):
        table = tables[name]
        total = table.cumsum(axis=-1)[..., -1:]
        if not (table.min() >= 0 and np.abs(total - 1).max() <= SUM_TOLERANCE):
            row = table[~((table >= 0) & (np.abs(total - 1) <= SUM_TOLERANCE)).all(axis=-1)][0].tolist()
            raise WouldaError(f"The table of {name} has the row {row!r:.80}. Make it non-negative, and sum to 1.")
        table.flags.writeable = False
        network.values[name] = np.array(values[name])
        network.nodes[name] = Node(
            "categorical", network.values[name], tuple(parents[name]), table / total, f"{name}#0"
        )
    return SCM.from_network(
        network,
        name=title,
        constants={prefix + name: tables[name] for name in states},
        values=values,
        equations={
            name: f"categorical({quoted(prefix + name)}{''.join(f'[{quoted(parent)}]' for parent in parents[name])})"
            for name in states
        },
        coupling=UNKNOWN,
    )
