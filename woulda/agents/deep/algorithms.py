"""Stable-Baselines3's algorithms as agents (Raffin et al., 2021), and its kind of vector environment."""

import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from woulda._base.limits import MAX_STORED_NUMBERS
from woulda.agents.base import BaseAgent
from woulda.agents.protocol import BatchRng, require, require_numbered
from woulda.agents.registry import agent
from woulda.agents.saved import steps_up_to
from woulda.envs.briefing import Briefing
from woulda.envs.problem import Problem
from woulda.envs.views.common import View
from woulda.errors import import_extra

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

Copies = Annotated[int, Field(ge=1, le=4096)]
_CONTRIBUTED = {"maskable-ppo": ("sb3_contrib", "MaskablePPO")}


@agent("ppo", batch=1, structured=True, library_files=True)
def ppo(briefing: Briefing, rng: BatchRng, n_envs: Copies = 8, **options: Any) -> BaseAgent:
    """Proximal policy optimisation (Schulman et al., 2017), from Stable-Baselines3, which gets any further options.

    Its rollouts default to a twentieth of the run, up to the library's 2,048 steps, so that short runs learn too.
    """
    return _learner("ppo", briefing, rng, n_envs, _with_n_steps(briefing, n_envs, options))


@agent("maskable-ppo", batch=1, masks=True, structured=True, library_files=True)
def maskable_ppo(briefing: Briefing, rng: BatchRng, n_envs: Copies = 8, **options: Any) -> BaseAgent:
    """`ppo` that gives ruled-out actions no probability (Huang and Ontañón, 2022), from sb3-contrib."""
    require(len(briefing.arms), "a finite set of actions. Use 'sac' or 'ppo'")
    return _learner("maskable-ppo", briefing, rng, n_envs, _with_n_steps(briefing, n_envs, options))


@agent("a2c", batch=1, structured=True, library_files=True)
def a2c(briefing: Briefing, rng: BatchRng, n_envs: Copies = 8, **options: Any) -> BaseAgent:
    """Advantage actor-critic (Mnih et al., 2016), from Stable-Baselines3, which gets any further options."""
    return _learner("a2c", briefing, rng, n_envs, options)


@agent("dqn", batch=1, structured=True, library_files=True)
def dqn(briefing: Briefing, rng: BatchRng, n_envs: Copies = 1, **options: Any) -> BaseAgent:
    """Deep Q-learning (Mnih et al., 2015), from Stable-Baselines3, which gets any further options.

    The library's defaults are for Atari. Here the learning rate is 0.001, and the target follows 100 times in a run.
    """
    require_numbered(briefing, "Use 'sac' or 'ppo'")
    defaults = {"learning_rate": 1e-3, "target_update_interval": min(max(briefing.steps // 100, 20), 10_000)}
    return _learner("dqn", briefing, rng, n_envs, _buffer(briefing, n_envs) | defaults | options)


@agent("sac", batch=1, structured=True, library_files=True)
def sac(briefing: Briefing, rng: BatchRng, n_envs: Copies = 1, **options: Any) -> BaseAgent:
    """Soft actor-critic (Haarnoja et al., 2018), from Stable-Baselines3, which gets any further options."""
    require(not len(briefing.arms) and not briefing.arms.unlisted, "continuous actions. Use 'dqn' or 'ppo'")
    return _learner("sac", briefing, rng, n_envs, _buffer(briefing, n_envs) | options)


def sb3_env(
    problem: Problem | str | os.PathLike[str] | Mapping[str, object],
    n_envs: int = 8,
    *,
    intent: bool = False,
    seed: int | None = None,
    render_mode: str | None = None,
    **parameters: object,
) -> "VecEnv":
    """Copies of a problem as a native Stable-Baselines3 `VecEnv`. It needs the `deep` extra.

    Args:
        problem: A `Problem`, a name from the catalogue, a file, or a table.
        n_envs: How many copies are stepped together.
        intent: Whether the observation includes the natural action.
        seed: Decides all exogenous noise. By default it is fresh.
        render_mode: What `render` gives, as in Gymnasium.
        **parameters: The problem's own parameters.

    Returns:
        The environment, whose copies are rows of one simulator.

    Examples:
        >>> sb3_env("greedy-casino", n_envs=4, intent=True, seed=0).reset().shape
        (4,)
    """
    import_extra("stable_baselines3", "deep", "A Stable-Baselines3 environment")
    from woulda.agents.deep._vec_env import ProblemVecEnv

    return ProblemVecEnv(View(problem, n_envs, intent, render_mode, parameters), seed)


def default_n_steps(briefing: Briefing, copies: int) -> int:
    """The steps of each copy in a rollout of PPO."""
    steps = 64 * max(steps_up_to(briefing, 20 * 2048) // 20 // 64, 1)
    return max(steps // copies, 2)


def default_gamma(briefing: Briefing) -> float:
    """The problem's discount, unless that would leave its returns unbounded."""
    return briefing.discount if briefing.discount < 1 or briefing.horizon else 0.99


def require_no_logs(briefing: Briefing) -> None:
    """Refuse logs, which no deep agent reads."""
    require(briefing.logs is None, "to collect its own steps, so it takes no logs. Remove logs = true")


def _with_n_steps(briefing: Briefing, copies: int, options: dict[str, Any]) -> dict[str, Any]:
    return options if "n_steps" in options else options | {"n_steps": default_n_steps(briefing, copies)}


def _buffer(briefing: Briefing, copies: int) -> dict[str, Any]:
    seen = briefing.observations
    fitting = MAX_STORED_NUMBERS // (2 * seen.width or 1) if seen.structure is not None else math.inf  # of images
    return {"buffer_size": min(steps_up_to(briefing, 1_000_000) + copies, 1_000_000, fitting)}


def _learner(algorithm: str, briefing: Briefing, rng: BatchRng, copies: int, options: dict[str, Any]) -> BaseAgent:
    library, name = _CONTRIBUTED.get(algorithm, ("stable_baselines3", algorithm.upper()))
    kind = getattr(import_extra(library, "deep", f"The agent {algorithm!r}"), name)
    from woulda.agents.deep._learner import DeepLearner

    require_no_logs(briefing)
    load = options.pop("load", None)
    save = options.pop("save", None)
    learn = options.pop("learn", True)
    gamma = default_gamma(briefing)
    return DeepLearner(algorithm, kind, briefing, rng, copies, {"gamma": gamma} | options, load, save, learn)
