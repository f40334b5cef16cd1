"""What a planner knows: the rewards of each context and arm, and where their steps led."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel, inplace_kernel
from woulda.agents.bandits.counts import PLAYS, SQUARES, TOTAL, Counts, count, credit
from woulda.agents.briefed import model_stages
from woulda.agents.gamma import draw_gammas, normals_and_uniforms
from woulda.agents.kernel_agent import Turn
from woulda.agents.rewards import Scale, measure
from woulda.agents.state import expect, expect_below, restorable
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.envs.observations import InformationSets
from woulda.envs.simulator.episodes import TERMINATED
from woulda.scm_core.philox import ATANH, logarithm


@restorable(skipped="values", changing="used", growing="target weight link")
class Experience(NamedTuple):
    """`Counts`, and for each cell (a context and an arm) a linked list of the few transitions that have happened.

    `target`, `weight` and `link` are `[run, transition]`. A cell's list starts with the empty transition of the same
    number, and ends at a link of 0. The last step of a horizon is no transition, since it says nothing of what would
    have come next. Where the model has several `stages`, each has contexts of its own, as in `Counts.of`.
    With several decisions, only the last has rewards, and the others' are measured as 0.
    """

    counts: Counts
    target: Array  # the next observation, or `states` for an ending
    weight: Array  # how often
    link: Array
    used: Array  # [run]: how many transitions it has
    values: Array  # [2, target]: scratch space for plans
    views: Array  # [t]: the first observation of each of several decisions, and then `states`; or empty
    allowed: Array  # [observation, arm], or empty
    states: int
    intents: int
    horizon: int
    stages: int
    can_end: bool

    @classmethod
    def of(cls, briefing: Briefing, logs: list[Episodes]) -> "Experience":
        """The experience of having played these logs. Their actions count as intents."""
        runs = briefing.runs
        arms = len(briefing.arms)
        states = briefing.observations.count
        stages = model_stages(briefing)
        cells = stages * briefing.contexts * arms
        views = np.empty(0, int)
        if isinstance(briefing.observations, InformationSets):
            views = np.append(briefing.observations.offsets, states).astype(int)
            logs = _paid_at_the_end(briefing, logs)
        known = cls(
            counts=Counts.of(briefing, logs=logs, stages=stages),
            target=np.zeros((runs, cells), np.int32),
            weight=np.zeros((runs, cells)),
            link=np.zeros((runs, cells), np.int32),
            used=np.full(runs, cells),
            values=np.empty((2, states + 1)),
            views=views,
            allowed=np.empty((0, 0), bool) if briefing.allowed is None else briefing.allowed.copy(),
            states=states,
            intents=briefing.intents,
            horizon=briefing.horizon or 0,
            stages=stages,
            can_end=briefing.can_end,
        )
        for episodes in logs:
            steps = episodes.steps
            first = np.minimum(steps.t, stages - 1).astype(int) * briefing.contexts
            cell = (first + briefing.context(steps.obs, steps.action)) * arms + steps.action
            target = np.where(steps.terminated, states, steps.next_obs)
            known = known.with_room(min(np.bincount(episodes.run).max(initial=0), cells * (states + 1)))
            run, cell, t, target = np.array([episodes.run, cell, steps.t, target], int)
            _add_transitions(known, run, cell, t, target, np.array(episodes.weight, float))
        return known

    @property
    def room(self) -> int:
        """How many more transitions every run can hold."""
        return int(self.link.shape[1] - self.used.max())

    def with_room(self, transitions: int) -> "Experience":
        """The same experience, able to hold at least so many more transitions."""
        if self.room >= transitions:
            return self
        extra = (0, 0), (0, transitions + self.link.shape[1] // 2)
        target, weight, link = (np.pad(each, extra) for each in (self.target, self.weight, self.link))
        return self._replace(target=target, weight=weight, link=link)

    def sampled(self, turn: Turn) -> "Experience":
        """A model drawn from each run's posterior, as if it had been experienced."""
        counts = self.counts._replace(cells=np.ones_like(self.counts.cells), rounds=self.counts.rounds + 1)
        drawn = self._replace(counts=counts, weight=np.empty_like(self.weight))
        _sample_model(self, turn, counts.cells, drawn.weight, np.empty(counts.cells[0].size // 3))
        return drawn

    def restored(self, briefing: Briefing) -> None:
        """Each transition links to an earlier one, so that no list is endless."""
        runs, cells = len(self.used), self.counts.cells[0].size // 3
        expect(self.target.shape == self.weight.shape == self.link.shape == (runs, self.link.shape[-1]))
        expect(self.target.dtype == self.link.dtype == np.int32 and self.weight.dtype == float)
        expect_below(self.used, self.link.shape[1] + 1, start=cells)
        expect_below(self.target, self.states + 1)
        expect_below(self.link[:, :cells], self.used[:, None])
        expect_below(self.link[:, cells:], np.arange(cells, self.link.shape[1]))
        expect(((self.link == 0) | (self.link >= cells)).all())


def _paid_at_the_end(briefing: Briefing, logs: list[Episodes]) -> list[Episodes]:
    """Logs of several decisions, in which all steps but the last pay the origin of the rewards' scale."""
    origin = Scale.of(briefing, [episodes.at(episodes.ends) for episodes in logs]).origin
    paid = [np.where(each.steps.terminated, each.steps.reward, origin[each.run]) for each in logs]
    return [replace(each, steps=each.steps._replace(reward=reward)) for each, reward in zip(logs, paid, strict=True)]


@inline_kernel
def states_at(known: Experience, t: int) -> tuple[int, int]:
    """The range of the observations that can come up at a step."""
    return (known.views[t], known.views[t + 1]) if len(known.views) else (0, known.states)


@inline_kernel
def may_play(known: Experience, state: int, arm: int) -> bool:
    """Whether an arm is allowed at an observation."""
    return not len(known.allowed) or bool(known.allowed[state, arm])


@inline_kernel
def reward_range(scale: Scale, run: int) -> tuple[float, float]:
    """The least and greatest measured reward. Until two have differed, the range is as wide as the first is large."""
    if scale.high[run] > scale.low[run]:
        return scale.low[run], scale.high[run]
    return 0.0, abs(scale.origin[run]) or 1.0


@inline_kernel
def first_context(known: Experience, t: int) -> int:
    """Where the contexts of a step start."""
    return min(t, known.stages - 1) * known.states * known.intents


@inline_kernel
def _add_transition(known: Experience, run: int, cell: int, t: int, target: int, weight: float) -> None:
    if t + 1 == known.horizon:
        return
    transition = known.link[run, cell]
    while transition and known.target[run, transition] != target:
        transition = known.link[run, transition]
    if not transition:
        transition = known.used[run]
        known.used[run] += 1
        known.target[run, transition] = target
        known.link[run, transition] = known.link[run, cell]
        known.link[run, cell] = transition
    known.weight[run, transition] += weight


@inplace_kernel
def _add_transitions(known: Experience, run: Array, cell: Array, t: Array, target: Array, weight: Array) -> None:
    for row in range(len(weight)):
        _add_transition(known, run[row], cell[row], t[row], target[row], weight[row])


@inline_kernel
def _count_decision(counts: Counts, turn: Turn) -> None:
    scale = counts.scale
    for run in range(len(turn.action)):
        turn.top[run] = 0.0
        if turn.ended[run]:
            own = slice(run, run + 1)
            own_scale = Scale(scale.origin[own], scale.unit, scale.low[own], scale.high[own], scale.bounded)
            measure(own_scale, turn.reward[own], turn.top[own])
        counts.rounds[run, turn.context[run]] += 1
        credit(counts.cells[run, turn.context[run], turn.action[run]], turn.top[run])


@inline_kernel
def remember(known: Experience, turn: Turn) -> None:
    """Count the step just played. There must be room for a transition. It renumbers `turn.context` by stage."""
    for run in range(len(turn.action)):
        turn.context[run] += first_context(known, turn.t[run])
    if len(known.views):
        _count_decision(known.counts, turn)
    else:
        count(known.counts, turn)
    for run in range(len(turn.action)):
        target = known.states if turn.ended[run] == TERMINATED else turn.next_context[run] // known.intents
        cell = turn.context[run] * len(turn.scores) + turn.action[run]
        _add_transition(known, run, cell, turn.t[run], target, 1.0)


@inplace_kernel
def _sample_model(known: Experience, turn: Turn, cells: Array, weight: Array, normals: Array) -> None:
    """Draw each cell's reward, as its TOTAL, and each transition's weight. A cell's empty one stands for the prior.

    Within a known range, n rewards leave room for an unseen prize with a probability of about log(t) / n. A normal's
    upper tail is too light for that, with as few draws as there are plans, so it is stretched in a cell that was tried.
    """
    key = turn.key
    clock = turn.clock[0]
    first = len(normals)
    stretch = (math.log(2 + clock) / 12) ** 2 if known.counts.scale.bounded else 0.0
    for run in range(len(cells)):
        low, high = reward_range(known.counts.scale, run)
        number = turn.run[run]
        used = known.used[run]
        seen = known.counts.cells[run].flat
        drawn = cells[run].flat
        target = known.target[run]
        own = weight[run]
        for cell in range(first):
            normals[cell], _, novelty, place = normals_and_uniforms(key, number, clock, cell, 0)
            own[cell] = -logarithm(novelty + 2.0**-25, np.float64, ATANH)
            target[cell] = np.int32(np.float64(place) * known.states)
        for cell in range(first):
            plays = seen[3 * cell + PLAYS] + 1
            mean = (seen[3 * cell + TOTAL] + (low + high) / 2) / plays
            spread = max(seen[3 * cell + SQUARES] + (low**2 + high**2) / 2 - plays * mean**2, 0.0)
            if normals[cell] > 1 and plays > 1:
                spread += stretch * (normals[cell] ** 2 - 1) * (high - mean) ** 2
            drawn[3 * cell + TOTAL] = mean + normals[cell] * math.sqrt(spread) / plays
        for t in range(len(known.views) - 2):  # A decision but the last pays nothing, and leads to the next one's view.
            start, end = states_at(known, t + 1)
            cells_of_a_state = first // known.states
            for cell in range(known.views[t] * cells_of_a_state, start * cells_of_a_state):
                place = normals_and_uniforms(key, number, clock, cell, 0)[3]
                target[cell] = start + np.int32(np.float64(place) * (end - start))
                drawn[3 * cell + TOTAL] = 0.0
        draw_gammas(known.weight[run, first:used], first, key, number, clock, own[first:used])
