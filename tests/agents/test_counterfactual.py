import numpy as np
import pytest
from reaching import reachable

import woulda
from woulda import SCM, Problem, WouldaError
from woulda.agents.counterfactual import regret
from woulda.agents.registry import AgentSpec
from woulda.envs.logs.histories import as_log, history_of
from woulda.envs.scenarios import abduct_where_possible, again
from woulda.envs.simulator import Simulator
from woulda.experiments.play import Setting, check, play
from woulda.experiments.play.match import Match
from woulda.experiments.studies.cfgps_2018 import wrong_demand
from woulda.scm_core.noise import noise_key

REPLAYING, WEIGHTING = ({"name": "counterfactual-regret", "model": model} for model in (True, False))


def scores(problem, agent, steps, runs=range(32), **options):
    return play(Setting(problem, AgentSpec.parse(agent), steps, **options), runs)


@pytest.mark.parametrize(("name", "horizon"), [("greedy-casino", 1), ("medical", 3)])
def test_regret_is_sublinear_with_either_source_and_far_less_with_replay(name, horizon):
    problem = Problem.load(name, horizon=horizon)

    def after_a_tenth_and_all(agent, steps):
        scored = scores(problem, agent, steps)
        return np.interp([steps / 10, steps], scored.checkpoints, scored.curves["counterfactual_regret"].mean(axis=0))

    weighting = after_a_tenth_and_all(WEIGHTING, 1000 * horizon)
    replaying = after_a_tenth_and_all(REPLAYING, 100 * horizon)
    for early, late in (weighting, replaying):
        assert late < 10**0.85 * early
    assert replaying[1] < weighting[0] / 2


def test_outcome_sampling_weighs_an_episode_as_worked_by_hand():
    """The first episode only sets the baselines, so the second reaches its two steps with probabilities 1/2 and 1/4."""
    scm = SCM(equations={"X": "bernoulli(0.5)", "Y": "normal(t, 1)"})
    problem = Problem(scm, action="X", reward="Y", horizon=2, discount=0.5, intent=False)
    agent = woulda.train(problem, WEIGHTING, 2)
    first, second = agent.state.baselines[0]
    for t, reward in enumerate([first - 0.5 * second + 1, second + 2]):
        agent.update(woulda.Step(0, None, agent.act(0, None, t), reward, {}, 0, None, t == 1, False, t))
    values = np.array([(1 + 0.5 * 2) * 2, 2 * 4])
    np.testing.assert_allclose(np.sort(agent.state.regrets[0, :, 0]), values[:, None] * [-0.5, 0.5])


def test_the_level_of_the_rewards_does_not_matter_to_outcome_sampling():
    def regret(offset):
        scm = SCM(values={"X": [0, 1, 2]}, equations={"X": "0", "Y": f"{offset} + bernoulli([0.2, 0.3, 0.6][X])"})
        return woulda.run(Problem(scm, action="X", reward="Y"), WEIGHTING, runs=50).table()[0, 2]

    assert regret(0) == regret(1000)


def test_regret_matching_finds_a_reward_that_only_a_detour_reaches():
    """The detour looks bad while the policy at its end is still random, so that state must be learned unvisited."""
    equations = {"X": "bernoulli(0.5)", "S": "prev(S) and X", "Y": "S if t == 2 else 0.3 * (t == 0 and not X)"}
    problem = Problem(
        SCM(initial={"S": "1"}, equations=equations), action="X", reward="Y", observe="prev(S)", horizon=3
    )
    for agent, steps in ((REPLAYING, 150), (WEIGHTING, 1500)):
        assert scores(problem, agent | {"intent": False}, steps, range(8)).finals["final_return"].min() == 1


@pytest.mark.parametrize("agent", [REPLAYING, WEIGHTING])
def test_a_run_is_the_same_alone_as_in_a_batch_where_episodes_end_apart(agent, monkeypatch):
    monkeypatch.setattr(regret, "_BATCH_STEPS", 100)
    problem = Problem.load("medical", horizon=4, terminal="Y")
    together, alone = (scores(problem, agent, 40, runs).curves["reward"] for runs in (range(6), range(4, 5)))
    assert np.array_equal(together[4], alone[0])


@pytest.mark.parametrize(("name", "roles"), [("greedy-casino", {}), ("medical", {"horizon": 3}), ("inventory", {})])
def test_planning_in_a_right_model_has_no_regret(name, roles):
    found = scores(Problem.load(name, **roles), "model-planning", 30, range(4))
    np.testing.assert_allclose(found.finals["counterfactual_regret"], 0, atol=1e-9)


def test_real_episodes_repair_a_wrong_noise_prior():
    results, best = (
        wrong_demand(runs=2, steps=2000, seed=0),
        Problem.load("inventory", horizon=5).optimum.interventional,
    )
    assert results.mean("cf-gps", "final_return") > 0.95 * best
    assert results.mean("mb-ps", "final_return") < 0.5 * best


def test_a_network_learns_sokoban_better_from_replay_than_from_the_prior():
    pytest.importorskip("torch")
    problem = Problem.load("po-sokoban", size=6, horizon=10)
    guided, unguided = (
        scores(
            problem, {"name": name, "episodes": 256, "draws": 2, "hidden": 32, "rate": 0.01}, 30_000, range(1)
        ).finals["success_rate"][0]
        for name in ("cf-gps", "mb-ps")
    )
    assert guided > max(unguided + 0.1, 0.5)


@pytest.mark.parametrize(
    ("name", "agent"),
    [("po-sokoban", "cf-gps"), ("sepsis", {"name": "cf-gps", "model": True}), ("greedy-casino", REPLAYING)],
)
def test_no_agent_can_reach_the_real_noise_seed_or_level(name, agent):
    if name == "po-sokoban":
        pytest.importorskip("torch")
    problem, seed = Problem.load(name), 987_654_321_012
    match = Match(
        Setting(problem, AgentSpec.parse(agent), 200, seed), range(1), record=("prev(room)",) * (name == "po-sokoban")
    )
    match.finish()
    found = reachable(match.player.agent)
    assert any(item is problem.granted_model.intervened.network for item in found)
    assert not any(isinstance(item, Simulator | Match | Setting) for item in found)
    sites = [node.site for node in problem.intervened.network.nodes.values()] + ["mask#0", "initial ticket#0"]
    secrets = [seed, *(int(noise_key(seed, "world", site)) for site in sites)]
    arrays = [item for item in found if isinstance(item, np.ndarray) and item.dtype.kind in "iuf"]
    assert not any(type(item) in (int, np.int64) and item in secrets for item in found)
    assert not any(np.isin(array, secrets).any() for array in arrays if array.dtype == np.int64)
    assert not any(np.may_share_memory(array, match.simulator.state) for array in arrays)
    if name == "po-sokoban":
        assert not any(item is problem for item in found)
        room = match.simulator.peek("prev(room)")[match.simulator.t.argmin()].ravel()
        flat = [array.reshape(-1, 49) for array in arrays if array.size % 49 == 0]
        assert not any((rooms == room).all(axis=1).any() for rooms in flat)


def test_a_replayed_scenario_is_not_the_real_noise():
    """With the same seed on both sides, noise that the log says nothing about must still be drawn afresh."""
    scm = SCM(noise={"U": "bernoulli(0.5)"}, equations={"X": "bernoulli(0.5)", "Y": "U * X"})
    problem = Problem(scm, action="X", reward="Y")
    real = woulda.collect(problem, "always:1", 2000, seed=0).rewards
    guessed = woulda.replay(problem, woulda.collect(problem, "always:0", 2000, seed=0), "always:1", seed=0).returns
    assert (guessed[:, 0] == real).mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("name", "agent", "message"),
    [
        ("medical", "counterfactual-regret", "a horizon"),
        ("po-sokoban", "counterfactual-regret", "finite observations"),
        ("medical", {"name": "cf-gps", "episodes": 4096, "draws": 64}, "at most 100,000"),
        ("medical", {"name": "cf-gps", "model": True, "observe": False}, "observations of its model"),
    ],
)
def test_unsuitable_problems_are_refused(name, agent, message):
    with pytest.raises(WouldaError, match=message):
        check(Setting(Problem.load(name), AgentSpec.parse(agent), 100))


@pytest.mark.parametrize("agent", ["cf-gps", "gps-like", "counterfactual-regret"])
@pytest.mark.parametrize("noise", ["bernoulli({})", "uniform(0, {})"])
def test_an_episode_that_the_model_calls_impossible_is_no_end_of_learning(agent, noise):
    """The model never starts at S = 2, and its rewards are lower than many real ones. In both, action 1 is best."""

    def problem(start, most):
        equations = {"X": "bernoulli(0.5)", "S": "prev(S)", "Y": f"X + 0.5 * {noise.format(most)}"}
        scm = SCM(initial={"S": f"categorical({start})"}, equations=equations)
        return Problem(scm, action="X", reward="Y", observe="prev(S)", horizon=2, intent=False)

    real, model = problem([0.45, 0.45, 0.1], 0.5), problem([0.5, 0.5, 0], 0)
    results = woulda.run(real, [{"name": agent, "model": True}], runs=2, steps=160, model=model, progress=False)
    assert results.mean(f"{agent} (model)", "reward") > 0.85


def test_an_impossible_episode_gets_the_prior_and_the_others_their_own_posteriors():
    equations = {"H": "prev(H)", "X": "bernoulli(0.5)", "Y": "H + 4 * X * bernoulli(0.5)"}
    scm = SCM(initial={"H": "bernoulli(0.3)"}, hidden=["H"], equations=equations)
    problem = Problem(scm, action="X", reward="Y", horizon=2)
    rewards, runs = np.tile([[1, 1], [0, 1], [9, 9], [0, 0]], (500, 1)), np.arange(2000)
    table = {"episode": runs.repeat(2), "X": np.zeros(4000, int), "Y": rewards.ravel()}
    history = history_of(problem, as_log(problem, table).of_kind("imposed"))
    noise = abduct_where_possible(problem, history, runs, 0, 0)
    hidden = again(problem, noise, lambda obs, intent, t: 0 * t, runs, 0).returns(1).reshape(-1, 4).mean(axis=0) / 2
    assert hidden == pytest.approx([1, 0.3, 0.3, 0], abs=0.07)
    assert (hidden[0], hidden[3]) == (1, 0)
