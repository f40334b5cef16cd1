import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pytest import approx
from scipy import stats

from woulda.envs.logs.log import Log
from woulda.errors import WouldaError
from woulda.offline.offpolicy import identified
from woulda.offline.offpolicy.api import evaluate
from woulda.offline.offpolicy.estimate import student

ROWS = {"arm": list("ababa"), "reward": [1, 0, 0, 1, 1], "prob": [0.5, 0.5, 0.25, 0.75, 0.8]}
ROLES = {"action": "arm", "reward": "reward", "propensity": "prob"}
FLAGS = "--action", "arm", "--reward", "reward", "--propensity", "prob"
POINTS = ["ipw", "snipw", "regression", "doubly-robust"]


def shop(seed, rows=1000, continuous=False):
    """A log in which "always 1" is worth 0.6, and the logger favours action 1 where it pays most."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, rows) if continuous else rng.choice([-1, 1], rows)
    chance = 1 / (1 + np.exp(-x))
    arm = (rng.random(rows) < chance).astype(int)
    reward = 0.3 + 0.3 * arm + 0.4 * x * arm + rng.normal(0, 0.3, rows)
    return pl.DataFrame({"x": x, "arm": arm, "reward": reward, "prob": np.where(arm, chance, 1 - chance)})


@pytest.mark.parametrize("repeats", [1, 2, 1000])
def test_the_worked_example_and_its_repetitions(repeats):
    found = evaluate({name: values * repeats for name, values in ROWS.items()}, "always:a", **ROLES)
    assert (found["ipw"].value, found["snipw"].value, found["naive"].value) == approx((0.65, 13 / 29, 2 / 3))
    assert found["ipw"].ess == approx(2.437681 * repeats)


def test_percentages_and_yes_or_no_are_numbers():
    typed = {"reward": ["Yes", "no", "no", "yes", "YES"], "prob": ["50%", "50%", "25%", "75 %", "80%"]}
    assert evaluate(ROWS | typed, "always:a", **ROLES)["ipw"].value == approx(0.65)


def test_a_spreadsheets_error_is_no_action():
    with pytest.raises(WouldaError, match=r"row 2 .* 'arm' holds '#N/A'"):
        evaluate(ROWS | {"arm": ["a", "#N/A", "a", "b", "a"]}, "uniform", **ROLES)


@pytest.mark.parametrize(("arms", "said"), [("a A b b a", "'A', 'a' count as different"), ("1 2 3 lost 1", "'lost'")])
def test_labels_that_may_be_slips_are_pointed_out(caplog, arms, said):
    evaluate(ROWS | {"arm": arms.split()}, "uniform", **ROLES)
    assert said in caplog.text


def test_a_graph_finds_its_columns_in_any_letter_case():
    rows, graph = shop(0), "x -> arm -> reward; x -> reward"
    clean = evaluate(rows, "always:1", action="arm", reward="reward", graph=graph)
    shouted = evaluate(rows.rename(str.upper), "always:1", action="Arm", reward="REWARD", graph=graph)
    assert shouted.table().equals(clean.table())


def test_options_take_numpy_values_and_single_numbers():
    rows, roles = shop(0, continuous=True), {"action": "x", "reward": "reward", "context": None}
    plain = evaluate(rows, "uniform", bins=3, sensitivity=[2], **roles).table()
    for sensitivity in (2, np.array([2])):
        assert evaluate(rows, "uniform", bins=np.int64(3), sensitivity=sensitivity, **roles).table().equals(plain)
    with pytest.raises(WouldaError, match="seed"):
        evaluate(rows, "uniform", seed=None, **roles)


def test_the_logged_policy_differs_from_itself_by_exactly_0():
    best = evaluate(shop(0).with_columns(advice="arm"), "advice", action="arm", reward="reward").best
    assert (best.difference_low, best.difference_high) == (0, 0)


def test_the_headline_says_why_there_is_no_estimate():
    assert "never takes the action 'c'" in evaluate(ROWS, "always:c", **ROLES).headline


def test_a_handful_of_rows_has_a_standard_error_but_no_interval():
    found = evaluate(pd.DataFrame(ROWS), "always:a", **ROLES)
    assert found["ipw"].stderr == approx(0.415331, abs=1e-6)
    assert not any(row.reliable or row.low is not None for row in found.estimates)
    assert "cannot say" in found.headline


def test_one_huge_weight_makes_a_long_log_unreliable():
    rows = shop(0).with_columns(prob=pl.when(pl.int_range(pl.len()) == 0).then(1e-4).otherwise("prob"))
    ipw = evaluate(rows, "uniform", **ROLES)["ipw"]
    assert (ipw.reliable, ipw.low, ipw.difference_low) == (False, None, None)


def test_constant_rewards_give_a_self_normalised_estimate_with_no_error():
    snipw = evaluate(ROWS | {"reward": [3] * 5}, "always:a", **ROLES)["snipw"]
    assert (snipw.value, snipw.stderr) == approx((3, 0))


def test_an_arm_that_never_paid_gets_no_interval_of_zero_width():
    rows = {"arm": ["a", "b"] * 50, "reward": [0, 1, 0, 0] * 25, "prob": [0.5] * 100}
    assert not any(evaluate(rows, "always:a", **ROLES)[name].reliable for name in POINTS)


def test_weights_are_capped_only_on_request():
    ipw = evaluate(ROWS, "always:a", cap=1.5, **ROLES)["ipw"]
    assert ipw.value == approx(0.55)
    assert "2 of 5 rows were capped" in ipw.note


def test_an_action_that_was_never_logged_is_unsupported_and_only_bounded():
    found = evaluate(ROWS, "always:c", **ROLES)
    assert all(found[name].value is None and "Unsupported" in found[name].note for name in ["naive", *POINTS])
    assert (found["manski"].bound_low, found["manski"].bound_high) == (0, 1)


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("propensity", ["prob", None])
def test_a_policy_that_a_deterministic_logger_never_tried_gets_no_trusted_value(continuous, propensity):
    rows = shop(0, continuous=continuous).with_columns(arm=(pl.col("x") > 0).cast(int), prob=1.0)
    found = evaluate(rows, "always:1", action="arm", reward="reward", propensity=propensity, context="x")
    assert not any(found[name].reliable for name in POINTS)


def test_the_open_bandit_figures(cli, public_data):
    path = public_data / "open_bandit" / "men_bts.csv.gz"
    flags = "--action", "item_id", "--reward", "click", "--propensity", "propensity_score", "--policy", "uniform"
    for context in ((), ("--context", "position", "--context", "user_feature_0")):
        rows = {row["estimator"]: row for row in json.loads(cli("evaluate", path, *flags, *context, "--json").out)}
        assert (rows["ipw"]["value"], rows["snipw"]["value"]) == approx((0.00300863, 0.00318942), abs=5e-9)
        assert (round(rows["ipw"]["ess"]), round(rows["ipw"]["stderr"], 5)) == (656, 0.00077)


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("propensity", ["prob", None])
def test_intervals_cover_about_95_percent_of_the_time(continuous, propensity):
    logged_value = 0.45 + 0.4 * (0.078656 if continuous else 0.231059)  # the factor is E[x * sigmoid(x)]
    hits = []
    for seed in range(200):
        found = evaluate(shop(seed, 500, continuous), "always:1", **ROLES | {"propensity": propensity}, context="x")
        rows = [found[name] for name in POINTS]
        hits.append([(r.low < 0.6 < r.high, r.difference_low < 0.6 - logged_value < r.difference_high) for r in rows])
    assert np.mean(hits, axis=0) == approx(0.95, abs=0.045)


def test_long_logs_get_the_textbook_standard_errors():
    rows = shop(0, 40_000).with_columns(pl.col("reward") + 1e6)
    weights, rewards = (rows["arm"] / rows["prob"]).to_numpy(), rows["reward"].to_numpy()
    found = evaluate(rows, "always:1", **ROLES)
    assert found["ipw"].difference_stderr == approx(stats.sem((weights - 1) * rewards))
    assert found["snipw"].stderr == approx(stats.sem(weights / weights.mean() * (rewards - found["snipw"].value)))
    assert [student(df) for df in (7, 30, 1e6)] == approx(stats.t.ppf(0.975, [7, 30, 1e6]), abs=1e-3)


def test_groups_widen_the_interval_of_repeated_rows_to_that_of_the_originals():
    rows = shop(0, 300).with_row_index("user")
    alone, repeated = (evaluate(pl.concat([rows] * n), "always:1", group="user", context="x", **ROLES) for n in (1, 9))
    for name in POINTS:
        assert (repeated[name].value, repeated[name].stderr) == approx((alone[name].value, alone[name].stderr))
    assert not evaluate(rows, "always:1", group="x", **ROLES)["ipw"].reliable


def test_every_form_of_a_policy_gives_the_same_value(tmp_path):
    rows = shop(0).with_columns(advice=(pl.col("x") > 0).cast(int)).rename({"x": "X"})
    (tmp_path / "policy.txt").write_bytes(b"\xef\xbb\xbf1 if x > 0 else 0\r\n")
    forms = ["x > 0", "advice", tmp_path / "policy.txt", str(tmp_path / "policy.txt"), lambda x: np.where(x > 0, 1, 0)]
    by_hand = ((rows["arm"] == rows["advice"]) * rows["reward"] / rows["prob"]).mean()
    assert [evaluate(rows, form, **ROLES)["ipw"].value for form in forms] == approx([by_hand] * 5)
    mixed = ["bernoulli(0.5)", "[1, 0][categorical([0.5, 0.5])]", "bernoulli(0.3) ^ bernoulli(0.5)", {0: 0.5, "1": 0.5}]
    uniform = evaluate(rows, "uniform", **ROLES)["ipw"].value
    assert [evaluate(rows, form, **ROLES)["ipw"].value for form in mixed] == approx([uniform] * 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "__import__('os').getcwd()"}, "In the policy"),
        ({"policy": "reward > 0"}, "'reward' is known before acting"),
        ({"policy": "unifrom"}, "nothing called 'unifrom'"),
        ({"policy": "normal(0, 1)"}, "cannot be listed"),
        ({"policy": {"a": 0.7, "b": 0.7}}, "sum to 1"),
        ({"estimators": ["iwp"]}, "Did you mean 'ipw'"),
        ({"reward_range": (0, 0.5)}, "row 1 .* outside the range"),
        ({"discount": 2}, "discount"),
        ({"sensitivity": [0.5]}, "odds_ratios"),
        ({"bins": 2}, "not of bins"),
        ({"propensty": "prob"}, "Did you mean 'propensity'"),
    ],
)
def test_a_wrong_request_is_refused(options, message):
    with pytest.raises(WouldaError, match=message):
        evaluate(ROWS, **{"policy": "uniform"} | options, **ROLES)


def test_prices_are_binned_and_a_price_outside_the_log_is_unsupported():
    price = np.random.default_rng(0).uniform(0, 10, 2000)
    log = Log({"price": price, "sold": (price < 5).astype(int)}, action="price", reward="sold")
    with pytest.raises(WouldaError, match="bins"):
        evaluate(log, "always:2")
    for policy, value in {"always:2": 1, "always:[5, 10]": 0, "always:12": None}.items():
        assert evaluate(log, policy, bins=[0, 5, 10])["snipw"].value == approx(value)
    assert evaluate(log, "uniform", bins=4)["ipw"].value == approx(log.rewards.mean(), abs=0.002)


def test_a_stray_word_does_not_turn_a_column_of_numbers_into_labels():
    rows = shop(0, continuous=True).with_columns(pl.col("x").round(4).cast(str))
    rows[7, "x"] = "lost"
    with pytest.raises(WouldaError, match=r"row 8 .* 'x' holds 'lost'"):
        evaluate(rows, "uniform", context="x", **ROLES)


def test_a_pooled_log_is_evaluated_on_its_experiment():
    tried = Log(shop(0), **ROLES)
    pooled = Log.pool(Log(shop(1), action="arm", reward="reward"), tried)
    assert evaluate(pooled, "always:1")["ipw"] == evaluate(tried, "always:1")["ipw"]


def test_the_command_reads_a_spreadsheet_and_says_what_the_bounds_assume(cli, tmp_path):
    rows = shop(0).with_columns(pl.col("reward").clip(-1, 2), pl.col("arm").replace_strict({0: "None", 1: "NA"}))
    rows.write_csv(tmp_path / "clean.csv")
    text = rows.rename(str.upper).write_csv(separator=";", decimal_comma=True, line_terminator="\r\n")
    (tmp_path / "saved.csv").write_bytes(f"\ufeffMarch;;;\r\n;;;\r\n{text};;;\r\n".encode())
    asked = *FLAGS[:4], "--context", "x", "--policy", "always:NA", "--reward-range", -1, 2
    clean, saved = (cli("evaluate", tmp_path / name, *asked) for name in ("clean.csv", "saved.csv"))
    assert clean.out == saved.out
    assert "better than the logged one" in clean.out
    assert "rewards lie in [-1, 2], as given" in clean.out
    assert cli("evaluate", tmp_path / "clean.csv", *asked, "--plot", tmp_path / "a.svg").status == 0
    assert "<svg" in (tmp_path / "a.svg").read_text(encoding="utf-8")
    assert cli("evaluate", tmp_path / "none.csv", *asked).status == 2


def test_the_command_flags_an_arm_that_the_file_never_shows(cli, tmp_path):
    pl.DataFrame(ROWS).write_csv(tmp_path / "log.csv")
    for arm, value in {"a": 0.65, "c": None}.items():
        rows = json.loads(cli("evaluate", tmp_path / "log.csv", *FLAGS, "--policy", f"always:{arm}", "--json").out)
        assert {row["estimator"]: row["value"] for row in rows}["ipw"] == approx(value)


def front_door(seed, rows=20_000):
    rng = np.random.default_rng(seed)
    u, coins = rng.random(rows) < 0.5, rng.random((3, rows))
    x = coins[0] < 0.2 + 0.6 * u
    k = coins[1] < 0.1 + 0.8 * x
    return Log({"U": u, "X": x, "K": k, "Y": 10 * (coins[2] < 0.1 + 0.5 * k + 0.3 * u)}, action="X", reward="Y")


def test_a_graph_chooses_the_back_door_or_the_front_door_or_refuses():
    log = front_door(0)
    for graph, method in {"X <- U -> Y; X -> K -> Y": "doubly-robust", "X -> K -> Y; X <-> Y": "identified"}.items():
        found = evaluate(log, "always:1", graph=graph)
        assert (found.best.estimator, found["naive"].value) == (method, approx(7.9, abs=0.1))
        assert found.best.low < 7 < found.best.high < 7.3
    with pytest.raises(WouldaError, match="bounds"):
        evaluate(log, "always:1", graph="X -> Y; X <-> Y")
    with pytest.raises(WouldaError, match="action affects 'K'"):
        evaluate(log, "always:1", graph="X -> K -> Y", context="K")


def test_a_variable_of_the_graph_with_no_column_does_not_become_hidden():
    with pytest.raises(WouldaError, match="'Z', 'W' of the graph have no column"):
        graph = "Z -> X -> Y; Z -> W -> Y; Z -> Y"
        evaluate({"z": [0, 1], "X": [0, 1], "Y": [0, 1]}, "uniform", action="X", reward="Y", graph=graph)


def test_a_seeded_bootstrap_ignores_the_global_generator():
    log, found = front_door(0, 500), []
    for seed in (7, 7, 8):
        np.random.random(seed)  # noqa: NPY002
        found.append(evaluate(log, "always:1", graph="X -> K -> Y; X <-> Y", seed=seed)["identified"])
    assert found[0] == found[1] != found[2]


def test_a_row_far_out_whose_action_the_logit_rules_out_leaves_the_estimates_finite():
    rows = shop(0, 100_000, continuous=True)
    rows[0, "x"], rows[0, "arm"] = 2000.0, 0
    found = evaluate(rows, "uniform", action="arm", reward="reward", context="x")
    assert np.isfinite([found[name].value for name in POINTS]).all()


@pytest.mark.parametrize("context", [(), "U"])
def test_a_formula_gives_the_same_on_many_resamples_at_once_as_on_each(monkeypatch, context):
    graph = "X -> K -> Y; X <-> Y" + "; X <- U -> Y" * bool(context)
    together = evaluate(front_door(0, 500), "uniform", graph=graph, context=context)["identified"]
    monkeypatch.setattr(identified, "_CELLS_AT_ONCE", 1)
    apart = evaluate(front_door(0, 500), "uniform", graph=graph, context=context)["identified"]
    assert (together.value, together.stderr) == approx((apart.value, apart.stderr))
