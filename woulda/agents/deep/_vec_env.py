"""Stable-Baselines3's `VecEnv` over a batch of runs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from woulda._base.arrays import Array
from woulda.envs.simulator.episodes import TRUNCATED
from woulda.envs.step import Step
from woulda.envs.views.common import View
from woulda.errors import WouldaError
from woulda.scm_core.noise import resolve_seed


class _NoAttributeError(WouldaError, AttributeError):
    pass


class _BatchVecEnv(VecEnv):
    """What both kinds share: there are no separate environments behind the copies."""

    def __init__(
        self, copies: int, observations: spaces.Space[Any], actions: spaces.Space[Any], mode: str | None
    ) -> None:
        self.render_mode = mode
        super().__init__(copies, observations, actions)

    def step_async(self, actions: Array) -> None:
        self._actions = actions

    def close(self) -> None:
        pass

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        raise _NoAttributeError(
            f"The copies are rows of one simulator, so setting {attr_name!r} would change nothing. To change a "
            f"constant, make another environment: sb3_env(problem, {attr_name}=...)."
        )

    def env_method(self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any) -> list[Any]:
        raise _NoAttributeError(f"The copies are rows of one simulator, so they have no method {method_name!r}.")

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


class ProblemVecEnv(_BatchVecEnv):
    """Copies of a problem, for users' own scripts."""

    def __init__(self, view: View, seed: int | None) -> None:
        super().__init__(view.copies, view.observation_space, view.action_space, view.render_mode)
        self.problem, self._view = view.problem, view
        self.seed(resolve_seed(seed))

    def reset(self) -> Array:
        view = self._view
        if self._seeds[0] is not None:
            view.seed(self._seeds[0])
        else:
            view.simulator.restart(True, skip=1)
        self._reset_seeds()
        natural = view.simulator.natural
        self.reset_infos = self._infos(natural)
        return view.encode(view.simulator.obs, natural)

    def step_wait(self) -> tuple[Array, Array, Array, list[dict[str, Any]]]:
        view, simulator = self._view, self._view.simulator
        actions = self.problem.arms.check(self._actions, self.num_envs)
        reward, feedback, last_obs, last_natural, _ = simulator.play(actions)
        natural, ended = simulator.natural, simulator.ended
        infos = self._infos(natural)
        if feedback:
            columns = [rows.tolist() if rows.ndim == 1 else rows for rows in feedback.values()]
            for info, values in zip(infos, zip(*columns, strict=True), strict=True):
                info["feedback"] = dict(zip(feedback, values, strict=True))
        _mark_ends(infos, ended, ended == TRUNCATED, view.encode(last_obs, last_natural))
        return view.encode(simulator.obs, natural), reward.astype(np.float32), ended != 0, infos

    def get_images(self) -> list[Any]:
        return self._view.frames()

    def _infos(self, natural: Array) -> list[dict[str, Any]]:
        if self._view.shows_natural:
            return [{"natural_action": action} for action in natural.tolist()]
        return [{} for _ in natural]


class MatchVecEnv(_BatchVecEnv):
    """The copies of one scored run, which cannot be reset. `show(obs, intent, t)` gives what the policy sees."""

    def __init__(
        self,
        copies: int,
        observations: spaces.Space[Any],
        actions: spaces.Space[Any],
        show: Callable[[Array, Array | None, Array], Array],
    ) -> None:
        super().__init__(copies, observations, actions, None)
        self.show = show

    def connect(self, seen: Callable[[], tuple[Array, Array | None, Array]], play: Callable[[Any], Step]) -> None:
        """Attach it to a match."""
        self._seen, self._play = seen, play

    def reset(self) -> Array:
        return self.show(*self._seen())

    def step_wait(self) -> tuple[Array, Array, Array, list[dict[str, Any]]]:
        step = self._play(self._actions)
        obs, ended = self.show(*self._seen()), step.terminated | step.truncated
        infos: list[dict[str, Any]] = [{} for _ in ended]
        last = self.show(step.next_obs, step.next_intent, step.t + 1) if step.truncated.any() else obs
        _mark_ends(infos, ended, step.truncated, last)
        return obs, step.reward.astype(np.float32), ended, infos


def _mark_ends(infos: list[dict[str, Any]], ended: Array, truncated: Array, last: Array) -> None:
    """Without these two keys, a time limit would be learned as a true ending."""
    rows = ended.nonzero()[0]
    for row, cut, obs in zip(rows.tolist(), truncated[rows].tolist(), last[rows], strict=True):
        info = infos[row]
        info["TimeLimit.truncated"], info["terminal_observation"] = cut, obs
