import pickle

import numpy as np
import pytest
from scipy import stats

import woulda
from woulda import SCM, Problem, WouldaError
from woulda.offline.invariance import icp
from woulda.offline.invariance.rewards import LoggedChoices, RewardFits

PLAIN = {"name": "thompson", "logs": "pooled", "label": "plain"}
IRM = {"name": "invariant", "method": "irm", "label": "irm"}


def sources(kind="experimental", rows=5000, changes=({"flip": 0.1}, {"flip": 0.2})):
    """The claim that nothing differs is false, so only the rows can tell what does."""
    return {"sources": [{"problem": change, "differs": [], kind: rows} for change in changes]}


def race(problem, agents, logs, runs=20):
    results = woulda.run(problem, agents, runs=runs, steps=0, logs=logs, jobs=1)
    return dict(results.summary().filter(metric="final_return")["agent", "mean"].rows())


def test_the_flipping_cue_has_its_exact_values():
    values = [[Problem.load("flipping-cue", flip=flip).value(rule) for flip in (0.1, 0.2, 0.9)] for rule in "SC"]
    assert np.array(values) == pytest.approx(np.array([[0.9, 0.8, 0.1], [0.75] * 3]))


@pytest.mark.parametrize("kind", ["experimental", "observational"])
def test_the_invariant_agent_survives_the_flip_and_the_plain_one_does_not(kind):
    earned = race("flipping-cue", ["invariant", IRM, PLAIN], sources(kind))
    assert earned == pytest.approx({"invariant": 0.75, "irm": 0.75, "plain": 0.1}, abs=0.015)


def test_with_few_rows_it_mostly_drops_the_cue_and_keeps_one_that_is_stable():
    assert race("flipping-cue", ["invariant"], sources(rows=300), runs=60)["invariant"] > 0.55
    steady = {"name": "flipping-cue", "flip": 0.15}
    assert race(steady, ["invariant"], sources(rows=300, changes=[{"flip": 0.15}] * 2))["invariant"] > 0.81


def test_it_says_when_the_logs_show_no_input_to_be_unstable():
    def said(*flips):
        logs = sources(changes=[{"flip": flip} for flip in flips]) | {"expected": True}
        return " ".join(woulda.train("flipping-cue", "invariant", steps=0, logs=logs).conclusions)

    assert "too few or too alike to tell" in said(0.1, 0.105)
    assert said(0.1, 0.2) == "It acts on 'C'."


def test_the_narrow_test_is_the_robust_score_test_of_a_slope_that_differs_by_domain():
    rng = np.random.default_rng(2)
    domain, x = np.repeat([0, 1], 400), rng.normal(size=800)
    design = np.column_stack([np.ones(800), x, x**2, x**3, np.sin(3 * x)])
    target = x * (1 + 0.3 * domain) + rng.normal(size=800)
    rows = icp.WeightedRows(design, target, np.ones(800), np.ones(800), domain)
    found = icp.compare_means([rows], np.array([[False], [True]]), np.arange(5) < [[1], [5]], 2).p_value[1]
    hat = design @ np.linalg.pinv(design)
    left, added = target - hat @ target, domain * (hat @ target - target.mean())
    added -= hat @ added
    variance = max(added**2 @ left**2, added @ added * np.mean(left**2))
    assert found == pytest.approx(2 * stats.chi2.sf((added @ left) ** 2 / variance, 1), rel=1e-5)


def test_it_keeps_a_cue_that_is_stable_and_drops_a_cause_that_is_not():
    equations = dict(Problem.load("flipping-cue").scm.equations)
    equations |= {"G": "bernoulli(0.5)", "C": "G ^ bernoulli(flip)", "S": "G ^ bernoulli(0.3)"}
    model = SCM(constants={"flip": 0.9}, equations=equations, hidden=["G"])
    agent = woulda.train(
        Problem(model, action="X", reward="Y", observe=["C", "S"]), "invariant", steps=0, logs=sources()
    )
    assert (agent.inputs, agent.conclusions) == ([("S",)], ["It acts on 'S'."])
    assert pickle.loads(pickle.dumps(agent)).recommend(np.arange(4), None, np.zeros(4, int)).tolist() == [0, 1, 0, 1]


def test_it_finds_a_curved_rule_among_continuous_inputs_and_labels():
    equations = {
        "C": "normal(0, 1)",
        "G": "C * C - 1 + normal(0, 1)",
        "S": "G + flip * normal(0, 1)",
        "day": "'sun' if bernoulli(0.5) else 'rain'",
        "X": "bernoulli(0.5)",
        "Y": "X * G",
    }
    model = SCM(constants={"flip": 9.0}, equations=equations, hidden=["G"])
    problem = Problem(model, action="X", reward="Y", observe=["C", "S", "day"])
    agent = woulda.train(problem, "invariant", steps=0, logs=sources(rows=2000, changes=({"flip": 0.2}, {"flip": 1.0})))
    assert agent.inputs == [("C",)]
    seen = np.array([[-2, -5, 0], [0, 5, 1], [2, -5, 1]], float)
    assert agent.recommend(seen, None, np.zeros(3, int)).tolist() == [1, 0, 1]


def test_a_run_does_not_depend_on_its_batch():
    def returns(runs):
        results = woulda.run("flipping-cue", ["invariant"], runs=runs, steps=0, logs=sources(rows=300), jobs=1)
        return results.per_run().filter(metric="final_return")["value"].to_list()

    few, many = returns(5), returns(12)
    assert few == many[:5] and len(set(many)) > 1


@pytest.mark.parametrize("noise", ["rare wins", "heavy tails"])
def test_its_test_keeps_its_level_when_actions_follow_an_unstable_input(noise):
    rng, p_values = np.random.default_rng(0), []
    domain, sets = np.repeat([0, 1, 2], [300, 600, 900]), np.tri(2, dtype=bool)
    for _ in range(150):
        cause, shock = rng.random(1800) < 0.3 + 0.2 * domain, rng.standard_t(3, 1800)
        chance = np.where(shock + domain * rng.normal(size=1800) > 0, 0.8, 0.2)
        action = rng.random(1800) < chance
        reward = (shock > 3 - cause * action) if noise == "rare wins" else cause * action + shock
        weight = 0.5 / np.where(action, chance, 1 - chance)
        rows = icp.WeightedRows(np.column_stack([np.ones(1800), cause]), 1.0 * reward, np.ones(1800), weight, domain)
        p_values += [*icp.compare_means([rows.at(action), rows.at(~action)], sets[:, 1:], sets, 3).p_value[1:]]
    assert np.mean(np.array(p_values) < 0.05) <= 0.08
    assert 0.35 < np.median(p_values) < 0.85  # Two tests share the level, so their p-values are doubled.


def test_merged_rows_count_as_their_copies_do():
    rng = np.random.default_rng(1)
    inputs, (action, reward, domain), count = (
        rng.integers(2, size=(60, 2)) * 1.0,
        rng.integers(2, size=(3, 60)),
        rng.integers(5, 20, 60),
    )
    merged = LoggedChoices(inputs, action, 1.0 * reward, 1.0 * count, np.full(60, np.nan), domain, domain)
    copies = LoggedChoices(*(each.repeat(count, axis=0) for each in merged._replace(copies=np.ones(60))))
    one, other = (RewardFits(rows, [False, False], 2, False).test_sets(1e-9, None) for rows in (merged, copies))
    assert one.terms.matrix(inputs) @ one.weights == pytest.approx(other.terms.matrix(inputs) @ other.weights, abs=1e-3)


def edited(**equations):
    cue = Problem.load("flipping-cue").scm
    model = SCM(constants=cue.constants, equations={**cue.equations, **equations}, hidden=["G"])
    return Problem(model, action="X", reward="Y", observe=["C", "S"])


def test_it_says_when_nothing_is_invariant_or_actions_were_never_tried():
    unstable = edited(Y="(X == G) * bernoulli(1 - 3 * min(flip, 0.3))")
    assert "No set of inputs is invariant" in str(
        woulda.train(unstable, "invariant", steps=0, logs=sources()).conclusions
    )
    obedient = woulda.train(edited(X="S"), "invariant", steps=0, logs=sources("observational"))
    assert "The logs lack some actions" in str(obedient.conclusions)


@pytest.mark.parametrize(
    ("problem", "logs", "message"),
    [
        ("flipping-cue", {"experimental": 100}, "two domains or more"),
        ("flipping-cue", None, "two domains or more"),
        (edited(X="G ^ bernoulli(0.2)"), sources("observational"), "not confounded"),
        ("greedy-casino", None, "observations to choose among"),
        ("inventory", None, "block-mdp"),
    ],
)
def test_it_refuses_what_it_cannot_learn_from(problem, logs, message):
    with pytest.raises(WouldaError, match=message):
        woulda.train(problem, "invariant", steps=1, logs=logs)
