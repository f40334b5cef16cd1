"""The global random number generators, which users' agents and libraries draw from."""

import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

IN_USE = threading.RLock()


def global_states() -> list[Any]:
    """The states of the generators of `random`, NumPy, and torch on the CPU and on any GPUs in use."""
    torch = sys.modules.get("torch")
    of_gpus = torch.cuda.get_rng_state_all() if torch and torch.cuda.is_initialized() else []
    return [random.getstate(), np.random.get_state(), torch and torch.get_rng_state(), of_gpus]  # noqa: NPY002


def set_global_states(states: list[Any]) -> None:
    """Put those back."""
    of_python, of_numpy, of_torch, of_gpus = states
    random.setstate(of_python)
    np.random.set_state(of_numpy)  # noqa: NPY002
    if of_torch is not None:  # It is a tensor, so torch is loaded.
        torch = sys.modules["torch"]
        torch.set_rng_state(of_torch)
        torch.cuda.set_rng_state_all(of_gpus)


def kept_generators() -> Callable[[], None]:
    """A function that puts those generators back as they are now."""
    return partial(set_global_states, global_states())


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
def seeded_generators(seed: int) -> Iterator[None]:
    """Borrow those generators, and seed them. An agent in torch often samples its replay with the other two."""
    import torch

    with borrowed_generators():
        torch.manual_seed(seed)
        of_python, of_numpy = np.random.SeedSequence(seed).generate_state(2)  # All three twist alike, so seeds differ.
        random.seed(int(of_python))
        np.random.seed(of_numpy)  # noqa: NPY002
        yield


class PrivateGenerators:
    """The global generators as they are now, for one caller, who draws on from there whatever others do."""

    def __init__(self) -> None:
        self._states = global_states()

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call a function, which finds them as the last call left them."""
        with borrowed_generators():
            set_global_states(self._states)
            try:
                return function(*arguments)
            finally:
                self._states = global_states()
