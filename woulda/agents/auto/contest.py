"""Which arm to test, where only the final recommendation counts."""

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel


@inline_kernel
def single_out(means: Array, variances: Array, indices: Array) -> None:
    """Give an infinite index to the less certain of the best mean and the highest other index, unless an arm has one.

    An arm that may not be played has the index -inf.
    """
    leader = rival = -1
    for arm in range(len(means)):
        if indices[arm] == np.inf:
            return
        if indices[arm] > -np.inf and (leader < 0 or means[arm] > means[leader]):
            leader = arm
    for arm in range(len(means)):
        if indices[arm] > -np.inf and arm != leader and (rival < 0 or indices[arm] > indices[rival]):
            rival = arm
    indices[leader if rival < 0 or variances[leader] > variances[rival] else rival] = np.inf
