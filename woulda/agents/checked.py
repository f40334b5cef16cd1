"""The checks on what a built-in agent is handed. Its kernels index their tables with it, and test nothing."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.base import BaseAgent, Environment, may_get_mask, with_mask
from woulda.envs.observations import as_objects
from woulda.envs.step import MASK, Step
from woulda.errors import WouldaError
from woulda.scm_core.language.labels import is_text, positions

_ROUNDING = 1e-6  # how far past its range single precision can take a reward, as a share of that range
_ENDLESS = 2**31  # steps, which no episode reaches

Shape = tuple[int, ...]


class CheckedAgent(BaseAgent):
    """An agent that refuses what its problem could not have given, before any of its state changes.

    Each argument has one item for each run. An agent of one run also takes single values, and its `recommend` any
    number of questions. A blind agent ignores the intent, whatever it is. A `mask` says which arms are allowed, where
    the problem rules some out and the observation does not tell which.

    Attributes:
        reads_last_obs: Whether it learns from the `next_obs` of a step that ends an episode.
    """

    reads_last_obs = False

    def act(self, obs: Any, intent: Any, t: Any = None, mask: Any = None) -> Array:
        """Each run's action."""
        obs, intent, t = self._situation(obs, intent, self._step(t), (self.briefing.runs,))
        return self.act_checked(obs, intent, t, **with_mask(self._mask(mask, t.shape)))

    def update(self, step: Step) -> None:
        """Learn from one step of each run."""
        if not isinstance(step, Step):
            raise WouldaError(f"update takes a woulda.Step, not {step!r:.60}. Build one from what happened.")
        briefing = self.briefing
        shape = (briefing.runs,)
        obs, intent, t = self._situation(step.obs, step.intent, step.t, shape)
        action = briefing.arms.check([step.action] if np.isscalar(step.action) else step.action, briefing.runs)
        reward = self._reward(step.reward, t)
        feedback = self._feedback(step.feedback, shape)
        terminated = _indices("terminated", step.terminated, shape, 2) == 1
        truncated = (_indices("truncated", step.truncated, shape, 2) == 1) & ~terminated
        if terminated.all():  # Nothing follows, so anything may stand for it.
            next_obs = self._obs("next_obs", step.next_obs, shape) if self.reads_last_obs else obs
            next_intent = intent
        else:
            next_obs = self._obs("next_obs", step.next_obs, shape)
            next_intent = self._intent("next_intent", step.next_intent, shape)
        self.update_checked(
            Step(obs, intent, action, reward, feedback, next_obs, next_intent, terminated, truncated, t)
        )

    def recommend(self, obs: Any, intent: Any, t: Any = None, mask: Any = None) -> Array:
        """Each run's best guess. The arguments may have a first axis of questions."""
        t = self._step(t)
        runs = self.briefing.runs
        shape = _array("t", t).shape
        if not shape or 0 in shape or (runs > 1 and shape[-1] != runs):
            shape = (runs,)
        seen, intended, steps = self._situation(obs, intent, t, shape)
        allowed = self._mask(mask, shape)
        answers = self.recommend_checked(
            seen.reshape(-1, runs, *seen.shape[len(shape) :]),
            None if intended is None else intended.reshape(-1, runs, *intended.shape[len(shape) :]),
            steps.reshape(-1, runs),
            **with_mask(None if allowed is None else allowed.reshape(-1, runs, allowed.shape[-1])),
        )
        return answers.reshape(*shape, *answers.shape[2:])

    def drive(self, env: Environment) -> None:
        """Play an experiment, whose steps come from the simulator and need no check."""
        self._interact(env, self.act_checked, self.update_checked)

    @abstractmethod
    def act_checked(self, obs: Array, intent: Array | None, t: Array) -> Array:
        """`act`, for valid arguments."""

    @abstractmethod
    def update_checked(self, step: Step) -> None:
        """`update`, for a valid step."""

    @abstractmethod
    def recommend_checked(self, obs: Array, intent: Array | None, t: Array) -> Array:
        """`recommend`, for valid arguments whose first axes are `[question, run]`."""

    def _step(self, t: Any) -> Any:
        """`t`, which a bandit can do without."""
        if t is None and self.briefing.horizon != 1:
            raise WouldaError("The agent needs t, the step within the episode. Pass it after the intent.")
        return np.zeros(self.briefing.runs, np.int32) if t is None else t

    def _situation(self, obs: Any, intent: Any, t: Any, shape: Shape) -> tuple[Array, Array | None, Array]:
        steps = _indices("t", t, shape, self.briefing.horizon or _ENDLESS)
        return self._obs("obs", obs, shape), self._intent("intent", intent, shape), steps

    def _obs(self, name: str, given: Any, shape: Shape) -> Array:
        observations = self.briefing.observations
        if observations.count:
            return _indices(name, given, shape, observations.count)
        if observations.structure is not None:
            points = given if isinstance(given, np.ndarray) and given.dtype == object else as_objects([given])
            if not all(map(observations.structure.contains, points.ravel())):
                raise WouldaError(f"Invalid {name} {given!r:.60}. Give a point of {observations.structure!s:.200}.")
            return _shaped(name, points, shape)
        vectors = _reals(name, given, (*shape, observations.width))
        column = 0
        for variable, own in observations.shapes.items():
            values = observations.values.get(variable)
            if values is not None and is_text(values):
                places = vectors[..., column]
                wrong = ~np.isin(places, np.arange(len(values)))
                _refuse(name, places, wrong, f"{variable} as a whole number from 0 to {len(values) - 1}")
            column += math.prod(own)
        return vectors

    def _intent(self, name: str, given: Any, shape: Shape) -> Array | None:
        if not self.briefing.intent:
            return None
        if (bounds := self.briefing.arms.bounds) is not None:
            return None if given is None else _reals(name, given, (*shape, bounds.shape[1]))
        return _indices(name, given, shape, len(self.briefing.arms))

    def _mask(self, given: Any, shape: Shape) -> Array | None:
        if given is None:
            return None
        mask = _indices(MASK, given, (*shape, len(self.briefing.arms)), 2) == 1
        if not may_get_mask(self.briefing):
            if not mask.all():
                raise WouldaError("This agent learned where every arm is allowed, and cannot skip any. Give no mask.")
            return None
        if not mask.any(axis=-1).all():
            raise WouldaError("The mask allows no arm. Allow at least one in each row.")
        return np.asarray(mask)

    def _reward(self, given: Any, t: Array) -> Array:
        reward = _reals("reward", given, t.shape)
        is_early = (t < len(self.briefing.decisions) - 1) & (reward == 0)  # The last decision brings the reward.
        low, high = self.briefing.reward_range
        if self.briefing.binary_reward:
            _refuse("reward", reward, (reward != 0) & (reward != 1), "0 or 1, as the problem does")
        possible = np.where(is_early, reward, np.clip(reward, low, high))
        wrong = np.abs(possible - reward) > _ROUNDING * ((high - low) or abs(low))
        _refuse("reward", reward, wrong, f"a number from {low} to {high}, as the problem does")
        return np.asarray(possible)

    def _feedback(self, given: Any, shape: Shape) -> dict[str, Array]:
        checked = {}
        for variable, values in self.briefing.feedback.items():
            if not isinstance(given, Mapping) or variable not in given:
                raise WouldaError(f"The feedback lacks {variable}. Give each of {list(self.briefing.feedback)!r:.200}.")
            name = f"feedback[{variable!r}]"
            found = _array(name, given[variable])
            if values is None:
                found = _shaped(name, found, (*shape, *found.shape[1:]))  # Its own shape is not briefed.
                checked[variable] = found if is_text(found) else _reals(name, found, found.shape)
            else:
                found = _shaped(name, found, shape)
                places = positions(values, found)
                _refuse(name, found, places < 0, f"one of {values.tolist()!r:.200}")
                checked[variable] = values[places]
        if self.briefing.masked and isinstance(given, Mapping):
            checked |= with_mask(self._mask(given.get(MASK), shape))
        return checked


def _array(name: str, given: Any) -> Array:
    try:
        return np.asarray(given)
    except ValueError:
        raise WouldaError(f"The rows of {name} differ in length. Give an array with one row for each run.") from None


def _shaped(name: str, given: Any, shape: Shape) -> Array:
    """The array, which may leave out the axis of runs where there is only one."""
    array = _array(name, given)
    if shape[0] == 1 and array.shape == shape[1:]:
        array = array[None]
    if array.shape != shape:
        raise WouldaError(f"Invalid {name} {given!r:.60}. Give an array of shape {shape}, with a row for each run.")
    return array


def _indices(name: str, given: Any, shape: Shape, count: int) -> Array:
    array = _shaped(name, given, shape)
    wanted = f"a whole number from 0 to {count - 1}" if count > 1 else "0, the only one that this agent knows"
    if array.dtype.kind not in "biu":
        raise WouldaError(f"Invalid {name} {given!r:.60}. Give {wanted}.")
    if int(array.min()) < 0 or int(array.max()) >= count:
        _refuse(name, array, (array < 0) | (array >= np.int64(count)), wanted)
    return array.astype(np.int32, copy=False)


def _reals(name: str, given: Any, shape: Shape) -> Array:
    array = _shaped(name, given, shape)
    if array.dtype.kind not in "biuf":
        raise WouldaError(f"Invalid {name} {given!r:.60}. Give finite numbers.")
    _refuse(name, array, ~np.isfinite(array), "finite numbers")
    return array.astype(float)


def _refuse(name: str, array: Array, wrong: Array, wanted: str) -> None:
    if wrong.any():
        raise WouldaError(f"Invalid {name} {array[wrong].item(0)!r:.60}. Give {wanted}.")
