"""The posterior of a problem that tables do not cover: its equations are inverted, step by step.

Where that fixes all the noise that the evidence reads, the result is exact. Where other noise or hidden state is left,
it is one path of a particle filter (Gordon, Salmond and Smith, 1993), with more particles if too few of them count.
"""

from collections.abc import Collection, Mapping

import numpy as np

from woulda.arrays import Array
from woulda.envs.played import ARM, PHASE, following
from woulda.envs.problem import Problem
from woulda.envs.replay.history import CUT_OFF, UNKNOWN, History
from woulda.envs.simulator import Scenario
from woulda.errors import WouldaError
from woulda.scm_core.language.evaluator import Evaluator
from woulda.scm_core.language.expression import DISTRIBUTIONS, Expr, Site, constant, current, previous, variable
from woulda.scm_core.noise import AddressedNoise, Law
from woulda.scm_core.queries.peeling import Peeling
from woulda.scm_core.queries.posterior import invert
from woulda.scm_core.system import System

PARTICLES = (256, 8192, 262_144)
MIN_EFFECTIVE = 16
_BATCH_ROWS = 2**21  # episodes times particles times steps
_ENDED = "@ended"


class _Draws:
    """The noise of one step, for `particles` rows of each episode. It keeps what it hands out."""

    def __init__(self, source: AddressedNoise, particles: int) -> None:
        self.source, self.particles, self.rows = source, particles, source.address.shape[1] * particles
        self.drawn: dict[str, Array] = {}

    def __call__(self, site: str, law: Law, shape: tuple[int, ...]) -> Array:
        if site not in self.drawn:
            self.drawn[site] = self.source(site, law, (self.particles, *shape)).reshape(self.rows, *shape)
        return self.drawn[site]


def posterior(problem: Problem, history: History, address: Array, seed: int) -> Scenario:
    """One draw of each episode's start and noise. `address` holds each episode's run and number."""
    start: dict[str, Array] = {}
    noise: dict[str, Array] = {}
    shape = len(history), int(history.lengths.max()) + 1

    def fill(episodes: Array, particles: int, *more: int) -> None:
        batches = min(len(episodes), 1 + len(episodes) * particles * shape[1] // _BATCH_ROWS)
        for lanes in np.array_split(episodes, batches):
            run = _Filter(problem, history.take(lanes), address[:, lanes], seed, particles)
            for name, values in run.trace(noise, lanes, shape).items():
                column = start.get(name, np.zeros((len(history), *values.shape[1:]), values.dtype))
                start[name] = column.astype(np.result_type(column, values), copy=False)
                start[name][lanes] = values
            failed = np.flatnonzero(run.failed >= 0)
            if len(failed) and not more:
                cause = "it is too unlikely to sample, or an equation cannot be solved for a draw of its own"
                raise history.impossible(lanes[failed[0]], run.failed[failed[0]], cause if particles > 1 else "")
            if len(failed):
                fill(lanes[failed], *more)

    affordable = [count for count in PARTICLES if count * shape[1] <= 8 * _BATCH_ROWS] or PARTICLES[:1]
    fill(np.arange(len(history)), *([1] if _is_exact(problem, history) else affordable))
    return Scenario(noise, start)


def _is_exact(problem: Problem, history: History) -> bool:
    """Whether every step's evidence reads only observed state, and as many draws as it has equations to solve."""
    if not len(history.action) or any(previous(name) not in history.seen for name in problem.scm.carried):
        return False
    carried = problem.scm.carried if history.last or problem.horizon == 1 else ()
    seen = [*history.seen, *carried]
    asked = [*seen, *filter(None, [problem.roles.terminal, history.shows_intent and problem.played.intent])]
    plan, equations = _plan(problem, False, tuple(seen)), problem.played.system.equations
    lists = {name for name in seen if problem.played.probe[name].ndim > 1}
    reached, sites = set(asked), set()
    for name in reversed(equations):
        if name in reached and name not in lists:
            reached.update(equations[name].names)
            sites |= {part.value.name for part in equations[name].walk() if part.op in DISTRIBUTIONS}
    return len(sites) == len(plan.solved) and sites == {site for *_, own in plan.solved for site in own}


def _system(problem: Problem, start: bool) -> System:
    """One step, or the start, with a variable that says whether `terminal`, or `require`, is other than 0."""
    system, flag = (problem.played.start, "require") if start else (problem.played.system, problem.roles.terminal)
    truth = Expr("!=", (variable(flag), constant(0))) if flag and flag in system.equations else constant(int(start))
    return System({**system.equations, _ENDED: truth}, system.declared)


def _plan(problem: Problem, start: bool, known: tuple[str, ...]) -> Peeling:
    key = ("inversion", start, frozenset(known))
    if key not in problem.derived:
        network = problem.played.start_network if start else problem.played.network
        system = _system(problem, start)
        lists = {name for name, example in problem.played.probe.items() if example.ndim > 1}
        evidence = [name for name in system.equations if name in known and name not in lists]
        problem.derived[key] = Peeling(system, {*known, *system.inputs}, evidence, {*network.values, _ENDED})
    plan: Peeling = problem.derived[key]
    return plan


class _Filter:
    """Particles for some episodes. `failed` is the first step at which too few of an episode's counted, or -1."""

    def __init__(self, problem: Problem, history: History, address: Array, seed: int, particles: int) -> None:
        self.problem, self.history, self.address, self.seed, self.particles = problem, history, address, seed, particles
        self.failed = np.full(len(history), -1)
        self._state: dict[str, Array] = {}  # `[episode, particle]`
        self._kept: list[tuple[int, Array, Array, dict[str, Array]]] = []
        self._systems = {start: _system(problem, start) for start in (False, True)}
        if problem.scm.carried:
            self._begin()
        self._first = {name: values.copy() for name, values in self._state.items()}
        fresh = any(name == current(name) != "t" for name in history.last)
        for t in range(history.lengths.max() + fresh):
            going = np.flatnonzero((history.lengths > t) & (self.failed < 0))
            kinds = self._kinds(going, t)
            for kind in np.unique(kinds):
                self._step(going[kinds == kind], t)
            beyond = np.flatnonzero((history.lengths == t) & (history.ending == CUT_OFF) & fresh)
            if len(beyond):
                seen = {name: values[beyond] for name, values in history.last.items()}
                self._advance(beyond, t, self._clocks(beyond, t) | seen, ())

    def trace(self, noise: dict[str, Array], lanes: Array, shape: tuple[int, int]) -> dict[str, Array]:
        """Follow one particle of each episode back, writing its draws into `noise`. Returns its start."""
        chosen = np.zeros(len(lanes), int)
        for t, episodes, parents, drawn in reversed(self._kept):
            chosen[episodes] = parents[np.arange(len(episodes)), chosen[episodes]]
            for site, draws in drawn.items():
                if site not in noise:
                    noise[site] = np.full((*shape, *draws.shape[1:]), np.nan)
                noise[site][lanes[episodes], t] = draws[np.arange(len(episodes)) * self.particles + chosen[episodes]]
        return {name: values[np.arange(len(lanes)), chosen] for name, values in self._first.items()}

    def _begin(self) -> None:
        episodes, carried = np.arange(len(self.history)), self.problem.scm.carried
        known = self._handed_on(episodes, -1)
        if len(known) == len(carried):
            self._state = {name: np.repeat(values[:, None], self.particles, axis=1) for name, values in known.items()}
        else:
            self._advance(episodes, -1, known | {_ENDED: np.ones(len(episodes), int)}, carried)
            self._kept.clear()

    def _kinds(self, episodes: Array, t: int) -> Array:
        """Steps of one kind have the same variables known."""
        history = self.history
        ending = np.where(history.lengths[episodes] > t + 1, 2, history.ending[episodes])
        return np.asarray(2 * ending + history.natural[history.starts[episodes] + t])

    def _step(self, episodes: Array, t: int) -> None:
        history, problem = self.history, self.problem
        rows, last = history.starts[episodes] + t, history.lengths[episodes[0]] == t + 1
        known = self._clocks(episodes, t) | {name: values[rows] for name, values in history.seen.items()}
        known = self._handed_on(episodes, t) | known | {ARM: history.action[rows]}
        intents = history.action if history.natural[rows[0]] else history.intent
        if problem.played.intent and intents is not None:
            known[problem.played.intent] = self._intended(intents[rows])
        ending = history.ending[episodes] * last
        if problem.roles.terminal and ending[0] != UNKNOWN and t + 1 != problem.horizon:
            known[_ENDED] = ending
        self._advance(episodes, t, known, problem.scm.carried)

    def _intended(self, actions: Array) -> Array:
        arms = self.problem.arms
        if arms.bounds is None:
            return np.asarray(arms.values[arms.targets[0]][actions])
        if np.isin(actions, arms.bounds).any():
            raise WouldaError("A natural action lies on its bound, so its equation cannot be solved. Widen the bounds.")
        return actions[:, 0]

    def _clocks(self, episodes: Array, t: int) -> dict[str, Array]:
        problem = self.problem
        clock = np.full(len(episodes), min(t, (problem.horizon or problem.time_limit or t + 1) - 1))
        phase = self.address[1, episodes] // problem.played.period % problem.played.phases
        return {PHASE: phase} | ({} if "t" in problem.played.system.equations else {"t": clock})

    def _handed_on(self, episodes: Array, t: int) -> dict[str, Array]:
        """Each V that the observation after step t shows as `prev(V)`."""
        history = self.history
        last = history.lengths[episodes[0]] == t + 1
        source, rows = (history.last, episodes) if last else (history.seen, history.starts[episodes] + t + 1)
        return {name: source[previous(name)][rows] for name in self.problem.scm.carried if previous(name) in source}

    def _advance(self, episodes: Array, t: int, known: Mapping[str, Array], carried: Collection[str]) -> None:
        """Weigh the particles by one step's evidence, resample them, and move their state on."""
        count, particles, system = len(episodes), self.particles, self._systems[t < 0]
        address = np.stack([*self.address[:2, episodes], np.full(count, t, np.int32)])
        source = AddressedNoise(self.seed, "posterior", address)
        draws = _Draws(source, particles)
        values = {previous(name): state[episodes].reshape(-1, *state.shape[2:]) for name, state in self._state.items()}
        values |= {name: np.repeat(column, particles, axis=0) for name, column in known.items()}
        lists = [name for name in known if name in system.equations and known[name].ndim > 1]
        log_weight = sum(_invert_list(system, name, values, draws) for name in lists)
        rest, densities = _plan(self.problem, t < 0, tuple(known)).weigh(values, draws)
        log_weight = rest + log_weight
        evaluator = Evaluator(values, count * particles, draws, lenient=True)
        for name in system.ancestors(map(following, carried)):
            if name not in values:
                values[name] = evaluator.result(system.equations[name], system.declared.get(name))
        parents, effective = _resampled(log_weight.reshape(count, -1), densities.reshape(count, -1), source)
        self.failed[episodes[(effective < min(MIN_EFFECTIVE, particles)) & (self.failed[episodes] < 0)]] = max(t, 0)
        self._kept.append((t, episodes, parents, draws.drawn))
        for name in carried:
            moved = values[following(name)][parents + particles * np.arange(count)[:, None]]
            state = self._state.get(name, moved)
            self._state[name] = state.astype(np.result_type(state, moved), copy=False)
            self._state[name][episodes] = moved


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


def _resampled(log_weight: Array, densities: Array, noise: AddressedNoise) -> tuple[Array, Array]:
    """Each new particle's parent, and each episode's effective sample size. A density counts only beside its like."""
    count, particles = log_weight.shape
    densities = np.where(np.isfinite(log_weight), densities, densities.max())
    log_weight = np.where(densities > densities.min(axis=1, keepdims=True), -np.inf, log_weight)
    top = log_weight.max(axis=1, keepdims=True)
    alive = np.isfinite(top)
    weights = np.where(alive, np.exp(log_weight - np.where(alive, top, 0)), 1)
    totals, offsets = weights.cumsum(axis=1), np.arange(count)[:, None]
    found = np.searchsorted(
        (totals / totals[:, -1:] + offsets).ravel(), noise("@parent", "uniform", (particles,)) + offsets
    )
    return (found - particles * offsets).clip(0, particles - 1), alive[:, 0] * totals[:, -1] ** 2 / (weights**2).sum(
        axis=1
    )
