"""The nuisance models that adapt, and the checks of overlap and balance."""

import numpy as np
import polars as pl
import pytest
from pytest import approx
from sklearn.linear_model import LinearRegression, LogisticRegression

import woulda
from woulda import evaluate
from woulda.experiments.studies.adjustment import DESIGNS, Population, log_of, measured
from woulda.offline import categories, neighbours, overlap
from woulda.offline.features import Features
from woulda.offline.smoothing import Basis, SmoothRegression


def effect(log, **options):
    context = [name for name in log.columns if name.startswith("x")]
    return evaluate(log, "always:1", against="always:0", action="action", reward="reward", context=context, **options)


def confounded_by(shape):
    def design(rng, rows):
        x = rng.normal(size=(4, rows))
        cause = shape(x, rng)
        return Population(x, 1.5 * np.tanh(cause), 2 * cause, effect=1.0)

    return design


def group_effect(x, rng, groups):
    x[0] = rng.integers(groups, size=x.shape[1])
    return np.random.default_rng(0).normal(size=groups)[x[0].astype(int)]


def parity(x, rng):
    x[:3] = x[:3] > 0
    return 2 * (x[:3].sum(axis=0) % 2) - 1


MORE_DESIGNS = {
    "small groups": confounded_by(lambda x, rng: group_effect(x, rng, 150)),
    "slopes by group": confounded_by(lambda x, rng: group_effect(x, rng, 30) * x[1]),
    "parity": confounded_by(parity),
    "checkerboard": confounded_by(lambda x, rng: np.sign(np.sin(3 * x[0]) * np.sin(3 * x[1]))),
}


def test_the_interval_is_given_and_covers_under_many_kinds_of_confounding():
    designs = DESIGNS | MORE_DESIGNS
    del designs["sine of a product"]  # The study shows it as the learners' limit.
    found = {name: measured(design, 10, 1500, seed=3) for name, design in designs.items()}
    assert [name for name, row in found.items() if row["coverage"] < 0.7] == []
    assert np.mean([row["coverage"] for row in found.values()]) >= 0.9


def test_on_straight_lines_the_interval_is_as_narrow_as_with_linear_models():
    rng = np.random.default_rng(0)
    log = log_of(DESIGNS["linear, 20 columns"](rng, 1500), rng)
    linear = effect(log, outcome_model=LinearRegression(), propensity_model=LogisticRegression()).best
    best = effect(log).best
    assert best.difference_high - best.difference_low < 1.1 * (linear.difference_high - linear.difference_low)


def test_sequential_estimators_see_an_interaction():
    def episodes(rng, count, always):
        x = rng.normal(size=(2, count))
        steps = []
        for _ in range(3):
            cause = x[0] * x[1]
            action = (rng.logistic(size=count) < (np.inf if always else 0.5 + np.tanh(cause))) * 1
            row = {"e": np.arange(count), "x0": x[0], "x1": x[1], "a": action, "y": rng.normal(2 * cause + action)}
            steps.append(pl.DataFrame(row))
            x = 0.5 * x + 0.8 * rng.normal(size=x.shape) + 0.3 * action
        return pl.concat(steps).sort("e", maintain_order=True)

    rng = np.random.default_rng(0)
    truth = episodes(rng, 200_000, always=True)["y"].sum() / 200_000
    roles = {"action": "a", "reward": "y", "context": ["x0", "x1"], "episode": "e"}
    found = [evaluate(episodes(rng, 1000, always=False), "always:1", **roles) for _ in range(10)]
    for name in ("per-decision", "fitted-q"):
        assert sum(each[name].low < truth < each[name].high for each in found) >= 8


def test_balance_fails_on_an_interaction_that_the_users_models_miss():
    rng = np.random.default_rng(0)
    log = log_of(DESIGNS["interaction"](rng, 2000), rng)
    found = effect(log, outcome_model=LinearRegression(), propensity_model=LogisticRegression())
    assert found.best.difference is None
    assert "'x0 * x1' out of balance" in found.headline


RULES = {
    "below an age": lambda x: x[0] < -1.25,
    "in a band": lambda x: np.abs(x[0]) < 0.13,
    "in a corner": lambda x: (x[0] > 0.2) & (x[1] > 0.2),
    "above a sum": lambda x: x[0] + 0.5 * x[1] - x[3] > 1.9,
}


@pytest.mark.parametrize("rule", RULES)
def test_the_rows_that_a_rule_bars_are_found(rule):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 3000))
    barred = RULES[rule](x)
    action = (rng.logistic(size=3000) < 0.5 * x[2]) * ~barred * 1
    found = overlap.supported(Features.of(pl.DataFrame(x.T)), action)
    assert found[:, 0].all()
    assert found[barred, 1].mean() < 0.3 and found[~barred, 1].mean() > 0.98


def test_actions_given_to_whole_groups_are_no_gap():
    rng = np.random.default_rng(0)
    clinic = rng.integers(200, size=2000)
    size = rng.normal(size=200)
    action = (rng.logistic(size=200) < size)[clinic] * 1
    reward = rng.normal((size + rng.normal(size=200))[clinic])
    log = pl.DataFrame({"x": size[clinic], "clinic": clinic, "action": action, "reward": reward})
    best = effect(log, group="clinic").best
    assert best.difference_low < 0 < best.difference_high


def test_a_fold_of_the_smooth_regression_is_the_ridge_fit_of_the_other_rows():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(400, 3)).astype(np.float32)
    action = rng.integers(2, size=400)
    target = values[:, 0] * values[:, 1] + action * values[:, 2] + rng.normal(size=400)
    basis = Basis(values)
    fit = SmoothRegression(basis, target, action, 2)
    held_out = rng.random(400) < 0.2

    parts = [
        np.hstack([basis[term] * (action == each)[:, None] for each in (0, 1)]) if term.by_action else basis[term]
        for term in fit.terms
    ]
    design = np.hstack(parts, dtype=float)
    kept = design[~held_out]
    coefficients = np.linalg.solve(kept.T @ kept + np.diag(fit._penalties()), kept.T @ target[~held_out])
    predicted = fit.without(held_out)(basis.at(values))[np.arange(400), action, 0]
    assert predicted == approx(design @ coefficients, abs=1e-3)


def test_a_levels_mean_leaves_out_the_rows_own_fold():
    rng = np.random.default_rng(0)
    codes, fold, residuals = rng.integers(7, size=60), rng.integers(5, size=60), rng.normal(size=60)
    others = [residuals[(codes == code) & (fold != own)] for code, own in zip(codes, fold, strict=True)]
    expected = [each.sum() / (len(each) + 2) for each in others]
    assert categories.other_folds_means(codes, residuals, fold, prior_rows=2) == approx(expected)


def test_neighbours_find_a_pattern_among_idle_features_but_not_in_a_rows_own_fold():
    rng = np.random.default_rng(0)
    values = rng.uniform(size=(1500, 4))
    pattern = np.sign(np.sin(9 * values[:, 0]) * np.sin(9 * values[:, 2]))
    rows = np.arange(1500)
    found = neighbours.local_correction(values, pattern, rows % 5, rows, range(4))
    assert np.corrcoef(found, pattern)[0, 1] > 0.85

    copied = rows // 5  # Each row has four copies, all in its own fold.
    noise = rng.normal(size=300)[copied]
    assert neighbours.local_correction(values[copied], noise, copied % 5, rows, range(4)) is None


def test_a_trial_of_whole_schools_has_overlap_although_each_has_a_context_of_its_own():
    rng = np.random.default_rng(0)
    school = rng.integers(100, size=4000)
    size, action = rng.normal(size=100)[school], rng.permutation(100)[school] % 2
    reward = rng.normal(size + action + rng.normal(size=100)[school])
    best = effect(pl.DataFrame({"x": size, "school": school, "action": action, "reward": reward}), group="school").best
    assert best.difference_low < 1 < best.difference_high


@pytest.mark.parametrize("busy", [pl.col("x").dt.hour() >= 17, pl.col("x").dt.weekday() > 5, pl.col("x").dt.day() == 1])
def test_the_calendar_of_a_timestamp_is_adjusted_for(busy):
    rng = np.random.default_rng(0)
    log = pl.DataFrame({"x": rng.integers(700 * 86_400_000, size=3000).astype("datetime64[ms]")})
    is_busy = log.select(busy).to_series().to_numpy()
    log = log.with_columns(action=(rng.random(3000) < 0.25 + 0.5 * is_busy) * 1, reward=rng.normal(3 * is_busy))
    assert effect(log).best.difference == approx(0, abs=0.12)


def test_labels_that_rows_do_not_share_give_no_verdict():
    rng = np.random.default_rng(0)
    weight = rng.normal(70, 10, 2000)
    action = (rng.logistic(70, 10, 2000) < weight) * 1
    found = effect(pl.DataFrame({"x": [f"{each:.2f} kg" for each in weight], "action": action, "reward": weight}))
    assert found.best.difference is None
    assert "'x' was read as labels" in found.headline


@pytest.mark.parametrize("dtype", [pl.Int64, pl.Float64, pl.String, pl.Date, pl.Boolean])
def test_a_context_column_with_no_value_at_all_changes_nothing(dtype):
    rng = np.random.default_rng(0)
    log = log_of(DESIGNS["linear"](rng, 200), rng)
    empty = log.with_columns(x_empty=pl.lit(None, dtype))
    assert effect(empty).best.difference == approx(effect(log).best.difference)


def test_a_number_whose_rare_values_are_noisy_is_no_category():
    rng = np.random.default_rng(0)
    weight = rng.lognormal(4.2, 0.25, 2000).round(1)
    features = Features.of(pl.DataFrame({"weight": weight}))
    residuals = rng.normal(size=2000) * (weight / 70) ** 3
    assert list(features.levels) == ["weight"]
    assert categories.level_means(features, residuals, np.zeros(2000, int), np.arange(2000) % 5, every=False) == {}


def test_an_instruments_interval_allows_for_a_rough_surface():
    covered = 0
    for seed in range(8):
        rng = np.random.default_rng(seed)
        x, hidden = rng.normal(size=(3, 1500)), rng.normal(size=1500)
        side = np.sign(x.sum(axis=0))
        nudge = (rng.logistic(size=1500) < side) * 1
        action = (rng.logistic(size=1500) < 2 * nudge + hidden - 1) * 1
        log = log_of(Population(x, side, side), rng).with_columns(nudge=nudge, action=action)
        best = effect(log.with_columns(reward=rng.normal(action + 2 * side + hidden)), instrument="nudge").best
        covered += best.coefficient_low < 1 < best.coefficient_high
    assert covered >= 7


def test_cells_that_lack_an_action_by_chance_do_not_widen_the_interval():
    rng = np.random.default_rng(0)
    codes = rng.integers(10, size=(2, 3000))
    cause = (codes % 2).sum(axis=0) - 1
    log = log_of(Population(codes.astype(str), 2.1 * cause, 4 * cause, effect=1.0), rng)
    assert log.group_by("x0", "x1").agg(pl.col("action").n_unique())["action"].min() == 1
    best = effect(log).best
    assert 0.8 < best.difference_low < 1 < best.difference_high < 1.2


@pytest.mark.parametrize("seed", range(2))
def test_fitted_q_gives_no_value_for_a_policy_that_leaves_the_logged_states(seed):
    balanced = woulda.collect("windy-cartpole", "natural", 40, seed=seed)
    assert evaluate(balanced, "uniform", estimators=["fitted-q"])["fitted-q"].value is None
    falling = woulda.collect("windy-cartpole", "uniform", 600, seed=seed)
    found = evaluate(falling, "uniform", estimators=["fitted-q"])["fitted-q"]
    assert found.value == approx(falling.rewards.sum() / 600, rel=0.15)
