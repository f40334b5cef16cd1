import pickle

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.optimize import linprog
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression

from woulda import Log, collect, evaluate
from woulda.errors import WouldaError
from woulda.offline.offpolicy.matching import matching_weights

ROLES = {"action": "a", "reward": "y"}
EFFECT = {"policy": "always:1", "against": "always:0", **ROLES}
POINTS = ["ipw", "snipw", "regression", "doubly-robust", "matching", "stratification"]
seeds = st.integers(0, 2**32 - 1)


def clinic(seed, rows=600, continuous=False, actions=2):
    """An interaction confounds, and the treated gain most. `gain` is each row's effect of action 1 over action 0."""
    rng = np.random.default_rng(seed)
    x, w = rng.uniform(-1, 1, (2, rows)) if continuous else rng.choice([-0.5, 0.5], (2, rows))
    chances = np.exp(np.column_stack([0 * x, 1.2 * x + 1.5 * x * w, w - x][:actions]))
    chances /= chances.sum(axis=1, keepdims=True)
    a = (rng.random((rows, 1)) > chances.cumsum(axis=1)).sum(axis=1)
    gain = 1 + 2 * x + (w > 0)
    y = 5 + x + 2 * x * w + gain * (a == 1) + rng.normal(size=rows)
    return pl.DataFrame({"x": x, "w": w, "a": a, "y": y, "p": chances[np.arange(rows), a], "gain": gain})


def covers(row, truth):
    return row.reliable and row.difference_low < truth < row.difference_high


@pytest.mark.parametrize(
    ("among", "options", "shape"),
    [
        (None, {}, {}),
        ("a == 1", {}, {}),
        ("a == 1", {"propensity": "p"}, {}),
        ("x > 0", {"propensity": "p"}, {}),
        ("a == 0 and w > 0", {}, {}),
        ("a != 1", {"propensity": "p"}, {"actions": 3, "rows": 2000}),
        ("a == 1", {}, {"continuous": True}),
    ],
)
def test_the_intervals_of_a_difference_cover(among, options, shape):
    everyone = clinic(0, **shape | {"rows": 200_000})
    truth = everyone.filter(pl.sql_expr(among or "true"))["gain"].mean()
    hits = []
    for seed in range(50 if "continuous" in shape else 100):
        found = evaluate(clinic(seed, **shape), **EFFECT, among=among, context="x,w", estimators=POINTS, **options)
        hits.append([covers(found[name], truth) for name in POINTS])
    assert np.min(np.mean(hits, axis=0)) >= 0.87


@given(seeds, st.sampled_from(["a == 1", "a != 2", "a == 0 and x > 0", "w > 0", "a == 1 or w > 0"]))
@settings(max_examples=15)
def test_in_cells_every_estimator_is_the_mean_of_the_cells_differences(seed, among):
    rows = clinic(seed, 1500, actions=3)
    mean = [pl.col("y").filter(pl.col("a") == a).mean().over("x", "w") for a in range(3)]
    rows = rows.with_columns(difference=pl.when(pl.col("x") > 0).then(mean[1]).otherwise(mean[2]) - mean[0])
    expected = rows.filter(pl.sql_expr(among))["difference"].mean()
    found = evaluate(rows, **EFFECT | {"policy": "1 if x > 0 else 2"}, among=among, context="x,w", estimators=POINTS)
    assert [found[name].difference for name in POINTS] == approx([expected] * len(POINTS))


@given(seeds)
def test_matching_lends_each_row_its_nearest_neighbour(seed):
    score, wanted = np.random.default_rng(seed).random((2, 30))
    took = np.arange(30) % 3 == 0
    nearest = np.where(took, np.abs(score[:, None] - score), np.inf).argmin(axis=1)
    assert matching_weights(score, wanted, took) == approx(np.bincount(nearest, wanted, 30))


def test_swapping_the_policies_negates_every_difference_and_a_policy_ties_with_itself():
    rows = clinic(0, continuous=True)
    pairs = [("x > 0", "uniform"), ("uniform", "x > 0"), ("x > 0", "x > 0")]
    there, back, same = (
        evaluate(rows, one, against=other, context="x,w", sensitivity=2, **ROLES).table()[1:] for one, other in pairs
    )
    assert there["difference_low"].to_numpy() == approx(-back["difference_high"].to_numpy())
    assert same.select(pl.coalesce("difference", "difference_bound_low")).to_numpy() == approx(0, abs=1e-9)


@given(seeds, st.floats(1, 10), st.sampled_from(["true", "a == 1", "a == 0"]))
@settings(max_examples=20)
def test_the_bounds_of_a_difference_are_sharp(seed, odds, among):
    rng = np.random.default_rng(seed)
    a, y = rng.permutation(np.arange(40) < rng.integers(5, 35)) * 1, rng.normal(size=40)
    rows = pl.DataFrame({"a": a, "y": y, "true": True})
    found = evaluate(rows, {0: 0.2, 1: 0.8}, against={0: 0.7, 1: 0.3}, among=among, sensitivity=odds, **ROLES)
    asked = rows.select(pl.sql_expr(among).and_(pl.col("a") >= 0)).to_series().to_numpy()

    def tilted(seen, sign):
        return sign * linprog(sign * seen, A_eq=[np.ones(len(seen))], b_eq=[1], bounds=limits / len(seen)).fun

    limits = np.array([1 / odds, odds])
    for name, unseen in {"sensitivity": tilted, "manski": lambda _, sign: sign * min(sign * y)}.items():
        ends = [
            np.mean(0.5 * (np.where(a, y, unseen(y[a == 1], s)) - np.where(a, unseen(y[a == 0], -s), y))[asked])
            for s in (1, -1)
        ]
        assert [found[name].difference_bound_low, found[name].difference_bound_high] == approx(ends, abs=1e-7)


def test_at_the_tipping_point_the_bound_of_the_difference_is_0():
    found = evaluate(clinic(0), **EFFECT, among="a == 1", context="x,w", sensitivity=True)
    assert found["tipping-point"].difference_bound_low == approx(0, abs=1e-4)
    assert found.plot().axes[0].get_ylabel() == "difference"


@pytest.mark.parametrize("continuous", [False, True])
def test_the_effect_on_the_treated_needs_overlap_only_for_them(continuous):
    rows = clinic(0, 3000, continuous).filter((pl.col("a") == 0) | (pl.col("x") > 0))
    treated, everyone, untreated = (
        evaluate(rows, **EFFECT, among=among, context="x,w") for among in ("a == 1", None, "a == 0")
    )
    assert treated.best.difference == approx(rows.filter(a=1)["gain"].mean(), abs=0.2)
    assert treated.best.value == approx(rows.filter(a=1)["y"].mean())
    assert treated.headline.startswith("Where a == 1, the policy is better than 'always:0'")
    for found in (everyone, untreated):
        assert (found.best.value, found.best.difference, found.best.reliable) == (None, None, False)
        assert "cannot say" in found.headline and "the difference is within" in found.headline
    assert "set against" in evaluate(rows, "always:0", against="always:1", context="x,w", **ROLES).best.note


def test_weights_that_do_not_balance_allow_no_verdict_by_any_estimator():
    rows = clinic(0, 6000, continuous=True)
    for model, term in ((DummyClassifier(), "x"), (LogisticRegression(), "x * w")):
        found = evaluate(rows, **EFFECT, context="x,w", propensity_model=model, outcome_model=LinearRegression())
        assert (found.best.difference, found.best.note) == (None, found.failed_checks[0])
        assert not any(found[name].reliable for name in POINTS)
        assert repr(term) in found.headline and term in found.balance().filter("failed")["term"]


def test_wrong_logged_propensities_allow_no_verdict_and_bring_the_bounds():
    found = evaluate(clinic(0).with_columns(p=0.2), **EFFECT, propensity="p", estimators=["ipw", "regression"])
    assert (found.best.value, "weights average" in found.headline, found["manski"].reliable) == (None, True, True)


def test_balance_and_propensities_are_shown_and_outlast_a_pickle():
    rows = clinic(0, 2000, actions=3).with_columns(pl.col("a").replace_strict({0: "none", 1: r"$\x$", 2: "b"}))
    found = evaluate(rows, r"always:$\x$", against="always:none", context="x,w", **ROLES)
    copy = pickle.loads(pickle.dumps(found))
    x = copy.balance().row(0, named=True)
    gap = (rows.filter(a=r"$\x$")["x"].mean() - rows["x"].mean()) / rows["x"].std(ddof=0)
    assert (x["policy"], x["term"], x["before"], x["after"]) == ("target", "x", approx(gap, abs=1e-3), 0)
    figure = copy.plot_propensities()
    figure.draw_without_rendering()
    assert [sum(abs(bar.get_height()) for bar in axes.patches) for axes in figure.axes] == [2000, 2000]
    assert copy == found and len(pickle.dumps(found)) < 10_000


def instrumented(seed, strength, levels=2, rows=600):
    rng = np.random.default_rng(seed)
    z, u = rng.integers(levels, size=rows), rng.normal(size=rows)
    a = (strength * (z % 2) + u > 0) * 1
    return {"z": np.char.add("z", z.astype(str)), "a": a, "y": a + 2 * u + 0.3 * rng.normal(size=rows)}


@pytest.mark.parametrize(("strength", "levels"), [(0, 2), (0.2, 2), (1, 2), (0.4, 20), (2, 20)])
def test_the_interval_of_the_coefficient_covers_however_weak_the_instrument(strength, levels):
    logs = (instrumented(seed, strength, levels) for seed in range(100))
    rows = [evaluate(log, **EFFECT, instrument="z", estimators="iv-linear")["iv-linear"] for log in logs]
    assert np.mean([row.coefficient_low < 1 < row.coefficient_high for row in rows if row.coefficient]) >= 0.89
    for row in rows:
        if row.reliable:
            assert (row.difference_low, row.difference_high) == approx((row.coefficient_low, row.coefficient_high))


def test_a_weak_instrument_does_not_hand_the_verdict_to_a_confounded_estimate():
    found = evaluate(instrumented(0, 0), **EFFECT, instrument="z")
    assert found["doubly-robust"].reliable and not found.best.reliable
    assert "cannot say" in found.headline and "weak" in found.headline


def test_an_instrument_is_fitted_in_the_rows_asked_about():
    rows = pl.DataFrame(instrumented(0, 2, rows=4000)).with_columns(old=pl.int_range(4000) % 2)
    rows = rows.with_columns(y=pl.col("y") + 3 * pl.col("a") * pl.col("old") > 1)
    part = evaluate(rows, **EFFECT, instrument="z", among="old")
    alone = evaluate(rows.filter(old=1), **EFFECT, instrument="z")
    assert part["iv-linear"].difference == approx(alone["iv-linear"].difference)
    assert part["balke-pearl"].difference_bound_low == approx(alone["balke-pearl"].difference_bound_low)
    assert "picked by their action" in evaluate(rows, **EFFECT, instrument="z", among="a == 1")["balke-pearl"].note


def test_a_front_door_gives_a_difference_among_some_contexts():
    rng = np.random.default_rng(0)
    u, x = rng.integers(2, size=(2, 8000))
    a = rng.random(8000) < 0.2 + 0.6 * u
    k = rng.random(8000) < 0.1 + 0.8 * a
    rows = {"x": x, "a": a * 1, "k": k, "y": k * (1 + x) + u + rng.normal(0, 0.3, 8000)}
    graph = "a -> k -> y; a <-> y; x -> y"
    for among, truth in {None: 1.2, "x == 1": 1.6}.items():
        best = evaluate(rows, **EFFECT, graph=graph, among=among).best
        assert (best.estimator, best.difference) == ("identified", approx(truth, abs=3 * best.difference_stderr))
    assert "picked by their action" in evaluate(rows, **EFFECT, graph=graph, among="a == 1").headline


def test_a_model_gives_the_effect_on_the_treated_under_hidden_confounding():
    log = collect("greedy-casino", "natural", 4000, seed=0)
    best = evaluate(log, "always:1", against="always:0", among=f"{log.action} == 1", model="greedy-casino").best
    assert (best.estimator, best.difference) == ("cf-pe", approx(0.15 - 0.45, abs=0.04))


def test_a_condition_may_be_a_function_and_read_labels_or_binned_actions():
    rows = clinic(0)
    expected = evaluate(rows, **EFFECT, among="a == 1", context="x").best.difference
    assert evaluate(rows, **EFFECT, among=lambda a: a > 0, context="x").best.difference == approx(expected)
    named = rows.with_columns(pl.col("a").replace_strict({0: "no", 1: "drug"}))
    found = evaluate(named, "always:drug", against="always:no", among="A == 'drug'", context="x", **ROLES)
    assert found.best.difference == approx(expected)
    dosed = rows.with_columns(a=pl.col("a") + pl.int_range(600) / 1000)
    assert evaluate(dosed, **EFFECT, among="a >= 1", bins=[0, 1, 2], context="x").best.difference == approx(expected)
    with pytest.raises(WouldaError, match="within one bin"):
        evaluate(dosed, **EFFECT, among="a >= 1.2", bins=[0, 1, 2])


def test_the_natural_policy_of_a_natural_log_is_the_logged_one():
    log = Log(clinic(0), context="x,w", **ROLES)
    assert evaluate(log, "always:1", against="natural") == evaluate(log, "always:1")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"among": "y > 0"}, "In among: 'y' is not known before acting"),
        ({"among": "z > 0"}, "In among: the log has no column 'z'"),
        ({"among": "x > 9"}, "no row where x > 9"),
        ({"among": "x"}, "In among: it is not true or false"),
        ({"among": "a = 1"}, "In among"),
        ({"among": "bernoulli(0.5)"}, "no draws"),
        ({"among": 1}, "Cannot use 1 for among"),
        ({"among": "a == 1", "episode": "w"}, "one-step episodes only"),
        ({"against": "y > 0"}, "In against: .*known before acting"),
        ({"policy": "natural"}, "leave out against"),
        ({"outcome_model": "forest"}, "not a scikit-learn estimator"),
        ({"missing_rewards": "zero"}, "--missing-rewards drop"),
    ],
)
def test_a_wrong_contrast_is_refused(options, message):
    with pytest.raises(WouldaError, match=message):
        evaluate(clinic(0, 50), **EFFECT | options)


def with_lost_rewards(rows, seed):
    """High rewards of the treated go missing most."""
    lost = np.random.default_rng([seed, 1]).random(len(rows)) < 0.1 + 0.6 * (rows["a"] * (rows["x"] > 0)).to_numpy()
    return rows.with_columns(y=pl.when(pl.Series(~lost)).then("y"))


@pytest.mark.parametrize(
    ("continuous", "propensity", "repeats"), [(False, None, 100), (False, "p", 100), (True, None, 30)]
)
def test_weighting_makes_up_for_rewards_that_the_context_hides(continuous, propensity, repeats):
    options = {"context": "x,w", "propensity": propensity, "missing_rewards": "weight"}
    hits = []
    for seed in range(repeats):
        found = evaluate(with_lost_rewards(clinic(seed, continuous=continuous), seed), **EFFECT, **options)
        hits.append([covers(found[name], 1.5) for name in POINTS[:4]])
    assert np.min(np.mean(hits, axis=0)) >= 0.86


def test_missing_rewards_need_a_choice_which_is_then_stated(cli, tmp_path):
    rows = with_lost_rewards(clinic(0), 0)
    rows.write_csv(tmp_path / "log.csv")
    flags = (
        "evaluate",
        tmp_path / "log.csv",
        "--action",
        "a",
        "--reward",
        "y",
        "--context",
        "x,w",
        "--policy",
        "always:1",
    )
    refused = cli(*flags)
    assert refused.status == 2 and "--missing-rewards" in refused.err
    assert "are dropped" in cli(*flags, "--missing-rewards", "drop").out
    assert "are weighted" in cli(*flags, "--missing-rewards", "weight").out
    dropped = evaluate(rows, **EFFECT, context="x,w", missing_rewards="drop")
    assert dropped.estimates == evaluate(rows.drop_nulls(), **EFFECT, context="x,w").estimates
    assert dropped.readings["y"] == f"numbers, {rows['y'].null_count()} missing"
    weighted = evaluate(rows, **EFFECT, context="x", instrument="w", missing_rewards="weight")
    assert "every reward" in weighted["balke-pearl"].note
    assert f"{rows['y'].max():.6g}]" in weighted["manski"].assumption


def test_rewards_that_a_context_never_shows_cannot_be_weighted():
    rows = clinic(0).with_columns(y=pl.when((pl.col("a") == 0) | (pl.col("x") < 0)).then("y"))
    with pytest.raises(WouldaError, match="nothing to weight"):
        evaluate(rows, **EFFECT, context="x", missing_rewards="weight")


def test_a_cell_is_refused_by_its_own_row_after_others_are_dropped():
    rows = clinic(0, continuous=True).with_columns(pl.col("x").round(4).cast(str))
    rows[0, "y"], rows[7, "x"] = None, "lost"
    with pytest.raises(WouldaError, match="row 8 "):
        evaluate(rows, **EFFECT, context="x", missing_rewards="drop")


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("graph", [None, "a <- x -> y; a -> y"])
def test_a_missing_context_is_one_more_value(continuous, graph):
    rng = np.random.default_rng(0)
    x, z, lost = rng.normal(size=3000), rng.integers(2, size=3000), rng.random(3000) < 0.3
    a = rng.random(3000) < 0.1 + 0.4 * lost + 0.4 * z
    rows = {"x": np.where(lost, np.nan, x if continuous else x > 0), "z": z, "a": a * 1, "y": a + 3 * lost + x / 4}
    names = [*POINTS, "iv-linear"]
    found = evaluate(rows, **EFFECT, context="x", graph=graph, instrument="z", estimators=names, sensitivity=2)
    assert [found[name].difference for name in names] == approx([1] * len(names), abs=0.15)
    assert f"'x' as numbers, {lost.sum()} missing" in " ".join(found.notes)


def test_the_keywords_of_a_table_reach_it(tmp_path):
    (tmp_path / "log.csv").write_bytes("a,y,sklep\nłza,1,7\nb,0,9\n".encode("cp1250"))
    found = evaluate(
        tmp_path / "log.csv", "always:łza", context="sklep", categorical="sklep", encoding="cp1250", **ROLES
    )
    assert found.readings == {"a": "2 labels", "y": "numbers", "sklep": "2 numbered categories"}
    assert "never takes" not in found.headline
