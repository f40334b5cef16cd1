"""A column keeps its meaning through every call that reads a table."""

import pickle
from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

import woulda
from woulda import Log, WouldaError

ROLES = {"action": "a", "reward": "y"}
SIZES = ["small", "medium", "large"]
DAYS = pd.to_datetime(["2026-01-30", "2026-01-31", "2026-02-01"])


def trial(values):
    """Each of the values with each action. Action 1 earns 1, 10 and 100 at the three values, and action 0 nothing."""
    places = np.arange(120) % 3
    action = np.arange(120) % 2
    rows = {"a": action, "y": action * 10**places, "p": np.full(120, 0.5)}
    return rows | {"x": values[places] if isinstance(values, pl.Series) else pd.Series(values).iloc[places]}


@pytest.mark.parametrize(
    ("values", "test", "earned", "reading"),
    [
        (pl.Series(SIZES, dtype=pl.Enum(SIZES)), "x >= 'medium'", 110, "3 ordered labels"),
        (pd.Categorical(SIZES, ["tiny", *SIZES], ordered=True), "'tiny' < x < 'large'", 11, "3 ordered labels"),
        (pd.Categorical([3, 1, 2], [3, 1, 2], ordered=True), "x > 3 and x != 2", 10, "3 ordered labels"),
        (pd.Categorical(SIZES), "x == 'large'", 100, "3 labels"),
        (pd.Categorical([9, 10, 11]), "x > 9", 110, "3 numbered categories"),
        (pd.Categorical([9, 10, 11]), "x == '10' or x % 9 == 0", 11, "3 numbered categories"),
        (pd.Categorical([True, False, True]), "x", 101, "true or false"),
        (pd.cut([1, 7, 50], [0, 5, 10, 100]), "x >= '(5, 10]'", 110, "3 ordered labels"),
        (pd.IntervalIndex.from_breaks([0, 5, 10, 100]), "x < '(10, 100]'", 11, "3 ordered labels"),
        (np.array([0.1, 0.2, 0.3], np.float32), "x <= 0.1 or x == 0.3", 101, "numbers"),
        (DAYS, "x >= '2026-01-31'", 110, "dates with times"),
        (DAYS.tz_localize("Asia/Tokyo"), "x >= '2026-01-31'", 110, "dates with times"),
        (DAYS.to_period("D"), "x == '2026-01-31'", 10, "dates with times"),
        (DAYS.date, "x < '2026-01-31 12:00'", 11, "dates"),
        (DAYS - DAYS[0], "x > 1.5", 100, "durations"),
        (["09:00:00", "12:00:00", "18:30:00"], "x > '10:00:00'", 110, "times of day"),
        (["30.01.2026", "31.01.2026", "01.02.2026"], "x > '2026-01-31'", 100, "dates"),
        (["$900", "$1,000", "$20,000"], "x > 950", 110, "numbers, from money"),
        (["5%", "7%", "10%"], "x == '7%' or x < 0.06", 11, "numbers, from percentages"),
    ],
)
def test_a_policy_compares_a_column_by_its_meaning(tmp_path, values, test, earned, reading):
    log = Log(trial(values), **ROLES, propensity="p")
    assert log.reading("x") == log.replace(context="X").reading("x") == reading
    log.save(tmp_path / "log.parquet")
    for each in (log, Log(tmp_path / "log.parquet", **ROLES, propensity="p"), pickle.loads(pickle.dumps(log))):
        assert woulda.evaluate(each, f"1 if {test} else 0")["ipw"].value == pytest.approx(earned / 3)


@pytest.mark.parametrize(
    ("values", "test", "message"),
    [
        (SIZES, "x > 'small'", "ordered pandas category"),
        (pl.Series(SIZES, dtype=pl.Categorical(pl.Categories("sizes"))), "x > 'small'", "ordered pandas category"),
        (pd.Categorical(SIZES), "x > 'small'", "ordered pandas category"),
        (pd.Categorical(SIZES, SIZES, ordered=True), "x > 'medum'", "Did you mean 'medium'"),
        (DAYS, "x > 20260131", "date in quotes"),
        (DAYS, "x > '1/2/2026'", "date in quotes"),
        ([1, 2, 3], "x > '2026-01-31'", "label is compared with a number"),
        (["875", "1.360", "2.100"], "x == '875'", "thousands or decimals"),
        (["$1", "€1", "$2"], "x == '$1'", "in one unit"),
        (["1/2/2026", "1/3/2026", "1/4/2026"], "x == '1/2/2026'", "year first"),
    ],
)
def test_what_has_no_clear_meaning_is_refused(values, test, message):
    with pytest.raises(WouldaError, match=message):
        woulda.evaluate(trial(values), f"1 if {test} else 0", **ROLES)


def test_a_policy_follows_the_order_of_a_models_labels():
    equations = {"size": "categorical([0.5, 0.3, 0.2])", "a": "0", "y": "a"}
    problem = woulda.Problem(
        woulda.SCM(equations=equations, values={"size": SIZES, "a": [0, 1]}), observe=["size"], **ROLES
    )
    rows = woulda.collect(problem, "size >= 'medium'", 50, seed=0).table
    assert rows["a"].to_list() == (rows["size"] != "small").to_list()


def test_a_word_among_many_amounts_does_not_make_them_labels():
    rows = {"a": [0, 1] * 10, "y": [0, 1] * 10, "x": [f"${n}" for n in range(19)] + ["unknown"]}
    with pytest.raises(WouldaError, match=r"row 20 .* 'unknown'"):
        woulda.evaluate(rows, "uniform", **ROLES, context="x")


@pytest.mark.parametrize("mark", [".", ","])
def test_a_thousand_or_a_decimal_in_a_tab_separated_file_is_refused(tmp_path, mark):
    (tmp_path / "log.tsv").write_text("a\ty\n" + f"0\t875\n1\t1{mark}360\n" * 50)
    for call in (lambda path: Log(path, **ROLES), lambda path: woulda.fit(path, "a -> y"), woulda.discover):
        with pytest.raises(WouldaError, match=r"row 2 .* thousands or decimals"):
            call(tmp_path / "log.tsv")


def test_actions_keep_their_names():
    rows = {"a": ["none", "10%"] * 40, "y": [0, 1] * 40, "advice": ["10%"] * 80}
    assert Log(rows, **ROLES).table["advice"][0] == "10%"
    for policy in ("advice", "always:10%"):
        assert woulda.evaluate(rows, policy, **ROLES)["ipw"].value == pytest.approx(1, abs=0.05)


def test_prices_can_be_cut_into_bins():
    rows = {"a": [f"${n}.50" for n in range(200)], "y": [0] * 100 + [1] * 100}
    assert woulda.evaluate(rows, "always:150", **ROLES, bins=2)["snipw"].value == pytest.approx(1)


def test_a_category_of_actions_stays_numbers():
    rows = pd.DataFrame(trial([1, 2, 3])).astype({"a": "category", "y": "category"})
    assert Log(rows, **ROLES).table.select("a", "y").dtypes == [pl.Int64, pl.Int64]
    assert woulda.fit(rows, "a -> y").query("E[y[a=1]]").value == pytest.approx(37, rel=0.02)


@pytest.fixture(scope="module")
def shops():
    """The effect is 1. The shop confounds it, and its number says nothing."""
    rng = np.random.default_rng(0)
    shop = rng.integers(0, 25, 4000)
    level = rng.normal(size=25)[shop]
    action = rng.binomial(1, 1 / (1 + np.exp(-level)))
    age = rng.normal(size=4000)
    reward = level + action + age + 0.3 * rng.normal(size=4000)
    return pd.DataFrame({"shop": shop, "age": age, "a": action, "y": reward}), level.mean() + age.mean() + 1


def test_numbered_categories_are_adjusted_for_one_by_one(shops):
    rows, truth = shops
    typed = rows.astype({"shop": "category"})
    for table, marked in ((typed, ()), (rows, "SHOP")):
        found = woulda.evaluate(table, "always:1", **ROLES, context="shop,age", categorical=marked)
        assert found["doubly-robust"].value == pytest.approx(truth, abs=0.04)
    fitted = woulda.fit(typed, "shop -> a -> y; shop -> y; age -> y")
    assert fitted.query("E[y[a=1] - y[a=0]]").value == pytest.approx(1, abs=0.05)
    assert set(fitted.sample(1000, seed=0)["shop"]) == set(range(25))


def test_categories_outlast_pooling_saving_and_a_change_of_table(shops, tmp_path):
    plain = Log(shops[0], **ROLES, context="shop")
    marked = plain.replace(categorical=["shop"])
    marked.save(tmp_path / "log.csv")
    assert not plain.is_categorical("shop")
    for log in (Log.pool(plain, marked), Log(tmp_path / "log.csv", **marked.roles), marked.replace(shops[0])):
        assert (log.is_categorical("shop"), log.reading("shop")) == (True, "25 numbered categories")
    assert marked.replace(shops[0].drop(columns="shop"), context=()).categorical == ()
    with pytest.raises(WouldaError, match="Did you mean 'shop'"):
        plain.replace(categorical=["shp"])


@pytest.mark.parametrize("values", [[5, 7, 9], SIZES])
@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("both", [False, True])
def test_a_state_may_be_a_category_in_only_some_of_its_columns(values, ordered, both):
    rng = np.random.default_rng(0)
    after = rng.choice(values[1:], 300)
    rows = pd.DataFrame({"e": np.arange(300) // 3, "prev(s)": rng.choice(values, 300), "s": after, "done": False})
    rows = rows.assign(a=rng.integers(0, 2, 300), y=rng.random(300), **{"next_prev(s)": after})
    typed = rows.copy()
    for name in ("prev(s)", "s", "next_prev(s)") if both else ("prev(s)",):
        typed[name] = pd.Categorical(rows[name], ordered=ordered)
    roles = ROLES | {"episode": "e", "context": "prev(s)", "terminated": "done", "discount": 0.5}
    found = [woulda.evaluate(table, "always:1", **roles)["fitted-q"].value for table in (rows, typed)]
    assert found[0] == pytest.approx(found[1])
    fitted = woulda.fit(typed, "prev(s) -> s -> y; prev(s) -> a -> y", **roles)
    assert set(fitted.observations.values["prev(s)"]) == set(values)


def test_a_formula_counts_numbered_categories(shops):
    rows = shops[0].assign(y=shops[0]["y"] > 0)
    formula = woulda.Graph.parse("shop -> a -> y; shop -> y").identify("y", do="a")
    assert formula.table(rows.astype({"shop": "category"})).equals(formula.table(rows))


def test_dates_are_adjusted_for_as_numbers():
    rng = np.random.default_rng(0)
    day = rng.integers(0, 3000, 1000)
    action = rng.binomial(1, 0.2 + day / 5000)
    rows = {"a": action, "y": day / 1000 + rng.normal(size=1000), "day": day}
    dated = rows | {"day": [date(1970, 1, 1) + timedelta(int(each)) for each in day]}
    values = [woulda.evaluate(table, "always:1", **ROLES, context="day").best.value for table in (rows, dated)]
    assert values[0] == pytest.approx(values[1], abs=0.01)  # Dates add their calendar, which is idle here.
    assert woulda.fit(dated, "day -> y").equations == woulda.fit(rows, "day -> y").equations
    assert woulda.discover(dated).edges == woulda.discover(rows).edges


def test_intervals_serve_every_call():
    rng = np.random.default_rng(0)
    size = rng.normal(size=600)
    rows = pd.DataFrame({"band": pd.qcut(size, 3), "a": rng.integers(0, 2, 600), "y": (size > 0) * 1})
    bands = rows["band"].cat.categories.astype(str).tolist()
    assert woulda.fit(rows, "band -> y").query(f"E[y[band='{bands[2]}']]").value == pytest.approx(1, abs=0.01)
    assert len(woulda.discover(rows).edges) == 1
    assert woulda.evaluate(rows, "always:1", **ROLES, context="band").best.value == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(
    ("column", "cell", "reading"),
    [
        ("y", np.nan, "numbers"),
        ("y", ".", "numbers"),
        ("x", np.nan, "numbers"),
        ("x", "NA", "numbers"),
        ("s", "", "2 labels"),
    ],
)
def test_missing_cells_are_kept_and_never_computed_with(column, cell, reading):
    rows = {"a": [0, 1] * 30, "y": [0.0, 1.0, 1.0] * 20, "x": [0.5, 1.5, 2.5] * 20, "s": ["u", "v", "v"] * 20}
    rows[column][2] = cell
    log = Log(rows, **ROLES, context=["x", "s"])
    assert log.table[column].is_null().arg_true().to_list() == [2]
    assert log.reading(column) == f"{reading}, 1 missing"
    calls = [
        lambda: woulda.evaluate(log, "always:1" if column == "y" else f"{column} == {column}"),
        lambda: woulda.fit(log if column == "y" else log.table, "x -> y; s -> y; a -> y"),
        lambda: woulda.discover(log),
    ]
    if column == "y":
        calls += [log.returns, lambda: woulda.causation_bounds(log, action=1)]
    for call in calls:
        with pytest.raises(WouldaError, match=f"row 3 of the data, column '{column}' is empty"):
            call()


def test_commands_take_lists_categories_and_an_encoding(shops, tmp_path, cli):
    rows, _ = shops
    path = tmp_path / "log.csv"
    rows.rename(columns={"age": "wiek, Łódź"}).to_csv(path, index=False, encoding="cp1250")
    reading = [str(path), "--encoding", "cp1250", "--categorical", "shop"]
    roles = ["--action", "a", "--reward", "y", "--policy", "always:1"]

    def run(*arguments):
        done = cli(*arguments)
        assert done.status == 0, done.err
        return done.out + done.err

    expected = woulda.evaluate(rows, "always:1", **ROLES, context=["shop", "age"], categorical=["shop"]).headline
    shown = run("evaluate", *reading, *roles, "--context", "shop", "--context", "wiek, Łódź", "--json")
    assert expected in shown
    assert "shop" in run("discover", *reading, "--column", "shop,a")
    run("fit", *reading, "--graph", "shop -> y", "-o", str(tmp_path / "model.toml"))
    assert set(woulda.SCM.load(tmp_path / "model.toml").sample(1000, seed=0)["shop"]) == set(range(25))
