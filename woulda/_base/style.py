"""The look of every figure: colour-blind safe, fit for a paper, and free of pyplot's global state.

    figure, (axes,) = panels(1)
    band(axes, "thompson", steps, mean, low, high)
    axes.set(title=plain(users_text), xlabel="step")
    legend(figure)

The colours are those of Okabe and Ito (2008), "Color Universal Design", without their yellow, which is faint on white.
"""

import io
import math
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.figure
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from woulda._base.saving import write_whole
from woulda.errors import WouldaError, printable, suggest

BLUE = "#0072B2"
VERMILION = "#D55E00"
GREEN = "#009E73"
ORANGE = "#E69F00"
PURPLE = "#CC79A7"
SKY = "#56B4E9"
BLACK = "#222222"
GREY = "#8C8C8C"
COLOURS = (BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY, BLACK, GREY)
FORMATS = (".png", ".svg", ".pdf")

_DASHES = ("solid", (0, (5, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)), (0, (3, 1, 1, 1, 1, 1)))
_MARKERS = "osD^vP"
_UNNAMED = ("_child", "_nolegend", "_container")  # how the labels that matplotlib makes up start
_places: dict[str, int] = {}


class Figure(matplotlib.figure.Figure):
    """A figure that shows itself in a notebook, though pyplot has never heard of it."""

    def _repr_png_(self) -> bytes:
        return render(self, ".png", dpi=110)


def _place(label: str) -> int:
    return _places.setdefault(label, len(_places))


def colour(label: str) -> str:
    """A label's colour. It takes the next one when it is first drawn, and keeps it for the life of the process."""
    return COLOURS[_place(label) % len(COLOURS)]


def pen(label: str, marker: bool = False) -> dict[str, Any]:
    """Keywords for `Axes.plot` that draw and name a label's line. Labels that share a colour differ in their dashes."""
    place = _place(label)
    dashes = _DASHES[place // len(COLOURS) % len(_DASHES)]
    marks = {"marker": _MARKERS[place % len(_MARKERS)], "markersize": 4} if marker else {}
    return {"color": colour(label), "linestyle": dashes, "linewidth": 1.6, "label": plain(label), **marks}


def plain(text: object, width: int = 60) -> str:
    """A user's text, wrapped, and escaped so that matplotlib does not read it as mathematics.

    >>> print(plain("$x_1$"))
    \\$x_1\\$
    """
    return textwrap.fill(printable(text), width, max_lines=3, placeholder=" ...").replace("$", r"\$")


def panels(count: int = 1, columns: int = 3, size: tuple[float, float] | None = None) -> tuple[Figure, list[Axes]]:
    """A figure of styled panels, each of `size` inches."""
    columns = 2 if count == 4 and columns == 3 else min(count, columns)
    rows = math.ceil(count / columns)
    width, height = size or ((5.2, 3.4) if count == 1 else (3.4, 2.6))
    figure = Figure(figsize=(width * columns, height * rows), dpi=150, layout="constrained")
    all_axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axes in all_axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(GREY)
        axes.tick_params(labelsize=8, color=GREY, length=3)
        axes.locator_params(nbins=7 if count == 1 else 5)
        axes.grid(axis="y", color="#E8E8E8", linewidth=0.6)
        axes.set_axisbelow(True)
        axes.xaxis.label.set_fontsize(9)
        axes.yaxis.label.set_fontsize(9)
    return figure, all_axes


def band(
    axes: Axes, label: str, x: ArrayLike, y: ArrayLike, low: ArrayLike, high: ArrayLike, marker: bool = False
) -> None:
    """A label's line, inside its interval."""
    axes.plot(x, y, **pen(label, marker))
    axes.fill_between(x, low, high, color=colour(label), alpha=0.18, linewidth=0)


def legend(figure: matplotlib.figure.Figure) -> None:
    """One legend below all panels. The figure grows to make room for it."""
    artists: list[Any] = [one for axes in figure.axes for one in (*axes.lines, *axes.collections, *axes.containers)]
    named = {str(one.get_label()): one for one in artists if not str(one.get_label()).startswith(_UNNAMED)}
    if not named:
        return
    width, height = figure.get_size_inches()
    inches = [0.6 + 0.065 * max(map(len, label.splitlines() or [""])) for label in named]
    columns = len(named) if sum(inches) < width else max(1, int(width / max(inches)))
    figure.legend(named.values(), named, loc="outside lower center", ncols=columns, frameon=False, fontsize=9)
    figure.set_size_inches(width, height + 0.1 + 0.2 * math.ceil(len(named) / columns))


def require_format(suffix: str) -> None:
    """Refuse a suffix that names no format of figures."""
    if suffix not in FORMATS:
        raise WouldaError(f"Figures cannot be saved as {suffix!r}. {suggest(suffix, FORMATS)}")


def render(figure: matplotlib.figure.Figure, suffix: str, dpi: int = 200) -> bytes:
    """A figure as PNG, SVG or PDF, the same on every call. PDF embeds TrueType fonts, as publishers ask."""
    require_format(suffix)
    file = io.BytesIO()
    undated = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}.get(suffix)
    with matplotlib.rc_context({"pdf.fonttype": 42, "svg.hashsalt": "woulda"}):
        figure.savefig(file, format=suffix[1:], dpi=dpi, metadata=undated)
    return file.getvalue()


def save(figure: matplotlib.figure.Figure, path: Path) -> None:
    """Write a figure in the format that the path's suffix names."""
    write_whole(path, render(figure, path.suffix.lower()))
