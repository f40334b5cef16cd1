"""Logs from other domains."""

import numpy as np
import pytest

import woulda
from woulda import Problem, WouldaError

FLIPPED = {"problem": {"flip": "M1"}, "differs": ["M1"], "experimental": 300}


def granted(logs, problem="random-network", **keys):
    return woulda.train(
        problem, {"name": "thompson", "logs": True, "feedback": True}, steps=1, logs=logs, **keys
    ).briefing.logs


@pytest.mark.parametrize("name", ["random-network", "medical"])
def test_they_are_kept_apart_from_the_problems_own(name):
    sources = [{"problem": name, "differs": [], "observational": 3, "experimental": 4}, {"problem": {}, "differs": "Y"}]
    sources[1]["experimental"] = 5
    logs, alone = granted({"observational": 6, "sources": sources}, name), granted({"observational": 6}, name)
    found = [(part.weight[part.starts].sum(), part.natural.all(), differs) for part, differs in logs.foreign]
    assert found == [(3, True, set()), (4, False, set()), (5, False, {"Y"})]
    assert logs.experimental.rows == 0 and alone.foreign == []
    assert np.array_equal(logs.observational.steps.reward, alone.observational.steps.reward)


def test_they_follow_the_other_problems_law():
    source = {"problem": {"flip": "M1"}, "differs": "M1", "observational": 1}
    ((part, _),) = granted({"sources": [source], "expected": True}).foreign
    own = Problem.load("random-network").scm.query("P(M1=1)").value
    assert part.weight @ part.steps.feedback["M1"] == pytest.approx(1 - own)


@pytest.mark.parametrize("name", ["thompson", "causal-thompson", "ucb", "posterior-sampling"])
def test_a_flat_agent_leaves_them_unread(name):
    logs = {"sources": [{"problem": "no-confounding", "differs": ["X", "Y"], "observational": 500}]}
    agents = [{"name": name, "logs": given, "label": str(given)} for given in (True, False)]
    results = woulda.run("greedy-casino", agents, runs=2, steps=50, logs=logs)
    assert results.mean("True") == results.mean("False")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"differs": ["M7"]}, "differs names 'M7'"),
        ({"experimental": 0}, "no episodes"),
        ({"problem": "pomis-2"}, "in its actions"),
        ({"problem": {"max_targets": 1}}, "in its actions"),
        ({"problem": {"feedback": ["M1"]}}, "in its feedback"),
        ({"problem": {"flip": "Q"}}, "flip takes"),
        ({"problem": "CartPole-v1"}, "no model"),
    ],
)
def test_a_domain_that_does_not_fit_is_refused_before_any_run(change, said):
    with pytest.raises(WouldaError, match=f"source 1: .*{said}"):
        woulda.run("random-network", "random", logs={"sources": [FLIPPED | change]})


def test_a_folder_knows_its_domains(tmp_path):
    def run(source):
        return woulda.run("random-network", "auto", 2, 30, logs={"sources": [source]}, out=tmp_path)

    first = run(FLIPPED)
    assert woulda.load(tmp_path).trace("auto").equals(first.trace("auto"))
    assert run(FLIPPED | {"problem": Problem.load("random-network", flip="M1")}).mean("auto") == first.mean("auto")
    with pytest.raises(WouldaError, match="logs"):
        run(FLIPPED | {"problem": {"flip": "M2"}})


def test_a_domain_that_does_not_say_what_differs_is_refused():
    with pytest.raises(WouldaError, match=r"the key '.*differs' is missing"):
        woulda.run("random-network", "random", logs={"sources": [{"problem": {"flip": "M1"}, "experimental": 9}]})


def test_results_count_the_runs_that_dropped_a_domain(tmp_path):
    unlisted = {"sources": [{"problem": {"flip": "M1"}, "differs": ["M2"], "experimental": 2000}]}
    woulda.run("random-network", ["auto", "random"], 4, 1000, logs=unlisted, out=tmp_path)
    found = woulda.load(tmp_path).conclusions()
    assert set(found["agent"]) == {"auto"}
    dropped = found.filter(found["conclusion"].str.contains("dropped them"))
    assert (dropped["runs"].sum(), dropped["share"].sum()) == (4, 1)
    assert woulda.run("random-network", "random", 1, 1).conclusions().columns == found.columns


def test_an_agent_pools_them_only_if_it_is_told_to():
    logs = {"experimental": 7, "sources": [FLIPPED | {"observational": 5}]}
    pooled = woulda.train("random-network", {"name": "thompson", "logs": "pooled"}, steps=1, logs=logs).briefing.logs
    assert (pooled.observational.weight.sum(), pooled.experimental.weight.sum(), pooled.foreign) == (5, 307, [])


def test_sources_settle_the_transport_bandit_and_fool_one_who_pools_them():
    harmful = {"problem": {"effect": -0.2}, "differs": ["Y"], "experimental": 1000}
    trial = {"problem": {"trial": True}, "differs": ["M"], "experimental": 1000}
    agents = ["auto", "thompson", {"name": "thompson", "logs": "pooled", "label": "pooling"}]
    results = woulda.run("transport-bandit", agents, 30, 2000, logs={"sources": [harmful, trial]}, jobs=1)
    assert results.mean("auto") < 1 and 70 < results.mean("thompson") < 95 < results.mean("pooling")


def mediated(reward="c * M + Z + normal(0, 1)", observe=()):
    equations = {"Z": "normal(0, 1)", "X": "bernoulli(0.5)", "M": "a * X + normal(0, 1)", "Y": reward}
    scm = woulda.SCM(equations=equations, constants={"a": 0.3, "c": 1})
    return Problem(scm, action="X", reward="Y", feedback=["M"], observe=observe)


OTHER_M = {"problem": {"a": -1}, "differs": "M", "experimental": 3000}
OTHER_Y = {"problem": {"c": -1}, "differs": "Y", "experimental": 3000}


@pytest.mark.parametrize("observe", [[], ["Z"]])
def test_auto_joins_two_sources_at_a_continuous_mediator(observe):
    agent = woulda.train(mediated(observe=observe), "auto", 0, logs={"sources": [OTHER_M, OTHER_Y]})
    ((rows, _),) = [each for each in agent.briefing.logs.foreign if not each[1]]
    means = rows.total(rows.steps.action, 2, rows.steps.reward) / rows.total(rows.steps.action, 2)
    assert means[0] == pytest.approx([0, 0.3], abs=0.12)
    assert 100 < rows.weight.sum() < 3000 and agent.conclusions == []


@pytest.mark.parametrize(
    ("problem", "sources", "unread"),
    [
        (mediated(), [OTHER_Y], 1),
        (mediated("c * M * M + normal(0, 1)"), [OTHER_M, OTHER_Y], 2),
        (mediated(), [OTHER_M | {"differs": ["M", "Z"]}, OTHER_Y], 2),
        (mediated(), [OTHER_M | {"problem": {}, "differs": []}], 0),
        (Problem.load("random-network", graph="unknown"), [FLIPPED], 1),
        (Problem.load("random-network"), [FLIPPED], 0),
    ],
)
def test_auto_says_which_sources_it_leaves_unread(problem, sources, unread):
    said = woulda.train(problem, "auto", 0, logs={"sources": sources}).conclusions
    assert sum("unread" in each for each in said) == unread
