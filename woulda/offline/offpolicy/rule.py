"""`learn_policy`: a short rule that is learnt from some of a log's rows, and valued on the others."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Unpack

import numpy as np
import polars as pl
from pydantic import Field

from woulda._base import columns, dtypes
from woulda._base.arrays import Array
from woulda._base.files import Schema, validate
from woulda._base.printing import number, to_terminal
from woulda._base.tables import TableLike, column_names
from woulda.envs.logs.log import Log, LogKeywords
from woulda.envs.naming import matches
from woulda.errors import WouldaError, listing, printable, suggest
from woulda.offline.estimation import Classifier, Regressor
from woulda.offline.inputs import Bins
from woulda.offline.offpolicy.condition import column_before
from woulda.offline.offpolicy.cuts import acts_as_category, literal
from woulda.offline.offpolicy.estimate import Estimate, finished
from woulda.offline.offpolicy.estimators import doubly_robust, logged
from woulda.offline.offpolicy.missing import MissingRewards
from woulda.offline.offpolicy.preparation import Prepared, prepare
from woulda.offline.offpolicy.question import Question
from woulda.offline.offpolicy.scores import action_scores, gaps, held_out, units, unsupported
from woulda.offline.offpolicy.target import TargetPolicy
from woulda.offline.offpolicy.task import OffPolicyTask, TargetTable
from woulda.offline.offpolicy.tree import FEWEST_TAKEN, Evidence, Split, Tree, expression, learn_tree

DEEPEST = 4
_NUMBERS = ("value", "low", "high", "gain", "gain_low", "gain_high")


class _RuleOptions(Schema):
    """The numbers that `learn_policy` takes."""

    depth: Annotated[int, Field(ge=0, le=DEEPEST)]
    holdout: Annotated[float, Field(ge=0.05, le=0.95)]
    cost: dict[str, Annotated[float, Field(allow_inf_nan=False)]]
    seed: Annotated[int, Field(ge=0)]


@dataclass(frozen=True, repr=False, eq=False)
class LearnedRule:
    """A learned policy, and what it earns on rows that it was not learnt from.

    Attributes:
        policy: Its expression. Whatever takes a policy takes this text, or the rule itself.
        value: Its mean reward, less any costs. It is None where a check of overlap or balance failed.
        low: The lower end of the 95% interval. It is None then too, and where the held-out rows are too few.
        high: The upper end.
        constant: The best policy that always takes one action, or None if no action has overlap in every row.
        headline: Whether it beats the logged policy and that constant one, or why the log cannot say.
        notes: How the log was taken.
    """

    policy: str
    value: float | None
    low: float | None
    high: float | None
    constant: str | None
    headline: str
    notes: Sequence[str]
    _table: pl.DataFrame

    def table(self) -> pl.DataFrame:
        """Compare the rule with the logged policy and the best constant one, on the held-out rows.

        Returns:
            For each `policy`, which is "rule", "logged" or "constant": its `value`, `low` and `high`, and the rule's
            `gain` over it, with `gain_low` and `gain_high`.
        """
        return self._table.clone()

    def __repr__(self) -> str:
        rows = [
            (name, value, _span(low, high), gain, _span(least, most))
            for name, value, low, high, gain, least, most in self._table.rows()
        ]
        header = ["policy", "value", "95% interval", "rule's gain", "its 95% interval"]
        table = to_terminal(pl.DataFrame(rows, header, orient="row"))
        notes = "\n".join(textwrap.fill(note, 100, subsequent_indent="    ") for note in self.notes)
        return "\n\n".join([printable(self.policy), textwrap.fill(self.headline, 100), table, notes])


def learn_policy(
    log: Log | TableLike,
    *,
    depth: int = 2,
    reads: Sequence[str] | None = None,
    cost: Mapping[str, float] | Mapping[int, float] | Mapping[float, float] | None = None,
    holdout: float = 0.5,
    group: str | None = None,
    bins: Bins | None = None,
    missing_rewards: MissingRewards | None = None,
    outcome_model: Regressor | Classifier | None = None,
    propensity_model: Classifier | None = None,
    progress: bool = True,
    seed: int = 0,
    **roles: Unpack[LogKeywords],
) -> LearnedRule:
    """Learn a short rule for choosing actions from doubly robust scores, and value it on held-out rows.

    The rule asks a further question only where cross-validation shows a clear gain, and takes no action where the log
    has no overlap for it. Athey and Wager (2021), "Policy Learning with Observational Data".

    Args:
        log: A `Log` of one-step decisions, or a path or table whose columns the `roles` name.
        depth: The most questions that the rule asks of a row, from 0 to 4.
        reads: The columns that it may ask about. By default, the context. They join the context, all of which is
            adjusted for.
        cost: What some actions cost, by their values and in the reward's units. Every value is then net of costs.
        holdout: The share of the rows that is kept for valuing the rule.
        group: A column, such as a user, whose rows are not independent. They are held out together.
        bins: Cuts a many-valued action into this many ranges, or at these edges. The rule then chooses a range.
        missing_rewards: Needed if any are: "drop" their rows, or "weight" the other rewards to stand for them.
        outcome_model: A scikit-learn estimator of each action's reward, in place of the default learners.
        propensity_model: A scikit-learn classifier of the actions, likewise.
        progress: Show a progress bar once a fit has proved slow.
        seed: Decides the folds and the held-out rows.
        **roles: The columns of the `action`, `reward`, `context`, `propensity` and so on, as for `Log`.

    Returns:
        The rule as an expression, with its value beside those of the logged policy and the best constant one.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> age, drug = rng.integers(20, 80, 4000), rng.integers(0, 2, 4000)
        >>> rows = {"age": age, "drug": drug, "health": rng.normal(drug * np.where(age > 60, 3, -3))}
        >>> rule = learn_policy(rows, action="drug", reward="health", context=["age"])
        >>> rule.policy, round(rule.value)
        ('1 if age > 60 else 0', 1)
    """
    costs = {str(action): each for action, each in cost.items()} if isinstance(cost, Mapping) else cost or {}
    options = validate(_RuleOptions, {"depth": depth, "holdout": holdout, "cost": costs, "seed": seed}, "learn_policy")
    log = Log.of(log, **roles)
    if log.decisions:
        raise WouldaError(
            f"learn_policy takes one decision, and this log has {listing(log.actions)}. For the best regime, pass it "
            "to `fit`, and read `optimum.policy`."
        )
    if log.sequential:
        raise WouldaError(
            f"learn_policy takes one-step decisions, and this log is sequential: {log.episode!r} joins its rows into "
            "episodes, in which an action changes later rewards. Fit a model with `fit`, and plan in that."
        )
    named = column_names(reads, log.table.columns)
    readable = list(log.context) if reads is None else [column_before(log, name, "reads") for name in named]
    if unspellable := [name for name in readable if "`" in name]:
        raise WouldaError(f"A rule cannot spell {listing(unspellable)}, which holds a backtick. Rename the column.")
    prepared = prepare(
        _net_of(log, options.cost) if options.cost else log,
        missing_rewards=missing_rewards,
        group=group,
        bins=bins,
        outcome_model=outcome_model,
        propensity_model=propensity_model,
        progress=progress,
        seed=options.seed,
        also=readable,
    )
    task = prepared.question.task
    is_held = held_out(task, options.holdout)
    evidence = _evidence(task, ~is_held)
    table = prepared.log.table.select(prepared.log.table[name] for name in dict.fromkeys(readable))
    numbered = [column for column in table if acts_as_category(column, evidence.scores, evidence.used)]
    table = table.with_columns(map(dtypes.categorical, numbered))
    tree = learn_tree(table, evidence, units(task), options.depth, np.random.default_rng([options.seed, 3]))
    if not evidence.allows(tree):
        raise WouldaError(
            f"No rule of depth {options.depth} over {listing(readable) or 'no column'} keeps to where the log has "
            "overlap: each would take an action in rows that never get it. Allow more depth, let the rule read the "
            "columns that decided the logged actions, or keep only the rows that could have had any action."
        )
    notes = [*prepared.notes, *_remarks(task, evidence, is_held, bool(options.cost))]
    if numbered:
        names = listing(column.name for column in numbered)
        notes.append(f"The search took {names} as categories, since neighbouring numbers have unlike effects.")
    return _valued(prepared, tree, evidence, is_held, notes)


def _net_of(log: Log, cost: Mapping[str, float]) -> Log:
    """The log with each action's cost taken off its rewards."""
    actions, codes = columns.encode(log.table[log.action])
    is_flag = actions.dtype == pl.Boolean
    by_code = np.zeros(len(actions))
    for name, each in cost.items():
        place = matches(pl.Series([name.lower() if is_flag else name]), actions)[0]
        if place < 0:
            raise WouldaError(f"In cost: the log never takes the action {name!r:.60}. {suggest(name, actions)}")
        by_code[place] = each
    return log.replace(log.table.with_columns(log.table[log.reward] - pl.Series(by_code[codes])))


def _evidence(task: OffPolicyTask, used: Array) -> Evidence:
    action = task.data.steps.action
    if np.bincount(action[used], minlength=1).max() < FEWEST_TAKEN:
        raise WouldaError(
            f"Only {used.sum():,} rows are left to learn from, and no action is taken in {FEWEST_TAKEN} of them. "
            "Give more rows or groups, or hold out fewer."
        )
    scores = action_scores(task)
    if not task.data.log.propensity:  # An action that may be lacking by chance is taken to earn the least.
        scores[unsupported(task)] = task.reward_range[0]
    return Evidence(scores, action, gaps(task), used)


def _written(tree: Tree, actions: pl.Series) -> str:
    """A constant is `always:VALUE`, unless that would be misread, or taken for a file."""
    if not isinstance(tree, Split) and actions.dtype != pl.Boolean:
        text = str(actions[tree])
        if text.isprintable() and text == text.strip() and not text.endswith(".txt"):
            return f"always:{text}"
    return expression(tree, [literal(action) for action in actions])


def _valued(prepared: Prepared, tree: Tree, evidence: Evidence, is_held: Array, notes: list[str]) -> LearnedRule:
    """What is valued is the expression, as `evaluate` would read it. The checks see all the rows."""
    base = prepared.question.task
    data = base.data

    def task_of(policy: str) -> OffPolicyTask:
        target = TargetPolicy(policy, prepared.log, None)
        return base.asking(TargetTable(data, *target.probabilities(data, prepared.edges)))

    def answer(question: Question) -> Estimate:
        if question.failed_checks:
            return Estimate("none", note=question.failed_checks[0])
        return finished(question.among(is_held).answer(doubly_robust))

    policy = _written(tree, data.actions)
    task = task_of(policy)
    own = answer(Question(task))
    rivals = {"logged": ("the logged policy", logged(base.asking(base.target, is_held)), own)}
    action = evidence.best_action(evidence.rows)
    constant = _written(action, data.actions) if evidence.allows(action) else None
    if constant and constant != policy:
        other = task_of(constant)
        rivals["constant"] = constant, answer(Question(other)), answer(Question(task, other))
    rows: list[tuple[object, ...]] = [("rule", own.value, own.low, own.high, None, None, None)]
    said = []
    for name, (called, rival, gain) in rivals.items():
        rows.append(
            (name, rival.value, rival.low, rival.high, gain.difference, gain.difference_low, gain.difference_high)
        )
        said.append(f"{_verdict(gain)} {called}")
        if rival.note:
            notes.append(f"{called}: {rival.note}")
    headline = f"On held-out rows, the rule is {', and '.join(said)}, assuming {base.assumption}. {own.note}".strip()
    if not own.reliable:
        headline = f"The log cannot say what the rule is worth, so do not rely on it. {own.note}"
    elif constant == policy:
        headline += " No question that it may ask gave a clear gain over this one action."
    table = pl.DataFrame(rows, {"policy": pl.String} | dict.fromkeys(_NUMBERS, pl.Float64), orient="row")
    return LearnedRule(policy, own.value, own.low, own.high, constant, headline, notes, table)


def _verdict(gain: Estimate) -> str:
    if gain.difference_low is None or gain.difference_high is None:
        return "not comparable with"
    if gain.difference_low > 0:
        return "better than"
    return "worse than" if gain.difference_high < 0 else "not clearly different from"


def _span(low: float | None, high: float | None) -> str:
    return "" if low is None or high is None else f"[{number(low)}, {number(high)}]"


def _remarks(task: OffPolicyTask, evidence: Evidence, is_held: Array, has_costs: bool) -> list[str]:
    data = task.data
    net = ", net of costs" if has_costs else ""
    said = [f"The rule was learnt from {(~is_held).sum():,} rows, and valued on the other {is_held.sum():,}{net}."]
    for action, count in zip(data.actions, evidence.barred.sum(axis=0), strict=True):
        if count:
            said.append(f"The action {action!r:.60} has no overlap in {count:,} rows, so the rule avoids it there.")
    if not data.log.propensity:
        context = listing(data.contexts.columns) or "no context"
        said.append(f"Propensities are estimated from {context}, by {task.nuisance.description}.")
        if not data.contexts.width:
            said.append("If anything swayed the logged actions, name it as context, or the values are confounded.")
    return said
