"""Figures of a race between agents: curves, final values against a swept parameter, or performance profiles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import is_color_like, same_color
from matplotlib.figure import Figure

from woulda._base import style
from woulda._base.fonts import supply_glyphs
from woulda._base.statistics import critical_value
from woulda.errors import WouldaError, listing, suggest
from woulda.experiments.results.aggregates import Anchors, Band, Profiles, curve_bands, iqm_band
from woulda.experiments.results.cell import Cell, grouped, sign, titled
from woulda.experiments.results.measurements import Measurements
from woulda.experiments.results.selection import Better, one_of, renamed, require_distinct

_PANELS_IN_A_FIGURE = 12
_LINES_IN_A_PANEL = 16
_MARKERS_ON_A_LINE = 25
_CLOCKS = ("step", "episode")
_SCALES = (None, "linear", "log", "symlog")

Lines = dict[str, list[Cell]]  # by label


class Panel(NamedTuple):
    """A panel's title, and what its horizontal axis shows: "step", "episode", or a swept parameter."""

    title: str
    axis: str


@dataclass(frozen=True)
class PlotOptions:
    """The options of `Results.plot` that say how to draw."""

    kind: str = "mean"
    xscale: str | None = None
    yscale: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    colours: Mapping[str, Any] = field(default_factory=dict)
    math: bool = False
    legend: bool = True
    normalise: Anchors = None
    better: Better = None

    def __post_init__(self) -> None:
        one_of("kind", self.kind, ["mean", "iqm", "profile"])
        one_of("xscale", self.xscale, _SCALES)
        one_of("yscale", self.yscale, _SCALES)
        for name, colour in self.colours.items():
            if not is_color_like(colour):
                raise WouldaError(f"The colour of {name!r} is {colour!r:.60}. Give one such as 'black' or '#0072B2'.")
        if self.kind != "profile" and not (self.normalise is None and self.better is None):
            raise WouldaError("normalise and better are for kind='profile'. Set that, or remove them.")

    def text(self, shown: str, width: int = 60, lines: int = 3) -> str:
        """Some text as matplotlib is to get it."""
        return style.formula(shown) if self.math and "$" in shown else style.plain(shown, width, lines)

    def name(self, key: str) -> str:
        """What to call a metric, or what an axis shows."""
        return str(self.labels.get(key, key.removeprefix("problem.") if "." in key else key.replace("_", " ")))

    def look(self, title: str, agents: Mapping[str, str]) -> dict[str, Any]:
        """What a line has in place of its usual pen. `agents` gives the agent's label for each title in its panel."""
        label = agents[title]
        look: dict[str, Any] = {"label": self.text(renamed(self.labels, title, label), lines=style.LABEL_LINES)}
        name = title if title in self.colours else label
        if name not in self.colours:
            return look
        alike = [other for other, colour in self.colours.items() if same_color(colour, self.colours[name])]
        swept = [other for other in agents if agents[other] == label]  # Only lines that share a colour need dashes.
        dashes = style.DASHES[(alike.index(name) + swept.index(title)) % len(style.DASHES)]
        return look | {"color": self.colours[name], "linestyle": dashes}


_DEFAULT = PlotOptions()


def plot(
    measured: Measurements,
    metric: str | None = None,
    cells: list[Cell] | None = None,
    against: str | None = None,
    options: PlotOptions = _DEFAULT,
    ax: object = None,
) -> Figure:
    """See `Results.plot`."""
    cells = cells or measured.matching(None, None)
    if options.kind == "profile":
        if against is not None:
            raise WouldaError("A profile is drawn against the metric's values. Remove `against`.")
        profiles = Profiles.of(measured, cells, metric, options.normalise, options.better)
        figure, (axes,) = style.panels(1) if ax is None else _users_axes(ax, ["the profiles"])
        _profiles(axes, profiles, cells, options)
        return _finished(figure, None if ax is None else [axes], options)
    swept = dict.fromkeys(key for cell in cells for key in cell.swept)
    if against not in (None, *_CLOCKS, *swept):
        raise WouldaError(f"Cannot plot against {against!r}. {suggest(against, [*_CLOCKS, *swept])}")
    layout = arrange(cells, against)
    if ax is not None:
        figure, panels = _users_axes(ax, [panel.title for panel in layout])
        for axes, (panel, lines) in zip(panels, layout.items(), strict=True):
            _panel(axes, measured, panel, lines, metric, options)
        return _finished(figure, panels, options)
    figure = draw(measured, dict(list(layout.items())[:_PANELS_IN_A_FIGURE]), metric, options)
    if len(layout) > _PANELS_IN_A_FIGURE:
        figure.suptitle(f"The first {_PANELS_IN_A_FIGURE} of {len(layout)} panels", fontsize=9)
    return figure


def _users_axes(ax: Any, titles: Sequence[str]) -> tuple[Any, list[Axes]]:
    panels = list(np.ravel(np.array(ax, object)))
    if not all(isinstance(each, Axes) for each in panels):
        raise WouldaError(f"ax must be matplotlib's Axes, or a list of them, not {ax!r:.60}.")
    if len(panels) != len(titles):
        raise WouldaError(
            f"There are {len(panels)} axes, but {len(titles)} panels: {listing(titles)}. Give axes for each, or name "
            "the `problem` to draw."
        )
    figures = [style.adopt(axes) for axes in panels]
    return figures[0], panels


def _finished(figure: Figure, users_panels: list[Axes] | None, options: PlotOptions) -> Figure:
    if options.legend and users_panels is None:
        style.legend(figure)
    for axes in users_panels or figure.axes:
        if options.legend and users_panels:
            style.legend_in(axes)
        supply_glyphs(axes)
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
                if not cell.varied or axis in cell.swept or axis in _CLOCKS:
                    lines = layout.setdefault(Panel(titled(problem, _without(cell.sweep, axis)), axis), {})
                    lines.setdefault(titled(cell.agent, _without(cell.varied, axis)), []).append(cell)
    return layout


def _axes(cells: list[Cell], shared: tuple[str, ...], against: str | None) -> list[str]:
    """By default the first parameter that all agents share, or else each agent's first, or else the steps of a run."""
    if against is not None:
        return [against if against in _CLOCKS or any(against in cell.swept for cell in cells) else "step"]
    if shared:
        return [shared[0]]
    return list(dict.fromkeys(next(iter(cell.varied)) for cell in cells if cell.varied)) or ["step"]


def _without(values: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name != key}


def draw(
    measured: Measurements, layout: dict[Panel, Lines], metric: str | None = None, options: PlotOptions = _DEFAULT
) -> Figure:
    """One figure of the panels that `arrange` laid out."""
    figure, panels = style.panels(len(layout))
    names = max(
        _panel(axes, measured, panel, lines, metric, options)
        for axes, (panel, lines) in zip(panels, layout.items(), strict=True)
    )
    if names:  # They need their lines, and take their width from the panels.
        width, height = figure.get_size_inches()
        rows, columns = panels[0].get_gridspec().get_geometry()  # type: ignore[union-attr]
        figure.set_size_inches(width + columns * 1.2, max(height, rows * (1 + 0.15 * names)))
    return _finished(figure, None, options)


def _panel(
    axes: Axes, measured: Measurements, panel: Panel, lines: Lines, metric: str | None, options: PlotOptions
) -> int:
    """Draw one panel. Returns how many lines of text the names on its vertical axis need."""
    everyone = [cell for cells in lines.values() for cell in cells]
    name = measured.shared_metric(everyone, metric)
    kept = {label: [c for c in cells if name in measured.summaries[c].means] for label, cells in lines.items()}
    lines = {label: cells for label, cells in kept.items() if cells}
    title = options.text(renamed(options.labels, panel.title, everyone[0].problem), 36)
    if len(lines) > _LINES_IN_A_PANEL:
        title += f"\nthe {'best' if sign(name) else 'lowest'} {_LINES_IN_A_PANEL} of {len(lines)} lines"
        lines = _best(measured, lines, name)
    require_distinct(renamed(options.labels, label, cells[0].agent) for label, cells in lines.items())
    shown = options.text(f"IQM of {options.name(name)}" if options.kind == "iqm" else options.name(name), 40)
    if panel.axis in _CLOCKS and not any(cell.steps for cells in lines.values() for cell in cells):
        axes.set_title(title, fontsize=10)
        axes.set_xlabel(shown)
        return _points(axes, measured, lines, name, options)
    if panel.axis in _CLOCKS:
        bands = _curves(measured, lines, name, panel.axis, options)
        marked = [label for label, band in bands.items() if len(band.x) == 1]
    else:
        bands, marked = _sweep(axes, measured, lines, name, panel.axis, options)
    _draw_bands(axes, bands, marked, {label: cells[0].agent for label, cells in lines.items()}, options)
    if panel.axis in _CLOCKS and axes.get_xscale() != "log":
        axes.set_xlim(left=0, auto=None)
    axes.set_title(title, fontsize=10)
    axes.set(xlabel=options.text(options.name(panel.axis)), ylabel=shown)
    return 0


def _draw_bands(
    axes: Axes, bands: Mapping[str, Band], marked: Sequence[str], agents: Mapping[str, str], options: PlotOptions
) -> None:
    """Lines by their titles, on the scales that were asked for. A lone point has a bar in place of a band."""
    _scale(axes, options)
    for title, band in bands.items():
        is_shown = _fits(axes.get_yscale(), title, band.centre, "yscale") & _fits(axes.get_xscale(), title, band.x)
        x, centre, low, high = band._replace(centre=np.where(is_shown, band.centre, np.nan))
        look = options.look(title, agents)
        if len(x) == 1:
            axes.errorbar(x, centre, [centre - low, high - centre], color=look.get("color", style.colour(title)))
        style.band(axes, title, x, centre, np.where(is_shown, low, np.nan), high, title in marked, look)


def _scale(axes: Axes, options: PlotOptions) -> None:
    if options.xscale:
        axes.set_xscale(options.xscale)
    if options.yscale:
        axes.set_yscale(options.yscale)


def _fits(scale: str, title: str, values: Any, option: str = "xscale") -> Any:
    """Which points an axis can show. A log axis leaves gaps in a line, but must have its end."""
    fits = (values > 0) | (scale != "log")
    if not fits[-1] or (option == "xscale" and not fits.all()):
        raise WouldaError(f"{title!r} reaches {np.min(values):.3g}, which no log axis has. Pass {option}='symlog'.")
    return fits


def _profiles(axes: Axes, profiles: Profiles, cells: list[Cell], options: PlotOptions) -> None:
    agents = {title: own[0].agent for title, own in grouped(cells, "agent_title").items()}
    if len(agents) > _LINES_IN_A_PANEL:
        raise WouldaError(f"A panel has at most {_LINES_IN_A_PANEL} profiles, not {len(agents)}. Name the `agents`.")
    require_distinct(renamed(options.labels, title, label) for title, label in agents.items())
    _scale(axes, options)
    for title, band in profiles.bands.items():
        shown = band.x > 0 if options.xscale == "log" else slice(None)
        x, share, low, high = (each[shown] for each in band)
        style.band(axes, title, x, share, low, high, look=options.look(title, agents))
    name = options.name(profiles.metric)
    axes.set_xlabel(options.text(name if options.normalise is None else f"normalised {name}"))
    axes.set_ylabel(f"share of runs {'below' if profiles.is_below else 'above'} it")


def _best(measured: Measurements, lines: Lines, metric: str) -> Lines:
    means = {
        label: np.mean([measured.summaries[cell].means[metric] for cell in cells]) for label, cells in lines.items()
    }
    kept = sorted(lines, key=means.__getitem__, reverse=sign(metric) > 0)[:_LINES_IN_A_PANEL]
    return {label: cells for label, cells in lines.items() if label in kept}


def _curves(measured: Measurements, lines: Lines, metric: str, by: str, options: PlotOptions) -> dict[str, Band]:
    """A metric with no curve is a point at the last step."""
    cells = {label: cell for label, (cell,) in lines.items()}
    bands = curve_bands(measured, list(cells.values()), metric, by, options.kind == "iqm")
    for cell in cells.values():
        if cell not in bands:
            if by != "step":
                raise WouldaError(f"{cell.title} has no curve of {metric} by {by}. Plot it by step, or another metric.")
            bands[cell] = _finals(measured, [cell], [cell.steps], metric, options)
    return {label: bands[cell] for label, cell in cells.items()}


def _points(axes: Axes, measured: Measurements, lines: Lines, metric: str, options: PlotOptions) -> int:
    """Runs with no steps have no curves, so each agent has a row. The axis names them, so they need no legend."""
    names = []
    axes.set_xscale(options.xscale or "linear")
    for place, (label, cells) in enumerate(lines.items()):
        y, centre, low, high = _finals(measured, cells, [place] * len(cells), metric, options)
        _fits(axes.get_xscale(), label, centre)
        colour = options.look(label, {label: cells[0].agent}).get("color", style.BLUE)
        axes.errorbar(centre, y, xerr=[centre - low, high - centre], color=colour, fmt="o", markersize=4)
        names.append(options.text(renamed(options.labels, label, cells[0].agent), 30, style.LABEL_LINES))
    axes.set_yticks(range(len(lines)), names)
    axes.set_ylim(len(lines) - 0.5, -0.5)
    return len(names) * max((name.count("\n") + 2 for name in names), default=0)


def _sweep(
    axes: Axes, measured: Measurements, lines: Lines, metric: str, axis: str, options: PlotOptions
) -> tuple[dict[str, Band], list[str]]:
    """Each line, and those that get markers. An agent that the parameter does not concern is level across the panel."""
    values = [cell.swept.get(axis) for cells in lines.values() for cell in cells]
    position = _positions(axes, [value for value in values if value is not None])
    bands, marked = {}, []
    for label, cells in lines.items():
        if cells[0].swept.get(axis) is None:
            x = [min(position.values(), default=0), max(position.values(), default=1)]
            points = [cells[0], cells[0]]
        else:
            points = sorted(cells, key=lambda cell: position[str(cell.swept.get(axis))])
            x = [position[str(cell.swept.get(axis))] for cell in points]
            if len(points) <= _MARKERS_ON_A_LINE:
                marked.append(label)
        bands[label] = _finals(measured, points, x, metric, options)
    return bands, marked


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


def _finals(measured: Measurements, cells: list[Cell], x: Sequence[float], metric: str, options: PlotOptions) -> Band:
    """Each cell's final value, at its place `x`."""
    summaries = [measured.summaries[cell] for cell in cells]
    if options.kind == "iqm":
        points = [
            iqm_band(np.array([place]), block.finals[metric][:, None], own.shared_errors[metric])
            for place, own, (_, block) in zip(x, summaries, measured.scores(cells), strict=True)
        ]
        return Band(*np.concatenate(points, axis=1))
    means = np.array([own.means[metric] for own in summaries])
    margins = np.array([critical_value(own.runs) * own.errors[metric] for own in summaries])
    return Band(np.array(x), means, means - margins, means + margins)
