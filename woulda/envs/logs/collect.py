"""`collect`: a log of a policy playing a problem."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np
import polars as pl

from woulda._base.arrays import Array
from woulda.envs.logs.acting import INTENT, playable, spare_name, written
from woulda.envs.logs.log import Log, next_column
from woulda.envs.problem import Problem
from woulda.envs.rollout import MAX_STEPS, Episodes, rollout
from woulda.errors import WouldaError, suggest, whole
from woulda.scm_core.language.expression import current
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.noise import resolve_seed

_BATCH_STEPS = 500_000


def collect(
    problem: Problem | str | PathLike[str],
    policy: Any = "natural",
    episodes: int = 1000,
    *,
    seed: int | None = None,
    intent: bool = False,
    record: Sequence[str] = (),
) -> Log:
    """Play a policy in a problem, and log what an agent would have seen, under the model's own names.

    `policy` is "natural" (the action's own equation, which gives observational data with no propensities), or any
    form that `evaluate` takes. It may read the observation, `t` and `intent`. With `intent`, the log also holds the
    action that would have come naturally. `record` adds more of the model's observed variables. The column
    `imposed` says which kind the actions are.

    >>> log = collect("greedy-casino", "1 - intent", episodes=3, seed=0)
    >>> log.table.columns
    ['intent', 'X', 'Y', 'propensity', 'imposed']
    """
    problem = Problem.load(problem)
    record, steps = [record] if isinstance(record, str) else record, problem.horizon or problem.time_limit or 10
    whole("episodes", episodes, MAX_STEPS // min(steps, 100))
    if intent and not problem.reveals_intent:
        raise WouldaError(f"{problem.name!r} does not reveal the intent, so it cannot be logged.")
    for name in record:
        if name not in problem.scm.observed:
            raise WouldaError(f"{name!r} is not an observed variable. {suggest(name, problem.scm.observed)}")
    played, sees = playable(policy, problem.arms, problem.observations, problem.reveals_intent)
    options: dict[str, Any] = {"stream": "collected", "intent": intent or sees, "record": tuple(record)}
    seed, batch = resolve_seed(seed), max(_BATCH_STEPS // steps, 1000)
    tables = []
    for first in range(0, episodes, batch):
        numbers = np.arange(first, min(first + batch, episodes))
        drifted = numbers if problem.played.phases > 1 else 0  # A log drifts as one run does.
        share = MAX_STEPS * len(numbers) // episodes
        found = rollout(problem, played, numbers, seed, most_steps=share, episode=drifted, **options)
        table, roles = _tabled(problem, found, first, natural=played == "natural")
        tables.append(table)
    return Log(pl.concat(tables, rechunk=False), **roles).from_problems(problem)


def _tabled(problem: Problem, found: Episodes, first: int, natural: bool) -> tuple[pl.DataFrame, dict[str, Any]]:
    steps, arms, reward = found.steps, problem.arms, problem.roles.reward
    cells: dict[str, Array | pl.Series] = {}
    roles: dict[str, Any] = {"reward": reward, "context": problem.roles.observe}

    def add(role: str, name: str, values: Array | pl.Series) -> None:
        """A column of the log's own, under a name that the model does not use."""
        name = spare_name(problem, name)
        cells[name], roles[role] = values, name

    if problem.sequential:
        add("episode", "episode", first + found.episode)
        cells["t"] = steps.t
    cells |= {name: _exact(problem, name, values) for name, values in problem.observations.decode(steps.obs).items()}
    if steps.intent is not None:
        add("intent", INTENT, written(arms, steps.intent))
    if problem.roles.action:
        cells[problem.roles.action], roles["action"] = written(arms, steps.action), problem.roles.action
    else:
        add("action", "arm", written(arms, steps.action))
    revealed = {name: values for name, values in {**steps.feedback, **found.recorded}.items() if name not in cells}
    cells |= {reward: _exact(problem, reward, steps.reward)} | revealed
    roles["feedback"] = [name for name in revealed if name != reward]
    if not natural and len(arms):  # a density is not a probability
        add("propensity", "propensity", found.propensity)
    add("imposed", "imposed", np.full(len(steps.t), not natural))
    if problem.sequential:
        add("terminated", "terminated", steps.terminated)
        following = problem.observations.decode(steps.next_obs)
        cells |= {next_column(name): _exact(problem, name, values) for name, values in following.items()}
    table, labels = pl.DataFrame(cells), _labels(problem)
    return table.cast({name: labels[name] for name in labels if table.schema.get(name) == pl.String}), roles


def _labels(problem: Problem) -> dict[str, pl.Enum]:
    """The order of the actions' and observations' labels, which a model that is fitted to the log then keeps."""
    known = {**problem.observations.values, **problem.arms.values}
    labels = {name: pl.Enum(values.tolist()) for name, values in known.items() if is_text(values)}
    return {column: order for name, order in labels.items() for column in (name, current(name), next_column(name))}


def _exact(problem: Problem, name: str, values: Array) -> Array:
    """Whole numbers as such, though rewards and observation vectors travel as floats."""
    return values.astype(np.int64) if problem.played.probe[name].dtype.kind in "biu" else values
