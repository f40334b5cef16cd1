"""The global random number generators, which users' agents and libraries draw from."""

import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

IN_USE = threading.RLock()


def kept_generators() -> Callable[[], None]:
    """A function that puts the generators of `random`, NumPy and torch back as they are now."""
    torch = sys.modules.get("torch")
    of_python = random.getstate()
    of_numpy = np.random.get_state()  # noqa: NPY002
    of_torch = torch and torch.get_rng_state()

    def restore() -> None:
        random.setstate(of_python)
        np.random.set_state(of_numpy)  # noqa: NPY002
        if torch:
            torch.set_rng_state(of_torch)

    return restore


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Threads take turns with those generators, and put them back as they were."""
    with IN_USE:
        restore = kept_generators()
        try:
            yield
        finally:
            restore()


@contextmanager
def seeded_torch(seed: int) -> Iterator[None]:
    """Seed torch's generators, and afterwards put that of the CPU back."""
    import torch

    with IN_USE, torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield
