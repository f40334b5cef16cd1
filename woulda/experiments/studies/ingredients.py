"""What auto gains from its index, the graph, the feedback, the intent and logs, beside a flat agent told the same

Each row of a family adds one thing to what agents are told, on the same 20 held-out problems and the same noise. In
the first they have nothing but rewards, so only the way of exploring differs. The flat agent is Thompson sampling, or
posterior sampling in an MDP. Its one use of a graph is to keep to the POMIS arms. The columns are the study `auto`'s.
"""

from collections.abc import Iterator
from typing import Any

import polars as pl

from woulda._base import printing, style
from woulda.envs.problem import Problem
from woulda.experiments.studies import Findings
from woulda.experiments.studies.auto import Race, compared, played

FLAT = "flat"
_LOGS = {"observational": 500, "experimental": 500}
FAMILIES = [
    Race("network, two confounders", "random-network", {"confounders": 2}, ["thompson"], 2000, _LOGS),
    Race("one action", "random-bandit", {"shape": "action", "size": 1, "values": 4}, ["thompson"], 2000, _LOGS),
    Race("action in context", "random-bandit", {"shape": "action", "size": 5, "values": 3}, ["thompson"], 2000, _LOGS),
    Race("factored MDP", "random-factored-mdp", {"size": 5}, ["posterior-sampling"], 3000, _LOGS, share=0.25),
]


def study(runs: int = 400, steps: int | None = None, seed: int = 0) -> Findings:
    """Cumulative regret against the best policy that sees its intent."""
    summary = printing.frame([row for family in FAMILIES for row in _rows(family, runs, steps, seed)])
    return {"summary": summary, "regret": _figure(summary)}


def _rows(family: Race, runs: int, steps: int | None, seed: int) -> Iterator[dict[str, Any]]:
    known = family.problems(runs)
    unknown = [problem.with_parameters(graph="unknown") for problem in known]
    for told, has in _ladder(known[0]):
        options = {name: name in has for name in ("feedback", "intent", "logs")}
        arms = "pomis" if "graph" in has and known[0].roles.intervene else "all"
        race = family._replace(rivals=[{"name": family.rivals[0], "label": FLAT, "arms": arms, **options}])
        auto = {"name": "auto", "label": "auto", **options}
        scores = played(race, known if "graph" in has else unknown, runs, steps, seed, auto)
        yield from ({"problem": family.title, "told": told} | row for row in compared(family.title, scores))


def _ladder(problem: Problem) -> Iterator[tuple[str, list[str]]]:
    """The name of each row, and all that agents have in it. What the problem lacks gets no row."""
    offered = {"graph": True, "feedback": bool(problem.feedback), "intent": problem.reveals_intent, "logs": True}
    has = [name for name, is_offered in offered.items() if is_offered]
    yield "rewards alone", []
    for count, name in enumerate(has, 1):
        yield f"+ {name}", has[:count]


def _figure(summary: pl.DataFrame) -> style.Figure:
    parts = summary.partition_by("problem")
    figure, panels = style.panels(len(parts), columns=2, size=(4.4, 2.6))
    for axes, part in zip(panels, parts, strict=True):
        for shift, agent in (-0.2, FLAT), (0.2, "auto"):
            rows = part.filter(agent=agent)
            places = [place + shift for place in range(len(rows))]
            axes.barh(places, rows["regret"], 0.4, color=style.colour(agent), label=agent)
        axes.set(yticks=range(len(rows)), yticklabels=rows["told"], xlabel="regret")
        axes.set_title(part["problem"][0], fontsize=10)
        axes.invert_yaxis()
        axes.grid(visible=False)
    style.legend(figure)
    return figure
