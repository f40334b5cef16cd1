"""The best policy that `woulda show` prints earns the optimum."""

import json

import pytest

from woulda import SCM, Problem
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


def test_rules_read_only_what_matters_and_give_way_to_counts():
    equations = {"u": "uniform(0, 1)", "v": "uniform(0, 1)", "s": "bernoulli(0.5)", "a": "bernoulli(0.5)"}

    def lines(reward):
        problem = Problem(SCM(equations=equations), action="a", reward=reward, observe=["u", "v", "s"])
        return best_policy(problem.truth, problem.arms, sees_intent=False)

    assert lines("a * (1 + u + v)") == ["a = 1 always"]
    assert lines("u + a * (s - 0.5)") == ["a = 0 if s == 0", "a = 1 if s == 1"]
    low, high = lines("s + a * (u - 0.3)")
    assert float(low.split()[-1]) <= 0.3 <= float(high.split()[4]) < 0.31
    assert lines("a * (u - v)")[0].startswith("It takes too many rules")
