"""Weighted draws of the noise, given a question's evidence.

Evidence on finite variables is met exactly, by drawing backwards through an elimination. Each other observed value is
met by solving for draws that no remaining evidence depends on. What is left is met by rejection.
"""

import contextlib
from dataclasses import dataclass

import numpy as np

from woulda.arrays import Array
from woulda.errors import WouldaError
from woulda.scm_core.finite.elimination import Elimination, TooWideError
from woulda.scm_core.noise import Law, Noise, noise_key
from woulda.scm_core.queries.answer import impossible
from woulda.scm_core.queries.exact import conditioned
from woulda.scm_core.queries.isolation import Continuous, Scope
from woulda.scm_core.queries.peeling import Peeling, Unsolved
from woulda.scm_core.queries.posterior import matches, noise_given
from woulda.scm_core.queries.twin import Twin
from woulda.scm_core.queries.worlds import origin

_PASSES = 4  # over the model, since a draw that is solved for may be read earlier in the causal order


@dataclass
class Draws:
    """The rows of one batch that agree with the evidence."""

    values: dict[str, Array]
    log_weight: Array
    densities: int  # How many factors of each weight are densities. Only the batches with the fewest count.


class BatchNoise:
    """One batch's draws, made on first use. They depend on the site alone, so they stay the same under `do`."""

    def __init__(self, seed: int, batch: int, rows: int) -> None:
        self.seed, self.batch, self.rows = seed, batch, rows
        self.drawn: dict[str, Array] = {}

    def generator(self, site: str) -> np.random.Generator:
        return np.random.default_rng(int(noise_key(self.seed, f"posterior {self.batch}", site)) % 2**64)

    def __call__(self, site: str, law: Law, shape: tuple[int, ...]) -> Array:
        if site not in self.drawn:
            rng = self.generator(site)
            draw = rng.random if law == "uniform" else rng.standard_normal if law == "normal" else rng.gumbel
            self.drawn[site] = draw(size=(self.rows, *shape))
        return self.drawn[site]

    def uniform(self, name: str) -> Array:
        return self.generator(f"{name}@choice").random(self.rows)


class Abduction:
    """The plan for meeting a question's evidence."""

    def __init__(self, twin: Twin) -> None:
        self.twin = twin
        self._nodes: list[str] = []  # that are drawn exactly
        with contextlib.suppress(TooWideError):
            self._eliminate()
        taken = {twin.network.nodes[name].site for name in self._nodes}
        exact = set(self._nodes)
        evidence = [name for name in twin.system.equations if name in twin.observed and name not in exact]
        self.peeling = Peeling(Scope(twin.system, twin.probe, twin.observed, twin.network.values), evidence, taken)
        self.solved = solved = {site for observation in self.peeling.observations for site in observation.sites}
        self._pinned = set(solved)  # in every row so far that agrees with the evidence
        moved: set[str] = set()  # by solving the noise
        for name, equation in twin.system.equations.items():
            if name not in twin.observed and (equation.sites & solved or not moved.isdisjoint(equation.names)):
                moved.add(name)
        self._unsettled = moved.union(twin.observed)

    def draw(self, seed: int, batch: int, rows: int) -> Draws:
        """One batch of `rows` attempts."""
        twin, noise = self.twin, BatchNoise(seed, batch, rows)
        self._draw_exactly(noise)
        values = {name: np.full(rows, value) for name, value in twin.observed.items()}
        found = self.peeling.weigh(values, noise, rows)
        if found.unsolved:
            raise _unsolvable(found.unsolved[0])
        kept = np.flatnonzero(np.isfinite(found.log_weight))
        if not len(kept):
            return Draws({}, np.empty(0), int(found.densities[0]))
        at = kept if len(kept) < rows else slice(None)
        self._pinned = {site for site in self._pinned if site in found.pinned and found.pinned[site][at].all()}
        settled = {} if found.met_fault else {n: values[n][at] for n in values if n not in self._unsettled}
        values = self._replay(lambda site, law, shape: noise(site, law, shape)[at], len(kept), settled)
        return Draws(values, found.log_weight[at], int(found.densities[0]))

    def is_certain(self) -> bool:
        """Whether the evidence leaves no doubt about anything that is asked."""
        twin, certain = self.twin, set(self.twin.observed)
        solved = {name: each for name, each, *_ in self.peeling.observations if isinstance(each, Continuous)}
        for _ in range(_PASSES):
            for name, equation in twin.system.equations.items():
                if name in solved:
                    expr = solved[name].expr
                    unknown = set(expr.names) - certain
                    if len(unknown) == 1 and unknown <= self._pinned and certain.issuperset(expr.sites):
                        certain |= unknown.intersection(solved[name].sites)
                elif certain.issuperset(equation.names) and certain.issuperset(equation.sites):
                    certain.add(name)
            if certain.issuperset(twin.asked):
                return True
        return False

    def _eliminate(self) -> None:
        twin, network = self.twin, self.twin.network
        evidence = [name for name in network.tabulated() if name in twin.observed]
        nodes = network.ancestors(evidence)
        sites = [network.nodes[name].site for name in nodes if network.nodes[name].site]
        if nodes and len(set(sites)) == len(sites):
            factors, sizes, self._fixed = conditioned(twin, [], evidence)
            self._elimination = Elimination(factors, [], sizes, rescale=True, remember=True)
            if not self._elimination.result:
                raise impossible()
            self._nodes = nodes

    def _draw_exactly(self, noise: BatchNoise) -> None:
        if not self._nodes:
            return
        states = self._elimination.draw(noise.rows, noise.generator(""))
        states |= {name: np.full(noise.rows, at) for name, at in self._fixed.items()}
        for name in self._nodes:
            node = self.twin.network.nodes[name]
            if node.site:
                width = len(node.values)
                chances = np.broadcast_to(node.table[tuple(states[p] for p in node.parents)], (noise.rows, width))
                prior = (
                    noise(node.site, "gumbel", (width,))
                    if node.kind == "gumbel_max"
                    else noise(node.site, "uniform", ())
                )
                noise.drawn[node.site] = noise_given(node.kind, chances, states[name], prior)

    def _replay(self, noise: Noise, rows: int, values: dict[str, Array]) -> dict[str, Array]:
        """Run every world on the kept rows, except for the `values` that solving the noise cannot have changed.

        Where a copy repeats an observed fraction, rounding is taken out.
        """
        twin = self.twin
        fractions = {origin(name): value for name, value in twin.observed.items() if twin.probe[name].dtype.kind == "f"}
        for name in twin.system.equations:
            if name not in values:
                twin.system.run(values, rows, noise, [name])
            if name in twin.observed and values[name].dtype.kind == "f":
                values[name] = np.full(rows, float(twin.observed[name]))
            elif origin(name) in fractions and origin(name) in twin.scm.probe and values[name].dtype.kind == "f":
                seen = fractions[origin(name)]
                values[name] = np.where(matches(values[name], seen), seen, values[name])
        return {name: values[name] for name in twin.asked}


def _unsolvable(found: Unsolved) -> WouldaError:
    return WouldaError(
        f"The evidence on {origin(found.name)} cannot be solved for its noise: {found.cause}. Give a range instead, as "
        "in 1.9 < Y < 2.1, or give a one-to-one Python equation an `abduct` attribute."
    )
