"""The terms of identification formulas, and how they are simplified and written.

A term is a conditional probability, or a sum or a ratio of a product, and a product is a tuple of terms. `free` holds
the variables that a term is a function of, and `size` counts the probabilities in it when it is written out.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from woulda._base.limits import MAX_OBJECTS
from woulda.errors import WouldaError
from woulda.scm_core.walks import reach

_LATEX_SPECIAL = {"\\": r"\backslash ", "^": r"\wedge ", "~": r"\sim ", " ": r"\ ", "<": r"\lt ", ">": r"\gt "}


class Distribution(NamedTuple):
    """One that formulas may read: the variables that are `measured` in a domain, while those of `do` are randomised.

    The mechanisms of `differs` may be other than the target's. `measured` is None where all variables are.
    """

    name: str = ""
    differs: frozenset[str] = frozenset()
    do: frozenset[str] = frozenset()
    measured: frozenset[str] | None = None

    def among(self, names: Iterable[str]) -> frozenset[str]:
        """Those of some variables that it has measured."""
        return frozenset(names) if self.measured is None else self.measured.intersection(names)


OBSERVED = Distribution()  # where there is only one
TARGET = "target"  # the name of the target's observations, where there are others


class Probability:
    """P(of | given), read from a `source`."""

    def __init__(self, of: Iterable[str], given: Iterable[str] = (), source: Distribution = OBSERVED) -> None:
        self.source = source
        self.of = tuple(of)
        self.given = tuple(given)
        self.free = frozenset(self.of + self.given)
        self.size = 1


class Sum:
    """A product, summed over some variables."""

    def __init__(self, over: Iterable[str], body: Product) -> None:
        self.over = tuple(over)
        self.body = body
        self.free: frozenset[str] = free(body).difference(self.over)
        self.size: int = _checked_size(body, copies=1)


class Normalised:
    """A product, divided by its own sum over `of`, which makes it a distribution of those variables."""

    def __init__(self, of: Iterable[str], body: Product) -> None:
        self.of = tuple(of)
        self.body = body
        self.free: frozenset[str] = free(body)
        self.size: int = _checked_size(body, copies=2)


Term = Probability | Sum | Normalised
Product = tuple[Term, ...]


def free(product: Iterable[Term]) -> frozenset[str]:
    """The variables that a product is a function of."""
    return frozenset().union(*(term.free for term in product))


def mentions(product: Product) -> dict[Distribution, set[str]]:
    """For each source that a product reads, the variables that it reads there."""
    found = defaultdict[Distribution, set[str]](set)
    for term in reach(product, lambda term: () if isinstance(term, Probability) else term.body):
        if isinstance(term, Probability):
            found[term.source] |= term.free
    return dict(sorted(found.items(), key=lambda item: item[0].name))


def summed(over: Sequence[str], product: Iterable[Term]) -> Product:
    """Sum a product over variables given in causal order, as simply as possible and in sums as small as possible."""
    over, terms = _marginalised(over, list(product))
    over, terms = _marginalised(over, _chained(terms))
    rank = {name: i for i, name in enumerate(over)}
    uses = _uses(terms)
    result: list[Term] = []
    placed: set[int] = set()
    for place, term in enumerate(terms):
        if place not in placed:
            names = reach(rank.keys() & term.free, lambda name: rank.keys() & free(terms[i] for i in uses[name]))
            places = {place}.union(*(uses[name] for name in names))
            placed |= places
            group = tuple(terms[i] for i in sorted(places))
            result += [Sum(sorted(names, key=rank.__getitem__), group)] if names else group
    return tuple(result)


def _marginalised(over: Sequence[str], product: list[Term]) -> tuple[list[str], list[Term]]:
    """Sum out each variable that only its own distribution mentions; return the variables and terms that are left."""
    terms = dict(enumerate(product))
    uses = _uses(product)
    left = []
    for name in reversed(over):
        place = min(uses[name])
        term = terms[place]
        if len(uses[name]) > 1 or isinstance(term, Sum) or name not in term.of:
            left.append(name)
        elif term.of == (name,):
            for other in terms.pop(place).free:
                uses[other].remove(place)
        elif isinstance(term, Probability):
            terms[place] = Probability([other for other in term.of if other != name], term.given, term.source)
        else:
            left.append(name)
    return left[::-1], list(terms.values())


def _chained(product: list[Term]) -> list[Term]:
    """The chain rule: P(a | c) P(b | a, c) is P(a, b | c)."""
    terms = dict(enumerate(product))
    open_ends: dict[tuple[str, frozenset[str]], tuple[int, Probability]] = {}
    for place, term in enumerate(product):
        if isinstance(term, Probability):
            start = term.source.name, frozenset(term.given)
            if start in open_ends:
                earlier_place, earlier = open_ends.pop(start)
                del terms[earlier_place]
                term = Probability(earlier.of + term.of, earlier.given, term.source)
                terms[place] = term
            open_ends[term.source.name, term.free] = place, term
    return list(terms.values())


def _uses(product: list[Term]) -> dict[str, set[int]]:
    """For each variable, the places of the terms that mention it."""
    uses: dict[str, set[int]] = defaultdict(set)
    for place, term in enumerate(product):
        for name in term.free:
            uses[name].add(place)
    return uses


def normalised(of: Sequence[str], product: Product) -> Term:
    """The distribution of `of` that is proportional to a product. Factors without those variables cancel."""
    body = tuple(term for term in product if not term.free.isdisjoint(of))
    first = body[0]
    if len(body) == 1 and isinstance(first, Probability) and set(of) <= set(first.of):
        return Probability(of, first.given + tuple(name for name in first.of if name not in of), first.source)
    if len(body) == 1 and isinstance(first, Normalised) and first.of == tuple(of):
        return first
    return Normalised(of, body)


def _checked_size(body: Product, copies: int) -> int:
    size = copies * sum(term.size for term in body)
    if size > MAX_OBJECTS:
        raise WouldaError(
            f"The formula for this effect would hold more than {MAX_OBJECTS:,} probabilities. "
            "Hide variables that you do not need with graph.project(keep), and try again."
        )
    return size


class TextWriter:
    """Writes formulas. A summed variable whose name is already in use gets a prime; `primes` counts them."""

    bar = " | "
    star = "P*"
    subscript = "P_{}"
    do = "do({})"
    sum = "sum_{{{}}} {}"
    bracket = "[{}]"
    ratio = "[{}] / [{}]"

    def name(self, name: str) -> str:
        return name

    def names(self, names: tuple[str, ...], primes: Mapping[str, int]) -> str:
        return ", ".join(self.name(name) + "'" * primes.get(name, 0) for name in names)

    def probability(self, term: Probability, primes: Mapping[str, int]) -> str:
        source = term.source
        letter = {"": "P", TARGET: self.star}.get(source.name) or self.subscript.format(self.name(source.name))
        do = self.names(tuple(name for name in term.given if name in source.do), primes)
        seen = self.names(tuple(name for name in term.given if name not in source.do), primes)
        conditions = ", ".join(filter(None, [do and self.do.format(do), seen]))
        return f"{letter}({self.names(term.of, primes)}{conditions and self.bar}{conditions})"

    def effect(self, outcome: tuple[str, ...], do: tuple[str, ...], given: tuple[str, ...], domain: str = "") -> str:
        return self.probability(Probability(outcome, do + given, Distribution(domain, do=frozenset(do))), {})

    def product(self, product: Product, primes: Mapping[str, int]) -> str:
        parts = []
        terms = sorted(product, key=lambda term: not isinstance(term, Probability))
        for term in terms:
            if isinstance(term, Probability):
                parts.append(self.probability(term, primes))
            elif isinstance(term, Sum):
                text = self.summed(term.over, term.body, primes)
                parts.append(text if term is terms[-1] else self.bracket.format(text))
            else:
                total = self.summed(term.of, term.body, primes)
                parts.append(self.ratio.format(self.product(term.body, primes), total))
        return " ".join(parts)

    def summed(self, over: tuple[str, ...], body: Product, primes: Mapping[str, int]) -> str:
        inner = {**primes, **{name: primes.get(name, -1) + 1 for name in over}}
        return self.sum.format(self.names(over, inner), self.product(body, inner))


class LatexWriter(TextWriter):
    """Writes formulas as LaTeX, in which a variable's name stays text."""

    bar = r" \mid "
    star = "P^*"
    subscript = "P_{{{}}}"
    do = r"\mathrm{{do}}({})"
    sum = r"\sum_{{{}}} {}"
    bracket = r"\left[{}\right]"
    ratio = r"\frac{{{}}}{{{}}}"

    def name(self, name: str) -> str:
        escaped = re.sub(r"[\\^~ <>{}$&#%_]", lambda found: _LATEX_SPECIAL.get(found[0], "\\" + found[0]), name)
        return escaped if len(name) == 1 else rf"\mathit{{{escaped}}}"
