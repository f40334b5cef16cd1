"""A table of problems by agents, with the best of each row in bold."""

import math
from collections.abc import Mapping

from woulda._base.printing import PrintTable, frame, plus_minus
from woulda.experiments.results.cell import Cell, grouped
from woulda.experiments.results.measurements import Measurements
from woulda.experiments.results.selection import Better, by_name, direction, renamed, require_distinct

_ABSENT = "–"
_ROUNDING = 1e-9


def wide_table(
    measured: Measurements,
    cells: list[Cell],
    metric: str | None,
    better: Better,
    labels: Mapping[str, str] | None,
    has_math: bool,
) -> PrintTable:
    """See `Results.wide`."""
    labels = by_name(measured, "labels", labels)
    columns = {cell.agent_title: renamed(labels, cell.agent_title, cell.agent) for cell in cells}
    problems = grouped(cells, "problem_title")
    metrics = {title: measured.shared_metric(rivals, metric) for title, rivals in problems.items()}
    leading = ["problem", "metric"] if len(set(metrics.values())) > 1 else ["problem"]
    require_distinct([*leading, *columns.values()])
    rows = []
    bold = set()
    for place, (title, rivals) in enumerate(problems.items()):
        name = metrics[title]
        means, texts = {}, dict.fromkeys(columns.values(), _ABSENT)
        for cell in rivals:
            own, column = measured.summaries[cell], columns[cell.agent_title]
            if name in own.means:
                means[column] = own.means[name]
                texts[column] = plus_minus(own.means[name], own.errors[name])
        bold |= {(place, column) for column in _best(means, texts, direction(name, better))}
        names = [renamed(labels, title, rivals[0].problem), labels.get(name, name.replace("_", " "))]
        rows.append(dict(zip(leading, names, strict=False)) | texts)
    return PrintTable(frame(rows), frozenset(bold), has_math)


def _best(means: Mapping[str, float], texts: Mapping[str, str], way: int) -> list[str]:
    """The columns whose mean is the best, up to rounding, or is printed as that one is."""
    known = [column for column, mean in means.items() if not math.isnan(mean)]
    if not (way and known):
        return []
    top = max(known, key=lambda column: way * means[column])
    return [
        column
        for column in known
        if math.isclose(means[column], means[top], rel_tol=_ROUNDING)
        or texts[column].split()[0] == texts[top].split()[0]
    ]
