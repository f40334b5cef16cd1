"""The best policy that `woulda show` prints earns the optimum."""

import json
import re

import pytest

import woulda
from woulda import SCM, Problem, WouldaError
from woulda.envs.truth.best_policy import best_policy


def as_expression(lines):
    *first, last = (line.split(" = ", 1)[1] for line in lines)
    return " else ".join([*first, last.removesuffix(" always").split(" if ")[0]])


@pytest.mark.parametrize(
    "name", ["greedy-casino", "mixed-casino", "inventory", "medical", "random-mdp", "treatment-regime", "windy-grid"]
)
def test_the_printed_rules_earn_the_optima(cli, name):
    shown = json.loads(cli("show", name, "--json").out)
    problem = Problem.load(name)
    blind = shown["best_policy"]
    values = [problem.value(as_expression(lines)) for lines in (blind, shown.get("best_policy_with_intent", blind))]
    assert values == pytest.approx([problem.optimum.interventional, problem.optimum.counterfactual])


def test_rules_read_only_what_matters():
    equations = {"u": "uniform(0, 1)", "v": "uniform(0, 1)", "s": "bernoulli(0.5)", "a": "bernoulli(0.5)"}

    def lines(reward):
        problem = Problem(SCM(equations=equations), action="a", reward=reward, observe=["u", "v", "s"])
        return best_policy(problem.truth, problem.intervened, sees_intent=False)

    assert lines("a * (1 + u + v)") == ["a = 1 always"]
    assert lines("u + a * (s - 0.5)") == ["a = 0 if s == 0", "a = 1 if s == 1"]
    low, high = lines("s + a * (u - 0.3)")
    assert float(low.split()[-1]) <= 0.3 <= float(high.split()[4]) < 0.31


@pytest.mark.parametrize(
    ("reward", "roles", "constant"),
    [
        ("a * (u - v)", {}, 0),
        ("-((a - u) ** 2)", {"bounds": {"a": [0, 1]}}, -1 / 12),
        ("-((a - u * (shop != 'b')) ** 2) + v", {"bounds": {"a": [0, 1]}}, 0.5 - 1 / 9),
    ],
)
def test_an_approximate_rule_earns_what_it_says(reward, roles, constant):
    equations = {
        "u": "uniform(0, 1)",
        "v": "uniform(0, 1)",
        "shop": "categorical([1 / 3, 1 / 3, 1 / 3])",
        "a": "bernoulli(0.5)",
    }
    scm = SCM(equations=equations | ({"a": "uniform(0, 1)"} if roles else {}), values={"shop": ["a", "b", "c"]})
    problem = Problem(scm, action="a", reward=reward, observe=["u", "v", "shop"], **roles)
    lines = best_policy(problem.truth, problem.intervened, sees_intent=False)
    said = int(re.match(r"Approximately, with (\d+)%", lines[0])[1]) / 100
    kept = (problem.value(as_expression(lines[1:])) - constant) / (problem.optimum.interventional - constant)
    assert 0.85 < kept == pytest.approx(said, abs=0.04)
    assert len(lines) <= 9


def test_labels_are_grouped_by_their_action():
    shops = [f"shop{number}" for number in range(70)]
    equations = {"shop": f"categorical({[1 / 70] * 70})", "a": "bernoulli(0.5)", "y": "a == likes[shop]"}
    scm = SCM(equations=equations, values={"shop": shops}, constants={"likes": [0, 1] * 35})
    problem = Problem(scm, action="a", reward="y", observe=["shop"])
    lines = best_policy(problem.truth, problem.intervened, sees_intent=False)
    assert (len(lines), problem.value(as_expression(lines))) == (2, pytest.approx(1))


@pytest.mark.parametrize(
    "name", ["greedy-casino", "pomis-2", "inventory", "treatment-regime", "windy-grid", "oil-wildcatter"]
)
def test_the_tables_earn_the_optima(name):
    optimum = (problem := Problem.load(name)).optimum
    assert problem.value(optimum.policy) == pytest.approx(optimum.interventional)
    assert problem.value(optimum.policy_with_intent) == pytest.approx(optimum.counterfactual)


def test_a_table_is_read_played_and_kept_from_other_problems():
    problem = Problem.load("greedy-casino")
    policy = problem.optimum.policy_with_intent
    assert str(policy).split() == ["intent", "X", "------", "-", "0", "1", "1", "0"]
    results = woulda.run(problem, [{"name": "fixed", "policy": policy}], runs=2, steps=50)
    assert results.mean(results.summary()["agent"][0], "counterfactual_regret") == 0
    with pytest.raises(WouldaError, match="reads intent, which is not known before acting"):
        Problem.load("pomis-1").value(policy)


@pytest.mark.parametrize(
    ("name", "message"),
    [("cbo-toy", "no finite table"), ("drifting-casino", "drifts"), ("windy-cartpole", "optima are unavailable")],
)
def test_a_policy_that_is_no_table_says_why(name, message):
    with pytest.raises(WouldaError, match=message):
        Problem.load(name).optimum.policy_with_intent  # noqa: B018


def test_a_rule_leaves_out_a_condition_that_always_holds():
    scm = SCM(equations={"A": "bernoulli(0.5)", "B": "bernoulli(0.5)", "X": "bernoulli(0.5)", "Y": "X == (A and B)"})
    problem = Problem(scm, action="X", reward="Y", observe=["A", "B"])
    lines = best_policy(problem.truth, problem.intervened, sees_intent=False)
    assert len(lines) == 3 and not any("<=" in line for line in lines)
    assert problem.value(as_expression(lines)) == pytest.approx(1)
