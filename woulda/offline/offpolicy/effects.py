"""The difference of two policies in each row, and the uplift curve that says how far to believe it.

Kennedy (2023), "Towards Optimal Doubly Robust Estimation of Heterogeneous Causal Effects".
"""

from __future__ import annotations

import textwrap
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl

from woulda._base.arrays import Array
from woulda._base.printing import number
from woulda._base.statistics import IntervalEstimate
from woulda.errors import WouldaError, suggest
from woulda.offline.offpolicy import neural
from woulda.offline.offpolicy.estimate import Comparison, Scored, student, widened
from woulda.offline.offpolicy.estimators import doubly_robust
from woulda.offline.offpolicy.question import Question
from woulda.offline.offpolicy.scores import effect_scores, held_out, unsupported

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHARES = np.arange(1, 21) / 20
_FEWEST_ROWS = 200


class _Uplift(NamedTuple):
    curve: pl.DataFrame
    area: IntervalEstimate | None


class RowEffects:
    """The mean effect of following the policy in place of the other one, in rows with each row's context.

    A DR-learner regresses the rows' doubly robust scores on their context. Each row is predicted from the other folds.
    A network gives the difference of its own predictions instead. Either way, those scores make the uplift curve.

    Attributes:
        effects: One for each row of `table()`. It is NaN where the row is not asked about, or has no overlap.
    """

    effects: Array

    def __init__(self, question: Question, learner: str = "dr-learner") -> None:
        task = question.task
        data = task.data
        require_learner(learner)
        require_by_context(bool(data.contexts.width), task.among_share is not None)
        if learner in neural.EXTRAS:
            neural.require_trainable(task, learner, by_row=True)
        asked = np.ones(len(data.log), bool) if task.among is None else task.among
        kept = asked & _has_overlap(question)
        if kept.sum() < _FEWEST_ROWS:
            cause = question.violation or "Ask about more rows, or evaluate a few subgroups."
            raise WouldaError(f"Effects by row need {_FEWEST_ROWS} rows with overlap, and have {kept.sum()}. {cause}")
        question = question if (kept == asked).all() else question.among(kept)
        overall = None if question.failed_checks else question.answer(doubly_robust)
        if overall is None or not overall.reliable:
            cause = question.failed_checks[0] if overall is None else overall.note
            raise WouldaError(f"The log gives no effects by row. {cause}")
        self._task = task
        self._question = question
        self._learner = learner
        self._kept = kept
        self._lost = int(asked.sum() - kept.sum())
        self._scores = effect_scores(question)
        # What the interval of the whole difference allows for, beyond sampling error.
        half_width = (overall.difference_high or 0.0) - (overall.difference or 0.0)
        self._margin = max(half_width - student(np.inf) * (overall.difference_stderr or 0.0), 0.0)
        self.effects = np.full(len(kept), np.nan)
        rows = np.flatnonzero(kept)
        if learner in neural.EXTRAS:
            self.effects[kept] = self._differences(neural.predictions(task, learner).means[rows], rows)
        else:
            self.effects[kept] = self._predicted(rows, len(rows))

    @property
    def headline(self) -> str:
        """The answer to "does ranking rows by their effect beat a random order?", on held-out rows."""
        area = self._uplift.area
        if area is None:
            return "The held-out rows are too few or too alike to say whether the effects tell rows apart."
        verdict = "beats" if area.low > 0 else "does not clearly beat"
        doubt = "" if area.low > 0 else " The differences among rows may be noise."
        return (
            f"On held-out rows, ranking by effect {verdict} a random order: the area between their uplift curves is "
            f"{number(area.value)} (95% interval [{number(area.low)}, {number(area.high)}]).{doubt}"
        )

    def table(self) -> pl.DataFrame:
        """List the rows.

        Returns:
            The rows of the log that were used, in order, with the column `effect` in place of the action and the
            reward. Every other column is kept, so an id joins them to the table that they came from.
        """
        log = self._task.data.log
        table = log.table.drop(log.action, log.reward)
        name = "effect"
        while name in table:
            name += "_"
        return table.with_columns(pl.Series(name, self.effects, nan_to_null=True))

    def uplift(self) -> pl.DataFrame:
        """Rank half of the rows by effects that were learnt from the other half alone.

        Returns:
            For each `share`: the `gain` in the mean reward of all rows if only that share, from the top, followed the
            policy; the `low` and `high` ends of its 95% interval, if enough rows allow one; and the gain from a
            `random` share.
        """
        return self._uplift.curve.clone()

    def plot(self) -> Figure:
        """Draw the uplift curve.

        Returns:
            A figure of `uplift()`. Its band holds at each share, and not at all of them at once.
        """
        from matplotlib.ticker import PercentFormatter

        from woulda._base import style

        figure, (axes,) = style.panels(1)
        share, gain, low, high, random = (np.append(0, column.to_numpy()) for column in self._uplift.curve)
        axes.plot(share, gain, color=style.BLUE, linewidth=1.6, label="greatest effects first")
        axes.fill_between(share, low, high, color=style.BLUE, alpha=0.18, linewidth=0, label="95% interval")
        axes.plot(share, random, color=style.GREY, linewidth=1, linestyle="dashed", label="random order")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        reward = style.plain(f"gain in mean {self._task.data.log.reward}", 40)
        axes.set(xlim=(0, 1), xlabel="share of held-out rows that follow the policy", ylabel=reward)
        style.legend(figure)
        return figure

    def __repr__(self) -> str:
        low, middle, high = map(number, np.nanquantile(self.effects, [0.1, 0.5, 0.9]))
        said = f"The effects of {self._kept.sum():,} rows have the median {middle}, and 80% lie from {low} to {high}."
        if self._lost:
            said += f" {self._lost:,} more rows have no overlap, and so no effect."
        return textwrap.fill(f"{said} {self.headline}", 100)

    def _predicted(self, rows: Array, known: int) -> Array:
        """The effects of some rows, learnt from the first so many."""
        if self._learner in neural.EXTRAS:
            return self._differences(neural.predicted(self._task, self._learner, rows, known).means, rows)
        return self._task.learner_of(rows).means(self._scores[rows[:known]])[:, 0]

    def _differences(self, means: Array, rows: Array) -> Array:
        """The effects of some rows, from each action's expected reward in them."""
        task, against = self._question.task, self._question.against
        context = task.data.context[rows]
        other = task.nuisance.row_propensities[rows] if against is None else against.evaluated[context]
        gap = task.evaluated[context] - other / other.sum(axis=1, keepdims=True)
        return np.asarray((gap * means).sum(axis=1))

    @cached_property
    def _uplift(self) -> _Uplift:
        """Folds would not do: all of them choose the learner's terms, so noise would seem to rank the rows."""
        task = self._task
        is_held = held_out(task, 0.5)
        training = np.flatnonzero(self._kept & ~is_held)
        rows = np.random.default_rng([task.seed, 3]).permutation(np.flatnonzero(self._kept & is_held))
        if not (len(training) and len(rows)):
            raise WouldaError("The rows asked about lie in too few groups to hold any out. Ask about more.")
        predicted = self._predicted(np.append(training, rows), len(training))[len(training) :]
        rows = rows[np.argsort(-predicted, kind="stable")]
        scores = self._scores[rows]
        groups = None if task.groups is None else np.unique(task.groups[rows], return_inverse=True)[1]
        compare = Comparison(Scored.mean(scores), groups)

        def interval(terms: Array, influence: Array, counted: Array) -> tuple[float, float | None, float | None]:
            row = compare.point("uplift", Scored(float(terms.mean()), influence), counted, "")
            row = widened(row, self._margin * float(counted.mean()))
            return float(terms.mean()), row.low, row.high

        rank = (np.arange(len(rows)) + 0.5) / len(rows)
        curve = []
        for share in _SHARES:
            top = rank < share
            # The share's edge is itself estimated, and moves the gain by the effect of the rows there.
            edge = scores[np.abs(rank - share) < 0.1].mean()
            curve.append((share, *interval(top * scores, top * (scores - edge), top * 1.0), share * scores.mean()))
        terms = (0.5 - rank) * (scores - scores.mean())
        area, low, high = interval(terms, terms, np.full(len(rows), 0.25))  # the mean size of 0.5 - rank
        schema = dict.fromkeys(["share", "gain", "low", "high", "random"], pl.Float64)
        found = None if low is None or high is None else IntervalEstimate(area, low, high)
        return _Uplift(pl.DataFrame(curve, schema, orient="row"), found)


def require_learner(name: str) -> None:
    """Refuse an unknown learner of effects by row."""
    known = ["dr-learner", *neural.EXTRAS]
    if name not in known:
        raise WouldaError(f"There is no learner {name!r:.60} of effects by row. {suggest(name, known)}")


def require_by_context(has_context: bool, among_reads_action: bool) -> None:
    """Refuse effects by row where the context does not say what they are of."""
    if among_reads_action:
        raise WouldaError(
            "Effects by row, and their uplift curve, depend on the context alone. Leave the action out of among."
        )
    if not has_context:
        raise WouldaError("Effects by row need a context, and the log has none. Name its columns.")


def _has_overlap(question: Question) -> Array:
    """Whether, in each row, the log shows every action that either policy takes."""
    context = question.task.data.context
    lacking = unsupported(question.task)
    targets = [task.target for task in question.tasks]
    lost = sum(target.lost[context] + (target.probabilities[context] * lacking).sum(axis=1) for target in targets)
    return np.asarray(lost == 0)
