"""A sequential log as a Minari data set, which offline reinforcement learning libraries read."""

import dataclasses
import json
import shutil
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import polars as pl
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from woulda._base import columns
from woulda._base.arrays import Array
from woulda.envs import catalogue_index
from woulda.envs.episodes import Episodes
from woulda.envs.external import ExternalProblem
from woulda.envs.interface import BaseProblem
from woulda.envs.naming import next_column, numbered
from woulda.envs.observations import Observations, as_objects
from woulda.envs.problem import Problem
from woulda.envs.spaces import SpacePart, assembled, parts_of
from woulda.errors import WouldaError, import_extra, listing
from woulda.scm_core.files import model_contents
from woulda.scm_core.language.labels import positions

_LOSSLESS = {"jpeg_encoding": False}  # Minari would otherwise change the pixels of images.


class _Points(NamedTuple):
    """A space, and a point of it for each row."""

    space: spaces.Space[Any]
    rows: Array

    def stacked(self, chosen: Array | slice) -> Any:
        """Some rows, as Minari holds them: an array for each part of the space, or a list of texts."""
        rows = self.rows[chosen]
        if rows.dtype != object:
            return rows.astype(self.space.dtype)
        parts = parts_of(self.space).values()
        columns = ([part.of(point) for point in rows] for part in parts)
        return assembled(self.space, map(_column, parts, columns))


def _column(part: SpacePart, values: list[Any]) -> Any:
    return values if part.is_text else np.array(values, part.space.dtype)


def to_minari(
    dataset_id: str,
    episodes: Episodes,
    table: pl.DataFrame,
    observed: Sequence[str],
    action_column: str,
    problem: BaseProblem | None,
    description: str,
) -> Any:
    """Store episodes whose observations and actions are in these columns of a table. See `Log.to_minari`."""
    minari = import_extra("minari", "minari", "Exporting to Minari")
    seen = _seen(episodes, table, observed)
    action = table[action_column]
    steps = episodes.steps
    count = episodes.rows + episodes.count
    if problem:
        _require_known(seen, problem.observations)
        obs = _Points(problem.observations.space(), problem.observations.encode(_arrays(seen), count))
        actions = _Points(problem.arms.space(), numbered(problem.arms, action))
        if isinstance(problem, ExternalProblem):
            if not all(part.is_array or part.is_text for part in parts_of(problem.obs_coding.space).values()):
                raise WouldaError(
                    f"Minari cannot hold observations in {problem.obs_coding.space!s:.200}. Wrap the environment in "
                    "gymnasium.wrappers.FlattenObservation."
                )
            obs, actions = (
                _Points(coding.space, as_objects([coding.decode(code) for code in points.rows]))
                for coding, points in ((problem.obs_coding, obs), (problem.action_coding, actions))
            )
    else:
        obs = _own_observations(seen, count)
        actions = _own_actions(action)
        for column in filter(_holds_labels, (*seen, action)):
            description += f"\n{column.name} counts from 0 through {_labels(column).tolist()}."
    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations=obs.stacked(np.r_[start : end + 1, episodes.rows + episode]),
            actions=actions.stacked(slice(start, end + 1)),
            rewards=steps.reward[start : end + 1],
            terminations=steps.terminated[start : end + 1],
            truncations=steps.truncated[start : end + 1],
            infos={},
        )
        for episode, (start, end) in enumerate(zip(episodes.starts, episodes.ends, strict=True))
    ]
    return _store(
        minari,
        dataset_id,
        buffers,
        description=description,
        observation_space=_storable(obs),
        action_space=actions.space,
        env=_spec(problem) if problem else None,
    )


def _storable(obs: _Points) -> spaces.Space[Any]:
    """The space, with a plain `Text` for any other kind of text, such as MiniGrid's missions."""

    def plain(part: SpacePart) -> spaces.Space[Any]:
        if not part.is_text or isinstance(part.space, spaces.Text):
            return part.space
        texts = {part.of(point) for point in obs.rows}
        return spaces.Text(max(1, *map(len, texts)), min_length=0, charset="".join(sorted(set("".join(texts)))))

    def rebuilt(space: spaces.Space[Any]) -> spaces.Space[Any]:
        if isinstance(space, spaces.Dict):
            return spaces.Dict([(key, rebuilt(inner)) for key, inner in space.items()])
        return spaces.Tuple(map(rebuilt, space.spaces)) if isinstance(space, spaces.Tuple) else next(parts)

    parts = map(plain, parts_of(obs.space).values())
    return rebuilt(obs.space)


def _store(minari: Any, dataset_id: str, buffers: list[Any], **fields: Any) -> Any:
    """Minari makes the folder before it reads the id, and one half-made folder breaks its list of all data sets."""
    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (ValueError, TypeError) as error:
        raise WouldaError(f"{dataset_id!r:.80} is no Minari id. Write one such as woulda/name-v0.") from error
    try:
        folder = minari.storage.get_dataset_path(dataset_id)
        if folder.exists():
            raise WouldaError(f"Minari has {dataset_id!r} already, and never overwrites. Use a new id.")
        with ExitStack() as undo, warnings.catch_warnings(action="ignore", category=UserWarning):  # of fields left out
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            dataset = minari.create_dataset_from_buffers(dataset_id, buffers, **fields, **_LOSSLESS)
            undo.pop_all()
    except (OSError, ValueError) as error:
        raise WouldaError(
            f"Minari cannot store {dataset_id!r}: {error}. Check the folder that MINARI_DATASETS_PATH names."
        ) from error
    return dataset


def _seen(episodes: Episodes, table: pl.DataFrame, names: Sequence[str]) -> list[pl.Series]:
    """Each observed column, followed by what it showed after each episode."""
    seen = []
    for name in names:
        after = next_column(name)
        if after not in table and len(episodes.cut_off):
            raise WouldaError(f"Minari needs the observation after each cut-off episode. Add the column {after!r}.")
        final = table[after if after in table else name].alias(name)[episodes.ends]
        both = pl.concat([table[name].to_frame(), final.to_frame()], how="vertical_relaxed")
        seen.append(columns.filled(both[name]))
    return seen


def _arrays(seen: Sequence[pl.Series]) -> dict[str, Array]:
    return {column.name: columns.to_array(column) for column in seen}


def _require_known(seen: Sequence[pl.Series], observations: Observations) -> None:
    for column in seen:
        values = observations.values.get(column.name)
        if values is not None:
            unknown = pl.Series(positions(values, columns.to_array(column)) < 0)
            columns.refuse_cells(column, unknown, f"The problem's values are {listing(values.tolist())}.")


def _own_observations(seen: Sequence[pl.Series], count: int) -> _Points:
    """With no problem, numbers stay as they are. Labels alone make an index, and beside numbers are positions."""
    if len(seen) == 1 and seen[0].dtype.is_integer():
        return _whole_numbers(seen[0].to_numpy())
    arrays = _arrays(seen)
    labels = {column.name: _labels(column) for column in seen if _holds_labels(column)}
    observations = Observations({name: array.shape[1:] for name, array in arrays.items()}, labels)
    return _Points(observations.space(), observations.encode(arrays, count))


def _own_actions(action: pl.Series) -> _Points:
    values = columns.to_array(action)
    if _holds_labels(action):
        labels = _labels(action)
        return _Points(spaces.Discrete(len(labels)), positions(labels, values))
    if values.ndim == 1 and np.array_equal(values, np.round(values)):
        return _whole_numbers(values)
    vectors = values.reshape(len(values), -1).astype(np.float32)
    return _Points(spaces.Box(vectors.min(axis=0), vectors.max(axis=0)), vectors)


def _whole_numbers(values: Array) -> _Points:
    start = min(int(values.min()), 0)
    return _Points(spaces.Discrete(int(values.max()) - start + 1, start=start), values)


def _holds_labels(column: pl.Series) -> bool:
    return not (column.dtype.is_numeric() or column.dtype.is_nested())


def _labels(column: pl.Series) -> Array:
    """In the order of an `Enum`, whether they occur or not, and otherwise sorted."""
    if isinstance(column.dtype, pl.Enum):
        return columns.to_array(column.dtype.categories)
    if column.dtype == pl.Boolean:
        return columns.to_array(pl.Series([False, True]))
    return np.unique(columns.to_array(column))


def _spec(problem: BaseProblem) -> EnvSpec | None:
    """How Gymnasium makes the problem, in JSON that needs no other file. A user's Python code does not fit in it."""
    if isinstance(problem, ExternalProblem) and problem.spec:
        return problem.spec if _is_json(dataclasses.asdict(problem.spec)) else None
    if not isinstance(problem, Problem):
        return None
    if problem.name in catalogue_index.files():
        parameters = problem.built_with
        if _is_json(parameters) and Problem.load(problem.name, **parameters).fingerprint == problem.fingerprint:
            return _registered(problem.name, {"path": problem.name, **parameters})
    try:
        contents = model_contents(problem.scm, problem.roles.model_dump(mode="json", exclude_defaults=True))
    except WouldaError:
        return None
    return _registered("model", {"path": contents})


def _registered(name: str, keywords: dict[str, Any]) -> EnvSpec:
    return dataclasses.replace(gymnasium.spec(catalogue_index.gymnasium_id(name)), kwargs=keywords)


def _is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True
