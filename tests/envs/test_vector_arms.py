"""Vectors under `max_targets`, the search over their settings, and what is said where that falls short."""

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import woulda
from woulda import SCM, Briefing, Problem, WouldaError
from woulda.agents.briefed import considered_sets

GREENHOUSE = SCM(
    constants={"usual": 1},
    equations={
        "sun": "normal(6, 2)",
        "water": "2 + normal(0, 1)",
        "heat": "0.5 * sun + normal(0, 1)",
        "crop": "sun + 0.8 * water - 0.4 * heat + normal(0, 1)",
    },
)
BOUNDS = {"water": [0, 3], "heat": [0, 5]}
CAPPED = Problem(GREENHOUSE, intervene=["water", "heat"], bounds=BOUNDS, max_targets=1, reward="crop")
MIXED = CAPPED.with_parameters(intervene={"water": [1, 3], "heat": []}, bounds={"heat": [0, 5]})


def needle(levers, **roles):
    """Only setting every lever pays, and each alone costs."""
    names = [f"A{i}" for i in range(levers)]
    reward = f"10 * {' * '.join(names)} - 0.3 * ({' + '.join(names)}) - (B - 1) ** 2"
    scm = SCM(values=dict.fromkeys(names, (0, 1)), equations={**dict.fromkeys(names, "0"), "B": "0.5", "Y": reward})
    return Problem(scm, intervene=[*names, "B"], bounds={"B": [-2, 2]}, reward="Y", **roles)


@pytest.mark.parametrize("problem", [CAPPED, MIXED])
def test_the_optimum_and_regret_keep_to_the_cap(problem):
    assert problem.optimum.interventional == pytest.approx(7.6, abs=0.03)
    regret = woulda.run(problem, [{"name": "fixed", "policy": "always:do(water=3)", "label": "wet"}], runs=2, steps=50)
    assert regret.mean("wet", "simple_regret") == pytest.approx(0.4, abs=0.02)
    with pytest.raises(WouldaError, match="max_targets is 1"):
        problem.value("always:do(water=3, heat=0)")


@pytest.mark.parametrize("problem", [CAPPED, MIXED])
def test_random_play_keeps_to_the_cap_and_favours_no_target(problem):
    actions = np.array(woulda.collect(problem, "uniform", 4000, seed=0).table["arm"].to_list())
    water, heat = (actions[:, :2] > 0).T
    on = 1 / 2 if problem is CAPPED else 2 / 3
    assert not (water & heat).any()
    assert [water.mean(), heat.mean()] == pytest.approx([on * 3 / 4, (1 - on / 2) / 2], abs=0.03)


def test_gymnasium_sets_the_target_with_the_highest_switch():
    env = gymnasium.make("woulda:woulda/Model-v0", path=CAPPED)
    env.reset(seed=0)
    for switches, wet in (([1, 0.5], True), ([0.5, 1], False), ([1, 1], True)):
        seen = env.step(np.array([*switches, 3, 0], np.float32))[-1]["feedback"]
        assert (seen["water"] == 3, seen["heat"] == 0) == (wet, not wet)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.floats(-0.5, 2.5), st.floats(-1, 1))
def test_a_cap_only_drops_targets_and_a_played_action_stays_as_it_is(entry, switch):
    arms, vector = MIXED.arms, [entry, switch, 2.0]
    wanted = MIXED.with_parameters(max_targets=2).arms[vector]
    played = arms.check([vector], 1)
    assert len(arms[vector]) == min(len(wanted), 1)
    assert arms[vector].items() <= wanted.items()
    assert (arms.check(played, 1) == played).all()


def test_bayesian_optimisation_considers_the_sets_within_the_cap():
    briefing = Briefing.of(CAPPED, runs=1, steps=1)
    alone = {frozenset(["water"]), frozenset(["heat"])}
    assert considered_sets(briefing, "all-at-once") == alone
    assert considered_sets(briefing, "pomis") == alone | {frozenset()}
    result = woulda.run(CAPPED, [{"name": "bo", "trials": 4}], runs=1, steps=8)
    assert result.summary().filter(metric="counterfactual_regret")["mean"].item() >= 0


def test_the_search_finds_the_one_setting_of_729_that_pays():
    optimum = needle(6).optimum
    assert optimum.kind == "estimate"
    assert optimum.interventional == pytest.approx(8.2, abs=0.01)


def test_settings_that_are_too_many_to_try_leave_a_local_optimum():
    problem = needle(11)
    assert problem.optimum.kind == "local optimum"
    assert "only a local optimum" in str(woulda.run(problem, ["natural"], runs=2, steps=5))


def test_an_agent_that_beats_an_estimated_optimum_is_reported(caplog):
    scm = SCM(equations={"X": "normal(0, 1)", "Y": "X + 50 * (abs(X - 0.123456) < 1e-7)"})
    problem = Problem(scm, action="X", bounds={"X": [-1, 1]}, reward="Y")
    assert "beat" not in str(woulda.run(problem, [{"name": "fixed", "policy": "1"}], runs=2, steps=20))
    result = woulda.run(problem, [{"name": "fixed", "policy": "0.123456"}], runs=2, steps=20)
    assert "every regret on that problem is too low" in str(result)
    assert "beat the estimated optimum" in caplog.text


def test_a_mechanism_may_be_written_out_with_any_spaces():
    problem = Problem(GREENHOUSE, intervene={"water": ["gamma(2,2)", 1], "heat": [0]}, reward="crop")
    assert problem.arms.index(water="gamma(2, 2)") == 1
    assert problem.value("always:do(heat=0, water=gamma(2, 2))") == pytest.approx(9.2)


def test_a_constant_may_take_the_value_of_another_alternative():
    problem = Problem(GREENHOUSE, intervene={"water": ["usual", 2]}, reward="crop").with_parameters(usual=2)
    assert [problem.value(f"always:do(water={label})") for label in ("2", "#2")] == pytest.approx([6.4, 6.4])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: MIXED.arms.vector(heat=9), "heat = 9 is outside its bounds. Keep it from 0 to 5"),
        (lambda: MIXED.with_parameters(intervene={"water": [None]}), "water.0: Give a finite number, a label or"),
        (lambda: needle(1, allowed={"A0": "A0 < 1"}), "but B has bounds"),
        (lambda: needle(1).with_parameters(intervene=["A0"], bounds={}, allowed="A0 <= Y"), "not known before"),
        (lambda: woulda.run(MIXED, ["cbo"], runs=1, steps=2), "Use sets = 'all-at-once'"),
        (lambda: Problem.load("linear-soft", nodes=18, max_targets=17), "lower max_targets"),
        (lambda: SCM(equations={"Y": "round(1.5, 400)"}), "at most 308 digits"),
    ],
)
def test_errors_name_the_cause(attempt, message):
    with pytest.raises(WouldaError, match=message):
        attempt()


def test_the_value_of_a_ruled_out_action_names_it_and_where():
    scm = SCM(values={"X": [0, 1, 2]}, equations={"B": "categorical([0, 0.5, 0.5])", "X": "0", "Y": "X"})
    with pytest.raises(WouldaError, match="takes X = 2, which `allowed` rules out where B = 1"):
        Problem(scm, action="X", reward="Y", observe=["B"], allowed="X <= B").value("always:2")
