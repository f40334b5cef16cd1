"""The agent that counts mechanisms, and follows the best policy for tables that it draws or hopes for."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda.agents.factored.checks import LEVEL, surprise
from woulda.agents.factored.factors import Factors
from woulda.agents.factored.model import FactoredModel, fits
from woulda.agents.factored.records import Journal, Samples, write
from woulda.agents.factored.shown import REWARD
from woulda.agents.kernel_agent import KernelAgent, Turn, pick_best
from woulda.agents.protocol import BatchRng
from woulda.envs.briefing import Briefing
from woulda.envs.observations import STEP

_LEAST_WAIT = 5  # steps between plans, where there is no horizon
_FIRST_CHECK = 32  # samples
_CHECK_GROWTH = 1.3
_WIDENED = 8  # how many times the usual limits a widened model may reach

Hope: TypeAlias = Callable[[FactoredModel, Array, int], Array]
"""`hope(model, counts, samples)` gives the L1 radius of each row, at its first cell."""


class _Following(NamedTuple):
    journal: Journal
    q: Array  # [run, stage, cell], with room past the last for the arms that a decision lacks
    places: Array  # [run, context]: its first cell


@dataclass(eq=False)
class _Cohort:
    """The runs that believe in one graph, with their own counts and those of each kind of log."""

    model: FactoredModel
    runs: Array
    own: Array
    logged: dict[str, Array]


class FactoredPlanner(KernelAgent):
    """Plans on drawn tables, or with `hope` on the best ones near its counts, whenever its steps grow by `patience`.

    One that `adapts` learns its priors, adds the edges that its steps show the graph to lack, and drops the logs that
    they contradict. Where the reward's range is unknown, it takes a row with few rewards to pay the most that any has.
    """

    def __init__(
        self,
        briefing: Briefing,
        rng: BatchRng,
        factors: Factors,
        patience: float,
        hope: Hope | None = None,
        adapts: bool = False,
    ) -> None:
        self._patience, self._hope, self._adapts = patience, hope, adapts
        self.reads_last_obs = bool(factors.shown.carried)
        self._due = 0  # the step of the next plan
        self._counted = 0  # samples
        self._check_due = _FIRST_CHECK
        self._estimates: tuple[int, Array] | None = None  # Q for recommendations, and for how many samples
        self._found = defaultdict[str, Array](lambda: np.zeros(briefing.runs, bool))
        self._range = np.repeat([[np.inf], [-np.inf]], briefing.runs, axis=1)  # of the rewards seen
        self._logs = {}
        if briefing.logs:
            kinds = {"observational": briefing.logs.observational, "experimental": briefing.logs.experimental}
            self._logs = {
                kind: Samples.logged(briefing, log, kind == "observational") for kind, log in kinds.items() if log.rows
            }
        self._trusted = {kind: np.ones(briefing.runs, bool) for kind in self._logs}
        stages = briefing.horizon if len(briefing.decisions) == 1 else 1
        stages = stages or factors.shown.sizes.get(STEP, 1)
        state = _Following(
            Journal.of(briefing),
            np.zeros((briefing.runs, stages, 0)),
            np.zeros((briefing.runs, briefing.contexts), np.int32),
        )
        super().__init__(briefing, rng, state, _choose, _learn, self._guess)
        for samples in self._logs.values():
            self._note_rewards(samples, np.arange(briefing.runs))
        self._models = {factors.shown.graph: FactoredModel.of(briefing, factors, adapts)}
        self._cohorts = [self._cohort(self._models[factors.shown.graph], np.arange(briefing.runs))]

    def conclude(self) -> Mapping[str, Array]:
        return dict(self._found)

    def prepare(self) -> int:
        """Plan if that is due, and count the journal before it is full."""
        clock = int(self.turn.clock[0])
        if clock >= self._due or self.state.journal.room(self._counted) <= 0:
            self._count()
        if clock >= self._due:
            if self._adapts and self._counted >= self._check_due:
                self._check()
            for cohort in self._cohorts:
                self._plan(cohort, self.state.q, explores=True)
            episode = self.briefing.horizon or _LEAST_WAIT
            self._due = clock + episode * max(1, int(clock * self._patience) // episode)
        return min(self._due - clock, self.state.journal.room(self._counted))

    def _cohort(self, model: FactoredModel, runs: Array) -> _Cohort:
        """Let some runs believe in a model, with counts from all that they remember."""
        q = self.state.q
        lacking = len(model.lattice.allowed) + len(self.briefing.arms) - q.shape[2]
        if lacking > 0:
            self.state = self.state._replace(q=np.pad(q, ((0, 0), (0, 0), (0, lacking))))
        self.state.places[runs] = model.places
        own = model.count(self.state.journal.since(0, runs), np.zeros((len(runs), model.layout.starts[-1])))
        logged = {}
        for kind, samples in self._logs.items():
            tables = model.natural if kind == "observational" else np.arange(len(model.priors.width))
            logged[kind] = model.count(samples.of_runs(runs), np.zeros((len(runs), model.priors.starts[-1])), tables)
        return _Cohort(model, runs, own, logged)

    def _count(self) -> None:
        for cohort in self._cohorts:
            samples = self.state.journal.since(self._counted, cohort.runs)
            cohort.model.count(samples, cohort.own)
            self._note_rewards(samples, cohort.runs)
        self._counted = int(self.state.journal.written[0])

    @property
    def _bounded(self) -> bool:
        return math.isfinite(sum(self.briefing.reward_range))

    def _note_rewards(self, samples: Samples, runs: Array) -> None:
        if not self._bounded:
            np.minimum.at(self._range[0], runs[samples.run], samples.reward[samples.rows])
            np.maximum.at(self._range[1], runs[samples.run], samples.reward[samples.rows])

    def _scale(self, runs: Array) -> tuple[Array, Array]:
        """Each run's least reward, and their span. Until two have differed, it is as wide as the first is large."""
        low, high = self._range[:, runs]
        if self._bounded:
            low, high = (np.full(len(runs), end) for end in self.briefing.reward_range)
        least = np.where(high >= low, low, 0.0)
        return least, np.where(high > low, high - low, np.where(least == 0, 1.0, np.abs(least)))

    def _plan(self, cohort: _Cohort, q: Array, explores: bool) -> None:
        model, runs = cohort.model, cohort.runs
        counts = cohort.own[:, : model.priors.starts[-1]].copy()
        for kind, logged in cohort.logged.items():
            counts += logged * self._trusted[kind][runs, None]
        low, span = (each[:, None] for each in self._scale(runs))
        for table in np.flatnonzero(model.priors.is_reward):
            _rescale(model.rows(counts, table), low, span)
        paid = model.main[REWARD]
        plays = model.rows(counts, paid)[..., :2].sum(axis=-1)
        radii = np.empty((len(runs), 0))
        if not explores:
            tables = model.priors.means(counts)
        elif self._hope:
            tables, radii = _shares(model, counts), self._hope(model, counts, self._counted)
        else:
            tables = model.priors.draws(counts, self.rng.key, self.rng.runs[runs], int(self.turn.clock[0]))
        rewards = model.rows(tables, paid)
        means = np.minimum(rewards[..., 1] + model.rows(radii, paid)[..., 0] / 2, 1) if radii.size else rewards[..., 1]
        if explores and not self._bounded:
            means = np.where(plays**2 * plays.shape[1] < self._counted, 1.0, means)
        rewards[..., 0] = low + span * means
        model.lattice.plan(tables, radii, runs, q)

    def _guess(self, context: Array, t: Array) -> Array:
        self._count()
        if (
            self._estimates is None
            or self._estimates[0] != self._counted
            or self._estimates[1].shape != self.state.q.shape
        ):
            self._estimates = self._counted, np.zeros_like(self.state.q)
            for cohort in self._cohorts:
                self._plan(cohort, self._estimates[1], explores=False)
        q, run = self._estimates[1], np.arange(self.briefing.runs)
        cells = self.state.places[run, context][..., None] + np.arange(len(self.briefing.arms))
        return np.asarray(q[run[:, None], np.minimum(t, q.shape[1] - 1)[..., None], cells])

    def _check(self) -> None:
        self._check_due = math.ceil(self._counted * _CHECK_GROWTH)
        self._estimates = None
        waiting, self._cohorts = self._cohorts, []
        while waiting:
            cohort = waiting.pop()
            waiting += self._widen(cohort)
            if len(cohort.runs):
                self._check_logs(cohort)
                self._cohorts.append(cohort)

    def _widen(self, cohort: _Cohort) -> list[_Cohort]:
        """Move each run whose steps show a missing edge to a graph that has the plainest such edge."""
        model, runs = cohort.model, cohort.runs
        shown = model.factors.shown
        surprises = [np.full(len(runs), math.log((1 + len(model.finer)) / LEVEL))]
        for (cause, effect), table in model.finer.items():
            counts = model.rows(cohort.own, table).reshape(len(runs), -1, shown.sizes[cause], shown.sizes[effect])
            surprises.append(surprise(counts, self._scale(runs)[1] if effect == REWARD else None))
        plainest = np.argmax(surprises, axis=0)
        moved = []
        for number in np.unique(plainest[plainest > 0]):
            cause, effect = list(model.finer)[number - 1]
            wider = shown.with_edge(cause, effect)
            if wider.graph not in self._models and fits(self.briefing, factors := Factors.of(wider), _WIDENED):
                self._models[wider.graph] = FactoredModel.of(self.briefing, factors, adapts=True)
            outcome = (
                "It added that edge."
                if wider.graph in self._models
                else "Its tables are too large to add that edge, so its plans are biased."
            )
            self._found[f"The graph is wrong: {effect} also depends on {cause}. {outcome}"][
                runs[plainest == number]
            ] = True
            if wider.graph in self._models:
                moved.append(self._cohort(self._models[wider.graph], runs[plainest == number]))
        if moved:
            stays = ~np.isin(runs, np.concatenate([each.runs for each in moved]))
            cohort.runs, cohort.own = runs[stays], cohort.own[stays]
            cohort.logged = {kind: logged[stays] for kind, logged in cohort.logged.items()}
        return moved

    def _check_logs(self, cohort: _Cohort) -> None:
        model, runs = cohort.model, cohort.runs
        for kind, logged in cohort.logged.items():
            for name, table in model.main.items():
                counts = np.stack([model.rows(cohort.own, table), model.rows(logged, table)], axis=2)
                found = surprise(counts, self._scale(runs)[1] if name == REWARD else None)
                wrong = runs[(found > math.log(len(model.main) / LEVEL)) & self._trusted[kind][runs]]
                if len(wrong):
                    self._trusted[kind][wrong] = False
                    self._found[f"The {kind} logs contradict its own steps about {name}. It dropped them."][wrong] = (
                        True
                    )


def _rescale(moments: Array, low: Array, span: Array) -> None:
    """Turn the `[run, row, moment]` of rewards into the cells that `Priors` takes."""
    count, total, squares = np.moveaxis(moments, -1, 0)
    high = np.clip((total - low * count) / span, 0, count)
    squares = (squares - 2 * low * total + low**2 * count) / span**2
    moments[:] = np.stack([count - high, high, np.maximum(high - squares, 0)], axis=-1)


def _shares(model: FactoredModel, counts: Array) -> Array:
    """The share of each cell in its row."""
    shares = counts.copy()
    for name, table in model.main.items():
        rows = model.rows(shares, table)
        rows /= np.maximum(rows[..., : 2 if name == REWARD else None].sum(axis=-1, keepdims=True), 1e-300)
    return shares


@inplace_kernel
def _choose(state: _Following, turn: Turn) -> None:
    last = state.q.shape[1] - 1
    for run in range(len(turn.t)):
        q = state.q[run, min(turn.t[run], last), state.places[run, turn.context[run]] :]
        for arm in range(len(turn.scores)):
            turn.scores[arm, run] = q[arm]
    pick_best(turn)


@inplace_kernel
def _learn(state: _Following, turn: Turn) -> None:
    write(state.journal, turn)
