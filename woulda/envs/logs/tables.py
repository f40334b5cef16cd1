"""Reading and writing tables: CSV as spreadsheets save it, Parquet, pandas and polars."""

import csv
import gzip
import io
import logging
import re
import statistics
import zlib
from collections import Counter
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from woulda.errors import WouldaError, listing
from woulda.saving import replacing

MAX_UNPACKED_BYTES = 8_000_000_000
_SAMPLE_BYTES = 2_000_000
_SAMPLE_ROWS = 200
_PARQUET = (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xls", ".ods")
_SCANNED_BYTES = 1 << 17
_FORMULA = r"'*(?:\s*[=+\-@]|[\t\r])"  # text that a spreadsheet would run; a leading apostrophe keeps it text


def read_table(source: Any) -> pl.DataFrame:
    """A polars table from a path (CSV, gzipped CSV or Parquet), a pandas or polars table, or a dict of columns.

    A CSV file may use commas, semicolons or tabs, and have a title above its header and empty rows. Only an empty
    cell is missing: `NA` is a label. A column holds numbers only if every cell is one, so `007` stays text.

    >>> read_table({"arm": ["NA", "b"], "reward": [1, 0]}).rows()
    [('NA', 1), ('b', 0)]
    """
    if isinstance(source, str | PathLike):
        return _read_file(Path(source))
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return source.lazy().collect()
    if not hasattr(source, "items"):
        raise WouldaError(
            f"Cannot read a table from a {type(source).__name__}. Give a path, or a pandas or polars table."
        )
    try:
        return pl.DataFrame([_column(str(name), values) for name, values in source.items()])
    except (pl.exceptions.PolarsError, TypeError, ValueError) as error:
        raise WouldaError(f"Cannot make a table of these columns: {_first_line(error)}") from error


def write_table(table: pl.DataFrame, path: str | PathLike[str]) -> None:
    """Write Parquet or CSV (gzipped for `.gz`), by the suffix. Only Parquet tells the label "1" from the number."""
    suffix = Path(path).suffix.lower()
    if suffix in _WORKBOOKS:
        raise WouldaError(f"Cannot write the workbook {path}. Write a .csv file, which any spreadsheet opens.")
    if suffix not in _PARQUET and (nested := [name for name, dtype in table.schema.items() if dtype.is_nested()]):
        raise WouldaError(f"A CSV file cannot hold the arrays in {listing(nested)}. Write to a .parquet file.")
    with replacing(Path(path)) as file:
        if suffix in _PARQUET:
            table.write_parquet(file)
        elif suffix == ".gz":
            with gzip.GzipFile("", "wb", compresslevel=4, fileobj=file) as packed:
                guarded(table).write_csv(packed)  # type: ignore[call-overload]
        else:
            guarded(table).write_csv(file)


def guarded(table: pl.DataFrame) -> pl.DataFrame:
    """The table with an apostrophe before any text that a spreadsheet would take for a formula."""
    text = pl.col(pl.String, pl.Categorical, pl.Enum).cast(pl.String)
    table = table.with_columns(text.str.replace(f"^({_FORMULA})", "'$1"))
    return table.rename(lambda name: re.sub(f"^({_FORMULA})", r"'\1", name))


def _column(name: str, values: Any) -> pl.Series:
    if hasattr(values, "isna"):  # pandas, whose own conversion would need pyarrow
        plain = values.to_numpy()
        values = plain if plain.dtype != object else values.to_numpy(dtype=object, na_value=None).tolist()
    return pl.Series(name, values, strict=False, nan_to_null=True)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]


def _read_file(path: Path) -> pl.DataFrame:
    if path.suffix.lower() in _WORKBOOKS:
        raise WouldaError(f"{path} is a workbook. Save the sheet as CSV (UTF-8).")
    try:
        with path.open("rb") as file:
            if path.suffix.lower() in _PARQUET:
                return pl.read_parquet(file)
            sample = file.read(_SAMPLE_BYTES)
        if path.suffix.lower() != ".gz":
            return _read_csv(path.resolve(), sample, path)
        unpacked = _unpack(path)
        return _read_csv(unpacked, unpacked[:_SAMPLE_BYTES], path)
    except (OSError, EOFError, zlib.error) as error:
        raise WouldaError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}. Check the file."
        ) from error
    except (pl.exceptions.PolarsError, UnicodeDecodeError, csv.Error) as error:
        if "utf-8" in str(error).lower():
            raise WouldaError(f"{path} is not UTF-8 text. Save it again as CSV (UTF-8).") from error
        raise WouldaError(
            f"Cannot read {path} as a table: {_first_line(error)}. Each row needs one cell for each column of the "
            "header, with quotes around any cell that holds the separator."
        ) from error


def _unpack(path: Path) -> bytes:
    unpacked = io.BytesIO()
    with gzip.open(path) as file:
        while piece := file.read(1 << 24):
            if unpacked.write(piece) + unpacked.tell() > MAX_UNPACKED_BYTES:
                raise WouldaError(f"{path} unpacks to over {MAX_UNPACKED_BYTES // 10**9} GB. Save it as Parquet.")
    return unpacked.getvalue()


def _read_csv(source: Path | bytes, sample: bytes, path: Path) -> pl.DataFrame:
    line_end = "\r" if b"\r" in sample and b"\n" not in sample else "\n"
    if len(sample) == _SAMPLE_BYTES:
        sample = sample.rpartition(line_end.encode())[0]
    separator, lines_above, header = _layout(sample.decode("utf-8-sig"), path)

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
    head = read(as_text, _SAMPLE_ROWS)
    marks = _decimal_marks(head, separator)
    types = {column.name: _typed(column, marks.replace(",", "")).dtype for column in head}
    try:
        table = read(as_text if _may_hold_codes(source, separator) else types)
    except pl.exceptions.ComputeError:
        table = read(as_text)
    table = table.with_columns(_typed(column, marks) for column in table if column.dtype == pl.String)
    table = table.drop(name for name, named in header.items() if not named and table[name].is_null().all())
    if all(column.has_nulls() for column in table):
        table = table.filter(pl.any_horizontal(pl.all().is_not_null()))
    _refuse_totals(table, path)
    return table


def _may_hold_codes(source: Path | bytes, separator: str) -> bool:
    """Whether any cell may start like `007`, which a parser of numbers would quietly read as 7."""
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
        piece = b""
        while more := file.read(_SCANNED_BYTES):
            piece = piece[-2:] + more
            chars = np.frombuffer(piece, np.uint8)
            zeros = (chars[1:-1] == ord("0")) & (chars[2:] - np.uint8(ord("0")) < 10)
            if (zeros & ((chars[:-2] == ord(separator)) | (chars[:-2] <= ord('"')))).any():  # or a space, a line's end
                return True
    return False


def _layout(sample: str, path: Path) -> tuple[str, int, dict[str, bool]]:
    """The separator, the lines up to the end of the header, and for each column whether the header names it."""

    def split(separator: str) -> list[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(sample, newline=""), delimiter=separator, skipinitialspace=True)
        rows = (
            (reader.line_num, [cell.strip() for cell in row])
            for _, row in zip(range(_SAMPLE_ROWS), reader, strict=False)
        )
        return [(line, row) for line, row in rows if any(row)]

    splits = {separator: split(separator) for separator in [mark for mark in "\t;," if mark in sample] or ","}
    separator = max(splits, key=lambda mark: sum(len(row) > 1 for _, row in splits[mark]))
    rows = splits[separator]
    if not rows:
        raise WouldaError(f"{path} is empty. It needs a header that names the columns, then the rows.")
    filled = [sum(map(bool, row)) for _, row in rows]
    usual = max(statistics.median_high(filled), min(2, max(filled)))
    first = next(index for index, (_, row) in enumerate(rows) if filled[index] + (not row[0]) >= usual)
    if first and filled[first - 1] > 1 and any(re.fullmatch(r"[+-]?[\d.,]+", cell) for cell in rows[first][1]):
        first -= 1  # that row is data, under a header that leaves some columns unnamed
    if first:
        titles = listing(" ".join(row).strip()[:60] for _, row in rows[:first])
        logging.getLogger("woulda").warning("%s: skipped the text above the header: %s", path, titles)
    line, names = rows[first]
    names = [re.sub(f"^'({_FORMULA})", r"\1", name) for name in names]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise WouldaError(
            f"{path}, line {line}: the header repeats {listing(repeated)}. Give each column its own name."
        )
    width = len(names)
    for number, row in rows[first + 1 :]:
        if any(row[len(names) :]):
            raise WouldaError(
                f"{path}, line {number} has {len(row)} cells, but the header on line {line} has {len(names)}. "
                f"Put quotes around any cell that holds {separator!r}."
            )
        width = max(width, len(row))
    names += [""] * (width - len(names))
    return separator, line, {name or f"(column {index + 1})": bool(name) for index, name in enumerate(names)}


def _trimmed(text: pl.Series) -> pl.Series:
    """Text without the spaces around it or the apostrophe that guards a formula, and with blank cells missing.

    Accents and no-break spaces get one spelling, so that labels which look the same are the same.
    """
    if not text.unique().str.contains(rf"^\s|\s$|^$|^'{_FORMULA}|[\p{{M}}\xa0\u202f]").any():
        return text
    text = text.str.normalize("NFC").str.replace_all(r"[\xa0\u202f]", " ")
    return text.str.strip_chars().str.replace(f"^'({_FORMULA})", "$1").replace("", None)


def _decimal_marks(head: pl.DataFrame, separator: str) -> str:
    """The decimal marks in use. `1.234` may be a thousand, so it takes its meaning from the numbers around it."""
    cells = pl.concat(column.rename("") for column in head)
    plain = cells.filter(~cells.str.contains(r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"))
    seen = "".join(mark for mark in ".," if plain.str.contains(rf"^[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?$").any())
    if separator == ",":
        return "," if seen == "," else "."
    return seen or ("," if separator == ";" else ".")


def _ungrouped(text: pl.Series) -> pl.Series | None:
    """Numbers without their thousands separators, if a cell such as `1.234,5` shows which mark is which."""
    for between, mark in (",.", ".,", " ,", " .", "'."):
        thousands = rf"^[+-]?[1-9]\d{{0,2}}([{between}]\d{{3}})+"
        proof, valid = rf"{thousands}[{mark}]\d+$", rf"({thousands}|^[+-]?\d+)([{mark}]\d+)?$"
        if text.head(_SAMPLE_ROWS).str.contains(valid).all() and text.str.contains(proof).any():
            plain = text.str.replace_all(between, "", literal=True).str.replace(",", ".", literal=True)
            return plain.cast(pl.Float64, strict=False) if text.str.contains(valid).all() else None
    return None


def _typed(text: pl.Series, decimal_marks: str) -> pl.Series:
    """The column as whole numbers, decimals or truth values if every cell is one, and otherwise as it is."""
    first = text.drop_nulls().head(1)
    if not first.str.contains(r"(?i)^([+-]?[\d.,]|true$|false$|nan$|[+-]?inf)").any():
        return text
    if text.str.contains(r"^0\d|^\d{19}").any():  # codes, whose digits a number would lose
        return text
    spellings = [text.cast(pl.Int64, strict=False)]
    if "." in decimal_marks:
        spellings.append(text.cast(pl.Float64, strict=False))
    if "," in decimal_marks and not text.str.contains(".", literal=True).any():
        spellings.append(text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False))
    if first.str.contains("^[tTfF]").any():
        spellings = [text.str.to_lowercase().replace_strict({"true": True, "false": False}, default=None)]
    found = next((column for column in spellings if column.null_count() == text.null_count()), None)
    if found is None:
        found = _ungrouped(text)
    return text if found is None else found


def _refuse_totals(table: pl.DataFrame, path: Path) -> None:
    for column in table.select(pl.col(pl.String)) if table.height > 1 else ():
        last = column[-1]
        if re.fullmatch(r"(?i)(grand )?(totals?|sum):?", last or "") and (column == last).sum() == 1:
            raise WouldaError(
                f"{path} ends with a row of totals ({last!r} in column {column.name!r}). Delete that row."
            )
