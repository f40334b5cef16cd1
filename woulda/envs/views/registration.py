"""The catalogue's Gymnasium ids, and its names for `SCM.load`. Registering them loads nothing."""

import functools
from typing import Any

import gymnasium

from woulda.envs import catalogue_index
from woulda.scm_core import named_models


def register() -> None:
    """Register `woulda/Model-v0`, which takes a `path`, and an id for each problem in the catalogue."""
    for name in ("model", *catalogue_index.names()):
        gymnasium.register(
            catalogue_index.gymnasium_id(name),
            entry_point="woulda.envs.views.single:ModelEnv",
            vector_entry_point="woulda.envs.views.vector:ModelVectorEnv",
            kwargs={} if name == "model" else {"path": name},
            order_enforce=False,  # The environment checks that itself, and each wrapper adds to every step.
            disable_env_checker=True,
        )
    named_models.update({name: functools.partial(_model, name) for name in catalogue_index.names()})


def _model(name: str, /, **parameters: Any) -> Any:
    from woulda.envs.problem import Problem

    return Problem.load(name, **parameters).scm
