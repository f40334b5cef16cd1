"""`auto` on a finite bandit: its parts, and when it reads its tables and tests them. docs/auto.md has the method."""

import sys
from collections.abc import Mapping

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.auto.beliefs import MEAN, Beliefs
from woulda.agents.auto.checks import Checks
from woulda.agents.auto.choosing import INDEX, AutoState, earn, identify, learn, recall
from woulda.agents.auto.circuit import compiled
from woulda.agents.auto.domains import paying_alike
from woulda.agents.auto.formulas import BanditView
from woulda.agents.auto.ignored import NO_LENS, Ignored
from woulda.agents.auto.pooling import FORMULA, Scratch, estimate_arms
from woulda.agents.auto.structure import Structure
from woulda.agents.auto.tables import TableCounts, count_logged
from woulda.agents.bandits.counts import PLAYS
from woulda.agents.factored.records import Logged
from woulda.agents.kernel_agent import KernelAgent
from woulda.agents.protocol import DENSE, BatchRng, require_finite, require_room
from woulda.agents.state import restorable
from woulda.envs.briefing import Briefing

_STEPS_PER_READING = 20  # It reads its tables again once a run is longer by one step in so many,
_PRODUCTS_PER_STEP = 2**15  # and no more often than this much arithmetic allows.
_STEPS_PER_TEST = 6  # It tests them again once a run is longer by one step in so many.
_FIRST_TEST = 10


def finite_bandit(briefing: Briefing, rng: BatchRng) -> "_AutoBandit":
    """`auto` for a bandit with finite arms and observations."""
    require_finite(briefing)
    return _AutoBandit(briefing, rng)


@restorable(skipped="_circuit _scratch _latest")
class _AutoBandit(KernelAgent):
    """Kernels choose and count. Between their calls, it works out what the tables say and whether to believe them."""

    state: AutoState

    def __init__(self, briefing: Briefing, rng: BatchRng) -> None:
        structure = Structure.of(briefing)
        cells = structure.situations * structure.intents * len(structure.menu)
        require_room(cells, "pairs of context and arm", DENSE, "Observe less")
        view = BanditView.of(briefing, structure)
        self._circuit = compiled(view).circuit
        state, self.logs_read = _first_state(briefing, structure, view)
        choose = identify if briefing.objective == "simple" else earn
        super().__init__(briefing, rng, state, choose, learn, self._guess, len(structure.menu))
        self._checks = Checks(briefing, structure, view, state.beliefs, state.tables, state.ignored)
        self._scratch = Scratch.of(self._circuit)
        self._next_reading = 0 if state.pooled.size else sys.maxsize
        has_tests = state.pooled.size or briefing.logs or state.ignored.counts.size
        self._next_test = _FIRST_TEST if has_tests else sys.maxsize
        self._latest: tuple[tuple[int, int], Array] | None = None

    def prepare(self) -> int:
        clock, pooled = int(self.turn.clock[0]), self.state.pooled
        is_tested = clock >= self._next_test
        if is_tested:
            self._next_test = clock + max(clock // _STEPS_PER_TEST, _FIRST_TEST)
            self._checks.test_counts()
        if pooled.size and (is_tested or clock >= self._next_reading):
            least = len(self._circuit.products) // _PRODUCTS_PER_STEP
            self._next_reading = clock + 1 + max(clock // _STEPS_PER_READING, least)
            self._read(pooled)
            if is_tested and self._checks.test_arms(pooled.reshape(len(pooled), -1, FORMULA + 1)):
                self._read(pooled)
        return min(self._next_reading, self._next_test) - clock

    def conclude(self) -> Mapping[str, Array]:
        return dict(self._checks.found)

    def _read(self, out: Array) -> None:
        """Fill in the tables' estimates."""
        beliefs, runs = self.state.beliefs, len(out)
        watches = beliefs.own[..., 0, PLAYS].reshape(runs, -1).copy()
        estimates = out.reshape(runs, -1, FORMULA + 1)
        estimate_arms(
            self._circuit, self.state.tables, beliefs.scale, self._checks.sound, watches, self._scratch, estimates
        )

    def _guess(self, context: Array, t: Array) -> Array:
        """The means, from a reading of its own, so that a question changes nothing in the rest of the run."""
        state = self.state
        now = int(self.turn.learned[0]), self._next_test
        if self._latest is None or self._latest[0] != now:
            self._latest = now, np.zeros_like(state.pooled)
            if state.pooled.size:
                self._read(self._latest[1])
        present = np.empty((3, context.size, len(state.menu)))
        recall(state, self._latest[1], context.astype(np.int32).ravel(), present)
        scores = np.full((*context.shape, len(self.briefing.arms)), -np.inf)
        ceiling = state.beliefs.ceiling[np.arange(self.briefing.runs), state.situation[context]]
        ceiling[..., state.ignored.heeded != NO_LENS, :] = np.inf
        scores[..., state.menu] = np.fmin(present[MEAN].reshape(ceiling.shape), ceiling)
        return scores


def _first_state(briefing: Briefing, structure: Structure, view: BanditView | None) -> tuple[AutoState, list[Logged]]:
    """What it knows from the logs alone, and the kinds of log that went into it."""
    runs, menu, logs = briefing.runs, structure.menu, briefing.logs
    beliefs = Beliefs.of(briefing, structure)
    tables = TableCounts.of(view, runs, len(logs.differs) if logs else 0)
    has_tables = bool(tables.counts.size)
    read = []
    for episodes in (part for part in (logs.parts if logs else ()) if part.rows):
        kind, before = Logged.of(episodes), tables.counts.sum()
        if view and has_tables:
            count_logged(tables, view, briefing, structure.situation, beliefs.scale, episodes)
        if kind.domain:
            is_flat = any(episodes is part for part in paying_alike(briefing, structure))
            is_flat &= structure.intents == 1 or not kind.natural
        else:
            is_fair = not kind.natural or structure.intents > 1 or not structure.confounded
            is_flat = is_fair or bool(np.isfinite(beliefs.ceiling).any())
        if is_flat or tables.counts.sum() != before:
            read.append(kind)
    obs, intent = np.divmod(np.arange(briefing.contexts), briefing.intents)
    situation, intent = structure.situation[obs].astype(int), intent % structure.intents
    case = situation * structure.intents + intent
    state = AutoState(
        beliefs=beliefs,
        tables=tables,
        ignored=Ignored.of(briefing, structure, case),
        pooled=np.zeros((runs, structure.situations * structure.intents * has_tables, len(menu), FORMULA + 1)),
        menu=menu,
        place=structure.places(len(briefing.arms)),
        situation=situation,
        intent=intent,
        case=case,
        rounds=np.zeros_like(beliefs.visits),
        present=np.zeros((INDEX + 1, runs, len(menu))),
        rival=np.zeros((INDEX + 1, runs, len(menu))),
        doubts=has_tables or logs is not None,
        leader=np.zeros(runs, np.int32),
        width=beliefs.scale.high - beliefs.scale.low,
        steps=briefing.steps,
        has_logs=logs is not None,
        watches=has_tables and briefing.objective == "simple" and not briefing.arms[menu[0]],
    )
    return state, read
