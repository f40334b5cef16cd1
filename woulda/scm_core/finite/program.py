"""A network packed into arrays, and the one kernel that runs it on a batch.

The batch is `state[slot, row]`, with one slot for each node's position. The kernel reads the same noise as the
evaluator, and compares it with the same numbers, so both give the same draws.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from woulda.arrays import Array
from woulda.compiled import inline_kernel, inplace_kernel
from woulda.errors import WouldaError
from woulda.scm_core.finite.network import Network
from woulda.scm_core.language.evaluator import cut_points
from woulda.scm_core.noise import noise_key
from woulda.scm_core.philox import gumbel, uniform
from woulda.scm_core.system import fault_in

RUN, EPISODE, STEP, ROW = range(4)  # Slots: each row's address, and scratch space for its row in a table.
FIRST_FREE_SLOT = 4
DRAW, BEST, AMOUNT = range(3)  # Rows of `reals`: two of scratch space, and the output of an AMOUNT operation.

_STOP, _INDEX, _TABLE, _AMOUNT, _BERNOULLI, _CATEGORICAL, _GUMBEL_MAX = range(7)
_KIND, _OUT, _LINKS, _PARENTS, _OFFSET, _WIDTH, _COLUMN, _KEY = range(8)
_MOST_SCANNED = 8  # cut points; more are bisected


class Program(NamedTuple):
    """Operations, and the tables that they read. `given[row, step, column]` replaces noise where it is not NaN."""

    operations: Array
    integers: Array
    numbers: Array
    given: Array


class Assembler:
    """Builds a `Program` stage by stage. `slots` says where each name's position is kept."""

    def __init__(self, slots: Mapping[str, int], first_free: int = FIRST_FREE_SLOT) -> None:
        self.slots, self.size = dict(slots), first_free
        self._operations: list[list[int]] = []
        self._integers, self._numbers = _Pool(), _Pool()
        self._sites: dict[int, str] = {}
        self._faults: dict[int, tuple[str, tuple[str, ...]]] = {}
        self._columns = 0

    def slot(self, name: str) -> int:
        """The slot of a name, made on first use."""
        if name not in self.slots:
            self.slots[name], self.size = self.size, self.size + 1
        return self.slots[name]

    def compute(self, network: Network, names: Iterable[str]) -> None:
        """Compute these nodes, in the order given."""
        for name in names:
            node = network.nodes[name]
            parents = dict(zip(node.parents, network.sizes(node.parents), strict=True))
            if node.faults:
                self._faults[len(self._operations)] = name, node.faults
            if node.kind == "table":
                self.translate(parents, node.table, name)
            elif node.kind != "input":
                self._sites[len(self._operations)] = node.site
                with np.errstate(divide="ignore"):
                    if node.kind == "gumbel_max":
                        kind, numbers = _GUMBEL_MAX, np.log(node.table)
                    elif node.kind == "bernoulli":
                        kind, numbers = _BERNOULLI, node.table[..., 1:]
                    else:
                        kind, numbers = _CATEGORICAL, cut_points(node.table)
                self._emit(kind, name, parents, self._numbers.add(numbers), numbers.shape[-1])
                self._columns += numbers.shape[-1] if kind == _GUMBEL_MAX else 1

    def index(self, sizes: Mapping[str, int], out: str) -> None:
        """Set `out` to the mixed-radix index of some names, the first most significant. With one, that is a copy."""
        self._emit(_INDEX, out, sizes, 0, 0)

    def translate(self, sizes: Mapping[str, int], table: Array, out: str) -> None:
        """Set `out` to `table[names]`."""
        self._emit(_TABLE, out, sizes, self._integers.add(table), int(table.min() < 0))

    def amount(self, name: str, values: Array) -> None:
        """Set `reals[AMOUNT]` to a node's value."""
        self._emit(_AMOUNT, name, {name: len(values)}, self._numbers.add(values), 0)

    def end_stage(self) -> int:
        """Close a stage, and return where the next one starts."""
        self._operations.append([_STOP] * (_KEY + 1))
        return len(self._operations)

    def program(self, seed: int, stream: str, given: Mapping[str, Array] | None = None) -> Program:
        """The program, drawing from one stream. `given[site][row, step]` replaces that site's noise."""
        operations = np.array(self._operations, np.int64)
        for number, site in self._sites.items():
            operations[number, _KEY] = noise_key(seed, stream, site)
        arrays = {number: given[site] for number, site in self._sites.items() if given and site in given}
        rows, steps = np.max([(0, 0), *(array.shape[:2] for array in arrays.values())], axis=0)
        packed = np.full((rows, steps, self._columns), np.nan)
        for number, array in arrays.items():
            columns = array.reshape(*array.shape[:2], -1)
            packed[:, : array.shape[1], operations[number, _COLUMN] :][..., : columns.shape[-1]] = columns
        return Program(operations, self._integers.packed(np.int32), self._numbers.packed(float), packed)

    def error(self, status: int) -> WouldaError:
        """The fault behind a non-zero result of `execute`."""
        name, faults = self._faults[status >> 16]
        return fault_in(name, faults[(status & 0xFFFF) - 1])

    def _emit(self, kind: int, out: str, parents: Mapping[str, int], offset: int, width: int) -> None:
        sizes = list(parents.values())
        links = [(self.slot(name), math.prod(sizes[place + 1 :])) for place, name in enumerate(parents)]
        start = self._integers.add(np.array(links, np.int32))
        self._operations.append([kind, self.slot(out), start, len(links), offset, width, self._columns, 0])


class _Pool:
    def __init__(self) -> None:
        self.parts: list[Array] = []
        self.length = 0

    def add(self, array: Array) -> int:
        self.parts.append(array.ravel())
        self.length += array.size
        return self.length - array.size

    def packed(self, dtype: type) -> Array:
        self.parts = [np.concatenate([np.empty(0, dtype), *self.parts]).astype(dtype, copy=False)]
        return self.parts[0]


@inline_kernel
def _table_rows(links: Array, state: Array, count: int, out: Array) -> None:
    for row in range(count):
        out[row] = 0
    for link in range(len(links) // 2):
        parent, stride = state[links[2 * link]], links[2 * link + 1]
        for row in range(count):
            out[row] += parent[row] * stride


@inline_kernel
def _replace(given: Array, column: int, state: Array, owners: Array, count: int, draws: Array) -> None:
    for row in range(count if len(given) else 0):
        if state[STEP, row] < given.shape[1] and not np.isnan(given[owners[row], state[STEP, row], column]):
            draws[row] = given[owners[row], state[STEP, row], column]


@inline_kernel
def _invert(cuts: Array, width: int, rows: Array, draws: Array, count: int, out: Array) -> None:
    """Count the cut points that each draw has reached."""
    if width <= _MOST_SCANNED:
        for row in range(count):
            out[row] = 0
        for cut in range(width):
            for row in range(count):
                out[row] += draws[row] >= cuts[np.uint32(rows[row] * width + cut)]
        return
    for row in range(count):
        low, high = 0, width
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if draws[row] >= cuts[rows[row] * width + middle] else (low, middle)
        out[row] = low


@inplace_kernel
def execute(program: Program, start: int, state: Array, reals: Array, owners: Array, count: int) -> int:
    """Run one stage on the first `count` rows. `owners` gives each one's row in `given`. Returns 0, or a fault."""
    operations, integers, numbers, given = program
    run, episode, step, rows = state[RUN], state[EPISODE], state[STEP], state[ROW]
    draws, best, amounts = reals[DRAW], reals[BEST], reals[AMOUNT]
    for number in range(start, len(operations)):
        operation = operations[number]
        kind, offset, width, key = operation[_KIND], operation[_OFFSET], operation[_WIDTH], operation[_KEY]
        if kind == _STOP:
            break
        out, table, cuts = state[operation[_OUT]], integers[offset:], numbers[offset:]
        links = integers[operation[_LINKS] : operation[_LINKS] + 2 * operation[_PARENTS]]
        _table_rows(links, state, count, out if kind == _INDEX else rows)
        if kind == _TABLE:
            for row in range(count):
                out[row] = table[np.uint32(rows[row])]
            for row in range(count if width else 0):
                if out[row] < 0:
                    return int(number << 16 | -out[row])
        elif kind == _AMOUNT:
            for row in range(count):
                amounts[row] = cuts[np.uint32(rows[row])]
        elif kind == _GUMBEL_MAX:
            for outcome in range(width):
                for row in range(count):
                    draws[row] = gumbel(key, run[row], episode[row], step[row], outcome)
                _replace(given, operation[_COLUMN] + outcome, state, owners, count, draws)
                for row in range(count):
                    score = cuts[np.uint32(rows[row] * width + outcome)] + draws[row]
                    if outcome == 0 or score > best[row]:
                        best[row], out[row] = score, outcome
        elif kind != _INDEX:
            for row in range(count):
                draws[row] = uniform(key, run[row], episode[row], step[row], 0)
            _replace(given, operation[_COLUMN], state, owners, count, draws)
            if kind == _BERNOULLI:
                for row in range(count):
                    out[row] = draws[row] < cuts[np.uint32(rows[row])]
            else:
                _invert(cuts, width, rows, draws, count, out)
    return 0
