"""A compiled system, and the memory in which it runs on a batch of rows."""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from woulda._base.arrays import Array
from woulda._base.compiled import callees
from woulda._base.limits import MAX_STORED_NUMBERS
from woulda.errors import WouldaError
from woulda.scm_core.kernels.assembler import Registers
from woulda.scm_core.kernels.places import Place
from woulda.scm_core.kernels.program import FAULTS, FIRST_FREE_SLOT, KEY, LANE, REALS, RUN, STEP, Program, execute
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.noise import AddressedNoise, Noise, noise_key
from woulda.scm_core.system import System, fault_in

_CACHE_LINE = 64  # bytes
_CACHED_CELLS = 2**16  # in a block of rows that the processor's cache holds
_CALLED_CELLS = 2**18  # in a block that has the cost of calling Python
_LEAST_BLOCK = 1024  # rows
_frame_keys = itertools.count()


class CompiledRoutine(NamedTuple):
    """A routine's first operation, the equations that it comes from, and where their variables are."""

    start: int
    system: System
    places: Mapping[str, Place]


class CompiledSystem:
    """What `compile_system` gives. `places` says where the first routine's variables are, and all derived outputs."""

    def __init__(self, registers: Registers, routines: Sequence[CompiledRoutine], pinned: Sequence[str]) -> None:
        self.registers = registers
        self.assembler = registers.assembler
        self.routines = routines
        self.places = routines[0].places
        self._pinned = pinned
        self._program = self.assembler.packed()

    @property
    def calls_python(self) -> bool:
        """Whether it runs a Python equation, or has NumPy work on a large array."""
        return bool(self.registers.calls)

    @property
    def width(self) -> int:
        """How many numbers each row of a frame holds."""
        return self.assembler.size + self.registers.size

    def require_room(self, rows: int) -> None:
        """Refuse a batch that is too large. It counts twice, since it may have a spare frame."""
        if 2 * rows * self.width > MAX_STORED_NUMBERS:
            raise WouldaError(
                f"{rows:,} rows of {self.width:,} numbers are too many at once. Use fewer runs or copies."
            )

    def frame(self, rows: int, seed: int, stream: str, given: Mapping[str, Array] | None = None) -> "Frame":
        """Memory for rows that draw the noise at their `address`. `given[site][row, step]` replaces a site's."""
        self.require_room(rows)
        given = given or {}
        operations = self._program.operations.copy()
        for draw in self.assembler.draws:
            operations[draw.operation, KEY] = noise_key(seed, stream, draw.site)
        program = self._program._replace(operations=operations, given=self._by_column(given))
        return Frame(self, rows, program, partial(_addressed_noise, seed, stream, given))

    def frame_reading(self, rows: int, noise: Noise) -> "Frame":
        """Memory for rows that draw nothing. They take their noise from `noise`, at each `Frame.load_noise`."""
        self.require_room(rows)
        given = _aligned(self.assembler.columns, rows)[:, None]
        return Frame(self, rows, self._program._replace(given=given, all_given=True), lambda state: noise)

    def sample(self, rows: int, seed: int, stream: str) -> "Rows":
        """The pinned names in independent rows, of which row i is the first step of run i.

        They are computed a block at a time, into two large arrays, which are mapped faster than many small ones.
        """
        places = [self.places[name] for name in self._pinned]
        sizes = [len(place.values) for place in places if place.values is not None]
        slots = slice(FIRST_FREE_SLOT, FIRST_FREE_SLOT + len(sizes))
        width = sum(math.prod(place.shape) for place in places if place.values is None)
        state = _aligned(slots.stop, rows, np.min_scalar_type(max(sizes, default=0)), np.empty)
        registers = _aligned(width, rows, float, np.empty)

        cells = _CALLED_CELLS if self.calls_python else _CACHED_CELLS
        block = min(rows, _LEAST_BLOCK * max(1, cells // _LEAST_BLOCK // self.width))
        frame = self.frame(block, seed, stream)
        for first in range(0, rows, block):
            count = min(block, rows - first)
            np.add(frame.state[LANE], first, out=frame.state[RUN])
            frame.run(count)
            state[slots, first : first + count] = frame.state[slots, :count]
            registers[:, first : first + count] = frame.registers[:width, :count]
        return Rows(self, state, registers)

    def routine_at_fault(self, status: int) -> int:
        """The number of the routine behind a non-zero result of `execute`."""
        return bisect.bisect(self.routines, status // FAULTS, key=lambda routine: routine.start) - 1

    def _by_column(self, given: Mapping[str, Array]) -> Array:
        """Given noise as `[column, step, row]`, with NaN where there is none."""
        arrays = {draw.columns.start: given[draw.site] for draw in self.assembler.draws if draw.site in given}
        rows = max((array.shape[0] for array in arrays.values()), default=0)
        steps = max((array.shape[1] for array in arrays.values()), default=0)
        noise = np.full((self.assembler.columns, steps, rows), np.nan)
        for first, array in arrays.items():
            columns = array.reshape(*array.shape[:2], -1).T
            noise[first : first + len(columns), : array.shape[1]] = columns
        return noise


class Rows:
    """A compiled system's variables in some rows, by name. Kernels know them as `state` and `registers`."""

    def __init__(self, compiled: CompiledSystem, state: Array, registers: Array) -> None:
        self.compiled = compiled
        self.state = state
        self.registers = registers
        self.size = state.shape[1]

    def read(self, name: str, copy: bool = True) -> Array:
        """A variable's value in every row."""
        return self.compiled.places[name].read(self.state, self.registers, self.size, copy)

    def write(self, name: str, count: int, value: Array) -> None:
        """Set the first rows of an input that is not finite."""
        self.compiled.places[name].write(self.registers, count, value)

    def positions(self, name: str) -> Array:
        """A view of a finite variable's position in every row, or of an `Index`."""
        return np.asarray(self.state[self.compiled.assembler.slots[name]])

    def vectors(self, name: str) -> Array:
        """A view of a list of real numbers, as `[row, element]`."""
        place = self.compiled.places[name]
        return self.registers[place.first : place.first + math.prod(place.shape)].T


class Frame(Rows):
    """Rows on which a program runs. `noise(state)` gives the evaluator the draws of the rows in a state."""

    def __init__(self, compiled: CompiledSystem, rows: int, program: Program, noise: Callable[[Array], Noise]) -> None:
        constants = compiled.registers.fixed
        registers = _aligned(compiled.registers.size + 1, rows)  # The last is for the frame's key.
        registers[list(constants)] = np.array(list(constants.values()))[:, None]
        super().__init__(compiled, _aligned(compiled.assembler.size, rows, np.int32), registers)
        self.state[LANE] = np.arange(rows)
        self.reals = _aligned(REALS, rows)
        self.program = program
        self.used_registers = registers if compiled.registers.used else None  # as `execute` takes them
        self._noise = noise
        self._accept_calls()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._accept_calls()

    @property
    def address(self) -> Array:
        """A view of each row's run, episode and step, as three rows."""
        return self.state[: STEP + 1]

    def spare(self) -> "Frame":
        """Other memory for the same program and noise."""
        return Frame(self.compiled, self.size, self.program, self._noise)

    def refill(self, state: Array, reals: Array, registers: Array) -> None:
        """Take the memory of another frame of the same program, perhaps from another process."""
        self.state[:], self.reals[:], self.registers[:] = state, reals, registers
        self._accept_calls()

    def load_noise(self, count: int) -> None:
        """Set the noise of the first rows, in a frame from `CompiledSystem.frame_reading`."""
        noise = self._noise(self.state[:, :count])
        for draw in self.compiled.assembler.draws:
            self.program.given[draw.columns, 0, :count] = noise(draw.site, draw.law, (len(draw.columns),)).T

    def run(self, count: int) -> None:
        """Run the first routine on the first rows."""
        status = execute(self.program, 0, self.state, self.reals, count, self.used_registers)
        if status:
            raise self.error(status, count)

    def error(self, status: int, count: int) -> WouldaError:
        """What a fault in the first rows was. The evaluator, given the same parents, says it best."""
        operation, fault = divmod(status, FAULTS)
        name, faults = self.compiled.assembler.blames[operation]
        _, system, places = self.compiled.routines[self.compiled.routine_at_fault(status)]
        if name in system.equations:
            read = system.equations[name].names
            parents = {each: places[each].read(self.state, self.registers, count) for each in read}
            try:
                system.run(parents, count, self._noise(self.state[:, :count]), [name])
            except WouldaError as error:
                return error
        return fault_in(name, faults[fault - 1])

    def call(self, number: int, count: int) -> None:
        """Have the evaluator make one of the program's calls, for the first rows."""
        name, expr, parents, out = self.compiled.registers.calls[number]
        values = {parent: place.read(self.state, self.registers, count) for parent, place in parents.items()}
        try:
            noise = None if expr.op == "python" else self._noise(self.state[:, :count])
            out.write(self.registers, count, Evaluator(values, count, noise).unchecked(expr))
        except WouldaError as error:
            raise fault_in(name, str(error)) from error.__cause__

    def _accept_calls(self) -> None:
        """Kernels find a frame, or a copy of one, by the key in its last register. Addresses hold in one process."""
        key = next(_frame_keys)
        self.registers[-1, :1] = key
        callees[key] = self
        if self.compiled.registers.quantiles_at is not None:
            from woulda.scm_core.kernels import quantiles

            self.registers[self.compiled.registers.quantiles_at] = quantiles.address()


def _addressed_noise(seed: int, stream: str, given: Mapping[str, Array], state: Array) -> Noise:
    return AddressedNoise(seed, stream, state[: STEP + 1], given, state[LANE])


def _aligned(width: int, rows: int, dtype: DTypeLike = float, make: Callable[..., Array] = np.zeros) -> Array:
    """An array that starts on a cache line, without which each of a loop's wide reads and writes would touch two."""
    if rows < _CACHE_LINE:
        return make((width, rows), dtype)
    memory = make(width * rows + _CACHE_LINE, dtype)
    skipped = -memory.ctypes.data % _CACHE_LINE // memory.itemsize
    return memory[skipped : skipped + width * rows].reshape(width, rows)
