"""A random linear Gaussian model, the same for a given `seed`, in which each of `nodes` variables has one alternative
mechanism. They stand in layers of `width`, and each reads the whole layer before it, as the reward Y does the last.
Up to 16 nodes, arms are numbered. The graph is the hierarchical one of Varici, Shanmugam, Sattigeri and Tajer (2023),
"Causal Bandits for Linear Structural Equation Models".
"""

import numpy as np

from woulda.envs.problem import Problem
from woulda.errors import WouldaError
from woulda.scm_core.model import SCM


def build(nodes: int = 8, width: int = 3, seed: int = 0) -> Problem:
    """Every mechanism has noise of variance 1, and an intercept and weights of its own: 0.25 to 1, of either sign."""
    if not (1 <= nodes <= 200 and 1 <= width <= 20 and seed >= 0):
        raise WouldaError("linear-soft needs 1 to 200 nodes, a width from 1 to 20, and a seed of 0 or more.")
    rng = np.random.default_rng(seed)

    def mechanism(causes: list[str]) -> str:
        weights = rng.uniform(0.25, 1, len(causes) + 1) * rng.choice([-1, 1], len(causes) + 1)
        terms = [f"{weight:.2f} * {cause}" for weight, cause in zip(weights, causes, strict=False)]
        return " + ".join([*terms, f"normal({weights[-1]:.2f}, 1)"]).replace("+ -", "- ")

    equations = {}
    alternatives = {}
    before: list[str] = []
    for end in reversed(range(nodes, 0, -width)):  # The first layer has what is left over.
        layer = [f"X{number + 1}" for number in range(max(end - width, 0), end)]
        for name in layer:
            equations[name] = mechanism(before)
            alternatives[name] = [mechanism(before)]
        before = layer
    scm = SCM(name="linear-soft", equations={**equations, "Y": mechanism(before)})
    return Problem(scm, intervene=alternatives, reward="Y")
