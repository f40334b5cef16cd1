"""A parallel bandit whose common cause Z cannot be set, so that seeing X21 = 0 looks better than setting it is.
Lattimore, Lattimore and Reid (2016), "Causal Bandits: Learning Good Interventions via Causal Inference".
"""

from woulda.envs.problem import Problem
from woulda.scm_core.model import SCM


def build() -> Problem:
    """Setting X7 or X21 pays from 0.44 to 0.56, and every other arm 0.62."""
    probabilities = ["1 / 6"] * 6 + ["0.8 if Z else 0.2"] + ["0.3 if Z else 0.7"] * 14
    causes = {f"X{i}": f"bernoulli({probability})" for i, probability in enumerate(probabilities, 1)}
    scm = SCM(name="parallel-xor", equations={"Z": "bernoulli(0.6)", **causes, "Y": "X7 ^ X21"})
    edges = [f"Z -> {cause} -> Y" for cause in causes]
    return Problem(scm, intervene=list(causes), max_targets=1, reward="Y", assume_edges=edges, objective="simple")
