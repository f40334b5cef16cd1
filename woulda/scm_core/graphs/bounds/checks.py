"""Whether data can have come from a graph, and how far sampled frequencies must move so that they can."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from woulda._base.arrays import Array
from woulda.errors import WouldaError, listing
from woulda.scm_core.graphs.admg import Nodes
from woulda.scm_core.graphs.bounds.programme import Programme
from woulda.scm_core.graphs.bounds.records import GraphRecords
from woulda.scm_core.graphs.bounds.response_types import Event, Frequencies, Limits, TooManyTypes, spaces_of
from woulda.scm_core.graphs.identification import blanket_of
from woulda.scm_core.graphs.terms import Distribution

_FALSE_ALARM = 1e-4  # the chance that one check refuses a sample from the graph
_ROUNDING = 1e-5  # of probabilities that were typed in
_WIDENINGS = (0.0, 1 / 64, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1.0)  # as shares of the way to a contradiction
_MOST_TESTS = 200
_EXPECTED = 5  # the least count in each cell of a stratum, for a chi-squared test


class ContradictedGraph(WouldaError):
    """No model with the graph gives the data."""


class Reconciled(NamedTuple):
    """The `frequencies` of some `members` of a c-component, and `limits` that some model keeps to."""

    members: Nodes
    frequencies: list[Frequencies]
    limits: list[Limits]
    is_widened: bool


def reconciled(
    records: GraphRecords, members: Nodes, deadline: float, asked: Sequence[Event] = (), is_exact: bool = True
) -> Reconciled:
    """The frequencies as they are if some model gives them, and otherwise with the least room that one needs.

    They are tried in the spaces in which the `asked` events will be bounded.
    """
    frequencies = list(records.frequencies(members))
    is_closed = len(records.graphs) == 1 and members == records.graph.ancestors(members)
    if len(frequencies) <= 1 or is_closed:  # One table, or one with no cause outside, fits some model.
        return Reconciled(members, frequencies, [(each.shares, each.shares) for each in frequencies], False)
    own = [event for event in asked if all(name in members for (name, _), _ in event)]
    spaces = spaces_of([event for each in frequencies for event in each.events], records.sizes, own, is_exact)
    tail = _FALSE_ALARM / (2 * sum(len(each.events) for each in frequencies))
    for share in _WIDENINGS:
        limits = [_widened(each, tail, share) for each in frequencies]
        if not any(Programme(space, frequencies, limits).is_empty(deadline) for space in spaces):
            return Reconciled(members, frequencies, limits, share > 0 and bool(records.samples))
    several = ", and that all rows are of one population" if len(records.graphs) > 1 else ""
    raise ContradictedGraph(
        f"The data contradict the graph: no model with it gives the frequencies of "
        f"{listing(records.graph.in_order(members))}{', even within sampling error' * bool(records.samples)}. Check "
        f"that no edge into these is missing, such as one from an instrument to the outcome{several}."
    )


def require_independences(records: GraphRecords, names: Collection[str]) -> None:
    """Refuse data in which one of some variables depends on an earlier one that the graph parts it from."""
    tests = list(itertools.islice(_independences(records, names), _MOST_TESTS))
    for source, other, name, given in tests:
        try:
            counts = records.counts(source, (*given, other, name))
        except TooManyTypes:
            continue
        strata = counts.reshape(-1, *counts.shape[-2:])
        if _are_dependent(strata, _FALSE_ALARM / len(tests) if source in records.samples else None):
            raise ContradictedGraph(
                f"The data{f' of {source.name}' * bool(source.name)} contradict the graph: it makes {other!r} and "
                f"{name!r} independent{f' given {listing(given)}' * bool(given)}, but they are not. Add an edge such "
                f"as `{other} -> {name}` or `{other} <-> {name}`."
            )


def _independences(
    records: GraphRecords, names: Collection[str]
) -> Iterator[tuple[Distribution, str, str, tuple[str, ...]]]:
    """The ordered local Markov property (Richardson, 2003), a pair at a time, from the last variable back."""
    for source, graph in records.graphs.items():
        order = [name for name in graph.nodes if name in names]
        for place, name in reversed(list(enumerate(order))):
            _, blanket = blanket_of(graph, name, set(order[:place]))
            for other in reversed(order[:place]):
                if other not in blanket and not {name, other} <= source.do:
                    yield source, other, name, graph.in_order(blanket)


def _are_dependent(strata: Array, level: float | None) -> bool:
    """Whether rows and columns are, in some stratum: by Pearson's test at a `level`, or with none, at all."""
    strata = strata[strata.any(axis=(1, 2))]
    rows, columns = strata.sum(axis=2, keepdims=True), strata.sum(axis=1, keepdims=True)
    expected = rows * columns / rows.sum(axis=1, keepdims=True)
    if level is None:
        return bool(np.abs(strata - expected).max() > _ROUNDING)
    is_large = ((expected == 0) | (expected >= _EXPECTED)).all(axis=(1, 2))
    freedom = (((rows > 0).sum(axis=(1, 2)) - 1) * ((columns > 0).sum(axis=(1, 2)) - 1))[is_large].sum()
    statistic = ((strata - expected) ** 2 / np.where(expected > 0, expected, 1))[is_large].sum()
    return bool(freedom and special.chdtrc(freedom, statistic) < level)


def _widened(frequencies: Frequencies, tail: float, share: float) -> Limits:
    shares = frequencies.shares
    least, most = frequencies.limits(tail) if frequencies.sampled else (shares - _ROUNDING, shares + _ROUNDING)
    return shares + share * (least - shares), shares + share * (most - shares)
