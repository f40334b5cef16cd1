"""Pictures of one logged episode beside its counterfactuals, from the table of `Replay.steps`."""

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from woulda._base import style
from woulda.envs.problem import Problem

_DRAWS_SHOWN = 50
_PANELS_SHOWN = 12
_JITTER = 0.15  # of the gap between values, so that equal draws do not hide each other
_MOST_BARS = 12  # for the values of a variable, beyond which they are put in ranges


def plot_steps(problem: Problem, steps: pl.DataFrame, title: str) -> Figure:
    """A panel for each single-valued column of `Replay.steps`, ending with the action and the return so far."""
    draw = pl.col(steps.columns[0])
    earned = (pl.col(problem.roles.reward) * problem.discount ** pl.col("t")).cum_sum().over(draw)
    steps = steps.filter(draw.is_null() | (draw < _DRAWS_SHOWN)).with_columns(earned)
    names = [name for name in steps.columns[2:] if not steps[name].dtype.is_nested()][-_PANELS_SHOWN:]
    figure, panels = style.panels(len(names), size=(3.6, 1.9))
    for axes, name in zip(panels, names, strict=True):
        _plot_column(axes, steps, name)
        axes.set_title(style.plain("return so far" if name == problem.roles.reward else name, 40), fontsize=9)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    figure.suptitle(style.plain(title), fontsize=11)
    style.legend(figure)
    return figure


def _plot_column(axes: Axes, steps: pl.DataFrame, name: str) -> None:
    values = steps[name].to_numpy()
    discrete = not steps[name].dtype.is_float()
    if steps[name].dtype == pl.String:
        labels, values = np.unique(values, return_inverse=True)
        axes.set_yticks(range(len(labels)), [style.plain(label, 20) for label in labels])
    elif discrete:
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    if discrete:
        axes.set_ylim(values.min() - 0.4, values.max() + 0.4)
    t = steps["t"].to_numpy()
    draws = steps.to_series().fill_null(-1).to_numpy()
    count = draws.max() + 1
    jitter = _JITTER if discrete else 0
    look = {"color": style.VERMILION, "alpha": max(1 / count**0.5, 0.25), "linewidth": 1, "markersize": 3}
    for draw, shift in enumerate(np.linspace(-jitter, jitter, count + 2)[1:-1]):
        axes.plot(t[draws == draw], values[draws == draw] + shift, "o-", label="counterfactual", **look)
    axes.plot(t[draws < 0], values[draws < 0], "s-", color=style.BLACK, linewidth=1.6, markersize=3.5, label="factual")


def plot_decisions(steps: pl.DataFrame, title: str) -> Figure:
    """A panel for each single-valued variable of an episode of decisions: its law over the draws, and what it was."""
    names = [name for name in steps.columns[1:] if not steps[name].dtype.is_nested()][-_PANELS_SHOWN:]
    figure, panels = style.panels(len(names), size=(3.0, 2.1))
    for axes, name in zip(panels, names, strict=True):
        _plot_law(axes, steps[name])
        axes.set_title(style.plain(name, 40), fontsize=9)
        axes.set_ylabel("share of draws")
    figure.suptitle(style.plain(title), fontsize=11)
    style.legend(figure)
    return figure


def _plot_law(axes: Axes, column: pl.Series) -> None:
    """The first cell is the factual one."""
    values = column.to_numpy()
    labels, places = np.unique(values, return_inverse=True)
    shares = np.full(len(values) - 1, 1 / (len(values) - 1))
    if column.dtype.is_numeric() and len(labels) > _MOST_BARS:
        axes.hist(values[1:], 2 * _MOST_BARS, weights=shares, color=style.VERMILION, label="counterfactual")
        factual = values[0]
    else:
        heights = np.bincount(places[1:], shares, len(labels))
        axes.bar(range(len(labels)), heights, 0.6, color=style.VERMILION, label="counterfactual")
        shown = [f"{label:.4g}" if column.dtype.is_float() else style.plain(str(label), 12) for label in labels]
        axes.set_xticks(range(len(labels)), shown)
        axes.set_xlim(-0.8, len(labels) - 0.2)
        factual = places[0]
    axes.axvline(factual, color=style.BLACK, linewidth=1.6, label="factual")
