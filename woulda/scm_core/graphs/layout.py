"""Where things go in a drawing of a graph: layers from left to right, after Sugiyama, Tagawa and Toda (1981).

Points are complex numbers, x + iy, in printer's points with y downwards.
"""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from scipy.optimize import isotonic_regression

from woulda._base.arrays import Array

if TYPE_CHECKING:
    from woulda.scm_core.graphs.graph import Graph

FONT_SIZE = 12
RADIUS = 15  # a node is a line segment, thickened by this much
_LAYER_GAP = 52
_NODE_ROOM, _EDGE_ROOM = 60, 16
_SWEEPS = 12
_BENDS = [side * bend for bend in (0.3, 0.42, 0.2, 0.55, 0.1, 0.7, 0.9, 1.3) for side in (1, -1)]

Slot = str | tuple[str, str, int]  # a node, or the place where an edge crosses a layer


@dataclass(frozen=True)
class Layout:
    """Each node's centre and width, and each edge's curve from border to border."""

    centres: dict[str, complex]
    widths: dict[str, float]
    arrows: dict[tuple[str, str], Array]
    arcs: dict[tuple[str, str], Array]


def lay_out(graph: Graph) -> Layout:
    """Place the nodes with few crossings, and bend each confounding arc around them."""
    layer = _layers(graph)
    routes: dict[tuple[str, str], list[Slot]] = {
        (a, b): [a, *((a, b, i) for i in range(layer[a] + 1, layer[b])), b]
        for a in graph.nodes
        for b in graph.children(a)
    }
    columns: list[list[Slot]] = [[] for _ in range(max(layer.values(), default=-1) + 1)]
    for slot in dict.fromkeys([*(slot for route in routes.values() for slot in route), *graph.nodes]):
        columns[layer[slot] if isinstance(slot, str) else slot[2]].append(slot)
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
    layout = Layout({node: points[node] for node in graph.nodes}, widths, {}, {})
    for ends, route in routes.items():
        layout.arrows[ends] = _trimmed(layout, ends, _spline(np.array([points[slot] for slot in route])))
    for a, b in sorted(map(graph.in_order, graph.bidirected)):
        layout.arcs[a, b] = _arc(layout, (a, b))
    return layout


def _width(name: str) -> float:
    wide = sum(
        1.0 if unicodedata.east_asian_width(c) in "WF" or c in "MWmw" else 0.72 if c.isupper() else 0.6 for c in name
    )
    return max(2.0 * RADIUS, FONT_SIZE * wide + 14)


def _layers(graph: Graph) -> dict[str, int]:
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

    best, fewest = columns, sum(map(crossings, columns))
    for sweep in range(2 * _SWEEPS):
        columns = [list(column) for column in columns]
        guides = after if sweep % 2 else before
        for column in reversed(columns) if sweep % 2 else columns:
            if sweep % 4 > 1:
                column.reverse()  # breaks ties the other way
            column.sort(key=lambda slot, guides=guides: _mean(guides[slot] or [slot], place))  # type: ignore[misc]
            place |= {slot: (i + 0.5) / len(column) for i, slot in enumerate(column)}
        if (count := sum(map(crossings, columns))) < fewest:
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
    start, end, t = points[:-1, None], points[1:, None], np.linspace(0, 1, 12, endpoint=False)
    curve = start + (end - start) * t * t * (3 - 2 * t) + t * (1 - t) * (slopes[:-1] * (1 - t) - slopes[1:] * t)
    return np.append(curve, points[-1])


def _arc(layout: Layout, ends: tuple[str, str]) -> Array:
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


def _clearance(layout: Layout, nodes: list[str], points: Array) -> Array:
    """How far outside each node (columns) each point (rows) lies."""
    offset = points[:, None] - np.array([layout.centres[node] for node in nodes])
    half = np.array([layout.widths[node] / 2 - RADIUS for node in nodes])
    return np.asarray(np.hypot(np.maximum(np.abs(offset.real) - half, 0), offset.imag) - RADIUS)


def _trimmed(layout: Layout, ends: tuple[str, str], curve: Array) -> Array:
    """The part of a curve between the borders of its two nodes."""
    fine = np.interp(np.linspace(0, len(curve) - 1, 12 * len(curve)), np.arange(len(curve)), curve)
    outside = fine[(_clearance(layout, list(ends), fine) > 1.5).all(axis=1)]
    return np.asarray(outside[np.linspace(0, len(outside) - 1, len(curve)).astype(int)])
