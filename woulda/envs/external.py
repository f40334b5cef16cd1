"""An ordinary Gymnasium environment as a problem. It has no model, so no optima, regret, intent or logs."""

import hashlib
import math
import weakref
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from woulda._base.arrays import Array
from woulda._base.fingerprint import fingerprint
from woulda.envs.arms import MAX_ARMS, Arms
from woulda.envs.observations import MAX_INDEXED, Observations
from woulda.envs.problem import Problem
from woulda.envs.simulator.base import Options, Simulator
from woulda.envs.simulator.episodes import ENDED, FIRST_CARRIED, FRESH, TERMINATED, TRUNCATED
from woulda.envs.truth.base import Truth
from woulda.errors import WouldaError
from woulda.scm_core.kernels.program import EPISODE, RUN, STEP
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
        self.played.intent = None
        self.arms, self.observations = self.done.arms(), self.seen.observations()

    @cached_property
    def truth(self) -> Truth:
        return Truth.unavailable("A Gymnasium environment has no model.")

    @cached_property
    def granted_model(self) -> Problem:
        raise WouldaError(f"{self.name!r} is a Gymnasium environment, which has no model to grant.")

    @cached_property
    def fingerprint(self) -> str:
        code: Any = self.spec.entry_point
        code = gymnasium.envs.registration.load_env_creator(code) if isinstance(code, str) else code
        return fingerprint([self.spec.id, code, sorted(self.spec.kwargs.items()), self.time_limit, self.discount])

    def simulator(self, runs: Array, seed: int, options: Options) -> Simulator:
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


class _Copies(Simulator):
    """One environment for each run. Each episode has its own seed, so runs stay paired across agents."""

    problem: ExternalProblem

    def __init__(self, problem: ExternalProblem, runs: Array, seed: int, options: Options) -> None:
        self._envs = [gymnasium.make(problem.spec, disable_env_checker=True) for _ in runs]
        for env in self._envs:
            weakref.finalize(self, env.close)
        self._codes: list[Any] = [None] * len(runs)
        self._recorded: dict[str, Array] = {}
        self.state = np.zeros((FIRST_CARRIED, len(runs)), np.int32)
        super().__init__(problem, runs, seed, options)

    @property
    def obs(self) -> Array:
        return np.array(self._codes, np.int32 if self.problem.seen.sizes else float)

    @property
    def natural(self) -> Array:
        return np.zeros(self.size, np.int32)  # There is none, and no agent is shown it.

    @property
    def recorded(self) -> Mapping[str, Array]:
        return self._recorded

    def peek(self, name: str) -> Array:
        return self.obs

    def play(self, actions: Array) -> tuple[Array, Mapping[str, Array], Array, Array]:
        self._recorded = {"obs": self.obs, "action": actions, "reward": np.empty(self.size)}
        self.state[STEP] += 1
        for row, env in enumerate(self._envs):
            point, reward, terminated, truncated, _ = env.step(self.problem.done.decode(actions[row]))
            self._codes[row], self._recorded["reward"][row] = self.problem.seen.encode(point), reward
            truncated = truncated or self.state[STEP, row] == self.options.time_limit
            self.state[ENDED, row] = TERMINATED if terminated else TRUNCATED if truncated else 0
        next_obs = self.obs
        self.restart(self.state[ENDED] != 0, skip=1)
        return self._recorded["reward"].copy(), {}, next_obs, self.natural

    def _prepare(self) -> None:
        for row in np.flatnonzero(self.state[FRESH]):
            address = f"{self.seed} {self.options.stream} {self.state[RUN, row]} {self.state[EPISODE, row]}"
            seed = int.from_bytes(hashlib.blake2b(address.encode(), digest_size=4).digest())
            self._codes[row] = self.problem.seen.encode(self._envs[row].reset(seed=seed)[0])

    def _carry(self, values: Mapping[str, Array]) -> None:
        raise WouldaError(f"{self.problem.name!r} is a Gymnasium environment, whose state cannot be set.")
