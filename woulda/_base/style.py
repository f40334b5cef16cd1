"""The look of every figure: colour-blind safe, fit for a paper, and free of pyplot's global state.

    figure, (axes,) = panels(1)
    band(axes, "thompson", steps, mean, low, high)
    axes.set(title=plain(users_text), xlabel="step")
    legend(figure)

The colours are those of Okabe and Ito (2008), "Color Universal Design", without their yellow, which is faint on white.
"""

import functools
import io
import math
import textwrap
import unicodedata
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.legend import Legend
from matplotlib.mathtext import MathTextParser
from numpy.typing import ArrayLike

from woulda._base.fonts import BELOW, save_for_print, supply_glyphs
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
LABEL_LINES = 6  # in a legend

DASHES = ("solid", (0, (5, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)), (0, (3, 1, 1, 1, 1, 1)))
_MARKERS = "osD^vP"
_UNNAMED = ("_child", "_nolegend", "_container")  # how the labels that matplotlib makes up start
_LEGEND_SHARE = 0.8, 0.6  # of a panel's width and height, that a legend inside it may take
_places: dict[str, int] = {}
_growth = weakref.WeakKeyDictionary[Legend, float]()  # the inches by which each legend made its figure higher


class Figure(matplotlib.figure.Figure):
    """A figure that shows itself in a notebook, though pyplot has never heard of it."""

    def _repr_png_(self) -> bytes:
        return render(self, ".png", dpi=110)

    savefig = save_for_print


def adopt(axes: Axes) -> matplotlib.figure.Figure:
    """The figure of a user's axes, whose `savefig` from now on writes fonts as ours does."""
    figure: Any = axes.figure.figure  # The first may be a subfigure.
    if not isinstance(figure, Figure):
        figure.savefig = functools.partial(save_for_print, figure)
    return figure  # type: ignore[no-any-return]


def _place(label: str) -> int:
    return _places.setdefault(label, len(_places))


def colour(label: str) -> str:
    """A label's colour. It takes the next one when it is first drawn, and keeps it for the life of the process."""
    return COLOURS[_place(label) % len(COLOURS)]


def pen(label: str, marker: bool = False) -> dict[str, Any]:
    """Keywords for `Axes.plot` that draw and name a label's line. Labels that share a colour differ in their dashes."""
    place = _place(label)
    dashes = DASHES[place // len(COLOURS) % len(DASHES)]
    marks = {"marker": _MARKERS[place % len(_MARKERS)], "markersize": 4} if marker else {}
    name = plain(label, lines=LABEL_LINES)
    return {"color": colour(label), "linestyle": dashes, "linewidth": 1.6, "label": name, **marks}


def plain(text: object, width: int = 60, lines: int = 3) -> str:
    """A user's text, wrapped, and escaped so that matplotlib does not read it as mathematics.

    >>> print(plain("$x_1$"))
    \\$x_1\\$
    """
    shown = printable(text)
    wide = sum(unicodedata.east_asian_width(char) in "WF" for char in shown)  # Each takes the room of two letters.
    if wide:
        width = max(width * len(shown) // (len(shown) + wide), 5)
    return textwrap.fill(shown, width, max_lines=lines, placeholder=" ...").replace("$", r"\$")


def formula(text: str) -> str:
    """A user's text in which `$...$` is mathematics, if matplotlib can set it."""
    try:
        MathTextParser("path").parse("".join(char if char.isascii() else "x" for char in text))  # Fonts come later.
    except ValueError as error:
        reason = str(error).strip().splitlines()[-1]
        raise WouldaError(f"Cannot set the mathematics in {text!r}: {reason}. Mend it, or remove math=True.") from None
    return text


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
    axes: Axes,
    label: str,
    x: ArrayLike,
    y: ArrayLike,
    low: ArrayLike,
    high: ArrayLike,
    marker: bool = False,
    look: Mapping[str, Any] | None = None,
) -> None:
    """A label's line, inside its interval. `look` overrides keywords of its `pen`."""
    (line,) = axes.plot(x, y, **{**pen(label, marker), **(look or {})})
    axes.fill_between(x, low, high, color=line.get_color(), alpha=0.18, linewidth=0)


def legend(figure: matplotlib.figure.Figure) -> None:
    """One legend below all panels, in place of any that it made before. The figure grows to make room for it.

    Without the constrained layout, the legend lies outside the figure, and `savefig` takes it in.
    """
    width, height = figure.get_size_inches()
    for earlier in [each for each in figure.legends if each in _growth]:
        height -= _growth[earlier]
        earlier.remove()
    named = _named([axes for axes in figure.axes if axes.get_legend() is None])
    if not named:
        return
    has_room = isinstance(figure.get_layout_engine(), ConstrainedLayoutEngine)
    place: dict[str, Any] = {"loc": "outside lower center"}
    if not has_room:
        lowest = min(box.y0 for axes in figure.axes if (box := axes.get_tightbbox()))
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, min(lowest / figure.bbox.height, 0))}
    columns = len(named)
    while True:
        made = figure.legend(named.values(), named, ncols=columns, frameon=False, fontsize=9, **place)
        across, down = _inches(made)
        if across <= width or columns == 1:
            break
        made.remove()
        columns = max(min(columns - 1, math.ceil(columns * width / across)), 1)
    _growth[made] = down + 0.1 if has_room else 0
    if has_room:
        figure.set_size_inches(max(width, across + 0.1), height + _growth[made])
    else:
        made.set_gid(BELOW)


def legend_in(axes: Axes) -> None:
    """A legend inside a user's axes or, if it would hide much of them, below their figure."""
    if not (named := _named([axes])):
        return
    made = axes.legend(named.values(), named, loc="upper left", frameon=False, fontsize="small")
    room = np.multiply(axes.get_window_extent().size, _LEGEND_SHARE) / axes.figure.dpi
    if all(size <= most for size, most in zip(_inches(made), room, strict=True)):
        made.set_loc("best")
    else:
        made.remove()
        legend(adopt(axes))


def _named(panels: list[Axes]) -> dict[str, Any]:
    artists: list[Any] = [one for axes in panels for one in (*axes.lines, *axes.collections, *axes.containers)]
    return {str(one.get_label()): one for one in artists if not str(one.get_label()).startswith(_UNNAMED)}


def _inches(made: Legend) -> tuple[float, float]:
    supply_glyphs(made)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # Saving says so, once.
        box = made.get_window_extent()
    return box.width / made.figure.dpi, box.height / made.figure.dpi


def require_format(suffix: str) -> None:
    """Refuse a suffix that names no format of figures."""
    if suffix not in FORMATS:
        raise WouldaError(f"Figures cannot be saved as {suffix!r}. {suggest(suffix, FORMATS)}")


def render(figure: matplotlib.figure.Figure, suffix: str, dpi: int = 200) -> bytes:
    """A figure as PNG, SVG or PDF, the same on every call. PDF embeds TrueType fonts, as publishers ask."""
    require_format(suffix)
    file = io.BytesIO()
    undated = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}.get(suffix)
    with matplotlib.rc_context({"svg.hashsalt": "woulda"}):
        save_for_print(figure, file, format=suffix[1:], dpi=dpi, metadata=undated)
    return file.getvalue()


def save(figure: matplotlib.figure.Figure, path: Path) -> None:
    """Write a figure in the format that the path's suffix names."""
    write_whole(path, render(figure, path.suffix.lower()))
