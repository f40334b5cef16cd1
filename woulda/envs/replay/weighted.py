"""The posterior of a problem that tables do not cover: its equations are inverted, step by step.

Where the state is observed, the steps are independent, and where inversion fixes all the noise that one's evidence
reads, its result is exact. Other noise is drawn by weighting particles, and hidden state by a particle filter (Gordon,
Salmond and Smith, 1993), with more particles if too few of them count. Some particles are drawn wide, for rare causes.
"""

import copy
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.caching import cached_in_owner
from woulda.envs.intervened import IntervenedModel, following
from woulda.envs.replay.evidence import FLAG, Links, LogProbabilities, links_of
from woulda.envs.replay.history import History, ImpossibleError
from woulda.envs.replay.particles import MODEL_WEIGHT, Lineage, Resampled, resampled, written
from woulda.envs.simulator import Scenario
from woulda.errors import WouldaError
from woulda.scm_core.inversion.isolation import ContinuousEquation, Scope
from woulda.scm_core.inversion.proposal import DefensiveProposal
from woulda.scm_core.inversion.weighting import LikelihoodWeights, NoiseInversion, Unsolved
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import Expr, Site, constant, previous, variable
from woulda.scm_core.language.families import COUNTS, FAMILIES
from woulda.scm_core.language.labels import positions
from woulda.scm_core.noise import AddressedNoise, Law
from woulda.scm_core.system import PROBE_ROWS, System

PARTICLES = (256, 1024, 4096, 32_768, 262_144)
MIN_EFFECTIVE = 16
WIDTH = 1e-6  # around a continuous value, where its density is compared with probabilities
_THOROUGH_PARTICLES = 4096  # the most, where every impossible episode is to be found
_TESTED_PARTICLES = (256, 4096)  # for the probability of a log
_WIDE_SHARE = 0.25  # of the particles
_BATCH_ROWS = 2**15  # particles in one step, which then fit the processor's cache
_KEPT_ROWS = 2**22  # particles in all steps of a batch
_UNLIKELY = "no noise gives what was logged up to there, or too little to sample"
_DEGENERATE = (
    "too few particles fit the hidden state that lasts up to there. Let that state drift, replay shorter episodes, or "
    "give the problem a posterior of its own."
)
_CLIPPED = "@clipped"  # ends the name of a continuous intent as the action's bounds leave it
_ITEM, _SITE = "item", "item#0"


def posterior(model: IntervenedModel, history: History, address: Array, seed: int, thorough: bool = False) -> Scenario:
    """One draw of each episode's start and noise. `address` holds each episode's run and number.

    It stops at the first impossible episode, unless it is to be `thorough` and list them all.
    """
    sampler = _ScenarioSampler(model, history, address, seed, thorough)
    carried = model.scm.carried
    starts, *kinds = [_as_values(model, links) for links in links_of(model, history, address)]
    counts = tuple(count for count in PARTICLES if count <= _THOROUGH_PARTICLES) if thorough else PARTICLES
    if all(name in starts.known for name in carried):
        sampler.start = {name: _seen_start(model, history, name, starts.known[name]) for name in carried}
        for links in kinds:
            tried = counts if _weighting_of(model, links).shared is None else (1, *counts)
            sampler.settle(partial(sampler.alone, links), np.arange(len(links.t)), tried, steps=1)
    else:
        steps = int(history.lengths.max()) + 2
        most = max(4 * _KEPT_ROWS // steps, counts[0])
        counts = tuple(dict.fromkeys(min(count, most) for count in counts))
        sampler.settle(partial(sampler.filtered, [starts, *kinds]), np.arange(len(history)), counts, steps)
    if sampler.errors:
        first = sampler.errors[0]
        first.episodes = np.concatenate([error.episodes for error in sampler.errors])
        raise first
    return Scenario(sampler.noise, sampler.start)


def log_probabilities(
    model: IntervenedModel, history: History, aspects: Sequence[Callable[[Links], Links]]
) -> list[LogProbabilities]:
    """Estimates of each link's probability given the links before it, and likewise of some `aspects` of each step.

    A density is taken over `WIDTH`.
    """
    address = np.tile(np.arange(len(history), dtype=np.int32), (3, 1))
    sampler = _ScenarioSampler(model, history, address, seed=0)
    kinds = links_of(model, history, address)
    starts, *steps = kinds
    found = [LogProbabilities.exact(np.zeros((history.lengths + 2).sum())) for _ in range(1 + len(aspects))]

    def note(probabilities: LogProbabilities, links: Links, weighed: _Weighed) -> None:
        places = links.places(history)
        probabilities.log[places] = weighed.probabilities.log
        probabilities.share[places] = weighed.probabilities.share
        probabilities.particles[places] = weighed.probabilities.particles

    def attempt(probabilities: LogProbabilities, kind: Links, rows: Array, particles: int) -> tuple[Array, None]:
        links = kind.take(rows)
        weighed = sampler.weigh(_as_values(model, links), particles, {})
        note(probabilities, links, weighed)
        return rows[weighed.failed], None

    if all(following(name) in starts.known for name in model.scm.carried):
        for kind in steps:
            rows = np.arange(len(kind.t))
            for probabilities, links in zip(found, [kind, *(aspect(kind) for aspect in aspects)], strict=True):
                sampler.settle(partial(attempt, probabilities, links), rows, _TESTED_PARTICLES, steps=1)
        return found
    particles = _TESTED_PARTICLES[0]
    for episodes in np.array_split(np.arange(len(history)), math.ceil(len(history) * particles / _BATCH_ROWS)):
        lineage = Lineage(len(episodes), particles)
        for links in _in_order(kinds, episodes):
            lanes = links.episode - episodes[0]
            if links.t[0] >= 0:
                state, weights = lineage.got(lanes)
                for probabilities, aspect in zip(found[1:], aspects, strict=True):
                    some = _as_values(model, aspect(links))
                    note(probabilities, links, sampler.weigh(some, particles, state, weights))
            note(found[0], links, sampler.advance(_as_values(model, links), lineage, lanes))
    return found


def _seen_start(model: IntervenedModel, history: History, name: str, values: Array) -> Array:
    """The first values of a variable that lasts, if the model has them all."""
    listed = model.network.values.get(previous(name))
    if listed is None:
        return values
    wrong = np.flatnonzero(positions(listed, values) < 0)
    if len(wrong):
        raise history.impossible(wrong, 0, f"{previous(name)} is never {values[wrong[:1]].tolist()[0]!r:.60}")
    return values


def _as_values(model: IntervenedModel, links: Links) -> Links:
    """The evidence as the equations give it: V for what is handed on, and the intent as its variable's value."""
    known = dict(links.known)
    for name in model.scm.carried:
        if following(name) in known:
            known.setdefault(name, known.pop(following(name)))
    for stage in model.stages:
        arms, intent = stage.arms, stage.intent
        if intent and intent in known and arms.bounds is None:
            known[intent] = arms.values[arms.targets[0]][known[intent]]
        elif intent and intent in known:
            known[intent + _CLIPPED] = known.pop(intent)[:, 0]
    return links._replace(known=known)


class _LinkWeighting(NamedTuple):
    """How to weigh one kind of link. If one particle can be enough, `shared` lists the draws that it must fix."""

    inversion: NoiseInversion
    proposal: DefensiveProposal
    lists: tuple[str, ...]
    shared: list[str] | None


def _weighting_of(model: IntervenedModel, links: Links) -> _LinkWeighting:
    known = links.known
    is_start = bool(links.t[0] < 0)
    equations = (model.start if is_start else model.system).equations
    lists = tuple(name for name in known if name in equations and known[name].ndim > 1)
    return _weighting(model, is_start, links.go_on, frozenset(known), lists)


@cached_in_owner
def _weighting(
    model: IntervenedModel, is_start: bool, go_on: bool, known: frozenset[str], lists: tuple[str, ...]
) -> _LinkWeighting:
    scope = _scope(model, is_start, set(known))
    inversion = NoiseInversion(scope, [name for name in scope.system.equations if name in known and name not in lists])
    carried = [following(name) for name in model.scm.carried] if go_on else []
    proposal = DefensiveProposal(inversion, model.scm.system, _WIDE_SHARE, carried)
    return _LinkWeighting(inversion, proposal, lists, _shared_sites(inversion))


def _scope(model: IntervenedModel, is_start: bool, known: set[str]) -> Scope:
    if is_start:
        system = model.start
        probe = model.start_probe
        network = model.start_network
        flag = "require"
    else:
        system = model.system
        probe = model.probe
        network = model.network
        flag = model.roles.terminal or ""
    is_set = Expr("!=", (variable(flag), constant(0))) if flag in system.equations else constant(1)
    equations = {**system.equations, FLAG: is_set}
    finite = {*network.values, FLAG}
    for stage in model.stages:
        clipped = f"{stage.intent}{_CLIPPED}"
        if stage.arms.bounds is not None and clipped in known:
            low, high = stage.arms.bounds[:, 0]
            equations[clipped] = Expr("clip", (variable(str(stage.intent)), constant(low), constant(high)))
            if stage.intent in finite:
                finite.add(clipped)
    return Scope(System(equations, system.declared), probe, known, finite)


def _shared_sites(inversion: NoiseInversion) -> list[str] | None:
    """The draws that several observed values read, if each draw that any reads is the one unknown of some equation."""
    readers = Counter(site for sites in inversion.sites_read.values() for site in sites)
    for observation in inversion.observations:
        is_simple = not isinstance(observation.equation, ContinuousEquation) or observation.equation.monotone
        if observation.sites and (len(observation.sites) > 1 or not is_simple):
            return None
    if set(readers) != {site for observation in inversion.observations for site in observation.sites}:
        return None
    return [site for site in readers if readers[site] > 1]


class _ParticleNoise:
    """The noise of one step, for `particles` rows of each link. It keeps what it hands out."""

    def __init__(self, source: AddressedNoise, particles: int) -> None:
        self.source = source
        self.particles = particles
        self.rows = source.address.shape[1] * particles
        self.drawn: dict[str, Array] = {}

    def __call__(self, site: str, law: Law, shape: tuple[int, ...]) -> Array:
        if site not in self.drawn:
            self.drawn[site] = self.source(site, law, (self.particles, *shape)).reshape(self.rows, *shape)
        return self.drawn[site]

    def uniform(self, name: str) -> Array:
        return self.source(f"{name}@choice", "uniform", (self.particles,)).ravel()


class _Weighed(NamedTuple):
    """Resampled particles, and the links that had too few.

    `causes` holds, for each link, None or why a variable could not be solved for its noise.
    """

    values: dict[str, Array]
    draws: _ParticleNoise
    drawn: Resampled
    failed: Array
    causes: Array
    probabilities: LogProbabilities


class _Passed(NamedTuple):
    """What a filter keeps of one link of some lanes, to follow a particle back through it."""

    links: Links
    lanes: Array
    draws: _ParticleNoise
    parents: Array


class _ScenarioSampler:
    """Fills in a scenario. An attempt returns the lanes in which too few particles counted, and an error."""

    def __init__(
        self, model: IntervenedModel, history: History, address: Array, seed: int, thorough: bool = False
    ) -> None:
        self.model = model
        self.history = history
        self.address = address
        self.seed = seed
        self.thorough = thorough
        self.noise: dict[str, Array] = {}
        self.start: dict[str, Array] = {}
        self.errors: list[ImpossibleError] = []
        self._shape = len(history), int(history.lengths.max()) + 1

    def settle(
        self,
        attempt: Callable[[Array, int], tuple[Array, WouldaError | None]],
        lanes: Array,
        counts: Sequence[int],
        steps: int,
    ) -> None:
        """Attempt the lanes in batches, and those that fail with the next count of particles."""
        size = max(min(_BATCH_ROWS, _KEPT_ROWS // steps) // counts[0], 1)
        for first in range(0, len(lanes), size):
            failed, error = attempt(lanes[first : first + size], counts[0])
            if len(failed) and len(counts) > 1:
                self.settle(attempt, failed, counts[1:], steps)
            elif self.thorough and isinstance(error, ImpossibleError):
                self.errors.append(error)
            elif error:
                raise error

    def alone(self, kind: Links, rows: Array, particles: int) -> tuple[Array, WouldaError | None]:
        """Attempt some links whose state is known."""
        links = kind.take(rows)
        found = self.weigh(links, particles, {})
        chosen = self._choose(links, found.drawn.weights[MODEL_WEIGHT])
        self._keep(links, found.draws, found.drawn.parents[np.arange(len(rows)), chosen])
        failed = found.failed
        return rows[failed], self._error(links.episode[failed], links.t[failed], found.causes[failed])

    def filtered(self, kinds: Sequence[Links], episodes: Array, particles: int) -> tuple[Array, WouldaError | None]:
        """Attempt some episodes: filter forwards, and then follow one particle of each back."""
        lineage = Lineage(len(episodes), particles)
        has_failed = np.zeros(len(episodes), bool)
        failed_at = np.zeros(len(episodes), int)
        causes = np.full(len(episodes), None)
        passed: list[_Passed] = []
        for step in _in_order(kinds, episodes):
            links = step.take(np.flatnonzero(~has_failed[np.searchsorted(episodes, step.episode)]))
            lanes = np.searchsorted(episodes, links.episode)
            if not len(lanes):
                continue
            found = self.advance(links, lineage, lanes)
            failed = found.failed
            causes[lanes] = found.causes
            if not self.thorough:
                degenerate = ~failed & (lineage.ancestors(lanes) < MIN_EFFECTIVE)
                failed = failed | degenerate
                causes[lanes[degenerate]] = _DEGENERATE
            has_failed[lanes[failed]] = True
            failed_at[lanes[failed]] = max(links.t[0], 0)
            passed.append(_Passed(links, lanes, found.draws, found.drawn.parents))
            if links.t[0] < 0:
                first = {name: values.copy() for name, values in lineage.state.items()}
        start, *steps = passed
        chosen = self._choose(start.links, lineage.weights[MODEL_WEIGHT])
        for links, lanes, draws, parents in reversed(steps):
            rows = parents[np.arange(len(lanes)), chosen[lanes]]
            self._keep(links, draws, rows)
            chosen[lanes] = rows % particles
        for name, values in first.items():
            drawn = values[np.arange(len(episodes)), chosen]
            self.start[name] = written(self.start.get(name), len(self.history), episodes, drawn)
        return episodes[has_failed], self._error(episodes[has_failed], failed_at[has_failed], causes[has_failed])

    def advance(self, links: Links, lineage: Lineage, lanes: Array) -> _Weighed:
        """Move some lanes through one link."""
        state, weights = lineage.got(lanes)
        found = self.weigh(links, lineage.particles, state, weights)
        lineage.descend(lanes, found.drawn, self._handed_on(links, found))
        return found

    def weigh(self, links: Links, particles: int, state: Mapping[str, Array], weights: Array | None = None) -> _Weighed:
        """Solve and resample the particles of some links. Those of a filter come with their `state` and `weights`."""
        weighting = _weighting_of(self.model, links)
        draws = _ParticleNoise(self._source(links), particles)
        values = {**state, **{name: np.repeat(column, particles, axis=0) for name, column in links.known.items()}}
        ratio = weighting.proposal.apply(values, draws) if particles > 1 else np.ones(draws.rows)
        parts = [_weigh_list(weighting.inversion.scope.system, name, values, draws) for name in weighting.lists]
        singles = weighting.inversion.weigh(values, draws, particles)
        parts.append(singles)
        log_weight = functools.reduce(np.add, [part.log_weight for part in parts])
        count = len(links.t)
        if particles > 1:
            offsets = draws.source("@parent", "uniform", (1,))
            drawn = resampled(log_weight.reshape(count, -1), ratio.reshape(count, -1), weights, offsets)
            failed = drawn.effective < MIN_EFFECTIVE
            for groups in weighting.proposal.missed({} if self.thorough else singles.least_noise, particles).values():
                failed |= groups
        else:
            drawn = Resampled(
                parents=np.arange(count)[:, None],
                weights=np.ones((1, count, 1)),
                log_mean=log_weight,
                effective=np.ones(count),
            )
            failed = ~np.isfinite(log_weight)
            for site in weighting.shared or ():
                failed |= ~singles.pinned.get(site, np.zeros(count, bool))
        causes = np.full(count, None)
        log_mean = drawn.log_mean.copy()
        for name, cause, which in reversed([each for part in parts for each in part.unsolved]):
            causes[which] = (
                f"{name.partition('@')[0]} cannot be solved for its noise: {cause}. Add noise to that equation, log "
                "more of its causes, or give the problem a posterior of its own."
            )
            failed[which] = True
            log_mean[which] = np.nan
        log_probability = log_mean + math.log(WIDTH) * sum(part.densities for part in parts)
        probabilities = LogProbabilities(log_probability, drawn.effective / particles, np.full(count, particles))
        return _Weighed(values, draws, drawn, failed, causes, probabilities)

    def _error(self, episodes: Array, steps: Array, causes: Array) -> WouldaError | None:
        """Why these episodes failed at these steps, if any did."""
        if not len(episodes):
            return None
        at = causes.astype(bool).argmax()
        if not causes[at]:
            return self.history.impossible(episodes, steps[0], _UNLIKELY)
        episode = self.history.names[episodes].tolist()[at]
        return WouldaError(f"At step {steps[at]} of episode {episode!r}, {causes[at]}")

    def _handed_on(self, links: Links, found: _Weighed) -> dict[str, Array]:
        system = _weighting_of(self.model, links).inversion.scope.system
        carried = self.model.scm.carried if links.go_on else ()
        values = found.values
        evaluator = Evaluator(found.values, found.draws.rows, found.draws, lenient=True)
        for name in system.ancestors(map(following, carried)):
            if name not in values:
                values[name] = evaluator.result(system.equations[name], system.declared.get(name))
        return {name: values[following(name)] for name in carried}

    def _source(self, links: Links) -> AddressedNoise:
        return AddressedNoise(self.seed, "posterior", links.address(self.address))

    def _choose(self, links: Links, weights: Array) -> Array:
        """One particle of each link, by its weight."""
        totals = weights.cumsum(axis=1)
        uniform = self._source(links)("@chosen", "uniform", (1,))
        return np.asarray((totals[:, :-1] <= uniform * totals[:, -1:]).sum(axis=1))

    def _keep(self, links: Links, draws: _ParticleNoise, rows: Array) -> None:
        """Write the noise of one particle for each link. What an earlier attempt wrote there no longer holds."""
        for site in self.noise.keys() - draws.drawn.keys():
            self.noise[site][links.episode, links.t] = np.nan
        for site, drawn in draws.drawn.items():
            if site not in self.noise:
                self.noise[site] = np.full((*self._shape, *drawn.shape[1:]), np.nan)
            self.noise[site][links.episode, links.t] = drawn[rows]


def _in_order(kinds: Sequence[Links], episodes: Array) -> Iterator[Links]:
    """The links of some episodes, step by step. The episodes of each are in order."""
    parts = []
    for links in kinds:
        low, high = np.searchsorted(links.episode, [episodes[0], episodes[-1] + 1])
        rows = low + np.flatnonzero(np.isin(links.episode[low:high], episodes))
        rows = rows[np.argsort(links.t[rows], kind="stable")]
        by_step = np.split(rows, np.flatnonzero(np.diff(links.t[rows])) + 1)
        parts += [links.take(part) for part in by_step if len(part)]
    yield from sorted(parts, key=lambda links: links.t[0])


def _weigh_list(system: System, name: str, values: dict[str, Array], draws: _ParticleNoise) -> LikelihoodWeights:
    """Solve an array that is one draw, as if each item were a row of its own."""
    draw = system.equations[name]
    seen = values[name]
    if draw.op not in ("normal", "uniform", "bernoulli", *FAMILIES) or not set(draw.names) <= set(values):
        raise WouldaError(
            f"Replay cannot solve the array {name} for its noise. Make it one draw whose parameters were observed, or "
            "give the problem a posterior of its own."
        )
    evaluator = Evaluator(values, draws.rows, draws)
    law: Law = FAMILIES[draw.op].noise if draw.op in FAMILIES else "normal" if draw.op == "normal" else "uniform"
    given = (np.moveaxis(evaluator.result(arg), 0, -1) for arg in draw.args)  # The batch goes last, to broadcast.
    items = np.moveaxis(seen, 0, -1)
    rows = {str(place): np.broadcast_to(each, items.shape).ravel() for place, each in enumerate(given)}
    single = copy.copy(draws)
    prior = draws(draw.value.name, law, seen.shape[1:])
    single.rows = items.size
    single.drawn = {_SITE: np.moveaxis(prior, 0, -1).ravel()}
    found = _item_inversion(draw.op, len(draw.args)).weigh({**rows, _ITEM: items.ravel()}, single, draws.particles)
    draws.drawn[draw.value.name] = np.moveaxis(single.drawn[_SITE].reshape(items.shape), -1, 0)
    links = draws.rows // draws.particles
    unsolved = [Unsolved(name, cause, which.reshape(-1, links).sum(axis=0) > 0) for _, cause, which in found.unsolved]
    log_weight = found.log_weight.reshape(-1, draws.rows)
    densities = found.densities.reshape(-1, links)
    return LikelihoodWeights(log_weight.sum(axis=0), densities.sum(axis=0), unsolved=unsolved)


@functools.cache
def _item_inversion(op: str, parameters: int) -> NoiseInversion:
    """For one draw, whose parameters are the inputs "0", "1" and so on."""
    probe = {str(place): np.full(PROBE_ROWS, 1.0 if op in FAMILIES else float(place)) for place in range(parameters)}
    system = System({_ITEM: Expr(op, tuple(map(variable, probe)), Site(_SITE))}, {})
    return NoiseInversion(Scope(system, probe, [_ITEM], [_ITEM] if op in ("bernoulli", *COUNTS) else []), [_ITEM])
