"""What every Gymnasium view of a problem shares: its spaces, its seeding and its rendering."""

import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import gymnasium
import numpy as np

from woulda.envs import catalogue
from woulda.envs.problem import Problem
from woulda.envs.simulator.assembly import assemble
from woulda.envs.simulator.base import Options
from woulda.envs.simulator.compiled import CompiledSimulator
from woulda.envs.views.encoding import Encoding
from woulda.errors import WouldaError, suggest, whole
from woulda.scm_core.language.expression import previous
from woulda.scm_core.noise import resolve_seed

MAX_COPIES = 10_000_000

Source = Problem | str | os.PathLike[str]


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
        time_limit: int | None = None,
    ) -> None:
        self.problem = problem = _problem(path, parameters)
        if problem.simulator:
            raise WouldaError(f"{problem.name!r} is a Gymnasium environment already. Pass its id to Gymnasium.")
        assemble(problem, Options()).registers.require_room(whole("The number of copies", copies, MAX_COPIES))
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
        self._options = Options(record=recorded, time_limit=time_limit)
        self.seeded = False

    def seed(self, seed: int | Sequence[int | None] | None) -> None:
        """Start afresh. Copy i of `seed` has the luck that one environment would have with `seed + i`."""
        if isinstance(seed, Sequence | np.ndarray):
            if len(seed) != self.copies:
                raise WouldaError(
                    f"There are {self.copies} copies but {len(seed)} seeds. Give one seed, or one for each."
                )
            seeds = [resolve_seed(each) for each in seed]
            key, runs = seeds[0] >> 32, np.array([each % 2**32 for each in seeds])
        else:
            key, first = divmod(resolve_seed(seed), 2**32)
            runs = first + np.arange(self.copies)
        if self.seeded and key == self.simulator.seed:
            self.simulator.reset(runs)
        else:
            self.simulator, self.seeded = CompiledSimulator(self.problem, runs, key, self._options), True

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


def drawn_variables(problem: Problem) -> tuple[str, ...]:
    """What the hooks that draw a problem are given: every variable that is known before the action."""
    played = problem.played
    names = dict.fromkeys([*map(previous, problem.scm.carried), *played.system.inputs, *played.system.equations])
    return tuple(name for name in names if name not in played.after and "@" not in name)


class _RenderModeError(WouldaError, TypeError):
    pass


def _problem(path: Source | None, parameters: dict[str, Any]) -> Problem:
    if path is None:
        raise WouldaError("Say which model to play: pass path='model.toml', a catalogue name or a Problem.")
    if isinstance(path, str) and path in catalogue.files() and not parameters:
        return _from_catalogue(path)
    return Problem.load(path, **parameters)


@lru_cache(maxsize=8)
def _from_catalogue(name: str) -> Problem:
    return Problem.load(name)
