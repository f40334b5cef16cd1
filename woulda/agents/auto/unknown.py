"""How `auto` plays a finite bandit whose graph is unknown. docs/auto.md describes the method."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda.agents.auto.contest import single_out
from woulda.agents.auto.index import EARNING, TESTING, index
from woulda.agents.auto.parent_sets import REWARD, Columns, Rounds, RunRounds, add_round, draw_networks
from woulda.agents.bandits.counts import PLAYS, credit
from woulda.agents.kernel_agent import KernelAgent, Turn, is_allowed, pick_best
from woulda.agents.protocol import BatchRng
from woulda.agents.rewards import Scale, is_constant, measure, undersampled
from woulda.agents.state import expect, expect_below, restorable
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.envs.observations import digits_of
from woulda.envs.step import feedback_codes
from woulda.errors import listing

MOST_CASES = 4096  # pairs of context and arm
MOST_VALUES = 64  # of a variable that may be a parent
MOST_VARIABLES = 100  # of the feedback, of which the first are taken
MOST_ROWS = 4096  # distinct rounds of one run, of which logs may take half
NETWORKS = 16  # that are drawn for each plan
GROWTH = 1.15  # of the steps played, from one plan to the next
ERRORS = np.array([0.0, 1 / 400, 1 / 100, 1 / 25, 1 / 6, 1.0])  # how wrong networks may be, in variances of one reward
ERROR_PRIOR = np.array([0.6, 0.2, 0.1, 0.06, 0.03, 0.01])
PARENTS = 2  # that a variable is expected to have
DOUBT = 0.02  # How much a round that is left counts for the case that an arm is unlike all others.
TRUSTED_ROUNDS = 50.0  # for each arm. In that case a belief is worth 1 + (these / the rounds that there are)^2 plays.
_SURE = 0.9  # the share of networks in which a variable is said to matter
_INTENT, _SOURCE = "the intent", "the source of a round"


@restorable(skipped="codes")
class _UnknownState(NamedTuple):
    """All that the kernels work on. A *case* is a context and an arm."""

    rounds: Rounds
    cases: Array  # [case, column]
    shown: Array  # [modelled column]: its row of the feedback
    codes: Array  # [column]: scratch space
    own: Array  # [run, context, arm, statistic]
    mean: Array  # [run, context, arm]: as of the last plan, and moved by each reward since
    variance: Array  # of that mean
    noise: Array  # the variance of one reward
    visits: Array  # [run, context]
    scale: Scale
    steps: int
    tests: bool  # for simple regret


def has_candidates(briefing: Briefing) -> bool:
    """Whether the graph is unknown, and the bandit is small enough to look for one and shows variables for it."""
    arms = briefing.arms
    if briefing.graph.nodes or not 0 < briefing.contexts * len(arms) <= MOST_CASES:
        return False
    given = [*arms.values.values(), *briefing.observations.values.values()]
    return len(given) + len(_modelled(briefing)) > 1 and max(map(len, given)) <= MOST_VALUES


def _modelled(briefing: Briefing) -> list[str]:
    """The variables of the feedback that get mechanisms."""
    arms = briefing.arms
    given = {briefing.reward, *briefing.observations.shapes, *(() if arms.optional else arms.targets)}
    small = (name for name, values in briefing.finite_feedback.items() if 1 < len(values) <= MOST_VALUES)
    return [name for name in small if name not in given][:MOST_VARIABLES]


class UnknownGraphAgent(KernelAgent):
    """At each plan it draws networks, and believes them as far as they have foretold its rewards."""

    def __init__(self, briefing: Briefing, rng: BatchRng) -> None:
        runs, logs = briefing.runs, briefing.logs
        logged = [logs.observational, logs.experimental] if logs else []
        self.names, self.columns = _columns(briefing)
        nodes, width = len(self.columns.setting), len(self.names)
        shape = runs, briefing.contexts, len(briefing.arms)
        # A lone run may be saved, and go on past its steps.
        rows = MOST_ROWS if logs or runs == 1 else min(briefing.steps + 1, MOST_ROWS)
        feedback = list(briefing.finite_feedback)
        state = _UnknownState(
            rounds=Rounds.of(runs, width, rows),
            cases=self.columns.cases,
            shown=np.array([-1, *map(feedback.index, self.names[1:nodes])]),
            codes=np.zeros(width, np.uint8),
            own=np.zeros((*shape, 3)),
            mean=np.zeros(shape),
            variance=np.ones(shape),
            noise=np.ones(shape),
            visits=np.zeros(shape[:2]),
            scale=Scale.of(briefing, logged),
            steps=briefing.steps,
            tests=briefing.objective == "simple",
        )
        super().__init__(briefing, rng, state, _choose, _learn, self._guess)
        self.edges = np.zeros((runs, nodes, width), bool)
        self.support = np.zeros((runs, nodes, width))
        self._generators = [rng.generator(run) for run in range(runs)]
        self._foretold = np.zeros((2, *shape))  # the networks' mean and variance at the last plan
        self._counted = state.own.copy()  # at the last plan
        self._credence = np.tile(np.log(ERROR_PRIOR), (runs, 1))
        self._has_planned = np.zeros(runs, bool)
        self._due = 0
        for source, episodes in enumerate(logged, 1):
            self._add_logs(episodes, source)

    def prepare(self) -> int:
        """Plan if that is due."""
        clock = int(self.turn.clock[0])
        if clock >= self._due:
            self._plan()
            self._due = math.ceil(clock * GROWTH) + 2
        return self._due - clock

    def conclude(self) -> Mapping[str, Array]:
        found: dict[str, Array] = {}
        for run, support in enumerate(self.support):
            for sentence in self._findings(support >= _SURE):
                found.setdefault(sentence, np.zeros(len(self.support), bool))[run] = True
        return found

    def restored(self, briefing: Briefing) -> None:
        """See `restorable`."""
        expect_below(self.state.rounds.codes, self.columns.sizes[:, None])
        rewards = self.state.rounds.rewards
        expect(np.isfinite(rewards).all() and (rewards[:, 0] >= 0).all())
        among_nodes = self.edges[:, :, : self.edges.shape[1]]
        expect(not np.linalg.matrix_power(among_nodes, self.edges.shape[1]).any(), "its edges form a cycle")

    def _findings(self, edges: Array) -> list[str]:
        names = np.array(self.names)
        is_variable = names != _SOURCE
        direct = dict.fromkeys(names[edges[REWARD] & is_variable].tolist())
        found = []
        if direct:
            found.append(f"With no graph to read, it found that {self.briefing.reward} depends on {listing(direct)}.")
        if edges[:, ~is_variable].any():
            found.append("The logs differ from its own steps, so it kept them apart where they do.")
        return found

    def _guess(self, context: Array, t: Array) -> Array:
        return np.asarray(self.state.mean[np.arange(self.briefing.runs), context])

    def _add_logs(self, episodes: Episodes, source: int) -> None:
        briefing, state, steps = self.briefing, self.state, episodes.steps
        if not episodes.rows:
            return
        context = briefing.context(steps.obs, steps.action)
        codes = state.cases[context * len(briefing.arms) + steps.action]
        feedback = feedback_codes(steps.feedback, briefing.finite_feedback, episodes.rows)
        codes[:, 1 : len(state.shown)] = feedback[state.shown[1:]].T
        if briefing.intent and source == 2:  # An experiment's intent is one more value: unknown.
            codes[:, self.names.index(_INTENT)] = briefing.intents
        codes[:, -1] = 1 if source == 1 and not briefing.arms.optional else 2
        weight = np.array(episodes.weight, float)
        most = source * MOST_ROWS // 4
        _add_rounds(state.rounds, np.array(episodes.run, int), codes, weight, state.scale.measured(episodes), most)

    def _plan(self) -> None:
        state = self.state
        own, scale = state.own, state.scale
        means = np.empty((NETWORKS, len(state.cases)))
        for run in np.flatnonzero(scale.high > scale.low).tolist():
            sample = RunRounds.of(state.rounds, run, scale.low[run], scale.high[run])
            draw_networks(self.columns, sample, self.edges[run], self._generators[run], means, self.support[run])
            plays, total, squares = np.moveaxis(own[run], -1, 0)
            overall = sample.squares / sample.rounds
            own_mean = (total + sample.level / 4) / (plays + 1 / 4)
            noise = (np.maximum(squares - total**2 / np.maximum(plays, 1), 0) + 3 * overall) / (
                np.maximum(plays, 1) + 2
            )
            error = overall * self._error(run, noise, overall)
            mean, variance = self._foretold[:, run]
            mean.flat, variance.flat = means.mean(axis=0), means.var(axis=0, ddof=1)
            own_variance = noise / (plays + 1 / 4)
            error = np.maximum(error, (own_mean - mean) ** 2 - 4 * (own_variance + variance))
            doubt = np.maximum(error / (error + own_variance), 1 - own_variance / np.maximum(variance, 1e-12 * noise))
            state.mean[run] = mean + doubt * (own_mean - mean)
            state.variance[run] = np.clip((1 - doubt) * variance + doubt * own_variance, 1e-12 * noise, own_variance)
            state.noise[run] = noise
            self._has_planned[run] = True
        self._counted[:] = own

    def _error(self, run: int, noise: Array, overall: float) -> float:
        """The expected error of the networks, given how they foretold the rewards since each plan."""
        fresh = self.state.own[run] - self._counted[run]
        played = (fresh[..., PLAYS] > 0) & self._has_planned[run]
        plays, total, _ = fresh[played].T
        mean, variance = self._foretold[:, run, played]
        spread = variance + noise[played] / plays + overall * ERRORS[:, None]
        self._credence[run] -= ((total / plays - mean) ** 2 / spread + np.log(spread / spread[0])).sum(axis=1) / 2
        weights = np.exp(self._credence[run] - self._credence[run].max())
        return float((weights * ERRORS).sum() / weights.sum())


def _columns(briefing: Briefing) -> tuple[list[str], Columns]:
    """What each column is called, and how they are laid out."""
    arms, observations, modelled = briefing.arms, briefing.observations, _modelled(briefing)
    obs, intent, arm = np.indices((observations.count, briefing.intents, len(arms))).reshape(3, -1)
    given = {name: (len(observations.values[name]), code) for name, code in digits_of(observations, obs).items()}
    settings = {name: f"the setting of {name}" if arms.optional else name for name in arms.targets}
    for name, code in zip(arms.targets, arms.table[arm].T, strict=True):
        given[settings[name]] = len(arms.values[name]) + arms.optional, code + arms.optional
    if briefing.intent:
        given[_INTENT] = briefing.intents + 1, intent
    if briefing.logs:
        given[_SOURCE] = 3, 0 * arm
    names = [briefing.reward, *modelled, *given]
    values = briefing.finite_feedback
    hard = [name for name in modelled if name not in arms.alternatives and name in arms.targets]
    hard = [name for name in hard if np.array_equal(arms.values[name], values[name])]
    cases = np.zeros((len(arm), len(names)), np.uint8)
    cases[:, -len(given) :] = np.transpose([code for _, code in given.values()])
    return names, Columns(
        sizes=np.array([2, *(len(values[name]) for name in modelled), *(size for size, _ in given.values())]),
        setting=np.array([-1, *(names.index(settings[name]) if name in hard else -1 for name in modelled)]),
        cases=cases,
        edge_cost=math.log(max(len(names) / PARENTS - 1, 1)),
    )


@inplace_kernel
def _add_rounds(rounds: Rounds, run: Array, codes: Array, weight: Array, reward: Array, most: int) -> None:
    for row in range(len(run)):
        if rounds.filled[run[row]] < most:
            add_round(rounds, run[row], codes[row], weight[row], reward[row])


@inplace_kernel
def _choose(state: _UnknownState, turn: Turn) -> None:
    """Score each arm by the higher of two indices: that of its belief, and one that rests on its own rewards."""
    scale = state.scale
    arms, runs = turn.scores.shape
    ahead = (TESTING if state.tests else EARNING) * max(state.steps - turn.clock[0] - 1, 0)
    for run in range(runs):
        context = turn.context[run]
        share = (state.visits[run, context] + 1) / (turn.learned[0] + 1)
        mean, variance, noise = state.mean[run, context], state.variance[run, context], state.noise[run, context]
        low, high = scale.low[run], scale.high[run]
        scores = turn.scores[:, run]
        trust = 1 + (TRUSTED_ROUNDS * arms / (share * state.steps)) ** 2
        for arm in range(arms):
            plays, total, squares = state.own[run, context, arm]
            within, left = min(max(mean[arm], low), high), ahead * share
            doubted = (total + trust * within) / (plays + trust), noise[arm] / (plays + trust)
            scores[arm] = max(
                index(within, variance[arm], noise[arm], left, low, high, scale.bounded),
                index(*doubted, noise[arm], DOUBT * left, low, high, scale.bounded),
            )
            is_owed = undersampled(plays, share * state.steps / arms, is_constant(plays, total, squares))
            if not scale.bounded and (is_owed or high <= low):
                scores[arm] = np.inf
            if not is_allowed(turn, arm, run):
                scores[arm] = -np.inf
        if state.tests:
            single_out(mean, variance, scores)
    pick_best(turn)


@inplace_kernel
def _learn(state: _UnknownState, turn: Turn) -> None:
    measure(state.scale, turn.reward, turn.top)
    codes = state.codes
    for run in range(len(turn.action)):
        context, arm, reward = turn.context[run], turn.action[run], turn.top[run]
        case = state.cases[context * len(turn.scores) + arm]
        for column in range(len(codes)):
            codes[column] = turn.feedback[state.shown[column], run] if 0 < column < len(state.shown) else case[column]
        add_round(state.rounds, run, codes, 1.0, reward)
        credit(state.own[run, context, arm], reward)
        state.visits[run, context] += 1
        gain = state.variance[run, context, arm] / (state.variance[run, context, arm] + state.noise[run, context, arm])
        state.mean[run, context, arm] += gain * (reward - state.mean[run, context, arm])
        state.variance[run, context, arm] *= 1 - gain
