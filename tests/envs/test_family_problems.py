"""Optima, regret and replay of problems that draw from the families of laws."""

import numpy as np
import pytest
from scipy import stats

import woulda
from woulda import SCM, Problem, WouldaError

REWARDS = {  # with each arm's mean
    "poisson([2, 1e6][X])": [2, 1e6],
    "binomial([10, 5000][X], 0.25)": [2.5, 1250],
    "price * gamma(2 + X, 3)": [6 * np.exp(0.5), 9 * np.exp(0.5)],
    "lognormal(X, 2 - X)": [np.exp(2), np.exp(1.5)],
    "beta(1 + X, 3) + exponential(2) + laplace(X, 1)": [2.25, 3.4],
    "student_t(1.5, X) + pareto([1.5, 3][X], 2)": [6, 4],
    "sum(laplace(X, [1, 2])) + sum(poisson(2, shape=[3]))": [6, 8],
    "normal(X, [1, 2])[0]": [0, 1],
    "min(poisson(1 + X), 1)": [1 - np.exp(-1), 1 - np.exp(-2)],
    "demand * min(demand, 1 + X)": [3, 6 - 3 * np.exp(-3)],
    "gamma(2 + X, 2) > 3": [stats.gamma(2, scale=2).sf(3), stats.gamma(3, scale=2).sf(3)],
    "1 - gamma(X, 1) >= 0.5": [1, stats.expon.cdf(0.5)],
    "student_t(1, X) > 1": [0.25, 0.5],
}


def bandit(reward, **roles):
    equations = {"X": "bernoulli(0.5)", "price": "lognormal(0, 1)", "demand": "poisson(3)", "Y": reward}
    return Problem(SCM(equations=equations), action="X", reward="Y", **roles)


@pytest.mark.parametrize("reward", REWARDS)
def test_a_bandits_optima_and_regret_are_exact(reward):
    means = np.array(REWARDS[reward])
    problem = bandit(reward)
    assert problem.optimum.kind == "exact"
    assert (problem.optimum.observational, problem.optimum.interventional) == pytest.approx((means.mean(), means.max()))
    assert problem.truth.table.gap[0] == pytest.approx(means.max() - means)


def test_a_count_that_is_seen_in_part_stays_tied_to_the_reward():
    equations = {"D": "poisson(1)", "busy": "D > 0", "X": "bernoulli(0.5)", "Y": "D if X else 1.2"}
    problem = Problem(SCM(equations=equations), action="X", reward="Y", observe=["busy"])
    assert (problem.optimum.kind, problem.optimum.interventional) == ("exact", pytest.approx(1 + 1.2 / np.e))


@pytest.mark.parametrize(
    ("reward", "why"),
    [("X + student_t(1)", "no mean"), ("pareto([3, 1][X])", "no mean"), ("abs(X + student_t(2))", "error")],
)
def test_heavy_tails_leave_no_optima(reward, why):
    problem = bandit(reward)
    assert (problem.optimum.kind, why in problem.optimum.note) == ("unavailable", True)
    with pytest.raises(WouldaError, match="heavy tail"):
        problem.value("always:1")


def test_noise_with_no_variance_is_averaged_out_of_an_estimate():
    scm = SCM(equations={"X": "uniform(1, 2)", "Y": "student_t(1.5, -X) + pareto(0.5 + X)"})
    optimum = Problem(scm, action="X", reward="Y", bounds={"X": [1, 2]}).optimum
    assert optimum.interventional == pytest.approx(2)


def test_a_heavy_tail_is_followed_through_the_state():
    equations = {"X": "bernoulli(0.5)", "S": "prev(S) + student_t(1)", "Y": "X * prev(S)"}
    problem = Problem(SCM(initial={"S": "0"}, equations=equations), action="X", reward="Y", horizon=3)
    assert "no mean" in problem.optimum.note


def test_an_arm_with_a_bad_parameter_gives_no_optimum():
    scm = SCM(values={"X": range(40)}, equations={"X": "0", "Y": "poisson(38 - X)"})
    with pytest.raises(WouldaError, match="In the equation of Y: poisson gets rate = -1"):
        Problem(scm, action="X", reward="Y").optimum  # noqa: B018


def shop():
    equations = {
        "order": "binomial(3, 0.5)",
        "demand": "poisson(1.5)",
        "sold": "min(demand, prev(stock) + order)",
        "stock": "min(prev(stock) + order - sold, 4)",
        "Y": "sold * gamma(2, 1.5) - order - 0.2 * stock",
    }
    scm = SCM(initial={"stock": "0"}, equations=equations, values={"stock": [0, 1, 2, 3, 4]}, hidden=["demand"])
    return Problem(scm, action="order", reward="Y", observe=["prev(stock)"], horizon=5)


def test_an_inventory_with_poisson_demand_has_exact_tables():
    demand = np.arange(60)
    sold = np.minimum(demand, np.add.outer(np.arange(5), np.arange(4))[..., None])
    left = np.minimum(np.add.outer(np.arange(5), np.arange(4))[..., None] - sold, 4)
    values = np.zeros(5)
    for _ in range(5):
        values = ((3 * sold - 0.2 * left + values[left]) @ stats.poisson(1.5).pmf(demand) - np.arange(4)).max(axis=1)
    optimum = shop().optimum
    assert (optimum.kind, optimum.interventional) == ("exact", pytest.approx(values[0]))


CONTINUOUS = {
    "exponential(1 + X)": lambda x: stats.expon(scale=1 + x),
    "gamma(0.5 + 2 * X, 3)": lambda x: stats.gamma(0.5 + 2 * x, scale=3),
    "beta(0.5 + X, 2)": lambda x: stats.beta(0.5 + x, 2),
    "lognormal(X, 0.5 + X)": lambda x: stats.lognorm(0.5 + x, scale=np.exp(x)),
    "laplace(X, 2 - X)": lambda x: stats.laplace(x, 2 - x),
    "student_t(3 + X, X, 2)": lambda x: stats.t(3 + x, x, 2),
    "pareto(3 + X, 0.5)": lambda x: stats.pareto(3 + x, scale=0.5),
}


def replayed(reward, seen, policy, draws=1):
    problem = Problem(SCM(equations={"X": "bernoulli(0.5)", "Y": reward}), action="X", reward="Y")
    log = {"X": [0] * len(seen), "Y": seen}
    return woulda.replay(problem, log, policy, kind="imposed", draws=draws, seed=0).returns.ravel()


@pytest.mark.parametrize("reward", CONTINUOUS)
def test_replay_keeps_a_rewards_rank(reward):
    tails = np.array([0.999999, 0.6, 0.2, 1e-9])
    found = replayed(reward, CONTINUOUS[reward](0).isf(tails), "always:1")
    assert found == pytest.approx(CONTINUOUS[reward](1).isf(tails))


@pytest.mark.parametrize(
    "reward", ["poisson(1e6 + X)", "binomial(10 ** 6, 0.3)", "3 * poisson(50) - X", "beta(0.1, 0.1)", "gamma(0.01, 1)"]
)
def test_replay_of_the_logged_actions_gives_the_log(reward):
    seen = SCM(equations={"X": "0", "Y": reward}).sample(300, seed=0)["Y"].to_numpy()
    assert replayed(reward, seen, "always:0") == pytest.approx(seen, rel=1e-9, abs=1e-300)


@pytest.mark.parametrize(
    ("reward", "law"),
    [
        ("poisson(2 + 8 * X)", lambda x: stats.poisson(2 + 8 * x)),
        ("binomial(5 + 20 * X, 0.4)", lambda x: stats.binom(5 + 20 * x, 0.4)),
    ],
)
def test_replay_draws_a_counts_rank_from_its_share(reward, law):
    expected = law(1).ppf(np.linspace(law(0).cdf(1), law(0).cdf(2), 10_001)).mean()
    found = replayed(reward, [2], "always:1", draws=2000)
    assert found.mean() == pytest.approx(expected, abs=4 * found.std() / 2000**0.5)


@pytest.mark.parametrize("reward", ["binomial(100, 0.1)", "poisson(10)"])
def test_replay_refuses_a_count_that_no_draw_gives(reward):
    with pytest.raises(WouldaError, match=r"no (draw|noise) gives"):
        replayed(reward, [90], "always:0")


def test_replay_is_unbiased_with_censored_demand():
    problem = shop()
    log = woulda.collect(problem, "uniform", episodes=400, seed=0)
    found = woulda.replay(problem, log, "always:2", seed=0)
    assert found.value == pytest.approx(problem.value("always:2"), abs=4 * found.stderr)


def test_replay_solves_a_list_of_draws():
    equations = {"X": "bernoulli(0.5)", "F": "gamma([1, 2], 3)", "N": "poisson(F)", "Y": "(1 + X) * dot(F, N)"}
    problem = Problem(SCM(equations=equations), action="X", reward="Y", observe=["F", "N"])
    log = woulda.collect(problem, "always:0", 20, seed=0)
    found = woulda.replay(problem, log, "always:1", draws=1, seed=0)
    assert found.returns.ravel() == pytest.approx(2 * log.table["Y"].to_numpy())


def test_a_policy_can_use_the_functions():
    equations = {"A": "binomial(4, 0.5)", "B": "bernoulli(0.5)", "X": "bernoulli(0.5)", "Y": "X == (A > 2 * B)"}
    problem = Problem(SCM(equations=equations), action="X", reward="Y", observe=["A", "B"])
    for policy in (
        "argmax([2 * B, A])",
        "floor(sigmoid(dot([1, -2], [A, B]) - 0.5) + 0.5)",
        "round(sum([A > 2 * B, 0.2]))",
    ):
        assert problem.value(policy) == pytest.approx(1)
