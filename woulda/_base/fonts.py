"""Fonts for figures: installed ones for the characters that the default lacks, and none of Type 3 in a file."""

import contextlib
import functools
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib import cbook, font_manager, patheffects
from matplotlib.artist import Artist
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text

from woulda.errors import listing

BELOW = "legend-below"  # the id of a legend that lies outside its figure

_log = logging.getLogger("woulda")


def supply_glyphs(artist: Artist) -> list[str]:
    """Give each text in an artist the further fonts that it needs. Returns the characters that no font has.

    Such a text is drawn as outlines, since a PDF cannot embed every kind of font as TrueType.
    """
    lacking: dict[str, None] = {}
    for text in artist.findobj(Text):
        content = text.get_text()
        if content.isascii() or text.get_usetex():
            continue
        own = list(text.get_fontfamily())
        further: list[str] = []
        for char in dict.fromkeys(content):
            if char.isprintable() and not any(ord(char) in _characters(family) for family in own + further):
                if family := _family_with(char):
                    further.append(family)
                else:
                    lacking[char] = None
        if further:  # Beside mathematics, matplotlib tries only the first.
            text.set_fontfamily(further + own if cbook.is_math_text(content) else own + further)
            text.set_path_effects([patheffects.Normal()])
    return list(lacking)


def save_for_print(figure: Figure, fname: Any, **options: Any) -> None:
    """`Figure.savefig` with TrueType fonts, as publishers ask, and with any legend that lies below the figure.

    An SVG leaves its text to the browser if a character is in no installed font.
    """
    lacking = supply_glyphs(figure)
    settings: dict[Any, Any] = {"svg.fonttype": "none"} if lacking else {}
    pdf = sys.modules.get("matplotlib.backends.backend_pdf")
    if not (pdf and isinstance(fname, pdf.PdfPages)):  # That embeds all its pages' fonts later, by the setting then.
        settings |= {"pdf.fonttype": 42, "ps.fonttype": 42}
    kind = (options.get("format") or str(fname).rpartition(".")[2]).lower()
    if lacking and kind != "svg":
        _log.warning(
            f"No installed font has {listing(lacking)}, so the figure shows boxes. Save it as SVG, give other labels, "
            "or install a font such as Noto and start again."
        )
    if any(legend.get_gid() == BELOW for legend in figure.legends):
        options.setdefault("bbox_inches", "tight")
    bands = figure.findobj(_is_band) if kind in ("eps", "ps") else []
    with matplotlib.rc_context(settings), warnings.catch_warnings(), _as_tints(bands):
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        Figure.savefig(figure, fname, **options)


def _is_band(artist: Artist) -> bool:
    return isinstance(artist, PolyCollection) and artist.get_array() is None and isinstance(artist.get_alpha(), float)


@contextlib.contextmanager
def _as_tints(bands: list[Any]) -> Iterator[None]:
    """PostScript has no transparency, so a band would be as dark as its line. It gets its tint on white."""
    faint = [(band, band.get_alpha(), band.get_facecolor()) for band in bands]
    try:
        for band, alpha, colours in faint:
            band.set(alpha=1.0, facecolor=1 - alpha * (1 - colours[:, :3]))
        yield
    finally:
        for band, alpha, colours in faint:
            band.set(alpha=alpha, facecolor=colours)


@functools.cache
def _characters(family: str) -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont(FontProperties(family=[family]))).get_charmap())


@functools.cache
def _family_with(char: str) -> str | None:
    return next((name for name in _installed() if ord(char) in _characters(name)), None)


@functools.cache
def _installed() -> list[str]:
    """The families with a regular face. Plain ones without serifs come first, as the default is one.

    matplotlib lists the system's fonts only once, so those that were installed since are added here.
    """
    manager = font_manager.fontManager
    for path in sorted({*font_manager.findSystemFonts()} - {font.fname for font in manager.ttflist}):
        with contextlib.suppress(OSError, RuntimeError, ValueError):  # a font of bitmaps, or a broken one
            manager.addfont(path)
    regular = {font.name for font in manager.ttflist if (font.style, font.weight) == ("normal", 400)}
    names = [name for name in regular if not name.startswith("Last Resort")]
    return sorted(names, key=lambda name: ("Sans" not in name, "Mono" in name, not name.endswith(" SC"), name))
