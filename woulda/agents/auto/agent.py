"""How `auto` chooses and learns. docs/auto.md describes the method."""

import math
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.auto.beliefs import MEAN, NOISE, VARIANCE, Beliefs, believe, ceilings, count_logs, revise, revise_run
from woulda.agents.auto.structure import Credit, Structure
from woulda.agents.bandits.counts import PLAYS, SQUARES, TOTAL, credit
from woulda.agents.kernel_agent import KernelAgent, Turn, is_allowed, pick_best
from woulda.agents.protocol import DENSE, BatchRng, require, require_finite, require_room
from woulda.agents.registry import agent
from woulda.agents.rewards import is_constant, measure, undersampled
from woulda.envs.briefing import Briefing
from woulda.scm_core.philox import ATANH, logarithm

EARNING, TESTING = 0.2, 1.0  # How much a round that is left counts towards optimism, for cumulative and simple regret.
WIDENING = 0.2  # of the index of an arm with few samples, where the reward's range is known; otherwise 1
SKEW = 0.8  # How far the index bends towards the middle of a known range: 0 is Gaussian, and 1 is Wilson's interval.
LEFT, LOW, HIGH, INDEX = range(NOISE + 1, NOISE + 5)  # Further rows of `present`.


class AutoState(NamedTuple):
    """All that the kernels work on. Arms are numbered by their place in `menu`."""

    beliefs: Beliefs
    credit: Credit
    menu: Array
    situation: Array  # [context]
    intent: Array  # [context]
    ceiling: Array  # [run, situation, arm]
    rounds: Array  # [run, situation, intent]: how often it came up in play
    watched: Array  # [run, arm]: how many plays of the first family informed it
    present: Array  # [moment, run, arm]: scratch space for the posteriors in each run's context
    leader: Array  # [run]: scratch space
    width: Array  # [run]: of the range on which its posteriors rest
    steps: int
    watches: bool  # whether arm 0 sets nothing, and informs others


@agent("auto", intent=None, logs=True, feedback=True, waits=True, masks=True)
def auto(briefing: Briefing, rng: BatchRng) -> KernelAgent:
    """Use the graph, the intent, logs, feedback and the horizon, on any finite bandit, with nothing to tune.

    It plays only possibly optimal arms, credits each round to every arm of which the graph makes it a fair sample, and
    fuses logs with its own plays. It serves cumulative or simple regret, as the problem asks. It trusts the briefed
    graph, and that the problem does not drift.

    >>> import woulda
    >>> woulda.run("pomis-2", ["auto"], runs=20).mean("auto", "counterfactual_regret") < 12
    True
    """
    require(briefing.horizon == 1, "a bandit, whose episodes have one step. Use 'q-learning' or 'posterior-sampling'")
    require_finite(briefing)
    structure = Structure.of(briefing)
    runs = briefing.runs
    cells = structure.situations * structure.intents * len(structure.menu)
    require_room(cells, "pairs of context and arm", DENSE, "Observe less")
    beliefs = Beliefs.of(briefing, structure)
    if briefing.logs:
        count_logs(beliefs, briefing, structure, briefing.logs)
    for run in range(runs):
        revise_run(beliefs, run)
    obs, intent = np.divmod(np.arange(briefing.contexts), briefing.intents)
    state = AutoState(
        beliefs=beliefs,
        credit=structure.credit,
        menu=structure.menu,
        situation=structure.situation[obs].astype(int),
        intent=intent % structure.intents,
        ceiling=ceilings(briefing, structure),
        rounds=np.zeros_like(beliefs.visits),
        watched=np.zeros((runs, len(structure.menu))),
        present=np.zeros((INDEX + 1, runs, len(structure.menu))),
        leader=np.zeros(runs, np.int32),
        width=beliefs.scale.high - beliefs.scale.low,
        steps=briefing.steps,
        watches=bool(not briefing.arms[structure.menu[0]] and structure.credit.informed_starts[1] > 1),
    )

    def guess(context: Array, t: Array) -> Array:
        present = np.empty((3, context.size, len(structure.menu)))
        _recall(state, context.astype(np.int32).ravel(), present)
        scores = np.full((*context.shape, len(briefing.arms)), -np.inf)
        ceiling = state.ceiling[np.arange(runs), state.situation[context]]
        scores[..., structure.menu] = np.fmin(present[MEAN].reshape(ceiling.shape), ceiling)
        return scores

    choose = _test if briefing.objective == "simple" else _earn
    return KernelAgent(briefing, rng, state, choose, _learn, guess, len(structure.menu))


@inplace_kernel
def _recall(state: AutoState, context: Array, out: Array) -> None:
    """Fill `out[moment, row, arm]`. The rows go through the runs, once or more."""
    runs = len(state.leader)
    for first in range(0, len(context), runs):
        for run in range(runs):
            here = context[first + run]
            believe(state.beliefs, run, state.situation[here], state.intent[here], out, first + run)


@inline_kernel
def _index(mean: float, variance: float, noise: float, left: float, low: float, high: float, bounded: bool) -> float:
    """The mean plus z standard deviations, where z^2 = 2 log(1 + left / samples).

    That is the shape of the Gittins index for a finite horizon: an arm is worth trying only while enough rounds are
    left to profit from it. With few samples z is widened, as in Student's interval, or else one poor start could
    bury the best arm. Within a known range, the deviation is taken near the index, as in Wilson's interval.
    """
    reach: float = 2 * logarithm(1 + left * variance / noise, np.float64, ATANH) * variance
    reach *= 1 + (WIDENING if bounded else 1.0) * reach / noise
    if not bounded:
        return mean + math.sqrt(reach)
    pull = SKEW * reach / max(reach + (mean - low) * (high - mean), 1e-300)
    shift = pull * ((low + high) / 2 - mean)
    return mean + shift + math.sqrt(shift * shift + reach * (1 - pull))


@inline_kernel
def _play_undersampled(state: AutoState, turn: Turn) -> None:
    """Give an infinite score to each arm that the whole run owes a play. What it may find is worth most early on."""
    arms, runs = turn.scores.shape
    for run in range(runs):
        situation, intent = state.situation[turn.context[run]], state.intent[turn.context[run]]
        rounds = (state.rounds[run, situation, intent] + 1) * max(state.steps / (turn.learned[0] + 1), 1.0)
        cells = state.beliefs.cells[run, situation, intent]
        for arm in range(arms):
            plays = cells[arm, PLAYS]
            constant = is_constant(plays, cells[arm, TOTAL], cells[arm, SQUARES])
            if plays == 0 or undersampled(plays, rounds / arms, constant):
                turn.scores[arm, run] = np.inf


@inplace_kernel
def _score(state: AutoState, turn: Turn, eagerness: float) -> None:
    """Set `turn.scores` to each arm's index. A context expects the share of rounds that it has had so far."""
    beliefs = state.beliefs
    present = state.present
    arms, runs = turn.scores.shape
    scale = beliefs.scale
    ahead = eagerness * max(state.steps - turn.clock[0] - 1, 0) / (turn.learned[0] + 1)
    for run in range(runs):
        left = ahead * (state.rounds[run, state.situation[turn.context[run]], state.intent[turn.context[run]]] + 1)
        low, high = scale.low[run], scale.high[run]
        for arm in range(arms):
            present[LEFT, run, arm] = left
            present[LOW, run, arm] = low
            present[HIGH, run, arm] = high
    mean, variance, noise, index = present[MEAN].flat, present[VARIANCE].flat, present[NOISE].flat, present[INDEX].flat
    lefts, lows, highs = present[LEFT].flat, present[LOW].flat, present[HIGH].flat
    for i in range(runs * arms):  # A loop of its own, so that it vectorises.
        index[i] = _index(mean[i], variance[i], noise[i], lefts[i], lows[i], highs[i], scale.bounded)
    for run in range(runs):
        ceiling = state.ceiling[run, state.situation[turn.context[run]]]
        for arm in range(arms):
            turn.scores[arm, run] = min(present[INDEX, run, arm], ceiling[arm])
    if not scale.bounded:
        _play_undersampled(state, turn)


@inplace_kernel
def _earn(state: AutoState, turn: Turn) -> None:
    """For cumulative regret: play the highest index."""
    _recall(state, turn.context, state.present)
    _score(state, turn, EARNING)
    pick_best(turn)
    for run in range(len(turn.action)):
        turn.action[run] = state.menu[turn.action[run]]


@inline_kernel
def _watching_pays(watched: Array, scores: Array, wanted: int, bar: float) -> bool:
    """Whether a round that sets nothing informs more than one of the arms whose index reaches the bar, on average.

    No arm counts for more than the wanted one does, or else a rare arm would wait on common ones.
    """
    informed = 0.0
    for arm in range(len(watched)):
        if scores[arm] >= bar or arm == wanted:
            informed += min(watched[arm], watched[wanted])
    return bool(informed > watched[0] or watched[0] == 0)


@inplace_kernel
def _test(state: AutoState, turn: Turn) -> None:
    """For simple regret: learn about the less certain of the best mean and the highest other index."""
    _recall(state, turn.context, state.present)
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
        bar = min(present[MEAN, leader], scores[rival])
        may_watch = state.watches and is_allowed(turn, 0, run)
        watch = may_watch and _watching_pays(state.watched[run], scores, wanted, bar)
        turn.action[run] = state.menu[0 if watch else wanted]


@inline_kernel
def _agreeing(links: Credit, family: int, turn: Turn, run: int) -> int:
    """The arm of a family that would have set its variables to the values that they took."""
    code = 0
    for place in range(links.member_starts[family], links.member_starts[family + 1]):
        target = links.members[place]
        value = links.table[turn.action[run], target]
        code = code * links.sizes[target] + (value if value >= 0 else turn.feedback[links.feedback_row[target], run])
    return links.first[family] + code  # type: ignore[no-any-return]


@inplace_kernel
def _learn(state: AutoState, turn: Turn) -> None:
    beliefs = state.beliefs
    links = state.credit
    scale = state.beliefs.scale
    measure(scale, turn.reward, turn.top)
    for run in range(len(turn.action)):
        situation, intent = state.situation[turn.context[run]], state.intent[turn.context[run]]
        family = links.family[turn.action[run]]
        reward = turn.top[run]
        state.rounds[run, situation, intent] += 1
        beliefs.visits[run, situation, intent] += 1
        for link in range(links.informed_starts[family], links.informed_starts[family + 1]):
            arm = _agreeing(links, links.informed[link], turn, run)
            credit(beliefs.cells[run, situation, intent, arm], reward)
            if family == 0:
                state.watched[run, arm] += 1
            revise(beliefs, run, situation, arm)
        if scale.high[run] - scale.low[run] > state.width[run]:
            state.width[run] = scale.high[run] - scale.low[run]
            revise_run(beliefs, run)
