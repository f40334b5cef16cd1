"""Which luck a Gymnasium seed stands for.

The copies of a batch share the simulator's seed, and differ in the numbers of their runs and episodes. So a Gymnasium
seed picks those two. One below 2 ** 32 is the run itself. Its higher bits are hashed into a shift of the run and a
first episode, so that any seeds can stand side by side.
"""

from collections.abc import Sequence

import numpy as np

from woulda._base.arrays import Array
from woulda.scm_core.noise import noise_key

_RUNS = 2**32
_FIRST_EPISODES = 2**30  # which leaves as many to be played


def addresses(seeds: Sequence[int], cycle: int) -> tuple[Array, Array]:
    """Each seed's run and first episode. That is a multiple of `cycle`, so a drifting problem starts at its start.

    >>> addresses([5, 2], cycle=1)
    (array([5, 2]), array([0, 0]))
    """
    runs, episodes = np.array([_address(seed, cycle) for seed in seeds]).T
    return runs, episodes


def consecutive_addresses(seed: int, count: int, cycle: int) -> tuple[Array, Array]:
    """`addresses(range(seed, seed + count), cycle)`, without a loop."""
    run, episode = _address(seed, cycle)
    runs, episodes = np.arange(run, run + count), np.full(count, episode)
    carry = _RUNS - seed % _RUNS  # the first copy whose seed has other high bits
    if carry < count:
        runs[carry:], episodes[carry:] = consecutive_addresses(seed + carry, count - carry, cycle)
    return runs % _RUNS, episodes


def _address(seed: int, cycle: int) -> tuple[int, int]:
    high, low = divmod(seed, _RUNS)
    if high == 0:
        return low, 0
    episode, shift = divmod(int(noise_key(high, "gymnasium")) % (_RUNS * _FIRST_EPISODES), _RUNS)
    return (low + shift) % _RUNS, episode - episode % cycle
