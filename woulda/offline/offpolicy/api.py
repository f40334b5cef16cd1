"""`evaluate`: from a log and a target policy to every estimate that applies."""

from __future__ import annotations

from collections.abc import Sequence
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
from woulda.envs.logs.allowed import with_conditions
from woulda.envs.logs.log import Log, LogKeywords, spelled_as
from woulda.envs.policies import PolicyLike
from woulda.envs.problem import Problem
from woulda.errors import WouldaError, listing, suggest
from woulda.offline.estimation import Classifier, Regressor
from woulda.offline.inputs import Bins, GraphLike, as_graph
from woulda.offline.offpolicy import neural
from woulda.offline.offpolicy.bounds import bellman, manski
from woulda.offline.offpolicy.condition import ConditionLike
from woulda.offline.offpolicy.diagnostics import Diagnostics
from woulda.offline.offpolicy.estimate import Estimate, finished
from woulda.offline.offpolicy.estimators import (
    counterfactual,
    doubly_robust,
    ipw,
    logged,
    matching,
    naive,
    per_decision,
    regression,
    snipw,
    stratification,
)
from woulda.offline.offpolicy.evaluation import Evaluation, name_of, preferred
from woulda.offline.offpolicy.fqe import fitted_q
from woulda.offline.offpolicy.identified import by_formula, logged_variables
from woulda.offline.offpolicy.instruments import balke_pearl, two_stage_least_squares
from woulda.offline.offpolicy.missing import MissingRewards
from woulda.offline.offpolicy.nuisance import LearnedModels
from woulda.offline.offpolicy.overlap import NEED_POSITIVITY, require_allowed
from woulda.offline.offpolicy.preparation import Prepared, prepare, readings_note
from woulda.offline.offpolicy.proximal import proximal
from woulda.offline.offpolicy.question import Estimator, Question
from woulda.offline.offpolicy.regimes.api import RegimeOptions, evaluate_regime
from woulda.offline.offpolicy.sensitivity import sensitivity_bounds
from woulda.offline.offpolicy.target import reworded
from woulda.offline.offpolicy.task import OffPolicyTask

_Estimators: TypeAlias = dict[str, Estimator]

_WEIGHTED: _Estimators = {"naive": naive, "ipw": ipw, "snipw": snipw}
_ONE_STEP = _WEIGHTED | {"regression": regression, "doubly-robust": doubly_robust}
_MANY_STEPS = _WEIGHTED | {"per-decision": per_decision, "fitted-q": fitted_q}
_BY_SCORE: _Estimators = {"matching": matching, "stratification": stratification}
_NEURAL: _Estimators = {"dragonnet": neural.dragonnet, "cevae": neural.cevae}
_NEED_EVERY_REWARD = ("cf-pe", "balke-pearl", "bellman")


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
    against: PolicyLike | None = None,
    among: ConditionLike | None = None,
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
    missing_rewards: MissingRewards | None = None,
    outcome_model: Regressor | Classifier | None = None,
    propensity_model: Classifier | None = None,
    progress: bool = True,
    seed: int = 0,
    **roles: Unpack[LogKeywords],
) -> Evaluation:
    """Estimate what a target policy would have earned, and whether that beats the logged policy or another.

    Dudík, Erhan, Langford and Li (2014), "Doubly Robust Policy Evaluation and Optimization".

    Args:
        log: A `Log`, or a path or table whose columns the `roles` name.
        policy: The target policy in any form, such as "always:VALUE", a column of actions, or an expression over the
            columns. Columns that it reads join the context. With `decisions`, it is a regime such as
            "X1 = S1; X2 = S2", whose rules read their own decisions' lists.
        against: The policy to compare it with, in any of those forms. By default, the behaviour policy that made the
            log. "always:1" against "always:0" is the average treatment effect.
        among: A condition on the action and the columns known before it, which picks the rows to ask about. With
            "ACTION == 1", that effect is the one on the treated.
        discount: The worth of a step's reward, as a share of the one before. By default the model's, or else 1.
        estimators: The names of the estimators to use. By default, all that apply but the networks "dragonnet" and
            "cevae". Those are shown beside "doubly-robust", and never make the headline.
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
        missing_rewards: Needed if any are: "drop" their episodes, or "weight" the other rewards to stand for them.
        outcome_model: A scikit-learn estimator of each action's reward, in place of the default learners.
        propensity_model: A scikit-learn classifier of the actions, likewise.
        progress: Show a progress bar once a fit has proved slow.
        seed: Decides the folds, the resamples and the replays.
        **roles: The columns of the `action` and `context` or the `decisions`, the `reward` and so on, those that are
            `categorical`, and a file's `encoding` or `sheet`, as for `Log`.

    Returns:
        Every estimate with its interval, and a headline.

    Examples:
        >>> rows = {"arm": list("ababa"), "reward": [1, 0, 0, 1, 1], "prob": [0.5, 0.5, 0.25, 0.75, 0.8]}
        >>> found = evaluate(rows, "always:a", action="arm", reward="reward", propensity="prob")["ipw"]
        >>> found.value, round(found.ess, 2), found.reliable
        (0.65, 2.44, False)
        >>> rows = {"drug": [0, 1] * 100, "cured": [0, 1, 0, 1, 1, 1, 0, 0] * 25}
        >>> found = evaluate(rows, "always:1", against="always:0", among="drug == 1", action="drug", reward="cured")
        >>> [round(each, 1) for each in (found.best.difference_low, found.best.difference, found.best.difference_high)]
        [0.4, 0.5, 0.6]
    """
    odds_ratios = [] if isinstance(sensitivity, bool | None) else np.ravel(sensitivity).tolist()
    numbers = {"discount": discount, "cap": cap, "reward_range": reward_range, "odds_ratios": odds_ratios, "seed": seed}
    options = validate(_EvaluateOptions, numbers, "evaluate")
    log = Log.of(log, **roles).of_kind(kind)
    graph = None if graph is None else as_graph(graph)
    estimators = [estimators] if isinstance(estimators, str) else estimators
    neural.require_one_step(estimators or (), log)
    if log.decisions:
        others = {"discount": discount not in (None, 1), "sensitivity": sensitivity is True or odds_ratios}
        for option, given in (others | {"instrument": instrument, "proxy": proxy}).items():
            if given:
                raise WouldaError(f"{option} does not apply to a log of several decisions. Leave it out.")
        problem = None if model is None else Problem.load(model)
        log = with_conditions(log, problem)
        learning = outcome_model, propensity_model, progress, options.seed
        how = RegimeOptions(group, bins, options.cap, options.reward_range, graph, problem, missing_rewards, *learning)
        return evaluate_regime(log, policy, against, among, estimators, how)
    if graph is not None:
        log = spelled_as(log, logged_variables(graph, log), "graph")
    discount = 1.0 if options.discount is None else options.discount
    if model is not None:
        model = _load_model(model, options.discount)
        discount = model.discount
        log = with_conditions(log, model) if bins is None else log

    apart = {role: name for role, name in {"instrument": instrument, "proxy": proxy}.items() if name is not None}
    prepared = prepare(
        log,
        policy,
        against=against,
        among=among,
        missing_rewards=missing_rewards,
        group=group,
        bins=bins,
        graph=graph,
        model=model,
        discount=discount,
        cap=options.cap,
        reward_range=options.reward_range,
        outcome_model=outcome_model,
        propensity_model=propensity_model,
        progress=progress,
        seed=options.seed,
        apart=[columns.named(log.table, name, role).name for role, name in apart.items()],
    )
    question = prepared.question
    data = question.task.data
    require_allowed(question.task)
    if question.against:
        with reworded("against"):
            require_allowed(question.against)

    usual = dict(_MANY_STEPS if data.sequential else _ONE_STEP)
    optional = {} if data.sequential else _BY_SCORE | _NEURAL
    if isinstance(question.task.nuisance, LearnedModels) and not (data.log.propensity or data.sequential):
        usual |= _BY_SCORE  # In cells, they come to the regression.
    if prepared.formula and graph:
        usual = {"naive": naive, "identified": partial(by_formula, graph=graph, formula=prepared.formula)}
        optional = {}
    usual |= _by_other_columns(prepared.log, prepared.context, instrument, proxy)
    if model is not None:
        usual["cf-pe"] = partial(_replayed, prepared, model, [policy, against], log.intent)
    rows = _estimates(question, usual, optional, estimators)
    if (odds_ratios or sensitivity is True) and not question.violation:
        rows += sensitivity_bounds(question, options.odds_ratios)
    return Evaluation(
        [finished(row) for row in rows],
        preferred(rows, data.log.is_trial, bool(question.failed_checks)),
        prepared.notes + _remarks(prepared),
        against=None if question.against is None else name_of(against),
        among=None if prepared.condition is None else str(prepared.condition),
        failed_checks=question.failed_checks,
        readings=prepared.readings,
        _diagnostics=Diagnostics(question),
        _is_confounded=bool(prepared.formula) or not (data.log.propensity or (model is None and not apart)),
    )


def _load_model(source: Problem | str | PathLike[str], discount: float | None) -> Problem:
    problem = Problem.load(source)
    if discount is not None and discount != problem.discount:
        return problem.with_parameters(discount=discount)
    return problem


def _replayed(
    prepared: Prepared, model: Problem, policies: list[PolicyLike | None], intent: str | None, task: OffPolicyTask
) -> Estimate:
    policy = policies[task is not prepared.question.task]
    assert policy is not None
    encoded = task.data.encoded
    if prepared.edges is not None:
        del encoded[prepared.log.action]  # The model takes the actions themselves, not their bins.

    def valued(returns: Array) -> Estimate:
        return task.compare.point("cf-pe", task.mean(returns), None, "")

    return counterfactual(valued, model, prepared.log, policy, intent, encoded, task.seed)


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


def _estimates(
    question: Question, usual: _Estimators, optional: _Estimators, names: Sequence[str] | None
) -> list[Estimate]:
    """The named rows. By default they are the usual ones, and the bounds too unless logged propensities suffice."""
    task = question.task
    bounds: _Estimators = {"manski": partial(manski, common=question.common)}
    if task.data.sequential:
        bounds["bellman"] = bellman
    if names is None:
        names = list(usual) if task.data.log.is_trial and not question.failed_checks else [*usual, *bounds]
    if networks := [name for name in names if name in _NEURAL and name in optional]:
        for name in networks:
            neural.require_trainable(task, name)
        names = [*names, "doubly-robust"]
    if question.failed_checks:
        names = [*names, "manski"]
    known = usual | optional | bounds
    for name in names:
        if name not in known and name != "logged":
            raise WouldaError(f"There is no estimator {name!r} for this log. {suggest(name, known)}")
    rows = {"logged": logged(task)}
    for name in names:
        if name in rows:
            continue
        if question.violation and name in NEED_POSITIVITY:
            rows[name] = Estimate(name, assumption="none", note=question.violation)
        elif task.reward_weights is not None and name in _NEED_EVERY_REWARD:
            rows[name] = Estimate(name, assumption="none", note="It needs every reward as it was, not weighted ones.")
        else:
            rows[name] = question.answer(known[name])
    return list(rows.values())


def _remarks(prepared: Prepared) -> list[str]:
    """What the reader should know about how the log was taken."""
    task = prepared.question.task
    data = task.data
    log = data.log
    context = f"the context {listing(data.contexts.columns)}" if data.contexts.width else "no context"
    said = [f"The log has {len(log):,} rows, {len(data.actions):,} actions and {context}."]
    if task.among is not None:
        said.append(f"Every value is that of the {task.among.sum():,} rows where {prepared.condition}.")
    said.append(readings_note(prepared.readings))
    if not log.propensity:
        if any(column.has_nulls() for column in data.contexts):
            said.append("A missing cell of the context is one more value, which is right if the logger lacked it too.")
        said.append(f"Propensities are estimated, by {task.nuisance.description}.")
        if not data.contexts.width:
            said.append("If anything swayed the logged actions, name it as context, or the estimates are confounded.")
    if data.sequential and not log.terminated:
        said.append("No column says which episodes ended, so all did. If some were only cut off, name `terminated`.")
    if data.has_cut_offs:
        count = len(data.episodes.cut_off)
        said.append(f"{count:,} episodes were cut off. Weighting values the logged steps; fitted-q goes on.")
    return said
