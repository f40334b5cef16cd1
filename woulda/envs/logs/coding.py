"""A user's log, checked against a problem and numbered as its agents get their own steps."""

import contextlib
import inspect
from collections.abc import Collection, Mapping, Sequence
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
from woulda.envs.logs.collect import texts_of
from woulda.envs.logs.histories import column_of, history_of, observed_columns, variable_of
from woulda.envs.logs.kinds import require_blind, require_one_kind, with_kinds
from woulda.envs.logs.log import Log, episodes_of, origins
from woulda.envs.naming import next_column, numbered
from woulda.envs.observations import STEP
from woulda.envs.outcomes import steps_in_turn
from woulda.envs.problem import Problem
from woulda.envs.step import MASK, NEXT_MASK, Step
from woulda.errors import WouldaError, listing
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


def require_own_domain(problem: BaseProblem, log: Log) -> None:
    """Refuse a log that was collected in another world, unless the problem's model is a fit, perhaps to that log."""
    own = None if problem.scm and problem.scm.fitted else _world(problem)
    if own and any(_world(other) not in (own, None) for other in origins(log)):
        raise WouldaError(
            f"It was collected in a problem that works otherwise than {problem.name!r}. Give it as a source, "
            '{"sources": [{"data": log, "differs": [...]}]}, or give log.table to have it taken as its own.'
        )


def require_trial(problem: BaseProblem, log: Log, randomised: Collection[str]) -> None:
    """Refuse a log that is said to be of a trial, but was collected in this very world by leaving its variables be."""
    for other in origins(log):
        untouched = set(randomised).difference(other.arms.targets) if other else None
        if untouched and _world(other) == _world(problem):
            raise WouldaError(
                f"It was collected in the model of {problem.name!r}, where nothing set {listing(sorted(untouched))}. "
                "Give it as the problem's own, with nothing `randomised`."
            )


def _world(problem: BaseProblem | None) -> str | None:
    """A hash of a problem's model, or of its Gymnasium id or function and their options, whatever its roles."""
    if isinstance(problem, ExternalProblem):
        make = problem.make
        maker, given, options = (
            (problem.spec.id, (), problem.spec.kwargs) if problem.spec else (make.func, make.args, make.keywords)
        )
        if not problem.spec:
            with contextlib.suppress(TypeError, ValueError):  # It has no signature.
                defaults = inspect.signature(make.func).parameters.items()
                options = {key: each.default for key, each in defaults if each.default is not each.empty} | options
        return fingerprint([maker, given, sorted(item for item in options.items() if item[0] != "render_mode")])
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
        is_text = name in texts_of(problem)  # A table cannot tell the empty text from none.
        cells = columns.filled(log.table[column].cast(pl.String).fill_null("") if is_text else log.table[column])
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
    """Steps that lead to what is in `later`, or else to the next row. A last row's own state then stands in."""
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
    for name, column in _following(problem, log).items():
        if name in later:
            _require_continued(log.table[column], later[name], values[name][following], is_last)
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


def _require_continued(column: pl.Series, said: Array, found: Array, is_last: Array) -> None:
    """Refuse a next value that is not, but for rounding, the one which the following row shows."""
    said, found = said.reshape(len(said), -1), found.reshape(len(found), -1)
    is_float = {said.dtype.kind, found.dtype.kind} in ({"f"}, {"f", "i"})
    is_same = np.isclose(said, found, rtol=1e-4, atol=1e-6) if is_float else said == found
    remedy = "The episode's next row starts from something else. Correct one, or split the episode there."
    columns.refuse_cells(column, pl.Series(~(is_same.all(axis=1) | is_last)), remedy)


def _without_unseen_ends(problem: BaseProblem, log: Log, episodes: Episodes) -> Episodes:
    """If the log does not show where episodes led: without the last step of each that was cut off, the others marked.

    Where the longest were cut off, that step goes from all, or else only its endings would be counted.
    """
    if not episodes.rows or all(column in log.table for column in _following(problem, log).values()):
        return episodes
    steps = episodes.steps
    is_latest = steps.t == steps.t.max()
    is_unseen = steps.truncated | (is_latest & steps.truncated[is_latest].any())
    is_last = np.append(is_unseen[1:] & (steps.t[1:] > 0), False)
    marked = replace(episodes, steps=steps._replace(truncated=is_last), has_next=~steps.terminated)
    return marked.at(np.flatnonzero(~is_unseen))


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
