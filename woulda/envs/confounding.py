"""`confound`: hidden causes and a demonstrator, for any Gymnasium environment."""

import inspect
import operator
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
from woulda.envs.views.common import View
from woulda.errors import WouldaError, suggest
from woulda.scm_core.language.expression import Equation
from woulda.scm_core.language.parser import quoted
from woulda.scm_core.model import SCM
from woulda.scm_core.noise import resolve_seed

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
        self._world = View(problem, 1, intent=False, render_mode=None, parameters={})
        self._demonstrator = _hook("demonstrator", hooks["demonstrator"], [*problem.feedback, *_GIVEN[:-1]])
        self._action = _hook("action", hooks["action"], [*problem.feedback, *_GIVEN])
        self._physics = _hook("physics", hooks["physics"], [*problem.feedback, *_GIVEN])
        self._hiding = None if hide is None else _Hiding(env.observation_space, hide)
        if self._hiding:
            self.observation_space = self._hiding.space
        self._counts = isinstance(env.action_space, spaces.Discrete)
        self._known: dict[str, Any] = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start an episode, and draw the causes of its first step."""
        obs, info = self.env.reset(seed=seed, options=options)
        if seed is None and self._world.seeded:
            self._world.simulator.restart(True, skip=1)
        else:
            self._world.seed(resolve_seed(seed))
        self._known = {"env": self.env.unwrapped, "t": -1}
        obs, info = self._prepare(obs, info)
        if self._demonstrator and (info[NATURAL_ACTION] is None or info[NATURAL_ACTION] not in self.action_space):
            raise WouldaError(
                f"confound: the demonstrator gives {info[NATURAL_ACTION]!r:.60}. Let it give an action in "
                f"{self.action_space!s:.200}."
            )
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
        known, simulator = self._known, self._world.simulator
        if fault := simulator.advance():
            raise simulator.error(fault)
        self.causes = simulator.feedback_of_first()
        known |= self.causes
        known["obs"] = obs
        known["t"] += 1
        if self._demonstrator:
            natural = self._demonstrator(known)
            info = {**info, NATURAL_ACTION: natural if type(natural) is int and self._counts else self._typed(natural)}
        return self._hiding(obs) if self._hiding else obs, info

    def _typed(self, natural: Any) -> Any:
        """A demonstrator's answer in the space's own type: a truth value is 0 or 1, and amounts are clipped."""
        space = self.action_space
        if self._counts and isinstance(natural, bool | np.bool_ | np.integer):
            return int(natural)
        if isinstance(space, spaces.Box) and natural is not None and np.size(natural) == space.low.size:
            return np.minimum(np.maximum(np.reshape(natural, space.shape), space.low), space.high).astype(space.dtype)
        return natural


def _hook(role: str, function: Any, known: Collection[str]) -> Callable[[Mapping[str, Any]], Any] | None:
    """A user's function, as one that picks its arguments from all that is known."""
    if function is None:
        return None
    if not callable(function):
        raise WouldaError(f"confound: {role} is {function!r:.60}. Give a function, such as lambda obs, wind: ...")
    parameters = inspect.signature(function).parameters
    names: list[str] = []
    for name, parameter in parameters.items():
        if parameter.kind == parameter.VAR_KEYWORD:
            names += known
        elif name in known:
            names.append(name)
        elif parameter.default is parameter.empty:
            raise WouldaError(f"confound: {role} reads {name!r}, which it is not given. {suggest(name, known)}")
    in_order = [name for name, parameter in parameters.items() if parameter.kind < parameter.VAR_POSITIONAL]
    if not names or names != in_order[: len(names)]:
        return lambda values: function(**{name: values[name] for name in names})
    pick = operator.itemgetter(*names)  # Keywords would add a microsecond to each step.
    return (lambda values: function(*pick(values))) if len(names) > 1 else (lambda values: function(pick(values)))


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
