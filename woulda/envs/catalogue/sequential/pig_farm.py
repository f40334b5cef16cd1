"""Each month but the last, a farmer tests a pig and decides whether to treat it, seeing only that month's test.
A treatment costs 100, and the pig sells for 1000, or 300 if it is ill. Left alone, the farmer mostly follows the test.
After Lauritzen and Nilsson (2001), "Representing and Solving Decision Problems with Limited Information".
"""

from woulda.envs.problem import Problem
from woulda.errors import WouldaError
from woulda.scm_core.model import SCM


def build(months: int = 4, recall: bool = False) -> Problem:
    """With `recall`, each decision also sees all earlier tests and treatments."""
    if not 3 <= months <= 24:
        raise WouldaError(f"The pig farm takes from 3 to 24 months, not {months}.")
    equations = {"ill1": "bernoulli(0.1)"}
    decisions = {}
    earlier: list[str] = []
    for month in range(1, months):
        ill, test, treat = f"ill{month}", f"positive{month}", f"treat{month}"
        equations[test] = f"bernoulli(0.8 if {ill} else 0.1)"
        equations[treat] = f"bernoulli(0.8 if {test} else 0.1)"
        equations[f"ill{month + 1}"] = f"bernoulli([[0.2, 0.1], [0.9, 0.5]][{ill}][{treat}])"
        decisions[treat] = [*earlier, test]
        if recall:
            earlier += [test, treat]
    equations["profit"] = f"(300 if ill{months} else 1000) - " + " - ".join(f"100 * {treat}" for treat in decisions)
    scm = SCM(name="pig-farm", hidden=[f"ill{month + 1}" for month in range(months)], equations=equations)
    return Problem(scm, decisions=decisions, reward="profit")
