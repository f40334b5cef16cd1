"""Addressable noise: each draw is a pure function of (seed, stream, site, run, episode, step, element).

A *site* names one call of a distribution, such as `Y#0`, the first in Y's equation. Seed, stream and site are hashed
into the generator's key; the rest is its counter. So runs are paired across agents, do not depend on the batch that
they are in, and keep their noise under any intervention. Row i of a sample is the first step of run i.
"""

import hashlib
import math
import operator
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, Protocol, SupportsIndex

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError

Law = Literal["uniform", "normal", "gumbel"]


class Noise(Protocol):
    """Where an evaluation gets its standard draws."""

    def __call__(self, site: str, law: Law, shape: tuple[int, ...]) -> Array:
        """The draws of one site, with shape `(rows, *shape)`."""


@dataclass(frozen=True)
class AddressedNoise:
    """The noise of a batch of rows, whose `address` holds their run, episode and step as three int32 arrays.

    `given[site][row, step]` takes the place of a draw, except where it is NaN or `step` is past its end. `owners` gives
    each row's place there, if it is not its own.
    """

    seed: int
    stream: str
    address: Array
    given: Mapping[str, Array] = field(default_factory=dict)
    owners: Array | None = None

    def __call__(self, site: str, law: Law, shape: tuple[int, ...]) -> Array:
        from woulda.scm_core import philox  # Exact queries never draw, and start sooner without numba.

        run, episode, step = self.address
        draws = np.empty((math.prod(shape), len(run)))
        key = noise_key(self.seed, self.stream, site)
        philox.fill(philox.LAWS[law], key, run, episode, step, np.empty(len(run)), draws)
        draws = draws.T.reshape(len(run), *shape)
        if site in self.given:
            rows = np.flatnonzero(step < self.given[site].shape[1])
            given = self.given[site][rows if self.owners is None else self.owners[rows], step[rows]]
            draws[rows] = np.where(np.isnan(given), draws[rows], given)
        return draws


@lru_cache(maxsize=2**14)
def noise_key(seed: int, stream: str, site: str = "") -> np.int64:
    """The generator's key for one site of one stream. The seed cannot be read back from it."""
    digest = hashlib.blake2b(f"{seed}/{stream}/{site}".encode(), digest_size=8).digest()
    return np.int64(int.from_bytes(digest, "little", signed=True))


def resolve_seed(seed: SupportsIndex | None) -> int:
    """A user's seed as an integer, or a fresh one for None."""
    if seed is None:
        return secrets.randbits(63)
    if not isinstance(seed, SupportsIndex) or operator.index(seed) < 0:
        raise WouldaError(f"The seed must be a whole number, 0 or more, not {seed!r}.")
    return operator.index(seed)
