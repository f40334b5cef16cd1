"""What confounded logs say about an action's value, with no assumption on how the actions were chosen.

The functions take counts and sums, with any leading batch axes. Probabilities and expected counts do as well.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, cast

import numpy as np
from numpy.typing import ArrayLike

from woulda._base.arrays import Array
from woulda.errors import WouldaError

LOWER = 0  # the sides of a pair of bounds
UPPER = 1
_SWEEPS = 20_000


class SparseMatrix(Protocol):
    """One of SciPy's sparse arrays or matrices."""

    def tocsr(self) -> object: ...

    def __matmul__(self, vector: Array, /) -> Array: ...


def manski_bounds(
    counts: ArrayLike,
    totals: ArrayLike,
    reward_range: tuple[ArrayLike, ArrayLike] = (0.0, 1.0),
    confidence: float | None = None,
) -> tuple[Array, Array]:
    """Bound E[reward | do(action)]. Rounds that chose another action might have paid anything in the reward's range.

    Manski (1990), "Nonparametric Bounds on Treatment Effects".

    Args:
        counts: How often each action was logged, of shape (..., actions).
        totals: The sum of each action's rewards, of the same shape.
        reward_range: The least and the most that a round can pay.
        confidence: If given, the bounds are widened for sampling error, so that those of all actions hold together
            with this probability.

    Returns:
        The lower and the upper bounds, each of shape (..., actions).

    Examples:
        >>> low, high = manski_bounds(counts=[6, 2], totals=[3, 2])
        >>> low.tolist(), high.tolist()
        ([0.375, 0.25], [0.625, 1.0])
    """
    counts = np.asarray(counts, dtype=float)
    totals = np.asarray(totals, dtype=float)
    least, most = (np.asarray(end, dtype=float) for end in reward_range)
    rounds = counts.sum(axis=-1, keepdims=True)
    rounds = np.where(rounds > 0, rounds, 1.0)
    above = (totals - counts * least) / rounds
    below = (counts * most - totals) / rounds
    if confidence is not None:
        rate = np.log(2 * counts.shape[-1] / (1 - confidence)) / rounds
        above = _lower_limit(above, most - least, rate)
        below = _lower_limit(below, most - least, rate)
    return least + above, most - below


def _lower_limit(mean: Array, span: Array, rate: Array) -> Array:
    """A lower confidence limit on a mean of draws from [0, span]: the better of Hoeffding's and Chernoff's."""
    radius = np.sqrt(rate * span * np.clip(2 * mean, 0, span / 2))
    return np.asarray(np.maximum(mean - radius, 0))


def history_bounds(
    visits: Sequence[Array], plays: Sequence[Array], totals: Array, confidence: float | None = None
) -> list[Array]:
    """Bound what follows each history under do(its actions), however long a confounder lasts.

    An episode that matched a history until it took another action might have matched the rest, and gone on in any way.
    Zhang and Bareinboim (2019), "Near-Optimal Reinforcement Learning in Dynamic Treatment Regimes".

    Args:
        visits: For each step, how many episodes had each history up to its observation, of shape (..., histories).
            Histories that differ only in their last part are neighbours.
        plays: The same, up to its action.
        totals: The sum of the outcomes, from 0 to 1, of each history of the last `plays`.
        confidence: If given, the bounds are widened for sampling error, so that all hold together with this
            probability.

    Returns:
        For each step but the first, the bounds on the probability of its `visits`' last observations, and then those on
        the mean outcomes. Each has the shape (side, ..., histories).

    Examples:
        >>> history_bounds([np.array([8])], [np.array([6, 2])], np.array([3, 2]))[0].tolist()
        [[0.375, 0.25], [0.625, 1.0]]
    """
    following = [*visits[1:], totals]
    claims = 2 * sum(each.shape[-1] for each in following)
    caution = 0.0 if confidence is None else np.log(claims / (1 - confidence))
    strayed = np.zeros(visits[0].shape)
    bounds = []
    for came, played, went in zip(visits, plays, following, strict=True):
        possible = _refined(came + strayed, went)
        matched = _refined(played, went)
        strayed = possible - matched
        rounds = np.where(possible > 0, possible, 1.0)
        above, below = (_lower_limit(part / rounds, np.ones(()), caution / rounds) for part in (went, matched - went))
        bounds.append(np.array([above, 1 - below]))
    return bounds


def _refined(counts: Array, finer: Array) -> Array:
    """Each history's count, repeated for the `finer` ones that go on from it."""
    return counts.repeat(finer.shape[-1] // counts.shape[-1], axis=-1)


def bellman_step(
    counts: Array,
    totals: Array,
    transitions: Array | SparseMatrix,
    values: Array,
    reward_range: tuple[float, float],
    discount: float,
    can_end: bool,
    confidence: float | None,
) -> tuple[Array, Array]:
    """The bounds on Q, if the next states are worth `values`. Sparse `transitions` have a block for each of a batch."""
    ahead = transitions @ (values[..., None] if isinstance(transitions, np.ndarray) else values.ravel())
    worst = values.min(axis=-1)[..., None, None]
    best = values.max(axis=-1)[..., None, None]
    if can_end:  # An episode that ends is worth 0 from then on.
        worst = np.minimum(worst, 0)
        best = np.maximum(best, 0)
    least, most = reward_range
    outcome_range = least + discount * worst, most + discount * best
    return manski_bounds(counts, totals + discount * ahead.reshape(counts.shape), outcome_range, confidence)


def bellman_bounds(
    counts: ArrayLike,
    totals: ArrayLike,
    transitions: ArrayLike | SparseMatrix,
    reward_range: tuple[float, float] = (0.0, 1.0),
    *,
    discount: float = 1.0,
    horizon: int | None = None,
    policy: ArrayLike | None = None,
    can_end: bool = True,
    confidence: float | None = None,
) -> tuple[Array, Array]:
    """Bound Q(state, action), if the confounder is drawn afresh at each step.

    This is Manski's bound inside the Bellman equation: a step that chose another action might have led anywhere.
    Zhang and Bareinboim (2019), "Near-Optimal Reinforcement Learning in Dynamic Treatment Regimes".

    Args:
        counts: How often each action was logged in each state, of shape (..., states, actions).
        totals: The sum of those steps' rewards, of the same shape.
        transitions: The counts of the steps that went on, leaving out those that ended the episode, of shape
            (..., states, actions, states). It may be a sparse (states * actions, states) matrix.
        reward_range: The least and the most that a step can pay.
        discount: The worth of a step's reward, as a share of the one before. With no horizon it must be below 1.
        horizon: The number of steps in an episode.
        policy: The target policy's probabilities, of shape (..., states, actions). By default the bounds are on the
            best policy that sees the state.
        can_end: Whether an episode may end early. False tightens the bounds.
        confidence: If given, the bounds are widened for sampling error, so that those of all states and actions hold
            together with this probability.

    Returns:
        The lower and the upper bounds, each of shape (..., states, actions), or with a horizon
        (..., horizon, states, actions).

    Examples:
        One state, where each of two actions was logged once and paid 1:

        >>> low, high = bellman_bounds([[1, 1]], [[1, 1]], [[[1], [1]]], discount=0.5, can_end=False)
        >>> low.round(6).tolist(), high.round(6).tolist()
        ([[1.0, 1.0]], [[2.0, 2.0]])
    """
    counts = np.asarray(counts, dtype=float)
    totals = np.asarray(totals, dtype=float)
    *batch, states, actions = counts.shape
    if hasattr(transitions, "tocsr"):
        moves: Array | SparseMatrix = cast(SparseMatrix, transitions)
    else:
        moves = np.asarray(transitions, dtype=float).reshape(*batch, states * actions, states)
    if confidence is not None:
        confidence = 1 - (1 - confidence) / (states * (horizon or 1))

    def back_up(values: Array, side: int) -> tuple[Array, Array]:
        q = bellman_step(counts, totals, moves, values, reward_range, discount, can_end, confidence)[side]
        return q, q.max(axis=-1) if policy is None else (q * policy).sum(axis=-1)

    def finite(side: int, steps: int) -> Array:
        values = np.zeros((*batch, states))
        stages = []
        for _ in range(steps):
            q, values = back_up(values, side)
            stages.append(q)
        return np.stack(stages[::-1], axis=-3)

    def discounted(side: int) -> Array:
        # Sweeps start from the widest bound and only tighten it, so stopping early is safe.
        least, most = reward_range
        widest = min(least, 0) if side == LOWER else max(most, 0)
        values = np.full((*batch, states), widest / (1 - discount))
        for _ in range(_SWEEPS):
            before = values
            q, values = back_up(values, side)
            if np.abs(values - before).max() <= 1e-10 * (most - least):
                break
        return q

    if horizon is not None:
        return finite(LOWER, horizon), finite(UPPER, horizon)
    if discount >= 1:
        raise WouldaError("Causal Bellman bounds are infinite without a horizon or a discount below 1. Give one.")
    return discounted(LOWER), discounted(UPPER)
