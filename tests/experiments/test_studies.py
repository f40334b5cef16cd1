import json
import sys
from types import SimpleNamespace

import polars as pl
import pytest

from woulda._base import style
from woulda.experiments import studies
from woulda.experiments.results.measurements import Measurements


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
