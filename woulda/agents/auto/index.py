"""The index by which `auto` weighs what an arm pays against what it may teach."""

import math

import numpy as np

from woulda._base.compiled import inline_kernel
from woulda.scm_core.philox import ATANH, logarithm

EARNING, TESTING = 0.2, 1.0  # How much a round that is left counts towards optimism, for cumulative and simple regret.
WIDENING = 0.2  # of the index of an arm with few samples, where the reward's range is known; otherwise 1
SKEW = 0.8  # How far the index bends towards the middle of a known range: 0 is Gaussian, and 1 is Wilson's interval.


@inline_kernel
def index(mean: float, variance: float, noise: float, left: float, low: float, high: float, bounded: bool) -> float:
    """The mean plus z standard deviations, where z^2 = 2 log(1 + left / samples).

    That is the shape of the Gittins index for a finite horizon: an arm is worth trying only while enough rounds are
    left to profit from it. With few samples z is widened, as in Student's interval, or else one poor start could
    bury the best arm. Within a known range, the deviation is taken near the index, as in Wilson's interval.
    """
    reach: float = 2 * logarithm(1 + left * variance / noise, np.float64, ATANH) * variance
    reach *= 1 + (WIDENING if bounded else 1.0) * reach / noise
    if not bounded:
        return mean + math.sqrt(reach)
    pull = SKEW * reach / max(reach + (mean - low) * (high - mean), 1e-300)
    shift = pull * ((low + high) / 2 - mean)
    return mean + shift + math.sqrt(shift * shift + reach * (1 - pull))
