"""Recorded steps are the same whichever way they come."""

from dataclasses import replace

import numpy as np
import pytest

import woulda
from woulda import Log, Problem
from woulda.envs.briefing import Logs
from woulda.envs.episodes import EpisodeBuffer
from woulda.envs.logs.histories import history_of
from woulda.envs.offline_data import LogSizes, LogSource, grant_logs
from woulda.envs.replay.history import History
from woulda.envs.rollout import rollout
from woulda.envs.simulator import Options

SEPSIS = Problem.load("sepsis", hide=["diabetes", "glucose"], feedback=["outcome"])


def test_a_buffer_gives_each_episode_whole_when_it_has_ended():
    simulator, buffer, numbers = SEPSIS.simulate(range(6), 0), EpisodeBuffer(6), np.zeros(6, int)
    for clock in range(60):
        buffer.add(simulator.step(simulator.natural))
        if clock % 7 == 0 and len(buffer):
            read = buffer.read()
            for episode, run in enumerate(read.run[read.starts]):
                alone = rollout(SEPSIS, "natural", [run], 0, Options(episode=numbers[run])).steps
                steps = read.take(np.array([episode])).steps
                np.testing.assert_equal(
                    steps._replace(feedback=dict(steps.feedback)), alone._replace(feedback=dict(alone.feedback))
                )
                numbers[run] += 1
    assert numbers.min() > 1


@pytest.mark.parametrize("policy", ["natural", "uniform"])
def test_a_log_is_the_table_of_its_episodes(policy):
    played = History.of(SEPSIS, rollout(SEPSIS, policy, range(50), 0, Options("collected")))
    logged = history_of(SEPSIS, woulda.collect(SEPSIS, policy, 50, seed=0))
    for field in ("lengths", "t", "action", "natural", "intents", "ending", "seen", "last"):
        ours, theirs = getattr(played, field), getattr(logged, field)
        np.testing.assert_equal(*((dict(ours), dict(theirs)) if field in ("seen", "last") else (ours, theirs)))


def test_each_part_of_a_pooled_log_is_a_domain():
    casino = Problem.load("greedy-casino")
    pooled = Log.pool(woulda.collect(casino, "natural", 2), woulda.collect(casino, "uniform", 3))
    episodes = history_of(casino, pooled).episodes
    assert (episodes.domain.tolist(), episodes.natural.tolist()) == ([0, 0, 1, 1, 1], [True, True, False, False, False])


def test_an_agents_two_kinds_of_logs_gather_every_source_in_its_own_domain():
    medical = Problem.load("medical", horizon=3)
    seen, tried = grant_logs(medical, LogSizes(observational=2, experimental=1), range(2), 0).parts
    (more,) = grant_logs(medical, LogSizes(observational=1), range(2), 1).parts
    logs = Logs((seen, replace(tried, domain=tried.domain + 1), more))
    assert (logs.observational.run.tolist(), logs.observational.lengths.tolist()) == ([0] * 9 + [1] * 9, [3] * 6)
    assert logs.observational.steps.reward[6:9].tolist() == more.steps.reward[:3].tolist()
    assert (logs.experimental.rows, logs.experimental.total(logs.experimental.steps.action, 2).sum()) == (0, 0)


def test_experiments_from_several_sources_keep_their_propensities():
    medical = Problem.load("medical", horizon=3)
    parts = [grant_logs(medical, LogSizes(experimental=1), range(2), seed).parts[0] for seed in (0, 1)]
    assert Logs(tuple(parts)).experimental.propensity.tolist() == [0.5] * 12


class Elsewhere(LogSource):
    """One episode for each run, from a population in which nothing is confounded."""

    def rows(self, problem):
        return problem.horizon

    def draw(self, problem, runs, seed):
        found = rollout(problem.with_parameters(strength=0), "natural", runs, seed, Options("elsewhere"))
        return replace(found, domain=np.ones(found.rows, int), run=found.episode, runs=len(runs))


def test_a_source_that_is_listed_reaches_the_agents_of_an_experiment(monkeypatch):
    class Reader:
        def __init__(self, briefing, rng):
            self.logs = briefing.logs

        def act(self, obs, intent):
            return 0

    usual = LogSizes.granted
    monkeypatch.setattr(LogSizes, "granted", lambda sizes: [*usual(sizes), Elsewhere()])
    logs = woulda.train(Problem.load("medical", horizon=3), Reader, steps=1, logs={"observational": 2}).logs
    assert [part.domain.tolist() for part in logs.parts] == [[0] * 6, [1] * 3]
    assert logs.observational.rows == 6
