"""Bounds on the probabilities that an action was necessary or sufficient for a reward.

X says whether the action was taken, and Y whether the row was rewarded.
"""

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda.envs.logs.log import Log
from woulda.envs.naming import matches
from woulda.errors import WouldaError, listing, suggest
from woulda.offline.estimation import divide
from woulda.scm_core.graphs.bounds.checks import ContradictedGraph
from woulda.scm_core.graphs.bounds.records import DistinctRows, GraphRecords
from woulda.scm_core.graphs.bounds.solving import exact_ends
from woulda.scm_core.graphs.graph import Graph
from woulda.scm_core.graphs.terms import Distribution

_GRAPH = Graph.parse("X -> Y; X <-> Y")
_NATURAL = Distribution("natural")
_IMPOSED = Distribution("imposed", do=frozenset("X"))
_PROBABILITIES = {  # the query, the cell 2 X + Y that it conditions on, and its meaning
    "PN": ("P(Y[X=0]=0 | X=1, Y=1)", 3, "took the action and was rewarded, but would not have been without it"),
    "PS": (
        "P(Y[X=1]=1 | X=0, Y=0)",
        0,
        "did not take the action and went unrewarded, but would have been rewarded with it",
    ),
    "PNS": ("P(Y[X=1]=1, Y[X=0]=0)", None, "is rewarded with the action and not without it"),
}


def causation_bounds(log: Log, action: str | float) -> pl.DataFrame:
    """Bound the probabilities of necessity (PN), sufficiency (PS) and both (PNS).

    PN and PS are about those who chose naturally, so a pure experiment bounds only PNS. The bounds take the logged
    frequencies as exact. Tian and Pearl (2000), "Probabilities of Causation".

    Args:
        log: One-step episodes with two actions, and rewards of 0 or 1. Its natural rows are observational data and its
            imposed rows experimental. `Log.pool` joins the two, which gives the tightest bounds.
        action: The value of the action in question.

    Returns:
        A row for each `probability`, with its `low` and `high` bounds and its `meaning`.

    Examples:
        >>> rows = {"drug": [1, 1, 1, 1, 0, 0, 0, 0], "cured": [1, 1, 1, 0, 1, 0, 0, 0], "p": [0.5] * 8}
        >>> causation_bounds(Log(rows, action="drug", reward="cured", propensity="p"), action=1).row(2)[:3]
        ('PNS', 0.5, 0.75)
    """
    values, codes = columns.encode(log.table[log.action])
    if len(values) != 2 or log.episodes != len(log):
        raise WouldaError(f"These bounds need one-step episodes and two actions. The log has {listing(values)}.")
    place = matches(pl.Series([action]), values)[0]
    if place < 0:
        raise WouldaError(f"The action {action!r} was never logged. {suggest(action, values)}")
    cell = 2 * (codes == place) + columns.flags(columns.filled(log.table[log.reward])).to_numpy()
    sources = {}
    for source, rows in ((_NATURAL, log.natural), (_IMPOSED, ~log.natural)):
        if rows.any():
            weights = 1 / log.table[log.propensity].to_numpy()[rows] if log.propensity and source.do else 1.0
            sources[source] = _counted(cell[rows], weights * np.ones(rows.sum()))
    records = GraphRecords(_GRAPH, sources, {})
    found = []
    for name, (query, condition, meaning) in _PROBABILITIES.items():
        is_defined = condition is None or (cell[log.natural] == condition).any()
        try:
            low, high = exact_ends(query, records) if is_defined else (None, None)
        except ContradictedGraph:
            raise WouldaError(
                "The experiment's reward rates are outside what the observations allow. Pool only logs of one "
                "population."
            ) from None
        found.append((name, low, high, meaning))
    schema = {"probability": pl.String, "low": pl.Float64, "high": pl.Float64, "meaning": pl.String}
    return pl.DataFrame(found, schema=schema, orient="row")


def _counted(cell: Array, weights: Array) -> DistinctRows:
    """Each action's effective number of rows, shared out between the two rewards as their weights are."""
    sums, squares = (np.bincount(cell, each, 4).reshape(2, 2) for each in (weights, weights**2))
    shared = sums * divide(sums.sum(axis=1), squares.sum(axis=1))[:, None]
    return DistinctRows({"X": [0, 0, 1, 1], "Y": [0, 1, 0, 1], "rows": shared.ravel()}, "rows", _GRAPH.nodes)
