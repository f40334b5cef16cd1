"""`auto` where contexts or mediators are continuous."""

import pickle

import numpy as np
import pytest
from scipy.linalg import block_diag

import woulda
from woulda import SCM, Problem, WouldaError
from woulda.agents.auto.guard import GuardedModel
from woulda.agents.auto.regressions import posterior
from woulda.agents.auto.residuals import Residuals, count_residual
from woulda.agents.checked import CheckedAgent
from woulda.agents.registry import AgentSpec
from woulda.envs.offline_data import LogSizes
from woulda.experiments.play import Setting, play
from woulda.experiments.play.setting import Player

BLIND = {"name": "thompson", "observe": False}


def played(problem, agent="auto", runs=range(8), steps=1000, **logs):
    return play(Setting(problem, AgentSpec.parse(agent), steps, 0, LogSizes(**logs)), runs)


def regret(*arguments, **options):
    return played(*arguments, **options).finals["interventional_regret"]


def contextual(reward, context="normal(0, 1)", action="bernoulli(0.5)", **roles):
    equations = {"F": context, "G": "normal(0, 1)", "U": "bernoulli(0.5)", "X": action, "Y": reward}
    return Problem(SCM(equations=equations, hidden=["U"]), action="X", reward="Y", **{"observe": ["F", "G"], **roles})


def mediated(reward, **roles):
    scm = SCM(equations={"A": "normal(0, 1)", "B": "normal(0, 1)", "Y": reward})
    return Problem(scm, intervene={name: ["normal(1, 1)", "normal(-1, 1)"] for name in "AB"}, reward="Y", **roles)


def test_the_posterior_is_that_of_one_regression_on_shared_and_own_slopes():
    rng = np.random.default_rng(0)
    rows, own_prior, shared_prior = rng.normal(size=(3, 6, 5)), *rng.uniform(0.1, 2, (2, 4))
    shared, own = posterior((rows.swapaxes(1, 2) @ rows)[None], own_prior[None], shared_prior[None])
    design = np.hstack([np.vstack(rows[..., :4]), block_diag(*rows[..., :4])])
    prior = np.append(shared_prior, np.tile(own_prior, 3))
    precision = design.T @ design + np.diag(1 / prior)
    covariance = np.linalg.inv(precision)
    assert np.append(shared.mean, own.mean) == pytest.approx(covariance @ design.T @ rows[..., 4].ravel())
    assert np.append(shared.settled, own.settled) == pytest.approx(1 - np.diag(covariance) / prior)
    assert block_diag(*own.covariance[0]) == pytest.approx(np.linalg.inv(precision[4:, 4:]))


@pytest.mark.parametrize(
    ("missed", "named"),
    [(lambda a, b: 0 * a, None), (lambda a, b: a * b, "A and B"), (lambda a, b: np.sin(4 * b), "B")],
)
def test_residuals_name_what_a_line_missed(missed, named):
    rng, residuals = np.random.default_rng(0), Residuals(1, [("Y", ["A", "B"])])
    for inputs in rng.normal(size=(1000, 2)):
        count_residual(residuals.cells[0, 0], inputs, 2, missed(*inputs) + rng.normal() * abs(inputs[0]))
    residuals.test()
    assert [each.split(",")[0] for each in residuals.found] == [f"Y is not linear in {named}"] * bool(named)


def test_it_learns_a_linear_rule_and_reports_nothing():
    problem = Problem.load("contextual")
    scores = played(problem, runs=range(32))
    assert scores.finals["interventional_regret"].mean() < 1.3 * regret(problem, "linear-thompson", range(32)).mean()
    assert not scores.concluded


def test_contexts_that_matter_alike_to_all_arms_cost_it_little():
    problem = contextual("normal(0.3 * X + 2 * F - G, 1)")
    assert regret(problem, runs=range(16)).mean() < regret(problem, "linucb", range(16)).mean()


def test_it_learns_linear_mechanisms_and_reports_nothing():
    problem = Problem.load("linear-soft")
    scores = played(problem)
    assert scores.finals["interventional_regret"].mean() < 0.1 * regret(problem, "thompson").mean()
    assert not scores.concluded


def test_it_plays_soft_arms_that_are_too_many_to_number():
    problem = Problem.load("linear-soft", nodes=20)
    assert regret(problem, runs=range(2), steps=400).mean() < 0.3 * regret(problem, "random", range(2), 400).mean()


@pytest.mark.parametrize(
    ("problem", "cause"),
    [
        (contextual("normal(X * (0.02 + 4 * (F > 1) * (F - 1) + 2 * (abs(F + 0.4) < 0.2)), 0.1)"), "F"),
        (mediated("normal(A + B - 1.5 * A * B, 1)"), "A and B"),
    ],
)
def test_a_false_form_is_reported_and_does_not_lose_to_a_flat_learner(problem, cause):
    scores = played(problem, steps=3000)
    curve = scores.curves["interventional_regret"].mean(axis=0)
    assert scores.concluded.most_common(1)[0][0].startswith(f"Y is not linear in {cause},")
    assert curve[-1] - curve[np.searchsorted(scores.checkpoints, 1500)] < 0.3 * curve[-1]
    assert curve[-1] < 2 * regret(problem, BLIND, steps=3000).mean() + 20


def test_it_finds_an_arm_that_pays_by_a_corner_of_two_mediators():
    problem = mediated("normal(0.5 * (A + B) + 8 * (A < -0.7) * (B < -0.7), 1)")
    guarded, flat = (regret(problem, agent, steps=4000).mean() for agent in ("auto", "thompson"))
    assert guarded < 2 * flat


@pytest.mark.parametrize("objective", ["cumulative", "simple"])
def test_the_guard_leaves_a_model_that_is_stuck_on_a_poor_arm(objective):
    class Stuck(CheckedAgent):
        def act_checked(self, obs, intent, t):
            return 0 * t

        recommend_checked = act_checked

        def update_checked(self, step): ...

    class Watched(GuardedModel):
        batched = True

        def __init__(self, briefing, rng):
            super().__init__(Stuck(briefing), Residuals(briefing.runs, [("Y", [])]), rng)

    scores = played(contextual("normal(X + 0.1 * F, 0.5)", objective=objective), Watched, steps=2000)
    assert objective == "simple" or scores.finals["interventional_regret"].mean() < 100
    assert scores.finals["simple_regret"].max() == 0


def test_an_arm_that_is_allowed_only_in_rich_contexts_is_not_taken_for_a_good_one():
    problem = contextual("normal(3 * F - 0.5 * X, 0.3)", action="bernoulli(0.5) * (F > 1)", allowed="X == 0 or F > 1")
    scores = played(problem)
    assert scores.finals["interventional_regret"].mean() < 20
    assert not scores.concluded


def test_it_uses_its_intent_beside_a_context():
    problem = contextual("normal((X != U) + 0.3 * X * F, 0.5)", action="U")
    blind, aware = (played(problem, {"name": "auto", "intent": each}).finals["reward"].mean() for each in (False, True))
    assert aware > 1.4 * blind


def test_fair_logs_help_and_those_that_a_false_graph_licenses_are_dropped():
    fair = contextual("normal(X * F, 1)")
    assert regret(fair, observational=2000).mean() < 0.8 * regret(fair).mean()
    false = contextual("normal(3 * U - X + F, 0.3)", action="U", graph="F -> Y; G -> Y; X -> Y")
    assert regret(false, observational=2000).mean() < 100  # It may find that the intent explains the logs.
    scores = played(false, {"name": "auto", "intent": False}, observational=2000)
    assert scores.finals["interventional_regret"].mean() < 100
    assert scores.concluded["The observational logs contradict its own steps, so it dropped them."] == 8


def test_the_units_of_contexts_and_rewards_do_not_matter():
    plain = contextual("normal(X * F + G, 1)")
    scaled = contextual("1e6 + 1e-3 * normal(X * (F - 2e4) / 50 + G, 1)", "normal(2e4, 50)")
    assert regret(scaled, steps=300) * 1e3 == pytest.approx(regret(plain, steps=300), rel=1e-3)


def test_finite_contexts_get_lines_only_where_tables_could_not_be_filled():
    problem = contextual("normal(X * (F - 100) / 50, 1)", f"categorical({[0.005] * 200})", observe=["F"])
    assert isinstance(woulda.train(problem, "auto", steps=300), GuardedModel)
    assert not isinstance(woulda.train(problem, "auto", steps=1000), GuardedModel)
    assert regret(problem, steps=300).mean() < 0.3 * regret(problem, "thompson", steps=300).mean()


def test_a_mediator_that_is_a_list_is_reported():
    scm = SCM(equations={"X": "bernoulli(0.5)", "M": "normal(X, 1, shape=[2])", "Y": "normal(M[0], 1)"})
    problem = Problem(scm, intervene=["X"], reward="Y")
    scores = played(problem, steps=500)
    assert scores.finals["interventional_regret"].mean() < 2 * regret(problem, "thompson", steps=500).mean()
    assert any(each.startswith("M is not a single number") for each in scores.concluded)


def test_too_many_features_are_refused():
    with pytest.raises(WouldaError, match="at most 131,072 arms times features squared"):
        woulda.train(contextual("normal(X * F[0], 1)", "normal(0, 1, shape=[200])"), "auto", steps=2)


@pytest.mark.parametrize("objective", ["cumulative", "simple"])
@pytest.mark.parametrize("build", [contextual, mediated])
def test_a_linear_run_is_the_same_in_any_batch(build, objective):
    problem = build("normal(X * F * G, 0.3)" if build is contextual else "normal(A * B, 0.3)", objective=objective)
    together, alone = (regret(problem, runs=runs, steps=300) for runs in (range(9), range(2, 3)))
    assert together[2] == alone[0] != together[1]


@pytest.mark.parametrize("name", ["contextual", "linear-soft"])
def test_it_learns_from_late_feedback(name):
    late = woulda.run(name, ["auto", "random"], runs=4, steps=600, delay=10, batch=5)
    assert late.mean("auto", "interventional_regret") < 0.3 * late.mean("random", "interventional_regret")


def test_it_plays_a_problem_that_was_fitted_to_a_table():
    rng = np.random.default_rng(0)
    age, treated = rng.uniform(20, 80, 1500), rng.integers(2, size=1500)
    table = {"age": age, "treated": treated, "gain": rng.normal(treated * (age - 50) / 15)}
    problem = woulda.fit(table, "age -> gain; treated -> gain", action="treated", reward="gain", context="age")
    agent = pickle.loads(pickle.dumps(woulda.train(problem, "auto", steps=500)))
    assert [agent.recommend([each], 0).item() for each in (30.0, 70.0)] == [0, 1]


def test_lines_share_a_domain_whose_contexts_differ_but_not_one_whose_reward_does():
    problem = contextual("(2 * X - 1) * F + normal(0, 1)", intent=False)
    shifted = {"problem": contextual("(2 * X - 1) * F + normal(0, 1)", "normal(1, 1)", intent=False), "differs": ["F"]}
    flipped = {"problem": contextual("(1 - 2 * X) * F + normal(0, 1)", intent=False), "differs": ["Y"]}
    alone, helped, unmoved, misled = (
        played(problem, steps=300, sources=[source | {"experimental": 500} for source in sources])
        for sources in ([], [shifted], [flipped], [flipped | {"differs": []}])
    )
    regrets = [each.finals["interventional_regret"] for each in (alone, helped, unmoved)]
    assert regrets[1].mean() < 0.9 * regrets[0].mean() and regrets[2].tolist() == regrets[0].tolist()
    assert misled.concluded["The experimental logs of source 1 contradict its own steps, so it dropped them."] == 8


def test_logged_rounds_join_the_linear_mechanisms_that_do_not_differ():
    problem, other = mediated("A - 2 * B + normal(0, 1)"), mediated("2 * B - A + normal(0, 1)")
    source = {"problem": other, "differs": ["Y"], "experimental": 50}
    given = Setting(problem, AgentSpec.parse("auto"), 10, 0, LogSizes(observational=30, sources=[source]))
    model = Player.of(given, range(2)).agent.model
    parts = [part.take(np.flatnonzero(part.run[part.starts] == 1)).steps for part in model.briefing.logs.parts]
    choices = np.vstack([problem.arms.choices(part.action) for part in parts])
    a = np.concatenate([part.feedback["A"] for part in parts])[choices[:, 0] == 0]
    y = np.column_stack([parts[0].reward, parts[0].feedback["A"], parts[0].feedback["B"]])
    for name, rows in ("A", a[:, None]), ("Y", y):
        mechanism, width = model.graph.starts[model.variables.index(name) + 1], rows.shape[1]
        counts, means, products = (each[1, mechanism] for each in model.moments[:3])
        assert (counts, means[:width]) == (len(rows), pytest.approx(rows.mean(axis=0)))
        assert products[:width, :width] == pytest.approx(np.tril(np.atleast_2d(np.cov(rows.T))) * (len(rows) - 1))


def test_linear_mechanisms_gain_from_logs_and_drop_a_domain_that_differs_more_than_is_said():
    problem, other = mediated("A - 2 * B + normal(0, 1)"), mediated("2 * B - A + normal(0, 1)")
    helped = played(problem, experimental=300)
    assert helped.finals["interventional_regret"].mean() < regret(problem).mean() and not helped.concluded
    misled = played(problem, sources=[{"problem": other, "differs": [], "experimental": 300}])
    assert misled.concluded == {
        "The experimental logs of source 1 contradict its own steps on Y, so it dropped them.": 8
    }
    assert misled.finals["interventional_regret"].mean() < 2 * regret(problem).mean()
