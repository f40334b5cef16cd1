import math

import numpy as np
import pytest
from bandit_checks import scores

from woulda import SCM, Problem, run
from woulda.envs.intervened import ARM
from woulda.envs.truth.averaging import Averager, shifted_hypercube
from woulda.scm_core.base import read_equation
from woulda.scm_core.system import System


def judged(problem, action):
    return problem.truth.judge(lambda obs, intent, t: np.array([action]), 1, 1)["simple_regret"][0]


@pytest.mark.parametrize(
    ("name", "natural", "best", "action", "value"),
    [
        ("cbo-toy", -0.7202, -2.1718, [1, -1, -1.1219, 0], -1.4638),
        ("cbo-synthetic", 2.306, -3.483, [-1, 1, 1, 0, 3.343, -1.318], -0.638),
        ("cbo-healthcare", 5.8059, 5.1553, [-1, 1, 0, 1], 5.3443),
    ],
)
def test_the_minima_found_by_quadrature(name, natural, best, action, value):
    problem = Problem.load(name)
    optimum = problem.optimum
    assert optimum.kind == "estimate"
    assert -optimum.observational == pytest.approx(natural, abs=3.5 * optimum.stderr)
    assert -optimum.interventional == pytest.approx(best, abs=0.005)
    assert judged(problem, action) == pytest.approx(value - best, abs=0.005)


def threshold(reward, **equations):
    scm = SCM(equations={"F": "uniform(0, 1)", "X": "bernoulli(0.5)", "Y": reward, **equations})
    return Problem(scm, action="X", reward="Y", observe=["F"])


@pytest.mark.parametrize(
    "reward", ["normal(F if X else 0.5, 3)", "bernoulli(F if X else 0.5)", "N < (F if X else 0.5)"]
)
def test_regret_comes_from_the_mean_in_each_context(reward):
    """The best policy earns 5/8, and chance 1/2."""
    problem = threshold(reward, N="uniform(0, 1)")
    assert problem.optimum.kind == "estimate"
    assert problem.optimum.counterfactual == pytest.approx(5 / 8, abs=0.003)

    class Knowing:
        def __init__(self, briefing, rng): ...
        def act(self, obs, intent):
            return int(obs[0] > 0.5)

        def update(self, step): ...

    assert scores(problem, Knowing, 3, 30).max() == 0
    assert scores(problem, "random", 200, 50).mean() == pytest.approx(50 / 8, rel=0.05)


@pytest.mark.parametrize(("rows", "options", "draws"), [(1, 7, 1), (1500, 3, 1), (3, 7, 128), (2, 2, 2048)])
@pytest.mark.parametrize("bend", ["sin(M * F[1])", lambda M, F: np.sin(M * F[:, 1])])
def test_compiled_means_equal_the_evaluator(rows, options, draws, bend):
    equations = {
        "D": f"categorical([0.5, 0.5] if `{ARM}` else [0.25, 0.75])",
        "M": f"normal([1, 2, 3][`{ARM}`] * (D == 'b') + (L == 'up'), 1) + max(uniform(0, 1, shape=[2]))",
        "Y": bend,
    }
    system = System({name: read_equation(each, name, {}) for name, each in equations.items()}, {"D": np.array([*"ab"])})
    rng = np.random.default_rng(0)
    values = {"F": rng.normal(size=(rows + 32, 2)), "L": rng.choice(["up", "down"], rows + 32)}
    probe = {name: column[:32] for name, column in values.items()} | {ARM: np.zeros(32, int)}
    actions = rng.integers(3, size=(rows, options))
    batch = {name: column[:rows].repeat(options * draws, axis=0) for name, column in values.items()}
    batch[ARM] = actions.repeat(draws)

    def shifts(site, law, shape):
        return np.random.default_rng(list(site.encode())).random((rows, *shape))

    def noise(site, law, shape):
        cube = shifted_hypercube(site, law, draws, shifts(site, law, (math.prod(shape),)))
        return cube.repeat(options, axis=0).reshape(-1, *shape)

    expected = 0
    for label, chance in (("a", np.where(actions, 0.5, 0.25)), ("b", np.where(actions, 0.5, 0.75))):
        given = batch | {"D": np.full(len(batch[ARM]), label)}
        system.run(given, len(batch[ARM]), noise, ["M", "Y"])
        expected += chance * given["Y"].reshape(rows, options, draws).mean(axis=2)
    assert Averager(system, "Y", probe).means(values, actions, draws, shifts) == pytest.approx(expected, abs=1e-12)


def many_contexts(reward, side=150):
    payoff = np.random.default_rng(0).random((side, side, 2))
    equations = dict.fromkeys("AB", "categorical(even)") | {"X": "bernoulli(0.25)", "Y": reward}
    scm = SCM(constants={"even": np.full(side, 1 / side), "payoff": payoff}, equations=equations)
    return Problem(scm, action="X", reward="Y", observe=["A", "B"]), payoff


def test_a_table_of_many_different_means_is_exact():
    problem, payoff = many_contexts("normal(payoff[A][B][X], 1)")
    assert problem.optimum.kind == "exact"
    assert problem.optimum.observational == pytest.approx((payoff @ [0.75, 0.25]).mean(), abs=1e-12)
    assert problem.optimum.counterfactual == pytest.approx(payoff.max(axis=2).mean(), abs=1e-12)
    follow = problem.truth.judge(lambda obs, intent, t: intent, 1, 1)["simple_regret"]
    assert follow == pytest.approx(problem.optimum.counterfactual - problem.optimum.observational)


def test_noise_does_not_inflate_the_optimum_of_many_contexts():
    """Each arm has noise of its own and the same mean, so a few rows of a context would favour one of them."""
    problem, _ = many_contexts("(normal(0, 1) if X else normal(0, 1)) > 0")
    assert problem.optimum.kind == "estimate"
    assert problem.optimum.counterfactual == pytest.approx(0.5, abs=0.005)
    assert abs(scores(problem, "random", 20, 50).mean()) < 0.05


def test_the_optima_of_20000_arms_are_exact():
    constants = {"habit": np.full(20_000, 1 / 20_000), "payoff": np.linspace(0, 0.8, 20_000)}
    scm = SCM(constants=constants, equations={"X": "categorical(habit)", "Y": "bernoulli(payoff[X])"})
    optimum = Problem(scm, action="X", reward="Y").optimum
    assert (optimum.observational, optimum.interventional, optimum.stderr) == pytest.approx((0.4, 0.8, 0))


def test_a_noisy_sign_of_a_hidden_cause_gives_an_upper_bound():
    scm = SCM(
        noise={"U": "normal(0, 1)"}, equations={"F": "normal(U, 1)", "X": "bernoulli(0.5)", "Y": "normal(X * U, 1)"}
    )
    optimum = Problem(scm, action="X", reward="Y", observe=["F"]).optimum
    assert (optimum.kind, "sees U" in optimum.note) == ("upper bound", True)
    assert optimum.interventional == pytest.approx(1 / math.sqrt(2 * math.pi), abs=3.5 * optimum.stderr)


def test_a_continuous_action_follows_the_context_and_the_phase():
    equations = {"F": "uniform(0, 1)", "X": "0.5", "Y": "normal(height - (X - F) ** 2, 1)"}
    scm, drift = SCM(constants={"height": 0.0}, equations=equations), {"every": 5, "height": [1.0, 3.0]}
    problem = Problem(scm, action="X", reward="Y", observe=["F"], bounds={"X": [0, 1]}, drift=drift)
    assert problem.optimum.interventional == pytest.approx(2, abs=0.001)
    assert scores(problem, "natural", 60, 10).mean() == pytest.approx(10 / 12, rel=0.12)


def test_intent_that_shows_a_confounder_separates_the_optima():
    scm = SCM(noise={"U": "uniform(-1, 1)"}, equations={"X": "U", "Y": "normal(-((X + U) ** 2), 1)"})
    optimum = Problem(scm, action="X", reward="Y", bounds={"X": [-1, 1]}).optimum
    values = optimum.observational, optimum.interventional, optimum.counterfactual
    assert values == pytest.approx((-4 / 3, -1 / 3, 0), abs=0.02)


def test_regret_against_the_blind_optimum_is_less_by_what_the_intent_is_worth():
    equations = {"W": "normal(0, 1)", "X": "U", "Y": "normal((X != U) + W, 1)"}
    problem = Problem(SCM(noise={"U": "bernoulli(0.5)"}, equations=equations), action="X", reward="Y", observe=["W"])
    results = run(problem, "natural", runs=2, steps=10)
    assert results.mean("natural", "counterfactual_regret") == pytest.approx(10)
    assert results.mean("natural", "interventional_regret") == pytest.approx(5)
