"""Counterfactual regret minimisation with replay and with importance weighting, beside planning in the same model

A round is one episode. An agent is within 5% of the optimum from the checkpoint after which its mean regret in a round
stays below 5% of the optimum's value. `growth` is the power of the rounds at which regret grows over the last three
quarters of the run: 1 is linear.
"""

from typing import Any

import numpy as np
import polars as pl

from woulda.envs.problem import Problem
from woulda.experiments.api import run
from woulda.experiments.studies import Findings

AGENTS = [
    {"name": "counterfactual-regret", "model": True, "label": "regret matching, replay"},
    {"name": "counterfactual-regret", "model": False, "label": "regret matching, importance weights"},
    {"name": "model-planning", "label": "planning in the model"},
]
METRIC = "counterfactual_regret"


def study(runs: int = 100, steps: int = 9000, seed: int = 0, jobs: int | None = None) -> Findings:
    """Regret on the greedy casino, and on `medical` at horizon 3."""
    problems = [Problem.load("greedy-casino"), Problem.load("medical", horizon=3)]
    results = run(problems, AGENTS, runs, steps, seed, jobs, metric=METRIC)
    curves = results.curves().filter(metric=METRIC)
    rows = [
        _row(problem, curve)
        for problem in problems
        for curve in curves.filter(problem=problem.name).partition_by("agent")
    ]
    return {"summary": pl.DataFrame(rows), "regret": results.plot(METRIC)}


def _row(problem: Problem, curve: pl.DataFrame) -> dict[str, Any]:
    rounds = curve["step"].to_numpy() / (problem.horizon or 1)
    regret = curve["mean"].to_numpy()
    far = np.diff(regret, prepend=0) / np.diff(rounds, prepend=0) > 0.05 * problem.optimum.counterfactual
    close = 1 + np.flatnonzero(far).max(initial=-1)
    early = np.searchsorted(rounds, rounds[-1] / 4)
    growth = np.log(regret[-1] / regret[early]) / np.log(rounds[-1] / rounds[early]) if regret[early] > 1e-9 else None
    return {
        "problem": problem.name,
        "agent": curve["agent"][0],
        "regret": regret[-1],
        "stderr": curve["stderr"][-1],
        "growth": growth,
        "within_5_percent_by_round": None if far[-1] else round(rounds[close]),
    }
