"""Several decisions and soft arms: the optima of two influence diagrams, UC-DTR, and linear causal bandits

`value` is an optimum, or else an agent's regret against the best policy that is blind to intent. A regime takes two
steps an episode, so the default is 5,000 episodes. Its causal bounds are exact, as from endless natural logs.
"""

from typing import Any

import polars as pl

from woulda.envs.problem import Problem
from woulda.experiments.api import Results, run
from woulda.experiments.studies import Findings

METRIC = "interventional_regret"
OPTIMA = [
    ("oil-wildcatter", "optimum", {}, 22.5),
    ("pig-farm", "optimum", {}, 726.8121),
    ("pig-farm", "optimum with recall", {"recall": True}, 729.225),
]
REGIME_AGENTS = [
    "uc-dtr",
    {"name": "uc-dtr", "logs": True, "label": "uc-dtr with bounds"},
    {"name": "uc-dtr", "scale": 0.2, "label": "uc-dtr, radii x 0.2"},
    {"name": "uc-dtr", "scale": 0.2, "logs": True, "label": "uc-dtr with bounds, radii x 0.2"},
    "posterior-sampling",
    "q-learning",
]
SOFT_AGENTS = ["linsem-thompson", "linsem-ucb", "thompson", "ucb"]


def study(runs: int = 50, steps: int = 10_000, seed: int = 0, jobs: int | None = None) -> Findings:
    """The optima, the regrets on three treatment regimes, and those on `linear-soft`."""
    rows: list[dict[str, Any]] = []
    for name, what, parameters, reference in OPTIMA:
        optimum = Problem.load(name, **parameters).optimum.interventional
        rows.append({"problem": name, "of": what, "value": optimum, "stderr": None, "reference": reference})
    regimes = _regimes()
    labelled = [{"name": problem, "label": label} for label, problem in regimes.items()]
    logs = {"observational": 1, "expected": True}
    learned = run(labelled, REGIME_AGENTS, runs, steps, seed, jobs, logs=logs, metric=METRIC)
    for label, problem in regimes.items():
        rows += [*_regrets(learned, label), _fixed_pairs(label, problem, runs, max(steps // 2, 1), seed)]
    soft = run("linear-soft", SOFT_AGENTS, runs, steps, seed, jobs, metric=METRIC)
    rows += _regrets(soft, "linear-soft")
    return {"summary": pl.DataFrame(rows), "regimes": learned.plot(METRIC), "soft-arms": soft.plot(METRIC)}


def _regimes() -> dict[str, Problem]:
    """`treatment-regime` is written out as two decisions, for which logs can be expected counts."""
    unrolled = Problem.load("treatment-regime").scm.unroll(2)
    decisions = {"X_0": ["S_init"], "X_1": ["S_init", "X_0", "S_0"]}
    return {
        "treatment-regime": Problem(unrolled, decisions=decisions, reward="Y_1"),
        "relapse-regime": Problem.load("relapse-regime"),
        "relapse-regime, k = 4": Problem.load("relapse-regime", k=4),
    }


def _regrets(results: Results, problem: str) -> list[dict[str, Any]]:
    found = results.summary().filter(problem=problem, metric=METRIC)
    return found.select("problem", of="agent", value="mean", stderr=pl.col("stderr").round(9)).to_dicts()


def _fixed_pairs(label: str, problem: Problem, runs: int, episodes: int, seed: int) -> dict[str, Any]:
    """A bandit that sets both treatments at once. It also loses what the best regime has over the best pair."""
    bandit = Problem(problem.scm, intervene=list(problem.roles.decisions), reward=problem.reward)
    agent = {"name": "thompson", "arms": "all-at-once", "label": "thompson on fixed pairs"}
    (row,) = _regrets(run({"name": bandit, "label": label}, agent, runs, episodes, seed), label)
    lead = problem.optimum.interventional - bandit.optimum.interventional
    return row | {"value": row["value"] + episodes * lead}
