"""What a graph learned from logs costs a structural bandit agent, beside the true graph and none

The agent is Thompson sampling on the POMIS arms of the graph that it is given (Lee and Bareinboim, 2018). Each run
learns its own graph from its own observational rows, and settles undetermined edges at random. A graph that rules out
the best arm makes regret grow linearly, so the table also shows how often that arm is kept.
"""

from itertools import product
from typing import Any

import numpy as np
import polars as pl

from woulda._base import style
from woulda._base.arrays import Array
from woulda._base.statistics import stderr
from woulda.envs.problem import Problem
from woulda.experiments.api import run
from woulda.experiments.studies import Findings
from woulda.offline.discovery import discover
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.model import SCM

ROWS = (100, 1000, 10_000)
METHODS = ("pc", "fci")


def problem(confounded: bool) -> Problem:
    """Y pays more when X matches the hidden U. If X can sense U, the best arm leaves X free and sets its parents."""
    equations = {
        **dict.fromkeys("ABC", "bernoulli(0.5)"),
        "X": f"bernoulli(0.05 + 0.2 * A + 0.2 * B + 0.5 * {'U' if confounded else 'bernoulli(0.7)'})",
        "W": "bernoulli(0.1 + 0.3 * B + 0.5 * C)",
        "Y": "bernoulli(0.1 + 0.3 * W + 0.5 * (X == U))",
    }
    scm = SCM(name="confounded" if confounded else "unconfounded", noise={"U": "bernoulli(0.7)"}, equations=equations)
    return Problem(scm, intervene=list("ABCXW"), reward="Y")


def study(runs: int = 100, steps: int = 10_000, seed: int = 0) -> Findings:
    """Regret after `steps`, for each problem, source of the graph, and number of logged rows."""
    scorers = [_GraphScorer(problem(confounded), runs, steps, seed) for confounded in (False, True)]
    summary = pl.DataFrame([row for scorer in scorers for row in _rows(scorer)])
    return {"summary": summary, "regret": _figure(summary)}


class _GraphScorer:
    """Plays each family of arms once. Run k meets the same noise under every graph."""

    def __init__(self, problem: Problem, runs: int, steps: int, seed: int) -> None:
        self.problem = problem
        self.runs = runs
        self.steps = steps
        self.seed = seed
        self.arms = [frozenset(problem.arms[arm]) for arm in range(len(problem.arms))]
        assert problem.truth.table is not None
        gaps = problem.truth.table.gap.ravel()
        self.best = {arm for arm, gap in zip(self.arms, gaps, strict=True) if gap < 1e-9}
        self._regret: dict[frozenset[frozenset[str]], Array] = {}

    def scores(self, graph: Graph | None, number: int) -> tuple[float, int, bool]:
        """A run's regret, how many arms it plays, and whether a best one is among them."""
        sets = frozenset(graph.pomis("Y") if graph else self.arms)
        if sets not in self._regret:
            briefed = self.problem.with_parameters(graph=str(graph)) if graph else self.problem
            agent = {"name": "thompson", "arms": "pomis" if graph else "all"}
            if briefed.has_blank_graph:  # Its one POMIS is the empty set.
                agent = {"name": "natural"}
            finals = run(briefed, [agent], self.runs, self.steps, self.seed, progress=False).per_run()
            self._regret[sets] = finals.filter(metric="interventional_regret").sort("run")["value"].to_numpy()
        return self._regret[sets][number], sum(arm in sets for arm in self.arms), not sets.isdisjoint(self.best)


def _rows(scorer: _GraphScorer) -> list[dict[str, Any]]:
    truth = scorer.problem.scm.graph

    def row(source: str, rows: int | None, graphs: list[Any], distances: list[int]) -> dict[str, Any]:
        regret, arms, kept = np.array([scorer.scores(graph, number) for number, graph in enumerate(graphs)]).T
        return {
            "problem": scorer.problem.name,
            "graph": source,
            "rows": rows,
            "regret": regret.mean(),
            "stderr": stderr(regret),
            "arms": arms.mean(),
            "keeps_best": kept.mean(),
            "shd": float(np.mean(distances)) if distances else None,
        }

    table = [row("true", None, [truth] * scorer.runs, []), row("none", None, [None] * scorer.runs, [])]
    seeds = np.random.default_rng(scorer.seed).integers(2**31, size=scorer.runs).tolist()
    for method, rows in product(METHODS, ROWS):
        learned = [discover(scorer.problem.scm.sample(rows, seed), method) for seed in seeds]
        guesses = [each.guess(seed) for each, seed in zip(learned, seeds, strict=True)]
        table.append(row(method, rows, guesses, [each.compare(truth)["shd"] for each in learned]))
    return table


def _figure(summary: pl.DataFrame) -> style.Figure:
    figure, panels = style.panels(2)
    for axes, rows in zip(panels, summary.partition_by("problem"), strict=True):
        for source in rows.partition_by("graph"):
            mean, error = (np.broadcast_to(source[column], len(ROWS)) for column in ("regret", "stderr"))
            label = {"true": "true graph", "none": "no graph"}.get(
                source["graph"][0], f"learned by {source['graph'][0]}"
            )
            style.band(axes, label, ROWS, mean, mean - 2 * error, mean + 2 * error, marker=len(source) > 1)
        axes.set(title=rows["problem"][0], xlabel="logged rows", ylabel="regret", xscale="log", ylim=(0, None))
    style.legend(figure)
    return figure
