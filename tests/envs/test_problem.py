import itertools

import numpy as np
import pytest
from hypothesis import given
from random_equations import finite_equations

from woulda import SCM, Problem, WouldaError
from woulda.envs.offline_data import LogSizes, grant_logs
from woulda.envs.simulator import Options

CASINO = """
[constants]
p = 0.5
[noise]
drunk = "bernoulli(p)"
[equations]
mood = "bernoulli(0.5)"
X = "drunk"
Y = "bernoulli(0.9 if X != drunk else 0.1)"
[problem]
action = "X"
reward = "Y"
"""


def values(optimum):
    return optimum.observational, optimum.interventional, optimum.counterfactual


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("greedy-casino", (0.15, 0.30, 0.45)),
        ("paradoxical-switching", (0.275, 0.375, 0.45)),
        ("generous-casino", (0.45, 0.30, 0.45)),
        ("sometimes-switch", (0.25, 0.40, 0.40)),
        ("no-confounding", (0.50, 0.55, 0.55)),
        ("inevitable-regret", (0, 0.5, 1)),
        ("parallel", (0.5, 0.8, 0.8)),
    ],
)
def test_the_three_optima(name, expected):
    optimum = Problem.load(name).optimum
    assert (optimum.kind, values(optimum)) == ("exact", pytest.approx(expected))


@given(finite_equations(least=4))
def test_optima_are_those_of_the_best_simulated_policies(equations):
    problem = Problem(SCM(equations=equations, values={"V2": [0, 1, 2]}), action="V2", reward="V3", observe=["V0"])
    rewards = []
    for arm in range(3):
        step = problem.simulate(range(40_000), 1, Options(intent=True)).step(np.full(40_000, arm))
        rewards.append(np.bincount(step.obs * 3 + step.intent, step.reward, 9).reshape(3, 3) / 40_000)
    paid = np.array(rewards)  # [arm, obs, intent]
    simulated = (
        sum(paid[arm, :, arm].sum() for arm in range(3)),
        paid.sum(axis=2).max(axis=0).sum(),
        paid.max(axis=0).sum(),
    )
    assert values(problem.optimum) == pytest.approx(simulated, abs=0.02)


def test_noise_that_only_adds_to_the_reward_leaves_the_optima_exact():
    equations = {"X": "U", "M": "normal(X - U, 2)", "Y": "3 * M * (1 + U) + uniform(0, 1) + E"}
    scm = SCM(noise={"U": "bernoulli(0.5)", "E": "normal(1, 5)"}, equations=equations)
    optimum = Problem(scm, action="X", reward="Y").optimum
    assert (optimum.kind, values(optimum)) == ("exact", pytest.approx((1.5, 3, 3)))


def test_other_continuous_rewards_get_an_estimate_with_its_error():
    scm = SCM(equations={"X": "bernoulli(0.5)", "M": "normal(X, 1)", "Y": "M * M"})
    optimum = Problem(scm, action="X", reward="Y").optimum
    assert optimum.kind == "estimate"
    assert values(optimum) == pytest.approx((1.5, 2, 2), abs=4 * optimum.stderr)


def test_arms_set_every_subset_of_the_targets():
    scm = SCM(values={"Z": ["a", "b", "c"]}, equations={"X": "bernoulli(0.5)", "Z": "X", "Y": "X + (Z == 'c')"})
    problem = Problem(scm, intervene=["X", "Z"], reward="Y")
    settings = [(arm.get("X"), arm.get("Z")) for arm in map(problem.arms.__getitem__, range(len(problem.arms)))]
    assert sorted(settings, key=str) == sorted(itertools.product([None, 0, 1], [None, "a", "b", "c"]), key=str)
    assert values(problem.optimum) == (0.5, 2, 2)


def test_the_parallel_bandit_does_not_give_its_best_arm_away():
    problem = Problem.load("parallel", n=6)
    assert (len(problem.arms), len(problem.graph.parents("Y")), problem.scm.graph.parents("Y")) == (13, 6, ("X1",))


def test_keywords_replace_constants_and_roles(tmp_path):
    (tmp_path / "casino.toml").write_text(CASINO)
    problem = Problem.load(tmp_path / "casino.toml", p=1.0, observe=["mood"])
    assert (problem.optimum.interventional, problem.observations.count) == (pytest.approx(0.9), 2)
    assert problem.with_parameters(p=0.5).optimum.interventional == pytest.approx(0.5)
    assert (
        problem.with_parameters(p=0.5).fingerprint != problem.fingerprint == problem.with_parameters(p=1.0).fingerprint
    )


def test_a_file_saved_on_windows_loads(tmp_path):
    (tmp_path / "casino.toml").write_text(CASINO, encoding="utf-8-sig", newline="\r\n")
    assert Problem.load(tmp_path / "casino.toml").optimum.counterfactual == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('reward = "Y"', 'rewrd = "Y"', "unknown key 'rewrd'. Did you mean 'reward'"),
        ("[equations]", "[equation]", "Did you mean 'equations'"),
        ('reward = "Y"', 'reward = "y"', "Did you mean 'Y'"),
        ('action = "X"', "", "exactly one of action"),
        ('action = "X"', 'action = "drunk"', "hidden from agents"),
        ('action = "X"', 'action = "X"\nobserve = ["drunk"]', "hidden from agents"),
        ('action = "X"', 'action = "X"\nobserve = ["Y"]', "not known before the action"),
        ('action = "X"', 'action = "X"\nhorizon = 0', "horizon"),
        ('X = "drunk"', 'X = "normal(drunk, 1)"', "bounds"),
        ('X = "drunk"', "X = drunk", "not valid TOML"),
        ("0.9 if X != drunk", "1.9 if X != drunk", "probability 1.9"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, old, new, message):
    (tmp_path / "casino.toml").write_text(CASINO.replace(old, new))
    with pytest.raises(WouldaError, match=message):
        Problem.load(tmp_path / "casino.toml")


@pytest.mark.parametrize(
    ("source", "parameters", "message"),
    [
        ("greedy-casnio", {}, "Did you mean 'greedy-casino'"),
        ("missing.toml", {}, "Cannot read missing.toml"),
        ("model.py", {}, "never runs code"),
        ("greedy-casino", {"payot": 1}, "Did you mean 'payout'"),
        ("parallel", {"epsilom": 1}, "Did you mean 'epsilon'"),
        ("parallel", {"n": "many"}, "takes values like 50"),
        ("parallel", {"max_targets": 50}, "more than 100,000 arms"),
    ],
)
def test_a_bad_name_or_parameter_is_refused(source, parameters, message):
    with pytest.raises(WouldaError, match=message):
        Problem.load(source, **parameters)


def test_expected_logs_hold_the_exact_counts():
    logs = grant_logs(
        Problem.load("greedy-casino"), LogSizes(observational=200, experimental=100, expected=True), range(2), 0
    )
    for records, plays, wins in ((logs.observational, 100, 15), (logs.experimental, 50, 15)):
        assert records.total(records.steps.action, 2) == pytest.approx(np.full((2, 2), plays))
        assert records.total(records.steps.action, 2, records.steps.reward) == pytest.approx(np.full((2, 2), wins))
        assert records.steps.intent is None


@pytest.mark.parametrize("noise", ["0", "normal(0, 0.01)"], ids=["as counts", "as rows"])
def test_sampled_logs_are_confounded_fresh_for_each_run_and_free_of_the_batch(noise):
    scm = SCM(noise={"U": "bernoulli(0.5)"}, equations={"X": "U", "Y": f"bernoulli(0.1 + 0.8 * (X != U)) + {noise}"})
    problem, sizes = Problem(scm, action="X", reward="Y"), LogSizes(observational=500, experimental=500)

    def wins(runs):
        logs = grant_logs(problem, sizes, runs, 0)
        return np.array([r.total(0 * r.run, 1, r.steps.reward)[:, 0] for r in (logs.observational, logs.experimental)])

    batch = wins(range(40))
    assert batch.mean(axis=1) == pytest.approx([50, 250], rel=0.07)
    assert batch.std(axis=1) == pytest.approx([6.7, 11.2], rel=0.35)
    assert wins(range(7, 8))[:, 0].tolist() == batch[:, 7].tolist()


@pytest.mark.parametrize("name", ["greedy-casino", "parallel", "medical", "drifting-casino", "cbo-toy"])
def test_a_saved_problem_loads_as_it_was(name, tmp_path):
    problem = Problem.load(name)
    problem.save(tmp_path / "saved.toml")
    assert Problem.load(tmp_path / "saved.toml").fingerprint == problem.fingerprint


def test_a_model_with_evidence_is_refused():
    with pytest.raises(WouldaError, match="holds evidence"):
        Problem(Problem.load("greedy-casino").scm.abduct({"Y": 1}), action="X", reward="Y")


def test_a_briefed_graph_keeps_the_causes_of_a_reward_expression():
    assert Problem.load("cbo-toy", graph="X -> Y").graph.directed == {("X", "Y"), ("Y", "reward")}


def test_a_catalogue_name_loads_as_a_model_too():
    assert SCM.load("greedy-casino").query("E[Y | do(X=1)]").value == pytest.approx(0.3)
    assert len(SCM.load("parallel", n=3).equations) == 4
