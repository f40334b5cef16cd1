"""Replay where particles could miss a rare cause, or lose a state that lasts."""

import numpy as np
import pytest
from scipy import stats

import woulda
from woulda import SCM, Problem, WouldaError


def bandit(equations, **roles):
    return Problem(SCM(equations={"X": "bernoulli(0.5)", **equations}, hidden=["B"]), action="X", reward="Y", **roles)


def lasting(initial, equations, horizon):
    scm = SCM(initial=initial, equations={"X": "bernoulli(0.5)", **equations}, hidden=list(initial))
    return Problem(scm, action="X", reward="Y", horizon=horizon)


def switched_on(problem, rewards, draws):
    """Replay one episode, in which X was always 0, with X always 1."""
    log = {"episode": [0] * len(rewards), "X": [0] * len(rewards), "Y": rewards}
    return woulda.replay(problem, log, "always:1", kind="imposed", draws=draws, seed=0)


@pytest.mark.parametrize(
    ("cause", "chance"),
    [("bernoulli(1e-5)", 1e-5), ("bernoulli(0.01) * bernoulli(0.01)", 1e-4), ("normal(0, 1) > 4", stats.norm.sf(4))],
)
@pytest.mark.parametrize("seen", [5.0, 8.0])
def test_a_rare_cause_behind_a_continuous_value_gets_its_posterior(cause, chance, seen):
    found = switched_on(bandit({"B": cause, "Y": "B if X else normal(8 * B, 1)"}), [seen], 300)
    odds = chance * stats.norm.pdf(seen - 8) / stats.norm.pdf(seen)
    assert found.value == pytest.approx(odds / (1 + odds), abs=4 * found.stderr + 0.005)


def test_a_rare_state_survives_until_the_evidence_for_it_has_grown():
    """Each reward is B plus two unit noises, of which one is carried as state, so the filter resamples."""
    equations = {"B": "prev(B)", "H": "normal(0, 1)", "Y": "B if X else normal(B + prev(H), 1)"}
    problem = lasting({"B": "bernoulli(1e-4)", "H": "normal(0, 1)"}, equations, 12)
    odds = 1e-4 * (stats.norm.pdf(2, 1, 2**0.5) / stats.norm.pdf(2, 0, 2**0.5)) ** 12
    found = switched_on(problem, [2.0] * 12, 300)
    assert found.value / 12 == pytest.approx(odds / (1 + odds), abs=4 * found.stderr / 12)


def test_a_rare_fault_is_found_steps_after_it_happened():
    equations = {"B": "prev(B) or bernoulli(1e-5)", "Y": "B if X else normal(50 * prev(B) * (t == 5), 1)"}
    found = switched_on(lasting({"B": "0"}, equations, 6), [0.0] * 5 + [50.0], 200)
    assert found.value == pytest.approx(np.mean([6, 5, 4, 3, 2]), abs=4 * found.stderr)


@pytest.mark.parametrize(("level", "steps", "drift"), [(3.0, 60, 0), (4.0, 20, 0), (3.0, 30, 0.001)])
def test_a_continuous_state_that_lasts_has_its_normal_posterior(level, steps, drift):
    equations = {"S": f"prev(S) + normal(0, {drift})" if drift else "prev(S)", "Y": "S if X else normal(S, 1)"}
    found = switched_on(lasting({"S": "normal(0, 1)"}, equations, steps), [level] * steps, 100)
    assert found.value / steps == pytest.approx(level * steps / (steps + 1), abs=4 * found.stderr / steps)
    assert found.returns.std() / steps == pytest.approx((steps + 1) ** -0.5, rel=0.3)


def test_an_early_outlier_does_not_lose_the_state_that_lasts():
    problem = lasting({"S": "normal(0, 1)"}, {"S": "prev(S)", "Y": "S if X else normal(S, 0.1)"}, 20)
    found = switched_on(problem, [0.0] + [0.5] * 19, 30)
    assert found.value / 20 == pytest.approx(9.5 / 20.01, abs=4 * found.stderr / 20)


def test_lasting_state_that_too_few_particles_fit_is_refused():
    names = [f"S{i}" for i in range(6)]
    equations = {name: f"prev({name})" for name in names} | {"Y": f"normal([{', '.join(names)}][t], 0.05)"}
    with pytest.raises(WouldaError, match="too few particles fit the hidden state that lasts"):
        switched_on(lasting(dict.fromkeys(names, "normal(0, 1)"), equations, 6), [0.0] * 6, 1)


def test_state_that_is_forgotten_does_not_limit_an_episode():
    problem = lasting({"S": "0.0"}, {"S": "prev(S) + normal(0, 1)", "Y": "normal(S, 1)"}, 600)
    found = woulda.replay(problem, woulda.collect(problem, "natural", 2, seed=0), seed=0)
    np.testing.assert_allclose(found.returns[:, 0], found.factual)


def test_a_value_that_no_particle_explains_is_refused():
    problem = bandit({"B": "abs(normal(0, 1) - 1) < 1e-9", "Y": "normal(20 * B, 1)"})
    with pytest.raises(WouldaError, match="too little to sample"):
        switched_on(problem, [20.0], 1)


@pytest.mark.parametrize(
    ("logged", "seen", "expected"),
    [("normal(B, 0.01)", 4.8, 4.8), ("min(B, 4.5)", 4.5, stats.norm.pdf(4.5) / stats.norm.sf(4.5))],
)
def test_the_farthest_row_of_a_long_log_is_replayed(logged, seen, expected):
    found = switched_on(bandit({"B": "normal(0, 1)", "Y": f"B if X else {logged}"}), [seen], 30)
    assert found.value == pytest.approx(expected, abs=4 * found.stderr)


def test_a_value_near_a_large_bound_is_not_the_bound():
    problem = bandit({"B": "normal(0, 1)", "Y": "B if X else min(1.7e9 + B, 1.7e9)"})
    np.testing.assert_allclose(switched_on(problem, [1.7e9 - 0.5], 10).returns, -0.5)


def test_a_logged_stockout_is_not_decided_by_rounding():
    equations = {"B": "normal(10, 3)", "stock": "normal(10, 3)", "sales": "min(B, stock)", "short": "B > sales"}
    problem, sales = bandit(equations | {"Y": "X * (B > stock)"}), np.linspace(3, 12, 91).round(1)
    log = {"X": [0] * 91, "Y": [0] * 91, "sales": sales, "short": np.arange(91) % 2}
    found = woulda.replay(problem, log, "always:1", kind="imposed", draws=5, seed=0)
    assert (log["short"] == found.returns.T).all()
