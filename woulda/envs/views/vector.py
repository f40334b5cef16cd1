"""A batch of runs as a `gymnasium.vector.VectorEnv`."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from woulda._base.arrays import Array
from woulda.envs.simulator.compiled import LAST, NOW
from woulda.envs.simulator.episodes import ENDED, TERMINATED, TRUNCATED
from woulda.envs.views.common import ShowsLimit, Source, View, fresh_seed
from woulda.errors import WouldaError, suggest


class ModelVectorEnv(ShowsLimit, VectorEnv[Any, Any, Any]):
    """Copies of any problem, stepped together by the batch simulator.

    An episode restarts in the `SAME_STEP` by default, since Gymnasium's usual mode wastes half of a bandit's steps.

    Args:
        num_envs: How many copies there are.
        path: A problem, a model file or a catalogue name.
        intent: Whether the observation also holds the natural action.
        render_mode: "ansi", or "rgb_array" if the problem can draw itself.
        autoreset_mode: When a copy whose episode has ended starts its next one.
        max_episode_steps: What takes the place of the problem's time limit.
        **parameters: Values that replace the problem's constants or roles.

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
        **parameters: object,
    ) -> None:
        modes = [mode.value for mode in AutoresetMode]
        if not isinstance(autoreset_mode, AutoresetMode) and autoreset_mode not in modes:
            raise WouldaError(f"Unknown autoreset_mode {autoreset_mode!r}. {suggest(autoreset_mode, modes)}")
        view = View(path, num_envs, intent, render_mode, parameters, max_episode_steps)
        self._view = view
        self._rng_at_reset: np.random.Generator | None = None
        self._mode = AutoresetMode(autoreset_mode)
        self._waiting = np.zeros(num_envs, bool)  # for a reset, after an episode that has ended
        self._everywhere = np.ones(num_envs, bool)
        self._fed_keys = [f"_{name}" for name in view.problem.feedback]
        self.num_envs = num_envs
        self.render_mode = render_mode
        self.metadata = {"autoreset_mode": self._mode, "render_modes": view.render_modes, "render_fps": 4}
        self.single_observation_space = view.observation_space
        self.single_action_space = view.action_space
        self.observation_space = batch_space(view.observation_space, num_envs)
        self.action_space = batch_space(view.action_space, num_envs)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        """Start episodes in every copy, or in those of `options["reset_mask"]`."""
        view = self._view
        chosen = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        if seed is not None and not chosen.all():
            raise WouldaError("A seed restarts every copy, so it cannot go with a partial reset_mask. Leave it out.")
        if isinstance(seed, Sequence | np.ndarray):
            view.seed_each(list(seed), self._waiting)
            # `np_random_seed` is then -1, since no one number replays these episodes.
            self.np_random = np.random.default_rng([int(each) for each in seed if each is not None])
        elif seed is not None:
            view.seed(seed)
            super().reset(seed=int(seed))
        elif not view.seeded or (chosen.all() and self._np_random is not self._rng_at_reset):
            view.seed(fresh_seed(self))
        else:
            view.simulator.restart(chosen & ~self._waiting, skip=1)
        self._rng_at_reset = self._np_random
        self._waiting &= ~chosen
        seen, natural = view.simulator.shown[NOW]
        obs = view.encode(seen, natural)
        if self._waiting.any():
            obs[self._waiting] = self._last[self._waiting]
        return obs, self._info(seen, natural, chosen, {}, chosen)

    def step(self, actions: Any) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        """Play one action in each copy."""
        view = self._view
        waiting = self._waiting
        if not view.seeded or (self._mode is AutoresetMode.DISABLED and waiting.any()):
            raise gymnasium.error.ResetNeeded(
                "Call reset before step, and after an episode ends if autoreset is disabled."
            )
        simulator = view.simulator
        reward = simulator.act(view.checked(actions, ignored=waiting))
        feedback = simulator.feedback()
        outcome = simulator.state[ENDED]
        terminated = outcome == TERMINATED
        truncated = outcome == TRUNCATED
        ended = terminated | truncated
        last, last_natural = simulator.shown[LAST]
        if self._mode is AutoresetMode.SAME_STEP:
            seen, natural = simulator.shown[NOW]
            (rows,) = ended.nonzero()
            going_on = feedback if len(rows) < len(ended) and not view.in_turn else {}
            info = self._info(seen, natural, self._everywhere, going_on, ~ended)
            if len(rows):
                info["final_obs"] = self._final_obs(last, last_natural, rows)
                info["_final_obs"] = ended.copy()
                info["final_info"] = self._info(last, last_natural, ended, feedback, ended.copy())
                info["_final_info"] = ended
            return view.encode(seen, natural), reward, terminated, truncated, info
        obs = view.encode(last, last_natural)
        last, natural = last.copy(), last_natural.copy()
        stepped = ~waiting
        if waiting.any():  # These were to spend the step on their reset, so they go back: their noise is the same.
            simulator.restart(waiting, skip=-ended.astype(np.int32))
            seen, first = simulator.shown[NOW]
            obs[waiting] = view.encode(seen, first)[waiting]
            natural[waiting] = first[waiting]
            last[waiting] = seen[waiting]
            reward[waiting] = 0
        self._waiting = ended & stepped
        self._last = obs.copy()
        fed = self._waiting.copy() if view.in_turn else stepped
        info = self._info(last, natural, self._everywhere, feedback if fed.any() else {}, fed)
        return obs, reward, terminated & stepped, truncated & stepped, info

    def action_masks(self) -> Array:
        """Whether each action is allowed next, as `[copy, action]`."""
        return self._view.action_masks()

    def render(self) -> Any:
        """Each copy as it stands now."""
        return tuple(self._view.frames(self._waiting)) if self.render_mode else None

    def _info(
        self, seen: Array, natural: Array, where: Array, feedback: Mapping[str, Array], fed: Array
    ) -> dict[str, Any]:
        """Gymnasium's layout: each key has a mask `_key`. `fed` is the feedback's, and `where` that of the others."""
        info: dict[str, Any] = {}
        if self._view.shows_natural:
            info["natural_action"] = natural.astype(np.int64 if natural.ndim == 1 else float)
            info["_natural_action"] = where.copy()
        if self._view.shows_mask:
            info["action_mask"] = self._view.shown_mask(seen)
            info["_action_mask"] = where.copy()
        if feedback:
            info["feedback"] = {**dict.fromkeys(self._fed_keys, fed), **feedback}
            info["_feedback"] = fed
        return info

    def _final_obs(self, seen: Array, natural: Array, rows: Array) -> Array:
        """An object array with the observations of some rows, and None elsewhere."""
        if seen.ndim == natural.ndim == 1 and len(rows) == self.num_envs:
            return self._view.encode(seen, natural).astype(object)
        last = self._view.encode(seen[rows], natural[rows])
        objects = np.empty(self.num_envs, object)
        objects[rows] = last if last.ndim == 1 else np.fromiter(last, object, len(last))
        return objects
