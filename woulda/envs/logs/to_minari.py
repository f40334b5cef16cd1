"""A sequential log as a Minari data set, which offline reinforcement learning libraries read."""

import warnings
from typing import Any

import numpy as np
import polars as pl

from woulda.envs.arms import Arms
from woulda.envs.logs import columns
from woulda.envs.logs.acting import numbered
from woulda.envs.logs.log import Log, next_column
from woulda.envs.observations import Observations
from woulda.envs.problem import Problem
from woulda.errors import WouldaError, import_extra


def to_minari(log: Log, dataset_id: str, problem: Problem | None = None) -> Any:
    """See `Log.to_minari`."""
    minari = import_extra("minari", "minari", "Exporting to Minari")
    if log.episode is None:
        raise WouldaError("Minari takes about 17 kB an episode, too much for a bandit log. Save it as Parquet.")
    last = log.ends
    names = list(problem.roles.observe if problem else log.context)
    log = log.spelled_as(names, "problem")
    if not all(next_column(name) in log.table or log.ended[last].all() for name in names):
        raise WouldaError("Minari needs the observation after each cut-off episode. Add the next_NAME columns.")
    final = [
        log.table[next_column(name) if next_column(name) in log.table else name].alias(name)[last] for name in names
    ]
    seen = pl.concat([log.table.select(names), pl.DataFrame(final)], how="vertical_relaxed")
    values = {column.name: columns.to_array(columns.filled(column)) for column in seen}
    observations = problem.observations if problem else _observations(values)
    arms = problem.arms if problem else _arms(log.table[log.action])
    obs, actions = observations.encode(values, len(log) + log.episodes), numbered(arms, log.table[log.action])
    obs, actions = obs.astype(observations.space().dtype), actions.astype(arms.space().dtype)
    truncated = np.append(log.steps[1:] == 0, True) & ~log.ended
    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations=obs[np.r_[start : end + 1, len(log) + episode]],
            actions=actions[start : end + 1],
            rewards=log.rewards[start : end + 1],
            terminations=log.ended[start : end + 1],
            truncations=truncated[start : end + 1],
            infos={},
        )
        for episode, (start, end) in enumerate(zip(log.starts, last, strict=True))
    ]
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # one for each optional field left out
            spaces = {"action_space": arms.space(), "observation_space": observations.space()}
            return minari.create_dataset_from_buffers(dataset_id, buffers, description=repr(log), **spaces)
    except (ValueError, TypeError) as error:
        raise WouldaError(f"Minari refused {dataset_id!r}: {error}. Use a new id, such as woulda/name-v1.") from error


def _observations(values: dict[str, Any]) -> Observations:
    finite = {name: np.unique(array) for name, array in values.items() if array.dtype.kind != "f" and array.ndim == 1}
    return Observations({name: array.shape[1:] for name, array in values.items()}, finite)


def _arms(action: pl.Series) -> Arms:
    values = columns.to_array(columns.encode(action)[0])
    if action.dtype.is_float() and len(values) > 100:
        return Arms.continuous({action.name: (values[0], values[-1])}, optional=False)
    return Arms.finite({action.name: values}, optional=False)
