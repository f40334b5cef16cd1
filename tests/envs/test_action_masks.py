"""Masks and several decisions, in the Gymnasium and Stable-Baselines3 views."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode

import woulda
from woulda import SCM, Problem, WouldaError

pytestmark = pytest.mark.filterwarnings("ignore:.*(recommend|symmetric|infinity)")
MODEL = "woulda:woulda/Model-v0"


def purse(income="bernoulli(0.5)"):
    """Spend no more than was saved."""
    scm = SCM(
        values={"spend": [0, 1, 2]},
        initial={"saved": "1"},
        equations={"spend": "0", "saved": f"max(min(prev(saved) - spend + {income}, 2), 0)", "joy": "spend * spend"},
    )
    roles = {"observe": ["prev(saved)"], "allowed": "spend <= prev(saved)", "time_limit": 3}
    return Problem(scm, action="spend", reward="joy", **roles)


def regime(sign="bernoulli(0.5)", **roles):
    scm = SCM(
        values={"A": [0, 1], "B": [0, 1, 2]},
        equations={"S": sign, "A": "bernoulli(0.5)", "B": "A", "Y": "(A == (S > 0)) + (B == 2 * A)"},
    )
    return Problem(scm, decisions={"A": ["S"], "B": ["A"]}, reward="Y", feedback=["S"], **roles)


PROBLEMS = {
    "table": purse(),
    "vector": purse("uniform(0, 1)"),
    "decisions": regime(),
    "vector decisions": regime("normal(0, 1)"),
    "masked decisions": regime(allowed={"B": "B >= A"}),
}


@pytest.mark.parametrize("name", ["table", "vector"])
def test_the_mask_is_the_condition_and_a_ruled_out_action_changes_nothing(name):
    env = gymnasium.make(MODEL, path=PROBLEMS[name])
    obs, info = env.reset(seed=0)
    for _ in range(30):
        mask = info["action_mask"]
        assert mask.tolist() == (np.arange(3) <= obs).tolist() == env.unwrapped.action_masks().tolist()
        if not mask[2]:
            with pytest.raises(WouldaError, match=r"The action 2 is ruled out.*action_mask"):
                env.step(2)
        action = env.action_space.sample(mask=mask)
        obs, reward, _, truncated, info = env.step(action)
        assert reward == action**2
        if truncated:
            obs, info = env.reset()


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_vector_environment_equals_a_loop_over_single_ones(name, mode):
    keys = {"path": PROBLEMS[name], "intent": True}
    native = gymnasium.make_vec(MODEL, 4, autoreset_mode=mode, **keys)
    loop = gymnasium.make_vec(MODEL, 4, "sync", vector_kwargs={"autoreset_mode": mode}, **keys)
    rng = np.random.default_rng(0)

    def assert_same(info, their_info):
        assert info.keys() == their_info.keys()
        for key in ("action_mask", "natural_action"):
            where = their_info[f"_{key}"]
            assert np.array_equal(info[f"_{key}"], where)
            assert np.array_equal(info[key][where], their_info[key][where])
        assert info["action_mask"].dtype == np.int8
        if "final_info" in info:
            assert np.array_equal(
                *(each["final_info"]["action_mask"][info["_final_info"]] for each in (info, their_info))
            )

    native.reset(seed=3)
    loop.reset(seed=3)
    ended = np.zeros(4, bool)
    for _ in range(25):
        masks = native.action_masks()
        assert np.array_equal(masks, loop.call("action_masks"))
        actions = (masks * rng.random(masks.shape)).argmax(axis=1)
        if mode is AutoresetMode.NEXT_STEP:
            actions[ended] = 2  # It is ignored, allowed or not.
        (*ours, info), (*theirs, their_info) = native.step(actions), loop.step(actions)
        assert all(map(np.array_equal, ours, theirs))
        assert np.array_equal(info.get("_feedback"), their_info.get("_feedback"))
        assert_same(info, their_info)
        ended = ours[2] | ours[3]
        chosen = ended | (rng.random(4) < 0.2)
        if mode is AutoresetMode.DISABLED and chosen.any():
            (obs, info), (their_obs, their_info) = (
                each.reset(options={"reset_mask": chosen}) for each in (native, loop)
            )
            assert np.array_equal(obs, their_obs)
            assert_same(info, their_info)


def test_batches_refuse_a_ruled_out_action():
    pytest.importorskip("stable_baselines3")
    envs, sb3 = gymnasium.make_vec(MODEL, 2, path=PROBLEMS["table"]), woulda.sb3_env(PROBLEMS["table"], 2)
    for each in (envs, sb3):
        each.reset()
        with pytest.raises(WouldaError, match="The action 2 is ruled out"):
            each.step(np.array([0, 2]))
    assert (
        sb3.reset_infos[1]["action_mask"].tolist() == sb3.env_method("action_masks", indices=1)[0].tolist() == [1, 1, 0]
    )


DOSING = Problem(
    SCM(values={"A": [0, 1]}, equations={"S": "normal(0, 1)", "A": "0", "B": "0.5", "Y": "A - (B - S) ** 2"}),
    decisions={"A": ["S"], "B": ["S", "A"]},
    bounds={"B": [-2, 2]},
    reward="Y",
)


def test_continuous_decisions_show_their_intents_to_a_deep_agent():
    pytest.importorskip("stable_baselines3")
    agent = woulda.train(DOSING, {"name": "a2c", "intent": True}, steps=80)
    assert agent.model.observation_space.shape == (5,)  # t, S, A, and an intent for each decision


@pytest.mark.parametrize("problem", [PROBLEMS["decisions"], PROBLEMS["vector decisions"], DOSING])
@pytest.mark.parametrize("intent", [False, True])
def test_checkers_accept_decisions_of_every_kind(problem, intent):
    env = gymnasium.make(MODEL, path=problem, intent=intent, render_mode="ansi")
    check_env(env.unwrapped)
    pytest.importorskip("stable_baselines3.common.env_checker").check_env(env)


def test_each_decision_shows_its_own_intent_and_view():
    env = gymnasium.make(MODEL, path=PROBLEMS["decisions"], render_mode="ansi")
    _, info = env.reset(seed=1)
    assert (info["action_mask"].tolist(), env.render()[:4]) == ([1, 1, 0], "S = ")
    _, reward, terminated, _, info = env.step(2)  # which counts as A = 1
    assert (reward, terminated, info["natural_action"], env.render()) == (0, False, 1, "A = 1")
    assert "feedback" not in info
    _, reward, terminated, _, info = env.step(2)
    assert (reward, terminated) == (1 + info["feedback"]["S"], True)


def test_maskable_ppo_needs_no_wrapper():
    library = pytest.importorskip("sb3_contrib")
    problem = PROBLEMS["table"]
    for env in (gymnasium.make(MODEL, path=problem), woulda.sb3_env(problem, 2), gymnasium.make(MODEL, path="medical")):
        model = library.MaskablePPO("MlpPolicy", env, n_steps=32, batch_size=32, n_epochs=1, seed=0).learn(64)
        assert model.num_timesteps == 64


@pytest.mark.parametrize(
    ("name", "agent", "best"),
    [("table", "maskable-ppo", 3.5), ("masked decisions", "maskable-ppo", 2), ("decisions", "ppo", 2)],
)
def test_deep_agents_learn_them_and_are_judged(name, agent, best):
    pytest.importorskip("sb3_contrib")
    options = {"name": agent, "learning_rate": 0.01, "n_epochs": 4, "n_envs": 16}
    results = woulda.run(PROBLEMS[name], [options], runs=1, steps=1500, progress=False)
    assert results.summary().filter(metric="final_return")["mean"].item() > 0.75 * best


def test_plain_ppo_names_the_maskable_one():
    with pytest.raises(WouldaError, match="'maskable-ppo'"):
        woulda.train(PROBLEMS["table"], "ppo", steps=10)
