"""The parallel bandit with a common cause Z of its `n` variables, which may be set too; `m` never occur unless set.
Lattimore, Lattimore and Reid (2016), "Causal Bandits: Learning Good Interventions via Causal Inference".
"""

from woulda.envs.catalogue.bandits.parallel import build as parallel
from woulda.envs.problem import Problem
from woulda.scm_core.model import SCM


def build(n: int = 50, m: int = 1, epsilon: float = 0.3) -> Problem:
    """`do(X1=1)` pays 1/2 + `epsilon`, and every other arm 1/2."""
    unconfounded = parallel(n, m, epsilon)
    causes = unconfounded.roles.targets
    swayed = dict.fromkeys(causes[m:], "bernoulli(0.65 if Z else 0.4)")
    equations = {"Z": "bernoulli(0.4)", **unconfounded.scm.equations, **swayed}
    scm = SCM(name="parallel-confounded", constants=unconfounded.scm.constants, equations=equations)
    edges = [f"Z -> {cause} -> Y" for cause in causes]
    return Problem(scm, intervene=[*causes, "Z"], max_targets=1, reward="Y", assume_edges=edges, objective="simple")
