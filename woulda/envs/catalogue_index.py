"""The catalogue's names, files and Gymnasium ids. Listing and registering them loads no problem."""

import importlib
import tomllib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium

_FOLDER = Path(__file__).parent / "catalogue"


@cache
def files() -> dict[str, Path]:
    """Each problem's file, by name."""
    paths = sorted(path for path in _FOLDER.glob("*/[!_]*") if path.suffix in (".toml", ".py"))
    return {path.stem.replace("_", "-"): path for path in paths if not path.parent.name.startswith("_")}


def names() -> list[str]:
    """The names of all problems."""
    return list(files())


def gymnasium_id(name: str) -> str:
    """A problem's id, such as `woulda/GreedyCasino-v0`."""
    return f"woulda/{name.title().replace('-', '')}-v0"


def description(name: str) -> str:
    """What a problem is, in a paragraph."""
    path = files()[name]
    if path.suffix == ".py":
        return (importlib.import_module(builder(path).__module__).__doc__ or "").strip()
    return str(tomllib.loads(path.read_text(encoding="utf-8"))["description"]).strip()


def builder(path: Path) -> Callable[..., Any]:
    """The `build` function of a catalogue file."""
    build: Callable[..., Any] = importlib.import_module(f"woulda.envs.catalogue.{path.parent.name}.{path.stem}").build
    return build


def register() -> None:
    """Register `woulda/Model-v0`, which takes a `path`, an id for each problem in the catalogue, and two more."""
    for name in ("model", *names()):
        gymnasium.register(
            gymnasium_id(name),
            entry_point="woulda.envs.views.single:ModelEnv",
            vector_entry_point="woulda.envs.views.vector:ModelVectorEnv",
            kwargs={} if name == "model" else {"path": name},
            order_enforce=False,  # The environment checks that itself, and each wrapper adds to every step.
            disable_env_checker=True,
        )
    gymnasium.register("woulda/WindyMiniGrid-v0", "woulda.envs.windy:minigrid")
    gymnasium.register("woulda/WindyInvertedPendulum-v0", "woulda.envs.windy:inverted_pendulum", max_episode_steps=1000)
