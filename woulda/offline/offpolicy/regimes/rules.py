"""A regime on a log: each decision's rule, which may read only that decision's list."""

import contextlib
from collections.abc import Iterator, Mapping
from os import PathLike

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda.envs.arms import joint_actions
from woulda.envs.logs.allowed import LogMask, UniformWithin
from woulda.envs.logs.decisions import own_column
from woulda.envs.logs.log import Log
from woulda.envs.naming import arm_values, numbered
from woulda.envs.observations import STEP
from woulda.envs.policies import (
    NumberedFunction,
    NumberedPolicy,
    Policy,
    PolicyLike,
    Regime,
    Uniform,
    parse_policy,
    policy_for,
    rules_of,
)
from woulda.envs.problem import Problem
from woulda.envs.situations import INTENT, Seen, Situations
from woulda.errors import WouldaError, listing
from woulda.offline.offpolicy.target import NO_INTENT, needs_intent, require_shown


def rules_on(log: Log, given: PolicyLike, problem: Problem | None) -> dict[str, Policy]:
    """The rule of each decision that the regime sets. One that it leaves natural, as the log did, is left out."""
    rules = {}
    for turn, (stage, rule) in enumerate(zip(log.stages, rules_of(given, log.actions).values(), strict=True)):
        if rule is not given and isinstance(rule, int | float | np.integer):
            rule = str(int(rule) if isinstance(rule, bool) else rule)
        is_shared = rule is given and isinstance(given, str | PathLike | Mapping)
        with for_decision(stage.action, " Give each its own rule, as in `X1 = RULE; X2 = RULE`." * is_shared):
            policy = parse_policy(rule, stage.context, intent=stage.intent is not None, clock=False)
            if isinstance(policy, Uniform) and (mask := LogMask.of(stage, problem)):
                policy = UniformWithin(mask)
            if needs_intent(policy) and stage.intent is None:
                raise WouldaError(NO_INTENT)
            if unseen := [name for name in policy.variables if name not in (*stage.context, INTENT)]:
                raise WouldaError(f"The rule reads {listing(unseen)}. Add that to the decision's list.")
            if isinstance(policy, NumberedPolicy) and not policy.natural:
                policy = _ByNumber(log, given, problem, turn)
        if not (policy.natural and stage.natural.all()):
            rules[stage.action] = policy
    return rules


def with_intents(log: Log, given: PolicyLike) -> Log:
    """The log with each natural action as its own intent, where the regime needs that."""
    for stage, rule in zip(log.stages, rules_of(given, log.actions).values(), strict=True):
        with contextlib.suppress(WouldaError):  # `rules_on` says whose fault it is.
            if (
                not stage.intent
                and stage.natural.all()
                and needs_intent(parse_policy(rule, stage.context, intent=True))
            ):
                name = own_column("intent", stage.action)
                intents = {each.action: each.intent for each in log.stages if each.intent} | {stage.action: name}
                log = log.replace(log.table.with_columns(pl.col(stage.action).alias(name)), intent=intents)
    return log


def columns_read(rule: Policy, stage: Log) -> list[str]:
    """The columns that a rule reads, with that of the intent in the place of its name."""
    read = [name for name in rule.variables if name in stage.context]
    return [*read, stage.intent] if rule.reads_intent and stage.intent else read


@contextlib.contextmanager
def for_decision(name: str, remedy: str = "") -> Iterator[None]:
    """Say whose fault it is."""
    try:
        yield
    except WouldaError as error:
        raise WouldaError(f"For the decision {name}: {error}{remedy}") from error.__cause__


class _ByNumber(Policy):
    """One decision's part of a policy that is written in a problem's numbering."""

    def __init__(self, log: Log, given: PolicyLike, problem: Problem | None, turn: int) -> None:
        if problem is None or tuple(problem.roles.decisions) != log.actions or not len(problem.arms):
            raise WouldaError(
                "This form of policy numbers observations and finite actions as a problem with these decisions does. "
                "Pass that problem as the model, or write the rule in the columns' values, such as `always:VALUE`."
            )
        stage = log.stages[turn]
        self._problem = problem
        self._turn = turn
        self._arms = problem.arms.stages[turn]
        self.variables = problem.roles.decisions[stage.action]
        if unseen := [name for name in self.variables if name not in stage.context]:
            raise WouldaError(f"In the problem it sees {listing(unseen)}. Add that to the decision's list.")
        for name in self.variables:
            if (listed := problem.observations.values.get(name)) is not None:
                strange = pl.Series(~np.isin(columns.to_array(columns.filled(log.table[name])), listed))
                columns.refuse_cells(log.table[name], strange, "The problem has no such value. Correct either.")
        self.reads_intent = stage.intent is not None
        self._policy = policy_for(given, problem.arms, problem.observations, intent=self.reads_intent)
        self._name = stage.action

    def probabilities(self, situations: Situations) -> Array:
        problem = self._problem
        rows, _ = situations.shape
        t = np.full(rows, self._turn)
        values = {name: situations.variable(name) for name in self.variables}
        obs = problem.observations.encode({STEP: t, **values}, rows)
        intent = None
        if self.reads_intent:
            intent = joint_actions(
                problem.arms, self._turn, numbered(self._arms, pl.Series(situations.variable(INTENT)))
            )
        seen = Seen(problem.arms, problem.observations, obs, intent, t)
        table = self._policy.probabilities(seen)
        rule = self._policy
        if isinstance(rule, Regime):
            rule = rule.rules[self._name]
            ((_, _, seen),) = seen.by_decision()
        if isinstance(rule, NumberedFunction):
            require_shown(rule, seen, is_assumed=False)
        actions = columns.to_array(arm_values(self._arms))
        taken = np.flatnonzero(table.any(axis=0)).tolist()
        return situations.by_value((table[:, arm], actions[[min(arm, len(actions) - 1)]]) for arm in taken)
