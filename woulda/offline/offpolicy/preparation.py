"""From a log and a user's words to the question that estimators answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda.envs.logs.allowed import LogMask
from woulda.envs.logs.log import Log
from woulda.envs.policies import Policy, PolicyLike
from woulda.envs.problem import Problem
from woulda.errors import WouldaError, listing
from woulda.offline.estimation import Classifier, Regressor
from woulda.offline.inputs import Bins, actions_to_bin, bin_edges, binned
from woulda.offline.offpolicy import missing
from woulda.offline.offpolicy.condition import Condition, ConditionLike
from woulda.offline.offpolicy.identified import identify
from woulda.offline.offpolicy.question import Question
from woulda.offline.offpolicy.tabulation import Tabulation
from woulda.offline.offpolicy.target import TargetPolicy, reworded
from woulda.offline.offpolicy.task import OffPolicyTask, TargetTable
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.graphs.identification import Formula
from woulda.scm_core.language.parser import quoted


@dataclass(frozen=True)
class Prepared:
    """A question, and how the log was taken for it.

    Attributes:
        question: The policies' tasks.
        log: The rows that are used, with their actions as they were before any were cut into bins.
        context: The columns that are adjusted for.
        edges: Those of the bins.
        formula: The graph's formula, where adjusting is not enough.
        condition: What picks the rows asked about.
        readings: How each column that is used was read.
        notes: What the user should know of all this.
    """

    question: Question
    log: Log
    context: list[str]
    edges: Array | None
    formula: Formula | None
    condition: Condition | None
    readings: dict[str, str]
    notes: list[str]


def prepare(
    log: Log,
    policy: PolicyLike | Policy = "uniform",
    *,
    against: PolicyLike | None = None,
    among: ConditionLike | None = None,
    missing_rewards: missing.MissingRewards | None = None,
    group: str | None = None,
    bins: Bins | None = None,
    graph: Graph | None = None,
    model: Problem | None = None,
    discount: float = 1.0,
    cap: float | None = None,
    reward_range: tuple[float, float] | None = None,
    outcome_model: Regressor | Classifier | None = None,
    propensity_model: Classifier | None = None,
    progress: bool = False,
    seed: int = 0,
    also: Sequence[str] = (),
    apart: Sequence[str] = (),
) -> Prepared:
    """The options are those of `evaluate`. Columns named `also` join the context; those `apart` are used outside it."""
    target, other = _policies(log, policy, against, model)
    log = (other or target).log
    condition = None if among is None else _condition(among, log)
    readers = [each for each in (target, other, condition) if each]
    read = [name for each in readers for name in each.columns]
    needed = [name for each in readers for name in each.columns if name not in each.may_be_missing]
    check_cells(log, needed, group, reward_range)
    missing.require_choice(log, missing_rewards)
    as_read = log

    notes: list[str] = []
    log = _comparable(log, notes)
    if missing_rewards == "drop" and log.table[log.reward].has_nulls():
        log = missing.dropped(log, notes)
    if condition and condition.reads_action and log.propensity and log.table[log.action].n_unique() > 2:
        notes.append("The logged propensities are not used, since the rows asked about need those of every action.")
        log = log.of_kind("imposed" if log.is_trial else None).replace(propensity=None)
    log, context, formula = _adjusted(log, [*read, *also], graph, notes)
    groups = groups_of(log, group)
    coarse, edges = _with_bins(log, bins)
    seen_range = reward_weights = None
    if (reward := log.table[log.reward]).has_nulls():
        if hasattr(outcome_model, "predict_proba"):
            raise WouldaError("Weighted rewards are not classes. Pass a regressor as the outcome_model.")
        causes = graph.ancestors([log.reward]) - {log.reward} if graph and formula else set()
        given = [*context, *apart, *sorted(causes)]
        coarse, reward_weights = missing.weighted(coarse, given, groups, seed, progress, notes)
        seen_range = float(np.nanmin(reward.to_numpy())), float(np.nanmax(reward.to_numpy()))

    data = _tabulated(coarse, context, groups, as_read)
    if edges is not None:
        notes.append(f"An action stands for its range, chosen within as the logger did: {listing(data.actions)}.")
    mask = LogMask.of(log, model)
    task = OffPolicyTask(
        data,
        TargetTable(data, *target.probabilities(data, edges)),
        discount=discount,
        groups=groups,
        cap=cap,
        given_range=reward_range,
        seen_range=seen_range,
        reward_weights=reward_weights,
        seed=seed,
        outcome_model=outcome_model,
        propensity_model=propensity_model,
        progress=progress,
        allowed=mask.by_row(log, data.actions, data.steps.action) if mask else None,
    )
    question = Question(task)
    if other:
        with reworded("against"):
            question = replace(question, against=task.asking(TargetTable(data, *other.probabilities(data, edges))))
    if condition:
        question = _narrowed(question, condition, log)
    used = [name for name in (log.action, log.reward, *context, *apart) if name in as_read.table]
    readings = {name: as_read.reading(name) for name in used}
    return Prepared(question, log, context, edges, formula, condition, readings, notes)


def readings_note(readings: Mapping[str, str]) -> str:
    """A sentence on how some columns were read."""
    alike: dict[str, list[str]] = {}
    for name, reading in readings.items():
        alike.setdefault(reading, []).append(name)
    return f"Columns were read so: {'; '.join(f'{listing(names)} as {how}' for how, names in alike.items())}."


def _policies(
    log: Log, policy: PolicyLike | Policy, against: PolicyLike | None, model: Problem | None
) -> tuple[TargetPolicy, TargetPolicy | None]:
    """The target policy and the other, unless that is the behaviour policy."""
    target = TargetPolicy(policy, log, model)
    if against is None:
        return target, None
    with reworded("against"):
        other = TargetPolicy(against, target.log, model)
    if model is None and target.log.intent != log.intent:
        raise WouldaError("The natural policy made this log. Give the other one as the policy, and leave out against.")
    return target, other if other.log.intent == target.log.intent else None


def _condition(among: ConditionLike, log: Log) -> Condition:
    if log.sequential:
        raise WouldaError("among picks one-step episodes only. Filter the table to the episodes that you ask about.")
    return Condition(among, log)


def check_cells(log: Log, read: list[str], group: str | None, reward_range: tuple[float, float] | None) -> None:
    """Check the columns that are not among the log's roles, before any row is set aside."""
    if group is not None:
        columns.named(log.table, group, "group")
    for name in read:
        if name in log.table:
            column = log.table[name]
            cause = f"An expression reads it. Fill it in, delete the row, or ask `missing({quoted(name)})` first."
            columns.refuse_cells(column, column.is_null(), cause)
            columns.filled(column)
    if reward_range:
        least, most = reward_range
        if least > most:
            raise WouldaError(f"The reward range must have the least first, unlike {reward_range}.")
        reward = log.table[log.reward]
        columns.refuse_cells(reward, ~reward.is_between(least, most), f"That is outside the range {reward_range}.")


def _tabulated(log: Log, context: list[str], groups: Array | None, as_read: Log) -> Tabulation:
    """A cell that is refused is named by its row in the user's table, although some rows may have been set aside."""
    try:
        return Tabulation(log, context, groups)
    except WouldaError:
        for name in context if len(log) < len(as_read) else ():
            if name in as_read.table:
                columns.vet_text(as_read.table[name], missing=True)
        raise


def _narrowed(question: Question, condition: Condition, log: Log) -> Question:
    """The question among the rows in which the condition holds."""
    task = question.task
    rows = condition.holds(log.table)
    if not rows.any():
        raise WouldaError(f"In among: there is no row where {condition}. Write a wider condition.")
    if not condition.reads_action:
        return question.among(rows)
    by_action = condition.by_action(log.table, task.data)
    if (by_action == rows[:, None]).all():
        return question.among(rows)
    if log.propensity:  # There are two actions, so the other has the rest of the probability.
        otherwise = by_action.sum(axis=1) - rows
        return question.among(rows, rows * task.propensity + otherwise * (1 - task.propensity))
    return question.among(rows, (by_action * task.nuisance.row_propensities).sum(axis=1))


def _comparable(log: Log, notes: list[str]) -> Log:
    """A pooled log's experimental episodes alone, since mixing in natural actions would confound them."""
    if not log.imposed or not log.natural.any():
        return log
    experiment = log.experiment()
    if experiment is None:
        return log.replace(propensity=None) if log.propensity and log.table[log.propensity].has_nulls() else log
    notes.append(
        f"Only the {experiment.episodes:,} experimental episodes of {log.episodes:,} are used. The others have natural "
        "actions, which may be confounded; to use all, drop the `imposed` and propensity columns."
    )
    return experiment


def _adjusted(
    log: Log, read: list[str], graph: Graph | None, notes: list[str]
) -> tuple[Log, list[str], Formula | None]:
    """The log, the columns to adjust for, and the graph's formula where adjusting is not enough."""
    context = list(dict.fromkeys([*log.context, *read]))
    found = None if graph is None else identify(graph, log, context)
    if found is None:
        if graph is not None:
            notes.append("The actions were imposed with known propensities, so their hidden causes do not matter.")
        if log.intent and not log.natural.any() and log.intent not in context:
            context.append(log.intent)
        return log, context, None
    if isinstance(found, Formula):
        formula = found
        notes.append(f"By the graph, {formula}.")
    else:
        formula = None
        context = found
        notes.append(f"By the graph, it is enough to adjust for {listing(context) or 'nothing'}.")
    feedback = [name for name in log.feedback if name not in context]
    return log.replace(context=context, feedback=feedback), context, formula


def _with_bins(log: Log, bins: Bins | None) -> tuple[Log, Array | None]:
    if bins is None:
        return log, None
    if log.propensity:
        raise WouldaError("The logged propensities are of single actions, not of bins. Leave them out, or the bins.")
    (action,) = actions_to_bin(log)
    edges = bin_edges(log.table[action], bins)
    return log.replace(table=log.table.with_columns(binned(columns.numbers(log.table[log.action]), edges))), edges


def groups_of(log: Log, group: str | None) -> Array | None:
    """Each episode's group."""
    if group is None:
        return None
    column = columns.named(log.table, group, "group")
    _, codes = columns.encode(column)
    if log.episode is None:
        return codes
    changed = pl.Series(codes != np.repeat(codes[log.starts], log.lengths))
    columns.refuse_cells(column, changed, "Its episode began in another group. Keep each episode in one group.")
    return np.asarray(codes[log.starts])
