"""Random mechanisms, from which the random problems are made."""

import random
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.problem import Problem
from woulda.errors import WouldaError
from woulda.scm_core.model import SCM

_RANDOM_PARENTS = 3  # that are picked at random, so that tables stay small

Uniform = Callable[[], float]


def stream(seed: int) -> Uniform:
    """A seed's uniform draws. Only `random.random` is used, as Python keeps its stream for a seed."""
    require_ranges(seed=(seed, 0, 2**63))
    return random.Random(int(seed)).random


def require_ranges(**ranges: tuple[float, float, float]) -> None:
    """Refuse a parameter that is out of range. Each is given as its value, its least and its most."""
    for name, (given, low, high) in ranges.items():
        if not low <= given <= high:
            raise WouldaError(f"A random problem needs {name} from {low} to {high}, not {given}.")


def pick(uniform: Uniform, names: Sequence[str], count: int) -> list[str]:
    """As many of the names as `count`, or all if there are fewer, in their order."""
    kept = set(sorted(names, key=lambda _: uniform())[:count])
    return [name for name in names if name in kept]


def binary_model(
    uniform: Uniform, name: str, causes: Mapping[str, Sequence[str]], hidden: Sequence[str], state: Sequence[str] = ()
) -> SCM:
    """Bits whose probabilities are tables of their `causes`, uniform on (0.05, 0.95).

    The `hidden` causes, and the `state` at the start, are fair coins.
    """
    constants = {}
    equations = {}
    for variable, parents in causes.items():
        entries = [round(0.05 + 0.9 * uniform(), 4) for _ in range(2 ** len(parents))]
        constants[f"p_{variable}"] = np.reshape(entries, (2,) * len(parents)).tolist()
        equations[variable] = f"bernoulli(p_{variable}{''.join(f'[{parent}]' for parent in parents)})"
    noise, initial = (dict.fromkeys(names, "bernoulli(0.5)") for names in (hidden, state))
    return SCM(name=name, noise=noise, constants=constants, initial=initial, equations=equations)


def without_edges(uniform: Uniform, problem: Problem, missing: int) -> Problem:
    """The same problem, whose agents are briefed with a graph that lacks some edges.

    Those are picked among the edges that join the reward and its causes, at this step or at a later one.
    """
    if not missing:
        return problem
    graph = problem.scm.graph
    causes = graph.ancestors([problem.reward, *problem.scm.initial])
    statements = graph.statements()
    edges = [edge for edge in graph.subgraph(causes).statements() if "->" in edge and edge.count("prev(") < 2]
    require_ranges(missing=(missing, 0, len(edges)))
    dropped = pick(uniform, edges, missing)
    return problem.with_parameters(graph="; ".join(edge for edge in statements if edge not in dropped))


class Generator:
    """Writes a model one variable at a time."""

    def __init__(self, size: int, values: int, density: float, confounding: float, seed: int) -> None:
        require_ranges(
            size=(size, 1, 10),
            values=(values, 2, 8),
            density=(density, 0, 1),
            confounding=(confounding, 0, 1),
        )
        self.values = values
        self.density = density
        self.confounding = confounding
        self.uniform = stream(seed)
        self.noise: dict[str, str] = {}
        self.constants: dict[str, object] = {}
        self.equations: dict[str, str] = {}
        self._hidden: dict[str, list[str]] = {}

    def some(self, names: Sequence[str], share: float = 1.0) -> list[str]:
        """Each name with probability `share * density`, and at most `_RANDOM_PARENTS` of them."""
        draws = {name: self.uniform() for name in names}
        kept = sorted(names, key=draws.__getitem__)[:_RANDOM_PARENTS]
        return [name for name in names if name in kept and draws[name] < share * self.density]

    def confound(self, *names: str) -> None:
        """Give these variables one hidden common cause, unless one of them has two already."""
        if len(names) > 1 and all(len(self._hidden.get(name, ())) < 2 for name in names):
            cause = "U_" + "_".join(names)
            if self.confounding:
                self.noise[cause] = f"categorical({[1 / self.values] * self.values})"
            for name in names:
                self._hidden.setdefault(name, []).append(cause)

    def add(self, name: str, parents: Sequence[str], reward: bool = False) -> None:
        """A variable whose law mixes a random table over its parents with another over its hidden causes too."""
        hidden = self._hidden.get(name, [])
        table = self._laws(len(parents), reward)
        swayed = self._laws(len(parents) + len(hidden), reward)
        if hidden and self.confounding:
            table = np.expand_dims(table, tuple(range(len(parents), len(parents) + len(hidden))))
            table = (1 - self.confounding) * table + self.confounding * swayed
            parents = [*parents, *hidden]
        entry = f"p_{name}" + "".join(f"[{parent}]" for parent in parents)
        self.constants[f"p_{name}"] = (table[..., 1] if reward else table).tolist()
        self.equations[name] = f"bernoulli({entry})" if reward else f"categorical({entry})"

    def model(self, name: str, initial: Mapping[str, str]) -> SCM:
        """All that has been written."""
        return SCM(name=name, noise=self.noise, constants=self.constants, initial=initial, equations=self.equations)

    def _laws(self, causes: int, reward: bool) -> Array:
        """For each setting of the causes, a law drawn uniformly from all laws: the gaps between sorted uniforms."""
        outcomes = 2 if reward else self.values
        shape = (self.values,) * causes + (outcomes - 1,)
        cuts = np.reshape([round(0.0005 + 0.999 * self.uniform(), 4) for _ in range(np.prod(shape))], shape)
        return np.diff(np.sort(cuts), prepend=0.0, append=1.0)
