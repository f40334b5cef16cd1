"""Effects by subgroup and by row, and learned rules."""

import json
import pickle
import warnings
from datetime import date

import numpy as np
import polars as pl
import pytest

import woulda
from woulda import WouldaError

ROLES = {"action": "a", "reward": "y", "context": ["u", "v"]}


def step(u, v):
    return np.where((u > 0.4) & (v > 0.5), 2.5, -0.5)


def confounded(seed, rows=3000, effect=step):
    """A product sways both the action and the reward. The mean reward with no action is 1."""
    rng = np.random.default_rng(seed)
    u, v = rng.random((2, rows))
    product = 4 * (u - 0.5) * (v - 0.5)
    chance = 0.5 + 0.35 * product
    a = rng.binomial(1, chance)
    y = 1 + 3 * product + a * effect(u, v) + rng.normal(size=rows)
    return pl.DataFrame({"u": u, "v": v, "a": a, "y": y, "p": np.where(a, chance, 1 - chance)})


def clustered(seed, users=40):
    """Each user has an effect of their own, which is the same in every `kind` of row, and 0 on average."""
    rng = np.random.default_rng(seed)
    user = np.repeat(np.arange(users), 30)
    a = rng.integers(2, size=len(user))
    y = rng.normal(size=users)[user] * (1 + a) + rng.normal(size=len(user))
    return pl.DataFrame({"user": user, "kind": rng.integers(3, size=len(user)), "tier": user % 2, "a": a, "y": y})


def eligible(seed, rows=4000):
    """Nobody under 50 is treated. Above that, the benefit grows towards the young."""
    rng = np.random.default_rng(seed)
    age = rng.uniform(20, 80, rows)
    a = (age >= 50) * rng.integers(2, size=rows)
    y = a * (90 - age) / 10 + rng.normal(size=rows)
    return pl.DataFrame({"age": age, "z": rng.random(rows), "a": a, "y": y, "p": np.where(age >= 50, 0.5, 1)})


def contrast(table, **options):
    return woulda.evaluate(table, "always:1", against="always:0", estimators=["doubly-robust"], **ROLES | options)


def actions(policy, table):
    """By Python, of whose expressions a rule on plain numbers is one."""
    code = compile(policy.removeprefix("always:"), "rule", "eval")
    return np.array([eval(code, {}, row) for row in table.iter_rows(named=True)])


# Subgroups


def test_a_subgroup_is_the_rows_asked_about():
    table = confounded(0, 1500)
    for among, both in ((None, "u > 0.4"), ("a == 1", "a == 1 and u > 0.4"), ("v > 0.2", "v > 0.2 and u > 0.4")):
        found = contrast(table, among=among).by_subgroup("u > 0.4").table().row(1, named=True)
        alone = contrast(table, among=both).best
        assert (found["effect"], found["low"]) == pytest.approx((alone.difference, alone.difference_low))


def test_intervals_of_subgroups_cover_under_nonlinear_confounding():
    covered, rejected = [], []
    for seed in range(25):
        found = contrast(confounded(seed, 1000, lambda u, v: np.where(u > 0.5, 1, 0)))
        table = found.by_subgroup("u > 0.5").table()
        covered += [low <= true <= high for true, low, high in zip([0, 1], table["low"], table["high"], strict=True)]
        assert found.by_subgroup("u > 0.5").p_value < 0.05
        rejected.append(found.by_subgroup("v").p_value < 0.05)
    assert np.mean(covered) >= 0.86
    assert np.mean(rejected) <= 0.2


@pytest.mark.parametrize("by", ["kind", "tier"])
def test_the_test_keeps_its_level_with_groups(by):
    found = [contrast(clustered(seed), context=["kind", "tier"], group="user").by_subgroup(by) for seed in range(150)]
    p_values = np.array([each.p_value for each in found])
    assert np.mean(p_values < 0.05) <= 0.1
    assert 0.3 <= np.mean(p_values < 0.5) <= 0.65


def test_subgroups_are_named_by_their_cells_or_ranges():
    table = confounded(0, 1200).with_columns(
        age=pl.when(pl.col("v") > 0.1).then(pl.col("u") * 40).cast(pl.Int64),
        day=(pl.col("u") * 10 + 20_454).cast(pl.Int32).cast(pl.Date),
        size=pl.when(pl.col("u") > 0.5).then(pl.lit("L")).otherwise(pl.lit("$S$")).cast(pl.Enum(["L", "$S$"])),
    )
    found = contrast(table, context=[], propensity="p")

    def names(by, bins=None):
        return found.by_subgroup(by, bins).table()["subgroup"].to_list()

    assert names("AGE", [0, 10, 40]) == ["0 <= age < 10", "10 <= age <= 40", "(missing)"]
    assert names("age", [10, 30]) == ["age < 10", "10 <= age < 30", "age >= 30", "(missing)"]
    assert names("u", [0.5]) == ["u < 0.5", "u >= 0.5"]
    assert names("day", ["2026-01-05"]) == ["day < '2026-01-05'", "day >= '2026-01-05'"]
    assert names(["size", "v"], [0.5])[:3] == ["size: L, v < 0.5", "size: L, v >= 0.5", "size: $S$, v < 0.5"]
    assert names("size, age") == names(["size", "age"])
    assert names("size in ['L', '$S$']") == ["True"]
    assert names("day", 2)[0].startswith("day <= '2026-01-0")
    assert names("size") == ["L", "$S$"]
    assert names("missing(age) or age > 30") == ["False", "True"]
    assert found.by_subgroup("u").table()["rows"].to_list() == pytest.approx([300] * 4, abs=25)
    assert found.by_subgroup("size").plot().axes[0].get_yticklabels()[1].get_text() == r"\$S\$"


@pytest.mark.parametrize("propensity", [None, "p"])
def test_no_effect_is_given_where_there_is_no_overlap(propensity):
    table = eligible(0)
    found = contrast(table, context=["age"], propensity=propensity)
    parts = found.by_subgroup("age >= 50")
    young, old = parts.table().rows(named=True)
    assert young["effect"] is None
    assert old["effect"] == pytest.approx(2.5, abs=0.2)
    assert parts.p_value is None
    effects = found.by_row().effects
    assert np.isnan(effects[table["age"] < 49.5]).all()
    assert np.abs(effects - (90 - table["age"].to_numpy()) / 10)[table["age"] > 51].mean() < 0.2


@pytest.mark.parametrize(
    ("options", "ask", "message"),
    [
        ({}, lambda found: found.by_subgroup("y"), "not known before acting"),
        ({}, lambda found: found.by_subgroup("w"), "no column 'w'"),
        ({}, lambda found: found.by_subgroup("a == 1"), "by their action"),
        ({}, lambda found: found.by_subgroup("u + 1"), "In by: it is not true or false"),
        ({}, lambda found: found.by_subgroup("u", 1), "bins"),
        ({}, lambda found: found.by_subgroup("u > 0.5", 3), "only numbers and dates"),
        ({"context": ["u"]}, lambda found: found.by_subgroup("v"), "not in the context"),
        ({"propensity": "p"}, lambda found: found.by_subgroup("name"), "the limit is 60"),
        ({}, lambda found: found.by_subgroup("u", [0.5, 0.2]), "which rise"),
        ({}, lambda found: found.by_subgroup("u", []), "which rise"),
        ({}, lambda found: found.by_subgroup("u", ["2026-01-01"]), "like its own"),
        ({}, lambda found: found.by_subgroup(["u", "v"], [0.5]), "fit one column"),
        ({}, lambda found: found.by_subgroup([]), "nothing to part"),
        ({}, lambda found: found.by_subgroup(pl.Series([True] * 400)), "^Cannot use this Series for by.*mask"),
        ({}, lambda found: contrast(confounded(0), among=np.ones(3000) > 0), "^Cannot use this ndarray.*mask"),
        ({}, lambda found: woulda.evaluate(confounded(0), found, **ROLES), "^Cannot use this Evaluation as a policy"),
        ({"context": []}, lambda found: found.by_row(), "need a context"),
        ({"among": "a == 1"}, lambda found: found.by_row(), "Leave the action out"),
        ({"among": "u > 0.9"}, lambda found: found.by_row(), "need 200 rows"),
        ({"propensity": "wrong"}, lambda found: found.by_row(), "propensities are wrong"),
        ({"instrument": "z"}, lambda found: found.by_row(), "no confounder outside"),
        ({}, lambda found: pickle.loads(pickle.dumps(found)).by_row(), "stored without its log"),
    ],
)
def test_refusals_of_effects(options, ask, message):
    row = pl.int_range(pl.len())
    table = confounded(0, 400).with_columns(name=pl.format("n{}", row), z=row % 2, wrong=0.2)
    found = contrast(table, **options)
    with pytest.raises(WouldaError, match=message):
        ask(found)


def test_sequential_logs_are_refused_by_name():
    log = woulda.Log(clustered(0), action="a", reward="y", episode="user")
    with pytest.raises(WouldaError, match="sequential"):
        woulda.learn_policy(log)
    with pytest.raises(WouldaError, match="sequential"):
        woulda.evaluate(log, "uniform", estimators=["ipw"]).by_row()


# Rows


def test_the_uplift_band_covers_and_noise_does_not_rank():
    covered, ranked = [], []
    for seed in range(25):
        table = confounded(seed, 800, lambda u, v: 1)
        noise = pl.DataFrame(np.random.default_rng([seed, 1]).normal(size=(800, 6)))
        effects = contrast(table.hstack(noise), context=["u", "v", *noise.columns], propensity="p").by_row()
        covered += [low <= share <= high for share, _, low, high, _ in effects.uplift()[4::5].rows()]
        ranked.append("does not clearly" not in effects.headline)
    assert np.mean(covered) >= 0.86
    assert np.mean(ranked) <= 0.12


def test_the_uplift_curve_of_a_step():
    effects = contrast(confounded(0)).by_row()
    share, gain, *_ = effects.uplift().to_numpy().T
    assert gain == pytest.approx(np.minimum(2.5 * share, 0.9 - 0.5 * share), abs=0.2)
    assert "beats a random order" in " ".join(repr(effects).split())
    assert effects.table().columns == ["u", "v", "p", "effect"]
    assert effects.plot().axes[0].get_ylabel() == "gain in mean y"


def test_effects_and_rules_are_as_good_as_those_of_econml():
    with warnings.catch_warnings(action="ignore"):
        pytest.importorskip("econml")
        from econml.dml import CausalForestDML
        from econml.dr import DRLearner
        from econml.policy import DRPolicyTree
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    table = confounded(1, 4000)
    x, a, y = table["u", "v"].to_numpy(), table["a"].to_numpy(), table["y"].to_numpy()
    true = step(*x.T)
    means = HistGradientBoostingRegressor(max_iter=40, max_depth=3, learning_rate=0.2)
    chances = HistGradientBoostingClassifier(max_iter=20, max_depth=3)
    robust = {"model_regression": means, "model_propensity": chances, "cv": 3, "random_state": 0}
    forest = CausalForestDML(model_y=means, model_t=chances, discrete_treatment=True, n_jobs=1, random_state=0)
    ours = contrast(table).by_row().effects
    with warnings.catch_warnings(action="ignore"):
        others = [model.fit(y, a, X=x).effect(x) for model in (DRLearner(**robust, model_final=means), forest)]
        their_actions = DRPolicyTree(**robust, max_depth=2).fit(y, a, X=x).predict(x)
    for theirs in others:
        assert np.corrcoef(ours, theirs)[0, 1] > 0.9
        assert np.std(ours - true) < 1.2 * np.std(theirs - true)
    our_actions = actions(woulda.learn_policy(table, **ROLES).policy, table)
    assert np.mean(our_actions == their_actions) > 0.95
    assert np.mean(our_actions * true) > np.mean(their_actions * true) - 0.02


# Rules


def test_the_interval_of_a_rule_covers_its_true_value():
    population = confounded(99, 20_000)["u", "v"]
    effect = step(*population.to_numpy().T)
    covered, values = [], []
    for seed in range(25):
        rule = woulda.learn_policy(confounded(seed, 1000), **ROLES)
        values.append(1 + np.mean(actions(rule.policy, population) * effect))
        covered.append(rule.low <= values[-1] <= rule.high)
    assert np.mean(covered) >= 0.84
    assert np.mean(values) > 1.65  # The best is 1.75, and the best constant 1.4.


def test_groups_are_held_out_together():
    """A rule that reads the user can only learn users by heart, and on other users is worth nothing."""
    roles = {"action": "a", "reward": "y", "context": ["user"], "group": "user"}
    rules = [woulda.learn_policy(clustered(seed), **roles) for seed in range(40)]
    assert np.mean([rule.low <= 0 <= rule.high for rule in rules]) >= 0.85


def test_depth_reads_and_cost():
    table = confounded(0)
    roles = ROLES | {"propensity": "p"}
    rule = woulda.learn_policy(table, **roles)
    assert rule.table()["policy"].to_list() == ["rule", "logged", "constant"]
    assert rule.table()["value"].to_list() == pytest.approx([1.75, 1.2, 1.4], abs=0.2)
    assert "better than the logged policy, and better than always:1" in rule.headline
    assert woulda.learn_policy(table, depth=0, **roles).policy == "always:1"
    assert woulda.learn_policy(table, depth=1, **roles).policy.startswith("1 if v > 0.")
    assert "v" not in woulda.learn_policy(table, reads=["U"], **roles).policy
    assert woulda.learn_policy(table, cost={1: 3}, **roles).policy == "always:0"
    assert woulda.learn_policy(table, cost={1: 1}, **roles).value == pytest.approx(rule.value - 0.3, abs=0.05)


@pytest.mark.parametrize("propensity", [None, "p"])
def test_a_rule_keeps_to_where_there_is_overlap(propensity):
    table = eligible(0)
    roles = {"action": "a", "reward": "y", "context": ["age", "z"], "propensity": propensity}
    rule = woulda.learn_policy(table, **roles)
    assert 49.9 < table["age"].filter(actions(rule.policy, table) == 1).min() < 52
    assert rule.value == pytest.approx(1.25, abs=0.15)
    assert rule.constant == "always:0"
    assert woulda.learn_policy(table, reads=["z"], **roles).policy == "always:0"
    forced = table.with_columns(a=(pl.col("age") >= 50).cast(pl.Int64), p=1.0)
    with pytest.raises(WouldaError, match="No rule of depth 2 over 'z'"):
        woulda.learn_policy(forced, reads=["z"], **roles)


def test_a_rule_has_no_value_where_the_checks_fail():
    rule = woulda.learn_policy(confounded(0, 1000).with_columns(p=0.2), propensity="p", **ROLES)
    assert (rule.value, rule.low, rule.high) == (None, None, None)
    assert "propensities are wrong" in rule.headline
    assert "cannot say" in repr(rule)


@pytest.mark.parametrize(
    "labels",
    [
        ["it's", 'say "no"'],
        [" a", "b.txt"],
        ["007", "7"],
        [False, True],
        [-0.5, 2.0],
        [date(2026, 1, 1), date(2026, 1, 2)],
    ],
    ids=str,
)
def test_any_actions_are_spelled_as_evaluate_reads_them(labels):
    table = confounded(0, 1000)
    table = table.with_columns(a=pl.Series(labels).gather(table["a"]))
    roles = ROLES | {"propensity": "p"}
    for options, value in (({}, 1.75), ({"depth": 0}, 1.4), ({"cost": {labels[1]: 9}}, 1)):
        rule = woulda.learn_policy(table, **options, **roles)
        assert woulda.evaluate(table, rule, **roles).best.value == pytest.approx(value, abs=0.3)


def test_a_rule_plays_in_its_problem():
    equations = {
        "home town": "categorical([0.3, 0.3, 0.4])",
        "age": "20 + 10 * categorical([0.2, 0.2, 0.2, 0.2, 0.2])",
        "offer": "0",
        "spent": '(offer == (7 if `home town` == "O\'Fallon" else 3 if age > 40 else 11)) + normal(0, 0.3)',
    }
    values = {"home town": ["O'Fallon", "Ely", "Ayr"], "offer": list(range(12))}
    problem = woulda.Problem(
        woulda.SCM(equations=equations, values=values), action="offer", reward="spent", observe=["home town", "age"]
    )
    rule = woulda.learn_policy(woulda.collect(problem, "uniform", 8000))
    assert rule.low < float(problem.value(rule)) < rule.high
    assert woulda.collect(problem, rule, 2000).rewards.mean() > 0.95
    assert problem.value("0 if missing(age) else 3") == problem.value("always:3")


def test_missing_cells_can_decide_and_must_be_asked_about_first():
    table = confounded(0, effect=lambda u, v: np.where((u < 0.2) | (u > 0.7), 2, -2))
    table = table.with_columns(u=pl.when(pl.col("u") >= 0.2).then("u"))
    rule = woulda.learn_policy(table, propensity="p", **ROLES)
    assert rule.policy.startswith("1 if missing(u) or u > 0.")
    assert rule.value == pytest.approx(2, abs=0.2)
    with pytest.raises(WouldaError, match=r"column 'u' is empty.*missing\(u\)"):
        woulda.evaluate(table, "u > 0.7", **ROLES)
    with pytest.raises(WouldaError, match="reads 'u' where that is missing"):
        woulda.evaluate(table, "u > 0.7 or missing(u)", **ROLES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 9}, "depth"),
        ({"holdout": 1}, "holdout"),
        ({"cost": {2: 1}}, "never takes the action '2'"),
        ({"cost": {1: "much"}}, "cost"),
        ({"cost": [0, 1]}, "cost"),
        ({"reads": ["y"]}, "not known before acting"),
        ({"reads": ["b`c"]}, "backtick"),
        ({"holdout": 0.95}, "Give more rows"),
    ],
)
def test_refusals_of_rules(options, message):
    with pytest.raises(WouldaError, match=message):
        woulda.learn_policy(confounded(0, 100).with_columns(pl.lit(1).alias("b`c")), **ROLES, **options)


def test_the_commands(cli, tmp_path):
    log, rule, rows, picture = (tmp_path / name for name in ("log.csv", "rule.txt", "rows.csv", "uplift.svg"))
    confounded(0, 1000).write_csv(log)
    roles = [log, "--action", "a", "--reward", "y", "--context", "u,v", "--propensity", "p"]
    learnt = json.loads(cli("learn-policy", *roles, "--cost", "1=0.1", "-o", rule, "--json").out)
    assert learnt["policy"] == rule.read_text().strip()
    asked = ["--policy", rule, "--against", "always:0", "--by", "u", "--by", "v > 0.7"]
    ended = cli("evaluate", *roles, *asked, "--by-row", rows, "--plot-uplift", picture, "--json")
    assert [row["by"] for row in json.loads(ended.out)] == ["u"] * 4 + ["whether v > 0.7"] * 2
    assert pl.read_csv(rows)["effect"].count() == 1000
    assert picture.exists()
    assert "ACTION=COST" in cli("learn-policy", *roles, "--cost", "1").err


def test_the_womens_email_works_on_those_who_bought_womens_goods(public_data):
    context = ["recency", "mens", "womens"]
    log = woulda.Log(public_data / "effects/hillstrom_visit.csv.gz", action="segment", reward="visit", context=context)
    found = woulda.evaluate(log, "always:Womens E-Mail", against="always:No E-Mail").by_subgroup("womens")
    assert found.table()["effect"].to_list() == pytest.approx([0.011, 0.073], abs=0.002)
    assert woulda.learn_policy(log).policy == "always:Mens E-Mail"


def test_a_rule_from_a_data_frame_holds_in_its_csv_file(cli, tmp_path):
    table = confounded(0).select(
        pl.when(pl.col("u") > 0.05).then((pl.col("u") * 100 + 20_454).cast(pl.Int32).cast(pl.Date)).alias("Joined, on"),
        (pl.col("v") * 4)
        .cast(pl.UInt8)
        .cast(pl.String)
        .replace({"0": "S", "1": "M", "2": "L", "3": "X'L"})
        .alias("if"),
        "a",
        "y",
        "p",
    )
    table = table.cast({"if": pl.Enum(["S", "M", "L", "X'L"])})
    roles = {"action": "a", "reward": "y", "propensity": "p"}
    rule = woulda.learn_policy(table, reads=["Joined, on", "if"], **roles)
    table.write_csv(tmp_path / "log.csv")
    flags = [each for role, name in roles.items() for each in (f"--{role}", name)]
    ended = cli("evaluate", tmp_path / "log.csv", *flags, "--policy", rule.policy, "--estimator", "ipw", "--json")
    value = woulda.evaluate(table, rule.policy, **roles)["ipw"].value
    assert json.loads(ended.out)[1]["value"] == pytest.approx(value)
    assert rule.value == pytest.approx(1.75, abs=0.2)


def shops(seed, effect, count=40, rows=8000):
    rng = np.random.default_rng(seed)
    shop, a = rng.integers(count, size=rows), rng.integers(2, size=rows)
    return pl.DataFrame({"shop": shop, "a": a, "y": a * effect(shop) + rng.normal(size=rows), "p": 0.5})


SHOPS = {"action": "a", "reward": "y", "context": "shop", "propensity": "p"}


@pytest.mark.parametrize(("count", "dtype"), [(40, pl.String), (40, pl.Int64), (41, pl.Float64), (150, pl.String)])
def test_a_rule_lists_as_many_labels_as_pay(count, dtype):
    table = shops(0, lambda shop: np.where(shop % 2, -3, 3), count)
    rule = woulda.learn_policy(table.cast({"shop": dtype}), **SHOPS)
    assert np.mean(actions(rule.policy, table.cast({"shop": dtype})) != table["shop"].to_numpy() % 2) > 0.98
    assert rule.policy.count("shop") == 1
    assert ("as categories" in rule.notes[-1]) == (dtype != pl.String)


def test_many_labels_of_noise_seldom_earn_a_question():
    tables = (shops(seed, lambda shop: 0.2, 100, 2000).cast({"shop": pl.String}) for seed in range(20))
    assert np.mean([" if " in woulda.learn_policy(table, **SHOPS).policy for table in tables]) <= 0.15


@pytest.mark.parametrize("effect", [lambda x: 5 * (x - 20.5), lambda x: 9 * np.sign(x - 20.5), lambda x: 0])
def test_whole_numbers_with_an_order_keep_their_thresholds(effect):
    for seed in range(3):
        assert not any("as categories" in note for note in woulda.learn_policy(shops(seed, effect), **SHOPS).notes)


def test_crossed_subgroups_are_the_rows_asked_about():
    table = confounded(0)
    crossed = contrast(table, propensity="p").by_subgroup(["u > 0.4", "v"], bins=[0.5]).table()
    assert crossed["subgroup"][3] == "u > 0.4: True, v >= 0.5"
    alone = contrast(table, propensity="p", among="u > 0.4 and v >= 0.5").best
    assert crossed["effect", "low"].row(3) == pytest.approx((alone.difference, alone.difference_low))


def test_effects_by_row_join_their_table():
    table = confounded(0, 1000).with_row_index("id").with_columns(y=pl.when(pl.col("id") % 9 > 0).then("y"))
    joined = table.join(contrast(table, missing_rewards="drop").by_row().table(), on=["id", "u"])
    assert len(joined) == table["y"].count()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--among", "a == 1", "--plot-uplift", "up.png"], "action out of among"),
        (["--by-row", "rows.csv"], "need a context"),
        (["--by", "u"], "not in the context"),
        (["--context", "u", "--by", "u,w"], "no column 'w'"),
        (["--instrument", "v", "--by", "u"], "no confounder outside"),
        (["--context", "u", "--by-row", "rows.xlsx"], "workbook"),
        (["--plot-propensities", "overlap.gif"], "cannot be saved"),
        (["--plot-propensities", "plot.png"], "named twice"),
        (["--causation"], "Leave out the plots"),
    ],
)
def test_options_that_clash_are_refused_before_the_work(cli, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("woulda.offline.offpolicy.api.evaluate", None)
    confounded(0, 300).write_csv("log.csv")
    roles = ["log.csv", "--action", "a", "--reward", "y", "--policy", "always:1"]
    assert message in cli("evaluate", *roles, "--plot", "plot.png", *options).err


def test_wide_bounds_run_past_the_plots_axis():
    found = woulda.evaluate(confounded(0, 1000), "always:1", against="always:0", **ROLES)
    (axes,) = found.plot().axes
    left, right = axes.get_xlim()
    manski = found["manski"]
    assert manski.difference_bound_low < left < 0 < found.best.difference_high < right < manski.difference_bound_high
    assert [line.get_marker() for line in axes.lines[1:]] == ["<", ">"]
    assert axes.texts[0].get_text().startswith(f"from {manski.difference_bound_low:.4g} to")
