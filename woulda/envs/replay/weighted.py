"""The posterior of a problem that tables do not cover: its equations are inverted, step by step.

Where the state is observed, the steps are independent, and where inversion fixes all the noise that one's evidence
reads, its result is exact. Other noise is drawn by weighting particles, and hidden state by a particle filter (Gordon,
Salmond and Smith, 1993), with more particles if too few of them count.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from woulda.arrays import Array
from woulda.envs.played import following
from woulda.envs.problem import Problem
from woulda.envs.replay.evidence import FLAG, Links, links_of
from woulda.envs.replay.history import History
from woulda.envs.simulator import Scenario
from woulda.errors import WouldaError
from woulda.scm_core.graphs.walks import reach
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import Expr, Site, constant, previous, variable
from woulda.scm_core.noise import AddressedNoise, Law
from woulda.scm_core.queries.peeling import Peeling
from woulda.scm_core.queries.posterior import invert
from woulda.scm_core.system import System

PARTICLES = (256, 1024, 4096, 32_768, 262_144)
MIN_EFFECTIVE = 16
_BATCH_ROWS = 2**15  # particles in one step, which then fit the processor's cache
_KEPT_ROWS = 2**22  # particles in all steps of a batch
_UNLIKELY = "it is too unlikely to sample, or an equation cannot be solved for a draw of its own"


def posterior(problem: Problem, history: History, address: Array, seed: int) -> Scenario:
    """One draw of each episode's start and noise. `address` holds each episode's run and number."""
    filling, carried = _Filling(problem, history, address, seed), problem.scm.carried
    starts, *kinds = (_as_values(problem, links) for links in links_of(problem, history, address))
    if all(name in starts.known for name in carried):
        for links in kinds:
            exact = _plan(problem, links).shared is not None
            filling.settle(partial(filling.alone, links), np.arange(len(links.t)), (1,) * exact + PARTICLES, 1)
        return Scenario(filling.noise, {name: starts.known[name] for name in carried})
    steps = int(history.lengths.max()) + 2
    counts = [count for count in PARTICLES if count * steps <= 4 * _KEPT_ROWS] or PARTICLES[:1]
    filling.settle(partial(filling.filtered, [starts, *kinds]), np.arange(len(history)), counts, steps)
    return Scenario(filling.noise, filling.start)


def _as_values(problem: Problem, links: Links) -> Links:
    """The evidence as the equations give it: V for what is handed on, and the intent as its variable's value."""
    known, arms, intent = dict(links.known), problem.arms, problem.played.intent
    for name in problem.scm.carried:
        if following(name) in known:
            known.setdefault(name, known.pop(following(name)))
    if intent and intent in known:
        if arms.bounds is not None and np.isin(known[intent], arms.bounds).any():
            raise WouldaError("A natural action lies on its bound, so its equation cannot be solved. Widen the bounds.")
        known[intent] = arms.values[arms.targets[0]][known[intent]] if arms.bounds is None else known[intent][:, 0]
    return links._replace(known=known)


class _Plan(NamedTuple):
    """How to weigh one kind of link. If each draw that its evidence reads has an equation to solve it, then `shared`
    lists those that other equations read too.
    """

    peeling: Peeling
    lists: list[str]
    shared: list[str] | None


def _plan(problem: Problem, links: Links) -> _Plan:
    played, known, start = problem.played, links.known, bool(links.t[0] < 0)
    key = ("inversion", start, frozenset(known))
    if key not in problem.derived:
        system, flag = (played.start, "require") if start else (played.system, problem.roles.terminal)
        truth = Expr("!=", (variable(flag), constant(0))) if flag and flag in system.equations else constant(1)
        system = System({**system.equations, FLAG: truth}, system.declared)
        equations, finite = system.equations, {*(played.start_network if start else played.network).values, FLAG}
        lists = [name for name in known if name in equations and known[name].ndim > 1]
        evidence = [name for name in equations if name in known and name not in lists]
        peeling, readers = Peeling(system, {*known, *system.inputs}, evidence, finite), Counter[str]()
        for name in evidence:
            read = reach([name], lambda each: (p for p in equations[each].names if p in equations and p not in known))
            readers.update({site for each in read for site in equations[each].sites})
        solved = {site for *_, sites in peeling.solved for site in sites}
        exact = len(readers) == len(peeling.solved) and solved == set(readers)
        problem.derived[key] = _Plan(peeling, lists, [site for site in readers if readers[site] > 1] if exact else None)
    plan: _Plan = problem.derived[key]
    return plan


class _Draws:
    """The noise of one step, for `particles` rows of each link. It keeps what it hands out."""

    def __init__(self, source: AddressedNoise, particles: int) -> None:
        self.source, self.particles, self.rows = source, particles, source.address.shape[1] * particles
        self.drawn: dict[str, Array] = {}
        self.priors: dict[str, Array] = {}

    def __call__(self, site: str, law: Law, shape: tuple[int, ...]) -> Array:
        if site not in self.drawn:
            prior = self.source(site, law, (self.particles, *shape)).reshape(self.rows, *shape)
            self.drawn[site] = self.priors[site] = prior
        return self.drawn[site]


class _Weighed(NamedTuple):
    """Resampled particles: the row that each came from, as `[link, particle]`, and the links that had too few."""

    values: dict[str, Array]
    draws: _Draws
    parents: Array
    failed: Array


class _Filling:
    """A scenario, as it is filled in. An attempt returns the lanes in which too few particles counted, and an error."""

    def __init__(self, problem: Problem, history: History, address: Array, seed: int) -> None:
        self.problem, self.history, self.address, self.seed = problem, history, address, seed
        self.noise: dict[str, Array] = {}
        self.start: dict[str, Array] = {}
        self._shape = len(history), int(history.lengths.max()) + 1

    def settle(
        self,
        attempt: Callable[[Array, int], tuple[Array, WouldaError]],
        lanes: Array,
        counts: Sequence[int],
        steps: int,
    ) -> None:
        """Attempt the lanes in batches, and those that fail with the next count of particles."""
        size = max(min(_BATCH_ROWS, _KEPT_ROWS // steps) // counts[0], 1)
        for first in range(0, len(lanes), size):
            failed, error = attempt(lanes[first : first + size], counts[0])
            if len(failed) and len(counts) == 1:
                raise error
            if len(failed):
                self.settle(attempt, failed, counts[1:], steps)

    def alone(self, kind: Links, rows: Array, particles: int) -> tuple[Array, WouldaError]:
        """Attempt some links whose state is known."""
        links = kind.take(rows)
        found = self._weigh(links, particles, {})
        self._keep(links, found.draws, found.parents[np.arange(len(rows)), self._any(links, particles)])
        worst, cause = found.failed.argmax(), _UNLIKELY * (_plan(self.problem, links).shared is None)
        return rows[found.failed], self.history.impossible(links.episode[worst], links.t[worst], cause)

    def filtered(self, kinds: Sequence[Links], episodes: Array, particles: int) -> tuple[Array, WouldaError]:
        """Attempt some episodes: filter forwards, and then follow one particle of each back."""
        state: dict[str, Array] = {}  # `[lane, particle]`
        failed, kept = np.full(len(episodes), -1), []
        for links in _in_order(kinds, episodes):
            lanes = np.searchsorted(episodes, links.episode)
            got = {previous(name): values[lanes].reshape(-1, *values.shape[2:]) for name, values in state.items()}
            found = self._weigh(links, particles, got)
            failed[lanes[found.failed & (failed[lanes] < 0)]] = max(links.t[0], 0)
            for name, values in self._handed_on(links, found).items():
                state[name] = _written(state.get(name), len(episodes), lanes, values[found.parents])
            kept.append((links, lanes, found.draws, found.parents))
            if links.t[0] < 0:
                first = {name: values.copy() for name, values in state.items()}
        chosen = self._any(kept[0][0], particles)
        for links, lanes, draws, parents in reversed(kept[1:]):
            rows = parents[np.arange(len(lanes)), chosen[lanes]]
            self._keep(links, draws, rows)
            chosen[lanes] = rows % particles
        for name, values in first.items():
            drawn = values[np.arange(len(episodes)), chosen]
            self.start[name] = _written(self.start.get(name), len(self.history), episodes, drawn)
        worst = (failed >= 0).argmax()
        return episodes[failed >= 0], self.history.impossible(episodes[worst], failed[worst], _UNLIKELY)

    def _weigh(self, links: Links, particles: int, state: Mapping[str, Array]) -> _Weighed:
        plan, draws = _plan(self.problem, links), _Draws(self._source(links), particles)
        values = {**state, **{name: np.repeat(column, particles, axis=0) for name, column in links.known.items()}}
        of_lists = sum(_invert_list(plan.peeling.system, name, values, draws) for name in plan.lists)
        log_weight, densities = plan.peeling.weigh(values, draws)
        if particles > 1:
            return _Weighed(values, draws, *_resampled(log_weight + of_lists, densities, draws))
        failed = ~np.isfinite(log_weight + of_lists)
        for site in draws.priors.keys() & (plan.shared or ()):  # Left unsolved, such a draw must be weighed.
            failed |= (draws.drawn[site] == draws.priors[site]).reshape(len(failed), -1).all(axis=1)
        return _Weighed(values, draws, np.arange(len(failed))[:, None], failed)

    def _handed_on(self, links: Links, found: _Weighed) -> dict[str, Array]:
        system, carried = _plan(self.problem, links).peeling.system, self.problem.scm.carried if links.go_on else ()
        values, evaluator = found.values, Evaluator(found.values, found.draws.rows, found.draws, lenient=True)
        for name in system.ancestors(map(following, carried)):
            if name not in values:
                values[name] = evaluator.result(system.equations[name], system.declared.get(name))
        return {name: values[following(name)] for name in carried}

    def _source(self, links: Links) -> AddressedNoise:
        return AddressedNoise(self.seed, "posterior", links.address(self.address))

    def _any(self, links: Links, particles: int) -> Array:
        return (self._source(links)("@chosen", "uniform", ()) * particles).astype(int)

    def _keep(self, links: Links, draws: _Draws, rows: Array) -> None:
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
        parts += [links.take(part) for part in np.split(rows, np.flatnonzero(np.diff(links.t[rows])) + 1) if len(part)]
    yield from sorted(parts, key=lambda links: links.t[0])


def _written(column: Array | None, rows: int, at: Array, values: Array) -> Array:
    """A column with these values written in, widened from whole numbers if they need it."""
    column = np.zeros((rows, *values.shape[1:]), values.dtype) if column is None else column
    column = column.astype(np.result_type(column, values), copy=False)
    column[at] = values
    return column


def _invert_list(system: System, name: str, values: dict[str, Array], draws: _Draws) -> Array:
    """Solve an array that is one draw, item by item. Returns each row's log weight."""
    draw, seen = system.equations[name], values[name]
    if draw.op not in ("normal", "uniform", "bernoulli") or not set(draw.names) <= set(values):
        raise WouldaError(
            f"Replay cannot solve the array {name} for its noise. Make it one draw whose parameters were observed, or "
            "give the problem a posterior of its own."
        )
    evaluator, law = Evaluator(values, draws.rows, draws), "normal" if draw.op == "normal" else "uniform"
    given = (np.moveaxis(evaluator.result(arg), 0, -1) for arg in draw.args)  # The batch goes last, to broadcast.
    items = np.moveaxis(seen, 0, -1)
    parameters = {str(place): np.broadcast_to(each, items.shape).ravel() for place, each in enumerate(given)}
    prior = np.moveaxis(draws(draw.value.name, law, seen.shape[1:]), 0, -1).ravel()  # type: ignore[arg-type]
    single = Expr(draw.op, tuple(map(variable, parameters)), Site(draw.value.name))
    found = invert(single, items.ravel(), parameters, lambda site, law, shape: prior)
    draws.drawn[draw.value.name] = np.moveaxis(found.noise[draw.value.name].reshape(items.shape), -1, 0)
    return np.asarray(found.log_weight.reshape(-1, draws.rows).sum(axis=0))


def _resampled(log_weight: Array, densities: Array, draws: _Draws) -> tuple[Array, Array]:
    """Systematic resampling: each new particle's parent, and the links in which too few particles count.

    A density counts only beside its like.
    """
    particles = draws.particles
    log_weight = log_weight.reshape(-1, particles)
    densities = np.where(np.isfinite(log_weight), densities.reshape(-1, particles), densities.max())
    log_weight = np.where(densities > densities.min(axis=1, keepdims=True), -np.inf, log_weight)
    top = log_weight.max(axis=1, keepdims=True)
    alive = np.isfinite(top)
    weights = np.exp(np.where(alive, log_weight - np.where(alive, top, 0), 0))
    totals = weights.cumsum(axis=1)
    reached = (totals / totals[:, -1:] * particles + draws.source("@parent", "uniform", (1,))).astype(int)
    children = np.diff(np.minimum(reached, particles), axis=1, prepend=0)
    effective = alive[:, 0] * totals[:, -1] ** 2 / (weights**2).sum(axis=1)
    return np.repeat(np.arange(draws.rows), children.ravel()).reshape(-1, particles), effective < MIN_EFFECTIVE
