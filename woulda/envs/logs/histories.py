"""A `Log`, read as a history of a problem."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.tables import read_as_written
from woulda.envs.arms import Arms, action_values
from woulda.envs.interface import BaseProblem
from woulda.envs.logs.collect import spare_name
from woulda.envs.logs.decisions import OWN_ROLES, own_column
from woulda.envs.logs.log import Log, TableLike, episodes_of
from woulda.envs.naming import arm_values, column_for, matches, next_column, numbered
from woulda.envs.observations import STEP
from woulda.envs.problem import Problem
from woulda.envs.replay.history import UNKNOWN, Choice, History, Variables
from woulda.envs.situations import INTENT
from woulda.errors import WouldaError, listing, suggest
from woulda.scm_core.language.expression import current
from woulda.scm_core.language.labels import is_text, positions

Encoded: TypeAlias = tuple[pl.Series, Array]
"""A column as a legend of values, and each row's position in it."""


class Unstated(NamedTuple):
    """Some episodes that do not say how their actions were chosen, and the numbers of the decisions that do not."""

    episodes: Array
    decisions: tuple[int, ...]


def as_log(problem: BaseProblem, source: Log | TableLike) -> Log:
    """A `Log` as it is, or a table or file whose columns are named as `collect` names them."""
    if isinstance(source, Log):
        return source
    table = read_as_written(source)

    def own(name: str) -> str | None:
        return column_of(problem, table.columns, spare_name(problem, name))

    optional: dict[str, Any] = {role: own(role) for role in ("propensity", "imposed", INTENT)}
    decisions = _decisions(problem)
    if problem.sequential and not decisions:
        optional |= {"episode": own("episode"), "terminated": own("terminated"), "step": own("t") or own("step")}
        if optional["episode"] is None:
            raise WouldaError(f"{problem.name!r} is sequential, so its log needs a column named 'episode'. Add one.")
    usual = "arm" if problem.arms.optional else "action"
    action = (problem.roles.action if isinstance(problem, Problem) else None) or own(usual) or usual
    context = list(observed_columns(problem, table.columns).values())
    taken = {action, *decisions, problem.reward, *_observed(problem), *context}
    variables = problem.scm.observed if problem.scm else ()
    feedback = [name for name in variables if name not in taken and column_of(problem, table.columns, name)]
    if decisions:
        by_decision: dict[str, Any] = {}
        for role in OWN_ROLES:
            common = optional[role] if role == "imposed" else None
            named = {name: own(own_column(role, name)) or own(f"{role} {name}") or common for name in decisions}
            by_decision[role] = {name: column for name, column in named.items() if column}
            if optional[role] and not by_decision[role]:
                usual = listing(own_column(role, name) for name in decisions)
                raise WouldaError(
                    f"Column {optional[role]!r} does not say whose it is. Each decision has its own: {usual}."
                )
        return Log(table, decisions=decisions, reward=problem.reward, feedback=feedback, **by_decision)
    return Log(table, action=action, reward=problem.reward, context=context, feedback=feedback, **optional)


def history_of(problem: Problem, log: Log, encoded: Mapping[str, Encoded] | None = None) -> History:
    """What a log says of a problem: its actions and rewards, the problem's observation, and the log's feedback.

    `encoded` holds the columns that the caller has coded already, of which only the legends are then read.
    """
    table = log.table
    encoded = encoded or {}
    parts = _stages(problem, log)
    names = table[log.episode].gather(log.starts).to_numpy() if log.episode else np.arange(len(log))
    limit = problem.horizon or problem.time_limit
    if limit and log.lengths.max() > limit:
        raise WouldaError(
            f"Episode {names.tolist()[log.lengths.argmax()]!r} has {log.lengths.max()} steps, but those of "
            f"{problem.name!r} have at most {limit}. Give the problem a longer horizon."
        )
    observed = observed_columns(problem, table.columns, log.context)
    evidence = _other_evidence(problem, log, observed) | observed | {problem.reward: log.reward}

    choices = tuple(_choice(problem, number, part, encoded) for number, part in enumerate(parts))
    seen = Variables({})
    for name, column in evidence.items():
        seen |= variable_of(problem, name, table[column], encoded.get(column))
    if problem.masked:
        _require_allowed(problem, parts, choices, seen)
    if problem.roles.decisions:
        return History.in_turn(problem, episodes_of(log), seen, choices, names)

    _, action, natural, intent = choices[0]
    episodes = replace(episodes_of(log, intent=intent, action=action), natural=natural, propensity=None)

    last = Variables({})
    following = {name: columns.find(table.columns, next_column(column)) or "" for name, column in observed.items()}
    if problem.sequential and all(following.values()):
        for name, column in following.items():
            last |= variable_of(problem, name, table[column][episodes.ends], None)
    ending = log.ended[episodes.ends].astype(int) if log.terminated else np.full(episodes.count, UNKNOWN)
    return History(episodes, seen, last, problem.roles.observe, ending, names)


def _stages(problem: Problem, log: Log) -> tuple[Log, ...]:
    """The log's decisions, if they are the problem's."""
    wanted = list(problem.roles.decisions)
    if (wanted or log.decisions) and [column_of(problem, log.actions, name) for name in wanted] != list(log.actions):
        remedy = "Give the table itself, whose columns are then found by name" if wanted else "Use one of `log.stages`"
        has = f"the decisions {listing(wanted)}" if wanted else "one action"
        raise WouldaError(f"{problem.name!r} has {has}, but the log has {listing(log.actions)}. {remedy}.")
    return log.stages


def _choice(problem: Problem, number: int, log: Log, encoded: Mapping[str, Encoded]) -> Choice:
    """What the decision with this number did, from its own log."""
    stage = problem.intervened.stages[number]
    action = _actions(stage.arms, log.table[log.action], encoded.get(log.action))
    intent = _actions(stage.arms, log.table[log.intent], encoded.get(log.intent)) if log.intent else None
    natural = log.natural & bool(stage.intent)
    if intent is not None:
        natural &= (action == intent).reshape(len(action), -1).all(axis=1)  # Any other action was imposed.
    return Choice(tuple(stage.observations.shapes), action, natural, intent)


def _require_allowed(problem: Problem, parts: Sequence[Log], choices: Sequence[Choice], seen: Variables) -> None:
    """Refuse a logged action that is ruled out. A row with a value that the model lacks is refused later."""
    model = problem.intervened
    known = dict(seen)
    for number, (stage, log, choice) in enumerate(zip(model.stages, parts, choices, strict=True)):
        if problem.roles.decisions or STEP not in seen:
            known[STEP] = log.steps + number
        sound = np.ones(len(log), bool)
        for name, listed in stage.observations.values.items():
            sound &= positions(listed, known[name]) >= 0
        rows = np.flatnonzero(sound)
        ruled_out = np.zeros(len(log), bool)
        if len(rows):
            obs = model.observations.encode({name: known[name][rows] for name in (STEP, *choice.sees)}, len(rows))
            ruled_out[rows] = ~model.mask(obs)[np.arange(len(rows)), choice.action[rows]]
        remedy = f"`allowed` rules it out there, in {problem.name!r}. Correct the row or the condition."
        columns.refuse_cells(log.table[log.action], pl.Series(ruled_out), remedy)
        if problem.roles.decisions:
            known[stage.arms.targets[0]] = action_values(stage.arms, choice.action)


def _actions(arms: Arms, logged: pl.Series, encoded: Encoded | None) -> Array:
    """As the simulator takes them. If a fit cut the action into ranges, a number stands for the arm in its range."""
    edges = arms.edges
    if edges is None:
        return numbered(arms, logged, encoded)
    amounts = columns.floats(columns.numbers(logged))
    ranges, wanted = (np.searchsorted(edges[1:-1], each, "right") for each in (arm_values(arms), amounts))
    arm = np.where((edges[0] <= amounts) & (amounts <= edges[-1]), positions(ranges, wanted), -1)
    remedy = f"The model has rows only in bins from {edges[0]:g} to {edges[-1]:g}. Leave it out, or fit it too."
    columns.refuse_cells(logged, pl.Series(arm < 0), remedy)
    return arm.astype(np.int32)


def unstated_parts(log: Log, history: History) -> list[Unstated]:
    """The episodes that do not say how their actions were chosen, for each of the logs that were pooled."""
    silent = {
        number: ~np.logical_and.reduceat(stage.stated, history.starts)
        for number, stage in enumerate(log.stages)
        if not (stage.intent or stage.stated.all())
    }
    episodes = np.flatnonzero(np.any(list(silent.values()), axis=0))
    domains = history.episodes.domain[history.starts[episodes]]
    parts = [episodes[domains == domain] for domain in np.unique(domains)]
    return [Unstated(part, tuple(number for number in silent if silent[number][part].any())) for part in parts]


def column_of(problem: BaseProblem, names: Sequence[str], name: str) -> str | None:
    """The column that holds `name`, which is never one that is spelled as another of the model's variables."""
    return column_for(name, names, problem.scm.system.equations if problem.scm else ())


def observed_columns(problem: BaseProblem, names: Sequence[str], context: Sequence[str] = ()) -> dict[str, str]:
    """The column of each observed variable but `t`. That of `prev(V)` may be V, if it is said to be `context`."""
    found = {}
    for name in _observed(problem):
        if name == "t":
            continue
        column = column_of(problem, names, name) or columns.find(context, current(name))
        if not column:
            raise WouldaError(
                f"The model's agents observe {name}, but the log has no such column among {listing(names)}. Rename "
                f"one, or take the variable out of `{'decisions' if _decisions(problem) else 'observe'}`."
            )
        found[name] = column
    return found


def _observed(problem: BaseProblem) -> list[str]:
    """What some decision sees, but for earlier decisions."""
    seen = dict.fromkeys(name for decision in problem.decisions for name in decision.sees)
    return [name for name in seen if name not in _decisions(problem)]


def _decisions(problem: BaseProblem) -> Mapping[str, Sequence[str]]:
    return problem.roles.decisions if isinstance(problem, Problem) else {}


def _other_evidence(problem: Problem, log: Log, observed: Mapping[str, str]) -> dict[str, str]:
    """The variables of the model that the log has as context or feedback, each in the column of its own name."""
    variables = problem.scm.system.equations
    for name in log.feedback:
        if name not in variables:
            raise WouldaError(f"The log's feedback {name!r} is not in the model. {suggest(name, variables)}")
    return {name: name for name in (*log.context, *log.feedback) if name in variables and name not in observed.values()}


def variable_of(problem: Problem, name: str, column: pl.Series, encoded: Encoded | None) -> Variables:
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
