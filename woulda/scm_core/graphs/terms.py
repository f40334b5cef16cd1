"""The algebra of identification formulas: conditional probabilities, and sums and ratios of their products.

A product is a tuple of terms. `free` holds the variables that a term is a function of, and `size` counts the
probabilities in it when it is written out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from woulda.errors import WouldaError
from woulda.scm_core.graphs.walks import reach

MOST_TERMS = 100_000


class Probability:
    """P(of | given), read from the observed distribution."""

    def __init__(self, of: Iterable[str], given: Iterable[str] = ()) -> None:
        self.of, self.given = tuple(of), tuple(given)
        self.free = frozenset(self.of + self.given)
        self.size = 1


class Sum:
    """A product, summed over some variables."""

    def __init__(self, over: Iterable[str], body: Product) -> None:
        self.over, self.body = tuple(over), body
        self.free: frozenset[str] = free(body).difference(self.over)
        self.size: int = _checked_size(body, copies=1)


class Normalised:
    """A product, divided by its own sum over `of`, which makes it a distribution of those variables."""

    def __init__(self, of: Iterable[str], body: Product) -> None:
        self.of, self.body = tuple(of), body
        self.free: frozenset[str] = free(body)
        self.size: int = _checked_size(body, copies=2)


Term = Probability | Sum | Normalised
Product = tuple[Term, ...]


def free(product: Iterable[Term]) -> frozenset[str]:
    """The variables that a product is a function of."""
    return frozenset().union(*(term.free for term in product))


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
    terms, uses = dict(enumerate(product)), _uses(product)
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
            terms[place] = Probability([other for other in term.of if other != name], term.given)
        else:
            left.append(name)
    return left[::-1], list(terms.values())


def _chained(product: list[Term]) -> list[Term]:
    """The chain rule: P(a | c) P(b | a, c) is P(a, b | c)."""
    terms = dict(enumerate(product))
    open_ends: dict[frozenset[str], tuple[int, Probability]] = {}
    for place, term in enumerate(product):
        if isinstance(term, Probability):
            if earlier := open_ends.pop(frozenset(term.given), None):
                del terms[earlier[0]]
                terms[place] = term = Probability(earlier[1].of + term.of, earlier[1].given)
            open_ends[term.free] = place, term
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
        return Probability(of, first.given + tuple(name for name in first.of if name not in of))
    if len(body) == 1 and isinstance(first, Normalised) and first.of == tuple(of):
        return first
    return Normalised(of, body)


def _checked_size(body: Product, copies: int) -> int:
    size = copies * sum(term.size for term in body)
    if size > MOST_TERMS:
        raise WouldaError(
            f"The formula for this effect would hold more than {MOST_TERMS:,} probabilities. "
            "Hide variables that you do not need with graph.project(keep), and try again."
        )
    return size
