"""One run as a `gymnasium.Env`."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from woulda.arrays import Array
from woulda.envs.simulator.compiled import CompiledSimulator
from woulda.envs.simulator.episodes import ACTION, ENDED, INTENT, LAST_INTENT, LAST_OBS, OBS, TERMINATED, TRUNCATED
from woulda.envs.views.common import Source, View
from woulda.scm_core.kernels.program import PAID

_INTEGERS = (int, np.int64, np.int32)


class ModelEnv(gymnasium.Env[Any, Any]):
    """Any problem as an environment. Further keywords are the problem's parameters.

    `info["natural_action"]` is what would be done next if the agent did not choose, and `info["feedback"]` holds the
    variables that a step reveals.

    >>> env = gymnasium.make("woulda:woulda/InevitableRegret-v0")
    >>> obs, info = env.reset(seed=0)
    >>> env.step(1 - info["natural_action"])[:4]
    (0, 1.0, True, False)
    """

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 4}

    def __init__(
        self, path: Source | None = None, intent: bool = False, render_mode: str | None = None, **parameters: Any
    ) -> None:
        self._view = view = View(path, 1, intent, render_mode, parameters)
        self.metadata = {**self.metadata, "render_modes": view.render_modes}
        self.observation_space, self.action_space = view.observation_space, view.action_space
        self.render_mode, problem = render_mode, view.problem
        self._arms, self._intents, self._intent = len(problem.arms), view.encode.intents, int(intent)
        self._shows_natural, self._has_feedback = view.shows_natural, bool(problem.feedback)
        self._width = 0 if problem.observations.count else problem.observations.width
        self._intent_codes = np.eye(self._arms, dtype=np.float32) if intent and self._width else None
        self._direct: CompiledSimulator | None = None  # Reading its arrays directly spares a dozen small ones.
        self._ended = False  # The simulator then stands at the start of the next episode already.

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start an episode: with a seed, the first of that seed, and otherwise the next."""
        view = self._view
        if seed is not None or not view.seeded:
            view.seed(seed)
            super().reset(seed=None if seed is None else int(seed))
            if isinstance(view.simulator, CompiledSimulator) and self._arms:
                copied = view.simulator.assembly.copies.keys()
                self._direct = view.simulator if copied.isdisjoint(view.problem.feedback) else None
        elif not self._ended:
            view.simulator.restart(True, skip=1)
        self._ended, simulator = False, self._direct
        if simulator is None:
            return self._show(view.simulator.obs, view.simulator.natural, {})
        natural = simulator.state.item(INTENT)
        info = {"natural_action": natural} if self._shows_natural else {}
        if self._width:
            return self._vector(simulator.registers, simulator.assembly.seen, natural), info
        return simulator.state.item(OBS) * self._intents + natural * self._intent, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Play one action."""
        simulator = self._direct
        if simulator is None or type(action) not in _INTEGERS or not 0 <= action < self._arms:
            return self._step_as_batch(action)
        state = simulator.state
        state[ACTION, 0] = action
        if status := simulator.advance():
            raise simulator.error(status)
        item = state.item
        self._ended = ended = item(ENDED)
        natural = item(LAST_INTENT)
        info: dict[str, Any] = {"natural_action": natural} if self._shows_natural else {}
        if self._has_feedback:
            info["feedback"] = simulator.feedback_of_first()
        if self._width:
            obs = self._vector(simulator.registers, simulator.assembly.last_seen, natural)
        else:
            obs = item(LAST_OBS) * self._intents + natural * self._intent
        return obs, simulator.reals.item(PAID), ended == TERMINATED, ended == TRUNCATED, info

    def render(self) -> Any:
        """The run as it stands now."""
        return self._view.frames(self._ended)[0] if self.render_mode else None

    def _vector(self, registers: Array, seen: Array, natural: int) -> Array:
        first = seen.item(0)
        vector = registers[first : first + self._width, 0].astype(np.float32)
        return vector if self._intent_codes is None else np.concatenate([vector, self._intent_codes[natural]])

    def _step_as_batch(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        view = self._view
        if not view.seeded:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        one = isinstance(action, np.ndarray) and action.shape == (1,)
        reward, feedback, obs, natural = view.simulator.play(view.problem.arms.check(action if one else [action], 1))
        self._ended = ended = view.simulator.state.item(ENDED)
        shown, info = self._show(obs, natural, feedback)
        return shown, reward.item(), ended == TERMINATED, ended == TRUNCATED, info

    def _show(self, obs: Array, natural: Array, feedback: Mapping[str, Array]) -> tuple[Any, dict[str, Any]]:
        info = {"natural_action": _first(natural)} if self._shows_natural else {}
        if feedback:
            info["feedback"] = {name: _first(column) for name, column in feedback.items()}
        return _first(self._view.encode(obs, natural)), info


def _first(column: Array) -> Any:
    return column.item() if column.ndim == 1 else column[0]
