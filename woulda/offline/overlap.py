"""Which actions a table supports in each row, by counting rows and with no model of the propensities.

A *gap* is a region in which an action is all but never taken, although the rows around it take it so often that this
cannot be chance. An eligibility rule leaves one, and a smooth model would draw a curve through it. A classification
tree proposes the regions, and each level of a category is one.
"""

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.estimation import one_thread, quiet_sklearn
from woulda.offline.features import Features

_TREE_ROWS = 20_000  # The tree is grown on a sample, and its regions are counted in all rows.
_REGIONS = 24
_FEWEST_ROWS = 20  # of a region
_EXCEPTIONS = 2  # rows that may break a rule
_SURPRISE = 18.0  # -log of the chance of a gap that the tree's search could not find in noise
_SURPRISE_AN_EXCEPTION = 12.0
_LEVEL_SURPRISE = 7.0  # likewise for a level, beyond the log of the number of levels
_ATTEMPTS = 4


def supported(features: Features, action: Array, scores: Array | None = None) -> Array:
    """Whether each action is taken in rows like each row, as (rows, actions).

    `scores` are more columns to cut regions from, such as held-out propensities. By default they are linear
    discriminants, which show a rule that weighs several columns.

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
    for codes in features.levels.values():
        counts = _counts(codes, action, int(codes.max()) + 1, actions)
        surprise = _surprise(counts, counts.sum(axis=0, keepdims=True))
        found &= (surprise < _LEVEL_SURPRISE + np.log(len(counts)))[codes]
    if features.values.shape[1] or scores is not None:
        with quiet_sklearn(), one_thread():
            found &= ~_gaps(features.values, action, scores)
    return found


def _gaps(values: Array, action: Array, scores: Array | None) -> Array:
    from sklearn.tree import DecisionTreeClassifier

    rows = len(action)
    actions = int(action.max()) + 1
    sample = np.sort(np.random.default_rng(0).permutation(rows)[:_TREE_ROWS])
    if scores is None:
        slopes, *_ = np.linalg.lstsq(values[sample], np.eye(actions, dtype=np.float32)[action[sample]], rcond=1e-4)
        scores = values @ slopes
    common = np.argsort(-np.bincount(action), kind="stable")[: min(actions - 1, 8)]
    inputs = np.column_stack([values, scores[:, common].astype(np.float32)])
    model = DecisionTreeClassifier(
        criterion="entropy", max_leaf_nodes=_REGIONS, min_samples_leaf=_FEWEST_ROWS, random_state=0
    )
    for _ in range(_ATTEMPTS):
        tree = model.fit(inputs[sample], action[sample]).tree_
        leaf = model.apply(inputs)
        gaps = _gaps_of(tree.children_left, tree.children_right, _counts(leaf, action, tree.node_count, actions))
        # A sample shows the edge of a gap only roughly, so the rows that break it join the sample.
        counts = _counts(leaf[sample], action[sample], tree.node_count, actions)
        seeming = _gaps_of(tree.children_left, tree.children_right, counts) & ~gaps
        breaking = np.flatnonzero(seeming[leaf, action])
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
