import tempfile

import numpy as np
import pytest

import woulda
from woulda import SCM, Problem, WouldaError

sb3 = pytest.importorskip("stable_baselines3")

QUICK = {"policy_kwargs": {"net_arch": [16]}, "learning_rate": 0.01}


def finals(problem, agent, steps, seed=0):
    return dict(woulda.run(problem, [agent], runs=1, steps=steps, seed=seed).summary().select("metric", "mean").rows())


@pytest.mark.parametrize("name", ["ppo", "a2c", "dqn"])
def test_it_learns_to_go_against_its_intent_only_if_it_sees_it(name):
    assert finals("inevitable-regret", {"name": name, "intent": True, **QUICK}, 600)["simple_regret"] == 0
    assert finals("inevitable-regret", {"name": name, **QUICK}, 130)["simple_regret"] == 0.5


def test_ppo_passes_the_best_blind_policy_on_medical_only_with_intent():
    blind = Problem.load("medical").optimum.interventional
    assert finals("medical", {"name": "ppo", "intent": True, **QUICK}, 3000)["final_return"] > blind + 1
    assert finals("medical", {"name": "ppo", **QUICK}, 1000)["final_return"] <= blind + 1e-9


def test_sac_finds_a_continuous_dose():
    scm = SCM(equations={"dose": "uniform(0, 4)", "Y": "-(dose - 3) ** 2"})
    problem = Problem(scm, action="dose", reward="Y", bounds={"dose": [0, 4]})
    sac = {"name": "sac", "batch_size": 64, "learning_rate": 0.01, "policy_kwargs": {"net_arch": [32, 32]}}
    trained, zero = woulda.train(problem, sac, steps=500), np.zeros(1, int)
    assert trained.recommend(zero, None, zero).item() == pytest.approx(3, abs=0.5)


def test_a_seed_repeats_a_run_and_leaves_the_global_generator_alone():
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    first, again, other = (finals("medical", {"name": "a2c", **QUICK}, 203, seed) for seed in (1, 1, 2))
    assert first == again != other
    assert (np.random.get_state()[1] == before).all()  # noqa: NPY002


@pytest.mark.parametrize("verbose", [0, 1])
def test_learning_leaves_no_folder_behind(verbose, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    finals("greedy-casino", {"name": "ppo", "verbose": verbose}, 130)
    assert not list(tmp_path.glob("SB3*"))
    assert ("total_timesteps" in capsys.readouterr().out) == verbose


def test_a_trained_policy_is_saved_loaded_and_evaluated(tmp_path):
    agent = {"name": "a2c", "intent": True, **QUICK}
    finals("inevitable-regret", {**agent, "save": str(tmp_path)}, 600)
    (saved,) = tmp_path.glob("a2c-run0-*.zip")
    assert finals("inevitable-regret", {**agent, "load": str(saved), "learn": False}, 50)["reward"] == 1
    assert sb3.A2C.load(saved).predict(np.array([0, 1]), deterministic=True)[0].tolist() == [1, 0]
    with pytest.raises(WouldaError, match="same intent"):
        finals("inevitable-regret", {**agent, "intent": False, "load": str(saved)}, 50)


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ({"name": "ppo", "learning_rat": 1}, "Did you mean 'learning_rate'"),
        ("sac", "continuous actions"),
        ({"name": "ppo", "n_steps": 10**15}, "refuses its options"),
    ],
)
def test_bad_options_are_refused(agent, message):
    with pytest.raises(WouldaError, match=message):
        finals("greedy-casino", agent, 10)


@pytest.mark.parametrize("name", ["medical", "treatment-regime", "windy-cartpole"])
def test_the_native_vec_env_equals_a_loop_over_single_ones(name):
    import gymnasium
    from stable_baselines3.common.vec_env import DummyVecEnv

    native = woulda.sb3_env(name, 3, intent=True, seed=4)
    loop = DummyVecEnv([lambda: gymnasium.make("woulda/Model-v0", path=name, intent=True)] * 3)
    loop.seed(4)
    assert native.reset().tolist() == loop.reset().tolist()
    ends = 0
    for actions in np.random.default_rng(0).integers(2, size=(110, 3)):
        (*ours, infos), (*theirs, their_infos) = native.step(actions), loop.step(actions)
        assert [each.tolist() for each in ours] == [each.tolist() for each in theirs]
        for row in np.flatnonzero(ours[2]):
            ends += 1
            for key in ("TimeLimit.truncated", "terminal_observation"):
                assert np.array_equal(infos[row][key], their_infos[row][key])
    assert ends


def test_stock_algorithms_take_any_variable_names_and_their_own_vector_helper():
    from stable_baselines3.common.env_util import make_vec_env

    scm = SCM(equations={"type": "bernoulli(0.5)", "keys": "normal(0, 1)", "to": "type", "train": "to == type"})
    problem = Problem(scm, action="to", reward="train", observe=["type", "keys"])
    for env in (make_vec_env("woulda/Model-v0", env_kwargs={"path": problem}), woulda.sb3_env(problem, 2)):
        assert sb3.A2C("MlpPolicy", env).learn(20).num_timesteps == 20


def test_a_policy_that_was_trained_on_a_problems_features_plays_in_its_sb3_env():
    model = woulda.train("po-sokoban", {"name": "a2c", "n_envs": 2}, steps=10).model
    env = woulda.sb3_env("po-sokoban", 2, seed=0)
    assert model.observation_space == env.observation_space
    obs, *_ = env.step(model.predict(env.reset())[0])
    assert obs[0] in env.observation_space
