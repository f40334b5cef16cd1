"""Independent rows of a model. Row i is episode i of run 0, so a longer sample starts with a shorter one."""

import numbers
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from woulda.arrays import Array
from woulda.errors import WouldaError
from woulda.scm_core.finite.program import EPISODE, Assembler, execute
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.model import SCM
from woulda.scm_core.noise import AddressedNoise, resolve_seed
from woulda.scm_core.queries.sampled import posterior_rows
from woulda.scm_core.queries.text import Question, quoted
from woulda.scm_core.queries.twin import Twin

MAX_SAMPLED_CELLS = 2_000_000_000
_CHUNK = 4096  # rows, so that the work stays in the processor's cache


def sample(scm: SCM, n: int, seed: int | None, names: Sequence[str]) -> pl.DataFrame:
    """A table of `n` rows. Labelled variables are `Enum` columns."""
    scm.require_one_step("Sample")
    most = MAX_SAMPLED_CELLS // max(1, sum(scm.probe[name][0].size for name in names))
    if not isinstance(n, numbers.Integral) or not 0 < n <= most:
        raise WouldaError(f"The number of rows must be a whole number from 1 to {most:,}, not {n!r}.")
    if scm.evidence:
        twin = Twin(scm, Question("rows", [quoted(name) for name in names], [], []))
        drawn = zip(names, posterior_rows(twin, n, resolve_seed(seed)), strict=True)
        return pl.DataFrame([column(name, rows, scm.network.values.get(name)) for name, rows in drawn])
    draw = tabulated_rows if scm.network.covers(names) else evaluated_rows
    chunks = list(draw(scm, n, resolve_seed(seed), names))
    columns = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in names}
    return pl.DataFrame([column(name, rows, scm.network.values.get(name)) for name, rows in columns.items()])


def column(name: str, rows: Array, values: Array | None) -> pl.Series:
    """A variable's rows as a column, given its values where it is finite."""
    return pl.Series(name, rows, dtype=pl.Enum(values.tolist()) if values is not None and is_text(values) else None)


def tabulated_rows(scm: SCM, n: int, seed: int, names: Sequence[str]) -> Iterator[dict[str, Array]]:
    """Chunks of rows, from the kernel."""
    assembler = Assembler({})
    assembler.compute(scm.network, scm.network.ancestors(names))
    program = assembler.program(seed, "world")
    state, reals = np.zeros((assembler.size, min(n, _CHUNK)), np.int32), np.empty((3, min(n, _CHUNK)))
    for first in range(0, n, _CHUNK):
        rows = min(_CHUNK, n - first)
        state[EPISODE, :rows] = np.arange(first, first + rows)
        if status := execute(program, 0, state, reals, state[EPISODE], rows):
            raise assembler.error(status)
        yield {name: scm.network.values[name].take(state[assembler.slots[name], :rows]) for name in names}


def evaluated_rows(scm: SCM, n: int, seed: int, names: Sequence[str]) -> Iterator[dict[str, Array]]:
    """Chunks of rows, from the evaluator."""
    needed = scm.system.ancestors(names)
    for first in range(0, n, 4 * _CHUNK):
        address = np.zeros((3, min(4 * _CHUNK, n - first)), np.int32)
        address[EPISODE] = np.arange(first, first + address.shape[1])
        values: dict[str, Array] = {}
        scm.system.run(values, address.shape[1], AddressedNoise(seed, "world", address), needed)
        yield {name: values[name] for name in names}
