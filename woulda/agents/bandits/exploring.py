"""Learners that explore by mixing in uniform choices."""

import math
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda.agents.bandits.counts import PLAYS, TOTAL, CountingAgent, Counts, Forgetting, count, recall
from woulda.agents.base import Environment, allowed_arms
from woulda.agents.kernel_agent import Turn, count_allowed, draw_uniform, explore, is_allowed, pick_best
from woulda.agents.protocol import BatchRng, require
from woulda.agents.registry import agent
from woulda.agents.waiting import longest_wait
from woulda.envs.briefing import Briefing
from woulda.envs.step import MASK, Step

Share = Annotated[float, Field(ge=0, le=1)]


class _Greedy(NamedTuple):
    counts: Counts
    epsilon: float


class _Weights(NamedTuple):
    counts: Counts
    gamma: float
    weights: Array  # [run, context, arm]
    faded: Array  # [run, context]: the step up to which its weights have been forgotten
    total: Array  # [run]: of the weights of the allowed arms in its context
    chances: Array  # [step, run]: a ring of the probabilities with which the waiting steps' actions were chosen


class _Exp3(CountingAgent):
    def drive(self, env: Environment) -> None:
        """In an experiment, each step is one that it chose, and its chance is on record."""
        self._interact(env, self.act_checked, super().update_checked)

    def update_checked(self, step: Step) -> None:
        """A user's step may follow no choice, so it counts as chosen just now."""
        state, briefing = self.state, self.briefing
        runs = np.arange(briefing.runs)
        own = state.weights[runs, briefing.context(step.obs, step.intent)]
        allowed = allowed_arms(briefing, step.obs, step.feedback.get(MASK) if briefing.masked else None)
        allowed = np.ones(own.shape, bool) if allowed is None else allowed
        state.total[:] = (own * allowed).cumsum(axis=1)[:, -1]  # in the kernel's order
        by_weight = (1 - state.gamma) * own[runs, step.action] / state.total
        state.chances[self.turn.learned[0] % len(state.chances)] = by_weight + state.gamma / allowed.sum(axis=1)
        super().update_checked(step)


@agent("epsilon-greedy", waits=True, masks=True)
def epsilon_greedy(
    briefing: Briefing, rng: BatchRng, epsilon: Share = 0.1, forgetting: Forgetting = 1.0
) -> CountingAgent:
    """Try each arm, then take the best mean, or with probability `epsilon` any (Sutton and Barto, 2018, §2.2)."""
    return CountingAgent(briefing, rng, _Greedy(Counts.of_rounds(briefing, forgetting), epsilon), _choose_greedily)


@agent("exp3", waits=True, masks=True)
def exp3(briefing: Briefing, rng: BatchRng, gamma: Share | None = None, forgetting: Forgetting = 1.0) -> CountingAgent:
    """Exponential weights on importance-weighted rewards (Auer, Cesa-Bianchi, Freund and Schapire, 2002).

    `gamma`, the share of uniform choices, defaults to the paper's value for the length of the run.
    """
    counts = Counts.of_rounds(briefing, forgetting)
    arms = len(briefing.arms)
    require(counts.scale.bounded, "rewards with a known range. Use 'ucb' or 'thompson'")
    require(briefing.logs is None, "to have chosen each action itself, so it cannot use logs. Remove logs = true")
    if gamma is None:
        gamma = min(1.0, math.sqrt(arms * math.log(arms) * briefing.contexts / ((math.e - 1) * briefing.steps)))
    state = _Weights(
        counts,
        gamma,
        weights=np.ones(counts.cells.shape[:3]),
        faded=np.zeros(counts.rounds.shape),
        total=np.zeros(briefing.runs),
        chances=np.zeros((longest_wait(briefing) + 1, briefing.runs)),
    )
    return _Exp3(briefing, rng, state, _choose_by_weight, _reweigh)


@inplace_kernel
def _choose_greedily(state: _Greedy, turn: Turn) -> None:
    counts = state.counts
    recall(counts, turn)
    scores = turn.scores.flat
    plays, total = counts.present[PLAYS], counts.present[TOTAL]
    for lane in range(len(plays)):
        mean = total[lane] / plays[lane]
        scores[lane] = mean if plays[lane] > 0 else np.inf
    pick_best(turn)
    explore(turn, state.epsilon)


@inplace_kernel
def _choose_by_weight(state: _Weights, turn: Turn) -> None:
    forgetting = state.counts.forgetting
    clock = turn.clock[0]
    noise = turn.top
    for run in range(len(noise)):
        noise[run] = draw_uniform(turn, run, 1)
    for run in range(len(noise)):
        context = np.uint32(turn.context[run])
        weights = state.weights[run, context]
        if forgetting < 1:
            power = forgetting ** (clock - state.faded[run, context])
            state.faded[run, context] = clock
            for arm in range(len(weights)):
                weights[arm] **= power
        total = 0.0
        for arm in range(len(weights)):
            total += weights[arm] if is_allowed(turn, arm, run) else 0.0
        below = 0.0
        action = 0
        for arm in range(len(weights) - 1):
            below += weights[arm] if is_allowed(turn, arm, run) else 0.0
            action += noise[run] * total >= below
        turn.action[run] = action
        state.total[run] = total
    explore(turn, state.gamma)
    chances = state.chances[clock % len(state.chances)]
    for run in range(len(chances)):
        weight = state.weights[run, np.uint32(turn.context[run]), np.uint32(turn.action[run])]
        chances[run] = (1 - state.gamma) * weight / state.total[run] + state.gamma / count_allowed(turn, run)


@inplace_kernel
def _reweigh(state: _Weights, turn: Turn) -> None:
    gamma, weights, total = state.gamma, state.weights, state.total
    count(state.counts, turn)
    arms = weights.shape[2]
    paid = turn.top
    chances = state.chances[turn.learned[0] % len(state.chances)]
    is_late = len(state.chances) > 1  # Then `total` is another step's.
    for run in range(len(total)):
        own = weights[run, turn.context[run]]
        arm = turn.action[run]
        own[arm] *= math.exp(gamma * paid[run] / (arms * chances[run]))
        if (own[arm] if is_late else total[run]) > 1e100:
            for other in range(arms):
                own[other] = max(own[other] * 1e-100, 1e-200)
