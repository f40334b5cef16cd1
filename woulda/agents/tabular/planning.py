"""Agents that estimate a model and plan in it. They pool the steps of an episode, unless the model reads `t`."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from woulda._base.arrays import Array
from woulda._base.compiled import inplace_kernel
from woulda.agents.bandits.counts import PLAYS
from woulda.agents.briefed import count_stages, model_stages, planning_depth, planning_discount
from woulda.agents.kernel_agent import KernelAgent, Turn, ignore, look_up, pick_best
from woulda.agents.protocol import DENSE, BatchRng, require, require_finite, require_room, require_seen_mask
from woulda.agents.registry import agent
from woulda.agents.rewards import Scale
from woulda.agents.state import restorable
from woulda.agents.tabular.adjustment import AdjustedLogs, adjusted_logs, find_door
from woulda.agents.tabular.experience import Experience, first_context, remember
from woulda.agents.tabular.histories import forgotten
from woulda.agents.tabular.values import (
    Detours,
    Objective,
    action_values,
    backward_induction,
    plan_detours,
    take_detours,
)
from woulda.agents.waiting import longest_wait
from woulda.envs.briefing import Briefing
from woulda.envs.episodes import Episodes
from woulda.envs.intervened import HIDDEN
from woulda.offline.bounds import UPPER, SparseMatrix, bellman_step

_LEAST_WAIT = 5  # steps between plans, where there is no horizon
_LEAST_ROOM = 256  # transitions, so that the kernels are seldom stopped to make more

Bonus = Annotated[float, Field(ge=0)]
Patience = Annotated[float, Field(ge=0, le=1)]


@agent("ucbvi", waits=True, masks=True)
def ucbvi(briefing: Briefing, rng: BatchRng, c: Bonus = 0.5, patience: Patience = 0.05) -> "Planner":
    """Value iteration with a bonus for what was rarely tried (Azar, Osband and Munos, 2017).

    With r = `c` * log(steps) / visits, the bonus is sqrt(r * variance of the outcome) + r * range of rewards. The
    paper's second term also grows with the horizon, which its proof needs and which makes it explore far longer. It
    plans again whenever its steps have grown by the share `patience`; 0 is once every horizon.
    """
    return Planner(briefing, rng, patience, c)


@agent("posterior-sampling", waits=True, masks=True)
def posterior_sampling(briefing: Briefing, rng: BatchRng, patience: Patience = 0.05) -> "Planner":
    """PSRL: follow the best policy of a model drawn from the posterior (Osband, Russo and Van Roy, 2013).

    Mean rewards are normal, and transitions Dirichlet. The prior is worth one step, which pays the middle of the range
    and leads to a state picked afresh in each draw; that keeps the tables sparse. `patience` is as in `ucbvi`.
    """
    return Planner(briefing, rng, patience)


@agent("naive-planning", logs=True, waits=True, masks=True)
def naive_planning(briefing: Briefing, rng: BatchRng) -> "Planner":
    """Plan on logs as if they were experiments, and never learn: what ordinary offline RL does with confounded data."""
    has_own = briefing.logs and briefing.logs.observational.rows + briefing.logs.experimental.rows
    require(has_own, "logs to plan on, from its own domain. Grant some, with logs = { observational = 100 }")
    return Planner(briefing, rng, None)


@agent("causal-ucbvi", logs=True, waits=True, masks=True)
def causal_ucbvi(
    briefing: Briefing,
    rng: BatchRng,
    c: Bonus = 0.5,
    patience: Patience = 0.05,
    confidence: Annotated[float, Field(gt=0, lt=1)] = 0.95,
) -> "Planner":
    """`ucbvi`, never more optimistic than confounded logs allow (Zhang and Bareinboim, 2019).

    Q is cut off at its upper causal Bellman bound, which holds with probability `confidence` if confounders are drawn
    afresh at each step. With its intent, an agent needs no bound: it can count natural steps as its own.
    """
    if briefing.logs is None or briefing.intent:
        return ucbvi(briefing, rng, c, patience)
    require_markov(briefing, "use 'ucbvi'")
    require(math.isfinite(sum(briefing.reward_range)), "rewards with a known range. Use 'ucbvi'")
    ceiling = causal_ceiling(briefing, [briefing.logs.observational], confidence)
    return Planner(briefing, rng, patience, c, ceiling, [briefing.logs.experimental])


@agent("dovi", logs=True, feedback=True, waits=True, masks=True)
def dovi(briefing: Briefing, rng: BatchRng, c: Bonus = 0.5, patience: Patience = 0.05) -> "Planner":
    """Deconfounded optimistic value iteration (Wang, Yang and Wang, 2021): `ucbvi`, started from adjusted logs.

    The logs' `feedback` must show the confounders, for the back-door formula, or the mediators, for the front-door
    formula. The graph tells which, and it refuses where they show neither. Its own steps need show nothing. The bonus
    is that of `ucbvi`, which it equals with no logs or with its intent. In what it recommends, an outcome that the
    logs leave open counts as the worst, until its own steps outweigh them. It says where logs lack overlap.
    """
    without_feedback = replace(briefing, feedback={})
    if briefing.logs is None or briefing.intent or not briefing.logs.observational.rows:
        return ucbvi(without_feedback, rng, c, patience)
    require_finite(briefing, DENSE)
    require(not briefing.arms.optional, "a logger who chooses an action, but these arms are interventions. Use 'auto'")
    require_markov(briefing, "use 'ucbvi'")
    adjusted = adjusted_logs(briefing, briefing.logs.observational, find_door(briefing))
    return Planner(
        without_feedback, rng, patience, c, logs=[*adjusted.parts, briefing.logs.experimental], adjusted=adjusted
    )


def require_markov(briefing: Briefing, remedy: str) -> None:
    """Refuse a problem in which a confounder may last, so that a logged step says nothing sure on its own."""
    require(
        len(briefing.decisions) == 1,
        "a confounder that is drawn afresh at each step, but one may sway several decisions. Use 'uc-dtr' with "
        "logs = true",
    )
    unseen = ", ".join(name for name in briefing.state if name != "t" and name not in briefing.observations.shapes)
    unseen = unseen.replace(HIDDEN, "a hidden variable")
    require(
        not unseen,
        "to observe all that lasts from step to step, or what it takes from logs may be false, but it does not see "
        f"{unseen:.200}. Observe that, or {remedy}",
    )


@restorable(skipped="first")
class _PlannerState(NamedTuple):
    known: Experience
    neutral: Objective
    planned: Array  # Q[stage, run, context, arm], with optimism or in a sampled model
    expected: Array  # the same without, in the runs that have needed it since the plan was made
    needed: Array  # [run]
    allowance: Array  # [run, context, arm], as in `known`: for how many more plays the plan is followed
    first: Array  # [run]: scratch space
    detours: Detours


@restorable(skipped="stages _estimates _estimated_at")
class Planner(KernelAgent):
    """Follows a plan with a bonus of weight `c`, under any `ceiling`, or else one for a model that it draws.

    It plans again whenever its steps have grown by the share `patience`, in whole horizons. That is the same moment
    in every run, and the plans grow only with the logarithm of the steps. With no `patience`, it only exploits.
    A plan can stand for long, so an action in it is followed only until its plays have doubled, which is when
    Jaksch, Ortner and Auer (2010) would plan again. From then on, the best expected action takes its place.

    Where the reward's range is unknown, no bonus or draw allows for a prize that it has not seen. So unless it only
    exploits, it also takes detours to undersampled actions.

    With no discount or horizon, a bonus or a draw can pay for putting off the end for ever. So such a plan has a
    discount, which tends to 1 more slowly than those fade.
    """

    def __init__(
        self,
        briefing: Briefing,
        rng: BatchRng,
        patience: float | None,
        c: float | None = None,
        ceiling: Array | None = None,
        logs: list[Episodes] | None = None,
        adjusted: AdjustedLogs | None = None,
    ) -> None:
        require_finite(briefing, DENSE)
        require_seen_mask(briefing)
        gap = forgotten(briefing)
        require(
            not gap,
            f"each decision to see all of the past that matters, but {gap}. Use 'q-learning' or "
            "'counterfactual-regret', which learn from whole episodes",
        )
        cells = model_stages(briefing) * briefing.contexts * len(briefing.arms)
        require_room(cells, "pairs of context and arm in all steps", DENSE, "Shorten the episodes")
        self.stages = count_stages(briefing)
        self.neutral = Objective(planning_depth(briefing), planning_discount(briefing))
        self.optimistic: Objective | None = None
        if c is not None:
            ceiling = self.neutral.ceiling if ceiling is None else ceiling
            self.optimistic = self.neutral._replace(optimistic=True, c=float(c), ceiling=ceiling)
        self._recommended = self.neutral._replace(unfounded=adjusted.unfounded) if adjusted else self.neutral
        self._gaps = adjusted.gaps if adjusted else {}
        self._patience = patience
        is_open_ended = briefing.can_end and briefing.discount == 1 and not briefing.horizon
        self._may_dawdle = patience is not None and is_open_ended and briefing.reward_range[1] > 0
        self._episode = briefing.horizon or _LEAST_WAIT
        self._due = 0.0  # the step of the next plan
        self._estimates = np.empty(0)  # Q, for recommendations
        self._estimated_at: int | None = None
        known = Experience.of(briefing, logs or briefing.own_logs)
        explores = patience is not None and c != 0 and not known.counts.scale.bounded
        shape = self.stages, briefing.runs, briefing.contexts, len(briefing.arms)
        state = _PlannerState(
            known=known,
            neutral=self.neutral,
            planned=np.zeros(shape),
            expected=np.zeros(shape),
            needed=np.zeros(briefing.runs, bool),
            allowance=np.zeros(known.counts.cells.shape[:3]),
            first=np.zeros(briefing.runs, int),
            detours=Detours.of(
                known, self.stages, self.neutral.depth, briefing.runs if explores else 0, longest_wait(briefing)
            ),
        )
        super().__init__(briefing, rng, state, _choose, ignore if patience is None else _learn, self._guess)

    def conclude(self) -> Mapping[str, Array]:
        return self._gaps

    def prepare(self) -> int:
        """Plan if that is due, and make room for what the next steps will show."""
        clock = int(self.turn.clock[0])
        waiting = longest_wait(self.briefing)
        self.state = self.state._replace(known=self.state.known.with_room(_LEAST_ROOM + waiting))
        if clock >= self._due:
            self._plan(clock)
        return int(min(self._due - clock, self.state.known.room - waiting))

    def _plan(self, clock: int) -> None:
        state = self.state
        samples = self.optimistic is None and self._patience is not None
        model = state.known.sampled(self.turn) if samples else state.known
        objective = self.optimistic or self.neutral
        if self._may_dawdle:
            objective = objective._replace(discount=1 - 1 / max(objective.depth, math.sqrt(clock), 2))
        backward_induction(model, objective, 0, self.briefing.runs, state.planned)
        if len(state.detours.share):
            plan_detours(state.detours, state.known, clock)
        np.maximum(state.known.counts.cells[..., PLAYS], self._episode, out=state.allowance)
        state.needed[:] = False
        wait = math.inf if self._patience is None else max(1, int(clock * self._patience) // self._episode)
        self._due = clock + self._episode * wait

    def _guess(self, context: Array, t: Array) -> Array:
        learned = int(self.turn.learned[0])
        if self._estimated_at != learned:
            self._estimates = action_values(self.state.known, self._recommended, self.stages)
            self._estimated_at = learned
        return np.asarray(self._estimates[np.minimum(t, self.stages - 1), np.arange(self.briefing.runs), context])


def causal_ceiling(briefing: Briefing, loggers: Sequence[Episodes], confidence: float | None) -> Array:
    """The upper causal Bellman bound on Q[stage, run, observation, arm]. Each backup takes the tightest logger's.

    With no `confidence` it makes no allowance for sampling error.
    """
    stages = count_stages(briefing)
    claims = briefing.contexts * planning_depth(briefing) * len(loggers)
    each_holds = None if confidence is None else 1 - (1 - confidence) / claims
    ceiling = np.empty((stages, briefing.runs, briefing.contexts, len(briefing.arms)))
    values = np.zeros(ceiling.shape[1:3])
    scale = Scale.of(briefing)
    level = scale.origin[0] / scale.unit if briefing.can_end else 0.0
    low, high = briefing.reward_range
    reach = level, level + (high - low) / scale.unit
    rewards = [level + scale.measured(each) for each in loggers]
    for spans in zip(*(reversed(_evidence(briefing, each.steps.t)) for each in loggers), strict=True):
        tables = [
            _tallies(each, rows, paid, ceiling.shape[1:])
            for each, paid, (_, rows) in zip(loggers, rewards, spans, strict=True)
        ]
        for t in reversed(spans[0][0]):
            bounds = (
                bellman_step(*table, values, reach, briefing.discount, briefing.can_end, each_holds)[UPPER]
                for table in tables
            )
            q = ceiling[min(t, stages - 1)] = functools.reduce(np.minimum, bounds)
            values = q.max(axis=-1, initial=-np.inf, where=True if briefing.allowed is None else briefing.allowed)
    return ceiling


def _tallies(logged: Episodes, rows: Array, paid: Array, shape: tuple[int, ...]) -> tuple[Array, Array, SparseMatrix]:
    """The counts, totals and transitions of some rows, as `bellman_step` takes them."""
    from scipy import sparse

    runs, states, arms = shape
    steps, weight = logged.steps, logged.weight[rows]
    first = logged.run[rows].astype(int) * states
    cell = (first + steps.obs[rows]) * arms + steps.action[rows]
    counts = np.bincount(cell, weight, math.prod(shape)).reshape(shape)
    totals = np.bincount(cell, weight * paid[rows], math.prod(shape)).reshape(shape)
    going_on = weight * ~steps.terminated[rows], (cell, first + steps.next_obs[rows])
    return counts, totals, sparse.csr_array(going_on, (counts.size, runs * states))


def _evidence(briefing: Briefing, logged: Array) -> list[tuple[range, Array]]:
    """The steps of a plan, in spans, each with the rows of a log that bear on it. `logged` holds each row's step.

    A horizon's last step shows a reward but no transition, so it bears only on a step after which nothing counts.
    """
    stages = model_stages(briefing)
    depth = planning_depth(briefing)
    every = np.arange(len(logged))
    if stages > 1:
        order = np.argsort(logged, kind="stable")
        *early, last = np.split(order, np.searchsorted(logged[order], np.arange(1, stages)))
        spans = [(range(t, t + 1), rows) for t, rows in enumerate(early)]
        return [*spans, (range(stages - 1, depth), last)]
    if briefing.horizon:
        return [(range(depth - 1), every[logged < depth - 1]), (range(depth - 1, depth), every)]
    return [(range(depth), every)]


@inplace_kernel
def _choose(state: _PlannerState, turn: Turn) -> None:
    stages, runs, contexts, arms = state.planned.shape
    first = state.first
    for run in range(runs):
        first[run] = ((min(turn.t[run], stages - 1) * runs + run) * contexts + turn.context[run]) * arms
    look_up(state.planned, first, turn)
    pick_best(turn)
    any_spent = False
    for run in range(runs):
        cell = run, first_context(state.known, turn.t[run]) + turn.context[run], turn.action[run]
        state.allowance[cell] -= 1
        if state.allowance[cell] < 0:
            any_spent = True
            if not state.needed[run]:
                backward_induction(state.known, state.neutral, run, run + 1, state.expected)
                state.needed[run] = True
            for arm in range(arms):
                turn.scores[arm, run] = state.expected.flat[first[run] + arm]
    if any_spent:
        pick_best(turn)
    take_detours(state.detours, state.known, turn)


@inplace_kernel
def _learn(state: _PlannerState, turn: Turn) -> None:
    remember(state.known, turn)
