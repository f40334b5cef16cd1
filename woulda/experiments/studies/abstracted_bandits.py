"""Three ways to carry a bandit over to a coarser one, along exact and inexact maps (Zennaro et al., 2024)

Each run first plays UCB on the base for as many `steps`, which are not scored.
"""

from typing import Any

import polars as pl

from woulda._base.limits import MAX_OBJECTS
from woulda.envs.problem import Problem
from woulda.experiments.api import run
from woulda.experiments.studies import Findings
from woulda.offline.abstraction.maps import Abstraction
from woulda.scm_core.model import SCM

BASE = {"T": "bernoulli(0.2)", "M": "bernoulli(0.8 - 0.6 * T)", "Y": "bernoulli(0.3 + 0.4 * M)"}
SWAPPED = {"T": [1, 0], "Y": [1, 0]}
CASES: dict[str, tuple[float, str, dict[str, list[int]]]] = {  # the chances of T and Y, and the maps of values
    "exact": (0.2, "0.62 - 0.24 * T", {}),
    "exact, rewards swapped": (0.8, "0.62 - 0.24 * T", SWAPPED),
    "inexact, rewards swapped": (0.8, "0.3 + 0.4 * T", SWAPPED),
}
WAYS = ("optimum", "imitation", "expectation")


def case(name: str) -> tuple[Problem, Abstraction]:
    """An abstract bandit without the mediator, and the map onto it."""
    treated, paid, values = CASES[name]
    coarse = {"T": f"bernoulli({treated})", "Y": f"bernoulli({paid})"}
    base, abstract = (Problem(SCM(equations=each), intervene=["T"], reward="Y") for each in (BASE, coarse))
    return abstract, Abstraction(base, abstract, values=values)


def study(runs: int = 200, steps: int = 1000, seed: int = 0, jobs: int | None = None) -> Findings:
    """The regret of each way, beside that of UCB with no base."""
    rows: list[dict[str, Any]] = []
    for name in CASES:
        problem, abstraction = case(name)
        agents = [abstraction.transfer(way, min(max(steps, 1), MAX_OBJECTS)) for way in WAYS]
        summary = run(problem, ["ucb", *agents], runs, steps, seed, jobs).summary()
        for agent, mean, stderr in summary.filter(metric="interventional_regret")["agent", "mean", "stderr"].rows():
            rows.append({"map": name, "error": abstraction.error, "agent": agent, "regret": mean, "stderr": stderr})
    return {"summary": pl.DataFrame(rows).with_columns(pl.col("stderr").cast(pl.Float64).round(9))}
