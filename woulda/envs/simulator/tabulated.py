"""The simulator of problems whose every equation has a table: one kernel call a step."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from woulda.arrays import Array
from woulda.compiled import BoundKernel
from woulda.envs.played import ARM, PHASE, following
from woulda.envs.problem import Problem
from woulda.envs.simulator import episodes as slot
from woulda.envs.simulator.base import Options, Simulator, layout_of, needed, no_start
from woulda.envs.simulator.episodes import advance
from woulda.envs.step import Coded
from woulda.errors import WouldaError
from woulda.scm_core.finite.program import AMOUNT, Assembler
from woulda.scm_core.language.expression import previous
from woulda.scm_core.language.labels import position, positions


class TabulatedSimulator(Simulator):
    """See `Simulator`. `world` holds the arguments of the kernel `advance`, for loops that call it themselves."""

    def __init__(self, problem: Problem, runs: Array, seed: int, options: Options) -> None:
        key = ("program", options.feedback, options.record, options.situation)
        if key not in problem.derived:
            problem.derived[key] = _assemble(problem, options)
        self._assembler, stages = problem.derived[key]
        program = self._assembler.program(seed, options.stream, options.scenario and options.scenario.noise)
        values = problem.played.network.values
        self._shown = {name: values[name] for name in (problem.feedback if options.feedback else ())}
        self._kept = {name: values[name] for name in options.record}
        first = slot.FIRST_CARRIED + len(problem.scm.carried)
        self.feedback_slots = slice(first, first + len(self._shown))
        self._kept_slots = slice(self.feedback_slots.stop, self.feedback_slots.stop + len(self._kept))
        self.state = np.zeros((self._assembler.size, len(runs)), np.int32)
        self.reals = np.zeros((3, len(runs)))
        self.world = program, layout_of(problem, options, stages), self.state, np.zeros_like(self.state), self.reals
        super().__init__(problem, runs, seed, options)

    @staticmethod
    def suits(problem: Problem, options: Options) -> bool:
        """Whether tables cover all that the simulation needs."""
        key = ("tabulated", options.feedback, options.record, options.situation)
        if key not in problem.derived:
            played, copies = problem.played, [following(name) for name in problem.scm.carried]
            problem.derived[key] = (
                bool(problem.observations.count)
                and played.network.covers(
                    [ARM, *needed(problem, options), *copies, *map(previous, problem.scm.carried)]
                )
                and played.start_network.covers([*copies, *_required(problem)])
            )
        return bool(problem.derived[key])

    @cached_property
    def advance(self) -> BoundKernel:
        """Plays the actions in the slot `ACTION`, and returns 0 or a status for `error`."""
        return BoundKernel(advance, *self.world, True)

    @property
    def obs(self) -> Array:
        return np.array(self.state[slot.OBS])

    @property
    def natural(self) -> Array:
        return np.array(self.state[slot.INTENT])

    @property
    def recorded(self) -> Mapping[str, Array]:
        return Coded(self._kept, self.state[self._kept_slots].copy())

    def peek(self, name: str) -> Array:
        return np.asarray(self.problem.played.network.values[name][self.state[self._assembler.slots[name]]])

    def play(self, actions: Array) -> tuple[Array, Mapping[str, Array], Array, Array]:
        state = self.state
        state[slot.ACTION] = actions
        if status := self.advance():
            raise self.error(status)
        feedback = Coded(self._shown, state[self.feedback_slots].copy())
        return self.reals[AMOUNT].copy(), feedback, state[slot.LAST_OBS].copy(), state[slot.LAST_INTENT].copy()

    def feedback_of_first(self) -> dict[str, Any]:
        """The first run's feedback, as plain values."""
        codes = self.state[self.feedback_slots, 0].tolist()
        return dict(zip(self._shown, map(np.ndarray.item, self._shown.values(), codes), strict=True))

    def error(self, status: int) -> WouldaError:
        """What a non-zero result of `advance` means."""
        if status == slot.INVALID_ACTION:
            self.problem.arms.check(self.state[slot.ACTION], self.size)
        return no_start() if status == slot.NO_START else self._assembler.error(status)

    def _prepare(self) -> None:
        if status := advance(*self.world, False):
            raise self.error(status)

    def _carry(self, values: Mapping[str, Array]) -> None:
        for name, given in values.items():
            listed = self.problem.played.network.values[previous(name)]
            found = positions(listed, given)
            if found.min() < 0:
                position(previous(name), listed, given[found.argmin()].item())
            self.state[self._assembler.slots[previous(name)]] = found


def _required(problem: Problem) -> list[str]:
    return ["require"] if "require" in problem.scm.initial else []


def _assemble(problem: Problem, options: Options) -> tuple[Assembler, tuple[int, int, int]]:
    """The program of a problem, and where its stages start: before the action, after it, and `[initial]`."""
    played, roles, carried = problem.played, problem.roles, problem.scm.carried
    network = played.network
    kept = [*(problem.feedback if options.feedback else ()), *options.record]
    slots = {ARM: slot.ACTION, PHASE: slot.DRIFT, "@ended": slot.ENDED, "@allowed": slot.ALLOWED, "@obs": slot.OBS}
    slots |= {"@last obs": slot.LAST_OBS, "@last intent": slot.LAST_INTENT, "@situation": slot.SITUATION}
    slots |= {} if "t" in played.system.equations else {"t": slot.CLOCK}
    slots |= {played.intent: slot.INTENT} if played.intent else {}
    own = [*map(previous, carried), *(f"@kept {place}" for place in range(len(kept)))]
    assembler = Assembler(
        slots | {name: at for at, name in enumerate(own, slot.FIRST_CARRIED)}, slot.FIRST_CARRIED + len(own)
    )

    def sized(*names: str) -> dict[str, int]:
        return dict(zip(names, network.sizes(names), strict=True))

    nodes = network.ancestors([*needed(problem, options), *map(following, carried)])
    late = {ARM}
    for name in nodes:
        if not late.isdisjoint(network.nodes[name].parents):
            late.add(name)
    late |= set(map(following, carried))

    assembler.compute(network, (name for name in nodes if name not in late))
    for names, out in ((roles.observe, "@obs"), (options.situation, "@situation")):
        if names:
            assembler.index(sized(*names), out)
    after = assembler.end_stage()

    assembler.compute(network, (name for name in nodes if name in late))
    assembler.amount(roles.reward, network.values[roles.reward])
    if roles.terminal:
        assembler.translate(sized(roles.terminal), network.values[roles.terminal] != 0, "@ended")
    else:
        assembler.index({}, "@ended")
    for place, name in enumerate(kept):
        assembler.index(sized(name), f"@kept {place}")
    for name in carried:
        assembler.index({following(name): 0}, previous(name))
    if roles.observe:
        assembler.index(sized(*roles.observe), "@last obs")
    if played.intent:
        assembler.index(sized(played.intent), "@last intent")
    start = assembler.end_stage()

    first = played.start_network
    assembler.compute(first, first.ancestors([*map(following, carried), *_required(problem)]))
    allowed = first.values["require"] != 0 if _required(problem) else np.ones(1)
    assembler.translate(dict.fromkeys(_required(problem), len(allowed)), allowed, "@allowed")
    for name in carried:
        assembler.index({following(name): 0}, previous(name))
    return assembler, (0, after, start)
