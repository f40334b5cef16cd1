"""A curriculum that edits only what the graph allows, and one that edits more (Li, Zhang and Bareinboim, 2024)

Every agent gets the same `steps` in all, and its final policy is scored on the corridor itself. The figure also shows
smaller budgets.
"""

import math
from typing import Any

import polars as pl

from woulda._base import style
from woulda.experiments.api import run
from woulda.experiments.studies import Findings

AGENTS = [
    {"name": "q-learning", "rate": 0.1, "discount": 0.95, "stationary": True, "label": "q-learning"},
    "posterior-sampling",
]
ALIGNED = {"anywhere": True}  # The starting cell is editable,
MISALIGNED = {"anywhere": True, "always_lit": True}  # and the lamp is not.
CURRICULA = {  # each with its source's parameters, and the share of all steps that are spent there
    "none": ({}, 0.0),
    "aligned": (ALIGNED, 1.0),
    "misaligned": (MISALIGNED, 1.0),
    "aligned, then the target": (ALIGNED, 0.5),
    "misaligned, then the target": (MISALIGNED, 0.5),
}
BUDGETS = (0.1, 0.3, 1.0)  # as shares of `steps`


def study(runs: int = 200, steps: int = 10_000, seed: int = 0, jobs: int | None = None) -> Findings:
    """The final return after each curriculum."""
    rows: list[dict[str, Any]] = []
    for label, (source, share) in CURRICULA.items():
        for budget in sorted({math.ceil(part * steps) for part in BUDGETS}):
            taught = math.ceil(share * budget)
            curriculum = [{"problem": source, "steps": taught}] if taught else []
            results = run("corridor", AGENTS, runs, budget - taught, seed, jobs, curriculum=curriculum)
            for agent, mean, stderr in (
                results.summary().filter(metric="final_return")["agent", "mean", "stderr"].rows()
            ):
                rows.append(
                    {"curriculum": label, "agent": agent, "steps": budget, "final_return": mean, "stderr": stderr}
                )
    table = pl.DataFrame(rows).with_columns(pl.col("stderr").cast(pl.Float64).round(9))
    return {"summary": table.filter(steps=steps).drop("steps"), "returns": _figure(table)}


def _figure(table: pl.DataFrame) -> style.Figure:
    figure, panels = style.panels(len(AGENTS))
    for axes, ((agent,), own) in zip(panels, table.group_by("agent", maintain_order=True), strict=True):
        for label in CURRICULA:
            line = own.filter(curriculum=label)
            mean, half = line["final_return"], 1.96 * line["stderr"].fill_null(0)
            style.band(axes, label, line["steps"], mean, mean - half, mean + half, marker=True)
        axes.set_title(str(agent), fontsize=10)
        axes.set(xlabel="steps in all", ylabel="final return on the target")
    panels[1].sharey(panels[0])
    panels[0].autoscale()
    style.legend(figure)
    return figure
