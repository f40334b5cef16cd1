"""Each causal bandit agent where its assumption holds and where it is false, beside agents that do without it

Regret is simple or cumulative, as the problem asks. Where the false assumption is a graph, agents are briefed with it.
`worst` is the mean of the worst 1% of runs. A second table follows auto for 10,000 steps under false graphs, with the
columns of the study `auto`. On a network, `thompson on POMIS` has the same arms as auto.
"""

import math
from typing import Any, NamedTuple

import polars as pl

from woulda._base import printing, style
from woulda._base.arrays import Array
from woulda._base.statistics import stderr
from woulda.agents.briefed import considered_arms
from woulda.envs.briefing import Briefing
from woulda.envs.problem import Problem
from woulda.experiments.studies import Findings
from woulda.experiments.studies.auto import (
    FLIPPED,
    INTENT,
    PLANNERS,
    POMIS,
    Race,
    Regrets,
    compared,
    played,
    regrets,
    worst,
)

_PHASES = 50  # of a world that changes after the first
_LONG_RUN = 10_000
_USUAL_STEPS = 3000

_FLAT = [POMIS, "thompson"]
FALSE_GRAPHS = [
    Race("not-benign", "not-benign", {"graph": "A -> Z -> Y"}, ["thompson"], _LONG_RUN),
    Race("network", "random-network", {"missing": 1}, _FLAT, _LONG_RUN),
    Race("network, two confounders", "random-network", {"missing": 1, "confounders": 2}, _FLAT, _LONG_RUN),
    Race("factored MDP", "random-factored-mdp", {"missing": 1}, PLANNERS[:1], _LONG_RUN, share=0.2),
]


class Case(NamedTuple):
    """An assumption, a problem where it `holds` and one where it `fails`, and agents that make it or do `without`."""

    assumption: str
    holds: Problem
    fails: Problem
    agents: list[Any]
    without: list[Any]
    logs: dict[str, Any] | None = None
    most_runs: int | None = None


def cases(steps: int) -> list[Case]:
    """The assumptions, with problems for runs of this length."""
    load = Problem.load
    then = [[[0.1, 0.6]] * 2] * 2  # payouts that ignore what drives the intent
    now = [[[0.95, 0.7]] * 2] * 2
    changed = {"every": max(1, steps // _PHASES), "payout": [then, *[now] * _PHASES]}
    unlinked = "; ".join(f"X{number} -> Y" for number in range(1, 22))
    trials = min(20, max(1, steps // 40))
    return [
        Case(
            "the graph shows every hidden cause",
            holds=load("pomis-2"),
            fails=load("pomis-2", graph="Z -> X -> Y"),
            agents=[POMIS, "auto"],
            without=["thompson"],
        ),
        Case(
            "seeing a cause is as good as setting it",
            holds=load("parallel", n=21),
            fails=load("parallel-xor", graph=unlinked, assume_edges=[]),
            agents=["parallel-bandit", "auto"],
            without=["successive-rejects"],
        ),
        Case(
            "arms act only through the reward's parents",
            holds=load("benign"),
            fails=load("not-benign", graph="A -> Z -> Y"),
            agents=["c-ucb", "c-thompson", "hac-ucb", "auto"],
            without=["thompson"],
        ),
        Case(
            "the same, for simple regret",
            holds=load("benign", objective="simple"),
            fails=load("not-benign", objective="simple", graph="A -> Z -> Y"),
            agents=["importance-bandit", "auto"],
            without=["successive-rejects"],
        ),
        Case(
            "logged actions were not confounded",
            holds=load("no-confounding", graph="X -> Y"),
            fails=load("misleading-logs", graph="X -> Y"),
            agents=[{"name": "thompson", "logs": True, "label": "thompson with logs"}, "auto"],
            without=["b-kl-ucb"],
            logs={"observational": 5000},
        ),
        Case(
            "logs come from the world being played",
            holds=load("no-confounding", payout=now),
            fails=load("no-confounding", drift=changed),
            agents=["causal-thompson", "data-fusion", "b-kl-ucb", "auto"],
            without=[INTENT],
            logs={"observational": 5000, "experimental": 5000},
        ),
        Case(
            "another domain differs only where it is said to",
            holds=load("random-network", flip="M1"),
            fails=load("random-network", flip="M3"),
            agents=["auto"],
            without=[POMIS, {"name": "auto", "logs": False, "label": "auto without logs"}],
            logs={"sources": [FLIPPED | {"problem": "random-network"}]},
        ),
        Case(
            "the world stays the same",
            holds=load("greedy-casino"),
            fails=load("drifting-casino"),
            agents=["causal-thompson", "auto"],
            without=[INTENT | {"forgetting": 0.99, "label": "thompson with intent, forgetting"}],
        ),
        Case(
            "the graph shows every cause",
            holds=load("cbo-toy"),
            fails=load("cbo-toy", graph="Z <- X -> Y -> reward"),
            agents=[{"name": "cbo", "trials": trials, "label": "cbo"}],
            without=[{"name": "bo", "trials": trials, "label": "bo"}],
            most_runs=4,  # Gaussian processes are slow.
        ),
    ]


def study(runs: int = 200, steps: int | None = None, seed: int = 0) -> Findings:
    """Each agent's regret on both problems of each case."""
    usual = steps or _USUAL_STEPS
    summary = pl.DataFrame([row for case in cases(usual) for row in _rows(case, runs, usual, seed)])
    misled = [row for race in FALSE_GRAPHS for row in _misled(race, runs, steps, seed)]
    return {"summary": summary, "false-graphs": printing.frame(misled), "regret": _figure(summary)}


def _misled(race: Race, runs: int, steps: int | None, seed: int) -> list[dict[str, Any]]:
    """The rows of a race, and again for those of its problems in which the false graph keeps a best arm."""
    problems = race.problems(runs)
    scores = played(race, problems, runs, steps, seed)
    rows = compared(race.title, scores)
    kept = [POMIS in race.rivals and _keeps_a_best_arm(problem) for problem in problems]
    if any(kept):
        some = {agent: Regrets(final[kept], halfway[kept]) for agent, (final, halfway) in scores.items()}
        rows += compared(f"{race.title}, best arm kept", some)
    return rows


def _keeps_a_best_arm(problem: Problem) -> bool:
    arms = considered_arms(Briefing.of(problem, runs=1, steps=1), "pomis").tolist()
    return any(math.isclose(problem.value(arm), problem.optimum.interventional) for arm in arms)


def _rows(case: Case, runs: int, steps: int, seed: int) -> list[dict[str, Any]]:
    agents = case.agents + case.without
    runs = min(runs, case.most_runs or runs)
    holds = regrets(case.holds, agents, runs, steps, seed, case.logs)
    fails = regrets(case.fails, agents, runs, steps, seed, case.logs)
    return [
        {
            "assumption": case.assumption,
            "agent": agent,
            "assumes": place < len(case.agents),
            **_described("holds", holds[agent].final),
            **_described("fails", fails[agent].final),
        }
        for place, agent in enumerate(holds)
    ]


def _described(name: str, regret: Array) -> dict[str, Any]:
    return {name: regret.mean(), f"{name}_stderr": stderr(regret), f"{name}_worst": worst(regret)}


def _figure(summary: pl.DataFrame) -> style.Figure:
    parts = summary.partition_by("assumption")
    figure, panels = style.panels(len(parts), columns=2, size=(5.0, 2.0))
    for axes, rows in zip(panels, parts, strict=True):
        for shift, column, label in (-0.2, "holds", "where it holds"), (0.2, "fails", "where it is false"):
            places = [place + shift for place in range(len(rows))]
            axes.barh(places, rows[column], 0.4, color=style.colour(label), label=label)
        axes.set(yticks=range(len(rows)), yticklabels=rows["agent"], xlabel="regret", xlim=(0, None))
        axes.set_title(rows["assumption"][0], fontsize=10)
        axes.invert_yaxis()
        axes.grid(visible=False)
    style.legend(figure)
    return figure
