"""Numbering the distinct rows of some columns of codes, which are whole numbers from 0."""

from collections.abc import Iterable, Sequence

import numpy as np

from woulda._base.arrays import Array

_DENSE = 8  # Up to this many possible keys for each row, marking them in a table is quicker than sorting.
_DENSE_IF_SMALL = 64  # likewise, in a table of up to `_SMALL` keys
_SMALL = 2**22
_HEAD = 4096  # So many rows often have every key.


def keys_of(columns: Iterable[Array], sizes: Iterable[int], rows: int) -> tuple[Array, int]:
    """One number for each row that sorts as its codes do, the first column first, and a bound on those numbers.

    It is their mixed-radix index, as long as that fits.
    """
    keys = np.zeros(rows, np.int64)
    bound = 1
    for column, size in zip(columns, sizes, strict=True):
        if bound * size >= 2**63:
            present, keys = renumbered(keys, bound)
            bound = len(present)
        keys *= size
        keys += column
        bound *= size
    return keys, bound


def renumbered(keys: Array, bound: int) -> tuple[Array, Array]:
    """The keys that occur, in order, and each row's index among them. All are below `bound`.

    >>> [found.tolist() for found in renumbered(np.array([7, 2, 7]), 8)]
    [[2, 7], [1, 0, 1]]
    """
    keys_a_row = _DENSE_IF_SMALL if bound <= _SMALL else _DENSE
    if bound > keys_a_row * len(keys):
        return np.unique(keys, return_inverse=True)
    occurs = np.zeros(bound, bool)
    occurs[keys[:_HEAD]] = True
    if not occurs.all():
        occurs[keys] = True
    present = np.flatnonzero(occurs)
    if len(present) == bound:
        return present, keys
    index = np.empty(bound, np.intp)
    index[present] = np.arange(len(present))
    return present, index[keys]


def first_rows(codes: Array, count: int) -> Array:
    """For each of `count` codes, the first row that has it."""
    first = np.zeros(count, np.intp)
    first[codes[::-1]] = np.arange(len(codes))[::-1]
    return first


def grouped(columns: Sequence[Array]) -> tuple[Array, Array]:
    """The first row of each distinct combination, in sorted order, and each row's combination.

    >>> [found.tolist() for found in grouped([np.array([1, 0, 1]), np.array([2, 2, 2])])]
    [[1, 0], [1, 0, 1]]
    """
    sizes = [int(column.max(initial=0)) + 1 for column in columns]
    present, codes = renumbered(*keys_of(columns, sizes, len(columns[0])))
    return first_rows(codes, len(present)), codes
