"""How `auto` plays a bandit whose contexts are continuous, or too many for tables. docs/auto.md has the method."""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import BoundKernel, inline_kernel, inplace_kernel, kernel
from woulda._base.limits import MAX_TABLE_NUMBERS
from woulda.agents.auto.contest import single_out
from woulda.agents.auto.domains import paying_alike
from woulda.agents.auto.formulas import INTENT as INTENT_NAME
from woulda.agents.auto.guard import GROWTH
from woulda.agents.auto.index import EARNING, TESTING, index
from woulda.agents.auto.regressions import BENT, IGNORED, INTENT, LEVEL, STRAIGHT, LineFits, refit, residual_products
from woulda.agents.auto.residuals import IgnoredResiduals, Residuals, count_residual
from woulda.agents.auto.structure import Structure
from woulda.agents.base import allowed_arms
from woulda.agents.checked import CheckedAgent
from woulda.agents.continuous.linear import add_row
from woulda.agents.factored.records import Logged
from woulda.agents.protocol import BatchRng, require_numbered, require_room
from woulda.agents.rewards import Scale, measure
from woulda.agents.state import restorable
from woulda.agents.waiting import best_to_play
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.envs.observations import digits_of
from woulda.envs.step import Step
from woulda.scm_core.language.labels import is_text

FEW_SITUATIONS = 32  # that always get tables
_NUMBERS_EACH = 1024  # that a batch works with, for each of its arms times features squared
_EARNING = EARNING / 10  # The contexts vary, so even greedy play explores.


class Regressors(NamedTuple):
    """What is regressed on. A row of *inputs* holds 1, the observation as a vector, and the intent.

    A number is one feature as it is, and a bent one: its distance from the mean so far. A label is one for each value.
    """

    column: Array  # [feature]: of the inputs
    kind: Array
    label: Array  # the input at which it is 1 and not 0, or NaN for a number

    @classmethod
    def of(cls, briefing: Briefing, context: Iterable[str], intents: int) -> "Regressors":
        """Those of some observed variables, and of so many intents."""
        seen = briefing.observations
        listed: list[tuple[int, int, float]] = [(0, LEVEL, 1)]
        for name in context:
            values = seen.values.get(name)
            for column in range(seen.columns[name].start + 1, seen.columns[name].stop + 1):
                if values is None or (len(values) > 2 and not is_text(values)):
                    listed += [(column, STRAIGHT, math.nan), (column, BENT, math.nan)]
                else:
                    labels = _as_numbers(values)
                    listed += [(column, STRAIGHT, label) for label in (labels if len(labels) > 2 else labels[1:])]
        if intents > 1:
            listed += [(seen.width + 1, INTENT, intent) for intent in range(intents)]
        columns, kinds, numbers = zip(*listed, strict=True)
        return cls(np.array(columns), np.array(kinds), np.array(numbers, float))


def _as_numbers(values: Array) -> Array:
    """How a vector holds each value."""
    return np.arange(len(values)) if is_text(values) else values


def _input_names(briefing: Briefing) -> list[str]:
    """What each input is called."""
    shapes = briefing.observations.shapes.items()
    return [
        "1",
        *(name + "".join(f"[{i}]" for i in at) for name, shape in shapes for at in np.ndindex(shape)),
        INTENT_NAME,
    ]


def needs_lines(briefing: Briefing) -> bool:
    """Whether the contexts are continuous, or so many that a run and its logs could not try each arm twice in each.

    Finite contexts keep their tables wherever feedback may let arms share those.
    """
    count = briefing.observations.count
    if not len(briefing.arms) or not count:
        return bool(len(briefing.arms))
    if count <= FEW_SITUATIONS or briefing.arms.optional or briefing.feedback:
        return False
    structure = Structure.of(briefing)
    rounds = briefing.steps + sum(round(part.weight.sum() / briefing.runs) for part in briefing.own_logs)
    pairs = structure.situations * structure.intents * len(structure.menu)
    is_sparse = structure.situations > FEW_SITUATIONS and 2 * pairs > rounds
    return is_sparse and _fits(structure, Regressors.of(briefing, structure.context, structure.intents))


def _features(briefing: Briefing, structure: Structure) -> tuple[Regressors, Array]:
    """The features, and which the graph says to ignore. Those are left out unless there is room to test them."""
    needed = Regressors.of(briefing, structure.context, structure.intents)
    require_room(_products(structure, needed), "arms times features squared", _NUMBERS_EACH, "Observe less")
    every = Regressors.of(briefing, briefing.observations.shapes, briefing.intents)
    features = every if _fits(structure, every) else needed
    return features, ~np.isin(features.column, needed.column)


def _fits(structure: Structure, features: Regressors) -> bool:
    return _products(structure, features) * _NUMBERS_EACH <= MAX_TABLE_NUMBERS


def _products(structure: Structure, features: Regressors) -> int:
    return len(structure.menu) * len(features.kind) ** 2


class _Lines(NamedTuple):
    """All that the kernels work on. Arms are numbered by their place in the menu."""

    features: Regressors
    origin: Array  # [run, feature]: its first input, from which numbers are measured to keep their precision
    inputs: Array  # [run, feature]: the sum of those so far. That of the first feature counts them.
    moments: Array  # [run, source, arm, i, j]: the sums of products of the features and the reward, for j <= i
    centre: Array  # [run, feature]: as of the last fit
    gain: Array  # [run, feature]: 1 over its deviation, or 0 if it had none
    used: Array  # [run, feature]: false for those that it ignores
    level: Array  # [run]: the mean reward then
    fit: LineFits  # to those standardised features, and moved by each round since
    scale: Scale
    tested: Array  # the features by which residuals are counted
    residuals: Array  # [run, arm]: the cells of those
    ignored: Array  # the same two, for the features that the graph says to ignore
    ignored_residuals: Array
    row: Array  # scratch space for one round's features and reward
    whole_row: Array  # for those features with none ignored
    spread: Array  # and for a covariance times them


@restorable(skipped="_played", of_the_run="_left")
class ContextualAgent(CheckedAgent):
    """It plays the index of each arm's line, and fits the lines again as its rounds grow."""

    def __init__(self, briefing: Briefing, rng: BatchRng) -> None:
        require_numbered(briefing)
        super().__init__(briefing)
        structure = Structure.of(briefing)
        features, is_ignored = _features(briefing, structure)
        runs, arms, width = briefing.runs, len(structure.menu), len(features.kind)
        logs = _licensed(briefing, structure)
        self.rng = rng
        self.menu = structure.menu
        self.place = structure.places(len(briefing.arms))
        tested = np.flatnonzero(features.kind == STRAIGHT)
        names = _input_names(briefing)
        self.residuals = Residuals(runs, [(briefing.reward, [names[at] for at in features.column[tested]])] * arms)
        ignored = np.flatnonzero(is_ignored & (features.kind != BENT))
        line = briefing.reward, [names[at] for at in features.column[ignored]]
        self._ignored = IgnoredResiduals(runs, [line] * arms, structure.skipped(briefing))
        self._kinds = features.kind + IGNORED * is_ignored
        self.logs_read = [Logged.of(part) for part in logs]
        self.trusted = np.ones((runs, 1 + len(logs)), bool)
        self.state = state = _Lines(
            features=features,
            origin=np.zeros((runs, width)),
            inputs=np.zeros((runs, width)),
            moments=np.zeros((*self.trusted.shape, arms, width + 1, width + 1)),
            centre=np.zeros((runs, width)),
            gain=np.zeros((runs, width)),
            used=np.tile(~is_ignored, (runs, 1)),
            level=np.zeros(runs),
            fit=LineFits.of(runs, arms, self._kinds),
            scale=Scale.of(briefing, logs),
            tested=tested,
            residuals=self.residuals.cells,
            ignored=ignored,
            ignored_residuals=self._ignored.cells,
            row=np.zeros(width + 1),
            whole_row=np.zeros(width),
            spread=np.zeros(width),
        )
        for source, episodes in enumerate(logs, 1):
            self._add_logs(source, episodes)
        # The kernels' arguments and results stay in place, so that calling them is quick.
        self._inputs = np.ones((runs, briefing.observations.width + 2))
        self._played, self._paid = np.zeros(runs, int), np.zeros(runs)
        self._allowed = np.ones((runs, arms), bool)
        self._means, self._variances, self._scores = np.zeros((3, runs, arms))
        self._left = np.array([float(briefing.steps)])
        self._predict = BoundKernel(_predict, state, self._inputs, self._means, self._variances)
        scored = self._means, self._variances, self._allowed, self._left
        self._score = BoundKernel(_score, state, *scored, briefing.objective == "simple", self._scores)
        self._learn = BoundKernel(_learn, state, self._inputs, self._played, self._paid, np.zeros(runs))
        self._learned = 0
        self._refit()

    def predict(self, obs: Array, intent: Array | None) -> tuple[Array, Array]:
        """The mean reward, as measured, and the variance of that, by `[run, arm]` of the menu."""
        self._fill(self._inputs, obs, intent)
        self._predict()
        return self._means, self._variances

    def act_checked(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        allowed = allowed_arms(self.briefing, obs, mask)
        self._allowed[:] = True if allowed is None else allowed
        self._left[0] = max(self._left[0] - 1, 0)
        self.predict(obs, intent)
        self._score()
        return np.asarray(self.menu[best_to_play(self.briefing, self.rng, self._scores)])

    def recommend_checked(self, obs: Array, intent: Array | None, t: Array, mask: Array | None = None) -> Array:
        """Each run's best mean."""
        means = [self.predict(obs[row], None if intent is None else intent[row])[0].copy() for row in range(len(t))]
        return np.asarray(self.menu[self.rng.best(np.array(means), allowed_arms(self.briefing, obs, mask))])

    def update_checked(self, step: Step) -> None:
        """Add one round to the played arm's line."""
        self._fill(self._inputs, step.obs, step.intent)
        self._played[:] = self.place[step.action]
        self._paid[:] = step.reward
        self._learn()
        self._learned += 1
        if self._learned >= self._due:
            self._refit()

    def conclude(self) -> Mapping[str, Array]:
        return (
            self._ignored.found
            | self.residuals.found
            | {
                f"The {kind} contradict its own steps, so it dropped them.": ~trusted
                for kind, trusted in zip(self.logs_read, self.trusted.T[1:], strict=True)
            }
        )

    def begin_run(self) -> None:
        self._left[0] = max(self.briefing.steps - self._learned, 0)

    def _fill(self, inputs: Array, obs: Array, intent: Array | None) -> None:
        seen = self.briefing.observations
        if seen.count:
            for column, (name, digit) in enumerate(digits_of(seen, obs).items(), 1):
                inputs[:, column] = _as_numbers(seen.values[name])[digit]
        else:
            inputs[:, 1:-1] = obs
        inputs[:, -1] = -1 if intent is None else intent

    def _add_logs(self, source: int, episodes: Episodes) -> None:
        """A natural action is its own intent. An experiment's is unknown, so none of those features is 1."""
        steps = episodes.steps
        inputs = np.ones((episodes.rows, self.briefing.observations.width + 2))
        self._fill(inputs, steps.obs, steps.action if self.logs_read[source - 1].natural else None)
        rows = np.array(episodes.run, int), self.place[steps.action], np.array(episodes.weight, float)
        _add_rounds(self.state, source, inputs, self.state.scale.measured(episodes), *rows)

    def _refit(self) -> None:
        state = self.state
        self._due = math.ceil(self._learned * GROWTH) + 2
        self._ignored.test()
        state.used[self._ignored.failed] = True
        moments = self._standardised()
        width = state.scale.high - state.scale.low
        reach = np.where(width > 0, width / 2, 1.0)
        refit(state.fit, (moments * self.trusted[..., None, None, None]).sum(axis=1), self._kinds, reach)
        self.trusted[:, 1:] &= ~_contradicted(moments, state.fit, self.briefing.steps)  # as of the next fit
        self.residuals.test()
        unpaid = ~(width > 0)  # Until two rewards differ, it knows no scale.
        for kept, fresh in zip(state.fit, LineFits.of(1, len(self.menu), self._kinds), strict=True):
            kept[unpaid] = fresh

    def _standardised(self) -> Array:
        """Set the centres and gains, and return the whole moments in those terms."""
        state = self.state
        kind, is_number = state.features.kind, np.isnan(state.features.label)
        moments = state.moments + np.tril(state.moments, -1).swapaxes(-1, -2)
        pooled = moments.sum(axis=(1, 2))
        rounds = np.maximum(pooled[:, :1, 0], 1e-300)
        mean = pooled[:, 0] / rounds
        squares = np.diagonal(pooled, axis1=1, axis2=2) / rounds
        variance = (squares - mean**2)[:, :-1]
        varies = variance > 1e-12 * squares[:, :-1]
        state.centre[:] = mean[:, :-1] * np.isin(kind, (STRAIGHT, BENT))
        state.gain[:] = np.where(is_number, varies / np.sqrt(np.where(varies, variance, 1)), 1 + (kind == STRAIGHT))
        state.level[:] = mean[:, -1]
        centre = np.column_stack([state.centre, state.level])[:, None, None, :, None]
        gain = np.column_stack([state.gain * state.used, np.ones(len(mean))])[:, None, None, :, None]
        for _ in range(2):  # rows, and then columns
            moments = ((moments - centre * moments[..., :1, :]) * gain).swapaxes(-1, -2)
        return np.ascontiguousarray(moments)


def _licensed(briefing: Briefing, structure: Structure) -> list[Episodes]:
    """The logs that are fair samples of the arms if the graph is right."""
    logs = briefing.logs
    if logs is None:
        return []
    natural = [logs.observational] if structure.intents > 1 or not structure.confounded else []
    return [part for part in (logs.experimental, *natural, *paying_alike(briefing, structure)) if part.rows]


def _contradicted(moments: Array, fit: LineFits, steps: int) -> Array:
    """Whether each `[run, log]` and its own rounds pull some slope of some arm apart by more than chance would."""
    pulls, squares = residual_products(moments, fit.slopes[:, None])
    weights = np.maximum(np.diagonal(moments, axis1=-2, axis2=-1)[..., :-1], 0)
    own, logged = weights[:, :1], weights[:, 1:]
    noise = np.maximum(fit.noise[:, None], squares[:, :1] / np.maximum(own[..., 0], 1))[..., None]
    gap = pulls[:, :1] * logged - pulls[:, 1:] * own
    tests = np.full(weights.shape[-1], math.prod(weights.shape[-2:]) * max(steps, 100))
    tests[0] = weights.shape[-2] * max(steps, 100)
    is_apart = gap**2 > 2 * np.log(tests) * noise * own * logged * (own + logged)
    return np.asarray((is_apart & (np.minimum(own, logged) >= 1)).any(axis=(2, 3)))


@inline_kernel
def _read(state: _Lines, run: int, inputs: Array) -> None:
    """Set `row` to the features of a round."""
    features, row = state.features, state.row
    share = 1 / max(state.inputs[run, 0], 1e-300)
    for feature in range(len(features.kind)):
        given, label = inputs[features.column[feature]], features.label[feature]
        if not math.isnan(label):
            row[feature] = given == label
        elif features.kind[feature] == BENT:
            row[feature] = abs(given - state.origin[run, feature] - state.inputs[run, feature] * share)
        else:
            row[feature] = given - state.origin[run, feature]


@partial(kernel, _nrt=False, fastmath={"reassoc"})  # so that its sums vectorise; their order is the same in any batch
def _project(state: _Lines, run: int, arm: int) -> tuple[float, float]:
    """The mean and variance of an arm's line at the standardised `row`."""
    row, covariance, width = state.row, state.fit.covariance, len(state.spread)
    mean = variance = 0.0
    for i in range(width):
        total = 0.0
        for j in range(width):
            total += covariance[run, arm, i, j] * row[j]
        variance += total * row[i]
        mean += state.fit.slopes[run, arm, i] * row[i]
    return state.level[run] + mean, max(variance, 0.0)


@inline_kernel
def _standardise(state: _Lines, run: int) -> None:
    """Put `row` in standard units, with 0 for what it ignores. `whole_row` keeps those values too."""
    for feature in range(len(state.spread)):
        state.whole_row[feature] = (state.row[feature] - state.centre[run, feature]) * state.gain[run, feature]
        state.row[feature] = state.whole_row[feature] * state.used[run, feature]


@inplace_kernel
def _predict(state: _Lines, inputs: Array, means: Array, variances: Array) -> None:
    for run in range(len(inputs)):
        _read(state, run, inputs[run])
        _standardise(state, run)
        for arm in range(means.shape[1]):
            means[run, arm], variances[run, arm] = _project(state, run, arm)


@inplace_kernel
def _score(
    state: _Lines,
    means: Array,
    variances: Array,
    allowed: Array,
    left: Array,
    tests: bool,
    out: Array,
) -> None:
    """Each arm's index. A play teaches one of the slopes that it has, so it gets that share of the rounds left."""
    runs, arms = out.shape
    fit = state.fit
    ahead = (TESTING if tests else _EARNING) * left[0]
    for run in range(runs):
        for arm in range(arms):
            noise = fit.noise[run, arm]
            if not allowed[run, arm]:
                out[run, arm] = -np.inf
            elif noise == 0:  # All rewards have been the same, so it takes the arms in turn.
                out[run, arm] = -state.moments[run, 0, arm, 0, 0]
            else:
                rounds = ahead / max(fit.freedom[run, arm], 1.0)
                out[run, arm] = index(means[run, arm], variances[run, arm], noise, rounds, 0.0, 0.0, False)
        if tests and fit.noise[run, 0] > 0:
            single_out(means[run], variances[run], out[run])


@inline_kernel
def _add_round(state: _Lines, run: int, source: int, arm: int, inputs: Array, reward: float, weight: float) -> None:
    features, row = state.features, state.row
    for feature in range(1, len(features.kind)):
        given = inputs[features.column[feature]]
        if state.inputs[run, 0] == 0:
            state.origin[run, feature] = given
        state.inputs[run, feature] += weight * (given - state.origin[run, feature])
    state.inputs[run, 0] += weight
    _read(state, run, inputs)
    row[-1] = reward
    for i in range(len(row)):
        part = weight * row[i]
        for j in range(i + 1):
            state.moments[run, source, arm, i, j] += part * row[j]


@inplace_kernel
def _add_rounds(state: _Lines, source: int, inputs: Array, paid: Array, run: Array, arm: Array, weight: Array) -> None:
    for row in range(len(run)):
        if arm[row] >= 0:
            _add_round(state, run[row], source, arm[row], inputs[row], paid[row], weight[row])


@inplace_kernel
def _learn(state: _Lines, inputs: Array, played: Array, reward: Array, paid: Array) -> None:
    """Count each run's round, move its arm's line, and count the residual."""
    fit, spread = state.fit, state.spread
    measure(state.scale, reward, paid)
    for run, arm in enumerate(played):
        if arm < 0:
            continue
        _add_round(state, run, 0, arm, inputs[run], paid[run], 1.0)
        if fit.noise[run, arm] == 0:
            continue
        _standardise(state, run)
        line = fit.covariance[run, arm], fit.slopes[run, arm]
        residual, variance = add_row(*line, state.row, paid[run] - state.level[run], fit.noise[run, arm], spread)
        for place, feature in enumerate(state.tested):
            spread[place] = state.row[feature]
        count_residual(state.residuals[run, arm], spread, len(state.tested), residual / math.sqrt(variance))
        for place, feature in enumerate(state.ignored):
            spread[place] = state.whole_row[feature]
        count_residual(state.ignored_residuals[run, arm], spread, len(state.ignored), residual / math.sqrt(variance))
