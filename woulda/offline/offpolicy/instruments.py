"""Instrumental variables: a column that sways the action, is as good as random given the context, and has no other
path to the reward.
"""

import math
from dataclasses import replace

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS
from woulda._base.printing import number
from woulda.offline.estimation import divide
from woulda.offline.learners import Stack
from woulda.offline.offpolicy.estimate import (
    CONFIDENCE,
    Comparison,
    Estimate,
    Scored,
    noted,
    student,
    unreliable,
    widened,
)
from woulda.offline.offpolicy.task import NEEDS_CONTEXT, OffPolicyTask
from woulda.scm_core.graphs.admg import ADMG

_NAMES = ("instrument", "action", "reward")
_GRAPH = ADMG(_NAMES, [("instrument", "action"), ("action", "reward")], [("action", "reward")])
_FEW_VALUES = "They need a few values each of the instrument, action and reward."
_VALID = "the instrument is valid"
_UNLOGGED = "Unsupported: the policy's action was never logged."
_OBJECTS_AN_UNKNOWN = 5  # of a linear programme: itself, its cost and its three constraints
_USABLE_LEVELS = 50  # Many instruments bias the estimate towards the confounded one.
_WEAK = 10.0  # the first-stage F below which an instrument is weak: Staiger and Stock (1997)


def two_stage_least_squares(task: OffPolicyTask, instrument: pl.Series, action_before_bins: pl.Series) -> Estimate:
    """The logged mean, plus the action's effect times the target policy's change in the action.

    The effect is fitted to the action's own numbers. A bin that the policy picks counts as the mean logged in it.
    It is fitted in the contexts that are asked about, after taking out what they predict of each column.
    """
    data = task.data
    assumption = f"{_VALID}, and the action has one linear effect for everyone"

    def no_estimate(note: str) -> Estimate:
        return Estimate("iv-linear", assumption=assumption, note=note)

    def residual(values: Array, expected: Stack | None = None) -> Array:
        means = (expected or task.nuisance.expected(values)).means[:, 0]
        return np.asarray((values - means) * (task.relevance > 0))

    numeric = action_before_bins.dtype.is_numeric()
    if len(data.actions) > 2 and not numeric:
        return no_estimate("It needs an action with numbers or just two values.")
    if task.target.share_lost:
        return no_estimate(_UNLOGGED)
    if instrument.dtype.is_numeric():
        levels = [columns.floats(instrument)]
    else:
        values, codes = columns.encode(instrument)
        if len(values) > _USABLE_LEVELS:
            return no_estimate(f"The instrument has over {_USABLE_LEVELS} labels.")
        levels = [(codes == code).astype(float) for code in range(len(values))]

    taken = columns.floats(action_before_bins) if numeric else data.steps.action.astype(float)
    action = residual(taken)
    instruments = np.array([residual(level) for level in levels])
    gram = instruments @ instruments.T
    coefficients, _, rank, _ = np.linalg.lstsq(gram, instruments @ action, rcond=1e-11)
    first_stage = np.dot(coefficients, instruments)
    explained = float(first_stage @ first_stage)
    total = float(action @ action)
    rounding = max(1e-5 * np.ptp(level) + 1e-9 * abs(level[0]) for level in levels)  # left by a context that fixes it
    if explained <= 1e-12 * total or gram.max() <= rounding**2 * len(action):
        return no_estimate("The instrument does not move the action at all.")

    expected = task.nuisance.expected(data.steps.reward)
    reward = residual(data.steps.reward, expected)
    unresolved = 0.0 if expected.unresolved is None else abs(first_stage @ expected.unresolved[:, 0]) / explained
    effect = float(first_stage @ reward) / explained
    influence = first_stage * (reward - effect * action) * (len(reward) / explained)
    dose = np.bincount(data.steps.action, taken) / np.bincount(data.steps.action)
    change = (task.target.probabilities @ dose)[data.context] - taken
    mean_change = task.mean(change).value
    found = task.mean(data.steps.reward + effect * change, mean_change * influence)
    row = task.compare.point("iv-linear", found, None, assumption)

    compare = task.compare
    stderr = compare.stderr(influence)
    by_reward = first_stage * reward
    by_action = first_stage * action
    rows = int(np.count_nonzero(first_stage))
    classical = explained / max((total - explained) / rows, 1e-300)
    robust = (explained / len(action) / max(compare.stderr(first_stage * (action - first_stage)), 1e-100)) ** 2
    f_statistic = min(classical, robust) / int(rank)
    bias = int(rank - 1) / math.sqrt(rank * f_statistic)  # the most that fitting several instruments adds, in errors
    units = rows if task.groups is None else len(np.unique(task.groups[first_stage != 0]))
    critical = student(max(units - 1, 1)) + bias
    low, high = effect - critical * stderr, effect + critical * stderr
    if f_statistic < _WEAK:
        low, high = _anderson_rubin(compare, by_reward, by_action, critical)
    low -= unresolved
    high += unresolved
    row = widened(row, (bias * stderr + unresolved) * abs(mean_change))
    row = replace(row, coefficient=effect, coefficient_stderr=stderr)
    said = f"One unit of the action adds {effect:.4g} to the reward"
    if row.reliable:
        row = replace(row, coefficient_low=low, coefficient_high=high)
        said += f" (95% interval [{number(low)}, {number(high)}])"
    row = noted(row, f"{said}; the first-stage F is {f_statistic:.3g}.")
    return unreliable(row, "Unreliable: the instrument is weak.") if f_statistic < _WEAK else row


def _anderson_rubin(compare: Comparison, by_reward: Array, by_action: Array, critical: float) -> tuple[float, float]:
    """The effects that leave the reward uncorrelated with the instrument, within error. Anderson and Rubin (1949).

    They solve a quadratic inequality. If the instrument may do nothing at all, they have no limit.
    """
    reward, action = (terms / (compare.stderr(terms) or 1) for terms in (by_reward, by_action))
    unit = (compare.stderr(by_reward) or 1) / (compare.stderr(by_action) or 1)
    correlation = 1 - compare.stderr(reward, less=action) ** 2 / 2
    curvature = action.mean() ** 2 - critical**2
    if curvature <= 0:
        return -math.inf, math.inf
    centre = (reward.mean() * action.mean() - critical**2 * correlation) / curvature
    half_width = math.sqrt(max(centre**2 - (reward.mean() ** 2 - critical**2) / curvature, 0))
    return float(unit * (centre - half_width)), float(unit * (centre + half_width))


def balke_pearl(task: OffPolicyTask, instrument: pl.Series) -> Estimate:
    """The sharp bounds for a discrete instrument, action and reward, by linear programming. Balke and Pearl (1997).

    The interval lets every logged frequency move within its own simultaneous confidence limits.
    """
    from woulda.scm_core.graphs.bounds.programme import summed_ends  # They load SciPy.
    from woulda.scm_core.graphs.bounds.response_types import Frequencies, Limits, TooManyTypes, TypeSpace, exact_limits

    def no_estimate(note: str) -> Estimate:
        return Estimate("balke-pearl", assumption=_VALID, note=note)

    data = task.data
    contexts, actions = data.shape
    levels, level = columns.encode(instrument)
    payoffs, payoff = columns.encode(pl.Series(data.steps.reward))
    unknowns = contexts * len(levels) * actions * len(payoffs) ** actions
    if len(levels) > _USABLE_LEVELS or _OBJECTS_AN_UNKNOWN * unknowns > MAX_OBJECTS:
        return no_estimate(_FEW_VALUES)
    if task.target.share_lost:
        return no_estimate(_UNLOGGED)
    if task.among_share is not None:
        return no_estimate(NEEDS_CONTEXT)

    shape = contexts, len(levels), actions, len(payoffs)
    cell = np.ravel_multi_index((data.context, level, data.steps.action, payoff), shape)
    counts = np.bincount(cell, minlength=np.prod(shape)).reshape(shape)
    hits = counts.astype(float)
    if task.groups is not None:  # Rows count as many as their groups.
        hits /= np.average(np.bincount(task.groups), weights=np.bincount(task.groups))
    totals = hits.sum(axis=(2, 3), keepdims=True)
    asked = np.bincount(data.context, task.among, contexts)
    shares = task.target.probabilities * asked[:, None] / asked.sum()
    least = float(payoffs.to_numpy().min())  # A solver would lose a small range of large rewards.
    worth = (shares[..., None] * (payoffs.to_numpy() - least)).reshape(contexts, -1)
    seen = Frequencies.of(_GRAPH, _NAMES, np.ones(shape[1:]), 2, (), sampled=True).events  # those of any one context
    paid = [((("reward", (action,)), place),) for action in range(actions) for place in range(len(payoffs))]
    try:
        space = TypeSpace(seen, dict(zip(_NAMES, shape[1:], strict=True)))
    except TooManyTypes:
        return no_estimate(_FEW_VALUES)

    def ends(limits: Limits) -> tuple[float, float] | None:
        found = summed_ends(space, seen, limits, paid, worth)
        return found and (found[0] + least * shares.sum(), found[1] + least * shares.sum())

    interval = ends(exact_limits(hits, totals, (1 - CONFIDENCE) / (2 * counts.size)))
    if interval is None:
        return no_estimate("The log breaks the instrumental inequality: it is no instrument.")
    lower, upper = (Scored(end, np.zeros(len(data.log))) for end in interval)
    row = task.compare.bounds("balke-pearl", lower, upper, None, _VALID)
    bounds = ends((divide(hits, totals), divide(hits, totals, 1.0)))
    if bounds is None:
        row = noted(row, "The logged frequencies break the instrumental inequality, but within sampling error.")
    return task.compare.with_bounds(row, bounds)
