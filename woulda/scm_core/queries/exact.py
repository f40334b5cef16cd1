"""Exact answers for finite models, by variable elimination.

`eliminate` sums over all the worlds of a query at once. `answer_in_one_world` is a fast path for the commonest query,
about variables in a single world, alone or compared with a value. It reads no expression and copies no equation, and
whatever it cannot answer, errors included, it leaves to `eliminate`.
"""

import itertools
import math
import operator
import re
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS
from woulda.errors import WouldaError
from woulda.scm_core.finite.elimination import (
    LazyFactor,
    TooWideError,
    align,
    contract,
    cut,
    factor_of,
    made,
    refuse_faults,
    require_room,
)
from woulda.scm_core.finite.network import Network
from woulda.scm_core.inversion.posterior import intervals, matches
from woulda.scm_core.language.labels import positions
from woulda.scm_core.queries.answer import Answer, distribution, impossible, moment, tidy
from woulda.scm_core.queries.syntax import ASSIGNMENT, Query
from woulda.scm_core.queries.twin import TwinNetwork

_METHOD = "variable elimination"

_PACKED_CELLS = 2**22  # A network with more is not copied for the fast path.
_FEW_CELLS = 4096  # A joint table of this size is summed directly, so a small model compiles nothing.
_FEW_AXES = 12
_EINSUM_OPERANDS = 30
_FAR_TAIL = 1e-4  # So near 1, an interval keeps its digits only if it is measured from there.
_ALL = slice(None)
_ITEM = re.compile(r"(?P<name>\w++)\s*+(?:(?P<sign>[<>=!]?=|[<>])\s*+(?P<value>.+))?")
_TESTS = {"!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

_Selection = int | list[bool] | None  # one of a variable's positions, some of them, or the variable as a whole

_packed: "weakref.WeakKeyDictionary[Network, _PackedNetwork]" = weakref.WeakKeyDictionary()


class Conditioned(NamedTuple):
    """Factors whose product is a probability, the `sizes` of their nodes, and the nodes that are `fixed` and cut."""

    factors: list[LazyFactor]
    sizes: dict[str, int]
    fixed: dict[str, int]


def eliminate(twin: TwinNetwork) -> Answer | None:
    """The exact answer, unless the query is not finite, or too wide, or crosses worlds through Gumbel-max noise."""
    network = twin.network
    if not network.covers([*twin.queried, *twin.observed]):
        return None
    try:
        _refuse_faults(twin)
        if twin.kind != "P":
            terms = (moment(twin.kind, network.values[name], _posterior(twin, [name])) for name in twin.targets)
            return Answer(tidy(math.fsum(terms)), 0.0, _METHOD)
        require_few_outcomes(math.prod(network.sizes(twin.targets)))
        table = _posterior(twin, twin.queried)
    except TooWideError:
        return None
    if twin.event:
        table = np.minimum(table[..., network.values[twin.event] != 0].sum(axis=-1), 1)
    domains = [network.values[name] for name in twin.targets]
    for axis, known in enumerate(twin.domains):  # A variable that is set still lists its other values.
        if known is not None and len(known) > len(domains[axis]) and positions(known, domains[axis]).min() >= 0:
            spread = positions(known, domains[axis])[:, None] == np.arange(len(known))
            table = np.moveaxis(np.tensordot(table, spread, (axis, 0)), -1, axis)
            domains[axis] = known
    return Answer(distribution([values.tolist() for values in domains], table), 0.0, _METHOD)


def require_few_outcomes(count: int) -> None:
    """Refuse a distribution too large to list."""
    if count > MAX_COMBINATIONS:
        raise WouldaError(
            f"The distribution has over {MAX_COMBINATIONS:,} outcomes. Ask about fewer variables, or an event."
        )


def conditioned(twin: TwinNetwork, names: Sequence[str], evidence: Iterable[str]) -> Conditioned:
    """The probability of `names` and the evidence."""
    network = twin.network
    masks = {name: matches(network.values[name], twin.observed[name]) for name in evidence}
    needed = network.ancestors([*names, *masks])
    fixed = {name: 0 for name in needed if len(network.nodes[name].values) == 1}
    fixed |= {name: int(mask.argmax()) for name, mask in masks.items() if mask.sum() == 1}
    fixed = {name: at for name, at in fixed.items() if name not in names}
    factors = list(_factors(network, needed, fixed))
    factors += [cut(((name,), mask.astype(float)), fixed) for name, mask in masks.items()]
    return Conditioned(factors, dict(zip(needed, network.sizes(needed), strict=True)), fixed)


def _posterior(twin: TwinNetwork, names: Sequence[str], evidence: Collection[str] | None = None) -> Array:
    joint = conditioned(twin, names, twin.observed if evidence is None else evidence)
    table = contract(joint.factors, names, joint.sizes, rescale=True)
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

    def common(order: int) -> tuple[Array, Array]:
        """Where the common part starts and its length, with outcomes in their order, or against it."""
        low, high = np.zeros(()), np.ones(())
        for scope, node in zip(scopes, nodes, strict=True):
            both = intervals(node.kind, node.table[..., ::order])
            start, end = (align(cut((scope, ends[..., ::order]), fixed), axes) for ends in both)
            low = np.maximum(low, start)
            high = np.minimum(high, end)
        overlap = high - low
        return low, np.where(overlap > 1e-15 * high, overlap, 0)  # Cuts that differ only by rounding are one cut.

    def table() -> Array:
        low, overlap = common(1)
        if nodes[0].kind == "categorical" and (low > 1 - _FAR_TAIL).any():
            overlap = np.where(low > 1 - _FAR_TAIL, common(-1)[1], overlap)
        return overlap

    return axes, table


def _refuse_faults(twin: TwinNetwork) -> None:
    """An intervention can reach a fault that the model alone never does, and evidence before it can rule one out."""
    network = twin.network

    def parent_probabilities(name: str) -> Array:
        spoiled = twin.system.descendants([name]).difference(twin.assumed)
        return _posterior(twin, network.nodes[name].parents, [seen for seen in twin.observed if seen not in spoiled])

    faulty = [name for name in network.ancestors([*twin.queried, *twin.observed]) if network.nodes[name].faults]
    unchecked = [name for name in faulty if twin.assumed or twin.is_rewritten or name not in twin.scm.network.nodes]
    refuse_faults(network, unchecked, parent_probabilities)


def answer_in_one_world(network: Network, query: Query) -> Answer | None:
    """The exact answer to a single-world query, unless it needs the twin network."""
    if network not in _packed:
        _packed[network] = _PackedNetwork(network)
    packed = _packed[network]
    try:
        targets = packed.read(query.targets)
        settings = packed.read(query.settings)
        given = packed.read([*query.settings, *query.conditions])
    except KeyError:
        return None
    if None in given.values() or not given.keys().isdisjoint(targets):
        return None
    if settings and (packed.has_faults or not all(map(ASSIGNMENT.fullmatch, query.settings))):
        return None
    values = [packed.values[number] for number, at in targets.items() if at is None]
    if query.kind != "P" and (not values or isinstance(values[0][0], str)):
        return None
    known = {number: at for number, at in given.items() if isinstance(at, int)}
    ranges = {number: at for number, at in given.items() if isinstance(at, list)}  # Each is an axis, and then summed.
    axes = [*targets, *ranges]
    if math.prod([len(packed.values[number]) for number in axes]) > _FEW_CELLS or len(axes) > _FEW_AXES:
        return None
    table = packed.weights(axes, known, list(settings))
    if table is None:
        return None
    for allowed in reversed(ranges.values()):
        table = table @ allowed
    total = table.sum()
    if not total:
        raise impossible()
    for axis, at in reversed(list(enumerate(targets.values()))):
        if at is not None:
            table = table.take(at, axis) if isinstance(at, int) else table.compress(at, axis).sum(axis)
    probabilities = table / total
    if query.kind == "P":
        return Answer(distribution(values, probabilities), 0.0, _METHOD)
    return Answer(tidy(moment(query.kind, np.array(values[0]), probabilities)), 0.0, _METHOD)


class _PackedNetwork:
    """The nodes that tables alone decide, numbered in causal order."""

    def __init__(self, network: Network) -> None:
        nodes = network.tabulated()
        cells = sum(node.table.size * (len(node.values) if node.kind == "table" else 1) for node in nodes.values())
        if cells > _PACKED_CELLS:
            nodes = {}
        numbers = {name: number for number, name in enumerate(nodes)}
        self.numbers = {name: number for name, number in numbers.items() if name.isidentifier()}
        self.values = [node.values.tolist() for node in nodes.values()]
        self.spellings: dict[int, dict[str, int]] = {}
        self.has_faults = any(node.faults for node in nodes.values())
        self.is_small = len(nodes) < _EINSUM_OPERANDS and math.prod(map(len, self.values)) <= _FEW_CELLS
        factors = (made(factor_of(name, node)) for name, node in nodes.items())
        self.factors = [([numbers[name] for name in scope], table) for scope, table in factors]
        if not self.is_small:
            links = list(itertools.accumulate((len(scope) for scope, _ in self.factors), initial=0))
            offsets = list(itertools.accumulate((table.size for _, table in self.factors), initial=0))
            self.nodes = np.column_stack([list(map(len, self.values)), links[:-1], links[1:], offsets[:-1]])
            self.scopes = np.array([number for scope, _ in self.factors for number in scope], np.int64)
            self.tables = np.concatenate([table.ravel() for _, table in self.factors])

    def read(self, items: Iterable[str]) -> dict[int, _Selection]:
        """What each item says of its node. Anything that the fast path does not read is a `KeyError`."""
        found: dict[int, _Selection] = {}
        for item in items:
            match = _ITEM.fullmatch(item)
            if not match:
                raise KeyError(item)
            name, sign, value = match.groups()
            number = self.numbers[name]
            if number in found:
                raise KeyError(item)
            found[number] = self._selection(number, sign, value) if sign else None
        return found

    def weights(self, targets: list[int], known: dict[int, int], intervened: list[int]) -> Array | None:
        """A table in proportion to the distribution of `targets`, unless it underflows or is too wide to sum."""
        if self.is_small:
            return self._summed_directly(targets, known, intervened)
        from woulda.scm_core.finite.marginal import FREE, marginal

        state = np.full(len(self.values), FREE)
        is_cut = np.zeros(len(self.values), bool)
        for number, at in known.items():
            state[number] = at
            is_cut[number] = number in intervened
        table = np.zeros([len(self.values[number]) for number in targets])
        done = marginal(self.nodes, self.scopes, self.tables, state, is_cut, np.array(targets), table.ravel())
        return table if done else None

    def _summed_directly(self, targets: list[int], known: dict[int, int], intervened: list[int]) -> Array | None:
        operands: list[object] = []
        needed = {*targets, *known}
        for number in reversed(range(len(self.factors))):
            if number in needed and number not in intervened:
                scope, table = self.factors[number]
                needed.update(scope)
                operands.append(table[tuple([known.get(node, _ALL) for node in scope])])
                operands.append([node for node in scope if node not in known])
        table = np.einsum(*operands, targets)  # type: ignore[call-overload]
        return table if table.sum() > 1e-200 else None

    def _selection(self, number: int, sign: str, text: str) -> _Selection:
        values = self.values[number]
        if number not in self.spellings:
            self.spellings[number] = _spellings(values)
        at = self.spellings[number][text]
        if sign in ("=", "=="):
            return at
        if sign != "!=" and isinstance(values[at], str):  # Only labels that are listed have an order.
            raise KeyError(sign)
        return [_TESTS[sign](value, values[at]) for value in values]


def _spellings(values: list[object]) -> dict[str, int]:
    """The usual ways to write each value. Fractions have none, since they match to within rounding."""
    spellings: dict[str, int] = {}
    for at, value in enumerate(values):
        if isinstance(value, int | str):
            spellings[repr(value)] = at
        if isinstance(value, str) and '"' not in value and "\\" not in value:
            spellings[f'"{value}"'] = at
        if isinstance(value, str) and value.replace("_", "").isalnum():
            spellings[value] = at
    return spellings
