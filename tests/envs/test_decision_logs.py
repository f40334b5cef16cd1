"""Logs of several decisions and of masked actions: collected, granted to agents, and replayed."""

import itertools
import math
import pickle

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from woulda import SCM, Log, Problem, WouldaError, collect, replay
from woulda.envs.offline_data import LogSizes, grant_logs
from woulda.envs.replay.history import History
from woulda.envs.rollout import rollout
from woulda.envs.scenarios import abduct, again
from woulda.envs.simulator import Options

DECISIONS = {"X1": ["S1"], "X2": ["S1", "X1", "S2"]}
COINS = {"U": 0.4, "A": 0.3, "B": 0.6, "C": 0.25, "D": 0.5}
PARENTS = {"S1": ["A"], "X1": ["S1", "U", "B"], "S2": ["X1", "U", "C"], "X2": ["S2", "U", "D"], "Y": ["X1", "X2", "U"]}
SIZES = {**dict.fromkeys(COINS, 2), "S1": 2, "X1": 3, "S2": 2, "X2": 2, "Y": 4}
RULES = {
    "natural": lambda seen, intent: intent,
    "1": lambda seen, intent: 1,
    "S1": lambda seen, intent: seen["S1"],
    "intent == 0": lambda seen, intent: int(intent == 0),
}


class Tabled:
    """A random regime whose equations are tables over five coins, so that every world can be listed."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.tables = {name: rng.integers(SIZES[name], size=[SIZES[p] for p in PARENTS[name]]) for name in PARENTS}
        scm = SCM(
            noise={name: f"bernoulli({p})" for name, p in COINS.items()},
            equations={name: f"{self.tables[name].tolist()}[{']['.join(PARENTS[name])}]" for name in PARENTS},
            values={name: list(range(SIZES[name])) for name in PARENTS},
        )
        self.problem = Problem(scm, decisions=DECISIONS, reward="Y")

    def world(self, coins, policy):
        values = dict(zip(COINS, coins, strict=True))
        for name, parents in PARENTS.items():
            values[name] = self.tables[name][tuple(values[parent] for parent in parents)]
            if name in policy:
                values[name] = RULES[policy[name]](values, values[name])
        return values

    def counterfactuals(self, row, behaviour, target):
        """The law of the reward under `target`, given a row that `behaviour` logged."""
        law = np.zeros(SIZES["Y"])
        for coins in itertools.product((0, 1), repeat=len(COINS)):
            fact = self.world(coins, behaviour)
            if all(fact[name] == row[name] for name in PARENTS):
                weight = math.prod(p if coin else 1 - p for coin, p in zip(coins, COINS.values(), strict=True))
                law[self.world(coins, target)["Y"]] += weight
        return law / law.sum()


regimes = st.fixed_dictionaries({name: st.sampled_from(list(RULES)) for name in DECISIONS})


@pytest.fixture(scope="module")
def relapse():
    scm = SCM(
        noise={"U": "bernoulli(0.5)"},
        equations={
            "S1": "bernoulli(0.5)",
            "X1": "bernoulli(0.15 + 0.7 * U)",
            "S2": "bernoulli(0.1 + 0.3 * X1 + 0.5 * U)",
            "X2": "categorical([[0.7, 0.2, 0.1], [0.1, 0.2, 0.7]][U])",
            "Y": "bernoulli(0.05 + 0.1 * S1 + 0.1 * X1 + 0.15 * (X2 == S2) + 0.55 * U)",
        },
    )
    return Problem(scm, decisions=DECISIONS, reward="Y")


@pytest.fixture(scope="module")
def dosing():
    """A finite decision and then an amount, in a linear model with a confounder."""
    scm = SCM(
        noise={"U": "normal(0, 1)"},
        equations={
            "S1": "normal(0, 1)",
            "X1": "U + normal(0, 1) > 0",
            "S2": "S1 + X1 + U + normal(0, 1)",
            "X2": "U + normal(0, 1)",
            "Y": "S2 + 2 * X2 + 3 * U + normal(0, 1)",
        },
    )
    return Problem(scm, decisions=DECISIONS, reward="Y", bounds={"X2": (-9, 9)})


@pytest.fixture(scope="module")
def shop():
    scm = SCM(equations={"cash": "categorical([0.2, 0.3, 0.5])", "X": "min(cash, 1)", "Y": "X + bernoulli(0.5)"},
              values={"X": [0, 1, 2]})  # fmt: skip
    return Problem(scm, action="X", observe=["cash"], reward="Y", allowed="X <= cash")


@pytest.fixture(scope="module")
def rationed(relapse):
    scm = SCM(
        noise=relapse.scm.noise,
        equations={**relapse.scm.equations, "X2": "U + (U and not X1 and bernoulli(0.5))"},
        values={"X2": [0, 1, 2]},
    )
    return Problem(scm, decisions=DECISIONS, reward="Y", allowed={"X2": "X1 + X2 <= 2"})


def test_a_collected_log_is_wide_and_says_of_each_decision_how_it_was_made(relapse, tmp_path):
    log = collect(relapse, {"X1": "natural", "X2": "2 if intent == 0 and bernoulli(0.25) else 1"}, 300, seed=0)
    assert log.table.columns[:5] == ["S1", "X1", "S2", "X2", "Y"] and "U" not in log.table
    first, second = log.stages
    assert first.natural.all() and first.propensity is None and first.intent is None and not second.natural.any()
    expected = pl.when(pl.col("X2") == 2).then(0.25).when(pl.col("intent_X2") == 0).then(0.75).otherwise(1.0)
    assert log.table.select((pl.col("propensity_X2") == expected).all()).item()
    log.save(tmp_path / "log.csv")
    for again_ in (Log(tmp_path / "log.csv", **log.roles), pickle.loads(pickle.dumps(log))):
        assert again_.roles == log.roles and again_.table.equals(log.table)
    assert (
        replay(relapse, tmp_path / "log.csv", "uniform", seed=0).returns
        == replay(relapse, log, "uniform", seed=0).returns
    ).all()


def test_headers_may_be_typed_as_words(relapse):
    log = collect(relapse, "X1 = uniform; X2 = natural", 20, seed=0)
    table = log.table.rename(lambda name: name.replace("_", " ").title())
    for read in (table, table.drop("Imposed X1"), Log(table, decisions=DECISIONS, reward="Y")):
        assert replay(relapse, read).reading == "some actions natural, some imposed"


def test_actions_that_stand_for_one_value_share_its_propensity(relapse):
    log = collect(relapse, np.full((relapse.observations.count, 3), 1 / 3), 50, seed=0)
    assert log.table["propensity_X1"].to_numpy() == pytest.approx((1 + log.table["X1"].to_numpy()) / 3)


def test_pooling_keeps_each_decisions_kind_and_propensity(relapse):
    logs = [collect(relapse, policy, 5, seed=0) for policy in ("natural", "X1 = uniform; X2 = natural", "uniform")]
    pooled = Log.pool(*logs)
    assert [stage.natural.sum() for stage in pooled.stages] == [5, 10]
    assert [pooled.table[stage.propensity].null_count() for stage in pooled.stages] == [5, 10]
    assert len(pooled.experiment()) == 5 and pooled.experiment().is_trial
    silent = Log(logs[1].table.drop("imposed_X1", "imposed_X2"), **(logs[1].roles | {"imposed": None}))
    assert [stage.natural.all() for stage in silent.of_kind("natural").stages] == [False, True]


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"decisions": {"X1": ["X2"], "X2": []}}, "X1 cannot see X2, which comes after it"),
        ({"decisions": {"X1": [], "X2": ["Y"]}}, "X2 cannot see Y"),
        ({"decisions": ["X1", "X2"]}, "as a dict"),
        ({"decisions": {"X1": [], "X3": []}}, "'X3'"),
        ({"propensity": "p"}, "Each decision has its own propensity"),
        ({"propensity": {"X3": "p"}}, "no decision"),
        ({"propensity": {"X2": "p"}}, "row 2 .* above 0"),
        ({"action": "X1"}, "Leave out the action"),
        ({"episode": "p"}, "Leave out the episode"),
    ],
)
def test_roles_that_do_not_fit_are_refused(roles, message):
    rows = {"X1": [0, 1], "X2": [1, 1], "Y": [0, 1], "p": [0.5, 0]}
    with pytest.raises(WouldaError, match=message):
        Log(rows, **{"decisions": {"X1": [], "X2": ["X1"]}, "reward": "Y", **roles})


def test_a_log_and_a_problem_must_have_the_same_decisions(relapse):
    log = collect(relapse, "uniform", 5, seed=0)
    assert Log(log.table, decisions={"X1": ["S1"]}, reward="Y").roles["context"] == ("S1",)
    with pytest.raises(WouldaError, match="has the decisions 'X1', 'X2', but the log has 'X2'"):
        replay(relapse, log.stages[1])
    with pytest.raises(WouldaError, match="has one action"):
        replay(relapse.with_parameters(action="X1"), log)
    with pytest.raises(WouldaError, match="propensity_X1"):
        replay(relapse, log.table[:, :5].with_columns(propensity=0.5))
    with pytest.raises(WouldaError, match="Parquet"):
        log.to_minari("woulda/regime-v0")


@settings(max_examples=20)
@given(st.integers(0, 10**6), regimes, regimes)
def test_counterfactuals_are_those_of_listing_every_world(seed, behaviour, target):
    model = Tabled(seed)
    behaviour = {name: "S1" if rule == "intent == 0" else rule for name, rule in behaviour.items()}
    log = collect(model.problem, behaviour, 6, seed=seed)
    found = replay(model.problem, log, target, draws=2000, seed=seed)
    for row, returns in zip(log.table.iter_rows(named=True), found.returns, strict=True):
        law = model.counterfactuals(row, behaviour, target)
        shares = np.bincount(returns.astype(int), minlength=len(law)) / len(returns)
        assert (np.abs(shares - law) <= 4.5 * np.sqrt(law * (1 - law) / len(returns)) + 1e-9).all()


@settings(max_examples=15)
@given(st.integers(0, 10**6), regimes, st.booleans())
def test_replaying_what_was_done_gives_what_happened(seed, behaviour, intent):
    problem = Tabled(seed).problem
    log = collect(problem, behaviour, 40, seed=seed, intent=intent)
    for policy in ("logged", behaviour):
        assert (replay(problem, log, policy, draws=2, seed=seed).returns == log.rewards[:, None]).all()


def test_one_episode_agrees_with_a_query_of_the_model(relapse):
    row = {"S1": [1], "X1": [1], "S2": [0], "X2": [2], "Y": [0]}
    world = "[X1=1, X2=2]"
    evidence = {"natural": "S1=1, X1=1, S2=0, X2=2, Y=0", "imposed": f"S1=1, S2{world}=0, Y{world}=0"}
    for kind, seen in evidence.items():
        found = replay(relapse, row, kind=kind, at={"x1": 0, 1: 0}, draws=40_000, seed=0)
        assert abs(found.value - float(relapse.scm.query(f"E[Y[X1=0, X2=0] | {seen}]"))) < 4 * found.stderr


def test_intervals_cover_the_value_of_a_regime(relapse):
    policy = {"X1": "1 - intent", "X2": "S2"}
    truth = relapse.value(policy)
    table = replay(relapse, collect(relapse, "natural", 100_000, seed=0), policy, seed=0).returns.reshape(500, -1)
    errors = table.std(axis=1, ddof=1) / math.sqrt(table.shape[1])
    assert 0.92 < np.mean(np.abs(table.mean(axis=1) - truth) < 1.96 * errors) < 0.98


def test_fewer_observations_leave_the_later_decisions_out(relapse):
    row = {"S1": [1], "X1": [1], "S2": [1], "X2": [2], "Y": [1]}
    for count, seen in enumerate(["", " | S1=1", " | S1=1, X1=1, S2=1", " | S1=1, X1=1, S2=1, X2=2, Y=1"]):
        found = replay(relapse, row, "0", observations=count, draws=20_000, seed=0)
        assert abs(found.value - float(relapse.scm.query(f"E[Y[X1=0, X2=0]{seen}]"))) < 4 * found.stderr
    dry = {"test": [0], "result": ["none"], "drill": [1], "profit": [-70]}
    assert replay("oil-wildcatter", dry, observations=1, draws=2000, seed=0).value == pytest.approx(20, abs=10)


@pytest.mark.parametrize("behaviour", ["natural", "uniform", "X1 = uniform; X2 = natural"])
def test_continuous_decisions_are_replayed_by_inversion(dosing, behaviour):
    log = collect(dosing, behaviour, 400, seed=0)
    assert replay(dosing, log, seed=0).returns[:, 0] == pytest.approx(log.rewards)
    table = log.table
    moved = table["Y"] + (1 - table["X1"]) + 2 * (0.5 - table["X2"])
    assert replay(dosing, log, at={"X1": 1, "X2": 0.5}, seed=0).returns[:, 0] == pytest.approx(moved.to_numpy())
    found = replay(dosing, log, {"X1": "1", "X2": "uniform"}, at={"X2": 0.5}, seed=0)
    assert found.returns[:, 0] == pytest.approx(moved.to_numpy())
    found = replay(dosing, log, {"X1": "0", "X2": "clip(intent, -9, 9)"}, seed=0)
    assert abs(found.value) < 4 * found.stderr


@pytest.mark.parametrize("name", ["relapse", "dosing"])
def test_a_log_that_does_not_say_its_kind_is_tested_decision_by_decision(request, name):
    problem = request.getfixturevalue(name)

    def bare(policy):
        return collect(problem, policy, 3000 if name == "relapse" else 300, seed=1).table[:, :5]

    assert replay(problem, bare("natural"), "0", seed=0).reading == "actions taken as natural"
    for policy in ("uniform", "X1 = natural; X2 = uniform"):
        with pytest.raises(WouldaError, match=r"were imposed.*imposed_X"):
            replay(problem, bare(policy), "0", seed=0)
    marked = bare("X1 = natural; X2 = uniform").with_columns(imposed_X2=True)
    assert replay(problem, marked, "0", seed=0).reading == "some actions natural, some imposed"


def test_an_episode_is_listed_and_drawn_beside_its_counterfactuals():
    rows = {"Test": [0, 0], "RESULT": ["none"] * 2, "drill": ["1", "1"], "Profit": [50, -70]}
    found = replay("oil-wildcatter", rows, "test = 1; drill = result != 'diffuse'", draws=30, seed=0)
    steps = found.steps(1)
    assert steps.columns == ["draw", "test", "result", "drill", "profit"] and steps.row(0) == (None, 0, "none", 1, -70)
    assert set(steps[1:].select("drill", "profit").rows()) == {(0, -10), (1, -80)}
    assert [axes.get_title("left") or axes.get_title() for axes in found.plot(1).axes][:4] == steps.columns[1:]
    with pytest.raises(WouldaError, match="episode 1 impossible: "):
        replay("oil-wildcatter", rows | {"RESULT": ["none", "open"]})
    with pytest.raises(WouldaError, match="'dril' is no decision"):
        replay("oil-wildcatter", rows, at={"dril": 0})
    with pytest.raises(WouldaError, match="one decision two actions"):
        replay("oil-wildcatter", rows, at={"drill": 0, 1: 1})


@pytest.mark.parametrize("name", ["relapse", "rationed", "dosing", "shop"])
def test_an_agents_own_episodes_give_scenarios_in_which_they_happen_again(request, name):
    problem = request.getfixturevalue(name)
    played = rollout(problem, "uniform", range(50), 0, Options(intent=True))
    scenario = abduct(problem, History.of(problem, played), range(50), seed=1)
    actions = played.steps.action.reshape(50, problem.horizon, *played.steps.action.shape[1:])
    found = again(problem, scenario, lambda obs, intent, t: actions[:, t[0]], range(50), 2, Options(intent=True))
    for field in ("obs", "intent", "reward"):
        assert getattr(found.steps, field) == pytest.approx(getattr(played.steps, field))


@pytest.mark.parametrize("name", ["relapse", "rationed", "shop"])
@pytest.mark.parametrize("policy", ["natural", "uniform"])
def test_expected_logs_are_what_the_simulator_gives_on_average(request, name, policy):
    problem = request.getfixturevalue(name)
    problem = problem.with_parameters(feedback=["Y"])
    count = 40_000
    sizes = LogSizes(**{"observational" if policy == "natural" else "experimental": count}, expected=True)
    (expected,) = grant_logs(problem, sizes, range(1), 0).parts
    played = rollout(problem, policy, range(count), 0)

    def totals(found):
        steps = found.steps
        parts = [*(each for each in steps._replace(feedback=None) if each is not None), found.natural]
        parts += [*steps.feedback.values(), *([] if policy == "natural" else [found.propensity.round(9)])]
        rows = pl.DataFrame(np.column_stack(parts).reshape(found.count, -1))
        rows = rows.with_columns(weight=found.weight[found.starts]).group_by(rows.columns).sum()
        return {row[:-1]: row[-1] for row in rows.rows()}

    law, counts = totals(expected), totals(played)
    assert counts.keys() <= law.keys() and sum(law.values()) == pytest.approx(count)
    assert all(abs(counts.get(row, 0) - mean) < 4.5 * math.sqrt(mean) for row, mean in law.items())


@pytest.mark.parametrize("name", ["relapse", "dosing"])
def test_each_run_is_granted_whole_episodes_whatever_its_batch(request, name):
    problem = request.getfixturevalue(name)
    sizes = LogSizes(observational=30, experimental=20)
    logs, alone = grant_logs(problem, sizes, range(3), 0), grant_logs(problem, sizes, range(2, 3), 0)
    for found, own, count in zip(logs.parts, alone.parts, (30, 20), strict=True):
        assert (found.lengths == 2).all() and (found.total(found.steps.t, 2) == count).all()
        assert np.array_equal(found.steps.action[found.run == 2], own.steps.action)


def test_a_uniform_log_draws_among_the_allowed_actions(shop, rationed):
    log = collect(shop, "uniform", 200, seed=0)
    assert log.table.columns == ["cash", "X", "Y", "propensity", "imposed"]
    assert set(log.table.select("cash", "X", "propensity").rows()) == {
        (cash, x, 1 / (cash + 1)) for cash in range(3) for x in range(cash + 1)
    }
    log = collect(rationed, "uniform", 200, seed=0)
    assert set(log.table.select("X1", "X2", "propensity_X2").rows()) == {
        (first, x, 1 / (3 - first)) for first in range(2) for x in range(3 - first)
    }


def test_ruled_out_actions_are_refused_in_logs_and_in_policies(shop, rationed):
    with pytest.raises(WouldaError, match=r"row 2 .* column 'X' holds 2. `allowed` rules it out"):
        replay(shop, {"cash": [2, 1], "X": [2, 2], "Y": [2, 2]}, kind="imposed")
    rows = {"S1": [0, 0], "X1": [0, 1], "S2": [0, 0], "X2": [2, 2], "Y": [0, 0]}
    with pytest.raises(WouldaError, match=r"row 2 .* column 'X2' holds 2. `allowed` rules it out"):
        replay(rationed, rows, kind="imposed")
    with pytest.raises(WouldaError, match=r"takes X2 = 2 at step 1, which `allowed` rules out where .*X1 = 1.* 0, 1"):
        replay(rationed, rows | {"X1": [0, 0]}, kind="imposed", at={"X1": 1})
    with pytest.raises(WouldaError, match="takes X = 2 at step 0, which `allowed` rules out where cash = "):
        collect(shop, "2", 20, seed=0)
    for problem in (shop, rationed):
        found = replay(problem, collect(problem, "natural", 5000, seed=0), "uniform", seed=0)
        assert abs(found.value - problem.value("uniform")) < 4 * found.stderr


@pytest.mark.parametrize("behaviour", ["natural", "uniform"])
def test_masks_over_continuous_views_are_replayed_too(behaviour):
    equations = {
        "S1": "normal(0, 1)",
        "X1": "S1 > 0 and U + normal(0, 1) > 0",
        "S2": "S1 + X1 + U + normal(0, 1)",
        "X2": "S2 > 0 and bernoulli(0.5)",
        "Y": "S2 + 2 * X2 + U + normal(0, 1)",
    }
    allowed = {"X1": "X1 == 0 or S1 > 0", "X2": "X2 == 0 or S2 > 0"}
    problem = Problem(
        SCM(noise={"U": "normal(0, 1)"}, equations=equations), decisions=DECISIONS, reward="Y", allowed=allowed
    )
    log = collect(problem, behaviour, 100, seed=0)
    untreated = log.table.select(pl.col("Y") - pl.col("X1") - 2 * pl.col("X2")).to_numpy()
    assert replay(problem, log, "0", seed=0).returns == pytest.approx(untreated)


def test_an_episode_that_has_ended_is_not_held_to_the_mask_of_the_next():
    scm = SCM(equations={"cash": "bernoulli(0.5)", "X": "0", "Y": "X", "done": "bernoulli(0.5)"}, values={"X": [0, 1]})
    problem = Problem(scm, action="X", observe=["cash"], reward="Y", allowed="X <= cash", terminal="done", horizon=6)
    log = collect(problem, "uniform", 100, seed=0)
    assert (replay(problem, log, seed=0).returns[:, 0] == log.returns()).all()
