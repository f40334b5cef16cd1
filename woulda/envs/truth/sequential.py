"""The truth of a finite sequential problem, by dynamic programming on its tables."""

import contextlib
import functools
import math
from dataclasses import replace

import numpy as np
from scipy import sparse

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS, MAX_OPERATIONS, MAX_TABLE_NUMBERS
from woulda._base.rows import grouped
from woulda.envs.arms import action_values
from woulda.envs.intervened import IntervenedModel
from woulda.envs.observations import STEP
from woulda.envs.policies import Natural, Policy, Uniform
from woulda.envs.situations import INTENT, Seen
from woulda.envs.task import scored_steps
from woulda.envs.truth import dynamic
from woulda.envs.truth.base import BestActions, Judge, Optimum, Recommend, Regret, Truth, near_best
from woulda.envs.truth.dynamic import MDP, Sparse
from woulda.envs.truth.tables import NoTablesError, SituationTable, mixed_radix, tables_of, tables_with_recall
from woulda.errors import WouldaError

_VALUE_NUMBERS = 16  # for each step, situation and action: both tables of Q, those of regret, and their copies
_LEAST_SWEEP = 100_000  # transitions that take about as long as a sweep's own overhead
_LEAST_BELIEF_STEP = 1000  # entries of beliefs, likewise
_JUDGED_QUESTIONS = 4000  # for one run; past so many, simulating is cheaper
_JUDGED_BACKUPS = 3_000_000  # likewise
_JUDGED_TOGETHER = 32
_TOO_MANY_VALUES = "Its table would have too many values, with one for each step, situation and action."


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
    interventional = float(tables.start @ dynamic.state_values(tables.blind.mdp, blind[0]))
    counterfactual = float(tables.start @ dynamic.state_values(tables.aware.mdp, aware[0]))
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
            return replace(truth, no_regret="Part of the state stays hidden, so it depends on the whole history.")
    if not whole:
        return replace(truth, no_regret=_TOO_MANY_VALUES)
    if not np.isfinite([blind.sum(), aware.sum()]).all():
        return replace(truth, no_regret="Some actions lose without bound. Add a discount or a horizon.")
    return _with_regret(truth, model, blind, aware)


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
    by_stage = [
        Seen(model.arms, model.observations, situations.obs, situations.intent, clock + t) for t in range(stages)
    ]
    probabilities = np.array([policy.probabilities(seen) for seen in by_stage])
    probabilities /= probabilities.sum(axis=2, keepdims=True)
    q = _q(model, situations, 1, probabilities)
    first = tables.start > 0
    return float(tables.start[first] @ dynamic.state_values(situations.mdp, q[0], probabilities[0])[first])


def _best_actions(model: IntervenedModel, sees_intent: bool) -> list[BestActions]:
    """The actions that are best in all situations that look alike, or nothing if what is hidden decides them."""
    tables = tables_of(model)
    situations = tables.aware if sees_intent else tables.blind
    stages = _stages(model)
    first, look = grouped([situations.looks])
    is_best = np.ones((stages, len(first), len(model.arms)), bool)
    np.logical_and.at(is_best.swapaxes(0, 1), look, near_best(_q(model, situations, stages)).swapaxes(0, 1))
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
            blind = _best_with_memory(tables.blind, tables.start, model.horizon)
            aware = _best_with_memory(tables.aware, tables.start, model.horizon)
            note = "Part of the state stays hidden. The optima are those of agents that remember their episode."
            return replace(seeing, interventional=blind, counterfactual=aware, note=note)
    note = "Part of the state stays hidden. The optima and regret are those of an agent that sees it."
    return replace(seeing, kind="upper bound", note=f"{note} The observational value is exact.")


def _best_with_memory(situations: SituationTable, start: Array, horizon: int) -> float:
    """The optimum of an agent that remembers its episode: backward induction over beliefs (Smallwood and Sondik, 1973).

    Each step is an MDP whose situations are beliefs, and whose states are a belief and an action of the step before.
    Histories that lead to the same belief are merged, which two random projections of it detect.
    """
    mdp = situations.mdp
    looks = situations.looks
    directions = np.random.default_rng(0).random((len(looks), 2)) @ [1, 1j]
    branches = sparse.csr_array(start[None])
    room = MAX_COMBINATIONS
    steps: list[MDP] = []
    while branches.nnz and len(steps) < horizon:
        room = _spend(room, branches, mdp.arrive.indptr)
        met = (branches @ mdp.arrive).tocoo()
        first, history = grouped([met.row, looks[met.col]])
        probability = np.bincount(history, met.data)
        beliefs = sparse.csr_array((met.data / probability[history], (history, met.col)), (len(first), len(looks)))
        _, kept, same = np.unique((beliefs @ directions).round(13), return_index=True, return_inverse=True)
        beliefs = beliefs[kept]
        arrive = sparse.csr_array((probability, (met.row[first], same)), (met.shape[0], len(kept)))
        reward = beliefs @ mdp.reward
        steps.append(MDP(reward, sparse.eye_array(reward.size, format="csr"), arrive, mdp.discount))
        if len(steps) < horizon:
            room = _spend(room, beliefs, mdp.moves.indptr[:: mdp.reward.shape[1]])
            branches = dynamic.mix(beliefs, mdp.moves)
    values = np.zeros(steps[-1].reward.size)
    for step in reversed(steps):
        values = dynamic.state_values(step, dynamic.back_up(step, values))
    return float(values[0])


def _spend(room: int, weights: Sparse, row_starts: Array) -> int:
    """The room that is left after multiplying `weights` by a matrix whose rows start there."""
    room -= max(int(np.diff(row_starts)[weights.indices].sum()), _LEAST_BELIEF_STEP)
    if room < 0:
        raise NoTablesError(f"Its beliefs have over {MAX_COMBINATIONS:,} entries.")
    return room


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


def _with_regret(truth: Truth, model: IntervenedModel, blind: Array, aware: Array) -> Truth:
    """Add the regret tables, if there is room. A step's value of intent is how much it narrows the optima's gap."""
    tables = tables_of(model)
    network = model.network
    stages = len(aware)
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
    lead = [
        dynamic.state_values(mdp, aware[t]) - dynamic.state_values(tables.blind.mdp, blind[t]) for t in range(stages)
    ]
    later = lead if model.horizon is None or _timed(model) else [*lead[1:], np.zeros_like(lead[0])]
    rows = mixed_radix(network, names, situations.codes, len(mdp.reward))
    gaps = np.zeros(shape)
    value_of_intent = np.zeros(shape)
    for t in range(stages):
        gaps[t, rows] = dynamic.greedy_values(aware[t])[:, None] - aware[t]
        value_of_intent[t, rows] = lead[t][situations.state, None] + mdp.reward - dynamic.back_up(mdp, later[t])
    truth = replace(
        truth,
        situation=(("t", *names) if stages > 1 else tuple(names),),
        table=Regret(gaps.reshape(-1, arms), value_of_intent.reshape(-1, arms)),
    )
    if not model.roles.terminal:
        return truth
    future = np.zeros(shape)
    future[:, rows] = aware - mdp.reward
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
