"""Actions that are ruled out: optima and values against plain enumeration, and the slips."""

import functools

import numpy as np
import pytest

from woulda import SCM, Problem, WouldaError

SHOP = SCM(
    noise={"U": "bernoulli(0.5)"},
    values={"X": [0, 1, 2]},
    equations={"budget": "categorical([0.2, 0.3, 0.5])", "X": "min(budget, 2 * U)", "Y": "X * (3 * U - 1)"},
)
STOCK = SCM(
    values={"stock": [0, 1, 2, 3], "sell": [0, 1, 2]},
    initial={"stock": "3"},
    equations={
        "price": "1 + 2 * bernoulli(0.4)",
        "sell": "0",
        "stock": "prev(stock) - sell",
        "Y": "price * sqrt(sell)",
    },
)


def test_a_bandit_earns_only_what_is_allowed():
    problem = Problem(SHOP, action="X", reward="Y", observe=["budget"], allowed="X <= budget")
    assert problem.allowed.tolist() == np.tri(3, dtype=bool).tolist()
    assert (problem.optimum.interventional, problem.optimum.counterfactual) == pytest.approx((0.65, 1.3))
    assert problem.random_value == pytest.approx(problem.value("uniform")) == pytest.approx(0.325)
    assert problem.optimum.policy.table.rows() == [(0, 0), (1, 1), (2, 2)]
    with pytest.raises(WouldaError, match="`allowed` rules out"):
        problem.value("always:1")
    simulator = problem.simulate(range(50), 0)
    assert np.array_equal(simulator.mask, problem.allowed[simulator.obs])
    with pytest.raises(WouldaError, match="The action 2 is ruled out"):
        simulator.step(np.full(50, 2))


def test_a_mask_keeps_a_state_within_its_values():
    roles = {"observe": ["prev(stock)", "price"], "horizon": 4, "allowed": "sell <= prev(stock)"}
    problem = Problem(STOCK, action="sell", reward="Y", **roles)

    @functools.cache
    def worth(stock, left, choose):
        options = range(min(stock, 2) + 1)
        return left and sum(
            chance * choose([price * sell**0.5 + worth(stock - sell, left - 1, choose) for sell in options])
            for price, chance in [(1, 0.6), (3, 0.4)]
        )

    assert problem.optimum.interventional == pytest.approx(worth(3, 4, max))
    assert problem.value(problem.optimum.policy) == pytest.approx(worth(3, 4, max))
    assert problem.random_value == pytest.approx(worth(3, 4, np.mean))
    assert problem.value("t == 0") == pytest.approx(1.8)  # It would break the rule only where it never is.
    with pytest.raises(WouldaError, match="`allowed` rules out"):
        problem.value("always:1")


def test_a_mask_reads_continuous_observations_and_labels():
    scm = SCM(
        values={"X": ["walk", "drive"]},
        equations={"fuel": "uniform(0, 1)", "X": "'walk'", "Y": "(X == 'drive') * 2"},
    )
    problem = Problem(scm, action="X", reward="Y", observe=["fuel"], allowed="X == 'walk' or fuel > 0.75")
    simulator = problem.simulate(range(200), 0)
    assert simulator.mask.tolist() == [[True, fuel > 0.75] for fuel in simulator.obs[:, 0]]
    assert abs(problem.optimum.interventional - 0.5) < 4 * problem.optimum.stderr
    assert problem.random_value == pytest.approx(0.25, abs=0.02)


def test_an_arm_is_allowed_where_each_target_that_it_sets_is():
    scm = SCM(equations={"C": "bernoulli(0.5)", "A": "bernoulli(0.1)", "B": "bernoulli(0.1)", "Y": "A + 2 * B"})
    problem = Problem(scm, intervene=["A", "B"], reward="Y", observe=["C"], allowed={"B": "C"})
    assert [("B" not in problem.arms[arm]) for arm in range(9)] == problem.allowed[0].tolist()
    assert problem.allowed[1].all()
    assert problem.optimum.interventional == pytest.approx(1 + 0.5 * 2 + 0.5 * 0.2)


def test_a_later_decision_is_ruled_out_by_an_earlier_one():
    scm = SCM(values={"A": [0, 1, 2], "B": [0, 1]}, equations={"A": "0", "B": "0", "Y": "A + 3 * B"})
    problem = Problem(scm, decisions={"A": [], "B": ["A"]}, reward="Y", allowed={"B": "A + B <= 2"})
    assert problem.allowed.astype(int).tolist() == [[1, 1, 1], [1, 1, 0], [1, 1, 0], [1, 0, 0]]
    simulator = problem.simulate(range(2), 0)
    simulator.step([1, 2])
    with pytest.raises(WouldaError, match="ruled out"):
        simulator.step([0, 2])
    assert simulator.step([2, 0]).reward.tolist() == [4, 2]
    assert problem.optimum.interventional == 4


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"allowed": "X < budget"}, "can rule out every value of X"),
        ({"allowed": "X > 5"}, "can rule out every value of X"),
        ({"allowed": "X == 1"}, "the natural action, obey the condition"),
        ({"allowed": "X <= U"}, "reads U, which the mask would give away"),
        ({"allowed": "X <= budgte"}, "unknown name 'budgte'"),
        ({"allowed": "budget > 0"}, "does not read X"),
        ({"allowed": "X <= bernoulli(0.5)"}, "draws at random"),
        ({"allowed": "[X, 1]"}, "true or false"),
        ({"allowed": {"Y": "X < 2"}}, "allowed cannot be 'Y'"),
        ({"allowed": "X < 2", "bounds": {"X": [0, 2]}}, "only finite arms"),
    ],
)
def test_a_slip_in_a_condition_is_named(roles, message):
    with pytest.raises(WouldaError, match=message):
        Problem(SHOP, action="X", reward="Y", observe=["budget"], **roles)


def test_a_mask_that_comes_to_allow_nothing_is_an_error_at_that_step():
    roles = {"observe": ["prev(stock)"], "horizon": 5, "allowed": "0 < sell <= prev(stock)"}
    problem = Problem(STOCK.do(sell="min(1, prev(stock))"), action="sell", reward="Y", **roles)
    with pytest.raises(WouldaError, match=r"can fail at step 2.* rule out every value of sell"):
        problem.optimum  # noqa: B018
    simulator = problem.simulate(range(1), 0)
    simulator.step([2])
    with pytest.raises(WouldaError, match="rule out every value of sell"):
        simulator.step([1])
