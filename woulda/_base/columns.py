"""Finding a table's columns by name, and checking their cells. Every refusal names the row and the column."""

import logging
import unicodedata
from collections.abc import Collection, Container, Iterable
from typing import Any

import numpy as np
import polars as pl

from woulda._base import cells, dtypes
from woulda._base.arrays import Array
from woulda._base.rows import keys_of, renumbered
from woulda.errors import WouldaError, listing, suggest

_SPARSEST = 4  # Whole numbers below this many times the count of rows serve as codes.
_ERRORS = ["#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"]
_ANSWERS = {"true": True, "yes": True, "t": True, "y": True, "false": False, "no": False, "f": False, "n": False}
_TRUTH = _ANSWERS | {"1": True, "0": False}

_log = logging.getLogger("woulda")


def find(names: Collection[str], name: str) -> str | None:
    """`name` if it is among the names, or else the only one that differs from it by letter case alone."""
    if name in names:
        return name
    alike = [other for other in names if other.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None


def of_variable(names: Collection[str], name: str, variables: Container[str] = ()) -> str | None:
    """`find`, but what is spelled as another of the `variables`, or as the clock `t`, stands for that alone."""
    return find([other for other in names if other == name or not (other == "t" or other in variables)], name)


def named(table: pl.DataFrame, name: str, role: str) -> pl.Series:
    """The column that the user named for a role, with every cell filled."""
    column = find(table.columns, name)
    if column is None:
        raise WouldaError(f"The log has no column {name!r} for the {role}. {suggest(name, table.columns)}")
    return filled(table[column])


def require_variables(table: pl.DataFrame, variables: Iterable[str], owner: str) -> pl.DataFrame:
    """The table with a column spelled as each variable is. Leaving one out would quietly make it a confounder."""
    names = list(variables)
    missing = {name: of_variable(table.columns, name, names) for name in names if name not in table}
    if None in missing.values() or len(set(missing.values())) < len(missing):
        alike = "".join(f" {column!r} will do for {name!r}." for name, column in missing.items() if column)
        raise WouldaError(
            f"{listing(missing)} of the {owner} {'has' if len(missing) == 1 else 'have'} no column in the log, whose "
            f"columns are {listing(table.columns)}.{alike} Rename or add the columns; a variable that was not "
            "recorded must be declared hidden."
        )
    return table.rename({str(column): name for name, column in missing.items()})


def refuse_cells(column: pl.Series, wrong: pl.Series, cause: str) -> None:
    """Raise for the first cell that is `wrong`. Rows count from 1, below the header."""
    if wrong.any():
        rows = wrong.arg_true()
        cell = column[rows[0]]
        others = f" ({len(rows) - 1:,} more rows are like it.)" if len(rows) > 1 else ""
        shown = "is empty" if cell is None else f"holds {cell!r:.60}"
        raise WouldaError(f"In row {rows[0] + 1} of the data, column {column.name!r} {shown}. {cause}{others}")


def filled(column: pl.Series) -> pl.Series:
    """The column, if no cell is empty, NaN or infinite."""
    remedy = "Fill it in, or delete the row."
    if column.has_nulls():
        refuse_cells(column, column.is_null(), remedy)
    if column.dtype.is_float() and not np.isfinite(float(column.sum())):
        refuse_cells(column, ~column.is_finite(), f"That is not a finite number. {remedy}")
    return column


def numbers(column: pl.Series) -> pl.Series:
    """The column as numbers. It may be all money, all percentages, or all yes and no."""
    if column.dtype.is_integer() or column.dtype.is_float():
        return column
    if column.dtype.is_nested():
        raise WouldaError(f"Column {column.name!r} holds arrays. Give one number a row.")
    if column.dtype == pl.Boolean:
        return column.cast(pl.Float64)
    if column.dtype in (pl.Time, pl.Duration):
        raise WouldaError(f"Column {column.name!r} holds times. Write them as numbers in one unit, such as minutes.")
    text = column.cast(pl.String)
    read = cells.interpreted(text).column
    if read.dtype.is_numeric():
        return read
    labels = text.unique()
    _refuse_doubts(text, labels)
    words = cells.without_missing(labels).drop_nulls().str.to_lowercase()
    if len(words) and words.is_in(list(_ANSWERS)).all():
        return text.str.to_lowercase().replace_strict(_ANSWERS, default=None).cast(pl.Float64)
    converted = text.cast(pl.Float64, strict=False)
    wrong = converted.is_null() & column.is_not_null()
    # Blame the cell that is no number under either decimal mark, if there is one.
    hopeless = wrong & text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False).is_null()
    ambiguous = text.str.contains(r"^[+-]?[1-9]\d{0,2}\.\d{3}$") & (cells.decimal_mark(labels) != ".")
    remedy = "Write plain numbers such as 1234.5, with one kind of decimal mark, no thousands separators and no units."
    for blamed in (hopeless, wrong, ambiguous):
        refuse_cells(column, blamed, remedy)
    return converted


def _refuse_doubts(column: pl.Series, labels: pl.Series) -> None:
    doubt = cells.doubt(labels)
    if doubt:
        refuse_cells(column, column.is_in(doubt.labels.implode()), doubt.cause)


def vet_text(column: pl.Series, missing: bool = False) -> None:
    """Refuse arrays, numbers or dates that would pass for labels, and missing cells unless those are allowed."""
    if not missing:
        filled(column)
    if column.dtype.is_nested():
        raise WouldaError(f"Column {column.name!r} holds arrays. Give each element a column of its own.")
    if column.dtype == pl.String:
        labels = column.drop_nulls().unique().sort()
        _refuse_doubts(column, labels)
        if labels.str.contains(r"^[+-]?([1-9]\d*|0)([.,]\d+)*([eE][+-]?\d+)?$").sum() > max(10, 0.8 * len(labels)):
            numbers(column)
        vet_labels(column, labels)


def vet_labels(column: pl.Series, labels: pl.Series) -> None:
    """Refuse a spreadsheet's error among a column's distinct `labels`, and point out those that may be slips."""
    if labels.dtype != pl.String:
        return
    if labels.is_in(_ERRORS).any():
        refuse_cells(column, column.is_in(_ERRORS), "That is a spreadsheet's error. Correct the cell.")
    words = labels.filter(~labels.str.contains(r"^[+-]?\d[\d.,]*$"))
    if 0 < len(words) < len(labels) / 2:
        _log.warning(f"Column {column.name!r} is read as labels, since among its numbers it holds {listing(words)}.")
    alike: dict[str, list[str]] = {}
    for label in words.head(1000):
        alike.setdefault(unicodedata.normalize("NFKC", label).casefold().strip(" ."), []).append(label)
    twins = [group for group in alike.values() if len(group) > 1]
    if twins:
        _log.warning(f"In column {column.name!r}, {listing(twins[0])} count as different labels. Mend any slip.")


def flags(column: pl.Series) -> pl.Series:
    """The column as truth values. Empty cells stay empty."""
    if column.dtype == pl.Boolean:
        return column
    if column.dtype.is_numeric():
        converted = column.cast(pl.Float64).replace_strict({0.0: False, 1.0: True}, default=None)
    else:
        converted = column.cast(pl.String).str.to_lowercase().replace_strict(_TRUTH, default=None)
    refuse_cells(column, converted.is_null() & column.is_not_null(), "Write 1 or 0, or true or false.")
    return converted.cast(pl.Boolean)


def has_few_values(column: pl.Series, most: int) -> bool:
    """Whether it has at most so many distinct values. The first rows usually show that a measurement has more."""
    return 0 < _code_size(column) <= most or all(part.n_unique() <= most for part in (column.head(10 * most), column))


def encode(column: pl.Series) -> tuple[pl.Series, Array]:
    """A column's distinct values, sorted or in an Enum's order, and each row's index into them.

    >>> values, codes = encode(pl.Series(["b", "a", "b"]))
    >>> values.to_list(), codes.tolist()
    (['a', 'b'], [1, 0, 1])
    """
    column = dtypes.plain(column)
    if column.dtype.is_nested():
        raise WouldaError(f"Column {column.name!r} holds arrays. Give each element a column of its own.")
    size = _code_size(column)
    if size:
        used, codes = renumbered(_joined(column, np.intp), size)
        return pl.Series(column.name, used).cast(column.dtype), codes
    if column.dtype in (pl.String, pl.Categorical, pl.Enum):
        for sample in (column.head(10_000), column):  # the first rows nearly always show every label
            values = sample.unique().sort().cast(pl.String)
            coded = column.cast(pl.Enum(values), strict=False)
            if not coded.has_nulls():
                break
        return values, _joined(coded.to_physical(), np.intp)
    values = column.unique().sort()
    return values, values.search_sorted(column).to_numpy().astype(np.intp)


def encode_rows(columns: Iterable[pl.Series], rows: int) -> tuple[int, Array]:
    """How many distinct rows some columns have, and each row's index among them."""
    coded, sizes = [], []
    for column in columns:
        size = _code_size(column)
        if size:
            codes = _joined(column, np.intp)
        else:
            values, codes = encode(column)
            size = len(values)
        coded.append(codes)
        sizes.append(size)
    keys, bound = keys_of(coded, sizes, rows)
    if bound == 1:
        return 1, keys
    present, codes = renumbered(keys, bound)
    return len(present), codes


def _code_size(column: pl.Series) -> int:
    """One more than the largest value, if the values are small whole numbers that can serve as codes; else 0."""
    if not column.dtype.is_integer() or column.is_empty():
        return 0
    least, most = column.min(), column.max()
    return most + 1 if 0 <= least <= most < _SPARSEST * len(column) else 0  # type: ignore[operator,return-value]


def floats(column: pl.Series) -> Array:
    """A column of numbers as floats. Dates are days since 1970."""
    return _joined(dtypes.numeric(column), float)


def _joined(column: pl.Series, dtype: Any) -> Array:
    """A file is read in chunks, which are joined and converted in one copy."""
    column = column.cast(pl.Float64) if column.dtype in (pl.Decimal, pl.Int128) else column
    chunks = [chunk.to_numpy() for chunk in column.get_chunks()]
    return np.asarray(chunks[0], dtype) if len(chunks) == 1 else np.concatenate(chunks, dtype=dtype, casting="unsafe")


def with_stand_ins(column: pl.Series) -> pl.Series:
    """The column with one of its values in each missing cell, for a reader that does not look at those."""
    return column.fill_null(strategy="forward").fill_null(strategy="backward") if column.has_nulls() else column


def to_array(column: pl.Series) -> Array:
    """A column as models hold their values: whole numbers, floats or labels. A missing cell is refused."""
    column = dtypes.numeric(filled(column) if column.has_nulls() else column)
    if column.dtype == pl.Boolean:
        return np.asarray(column.cast(pl.Int64).to_numpy())
    if column.dtype.is_nested() or column.dtype.is_integer() or column.dtype.is_float():
        return np.asarray(column.to_numpy())
    if column.dtype.is_numeric():
        return floats(column)
    values, codes = encode(column)
    return np.array(values.cast(pl.String).to_list(), dtype=str)[codes]
