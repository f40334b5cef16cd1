import functools

import gymnasium
import numpy as np
import pytest
from pytest import approx

from woulda import Problem, WouldaError
from woulda.envs.rollout import rollout
from woulda.envs.truth import dynamic

load = functools.cache(Problem.load)
HIDDEN = ("diabetes", "glucose")


def four_values(problem):
    best = problem.optimum
    return best.observational, problem.random_value, best.interventional, best.counterfactual


def planned_on_logs(problem):
    """Q in the model that endless natural logs would suggest, where an action that is never logged is ruled out."""
    aware, blind, arms = problem.tables.aware, problem.tables.blind, len(problem.arms)
    rows, chance = np.arange(len(aware.obs)), aware.mdp.arrive.sum(axis=0)
    reward, moves = np.full((len(blind.obs), arms), -1e3), np.zeros((len(blind.obs), arms, len(blind.obs)))
    reward[aware.state[chance > 0], aware.intent] = aware.mdp.reward[rows, aware.intent]
    moves[aware.state, aware.intent] = aware.mdp.moves.toarray()[rows * arms + aware.intent]
    return dynamic.solve(dynamic.MDP.of(reward, moves, problem.discount))


def test_inventory():
    problem = load("inventory")
    assert four_values(problem) == approx((1, 5, 8.2, 9))
    assert (problem.optimum.kind, problem.horizon, problem.time_limit) == ("exact", None, 100)
    assert dynamic.solve(problem.tables.blind.mdp).ravel() == approx([8.2, 7.56, 7.56, 8.2])


@pytest.mark.parametrize(
    ("discount", "by_state"),
    [
        (0.9, [(2.18282, 2.09471), (5.18282, 5.09471), (5.40110, 5.29121), (8.18282, 8.09471)]),
        (0.99, [(21.55202, 21.46495), (51.55202, 51.46495), (53.90122, 53.79023), (81.55202, 81.46495)]),
    ],
)
def test_medical(discount, by_state):
    assert four_values(load("medical", discount=discount)) == approx(np.mean(by_state, axis=1), abs=1e-5)


def test_a_horizon_replaces_the_time_limit():
    problem = load("medical", horizon=1)
    assert problem.time_limit is None
    assert four_values(problem) == approx((0.2, 0.5, 0.5, 0.8))


@pytest.mark.parametrize("name", ["inventory", "medical", "windy-grid", "treatment-regime"])
def test_without_strength_intent_is_worth_nothing_and_experiments_are_the_same(name):
    weak = load(name, strength=0).optimum
    assert weak.counterfactual == approx(weak.interventional) == load(name).optimum.interventional


@pytest.mark.parametrize(
    ("low", "strength", "expected"),
    [(0, 0, (0.44255, 0.43127, 0.72508)), (-1, -3, (0.32158, 0.27346, 0.48130)), (-1, 3, (0.25788, 0.27346, 0.48130))],
)
def test_treatment_regime(low, strength, expected):
    problem = load("treatment-regime", low=low, strength=strength)
    assert four_values(problem)[:3] == approx(expected, abs=1e-5)
    assert problem.optimum.kind == "exact"  # U stays hidden, but the best actions do not depend on it.


@pytest.mark.parametrize(("lava", "earned"), [(1, -1.039887), (10, -3.733326)])
def test_planning_on_the_windy_grids_logs_walks_into_lava(lava, earned):
    problem = load("windy-grid", lava=lava)
    assert problem.optimum.interventional == approx(-0.974313, abs=1e-6)
    q, policy = planned_on_logs(problem), np.zeros(49, int)
    policy[problem.tables.blind.obs] = q.argmax(axis=1)
    assert q[0].max() == approx(-0.959704, abs=1e-6)
    assert problem.value(policy) == approx(earned, abs=1e-6)


def test_maps_are_typed_as_text_and_drawn():
    typed = "\r\n  S . #\r\n  L . G\r\n"
    assert load("windy-grid", map=typed, winds=(0, 0, 0, 0, 1)).optimum.interventional == approx(-0.3)
    text, picture = (
        gymnasium.make("woulda:woulda/WindyGrid-v0", map=typed, render_mode=m) for m in ("ansi", "rgb_array")
    )
    for env in (text, picture):
        env.reset(seed=0)
    assert text.render().startswith("@.#\nL.G\nwind")
    assert (picture.render().shape, picture.render().dtype) == ((64, 96, 3), np.uint8)


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("windy-grid", {"map": "S.\n.x\nG."}, "Row 2 of the map holds 'x'"),
        ("windy-grid", {"map": "S.\nG"}, "Row 2 of the map has 1 cells"),
        ("windy-grid", {"map": ""}, "needs a start and a goal"),
        ("windy-grid", {"map": "SG" * 5001}, "at most 10,000 cells"),
        ("windy-grid", {"winds": [0.5, 0.5]}, "five probabilities"),
        ("windy-grid", {"winds": [1, [0], 0, 0, 0]}, "winds"),
        ("sepsis", {"hide": ["glucos"]}, "glucose"),
        ("sepsis", {"hide": True}, "hide lists variables"),
        ("sepsis", {"coupling": "gumbel"}, "gumbel_max"),
        ("treatment-regime", {"points": 0}, "from 1 to"),
    ],
)
def test_bad_parameters_are_named(name, parameters, message):
    with pytest.raises(WouldaError, match=message):
        Problem.load(name, **parameters)


@pytest.mark.parametrize(
    ("corrected", "expected"),
    [(False, (-0.758810, -0.809242, -0.056008, 0.448309)), (True, (-0.716435, -0.759113, -0.056008, 0.580798))],
)
def test_sepsis(corrected, expected):
    problem = load("sepsis", corrected=corrected)
    found = problem.random_value, problem.value(0), problem.value(6), problem.optimum.interventional
    assert found == approx(expected, abs=1e-6)
    assert problem.optimum.observational == approx(0.4334 if corrected else 0.3118, abs=1e-4)
    start = problem.tables.start
    assert (np.count_nonzero(start), start @ problem.tables.states["prev(diabetes)"]) == (
        74,
        approx(0.189729, abs=1e-6),
    )


@pytest.mark.parametrize(
    ("corrected", "source", "action", "target", "chance"),
    [
        (False, 616, 0, 376, 0.0576),
        (False, 696, 4, 380, 0.18),
        (False, 383, 0, 376, 0.53136),
        (False, 456, 5, 462, 0.765),
        (False, 976, 7, 1111, 0.175),
        (False, 1104, 0, 1096, 0.1728),
        (False, 392, 6, 373, 0.1),
        (True, 392, 6, 373, 0),
    ],
)
def test_sepsis_steps(corrected, source, action, target, chance):
    rows = load("sepsis", corrected=corrected, terminal=None).tables.blind
    place = rows.obs.tolist().index
    assert rows.mdp.moves[place(source) * 8 + action, place(target)] == approx(chance)


def test_hiding_part_of_sepsis_makes_its_optima_bounds_and_leaves_values_exact():
    seen, hidden = load("sepsis", corrected=False), load("sepsis", hide=HIDDEN, coupling="gumbel_max")
    assert (seen.optimum.kind, hidden.optimum.kind, hidden.observations.count) == ("exact", "upper bound", 144)
    assert four_values(hidden) == approx(four_values(seen))
    assert not {"diabetes", "glucose"} & set(hidden.graph.nodes)


@pytest.mark.parametrize("name", ["inventory", "medical", "treatment-regime", "windy-grid", "sepsis"])
@pytest.mark.parametrize("policy", ["natural", "uniform"])
def test_simulation_agrees_with_the_tables(name, policy):
    problem = load(name, **({"time_limit": 3000} if name == "windy-grid" else {}))
    returns = rollout(problem, policy, range(20_000 if problem.horizon else 2000), seed=0).returns(problem.discount)
    assert returns.mean() == approx(problem.value(policy), abs=4 * returns.std() / len(returns) ** 0.5)


def test_the_cartpoles_natural_policy_gains_by_feeling_the_wind():
    def lasts(policy, strength):
        problem = load("windy-cartpole", strength=strength)
        return rollout(problem, policy, range(300), seed=0).returns(1).mean()

    assert lasts("natural", 1) > lasts("natural", 0) + 50 > lasts("uniform", 1) + 100
    assert load("windy-cartpole", strength=1).optimum.kind == "unavailable"
