"""Numbering distinct rows in order of appearance, by hashing: faster than `rows.grouped`, but it needs a kernel."""

from collections.abc import Sequence

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import kernel
from woulda.scm_core.finite.rows import keys_of


def distinct(columns: Sequence[Array], sizes: Sequence[int], rows: int) -> tuple[Array, Array]:
    """Number the distinct rows of some columns of positions. Returns each row's number, and each number's first row.

    >>> [found.tolist() for found in distinct([np.array([1, 0, 1]), np.array([2, 2, 2])], [2, 3], 3)]
    [[0, 1, 0], [0, 1]]
    """
    keys, size = keys_of(columns, sizes, rows)
    return _numbered(keys, min(size, rows))


@kernel
def _numbered(keys: Array, most: int) -> tuple[Array, Array]:
    """Number at most `most` distinct keys in order of appearance, with a hash table."""
    bits = 1
    while 1 << bits < 2 * most:
        bits += 1
    table = np.full(1 << bits, -1, np.int32)
    numbers, first, count = np.empty(len(keys), np.int32), np.empty(most, np.int64), 0
    for row in range(len(keys)):
        at = np.int64(np.uint64(keys[row]) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits))
        while table[at] >= 0 and keys[first[table[at]]] != keys[row]:
            at = (at + 1) & (len(table) - 1)
        if table[at] < 0:
            table[at], first[count] = count, row
            count += 1
        numbers[row] = table[at]
    return numbers, first[:count]
