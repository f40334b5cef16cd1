"""The agent that counts mechanisms, and follows the best policy for tables that it draws or hopes for."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda.agents.factored.census import Census, Cohort
from woulda.agents.factored.probes import Probes, probe
from woulda.agents.factored.records import Journal, write
from woulda.agents.factored.shown import REWARD
from woulda.agents.kernel_agent import KernelAgent, Turn, pick_best
from woulda.agents.protocol import BatchRng
from woulda.agents.state import expect, restorable
from woulda.envs.briefing import Briefing

_LEAST_WAIT = 5  # steps between plans, where there is no horizon

Guess: TypeAlias = Callable[[Cohort, Array, int], tuple[Array, Array | None]]
"""`guess(cohort, counts, clock)` gives the tables to plan on, and any L1 radii of their rows, as `[run, cell]`."""


@restorable(skipped="places", growing="q")
class _Following(NamedTuple):
    journal: Journal
    q: Array  # [run, stage, cell], with room past the last for the arms that a decision lacks
    places: Array  # [run, context]: its first cell
    probes: Probes


@restorable(skipped="_estimates _estimated_at")
class FactoredPlanner(KernelAgent):
    """Plans on the tables that `explore` gives, whenever its steps have grown by the share `patience`.

    Where the reward's range is unknown, no draw allows for a prize that it has not seen. So a row with fewer than
    sqrt(samples / rows) rewards is then taken to pay the most that any has. It recommends by the posterior means.
    If its census `adapts`, it also plays the `Probes` that its tests and its priors need.
    """

    def __init__(self, census: Census, rng: BatchRng, explore: Guess, patience: float) -> None:
        briefing = census.briefing
        model = census.cohorts[0].model
        self.census = census
        self.reads_last_obs = bool(model.factors.shown.carried)
        self._explore = explore
        self._patience = patience
        self._due = 0  # the step of the next plan
        self._estimates: Array = np.empty(0)  # Q, for recommendations
        self._estimated_at: tuple[int, int] | None = None
        self._stages = stages = 1 if len(briefing.decisions) > 1 else briefing.horizon or model.lattice.last_t + 1
        places = np.zeros((briefing.runs, briefing.contexts), np.int32)
        probes = Probes.of(briefing, model.factors, briefing.runs if census.adapts else 0)
        state = _Following(census.journal, np.zeros((briefing.runs, stages, 0)), places, probes)
        super().__init__(briefing, rng, state, _choose, _learn, self._guess)
        self._make_room()

    def conclude(self) -> Mapping[str, Array]:
        return dict(self.census.found)

    def prepare(self) -> int:
        """Test and plan if that is due, and count the journal before it is full."""
        census, clock = self.census, int(self.turn.clock[0])
        if clock >= self._due or census.journal.room(census.counted) <= 0:
            census.count()
        if clock >= self._due:
            cohorts = census.cohorts
            census.check()
            if census.cohorts is not cohorts:
                self._make_room()
                self.state.probes.hasten(census.doubts)
            self._plan(self.state.q, clock)
            episode = self.briefing.horizon or _LEAST_WAIT
            self._due = clock + episode * max(1, int(clock * self._patience) // episode)
        return min(self._due - clock, census.journal.room(census.counted))

    def restored(self, briefing: Briefing) -> None:
        """See `restorable`."""
        q = self.state.q
        expect(q.ndim == 3 and q.dtype == float and q.shape[:2] == (briefing.runs, self._stages))
        self._make_room()

    def _make_room(self) -> None:
        """Fit Q to each run's model."""
        for cohort in self.census.cohorts:
            self.state.places[cohort.runs] = cohort.model.places
            cells = len(cohort.model.lattice.allowed) + len(self.briefing.arms)
            if cells > self.state.q.shape[2]:
                self.state = self.state._replace(q=np.zeros((*self.state.q.shape[:2], cells)))

    def _plan(self, q: Array, clock: int | None = None) -> None:
        """Fill Q so as to explore from the step `clock` on, or else by the means."""
        census = self.census
        for cohort in census.cohorts:
            model, counts = cohort.model, census.evidence(cohort)
            tables, radii = (
                (model.priors.means(counts), None) if clock is None else self._explore(cohort, counts, clock)
            )
            paid = model.main[REWARD]
            rewards = model.rows(tables, paid)
            means = rewards[..., 1]
            if radii is not None:
                means = np.minimum(means + model.rows(radii, paid)[..., 0] / 2, 1)
            if clock is not None and not census.bounded:
                plays = model.rows(counts, paid)[..., :2].sum(axis=-1)
                means = np.where(plays**2 * plays.shape[1] < census.counted, 1.0, means)
            low, span = census.scale(cohort.runs)
            rewards[..., 0] = low[:, None] + span[:, None] * means
            model.lattice.plan(tables, radii, cohort.runs, q)

    def _guess(self, context: Array, t: Array) -> Array:
        self.census.count()
        if self._estimated_at != (now := (self.census.counted, self._due)):
            self._estimates, self._estimated_at = np.zeros_like(self.state.q), now
            self._plan(self._estimates)
        q, run = self._estimates, np.arange(self.briefing.runs)
        cells = self.state.places[run, context][..., None] + np.arange(len(self.briefing.arms))
        return np.asarray(q[run[:, None], np.minimum(t, q.shape[1] - 1)[..., None], cells])


@inplace_kernel
def _choose(state: _Following, turn: Turn) -> None:
    last = state.q.shape[1] - 1
    for run in range(len(turn.t)):
        q = state.q[run, min(turn.t[run], last), state.places[run, turn.context[run]] :]
        for arm in range(len(turn.scores)):
            turn.scores[arm, run] = q[arm]
    pick_best(turn)
    probe(state.probes, turn)


@inplace_kernel
def _learn(state: _Following, turn: Turn) -> None:
    write(state.journal, turn)
