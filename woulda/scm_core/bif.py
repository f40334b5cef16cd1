"""Bayesian networks in the Interchange Format (Cozman, 1998), as bnlearn, pgmpy and pyAgrum write it."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.files import read_gzipped_text, read_text
from woulda._base.limits import MAX_OBJECTS, MAX_TABLE_NUMBERS
from woulda.errors import WouldaError, suggest
from woulda.scm_core.base import UNKNOWN, check_name
from woulda.scm_core.language.evaluator import SUM_TOLERANCE
from woulda.scm_core.language.expression import TABLE_LEVELS
from woulda.scm_core.language.parser import quoted

_KEPT_A_CELL = 2  # numbers: a table is both a constant and a node of the network
_WORKING_A_CELL = 32  # numbers, while one table is tabulated over all cases of its parents

# Group 1 is kept: a quoted name, or a property, whose text may be an address.
_COMMENT = re.compile(r'("[^"\n]*+"|\bproperty[ \t][^;{}"\n]{0,1000}+;)|//[^\n]*+|/\*.*?(?:\*/|\Z)', re.DOTALL)
_PROPERTY = re.compile(r'(?<=[;{])\s*+property\s++(?![,}])(?:"[^"\n]*+"|[^;])*+;?')
_BLOCK = re.compile(
    r"\s*+(?P<kind>network|variable|probability)\b(?P<head>[^{}]*+)\{(?P<body>[^}]*+)\}[\s;]*+(?P<outer>\}?)[\s;]*+"
)
_STATES = re.compile(r"\s*+type\s++discrete\s*+\[\s*+(?P<count>\d{1,9})\s*+\]\s*+\{(?P<labels>.*)", re.DOTALL)
_ROW = re.compile(r"(\([^;]*\)|[^\s;]++)([^;]*+)[\s;]*+")
_ITEM = re.compile(r'"([^"]*+)"|([^\s,]++)')

States = Mapping[str, list[str]]


class _ProbabilityBlock(NamedTuple):
    parents: list[str]
    body: str


def is_bif(path: Path) -> bool:
    """Whether a file is named as a network: `.bif`, or `.bif.gz`."""
    return path.name.lower().endswith((".bif", ".bif.gz"))


def read_bif(path: Path) -> dict[str, Any]:
    """The fields of a model with one `categorical` draw for each variable, and no known coupling.

    States are labels, except that 0, 1, 2... in that order are numbers.
    """
    is_gzipped = path.suffix.lower() == ".gz"
    text = read_gzipped_text(path) if is_gzipped else read_text(path)
    try:
        states, blocks = _read_blocks(text)
        _require_room(states, blocks)
        tables = {name: _read_table(name, block, states) for name, block in blocks.items()}
    except WouldaError as error:
        raise WouldaError(f"{path}: {error}") from None
    prefix = "p_"
    while any(name.startswith(prefix) for name in states):
        prefix = f"p{prefix}"
    equations = {}
    for name in states:
        indices = "".join(f"[{quoted(parent)}]" for parent in blocks[name].parents)
        equations[name] = f"categorical({quoted(prefix + name)}{indices})"
    return {
        "name": Path(path.stem).stem if is_gzipped else path.stem,
        "constants": {prefix + name: tables[name] for name in states},
        "values": {name: _values(labels) for name, labels in states.items()},
        "equations": equations,
        "coupling": UNKNOWN,
    }


def _values(labels: list[str]) -> list[str] | list[int]:
    numbers = list(range(len(labels)))
    return numbers if labels == list(map(str, numbers)) else labels


def _read_blocks(text: str) -> tuple[States, dict[str, _ProbabilityBlock]]:
    """Each variable's states, and its probability block."""
    states: dict[str, list[str]] = {}
    blocks: dict[str, _ProbabilityBlock] = {}
    for block in _blocks(text):
        head = block["head"].strip()
        if block["kind"] == "variable":
            name = head.strip('"')
            check_name(name, "variable")
            if name in states:
                raise WouldaError(f"The variable {name} is declared twice. Remove one.")
            states[name] = _read_states(name, block["body"])
        elif block["kind"] == "probability":
            name, *parents = _items(head.removeprefix("(").removesuffix(")").replace("|", ",")) or [""]
            if name in blocks:
                raise WouldaError(f"{name} has two probability blocks. Remove one.")
            blocks[name] = _ProbabilityBlock(parents, block["body"])
    if not 0 < len(states) <= MAX_OBJECTS:
        raise WouldaError(f"It declares {len(states):,} variables. A network needs from 1 to {MAX_OBJECTS:,}.")
    causes = [parent for block in blocks.values() for parent in block.parents]
    for name in [*blocks, *causes, *states]:
        if name not in states:
            raise WouldaError(f"A probability block names {name!r:.60}, which is not declared. {suggest(name, states)}")
        if name not in blocks:
            raise WouldaError(f"{name} has no probability block. Add one, or check that the file is complete.")
    return states, blocks


def _blocks(text: str) -> Iterator[re.Match[str]]:
    def blank(remark: re.Match[str]) -> str:
        """White space that keeps the numbers of the lines."""
        return "\n" * remark[0].count("\n") or " "

    text = _COMMENT.sub(lambda match: match[1] or blank(match), text)
    text = _PROPERTY.sub(blank, text).rstrip()
    at = 0
    while at < len(text):
        block = _BLOCK.match(text, at)
        if not block or block["body"].count("{") != len(block["outer"]):  # Only the list of states has inner braces.
            line = text.count("\n", 0, len(text) - len(text[at:].lstrip())) + 1
            raise WouldaError(
                f"Cannot read line {line}, {text[at : at + 200].strip()!r:.50}. BIF is a list of network, variable and "
                "probability blocks, each closed by a brace."
            )
        at = block.end()
        yield block


def _read_states(name: str, body: str) -> list[str]:
    listed = _STATES.fullmatch(body)
    if listed:
        count = int(listed["count"])
        labels = _items(listed["labels"], count)
        if 0 < count == len(labels) == len(set(labels)):
            return labels
    raise WouldaError(f"Cannot read the states of {name}. Write: type discrete [ 2 ] {{ yes, no }};")


def _items(text: str, count: int = 0) -> list[str]:
    """Names, apart by commas or else by spaces. A `count` of 1 tells one name with spaces from several."""
    if '"' not in text and ("," in text or count == 1):
        return [item.strip() for item in text.split(",") if item.strip()]
    return [within or bare for within, bare in _ITEM.findall(text)]


def _require_room(states: States, blocks: Mapping[str, _ProbabilityBlock]) -> None:
    """A `default` row lets a short file describe huge tables, so their sizes are checked before any is filled."""
    largest = MAX_TABLE_NUMBERS // _WORKING_A_CELL
    room = MAX_TABLE_NUMBERS // _KEPT_A_CELL
    total = 0
    for name, block in blocks.items():
        if len(block.parents) >= TABLE_LEVELS or len(set(block.parents)) < len(block.parents):
            raise WouldaError(f"{name} repeats a parent, or has over {TABLE_LEVELS - 1}. Remove some.")
        cells = math.prod(len(states[each]) for each in (*block.parents, name))
        if cells > largest:
            raise WouldaError(f"The table of {name} is past the limit of {largest:,} cells. Use fewer parents.")
        total += cells
    if total > room:
        raise WouldaError(f"Its tables have {total:,} cells, past the limit of {room:,}. Use fewer parents.")


def _read_table(name: str, block: _ProbabilityBlock, states: States) -> Array:
    """The probabilities, with one axis for each parent and the last for the variable's own states."""
    labels = [states[parent] for parent in block.parents]
    sizes = [len(each) for each in labels]
    width = len(states[name])
    rows = _read_rows(name, block)
    if list(rows) == ["table"] and len(rows["table"]) == width * math.prod(sizes):
        table = np.reshape(rows["table"], (width, -1)).T  # Its own state changes slowest.
    else:
        default = rows.pop("default", [])
        cases = [f"({', '.join(case)})" for case in itertools.product(*labels)]
        listed = [rows.pop(case, default) for case in cases]
        if rows:
            raise WouldaError(
                f"The table of {name} has the row {next(iter(rows))!r:.80}, which fits no case. Check its labels."
            )
        for case, row in zip(cases, listed, strict=True):
            if len(row) != width:
                raise WouldaError(f"The table of {name} needs {width} probabilities for {case}. List them.")
        table = np.array(listed)
    with np.errstate(all="ignore"):
        sound = (table >= 0).all(axis=1) & (np.abs(table.sum(axis=1) - 1) <= SUM_TOLERANCE)
    if not sound.all():
        row = table[sound.argmin()].tolist()
        raise WouldaError(f"The table of {name} has the row {row!r:.80}. Make it non-negative, and sum to 1.")
    return table.reshape(*sizes, width)


def _read_rows(name: str, block: _ProbabilityBlock) -> dict[str, list[float]]:
    """The numbers of each row, by its key: "table", "default", or a case such as "(yes, no)"."""
    rows: dict[str, list[float]] = {}
    for key, text in _ROW.findall(block.body):
        if key.startswith("("):
            key = f"({', '.join(_items(key[1:-1], len(block.parents)))})"
        if key in rows:
            raise WouldaError(f"The table of {name} lists {key:.80} twice. Remove one.")
        rows[key] = [_number(name, word) for word in text.replace(",", " ").split()]
    return rows


def _number(name: str, word: str) -> float:
    try:
        return float(word)
    except ValueError:
        raise WouldaError(f"The table of {name} holds {word!r:.60}. Write numbers such as 0.25.") from None
