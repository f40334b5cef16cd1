import gc
import itertools
import types

import numpy as np
import pytest

import woulda
from woulda import SCM, Problem, WouldaError
from woulda._base.fingerprint import fingerprint
from woulda.agents.registry import AgentSpec
from woulda.envs.offline_data import LogSizes
from woulda.envs.simulator import Simulator
from woulda.experiments.play import Setting, match, play, trace
from woulda.experiments.play.match import Match

CASINO = Problem.load("greedy-casino")


class Scripted:
    def __init__(self, briefing, rng, script=(0,)):
        self.arms = itertools.cycle(script)

    def act(self, obs, intent):
        return next(self.arms)


class Greedy:
    def __init__(self, briefing, rng):
        self.rng, self.wins, self.steps = rng, np.zeros((2, briefing.action_space.n)), []

    def act(self, obs, intent):
        return self.rng.integers(2) if self.rng.random() < 0.3 else self.recommend(obs, intent)

    def update(self, step):
        self.wins[step.intent, step.action] += step.reward - 0.3
        self.steps.append(step)

    def recommend(self, obs, intent):
        return self.wins[intent].argmax()


def setting(agent, problem=CASINO, steps=200, **rest):
    return Setting(problem, AgentSpec.parse(agent), steps, **rest)


@pytest.mark.parametrize(
    "agent", ["thompson", "causal-thompson", "kl-ucb", "exp3", "successive-rejects", "random", Greedy]
)
def test_a_run_is_the_same_alone_among_a_thousand_and_step_by_step(agent):
    chosen = setting(agent, logs=LogSizes(observational=50), seed=7, steps=60)
    batch, alone, steps = play(chosen, range(1000)), play(chosen, range(613, 614)), trace(chosen, 613)
    assert {name: values[613] for name, values in batch.finals.items()} == {n: v[0] for n, v in alone.finals.items()}
    assert np.cumsum(steps["regret"].to_numpy()) == pytest.approx(batch.curves["counterfactual_regret"][613])
    assert steps["reward"].mean() == pytest.approx(batch.finals["reward"][613])


def test_agents_meet_the_same_noise_and_a_seed_repeats_everything():
    first, again, other, reseeded = (
        trace(setting(agent, steps=100, seed=seed), 0)
        for agent, seed in [("random", 7), ("random", 7), ("ucb", 7), ("random", 8)]
    )
    assert first.equals(again)
    assert first.select("drunk", "blinking").equals(other.select("drunk", "blinking"))
    assert first["action"].to_list() != reseeded["action"].to_list()


@pytest.mark.parametrize(("drift", "regret"), [({}, 0.8), ({"every": 3, "means": [[0.3, 0.7], [0.7, 0.3]]}, 1.6)])
def test_regret_comes_from_each_rounds_true_means(drift, regret):
    scm = SCM(constants={"means": [0.3, 0.7]}, equations={"X": "bernoulli(0.5)", "Y": "bernoulli(means[X])"})
    chosen = setting(
        {"name": Scripted, "script": [0, 1, 0, 1, 1]}, Problem(scm, action="X", reward="Y", drift=drift), 5
    )
    assert play(chosen, range(20)).finals["counterfactual_regret"] == pytest.approx(regret)


def test_interventional_regret_is_negative_for_an_agent_that_beats_every_blind_policy():
    class Contrarian:
        def __init__(self, briefing, rng): ...
        def act(self, obs, intent):
            return 1 - intent

    finals = play(setting(Contrarian, steps=100), range(3)).finals
    assert finals["counterfactual_regret"] == pytest.approx(0)
    assert finals["interventional_regret"] == pytest.approx(-15)


def test_a_users_agent_gets_plain_values_and_its_best_guess_is_judged():
    step = woulda.train(CASINO, Greedy, steps=3).steps[0]
    assert [type(field) for field in step] == [int, int, int, float, dict, int, int, bool, bool, int]
    assert play(setting(Greedy, steps=1500), range(5)).finals["simple_regret"] == pytest.approx(0)


def test_a_blind_agent_gets_no_intent_and_feedback_comes_by_name():
    class Watcher(Scripted):
        def update(self, step):
            self.step = step

    assert woulda.train(CASINO, {"name": Watcher, "intent": False}, steps=1).step.intent is None
    step = woulda.train(Problem.load("parallel", n=2), {"name": Watcher, "intent": False}, steps=1).step
    assert step.feedback == {"X1": 0, "X2": 0, "Y": step.reward}


def test_an_invalid_action_names_the_agent_and_the_step():
    class Lost:
        def __init__(self, briefing, rng): ...
        def act(self, obs, intent):
            return -1

    with pytest.raises(WouldaError, match="Agent 'Lost', at step 0: Invalid action -1"):
        play(setting(Lost), range(2))


@pytest.mark.parametrize("name", ["greedy-casino", "parallel", "medical", "windy-cartpole"])
def test_nothing_that_an_agent_is_given_leads_to_the_model_the_simulator_or_the_seed(name):
    given, seed = [], 987_654_321

    class Hoarder:
        batched = True

        def __init__(self, briefing, rng):
            given.extend([briefing, rng])

        def act(self, obs, intent, t):
            given.extend([obs, intent, t])
            return 0 * t

        def update(self, step):
            given.append(step)

    play(setting(Hoarder, Problem.load(name), 3, seed=seed, logs=LogSizes(observational=2)), range(2))
    seen = set()
    while given:
        item = given.pop()
        if id(item) not in seen and not isinstance(item, type | types.ModuleType | types.FunctionType):
            seen.add(id(item))
            assert not isinstance(item, Problem | SCM | Simulator)
            assert not (isinstance(item, int) and item == seed)
            assert not (isinstance(item, np.ndarray) and getattr(item.base, "size", 0) > item.size)
            given.extend(gc.get_referents(item))


def test_copies_share_out_a_runs_steps():
    class Crowd:
        batched, copies = True, 4

        def __init__(self, briefing, rng): ...
        def act(self, obs, intent, t):
            return intent

        def update(self, step): ...

    chosen = setting(Crowd, Problem.load("inevitable-regret"), 10)
    assert play(chosen, range(3)).curves["counterfactual_regret"].tolist() == [list(range(1, 11))] * 3
    assert trace(chosen, 0)["step"].to_list() == list(range(10))


def test_an_agent_may_drive_the_loop_and_any_steps_that_it_leaves_are_played_for_it():
    class Driver:
        batched = True

        def __init__(self, briefing, rng): ...
        def act(self, obs, intent, t):
            return intent

        def drive(self, seen, step, finished):
            for _ in range(4):
                assert not finished()
                _, intent, _ = seen()
                step(1 - intent)

    assert trace(setting(Driver, Problem.load("inevitable-regret"), 6), 0)["reward"].to_list() == [1, 1, 1, 1, 0, 0]


def test_returns_are_discounted_within_each_episode():
    scm = SCM(equations={"X": "bernoulli(0.5)", "Y": "1 + t", "won": "X"})
    problem = Problem(scm, action="X", reward="Y", horizon=2, discount=0.5, success="won")
    for agent in ("random", Scripted):
        assert play(setting(agent, problem, 7), range(2)).finals["episode_return"].tolist() == [2, 2]
    assert play(setting("random", problem, 7), range(30)).finals["success_rate"].mean() == pytest.approx(0.5, abs=0.04)


def test_a_fingerprint_follows_code_and_the_helpers_that_it_calls():
    def agent(rate=0.1, body="rate()"):
        space = {"__name__": "notebook"}
        exec(f"def rate(): return {rate}\nclass A:\n    def act(self): return {body}", space)
        return space["A"]

    assert fingerprint(agent()) == fingerprint(agent(body="rate()  # a comment"))
    assert len({fingerprint(each) for each in (agent(), agent(rate=0.2), agent(body="-rate()"))}) == 3


def test_a_granted_model_must_number_actions_as_the_problem_does():
    def problem(labels):
        return Problem(SCM(values={"X": labels}, equations={"X": "0", "Y": "X == 'a'"}), action="X", reward="Y")

    with pytest.raises(WouldaError, match="in the same order"):
        play(setting(Scripted, problem(["a", "b"]), model=problem(["b", "a"])), range(1))


def test_an_agent_gets_a_model_and_logs_only_if_the_study_grants_them():
    class Keeper(Scripted):
        def __init__(self, briefing, rng):
            super().__init__(briefing, rng)
            self.briefing = briefing

    briefing = woulda.train(CASINO, Keeper, steps=1).briefing
    assert (briefing.model, briefing.logs, briefing.parents) == (None, None, None)
    assert woulda.train(CASINO, {"name": Keeper, "model": True}, steps=1).briefing.model.optimum == CASINO.optimum


class Spy:
    """Keeps what it is shown of a stream of distinct numbers, in play, in its logs and in its final test."""

    def __init__(self, briefing, rng):
        self.logs, self.played, self.tested = briefing.logs, set(), set()
        Spy.last = self

    def act(self, obs, intent):
        self.played.add(obs[0])
        return 0

    def recommend(self, obs, intent):
        self.tested.add(obs[0])
        return 0


def test_logs_and_final_tests_have_noise_of_their_own_and_show_no_intent():
    scm = SCM(equations={"Z": "uniform(0, 1)", "X": "bernoulli(Z)", "Y": "X"})
    problem = Problem(scm, action="X", reward="Y", observe=["Z"], horizon=2)
    play(setting({"name": Spy, "intent": False}, problem, 20, logs=LogSizes(observational=5, experimental=5)), range(1))
    spy = Spy.last
    logged = [records.steps for records in (spy.logs.observational, spy.logs.experimental)]
    streams = [spy.played, spy.tested, *(set(steps.obs[:, 0]) for steps in logged)]
    assert len(set().union(*streams)) == sum(map(len, streams)) == 20 + 200 + 10 + 10
    assert [steps.intent for steps in logged] == [None, None]


def test_a_blind_agents_best_guess_is_judged_blind():
    intents = set()

    class Guesser(Scripted):
        def recommend(self, obs, intent):
            intents.add(intent)
            return 0

    play(setting({"name": Guesser, "intent": False}, steps=1), range(1))
    assert intents == {None}


@pytest.mark.parametrize(
    ("problem", "agent"),
    [
        ("greedier-casino", {"name": "thompson", "intent": True}),
        ("greedier-casino", {"name": "successive-rejects", "intent": True}),
        ("greedier-casino", "auto"),
        ("greedier-casino", "natural"),
        ("pomis-2", {"name": "ucb", "arms": "pomis"}),
        ("medical", {"name": "ucbvi", "intent": True}),
    ],
)
def test_many_questions_at_once_get_the_answers_of_one_at_a_time(problem, agent):
    played = Match(setting(agent, Problem.load(problem), 60), range(5))
    played.finish()
    briefing = played.player.briefing
    obs, intent = np.divmod(np.arange(briefing.contexts).repeat(600)[:, None], briefing.intents)
    answers, zeros = played.player.recommend(obs, intent, 0 * obs), np.zeros(5, int)
    for question in range(0, len(obs), 299):
        assert (
            answers[question] == played.player.recommend(obs[question] + zeros, intent[question] + zeros, zeros)
        ).all()


def test_final_tests_side_by_side_are_those_played_in_turn():
    class Wrapped:
        batched, act = True, None

        def __init__(self, briefing, rng):
            inner = AgentSpec.parse("q-learning").build(briefing, rng)
            self.act, self.update, self.recommend = inner.act, inner.update, inner.recommend

    sepsis = Problem.load("sepsis")
    abreast, in_turn = (
        play(setting(agent, sepsis, 100), range(2)).finals
        for agent in ("q-learning", {"name": Wrapped, "intent": False})
    )
    for metric in "final_return", "success_rate":
        assert abreast[metric] == pytest.approx(in_turn[metric])


def test_a_kernel_call_may_end_between_checkpoints_so_that_an_interrupt_is_heard(monkeypatch):
    chosen, heard = setting("thompson", steps=2000), []
    whole = play(chosen, range(3))
    monkeypatch.setattr(match, "_FIRST_CALL", 0)
    monkeypatch.setattr(match, "_SECONDS_PER_CALL", 0)
    assert (play(chosen, range(3), heard.append).curves["reward"] == whole.curves["reward"]).all()
    assert heard == [3] * 2000


def test_logs_past_the_limit_are_refused():
    with pytest.raises(WouldaError, match="Ask for fewer episodes"):
        play(setting("naive-planning", Problem.load("medical"), logs=LogSizes(observational=10**6)), range(1))


def test_regret_from_the_equations_is_the_same_scored_in_bulk_as_step_by_step():
    chosen = setting("linucb", Problem.load("contextual"), 100)
    curve = play(chosen, range(90)).curves["counterfactual_regret"][7]
    assert np.cumsum(trace(chosen, 7)["regret"].to_numpy()) == pytest.approx(curve)
