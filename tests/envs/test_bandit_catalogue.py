import itertools
import math

import numpy as np
import pytest

from woulda import SCM, Briefing, Problem, WouldaError
from woulda.agents.briefed import considered_arms
from woulda.envs import parent_laws as laws_module
from woulda.envs.intervened import ARM
from woulda.envs.parent_laws import parent_laws
from woulda.scm_core.finite.elimination import joint


@pytest.mark.parametrize(
    ("name", "optima"),
    [
        ("greedier-casino", (0.2, 0.4, 0.6)),
        ("paradoxical-switching-4", (0.625, 0.5, 0.625)),
        ("mixed-casino", (0.425, 0.4, 0.6)),
        ("drifting-casino", (0.3, 0.3, 0.45)),
        ("email", (0.494333, 0.622222, 0.622222)),
        ("not-benign", (23 / 48, 17 / 24, 17 / 24)),
        ("misleading-logs", (0.1, 0.4, 0.4)),
        ("parallel-confounded", (0.5, 0.8, 0.8)),
        ("parallel-xor", (0.62, 0.62, 0.62)),
    ],
)
def test_exact_optima(name, optima):
    optimum = Problem.load(name).optimum
    assert optimum.kind == "exact"
    assert (optimum.observational, optimum.interventional, optimum.counterfactual) == pytest.approx(optima, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "counts", "best", "values"),
    [
        ("pomis-1", [4, 49, 16, 81], [{"X1": 1, "X2": 1}], (0.682406, 1, 1)),
        ("pomis-2", [4, 5, 4, 9], [{"Z": 0}], (0.4454, 0.773, 0.507)),
        ("pomis-3", [16, 75, 32, 243], [{"S": 0, "T": 0}, {"S": 0, "T": 1}], (0.529969, 0.7996928, 0.5352)),
    ],
)
def test_arm_sets_of_the_structural_tasks(name, counts, best, values):
    problem = Problem.load(name)
    pomis, mis, at_once = (
        considered_arms(Briefing.of(problem, 1, 1), each) for each in ("pomis", "mis", "all-at-once")
    )
    means = problem.optimum.interventional - problem.truth.table.gap.ravel()
    assert [len(pomis), len(mis), len(at_once), len(problem.arms)] == counts
    assert [problem.arms[arm] for arm in pomis if means[arm] > means.max() - 1e-9] == best
    assert (means[0], means.max(), means[at_once].max()) == pytest.approx(values, abs=1e-6)


def test_too_many_arms_are_refused_with_the_remedy():
    causes = {f"X{i}": "bernoulli(0.5)" for i in range(30)}
    with pytest.raises(WouldaError, match="max_targets"):
        Problem(SCM(equations={**causes, "Y": "X0"}), intervene=list(causes), reward="Y")


def chained():
    """Parents that cause each other, and share a cause that is not one."""
    equations = {
        "Z": "categorical([0.2, 0.3, 0.5])",
        "A": "bernoulli(0.1 + 0.3 * Z)",
        "B": "bernoulli(0.2 + 0.5 * A)",
        "C": "categorical([0.1, 0.2, 0.7]) if B ^ (Z == 1) else 0",
        "D": "bernoulli(0.3 + 0.4 * A)",
        "Y": "bernoulli((A + B + C + D) / 5)",
    }
    return Problem(SCM(equations=equations), intervene=["Z", "A", "C"], reward="Y")


@pytest.mark.parametrize("group_values", [2, 6])
@pytest.mark.parametrize("build", [chained, lambda: Problem.load("parallel-confounded", n=5, m=2)])
def test_the_mixture_is_the_joint_law_of_the_parents(build, group_values, monkeypatch):
    monkeypatch.setattr(laws_module, "ONE_TABLE_VALUES", 1)
    monkeypatch.setattr(laws_module, "_GROUP_VALUES", group_values)
    problem = build()
    laws = parent_laws(problem)
    sizes = [math.prod(map(len, group.values())) for group in laws.groups]
    mixed = [
        (laws.weights * laws.factors[:, range(len(sizes)), values].prod(axis=1)).sum(axis=0)
        for values in itertools.product(*map(range, sizes))
    ]
    names = [name for group in laws.groups for name in group]
    assert len(sizes) > 1
    assert sorted(names) == sorted(problem.graph.parents("Y"))
    assert np.ravel(mixed) == pytest.approx(joint(problem.intervened.network, [*names, ARM]).ravel())


def test_the_laws_of_the_parents_say_nothing_of_the_reward():
    one, other = (parent_laws(Problem.load("parallel", epsilon=epsilon)) for epsilon in (0.1, -0.4))
    assert np.array_equal(one.factors, other.factors)
    scm = SCM(equations={"X": "bernoulli(0.5)", "Y": "bernoulli(0.2 + 0.5 * X)", "Echo": "Y"})
    with pytest.raises(WouldaError, match="really causes"):
        parent_laws(Problem(scm, intervene=["X"], reward="Y", graph="X -> Echo -> Y"))
