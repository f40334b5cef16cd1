"""Answers and posterior samples by importance sampling of the exogenous noise, with an honest standard error.

Evidence on finite variables is met exactly, by drawing backwards through an elimination. Each other observed value is
met by noise inversion, and what is left by rejection.
"""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.scm_core.finite.elimination import Elimination, TooWideError, cut
from woulda.scm_core.inversion.isolation import Scope
from woulda.scm_core.inversion.posterior import Tie, TiedEvaluator, matches, noise_given, prior_noise
from woulda.scm_core.inversion.proposal import DefensiveProposal
from woulda.scm_core.inversion.weighting import NoiseInversion, Unsolved
from woulda.scm_core.language.labels import positions
from woulda.scm_core.noise import Law, Noise, noise_key
from woulda.scm_core.queries.answer import Answer, distribution, impossible
from woulda.scm_core.queries.exact import conditioned, require_few_outcomes
from woulda.scm_core.queries.moments import require_error_bar
from woulda.scm_core.queries.twin import TwinNetwork, origin
from woulda.scm_core.system import blame

_LEAST_EFFECTIVE = 100  # Fewer effective samples give no trustworthy standard error.
_ATTEMPTS_A_SAMPLE = 30  # where few of them count
_PATIENCE_CELLS = 2**28  # Attempts past the number asked for stop at this many values.
_TRIAL_ROWS = 256
_BATCH_ROWS = 2**15
_BATCH_CELLS = 2**23
_WIDE_SHARE = 0.125
_PASSES = 4  # over the model, since a draw that is solved for may be read earlier in the causal order


@dataclass
class _WeightedBatch:
    """The rows of one batch that agree with the evidence."""

    values: dict[str, Array]
    log_weight: Array
    densities: int  # How many factors of each weight are densities. Only the batches with the fewest count.
    least_noise: Mapping[str, Array]  # as in `LikelihoodWeights`


class BatchNoise:
    """One batch's draws, made on first use. They depend on the site alone, so they stay the same under `do`."""

    def __init__(self, seed: int, batch: int, rows: int) -> None:
        self.seed = seed
        self.batch = batch
        self.rows = rows
        self.drawn: dict[str, Array] = {}

    def generator(self, site: str) -> np.random.Generator:
        return np.random.default_rng(int(noise_key(self.seed, f"posterior {self.batch}", site)) % 2**64)

    def __call__(self, site: str, law: Law, shape: tuple[int, ...]) -> Array:
        if site not in self.drawn:
            rng = self.generator(site)
            size = (self.rows, *shape)
            if law == "uniform":
                self.drawn[site] = rng.random(size)
            elif law == "normal":
                self.drawn[site] = rng.standard_normal(size)
            else:
                self.drawn[site] = rng.gumbel(size=size)
        return self.drawn[site]

    def uniform(self, name: str) -> Array:
        return self.generator(f"{name}@choice").random(self.rows)


class _Abduction:
    """Draws the exogenous noise given a query's evidence, and runs all worlds on it."""

    def __init__(self, twin: TwinNetwork) -> None:
        self.twin = twin
        self._nodes: list[str] = []  # that are drawn exactly
        self._boosts: dict[str, Array] = {}  # for some of them: how much likelier each outcome is drawn than it is
        with contextlib.suppress(TooWideError):
            self._eliminate()
        taken = {twin.network.nodes[name].site for name in self._nodes}
        exact = set(self._nodes)
        evidence = [name for name in twin.system.equations if name in twin.observed and name not in exact]
        scope = Scope(twin.system, twin.probe, twin.observed, twin.network.values)
        self.inversion = NoiseInversion(scope, evidence, taken)
        self.solved = {site for observation in self.inversion.observations for site in observation.sites}
        # Rejection alone meets each cause as often as it counts.
        self.proposal = DefensiveProposal(self.inversion, twin.system, _WIDE_SHARE) if self.solved else None
        if self.solved and self._nodes:
            self._boost()
        self.pinned = set(self.solved)  # in every row so far that agrees with the evidence
        moved: set[str] = set()  # by solving the noise
        for name, equation in twin.system.equations.items():
            if name not in twin.observed and (equation.sites & self.solved or not moved.isdisjoint(equation.names)):
                moved.add(name)
        self._unsettled = moved.union(twin.observed)

    def draw(self, seed: int, batch: int, rows: int) -> _WeightedBatch:
        """One batch of `rows` attempts."""
        noise = BatchNoise(seed, batch, rows)
        log_ratio = self._draw_exactly(noise)
        values = {name: np.full(rows, value) for name, value in self.twin.observed.items()}
        if self.proposal and self.proposal.count:
            with np.errstate(divide="ignore"):
                log_ratio += np.log(self.proposal.apply(values, noise))
        found = self.inversion.weigh(values, noise, rows)
        if found.unsolved:
            raise _unsolvable(found.unsolved[0])
        log_weight = found.log_weight + log_ratio
        possible = np.isfinite(log_weight)
        self.pinned = {site for site in self.pinned if not (possible & ~found.pinned.get(site, np.False_)).any()}
        if log_ratio.any():
            log_weight = _thinned(log_weight, noise.uniform("@kept"))
        kept = np.flatnonzero(np.isfinite(log_weight))
        if not len(kept):
            return _WeightedBatch({}, np.empty(0), int(found.densities[0]), found.least_noise)
        at = kept if len(kept) < rows else slice(None)
        settled = {} if found.met_fault else {n: values[n][at] for n in values if n not in self._unsettled}
        solved = {name: Tie(tie.seen[:1], tie.unit) for name, tie in found.solved.items()}
        values = self._run_worlds(lambda site, law, shape: noise(site, law, shape)[at], len(kept), settled, solved)
        return _WeightedBatch(values, log_weight[at], int(found.densities[0]), found.least_noise)

    def is_certain(self) -> bool:
        """Whether the evidence leaves no doubt about anything that is asked."""
        twin = self.twin
        solved = self.inversion.continuous
        certain = set(twin.observed)
        for _ in range(_PASSES):
            for name, equation in twin.system.equations.items():
                if name in solved:
                    expr = solved[name].expr
                    unknown = set(expr.names) - certain
                    if len(unknown) == 1 and unknown <= self.pinned and certain.issuperset(expr.sites):
                        certain |= unknown.intersection(solved[name].sites)
                elif certain.issuperset(equation.names) and certain.issuperset(equation.sites):
                    certain.add(name)
            if certain.issuperset(twin.queried):
                return True
        return False

    def _eliminate(self) -> None:
        """Prepare exact draws of the finite evidence's ancestors, unless one of their draws acts in two worlds."""
        twin = self.twin
        network = twin.network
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
        nodes = self.twin.network.nodes
        read = set().union(*self.inversion.sites_read.values())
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
                case = tuple(states[parent] for parent in node.parents)
                probabilities = np.broadcast_to(node.table[case], (noise.rows, width))
                prior = prior_noise(noise, node.kind, node.site, width)
                noise.drawn[node.site] = noise_given(node.kind, probabilities, states[name], prior)
            if name in self._boosts:
                log_weight -= np.log(self._boosts[name][tuple(states[axis] for axis in (*node.parents, name))])
        return log_weight

    def _run_worlds(
        self, noise: Noise, rows: int, values: dict[str, Array], solved: Mapping[str, Tie]
    ) -> dict[str, Array]:
        """Run every world on the kept rows, except for the `values` that solving the noise cannot have changed.

        Where a copy repeats an observed fraction, rounding is taken out.
        """
        twin = self.twin
        fractions = {origin(name): value for name, value in twin.observed.items() if twin.probe[name].dtype.kind == "f"}
        units = {origin(name): equation.unit for name, equation in self.inversion.continuous.items()}
        for name, equation in twin.system.equations.items():
            if name not in values:
                ties = [] if name in solved else self.inversion.ties(name, solved)
                with blame(name):
                    evaluator = TiedEvaluator(values, rows, noise, ties, lenient=False)
                    values[name] = evaluator.result(equation, twin.system.declared.get(name))
            if name in twin.observed and name in self._nodes and not matches(values[name], twin.observed[name]).all():
                raise WouldaError(f"The value of {origin(name)} is so unlikely that no draw gives it. Check it.")
            if name in twin.observed and values[name].dtype.kind == "f":
                values[name] = np.full(rows, float(twin.observed[name]))
            elif origin(name) in fractions and origin(name) in twin.scm.probe and values[name].dtype.kind == "f":
                seen = fractions[origin(name)]
                unit = units.get(origin(name), 1.0)
                values[name] = np.where(matches(values[name], seen, unit), seen, values[name])
        return {name: values[name] for name in twin.queried}


@np.errstate(all="ignore")
def _thinned(log_weight: Array, uniform: Array) -> Array:
    """Russian roulette: a row below the mean weight gets that or none.

    A far row is then run, and can meet a fault of the model, only as often as it counts.
    """
    weights = np.exp(log_weight - log_weight.max())
    kept = np.where(weights > uniform * weights.mean(), np.maximum(weights, weights.mean()), 0)
    return np.asarray(np.log(kept) + np.nan_to_num(log_weight.max()))


def _unsolvable(found: Unsolved) -> WouldaError:
    return WouldaError(
        f"The evidence on {origin(found.name)} cannot be solved for its noise: {found.cause}. Give a range instead, as "
        "in 1.9 < Y < 2.1, or give a one-to-one Python equation an `abduct` attribute."
    )


@np.errstate(over="ignore", invalid="ignore")
def estimate(twin: TwinNetwork, samples: int, seed: int) -> Answer:
    """Self-normalised importance sampling (Owen, 2013, chapter 9). It is exact where the evidence fixes the noise."""
    abduction = _Abduction(twin)
    certain = abduction.is_certain()
    if certain:  # A few rows show whether the noise can really be solved for.
        values, weights = _collect(abduction, min(samples, _TRIAL_ROWS), 0, seed)
        certain = abduction.is_certain() and all(matches(column, column[0]).all() for column in values.values())
    if certain:
        values = {name: column[:1] for name, column in values.items()}
        weights = np.ones(1)
    else:
        values, weights = _collect(abduction, samples, samples / 20, seed)
        _require_enough(_effective(weights), _LEAST_EFFECTIVE, f"more samples than {samples:,}")
        if twin.kind != "P":
            require_error_bar(twin, abduction.pinned)
    value, stderr = (
        _probabilities(twin, values, weights, certain) if twin.kind == "P" else _moment(twin, values, weights)
    )
    if not math.isfinite(stderr):
        raise WouldaError("The query's values are too large to average. Rescale them.")
    if certain:
        return Answer(value, 0.0, "inverting the noise" if abduction.solved else "evaluating the equations")
    method = "weighted sampling" if weights.min() < weights.max() else "sampling"
    return Answer(value, stderr, f"{method}, {_effective(weights):,.0f} effective samples")


def resample(twin: TwinNetwork, n: int, seed: int) -> list[Array]:
    """`n` rows of each target. Where draws differ in weight they are resampled, so a row can occur twice."""
    wanted = max(n, 20 * _LEAST_EFFECTIVE)
    values, weights = _collect(_Abduction(twin), wanted, wanted, seed)
    rows = np.arange(n)
    if len(weights) < n or weights.min() < weights.max():
        _require_enough(_effective(weights), max(_LEAST_EFFECTIVE, n / 10), "fewer rows")
        rng = np.random.default_rng(seed)
        rows = rng.permutation(np.searchsorted(np.cumsum(weights)[:-1], (rows + rng.random()) / n))
    return [values[name][rows] for name in twin.targets]


def _collect(abduction: _Abduction, samples: int, effective: float, seed: int) -> tuple[dict[str, Array], Array]:
    """At least `samples` attempts, and more while they are worth fewer than `effective` equal ones."""
    twin = abduction.twin
    width = sum(example[0].size for example in twin.scm.probe.values())
    rows = max(1, min(_BATCH_ROWS, _BATCH_CELLS // width))
    most = max(samples, min(_ATTEMPTS_A_SAMPLE * max(samples, 100_000), _PATIENCE_CELLS // width))
    batches: list[_WeightedBatch] = []
    counted: list[_WeightedBatch] = []
    attempts = 0
    weights = np.empty(0)
    while attempts < samples or (attempts < most and _effective(weights) < max(effective, 2 * _LEAST_EFFECTIVE) - 0.5):
        goal = min(max(samples, 2 * attempts), most)
        while attempts < goal:
            batches.append(abduction.draw(seed, len(batches), min(rows, goal - attempts)))
            attempts += min(rows, goal - attempts)
        fewest = min(batch.densities for batch in batches)
        counted = [batch for batch in batches if batch.densities == fewest]
        weights = _weights(counted)
    if not len(weights):
        raise WouldaError(
            f"None of {attempts:,} samples agrees with the evidence: it has probability zero, or too little to sample. "
            "Check its values, or widen its ranges."
        )
    if effective:
        _require_explained(abduction, counted, attempts)
    kept = weights > 0
    columns = {name: np.concatenate([b.values[name] for b in counted if b.values])[kept] for name in twin.queried}
    return columns, weights[kept]


def _require_explained(abduction: _Abduction, batches: list[_WeightedBatch], attempts: int) -> None:
    """Refuse a value that only far noise explains in every batch."""
    least_noise: dict[str, Array] = {}
    for batch in batches:
        for name, size in batch.least_noise.items():
            least_noise[name] = np.minimum(size, least_noise.get(name, np.inf))
    missed = abduction.proposal.missed(least_noise, attempts) if abduction.proposal else {}
    if missed:
        name = next(iter(missed))
        raise WouldaError(
            f"In every sample, the value of {origin(name)} needs noise of {least_noise[name][0]:.3g} standard "
            "deviations or more, so its cause may be too rare to sample. Check the value, or give that cause as "
            "evidence."
        )


def _weights(batches: list[_WeightedBatch]) -> Array:
    log_weight = np.concatenate([batch.log_weight for batch in batches])
    if not len(log_weight):
        return log_weight
    weights = np.exp(log_weight - log_weight.max())
    return np.asarray(weights / weights.sum())


def _effective(weights: Array) -> float:
    """The effective sample size of weights that sum to 1."""
    return float(1 / (weights @ weights)) if len(weights) else 0.0


def _require_enough(effective: float, least: float, remedy: str) -> None:
    if effective < least:
        raise WouldaError(
            f"The evidence is so unlikely that the draws are worth only {effective:.0f} samples, too few to trust. "
            f"Give less evidence, or ask for {remedy}."
        )


def _moment(twin: TwinNetwork, values: dict[str, Array], weights: Array) -> tuple[float, float]:
    """The weighted mean or variance, and its standard error."""
    terms = np.sum([values[name] for name in twin.targets], axis=0, dtype=float)
    if twin.kind == "Var":
        terms = (terms - weights @ terms) ** 2
    if (terms == terms[0]).all():  # Something rare may differ. Its size is unknown, and taken to be 1.
        return float(terms[0]), 1.5 / _effective(weights)
    mean = float(weights @ terms)
    return mean, float(np.linalg.norm(weights * (terms - mean)))


def _probabilities(
    twin: TwinNetwork, values: dict[str, Array], weights: Array, certain: bool
) -> tuple[float | dict[object, float], float]:
    """The weighted probability of an event or of each outcome, and the largest standard error."""
    domains = []
    cell = np.zeros(len(weights), np.int64)
    for name, known in zip(twin.targets, twin.domains, strict=True):
        if known is None or positions(known, values[name]).min() < 0:
            known = twin.network.values.get(name)
        if known is None and values[name].dtype.kind == "f" and not certain:
            raise WouldaError(
                "A continuous variable has no table of probabilities. Ask for E[Y], Var[Y] or an event: P(Y > 0)."
            )
        domains.append(np.unique(values[name]) if known is None else known)
        require_few_outcomes(math.prod(map(len, domains)))
        cell = cell * len(domains[-1]) + positions(domains[-1], values[name])
    happens = values[twin.event] != 0 if twin.event else np.ones(len(weights), bool)
    shape = [len(domain) for domain in domains]
    probabilities = np.minimum(np.bincount(cell, weights * happens, math.prod(shape)), 1)
    squares = weights**2
    inside = np.bincount(cell, squares * happens, math.prod(shape))
    outside = squares.sum() - inside
    # Two more successes and failures keep the error honest near 0 and 1 (Agresti and Coull, 1998).
    variance = inside * (1 - probabilities) ** 2 + outside * probabilities**2 + 2 * squares.sum() ** 2
    return distribution([d.tolist() for d in domains], probabilities.reshape(shape)), float(np.sqrt(variance.max()))
