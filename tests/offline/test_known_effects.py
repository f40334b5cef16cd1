"""Real tables with published answers, and made-up ones on which additive models go wrong."""

import json

import numpy as np
import pytest
from pytest import approx

from woulda import evaluate

NSW = "--action treat --reward re78"
NSW_CONTEXT = "--context age,educ,black,hisp,marr,nodegree,re74,re75"
NHEFS = "--action qsmk --reward wt82_71 --context sex,race,age,education,smokeintensity,smokeyrs,exercise,active,wt71"
PENSION = "--action e401 --reward net_tfa --context age,inc,educ,fsize,marr,twoearn,db,pira,hown"
ROLES = {"action": "a", "reward": "y"}


@pytest.fixture
def effect(cli, public_data):
    def run(name, flags, *more, policy="always:1", against="always:0"):
        path = public_data / "effects" / f"{name}.csv.gz"
        done = cli("evaluate", path, *flags.split(), *more, "--policy", policy, "--against", against, "--json")
        return {row["estimator"]: row for row in json.loads(done.out)}, done.err

    return run


@pytest.mark.parametrize(
    ("name", "flags", "reference", "within"),
    [
        ("nsw", NSW, 1794.34, 0.01),
        ("nsw", f"{NSW} {NSW_CONTEXT}", 1794, 300),
        ("nsw_cps", f"{NSW} {NSW_CONTEXT} --among treat==1", 1794, 500),
        ("nhefs", f"{NHEFS} --missing-rewards drop", 3.4, 0.3),
        ("nhefs", f"{NHEFS} --missing-rewards weight", 3.4, 0.3),
        ("pension401k", PENSION, 7600, 1000),
    ],
)
def test_the_classic_effects(effect, name, flags, reference, within):
    rows, said = effect(name, flags)
    assert rows["doubly-robust"]["difference"] == approx(reference, abs=within)
    assert rows["doubly-robust"]["difference_low"] < reference < rows["doubly-robust"]["difference_high"]
    assert "by doubly-robust" in said


def test_survey_controls_give_no_average_effect(effect, tmp_path):
    rows, said = effect("nsw_cps", f"{NSW} {NSW_CONTEXT} --balance", "--plot-propensities", tmp_path / "overlap.svg")
    assert said.startswith("The log cannot say") and "the difference is within" in said
    assert [name for name, row in rows.items() if row["reliable"] and name != "naive"] == ["logged", "manski"]
    assert "Standardised differences" in said and (tmp_path / "overlap.svg").exists()


def test_cards_return_to_schooling(effect):
    context = ",".join(["exper,expersq,black,smsa,south,smsa66", *(f"reg66{region}" for region in range(2, 10))])
    flags = f"--action educ --reward lwage --instrument nearc4 --context {context} --estimator iv-linear"
    rows, said = effect("card", flags, policy="always:13", against="always:12")
    row = rows["iv-linear"]
    assert (row["coefficient"], row["coefficient_stderr"]) == (approx(0.1315, abs=0.02), approx(0.055, abs=0.008))
    assert row["difference"] == approx(row["coefficient"])
    assert "better than 'always:12'" in said


@pytest.mark.parametrize(("segment", "visits"), [("Mens", 0.1828), ("Womens", 0.1514)])
def test_hillstroms_emails(effect, segment, visits):
    policies = {"policy": f"always:{segment} E-Mail", "against": "always:No E-Mail"}
    row = effect("hillstrom_visit", "--action segment --reward visit", **policies)[0]["doubly-robust"]
    assert (row["value"], row["value"] - row["difference"]) == approx((visits, 0.1062), abs=5e-5)


def chosen(rng, log_odds):
    return (rng.random(len(log_odds)) < 1 / (1 + np.exp(-log_odds))) * 1


def is_about_0(row):
    return row.reliable and abs(row.difference) < 3 * row.difference_stderr


def test_an_eligibility_rule_is_seen():
    rng = np.random.default_rng(0)
    age = rng.uniform(18, 80, 2000)
    a = rng.integers(2, size=2000) * (age >= 25)
    found = evaluate({"age": age, "a": a, "y": a + rng.normal(size=2000)}, "always:1", context="age", **ROLES)
    assert found.best.value is None and "never logged" in found.best.note


def test_an_interaction_is_adjusted_for_beside_an_idle_number():
    rng = np.random.default_rng(0)
    smoker, diabetic = rng.integers(2, size=(2, 2000))
    rows = {"smoker": smoker, "diabetic": diabetic, "age": rng.uniform(20, 80, 2000)}
    more = {"a": chosen(rng, 3 * smoker * diabetic - 1.5), "y": rng.normal(-3 * smoker * diabetic)}
    assert is_about_0(evaluate(rows | more, "always:1", context=list(rows), **ROLES).best)


def test_numbered_stores_are_adjusted_for_without_being_marked():
    rng = np.random.default_rng(0)
    store = rng.integers(40, size=5000)
    quality = rng.normal(size=40)[store]
    rows = {"store": store, "age": rng.uniform(20, 80, 5000), "a": chosen(rng, quality), "y": rng.normal(quality)}
    learned, in_cells = (evaluate(rows, "always:1", context=each, **ROLES).best for each in ("store,age", "store"))
    assert learned.reliable and learned.difference == approx(in_cells.difference, abs=in_cells.difference_stderr)


def test_money_is_adjusted_for_as_a_number():
    rng = np.random.default_rng(0)
    income = rng.integers(20, 60, 400) * 1000 + 500
    rows = {"a": chosen(rng, income / 20_000 - 2), "y": rng.normal(income / 1000)}
    forms = income, [f"${each:,}" for each in income]
    plain, money = (evaluate(rows | {"income": form}, "always:1", context="income", **ROLES) for form in forms)
    assert is_about_0(money.best) and money.best == plain.best


def test_an_instrument_may_depend_on_an_interaction():
    rng = np.random.default_rng(0)
    x, w, u = rng.normal(size=(3, 5000))
    z = chosen(rng, x * w)
    rows = {"x": x, "w": w, "z": z, "a": chosen(rng, 2 * z - 1 + u), "y": rng.normal(x * w + u)}
    best = evaluate(rows, "always:1", context="x,w", instrument="z", **ROLES).best
    assert best.estimator == "iv-linear" and is_about_0(best)
