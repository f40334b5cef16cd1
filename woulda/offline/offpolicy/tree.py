"""Policy trees: the few yes-or-no questions about a row that earn the greatest sum of scores.

Athey and Wager (2021), "Policy Learning with Observational Data". The last two levels are searched exactly, so a
rule that only pays off after its second question is found.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
import polars as pl

from woulda._base import columns, dtypes
from woulda._base.arrays import Array
from woulda.scm_core.language.parser import quoted

_CUTS = 31  # tried in each column: with them, a pair of columns has about a thousand cells
_SMALLEST_LEAF = 30
_MOST_PAIRED = 20  # columns that are searched in pairs
_FOLDS = 5


@dataclass(frozen=True)
class Feature:
    """A column, as the questions that may be asked of it. Question `k` is true where a row's `level` is at most `k`."""

    name: str
    level: Array
    questions: Sequence[str]


def features_of(column: pl.Series, scores: Array) -> list[Feature]:
    """The ways to ask about a column: by thresholds if its values have an order, and otherwise by sets of labels."""
    if dtypes.is_quantity(column):
        return [_by_threshold(column)]
    values, codes = columns.encode(column)
    name = quoted(column.name)
    if isinstance(column.dtype, pl.Enum):
        places = np.unique(np.linspace(0, len(values) - 2, _CUTS).round().astype(int))
        return [Feature(column.name, np.searchsorted(places, codes), [f"{name} <= {values[int(k)]!r}" for k in places])]
    if len(values) == 2:
        return [Feature(column.name, 1 - codes, [f"{name} == {values[1]!r}"])]
    # The best set of labels for an action is among those that favour it most. Breiman and others (1984).
    sizes = np.bincount(codes)
    found = []
    for advantage in (scores - scores.mean(axis=1, keepdims=True)).T:
        means = np.bincount(codes, advantage - advantage.mean()) / (sizes + _SMALLEST_LEAF)
        order = np.argsort(-means, kind="stable")
        tests = [f"{name} == {value!r}" for value in values.gather(order[: min(_CUTS, len(order) - 1)])]
        questions = [" or ".join(tests[: count + 1]) for count in range(len(tests))]
        found.append(Feature(column.name, np.minimum(np.argsort(order), len(tests))[codes], questions))
    return found


def _by_threshold(column: pl.Series) -> Feature:
    numbers = columns.floats(column)
    ordered = np.sort(numbers)
    if column.n_unique() <= _CUTS + 1:
        below = np.unique(ordered)[:-1]
    else:
        below = np.unique(ordered[np.arange(1, _CUTS + 1) * len(ordered) // (_CUTS + 1)])
        below = below[below < ordered[-1]]
    above = ordered[np.searchsorted(ordered, below, side="right")]
    if column.dtype in (pl.Date, pl.Datetime, pl.Time):
        cuts = below
        cells = column.sort().gather(np.searchsorted(ordered, below))
        cells = cells.dt.replace_time_zone(None) if column.dtype == pl.Datetime else cells
        written = [repr(str(cell)) for cell in cells]
    else:
        slack = np.diff(below, prepend=ordered[0]) / 4
        slack = np.minimum(slack, np.diff(below, append=ordered[-1]) / 4)
        cuts = np.array([_roundest(*ends) for ends in zip(below, above, slack, strict=True)])
        cuts = np.unique(cuts)
        written = [repr(float(cut)).removesuffix(".0") for cut in cuts]
    return Feature(column.name, np.searchsorted(cuts, numbers), [f"{quoted(column.name)} <= {cut}" for cut in written])


def _roundest(below: float, above: float, slack: float) -> float:
    """A number with few digits that parts two neighbouring values, or comes within `slack` of doing so.

    >>> _roundest(0.4931, 0.4933, 0.01), _roundest(39.0, 40.0, 0.25), _roundest(0.0, 1.0, 0.0)
    (0.5, 39.0, 0.0)
    """
    if above - below > slack:
        slack = 0.0
    for digits in range(1, 17):
        rounded = float(f"{below:.{digits}g}")
        if below - slack <= rounded < above + slack:
            return rounded + 0.0
    return float(below)


@dataclass(frozen=True)
class Split:
    """A question, and what to do on each answer: take the action of that number, or ask another."""

    feature: Feature
    question: int
    yes: Split | int
    no: Split | int


def chosen(tree: Split | int, rows: Array) -> Array:
    """The action that a tree takes in each of some rows."""
    if not isinstance(tree, Split):
        return np.full(len(rows), tree)
    return np.where(tree.feature.level[rows] <= tree.question, chosen(tree.yes, rows), chosen(tree.no, rows))


def splits(tree: Split | int) -> Iterator[Split]:
    """Every question in a tree."""
    if isinstance(tree, Split):
        yield tree
        yield from splits(tree.yes)
        yield from splits(tree.no)


def expression(tree: Split | int, actions: Sequence[str]) -> str:
    """A tree in the language of policies, given how that spells each action."""
    if not isinstance(tree, Split):
        return actions[tree]
    yes = expression(tree.yes, actions)
    if isinstance(tree.yes, Split):
        yes = f"({yes})"
    return f"{yes} if {tree.feature.questions[tree.question]} else {expression(tree.no, actions)}"


def grow(features: Sequence[Feature], scores: Array, rows: Array, depth: int) -> Split | int:
    """The tree of at most `depth` levels whose actions have the greatest sum of `scores[row, action]` in some rows.

    A question has to gain more than one standard error of its gain, or the tree stops short of it.

    >>> age = Feature("age", np.repeat([0, 1], 50), ["age <= 40"])
    >>> expression(grow([age], np.repeat([[0.0, 1.0], [1.0, 0.0]], 50, axis=0), np.arange(100), 2), ["'a'", "'b'"])
    "'b' if age <= 40 else 'a'"
    """
    own = scores[rows]
    action = int(own.sum(axis=0).argmax())
    best = _best_question(features, own, rows, look_ahead=depth > 1) if depth else None
    if best is None:
        return action
    feature, question = best
    is_yes = feature.level[rows] <= question
    yes = grow(features, scores, rows[is_yes], depth - 1)
    no = grow(features, scores, rows[~is_yes], depth - 1)
    tree = Split(feature, question, yes, no)
    gains = scores[rows, chosen(tree, rows)] - own[:, action]
    return tree if gains.sum() > gains.std() * np.sqrt(len(rows)) else action


def learn_tree(table: pl.DataFrame, scores: Array, unit: Array, depth: int, rng: np.random.Generator) -> Split | int:
    """The shallowest tree that cross-validation finds within one standard error of the best.

    The rows of one `unit` stay in one fold.
    """
    fold = (rng.permutation(int(unit.max()) + 1) % _FOLDS)[unit]
    earned = np.zeros((depth + 1, len(scores)))
    for each in np.unique(fold):
        held_out = np.flatnonzero(fold == each)
        features = _features(table, np.where(fold[:, None] == each, 0, scores))
        for levels in range(depth + 1):
            tree = grow(features, scores, np.flatnonzero(fold != each), levels)
            earned[levels, held_out] = scores[held_out, chosen(tree, held_out)]
    shortfalls = earned[earned.sum(axis=1).argmax()] - earned
    by_unit = np.array([np.bincount(unit, shortfall - shortfall.mean()) for shortfall in shortfalls])
    is_close = shortfalls.sum(axis=1) <= np.linalg.norm(by_unit, axis=1)
    return grow(_features(table, scores), scores, np.arange(len(scores)), int(is_close.argmax()))


def _features(table: pl.DataFrame, scores: Array) -> list[Feature]:
    varying = [column for column in table if not columns.has_few_values(column, 1)]
    return [feature for column in varying for feature in features_of(column, scores) if feature.questions]


def _best_question(
    features: Sequence[Feature], scores: Array, rows: Array, look_ahead: bool
) -> tuple[Feature, int] | None:
    """The question that earns most: alone, or with the best second question on each side of it."""
    if not features:
        return None
    terms = np.vstack([np.ones(len(rows)), (scores[:, 1:] - scores[:, :1]).T])  # a count, and each action's advantage
    levels = [feature.level[rows] for feature in features]
    widths = [len(feature.questions) + 1 for feature in features]
    sides = []  # for each feature, what `[side, question]` earns
    for level, width in zip(levels, widths, strict=True):
        sides.append(_earned(_parted(np.array([np.bincount(level, each, width) for each in terms]))))
    alone = [side.sum(axis=0) for side in sides]
    if look_ahead:
        paired = np.argsort([-earned.max() for earned in alone], kind="stable")[:_MOST_PAIRED]
        for first, second in combinations_with_replacement(paired, 2):
            cell = levels[first] * widths[second] + levels[second]
            sums = np.array([np.bincount(cell, each, widths[first] * widths[second]) for each in terms])
            quarters = _earned(_parted(_parted(sums.reshape(-1, widths[first], widths[second])).transpose(0, 1, 3, 2)))
            # Its axes are the first's side, the second's side, the second's question and the first's question.
            sides[first] = np.maximum(sides[first], quarters.sum(axis=1).max(axis=1))
            sides[second] = np.maximum(sides[second], quarters.sum(axis=0).max(axis=2))
    totals = [side.sum(axis=0) for side in sides]
    best = int(np.argmax([total.max() for total in totals]))
    return (features[best], int(totals[best].argmax())) if np.isfinite(totals[best].max()) else None


def _parted(sums: Array) -> Array:
    """From sums `[term, ..., level]`, those on each side of each question, as `[term, side, ..., question]`."""
    running = sums.cumsum(axis=-1)
    return np.stack([running[..., :-1], running[..., -1:] - running[..., :-1]], axis=1)


def _earned(sums: Array) -> Array:
    """What the best action earns over the first, in each leaf that has enough rows."""
    return np.where(sums[0] >= _SMALLEST_LEAF, sums[1:].max(axis=0, initial=0), -np.inf)
