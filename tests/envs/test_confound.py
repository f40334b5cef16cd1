"""`confound` keeps Gymnasium's contract, and the logs of what is built with it are confounded."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from test_docs import ROOT, examples

import woulda
from woulda import SCM, WouldaError, confound

WEATHER = {
    "causes": {"wind": "breeze + normal(0, 1)", "rain": "bernoulli(0.5)"},
    "per_episode": {"breeze": "normal(0, 9)"},
}


def pole(*causes, **keys):
    return confound(gymnasium.make("CartPole-v1"), *causes, **keys)


def lake(*causes, **keys):
    """Going left, it stays at the start."""
    return confound(gymnasium.make("FrozenLake-v1", is_slippery=False, max_episode_steps=-1), *causes, **keys)


def causes_of(env, steps, seed=None):
    env.reset(seed=seed)
    found = []
    for _ in range(steps):
        found.append(env.causes)
        env.step(0)
    return {name: np.array([each[name] for each in found]) for name in found[0]}


def lean(obs, rain):
    return (obs[2] > 0) ^ rain


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("library", "make"),
    [
        ("gymnasium", lambda: pole(**WEATHER, demonstrator=lean, action=lambda action, rain: action ^ rain, hide=[1])),
        ("minigrid", lambda: confound(gymnasium.make("MiniGrid-Empty-5x5-v0"), **WEATHER, hide="mission")),
        ("minigrid", lambda: gymnasium.make("woulda/WindyMiniGrid-v0")),
        ("mujoco", lambda: gymnasium.make("woulda/WindyInvertedPendulum-v0")),
    ],
)
def test_it_passes_check_env(library, make):
    pytest.importorskip(library)
    check_env(make(), skip_render_check=True)


def test_causes_have_their_laws_and_their_lifetimes():
    env = lake(**WEATHER)
    first, second = causes_of(env, 1000, seed=0), causes_of(env, 2)
    assert len(set(first["breeze"])) == 1 and first["breeze"][0] != second["breeze"][0]
    gusts = first["wind"] - first["breeze"]
    assert len(set(gusts)) == 1000
    assert [gusts.mean(), gusts.std(), first["rain"].mean()] == pytest.approx([0, 1, 0.5], abs=0.1)


@pytest.mark.parametrize("seed", [0, 2**70])
def test_steps_that_are_drawn_together_equal_those_drawn_in_turn(seed):
    causes = WEATHER["causes"] | {"sky": "'wet' if rain else 'dry'", "drift": "[wind, 1]", "both": lambda wind: -wind}
    together, in_turn = (lake(each, per_episode=WEATHER["per_episode"]) for each in (causes, causes | {"clock": "t"}))
    for own in (seed, None, seed):
        expected = causes_of(in_turn, 140, own)
        assert expected.pop("clock").tolist() == list(range(140))
        np.testing.assert_equal(causes_of(together, 140, own), expected)


def test_a_model_may_remember_the_last_step():
    scm = SCM(constants={"rate": 2}, initial={"level": "1"}, equations={"level": "rate * prev(level) + normal(0, 0)"})
    env = lake(scm)
    assert [causes_of(env, 3)["level"].tolist() for _ in range(2)] == [[2, 4, 8]] * 2


def test_two_layers_do_not_share_their_noise():
    inner = lake(**WEATHER)
    outer = confound(inner, **WEATHER)
    outer.reset(seed=0)
    assert inner.causes["wind"] != outer.causes["wind"]


def test_the_environment_keeps_its_own_draws_and_shows_no_cause():
    plain, wrapped = gymnasium.make("Taxi-v4"), confound(gymnasium.make("Taxi-v4"), **WEATHER)
    np.testing.assert_equal(*([env.reset(seed=3), env.step(1), env.reset()] for env in (plain, wrapped)))


def test_an_unseeded_episode_can_be_played_again_and_a_copy_goes_on_alike():
    env = pole(**WEATHER, demonstrator=lean)
    np.testing.assert_equal(causes_of(env, 3), causes_of(env, 3, env.np_random_seed))
    copies = [env, copy.deepcopy(env), pickle.loads(pickle.dumps(env))]
    played = [(each.step(1), each.causes, causes_of(each, 2)) for each in copies]
    np.testing.assert_equal(played[1:], played[:1] * 2)


def test_the_demonstrator_sees_what_the_step_will_meet():
    told, met = [], []

    def demonstrator(obs, wind, t):
        told.append((obs[1], wind, t))
        return 0

    def physics(env, *, t, wind, unused=None, **rest):
        met.append((np.float32(env.state[1]), wind, t))
        assert rest["action"] == 1

    env = pole(**WEATHER, demonstrator=demonstrator, physics=physics, hide=np.s_[1::2])
    shown = np.array([env.reset(seed=0)[0], *(env.step(1)[0] for _ in range(3))])
    assert met == told[:-1] and [t for *_, t in met] == [0, 1, 2]
    assert (shown != 0).tolist() == [[True, False, True, False]] * 4


def test_a_function_that_works_in_place_changes_nothing_that_the_agent_holds():
    def demonstrate(obs, wind):
        obs[0] += wind
        return obs[:1]

    def disturb(action, wind):
        action += wind
        return action

    env = confound(gymnasium.make("Pendulum-v1"), {"wind": "9"}, demonstrator=demonstrate, action=disturb)
    obs, _ = env.reset(seed=0)
    chosen = np.zeros(1, np.float32)
    env.step(chosen)
    assert (obs[0] <= 1, chosen[0], env.unwrapped.last_u) == (True, 0, 2)


def test_amounts_are_clipped_to_their_box():
    env = confound(gymnasium.make("Pendulum-v1"), demonstrator=lambda: 9, action=lambda action: action - 9)
    natural = env.reset(seed=0)[1]["natural_action"]
    assert natural in env.action_space and natural == 2
    env.step(natural)
    assert env.unwrapped.last_u == -2


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"causes": "normal(0, 1)"}, "as dicts"),
        ({"causes": {"wind": "norml(0, 1)"}}, "normal"),
        ({"causes": {"wind": "normal(0, sd)"}}, "Choose from 'wind'[.]"),
        ({"causes": {"obs": "1"}}, "another name"),
        ({"causes": {"a": "1"}, "per_episode": {"a": "1"}}, "another name"),
        ({**WEATHER, "demonstrator": lambda wnd: 0}, "Did you mean 'wind'"),
        ({"demonstrator": lambda action: 0}, "not given"),
        ({"demonstrator": "uniform"}, "Give a function"),
        ({"demonstrator": lambda t: 2 * t}, "the demonstrator gives 2"),
        ({"demonstrator": lambda: 0.5}, "the demonstrator gives 0.5"),
        ({"demonstrator": lambda: (np.array(0), None)}, "the demonstrator gives"),
        ({"action": lambda action: None}, "`action` gives None"),
        ({"physics": lambda env: env.state + 1}, "in place"),
        ({"hide": [4]}, "shape"),
        ({"hide": "speed"}, "shape"),
        ({"hide": np.s_[9:]}, "selects nothing"),
    ],
)
def test_a_slip_is_named(keys, cause):
    with pytest.raises(WouldaError, match=f"confound: .*{cause}"):
        env = pole(**keys)
        env.reset(seed=0)
        env.step(0)


def slope(outcome, action, seen):
    """The action's coefficient in a regression that adjusts for what was seen, and its standard error."""
    inputs = np.column_stack([action, seen, np.ones(len(action))]).astype(float)
    fitted = np.linalg.lstsq(inputs, outcome)[0]
    variance = np.var(outcome - inputs @ fitted, ddof=inputs.shape[1])
    return fitted[0], np.sqrt(variance * np.linalg.inv(inputs.T @ inputs)[0, 0])


@pytest.mark.parametrize(("gusts", "seeing", "doing"), [(0.8, 1 / 3, 0.6), (0, 0, 0)])
def test_in_the_logs_of_the_windy_minigrid_a_step_forward_looks_safer_than_it_is(gusts, seeing, doing):
    """The walker starts facing east. The goal is south-east, so the demonstrator also accepts a turn south."""
    pytest.importorskip("minigrid")
    problem = {"gym": "woulda/WindyMiniGrid-v0", "task": "MiniGrid-Empty-5x5-v0", "gusts": gusts, "max_steps": 1}
    for policy, turned in (("natural", seeing), ("always:2", doing)):
        rows = woulda.collect(problem, policy, 300 if gusts else 20, seed=0).table.filter(action=2)
        assert rows["obs_image"].n_unique() == 1
        assert (rows["next_obs_direction"] != 0).mean() == pytest.approx(turned, abs=0.08)


def test_the_demonstrator_of_the_windy_minigrid_always_arrives():
    pytest.importorskip("minigrid")
    rows = woulda.collect("woulda/WindyMiniGrid-v0", "natural", 30, seed=0).table
    assert (rows["reward"] > 0.8).sum() == 30


def test_in_the_logs_of_the_windy_pendulum_a_push_seems_to_do_nothing():
    pytest.importorskip("mujoco")
    problem = {"gym": "woulda/WindyInvertedPendulum-v0", "max_episode_steps": 40}
    natural, imposed = (woulda.collect(problem, policy, 12, seed=0).table for policy in ("natural", "uniform"))
    assert not natural["terminated"].any()
    seeing, doing = (
        slope(rows["next_obs"].to_numpy()[:, 2], rows["action"], rows["obs"].to_numpy()) for rows in (natural, imposed)
    )
    assert abs(seeing[0]) + 3 * seeing[1] < 0.05 and doing[0] - 3 * doing[1] > 0.2


def test_in_the_logs_of_the_manuals_pong_a_move_seems_to_steer_the_hidden_ball():
    pytest.importorskip("ale_py")
    (source,) = (text for *_, text in examples(ROOT / "docs" / "confound.md") if "def foggy_pong" in text)
    manual = {"gymnasium": gymnasium, "np": np, "woulda": woulda}
    exec(source.partition("\nframes = ")[0], manual)
    scores = []
    for policy in ("natural", "uniform"):
        rows = woulda.collect({"gym": manual["foggy_pong"], "steps": 800}, policy, 1, seed=0).table
        before, after = (rows[name].to_numpy()[:, 34:194] for name in ("obs", "next_obs"))
        enters = ~(before == 236).any(axis=(1, 2)) & (after == 236).any(axis=(1, 2))
        ball = np.array([np.nonzero(frame == 236)[0].mean() for frame in after[enters]])
        paddle = [np.nonzero(frame[:, 140] == 147)[0].mean() for frame in before[enters]]
        down = np.array([0, 0, -1, 1, -1, 1])[rows["action"].to_numpy()[enters]]
        scores.append(np.divide(*slope(ball, down, paddle)))
    assert scores[0] > 4 and abs(scores[1]) < 2.5


@pytest.mark.parametrize(
    ("library", "problem", "cause"),
    [
        ("minigrid", {"gym": "woulda/WindyMiniGrid-v0", "gusts": 2}, "share of the steps"),
        ("minigrid", {"gym": "woulda/WindyMiniGrid-v0", "task": "MiniGrid-DoorKey-5x5-v0"}, "opens no doors"),
        ("minigrid", {"gym": "woulda/WindyMiniGrid-v0", "task": "MiniGrid-Dynamic-Obstacles-5x5-v0"}, "cannot wait"),
        ("mujoco", {"gym": "woulda/WindyInvertedPendulum-v0", "gust": -1}, "standard deviation"),
    ],
)
def test_a_windy_task_refuses_wrong_settings(library, problem, cause):
    pytest.importorskip(library)
    with pytest.raises(WouldaError, match=cause):
        woulda.collect(problem, "natural", 1)
