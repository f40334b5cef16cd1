"""`confound`: hidden causes and a demonstrator, for any Gymnasium environment."""

import copy
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from types import EllipsisType
from typing import Any, SupportsFloat, TypeAlias, TypeVar

import gymnasium
import numpy as np
from gymnasium import spaces

from woulda._base.arrays import Array
from woulda.envs.causes import Causes
from woulda.envs.external import NATURAL_ACTION, Env
from woulda.envs.spaces import SpacePart
from woulda.envs.views.common import fresh_seed
from woulda.errors import WouldaError, suggest
from woulda.scm_core.language.expression import Equation
from woulda.scm_core.model import SCM

Obs = TypeVar("Obs")
Act = TypeVar("Act")
Entries: TypeAlias = int | slice | EllipsisType | Sequence[int] | Array
Hidden: TypeAlias = Entries | tuple[Entries, ...] | str | Sequence[str]

_GIVEN = ("obs", "env", "t", "action")  # to the hooks, beside the causes
_NUMBERS = (int, np.generic)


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
        physics: Changes the state or the parameters of `env` in place, just before each step.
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
    if not (isinstance(causes, Mapping | SCM | None) and isinstance(per_episode, Mapping | None)):
        raise WouldaError('confound: give causes and per_episode as dicts, such as {"wind": "normal(0, 1)"}.')
    try:
        return Confounded(env, causes or {}, per_episode or {}, demonstrator, action, physics, hide)
    except WouldaError as error:
        raise WouldaError(f"confound: {error}") from None


class Confounded(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """What `confound` gives.

    Attributes:
        causes: The value of each cause in the coming step. No `info` holds them.
    """

    def __init__(
        self, env: Env, causes: Any, per_episode: Any, demonstrator: Any, action: Any, physics: Any, hide: Any
    ) -> None:
        hooks = {"demonstrator": demonstrator, "action": action, "physics": physics}
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, causes=causes, per_episode=per_episode, hide=hide, **hooks, _disable_deepcopy=True
        )
        super().__init__(env)
        self.causes: dict[str, Any] = {}
        self._source = Causes(causes, per_episode, stream=f"causes {_layers(env)}")
        names = self._source.names
        for name in set(names).intersection(_GIVEN):
            raise WouldaError(f"the functions are given {name!r} already. Give that cause another name.")
        self._demonstrator = _hook("demonstrator", demonstrator, [*names, *_GIVEN[:-1]])
        self._action = _hook("action", action, [*names, *_GIVEN])
        self._physics = _hook("physics", physics, [*names, *_GIVEN])
        self._hiding = None if hide is None else _Hiding(env.observation_space, hide)
        if self._hiding:
            self.observation_space = self._hiding.space
        space = env.action_space
        self._numbers = range(space.start, space.start + space.n) if isinstance(space, spaces.Discrete) else range(0)
        self._known: dict[str, Any] = {}  # all that the functions may read

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start an episode, and draw the causes of its first step."""
        obs, info = self.env.reset(seed=seed, options=options)
        self._source.start(fresh_seed(self.env) if seed is None and not self._known else seed)
        self._known = {"env": self.env.unwrapped, "t": -1}
        return self._prepare(obs, info)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Play a disturbed step, and draw the causes of the next."""
        known = self._known
        if not known:
            raise gymnasium.error.ResetNeeded("Call reset before step.")
        known["action"] = action
        if self._physics and (result := self._physics(known)) is not None:
            raise WouldaError(
                f"confound: physics returns {result!r:.60}, which nothing reads. Let it change env in place, and "
                "return nothing."
            )
        if self._action:
            action = self._in_space("the function `action`", self._action(known))
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs, info = self._prepare(obs, info)
        return obs, reward, terminated, truncated, info

    def _prepare(self, obs: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Draw the coming step's causes, and ask the demonstrator."""
        known = self._known
        self.causes = self._source.draw()
        known |= self.causes
        known["obs"] = obs
        known["t"] += 1
        if self._demonstrator:
            natural = self._demonstrator(known)
            if type(natural) is not int or natural not in self._numbers:
                natural = self._in_space("the demonstrator", natural)
            info = {**info, NATURAL_ACTION: natural}
        return self._hiding(obs) if self._hiding else obs, info

    def _in_space(self, author: str, action: Any) -> Any:
        """An action in the space's own type: a truth value is 0 or 1, and amounts are clipped."""
        if isinstance(action, int) and action in self._numbers:
            return int(action)
        space = self.action_space
        try:
            if isinstance(space, spaces.Box):
                amounts = np.minimum(np.maximum(np.reshape(action, space.shape), space.low), space.high)
                if not np.isnan(amounts).any():
                    is_whole = space.dtype is not None and space.dtype.kind != "f"
                    return np.array(np.rint(amounts) if is_whole else amounts, space.dtype)
            elif isinstance(space, spaces.Discrete):
                if np.size(action) == 1 and (number := np.asarray(action).item()) in self._numbers:
                    return int(number)
            elif action in space:
                return action
        except (TypeError, ValueError):
            pass  # It is no array of numbers, or has another shape.
        raise WouldaError(f"confound: {author} gives {action!r:.60}. Let it give an action in {space!s:.200}.")


def _layers(env: Env) -> int:
    """How often it has been confounded already. Causes of one name in two layers must not share their noise."""
    return isinstance(env, Confounded) + _layers(env.env) if isinstance(env, gymnasium.Wrapper) else 0


def _hook(role: str, function: Any, known: Collection[str]) -> Callable[[Mapping[str, Any]], Any] | None:
    """A user's function, as one that picks its arguments from all that is known."""
    if function is None:
        return None
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        raise WouldaError(f"{role} is {function!r:.60}. Give a function, such as lambda obs, wind: ...") from None
    names: list[str] = []
    for name, parameter in parameters.items():
        if parameter.kind == parameter.VAR_KEYWORD:
            names += known
        elif name in known and parameter.kind != parameter.VAR_POSITIONAL:
            names.append(name)
        elif parameter.default is parameter.empty:
            raise WouldaError(f"{role} reads {name!r}, which it is not given. {suggest(name, known)}")
    in_order = [name for name, parameter in parameters.items() if parameter.kind < parameter.VAR_POSITIONAL]
    call = functools.partial(_by_place if names == in_order[: len(names)] else _by_name, function, names)
    shared = [name for name in ("obs", "action") if name in names]
    return functools.partial(_on_copies, call, shared) if shared else call


def _on_copies(call: Callable[[Mapping[str, Any]], Any], shared: Sequence[str], known: Mapping[str, Any]) -> Any:
    """The agent holds these values too, so a function that changed them in place would show it the causes."""
    for name in shared:
        value = known[name]
        if not isinstance(value, _NUMBERS):
            known = {**known, name: value.copy() if isinstance(value, np.ndarray) else copy.deepcopy(value)}
    return call(known)


def _by_place(function: Callable[..., Any], names: Sequence[str], known: Mapping[str, Any]) -> Any:
    return function(*map(known.__getitem__, names))


def _by_name(function: Callable[..., Any], names: Sequence[str], known: Mapping[str, Any]) -> Any:
    return function(**{name: known[name] for name in names})


class _Hiding:
    """Observations without some keys, or with 0 in some entries. Where 0 is out of bounds, the nearest bound serves."""

    def __init__(self, space: spaces.Space[Any], hide: Any) -> None:
        self.space = space
        self._kept: list[str] = []
        if isinstance(space, spaces.Dict):
            keys = list(hide) if isinstance(hide, list | tuple) else [hide]
            for key in keys:
                if not isinstance(key, str) or key not in space.keys():  # noqa: SIM118, as `in` tests a point
                    raise WouldaError(f"hide names {key!r:.60}, which is no key. {suggest(key, space)}")
            if set(keys) == set(space):
                raise WouldaError("hide names every key, and a Dict cannot be empty. Keep one.")
            self._kept = [key for key in space if key not in keys]
            self.space = spaces.Dict([(key, space[key]) for key in self._kept])
            return
        if not isinstance(space, spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete):
            raise WouldaError(
                f"hide takes keys of a Dict or entries of an array, and {space!s:.100} has neither. Use "
                "gymnasium.wrappers.TransformObservation."
            )
        self._hidden = np.zeros(space.shape, bool)
        try:
            self._hidden[hide] = True
        except (IndexError, TypeError, ValueError) as error:
            raise WouldaError(f"hide must index an array of the shape {space.shape}: {error}.") from None
        if not self._hidden.any():
            raise WouldaError(f"hide selects nothing from the shape {space.shape}. Correct it, or remove it.")
        low, high = SpacePart((), space).limits
        self._blank = np.clip(0, low, high).reshape(space.shape).astype(space.dtype)

    def __call__(self, obs: Any) -> Any:
        if self._kept:
            return {key: obs[key] for key in self._kept}
        return np.where(self._hidden, self._blank, obs)
