"""Logs that do or do not say whether their actions were natural or imposed."""

import itertools
import math

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import woulda
from woulda import SCM, Log, Problem, WouldaError
from woulda.envs.logs.histories import as_log, history_of
from woulda.envs.replay import finite, weighted

REFUSAL = r'kind="imposed" or kind="natural" \(--kind'


def bare(problem, policy, episodes, seed=0):
    """A table with no word on how its actions were chosen."""
    return woulda.collect(problem, policy, episodes, seed=seed).table.drop("propensity", "imposed", strict=False)


def bandit(noise, action, reward, **roles):
    return Problem(SCM(noise={"U": noise}, equations={"X": action, "Y": reward}), action="X", reward="Y", **roles)


def casino(mood=0.5, same=0.15, other=0.45):
    return bandit(f"bernoulli({mood})", "U", f"bernoulli({same} if X == U else {other})")


def clinic(pull=2.0, spread=1.0):
    return bandit("normal(0, 1)", f"bernoulli(sigmoid({pull} * U))", f"X + U + normal(0, {spread})")


def dosing():
    return bandit("normal(0, 1)", "U + normal(0, 1)", "X + U + normal(0, 1)", bounds={"X": [-2, 2]})


def drifting(memory=0.8):
    equations = {"X": "bernoulli(sigmoid(3 * prev(H)))", "H": f"{memory} * prev(H) + normal(0, 0.5)"}
    scm = SCM(initial={"H": "normal(0, 1)"}, hidden=["H"], equations=equations | {"Y": "prev(H) + normal(0, 1)"})
    return Problem(scm, action="X", reward="Y", horizon=4)


@pytest.mark.parametrize(
    ("model", "truth", "episodes"),
    [
        (casino(), casino(mood=0.7, same=0.18, other=0.42), 4000),
        (casino(same=0.27, other=0.33), casino(same=0.3, other=0.3), 0),
        (clinic(), clinic(pull=1.7, spread=1.1), 1000),
        (dosing(), dosing(), 1000),
        (drifting(), drifting(memory=0.7), 500),
        (Problem.load("medical", horizon=5), Problem.load("medical", horizon=5), 100),
    ],
)
def test_a_trial_is_refused_and_a_natural_log_is_not_even_if_the_model_is_a_little_wrong(model, truth, episodes):
    found = woulda.replay(model, bare(truth, "natural", episodes or 100_000), "uniform", seed=0)
    assert "actions taken as natural" in repr(found)
    if episodes:
        with pytest.raises(WouldaError, match=REFUSAL):
            woulda.replay(model, bare(model, "uniform", episodes), "uniform", seed=0)


def test_small_natural_logs_are_never_refused():
    model = casino()
    table = bare(casino(same=0.2), "natural", 30_000)
    values = [woulda.replay(model, part, "always:1", seed=0).value for part in table.iter_slices(300)]
    assert np.mean(values) == pytest.approx(0.325, abs=0.03)


def test_a_stated_kind_is_never_tested():
    trial = bare("greedy-casino", "uniform", 4000)
    imposed = woulda.replay("greedy-casino", trial, "always:1", kind="imposed", seed=0)
    assert imposed.value == pytest.approx(0.30, abs=4 * imposed.stderr)
    assert imposed.reading == "actions imposed"
    by_argument = woulda.replay("greedy-casino", trial, "always:1", kind="natural", seed=0)
    by_column = woulda.replay("greedy-casino", trial.with_columns(imposed=False), "always:1", seed=0)
    assert by_argument.reading == by_column.reading == "actions natural"
    assert by_argument.value == by_column.value == pytest.approx(0.42, abs=0.03)
    with pytest.raises(WouldaError, match="Did you mean 'imposed'"):
        woulda.replay("greedy-casino", trial, kind="impose")
    with pytest.raises(WouldaError, match="That is not imposed"):
        woulda.replay("greedy-casino", trial.with_columns(imposed=False), kind="imposed")


def test_the_whole_log_is_tested_for_one_episode_and_pooling_states_nothing():
    trial = Log(bare("greedy-casino", "uniform", 2000), action="X", reward="Y")
    for log, episode in ((trial, 3), (Log.pool(trial, trial), None)):
        with pytest.raises(WouldaError, match=REFUSAL):
            woulda.replay("greedy-casino", log, episode=episode)


def test_without_confounding_the_kind_matters_only_to_a_policy_that_reads_the_intent():
    problem = bandit("normal(0, 1)", "bernoulli(0.9)", "X + U")
    trial = bare(problem, "uniform", 1000)
    found = woulda.replay(problem, trial, "always:1", seed=0)
    assert found.value == pytest.approx(1, abs=4 * found.stderr)
    with pytest.raises(WouldaError, match="how often each action was taken"):
        woulda.replay(problem, trial, "natural", seed=0)


def test_evaluate_tests_the_kind_of_a_log_that_it_replays():
    options = {"action": "X", "reward": "Y", "model": "greedy-casino"}
    trial = bare("greedy-casino", "uniform", 4000)
    with pytest.raises(WouldaError, match=REFUSAL):
        woulda.evaluate(trial, "always:1", **options)
    assert woulda.evaluate(trial, "always:1", kind="imposed", **options)["cf-pe"].value == pytest.approx(0.3, abs=0.03)
    assert (
        "taken as natural"
        in woulda.evaluate(bare("greedy-casino", "natural", 4000), "always:1", **options)["cf-pe"].note
    )


def test_the_commands_take_the_kind_and_collect_writes_it(cli, tmp_path):
    path, evaluating = tmp_path / "log.csv", ("--action", "X", "--reward", "Y", "--model", "greedy-casino")
    for policy, kind in (("natural", "natural"), ("uniform", "imposed")):
        cli("collect", "greedy-casino", "--policy", policy, "-o", path)
        assert pl.read_csv(path)["imposed"].unique().to_list() == [kind == "imposed"]
        assert f"actions {kind}" in cli("replay", "greedy-casino", path, "--draws", 1).out
    pl.read_csv(path).select("X", "Y").write_csv(path)
    for command in (("replay", "greedy-casino", path, "--draws", 1), ("evaluate", path, *evaluating)):
        refused = cli(*command, "--policy", "always:1")
        assert (refused.status, "--kind" in refused.err) == (2, True)
        assert cli(*command, "--policy", "always:1", "--kind", "imposed").status == 0


@settings(max_examples=5)
@given(seed=st.integers(0, 999), kind=st.sampled_from(["natural", "imposed"]))
def test_the_probability_of_an_episode_is_the_sum_over_its_hidden_paths(seed, kind):
    rng = np.random.default_rng(seed)
    first, move, act, pay = rng.dirichlet([2] * 3), rng.dirichlet([2] * 3, (3, 2)), *rng.uniform(0.2, 0.8, (2, 3))
    equations = {"X": "bernoulli(act[prev(H)])", "H": "categorical(move[prev(H)][X])", "Y": "bernoulli(pay[H])"}
    constants = {"first": first, "move": move, "act": act, "pay": pay}
    scm = SCM(constants=constants, initial={"H": "categorical(first)"}, hidden=["H"], equations=equations)
    problem, (xs, ys), total = Problem(scm, action="X", reward="Y", horizon=3), rng.integers(2, size=(2, 3)), 0.0
    for path in itertools.product(range(3), repeat=4):
        chance = first[path[0]]
        for before, after, x, y in zip(path, path[1:], xs, ys, strict=False):
            chance *= move[before, x, after] * (pay[after] if y else 1 - pay[after])
            chance *= 1 if kind == "imposed" else act[before] if x else 1 - act[before]
        total += chance
    history = history_of(problem, as_log(problem, {"episode": [0] * 3, "X": xs, "Y": ys}).of_kind(kind))
    assert finite.log_probabilities(problem.intervened, history, [])[0].log.sum() == pytest.approx(math.log(total))
    copies = weighted.log_probabilities(problem.intervened, history.take(np.zeros(50, int)), [])[0].log
    assert copies.sum() / 50 == pytest.approx(math.log(total), abs=0.03)


def regime(effect=2.0, flip=0.1):
    equations = {"X": "bernoulli(0.3 + 0.4 * prev(S))", "S": f"prev(S) ^ bernoulli({flip})"}
    equations["Y"] = f"clip(normal({effect} * S * X, 1), 0, 2)"
    scm = SCM(initial={"S": "bernoulli(0.5)"}, hidden=["S"], equations=equations)
    return Problem(scm, action="X", reward="Y", horizon=6)


@pytest.mark.parametrize(
    ("model", "truth", "episodes"),
    [
        (casino(same=0.004, other=0.016), casino(same=0.006, other=0.016), 100_000),
        (casino(same=0.0001, other=0.0004), casino(same=0.00015, other=0.0004), 1_600_000),
        (regime(), regime(effect=1.8, flip=0.13), 2000),
    ],
)
def test_a_trial_is_refused_where_the_readings_are_close(model, truth, episodes):
    assert woulda.replay(model, bare(truth, "natural", episodes), episode=0).reading == "actions taken as natural"
    with pytest.raises(WouldaError, match=REFUSAL):
        woulda.replay(model, bare(model, "uniform", episodes), episode=0)


def test_a_pooled_part_that_states_no_kind_is_tested_and_can_be_stated(tmp_path):
    trial = Log(bare("greedy-casino", "uniform", 4000), action="X", reward="Y")
    natural = woulda.collect("greedy-casino", "natural", 8000, seed=1)
    Log.pool(trial, natural).save(tmp_path / "log.csv")
    unmarked = Log(natural.table.drop("imposed"), action="X", reward="Y")
    for log in (Log.pool(trial, natural), tmp_path / "log.csv", Log.pool(trial, unmarked)):
        with pytest.raises(WouldaError, match=REFUSAL):
            woulda.replay("greedy-casino", log, "always:1")
    found = woulda.replay("greedy-casino", tmp_path / "log.csv", "always:1", kind="imposed", seed=0)
    assert found.value == pytest.approx(0.30, abs=4 * found.stderr)


def test_the_imposed_column_counts_without_being_named(tmp_path):
    natural, trial = (woulda.collect("greedy-casino", policy, 4000, seed=0) for policy in ("natural", "uniform"))
    Log.pool(natural, trial).save(path := tmp_path / "log.csv")
    options = {"action": "X", "reward": "Y", "model": "greedy-casino"}
    estimated = woulda.evaluate(natural.table.with_columns(p=0.5), "always:1", propensity="p", **options)
    for row in (woulda.evaluate(path, "always:1", **options)["cf-pe"], estimated.best):
        assert row.value == pytest.approx(0.30, abs=4 * row.stderr)
    assert Log(path, action="X", reward="Y").natural.sum() == 4000
    assert Log(path, action="X", reward="Y", context="imposed").imposed is None


def test_a_trial_with_propensities_needs_no_identification():
    trial, graph = woulda.collect("greedy-casino", "uniform", 4000, seed=0), "X -> Y; X <-> Y"
    row = woulda.evaluate(trial, "always:1", graph=graph).best
    assert row.value == pytest.approx(0.30, abs=4 * row.stderr)
    with pytest.raises(WouldaError, match="bounds"):
        woulda.evaluate(trial.replace(table=trial.table.with_columns(imposed=False)), "always:1", graph=graph)
