"""With steps = 0, an agent learns only from logs, and its final policy is scored."""

import json
import random

import numpy as np
import pytest

import woulda
from woulda.agents.registry import AgentSpec
from woulda.experiments.play import Setting, play

LOGS = {"observational": 2000, "experimental": 2000}
READER = {"name": "thompson", "logs": True, "label": "reader"}


def test_a_bandits_final_return_is_the_value_of_the_final_policy():
    results = woulda.run("greedy-casino", "natural", runs=3, steps=0)
    assert results.headline() == "final_return"
    assert results.mean("natural") == pytest.approx(0.15)
    casino = woulda.Problem.load("no-confounding")
    assert woulda.run(casino, READER, 3, 0, logs=LOGS).mean("reader") == pytest.approx(casino.optimum.interventional)


class Tosser:
    def __init__(self, briefing, rng):
        self.rng = rng

    def act(self, obs, intent):
        return int(self.rng.random() < 0.25)

    recommend = act


@pytest.mark.parametrize("agent", [Tosser, {"name": "fixed", "policy": "bernoulli(0.25)", "label": "Tosser"}])
def test_a_policy_that_samples_is_scored_as_sampling(agent):
    problem = woulda.Problem(woulda.SCM(equations={"X": "bernoulli(0.5)", "Y": "X"}), action="X", reward="Y")
    values = woulda.run(problem, agent, runs=3, steps=0).per_run()["value"]
    assert values.to_list() == pytest.approx([0.25] * 3, abs=0.05)


SHARED = np.random.default_rng(0)


def from_torch():
    import torch

    return torch.rand(()).item()


class Sampler:
    remembers = False

    def __init__(self, briefing, rng, source):
        self.rng, self.source = rng, source

    def act(self, obs, intent):
        draws = {"own": self.rng.random, "module": SHARED.random, "numpy": np.random.random, "random": random.random}
        return int(draws.get(self.source, from_torch)() < 0.1)

    recommend = act


@pytest.mark.parametrize("source", ["own", "module", "numpy", "random", "torch"])
def test_draws_from_any_generator_are_not_taken_for_a_table(source):
    problem = woulda.Problem(woulda.SCM(equations={"X": "bernoulli(0.5)", "Y": "X"}), action="X", reward="Y")
    values = woulda.run(problem, {"name": Sampler, "source": source}, runs=3, steps=0, jobs=1).per_run()["value"]
    assert values.to_list() == pytest.approx([0.1] * 3, abs=0.06)


def test_draws_that_cannot_be_seen_leave_no_bias():
    hidden = iter(np.random.default_rng(0).random(10**6) < 0.1)

    class Unseen:
        remembers = False

        def __init__(self, briefing, rng): ...
        def act(self, obs, intent):
            return int(next(hidden))

        recommend = act

    problem = woulda.Problem(woulda.SCM(equations={"X": "bernoulli(0.5)", "Y": "X"}), action="X", reward="Y")
    setting = Setting(problem, AgentSpec.parse(Unseen), 1, with_return=True)
    finals = play(setting, range(320)).finals
    assert [finals["final_return"].mean(), 1 - finals["simple_regret"].mean()] == pytest.approx([0.1, 0.1], abs=0.04)


def test_the_results_say_who_was_untrained_and_why_a_metric_is_missing():
    agents = ["thompson", READER, "random", "natural", "model-planning", Tosser]
    results = woulda.run("no-confounding", agents, 2, 0, logs=LOGS, metric="interventional_regret")
    assert results.conclusions()["agent"].to_list() == ["thompson"]
    assert "scored untrained" in str(results)
    assert "With steps = 0" in str(results)
    figure = results.plot()
    assert [each.get_text() for each in figure.axes[0].get_yticklabels()] == results.summary()["agent"].to_list()
    assert not figure.legends


def test_a_bandits_sweep_from_no_steps_shares_final_return(tmp_path):
    woulda.run("no-confounding", Tosser, runs=2, sweep={"steps": [0, 10, 300]}, out=tmp_path)
    results = woulda.load(tmp_path)
    assert results.summary().filter(metric="final_return")["steps"].to_list() == [0, 10, 300]
    assert list(results.plot().axes[0].lines[0].get_xdata()) == [0, 10, 300]
    assert list(results.plot("reward").axes[0].lines[0].get_xdata()) == [10, 300]


def test_a_folder_with_no_steps_resumes_and_reports(cli, tmp_path):
    file = tmp_path / "offline.toml"
    file.write_text('problems = ["no-confounding", "medical"]\nagents = ["natural", "random"]\nruns = 4\nsteps = 0')
    first, again = (cli("run", file, "--jobs", 1, "--out", tmp_path / "out", "--json") for _ in range(2))
    assert (first.status, first.out) == (0, again.out)
    assert {(row["metric"], row["steps"]) for row in json.loads(first.out)} == {("final_return", 0)}
    assert cli("report", tmp_path / "out").status == 0
    results = woulda.load(tmp_path / "out")
    assert results.curves().is_empty()
    assert len(results.compare("random")) == len(results.ranking()) == 2
    with pytest.raises(woulda.WouldaError, match="steps = 0"):
        results.trace("random", problem="medical")
    with pytest.raises(woulda.WouldaError, match="steps = 0"):
        results.table("reward")


def test_a_sweep_of_steps_may_start_at_none():
    results = woulda.run("medical", ["natural"], runs=2, sweep={"steps": [0, 20]})
    assert results.summary().filter(metric="final_return")["mean"].n_unique() == 1
    assert results.plot().axes[0].get_ylabel() == "final return"


def test_train_returns_the_agent_that_has_read_its_logs():
    assert woulda.train("no-confounding", READER, steps=0, logs=LOGS).plays.sum() == 4000


def test_what_cannot_be_scored_is_refused():
    class Mute:
        def __init__(self, briefing, rng): ...
        def act(self, obs, intent): ...

    (failure,) = woulda.run("no-confounding", [Mute, "random"], runs=2, steps=0).notes.failures
    assert "no method recommend" in failure.reason
    with pytest.raises(woulda.WouldaError, match="drifts"):
        woulda.run("drifting-casino", "natural", steps=0)
