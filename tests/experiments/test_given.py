"""What each agent is given, and how results say it."""

import dataclasses
from pathlib import Path

import pytest

import woulda
from woulda import SCM, Problem, WouldaError
from woulda.agents.registry import AgentSpec
from woulda.envs.offline_data import LogSizes
from woulda.envs.problem import Hooks
from woulda.experiments.play import Setting


def casino(odds=0.6, **more):
    scm = SCM(equations={"X": "bernoulli(0.5)", "Y": f"bernoulli(0.2 + {odds} * X)"})
    return Problem(scm, action="X", reward="Y", intent=False, **more)


def mistaken():
    return casino(-0.1)


def given(agent, problem=None, **options):
    return Setting(problem or casino(), AgentSpec.parse(agent), 10, **options).given


def test_each_kind_of_model_has_its_own_words():
    assert given("cf-gps") == given({"name": "cf-gps", "model": "learned"}, model=casino()) == ["learned model"]
    assert given({"name": "cf-gps", "model": True}) == given("cf-gps", model=casino()) == ["true model"]
    assert given("cf-gps", model=mistaken()) == ["granted model"]
    assert given("cf-gps", casino(hooks=Hooks(model=mistaken))) == ["mistaken model"]
    assert given("counterfactual-regret") == given("thompson", model=casino()) == []


def test_the_truth_is_known_under_any_name_spelling_or_roles():
    copy = SCM(name="copy", constants={"k": 1}, equations={"Y": "bernoulli(0.2 + 0.6 * X * k)", "X": "bernoulli(0.5)"})
    problem = Problem(dataclasses.replace(copy, name="real", constants={"k": 1.0}), action="X", reward="Y")
    for k, kind in [(1, "true model"), (0.5, "granted model")]:
        model = Problem(copy.with_constants(k=k), action="X", reward="Y", objective="simple")
        assert kind in given("cf-gps", problem, model=model)


def test_learned_is_an_option_of_agents_with_one_spelling():
    with pytest.raises(WouldaError, match="agent's option"):
        woulda.run(casino(), ["cf-gps"], model="learned")
    with pytest.raises(WouldaError, match="Write 'learned'"):
        AgentSpec.parse({"name": "cf-gps", "model": "learnt"})


def test_logs_are_listed_only_for_an_agent_that_gets_them():
    logs = LogSizes(experimental=5)
    assert given("cf-gps", logs=logs) == ["learned model", "logs"]
    assert given("cf-gps", logs=logs, model=casino()) == ["true model"]
    assert given({"name": "thompson", "logs": "pooled"}, logs=logs) == ["pooled logs"]
    assert given("thompson", logs=logs) == given({"name": "thompson", "logs": True}) == []


def test_an_agent_that_cannot_learn_a_model_is_not_asked_to():
    with pytest.raises(WouldaError, match=r"cannot take model = 'learned'\. Use one of 'cf-gps'"):
        AgentSpec.parse({"name": "model-planning", "model": "learned"})


def test_every_table_and_report_of_a_loaded_folder_says_what_was_given(tmp_path):
    agents = ["thompson", {"name": "thompson", "intent": True}, "model-planning"]
    fresh = woulda.run("greedy-casino", agents, runs=3, steps=5, out=tmp_path, progress=False)
    expected = ["rewards only", "intent", "true model, intent"]
    for results in (fresh, woulda.load(tmp_path)):
        tables = [results.summary(), results.table(), results.per_run(), results.curves(), results.spread()]
        for table in [*tables, results.ranking()]:
            assert table.columns[-1] == "given"
            assert sorted(table["given"].unique()) == sorted(expected)
        assert results.compare("thompson")["given"].to_list() == expected[1:]
        assert "Told the truth, and so no fair rival of agents that must learn it: 'model-planning'." in str(results)
    results.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count("true model, intent") == 2
    assert "Told the truth" in page
    assert (tmp_path / "summary.csv").read_text().splitlines()[-1].endswith('"true model, intent"')


@pytest.mark.parametrize("folder", ["format-1", "format-2"])
def test_an_older_folder_opens_and_claims_nothing(folder):
    assert set(woulda.load(Path(__file__).with_name(folder)).summary()["given"]) == {"not recorded"}
