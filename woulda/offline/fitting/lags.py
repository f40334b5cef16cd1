"""Causes that lie several steps back. A model reads only the step before, so variables of its own carry them on."""

import numpy as np
import polars as pl

from woulda._base import columns
from woulda.envs.logs.log import Log
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.language.expression import current, previous
from woulda.scm_core.language.parser import quoted


def with_carriers(
    table: pl.DataFrame, log: Log, graph: Graph
) -> tuple[pl.DataFrame, Graph, dict[str, str], dict[str, int]]:
    """`prev(prev(V))` becomes `prev(V_lag1)`, where `V_lag1` is a new variable that copies `prev(V)`.

    Also returns the equation of each such carrier, and how many steps back its value lies.
    """
    equations: dict[str, str] = {}
    lags: dict[str, int] = {}
    copied: dict[str, str] = {}
    renamed = {}
    for node in graph.nodes:
        name, steps = node, 0
        while current(name) != name:
            name, steps = current(name), steps + 1
        if steps < 2 or name not in graph.nodes:
            continue
        values = columns.require_variables(table, [name], "graph")[name]
        source = name
        for lag in range(1, steps):
            carrier = f"{name}_lag{lag}"
            while carrier in graph.nodes:
                carrier += "_"
            table = table.with_columns(values.gather(np.arange(len(log)) - log.steps.clip(max=lag)).alias(carrier))
            equations[carrier], lags[carrier], copied[carrier] = previous(quoted(source)), lag, previous(source)
            source = carrier
        renamed[node] = previous(source)
    if renamed:
        nodes = [renamed.get(node, node) for node in graph.nodes]
        directed, bidirected = (
            [(renamed.get(a, a), renamed.get(b, b)) for a, b in edges] for edges in (graph.directed, graph.bidirected)
        )
        graph = Graph(nodes, [*directed, *((source, carrier) for carrier, source in copied.items())], bidirected)
    return table, graph, equations, lags
