"""Weighted draws of the noise, given a question's evidence.

Evidence on finite variables is met exactly, by drawing backwards through an elimination. Each other observed value is
met by solving for draws that no remaining evidence depends on. What is left is met by rejection.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.scm_core.finite.elimination import Elimination, TooWideError, cut
from woulda.scm_core.noise import Law, Noise, noise_key
from woulda.scm_core.queries.answer import impossible
from woulda.scm_core.queries.exact import conditioned
from woulda.scm_core.queries.isolation import Continuous, Scope
from woulda.scm_core.queries.peeling import Peeling, Unsolved
from woulda.scm_core.queries.posterior import Tie, TiedEvaluator, matches, noise_given
from woulda.scm_core.queries.twin import Twin
from woulda.scm_core.queries.widening import Widening
from woulda.scm_core.queries.worlds import origin
from woulda.scm_core.system import blame

_WIDE_SHARE = 0.125
_PASSES = 4  # over the model, since a draw that is solved for may be read earlier in the causal order


@dataclass
class Draws:
    """The rows of one batch that agree with the evidence."""

    values: dict[str, Array]
    log_weight: Array
    densities: int  # How many factors of each weight are densities. Only the batches with the fewest count.
    strains: Mapping[str, Array]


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
        self._boosts: dict[str, Array] = {}  # for some of them: how much likelier each outcome is drawn than it is
        with contextlib.suppress(TooWideError):
            self._eliminate()
        taken = {twin.network.nodes[name].site for name in self._nodes}
        exact = set(self._nodes)
        evidence = [name for name in twin.system.equations if name in twin.observed and name not in exact]
        self.peeling = Peeling(Scope(twin.system, twin.probe, twin.observed, twin.network.values), evidence, taken)
        self.solved = solved = {site for observation in self.peeling.observations for site in observation.sites}
        # Rejection alone meets each cause as often as it counts.
        self.widening = Widening(self.peeling, twin.system, _WIDE_SHARE) if solved else None
        if solved and self._nodes:
            self._boost()
        self._pinned = set(solved)  # in every row so far that agrees with the evidence
        moved: set[str] = set()  # by solving the noise
        for name, equation in twin.system.equations.items():
            if name not in twin.observed and (equation.sites & solved or not moved.isdisjoint(equation.names)):
                moved.add(name)
        self._unsettled = moved.union(twin.observed)

    def draw(self, seed: int, batch: int, rows: int) -> Draws:
        """One batch of `rows` attempts."""
        twin, noise = self.twin, BatchNoise(seed, batch, rows)
        log_ratio = self._draw_exactly(noise)
        values = {name: np.full(rows, value) for name, value in twin.observed.items()}
        if self.widening and self.widening.count:
            with np.errstate(divide="ignore"):
                log_ratio += np.log(self.widening.apply(values, noise))
        found = self.peeling.weigh(values, noise, rows)
        if found.unsolved:
            raise _unsolvable(found.unsolved[0])
        log_weight = found.log_weight + log_ratio
        possible = np.isfinite(log_weight)
        self._pinned = {site for site in self._pinned if not (possible & ~found.pinned.get(site, np.False_)).any()}
        if log_ratio.any():
            log_weight = _thinned(log_weight, noise.uniform("@kept"))
        kept = np.flatnonzero(np.isfinite(log_weight))
        if not len(kept):
            return Draws({}, np.empty(0), int(found.densities[0]), found.strains)
        at = kept if len(kept) < rows else slice(None)
        settled = {} if found.met_fault else {n: values[n][at] for n in values if n not in self._unsettled}
        solved = {name: Tie(seen[:1], unit) for name, (seen, unit) in found.solved.items()}
        values = self._replay(lambda site, law, shape: noise(site, law, shape)[at], len(kept), settled, solved)
        return Draws(values, log_weight[at], int(found.densities[0]), found.strains)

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
            factors += [cut(((*network.nodes[n].parents, n), boost), self._fixed) for n, boost in self._boosts.items()]
            self._elimination = Elimination(factors, [], sizes, rescale=True, remember=True)
            if not self._elimination.result:
                raise impossible()
            self._nodes = nodes

    def _boost(self) -> None:
        """Make the rare outcomes of the exact draws common, where the other evidence depends on them."""
        nodes, read = self.twin.network.nodes, set().union(*self.peeling.sites_read.values())
        hidden = [name for name in self._nodes if nodes[name].site in read]
        least = 1 / (2 + sum(self.twin.network.sizes(hidden)))
        for name in hidden:
            self._boosts[name] = least / np.where(nodes[name].table > 0, np.minimum(nodes[name].table, least), least)
        if hidden:
            self._eliminate()

    def _draw_exactly(self, noise: BatchNoise) -> Array:
        """Fill in the noise of the finite evidence, and return each row's log weight."""
        log_weight = np.zeros(noise.rows)
        if not self._nodes:
            return log_weight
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
            if name in self._boosts:
                log_weight -= np.log(self._boosts[name][tuple(states[axis] for axis in (*node.parents, name))])
        return log_weight

    def _replay(self, noise: Noise, rows: int, values: dict[str, Array], solved: Mapping[str, Tie]) -> dict[str, Array]:
        """Run every world on the kept rows, except for the `values` that solving the noise cannot have changed.

        Where a copy repeats an observed fraction, rounding is taken out.
        """
        twin = self.twin
        fractions = {origin(name): value for name, value in twin.observed.items() if twin.probe[name].dtype.kind == "f"}
        units = {
            origin(name): each.unit for name, each, *_ in self.peeling.observations if isinstance(each, Continuous)
        }
        for name, equation in twin.system.equations.items():
            if name not in values:
                ties = [] if name in solved else self.peeling.ties(name, solved)
                with blame(name):
                    evaluator = TiedEvaluator(values, rows, noise, ties, lenient=False)
                    values[name] = evaluator.result(equation, twin.system.declared.get(name))
            if name in twin.observed and values[name].dtype.kind == "f":
                values[name] = np.full(rows, float(twin.observed[name]))
            elif origin(name) in fractions and origin(name) in twin.scm.probe and values[name].dtype.kind == "f":
                seen, unit = fractions[origin(name)], units.get(origin(name), 1.0)
                values[name] = np.where(matches(values[name], seen, unit), seen, values[name])
        return {name: values[name] for name in twin.asked}


@np.errstate(all="ignore")
def _thinned(log_weight: Array, uniform: Array) -> Array:
    """Russian roulette: a row below the mean weight gets that or none.

    A far row is then played, and can meet a fault of the model, only as often as it counts.
    """
    weights = np.exp(log_weight - log_weight.max())
    kept = np.where(weights > uniform * weights.mean(), np.maximum(weights, weights.mean()), 0)
    return np.asarray(np.log(kept) + np.nan_to_num(log_weight.max()))


def _unsolvable(found: Unsolved) -> WouldaError:
    return WouldaError(
        f"The evidence on {origin(found.name)} cannot be solved for its noise: {found.cause}. Give a range instead, as "
        "in 1.9 < Y < 2.1, or give a one-to-one Python equation an `abduct` attribute."
    )
