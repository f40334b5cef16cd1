"""The kernels with which `auto` chooses and learns on a finite bandit."""

import math
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.auto.beliefs import MEAN, NOISE, VARIANCE, Beliefs, believe, posterior, revise, revise_runs
from woulda.agents.auto.ignored import NO_LENS, Ignored
from woulda.agents.auto.index import EARNING, TESTING, index
from woulda.agents.auto.pooling import COVER, NAIVE_MEAN, NAIVE_VARIANCE, WATCHING
from woulda.agents.auto.tables import OWN, WATCHED, TableCounts, count, encode
from woulda.agents.bandits.counts import PLAYS, SQUARES, TOTAL, credit
from woulda.agents.kernel_agent import Turn, is_allowed, pick_best
from woulda.agents.rewards import is_constant, measure, undersampled
from woulda.agents.state import restorable

LEFT, LOW, HIGH, INDEX = range(NOISE + 1, NOISE + 5)  # Further rows of `present`.
# An arm's *budget* is the rounds that a run has for each arm in a context, times the eagerness.
TRUST = 400.0  # Should the graph or the logs be wrong, a belief is worth 1 + (this / the budget)^2 plays.
FULL_DOUBT = 2000.0  # The rounds left count for that case by the budget over this, and at most in full.
ALONE = 0.05  # How much a round that is left counts for the case that an intent is unlike all others.
WEAK, STRONG = 0.02, 0.25  # The squared bias from ignoring hidden causes, over the variance of a reward, at even odds.


@restorable(skipped="leader")
class AutoState(NamedTuple):
    """All that the kernels work on. Arms are numbered by their place in `menu`."""

    beliefs: Beliefs
    tables: TableCounts
    ignored: Ignored
    pooled: Array  # [run, case, arm, field]: the tables' estimates. It has no cases if there are none.
    menu: Array
    place: Array  # [briefed arm]: its place in the menu, or -1
    situation: Array  # [context]
    intent: Array  # [context]
    case: Array  # [context]: the two, numbered together
    rounds: Array  # [run, situation, intent]: how often it came up in play
    present: Array  # [moment, run, arm]: scratch space for the posteriors in each run's context
    rival: Array  # the same, for the case that what it shares or borrows is wrong
    doubts: bool  # whether its beliefs rest on tables or logs
    leader: Array  # [run]: scratch space
    width: Array  # [run]: of the range on which its posteriors rest
    steps: int
    has_logs: bool
    watches: bool  # whether arm 0 sets nothing, and informs others


@inline_kernel
def lean(mean: float, variance: float, noise: float, naive_mean: float, naive_variance: float) -> tuple[float, float]:
    """Move an exact estimate towards a surer, naive one, as far as their gap suggests that hidden causes are weak.

    The naive one has read the same rounds and more. So but for its bias, the gap has the difference of their variances
    (Hausman, 1978).
    """
    spare, gap = variance - naive_variance, naive_mean - mean
    weak, strong = spare + WEAK * noise, spare + STRONG * noise
    odds = math.sqrt(strong / weak) * math.exp(gap * gap * (1 / strong - 1 / weak) / 2)
    chance, near, far = odds / (1 + odds), spare / weak, spare / strong
    gain = chance * near + (1 - chance) * far
    return mean + gain * gap, variance - gain * spare + chance * (1 - chance) * ((near - far) * gap) ** 2


@inline_kernel
def _heeds(state: AutoState, run: int) -> bool:
    """Whether a run has found that what the graph ignores matters. It then goes by its own plays alone."""
    return bool(state.ignored.heeded[run] != NO_LENS)


@inline_kernel
def _samples(state: AutoState, run: int, context: int, arm: int) -> tuple[float, float, float]:
    """The plays, total and squares of the rounds that are fair samples of an arm in just this context."""
    ignored = state.ignored
    if _heeds(state, run):
        cell = ignored.counts[run, ignored.row[ignored.heeded[run], context], arm]
    else:
        cell = state.beliefs.cells[run, state.situation[context], state.intent[context], arm]
    return cell[PLAYS], cell[TOTAL], cell[SQUARES]


@inline_kernel
def _believe_alone(state: AutoState, run: int, context: int, out: Array, row: int) -> None:
    """Fill `out[moment, row, arm]` with what each arm's samples say by themselves."""
    low, high = state.beliefs.scale.low[run], state.beliefs.scale.high[run]
    for arm in range(len(state.menu)):
        plays, total, squares = _samples(state, run, context, arm)
        out[MEAN, row, arm], out[VARIANCE, row, arm], out[NOISE, row, arm] = posterior(plays, total, squares, low, high)


@inplace_kernel
def recall(state: AutoState, pooled: Array, context: Array, out: Array) -> None:
    """Fill `out[moment, row, arm]` with the flat belief or the `pooled` one, whichever is the less uncertain.

    The rows go through the runs, once or more.
    """
    runs = len(state.leader)
    for first in range(0, len(context), runs):
        for run in range(runs):
            row = first + run
            if _heeds(state, run):
                _believe_alone(state, run, context[row], out, row)
                continue
            believe(state.beliefs, run, state.situation[context[row]], state.intent[context[row]], out, row)
            if pooled.size:
                estimates = pooled[run, state.case[context[row]]]
                for arm in range(len(estimates)):
                    if estimates[arm, VARIANCE] < out[VARIANCE, row, arm]:
                        for moment in range(3):
                            out[moment, row, arm] = estimates[arm, moment]
                    own, naive = out[:, row, arm], estimates[arm]
                    if naive[NAIVE_VARIANCE] < own[VARIANCE]:
                        own[MEAN], own[VARIANCE] = lean(
                            own[MEAN], own[VARIANCE], own[NOISE], naive[NAIVE_MEAN], naive[NAIVE_VARIANCE]
                        )


@inline_kernel
def _rounds(state: AutoState, run: int, context: int) -> float:
    """How often a context has come up in play, with the present round."""
    if _heeds(state, run):
        rounds = 1.0
        for arm in range(len(state.menu)):
            rounds += _samples(state, run, context, arm)[PLAYS]
        return rounds
    return float(state.rounds[run, state.situation[context], state.intent[context]] + 1)


@inline_kernel
def _expected_rounds(state: AutoState, turn: Turn, run: int) -> float:
    """How often the present context comes up in the whole run, if it keeps the share that it has had so far."""
    return float(_rounds(state, run, turn.context[run]) * max(state.steps / (turn.learned[0] + 1), 1.0))


@inline_kernel
def _play_undersampled(state: AutoState, turn: Turn) -> None:
    """Give an infinite score to each arm that the whole run owes a play. What it may find is worth most early on."""
    arms, runs = turn.scores.shape
    for run in range(runs):
        rounds = _expected_rounds(state, turn, run)
        for arm in range(arms):
            plays, total, squares = _samples(state, run, turn.context[run], arm)
            constant = is_constant(plays, total, squares)
            owed = plays == 0 or undersampled(plays, rounds / arms, constant)
            if owed and state.pooled.size and not _heeds(state, run):
                estimate = state.pooled[run, state.case[turn.context[run]], arm]
                covered = estimate[VARIANCE] < np.inf and estimate[COVER] >= 1
                owed = not covered or undersampled(estimate[COVER], rounds / arms, False)
            if owed:
                turn.scores[arm, run] = np.inf


@inplace_kernel
def _fill_indices(present: Array, bounded: bool) -> None:
    """A loop of its own, so that it vectorises."""
    mean, variance, noise, out = present[MEAN].flat, present[VARIANCE].flat, present[NOISE].flat, present[INDEX].flat
    left, low, high = present[LEFT].flat, present[LOW].flat, present[HIGH].flat
    for i in range(present[INDEX].size):
        out[i] = index(mean[i], variance[i], noise[i], left[i], low[i], high[i], bounded)


@inline_kernel
def _doubt(state: AutoState, turn: Turn, eagerness: float) -> None:
    """Fill in the beliefs for the case that the graph or the logs are wrong.

    What is believed then counts as some plays beside the arm's own: the longer the run, the fewer, and the
    more the rounds that are left count. So a long enough run tries every arm as a flat learner would.
    """
    present, doubted = state.present, state.rival
    for run in range(len(turn.action)):
        own = state.beliefs.own[run, state.situation[turn.context[run]], state.intent[turn.context[run]]]
        budget = eagerness * _expected_rounds(state, turn, run) / len(own)
        trust, doubt = 1 + (TRUST / budget) ** 2, min(budget / FULL_DOUBT, 1.0)
        for arm in range(len(own)):
            plays = own[arm, PLAYS] + trust
            low, high = present[LOW, run, arm], present[HIGH, run, arm]
            noise = max(present[NOISE, run, arm], (high - low) ** 2 / (2 * plays + 4))
            doubted[MEAN, run, arm] = (own[arm, TOTAL] + trust * present[MEAN, run, arm]) / plays
            doubted[VARIANCE, run, arm] = noise / plays
            doubted[NOISE, run, arm] = noise
            doubted[LEFT, run, arm] = doubt * present[LEFT, run, arm]
            doubted[LOW, run, arm] = low
            doubted[HIGH, run, arm] = high


@inline_kernel
def _stand_alone(state: AutoState, turn: Turn) -> None:
    """Fill in the beliefs for the case that an arm pays under this intent as under no other.

    Nothing is pooled or borrowed, so an untried pair keeps all the optimism that the experiment's average allows.
    """
    present, alone = state.present, state.rival
    for run in range(len(turn.action)):
        believed = state.beliefs.alone[run, state.situation[turn.context[run]], state.intent[turn.context[run]]]
        for arm in range(len(believed)):
            for moment in range(3):
                alone[moment, run, arm] = believed[arm, moment]
            alone[LEFT, run, arm] = ALONE * present[LEFT, run, arm]
            alone[LOW, run, arm] = present[LOW, run, arm]
            alone[HIGH, run, arm] = present[HIGH, run, arm]


@inplace_kernel
def _raise_indices(state: AutoState) -> None:
    """Give each arm the index of its `rival` belief, where that is the higher."""
    present, rival = state.present, state.rival
    _fill_indices(rival, state.beliefs.scale.bounded)
    for run in range(present.shape[1]):
        if not _heeds(state, run):
            for arm in range(present.shape[2]):
                present[INDEX, run, arm] = max(present[INDEX, run, arm], rival[INDEX, run, arm])


@inplace_kernel
def _score(state: AutoState, turn: Turn, eagerness: float) -> None:
    """Set `turn.scores` to each arm's index. A context expects the share of rounds that it has had so far."""
    present = state.present
    arms, runs = turn.scores.shape
    scale = state.beliefs.scale
    ahead = eagerness * max(state.steps - turn.clock[0] - 1, 0) / (turn.learned[0] + 1)
    for run in range(runs):
        left = ahead * _rounds(state, run, turn.context[run])
        low, high = scale.low[run], scale.high[run]
        for arm in range(arms):
            present[LEFT, run, arm] = left
            present[LOW, run, arm] = low
            present[HIGH, run, arm] = high
    _fill_indices(present, scale.bounded)
    if state.doubts:
        _doubt(state, turn, eagerness)
        _raise_indices(state)
    if state.beliefs.cells.shape[2] > 1:
        _stand_alone(state, turn)
        _raise_indices(state)
    for run in range(runs):
        ceiling = state.beliefs.ceiling[run, state.situation[turn.context[run]]]
        is_capped = not _heeds(state, run)
        for arm in range(arms):
            turn.scores[arm, run] = min(present[INDEX, run, arm], ceiling[arm] if is_capped else np.inf)
    if not scale.bounded:
        _play_undersampled(state, turn)


@inplace_kernel
def earn(state: AutoState, turn: Turn) -> None:
    """For cumulative regret: play the highest index."""
    recall(state, state.pooled, turn.context, state.present)
    _score(state, turn, EARNING)
    pick_best(turn)
    for run in range(len(turn.action)):
        turn.action[run] = state.menu[turn.action[run]]


@inline_kernel
def _watching_pays(estimates: Array, scores: Array, wanted: int, bar: float) -> bool:
    """Whether a round that sets nothing is worth more than one play to the arms whose index reaches the bar.

    No arm counts for more than the wanted one does, or else a rare arm would wait on common ones.
    """
    if estimates[wanted, VARIANCE] == np.inf:
        return False
    informed = 0.0
    for arm in range(len(estimates)):
        if scores[arm] >= bar or arm == wanted:
            worth = estimates[arm, WATCHING] if estimates[arm, VARIANCE] < np.inf else 0.0
            informed += min(worth if arm else 1.0, estimates[wanted, WATCHING])
    return informed > 1


@inplace_kernel
def identify(state: AutoState, turn: Turn) -> None:
    """For simple regret: learn about the less certain of the best mean and the highest other index."""
    recall(state, state.pooled, turn.context, state.present)
    for run in range(len(turn.action)):
        for arm in range(len(state.menu)):
            turn.scores[arm, run] = state.present[MEAN, run, arm]
    pick_best(turn)
    _score(state, turn, TESTING)
    for run in range(len(turn.action)):
        state.leader[run] = turn.action[run]
        turn.scores[turn.action[run], run] = -np.inf
    pick_best(turn)
    for run in range(len(turn.action)):
        leader = state.leader[run]
        rival = turn.action[run]
        present = state.present[:, run]
        scores = turn.scores[:, run]
        wanted = leader if present[VARIANCE, leader] > present[VARIANCE, rival] and scores[rival] < np.inf else rival
        if state.watches and is_allowed(turn, 0, run) and not _heeds(state, run):
            context = turn.context[run]
            never = state.beliefs.own[run, state.situation[context], state.intent[context], 0, PLAYS] == 0
            bar = min(present[MEAN, leader], scores[rival])
            if never or _watching_pays(state.pooled[run, state.case[context]], scores, wanted, bar):
                wanted = 0
        turn.action[run] = state.menu[wanted]


@inline_kernel
def _nudge(estimate: Array, reward: float) -> None:
    """One Kalman step on the arm that was played, which serves until the tables are read again."""
    if estimate[VARIANCE] < np.inf:
        gain = estimate[VARIANCE] / (estimate[VARIANCE] + estimate[NOISE])
        estimate[MEAN] += gain * (reward - estimate[MEAN])
        estimate[VARIANCE] *= 1 - gain
        estimate[COVER] += 1


@inplace_kernel
def learn(state: AutoState, turn: Turn) -> None:
    """Count a step for its own arm, and in every table that it informs."""
    beliefs, tables = state.beliefs, state.tables
    scale = beliefs.scale
    measure(scale, turn.reward, turn.top)
    for run in range(len(turn.action)):
        situation, intent = state.situation[turn.context[run]], state.intent[turn.context[run]]
        action = turn.action[run]
        arm = state.place[action]
        reward = turn.top[run]
        state.rounds[run, situation, intent] += 1
        beliefs.visits[run, situation, intent] += 1
        if arm >= 0:
            credit(beliefs.cells[run, situation, intent, arm], reward)
            if state.has_logs:
                credit(beliefs.own[run, situation, intent, arm], reward)
            revise(beliefs, run, situation, arm)
            for lens in range(len(state.ignored.row)):
                credit(state.ignored.counts[run, state.ignored.row[lens, turn.context[run]], arm], reward)
        if state.pooled.size and tables.regime[action] >= 0:
            encode(tables, state.case[turn.context[run]], action, turn.feedback, run)
            count(tables, run, OWN, tables.regime[action], reward, 1.0)
            if state.watches and arm == 0:
                count(tables, run, WATCHED, tables.regime[action], reward, 1.0)
            if arm >= 0:
                _nudge(state.pooled[run, state.case[turn.context[run]], arm], reward)
        if scale.high[run] - scale.low[run] > state.width[run]:
            state.width[run] = scale.high[run] - scale.low[run]
            revise_runs(beliefs, run, run + 1)
