"""Rows of positions, numbered."""

from collections.abc import Iterable

import numpy as np

from woulda.arrays import Array

_DENSE = 8  # Up to this many possible keys for each row, marking them in a table is quicker than sorting.


def distinct(columns: Iterable[Array], rows: int = 1) -> tuple[Array, Array]:
    """For columns of counting numbers: one row of each distinct combination, in order, and each row's combination.

    `rows` matters only if there may be no columns.

    >>> [found.tolist() for found in distinct([np.array([1, 0, 1]), np.array([2, 2, 2])])]
    [[1, 0], [1, 0, 1]]
    """
    key, size = np.zeros(rows, np.int64), 1
    for column in columns:
        width = int(column.max(initial=0)) + 1
        if size * width >= 2**62:
            key, size = np.unique(key, return_inverse=True)[1], len(key)
        key, size = key * width + column, size * width
    if size > _DENSE * len(key):
        return np.unique(key, return_index=True, return_inverse=True)[1:]
    seen, number = np.zeros(size, bool), np.empty(size, np.intp)
    seen[key] = True
    present = np.flatnonzero(seen)
    number[present] = np.arange(len(present))
    group, first = number[key], np.empty(len(present), np.intp)
    first[group[::-1]] = np.arange(len(key))[::-1]
    return first, group
