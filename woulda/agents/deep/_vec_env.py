"""Stable-Baselines3's `VecEnv` over a batch of runs."""

from abc import abstractmethod
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from woulda._base.arrays import Array
from woulda.agents.base import Environment
from woulda.agents.deep._inputs import Input, PolicyInput, rows_of
from woulda.envs.briefing import Briefing
from woulda.envs.simulator.episodes import TRUNCATED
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

    @abstractmethod
    def action_masks(self) -> Array:
        """Whether each action is allowed next, as `[copy, action]`."""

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
        if method_name != "action_masks":
            raise _NoAttributeError(f"The copies are rows of one simulator, so they have no method {method_name!r}.")
        return list(self.action_masks()[list(self._get_indices(indices))])

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


class ProblemVecEnv(_BatchVecEnv):
    """Copies of a problem, for users' own scripts."""

    def __init__(self, view: View, seed: int | None) -> None:
        self._input = PolicyInput(Briefing.of(view.problem, 1, 1, view.intent), view.copies)
        space = self._input.space if self._input.remembers else view.observation_space
        super().__init__(view.copies, space, view.action_space, view.render_mode)
        self.problem = view.problem
        self._view = view
        self.seed(resolve_seed(seed))

    def reset(self) -> Input:
        view = self._view
        if self._seeds[0] is not None:
            view.seed(self._seeds[0])
        else:
            view.simulator.restart(True, skip=1)
        self._reset_seeds()
        natural = view.simulator.natural
        self.reset_infos = self._infos(natural)
        return self._shown(natural)

    def step_wait(self) -> tuple[Input, Array, Array, list[dict[str, Any]]]:
        view = self._view
        simulator = self._view.simulator
        actions = view.checked(self._actions)
        reward, feedback, last_obs, last_natural, _ = simulator.play(actions)
        natural, ended = simulator.natural, simulator.ended
        infos = self._infos(natural)
        if feedback:
            columns = [rows.tolist() if rows.ndim == 1 else rows for rows in feedback.values()]
            for info, over, values in zip(infos, ended.tolist(), zip(*columns, strict=True), strict=True):
                if over or not view.in_turn:
                    info["feedback"] = dict(zip(feedback, values, strict=True))
        self._input.last_action = actions
        obs = self._shown(natural)
        last = obs if self._input.remembers else view.encode(last_obs, last_natural)  # which is then never truncated
        _mark_ends(infos, ended, ended == TRUNCATED, last)
        return obs, reward.astype(np.float32), ended != 0, infos

    def action_masks(self) -> Array:
        return self._view.action_masks()

    def get_images(self) -> list[Any]:
        return self._view.frames()

    def _shown(self, natural: Array) -> Input:
        """What a deep agent's policy gets, so that one that was trained in an experiment can play here."""
        simulator = self._view.simulator
        if self._input.remembers:
            return self._input(simulator.obs, None, simulator.t)
        return self._view.encode(simulator.obs, natural)

    def _infos(self, natural: Array) -> list[dict[str, Any]]:
        view = self._view
        infos = [{"natural_action": each} for each in natural.tolist()] if view.shows_natural else [{} for _ in natural]
        if view.shows_mask:
            for info, mask in zip(infos, view.shown_mask(view.simulator.obs), strict=True):
                info["action_mask"] = mask
        return infos


class MatchVecEnv(_BatchVecEnv):
    """The copies of one scored run, which cannot be reset."""

    def __init__(self, briefing: Briefing, copies: int) -> None:
        self.input = PolicyInput(briefing, copies)
        self._arms = len(briefing.arms)
        super().__init__(copies, self.input.space, briefing.action_space, None)

    def connect(self, env: Environment) -> None:
        """Attach it to the run."""
        self._env = env

    def disconnect(self) -> None:
        """Let go of the run, whose compiled code could not be sent to a worker with the agent."""
        del self._env

    def reset(self) -> Input:
        return self.input(*self._env.seen())

    def action_masks(self) -> Array:
        mask = self._env.mask
        return np.ones((self.num_envs, self._arms), bool) if mask is None else mask

    def step_wait(self) -> tuple[Input, Array, Array, list[dict[str, Any]]]:
        self.input.last_action = self._actions
        step = self._env.step(self._actions)
        obs = self.input(*self._env.seen())
        ended = step.terminated | step.truncated
        infos: list[dict[str, Any]] = [{} for _ in ended]
        last = self.input(step.next_obs, step.next_intent, step.t + 1) if step.truncated.any() else obs
        _mark_ends(infos, ended, step.truncated, last)
        return obs, step.reward.astype(np.float32), ended, infos


def _mark_ends(infos: list[dict[str, Any]], ended: Array, truncated: Array, last: Input) -> None:
    """Without these two keys, a time limit would be learned as a true ending."""
    rows = ended.nonzero()[0]
    for row, cut, obs in zip(rows.tolist(), truncated[rows].tolist(), rows_of(last, rows), strict=True):
        info = infos[row]
        info["TimeLimit.truncated"] = cut
        info["terminal_observation"] = obs
