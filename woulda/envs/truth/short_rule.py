"""A few regions of sampled situations, each with one action, that earn nearly as much as the best in each situation."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from woulda._base.arrays import Array
from woulda.scm_core.language.labels import is_text

Allowed: TypeAlias = tuple[object, object] | list[object]
"""The least and the greatest value of a variable, of which one may be None, or a list of its values."""

_REGIONS = 8
_FEW_VALUES = 20  # are cut as they are
_ENOUGH = 0.97  # of the gain
_FAINT = 0.002  # of the gain, which is not worth a rule


class _Region(NamedTuple):
    """Some `rows`, and the conditions that pick them."""

    ranges: dict[str, Allowed]
    rows: Array


def short_rule(values: Mapping[str, Array], means: Array) -> tuple[list[tuple[dict[str, Allowed], int]], float]:
    """Regions with their actions, and the share that they keep of what the best actions gain over a single one.

    `means` has the reward of each `[situation, action]`. The region that gains most by it is halved, again and again.

    >>> x = np.arange(10)
    >>> short_rule({"x": x}, np.column_stack([np.zeros(10), x - 6.5]))
    ([({'x': (None, 6)}, 0), ({'x': (7, None)}, 1)], 1.0)
    """
    regrets = means.max(axis=1, keepdims=True) - means

    def loss(*regions: _Region) -> float:
        return float(sum(regrets[region.rows].sum(axis=0).min() for region in regions))

    def halved(region: _Region) -> list[_Region]:
        halves = (_halves(region, name, column, regrets) for name, column in values.items())
        return min([[region], *filter(None, halves)], key=lambda parts: loss(*parts))

    regions = [_Region({}, np.arange(len(means)))]
    whole = loss(*regions)
    halves = [halved(regions[0])]
    while len(regions) < _REGIONS and loss(*regions) > (1 - _ENOUGH) * whole:
        gains = [loss(region) - loss(*parts) for region, parts in zip(regions, halves, strict=True)]
        place = int(np.argmax(gains))
        if gains[place] <= _FAINT * whole:
            break
        regions[place : place + 1] = halves[place]
        halves[place : place + 1] = map(halved, halves[place])
    rules = [(region.ranges, int(regrets[region.rows].sum(axis=0).argmin())) for region in regions]
    return rules, 1 - loss(*regions) / whole if whole else 1.0


def _halves(region: _Region, name: str, column: Array, regrets: Array) -> list[_Region]:
    """The best two parts by one variable. Labels are put in the order of their best actions."""
    rounded = _rounded(column)
    levels, codes = np.unique(rounded[region.rows], return_inverse=True)
    if len(levels) < 2:
        return []
    sums = np.zeros((len(levels), regrets.shape[1]))
    np.add.at(sums, codes, regrets[region.rows])
    order = np.argsort(sums.argmin(axis=1), kind="stable") if is_text(column) else np.arange(len(levels))
    below = sums[order].cumsum(axis=0)
    cut = 1 + int((below[:-1].min(axis=1) + (below[-1] - below[:-1]).min(axis=1)).argmin())
    parts: list[Allowed] = [sorted(levels[order[:cut]].tolist()), sorted(levels[order[cut:]].tolist())]
    if not is_text(column) and len(np.unique(column)) > 2:
        low, high = region.ranges.get(name, (None, None))
        following = cut if np.array_equal(rounded, column) else cut - 1
        parts = [(low, levels[cut - 1].item()), (levels[following].item(), high)]
    is_low = np.isin(codes, order[:cut])
    return [
        _Region(region.ranges | {name: part}, region.rows[inside])
        for part, inside in zip(parts, (is_low, ~is_low), strict=True)
    ]


def _rounded(column: Array) -> Array:
    """Fractions rounded up to about a hundredth of their spread, so that a cut is short to write."""
    if column.dtype.kind != "f" or len(np.unique(column)) <= _FEW_VALUES:
        return column
    digits = 1 - math.floor(math.log10(column.std()))
    return np.asarray((np.ceil(column * 10.0**digits) / 10.0**digits).round(digits) + 0.0)  # no -0.0
