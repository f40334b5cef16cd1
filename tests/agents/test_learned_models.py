"""The models that a search fits for itself, and the search by advantages."""

import pickle

import numpy as np
import pytest

from woulda import SCM, Briefing, Problem, WouldaError
from woulda.agents.counterfactual._learned import ModelLearner
from woulda.agents.registry import AgentSpec
from woulda.envs.episodes import EpisodeBuffer
from woulda.envs.external import ExternalProblem
from woulda.envs.offline_data import LogSizes
from woulda.envs.rollout import rollout
from woulda.envs.scenarios import AsLogged, abduct, again
from woulda.envs.simulator import Options
from woulda.experiments.play import Setting, check, play
from woulda.experiments.play.match import Match


def learned(problem, episodes, intent=False, policy="uniform"):
    learner = ModelLearner(Briefing.of(problem, 1, 1, intent))
    played = rollout(problem, policy, range(episodes), 0, Options(intent=intent))
    return learner, played, learner.fit([played], np.random.default_rng(0))


def trained(problem, agent, steps, runs=range(1), **options):
    match = Match(Setting(problem, AgentSpec.parse(agent), steps, **options), runs)
    match.finish()
    return match.player.agent


@pytest.mark.parametrize(
    ("name", "roles"),
    [
        ("greedy-casino", {}),
        ("medical", {"horizon": 3}),
        ("corridor", {"anywhere": True}),
        ("robot-walk", {}),
        ("relapse-regime", {}),
    ],
)
def test_a_learned_model_numbers_things_as_its_problem_and_has_its_optima(name, roles):
    problem = Problem.load(name, **roles)
    _, _, model = learned(problem, 6000, problem.reveals_intent)
    assert (model.arms.space(), model.observations.space()) == (problem.arms.space(), problem.observations.space())
    assert model.optimum.interventional == pytest.approx(problem.optimum.interventional, rel=0.12)
    if problem.reveals_intent:
        assert model.optimum.counterfactual == pytest.approx(problem.optimum.counterfactual, rel=0.12)


def test_each_equation_reads_what_the_graph_allows_and_with_no_graph_everything():
    def parents(**roles):
        chain = ModelLearner(Briefing.of(Problem.load("windy-cartpole", **roles), 1, 1)).layout.chain
        return {each.name: {parent.name for parent in each.parents} for each in chain}

    assert parents()["position"] == {"prev(position)", "prev(velocity)"}
    assert {"velocity", "push"} <= parents()["spin"]  # One gust moves both.
    assert {"prev(angle)", "prev(spin)", "push"} <= parents(graph="unknown")["position"]


def test_the_logged_actions_give_the_logged_episodes_again_in_a_learned_model():
    learner, played, model = learned(Problem.load("crosswind", time_limit=10), 60)
    assert model.hooks.posterior  # The gusts are skewed.
    history, runs = learner.history(model, played), np.arange(60)
    replayed = again(model, abduct(model, history, runs, 0), AsLogged(history), runs, 0)
    np.testing.assert_allclose(replayed.steps.next_obs, played.steps.next_obs, atol=1e-4)
    np.testing.assert_allclose(replayed.steps.reward, played.steps.reward, atol=1e-4)


def test_an_observation_that_was_never_drawn_is_no_evidence():
    learner, played, model = learned(Problem.load("corridor", anywhere=True), 100)
    scenario = abduct(model, learner.history(model, played), np.arange(100), 0)
    learner.forget_undrawn(model, played, scenario)
    is_left = np.isnan(scenario.noise["lamp#0"][played.episode, played.steps.t])
    assert np.array_equal(is_left, played.steps.terminated)


def test_a_counterfactual_in_a_learned_model_is_near_the_true_one():
    problem, runs = Problem.load("crosswind", time_limit=5), np.arange(150)
    learner, played, model = learned(problem, 150)

    def steady(obs, intent, t):
        return np.full((len(t), 1), -0.5)

    truth = rollout(problem, steady, runs, 0).steps.next_obs
    guessed = again(model, abduct(model, learner.history(model, played), runs, 0), steady, runs, 0).steps.next_obs
    assert np.abs(guessed - truth).mean() < 0.1 * np.abs(played.steps.next_obs - truth).mean()


@pytest.mark.parametrize(
    ("hidden", "logs", "best"), [(1, "observational", None), (1, "experimental", 1), (0, "observational", 1)]
)
def test_natural_actions_count_only_where_the_graph_shows_them_harmless(hidden, logs, best):
    """With the hidden cause, natural actions make action 0 look far better than it is."""
    equations = {"X": "U ^ bernoulli(0.05)" if hidden else "bernoulli(0.5)", "Y": "bernoulli(0.7 - 0.6 * U + 0.2 * X)"}
    problem = Problem(SCM(noise={"U": "bernoulli(0.5)"}, equations=equations), action="X", reward="Y")
    with_logs, without = (
        trained(problem, "cf-gps", 4, logs=sizes).models[0] for sizes in (LogSizes(**{logs: 4000}), LogSizes())
    )
    values = [with_logs.value(f"always:{action}") for action in (0, 1)]
    if best is None:
        assert values == [without.value(f"always:{action}") for action in (0, 1)]
    else:
        assert values == pytest.approx([0.4, 0.6], abs=0.04)


def test_a_search_learns_a_finite_problem_with_no_model_and_each_run_as_it_would_alone():
    problem = Problem.load("inventory", horizon=5)
    together, alone = (play(Setting(problem, AgentSpec.parse("cf-gps"), 400), runs) for runs in (range(3), range(2, 3)))
    assert together.finals["final_return"].min() > 0.95 * problem.optimum.interventional
    assert np.array_equal(together.curves["reward"][2], alone.curves["reward"][0])
    assert together.finals["model_steps"][2] == alone.finals["model_steps"][0] > 0


def test_a_search_with_no_model_keeps_to_the_mask():
    equations = {"S": "bernoulli(0.5)", "X": "0", "Y": "X + 0.5 * bernoulli(0.5)"}
    scm = SCM(values={"X": [0, 1, 2]}, equations=equations)
    problem = Problem(scm, action="X", reward="Y", observe="S", allowed="X < 2 or S")
    assert trained(problem, "cf-gps", 120).recommend(np.arange(2), None, np.zeros(2, int)).tolist() == [1, 2]


def test_continuous_decisions_are_learned_with_no_model():
    pytest.importorskip("torch")
    equations = {"A": "normal(0, 1)", "S": "A + normal(0, 0.5)", "B": "normal(0, 1)"}
    scm = SCM(equations=equations | {"Y": "normal(-(A - 0.5) ** 2 - (B + S) ** 2, 0.1)"})
    problem = Problem(scm, decisions={"A": [], "B": ["S"]}, bounds={"A": (-2, 2), "B": (-2, 2)}, reward="Y")
    agent = AgentSpec.parse({"name": "cf-gps", "updates": 24, "episodes": 100})
    assert play(Setting(problem, agent, 600), range(1)).finals["final_return"][0] > -0.15


def test_real_episodes_repair_the_law_of_continuous_noise_in_any_batch():
    """The best amount is the mean of the demand, which is 1, and in the model -1."""
    pytest.importorskip("torch")

    def problem(mean):
        scm = SCM(equations={"D": f"normal({mean}, 0.5)", "X": "normal(0, 1)", "Y": "-(X - D) ** 2"})
        return Problem(scm, action="X", bounds={"X": (-2, 2)}, reward="Y", feedback="D")

    def amounts(name, runs):
        agent = trained(problem(1), {"name": name, "updates": 24}, 240, runs, model=problem(-1))
        return agent.recommend(np.zeros(len(runs), int), None, np.zeros(len(runs), int))[:, 0]

    guided = amounts("cf-gps", range(2))
    assert guided == pytest.approx([1, 1], abs=0.2)
    assert amounts("cf-gps", range(1, 2)) == pytest.approx(guided[1], abs=1e-3)
    assert amounts("mb-ps", range(1)) == pytest.approx(-1, abs=0.2)


def test_an_environment_with_vectors_of_actions_and_observations_is_learned():
    pytest.importorskip("torch")
    import gymnasium

    class Mirror(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Box(-1, 1, (2,))

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.point = self.np_random.uniform(-1, 1, 2).astype(np.float32)
            return self.point, {}

        def step(self, action):
            reward = -float(np.sum((action - self.point[::-1]) ** 2))
            return self.reset()[0], reward, False, False, {}

    problem = ExternalProblem(Mirror, max_episode_steps=3, discount=0.5)
    agent = trained(problem, {"name": "cf-gps", "updates": 24, "episodes": 100}, 600)
    answer = agent.recommend(np.array([[0.5, -0.5]]), None, np.zeros(1, int))
    assert answer[0] == pytest.approx([-0.5, 0.5], abs=0.2)


def test_episodes_under_way_are_those_not_yet_read():
    simulator, buffer, rewards = (
        Problem.load("medical", horizon=4, terminal="Y").simulate(range(5), 0),
        EpisodeBuffer(5),
        0,
    )
    assert buffer.under_way() is None
    for _ in range(6):
        step = simulator.step(simulator.natural)
        buffer.add(step)
        rewards += step.reward.sum()
    going, ended = buffer.under_way(), buffer.read()
    assert np.array_equal(np.bincount(going.run, minlength=5), simulator.t)
    assert (going.rows + ended.rows, going.steps.reward.sum() + ended.steps.reward.sum()) == (30, rewards)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("po-sokoban", {"model": "learned"}, "at most 32 numbers"),
        ("crosswind", {"policy": "table"}, "a finite set of actions"),
        ("medical", {"policy": "table", "weights": "advantage"}, "a network"),
        ("medical", {"updates": 5}, "weights = 'advantage'"),
        ("FrozenLake-v1", {}, "too many values.*which need no model.$"),
        ("medical", {"weights": "mean", "temperature": 2}, "to use a `temperature`"),
    ],
)
def test_what_cannot_be_learned_is_refused_before_the_run(name, options, message):
    problem = ExternalProblem(name, desc=["S" + "F" * 198 + "G"]) if "-v" in name else Problem.load(name)
    with pytest.raises(WouldaError, match=message):
        check(Setting(problem, AgentSpec.parse({"name": "cf-gps", **options}), 100))


def bet(pay, safe=0, **roles):
    scm = SCM(equations={"X": "bernoulli(0.5)", "Y": f"({pay}) if X else {safe}"})
    return Problem(scm, action="X", reward="Y", **roles)


@pytest.mark.parametrize(
    ("pay", "safe", "best"),
    [
        ("1 - 20 * bernoulli(0.15)", 0, 0),
        ("100 * bernoulli(0.3)", 10, 1),
        ("0.001 * bernoulli(0.3)", 0.0001, 1),
        ("1001 - 20 * bernoulli(0.15)", 1000, 0),
    ],
)
def test_a_table_finds_the_best_mean_and_not_the_most_frequent_winner(pay, safe, best):
    agent = trained(bet(pay, safe), {"name": "mb-ps", "model": True, "episodes": 50}, 400)
    assert agent.recommend(0, None).tolist() == [best]


def test_a_masked_network_finds_the_best_mean_among_the_allowed():
    pytest.importorskip("torch")
    equations = {"S": "bernoulli(0.5)", "X": "0", "Y": "0.001 * [0, 1 - 20 * bernoulli(0.15), 5][X]"}
    scm = SCM(values={"X": [0, 1, 2]}, equations=equations)
    problem = Problem(scm, action="X", reward="Y", observe="S", allowed="X < 2 or S")
    agent = trained(problem, {"name": "mb-ps", "model": True, "policy": "network", "episodes": 25}, 400)
    assert agent.recommend([0, 1], None, [0, 0]).tolist() == [0, 2]


def delayed(equations, **roles):
    lasting = {name: "0" for name in ("X", "H", "G") if f"prev({name})" in str(equations)}
    scm = SCM(equations={"X": "bernoulli(0.5)", **equations}, initial=lasting, hidden=roles.pop("hidden", []))
    return Problem(scm, action="X", reward="Y", horizon=6, **roles)


LATE = {"H": "X", "Y": "prev(H) - 0.3 * X"}


@pytest.mark.parametrize("agent", ["cf-gps", "counterfactual-regret"])
@pytest.mark.parametrize(
    ("equations", "roles", "remedy"),
    [
        (LATE, {}, "Add that to `observe`"),
        (LATE, {"feedback": ["H"]}, "Add that to `observe`"),
        (LATE, {"graph": "unknown"}, "give a graph"),
        (LATE, {"hidden": ["H"]}, "Grant a model"),
        ({"H": "X", "G": "prev(H)", "Y": "prev(G)"}, {"observe": "prev(G)"}, r"prev\(H\)"),
        ({"H": "X", "G": "prev(H)", "O": "prev(G)", "Y": "O"}, {"observe": "O"}, r"prev\(H\)"),
    ],
)
def test_an_effect_that_a_learned_model_would_lose_is_refused(agent, equations, roles, remedy):
    with pytest.raises(WouldaError, match=f"would lose.*{remedy}|{remedy}.*would lose"):
        check(Setting(delayed(equations, **roles), AgentSpec.parse({"name": agent, "model": "learned"}), 100))


@pytest.mark.parametrize(("equations", "seen"), [(LATE, "prev(H)"), ({"O": "prev(X)", "Y": "O - 0.3 * X"}, "O")])
def test_a_delayed_effect_that_is_observed_is_learned(equations, seen):
    _, _, model = learned(delayed(equations, observe=seen), 300)
    assert model.optimum.interventional == pytest.approx(3.5, abs=0.1)


def test_a_trained_network_checks_its_arguments_and_can_be_pickled():
    pytest.importorskip("torch")
    agent = trained(Problem.load("crosswind", time_limit=5), {"name": "cf-gps", "updates": 1, "episodes": 8}, 40)
    answer = agent.recommend([0.5, 0], None, 0)
    assert np.array_equal(pickle.loads(pickle.dumps(agent)).recommend(np.array([[0.5, 0]]), None, [0]), answer)
    for arguments, message in [(([0.5, 0], None), "needs t"), (([0.5], None, 0), "Invalid obs")]:
        for ask in (agent.act, agent.recommend):
            with pytest.raises(WouldaError, match=message):
                ask(*arguments)


@pytest.mark.parametrize(
    ("name", "roles", "advice", "new_roles", "options"),
    [
        ("drifting-casino", {}, "episodes = 1", {}, {"episodes": 1}),
        ("greedy-casino", {"graph": ""}, 'graph = "unknown".$', {"graph": "unknown"}, {}),
    ],
)
def test_the_advice_of_a_refusal_works(name, roles, advice, new_roles, options):
    with pytest.raises(WouldaError, match=advice):
        check(Setting(Problem.load(name, **roles), AgentSpec.parse("cf-gps"), 100))
    check(Setting(Problem.load(name, **new_roles), AgentSpec.parse({"name": "cf-gps", **options}), 100))
