"""The agent auto beside the published agents: on their own problems, on random ones, and where causality is no help

`ratio` is the regret of auto over that of the row's agent, and `worst` the mean of the worst 1% of runs. A random
row pools 20 problems, none of which was used to set the defaults, and `wins` is the share on which auto does better.
"""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from woulda._base import style
from woulda._base.arrays import Array
from woulda._base.statistics import stderr
from woulda.envs.problem import Problem
from woulda.experiments.api import run
from woulda.experiments.studies import Findings

HELD_OUT = range(100, 120)  # seeds of random problems

POMIS = {"name": "thompson", "arms": "pomis", "label": "thompson on POMIS"}
INFORMED = {"name": "thompson", "intent": True, "logs": True, "label": "thompson with intent and logs"}
INTENT = {"name": "thompson", "intent": True, "label": "thompson with intent"}
FUSERS = [INFORMED, "data-fusion", {"name": "data-fusion", "seeded": True, "label": "data-fusion, seeded"}]
TESTERS = ["parallel-bandit", "successive-rejects", "thompson"]
BOTH_LOGS = {"observational": 40_000, "experimental": 40_000}


class Race(NamedTuple):
    """A catalogue problem, or a family of random ones, and the agents that auto meets on it."""

    title: str
    problem: str
    parameters: dict[str, Any]
    rivals: list[Any]
    steps: int
    logs: dict[str, int] | None = None


_ACTION = {"shape": "action", "size": 1, "values": 4}
RACES = [
    *(
        Race(f"parallel, m = {m}", "parallel", {"m": m}, ["importance-bandit", *TESTERS], 400)
        for m in (10, 20, 30, 40, 48)
    ),
    Race("parallel-xor", "parallel-xor", {}, TESTERS, 400),
    Race("pomis-2", "pomis-2", {}, [POMIS], 1000),
    Race("pomis-3", "pomis-3", {}, [POMIS], 10_000),
    Race("greedier-casino", "greedier-casino", {}, FUSERS, 3000, BOTH_LOGS),
    Race("paradoxical-switching-4", "paradoxical-switching-4", {}, FUSERS, 3000, BOTH_LOGS),
    Race("random, one target", "random-bandit", {"size": 6, "max_targets": 1, "objective": "simple"}, TESTERS, 400),
    Race("random, any targets", "random-bandit", {"size": 5}, [POMIS], 2000),
    Race("random, intent and logs", "random-bandit", _ACTION, FUSERS, 3000, BOTH_LOGS),
    Race("random, intent and context", "random-bandit", {"shape": "action", "size": 5, "values": 3}, [INTENT], 3000),
    Race("no-confounding", "no-confounding", {}, ["thompson"], 1000),
    Race("sometimes-switch", "sometimes-switch", {}, ["thompson"], 1000),
    Race("random, unconfounded", "random-bandit", _ACTION | {"confounding": 0}, ["thompson"], 1000),
    Race(
        "random, confounded in the graph alone",
        "random-bandit",
        _ACTION | {"confounding": 0, "assume_edges": "X <-> Y"},
        ["thompson"],
        1000,
    ),
]


def study(runs: int = 1000, steps: int | None = None, seed: int = 0) -> Findings:
    """Simple or cumulative regret, as each problem asks, after the paper's number of steps unless `steps` is given."""
    summary = pl.DataFrame([row for race in RACES for row in _rows(race, runs, steps or race.steps, seed)])
    return {"summary": summary, "ratio": _figure(summary)}


def regrets(problem: Problem, agents: list[Any], runs: int, steps: int, seed: int, logs: Any) -> dict[str, Array]:
    """Each agent's regret in each run, of the kind that the problem asks for."""
    metric = "simple_regret" if problem.objective == "simple" else "counterfactual_regret"
    finals = run(problem, agents, runs, steps, seed, logs=logs, progress=False).per_run().filter(metric=metric)
    return {rows["agent"][0]: rows["value"].to_numpy() for rows in finals.partition_by("agent")}


def _rows(race: Race, runs: int, steps: int, seed: int) -> list[dict[str, Any]]:
    family = race.problem == "random-bandit"
    variants = [{"seed": number} for number in HELD_OUT[:runs]] if family else [{}]
    played = []
    for number, variant in enumerate(variants):
        problem = Problem.load(race.problem, **race.parameters, **variant)
        played.append(regrets(problem, ["auto", *race.rivals], runs // len(variants), steps, seed + number, race.logs))
    scores = {agent: np.array([each[agent] for each in played]) for agent in played[0]}  # [problem, run]
    return [
        {
            "problem": race.title,
            "agent": agent,
            "regret": values.mean(),
            "stderr": stderr(values.ravel()),
            "worst": np.sort(values.ravel())[-max(1, values.size // 100) :].mean(),
            "ratio": scores["auto"].mean() / values.mean() if agent != "auto" and values.any() else None,
            "wins": (scores["auto"].mean(axis=1) < values.mean(axis=1)).mean() if family and agent != "auto" else None,
        }
        for agent, values in scores.items()
    ]


def _figure(summary: pl.DataFrame) -> style.Figure:
    closest = summary.group_by("problem", maintain_order=True).agg(pl.col("ratio").max().fill_null(0))
    figure, (axes,) = style.panels(size=(6.4, 4.6))
    axes.barh(closest["problem"], closest["ratio"], color=style.colour("auto"))
    axes.axvline(1, color=style.GREY, linewidth=1)
    axes.set(xlabel="regret of auto, over that of its best rival", yticks=range(len(closest)))
    axes.invert_yaxis()
    axes.grid(visible=False)
    return figure
