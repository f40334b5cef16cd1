import numpy as np
import pytest

import woulda
from woulda import SCM, Problem, WouldaError
from woulda.agents.kernel_agent import KernelAgent, ignore
from woulda.agents.registry import AgentSpec, Entry, built_in
from woulda.agents.yardsticks import _follow
from woulda.envs.offline_data import LogSizes
from woulda.experiments.play import Setting, play, trace
from woulda.experiments.play.match import Match

# The best arm is never the last allowed one, and ruled-out arms lie on both sides of it.
MEANS = [0.9, 0.2, 0.7, 0.4, 1.0]
BEST = {0: 1, 1: 2, 2: 2}


def shop(budget="categorical([0.3, 0.3, 0.4])", reward="bernoulli(means[X])", **roles):
    scm = SCM(
        constants={"means": MEANS},
        values={"X": [0, 1, 2, 3, 4]},
        equations={"budget": budget, "X": "1", "Y": reward},
    )
    return Problem(scm, action="X", reward="Y", observe=["budget"], allowed="X > 0 and X <= budget + 1", **roles)


SHOP = shop()
UNEVEN = Problem(
    SCM(values={"A": [0, 1], "B": [0, 1, 2, 3]}, equations={"A": "0", "B": "0", "Y": "3 + A"}),
    decisions={"A": [], "B": ["A"]},
    reward="Y",
)
LEARNERS = [
    "thompson",
    "causal-thompson",
    "ucb",
    "kl-ucb",
    "b-kl-ucb",
    "epsilon-greedy",
    "exp3",
    "successive-rejects",
    "auto",
    "linucb",
    "linear-thompson",
]


def setting(agent, problem=SHOP, steps=600, **rest):
    return Setting(problem, AgentSpec.parse(agent), steps, logs=LogSizes(observational=20), **rest)


def test_a_fixed_policy_keeps_to_the_mask_or_is_stopped():
    assert play(setting({"name": "fixed", "policy": "min(budget + 1, 2)"}), range(2)).finals["simple_regret"].max() == 0
    with pytest.raises(WouldaError, match="The action 3 is ruled out"):
        play(setting({"name": "fixed", "policy": "always:3"}), range(2))


@pytest.mark.parametrize("agent", LEARNERS)
def test_learners_find_the_best_allowed_arm(agent):
    match = Match(setting(agent, steps=900), range(9))
    match.finish()  # It would refuse an arm that is ruled out.
    obs = np.arange(3)[:, None].repeat(9, axis=1)
    answers = match.player.agent.recommend(obs, np.ones_like(obs), np.zeros_like(obs))
    assert (answers == np.array(list(BEST.values()))[:, None]).mean() > 0.9
    assert SHOP.allowed[obs, answers].all()


@pytest.mark.parametrize("agent", ["random", "thompson", "ucb", "epsilon-greedy", "exp3"])
@pytest.mark.parametrize("observe", [True, False])
@pytest.mark.parametrize(
    "problem", [SHOP, shop(reward="normal(means[X], 1)"), UNEVEN], ids=["wins", "normal", "decisions"]
)
def test_the_fused_loop_masks_just_as_the_plain_one_does(agent, observe, problem):
    if agent == "exp3" and not np.isfinite(problem.reward_range).all():
        agent = "auto"
    chosen = setting({"name": agent, "observe": observe}, problem, 80, delay=2)
    fused, plain = Match(chosen, range(3)), Match(chosen, range(3))
    fused.finish()
    plain.player.agent.drive(plain)
    assert np.array_equal(fused.scorer.running.history, plain.scorer.running.history, equal_nan=True)


@pytest.mark.parametrize(
    "agent",
    [
        "random",
        {"name": "epsilon-greedy", "epsilon": 1},
        {"name": "exp3", "gamma": 1},
        {"name": "exp3", "gamma": 0},
    ],
)
def test_exploration_is_uniform_over_the_allowed_arms(agent):
    steps = trace(setting(agent, steps=1500), 0).filter(budget=2)
    assert np.bincount(steps["action"], minlength=5) / len(steps) == pytest.approx(
        [0, 1 / 3, 1 / 3, 1 / 3, 0], abs=0.06
    )


def test_random_play_is_uniform_over_each_decisions_own_values():
    finals = play(Setting(UNEVEN, AgentSpec.parse("random"), 400), range(20)).finals
    assert [2 * finals["reward"].mean(), finals["final_return"].mean()] == pytest.approx([3.5, 3.5], abs=0.04)


def test_a_bandit_learner_takes_the_nothing_that_an_early_decision_pays():
    agent = woulda.train(UNEVEN, "thompson", steps=40)
    agent.update(woulda.Step(0, None, 1, 0.0, {}, 2, None, False, False, 0))
    assert (agent.means[0, 0, :2].tolist(), agent.plays[0, 0, 2:].sum()) == ([0, 0], 0)
    with pytest.raises(WouldaError, match="Invalid reward 0"):
        agent.update(woulda.Step(2, None, 1, 0.0, {}, 2, None, True, False, 1))


@pytest.mark.parametrize("agent", ["linucb", "random", {"name": "thompson", "observe": False}])
def test_a_mask_may_read_a_continuous_observation(agent):
    finals = play(setting(agent, shop("uniform(0, 3)"), 100), range(2)).finals
    assert np.isfinite(finals["simple_regret"]).all()


def test_auto_keeps_the_arms_that_the_graph_would_drop_if_all_were_allowed():
    scm = SCM(equations={"Z": "bernoulli(0.1)", "X": "Z", "Y": "bernoulli(0.1 + 0.8 * X)"})
    for objective in ("cumulative", "simple"):
        problem = Problem(scm, intervene=["Z", "X"], reward="Y", allowed={"X": "X == 0"}, objective=objective)
        assert problem.arms[woulda.train(problem, "auto", steps=100).recommend(0, None).item()] == {"Z": 1}


def test_the_fused_loop_refuses_a_kernel_that_plays_a_ruled_out_arm():
    def careless(briefing, rng):
        return KernelAgent(briefing, rng, 1, _follow, ignore, None)

    careless.__module__ = "woulda.agents"
    spec = AgentSpec("random", "careless", Entry(careless, {}, 8, masks=True))
    with pytest.raises(WouldaError, match="'careless', at step 0: The action 0 is ruled out"):
        play(Setting(SHOP, spec, 10), range(2))


@pytest.mark.parametrize("name", [name for name, entry in built_in().items() if not entry.masks])
def test_other_agents_refuse(name):
    with pytest.raises(WouldaError, match="every action to be allowed"):
        woulda.train(SHOP, name, steps=10)


@pytest.mark.parametrize("name", ["successive-rejects", "b-kl-ucb"])
def test_agents_that_drop_arms_for_good_must_see_what_the_mask_reads(name):
    with pytest.raises(WouldaError, match="what decides which arms are allowed"):
        woulda.train(SHOP, {"name": name, "observe": False}, steps=100)


def test_a_trained_agent_that_does_not_observe_is_given_its_mask():
    agent = woulda.train(SHOP, {"name": "thompson", "observe": False}, steps=300)
    assert agent.recommend(0, None, mask=[0, 1, 1, 0, 0]).item() == 2
    assert agent.act(0, None, mask=[False, True, False, False, False]).item() == 1
    for mask, message in [(None, "Pass them as `mask`"), ([0] * 5, "allows no arm"), ([1, 1], "shape")]:
        with pytest.raises(WouldaError, match=message):
            agent.act(0, None, mask=mask)


class Last:
    def __init__(self, briefing, rng):
        self.masks = []

    def act(self, obs, intent, mask):
        self.masks.append(mask.tolist())
        return np.flatnonzero(mask)[-1]


def test_a_users_class_gets_a_mask_wherever_it_asks_for_one():
    assert woulda.train("greedy-casino", Last, steps=1).masks == [[True, True]]
    assert {tuple(mask) for mask in woulda.train(SHOP, Last, steps=50).masks} == set(map(tuple, SHOP.allowed.tolist()))


def test_a_recommendation_that_is_ruled_out_gets_no_score_unless_it_cannot_come_up():
    class Dreamer(Last):
        def recommend(self, obs, intent, mask):
            return 4

    class Follower(Last):
        def recommend(self, obs, intent, mask):
            return intent

    assert "ruled out" in play(setting(Dreamer, steps=5), range(1)).absent["simple_regret"]
    assert play(setting(Follower, steps=5), range(1)).finals["simple_regret"] == pytest.approx(0.35)
    with pytest.raises(WouldaError, match="The action 4 is ruled out"):
        play(setting(Dreamer, shop(horizon=2), 4), range(1))
