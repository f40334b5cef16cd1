import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

from woulda.offline.bounds import bellman_bounds, manski_bounds


def test_an_unlogged_action_may_pay_anything():
    assert_allclose(
        manski_bounds([[8, 0], [0, 0]], [[4, 0], [0, 0]], (-1, 2)), [[[0.5, -1], [-1, -1]], [[0.5, 2], [2, 2]]]
    )


def test_widened_bounds_hold_for_finite_logs_and_shrink_to_the_exact_ones():
    rng = np.random.default_rng(0)
    counts = rng.multinomial(50, [0.8, 0.2], size=2000)
    low, high = manski_bounds(counts, rng.binomial(counts, [0.1, 0.5]), confidence=0.95)
    assert ((low <= [0.08, 0.1]) & (high >= [0.28, 0.9])).all(axis=1).mean() >= 0.95
    assert_allclose(manski_bounds([8e9, 2e9], [8e8, 1e9], confidence=0.95), [[0.08, 0.1], [0.28, 0.9]], atol=1e-4)


def test_the_inventory_model_has_its_known_bounds():
    counts, totals, moves = np.zeros((2, 2)), np.zeros((2, 2)), np.zeros((2, 2, 2))
    for s, u1, u2, u3 in itertools.product((0, 1), repeat=4):
        x, probability = s ^ u1, (0.1, 0.9)[u1] * (0.9, 0.1)[u2] * (0.9, 0.1)[u3]
        counts[s, x] += probability
        totals[s, x] += probability * (s ^ x ^ u1 ^ u3)
        moves[s, x, (s | x) ^ u1 ^ u2] += probability
    for transitions in (moves, sparse.csr_array(moves.reshape(4, 2))):
        low, high = bellman_bounds(counts, totals, transitions, discount=0.9, can_end=False)
        assert_allclose(low, [[0.82, 0.9], [0.9, 0.82]], atol=1e-6)
        assert_allclose(high, [[9.1, 8.38], [8.38, 9.1]], atol=1e-6)


@pytest.mark.parametrize("horizon", [None, 4])
@given(seed=st.integers(0, 2**32 - 1), fixed=st.booleans())
def test_bounds_contain_the_true_values_of_random_confounded_problems(horizon, seed, fixed):
    rng = np.random.default_rng(seed)
    shape = (5, 2, 3, 2)  # problems, confounder, states, actions
    logger = rng.dirichlet([0.3, 0.3], shape[:3])
    reward = rng.uniform(-1, 2, shape)
    moves = rng.dirichlet([0.3] * 4, shape)[..., :3]  # the rest of the probability ends the episode
    policy = rng.dirichlet([1, 1], 3) if fixed else None
    logged = logger.mean(1), (logger * reward).mean(1), (logger[..., None] * moves).mean(1)
    low, high = bellman_bounds(*logged, (-1, 2), discount=0.7, horizon=horizon, policy=policy)
    values = np.zeros((5, 3))
    for _ in range(horizon or 80):
        q = reward.mean(1) + 0.7 * np.einsum("bsat,bt->bsa", moves.mean(1), values)
        values = (q * policy).sum(-1) if fixed else q.max(-1)
    first = np.s_[:, 0] if horizon else np.s_[:]
    assert (low[first] <= q + 1e-9).all()
    assert (q <= high[first] + 1e-9).all()
