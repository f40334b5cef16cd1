"""Every form of a policy means the same to everything that takes one."""

import copy
import pickle
from functools import partial

import cloudpickle
import numpy as np
import pytest
from pytest import approx

import woulda
from woulda import SCM, Log, Problem, WouldaError
from woulda.envs.policies import rules_of
from woulda.envs.rollout import rollout
from woulda.envs.simulator import Options

# The doses and the levels are listed out of order, so that a position is never mistaken for a value.
CLINIC = Problem(
    SCM(
        values={"dose": [20, 10], "level": ["low", "high"]},
        noise={"frail": "bernoulli(0.4)"},
        initial={"level": "'high' if bernoulli(0.3) else 'low'"},
        equations={
            "dose": "10 if frail else 20",
            "level": "'high' if bernoulli(0.2 + 0.6 * (dose == 20)) else 'low'",
            "gain": "2 * ((prev(level) == 'high') == (dose == 10)) + (frail == (dose == 20)) - 0.5 * (dose == 10)",
        },
    ),
    action="dose",
    reward="gain",
    observe="prev(level)",
    horizon=2,
)


def exact(low_dose):
    """The value of giving 10 with the probability `low_dose(high, frail, t)`, by enumeration."""
    value, high_now = 0.0, 0.3
    for t in range(2):
        high_next = 0.0
        for high, frail, is_low in np.ndindex(2, 2, 2):
            given = low_dose(high, frail, t)
            share = (1 - high_now, high_now)[high] * (0.6, 0.4)[frail] * (1 - given, given)[is_low]
            value += share * (2 * (high == is_low) + (frail != is_low) - 0.5 * is_low)
            high_next += share * (0.8, 0.2)[is_low]
        high_now = high_next
    return value


BY_LEVEL, MIXED = exact(lambda high, frail, t: high), exact(lambda high, frail, t: (0.25, 0.9)[high])
CONTRARY_AT_FIRST = exact(lambda high, frail, t: frail != (t == 0))
FORMS = {
    "natural": ("natural", exact(lambda high, frail, t: frail)),
    "uniform": ("uniform", exact(lambda *_: 0.5)),
    "one value": ("always:10", exact(lambda *_: 1)),
    "one number": (0, exact(lambda *_: 0)),
    "probabilities": ({10: 0.2, 20: 0.8}, exact(lambda *_: 0.2)),
    "a variable": ("intent", exact(lambda high, frail, t: frail)),
    "expression": ("10 if prev(level) == 'high' else 20", BY_LEVEL),
    "random expression": ("10 if bernoulli(0.9 if prev(level) == 'high' else 0.25) else 20", MIXED),
    "expression of intent and t": ("30 - intent if t == 0 else intent", CONTRARY_AT_FIRST),
    "file": ("rule.txt", BY_LEVEL),
    "function of variables": (lambda prev_level: np.where(prev_level == "high", 10, 20), BY_LEVEL),
    "table of actions": ([0, 1], BY_LEVEL),
    "table of probabilities": (np.array([[0.75, 0.25], [0.1, 0.9]]), MIXED),
    "function giving actions": (lambda obs, intent, t: intent ^ (t == 0), CONTRARY_AT_FIRST),
    "function giving probabilities": (lambda o, i, t: np.array([[0.75, 0.25], [0.1, 0.9]])[o], MIXED),
}
TRIAL = woulda.collect(CLINIC, "uniform", 20_000, seed=0, intent=True)


def by_value(policy):
    return CLINIC.value(policy), 1e-9


def by_collecting(policy):
    returns = woulda.collect(CLINIC, policy, 5000, seed=1).returns()
    return returns.mean(), returns.std() / 5000**0.5


def by_replay(policy):
    found = woulda.replay(CLINIC, TRIAL, policy, seed=1)
    return found.value, found.stderr


def by_weighting(policy):
    found = woulda.evaluate(TRIAL, policy)["per-decision"]
    return found.value, found.stderr


def by_weighting_with_a_model(policy):
    found = woulda.evaluate(Log(TRIAL.table, **TRIAL.roles), policy, model=CLINIC, estimators=["snipw", "cf-pe"])
    assert found["cf-pe"].value == approx(found["snipw"].value, abs=4 * found["snipw"].stderr)
    return found["cf-pe"].value, found["cf-pe"].stderr


def by_an_agent(policy):
    results = woulda.run(CLINIC, {"name": "fixed", "policy": policy}, runs=50, steps=200, seed=1, jobs=1)
    row = results.summary().filter(metric="reward")
    return 2 * row["mean"].item(), 2 * row["stderr"].item()


@pytest.fixture(autouse=True)
def rule_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rule.txt").write_text(FORMS["expression"][0])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "method", [by_value, by_collecting, by_replay, by_weighting, by_weighting_with_a_model, by_an_agent]
)
def test_every_form_has_the_same_value_everywhere(method, form):
    policy, truth = FORMS[form]
    value, stderr = method(policy)
    assert stderr < 0.05
    assert value == approx(truth, abs=4 * stderr)


@pytest.mark.parametrize("form", FORMS)
def test_an_animation_plays_every_form_as_a_simulator_does(form):
    policy = FORMS[form][0]
    played = rollout(CLINIC, policy, [0], 3, Options(intent=True))
    assert woulda.animate(CLINIC, policy, seed=3).score == played.returns(1)[0]


def test_a_table_keeps_its_numbers_on_a_log_that_counts_from_zero():
    rng = np.random.default_rng(0)
    x, arm = rng.integers(2, size=(2, 400))
    log = Log({"x": x, "arm": arm, "y": x == arm}, action="arm", reward="y", context="x")
    assert [woulda.evaluate(log, policy)["snipw"].value for policy in ([0, 1], [1, 0])] == approx([1, 0])
    assert woulda.evaluate(log, "natural")["snipw"].value == approx(log.rewards.mean())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: woulda.evaluate(Log(TRIAL.table, **TRIAL.roles), [0, 1]), "Pass that problem as the model"),
        (lambda: woulda.evaluate(woulda.collect(CLINIC, "uniform", 9), "natural"), "does not show"),
        (lambda: woulda.evaluate(woulda.collect(CLINIC, "uniform", 9), lambda obs, intent, t: 1 - intent), "is None"),
        (lambda: Problem.load("medical").value("t < 3"), "needs a horizon"),
        (lambda: woulda.collect("windy-cartpole", [0, 1]), "finite observations"),
        (lambda: woulda.collect(CLINIC, lambda prev_level, intnt, t: 10), "nothing called 'intnt'"),
        (lambda: woulda.collect(CLINIC, ["low", "high"]), "Cannot use"),
    ],
)
def test_a_policy_that_cannot_be_read_is_refused(call, message):
    with pytest.raises(WouldaError, match=message):
        call()


@pytest.mark.parametrize("policy", [0.5, "always:0.5", "0.25 + 0.25", lambda obs, intent, t: np.full(len(t), 0.5)])
def test_a_continuous_action_is_given_by_its_amount(policy):
    dial = Problem(SCM(equations={"X": 0.0, "Y": "4 * X"}), action="X", reward="Y", bounds={"X": [0, 2]})
    assert woulda.collect(dial, policy, 3).rewards.tolist() == [2, 2, 2]
    assert woulda.replay(dial, {"X": [0.0], "Y": [0.0]}, policy).value == 2


@pytest.mark.parametrize("arms", ["pomis", "mis", "all"])
def test_an_agent_with_some_of_the_arms_recommends_the_same_as_a_policy(arms):
    problem = Problem.load("pomis-2")
    agent = woulda.train(problem, {"name": "thompson", "arms": arms}, steps=2000)
    chosen = agent.briefing.arms[int(agent.recommend(0, None)[0])]
    assert problem.value(agent.recommend) == approx(problem.scm.do(**chosen).query("E[Y]").value)


def test_an_agent_that_observes_nothing_is_a_policy():
    agent = woulda.train(CLINIC, {"name": "thompson", "observe": False}, steps=200)
    assert CLINIC.value(agent.recommend) == approx(CLINIC.value(int(agent.recommend(0, None, 0)[0])))


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("use", [CLINIC.value, partial(woulda.collect, CLINIC), partial(woulda.evaluate, TRIAL)])
def test_a_function_that_draws_its_own_numbers_is_refused_where_its_probabilities_count(use, by_name):
    rng = np.random.default_rng(0)

    def numbered(obs, intent, t):
        return obs ^ (rng.random(len(obs)) < 0.1)

    def named(prev_level):
        return np.where(rng.random(len(prev_level)) < 0.1, 10, 20)

    with pytest.raises(WouldaError, match="draws at random"):
        use(named if by_name else numbered)


@pytest.mark.parametrize("behaviour", ["natural", "uniform"])
def test_a_function_of_an_intent_that_the_log_lacks_is_refused(behaviour):
    log = woulda.collect("greedy-casino", behaviour, 200, seed=0)
    with pytest.raises(WouldaError, match="reads the intent"):
        woulda.evaluate(log, lambda obs, intent, t: np.where(intent == 0, 1, 0))


def test_a_function_of_an_observation_that_is_not_the_context_is_refused():
    rows = {"seen": [0, 1, 0, 1], "arm": [0, 0, 1, 1], "paid": [1, 0, 0, 1]}
    with pytest.raises(WouldaError, match="has no context"):
        woulda.evaluate(rows, lambda obs, intent, t: obs, action="arm", reward="paid")


def test_a_collected_log_keeps_its_numbering_or_refuses_numbered_policies():
    scm = SCM(values={"X": [2, 0, 1]}, equations={"S": "bernoulli(0.5)", "X": "0", "Y": "X"})
    log = woulda.collect(Problem(scm, action="X", reward="Y", observe="S"), "uniform", 300, seed=0)
    assert woulda.evaluate(log, [0, 0], context="S")["snipw"].value == approx(2)
    with pytest.raises(WouldaError, match="Pass that problem as the model"):
        woulda.evaluate(copy.deepcopy(log), [0, 0])


def test_a_function_labels_its_agent_by_name():
    def contrary(obs, intent, t):
        return 1 - intent

    results = woulda.run("greedy-casino", [{"name": "fixed", "policy": contrary}], runs=2, steps=5)
    assert set(results.summary()["agent"]) == {"fixed (policy=contrary)"}


def test_a_trained_deep_agent_can_be_sent_to_a_worker_and_needs_its_intent():
    agent = woulda.train("greedy-casino", {"name": "a2c", "intent": True}, steps=10)
    sent = pickle.loads(cloudpickle.dumps(agent.recommend))
    assert Problem.load("greedy-casino").value(sent) == Problem.load("greedy-casino").value(agent.recommend)
    with pytest.raises(WouldaError, match="reads the intent"):
        woulda.evaluate(woulda.collect("greedy-casino", "uniform", 50, seed=0), sent)


def test_the_text_of_a_regime_has_one_rule_for_each_decision():
    assert rules_of("A = 'x; B = y'; B = always:it's", ["A", "B"]) == {"A": "'x; B = y'", "B": "always:it's"}
    assert rules_of("`a b` = 1\nB = 2", ["a b", "B"]) == {"a b": "1", "B": "2"}
    with pytest.raises(WouldaError, match="two rules for A"):
        rules_of("A = 0; B = 1; A = 1", ["A", "B"])
    with pytest.raises(WouldaError, match="semicolon"):
        rules_of("A = 0, B = 1", ["A", "B"])


def test_an_agent_given_as_a_policy_is_pointed_to_its_recommendations():
    agent = woulda.train("greedy-casino", "thompson", steps=10)
    with pytest.raises(WouldaError, match=r"agent\.recommend"):
        Problem.load("greedy-casino").value(agent)
