"""The result of `evaluate`: its rows, its headline and its plots."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from woulda._base.printing import number, to_terminal
from woulda.errors import WouldaError, suggest
from woulda.offline.offpolicy.estimate import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TYPES = {"estimator": pl.String, "reliable": pl.Boolean, "assumption": pl.String, "note": pl.String}


@dataclass(frozen=True, repr=False)
class Evaluation:
    """What a log says about a target policy. `evaluation["ipw"]` is one `Estimate`, and `table()` has them all.

    Attributes:
        estimates: One for each estimator, after that of the behaviour policy, which is named "logged".
        preferred: The estimators that may make the headline, best first.
        notes: What applies to every row.
    """

    estimates: Sequence[Estimate]
    preferred: Sequence[str]
    notes: Sequence[str]

    def __getitem__(self, estimator: str) -> Estimate:
        """Look up one estimate.

        Args:
            estimator: Its name, such as "ipw".

        Returns:
            The first estimate of that name.
        """
        if found := self._named(estimator):
            return found[0]
        known = dict.fromkeys(row.estimator for row in self.estimates)
        raise WouldaError(f"There is no estimate {estimator!r}. {suggest(estimator, known)}")

    @property
    def best(self) -> Estimate | None:
        """The estimate to quote: the first preferred one that is reliable, or else that has a value, or else None."""
        rows = [row for row in self._candidates() if row.value is not None]
        return max(rows, key=lambda row: row.reliable, default=None)

    @property
    def headline(self) -> str:
        """The answer to "would it do better than the behaviour policy?", with what the answer rests on."""
        said = [self._verdict()]
        for row in self._named("manski"):
            bounds = _span(row.bound_low, row.bound_high)
            said.append(f"Under any confounding its value is within {bounds}, if {row.assumption}.")
        for row in self._named("tipping-point"):
            if row.odds_ratio:
                said.append(
                    f"A hidden cause that changed the odds {row.odds_ratio:.3g}-fold could undo the difference."
                )
            else:
                said.append(row.note)
        return " ".join(said)

    def table(self) -> pl.DataFrame:
        """List the estimates.

        Returns:
            One row for each, with a column for each field of an `Estimate`.
        """
        schema = {field.name: _TYPES.get(field.name, pl.Float64) for field in dataclasses.fields(Estimate)}
        return pl.DataFrame([dataclasses.astuple(row) for row in self.estimates], schema=schema, orient="row")

    def plot(self) -> Figure:
        """Draw the estimates.

        Returns:
            A figure of the bounds against the odds ratio Λ if there are sensitivity bounds, and otherwise of each
            estimate's interval.
        """
        if rows := [row for row in self.estimates if row.odds_ratio and row.bound_low is not None]:
            return _plot_sensitivity(rows, self["logged"])
        return _plot_intervals(self.estimates, self["logged"])

    def __repr__(self) -> str:
        assumptions = list(dict.fromkeys(row.assumption for row in self.estimates if row.assumption != "none"))
        shown = pl.DataFrame([_printed(row, assumptions) for row in self.estimates], infer_schema_length=None)
        below = [f"({place}) {text}" for place, text in enumerate(assumptions, start=1)]
        for note in dict.fromkeys(row.note for row in self.estimates if row.note):
            names = dict.fromkeys(row.estimator for row in self.estimates if row.note == note)
            below.append(f"{', '.join(names)}: {note}")
        below += self.notes
        lines = [textwrap.fill(self.headline, 100), "", to_terminal(shown), ""]
        return "\n".join(lines + [textwrap.fill(line, 100, subsequent_indent="    ") for line in below])

    def _named(self, estimator: str) -> list[Estimate]:
        return [row for row in self.estimates if row.estimator == estimator]

    def _candidates(self) -> list[Estimate]:
        return [row for name in self.preferred for row in self._named(name)]

    def _verdict(self) -> str:
        best = self.best
        if best is None or best.difference is None:
            reason = next((row.note for row in self._candidates()), "")
            return f"The log gives no estimate of this policy's value. {reason}".strip()
        if best.difference_low is None or best.difference_high is None:
            return f"The log cannot say whether the policy beats the logged one. {best.note}"
        verdict = "not clearly different from"
        if best.difference_low > 0:
            verdict = "better than"
        elif best.difference_high < 0:
            verdict = "worse than"
        return (
            f"The policy is {verdict} the logged one: the difference is {best.difference:+.4g} (95% interval "
            f"{_span(best.difference_low, best.difference_high)}) by {best.estimator}, assuming {best.assumption}."
        )


def _printed(row: Estimate, assumptions: list[str]) -> dict[str, str | float | None]:
    return {
        "estimator": f"{row.estimator} {row.odds_ratio:.3g}" if row.odds_ratio else row.estimator,
        "value": _span(row.bound_low, row.bound_high) if row.value is None else number(row.value),
        "95% interval": _span(row.low, row.high) or ("none" if row.value is None else "unreliable"),
        "vs logged": "" if row.estimator == "logged" else _span(row.difference_low, row.difference_high),
        "ess": None if row.ess is None else round(row.ess, 1 if row.ess < 100 else 0),
        "assumes": f"({assumptions.index(row.assumption) + 1})" if row.assumption in assumptions else "",
    }


def _span(low: float | None, high: float | None) -> str:
    return "" if low is None or high is None else f"[{number(low)}, {number(high)}]"


def _numbers(rows: Sequence[Estimate], field: str) -> list[float]:
    values = (getattr(row, field) for row in rows)
    return [np.nan if value is None else value for value in values]


def _plot_sensitivity(rows: Sequence[Estimate], logged: Estimate) -> Figure:
    """The bounds on the target policy's value as the odds ratio grows, against what the behaviour policy earned."""
    from woulda._base import style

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


def _plot_intervals(rows: Sequence[Estimate], logged: Estimate) -> Figure:
    """Each estimate with its interval. An unreliable estimate is a hollow point."""
    from woulda._base import style

    figure, (axes,) = style.panels(1, size=(5.2, 1 + 0.3 * len(rows)))
    places = np.arange(len(rows))
    axes.hlines(places, _numbers(rows, "low"), _numbers(rows, "high"), color=style.BLUE, linewidth=1.4)
    axes.hlines(places, _numbers(rows, "bound_low"), _numbers(rows, "bound_high"), color=style.BLUE, linewidth=5)
    faces = [style.BLUE if row.reliable else "white" for row in rows]
    axes.scatter(_numbers(rows, "value"), places, facecolors=faces, edgecolors=style.BLUE, zorder=3)
    axes.axvline(logged.value or 0, color=style.GREY, linewidth=1)
    axes.set_yticks(places, [row.estimator for row in rows])
    axes.set(xlabel="value, with its 95% interval", ylim=(len(rows) - 0.5, -0.5))
    return figure
