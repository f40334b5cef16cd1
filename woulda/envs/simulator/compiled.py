"""The simulator of every problem that has a model: one kernel call a step."""

import operator
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import BoundKernel, address_of
from woulda.envs.arms import invalid_actions
from woulda.envs.intervened import ARM, IntervenedModel
from woulda.envs.simulator import episodes as slot
from woulda.envs.simulator.assembly import assemble
from woulda.envs.simulator.base import Options, Simulator, StepResult
from woulda.envs.simulator.episodes import advance
from woulda.envs.step import Coded
from woulda.errors import WouldaError
from woulda.scm_core.kernels.frame import aligned
from woulda.scm_core.kernels.program import PAID, STEP, execute
from woulda.scm_core.language.expression import previous
from woulda.scm_core.language.labels import position, positions
from woulda.scm_core.noise import AddressedNoise, Noise

NOW, LAST = range(2)
Shown = tuple[Array, Array]  # each run's observation and natural action


class CompiledSimulator(Simulator):
    """See `Simulator`."""

    def __init__(self, model: IntervenedModel, runs: Sequence[int] | Array, seed: int, options: Options | None) -> None:
        options = options or Options()
        self.assembly = assembly = assemble(model, options)
        values, given = model.network.values, options.scenario.noise if options.scenario else {}
        self._feedback = model.feedback if options.feedback else ()
        finite = all(name in values for name in self._feedback)
        self._coded = {name: values[name] for name in self._feedback} if finite else {}
        noise = partial(_noise, seed, options.stream, given)
        self._frame = assembly.registers.frame(len(runs), noise)
        self._spare = assembly.registers.frame(len(runs), noise) if model.sequential else None
        self.state, self.registers, self.reals = self._frame.state, self._frame.registers, aligned(3, len(runs))
        self._program = assembly.assembler.program(seed, options.stream, given)
        super().__init__(model, runs, seed, options)
        if options.scenario and options.scenario.start:
            self._carry(options.scenario.start)
            self.restart(False)

    @cached_property
    def world(self) -> tuple[Any, ...]:
        """The arguments of the kernel `advance`, for loops that call it themselves."""
        program, state, reals, registers = self._program, self.state, self.reals, self.registers
        address = address_of(execute, program, 0, state, reals, state[0], 0, registers)
        spare = (self._spare.state, self._spare.registers) if self._spare else (None, None)
        return program, self.assembly.layout(self.options, address), reals, state, registers, *spare

    def __getstate__(self) -> dict[str, Any]:
        """A kernel's address means nothing in another process, and a copy of a view would not follow the steps."""
        return {name: value for name, value in vars(self).items() if name not in ("world", "advance", "shown")}

    @cached_property
    def advance(self) -> BoundKernel:
        """Plays the actions in the slot `ACTION`, and returns 0 or a status for `error`."""
        return BoundKernel(advance, *self.world, True)

    @property
    def obs(self) -> Array:
        return self.shown[NOW][0].copy()

    @property
    def natural(self) -> Array:
        return self.shown[NOW][1].copy()

    @property
    def recorded(self) -> Mapping[str, Array]:
        return {name: self._frame.read(self.assembly.copies[name]) for name in self.options.record}

    def peek(self, name: str) -> Array:
        """The present value of `prev(V)`, or of a recorded variable that comes before the action."""
        return self._frame.read(self.assembly.places[name])

    def play(self, actions: Array) -> StepResult:
        reward, (obs, natural) = self.act(actions), self.shown[LAST]
        codes = self.state[self.assembly.feedback_slots]
        feedback = Coded(self._coded, codes.copy()) if self._coded else self.feedback()
        return StepResult(reward, feedback, obs.copy(), natural.copy())

    def act(self, actions: Array) -> Array:
        """Play checked actions, and return the rewards."""
        if actions.ndim == 1:
            self.state[slot.ACTION] = actions
        else:
            first = self.assembly.places[ARM].first
            self.registers[first : first + actions.shape[1]] = actions.T
        if status := self.advance():
            raise self.error(status)
        return np.array(self.reals[PAID])

    @cached_property
    def shown(self) -> tuple[Shown, Shown]:
        """What is shown `NOW`, and after the `LAST` step in the same episode. These are views, which steps change."""
        return self._shown(slot.OBS, slot.INTENT, 0), self._shown(slot.LAST_OBS, slot.LAST_INTENT, self.assembly.width)

    def feedback(self) -> dict[str, Array]:
        """The variables that the last step revealed."""
        if self._coded:
            codes = self.state[self.assembly.feedback_slots].astype(np.intp)
            return dict(zip(self._coded, map(operator.getitem, self._coded.values(), codes), strict=True))
        return {name: self._frame.read(self.assembly.copies[name]) for name in self._feedback}

    def feedback_of_first(self) -> dict[str, Any]:
        """The first run's feedback, with single values as plain Python ones."""
        if self._coded:
            codes = self.state[self.assembly.feedback_slots, 0].tolist()
            return dict(zip(self._coded, map(np.ndarray.item, self._coded.values(), codes), strict=True))
        return {name: rows.item() if rows.ndim == 1 else rows[0] for name, rows in self.feedback().items()}

    def error(self, status: int) -> WouldaError:
        """What a non-zero result of `advance` means."""
        if status == slot.NO_START:
            return WouldaError(
                f"[initial]: `require` was false in {slot.MAX_ATTEMPTS:,} draws in a row. Make it easier to meet."
            )
        if status == slot.INVALID_ACTION:
            return invalid_actions(self.task.arms, self.state[slot.ACTION], self.size)
        frame = self._spare if self._spare and status >> 16 >= self.world[1].start else self._frame
        return self.assembly.calculator.error(status, frame, self.size)

    def _shown(self, obs: int, intent: int, shift: int) -> Shown:
        observations, arms, first = self.task.observations, self.task.arms, self.assembly.seen + shift
        seen = self.state[obs] if observations.count else self.registers[first : first + observations.width].T
        if arms.bounds is None:
            return seen, self.state[intent]
        if arms.optional:
            return seen, arms.untouched(self.size)
        return seen, self.registers[first + self.assembly.width - 1, :, None]

    def _prepare(self) -> None:
        if status := advance(*self.world, False):  # type: ignore[call-arg]
            raise self.error(status)

    def _carry(self, values: Mapping[str, Array]) -> None:
        """Set `prev(V)`."""
        for name, given in values.items():
            place = self.assembly.places[previous(name)]
            if place.values is None:
                place.write(self.registers, self.size, np.asarray(given))
                continue
            found = positions(place.values, given)
            if found.min() < 0:
                position(previous(name), place.values, given[found.argmin()].item())
            self.state[place.first] = found


def _noise(seed: int, stream: str, given: Mapping[str, Array], state: Array) -> Noise:
    return AddressedNoise(seed, stream, state[: STEP + 1], given, state[slot.LANE])
