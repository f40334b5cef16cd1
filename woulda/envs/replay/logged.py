"""A `Log`, read as a history of a problem."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from woulda.arrays import Array
from woulda.envs.logs import columns
from woulda.envs.logs.acting import INTENT, numbered
from woulda.envs.logs.log import Log, next_column
from woulda.envs.logs.policy import positions
from woulda.envs.logs.tables import read_table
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
        while name in problem.scm.system.equations:
            name += "_"
        return columns.find(table.columns, name)

    optional = {role: own(role) for role in ("propensity", "imposed", INTENT)}
    if problem.sequential:
        optional |= {"episode": own("episode"), "terminated": own("terminated"), "step": own("t") or own("step")}
        if optional["episode"] is None:
            raise WouldaError(f"{problem.name!r} is sequential, so its log needs a column named 'episode'. Add one.")
    action = roles.action or own("arm") or "arm"
    context = [_column_of(name, table.columns) for name in roles.observe if name != "t"]
    taken = {action, roles.reward, *roles.observe, *context}
    feedback = [name for name in problem.scm.observed if name not in taken and columns.find(table.columns, name)]
    return Log(table, action=action, reward=roles.reward, context=context, feedback=feedback, **optional)  # type: ignore[arg-type]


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
    offered = [
        name for name in table.columns if name in log.context or name not in variables or name in problem.roles.observe
    ]
    observed = {name: _column_of(name, offered) for name in problem.roles.observe if name != "t"}
    for name in log.feedback:
        if name not in variables:
            raise WouldaError(f"The log's feedback {name!r} is not in the model. {suggest(name, variables)}")
    others = [name for name in (*log.context, *log.feedback) if name in variables and name not in observed.values()]
    read = {name: name for name in others} | observed | {problem.roles.reward: log.reward}
    ends = log.starts + log.lengths - 1
    following = {name: columns.find(table.columns, next_column(column)) for name, column in observed.items()}
    shown = problem.sequential and all(following.values())
    return History(
        log.lengths,
        numbered(problem.arms, table[log.action]),
        log.natural & (problem.roles.action is not None),
        numbered(problem.arms, table[log.intent]) if log.intent else None,
        {name: _values(problem, name, columns.filled(table[column])) for name, column in read.items()},
        {
            name: _values(problem, name, columns.filled(table[column][ends]))
            for name, column in following.items()
            if shown
        },
        log.ended[ends].astype(int) if log.terminated else np.full(log.episodes, UNKNOWN),
        names,
    )


def _column_of(name: str, known: Iterable[str]) -> str:
    """The column of an observed variable. That of `prev(V)` may also be called `prev_V`, or V."""
    known, spellings = list(known), [name, f"prev_{current(name)}", current(name)] if name != current(name) else [name]
    for spelling in spellings:
        if column := columns.find(known, spelling):
            return column
    raise WouldaError(
        f"The model's agents observe {name}, but the log has no such column among {listing(known)}. Rename one, or "
        "take the variable out of `observe`."
    )


def _values(problem: Problem, name: str, column: Any) -> Array:
    """A column in the model's own terms: a file does not tell the label "1" from the number."""
    listed = problem.played.network.values.get(name)
    if listed is not None and listed.dtype.kind == "U":
        distinct, codes = columns.encode(column)
        found = positions(distinct, type(column)(listed))
        if found.min() >= 0:
            return np.asarray(listed[found][codes])
    values, shape = columns.to_array(column), problem.played.probe[name].shape[1:]
    if values.shape[1:] != shape:
        raise WouldaError(
            f"Column {column.name!r} must hold arrays of shape {list(shape)}, as {name} does in the model."
        )
    if listed is None and values.dtype.kind == "U" != problem.played.probe[name].dtype.kind:
        return columns.to_array(columns.numbers(column))
    return values
