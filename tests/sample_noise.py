"""The noise of `SCM.sample`, for the evaluator."""

import numpy as np

from woulda.scm_core.noise import AddressedNoise


def sample_noise(seed, rows):
    """Row i is the first step of run i."""
    address = np.zeros((3, rows), np.int32)
    address[0] = np.arange(rows)
    return AddressedNoise(seed, "sample", address)
