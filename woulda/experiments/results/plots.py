"""Figures of a race between agents: curves over steps, or final values against a swept parameter."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from woulda._base import style
from woulda._base.arrays import Array
from woulda._base.statistics import critical_value
from woulda.errors import WouldaError, suggest
from woulda.experiments.results.cell import Cell, sign, titled
from woulda.experiments.results.measurements import Measurements

_PANELS_IN_A_FIGURE = 12
_LINES_IN_A_PANEL = 16
_MARKERS_ON_A_LINE = 25

Lines = dict[str, list[Cell]]  # by label


class Panel(NamedTuple):
    """A panel's title, and what its horizontal axis shows: "step", or a swept parameter."""

    title: str
    axis: str


def plot(
    measured: Measurements, metric: str | None = None, problem: str | None = None, against: str | None = None
) -> Figure:
    """See `Results.plot`."""
    cells = measured.matching(None, problem)
    swept = dict.fromkeys(key for cell in cells for key in cell.swept)
    if against not in (None, "step", *swept):
        raise WouldaError(f"Cannot plot against {against!r}. {suggest(against, ['step', *swept])}")
    layout = arrange(cells, against)
    figure = draw(measured, dict(list(layout.items())[:_PANELS_IN_A_FIGURE]), metric)
    if len(layout) > _PANELS_IN_A_FIGURE:
        figure.suptitle(f"The first {_PANELS_IN_A_FIGURE} of {len(layout)} panels", fontsize=9)
    return figure


def arrange(cells: list[Cell], against: str | None = None) -> dict[Panel, Lines]:
    """The lines of each panel."""
    layout: dict[Panel, Lines] = {}
    families: dict[tuple[str, tuple[str, ...]], list[Cell]] = {}  # A cell outside a sweep has no place on its axis.
    for cell in cells:
        families.setdefault((cell.problem, tuple(cell.sweep)), []).append(cell)
    for (problem, shared), family in families.items():
        for axis in _axes(family, shared, against):
            for cell in family:
                if not cell.varied or axis in cell.swept or axis == "step":
                    lines = layout.setdefault(Panel(titled(problem, _without(cell.sweep, axis)), axis), {})
                    lines.setdefault(titled(cell.agent, _without(cell.varied, axis)), []).append(cell)
    return layout


def _axes(cells: list[Cell], shared: tuple[str, ...], against: str | None) -> list[str]:
    """By default the first parameter that all agents share, or else each agent's first, or else the steps of a run."""
    if against is not None:
        return [against if any(against in cell.swept for cell in cells) else "step"]
    if shared:
        return [shared[0]]
    return list(dict.fromkeys(next(iter(cell.varied)) for cell in cells if cell.varied)) or ["step"]


def _without(values: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name != key}


def draw(measured: Measurements, layout: dict[Panel, Lines], metric: str | None = None) -> Figure:
    """One figure of the panels that `arrange` laid out."""
    figure, panels = style.panels(len(layout))
    names = 0  # the most on one axis
    for axes, ((title, axis), lines) in zip(panels, layout.items(), strict=True):
        name = measured.shared_metric([cell for cells in lines.values() for cell in cells], metric)
        kept = {label: [c for c in cells if name in measured.summaries[c].means] for label, cells in lines.items()}
        lines = {label: cells for label, cells in kept.items() if cells}
        title = style.plain(title, 36)
        if len(lines) > _LINES_IN_A_PANEL:
            title += f"\nthe best {_LINES_IN_A_PANEL} of {len(lines)} lines"
            lines = _best(measured, lines, name)
        is_offline = axis == "step" and not any(cell.steps for cells in lines.values() for cell in cells)
        if is_offline:
            _points(axes, measured, lines, name)
            names = max(names, len(lines))
        elif axis == "step":
            _curves(axes, measured, lines, name)
        else:
            _sweep(axes, measured, lines, name, axis)
        axes.set_title(title, fontsize=10)
        shown = style.plain(name.replace("_", " "))
        if is_offline:
            axes.set(xlabel=shown)
        else:
            axes.set(xlabel=style.plain(axis.removeprefix("problem.")), ylabel=shown)
    if names:  # Each needs its line, and they take their width from the panels.
        width, height = figure.get_size_inches()
        rows, columns = panels[0].get_gridspec().get_geometry()  # type: ignore[union-attr]
        figure.set_size_inches(width + columns * 1.2, max(height, rows * (1 + 0.3 * names)))
    style.legend(figure)
    return figure


def _best(measured: Measurements, lines: Lines, metric: str) -> Lines:
    means = {
        label: np.mean([measured.summaries[cell].means[metric] for cell in cells]) for label, cells in lines.items()
    }
    kept = sorted(lines, key=means.__getitem__, reverse=sign(metric) > 0)[:_LINES_IN_A_PANEL]
    return {label: cells for label, cells in lines.items() if label in kept}


def _curves(axes: Axes, measured: Measurements, lines: Lines, metric: str) -> None:
    for label, cells in lines.items():
        for cell, block in measured.scores(cells):
            if metric in block.curves:
                mean, error = block.curve(metric)
                half = critical_value(len(block.runs)) * error
                alone = np.count_nonzero(~np.isnan(mean)) == 1
                style.band(axes, label, block.checkpoints, mean, mean - half, mean + half, marker=alone)
            else:
                _point(axes, measured, cell, metric, label, cell.steps)
    axes.set_xlim(left=0)


def _points(axes: Axes, measured: Measurements, lines: Lines, metric: str) -> None:
    """Runs with no steps have no curves, so each agent has a row. The axis names them, so they need no legend."""
    for place, cells in enumerate(lines.values()):
        finals, margins = _finals(measured, cells, metric)
        axes.errorbar(finals, [place] * len(cells), xerr=margins, color=style.BLUE, fmt="o", markersize=4)
    axes.set_yticks(range(len(lines)), [style.plain(label, 30) for label in lines])
    axes.set_ylim(len(lines) - 0.5, -0.5)


def _point(axes: Axes, measured: Measurements, cell: Cell, metric: str, label: str, x: int) -> None:
    (final,), (margin,) = _finals(measured, [cell], metric)
    axes.errorbar(x, final, margin, color=style.colour(label))
    axes.plot(x, final, **style.pen(label, marker=True))


def _sweep(axes: Axes, measured: Measurements, lines: Lines, metric: str, axis: str) -> None:
    """An agent that the parameter does not concern is a level line across the panel."""
    values = [cell.swept.get(axis) for cells in lines.values() for cell in cells]
    position = _positions(axes, [value for value in values if value is not None])
    for label, cells in lines.items():
        if cells[0].swept.get(axis) is None:
            x = [min(position.values(), default=0), max(position.values(), default=1)]
            points = [cells[0], cells[0]]
            marker = False
        else:
            points = sorted(cells, key=lambda cell: position[str(cell.swept.get(axis))])
            x = [position[str(cell.swept.get(axis))] for cell in points]
            marker = len(points) <= _MARKERS_ON_A_LINE
        mean, half = _finals(measured, points, metric)
        style.band(axes, label, x, mean, mean - half, mean + half, marker)


def _positions(axes: Axes, values: list[Any]) -> dict[str, float]:
    """Scale the horizontal axis for some swept values, and say where each lies on it, by its text."""
    if all(isinstance(value, int | float) and not isinstance(value, bool) for value in values):
        position = {str(value): value for value in values}
        positive = [value for value in position.values() if value > 0]
        if positive and min(values) >= 0 and np.median(list(position.values())) < max(values) / 8:
            if min(values):
                axes.set_xscale("log")
            else:
                axes.set_xscale("symlog", linthresh=min(positive))
    else:
        position = {name: index for index, name in enumerate(dict.fromkeys(map(str, values)))}
        axes.set_xticks(list(position.values()), [style.plain(name, 12) for name in position])
    return position


def _finals(measured: Measurements, cells: list[Cell], metric: str) -> tuple[Array, Array]:
    """Each cell's mean, and half the width of its interval."""
    summaries = [measured.summaries[cell] for cell in cells]
    means = [summary.means[metric] for summary in summaries]
    margins = [critical_value(summary.runs) * summary.errors[metric] for summary in summaries]
    return np.array(means), np.array(margins)
