"""The short way for the commonest question: finite variables in one world, alone or compared with a value.

It reads no expression and copies no equation. Whatever it cannot answer, errors included, it leaves to the general way.
"""

import itertools
import math
import operator
import re
import weakref

import numpy as np

from woulda._base.arrays import Array
from woulda.scm_core.finite.elimination import factor_of, made
from woulda.scm_core.finite.network import Network
from woulda.scm_core.queries.answer import Answer, distribution, impossible, moment, tidy
from woulda.scm_core.queries.exact import METHOD
from woulda.scm_core.queries.text import ASSIGNMENT, Question

MAX_CELLS = 2**22  # of all of a network's tables
_FEW_CELLS = 4096  # A joint table of this size is summed directly, so a small model compiles nothing.
_ALL = slice(None)
_ITEM = re.compile(r"(\w++)\s*+(?:([<>=!]?=|[<>])\s*+(.+))?")
_TESTS = {"!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

Choice = int | list[bool] | None  # one position, some positions, or a variable as a whole

_packed: "weakref.WeakKeyDictionary[Network, _Packed]" = weakref.WeakKeyDictionary()


class _Packed:
    """The nodes that tables alone decide, numbered in causal order."""

    def __init__(self, network: Network) -> None:
        nodes = network.tabulated()
        cells = sum(node.table.size * (len(node.values) if node.kind == "table" else 1) for node in nodes.values())
        nodes = nodes if cells <= MAX_CELLS else {}
        numbers = {name: number for number, name in enumerate(nodes)}
        self.numbers = {name: number for name, number in numbers.items() if name.isidentifier()}
        self.values = [node.values.tolist() for node in nodes.values()]
        self.spellings: dict[int, dict[str, int]] = {}
        self.has_faults = any(node.faults for node in nodes.values())
        self.small = len(nodes) < 30 and math.prod(map(len, self.values)) <= _FEW_CELLS
        factors = (made(factor_of(name, node)) for name, node in nodes.items())
        self.factors = [([numbers[name] for name in scope], table) for scope, table in factors]
        if not self.small:
            links = [0, *itertools.accumulate(len(scope) for scope, _ in self.factors)]
            offsets = [0, *itertools.accumulate(table.size for _, table in self.factors)]
            self.nodes = np.array([list(map(len, self.values)), links[:-1], links[1:], offsets[:-1]]).T.copy()
            self.scopes = np.array([number for scope, _ in self.factors for number in scope], np.int64)
            self.tables = np.concatenate([table.ravel() for _, table in self.factors])

    def read(self, items: list[str]) -> dict[int, Choice]:
        """What each item says of its node. Anything that is not plain is a `KeyError`."""
        found: dict[int, Choice] = {}
        for item in items:
            match = _ITEM.fullmatch(item)
            if not match or (number := self.numbers[match[1]]) in found:
                raise KeyError(item)
            found[number] = self._choice(number, match[2], match[3]) if match[2] else None
        return found

    def _choice(self, number: int, sign: str, text: str) -> Choice:
        values = self.values[number]
        if number not in self.spellings:
            self.spellings[number] = _spellings(values)
        at = self.spellings[number][text]
        if sign in ("=", "=="):
            return at
        if sign != "!=" and isinstance(values[at], str):  # Only labels that are listed have an order.
            raise KeyError(sign)
        return [_TESTS[sign](value, values[at]) for value in values]

    def weights(self, targets: list[int], known: dict[int, int], cut: list[int]) -> Array | None:
        """A table in proportion to the distribution of `targets`."""
        if self.small:
            operands: list[object] = []
            needed = {*targets, *known}
            for number in reversed(range(len(self.factors))):
                if number in needed and number not in cut:
                    scope, table = self.factors[number]
                    needed.update(scope)
                    operands += table[tuple([known.get(v, _ALL) for v in scope])], [v for v in scope if v not in known]
            table = np.einsum(*operands, targets)  # type: ignore[call-overload]
            return table if table.sum() > 1e-200 else None
        from woulda.scm_core.finite.marginal import FREE, marginal

        state, is_cut = np.full(len(self.values), FREE), np.zeros(len(self.values), bool)
        for number, at in known.items():
            state[number], is_cut[number] = at, number in cut
        table = np.zeros([len(self.values[number]) for number in targets])
        done = marginal(self.nodes, self.scopes, self.tables, state, is_cut, np.array(targets), table.ravel())
        return table if done else None


def answer_plainly(network: Network, question: Question) -> Answer | None:
    """The exact answer, if the question is plain."""
    packed = _packed.get(network) or _packed.setdefault(network, _Packed(network))
    try:
        targets, settings = packed.read(question.targets), packed.read(question.settings)
        given = packed.read([*question.settings, *question.conditions])
    except KeyError:
        return None
    known = {number: at for number, at in given.items() if isinstance(at, int)}
    ranges = {number: at for number, at in given.items() if isinstance(at, list)}  # Each is an axis, and then summed.
    if None in given.values() or not given.keys().isdisjoint(targets) or (settings and packed.has_faults):
        return None
    if not all(map(ASSIGNMENT.fullmatch, question.settings)):
        return None
    values = [packed.values[number] for number, at in targets.items() if at is None]
    if question.kind != "P" and (not values or isinstance(values[0][0], str)):
        return None
    axes = [*targets, *ranges]
    if math.prod([len(packed.values[number]) for number in axes]) > _FEW_CELLS or len(axes) > 12:
        return None
    table = packed.weights(axes, known, list(settings))
    if table is None:
        return None
    for allowed in reversed(ranges.values()):
        table = table @ allowed
    if not (total := table.sum()):
        raise impossible()
    for axis, at in reversed(list(enumerate(targets.values()))):
        if at is not None:
            table = table.take(at, axis) if isinstance(at, int) else table.compress(at, axis).sum(axis)
    chances = table / total
    if question.kind == "P":
        return Answer(distribution(values, chances), 0.0, METHOD)
    return Answer(tidy(moment(question.kind, np.array(values[0]), chances)), 0.0, METHOD)


def _spellings(values: list[object]) -> dict[str, int]:
    """The plain ways to write each value. Fractions have none, since they match to within rounding."""
    spellings: dict[str, int] = {}
    for at, value in enumerate(values):
        if isinstance(value, str):
            quotable = f'"{value}"' if '"' not in value and "\\" not in value else repr(value)
            spellings |= dict.fromkeys([repr(value), quotable, *[value] * value.replace("_", "").isalnum()], at)
        elif isinstance(value, int):
            spellings[str(value)] = at
    return spellings
