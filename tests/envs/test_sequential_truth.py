import importlib.util
import itertools
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import woulda
from woulda import SCM, Problem, WouldaError
from woulda._base.rows import grouped
from woulda.envs.policies import policy_for
from woulda.envs.simulator import Options
from woulda.envs.truth import dynamic
from woulda.envs.truth.dynamic import MDP
from woulda.envs.truth.tables import push
from woulda.scm_core.finite.elimination import joint

seeds = st.integers(0, 10**6)


def problem_of(equations, initial=None, values=None, **roles):
    scm = SCM(equations={"X": "bernoulli(0.5)", **equations}, initial=initial or {}, values=values or {})
    return Problem(scm, action="X", reward="Y", **roles)


def random_model(seed, **roles):
    """A confounded MDP with 3 states and 2 actions that may end, and its dense tables `[state, U, ...]`."""
    rng = np.random.default_rng(seed)
    tables = {
        "lean": rng.random((3, 2)),
        "pay": rng.random((3, 2, 2)),
        "stop": rng.random((3, 2, 2)) * 0.5 + 0.1,
        "go": rng.dirichlet(np.ones(3), (3, 2, 2)),
    }
    scm = SCM(
        constants=tables,
        noise={"U": "bernoulli(0.3)"},
        initial={"S": "categorical([0.5, 0.5, 0])"},
        equations={
            "X": "bernoulli(lean[prev(S)][U])",
            "Y": "normal(pay[prev(S)][U][X] - 0.5, 1)",
            "S": "categorical(go[prev(S)][U][X])",
            "E": "bernoulli(stop[prev(S)][U][X])",
        },
    )
    return Problem(scm, action="X", reward="Y", observe="prev(S)", terminal="E", **roles), tables


def by_hand(tables, steps, discount, choose):
    """Backward induction, where `choose` takes `[state, intent, action]`, weighted by the intent's probability."""
    weight = np.array([0.7, 0.3])[:, None] * np.stack([1 - tables["lean"], tables["lean"]], axis=2)
    values = np.zeros(3)
    for _ in range(steps):
        q = tables["pay"] - 0.5 + discount * (1 - tables["stop"]) * (tables["go"] @ values)
        values = choose(np.einsum("sui,sua->sia", weight, q))
    return values[:2].mean()


@given(seeds, st.sampled_from([None, 1, 4]), st.sampled_from([0.8, 1.0]))
def test_optima_match_dense_backward_induction(seed, horizon, discount):
    problem, tables = random_model(seed, horizon=horizon, discount=discount)
    rules = (
        lambda q: np.einsum("sii->s", q),
        lambda q: q.sum(axis=1).max(axis=1),
        lambda q: q.max(axis=2).sum(axis=1),
        lambda q: q.sum(axis=1).mean(axis=1),
    )
    best = problem.optimum
    found = best.observational, best.interventional, best.counterfactual, problem.random_value
    assert found == approx([by_hand(tables, horizon or 300, discount, rule) for rule in rules])
    assert best.kind == "exact"


@given(seeds)
def test_pushing_agrees_with_elimination(seed):
    rng, equations = np.random.default_rng(seed), {"V0": "bernoulli(0.4)", "V1": "categorical([0.2, 0, 0.8])"}
    for number in range(2, 8):
        a, b = rng.choice(number, 2)
        equations[f"V{number}"] = f"(V{a} + bernoulli((1 + V{b}) / 3) + bernoulli({rng.random()})) % 3"
    network, wanted = SCM(equations=equations).network, [f"V{number}" for number in rng.choice(8, 3, replace=False)]
    pushed, dense = push(network, {}, 1, wanted), np.zeros(network.sizes(wanted))
    dense[tuple(pushed.codes[name] for name in wanted)] = pushed.probability
    assert dense == approx(joint(network, wanted))


def test_distinct_rows_do_not_overflow():
    columns = np.full((5, 3), 2**20 - 1)
    columns[0, 1] = 0
    assert grouped(columns)[1].tolist() == [1, 0, 1]


def test_the_joint_of_all_noise_is_never_enumerated():
    noise = {f"U{i}": "bernoulli(0.01)" for i in range(60)}
    chain = {"A0": "prev(S) ^ X", **{f"A{i + 1}": f"A{i} ^ U{i}" for i in range(60)}}
    scm = SCM(noise=noise, initial={"S": 0}, equations={"X": "bernoulli(0.5)", **chain, "S": "A60"})
    problem = Problem(scm, action="X", reward="S", observe="prev(S)", horizon=2)
    assert problem.optimum.interventional == approx(1 + 0.98**60)


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("ending", [{"horizon": 4}, {"time_limit": 400}])
def test_regret_adds_up_to_the_distance_from_each_optimum(timed, ending):
    equations = {
        "U": "bernoulli(0.3)",
        "X": "U ^ bernoulli(0.1)",
        "S": "bernoulli(0.2 + 0.6 * X)",
        "Y": "(X != U) * prev(S) + 0.2 * (1 - X)" + " + X * (t == 1)" * timed,
        "E": "bernoulli(0.2 + 0.1 * X)",
    }
    problem = problem_of(equations, {"S": 0}, observe="prev(S)", terminal="E", **ending)
    truth, best = problem.truth, problem.optimum
    simulator = problem.simulate(range(40_000), 0, Options(situation=truth.situation))
    alive, totals = np.ones(simulator.size, bool), np.zeros((2, simulator.size))
    while alive.any():
        totals += alive * np.array(
            [truth.table.gap[simulator.situation, 1], truth.table.value_of_intent[simulator.situation, 1]]
        )
        alive &= ~simulator.step(np.ones(simulator.size, int)).terminated
    assert truth.table.gap.min() >= 0
    for regret, optimum in ((totals[0], best.counterfactual), (totals[0] - totals[1], best.interventional)):
        assert regret.mean() == approx(optimum - problem.value(1), abs=4 * regret.std() / 200)


@pytest.mark.parametrize("roles", [{"horizon": 3}, {"discount": 0.8, "time_limit": 150}, {}])
def test_the_judge_gives_each_runs_exact_value(roles):
    problem, _ = random_model(0, **roles)
    plans = np.random.default_rng(0).integers(2, size=(6, 3, 3, 2))
    judged = problem.truth.judge(lambda obs, intent, t: plans[np.arange(6), t, obs, intent], 6, 100)["final_return"]
    assert judged == approx([problem.value(lambda obs, intent, t, plan=plan: plan[t, obs, intent]) for plan in plans])


def test_planning_skips_unreachable_cases():
    scm = SCM(
        hidden=["G"],
        initial={"G": "bernoulli(0.25)", "looked": 0, "signal": 0},
        equations={
            "G": "prev(G)",
            "X": "bernoulli(0.5)",
            "looked": "X",
            "signal": "X and G",
            "Y": "-0.5 * X if t == 0 else X * (4 if G else -2)",
        },
    )
    problem = Problem(scm, action="X", reward="Y", observe=["prev(looked)", "prev(signal)"], horizon=2)
    assert problem.value(lambda obs, intent, t: (t == 0) | (obs == 3)) == approx(0.5)
    policies = [(first, np.array(later)) for first in (0, 1) for later in itertools.product((0, 1), repeat=4)]
    values = [problem.value(lambda obs, intent, t, p=p: np.where(t == 0, p[0], p[1][obs])) for p in policies]
    assert max(values) == approx(0.5)
    assert problem.optimum.interventional == approx(0.5)


def test_rewards_and_intents_are_clues_to_a_hidden_state():
    """The right arm is fixed for the episode. A first reward gives it away; an intent points to it 4 times in 5."""
    equations = {"G": "prev(G)", "X": "G ^ bernoulli(0.2)", "Y": "X == G"}
    best = problem_of(equations, {"G": "bernoulli(0.5)"}, horizon=50).optimum
    assert (best.observational, best.interventional, best.counterfactual) == approx((40, 49.5, 49.8))
    endless = problem_of(equations, {"G": "bernoulli(0.5)"}, time_limit=50, discount=0.9).optimum
    assert (endless.kind, endless.observational, endless.interventional) == ("upper bound", approx(8), approx(10))


@given(seeds)
def test_optima_with_a_hidden_state_match_a_search_over_histories(seed):
    rng = np.random.default_rng(seed)
    see, pay, rise = rng.random(2), rng.random((2, 2)), rng.random((2, 2))
    equations = {
        "O": f"bernoulli({see.tolist()}[prev(S)])",
        "Y": f"bernoulli({pay.tolist()}[prev(S)][X])",
        "S": f"bernoulli({rise.tolist()}[prev(S)][X])",
    }

    def act(weights, x, steps):
        moves = np.stack([1 - rise[:, x], rise[:, x]], axis=1)
        later = sum(search((weights * probability) @ moves, steps - 1) for probability in (pay[:, x], 1 - pay[:, x]))
        return weights @ pay[:, x] + 0.9 * later

    def search(weights, steps):
        return steps and sum(
            max(act(weights * probability, x, steps) for x in (0, 1)) for probability in (see, 1 - see)
        )

    best = problem_of(equations, {"S": "bernoulli(0.5)"}, observe="O", horizon=3, discount=0.9).optimum
    assert (best.kind, best.interventional) == ("exact", approx(search(np.full(2, 0.5), 3)))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("hunch", [0.1, 0.5])
def test_agents_that_observe_their_history_get_regret_despite_a_lasting_confounder(seed, hunch):
    rng = np.random.default_rng(seed)
    pay = np.eye(2) * 0.6 + 0.3 * rng.random((2, 2, 2))
    equations = {
        "G": "prev(G)",
        "X": f"G ^ bernoulli({hunch})",
        "O": f"bernoulli({rng.random((2, 2)).tolist()}[G][X])",
        "Y": f"t * bernoulli({pay.tolist()}[prev(X)][G][X])",
    }
    initial = {"G": "bernoulli(0.5)", "X": 0, "O": 0}
    observed = ["prev(X)", "prev(O)", *["t"] * (seed % 2)]
    problem = Problem(
        SCM(equations=equations, initial=initial, hidden=["G"]), action="X", reward="Y", observe=observed, horizon=2
    )
    truth, best = problem.truth, problem.optimum
    assert problem.value(best.policy) == approx(best.interventional)

    def regrets(policy):
        read = policy_for(policy, problem.arms, problem.observations, intent=True)
        simulator = problem.simulate(range(40_000), 0, Options(intent=True, situation=truth.situation))
        totals = np.zeros((2, simulator.size))
        for _ in range(2):
            actions = simulator.ask(read).actions
            totals += [table[simulator.situation, actions] for table in truth.table[:2]]
            simulator.step(actions)
        return totals[0], totals[0] - totals[1]

    for policy in ("uniform", "natural", "prev(O) ^ intent", best.policy):
        for regret, optimum in zip(regrets(policy), (best.counterfactual, best.interventional), strict=True):
            assert regret.mean() == approx(optimum - problem.value(policy), abs=4 * regret.std() / 200 + 1e-12)


def test_a_fault_is_an_error_only_where_it_can_be_reached():
    def counting(**roles):
        equations = {"S": "min(prev(S) + X, 5)", "Y": "bernoulli(prev(S) / 2)"}
        return problem_of(equations, {"S": 0}, observe="prev(S)", **roles).optimum

    assert counting(horizon=3).interventional == approx(1.5)
    with pytest.raises(WouldaError, match=r"can fail at step 3 .* equation of Y"):
        counting(horizon=4)
    assert "past it the model fails" in counting(time_limit=3).note


@pytest.mark.parametrize(
    ("equations", "initial", "reason"),
    [
        ({"S": "prev(S) + normal(X, 1)", "Y": "S"}, {"S": 0}, "continuous"),
        (
            {**{f"B{i}": f"prev(B{i}) ^ bernoulli(0.1)" for i in range(40)}, "Y": "+".join(f"B{i}" for i in range(40))},
            {f"B{i}": 0 for i in range(40)},
            "over 1,000,000 combinations",
        ),
    ],
)
def test_a_problem_with_no_tables_reports_returns(equations, initial, reason):
    problem = problem_of(equations, initial, horizon=5)
    assert problem.optimum.kind == "unavailable"
    assert reason in problem.optimum.note
    assert "simulated" in str(problem.value("uniform"))
    with pytest.raises(WouldaError, match=reason):
        problem.tables  # noqa: B018
    metrics = set(woulda.run(problem, ["random"], runs=2, steps=20, jobs=1).summary()["metric"])
    assert "episode_return" in metrics
    assert "counterfactual_regret" not in metrics


def test_too_many_transitions_or_steps_are_unavailable(monkeypatch):
    assert "horizon" in Problem.load("medical", horizon=10**6).optimum.note
    monkeypatch.setattr("woulda.envs.truth.tables.MAX_TABLE_NUMBERS", 250)
    assert "over 10 transitions" in Problem.load("medical").optimum.note


@pytest.mark.parametrize(("wait", "best", "waiting"), [(-1, -3, -math.inf), (0, 0, 0), (1, math.nan, math.inf)])
def test_episodes_that_need_not_end(wait, best, waiting):
    problem = problem_of({"Y": f"-3 if X else {wait}"}, terminal="X")
    assert problem.optimum.interventional == approx(best, nan_ok=True)
    assert (problem.value(0), problem.value(1)) == (waiting, -3)


def test_each_phase_of_a_drifting_problem_has_its_own_optimum():
    scm = SCM(constants={"good": 0}, equations={"X": "bernoulli(0.5)", "Y": "(X == good) * (1 + good)"})
    problem = Problem(scm, action="X", reward="Y", horizon=2, drift={"every": 5, "good": [0, 1]})
    assert (problem.optimum.interventional, problem.optimum.kind) == (approx(3), "exact")


def test_interventions_over_time_and_bandits_have_values():
    scm = SCM(initial={"B": 0}, equations={"A": "bernoulli(0.2)", "B": "A", "Y": "prev(B) + A"})
    problem = Problem(scm, intervene=["A", "B"], reward="Y", observe="prev(B)", horizon=2)
    assert (problem.optimum.observational, problem.optimum.counterfactual) == approx((0.6, 3))
    assert Problem.load("greedy-casino").value(lambda obs, intent, t: 1 - intent) == approx(0.45)


@pytest.mark.parametrize(
    ("policy", "message"),
    [("best", "Unknown policy"), ([0, 1, 0], "shape"), ([[0.5, 0.6], [1, 0]], "sum to 1"), (2, "2"), (None, "None")],
)
def test_a_bad_policy_is_named(policy, message):
    with pytest.raises(WouldaError, match=message):
        Problem.load("medical").value(policy)


def test_large_chains_are_solved_by_iteration_with_the_same_result(monkeypatch):
    mdp = random_model(1, discount=0.9)[0].tables.aware.mdp
    direct = dynamic.solve(mdp)
    monkeypatch.setattr(dynamic, "_DIRECT_STATES", 0)
    assert dynamic.solve(mdp) == approx(direct, abs=1e-11)


def test_icu_sepsis():
    """Choudhary, Gupta and Thomas (2024). Only its tables are read: the package imports the old gym."""
    spec = importlib.util.find_spec("icu_sepsis") or pytest.skip("icu-sepsis is not installed")
    with np.load(Path(spec.origin).parent / "envs" / "assets" / "dynamics.npz") as data:
        moves, start, expert = data["tx_mat"], data["d_0"], data["expert_policy"]
        mdp = MDP.of(np.einsum("sat,sat->sa", moves, data["r_mat"]), moves)
    uniform = np.full(expert.shape, 1 / 25)
    values = [dynamic.state_values(mdp, dynamic.evaluate(mdp, policy), policy) for policy in (uniform, expert)]
    values.append(dynamic.state_values(mdp, dynamic.solve(mdp)))
    assert np.array(values) @ start == approx([0.780071, 0.781845, 0.875142], abs=1e-6)


def test_a_label_may_first_occur_after_the_first_step():
    def weather(label):
        equations = {"w": "'high' if bernoulli(0.5) else 'low'", "X": "bernoulli(0.5)", "Y": f"prev(w) == '{label}'"}
        return Problem(SCM(initial={"w": "'none'"}, equations=equations), action="X", reward="Y", horizon=3)

    assert weather("high").optimum.observational == pytest.approx(1)
    with pytest.raises(WouldaError, match="'hihg' is not a value"):
        weather("hihg")


def test_optima_outlast_the_room_for_regret(monkeypatch):
    expected = Problem.load("medical", horizon=20, time_limit=None).optimum
    monkeypatch.setattr("woulda.envs.truth.sequential.MAX_TABLE_NUMBERS", 320)
    problem = Problem.load("medical", horizon=20, time_limit=None)
    assert (problem.optimum, problem.truth.table) == (expected, None)
