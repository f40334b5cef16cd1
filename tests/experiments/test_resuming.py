import logging
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from stateful import CASES, Averages, TorchAgent, logs_for, problem_named

import woulda
from woulda import WouldaError
from woulda.experiments.play import play, resuming
from woulda.experiments.play.match import Match
from woulda.experiments.play.resuming import CheckpointFile, Checkpointing, Keeper
from woulda.experiments.runner.experiment import Experiment
from woulda.experiments.runner.grid import spread

KEY = "0" * 20
ANY_LENGTH = {"q-learning", "thompson", "causal-thompson", "epsilon-greedy", "ucb", "kl-ucb", "ucbvi", "a2c", "ppo"}
ANY_LENGTH |= {"posterior-sampling", "counterfactual-regret", "linucb", "linear-thompson", "maskable-ppo", "fast-ppo"}
ANY_LENGTH |= {"linsem-thompson", "linsem-ucb"}


class Stop(BaseException):
    """Stands for a kill."""


def setting_of(problem, agent, steps, **keys):
    table = {"problems": [problem], "agents": [agent], "steps": steps, **keys}
    return spread(replace(Experiment.parse(table, place="test"), is_race=False)).cells[0].live_setting


def checkpointing(folder, steps):
    found = tuple(map(CheckpointFile.at, folder.glob("0*")))
    return Checkpointing(folder, KEY, steps, "", "It", found, seconds=1e9)


@contextmanager
def stopping(at):
    """Write a checkpoint at the first rest once so many steps have been played in all, and stop there."""
    rest = Keeper.rest

    def stop(keeper, snapshot, is_last):
        if sum(each.clock for each in snapshot.__self__._stints) >= at:
            keeper._due = 0
            rest(keeper, snapshot, is_last)
            raise Stop

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stop):
        patch.setattr(Keeper, "rest", stop)
        patch.setattr("woulda.experiments.play.match._FIRST_CALL", 0)
        patch.setattr("woulda.experiments.play.match._SECONDS_PER_CALL", 0)
        yield


def resumed(setting, folder, at, runs=range(3, 5), then=None):
    with stopping(at):
        play(setting, runs, None, checkpointing(folder, setting.steps))
    then = then or setting
    return play(then, runs, None, checkpointing(folder, then.steps))


def assert_same(one, other):
    for field in ("finals", "curves", "errors"):
        np.testing.assert_equal(getattr(one, field), getattr(other, field))
    assert (one.absent, one.concluded) == (other.absent, other.concluded)
    if one.by_episode or other.by_episode:
        assert_same(one.by_episode, other.by_episode)


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO, "woulda")
    return lambda words: any(words in message for message in caplog.messages)


@pytest.mark.parametrize("case", CASES)
def test_every_agent_goes_on_as_if_it_had_never_been_stopped_or_evaluated(case, tmp_path, said):
    """It is stopped in a run of 70 steps. Unless it plans by those, it goes on to 90."""
    problem, agent = CASES[case]
    setting = setting_of(problem_named(problem), agent, 70, logs=logs_for(agent), evaluate_every=35)
    runs = range(3, 3 + min(setting.agent.batch, 2))
    with stopping(43):
        play(setting, runs, None, checkpointing(tmp_path, 70))
    (file,) = tmp_path.iterdir()
    plans = resuming.read_archive(file)["plans_by_steps"]
    assert not (plans and agent["name"] in ANY_LENGTH)
    if not plans:
        setting = replace(setting, steps=90)
    went_on = play(setting, runs, None, checkpointing(tmp_path, setting.steps))
    assert said("going on from step") and not said("starting over")
    whole = play(replace(setting, evaluate_every=None), runs)
    np.testing.assert_equal(went_on.finals, whole.finals)
    shared = np.isin(went_on.checkpoints, whole.checkpoints)
    np.testing.assert_equal({name: went_on.curves[name][:, shared] for name in whole.curves}, whole.curves)
    assert went_on.concluded == whole.concluded


def gusty():
    cart = gymnasium.make("CartPole-v1")
    return woulda.confound(
        cart, {"gust": "bernoulli(0.2)"}, action=lambda action, gust: action ^ gust, demonstrator=lambda obs, gust: gust
    )


def drawn_bandit(rng):
    return woulda.Problem.load("random-bandit", seed=int(rng.integers(100)))


LATE = {"delay": 5, "batch": 3}
TAUGHT = {"curriculum": [{"problem": "medical", "steps": 30}]}
PPO = CASES["ppo medical 0"][1]
FAST = CASES["fast-ppo medical 0"][1]


@pytest.mark.parametrize(
    ("problem", "agent", "keys", "at"),
    [
        ("medical", "q-learning", LATE | TAUGHT, 17),
        ("medical", "q-learning", LATE | TAUGHT, 50),
        ("medical", Averages, LATE | TAUGHT | {"evaluate_every": 10}, 17),
        ("medical", Averages, LATE | {"metrics": {"moved": lambda step: step.action}, "evaluate_every": 10}, 31),
        ("contextual", "auto", LATE, 31),
        ("medical", PPO, TAUGHT, 17),
        ("FrozenLake-v1", "q-learning", {}, 31),
        ("CartPole-v1", FAST, {}, 31),
        ("CartPole-v1", CASES["dqn medical 0"][1], {}, 31),
        ({"gym": gusty}, Averages, LATE, 31),
        (drawn_bandit, "thompson", {}, 31),
        ("contextual", TorchAgent, {}, 31),
        ("po-sokoban", FAST, {}, 31),
    ],
)
def test_the_world_late_feedback_curricula_and_metrics_are_in_a_checkpoint(problem, agent, keys, at, tmp_path, said):
    setting = setting_of(problem, agent, 60, **keys)
    runs = range(min(setting.agent.batch, 2))
    assert_same(resumed(setting, tmp_path, at, runs), play(setting, runs))
    assert said("going on from step") and not said("starting over")


def test_auto_goes_on_with_the_edges_that_it_found(tmp_path, said):
    scm = woulda.SCM(
        equations={"S": "bernoulli(0.5)", "X": "bernoulli(0.5)", "Y": "bernoulli(0.1 + 0.8 * (X == S))"},
    )
    problem = woulda.Problem(scm, action="X", reward="Y", observe=["S"], horizon=2, graph="X -> Y; S")
    setting = setting_of(problem, {"name": "auto", "intent": False}, 400)
    went_on = resumed(setting, tmp_path, 300)
    assert said("going on") and any("lacks an edge" in sentence for sentence in went_on.concluded)
    assert_same(went_on, play(setting, range(3, 5)))


class Ageing(gymnasium.Env):
    """It pays more with each episode."""

    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(2)
    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return 0, {}

    def step(self, action):
        return 0, float(self.episodes + action), True, False, {}


class Planning(Averages):
    def act(self, obs, intent):
        return 0 if self.played > self.briefing.steps / 2 else super().act(obs, intent)

    def __init__(self, briefing, rng):
        super().__init__(briefing, rng)
        self.briefing = briefing


def test_an_environment_that_does_not_repeat_starts_over(tmp_path, said):
    setting = setting_of({"gym": Ageing}, Averages, 40)
    assert_same(resumed(setting, tmp_path, 20), play(setting, range(3, 5)))
    assert said("does not repeat an episode")


@pytest.mark.parametrize("agent", [Planning, "exp3"])
def test_an_agent_that_plans_by_its_steps_starts_over_in_a_longer_run(agent, tmp_path, said):
    setting = setting_of("greedy-casino", agent, 40)
    longer = replace(setting, steps=100)
    assert_same(resumed(setting, tmp_path, 30, then=longer), play(longer, range(3, 5)))
    assert said("plans by the length")


def race(agents, steps, out=None, **keys):
    return woulda.run("medical", agents, **{"runs": 3, "jobs": 1} | keys, steps=steps, out=out, progress=False)


def assert_same_results(one, other):
    assert one.per_run().equals(other.per_run()) and one.curves().equals(other.curves())


def test_a_users_agent_and_a_loaded_one_go_on_in_a_folder(tmp_path, said):
    woulda.train("medical", "q-learning", 7, save=tmp_path / "a")
    for problem, agent in [("medical", Averages), ("medical", {"name": "q-learning", "load": tmp_path / "a"})]:
        run = partial(woulda.run, problem, [agent], runs=2, steps=40, jobs=1)
        out = tempfile.mkdtemp(dir=tmp_path)
        with stopping(20):
            run(out=out)
        assert_same_results(run(out=out), run())
    assert said("runs 0 to 1: going on") and said("run 0: going on") and not said("starting over")


def test_a_damaged_or_stale_checkpoint_is_not_used(tmp_path, monkeypatch, said):
    whole = race([Averages], 40)
    with stopping(20):
        race([Averages], 40, tmp_path)
    (file,) = (tmp_path / "checkpoints").iterdir()
    file.write_bytes(file.read_bytes()[:-40])
    assert_same_results(race([Averages], 40, tmp_path), whole)
    assert said("is damaged") and not (tmp_path / "checkpoints").exists()

    class Moody(Averages):
        def act(self, obs, intent):
            return int(os.environ["ARM"])

    monkeypatch.setenv("ARM", "0")
    with stopping(20):
        race([Moody], 40, tmp_path / "stale")
    monkeypatch.setenv("ARM", "1")
    assert_same_results(race([Moody], 40, tmp_path / "stale"), race([Moody], 40))
    assert said("the code as it is now")


def test_an_agent_without_state_dict_is_played_and_told(tmp_path, monkeypatch, said):
    class Plain:
        def __init__(self, briefing, rng): ...
        def act(self, obs, intent):
            return 0

    race([Plain], 10, tmp_path / "short")
    assert not said("no checkpoint") and not (tmp_path / "short" / "checkpoints").exists()
    monkeypatch.setattr(resuming, "SECONDS", 0)
    assert_same_results(race([Plain], 10, tmp_path / "long"), race([Plain], 10))
    assert said("Plain needs the methods state_dict and load_state_dict")


def test_raising_steps_goes_on_from_the_end_and_leaves_one_checkpoint(tmp_path, monkeypatch, said):
    monkeypatch.setattr(resuming, "SECONDS", 0)
    agents = ["q-learning", "exp3"]
    for steps in (50, 250, 300):
        grown = race(agents, steps, tmp_path, **LATE)
        assert [file.name[20:] for file in (tmp_path / "checkpoints").iterdir()] == [f"-{steps}-0-3.end"]
    assert said("step 49.") and said("step 249.") and not said("starting over")
    assert_same_results(grown, race(agents, 300, **LATE))
    assert_same_results(woulda.load(tmp_path), grown)
    for fewer in ({"steps": 200}, {"steps": 400, "runs": 2}):
        with pytest.raises(WouldaError, match="steps changed"):
            race(agents, out=tmp_path, **fewer, **LATE)


def test_nothing_is_lost_if_the_longer_runs_fail_or_are_stopped(tmp_path, monkeypatch, said):
    monkeypatch.setattr(resuming, "SECONDS", 0)
    first = race(["q-learning"], 50, tmp_path)
    with stopping(70):
        race(["q-learning"], 100, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(WouldaError, match="keeps its results of 50 steps"):
        patch.setattr(Match, "finish", lambda match: 1 / 0)
        race(["q-learning"], 100, tmp_path)
    assert_same_results(woulda.load(tmp_path), first)
    assert_same_results(race(["q-learning"], 100, tmp_path), race(["q-learning"], 100))
    assert said("step 70.")


KILLED = """
import os, signal, sys, woulda
from woulda.experiments.play import resuming
resuming.SECONDS = 0
write = resuming.write_archive
def write_then_die(path, state, written=[]):
    write(path, state)
    written.append(path)
    if len(written) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
resuming.write_archive = write_then_die
woulda.run("medical", [{agent!r}], runs=1, steps=64, jobs=1, out=sys.argv[1])
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="It needs SIGKILL.")
def test_a_killed_deep_run_resumes_to_the_same_result(tmp_path, said):
    killed = subprocess.run([sys.executable, "-c", KILLED.format(agent=PPO), tmp_path], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert_same_results(race([PPO], 64, tmp_path, runs=1), race([PPO], 64, runs=1))
    assert said("going on from step 24.")


def test_workers_keep_checkpoints_and_any_number_of_them_goes_on(tmp_path, monkeypatch, said):
    monkeypatch.setattr(resuming, "SECONDS", 0)
    race(["q-learning"], 50, tmp_path, runs=4, jobs=2)
    assert len(list(Path(tmp_path, "checkpoints").glob("*.end"))) == 4
    assert_same_results(race(["q-learning"], 80, tmp_path, runs=4), race(["q-learning"], 80, runs=4))
    assert said("run 3: going on from step 49.")
