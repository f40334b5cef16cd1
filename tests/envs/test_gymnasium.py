"""The conformance suite. A problem joins it by being in the catalogue."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode

import woulda
from woulda import SCM, Problem, WouldaError

IDS = sorted(name for name in gymnasium.registry if name.startswith("woulda/") and name != "woulda/Model-v0")
pytestmark = pytest.mark.filterwarnings("ignore:.*(recommend|symmetric)")


def variants(name):
    """The environment blind and, where it has one, with intent."""
    yield gymnasium.make(f"woulda:{name}")
    if Problem.load(gymnasium.spec(name).kwargs["path"]).reveals_intent:
        yield gymnasium.make(f"woulda:{name}", intent=True)


@pytest.mark.parametrize("name", IDS)
def test_gymnasium_and_stable_baselines_accept_it(name):
    sb3 = pytest.importorskip("stable_baselines3.common.env_checker")
    for env in variants(name):
        check_env(env.unwrapped)
        sb3.check_env(env)
        assert "natural_action" in env.reset(seed=0)[1]


@pytest.mark.parametrize("name", IDS)
@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
def test_the_native_vector_environment_equals_a_loop_over_single_ones(name, mode):
    native = gymnasium.make_vec(name, 3, autoreset_mode=mode, max_episode_steps=4)
    loop = gymnasium.make_vec(name, 3, "sync", vector_kwargs={"autoreset_mode": mode}, max_episode_steps=4)
    assert native.observation_space == loop.observation_space
    assert native.reset(seed=5)[0].tolist() == loop.reset(seed=5)[0].tolist()
    native.action_space.seed(0)
    for _ in range(11):
        actions = native.action_space.sample()
        (*ours, info), (*theirs, their_info) = native.step(actions), loop.step(actions)
        assert ours[0] in native.observation_space
        assert [each.tolist() for each in ours[:3]] == [each.tolist() for each in theirs[:3]]
        assert ours[3].tolist() == (theirs[3] & ~theirs[2]).tolist()
        assert info.keys() == their_info.keys()
        if not ours[3].any():  # The loop's own time limit cannot know what would have come next.
            assert info["natural_action"].tolist() == their_info["natural_action"].tolist()
        for last, their_last in zip(info.get("final_obs", ()), their_info.get("final_obs", ()), strict=True):
            assert np.array_equal(last, their_last)


def test_with_autoreset_disabled_only_the_masked_copies_restart():
    scm = SCM(initial={"n": "0"}, equations={"X": "bernoulli(0.5)", "n": "prev(n) + 1"})
    problem = Problem(scm, action="X", reward="n", observe=["prev(n)"], terminal="X", horizon=5)
    envs = gymnasium.make_vec("woulda/Model-v0", 2, path=problem, autoreset_mode="Disabled")
    envs.reset(seed=0)
    obs, _, terminated, _, _ = envs.step(np.array([1, 0]))
    assert (obs.tolist(), terminated.tolist()) == ([1, 1], [True, False])
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.step(np.array([0, 0]))
    assert envs.reset(options={"reset_mask": terminated})[0].tolist() == [0, 1]
    assert envs.step(np.array([0, 0]))[0].tolist() == [1, 2]


def test_intent_is_in_the_observation_only_on_request_and_shares_the_rewards_luck():
    blind, aware = (gymnasium.make("woulda/InevitableRegret-v0", intent=intent) for intent in (False, True))
    seen = [aware.reset(seed=seed) for seed in range(20)]
    assert {(obs, info["natural_action"]) for obs, info in seen} == {(0, 0), (1, 1)}
    assert {blind.reset(seed=seed)[0] for seed in range(20)} == {0}
    assert {aware.step(1 - aware.reset()[0])[1] for _ in range(20)} == {1}


def test_a_problem_that_hides_intent_shows_it_nowhere():
    env = gymnasium.make("woulda/Model-v0", path=woulda.Problem.load("greedy-casino", intent=False))
    assert env.reset(seed=0)[1] == env.step(0)[4] == {}
    with pytest.raises(WouldaError, match="no intent"):
        gymnasium.make("woulda/Model-v0", path=woulda.Problem.load("greedy-casino", intent=False), intent=True)


def test_listed_values_are_actions_from_zero(tmp_path):
    text = '[values]\ndose = [-1, 0, 5]\n[equations]\ndose = "0"\nY = "dose"\n[problem]\naction = "dose"\nreward = "Y"'
    (tmp_path / "dose.toml").write_text(text)
    env = gymnasium.make("woulda:woulda/Model-v0", path=str(tmp_path / "dose.toml"))
    assert env.action_space == gymnasium.spaces.Discrete(3, start=0)
    assert (env.reset(seed=0)[1]["natural_action"], env.step(2)[1]) == (1, 5)


@pytest.mark.parametrize("action", [2, -1, 0.5, "left", None, np.int64(99)])
def test_an_invalid_action_is_refused(action):
    env = gymnasium.make("woulda/GreedyCasino-v0").unwrapped
    env.reset(seed=0)
    with pytest.raises(WouldaError, match="Invalid action"):
        env.step(action)


@pytest.mark.parametrize("name", ["Medical", "PoSokoban"])
def test_a_copy_of_an_environment_goes_on_by_itself(name):
    env = gymnasium.make(f"woulda/{name}-v0")
    env.reset(seed=0), env.step(0)
    twins = [copy.deepcopy(env), pickle.loads(pickle.dumps(env))]
    steps = [env.step(1) for _ in range(30)]
    del env
    for twin in twins:
        np.testing.assert_equal([twin.step(1) for _ in range(30)], steps)


@pytest.mark.parametrize("name", ["WindyCartpole", "Parallel", "CboToy"])
def test_nothing_that_a_step_returns_changes_later(name):
    envs = gymnasium.make_vec(f"woulda/{name}-v0", 3, max_episode_steps=2)
    results = [envs.reset(seed=0), *(envs.step(envs.action_space.sample()) for _ in range(2))]
    kept = pickle.dumps(results)
    envs.step(envs.action_space.sample())
    assert pickle.dumps(results) == kept


@pytest.mark.parametrize(("name", "copies"), [("Medical", 0), ("Medical", 10**9), ("PoSokoban", 10**7)])
def test_too_many_copies_are_refused(name, copies):
    with pytest.raises(WouldaError, match="copies"):
        gymnasium.make_vec(f"woulda/{name}-v0", copies)


def test_an_ended_episode_is_drawn_as_it_ended():
    scm = SCM(initial={"n": "0"}, equations={"X": "bernoulli(0.5)", "n": "prev(n) + 1"})
    problem = Problem(scm, action="X", reward="n", observe=["prev(n)"], horizon=2)
    env = gymnasium.make("woulda/Model-v0", path=problem, render_mode="ansi")
    frames = [(act(), env.render())[1] for act in (env.reset, lambda: env.step(0), lambda: env.step(0), env.reset)]
    assert frames == [f"prev(n) = {n}" for n in (0, 1, 2, 0)]


def test_nothing_is_stepped_or_drawn_before_a_reset():
    env = gymnasium.make("woulda/WindyGrid-v0", render_mode="ansi")
    for early in (env.render, lambda: env.step(0)):
        with pytest.raises(gymnasium.error.ResetNeeded):
            early()


@pytest.mark.parametrize("action", [[2.5], [np.nan], np.array([0.0, 0.0]), np.array(["0"]), None])
def test_a_continuous_action_stays_within_its_bounds(action):
    problem = Problem(SCM(equations={"X": "normal(5, 0.1)", "Y": "X"}), action="X", reward="Y", bounds={"X": [0, 2]})
    env = gymnasium.make("woulda/Model-v0", path=problem)
    assert env.reset(seed=0)[1]["natural_action"].tolist() == [2]
    assert [env.step(each)[1] for each in (np.float32([0.5]), [1], 2 + 1e-7)] == [0.5, 1, 2]
    with pytest.raises(WouldaError, match="Invalid action"):
        env.step(action)


@pytest.mark.parametrize("name", ["contextual", "cbo-toy", "pomis-2", "medical", "windy-cartpole"])
def test_an_environment_is_pickled_with_what_its_problem_has_worked_out(name):
    problem = Problem.load(name)
    woulda.run(problem, "random", runs=1, steps=2)
    env = gymnasium.make("woulda/Model-v0", path=problem)
    np.testing.assert_equal(pickle.loads(pickle.dumps(env)).reset(seed=0), env.reset(seed=0))
