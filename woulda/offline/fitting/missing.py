"""Missing cells in a context, as something that was seen: a label of their own, or a variable that flags them."""

from typing import NamedTuple

import polars as pl

from woulda._base import columns, dtypes
from woulda.envs.logs.log import Log
from woulda.scm_core.fitted import Mark
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.language.expression import current, previous


class Filled(NamedTuple):
    """A log and its graph. `flags` names the variable that says where each filled column of numbers was missing.

    `marks` tells the missing cells of every filled column, also of labels.
    """

    log: Log
    graph: Graph
    flags: dict[str, str]
    marks: dict[str, Mark]


def with_context_filled(log: Log, graph: Graph) -> Filled:
    """A missing label becomes "missing". A missing number becomes the median, and its flag has all its edges."""
    table = log.table
    flags = {}
    marks = {}
    directed = list(graph.directed)
    bidirected = [(min(edge), max(edge)) for edge in graph.bidirected]
    for name in log.context:
        if name not in table or current(name) != name or previous(name) in graph.nodes:
            continue
        column = table[name]
        if not 0 < column.null_count() < len(column):
            continue
        if not dtypes.is_quantity(column):
            table = table.with_columns(_with_label(column))
            marks[name] = Mark(variable=name, value=table[name].filter(column.is_null())[0])
            continue
        flag = flags[name] = _unused(f"{name}_missing", [*table.columns, *graph.nodes])
        marks[name] = Mark(variable=flag, value=1)
        middle = column.drop_nulls().sort().slice((len(column) - column.null_count()) // 2, 1)
        table = table.with_columns(
            column.zip_with(column.is_not_null(), middle), column.is_null().cast(pl.Int8).alias(flag)
        )
        for edges in (directed, bidirected):
            edges += [(flag, effect) for cause, effect in edges if cause == name]
            edges += [(cause, flag) for cause, effect in edges if effect == name]
        directed.append((flag, name))
    if table is log.table:
        return Filled(log, graph, flags, marks)
    lists = {stage.action: [*stage.context, *filter(None, map(flags.get, stage.context))] for stage in log.stages}
    filled = log.replace(table, decisions=lists) if log.decisions else log.replace(table, context=lists[log.action])
    return Filled(filled, Graph([*graph.nodes, *flags.values()], directed, bidirected), flags, marks)


def _with_label(column: pl.Series) -> pl.Series:
    labels = columns.encode(column.drop_nulls())[0].cast(pl.String).to_list()
    label = _unused("missing", labels)
    return dtypes.plain(column).cast(pl.String).fill_null(label).cast(pl.Enum([*labels, label]))


def _unused(name: str, taken: list[str]) -> str:
    while columns.find(taken, name):
        name += "_"
    return name
