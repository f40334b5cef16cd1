"""Tables as text: for the terminal, JSON, CSV, Markdown and LaTeX. Users' labels stay text in every one of them."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from woulda._base.saving import write_whole
from woulda._base.spreadsheets import guarded
from woulda.errors import WouldaError, printable, suggest

_LATEX = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
}


def frame(rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> pl.DataFrame:
    """A table from rows that need not share their keys. NaN becomes null, and a column of mixed kinds becomes text."""
    names = dict.fromkeys([*columns, *(name for row in rows for name in row)])
    return pl.DataFrame([_column(name, [row.get(name) for row in rows]) for name in names])


def _column(name: str, values: list[Any]) -> pl.Series:
    """One column of `frame`."""
    kinds = {type(value) for value in values if value is not None}
    if any(issubclass(kind, float) for kind in kinds) and all(issubclass(kind, int | float) for kind in kinds):
        return pl.Series(name, values, pl.Float64, strict=False).fill_nan(None)
    if len(kinds) > 1 or not kinds <= {int, bool, str}:
        values = [value if value is None else str(value) for value in values]
    return pl.Series(name, values)


def number(value: float) -> str:
    """A number to four significant digits, without an exponent where that is readable.

    >>> number(150.0834), number(0.036412), number(123456.7)
    ('150.1', '0.03641', '123457')
    """
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value + 0.0:.4g}"


def plus_minus(mean: float, error: float | None) -> str:
    """A mean and its standard error, to the error's second digit.

    >>> plus_minus(150.0834, 0.0812), plus_minus(300.0, 1e-15), plus_minus(1e9 + 0.25, 0.12)
    ('150.083 ± 0.081', '300 ± 0', '1000000000.25 ± 0.12')
    """
    if error is None or not math.isfinite(error) or not math.isfinite(mean):
        return number(mean)
    if error <= min(1e-9 * abs(mean), 1e-6):  # no more than rounding
        return f"{number(mean)} ± 0"
    digits = max(0, 1 - math.floor(math.log10(error)))
    return f"{mean:z.{digits}f} ± {error:.{digits}f}" if digits < 8 else f"{number(mean)} ± {error:.2g}"


def texts(table: pl.DataFrame) -> list[list[str]]:
    """The header and the rows, each cell as one line of printable text."""

    def text(value: Any) -> str:
        if value is None:
            return ""
        return number(value) if isinstance(value, float) else printable(value)

    return [[text(value) for value in row] for row in [table.columns, *table.iter_rows()]]


def numeric(table: pl.DataFrame) -> list[bool]:
    """Which columns hold numbers, and so are aligned to the right."""
    return [
        series.dtype.is_numeric() or (series.dtype == pl.String and series.str.contains(" ± ").any())
        for series in table
    ]


def to_terminal(table: pl.DataFrame, repeat: bool = False) -> str:
    """Aligned columns. Unless it is to `repeat`, a first column of text is not repeated from row to row.

    >>> print(to_terminal(pl.DataFrame({"agent": ["ucb", "ucb"], "mean": [1.5, 20.0]})))
    agent  mean
    -----  ----
    ucb     1.5
             20
    """
    header, *rows = texts(table)
    right = numeric(table)
    widths = [max(map(len, cells)) for cells in zip(header, *rows, strict=True)]

    def line(cells: list[str]) -> str:
        padded = [
            cell.rjust(width) if is_number else cell.ljust(width)
            for cell, width, is_number in zip(cells, widths, right, strict=True)
        ]
        return "  ".join(padded).rstrip()

    lines = [line(header), line(["-" * width for width in widths])]
    above = None
    for first, *rest in rows:
        is_repeat = first == above and not right[0] and not repeat
        lines.append(line(["" if is_repeat else first, *rest]))
        above = first
    return "\n".join(lines)


def to_json(table: pl.DataFrame) -> str:
    """A list of rows. A number that is not finite is null."""
    rows = [
        {name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in row.items()}
        for row in table.iter_rows(named=True)
    ]
    return json.dumps(rows)


def to_csv(table: pl.DataFrame) -> str:
    """Full precision. Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    return guarded(table).write_csv()


def to_markdown(table: pl.DataFrame) -> str:
    """A pipe table."""
    header, *rows = ([_markdown_text(cell) for cell in row] for row in texts(table))
    rule = ["--:" if is_number else "---" for is_number in numeric(table)]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *rows])


def _markdown_text(text: str) -> str:
    entities = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*_\[\]|$~])", r"\\\1", entities)


def to_latex(table: pl.DataFrame) -> str:
    """A `tabular` for the booktabs package."""
    header, *rows = (" & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in texts(table))
    alignment = "".join("r" if is_number else "l" for is_number in numeric(table))
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])


FORMATS = {".csv": to_csv, ".md": to_markdown, ".tex": to_latex}


def export(table: pl.DataFrame, path: Path) -> None:
    """Write a table in the format that the path's suffix names."""
    suffix = path.suffix.lower()
    if suffix not in FORMATS:
        raise WouldaError(f"Cannot write a table to {path}: its suffix names no format. {suggest(suffix, FORMATS)}")
    write_whole(path, FORMATS[suffix](table).encode())
