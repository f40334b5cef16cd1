"""Two treatments in a row, each best matched to the state before it. The physician seldom matches the second to
patients whose hidden constitution is strong, so in the logs matching looks harmful.
A dynamic treatment regime, as in Zhang and Bareinboim (2019).
"""

from woulda.envs.problem import Problem
from woulda.errors import WouldaError
from woulda.scm_core.model import SCM


def build(k: int = 1) -> Problem:
    """With `k` over 1, each stage also shows an irrelevant covariate with `k` values, W1 or W2."""
    if not 1 <= k <= 100:
        raise WouldaError(f"The relapse regime's covariates take from 1 to 100 values, not {k}.")
    equations = {
        "U": "bernoulli(0.5)",
        "S1": "bernoulli(0.5)",
        "X1": "S1 ^ bernoulli(0.8)",
        "S2": "bernoulli(0.2 + 0.6 * (X1 == S1))",
        "X2": "S2 ^ bernoulli(0.98 if U else 0.6)",
        "Y": "bernoulli(0.05 + 0.3 * S2 + 0.2 * (X2 == S2) + 0.4 * U)",
    }
    first, second = ["S1"], ["S2"]
    if k > 1:
        equations |= dict.fromkeys(("W1", "W2"), f"categorical({[1 / k] * k})")
        first.append("W1")
        second.append("W2")
    scm = SCM(name="relapse-regime", hidden=["U"], equations=equations)
    return Problem(scm, decisions={"X1": first, "X2": [*first, "X1", *second]}, reward="Y")
