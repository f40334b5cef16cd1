"""`auto` where its graph, its logs or its pooling would hide the best arm."""

import pickle

import numpy as np
import pytest

import woulda
from woulda import SCM, Problem
from woulda.agents.registry import AgentSpec
from woulda.envs.offline_data import LogSizes
from woulda.experiments.play import Setting, play

COIN = "bernoulli(0.5)"


def bandit(reward, action=COIN, noise=None, seen=None, **roles):
    scm = SCM(equations={**(seen or {}), "X": action, "Y": reward}, noise=noise or {})
    return Problem(scm, action="X", reward="Y", observe=list(seen or ()), **roles)


def mediated(reward="0.3 + 0.4 * M", last=0.8, **roles):
    equations = {"X": f"categorical({[0.2] * 5})", "M": f"bernoulli([0.1, 0.3, 0.5, 0.6, {last}][X])"}
    scm = SCM(equations=equations | {"Y": f"bernoulli({reward})"})
    return Problem(scm, action="X", reward="Y", feedback=["M"], **roles)


def played(problem, steps, runs, agent="auto", **logs):
    return play(Setting(problem, AgentSpec.parse(agent), steps, 0, LogSizes(**logs)), runs)


def regrets(problem, steps, runs, agent="auto", **logs):
    metric = "simple_regret" if problem.objective == "simple" else "counterfactual_regret"
    return played(problem, steps, range(runs), agent, **logs).finals[metric]


@pytest.mark.parametrize("kinds", [["observational"], ["experimental"], ["observational", "experimental"]])
def test_logs_do_not_hide_an_arm_that_is_best_under_one_rare_intent(kinds):
    reward = "bernoulli(0.95 if U == 3 and X == 0 else [0.1, 0.6, 0.3, 0.3][X])"
    problem = bandit(reward, "U", {"U": "categorical([0.3, 0.3, 0.3, 0.1])"})
    assert regrets(problem, 10_000, 40, **dict.fromkeys(kinds, 2000)).mean() < 60  # To miss it costs 350.


@pytest.mark.parametrize(
    ("keys", "named", "most"),
    [
        ({"reward": "bernoulli(0.2 if X == C else 0.7)", "seen": dict.fromkeys("BCD", COIN)}, "C", 60),
        (
            {"reward": "bernoulli(0.2 if X == B ^ C else 0.7)", "seen": dict.fromkeys("BC", COIN)},
            "B and C taken together",
            120,
        ),
        ({"reward": "normal(X == C, 1)", "seen": {"C": COIN}}, "C", 400),
        ({"reward": "bernoulli(0.15 if X == U else 0.45)", "action": "U", "noise": {"U": COIN}}, "the intent", 80),
        ({"reward": "normal((2 * X - 1) * C, 1)", "seen": {"C": "normal(0, 1)"}}, "C", 400),
        (
            {"reward": "normal(X == U, 1)", "action": "U", "noise": {"U": COIN}, "seen": {"C": "normal(0, 1)"}},
            "the intent",
            400,
        ),
    ],
)
def test_what_a_false_graph_ignores_is_named_and_then_used(keys, named, most):
    problem = bandit(**keys, graph="X -> Y")
    found = played(problem, 2000, range(8))
    assert found.finals["counterfactual_regret"].mean() < most
    sentence, runs = found.concluded.most_common()[0]
    assert sentence.startswith(f"Y depends on {named}, so the graph lacks an edge") and runs >= 7
    assert played(problem, 2000, range(3, 4)).finals["reward"][0] == found.finals["reward"][3]


@pytest.mark.parametrize("reward", ["bernoulli(0.3 + 0.3 * (X == B))", "exp(normal(0.3 * (X == B), 1))"])
@pytest.mark.parametrize(("context", "runs"), [("categorical([0.2, 0.3, 0.5])", 200), ("normal(0, 1)", 30)])
def test_what_a_true_graph_ignores_is_rarely_blamed(reward, context, runs):
    problem = bandit(reward, seen={"B": COIN, "C": context, "D": COIN})
    assert played(problem, 1000, range(runs)).concluded.total() <= 0.01 * runs + 1


def test_an_arm_that_only_tables_or_logs_condemn_is_still_tried():
    misled = mediated("0.2 + 0.4 * M + 0.35 * (X == 1)", graph="X -> M -> Y")
    assert regrets(misled, 10_000, 100).mean() < 1.5 * regrets(misled, 10_000, 100, "thompson").mean()
    assert regrets(misled.with_parameters(objective="simple"), 1000, 100).mean() < 0.01
    source = {"problem": mediated(last=0.1), "differs": ["Y"], "experimental": 200}
    assert np.median(np.sort(regrets(mediated(), 10_000, 100, sources=[source]))[-5:]) < 100  # A trap costs 800.


def test_a_report_says_which_arms_the_false_graph_still_costs():
    equations = {"A": COIN, "B": COIN, "M": "bernoulli(0.2 + 0.5 * A)", "Y": "bernoulli(0.5 + 0.3 * M - 0.4 * B)"}
    problem = Problem(SCM(equations=equations), intervene=["A", "B"], reward="Y", graph="A -> M -> Y")
    sentence = woulda.train(problem, "auto", steps=1000).conclusions[0]
    assert "never plays the 7 of 9 arms that the graph rules out" in sentence and 'graph = "unknown"' in sentence


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("greedy-casino", {}),
        ("random-network", {}),
        ("random-network", {"graph": "unknown"}),
        ("contextual", {}),
        ("linear-soft", {}),
        ("relapse-regime", {}),
        ("random-factored-mdp", {}),
    ],
)
def test_every_form_of_it_pickles(name, parameters):
    trained = woulda.train(Problem.load(name, **parameters), "auto", steps=60)
    copy = pickle.loads(pickle.dumps(trained))
    seen = trained.briefing.observations
    question = 0 if seen.count else np.zeros(seen.width), 0, 0
    assert np.array_equal(copy.recommend(*question), trained.recommend(*question))
