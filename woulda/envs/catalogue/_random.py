"""Random mechanisms, from which `random-bandit` and `random-mdp` are made."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError

MOST_PARENTS = 3  # that are picked at random, so that tables stay small


class Generator:
    """Writes a model one variable at a time. Only `random.random` is used, as Python keeps its stream for a seed."""

    def __init__(self, size: int, values: int, density: float, confounding: float, seed: int) -> None:
        ranges = {"size": (size, 1, 10), "values": (values, 2, 8), "seed": (seed, 0, 2**63)}
        for name, (given, low, high) in (
            ranges | {"density": (density, 0, 1), "confounding": (confounding, 0, 1)}
        ).items():
            if not low <= given <= high:
                raise WouldaError(f"A random problem needs {name} from {low} to {high}, not {given}.")
        self.values, self.density, self.confounding = values, density, confounding
        self.uniform = random.Random(int(seed)).random
        self.parts: dict[str, dict[str, Any]] = {"noise": {}, "constants": {}, "equations": {}}
        self._hidden: dict[str, list[str]] = {}

    def some(self, names: Sequence[str], share: float = 1.0) -> list[str]:
        """Each name with chance `share * density`, and at most `MOST_PARENTS` of them."""
        draws = {name: self.uniform() for name in names}
        kept = sorted(names, key=draws.__getitem__)[:MOST_PARENTS]
        return [name for name in names if name in kept and draws[name] < share * self.density]

    def confound(self, *names: str) -> None:
        """Give these variables one hidden common cause, unless one of them has two already."""
        if len(names) > 1 and all(len(self._hidden.get(name, ())) < 2 for name in names):
            cause = "U_" + "_".join(names)
            if self.confounding:
                self.parts["noise"][cause] = f"categorical({[1 / self.values] * self.values})"
            for name in names:
                self._hidden.setdefault(name, []).append(cause)

    def add(self, name: str, parents: Sequence[str], reward: bool = False) -> None:
        """A variable whose law mixes a random table over its parents with another over its hidden causes too."""
        hidden = self._hidden.get(name, [])
        table, swayed = (self._laws(len(parents) + more, reward) for more in (0, len(hidden)))
        if hidden and self.confounding:
            table = np.expand_dims(table, tuple(range(len(parents), len(parents) + len(hidden))))
            table, parents = (1 - self.confounding) * table + self.confounding * swayed, [*parents, *hidden]
        entry = f"p_{name}" + "".join(f"[{parent}]" for parent in parents)
        self.parts["constants"][f"p_{name}"] = (table[..., 1] if reward else table).tolist()
        self.parts["equations"][name] = f"bernoulli({entry})" if reward else f"categorical({entry})"

    def _laws(self, causes: int, reward: bool) -> Array:
        """For each setting of the causes, a law drawn uniformly from all laws: the gaps between sorted uniforms."""
        shape = (*[self.values] * causes, 1 if reward else self.values - 1)
        cuts = np.reshape([round(0.0005 + 0.999 * self.uniform(), 4) for _ in range(np.prod(shape))], shape)
        return np.diff(np.sort(cuts), prepend=0.0, append=1.0)
