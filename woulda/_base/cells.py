"""What a column of text stands for: numbers, money, percentages or dates. It is converted only if every cell agrees."""

from typing import NamedTuple

import polars as pl

SAMPLE_ROWS = 200
MISSING = ("NA", "N/A", "na", "n/a", "<NA>", "NULL", "null", "NaN", "nan", ".")  # among numbers or dates
AMBIGUOUS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # a thousand, or a number with three decimals

# The mark between thousands, and that before decimals.
_CONVENTIONS = ((",", "."), (".", ","), (" ", ","), (" ", "."), ("'", "."), ("’", "."))
_UNIT = r"(?:[A-Z]{0,2}\p{Sc}|%|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|kr\.?|zł|Kč)"
_DIGITS = r"(?:[.,]?\d[\d.,'’\s]*|-)"  # Accountants write 0 as a dash.
_AMOUNT = rf"^[-+−(]?\s*(?:{_UNIT}\s*[-+−(]?\s*{_DIGITS}|{_DIGITS}\)?\s*{_UNIT})\s*\)?$"
_WITH_DECIMAL_POINTS = r"^[-+−(]?\s*(?:US)?[$£¥₹]"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY = (
    r"\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    rf"|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?, \d{{4}}"
)
_DATE = rf"^(?:{_DAY})(?:[T ]\d\d?:\d\d.*)?$|^\d\d:\d\d:\d\d$"
_YEAR_FIRST = ("%Y-%m-%d", "%Y/%m/%d")
_YEAR_LAST = ("%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y", "%d %B %Y", "%B %d, %Y")
_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%H:%M:%S%.f%#z", "%I:%M:%S %p", "%I:%M %p")
_MANY_LABELS = 10
_IF_LABELS = "If they are labels, name the column as categorical."


class Interpreted(NamedTuple):
    """A column, and whether its numbers were written as "money" or "percentages"."""

    column: pl.Series
    written_as: str | None = None


class Doubt(NamedTuple):
    """The labels that keep a column from being read as numbers or dates, and what to do about them."""

    labels: pl.Series
    cause: str


def typed(text: pl.Series, decimal_marks: str) -> pl.Series:
    """The column as whole numbers, decimals or truth values if every cell is one or is missing, or else as it is.

    >>> typed(pl.Series(["1,5", "NA", "."]), ",").to_list(), typed(pl.Series(["EU", "NA"]), ",").to_list()
    ([1.5, None, None], ['EU', 'NA'])
    """
    if not starts_like(text, r"(?i)^([+−-]?[\d.,]|true$|false$|[+-]?inf)"):
        return text
    if text.str.contains(r"^0\d|^\d{19}").any():  # codes, whose digits a number would lose
        return text
    cells = _without_missing(text)
    if cells.str.starts_with("−").any():
        cells = cells.str.replace("−", "-", literal=True)
    spellings = [cells.cast(pl.Int64, strict=False)]
    if "." in decimal_marks:
        spellings.append(cells.cast(pl.Float64, strict=False))
    if "," in decimal_marks and not cells.str.contains(".", literal=True).any():
        spellings.append(cells.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False))
    if starts_like(cells, "^[tTfF]"):
        spellings = [cells.str.to_lowercase().replace_strict({"true": True, "false": False}, default=None)]
    for spelling in spellings:
        if spelling.null_count() == cells.null_count():
            return spelling
    for between, mark in _CONVENTIONS:
        thousand = rf"[{between}]\d{{3}}"
        proof = rf"{thousand}({thousand}|[{mark}]\d)" if between in ",." else thousand  # of which mark is which
        numbers = _ungrouped(cells, between, mark)
        if numbers is not None and cells.str.contains(proof).any():
            return numbers
    return text


def interpreted(column: pl.Series) -> Interpreted:
    """Money and percentages as numbers, and dates as dates. Other text stays as it is.

    >>> [interpreted(pl.Series(text)).column.to_list() for text in (["$54,500", "($2.50)"], ["12,5 %", "NA"])]
    [[54500.0, -2.5], [0.125, None]]
    """
    if column.dtype != pl.String:
        return Interpreted(column)
    if not starts_like(column, rf"{_AMOUNT}|{_DATE}|^[+-]?[\d.]+$"):
        return Interpreted(column)
    labels = column.drop_nulls().unique()
    cells = _without_missing(labels.str.strip_chars())
    written_as = None
    if cells.str.contains(_DATE).all():
        readings = _dates(cells)
    elif cells.str.contains(_UNIT).any():
        readings = _amounts(cells)
        written_as = "percentages" if cells.str.contains("%").any() else "money"
    elif cells.has_nulls():
        has_decimals = cells.filter(~cells.str.contains(AMBIGUOUS)).str.contains(".", literal=True).any()
        readings = [typed(cells, "." if has_decimals else "")]
    else:
        readings = []  # Text that a program keeps as text, such as "1" and "2", is labels.
    if len(readings) != 1 or readings[0].dtype == pl.String:
        return Interpreted(column)
    return Interpreted(column.replace_strict(labels, readings[0], return_dtype=readings[0].dtype), written_as)


def numbers_among(labels: pl.Series) -> pl.Series:
    """The number that each label stands for, or null.

    >>> numbers_among(pl.Series(["none", "10%", "2"])).to_list()
    [None, 0.1, 2.0]
    """
    numbers = labels.str.to_lowercase().replace({"true": "1", "false": "0"}).cast(pl.Float64, strict=False)
    is_amount = labels.str.contains(_AMOUNT).fill_null(False)
    readings = _amounts(labels.filter(is_amount)) if is_amount.any() else []
    return numbers.scatter(is_amount.arg_true(), readings[0]) if len(readings) == 1 else numbers


def doubt(labels: pl.Series) -> Doubt | None:
    """Why these distinct labels should not pass for labels, if they are evidently meant as numbers or dates."""
    labels = _without_missing(labels).drop_nulls()
    ambiguous = labels.filter(labels.str.contains(AMBIGUOUS))
    if len(ambiguous) and labels.str.contains(rf"{AMBIGUOUS}|^[+-]?\d{{1,3}}$").all():
        cause = "Its mark may part thousands or decimals. Write plain numbers such as 1360 or 1.36."
        return Doubt(ambiguous, f"{cause} {_IF_LABELS}")
    for pattern, read, name, remedy in (
        (_AMOUNT, _amounts, "amounts", "Write plain numbers such as 1234.5, in one unit"),
        (_DATE, _dates, "dates", "Write dates with the year first, as 2026-01-31"),
    ):
        alike = labels.str.contains(pattern)
        remedy += f". {_IF_LABELS}"
        if alike.any() and alike.all():
            if len(read(labels)) != 1:
                return Doubt(labels, f"The column's {name} can be read in several ways, or in none. {remedy}")
        elif alike.sum() > max(_MANY_LABELS, 0.8 * len(labels)):
            return Doubt(labels.filter(~alike), f"The other cells are {name}. {remedy}")
    return None


def starts_like(text: pl.Series, pattern: str) -> bool:
    """Whether the first cell that is not missing matches, which rules out most labels at no cost."""
    for part in (text.head(SAMPLE_ROWS), text):
        filled = _without_missing(part).drop_nulls()
        if len(filled):
            return bool(filled.head(1).str.strip_chars().str.contains(pattern).item())
    return False


def _without_missing(text: pl.Series) -> pl.Series:
    missing = text.is_in(MISSING)
    return text.clone().set(missing.fill_null(False), None) if missing.any() else text


def _ungrouped(text: pl.Series, between: str, mark: str) -> pl.Series | None:
    """The numbers, if every cell is written with these marks between thousands and before decimals."""
    valid = rf"^[+-]?(([1-9]\d{{0,2}}([{between}]\d{{3}})+|\d+)([{mark}]\d+)?|[{mark}]\d+)$"
    if not all(part.str.contains(valid).all() for part in (text.head(SAMPLE_ROWS), text)):
        return None
    return text.str.replace_all(between, "", literal=True).str.replace(",", ".", literal=True).cast(pl.Float64)


def _amounts(text: pl.Series) -> list[pl.Series]:
    """The different ways to read every cell as an amount in one unit. Money may leave out its unit, and so may 0."""
    units = text.str.extract(f"({_UNIT})").drop_nulls().unique()
    if len(units) != 1:
        return []
    is_percentage = units.item() == "%"
    bare = r"^0$" if is_percentage else r"^[-+]?\d[\d.,]*$"
    if not text.str.contains(f"{_AMOUNT}|{bare}").all():
        return []
    digits = text.str.replace_all(rf"{_UNIT}|[-+−()]", "").str.strip_chars().str.replace_all(r"\s", " ")
    digits = digits.replace("", "0")
    has_points = text.str.contains(_WITH_DECIMAL_POINTS).any() or (is_percentage and not digits.str.contains(",").any())
    readings = _distinct([_ungrouped(digits, between, mark) for between, mark in _CONVENTIONS])
    sign = 1 - 2 * text.str.contains(r"[-−(].*\d").cast(pl.Int8)
    readings = [sign * numbers for numbers in (readings[:1] if has_points else readings)]
    return [(numbers / 100).round_sig_figs(15) for numbers in readings] if is_percentage else readings


def _dates(text: pl.Series) -> list[pl.Series]:
    """The different ways to read every cell as a date, with or without a time. Times with offsets become UTC."""
    if text.str.contains(r"^\d\d:").all():
        times = text.str.to_time("%H:%M:%S", strict=False)
        return [times] if times.null_count() == text.null_count() else []
    formats = list(_YEAR_FIRST if text.str.contains(r"^\d{4}").any() else _YEAR_LAST)
    if not text.str.contains(r"\d{4}").any():
        formats = [day.replace("%Y", "%y") for day in formats]
    has_time = text.str.contains(":")
    if has_time.any():
        text = text.str.replace(r"(\d)T(\d)", "$1 $2").zip_with(has_time.fill_null(True), text + " 00:00:00")
        formats = [f"{day} {clock}" for day in formats for clock in _CLOCKS]

    def parsed(cells: pl.Series, form: str) -> pl.Series | None:
        dates = cells.str.strptime(pl.Datetime("us") if has_time.any() else pl.Date, form, strict=False)
        return dates if dates.null_count() == cells.null_count() else None

    return _distinct([parsed(text, form) for form in formats if parsed(text.head(SAMPLE_ROWS), form) is not None])


def _distinct(readings: list[pl.Series | None]) -> list[pl.Series]:
    kept: list[pl.Series] = []
    for reading in readings:
        if reading is not None and not any(reading.equals(other) for other in kept):
            kept.append(reading)
    return kept
