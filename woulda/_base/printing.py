"""Tables as text: for the terminal, JSON, CSV, Markdown and LaTeX. Users' labels stay text in every one of them."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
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
_GREEK = {
    char: "\\" + unicodedata.name(char).split()[-1].lower().replace("lamda", "lambda")
    for char in "αβγδζηθικλμνξπρστυχψω"
}
_GREEK |= {char.upper(): _GREEK[char].title() for char in "γδθλξπσυψω"}
_SYMBOLS = _GREEK | {
    "ε": r"\varepsilon",
    "ϵ": r"\epsilon",
    "φ": r"\varphi",
    "ϕ": r"\phi",
    "Φ": r"\Phi",
    "−": "-",
    "≤": r"\leq",
    "≥": r"\geq",
    "≠": r"\neq",
    "≈": r"\approx",
    "∞": r"\infty",
    "√": r"\surd",
    "ℓ": r"\ell",
    **{char: f"{{}}_{digit}" for digit, char in enumerate("₀₁₂₃₄₅₆₇₈₉")},
}
_AS_MATHEMATICS = str.maketrans({char: rf"\ensuremath{{{name}}}" for char, name in _SYMBOLS.items()})  # for pdfLaTeX
_IN_FORMULA = str.maketrans({"|": r"\vert "})  # A bar would end a cell of Markdown.
_FORMULA = re.compile(r"(\$[^$]+\$)")


@dataclass(frozen=True, repr=False)
class PrintTable:
    """A table for a paper, which `Results.export` writes.

    Attributes:
        frame: Its cells, as text.
        bold: The row and the column's name of each cell that is set in bold.
        math: Whether `$...$` in it is mathematics.
    """

    frame: pl.DataFrame
    bold: frozenset[tuple[int, str]] = frozenset()
    math: bool = False

    def __repr__(self) -> str:
        return to_markdown(self)

    _repr_markdown_ = __repr__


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


def to_csv(table: pl.DataFrame | PrintTable) -> str:
    """Full precision. Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    return guarded(table.frame if isinstance(table, PrintTable) else table).write_csv()


def _typeset(
    table: pl.DataFrame | PrintTable, escape: Callable[[str], str], bold: str
) -> tuple[list[list[str]], list[bool]]:
    """The header and the rows in some markup, whose `bold` has `%s` for the text, and which columns hold numbers."""
    marked = table if isinstance(table, PrintTable) else PrintTable(table)

    def cell(text: str, is_bold: bool) -> str:
        parts = _FORMULA.split(text) if marked.math else [text]
        parts[::2] = map(escape, parts[::2])
        parts[1::2] = [each.translate(_IN_FORMULA) for each in parts[1::2]]
        return bold % "".join(parts) if is_bold else "".join(parts)

    rows = [
        [cell(text, (place, name) in marked.bold) for text, name in zip(row, marked.frame.columns, strict=True)]
        for place, row in enumerate(texts(marked.frame), -1)
    ]
    return rows, numeric(marked.frame)


def to_markdown(table: pl.DataFrame | PrintTable) -> str:
    """A pipe table."""
    (header, *rows), right = _typeset(table, _markdown_text, "**%s**")
    rule = ["--:" if is_number else "---" for is_number in right]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *rows])


def _markdown_text(text: str) -> str:
    entities = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*_\[\]|$~])", r"\\\1", entities)


def to_latex(table: pl.DataFrame | PrintTable) -> str:
    """A `tabular` for the booktabs package."""
    cells, right = _typeset(table, lambda text: text.translate(str.maketrans(_LATEX)), r"\textbf{%s}")
    header, *rows = (" & ".join(row).translate(_AS_MATHEMATICS) + r" \\" for row in cells)
    alignment = "".join("r" if is_number else "l" for is_number in right)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])


FORMATS = {".csv": to_csv, ".md": to_markdown, ".tex": to_latex}


def export(table: pl.DataFrame | PrintTable, path: Path) -> None:
    """Write a table in the format that the path's suffix names."""
    suffix = path.suffix.lower()
    if suffix not in FORMATS:
        raise WouldaError(f"Cannot write a table to {path}: its suffix names no format. {suggest(suffix, FORMATS)}")
    write_whole(path, FORMATS[suffix](table).encode())
