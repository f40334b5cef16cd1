"""A fresh instance of a problem for each run."""

from pathlib import Path

import numpy as np
import pytest

import woulda
from woulda import SCM, Problem, WouldaError

REGRET = "counterfactual_regret"
FRESH = {"name": "random-bandit", "shape": "action", "size": 1, "seed": "fresh"}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def bandit(rng, arms=2):
    equations = {"X": f"categorical({[1 / arms] * arms})", "Y": "bernoulli(p[X])"}
    return Problem(SCM(equations=equations, constants={"p": rng.random(arms)}), action="X", reward="Y")


class First:
    def __init__(self, briefing, rng):
        pass

    def act(self, obs, intent):
        return 0


def values(results, agent, metric=REGRET):
    return results.per_run().filter(agent=agent, metric=metric)["value"].to_numpy()


def test_each_run_is_scored_against_its_own_instance_and_the_mean_is_the_bayesian_regret():
    results = woulda.run(bandit, First, runs=100, steps=10)
    means = np.array([results.instance(run).scm.constants["p"] for run in range(100)])
    assert len(np.unique(means)) == 200
    assert values(results, "First") == pytest.approx(10 * (means.max(axis=1) - means[:, 0]))
    summary = results.summary().filter(metric=REGRET).row(0, named=True)
    assert (summary["problem"], summary["runs"]) == ("bandit", 100)
    assert abs(summary["mean"] - 10 / 6) < 3 * summary["stderr"]  # E max(U, V) - E U = 1/6


def test_agents_are_paired_on_instances_which_are_built_once_for_all():
    built = []

    def counted(rng):
        built.append(1)
        return bandit(rng)

    results = woulda.run(counted, [First, {"name": First, "label": "twin"}, "random"], runs=70, steps=5)
    assert results.compare("First").filter(agent="twin").select("difference", "difference_high").row(0) == (0, 0)
    assert len(built) < 80


def test_a_run_is_the_same_in_any_company_and_differs_by_seed():
    few, many, other = (
        values(woulda.run(lambda rng: bandit(rng), agents, runs=runs, steps=20, seed=seed), "thompson")
        for agents, runs, seed in [(["thompson"], 3, 0), (["random", "thompson"], 40, 0), (["thompson"], 3, 1)]
    )
    assert few.tolist() == many[:3].tolist() != other.tolist()


def test_a_catalogue_problem_with_a_fresh_seed_can_be_reopened_extended_and_traced():
    woulda.run(FRESH, "thompson", runs=3, steps=30, out="out")
    woulda.run(FRESH, "thompson", runs=5, steps=30, out="out")
    loaded = woulda.load("out")
    assert loaded.per_run().equals(woulda.run(FRESH, "thompson", runs=5, steps=30).per_run())
    assert len({loaded.instance(run).fingerprint for run in range(5)}) == 5
    assert loaded.trace("thompson", 4)["regret"].sum() == pytest.approx(values(loaded, "thompson")[4])
    trained = woulda.train(FRESH, "thompson", steps=30, run=4)
    assert (
        trained.plays.sum(axis=(0, 1)).tolist() == np.bincount(loaded.trace("thompson", 4)["action"], None, 2).tolist()
    )


def test_a_file_names_its_function_and_sweeps_its_keywords(cli):
    Path("fresh_family.py").write_text("def make(rng, m):\n    return {'name': 'parallel', 'n': 4, 'm': m}\n")
    Path("race.toml").write_text(
        'problem = { instances = "fresh_family:make" }\nagents = ["random"]\nruns = 2\nsteps = 5\n'
        'sweep = { "problem.m" = [2, 3] }\n'
    )
    assert cli("run", "race.toml", "--out", "out").status == 0
    rows = woulda.load("out").summary().filter(metric=REGRET).select("problem", "problem.m").rows()
    assert rows == [("make", 2), ("make", 3)]


class Told(First):
    def __init__(self, briefing, rng):
        self.best = int(np.argmax(briefing.model.scm.constants["p"]))

    def act(self, obs, intent):
        return self.best


def test_the_granted_true_model_is_that_of_the_runs_own_instance():
    results = woulda.run(bandit, Told, runs=12, steps=3, model=True)
    assert not values(results, "Told").any() and results.summary()["given"][0].startswith("true model")


def test_logs_and_variants_come_from_the_runs_own_instance():
    def certain(rng):
        scm = SCM(equations={"X": "bernoulli(q)", "Y": "X == best"}, constants={"best": int(rng.integers(2)), "q": 0.5})
        return Problem(scm, action="X", reward="Y")

    pooling = {"name": "thompson", "logs": "pooled"}
    elsewhere = {"sources": [{"problem": {"q": 0.4}, "differs": ["X"], "experimental": 30}]}
    for grant in (
        {"logs": {"experimental": 30}},
        {"logs": elsewhere},
        {"curriculum": [{"problem": {"q": 0.4}, "steps": 30}]},
    ):
        assert woulda.run(certain, pooling, runs=8, steps=0, **grant).summary()["mean"].to_list() == [1]


def test_tuning_meets_other_instances_than_the_reported_runs():
    drawn = set()

    def noted(rng):
        problem = bandit(rng)
        drawn.add(problem.fingerprint)
        return problem

    woulda.run(noted, "ucb", runs=6, steps=5, tune={"budget": 12, "ucb.c": [0.5, 1]})
    assert len(drawn) >= 12


def test_a_changed_function_is_not_taken_for_the_old_one():
    woulda.run({"instances": bandit, "label": "mine"}, "random", runs=2, steps=5, out="out")
    with pytest.raises(WouldaError, match="different experiment"):
        woulda.run({"instances": lambda rng: bandit(rng, 3), "label": "mine"}, "random", runs=2, steps=5, out="out")


def test_metrics_that_only_some_instances_have_are_left_out():
    results = woulda.run(lambda rng: ["greedy-casino", "inventory"][rng.integers(2)], "random", runs=40, steps=200)
    assert REGRET in results.summary()["metric"]
    with pytest.raises(WouldaError, match="Only some runs have it"):
        results.mean("random", "episode_return")


@pytest.mark.parametrize(
    ("problem", "keys", "message"),
    [
        (lambda rng: bandit(np.random.default_rng()), {}, "could not be paired"),
        (lambda: "greedy-casino", {}, "take a NumPy generator first.*gym"),
        (lambda rng: None, {}, "instance of run 0 cannot be made. None is not a problem"),
        (lambda rng: 1 / 0, {}, "instance of run 0 cannot be made. ZeroDivisionError"),
        ({"name": "greedy-casino", "seed": "fresh"}, {}, "no constant 'seed'"),
        ({"instances": 3}, {}, "Give a function of a generator"),
        (bandit, {"logs": {"X": [0, 1], "Y": [1, 1]}}, "a table of logs comes from one problem"),
        ("greedy-casino", {"model": FRESH}, "Only an experiment's own problem"),
    ],
)
def test_what_cannot_work_is_refused(problem, keys, message):
    with pytest.raises(WouldaError, match=message):
        woulda.run(problem, "random", runs=2, steps=2, **keys)


def test_a_function_that_ignores_its_generator_is_named(caplog):
    woulda.run(lambda rng: bandit(np.random.default_rng(int(rng.random() < 1e-9))), First, runs=2, steps=2)
    woulda.run(bandit, First, runs=2, steps=2)
    assert "draws nothing" not in caplog.text
    woulda.run(lambda rng: bandit(np.random.default_rng(0)), First, runs=2, steps=2)
    assert "draws nothing from its generator" in caplog.text
