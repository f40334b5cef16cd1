"""Policy trees: the few yes-or-no questions about a row that earn the greatest sum of scores.

Athey and Wager (2021), "Policy Learning with Observational Data". Two levels are searched at a time, exactly, so a
rule that only pays off after its second question is found.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement, product
from typing import NamedTuple, TypeAlias

import numpy as np
import polars as pl

from woulda._base import dtypes
from woulda._base.arrays import Array
from woulda.offline.learners import FOLDS
from woulda.offline.offpolicy.cuts import Ranking, all_of, rankings

FEWEST_TAKEN = 10  # rows of a leaf in which the log takes the leaf's action
_MOST_PAIRED = 20  # rankings that are searched in pairs
_FINE_THRESHOLDS = 255
_CLEAR_GAIN = 1.645  # standard errors: a one-sided test at 5%


@dataclass(frozen=True)
class Split:
    """A question, and what to do on each answer: take the action of that number, or ask another."""

    ranking: Ranking
    cut: int
    yes: Tree
    no: Tree

    def parts(self, rows: Array) -> tuple[Array, Array]:
        """The rows on each side."""
        is_yes = self.ranking.level[rows] <= self.cut
        return rows[is_yes], rows[~is_yes]


Tree: TypeAlias = Split | int


@dataclass(frozen=True)
class Evidence:
    """What a tree is grown on.

    Attributes:
        scores: What each action earns in each row, as `[row, action]`.
        action: Each row's logged action.
        barred: Whether each action must not be taken in each row.
        used: Whether each row's scores may be read. What is barred counts in every row.
    """

    scores: Array
    action: Array
    barred: Array
    used: Array

    @cached_property
    def worth(self) -> Array:
        """The centred scores of the rows in use, with a loss that outweighs them all wherever an action is barred."""
        worth = np.asfortranarray(self.scores - self.scores.mean(axis=1, keepdims=True))
        worth *= self.used[:, None]
        worth[self.barred] = -2 * np.abs(worth).sum() - 1
        return worth

    @cached_property
    def rows(self) -> Array:
        """Those that count."""
        return np.flatnonzero(self.used | self.barred.any(axis=1))

    def earned(self, tree: Tree, rows: Array) -> float:
        """The worth of a tree in some rows, or minus infinity if the log seldom takes some leaf's action there."""
        if isinstance(tree, Split):
            yes, no = tree.parts(rows)
            return self.earned(tree.yes, yes) + self.earned(tree.no, no)
        taken = np.count_nonzero(self.used[rows] & (self.action[rows] == tree))
        return float(self.worth[rows, tree].sum()) if taken >= FEWEST_TAKEN else -np.inf

    def best_action(self, rows: Array) -> int:
        """The one action that is worth most in some rows."""
        return max(range(self.scores.shape[1]), key=lambda action: self.earned(action, rows))

    def allows(self, tree: Tree) -> bool:
        """Whether a tree takes no action where it is barred."""
        rows = np.flatnonzero(self.barred.any(axis=1))
        return not self.barred[rows, chosen(tree, rows)].any()


def chosen(tree: Tree, rows: Array) -> Array:
    """The action that a tree takes in each of some rows."""
    if not isinstance(tree, Split):
        return np.full(len(rows), tree)
    return np.where(tree.ranking.level[rows] <= tree.cut, chosen(tree.yes, rows), chosen(tree.no, rows))


def learn_tree(table: pl.DataFrame, evidence: Evidence, unit: Array, depth: int, rng: np.random.Generator) -> Tree:
    """The tree with the fewest leaves that no other clearly beats in cross-validation. A `unit` stays in one fold."""
    fixed = {column.name: rankings(column, evidence.worth) for column in table if dtypes.is_quantity(column)}

    def by_size(part: Evidence) -> list[Tree]:
        found = (fixed[column.name] if column.name in fixed else rankings(column, part.worth) for column in table)
        return grow([ranking for each in found for ranking in each], part, depth)

    sized = by_size(evidence)
    trees = [(size, tree) for size, tree in enumerate(sized) if evidence.allows(tree)]
    if not trees:
        return evidence.best_action(evidence.rows)
    if trees[0][1] is trees[-1][1]:
        return _sharpened(trees[0][1], table, evidence)
    fold = (rng.permutation(int(unit.max()) + 1) % FOLDS)[unit]
    earned = np.zeros((len(trees), len(unit)))
    for each in range(FOLDS):
        held_out = np.flatnonzero(evidence.used & (fold == each))
        grown = by_size(replace(evidence, used=evidence.used & (fold != each)))
        grown[0] = sized[0]  # Between tied actions, the other folds would pick the one that is worse in this one.
        for place, (size, _) in enumerate(trees):
            earned[place, held_out] = evidence.scores[held_out, chosen(grown[size], held_out)]
    shortfalls = (earned[earned.sum(axis=1).argmax()] - earned)[:, evidence.used]
    errors = [np.linalg.norm(np.bincount(unit[evidence.used], each - each.mean())) for each in shortfalls]
    _, tree = trees[int(np.argmax(shortfalls.sum(axis=1) <= _CLEAR_GAIN * np.array(errors)))]
    return _sharpened(tree, table, evidence)


def grow(questions: Sequence[Ranking], evidence: Evidence, depth: int) -> list[Tree]:
    """For each number of leaves from 1 up, the best tree that has no more. Past two levels, the search is greedy."""
    depths = sorted({min(depth, 2), depth})
    found = [each for levels in depths for each in _grown(questions, evidence, evidence.rows, levels)]
    found.sort(key=lambda each: (-each.worth, each.leaves))
    return [next(each.tree for each in found if each.leaves <= most) for most in range(1, 2**depth + 1)]


def expression(tree: Tree, actions: Sequence[str]) -> str:
    """A tree in the language of policies, given how that spells each action. The commonest leaf is the last `else`."""
    leaves = sorted(_leaves(tree, ()), key=lambda leaf: len(leaf[1]))
    counts = Counter(action for action, _ in leaves)
    last = max(counts, key=lambda action: (counts[action], -action))
    settled: set[tuple[Ranking, int]] = set()  # the questions whose other answer an earlier condition has taken
    clauses = []
    for action in (action for action in counts if action != last):
        conditions = []
        for path in (path for own, path in leaves if own == action):
            needed = [step for step in path if step[:2] not in settled]
            if len(needed) == 1:
                settled.add(needed[0][:2])
            tightest = {(ranking, side): ranking.cuts[cut][side] for ranking, cut, side in needed}
            conditions.append(all_of(list(tightest.values())))
        if len(conditions) > 1:
            conditions = [f"({each})" if " and " in each else each for each in conditions]
        clauses.append(f"{actions[action]} if {' or '.join(conditions)} else ")
    return "".join(clauses) + actions[last]


_Path: TypeAlias = tuple[tuple[Ranking, int, int], ...]  # each question on the way to a leaf, and 0 for yes or 1 for no


def _leaves(tree: Tree, path: _Path) -> Iterator[tuple[int, _Path]]:
    if isinstance(tree, Split):
        for side, branch in enumerate((tree.yes, tree.no)):
            yield from _leaves(branch, (*path, (tree.ranking, tree.cut, side)))
    else:
        yield tree, path


class _Grown(NamedTuple):
    tree: Tree
    leaves: int
    worth: float


def _grown(questions: Sequence[Ranking], evidence: Evidence, rows: Array, depth: int) -> list[_Grown]:
    """The best tree of each size in some rows."""
    action = evidence.best_action(rows)
    best = {1: _Grown(action, 1, evidence.earned(action, rows))}
    for root in _roots(questions, evidence, rows, depth) if depth and questions else ():
        for yes, no in product(*(_grown(questions, evidence, part, depth - 1) for part in root.parts(rows))):
            found = _Grown(replace(root, yes=yes.tree, no=no.tree), yes.leaves + no.leaves, yes.worth + no.worth)
            if yes.tree != no.tree and (found.leaves not in best or found.worth > best[found.leaves].worth):
                best[found.leaves] = found
    return list(best.values())


def _sharpened(tree: Tree, table: pl.DataFrame, evidence: Evidence) -> Tree:
    """The same tree, with each threshold moved to the best of a finer grid."""
    names = {ranking.name for _, path in _leaves(tree, ()) for ranking, _, _ in path}
    finer = {name: rankings(table[name], evidence.worth, _FINE_THRESHOLDS) for name in names}

    def sharpened(tree: Tree, rows: Array) -> Tree:
        if not isinstance(tree, Split):
            return tree
        gains = evidence.worth[rows, chosen(tree.yes, rows)] - evidence.worth[rows, chosen(tree.no, rows)]
        moved = []
        for ranking in finer[tree.ranking.name]:
            by_level = np.bincount(ranking.level[rows], gains, len(ranking.cuts) + 1)
            moved.append(replace(tree, ranking=ranking, cut=int(by_level[:-1].cumsum().argmax())))
        best = max([*moved, tree], key=lambda each: evidence.earned(each, rows))
        yes, no = best.parts(rows)
        return replace(best, yes=sharpened(best.yes, yes), no=sharpened(best.no, no))

    return sharpened(tree, evidence.rows)


def _roots(questions: Sequence[Ranking], evidence: Evidence, rows: Array, depth: int) -> list[Split]:
    """The first questions that earn most: alone, with a second question on one side, and with one on each."""
    sums = _Sums(evidence, rows)
    levels = [ranking.level[rows].astype(np.intp) for ranking in questions]
    widths = [len(ranking.cuts) + 1 for ranking in questions]
    # For each ranking, what `[side, cut]` earns with no second question, and with the best one.
    plain = [_best_leaf(_parted(sums.by(level, width))) for level, width in zip(levels, widths, strict=True)]
    deep = list(plain)
    paired = np.argsort([-sides.sum(axis=0).max() for sides in plain], kind="stable")[:_MOST_PAIRED]
    for first, second in combinations_with_replacement(paired if depth > 1 else (), 2):
        cells = sums.by(levels[first] * widths[second] + levels[second], widths[first] * widths[second])
        halves = _parted(cells.reshape(2, -1, widths[first], widths[second]))
        # Its axes are the first's side, the second's side, the second's cut and the first's cut.
        quarters = _best_leaf(_parted(halves.swapaxes(-1, -2)))
        deep[first] = np.maximum(deep[first], quarters.sum(axis=1).max(axis=1))
        deep[second] = np.maximum(deep[second], quarters.sum(axis=0).max(axis=2))
    (yes, no), (deep_yes, deep_no) = np.hstack(plain), np.hstack(deep)
    totals = [deep_yes + deep_no]
    if depth == 2:
        totals += [yes + no, np.maximum(yes + deep_no, deep_yes + no)]
    cuts = [(ranking, cut) for ranking in questions for cut in range(len(ranking.cuts))]
    best = dict.fromkeys(int(total.argmax()) for total in totals if np.isfinite(total.max()))
    return [Split(*cuts[place], 0, 0) for place in best]


class _Sums:
    """Adds up some rows by cell."""

    def __init__(self, evidence: Evidence, rows: Array) -> None:
        self.worth = np.ascontiguousarray(evidence.worth[rows].T)
        self.taken = np.where(evidence.used[rows], evidence.action[rows], len(self.worth))

    def by(self, cell: Array, cells: int) -> Array:
        """Each action's worth, and how often it was taken, as `[which of the two, action, cell]`."""
        actions = len(self.worth)
        counts = np.bincount(self.taken * cells + cell, minlength=actions * cells)[: actions * cells]
        return np.array([[np.bincount(cell, each, cells) for each in self.worth], counts.reshape(actions, cells)])


def _parted(sums: Array) -> Array:
    """From sums `[2, action, ..., level]`, those on each side of each cut, as `[2, action, side, ..., cut]`."""
    running = sums.cumsum(axis=-1)
    return np.stack([running[..., :-1], running[..., -1:] - running[..., :-1]], axis=2)


def _best_leaf(sums: Array) -> Array:
    """The worth of the best action that was taken often enough."""
    worth, taken = sums
    return np.asarray(np.where(taken >= FEWEST_TAKEN, worth, -np.inf).max(axis=0))
