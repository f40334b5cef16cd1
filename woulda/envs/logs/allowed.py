"""The role `allowed` of a log: which actions could have been taken in each row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.rows import grouped
from woulda.envs.arms import Arms
from woulda.envs.interface import BaseProblem
from woulda.envs.logs.log import Log, origin
from woulda.envs.masks import Conditions
from woulda.envs.naming import arm_values, column_for, in_column_terms, matches
from woulda.envs.policies import Policy
from woulda.envs.problem import Problem
from woulda.envs.situations import Situations
from woulda.errors import WouldaError, suggest
from woulda.scm_core.language.parser import parse, renamed


def conditions_of(problem: BaseProblem) -> dict[str, str]:
    """The condition of a problem's action, or of each decision that has one, with its constants written out."""
    if not isinstance(problem, Problem) or problem.arms.optional:
        return {}
    found = dict(problem.roles.conditions)
    for target, text in found.items():
        for name in set(parse(text).names).intersection(problem.scm.constants):
            value = np.asarray(problem.scm.constants[name]).tolist()
            found[target] = str(renamed(found[target], {name: "@"})).replace("`@`", f"({value!r})")
    return found


def with_conditions(log: Log, model: Problem | None) -> Log:
    """The log with its model's conditions, unless it has its own."""
    if model is None or any(stage.allowed for stage in log.stages):
        return log
    found = {name: text for name, text in conditions_of(model).items() if columns.find(log.actions, name)}
    return log.replace(allowed=found) if found else log


@dataclass(frozen=True)
class LogMask:
    """The conditions of a log with one action, and the column of each variable that they read."""

    conditions: Conditions
    sources: Mapping[str, str]

    @classmethod
    def of(cls, log: Log, model: Problem | None = None) -> "LogMask | None":
        """That of the log's role or, where an arm sets several targets, of its problem. A model names the actions."""
        problem = model or origin(log)
        if not log.allowed:
            if problem is None or not (problem.masked and problem.arms.optional):
                return None
            conditions = problem.intervened.stages[0].conditions
            read = [name for each in conditions.by_target.values() for name in each.names]
            return cls(conditions, {name: _column(log, name) for name in read if name not in conditions.arms.targets})
        try:
            expr = parse(log.allowed, "allowed")
            sources = {name: _column(log, name) for name in expr.names}
            target = next((name for name in sources if sources[name] == log.action), None)
            if target is None or expr.sites:
                raise WouldaError(f"it must read {log.action} and make no draw, as `{log.action} != 2 or age > 18`.")
            expr = in_column_terms(expr, {name: log.table.schema[column] for name, column in sources.items()})
        except WouldaError as error:
            raise WouldaError(f"In allowed: {error}") from None
        del sources[target]
        values = columns.to_array(columns.encode(log.table[log.action])[0])
        if model and len(model.arms) and target in model.arms.values:
            values = model.arms.values[target]
        return cls(Conditions(Arms.finite({target: values}, optional=False), {target: expr}), sources)

    def holds(self, column: Callable[[str], Array], rows: int) -> Array:
        """Which of its arms are allowed, as `[row, arm]`, given each column's values."""
        return self.conditions.holds({name: column(source) for name, source in self.sources.items()}, rows)

    def by_row(self, log: Log, actions: pl.Series, taken: Array) -> Array:
        """Which of some actions each row allows, as `[row, action]`. It must allow the one that it has `taken`."""
        read = {name: columns.filled(log.table[name]) for name in self.sources.values()}
        first, case = grouped([np.zeros(len(log), int), *(columns.encode(each)[1] for each in read.values())])
        arms = matches(actions, arm_values(self.conditions.arms))
        allowed = self.holds(lambda name: columns.to_array(read[name].gather(first)), len(first))
        allowed = (allowed[:, arms] | (arms < 0))[case]
        ruled_out = pl.Series(~allowed[np.arange(len(log)), taken])
        columns.refuse_cells(log.table[log.action], ruled_out, "`allowed` rules it out there. Correct either.")
        return np.asarray(allowed)


class UniformWithin(Policy):
    """Every action alike that a log's mask allows."""

    def __init__(self, mask: LogMask) -> None:
        self._mask = mask
        self.variables = tuple(mask.sources.values())

    def probabilities(self, situations: Situations) -> Array:
        allowed = self._mask.holds(situations.variable, situations.shape[0])
        shares = allowed / allowed.sum(axis=1, keepdims=True).clip(min=1)
        values = columns.to_array(arm_values(self._mask.conditions.arms))
        return situations.by_value((shares[:, arm], values[[arm]]) for arm in range(len(values)))


def _column(log: Log, name: str) -> str:
    known = [each for each in log.table.columns if each != log.reward and each not in log.feedback]
    if found := column_for(name, known):
        return found
    raise WouldaError(f"nothing called {name!r} is known before acting. {suggest(name, known)} A label goes in quotes.")
