"""Plain lines and bars in the shared style, for numbers that come from anywhere."""

from collections.abc import Collection, Mapping

import numpy as np
from matplotlib.axes import Axes

from woulda._base import style
from woulda.errors import WouldaError

_LABELLED_BARS = 12
_DASHES = ("solid", "dashed", "dotted", "dashdot")


def chart(
    x: Collection[object], series: Mapping[str, Collection[float]], *, mark: float | None = None, **settings: object
) -> style.Figure:
    """Draw some series against `x`: as bars if `x` holds labels, and otherwise as lines.

    Args:
        x: The labels or numbers along the horizontal axis.
        series: By the name of each series, its value at each `x`. NaN leaves a gap.
        mark: Where to draw a vertical rule.
        **settings: Keywords for matplotlib's `Axes.set`, such as `xlabel`, `ylabel`, `ylim` and `title`.

    Returns:
        A matplotlib figure, which shows itself in a notebook.

    Examples:
        >>> figure = chart(["see", "do"], {"X = 1": [0.15, 0.3]}, ylabel="mean reward")
    """
    for label, heights in series.items():
        if len(heights) != len(x):
            raise WouldaError(f"The series {label!r} has {len(heights)} values, but x has {len(x)}. Make them match.")
    figure, (axes,) = style.panels(1, size=(5.2, 2.6))
    if any(isinstance(place, str) for place in x):
        bars(axes, x, series)
    else:
        _lines(axes, x, series)
    if mark is not None:
        axes.axvline(mark, color=style.GREY, linewidth=1)
    axes.set(**{key: style.plain(value) if isinstance(value, str) else value for key, value in settings.items()})
    axes.title.set_fontsize(10)
    if len(series) > 1:
        style.legend(figure)
    return figure


def _lines(axes: Axes, x: Collection[object], series: Mapping[str, Collection[float]]) -> None:
    """Lines that differ in both colour and dashes, so that one which lies on another still shows."""
    for place, (label, heights) in enumerate(series.items()):
        dashes = _DASHES[place % len(_DASHES)]
        axes.plot(
            np.asarray(x),
            list(heights),
            color=_colour(place),
            linestyle=dashes,
            linewidth=1.8,
            label=style.plain(label),
        )


def bars(axes: Axes, groups: Collection[object], series: Mapping[str, Collection[float]]) -> None:
    """A group of bars for each label, with their heights written on them if there is room. NaN leaves a gap."""
    width = 0.8 / max(len(series), 1)
    for place, (label, heights) in enumerate(series.items()):
        centres = np.arange(len(groups)) + width * (place + 0.5) - 0.4
        drawn = axes.bar(centres, list(heights), 0.92 * width, color=_colour(place), label=style.plain(label))
        if len(groups) * len(series) <= _LABELLED_BARS:
            texts = [f"{round(height, 9):z.3g}" if np.isfinite(height) else "" for height in heights]
            axes.bar_label(drawn, texts, fontsize=7, padding=1)
    axes.set_xticks(range(len(groups)), [style.plain(group, max(8, 60 // len(groups))) for group in groups])
    axes.set_xlim(-0.55, len(groups) - 0.45)
    axes.margins(y=0.12)


def _colour(place: int) -> str:
    """By position, which leaves the agents' own colours as they are."""
    return style.COLOURS[place % len(style.COLOURS)]
