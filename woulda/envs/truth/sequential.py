"""The truth of a finite sequential problem, by dynamic programming on its tables."""

import contextlib
import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from woulda._base.arrays import Array
from woulda.envs.problem import Problem
from woulda.envs.truth import dynamic
from woulda.envs.truth.base import Judge, Optimum, Recommend, Regret, Truth, scored_steps
from woulda.envs.truth.beliefs import best_with_memory
from woulda.envs.truth.propagation import NoTablesError, mixed_radix
from woulda.envs.truth.tables import Situations, tables_of, tables_with_recall
from woulda.errors import WouldaError
from woulda.scm_core.finite.rows import grouped
from woulda.scm_core.language.evaluator import SUM_TOLERANCE

MAX_BACKUPS = 2 * 10**9  # the horizon times the transitions
MAX_VALUES = 2**23  # in one table of Q or of regret
_LEAST_SWEEP = 100_000  # transitions that take about as long as a sweep's own overhead
_MAX_QUESTIONS, _MAX_JUDGED_BACKUPS = 4000, 3_000_000  # for one run; past either, simulating is cheaper
_JUDGED_TOGETHER = 32
_TOO_MANY_VALUES = f"Its table would have over {MAX_VALUES:,} values, one for each step, situation and action."


def sequential_truth(problem: Problem) -> Truth:
    """Optima, regret tables and a judge; or, for a problem with no tables, the reason."""
    try:
        tables = tables_of(problem)
        whole = _stages(problem) == 1 or _stages(problem) * tables.aware.mdp.reward.size <= MAX_VALUES
        blind, aware = (_q(problem, each, _stages(problem) if whole else 1) for each in (tables.blind, tables.aware))
    except NoTablesError as error:
        return Truth.unavailable(str(error))
    best = [tables.start @ dynamic.state_values(s.mdp, q[0]) for s, q in ((tables.blind, blind), (tables.aware, aware))]
    if not np.isfinite(best).all():
        return Truth.unavailable("Returns have no bound, since episodes need not end. Add a discount or a horizon.")
    note = "The model reads t, so values stop at the time limit." if tables.stops_at_time_limit else ""
    optimum = Optimum(value(problem, "natural"), float(best[0]), float(best[1]), "exact", note=note)
    truth = Truth(optimum, value(problem, "uniform"), judge=_judge(problem), judge_by_step=_judge(problem, True))
    if not (_attainable(tables.blind, blind, whole) and _attainable(tables.aware, aware, whole)):
        truth = replace(truth, optimum=_despite_hidden_state(problem, optimum))
        if not np.allclose([truth.optimum.interventional, truth.optimum.counterfactual], best, rtol=1e-10, atol=0):
            return replace(truth, no_regret="Part of the state stays hidden, so it depends on the whole history.")
    if not whole:
        return replace(truth, no_regret=_TOO_MANY_VALUES)
    if not np.isfinite([blind.sum(), aware.sum()]).all():
        return replace(truth, no_regret="Some actions lose without bound. Add a discount or a horizon.")
    return _with_regret(truth, problem, blind, aware)


def value(problem: Problem, policy: Any) -> float:
    """The exact expected discounted return of a policy, whether or not the state is hidden.

    A policy is "natural", "uniform", one action, an array of actions `[obs]` or of probabilities `[obs, action]`, or a
    function of arrays `(obs, intent, t)` that gives either. Without a horizon, `t` is 0 unless the model reads it.

    >>> round(value(Problem.load("inventory"), lambda obs, intent, t: 1 - intent), 6)
    9.0
    """
    tables = tables_of(problem)
    natural = isinstance(policy, str) and policy == "natural"
    situations = tables.aware if natural or callable(policy) else tables.blind
    if callable(policy):
        rows = len(situations.obs)
        intent, clock = situations.intent if problem.played.intent else None, _clock(problem, situations)
        if _stages(problem) > 1 and _stages(problem) * situations.mdp.reward.size > MAX_VALUES:
            raise NoTablesError(f"The horizon of {problem.name!r} is too long to ask a policy about every step.")
        answers = (policy(situations.obs, intent, clock + t) for t in range(_stages(problem)))
        chances = np.array([_chances(problem, answer, rows) for answer in answers])
    elif natural:
        chances = _chances(problem, situations.intent, len(situations.intent))[None]
    else:
        chances = _chances(problem, policy, problem.observations.count)[None, situations.obs]
    q = _q(problem, situations, 1, chances)
    first = tables.start > 0
    return float(tables.start[first] @ dynamic.state_values(situations.mdp, q[0], chances[0])[first])


def _chances(problem: Problem, answer: Any, rows: int) -> Array:
    arms = len(problem.arms)
    if isinstance(answer, str):
        if answer != "uniform":
            raise WouldaError(f"Unknown policy {answer!r}. Use 'natural', 'uniform', an array or a function.")
        return np.full((rows, arms), 1 / arms)
    given = np.asarray(answer)
    if given.shape in ((), (rows,)):
        return np.asarray(problem.arms.check(np.broadcast_to(given, rows), rows)[:, None] == np.arange(arms), float)
    if given.shape != (rows, arms) or given.dtype.kind not in "biuf":
        raise WouldaError(f"The policy has the shape {given.shape}. Give {rows} actions, or {rows} by {arms} chances.")
    if not (given.min() >= 0 and np.abs(given.sum(axis=1) - 1).max() <= SUM_TOLERANCE):
        raise WouldaError("The policy's probabilities are negative or do not sum to 1. Normalise each row.")
    return np.asarray(given / given.sum(axis=1, keepdims=True))


def _timed(problem: Problem) -> bool:
    """Whether `t` is part of the state."""
    return "t" in tables_of(problem).states


def _clock(problem: Problem, situations: Situations) -> Array:
    return situations.codes["t"].astype(np.int32) if _timed(problem) else 0 * situations.obs


def _stages(problem: Problem) -> int:
    """How many tables of Q it takes to cover an episode."""
    return 1 if _timed(problem) else problem.horizon or 1


def _q(problem: Problem, situations: Situations, stages: int, policy: Array | None = None) -> Array:
    """Q[stage, situation, action] of a policy, or of the best, for the first `stages`."""
    mdp, horizon = situations.mdp, problem.horizon
    if horizon is None:
        return (dynamic.solve(mdp) if policy is None else dynamic.evaluate(mdp, policy[0]))[None]
    if horizon * max(mdp.moves.nnz, _LEAST_SWEEP) > MAX_BACKUPS:
        raise NoTablesError(f"The horizon of {problem.name!r} is too long for exact values. Use a time limit instead.")
    return dynamic.plan(mdp, horizon, stages, policy)


def _despite_hidden_state(problem: Problem, seeing: Optimum) -> Optimum:
    """The optima of agents with memory if beliefs are few enough, or else those of `seeing` the state, as bounds."""
    if problem.horizon:
        with contextlib.suppress(NoTablesError):
            tables = tables_with_recall(problem)
            blind, aware = (
                best_with_memory(each.mdp, tables.start, each.looks, problem.horizon)
                for each in (tables.blind, tables.aware)
            )
            note = "Part of the state stays hidden. The optima are those of agents that remember their episode."
            return replace(seeing, interventional=blind, counterfactual=aware, note=note)
    note = "Part of the state stays hidden. The optima and regret are those of an agent that sees it."
    return replace(seeing, kind="upper bound", note=f"{note} The observational value is exact.")


def _attainable(situations: Situations, q: Array, whole: bool) -> bool:
    """Whether some action is best in all situations that look alike, so that seeing the state would not help.

    Only a `whole` table, with every stage, can show that.
    """
    first, look = grouped([situations.looks])
    if len(first) == len(look) or not whole:
        return len(first) == len(look)
    order = np.argsort(look)
    worse = ~np.isclose(q, q.max(axis=2, keepdims=True), rtol=1e-12, atol=1e-12 * np.abs(situations.mdp.reward).max())
    somewhere = np.logical_or.reduceat(worse[:, order], np.searchsorted(look[order], np.arange(len(first))), axis=1)
    return not somewhere.all(axis=2).any()


def _with_regret(truth: Truth, problem: Problem, blind: Array, aware: Array) -> Truth:
    """Add the regret tables, if there is room. A step's edge is how much it narrows the gap between the optima."""
    tables, network, stages = tables_of(problem), problem.played.network, len(aware)
    situations, mdp = tables.aware, tables.aware.mdp
    names = list(tables.states)
    names += [
        name
        for name, code in situations.codes.items()
        if name not in names and len(grouped([situations.state, code])[0]) > len(tables.start)
    ]
    shape = stages, math.prod(network.sizes(names)), len(problem.arms)
    if math.prod(shape) > MAX_VALUES:
        return replace(truth, no_regret=_TOO_MANY_VALUES)
    if stages > 1 and "t" in problem.played.system.equations:
        return replace(truth, no_regret="A variable is called t, which hides the step's number. Rename it.")
    lead = [
        dynamic.state_values(mdp, aware[t]) - dynamic.state_values(tables.blind.mdp, blind[t]) for t in range(stages)
    ]
    later = lead if problem.horizon is None or _timed(problem) else [*lead[1:], 0 * lead[0]]
    gaps, edge, rows = np.zeros(shape), np.zeros(shape), mixed_radix(network, names, situations.codes, len(mdp.reward))
    for t in range(stages):
        gaps[t, rows] = functools.reduce(np.maximum, aware[t].T)[:, None] - aware[t]
        edge[t, rows] = lead[t][situations.state, None] + mdp.reward - dynamic.back_up(mdp, later[t])
    situation = (*["t"] * (stages > 1), *names)
    truth = replace(truth, situation=situation, table=Regret(gaps.reshape(-1, shape[2]), edge.reshape(-1, shape[2])))
    if not problem.roles.terminal:
        return truth
    future = np.zeros(shape)
    future[:, rows] = aware - mdp.reward
    return replace(truth, future=future.reshape(-1, shape[2]))


def _judge(problem: Problem, by_step: bool = False) -> Judge | None:
    """The exact return of what each run recommends, where asking and adding up cost less than simulating."""
    situations, steps = tables_of(problem).aware, scored_steps(problem)
    stages = steps if by_step and not _timed(problem) else min(_stages(problem), steps)
    first, question = grouped([situations.looks])
    sweep = max(situations.mdp.moves.nnz + situations.mdp.reward.size, 100)
    if problem.played.phases > 1 or len(first) * stages > _MAX_QUESTIONS or steps * sweep > _MAX_JUDGED_BACKUPS:
        return None
    return functools.partial(_final_return, problem, first, question, stages, steps)


def _final_return(
    problem: Problem,
    first: Array,
    question: Array,
    stages: int,
    depth: int,
    recommend: Recommend,
    runs: int,
    steps: int,
) -> dict[str, Array]:
    tables = tables_of(problem)
    situations = tables.aware
    obs, intent, clock = (
        each[first, None] for each in (situations.obs, situations.intent, _clock(problem, situations))
    )
    clocks = np.concatenate([clock + t for t in range(stages)])
    answers = recommend(np.tile(obs, (stages, 1)), np.tile(intent, (stages, 1)), clocks).reshape(stages, len(first), -1)
    seen: dict[bytes, int] = {}
    kept, which = grouped([np.array([seen.setdefault(answers[..., run].tobytes(), run) for run in range(runs)])])
    policies = answers[..., kept]
    size = max(_JUDGED_TOGETHER, 2**16 // situations.mdp.reward.size)
    start = sparse.csr_array(tables.start[None])  # It adds up each run in the same order, in any batch.
    returns = [
        start @ dynamic.follow(situations.mdp, depth, policies[:, question, at : at + size])
        for at in range(0, policies.shape[2], size)
    ]
    return {"final_return": np.concatenate(returns, axis=1)[0, which]}
