"""`woulda show`."""

from __future__ import annotations

import dataclasses
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from woulda.cli.commands import Model, Set, parse_assignments
from woulda.errors import printable

if TYPE_CHECKING:
    from woulda.envs.problem import Problem
    from woulda.scm_core.model import SCM

_WIDTH, _MOST_LINES = 400, 60
_OPTIMA = {
    "observational": "acting on intent",
    "interventional": "the best policy that is blind to intent",
    "counterfactual": "the best policy that sees its intent",
}


def command(
    model: Model,
    assignments: Set = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Draw the graph to a .png, .svg or .pdf.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with nothing cut short.")] = False,
) -> None:
    """Print a model's equations and graph and, if it is a problem, its roles and three optima."""
    from woulda.envs.sources import open_model

    scm, problem = open_model(model, parse_assignments(assignments))
    if out:
        scm.graph.draw(out, highlight={problem.roles.reward} & {*scm.graph.nodes} if problem else ())
        typer.echo(f"Drew the graph in {out}.", err=True)
    facts = _model_facts(scm) | (_problem_facts(problem) if problem else {})
    print(_json(facts) if as_json else _readable(facts))


def _model_facts(scm: SCM) -> dict[str, Any]:
    from woulda.scm_core.model import TABLES

    tables = {table: dict(getattr(scm, table)) for table in TABLES}
    lists = {"evidence": list(scm.evidence), "hidden": list(scm.hidden), "graph": scm.graph.statements()}
    return {"name": scm.name, "description": scm.description.splitlines(), **tables, **lists}


def _problem_facts(problem: Problem) -> dict[str, Any]:
    roles = problem.roles.model_dump(exclude_defaults=True) | {"arms": len(problem.arms) or "continuous"}
    optimum = dataclasses.asdict(problem.optimum)
    return {"problem": roles, "optimum": optimum | {key: None for key in _OPTIMA if not math.isfinite(optimum[key])}}


def _json(value: Any) -> str:
    from woulda.scm_core.language.spelling import shown

    return json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else shown(other))


def _readable(facts: dict[str, Any]) -> str:
    sections = [_cut(facts.pop("name"))]
    for title, content in facts.items():
        if title == "optimum":
            lines = _optima(content)
        elif isinstance(content, dict):
            lines = [f"{key} = {value if isinstance(value, str) else _json(value)}" for key, value in content.items()]
        else:
            lines = content
        if len(lines) > _MOST_LINES:
            lines = [*lines[:_MOST_LINES], f"... and {len(lines) - _MOST_LINES:,} more, which --json prints"]
        if lines:
            sections.append("\n".join([title.capitalize(), *(f"  {_cut(line)}" for line in lines)]))
    return "\n\n".join(sections)


def _optima(optimum: dict[str, Any]) -> list[str]:
    error = f", standard error {optimum['stderr']:.2g}" if optimum["stderr"] else ""
    lines = [f"{key:<16}{optimum[key]:<12.6g}{how}" for key, how in _OPTIMA.items() if optimum[key] is not None]
    return [*lines, f"({optimum['kind']}{error}) {optimum['note']}"]


def _cut(line: str) -> str:
    """One line of bounded length, with nothing in it that a terminal would obey."""
    shown = " ".join(line.split()) if "\n" in line else line.rstrip()
    return printable(shown[:_WIDTH]) + " ..." * (len(shown) > _WIDTH)
