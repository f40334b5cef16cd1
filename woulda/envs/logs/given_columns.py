"""The columns of a user's table, found under the problem's names: those that `columns` names, and those it lacks."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from woulda._base import columns
from woulda.envs.episodes import Episodes
from woulda.envs.interface import BaseProblem
from woulda.envs.logs.collect import spare_name
from woulda.envs.logs.decisions import OWN_ROLES, own_column
from woulda.envs.logs.histories import column_of
from woulda.envs.naming import next_column
from woulda.envs.observations import STEP
from woulda.envs.problem import Problem
from woulda.errors import WouldaError, listing, suggest


def named_columns(problem: BaseProblem, table: pl.DataFrame, named: Mapping[str, str]) -> dict[str, str]:
    """The table's column for each name that `collect` would use, where they differ. `next_NAME` follows `NAME`."""
    seen, actions = _seen(problem), _actions(problem)
    variables = [*seen, *problem.arms.targets, *actions, problem.reward, *problem.feedback]
    roles = [spare_name(problem, name) for name in (*OWN_ROLES, "episode", "step", "terminated")]
    meant = {"reward": problem.reward} | ({} if problem.decisions[1:] else {"action": actions[0]})
    if problem.decisions[1:]:
        roles += [own_column(role, name) for role in OWN_ROLES for name in actions]
    elif problem.sequential:
        roles += map(next_column, seen)
    meant |= {name: name for name in (*variables, STEP, *roles)}
    found: dict[str, str] = {}
    for name, column in named.items():
        key, own = columns.find(meant, name), columns.find(table.columns, column)
        if not key:
            raise WouldaError(f"`columns` names {name!r}, which agents do not read. {suggest(name, meant)}")
        if not own:
            raise WouldaError(
                f"`columns` has {column!r} for {name}, which is no column. {suggest(column, table.columns)}"
            )
        if found.setdefault(meant[key], own) != own:
            raise WouldaError(f"`columns` has both {found[meant[key]]!r} and {own!r} for {meant[key]}. Keep one.")
    usual = {name: column_of(problem, table.columns, name) for name in variables}
    read = usual | {name: column for name, column in found.items() if name in usual}
    for name in read:
        sharing = [other for other in read if read[other] == read[name]]
        if sharing[1:] and usual[name] and usual[name] not in read.values():
            raise WouldaError(
                f"`columns` reads {read[name]!r} as {listing(sharing)} at once, and leaves {usual[name]!r} unread. "
                "Give each its own column."
            )
    for name in seen:
        if name in found and (following := columns.find(table.columns, next_column(found[name]))):
            found.setdefault(next_column(name), following)
    return found


def with_columns_as(problem: BaseProblem, table: pl.DataFrame, found: Mapping[str, str]) -> pl.DataFrame:
    """The table with those `named_columns` under their usual names too, if it has all that every reader needs."""
    whole = table.with_columns(table[column].alias(name) for name, column in found.items())
    needed = [spare_name(problem, "episode")] if problem.sequential and not problem.decisions[1:] else []
    needed += [*_seen(problem), *(() if problem.arms.optional else _actions(problem))]
    needed += [name for name in problem.feedback if name in problem.arms.targets]
    if missing := [name for name in dict.fromkeys(needed) if not column_of(problem, whole.columns, name)]:
        raise WouldaError(
            f"A log of {problem.name!r} needs a column named {missing[0]!r}, but this one has "
            f"{listing(table.columns)}. Add it, or say under `columns` which one it is."
        )
    return whole


def in_own_words(message: str, found: Mapping[str, str]) -> str:
    """A refusal that calls the `named_columns` what the user's table does."""
    return re.sub(r"(?<=[Cc]olumn )'([^']*)'", lambda name: repr(found.get(name[1], name[1])), message)


def unlogged(problem: BaseProblem, table: pl.DataFrame, reward: bool) -> list[str]:
    """The feedback, and perhaps the `reward`, of which the table has no cell. Not every agent needs those."""
    needed = {*_seen(problem), *problem.arms.targets, problem.reward}
    names = [*[problem.reward] * reward, *(name for name in problem.feedback if name not in needed)]
    found = {name: column_of(problem, table.columns, name) for name in names}
    return [name for name, column in found.items() if column is None or table[column].null_count() == len(table)]


def with_stand_ins(problem: BaseProblem, table: pl.DataFrame, names: list[str]) -> pl.DataFrame:
    """The table with some possible value for each of the `unlogged` variables, so that it can be coded."""
    for name in names:
        values = problem.finite_values.get(name)
        if values is None and name != problem.reward and isinstance(problem, Problem):
            values = problem.intervened.probe[name]
        if values is None:
            values = np.clip([0.0], *problem.reward_range)
        table = table.drop(column_of(problem, table.columns, name) or name, strict=False)
        table = table.with_columns(pl.Series(name, values[:1].repeat(len(table), axis=0)))
    return table


def without_rewards(episodes: Episodes) -> Episodes:
    """With NaN for the rewards that stood in."""
    return replace(episodes, steps=episodes.steps._replace(reward=np.full(episodes.rows, np.nan)))


def _seen(problem: BaseProblem) -> list[str]:
    return [name for decision in problem.decisions for name in decision.sees if name != STEP]


def _actions(problem: BaseProblem) -> list[str]:
    """The usual column of each decision."""
    if isinstance(problem, Problem) and not problem.arms.optional:
        return list(problem.arms.targets)
    return [spare_name(problem, "arm" if problem.arms.optional else "action")]
