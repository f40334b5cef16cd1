"""Arms whose targets list alternatives, arms that are too many to number, and mixed arms."""

import itertools
import pickle
from statistics import NormalDist

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st

import woulda
from woulda import SCM, Briefing, Problem, WouldaError
from woulda.envs import settings as arm_settings
from woulda.envs.linear_means import ArmSearch, LinearGraph, best_choices
from woulda.envs.simulator import Options
from woulda.envs.truth import linear

AS_SAMPLED = Options(stream="sample")
LINEAR = SCM(
    constants={"slope": 0.5},
    noise={"U": "normal(1, 1)", "spare": "normal(2, 1)"},
    equations={
        "Z": "normal(1, 1)",
        "W": "uniform(0, 4)",
        "V": "U - Z + normal(0, 1)",
        "Y": "2 * V - W + U + normal(0, 1)",
    },
)
LINEAR_ARMS = {
    "V": ["slope * Z + normal(0, 1)", "V + normal(W, 2)", 3, "U + spare + uniform(0, 1)"],
    "W": ["normal(Z, 0.5)"],
    "Y": ["Y - 1"],
}
FINITE = SCM(
    values={"C": ["low", "mid", "high"]},
    noise={"U": "bernoulli(0.3)"},
    equations={
        "Z": "bernoulli(0.6)",
        "V": "U ^ bernoulli(0.2)",
        "C": "categorical([0.5, 0.3, 0.2])",
        "Y": "bernoulli(0.1 + 0.2 * V + 0.1 * U + 0.2 * (C > 'low'))",
    },
)
FINITE_ARMS = {
    "V": ["bernoulli(0.9 if Z else 0.4)", "1 - V", 0, "U and bernoulli(0.5)"],
    "C": ["categorical([0.1, 0.1, 0.8] if V else [0.7, 0.2, 0.1])", "mid"],
    "Z": [],
}
MODELS = [(LINEAR, LINEAR_ARMS), (FINITE, FINITE_ARMS)]


def unnumbered(monkeypatch, scm, alternatives, **roles):
    with monkeypatch.context() as patch:
        patch.setattr(arm_settings, "MAX_OBJECTS", 1)
        return Problem(scm, intervene=alternatives, reward="Y", **roles)


def mean_under(scm, settings):
    answer = scm.do(**settings).query("E[Y]", samples=20_000)
    return pytest.approx(answer.value, abs=1e-9 + 4.5 * answer.stderr)


@pytest.mark.parametrize(("scm", "alternatives"), MODELS)
def test_each_arm_has_the_exact_value_and_regret_of_its_intervention(scm, alternatives):
    problem = Problem(scm, intervene=alternatives, reward="Y")
    values = [problem.value(arm) for arm in range(len(problem.arms))]
    assert values == [mean_under(scm, problem.arms[arm]) for arm in range(len(problem.arms))]
    assert problem.optimum.kind == "exact"
    assert problem.optimum.observational == pytest.approx(values[0])
    assert problem.optimum.interventional == pytest.approx(max(values))
    assert problem.value(problem.optimum.policy) == pytest.approx(max(values))
    assert problem.truth.table.gap[0] == pytest.approx(max(values) - np.array(values))


@pytest.mark.parametrize(("scm", "alternatives"), MODELS)
def test_each_arm_meets_the_noise_that_the_intervened_model_does(scm, alternatives, monkeypatch):
    problem = Problem(scm, intervene=alternatives, reward="Y")
    vectors = unnumbered(monkeypatch, scm, alternatives)
    for arm in range(len(problem.arms)):
        chosen = problem.arms[arm]
        seen = problem.simulate(range(20), 3, AS_SAMPLED).step(np.full(20, arm)).feedback
        same = vectors.simulate(range(20), 3, AS_SAMPLED).step([vectors.arms.vector(**chosen)] * 20).feedback
        rows = scm.do(**chosen).sample(20, seed=3)
        has_other_law = "uniform" in str(chosen) or "W" in chosen
        for name in scm.observed:
            assert same[name].tolist() == pytest.approx(seen[name].tolist())
            if name == "Z" or not has_other_law:
                assert seen[name].tolist() == pytest.approx(rows[name].to_list())


@pytest.mark.parametrize("noise", ["normal(0, 1)", "U"])
def test_a_threshold_that_alternatives_share_stays_exact(noise):
    scm = SCM(noise={"U": "normal(0, 1)"}, equations={"Z": "bernoulli(0.5)", "V": f"{noise} < Z", "Y": "V"})
    optimum = Problem(scm, intervene={"V": [0, f"{noise} < 2 * Z"]}, reward="Y").optimum
    assert (optimum.kind, optimum.interventional) == ("exact", pytest.approx((0.5 + NormalDist().cdf(2)) / 2))


@pytest.mark.parametrize("shift", ["V * V", "V + 1 if V else V", "V * normal(2, 1)"])
def test_a_shift_reads_one_natural_value_however_often(shift):
    scm = SCM(equations={"V": "0.5 * bernoulli(0.5)", "Y": "V + normal(0, 1)"})
    optimum = Problem(scm, intervene={"V": [f"1 + ({shift})"]}, reward="Y").optimum
    expected = {"V * V": 1.125, "V + 1 if V else V": 1.75, "V * normal(2, 1)": 1.5}[shift]
    assert optimum.interventional == pytest.approx(expected, abs=1e-9 + 4 * optimum.stderr)


def test_a_log_has_the_labels_of_alternatives_and_the_values_of_variables():
    table = woulda.collect(Problem(FINITE, intervene=FINITE_ARMS, reward="Y"), "always:do(C=#1)", 99, seed=0).table
    assert (set(table["arm"]), set(table["C"])) == ({"do(C=#1)"}, {"low", "mid", "high"})


def test_arms_are_named_by_equation_or_label_and_a_briefing_has_only_the_label():
    problem = Problem(LINEAR, intervene=LINEAR_ARMS, reward="Y", max_targets=1, costs={"V": 3})
    arms = problem.arms
    assert (len(arms), arms[0], arms[1], arms[3]) == (7, {}, {"V": "slope * Z + normal(0, 1)"}, {"V": 3})
    assert [arms.index(V="#2"), arms.index(V="V + normal(W, 2)"), arms.index(V=3)] == [2, 2, 3]
    assert arms.cost(np.array([0, 1, 5]), problem.costs).tolist() == [0, 3, 1]
    briefing = Briefing.of(problem, runs=1, steps=1)
    assert briefing.arms[1] == {"V": "#1"}
    assert [each.reads for each in briefing.arms.alternatives["V"]] == [("Z",), ("V", "W"), (), ("V",)]
    assert {("W", "V"), ("Z", "W")} <= briefing.graph.directed - LINEAR.graph.directed
    assert b"normal" not in pickle.dumps(briefing)


def test_an_alternative_can_give_new_values_and_read_earlier_steps():
    scm = SCM(initial={"S": "0"}, equations={"V": "bernoulli(0.5)", "S": "min(prev(S) + V, 4)", "Y": "S - 0.3 * V"})
    mechanism = "2 if prev(S) < 2 else bernoulli(0.1)"
    problem = Problem(scm, intervene={"V": [mechanism]}, reward="Y", observe=["prev(S)"], horizon=3)
    assert problem.finite_values["V"].tolist() == [0, 1, 2]
    by_hand = SCM(initial=scm.initial, equations={**scm.equations, "V": mechanism}).unroll(3)
    assert problem.value("always:do(V=#1)") == pytest.approx(by_hand.query("E[Y_0 + Y_1 + Y_2]").value)
    assert problem.optimum.kind == "exact"
    values = [problem.value(list(table)) for table in itertools.product(range(2), repeat=problem.observations.count)]
    assert problem.optimum.interventional >= max(values) - 1e-9
    assert problem.optimum.interventional > problem.value("always:do(V=#1)") > problem.value("natural")
    assert ("prev(S)", "V") in problem.graph.directed


def test_an_alternative_follows_a_constant_that_drifts():
    drift = {"every": 1, "slope": [0, 10]}
    problem = Problem(LINEAR, intervene={"V": ["slope + 0 * Z"]}, reward="Y", drift=drift)
    simulator = problem.simulate([0], seed=0)
    assert [simulator.step([1]).feedback["V"].item() for _ in range(3)] == [0, 10, 0]


@pytest.mark.parametrize(
    ("scm", "roles", "message"),
    [
        (LINEAR, {"intervene": {"Z": ["V"]}}, "with all their alternatives, the equations form a cycle"),
        (LINEAR, {"intervene": {"Z": ["W"], "W": ["Z"]}}, "form a cycle"),
        (LINEAR, {"intervene": {"W": ["U"]}}, "alternative 1 of W, 'U': it reads U, which is hidden"),
        (LINEAR, {"intervene": {"W": ["spare"], "Z": ["spare"]}}, "would add a confounder"),
        (LINEAR, {"intervene": {"W": [1, "Q"]}}, "alternative 2 of W, 'Q': unknown name 'Q'"),
        (LINEAR, {"intervene": {"W": ["1 +"]}}, "alternative 1 of W"),
        (LINEAR, {"intervene": {"W": ["t"]}}, "it reads t"),
        (LINEAR, {"intervene": {"W": ["[1, Z]"]}}, "has single values"),
        (LINEAR, {"intervene": {"W": [1, "2 - 1"]}}, "twice for W"),
        (LINEAR, {"intervene": {"W": [None]}}, "intervene.W.0"),
        (LINEAR, {"intervene": {"W": []}}, "values that an agent may give W are unknown"),
        (LINEAR, {"intervene": {"Y": []}}, "Y is the reward"),
        (LINEAR, {"intervene": {"W": [1]}, "bounds": {"W": [0, 1]}}, "so bounds cannot name it"),
        (FINITE, {"intervene": {"C": ["'top'"]}}, "C cannot have that value"),
        (FINITE, {"intervene": {"C": ["'top' if Z else 'low'"]}}, "top"),
        (FINITE, {"intervene": {"V": ["7 * Z"]}}, "In the equation of Y"),
    ],
)
def test_bad_alternatives_are_refused(scm, roles, message):
    with pytest.raises(WouldaError, match=message):
        Problem(scm, reward="Y", **roles)


def test_a_saved_problem_is_the_same_and_is_shown(tmp_path, cli):
    problem = Problem(LINEAR, intervene=LINEAR_ARMS, reward="Y")
    problem.save(tmp_path / "soft.toml")
    loaded = Problem.load(tmp_path / "soft.toml")
    assert (loaded.roles, loaded.optimum) == (problem.roles, problem.optimum)
    assert loaded.with_parameters(slope=100).optimum.interventional == pytest.approx(200)
    assert "do(V=#4, W=#1) always" in cli("show", tmp_path / "soft.toml").out


@pytest.mark.parametrize("numbered", [True, False])
def test_replay_hands_a_continuous_draws_noise_to_its_alternative(numbered, monkeypatch):
    scm = SCM(equations={"Z": "normal(1, 1)", "V": "normal(0, 1) - Z", "Y": "2 * V + normal(0, 1)"})
    listed = {"V": ["normal(0.5 * Z, 2)"], "Z": ["3 + normal(0, 1)"]}
    problem = Problem(scm, intervene=listed, reward="Y") if numbered else unnumbered(monkeypatch, scm, listed)
    log = woulda.collect(problem, "always:do(Z=#1)", 5, seed=0)
    rows = log.table
    changed = 0.5 * rows["Z"] + 2 * (rows["V"] + rows["Z"])
    expected = (rows["Y"] + 2 * (changed - rows["V"])).mean()
    assert woulda.replay(problem, log, "always:do(V=#1, Z=#1)", seed=0).value == pytest.approx(expected)
    mixed = woulda.collect(problem, "uniform", 20, seed=0)
    assert woulda.replay(problem, mixed, seed=0).value == pytest.approx(mixed.table["Y"].mean())


def test_replay_hands_a_finite_draws_noise_to_its_alternative():
    scm = SCM(equations={"V": "bernoulli(0.3)", "Y": "V"})
    problem = Problem(scm, intervene={"V": ["bernoulli(0.6)"]}, reward="Y")
    log = woulda.collect(problem, "natural", 50, seed=0)
    share = log.table["Y"].mean()
    expected = share + (1 - share) * (0.6 - 0.3) / (1 - 0.3)
    assert woulda.replay(problem, log, "always:do(V=#1)", draws=200, seed=0).value == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ({"name": "thompson", "arms": "pomis"}, "hard interventions"),
        ({"name": "thompson", "arms": "mis"}, "hard interventions"),
        ("parallel-bandit", "hard interventions"),
    ],
)
def test_agents_that_assume_hard_interventions_refuse(agent, message):
    with pytest.raises(WouldaError, match=message):
        woulda.train(Problem(FINITE, intervene=FINITE_ARMS, reward="Y", max_targets=1), agent, steps=10)


def test_auto_keeps_an_arm_that_the_rules_of_hard_interventions_would_drop():
    scm = SCM(equations={"Z": "bernoulli(0.5)", "V": "bernoulli(0.3)", "Y": "bernoulli(0.1 + 0.8 * V)"})
    problem = Problem(scm, intervene={"V": ["Z"], "Z": [1]}, reward="Y")
    assert woulda.run(problem, ["auto"], runs=5, steps=500).mean("auto", "simple_regret") == 0


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 9), st.integers(0, 9), st.sampled_from([1, 20, 10**6]))
def test_the_search_agrees_with_enumeration(seed, nodes, most, budget):
    rng = np.random.default_rng(seed)
    reads = {
        str(node): [[str(each) for each in range(node) if rng.random() < 0.7] for _ in range(rng.integers(1, 4))]
        for node in range(nodes)
    }
    graph = LinearGraph.of(reads)
    weights = rng.normal(size=graph.parents.shape).round(seed % 3)

    def mean(choices):
        means = [1.0]
        for first, choice in zip(graph.starts[1:], choices, strict=False):
            used = range(graph.widths[first + choice])
            means.append(sum(weights[first + choice, at] * means[graph.parents[first + choice, at]] for at in used))
        return means[-1]

    every = itertools.product(*(range(len(each)) for each in reads.values()))
    best = max(mean(each) for each in every if np.count_nonzero(each) <= most)
    search, found = ArmSearch.of(graph, most), np.zeros(nodes + 1, int)
    proved = best_choices(graph, weights, search, budget, found)
    assert np.count_nonzero(found) <= most
    assert proved or (budget < 10**6 and search.high[-1] >= best - 1e-9)
    assert not proved or mean(found[1:]) == pytest.approx(best)


@pytest.mark.parametrize("seed", range(3))
def test_vectors_have_the_truth_of_numbered_arms(seed, monkeypatch):
    numbered = Problem.load("linear-soft", nodes=11, seed=seed)
    vectors = unnumbered(monkeypatch, numbered.scm, numbered.roles.intervene)
    assert vectors.optimum == numbered.optimum
    assert vectors.value("uniform") == pytest.approx(numbered.value("uniform"))
    regret = vectors.truth.regret({}, numbered.arms.table + 1, None)
    assert regret.gap == pytest.approx(numbered.truth.table.gap[0])


@pytest.mark.parametrize("nodes", [20, 40])
def test_arms_that_are_too_many_to_number_are_played_with_exact_regret(nodes):
    class Last:
        def __init__(self, briefing, rng):
            self.action = briefing.arms.vector(**{f"X{nodes}": "#1"})

        def act(self, obs, intent):
            return self.action

        def update(self, step):
            assert step.action.tolist() == [0] * (nodes - 1) + [1]

    problem = Problem.load("linear-soft", nodes=nodes)
    best = problem.optimum.interventional
    assert (len(problem.arms), problem.arms.unlisted, problem.optimum.kind) == (0, 2**nodes, "exact")
    assert problem.value(problem.optimum.policy) == best
    last = problem.arms[[0] * (nodes - 1) + [1]]
    fixed = {"name": "fixed", "policy": f"always:do(X{nodes}=#1)", "label": "fixed"}
    results = woulda.run(problem, ["random", "natural", fixed, Last], runs=2, steps=10)
    for agent, chosen in (("natural", {}), ("fixed", last), ("Last", last)):
        assert best - results.mean(agent, "counterfactual_regret") / 10 == mean_under(problem.scm, chosen)
    with pytest.raises(WouldaError, match=r"'ucb'.*numbered arms, but there are 1,0"):
        woulda.run(problem, ["ucb"], runs=1, steps=10)
    with pytest.raises(WouldaError, match=f"a vector of {nodes} whole numbers"):
        problem.simulate([0], 0).step([[2] * nodes])
    with pytest.raises(WouldaError, match=r"arms\.vector"):
        problem.arms.index(X1="#1")


def test_a_search_that_runs_out_gives_an_upper_bound(monkeypatch):
    exact = Problem.load("linear-soft", nodes=40).optimum
    monkeypatch.setattr(linear, "MAX_OPERATIONS", 1000)
    problem = Problem.load("linear-soft", nodes=40)
    assert problem.optimum.kind == "upper bound"
    assert problem.optimum.interventional > exact.interventional
    assert "The best one found has the mean" in problem.optimum.note


def test_gymnasium_and_ppo_take_a_multi_discrete_space():
    problem = Problem.load("linear-soft", nodes=20)
    env = gymnasium.make("woulda/Model-v0", path=problem)
    assert env.action_space == gymnasium.spaces.MultiDiscrete([2] * 20)
    check_env(env.unwrapped, skip_render_check=True)
    pytest.importorskip("stable_baselines3")
    results = woulda.run(problem, [{"name": "ppo", "n_epochs": 1, "label": "ppo"}], runs=1, steps=64)
    assert results.mean("ppo", "simple_regret") >= 0


def mixed(narrowness=4, **roles):
    """The best value of X has its peak of Z far from those of the others."""
    reward = f"[1, 2, 1.5][X] * exp(-[4, {narrowness}, 4][X] * (Z - [-0.8, 0.6, 0.1][X]) ** 2) + normal(0, 0.05)"
    scm = SCM(equations={"X": "categorical([0.8, 0.1, 0.1])", "Z": "uniform(-1, 0)", "Y": reward})
    return Problem(scm, **{"intervene": ["X", "Z"], "bounds": {"Z": [-1, 1]}, "reward": "Y", **roles})


def test_a_mixed_action_rounds_its_finite_entries():
    problem = mixed()
    arms = problem.arms
    assert arms.bounds.tolist() == [[-0.5, -1, -1], [3.5, 1, 1]]
    assert arms.vector(X=1, Z=0.6).tolist() == [2, 1, 0.6]
    assert [arms[[3.5, -1, 0]], arms[[0.4, 0.1, 0.25]], arms[[0.5, 0, 0]]] == [{"X": 2}, {"Z": 0.25}, {"X": 0}]
    step = problem.simulate(range(2), 0, AS_SAMPLED).step([[1.6, 1, 0.6], [0.3, -1, 0.6]])
    natural = problem.scm.sample(2, seed=0)
    assert step.feedback["X"].tolist() == [1, natural["X"][1]]
    assert step.feedback["Z"].tolist() == pytest.approx([0.6, natural["Z"][1]])
    assert arms.cost(step.action, {"X": 5}).tolist() == [6, 0]
    assert problem.value("always:do(X=1, Z=0.6)") == pytest.approx(2, abs=0.002)


def test_the_search_and_the_optimisers_find_the_best_mixed_action():
    assert mixed(narrowness=300).optimum.interventional == pytest.approx(2, abs=0.01)
    results = woulda.run(mixed(), ["bo", "cbo"], runs=1, steps=120)
    assert max(results.mean(name, "simple_regret") for name in ("bo", "cbo")) < 0.3
    with pytest.raises(WouldaError, match="hard interventions"):
        woulda.train(mixed(intervene={"X": ["2 - X"], "Z": []}), "cbo", steps=10)
