"""Logs in which some actions were ruled out."""

import pickle
import shlex

import numpy as np
import pytest

from woulda import SCM, Log, Problem, WouldaError, collect, evaluate, fit, learn_policy


def capped(budget="categorical([0.01, 0.09, 0.9])", reward="X + normal(0, 1)", allowed="X <= B + spare"):
    equations = {"B": budget, "X": "0", "Y": reward}
    scm = SCM(equations=equations, values={"X": [0, 1, 2]}, constants={"spare": 0})
    return Problem(scm, action="X", reward="Y", observe=["B"], allowed=allowed)


def labelled():
    equations = {"B": "categorical([0.3, 0.3, 0.4])", "X": "'low'", "Y": "[0, 1, 2][X] + normal(0, 1)"}
    scm = SCM(equations=equations, values={"X": ["low", "mid", "high"]}, constants={"cost": [0, 1, 2]})
    return Problem(scm, action="X", reward="Y", observe=["B"], allowed="cost[X] <= B and (B > 0 or X < 'mid')")


def regime():
    equations = {"S": "bernoulli(0.3)", "A": "0", "B": "0", "Y": "A + 2 * B + S + normal(0, 1)"}
    scm = SCM(equations=equations, values={"A": [0, 1], "B": [0, 1, 2]})
    return Problem(scm, decisions={"A": ["S"], "B": ["S", "A"]}, reward="Y", allowed={"B": "A + B <= 2"})


def two_targets():
    scm = SCM(equations={"B": "bernoulli(0.5)", "X": "bernoulli(0.2)", "Z": "bernoulli(0.2)", "Y": "normal(X + Z, 1)"})
    return Problem(scm, intervene=["X", "Z"], reward="Y", observe=["B"], allowed={"X": "X <= B"})


def stock():
    scm = SCM(equations={"X": "0", "S": "1 - X", "Y": "normal(X, 1)"}, initial={"S": "1"}, values={"X": [0, 1]})
    return Problem(scm, action="X", reward="Y", observe=["prev(S)"], horizon=3, allowed="X <= prev(S)")


@pytest.mark.parametrize("build", [capped, labelled, regime, two_targets, stock])
def test_uniform_is_the_policy_that_collect_played(build):
    problem = build()
    log = collect(problem, "uniform", 3000, seed=0)
    for model in (None, problem):
        found = evaluate(log, "uniform", model=model, estimators=["ipw"])["ipw"]
        assert found.value == pytest.approx(log.returns().mean())
    assert found.low < problem.value("uniform") < found.high


@pytest.mark.parametrize("build", [capped, regime])
def test_the_mask_outlasts_a_file_a_pickle_and_a_pool(build, tmp_path):
    problem = build()
    log = collect(problem, "uniform", 2000, seed=0)
    log.save(tmp_path / "log.csv")
    bare = Log(tmp_path / "log.csv", **log.roles | {"allowed": None})
    copies = [Log(tmp_path / "log.csv", **log.roles), pickle.loads(pickle.dumps(log)), Log.pool(log, log)]
    for copy, model in [*((each, None) for each in copies), (bare, problem)]:
        found = evaluate(copy, "uniform", model=model, estimators=["ipw"])["ipw"]
        assert found.value == pytest.approx(log.rewards.mean())


def test_the_options_that_collect_prints_hold_the_mask(cli, tmp_path):
    regime().save(tmp_path / "model.toml")
    path = str(tmp_path / "log.csv")
    wrote = cli("collect", str(tmp_path / "model.toml"), "--policy", "uniform", "-o", path)
    options = shlex.split(wrote.err.partition("Its columns: ")[2])
    assert "B=A + B <= 2" in options
    shown = cli("evaluate", path, *options, "--policy", "uniform").out
    assert "doubly-robust" in shown and "Unsupported" not in shown


@pytest.mark.parametrize(
    ("build", "policy", "obeys"),
    [
        (capped, "always:1", "min(B, 1)"),
        (lambda: capped("uniform(0, 3)"), "2 if B > 1.9 else floor(B)", "floor(B)"),
        (regime, "A = 1; B = 2", "A = 0; B = 2"),
        (two_targets, "always:do(X=1)", "always:do(Z=1)"),
        (stock, "always:1", "t == 2 and prev(S)"),
    ],
)
def test_a_ruled_out_policy_is_refused_where_it_can_come_to_that(build, policy, obeys):
    problem = build()
    log = collect(problem, "uniform", 2000, seed=0)
    with pytest.raises(WouldaError, match="`allowed` rules out"):
        evaluate(log, policy)
    with pytest.raises(WouldaError, match=r"In against: .* `allowed` rules out"):
        evaluate(log, obeys, against=policy)
    found = evaluate(log, obeys, estimators=["snipw"])["snipw"]
    assert found.low < problem.value(obeys) < found.high


def test_a_state_that_the_policy_never_reaches_need_not_allow_it():
    log = collect(stock(), "uniform", 2000, seed=0)
    bounds = evaluate(log, "t == 2", estimators=["manski"])["manski"]
    assert bounds.low < 1 < bounds.high


def test_only_the_rows_asked_about_must_allow_the_policy():
    found = evaluate(collect(capped(), "uniform", 3000, seed=0), "always:2", among="B == 2").best
    assert found.low < 2 < found.high


def test_a_learned_rule_keeps_to_the_mask():
    problem = capped("categorical([0.004, 0.5, 0.496])")
    rule = learn_policy(collect(problem, "uniform", 4000, seed=0))
    assert problem.value(rule) > problem.value("uniform")


@pytest.mark.parametrize(
    ("allowed", "message"),
    [("X < B", "rules it out there"), ("X <= Y", "known before acting"), ("B > 0", "must read X"), ({"Z": "1"}, "Z")],
)
def test_a_faulty_condition_is_refused(allowed, message):
    with pytest.raises(WouldaError, match=message):
        evaluate(collect(capped(), "uniform", 200, seed=0), "uniform", allowed=allowed)


@pytest.mark.parametrize("build", [lambda: capped("categorical([0.3, 0.3, 0.4])"), labelled, regime])
def test_a_fit_keeps_the_mask(build, tmp_path):
    problem = build()
    log = collect(problem, "uniform", 5000, seed=0)
    graph = None if log.decisions else "B -> X -> Y; B -> Y"
    fit(log, graph).save(tmp_path / "fitted.toml")
    fitted = Problem.load(tmp_path / "fitted.toml")
    assert np.array_equal(fitted.allowed, problem.allowed)
    assert fitted.optimum.interventional == pytest.approx(problem.optimum.interventional, abs=0.15)
    with pytest.raises(WouldaError, match="Unsupported"):
        fit(log, graph, allowed=None)


def test_a_smooth_fit_of_the_natural_action_obeys_the_mask():
    log = collect(capped("uniform(0, 3)"), "uniform", 3000, seed=0)
    rows = collect(fit(log, "B -> X -> Y; B -> Y"), "natural", 5000, seed=0).table
    assert (rows["X"] <= rows["B"]).all()
    assert rows["X"].mean() == pytest.approx(0.5, abs=0.05)
