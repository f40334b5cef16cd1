"""Rows of positions, numbered."""

from collections.abc import Iterable, Sequence

import numpy as np

from woulda._base.arrays import Array

_DENSE = 8  # Up to this many possible keys for each row, marking them in a table is quicker than sorting.


def keys_of(columns: Iterable[Array], sizes: Iterable[int], rows: int) -> tuple[Array, int]:
    """One number for each row that sorts as its positions do, the first column first, and a bound on those numbers.

    It is their mixed-radix index, as long as that fits.
    """
    key, size = np.zeros(rows, np.int64), 1
    for column, width in zip(columns, sizes, strict=True):
        if size * width >= 2**63:
            key, size = np.unique(key, return_inverse=True)[1].astype(np.int64), rows
        key *= width
        key += column
        size *= width
    return key, size


def grouped(columns: Sequence[Array]) -> tuple[Array, Array]:
    """For columns of counting numbers: one row of each distinct combination, in order, and each row's combination.

    >>> [found.tolist() for found in grouped([np.array([1, 0, 1]), np.array([2, 2, 2])])]
    [[1, 0], [1, 0, 1]]
    """
    key, size = keys_of(columns, [int(column.max(initial=0)) + 1 for column in columns], len(columns[0]))
    if size > _DENSE * len(key):
        return np.unique(key, return_index=True, return_inverse=True)[1:]
    seen, number = np.zeros(size, bool), np.empty(size, np.intp)
    seen[key] = True
    present = np.flatnonzero(seen)
    number[present] = np.arange(len(present))
    group, first = number[key], np.empty(len(present), np.intp)
    first[group[::-1]] = np.arange(len(key))[::-1]
    return first, group
