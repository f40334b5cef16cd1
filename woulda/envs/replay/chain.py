"""Forward filtering and backward sampling of the hidden state (Carter and Kohn, 1994), as a kernel."""

from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.scm_core.philox import uniform

LASTING, INCOMING, OUTGOING = range(3)  # the axes of a link's table
_TINY = 1e-20  # A belief is scaled up once its sum is below this.


class LinkTables(NamedTuple):
    """The links of episode e run from `first[e]` to `first[e + 1]`, or to one of kind 0.

    A link's table `[lasting, got, handed on]` starts at its offset, which is -1 if it is impossible, and has the shape
    of its kind. The state that it hands on is an index over its first and last axes.
    """

    first: Array
    kinds: Array
    offsets: Array
    shapes: Array
    tables: Array

    @property
    def width(self) -> int:
        """The most states that a link hands on."""
        return int((self.shapes[:, LASTING] * self.shapes[:, OUTGOING]).max())


def draw_states(chain: LinkTables, address: Array, key: Any) -> tuple[Array, Array]:
    """The state that each link hands on, and for each episode its first link that has no probability, or else -1."""
    hashes = np.add.reduceat(chain.offsets * chain.offsets * chain.offsets, chain.first[:-1])
    order = np.argsort(hashes)  # Alike episodes are then neighbours, and share their filtering. Any order will do.
    longest = np.diff(chain.first).max()
    beliefs = np.ones((longest + 3, chain.width))
    held = np.empty(longest, np.int64)
    states = np.zeros(len(chain.kinds), np.int32)
    failed = np.full(len(order), -1)
    _draw_states(chain, order, address, key, beliefs, held, states, failed)
    return states, failed


@inplace_kernel
def _draw_states(
    chain: LinkTables, order: Array, address: Array, key: Any, beliefs: Array, held: Array, out: Array, failed: Array
) -> None:
    """`beliefs[depth + 1]` follows the link at that depth, whose offset is `held`. The first `valid` are up to date.

    The last two rows hold running sums. Those in `final` are of `beliefs[summed]`, or of nothing if `summed` is 0.
    """
    first, kinds, offsets, shapes, tables = chain
    sums, final = beliefs[-1], beliefs[-2]
    valid = 0
    summed = 0
    for episode in order:
        start = first[episode]
        depth = 0
        while start + depth < first[episode + 1] and kinds[start + depth]:
            offset = offsets[start + depth]
            if depth >= valid or held[depth] != offset:
                held[depth] = offset
                valid = depth
                summed = 0
                shape = shapes[kinds[start + depth]]
                if offset < 0 or not _forward(beliefs[depth], tables[offset:], shape, beliefs[depth + 1]):
                    failed[episode] = depth
                    break
                valid += 1
            depth += 1
        if failed[episode] >= 0:
            continue

        run, number = address[0, episode], address[1, episode]
        last = start + depth - 1
        width = shapes[kinds[last], LASTING] * shapes[kinds[last], OUTGOING]
        if summed != depth:
            summed = depth
            total = 0.0
            for state in range(width):
                total += beliefs[depth, state]
                final[state] = total
        out[last] = _bisect(final, width, uniform(key, run, number, depth, 0) * final[width - 1])
        lasting, handed = divmod(out[last], shapes[kinds[last], OUTGOING])
        for back in range(depth - 1, 0, -1):
            _, incoming, outgoing = shapes[kinds[start + back]]
            column = tables[offsets[start + back] + lasting * incoming * outgoing + handed :]
            total = 0.0
            for got in range(incoming):
                total += beliefs[back, lasting * incoming + got] * column[got * outgoing]
                sums[got] = total
            level = uniform(key, run, number, back, 0) * total
            handed = 0
            for got in range(incoming):
                handed += sums[got] < level
            out[start + back - 1] = lasting * incoming + handed


def link_probabilities(chain: LinkTables, queried: LinkTables) -> Array:
    """What each table of `queried` sums to, under the belief that the links of `chain` before it leave."""
    beliefs = np.empty((2, max(chain.width, queried.shapes[:, LASTING].max())))
    probabilities = np.zeros(len(chain.kinds))
    _link_probabilities(chain, queried, beliefs, probabilities)
    return probabilities


@inplace_kernel
def _link_probabilities(chain: LinkTables, queried: LinkTables, beliefs: Array, out: Array) -> None:
    first, kinds, offsets, shapes, tables = chain
    belief, after = beliefs[0], beliefs[1]
    for episode in range(len(first) - 1):
        belief[:] = 1
        for link in range(first[episode], first[episode + 1]):
            if queried.kinds[link] and queried.offsets[link] >= 0:
                table = queried.tables[queried.offsets[link] :]
                out[link] = _forward(belief, table, queried.shapes[queried.kinds[link]], after)
            if not kinds[link] or offsets[link] < 0:
                break
            shape = shapes[kinds[link]]
            if not _forward(belief, tables[offsets[link] :], shape, after):
                break
            width = shape[LASTING] * shape[OUTGOING]
            total = after[:width].sum()
            for state in range(width):
                belief[state] = after[state] / total


@inline_kernel
def _forward(before: Array, table: Array, shape: Array, after: Array) -> float:
    """Move a belief through one link, and return the probability that is left."""
    blocks, incoming, outgoing = np.uint32(shape[LASTING]), np.uint32(shape[INCOMING]), np.uint32(shape[OUTGOING])
    total = 0.0
    for block in range(blocks):
        for handed in range(outgoing):
            probability = 0.0
            for got in range(block * incoming, (block + np.uint32(1)) * incoming):
                probability += before[got] * table[got * outgoing + handed]
            after[block * outgoing + handed] = probability
            total += probability
    if total < _TINY or total > 1:
        for state in range(blocks * outgoing):
            after[state] *= 1 / total
    return total


@inline_kernel
def _bisect(sums: Array, count: int, level: float) -> int:
    low, high = 0, count - 1
    while low < high:
        middle = (low + high) >> 1
        if sums[middle] < level:
            low = middle + 1
        else:
            high = middle
    return low
