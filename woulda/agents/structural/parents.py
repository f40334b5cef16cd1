"""Learners that keep their statistics for each value of the reward's parents, so that one round informs every arm."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.bandits.counts import PLAYS, CountingAgent, Counts, Forgetting, count, mean_rewards
from woulda.agents.bandits.optimism import UcbState, Weight, score_ucb, ucb
from woulda.agents.bandits.thompson import recall_beliefs, score_gaussian, thompson
from woulda.agents.gamma import draw_betas
from woulda.agents.kernel_agent import FEW_RUNS, ROW, Turn, pick_best
from woulda.agents.protocol import BatchRng, require
from woulda.agents.registry import agent
from woulda.agents.state import restorable
from woulda.envs.arms import Arms
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.envs.observations import index_of
from woulda.envs.parent_laws import ParentLaws


def told_laws(briefing: Briefing, guarded: bool = False) -> ParentLaws:
    """The briefed laws of the reward's parents. Unless the agent is `guarded`, the parents must screen off the arm."""
    require(briefing.parents, "the law of the reward's parents under each arm. Remove parents = false")
    require(briefing.feedback, "to see the reward's parents. Remove feedback = false")
    require(briefing.contexts == 1, "to be blind, as the laws that it is told are. Remove observe and intent = true")
    require(
        guarded or not briefing.graph.spouses(briefing.reward),
        f"{briefing.reward} to share no hidden cause with another variable. Use 'thompson' or 'auto'",
    )
    assert briefing.parents
    return briefing.parents


def feedback_digits(briefing: Briefing, laws: ParentLaws) -> Array:
    """For each parent in order: its group, its row of `Turn.feedback`, and its number of values."""
    rows = list(briefing.finite_feedback)
    digits = [(g, rows.index(name), len(group[name])) for g, group in enumerate(laws.groups) for name in group]
    return np.array(digits, np.int32).reshape(-1, 3)


@inline_kernel
def read_groups(digits: Array, turn: Turn, out: Array) -> None:
    """Set `out[group, run]` to the value that each group of parents just took."""
    out[:] = 0
    for parent in range(len(digits)):
        group, row, size = digits[parent]
        value = out[group]
        seen = turn.feedback[row]
        for run in range(len(value)):
            value[run] = value[run] * size + seen[run]


@restorable(skipped="values")
class _Pooled(NamedTuple):
    """An ordinary learner, with its own `turn`, whose arms are the values of the parents."""

    counts: Counts
    learner: Any
    turn: Turn
    probabilities: Array  # [value, arm]
    digits: Array
    values: Array  # [1, run]: the learner's actions
    ties: Array  # [arm, run]: so small that it only makes a run keep to one of several equal arms
    unseen: float  # within a known range, the score of a value before it is first seen

    @classmethod
    def of(
        cls, briefing: Briefing, laws: ParentLaws, build: Callable[[Briefing], CountingAgent], unseen: float = 1.0
    ) -> "_Pooled":
        require(
            laws.factors.shape[:2] == (1, 1),
            "the reward's parents to have few enough joint values for one table. Use 'importance-bandit'",
        )
        probabilities = laws.factors[0, 0]
        logs = briefing.logs

        def by_value(episodes: Episodes) -> Episodes:
            values = index_of(laws.groups[0], episodes.steps.feedback, len(episodes.run))
            return replace(episodes, steps=episodes.steps._replace(action=values))

        if logs:
            logs = logs.map(by_value)
        inner = build(replace(briefing, arms=Arms.finite({"parents": np.arange(len(probabilities))}, False), logs=logs))
        digits = feedback_digits(briefing, laws)
        values = inner.turn.action[None]
        nudge = 1e-12 if inner.counts.scale.bounded else 0.0
        ties = nudge * np.ascontiguousarray(inner.rng.uniform(len(briefing.arms)).T)
        return cls(inner.counts, inner.state, inner.turn, probabilities, digits, values, ties, unseen)

    def means(self, context: Array, t: Array) -> Array:
        """Each arm's mean, where a value that was never seen pays the run's average."""
        cells = self.counts.cells[:, 0]
        means = np.where(cells[..., PLAYS] > 0, mean_rewards(cells), mean_rewards(cells.sum(axis=1), 0.0)[:, None])
        mixed = np.zeros(self.ties.shape)
        _mix(self.probabilities, means.T.copy(), mixed)
        return mixed.T


_through_parents = functools.partial(agent, batch=128, observe=False, feedback=True, parents=True, waits=True)


@_through_parents("c-thompson")
def c_thompson(briefing: Briefing, rng: BatchRng, forgetting: Forgetting = 1.0) -> CountingAgent:
    """Thompson sampling over the values of the reward's parents, whose law under each arm it is told (Lu et al., 2020).

    It assumes that an arm reaches the reward only through those parents.
    """
    state = _Pooled.of(briefing, told_laws(briefing), lambda values: thompson(values, rng, forgetting))
    choose = _choose_beta if state.counts.scale.bounded else _choose_gaussian
    return CountingAgent(briefing, rng, state, choose, _learn, state.means)


@_through_parents("c-ucb")
def c_ucb(briefing: Briefing, rng: BatchRng, c: Weight = 1.0, forgetting: Forgetting = 1.0) -> CountingAgent:
    """UCB over the values of the reward's parents, whose law under each arm it is told (Lu et al., 2020).

    It assumes that an arm reaches the reward only through those parents. The bonus is `c` sqrt(log(steps) / n), and
    the paper has c = 2.
    """
    return _c_ucb(briefing, rng, told_laws(briefing), c, forgetting)


def _c_ucb(briefing: Briefing, rng: BatchRng, laws: ParentLaws, c: float, forgetting: float) -> CountingAgent:
    require(np.isfinite(briefing.reward_range).all(), "rewards with a known range. Use 'c-thompson'")
    build = functools.partial(ucb, rng=rng, c=c, anytime=False, forgetting=forgetting)
    state = _Pooled.of(briefing, laws, build, _first_bonus(briefing, c))
    return CountingAgent(briefing, rng, state, _choose_ucb, _learn, state.means)


def _first_bonus(briefing: Briefing, c: float) -> float:
    return c * math.sqrt(math.log(briefing.steps))


@inplace_kernel
def _mix(probabilities: Array, by_value: Array, out: Array) -> None:
    """Add to `out[arm, run]` the mean of `by_value[value, run]` under each arm, in the same order for any batch."""
    values, arms = probabilities.shape
    runs = out.shape[1]
    for value in range(values):
        by_arm, worth = probabilities[value], by_value[value]
        if runs < FEW_RUNS:
            for run in range(runs):
                each = worth[run]
                for arm in range(arms):
                    out[arm, run] += by_arm[arm] * each if by_arm[arm] > 0 else 0.0
        else:
            for arm in range(arms):
                total, share = out[arm], by_arm[arm]
                if share > 0:
                    for run in range(runs):
                        total[run] += share * worth[run]


@inline_kernel
def _pick_best_mixture(state: _Pooled, turn: Turn) -> None:
    for lane in range(turn.scores.size):
        turn.scores.flat[lane] = state.ties.flat[lane]
    _mix(state.probabilities, state.turn.scores, turn.scores)
    pick_best(turn)


@inplace_kernel
def _choose_beta(state: _Pooled, turn: Turn) -> None:
    recall_beliefs(state.learner, state.turn)
    draw_betas(state.learner.pairs, turn.key, turn.clock[0], state.turn.scores)
    _pick_best_mixture(state, turn)


@inplace_kernel
def _choose_gaussian(state: _Pooled, turn: Turn) -> None:
    """An undersampled value counts as more than any reward seen. The margin grows, to outweigh any mixture."""
    state.turn.clock[0] = turn.clock[0]
    score_gaussian(state.learner, state.turn)
    scores = state.turn.scores.flat
    row = state.turn.lanes[ROW]
    scale = state.counts.scale
    optimistic = turn.top
    margin = math.log1p(turn.clock[0] / len(state.probabilities)) / 4
    for run in range(len(optimistic)):
        low, high = scale.low[run], scale.high[run]
        optimistic[run] = high + margin * (high - low) if low <= high else 0.0
    for lane in range(len(row)):
        scores[lane] = scores[lane] if scores[lane] < np.inf else optimistic[row[lane]]
    _pick_best_mixture(state, turn)


@inplace_kernel
def _choose_ucb(state: _Pooled, turn: Turn) -> None:
    score_ucb(state.learner, state.turn)
    scores = state.turn.scores.flat
    for lane in range(state.turn.scores.size):
        scores[lane] = scores[lane] if scores[lane] < np.inf else state.unseen
    _pick_best_mixture(state, turn)


@inplace_kernel
def _learn(state: _Pooled, turn: Turn) -> None:
    read_groups(state.digits, turn, state.values)
    for run in range(len(turn.reward)):
        state.turn.reward[run] = turn.reward[run]
    count(state.counts, state.turn)


class _Guarded(NamedTuple):
    """`c-ucb` and `ucb` side by side, and for each run whether the first is still `trusted`."""

    counts: Counts
    alone: UcbState
    turn: Turn
    pooled: _Pooled
    trusted: Array
    slack: Array  # [arm, run]: scratch space
    bonus: float  # after one play
    opening: int  # steps


@_through_parents("hac-ucb")
def hac_ucb(briefing: Briefing, rng: BatchRng, c: Weight = 1.0, forgetting: Forgetting = 1.0) -> CountingAgent:
    """`c-ucb`, until an arm's own rewards contradict it, and `ucb` from then on (Bilodeau, Wang and Roy, 2022).

    It first plays every arm about sqrt(steps) / arms times. The test is that of the authors' code.
    """
    pooling = _c_ucb(briefing, rng, told_laws(briefing, guarded=True), c, forgetting)
    alone = ucb(briefing, rng, c=c, anytime=False, forgetting=forgetting)
    arms = len(briefing.arms)
    trusted = np.ones(briefing.runs, bool)
    opening = arms * round(math.sqrt(briefing.steps) / arms + 1)
    slack = np.zeros((arms, briefing.runs))
    bonus = _first_bonus(briefing, c)
    state = _Guarded(alone.counts, alone.state, alone.turn, pooling.state, trusted, slack, bonus, opening)

    def guess(context: Array, t: Array) -> Array:
        return np.where(trusted[:, None], pooling.guess(context, t), alone.guess(context, t))

    return CountingAgent(briefing, rng, state, _choose_guarded, _learn_both, guess)


@inline_kernel
def _test(state: _Guarded, turn: Turn) -> None:
    """Stop trusting the parents where an arm's two bounds differ by more than twice their bonuses allow."""
    pooled = state.pooled
    bonuses = state.pooled.turn.scores
    slack = state.slack.flat
    row = turn.lanes[ROW]
    for lane in range(bonuses.size):
        bonuses.flat[lane] = state.bonus / math.sqrt(max(pooled.counts.present[PLAYS, lane], 1.0))
    state.slack[:] = 0
    _mix(pooled.probabilities, bonuses, state.slack)
    for lane in range(len(row)):
        excess = state.turn.scores.flat[lane] - turn.scores.flat[lane]
        if not -2 * slack[lane] <= excess <= 2 * (state.bonus / math.sqrt(state.counts.present[PLAYS, lane])):
            state.trusted[row[lane]] = False


@inplace_kernel
def _choose_guarded(state: _Guarded, turn: Turn) -> None:
    if turn.clock[0] < state.opening:
        turn.action[:] = turn.clock[0] % len(turn.scores)
        return
    state.turn.clock[0] = turn.clock[0]
    score_ucb(state.alone, state.turn)
    pick_best(state.turn)
    _choose_ucb(state.pooled, turn)
    _test(state, turn)
    for run in range(len(turn.action)):
        turn.action[run] = turn.action[run] if state.trusted[run] else state.turn.action[run]


@inplace_kernel
def _learn_both(state: _Guarded, turn: Turn) -> None:
    count(state.counts, turn)
    _learn(state.pooled, turn)
