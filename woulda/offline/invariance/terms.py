"""The terms of a regression on any set of some inputs, and the sets that a search goes through."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_OBJECTS, MAX_OPERATIONS, MAX_TABLE_NUMBERS
from woulda.errors import WouldaError

MAX_TERMS = 1000
MAX_PRODUCTS = 64 * MAX_OPERATIONS  # in the matrix products of one search, which run far faster than other arithmetic
RIDGE = 1e-10  # on terms of unit size, so that a term which repeats others does no harm
ROWS_A_TERM = 5  # in each domain, below which a set is fitted as linear

_FEW_VALUES = 6  # A number with no more has a free effect at each.
_FEW_CELLS = 128  # Finite inputs with no more combinations have a free effect at each.
_KNOTS = (0.01, 0.06, 0.2, 0.5, 0.8, 0.94, 0.99)  # as quantiles. The tails need them, since domains differ most there.
_A_CHOICE = 4000  # multiplications that a term of a set counts as, so that the table of those stays small
_COPIES = 4  # of the terms of all rows, during a fit


class InputShape(NamedTuple):
    """How one input enters: by the indicators of its `levels`, and unless it is a label by its value or a spline."""

    is_label: bool
    centre: float
    scale: float
    levels: Array
    knots: Array

    @classmethod
    def of(cls, values: Array, is_label: bool) -> "InputShape":
        ordered = np.sort(values)
        levels = ordered[np.append(True, ordered[1:] > ordered[:-1])]
        centre, scale = float(values.mean()), float(values.std()) if len(levels) > 1 else 1.0
        if is_label or len(levels) <= _FEW_VALUES:
            return cls(is_label, centre, scale, levels[1 if is_label else 2 :], np.zeros(0))
        knots = np.unique((ordered[np.multiply(_KNOTS, len(values)).astype(int)] - centre) / scale)
        return cls(False, centre, scale, np.zeros(0), knots)

    @property
    def width(self) -> int:
        """How many columns it has."""
        return (not self.is_label) + len(self.levels) + len(self.knots) + bool(len(self.knots))

    @property
    def linear_width(self) -> int:
        """How many of those, which come first, a linear fit has."""
        return len(self.levels) if self.is_label else 1

    def columns(self, values: Array) -> list[Array]:
        flags = [1.0 * (values == level) for level in self.levels]
        standard = (values - self.centre) / self.scale
        if len(self.knots):
            past = standard - self.knots[:, None]
            return [standard, standard**2, *np.square(np.maximum(past, 0, out=past), out=past)]
        return flags if self.is_label else [standard, *flags]


class InputTerms(NamedTuple):
    """Products of the inputs' columns. The first is the constant.

    A few finite inputs have every product, so a fit is a table of means. Others have a quadratic spline each, and the
    product of every two.

    Attributes:
        shapes: Each input's.
        factors: For each term, the numbers of the columns that it multiplies, padded with 0 for the constant.
        reads: Whether each term reads each input.
        is_linear: Whether a linear fit has each term.
    """

    shapes: tuple[InputShape, ...]
    factors: Array
    reads: Array
    is_linear: Array

    @classmethod
    def of(cls, inputs: Array, is_label: Sequence[bool], linear: bool) -> "InputTerms":
        """The terms that suit some `inputs[row, input]`, in which labels are numbered."""
        shapes = tuple(map(InputShape.of, inputs.T, is_label))
        starts = list(itertools.accumulate((shape.width for shape in shapes), initial=1))
        whole = [range(start, end) for start, end in itertools.pairwise(starts)]
        plain = [own[: shape.linear_width] for own, shape in zip(whole, shapes, strict=True)]
        is_table = not any(len(shape.knots) for shape in shapes)
        is_table = is_table and math.prod(len(own) + 1 for own in whole) <= _FEW_CELLS
        singles = itertools.product(itertools.chain(*(plain if linear else whole)))
        crossed = [own for own in (whole if is_table else plain) if own]
        orders = () if linear else range(2, len(crossed) + 1 if is_table else 3)
        groups = (group for order in orders for group in itertools.combinations(crossed, order))
        products = (term for group in groups for term in itertools.product(*group))
        terms = list(itertools.islice(itertools.chain([(0,)], singles, products), MAX_TERMS + 1))
        if len(terms) > MAX_TERMS or len(terms) * len(inputs) * _COPIES > MAX_TABLE_NUMBERS:
            raise WouldaError(
                f"A fit takes at most {MAX_TERMS:,} terms, and {MAX_TABLE_NUMBERS // _COPIES:,} terms times rows. Use "
                "fewer inputs or rows, or set linear to true."
            )
        factors = np.array(list(itertools.zip_longest(*terms, fillvalue=0))).T
        owner = np.repeat(np.arange(-1, len(shapes)), [1, *map(len, whole)])
        reads = (owner[factors][..., None] == np.arange(len(shapes))).any(axis=1)
        is_linear = np.isin(factors[:, 0], [0, *itertools.chain(*plain)]) & (reads.sum(axis=1) <= 1)
        return cls(shapes, factors, reads, is_linear)

    def matrix(self, inputs: Array) -> Array:
        """Each term's value, as `[row, term]`."""
        own = (shape.columns(values) for shape, values in zip(self.shapes, inputs.T, strict=True))
        columns = [np.ones(len(inputs)), *itertools.chain(*own)]
        products = np.empty((len(self.factors), len(inputs)))
        for product, (first, *further) in zip(products, self.factors.tolist(), strict=True):
            product[:] = columns[first]
            for factor in filter(None, further):
                product *= columns[factor]
        return products.T

    def within(self, sets: Array, rows: float) -> Array:
        """The terms of each of `sets[set, input]`: only the linear ones where the others are too many for the rows."""
        require_affordable(len(sets) * len(self.reads) * _A_CHOICE)
        inside = np.matmul(~sets, self.reads.T, dtype=np.float32) == 0
        return np.asarray(inside & (self.is_linear | (inside.sum(axis=1, keepdims=True) * ROWS_A_TERM <= rows)))


def input_sets(count: int, max_size: int | None, held: int = 0) -> Array:
    """Every set of `count` inputs, as `[set, input]`, with the small ones first. All have `held` further inputs."""
    sizes = range(min(count, count if max_size is None else max_size) + 1)
    total = sum(math.comb(count, size) for size in sizes)
    if total > MAX_OBJECTS:
        raise WouldaError(
            f"{count} inputs have over {MAX_OBJECTS:,} sets to test. Use fewer inputs, or lower max_size."
        )
    sets = np.zeros((total, count + held), bool)
    sets[:, count:] = True
    for row, chosen in enumerate(each for size in sizes for each in itertools.combinations(range(count), size)):
        sets[row, list(chosen)] = True
    return sets


def require_affordable(products: float, limit: int = MAX_PRODUCTS) -> None:
    """Refuse a search of so many multiplications."""
    if products > limit:
        raise WouldaError(
            f"Testing every set would take {products:.1e} multiplications, and the limit is {limit:.1e}. "
            "Use fewer inputs or rows, lower max_size, or set linear to true."
        )


def unit_sized(design: Array) -> tuple[Array, Array]:
    """The same array, once each term is divided to have a mean square of 1, and the divisors."""
    sizes = np.sqrt(np.einsum("ij,ij->j", design, design) / len(design))
    sizes[sizes == 0] = 1
    design /= sizes
    return design, sizes


def schwarz(mean_square: Array | float, terms: Array | int, rows: float) -> Array:
    """The Bayesian information criterion of a fit to a target of unit variance. Lower is better."""
    return np.asarray(rows * np.log(np.maximum(mean_square, RIDGE)) + terms * math.log(rows))
