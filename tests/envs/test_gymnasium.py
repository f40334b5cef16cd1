"""The conformance suite. A problem joins it by being in the catalogue."""

import copy
import os
import pickle
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode

import woulda
from woulda import SCM, Problem, WouldaError
from woulda.envs import catalogue_index

IDS = sorted(map(catalogue_index.gymnasium_id, catalogue_index.names()))
pytestmark = pytest.mark.filterwarnings("ignore:.*(recommend|symmetric)")


def problem_of(name):
    return Problem.load(gymnasium.spec(name).kwargs["path"])


def variants(name):
    """The environment blind and, where it has one, with intent."""
    yield gymnasium.make(f"woulda:{name}")
    if problem_of(name).reveals_intent:
        yield gymnasium.make(f"woulda:{name}", intent=True)


@pytest.mark.parametrize("name", IDS)
def test_gymnasium_and_stable_baselines_accept_it(name):
    sb3 = pytest.importorskip("stable_baselines3.common.env_checker")
    for env in variants(name):
        check_env(env.unwrapped)
        sb3.check_env(env)
        assert ("natural_action" in env.reset(seed=0)[1]) == problem_of(name).roles.intent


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
        assert np.array_equal(info.get("natural_action"), their_info.get("natural_action"))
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


def test_intent_is_in_the_observation_only_on_request_and_shares_the_rewards_noise():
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


CLOCK = Problem(SCM(equations={"X": "bernoulli(0.5)", "Y": "t"}), action="X", reward="Y", observe=["t"], time_limit=6)


def truncated_at(env, action, most=200):
    env.reset(seed=0)
    return next((step for step in range(1, most + 1) if np.any(env.step(action)[3])), None)


@pytest.mark.parametrize(
    ("name", "keywords", "limit"),
    [
        ("Medical", {}, 100),
        ("Medical", {"max_episode_steps": 7}, 7),
        ("Medical", {"max_episode_steps": 150}, 150),
        ("Medical", {"time_limit": 120}, 120),
        ("Medical", {"time_limit": 120, "max_episode_steps": 110}, 110),
        ("Medical", {"horizon": 150}, None),
        ("Model", {"path": CLOCK}, 6),
        ("Model", {"path": CLOCK, "max_episode_steps": 9}, 9),
        ("GreedyCasino", {}, None),
    ],
)
def test_episodes_are_truncated_where_the_spec_says(name, keywords, limit):
    name = f"woulda/{name}-v0"
    env, envs = gymnasium.make(name, **keywords), gymnasium.make_vec(name, 2, **keywords)
    assert env.spec.max_episode_steps == envs.spec.max_episode_steps == limit
    assert truncated_at(env, 0) == truncated_at(gymnasium.make(env.spec), 0) == limit
    for each in (envs, gymnasium.make_vec(envs.spec), gymnasium.make_vec(name, 2, "sync", **keywords)):
        assert truncated_at(each, [0, 0]) == limit


def test_a_limit_is_lifted_by_minus_one_and_two_that_disagree_are_refused():
    assert truncated_at(gymnasium.make("woulda/Medical-v0", max_episode_steps=-1), 0) is None
    assert truncated_at(gymnasium.make_vec("woulda/Medical-v0", 1, max_episode_steps=-1), [0]) is None
    with pytest.raises(WouldaError, match="past time_limit=5"):
        gymnasium.make("woulda/Medical-v0", time_limit=5, max_episode_steps=9)
    with pytest.raises(WouldaError, match="max_episode_steps must be"):
        gymnasium.make_vec("woulda/Medical-v0", 1, max_episode_steps=0)


def test_the_clock_runs_on_under_a_longer_limit_and_past_a_shorter_one():
    for limit, last in ((9, 8), (3, 3)):
        env = gymnasium.make("woulda/Model-v0", path=CLOCK, max_episode_steps=limit)
        env.reset(seed=0)
        steps = [env.step(0) for _ in range(limit)]
        assert ([step[1] for step in steps], steps[-1][0]) == (list(range(limit)), last)


def test_the_limit_of_an_environment_around_ours_is_not_ours():
    kind = type(gymnasium.make("woulda/Medical-v0"))
    outer = gymnasium.envs.registration.EnvSpec("Outer-v0", lambda: gymnasium.Wrapper(kind("medical")))
    assert truncated_at(outer.make(max_episode_steps=3).unwrapped, 0) == 100


def test_episode_statistics_count_every_bandit_episode():
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(gymnasium.make_vec("woulda/InevitableRegret-v0", 2))
    info = envs.reset(seed=0)[1]
    for _ in range(3):
        info = envs.step(1 - info["natural_action"])[4]
    assert list(envs.return_queue) == [1] * 6


@pytest.mark.parametrize("make", [gymnasium.make, gymnasium.make_vec])
def test_the_reported_seed_replays_an_unseeded_environment_and_a_given_generator_is_used(make):
    env, again, other = (make("woulda/WindyCartpole-v0") for _ in range(3))
    first, second = env.reset()[0], env.reset()[0]
    np.testing.assert_equal([again.reset(seed=env.np_random_seed)[0], again.reset()[0]], [first, second])
    assert not np.array_equal(other.reset()[0], first)
    env.np_random, other.np_random = np.random.default_rng(1), np.random.default_rng(1)
    np.testing.assert_equal(env.reset()[0], other.reset()[0])
    env.reset(seed=np.int64(7))
    assert env.np_random_seed == 7


@pytest.mark.parametrize("seed", [[5, 2**32 + 5, 2**33 + 5], [2**64 - 1, 0, 10**40], 2**32 - 2, 2**70 - 1])
def test_each_copy_has_the_noise_of_its_own_seed(seed):
    envs, env = gymnasium.make_vec("woulda/WindyCartpole-v0", 3), gymnasium.make("woulda/WindyCartpole-v0")
    seeds = seed if isinstance(seed, list) else range(seed, seed + 3)
    together = np.stack([envs.reset(seed=seed)[0], envs.step([0, 0, 0])[0], envs.reset()[0]], axis=1)
    np.testing.assert_equal(together, [[env.reset(seed=each)[0], env.step(0)[0], env.reset()[0]] for each in seeds])
    assert len(np.unique(together[:, 0], axis=0)) == 3


def test_a_copy_with_no_seed_goes_on_to_its_next_episode():
    envs, env = gymnasium.make_vec("woulda/WindyCartpole-v0", 2), gymnasium.make("woulda/WindyCartpole-v0")
    envs.reset(seed=[2**40, 1]), env.reset(seed=2**40)
    np.testing.assert_equal(envs.reset(seed=[None, 3])[0], [env.reset()[0], env.reset(seed=3)[0]])


def test_a_drifting_problem_starts_in_its_first_phase_for_any_seed():
    scm = SCM(constants={"pay": 0}, equations={"X": "bernoulli(0.5)", "Y": "pay"})
    problem = Problem(scm, action="X", reward="Y", drift={"every": 2, "pay": [0, 1, 2]})
    envs = gymnasium.make_vec("woulda/Model-v0", 8, path=problem)
    envs.reset(seed=[number * 2**32 for number in range(8)])
    assert [set(envs.step([0] * 8)[1].tolist()) for _ in range(7)] == [{0}, {0}, {1}, {1}, {2}, {2}, {0}]


def test_stable_baselines_gets_the_feedback_and_cannot_set_what_would_change_nothing():
    pytest.importorskip("stable_baselines3")
    envs, env = woulda.sb3_env("pomis-1", 2, seed=4), gymnasium.make("woulda/Pomis1-v0")
    envs.reset()
    for seed, action, info in zip([4, 5], [0, 3], envs.step(np.array([0, 3]))[3], strict=True):
        env.reset(seed=seed)
        assert info["feedback"] == env.step(action)[4]["feedback"] != {}
    with pytest.raises(WouldaError, match=r"sb3_env\(problem, strength="):
        envs.set_attr("strength", 0)


def test_numba_with_its_compiler_off_is_refused_by_name():
    command = [sys.executable, "-m", "woulda", "sample", "greedy-casino"]
    ended = subprocess.run(command, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, capture_output=True, text=True)
    assert (ended.returncode, "NUMBA_DISABLE_JIT" in ended.stderr, "Traceback" in ended.stderr) == (2, True, False)
