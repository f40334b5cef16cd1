"""Distributions of response types, and what data say about them.

A *cell* is the value that a variable takes when its parents have given values, and a response type fills in every
cell (Balke and Pearl, 1994). Listing the types would be hopeless: four binary parents make 65,536. But data and
queries read few cells at a time, so only the marginals on a junction tree of the cells are kept. Marginals that agree
where they overlap always come from some joint distribution, so nothing is lost.
"""

import functools
import heapq
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse, special

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS, MAX_OBJECTS
from woulda.errors import WouldaError, listing
from woulda.scm_core.graphs.admg import ADMG

ResponseCell: TypeAlias = tuple[str, tuple[int, ...]]  # a variable, and the positions of its parents' values
Event: TypeAlias = tuple[tuple[ResponseCell, int], ...]  # the positions that some cells hold, sorted by cell
Limits: TypeAlias = tuple[Array, Array]

NEGLIGIBLE = 1e-11  # a probability that is only a solver's rounding
_ENTRIES = 4 * MAX_COMBINATIONS  # of a programme's matrix


class TooManyTypes(WouldaError):
    """Bounds would take too large a programme. It is raised before that is built."""


def too_many_types(names: Iterable[str]) -> TooManyTypes:
    """The error that blames some variables."""
    return TooManyTypes(
        f"Bounds would take too many response types of {listing(sorted(set(names)))}. Put many-valued variables into "
        "bins, or hide some with graph.project(keep), which keeps the bounds valid."
    )


class Frequencies(NamedTuple):
    """Each of the `events` had `hits` among the `totals` of its `given` event, in `rows` that may be `sampled`."""

    events: list[Event]
    given: list[Event]
    hits: Array
    totals: Array
    rows: float
    sampled: bool

    @classmethod
    def of(
        cls, graph: ADMG, names: Sequence[str], counts: Array, outcome: int, linked: Sequence[str], sampled: bool
    ) -> "Frequencies":
        """From counts with an axis for each of `names`, of which the last `outcome` are conditioned on the rest.

        Those of the rest that are `linked` to the outcome by hidden causes are events too. The others only pick cells.
        A condition that never occurs says nothing.
        """
        totals = np.broadcast_to(counts.sum(axis=tuple(range(-outcome, 0)), keepdims=True), counts.shape)
        shown = totals > 0
        if shown.sum() > MAX_OBJECTS:
            raise too_many_types(names)
        at = dict(zip(names, (axis.tolist() for axis in np.nonzero(shown)), strict=True))

        def events(members: Iterable[str]) -> list[Event]:
            filled = []
            for name in sorted(members):
                rows = zip(at[name], *(at[parent] for parent in graph.parents(name)), strict=True)
                filled.append([((name, row[1:]), row[0]) for row in rows])
            return list(zip(*filled, strict=True)) or [()] * int(shown.sum())

        whole = events([*linked, *names[-outcome:]])
        return cls(whole, events(linked), counts[shown], totals[shown], float(counts.sum()), sampled)

    @property
    def shares(self) -> Array:
        """The conditional probabilities."""
        return np.asarray(self.hits / self.totals)

    def limits(self, tail: float) -> Limits:
        """Clopper and Pearson's limits on the shares, each of which fails with the probability `tail`."""
        if not self.sampled:
            return self.shares, self.shares
        hits, misses = self.hits, self.totals - self.hits
        least = np.where(hits > 0, special.betaincinv(np.maximum(hits, 1e-9), misses + 1, tail), 0)
        most = np.where(misses > 0, special.betaincinv(hits + 1, np.maximum(misses, 1e-9), 1 - tail), 1)
        return least, most


class TypeSpace:
    """The unknowns from which the probability of each of some `events` is a sum.

    The first is the total probability. Each cell then has a block of them: its joint distribution with the cells that
    part it from the rest of the tree. Distributions are those for which `agreement` gives zeros.
    """

    def __init__(self, events: Iterable[Event], sizes: Mapping[str, int]) -> None:
        self._sizes = sizes
        self._blocks = _eliminated({tuple([cell for cell, _ in event]) for event in events if event}, sizes)
        self._rank = {cell: rank for rank, cell in enumerate(self._blocks)}
        self._start: dict[ResponseCell, int] = {}
        self._found: dict[tuple[ResponseCell, ...], Array] = {(): np.zeros((1,), int)}
        self.size = 1
        for cell, block in self._blocks.items():
            self._start[cell] = self.size
            self.size += math.prod(self._shape(block))
        rest = [block[1:] for block in self._blocks.values()]
        own = (row for cell, others in zip(self._blocks, rest, strict=True) for row in self._rows(others, cell))
        shared = (row for others in rest for row in self._rows(others))
        self.agreement = self._summing(list(own)) - self._summing(list(shared))

    def matrix(self, events: Iterable[Event]) -> sparse.csr_array:
        """A row for each event, which sums the unknowns to its probability."""
        scopes = ((tuple([cell for cell, _ in event]), tuple([value for _, value in event])) for event in events)
        return self._summing([self._unknowns(cells)[values] for cells, values in scopes])

    def atoms(self, point: Array, names: Collection[str]) -> tuple[Array, dict[ResponseCell, Array]]:
        """A few joint types of some variables that make up a distribution: their probabilities, and their cells."""
        masses = np.ones(1)
        filled: dict[ResponseCell, Array] = {}
        for cell, block in reversed(self._blocks.items()):
            if cell[0] not in names:
                continue
            if len(masses) * len(filled) > MAX_COMBINATIONS:
                raise too_many_types(names)
            case = np.zeros(len(masses), int)
            for other in block[1:]:
                case = case * self._sizes[other[0]] + filled[other]
            table = point[self._placed(block, cell)].reshape(self._sizes[cell[0]], -1).clip(0)
            parts = [_split(np.flatnonzero(case == each), masses, table[:, each]) for each in np.unique(case)]
            origins, values, masses = (np.concatenate(each) for each in zip(*parts, strict=True))
            filled = {other: column[origins] for other, column in filled.items()} | {cell: values}
        return masses / masses.sum(), filled

    def _shape(self, cells: Iterable[ResponseCell]) -> tuple[int, ...]:
        return tuple([self._sizes[name] for name, _ in cells])

    def _unknowns(self, cells: tuple[ResponseCell, ...]) -> Array:
        if cells not in self._found:
            self._found[cells] = self._placed(cells, min(cells, key=self._rank.__getitem__))
        return self._found[cells]

    def _placed(self, cells: tuple[ResponseCell, ...], owner: ResponseCell) -> Array:
        """The unknowns of one block, with an axis for each of some of its cells, and one for all the others."""
        block = self._blocks[owner]
        return self._start[owner] + _places(self._shape(block), tuple(map(block.index, cells)))

    def _rows(self, cells: tuple[ResponseCell, ...], owner: ResponseCell | None = None) -> Array:
        found = self._placed(cells, owner) if owner else self._unknowns(cells)
        return found.reshape(-1, found.shape[-1])

    def _summing(self, rows: Sequence[Array]) -> sparse.csr_array:
        ends = np.cumsum([0, *map(len, rows)])
        if ends[-1] > _ENTRIES:
            raise too_many_types(name for name, _ in self._blocks)
        columns = np.concatenate([np.zeros(0, int), *rows])
        return sparse.csr_array((np.ones(len(columns)), columns, ends), (len(rows), self.size))


@functools.lru_cache(maxsize=64)
def _places(shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
    first = np.moveaxis(np.arange(math.prod(shape)).reshape(shape), axes, range(len(axes)))
    return first.reshape(*first.shape[: len(axes)], -1)


def _eliminated(
    scopes: Iterable[tuple[ResponseCell, ...]], sizes: Mapping[str, int]
) -> dict[ResponseCell, tuple[ResponseCell, ...]]:
    """Take out the cell with the smallest table, and join its neighbours, until none is left. Each gives a block."""
    near: dict[ResponseCell, set[ResponseCell]] = {}
    for scope in scopes:
        for cell in scope:
            near.setdefault(cell, set()).update(scope)
    bits = {name: round(1000 * math.log2(max(size, 2))) for name, size in sizes.items()}
    weights = {cell: sum(bits[name] for name, _ in others) for cell, others in near.items()}
    waiting = sorted((weight, cell) for cell, weight in weights.items())
    blocks = {}
    unknowns = 0
    while waiting:
        weight, cell = heapq.heappop(waiting)
        if cell in blocks or weight != weights[cell]:
            continue
        others = near.pop(cell) - {cell}
        blocks[cell] = (cell, *sorted(others))
        unknowns += math.prod(max(sizes[name], 2) for name, _ in blocks[cell])
        if unknowns > MAX_OBJECTS:
            raise too_many_types(name for name, _ in blocks[cell])
        for other in others:
            weights[other] += sum(bits[name] for name, _ in others - near[other]) - bits[cell[0]]
            near[other] |= others
            near[other].remove(cell)
            heapq.heappush(waiting, (weights[other], other))
    return blocks


def _split(atoms: Array, masses: Array, chances: Array) -> tuple[Array, Array, Array]:
    """Lay some atoms end to end, and cut that line as `chances` do: each piece's atom, value and mass."""
    ends = np.cumsum(masses[atoms])
    cuts = np.cumsum(chances) / (chances.sum() or 1.0) * ends[-1]
    edges = np.union1d(ends, cuts[:-1].clip(0, ends[-1]))
    widths = np.diff(edges, prepend=0)
    kept = (widths > NEGLIGIBLE) | (widths == widths.max())
    middles = (edges - widths / 2)[kept]
    return atoms[np.searchsorted(ends[:-1], middles)], np.searchsorted(cuts[:-1], middles), widths[kept]
