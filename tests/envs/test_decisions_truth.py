"""The exact truth of problems with several decisions."""

import dataclasses
import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_diagrams import RandomDiagram

from woulda import SCM, Problem, WouldaError, run
from woulda.envs.policies import policy_for
from woulda.envs.simulator import Options
from woulda.envs.truth import decisions, induction

diagrams = st.builds(RandomDiagram, st.integers(0, 2**32), recall=st.booleans())


def axis_of(name, action):
    return f"I{action[1:]}" if name == "intent" else f"I{name[1:-7]}" if name.endswith("@intent") else name


def any_best_rules(diagram, sees_intent):
    """A random choice among the best actions of each decision."""
    rules = []
    for action, best in zip(diagram.views, diagram.problem.truth.best_actions(sees_intent), strict=True):
        scope = [*(axis_of(name, action) for name in best.seen), action]
        assert set(scope) <= set(diagram.scope(action, sees_intent))
        table = np.zeros([diagram.sizes[name] for name in scope])
        chosen = (best.is_best * (1 + diagram.rng.random(best.is_best.shape))).argmax(axis=1)
        table[(*best.seen.values(), chosen)] = 1
        rules.append(diagram.spread(scope, table))
        assert not (rules[-1] * ~diagram.allowed(action)).any()
    return rules


def rules_with_memory(diagram):
    """Random rules that read every earlier view, intent and action."""
    rules, history = [], {}
    for action in diagram.views:
        history |= dict.fromkeys(diagram.scope(action, sees_intent=True))
        table = diagram.rng.random([diagram.sizes[name] for name in history]) ** 6
        table = diagram.spread(list(history), table) * diagram.allowed(action)
        rules.append(table / table.sum(axis=diagram.axes.index(action), keepdims=True))
    return rules


def spread_regret(diagram, table):
    """Its sum over an episode, for each combination of all variables."""
    total, first = 0, 0
    for action, situation in zip(diagram.views, diagram.problem.truth.situation, strict=True):
        scope = [*(axis_of(name, action) for name in situation), action]
        shape = [diagram.sizes[name] for name in scope]
        rows = np.broadcast_to(table, (len(table), len(diagram.problem.arms)))[first : first + math.prod(shape[:-1])]
        assert (rows[:, shape[-1] :] == rows[:, shape[-1] - 1, None]).all()
        total = total + diagram.spread(scope, rows[:, : shape[-1]].reshape(shape))
        first += len(rows)
    assert first == len(table)
    return total


def check_truth(diagram):
    truth = diagram.problem.truth
    optimum = truth.optimum
    assert optimum.observational == pytest.approx(diagram.value(diagram.natural()))
    assert truth.random_value == pytest.approx(diagram.value(diagram.uniform()))
    assert optimum.counterfactual >= max(optimum.interventional, optimum.observational)
    gap = spread_regret(diagram, truth.table.gap)
    blind_gap = gap - spread_regret(diagram, truth.table.value_of_intent)
    agent = rules_with_memory(diagram)
    for sees_intent, found, lost in (False, optimum.interventional, blind_gap), (True, optimum.counterfactual, gap):
        assert diagram.value(any_best_rules(diagram, sees_intent)) == pytest.approx(found)
        assert (diagram.weights(agent) * lost).sum() == pytest.approx(found - diagram.value(agent), abs=1e-9)
    return optimum


@settings(max_examples=60)
@given(diagrams)
def test_the_truth_equals_enumeration(diagram):
    optimum = check_truth(diagram)
    for sees_intent, found in (False, optimum.interventional), (True, optimum.counterfactual):
        if (best := diagram.optimum(sees_intent)) is not None:
            assert found == pytest.approx(best)


@pytest.mark.parametrize(
    ("name", "parameters", "best"),
    [
        ("oil-wildcatter", {}, 22.5),
        ("relapse-regime", {"k": 4}, 0.69),
        ("pig-farm", {}, 726.8121),
        ("pig-farm", {"recall": True}, 729.225),
        ("pig-farm", {"months": 5}, 702.56347),
        ("pig-farm", {"months": 5, "recall": True}, 705.01246),
    ],
)
def test_published_optima(name, parameters, best):
    optimum = Problem.load(name, **parameters).optimum
    assert (optimum.interventional, optimum.kind) == (pytest.approx(best, abs=1e-9), "exact")


def test_the_other_published_values():
    relapse = Problem.load("relapse-regime")
    assert (relapse.optimum.observational, relapse.value("X1 = 0; X2 = 1")) == pytest.approx((0.388, 0.5))
    for months, never, every_positive, visible in (4, 669.39, 718.16667, 745.89), (5, 628.573, 681.885, 722.923):
        farm = Problem.load("pig-farm", months=months)
        treatments = {f"treat{month}": month for month in range(1, months)}
        assert farm.value(0) == pytest.approx(never)
        assert farm.value({name: f"positive{k}" for name, k in treatments.items()}) == pytest.approx(every_positive)
        seeing = {name: [f"ill{k}"] for name, k in treatments.items()}
        healthy = Problem(dataclasses.replace(farm.scm, hidden=()), decisions=seeing, reward="profit")
        assert healthy.optimum.interventional == pytest.approx(visible)


def test_a_long_pig_farm_is_exact(monkeypatch):
    pruned = Problem.load("pig-farm", months=10).optimum
    assert Problem.load("pig-farm", months=24).optimum.kind == "exact"
    monkeypatch.setattr(induction, "_SEARCHES", induction._SEARCHES[-1:])
    enumerated = Problem.load("pig-farm", months=10).optimum
    assert (enumerated.kind, enumerated.interventional) == ("exact", pytest.approx(pruned.interventional, rel=1e-12))


@given(diagrams)
def test_pruning_equals_enumeration(diagram):
    with mock.patch.object(induction, "_SEARCHES", [induction.prune_rules]):
        optimum = check_truth(diagram)
    if optimum.kind == "exact" and (best := diagram.optimum(sees_intent=True)) is not None:
        assert optimum.counterfactual == pytest.approx(best)


@given(diagrams)
def test_local_optima_keep_their_order_and_regret_and_say_which_they_are(diagram):
    with mock.patch.object(induction, "_SEARCHES", []), mock.patch.object(decisions, "_SHORT_HISTORY", 0):
        optimum = check_truth(diagram)
    for sees_intent, name in (False, "interventional"), (True, "counterfactual"):
        best = diagram.optimum(sees_intent)
        if best is not None and getattr(optimum, name) != pytest.approx(best):
            assert (getattr(optimum, name) < best, optimum.kind, name in optimum.note) == (True, "local optimum", True)


def test_a_local_optimum_is_never_below_the_natural_policy(monkeypatch):
    """Only the right value at both pays. No single change finds it, but the natural actions have it."""
    monkeypatch.setattr(induction, "_SEARCHES", [])
    values = {name: list(range(40)) for name in "AB"}
    equations = {"A": "17", "B": "23", "Y": "100 * (A == 17 and B == 23) + (A == 0) * 9 + (B == 0) * 9"}
    problem = Problem(SCM(equations=equations, values=values), decisions={"A": [], "B": []}, reward="Y")
    optimum = problem.optimum
    assert (optimum.interventional, optimum.counterfactual, optimum.kind) == (18, 100, "local optimum")
    assert problem.value(optimum.policy_with_intent) == 100
    assert "only a local optimum" in str(run(problem, ["random"], runs=2, steps=4, progress=False))


def test_ties_cannot_be_combined_into_a_worse_regime():
    scm = SCM(equations={"A": "bernoulli(0.5)", "B": "bernoulli(0.5)", "Y": "A == B"})
    first, second = Problem(scm, decisions={"A": [], "B": []}, reward="Y").truth.best_actions(False)
    assert first.is_best.sum() == 1
    assert first.is_best.tolist() == second.is_best.tolist()


def test_gaps_are_never_negative_with_perfect_recall():
    assert Problem.load("pig-farm", recall=True).truth.table.gap.min() == 0


@given(diagrams)
def test_the_values_of_policies_and_of_recommendations_equal_enumeration(diagram):
    problem = diagram.problem
    assert problem.value("natural") == pytest.approx(diagram.value(diagram.natural()))
    assert problem.value("uniform") == pytest.approx(diagram.value(diagram.uniform()))
    assert problem.value(problem.optimum.policy_with_intent) == pytest.approx(problem.optimum.counterfactual)
    count, arms = problem.observations.count, len(problem.arms)
    liking = diagram.rng.random((count, arms, 40, arms)) + 0.1
    if problem.masked:
        liking *= problem.allowed[:, None, None]
    table = liking.argmax(axis=-1)
    rules = []
    for action, first in zip(diagram.views, problem.observations.offsets, strict=True):
        *view, size, _ = (diagram.sizes[name] for name in diagram.scope(action, sees_intent=True))
        chosen = np.minimum(table[first : first + math.prod(view), :size, -1], size - 1)
        rules.append(diagram.spread(diagram.scope(action, True), np.eye(size)[chosen.reshape(*view, size)]))
    assert problem.value(lambda obs, intent, t: table[obs, intent, -1]) == pytest.approx(diagram.value(rules))
    if judge := problem.truth.judge:
        together = judge(lambda obs, intent, t: table[obs[:, 0], intent[:, 0]], 40, 1)["final_return"]
        alone = judge(lambda obs, intent, t: table[obs[:, 0], intent[:, 0], -1:], 1, 1)["final_return"]
        assert together[-1] == alone[0] == pytest.approx(diagram.value(rules))


@pytest.mark.parametrize("name", ["oil-wildcatter", "pig-farm"])
def test_mean_simulated_regret_is_the_gap_in_value(name):
    problem = Problem.load(name)
    truth = problem.truth
    simulator = problem.simulate(range(20_000), 0, Options(situation=truth.situation))
    rng = np.random.default_rng(0)
    lost = 0
    for _ in problem.decisions:
        actions = rng.integers(2, size=20_000)
        lost += truth.table.gap[simulator.situation, actions]
        simulator.step(actions)
    assert lost.mean() == pytest.approx(truth.optimum.counterfactual - truth.random_value, abs=4 * lost.std() / 141)


@pytest.mark.parametrize("months", [4, 12])
def test_the_best_policy_has_no_regret_at_all(months):
    problem = Problem.load("pig-farm", months=months)
    simulator = problem.simulate(range(500), 0, Options(situation=problem.truth.situation))
    best = policy_for(problem.optimum.policy, problem.arms, problem.observations, intent=False)
    for _ in problem.decisions:
        actions = simulator.ask(best).actions
        assert not problem.truth.table.gap[simulator.situation, actions].any()
        simulator.step(actions)


def two_stages(roles=None, **equations):
    usual = {"S1": "bernoulli(0.5)", "X1": "bernoulli(0.5)", "S2": "bernoulli(0.2 + 0.6 * (X1 == S1))"}
    scm = SCM(equations=usual | {"X2": "bernoulli(0.5)"} | equations, noise={"U": "normal(0, 1)"})
    return Problem(scm, **{"decisions": {"X1": ["S1"], "X2": ["S1", "X1", "S2"]}, "reward": "Y"} | (roles or {}))


@pytest.mark.parametrize(
    ("equations", "best"),
    [
        ({"Y": "normal(S2 + 2 * (X2 == S2) + U, 1) / 2"}, 1.4),
        ({"S2": "normal(X1 == S1, 1) > 1", "Y": "S2 + (X2 == S2) * (2 + U)"}, 2.5),
        ({"Z": "S2 - X2", "W": "Z + Z", "Y": "W - Z + 3"}, 3.8),
        ({"Y": "3"}, 3),
        ({"S2": "poisson(1 + X1) > 1", "Y": "S2 * X2"}, 1 - 3 * math.exp(-2)),
        ({"S2": "poisson(1 + X1)", "Y": "(S2 - 1) * X2"}, 1 + math.exp(-2)),
        ({"Y": "dot([2, -1], [S2, X2]) + poisson(1 + 3 * X2 * S2)"}, 4.2),
    ],
)
def test_noise_that_only_adds_or_meets_a_threshold_leaves_it_exact(equations, best):
    optimum = two_stages(**equations).optimum
    assert (optimum.kind, optimum.interventional) == ("exact", pytest.approx(best))


def test_a_continuous_observation_that_tells_nothing_leaves_it_exact():
    problem = two_stages({"decisions": {"X1": ["S1", "W"], "X2": ["W", "S2"]}}, W="normal(0, 1)", Y="S2 * X2")
    assert (problem.optimum.kind, problem.optimum.interventional) == ("exact", pytest.approx(0.8))
    assert type(problem.value("X1 = S1; X2 = 1")) is float


def test_the_intervals_of_estimated_optima_cover_them():
    """The natural second action is the sign of a continuous cause of the reward. Each name draws other noise."""
    gain = 1 / math.sqrt(2 * math.pi)
    covered = []
    for name in (f"U{number}" for number in range(20)):
        equations = {"S1": "bernoulli(0.5)", "X1": "bernoulli(0.5)", "X2": f"{name} > 0"}
        scm = SCM(equations=equations | {"Y": f"{name} * X2 + 0.01 * (X1 == S1)"}, noise={name: "normal(0, 1)"})
        problem = Problem(scm, decisions={"X1": ["S1"], "X2": ["S1", "X1"]}, reward="Y")
        found = decisions.decisions_truth(problem.intervened, effort=0.02).optimum
        assert found.kind == "estimate"
        errors = found.observational - gain - 0.005, found.interventional - 0.01, found.counterfactual - gain - 0.01
        covered += [abs(error) <= 1.96 * found.stderr for error in errors]
    assert np.mean(covered) >= 0.9


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: two_stages(S2="U + X1", Y="U * X2"), "U holds continuous noise"),
        (lambda: two_stages({"bounds": {"X2": [0, 1]}}, Y="S2 * X2"), "X2 is continuous"),
        (lambda: Problem.load("pig-farm", months=20, recall=True), "too large"),
    ],
)
def test_what_has_no_optima_says_why(make, reason):
    optimum = make().optimum
    assert optimum.kind == "unavailable"
    assert reason in optimum.note


def test_a_policy_is_refused_only_for_a_ruled_out_action_that_it_can_take():
    problem = two_stages({"allowed": {"X2": "X2 <= X1"}}, X2="X1 * bernoulli(0.5)", Y="X2")
    assert problem.value("X1 = 1; X2 = 1") == 1
    with pytest.raises(WouldaError, match="takes X2 = 1, which `allowed` rules out where X1 = 0"):
        problem.value("X1 = S1; X2 = 1")


def test_a_fault_that_only_the_mean_shows_is_refused():
    problem = two_stages(R="bernoulli(1e-6)", Y="poisson(1 - 2 * X2 * R)")
    with pytest.raises(WouldaError, match="In the equation of Y"):
        problem.value("uniform")
