"""Every standard space works, as observations and as actions."""

import copy
import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Sequence, Text, Tuple
from gymnasium.utils.env_checker import data_equivalence

import woulda
from woulda import WouldaError
from woulda.envs.codings import ActionCoding, ObservationCoding

IMAGE = Box(0, 255, (36, 36, 3), np.uint8)
FINITE = {
    "start": Discrete(3, start=-1),
    "choices": MultiDiscrete([[2, 3]], start=[[5, 0]]),
    "switches": MultiBinary(3),
    "whole box": Box(-1, 1, (2,), np.int64),
    "finite dict": Dict(a=Discrete(2), b=Tuple([MultiBinary(1), Discrete(3, start=1)])),
}
NUMBERS = FINITE | {
    "huge choice": Discrete(5_000_000),
    "many switches": MultiBinary(30),
    "large whole box": Box(0, 1000, (3,), np.int32),
    "matrix": Box(-1, 1, (2, 2)),
    "scalar": Box(-1, 1, ()),
    "tuple": Tuple([Discrete(2), Box(-1, 1, (2,))]),
    "dict": Dict(a=Discrete(2, start=3), b=Dict({"c d": Box(-1, 1, (2,))})),
}
SEEN = NUMBERS | {"image": IMAGE, "text": Text(5), "mission": Dict(image=IMAGE, mission=Text(5), side=Discrete(4))}


class Echo(gymnasium.Env):
    """Shows random points for three steps, and pays for the natural action."""

    def __init__(self, seen=None, actions=None):
        self.observation_space = copy.deepcopy(Discrete(2) if seen is None else seen)
        self.action_space = copy.deepcopy(Discrete(2) if actions is None else actions)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.action_space.seed(seed + 1)
        self.t = 0
        return self.show()

    def step(self, action):
        assert action in self.action_space
        reward = float(same(action, self.natural))
        self.t += 1
        obs, info = self.show()
        return obs, reward, False, self.t == 3, info

    def show(self):
        self.natural = self.action_space.sample()
        return self.observation_space.sample(), {"natural_action": self.natural}


def same(one, other):
    if isinstance(one, dict):
        return all(same(one[key], other[key]) for key in one)
    return all(map(same, one, other)) if isinstance(one, tuple) else np.array_equal(one, other)


def each(spaces):
    return pytest.mark.parametrize("space", spaces.values(), ids=spaces)


@each(SEEN)
def test_a_point_survives_its_code(space):
    space.seed(0)
    codings = [ObservationCoding(space), *([ActionCoding(space)] if space in NUMBERS.values() else [])]
    for coding, _ in itertools.product(codings, range(20)):
        point = space.sample()
        again = coding.decode(coding.encode(point))
        assert again in space and same(again, point)


@each(FINITE)
def test_a_finite_space_is_one_index(space):
    coding = ActionCoding(space)
    assert [coding.encode(coding.decode(index)) for index in range(len(coding.arms))] == list(range(len(coding.arms)))
    assert ObservationCoding(space).observations.space() == Discrete(len(coding.arms))


@each(NUMBERS)
def test_any_actions_can_be_natural_logged_and_random(space):
    problem = {"gym": Echo, "actions": space}
    assert woulda.collect(problem, "natural", 2, seed=0).table["reward"].to_list() == [1] * 6
    assert woulda.collect(problem, "uniform", 4, seed=0, intent=True).table["reward"].mean() < 1


class Keeper:
    """Keeps what it is shown."""

    def __init__(self, briefing, rng):
        self.logs = briefing.logs and briefing.logs.observational
        self.seen = []

    def act(self, obs, intent):
        self.seen.append(obs)
        return 0


@each(SEEN)
def test_any_observations_reach_an_agent_live_and_from_a_file(space, tmp_path):
    problem = {"gym": Echo, "seen": space}
    log = woulda.collect(problem, "natural", 2, seed=0)
    log.save(tmp_path / "log.parquet")
    direct, read = (woulda.train(problem, Keeper, 3, logs=logs) for logs in (log, tmp_path / "log.parquet"))
    coding = ObservationCoding(space)
    assert len(direct.seen) == 3 and direct.logs.weight.sum() == 6
    assert all(coding.decode(obs) in space for obs in [*direct.seen, *direct.logs.steps.obs])
    assert all(map(same, direct.logs.steps.obs, read.logs.steps.obs))


def test_logs_and_policies_use_the_values_of_a_discrete_space_with_a_start():
    problem = {"gym": Echo, "seen": Discrete(2, start=7), "actions": Discrete(2, start=1)}
    rows = woulda.collect(problem, "1 if obs == 7 else 2", 5, seed=0, intent=True).table
    assert set(zip(rows["obs"], rows["action"], strict=True)) == {(7, 1), (8, 2)}
    assert (rows["reward"] == (rows["action"] == rows["intent"])).all()


@pytest.mark.parametrize(
    ("seen", "actions", "agent", "intent", "policy"),
    [
        ("finite dict", "switches", "a2c", True, "ActorCriticPolicy"),
        ("dict", "tuple", "a2c", True, "ActorCriticPolicy"),
        ("huge choice", "start", "a2c", False, "ActorCriticPolicy"),
        ("image", "whole box", "dqn", False, "CnnPolicy"),
        ("image", "start", "a2c", True, "MultiInputActorCriticPolicy"),
        ("mission", "large whole box", "a2c", False, "MultiInputActorCriticPolicy"),
        ("text", "matrix", "sac", True, "SACPolicy"),
    ],
)
def test_stable_baselines_gets_the_policy_that_suits(seen, actions, agent, intent, policy):
    pytest.importorskip("stable_baselines3")
    problem = {"gym": Echo, "seen": SEEN[seen], "actions": NUMBERS[actions]}
    trained = woulda.train(problem, {"name": agent, "intent": intent, "n_envs": 2}, steps=10)
    assert type(trained.model.policy).__name__ == policy
    assert trained.model.num_timesteps >= 10


def test_a_network_learns_to_follow_its_intent_beside_a_dict():
    pytest.importorskip("stable_baselines3")
    ppo = {"name": "ppo", "intent": True, "learning_rate": 0.01, "n_epochs": 4}
    trained = woulda.train({"gym": Echo, "seen": SEEN["dict"]}, ppo, steps=500)
    SEEN["dict"].seed(0)
    obs = SEEN["dict"].sample()
    assert [trained.recommend(obs, intent, 0).item() for intent in (0, 1)] == [0, 1]


@pytest.mark.parametrize("name", ["start", "tuple", "dict", "mission"])
def test_minari_holds_the_environments_own_points(name, tmp_path, monkeypatch):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    problem = {"gym": Echo, "seen": SEEN[name], "actions": Discrete(2, start=4)}
    log = woulda.collect(problem, "natural", 1, seed=0)
    data = log.to_minari("echo-v0")
    assert data.observation_space == SEEN[name]
    assert data[0].actions.tolist() == log.table["action"].to_list()
    if name == "mission":
        assert data_equivalence(data[0].observations["image"][:-1], log.table["obs_image"].to_numpy())


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"actions": Text(3)}, "Actions must be numbers within bounds"),
        ({"actions": Box(-np.inf, np.inf, (1,))}, "Actions must be numbers within bounds"),
        ({"actions": OneOf([Discrete(2), Discrete(3)])}, "Actions must be numbers within bounds"),
        ({"seen": Sequence(Discrete(2))}, "no fixed size"),
    ],
)
def test_a_space_that_no_table_holds_is_refused(keys, cause):
    with pytest.raises(WouldaError, match=cause):
        woulda.collect({"gym": Echo, **keys}, "natural", 1)


def test_an_observation_outside_its_space_is_refused():
    def make():
        return gymnasium.wrappers.TransformObservation(Echo(), lambda obs: obs + 2, None)

    with pytest.raises(WouldaError, match="not in its space"):
        woulda.collect({"gym": make}, "natural", 1)


def test_minigrid_plays_with_its_mission():
    pytest.importorskip("minigrid")
    seen = woulda.train("minigrid:MiniGrid-Empty-5x5-v0", Keeper, steps=2).seen[0]
    assert seen["mission"] == "get to the green goal square" and seen["image"].shape == (7, 7, 3)
