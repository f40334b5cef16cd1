"""Replay of values that pass through bounds, conditions and other many-to-one maps."""

import math

import numpy as np
import pytest
from random_pieces import NOISE, TARGET, draw_noise, random_piece
from scipy import stats

import woulda
from woulda import SCM, Problem, WouldaError


def replay_errors(seed, episodes=400):
    """Replay a log made in NumPy, with an action whose reward shows the noise. Returns None if that is refused.

    Given what was seen, the replayed noise has the law of the true noise. So in any group of episodes that is chosen by
    what was seen, their rewards have the same moments. The result lists the gaps, in standard errors.
    """
    rng = np.random.default_rng(seed)
    pieces = {"Y": random_piece(rng, rng.integers(1, 3))}
    if rng.random() < 0.5:
        pieces["Z"] = random_piece(rng, 1, rng.choice(["U", "VW", "UVW"]))
    noise, zeros = draw_noise(rng, episodes), np.zeros(episodes, int)
    seen = {name: piece.of(noise) for name, piece in pieces.items()}
    equations = {name: piece.text for name, piece in pieces.items()}
    equations |= {"X": "bernoulli(0.5)", "R": f"X * ({TARGET.text})"}
    problem = Problem(SCM(noise=NOISE, equations=equations), action="X", reward="R", observe=list(pieces))
    log, observations = seen | {"X": zeros, "R": zeros}, rng.choice([None, 1])
    try:
        replayed = woulda.replay(problem, log, "always:1", observations=observations, seed=seed).returns[:, 0]
    except WouldaError as error:
        assert "cannot be solved" in str(error) or "too little to sample" in str(error)
        return None
    errors = []
    for values in seen.values():
        for rows in (values <= np.median(values), values > np.median(values)):
            for power in (1, 2):
                gaps = (replayed**power - TARGET.of(noise) ** power)[rows]
                errors.append(gaps.sum() / (1e-6 + np.linalg.norm(gaps)))
    return errors


def test_random_expressions_are_replayed_with_the_law_of_their_true_noise():
    found = [errors for seed in range(50) if (errors := replay_errors(seed)) is not None]
    errors = np.concatenate(found)
    assert len(found) > 38
    assert np.abs(errors).max() < 4.5
    assert 0.75 < errors.std() < 1.25


def bandit(reward, noise, **roles):
    return Problem(SCM(noise=noise, equations={"X": "bernoulli(0.5)", "Y": reward}), action="X", reward="Y", **roles)


def test_the_lesser_of_two_draws_is_replayed_without_bias():
    problem = bandit("min(wanted, made + 20 * X)", {"wanted": "normal(10, 2)", "made": "normal(10, 2)"})
    found = woulda.replay(problem, woulda.collect(problem, "always:0", 3000, seed=0), "always:1", seed=0)
    assert found.value == pytest.approx(10, abs=4 * found.stderr)


def test_a_rare_value_with_a_probability_is_not_taken_for_a_density():
    problem = bandit("5 * X if broken else U", {"U": "normal(0, 1)", "broken": "bernoulli(0.002)"})
    assert (woulda.replay(problem, {"X": [0], "Y": [0.0]}, "always:1", draws=20, seed=0).returns == 5).all()


@pytest.mark.parametrize("reward", ["U + 5 * X if abs(U) < 2 else X", "0.1 + 0.3 * max(U, -1) + 0.2 + X * (U < -1)"])
def test_a_flat_piece_outweighs_a_root_with_the_same_value(reward):
    problem = bandit(reward, {"U": "normal(0, 1)"})
    found = woulda.replay(problem, {"X": [0], "Y": [0.0]}, "always:1", draws=50, seed=0)
    np.testing.assert_allclose(found.returns, 1)


def test_a_natural_action_on_its_bound_says_that_the_intent_was_past_it():
    scm = SCM(noise={"U": "normal(0, 1)"}, equations={"X": "U", "Y": "U * (X < 0)"})
    problem = Problem(scm, action="X", reward="Y", bounds={"X": [-1, 1]})
    found = woulda.replay(problem, {"X": [1.0], "Y": [0.0]}, "-1", draws=2000, seed=0)
    assert found.value == pytest.approx(stats.norm.pdf(1) / stats.norm.sf(1), abs=4 * found.stderr)


def stock(sales):
    equations = {"H": "prev(H)", "X": "bernoulli(0.5)", "Y": sales}
    scm = SCM(initial={"H": "normal(0, 1)"}, hidden=["H"], equations=equations)
    return Problem(scm, action="X", reward="Y", horizon=2)


def test_hidden_state_behind_a_clipped_term_has_its_posterior():
    problem = stock("H if X else H + normal(0, 1) + max(normal(0, 2), 0)")
    grid, extra = np.linspace(-6, 6, 601), np.linspace(0, 12, 1201)[:, None] + 0.005

    def likelihood(y):
        above = (stats.norm.pdf(extra, 0, 2) * stats.norm.pdf(y - grid - extra)).sum(axis=0) * 0.01
        return stats.norm.pdf(y - grid) / 2 + above

    weights = stats.norm.pdf(grid) * likelihood(1.0) * likelihood(2.5)
    found = woulda.replay(problem, {"episode": [0, 0], "X": [0, 0], "Y": [1.0, 2.5]}, "always:1", draws=1500, seed=0)
    assert found.value == pytest.approx(2 * np.average(grid, weights=weights), abs=4 * found.stderr)
    assert math.isclose(found.returns.var() / 4, np.cov(grid, aweights=weights), rel_tol=0.15)


def test_a_value_that_hidden_state_alone_can_decide_is_refused():
    with pytest.raises(WouldaError, match=r"step 0 of episode 0, Y cannot be solved.*continuous hidden state"):
        woulda.replay(stock("min(H, normal(X, 1))"), {"episode": [0, 0], "X": [0, 0], "Y": [0.2, 0.1]}, seed=0)


def test_an_observed_array_is_evidence_on_hidden_state():
    """Three readings with unit noise, of a standard normal H: its posterior mean is a quarter of their sum."""
    equations = {"H": "prev(H)", "F": "normal(prev(H), 1, shape=[3])", "X": "bernoulli(0.5)", "Y": "X * H"}
    scm = SCM(initial={"H": "normal(0, 1)"}, hidden=["H"], equations=equations)
    problem = Problem(scm, action="X", reward="Y", observe="F", horizon=1)
    log = woulda.collect(problem, "always:0", 1, seed=0)
    found = woulda.replay(problem, log, "always:1", observations=1, draws=1000, seed=0)
    assert found.value == pytest.approx(log.table["F"][0].sum() / 4, abs=4 * found.stderr)
