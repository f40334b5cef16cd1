"""Forward filtering and backward sampling of the hidden state (Carter and Kohn, 1994), as a kernel."""

from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.scm_core.philox import uniform

_TINY = 1e-20  # A belief is scaled up once its sum is below this.


class Chain(NamedTuple):
    """The links of episode e run from `first[e]` to `first[e + 1]`, or to one of kind 0.

    A link's table `[lasting, got, handed on]` starts at its offset, which is -1 if it is impossible, and has the shape
    of its kind. The state that it hands on is an index over its first and last axes.
    """

    first: Array
    kinds: Array
    offsets: Array
    shapes: Array
    tables: Array


def draw_states(chain: Chain, address: Array, key: Any) -> tuple[Array, Array]:
    """The state that each link hands on, and for each episode its first link that has no probability, or else -1."""
    hashes = np.add.reduceat(chain.offsets * chain.offsets * chain.offsets, chain.first[:-1])
    order = np.argsort(hashes)  # Alike episodes are then neighbours, and share their filtering. Any order will do.
    longest, width = np.diff(chain.first).max(), (chain.shapes[:, 0] * chain.shapes[:, 2]).max()
    states, failed = np.zeros(len(chain.kinds), np.int32), np.full(len(order), -1)
    _draw_states(chain, order, address, key, np.ones((longest + 3, width)), np.empty(longest, np.int64), states, failed)
    return states, failed


@inplace_kernel
def _draw_states(
    chain: Chain, order: Array, address: Array, key: Any, beliefs: Array, held: Array, out: Array, failed: Array
) -> None:
    """`beliefs[depth + 1]` follows the link at that depth, whose offset is `held`. The first `valid` are up to date.

    The last two rows hold running sums. Those in `final` are of `beliefs[summed]`, or of nothing if `summed` is 0.
    """
    first, kinds, offsets, shapes, tables = chain
    valid, summed, sums, final = 0, 0, beliefs[-1], beliefs[-2]
    for episode in order:
        start, depth = first[episode], 0
        while start + depth < first[episode + 1] and kinds[start + depth]:
            offset, shape = offsets[start + depth], shapes[kinds[start + depth]]
            if depth >= valid or held[depth] != offset:
                held[depth], valid, summed = offset, depth, 0
                if offset < 0 or not _forward(beliefs[depth], tables[offset:], shape, beliefs[depth + 1]):
                    failed[episode] = depth
                    break
                valid += 1
            depth += 1
        if failed[episode] >= 0:
            continue
        run, number, link = address[0, episode], address[1, episode], start + depth - 1
        width = shapes[kinds[link], 0] * shapes[kinds[link], 2]
        if summed != depth:
            summed, total = depth, 0.0
            for state in range(width):
                total += beliefs[depth, state]
                final[state] = total
        out[link] = _bisect(final, width, uniform(key, run, number, depth, 0) * final[width - 1])
        block, handed = divmod(out[link], shapes[kinds[link], 2])
        for back in range(depth - 1, 0, -1):
            _, incoming, outgoing = shapes[kinds[start + back]]
            column, total = tables[offsets[start + back] + block * incoming * outgoing + handed :], 0.0
            for got in range(incoming):
                total += beliefs[back, block * incoming + got] * column[got * outgoing]
                sums[got] = total
            level, handed = uniform(key, run, number, back, 0) * total, 0
            for got in range(incoming):
                handed += sums[got] < level
            out[start + back - 1] = block * incoming + handed


def link_chances(chain: Chain, asked: Chain) -> Array:
    """What the table of each link of `asked` sums to, under the belief that the links of `chain` before it leave."""
    width = (chain.shapes[:, 0] * chain.shapes[:, 2]).max()
    chances = np.zeros(len(chain.kinds))
    _link_chances(chain, asked, np.empty((2, max(width, asked.shapes[:, 0].max()))), chances)
    return chances


@inplace_kernel
def _link_chances(chain: Chain, asked: Chain, beliefs: Array, out: Array) -> None:
    first, kinds, offsets, shapes, tables = chain
    belief, after = beliefs[0], beliefs[1]
    for episode in range(len(first) - 1):
        belief[:] = 1
        for link in range(first[episode], first[episode + 1]):
            if asked.kinds[link] and asked.offsets[link] >= 0:
                out[link] = _forward(
                    belief, asked.tables[asked.offsets[link] :], asked.shapes[asked.kinds[link]], after
                )
            if not kinds[link] or offsets[link] < 0:
                break
            shape = shapes[kinds[link]]
            if not _forward(belief, tables[offsets[link] :], shape, after):
                break
            width = shape[0] * shape[2]
            total = after[:width].sum()
            for state in range(width):
                belief[state] = after[state] / total


@inline_kernel
def _forward(before: Array, table: Array, shape: Array, after: Array) -> float:
    """Move a belief through one link, and return the probability that is left."""
    blocks, incoming, outgoing, total = np.uint32(shape[0]), np.uint32(shape[1]), np.uint32(shape[2]), 0.0
    for block in range(blocks):
        for handed in range(outgoing):
            chance = 0.0
            for got in range(block * incoming, (block + np.uint32(1)) * incoming):
                chance += before[got] * table[got * outgoing + handed]
            after[block * outgoing + handed] = chance
            total += chance
    if total < _TINY or total > 1:
        for state in range(blocks * outgoing):
            after[state] *= 1 / total
    return total


@inline_kernel
def _bisect(sums: Array, count: int, level: float) -> int:
    low, high = 0, count - 1
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if sums[middle] < level else (low, middle)
    return low
