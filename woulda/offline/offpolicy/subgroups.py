"""The difference of two policies in each of some subgroups, and a test of whether it is the same in all."""

from __future__ import annotations

import textwrap
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import pairwise
from typing import TYPE_CHECKING, TypeAlias, cast

import numpy as np
import polars as pl

from woulda._base import cells, columns, dtypes
from woulda._base.arrays import Array
from woulda._base.printing import number, to_terminal
from woulda._base.quoting import brief
from woulda._base.tables import column_names
from woulda.envs.logs.log import Log
from woulda.errors import WouldaError, listing, whole
from woulda.offline.estimation import effective_size
from woulda.offline.features import codes_of
from woulda.offline.offpolicy.condition import Condition, ConditionLike, column_before
from woulda.offline.offpolicy.cuts import literal, thresholds
from woulda.offline.offpolicy.estimate import CONFIDENCE, Estimate, student
from woulda.offline.offpolicy.estimators import doubly_robust
from woulda.offline.offpolicy.question import Question
from woulda.offline.offpolicy.scores import effect_scores

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SubgroupsLike: TypeAlias = ConditionLike | Sequence[ConditionLike]
"""A column or a condition, or several to cross."""

Ranges: TypeAlias = int | Sequence[float | str | date]
"""A number of ranges that hold equally many rows, or the points that part them."""

MOST_SUBGROUPS = 60
_FEW_NUMBERS = 8  # With no more, each is a subgroup.
_RANGES = 4
_MISSING = "(missing)"
_SCHEMA = {"subgroup": pl.String, "rows": pl.Int64} | dict.fromkeys(["effect", "stderr", "low", "high"], pl.Float64)


@dataclass(frozen=True, repr=False, eq=False)
class Subgroups:
    """The effect of following the policy in place of the other one, in each subgroup.

    Attributes:
        by: The columns or conditions that part them.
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
        axes.set_yticks(places, [style.plain(name, 50) for name in table["subgroup"]])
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


def subgroups(question: Question, by: SubgroupsLike, bins: Ranges | None) -> Subgroups:
    """Each subgroup's estimate is checked as that of any rows asked about is."""
    task = question.task
    parting = columns_by(task.data.log, by, task.data.contexts.columns)
    title = " and ".join(column.name for column in parting)
    asked = np.ones(len(task.data.log), bool) if task.among is None else task.among
    labels, codes = _crossed(parting, bins, asked)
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


def columns_by(log: Log, by: SubgroupsLike, context: Container[str]) -> list[pl.Series]:
    """Each column that is named, or whether each condition holds. Commas may part the names of columns."""
    if isinstance(by, str):
        names = column_names(by, log.table.columns)
        is_list = all(name.isidentifier() or columns.find(log.table.columns, name) for name in names)
        by = names if is_list else by
    if isinstance(by, list | tuple) and all(isinstance(each, str) or callable(each) for each in by):
        if not by:
            raise WouldaError("In by: there is nothing to part the rows by. Name a column, or write a condition.")
        return [_column(log, each, context) for each in dict.fromkeys(by)]
    return [_column(log, cast(ConditionLike, by), context)]


def _column(log: Log, by: ConditionLike, context: Container[str]) -> pl.Series:
    if isinstance(by, str) and (by.isidentifier() or columns.find(log.table.columns, by)):
        read = [column_before(log, by, "by")]
        column = log.table[read[0]]
    else:
        condition = Condition(by, log, "by")
        if condition.reads_action:
            raise WouldaError("In by: subgroups may not be picked by their action. Ask about the treated with among.")
        read = condition.columns
        column = pl.Series(f"whether {condition}", condition.holds(log.table))
    if not log.propensity and (outside := [name for name in read if name not in context]):
        raise WouldaError(
            f"In by: {listing(outside)} is not in the context, so the effects within it may be confounded. Name it as "
            "context, and evaluate again."
        )
    return column


def _crossed(parting: Sequence[pl.Series], bins: Ranges | None, asked: Array) -> tuple[list[str], Array]:
    """Each subgroup's name, and each row's subgroup. `bins` cut the columns of many values, or else those of few."""
    is_quantity = [dtypes.is_quantity(column) for column in parting]
    is_cut = [dtypes.is_quantity(column) and not columns.has_few_values(column, _FEW_NUMBERS) for column in parting]
    if bins is not None and not any(is_cut):
        if not any(is_quantity):
            raise WouldaError("In by: only numbers and dates are cut into bins. Leave them out.")
        is_cut = is_quantity
    if isinstance(bins, Iterable) and sum(is_cut) > 1:
        raise WouldaError("In by: the bins' edges fit one column, and several have numbers. Give those as conditions.")
    names: list[list[str]] = [[]]
    codes = np.zeros(len(asked), np.intp)
    for column, cut in zip(parting, is_cut, strict=True):
        prefix = f"{column.name.removeprefix('whether ')}: " if len(parting) > 1 else ""
        if cut and column.filter(asked).count():
            labels, own = _ranges(column, _RANGES if bins is None else bins, asked)
        else:
            labels, own = [f"{prefix}{each}" for each in _values(column)], codes_of(column)
        labels.append(prefix + _MISSING)
        pairs, codes = np.unique(codes * len(labels) + own, return_inverse=True)
        names = [[*names[pair // len(labels)], labels[pair % len(labels)]] for pair in pairs]
    return [", ".join(each) for each in names], codes


def _values(column: pl.Series) -> pl.Series:
    return dtypes.spelled(columns.encode(column.drop_nulls())[0])


def _ranges(column: pl.Series, bins: Ranges, asked: Array) -> tuple[list[str], Array]:
    """Each range's name, and each row's range. The outer ones have open ends, and missing cells come after them."""
    filled = column.filter(asked).drop_nulls()
    numbers = columns.floats(column)
    name = column.name
    if isinstance(bins, str) or not isinstance(bins, Iterable):
        edges, written = thresholds(filled, whole("bins", bins, MOST_SUBGROUPS, least=2) - 1)
        codes = np.searchsorted(edges, numbers)
        between = [f"{low} < {name} <= {high}" for low, high in pairwise(written)]
        names = [f"{name} <= {written[0]}", *between, f"{name} > {written[-1]}"] if written else [str(filled[0])]
    else:
        edges, written = _edges(column, list(bins))
        is_closed = len(edges) > 1 and columns.floats(filled).max() <= edges[-1]
        codes = np.searchsorted(edges[: len(edges) - is_closed], numbers, side="right")
        signs = {written[-1]: "<="} if is_closed else {}
        between = [f"{low} <= {name} {signs.get(high, '<')} {high}" for low, high in pairwise(written)]
        names = [f"{name} < {written[0]}", *between, f"{name} >= {written[-1]}"]
    return names, np.where(np.isnan(numbers), len(names), codes)


def _edges(column: pl.Series, bins: list[float | str | date]) -> tuple[Array, list[str]]:
    """The edges as numbers, and how each is written. Those of dates and times may be text."""
    given = cells.interpreted(pl.Series(bins, strict=False)).column
    if given.dtype.is_numeric() or (given.dtype.is_temporal() and column.dtype.is_temporal()):
        edges = columns.floats(given)
        if len(edges) and not np.isnan(edges).any() and (np.diff(edges) > 0).all():
            return edges, list(map(literal, dtypes.spelled(given)))
    raise WouldaError(f"In bins: cannot cut {column.name!r} at {brief(bins)}. Give values like its own, which rise.")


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
