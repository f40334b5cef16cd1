"""From each run's curve to their moments. It is a kernel, which reading a folder does not load."""

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.experiments.results.moments import RunMoments, merge

_merge = inline_kernel(merge)


def moments_of(rows: Array) -> RunMoments:
    """Those of `rows[run, checkpoint]`."""
    runs, checkpoints = rows.shape
    found = np.empty((2, checkpoints))
    _reduce(np.require(rows.T, float, ["C", "W"]), np.empty(runs), np.empty(runs), found)
    return RunMoments(runs, found[0], found[1])


@inplace_kernel
def _reduce(values: Array, totals: Array, deviations: Array, out: Array) -> None:
    """Neighbours are merged level by level. An odd one out joins the runs that were left over before it."""
    for checkpoint in range(len(values)):
        count = len(totals)
        for run in range(count):
            totals[run] = values[checkpoint, run]
            deviations[run] = 0.0
        size = 1
        rest = (0, 0.0, 0.0)
        while count:
            if count % 2:
                odd = (size, totals[count - 1], deviations[count - 1])
                rest = _merge(odd, rest) if rest[0] else odd
            count //= 2
            for pair in range(count):
                first = (size, totals[2 * pair], deviations[2 * pair])
                second = (size, totals[2 * pair + 1], deviations[2 * pair + 1])
                _, totals[pair], deviations[pair] = _merge(first, second)
            size *= 2
        _, out[0, checkpoint], out[1, checkpoint] = rest
