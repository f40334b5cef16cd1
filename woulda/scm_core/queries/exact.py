"""Exact answers for finite models, by variable elimination on all the worlds of a question at once."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.scm_core.finite.elimination import (
    LazyFactor,
    TooWideError,
    align,
    contract,
    cut,
    factor_of,
    refuse_faults,
    require_room,
)
from woulda.scm_core.finite.network import Network
from woulda.scm_core.language.labels import positions
from woulda.scm_core.queries.answer import Answer, distribution, impossible, moment, tidy
from woulda.scm_core.queries.posterior import intervals, matches
from woulda.scm_core.queries.twin import Twin

METHOD = "variable elimination"
MAX_OUTCOMES = 1_000_000


class Conditioned(NamedTuple):
    """Factors whose product is a chance, the `sizes` of their nodes, and the nodes that are `fixed` and cut out."""

    factors: list[LazyFactor]
    sizes: dict[str, int]
    fixed: dict[str, int]


def eliminate(twin: Twin) -> Answer | None:
    """The exact answer, unless the question is not finite, or too wide, or crosses worlds through Gumbel-max noise."""
    network = twin.network
    if not network.covers([*twin.asked, *twin.observed]):
        return None
    try:
        _refuse_faults(twin)
        if twin.kind != "P":
            terms = (moment(twin.kind, network.values[name], _posterior(twin, [name])) for name in twin.targets)
            return Answer(tidy(math.fsum(terms)), 0.0, METHOD)
        require_few_outcomes(math.prod(network.sizes(twin.targets)))
        table = _posterior(twin, twin.asked)
    except TooWideError:
        return None
    if twin.event:
        table = np.minimum(table[..., network.values[twin.event] != 0].sum(axis=-1), 1)
    domains = [network.values[name] for name in twin.targets]
    for axis, known in enumerate(twin.domains):  # A variable that is set still lists its other values.
        if known is not None and len(known) > len(domains[axis]) and positions(known, domains[axis]).min() >= 0:
            spread = positions(known, domains[axis])[:, None] == np.arange(len(known))
            table, domains[axis] = np.moveaxis(np.tensordot(table, spread, (axis, 0)), -1, axis), known
    return Answer(distribution([values.tolist() for values in domains], table), 0.0, METHOD)


def require_few_outcomes(count: int) -> None:
    """Refuse a distribution too large to list."""
    if count > MAX_OUTCOMES:
        raise WouldaError(
            f"The distribution has over {MAX_OUTCOMES:,} outcomes. Ask about fewer variables, or an event."
        )


def conditioned(twin: Twin, names: Sequence[str], evidence: Iterable[str]) -> Conditioned:
    """The chance of `names` and the evidence."""
    network = twin.network
    masks = {name: matches(network.values[name], twin.observed[name]) for name in evidence}
    needed = network.ancestors([*names, *masks])
    fixed = {name: 0 for name in needed if len(network.nodes[name].values) == 1}
    fixed |= {name: int(mask.argmax()) for name, mask in masks.items() if mask.sum() == 1}
    fixed = {name: at for name, at in fixed.items() if name not in names}
    factors = [
        *_factors(network, needed, fixed),
        *(cut(((n,), mask.astype(float)), fixed) for n, mask in masks.items()),
    ]
    return Conditioned(factors, dict(zip(needed, network.sizes(needed), strict=True)), fixed)


def _posterior(twin: Twin, names: Sequence[str], evidence: Collection[str] | None = None) -> Array:
    factors, sizes, _ = conditioned(twin, names, twin.observed if evidence is None else evidence)
    table = contract(factors, names, sizes, rescale=True)
    if not table.any():
        raise impossible()
    return np.asarray(table / table.sum())


def _factors(network: Network, names: Iterable[str], fixed: Mapping[str, int]) -> Iterator[LazyFactor]:
    copies = defaultdict(list)
    for name in names:
        node = network.nodes[name]
        copies[node.site or (name,)].append(name)
    for first, *others in copies.values():
        yield _coupled(network, [first, *others], fixed) if others else factor_of(first, network.nodes[first], fixed)


def _coupled(network: Network, copies: list[str], fixed: Mapping[str, int]) -> LazyFactor:
    """The joint table of one draw in several worlds: the length that their outcomes' intervals have in common.

    Between two outcomes, Gumbel-max noise is a threshold too, so it gives the same table.
    """
    nodes = [network.nodes[name] for name in copies]
    if nodes[0].kind == "gumbel_max" and len(nodes[0].values) > 2:
        raise TooWideError("Gumbel-max noise cannot be cut into a few cases.")
    scopes = [(*node.parents, name) for name, node in zip(copies, nodes, strict=True)]
    axes = tuple(dict.fromkeys(name for scope in scopes for name in scope if name not in fixed))
    require_room(math.prod(max(size, 2) for size in network.sizes(axes)))

    def table() -> Array:
        low, high = np.zeros(()), np.ones(())
        for scope, node in zip(scopes, nodes, strict=True):
            start, end = (align(cut((scope, ends), fixed), axes) for ends in intervals(node.kind, node.table))
            low, high = np.maximum(low, start), np.minimum(high, end)
        overlap = high - low
        return np.where(overlap > 1e-15 * high, overlap, 0)  # Cuts that differ only by rounding are one cut.

    return axes, table


def _refuse_faults(twin: Twin) -> None:
    """An intervention can reach a fault that the model alone never does, and evidence before it can rule one out."""
    network = twin.network

    def chances(name: str) -> Array:
        spoiled = twin.system.descendants([name]).difference(twin.assumed)
        return _posterior(twin, network.nodes[name].parents, [seen for seen in twin.observed if seen not in spoiled])

    faulty = [name for name in network.ancestors([*twin.asked, *twin.observed]) if network.nodes[name].faults]
    refuse_faults(network, [name for name in faulty if twin.assumed or name not in twin.scm.network.nodes], chances)
