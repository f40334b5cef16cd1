import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import woulda
from woulda import WouldaError
from woulda.envs.external import _Coding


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


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([2, 3], start=[5, 0]),
        spaces.Dict(a=spaces.Discrete(2), b=spaces.Tuple([spaces.Discrete(4), spaces.Discrete(3, start=1)])),
        spaces.Box(-1, 1, (2, 2)),
    ],
)
@given(seed=st.integers(0, 100))
def test_a_point_survives_its_code(space, seed):
    space.seed(seed)
    point, coding = space.sample(), _Coding(space, 100)
    again = coding.decode(coding.encode(point))
    assert again in space
    assert np.array_equal(gymnasium.spaces.flatten(space, again), gymnasium.spaces.flatten(space, point))
