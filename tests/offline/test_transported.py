"""Counterfactuals by optimal transport, beside a replay's."""

import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import woulda
from woulda.errors import WouldaError
from woulda.offline import plans
from woulda.offline.transport import by_affine_map, by_plan

SHIFT = {"S": "bernoulli(0.5)", "X1": "S + normal(0, 1)", "X2": "X1 + S + normal(0, 1)"}
FLIP = {"S": "bernoulli(0.5)", "X1": "normal(0, 1)", "X2": "(1 - 2 * S) * X1 + normal(0, 1)"}


def problem(equations, noise=None, **roles):
    return woulda.Problem(woulda.SCM(equations=equations, noise=noise or {}), action="S", reward="X2", **roles)


def squared_gap(equations, kind):
    """The mean squared distance between the two counterfactuals of the rows with S = 0."""
    model = problem(equations, feedback="X1")
    log = woulda.collect(model, "natural", 2000, seed=0)
    table = woulda.replay(model, log, "always:1", transport=kind, seed=0).table()
    kept = table.filter(log.table["S"] == 1)
    assert kept["transported"].equals(kept["factual"]) and kept["transported_X1"].equals(kept["factual_X1"])
    moved = table.filter(log.table["S"] == 0)
    gaps = moved["transported"] - moved["counterfactual"], moved["transported_X1"] - moved["counterfactual_X1"]
    return sum((gap**2).mean() for gap in gaps)


@pytest.mark.parametrize(("kind", "most"), [("plan", 0.3), ("affine", 0.2)])
def test_transport_agrees_with_an_additive_model(kind, most):
    assert squared_gap(SHIFT, kind) < most**2  # The counterfactual adds (1, 2).


@pytest.mark.parametrize("kind", ["plan", "affine"])
def test_transport_departs_from_a_model_whose_map_is_no_gradient(kind):
    assert squared_gap(FLIP, kind) == pytest.approx(3.316718, abs=0.45)


def flipped():
    """Four rows of each action that have exactly the means and covariances of FLIP."""
    noise = np.array([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
    return noise @ np.array([[1, 1], [0, 1]]), noise @ np.array([[1, -1], [0, 1]])


def test_the_affine_map_has_its_known_matrix():
    source, target = flipped()
    moved = by_affine_map(source, target)
    assert moved == pytest.approx(source @ np.array([[1.341641, -0.894427], [-0.894427, 1.341641]]), abs=1e-5)
    assert ((moved - target) ** 2).sum(axis=1).mean() == pytest.approx(3.316718)


@pytest.mark.parametrize("move", [by_plan, by_affine_map])
def test_rescaling_a_column_changes_the_map(move):
    source, target = (np.random.default_rng(0).normal(size=(100, 2)) @ [[1, sign], [0, 1]] for sign in (1, -1))
    first_counts, second_counts = (move(source * scale, target * scale) / scale for scale in ([1e4, 1], [1, 1e4]))
    assert np.abs(first_counts - target).mean() < 0.05  # X1 is then left as it was, as in the model.
    assert np.abs(second_counts - target).mean() > 0.5
    assert move(7 * source + 1e6, 7 * target + 1e6) == pytest.approx(7 * move(source, target) + 1e6, abs=1e-4)


@given(st.integers(1, 24), st.integers(1, 24), st.integers(1, 3), st.integers(0, 1000))
def test_the_plan_is_the_best_assignment_of_copies(starts, ends, width, seed):
    rng = np.random.default_rng(seed)
    source, target = rng.normal(size=(starts, width)), rng.exponential(size=(ends, width))
    common = np.lcm(starts, ends)
    copies = target.repeat(common // ends, axis=0)
    _, assigned = linear_sum_assignment(cdist(source.repeat(common // starts, axis=0), copies, "sqeuclidean"))
    assert by_plan(source, target) == pytest.approx(copies[assigned].reshape(starts, -1, width).mean(axis=1))


@pytest.mark.parametrize("power", [1, 4])
def test_the_plan_is_optimal_from_coarser_ones_and_with_heavy_tails(power):
    source, target = np.random.default_rng(0).exponential(size=(2, 400, 2)) ** [power, 1] * [[[1, 5]], [[5, 1]]]
    assert by_plan(source, target) == pytest.approx(target[linear_sum_assignment(-source @ target.T)[1]])


@given(st.integers(1, 40), st.integers(0, 1000))
def test_a_plan_among_tied_points_moves_all_mass_at_the_least_cost(count, seed):
    starts, ends = np.random.default_rng(seed).integers(3, size=(2, count, 2)).astype(float)
    rows, columns, mass = plans.in_space(starts, ends, np.ones(count), np.ones(count))
    assert len({*np.bincount(rows, mass, count), *np.bincount(columns, mass, count)}) == 1
    costs = cdist(starts, ends, "sqeuclidean")
    assert np.average(costs[rows, columns], weights=mass) == pytest.approx(costs[linear_sum_assignment(costs)].mean())


@pytest.mark.parametrize("move", [by_plan, by_affine_map])
@pytest.mark.parametrize("width", [1, 2])
def test_a_weight_counts_as_so_many_copies(move, width):
    rng = np.random.default_rng(0)
    (source, target), (more, most) = rng.normal(size=(2, 50, width)), rng.integers(1, 5, (2, 50))
    copied = move(source.repeat(more, axis=0), target.repeat(most, axis=0))
    assert move(source, target, more * 1.7, most * np.pi).repeat(more, axis=0) == pytest.approx(copied)


def test_equal_rows_go_together_and_a_constant_column_is_no_trouble():
    source, target = np.array([[0.0, 1], [0, 1], [1, 1], [1, 1]]), np.array([[0.0, 2], [1, 2], [1, 2], [1, 2]])
    assert by_plan(source, target) == pytest.approx(np.array([[0.5, 2], [0.5, 2], [1, 2], [1, 2]]))
    assert by_affine_map(source, target).mean(axis=0) == pytest.approx([0.75, 2])


def test_rows_move_within_their_context_and_one_episode_by_the_whole_log():
    equations = {
        "C": "bernoulli(0.5)",
        "S": "bernoulli(0.2 + 0.6 * C)",
        "X2": "9 * C + (1 + S) * uniform(0, 1) + S * C",
    }
    model = problem(equations, observe="C")
    log = woulda.collect(model, "natural", 5000, seed=0)
    table = woulda.replay(model, log, "1 - intent", transport="plan", seed=0).table()
    assert table["transported"].to_numpy() == pytest.approx(table["counterfactual"].to_numpy(), abs=0.15)
    assert woulda.replay(model, log, "1 - intent", transport="plan", episode=7, seed=0).table().equals(table[7])
    mixed = woulda.replay(model, log, "uniform", transport="plan", episode=7, draws=400, seed=0).table()
    assert mixed["transported"][0] == pytest.approx(mixed["counterfactual"][0], abs=0.15)


def test_a_confounded_action_is_refused_unless_it_was_imposed():
    equations = {"S": "bernoulli(0.1 + 0.8 * U)", "X2": "3 * U + S + uniform(0, 1)"}
    model = problem(equations, {"U": "bernoulli(0.5)"})
    with pytest.raises(WouldaError, match="confounded"):
        woulda.replay(model, woulda.collect(model, "natural", 200, seed=0), "always:1", transport="plan")
    log = woulda.collect(model, "intent ^ bernoulli(0.3)", 4000, seed=0, intent=True)
    table = woulda.replay(model, log, "always:1", transport="plan", seed=0).table()
    assert (table["transported"] - table["counterfactual"]).mean() == pytest.approx(0, abs=0.08)


@pytest.mark.parametrize("kind", ["plan", "affine"])
def test_propensities_undo_a_policy_that_read_what_the_log_lacks(kind):
    model = problem({"S": "U", "X2": "3 * U + S + normal(0, 1)"}, {"U": "bernoulli(0.5)"})

    def moved(policy):
        log = woulda.collect(model, policy, 8000, seed=0, intent=True).table.drop("intent")
        found = woulda.replay(model, log, "always:1", transport=kind, observations=0, seed=0)
        return found.table()["transported"].mean()

    assert moved("bernoulli(0.1 + 0.8 * intent)") == pytest.approx(2.5, abs=0.15)  # Unweighted rows give 3.7.
    with pytest.raises(WouldaError, match=r"stand for (49|50|51)% of all rows"):
        moved("intent")


def test_a_pooled_log_may_have_propensities_in_one_part():
    model = problem(SHIFT)
    log = woulda.Log.pool(*(woulda.collect(model, each, 1000, seed=0) for each in ("natural", "uniform")))
    table = woulda.replay(model, log, "always:1", transport="affine", seed=0).table()
    assert table["transported"].mean() == pytest.approx(2, abs=0.15)


def test_transport_refuses_what_it_cannot_move():
    shift = problem(SHIFT, feedback="X1")
    labelled = problem(SHIFT | {"W": "'up' if X1 > 0 else 'down'"}, feedback="W")
    cases = [
        (shift, 200, "exact", "no transport 'exact'"),
        (shift, 40, "affine", "30 rows of each action .* of S = 0. Log more"),
        (shift, 9000, "plan", 'use transport="affine"'),
        (problem(FLIP, observe="X1"), 200, "plan", "with X1 = .* coarser values of 'X1'"),
        (labelled, 200, "plan", "W is not one"),
        (woulda.Problem.load("medical", horizon=2), 10, "plan", "one step"),
    ]
    for model, rows, kind, cause in cases:
        with pytest.raises(WouldaError, match=cause):
            woulda.replay(model, woulda.collect(model, "natural", rows, seed=0), "always:1", transport=kind)


def test_the_command_prints_both(cli, tmp_path):
    model = problem(SHIFT, feedback="X1")
    model.save(tmp_path / "shift.toml")
    woulda.collect(model, "natural", 300, seed=0).save(tmp_path / "log.csv")
    files = tmp_path / "shift.toml", tmp_path / "log.csv"
    done = cli("replay", *files, "--policy", "always:1", "--transport", "affine", "--draws", 2, "--json")
    table = pl.DataFrame(json.loads(done.out))
    assert float(done.err.split("By transport: ")[1].strip(".\n")) == pytest.approx(
        table["transported"].mean(), rel=1e-3
    )
    assert (table["transported_X1"] - table["counterfactual_X1"]).abs().mean() < 0.2
