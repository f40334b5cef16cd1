"""The agent auto beside the published agents: on their own problems, on random ones, and where causality is no help

`ratio` is the regret of auto over that of the row's agent, and `worst` the mean of the worst 1% of runs. A random
row pools 20 problems, none of which was used to set the defaults, and `wins` is the share on which auto does better.
`late` is the share of cumulative regret that falls in the second half of a run, which is 0.5 if it grows linearly.

The table `sepsis` has the share of the gap from random play to the optimum that each agent's final policy has `closed`.
Its runs get longer until that is 90%.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from woulda._base import printing, style
from woulda._base.arrays import Array
from woulda._base.statistics import stderr
from woulda.envs.problem import Problem
from woulda.experiments.api import run
from woulda.experiments.studies import Findings

HELD_OUT = range(1000, 1020)  # seeds of random problems

POMIS = {"name": "thompson", "arms": "pomis", "label": "thompson on POMIS"}
INFORMED = {"name": "thompson", "intent": True, "logs": True, "label": "thompson with intent and logs"}
INTENT = {"name": "thompson", "intent": True, "label": "thompson with intent"}
FUSERS = [INFORMED, "data-fusion", {"name": "data-fusion", "seeded": True, "label": "data-fusion, seeded"}]
TESTERS = ["parallel-bandit", "successive-rejects", "thompson"]
PLANNERS = [
    {"name": name, "intent": True, "label": f"{name} with intent"}
    for name in ("posterior-sampling", "ucbvi", "q-learning")
]
REGIMES = ["ps-dtr", "ofu-dtr", "posterior-sampling", "q-learning"]
FLIPPED = {"problem": {"flip": "M1"}, "differs": ["M1"], "experimental": 2000}
BOTH_LOGS = {"observational": 40_000, "experimental": 40_000}

_SEPSIS_AGENTS = ["auto", {"name": "auto", "intent": False, "label": "auto without intent"}, "posterior-sampling"]
_SEPSIS_STEPS = (1000, 2000, 10_000, 50_000, 100_000, 150_000)
_SEPSIS_SHARE = 0.02  # of the runs
_ENOUGH = 0.9  # of the gap


class Race(NamedTuple):
    """A catalogue problem, or a family of random ones, and the agents that auto meets on it.

    A slow one is played in only a `share` of the runs.
    """

    title: str
    problem: str
    parameters: dict[str, Any]
    rivals: list[Any]
    steps: int
    logs: dict[str, Any] | None = None
    share: float = 1.0

    def problems(self, runs: int) -> list[Problem]:
        """The one problem, or as many held-out ones as there are runs for."""
        if not self.problem.startswith(("random-", "linear-soft")):
            return [Problem.load(self.problem, **self.parameters)]
        return [Problem.load(self.problem, **self.parameters, seed=seed) for seed in HELD_OUT[: self.runs(runs)]]

    def runs(self, runs: int) -> int:
        """Its part of a study's runs."""
        return math.ceil(self.share * runs)


class Regrets(NamedTuple):
    """An agent's regret in each run, and its mean halfway through if it is cumulative. A first axis may be problems."""

    final: Array
    halfway: Array


_ACTION = {"shape": "action", "size": 1, "values": 4}
_WIDE = {"levers": 8, "mediators": 6, "parents": 3}
RACES = [
    Race("network", "random-network", {}, [POMIS], 2000),
    Race("network, two confounders", "random-network", {"confounders": 2}, [POMIS], 2000),
    Race("network, 15 variables", "random-network", _WIDE, [POMIS], 2000, share=0.2),
    Race("network, unknown graph", "random-network", {"graph": "unknown"}, ["thompson"], 2000, share=0.2),
    Race("network, logs from elsewhere", "random-network", {}, [POMIS], 2000, {"sources": [FLIPPED]}, share=0.2),
    Race("factored MDP", "random-factored-mdp", {}, PLANNERS, 6000, share=0.2),
    Race("relapse-regime, k = 4", "relapse-regime", {"k": 4}, REGIMES, 10_000, share=0.4),
    Race("linear-soft", "linear-soft", {}, ["linsem-thompson", "thompson"], 2000, share=0.2),
    Race("contextual", "contextual", {}, ["linucb", "linear-thompson"], 2000, share=0.2),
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
    rows = []
    for race in RACES:
        rows += compared(race.title, played(race, race.problems(runs), runs, steps, seed))
    summary = printing.frame(rows)
    lengths = (steps,) if steps else _SEPSIS_STEPS
    sepsis = printing.frame(list(_on_sepsis(math.ceil(_SEPSIS_SHARE * runs), lengths, seed)))
    return {"summary": summary, "sepsis": sepsis, "ratio": _figure(summary)}


def regrets(problem: Problem, agents: list[Any], runs: int, steps: int, seed: int, logs: Any) -> dict[str, Regrets]:
    """Each agent's regret, of the kind that the problem asks for."""
    metric = "simple_regret" if problem.objective == "simple" else "counterfactual_regret"
    results = run(problem, agents, runs, steps, seed, logs=logs, progress=False)
    curves = results.curves().filter(metric="counterfactual_regret")
    found = {}
    for rows in results.per_run().filter(metric=metric).partition_by("agent"):
        curve = curves.filter(agent=rows["agent"][0])
        halfway = np.nan if metric == "simple_regret" else np.interp(steps / 2, curve["step"], curve["mean"])
        found[rows["agent"][0]] = Regrets(rows["value"].to_numpy(), np.asarray(halfway))
    return found


def played(
    race: Race, problems: list[Problem], runs: int, steps: int | None, seed: int, auto: Any = "auto"
) -> dict[str, Regrets]:
    """The regrets of auto and of its rivals, by problem. The race's runs are shared out among the problems."""
    each = race.runs(runs) // len(problems)
    found = [
        regrets(problem, [auto, *race.rivals], each, steps or race.steps, seed + number, race.logs)
        for number, problem in enumerate(problems)
    ]
    return {agent: Regrets(*map(np.array, zip(*(one[agent] for one in found), strict=True))) for agent in found[0]}


def compared(title: str, scores: dict[str, Regrets]) -> list[dict[str, Any]]:
    """A row of the table for each agent."""
    own = scores["auto"].final
    rows = []
    for agent, (final, halfway) in scores.items():
        is_rival = agent != "auto"
        mean = final.mean()
        row = {
            "problem": title,
            "agent": agent,
            "regret": mean,
            "stderr": stderr(final.ravel()),
            "worst": worst(final),
            "late": 1 - halfway.mean() / mean if mean and not np.isnan(halfway).any() else None,
            "ratio": own.mean() / mean if is_rival and mean else None,
            "wins": (own.mean(axis=1) < final.mean(axis=1)).mean() if is_rival and len(final) > 1 else None,
            "runs": final.size,
        }
        rows.append(row)
    return rows


def worst(losses: Array) -> float:
    """The mean of the highest 1%, or the highest of fewer than 100.

    >>> worst(np.arange(200)), worst(np.arange(10))
    (198.5, 9.0)
    """
    return float(np.sort(losses.ravel())[-max(1, losses.size // 100) :].mean())


def _on_sepsis(runs: int, lengths: tuple[int, ...], seed: int) -> Iterator[dict[str, Any]]:
    problem = Problem.load("sepsis")
    gap = problem.optimum.counterfactual - problem.random_value
    for agent in (*_SEPSIS_AGENTS, *PLANNERS):
        for steps in lengths:
            finals = run(problem, agent, runs, steps, seed, progress=False).per_run().filter(metric="final_return")
            closed = (finals["value"].to_numpy() - problem.random_value) / gap
            row = {"agent": finals["agent"][0], "steps": steps, "closed": closed.mean(), "stderr": stderr(closed)}
            yield row | {"worst": -worst(-closed), "runs": runs}
            if closed.mean() >= _ENOUGH:
                break


def _figure(summary: pl.DataFrame) -> style.Figure:
    closest = summary.group_by("problem", maintain_order=True).agg(pl.col("ratio").max().fill_null(0))
    figure, (axes,) = style.panels(size=(6.4, 6.4))
    axes.barh(closest["problem"], closest["ratio"], color=style.colour("auto"))
    axes.axvline(1, color=style.GREY, linewidth=1)
    axes.set(xlabel="regret of auto, over that of its best rival", yticks=range(len(closest)))
    axes.invert_yaxis()
    axes.grid(visible=False)
    return figure
