"""Weighted draws of the noise, given a question's evidence.

Evidence on finite variables is met exactly, by drawing backwards through an elimination. Each other observed value is
met by solving for a draw that no remaining evidence depends on. What is left is met by rejection.
"""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from woulda.arrays import Array
from woulda.errors import WouldaError
from woulda.scm_core.finite.elimination import Elimination, TooWideError
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import DISCRETE, DISTRIBUTIONS, Expr
from woulda.scm_core.noise import Law, noise_key
from woulda.scm_core.queries.answer import impossible
from woulda.scm_core.queries.exact import conditioned, sizes_in
from woulda.scm_core.queries.posterior import invert, matches, noise_given, routes
from woulda.scm_core.queries.twin import Twin
from woulda.scm_core.queries.worlds import origin
from woulda.scm_core.system import blame

MAX_DEPTH = 60  # of operations and variables, between an observed value and the draw that explains it


@dataclass
class Draws:
    """The rows of one batch that agree with the evidence."""

    values: dict[str, Array]
    log_weight: Array
    densities: Array  # How many factors of each weight are densities. Only the rows with the fewest count.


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


class Abduction:
    """The plan for meeting a question's evidence. `solved` lists variables, with their equations and free sites."""

    def __init__(self, twin: Twin) -> None:
        self.twin = twin
        self.solved: list[tuple[str, Expr, set[str]]] = []
        self.checked: list[str] = []
        self._nodes: list[str] = []  # that are drawn exactly
        with contextlib.suppress(TooWideError):
            self._eliminate()
        self._taken = {twin.network.nodes[name].site for name in self._nodes}
        exact = set(self._nodes)
        self._peel([name for name in twin.system.equations if name in twin.observed and name not in exact])

    def draw(self, seed: int, batch: int, rows: int) -> Draws:
        """One batch of `rows` attempts."""
        twin, noise = self.twin, BatchNoise(seed, batch, rows)
        self._draw_exactly(noise)
        values = {name: np.full(rows, value) for name, value in twin.observed.items()}
        log_weight, densities = np.zeros(rows), np.zeros(rows, int)
        for name, expr, sites in [*self.solved, *((name, self._equation(name), set[str]()) for name in self.checked)]:
            self._compute(expr.names, values, noise)
            with blame(name):
                found = invert(expr, values[name], values, noise, sites)
            if sites and found.unsolved.any() and not np.isfinite(found.log_weight[found.unsolved]).any():
                _require_atoms(name, Evaluator(values, rows, noise, lenient=True).result(expr)[found.unsolved])
            noise.drawn |= found.noise
            log_weight, densities = log_weight + found.log_weight, densities + found.is_density
        kept = np.flatnonzero(np.isfinite(log_weight))
        return Draws(self._replay(noise, kept) if len(kept) else {}, log_weight[kept], densities[kept])

    def is_certain(self) -> bool:
        """Whether the evidence leaves no doubt about anything that is asked."""
        twin = self.twin
        certain = set(twin.observed)

        def spread() -> None:
            for name, equation in twin.system.equations.items():
                if certain.issuperset(equation.names) and certain.issuperset(twin.sites[name]):
                    certain.add(name)

        spread()
        for _, expr, sites in self.solved:
            if not certain.issuperset(expr.names) and len(self.solved) < 100:  # It takes a pass over the model.
                spread()
            unknown = _occurrences(expr).keys() - certain
            if len(unknown) == 1 and unknown <= sites and not any(part.op in DISCRETE for part in expr.walk()):
                certain |= unknown
        spread()
        return certain.issuperset(twin.asked)

    def _eliminate(self) -> None:
        twin, network = self.twin, self.twin.network
        tabulated: set[str] = set()
        for name, node in network.nodes.items():
            if node.kind != "opaque" and tabulated.issuperset(node.parents):
                tabulated.add(name)
        evidence = [name for name in twin.observed if name in tabulated]
        nodes = network.ancestors(evidence)
        sites = [network.nodes[name].site for name in nodes if network.nodes[name].site]
        if nodes and len(set(sites)) == len(sites):
            factors, self._fixed = conditioned(twin, [], evidence)
            self._elimination = Elimination(factors, [], sizes_in(factors), rescale=True, remember=True)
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

    def _peel(self, remaining: list[str]) -> None:
        """Evidence with a draw of its own is solved last. Without it, other evidence may have one."""
        self._reads = Counter[str]()
        self._count(remaining, 1)
        while remaining:
            stuck = []
            for name in reversed(remaining):
                sites: set[str] = set()
                expr = self._isolate(self._equation(name), name in self.twin.network.values, sites, MAX_DEPTH)
                if sites:
                    self.solved.append((name, expr, sites))
                    self._count([name], -1)
                else:
                    stuck.append(name)
            if len(stuck) == len(remaining):
                dropped = self._least_solvable(stuck)
                self.checked += dropped
                self._count(dropped, -1)
                stuck = [name for name in stuck if name not in set(dropped)]
            remaining = stuck[::-1]
        self.solved.reverse()

    def _least_solvable(self, stuck: list[str]) -> list[str]:
        """The evidence to meet by rejection: what can have a positive probability, or could not be solved even alone."""
        if finite := [name for name in stuck if name in self.twin.network.values]:
            return finite
        reads, self._reads = self._reads, Counter()
        hopeless = []
        for name in stuck:
            sites: set[str] = set()
            self._isolate(self._equation(name), False, sites, MAX_DEPTH // 10)
            hopeless += [] if sites else [name]
        self._reads = reads
        return hopeless or stuck[: (len(stuck) + 1) // 2]

    def _count(self, names: Iterable[str], change: int) -> None:
        """Count in, or out, what these variables read, back to other observed ones."""
        queue = list(names)
        while queue:
            for read, times in _occurrences(self.twin.system.equations[queue.pop()]).items():
                before = self._reads[read]
                self._reads[read] += change * times
                if not (before and self._reads[read]) and read in self.twin.sites and read not in self.twin.observed:
                    queue.append(read)

    def _isolate(self, expr: Expr, discrete: bool, sites: set[str], depth: int) -> Expr:
        """Add to `sites` the draws that `expr` can be solved for, and write out the variables on the way to them."""
        if expr.op in DISTRIBUTIONS:
            site = expr.value.name
            if (expr.op in DISCRETE) == discrete and self._reads[site] <= 1 and site not in self._taken:
                sites.add(site)
            return expr
        if depth <= 0 or (expr.op == "name" and (self._reads[expr.value] > 1 or expr.value in self.twin.observed)):
            return expr
        inner: set[str] = set()
        if expr.op == "name":
            written = self._isolate(self._equation(expr.value), discrete, inner, depth - 1)
        else:
            args = list(expr.args)
            for place in sorted(routes(expr), key=lambda place: self._has_parents(expr.args[place])):
                spare = inner and expr.op != "if"  # It is needed only in rows where the first has no effect.
                args[place] = self._isolate(args[place], discrete, inner, min(depth - 1, 3) if spare else depth - 1)
            written = expr.over(*args)
        sites |= inner
        return written if inner else expr

    def _has_parents(self, expr: Expr) -> bool:
        return any(self.twin.system.equations[name].names for name in expr.names)

    def _equation(self, name: str) -> Expr:
        expr, listed = self.twin.system.equations[name], self.twin.system.declared.get(name)
        return expr if listed is None else Expr("listed", (expr,), listed)

    def _compute(self, names: Collection[str], values: dict[str, Array], noise: BatchNoise) -> None:
        """Add `names` to `values`. A fault may lie in a row that the evidence rules out, so none is raised yet."""
        system, queue = self.twin.system, list(names)
        evaluator = Evaluator(values, noise.rows, noise, lenient=True)
        while queue:
            name = queue.pop()
            if missing := [
                parent for parent in system.equations[name].names if name not in values and parent not in values
            ]:
                queue += [name, *missing]
            elif name not in values:
                values[name] = evaluator.result(system.equations[name], system.declared.get(name))

    def _replay(self, noise: BatchNoise, kept: Array) -> dict[str, Array]:
        """Run every world on the kept rows. Where a copy repeats an observed fraction, rounding is taken out."""
        twin, values = self.twin, dict[str, Array]()
        fractions = {origin(name): value for name, value in twin.observed.items() if twin.probe[name].dtype.kind == "f"}

        def kept_noise(site: str, law: Law, shape: tuple[int, ...]) -> Array:
            return noise(site, law, shape)[kept] if len(kept) < noise.rows else noise(site, law, shape)

        for name in twin.system.equations:
            twin.system.run(values, len(kept), kept_noise, [name])
            if name in twin.observed and values[name].dtype.kind == "f":
                values[name] = np.full(len(kept), float(twin.observed[name]))
            elif origin(name) in fractions and origin(name) in twin.scm.probe and values[name].dtype.kind == "f":
                seen = fractions[origin(name)]
                values[name] = np.where(matches(values[name], seen), seen, values[name])
        return {name: values[name] for name in twin.asked}


def _occurrences(expr: Expr) -> Counter[str]:
    """How often each variable and site is read. Only one branch of a condition is read in any row."""
    if expr.op == "if":
        test, then, otherwise = map(_occurrences, expr.args)
        return test + (then | otherwise)
    found = Counter([expr.value] if expr.op == "name" else [expr.value.name] if expr.op in DISTRIBUTIONS else [])
    for arg in expr.args:
        found.update(_occurrences(arg))
    return found


def _require_atoms(name: str, values: Array) -> None:
    """Rows that could not be solved may be dropped only if they had no density at the observed value either."""
    _, counts = np.unique(values, return_counts=True)
    if values.dtype.kind == "f" and (counts == 1).sum() > max(3, len(values) // 20):
        raise not_invertible([name])


def not_invertible(names: Iterable[str]) -> WouldaError:
    """The error for an exact value of a continuous variable that cannot be traced back to noise."""
    shown = ", ".join(dict.fromkeys(origin(name) for name in list(names)[:8]))
    return WouldaError(
        f"The evidence on {shown} has probability zero, or its equation cannot be solved for a draw of its own. Give a "
        "range instead, as in 1.9 < Y < 2.1, or give a Python equation an `abduct` attribute."
    )
