"""The file in a report gives its summary again, or the report says what is missing."""

import base64
import dataclasses
import functools
import html
import importlib
import json
import math
import re
import shutil
import tempfile
import tomllib
from fractions import Fraction
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from racing import MODEL, Broken, Switcher, agent_source, casino, write  # noqa: F401

import woulda
from woulda import SCM, Problem
from woulda._base.printing import to_json
from woulda.agents.registry import built_in
from woulda.experiments import suite

pytestmark = pytest.mark.usefixtures("casino")
SMALL = {"runs": 3, "steps": 12}
HERE = Path(__file__).parent


def read(results):
    """The page, the files that it offers, and its sentences on what is missing."""
    results.report("page.html")
    page = Path("page.html").read_text(encoding="utf-8")
    offered = re.findall(r'download="(.*?)" href="data:.*?,(.*?)">.*?<pre>(.*?)</pre>', page, re.DOTALL)
    assert all(base64.b64decode(link).decode() == html.unescape(shown) for _, link, shown in offered)
    notice = re.search('id="missing">(.*?)</div>', page, re.DOTALL)
    files = {name: html.unescape(text) for name, _, text in offered}
    return page, files, html.unescape(notice[1]) if notice else ""


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("woulda.experiments.results.report._FIGURES_IN_A_PAGE", 0)
    monkeypatch.setattr("woulda.experiments.results.report._NODES_IN_A_DRAWING", 0)


@pytest.fixture
def again(cli, monkeypatch):
    """Check a report's file in an empty folder, which gets only the `supplied` files that the report asks for."""

    def again(results, asks=(), supplied=None):
        _, files, missing = read(results)
        assert all(words in missing for words in asks) and bool(missing) == bool(asks), missing
        folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
        for name, text in (files | (supplied or {})).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        with monkeypatch.context() as elsewhere:
            elsewhere.chdir(folder)
            done = cli("run", "experiment.toml", "--json")
        assert done.status == 0, done.err + files["experiment.toml"]
        assert done.out.splitlines()[-1] == to_json(results.summary()), files["experiment.toml"]
        return tomllib.loads(files["experiment.toml"])

    return again


def coin(name="model"):
    scm = SCM(name=name, constants={"p": 0.3}, equations={"X": "bernoulli(0.5)", "Y": "bernoulli(0.2 + p * X)"})
    return Problem(scm, action="X", reward="Y == 1")


EASIER = {"problem": {"bonus": 0.5}, "steps": 5}
OTHER = {"problem": {"bonus": 0.1}, "differs": ["Y"], "experimental": 20}
BLIND = {"name": "casino.toml", "intent": False, "label": "blind"}
READER = {"name": "thompson", "logs": True}
WAYS = {
    "names": lambda: {"problem": ["greedy-casino", "no-confounding"], "agents": ["thompson", "random"], "seed": 4},
    "tables": lambda: {"problem": [{"name": "casino.toml", "bonus": b} for b in (0.1, 0.2)], "delay": 2, "batch": 3},
    "a label": lambda: {"problem": {"name": "casino.toml", "bonus": np.float64(0.2), "label": '难 "one"'}},
    "a loaded problem": lambda: {"problem": Problem.load("parallel", n=6, m=3)},
    "which is swept": lambda: {"problem": Problem.load("parallel", n=6), "sweep": {"problem.m": range(2, 4)}},
    "or changed": lambda: {"problem": {"name": Problem.load("parallel", n=6), "m": 3}},
    "with other roles": lambda: {"problem": Problem.load("greedy-casino", objective="simple")},
    "a loaded file": lambda: {"problem": Problem.load("casino.toml", bonus=0.6)},
    "a path": lambda: {"problem": Path("casino.toml").resolve(), "sweep": {"problem.bonus": np.array([0.1, 0.5])}},
    "an SCM": lambda: {"problem": coin(), "sweep": {"problem.p": [0.1, 0.7]}},
    "an SCM with a name from the catalogue": lambda: {"problem": coin("greedy-casino")},
    "a Gymnasium id": lambda: {
        "problem": ["FrozenLake-v1", {"gym": "FrozenLake-v1", "desc": None}],
        "agents": "random",
    },
    "None": lambda: {"agents": [{"name": "thompson", "intent": None}, "thompson"]},
    "swept None": lambda: {"sweep": {"thompson.intent": [None, False]}},
    "logs": lambda: {"agents": READER, "logs": {"observational": 9}, "sweep": {"logs.experimental": [0, 9]}},
    "other domains": lambda: {"agents": READER, "logs": {"sources": [OTHER]}},
    "the true model": lambda: {"agents": "model-planning", "model": True},
    "another model": lambda: {"agents": "model-planning", "model": Problem.load("casino.toml", bonus=-0.1)},
    "a curriculum": lambda: {"curriculum": [EASIER, {"problem": Problem.load("casino.toml", bonus=0), "steps": 4}]},
    "sweeps": lambda: {
        "agents": ["ucb", "random"],
        "sweep": {"ucb.c": [0.1, 1], "ucb.intent": [True, False], "steps": [5, 9], "problem": {"bonus": [0.1, 0.2]}},
    },
    "from no steps": lambda: {"agents": READER, "logs": {"experimental": 9}, "sweep": {"steps": [0, 5]}},
    "tuning": lambda: {"agents": ["ucb", "random"], "tune": {"budget": 4, "ucb.c": (0.01, 3)}, "metric": "reward"},
    "a gap": lambda: {"problem": ["casino.toml", BLIND], "agents": ["random", "natural"]},
    "fresh instances": lambda: {"problem": {"name": "random-bandit", "seed": "fresh"}, "runs": 2},
    "of a loaded problem": lambda: {"problem": {"name": Problem.load("random-bandit"), "seed": "fresh"}, "runs": 2},
    "evaluations": lambda: {"evaluate_every": 4},
    "a failure": lambda: {"agents": [Broken, "thompson"]},
}


@pytest.mark.parametrize("way", WAYS)
def test_the_file_gives_the_same_summary(way, again):
    results = woulda.run(**{"problem": "casino.toml", "agents": "thompson", **SMALL, **WAYS[way]()}, out="out")
    table = again(results)
    assert ("parts" in table) == (way == "a gap")
    assert tomllib.loads(read(woulda.load("out"))[1]["experiment.toml"]) == table


def test_a_problem_from_python_keeps_its_noise_and_is_named_with_its_parameters(again):
    results = woulda.run(Problem.load("parallel", n=6, m=3), "random", **SMALL)
    (problem,) = again(results)["problems"]
    assert problem == {"name": "parallel", "n": 6, "m": 3, "label": "parallel", "seeded_as": {"label": "parallel"}}
    with pytest.raises(woulda.WouldaError, match="seeded_as of 'parallel' must be a table"):
        woulda.run(problem | {"seeded_as": 3}, "random")


def test_parts_and_overrides(cli, again):
    Path("two.toml").write_text(
        'agents = ["thompson"]\nsteps = 7\n[[parts]]\nproblem = "casino.toml"\nsweep = { delay = [0, 1] }\n'
        '[[parts]]\nproblem = "greedy-casino"\nagents = ["ucb"]\nsteps = 9'
    )
    cli(
        "run",
        "two.toml",
        "--out",
        "out",
        "--runs",
        2,
        "--seed",
        3,
        "--delay",
        2,
        "--evaluate-every",
        3,
        "--curriculum",
        "casino.toml=3",
    )
    assert len(again(woulda.load("out"))["parts"]) == 2


def test_a_class_from_a_module_with_options_of_inf_and_none(write, again):  # noqa: F811
    source = agent_source("self.rng.random() < min(self.rate, 0.5) * (self.cap is None)")
    source = source.replace("rng):\n", "rng, rate=0, cap=1):\n        self.rate, self.cap = rate, cap\n")
    write("mine.py", source)
    agent = {"name": "mine:Mine", "cap": None, "label": "mine"}
    for _ in range(2):
        woulda.run(
            "casino.toml",
            [agent, {"name": "mine:Mine", "rate": math.inf}],
            **SMALL,
            out="out",
            sweep={"mine.rate": [0.1, math.inf]},
        )
    assert woulda.load("out").table()["agent"].to_list() == ["mine (rate=0.1)", "mine (rate=inf)", "Mine (rate=inf)"]
    write("mine.py", source)
    again(woulda.load("out"), ["Put the module mine beside"], {"mine.py": source})


def test_a_class_from_a_script(write, again):  # noqa: F811
    source, script = agent_source("self.rng.random() < 0.5"), {"__name__": "__main__"}
    exec(source, script)
    results = woulda.run("casino.toml", script["Mine"], **SMALL)
    write("my_code.py", "")
    again(results, ["Mine was defined in a script", "my_code.py"], {"my_code.py": source})


FUNCTIONS = """
def draw(rng, most=1000):
    return {"name": "random-bandit", "seed": int(rng.integers(most))}

def wins(step):
    return step.reward > 0
"""


@pytest.mark.parametrize("module", ["functions", "__main__"])
def test_functions_of_a_generator_and_of_a_step(module, write, again):  # noqa: F811
    write("functions.py", FUNCTIONS)
    write("my_code.py", "")
    code = vars(importlib.import_module(module)) if module == "functions" else {"__name__": module}
    exec(FUNCTIONS, code)
    problems = [code["draw"], {"instances": "functions:draw", "most": 9, "label": "other"}]
    results = woulda.run(problems, "thompson", **SMALL, metrics={"wins": code["wins"]})
    asks = ["Put the module functions", "wins was defined in a script" if module == "__main__" else "The code of wins"]
    again(results, asks, {"functions.py": FUNCTIONS, "my_code.py": FUNCTIONS})
    page = read(results)[0]
    assert "is a Bayesian regret" in page and "three optima" not in page and ">wins<" in page


def test_log_files(again):
    Path("data").mkdir()
    texts = {f"data/{name}.csv": "X,Y\n" + rows * 9 for name, rows in {"a": "0,1\n1,0\n", "b": "0,0\n1,1\n"}.items()}
    for name, text in texts.items():
        Path(name).write_text(text)
    sweep = {"logs.experimental": [Path(name).resolve() for name in texts]}
    again(woulda.run("casino.toml", READER, **SMALL, sweep=sweep), ["data/a.csv is not included", "b.csv"], texts)
    again(woulda.run("casino.toml", READER, **SMALL, logs={"experimental": "data/a.csv"}), ["data/a.csv"], texts)


def python_equation():
    return Problem(SCM(equations={"X": "bernoulli(0.5)", "Y": lambda X: X}), action="X", reward="Y")


@pytest.mark.parametrize(
    ("keys", "sentence"),
    [
        (lambda: {"problem": python_equation()}, "lacks the problem 'model', which was a model with Python equations"),
        (lambda: {"problem": {"gym": lambda: gymnasium.make("FrozenLake-v1")}}, "which was made by Python code"),
        (lambda: {"problem": lambda rng: "greedy-casino"}, "lacks the function that draws instances"),
        (lambda: {"metrics": {"paid": lambda step: step.reward}}, "lacks the metric 'paid', which was a lambda"),
        (lambda: {"logs": {"experimental": {"X": [0, 1], "Y": [1, 0]}}}, "The logs were a dict in Python"),
        (lambda: {"logs": {"data": woulda.collect("casino.toml", episodes=5)}}, "The logs were a Log"),
        (lambda: {"agents": {"name": Switcher, "rate": Fraction(1, 2)}}, "a Python Fraction"),
    ],
)
def test_what_only_python_can_give_is_named_and_never_passed_over(keys, sentence, cli):
    _, files, missing = read(woulda.run(**{"problem": "casino.toml", "agents": "random", **SMALL, **keys()}))
    assert sentence in missing and sentence in files["experiment.toml"]
    for name, text in files.items():
        Path(name).write_text(text)
    done = cli("run", "experiment.toml")
    assert done.status and ("MISSING.csv" if "logs" in sentence else "lacks a value") in done.err


def test_an_environment_that_a_script_registered_is_named(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Pond-v0", gymnasium.spec("FrozenLake-v1").entry_point)
    monkeypatch.setitem(gymnasium.registry, "Pond-v0", spec)
    assert "The environment Pond-v0 is not included" in read(woulda.run("Pond-v0", "random", **SMALL))[2]


def test_a_replaced_agent_leaves_one_current_file(again):
    woulda.run("casino.toml", ["thompson", {"name": "ucb", "c": 0.1, "label": "u"}], **SMALL, out="out")
    woulda.run("casino.toml", {"name": "ucb", "c": 5, "label": "u"}, **SMALL, out="out", replace=True)
    assert again(woulda.load("out"))["agents"] == ["thompson", {"name": "ucb", "c": 5, "label": "u"}]


def test_an_agent_that_another_brings_plays_once(again, monkeypatch):
    monkeypatch.setitem(built_in(), "ucb", dataclasses.replace(built_in()["ucb"], beside={"name": "random"}))
    woulda.run("casino.toml", "ucb", **SMALL, out="out")
    woulda.run("casino.toml", "random", runs=4, steps=12, out="out")
    assert [part["agents"] for part in again(woulda.load("out"))["parts"]] == [["ucb"], ["random"]]


def some(*values):
    return st.lists(st.sampled_from(values), min_size=1, max_size=2, unique_by=str)


COMMANDS = st.fixed_dictionaries(
    {
        "problem": st.sampled_from(["casino.toml", [{"name": "casino.toml", "bonus": b} for b in (0.1, 0.2)]]),
        "agents": some("random", "thompson", {"name": "thompson", "intent": True, "label": "thompson 2"}).map(
            lambda agents: [*agents, "ucb"]
        ),
        "runs": st.integers(1, 3),
        "seed": st.sampled_from([0, 0, 0, 1]),
        "sweep": st.fixed_dictionaries({}, optional={"ucb.c": some(0.1, 1, 2), "delay": some(0, 1, 2)}),
    }
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=6)
@given(st.lists(COMMANDS, min_size=2, max_size=3))
def test_any_history_of_a_folder_comes_to_one_file(again, commands):
    shutil.rmtree("out", ignore_errors=True)
    for keys in commands:
        woulda.run(**keys, steps=6, out="out", replace=True)
    again(woulda.load("out"))


def test_the_report_of_a_bench_has_its_scores(cli, again, monkeypatch):
    problems = [{"name": "greedy-casino"}, {"name": "parallel", "n": 6, "objective": "cumulative"}]
    parts = [
        {"description": name, "problems": [one], "agents": ["natural"]}
        for name, one in zip("ab", problems, strict=True)
    ]
    table = {"description": "The suite", "agents": ["random"], "steps": 20, "parts": parts}
    monkeypatch.setattr(suite, "read_toml", lambda path: json.loads(json.dumps(table)))
    cli("bench", "ucb", "--runs", 3, "--out", "out")
    scores = json.loads(cli("bench", "thompson", "--runs", 3, "--out", "out", "--json").out)
    page = read(woulda.load("out"))[0].partition("<h2>Ranking")[0]
    assert "<h2>Capabilities" in page and ">ucb<" in page
    assert all(f">{row['score']:z.2f} ± {row['stderr']:.2f}<" in page for row in scores if row["score"] is not None)
    again(woulda.load("out"))


@pytest.mark.parametrize("old", ["format-1", "format-2"])
def test_an_old_folder_says_what_its_file_may_lack(old):
    _, files, missing = read(woulda.load(HERE / old))
    assert tomllib.loads(files["experiment.toml"])["problem"] == "greedy-casino" and "An earlier version" in missing


def test_an_old_folder_that_grew_names_what_its_file_leaves_out():
    woulda.run("casino.toml", "thompson", **SMALL, out="out")
    manifest = json.loads(Path("out/manifest.json").read_text()) | {"format": 1}
    del manifest["checksum"], manifest["declared"]
    Path("out/manifest.json").write_text(json.dumps(manifest))
    woulda.run("casino.toml", "random", **SMALL, out="out")
    assert "how to repeat 'thompson on casino'" in read(woulda.load("out"))[2]


def test_tables_that_are_changed_after_the_run_do_not_change_its_file(again):
    payout, sizes, logs = np.full((2, 2, 2), 0.3), [0, 1], {"observational": 5}
    problem, agent = {"name": "greedy-casino", "payout": payout}, {"name": "ucb", "c": 0.1, "logs": True}
    results = woulda.run(problem, agent, logs=logs, sweep={"delay": sizes}, **SMALL)
    payout[0], sizes[0], logs["observational"], agent["c"], problem["intent"] = 0.9, 2, 50, 5, False
    again(results)


def test_a_partial_function_of_instances_is_written_with_its_keywords(again, write, monkeypatch):  # noqa: F811
    source = "def draw(rng, n):\n    return {'name': 'parallel', 'n': n, 'm': int(rng.integers(2, n))}\n"
    write("families.py", source)
    monkeypatch.syspath_prepend(Path.cwd())
    results = woulda.run(functools.partial(importlib.import_module("families").draw, n=5), "ucb", **SMALL)
    assert again(results, ["Put the module families"], {"families.py": source})["problems"][0]["n"] == 5
