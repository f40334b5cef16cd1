"""One experiment, played in every way, must give one summary."""

import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from racing import casino  # noqa: F401

import woulda
from woulda.experiments.runner import workers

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
    monkeypatch.setattr(workers, "_cores", lambda: 2)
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
    def play(setting, runs, progress, original=workers.play):
        if blocks():
            raise KeyboardInterrupt
        return original(setting, runs, progress)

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
