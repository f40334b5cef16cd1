"""Two treatments in a row, chosen by a physician who sees a lasting hidden condition that also decides the outcome.
After Zhang and Bareinboim (2019), "Near-Optimal Reinforcement Learning in Dynamic Treatment Regimes".
"""

from woulda.envs.problem import Problem
from woulda.errors import WouldaError
from woulda.scm_core.model import SCM


def build(strength: float = 3.0, low: float = -1.0, points: int = 1000) -> Problem:
    """U is uniform on `points` midpoints of (`low`, 1), and adds `strength * U` to the log-odds of treating.

    With `low = 0`, as in Causal-Gymnasium, U cannot change the outcome and nothing is confounded.
    """
    if not 1 <= points <= 2000:
        raise WouldaError(f"The treatment regime takes from 1 to 2,000 points, not {points}.")
    scm = SCM(
        name="treatment-regime",
        hidden=["U"],
        constants={"strength": strength, "low": low, "points": points, "even": [1 / points] * points},
        initial={"U": "low + (1 - low) * (categorical(even) + 0.5) / points", "S": "bernoulli(0.5)", "S1": 0, "X": 0},
        equations={
            "U": "prev(U)",
            "X": "bernoulli(sigmoid(3 * prev(S) + strength * U))",
            "S": "bernoulli(sigmoid(0.1 + 0.1 * prev(S) + 0.1 * X))",
            "S1": "prev(S)",
            "Y": "t == 1 and U > prev(S1) + prev(X) * (1 + prev(S1)) - X * (1 - prev(S) + prev(X))",
        },
    )
    return Problem(scm, action="X", reward="Y", observe=["t", "prev(S1)", "prev(X)", "prev(S)"], horizon=2)
