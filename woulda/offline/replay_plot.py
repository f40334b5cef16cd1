"""An episode that happened, beside those that might have."""

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from woulda._base import style
from woulda.envs.problem import Problem

_MOST_DRAWS, _MOST_PANELS = 50, 12
_JITTER = 0.15  # of the gap between values, so that equal draws do not hide each other


def plot_replay(problem: Problem, steps: pl.DataFrame, title: str) -> style.Figure:
    """A panel for each single-valued column of `Replay.steps`, ending with the action and the return so far."""
    draw, reward = pl.col(steps.columns[0]), pl.col(problem.roles.reward)
    earned = (reward * problem.discount ** pl.col("t")).cum_sum().over(draw)
    steps = steps.filter(draw.is_null() | (draw < _MOST_DRAWS)).with_columns(earned)
    names = [name for name in steps.columns[2:] if not steps[name].dtype.is_nested()][-_MOST_PANELS:]
    figure, panels = style.panels(len(names), size=(3.6, 1.9))
    for axes, name in zip(panels, names, strict=True):
        _draw_column(axes, steps, name)
        axes.set_title(style.plain("return so far" if name == problem.roles.reward else name, 40), fontsize=9)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    figure.suptitle(style.plain(title), fontsize=11)
    style.legend(figure)
    return figure


def _draw_column(axes: Axes, steps: pl.DataFrame, name: str) -> None:
    values, discrete = steps[name].to_numpy(), not steps[name].dtype.is_float()
    if steps[name].dtype == pl.String:
        labels, values = np.unique(values, return_inverse=True)
        axes.set_yticks(range(len(labels)), [style.plain(label, 20) for label in labels])
    elif discrete:
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    if discrete:
        axes.set_ylim(values.min() - 0.4, values.max() + 0.4)
    draws, t = steps.to_series().fill_null(-1).to_numpy(), steps["t"].to_numpy()
    count = draws.max() + 1
    for draw, shift in enumerate(np.linspace(-1, 1, count + 2)[1:-1] * _JITTER * discrete):
        look = {"color": style.VERMILION, "alpha": max(1 / count**0.5, 0.25), "linewidth": 1, "markersize": 3}
        axes.plot(t[draws == draw], values[draws == draw] + shift, "o-", label="counterfactual", **look)
    axes.plot(t[draws < 0], values[draws < 0], "s-", color=style.BLACK, linewidth=1.6, markersize=3.5, label="factual")
