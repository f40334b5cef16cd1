"""A batch of runs as a `gymnasium.vector.VectorEnv`."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from woulda.arrays import Array
from woulda.envs.simulator.episodes import TERMINATED, TRUNCATED
from woulda.envs.views.common import Source, View
from woulda.errors import WouldaError, suggest


class ModelVectorEnv(VectorEnv[Any, Any, Any]):
    """Copies of any problem, stepped together by the batch simulator.

    An episode restarts in the `SAME_STEP` by default, since Gymnasium's usual mode wastes half of a bandit's steps.

    >>> envs = gymnasium.make_vec("woulda:woulda/InevitableRegret-v0", num_envs=3)
    >>> obs, info = envs.reset(seed=0)
    >>> envs.step(1 - info["natural_action"])[1].tolist()
    [1.0, 1.0, 1.0]
    """

    def __init__(
        self,
        num_envs: int = 1,
        path: Source | None = None,
        intent: bool = False,
        render_mode: str | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.SAME_STEP,
        max_episode_steps: int | None = None,
        **parameters: Any,
    ) -> None:
        modes = [mode.value for mode in AutoresetMode]
        if not isinstance(autoreset_mode, AutoresetMode) and autoreset_mode not in modes:
            raise WouldaError(f"Unknown autoreset_mode {autoreset_mode!r}. {suggest(autoreset_mode, modes)}")
        self._view = view = View(path, num_envs, intent, render_mode, parameters, max_episode_steps)
        self._mode, self._waiting = AutoresetMode(autoreset_mode), np.zeros(num_envs, bool)
        self.num_envs, self.render_mode = num_envs, render_mode
        self.metadata = {"autoreset_mode": self._mode, "render_modes": view.render_modes, "render_fps": 4}
        self.single_observation_space, self.single_action_space = view.observation_space, view.action_space
        self.observation_space = batch_space(view.observation_space, num_envs)
        self.action_space = batch_space(view.action_space, num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        """Start episodes in every copy, or in those of `options["reset_mask"]`."""
        view, chosen = self._view, (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        if seed is not None and not chosen.all():
            raise WouldaError("A seed restarts every copy, so it cannot go with a partial reset_mask. Leave it out.")
        if seed is not None or not view.seeded:
            view.seed(seed)
            super().reset(seed=seed if isinstance(seed, int) else None)
        else:
            view.simulator.restart(chosen & ~self._waiting, skip=1)
        self._waiting &= ~chosen
        natural = view.simulator.natural
        obs = view.encode(view.simulator.obs, natural)
        if self._waiting.any():
            obs[self._waiting] = self._last[self._waiting]
        return obs, self._info(natural, {}, chosen)

    def step(self, actions: Any) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        """Play one action in each copy."""
        view, waiting, everywhere = self._view, self._waiting, np.ones(self.num_envs, bool)
        if not view.seeded or (self._mode is AutoresetMode.DISABLED and waiting.any()):
            raise gymnasium.error.ResetNeeded(
                "Call reset before step, and after an episode ends if autoreset is disabled."
            )
        simulator = view.simulator
        reward, feedback, last_obs, last_natural = simulator.play(view.problem.arms.check(actions, self.num_envs))
        outcome = simulator.ended
        ended = outcome != 0
        if self._mode is AutoresetMode.SAME_STEP:
            natural = simulator.natural
            obs, info = view.encode(simulator.obs, natural), self._info(natural, feedback, everywhere, ~ended)
            if ended.any():
                rows = slice(None) if ended.all() else ended
                last = view.encode(last_obs[rows], last_natural[rows])
                info |= {"final_obs": _objects(last, ended), "_final_obs": ended, "_final_info": ended.copy()}
                info["final_info"] = self._info(last_natural, feedback, ended)
        else:
            last = view.encode(last_obs, last_natural)
            if waiting.any():  # These were to spend the step on their reset, so they go back: their noise is the same.
                simulator.restart(waiting, skip=-ended.astype(np.int32))
                last_natural[waiting] = simulator.natural[waiting]
                last[waiting] = view.encode(simulator.obs, last_natural)[waiting]
                reward[waiting] = outcome[waiting] = 0
            obs, info = last, self._info(last_natural, feedback, everywhere, ~waiting)
            self._waiting, self._last = outcome != 0, last.copy()
        return obs, reward, outcome == TERMINATED, outcome == TRUNCATED, info

    def render(self) -> Any:
        """Each copy as it stands now."""
        return tuple(self._view.frames(self._waiting)) if self.render_mode else None

    def _info(
        self, natural: Array, feedback: Mapping[str, Array], where: Array, fed: Array | None = None
    ) -> dict[str, Any]:
        """Gymnasium's layout: each key has a mask `_key`. `fed` is the feedback's, if it differs."""
        info: dict[str, Any] = {}
        if self._view.shows_natural:
            info = {
                "natural_action": natural.astype(np.int64 if natural.ndim == 1 else float),
                "_natural_action": where.copy(),
            }
        fed = (where if fed is None else fed).copy()
        if feedback and fed.any():
            info |= {"feedback": {f"_{name}": fed for name in feedback} | dict(feedback), "_feedback": fed}
        return info


def _objects(observations: Array, where: Array) -> Array:
    """An object array with these observations where a mask holds, and None elsewhere."""
    if observations.ndim == 1 and len(observations) == len(where):
        return observations.astype(object)
    objects = np.empty(len(where), object)
    objects[where] = observations if observations.ndim == 1 else np.fromiter(observations, object, len(observations))
    return objects
