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
    """Sum a product over variables given in causal order, dropping what sums to 1 and keeping each sum small."""
    terms = dict(enumerate(product))
    uses: dict[str, set[int]] = defaultdict(set)
    for place, term in terms.items():
        for name in term.free:
            uses[name].add(place)
    left: dict[str, int] = {}
    for rank, name in reversed(list(enumerate(over))):
        place = min(uses[name])
        term = terms[place]
        if len(uses[name]) == 1 and not isinstance(term, Sum) and term.of == (name,):
            for other in terms.pop(place).free:
                uses[other].remove(place)
        else:
            left[name] = rank
    result: list[Term] = []
    for place in list(terms):
        if place in terms:
            names = reach(terms[place].free & left.keys(), lambda v: free(terms[i] for i in uses[v]) & left.keys())
            group = tuple(terms.pop(i) for i in sorted({place}.union(*(uses[name] for name in names))))
            result += [Sum(sorted(names, key=left.__getitem__), group)] if names else group
    return tuple(result)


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
