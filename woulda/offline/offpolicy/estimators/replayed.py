"""Counterfactual policy evaluation: each logged episode is played again in a model, with the luck that it had."""

from collections.abc import Mapping
from os import PathLike

from woulda.envs.logs.histories import Encoded, column_of, history_of, unstated_parts
from woulda.envs.logs.log import Log
from woulda.envs.policies import PolicyLike
from woulda.envs.problem import Problem
from woulda.errors import listing
from woulda.offline.offpolicy.estimate import Estimate, Scored
from woulda.offline.offpolicy.trial import Trial
from woulda.offline.replay import replay_history


def load_model(source: Problem | str | PathLike[str], discount: float | None) -> Problem:
    """The model, with any discount that was asked for."""
    problem = Problem.load(source)
    if discount is not None and discount != problem.discount:
        return problem.with_parameters(discount=discount)
    return problem


def counterfactual(
    trial: Trial, problem: Problem, log: Log, policy: PolicyLike, intent: str | None, encoded: Mapping[str, Encoded]
) -> Estimate:
    """The mean replayed return. Every column that is one of the model's variables counts as evidence.

    `intent` is the column of the intent as it was logged, which a copy of the natural actions is not.
    """
    named = {problem.roles.action, problem.roles.reward, *log.context, *log.feedback}
    others = [name for name in problem.scm.observed if name not in named]
    used = {log.action, log.reward, *log.context}
    free = [column for column in log.table.columns if column not in used]
    shown = [name for name in others if column_of(problem, free, name)]
    log = log.replace(feedback=[*log.feedback, *shown], intent=intent)
    history = history_of(problem, log, encoded)
    found = replay_history(problem, history, unstated_parts(log, history), policy, seed=trial.seed)
    row = trial.compare.point("cf-pe", Scored.mean(found.returns[:, 0]), None, "the model is right")
    if not found.stated and found.history.natural.any():
        row = row.noted("The log does not say how its actions were chosen, so they are taken as natural.")
    unseen = [name for name in others if name not in shown]
    return row.noted(f"The log has no column for the model's {listing(unseen)}, taken as unseen.") if unseen else row
