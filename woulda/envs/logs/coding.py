"""A user's log, checked against a problem and numbered as its agents get their own steps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.fingerprint import fingerprint
from woulda._base.rows import grouped
from woulda.envs.arms import action_values, joint_actions
from woulda.envs.episodes import Episodes
from woulda.envs.external import ExternalProblem
from woulda.envs.interface import BaseProblem
from woulda.envs.logs.collect import spare_name
from woulda.envs.logs.decisions import OWN_ROLES, own_column
from woulda.envs.logs.histories import column_of, history_of, observed_columns, variable_of
from woulda.envs.logs.kinds import require_blind, require_one_kind, with_kinds
from woulda.envs.logs.log import Log, episodes_of, origins
from woulda.envs.naming import next_column, numbered
from woulda.envs.observations import STEP
from woulda.envs.outcomes import steps_in_turn
from woulda.envs.problem import Problem
from woulda.envs.step import MASK, NEXT_MASK, Step
from woulda.errors import WouldaError, listing, suggest
from woulda.scm_core.language.labels import positions


def coded_log(
    problem: BaseProblem, rows: Log | pl.DataFrame, kind: str | None, randomised: Sequence[str]
) -> list[Episodes]:
    """The natural episodes of a log and the imposed ones, as far as it has each, for one run.

    `kind` is that of every action. Instead of it, `randomised` may list all that a trial set.
    """
    log = with_kinds(problem, rows, kind, randomised)
    read = _of_model(problem, log) if isinstance(problem, Problem) else _of_environment(problem, log)
    natural = np.column_stack([stage.natural for stage in log.stages]).ravel()
    episodes = replace(read, natural=natural, domain=np.broadcast_to(0, read.rows), propensity=_propensities(log))
    require_blind(problem, log, episodes)
    if not randomised:
        require_one_kind(log)
    is_natural = np.logical_or.reduceat(natural, episodes.starts)
    parts = []
    for chosen in (is_natural, ~is_natural):
        part = episodes.take(np.flatnonzero(chosen))
        if problem.sequential and not log.decisions:
            part = _without_unseen_ends(problem, log, part)
        if part.propensity is not None and (part.natural.any() or np.isnan(part.propensity).any()):
            part = replace(part, propensity=None)
        if part.rows:
            parts.append(_merged(problem, part))
    if not parts:
        raise WouldaError(f"No row shows what followed it. Add the columns {listing(_following(problem, log))}.")
    return parts


def with_columns_as(problem: BaseProblem, table: pl.DataFrame, named: Mapping[str, str]) -> pl.DataFrame:
    """The table, in which each variable or role that is `named` has the cells of that column."""
    seen = [name for decision in problem.decisions for name in decision.sees]
    roles = [spare_name(problem, name) for name in (*OWN_ROLES, "episode", "step", "terminated", "arm", "action")]
    known = [*seen, *problem.arms.targets, problem.reward, *problem.feedback, STEP, *roles]
    if len(problem.decisions) > 1:
        known += [own_column(role, name) for role in OWN_ROLES for name in problem.arms.targets]
    elif problem.sequential:
        known += map(next_column, seen)
    copies = []
    for name, column in named.items():
        wanted, found = columns.find(set(known), name), columns.find(table.columns, column)
        if not wanted:
            raise WouldaError(
                f"`columns` names {name!r}, which agents do not read. {suggest(name, dict.fromkeys(known))}"
            )
        if not found:
            raise WouldaError(
                f"`columns` has {column!r} for {name}, which is no column. {suggest(column, table.columns)}"
            )
        copies.append(table[found].alias(wanted))
    return table.with_columns({copy.name: copy for copy in copies}.values())


def require_own_domain(problem: BaseProblem, log: Log) -> None:
    """Refuse a log that was collected in another world, unless the problem's model is a fit, perhaps to that log."""
    own = None if problem.scm and problem.scm.fitted else _world(problem)
    if own and any(_world(other) not in (own, None) for other in origins(log)):
        raise WouldaError(
            f"It was collected in a problem that works otherwise than {problem.name!r}. Give it as a source, "
            '{"sources": [{"data": log, "differs": [...]}]}, or give log.table to have it taken as its own.'
        )


def _world(problem: BaseProblem | None) -> str | None:
    """A hash of a problem's model, or of its Gymnasium id and options, whatever its roles. None if that is unknown."""
    if isinstance(problem, ExternalProblem) and problem.spec:
        options = {key: value for key, value in problem.spec.kwargs.items() if key != "render_mode"}
        return fingerprint([problem.spec.id, sorted(options.items())])
    return fingerprint(problem.scm) if problem and problem.scm else None


def _of_model(problem: Problem, log: Log) -> Episodes:
    model, arms = problem.intervened, problem.arms
    decided = () if arms.optional else arms.targets
    revealed = [name for name in problem.feedback if name not in (*decided, problem.reward)]
    found = {name: column_of(problem, log.table.columns, name) for name in revealed}
    if missing := [name for name in revealed if found[name] is None]:
        raise WouldaError(
            f"{problem.name!r} reveals {listing(missing)} after each step, but the log has no such column among "
            f"{listing(log.table.columns)}. Add or rename one, or take the variable out of `feedback`."
        )
    log = log.replace(feedback=revealed)
    history = history_of(problem, log)
    named = found | observed_columns(problem, log.table.columns, log.context) | {problem.reward: log.reward}
    values = {name: _listed(problem, name, history.seen[name], log, str(column)) for name, column in named.items()}
    actions = [choice.action for choice in history.choices]
    for stage, part, (_, action, _, intent) in zip(model.stages, log.stages, history.choices, strict=True):
        if intent is not None:
            is_other = (action != intent).reshape(len(action), -1).any(axis=1)
            remedy = f"A natural action is the intent, but column {part.intent!r} says otherwise. Correct one."
            columns.refuse_cells(part.table[part.action], pl.Series(part.natural & is_other), remedy)
        _require_within_bounds(stage.arms.bounds, part, action)
        if not arms.optional:
            values[stage.arms.targets[0]] = action_values(stage.arms, action)
    if arms.optional and len(arms):
        _require_settings(problem, log, values, actions[0])
    if log.decisions or not problem.sequential:
        joint = [joint_actions(arms, turn, own) for turn, own in enumerate(actions)] if log.decisions else actions
        return Episodes.of(steps_in_turn(model, values, joint))
    later = {
        name: _listed(problem, name, variable_of(problem, name, log.table[column], None)[name], log, column)
        for name, column in _following(problem, log).items()
        if column in log.table
    }
    steps = _in_episodes(problem, log, values, later, actions[0])
    feedback = {name: values[name] for name in problem.feedback}
    if problem.masked:
        feedback |= {MASK: model.mask(steps.obs), NEXT_MASK: model.mask(steps.next_obs)}
    return Episodes.of(steps._replace(feedback=feedback))


def _of_environment(problem: BaseProblem, log: Log) -> Episodes:
    """A problem with no model has only its spaces to go by."""
    arms, observations = problem.arms, problem.observations

    def read(name: str, column: str) -> Array:
        cells = columns.filled(log.table[column])
        shape = observations.shapes[name]
        if cells.dtype == pl.List:
            columns.refuse_cells(cells, cells.list.len() != cells.list.len()[0], "The first row has another length.")
            cells = cells.list.to_array(len(cells[0]))
        is_number = observations.structure is None and not cells.dtype.is_nested()
        array = columns.to_array(columns.numbers(cells) if is_number else cells)
        if array.shape[1:] != shape and (array.ndim, shape) != (1, (1,)):
            raise WouldaError(
                f"Column {column!r} must hold arrays of shape {list(shape)}, as {name} does in the problem."
            )
        if array.dtype.kind == "f":
            is_finite = np.asarray(np.isfinite(array).reshape(len(array), -1).all(axis=1))
            columns.refuse_cells(cells, pl.Series(~is_finite), "That is not finite. Correct it, or delete the episode.")
        return _listed(problem, name, array, log, column)

    if log.decisions:
        raise WouldaError(
            f"{problem.name!r} has one action, but the log has {listing(log.actions)}. Use one of `log.stages`."
        )
    named = observed_columns(problem, log.table.columns, log.context)
    values = {name: read(name, column) for name, column in named.items()}
    values[problem.reward] = _listed(problem, problem.reward, log.rewards, log, log.reward)
    later = {name: read(name, column) for name, column in _following(problem, log).items() if column in log.table}
    logged = log.table[log.action]
    action = numbered(arms, logged if len(arms) or logged.dtype.is_nested() else columns.numbers(logged))
    _require_within_bounds(arms.bounds, log, action)
    return Episodes.of(_in_episodes(problem, log, values, later, action))


def _following(problem: BaseProblem, log: Log) -> dict[str, str]:
    """The column that has, or would have, each observed variable's value after the step."""
    observed = observed_columns(problem, log.table.columns, log.context)
    usual = {name: next_column(column) for name, column in observed.items()}
    return {name: columns.find(log.table.columns, column) or column for name, column in usual.items()}


def _listed(problem: BaseProblem, name: str, found: Array, log: Log, column: str) -> Array:
    """A variable's values, exactly as the problem lists them if it does."""
    listed = problem.observations.values.get(name, problem.finite_values.get(name))
    if name == problem.reward and listed is None:
        low, high = problem.reward_range
        remedy = f"{problem.name!r} pays from {low:g} to {high:g}. Correct the cell, or the problem."
        columns.refuse_cells(log.table[column], pl.Series((found < low) | (found > high)), remedy)
    if listed is None:
        return found
    place = positions(listed, found)
    remedy = (
        f"The values of {name} in {problem.name!r} are {listing(listed.tolist())}. Correct the cell, or the problem."
    )
    columns.refuse_cells(log.table[column], pl.Series(place.reshape(len(place), -1).min(axis=1)) < 0, remedy)
    return np.asarray(listed[place])


def _require_within_bounds(bounds: Array | None, log: Log, action: Array) -> None:
    """A natural action need not keep to the bounds of an agent's."""
    if bounds is None:
        return
    logged = log.table[log.action]
    if action.shape[1] != bounds.shape[1]:
        raise WouldaError(f"Column {log.action!r} must hold {bounds.shape[1]} numbers in each row, as an action does.")
    slack = 1e-6 * np.abs(bounds).max(axis=0)
    is_within = ((bounds[0] - slack <= action) & (action <= bounds[1] + slack)).all(axis=1)
    is_sound = is_within | (log.natural & np.isfinite(action).all(axis=1))
    remedy = (
        f"Actions lie from {bounds[0].tolist()} to {bounds[1].tolist()}. Correct the cell, or the problem's bounds."
    )
    columns.refuse_cells(logged, pl.Series(~is_sound), remedy)


def _require_settings(problem: Problem, log: Log, values: Mapping[str, Array], action: Array) -> None:
    """Refuse a row in which a target does not have the value that the arm gave it."""
    arms = problem.arms
    for name, place in zip(arms.targets, arms.table[action].T, strict=True):
        if name in values and name not in arms.alternatives:
            wrong = (place >= 0) & (positions(arms.values[name], values[name]) != place)
            columns.refuse_cells(
                log.table[log.action], pl.Series(wrong), f"Column {name!r} says otherwise. Correct one."
            )


def _in_episodes(
    problem: BaseProblem, log: Log, values: Mapping[str, Array], later: Mapping[str, Array], action: Array
) -> Step:
    """Steps that lead to what is in `later`, or else to the next row. An episode's last row then leads to itself."""
    if log.episode is None and problem.sequential:
        raise WouldaError(f"{problem.name!r} is sequential, so its log needs a column of episodes. Name it.")
    steps = episodes_of(log, action=action).steps
    t, rows = np.array(steps.t, np.int32), len(log)
    is_last = np.append(t[1:] == 0, True)
    if (clock := columns.find(log.table.columns, STEP)) and log.table[clock].dtype.is_integer():
        remedy = "That is out of turn. Give each episode from its first step on, with none left out."
        columns.refuse_cells(log.table[clock], log.table[clock] - pl.Series(t) != min(log.table[clock][0], 1), remedy)
    limit = problem.horizon or problem.time_limit
    if limit and t.max() >= limit:
        raise WouldaError(f"An episode has {t.max() + 1} steps, but those of {problem.name!r} have at most {limit}.")
    terminated = t + 1 == problem.horizon
    if log.terminated:
        if not problem.can_end:
            remedy = f"Episodes of {problem.name!r} cannot end there. Mark one that was cut off as not terminated."
            columns.refuse_cells(log.table[log.terminated], pl.Series(log.ended & ~terminated), remedy)
        terminated |= log.ended
    elif problem.can_end and (is_last & ~terminated).any():
        raise WouldaError("It does not say which episodes ended, and which were cut off. Add a column 'terminated'.")
    seen = problem.observations
    obs = seen.encode({STEP: t, **values}, rows)
    following = np.arange(rows) + ~is_last
    after = {name: later[name] if name in later else values[name][following] for name in seen.shapes if name != STEP}
    last_step = seen.values[STEP].max() if STEP in seen.values else np.iinfo(np.int32).max
    return steps._replace(
        obs=obs,
        reward=values[problem.reward].astype(float),
        next_obs=seen.encode({STEP: np.minimum(t + 1, last_step), **after}, rows),
        terminated=terminated,
        truncated=is_last & ~terminated,
        t=t,
    )


def _without_unseen_ends(problem: BaseProblem, log: Log, episodes: Episodes) -> Episodes:
    """Without the last step of each episode that was cut off, if the log does not show where it led."""
    if all(column in log.table for column in _following(problem, log).values()):
        return episodes
    steps = episodes.steps
    shortened = replace(
        episodes, steps=steps._replace(truncated=np.append(steps.truncated[1:], False)[: episodes.rows])
    )
    return shortened.at(np.flatnonzero(~steps.truncated))


def _propensities(log: Log) -> Array | None:
    """That of each step, or NaN."""
    if not all(stage.propensity for stage in log.stages):
        return None
    return np.column_stack([columns.floats(log.table[str(stage.propensity)]) for stage in log.stages]).ravel()


def _merged(problem: BaseProblem, episodes: Episodes) -> Episodes:
    """Equal episodes as one, whose weight is their count, where they are finite and of one length."""
    steps, length = episodes.steps, int(episodes.lengths[0])
    is_finite = all(name in problem.finite_values for name in problem.feedback)
    if not (is_finite and problem.observations.count and len(problem.arms) and (episodes.lengths == length).all()):
        return episodes
    if length > episodes.count:
        return episodes
    fields = [steps.obs, steps.action, steps.reward, steps.next_obs, steps.terminated]
    fields += [steps.feedback[name] for name in problem.feedback]
    fields += [] if episodes.propensity is None else [episodes.propensity]
    _, step = grouped([np.unique(field, return_inverse=True)[1] for field in fields])
    first, episode = grouped(list(step.reshape(-1, length).T))
    return replace(episodes.take(first), weight=np.bincount(episode).astype(float).repeat(length))
