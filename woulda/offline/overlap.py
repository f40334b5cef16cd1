"""Which actions a table supports in each row, by counting rows and with no model of the propensities.

A *gap* is a region in which an action is all but never taken, although the rows around it take it so often that this
cannot be chance. An eligibility rule leaves one, and a smooth model would draw a curve through it. Each range of a
column is a region, as is each level of a category, and classification trees propose others.
"""

from collections.abc import Iterator

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.estimation import one_thread, quiet_sklearn
from woulda.offline.features import Features

_TREE_ROWS = 5000  # The tree is grown on a sample, and its regions are counted in all rows.
_REGIONS = 24
_FEWEST_ROWS = 20  # of a region
_EXCEPTIONS = 2  # rows that may break a rule
_SURPRISE = 18.0  # -log of the chance of a gap that the tree's search could not find in noise
_SURPRISE_AN_EXCEPTION = 12.0
_LEVEL_SURPRISE = 7.0  # likewise for a level, beyond the log of the number of levels
_ATTEMPTS = 4
_RARER = 20  # times than in all rows, that an action must be for its propensity to rule it out
_LOW_SCORE = 0.3  # of an action's mean propensity. Propensities that stay above it point to no gap.
_CUTOFF_COLUMNS = 6
_CUTOFF_SHARES = (1.0, 0.4, 0.25, 0.2, 0.15, 0.15)
_SCORED_ACTIONS = 8  # The rarer ones are left to the trees.
_MIXED_GROUPS = 0.1  # If no more take several actions, the groups were given their actions whole.


def supported(features: Features, action: Array, scores: Array | None = None, groups: Array | None = None) -> Array:
    """Whether each action is taken in rows like each row, as (rows, actions).

    `scores` are held-out propensities, which regions are also cut from. Where actions were given to
    whole `groups`, each group counts as one row.

    >>> import polars as pl
    >>> age = np.arange(200)
    >>> found = supported(Features.of(pl.DataFrame({"age": age})), action=(age >= 50) * (age % 2))
    >>> found.sum(axis=0).tolist()
    [200, 149]
    """
    actions = int(action.max()) + 1
    found = np.ones((len(action), actions), bool, order="F")
    if actions == 1:
        return found
    counted = independent_rows(action, groups)
    for codes in features.levels.values():
        counts = _counts(codes[counted], action[counted], int(codes.max()) + 1, actions)
        surprise = _surprise(counts, counts.sum(axis=0, keepdims=True))
        found &= (surprise < _LEVEL_SURPRISE + np.log(len(counts)))[codes]
    values = features.values
    common = np.argsort(-np.bincount(action), kind="stable")[:_SCORED_ACTIONS]
    sample = np.sort(np.random.default_rng(0).permutation(counted)[:_TREE_ROWS])
    with quiet_sklearn(), one_thread():
        for each in common:
            taken = counted[action[counted] == each]
            for column in [*values.T, *_cutoff_scores(values, sample, action[sample] == each)]:
                for low, high in _empty_ranges(np.sort(column[counted]), np.sort(column[taken])):
                    found[(low <= column) & (column <= high), each] = False
        if values.shape[1]:  # Alone, since a score finds the heart of a gap but blurs its edges.
            found &= ~_gaps(values, action, counted, sample)
        if scores is not None and (scores.min(axis=0) < _LOW_SCORE * scores.mean(axis=0)).any():
            scored = np.column_stack([values, scores[:, common[: actions - 1]].astype(np.float32)])
            found &= ~_gaps(scored, action, counted, sample) | (scores > scores.mean(axis=0))
    return found


def least_chances(shares: Array, rows: int) -> Array:
    """The propensity at or below which so many `rows` cannot show each action, given its share of them all."""
    return np.asarray(np.minimum(1 / rows, shares / _RARER))


def _cutoff_scores(values: Array, sample: Array, taken: Array) -> Iterator[Array]:
    """Weighted sums of a few columns, below which an action may be ruled out.

    Each is a logit of the rows that score least by the one before, where the cutoff outweighs every other influence.
    """
    from sklearn.linear_model import LogisticRegression

    if values.shape[1] < 2:
        return
    slopes = np.linalg.lstsq(values[sample], taken - taken.mean(), rcond=1e-4)[0]
    columns = values[:, np.argsort(-np.abs(slopes), kind="stable")[:_CUTOFF_COLUMNS]]
    score = values @ slopes.astype(np.float32)
    for share in _CUTOFF_SHARES:
        least = np.argsort(score[sample], kind="stable")[: int(share * len(sample))]
        if len(least) < 2 * _FEWEST_ROWS or taken[least].all() or not taken[least].any():
            break
        model = LogisticRegression(solver="newton-cholesky").fit(columns[sample[least]], taken[least])
        score = columns @ model.coef_[0].astype(np.float32)
        yield score


def _empty_ranges(ordered: Array, taken: Array) -> Iterator[tuple[float, float]]:
    """The gaps in a sorted column, given its sorted values where an action was `taken`."""
    starts = np.append(0, np.searchsorted(ordered, taken, "right"))
    ends = np.append(np.searchsorted(ordered, taken), len(ordered))
    long = ends - starts >= _FEWEST_ROWS
    for start, end in zip(starts[long], ends[long], strict=True):
        rows = end - start
        first = max(min(start - rows, len(ordered) - 3 * rows), 0)
        around = ordered[first : first + 3 * rows]
        size = np.searchsorted(ordered, around[-1], "right") - np.searchsorted(ordered, around[0])
        count = np.searchsorted(taken, around[-1], "right") - np.searchsorted(taken, around[0])
        if -rows * np.log1p(-count / size) > _SURPRISE:
            yield ordered[start], ordered[end - 1]


def independent_rows(action: Array, groups: Array | None) -> Array:
    """The rows whose actions were chosen apart: all, or one of each group if groups were given their actions whole."""
    if groups is not None:
        _, rows = np.unique(groups * (action.max() + 1) + action, return_index=True)
        if len(rows) <= (1 + _MIXED_GROUPS) * len(np.unique(groups)):
            return np.sort(rows)
    return np.arange(len(action))


def _gaps(inputs: Array, action: Array, counted: Array, sample: Array) -> Array:
    from sklearn.tree import DecisionTreeClassifier

    actions = int(action.max()) + 1
    model = DecisionTreeClassifier(
        criterion="entropy", max_leaf_nodes=_REGIONS, min_samples_leaf=_FEWEST_ROWS, random_state=0
    )
    for _ in range(_ATTEMPTS):
        tree = model.fit(inputs[sample], action[sample]).tree_
        leaf = model.apply(inputs)
        counts = _counts(leaf[counted], action[counted], tree.node_count, actions)
        gaps = _gaps_of(tree.children_left, tree.children_right, counts)
        # A sample shows the edge of a gap only roughly, so the rows that break it join the sample.
        counts = _counts(leaf[sample], action[sample], tree.node_count, actions)
        seeming = _gaps_of(tree.children_left, tree.children_right, counts) & ~gaps
        breaking = counted[seeming[leaf[counted], action[counted]]]
        if not len(breaking):
            break
        sample = np.union1d(sample, breaking[:_TREE_ROWS])
    return np.asarray(gaps[leaf])


def _gaps_of(left: Array, right: Array, counts: Array) -> Array:
    """Whether each node of a tree lies in a gap of each action, given the leaves' counts. Children follow parents."""
    branches = np.flatnonzero(left >= 0)
    for node in branches[::-1]:
        counts[node] = counts[left[node]] + counts[right[node]]
    gaps = np.zeros(counts.shape, bool)
    for node in branches:
        children = [left[node], right[node]]
        gaps[children] = gaps[node] | (_surprise(counts[children], counts[[node]]) > _SURPRISE)
    return gaps


def _counts(region: Array, action: Array, regions: int, actions: int) -> Array:
    return np.bincount(region * actions + action, minlength=regions * actions).reshape(regions, actions)


def _surprise(counts: Array, around: Array) -> Array:
    """Minus the log of the chance that regions lack each action, at its rate `around` them. Exceptions lessen it."""
    rate = np.minimum(around / around.sum(), 1 - 1e-9)
    surprise = -counts.sum(axis=1, keepdims=True) * np.log1p(-rate) - _SURPRISE_AN_EXCEPTION * counts
    return np.where(counts <= _EXCEPTIONS, surprise, 0)
