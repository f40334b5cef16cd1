"""What each run knows: the counts of its own steps and of its logs, under the graph that it still believes."""

import math
from dataclasses import dataclass, replace

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.factored.checks import DOUBT, LEVEL, surprise
from woulda.agents.factored.factors import Factors
from woulda.agents.factored.model import FactoredModel, fits
from woulda.agents.factored.records import Journal, Logged, Samples, logs_of
from woulda.agents.factored.shown import REWARD, with_edges
from woulda.agents.state import expect, restorable
from woulda.envs.briefing import Briefing

_REMEMBERED = 8192  # steps, from which a table that was widened is counted again
_BUFFERED = 256  # steps, where none is ever counted again
_FIRST_CHECK = 32  # samples
_CHECK_GROWTH = 1.3
_WIDENED = 8  # how many times the usual limits a widened model may reach


@restorable(skipped="model", growing="runs own logged")
@dataclass(eq=False)
class Cohort:
    """The runs that believe in one graph, with their counts `[run, cell]`: their own, and those of each kind of log.

    Its graph is the briefed one with more edges: those of each of the finer tables that were `added` in turn.
    """

    model: FactoredModel
    runs: Array
    own: Array
    logged: dict[Logged, Array]
    added: tuple[int, ...] = ()


@restorable(skipped="logs _first _models")
class Census:
    """Counts a batch's journal and logs. One that `adapts` also learns its priors, and tests its graph and its logs.

    Attributes:
        cohorts: Each run is in one.
        counted: How many samples of each run's own they hold.
        logs: The samples of each kind of log.
        doubts: Whether each run's last test of its graph came near to failing.
        found: What has failed a test, and in which runs.
    """

    def __init__(self, briefing: Briefing, factors: Factors, adapts: bool) -> None:
        self.briefing = briefing
        self.adapts = adapts
        self.doubts = np.zeros(briefing.runs, bool)
        self.journal = Journal.of(briefing, _REMEMBERED if adapts else _BUFFERED)
        self.counted = 0
        self.bounded = math.isfinite(sum(briefing.reward_range))
        self.found = dict[str, Array]()
        self.logs = logs_of(briefing)
        runs = np.arange(briefing.runs)
        self._range = np.outer(briefing.reward_range if self.bounded else [np.inf, -np.inf], np.ones(len(runs)))
        for samples in self.logs.values():
            self._note_rewards(samples, runs)
        self._trusted = {kind: np.ones(len(runs), bool) for kind in self.logs}
        self._check_due = _FIRST_CHECK if adapts else math.inf
        self._first = FactoredModel.of(briefing, factors, adapts)
        self._models: dict[object, FactoredModel | None] = {}  # of wider graphs, or None if too large
        self.cohorts = [self._cohort(self._first, runs, ())]

    def count(self) -> None:
        """Add the journal's new samples."""
        for cohort in self.cohorts:
            samples = self.journal.since(self.counted, cohort.runs)
            cohort.model.count(samples, cohort.own)
            self._note_rewards(samples, cohort.runs)
        self.counted = int(self.journal.written[0])

    def scale(self, runs: Array) -> tuple[Array, Array]:
        """Each run's least reward, and their span. Until two have differed, it is as wide as the first is large."""
        low, high = self._range.take(runs, axis=1)
        least = np.where(high >= low, low, 0.0)
        return least, np.where(high > low, high - low, np.where(least == 0, 1.0, np.abs(least)))

    def evidence(self, cohort: Cohort) -> Array:
        """All the counts that a cohort trusts, in the form that its `Priors` take."""
        counts = cohort.own[:, : cohort.model.priors.starts[-1]].copy()
        for kind, logged in cohort.logged.items():
            counts += logged * self._trusted[kind][cohort.runs, None]
        return cohort.model.rescaled(counts, *self.scale(cohort.runs))

    def check(self) -> None:
        """If a test is due, add the edges that a run's steps show to be missing, and drop the logs they contradict."""
        if self.counted < self._check_due:
            return
        self._check_due = self.counted * _CHECK_GROWTH
        waiting, self.cohorts = self.cohorts, []
        while waiting:
            cohort = waiting.pop()
            waiting += self._widen(cohort)
            if len(cohort.runs):
                self._check_logs(cohort)
                self.cohorts.append(cohort)

    def restored(self, briefing: Briefing) -> None:
        """Lay each cohort's tables out again."""
        expect(sorted(np.concatenate([cohort.runs for cohort in self.cohorts])) == list(range(briefing.runs)))
        expect(0 <= self.counted <= self.journal.written[0])
        for cohort in self.cohorts:
            model = self._first
            for number in cohort.added:
                wider = self._wider(model, number)
                expect(wider)
                model = wider or model
            cohort.model = model
            cohort.runs = cohort.runs.astype(int)
            expect(cohort.own.shape == (len(cohort.runs), model.layout.starts[-1]) and cohort.own.dtype == float)
            expect(all(each.shape == (len(cohort.runs), model.priors.starts[-1]) for each in cohort.logged.values()))

    def _cohort(self, model: FactoredModel, runs: Array, added: tuple[int, ...]) -> Cohort:
        """Some runs under a model, with counts from all that they remember."""
        own = model.count(self.journal.since(0, runs), np.zeros((len(runs), model.layout.starts[-1])))
        logged = {}
        for kind, samples in self.logs.items():
            counts = np.zeros((len(runs), model.priors.starts[-1]))
            biased = model.needing_last_states() if samples.unseen_endings.any() else []
            logged[kind] = model.count(samples.of_runs(runs), counts, model.informed_by(kind, biased))
            if biased:
                self._note(
                    f"The {kind} do not show the states in which episodes ended, so they count in no table of "
                    f"{', '.join(biased)}. Add the columns next_NAME.",
                    runs,
                )
        return Cohort(model, runs, own, logged, added)

    def _note_rewards(self, samples: Samples, runs: Array) -> None:
        if not self.bounded:
            np.minimum.at(self._range[0], runs[samples.run], samples.reward[samples.rows])
            np.maximum.at(self._range[1], runs[samples.run], samples.reward[samples.rows])

    def _widen(self, cohort: Cohort) -> list[Cohort]:
        """Move each run whose steps show a missing edge to a new cohort, whose graph has the plainest such edge.

        Edges from all that was seen and chosen make a flat table. They need twice the evidence, and come last.
        """
        model, runs = cohort.model, cohort.runs
        self.doubts[runs] = False
        if not model.finer:
            return []
        bar = math.log(len(model.finer) / LEVEL)
        found = surprise(cohort.own, model.tests, self.scale(runs)[1])
        is_near = found.max(axis=1) > math.log(len(model.finer) / DOUBT)
        is_flat = [len(causes) > 1 for causes, _ in model.finer]
        found = np.where(is_flat, np.minimum(found / 2, bar), found)
        plainest = np.where(found.max(axis=1) >= bar, found.argmax(axis=1), -1)
        self.doubts[runs] = is_near & (plainest < 0)
        moved = []
        for number in np.unique(plainest[plainest >= 0]):
            causes, effect = list(model.finer)[number]
            some = runs[plainest == number]
            outcome = "Its tables have no room for that, so its plans are biased"
            if wider := self._wider(model, number):
                moved.append(self._cohort(wider, some, (*cohort.added, int(number))))
                outcome = "It learned that too"
            cause = causes[0] if len(causes) == 1 else f"some of {', '.join(causes)}"
            self._note(f"The graph lacks an edge or a hidden cause: {effect} also depends on {cause}. {outcome}.", some)
        if moved:
            stays = ~np.isin(runs, np.concatenate([each.runs for each in moved]))
            cohort.runs, cohort.own = runs[stays], cohort.own[stays]
            cohort.logged = {kind: logged[stays] for kind, logged in cohort.logged.items()}
        return moved

    def _wider(self, model: FactoredModel, number: int) -> FactoredModel | None:
        """The model with the edges of one of its finer tables, if there is room for it."""
        causes, effect = list(model.finer)[number]
        shown = model.factors.shown
        shown = replace(shown, graph=with_edges(shown.graph, [(each, effect) for each in causes]))
        if shown.graph not in self._models:
            factors = Factors.of(shown)
            has_room = fits(self.briefing, factors, _WIDENED)
            self._models[shown.graph] = FactoredModel.of(self.briefing, factors, adapts=True) if has_room else None
        return self._models[shown.graph]

    def _check_logs(self, cohort: Cohort) -> None:
        model, runs = cohort.model, cohort.runs
        for kind, logged in cohort.logged.items():
            for name, table in model.main.items():
                counts = np.stack([model.rows(cohort.own, table), model.rows(logged, table)], axis=2)
                test = np.array([[0, *counts.shape[1:], name == REWARD]])
                found = surprise(counts.reshape(len(runs), -1), test, self.scale(runs)[1])
                fails = found[:, 0] > math.log(len(model.main) / LEVEL)
                if len(wrong := runs[fails & self._trusted[kind][runs]]):
                    self._trusted[kind][wrong] = False
                    self._note(f"The {kind} contradict its own steps on {name}, so it dropped them.", wrong)

    def _note(self, finding: str, runs: Array) -> None:
        self.found.setdefault(finding, np.zeros(self.briefing.runs, bool))[runs] = True
