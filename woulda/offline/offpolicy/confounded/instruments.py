"""Instrumental variables: a column that sways the action, is as good as random given the context, and has no other
path to the reward.
"""

import dataclasses
import itertools

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda.offline.offpolicy.estimate import CONFIDENCE, Estimate, Scored, divide
from woulda.offline.offpolicy.trial import Trial

VALID = "the instrument is valid"
MAX_UNKNOWNS = 20_000
_MOST_LEVELS = 50
_WEAK = 10.0  # the first-stage F below which an instrument is weak: Staiger and Stock (1997)


def linear(trial: Trial, instrument: pl.Series, action_before_bins: pl.Series) -> Estimate:
    """Two-stage least squares: the logged mean, plus the action's effect times the policy's change in the action.

    The effect is fitted to the action's own numbers. A bin that the policy picks counts as the mean logged in it.
    """
    data, assumption = trial.data, f"{VALID}, and the action has one linear effect for everyone"
    numeric = action_before_bins.dtype.is_numeric()
    if data.shape[1] > 2 and not numeric:
        return Estimate("iv-linear", assumption=assumption, note="It needs an action with numbers or just two values.")
    if trial.asked.share_lost:
        return Estimate("iv-linear", assumption=assumption, note="Unsupported: the policy's action was never logged.")
    taken = columns.floats(action_before_bins) if numeric else data.steps.action.astype(float)
    dose = np.bincount(data.steps.action, taken) / np.bincount(data.steps.action)
    if instrument.dtype.is_numeric():
        levels = [columns.floats(instrument)]
    else:
        values, codes = columns.encode(instrument)
        if len(values) > _MOST_LEVELS:
            return Estimate("iv-linear", assumption=assumption, note=f"The instrument has over {_MOST_LEVELS} labels.")
        levels = [(codes == code).astype(float) for code in range(len(values))]
    action, reward = (part - trial.learner.expected(part) for part in (taken, data.steps.reward))
    nudges = np.array([level - trial.learner.expected(level) for level in levels])
    gram = nudges @ nudges.T
    rounding = max(1e-5 * np.ptp(level) + 1e-9 * abs(level[0]) for level in levels)  # left by a context that fixes it
    coefficients, _, rank, _ = np.linalg.lstsq(gram, nudges @ action, rcond=1e-11)
    swayed = np.dot(coefficients, nudges)
    strength, spread = float(swayed @ swayed), float(action @ action)
    if strength <= 1e-12 * spread or gram.max() <= rounding**2 * len(action):
        return Estimate("iv-linear", assumption=assumption, note="The instrument does not move the action at all.")
    effect = float(swayed @ reward) / strength
    error = swayed * (reward - effect * action) * (len(reward) / strength)
    change = (trial.asked.chances @ dose)[data.cell] - taken
    moved = data.steps.reward + effect * change
    row = trial.compare.point("iv-linear", Scored(float(moved.mean()), moved + change.mean() * error), None, assumption)
    f_statistic = strength / rank / max((spread - strength) / len(action), 1e-300)
    row = row.noted(f"One unit of the action adds {effect:.4g} to the reward; the first-stage F is {f_statistic:.3g}.")
    return row.doubted("Unreliable: the instrument is weak.") if f_statistic < _WEAK else row


def balke_pearl(trial: Trial, instrument: pl.Series) -> Estimate:
    """The sharp bounds for a discrete instrument, action and reward, by linear programming. Balke and Pearl (1997).

    The interval lets every logged frequency move within its own simultaneous confidence limits.
    """
    from scipy import special

    data, name = trial.data, "balke-pearl"
    (levels, level), (payoffs, payoff) = columns.encode(instrument), columns.encode(pl.Series(data.steps.reward))
    shape = data.shape[0], len(levels), data.shape[1], len(payoffs)
    if len(levels) > _MOST_LEVELS or np.log(shape[:3]).sum() + shape[2] * np.log(shape[3]) > np.log(MAX_UNKNOWNS):
        return Estimate(
            name, assumption=VALID, note="They need a few values each of the instrument, action and reward."
        )
    if trial.asked.share_lost:
        return Estimate(name, assumption=VALID, note="Unsupported: the policy's action was never logged.")
    kind = np.ravel_multi_index((data.cell, level, data.steps.action, payoff), shape)
    counts = np.bincount(kind, minlength=np.prod(shape)).reshape(shape)
    sizes = counts.sum(axis=(2, 3), keepdims=True)
    worth = trial.asked.chances * data.sizes[:, None] / len(data.log)
    exact = _programme(divide(counts, sizes), divide(counts, sizes, 1.0), worth, payoffs.to_numpy())
    # With groups, a cell's rows count only as many as the groups that they come from.
    shrink = (
        1.0 if trial.groups is None else 1 / np.average(np.bincount(trial.groups), weights=np.bincount(trial.groups))
    )
    hits, misses, tail = counts * shrink, (sizes - counts) * shrink, (1 - CONFIDENCE) / (2 * counts.size)
    least = np.where(hits > 0, special.betaincinv(np.maximum(hits, 1e-9), misses + 1, tail), 0)
    most = np.where(misses > 0, special.betaincinv(hits + 1, np.maximum(misses, 1e-9), 1 - tail), 1)
    wide = _programme(least, most, worth, payoffs.to_numpy())
    if wide is None:
        return Estimate(name, assumption=VALID, note="The log breaks the instrumental inequality: it is no instrument.")
    low, high = (Scored(end, np.zeros(len(data.log))) for end in wide)
    row = trial.compare.bounds(name, low, high, None, VALID)
    if exact is None:
        row = row.noted("The logged frequencies break the instrumental inequality, but within sampling error.")
    return dataclasses.replace(row, bound_low=exact and exact[0], bound_high=exact and exact[1])


def _programme(least: Array, most: Array, worth: Array, payoffs: Array) -> tuple[float, float] | None:
    """The value's range over all models with P(action, reward | context, instrument) between `least` and `most`.

    A response type lists the reward of every action. The unknowns are P(action, type | context, instrument), and the
    instrument may not change the types' distribution.
    """
    from scipy import sparse
    from scipy.optimize import LinearConstraint, milp

    contexts, levels, actions, _ = least.shape
    types = np.array(list(itertools.product(range(len(payoffs)), repeat=actions)))
    shown = sparse.block_diag([types[:, a] == np.arange(len(payoffs))[:, None] for a in range(actions)], dtype=float)
    of_type = sparse.kron(np.ones((1, actions)), sparse.eye_array(len(types)))
    each = sparse.eye_array(contexts * levels)
    rules = [
        LinearConstraint(sparse.kron(each, shown), least.ravel(), most.ravel()),
        LinearConstraint(sparse.kron(each, np.ones((1, actions * len(types)))), 1, 1),
    ]
    if levels > 1:
        changes = sparse.kron(sparse.eye_array(contexts), np.diff(np.eye(levels), axis=0))
        rules.append(LinearConstraint(sparse.kron(changes, of_type), 0, 0))
    value = np.broadcast_to((worth @ payoffs[types].T)[:, None, None] / levels, (contexts, levels, actions, len(types)))
    low, high = (milp(sign * value.ravel(), constraints=rules) for sign in (1, -1))
    return (float(low.fun), -float(high.fun)) if low.success and high.success else None
