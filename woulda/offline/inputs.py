"""The arguments that `evaluate` and `fit` share: a causal graph, the order of decisions, and bins for an action."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import TypeAlias

import numpy as np
import polars as pl

from woulda._base import columns, dtypes
from woulda._base.arrays import Array
from woulda._base.files import read_text
from woulda.envs.logs.decisions import own_column
from woulda.envs.logs.log import Log, origins
from woulda.envs.naming import range_labels
from woulda.envs.policies import names_a_file
from woulda.envs.problem import Problem
from woulda.errors import WouldaError, listing, whole
from woulda.scm_core.files import is_model_file
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.graphs.regimes import require_known_before
from woulda.scm_core.model import SCM

_UNBINNED_VALUES = 20  # One of several decisions that has no more keeps them, whatever the bins.

GraphLike: TypeAlias = Graph | str | PathLike[str] | SCM | Problem
"""A graph, its text, a file that holds that text or a model, or a model or problem whose graph it is."""

Bins: TypeAlias = int | Sequence[float]
"""A number of ranges that hold equally many rows, or their edges."""


def as_graph(source: GraphLike) -> Graph:
    """The graph that a user gave."""
    if isinstance(source, PathLike) or (isinstance(source, str) and names_a_file(source)):
        path = Path(source)
        source = SCM.load(path) if is_model_file(path) else read_text(path)
    graph = Graph.parse(source) if isinstance(source, str) else getattr(source, "graph", source)
    if not isinstance(graph, Graph):
        raise WouldaError(f"{source!r:.60} is not a graph. Write one as text, such as 'z -> x; z -> y; x -> y'.")
    return graph


def require_nodes(graph: Graph, names: Iterable[str]) -> None:
    """Refuse a graph that lacks some of the variables."""
    if absent := [name for name in names if name not in graph.nodes]:
        raise WouldaError(f"The graph leaves out {listing(absent)}. Add them, with their edges.")


def require_in_order(graph: Graph, log: Log) -> None:
    """Refuse a graph that lacks what the decisions list, or that contradicts their order."""
    require_nodes(graph, [*log.actions, log.reward, *log.context])
    for turn, stage in enumerate(log.stages):
        require_known_before(graph, [*log.actions[:turn], *stage.context], [*log.actions[turn:], log.reward])


def unplaced(log: Log) -> list[str]:
    """The columns that no list places in time, and that have no other role."""
    own = [name for stage in log.stages for name in (stage.action, stage.propensity, stage.intent, stage.imposed)]
    kept = {*own, *log.context, log.reward, "imposed"}
    kept |= {own_column(role, name) for role in ("propensity", "imposed") for name in log.actions}
    if len(origins(log)) > 1 or (log.table.schema.get("source", pl.String).is_integer() and log.stated.any()):
        kept.add("source")  # It numbers the parts of a pooled log.
    return [name for name in log.table.columns if name not in kept]


def actions_to_bin(log: Log) -> list[str]:
    """A log's one action, or those of its decisions that are amounts with many values."""
    found = list(log.actions)
    if log.decisions:
        amounts = [log.table[name] for name in found if dtypes.is_quantity(log.table[name])]
        found = [each.name for each in amounts if not columns.has_few_values(each, _UNBINNED_VALUES)]
    if not found:
        raise WouldaError(f"No decision has over {_UNBINNED_VALUES} amounts to cut into ranges. Leave out the bins.")
    if any(stage.allowed for stage in log.stages if stage.action in found):
        raise WouldaError("`allowed` is a condition on single actions, not on bins. Pass allowed=None, or no bins.")
    return found


def bin_edges(action: pl.Series, bins: Bins) -> Array:
    """The edges of `bins` ranges that hold equally many rows, or the given edges if they hold every row."""
    values = columns.floats(columns.numbers(action))
    if not isinstance(bins, Iterable) or isinstance(bins, str):
        count = whole("bins", bins, 1000, least=2)
        edges = np.unique(np.quantile(values, np.linspace(0, 1, count + 1), method="higher"))
        return edges if len(edges) > 1 else np.repeat(edges, 2)
    edges = np.asarray(bins, dtype=float)
    if len(edges) < 2 or not (np.diff(edges) > 0).all():
        raise WouldaError(f"The bins' edges {list(bins)} must rise. Give two or more, from the least to the greatest.")
    outside = pl.Series((values < edges[0]) | (values > edges[-1]))
    columns.refuse_cells(action, outside, f"That is outside the bins, {edges[0]:g} to {edges[-1]:g}. Widen them.")
    return edges


def bin_of(numbers: Array, edges: Array) -> Array:
    """The position of each number's range."""
    return np.searchsorted(edges[1:-1], numbers, side="right")


def binned(values: pl.Series, edges: Array) -> pl.Series:
    """The label of each number's range. A number outside all the ranges is its own label.

    >>> binned(pl.Series([2, 4, 9, 12]), np.array([2.0, 4.0, 9.0])).to_list()
    ['[2, 4)', '[4, 9]', '[4, 9]', '12']
    """
    numbers = values.cast(pl.Float64, strict=False).to_numpy()
    inside = pl.Series(values.name, range_labels(edges)).gather(bin_of(numbers, edges))
    return inside.zip_with(pl.Series((numbers >= edges[0]) & (numbers <= edges[-1])), values.cast(pl.String))
