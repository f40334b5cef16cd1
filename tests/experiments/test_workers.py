"""One experiment, played in every way, must give one summary."""

import importlib
import json
import logging
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import pytest
from racing import agent_source, casino, write  # noqa: F401

import woulda
from woulda.experiments.runner import pools, workers

AGENT = """
import time

class Napper:
    def __init__(self, briefing, rng, rate):
        self.rng, self.rate = rng, rate
        time.sleep(0.003)

    def act(self, obs, intent):
        return int(self.rng.random() < self.rate)

    def update(self, step):
        pass
"""
RACE = """
problem = "casino.toml"
agents = ["thompson", { name = "napping:Napper", rate = 0.5 }]
sweep = { "problem.bonus" = [0.1, 0.2, 0.3] }
runs = 150
steps = 10
"""


@pytest.fixture
def race(casino):  # noqa: F811
    (casino / "napping.py").write_text(AGENT)
    (casino / "race.toml").write_text(RACE)


@pytest.fixture
def same_as_one_worker(race, cli):
    assert cli("run", "race.toml", "--out", "one", "--jobs", 1).status == 0

    def check():
        assert Path("out/summary.csv").read_bytes() == Path("one/summary.csv").read_bytes()
        assert woulda.load("out").curves().equals(woulda.load("one").curves())

    return check


def blocks():
    return len(list(Path("out/blocks").glob("*.parquet")))


def wait_for_blocks(count, running):
    deadline = time.monotonic() + 120
    while blocks() < count:
        assert running() and time.monotonic() < deadline
        time.sleep(0.005)


def test_two_workers(same_as_one_worker, cli, monkeypatch):
    assert cli("run", "race.toml", "--out", "out", "--jobs", 2).status == 0
    same_as_one_worker()


def test_the_default_starts_alone_and_calls_workers_only_for_a_long_job(race, cli, monkeypatch):
    calls = []
    monkeypatch.setattr(pools, "cores", lambda: 2)
    in_processes = workers._Job.in_processes
    monkeypatch.setattr(workers._Job, "in_processes", lambda job, jobs: calls.append(in_processes(job, jobs)))
    alone = cli("run", "race.toml", "--json", "--runs", 20)
    assert not calls
    monkeypatch.setattr(workers, "_WORTH_WORKERS", 0)
    assert cli("run", "race.toml", "--json", "--runs", 20).out == alone.out
    assert calls


def test_killed_at_random_moments_and_resumed(same_as_one_worker, cli):
    moments = random.Random(0)
    for _ in range(2):
        command = subprocess.Popen([sys.executable, "-m", "woulda", "run", "race.toml", "--out", "out", "--jobs", "1"])
        wait_for_blocks(blocks() + moments.randint(1, 3), lambda: command.poll() is None)  # noqa: B023
        time.sleep(moments.uniform(0, 0.1))
        command.kill()
        command.wait()
        assert len(woulda.load("out").summary()) and not Path("out/summary.csv").exists()
    assert cli("run", "race.toml", "--out", "out").status == 0
    same_as_one_worker()


def test_ctrl_c_keeps_finished_blocks(race, cli, monkeypatch):
    def play(setting, runs, *others, original=workers.play):
        if blocks():
            raise KeyboardInterrupt
        return original(setting, runs, *others)

    monkeypatch.setattr(workers, "play", play)
    done = cli("run", "race.toml", "--out", "out")
    assert (done.status, blocks()) == (130, 1)
    assert "goes on from there" in done.err


def test_a_scheduler_that_dies_is_a_plain_error(race, cli):
    distributed = pytest.importorskip("distributed")
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "processes": False, "silence_logs": False}
    hasty = sys.modules["dask"].config.set({"distributed.comm.timeouts.connect": "1s"})
    with (
        hasty,
        distributed.LocalCluster(n_workers=0, protocol="tcp", **loopback) as cluster,
        ThreadPoolExecutor() as pool,
    ):
        command = pool.submit(cli, "run", "race.toml", "--cluster", cluster.scheduler_address)
        while not (cluster.scheduler.tasks or command.done()):
            time.sleep(0.01)
        cluster.close()
        done = command.result(timeout=120)
    assert done.status == 2 and "scheduler is gone" in done.err and "Traceback" not in done.err


def test_a_dask_cluster_that_loses_a_worker(same_as_one_worker, cli, tmp_path_factory):
    """The workers start in another folder, so they see neither the model file nor the agent's."""
    distributed = pytest.importorskip("distributed")
    loopback = {"host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=0, protocol="tcp", **loopback) as cluster, ThreadPoolExecutor() as pool:
        address = cluster.scheduler_address
        start = [sys.executable, "-m", "dask", "worker", address, "--host", "127.0.0.1", "--nthreads", "1"]
        far = tmp_path_factory.mktemp("far")
        team = [subprocess.Popen([*start, "--no-nanny", "--no-dashboard"], cwd=far) for _ in range(2)]
        try:
            cluster.wait_for_workers(2, timeout=120)
            command = pool.submit(cli, "run", "race.toml", "--out", "out", "--cluster", address)
            wait_for_blocks(3, lambda: not command.done())
            team[0].kill()
            assert not Path("out/summary.csv").exists()
            assert command.result(timeout=120).status == 0
        finally:
            for worker in team:
                worker.kill()
                worker.wait()
    same_as_one_worker()


def test_a_block_that_the_cluster_gives_up_on_is_a_failure_and_no_hang(write):  # noqa: F811
    distributed = pytest.importorskip("distributed")
    write("mine.py", agent_source("os._exit(1)", "import os"))
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    impatient = sys.modules["dask"].config.set({"distributed.scheduler.allowed-failures": 0})
    with (
        impatient,
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **loopback) as cluster,
        pytest.raises(woulda.WouldaError, match=r"could not play it.*KilledWorker"),
    ):
        woulda.run("casino.toml", "mine:Mine", runs=1, steps=1, cluster=cluster)


def switches(agent, problem="casino.toml", **where):
    """The share of its steps on which an agent leaves its intent, since each of the others loses 0.3."""
    results = woulda.run(problem, {"name": agent, "label": "mine"}, runs=4, steps=10, **{"jobs": 2} | where)
    return round(1 - results.mean("mine", "counterfactual_regret") / 3, 9)


def test_workers_play_the_code_as_this_process_holds_it(write, monkeypatch):  # noqa: F811
    """One test, so that the same workers meet every edit."""
    write("mine.py", agent_source("SWITCH", "SWITCH = 0"))
    mine = importlib.import_module("mine")
    assert switches(mine.Mine) == 0
    mine.SWITCH = 1
    assert switches(mine.Mine) == 1
    mine.SWITCH = 0
    assert switches(mine.Mine) == 0
    Path("mine.py").write_text(agent_source("1"))
    assert switches(mine.Mine) == 0, "edited, but not reloaded"
    assert switches(importlib.reload(mine).Mine) == 1

    write("kit/__init__.py", "from kit import knobs")
    write("kit/knobs.py", "import functools, kit\nLEVEL = 0\n@functools.cache\ndef level(): return LEVEL")
    lazily = "def choose(self):\n    from kit import knobs\n    {}"
    for statement, expected in {
        "return knobs.level()": 1,
        "return getattr(knobs, 'level'.upper())": 1,
        "knobs.LEVEL = 0; return knobs.level()": 0,
    }.items():
        write("kit/agent.py", agent_source("self.choose()", body=lazily.format(statement)))
        importlib.import_module("kit.knobs").LEVEL = 1
        assert switches("kit.agent:Mine") == expected, statement

    reading = "import functools, pathlib\n@functools.cache\ndef read(): return pathlib.Path('switch.txt').read_text()"
    write("mine.py", agent_source("read()", reading))
    for value in (0, 1):
        write("switch.txt", str(value))
        assert switches("mine:Mine") == value

    write("mine.py", agent_source("SWITCH * bool(LOCK)", "import threading\nLOCK, SWITCH = threading.Lock(), 1"))
    assert switches("mine:Mine") == 1
    sys.modules["mine"].SWITCH = 0
    with pytest.raises(woulda.WouldaError, match=r"other code or values.*one job"):
        switches("mine:Mine")

    write("mine.py", agent_source("os.environ.get('SWITCH', 0)", "import os"))
    assert switches("mine:Mine") == 0
    monkeypatch.setenv("SWITCH", "1")
    with joblib.parallel_config(backend="multiprocessing"):
        assert switches("mine:Mine") == 1


def test_a_package_beside_the_file_is_found_from_inside_a_method(write, cli):  # noqa: F811
    write("study/race.toml", 'problem = "../casino.toml"\nagents = ["team.agent:Mine"]\nruns = 2\nsteps = 5')
    write("study/far_rule.py", "SWITCH = 1")
    write("study/team/agent.py", agent_source("importlib.import_module('far_rule').SWITCH", "import importlib"))
    try:
        rows = json.loads(cli("run", "study/race.toml", "--json", "--jobs", 1).out)
        assert [row["mean"] for row in rows if row["metric"] == "counterfactual_regret"] == [0]
    finally:
        for name in ("team", "team.agent", "far_rule"):
            sys.modules.pop(name, None)


def test_threads_leave_stdout_and_a_notebook_s_class_as_they_were(race):
    notebook, stdout = {"__name__": "notebook", "SWITCH": 0}, sys.stdout
    exec(agent_source("time.sleep(0.001) or SWITCH", "import time"), notebook)
    with joblib.parallel_config(backend="threading"):
        assert switches(notebook["Mine"], jobs=4) == 0
    assert sys.stdout is stdout
    notebook["SWITCH"] = 1
    assert switches(notebook["Mine"], jobs=1) == 1


def test_a_dask_client_with_threads_gives_a_deep_agent_s_own_results_and_stays_open():
    distributed = pytest.importorskip("distributed")
    pytest.importorskip("stable_baselines3")

    def scores(**where):
        agent = {"name": "a2c", "learning_rate": 0.05, "policy_kwargs": {"net_arch": [4]}}
        return woulda.run("greedy-casino", agent, runs=3, steps=200, **where).per_run()

    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "processes": False}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=3, **loopback) as cluster:
        with cluster.get_client() as client:
            assert scores(cluster=client).equals(scores())
            assert client.status == "running"
        with pytest.raises(woulda.WouldaError, match="closed"):
            scores(cluster=client)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_workers_end_with_a_script_that_is_killed(write):  # noqa: F811
    """No handler hears SIGKILL, so what holds for it holds for SIGTERM."""
    write("mine.py", agent_source("open(f'{os.getpid()}.busy', 'w').close() or time.sleep(600)", "import os, time"))
    code = "import woulda; woulda.run('casino.toml', 'mine:Mine', runs=2, jobs=2)"
    script = subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL)

    def alive(process):
        try:
            return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    children, deadline = [], time.monotonic() + 120
    try:
        while not any(Path().glob("*.busy")):
            assert script.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        lists = Path(f"/proc/{script.pid}/task").glob("*/children")
        children = [int(child) for file in lists for child in file.read_text().split()]
        children += [int(file.stem) for file in Path().glob("*.busy")]
        script.kill()
        while any(map(alive, children)):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    finally:
        script.kill()
        script.wait()
        for child in filter(alive, children):
            os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize(
    ("choice", "head", "setting"),
    [
        ("R[0]", "import collections\nR = collections.defaultdict(int)", "mine.R.default_factory = lambda: 1"),
        ("importlib.import_module('knobs').X", "import importlib", "knobs.X = 1"),
        ("R.x", "import functools\nclass K:\n x = functools.cached_property(lambda self: 0)\nR = K()", "mine.R.x = 1"),
        ("K.__subclasses__()[0].x", "class K: pass\nclass Plugin(K): x = 0", "mine.Plugin.x = 1"),
    ],
)
def test_workers_see_a_setting_that_the_code_reaches_by_a_detour(write, monkeypatch, choice, head, setting):  # noqa: F811
    write("knobs.py", "X = 0")
    write("mine.py", agent_source(choice, head))
    monkeypatch.syspath_prepend(Path.cwd())
    modules = {name: importlib.import_module(name) for name in ("mine", "knobs")}
    exec(setting, modules)
    results = woulda.run("casino.toml", modules["mine"].Mine, runs=4, steps=5, jobs=2)
    assert results.mean("Mine", "counterfactual_regret") == 0
