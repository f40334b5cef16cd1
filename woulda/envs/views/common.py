"""What every Gymnasium view of a problem shares: its spaces, its seeding and its rendering."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS
from woulda.envs import catalogue_index
from woulda.envs.problem import Problem
from woulda.envs.simulator.assembly import assemble
from woulda.envs.simulator.base import Options
from woulda.envs.simulator.compiled import CompiledSimulator
from woulda.envs.views.encoding import Encoding
from woulda.envs.views.seeding import addresses, consecutive_addresses
from woulda.errors import WouldaError, suggest, whole
from woulda.scm_core.kernels.program import EPISODE, RUN
from woulda.scm_core.language.expression import previous
from woulda.scm_core.model import model_of
from woulda.scm_core.noise import resolve_seed

MAX_COPIES = 10_000_000
NO_LIMIT = -1  # as `max_episode_steps`

Source = Problem | str | os.PathLike[str] | Mapping[str, Any]


class View:
    """`copies` runs of a problem, for a learner that expects Gymnasium's conventions."""

    simulator: CompiledSimulator

    def __init__(
        self,
        path: Source | None,
        copies: int,
        intent: bool,
        render_mode: str | None,
        parameters: dict[str, Any],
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
        assemble(problem.intervened, Options()).registers.require_room(
            whole("The number of copies", copies, MAX_COPIES)
        )
        if intent and not problem.reveals_intent:
            raise WouldaError(f"{problem.name!r} has no intent that an agent may see. Remove intent=True.")
        self.render_modes = ["ansi", *["rgb_array"] * bool(problem.hooks.picture)]
        if render_mode not in (None, *self.render_modes):
            # Stable-Baselines3 asks for pictures, and tries again without them only after a TypeError.
            raise _RenderModeError(
                f"{problem.name!r} cannot render {render_mode!r}. {suggest(render_mode, self.render_modes)}"
            )
        self.copies, self.intent, self.render_mode = copies, intent, render_mode
        self.shows_natural = problem.roles.intent
        self.encode = Encoding(problem.observations, problem.arms, intent)
        self.observation_space, self.action_space = self.encode.space(), problem.arms.space()
        self._drawn = drawn_variables(problem) if render_mode else ()
        recorded = (*self._drawn, *problem.scm.carried) if render_mode else ()
        self._options = Options(record=recorded, time_limit=self.time_limit)
        self._cycle = problem.drift_cycle or 1
        self.seeded = False

    def seed(self, seed: int) -> None:
        """Start afresh. Copy i has the luck that one environment would have with `seed + i`."""
        self._start(*consecutive_addresses(resolve_seed(seed), self.copies, self._cycle))

    def seed_each(self, seeds: Sequence[int | None], ended: Array) -> None:
        """Start each copy afresh with its own seed. One with None starts its next episode, unless it has `ended`."""
        if len(seeds) != self.copies:
            raise WouldaError(f"There are {self.copies} copies but {len(seeds)} seeds. Give one seed, or one for each.")
        runs, episodes = addresses([resolve_seed(seed) for seed in seeds], self._cycle)
        if self.seeded:
            going_on, state = np.array([seed is None for seed in seeds]), self.simulator.state
            runs, episodes = np.where(going_on, state[RUN], runs), np.where(going_on, state[EPISODE] + ~ended, episodes)
        self._start(runs, episodes)

    def _start(self, runs: Array, episodes: Array) -> None:
        if self.seeded:
            self.simulator.reset(runs, episodes)
        else:
            self.simulator = self.problem.simulate(runs, 0, self._options._replace(episode=episodes))
            self.seeded = True

    def frames(self, ended: Any = False) -> list[Any]:
        """A picture or a text for each copy: as it is before its next action or, if `ended`, as its episode left it."""
        if not self.seeded:
            raise gymnasium.error.ResetNeeded("Call reset before render.")
        hooks, seen = self.problem.hooks, self.problem.roles.observe
        values = {name: self.simulator.peek(name) for name in self._drawn}
        last = {}
        if np.any(ended):
            last = dict(self.simulator.recorded)
            last |= {previous(name): last[name] for name in self.problem.scm.carried}
        sources = [last if over else values for over in np.broadcast_to(ended, self.copies)]
        rows = [{name: source[name][copy] for name in values} for copy, source in enumerate(sources)]
        draw = hooks.picture if self.render_mode == "rgb_array" else hooks.text
        if draw:
            return [draw(row) for row in rows]
        return [
            ", ".join(f"{name} = {row[name]}" for name in seen if name in row) or "(nothing is observed)"
            for row in rows
        ]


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
        self._spec = spec and dataclasses.replace(spec, max_episode_steps=self._view.time_limit)


def fresh_seed(env: gymnasium.Env[Any, Any] | gymnasium.vector.VectorEnv[Any, Any, Any]) -> int:
    """The seed of an environment that was given none: the one that it reports, or else a draw from its generator."""
    seed = env.np_random_seed
    if seed is None or seed < 0:  # A user has set `np_random`.
        return int(env.np_random.integers(2**63))
    return seed


def drawn_variables(problem: Problem) -> tuple[str, ...]:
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


def _problem(path: Source | None, parameters: dict[str, Any]) -> Problem:
    if path is None:
        raise WouldaError("Say which model to play: pass path='model.toml', a catalogue name or a Problem.")
    if isinstance(path, Mapping):
        scm, roles = model_of(path, Path("model"), {}, ())
        return Problem.load(Problem(scm, **roles), **parameters)
    if isinstance(path, str) and path in catalogue_index.files() and not parameters:
        return _from_catalogue(path)
    return Problem.load(path, **parameters)


@lru_cache(maxsize=8)
def _from_catalogue(name: str) -> Problem:
    return Problem.load(name)
