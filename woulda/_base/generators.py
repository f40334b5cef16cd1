"""The global random number generators, which users' agents and libraries draw from."""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

_IN_USE = threading.RLock()


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Threads take turns with the generators of `random`, NumPy and torch, and put them back as they were."""
    with _IN_USE:
        torch = sys.modules.get("torch")
        of_python = random.getstate()
        of_numpy = np.random.get_state()  # noqa: NPY002
        of_torch = torch and torch.get_rng_state()
        try:
            yield
        finally:
            random.setstate(of_python)
            np.random.set_state(of_numpy)  # noqa: NPY002
            if torch:
                torch.set_rng_state(of_torch)


@contextmanager
def seeded_torch(seed: int) -> Iterator[None]:
    """Seed torch's generators, and afterwards put that of the CPU back."""
    import torch

    with _IN_USE, torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield
