"""Best-arm identification on a fixed budget, with no causal knowledge and among independent causes."""

from functools import partial
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel, kernel
from woulda.agents.bandits.counts import PLAYS, TOTAL, CountingAgent, Counts, credit, mean_rewards
from woulda.agents.kernel_agent import Turn, draw_uniform, look_up, pick_best
from woulda.agents.protocol import BatchRng, require, require_seen_mask
from woulda.agents.registry import agent
from woulda.agents.rewards import measure
from woulda.agents.state import expect_below, restorable
from woulda.agents.waiting import longest_wait
from woulda.envs.briefing import Briefing


@restorable(changing="order left next")
class _Tournament(NamedTuple):
    """In each run and context, the first `left` of `order` are still in, and the one at `next` is the next to play."""

    counts: Counts
    quota: Array  # [context, number of arms left], or one row for all contexts
    order: Array
    left: Array
    next: Array
    chosen: Array  # [run, context, arm]: its plays, with those whose rewards are still to come

    def restored(self, briefing: Briefing) -> None:
        """See `restorable`."""
        arms = self.order.shape[2]
        expect_below(self.order, arms)
        expect_below(self.left, arms + 1)
        expect_below(self.next, np.maximum(self.left, 1))


@agent("successive-rejects", waits=True, masks=True)
def successive_rejects(briefing: Briefing, rng: BatchRng) -> CountingAgent:
    """Play the remaining arms equally, and drop the worst after each phase (Audibert, Bubeck and Munos, 2010).

    It serves simple regret. Each context has its own tournament, on an equal share of the steps. While a phase's
    rewards are late, it goes on playing all the remaining arms.
    """
    counts = Counts.of_rounds(briefing)
    require_seen_mask(briefing)
    arms = len(briefing.arms)
    allowed = np.ones((1, arms), bool) if briefing.allowed is None else briefing.allowed.repeat(briefing.intents, 0)
    entrants = allowed.sum(axis=1)
    budget = briefing.steps // briefing.contexts
    require(
        budget > arms, f"more steps than arms in each context. Ask for at least {(arms + 1) * briefing.contexts} steps"
    )
    left = np.maximum(np.arange(arms + 1), 1)
    quotas = {n: np.ceil((budget - n) / ((0.5 + (1 / left[2 : n + 1]).sum()) * left)) for n in np.unique(entrants)}
    quota = np.array([quotas[n] for n in entrants])
    shape = counts.cells.shape[:2]
    order = (rng.uniform(1, arms) + ~allowed).argsort(axis=2, kind="stable") + np.zeros((*shape, 1), int)
    state = _Tournament(
        counts, quota, order, np.full(shape, entrants), next=np.zeros(shape, np.int64), chosen=np.zeros(order.shape)
    )

    def survivors(context: Array, t: Array) -> Array:
        runs = np.arange(briefing.runs)
        still_in = order[runs, context].argsort(axis=-1) < state.left[runs, context, None]
        return np.where(still_in, mean_rewards(counts.at(context), -1e300), -np.inf)

    return CountingAgent(briefing, rng, state, _choose_survivor, guess=survivors)


@partial(kernel, _nrt=True)  # Sorting allocates, although the kernel that calls this does not.
def _rank(cells: Array, order: Array, turn: Turn, run: int) -> None:
    """Put arms in order of falling mean, and ties at random."""
    keys = np.empty(len(order))
    for place, arm in enumerate(order):
        keys[place] = -draw_uniform(turn, run, arm)
    shuffled = order[np.argsort(keys, kind="mergesort")]
    for place, arm in enumerate(shuffled):
        keys[place] = -cells[arm, TOTAL] / cells[arm, PLAYS]
    for place, rank in enumerate(np.argsort(keys, kind="mergesort")):  # stable, so ties stay shuffled
        order[place] = shuffled[rank]


@inline_kernel
def _least(plays: Array, order: Array) -> int:
    """The first place in `order` of an arm with the fewest plays."""
    least = 0
    for place in range(1, len(order)):
        if plays[order[place]] < plays[order[least]]:
            least = place
    return least


@inplace_kernel
def _choose_survivor(state: _Tournament, turn: Turn) -> None:
    """At the end of a phase, the worst arms drop out until the rest are owed more plays."""
    for run in range(len(turn.action)):
        context = turn.context[run]
        order, left, place = state.order[run, context], state.left[run, context], state.next[run, context]
        cells = state.counts.cells[run, context]
        quota = state.quota[min(context, len(state.quota) - 1)]
        plays, chosen = cells[:, PLAYS], state.chosen[run, context]
        while left > 1 and max(plays[order[place]], chosen[order[place]]) >= quota[left]:
            place += 1
            if place == left:
                fewest = plays[order[_least(plays, order[:left])]]
                if fewest < quota[left]:  # Some of the phase's rewards are still to come.
                    place = _least(chosen, order[:left])
                    break
                _rank(cells, order[:left], turn, run)
                place = 0
                while left > 1 and fewest >= quota[left]:
                    left -= 1
        arm = order[place]
        turn.action[run] = arm
        chosen[arm] = max(plays[arm], chosen[arm]) + 1
        state.left[run, context] = left
        state.next[run, context] = place


@restorable(changing="clock owed")
class _Watching(NamedTuple):
    counts: Counts
    matching: Array  # [feedback variable, its position]: the arm that sets it so, or -1
    watch: int  # how many of a context's steps only observe
    clock: Array  # [run, context]: its steps so far
    owed: Array  # [run, context, arm]: plays still due to a rare arm


@agent("parallel-bandit", feedback=True, waits=True)
def parallel_bandit(briefing: Briefing, rng: BatchRng) -> CountingAgent:
    """Observe for half the steps, then play the arms that rarely occurred (Lattimore et al., 2016, Algorithm 1).

    It serves simple regret, and assumes that seeing a variable's value is as good as setting it.
    """
    arms = briefing.arms
    finite = list(briefing.finite_feedback)
    single = arms.optional and len(arms) > 1 and not arms[0] and (arms.table >= 0).sum(axis=1).max() == 1
    require(single, "arms that each set one variable, or none. Use intervene with max_targets = 1")
    require(not arms.soft, "hard interventions, but targets list alternatives. Use 'successive-rejects'")
    require(set(arms.targets) <= set(finite), "to see every target after each round. List them under feedback")
    counts = Counts.of_rounds(briefing)
    matching = np.full((len(finite), max(len(values) for values in arms.values.values())), -1)
    arm, target = np.nonzero(arms.table >= 0)
    matching[np.array([finite.index(name) for name in arms.targets])[target], arms.table[arm, target]] = arm
    shape = counts.cells.shape[:3]
    useful = briefing.steps - longest_wait(briefing)  # The others pass while it waits to hear what it observed.
    require(useful > 0, "to hear what it observed before the run ends. Lower the delay or the batch")
    watch = max(1, useful // briefing.contexts // 2)
    state = _Watching(counts, matching, watch, clock=np.zeros(shape[:2], int), owed=np.zeros(shape, np.int32))
    require(briefing.logs is None, "to observe for itself, so it takes no logs. Remove logs = true")
    return CountingAgent(briefing, rng, state, _choose_owed, _learn_by_watching)


@inplace_kernel
def _choose_owed(state: _Watching, turn: Turn) -> None:
    """Arm 0 sets nothing, and is played whenever no rare arm is owed a play."""
    if turn.learned[0] < state.watch:
        turn.action[:] = 0
        return
    _, contexts, arms = state.owed.shape
    for run in range(len(turn.action)):
        turn.action[run] = (run * contexts + turn.context[run]) * arms
    look_up(state.owed, turn.action, turn)
    turn.scores[0, :] = 0.5
    pick_best(turn)
    for run in range(len(turn.action)):
        if turn.action[run]:
            state.owed[run, turn.context[run], turn.action[run]] -= 1


@inline_kernel
def _share_out(cells: Array, watch: int, owed: Array) -> None:
    """Share out the second half among the rare arms: the most, k, that each matched under 1/k of the rounds."""
    rare = 0
    while True:
        fewer = 0
        for arm in range(len(cells)):
            fewer += cells[arm, PLAYS] * (rare + 1) < watch
        if fewer <= rare:
            break
        rare += 1
    for arm in range(len(cells)):
        rank = 0
        for other in range(len(cells)):
            rank += cells[other, PLAYS] <= cells[arm, PLAYS]
        owed[arm] = max(1, watch // rare) if rank <= rare or cells[arm, PLAYS] == 0 else 0
    for arm in range(len(cells)):
        if owed[arm]:
            cells[arm, :] = 0


@inplace_kernel
def _learn_by_watching(state: _Watching, turn: Turn) -> None:
    measure(state.counts.scale, turn.reward, turn.top)
    for run in range(len(turn.action)):
        context, arm, reward = turn.context[run], turn.action[run], turn.top[run]
        cells = state.counts.cells[run, context]
        state.clock[run, context] += 1
        if arm:
            credit(cells[arm], reward)
        elif state.clock[run, context] <= state.watch:
            credit(cells[0], reward)
            for variable in range(len(state.matching)):
                seen = turn.feedback[variable, run]
                if seen < state.matching.shape[1] and state.matching[variable, seen] >= 0:
                    credit(cells[np.uint32(state.matching[variable, seen])], reward)
            if state.clock[run, context] == state.watch:
                _share_out(cells, state.watch, state.owed[run, context])
