"""The bundled studies. Each file here is one, named after the file, and `woulda run NAME` runs it.

**A race between agents is `NAME.toml`**: an experiment file (docs/experiments.md) with a one-line `description`.

    description = "What the study shows (Authors, year)"
    agents = ["thompson", { name = "thompson", intent = true, label = "with intent" }]
    runs = 1000

    [[parts]]                  # optional: several races in one command. Each inherits the keys above.
    problems = ["greedy-casino", { name = "parallel", m = 10, label = "hard" }]
    steps = 400
    source = "Authors (year), figure 2"
    published = [              # shown beside the measured value; also allowed at the top level
        { problem = "hard", agent = "thompson", value = 0.189 },
    ]

A published entry may also name a `metric`, its own `source`, and a point of the sweep: `sweep = { "problem.m" = 10 }`.
Parts that run one problem under different logs or models must give it different labels. An agent whose extra is not
installed is left out, and the command says so.

**Anything else is a script, `NAME.py`** (underscores for the name's hyphens). Its docstring's first line describes
it, and it has one function, which returns tables (polars) and figures (see `plots.style`) by name:

    def study(runs: int = 100, steps: int = 1000, seed: int = 0, jobs: int | None = None) -> Findings:
        return {"summary": table, "error": figure}

It takes those of the four keywords that mean something to it, with the paper's sizes as defaults. The command prints
every table, writes `NAME.csv` or `NAME.png` for each finding into `--out`, and gives the first table to `--json`.
A script that also races agents calls `woulda.run(..., jobs=jobs)`, and returns its `.table()` and `.plot()`.

One test runs every study with `--runs 2 --steps 120`, which should take about a second.
"""

import ast
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import polars as pl
    from matplotlib.figure import Figure

Findings: TypeAlias = "dict[str, pl.DataFrame | Figure]"


def files() -> dict[str, Path]:
    """Each study's file, by the study's name."""
    paths = sorted(Path(__file__).parent.iterdir())
    return {
        path.stem.replace("_", "-"): path
        for path in paths
        if path.suffix in (".toml", ".py") and not path.name.startswith("_")
    }


def names() -> dict[str, str]:
    """Each study's description, by the study's name.

    >>> "mabuc-2015" in names()
    True
    """
    return {name: _description(path) for name, path in files().items()}


def _description(path: Path) -> str:
    text = path.read_text(encoding="utf-8")
    whole = tomllib.loads(text)["description"] if path.suffix == ".toml" else ast.get_docstring(ast.parse(text))
    return str(whole).splitlines()[0]
