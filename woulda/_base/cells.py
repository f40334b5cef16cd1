"""What a column of text stands for: numbers, amounts, dates or times. It is converted only if every cell agrees."""

from typing import NamedTuple

import numpy as np
import polars as pl

from woulda._base.dtypes import MICROSECONDS_A_DAY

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
_DATE = rf"^(?:{_DAY})(?:[T ]\d\d?:\d\d.*)?$"
_TIME = (  # of day, or a duration. Python and pandas write days in front.
    r"^(?:(?<days>-?\d{1,5}) days?,? \+?|(?<minus>-))?(?<hours>\d{1,6}):(?<minutes>[0-5]\d)"
    r"(?::(?<seconds>[0-5]\d(?:[.,]\d+)?))?(?:\s?(?<half>[AaPp])\.?[Mm]\.?)?$"
)
_SHORT_YEARS = range(1970, 2040)  # what a year of two digits may stand for
_SHORT_YEARS_APART = 50  # from which they lie closer together in other centuries
_YEAR_FIRST = ("%Y-%m-%d", "%Y/%m/%d")
_YEAR_LAST = ("%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d-%b-%Y", "%d %B %Y", "%B %d, %Y")
_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%H:%M:%S%.f%#z", "%I:%M:%S %p", "%I:%M %p")
_MANY_LABELS = 10
_IF_LABELS = "If they are labels, name the column as categorical."


class Interpreted(NamedTuple):
    """A column, and whether it was written as "money", as "percentages" or with "two-digit years"."""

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
    cells = without_missing(text)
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
    """Money, percentages and decimals as numbers, and dates and times as such. Other text stays as it is.

    >>> [interpreted(pl.Series(text)).column.to_list() for text in (["$54,500", "($2.50)"], ["12,5 %", "NA"])]
    [[54500.0, -2.5], [0.125, None]]
    """
    if column.dtype != pl.String:
        return Interpreted(column)
    if not starts_like(column, rf"{_AMOUNT}|{_DATE}|{_TIME}|^[+-]?[\d.,]+([eE][+-]?\d+)?$"):
        return Interpreted(column)
    labels = column.drop_nulls().unique()
    cells = without_missing(labels.str.strip_chars())
    written_as = None
    if cells.str.contains(_DATE).all():
        readings = _dates(cells)
        written_as = "two-digit years" if _has_short_years(cells) else None
    elif cells.str.contains(_TIME).all():
        readings = _times(cells)
    elif cells.str.contains(_UNIT).any():
        readings = _amounts(cells)
        written_as = "percentages" if cells.str.contains("%").any() else "money"
    elif cells.has_nulls() or (len(cells) > _MANY_LABELS and decimal_mark(cells)):
        readings = [typed(cells, decimal_mark(cells))]
    else:
        readings = []  # Text that a program keeps as text, such as "1" and "2", is labels.
    if len(readings) != 1 or readings[0].dtype == pl.String:
        return Interpreted(column)
    return Interpreted(column.replace_strict(labels, readings[0], return_dtype=readings[0].dtype), written_as)


def decimal_mark(text: pl.Series) -> str:
    """The mark that some cell shows to stand before decimals, if any does. `3,7` does not, since it may be a list.

    >>> [decimal_mark(pl.Series(text)) for text in (["1.304", "0.126"], ["1,304", "-0,126"], ["1.304", "875"])]
    ['.', ',', '']
    """
    telling = text.filter(~text.str.contains(AMBIGUOUS))
    if telling.str.contains(r"^[+-]?\d*\.\d+([eE][+-]?\d+)?$").any():
        return "."
    return "," if telling.str.contains(r"^[+-]?0,\d+$").any() else ""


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
    """Why these distinct labels should not pass for labels, if they are evidently meant as numbers, dates or times."""
    labels = without_missing(labels).drop_nulls()
    ambiguous = labels.filter(labels.str.contains(AMBIGUOUS))
    if len(ambiguous) and labels.str.contains(rf"{AMBIGUOUS}|^[+-]?\d{{1,3}}$").all():
        cause = "Its mark may part thousands or decimals. Write plain numbers such as 1360 or 1.36."
        return Doubt(ambiguous, f"{cause} {_IF_LABELS}")
    is_time = labels.str.contains(_TIME)
    is_date = labels.str.contains(_DATE)
    if is_time.any() and is_date.any() and (is_time | is_date).all():
        cause = "Other cells are times with no date. Give every cell a date, or write durations as 26:30:00."
        return Doubt(labels.filter(is_date), f"{cause} {_IF_LABELS}")
    for pattern, read, name, remedy in (
        (_AMOUNT, _amounts, "amounts", "Write plain numbers such as 1234.5, in one unit"),
        (_DATE, _dates, "dates", "Write dates with the year first and in four digits, as 2026-01-31"),
        (_TIME, _times, "times", "Write each with its hours, minutes and seconds, as 19:42:00"),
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
        filled = without_missing(part).drop_nulls()
        if len(filled):
            return bool(filled.head(1).str.strip_chars().str.contains(pattern).item())
    return False


def without_missing(text: pl.Series) -> pl.Series:
    """The text with nulls for `NA` and the like."""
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
    is_year_first = text.str.contains(r"^\d{4}").any()
    is_short = _has_short_years(text)
    formats = list(_YEAR_FIRST if is_year_first else _YEAR_LAST)
    if is_short:
        formats = [day.replace("%Y", "%y") for day in formats]
    days = text.str.extract(rf"^({_DAY})")
    has_time = text.str.contains(":")
    if has_time.any():
        text = text.str.replace(r"(\d)T(\d)", "$1 $2").zip_with(has_time.fill_null(True), text + " 00:00:00")
        formats = [f"{day} {clock}" for day in formats for clock in _CLOCKS]

    def parsed(cells: pl.Series, form: str) -> pl.Series | None:
        dates = cells.str.strptime(pl.Datetime("us") if has_time.any() else pl.Date, form, strict=False)
        return dates if dates.null_count() == cells.null_count() else None

    found = _distinct([parsed(text, form) for form in formats if parsed(text.head(SAMPLE_ROWS), form) is not None])
    if is_short:
        return found if all(_shows_century(dates, days) for dates in found) else []
    return [dates for dates in found if is_year_first or (dates.dt.year() >= 1000).all()]


def _has_short_years(dates: pl.Series) -> bool:
    return not dates.str.extract(rf"^({_DAY})").str.contains(r"\d{4}").any()


def _shows_century(dates: pl.Series, written: pl.Series) -> bool:
    """Whether dates with two-digit years are near the year 2000, and lie closer together than in any other reading."""

    def span(column: pl.Series) -> int:
        return int(np.ptp(column.drop_nulls().cast(pl.Date).to_physical().to_numpy()))

    year_first = written.str.to_date("%y/%m/%d", strict=False)
    if year_first.null_count() == written.null_count() and span(year_first) < span(dates):
        return False
    return dates.dt.year().is_in(_SHORT_YEARS).all() and span(dates) < 365 * _SHORT_YEARS_APART


def _times(text: pl.Series) -> list[pl.Series]:
    """Every cell as a time of day if all can be, or else as a duration. Beside `1:02:03`, `59:30` has no one meaning.

    >>> [str(_times(pl.Series([text]))[0].item()) for text in ("12:18 AM", "26:30:00")]
    ['00:18:00', '1 day, 2:30:00']
    """
    parts = text.str.extract_groups(_TIME).struct.unnest()
    filled = parts.filter(text.is_not_null())
    days, hours, minutes, seconds = (
        parts[name].str.replace(",", ".").cast(pl.Float64) for name in ("days", "hours", "minutes", "seconds")
    )
    is_duration = bool(days.count() or parts["minus"].count() or (hours >= 24).any())
    if filled["half"].count():
        if is_duration or filled["half"].has_nulls() or (hours > 12).any():
            return []
        hours = hours % 12 + 12 * parts["half"].is_in(["P", "p"]).cast(pl.Float64)
    elif 0 < seconds.count() < len(filled):
        return []
    sign = 1 - 2 * parts["minus"].is_not_null().cast(pl.Float64)
    seconds = sign * (((days.fill_null(0) * 24 + hours) * 60 + minutes) * 60 + seconds.fill_null(0))
    microseconds = (seconds * 1e6).round().cast(pl.Int64)
    if is_duration:
        return [microseconds.cast(pl.Duration("us"))]
    return [(microseconds.clip(upper_bound=MICROSECONDS_A_DAY - 1) * 1000).cast(pl.Time)]


def _distinct(readings: list[pl.Series | None]) -> list[pl.Series]:
    kept: list[pl.Series] = []
    for reading in readings:
        if reading is not None and not any(reading.equals(other) for other in kept):
            kept.append(reading)
    return kept
