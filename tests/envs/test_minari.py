"""An export means what the environment means."""

import pickle

import gymnasium
import numpy as np
import polars as pl
import pytest
from gymnasium.spaces import Box, Discrete

import woulda
from woulda import SCM, Log, Problem, WouldaError

minari = pytest.importorskip("minari")

ROLES = {"action": "a", "reward": "r", "episode": "episode"}
STEPS = {"episode": [0, 0, 1], "a": [0, 0, 0], "r": [1, 2, 3]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


def ladder(start, step, **roles):
    """A problem with no noise but the policy's, so that an environment can play a logged episode again."""
    equations = {"move": "'up'", "S": f"min(prev(S) + {step} * (move == 'up'), 40)", "Y": "S"}
    scm = SCM(values={"move": ["up", "never", "stay"]}, initial={"S": start}, equations=equations)
    return Problem(scm, action="move", reward="Y", observe=["t", "prev(S)"], **roles)


@pytest.mark.parametrize(
    "problem",
    [
        lambda: ladder(10, 5, time_limit=4),
        lambda: ladder("0.25 + 0 * normal(0, 1)", 1.5, horizon=3),
        lambda: Problem.load("windy-grid", map="S...\n...G", winds=[1, 0, 0, 0, 0], time_limit=5),
    ],
    ids=["indices", "readings", "catalogue"],
)
def test_the_recovered_environment_plays_the_exported_episodes(problem):
    problem = problem()
    parts = [woulda.collect(problem, "uniform", 2, seed=seed) for seed in range(2)]
    Log.pool(*parts).experiment().to_minari("woulda/walk-v0")
    data = minari.load_dataset("woulda/walk-v0")
    env = data.recover_environment()
    assert (data.observation_space, data.action_space, len(data)) == (env.observation_space, env.action_space, 4)
    for episode in data:
        first = env.reset(seed=0)[0]
        obs, *rest, _ = zip(*map(env.step, episode.actions), strict=True)
        np.testing.assert_equal(np.array([first, *obs]), episode.observations)
        np.testing.assert_equal(rest, [episode.rewards, episode.terminations, episode.truncations])


@pytest.mark.parametrize(
    ("name", "parameters"), [("medical", {}), ("medical", {"strength": 0.5}), ("windy-cartpole", {"time_limit": 3})]
)
def test_the_recovered_environment_has_the_same_noise(name, parameters):
    woulda.collect(Problem.load(name, **parameters), "uniform", 1, seed=0).to_minari("noise-v0")
    envs = (
        minari.load_dataset("noise-v0").recover_environment(),
        gymnasium.make("woulda/Model-v0", path=name, **parameters),
    )
    np.testing.assert_equal(*([env.reset(seed=1), *(env.step(0) for _ in range(20))] for env in envs))


def test_a_python_equation_keeps_its_numbering_and_its_log_still_pickles():
    scm = SCM(values={"X": [5, 7]}, initial={"S": "0"}, equations={"X": "7", "S": lambda X: X > 5})
    log = woulda.collect(Problem(scm, action="X", reward="S", observe="prev(S)", horizon=2), "natural", 1, seed=0)
    data = log.to_minari("python-v0")
    assert (data[0].actions.tolist(), data.env_spec) == ([1, 1], None)
    assert pickle.loads(pickle.dumps(log)).table.equals(log.table)


@pytest.mark.parametrize(
    ("context", "space", "first"),
    [
        ({"cell": [3, 9, 5]}, Discrete(10), [3, 9]),
        ({"pulse": [61, 88, 70], "age": [40, 41, 7]}, Box, [[61, 40], [88, 41]]),
        ({"heat": [0.5, 1.5, 2.0], "sky": ["wet", "dry", "dry"]}, Box, [[0.5, 1], [1.5, 0]]),
        ({"sky": pl.Series(["wet", "dry", "dry"], dtype=pl.Enum(["wet", "fog", "dry"]))}, Discrete(3), [0, 2]),
        ({"open": [True, True, True]}, Discrete(2), [1, 1]),
        ({}, Discrete(1), [0, 0]),
    ],
)
def test_with_no_problem_observations_keep_their_numbers(context, space, first):
    data = Log(pl.DataFrame(STEPS | context), context=list(context), **ROLES).to_minari("own-v0")
    assert isinstance(data.observation_space, Box) if space is Box else data.observation_space == space
    assert data[0].observations[:2].tolist() == first


@pytest.mark.parametrize(
    ("actions", "first"),
    [([3, 0, 3], [3, 0]), ([-1.0, 1.0, 0.0], [-1, 1]), ([0.5, 2.0, 1.0], [[0.5], [2]]), (["b", "a", "b"], [1, 0])],
)
def test_with_no_problem_actions_keep_their_numbers(actions, first):
    data = Log(STEPS | {"a": actions}, **ROLES).to_minari("own-v0")
    assert data[0].actions.tolist() == first
    assert all(action in data.action_space for action in data[0].actions)


def test_a_value_that_the_problem_lacks_is_refused():
    log = Log(STEPS | {"prev(S)": [0, 2, 1]}, **ROLES)
    with pytest.raises(WouldaError, match=r"row 2 .* holds 2"):
        log.to_minari("odd-v0", Problem.load("medical"))


@pytest.mark.parametrize("name", ["plain", "woulda/plain", "a b-v0", "../up-v0", "", None])
def test_a_refused_id_leaves_nothing_behind(folder, name):
    with pytest.raises(WouldaError, match="no Minari id"):
        Log(STEPS, **ROLES).to_minari(name)
    assert not list(folder.iterdir())


def test_a_failed_export_leaves_the_other_data_sets_as_they_were(monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    log = Log(STEPS, **ROLES)
    storage = type(log.to_minari("woulda/kept-v0").storage)
    monkeypatch.setattr(storage, "update_episodes", full)
    for name, cause in (("woulda/kept-v0", "already"), ("woulda/lost-v0", "No space")):
        with pytest.raises(WouldaError, match=cause):
            log.to_minari(name)
    assert list(minari.list_local_datasets()) == ["woulda/kept-v0"]
    assert minari.load_dataset("woulda/kept-v0").total_steps == 3
