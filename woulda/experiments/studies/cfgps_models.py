"""When counterfactuals pay: cf-gps, mb-ps and PPO with a true, a learned and two wrong models

The problems are finite, continuous and partly observed. One wrong model has the wrong law for some noise, and the other
a wrong equation. The lead is that of cf-gps over mb-ps on the same model. PPO has no model, and is shown with the same
real steps and with ten times as many.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import polars as pl

from woulda.envs.problem import Problem
from woulda.experiments.studies import Findings
from woulda.experiments.studies._searches import Trained, tuned_ppo_for

Changes = Mapping[str, Mapping[str, object]]
"""New entries for some tables of a model."""

# Each problem's parameters, its wrong law, and its wrong equation.
PROBLEMS: dict[str, tuple[dict[str, object], Changes, Changes]] = {
    "inventory": (
        {"horizon": 5},
        {"noise": {"demand": "bernoulli(0.3)"}},
        {"equations": {"Y": "X ^ demand ^ bernoulli(0.1)"}},
    ),
    "crosswind": ({}, {"noise": {"blast": "normal(0, 1)"}}, {"constants": {"power": 2.5}}),
    "brake-light": (
        {},
        {"initial": {"hazard": "bernoulli(0.02)"}, "equations": {"hazard": "prev(hazard) ^ bernoulli(0.005)"}},
        {"equations": {"Y": "brake or not hazard"}},
    ),
}


def study(runs: int = 8, steps: int = 2000, seed: int = 0) -> Findings:
    """`runs` of each search, each of `steps` real steps."""
    rows = []
    for name, (parameters, law, equation) in PROBLEMS.items():
        problem = Problem.load(name, **parameters)
        models = {
            "true model": problem,
            "learned model": None,
            "wrong law": changed(problem, law),
            "wrong equation": changed(problem, equation),
        }
        for given, model in models.items():
            guided, unguided = (Trained.of(problem, each, runs, steps, seed, model) for each in ("cf-gps", "mb-ps"))
            rows.append({"problem": name, "agent": "cf-gps", "given": given, **guided.row(unguided)})
            rows.append({"problem": name, "agent": "mb-ps", "given": given, **unguided.row()})
        for length in (steps, 10 * steps):
            ppo = Trained.of(problem, tuned_ppo_for(problem), runs, length, seed)
            rows.append({"problem": name, "agent": "ppo", "given": "nothing", **ppo.row()})
    return {"summary": pl.DataFrame(rows)}


def changed(problem: Problem, changes: Changes) -> Problem:
    """The problem with those entries in its model."""
    scm = problem.scm
    tables: dict[str, Any] = {table: {**getattr(scm, table), **entries} for table, entries in changes.items()}
    return Problem(dataclasses.replace(scm, **tables), **problem.roles.model_dump(exclude_defaults=True))
