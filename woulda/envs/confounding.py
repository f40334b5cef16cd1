"""`confound`: hidden causes and a demonstrator, for any Gymnasium environment."""

import dataclasses
import inspect
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from types import EllipsisType
from typing import Any, SupportsFloat, TypeAlias, TypeVar

import gymnasium
import numpy as np
from gymnasium import spaces

from woulda._base.arrays import Array
from woulda._base.fingerprint import fingerprint
from woulda.envs.external import NATURAL_ACTION, Env
from woulda.envs.problem import Problem
from woulda.envs.spaces import SpacePart
from woulda.envs.views.single import ModelEnv
from woulda.errors import WouldaError, suggest
from woulda.scm_core.language.expression import Equation
from woulda.scm_core.language.parser import quoted
from woulda.scm_core.model import SCM

Obs = TypeVar("Obs")
Act = TypeVar("Act")
Entries: TypeAlias = int | slice | EllipsisType | Sequence[int] | Array
Hidden: TypeAlias = Entries | tuple[Entries, ...] | str | Sequence[str]

_GIVEN = ("obs", "env", "t", "action")  # to the hooks, beside the causes
_IDLE = "nothing_to_choose"  # the action of the problem that draws the causes
_NEVER = "never_true"  # its reward, and its ending
_problems: "weakref.WeakValueDictionary[str, Problem]" = weakref.WeakValueDictionary()  # which many copies share


def confound(
    env: gymnasium.Env[Obs, Act],
    causes: Mapping[str, Equation] | SCM | None = None,
    *,
    per_episode: Mapping[str, Equation] | None = None,
    demonstrator: Callable[..., object] | None = None,
    action: Callable[..., object] | None = None,
    physics: Callable[..., object] | None = None,
    hide: Hidden | None = None,
) -> gymnasium.Env[Obs, Act]:
    """Wrap an environment in hidden causes, which disturb it and which only a demonstrator sees.

    That makes it an MDP with unobserved confounders (Zhang and Bareinboim, 2016). The parameters of the three
    functions name what they read: any cause, the whole observation `obs`, the unwrapped `env`, or the step `t`. The
    last two functions may also read the `action` that was chosen.

    Args:
        env: The environment.
        causes: The equation of each cause that is drawn before every step. In a model, causes may read `prev(V)`.
        per_episode: The equation of each cause that is drawn once in an episode. The others may read those.
        demonstrator: Gives the natural action, which is `info["natural_action"]` before the step that it belongs to.
        action: Gives the action that the environment gets, in place of the chosen one.
        physics: Changes the state or the parameters of `env`, just before each step.
        hide: The keys to remove from a dict, or the entries of an array to set to 0, as in `[1, 3]` or `np.s_[:20]`.

    Returns:
        A `gymnasium.Wrapper`. The seed of `reset` decides the causes too, and the environment keeps its own draws.

    >>> lake = confound(
    ...     gymnasium.make("FrozenLake-v1", is_slippery=False),
    ...     {"dizzy": "bernoulli(0.5)"},
    ...     action=lambda action, dizzy: (action + 2 * dizzy) % 4,
    ...     demonstrator=lambda dizzy: 0 if dizzy else 2,
    ... )
    >>> obs, info = lake.reset(seed=0)
    >>> lake.step(info["natural_action"])[0]  # It gets to the right either way.
    1
    """
    if not isinstance(env, gymnasium.Env):
        raise WouldaError(f"confound wraps one environment, not {env!r:.60}. Make it with gymnasium.make.")
    hooks = {"demonstrator": demonstrator, "action": action, "physics": physics}
    return Confounded(env, causes=causes, per_episode=per_episode, hide=hide, **hooks)


class Confounded(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """What `confound` gives.

    Attributes:
        causes: The value of each cause in the coming step. No `info` holds them.
    """

    def __init__(self, env: Env, causes: Any, per_episode: Any, hide: Any, **hooks: Any) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, causes=causes, per_episode=per_episode, hide=hide, **hooks, _disable_deepcopy=True
        )
        super().__init__(env)
        problem = _problem_of(causes or {}, per_episode or {})
        self.causes: dict[str, Any] = {}
        self._world = ModelEnv(problem)
        self._demonstrator = _Hook.of("demonstrator", hooks["demonstrator"], [*problem.feedback, *_GIVEN[:-1]])
        self._action = _Hook.of("action", hooks["action"], [*problem.feedback, *_GIVEN])
        self._physics = _Hook.of("physics", hooks["physics"], [*problem.feedback, *_GIVEN])
        self._hiding = None if hide is None else _Hiding(env.observation_space, hide)
        if self._hiding:
            self.observation_space = self._hiding.space
        self._known: dict[str, Any] = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start an episode, and draw the causes of its first step."""
        obs, info = self.env.reset(seed=seed, options=options)
        self._world.reset(seed=seed)
        self._known = {"env": self.env.unwrapped, "t": -1}
        obs, info = self._prepare(obs, info)
        if self._demonstrator:
            _require_action(self.action_space, info[NATURAL_ACTION])
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Play a disturbed step, and draw the causes of the next."""
        known = self._known
        if not known:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        known["action"] = action
        if self._physics:
            self._physics(known)
        obs, reward, terminated, truncated, info = self.env.step(self._action(known) if self._action else action)
        obs, info = self._prepare(obs, info)
        return obs, reward, terminated, truncated, info

    def _prepare(self, obs: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Draw the coming step's causes, and ask the demonstrator."""
        known = self._known
        self.causes = self._world.step(0)[4].get("feedback", {})
        known.update(self.causes, obs=obs, t=known["t"] + 1)
        if self._demonstrator:
            info = {**info, NATURAL_ACTION: _as_action(self.action_space, self._demonstrator(known))}
        return self._hiding(obs) if self._hiding else obs, info


@dataclasses.dataclass(frozen=True)
class _Hook:
    """A function, and the names of what it reads."""

    function: Callable[..., Any]
    names: tuple[str, ...]

    @classmethod
    def of(cls, role: str, function: Any, known: Collection[str]) -> "_Hook | None":
        if function is None:
            return None
        if not callable(function):
            raise WouldaError(f"confound: {role} is {function!r:.60}. Give a function, such as lambda obs, wind: ...")
        names: list[str] = []
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind == parameter.VAR_KEYWORD:
                names += known
            elif name in known and parameter.kind != parameter.POSITIONAL_ONLY:
                names.append(name)
            elif parameter.default is parameter.empty:
                raise WouldaError(f"confound: {role} reads {name!r}, which it is not given. {suggest(name, known)}")
        return cls(function, tuple(dict.fromkeys(names)))

    def __call__(self, known: Mapping[str, Any]) -> Any:
        return self.function(**{name: known[name] for name in self.names})


class _Hiding:
    """Observations without some keys, or with 0 in some entries. Where 0 is out of bounds, the nearest bound serves."""

    def __init__(self, space: spaces.Space[Any], hide: Any) -> None:
        self.space = space
        if isinstance(space, spaces.Dict):
            keys = list(hide) if isinstance(hide, list | tuple) else [hide]
            for key in keys:
                if not isinstance(key, str) or key not in space.keys():  # noqa: SIM118, as `in` tests a point
                    raise WouldaError(f"confound: hide names {key!r:.60}, which is no key. {suggest(key, space)}")
            if set(keys) == set(space):
                raise WouldaError("confound: hide names every key, and a Dict cannot be empty. Keep one.")
            self.space = spaces.Dict([(key, part) for key, part in space.items() if key not in keys])
            return
        if not isinstance(space, spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete):
            raise WouldaError(
                f"confound: hide takes keys of a Dict or entries of an array, and {space!s:.100} has neither. Use "
                "gymnasium.wrappers.TransformObservation."
            )
        self._hidden = np.zeros(space.shape, bool)
        try:
            self._hidden[hide] = True
        except (IndexError, TypeError, ValueError) as error:
            raise WouldaError(f"confound: hide must index an array of the shape {space.shape}: {error}.") from None
        if not self._hidden.any():
            raise WouldaError(f"confound: hide selects nothing from the shape {space.shape}. Correct it, or remove it.")
        low, high = SpacePart((), space).limits
        self._blank = np.clip(0, low, high).reshape(space.shape).astype(space.dtype)

    def __call__(self, obs: Any) -> Any:
        if isinstance(self.space, spaces.Dict):
            return {key: obs[key] for key in self.space}
        return np.where(self._hidden, self._blank, obs)


def _as_action(space: spaces.Space[Any], given: Any) -> Any:
    """A demonstrator's answer in the space's own type: a truth value is 0 or 1, and amounts are clipped."""
    if isinstance(space, spaces.Discrete) and isinstance(given, bool | np.bool_ | np.integer):
        return int(given)
    if isinstance(space, spaces.Box) and given is not None and np.size(given) == space.low.size:
        return np.minimum(np.maximum(np.reshape(given, space.shape), space.low), space.high).astype(space.dtype)
    return given


def _require_action(space: spaces.Space[Any], given: Any) -> None:
    if given is None or given not in space:
        raise WouldaError(f"confound: the demonstrator gives {given!r:.60}. Let it give an action in {space!s:.200}.")


def _problem_of(causes: Any, per_episode: Any) -> Problem:
    """A problem with nothing to choose, each of whose steps reveals the causes."""
    if not (isinstance(causes, Mapping | SCM) and isinstance(per_episode, Mapping)):
        raise WouldaError('confound: give causes and per_episode as dicts, such as {"wind": "normal(0, 1)"}.')
    key = fingerprint([causes, per_episode])
    problem = _problems.get(key)
    if problem is not None:
        return problem
    scm = causes if isinstance(causes, SCM) else None
    drawn = {**scm.noise, **scm.equations} if scm else dict(causes)
    for name in (*drawn, *per_episode):
        if name in _GIVEN or (name in drawn and name in per_episode):
            raise WouldaError(f"confound: the name {name!r} is taken. Give that cause another.")
    drawn |= {name: f"prev({quoted(name)})" for name in per_episode}
    if scm and (scm.evidence or scm.interventions):
        raise WouldaError(f"confound: {scm.name!r} holds evidence. Give a model that `abduct` has not changed.")
    try:
        model = SCM(
            name="causes",
            equations={**drawn, _IDLE: "0", _NEVER: "0"},
            initial={**(scm.initial if scm else {}), **per_episode},
            constants=scm.constants if scm else {},
            values={**(scm.values if scm else {}), _IDLE: [0, 1]},
        )
        problem = Problem(model, action=_IDLE, reward=_NEVER, terminal=_NEVER, feedback=list(drawn))
    except WouldaError as error:
        raise WouldaError(f"confound: {error}") from None
    _problems[key] = problem
    return problem
