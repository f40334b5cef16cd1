"""All discovery methods on random models, standardised and not, by distance and by the regret of `auto`

Each run draws a model of five variables and a reward Y, from three families in turn. Each method learns a graph from as
many rows as there are steps, up to 1,000, and `auto` then plays with that graph, its open edges settled at random. An
arm sets up to two variables to -2 or 2. The last two methods read a log of random arms instead of observations.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import polars as pl

from woulda._base import style
from woulda._base.statistics import stderr
from woulda.envs.logs.collect import collect
from woulda.envs.problem import Problem
from woulda.experiments.api import run
from woulda.experiments.studies import Findings
from woulda.offline.discovery import LearnedGraph, discover
from woulda.offline.discovery.learned import Edge
from woulda.offline.discovery.search import METHODS
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.model import SCM

FAMILIES = ("equal normal noise", "unequal uniform noise", "curves")
READ_UNITS = ("equal-variance", "notears")  # The others standardise the columns themselves, so one search serves both.
_LEVERS = "ABCD"
_MOST_ROWS = 1000


def problem(family: str, rng: np.random.Generator) -> Problem:
    """Each variable reads each earlier one with probability 0.4, and Y reads two. Names do not tell the order."""
    order = rng.permutation([*_LEVERS]).tolist()
    parents = {name: [cause for cause in order[:place] if rng.random() < 0.4] for place, name in enumerate(order)}
    parents["Y"] = rng.choice(order, 2, replace=False).tolist()

    def term(cause: str) -> str:
        weight = rng.uniform(0.5, 1.5) * rng.choice([-1, 1])
        return f"{weight:.2f} * " + (f"sin({rng.uniform(1, 2):.2f} * {cause})" if family == "curves" else cause)

    def noise(causes: list[str]) -> str:
        if family == "unequal uniform noise":
            return f"{rng.uniform(0.5, 3):.2f} * uniform(-1, 1)"
        return "normal(0, 0.5)" if family == "curves" and causes else "normal(0, 1)"

    equations = {name: " + ".join([*map(term, causes), noise(causes)]) for name, causes in parents.items()}
    arms = {name: [-2, 2] for name in _LEVERS}
    return Problem(SCM(name="random", equations=equations), intervene=arms, max_targets=2, reward="Y")


def study(runs: int = 30, steps: int = 1000, seed: int = 0) -> Findings:
    """The mean distance and regret of each method, for each family."""
    scores = pl.DataFrame([row for number in range(runs) for row in _scores(number, steps, seed)])
    parts = scores.group_by("family", "method", "columns", maintain_order=True)
    summary = pl.DataFrame(
        {
            **dict(zip(("family", "method", "columns"), keys, strict=True)),
            **part.select(pl.col("shd", "wrong", "undetermined", "sid", "regret").mean()).row(0, named=True),
            "stderr": stderr(part["regret"].to_numpy()),
        }
        for keys, part in parts
    )
    return {"summary": summary, "distance": _figure(summary, "shd"), "regret": _figure(summary, "regret")}


def _scores(number: int, steps: int, seed: int) -> Iterator[dict[str, Any]]:
    """Of one model. Every graph meets the same noise."""
    family = FAMILIES[number % len(FAMILIES)]
    rng = np.random.default_rng([seed, number])
    played = problem(family, rng)
    seed = int(rng.integers(2**31))

    @cache
    def regret(graph: Graph) -> float:
        briefed = played.with_parameters(graph=str(graph))
        agent = "natural" if briefed.has_blank_graph else "auto"  # With no edges, no arm could matter.
        return run(briefed, [agent], 1, steps, seed, jobs=1, progress=False).mean(agent, "interventional_regret")

    def row(method: str, columns: str, learned: LearnedGraph) -> dict[str, Any]:
        names = {"family": family, "method": method, "columns": columns}
        return {**names, **learned.compare(played.scm.graph), "regret": regret(learned.guess(seed))}

    truth = played.scm.graph
    given = played.scm.sample(min(steps, _MOST_ROWS), seed)
    yield row("true graph", "either", LearnedGraph(truth.nodes, tuple(Edge(a, "->", b) for a, b in truth.directed)))
    tables = {"as given": given, "standardised": given.select(pl.all() / pl.all().std())}
    for method in METHODS:
        for columns, table in tables.items() if method in READ_UNITS else [("either", given)]:
            yield row(method, columns, _within_a_step(discover(table, method, seed=seed, progress=False), truth))
    log = collect(played, "uniform", len(given), seed=seed)
    yield row("ges, known targets", "either", discover(log, progress=False))
    flags = log.table.select(*truth.nodes, **{f"in {name}": pl.col("arm").str.contains(name) for name in _LEVERS})
    unknown = {f"in {name}": None for name in _LEVERS}
    yield row("ges, unknown targets", "either", discover(flags, "ges", targets=unknown, progress=False))


def _within_a_step(learned: LearnedGraph, truth: Graph) -> LearnedGraph:
    """The rows are independent, so a bandit has no use for what `pcmci` finds in the past."""
    return LearnedGraph(truth.nodes, tuple(edge for edge in learned.edges if edge.left in truth.nodes))


def _figure(summary: pl.DataFrame, measure: str) -> style.Figure:
    families = summary.partition_by("family")
    figure, panels = style.panels(len(families), size=(3.4, 3.6))
    for axes, rows in zip(panels, families, strict=True):
        named = rows.select("method", "columns").rows()
        labels = [method if columns == "either" else f"{method}, {columns}" for method, columns in named]
        axes.barh(labels, rows[measure], xerr=2 * rows["stderr"] if measure == "regret" else None, color=style.GREY)
        axes.set(title=rows["family"][0], xlabel="regret of auto" if measure == "regret" else "edges not right (SHD)")
        axes.set_xlim(0)
        axes.tick_params(labelleft=axes is panels[0])
        axes.grid(axis="y", visible=False)
        axes.invert_yaxis()
    return figure
