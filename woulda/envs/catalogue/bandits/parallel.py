"""Independent causes of one reward, of which only X1 matters; `m` of the `n` never occur unless they are set.
Lattimore, Lattimore and Reid (2016), "Causal Bandits: Learning Good Interventions via Causal Inference".
"""

from woulda.envs.problem import Problem
from woulda.errors import WouldaError
from woulda.scm_core.model import SCM


def build(n: int = 50, m: int = 2, epsilon: float = 0.3) -> Problem:
    """`do(X1=1)` pays 1/2 + `epsilon`, and every other arm 1/2."""
    if not 1 <= m <= n <= 2000:
        raise WouldaError(f"The parallel bandit needs 1 <= m <= n <= 2000, not m = {m} and n = {n}.")
    causes = {f"X{i}": f"bernoulli({0 if i <= m else 0.5})" for i in range(1, n + 1)}
    scm = SCM(
        name="parallel", constants={"epsilon": epsilon}, equations={**causes, "Y": "bernoulli(0.5 + epsilon * X1)"}
    )
    edges = [f"{cause} -> Y" for cause in causes]  # The true graph would give the best arm away.
    return Problem(scm, intervene=list(causes), max_targets=1, reward="Y", assume_edges=edges, objective="simple")
