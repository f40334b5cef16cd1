"""Reading and writing tables: CSV as spreadsheets save it, Parquet, pandas and polars."""

import csv
import gzip
import io
import zlib
from collections.abc import Hashable, Iterable
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import polars as pl

from woulda._base.limits import MAX_STORED_NUMBERS
from woulda._base.saving import replacing
from woulda._base.spreadsheets import SAMPLE_BYTES, guarded, read_csv
from woulda.errors import WouldaError, listing

_BYTES_A_CELL = 4  # of CSV text
_PARQUET = (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xls", ".ods")


class NamedColumns(Protocol):
    """A pandas table, or a dict from names to columns."""

    def items(self) -> Iterable[tuple[Hashable, object]]:
        """Each column's name and cells."""


TableLike: TypeAlias = str | PathLike[str] | pl.DataFrame | pl.LazyFrame | NamedColumns
"""A table as users give it, and as `read_table` takes it."""


def read_table(source: TableLike) -> pl.DataFrame:
    """A polars table from a path (CSV, gzipped CSV or Parquet), a pandas or polars table, or a dict of columns.

    A CSV file may use commas, semicolons or tabs, and have a title above its header and empty rows. Only an empty
    cell is missing: `NA` is a label. A column holds numbers only if every cell is one, so `007` stays text.

    >>> read_table({"arm": ["NA", "b"], "reward": [1, 0]}).rows()
    [('NA', 1), ('b', 0)]
    """
    if isinstance(source, str | PathLike):
        return _read_file(Path(source))
    if isinstance(source, pl.DataFrame):
        return source.clone()
    if isinstance(source, pl.LazyFrame):
        return source.collect()
    if not hasattr(source, "items"):
        raise WouldaError(
            f"Cannot read a table from a {type(source).__name__}. Give a path, or a pandas or polars table."
        )
    try:
        columns = [_column(str(name), values) for name, values in source.items()]
        for column in columns:
            if len(column) != len(columns[0]):
                raise WouldaError(
                    f"Cannot make a table of these columns: {columns[0].name!r} has {len(columns[0]):,} rows, and "
                    f"{column.name!r} has {len(column):,}. Every column needs the same number."
                )
        return pl.DataFrame(columns)
    except (pl.exceptions.PolarsError, TypeError, ValueError) as error:
        raise WouldaError(f"Cannot make a table of these columns: {_first_line(error)}") from error


def write_table(table: pl.DataFrame, path: str | PathLike[str]) -> None:
    """Write Parquet or CSV (gzipped for `.gz`), by the suffix. Only Parquet tells the label "1" from the number."""
    suffix = Path(path).suffix.lower()
    if suffix in _WORKBOOKS:
        raise WouldaError(f"Cannot write the workbook {path}. Write a .csv file, which any spreadsheet opens.")
    nested = [name for name, dtype in table.schema.items() if dtype.is_nested()]
    if nested and suffix not in _PARQUET:
        raise WouldaError(f"A CSV file cannot hold the arrays in {listing(nested)}. Write to a .parquet file.")
    with replacing(Path(path)) as file:
        if suffix in _PARQUET:
            table.write_parquet(file)
        elif suffix == ".gz":
            with gzip.GzipFile("", "wb", compresslevel=4, fileobj=file) as packed:
                guarded(table).write_csv(packed)  # type: ignore[call-overload]
        else:
            guarded(table).write_csv(file)


def _column(name: str, values: Any) -> pl.Series:
    if hasattr(values, "isna"):  # pandas, whose own conversion would need pyarrow
        plain = values.to_numpy()
        values = plain if plain.dtype != object else values.to_numpy(dtype=object, na_value=None).tolist()
    elif isinstance(values, np.ndarray) and values.dtype == object:
        values = values.tolist()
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
            sample = file.read(SAMPLE_BYTES)
        if path.suffix.lower() != ".gz":
            return read_csv(path.resolve(), sample, path)
        unpacked = _unpack(path)
        return read_csv(unpacked, unpacked[:SAMPLE_BYTES], path)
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
    most_bytes = _BYTES_A_CELL * MAX_STORED_NUMBERS
    unpacked = io.BytesIO()
    with gzip.open(path) as file:
        while piece := file.read(1 << 24):
            unpacked.write(piece)
            if unpacked.tell() > most_bytes:
                raise WouldaError(f"{path} unpacks to over {most_bytes / 10**9:.1f} GB. Save it as Parquet.")
    return unpacked.getvalue()
