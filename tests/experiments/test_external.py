import sys

import gymnasium
import numpy as np
import polars as pl
import pytest

import woulda
from woulda import WouldaError


class Leaner:
    """Pushes the cart the way that the pole is falling."""

    def __init__(self, briefing, rng):
        pass

    def act(self, obs, intent):
        return int(obs[2] + obs[3] > 0)


def test_a_gymnasium_environment_is_scored_by_its_return():
    results = woulda.run({"gym": "CartPole-v1", "max_episode_steps": 50}, [Leaner, "random"], runs=3, steps=200)
    assert results.mean("Leaner") == 50
    assert 10 < results.mean("random") < 40
    assert not results.summary()["metric"].str.contains("regret").any()


def test_a_run_is_the_same_alone_as_in_a_batch(tmp_path):
    results = woulda.run("FrozenLake-v1", "epsilon-greedy", runs=3, steps=300, out=tmp_path)
    trace = results.trace("epsilon-greedy", run=2)
    assert trace["reward"].mean() == results.per_run().filter(metric="reward", run=2)["value"].item()
    assert trace.filter(t=0)["obs"].unique().to_list() == [0]
    woulda.load(tmp_path).report(tmp_path / "report.html")


def test_continuous_actions_reach_the_environment():
    assert woulda.run("Pendulum-v1", "random", runs=2, steps=10).mean("random", "reward") < 0


@pytest.mark.parametrize(
    ("problem", "agent", "keys", "cause"),
    [
        ("CartPol-v1", "random", {}, "Did you mean"),
        ("FrozenLake-v1", "natural", {}, "does not suit"),
        ("FrozenLake-v1", {"name": "thompson", "logs": True}, {"logs": {"observational": 5}}, "logs"),
        ("FrozenLake-v1", "random", {"model": True}, "no model"),
    ],
)
def test_what_needs_a_model_is_refused(problem, agent, keys, cause):
    with pytest.raises(WouldaError, match=cause):
        woulda.run(problem, agent, **keys)


def gusty(chance):
    return lambda: woulda.confound(
        gymnasium.make("CartPole-v1"),
        {"gust": f"bernoulli({chance})"},
        action=lambda action, gust: action ^ gust,
        demonstrator=lambda obs, gust: (obs[2] + obs[3] > 0) ^ gust,
    )


def test_a_lambda_gives_the_same_on_workers_and_its_folder_notices_a_change(tmp_path):
    problem = {"gym": gusty(0.3), "max_episode_steps": 20}
    keys = {"agents": ["natural", "random"], "runs": 2, "steps": 40}
    shared = woulda.run(problem, **keys, jobs=2, out=tmp_path)
    assert shared.per_run().equals(woulda.run(problem, **keys, jobs=1).per_run())
    assert shared.mean("natural") == 20
    with pytest.raises(WouldaError, match="changed"):
        woulda.run(problem | {"gym": gusty(0.4)}, **keys, out=tmp_path)


def test_the_command_line_finds_an_id_that_a_module_of_yours_registers(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gymnasium.envs.registration, "registry", dict(gymnasium.registry))
    (tmp_path / "my_poles.py").write_text(
        "import gymnasium, woulda\n"
        "def make(side=0):\n"
        "    return woulda.confound(gymnasium.make('CartPole-v1'), demonstrator=lambda: side)\n"
        "gymnasium.register('MyPole-v0', make, max_episode_steps=4)\n"
    )
    assert cli("collect", "my_poles:MyPole-v0", "-n", 3, "--set", "side=1", "-o", "log.parquet").status == 0
    assert pl.read_parquet("log.parquet")["action"].to_list() == [1] * 12
    assert str(tmp_path) not in sys.path
    (tmp_path / "race.toml").write_text('problem = "my_poles:MyPole-v0"\nagents = ["natural"]\nruns = 1\nsteps = 8')
    assert cli("run", "race.toml", "--out", "race").status == 0
    assert woulda.load("race").mean("natural") == 4


def test_a_log_of_vectors_values_a_policy_in_each_form():
    log = woulda.collect({"gym": Signs}, "uniform", 300, seed=0)
    for policy in ("obs[1] > 0", lambda obs, intent, t: 1 * (obs[:, 1] > 0)):
        found = woulda.evaluate(log, policy, estimators=["snipw"])
        assert found["snipw"].value == pytest.approx(1)
    assert woulda.evaluate(log, "obs[0] > 0", estimators=["snipw"])["snipw"].value == pytest.approx(0.5, abs=0.15)


class Signs(gymnasium.Env):
    """Pays for guessing the sign of the second number."""

    observation_space = gymnasium.spaces.Box(-1, 1, (2,), float)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.np_random.uniform(-1, 1, 2)
        return self.obs, {}

    def step(self, action):
        return np.zeros(2), float(action == (self.obs[1] > 0)), True, False, {}


class Doors(gymnasium.Env):
    """Offers a mask for each of two numbers, and pays `fine` for a step outside it. An episode has `length` steps."""

    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.MultiDiscrete([2, 3])

    def __init__(self, fine=-1.0, length=2):
        self.fine, self.length = fine, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.open = 0, self.np_random.integers([2, 3])
        return 0, {}

    def action_masks(self):
        return np.concatenate([np.arange(2) == self.open[0], np.arange(3) == self.open[1]])

    def step(self, action):
        reward = 1.0 if (action == self.open).all() else self.fine
        self.t, self.open = self.t + 1, self.np_random.integers([2, 3])
        return 0, reward, self.t == self.length, False, {}


def test_only_maskable_ppo_keeps_to_a_mask_that_is_offered():
    results = woulda.run({"gym": Doors}, [{"name": "maskable-ppo", "label": "masked"}, "random"], runs=1, steps=64)
    assert results.mean("masked", metric="episode_return") == results.mean("masked", metric="final_return") == 2
    assert results.mean("random", metric="episode_return") < 0


@pytest.mark.parametrize(("length", "limit", "earned"), [(1500, {}, 1000), (1500, {"max_episode_steps": 2000}, 1500)])
def test_results_say_when_test_episodes_were_cut_off(length, limit, earned):
    results = woulda.run({"gym": Doors, "fine": 1, "length": length, **limit}, ["random"], runs=1, steps=0)
    assert results.mean("random") == earned
    assert ("max_episode_steps" in str(results)) == (earned < length)


def test_a_reward_must_be_a_number():
    with pytest.raises(WouldaError, match="gives the reward nan"):
        woulda.collect({"gym": Doors, "fine": np.nan}, "uniform", 20, seed=0)


ONE_POLE = gymnasium.make("CartPole-v1")


@pytest.mark.parametrize(
    ("problem", "cause"),
    [
        (ONE_POLE, "each run needs an environment of its own"),
        ({"gym": lambda: ONE_POLE}, "same environment each time"),
        ({"gym": lambda: 3}, "return one gymnasium.Env"),
        ({"gym": Signs, "size": 2}, "cannot make 'Signs'"),
        ({"gym": Signs, "discount": 2}, "discount"),
        ({"gym": Signs}, "no natural action"),
    ],
)
def test_a_wrong_problem_is_refused(problem, cause):
    with pytest.raises(WouldaError, match=cause):
        woulda.collect(problem, "natural", 1)
