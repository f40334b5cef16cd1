"""The simulator of problems that are written as expressions or tables: one kernel call a step."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from woulda.arrays import Array
from woulda.compiled import BoundKernel
from woulda.envs.problem import Problem
from woulda.envs.simulator import episodes as slot
from woulda.envs.simulator.assembly import Assembly
from woulda.envs.simulator.base import Options, Simulator, no_start
from woulda.envs.simulator.episodes import advance
from woulda.envs.step import Coded
from woulda.errors import WouldaError
from woulda.scm_core.kernels.calculator import NoKernelError
from woulda.scm_core.kernels.program import PAID, STEP
from woulda.scm_core.language.expression import previous
from woulda.scm_core.language.labels import position, positions
from woulda.scm_core.noise import AddressedNoise


def assemble(problem: Problem, options: Options) -> Assembly | None:
    """A problem's program, or None if it needs the evaluator."""
    key = ("program", options.feedback, options.record, options.situation)
    if key not in problem.derived:
        try:
            problem.derived[key] = Assembly(problem, options)
        except NoKernelError:
            problem.derived[key] = None
    assembly: Assembly | None = problem.derived[key]
    return assembly


class CompiledSimulator(Simulator):
    """See `Simulator`. `world` holds the arguments of the kernel `advance`, for loops that call it themselves."""

    def __init__(self, problem: Problem, runs: Array, seed: int, options: Options) -> None:
        assembly = assemble(problem, options)
        assert assembly is not None
        self.assembly, self._values = assembly, problem.played.network.values
        self._feedback = problem.feedback if options.feedback else ()
        self._shown, self._kept = (
            {name: self._values[name] for name in names if name in self._values}
            for names in (self._feedback, options.record)
        )
        self.state, self.reals = np.zeros((assembly.assembler.size, len(runs)), np.int32), np.zeros((3, len(runs)))
        self.registers: Any = assembly.calculator.blank(len(runs))
        program = assembly.assembler.program(seed, options.stream, options.scenario.noise if options.scenario else {})
        spare = (
            (np.zeros_like(self.state), assembly.calculator.blank(len(runs))) if problem.sequential else (None, None)
        )
        self.world = program, assembly.layout(options), self.reals, self.state, self.registers, spare[0], spare[1]
        super().__init__(problem, runs, seed, options)

    @cached_property
    def advance(self) -> BoundKernel:
        """Plays the actions in the slot `ACTION`, and returns 0 or a status for `error`."""
        return BoundKernel(advance, *self.world, True)

    @property
    def obs(self) -> Array:
        return self._obs(slot.OBS, self.assembly.seen)

    @property
    def natural(self) -> Array:
        return self._natural(slot.INTENT, self.assembly.seen)

    @property
    def recorded(self) -> Mapping[str, Array]:
        return self._copies(self.options.record, self._kept, self.assembly.record_slots)

    def peek(self, name: str) -> Array:
        if name in self._values:
            return np.asarray(self._values[name][self.state[self.assembly.assembler.slots[name]]])
        return self._numbers(name, self.assembly.registers[name])

    def play(self, actions: Array) -> tuple[Array, Mapping[str, Array], Array, Array]:
        assembly = self.assembly
        if assembly.action is None:
            self.state[slot.ACTION] = actions
        else:
            self.registers[assembly.action] = actions.T
        if status := self.advance():
            raise self.error(status)
        feedback = self._copies(self._feedback, self._shown, assembly.feedback_slots)
        last = self._obs(slot.LAST_OBS, assembly.last_seen), self._natural(slot.LAST_INTENT, assembly.last_seen)
        return self.reals[PAID].copy(), feedback, *last

    def feedback_of_first(self) -> dict[str, Any]:
        """The first run's feedback, as plain values, where it is all finite."""
        codes = self.state[self.assembly.feedback_slots, 0].tolist()
        return dict(zip(self._shown, map(np.ndarray.item, self._shown.values(), codes), strict=True))

    def error(self, status: int) -> WouldaError:
        """What a non-zero result of `advance` means. The evaluator, given the same parents, says it best."""
        if status == slot.NO_START:
            return no_start()
        system = self.problem.played.system
        try:
            if status == slot.INVALID_ACTION:
                self.problem.arms.check(self.state[slot.ACTION], self.size)
            name = self.assembly.assembler.culprit(status)
            if name in system.equations and status >> 16 < self.world[1].start:
                noise = AddressedNoise(self.seed, self.options.stream, self.state[: STEP + 1])
                system.run(
                    {parent: self.peek(parent) for parent in system.equations[name].names}, self.size, noise, [name]
                )
        except WouldaError as error:
            return error
        return self.assembly.assembler.error(status)

    def _obs(self, index: int, vector: Array) -> Array:
        observations = self.problem.observations
        if observations.count:
            return np.array(self.state[index])
        return np.array(self.registers[vector[0] : vector[0] + observations.width].T, order="C")

    def _natural(self, index: int, vector: Array) -> Array:
        arms = self.problem.arms
        if arms.bounds is None:
            return np.array(self.state[index])
        return arms.natural(None if arms.optional else self.registers[vector[-1]], self.size)

    def _copies(self, names: tuple[str, ...], finite: Mapping[str, Array], slots: slice) -> Mapping[str, Array]:
        coded = Coded(finite, self.state[slots].copy())
        if len(finite) == len(names):
            return coded
        return {
            name: coded[name] if name in finite else self._numbers(name, self.assembly.copies[name]) for name in names
        }

    def _numbers(self, name: str, registers: Array) -> Array:
        """A variable that is not finite, as whole numbers if that is what its equation gives."""
        values: Array = np.moveaxis(self.registers[registers], -1, 0).copy()
        whole = self.problem.played.probe[name].dtype.kind in "biu" and (np.abs(values) % 1 == 0).all()
        return values.astype(np.int64) if whole and np.abs(values).max() < 2**53 else values

    def _prepare(self) -> None:
        if status := advance(*self.world, False):
            raise self.error(status)

    def _carry(self, values: Mapping[str, Array]) -> None:
        for name, given in ((previous(name), given) for name, given in values.items()):
            if name not in self._values:
                self.registers[self.assembly.registers[name]] = np.moveaxis(given, 0, -1)
                continue
            found = positions(self._values[name], given)
            if found.min() < 0:
                position(name, self._values[name], given[found.argmin()].item())
            self.state[self.assembly.assembler.slots[name]] = found
