import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import woulda
from woulda import SCM, Problem, WouldaError
from woulda.agents.auto.beliefs import BORROWED_PLAYS, MEAN, VARIANCE, Beliefs, revise_runs
from woulda.agents.auto.structure import Structure
from woulda.agents.bandits.counts import PLAYS, TOTAL
from woulda.agents.registry import AgentSpec
from woulda.envs.briefing import Briefing
from woulda.envs.offline_data import LogSizes
from woulda.experiments.play import Setting, play
from woulda.experiments.play.setting import Player

BOTH_LOGS = {"observational": 40_000, "experimental": 40_000}


def setting(problem, steps=100, agent="auto", **logs):
    problem = Problem.load(problem) if isinstance(problem, str) else problem
    return Setting(problem, AgentSpec.parse(agent), steps, 0, LogSizes(**logs))


def regret(problem, steps, runs, agent="auto", **logs):
    played = setting(problem, steps, agent, **logs)
    return play(played, range(runs)).finals[
        "simple_regret" if played.problem.objective == "simple" else "counterfactual_regret"
    ]


def structure_of(problem):
    return Structure.of(Player.of(setting(problem), range(1)).briefing)


def arms_bandit(reward, arms=3):
    equations = {"X": f"categorical({[1 / arms] * arms})", "Y": reward}
    return Problem(SCM(equations=equations), action="X", reward="Y")


@pytest.mark.parametrize("shape", ["intervene", "action"])
@given(seed=st.integers(0, 10**6), confounding=st.sampled_from([0.0, 1.0]), intent=st.booleans())
def test_what_is_taken_from_logs_is_true_of_the_arms(shape, seed, confounding, intent):
    problem = Problem.load("random-bandit", shape=shape, size=4, confounding=confounding, seed=seed, intent=intent)
    played = setting(problem, observational=10**9, experimental=10**9, expected=True)
    briefing = Player.of(played, range(1)).briefing
    structure = Structure.of(briefing)
    beliefs = Beliefs.of(briefing, structure)
    for obs in range(problem.observations.count):
        seen = [f"{name}={value}" for name, value in problem.observations.decode(obs).items()]
        for place, arm in enumerate(structure.menu):
            given_ = ", ".join([*seen, *(f"do({name}={value})" for name, value in problem.arms[arm].items())])
            mean = problem.scm.query(f"E[Y | {given_}]" if given_ else "E[Y]").value
            counts = beliefs.experiments if structure.intents > 1 else beliefs.cells[:, :, 0]
            cell = counts[0, structure.situation[obs], place]
            assert beliefs.ceiling[0, structure.situation[obs], place] >= mean - 1e-9
            if structure.situations == problem.observations.count or structure.intents == 1:
                assert cell[TOTAL] / cell[PLAYS] == pytest.approx(mean)


def test_it_conditions_only_on_what_can_matter():
    equations = {"A": "bernoulli(0.5)", "B": "bernoulli(0.5)", "X": "A ^ B", "Y": "bernoulli(0.2 + 0.5 * (X == B))"}
    problem = Problem(SCM(equations=equations), action="X", reward="Y", observe=["A", "B"])
    assert (structure_of(problem).intents, structure_of(problem).situation.tolist()) == (1, [0, 1, 0, 1])
    blinkered = structure_of(problem.with_parameters(observe=["A"]))
    assert (blinkered.intents, blinkered.situations) == (2, 2)
    assert len(structure_of("pomis-3").menu) == 16


def test_fusion_is_gaussian_conditioning_on_the_experiment():
    briefing = Briefing.of(Problem.load("greedier-casino"), 1, 100, intent=True)
    beliefs = Beliefs.of(briefing, Structure.of(briefing))
    plays, wins, shares = np.array([0, 2, 30, 900.0]), np.array([0, 1, 20, 200.0]), np.array([0.1, 0.2, 0.3, 0.4])
    beliefs.cells[0, 0, :, 0], beliefs.visits[0, 0] = np.transpose([plays, wins, wins]), 1e12 * shares
    beliefs.experiments[0, 0, 0] = 1e12, 0.45e12, 0.45e12
    revise_runs(beliefs, 0, 1)
    mean = (wins + 0.45 * BORROWED_PLAYS + 1) / (plays + BORROWED_PLAYS + 2)
    prior = np.diag(mean * (1 - mean) / (plays + BORROWED_PLAYS + 3))
    gain = prior @ shares / (shares @ prior @ shares)
    assert beliefs.apart[0, 0, :, 0, MEAN] == pytest.approx(mean + gain * (0.45 - shares @ mean))
    assert beliefs.apart[0, 0, :, 0, VARIANCE] == pytest.approx(np.diag(prior - np.outer(gain, shares @ prior)))


def test_it_beats_the_published_figures():
    assert regret("pomis-2", 1000, 1000).mean() < 0.75 * 15.9
    assert regret("pomis-3", 10_000, 100).mean() < 0.75 * 94.5
    assert regret("greedier-casino", 3000, 1000, **BOTH_LOGS).mean() < 30
    assert regret("paradoxical-switching-4", 3000, 200, **BOTH_LOGS).mean() < 1.1 * 16.1
    assert regret(Problem.load("parallel", m=10), 400, 500).mean() < 0.0364 / 2
    assert regret(Problem.load("parallel", m=48), 400, 500).mean() < 0.168 / 2


def test_it_is_not_fooled_by_confounding():
    assert regret("parallel-xor", 1000, 100).mean() < 0.003
    assert regret(Problem.load("misleading-logs", gap=0.1, intent=False), 3000, 100, observational=5000).mean() < 30
    assert regret(Problem.load("misleading-logs", gap=0.3, intent=False), 3000, 100, observational=5000).mean() < 1


def test_an_intent_that_tells_nothing_costs_little():
    assert regret("no-confounding", 1000, 1000).mean() < 1.1 * 11.89
    assert regret("sometimes-switch", 1000, 1000).mean() < 1.1 * 6.39


@pytest.mark.parametrize("reward", ["normal(0.3 * X, 1)", "X + 3 * categorical([0.3, 0.3, 0.4])"])
def test_the_scale_of_rewards_does_not_matter(reward):
    plain, scaled = (regret(arms_bandit(each), 500, 40) for each in (reward, f"1000 * ({reward}) - 7000"))
    assert scaled.mean() == pytest.approx(1000 * plain.mean(), rel=0.02)
    assert plain.mean() < 45


def test_it_copes_with_little_to_go_on():
    hidden = SCM(equations={"X": "bernoulli(0.5)", "Y": "bernoulli(0.2 + 0.6 * X)"}, hidden=["Y"])
    assert regret(Problem(hidden, intervene=["X"], reward="Y"), 300, 20, observational=50).mean() < 15
    assert not regret(arms_bandit("2 + 0 * X"), 20, 3, experimental=5).any()
    assert regret("greedier-casino", 3000, 40, observational=3, experimental=3).mean() < 84
    for arms in "mis", "pomis", "all-at-once":
        ours, plain = ({"name": name, "arms": arms} for name in ("auto", "thompson"))
        assert regret("pomis-1", 300, 20, ours, experimental=50).mean() < regret("pomis-1", 300, 20, plain).mean()


def test_a_run_is_the_same_in_any_batch():
    played = setting("greedier-casino", 200, observational=100, experimental=100)
    assert play(played, range(3, 4)).finals["reward"][0] == play(played, range(6)).finals["reward"][3]


def test_it_refuses_continuous_arms():
    with pytest.raises(WouldaError, match="'bo'"):
        woulda.run("cbo-toy", ["auto"], runs=1, steps=10)
