"""What confounded logs say about an action's value, with no assumption on how the actions were chosen.

The functions take counts and sums, with any leading batch axes. Probabilities and expected counts do as well.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from woulda._base.arrays import Array
from woulda.errors import WouldaError

_MOST_SWEEPS = 20_000


def manski_bounds(
    counts: ArrayLike,
    totals: ArrayLike,
    reward_range: tuple[ArrayLike, ArrayLike] = (0.0, 1.0),
    confidence: float | None = None,
) -> tuple[Array, Array]:
    """The least and the most that E[reward | do(action)] can be, each of shape (..., actions).

    `counts` is how often each action was logged, and `totals` the sum of its rewards. Rounds that chose another action
    might have paid anything in `reward_range`. With `confidence`, the bounds are widened for sampling error, so that
    those of all actions hold together with that probability.
    Manski (1990), "Nonparametric Bounds on Treatment Effects".

    >>> low, high = manski_bounds(counts=[6, 2], totals=[3, 2])
    >>> low.tolist(), high.tolist()
    ([0.375, 0.25], [0.625, 1.0])
    """
    counts, totals = np.asarray(counts, dtype=float), np.asarray(totals, dtype=float)
    least, most = (np.asarray(end, dtype=float) for end in reward_range)
    rounds = counts.sum(axis=-1, keepdims=True)
    rounds = np.where(rounds > 0, rounds, 1.0)
    above, below = (totals - counts * least) / rounds, (counts * most - totals) / rounds
    if confidence is not None:
        rate = np.log(2 * counts.shape[-1] / (1 - confidence)) / rounds
        above, below = (_surely(mean, most - least, rate) for mean in (above, below))
    return least + above, most - below


def _surely(mean: Array, span: Array, rate: Array) -> Array:
    """A lower confidence limit on a mean of draws from [0, span]: the better of Hoeffding's and Chernoff's."""
    radius = np.sqrt(rate * span * np.clip(2 * mean, 0, span / 2))
    return np.asarray(np.maximum(mean - radius, 0))


def outcome_range(
    values: Array, reward_range: tuple[float, float], discount: float, can_end: bool
) -> tuple[Array, Array]:
    """The range of reward + discount * (value of the next state), given values of shape (..., states).

    An episode that ends is worth 0 from then on. Both ends have the shape (..., 1, 1).
    """
    least, most = values.min(axis=-1)[..., None, None], values.max(axis=-1)[..., None, None]
    if can_end:
        least, most = np.minimum(least, 0), np.maximum(most, 0)
    return reward_range[0] + discount * least, reward_range[1] + discount * most


def bellman_step(
    counts: Array,
    totals: Array,
    transitions: Any,
    values: Array,
    reward_range: tuple[float, float],
    discount: float,
    can_end: bool,
    confidence: float | None,
) -> tuple[Array, Array]:
    """The bounds on Q, if the next states are worth `values`. Sparse `transitions` have a block for each of a batch."""
    ahead = transitions @ (values.ravel() if hasattr(transitions, "tocsr") else values[..., None])
    reach = outcome_range(values, reward_range, discount, can_end)
    return manski_bounds(counts, totals + discount * ahead.reshape(counts.shape), reach, confidence)


def bellman_bounds(
    counts: ArrayLike,
    totals: ArrayLike,
    transitions: Any,
    reward_range: tuple[float, float] = (0.0, 1.0),
    *,
    discount: float = 1.0,
    horizon: int | None = None,
    policy: ArrayLike | None = None,
    can_end: bool = True,
    confidence: float | None = None,
) -> tuple[Array, Array]:
    """The least and the most that Q(state, action) can be, if the confounder is drawn afresh at each step.

    This is Manski's bound inside the Bellman equation: a step that chose another action might have led anywhere.
    `counts` and `totals` have the shape (..., states, actions). `transitions` (..., states, actions, states) counts the
    steps that went on, leaving out those that ended the episode; it may be a sparse (states * actions, states) matrix.
    The bounds are on the best policy that sees the state, or on `policy` (..., states, actions). They have the shape
    (..., states, actions), or with a `horizon` (..., horizon, states, actions). `can_end=False` tightens them where
    no episode ends early, and `confidence` widens them as in `manski_bounds`, for all states together.
    Zhang and Bareinboim (2019), "Near-Optimal Reinforcement Learning in Dynamic Treatment Regimes".

    One state, where each of two actions was logged once and paid 1:

    >>> low, high = bellman_bounds([[1, 1]], [[1, 1]], [[[1], [1]]], discount=0.5, can_end=False)
    >>> low.round(6).tolist(), high.round(6).tolist()
    ([[1.0, 1.0]], [[2.0, 2.0]])
    """
    counts, totals = np.asarray(counts, dtype=float), np.asarray(totals, dtype=float)
    *batch, states, actions = counts.shape
    if not hasattr(transitions, "tocsr"):
        transitions = np.asarray(transitions, dtype=float).reshape(*batch, states * actions, states)
    if confidence is not None:
        confidence = 1 - (1 - confidence) / (states * (horizon or 1))

    def back_up(values: Array, side: int) -> tuple[Array, Array]:
        q = bellman_step(counts, totals, transitions, values, reward_range, discount, can_end, confidence)[side]
        return q, q.max(axis=-1) if policy is None else (q * policy).sum(axis=-1)

    def finite(side: int, steps: int) -> Array:
        values, stages = np.zeros((*batch, states)), []
        for _ in range(steps):
            q, values = back_up(values, side)
            stages.append(q)
        return np.stack(stages[::-1], axis=-3)

    def discounted(side: int) -> Array:
        # Sweeps start from the widest bound and only tighten it, so stopping early is safe.
        widest = (min, max)[side](reward_range[side], 0) / (1 - discount)
        values = np.full((*batch, states), widest)
        tolerance = 1e-10 * (reward_range[1] - reward_range[0])
        for _ in range(_MOST_SWEEPS):
            before = values
            q, values = back_up(values, side)
            if np.abs(values - before).max() <= tolerance:
                break
        return q

    if horizon is not None:
        return finite(0, horizon), finite(1, horizon)
    if discount >= 1:
        raise WouldaError("Causal Bellman bounds are infinite without a horizon or a discount below 1. Give one.")
    return discounted(0), discounted(1)
