"""The truth of a bandit that is continuous, or too large for tables: mean rewards from the equations, and a search."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS, MAX_OPERATIONS
from woulda.envs.arms import Arms
from woulda.envs.intervened import ARM, PHASE, IntervenedModel
from woulda.envs.observations import index_of
from woulda.envs.policies import Uniform
from woulda.envs.simulator import Options, Simulator
from woulda.envs.simulator.compiled import CompiledSimulator
from woulda.envs.truth.averaging import Averager
from woulda.envs.truth.base import BestActions, Optimum, Recommend, Regret, Truth, cross_fit, near_best
from woulda.envs.truth.means import mean_system, thresholds_as_bernoullis
from woulda.errors import WouldaError
from woulda.scm_core.finite.network import MEAN
from woulda.scm_core.noise import AddressedNoise, Noise
from woulda.scm_core.system import System

_EVALUATION_OPERATIONS = 4  # that one evaluation of the reward counts as
_SCORED_STEPS = 10_000  # for which the cost of regret is counted
_OPTIMA_EVALUATIONS = 10_000_000  # of the reward, that are aimed at for the optima
_SEARCH_EVALUATIONS = 4_000_000  # the same, for a best action that is found only once
_STEP_EVALUATIONS = 40_000  # the same, for the regret of one step
_ROWS = 100_000  # of situations, over which values are averaged
_BLOCK_ROWS = 4096  # of those, at once
_NUMBERS = 50  # A larger model counts as one evaluation for each so many of its numbers.
_LEAST_ROWS = 256  # of situations, for the optima
_JUDGED = 1024  # situations, for simple regret
_PROBED_ARMS = 64  # all of which are valued to find what is at stake in a situation
_FEW = 16  # situations, for the best action in each to be found once
_LEAST_DRAWS = 64  # of the noise, in each of the two samples that compare actions
_AMPLE_DRAWS = 8192
_PILOT_ROWS = 2**15
_STARTS = 6  # of the search for a continuous action
_STARTS_OF_A_SETTING = 3  # of the finite targets beside it, where each is searched by itself
_SETTINGS = 32  # the most for which that is done in every situation, and whose starts climb to the end
_SLACK = 0.01  # of the best action's lead over random ones, by which a search may fall short of a peak that it found
_ROUNDS = 24  # from each start
_GRID_POINTS = 400  # of a continuous observation, at which the best arm is found
_PROPOSALS = 16  # in each round


def continuous_truth(model: IntervenedModel, effort: float = 1.0) -> Truth:
    """Estimates, or upper bounds where what the agent sees is a noisy sign of a hidden cause of the reward.

    The optima are averaged over the share `effort` of the usual number of situations.
    """
    blind = _Oracle(model, model.roles.observe)
    aware = _Oracle(model, [*model.roles.observe, model.intent]) if model.intent else blind
    if aware.given == blind.given:
        aware = blind
    record = tuple(dict.fromkeys([*blind.given, *aware.given]))
    work = max(blind.work, aware.work)
    most = MAX_OPERATIONS // _EVALUATION_OPERATIONS // _LEAST_ROWS
    if work > most:
        return Truth.unavailable(f"Finding one best action takes over {most:,} evaluations of the reward.")

    all_rows = int(_ROWS * effort)
    rows = int(np.clip(effort * _OPTIMA_EVALUATIONS // work, _LEAST_ROWS, all_rows))
    best = {oracle: np.empty(rows) for oracle in (blind, aware)}
    errors = {oracle: np.empty(rows) for oracle in best}
    stakes = np.empty(rows)
    natural = np.empty(all_rows)
    uniform = np.empty(all_rows)
    for start in range(0, all_rows, _BLOCK_ROWS):
        runs = np.arange(start, min(start + _BLOCK_ROWS, all_rows))
        block, values = _situations(model, runs, record)
        actions = np.stack([block.natural, block.ask(Uniform()).actions], axis=1)
        natural[runs], uniform[runs] = aware.rough_means(values, actions, block.noise).T
        if start < rows:
            runs = runs[runs < rows]
            block, values = _situations(model, runs, record)
            if 0 < len(model.arms) <= _PROBED_ARMS:
                actions = np.tile(np.arange(len(model.arms)), (len(runs), 1))
            for oracle in best:
                valued = oracle.value(values, actions[: len(runs)], block.noise)
                best[oracle][runs] = valued.best
                errors[oracle][runs] = valued.error
                if oracle is aware:
                    stakes[runs] = np.abs(valued.gaps).max(axis=1)
    stderrs = [_stderr(best[oracle]) + float(errors[oracle].mean()) for oracle in best]

    aware.slack = _SLACK * abs(float(best[aware].mean() - uniform.mean()))

    hidden = list(dict.fromkeys([*blind.hidden, *aware.hidden]))
    is_local = blind.is_local or aware.is_local
    notes = ["Simulated, since observations or actions are continuous, or too many for tables."]
    if is_local:
        notes.append("The targets have too many settings to try each, so a better action may exist.")
    elif not len(model.arms):
        notes.append("The best action comes from a search, which can miss a narrow peak.")
    if hidden:
        notes.append(f"The best policy also sees {', '.join(hidden)}, which agents cannot.")
    optimum = Optimum(
        observational=float(natural.mean()),
        interventional=float(best[blind].mean()),
        counterfactual=float(best[aware].mean()),
        kind="local optimum" if is_local else "upper bound" if hidden else "estimate",
        stderr=max(*stderrs, _stderr(natural)),
        note=" ".join(notes),
    )
    truth = Truth(optimum, float(uniform.mean()), record=record, judge=partial(_judge, model, aware, record, stakes))
    truth = replace(truth, best_actions=partial(_best_actions, model, blind, aware))
    most = MAX_OPERATIONS // _EVALUATION_OPERATIONS // _SCORED_STEPS
    if work > most:
        return replace(truth, no_regret=f"That of one step takes over {most:,} evaluations of the reward.")
    error = 0.0 if aware is blind else float(errors[blind].mean())
    return replace(truth, regret=partial(_regret, blind, aware), value_of_intent_error=error)


class BestSample(NamedTuple):
    """Sampled situations, with some of their `values`, and the mean reward of each `[situation, candidate]`.

    The `candidates` are the arms, or continuous actions among which is the best in each situation.
    """

    values: dict[str, Array]
    candidates: Array
    means: Array


def best_sample(model: IntervenedModel, names: Sequence[str]) -> BestSample | None:
    """For a bandit's policies that are blind to intent, unless the best of them is unknown."""
    oracle = _Oracle(model, model.roles.observe)
    if oracle.hidden or oracle.is_local or oracle.work * _LEAST_ROWS * _EVALUATION_OPERATIONS > MAX_OPERATIONS:
        return None
    rows = int(np.clip(_OPTIMA_EVALUATIONS // oracle.work, _LEAST_ROWS, _BLOCK_ROWS))
    simulator, values = _situations(model, np.arange(rows), tuple(dict.fromkeys([*oracle.given, *names])))
    return BestSample({name: values[name] for name in names}, *oracle.candidates(values, rows, simulator.noise))


def _best_actions(model: IntervenedModel, blind: "_Oracle", aware: "_Oracle", sees_intent: bool) -> list[BestActions]:
    best = (aware if sees_intent else blind).best_actions(model)
    return [best] if best else []


def _stderr(values: Array) -> float:
    return float(values.std()) / math.sqrt(len(values))


def _regret(blind: "_Oracle", aware: "_Oracle", values: Mapping[str, Array], actions: Array, noise: Noise) -> Regret:
    valued = aware.value(values, actions[:, None], noise)
    no_options = actions[:, None][:, :0]
    blind_best = valued.best if aware is blind else blind.value(values, no_options, noise).best
    return Regret(valued.gaps[:, 0], valued.best - blind_best, None if aware.exact else valued.error)


def _judge(
    model: IntervenedModel,
    aware: "_Oracle",
    record: tuple[str, ...],
    stakes: Array,
    recommend: Recommend,
    runs: int,
    steps: int,
) -> dict[str, Array]:
    """Simple regret in some of the situations behind the optima, in the phase of the last step.

    Half are picked by their `stakes`, the most that an action loses there, so that a rare but costly one is met. All
    runs are judged in the same ones and on the same noise, so their error does not average out.
    """
    sees = bool(model.roles.observe or model.intent)
    pool = np.arange((steps - 1) // model.period % model.phases, max(len(stakes), model.phases), model.phases)
    pool = pool[np.argsort(stakes[pool % len(stakes)], kind="stable")]  # so that even steps meet every size
    stakes = stakes[pool % len(stakes)]
    count = min(_JUDGED, len(pool))
    probabilities = np.full(len(pool), 1 / len(pool))
    if sees and count < len(pool) and stakes.any():
        probabilities = (probabilities + stakes / stakes.sum()) / 2
    picked = np.searchsorted(np.cumsum(probabilities), (np.arange(count) + 0.5) / count)
    weights = 1 / (len(pool) * probabilities[picked])

    test, values = _situations(model, pool[picked], record)
    questions = count if sees else 1
    zeros = np.zeros(runs, np.int32)
    pairs = zip(test.obs[:questions, None], test.natural[:questions, None], strict=True)
    actions = np.stack([recommend(obs.repeat(runs, 0), intent.repeat(runs, 0), zeros) for obs, intent in pairs])
    noise = AddressedNoise(0, "judge", np.tile(np.arange(count, dtype=np.int32), (3, 1)))
    valued = aware.value(values, actions.repeat(count // questions, axis=0), noise, precise=True)
    gaps = np.ascontiguousarray(valued.gaps.T)
    weighted = gaps * weights
    variance = weighted.var(axis=1) / count
    if sees:  # The pool is a sample too, and a mistake may lie where no situation was picked.
        variance += (weighted * gaps).mean(axis=1) / len(pool) + (stakes.mean() / count) ** 2
    error = np.sqrt(variance) + (valued.error * weights).mean()
    return {"simple_regret": weighted.mean(axis=1), "simple_regret_error": error}


def _situations(model: IntervenedModel, runs: Array, record: tuple[str, ...]) -> tuple[Simulator, dict[str, Array]]:
    """A simulator before its action, in each phase by turns, and the values that it records."""
    episodes = runs % model.phases * model.period
    simulator = CompiledSimulator(model, runs, 0, Options("truth", episodes, feedback=False, record=record))
    return simulator, {name: simulator.peek(name) for name in record}


class _Valued(NamedTuple):
    """For each row, the `best` mean reward, the `error` of that which does not average out, and its actions' `gaps`."""

    best: Array
    error: Array
    gaps: Array


class _Oracle:
    """E[reward | `given`, do(action)], and its maximum over actions.

    `given` holds those of the `seen` variables that the reward reads, and the `hidden` causes that it shares with any
    of them. All other noise is then independent of what is seen, so it is averaged out: exactly where it only adds to
    the reward, meets a threshold or has few outcomes, and otherwise over two samples, for `cross_fit`.

    The maximum `is_local` if the search cannot start from every setting of the targets. An action that beats it by no
    more than the `slack` is taken to be as good.
    """

    def __init__(self, model: IntervenedModel, seen: Sequence[str]) -> None:
        reward = model.roles.reward
        self.arms = model.arms
        whole = model.system
        seen = [*seen, ARM, PHASE]
        evident = set(whole.ancestors(seen))
        for name in whole.ancestors(seen):  # What is a function of the seen, or a constant, is as good as seen.
            expr = whole.equations[name]
            if set(expr.names) <= set(seen) and not expr.sites:
                seen.append(name)
        rest = {name: whole.equations[name] for name in whole.ancestors([reward]) if name not in evident - {reward}}
        declared = {name: values for name, values in whole.declared.items() if name != reward}
        system = thresholds_as_bernoullis(System(rest, declared), [reward], model.probe)
        system = mean_system(system, reward, {*evident, *seen}, model.probe)
        system = System({name: system.equations[name] for name in system.ancestors([reward + MEAN])}, declared)
        self.given = tuple(sorted(set(system.inputs) - {ARM}))
        self.hidden = [name for name in self.given if name not in seen]
        self._averager = Averager(system, reward + MEAN, model.probe)
        self.exact = self._averager.exact
        self._halves = 1 if self.exact else 2  # independent samples of the noise

        listed = model.network.values
        few = all(name in listed for name in self.given) and math.prod(len(listed[n]) for n in self.given) <= _FEW
        self._listed = {name: listed[name] for name in self.given} if few else None
        self._favourites: dict[int, Array] = {}  # by situation, where they are few
        self._errors: dict[int, float] = {}
        numbers = sum(model.probe[name][0].size for name in system.equations if name in model.probe)
        cost = self._averager.combinations * max(1, numbers // _NUMBERS) * self._halves  # of one draw
        wanted = 1 if self.exact else self._draws_wanted(model)
        most = _SETTINGS
        if few:
            each = math.prod(len(listed[name]) for name in self.given) * cost * wanted * _EVALUATION_OPERATIONS
            most = max(most, min(MAX_OPERATIONS // each // (2 * _PROPOSALS), MAX_OBJECTS) // _STARTS_OF_A_SETTING)
        self._held = _held_targets(self.arms, switches=few)
        self._settings = _settings(self.arms, self._held, most)
        if not len(self._settings):
            self._held = _held_targets(self.arms, switches=False)
            self._settings = _settings(self.arms, self._held, most)
        self.is_local = bool(self._held) and not len(self._settings)
        self.slack = math.inf
        tried = len(self.arms) or sum(self._climbers()) * _PROPOSALS
        self._rough_draws = max(1, wanted // _LEAST_DRAWS)
        if self.exact:
            self._search_draws = self._draws = 1
        elif few:  # A step only values actions, which takes fewer draws than choosing among them.
            self._search_draws = min(max(wanted, _SEARCH_EVALUATIONS // tried // cost), 32 * _AMPLE_DRAWS)
            self._draws = wanted // 8
        else:
            affordable = max(_LEAST_DRAWS // self._averager.combinations, _STEP_EVALUATIONS // tried // cost)
            self._search_draws = self._draws = min(wanted, affordable)
        self.work = cost * self._draws * (2 if few else tried)  # to value the best action in one situation

    def rough_means(self, values: Mapping[str, Array], actions: Array, noise: Noise) -> Array:
        """Unbiased means of `actions[row, option]`, to be averaged over many rows."""
        return self._averager.means(values, actions, self._rough_draws, _sample(noise, 0))

    def value(self, values: Mapping[str, Array], actions: Array, noise: Noise, precise: bool = False) -> _Valued:
        """The best action and `actions[row, option]`, valued on the same noise."""
        rows = len(actions)
        draws = max(self._draws, _LEAST_DRAWS) if precise and not self.exact else self._draws
        samples = [_sample(noise, half) for half in range(self._halves)]
        if self._listed is None and len(self.arms):
            means = [self._of_every_arm(values, rows, draws, sample) for sample in samples]
            best, error = cross_fit(means[0], means[-1])
            return _Valued(best, error, best[:, None] - np.take_along_axis((means[0] + means[-1]) / 2, actions, axis=1))
        if self._listed is None:
            favourites = np.stack([self._argmax(values, rows, sample) for sample in samples], axis=1)
        else:
            favourites, error = self._found_once(values, index_of(self._listed, values, rows))
        both = np.concatenate([favourites, actions], axis=1)
        means = [self._averager.means(values, both, draws, sample) for sample in samples]
        best = (means[0][:, len(samples) - 1] + means[-1][:, 0]) / 2  # each favourite, on the other's sample
        if self._listed is None:
            _, error = cross_fit(means[0][:, : len(samples)], means[-1][:, : len(samples)])
        gaps = best[:, None] - (means[0] + means[-1])[:, len(samples) :] / 2
        return _Valued(best, error, np.where((gaps < 0) & (gaps > -self.slack), 0, gaps) if self.exact else gaps)

    def candidates(self, values: Mapping[str, Array], rows: int, noise: Noise) -> tuple[Array, Array]:
        """Every arm, or the continuous actions that are best in the first rows, and their means in all rows."""
        sample = _sample(noise, 0)
        if len(self.arms):
            actions = np.arange(len(self.arms))
        else:
            some = {name: each[:_LEAST_ROWS] for name, each in values.items()}
            if self._listed is None:
                actions = self._argmax(some, _LEAST_ROWS, lambda *draw: sample(*draw)[:_LEAST_ROWS])
            else:
                actions = self._found_once(some, index_of(self._listed, some, _LEAST_ROWS))[0][:, 0]
            actions = np.unique(actions, axis=0)
        return actions, self._averager.means(
            values, np.broadcast_to(actions, (rows, *actions.shape)), self._draws, sample
        )

    def best_actions(self, model: IntervenedModel) -> BestActions | None:
        """Those in each situation, if situations are made of observations. A continuous action needs few of them."""
        if not set(model.roles.observe).issuperset(self.given):
            return None
        if self._listed is None:
            return self._best_arms(model) if self.exact and len(self.arms) else None
        kinds = sorted(self._favourites)
        sizes = [len(values) for values in self._listed.values()]
        places = np.unravel_index(kinds, sizes) if sizes else ()
        seen = {name: values[place] for (name, values), place in zip(self._listed.items(), places, strict=True)}
        actions, chosen = np.unique([self._favourites[kind][0] for kind in kinds], axis=0, return_inverse=True)
        return BestActions(seen, actions, chosen.reshape(-1, 1) == np.arange(len(actions)))

    def _best_arms(self, model: IntervenedModel) -> BestActions | None:
        """On a grid, if at most one observation is continuous. Otherwise, in a sample of situations."""
        _, values = _situations(model, np.arange(_BLOCK_ROWS), self.given)
        rows = _BLOCK_ROWS
        axes = {name: np.unique(each) for name, each in values.items() if each.ndim == 1}
        fine = [name for name, axis in axes.items() if len(axis) > _GRID_POINTS and axis.dtype.kind != "U"]
        for name in fine:
            digits = 2 - math.floor(math.log10(np.ptp(axes[name])))
            axes[name] = np.unique(np.quantile(values[name], np.linspace(0, 1, _GRID_POINTS)).round(digits))
        size = math.prod(map(len, axes.values()))
        is_grid = len(axes) == len(values) and len(fine) <= 1 and size <= MAX_OBJECTS
        if is_grid:
            rows = size
            values = dict(zip(axes, map(np.ravel, np.meshgrid(*axes.values(), indexing="ij")), strict=True))
        if rows * self.work > _OPTIMA_EVALUATIONS:
            return None
        try:
            means = self._of_every_arm(values, rows, 1, AddressedNoise(0, "search", np.zeros((3, rows), np.int32)))
        except WouldaError:  # A grid may hold a situation that cannot arise.
            return None
        return BestActions(values if is_grid else {}, np.arange(len(self.arms)), near_best(means))

    def _draws_wanted(self, model: IntervenedModel) -> int:
        """Enough to meet a rare outcome several times. Its probability is about one over the noise's kurtosis."""
        pilot, values = _situations(model, np.arange(_PILOT_ROWS) + _ROWS, self.given)
        actions = pilot.ask(Uniform()).actions[:, None]
        first, second = (self._averager.means(values, actions, 1, _sample(pilot.noise, half)) for half in (0, 1))
        squares = (first - second) ** 2
        kurtosis = np.mean((squares / squares.mean()) ** 2) if squares.any() else math.inf
        return int(np.clip(8 * kurtosis, _LEAST_DRAWS, _AMPLE_DRAWS))

    def _found_once(self, values: Mapping[str, Array], situations: Array) -> tuple[Array, Array]:
        """Each row's favourite action of each of two large samples, and the error of their value."""
        kinds, first, place = np.unique(situations, return_index=True, return_inverse=True)
        for kind, row in zip(kinds.tolist(), first.tolist(), strict=True):
            if kind not in self._favourites:
                one = {name: values[name][row : row + 1] for name in self.given}
                noise = AddressedNoise(0, "search", np.full((3, 1), kind, np.int32))
                samples = [_sample(noise, half) for half in range(self._halves)]
                favourites = np.stack([self._argmax(one, 1, sample) for sample in samples], axis=1)
                means = [self._averager.means(one, favourites, self._search_draws, sample) for sample in samples]
                _, error = cross_fit(means[0], means[-1])
                self._favourites[kind] = favourites[0]
                self._errors[kind] = float(error[0])
        favourites = np.array([self._favourites[kind] for kind in kinds.tolist()])
        errors = np.array([self._errors[kind] for kind in kinds.tolist()])
        return favourites[place], errors[place]

    def _of_every_arm(self, values: Mapping[str, Array], rows: int, draws: int, sample: Noise) -> Array:
        arms = np.broadcast_to(np.arange(len(self.arms)), (rows, len(self.arms)))
        return self._averager.means(values, arms, draws, sample)

    def _climbers(self) -> list[int]:
        """How many starts take part in each round. While they are many, the worse half drops out."""
        starts = len(self._settings) * _STARTS_OF_A_SETTING or _STARTS
        return [max(starts >> done, min(starts, _SETTINGS * _STARTS_OF_A_SETTING)) for done in range(_ROUNDS)]

    def _argmax(self, values: Mapping[str, Array], rows: int, sample: Noise) -> Array:
        """Try every finite arm; or climb from several starts by steps of all sizes, the same for every row.

        Each setting of the held targets has starts of its own. If they are too many, a step redraws some instead.
        """
        if self.arms.bounds is None:
            return np.asarray(self._of_every_arm(values, rows, self._search_draws, sample).argmax(axis=1))
        low, high = self.arms.bounds
        rng = np.random.default_rng(0)
        held = self._held
        climbers = self._climbers()
        first = rng.uniform(low, high, (climbers[0], len(low)))
        if len(self._settings):
            first[:, held] = self._settings.repeat(_STARTS_OF_A_SETTING, axis=0)
        at = np.tile(self.arms.capped(first), (rows, 1))
        top = np.full(len(at), -np.inf)
        for starts, longest in zip(climbers, np.geomspace(1, 0.003, _ROUNDS), strict=True):
            if rows * starts < len(at):
                highest = np.argsort(-top.reshape(rows, -1), kind="stable")[:, :starts]
                kept = highest + np.arange(0, len(at), len(at) // rows)[:, None]
                at, top = at[kept.ravel()], top[kept.ravel()]
            each = np.arange(len(at))
            shape = starts, _PROPOSALS, len(low)
            length = np.where(np.arange(_PROPOSALS) % 2, longest, 0.7)[:, None] * (high - low)
            moves = rng.normal(size=shape) * length * (rng.random(shape) < max(0.4, 1 / len(low)))
            tried = (at[:, None] + np.tile(moves, (rows, 1, 1))).clip(low, high)
            if held:
                some = starts, _PROPOSALS, len(held)
                redrawn = rng.random(some) < (min(0.3, 1.5 / len(held)) if self.is_local else 0)
                drawn = np.tile(rng.uniform(low[held], high[held], some), (rows, 1, 1))
                tried[..., held] = np.where(np.tile(redrawn, (rows, 1, 1)), drawn, at[:, None, held])
            if self.is_local:
                self.arms.capped(tried)
            means = self._averager.means(values, tried.reshape(rows, -1, len(low)), self._search_draws, sample)
            means = means.reshape(len(at), -1)
            pick = means.argmax(axis=1)
            better = means[each, pick] > top
            at[better] = tried[each, pick][better]
            top[better] = means[each, pick][better]
        best = at.reshape(rows, starts, -1)[np.arange(rows), top.reshape(rows, -1).argmax(axis=1)]
        return self.arms.check(best, rows)


def _held_targets(arms: Arms, switches: bool) -> list[int]:
    """The entries that a climb keeps: of finite targets, of any `switches` beside them, and all under a cap."""
    is_all = arms.most or (switches and arms.values)
    return [] if len(arms) else [place for place, name in enumerate(arms.targets) if is_all or name in arms.values]


def _settings(arms: Arms, held: Sequence[int], most: int) -> Array:
    """Every way to fill in the `held` entries, or none if there are over `most`."""
    values = {arms.targets[place]: arms.values.get(arms.targets[place], np.ones(1)) for place in held}
    with contextlib.suppress(WouldaError):  # They are too many to list.
        if values and len(found := Arms.finite(values, True, arms.most)) <= most:
            return np.where(found.table < 0, arms.untouched(1)[0, held], found.table + 1)
    return np.empty((0, len(held)))


def _sample(noise: Noise, half: int) -> Noise:
    """The shifts of one of two independent samples, which the world's own draws do not share."""
    return lambda site, law, shape: noise(f"{site}@sample {half}", law, shape)
