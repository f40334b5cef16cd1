"""A folder's results belong to the code as it is now. The oracle is the same experiment, played with no folder."""

from pathlib import Path

import gymnasium
import pytest
from racing import agent_source, casino, write  # noqa: F401

import woulda
from woulda import WouldaError

# ruff: noqa: F811  (fixtures)

READ = "import pathlib\ndef read(): return int(pathlib.Path('value.txt').read_text())"
LATE = "self.steps > 10**9 and "  # so that only a hash can see the edit
CODE = {
    "cached property": ("self.x", "import functools", "@functools.cached_property\ndef x(self): return VALUE"),
    "setter": ("0", "", "x = property(None, lambda self, x: VALUE)"),
    "dataclass": (
        "R.f()",
        "import dataclasses\n@dataclasses.dataclass\nclass K:\n def f(s): return VALUE\nR = K()",
        "",
    ),
    "named tuple": ("R.f()", "import typing\nclass K(typing.NamedTuple):\n def f(s): return VALUE\nR = K()", ""),
    "kind of dict": ("R[0]", "class K(dict):\n def __missing__(s, key): return VALUE\nR = K()", ""),
    "default of a dict": ("R[0]", "import collections\nR = collections.defaultdict(lambda: VALUE)", ""),
    "enum": ("R.f()", "import enum\nclass K(enum.IntEnum):\n A = 1\n def f(s): return VALUE\nR = K.A", ""),
    "function's attribute": ("f.x", "def f(): pass\nf.x = VALUE", ""),
    "computed global": ("globals()['x'.upper()]", "X = VALUE", ""),
    "submodule": ("kit.rule.f()", "import kit.rule", ""),
    "import in a method": ("0", "", "def g(self):\n from kit.rule import f\n return f()"),
    "module in an attribute": ("self.g().f()", "from kit import rule", "def g(self): return rule"),
}


def race(agents="mine:Mine", problem="casino.toml", **changes):
    return woulda.run(problem, agents, **{"runs": 3, "steps": 30, "out": "out"} | changes)


def files():
    return {path: path.read_bytes() for path in Path("out").rglob("[!.]*.*")}


def assert_edit_is_seen(edit, cause, **arguments):
    edit(0)
    old = race(**arguments).per_run()
    before = files()
    edit(0)
    assert race(**arguments, replace=True).notes.unverified == []
    assert files().keys() == before.keys()
    before = files()
    edit(1)
    with pytest.raises(WouldaError, match=cause):
        race(**arguments)
    assert before.items() <= files().items()
    Path("out/plot.png").touch()
    new = race(**arguments, replace=True).per_run()
    assert not Path("out/plot.png").exists()
    assert new.equals(race(**arguments, out=None).per_run())
    assert new.equals(woulda.load("out").per_run())
    return old, new


@pytest.mark.parametrize("case", CODE)
def test_the_hash_sees_an_edit_that_no_run_shows(write, case):
    choice, head, body = CODE[case]

    def edit(value):
        write("kit/rule.py", f"def f(): return {value}")
        write("mine.py", agent_source(LATE + choice, head, body).replace("VALUE", str(value)))

    assert_edit_is_seen(edit, "code or options changed")


def test_what_an_agent_does_not_use_may_change(write):
    for value in (0, 1):
        write("kit/rule.py", f"def f(): return 1\ndef unused(): return {value}")
        write("mine.py", agent_source("rule.f()", f"from kit import rule\nsteps = {value}  # {value}"))
        assert race().mean("Mine") == 0


def test_objects_that_all_refer_to_each_other_are_hashed_in_time(write):
    head = "class Node: pass\nNODES = [Node() for _ in range(60)]\nfor node in NODES: node.near = list(NODES)"
    write("mine.py", agent_source("len(NODES) > 0", head))
    assert race().mean("Mine") == 0


def test_the_policy_file_of_a_built_in_agent_counts(write):
    old, new = assert_edit_is_seen(
        lambda value: write("rule.txt", f"always:{value}"), "changed", agents={"name": "fixed", "policy": "rule.txt"}
    )
    assert not old.equals(new)


@pytest.mark.parametrize(
    ("choice", "body", "arguments"),
    [
        pytest.param("read()", "", {}, id="at once"),
        pytest.param("self.steps == 3000 and read()", "", {"steps": 3000}, id="at the last step"),
        pytest.param("0", "def recommend(self, obs, intent): return intent ^ read()", {}, id="in a recommendation"),
        pytest.param("self.steps < 50 and read()", "", {"steps": 10_001, "runs": 1}, id="early in a long run"),
    ],
)
def test_a_data_file_is_seen_by_playing_again(write, choice, body, arguments):
    write("mine.py", agent_source(choice, READ, body))
    old, new = assert_edit_is_seen(lambda value: write("value.txt", str(value)), "plays otherwise", **arguments)
    assert not old.equals(new)


def test_so_is_one_that_changes_which_option_is_best(write):
    body = "def __init__(self, briefing, rng, side=0): self.steps, self.side = 0, side"
    write("mine.py", agent_source("self.side and read()", READ, body))
    tune = {"budget": 2, "Mine.side": [0, 1]}
    assert_edit_is_seen(lambda value: write("value.txt", str(value)), "plays otherwise", tune=tune)
    assert woulda.load("out").notes.tuning[0].chosen == {"side": 1}


class Paying(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(action == int(Path("value.txt").read_text())), True, False, {}


def test_so_is_one_behind_an_environment(write, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Paying-v0", gymnasium.envs.registration.EnvSpec("Paying-v0", Paying))
    assert_edit_is_seen(lambda value: write("value.txt", str(value)), "otherwise", agents="random", problem="Paying-v0")


def test_rivals_on_a_changed_equation_go_with_it(write):
    def problem(value):
        write("value.txt", str(value))
        equations = {"X": "bernoulli(0.5)", "Y": lambda X: int(Path("value.txt").read_text()) == X}
        return woulda.Problem(woulda.SCM(equations=equations), action="X", reward="Y")

    race(["random", "thompson"], problem(0))
    race("random", problem(1), replace=True)
    assert woulda.load("out").per_run().equals(race("random", problem(1), out=None).per_run())


@pytest.mark.parametrize(("runs", "steps", "replayed"), [(100, 10, 50), (2, 10, 10), (2, 10_500, 10_000)])
def test_reuse_plays_only_a_stretch_and_loading_plays_nothing(write, capfd, runs, steps, replayed):
    write("mine.py", agent_source("os.write(1, b'~')", "import os"))
    race(runs=runs, steps=steps)
    assert capfd.readouterr().out.count("~") == runs * steps + replayed
    race(runs=runs, steps=steps)
    assert capfd.readouterr().out.count("~") == replayed
    write("mine.py", "print('~')")
    woulda.load("out").export("table.md")
    assert "~" not in capfd.readouterr().out


def test_runs_that_cannot_be_repeated_are_kept_until_they_are_replaced(write, caplog):
    write("mine.py", agent_source("os.urandom(1)[0] % 2", "import os"))
    first = race(steps=100).curves()
    again = race(steps=100)
    assert again.curves().equals(first) and "cannot be verified" in caplog.text
    assert [mishap.agent for mishap in woulda.load("out").notes.unverified] == ["Mine"]
    replaced = race(steps=100, replace=True)
    assert not replaced.curves().equals(first) and not replaced.notes.unverified
    assert woulda.load("out").curves().equals(replaced.curves())


def test_runs_whose_stretch_is_damaged_are_kept_and_not_vouched_for(write):
    write("mine.py", agent_source("1"))
    race()
    (file,) = Path("out/stretches").iterdir()
    file.write_text(file.read_text().replace('"steps": 30', '"steps": 31'))
    for _ in range(2):
        assert "no stretch" in race().notes.unverified[0].reason


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("failing", ["0,1,2,3,4", "4"], ids=["every run", "a new run"])
def test_an_agent_that_fails_as_its_cell_grows_keeps_its_finished_runs(write, cli, monkeypatch, failing, replace):
    source = """
        import os
        class Mine:
            batched = True
            def __init__(self, briefing, rng): self.runs = {str(run) for run in rng.runs}
            def act(self, obs, intent, t):
                assert self.runs.isdisjoint(os.environ.get("FAILING", "").split(",")), "out of luck"
                return intent
            def update(self, step): pass
    """
    write("mine.py", source)
    write("race.toml", 'problem = "casino.toml"\nagents = ["mine:Mine", "random"]\nsteps = 30')
    command = ["run", "race.toml", "--out", "out", "--jobs", 1, *(["--replace"] if replace else []), "--runs"]
    assert cli(*command, 3).status == 0
    finished = woulda.load("out").per_run().filter(agent="Mine")
    monkeypatch.setenv("FAILING", failing)
    for _ in range(2):
        done = cli(*command, 5)
        assert done.status == 1 and "out of luck" in done.err and "keeps the 3 earlier runs" in done.err
        held = woulda.load("out")
        assert held.per_run().filter(agent="Mine").equals(finished)
        assert dict(held.summary().select("agent", "runs").rows()) == {"Mine": 3, "random": 5}
        assert [mishap.agent for mishap in held.notes.failures] == ["Mine"]
        assert ",Mine," in Path("out/summary.csv").read_text()
    monkeypatch.delenv("FAILING")
    assert cli(*command, 5).status == 0
    assert woulda.load("out").per_run().equals(race(["mine:Mine", "random"], runs=5, out=None).per_run())


def test_a_replaced_agent_takes_its_stale_relatives_along(write):
    write("value.txt", "0")
    write("mine.py", agent_source("read()", READ) + "class Heir(Mine): pass\n")
    race(["mine:Mine", "mine:Heir", "ucb"])
    write("value.txt", "1")
    race(replace=True)
    assert set(woulda.load("out").summary()["agent"]) == {"Mine", "ucb"}
