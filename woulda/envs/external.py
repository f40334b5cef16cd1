"""An ordinary Gymnasium environment as a problem. It has no model, so no optima, regret, intent or logs."""

import math
import weakref
import zlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from woulda.arrays import Array
from woulda.envs.arms import MAX_ARMS, Arms
from woulda.envs.observations import MAX_INDEXED, Observations
from woulda.envs.problem import Problem
from woulda.envs.simulator.base import Options
from woulda.envs.step import Step
from woulda.envs.truth.base import Optimum, Truth
from woulda.errors import WouldaError
from woulda.fingerprint import fingerprint
from woulda.scm_core.model import SCM

# Names for the three things that any environment has. These equations are never played.
_OUTLINE = {"obs": "normal(0, 1)", "action": "bernoulli(sigmoid(obs))", "reward": "normal(obs + action, 1)"}


class ExternalProblem(Problem):
    """The environment that `gymnasium.make(id, **options)` builds. Its returns are discounted by `discount`.

    >>> ExternalProblem("FrozenLake-v1").observations.space()
    Discrete(16)
    """

    def __init__(self, id: str, /, discount: float = 1.0, **options: Any) -> None:
        try:
            env = gymnasium.make(id, **options)
        except Exception as error:
            raise WouldaError(f"Gymnasium cannot make {id!r}: {error}") from error
        with env:
            assert env.spec is not None
            self.spec = env.spec
            self.seen, self.done = _Coding(env.observation_space, MAX_INDEXED), _Coding(env.action_space, MAX_ARMS)
        roles = {"action": "action", "reward": "reward", "observe": ["obs"], "intent": False, "discount": discount}
        super().__init__(SCM(equations=_OUTLINE, name=self.spec.id), hooks=None, **roles)
        self.horizon, self.time_limit, self.sequential = None, self.spec.max_episode_steps, True
        self.arms, self.observations = self.done.arms(), self.seen.observations()

    @cached_property
    def truth(self) -> Truth:
        return Truth(Optimum(note="a Gymnasium environment has no model"))

    @cached_property
    def granted_model(self) -> Problem:
        raise WouldaError(f"{self.name!r} is a Gymnasium environment, which has no model to grant.")

    @cached_property
    def fingerprint(self) -> str:
        code = self.spec.entry_point
        code = gymnasium.envs.registration.load_env_creator(code) if isinstance(code, str) else code
        return fingerprint([self.spec.id, code, sorted(self.spec.kwargs.items()), self.time_limit, self.discount])

    def simulator(self, runs: Array, seed: int, options: Options) -> Any:
        """What `simulate` gives for this problem."""
        if options.stream not in ("world", "test") or options.scenario:
            raise WouldaError(f"{self.name!r} is a Gymnasium environment, so it has no logs or replay.")
        return _Copies(self, runs, seed, options)


class _Coding:
    """A space's points as one index, where it is made of few enough discrete choices, and otherwise as a vector."""

    def __init__(self, space: spaces.Space[Any], most: int) -> None:
        if not space.is_np_flattenable:
            raise WouldaError(f"The space {space} has no fixed size. Wrap the environment, and register that.")
        sizes = _choices(space)
        self.space, self.sizes = space, sizes if sizes and math.prod(sizes) <= most else []
        self._starts = np.cumsum([0, *self.sizes[:-1]])  # of each choice, in Gymnasium's one-hot flattening

    def observations(self) -> Observations:
        if self.sizes:
            return Observations({"obs": ()}, {"obs": np.arange(math.prod(self.sizes))})
        return Observations({"obs": (spaces.flatdim(self.space),)})

    def arms(self) -> Arms:
        if self.sizes:
            return Arms.finite({"action": np.arange(math.prod(self.sizes))}, optional=False)
        if not (isinstance(self.space, spaces.Box) and self.space.is_bounded()):
            raise WouldaError(f"Actions must be up to {MAX_ARMS:,} discrete ones or a bounded Box, not {self.space}.")
        limits = zip(self.space.low.ravel().tolist(), self.space.high.ravel().tolist(), strict=True)
        return Arms.continuous({f"action {index}": limit for index, limit in enumerate(limits)}, optional=False)

    def encode(self, point: Any) -> Any:
        if self.sizes and isinstance(self.space, spaces.Discrete):
            return point - self.space.start
        flat = np.array(spaces.flatten(self.space, point), dtype=float)
        return np.ravel_multi_index(tuple(np.flatnonzero(flat) - self._starts), self.sizes) if self.sizes else flat

    def decode(self, code: Any) -> Any:
        if isinstance(self.space, spaces.Discrete):
            return int(code + self.space.start)
        if self.sizes:
            code = np.bincount(self._starts + np.unravel_index(code, self.sizes), minlength=sum(self.sizes))
        return spaces.unflatten(self.space, code)


def _choices(space: spaces.Space[Any]) -> list[int]:
    """The size of each discrete choice that a space is made of, or nothing if it has any other part."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return list(space.nvec.ravel().tolist())
    if not isinstance(space, spaces.Tuple | spaces.Dict):
        return []
    parts = [_choices(part) for part in (space.values() if isinstance(space, spaces.Dict) else space)]
    return [size for part in parts for size in part] if all(parts) else []


class _Copies:
    """One environment for each run, stepped like a `Simulator`. Each episode has its own seed, so runs stay paired."""

    intent = None

    def __init__(self, problem: ExternalProblem, runs: Array, seed: int, options: Options) -> None:
        self.problem, self.options, self.size = problem, options, len(runs)
        self._envs = [gymnasium.make(problem.spec, disable_env_checker=True) for _ in runs]
        for env in self._envs:
            weakref.finalize(self, env.close)
        stream = zlib.crc32(options.stream.encode())
        self._seeds = [np.random.default_rng([seed, stream, run]) for run in runs.tolist()]
        self.obs = self._stacked([self._reset(row) for row in range(self.size)])
        self.t = np.zeros(self.size, np.int32)
        self.recorded: Mapping[str, Array] = {}

    def step_checked(self, actions: Array) -> Step:
        """Play one valid action in each run, and start afresh where the episode ends."""
        problem, obs, t = self.problem, self.obs, self.t
        outcomes = [env.step(problem.done.decode(action)) for env, action in zip(self._envs, actions, strict=True)]
        next_obs = self._stacked([outcome[0] for outcome in outcomes])
        reward, terminated, truncated = (np.array([outcome[part] for outcome in outcomes]) for part in (1, 2, 3))
        terminated = terminated.astype(bool)
        truncated = (truncated.astype(bool) | (t + 1 == self.options.time_limit)) & ~terminated
        self.obs, self.t = next_obs.copy(), np.where(terminated | truncated, 0, t + 1).astype(np.int32)
        for row in np.flatnonzero(self.t == 0).tolist():
            self.obs[row] = problem.seen.encode(self._reset(row))
        self.recorded = {"obs": obs, "action": actions, "reward": reward.astype(float)}
        return Step(obs, None, actions, self.recorded["reward"], {}, next_obs, None, terminated, truncated, t)

    def _reset(self, row: int) -> Any:
        return self._envs[row].reset(seed=int(self._seeds[row].integers(2**31)))[0]

    def _stacked(self, points: list[Any]) -> Array:
        seen = self.problem.seen
        return np.array([seen.encode(point) for point in points], np.int32 if seen.sizes else float)
