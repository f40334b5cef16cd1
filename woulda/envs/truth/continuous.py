"""The truth of a bandit whose observations or actions are continuous: mean rewards from the equations, and a search."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist

import numpy as np

from woulda.arrays import Array
from woulda.envs.observations import index_of
from woulda.envs.played import ARM, PHASE
from woulda.envs.problem import Problem
from woulda.envs.rollout import rollout
from woulda.envs.simulator import Simulator, simulate
from woulda.envs.truth.base import Optimum, Recommend, Truth
from woulda.envs.truth.means import mean_system
from woulda.scm_core.language.expression import DISTRIBUTIONS
from woulda.scm_core.noise import Law
from woulda.scm_core.system import System

_ROWS = 100_000  # of situations, over which values are averaged
_BUDGET = 10_000_000  # evaluations of the reward, for the optima
_STEP_BUDGET = 20_000  # evaluations, for the regret of one step
_JUDGED = 256  # situations, for simple regret
_CHUNK = 32_768  # evaluations at once
_STARTS, _ROUNDS, _PROPOSALS = 6, 24, 16  # of the search for a continuous action


def continuous_truth(problem: Problem) -> Truth:
    """Estimates, or upper bounds where what the agent sees is a noisy sign of a hidden cause of the reward."""
    played = problem.played
    blind = _Oracle(problem, problem.roles.observe)
    aware = _Oracle(problem, [*problem.roles.observe, played.intent]) if played.intent else blind
    aware = blind if aware.given == blind.given else aware
    record = tuple(dict.fromkeys([*blind.given, *aware.given]))

    rows = int(np.clip(_BUDGET // max(blind.work, aware.work), _JUDGED, _ROWS))
    sample = _situations(problem, rows, np.arange(rows) % played.phases * played.period, record)
    seen = {name: sample.peek(name) for name in record}
    best = {oracle: oracle.best(seen, rows, precise=True) for oracle in {blind, aware}}
    natural, uniform = (_rewards(problem, policy) for policy in ("natural", "uniform"))
    errors = [math.hypot(values.std() / math.sqrt(rows), oracle.error) for oracle, values in best.items()]
    stderr = max(*errors, float(natural.std()) / math.sqrt(len(natural)))

    def regret(values: Mapping[str, Array], actions: Array) -> tuple[Array, Array]:
        top = aware.best(values, len(actions))
        edge = np.zeros(len(actions)) if aware is blind else top - blind.best(values, len(actions))
        return np.maximum(top - aware.means(values, actions[:, None])[:, 0], 0), edge

    def judge(recommend: Recommend, runs: int, steps: int) -> dict[str, Array]:
        count = _JUDGED if problem.roles.observe or played.intent else 1
        test = _situations(problem, count, steps - 1, record)
        values, zeros = {name: test.peek(name) for name in record}, np.zeros(runs, np.int32)
        pairs = zip(test.obs[:, None], test.natural[:, None], strict=True)
        actions = np.stack([recommend(obs.repeat(runs, 0), intent.repeat(runs, 0), zeros) for obs, intent in pairs])
        precise = count == 1
        gaps = aware.best(values, count, precise)[:, None] - aware.means(values, actions, precise)
        return {"simple_regret": np.ascontiguousarray(np.maximum(gaps, 0).T).mean(axis=1)}

    affordable = max(blind.work, aware.work) <= _STEP_BUDGET
    hidden = list(dict.fromkeys([*blind.hidden, *aware.hidden]))
    notes = [
        "Simulated, since observations or actions are continuous.",
        *["The best action comes from a search, which can miss a narrow peak."] * (not len(problem.arms)),
        *[f"The best policy also sees {', '.join(hidden)}, which agents cannot."] * bool(hidden),
        *["The regret of each step would take too long, so there is only simple regret."] * (not affordable),
    ]
    kind = "upper bound" if hidden else "estimate"
    optima = float(natural.mean()), float(best[blind].mean()), float(best[aware].mean())
    optimum = Optimum(*optima, kind=kind, stderr=stderr, note=" ".join(notes))
    return Truth(optimum, float(uniform.mean()), record=record, regret=regret if affordable else None, judge=judge)


def _situations(problem: Problem, rows: int, episode: Array | int, record: tuple[str, ...]) -> Simulator:
    return simulate(problem, range(rows), 0, stream="truth", episode=episode, feedback=False, record=record)


def _rewards(problem: Problem, policy: str) -> Array:
    episode = np.arange(_ROWS) % problem.played.phases * problem.played.period
    return np.asarray(
        rollout(problem, policy, range(_ROWS), 0, stream="truth", episode=episode, feedback=False).steps.reward
    )


class _Oracle:
    """E[reward | `given`, do(action)], and its maximum over actions.

    `given` holds those of the `seen` variables that the reward reads, and the `hidden` causes that it shares with any
    of them. All other noise is then independent of what is seen, so it is averaged out: exactly where it only adds to
    the reward, and otherwise over one fixed Latin hypercube, the same for every action.
    """

    def __init__(self, problem: Problem, seen: Sequence[str]) -> None:
        played, reward = problem.played, problem.roles.reward
        self.arms, whole, seen = problem.arms, played.system, [*seen, ARM, PHASE]
        evident = set(whole.ancestors(seen))
        for name in whole.ancestors(seen):  # What is a function of the seen, or a constant, is as good as seen.
            expr = whole.equations[name]
            if set(expr.names) <= set(seen) and not any(part.op in DISTRIBUTIONS for part in expr.walk()):
                seen.append(name)
        rest = {name: expr for name, expr in whole.equations.items() if name not in evident or name == reward}
        if rest[reward].op == "bernoulli":
            rest[reward] = rest[reward].args[0]
        declared = {name: values for name, values in whole.declared.items() if name != reward}
        system, self.mean = mean_system(System(rest, declared), reward, {*evident, *seen}), f"{reward}@mean"
        self.system = System({name: system.equations[name] for name in system.ancestors([self.mean])}, declared)
        self.given = tuple(sorted(set(self.system.inputs) - {ARM}))
        self.hidden = [name for name in self.given if name not in seen]

        listed = played.network.values
        few = math.prod(len(listed.get(name, range(10**6))) for name in self.given) <= 16
        self.listed = {name: listed[name] for name in self.given} if few else None
        noisy = any(part.op in DISTRIBUTIONS for expr in self.system.equations.values() for part in expr.walk())
        self.draws, self.precise_draws = (1, 1) if not noisy else (512, 32_768) if few else (128, 128)
        tried = len(self.arms) or _STARTS * _ROUNDS * _PROPOSALS
        self.work = 1 if few else tried * self.draws  # to find the best action in one situation
        self.error = 0.0  # of a precise mean at a best action
        self._known: dict[tuple[int, bool], float] = {}
        self._actions: dict[int, Array] = {}
        self._noise: dict[tuple[str, int], Array] = {}

    def best(self, values: Mapping[str, Array], rows: int, precise: bool = False) -> Array:
        """The highest mean reward in each row. Where situations are few, each is worked out once."""
        if self.listed is None:
            return self._worth(values, self._argmax(values, rows), precise)
        kinds, first, place = np.unique(index_of(self.listed, values, rows), return_index=True, return_inverse=True)
        for kind, row in zip(kinds.tolist(), first.tolist(), strict=True):
            if (kind, precise) not in self._known:
                one = {name: values[name][row : row + 1] for name in self.given}
                if kind not in self._actions:
                    self._actions[kind] = self._argmax(one, 1)
                self._known[kind, precise] = float(self._worth(one, self._actions[kind], precise)[0])
        return np.asarray(np.array([self._known[kind, precise] for kind in kinds.tolist()])[place])

    def means(self, values: Mapping[str, Array], actions: Array, precise: bool = False) -> Array:
        """The mean reward of `actions[row, option]`, each in its row's situation."""
        (rows, options), draws = actions.shape[:2], self.precise_draws if precise else self.draws
        flat, row = actions.reshape(rows * options, *actions.shape[2:]), np.repeat(np.arange(rows), options)
        size = max(1, _CHUNK // draws)
        parts = (slice(start, start + size) for start in range(0, len(flat), size))
        means = [self._outcomes(values, row[part], flat[part], draws).mean(axis=1) for part in parts]
        return np.concatenate(means).reshape(rows, options)

    def _worth(self, values: Mapping[str, Array], actions: Array, precise: bool) -> Array:
        if precise:
            spread = self._outcomes(values, np.zeros(1, int), actions[:1], self.precise_draws).std()
            self.error = max(self.error, float(spread) / math.sqrt(self.precise_draws))
        return self.means(values, actions[:, None], precise)[:, 0]

    def _outcomes(self, values: Mapping[str, Array], row: Array, actions: Array, draws: int) -> Array:
        def noise(site: str, law: Law, shape: tuple[int, ...]) -> Array:
            if (site, draws) not in self._noise:
                self._noise[site, draws] = _hypercube(site, law, draws, shape)
            return np.tile(self._noise[site, draws], (len(row), *[1] * len(shape)))

        batch = {name: values[name][row].repeat(draws, axis=0) for name in self.given}
        batch[ARM] = actions.repeat(draws, axis=0)
        self.system.run(batch, len(row) * draws, noise)
        return batch[self.mean].reshape(len(row), draws).astype(float)

    def _argmax(self, values: Mapping[str, Array], rows: int) -> Array:
        """Try every finite arm; or climb from several starts by steps of all sizes, the same for every row."""
        if self.arms.bounds is None:
            every = np.broadcast_to(np.arange(len(self.arms)), (rows, len(self.arms)))
            return np.asarray(self.means(values, every).argmax(axis=1))
        (low, high), rng = self.arms.bounds, np.random.default_rng(0)
        at = np.tile(rng.uniform(low, high, (_STARTS, len(low))), (rows, 1))
        top, each = np.full(len(at), -np.inf), np.arange(len(at))
        for longest in np.geomspace(1, 0.003, _ROUNDS):
            shape = _STARTS, _PROPOSALS, len(low)
            length = np.where(np.arange(_PROPOSALS) % 2, longest, 0.7)[:, None] * (high - low)
            moves = rng.normal(size=shape) * length * (rng.random(shape) < max(0.4, 1 / len(low)))
            tried = (at[:, None] + np.tile(moves, (rows, 1, 1))).clip(low, high)
            means = self.means(values, tried.reshape(rows, -1, len(low))).reshape(len(at), -1)
            pick = means.argmax(axis=1)
            better = means[each, pick] > top
            at[better], top[better] = tried[each, pick][better], means[each, pick][better]
        return np.asarray(at.reshape(rows, _STARTS, -1)[np.arange(rows), top.reshape(rows, -1).argmax(axis=1)])


def _hypercube(site: str, law: Law, draws: int, shape: tuple[int, ...]) -> Array:
    """Evenly spread quantiles of a law, in an order of the site's own for each element."""
    levels = (np.arange(draws) + 0.5) / draws
    if law == "normal":
        levels = np.array([NormalDist().inv_cdf(level) for level in levels.tolist()])
    elif law == "gumbel":
        levels = -np.log(-np.log(levels))
    tiled = np.broadcast_to(levels.reshape(draws, *[1] * len(shape)), (draws, *shape))
    return np.random.default_rng(list(site.encode())).permuted(tiled, axis=0)
