"""`fit` finds the form, the shape and the gaps of a table, and says how sure it is."""

import json
import logging
import math
import pickle
import tomllib

import numpy as np
import polars as pl
import pytest
from pytest import approx

import woulda
from woulda import SCM, Problem, WouldaError, fit
from woulda.offline.fitting.forms import Folds, Inputs
from woulda.offline.fitting.regression import Target, solve
from woulda.offline.fitting.shapes import CountTables, Pieces
from woulda.offline.fitting.tables import Cells
from woulda.offline.fitting.variables import FittedVariable

ROLES = {"action": "a", "reward": "y"}
GRAPH = "x -> a -> y; x -> y"
EFFECT = "E[y[a=1] - y[a=0]]"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def confounded(rng, rows):
    x = rng.normal(size=rows)
    return x, (rng.logistic(size=rows) < x).astype(int)


def star(context, action="a", reward="y"):
    return "; ".join([f"{action} -> {reward}", *(f"{name} -> {action}; {name} -> {reward}" for name in context)])


def within_errors(answer, truth):
    return abs(answer.value - truth) < 3.5 * answer.stderr


def test_the_best_price_is_found_and_shown(rng, cli, tmp_path):
    price = rng.uniform(5, 30, 10_000).round(2)
    rows = pl.DataFrame({"price": price, "profit": (price - 5) * (rng.random(10_000) < 1 - price / 30)})
    rows.write_csv(tmp_path / "sales.csv")
    flags = "--graph", "price -> profit", "--action", "price", "--reward", "profit", "-o", tmp_path / "shop.toml"
    assert "profit, not 0: curves" in cli("fit", tmp_path / "sales.csv", *flags).out
    shown = json.loads(cli("show", tmp_path / "shop.toml", "--json").out)
    best = float(shown["best_policy"][0].split()[2])
    assert (best - 5) * (1 - best / 30) > 0.98 * 5.208
    optimum = shown["optimum"]
    assert (optimum["kind"], optimum["interventional"]) == ("fitted", approx(5.208, abs=3.5 * optimum["stderr"]))


def test_a_treatment_that_helps_only_the_middle_aged_is_given_to_them(rng, cli, tmp_path):
    age, a = rng.uniform(20, 80, 10_000), rng.integers(2, size=10_000)
    rows = {"age": age, "a": a, "y": rng.normal(a * (2 - ((age - 50) / 12) ** 2))}
    problem = fit(rows, "age -> y; a -> y", context="age", **ROLES)
    assert problem.optimum.interventional == approx(0.754, abs=3.5 * problem.optimum.stderr)
    scores = problem.scm.fitted.forms["y"].scores
    assert scores["linear"] + 0.2 < scores["curves"] < scores["interactions"] - 0.2
    problem.save(tmp_path / "clinic.toml")
    _, middle, _ = json.loads(cli("show", tmp_path / "clinic.toml", "--json").out)["best_policy"]
    action, ages = middle.split(" if ")
    assert (action, [float(age) for age in ages.split(" <= age <= ")]) == ("a = 1", approx([33, 67], abs=1))


@pytest.mark.parametrize(
    "confounding",
    [
        lambda x: x[0],
        lambda x: x[0] ** 2 - 1,
        lambda x: x[0] * x[1],
        lambda x: 2.0 * (x[0] > 0.4),
        lambda x: np.sin(2 * x[0]),
    ],
    ids=["line", "square", "product", "step", "wave"],
)
def test_the_error_of_an_effect_covers_it(rng, confounding):
    errors = []
    for _ in range(12):
        x = rng.normal(size=(2, 1500))
        level = confounding(x)
        a = (rng.logistic(size=1500) < level.clip(-1.5, 1.5)).astype(int)
        scm = fit({"u": x[0], "v": x[1], "a": a, "y": rng.normal(level + a / 2)}, "a -> y; u -> y; v -> y")
        answer = scm.query(EFFECT, samples=1000)
        errors.append((answer.value - 0.5) / answer.stderr)
    assert np.mean(np.abs(errors) < 1.96) >= 0.75
    assert 0.4 < math.sqrt(np.mean(np.square(errors))) < 1.7


def test_a_linear_truth_stays_a_line_with_normal_noise(rng):
    x = rng.normal(size=3000)
    scm = fit({"x": x, "y": rng.normal(2 * x)}, "x -> y")
    answer = scm.query("E[y | do(x=1)]")
    assert (scm.fitted.forms["y"].chosen, scm.equations["y"][:7]) == ("linear", "normal(")
    assert answer.stderr == answer.fit_error == approx(math.sqrt(2 / 3000), rel=0.1)


MEAN = math.exp(0.125) * math.expm1(0.4)  # the effect of a on exp(x / 2 + 0.4 * a)
SHAPES = {
    "count": (lambda rng, mean: rng.poisson(2 * mean), 2),
    "wide count": (lambda rng, mean: rng.negative_binomial(2, 2 / (2 + 8 * mean)), 8),
    "count with extra zeros": (lambda rng, mean: rng.poisson(6 * mean) * (rng.random(len(mean)) < 0.5), 3),
    "positive": (lambda rng, mean: mean * rng.gamma(1.5, 2, len(mean)), 3),
    "cost": (lambda rng, mean: -mean * rng.gamma(1.5, 2, len(mean)), -3),
    "mostly zero": (lambda rng, mean: mean * rng.gamma(2, 10, len(mean)) * (rng.random(len(mean)) < 0.2), 4),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_column_keeps_its_shape_and_its_noise_can_be_inferred(rng, shape, tmp_path):
    draw, scale = SHAPES[shape]
    x, a = confounded(rng, 4000)
    rows = pl.DataFrame({"x": x, "a": a, "y": draw(rng, np.exp(x / 2 + 0.4 * a))})
    fit(rows, GRAPH, context="x", **ROLES).save(tmp_path / "model.toml")
    problem = Problem.load(tmp_path / "model.toml")
    logged, drawn = rows["y"].to_numpy(), problem.scm.sample(20_000, seed=0)["y"].to_numpy()
    assert (drawn * scale >= 0).all()
    assert drawn.dtype.kind == logged.dtype.kind
    assert np.mean(drawn == 0) == approx(np.mean(logged == 0), abs=0.02)
    for edge in np.quantile(logged, [0.1, 0.5, 0.9, 0.99]):
        assert np.mean(drawn <= edge) == approx(np.mean(logged <= edge), abs=0.025)
    assert within_errors(problem.scm.query(EFFECT, samples=20_000), scale * MEAN)
    # The optima average the noise out by a formula, which sampling checks.
    assert problem.truth.optimum.observational == approx(drawn.mean(), abs=4 * drawn.std() / math.sqrt(20_000))
    assert woulda.replay(problem, rows.head(40), "logged", kind="natural", draws=1).returns[:, 0] == approx(logged[:40])


def test_context_columns_go_together_but_do_not_move_each_other(rng):
    age = rng.integers(20, 70, 3000)
    region = np.array(["east", "north", "west"])[np.digitize(rng.normal(age, 10), [35, 55])]
    income = rng.gamma(8, age / 8)
    a = rng.integers(2, size=3000)
    rows = pl.DataFrame({"age": age, "income": income, "region": region, "a": a, "y": rng.normal(a * (income - 45))})
    problem = fit(rows, star(rows.columns[:3]), context=rows.columns[:3], **ROLES)

    def summary(table):
        return [table.select(pl.corr("age", "income")).item(), table.filter(region="west")["age"].mean() / 100]

    drawn = problem.scm.sample(20_000, seed=0)
    assert summary(drawn) == approx(summary(rows), abs=0.03)
    assert problem.scm.do(age=20).sample(20_000, seed=0)["income"].equals(drawn["income"])
    replayed = woulda.replay(problem, rows.head(30), "always:1", kind="natural", draws=1).returns[:, 0]
    assert replayed == approx((rows["y"] + (1 - a) * (income - 45)).head(30).to_numpy(), abs=0.5)


def test_a_rare_reward_has_its_optimum_and_its_regret(rng):
    age, a = rng.uniform(20, 80, 100_000), rng.integers(2, size=100_000)
    rows = {"age": age, "a": a, "y": (rng.random(100_000) < np.where(a, 0.003, 0.001)) * 1}
    problem = fit(rows, "age -> y; a -> y", context="age", **ROLES)
    assert problem.optimum.interventional == approx(0.003, abs=3.5 * problem.optimum.stderr)
    assert problem.optimum.stderr == approx(math.sqrt(0.003 / 50_000), rel=0.3)
    results = woulda.run(problem, [{"name": "fixed", "policy": "always:0"}], runs=4, steps=1000, seed=0)
    assert results.mean("fixed (policy=always:0)", "counterfactual_regret") == approx(2, abs=0.9)


def test_a_draw_that_reads_the_action_is_summed_over_however_it_is_written():
    equations = {
        "x": "uniform(0, 1)",
        "a": "bernoulli(0.5)",
        "y": "normal(1, 1) if bernoulli(0.001 + 0.002 * a * x) else 0",
    }
    optimum = Problem(SCM(equations=equations), observe="x", **ROLES).optimum
    assert optimum.interventional == approx(0.002, rel=0.01)


@pytest.fixture
def only_the_ill(rng):
    x = rng.random(2000)
    return {"x": x, "a": (x > 0.7) * (rng.random(2000) < 0.6), "y": rng.normal(x)}


def test_an_eligibility_rule_is_refused(only_the_ill):
    with pytest.raises(WouldaError, match=r"a is all but never 1 in (69|70|71)% of the rows, which differ most in x"):
        fit(only_the_ill, GRAPH, context="x", **ROLES)


@pytest.mark.parametrize("options", [{"kind": "linear", **ROLES}, {}])
def test_a_model_that_extrapolates_says_so_whenever_it_is_asked(only_the_ill, options, caplog, tmp_path):
    fit(only_the_ill, GRAPH, **options).save(tmp_path / "model.toml")
    scm = SCM.load(tmp_path / "model.toml")
    for ask in (lambda: None, lambda: scm.query(EFFECT, samples=1000), lambda: scm.do(a=1)):
        ask()
        assert caplog.text.count("There the model extrapolates") == 1
        caplog.clear()
    scm.query("E[y | do(x=0.5)]", samples=1000)
    assert not caplog.text
    scm.query("E[y | do(x=3)]", samples=1000)
    assert "At 3 the model extrapolates" in caplog.text


def test_prices_that_the_context_all_but_fixes_are_refused_and_a_skipped_range_is_named(rng, caplog):
    x = rng.normal(size=2000)
    with pytest.raises(WouldaError, match="a is all but never between"):
        fit({"x": x, "a": rng.normal(x, 0.1), "y": rng.normal(x)}, GRAPH, **ROLES)
    fit({"a": rng.random(2000) + 5 * (x > 0), "y": x}, "a -> y", **ROLES)
    assert "a is never between 0.99" in caplog.text or "a is never between 1" in caplog.text


def test_a_known_equation_is_kept_checked_and_needs_no_overlap(only_the_ill, cli, tmp_path, caplog):
    problem = fit(only_the_ill, GRAPH, known={"y": "normal(x, 1)"}, **ROLES)
    assert (problem.scm.equations["y"], caplog.text) == ("normal(x, 1)", "")
    assert problem.scm.fitted.forms["y"].scores["known"] == approx(1 / 13, abs=0.15)
    fit(only_the_ill, GRAPH, known={"y": "normal(x + 1, 1)"}, **ROLES)
    assert "off by" in caplog.text
    pl.DataFrame(only_the_ill).with_columns(y=pl.col("x") * pl.col("a")).write_csv(tmp_path / "rows.csv")
    command = "fit", tmp_path / "rows.csv", "--graph", GRAPH, "-o", tmp_path / "model.toml", "--known"
    assert "y: known 1.000" in cli(*command, "y = x * (a == 1)").out
    assert "is wrong in" in cli(*command, "y = x").err
    for text, cause in (("y", "NAME=EXPRESSION"), ("z = 1", "no variable 'z'"), ("x = y", "no such parent")):
        done = cli(*command, text)
        assert (done.status, cause in done.err) == (2, True)


def test_a_known_equation_may_give_values_that_no_row_shows():
    rows = {"a": [1, 2, 2, 1] * 10, "sold": [1, 0, 0, 0] * 10, "y": [1, 0, 0, 0] * 10}
    scm = fit(rows, "a -> sold -> y; a -> y", known={"y": "a * sold"})
    assert scm.query("E[y | do(a=2, sold=1)]").value == 2


def test_an_outcome_that_no_row_shows_has_a_small_chance():
    scm = fit({"a": [0] * 50 + [1] * 50, "y": [0] * 50 + [0, 1] * 25}, "a -> y")
    assert scm.query("P(y=1 | a=0)").value == approx(0.25 / 50, abs=0.0001)  # The two cells share half a row.
    assert scm.query("P(y=1 | a=1)").value == 0.5
    assert scm.abduct("a=0, y=1").query("P(y=1)").value == 1


def test_no_answer_on_a_saved_fit_is_exact(rng, cli, tmp_path):
    a = np.arange(400) % 2
    rows = pl.DataFrame({"a": a, "y": (rng.random(400) < 0.3 + 0.4 * a) * 1})
    fit(rows, "a -> y", **ROLES).save(tmp_path / "model.toml")
    problem = pickle.loads(pickle.dumps(Problem.load(tmp_path / "model.toml")))
    answer, value = problem.scm.query("E[y | do(a=1)]"), problem.value("always:1")
    assert [answer.stderr, value.stderr] == approx([math.sqrt(0.21 / 200)] * 2, rel=0.45)
    assert (value, problem.optimum.kind) == (approx(answer.value), "fitted")
    replayed = woulda.replay(problem, rows, "always:1", kind="natural", draws=1)
    assert replayed.stderr > replayed.fit_error > 0
    results = woulda.run(problem, ["natural"], runs=4, steps=20, seed=0)
    results.report(tmp_path / "report.html")
    texts = [answer, value, problem, problem.scm, problem.scm.do(a=1).query("E[y]"), results, replayed]
    texts += [
        cli(*line).out for line in (("show", tmp_path / "model.toml"), ("query", tmp_path / "model.toml", "E[y]"))
    ]
    for text in map(str, texts):
        assert "fitted" in text
        assert "exact" not in text
    assert "fitted to 400 rows" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_what_a_user_sets_is_no_longer_uncertain_and_unrolling_keeps_the_rest(rng):
    scm = fit({"y": rng.normal(size=400)}, "y")
    assert scm.query("E[y]").stderr > 0.02
    assert scm.with_constants(y_mean=1).query("E[y]").stderr == 0
    rows = {"e": np.arange(900) // 3, "a": rng.integers(2, size=900), "y": rng.normal(size=900)}
    walk = fit(rows, "prev(y) -> y; a -> y", episode="e", **ROLES).scm
    assert walk.unroll(2).query("E[y_1[a_1=1] - y_1[a_1=0]]").fit_error == approx(2 / math.sqrt(600), rel=0.2)


@pytest.mark.parametrize(
    "entry", ["errors = { gone = 1 }", 'sums = [{ terms = ["a"], weights = [1], refits = ["1"] }]']
)
def test_a_damaged_record_of_a_fit_is_refused(tmp_path, entry):
    (tmp_path / "model.toml").write_text(f'[equations]\ny = "bernoulli(0.5)"\n[fitted]\nrows = 9\n{entry}')
    with pytest.raises(WouldaError, match="fitted"):
        SCM.load(tmp_path / "model.toml").query("E[y]")


def test_a_missing_context_cell_is_something_that_was_seen(rng):
    x, a = confounded(rng, 3000)
    lost = rng.random(3000) < 0.2
    a[lost] = rng.random(lost.sum()) < 0.8
    shop = [None if each < 0.3 else "north" if each < 0.6 else "south" for each in rng.random(3000)]
    rows = {"x": np.where(lost, np.nan, x), "shop": shop, "a": a, "y": rng.normal(np.where(lost, 3, x) + a)}
    problem = fit(rows, GRAPH + "; shop -> y", context="x,shop", **ROLES)
    drawn = problem.scm.sample(20_000, seed=0)
    assert (drawn["x_missing"].mean(), (drawn["shop"] == "missing").mean()) == approx((0.2, 0.3), abs=0.03)
    assert drawn.filter(x_missing=1)["x"].n_unique() == 1
    assert within_errors(problem.scm.query(EFFECT, samples=5000), 1)


def test_missing_rewards_need_a_choice(rng):
    x, a = confounded(rng, 3000)
    y = rng.normal(x + a * (1 + x))
    rows = {"x": x, "a": a, "y": np.where(rng.logistic(size=3000) < x - 1, np.nan, y)}
    with pytest.raises(WouldaError, match='missing_rewards="drop"'):
        fit(rows, GRAPH, **ROLES)
    dropped, weighted = (fit(rows, GRAPH, missing_rewards=how, **ROLES).scm.query(EFFECT) for how in ("drop", "weight"))
    assert within_errors(weighted, 1)
    assert dropped.value < 0.85
    with pytest.raises(WouldaError, match="never 'seen'"):
        fit(rows | {"y": np.where(x > 1, np.nan, y)}, GRAPH, missing_rewards="weight", **ROLES)


def test_a_table_with_no_roles_is_read_as_told(tmp_path):
    (tmp_path / "rows.csv").write_bytes("shop,Łódź\n1,0\n2,1\n3,0\n".encode("cp1250"))
    scm = fit(tmp_path / "rows.csv", "shop -> Łódź", encoding="cp1250", categorical="shop")
    scm.save(tmp_path / "model.toml")
    assert tomllib.loads((tmp_path / "model.toml").read_text(encoding="utf-8"))["fitted"]["rows"] == 3


@pytest.mark.parametrize(
    ("name", "action", "reward", "others"),
    [
        ("nsw", "treat", "re78", []),
        ("nhefs", "qsmk", "wt82_71", ["seqn", "death"]),
        ("pension401k", "e401", "net_tfa", ["p401"]),
        ("hillstrom_visit", "segment", "visit", []),
    ],
)
def test_on_real_tables_fit_agrees_with_evaluate(public_data, name, action, reward, others):
    rows = pl.read_csv(public_data / "effects" / f"{name}.csv.gz").drop(others).drop_nulls()
    roles = {"action": action, "reward": reward, "context": rows.drop(action, reward).columns}
    problem = fit(rows, star(roles["context"], action, reward), **roles)
    first, second, *_ = problem.scm.values[action]
    answer = problem.scm.query(f"E[{reward}[{action}={second!r}] - {reward}[{action}={first!r}]]", samples=50_000)
    best = woulda.evaluate(rows, f"always:{second}", against=f"always:{first}", **roles).best
    assert answer.value == approx(best.difference, abs=1.96 * best.difference_stderr)
    assert answer.stderr == approx(best.difference_stderr, rel=0.5)
    drawn = problem.scm.sample(10_000, seed=0)
    assert (drawn[reward] == 0).mean() == approx((rows[reward] == 0).mean(), abs=0.02)
    assert (drawn[reward].min() < 0) == (rows[reward].min() < 0)
    some = rows.head(10)
    assert woulda.replay(problem, some, "logged", kind="natural", draws=1).returns[:, 0] == approx(
        some[reward].to_list()
    )


def test_survey_controls_are_refused_as_evaluate_refuses_them(public_data):
    rows = pl.read_csv(public_data / "effects" / "nsw_cps.csv.gz")
    with pytest.raises(WouldaError, match="treat is all but never 1"):
        fit(rows, star(rows.drop("treat", "re78").columns, "treat", "re78"), action="treat", reward="re78")


@pytest.mark.parametrize("link", ["identity", "log", "logit"])
def test_a_regression_has_the_weights_of_scikit_learn(rng, link):
    from sklearn import linear_model

    x = rng.normal(size=(2000, 3))
    y = (rng.logistic(size=2000) < x @ [1, -1, 0]) * (1.0 if link == "logit" else rng.gamma(2, 1, 2000))
    models = {
        "identity": linear_model.LinearRegression(),
        "log": linear_model.PoissonRegressor(alpha=0),
        "logit": linear_model.LogisticRegression(C=1e6),
    }
    used = rng.random(2000) < 0.8
    model = models[link].fit(x[used], y[used])
    found = solve(np.column_stack([np.ones(2000), x]), Target(y, link), used * 1.0)
    assert found == approx(np.append(model.intercept_, model.coef_), abs=2e-3)


def test_a_tables_loss_is_that_of_fitting_it_without_each_fold(rng):
    parent = FittedVariable("x", rng.integers(3, size=200), np.arange(3))
    y = rng.normal(parent.data)
    folds = Folds.of(200, Inputs([parent]), rng)
    means = [
        y[(parent.data == x) & (folds.fold != fold)].mean() for x, fold in zip(parent.data, folds.fold, strict=True)
    ]
    assert Cells([parent], 200).squared_loss(y, folds) == approx(np.sum((y - means) ** 2))


def test_shapes_have_the_means_that_they_claim(rng):
    noise = rng.lognormal(size=3000)
    for pieces, mean in ((Pieces.of(noise), 0), (Pieces.of(noise, np.ones(3000)), 1)):
        scm = SCM(noise={"z": "normal(0, 1)"}, equations={"y": pieces.written("z")})
        assert within_errors(scm.query("E[y]"), mean)
    means = rng.uniform(1, 9, 3000)
    codes = rng.poisson(means)
    values = np.arange(codes.max() + 1)
    found = CountTables.of(values, codes, means)
    assert found.tables @ values == approx(found.origin + found.first * found.ratio ** np.arange(len(found.tables)))
    scm = SCM(constants={"means": (found.tables @ values).tolist()}, equations={"y": f"means[{found.place('4.2')}]"})
    assert within_errors(scm.query("E[y]"), 4.2)


def test_a_fit_of_ordinary_rows_logs_nothing(rng, caplog):
    x, a = confounded(rng, 2000)
    with caplog.at_level(logging.WARNING):
        fit({"x": x, "a": a, "y": rng.normal(x + a)}, GRAPH, context="x", **ROLES).scm.query(EFFECT, samples=1000)
    assert not caplog.text


def _sparse_trial(rng, rows, columns, chance):
    """A fit to five-level columns, in which the action adds 1. `chance(context)` is its propensity."""
    context = {f"c{place}": rng.choice(list("abcde"), rows) for place in range(columns)}
    a = (rng.random(rows) < chance(context)).astype(int)
    table = {**context, "a": a, "y": a + 3 * (context["c0"] < "c") + rng.normal(size=rows)}
    graph = "a -> y; " + "; ".join(f"{name} -> y; {name} -> a" for name in context)
    return lambda **options: fit(table, graph, context=list(context), **ROLES, **options)


@pytest.mark.parametrize(
    ("rows", "columns", "low", "high"), [(3000, 4, 0.5, 0.5), (300, 3, 0.3, 0.7), (1000, 2, 0.05, 0.05)]
)
def test_cells_that_are_empty_by_chance_are_no_reason_to_refuse(rng, rows, columns, low, high):
    fitted = _sparse_trial(rng, rows, columns, lambda context: np.where(context["c0"] < "c", high, low))
    effect = fitted().scm.query(EFFECT)
    assert abs(effect.value - 1) < 3 * effect.stderr < 0.8


def test_a_sparse_table_is_still_refused_for_an_eligibility_rule_or_as_a_plain_table(rng):
    with pytest.raises(WouldaError, match="all but never 1"):
        _sparse_trial(rng, 3000, 4, lambda context: 0.5 * ((context["c0"] > "b") | (context["c1"] > "b")))()
    with pytest.raises(WouldaError, match=r"to 'y'.*a case with no rows"):
        _sparse_trial(rng, 3000, 4, lambda context: 0.5)(kind="tables")
