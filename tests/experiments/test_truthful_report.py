"""What a report says of its results, and what it keeps to itself."""

import html
import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest
from racing import MODEL, Broken, Switcher, agent_source, casino, write  # noqa: F401

import woulda
from woulda.experiments.results import paths, statistics

pytestmark = pytest.mark.usefixtures("casino")
TWIN = {"name": "thompson", "label": "twin"}


def race(agents, problem="casino.toml", **keys):
    return woulda.run(problem, agents, **{"runs": 4, "steps": 12} | keys)


@pytest.fixture
def words(monkeypatch):
    """The text of a report."""
    monkeypatch.setattr("woulda.experiments.results.report._FIGURES_IN_A_PAGE", 0)

    def words(results):
        results.report("page.html")
        body = Path("page.html").read_text(encoding="utf-8").partition("<body>")[2]
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())

    return words


def test_an_agent_without_a_recommendation_leaves_the_ranking_as_it_was(words):
    problem, rivals = {"name": "casino.toml", "objective": "simple"}, [{"name": "thompson", "intent": True}, "thompson"]
    before, after = race(rivals, problem).ranking(), race([*rivals, Switcher], problem)
    assert after.ranking().head(2).equals(before) and set(before["metric"]) == {"simple_regret"}
    assert after.ranking().select("agent", "beats", "rank", "problems").row(2) == ("Switcher", None, None, 0)
    assert after.compare("thompson").select("metric", "runs").rows() == [("simple_regret", 4), ("simple_regret", 0)]
    assert after.spread().select("agent", "metric", "iqm").row(2) == ("Switcher", "simple_regret", None)
    assert after.table()["counterfactual_regret"].null_count() == 0
    assert set(after.compare("Switcher")["metric"]) == {"counterfactual_regret"}
    with pytest.raises(woulda.WouldaError, match="which 'Switcher' on 'casino' lacks"):
        after.compare("Switcher", "simple_regret")
    assert "By simple regret (less is better)" in words(after) and "it lacks simple regret" in words(after)


def test_compare_corrects_for_all_of_its_rows():
    table = race(["thompson", TWIN, "random", Switcher], sweep={"delay": [0, 1]}).compare("thompson")
    assert table["p_holm"].to_list() == statistics.holm(table["p_value"].to_numpy()).tolist()
    assert table.filter(agent="twin")["p_value"].to_list() == [1, 1]
    is_clear = (table["difference_low"] > 0) | (table["difference_high"] < 0)
    assert (table["p_value"] < 0.05).to_list() == is_clear.to_list() and is_clear.any()


def test_one_run_has_no_interval_and_equal_agents_tie(words):
    results = race(["thompson", TWIN, Switcher], ["casino.toml", "greedy-casino"], runs=1)
    assert results.ranking().select("rank", "beats_low").rows() == [(1, None), (2, None), (2, None)]
    assert results.compare("twin").select("improvement_low", "p_holm").null_count().row(0) == (4, 4)
    text = words(results).partition("Reproduce it")[0]
    assert text.count("2, tied") == 2 and "1 run of" in text and not re.search(r"[\[±]|interval", text)


def test_the_counts_cover_sweeps_and_failures(words):
    results = race(["ucb", "random", Broken], sweep={"ucb.c": [1, 2, 3], "Broken.rate": [0, 1], "delay": [0, 1]})
    counts = "Agents: 3, of which 1 without results and the rest in 4 variants. Problems: 1, in 2 points of a sweep."
    assert counts in words(results)


def test_a_folder_keeps_its_notices_and_its_baseline(words):
    problems = ["casino.toml", {"name": "casino.toml", "intent": False, "label": "blind"}]
    race(["random", "natural", {"name": Broken, "label": "mine"}], problems, out="out")
    for agents, keys in [
        (["thompson"], {}),
        (["ucb", "random"], {}),
        ([{"name": "ucb", "c": 3, "label": "ucb"}], {"replace": True}),
    ]:
        race(agents, problems, out="out", **keys)
        text = words(woulda.load("out"))
        assert "Failed: 2" in text and "Left out: 1 'natural' on 'blind'" in text
        assert text.count("from the baseline, 'random'") == 2
    race({"name": Switcher, "label": "mine"}, out="out")
    assert [note.problem for note in woulda.load("out").notes.failures] == ["blind"]
    race(["thompson", "random"], problems, seed=1, out="out", replace=True)
    text = words(woulda.load("out"))
    assert "Failed" not in text and "Left out" not in text and "from the baseline, 'thompson'" in text


def test_a_baseline_that_fails_is_not_replaced_by_another(words):
    first = race([Broken, "thompson", "random"], out="out")
    race("ucb", out="out")
    for text in map(words, [first, woulda.load("out")]):
        assert "The baseline 'Broken' lacks results" in text and "minus the baseline" not in text


@pytest.fixture
def home(casino, monkeypatch):  # noqa: F811
    """A home folder with a model, a log and a policy."""
    home = casino / "Ada Private"
    (home / "study").mkdir(parents=True)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    for name, text in {"casino.toml": MODEL, "log.csv": "X,Y\n0,1\n1,0\n", "rule.txt": "1 - intent"}.items():
        (home / "study" / name).write_text(text)
    return home


@pytest.mark.parametrize("out", ["shared", "Ada Private/results/first"])
def test_no_file_of_a_folder_names_the_home(out, home, casino, write, words, monkeypatch):  # noqa: F811
    model, log = home / "study/casino.toml", home / "study/log.csv"
    (home / "mine.py").write_text(agent_source("open(__file__ + '.absent')").replace("rng):", "rng, cache):"))
    monkeypatch.syspath_prepend(home)
    write("mine.py", "")
    Path("mine.py").unlink()
    agents = [{"name": "thompson", "logs": True, "label": "reader"}, {"name": "mine:Mine", "cache": home / "cache"}]
    keys = {"model": model, "curriculum": [{"problem": str(model), "steps": 2}], "sweep": {"logs.experimental": [log]}}
    results = race(agents, model, out=out, **keys)
    texts = [words(results), words(woulda.load(out)), Path("page.html").read_text(encoding="utf-8")]
    assert "mine.py.absent" in texts[0]
    texts += [file.read_bytes().decode("latin-1") for file in Path(out).rglob("*") if file.is_file()]
    for secret in (home.name, casino.name, str(Path(woulda.__file__).parents[1])):
        assert not any(secret in text for text in texts), secret
    monkeypatch.chdir(home.anchor)
    assert woulda.load(casino / out).trace("reader").equals(results.trace("reader"))
    shutil.copytree(casino / out, casino / "far/far/away/copy")
    monkeypatch.chdir(home / "study")
    assert woulda.load(casino / "far/far/away/copy").trace("reader").equals(results.trace("reader"))


def test_an_old_folder_s_paths_reach_neither_its_report_nor_its_next_manifest(words):
    shutil.copytree(Path(__file__).parent / "format-1", "out")
    manifest = json.loads(Path("out/manifest.json").read_text())
    manifest["notes"]["experiments"][0] |= {"problem": "/nfs/ada/casino.toml", "logs": r"C:\Users\Ada L\log.csv"}
    manifest["cells"][0]["agent"] = "policy (load=/Users/ada/best.zip)"
    traceback = 'File "/home/ada/.venv/lib/site-packages/torch/nn.py"\nFile "/nfs/people/ada/code/mine.py"'
    manifest["notes"]["failures"] = [{"problem": "p", "agent": "a", "reason": "No /home/ada", "traceback": traceback}]
    Path("out/manifest.json").write_text(json.dumps(manifest))
    text = words(woulda.load("out"))
    assert 'File "torch/nn.py" File "code/mine.py"' in text and not re.search(r"\bada\b", text, re.IGNORECASE)
    assert "only the pairs that gave results" not in text  # Its file is the last command's, failures and all.


@pytest.mark.parametrize(
    "text",
    ["a/b testing", "x / y / z", "https://example.org/home/ada/x", "obs/2/3/4", "/rooted", "lr /1/2/3", "'/ a/b/c'"],
)
def test_a_text_that_is_no_path_is_left_alone(text):
    assert paths.scrubbed(text) == text


def test_more_steps_keep_the_baseline_and_the_notices(words):
    race(["random", "ucb", Broken], out="out")
    race(["thompson", "ucb", "random"], steps=20, out="out")
    text = words(woulda.load("out"))
    assert "from the baseline, 'random'" in text and "Failed: 1 'Broken'" in text


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize(
    ("both", "one"),
    [
        ({"problem": ["casino.toml", "greedy-casino"]}, {}),
        ({"sweep": {"problem.bonus": [0.1, 0.2]}}, {"sweep": {"problem.bonus": [0.1]}}),
    ],
)
def test_more_steps_for_one_problem_leave_the_other_alone(both, one, replace):
    race("ucb", out="out", **both)
    race("ucb", steps=20, out="out", replace=replace, **one)
    assert woulda.load("out").summary().filter(metric="reward")["steps"].to_list() == [20, 12]


def test_a_message_keeps_the_meaning_of_its_paths(home):
    study = home / "study"
    assert paths.scrubbed(f"in {study}, not {home}: {study / 'a.csv'}", study) == "in ., not ~: a.csv"
    assert re.fullmatch(r"No 'my logs-\w{4}/a.csv'", paths.scrubbed("No '/mnt/Bob Smith/my logs/a.csv'"))


def test_labels_whose_paths_end_alike_stay_apart():
    agents = [{"name": "ucb", "label": f"ucb (load=/mnt/{run}/best/model.zip)"} for run in ("one", "two")]
    labels = race(agents).summary()["agent"].unique().to_list()
    assert len(labels) == 2 and all(re.fullmatch(r"ucb \(load=best-\w{4}/model.zip\)", label) for label in labels)


def test_an_old_sweep_over_paths_that_end_alike_opens_whole():
    shutil.copytree(Path(__file__).parent / "format-1", "out")
    manifest = json.loads(Path("out/manifest.json").read_text())
    for number, cell in enumerate(manifest["cells"]):
        cell |= {"agent": "ppo", "varied": {"ppo.load": f"/mnt/run{number}/best/model.zip"}}
    Path("out/manifest.json").write_text(json.dumps(manifest))
    assert len(woulda.load("out").ranking()) == len(manifest["cells"]) > 1


def test_checkpoints_and_a_model_that_is_named_by_its_path_name_no_home(home, monkeypatch):
    monkeypatch.setattr("woulda.experiments.play.resuming.SECONDS", 0)
    saved, scm = home / "t.agent", woulda.SCM(name=str(home / "m"), equations={"X": "bernoulli(0.5)", "Y": "X"})
    problem = woulda.Problem(scm, action="X", reward="Y")
    woulda.train(problem, "thompson", steps=5).save(saved)
    agents = [{"name": "thompson", "load": saved}, {"name": "ucb", "logs": True}]
    race(agents, problem, logs={"experimental": home / "study/log.csv"}, out="out", jobs=1)
    assert any(Path("out/checkpoints").iterdir())
    for file in filter(Path.is_file, Path("out").rglob("*")):
        parts = [file.read_bytes()]
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                parts += map(archive.read, archive.namelist())
        assert not any(home.name.encode() in part for part in parts), file


def test_a_folder_without_results_offers_no_file(words):
    with pytest.raises(woulda.WouldaError):
        race(Broken, out="out")
    text = words(woulda.load("out"))
    assert "Failed: 1" in text and "No run has finished" in text and not re.search("experiment.toml|One run", text)


def test_a_folder_that_grew_names_the_versions_of_its_earlier_runs(words, monkeypatch):
    with monkeypatch.context() as then:
        then.setattr("platform.python_version", lambda: "3.0.1")
        race("ucb", out="out")
    race("random", out="out")
    race("thompson", out="out")
    assert re.search(r"python 3\.0\.1 and [\d.]+(?![\d.]| and)", words(woulda.load("out")))
    race("ucb", seed=1, out="out", replace=True)
    assert "3.0.1" not in words(woulda.load("out"))


def test_a_graph_too_tall_to_read_is_given_by_its_edges(words):
    short, tall = (words(race("random", {"name": "parallel", "n": n})) for n in (6, 30))
    assert "The true graph" in short and "too large to draw. Its edges X1 -> Y" in tall
