"""Figures of a race between agents: curves over steps, or final values against a swept parameter."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from woulda._base import style
from woulda._base.statistics import critical_value
from woulda.errors import WouldaError, suggest
from woulda.experiments.results.cell import Cell, sign, titled

if TYPE_CHECKING:
    from woulda.experiments.results.results import Results

MAX_PANELS = 12
MAX_LINES = 16

Lines = dict[str, list[Cell]]


def plot(results: "Results", cells: list[Cell], metric: str | None = None, against: str | None = None) -> Figure:
    """See `Results.plot`. A figure holds at most `MAX_PANELS` panels of `MAX_LINES` lines, and says when it is cut."""
    swept = dict.fromkeys(key for cell in cells for key in cell.sweep | cell.varied)
    if against not in (None, "step", *swept):
        raise WouldaError(f"Cannot plot against {against!r}. {suggest(against, ['step', *swept])}")
    layout = arrange(cells, against)
    figure = draw(results, dict(list(layout.items())[:MAX_PANELS]), metric)
    if len(layout) > MAX_PANELS:
        figure.suptitle(f"The first {MAX_PANELS} of {len(layout)} panels", fontsize=9)
    return figure


def arrange(cells: list[Cell], against: str | None = None) -> dict[tuple[str, str], Lines]:
    """The lines of each panel, by the panel's title and what its horizontal axis shows."""
    layout: dict[tuple[str, str], Lines] = {}
    families: dict[tuple[str, ...], list[Cell]] = {}  # a cell outside a problem's sweep has no place on its axis
    for cell in cells:
        families.setdefault((cell.problem, *cell.sweep), []).append(cell)
    for (problem, *shared), own in families.items():
        swept = shared + [key for cell in own for key in cell.varied]
        for axis in _axes(own, swept) if against is None else [against if against in swept else "step"]:
            for cell in own:
                if not cell.varied or axis in (*cell.sweep, *cell.varied, "step"):
                    lines = layout.setdefault((titled(problem, _without(cell.sweep, axis)), axis), {})
                    lines.setdefault(titled(cell.agent, _without(cell.varied, axis)), []).append(cell)
    return layout


def _axes(cells: list[Cell], swept: list[str]) -> list[str]:
    """The problem's first swept parameter, or else each agent's, or else the steps of a run."""
    if any(cell.sweep for cell in cells):
        return swept[:1]
    return list(dict.fromkeys(next(iter(cell.varied)) for cell in cells if cell.varied)) or ["step"]


def _without(values: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name != key}


def draw(results: "Results", layout: dict[tuple[str, str], Lines], metric: str | None = None) -> Figure:
    """One figure of the panels that `arrange` laid out."""
    figure, panels = style.panels(len(layout))
    for axes, ((title, axis), lines) in zip(panels, layout.items(), strict=True):
        name = results.shared_metric([cell for cells in lines.values() for cell in cells], metric)
        lines = {label: cells for label, cells in lines.items() if name in results.means[cells[0]].metrics}
        note = f"\nthe best {MAX_LINES} of {len(lines)} lines" if len(lines) > MAX_LINES else ""
        lines = _best(results, lines, name)
        if axis == "step":
            _curves(axes, results, lines, name)
        else:
            _sweep(axes, results, lines, name, axis)
        axes.set_title(style.plain(title, 36) + note, fontsize=10)
        axes.set(xlabel=style.plain(axis.removeprefix("problem.")), ylabel=style.plain(name.replace("_", " ")))
    style.legend(figure)
    return figure


def _best(results: "Results", lines: Lines, metric: str) -> Lines:
    means = {
        label: np.mean([results.means[cell].metrics[metric][0] for cell in cells]) for label, cells in lines.items()
    }
    kept = sorted(lines, key=means.__getitem__, reverse=sign(metric) > 0)[:MAX_LINES]
    return {label: cells for label, cells in lines.items() if label in kept}


def _curves(axes: Axes, results: "Results", lines: Lines, metric: str) -> None:
    for label, cells in lines.items():
        for cell, block in results.scores(cells):
            if metric in block.sums:
                mean, error = block.curve(metric)
                half = critical_value(len(block.runs)) * error
                alone = np.count_nonzero(~np.isnan(mean)) == 1
                style.band(axes, label, block.checkpoints, mean, mean - half, mean + half, marker=alone)
            else:
                (final,), (margin,) = _finals(results, [cell], metric)
                axes.errorbar(cell.steps, final, margin, color=style.colour(label))
                axes.plot(cell.steps, final, **style.pen(label, marker=True))
    axes.set_xlim(left=0)


def _sweep(axes: Axes, results: "Results", lines: Lines, metric: str, axis: str) -> None:
    """An agent that the parameter does not concern is a level line across the panel."""
    value_of = {cell: (cell.sweep | cell.varied).get(axis) for cells in lines.values() for cell in cells}
    values = [value for value in value_of.values() if value is not None]
    if all(isinstance(value, int | float) and not isinstance(value, bool) for value in values):
        position = {str(value): value for value in values}
        if values and min(values) > 0 and np.median(list(position.values())) < max(values) / 8:
            axes.set_xscale("log")
    else:
        position = {name: index for index, name in enumerate(dict.fromkeys(map(str, values)))}
        axes.set_xticks(list(position.values()), [style.plain(name, 12) for name in position])
    for label, cells in lines.items():
        level = value_of[cells[0]] is None
        if level:
            x, cells = [min(position.values(), default=0), max(position.values(), default=1)], cells[:1] * 2
        else:
            cells = sorted(cells, key=lambda cell: position[str(value_of[cell])])
            x = [position[str(value_of[cell])] for cell in cells]
        mean, half = _finals(results, cells, metric)
        style.band(axes, label, x, mean, mean - half, mean + half, marker=not level and len(x) <= 25)


def _finals(results: "Results", cells: list[Cell], metric: str) -> tuple[Any, Any]:
    """Each cell's mean, and half the width of its interval."""
    mean, error = np.array([results.means[cell].metrics[metric] for cell in cells]).T
    return mean, error * [critical_value(results.means[cell].runs) for cell in cells]
