"""The yes-or-no questions that a rule may ask of a column, in the language of policies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl

from woulda._base import columns, dtypes
from woulda._base.arrays import Array
from woulda.offline.estimation import divide
from woulda.offline.features import codes_of
from woulda.scm_core.language.parser import quoted

THRESHOLDS = 31  # tried in each column: with them, a pair of columns has about a thousand cells
_FEWEST_ROWS = 5  # of a label that a question lists, unless the labels have an order
_PRIOR_ROWS = 30  # that shrink a label's mean score
_ERRATIC = 0.001  # the level of the test that neighbouring numbers differ
_STEPS = 2  # among a column's numbers, which thresholds can ask about


class Cut(NamedTuple):
    """When a question's answer is yes, and when it is no. Each is some conditions, of which one must hold."""

    yes: tuple[str, ...]
    no: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Ranking:
    """The rows in some order of a column. The answer to `cuts[k]` is yes where a row's `level` is at most `k`."""

    name: str
    level: Array
    cuts: tuple[Cut, ...]


def rankings(column: pl.Series, scores: Array, most: int = THRESHOLDS) -> list[Ranking]:
    """The ways to ask about a column: by thresholds, or by sets of the labels that most favour some action.

    >>> (ranking,) = rankings(pl.Series("age", [20, 30, 40]), np.zeros((3, 2)))
    >>> ranking.level.tolist(), ranking.cuts[0]
    ([0, 1, 2], Cut(yes=('age <= 20',), no=('age > 20',)))
    """
    if column.null_count() == len(column):
        return []
    is_measure = dtypes.is_quantity(column) and not (
        column.dtype.is_numeric() and ((column == 0) | (column == 1)).all()
    )
    found = _by_threshold(column, most) if is_measure else _by_label(column, scores, most)
    return list({ranking.cuts: ranking for ranking in found if ranking.cuts}.values())


def acts_as_category(column: pl.Series, scores: Array, used: Array) -> bool:
    """Whether it holds whole numbers, such as shops', whose `used` scores jump from one number to the next.

    The jumps must be beyond chance even without the largest, and as large as the spread of all. Von Neumann (1941).
    """
    from scipy.special import chdtri

    if not column.dtype.is_numeric() or (column != column.round()).any():
        return False
    rows = used & column.is_not_null().to_numpy()
    _, codes, sizes = np.unique(columns.floats(column)[rows], return_inverse=True, return_counts=True)
    if not _STEPS + 1 < len(sizes) <= len(codes) / _FEWEST_ROWS:
        return False
    for advantage in (scores[rows] - scores[rows].mean(axis=1, keepdims=True)).T:
        means = np.bincount(codes, advantage) / sizes
        squares = np.bincount(codes, (advantage - means[codes]) ** 2)
        errors = (squares + _FEWEST_ROWS * squares.sum() / len(codes)) / (sizes + _FEWEST_ROWS - 1) / sizes
        jumps = np.diff(means) ** 2
        lesser = np.sort(divide(jumps, errors[1:] + errors[:-1]))[:-_STEPS]
        if jumps.mean() > means.var() and lesser.sum() > chdtri(len(lesser), _ERRATIC):
            return True
    return False


def literal(value: object) -> str:
    """A cell as an expression spells it.

    >>> print(literal("it's"), literal(2.0), literal(True))
    "it's" 2 True
    """
    return repr(value).removesuffix(".0") if isinstance(value, int | float) else repr(str(value))


def _by_threshold(column: pl.Series, most: int) -> Iterator[Ranking]:
    """Missing cells count as less than every number, and in a second ranking as more."""
    name = quoted(column.name)
    numbers = columns.floats(column)
    missing = np.isnan(numbers)
    edges, written = thresholds(column.drop_nulls(), most)
    level = np.searchsorted(edges, numbers).astype(np.int32)
    cuts = [Cut((f"{name} <= {edge}",), (f"{name} > {edge}",)) for edge in written]
    if not missing.any():
        yield Ranking(column.name, level, tuple(cuts))
        return
    first = [_with_missing(name, cut, True) for cut in [None, *cuts]]
    yield Ranking(column.name, np.where(missing, 0, level + 1), tuple(first))
    yield Ranking(column.name, level, tuple(_with_missing(name, cut, False) for cut in cuts))


def thresholds(column: pl.Series, most: int) -> tuple[Array, list[str]]:
    """Thresholds near a column's quantiles, or between all its values if they are few, and how each is written."""
    cells = column.sort()
    ordered = columns.floats(cells)
    below = ordered[:-1][ordered[:-1] < ordered[1:]]
    if len(below) > most:
        below = np.unique(np.minimum(ordered[np.arange(1, most + 1) * len(ordered) // (most + 1)], below[-1]))
    if column.dtype.is_temporal():
        cells = dtypes.spelled(cells.gather(np.searchsorted(ordered, below)))
        return below, list(map(literal, cells.dt.replace_time_zone(None) if column.dtype == pl.Datetime else cells))
    above = ordered[np.searchsorted(ordered, below, side="right")]
    spacing = np.minimum(np.diff(below, prepend=ordered[0]), np.diff(below, append=ordered[-1]))
    slack = spacing * min(1 / 5, (most + 1) / 100)  # which moves about 1% of the rows at most
    edges = np.unique([_roundest(*ends) for ends in zip(below, above, slack, strict=True)])
    return edges, list(map(literal, edges.tolist()))


def _roundest(below: float, above: float, slack: float) -> float:
    """A number with few digits that parts two neighbouring values, or comes within `slack` of doing so.

    >>> _roundest(0.4931, 0.4933, 0.01), _roundest(39.0, 40.0, 0.25), _roundest(0.0, 1.0, 0.0)
    (0.5, 39.0, 0.0)
    """
    if above - below > slack:
        slack = 0.0
    nearby = (below, (below + above) / 2) if below % 1 else (below,)
    rounded = (float(f"{near:.{digits}g}") for digits in range(1, 18) for near in nearby)
    zero = [0.0] if slack else []
    return next(each for each in chain(zero, rounded) if below - slack <= each < above + slack) + 0.0


def _by_label(column: pl.Series, scores: Array, most: int) -> Iterator[Ranking]:
    """Each question lists the labels on its shorter side. So it holds even where their order is not kept, as in CSV.

    Where the labels are many, the lists grow by several at a time.
    """
    labels = list(map(literal, columns.encode(column.drop_nulls())[0]))
    codes = codes_of(column)
    sizes = np.bincount(codes)
    is_listed = (sizes >= _FEWEST_ROWS) | (column.dtype == pl.Enum)
    for order in _orders(column, codes, scores):
        leading = order[is_listed[order]][: len(sizes) // 2]
        counts = np.unique(-(-np.arange(1, most + 1) * len(leading) // most)) if len(leading) else leading
        level = np.full(len(sizes), len(counts), np.int32)
        level[leading] = np.searchsorted(counts, np.arange(len(leading)), side="right")
        cuts = tuple(_among(column, labels, np.sort(leading[:count]).tolist()) for count in counts)
        yield Ranking(column.name, level[codes], cuts)


def _orders(column: pl.Series, codes: Array, scores: Array) -> list[Array]:
    """The best set of labels for an action is among those that favour it most. Breiman and others (1984)."""
    sizes = np.bincount(codes)
    if len(sizes) == 2:
        return [np.array([1, 0])]
    if column.dtype == pl.Enum:
        orders = [np.roll(np.arange(len(sizes)), shift) for shift in range(1 + column.has_nulls())]
    else:
        mean = scores.mean(axis=1)
        advantages = (np.bincount(codes, score - mean) / (sizes + _PRIOR_ROWS) for score in scores.T)
        orders = [np.argsort(advantage, kind="stable") for advantage in advantages]
    return [either for order in orders for either in (order, order[::-1])]


def _among(column: pl.Series, labels: Sequence[str], codes: Sequence[int]) -> Cut:
    """Whether a cell is one of some of the written `labels`. The code after theirs is that of a missing cell."""
    name = quoted(column.name)
    written = ", ".join(labels[code] for code in codes if code < len(labels))
    has_missing = len(labels) in codes
    if len(codes) - has_missing > 1:
        cut = Cut((f"{name} in [{written}]",), (f"{name} not in [{written}]",))
    elif written and labels in (["0", "1"], ["False", "True"]):
        cut = Cut((f"{name} == {written}",), (f"{name} == {labels[1 - codes[0]]}",))
    else:
        cut = Cut((f"{name} == {written}",), (f"{name} != {written}",))
    return _with_missing(name, cut if written else None, has_missing) if column.has_nulls() else cut


def _with_missing(name: str, cut: Cut | None, is_yes: bool) -> Cut:
    """A question about the cells that are filled, or else none, and the answer where a cell is missing."""
    missing = f"missing({name})"
    if cut is None:
        return Cut((missing,), (f"not {missing}",))
    own, other = cut if is_yes else cut[::-1]
    sides = (missing, *own), (all_of([(f"not {missing}",), other]),)
    return Cut(*sides) if is_yes else Cut(*sides[::-1])


def all_of(answers: Sequence[tuple[str, ...]]) -> str:
    """The condition that several questions have these answers.

    >>> all_of([("a", "b"), ("c",)])
    '(a or b) and c'
    """
    if len(answers) == 1:
        return " or ".join(answers[0])
    return " and ".join(each[0] if len(each) == 1 else f"({' or '.join(each)})" for each in answers)
