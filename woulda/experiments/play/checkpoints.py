"""The steps and the episodes at which curves are kept.

Those of a longer run, as far as a shorter one goes, are among the shorter one's. So a run can be made longer.
"""

import functools

import numpy as np

from woulda._base.arrays import Array

_EVENLY_SPACED = 100  # at most
_STEPS_IN_A_DECADE = (10, 15, 20, 30, 50, 70)
_EPISODES_IN_A_DECADE = (10, 12, 14, 16, 18, 20, 25, 30, 35, 40, 45, 50, 60, 70, 80, 90)


def step_checkpoints(steps: int, evaluate_every: int | None = None) -> Array:
    """Evenly spaced steps for a linear axis, round numbers from 1 for a log axis, each evaluation, and the last step.

    >>> step_checkpoints(1000)[:10].tolist()
    [1, 2, 3, 5, 7, 10, 15, 20, 30, 40]
    """
    stride = next(each for each in _round_numbers((10, 20), 2 * steps) if each * _EVENLY_SPACED >= steps)
    found = {*range(stride, steps, stride), *_round_numbers(_STEPS_IN_A_DECADE, steps), steps}
    if evaluate_every:
        found.update(range(evaluate_every, steps, evaluate_every))
    return np.array(sorted(found))


def places_among(checkpoints: Array, shorter: Array, clock: int) -> Array:
    """Where each of a run's checkpoints up to the step `clock` stands among those of a `shorter` run."""
    reached = checkpoints[checkpoints <= clock]
    assert np.isin(reached, shorter).all()
    return np.asarray(shorter.searchsorted(reached))


def episode_checkpoints(most: int) -> Array:
    """Round numbers of episodes. They cannot be evenly spaced, since no run knows how many it will play.

    >>> episode_checkpoints(30).tolist()
    [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 18, 20, 25, 30]
    """
    return np.array(_round_numbers(_EPISODES_IN_A_DECADE, most), np.int64)


@functools.lru_cache(maxsize=16)
def _round_numbers(leading_digits: tuple[int, ...], most: int) -> tuple[int, ...]:
    """The whole numbers up to `most` that are one of some two-digit numbers times a power of ten, in order."""
    tenths = [digits * 10**power for power in range(len(str(most))) for digits in leading_digits]
    return tuple(number // 10 for number in tenths if number % 10 == 0 and number // 10 <= most)
