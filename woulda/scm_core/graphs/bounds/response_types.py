"""Distributions of response types, and what data say about them.

A *cell* is the value that a variable takes when its parents have given values, and a response type fills in every
cell (Balke and Pearl, 1994). Listing the types would be hopeless: four binary parents make 65,536. But data and
queries read few cells at a time, so only the marginals on a junction tree of the cells are kept. Marginals that agree
where they overlap always come from some joint distribution, so nothing is lost. Where even that tree is large, smaller
marginals that need not come from one distribution give bounds that are valid, but perhaps not sharp.
"""

import abc
import functools
import heapq
import itertools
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
Cells: TypeAlias = tuple[ResponseCell, ...]
Event: TypeAlias = tuple[tuple[ResponseCell, int], ...]  # the positions that some cells hold, sorted by cell
Limits: TypeAlias = tuple[Array, Array]

NEGLIGIBLE = 1e-11  # a probability that is only a solver's rounding
_QUICK = 5_000  # unknowns, up to which a programme takes about a tenth of a second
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
        """Limits on the shares, each of which fails with the probability `tail`."""
        return exact_limits(self.hits, self.totals, tail) if self.sampled else (self.shares, self.shares)


def exact_limits(hits: Array, totals: Array, tail: float) -> Limits:
    """Clopper and Pearson's limits on some probabilities, each of which fails with the probability `tail`."""
    misses = totals - hits
    least = np.where(hits > 0, special.betaincinv(np.maximum(hits, 1e-9), misses + 1, tail), 0)
    most = np.where(misses > 0, special.betaincinv(hits + 1, np.maximum(misses, 1e-9), 1 - tail), 1)
    return least, most


class Marginals(abc.ABC):
    """The unknowns from which the probability of each of some events is a sum.

    The first is the total probability. Then come `blocks` of them, each the joint distribution of some cells.
    Distributions are those for which `agreement` gives zeros.
    """

    def __init__(self, blocks: Iterable[Cells], sizes: Mapping[str, int]) -> None:
        self._sizes = sizes
        self._start: dict[Cells, int] = {}
        self._found: dict[Cells, Array] = {(): np.zeros((1,), int)}
        self.size = 1
        for block in blocks:
            self._start[block] = self.size
            self.size += math.prod(self._shape(block))
            if self.size > MAX_OBJECTS:
                raise too_many_types(name for name, _ in block)
        links = [(cells, block) for block in self._start for cells in self._overlaps(block)]
        own = self._summing([row for cells, block in links for row in _rows(self._placed(cells, block))])
        self.agreement = own - self._summing([row for cells, _ in links for row in _rows(self._unknowns(cells))])

    def matrix(self, events: Iterable[Event]) -> sparse.csr_array:
        """A row for each event, which sums the unknowns to its probability."""
        return self._summing([self._unknowns(_cells(each))[tuple([value for _, value in each])] for each in events])

    @abc.abstractmethod
    def _block_of(self, cells: Cells) -> Cells:
        """The block from which the distribution of some cells is read."""

    @abc.abstractmethod
    def _overlaps(self, block: Cells) -> Iterable[Cells]:
        """The parts of a block that must have the distribution that is read elsewhere."""

    def _shape(self, cells: Iterable[ResponseCell]) -> tuple[int, ...]:
        return tuple([self._sizes[name] for name, _ in cells])

    def _unknowns(self, cells: Cells) -> Array:
        if cells not in self._found:
            self._found[cells] = self._placed(cells, self._block_of(cells))
        return self._found[cells]

    def _placed(self, cells: Cells, block: Cells) -> Array:
        """The unknowns of one block, with an axis for each of some of its cells, and one for all the others."""
        return self._start[block] + _places(self._shape(block), tuple(map(block.index, cells)))

    def _summing(self, rows: Sequence[Array]) -> sparse.csr_array:
        ends = np.cumsum([0, *map(len, rows)])
        if ends[-1] > _ENTRIES:
            raise too_many_types(name for block in self._start for name, _ in block)
        columns = np.concatenate([np.zeros(0, int), *rows])
        return sparse.csr_array((np.ones(len(columns)), columns, ends), (len(rows), self.size))


class LooseSpace(Marginals):
    """A block for each event's cells and for each single cell, all joined with some `shared` cells.

    Every distribution of types has such marginals, but not all such marginals come from a distribution.
    """

    def __init__(self, events: Iterable[Event], sizes: Mapping[str, int], shared: Collection[ResponseCell]) -> None:
        self._shared = frozenset(shared)
        scopes = {_cells(event) for event in events}
        scopes |= {(cell,) for scope in scopes for cell in scope}
        super().__init__(sorted(filter(None, set(map(self._block_of, [(), *scopes])))), sizes)

    def _block_of(self, cells: Cells) -> Cells:
        return tuple(sorted(self._shared.union(cells)))

    def _overlaps(self, block: Cells) -> Iterable[Cells]:
        own = [cell for cell in block if cell not in self._shared]
        if len(own) <= 1:
            return [self._block_of(()) if own else ()]
        parts = (part for length in range(1, len(own)) for part in itertools.combinations(own, length))
        return [cells for cells in map(self._block_of, parts) if cells in self._start]


class TypeSpace(Marginals):
    """The junction tree. It holds each cell's joint distribution with the cells that part it from the rest."""

    def __init__(self, events: Iterable[Event], sizes: Mapping[str, int]) -> None:
        self._families = _eliminated({_cells(event) for event in events if event}, sizes)
        self._rank = {cell: rank for rank, cell in enumerate(self._families)}
        self._blocks: dict[
            ResponseCell, Cells
        ] = {}  # A family that lies within an earlier one has no block of its own.
        self._separators: dict[Cells, Cells] = {}
        within: dict[frozenset[ResponseCell], Cells] = {}
        for cell, family in self._families.items():
            block = self._blocks[cell] = within.get(frozenset(family), family)
            within[frozenset(family[1:])] = block
            self._separators[block] = family[1:]
        super().__init__(self._separators, sizes)

    def atoms(self, point: Array, names: Collection[str]) -> tuple[Array, dict[ResponseCell, Array]]:
        """A few joint types of some variables that make up a distribution: their probabilities, and their cells."""
        masses = np.ones(1)
        filled: dict[ResponseCell, Array] = {}
        for cell, family in reversed(self._families.items()):
            if cell[0] not in names:
                continue
            if len(masses) * len(filled) > MAX_COMBINATIONS:
                raise too_many_types(names)
            case = np.zeros(len(masses), int)
            for other in family[1:]:
                case = case * self._sizes[other[0]] + filled[other]
            table = point[self._unknowns(family)].sum(axis=-1).reshape(self._sizes[cell[0]], -1).clip(0)
            parts = [_split(np.flatnonzero(case == each), masses, table[:, each]) for each in np.unique(case)]
            origins, values, masses = (np.concatenate(each) for each in zip(*parts, strict=True))
            filled = {other: column[origins] for other, column in filled.items()} | {cell: values}
        return masses / masses.sum(), filled

    def _block_of(self, cells: Cells) -> Cells:
        return self._blocks[min(cells, key=self._rank.__getitem__)]

    def _overlaps(self, block: Cells) -> Iterable[Cells]:
        return [self._separators[block]]


def spaces_of(
    events: Sequence[Event], sizes: Mapping[str, int], asked: Iterable[Event] = (), is_exact: bool = True
) -> list[Marginals]:
    """The unknowns in which to solve, the quickest first. If it `is_exact`, the last is a `TypeSpace`.

    If there is room, the blocks of one loose space share the cells that are `asked` about, which often loses nothing.
    """
    exact = [TypeSpace(events, sizes)] if is_exact else []
    if exact and exact[0].size <= _QUICK:
        return [*exact]
    try:
        loose = [LooseSpace(events, sizes, ())]
    except TooManyTypes:
        if not exact:
            raise
        return [*exact]
    shared = {cell for event in asked for cell, _ in event}
    if shared and loose[0].size * math.prod(max(sizes[name], 2) for name, _ in shared) <= 4 * _QUICK:
        loose.append(LooseSpace(events, sizes, shared))
    return [*(each for each in loose if not exact or 2 * each.size <= exact[0].size), *exact]


def _cells(event: Event) -> Cells:
    return tuple([cell for cell, _ in event])


def _rows(unknowns: Array) -> Array:
    return unknowns.reshape(-1, unknowns.shape[-1])


@functools.lru_cache(maxsize=64)
def _places(shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
    first = np.moveaxis(np.arange(math.prod(shape)).reshape(shape), axes, range(len(axes)))
    return first.reshape(*first.shape[: len(axes)], -1)


def _eliminated(scopes: Iterable[Cells], sizes: Mapping[str, int]) -> dict[ResponseCell, Cells]:
    """Take out the cell with the smallest table, and join its neighbours, until none is left. Each gives a family."""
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
