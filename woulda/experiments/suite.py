"""The suite as an experiment, whose parts each test one capability."""

import dataclasses
from pathlib import Path
from typing import Any

import polars as pl

from woulda._base.files import read_toml
from woulda.agents.registry import AgentSpec
from woulda.errors import WouldaError
from woulda.experiments.results import capabilities
from woulda.experiments.results.measurements import Measurements
from woulda.experiments.runner.experiment import Experiment

VERSION = 2
FULL_RUNS = 256
QUICK_RUNS = 16
_SEEDS_APART = 100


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
    experiment = Experiment.parse(table, f"{label} on the suite", "woulda bench", lenient=True, runs=runs, seed=seed)
    tested = {part["description"]: [problem["label"] for problem in part["problems"]] for part in table["parts"]}
    return dataclasses.replace(experiment, capabilities=tested)


def _table(version: int) -> dict[str, Any]:
    """A version's file, whose parts follow those of the version that it extends."""
    if not 1 <= version <= VERSION:
        raise WouldaError(f"The suite has no version {version}. Choose from 1 to {VERSION}.")
    table = read_toml(Path(__file__).with_name(f"suite-{version}.toml"))
    if "extends" in table:
        table["parts"] = _table(table.pop("extends"))["parts"] + table["parts"]
    return table


def scores(measured: Measurements, experiment: Experiment, version: int = VERSION) -> pl.DataFrame:
    """Each agent's score for each capability, with what is needed to compare it with another."""
    table = capabilities.scores(measured)
    first = experiment.parts[0]
    sizes = {"runs": first.runs, "seed": first.seed, "suite": version}
    return table.drop("given").with_columns(**sizes, given=table["given"])
