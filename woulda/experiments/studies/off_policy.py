"""Each off-policy estimator's error and coverage as hidden confounding grows.

In three small problems, a hidden coin sways the logged action more and more, and also moves the reward. The point
estimators agree with each other and drift from the truth together, while their intervals stay narrow. The bounds keep
the truth, and an instrument or a proxy recovers it. `steps` is the number of episodes in each log.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from woulda._base import style
from woulda.envs.logs.collect import collect
from woulda.envs.problem import Problem
from woulda.experiments.studies import Findings
from woulda.offline.offpolicy.api import evaluate
from woulda.offline.offpolicy.estimate import Estimate
from woulda.scm_core.model import SCM

SWAYS = (0.0, 0.25, 0.5, 1.0, 1.5)  # how far the hidden coin moves the log odds of the action, either way


class Setup(NamedTuple):
    """A problem, the policy to value in it, and the options of `evaluate`."""

    problem: Problem
    policy: str
    options: dict[str, Any]


def setup(name: str, sway: float) -> Setup:
    """The "bandit", "MDP" or "POMDP", with a hidden coin of some sway."""

    def problem(equations: dict[str, str], model: dict[str, Any], **roles: Any) -> Problem:
        return Problem(SCM(equations=equations, constants={"sway": sway}, **model), action="X", reward="Y", **roles)

    coin = "bernoulli(0.5)"
    odds = {"sensitivity": [math.exp(2 * sway)]}  # the coin's two sides differ by this much, so the bounds are valid
    if name == "bandit":
        equations = {
            "C": coin,
            "Z": coin,
            "X": "bernoulli(sigmoid(sway * (2 * U - 1) + 2 * C + 2 * Z - 2))",
            "Y": "bernoulli(0.1 + 0.1 * X + 0.3 * C + 0.4 * U)",
        }
        bandit = problem(equations, {"noise": {"U": coin}}, observe="C", feedback="Z")
        return Setup(bandit, "always:1", odds | {"instrument": "Z"})
    if name == "MDP":
        equations = {
            "X": "bernoulli(sigmoid(sway * (2 * U - 1) + prev(S) - 0.5))",
            "S": "bernoulli(0.2 + 0.3 * X + 0.3 * U)",
            "Y": "bernoulli(0.1 + 0.4 * prev(S) + 0.4 * U)",
        }
        chain = problem(equations, {"noise": {"U": coin}, "initial": {"S": coin}}, observe="prev(S)", horizon=3)
        return Setup(chain, "always:1", odds)
    equations = {
        "C": "prev(H) ^ bernoulli(0.2)",
        "W": "prev(H) ^ bernoulli(0.2)",
        "X": "bernoulli(sigmoid(sway * (2 * prev(H) - 1)))",
        "Y": "X == prev(H)",
        "H": "bernoulli([[0.1, 0.4], [0.7, 0.9]][prev(H)][X])",
    }
    veiled = problem(equations, {"hidden": "H", "initial": {"H": coin}}, observe="C", feedback="W", horizon=3)
    return Setup(
        veiled, "C", {"proxy": "W", "estimators": ["naive", "ipw", "snipw", "per-decision", "proximal", "manski"]}
    )


def _scores(setup: Setup, runs: int, episodes: int, seed: int) -> Iterator[dict[str, Any]]:
    """The truth comes from playing the policy, for 250 times as many episodes as a log has, up to a limit."""
    truth = float(collect(setup.problem, setup.policy, min(250 * episodes, 10**6), seed=seed).returns().mean())
    found: dict[str, list[Estimate]] = defaultdict(list)
    for run in range(runs):
        log = collect(setup.problem, "natural", episodes, seed=(seed + 1) * 10**9 + run)
        for row in evaluate(log, setup.policy, seed=run, **setup.options).estimates[1:]:
            found[row.estimator].append(row)
    for name, rows in found.items():
        errors = np.array([row.value - truth for row in rows if row.value is not None])
        ends = np.array([(row.low, row.high) for row in rows if row.reliable], dtype=float).reshape(-1, 2)
        yield {
            "estimator": name,
            "truth": truth,
            "bias": errors.mean() if len(errors) else None,
            "rmse": math.sqrt(np.mean(errors**2)) if len(errors) else None,
            "coverage": np.mean((ends[:, 0] <= truth) & (truth <= ends[:, 1])) if len(ends) else None,
            "width": np.diff(ends).mean() if len(ends) else None,
            "reliable": len(ends) / runs,
        }


def study(runs: int = 200, steps: int = 2000, seed: int = 0) -> Findings:
    """One row for each problem, sway and estimator. Coverage counts only the logs that gave an interval."""
    rows = [
        {"problem": name, "sway": sway} | row
        for name in ("bandit", "MDP", "POMDP")
        for sway in SWAYS
        for row in _scores(setup(name, sway), runs, steps, seed)
    ]
    table = pl.DataFrame(rows, infer_schema_length=None)
    figure, axes = style.panels(6)
    for place, (name, part) in enumerate(table.partition_by("problem", as_dict=True).items()):
        for (estimator,), line in part.partition_by("estimator", as_dict=True).items():
            for panel, measure in ((axes[place], "rmse"), (axes[place + 3], "coverage")):
                if line[measure].is_not_null().any():
                    panel.plot(line["sway"], line[measure], **style.pen(estimator, marker=True))
        axes[place].set(title=name[0], ylabel="root mean squared error", ylim=(0, None))
        axes[place + 3].set(xlabel="sway of the hidden cause (log odds)", ylabel="coverage of the 95% interval")
        axes[place + 3].axhline(0.95, color=style.GREY, linewidth=0.8, zorder=0)
    style.legend(figure)
    return {"summary": table, "estimators": figure}
