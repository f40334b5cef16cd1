"""Balance: whether the weighted rows look like the rows that they stand for. Austin and Stuart (2015)."""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.features import Features

_TOLERANCE = 0.1  # the usual limit on a standardised difference
_FALSE_ALARMS = 0.002  # the share of logs that fail although their weights are right
_INTERACTING = 20  # The products are those of so many features, the least balanced before weighting.


class Difference(NamedTuple):
    """How the rows that follow a policy differ from the rows asked about, in standard deviations of one term.

    Attributes:
        term: A feature, its square, or a product of two.
        before: The difference of means without weights.
        after: The same, with them.
        failed: Whether that is over 0.1, and too large to be chance.
    """

    term: str
    before: float
    after: float
    failed: bool


def differences(
    features: Features, context: Array, asked: Array, followed: Array, weights: Array, groups: Array | None
) -> list[Difference]:
    """Those of every feature, and of the other terms that fail.

    `features` are those of the contexts. The other arguments have an entry for each row: its context, how far it
    counts among the rows asked about, among those that follow the policy, and among those once weighted, and its group.
    """
    from scipy.special import ndtri

    if not (asked.any() and followed.any() and weights.any()):
        return []
    rows = _Weightings(asked / asked.sum(), followed / followed.sum(), weights / weights.sum(), groups)
    values = [column[context] for column in features.values.T]
    found = [(name, *rows.compare(column)) for name, column in zip(features.names, values, strict=True)]
    leading = sorted(sorted(range(len(found)), key=lambda j: -abs(found[j][1]))[:_INTERACTING])
    names = features.names
    for j in leading:
        np.clip(values[j], -3, 3, out=values[j])  # or a few rows would decide every product
    found += [(f"{names[j]} squared", *rows.compare(values[j] ** 2)) for j in leading]
    found += [(f"{names[i]} * {names[j]}", *rows.compare(values[i] * values[j])) for i, j in combinations(leading, 2)]
    limit = -ndtri(_FALSE_ALARMS / (2 * max(len(found), 1)))
    judged = [
        Difference(term, before, after, abs(after) > max(_TOLERANCE, limit * stderr))
        for term, before, after, stderr in found
    ]
    return judged[: len(values)] + [each for each in judged[len(values) :] if each.failed]


class _Weightings:
    """Three weightings of the rows, each of which sums to 1."""

    def __init__(self, asked: Array, followed: Array, weighted: Array, groups: Array | None) -> None:
        self.asked = asked.astype(np.float32)
        self.followed = followed.astype(np.float32)
        self.weighted = weighted.astype(np.float32)
        self.groups = groups
        self.excess = self.weighted - self.asked
        self.size = float(self.excess @ self.excess)

    def compare(self, term: Array) -> tuple[float, float, float]:
        """A term's standardised difference before and after weighting, and the standard error of the latter."""
        centred = term - self.asked @ term
        spread = float(np.sqrt(self.asked @ centred**2))
        if spread < 1e-3:  # The rows asked about are all alike in it, so its spread in the whole log is the unit.
            spread = max(float(term.std()), 1e-3)
        errors = self.excess * centred
        if self.groups is not None:
            errors = np.bincount(self.groups, errors)
        # The rows that happen to show no large weight would understate the error, so it is at least that of noise.
        stderr = max(float(np.sqrt(errors @ errors)) / spread, np.sqrt(self.size))
        return float(self.followed @ centred) / spread, float(self.weighted @ centred) / spread, stderr
