"""The difference of two policies in each of some subgroups, and a test of whether it is the same in all."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from woulda._base import columns, dtypes
from woulda._base.arrays import Array
from woulda._base.printing import number, to_terminal
from woulda.errors import WouldaError, listing, whole
from woulda.offline.features import codes_of
from woulda.offline.inputs import Bins, bin_edges, bin_of
from woulda.offline.offpolicy.condition import Condition, ConditionLike, column_before
from woulda.offline.offpolicy.cuts import literal, thresholds
from woulda.offline.offpolicy.estimate import CONFIDENCE, Estimate, effective_size, student
from woulda.offline.offpolicy.estimators import doubly_robust
from woulda.offline.offpolicy.question import Question
from woulda.offline.offpolicy.scores import effect_scores
from woulda.offline.offpolicy.task import OffPolicyTask

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_SUBGROUPS = 60
_FEW_NUMBERS = 8  # With no more, each is a subgroup.
_RANGES = 4
_MISSING = "(missing)"
_SCHEMA = {"subgroup": pl.String, "rows": pl.Int64} | dict.fromkeys(["effect", "stderr", "low", "high"], pl.Float64)


@dataclass(frozen=True, repr=False, eq=False)
class Subgroups:
    """The effect of following the policy in place of the other one, in each subgroup.

    Attributes:
        by: The column or condition that parts them.
        p_value: That of the hypothesis that the effect is the same in all subgroups that have an interval, by Wald's
            test. It is None unless two have one.
    """

    by: str
    p_value: float | None
    _table: pl.DataFrame

    @property
    def headline(self) -> str:
        """The answer to "does the effect differ?"."""
        if self.p_value is None:
            return f"The log cannot say whether the effect differs by {self.by}."
        verdict = "differs" if self.p_value < 1 - CONFIDENCE else "does not clearly differ"
        chance = "p < 0.0001" if self.p_value < 1e-4 else f"p = {self.p_value:.2g}"
        tested = self._table["low"].count()
        some = f", in the {tested} subgroups that have an interval" if tested < len(self._table) else ""
        return f"The effect {verdict} by {self.by} ({chance}){some}."

    def table(self) -> pl.DataFrame:
        """List the effects.

        Returns:
            For each `subgroup`: its `rows`, its `effect` and `stderr`, the `low` and `high` ends of its 95% interval,
            and a `note` that says why any of those is missing.
        """
        return self._table.clone()

    def plot(self) -> Figure:
        """Draw the effects.

        Returns:
            A figure of each with its interval. One that has no interval is a hollow point.
        """
        from woulda._base import style

        table = self._table
        figure, (axes,) = style.panels(1, size=(5.2, 1 + 0.3 * len(table)))
        places = np.arange(len(table))
        axes.hlines(places, table["low"].to_numpy(), table["high"].to_numpy(), color=style.BLUE, linewidth=1.4)
        faces = ["white" if low is None else style.BLUE for low in table["low"]]
        axes.scatter(table["effect"].to_numpy(), places, facecolors=faces, edgecolors=style.BLUE, zorder=3)
        for place in table["effect"].is_null().arg_true():
            axes.text(
                0.5,
                place,
                "no estimate",
                color=style.GREY,
                size=8,
                ha="center",
                va="center",
                transform=axes.get_yaxis_transform(),
            )
        axes.axvline(0, color=style.GREY, linewidth=1)
        axes.set_yticks(places, [style.plain(name, 30) for name in table["subgroup"]])
        axes.set(xlabel="effect, with its 95% interval", ylabel=style.plain(self.by, 14 + 4 * len(table)))
        axes.set(ylim=(len(table) - 0.5, -0.5))
        return figure

    def __repr__(self) -> str:
        table = self._table
        spans = [
            "none" if low is None else f"[{number(low)}, {number(high)}]" for low, high in table["low", "high"].rows()
        ]
        shown = table["subgroup", "rows", "effect"].with_columns(pl.Series("95% interval", spans))
        noted = table.filter(pl.col("note") != "").group_by("note", maintain_order=True).agg("subgroup")
        notes = [
            textwrap.fill(f"{listing(names)}: {note}", 100, subsequent_indent="    ") for note, names in noted.rows()
        ]
        return "\n\n".join(filter(None, [textwrap.fill(self.headline, 100), to_terminal(shown), "\n".join(notes)]))


def subgroups(question: Question, by: ConditionLike, bins: Bins | None) -> Subgroups:
    """Each subgroup's estimate is checked as that of any rows asked about is."""
    task = question.task
    title, column = _column(task, by)
    asked = np.ones(len(column), bool) if task.among is None else task.among
    labels, codes = _parts(column, bins, asked)
    present = np.unique(codes[asked])
    if len(present) > MOST_SUBGROUPS:
        raise WouldaError(
            f"{title!r} makes {len(present):,} subgroups, and the limit is {MOST_SUBGROUPS}. Part the rows by a "
            "condition, or by a coarser column."
        )
    estimates = []
    for code in present:
        rows = codes == code
        part = question.among(rows & asked, None if task.among_share is None else rows * task.among_share)
        failed = part.failed_checks
        estimates.append(Estimate("none", note=failed[0]) if failed else part.answer(doubly_robust))
    sizes = np.bincount(codes[asked])[present]
    table = [
        (labels[code], size, row.difference, row.difference_stderr, row.difference_low, row.difference_high, row.note)
        for code, size, row in zip(present, sizes, estimates, strict=True)
    ]
    frame = pl.DataFrame(table, _SCHEMA | {"note": pl.String}, orient="row")
    tested = frame.with_columns(code=present).drop_nulls("low")
    return Subgroups(title, _p_value(question, codes, asked, tested), frame)


def _column(task: OffPolicyTask, by: ConditionLike) -> tuple[str, pl.Series]:
    """The column that is named, or whether the condition holds, and what to call that."""
    log = task.data.log
    if isinstance(by, str) and (by.isidentifier() or columns.find(log.table.columns, by)):
        read = [column_before(log, by, "by")]
        title, column = read[0], log.table[read[0]]
    else:
        condition = Condition(by, log, "by")
        if condition.reads_action:
            raise WouldaError("In by: subgroups may not be picked by their action. Ask about the treated with among.")
        read = condition.columns
        title, column = f"whether {condition}", pl.Series(condition.holds(log.table))
    if not log.propensity and (outside := [name for name in read if name not in task.data.contexts]):
        raise WouldaError(
            f"In by: {listing(outside)} is not in the context, so the effects within it may be confounded. Name it as "
            "context, and evaluate again."
        )
    return title, column


def _parts(column: pl.Series, bins: Bins | None, asked: Array) -> tuple[list[str], Array]:
    """Each subgroup's name, and each row's subgroup. Missing cells are the last."""
    filled = column.filter(asked).drop_nulls()
    is_quantity = dtypes.is_quantity(column)
    if bins is not None and not is_quantity:
        raise WouldaError("In by: only numbers and dates are cut into bins. Leave them out.")
    if not (is_quantity and len(filled)) or (bins is None and columns.has_few_values(column, _FEW_NUMBERS)):
        return [*map(str, columns.encode(column.drop_nulls())[0]), _MISSING], codes_of(column)
    numbers = columns.floats(column)
    name = column.name
    if bins is None or np.ndim(bins) == 0:
        count = _RANGES if bins is None else whole("bins", bins, MOST_SUBGROUPS, least=2)
        edges, written = thresholds(filled, count - 1)
        codes = np.searchsorted(edges, numbers)
        between = [f"{low} < {name} <= {high}" for low, high in pairwise(written)]
        names = [f"{name} <= {written[0]}", *between, f"{name} > {written[-1]}"] if written else [str(filled[0])]
    else:
        edges = bin_edges(dtypes.numeric(filled), bins)
        codes = bin_of(numbers, edges)
        written = list(map(literal, edges.tolist()))
        names = [f"{low} <= {name} {'<=' if high == written[-1] else '<'} {high}" for low, high in pairwise(written)]
    return [*names, _MISSING], np.where(np.isnan(numbers), len(names), codes)


def _p_value(question: Question, codes: Array, asked: Array, tested: pl.DataFrame) -> float | None:
    """Each error is as wide as its interval allows for. Where groups span subgroups, the errors are correlated."""
    from scipy.special import chdtrc, fdtrc

    freedom = len(tested) - 1
    if freedom < 1:
        return None
    effects = tested["effect"].to_numpy()
    errors = (tested["high"] - tested["low"]).to_numpy() / (2 * student(np.inf))
    correlation = np.eye(len(tested))
    groups = question.task.groups
    if groups is not None:
        scores = effect_scores(question)
        parts = tested["code", "effect"].rows()
        totals = np.array([np.bincount(groups, (codes == code) * (scores - asked * mean)) for code, mean in parts])
        totals = totals / np.maximum(np.linalg.norm(totals, axis=1, keepdims=True), np.finfo(float).tiny)
        correlation = totals @ totals.T
    steps = np.diff(np.eye(len(tested)), axis=0)
    covariance = steps @ (correlation * np.outer(errors, errors)) @ steps.T
    statistic = float(steps @ effects @ np.linalg.pinv(covariance, hermitian=True) @ steps @ effects)
    if groups is None:
        return float(chdtrc(freedom, statistic))
    count = effective_size(np.bincount(groups, asked))  # Hotelling's correction, for few groups
    spare = count - freedom
    return float(fdtrc(freedom, spare, statistic * spare / (freedom * (count - 1)))) if spare >= 1 else None
