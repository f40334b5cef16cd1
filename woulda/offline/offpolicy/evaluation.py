"""The result of `evaluate`: its rows, its headline and its plot."""

import dataclasses
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import polars as pl

from woulda._base.printing import number, to_terminal
from woulda.errors import WouldaError, suggest
from woulda.offline.offpolicy.estimate import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TYPES = {"estimator": pl.String, "reliable": pl.Boolean, "assumption": pl.String, "note": pl.String}


@dataclass(frozen=True, repr=False)
class Evaluation:
    """What a log says about a policy. `evaluation["ipw"]` is one `Estimate`, and `table()` has them all.

    `preferred` names the estimators that may make the headline, best first. `notes` apply to every row.
    """

    estimates: Sequence[Estimate]
    preferred: Sequence[str]
    notes: Sequence[str]

    def __getitem__(self, estimator: str) -> Estimate:
        if found := self._named(estimator):
            return found[0]
        known = dict.fromkeys(row.estimator for row in self.estimates)
        raise WouldaError(f"There is no estimate {estimator!r}. {suggest(estimator, known)}")

    def table(self) -> pl.DataFrame:
        """One row for each estimate."""
        schema = {field.name: _TYPES.get(field.name, pl.Float64) for field in dataclasses.fields(Estimate)}
        return pl.DataFrame([dataclasses.astuple(row) for row in self.estimates], schema=schema, orient="row")

    @property
    def best(self) -> Estimate | None:
        """The estimate to quote: the first preferred one that is reliable, or else that has a value."""
        rows = [row for name in self.preferred for row in self._named(name) if row.value is not None]
        return max(rows, key=lambda row: row.reliable, default=None)

    @property
    def headline(self) -> str:
        """The answer to "would it do better than the logged policy?", with what the answer rests on."""
        best = self.best
        if best is None or best.difference is None:
            reasons = (row.note for name in self.preferred for row in self._named(name))
            said = [f"The log gives no estimate of this policy's value. {next(reasons, '')}".strip()]
        elif best.difference_low is None or best.difference_high is None:
            said = [f"The log cannot say whether the policy beats the logged one. {best.note}"]
        else:
            low, high = best.difference_low, best.difference_high
            verdict = "better than" if low > 0 else "worse than" if high < 0 else "not clearly different from"
            said = [
                f"The policy is {verdict} the logged one: the difference is {best.difference:+.4g} (95% interval "
                f"{_span(low, high)}) by {best.estimator}, assuming {best.assumption}."
            ]
        for row in self._named("manski"):
            bounds = _span(row.bound_low, row.bound_high)
            said.append(f"Under any confounding its value is within {bounds}, if {row.assumption}.")
        for row in self._named("tipping-point"):
            odds = row.odds_ratio
            said.append(
                f"A hidden cause that changed the odds {odds:.3g}-fold could undo the difference." if odds else row.note
            )
        return " ".join(said)

    def plot(self) -> "Figure":
        """The bounds against the odds ratio Λ if sensitivity was asked for, and otherwise each estimate's interval."""
        from woulda.offline.offpolicy import plots

        if rows := [row for row in self.estimates if row.odds_ratio and row.bound_low is not None]:
            return plots.sensitivity(rows, self["logged"])
        return plots.intervals(self.estimates)

    def __repr__(self) -> str:
        assumptions = list(dict.fromkeys(row.assumption for row in self.estimates if row.assumption != "none"))
        shown = [
            {
                "estimator": row.estimator + (f" {row.odds_ratio:.3g}" if row.odds_ratio else ""),
                "value": _span(row.bound_low, row.bound_high) if row.value is None else number(row.value),
                "95% interval": _span(row.low, row.high) or ("unreliable" if row.value is not None else "none"),
                "vs logged": "" if row.estimator == "logged" else _span(row.difference_low, row.difference_high),
                "ess": row.ess and round(row.ess, 1 if row.ess < 100 else 0),
                "assumes": f"({assumptions.index(row.assumption) + 1})" if row.assumption in assumptions else "",
            }
            for row in self.estimates
        ]
        remarks: dict[str, dict[str, None]] = {}
        for row in self.estimates:
            remarks.setdefault(row.note, {})[row.estimator] = None
        below = [f"({place}) {text}" for place, text in enumerate(assumptions, start=1)]
        below += [f"{', '.join(names)}: {note}" for note, names in remarks.items() if note] + list(self.notes)
        lines = [textwrap.fill(self.headline, 100), "", to_terminal(pl.DataFrame(shown, infer_schema_length=None)), ""]
        return "\n".join(lines + [textwrap.fill(line, 100, subsequent_indent="    ") for line in below])

    def _named(self, estimator: str) -> list[Estimate]:
        return [row for row in self.estimates if row.estimator == estimator]


def _span(low: float | None, high: float | None) -> str:
    return "" if low is None or high is None else f"[{number(low)}, {number(high)}]"
