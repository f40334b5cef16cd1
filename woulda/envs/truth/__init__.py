"""Optima and regret, computed from the model."""

from woulda.envs.problem import Problem
from woulda.envs.truth.bandit import bandit_truth
from woulda.envs.truth.base import Optimum, Truth


def find_truth(problem: Problem) -> Truth:
    """The best references that the model allows."""
    if not problem.sequential and problem.observations.count and len(problem.arms):
        return bandit_truth(problem)
    return Truth(Optimum(note="The observations or actions are not finite."))
