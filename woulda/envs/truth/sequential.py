"""The truth of a finite sequential problem, by dynamic programming on its tables."""

import contextlib
import functools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OPERATIONS, MAX_TABLE_NUMBERS
from woulda._base.rows import grouped
from woulda.envs.arms import action_values
from woulda.envs.intervened import IntervenedModel
from woulda.envs.masks import ruled_out
from woulda.envs.observations import STEP
from woulda.envs.policies import Natural, Policy, Uniform
from woulda.envs.situations import INTENT, Seen
from woulda.envs.task import scored_steps
from woulda.envs.truth import dynamic
from woulda.envs.truth.base import BestActions, Judge, Optimum, Recommend, Regret, Truth, near_best
from woulda.envs.truth.history import best_with_memory, plan_on_what_is_seen
from woulda.envs.truth.tables import NoTablesError, SituationTable, mixed_radix, tables_of, tables_with_recall
from woulda.errors import WouldaError

_VALUE_NUMBERS = 16  # for each step, situation and action: both tables of Q, those of regret, and their copies
_LEAST_SWEEP = 100_000  # transitions that take about as long as a sweep's own overhead
_NEGLIGIBLE = 1e-13  # the rounding in an expected number of steps
_JUDGED_QUESTIONS = 4000  # for one run; past so many, simulating is cheaper
_JUDGED_BACKUPS = 3_000_000  # likewise
_JUDGED_TOGETHER = 32
_TOO_MANY_VALUES = "Its table would have too many values, with one for each step, situation and action."


class _Plan(NamedTuple):
    """A policy's Q `[stage, situation, action]`, and its actions, which are -1 where no policy leads."""

    q: Array
    actions: Array

    def values(self, stage: int) -> Array:
        """The worth of each situation."""
        return np.asarray(self.q[stage, np.arange(self.q.shape[1]), np.maximum(self.actions[stage], 0)])


def sequential_truth(model: IntervenedModel) -> Truth:
    """Optima, regret tables and a judge; or, for a problem with no tables, the reason."""
    try:
        tables = tables_of(model)
        whole = _stages(model) == 1 or _has_room(_stages(model) * tables.aware.mdp.reward.size)
        stages = _stages(model) if whole else 1
        blind = _q(model, tables.blind, stages)
        aware = _q(model, tables.aware, stages)
    except NoTablesError as error:
        return Truth.unavailable(str(error))
    first = tables.start > 0
    interventional = float(tables.start[first] @ dynamic.state_values(tables.blind.mdp, blind[0])[first])
    counterfactual = float(tables.start[first] @ dynamic.state_values(tables.aware.mdp, aware[0])[first])
    best = [interventional, counterfactual]
    if not np.isfinite(best).all():
        return Truth.unavailable("Returns have no bound, since episodes need not end. Add a discount or a horizon.")
    note = "The model reads t, so values stop at the time limit." if tables.stops_at_time_limit else ""
    optimum = Optimum(value(model, Natural()), interventional, counterfactual, "exact", note=note)
    truth = Truth(optimum, value(model, Uniform()), judge=_judge(model), judge_by_step=_judge(model, by_step=True))
    if whole:
        truth = replace(truth, best_actions=functools.partial(_best_actions, model))
    if not (_attainable(tables.blind, blind, whole) and _attainable(tables.aware, aware, whole)):
        truth = replace(truth, optimum=_despite_hidden_state(model, optimum))
        if not np.allclose([truth.optimum.interventional, truth.optimum.counterfactual], best, rtol=1e-10, atol=0):
            return _from_history(truth, model)
    if not whole:
        return replace(truth, no_regret=_TOO_MANY_VALUES)
    if not np.isfinite([blind.sum(), aware.sum()]).all():
        return replace(truth, no_regret="Some actions lose without bound. Add a discount or a horizon.")
    return _with_regret(truth, model, _Plan(blind, blind.argmax(axis=2)), _Plan(aware, aware.argmax(axis=2)))


def value(model: IntervenedModel, policy: Policy) -> float:
    """The exact expected discounted return of a policy, whether or not the state is hidden."""
    tables = tables_of(model)
    situations = tables.aware if policy.reads_intent else tables.blind
    stages = _stages(model) if policy.reads_t else 1
    if stages > 1 and not _has_room(stages * situations.mdp.reward.size):
        raise NoTablesError(f"The horizon of {model.name!r} is too long to ask a policy about every step.")
    if policy.reads_t and "t" in policy.variables and not (model.horizon or _timed(model)):
        raise WouldaError(f"The policy reads t, so its exact value needs a horizon. Give {model.name!r} one.")
    clock = _clock(model, situations)
    mask = model.mask(situations.obs) if model.masked else None
    by_stage = [
        Seen(model.arms, model.observations, situations.obs, situations.intent, clock + t, mask) for t in range(stages)
    ]
    probabilities = np.array([policy.probabilities(seen) for seen in by_stage])
    probabilities /= probabilities.sum(axis=2, keepdims=True)
    if mask is not None and probabilities[:, ~mask].any():
        _refuse_breach(model, situations, probabilities, mask)
    return _start_value(model, situations, probabilities)


def _refuse_breach(model: IntervenedModel, situations: SituationTable, probabilities: Array, mask: Array) -> None:
    """Refuse a ruled-out action, unless its situation never comes up. Halving the suspects finds one that does."""

    def visits(cells: Array) -> float:
        counted = np.zeros(mask.shape)
        counted.flat[cells] = 1
        return _start_value(model, situations._replace(mdp=situations.mdp._replace(reward=counted)), probabilities)

    cells = np.flatnonzero(probabilities.any(axis=0) & ~mask)
    if visits(cells) > _NEGLIGIBLE:
        while len(cells) > 1:
            cells = max(np.array_split(cells, 2), key=visits)
        row, arm = divmod(int(cells[0]), mask.shape[1])
        raise ruled_out(model.arms, arm, model.observations.decode(situations.obs[row : row + 1]), mask[row])


def _start_value(model: IntervenedModel, situations: SituationTable, probabilities: Array) -> float:
    start = tables_of(model).start
    q = _q(model, situations, 1, probabilities)
    return float(start[start > 0] @ dynamic.state_values(situations.mdp, q[0], probabilities[0])[start > 0])


def _best_actions(model: IntervenedModel, sees_intent: bool) -> list[BestActions]:
    """The actions that are best in all situations that look alike, or nothing if what is hidden decides them."""
    tables = tables_of(model)
    situations = tables.aware if sees_intent else tables.blind
    return _by_what_is_seen(model, sees_intent, near_best(_q(model, situations, _stages(model))))


def _by_what_is_seen(model: IntervenedModel, sees_intent: bool, best: Array) -> list[BestActions]:
    """The same, from whether each `[stage, situation, action]` is best."""
    tables = tables_of(model)
    situations = tables.aware if sees_intent else tables.blind
    stages = len(best)
    first, look = grouped([situations.looks])
    is_best = np.tile(model.mask(situations.obs[first]), (stages, 1, 1))
    np.logical_and.at(is_best.swapaxes(0, 1), look, best.swapaxes(0, 1))
    if not is_best.any(axis=2).all():
        return []
    rows = np.tile(first, stages)
    seen = model.observations.decode(situations.obs[rows])
    if sees_intent and model.intent:
        seen[INTENT] = action_values(model.arms, situations.intent[rows])
    seen.setdefault(STEP, _clock(model, situations)[rows] + np.arange(stages).repeat(len(first)))
    return [BestActions(seen, np.arange(len(model.arms)), is_best.reshape(len(rows), -1))]


def _has_room(values: int) -> bool:
    return values * _VALUE_NUMBERS <= MAX_TABLE_NUMBERS


def _timed(model: IntervenedModel) -> bool:
    """Whether `t` is part of the state."""
    return "t" in tables_of(model).states


def _clock(model: IntervenedModel, situations: SituationTable) -> Array:
    return situations.codes["t"].astype(np.int32) if _timed(model) else np.zeros_like(situations.obs)


def _stages(model: IntervenedModel) -> int:
    """How many tables of Q it takes to cover an episode."""
    return 1 if _timed(model) else model.horizon or 1


def _q(model: IntervenedModel, situations: SituationTable, stages: int, policy: Array | None = None) -> Array:
    """Q[stage, situation, action] of a policy, or of the best, for the first `stages`."""
    mdp = situations.mdp
    horizon = model.horizon
    if horizon is None:
        return (dynamic.solve(mdp) if policy is None else dynamic.evaluate(mdp, policy[0]))[None]
    if horizon * max(mdp.moves.nnz, _LEAST_SWEEP) > MAX_OPERATIONS:
        raise NoTablesError(f"The horizon of {model.name!r} is too long for exact values. Use a time limit instead.")
    return dynamic.plan(mdp, horizon, stages, policy)


def _despite_hidden_state(model: IntervenedModel, seeing: Optimum) -> Optimum:
    """The optima of agents with memory if beliefs are few enough, or else those of `seeing` the state, as bounds."""
    if model.horizon:
        with contextlib.suppress(NoTablesError):
            tables = tables_with_recall(model)
            blind = best_with_memory(tables.blind, tables.start, model.horizon)
            aware = best_with_memory(tables.aware, tables.start, model.horizon)
            note = "Part of the state stays hidden. The optima are those of agents that remember their episode."
            return replace(seeing, interventional=blind, counterfactual=aware, note=note)
    note = "Part of the state stays hidden. The optima and regret are those of an agent that sees it."
    return replace(seeing, kind="upper bound", note=f"{note} The observational value is exact.")


def _from_history(truth: Truth, model: IntervenedModel) -> Truth:
    """Add regret and best actions, if a policy of what is seen reaches the blind optimum of agents with memory.

    Regret is then what each action loses against going on with that policy, from the hidden state. It adds up to the
    shortfall of any agent (Kakade and Langford, 2002), though one step's can be negative. Where the best use of intent
    needs earlier intents, what that gains is counted at an episode's first step.
    """
    tables = tables_of(model)
    optimum = truth.optimum
    truth = replace(truth, no_regret="Part of the state stays hidden, and agents do not observe their whole history.")
    if not model.horizon or not _has_room(model.horizon * tables.aware.mdp.reward.size):
        return truth
    blind = _reaching(model, tables.blind, optimum.interventional)
    if blind is None:
        return truth
    aware = _reaching(model, tables.aware, optimum.counterfactual)
    truth = replace(truth, no_regret="", best_actions=functools.partial(_planned_actions, model, blind, aware))
    if aware:
        return _with_regret(truth, model, blind, aware)
    states = np.concatenate([tables.blind.state, tables.aware.state])
    first, same = grouped([states, np.concatenate([tables.blind.obs, tables.aware.obs])])
    actions = blind.actions[:, first[same[len(tables.blind.obs) :]]]
    q = _q(model, tables.aware, len(actions), np.maximum(actions, 0)[..., None] == np.arange(len(model.arms)))
    return _with_regret(truth, model, blind, _Plan(q, actions), gain=optimum.counterfactual - optimum.interventional)


def _reaching(model: IntervenedModel, situations: SituationTable, optimum: float) -> _Plan | None:
    """A policy of what is seen that earns the optimum, if backward induction finds one."""
    assert model.horizon is not None
    start = tables_of(model).start
    actions, q = plan_on_what_is_seen(situations, start, model.horizon, model.mask(situations.obs))
    earned = start @ (situations.mdp.arrive @ _Plan(q, actions).values(0))
    if not math.isclose(earned, optimum, rel_tol=1e-10, abs_tol=1e-12 * np.abs(situations.mdp.reward).max()):
        return None
    if not _timed(model):
        return _Plan(q, actions)
    own = _clock(model, situations), np.arange(len(situations.obs))
    return _Plan(q[own][None], actions[own][None])


def _planned_actions(model: IntervenedModel, blind: _Plan, aware: _Plan | None, sees_intent: bool) -> list[BestActions]:
    plan = aware if sees_intent else blind
    if plan is None:
        return []
    is_best = (plan.actions[..., None] == np.arange(len(model.arms))) | (plan.actions[..., None] < 0)
    return _by_what_is_seen(model, sees_intent, is_best)


def _attainable(situations: SituationTable, q: Array, whole: bool) -> bool:
    """Whether some action is best in all situations that look alike, so that seeing the state would not help.

    Only a `whole` table, with every stage, can show that.
    """
    first, look = grouped([situations.looks])
    if len(first) == len(look):
        return True
    if not whole:
        return False
    order = np.argsort(look)
    worse = ~np.isclose(q, q.max(axis=2, keepdims=True), rtol=1e-12, atol=1e-12 * np.abs(situations.mdp.reward).max())
    somewhere = np.logical_or.reduceat(worse[:, order], np.searchsorted(look[order], np.arange(len(first))), axis=1)
    return not somewhere.all(axis=2).any()


def _with_regret(truth: Truth, model: IntervenedModel, blind: _Plan, aware: _Plan, gain: float = 0.0) -> Truth:
    """Add the regret tables, if there is room. A step's value of intent is how much it narrows the plans' gap.

    `gain` is how far the counterfactual optimum lies above the `aware` plan.
    """
    tables = tables_of(model)
    network = model.network
    stages = len(aware.q)
    situations = tables.aware
    mdp = tables.aware.mdp
    names = list(tables.states)
    for name, code in situations.codes.items():
        if name not in names:
            pairs, _ = grouped([situations.state, code])
            if len(pairs) > len(tables.start):  # The state does not decide it.
                names.append(name)
    arms = len(model.arms)
    shape = stages, math.prod(network.sizes(names)), arms
    if not _has_room(math.prod(shape)):
        return replace(truth, no_regret=_TOO_MANY_VALUES)
    if stages > 1 and "t" in model.system.equations:
        return replace(truth, no_regret="A variable is called t, which hides the step's number. Rename it.")
    lead = [mdp.arrive @ aware.values(t) - tables.blind.mdp.arrive @ blind.values(t) for t in range(stages)]
    later = lead if model.horizon is None or _timed(model) else [*lead[1:], np.zeros_like(lead[0])]
    rows = mixed_radix(network, names, situations.codes, len(mdp.reward))
    gaps = np.zeros(shape)
    value_of_intent = np.zeros(shape)
    for t in range(stages):
        gaps[t, rows] = aware.values(t)[:, None] - aware.q[t]
        value_of_intent[t, rows] = lead[t][situations.state, None] + mdp.reward - dynamic.back_up(mdp, later[t])
    first_steps = rows[_clock(model, situations) == 0]
    gaps[0, first_steps] += gain
    value_of_intent[0, first_steps] += gain
    truth = replace(
        truth,
        situation=(("t", *names) if stages > 1 else tuple(names),),
        table=Regret(gaps.reshape(-1, arms), value_of_intent.reshape(-1, arms)),
    )
    if not model.roles.terminal:
        return truth
    future = np.zeros(shape)
    future[:, rows] = aware.q - mdp.reward
    return replace(truth, future=future.reshape(-1, arms))


def _judge(model: IntervenedModel, by_step: bool = False) -> Judge | None:
    """The exact return of what each run recommends, where asking and adding up cost less than simulating."""
    situations = tables_of(model).aware
    steps = scored_steps(model)
    stages = steps if by_step and not _timed(model) else min(_stages(model), steps)
    first, question = grouped([situations.looks])
    sweep = max(situations.mdp.moves.nnz + situations.mdp.reward.size, 100)
    if model.phases > 1 or len(first) * stages > _JUDGED_QUESTIONS or steps * sweep > _JUDGED_BACKUPS:
        return None
    return functools.partial(_final_return, model, first, question, stages, steps)


def _final_return(
    model: IntervenedModel,
    first: Array,
    question: Array,
    stages: int,
    depth: int,
    recommend: Recommend,
    runs: int,
    steps: int,
) -> dict[str, Array]:
    tables = tables_of(model)
    situations = tables.aware
    obs = situations.obs[first, None]
    intent = situations.intent[first, None]
    clock = _clock(model, situations)[first, None]
    clocks = np.concatenate([clock + t for t in range(stages)])
    answers = recommend(np.tile(obs, (stages, 1)), np.tile(intent, (stages, 1)), clocks).reshape(stages, len(first), -1)
    first_run: dict[bytes, int] = {}  # of each distinct policy, which is then followed only once
    alike = [first_run.setdefault(answers[..., run].tobytes(), run) for run in range(runs)]
    kept, which = grouped([np.array(alike)])
    policies = answers[..., kept]
    size = max(_JUDGED_TOGETHER, 2**16 // situations.mdp.reward.size)
    start = sparse.csr_array(tables.start[None])  # It adds up each run in the same order, in any batch.
    returns = [
        start @ dynamic.follow(situations.mdp, depth, policies[:, question, at : at + size])
        for at in range(0, policies.shape[2], size)
    ]
    return {"final_return": np.concatenate(returns, axis=1)[0, which]}
