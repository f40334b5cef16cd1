import json
import sys
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from woulda import Problem
from woulda._base import style
from woulda.experiments import studies
from woulda.experiments.results.measurements import Measurements
from woulda.experiments.studies import assumptions, auto, ingredients


@pytest.mark.parametrize("name", studies.names())
def test_every_study_runs(name, cli, tmp_path):
    done = cli("run", name, "--runs", 2, "--steps", 120, "--jobs", 1, "--out", tmp_path, "--json")
    assert done.status == 0, done.err
    assert json.loads(done.out)
    assert list(tmp_path.glob("*.csv"))
    if (tmp_path / "manifest.json").exists():
        results = Measurements.load(tmp_path)
        playing = {cell.agent_title for cell in results.cells}
        assert all(one.agent in playing or "extra" in one.reason for one in results.notes.skipped)
        for entry in results.notes.published:
            assert any(entry.agent == cell.agent and entry.problem in (None, cell.problem) for cell in results.cells)


def test_the_casino_study_matches_its_paper(cli):
    rows = pl.DataFrame(json.loads(cli("run", "mabuc-2015", "--runs", 200, "--jobs", 1, "--json").out))
    greedy = rows.filter(problem="greedy-casino", metric="counterfactual_regret")
    assert ((greedy["mean"] - pl.Series([150.08, 10.78, 1.36, 1.01])).abs() < 4 * greedy["stderr"]).all()


def test_the_regimes_study_finds_the_known_optima(cli):
    rows = json.loads(cli("run", "regimes", "--runs", 2, "--steps", 20, "--jobs", 1, "--json").out)
    assert [row["value"] for row in rows[:3]] == pytest.approx([22.5, 726.8121, 729.225], abs=1e-9)


def test_a_race_pools_its_problems_and_tells_linear_regret_from_regret_that_stops():
    steady = auto.Regrets(np.array([[4.0, 4.0], [12.0, 20.0]]), halfway=np.array([2.0, 8.0]))
    settled = auto.Regrets(np.array([[5.0, 5.0], [2.0, 8.0]]), halfway=np.array([5.0, 5.0]))
    own, rival = auto.compared("race", {"auto": settled, "rival": steady})
    assert [own[key] for key in ("regret", "worst", "late", "ratio", "runs")] == [5, 8, 0, None, 4]
    assert [rival[key] for key in ("regret", "worst", "late", "ratio", "wins")] == [10, 20, 0.5, 0.5, 0.5]
    played = auto.regrets(Problem.load("greedy-casino"), ["natural"], runs=2, steps=250, seed=0, logs=None)["natural"]
    assert [played.final.mean(), played.halfway] == pytest.approx([75, 37.5])


def test_a_false_graph_can_rule_out_every_best_arm():
    assert assumptions._keeps_a_best_arm(Problem.load("pomis-2"))
    assert not assumptions._keeps_a_best_arm(Problem.load("pomis-2", graph="Z -> X -> Y"))


def test_each_row_of_ingredients_tells_agents_one_thing_more():
    rows = pl.DataFrame(list(ingredients._rows(ingredients.FAMILIES[0], runs=4, steps=600, seed=0)))
    own, flat = (dict(rows.filter(agent=agent).select("told", "regret").rows()) for agent in ("auto", "flat"))
    assert list(own) == ["rewards alone", "+ graph", "+ feedback", "+ logs"]
    assert flat["+ graph"] == flat["+ feedback"] != flat["rewards alone"]
    assert own["+ logs"] < own["+ feedback"] < own["+ graph"]


def test_a_script_gets_the_sizes_that_it_takes_and_keeps_its_folder(cli, tmp_path, monkeypatch):
    def study(runs=5, seed=0):
        return {"summary": pl.DataFrame({"runs": [runs], "seed": [seed]}), "error": style.panels()[0]}

    monkeypatch.setattr(studies, "files", lambda: {"my-script": tmp_path / "my_script.py"})
    monkeypatch.setitem(sys.modules, f"{studies.__name__}.my_script", SimpleNamespace(study=study))
    done = cli("run", "my-script", "--seed", 2, "--steps", 9, "--json", "--out", tmp_path)
    assert json.loads(done.out) == [{"runs": 5, "seed": 2}]
    assert (tmp_path / "error.png").exists()
    assert "different experiment" in cli("run", "my-script", "--out", tmp_path).err
    assert (tmp_path / "summary.csv").read_text() == "runs,seed\n5,2\n"
