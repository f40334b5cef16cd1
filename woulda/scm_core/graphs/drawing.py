"""Pictures of graphs, as SVG or on matplotlib axes, from one layout. No system package is needed."""

from __future__ import annotations

import html
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.saving import replacing, write_whole
from woulda.errors import WouldaError, printable, suggest
from woulda.scm_core.graphs.layout import FONT_SIZE, RADIUS, lay_out

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from woulda.scm_core.graphs.graph import Graph

MOST_NODES, MOST_EDGES = 300, 1000
_INK, _CONFOUNDING, _FILL, _HIGHLIGHT = "#27313d", "#b8452f", "#eef3f9", "#ffd98a"
_MARGIN = 10
_TIPS = {  # outlines of an edge's end, which lies at 0 and is approached from the left
    ">": np.array([0, -9 + 3.4j, -7.5, -9 - 3.4j]),
    "o": 3.2 * np.exp(2j * np.pi * np.arange(16) / 16) - 3.2,
}


class _Shape(NamedTuple):
    points: Array
    colour: str
    fill: str | None = None  # a filled shape is closed
    dashed: bool = False


def drawable(graph: Graph) -> bool:
    """Whether a graph is small enough for a picture."""
    return len(graph.nodes) <= MOST_NODES and len(graph.directed) + len(graph.bidirected) <= MOST_EDGES


class Drawing:
    """A graph's shapes and labels. `tips` gives arrows other ends than "->": each is "-", ">" or "o"."""

    def __init__(
        self, graph: Graph, highlight: Iterable[str] = (), tips: Mapping[tuple[str, str], str] | None = None
    ) -> None:
        if not drawable(graph):
            raise WouldaError(
                f"A drawing holds at most {MOST_NODES} variables and {MOST_EDGES:,} edges. "
                "Draw a part of the graph: graph.project(names).plot()."
            )
        layout = lay_out(graph)
        marked = set(highlight)
        self._labels = {centre: printable(name) for name, centre in layout.centres.items()}
        self._shapes: list[_Shape] = []
        for ends, curve in layout.arrows.items():
            self._add_edge(curve, (tips or {}).get(ends, "->"), _INK, dashed=False)
        for curve in layout.arcs.values():
            self._add_edge(curve, ">>", _CONFOUNDING, dashed=True)
        cap = RADIUS * np.exp(1j * np.linspace(-np.pi / 2, np.pi / 2, 17))
        for node, centre in layout.centres.items():
            right = cap + layout.widths[node] / 2 - RADIUS
            self._shapes.append(
                _Shape(centre + np.append(right, -right), _INK, _HIGHLIGHT if node in marked else _FILL)
            )
        points = np.concatenate([shape.points for shape in self._shapes] or [np.zeros(1)])
        self._left, self._top = points.real.min() - _MARGIN, points.imag.min() - _MARGIN
        self._width, self._height = np.ptp(points.real) + 2 * _MARGIN, np.ptp(points.imag) + 2 * _MARGIN

    def svg(self) -> str:
        """A self-contained SVG element, with a white ground so that it reads on dark pages too."""
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" aria-label="causal graph" '
            f'viewBox="{self._left:.1f} {self._top:.1f} {self._width:.1f} {self._height:.1f}" '
            f'width="{1.2 * self._width:.0f}" style="max-width:100%;height:auto;background:white;border-radius:6px" '
            f'font-family="sans-serif" font-size="{FONT_SIZE}" text-anchor="middle" stroke-width="1.1">'
        ]
        for shape in self._shapes:
            points = " ".join(f"{point.real:.1f},{point.imag:.1f}" for point in shape.points)
            dashes = ' stroke-dasharray="4 3"' if shape.dashed else ""
            tag = "polygon" if shape.fill else "polyline"
            parts.append(f'<{tag} points="{points}" stroke="{shape.colour}" fill="{shape.fill or "none"}"{dashes}/>')
        for at, label in self._labels.items():
            text = html.escape(label).replace("$", "<tspan>$</tspan>")  # a notebook would typeset $x$
            parts.append(f'<text x="{at.real:.1f}" y="{at.imag:.1f}" dy=".35em" fill="{_INK}">{text}</text>')
        return "".join([*parts, "</svg>"])

    _repr_svg_ = _repr_html_ = svg

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw on the axes, scaled to fit them, or on a new figure of the natural size."""
        from matplotlib.patches import Polygon

        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.figure(figsize=self._inches()).add_axes((0, 0, 1, 1))
        ax.set(xlim=(self._left, self._left + self._width), ylim=(self._top + self._height, self._top), aspect="equal")
        ax.set_axis_off()
        scale = min(ax.bbox.width / self._width, ax.bbox.height / self._height) * 72 / ax.figure.dpi
        for shape in self._shapes:
            corners = np.column_stack([shape.points.real, shape.points.imag])
            dashes = (0, (3.6, 2.7)) if shape.dashed else "solid"
            outline = {"edgecolor": shape.colour, "linewidth": 1.1 * scale, "linestyle": dashes}
            ax.add_patch(Polygon(corners, closed=bool(shape.fill), facecolor=shape.fill or "none", **outline))
        for at, label in self._labels.items():
            size = FONT_SIZE * scale
            ax.text(at.real, at.imag, label, size=size, color=_INK, ha="center", va="center_baseline", parse_math=False)
        return ax

    def save(self, path: str | Path) -> None:
        """Write a PNG, SVG or PDF file."""
        path = Path(path)
        if path.suffix.lower() == ".svg":
            write_whole(path, self.svg().encode())
        elif path.suffix.lower() in (".png", ".pdf"):
            from matplotlib.figure import Figure

            figure = Figure(figsize=self._inches())
            self.plot(figure.add_axes((0, 0, 1, 1)))
            with replacing(path) as file:
                figure.savefig(file, format=path.suffix[1:].lower(), dpi=min(160, 6000 / max(self._inches())))
        else:
            raise WouldaError(f"Cannot draw to {path.name!r}. {suggest(path.suffix, ['.png', '.svg', '.pdf'])}")

    def _inches(self) -> tuple[float, float]:
        return self._width / 72, self._height / 72

    def _add_edge(self, curve: Array, tips: str, colour: str, dashed: bool) -> None:
        self._shapes.append(_Shape(curve, colour, dashed=dashed))
        for tip, inward in zip(tips, (curve, curve[::-1]), strict=True):
            if tip in _TIPS:
                heading = inward[0] - inward[np.argmin(np.abs(np.abs(inward[1:] - inward[0]) - 9)) + 1]
                outline = inward[0] + _TIPS[tip] * heading / abs(heading)
                self._shapes.append(_Shape(outline, colour, colour if tip == ">" else "white"))
