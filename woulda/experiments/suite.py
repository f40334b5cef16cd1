"""The suite as an experiment, and its results as scores from 0 (the random policy) to 1 (the exact optimum)."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from woulda._base import printing, statistics
from woulda._base.arrays import Array
from woulda._base.files import read_toml
from woulda.agents.registry import AgentSpec
from woulda.errors import WouldaError
from woulda.experiments.results.cell import given_to, grouped
from woulda.experiments.results.measurements import Measurements
from woulda.experiments.runner.experiment import Experiment

VERSION = 2
FULL_RUNS = 256
QUICK_RUNS = 16
_SEEDS_APART = 100
_MOST_COLUMNS = 7  # of scores, that fit in a terminal


def with_agent(agent: dict[str, Any], runs: int, seed: int, version: int = VERSION) -> Experiment:
    """The suite with one more agent. The seed draws its random problems as well as its noise."""
    table = _table(version)
    label = AgentSpec.parse(agent).label
    everywhere = table.pop("agents")
    for part in table["parts"]:
        forms = [{"name": form} if isinstance(form, str) else form for form in everywhere + part["agents"]]
        rivals = {form.get("label", form["name"]): form for form in forms}
        rivals.pop(label, None)
        part["agents"] = [*rivals.values(), agent]
        for number, problem in enumerate(part["problems"], 1):
            problem["label"] = f"{part['description']} {number}: {problem['name']}"
            if "seed" in problem:
                problem["seed"] += _SEEDS_APART * seed
    return Experiment.parse(table, f"{label} on the suite", "woulda bench", lenient=True, runs=runs, seed=seed)


def _table(version: int) -> dict[str, Any]:
    """A version's file, whose parts follow those of the version that it extends."""
    if not 1 <= version <= VERSION:
        raise WouldaError(f"The suite has no version {version}. Choose from 1 to {VERSION}.")
    table = read_toml(Path(__file__).with_name(f"suite-{version}.toml"))
    if "extends" in table:
        table["parts"] = _table(table.pop("extends"))["parts"] + table["parts"]
    return table


def scores(measured: Measurements, experiment: Experiment, version: int = VERSION) -> pl.DataFrame:
    """Each agent's score for each capability, and overall. It is null unless the agent played all of the problems.

    A run scores 1 - its regret / the random policy's mean regret. Standard errors are over runs, for these problems.
    """
    regrets = {(cell.problem, cell.agent): block.finals["counterfactual_regret"] for cell, block in measured.scores()}
    groups = {part.description: [problem["label"] for problem in part.problems] for part in experiment.parts}
    groups["overall"] = [problem for problems in groups.values() for problem in problems]

    def score(agent: str, problems: list[str]) -> Array:
        telling = [problem for problem in problems if regrets[problem, "random"].mean() > 1e-9]
        by_run: Array = np.mean([1 - regrets[one, agent] / regrets[one, "random"].mean() for one in telling], axis=0)
        return by_run

    rows = []
    for agent, cells in grouped(measured.cells, "agent").items():
        for capability, problems in groups.items():
            row: dict[str, Any] = {"agent": agent, "capability": capability, "score": None, "stderr": None}
            if all((problem, agent) in regrets for problem in problems):
                by_run = score(agent, problems)
                row |= {"score": float(by_run.mean()), "stderr": statistics.stderr(by_run)}
            row |= {"runs": experiment.parts[0].runs, "seed": experiment.parts[0].seed, "suite": version}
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
