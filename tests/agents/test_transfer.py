import json

import numpy as np
import pytest

import woulda
from woulda import SCM, Abstraction, Problem, WouldaError
from woulda.experiments.studies.abstracted_bandits import BASE, case


def regret(problem, agent, steps=200, runs=20):
    results = woulda.run(problem, [agent], runs=runs, steps=steps, jobs=1)
    return results.per_run().filter(metric="interventional_regret")["value"].to_numpy() / steps


def test_the_base_is_given_as_plain_data_with_its_known_means():
    agent = case("exact")[1].transfer()
    assert json.loads(json.dumps(agent)) == agent
    assert agent["base"]["images"] == ["do()", "do(T=0)", "do(T=1)"]
    assert np.array(agent["base"]["chances"])[:, 1] == pytest.approx([0.572, 0.62, 0.38])


@pytest.mark.parametrize(
    ("name", "error", "loss"),
    [("exact", 0, 0), ("exact, rewards swapped", 0, 0.24), ("inexact, rewards swapped", 0.229084, 0)],
)
def test_an_exact_map_can_transfer_the_worst_arm_and_an_inexact_one_the_best(name, error, loss):
    problem, abstraction = case(name)
    assert abstraction.error == pytest.approx(error, abs=1e-6)
    assert np.median(regret(problem, abstraction.transfer("optimum", 3000), steps=10)) == pytest.approx(loss)


def test_imitation_repeats_the_base_but_recommends_from_its_own_rewards():
    problem, abstraction = case("exact, rewards swapped")
    agent = woulda.train(problem, abstraction.transfer("imitation", 2000), steps=2000)
    plays = np.bincount(agent.script[:, 0])
    assert (agent.learner.plays[0, 0].tolist(), plays.argmax()) == (plays.tolist(), 2)
    assert agent.recommend(0, None).tolist() == [1]
    assert woulda.train(problem, abstraction.transfer("imitation", 10), steps=500).learner.plays.argmax() == 1


def test_expectation_maps_the_means_and_so_escapes_the_trap():
    problem, abstraction = case("exact, rewards swapped")
    assert regret(problem, abstraction.transfer("expectation")).mean() < regret(problem, "ucb").mean() / 2


def test_expectation_drops_an_arm_only_beyond_the_maps_error():
    def conclusions(abstract):
        models = (SCM(equations={"X": "bernoulli(0.5)", "Y": f"bernoulli({each})"}) for each in ("X", abstract))
        base, problem = (Problem(each, action="X", reward="Y") for each in models)
        agent = Abstraction(base, problem).transfer("expectation", 1000) | {"c": 20}
        return woulda.train(problem, agent, steps=1).conclusions

    assert conclusions("X") == ["It plays only do(X=1)."]
    assert conclusions("0.6 - 0.2 * X") == []


def test_arms_are_merged_and_those_with_no_image_are_left_out():
    coins = {"A": "bernoulli(0.5)", "B": "bernoulli(0.5)"}
    base = Problem(SCM(equations=coins | {"Y": "(A & B) + bernoulli(0.5)"}), intervene=["A", "B"], reward="Y")
    problem = Problem(
        SCM(equations={"X": "bernoulli(0.25)", "W": "10 * bernoulli(X / 2)"}), intervene=["X"], reward="W"
    )
    abstraction = Abstraction(base, problem, {"X": ["A", "B"], "W": "Y"}, {"X": min, "W": [0, 0, 10]})
    agent = abstraction.transfer("expectation", 200)
    assert agent["base"]["images"] == ["do()", "do(X=0)", "do(X=0)", "do(X=0)", "do(X=1)"]
    assert (agent["base"]["error"], woulda.train(problem, agent, steps=0).learner.plays.sum()) == (0, 200)


@pytest.mark.parametrize("way", ["optimum", "imitation", "expectation"])
def test_a_run_does_not_depend_on_its_batch_and_can_wait(way, tmp_path):
    problem, abstraction = case("exact")
    agent = abstraction.transfer(way, 20)
    assert regret(problem, agent, 50, runs=3).tolist() == regret(problem, agent, 50, runs=9)[:3].tolist()
    results = woulda.run(problem, [agent], runs=2, steps=50, delay=5, jobs=1, out=tmp_path)
    assert woulda.load(tmp_path).summary().equals(results.summary())


def test_what_cannot_be_transferred_is_refused():
    problem, abstraction = case("exact")
    agent, base = abstraction.transfer(), Problem(SCM(equations=BASE), intervene=["T"], reward="Y")
    refusals = {
        "Did you mean 'optimum'": lambda: abstraction.transfer("optimal"),
        "steps must be": lambda: abstraction.transfer(steps=10**9),
        "two Problems": lambda: Abstraction(base.scm, problem).transfer(),
        "must stand for the reward M": lambda: Abstraction(base.with_parameters(reward="M"), problem).transfer(),
        "no observation": lambda: Abstraction("flipping-cue", "flipping-cue").transfer(),
        "No arm .* has an image": lambda: Abstraction(base.with_parameters(action="M"), problem).transfer(),
        "a base bandit": lambda: woulda.train(problem, "transfer", steps=1),
        "own problem": lambda: woulda.train("greedy-casino", agent, steps=1),
        "a law of the rewards": lambda: woulda.train(
            problem, agent | {"base": agent["base"] | {"chances": [[1]]}}, steps=1
        ),
    }
    for message, call in refusals.items():
        with pytest.raises(WouldaError, match=message):
            call()
