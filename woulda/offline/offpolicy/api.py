"""`evaluate`: from a log and a target policy to every estimate that applies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from typing import Annotated, TypeAlias, Unpack

import numpy as np
import polars as pl
from pydantic import Field

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.files import Schema, validate
from woulda._base.tables import TableLike
from woulda.envs.logs.log import ColumnRoles, Log, spelled_as
from woulda.envs.policies import PolicyLike
from woulda.envs.problem import Problem
from woulda.errors import WouldaError, listing, suggest
from woulda.offline.inputs import Bins, GraphLike, as_graph, bin_edges, binned
from woulda.offline.offpolicy.bounds import bellman, manski
from woulda.offline.offpolicy.estimate import Estimate, finished
from woulda.offline.offpolicy.estimators import (
    counterfactual,
    doubly_robust,
    ipw,
    logged,
    naive,
    per_decision,
    regression,
    snipw,
)
from woulda.offline.offpolicy.evaluation import Evaluation
from woulda.offline.offpolicy.fqe import fitted_q
from woulda.offline.offpolicy.identified import by_formula, identify, logged_variables
from woulda.offline.offpolicy.instruments import balke_pearl, two_stage_least_squares
from woulda.offline.offpolicy.overlap import NEED_POSITIVITY, diagnosed, positivity_violation
from woulda.offline.offpolicy.proximal import proximal
from woulda.offline.offpolicy.sensitivity import sensitivity_bounds
from woulda.offline.offpolicy.tabulation import Tabulation
from woulda.offline.offpolicy.target import TargetPolicy
from woulda.offline.offpolicy.task import OffPolicyTask, TargetTable
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.graphs.identification import Formula

_Estimators: TypeAlias = dict[str, Callable[[OffPolicyTask], Estimate]]

_WEIGHTED: _Estimators = {"naive": naive, "ipw": ipw, "snipw": snipw}
_ONE_STEP = _WEIGHTED | {"regression": regression, "doubly-robust": doubly_robust}
_MANY_STEPS = _WEIGHTED | {"per-decision": per_decision, "fitted-q": fitted_q}
# The headline's choice. A graph, model, proxy or instrument is preferred to estimated propensities, not logged ones.
_BY_KNOWLEDGE = ("identified", "cf-pe", "proximal", "iv-linear")
_BY_WEIGHTS = ("doubly-robust", "per-decision")
_FALLBACKS = ("fitted-q", "snipw", "ipw", "regression")


class _EvaluateOptions(Schema):
    """The numbers that `evaluate` takes."""

    discount: Annotated[float, Field(ge=0, le=1)] | None
    cap: Annotated[float, Field(gt=0)] | None
    reward_range: tuple[float, float] | None
    odds_ratios: list[Annotated[float, Field(ge=1, le=1e9)]]
    seed: Annotated[int, Field(ge=0)]


def evaluate(
    log: Log | TableLike,
    policy: PolicyLike,
    *,
    discount: float | None = None,
    estimators: Sequence[str] | None = None,
    group: str | None = None,
    bins: Bins | None = None,
    cap: float | None = None,
    reward_range: tuple[float, float] | None = None,
    graph: GraphLike | None = None,
    model: Problem | str | PathLike[str] | None = None,
    kind: str | None = None,
    sensitivity: bool | float | Sequence[float] = False,
    instrument: str | None = None,
    proxy: str | None = None,
    seed: int = 0,
    **roles: Unpack[ColumnRoles],
) -> Evaluation:
    """Estimate what a target policy would have earned, and whether that beats the behaviour policy that made the log.

    Dudík, Erhan, Langford and Li (2014), "Doubly Robust Policy Evaluation and Optimization".

    Args:
        log: A `Log`, or a path or table whose columns the `roles` name.
        policy: The target policy in any form, such as "always:VALUE", a column of actions, or an expression over the
            columns. Columns that it reads join the context.
        discount: The worth of a step's reward, as a share of the one before. By default the model's, or else 1.
        estimators: The names of the estimators to use. By default, all that apply.
        group: A column, such as a user, whose rows are not independent. It clusters the intervals and the folds.
        bins: Cuts a many-valued action into this many ranges, or at these edges.
        cap: The largest importance weight allowed.
        reward_range: The least and the most that a step can pay, for the bounds. By default, as logged.
        graph: A causal graph, its text, a file or a model. It chooses the adjustment set or another formula, and an
            effect that it does not identify is refused.
        model: A problem, or its name or file, in which to replay the log for counterfactual policy evaluation.
        kind: Says that the logged actions were "natural" or "imposed", as for `replay`.
        sensitivity: Adds bounds under hidden confounding: at these odds ratios, or if True, at a range of them and at
            the one that would undo the conclusion.
        instrument: A column that sways the action, and has no other path to the reward.
        proxy: A column with a second reading of the hidden state that the context reads.
        seed: Decides the folds, the resamples and the replays.
        **roles: The columns of the `action`, `reward`, `context`, `propensity` and so on, as for `Log`.

    Returns:
        Every estimate with its interval, and a headline.

    Examples:
        >>> rows = {"arm": list("ababa"), "reward": [1, 0, 0, 1, 1], "prob": [0.5, 0.5, 0.25, 0.75, 0.8]}
        >>> found = evaluate(rows, "always:a", action="arm", reward="reward", propensity="prob")["ipw"]
        >>> found.value, round(found.ess, 2), found.reliable
        (0.65, 2.44, False)
    """
    odds_ratios = [] if isinstance(sensitivity, bool | None) else np.ravel(sensitivity).tolist()
    numbers = {"discount": discount, "cap": cap, "reward_range": reward_range, "odds_ratios": odds_ratios, "seed": seed}
    options = validate(_EvaluateOptions, numbers, "evaluate")
    log = Log.of(log, **roles).of_kind(kind)
    if graph is not None:
        graph = as_graph(graph)
        log = spelled_as(log, logged_variables(graph, log), "graph")
    discount = 1.0 if options.discount is None else options.discount
    if model is not None:
        model = _load_model(model, options.discount)
        discount = model.discount

    logged_intent = log.intent
    target = TargetPolicy(policy, log, model)
    log = target.log
    _check_cells(log, target, options.reward_range, group=group, instrument=instrument, proxy=proxy)
    notes: list[str] = []
    log = _comparable(log, notes)
    log, context, formula = _adjusted(log, target, graph, notes)
    coarse, edges = _with_bins(log, bins)
    data = Tabulation(coarse, context)
    if edges is not None:
        notes.append(f"An action stands for its range, chosen within as the logger did: {listing(data.actions)}.")
    probabilities, unlogged = target.probabilities(data, edges)
    task = OffPolicyTask(
        data,
        TargetTable(data, probabilities),
        discount=discount,
        groups=_groups(log, group),
        cap=options.cap,
        given_range=options.reward_range,
        seed=options.seed,
    )

    usual = dict(_MANY_STEPS if data.sequential else _ONE_STEP)
    if formula and graph:
        usual = {"naive": naive, "identified": partial(by_formula, graph=graph, formula=formula)}
    usual |= _by_other_columns(log, context, instrument, proxy)
    if model is not None:
        encoded = data.encoded
        if edges is not None:
            del encoded[log.action]  # The model takes the actions themselves, not their bins.
        usual["cf-pe"] = lambda task: counterfactual(task, model, log, policy, logged_intent, encoded)
    violation = positivity_violation(task, unlogged)
    rows = _estimates(task, usual, estimators, violation)
    if (odds_ratios or sensitivity is True) and not violation:
        rows += [diagnosed(task, row) for row in sensitivity_bounds(task, options.odds_ratios)]
    preferred = (*_BY_WEIGHTS, *_BY_KNOWLEDGE) if log.is_trial else (*_BY_KNOWLEDGE, *_BY_WEIGHTS)
    return Evaluation([finished(row) for row in rows], (*preferred, *_FALLBACKS), notes + _remarks(task))


def _load_model(source: Problem | str | PathLike[str], discount: float | None) -> Problem:
    problem = Problem.load(source)
    if discount is not None and discount != problem.discount:
        return problem.with_parameters(discount=discount)
    return problem


def _check_cells(log: Log, target: TargetPolicy, reward_range: tuple[float, float] | None, **roles: str | None) -> None:
    """Check the columns that are not among the log's roles, before any row is set aside."""
    for role, name in roles.items():
        if name is not None:
            columns.named(log.table, name, role)
    for name in target.columns:
        if name in log.table:
            columns.filled(log.table[name])
    if reward_range:
        least, most = reward_range
        if least > most:
            raise WouldaError(f"The reward range must have the least first, unlike {reward_range}.")
        reward = log.table[log.reward]
        columns.refuse_cells(reward, ~reward.is_between(least, most), f"That is outside the range {reward_range}.")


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
    log: Log, target: TargetPolicy, graph: Graph | None, notes: list[str]
) -> tuple[Log, list[str], Formula | None]:
    """The log, the columns to adjust for, and the graph's formula where adjusting is not enough."""
    context = list(dict.fromkeys([*log.context, *target.columns]))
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
    edges = bin_edges(log.table[log.action], bins)
    return log.replace(table=log.table.with_columns(binned(columns.numbers(log.table[log.action]), edges))), edges


def _groups(log: Log, group: str | None) -> Array | None:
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


def _by_other_columns(log: Log, context: Sequence[str], instrument: str | None, proxy: str | None) -> _Estimators:
    def apart(name: str, role: str) -> pl.Series:
        column = columns.named(log.table, name, role)
        if column.name in (log.action, log.reward, *context):
            raise WouldaError(f"The {role} {name!r} is also the action, reward or context. Name another column.")
        return column

    found: _Estimators = {}
    if instrument is not None:
        if log.sequential:
            raise WouldaError("An instrument works on one-step episodes only. Use sensitivity, or a proxy.")
        column = apart(instrument, "instrument")
        action = log.table[log.action]
        found["iv-linear"] = partial(two_stage_least_squares, instrument=column, action_before_bins=action)
        found["balke-pearl"] = partial(balke_pearl, instrument=column)
    if proxy is not None:
        found["proximal"] = partial(proximal, proxy=apart(proxy, "proxy"))
    return found


def _estimates(task: OffPolicyTask, usual: _Estimators, names: Sequence[str] | None, violation: str) -> list[Estimate]:
    """The named rows. By default they are the usual ones, and the bounds too unless logged propensities suffice."""
    bounds: _Estimators = {"manski": manski}
    if task.data.sequential:
        bounds["bellman"] = bellman
    if names is None:
        names = list(usual) if task.data.log.is_trial and not violation else [*usual, *bounds]
    elif isinstance(names, str):
        names = [names]
    known = {"logged": logged, **usual, **bounds}
    rows = []
    for name in dict.fromkeys(["logged", *names]):
        if name not in known:
            raise WouldaError(f"There is no estimator {name!r} for this log. {suggest(name, known)}")
        if violation and name in NEED_POSITIVITY:
            rows.append(Estimate(name, assumption="none", note=violation))
        else:
            rows.append(diagnosed(task, known[name](task)))
    return rows


def _remarks(task: OffPolicyTask) -> list[str]:
    """What the reader should know about how the log was taken."""
    data = task.data
    log = data.log
    context = f"the context {listing(data.contexts.columns)}" if data.contexts.width else "no context"
    said = [f"The log has {len(log):,} rows, {len(data.actions):,} actions and {context}."]
    if not log.propensity:
        said.append(f"Propensities are estimated, by {task.nuisance.description}.")
        if not data.contexts.width:
            said.append("If anything swayed the logged actions, name it as context, or the estimates are confounded.")
    if data.sequential and not log.terminated:
        said.append("No column says which episodes ended, so all did. If some were only cut off, name `terminated`.")
    if data.has_cut_offs:
        count = len(data.episodes.cut_off)
        said.append(f"{count:,} episodes were cut off. Weighting values the logged steps; fitted-q goes on.")
    return said
