"""Between a problem's numbered arms and observations, and the values that logs and policies are written in."""

import contextlib
from typing import Any

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda.envs.arms import Arms
from woulda.envs.logs.policy import GivenPolicy, is_batched, positions
from woulda.envs.observations import Observations
from woulda.envs.problem import Problem
from woulda.envs.rollout import Policy
from woulda.errors import WouldaError, listing, suggest

INTENT = "intent"
_MOST_TABULATED = 1_000_000


def arm_values(arms: Arms) -> pl.Series:
    """What a log calls each finite arm: the action's value, or where arms set any subset, `do(X=1, Z=0)`."""
    if not arms.optional:
        return pl.Series(arms.values[arms.targets[0]][arms.table[:, 0]])
    settings = (", ".join(f"{name}={value}" for name, value in arms[arm].items()) for arm in range(len(arms)))
    return pl.Series([f"do({setting})" for setting in settings])


def written(arms: Arms, actions: Array) -> pl.Series:
    """The simulator's actions, as a log holds them."""
    if len(arms):
        return arm_values(arms).gather(actions)
    return pl.Series(actions[:, 0] if actions.shape[1] == 1 else actions)


def numbered(arms: Arms, logged: pl.Series) -> Array:
    """A log's actions, as the simulator takes them."""
    if not len(arms):
        return np.asarray(logged.to_numpy(), dtype=float).reshape(len(logged), -1)
    distinct, codes = columns.encode(logged)
    place = positions(distinct, arm_values(arms))[codes]
    columns.refuse_cells(logged, pl.Series(place < 0), f"The model's actions are {listing(arm_values(arms))}.")
    return np.asarray(place, dtype=np.int32)


def playable(policy: Any, arms: Arms, observations: Observations, intent: bool) -> tuple[Policy | str, bool]:
    """A policy in any form as `rollout` takes it, and whether it reads the intent. `intent` says whether it may."""
    if is_batched(policy) or policy in ("natural", "uniform"):
        return policy, intent and callable(policy)
    given = GivenPolicy.parse(policy, list(dict.fromkeys([*observations.shapes, "t", *[INTENT] * intent])))
    if given.expr is None and given.chances is None:
        return "uniform", False
    given.check_labels(observations.values)
    sees = INTENT in given.needs and INTENT not in observations.shapes
    actions = arm_values(arms) if len(arms) else None

    def act(obs: Array, intents: Array | None, t: Array) -> Array:
        values = {"t": t, **observations.decode(obs)}
        if sees and intents is not None:
            values[INTENT] = columns.to_array(written(arms, intents))
        return _amounts(given, values, len(t)) if actions is None else _chances(given, values, len(t), actions)

    width, timed = len(arms) if sees else 1, "t" in given.needs and "t" not in observations.shapes
    if not timed and 0 < observations.count * width * len(arms) <= _MOST_TABULATED:
        obs, intents = np.divmod(np.arange(observations.count * width), width)
        with contextlib.suppress(WouldaError):  # the fault may lie in a context that never comes up
            table = act(obs, intents, 0 * obs)
            return (lambda obs, intents, t: table.take(obs * width + intents if sees else obs, axis=0)), sees
    return act, sees


def _chances(policy: GivenPolicy, values: dict[str, Array], rows: int, actions: pl.Series) -> Array:
    def by_position(chosen: pl.Series) -> pl.Series:
        """As in a model's equations, a whole number picks among labels by position."""
        if actions.dtype != pl.String or not chosen.dtype.is_integer():
            return chosen
        return chosen.replace_strict(range(len(actions)), actions, default=chosen.cast(pl.String))

    table, others = policy.table(values, rows, actions, by_position)
    if others:
        raise WouldaError(f"The policy takes the action {others[0]!r}, which is none. {suggest(others[0], actions)}")
    return table


def _amounts(policy: GivenPolicy, values: dict[str, Array], rows: int) -> Array:
    (_, chosen), *more = policy.choices(values, rows)
    amounts = chosen.cast(pl.Float64, strict=False)
    if more or amounts.has_nulls():
        raise WouldaError("The action is continuous, so the policy must be `uniform` or give a number, with no draws.")
    return np.broadcast_to(amounts.to_numpy(), rows)[:, None]


def spare_name(problem: Problem, name: str) -> str:
    """A name for a column that is not one of the model's variables."""
    return spare_name(problem, name + "_") if name in problem.scm.system.equations else name
