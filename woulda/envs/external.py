"""The kind of problem that is an ordinary Gymnasium environment. It has no model, so no optima, intent or logs."""

import hashlib
import importlib
import math
import sys
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from woulda._base.arrays import Array
from woulda._base.fingerprint import fingerprint
from woulda._base.limits import MAX_COMBINATIONS, MAX_OBJECTS
from woulda.envs.arms import Arms
from woulda.envs.interface import BaseProblem, foreign_among
from woulda.envs.observations import Observations
from woulda.envs.simulator import Options, PythonSimulator, Simulator
from woulda.envs.truth.base import Truth
from woulda.errors import WouldaError
from woulda.scm_core.kernels import EPISODE, RUN

_OBS = "obs"


class ExternalProblem(BaseProblem):
    """The environment that `gymnasium.make(id, **options)` builds. Its returns are discounted by `discount`.

    >>> ExternalProblem("FrozenLake-v1").observations.space()
    Discrete(16)
    """

    largest_batch = 16

    def __init__(self, id: str, /, discount: float = 1.0, **options: Any) -> None:
        try:
            env = gymnasium.make(id, **options)
        except Exception as error:
            raise WouldaError(f"Gymnasium cannot make {id!r}: {error}") from error
        with env:
            assert env.spec is not None
            self.spec = env.spec
            self.obs_coding = _Coding(env.observation_space, MAX_COMBINATIONS)
            self.action_coding = _Coding(env.action_space, MAX_OBJECTS)
        if not (isinstance(discount, int | float) and 0 < discount <= 1):
            raise WouldaError(f"The discount of {id!r} must be above 0 and at most 1, not {discount!r:.60}.")
        super().__init__(
            self.spec.id,
            self.action_coding.arms(),
            self.obs_coding.observations(),
            time_limit=self.spec.max_episode_steps,
            discount=float(discount),
        )

    def simulate(self, runs: Sequence[int] | Array, seed: int, options: Options | None = None) -> Simulator:
        return _Copies(self, runs, seed, options)

    @cached_property
    def fingerprint(self) -> str:
        code: object = self.spec.entry_point
        if isinstance(code, str):
            code = gymnasium.envs.registration.load_env_creator(code)
        return fingerprint([self.spec.id, code, sorted(self.spec.kwargs.items()), self.time_limit, self.discount])

    @cached_property
    def truth(self) -> Truth:
        return Truth.unavailable("A Gymnasium environment has no model.")

    @property
    def traced(self) -> Mapping[str, str]:
        return {_OBS: _OBS}

    @property
    def foreign_parts(self) -> tuple[object, ...]:
        """Gymnasium imports `"module:name"` each time that it builds an environment, so a worker needs the module."""
        parts: list[object] = []
        for maker in (self.spec.entry_point, *(wrapper.entry_point for wrapper in self.spec.additional_wrappers)):
            if isinstance(maker, str):
                module, _, name = maker.partition(":")
                parts += [importlib.import_module(module), sys.intern(name)]
            else:
                parts.append(maker)
        return (*parts, *foreign_among([self.spec.kwargs]))


class _Copies(PythonSimulator):
    """One environment for each run. Each episode has its own seed, so runs stay paired across agents."""

    def __init__(
        self, problem: ExternalProblem, runs: Sequence[int] | Array, seed: int, options: Options | None
    ) -> None:
        self._problem = problem
        self._envs = [gymnasium.make(problem.spec, disable_env_checker=True) for _ in runs]
        for env in self._envs:
            weakref.finalize(self, env.close)
        self._codes: list[object] = [None] * len(runs)
        self._recorded: dict[str, Array] = {}
        super().__init__(problem, runs, seed, options)

    def observe(self) -> Array:
        return np.array(self._codes, np.int32 if self.task.observations.count else float)

    @property
    def recorded(self) -> Mapping[str, Array]:
        return self._recorded

    def begin(self, lanes: Array) -> None:
        for lane in lanes:
            run = self.state[RUN, lane]
            episode = self.state[EPISODE, lane]
            address = f"{self.seed} {self.options.stream} {run} {episode}"
            seed = int.from_bytes(hashlib.blake2b(address.encode(), digest_size=4).digest())
            point, _ = self._envs[lane].reset(seed=seed)
            self._codes[lane] = self._problem.obs_coding.encode(point)

    def move(self, actions: Array) -> tuple[Array, Array, Array]:
        if _OBS in self.options.record:
            self._recorded = {_OBS: self.obs}
        rewards = np.empty(self.size)
        terminated, truncated = np.zeros((2, self.size), bool)
        for lane, env in enumerate(self._envs):
            action = self._problem.action_coding.decode(actions[lane])
            point, rewards[lane], terminated[lane], truncated[lane], _ = env.step(action)
            self._codes[lane] = self._problem.obs_coding.encode(point)
        return rewards, terminated, truncated


class _Coding:
    """A space's points as one index, where it is made of at most `most` discrete choices, and otherwise as a vector."""

    def __init__(self, space: spaces.Space[Any], most: int) -> None:
        if not space.is_np_flattenable:
            raise WouldaError(f"The space {space} has no fixed size. Wrap the environment, and register that.")
        sizes = _choices(space)
        self._space = space
        self._sizes = sizes if math.prod(sizes) <= most else []
        self._starts = np.cumsum([0, *self._sizes[:-1]])  # of each choice, in Gymnasium's one-hot flattening

    def observations(self) -> Observations:
        if self._sizes:
            return Observations({_OBS: ()}, {_OBS: np.arange(math.prod(self._sizes))})
        return Observations({_OBS: (spaces.flatdim(self._space),)})

    def arms(self) -> Arms:
        space = self._space
        if self._sizes:
            return Arms.finite({"action": np.arange(math.prod(self._sizes))}, optional=False)
        if not (isinstance(space, spaces.Box) and space.is_bounded()):
            raise WouldaError(f"Actions must be up to {MAX_OBJECTS:,} discrete ones or a bounded Box, not {space}.")
        limits = zip(space.low.ravel().tolist(), space.high.ravel().tolist(), strict=True)
        return Arms.continuous({f"action {index}": limit for index, limit in enumerate(limits)}, optional=False)

    def encode(self, point: Any) -> Any:
        if self._sizes and isinstance(self._space, spaces.Discrete):
            return point - self._space.start
        flat = np.array(spaces.flatten(self._space, point), dtype=float)
        return np.ravel_multi_index(tuple(np.flatnonzero(flat) - self._starts), self._sizes) if self._sizes else flat

    def decode(self, code: Any) -> Any:
        if isinstance(self._space, spaces.Discrete):
            return int(code + self._space.start)
        if self._sizes:
            code = np.bincount(self._starts + np.unravel_index(code, self._sizes), minlength=sum(self._sizes))
        return spaces.unflatten(self._space, code)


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
