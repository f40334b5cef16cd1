"""The result of `evaluate`: its rows, its headline and its plots."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl

from woulda._base.printing import number, to_terminal
from woulda.envs.policies import PolicyLike
from woulda.errors import WouldaError, suggest
from woulda.offline.offpolicy.diagnostics import Diagnostics, RegimeDiagnostics
from woulda.offline.offpolicy.effects import RowEffects
from woulda.offline.offpolicy.estimate import Estimate
from woulda.offline.offpolicy.question import Question
from woulda.offline.offpolicy.subgroups import Ranges, Subgroups, SubgroupsLike, subgroups

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TYPES = {"estimator": pl.String, "reliable": pl.Boolean, "assumption": pl.String, "note": pl.String}
# The headline's choice. A graph, model, proxy or instrument is preferred to estimated propensities, not logged ones.
_BY_KNOWLEDGE = ("identified", "cf-pe", "proximal", "iv-linear")
_BY_WEIGHTS = ("doubly-robust", "per-decision")
_FALLBACKS = ("fitted-q", "snipw", "ipw", "regression", "g-formula", "matching", "stratification")


@dataclass(frozen=True, repr=False)
class Evaluation:
    """What a log says about a target policy. `evaluation["ipw"]` is one `Estimate`, and `table()` has them all.

    Attributes:
        estimates: One for each estimator, after that of the behaviour policy, which is named "logged".
        preferred: The estimators that may make the headline, best first.
        notes: What applies to every row.
        against: The policy that differences are taken from, in words, unless it is the behaviour policy.
        among: The condition on the rows that were asked about.
        failed_checks: Why overlap or balance allows no verdict by weighting or regression, if it does not.
        readings: How each column that was used was read, such as "numbers, 3 missing".
    """

    estimates: Sequence[Estimate]
    preferred: Sequence[str]
    notes: Sequence[str]
    against: str | None = None
    among: str | None = None
    failed_checks: Sequence[str] = ()
    readings: Mapping[str, str] = field(default_factory=dict)
    _diagnostics: Diagnostics | RegimeDiagnostics | None = field(default=None, compare=False)
    _is_confounded: bool = False  # whether the user has said that adjusting for the context is not enough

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
    def best(self) -> Estimate:
        """The estimate to quote: the first preferred one that is reliable, or else that has a value.

        Where a check failed or no estimator applies, it has no numbers, and its note says why.
        """
        rows = [row for row in self._candidates() if row.value is not None]
        if rows:
            return max(rows, key=lambda row: row.reliable)
        reasons = [*self.failed_checks, *(row.note for row in self._candidates())]
        return Estimate("none", assumption="none", note=next(iter(reasons), ""))

    @property
    def headline(self) -> str:
        """The answer to "would it do better than the other policy?", with what the answer rests on."""
        said = [self._verdict()]
        for row in [*self._named("manski"), *(each for each in self._named("partly-adjusted") if each.reliable)]:
            bounded = f"its value is within {_span(row.bound_low, row.bound_high)}"
            if self.against:
                bounded = f"the difference is within {_span(row.difference_bound_low, row.difference_bound_high)}"
            if row.estimator == "manski":
                said.append(f"Under any confounding {bounded}, if {row.assumption}.")
            else:
                said.append(f"With the decisions before that one adjusted by the graph, {bounded}.")
        for row in self._named("tipping-point") if not self.failed_checks else ():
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
        schema = {each.name: _TYPES.get(each.name, pl.Float64) for each in dataclasses.fields(Estimate)}
        return pl.DataFrame([dataclasses.astuple(row) for row in self.estimates], schema=schema, orient="row")

    def plot(self) -> Figure:
        """Draw the estimates.

        Returns:
            A figure of the bounds against the odds ratio Λ if there are sensitivity bounds, and otherwise of each
            estimate's interval. Against another policy, it shows the differences.
        """
        if rows := [row for row in self.estimates if row.odds_ratio and row.bound_low is not None]:
            return _plot_sensitivity(rows, self._plotted)
        return _plot_intervals(self.estimates[bool(self.against) :], self._plotted)

    def balance(self) -> pl.DataFrame:
        """Compare the rows that follow each policy with the rows asked about. Austin and Stuart (2015).

        Returns:
            For each `policy`, "target" or "against", and each `term` of the context: the difference of means in
            standard deviations `before` and `after` weighting, and whether it `failed`, by being over 0.1 and beyond
            chance. Squares and products of terms are listed where they fail.
        """
        return self._overlap().balance

    def plot_propensities(self) -> Figure:
        """Draw the overlap.

        Returns:
            A figure of each action's propensity, in the rows that took it and in those that did not.
        """
        return self._overlap().plot()

    def by_subgroup(self, by: SubgroupsLike, bins: Ranges | None = None) -> Subgroups:
        """Estimate the difference from the other policy in each subgroup, and test whether it is the same in all.

        Args:
            by: A column or a condition, or a list of them to cross. Unless propensities are logged, what they read
                must be in the context.
            bins: Cuts numbers or dates into this many ranges, or at these points, with open ends. By default into
                quarters, if they have more than 8 values.

        Returns:
            Each subgroup's doubly robust effect and interval, and the test's `p_value`.
        """
        return subgroups(self._question(), by, bins)

    def by_row(self, learner: str = "dr-learner") -> RowEffects:
        """Estimate the difference from the other policy in each row.

        Args:
            learner: "dr-learner" (Kennedy, 2023), or for two actions the network "dragonnet" or "cevae".

        Returns:
            The `effects`, and the uplift curve of held-out rows that are ranked by them.
        """
        return RowEffects(self._question(), learner)

    def __repr__(self) -> str:
        assumptions = list(dict.fromkeys(row.assumption for row in self.estimates if row.assumption != "none"))
        shown = pl.DataFrame(
            [_printed(row, assumptions, self.against) for row in self.estimates], infer_schema_length=None
        )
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

    def _overlap(self) -> Diagnostics | RegimeDiagnostics:
        if self._diagnostics is None:
            raise WouldaError("This evaluation was stored without its diagnostics. Evaluate the log again.")
        return self._diagnostics

    def _question(self) -> Question:
        require_adjustable(isinstance(self._diagnostics, RegimeDiagnostics), is_confounded=False)
        question: Question | None = getattr(self._diagnostics, "question", None)
        if question is None:
            raise WouldaError("This evaluation was stored without its log. Evaluate the log again.")
        require_adjustable(question.task.data.sequential, self._is_confounded)
        return question

    @property
    def _plotted(self) -> _Plotted:
        if self.against:
            return _Plotted("difference", "difference_", 0.0, "no difference")
        return _Plotted("value", "", self["logged"].value or 0.0, "logged policy")

    def _verdict(self) -> str:
        best = self.best
        other = self.against or "the logged one"
        policy = f"Where {self.among}, the policy" if self.among else "The policy"
        if best.value is None and not self.failed_checks:
            return f"The log gives no estimate of this policy's value. {best.note}".strip()
        if best.difference is None or best.difference_low is None or best.difference_high is None:
            where = f" where {self.among}" if self.among else ""
            return f"The log cannot say whether the policy beats {other}{where}. {best.note}"
        verdict = "not clearly different from"
        if best.difference_low > 0:
            verdict = "better than"
        elif best.difference_high < 0:
            verdict = "worse than"
        sign = "+" if best.difference >= 0 else ""
        return (
            f"{policy} is {verdict} {other}: the difference is {sign}{number(best.difference)} (95% interval "
            f"{_span(best.difference_low, best.difference_high)}) by {best.estimator}, assuming {best.assumption}."
        )


def preferred(rows: Sequence[Estimate], is_trial: bool, has_failed: bool) -> tuple[str, ...]:
    """The estimators that may make the headline. None stands in for one whose failure casts doubt on it too."""
    if has_failed:
        return _BY_KNOWLEDGE
    if is_trial:
        return (*_BY_WEIGHTS, *_BY_KNOWLEDGE, *_FALLBACKS)
    if any(row.estimator in _BY_KNOWLEDGE for row in rows):
        return _BY_KNOWLEDGE
    return (*_BY_KNOWLEDGE, *_BY_WEIGHTS, *_FALLBACKS)


def name_of(policy: PolicyLike | None) -> str:
    """What the headline calls the policy that is compared with."""
    return f"{policy!r:.60}" if isinstance(policy, str) and len(policy) < 58 else "the other one"


def require_adjustable(is_sequential: bool, is_confounded: bool) -> None:
    """Refuse effects by subgroup or row where one-step doubly robust scores do not give them."""
    if is_sequential:
        raise WouldaError(
            "Effects by subgroup or row are those of one-step decisions, and this log is sequential. Evaluate each "
            "subgroup's rows apart."
        )
    if is_confounded:
        raise WouldaError(
            "Effects by subgroup or row assume no confounder outside the context, unlike the graph, model, "
            "instrument or proxy of this evaluation. Evaluate each subgroup's rows apart."
        )


class _Plotted(NamedTuple):
    """What a plot shows: that field of each estimate, the start of its limits' names, and the line to beat."""

    field: str
    prefix: str
    level: float
    label: str

    def limits(self, rows: Sequence[Estimate], kind: str = "") -> tuple[list[float], list[float]]:
        return _numbers(rows, f"{self.prefix}{kind}low"), _numbers(rows, f"{self.prefix}{kind}high")


def _printed(row: Estimate, assumptions: list[str], against: str | None) -> dict[str, str | float | None]:
    lacking = "none" if row.value is None else "unreliable"
    is_logged = row.estimator == "logged"
    difference = "" if is_logged else _span(row.difference_low, row.difference_high)
    compared = {"95% interval": _span(row.low, row.high) or lacking, "vs logged": difference}
    if against:
        point = _point(row.difference, row.difference_bound_low, row.difference_bound_high)
        compared = {"difference": point, "95% interval": difference or lacking}
    return {
        "estimator": f"{row.estimator} {row.odds_ratio:.3g}" if row.odds_ratio else row.estimator,
        "value": _point(row.value, row.bound_low, row.bound_high),
        **(dict.fromkeys(compared, "") if against and is_logged else compared),
        "ess": None if row.ess is None else round(row.ess, 1 if row.ess < 100 else 0),
        "assumes": f"({assumptions.index(row.assumption) + 1})" if row.assumption in assumptions else "",
    }


def _point(value: float | None, low: float | None, high: float | None) -> str:
    return _span(low, high) if value is None else number(value)


def _span(low: float | None, high: float | None) -> str:
    return "" if low is None or high is None else f"[{number(low)}, {number(high)}]"


def _numbers(rows: Sequence[Estimate], field: str) -> list[float]:
    values = (getattr(row, field) for row in rows)
    return [np.nan if value is None else value for value in values]


def _plot_sensitivity(rows: Sequence[Estimate], plotted: _Plotted) -> Figure:
    """The bounds as the odds ratio grows, and the line that they must not cross."""
    from woulda._base import style

    figure, (axes,) = style.panels(1)
    rows = sorted(rows, key=lambda row: row.odds_ratio or 1)
    odds = _numbers(rows, "odds_ratio")
    for kind, alpha, label in (("bound_", 0.4, "bounds"), ("", 0.15, "95% interval")):
        axes.fill_between(odds, *plotted.limits(rows, kind), color=style.BLUE, alpha=alpha, lw=0, label=label)
    axes.axhline(plotted.level, color=style.BLACK, linewidth=1, label=plotted.label)
    for row in rows:
        if row.estimator == "tipping-point" and row.odds_ratio:
            label = f"flips at Λ = {row.odds_ratio:.3g}"
            axes.axvline(row.odds_ratio, color=style.VERMILION, linestyle="dashed", linewidth=1, label=label)
    axes.set(xscale="log", xlabel="Λ: how far a hidden cause may change the odds of an action", ylabel=plotted.field)
    ticks = [tick for tick in (1, 1.5, 2, 3, 5, 10, 30, 100, 1000) if odds[0] <= tick <= odds[-1]] or odds
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    style.legend(figure)
    return figure


def _plot_intervals(rows: Sequence[Estimate], plotted: _Plotted) -> Figure:
    """Each estimate with its interval. An unreliable estimate is a hollow point."""
    from woulda._base import style

    figure, (axes,) = style.panels(1, size=(5.2, 1 + 0.3 * len(rows)))
    places = np.arange(len(rows))
    axes.hlines(places, *plotted.limits(rows), color=style.BLUE, linewidth=1.4)
    axes.hlines(places, *plotted.limits(rows, "bound_"), color=style.BLUE, linewidth=5)
    faces = [style.BLUE if row.reliable else "white" for row in rows]
    axes.scatter(_numbers(rows, plotted.field), places, facecolors=faces, edgecolors=style.BLUE, zorder=3)
    axes.axvline(plotted.level, color=style.GREY, linewidth=1)
    axes.set_yticks(places, [row.estimator for row in rows])
    axes.set(xlabel=f"{plotted.field}, with its 95% interval", ylim=(len(rows) - 0.5, -0.5))
    _keep_to_estimates(axes, rows, plotted)
    return figure


def _keep_to_estimates(axes: Axes, rows: Sequence[Estimate], plotted: _Plotted) -> None:
    """Fit the axis to the estimates. Bounds that run far past them end in arrows, and are written out."""
    from woulda._base import style

    points = [row for row in rows if getattr(row, plotted.field) is not None]
    if all(row.estimator == "logged" for row in points):
        return
    shown = np.append([_numbers(points, plotted.field), *plotted.limits(points)], plotted.level)
    least, most = shown[np.isfinite(shown)].min(), shown[np.isfinite(shown)].max()
    if least == most:
        return
    margin = (most - least) / 4
    left, right = np.clip(axes.get_xlim(), least - margin, most + margin)
    axes.set_xlim(left, right)
    for place, (low, high) in enumerate(zip(*plotted.limits(rows, "bound_"), strict=True)):
        for end, is_past, marker in ((left, low < left, "<"), (right, high > right, ">")):
            if is_past:
                axes.plot(end, place, marker=marker, color=style.BLUE, markersize=9, clip_on=False, zorder=4)
        if low < left or high > right:
            middle = (left + right) / 2, place
            said = f"from {number(low)} to {number(high)}"
            axes.annotate(said, middle, (0, 4), textcoords="offset points", ha="center", va="bottom", size=8)
