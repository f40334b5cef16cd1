import json

import pytest
from racing import casino  # noqa: F401

from woulda.experiments import suite
from woulda.experiments.runner.execution import execute
from woulda.experiments.runner.grid import spread
from woulda.experiments.runner.workers import Workers


def test_the_seed_redraws_half_of_the_problems():
    def hashes(seed):
        cells = spread(suite.with_agent({"name": "random"}, 1, seed)).cells
        assert all(cell.setting.problem.optimum.kind == "exact" for cell in cells)
        return {cell.problem: cell.setting.problem.fingerprint for cell in cells}

    first, second = hashes(0), hashes(1)
    assert [first[name] == second[name] for name in first] == [True, True, False, False] * 10


@pytest.mark.parametrize(("version", "known"), [(1, 10.918108), (2, 30.976838)])
def test_each_version_plays_the_problems_that_it_always_did(version, known):
    """If a catalogue model or the random generator changes, the suite needs a new version."""
    cells = spread(suite.with_agent({"name": "random"}, 1, 0, version)).cells
    problems = [cell.setting.problem for cell in cells if cell.agent == "random"]
    room = sum(problem.optimum.counterfactual - problem.random_value for problem in problems)
    assert room == pytest.approx(known, abs=1e-5)


def test_random_play_scores_0_and_the_optimum_1(monkeypatch):
    part = {"description": "intent", "problems": [{"name": "greedy-casino"}], "agents": ["natural"]}
    monkeypatch.setattr(suite, "read_toml", lambda path: {"agents": ["random"], "parts": [part]})
    experiment = suite.with_agent({"name": "racing:Switcher"}, 8, 0)
    scores = suite.scores(execute(experiment, Workers()), experiment).filter(capability="overall")
    assert scores["score"].to_list() == [pytest.approx(0), pytest.approx(-1, abs=0.1), pytest.approx(1)]


def test_an_agent_is_scored_only_where_it_played_every_problem(cli, casino, monkeypatch):  # noqa: F811
    table = suite.read_toml(suite.Path(suite.__file__).with_name("suite-1.toml"))
    table["parts"] = [part | {"steps": 10, "agents": [], "problems": part["problems"][:1]} for part in table["parts"]]
    monkeypatch.setattr(suite, "read_toml", lambda path: table | {"agents": ["random"]})
    done = cli("bench", "racing:Switcher", "--runs", 2, "--json", "--out", "out", "--suite", 1)
    scored = [row["capability"] for row in json.loads(done.out) if row["agent"] == "Switcher" and row["score"]]
    assert (done.status, scored) == (1, ["intent", "sequential"])
    assert (casino / "out" / "scores.csv").exists()
    assert {row["suite"] for row in json.loads(done.out)} == {1}
    assert "no version 3" in cli("bench", "ucb", "--suite", 3).err
