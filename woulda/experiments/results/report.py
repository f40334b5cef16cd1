"""Filling the report's template. The page has no script, and its pictures are embedded, so it needs no network."""

import base64
import functools
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2
import polars as pl
from matplotlib.figure import Figure

from woulda._base import printing, style
from woulda._base.arrays import Array
from woulda.errors import listing
from woulda.experiments.metric_names import METRICS
from woulda.experiments.results import capabilities, plots, statistics, tables
from woulda.experiments.results.cell import Cell, grouped, sign, titled
from woulda.experiments.results.manifest import ProblemFacts, TuningChoice
from woulda.experiments.results.measurements import Measurements
from woulda.experiments.results.reproduction import reproduction
from woulda.scm_core.graphs.graph import Graph

_FIGURES_IN_A_PAGE = 60
_FIGURES_OF_A_PROBLEM = 6
_NODES_IN_A_DRAWING = 60
_TALLEST_DRAWING = 800  # in its own units. The page would shrink the names of a taller one past reading.
_ROWS_IN_A_NOTEBOOK = 60

Paired = dict[Cell, dict[str, Any]]


def page(measured: Measurements, metric: str | None = None) -> str:
    """The whole report."""
    by_problem = grouped(measured.summaries, "problem")
    figures_each = min(_FIGURES_OF_A_PROBLEM, max(1, _FIGURES_IN_A_PAGE // max(1, len(by_problem))))
    paired = _against_baselines(measured, metric)
    sections = [
        _section(measured, cells, metric, paired, figures=figures_each if index < _FIGURES_IN_A_PAGE else 0)
        for index, cells in enumerate(by_problem.values())
    ]
    finished = sum(summary.runs == cell.runs for cell, summary in measured.summaries.items())
    ranking = tables.ranking(measured, metric).to_dicts()
    scores = capabilities.scores(measured)
    return _template("page.html").render(
        notes=measured.notes,
        manifest=measured.manifest,
        counts=_counts(measured),
        has_intervals=any(summary.runs > 1 for summary in measured.summaries.values()),
        unfinished=len(measured.cells) - finished,
        scores=capabilities.scoreboard(scores) if len(scores) else [],
        ranking=ranking,
        ranked_by=list(dict.fromkeys(name for row in ranking for name in row["metric"].split(", "))),
        ranks=Counter(row["rank"] for row in ranking),
        sections=sections,
        tests=sum(not math.isnan(row["p_value"]) for row in paired.values()),
        tuning=printing.frame([_tuning_row(choice) for choice in measured.notes.tuning]),
        reproduction=reproduction(measured),
        hashes=_hashes(measured.cells),
    )


def _counts(measured: Measurements) -> str:
    """How many agents and problems were asked for, whether or not they have results."""
    mishaps = measured.notes.failures + measured.notes.skipped
    sentences = []
    for kind, swept in (("agent", "variants"), ("problem", "points of a sweep")):
        labels, titles = grouped(measured.cells, kind), grouped(measured.cells, f"{kind}_title")
        absent = {getattr(note, f"{kind}_label") or getattr(note, kind) for note in mishaps} - {"", *labels, *titles}
        sentence = f"{kind.capitalize()}s: {len(labels) + len(absent):,}"
        sentence += f", of which {len(absent):,} without results" if absent else ""
        if len(titles) > len(labels):
            sentence += f"{' and the rest' if absent else ','} in {len(titles):,} {swept}"
        sentences.append(f"{sentence}.")
    return " ".join(sentences)


def notebook_view(measured: Measurements) -> str:
    """The table and the plot, as a notebook shows them."""
    table = tables.readable(measured)
    picture = _embedded(style.render(plots.plot(measured), ".png", dpi=100), "image/png")
    return _template("notebook.html").render(
        rows=table.head(_ROWS_IN_A_NOTEBOOK), total=len(table), picture=picture, footnotes=tables.footnotes(measured)
    )


def _section(
    measured: Measurements, cells: list[Cell], metric: str | None, paired: Paired, figures: int
) -> dict[str, Any]:
    """What the page shows of one problem, at every point of its sweep."""
    points = grouped(cells, "problem_title")
    facts = {title: measured.problems[own[0].recipe.problem_hash] for title, own in points.items()}
    first = next(iter(facts.values()))
    optima = [{"problem": title, **_optima(one)} for title, one in facts.items()]
    if all(_optima(one) == _optima(first) for one in facts.values()):
        optima = optima[:1]
    layout = plots.arrange(cells)
    sizes = [f"{_counted(measured.summaries[cell].runs, 'run')} of {_counted(cell.steps, 'step')}" for cell in cells]
    differences = [_difference_row(cell, paired[cell]) for cell in cells if cell in paired]
    spreads = [
        _spread_row(cell, name, values)
        for name, finals in measured.finals_by_problem(metric, cells)
        for cell, values in finals.items()
    ]
    baselines = {title: measured.baselines[title] for title in points}
    lost = [agent for title, agent in baselines.items() if agent not in grouped(points[title], "agent_title")]
    return {
        "title": cells[0].problem,
        "graph": _graph(first.graph),
        "edges": first.graph,
        "graphs_differ": any(one.graph != first.graph for one in facts.values()),
        "has_instances": cells[0].recipe.instances,
        "own_metrics": _tidy(printing.frame([row for cell in cells for row in _own_metrics(measured, cell)])),
        "optima": _tidy(printing.frame(optima)),
        "figures": [_figure(plots.draw(measured, {panel: layout[panel]}, metric)) for panel in list(layout)[:figures]],
        "undrawn": max(0, len(layout) - figures),
        "sizes": list(dict.fromkeys(sizes)),
        "table": _tidy(tables.readable(measured, metric, cells)),
        "footnotes": tables.footnotes(measured, cells),
        "sources": measured.sources(cells),
        "baselines": listing(dict.fromkeys(baselines.values())),
        "lost_baselines": listing(dict.fromkeys(lost)),
        "metrics": " or ".join(dict.fromkeys(row["metric"] for row in spreads)),
        "differences": _tidy(printing.frame(differences)),
        "spreads": _tidy(printing.frame(spreads)),
    }


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _optima(facts: ProblemFacts) -> dict[str, Any]:
    return {"random policy": facts.random_value, **facts.optima, "these are": facts.optimum_kind}


def _own_metrics(measured: Measurements, cell: Cell) -> list[dict[str, Any]]:
    summary = measured.summaries[cell]
    names = {"problem": cell.problem_title, "agent": cell.agent_title}
    return [
        names | {"your metric": name, "at the end": printing.plus_minus(mean, summary.errors[name])}
        for name, mean in summary.means.items()
        if name not in METRICS
    ]


def _against_baselines(measured: Measurements, metric: str | None) -> Paired:
    """Each agent against the first, which was fixed before the results were known."""
    races = [
        (cell, rivals, measured.shared_metric(rivals, metric))
        for title, rivals in grouped(measured.summaries, "problem_title").items()
        for cell in rivals
        if cell.agent_title == measured.baselines[title]
    ]
    return tables.differences(measured, races)


def _difference_row(cell: Cell, paired: dict[str, Any]) -> dict[str, Any]:
    return {
        "problem": cell.problem_title,
        "agent": cell.agent_title,
        "metric": paired["metric"].replace("_", " "),
        "minus the baseline": _interval(paired, "difference") or "not measured in both",
        "P(better than it)": _interval(paired, "improvement"),
        "p": paired["p_value"],
        "Holm's p": paired["p_holm"],
    }


def _spread_row(cell: Cell, metric: str, values: Array) -> dict[str, Any]:
    spread = statistics.spread(values)
    return {
        "problem": cell.problem_title,
        "agent": cell.agent_title,
        "metric": metric.replace("_", " "),
        "interquartile mean": _interval(spread, "iqm"),
        "sd": spread["sd"],
        "1%": spread["p01"] if len(values) > 1 else None,
        "99%": spread["p99"] if len(values) > 1 else None,
    }


def _interval(row: dict[str, float], name: str) -> str | None:
    value, low, high = row[name], row[f"{name}_low"], row[f"{name}_high"]
    if math.isnan(value):
        return None
    if math.isnan(low):
        return printing.number(value)
    return f"{printing.number(value)} [{printing.number(low)}, {printing.number(high)}]"


def _tuning_row(choice: TuningChoice) -> dict[str, object]:
    return {
        "problem": choice.problem,
        "chosen": titled(choice.agent, choice.chosen),
        "candidates": len(choice.candidates),
        "runs for each": choice.runs_each,
        "seed": choice.seed,
    }


def _tidy(table: pl.DataFrame) -> pl.DataFrame:
    """Without the columns that say nothing: those that are empty, and the problem or metric where there is one."""
    dropped = [series.name for series in table if series.null_count() == len(series)]
    dropped += [name for name in ("problem", "metric") if name in table.columns and table[name].n_unique() == 1]
    return table.drop(dropped)


def _hashes(cells: list[Cell]) -> pl.DataFrame:
    hashes = {("problem", cell.problem_title): cell.recipe.problem_hash for cell in cells}
    hashes |= {("agent", cell.agent_title): cell.recipe.agent_hash for cell in cells}
    return printing.frame([{"kind": kind, "name": name, "hash": value[:16]} for (kind, name), value in hashes.items()])


def _graph(edges: str) -> str:
    graph = Graph.parse(edges) if edges else None
    drawing = graph._repr_svg_() if graph is not None and len(graph.nodes) <= _NODES_IN_A_DRAWING else None
    height = drawing and re.search(r'viewBox="[^"]* ([\d.]+)"', drawing)
    return _picture(drawing.encode()) if drawing and height and float(height[1]) <= _TALLEST_DRAWING else ""


def _figure(figure: Figure) -> str:
    picture = _picture(style.render(figure, ".svg"))
    figure.clear()
    return picture


def _picture(svg: bytes) -> str:
    """It keeps its colours in a browser that darkens pages, which would paint its text white on white."""
    return _embedded(svg.replace(b"</svg>", b"<style>svg{color-scheme:only light}</style></svg>"), "image/svg+xml")


def _embedded(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


@functools.cache
def _template(name: str) -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.globals |= {"texts": printing.texts, "numeric": printing.numeric, "sign": sign}
    environment.filters["text_url"] = lambda text: _embedded(text.encode(), "application/toml")
    return environment.get_template(name)
