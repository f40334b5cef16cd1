"""Counterfactual policy evaluation: each logged episode is played again in a model, with the luck that it had."""

from typing import Any

import polars as pl

from woulda.envs.logs.acting import INTENT, arm_values
from woulda.envs.logs.log import Log
from woulda.envs.problem import Problem
from woulda.envs.replay.logged import column_of
from woulda.errors import listing
from woulda.offline.offpolicy.estimate import Estimate, Scored
from woulda.offline.offpolicy.trial import Trial
from woulda.offline.replay import replay


def with_model(source: Any, log: Log, policy: Any, discount: float | None) -> tuple[Problem, Log, Any]:
    """The model, and the log and policy as it explains them.

    A natural action is its own intent, and `uniform` covers the model's actions, logged or not.
    """
    problem = Problem.load(source)
    if discount is not None and discount != problem.discount:
        problem = problem.with_parameters(discount=discount)
    if problem.reveals_intent and log.natural.all() and not log.intent and INTENT not in log.table:
        log = log.replace(table=log.table.with_columns(pl.col(log.action).alias(INTENT)), intent=INTENT)
    if policy == "uniform" and len(problem.arms):
        policy = dict.fromkeys(arm_values(problem.arms), 1 / len(problem.arms))
    return problem, log, policy


def counterfactual(trial: Trial, problem: Problem, log: Log, policy: Any, given: Log) -> Estimate:
    """The mean replayed return. Every column that is one of the model's variables counts as evidence.

    `given` is the log before `with_model`, whose copy of the actions is no logged intent.
    """
    named = {problem.roles.action, problem.roles.reward, *log.context, *log.feedback}
    others = [name for name in problem.scm.observed if name not in named]
    used = {log.action, log.reward, *log.context}
    free = [column for column in log.table.columns if column not in used]
    shown = [name for name in others if column_of(problem, free, name)]
    found = replay(problem, log.replace(feedback=[*log.feedback, *shown], intent=given.intent), policy, seed=trial.seed)
    row = trial.compare.point("cf-pe", Scored.mean(found.returns[:, 0]), None, "the model is right")
    if not found.stated and found.history.natural.any():
        row = row.noted("The log does not say how its actions were chosen, so they are taken as natural.")
    unseen = [name for name in others if name not in shown]
    return row.noted(f"The log has no column for the model's {listing(unseen)}, taken as unseen.") if unseen else row
