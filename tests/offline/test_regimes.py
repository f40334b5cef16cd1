"""`evaluate` on logs of several decisions, against the true model's values."""

import json
import pickle

import numpy as np
import polars as pl
import pytest
from regime_models import FULL, chain, curved, finite, labelled, null_paradox
from sklearn.linear_model import LinearRegression, LogisticRegression

import woulda
from woulda import SCM, Log, Problem, WouldaError, collect, evaluate

MATCH = "X1 = S1; X2 = S2"
ESTIMATORS = ("ipw", "snipw", "g-formula", "doubly-robust")
RELAPSE = Problem.load("relapse-regime")


def covers(row, truth):
    return row.low <= truth <= row.high


def parts(problem, policy, rows, count):
    log = collect(problem, policy, rows * count, seed=0)
    return [log.replace(log.table[start : start + rows]) for start in range(0, len(log), rows)]


@pytest.mark.parametrize(
    ("problem", "logger", "policy", "against", "repeats"),
    [
        (finite(), "natural", MATCH, "always:0", 40),
        (finite(), "X1 = bernoulli(0.3); X2 = bernoulli(0.2 + 0.5 * S2)", "X1 = bernoulli(0.8); X2 = S2", MATCH, 40),
        (null_paradox(), "natural", "always:1", "always:0", 40),
        (chain(3), "natural", "X0 = S0; X1 = S1; X2 = S2", "always:1", 40),
        (
            labelled(),
            "natural",
            {"first": "'surgery' if stage == 'late' else 'drug'", "second": "'stay'"},
            {"first": "'wait'", "second": "natural"},
            40,
        ),
        (curved(), "natural", "X1 = abs(S1) < 1; X2 = S2 > 0.3", "always:0", 8),
    ],
)
def test_intervals_cover_and_are_no_wider_than_the_errors_need(problem, logger, policy, against, repeats):
    value = problem.value(policy)
    difference = value - problem.value(against)
    found = [evaluate(log, policy, against=against) for log in parts(problem, logger, 2000, repeats)]
    for name in ESTIMATORS:
        rows = [each[name] for each in found]
        assert np.mean([covers(row, value) for row in rows]) >= 0.83
        assert np.mean([row.difference_low <= difference <= row.difference_high for row in rows]) >= 0.83
    assert {each.best.estimator for each in found} == {"doubly-robust"}
    errors = [(each.best.value - value) / each.best.stderr for each in found]
    assert 0.6 < np.sqrt(np.mean(np.square(errors))) < 1.4


def test_the_g_formula_is_the_plain_sum_over_histories():
    log = collect(finite(), "natural", 3000, seed=1)
    total = 0.0
    for first, second in np.ndindex(2, 2):
        started = log.table.filter(S1=first, X1=first)
        reached = started.filter(S2=second)
        chance = (log.table["S1"] == first).mean() * len(reached) / len(started)
        total += chance * reached.filter(X2=second)["Y"].mean()
    found = evaluate(log, MATCH)
    assert [found[name].value for name in ESTIMATORS] == pytest.approx([total] * 4)


def test_no_effect_is_found_where_adjusting_for_one_decision_at_a_time_finds_one():
    log = collect(null_paradox(), "natural", 20_000, seed=0)
    regime = evaluate(log, "X1 = 1; X2 = 0", against="always:0").best
    naive = evaluate(log.table, "always:1", against="always:0", action="X1", reward="Y", context=["S", "X2"]).best
    assert regime.difference_low < 0 < regime.difference_high and naive.difference_high < -0.2


def test_a_limited_view_limits_the_rule_and_not_the_adjustment():
    log = collect(chain(3), "natural", 2000, seed=0)
    assert "X2 for 'S0', 'X0', 'S1', 'X1', 'S2'" in " ".join(evaluate(log, "always:1").notes)
    with pytest.raises(WouldaError, match=r"For the decision X2.*'S1'"):
        evaluate(log, "X0 = 0; X1 = 0; X2 = S1")


def test_the_confounded_relapse_log_misleads_unless_its_graph_is_given():
    log = collect(RELAPSE, "natural", 100_000, seed=0)
    plan = "X1 = S1; X2 = 1 - S2"
    assert covers(evaluate(log, plan).best, 0.538101) and RELAPSE.value(plan) == pytest.approx(0.49)
    found = evaluate(log, plan, graph=RELAPSE)
    assert found.best.value is None and found["g-formula"].value is None
    assert "fails at X2: the path X2 <-> Y is open" in found.headline and "at X1" not in found.headline
    assert found["manski"].bound_low < 0.49 < found["manski"].bound_high
    tighter = found["partly-adjusted"]
    known = 0.538101 * 0.79  # of the rows in which the physician's second choice is the plan's
    assert (tighter.bound_low, tighter.bound_high) == pytest.approx((known, known + 0.21), abs=0.01)
    assert tighter.low < known and known + 0.21 < tighter.high and "adjusted by the graph" in found.headline
    compared = evaluate(log, plan, against="X1 = 0; X2 = natural", graph=RELAPSE)["partly-adjusted"]
    difference = 0.49 - RELAPSE.value("X1 = 0; X2 = natural")
    assert compared.difference_bound_low < difference < compared.difference_bound_high
    first_only = {"X1": "S1", "X2": "natural"}
    assert covers(evaluate(log, first_only, graph=RELAPSE).best, RELAPSE.value(first_only))


@pytest.mark.parametrize("logger", ["uniform", {"X1": "natural", "X2": "uniform"}])
def test_a_randomised_decision_passes_the_test(logger):
    log = collect(RELAPSE, logger, 20_000, seed=0)
    assert covers(evaluate(log, MATCH, graph=RELAPSE).best, 0.69)


def test_only_the_experiment_of_a_pooled_log_is_used():
    tried = collect(RELAPSE, "uniform", 3000, seed=0)
    pooled = Log.pool(collect(RELAPSE, "natural", 3000, seed=1), tried)
    assert evaluate(pooled, MATCH).best == evaluate(tried, MATCH).best
    with pytest.raises(WouldaError, match="imposed in some rows"):
        evaluate(Log.pool(collect(RELAPSE, "X1 = uniform; X2 = natural", 300, seed=1), tried), MATCH)


@pytest.mark.parametrize("graph", [None, RELAPSE])
def test_rules_may_read_a_logged_intent(graph):
    log = collect(RELAPSE, "uniform", 20_000, seed=0, intent=True)
    for policy in ("X1 = S1; X2 = 1 - intent", "X1 = natural; X2 = S2", "natural"):
        best = evaluate(log, policy, graph=graph).best
        assert abs(best.value - RELAPSE.value(policy)) < 3 * best.stderr


def test_a_graph_adjusts_for_a_column_that_no_decision_lists():
    problem = finite()
    table = collect(problem, "natural", 20_000, seed=0).table
    roles = {"decisions": {"X1": [], "X2": ["S2"]}, "reward": "Y"}
    truth = problem.value("X1 = 1; X2 = S2")
    unaware = evaluate(table, "X1 = 1; X2 = S2", **roles)
    assert not covers(unaware.best, truth) and "No list has 'S1'" in " ".join(unaware.notes)
    assert covers(evaluate(table, "X1 = 1; X2 = S2", graph=problem, **roles).best, truth)
    assert "X1 <-> " in evaluate(table.drop("S1"), "X1 = 1; X2 = S2", graph=problem, **roles).headline


@pytest.mark.parametrize("has_propensities", [True, False])
@pytest.mark.parametrize("is_continuous", [True, False])
def test_an_action_that_a_mask_rules_out_is_never_extrapolated(has_propensities, is_continuous):
    def logged(share):
        state = "uniform(0, 1)" if is_continuous else f"bernoulli({1 - share})"
        equations = {"X1": "bernoulli(0.5)", "S": state, "X2": "0", "Y": f"bernoulli(0.2 + 0.7 * X2 * (S > {share}))"}
        decisions = {"X1": [], "X2": ["S"]}
        scm = SCM(equations=equations, values={"X2": [0, 1]})
        problem = Problem(scm, decisions=decisions, reward="Y", allowed={"X2": f"X2 == 0 or S > {share}"})
        log = collect(problem, "uniform", 6000, seed=0).replace(allowed=None)  # It is not told of the mask.
        return log if has_propensities else log.replace(propensity=None)

    wide = logged(0.3)
    found = evaluate(wide, "always:1")
    assert found.best.value is None and "never logged after that history, most often at X2" in found.headline
    assert found["manski"].bound_low < 0.69 < found["manski"].bound_high
    assert covers(evaluate(wide, "X1 = 1; X2 = S > 0.3").best, 0.69)
    narrow = evaluate(logged(0.03), "always:1").best
    assert "unsupported" in narrow.note and narrow.low < 0.2 + 0.7 * 0.97 and narrow.high > 0.9


def test_positivity_is_needed_only_after_the_histories_that_the_regime_reaches():
    problem = finite()
    log = collect(problem, "X1 = bernoulli(0.1); X2 = 0 if X1 else bernoulli(0.5)", 20_000, seed=0)
    for each in (log, log.replace(propensity=None)):
        assert covers(evaluate(each, "X1 = 0; X2 = 1").best, problem.value("X1 = 0; X2 = 1"))
        assert "in up to 100%" in evaluate(each, "always:1").headline
        assert "At X2: Unsupported: the log never takes the action" in evaluate(each, "X1 = 0; X2 = 7").headline
        assert "set against" in evaluate(each, "always:0", against="always:1").headline


def test_wrong_propensities_give_no_verdict():
    log = collect(finite(), "uniform", 5000, seed=0)
    found = evaluate(log.replace(log.table.with_columns(propensity_X2=0.25)), MATCH)
    assert found.best.value is None and "At X2: Unreliable: the weights average" in found.headline


def test_one_right_kind_of_model_is_enough():
    problem = curved()
    policy = "X1 = abs(S1) < 1; X2 = S2 > 0.3"
    log = collect(problem, "X1 = bernoulli(sigmoid(S1)); X2 = bernoulli(sigmoid(0.5 * S2))", 10_000, seed=0)
    models = {"outcome_model": LinearRegression(), "propensity_model": LogisticRegression()}
    found = evaluate(log.replace(propensity=None), policy, **models)
    assert covers(found.best, problem.value(policy))
    assert abs(found["g-formula"].value - problem.value(policy)) > 3 * found.best.stderr


def test_among_picks_rows_by_what_is_known_at_the_start():
    log = collect(finite(), "natural", 10_000, seed=0)
    assert covers(evaluate(log, MATCH, among="S1 == 1").best, 0.05 + 0.3 * 0.8 + 0.2 + 0.4)
    for later in ("S2 == 1", "X1 == 1", "X2 == 1"):
        with pytest.raises(WouldaError, match="not known before the first decision"):
            evaluate(log, MATCH, among=later)


def test_every_form_of_regime_gives_the_same_value():
    log = collect(RELAPSE, "uniform", 2000, seed=0)
    forms = [
        {"X1": lambda S1: S1, "X2": "S2"},
        RELAPSE.optimum.policy,
        lambda obs, intent, t: obs % 2,
        {"X1": [0, 1], "X2": lambda obs, intent, t: obs % 2},
    ]
    assert {evaluate(log, form).best.value for form in forms} == {evaluate(log, MATCH).best.value}
    with pytest.raises(WouldaError, match="Pass that problem as the model"):
        evaluate(log.table, forms[2], **log.roles)
    found = evaluate(log.table, forms[2], model=RELAPSE, **log.roles)
    assert found.best == evaluate(log, MATCH).best and covers(found["cf-pe"], 0.69)


def test_missing_rewards_groups_caps_and_bins():
    problem = finite()
    log = collect(problem, "natural", 10_000, seed=0)
    rng = np.random.default_rng(0)
    is_lost = pl.Series(rng.random(len(log))) < 0.6 * log.table["S2"]
    lossy = log.replace(log.table.with_columns(Y=pl.when(~is_lost).then("Y")))
    assert covers(evaluate(lossy, MATCH, missing_rewards="weight").best, problem.value(MATCH))
    assert not covers(evaluate(lossy, MATCH, missing_rewards="drop").best, problem.value(MATCH))

    plain = evaluate(log, MATCH).best
    copies = log.replace(pl.concat([log.table.with_row_index("patient")] * 4))
    assert evaluate(copies, MATCH, group="patient").best.stderr == pytest.approx(plain.stderr, rel=0.02)
    assert "were capped at 3" in evaluate(log, MATCH, cap=3).best.note

    doses = log.replace(log.table.with_columns(pl.col("X2") + rng.uniform(0, 0.9, len(log))))
    assert evaluate(doses, "X1 = S1; X2 = S2 + 0.5", bins=[0, 1, 2]).best.value == pytest.approx(plain.value)


def test_the_diagnostics_name_each_decision_and_outlive_a_pickle():
    found = evaluate(collect(finite(), "natural", 2000, seed=0), MATCH, against="always:0")
    stored = pickle.loads(pickle.dumps(found))
    assert stored.balance().equals(found.balance()) and {"X1: S1", "X2: S2"} <= set(found.balance()["term"])
    assert [axes.get_xlabel() for axes in stored.plot_propensities().axes] == [
        "propensity of X1 = 1",
        "propensity of X2 = 1",
    ]


@pytest.mark.parametrize(
    ("ask", "said"),
    [
        (lambda log: evaluate(log, "X1 = S1"), "no rule for the decision X2"),
        (lambda log: evaluate(log, "S2"), "For the decision X1.*Give each its own rule"),
        (lambda log: evaluate(log, MATCH, against="X1 = Y; X2 = 0"), "In against: For the decision X1"),
        (lambda log: evaluate(log, MATCH, sensitivity=True), "sensitivity does not apply"),
        (lambda log: evaluate(log, MATCH, estimators=["fitted-q"]), "no estimator 'fitted-q'"),
        (lambda log: evaluate(log, MATCH, bins=3), "Leave out the bins"),
        (lambda log: evaluate(log, MATCH, outcome_model=LogisticRegression()), "Pass a regressor"),
        (lambda log: evaluate(log, MATCH, graph="S1 -> X1 -> X2 -> S2 -> Y"), "X2 affects 'S2'"),
        (lambda log: evaluate(log, MATCH, graph="X1 -> X2 -> Y"), "leaves out 'S1', 'S2'"),
        (lambda log: evaluate(log, MATCH).by_subgroup("S1"), "one-step decisions"),
        (woulda.learn_policy, "takes one decision"),
        (lambda log: woulda.causation_bounds(log, 1), "one action"),
    ],
)
def test_what_does_not_apply_is_refused(ask, said):
    with pytest.raises(WouldaError, match=said):
        ask(Log(collect(finite(), "natural", 500, seed=0).table, decisions=FULL, reward="Y"))


def test_the_commands_take_the_options_that_collect_prints(cli, tmp_path):
    path = tmp_path / "log.csv"
    written = cli("collect", "relapse-regime", "--policy", "X1 = uniform; X2 = uniform", "-n", 2000, "-o", path)
    flags = written.err.partition("Its columns: ")[2].split()
    assert flags[:4] == ["--decision", "X1=S1", "--decision", "X2=S1,X1,S2"] and "X2=propensity_X2" in flags
    rows = json.loads(cli("evaluate", path, *flags, "--policy", MATCH, "--json").out)
    assert rows == evaluate(collect(RELAPSE, "uniform", 2000, seed=0), MATCH).table().to_dicts()
    assert cli("fit", path, *flags, "-o", tmp_path / "fitted.toml").status == 0
    assert Problem.load(tmp_path / "fitted.toml").roles.decisions == RELAPSE.roles.decisions
    assert "DECISION=COL" in cli("evaluate", path, *flags, "--propensity", "p", "--policy", MATCH).err
    assert "--decision" in cli("evaluate", path, "--reward", "Y", "--policy", MATCH).err


def test_discovery_leaves_out_each_decisions_propensities():
    log = collect(finite(), "X1 = bernoulli(0.3 + 0.4 * S1); X2 = uniform", 500, seed=0)
    assert set(woulda.discover(log).nodes) == set(woulda.discover(log.table).nodes) == {"S1", "X1", "S2", "X2", "Y"}


def test_a_policy_that_reads_the_intent_needs_it_logged_or_a_model_of_a_natural_log():
    equations = {"U": "bernoulli(0.5)", "A": "U", "B": "U", "Y": "bernoulli(0.1 + 0.4 * (A != U) + 0.4 * (B != U))"}
    problem = Problem(SCM(equations=equations, hidden=["U"]), decisions={"A": [], "B": []}, reward="Y")
    for each in (problem, problem.with_parameters(action="B")):
        best, value = each.optimum.policy_with_intent, each.optimum.counterfactual
        seen, tried = (collect(each, policy, 2000, seed=0) for policy in ("natural", "uniform"))
        agent = woulda.train(each, {"name": "q-learning", "intent": True}, steps=10)
        for policy in (best, agent.recommend):
            for log, model in [(seen, None), (tried, None), (tried, each)]:
                with pytest.raises(WouldaError, match="reads the intent, which this log does not show"):
                    evaluate(log, policy, model=model)
        assert covers(evaluate(seen, best, model=each)["cf-pe"], value)
        assert covers(evaluate(collect(each, "uniform", 2000, seed=0, intent=True), best).best, value)


def test_a_saved_trial_is_read_as_it_was_collected(tmp_path):
    log = collect(RELAPSE, "uniform", 1000, seed=0, intent=True)
    log.save(tmp_path / "trial.csv")
    roles = {"decisions": log.decisions, "reward": "Y"}
    read = Log(tmp_path / "trial.csv", **roles)
    assert read.is_trial and all(read.roles[role] == log.roles[role] for role in ("propensity", "intent"))
    assert evaluate(read, MATCH, graph=RELAPSE).best.value == pytest.approx(
        evaluate(log, MATCH, graph=RELAPSE).best.value
    )
    assert read.replace(propensity=None).replace(read.table.head(9)).roles["propensity"] is None
    assert Log(log.table.drop("imposed"), **roles).natural.all()  # Those may be someone's estimates.


def test_a_whole_number_picks_the_same_label_as_in_the_problem():
    problem = labelled()
    log = collect(problem, "uniform", 3000, seed=0)
    assert covers(evaluate(log, "first = 1; second = 1").best, problem.value("first = 1; second = 1"))
