"""The catalogue's Gymnasium ids. Registering them loads nothing."""

import gymnasium

from woulda.envs import catalogue_index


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
