"""Reading and writing tables: CSV as spreadsheets save it, workbooks, Parquet, pandas and polars."""

import codecs
import csv
import gzip
import io
import logging
import zlib
from collections.abc import Collection, Hashable, Iterable, Sequence
from numbers import Number
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import polars as pl

from woulda._base import cells, columns, dtypes
from woulda._base.limits import MAX_STORED_NUMBERS
from woulda._base.quoting import brief
from woulda._base.saving import replacing
from woulda._base.spreadsheets import CsvText, guarded, read_csv
from woulda.errors import WouldaError, listing, suggest

_BYTES_A_CELL = 4  # of CSV text
_PARQUET = (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_OTHER_FORMATS = {
    "a Stata file": ".dta",
    "an SPSS file": ".sav .zsav .por",
    "a SAS file": ".sas7bdat .xpt",
    "an R data file": ".rds .rda .rdata",
    "a MATLAB file": ".mat",
    "a NumPy file": ".npy .npz",
    "an HDF5 file": ".h5 .hdf .hdf5",
    "an Arrow (Feather) file": ".arrow .feather .ipc",
    "an Avro file": ".avro",
    "an ORC file": ".orc",
    "a pickle": ".pkl .pickle",
    "a JSON file": ".json .jsonl .ndjson",
    "an XML file": ".xml",
    "an HTML page": ".html .htm",
    "a PDF document": ".pdf",
    "a Word document": ".doc .docx",
    "an Apple Numbers file": ".numbers",
    "a database (SQLite, DuckDB or Access)": ".db .sqlite .sqlite3 .duckdb .mdb .accdb",
    "a ZIP archive": ".zip",
    "a compressed archive": ".7z .bz2 .rar .tar .tgz .xz .zst",
}
_READABLE = "woulda reads CSV, gzipped CSV, Parquet and workbooks (.xlsx, .xls, .ods), by the suffix."
# What spreadsheets save. A table has too little prose to tell one code page from another.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_BLOCK_BYTES = 1 << 16


class NamedColumns(Protocol):
    """A pandas table, or a dict from names to columns."""

    def items(self) -> Iterable[tuple[Hashable, object]]:
        """Each column's name and cells."""


TableLike: TypeAlias = str | PathLike[str] | pl.DataFrame | pl.LazyFrame | NamedColumns
"""A table as users give it, and as `read_table` takes it."""


def read_table(
    source: TableLike, *, encoding: str | None = None, sheet: str | None = None, categorical: Sequence[str] = ()
) -> pl.DataFrame:
    """Read a table as every call of woulda does: money and percentages are numbers, and dates are dates.

    Args:
        source: A path (CSV, gzipped CSV, Parquet or a workbook), a pandas or polars table, or a dict of columns.
        encoding: That of a CSV file, if it is not UTF-8, UTF-16 or Windows-1252.
        sheet: The name of a workbook's sheet. By default it is the first that is not hidden or empty.
        categorical: Columns that hold categories, even if they look like numbers.

    Returns:
        A polars table, in which missing cells are null.

    >>> read_table({"region": ["NA", "EU"], "price": ["$1,200", "NA"]}).rows()
    [('NA', 1200.0), ('EU', None)]
    """
    table = read_as_written(source, encoding=encoding, sheet=sheet)
    table = with_categories(table, column_names(categorical, table.columns))
    return table.with_columns(cells.interpreted(column).column for column in table if column.dtype == pl.String)


def read_as_written(source: TableLike, *, encoding: str | None = None, sheet: str | None = None) -> pl.DataFrame:
    """`read_table`, but money, percentages and dates stay text, since they may be the names of actions."""
    suffix = Path(source).suffix.lower() if isinstance(source, str | PathLike) else ""
    if sheet is not None and suffix not in _WORKBOOKS:
        raise WouldaError(f"Only a workbook has sheets. Leave out the sheet {sheet!r}.")
    if encoding is not None and not isinstance(source, str | PathLike):
        raise WouldaError(f"Only a file has an encoding. Leave out the encoding {encoding!r}.")
    if isinstance(source, str | PathLike):
        return _read_file(Path(source), encoding, sheet)
    if isinstance(source, pl.DataFrame):
        return _standardised(source.clone())
    return _standardised(source.collect() if isinstance(source, pl.LazyFrame) else _from_columns(source))


def column_names(given: Sequence[str] | None, known: Collection[str]) -> tuple[str, ...]:
    """The names that a user gave, once each. Commas part names, unless a `known` column is spelled with them.

    >>> column_names(["age, sex", "weight, kg"], ["age", "sex", "Weight, kg"])
    ('age', 'sex', 'weight, kg')
    """
    names = []
    for name in [given] if isinstance(given, str) else given if given is not None else ():
        if not isinstance(name, str):
            raise WouldaError(f"Cannot use {brief(name)} as a column's name. Give each name as text.")
        is_list = "," in name and not columns.find(known, name)
        names += [part.strip() for part in name.split(",") if part.strip()] if is_list else [name]
    return tuple(dict.fromkeys(names))


def with_categories(table: pl.DataFrame, names: Iterable[str]) -> pl.DataFrame:
    """The table in which the named columns hold categories."""
    for name in names:
        column = table[columns.find(table.columns, name) or columns.named(table, name, "categories").name]
        if column.dtype.is_nested():
            raise WouldaError(f"Column {column.name!r} holds arrays, not categories. Give each element a column.")
        table = table.with_columns(dtypes.categorical(column))
    return table


def write_table(table: pl.DataFrame, path: str | PathLike[str]) -> None:
    """Write Parquet or CSV (gzipped for `.gz`), by the suffix. Only Parquet tells the label "1" from the number."""
    suffix = writable_suffix(path)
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


def writable_suffix(path: str | PathLike[str]) -> str:
    """The path's suffix, if a table can be written in that format."""
    suffix = Path(path).suffix.lower()
    if suffix in _WORKBOOKS:
        raise WouldaError(f"Cannot write the workbook {path}. Write a .csv file, which any spreadsheet opens.")
    return suffix


def _standardised(table: pl.DataFrame) -> pl.DataFrame:
    """A typed table as CSV would give it: in the standard types, and with empty text missing."""
    blank = [column for column in table if column.dtype == pl.String and (column == "").any()]
    return dtypes.standardised(table.with_columns(column.replace("", None) for column in blank) if blank else table)


def _from_columns(source: NamedColumns) -> pl.DataFrame:
    if not hasattr(source, "items"):
        raise WouldaError(
            f"Cannot read a table from a {type(source).__name__}. Give a path, or a pandas or polars table."
        )
    try:
        made = [_column(str(name), values) for name, values in source.items()]
        for column in made:
            if len(column) != len(made[0]):
                raise WouldaError(
                    f"Cannot make a table of these columns: {made[0].name!r} has {len(made[0]):,} rows, and "
                    f"{column.name!r} has {len(column):,}. Every column needs the same number."
                )
        return pl.DataFrame(made)
    except (pl.exceptions.PolarsError, TypeError, ValueError) as error:
        raise WouldaError(f"Cannot make a table of these columns: {_first_line(error)}") from error


def _column(name: str, values: Any) -> pl.Series:
    if hasattr(type(values), "columns") or isinstance(values, Number):
        raise WouldaError(
            f"Column {name!r} holds one {type(values).__name__}. Give each column as a list or an array of its cells."
        )
    if hasattr(values, "isna"):  # pandas, whose own conversion would need pyarrow
        return _from_pandas(name, getattr(values, "array", values))
    if isinstance(values, np.ndarray) and values.dtype == object:
        values = values.tolist()
    elif isinstance(values, np.ndarray) and values.dtype.kind in "mM":
        values = values.astype(f"{values.dtype.kind}8[us]")  # polars has no coarser units
    column = pl.Series(name, values, strict=False, nan_to_null=True)
    if column.dtype == pl.Object:
        return pl.Series(name, [None if cell is None else str(cell) for cell in column])
    return column


def _from_pandas(name: str, values: Any) -> pl.Series:
    import pandas as pd

    if isinstance(values.dtype, pd.IntervalDtype):
        values = pd.Categorical(values, ordered=True)
    if isinstance(values.dtype, pd.CategoricalDtype):
        return _from_categories(name, pd.Categorical(values))
    if isinstance(values.dtype, pd.PeriodDtype):
        values = values.to_timestamp()
    if isinstance(values.dtype, pd.DatetimeTZDtype):
        zone = getattr(values.tz, "key", None) or getattr(values.tz, "zone", None)
        if zone is None:  # a fixed offset, which polars cannot name
            return _column(name, values.tz_localize(None).to_numpy())
        return _column(name, values.tz_convert(None).to_numpy()).dt.replace_time_zone("UTC").dt.convert_time_zone(zone)
    array = np.asarray(values.to_numpy())
    return _column(name, array if array.dtype != object else values.to_numpy(dtype=object, na_value=None))


def _from_categories(name: str, values: Any) -> pl.Series:
    """A pandas `Categorical`. Its order is kept if it is said to have one, or is of intervals."""
    listed = values.categories
    places = pl.Series(values.codes).replace(-1, None)
    if listed.inferred_type == "boolean":
        return pl.Series(name, listed.tolist()).gather(places)
    if listed.dtype.kind in "iuf" and (listed.is_monotonic_increasing or not values.ordered):
        numbers = dtypes.standardised(_from_pandas(name, listed.array).to_frame()).to_series()
        return dtypes.categorical(numbers).gather(places)
    labels = listed.astype(str).tolist()
    is_ordered = values.ordered or listed.inferred_type == "interval"
    return pl.Series(name, labels, dtype=pl.Enum(labels) if is_ordered else pl.Categorical).gather(places)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]


def _read_file(path: Path, encoding: str | None, sheet: str | None) -> pl.DataFrame:
    suffix = path.suffix.lower()
    packed_suffix = Path(path.stem).suffix.lower() if suffix == ".gz" else suffix
    for name, suffixes in _OTHER_FORMATS.items():
        if packed_suffix in suffixes.split():
            raise WouldaError(f"{path} is {name}. {_READABLE} Save it as one of those, or pass a data frame.")
    try:
        with path.open("rb") as file:
            if suffix in _PARQUET:
                return _standardised(pl.read_parquet(file))
            if suffix in _WORKBOOKS:
                return read_csv(CsvText.of(_sheet_as_csv(file, path, sheet)), path, separators=",")
            source = path.resolve() if path.is_file() else file.read()  # A pipe can be read only once.
        text = CsvText.of(_unpack(path) if suffix == ".gz" else source)
        return read_csv(_in_utf8(text, path, encoding), path)
    except (OSError, EOFError, zlib.error) as error:
        raise WouldaError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}. Check the file."
        ) from error
    except (pl.exceptions.PolarsError, UnicodeError, csv.Error) as error:
        if isinstance(error, UnicodeError) or "utf-8" in str(error).lower():
            raise WouldaError(
                f"Cannot read {path} as text: {_first_line(error)}. Name its encoding, such as --encoding cp1250, or "
                "save it again as CSV (UTF-8)."
            ) from error
        raise WouldaError(
            f"Cannot read {path} as a table: {_first_line(error)}. Each row needs one cell for each column of the "
            "header, with quotes around any cell that holds the separator."
        ) from error


def _in_utf8(text: CsvText, path: Path, encoding: str | None) -> CsvText:
    """The text as UTF-8, which polars reads. A file that is so already is not copied."""
    content = text.content
    if encoding is None:
        import chardet

        # All the encodings agree on ASCII, so the library is shown the first block that holds anything else.
        blocks = [content[start : start + _BLOCK_BYTES] for start in range(0, len(content), _BLOCK_BYTES)]
        telling = next((block for block in blocks if block.max() > 127), content[:_BLOCK_BYTES])
        found = chardet.detect(bytes(telling), max_bytes=_BLOCK_BYTES, include_encodings=_ENCODINGS)
        encoding = found["encoding"]
        if encoding is None:
            raise WouldaError(f"{path} holds {found['mime_type']}, not text. {_READABLE}")
    try:
        if codecs.lookup(encoding).name in ("ascii", "utf-8", "utf-8-sig"):
            return text
        return CsvText.of(bytes(content).decode(encoding).encode())
    except (LookupError, TypeError):
        raise WouldaError(f"There is no text encoding {encoding!r}. Give a name such as utf-8 or cp1250.") from None


def _sheet_as_csv(file: io.BufferedReader, path: Path, name: str | None) -> bytes:
    """A workbook's sheet as CSV text, so that its title, header and cells are read by the same rules."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        workbook = CalamineWorkbook.from_filelike(file)
        if name is None:
            sheets = [each for each in workbook.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
            names = [each.name for each in sheets if each.visible == SheetVisibleEnum.Visible]
        elif name in workbook.sheet_names:
            names = [name]
        else:
            raise WouldaError(f"{path} has no sheet {name!r}. {suggest(name, workbook.sheet_names)}")
        loaded = (workbook.get_sheet_by_name(each, load_merged_cells=False) for each in names)
        sheet = next((sheet for sheet in loaded if sheet.height), None)
    except CalamineError as error:
        raise WouldaError(f"Cannot read the workbook {path}: {_first_line(error)}. Save it again as .xlsx.") from error
    if sheet is None:
        return b""
    if len(names) > 1:
        logging.getLogger("woulda").warning("%s: read the sheet %r, of %s.", path, sheet.name, listing(names))
    text = io.StringIO()
    writer = csv.writer(text)
    for row in sheet.to_python(skip_empty_area=False):  # A workbook keeps whole numbers as floats.
        writer.writerow([repr(cell).removesuffix(".0") if isinstance(cell, float) else cell for cell in row])
    return text.getvalue().encode()


def _unpack(path: Path) -> bytes:
    most_bytes = _BYTES_A_CELL * MAX_STORED_NUMBERS
    unpacked = io.BytesIO()
    with gzip.open(path) as file:
        while piece := file.read(1 << 24):
            unpacked.write(piece)
            if unpacked.tell() > most_bytes:
                raise WouldaError(f"{path} unpacks to over {most_bytes / 10**9:.1f} GB. Save it as Parquet.")
    return unpacked.getvalue()
