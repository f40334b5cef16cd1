"""The kind of problem that is an ordinary Gymnasium environment. It has no model, and so no optima."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import math
import re
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from woulda._base.arrays import Array
from woulda._base.fingerprint import fingerprint
from woulda._base.importing import function_name
from woulda._base.limits import MAX_OBJECTS
from woulda.envs.codings import ActionCoding, ObservationCoding
from woulda.envs.interface import BaseProblem, foreign_among
from woulda.envs.problem import Problem
from woulda.envs.simulator import Options, PythonSimulator, Simulator
from woulda.envs.truth.base import Truth
from woulda.errors import WouldaError, whole
from woulda.scm_core.kernels import EPISODE, RUN, STEP

NATURAL_ACTION = "natural_action"  # in an `info`: what would be done next if the agent did not choose

Env: TypeAlias = gymnasium.Env[Any, Any]


class ExternalProblem(BaseProblem):
    """The environment that `gymnasium.make(gym, **options)` builds or, if `gym` is a function, `gym(**options)`.

    Its returns are discounted by `discount`. If the `info` of its reset has a natural action, that is its intent.

    Attributes:
        spec: How Gymnasium makes it, if it is made from an id.
        offers_mask: Whether it says which of its finite actions are worth playing. It still takes the others.

    >>> ExternalProblem("FrozenLake-v1").observations.space()
    Discrete(16)
    """

    largest_batch = 16
    limit_key = "max_episode_steps"

    def __init__(self, gym: str | Callable[..., Env], /, discount: float = 1.0, **options: Any) -> None:
        if not (isinstance(gym, str) or callable(gym)):
            raise WouldaError(
                f"gym is {gym!s:.80}, but each run needs an environment of its own. Give an id, or a function that "
                "makes one."
            )
        name = gym if isinstance(gym, str) else function_name(gym)
        if not (isinstance(discount, int | float) and 0 < discount <= 1):
            raise WouldaError(f"The discount of {name!r} must be above 0 and at most 1, not {discount!r:.60}.")
        limit = None
        if not isinstance(gym, str) and "max_episode_steps" in options:
            limit = whole("max_episode_steps", options.pop("max_episode_steps"))
        self.make = (
            functools.partial(gymnasium.make, gym, **options)
            if isinstance(gym, str)
            else functools.partial(gym, **options)
        )
        with self._first(name) as env:
            self.spec = _spec_of(env) if isinstance(gym, str) else None
            self.obs_coding = ObservationCoding(env.observation_space)
            self.action_coding = ActionCoding(env.action_space)
            _, info = env.reset(seed=0)
            self.has_natural_action = self.reveals_intent = NATURAL_ACTION in info
            self.offers_mask = bool(self.action_coding.count) and _offered_mask(env, info) is not None
            limits = filter(None, [limit, _time_limit(env)])
            if env.unwrapped.spec and (self.spec or name == "<lambda>"):
                name = env.unwrapped.spec.id
        if self.spec:
            self.make = functools.partial(gymnasium.make, self.spec, disable_env_checker=True)
        super().__init__(
            name.strip("<>"),
            self.action_coding.arms,
            self.obs_coding.observations,
            time_limit=min(limits, default=None),
            discount=float(discount),
        )

    def _first(self, name: str) -> Env:
        try:
            env = self.make()
        except Exception as error:
            raise WouldaError(f"Gymnasium cannot make {name!r}: {error}") from error
        if not isinstance(env, gymnasium.Env):
            raise WouldaError(f"{name!r} gives {env!s:.80}. Let it return one gymnasium.Env.")
        with self.make() as other:
            if other.unwrapped is env.unwrapped:
                raise WouldaError(
                    f"{name!r} gives the same environment each time, which all runs would share. Make it inside the "
                    "function."
                )
        return env

    def simulate(self, runs: Sequence[int] | Array, seed: int, options: Options | None = None) -> Simulator:
        return _ExternalSimulator(self, runs, seed, options)

    @cached_property
    def fingerprint(self) -> str:
        if self.spec is None:
            return fingerprint([self.make, self.time_limit, self.discount])
        code: object = self.spec.entry_point
        if isinstance(code, str):
            code = gymnasium.envs.registration.load_env_creator(code)
        return fingerprint([self.spec.id, code, sorted(self.spec.kwargs.items()), self.time_limit, self.discount])

    @cached_property
    def truth(self) -> Truth:
        return Truth.unavailable("A Gymnasium environment has no model.")

    @property
    def traced(self) -> Mapping[str, str]:
        return {name: name for name in self.observations.shapes}

    @property
    def foreign_parts(self) -> tuple[object, ...]:
        """Gymnasium imports `"module:name"` each time that it builds an environment, so a worker needs the module."""
        if self.spec is None:
            return (self.make.func, *foreign_among([self.make.args, self.make.keywords]))
        parts: list[object] = []
        for maker in (self.spec.entry_point, *(wrapper.entry_point for wrapper in self.spec.additional_wrappers)):
            if isinstance(maker, str):
                module, _, name = maker.partition(":")
                parts += [importlib.import_module(module), sys.intern(name)]
            else:
                parts.append(maker)
        return (*parts, *foreign_among([self.spec.kwargs]))


def is_gymnasium_id(name: object, folder: Path | None = None) -> bool:
    """Whether it has the form of one, and names no file."""
    is_id = isinstance(name, str) and re.fullmatch(r"[\w.:/-]+-v\d+", name)
    return bool(is_id) and not ((folder or Path()) / str(name)).is_file()


def any_problem(form: Any, folder: Path | None = None) -> BaseProblem:
    """A problem of any kind: as it is, from a Gymnasium id or a table with the key `gym`, or from `Problem.load`.

    The module of an id such as "mine:Maze-v0" may lie in the `folder`, or in the current one.
    """
    if is_gymnasium_id(form) or isinstance(form, gymnasium.Env):
        form = {"gym": form}
    if isinstance(form, Mapping) and "gym" in form:
        with _searching([folder or Path(), Path()]):
            return ExternalProblem(form["gym"], **{key: form[key] for key in form if key not in ("gym", "label")})
    return form if isinstance(form, BaseProblem) else Problem.load(form)


@contextlib.contextmanager
def _searching(folders: Sequence[Path]) -> Iterator[None]:
    """Imports look in these folders last, so that they shadow no library."""
    added = {str(folder.resolve()): None for folder in folders if str(folder.resolve()) not in sys.path}
    sys.path.extend(added)
    try:
        yield
    finally:
        sys.path[:] = [each for each in sys.path if each not in added]


def _spec_of(env: Env) -> EnvSpec:
    """How to make it again.

    Its own `spec` also lists the wrappers that its entry point adds. Gymnasium would require their arguments to be
    equal each time, which two lambdas never are.
    """
    made = env.unwrapped.spec
    assert made is not None
    return dataclasses.replace(gymnasium.spec(made.id), kwargs=made.kwargs, max_episode_steps=_time_limit(env))


def _offered_mask(env: Env, info: Mapping[str, Any]) -> Any:
    """Where sb3-contrib looks for a mask, or else where Gymnasium's own environments put it."""
    return env.get_wrapper_attr("action_masks")() if env.has_wrapper_attr("action_masks") else info.get("action_mask")


def _time_limit(env: Env) -> int | None:
    """The step at which it says that it truncates."""
    limits = [env.spec.max_episode_steps if env.spec else None]
    while isinstance(env, gymnasium.Wrapper):
        limits.append(env._max_episode_steps if isinstance(env, gymnasium.wrappers.TimeLimit) else None)
        env = env.env
    return min(filter(None, limits), default=None)


@dataclasses.dataclass
class _Played:
    """One episode's seed, its first `actions`, and all that it `earned`."""

    seed: int
    actions: list[Array] = dataclasses.field(default_factory=list)
    earned: float = 0.0


class _ExternalSimulator(PythonSimulator):
    """One environment for each run. Each episode has its own seed, so runs stay paired across agents.

    Its state is restored by playing the episode under way again. The one before is played too, to find out whether an
    environment carries anything from one to the next.
    """

    def __init__(
        self, problem: ExternalProblem, runs: Sequence[int] | Array, seed: int, options: Options | None
    ) -> None:
        self._problem = problem
        self._envs = [problem.make() for _ in runs]
        for env in self._envs:
            weakref.finalize(self, env.close)
        self._playing: Sequence[int] = range(len(runs))
        self._codes: list[object] = [None] * len(runs)
        self._natural = problem.arms.untouched(len(runs))
        self._played = [deque[_Played](maxlen=2) for _ in runs]
        self._recorded: dict[str, Array] = {}
        shows_mask = problem.offers_mask and options and options.offered_mask
        self._mask = np.ones((len(runs), len(problem.arms)), bool) if shows_mask else None
        super().__init__(problem, runs, seed, options)

    def observe(self) -> Array:
        return self._problem.obs_coding.batch(self._codes)

    @property
    def natural(self) -> Array:
        return self._natural.copy()

    @property
    def mask(self) -> Array | None:
        return None if self._mask is None else self._mask.copy()

    @property
    def recorded(self) -> Mapping[str, Array]:
        return self._recorded

    def keep_only(self, lanes: Array) -> None:
        self._playing = lanes.tolist()

    def begin(self, lanes: Array) -> None:
        for lane in lanes:
            if lane in self._playing:
                address = f"{self.seed} {self.options.stream} {self.state[RUN, lane]} {self.state[EPISODE, lane]}"
                self._reset(lane, int.from_bytes(hashlib.blake2b(address.encode(), digest_size=4).digest()))

    def move(self, actions: Array) -> tuple[Array, Array, Array]:
        if self.options.record:
            self._recorded = self.task.observations.decode(self.obs)
        rewards = np.zeros(self.size)
        terminated, truncated = np.zeros((2, self.size), bool)
        for lane in self._playing:
            rewards[lane], terminated[lane], truncated[lane] = self._step(lane, actions[lane])
        return rewards, terminated, truncated

    def snapshot(self) -> object:
        if self.state[STEP].max() > MAX_OBJECTS:
            raise WouldaError(f"An episode of {self.task.name!r} has passed {MAX_OBJECTS:,} steps, too many to replay.")
        whole = [[each for each in lane if len(each.actions) <= MAX_OBJECTS] for lane in self._played]
        episodes = [[(each.seed, np.array(each.actions), each.earned) for each in lane] for lane in whole]
        return self.state, episodes, self._digest()

    def restore(self, snapshot: Any) -> None:
        self.state[:], episodes, digest = snapshot
        earns_alike = True
        for lane, own in enumerate(episodes):
            for seed, actions, earned in own:
                self._reset(lane, seed)
                for action in actions:
                    self._step(lane, action)
                earns_alike &= self._played[lane][-1].earned == earned
        if not earns_alike or self._digest() != digest:
            raise WouldaError(
                f"{self.task.name!r} does not repeat an episode from its seed and its actions. It keeps something from "
                "earlier ones, or draws from another generator than np_random."
            )

    def _digest(self) -> str:
        """Of all that the runs are shown."""
        return fingerprint([self.observe(), self._natural, self._mask])

    def _reset(self, lane: int, seed: int) -> None:
        self._played[lane].append(_Played(seed))
        point, info = self._envs[lane].reset(seed=seed)
        self._show(lane, point, info, ended=False)

    def _step(self, lane: int, action: Array) -> tuple[float, bool, bool]:
        played = self._played[lane][-1]
        if len(played.actions) <= MAX_OBJECTS:
            played.actions.append(action.copy() if action.ndim else action)
        point, reward, terminated, truncated, info = self._envs[lane].step(self._problem.action_coding.decode(action))
        earned = np.asarray(reward, float).item() if type(reward) is not float else reward
        if not math.isfinite(earned):
            raise WouldaError(f"{self.task.name!r} gives the reward {earned}. Let it give a finite number.")
        played.earned += earned
        self._show(lane, point, info, ended=terminated or truncated)
        return earned, terminated, truncated

    def _show(self, lane: int, point: Any, info: Mapping[str, Any], ended: bool) -> None:
        """Keep what one environment shows. After an episode's last step it need not give a natural action."""
        problem = self._problem
        self._codes[lane] = self._coded(problem.obs_coding, "observation", point)
        if self._mask is not None and not ended:
            self._mask[lane] = problem.action_coding.allowed(_offered_mask(self._envs[lane], info))
        if not problem.has_natural_action:
            return
        if NATURAL_ACTION in info:
            self._natural[lane] = self._coded(problem.action_coding, "natural action", info[NATURAL_ACTION])
        elif not ended:
            raise WouldaError(
                f'{problem.name!r} gives info["{NATURAL_ACTION}"] only at times. Let every reset and every step give '
                "that of the next step."
            )

    def _coded(self, coding: ActionCoding | ObservationCoding, what: str, point: Any) -> Any:
        try:
            return coding.encode(point)
        except (LookupError, TypeError, ValueError) as error:
            raise WouldaError(
                f"{self.task.name!r} gives the {what} {point!r:.80}, which is not in its space {coding.space!s:.200}. "
                "Correct one of the two."
            ) from error
