"""Independent rows of a model, drawn by its program a block at a time. A longer sample starts with a shorter one."""

import weakref
from collections.abc import Sequence

import numpy as np
import polars as pl

from woulda._base.arrays import Array
from woulda.errors import whole
from woulda.scm_core.base import BaseSCM, require_one_step
from woulda.scm_core.columns import GROUP, RowNoise, columns, fill
from woulda.scm_core.kernels.assembler import Assembler
from woulda.scm_core.kernels.calculator import Calculator
from woulda.scm_core.kernels.frame import Place, aligned
from woulda.scm_core.kernels.program import FIRST_FREE_SLOT, execute
from woulda.scm_core.kernels.registers import Registers
from woulda.scm_core.language.labels import is_text, positions
from woulda.scm_core.noise import resolve_seed
from woulda.scm_core.queries.methods import posterior_rows

MAX_SAMPLED_CELLS = 2_000_000_000
# The cells of a block: what the processor's cache holds, or more where each block has the cost of calling Python.
_CACHED_CELLS, _CALLED_CELLS = 2**16, 2**18

_samplers: "weakref.WeakKeyDictionary[BaseSCM, dict[tuple[str, ...], _Sampler]]" = weakref.WeakKeyDictionary()


def sample(scm: BaseSCM, n: int, seed: int | None, names: tuple[str, ...]) -> pl.DataFrame:
    """A table of `n` rows. Labelled variables are `Enum` columns."""
    require_one_step(scm, "Sample")
    known = _samplers.setdefault(scm, {})
    sampler = known.get(names) or known.setdefault(names, _Sampler(scm, names))
    n, seed = whole("The number of rows", n, MAX_SAMPLED_CELLS // sampler.items), resolve_seed(seed)
    if not scm.evidence:
        return sampler.draw(n, seed)
    rows = posterior_rows(scm, names, n, seed)
    return pl.DataFrame(
        [column(name, each, scm.network.values.get(name)) for name, each in zip(names, rows, strict=True)]
    )


def column(name: str, rows: Array, values: Array | None) -> pl.Series:
    """A variable's rows as a column, given its values where it is finite."""
    if values is None or not is_text(values):
        return pl.Series(name, rows)
    return _labels(name, values)[positions(values, rows)]


class _Sampler:
    """The program that computes `names` into the first slots and registers."""

    def __init__(self, scm: BaseSCM, names: Sequence[str]) -> None:
        network = scm.network
        slots = {name: slot for slot, name in enumerate((n for n in names if n in network.values), FIRST_FREE_SLOT)}
        self.assembler = Assembler(slots, FIRST_FREE_SLOT + len(slots))
        self.registers = Registers(self.assembler)
        reals = {name: self.registers.place(scm.probe[name]) for name in names if name not in slots}
        self.slots, self.reals = len(slots), self.registers.size
        self.calculator = None
        if network.covers(names):
            self.assembler.compute(network, needed := network.ancestors(names))
            self.items = max(1, len(needed))
        else:
            self.calculator = Calculator(self.registers)
            self.calculator.use(scm.system, network, scm.probe, reals)
            self.calculator.compute(needed := scm.system.ancestors(names))
            self.items = sum(scm.probe[name][0].size for name in needed)
        self.assembler.end_stage()
        self.registers.finish()
        self.width = self.assembler.size + self.registers.size + self.assembler.columns  # numbers in a row
        self.places = {n: reals.get(n) or Place(slots[n] - FIRST_FREE_SLOT, network.values[n]) for n in names}
        self.labels = {name: _labels(name, network.values[name]) for name in slots if is_text(network.values[name])}
        self.position = np.min_scalar_type(max((len(network.values[name]) for name in slots), default=0))

    def draw(self, n: int, seed: int) -> pl.DataFrame:
        """The table. Its columns share two large arrays, which are mapped faster than many small ones."""
        states, reals = aligned(self.slots, n, self.position, np.empty), aligned(self.reals, n, float, np.empty)
        self._fill(seed, states, reals)
        return pl.DataFrame(
            [
                self.labels[name][states[place.first]]
                if name in self.labels
                else pl.Series(name, place.read(states, reals, n, copy=False))
                for name, place in self.places.items()
            ]
        )

    def _fill(self, seed: int, states: Array, reals: Array) -> None:
        n, first, assembler = states.shape[1], 0, self.assembler
        cells = _CALLED_CELLS if self.registers.calls else _CACHED_CELLS
        block = min(n, GROUP * max(1, cells // GROUP // self.width))
        frame = self.registers.frame(block, lambda state: RowNoise(seed, first, state.shape[1]))
        sites = [each for draw in assembler.draws for each in columns(seed, draw.site, draw.law, len(draw.columns))]
        keys, noise = np.array(sites, np.int64).reshape(-1, 3), aligned(len(sites), block, float, np.empty)
        program, scratch = assembler.packed._replace(given=noise[:, None]), np.empty(GROUP)
        arguments = program, 0, frame.state, aligned(3, block, float, np.empty), np.empty(0, np.int32)
        for first in range(0, n, block):
            count = min(block, n - first)
            fill(keys, first, count, scratch, reals, noise)
            if status := execute(*arguments, count, frame.registers):
                raise self.calculator.error(status, frame, count) if self.calculator else assembler.error(status)
            if self.slots:
                states[:, first : first + count] = frame.state[FIRST_FREE_SLOT : FIRST_FREE_SLOT + self.slots, :count]
            if self.reals:
                reals[:, first : first + count] = frame.registers[: self.reals, :count]


def _labels(name: str, values: Array) -> pl.Series:
    return pl.Series(name, values.tolist(), dtype=pl.Enum(values.tolist()))
