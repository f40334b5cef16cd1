"""The overlap behind an evaluation, for people to look at: standardised differences, and the propensities."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl

from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.offline.offpolicy.question import Question
from woulda.offline.offpolicy.task import OffPolicyTask

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BINS = np.linspace(0, 1, 41)
_MOST_PANELS = 6
_BALANCE = {"policy": pl.String, "term": pl.String, "before": pl.Float64, "after": pl.Float64, "failed": pl.Boolean}


class _Histogram(NamedTuple):
    """How many rows have each range of one action's propensity, among those that took it and those that did not."""

    action: str
    took: Array
    others: Array


class Diagnostics:
    """Each is worked out when it is first wanted. A pickle keeps them, and not the log."""

    def __init__(self, question: Question) -> None:
        self.question = question

    def __getstate__(self) -> dict[str, object]:
        return {"balance": self.balance, "_histograms": self._histograms}

    @cached_property
    def balance(self) -> pl.DataFrame:
        """Each policy's standardised differences."""
        tasks = zip(("target", "against"), self.question.tasks, strict=False)
        rows = [(name, *each) for name, task in tasks for each in task.balance]
        return pl.DataFrame(rows, _BALANCE, orient="row").with_columns(pl.col(pl.Float64).round(4))

    def plot(self) -> Figure:
        """The propensities of the actions that the policies take most."""
        return _plot(self._histograms)

    @cached_property
    def _histograms(self) -> list[_Histogram]:
        """Those of the actions that the policies take most. Of two actions, one shows it all."""
        task = self.question.task
        data = task.data
        count = len(data.actions)
        wanted = sum(data.sizes @ each.target.probabilities for each in self.question.tasks)
        shown = np.argsort(-wanted, kind="stable")[: np.clip(np.count_nonzero(wanted), 1, _MOST_PANELS)]
        relevant = np.broadcast_to(task.relevance > 0, len(data.log)) | (task.among_share is not None)
        found = []
        for action in [1] if count == 2 else sorted(shown):
            took = data.steps.action == action
            if not data.log.propensity:
                chances = task.nuisance.row_propensities[:, action]
            else:  # The log does not show the others' propensities of this action, unless it is all that is left.
                chances = np.where(took, task.propensity, 1 - task.propensity if count == 2 else np.nan)
            counts = (np.histogram(chances[rows & relevant], _BINS)[0] for rows in (took, ~took))
            found.append(_Histogram(f"{data.log.action} = {data.actions[int(action)]}", *counts))
        return found


class RegimeDiagnostics:
    """The same for each decision of a regime, among the rows that have followed it so far."""

    def __init__(self, turns: Mapping[str, Sequence[OffPolicyTask]]) -> None:
        self._turns = turns

    def __getstate__(self) -> dict[str, object]:
        return {"balance": self.balance, "_histograms": self._histograms}

    @cached_property
    def balance(self) -> pl.DataFrame:
        """Each policy's standardised differences. A term starts with its decision."""
        tasks = [(name, task) for name, turns in self._turns.items() for task in turns]
        rows = [
            (name, f"{task.data.log.action}: {term}", *rest) for name, task in tasks for term, *rest in task.balance
        ]
        return pl.DataFrame(rows, _BALANCE, orient="row").with_columns(pl.col(pl.Float64).round(4))

    def plot(self) -> Figure:
        """The propensities of the first policy that sets any decision."""
        if not self._histograms:
            raise WouldaError("The policy sets no decision, so it needs no propensities. Leave out the plot.")
        return _plot(self._histograms)

    @cached_property
    def _histograms(self) -> list[_Histogram]:
        tasks = next(filter(None, self._turns.values()), ())
        each = max(_MOST_PANELS // max(len(tasks), 1), 1)
        return [found for task in tasks for found in Diagnostics(Question(task))._histograms[:each]]


def _plot(histograms: Sequence[_Histogram]) -> Figure:
    """Mirrored histograms of each action's propensity. The scale is logarithmic, to show the tails."""
    from matplotlib.ticker import FuncFormatter

    from woulda._base import style

    figure, panels = style.panels(len(histograms))
    for axes, (action, took, others) in zip(panels, histograms, strict=True):
        sides = {"rows that took it": (took, style.BLUE), "rows that did not": (-others, style.ORANGE)}
        for label, (counts, colour) in sides.items():
            if counts.any():
                axes.bar(_BINS[:-1], counts, np.diff(_BINS), align="edge", color=colour, label=label)
        axes.axhline(0, color=style.BLACK, linewidth=0.6)
        axes.set_yscale("symlog", linthresh=1, linscale=0.4)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda rows, _: f"{abs(rows):,.0f}"))
        axes.set(xlim=(0, 1), xlabel=style.plain(f"propensity of {action}", 40), ylabel="rows")
    style.legend(figure)
    return figure
