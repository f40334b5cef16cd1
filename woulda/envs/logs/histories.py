"""A `Log`, read as a history of a problem."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.tables import read_as_written
from woulda.envs.logs.collect import spare_name
from woulda.envs.logs.log import Log, TableLike, episodes_of
from woulda.envs.naming import arm_values, column_for, matches, next_column, numbered
from woulda.envs.problem import Problem
from woulda.envs.replay.history import UNKNOWN, History, Variables
from woulda.envs.situations import INTENT
from woulda.errors import WouldaError, listing, suggest
from woulda.scm_core.language.expression import current
from woulda.scm_core.language.labels import is_text, positions

Encoded: TypeAlias = tuple[pl.Series, Array]
"""A column as a legend of values, and each row's position in it."""


def as_log(problem: Problem, source: Log | TableLike) -> Log:
    """A `Log` as it is, or a table or file whose columns are named as `collect` names them."""
    if isinstance(source, Log):
        return source
    table = read_as_written(source)

    def own(name: str) -> str | None:
        return column_of(problem, table.columns, spare_name(problem, name))

    optional: dict[str, Any] = {role: own(role) for role in ("propensity", "imposed", INTENT)}
    if problem.sequential:
        optional |= {"episode": own("episode"), "terminated": own("terminated"), "step": own("t") or own("step")}
        if optional["episode"] is None:
            raise WouldaError(f"{problem.name!r} is sequential, so its log needs a column named 'episode'. Add one.")
    action = problem.roles.action or own("arm") or "arm"
    context = list(observed_columns(problem, table.columns).values())
    taken = {action, problem.reward, *problem.roles.observe, *context}
    feedback = [name for name in problem.scm.observed if name not in taken and column_of(problem, table.columns, name)]
    return Log(table, action=action, reward=problem.reward, context=context, feedback=feedback, **optional)


def history_of(problem: Problem, log: Log, encoded: Mapping[str, Encoded] | None = None) -> History:
    """What a log says of a problem: its actions and rewards, the problem's observation, and the log's feedback.

    `encoded` holds the columns that the caller has coded already, of which only the legends are then read.
    """
    table = log.table
    encoded = encoded or {}
    names = table[log.episode].gather(log.starts).to_numpy() if log.episode else np.arange(len(log))
    limit = problem.horizon or problem.time_limit
    if limit and log.lengths.max() > limit:
        raise WouldaError(
            f"Episode {names.tolist()[log.lengths.argmax()]!r} has {log.lengths.max()} steps, but those of "
            f"{problem.name!r} have at most {limit}. Give the problem a longer horizon."
        )
    observed = observed_columns(problem, table.columns, log.context)
    evidence = _other_evidence(problem, log, observed) | observed | {problem.reward: log.reward}

    action = _actions(problem, table[log.action], encoded.get(log.action))
    intent = _actions(problem, table[log.intent], encoded.get(log.intent)) if log.intent else None
    natural = log.natural & bool(problem.roles.action)
    if intent is not None:
        natural &= (action == intent).reshape(len(action), -1).all(axis=1)  # Any other action was imposed.
    episodes = replace(episodes_of(log, intent=intent, action=action), natural=natural, propensity=None)

    last = Variables({})
    following = {name: columns.find(table.columns, next_column(column)) or "" for name, column in observed.items()}
    if problem.sequential and all(following.values()):
        for name, column in following.items():
            last |= _variable(problem, name, table[column][episodes.ends], None)
    seen = Variables({})
    for name, column in evidence.items():
        seen |= _variable(problem, name, table[column], encoded.get(column))
    ending = log.ended[episodes.ends].astype(int) if log.terminated else np.full(episodes.count, UNKNOWN)
    return History(episodes, seen, last, problem.roles.observe, ending, names)


def _actions(problem: Problem, logged: pl.Series, encoded: Encoded | None) -> Array:
    """As the simulator takes them. If a fit cut the action into ranges, a number stands for the arm in its range."""
    edges = problem.arms.edges
    if edges is None:
        return numbered(problem.arms, logged, encoded)
    amounts = columns.floats(columns.numbers(logged))
    ranges, wanted = (np.searchsorted(edges[1:-1], each, "right") for each in (arm_values(problem.arms), amounts))
    arm = np.where((edges[0] <= amounts) & (amounts <= edges[-1]), positions(ranges, wanted), -1)
    remedy = f"The model has rows only in bins from {edges[0]:g} to {edges[-1]:g}. Leave it out, or fit it too."
    columns.refuse_cells(logged, pl.Series(arm < 0), remedy)
    return arm.astype(np.int32)


def unstated_parts(log: Log, history: History) -> list[Array]:
    """The episodes that do not say how their actions were chosen, for each of the logs that were pooled."""
    if log.intent or log.stated.all():
        return []
    episodes = np.flatnonzero(~np.logical_and.reduceat(log.stated, history.starts))
    domains = history.episodes.domain[history.starts[episodes]]
    return [episodes[domains == domain] for domain in np.unique(domains)]


def column_of(problem: Problem, names: Sequence[str], name: str) -> str | None:
    """The column that holds `name`, which is never one that is spelled as another of the model's variables."""
    return column_for(name, names, problem.scm.system.equations)


def observed_columns(problem: Problem, names: Sequence[str], context: Sequence[str] = ()) -> dict[str, str]:
    """The column of each observed variable but `t`. That of `prev(V)` may be V, if it is said to be `context`."""
    found = {}
    for name in problem.roles.observe:
        if name == "t":
            continue
        column = column_of(problem, names, name) or columns.find(context, current(name))
        if not column:
            raise WouldaError(
                f"The model's agents observe {name}, but the log has no such column among {listing(names)}. Rename "
                "one, or take the variable out of `observe`."
            )
        found[name] = column
    return found


def _other_evidence(problem: Problem, log: Log, observed: Mapping[str, str]) -> dict[str, str]:
    """The variables of the model that the log has as context or feedback, each in the column of its own name."""
    variables = problem.scm.system.equations
    for name in log.feedback:
        if name not in variables:
            raise WouldaError(f"The log's feedback {name!r} is not in the model. {suggest(name, variables)}")
    return {name: name for name in (*log.context, *log.feedback) if name in variables and name not in observed.values()}


def _variable(problem: Problem, name: str, column: pl.Series, encoded: Encoded | None) -> Variables:
    """A column in the model's own terms: a file does not tell the label "1" from the number."""
    column = columns.filled(column)
    listed = problem.finite_values.get(name)
    example = problem.intervened.probe[name]
    if listed is not None and is_text(listed):
        legend, codes = encoded or columns.encode(column)
        found = matches(legend, pl.Series(listed))
        if found.min() >= 0:
            return Variables({name: found[codes]}, {name: listed})
    elif listed is not None and encoded and column.dtype.is_numeric():
        legend, codes = encoded
        if legend.dtype == column.dtype:
            return Variables({name: codes}, {name: columns.to_array(legend)})
    values = columns.to_array(column)
    if values.shape[1:] != example.shape[1:]:
        raise WouldaError(
            f"Column {column.name!r} must hold arrays of shape {list(example.shape[1:])}, as {name} does in the model."
        )
    if is_text(values) and not is_text(example):
        values = columns.to_array(columns.numbers(column))
    return Variables({name: values})
