"""A huge penalty on one action leaves the choice among the others as it was."""

import numpy as np
import pytest

from woulda import SCM, Problem

EQUATIONS = {
    "S": "bernoulli(0.4)",
    "A": "bernoulli(0.5)",
    "R": "bernoulli([[0.8, 0.3], [0.2, 0.7]][S][A])",
    "B": "categorical([0, 0.5, 0.5])",
    "Y": "[[0.1, 0.2, 0.5], [0.6, 0.9, 0.5]][R][B] - penalty * (B == 0)",
}
CHAIN = {
    "B": "1",
    "R": "bernoulli([0, 0.1, 0.9][B])",
    "Y": "prev(R) * (0.5 + (B == 1)) + 0.1 * (B == 1) - penalty * (B == 0)",
}


def build(kind, penalty):
    given = {"constants": {"penalty": penalty}, "values": {"B": [0, 1, 2]}}
    if kind in ("horizon", "discount"):
        ending = {"horizon": 4} if kind == "horizon" else {"discount": 0.9, "time_limit": 50}
        scm = SCM(equations=CHAIN, initial={"R": "0"}, **given)
        return Problem(scm, action="B", observe=["prev(R)"], reward="Y", **ending)
    roles = {
        "bandit": {"action": "B", "observe": ["R"]},
        "recall": {"decisions": {"A": ["S"], "B": ["S", "A", "R"]}},
        "forgetful": {"decisions": {"A": ["S"], "B": []}},
    }
    return Problem(SCM(equations=EQUATIONS, **given), reward="Y", **roles[kind])


@pytest.mark.parametrize("penalty", [1e12, 1e18])
@pytest.mark.parametrize("kind", ["bandit", "recall", "forgetful", "horizon", "discount"])
def test_the_best_policy_and_regret_ignore_its_size(kind, penalty):
    mild, harsh = build(kind, 100.0), build(kind, penalty)
    best = mild.optimum.interventional
    assert harsh.optimum.interventional == pytest.approx(best)
    assert mild.value(harsh.optimum.policy) == pytest.approx(best)
    assert mild.value(harsh.optimum.policy_with_intent) == pytest.approx(mild.optimum.counterfactual)
    small = np.abs(mild.truth.table.gap) < 50
    assert harsh.truth.table.gap[small] == pytest.approx(mild.truth.table.gap[small])
