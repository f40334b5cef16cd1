"""Optima and regret, computed from the model."""

from woulda.envs.problem import Problem
from woulda.envs.truth.bandit import bandit_truth
from woulda.envs.truth.base import Truth


def find_truth(problem: Problem) -> Truth:
    """The best references that the model allows."""
    if problem.sequential:
        from woulda.envs.truth.sequential import sequential_truth

        return sequential_truth(problem)
    if problem.observations.count and len(problem.arms) and (truth := bandit_truth(problem)):
        return truth
    from woulda.envs.truth.continuous import continuous_truth

    return continuous_truth(problem)
