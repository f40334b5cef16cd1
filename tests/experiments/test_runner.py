import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from racing import Broken, Switcher, casino  # noqa: F401

import woulda
from woulda import WouldaError
from woulda.agents.registry import AgentSpec
from woulda.experiments.play import Setting, play

REGRET = "counterfactual_regret"
pytestmark = pytest.mark.usefixtures("casino")


def test_tables_agree_with_playing_all_runs_at_once():
    results = woulda.run("casino.toml", "thompson", runs=2100, steps=20, seed=3, out="out")
    (cell,) = json.loads(Path("out/manifest.json").read_text())["cells"]
    setting = Setting(woulda.Problem.load("casino.toml"), AgentSpec.parse("thompson"), 20, cell["recipe"]["seed"])
    scores = play(setting, range(2100))
    summary, curves, per_run = (
        table().filter(metric=REGRET) for table in (results.summary, results.curves, results.per_run)
    )
    finals, rows = scores.finals[REGRET], scores.curves[REGRET]
    error = finals.std(ddof=1) / 2100**0.5
    assert summary.row(0) == ("casino", "thompson", REGRET, finals.mean(), error, 2100, 20, "rewards only")
    assert per_run["value"].to_list() == finals.tolist()
    assert curves["step"].to_list() == list(scores.checkpoints)
    np.testing.assert_allclose(curves["mean"], rows.mean(0))
    np.testing.assert_allclose(curves["stderr"], rows.std(0, ddof=1) / 2100**0.5)


def test_a_large_offset_in_the_rewards_leaves_their_standard_errors_as_they_are():
    def race(offset):
        scm = woulda.SCM(equations={"X": "bernoulli(0.5)", "Y": f"{offset} + bernoulli(0.2 + 0.4 * X)"})
        for runs in (21, 50):
            woulda.run(woulda.Problem(scm, action="X", reward="Y"), "random", runs, steps=20, out=f"out-{offset}")
        return woulda.load(f"out-{offset}")

    near, far = race(0), race(10**9)
    errors = [results.curves().filter(metric="reward")["stderr"] for results in (far, near)]
    np.testing.assert_allclose(*errors, rtol=1e-4)
    assert far.table()["reward"].item().partition("±")[2] == near.table()["reward"].item().partition("±")[2]


def test_a_trace_is_the_run_that_was_scored():
    results = woulda.run("casino.toml", ["thompson", "random"], runs=8, steps=50)
    scored = results.per_run().filter(agent="random", metric="reward", run=7)["value"].item()
    assert results.trace("random", run=7)["Y"].mean() == pytest.approx(scored)


def test_a_small_run_loads_no_tables_plots_or_workers():
    heavy = {"polars", "matplotlib", "joblib", "rich.progress", "filelock", "jinja2"}
    code = "import sys, woulda; woulda.run('casino.toml', 'thompson', 8, 10, progress=False); print(*sys.modules)"
    assert heavy.isdisjoint(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_sweeps_become_columns_and_multiply_only_their_owner():
    sweep = {"problem.bonus": np.array([0.1, 0.4]), "mine.rate": [0, 1.0], "steps": [10, 20]}
    results = woulda.run("casino.toml", [{"name": Switcher, "label": "mine"}, "natural"], runs=2, sweep=sweep)
    rows = results.summary().filter(metric=REGRET)
    assert rows.columns[7:] == ["problem.bonus", "mine.rate", "given"]
    assert rows["agent"].to_list() == ["mine", "mine", "natural"] * 4
    lost = pl.col("steps") * pl.col("problem.bonus") * (1 - pl.col("mine.rate").fill_null(0))
    np.testing.assert_allclose(rows["mean"], rows.select(lost).to_series(), atol=1e-9)
    assert [axes.get_xlabel() for axes in results.plot().axes] == ["bonus", "bonus"]
    assert results.mean("mine (rate=0)", problem="casino (bonus=0.4, steps=10)") == pytest.approx(4)
    with pytest.raises(WouldaError, match="Several results match"):
        results.mean("mine")


def test_one_model_with_two_parameters_is_two_problems():
    problems = [{"name": "casino.toml", "bonus": 0.1}, "casino.toml", {"name": "casino.toml", "label": "mine"}]
    labels = woulda.run(problems, "random", runs=1, steps=1).summary()["problem"].unique(maintain_order=True)
    assert labels.to_list() == ["casino (bonus=0.1)", "casino", "mine"]


def test_comparisons_are_paired():
    results = woulda.run("casino.toml", ["thompson", {"name": "thompson", "label": "twin"}, Switcher], 30, 50)
    twin, mine = results.compare("thompson", "reward").iter_rows(named=True)
    assert (twin["difference_low"], twin["difference_high"], twin["improvement"]) == (0, 0, 0.5)
    assert mine["difference_low"] > 0
    assert results.compare("thompson")["improvement"].to_list() == [0.5, 1]
    assert results.ranking().select("agent", "beats").rows() == [("Switcher", 1), ("thompson", 0.25), ("twin", 0.25)]
    assert results.spread().filter(agent="Switcher").select("iqm", "sd", "max").row(0) == pytest.approx((0, 0, 0))


def test_an_agent_without_a_recommendation_is_ranked_on_what_all_have():
    results = woulda.run({"name": "casino.toml", "objective": "simple"}, ["thompson", Switcher], runs=4, steps=10)
    assert results.compare("thompson")["metric"].to_list() == [REGRET]
    assert results.headline() == REGRET
    assert results.spread("simple_regret")["agent"].to_list() == ["thompson"]
    assert len(results.plot("simple_regret").legends[0].texts) == 1
    results.report("report.html", "simple_regret")
    with pytest.raises(WouldaError, match="'Switcher' has no metric 'simple_regret'"):
        results.mean("Switcher", "simple_regret")


def test_tuning_spends_one_budget_on_another_seed():
    agents = [{"name": Switcher, "label": "mine"}, {"name": Switcher, "label": "rival"}]
    tune = {"budget": 12, "mine.rate": [0.2, 0.9, 0.5], "rival": {"rate": [0.0, 0.1]}}
    results = woulda.run("casino.toml", agents, runs=5, steps=40, tune=tune, out="out")
    mine, rival = woulda.load("out").notes.tuning
    assert (mine.chosen, mine.runs_each, rival.chosen, rival.runs_each) == ({"rate": 0.9}, 4, {"rate": 0.1}, 6)
    assert mine.seed != 0
    direct = woulda.run("casino.toml", agents[0] | {"rate": 0.9}, runs=5, steps=40)
    assert results.summary().filter(agent="mine").equals(direct.summary())


def test_an_exception_costs_only_its_own_cells(cli, casino):  # noqa: F811
    (casino / "race.toml").write_text('problem = "casino.toml"\nagents = ["racing:Broken", "random"]\nsteps = 5')
    done = cli("run", "race.toml", "--out", "out", "--json")
    assert done.status == 1
    assert {row["agent"] for row in json.loads(done.out)} == {"random"}
    assert 'raise KeyError("a slip of mine")' in done.err
    assert "a slip of mine" in woulda.load("out").notes.failures[0].traceback
    with pytest.raises(WouldaError, match="a slip of mine"):
        woulda.run("casino.toml", Broken)


def test_pairs_that_do_not_suit_are_listed_and_an_agent_that_suits_nothing_is_refused(caplog):
    blind = {"name": "parallel", "n": 4, "m": 2}
    results = woulda.run(["casino.toml", blind], ["random", "parallel-bandit"], runs=2, steps=20)
    assert [(mishap.problem, mishap.agent) for mishap in results.notes.skipped] == [("casino", "parallel-bandit")]
    assert results.notes.skipped[0].reason in caplog.text
    with pytest.raises(WouldaError, match="parallel-bandit"):
        woulda.run("casino.toml", ["random", "parallel-bandit"])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("run = 3", "Did you mean 'runs'"),
        ("runs = 0", "runs"),
        ("runs = true", "runs"),
        ("seed = -1", "seed"),
        ("logs = { observation = 3 }", "Did you mean 'observational'"),
        ("logs = 200", "must be a table"),
        ("metric = 'simple regret'", "Did you mean 'simple_regret'"),
        ("sweep = { 'problm.bonus' = [1] }", "Did you mean 'problem'"),
        ("sweep = { 'problem.bonsu' = [1] }", "Did you mean 'bonus'"),
        ("sweep = { 'problem.bonus' = 0.1 }", "needs a list"),
        ("sweep = { 'problem.bonus' = [0.1, 0.1] }", "twice"),
        ("sweep = { steps = [-1] }", "a whole number"),
        ("sweep = { " + ", ".join(f"'problem.{name}' = {list(range(100))}" for name in "abc") + " }", "limit"),
        ("tune = { budget = 1, 'thompson.intent' = [true, false] }", "budget"),
        ("problems = [3]", "not a problem"),
        ("parts = 3", "[[parts]]"),
        pytest.param("[[parts]]\n" * 10_001, "10,001 parts", id="too many parts"),
        pytest.param(f"[[parts]]\nsweep.steps = {list(range(1, 1001))}\n" * 101, "101,000 cells", id="parts add up"),
    ],
)
def test_a_wrong_file_is_refused_with_its_remedy(cli, casino, lines, message):  # noqa: F811
    (casino / "race.toml").write_text(f'problem = "casino.toml"\nagents = ["thompson"]\n{lines}')
    done = cli("run", "race.toml")
    assert (done.status, done.out) == (2, "")
    assert message in done.err


def test_parts_inherit_and_paths_follow_the_file(cli, casino, monkeypatch):  # noqa: F811
    text = """problem = "casino.toml"
        agents = ["natural"]
        steps = 10
        [[parts]]
        published = [{ agent = "natural", value = 3.21, source = "A paper" }]
        [[parts]]
        agents = ["random"]
        runs = 3
    """
    (casino / "race.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    monkeypatch.chdir(casino.parent)
    rows = json.loads(cli("run", casino / "race.toml", "--json").out)
    assert {(row["agent"], row["runs"], row["steps"]) for row in rows} == {("natural", 100, 10), ("random", 3, 10)}
    assert "3.21" in cli("run", casino / "race.toml").out
    assert "3.21" not in cli("run", casino / "race.toml", "--steps", 20).out


def test_a_vast_range_is_refused_without_being_listed():
    with pytest.raises(woulda.WouldaError, match="1,000,000,000,000 cells"):
        woulda.run("greedy-casino", "ucb", sweep={"ucb.c": range(10**12)})


def agent_with(methods, base=object):
    space = {"Base": base, "__name__": "notebook"}
    exec(
        f"class Mine(Base):\n def __init__(self, briefing, rng): pass\n def act(self, o, i): return i\n {methods}",
        space,
    )
    return space["Mine"]


@pytest.mark.parametrize(
    ("method", "meant"),
    [
        *((f"{name}(self, s): pass", "update") for name in ("updte", "Update", "udpate", "updates", "UPDATE")),
        *((f"{name}(self, step): pass", "update") for name in ("learn", "observe", "on_step", "update_counts")),
        ("learn(self, last): self.total = last.reward", "update"),
        ("observe(self, action, reward): pass", "update"),
        *((f"{name}(self, obs, intent): pass", "recommend") for name in ("recomend", "Recommend", "recommendation")),
    ],
)
def test_a_misspelt_method_is_refused_with_the_nearest_name(method, meant):
    refusal = f"Mine.{method.partition('(')[0]}. Did you mean {meant!r}"
    with pytest.raises(WouldaError, match=refusal):
        woulda.run("casino.toml", agent_with(f"def {method}"))
    with pytest.raises(WouldaError, match=refusal):
        woulda.train("casino.toml", agent_with(f"batched = True\n def {method}"), 1)


@pytest.mark.parametrize("base", [Switcher, woulda.Agent])
def test_an_inherited_update_does_not_hide_a_misspelt_one(base):
    with pytest.raises(WouldaError, match="Did you mean 'update'"):
        woulda.run("casino.toml", agent_with("def updte(self, step): pass", base))


@pytest.mark.parametrize(
    "methods",
    [
        "pass",
        "def update(self, step): self.learn(step)\n def learn(self, step): pass",
        "def update(self, step): pass\n def update2(self, step): pass",
        "def learn(self, step): pass\n update = learn",
        "def warm_up(self): self.observe(None)\n def observe(self, step): pass",
        "def fit(self, table): pass\n def observe(self, obs): pass\n def validate(self, step): pass",
        "def step_size(self, step): pass\n def learning_rate(self, step): pass\n def _updte(self, step): pass",
        "def updates(self): pass\n def recommended(self): pass\n def record(self, obs, intent): pass",
    ],
)
def test_helpers_are_not_taken_for_slips(methods):
    assert woulda.run("casino.toml", agent_with(methods), runs=1, steps=10).mean("Mine") == pytest.approx(3)
