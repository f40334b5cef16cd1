"""A `Log`, read as a history of a problem."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.tables import read_table
from woulda.envs.logs.acting import INTENT, numbered, spare_name
from woulda.envs.logs.log import Log, next_column
from woulda.envs.logs.policy import positions
from woulda.envs.problem import Problem
from woulda.envs.replay.history import UNKNOWN, History
from woulda.errors import WouldaError, listing, suggest
from woulda.scm_core.language.expression import current


def as_log(problem: Problem, source: Any) -> Log:
    """A `Log` as it is, or a table or file whose columns are named as `collect` names them."""
    if isinstance(source, Log):
        return source
    table, roles = read_table(source), problem.roles

    def own(name: str) -> str | None:
        return column_of(problem, table.columns, spare_name(problem, name))

    optional = {role: own(role) for role in ("propensity", "imposed", INTENT)}
    if problem.sequential:
        optional |= {"episode": own("episode"), "terminated": own("terminated"), "step": own("t") or own("step")}
        if optional["episode"] is None:
            raise WouldaError(f"{problem.name!r} is sequential, so its log needs a column named 'episode'. Add one.")
    action = roles.action or own("arm") or "arm"
    context = list(_observed_columns(problem, table.columns).values())
    taken = {action, roles.reward, *roles.observe, *context}
    feedback = [name for name in problem.scm.observed if name not in taken and column_of(problem, table.columns, name)]
    return Log(table, action=action, reward=roles.reward, context=context, feedback=feedback, **optional)


def history_of(problem: Problem, log: Log) -> History:
    """What a log says of a problem: its actions and rewards, the problem's observation, and the log's feedback."""
    table, variables = log.table, problem.scm.system.equations
    limit = problem.horizon or problem.time_limit
    names = table[log.episode].gather(log.starts).to_numpy() if log.episode else np.arange(len(log))
    if limit and log.lengths.max() > limit:
        raise WouldaError(
            f"Episode {names.tolist()[log.lengths.argmax()]!r} has {log.lengths.max()} steps, but those of "
            f"{problem.name!r} have at most {limit}. Give the problem a longer horizon."
        )
    observed = _observed_columns(problem, table.columns, log.context)
    for name in log.feedback:
        if name not in variables:
            raise WouldaError(f"The log's feedback {name!r} is not in the model. {suggest(name, variables)}")
    others = [name for name in (*log.context, *log.feedback) if name in variables and name not in observed.values()]
    read = {name: name for name in others} | observed | {problem.roles.reward: log.reward}
    ends, last = log.ends, {}
    following = {name: columns.find(table.columns, next_column(column)) or "" for name, column in observed.items()}
    if problem.sequential and all(following.values()):
        last = {name: _values(problem, name, table[column][ends]) for name, column in following.items()}
    action, natural, intent = numbered(problem.arms, table[log.action]), log.natural & bool(problem.roles.action), None
    if log.intent:
        intent = numbered(problem.arms, table[log.intent])
        natural &= (action == intent).reshape(len(action), -1).all(axis=1)  # Any other action was imposed.
    seen = {name: _values(problem, name, table[column]) for name, column in read.items()}
    ending = log.ended[ends].astype(int) if log.terminated else np.full(log.episodes, UNKNOWN)
    return History(log.lengths, action, natural, intent, seen, last, ending, names)


def column_of(problem: Problem, names: Sequence[str], name: str) -> str | None:
    """The column that holds `name`, which is never one that is spelled as another of the model's variables."""
    return columns.of_variable(names, name, problem.scm.system.equations)


def _observed_columns(problem: Problem, names: Sequence[str], context: Sequence[str] = ()) -> dict[str, str]:
    """The column of each observed variable. That of `prev(V)` may be `prev_V`, or V if it is said to be `context`."""
    found = {}
    for name in (name for name in problem.roles.observe if name != "t"):
        column = column_of(problem, names, name) or columns.find(
            names, name.replace("prev(", "prev_").removesuffix(")")
        )
        found[name] = column or columns.find(context, current(name)) or ""
        if not found[name]:
            raise WouldaError(
                f"The model's agents observe {name}, but the log has no such column among {listing(names)}. Rename "
                "one, or take the variable out of `observe`."
            )
    return found


def _values(problem: Problem, name: str, column: pl.Series) -> Array:
    """A column in the model's own terms: a file does not tell the label "1" from the number."""
    listed, column = problem.played.network.values.get(name), columns.filled(column)
    if listed is not None and listed.dtype.kind == "U":
        distinct, codes = columns.encode(column)
        found = positions(distinct, pl.Series(listed))
        if found.min() >= 0:
            return np.asarray(listed[found][codes])
    values, shape = columns.to_array(column), problem.played.probe[name].shape[1:]
    if values.shape[1:] != shape:
        raise WouldaError(
            f"Column {column.name!r} must hold arrays of shape {list(shape)}, as {name} does in the model."
        )
    if values.dtype.kind == "U" and problem.played.probe[name].dtype.kind != "U":
        return columns.to_array(columns.numbers(column))
    return values
