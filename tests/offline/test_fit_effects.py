"""A default fit keeps the means, effects and dependences of its rows, where a simple form would lose them."""

import math

import numpy as np
import polars as pl
import pytest
from pytest import approx

from woulda import fit
from woulda.experiments.studies.adjustment import DESIGNS, log_of

ROLES = {"action": "a", "reward": "y"}
EFFECT = "E[y[a=1] - y[a=0]]"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def fitted(rows, **options):
    context = [name for name in rows if name not in ROLES.values()]
    graph = "; ".join(["a -> y", *(f"{name} -> a; {name} -> y" for name in context)])
    return fit(rows, graph, context=context, **ROLES, **options).scm


def shops(rng, count, rows):
    return rng.choice([f"s{place}" for place in range(count)], rows)


@pytest.mark.parametrize("roles", [ROLES, {}])
def test_a_rare_outcome_in_many_cells_keeps_the_effect_and_its_error(rng, roles):
    a = (rng.random(10_000) < 0.1) * 1
    y = (rng.random(10_000) < 0.02 - 0.01 * a) * 1
    scm = fit({"shop": shops(rng, 60, 10_000), "a": a, "y": y}, "shop -> y; a -> y", **roles)
    scm = scm.scm if roles else scm
    answer = scm.query(EFFECT)
    assert answer.value == approx(y[a == 1].mean() - y[a == 0].mean(), abs=0.002)
    assert answer.stderr == approx(math.sqrt(0.01 / 1000 + 0.02 / 9000), rel=0.5)
    assert max(scm.fitted.forms["y"].scores.values()) > -0.01


@pytest.mark.parametrize("kind", ["auto", "tables"])
def test_a_rare_outcome_stays_as_rare_and_is_possible_everywhere(rng, kind):
    rows = {"shop": shops(rng, 100, 5000), "a": rng.choice(list("ABCD"), 5000), "y": (rng.random(5000) < 0.02) * 1}
    problem = fit(rows, "shop -> y; a -> y", context="shop", kind=kind, **ROLES)
    table = pl.DataFrame(rows).with_columns(shop_rows=pl.len().over("shop"), action_rows=pl.len().over("a"))
    weights = table.select(pl.col("shop_rows") * pl.col("action_rows") / pl.len().over("shop", "a"))
    stratified = np.average(rows["y"], weights=weights.to_series())
    assert problem.scm.query("E[y]").value == approx(stratified, abs=0.0005)
    assert np.min(problem.scm.constants["y_table"]) > 0
    assert kind == "tables" or problem.optimum.interventional < 0.03


def test_shrinking_a_table_brings_back_no_confounding(rng):
    shop = rng.integers(40, size=4000)
    quality = np.linspace(-1, 1, 40)[shop]
    a = (rng.random(4000) < 0.5 + 0.3 * quality) * 1
    y = rng.normal(quality / 4 + a * (shop % 2 - 0.5))
    scm = fitted({"shop": shop.astype(str), "a": a, "y": y})
    plain = fitted({"shop": shop.astype(str), "a": a, "y": y}, kind="tables")
    assert scm.fitted.forms["y"].scores["table"] > plain.fitted.forms["y"].scores["table"]
    assert scm.query(EFFECT).value == approx(plain.query(EFFECT).value, abs=0.005)


def test_a_count_keeps_its_shape_over_a_wide_range_of_means(rng):
    x = rng.normal(size=5000)
    scm = fit({"x": x, "u": rng.poisson(np.exp(2.5 + 0.9 * x))}, "x -> u")
    for at in (-2, -1, 0, 1, 2):
        drawn = scm.do(x=at).sample(10_000, seed=0)["u"]
        mean = math.exp(2.5 + 0.9 * at)
        assert (drawn.mean(), drawn.std()) == approx((mean, math.sqrt(mean)), rel=0.2)
        assert (drawn == 0).mean() == approx(math.exp(-mean), abs=0.04)


def test_a_groups_count_borrows_no_far_values(rng):
    mean = rng.choice([3, 10, 400], 3000)
    scm = fit({"mean": mean, "u": rng.poisson(mean)}, "mean -> u")
    assert scm.do(mean=10).sample(50_000, seed=0)["u"].std() == approx(math.sqrt(10), rel=0.1)


@pytest.mark.parametrize("jitter", [0, 1])
def test_the_natural_action_goes_with_a_context_that_the_graph_does_not_link_to_it(rng, jitter):
    business = rng.random(5000) < 0.5
    a = np.where(rng.random(5000) < np.where(business, 0.8, 0.2), 25, 10) + jitter * rng.uniform(-7.5, 7.5, 5000)
    y = rng.normal(a * np.where(business, 1, -1))
    problem = fit({"s": business, "a": a, "y": y}, "a -> y; s -> y", context="s", **ROLES)
    assert problem.value("natural") == approx(y.mean(), abs=0.5)


def test_the_order_of_the_context_does_not_lose_a_square(rng):
    x, a = rng.normal(size=3000), rng.integers(2, size=3000)
    drawn = fitted({"square": x * x, "x": x, "a": a, "y": rng.normal(x + a)}).sample(20_000, seed=0)
    assert np.corrcoef(drawn["square"], drawn["x"] ** 2)[0, 1] > 0.98


def test_revenue_from_few_buyers_has_the_error_of_a_difference_of_means(rng):
    ratios = []
    for _ in range(8):
        x, a = rng.normal(size=4000), rng.integers(2, size=4000)
        y = (rng.random(4000) < 0.05 + 0.02 * a) * rng.lognormal(3 + x / 2, 1.2)
        error = math.sqrt(sum(y[a == each].var() / np.sum(a == each) for each in (0, 1)))
        ratios.append(fitted({"x": x, "a": a, "y": y}).query(EFFECT, seed=0).stderr / error)
    assert np.mean(ratios) == approx(1, abs=0.2)


@pytest.mark.parametrize(
    "is_busy",
    [lambda at: at.dt.weekday() > 5, lambda at: at.dt.hour().is_between(9, 16), lambda at: at.dt.day() > 20],
    ids=["weekend", "office hours", "end of the month"],
)
def test_the_calendar_of_a_date_does_not_confound(rng, is_busy):
    at = pl.Series(rng.integers(20_000 * 86_400_000, 20_400 * 86_400_000, 3000)).cast(pl.Datetime("ms"))
    busy = is_busy(at).to_numpy()
    a = (rng.random(3000) < 0.2 + 0.6 * busy) * 1
    answer = fitted({"at": at, "a": a, "y": rng.normal(4 * busy)}).query(EFFECT, samples=5000)
    assert abs(answer.value) < 3 * answer.stderr < 0.5


@pytest.mark.parametrize("design", ["threshold on a sum", "Kang and Schafer"])
def test_the_error_covers_an_effect_that_no_form_fits(rng, design):
    covered = []
    for _ in range(5):
        rows = log_of(DESIGNS[design](rng, 2000), rng).rename({"action": "a", "reward": "y"})
        answer = fitted(rows.to_dict()).query(EFFECT, samples=2000)
        covered.append(abs(answer.value) < 1.96 * answer.stderr)
    assert sum(covered) >= 4


@pytest.mark.parametrize(
    "draw",
    [lambda rng, over: (rng.random(len(over)) < 0.1 + 0.8 * over) * 1, lambda rng, over: rng.poisson(2 + 8 * over)],
    ids=["chance", "count"],
)
def test_an_effect_that_the_form_misses_is_corrected_and_the_scores_say_so(rng, draw):
    x, z = rng.normal(size=(2, 6000))
    a = (rng.random(6000) < 0.2 + 0.6 * (x + z > 0)) * 1
    scm = fitted({"x": x, "z": z, "a": a, "y": draw(rng, x + z > 0)})
    answer = scm.query(EFFECT, samples=20_000)
    assert abs(answer.value) < 2.5 * answer.stderr
    assert "y, effect: moved to a doubly robust estimate" in str(scm.fitted)


def test_a_network_is_tried_for_both_parts_of_a_number_with_many_zeros(rng):
    x = rng.uniform(-2, 2, 1500)
    y = (rng.random(1500) < 0.9 - x**2 / 5) * rng.normal(10 + x)
    forms = fit({"x": x, "y": y}, "x -> y", kind="neural").fitted.forms
    assert (forms["y, not 0"].chosen, "network" in forms["y"].scores) == ("network", True)
