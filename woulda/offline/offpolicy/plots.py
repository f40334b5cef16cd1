"""Figures of an evaluation."""

from collections.abc import Sequence

import numpy as np

from woulda._base import style
from woulda.offline.offpolicy.estimate import Estimate


def _numbers(rows: Sequence[Estimate], field: str) -> list[float]:
    return [np.nan if (value := getattr(row, field)) is None else value for row in rows]


def sensitivity(rows: Sequence[Estimate], logged: Estimate) -> style.Figure:
    """The bounds on the policy's value as the odds ratio grows, against what the logged policy earned."""
    figure, (axes,) = style.panels(1)
    rows = sorted(rows, key=lambda row: row.odds_ratio or 1)
    odds = _numbers(rows, "odds_ratio")
    for low, high, alpha, label in (("bound_low", "bound_high", 0.4, "bounds"), ("low", "high", 0.15, "95% interval")):
        axes.fill_between(
            odds, _numbers(rows, low), _numbers(rows, high), color=style.BLUE, alpha=alpha, lw=0, label=label
        )
    axes.axhline(logged.value or 0, color=style.BLACK, linewidth=1, label="logged policy")
    for row in rows:
        if row.estimator == "tipping-point" and row.odds_ratio:
            label = f"flips at Λ = {row.odds_ratio:.3g}"
            axes.axvline(row.odds_ratio, color=style.VERMILION, linestyle="dashed", linewidth=1, label=label)
    axes.set(xscale="log", xlabel="Λ: how far a hidden cause may change the odds of an action", ylabel="policy's value")
    ticks = [tick for tick in (1, 1.5, 2, 3, 5, 10, 30, 100, 1000) if odds[0] <= tick <= odds[-1]] or odds
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    style.legend(figure)
    return figure


def intervals(rows: Sequence[Estimate]) -> style.Figure:
    """Each estimate with its interval. An unreliable estimate is a hollow point."""
    figure, (axes,) = style.panels(1, size=(5.2, 1 + 0.3 * len(rows)))
    places = np.arange(len(rows))
    axes.hlines(places, _numbers(rows, "low"), _numbers(rows, "high"), color=style.BLUE, linewidth=1.4)
    axes.hlines(places, _numbers(rows, "bound_low"), _numbers(rows, "bound_high"), color=style.BLUE, linewidth=5)
    faces = [style.BLUE if row.reliable else "white" for row in rows]
    axes.scatter(_numbers(rows, "value"), places, facecolors=faces, edgecolors=style.BLUE, zorder=3)
    axes.axvline(rows[0].value or 0, color=style.GREY, linewidth=1)
    axes.set_yticks(places, [row.estimator for row in rows])
    axes.set(xlabel="value, with its 95% interval", ylim=(len(rows) - 0.5, -0.5))
    return figure
