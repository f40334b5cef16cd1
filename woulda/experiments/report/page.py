"""Filling the report's template. The page has no script, and its pictures are embedded, so it needs no network."""

import base64
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import polars as pl
import tomli_w
from matplotlib.figure import Figure

from woulda._base import printing as tables
from woulda._base import statistics, style
from woulda._base.arrays import Array
from woulda.experiments.results import plots as races
from woulda.experiments.results.cell import Cell, grouped, sign, titled
from woulda.experiments.results.manifest import ProblemFacts
from woulda.scm_core.graphs.graph import Graph

if TYPE_CHECKING:
    from woulda.experiments.results.results import Results

MAX_FIGURES = 60
_FIGURES_A_PROBLEM = 6
_MOST_NODES_DRAWN = 60
_MOST_NOTEBOOK_ROWS = 60


def page(results: "Results", metric: str | None = None) -> str:
    """The whole report."""
    by_problem = grouped(results.means, "problem")
    each = min(_FIGURES_A_PROBLEM, max(1, MAX_FIGURES // max(1, len(by_problem))))
    sections = [
        _section(results, cells, metric, figures=each if index < MAX_FIGURES else 0)
        for index, cells in enumerate(by_problem.values())
    ]
    manifest, notes = results.manifest, results.notes
    tuning = [
        {"problem": choice.problem, "chosen": titled(choice.agent, choice.chosen), "candidates": len(choice.candidates)}
        | {"runs for each": choice.runs_each, "seed": choice.seed}
        for choice in notes.tuning
    ]
    return _template("page.html").render(
        notes=notes,
        manifest=manifest,
        agents=len({cell.entrant for cell in results.cells}),
        unfinished=sum(results.means.get(cell, (0,))[0] < cell.runs for cell in results.cells),
        ranking=results.ranking(metric).to_dicts(),
        sections=sections,
        tuning=tables.frame(tuning),
        experiments=[tomli_w.dumps(_without_none(experiment)) for experiment in notes.experiments],
        hashes=_hashes(results),
    )


def notebook_view(results: "Results") -> str:
    """The table and the plot, as a notebook shows them."""
    table = results.table()
    picture = _embedded(style.render(results.plot(), ".png", dpi=100), "image/png")
    return _template("notebook.html").render(
        rows=table.head(_MOST_NOTEBOOK_ROWS), total=len(table), picture=picture, absences=results.absences()
    )


def _section(results: "Results", cells: list[Cell], metric: str | None, figures: int) -> dict[str, Any]:
    contests = grouped(cells, "contest")
    facts = {name: results.manifest.problems[own[0].recipe.problem_hash] for name, own in contests.items()}
    first = next(iter(facts.values()))
    layout = races.arrange(cells)
    optima = [{"problem": name, **_optima(one)} for name, one in facts.items()]
    if all(_optima(one) == _optima(first) for one in facts.values()):
        optima = optima[:1]
    return {
        "title": cells[0].problem,
        "graph": _graph(first.graph),
        "edges": first.graph,
        "graphs_differ": any(one.graph != first.graph for one in facts.values()),
        "optima": _tidy(tables.frame(optima)),
        "figures": [_figure(races.draw(results, {key: layout[key]}, metric)) for key in list(layout)[:figures]],
        "undrawn": max(0, len(layout) - figures),
        "sizes": list(dict.fromkeys(f"{results.means[cell].runs:,} runs of {cell.steps:,} steps" for cell in cells)),
        "table": _tidy(results.table(metric, cells)),
        "absences": results.absences(cells),
        "sources": list(dict.fromkeys(entry.source for cell in cells for entry in results.published(cell))),
        "details": _tidy(
            tables.frame([row for one in results.contests(metric, cells) for row in _details(results, *one)])
        ),
    }


def _optima(facts: ProblemFacts) -> dict[str, Any]:
    return {"random policy": facts.random_value, **facts.optima, "these are": facts.optimum_kind}


def _details(results: "Results", metric: str, finals: dict[Cell, Array]) -> Iterator[dict[str, Any]]:
    """The spread over runs, and each agent against the first, which was fixed before the results were known."""
    baseline = next(iter(finals), None)
    for cell, values in finals.items():
        spread = statistics.spread(values)
        paired = None
        if baseline and cell is not baseline:
            error = results.shared_error(metric, cell, baseline)
            paired = statistics.paired(values, finals[baseline], sign(metric), error)
        yield {
            "problem": cell.contest,
            "agent": cell.entrant,
            "interquartile mean": _interval(spread, "iqm"),
            "minus the first agent": paired and _interval(paired, "difference"),
            "P(better than it)": paired and _interval(paired, "improvement"),
            "sd": spread["sd"],
            "1%": spread["p01"],
            "99%": spread["p99"],
        }


def _interval(row: dict[str, Any], name: str) -> str | None:
    value, low, high = (tables.number(row[name + suffix]) for suffix in ("", "_low", "_high"))
    return None if value == "nan" else value if low == "nan" else f"{value} [{low}, {high}]"


def _tidy(table: pl.DataFrame) -> pl.DataFrame:
    """Without the columns that say nothing: those that are empty, and the problem where there is one."""
    dull = [series.name for series in table if series.null_count() == len(series)]
    alone = "problem" in table.columns and table["problem"].n_unique() == 1
    return table.drop(*dull, *["problem"] * alone)


def _hashes(results: "Results") -> pl.DataFrame:
    hashes = {("problem", cell.contest): cell.recipe.problem_hash for cell in results.cells}
    hashes |= {("agent", cell.entrant): cell.recipe.agent_hash for cell in results.cells}
    return tables.frame([{"kind": kind, "name": name, "hash": value[:16]} for (kind, name), value in hashes.items()])


def _without_none(value: Any) -> Any:
    """TOML has no null."""
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    return [_without_none(item) for item in value] if isinstance(value, list) else "None" if value is None else value


def _graph(edges: str) -> str:
    graph = Graph.parse(edges) if edges else None
    drawing = graph._repr_svg_() if graph is not None and len(graph.nodes) <= _MOST_NODES_DRAWN else None
    return _embedded(drawing.encode(), "image/svg+xml") if drawing else ""


def _figure(figure: Figure) -> str:
    picture = _embedded(style.render(figure, ".svg"), "image/svg+xml")
    figure.clear()
    return picture


def _embedded(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


@functools.cache
def _template(name: str) -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.globals |= {"texts": tables.texts, "numeric": tables.numeric}
    return environment.get_template(name)
