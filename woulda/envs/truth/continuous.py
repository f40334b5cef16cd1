"""The truth of a bandit that is continuous, or too large for tables: mean rewards from the equations, and a search."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from woulda.arrays import Array
from woulda.envs.observations import index_of
from woulda.envs.played import ARM, PHASE
from woulda.envs.problem import Problem
from woulda.envs.rollout import decide
from woulda.envs.simulator import Simulator, simulate
from woulda.envs.truth.averaging import Averager
from woulda.envs.truth.base import Optimum, Recommend, Truth
from woulda.envs.truth.means import mean_system
from woulda.scm_core.finite.network import MEAN
from woulda.scm_core.system import System

MAX_EVALUATIONS = 2_000_000  # of the reward, to find the best action in one situation
_ROWS, _BLOCK_ROWS = 100_000, 4096  # of situations, over which values are averaged, and how many at once
_BUDGET = 10_000_000  # evaluations of the reward, for the optima
_STEP_BUDGET = 20_000  # evaluations, for the regret of one step
_NUMBERS = 50  # A larger model counts as one evaluation for each so many of its numbers.
_JUDGED = 256  # situations, for simple regret
_STARTS, _ROUNDS, _PROPOSALS = 6, 24, 16  # of the search for a continuous action


def continuous_truth(problem: Problem) -> Truth:
    """Estimates, or upper bounds where what the agent sees is a noisy sign of a hidden cause of the reward."""
    played = problem.played
    blind = _Oracle(problem, problem.roles.observe)
    aware = _Oracle(problem, [*problem.roles.observe, played.intent]) if played.intent else blind
    aware = blind if aware.given == blind.given else aware
    record = tuple(dict.fromkeys([*blind.given, *aware.given]))
    work = max(blind.work, aware.work)
    if work > MAX_EVALUATIONS:
        return Truth(Optimum(note=f"Finding one best action takes over {MAX_EVALUATIONS:,} evaluations of the reward."))

    rows = int(np.clip(_BUDGET // work, _JUDGED, _ROWS))
    best, (natural, uniform) = {oracle: np.empty(rows) for oracle in (blind, aware)}, np.empty((2, _ROWS))
    for start in range(0, _ROWS, _BLOCK_ROWS):
        runs = np.arange(start, min(start + _BLOCK_ROWS, _ROWS))
        block, judged = _situations(problem, runs, runs % played.phases * played.period, record), runs[runs < rows]
        for oracle in best if len(judged) else ():
            seen = {name: block.peek(name)[: len(judged)] for name in record}
            best[oracle][judged] = oracle.best(seen, len(judged), precise=True)
        natural[runs] = block.step(block.natural).reward
        block.restart(True, skip=-1)
        uniform[runs] = block.step(decide(block, "uniform")[0]).reward
    errors = [math.hypot(values.std() / math.sqrt(rows), oracle.error) for oracle, values in best.items()]
    stderr = max(*errors, float(natural.std()) / math.sqrt(len(natural)))

    affordable = work <= _STEP_BUDGET
    hidden = list(dict.fromkeys([*blind.hidden, *aware.hidden]))
    notes = [
        "Simulated, since observations or actions are continuous, or too many for tables.",
        *["The best action comes from a search, which can miss a narrow peak."] * (not len(problem.arms)),
        *[f"The best policy also sees {', '.join(hidden)}, which agents cannot."] * bool(hidden),
        *["The regret of each step would take too long, so there is only simple regret."] * (not affordable),
    ]
    kind = "upper bound" if hidden else "estimate"
    optima = float(natural.mean()), float(best[blind].mean()), float(best[aware].mean())
    optimum = Optimum(*optima, kind=kind, stderr=stderr, note=" ".join(notes))
    regret, judge = partial(_regret, blind, aware) if affordable else None, partial(_judge, problem, aware, record)
    return Truth(optimum, float(uniform.mean()), record=record, regret=regret, judge=judge)


def _regret(blind: "_Oracle", aware: "_Oracle", values: Mapping[str, Array], actions: Array) -> tuple[Array, Array]:
    top, chosen = aware.best_and_chosen(values, actions)
    edge = np.zeros(len(actions)) if aware is blind else top - blind.best(values, len(actions))
    return np.maximum(top - chosen, 0), edge


def _judge(
    problem: Problem, aware: "_Oracle", record: tuple[str, ...], recommend: Recommend, runs: int, steps: int
) -> dict[str, Array]:
    count = _JUDGED if problem.roles.observe or problem.played.intent else 1
    test = _situations(problem, np.arange(count), steps - 1, record)
    values, zeros = {name: test.peek(name) for name in record}, np.zeros(runs, np.int32)
    pairs = zip(test.obs[:, None], test.natural[:, None], strict=True)
    actions = np.stack([recommend(obs.repeat(runs, 0), intent.repeat(runs, 0), zeros) for obs, intent in pairs])
    precise = count == 1
    gaps = aware.best(values, count, precise)[:, None] - aware.means(values, actions, precise)
    return {"simple_regret": np.ascontiguousarray(np.maximum(gaps, 0).T).mean(axis=1)}


def _situations(problem: Problem, runs: Array, episode: Array | int, record: tuple[str, ...]) -> Simulator:
    return simulate(problem, runs, 0, stream="truth", episode=episode, feedback=False, record=record)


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
            if set(expr.names) <= set(seen) and not expr.sites:
                seen.append(name)
        rest = {name: expr for name, expr in whole.equations.items() if name not in evident or name == reward}
        if rest[reward].op == "bernoulli":
            rest[reward] = rest[reward].args[0]
        declared = {name: values for name, values in whole.declared.items() if name != reward}
        system = mean_system(System(rest, declared), reward, {*evident, *seen})
        system = System({name: system.equations[name] for name in system.ancestors([reward + MEAN])}, declared)
        self.given = tuple(sorted(set(system.inputs) - {ARM}))
        self._averager = Averager(system, reward + MEAN, played.probe)
        self.hidden = [name for name in self.given if name not in seen]

        listed = played.network.values
        few = math.prod(len(listed.get(name, range(10**6))) for name in self.given) <= 16
        self.listed = {name: listed[name] for name in self.given} if few else None
        noisy = any(expr.sites for expr in system.equations.values())
        self.draws, self.precise_draws = (1, 1) if not noisy else (512, 32_768) if few else (128, 128)
        tried = len(self.arms) or _STARTS * _ROUNDS * _PROPOSALS
        numbers = sum(played.probe[name][0].size for name in system.equations if name in played.probe)
        self.work = 1 if few else tried * self.draws * max(1, numbers // _NUMBERS)  # to find one best action
        self.error = 0.0  # of a precise mean at a best action
        self._known: dict[tuple[int, bool], float] = {}
        self._actions: dict[int, Array] = {}

    def best(self, values: Mapping[str, Array], rows: int, precise: bool = False) -> Array:
        """The highest mean reward in each row. Where situations are few, each is worked out once."""
        if self.listed is None and self.draws == 1 and len(self.arms):
            return np.asarray(self._of_every_arm(values, rows).max(axis=1))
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

    def best_and_chosen(self, values: Mapping[str, Array], actions: Array) -> tuple[Array, Array]:
        """`best`, and the mean reward of each row's action."""
        rows = len(actions)
        if self.listed is None and len(self.arms):
            means = self._of_every_arm(values, rows)
            return means.max(axis=1), means[np.arange(rows), actions]
        if self.given or self.draws == 1:
            return self.best(values, rows), self.means(values, actions[:, None])[:, 0]
        keys = np.ascontiguousarray(actions).reshape(rows, -1).view(f"V{actions[:1].nbytes}").ravel()
        _, first, place = np.unique(keys, return_index=True, return_inverse=True)  # A trial repeats its action.
        return self.best(values, rows), self.means(values, actions[first, None])[place, 0]

    def means(self, values: Mapping[str, Array], actions: Array, precise: bool = False) -> Array:
        """The mean reward of `actions[row, option]`, each in its row's situation."""
        return self._averager.means(values, actions, self.precise_draws if precise else self.draws)

    def _of_every_arm(self, values: Mapping[str, Array], rows: int) -> Array:
        return self.means(values, np.broadcast_to(np.arange(len(self.arms)), (rows, len(self.arms))))

    def _worth(self, values: Mapping[str, Array], actions: Array, precise: bool) -> Array:
        if precise:
            spread = self._averager.means(values, actions[:1, None], self.precise_draws, spread=True)[0, 0]
            self.error = max(self.error, float(spread) / math.sqrt(self.precise_draws))
        return self.means(values, actions[:, None], precise)[:, 0]

    def _argmax(self, values: Mapping[str, Array], rows: int) -> Array:
        """Try every finite arm; or climb from several starts by steps of all sizes, the same for every row."""
        if self.arms.bounds is None:
            return np.asarray(self._of_every_arm(values, rows).argmax(axis=1))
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
