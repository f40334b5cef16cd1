"""The batch simulator: many independent runs of one problem, in lockstep."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.problem import Problem
from woulda.envs.simulator.base import Options, Scenario, Simulator
from woulda.envs.simulator.compiled import CompiledSimulator

__all__ = ["Scenario", "Simulator", "simulate"]


def simulate(problem: Problem, runs: Sequence[int] | Array, seed: int, **options: Any) -> Simulator:
    """A simulator of the runs with these numbers, ready for their first action. `Options` lists the keywords.

    >>> casino = simulate(Problem.load("inevitable-regret"), range(4), seed=0, intent=True)
    >>> casino.step(1 - casino.intent).reward.tolist()
    [1.0, 1.0, 1.0, 1.0]
    """
    chosen = Options(**options)
    if problem.simulator:
        return problem.simulator(np.asarray(runs), seed, chosen)
    return CompiledSimulator(problem, np.asarray(runs), seed, chosen)
