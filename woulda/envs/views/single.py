"""One run as a `gymnasium.Env`."""

import inspect
from typing import Any

import gymnasium
import numpy as np

from woulda._base.arrays import Array
from woulda.envs.simulator.compiled import LAST, NOW, CompiledSimulator
from woulda.envs.simulator.episodes import ACTION, ENDED, OBS, TERMINATED, TRUNCATED
from woulda.envs.views.common import ShowsLimit, Source, View, fresh_seed
from woulda.scm_core.kernels import PAID

_INTEGERS = (int, np.int64, np.int32)


class ModelEnv(ShowsLimit, gymnasium.Env[Any, Any]):
    """Any problem as an environment.

    `info["natural_action"]` is what would be done next if the agent did not choose, and `info["feedback"]` holds the
    variables that a step reveals. Where not every action is always allowed, `info["action_mask"]` says which are.

    Args:
        path: A problem, a model file or a catalogue name.
        intent: Whether the observation also holds the natural action.
        render_mode: "ansi", or "rgb_array" if the problem can draw itself.
        **parameters: Values that replace the problem's constants or roles.

    >>> env = gymnasium.make("woulda:woulda/InevitableRegret-v0")
    >>> obs, info = env.reset(seed=0)
    >>> env.step(1 - info["natural_action"])[:4]
    (0, 1.0, True, False)
    """

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 4}

    def __init__(
        self, path: Source | None = None, intent: bool = False, render_mode: str | None = None, **parameters: object
    ) -> None:
        view = View(path, 1, intent, render_mode, parameters, _limit_given_to_make(self))
        problem = view.problem
        self._view = view
        self._rng_at_reset: np.random.Generator | None = None
        self.metadata = {**self.metadata, "render_modes": view.render_modes}
        self.observation_space = view.observation_space
        self.action_space = view.action_space
        self.render_mode = render_mode
        self._arms = len(problem.arms)
        self._intents = view.encode.intents
        self._intent = intent
        self._shows_natural = view.shows_natural
        self._shows_mask = view.shows_mask
        self._masked = problem.masked
        self._allowed = problem.allowed
        self._has_feedback = bool(problem.feedback)
        self._indexed = bool(problem.observations.count and (self._arms or not intent))
        self._is_bare_vector = not problem.observations.count and not intent
        self._ended = False  # The simulator then stands at the start of the next episode already.

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start an episode: with a seed, the first of that seed, and otherwise the next."""
        view = self._view
        if seed is not None:
            view.seed(seed)
            super().reset(seed=int(seed))
        elif not view.seeded or self._np_random is not self._rng_at_reset:
            view.seed(fresh_seed(self))
        elif not self._ended:
            view.simulator.restart(True, skip=1)
        self._ended = False
        self._rng_at_reset = self._np_random
        return self._show(view.simulator, NOW)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Play one action."""
        if not self._view.seeded:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        simulator = self._view.simulator
        if type(action) in _INTEGERS and 0 <= action < self._arms and not (self._masked and self._doubts(action)):
            simulator.state[ACTION, 0] = action
            status = simulator.advance()
            if status:
                raise simulator.error(status)
        else:
            batch = action if isinstance(action, np.ndarray) and action.ndim else [action]
            simulator.act(self._view.checked(batch))
        ended = simulator.state.item(ENDED)
        self._ended = ended
        obs, info = self._show(simulator, LAST)
        if self._has_feedback and (ended or not self._view.in_turn):
            info["feedback"] = simulator.feedback_of_first()
        return obs, simulator.reals.item(PAID), ended == TERMINATED, ended == TRUNCATED, info

    def action_masks(self) -> Array:
        """Whether each action is allowed next, as sb3-contrib's `MaskablePPO` asks."""
        return np.asarray(self._view.action_masks()[0])

    def render(self) -> Any:
        """The run as it stands now."""
        return self._view.frames(self._ended)[0] if self.render_mode else None

    def _doubts(self, action: int) -> bool:
        """Whether an action needs the full check, since no table allows it."""
        return self._allowed is None or not self._allowed.item(self._view.simulator.state.item(OBS), action)

    def _show(self, simulator: CompiledSimulator, when: int) -> tuple[Any, dict[str, Any]]:
        """The observation and its info. The two usual kinds are read directly, which spares several small arrays."""
        seen, naturals = simulator.shown[when]
        natural = naturals.item() if self._arms else naturals[0].copy()
        if self._indexed:
            obs = seen.item() * self._intents + natural if self._intent else seen.item()
        elif self._is_bare_vector:
            obs = seen[0].astype(np.float32)
        else:
            obs = self._view.encode(seen, naturals)[0]
        info: dict[str, Any] = {"natural_action": natural} if self._shows_natural else {}
        if self._shows_mask:
            info["action_mask"] = self._view.shown_mask(seen)[0]
        return obs, info


def _limit_given_to_make(env: ModelEnv) -> int | None:
    """The `max_episode_steps` of the `gymnasium.make` that is calling an environment's constructor, if one is.

    `make` hands it only to a `TimeLimit` wrapper, which can cut an episode short but cannot prolong it. A problem's own
    limit differs with its file and keywords, and sizes its tables, so the environment has to read the caller's.
    """
    frame = inspect.currentframe()
    if frame is not None:
        frame = frame.f_back
    while frame is not None and frame.f_locals.get("self") is env:  # a subclass's constructor too
        frame = frame.f_back
    if frame is None or frame.f_code is not gymnasium.make.__code__:
        return None
    given = frame.f_locals["max_episode_steps"]
    spec = frame.f_locals["env_spec"]
    limit: int | None = spec.max_episode_steps if given is None else given
    return limit
