"""The simulator's oracle: the evaluator, across the batch."""

from collections.abc import Mapping

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.observations import index_of
from woulda.envs.played import ARM, PHASE, following
from woulda.envs.problem import Problem
from woulda.envs.simulator import episodes as slot
from woulda.envs.simulator.assembly import assemble, stages_of
from woulda.envs.simulator.base import Options, Simulator
from woulda.envs.simulator.episodes import close_step, next_episodes, set_clocks
from woulda.errors import WouldaError
from woulda.scm_core.kernels.program import STEP
from woulda.scm_core.language.expression import previous
from woulda.scm_core.language.labels import positions
from woulda.scm_core.noise import AddressedNoise


class EvaluatedSimulator(Simulator):
    """See `Simulator`."""

    def __init__(self, problem: Problem, runs: Array, seed: int, options: Options) -> None:
        self._before, self._after = stages_of(problem, options)
        self._layout = assemble(problem, options).layout(options)
        self._carried: dict[str, Array] = {}
        self._values: dict[str, Array] = {}
        self._recorded: dict[str, Array] = {}
        self._feedback = problem.feedback if options.feedback else ()
        self.state = np.zeros((slot.FIRST_CARRIED, len(runs)), np.int32)
        super().__init__(problem, runs, seed, options)

    @property
    def obs(self) -> Array:
        return self._seen[0].copy()

    @property
    def natural(self) -> Array:
        return self._seen[1].copy()

    @property
    def recorded(self) -> Mapping[str, Array]:
        return self._recorded

    def peek(self, name: str) -> Array:
        return self._values[name].copy()

    def play(self, actions: Array) -> tuple[Array, Mapping[str, Array], Array, Array]:
        problem, state, values = self.problem, self.state, {**self._values, ARM: actions}
        problem.played.system.run(values, self.size, self._noise(state), self._after)
        self._recorded = {name: values[name].copy() for name in self.options.record}
        feedback = {name: values[name].copy() for name in self._feedback}
        self._carried = {previous(name): values[following(name)] for name in problem.scm.carried}
        state[slot.ENDED] = values[problem.roles.terminal] != 0 if problem.roles.terminal else 0
        truncated = close_step(state, self._layout.horizon, self._layout.time_limit)
        ended = np.flatnonzero(state[slot.ENDED])
        last = self._view(values | self._carried, self.size) if self._carried and len(ended) else self._seen
        if truncated:
            rows = np.flatnonzero(state[slot.ENDED] == slot.TRUNCATED)
            carried = {name: value[rows] for name, value in self._carried.items()}
            beyond = self._view(self._compute_before(np.ascontiguousarray(state[:, rows]), carried), len(rows))
            last[0][rows], last[1][rows] = beyond
        next_episodes(state)
        self._prepare()
        next_obs, next_natural = self.obs, self.natural
        next_obs[ended], next_natural[ended] = last[0][ended], last[1][ended]
        return values[problem.roles.reward].astype(float), feedback, next_obs, next_natural

    def _prepare(self) -> None:
        if self.problem.scm.carried:
            self._start(np.flatnonzero(self.state[slot.FRESH]))
        self._values = self._compute_before(self.state, self._carried)
        self._seen = self._view(self._values, self.size)
        if self.options.situation:
            listed = {name: self.problem.played.network.values[name] for name in self.options.situation}
            self.state[slot.SITUATION] = index_of(listed, self._values, self.size)

    def _carry(self, values: Mapping[str, Array]) -> None:
        self._carried |= {previous(name): np.array(value) for name, value in values.items()}

    def _start(self, waiting: Array) -> None:
        """Draw `prev(V)` for some runs, again where `require` fails."""
        for attempt in range(slot.MAX_ATTEMPTS):
            if not len(waiting):
                return
            state, values = np.ascontiguousarray(self.state[:, waiting]), dict[str, Array]()
            state[STEP] = attempt
            self.problem.played.start.run(values, len(waiting), self._noise(state))
            allowed = values.get("require", np.ones(len(waiting))) != 0
            for name in self.problem.scm.carried:
                first = values[following(name)]
                old = self._carried.get(previous(name), first)
                self._carried[previous(name)] = merged = old.astype(np.result_type(old, first))
                merged[waiting[allowed]] = first[allowed]
            waiting = waiting[~allowed]
        raise WouldaError("`require` was false")

    def _compute_before(self, state: Array, carried: Mapping[str, Array]) -> dict[str, Array]:
        set_clocks(self._layout, state, state.shape[1])
        values = {"t": state[slot.CLOCK].astype(int), PHASE: state[slot.DRIFT].astype(int), **carried}
        self.problem.played.system.run(values, state.shape[1], self._noise(state), self._before)
        return values

    def _view(self, values: Mapping[str, Array], rows: int) -> tuple[Array, Array]:
        """The observation and the natural action."""
        arms, intent = self.problem.arms, self.problem.played.intent
        if arms.bounds is None:
            natural = positions(arms.values[arms.targets[0]], values[intent]) if intent else np.zeros(rows)
            natural = natural.astype(np.int32)
        else:
            natural = arms.natural(values[intent] if intent else None, rows)
        return self.problem.observations.encode(values, rows), natural

    def _noise(self, state: Array) -> AddressedNoise:
        given = self.options.scenario.noise if self.options.scenario else {}
        return AddressedNoise(self.seed, self.options.stream, state[: STEP + 1], given, state[slot.LANE])
