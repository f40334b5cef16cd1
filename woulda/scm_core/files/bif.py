"""Bayesian networks in the Interchange Format (Cozman, 1998), as bnlearn, pgmpy and pyAgrum write it."""

import bisect
import contextlib
import gzip
import io
import itertools
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import SchemaValidator, ValidationError, core_schema

from woulda._base.arrays import Array
from woulda._base.files import MAX_FILE_BYTES, read_text
from woulda.errors import WouldaError, suggest
from woulda.scm_core.binding import MAX_VARIABLES, check_name
from woulda.scm_core.finite.network import MAX_CELLS, MAX_TOTAL_CELLS, Network, Node
from woulda.scm_core.graphs.walks import causal_order
from woulda.scm_core.language.evaluator import SUM_TOLERANCE
from woulda.scm_core.language.spelling import quoted
from woulda.scm_core.model import SCM, UNKNOWN
from woulda.scm_core.system import System

MAX_PARENTS = 20

# Group 1 is kept: a quoted name, or a property, whose text may be an address.
_COMMENT = re.compile(r'("[^"\n]*+"|\bproperty[ \t][^;{}"\n]{0,1000}+;)|//[^\n]*+|/\*.*?(?:\*/|\Z)', re.DOTALL)
_PROPERTY = re.compile(r'()(?<=[;{])\s*+property\s++(?![,}])(?:"[^"\n]*+"|[^;])*+;?')
_BLOCK = re.compile(r"\s*+(network|variable|probability)\b([^{}]*+)\{([^}]*+)\}[\s;]*+(\}?)[\s;]*+")
_STATES = re.compile(r"\s*+type\s++discrete\s*+\[\s*+(\d{1,9})\s*+\]\s*+\{(.*)", re.DOTALL)
_ROW = re.compile(r"(\([^;]*\)|[^\s;]++)([^;]*+)[\s;]*+")
_ITEM = re.compile(r'"([^"]*+)"|([^\s,]++)')
_FLOATS = SchemaValidator(core_schema.list_schema(core_schema.float_schema(), fail_fast=True))  # `float` is slower.


def is_bif(path: Path) -> bool:
    """Whether a file is named as a network: `.bif`, or `.bif.gz`."""
    return path.name.lower().endswith((".bif", ".bif.gz"))


def read_bif(path: Path) -> SCM:
    """The network as a model with one `categorical` draw for each variable, and no known coupling.

    States are labels, except that 0, 1, 2... in that order are numbers.
    """
    if path.suffix.lower() == ".gz":
        text, title = _unpacked_text(path), Path(path.stem).stem
    else:
        text, title = read_text(path), path.stem
    try:
        states, blocks = _read_blocks(text)
        parents = {name: blocks[name][0] for name in states}
        _require_room(states, parents)
        tables = {name: _read_table(name, *block, states) for name, block in blocks.items()}
        return _model(title, states, parents, tables)
    except WouldaError as error:
        raise WouldaError(f"{path}: {error}") from None


def _unpacked_text(path: Path) -> str:
    try:
        with gzip.open(path) as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise WouldaError(f"{path} unpacks to more than the limit of {MAX_FILE_BYTES:,} bytes. Check the path.")
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise WouldaError(
            f"{path} is not a whole gzip file ({error}). Fetch it again or, if it is unpacked, end its name with .bif."
        ) from error
    except OSError as error:
        raise WouldaError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise WouldaError(f"{path} does not hold UTF-8 text (byte {error.start}). Save it again as UTF-8.") from error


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
    for name in [*blocks, *[parent for parents, _ in blocks.values() for parent in parents], *states]:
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
        if not block or block[3].count("{") != len(block[4]):  # Only the list of states has braces of its own.
            line = text.count("\n", 0, len(text) - len(text[at:].lstrip())) + 1
            raise WouldaError(
                f"Cannot read line {line}, {text[at : at + 200].strip()!r:.50}. BIF is a list of network, variable and "
                "probability blocks, each closed by a brace."
            )
        at = block.end()
        yield block.group(1, 2, 3)


def _items(text: str, count: int = 0) -> list[str]:
    """Names, apart by commas or else by spaces. A `count` of 1 tells one name with spaces from several."""
    if '"' not in text and ("," in text or count == 1):
        return list(filter(None, map(str.strip, text.split(","))))
    return [within or bare for within, bare in _ITEM.findall(text)]


def _require_room(states: dict[str, list[str]], parents: dict[str, list[str]]) -> None:
    """A `default` row lets a short file describe huge tables, so their sizes are checked before any is filled."""
    total = 0
    for name, causes in parents.items():
        cells = math.prod([len(states[each]) for each in (name, *causes[:MAX_PARENTS])])
        if len(causes) > MAX_PARENTS or cells > MAX_CELLS or len(set(causes)) < len(causes):
            raise WouldaError(
                f"{name} repeats a parent, or is past the limits of {MAX_PARENTS} parents and {MAX_CELLS:,} cells."
            )
        total += cells
    if total > MAX_TOTAL_CELLS:
        raise WouldaError(f"Its tables have {total:,} cells, past the limit of {MAX_TOTAL_CELLS:,}. Use fewer parents.")


def _read_table(name: str, parents: list[str], body: str, states: dict[str, list[str]]) -> Array:
    """The probabilities, a row for each case of the parents. Rows go by their labels, in whatever order they stand."""
    labels, width = [states[parent] for parent in parents], len(states[name])
    count = math.prod(map(len, labels))
    found = _ROW.findall(body)
    if len(found) == 1 and found[0][0] == "table" and len(words := _words(found[0][1])) == count * width:
        return _numbers(name, words).reshape(width, count).T  # Its own state changes slowest.
    cases = list(map(", ".join, itertools.product(*labels)))
    listed = _in_order(name, found, cases, len(parents))
    words = _words(" ; ".join([*listed, ""]))
    if words[width :: width + 1] != [";"] * count or len(words) != count * (width + 1):
        case = next(case for case, row in zip(cases, listed, strict=True) if len(_words(row)) != width)
        raise WouldaError(f"The table of {name} needs {width} probabilities for ({case}). List them.")
    del words[width :: width + 1]
    return _numbers(name, words).reshape(count, width)


def _in_order(name: str, found: list[tuple[str, str]], cases: list[str], parents: int) -> list[str]:
    """The text of each case's numbers."""
    rows = dict(found)
    with contextlib.suppress(KeyError):  # Most files list every case once, and spell it as `cases` does.
        if len(found) == len(cases):
            return [rows.pop(f"({case})") for case in cases]
    rows = {}
    for key, numbers in found:
        key = f"({', '.join(_items(key[1:-1], parents))})" if key[0] == "(" else key
        if key in rows:
            raise WouldaError(f"The table of {name} lists {key:.80} twice. Remove one.")
        rows[key] = numbers
    default = rows.pop("default", "")
    listed = [rows.pop(f"({case})", default) for case in cases]
    if rows:
        raise WouldaError(
            f"The table of {name} has the row {next(iter(rows))!r:.80}, which fits no case. Check its labels."
        )
    return listed


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _numbers(name: str, words: list[str]) -> Array:
    try:
        return np.fromiter(_FLOATS.validate_python(words), float, len(words))
    except ValidationError as error:
        word = error.errors()[0]["input"]
        raise WouldaError(f"The table of {name} holds {word!r:.60}. Write numbers such as 0.25.") from None


def _normalised(tables: dict[str, Array]) -> dict[str, Array]:
    """Each table with its rows checked, and scaled to sum to 1. All tables of one width are handled together."""
    scaled: dict[str, Array] = {}
    for width in sorted({table.shape[1] for table in tables.values()}):
        alike = {name: table for name, table in tables.items() if table.shape[1] == width}
        rows = np.concatenate(list(alike.values()))
        ends = list(itertools.accumulate(map(len, alike.values()), initial=0))
        with np.errstate(all="ignore"):
            total = rows.cumsum(axis=1)[:, -1:]
        sound = (rows >= 0) & (np.abs(total - 1) <= SUM_TOLERANCE)
        if not sound.all():
            at = sound.argmin() // width
            name, row = list(alike)[bisect.bisect(ends, at) - 1], rows[at].tolist()
            raise WouldaError(f"The table of {name} has the row {row!r:.80}. Make it non-negative, and sum to 1.")
        rows /= total
        scaled |= {name: rows[start:end] for name, start, end in zip(alike, ends, ends[1:], strict=False)}
    return scaled


def _model(title: str, states: dict[str, list[str]], parents: dict[str, list[str]], tables: dict[str, Array]) -> SCM:
    """The tables are already what `SCM` would work out from the equations, so it is spared that work."""
    prefix = "p_"
    while any(name.startswith(prefix) for name in states):
        prefix = f"p{prefix}"
    scaled, index = _normalised(tables), {name: f"[{quoted(name)}]" for name in states}
    values: dict[str, list[Any]] = {}
    constants, equations, nodes = {}, {}, {}
    for name, labels in states.items():
        numbered = labels[0] == "0" and labels == list(map(str, range(len(labels))))
        values[name] = list(range(len(labels))) if numbered else labels
        shape = [len(states[each]) for each in (*parents[name], name)]
        constants[prefix + name] = tables[name].reshape(shape)
        constants[prefix + name].setflags(write=False)
        equations[name] = f"categorical({quoted(prefix + name)}{''.join(map(index.__getitem__, parents[name]))})"
        table = scaled[name].reshape(shape)
        nodes[name] = Node("categorical", np.array(values[name]), tuple(parents[name]), table, f"{name}#0")
    network = Network(System({}, {}), {}, {})
    network.nodes = {name: nodes[name] for name in causal_order(parents, "The variables form")}
    network.values = {name: node.values for name, node in network.nodes.items()}
    return SCM.from_network(
        network, name=title, constants=constants, values=values, equations=equations, coupling=UNKNOWN
    )
