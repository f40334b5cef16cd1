"""CSV as spreadsheets save it and open it: finding its header and its numbers, and keeping its text from running."""

import codecs
import csv
import io
import logging
import re
import statistics
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from woulda._base.arrays import Array
from woulda._base.cells import AMBIGUOUS, SAMPLE_ROWS, starts_like, typed
from woulda._base.dtypes import plain, spelled
from woulda.errors import WouldaError, listing

SAMPLE_BYTES = 2_000_000
_SCANNED_BYTES = 1 << 17
_FORMULA = r"'*(?:\s*[=+\-@]|[\t\r])"  # text that a spreadsheet would run; a leading apostrophe keeps it text


class CsvText(NamedTuple):
    """A file or its content, and a view of the same bytes, which are read only where they are used."""

    source: Path | bytes
    content: Array

    @classmethod
    def of(cls, source: Path | bytes) -> "CsvText":
        """Map a file, or view some bytes."""
        if isinstance(source, bytes):
            return cls(source, np.frombuffer(source, np.uint8))
        return cls(source, np.memmap(source, mode="r").view(np.ndarray)) if source.stat().st_size else cls.of(b"")


class _CsvRow(NamedTuple):
    line: int
    cells: list[str]


def guarded(table: pl.DataFrame) -> pl.DataFrame:
    """The table with an apostrophe before any text that a spreadsheet would take for a formula."""
    table = table.with_columns(spelled(plain(column)) for column in table)
    text = pl.col(pl.String, pl.Categorical, pl.Enum).cast(pl.String)
    table = table.with_columns(text.str.replace(f"^({_FORMULA})", "'$1"))
    return table.rename(lambda name: re.sub(f"^({_FORMULA})", r"'\1", name))


def read_csv(text: CsvText, path: Path, separators: str = "\t;,|") -> pl.DataFrame:
    """The table in some UTF-8 text, with one of the `separators`. `path` names it in messages."""
    source, content = text
    sample = bytes(content[:SAMPLE_BYTES])
    if sample.startswith(b"x^"):  # polars would take that for the mark of zlib data
        source = codecs.BOM_UTF8 + bytes(content)
    line_end = "\r" if b"\r" in sample and b"\n" not in sample else "\n"
    if len(sample) == SAMPLE_BYTES:
        sample = sample.rpartition(line_end.encode())[0]
    separator, lines_above, header = _layout(sample.decode("utf-8-sig"), path, separators)

    def read(types: Mapping[str, Any], rows: int | None = None) -> pl.DataFrame:
        table = pl.read_csv(
            source,
            has_header=False,
            skip_lines=lines_above,
            schema=types,
            separator=separator,
            eol_char=line_end,
            n_rows=rows,
            glob=False,
            raise_if_empty=False,
            missing_columns="insert",
        )
        return table.with_columns(_trimmed(column) for column in table if column.dtype == pl.String)

    # The first rows suggest the types, which is many times faster than converting text; a misfit falls back on that.
    as_text = dict.fromkeys(header, pl.String)
    head = read(as_text, SAMPLE_ROWS)
    marks = _decimal_marks(head.get_columns(), separator)
    types = {column.name: typed(column, marks.replace(",", "")).dtype for column in head}
    try:
        table = read(as_text if _may_hold_codes(content, separator) else types)
    except pl.exceptions.ComputeError:
        table = read(as_text)
    if separator != "," and not marks:  # A later row may show the mark.
        numbers = [column for column in table.select(pl.col(pl.String)) if starts_like(column, r"^[+-]?[\d.,]")]
        marks = _decimal_marks(numbers, separator) or ("," if separator == ";" else "")
    table = table.with_columns(typed(column, marks) for column in table if column.dtype == pl.String)
    table = table.drop(name for name, named in header.items() if not named and table[name].is_null().all())
    if all(column.has_nulls() for column in table):
        table = table.filter(pl.any_horizontal(pl.all().is_not_null()))
    _refuse_totals(table, path)
    return table


def _may_hold_codes(text: Array, separator: str) -> bool:
    """Whether any cell may start like `007`, which a parser of numbers would quietly read as 7."""
    for start in range(0, len(text), _SCANNED_BYTES):
        chars = text[start : start + _SCANNED_BYTES + 2]
        zeros = (chars[1:-1] == ord("0")) & (chars[2:] - np.uint8(ord("0")) < 10)
        if (zeros & ((chars[:-2] == ord(separator)) | (chars[:-2] <= ord('"')))).any():  # or a space, a line's end
            return True
    return False


def _layout(sample: str, path: Path, separators: str) -> tuple[str, int, dict[str, bool]]:
    """The separator, the lines up to the end of the header, and for each column whether the header names it."""
    candidates = [mark for mark in separators if mark in sample] or [","]
    splits = {separator: _first_rows(sample, separator) for separator in candidates}
    separator = max(splits, key=lambda mark: sum(len(row.cells) > 1 for row in splits[mark]))
    rows = splits[separator]
    if not rows:
        raise WouldaError(f"{path} is empty. It needs a header that names the columns, then the rows.")
    first = _header_index(rows)
    if first:
        titles = listing(" ".join(row.cells).strip()[:60] for row in rows[:first])
        logging.getLogger("woulda").warning("%s: skipped the text above the header: %s", path, titles)
    header, *body = rows[first:]
    names = [re.sub(f"^'({_FORMULA})", r"\1", name) for name in header.cells]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise WouldaError(
            f"{path}, line {header.line}: the header repeats {listing(repeated)}. Give each column its own name."
        )
    for row in body:
        if any(row.cells[len(names) :]):
            raise WouldaError(
                f"{path}, line {row.line} has {len(row.cells)} cells, but the header on line {header.line} has "
                f"{len(names)}. Put quotes around any cell that holds {separator!r}."
            )
    width = max(len(row.cells) for row in rows[first:])
    names += [""] * (width - len(names))
    return separator, header.line, {name or f"(column {index + 1})": bool(name) for index, name in enumerate(names)}


def _first_rows(sample: str, separator: str) -> list[_CsvRow]:
    """The first rows, without the empty ones."""
    reader = csv.reader(io.StringIO(sample, newline=""), delimiter=separator, skipinitialspace=True)
    rows = [_CsvRow(reader.line_num, [cell.strip() for cell in cells]) for cells in islice(reader, SAMPLE_ROWS)]
    return [row for row in rows if any(row.cells)]


def _header_index(rows: list[_CsvRow]) -> int:
    """The first row that is about as full as most. Its first cell may be empty, as above an index column."""
    filled = [sum(map(bool, row.cells)) for row in rows]
    usual = max(statistics.median_high(filled), min(2, max(filled)))
    first = next(index for index, row in enumerate(rows) if filled[index] + int(not row.cells[0]) >= usual)
    if first and filled[first - 1] > 1 and any(re.fullmatch(r"[+-]?[\d.,]+", cell) for cell in rows[first].cells):
        return first - 1  # That row is data, under a header that leaves some columns unnamed.
    return first


def _trimmed(text: pl.Series) -> pl.Series:
    """Text without the spaces around it or the apostrophe that guards a formula, and with blank cells missing.

    Accents and no-break spaces get one spelling, so that labels which look the same are the same.
    """
    if not text.unique().str.contains(rf"^\s|\s$|^$|^'{_FORMULA}|[\p{{M}}\xa0\u202f]").any():
        return text
    text = text.str.normalize("NFC").str.replace_all(r"[\xa0\u202f]", " ")
    return text.str.strip_chars().str.replace(f"^'({_FORMULA})", "$1").replace("", None)


def _decimal_marks(text: list[pl.Series], separator: str) -> str:
    """The decimal marks in use. `1.234` may be a thousand, so it takes its meaning from the numbers around it."""
    cells = pl.concat([pl.Series(dtype=pl.String), *(column.rename("") for column in text)])
    plain = cells.filter(~cells.str.contains(AMBIGUOUS))
    seen = "".join(mark for mark in ".," if plain.str.contains(rf"^[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?$").any())
    if separator == ",":  # a quoted `3,7` may be a list, so it does not settle what `1,234` means
        return "," if seen == "," and len(plain) == cells.count() else "."
    return seen


def _refuse_totals(table: pl.DataFrame, path: Path) -> None:
    if table.height < 2:
        return
    for column in table.select(pl.col(pl.String)):
        last = column[-1]
        if re.fullmatch(r"(?i)(grand )?(totals?|sum):?", last or "") and (column == last).sum() == 1:
            raise WouldaError(
                f"{path} ends with a row of totals ({last!r} in column {column.name!r}). Delete that row."
            )
