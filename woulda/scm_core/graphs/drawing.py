"""Pictures of graphs, as SVG or on matplotlib axes, from one layout. No system package is needed.

Layers run from left to right, after Sugiyama, Tagawa and Toda (1981). Points are complex numbers, x + iy, in printer's
points with y downwards.
"""

from __future__ import annotations

import html
import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

from woulda._base.arrays import Array
from woulda._base.saving import replacing, write_whole
from woulda.errors import WouldaError, printable, suggest
from woulda.scm_core.graphs.admg import ADMG

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NODES = 300  # that fit in a picture
_MOST_EDGES = 1000

_INK = "#27313d"
_CONFOUNDING = "#b8452f"
_FILL = "#eef3f9"
_HIGHLIGHT = "#ffd98a"
_SELECTION = "#d5ecd4"
_FONT_SIZE = 12
_MARGIN = 10
_RADIUS = 15  # A node is a line segment, thickened by this much.
_LAYER_GAP = 52
_NODE_ROOM = 60
_EDGE_ROOM = 16
_SWEEPS = 12
_BENDS = [side * bend for bend in (0.3, 0.42, 0.2, 0.55, 0.1, 0.7, 0.9, 1.3) for side in (1, -1)]
_TIPS = {  # outlines of an edge's end, which lies at 0 and is approached from the left
    ">": np.array([0, -9 + 3.4j, -7.5, -9 - 3.4j]),
    "o": 3.2 * np.exp(2j * np.pi * np.arange(16) / 16) - 3.2,
}


class _Crossing(NamedTuple):
    """The place where an edge passes through a layer."""

    tail: str
    head: str
    layer: int


Slot = str | _Crossing


class _Shape(NamedTuple):
    points: Array
    colour: str
    fill: str | None = None  # a filled shape is closed
    dashed: bool = False


def drawable(graph: ADMG) -> bool:
    """Whether a graph is small enough for a picture."""
    return len(graph.nodes) <= _MOST_NODES and len(graph.directed) + len(graph.bidirected) <= _MOST_EDGES


class Drawing:
    """The picture of a graph, which shows itself in a notebook. `Graph.draw` makes one.

    Args:
        graph: The graph.
        highlight: The variables to colour.
        tips: For some directed edges, other ends than "->". Each of the two is "-", ">" or "o".
        selection: The selection nodes, which have square corners.
    """

    def __init__(
        self,
        graph: ADMG,
        highlight: Iterable[str] = (),
        tips: Mapping[tuple[str, str], str] | None = None,
        selection: Collection[str] = (),
    ) -> None:
        if not drawable(graph):
            raise WouldaError(
                f"A drawing holds at most {_MOST_NODES} variables and {_MOST_EDGES:,} edges. "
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
        cap = _RADIUS * np.exp(1j * np.linspace(-np.pi / 2, np.pi / 2, 17))
        corners = _RADIUS * np.array([1 - 1j, 1 + 1j])
        for node, centre in layout.centres.items():
            right = (corners if node in selection else cap) + layout.widths[node] / 2 - _RADIUS
            fill = _SELECTION if node in selection else _HIGHLIGHT if node in marked else _FILL
            self._shapes.append(_Shape(centre + np.append(right, -right), _INK, fill))
        points = np.concatenate([shape.points for shape in self._shapes] or [np.zeros(1)])
        self._left, self._top = points.real.min() - _MARGIN, points.imag.min() - _MARGIN
        self._width, self._height = np.ptp(points.real) + 2 * _MARGIN, np.ptp(points.imag) + 2 * _MARGIN

    def svg(self) -> str:
        """Write it as SVG.

        Returns:
            A self-contained element, with a white ground so that it reads on dark pages too.
        """
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" aria-label="causal graph" '
            f'viewBox="{self._left:.1f} {self._top:.1f} {self._width:.1f} {self._height:.1f}" '
            f'width="{1.2 * self._width:.0f}" style="max-width:100%;height:auto;background:white;border-radius:6px" '
            f'font-family="sans-serif" font-size="{_FONT_SIZE}" text-anchor="middle" stroke-width="1.1">'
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
        """Draw it with matplotlib.

        Args:
            ax: The axes to fill. By default, it makes a figure of the drawing's own size.

        Returns:
            The axes.
        """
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
            size = _FONT_SIZE * scale
            ax.text(at.real, at.imag, label, size=size, color=_INK, ha="center", va="center_baseline", parse_math=False)
        return ax

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to a file.

        Args:
            path: A .png, .svg or .pdf file.
        """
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


@dataclass(frozen=True)
class GraphLayout:
    """Each node's centre and width, and each edge's curve from border to border."""

    centres: dict[str, complex]
    widths: dict[str, float]
    arrows: dict[tuple[str, str], Array]
    arcs: dict[tuple[str, str], Array]


def lay_out(graph: ADMG) -> GraphLayout:
    """Place the nodes with few crossings, and bend each confounding arc around them."""
    layer = _layers(graph)
    routes: dict[tuple[str, str], list[Slot]] = {
        (a, b): [a, *(_Crossing(a, b, i) for i in range(layer[a] + 1, layer[b])), b]
        for a in graph.nodes
        for b in graph.children(a)
    }
    columns: list[list[Slot]] = [[] for _ in range(max(layer.values(), default=-1) + 1)]
    for slot in dict.fromkeys([*(slot for route in routes.values() for slot in route), *graph.nodes]):
        columns[layer[slot] if isinstance(slot, str) else slot.layer].append(slot)
    before: dict[Slot, list[Slot]] = defaultdict(list)
    after: dict[Slot, list[Slot]] = defaultdict(list)
    for route in routes.values():
        for left, right in pairwise(route):
            before[right].append(left)
            after[left].append(right)
    columns = _untangled(columns, before, after)
    heights = _heights(columns, before, after)

    widths = {node: _width(node) for node in graph.nodes}
    points: dict[Slot, complex] = {}
    edge = 0.0
    for column in columns:
        width = max((widths[slot] for slot in column if isinstance(slot, str)), default=0.0)
        points |= {slot: complex(edge + width / 2, heights[slot]) for slot in column}
        drop = max((abs(heights[slot] - heights[other]) for slot in column for other in after[slot]), default=0.0)
        edge += width + max(_LAYER_GAP, 0.6 * drop)  # a steep edge would run through its node's neighbours
    layout = GraphLayout({node: points[node] for node in graph.nodes}, widths, {}, {})
    for ends, route in routes.items():
        layout.arrows[ends] = _trimmed(layout, ends, _spline(np.array([points[slot] for slot in route])))
    for a, b in sorted(map(graph.in_order, graph.bidirected)):
        layout.arcs[a, b] = _arc(layout, (a, b))
    return layout


def _width(name: str) -> float:
    return max(2.0 * _RADIUS, _FONT_SIZE * sum(map(_ems, name)) + 14)


def _ems(character: str) -> float:
    if unicodedata.east_asian_width(character) in "WF" or character in "MWmw":
        return 1.0
    return 0.72 if character.isupper() else 0.6


def _layers(graph: ADMG) -> dict[str, int]:
    """The longest path to each node; then nodes move up to their children wherever that shortens the edges."""
    layer: dict[str, int] = {}
    for node in graph.nodes:
        layer[node] = max((layer[parent] + 1 for parent in graph.parents(node)), default=0)
    for node in reversed(graph.nodes):
        if graph.children(node) and len(graph.children(node)) >= len(graph.parents(node)):
            layer[node] = min(layer[child] for child in graph.children(node)) - 1
    return layer


def _untangled(
    columns: list[list[Slot]], before: dict[Slot, list[Slot]], after: dict[Slot, list[Slot]]
) -> list[list[Slot]]:
    """Sort each column by its neighbours' places, sweeping to and fro, and keep the order with the fewest crossings."""
    place = {slot: (i + 0.5) / len(column) for column in columns for i, slot in enumerate(column)}

    def crossings(column: list[Slot]) -> int:
        ends = np.array([end for slot in column for end in sorted(place[other] for other in after[slot])])
        return int(np.triu(ends[:, None] > ends).sum())

    best = columns
    fewest = sum(map(crossings, columns))
    for sweep in range(2 * _SWEEPS):
        columns = [list(column) for column in columns]
        guides = after if sweep % 2 else before
        for column in reversed(columns) if sweep % 2 else columns:
            if sweep % 4 > 1:
                column.reverse()  # breaks ties the other way
            column.sort(key=lambda slot, guides=guides: _mean(guides[slot] or [slot], place))  # type: ignore[misc]
            place |= {slot: (i + 0.5) / len(column) for i, slot in enumerate(column)}
        count = sum(map(crossings, columns))
        if count < fewest:
            best, fewest = columns, count
    return best


def _heights(
    columns: list[list[Slot]], before: dict[Slot, list[Slot]], after: dict[Slot, list[Slot]]
) -> dict[Slot, float]:
    """Move each column as near to its neighbours as its order and spacing allow, which is isotonic regression."""
    rooms = [np.array([_NODE_ROOM if isinstance(slot, str) else _EDGE_ROOM for slot in column]) for column in columns]
    packed = [np.cumsum(room) - room / 2 - room.sum() / 2 for room in rooms]
    height = {slot: y for column, ys in zip(columns, packed, strict=True) for slot, y in zip(column, ys, strict=True)}
    pairs = list(zip(columns, packed, strict=True))
    for column, least in (pairs + pairs[::-1]) * _SWEEPS:
        neighbours = [before[slot] + after[slot] for slot in column]
        wanted = np.array([_mean(near, height) if near else y for near, y in zip(neighbours, least, strict=True)])
        pull = [len(near) + 0.01 for near in neighbours]
        height |= zip(column, isotonic_regression(wanted - least, weights=pull).x + least, strict=True)
    return height


def _mean(slots: list[Slot], position: dict[Slot, float]) -> float:
    return sum(position[slot] for slot in slots) / len(slots)


def _spline(points: Array) -> Array:
    """A smooth curve through the points (Catmull-Rom), which is a straight line if there are two."""
    slopes = np.gradient(points)[:, None]
    start, end = points[:-1, None], points[1:, None]
    t = np.linspace(0, 1, 12, endpoint=False)
    curve = start + (end - start) * t * t * (3 - 2 * t) + t * (1 - t) * (slopes[:-1] * (1 - t) - slopes[1:] * t)
    return np.append(curve, points[-1])


def _arc(layout: GraphLayout, ends: tuple[str, str]) -> Array:
    """The gentlest parabola that stays clear of other nodes, and of other edges as far as it can."""
    start, end = (layout.centres[node] for node in ends)
    t = np.linspace(0, 1, 40)
    lift = -1j * (end - start) * min(1.0, (150 / abs(end - start)) ** 0.5)
    curves = [_trimmed(layout, ends, start + (end - start) * t + 4 * t * (1 - t) * bend * lift) for bend in _BENDS]
    others = [node for node in layout.centres if node not in ends]
    drawn = np.concatenate([[], *layout.arrows.values(), *layout.arcs.values()])
    drawn = drawn[:: 1 + len(drawn) // 1000]

    def cost(rank: int) -> float:
        on_nodes = (_clearance(layout, others, curves[rank]) < 7).sum()
        on_edges = (np.abs(curves[rank][:, None] - drawn) < 7).any(axis=1).sum()
        return float((50 * on_nodes + on_edges) * abs(curves[rank][20] - curves[rank][19]) / 3 + rank)

    return curves[min(range(len(curves)), key=cost)]


def _clearance(layout: GraphLayout, nodes: list[str], points: Array) -> Array:
    """How far outside each node (columns) each point (rows) lies."""
    offset = points[:, None] - np.array([layout.centres[node] for node in nodes])
    half = np.array([layout.widths[node] / 2 - _RADIUS for node in nodes])
    return np.asarray(np.hypot(np.maximum(np.abs(offset.real) - half, 0), offset.imag) - _RADIUS)


def _trimmed(layout: GraphLayout, ends: tuple[str, str], curve: Array) -> Array:
    """The part of a curve between the borders of its two nodes."""
    fine = np.interp(np.linspace(0, len(curve) - 1, 12 * len(curve)), np.arange(len(curve)), curve)
    outside = fine[(_clearance(layout, list(ends), fine) > 1.5).all(axis=1)]
    return np.asarray(outside[np.linspace(0, len(outside) - 1, len(curve)).astype(int)])
