"""A kind of problem that is neither a model nor a Gymnasium environment, with all that the interface has room for."""

import numpy as np
import pytest
from gymnasium import spaces

import woulda
from woulda import WouldaError
from woulda.envs.arms import Arms
from woulda.envs.interface import BaseProblem
from woulda.envs.observations import Observations, as_objects
from woulda.envs.simulator import PythonSimulator
from woulda.envs.task import Decision, TaskSpec


class Doors(BaseProblem):
    """Pick one of three doors. An empty one that was not picked is opened, and ruled out. Then pick again."""

    has_natural_action = True
    fingerprint = "doors"

    def __init__(self):
        shown = spaces.Dict(picked=spaces.Discrete(4, start=-1), stage=spaces.Box(0, 255, (2, 3), np.uint8))
        super().__init__(
            "doors",
            Arms.finite({"door": np.arange(3)}, optional=False),
            Observations(structure=shown),
            decisions=[Decision(("guess",), sees=()), Decision(("choice",), sees=("picked", "stage"))],
            masked=True,
            horizon=2,
            can_end=False,
        )

    def simulate(self, runs, seed, options=None):
        return Show(self, runs, seed, options)


class Show(PythonSimulator):
    def __init__(self, problem, runs, seed, options):
        self.prize, self.picked, self.opened = np.zeros((3, len(runs)), int)
        super().__init__(problem, runs, seed, options)

    def begin(self, lanes):
        self.prize[lanes] = 3 * self.noise("prize", "uniform", ())[lanes]
        self.picked[lanes] = self.opened[lanes] = -1

    def move(self, actions):
        is_last = self.t == 1
        empty = (np.arange(3) != self.prize[:, None]) & (np.arange(3) != actions[:, None])
        self.opened = np.where(is_last, self.opened, empty.argmax(axis=1))
        self.picked = actions.copy()
        return is_last & (actions == self.prize), np.zeros(self.size, bool), np.zeros(self.size, bool)

    def observe(self):
        stages = (255 * self.mask[:, None, :].repeat(2, axis=1)).astype(np.uint8)
        return as_objects([{"picked": int(a), "stage": b.copy()} for a, b in zip(self.picked, stages, strict=True)])

    @property
    def mask(self):
        return np.arange(3) != self.opened[:, None]

    @property
    def natural(self):
        return np.maximum(self.picked, 0)


class Switcher:
    def __init__(self, briefing, rng):
        self.briefing, self.steps = briefing, []

    def act(self, obs, intent, t, mask):
        assert obs in self.briefing.observation_space
        if not self.briefing.decisions[t % 2].sees:
            return 0
        return next(door for door in np.flatnonzero(mask) if door != obs["picked"])

    recommend = act

    def update(self, step):
        self.steps.append(step)


class Stayers:
    batched = True

    def __init__(self, briefing, rng): ...
    def update(self, step): ...
    def act(self, obs, intent, t, mask):
        assert mask.shape == (len(obs), 3)
        return [max(each["picked"], 0) for each in obs]


def test_users_agents_play_it_in_an_experiment(tmp_path):
    results = woulda.run(Doors(), [Switcher, Stayers], runs=20, steps=200, seed=0, out=tmp_path)
    assert results.mean("Switcher", "final_return") == pytest.approx(2 / 3, abs=0.04)
    assert 2 * results.mean("Stayers", "reward") == pytest.approx(1 / 3, abs=0.04)
    assert not results.summary()["metric"].str.contains("regret").any()
    paid = results.per_run().filter(agent="Switcher", metric="reward", run=7)["value"].item()
    assert results.trace("Switcher", run=7)["reward"].mean() == paid


def test_steps_carry_its_observations_and_masks():
    agent = woulda.train(Doors(), Switcher, steps=2)
    first, second = agent.steps
    assert (agent.briefing.masked, agent.briefing.graph.nodes) == (True, ())
    mask = second.feedback["mask"]
    assert (first.feedback["mask"].sum(), mask.sum(), first.feedback["next_mask"].tolist()) == (3, 2, mask.tolist())
    assert (second.obs["picked"], second.obs["stage"][0].tolist()) == (0, (255 * mask).tolist())
    assert (first.terminated, second.terminated, second.next_obs["picked"]) == (False, True, second.action)


def test_its_logs_keep_to_the_masks():
    logs = woulda.train(Doors(), Switcher, steps=1, logs={"observational": 30, "experimental": 200}).briefing.logs
    steps = logs.experimental.steps
    assert steps.feedback["mask"][np.arange(400), steps.action].all()
    assert logs.experimental.propensity[:2].tolist() == [1 / 3, 1 / 2]
    assert [obs["picked"] for obs in logs.observational.steps.obs] == [-1, 0] * 30


def test_an_action_that_is_ruled_out_is_refused():
    class Peeker(Switcher):
        def act(self, obs, intent, t, mask):
            return mask.argmin()

    with pytest.raises(WouldaError, match=r"Agent 'Peeker', at step 1: The action \d is ruled out"):
        woulda.train(Doors(), Peeker, steps=2)


class Unaware:
    def __init__(self, briefing, rng): ...
    def act(self, obs, intent): ...


@pytest.mark.parametrize(
    ("agent", "keys", "cause"),
    [
        ({"name": "ppo", "observe": False}, {}, "'maskable-ppo'"),
        (Unaware, {}, "a parameter `mask`"),
        (Switcher, {"model": True}, "no model to grant"),
    ],
)
def test_what_it_lacks_and_agents_that_cannot_play_it_are_refused(agent, keys, cause):
    with pytest.raises(WouldaError, match=cause):
        woulda.run(Doors(), agent, **keys)


def test_action_and_intervene_are_each_one_decision():
    medical, parallel = woulda.Problem.load("medical"), woulda.Problem.load("parallel", n=2)
    assert medical.decisions == (Decision(("X",), sees=("prev(S)",)),)
    assert woulda.Briefing.of(parallel, runs=1, steps=1).decisions == (Decision(("X1", "X2"), sees=()),)


def test_a_simulator_may_change_its_arrays_in_place_and_give_flags_as_numbers():
    class Counter(PythonSimulator):
        count = np.zeros(2, int)

        def begin(self, lanes):
            self.count[lanes] = 0

        def observe(self):
            return self.count

        def move(self, actions):
            self.count += 1
            return actions, np.array([0, 1]), np.zeros(2, int)

    task = TaskSpec("count", Arms.finite({"a": np.arange(2)}, optional=False), Observations({"n": ()}))
    step = Counter(task, [0, 1], seed=0).step([0, 0])
    assert (step.obs.tolist(), step.next_obs.tolist(), step.terminated.tolist()) == ([0, 0], [1, 1], [False, True])
