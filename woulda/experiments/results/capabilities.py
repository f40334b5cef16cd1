"""The results of the suite as scores from 0 (the random policy) to 1 (the exact optimum)."""

import math
from typing import Any

import numpy as np
import polars as pl

from woulda._base import printing, statistics
from woulda._base.arrays import Array
from woulda.experiments.results.cell import given_to, grouped
from woulda.experiments.results.measurements import Measurements

_METRIC = "counterfactual_regret"
_MOST_COLUMNS = 7  # of scores, that fit in a terminal or a page


def scores(measured: Measurements) -> pl.DataFrame:
    """Each agent's score for each capability, and overall. It is null unless the agent played all of the problems.

    A run scores 1 - its regret / the random policy's mean regret. Standard errors are over runs, for these problems.
    """
    groups = dict(measured.notes.capabilities)
    groups["overall"] = [problem for problems in groups.values() for problem in problems]
    played = [cell for cell in measured.cells if cell.problem_title in groups["overall"]]
    regrets = {cell.titles: block.finals[_METRIC] for cell, block in measured.scores(played) if _METRIC in block.finals}

    def score(agent: str, problems: list[str]) -> Array:
        telling = [problem for problem in problems if regrets[problem, "random"].mean() > 1e-9]
        runs = min(len(regrets[one, agent]) for one in problems)
        by_run: Array = np.mean([1 - regrets[one, agent][:runs] / regrets[one, "random"].mean() for one in telling], 0)
        return by_run

    rows = []
    for agent, cells in grouped(played, "agent_title").items():
        for capability, problems in groups.items():
            row: dict[str, Any] = {"agent": agent, "capability": capability, "score": None, "stderr": None}
            if all((problem, each) in regrets for problem in problems for each in (agent, "random")):
                by_run = score(agent, problems)
                row |= {"score": float(by_run.mean()), "stderr": statistics.stderr(by_run)}
            rows.append(row | {"given": given_to(*(cell for cell in cells if cell.problem in problems))})
    return printing.frame(rows)


def scoreboard(table: pl.DataFrame) -> list[pl.DataFrame]:
    """The scores to read, a few capabilities at a time: a row for each agent, by overall score. Then what each got."""
    rows: dict[str, dict[str, Any]] = {}
    for row in table.iter_rows(named=True):
        shown = "-" if row["score"] is None else f"{row['score']:z.2f}"
        if row["stderr"] is not None:
            shown += f" ± {row['stderr']:.2f}"
        rows.setdefault(row["agent"], {"agent": row["agent"]})[row["capability"]] = shown
    order = table.filter(capability="overall").sort("score", descending=True, nulls_last=True, maintain_order=True)
    board = printing.frame([rows[agent] for agent in order["agent"]])
    groups = np.array_split(board.columns[1:], math.ceil((board.width - 1) / _MOST_COLUMNS))
    return [*(board.select("agent", *group.tolist()) for group in groups), order.select("agent", "given")]
