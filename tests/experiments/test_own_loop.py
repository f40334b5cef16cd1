"""`woulda.make_agent`: a loop of the user's own learns as an experiment does, and refuses what would mislead."""

import gc
import pickle
import random
import threading
from collections import deque
from dataclasses import replace
from functools import cache

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from racing import Switcher

import woulda
from woulda import WouldaError
from woulda.agents.registry import built_in
from woulda.envs.simulator import Options
from woulda.experiments.play import trace

OWN = {
    "shop": woulda.Problem(
        woulda.SCM(
            values={"X": [0, 1, 2, 3]},
            equations={"purse": "categorical([0.3, 0.3, 0.4])", "X": "0", "Y": "bernoulli(0.2 * X)"},
        ),
        action="X",
        reward="Y",
        observe=["purse"],
        allowed="X <= purse + 1",
    ),
    "uneven": woulda.Problem(
        woulda.SCM(
            values={"A": [0, 1], "B": [0, 1, 2]},
            equations={"A": "0", "B": "0", "M": "A ^ bernoulli(0.2)", "Y": "bernoulli(0.2 * B + 0.3 * M)"},
        ),
        decisions={"A": [], "B": ["A"]},
        reward="Y",
        feedback=["M"],
    ),
}
SEED = 3
SEEN = {"observational": 40}
BOTH = {"observational": 40, "experimental": 40}
SMALL = {"n_envs": 1, "policy_kwargs": {"net_arch": [8]}}
ROLLOUTS = SMALL | {"n_steps": 16, "batch_size": 16, "n_epochs": 1, "learning_rate": 0.03}
REPLAY = SMALL | {"learning_starts": 20, "batch_size": 8, "train_freq": 4}
SEARCH = {"episodes": 1, "draws": 1, "model": True}
BASE = {"rewards": [0, 1], "mapped": [0, 1], "chances": [[0.5, 0.5]], "images": ["do(X=1)"], "error": 0}
CUE = {"problem": {"flip": 0.2}, "differs": ["S"], "experimental": 40}
BANDITS = "thompson ucb kl-ucb epsilon-greedy exp3 successive-rejects random natural auto"
CASES = [
    *((name, "warning-lamp", {}, None) for name in BANDITS.split()),
    *((name, "contextual", {}, None) for name in ["linucb", "linear-thompson", "auto"]),
    *((name, "greedy-casino", {}, BOTH) for name in ["causal-thompson", "b-kl-ucb", "data-fusion", "cloning"]),
    *((name, "benign", {}, None) for name in ["c-ucb", "c-thompson", "hac-ucb"]),
    *((name, "medical", {}, SEEN) for name in ["causal-ucbvi", "naive-planning", "auto"]),
    *((name, "medical", {}, None) for name in ["ucbvi", "q-learning", "posterior-sampling", "model-planning"]),
    *((name, "relapse-regime", {}, None) for name in ["ofu-dtr", "ps-dtr"]),
    ("uc-dtr", "treatment-regime", {}, None),
    ("auto", "pomis-2", {}, None),
    ("auto", "uneven", {}, None),
    *((name, "linear-soft", {}, None) for name in ["linsem-thompson", "linsem-ucb"]),
    *((name, "cbo-toy", {}, None) for name in ["bo", "cbo", "random"]),
    *((name, "medical", {"updates": 2}, SEEN) for name in ["offline-dqn", "causal-dqn"]),
    *((name, "medical", SEARCH, None) for name in ["cf-gps", "gps-like", "mb-ps"]),
    *((name, "windy-cartpole", ROLLOUTS, None) for name in ["ppo", "fast-ppo"]),
    ("maskable-ppo", "shop", ROLLOUTS, None),
    ("a2c", "medical", SMALL | {"intent": True}, None),
    ("dqn", "medical", REPLAY, None),
    ("sac", "cbo-toy", REPLAY, None),
    ("thompson", "pomis-2", {"arms": "pomis"}, None),
    ("thompson", "contextual", {"observe": False}, None),
    ("dovi", "crossing", {}, SEEN),
    ("thompson", "shop", {"observe": False}, None),
    ("exp3", "shop", {}, None),
    ("q-learning", "oil-wildcatter", {}, None),
    *((name, "parallel", {}, None) for name in ["parallel-bandit", "importance-bandit"]),
    ("causal-cloning", "warning-lamp", {}, SEEN),
    ("instrumented-cloning", "shaky-hand", {}, SEEN),
    ("counterfactual-regret", "random-mdp", {}, None),
    ("counterfactual-regret", "random-mdp", {"model": True}, None),
    ("fixed", "contextual", {"policy": "always:1"}, None),
    ("invariant", "flipping-cue", {}, {"sources": [CUE], "experimental": 40}),
    ("transfer", "no-confounding", {"base": BASE, "base_steps": 4}, None),
]


@cache
def load(name):
    return OWN.get(name) or woulda.Problem.load(name)


def single(rows):
    """The one row of a field, as a user would hold it."""
    if rows is None or isinstance(rows, np.ndarray):
        return None if rows is None else rows.tolist()[0]
    return {name: single(values) for name, values in rows.items()}


def play(agent, problem, steps, delay=0):
    """The actions of a loop that meets the noise of run 0, and leaves out `t` where it can."""
    world = problem.simulate([0], agent._turns._setting.seed, Options(intent=problem.reveals_intent))
    actions, waiting = [], deque()
    for _ in range(steps):
        t = single(world.t) if delay else None
        actions.append(agent.act(single(world.obs), single(world.intent), t))
        step = {name: single(rows) for name, rows in world.step([actions[-1]])._asdict().items()}
        waiting.append(step | {"t": t})
        if len(waiting) > delay:
            agent.update(**waiting.popleft())
    return actions


def test_the_cases_hold_every_agent():
    assert {name for name, *_ in CASES} == set(built_in())


@pytest.mark.parametrize(("name", "problem", "options", "logs"), CASES, ids=[f"{a}-{b}" for a, b, *_ in CASES])
def test_on_the_same_noise_it_plays_as_in_an_experiment(name, problem, options, logs):
    problem, spec, steps = load(problem), {"name": name, **options}, 12 if "bo" in name else 48
    agent = woulda.make_agent(spec, problem, steps, seed=SEED, logs=logs)
    actions = play(agent, problem, steps)
    np.testing.assert_array_equal(actions, trace(agent._turns._setting, 0)["action"].to_numpy())
    assert all(type(action) in (int, np.ndarray) for action in actions)
    if options.get("n_envs"):
        trained = woulda.train(problem, spec, steps, seed=SEED)
        for own, other in zip(weights(agent), weights(trained), strict=True):
            np.testing.assert_array_equal(own.detach(), other.detach())


def weights(agent):
    return [agent.networks.actor.weights] if hasattr(agent, "networks") else list(agent.model.policy.parameters())


@pytest.mark.parametrize(("name", "problem"), [("thompson", "warning-lamp"), ("auto", "pomis-2"), ("ucbvi", "medical")])
def test_late_steps_are_learned_as_under_a_delay(name, problem):
    agent = woulda.make_agent(name, load(problem), 60, seed=SEED, delay=4)
    expected = trace(replace(agent._turns._setting, delay=4), 0)["action"].to_list()
    assert play(agent, load(problem), 60, delay=4) == expected


def test_steps_may_come_unannounced_late_shuffled_or_from_elsewhere():
    agent = woulda.make_agent("thompson", "greedy-casino")
    actions = [agent.act() for _ in range(40)]
    assert set(actions) == {0, 1}
    for action in [*sorted(actions), 1, 1]:
        agent.update(action=action, reward=action)
    assert agent.plays.ravel().tolist() == [actions.count(0), actions.count(1) + 2]
    assert agent.recommend() == pickle.loads(pickle.dumps(agent)).recommend() == 1


def test_a_search_learns_from_episodes_that_come_one_at_a_time():
    problem, spec = load("medical"), {"name": "cf-gps", "model": True, "intent": True, "draws": 2}
    agent = woulda.make_agent(spec, problem, 400, seed=SEED)
    assert agent.copies > 1
    play(agent, problem, 400)
    trained = woulda.train(problem, spec, 400, seed=SEED)
    assert agent.real_steps == trained.real_steps
    questions = [(obs, intent, 0) for obs in range(problem.observations.count) for intent in range(2)]
    assert [agent.recommend(*each) for each in questions] == [trained.recommend(*each)[0] for each in questions]


@pytest.mark.parametrize(
    ("spec", "problem"),
    [({"name": "ppo", **ROLLOUTS}, "medical"), ("counterfactual-regret", "random-mdp"), ("bo", "cbo-toy")],
)
def test_an_agent_that_cannot_wait_says_so_and_goes_on(spec, problem):
    agent = woulda.make_agent(spec, load(problem), 20)
    step = {"obs": 0, "intent": 0, "reward": 0, "next_obs": 0, "next_intent": 0}
    anything = np.zeros(agent.briefing.action_space.shape, int)
    with pytest.raises(WouldaError, match="update follows no act"):
        agent.update(action=anything, **step)
    action = agent.act(0, 0)
    with pytest.raises(WouldaError, match="act was called twice"):
        agent.act(0, 0)
    with pytest.raises(WouldaError, match="another obs, intent or action"):
        agent.update(action=anything if np.any(action) else 1, **step)
    agent.update(action=action, **step)
    agent.act(0, 0)


def test_a_deep_agent_shares_no_generator_lock_or_thread_with_its_user():
    import torch

    def draw():
        return random.random(), np.random.random(), torch.rand(1).item()  # noqa: NPY002

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)  # noqa: NPY002

    gc.collect()
    threads, spec = threading.active_count(), {"name": "ppo", **ROLLOUTS, "n_envs": 1}
    agents = [woulda.make_agent(spec, "greedy-casino", steps) for steps in (20, 40)]
    seed()
    draws = []
    with torch.no_grad():
        for _ in range(20):
            actions = [agent.act() for agent in agents]
            assert actions[0] == actions[1]
            draws.append(draw())
            for agent in agents:
                agent.update(action=actions[0], reward=actions[0])
    with pytest.raises(WouldaError, match="has played the 20 steps"):
        agents[0].act()
    woulda.train("greedy-casino", spec, 2)
    del agents, agent
    gc.collect()
    draws.append(draw())
    seed()
    assert draws == [draw() for _ in draws]
    for thread in threading.enumerate():
        if thread.name == "woulda agent":
            thread.join(10)
    assert threading.active_count() <= threads


def test_an_error_in_an_agents_own_loop_reaches_the_user():
    class Driver:
        batched = True

        def __init__(self, briefing, rng): ...

        def act(self, obs, intent, t): ...

        def drive(self, seen, step, finished):
            raise KeyError(step([1]).reward[0])

    agent = woulda.make_agent({"name": Driver, "intent": False}, "greedy-casino")
    agent.update(action=agent.act(), reward=1)
    with pytest.raises(KeyError, match="1"):
        agent.act()
    with pytest.raises(WouldaError, match="stopped by an error"):
        agent.act()


def test_it_takes_and_gives_the_points_of_a_gymnasium_environment():
    class Doors(gymnasium.Env):
        """It pays for repeating the two numbers that it shows."""

        action_space = spaces.MultiDiscrete([2, 2], start=[1, 1])

        def __init__(self, picture):
            parts = {"doors": self.action_space} | ({"sky": spaces.Box(0, 1, (2,))} if picture else {})
            self.observation_space = spaces.Dict(parts)

        def reset(self, *, seed=None, options=None):
            self.observation_space.seed(seed)
            self.obs = self.observation_space.sample()
            return self.obs, {}

        def step(self, action):
            assert self.action_space.contains(action)
            return self.obs, float((action == self.obs["doors"]).all()), True, False, {}

    for name, picture in ("thompson", False), ("linucb", True):
        env, agent = Doors(picture), woulda.make_agent(name, {"gym": Doors, "picture": picture}, 200)
        for episode in range(200):
            obs, _ = env.reset(seed=episode)
            action = agent.act(obs)
            agent.update(obs=obs, action=action, reward=env.step(action)[1], terminated=True)
        assert agent.recommend(obs).tolist() == obs["doors"].tolist()
        with pytest.raises(WouldaError, match="Invalid obs"):
            agent.act({"door": 1})
        with pytest.raises(WouldaError, match="Invalid action"):
            agent.update(obs=obs, action=[0, 1], reward=1, terminated=True)


def test_masks_are_kept_to():
    agent = woulda.make_agent("random", load("shop"))
    assert {agent.act(1) for _ in range(50)} == {0, 1, 2}
    assert {agent.act(1, mask=[False, True, True, True]) for _ in range(50)} == {1, 2}
    with pytest.raises(WouldaError, match="is ruled out"):
        agent.update(obs=1, action=3, reward=0)
    obs, info = gymnasium.make("Taxi-v4").reset(seed=0)
    agent = woulda.make_agent({"name": "maskable-ppo", **ROLLOUTS}, "Taxi-v4")
    with pytest.raises(WouldaError, match="needs the mask"):
        agent.act(obs)
    assert info["action_mask"][agent.act(obs, mask=info["action_mask"])]


def test_a_class_of_the_users_is_briefed_too():
    agent = woulda.make_agent({"name": Switcher, "rate": 1.0}, "greedy-casino")
    assert (agent.act(intent=0), agent.rate) == (1, 1.0)
    with pytest.raises(WouldaError, match="no method recommend"):
        agent.recommend(intent=0)


VALID = {"obs": 0, "intent": 1, "action": 1, "reward": 1, "next_obs": 1, "next_intent": 0}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": None}, "needs obs"),
        ({"obs": 99}, "Invalid obs 99"),
        ({"intent": None}, "needs intent"),
        ({"action": -1}, "Invalid action -1"),
        ({"action": None}, "needs the action"),
        ({"reward": float("nan")}, "Invalid reward"),
        ({"reward": "1"}, "Invalid reward"),
        ({"next_obs": None}, "needs next_obs"),
        ({"terminated": "no"}, "Invalid terminated"),
        ({"terminated": True}, "terminates at t = 0"),
        ({"t": 10**6}, "t must be a whole number"),
        ({"rewrad": 1}, "Did you mean 'reward'"),
        ({"feedback": 3}, "Invalid feedback"),
    ],
)
def test_a_faulty_step_is_refused_and_changes_nothing(change, message):
    agent = woulda.make_agent({"name": "thompson", "intent": True}, load("medical"))
    with pytest.raises(WouldaError, match=message):
        agent.update(**VALID | change)
    assert not agent.plays.any()
    agent.update(**VALID)
    assert agent.plays.sum() == 1


def test_other_slips_name_their_remedy():
    with pytest.raises(WouldaError, match="Remove the option n_envs"):
        woulda.make_agent({"name": "fast-ppo", "n_envs": 2}, "greedy-casino")
    with pytest.raises(WouldaError, match="feedback = False"):
        woulda.make_agent("auto", load("pomis-2")).update(action=0, reward=1)
    with pytest.raises(WouldaError, match="does not consider the action 0"):
        woulda.make_agent({"name": "thompson", "arms": "pomis"}, load("pomis-2")).update(action=0, reward=1)
    with pytest.raises(WouldaError, match="Pass terminated"):
        woulda.make_agent("q-learning", "FrozenLake-v1").update(obs=0, action=0, reward=0, next_obs=1)
    agent = woulda.make_agent("ps-dtr", load("relapse-regime"))
    with pytest.raises(WouldaError, match="expects t = 0, not 1"):
        agent.update(obs=0, action=0, reward=0, next_obs=0, t=1, feedback=dict.fromkeys(agent.briefing.feedback, 0))
    with pytest.raises(WouldaError, match="needs t"):
        agent.recommend(0)


ANY = st.sampled_from([0, 1, 0, 1, 0, 1, np.int64(1), 2, 3, 9, 99, -1, None, True, False, 0.5, float("inf"), "1"])
FIELDS = ["obs", "intent", "action", "reward", "next_obs", "next_intent", "terminated", "truncated", "t"]


@settings(max_examples=60)
@given(
    problem=st.sampled_from(["medical", "robot-walk", "random-mdp", "warning-lamp"]),
    changes=st.lists(st.dictionaries(st.sampled_from(FIELDS), ANY, max_size=2), min_size=1, max_size=6),
)
def test_the_direct_calls_do_just_what_the_checked_ones_do(problem, changes):
    spec = {"name": "q-learning", "intent": problem == "medical"}
    quick, slow = (woulda.make_agent(spec, load(problem)) for _ in range(2))
    assert quick._turns._direct
    slow._turns._direct = None

    def outcome(call, **arguments):
        try:
            return call(**arguments)
        except WouldaError as error:
            return str(error)

    for change in changes:
        step = VALID | {"terminated": False} | change
        question = {name: step.get(name) for name in ("obs", "intent", "t")}
        assert outcome(quick.act, **question) == outcome(slow.act, **question)
        assert outcome(quick.update, **step) == outcome(slow.update, **step)
        assert pickle.dumps(quick.state) == pickle.dumps(slow.state)
        assert quick.turn.clock == slow.turn.clock


def test_a_refused_action_is_shown_as_it_was_given():
    agent = woulda.make_agent("ucb", "greedy-casino")
    assert repr(agent) == "<Agent 'ucb' for 'greedy-casino'>"
    with pytest.raises(WouldaError, match=r"Invalid action 1\.5\. Give a whole number from 0 to 1"):
        agent.update(action=1.5, reward=1)
