"""A fresh instance of a problem for each run. The mean regret over such runs is the Bayesian regret."""

import pickle
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from woulda.envs.interface import BaseProblem
from woulda.errors import WouldaError
from woulda.scm_core.noise import noise_key

KEPT_INSTANCES = 32  # so that agents which play the same runs one after another need each to be built only once

_keeping = threading.Lock()


@dataclass(eq=False)
class Instances:
    """The problems that `function(rng, **parameters)` gives, in any form that `load` reads."""

    function: Callable[..., object]
    parameters: Mapping[str, Any]
    load: Callable[[object], BaseProblem]
    _kept: dict[tuple[int, int], BaseProblem] = field(default_factory=dict, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Instances, (self.function, self.parameters, self.load)

    def get(self, seed: int, run: int) -> BaseProblem:
        """The instance of one run, which is the same for every agent."""
        problem = self._kept.get((seed, run)) or self.draw(seed, run)
        with _keeping:
            self._kept[seed, run] = problem
            if len(self._kept) > KEPT_INSTANCES:
                del self._kept[next(iter(self._kept))]
        return problem

    def draw(self, seed: int, run: int) -> BaseProblem:
        """The same, built anew."""
        try:
            return self.load(self.function(_generator(seed, run), **self.parameters))
        except Exception as error:
            cause = error if isinstance(error, WouldaError) else f"{type(error).__name__}: {error}"
            raise WouldaError(f"The instance of run {run} cannot be made. {cause}") from error

    def draws(self, seed: int) -> bool:
        """Whether the function uses its generator at all."""
        rng = _generator(seed, 0)
        before = pickle.dumps(rng)
        self.function(rng, **self.parameters)
        return pickle.dumps(rng) != before


def _generator(seed: int, run: int) -> np.random.Generator:
    return np.random.default_rng([int(noise_key(seed, "instance")) % 2**64, run])
