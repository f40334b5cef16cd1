"""The simulator of every problem that has a model: one kernel call a step."""

import operator
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import BoundKernel, address_of
from woulda.envs.arms import invalid_actions
from woulda.envs.intervened import ARM, IntervenedModel
from woulda.envs.simulator import episodes as slot
from woulda.envs.simulator.assembly import START, WHEN, StepAssembly, assemble, intent_vector, kept, obs_vector
from woulda.envs.simulator.base import Options, Simulator, StepResult
from woulda.envs.simulator.episodes import advance
from woulda.envs.step import Coded
from woulda.errors import WouldaError
from woulda.scm_core.kernels import PAID, execute
from woulda.scm_core.language.expression import previous
from woulda.scm_core.language.labels import position, positions

NOW, LAST = range(len(WHEN))
Shown = tuple[Array, Array]  # each run's observation and natural action


class CompiledSimulator(Simulator):
    """See `Simulator`."""

    def __init__(self, model: IntervenedModel, runs: Sequence[int] | Array, seed: int, options: Options | None) -> None:
        options = options or Options()
        self.model = model
        self.assembly = assemble(model, options)
        values = model.network.values
        finite = all(name in values for name in self.assembly.feedback)
        self._coded = {name: values[name] for name in self.assembly.feedback} if finite else {}
        given = options.scenario.noise if options.scenario else {}
        self._frame = self.assembly.compiled.frame(len(runs), seed, options.stream, given)
        self._spare = self._frame.spare() if model.sequential and len(model.stages) == 1 else None
        self.state = self._frame.state
        self.reals = self._frame.reals
        super().__init__(model, runs, seed, options)
        if options.scenario and options.scenario.start:
            self._carry(options.scenario.start)
            self.restart(False)

    @cached_property
    def world(self) -> tuple[Any, ...]:
        """The arguments of the kernel `advance` but the last, for loops that call it themselves."""
        program = self._frame.program
        registers = self._frame.used_registers
        address = address_of(execute, program, 0, self.state, self.reals, 0, registers)
        assert isinstance(self.assembly, StepAssembly)
        layout = self.assembly.layout(self.options, address)
        spare = self._spare.state if self._spare else None
        spare_registers = self._spare.used_registers if self._spare else None
        return program, layout, self.reals, self.state, registers, spare, spare_registers

    def __getstate__(self) -> dict[str, Any]:
        """A kernel's address means nothing in another process, and a copy of a view would not follow the steps."""
        return {name: value for name, value in vars(self).items() if name not in ("world", "advance", "shown")}

    @cached_property
    def advance(self) -> BoundKernel:
        """Plays the actions in the slot `ACTION`, and returns 0 or a status for `error`."""
        return BoundKernel(advance, *self.world, True)

    @property
    def obs(self) -> Array:
        obs, _ = self.shown[NOW]
        return obs.copy()

    @property
    def natural(self) -> Array:
        _, natural = self.shown[NOW]
        return natural.copy()

    @property
    def mask(self) -> Array | None:
        return self.mask_at(NOW)

    def mask_at(self, when: int) -> Array | None:
        """The mask that goes with what is `shown`."""
        return self.model.mask(self.shown[when][0]) if self.model.has_mask else None

    @property
    def recorded(self) -> Mapping[str, Array]:
        return {name: self._frame.read(kept(name)) for name in self.options.record}

    def snapshot(self) -> object:
        return [(frame.state, frame.reals, frame.registers) for frame in (self._frame, self._spare) if frame]

    def restore(self, snapshot: Any) -> None:
        for frame, memory in zip(filter(None, (self._frame, self._spare)), snapshot, strict=True):
            frame.refill(*memory)

    def peek(self, name: str) -> Array:
        """The present value of `prev(V)`, or of a recorded variable that comes before the action."""
        return self._frame.read(name)

    def play(self, actions: Array) -> StepResult:
        reward = self.act(actions)
        obs, natural = self.shown[LAST]
        codes = self.state[self.assembly.feedback_slots]
        feedback = Coded(self._coded, codes.copy()) if self._coded else self.feedback()
        mask = self.mask_at(LAST) if self.task.masked else None
        return StepResult(reward, feedback, obs.copy(), natural.copy(), mask)

    def act(self, actions: Array) -> Array:
        """Play checked actions, and return the rewards."""
        if actions.ndim == 1:
            self.state[slot.ACTION] = actions
        else:
            self._frame.vectors(ARM)[:] = actions
        self._require(self.advance())
        return np.array(self.reals[PAID])

    @cached_property
    def shown(self) -> tuple[Shown, Shown]:
        """What is shown `NOW`, and after the `LAST` step in the same episode. These are views, which steps change."""
        return self._shown(WHEN[NOW], slot.OBS, slot.INTENT), self._shown(WHEN[LAST], slot.LAST_OBS, slot.LAST_INTENT)

    def feedback(self) -> dict[str, Array]:
        """The variables that the last step revealed."""
        if self._coded:
            codes = self.state[self.assembly.feedback_slots].astype(np.intp)
            return dict(zip(self._coded, map(operator.getitem, self._coded.values(), codes), strict=True))
        return {name: self._frame.read(kept(name)) for name in self.assembly.feedback}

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
                f"[initial]: `require` was false in {slot.START_ATTEMPTS:,} draws in a row. Make it easier to meet."
            )
        if status == slot.INVALID_ACTION:
            return invalid_actions(self.task.arms, self.state[slot.ACTION], self.size)
        if self._spare and self.assembly.compiled.routine_at_fault(status) == START:
            return self._spare.error(status, self.size)
        return self._frame.error(status, self.size)

    def _shown(self, when: str, obs_slot: int, intent_slot: int) -> Shown:
        arms = self.task.arms
        obs = self.state[obs_slot] if self.task.observations.count else self._frame.vectors(obs_vector(when))
        if arms.bounds is None:
            return obs, self.state[intent_slot]
        if arms.optional:
            return obs, arms.untouched(self.size)
        return obs, self._frame.vectors(intent_vector(when))

    def _prepare(self) -> None:
        self._require(advance(*self.world, False))  # type: ignore[call-arg]

    def _require(self, status: int) -> None:
        if status:
            raise self.error(status)

    def _carry(self, start: Mapping[str, Array]) -> None:
        """Set `prev(V)`."""
        for name, given in start.items():
            values = self.task.finite_values.get(previous(name))
            if values is None:
                self._frame.write(previous(name), self.size, np.asarray(given))
                continue
            found = positions(values, given)
            if found.min() < 0:
                position(previous(name), values, given[found.argmin()].item())  # raises, and lists the values
            self._frame.positions(previous(name))[:] = found
