"""What every Gymnasium view of a problem shares: its spaces, its seeding and its rendering.

The copies of a batch share the simulator's seed, and differ in the numbers of their runs and episodes. So a Gymnasium
seed picks those two. One below 2 ** 32 is the run itself. Its higher bits are hashed into a shift of the run and a
first episode, so that any seeds can stand side by side.
"""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS, MAX_STORED_NUMBERS
from woulda.envs import catalogue_index
from woulda.envs.arms import Arms
from woulda.envs.external import is_gymnasium_id
from woulda.envs.observations import InformationSets, Observations, rows_by_stage, unbounded_box
from woulda.envs.problem import Problem
from woulda.envs.simulator.assembly import assemble
from woulda.envs.simulator.base import Options
from woulda.envs.simulator.compiled import LAST, NOW, CompiledSimulator
from woulda.errors import WouldaError, suggest, whole
from woulda.scm_core.kernels import EPISODE, RUN
from woulda.scm_core.language.expression import previous
from woulda.scm_core.model import model_of
from woulda.scm_core.noise import noise_key, resolve_seed

NO_LIMIT = -1  # as `max_episode_steps`
_COPY_NUMBERS = 200  # that each copy counts as, for the arrays and Python objects that a step hands out
_RUNS = 2**32
_FIRST_EPISODES = 2**30  # which leaves as many to be played

Source: TypeAlias = Problem | str | os.PathLike[str] | Mapping[str, object]
"""A problem, the path of a model file, a catalogue name, or the contents of a model file."""


class Encoding:
    """With `intent`, an index becomes `obs * arms + intent`, and a vector gains the intent, one-hot if it is finite.

    The space is always a `Discrete` from 0 or a flat `Box`, so the names of variables never reach a learner.
    """

    def __init__(self, observations: Observations, arms: Arms, intent: bool) -> None:
        self.observations = observations
        self.intent = intent
        self.intents = len(arms) if intent else 1
        self._indices = observations.count * self.intents
        self._width = observations.count or observations.width
        if intent:
            self._width += len(arms) if arms.bounds is None else arms.bounds.shape[1]

    def space(self) -> spaces.Space[Any]:
        """The Gymnasium space."""
        return spaces.Discrete(self._indices) if self._indices else unbounded_box(self._width)

    def __call__(self, obs: Array, intent: Array | None) -> Array:
        """A batch of observations, as the space has them."""
        if self._indices:
            return (obs * self.intents + intent if self.intent and intent is not None else obs).astype(np.int64)
        if not self.intent:
            return obs.astype(np.float32)
        parts = [obs if obs.ndim > 1 else np.arange(self.observations.count) == obs[:, None]]
        if intent is not None:
            parts.append(intent if intent.ndim > 1 else np.arange(self.intents) == intent[:, None])
        return np.concatenate(parts, axis=1, dtype=np.float32)


class View:
    """`copies` runs of a problem, for a learner that expects Gymnasium's conventions."""

    simulator: CompiledSimulator

    def __init__(
        self,
        path: Source | None,
        copies: int,
        intent: bool,
        render_mode: str | None,
        parameters: Mapping[str, object],
        max_episode_steps: int | None = None,
    ) -> None:
        problem = _problem(path, parameters)
        self.time_limit = _time_limit(problem, max_episode_steps)
        if problem.time_limit and self.time_limit and self.time_limit > problem.time_limit:
            if "time_limit" in parameters:
                raise WouldaError(
                    f"max_episode_steps={max_episode_steps} lets episodes go on past time_limit={problem.time_limit}. "
                    "Give only one of them, or the same number for both."
                )
            problem = problem.with_parameters(time_limit=self.time_limit)
        self.problem = problem
        copies = whole("The number of copies", copies, MAX_STORED_NUMBERS // _COPY_NUMBERS)
        assemble(problem.intervened, Options()).compiled.require_room(copies)
        if intent and not problem.reveals_intent:
            raise WouldaError(f"{problem.name!r} has no intent that an agent may see. Remove intent=True.")
        self.render_modes = ["ansi", "rgb_array"] if problem.hooks.picture else ["ansi"]
        if render_mode not in (None, *self.render_modes):
            # Stable-Baselines3 asks for pictures, and tries again without them only after a TypeError.
            raise _RenderModeError(
                f"{problem.name!r} cannot render {render_mode!r}. {suggest(render_mode, self.render_modes)}"
            )
        self.copies = copies
        self.intent = intent
        self.render_mode = render_mode
        self.shows_natural = problem.roles.intent
        self.in_turn = len(problem.decisions) > 1  # Feedback then comes only with an episode's last step.
        self.shows_mask = problem.intervened.has_mask
        self.encode = Encoding(problem.observations, problem.arms, intent)
        self.observation_space = self.encode.space()
        self.action_space = problem.arms.space()
        self._drawn = _drawn_variables(problem) if render_mode and not self.in_turn else ()
        recorded = (*self._drawn, *problem.scm.carried) if render_mode else ()
        self._options = Options(record=recorded, time_limit=self.time_limit)
        self._cycle = problem.drift_cycle or 1
        self.seeded = False

    def seed(self, seed: int) -> None:
        """Start afresh. Copy i has the exogenous noise that one environment would have with `seed + i`."""
        runs, episodes = _consecutive_addresses(resolve_seed(seed), self.copies, self._cycle)
        self._start(runs, episodes)

    def seed_each(self, seeds: Sequence[int | None], ended: Array) -> None:
        """Start each copy afresh with its own seed. One with None starts its next episode, unless it has `ended`."""
        if len(seeds) != self.copies:
            raise WouldaError(f"There are {self.copies} copies but {len(seeds)} seeds. Give one seed, or one for each.")
        runs, episodes = _addresses([resolve_seed(seed) for seed in seeds], self._cycle)
        if self.seeded:
            going_on = np.array([seed is None for seed in seeds])
            state = self.simulator.state
            runs = np.where(going_on, state[RUN], runs)
            episodes = np.where(going_on, np.where(ended, state[EPISODE], state[EPISODE] + 1), episodes)
        self._start(runs, episodes)

    def _start(self, runs: Array, episodes: Array) -> None:
        if self.seeded:
            self.simulator.reset(runs, episodes)
        else:
            self.simulator = self.problem.simulate(runs, 0, self._options._replace(episode=episodes))
            self.seeded = True

    def action_masks(self) -> Array:
        """Which actions each copy may take next, as `[copy, action]`."""
        if not self.seeded:
            raise gymnasium.error.ResetNeeded("Call reset before action_masks.")
        if not len(self.problem.arms):
            raise WouldaError(
                f"{self.problem.name!r} has continuous actions, which no mask lists. Play it without one."
            )
        mask = self.simulator.mask_at(NOW)
        return np.ones((self.copies, len(self.problem.arms)), bool) if mask is None else mask

    def shown_mask(self, obs: Array) -> Array:
        """The `info["action_mask"]` of the simulator's observations, as `Discrete.sample` takes it."""
        return self.problem.intervened.mask(obs).view(np.int8)

    def checked(self, actions: object, ignored: Array | None = None) -> Array:
        """An action for each copy, if they are valid and, unless the copy is `ignored`, allowed."""
        checked = self.problem.arms.check(actions, self.copies)
        if self.problem.masked:
            mask = self.action_masks()
            try:
                self.simulator.require_allowed(checked, mask if ignored is None else mask | ignored[:, None])
            except WouldaError as error:
                raise WouldaError(f'{error} Choose within info["action_mask"] or action_masks().') from None
        return checked

    def frames(self, ended: Array | bool = False) -> list[Any]:
        """A picture or a text for each copy: as it is before its next action or, if `ended`, as its episode left it."""
        if not self.seeded:
            raise gymnasium.error.ResetNeeded("Call reset before render.")
        hooks = self.problem.hooks
        rows = self._views(ended) if self.in_turn else self._known(ended)
        draw = hooks.picture if self.render_mode == "rgb_array" else hooks.text
        if draw:
            return [draw(row) for row in rows]
        seen = dict.fromkeys(name for decision in self.problem.decisions for name in decision.sees)
        texts = [", ".join(f"{name} = {row[name]}" for name in seen if name in row) for row in rows]
        return [text or "(nothing is observed)" for text in texts]

    def _views(self, ended: Array | bool) -> list[dict[str, Any]]:
        """What each copy's present decision sees, or its last if it has `ended`."""
        observations = self.problem.observations
        assert isinstance(observations, InformationSets)
        obs = self.simulator.obs
        over = np.broadcast_to(ended, self.copies)
        obs[over] = self.simulator.shown[LAST][0][over]
        views: list[dict[str, Any]] = [{} for _ in obs]
        for stage, copies in rows_by_stage(observations.stage_of(obs)):
            for name, values in observations.stages[stage].decode(observations.own(stage, obs[copies])).items():
                for copy, value in zip(copies, values, strict=True):
                    views[copy][name] = value
        return views

    def _known(self, ended: Array | bool) -> list[dict[str, Any]]:
        """Each copy's variables before its next action, or as its episode left them."""
        values = {name: self.simulator.peek(name) for name in self._drawn}
        last = {}
        if np.any(ended):
            last = dict(self.simulator.recorded)
            last |= {previous(name): last[name] for name in self.problem.scm.carried}
        sources = [last if over else values for over in np.broadcast_to(ended, self.copies)]
        return [{name: source[name][copy] for name in values} for copy, source in enumerate(sources)]


class ShowsLimit:
    """An environment that truncates by itself, and so adds to its spec the limit that a `TimeLimit` wrapper would."""

    _view: View
    _spec: EnvSpec | None = None

    @property
    def spec(self) -> EnvSpec | None:
        """How to make it again."""
        return self._spec

    @spec.setter
    def spec(self, spec: EnvSpec | None) -> None:
        self._spec = None if spec is None else dataclasses.replace(spec, max_episode_steps=self._view.time_limit)


def fresh_seed(env: gymnasium.Env[Any, Any] | gymnasium.vector.VectorEnv[Any, Any, Any]) -> int:
    """The seed of an environment that was given none: the one that it reports, or else a draw from its generator."""
    seed = env.np_random_seed
    if seed is None or seed < 0:  # A user has set `np_random`.
        return int(env.np_random.integers(2**63))
    return seed


def _drawn_variables(problem: Problem) -> tuple[str, ...]:
    """What the hooks that draw a problem are given: every variable that is known before the action."""
    model = problem.intervened
    names = dict.fromkeys([*map(previous, problem.scm.carried), *model.system.inputs, *model.system.equations])
    return tuple(name for name in names if name not in model.after and "@" not in name)


class _RenderModeError(WouldaError, TypeError):
    pass


def _time_limit(problem: Problem, max_episode_steps: int | None) -> int | None:
    """The step at which episodes are truncated, if there is one."""
    if max_episode_steps is None:
        return problem.time_limit
    if max_episode_steps == NO_LIMIT:
        return MAX_COMBINATIONS if problem.time_limit else None
    return whole("max_episode_steps", max_episode_steps, MAX_COMBINATIONS if problem.time_limit else 2**63 - 1)


def _problem(path: Source | None, parameters: Mapping[str, object]) -> Problem:
    if path is None:
        raise WouldaError("Say which model to play: pass path='model.toml', a catalogue name or a Problem.")
    if is_gymnasium_id(path) or (isinstance(path, Mapping) and "gym" in path):
        raise WouldaError(
            "That is a Gymnasium environment already, and not a model. Use gymnasium.make, gymnasium.make_vec or "
            "Stable-Baselines3's make_vec_env."
        )
    if isinstance(path, Mapping):
        scm, roles = model_of(path, Path("model"), {}, ())
        return Problem.load(Problem(scm, **roles), **parameters)
    if isinstance(path, str) and path in catalogue_index.files() and not parameters:
        return _from_catalogue(path)
    return Problem.load(path, **parameters)


@lru_cache(maxsize=8)
def _from_catalogue(name: str) -> Problem:
    return Problem.load(name)


def _addresses(seeds: Sequence[int], cycle: int) -> tuple[Array, Array]:
    """Each seed's run and first episode. That is a multiple of `cycle`, so a drifting problem starts at its start.

    >>> _addresses([5, 2], cycle=1)
    (array([5, 2]), array([0, 0]))
    """
    runs, episodes = np.array([_address(seed, cycle) for seed in seeds]).T
    return runs, episodes


def _consecutive_addresses(seed: int, count: int, cycle: int) -> tuple[Array, Array]:
    """`_addresses(range(seed, seed + count), cycle)`, without a loop."""
    run, episode = _address(seed, cycle)
    runs = np.arange(run, run + count)
    episodes = np.full(count, episode)
    carry = _RUNS - seed % _RUNS  # the first copy whose seed has other high bits
    if carry < count:
        runs[carry:], episodes[carry:] = _consecutive_addresses(seed + carry, count - carry, cycle)
    return runs % _RUNS, episodes


def _address(seed: int, cycle: int) -> tuple[int, int]:
    high, low = divmod(seed, _RUNS)
    if high == 0:
        return low, 0
    episode, shift = divmod(int(noise_key(high, "gymnasium")) % (_RUNS * _FIRST_EPISODES), _RUNS)
    return (low + shift) % _RUNS, episode - episode % cycle
