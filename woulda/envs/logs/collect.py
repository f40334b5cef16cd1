"""`collect`: a log of a policy playing a problem."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np
import polars as pl

from woulda._base.arrays import Array
from woulda._base.limits import MAX_STORED_NUMBERS
from woulda.envs.arms import own_actions
from woulda.envs.episodes import Episodes, take_steps
from woulda.envs.external import any_problem
from woulda.envs.interface import BaseProblem
from woulda.envs.logs.allowed import conditions_of
from woulda.envs.logs.decisions import OWN_ROLES, own_column
from woulda.envs.logs.log import Log, with_origins
from woulda.envs.naming import next_column, written
from woulda.envs.observations import InformationSets, require_fixed_size
from woulda.envs.policies import NumberedFunction, Policy, PolicyLike, Regime, policy_for
from woulda.envs.problem import Problem
from woulda.envs.rollout import STEP_NUMBERS, rollout
from woulda.envs.simulator import Options
from woulda.envs.situations import INTENT, Seen
from woulda.errors import WouldaError, suggest, whole
from woulda.scm_core.language.expression import current
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.noise import resolve_seed

_BATCH_STEPS = 500_000
_CHECKED_STARTS = 500


def collect(
    problem: BaseProblem | str | PathLike[str] | Mapping[str, object],
    policy: PolicyLike = "natural",
    episodes: int = 1000,
    *,
    seed: int | None = None,
    intent: bool = False,
    record: Sequence[str] = (),
) -> Log:
    """Play a policy in a problem, and log what an agent would have seen, under the model's own names.

    Args:
        problem: A problem, a path, a catalogue name, a Gymnasium id, or `{"gym": make_env}`.
        policy: The behaviour policy, in any form. It may read the observation, `t` and `intent`. "natural" follows the
            action's own equation, which gives observational data with no propensities.
        episodes: How many to play.
        seed: The seed of all noise. By default it is a fresh one.
        intent: Whether the log also holds the action that would have come naturally.
        record: More of the model's observed variables to log.

    Returns:
        The log. Its column `imposed` says which kind the actions are. With several decisions, it has one row for each
        episode, and a decision X has its own `propensity_X`, `intent_X` and, if the kinds differ, `imposed_X`.

    >>> log = collect("greedy-casino", "1 - intent", episodes=3, seed=0)
    >>> log.table.columns
    ['intent', 'X', 'Y', 'propensity', 'imposed']
    >>> collect("oil-wildcatter", {"test": "uniform", "drill": "natural"}, episodes=3, seed=0).table.columns
    ['test', 'result', 'drill', 'profit', 'propensity_test', 'imposed_test', 'imposed_drill']
    """
    problem = any_problem(problem)
    require_fixed_size(problem.observations)
    record = (record,) if isinstance(record, str) else tuple(record)
    length = problem.horizon or problem.time_limit or 10
    most_steps = MAX_STORED_NUMBERS // STEP_NUMBERS
    if problem.scm is None:  # Its observations may be images.
        most_steps = MAX_STORED_NUMBERS // (STEP_NUMBERS + problem.observations.width)
    whole("episodes", episodes, most_steps // min(length, 100))
    if intent and not problem.reveals_intent:
        raise WouldaError(f"{problem.name!r} does not reveal the intent, so it cannot be logged.")
    observed = problem.scm.observed if problem.scm else ()
    for name in record:
        if name not in observed:
            raise WouldaError(f"{name!r} is not an observed variable. {suggest(name, observed)}")
    behaviour = policy_for(policy, problem.arms, problem.observations, intent=problem.reveals_intent)
    if behaviour.natural and not problem.has_natural_action:
        raise WouldaError(
            f'{problem.name!r} has no natural action, since its info has no "natural_action". Give it a demonstrator '
            "with woulda.confound, or collect another policy, such as 'uniform'."
        )
    logs_intent = intent or (behaviour.reads_intent and not behaviour.natural)
    seed = resolve_seed(seed)
    if isinstance(behaviour, NumberedFunction):  # Its propensities are true only if it has probabilities.
        starts = problem.simulate(
            np.arange(min(episodes, problem.largest_batch or _CHECKED_STARTS)), seed, Options(intent=logs_intent)
        )
        behaviour.probabilities(starts.seen_by(behaviour))
    batch = max(_BATCH_STEPS // length, 1000)
    tables = []
    for first in range(0, episodes, batch):
        numbers = np.arange(first, min(first + batch, episodes))
        drifted = numbers if problem.drift_cycle else 0  # A log drifts as one run does.
        options = Options(stream="collected", episode=drifted, intent=logs_intent, record=record)
        found = rollout(problem, behaviour, numbers, seed, options, most_steps=most_steps * len(numbers) // episodes)
        if isinstance(problem, Problem) and problem.roles.decisions:
            table, roles = _as_wide_table(problem, found, behaviour, intent)
        else:
            table, roles = _as_table(problem, found, first)
        tables.append(table)
    return with_origins(Log(pl.concat(tables, rechunk=False), allowed=conditions_of(problem), **roles), [problem])


def spare_name(problem: BaseProblem, name: str) -> str:
    """A name for a column that is not one of the model's variables."""
    while name in (problem.scm.system.equations if problem.scm else problem.observations.shapes):
        name += "_"
    return name


def _as_table(problem: BaseProblem, found: Episodes, first: int) -> tuple[pl.DataFrame, dict[str, Any]]:
    """The table of episodes that are numbered from `first`, and the roles of its columns."""
    steps = found.steps
    cells: dict[str, Array | pl.Series] = {}
    roles: dict[str, Any] = {"reward": problem.reward, "context": list(problem.observations.shapes)}

    def add(role: str, name: str, values: Array | pl.Series) -> None:
        """A column of the log's own, under a name that the model does not use."""
        roles[role] = spare_name(problem, name)
        cells[roles[role]] = values

    if problem.sequential:
        add("episode", "episode", first + found.episode)
        cells["t"] = steps.t
    cells |= {name: _exact(problem, name, values) for name, values in problem.observations.decode(steps.obs).items()}
    if steps.intent is not None:
        add("intent", INTENT, written(problem.arms, steps.intent))
    if not isinstance(problem, Problem):
        add("action", "action", written(problem.arms, steps.action))
    elif problem.roles.action:
        roles["action"] = problem.roles.action
        cells[problem.roles.action] = written(problem.arms, steps.action)
    else:
        add("action", "arm", written(problem.arms, steps.action))
    revealed = {name: steps.feedback[name] for name in problem.feedback if name in steps.feedback} | dict(
        found.recorded
    )
    revealed = {name: values for name, values in revealed.items() if name not in cells}
    cells |= {problem.reward: _exact(problem, problem.reward, steps.reward)} | revealed
    roles["feedback"] = [name for name in revealed if name != problem.reward]
    if found.propensity is not None and len(problem.arms) and not found.natural[0]:  # A density is no probability.
        add("propensity", "propensity", found.propensity)
    add("imposed", "imposed", ~found.natural)
    if problem.sequential:
        add("terminated", "terminated", steps.terminated)
        following = problem.observations.decode(steps.next_obs)
        cells |= {next_column(name): _exact(problem, name, values) for name, values in following.items()}
    return _labelled(problem, cells), roles


def _as_wide_table(
    problem: Problem, found: Episodes, behaviour: Policy, intent: bool
) -> tuple[pl.DataFrame, dict[str, Any]]:
    """The table of episodes of several decisions, with a row for each, and the roles of its columns."""
    arms, observations = problem.arms, problem.observations
    assert isinstance(observations, InformationSets) and found.propensity is not None
    cells: dict[str, Array | pl.Series] = {}
    added: dict[str, Array | pl.Series] = {}
    roles: dict[str, Any] = {"reward": problem.reward, "decisions": problem.roles.decisions}
    roles |= {role: {} for role in OWN_ROLES}
    is_one_kind = len(set(found.natural[: len(arms.targets)].tolist())) == 1

    def add(role: str, decision: str, values: Array | pl.Series, name: str | None = None) -> None:
        roles[role][decision] = spare_name(problem, name or own_column(role, decision))
        added[roles[role][decision]] = values

    for turn, (name, stage) in enumerate(zip(arms.targets, problem.intervened.stages, strict=True)):
        rows = found.starts + turn
        steps = take_steps(found.steps, rows)
        rule = behaviour.rules[name] if isinstance(behaviour, Regime) else behaviour
        seen = stage.observations.decode(observations.own(turn, steps.obs))
        cells |= {each: _exact(problem, each, values) for each, values in seen.items() if each not in cells}
        chosen = own_actions(arms, turn, steps.action)
        cells[name] = written(stage.arms, chosen)
        if steps.intent is not None and (intent or (rule.reads_intent and not rule.natural)):
            add("intent", name, written(stage.arms, own_actions(arms, turn, steps.intent)))
        if len(stage.arms) and not rule.natural:
            propensity = found.propensity[rows]
            if rule is behaviour and len(stage.arms) < len(arms):  # Several of its actions stand for the last value.
                mask = problem.intervened.mask(steps.obs)
                table = rule.probabilities(Seen(arms, observations, steps.obs, steps.intent, steps.t, mask))
                last = len(stage.arms) - 1
                propensity = np.where(chosen == last, table[:, last:].sum(axis=1).clip(max=1), propensity)
            add("propensity", name, propensity)
    for turn, name in enumerate(arms.targets):
        add("imposed", name, ~found.natural[found.starts + turn], "imposed" if is_one_kind else None)
    revealed = {**steps.feedback, **{name: values[found.ends] for name, values in found.recorded.items()}}
    revealed = {name: revealed[name] for name in problem.scm.observed if name in revealed and name not in cells}
    revealed.pop(problem.reward, None)
    roles["feedback"] = list(revealed)
    cells |= {problem.reward: _exact(problem, problem.reward, steps.reward)} | revealed
    return _labelled(problem, cells | added), roles


def _labelled(problem: BaseProblem, cells: dict[str, Array | pl.Series]) -> pl.DataFrame:
    table = pl.DataFrame(cells)
    labels: dict[str, pl.DataType] = {**_labels(problem)}
    for name in texts_of(problem):  # As categories they stay as they are, even if empty or like a date.
        labels |= dict.fromkeys([name, next_column(name)], pl.Categorical())
    return table.cast({name: labels[name] for name in labels if table.schema.get(name) == pl.String})


def texts_of(problem: BaseProblem) -> list[str]:
    """The parts of the observation that are free text."""
    return [name for name, part in problem.observations.parts.items() if part.is_text]


def _labels(problem: BaseProblem) -> dict[str, pl.Enum]:
    """The order of the actions' and observations' labels, which a model that is fitted to the log then keeps."""
    targets = {name: problem.finite_values[name] for name in problem.arms.values if name in problem.finite_values}
    known = {**problem.observations.values, **targets}
    labels = {name: pl.Enum(values.tolist()) for name, values in known.items() if is_text(values)}
    return {column: order for name, order in labels.items() for column in (name, current(name), next_column(name))}


def _exact(problem: BaseProblem, name: str, values: Array) -> Array:
    """Whole numbers as such, though rewards and observation vectors travel as floats."""
    is_whole = isinstance(problem, Problem) and problem.intervened.probe[name].dtype.kind in "biu"
    return values.astype(np.int64) if is_whole else values
