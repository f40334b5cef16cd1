"""Nearest neighbours, which predict what is left of a target after a smooth fit.

They resolve what is too sharp or too tangled for its terms, such as a ratio whose denominator nears 0. They work in few
dimensions only, so features are dropped for as long as that helps.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array

MOST_FEATURES = 8
_NEIGHBOURS = 16
_DECAYS = (0.6, 0.95)  # Each neighbour counts this much of the one before it.
_SEARCH_ROWS = 2500  # that choose the features
_BLOCK_ROWS = 65_536
_LEAST_Z = 4.0  # of a gain that is worth a search
_LEAST_GAIN = 0.04  # of the squared error


class _Fit(NamedTuple):
    """The share of the squared residuals that neighbours in some features explain, with a slope for each decay."""

    gain: float
    features: tuple[int, ...]
    slopes: Array


def local_correction(
    values: Array, residuals: Array, fold: Array, sample: Array, features: Iterable[int]
) -> Array | None:
    """What each row's neighbours among a `sample`, in other folds, say of its residual. None if they say little."""
    if len(sample) <= 2 * _NEIGHBOURS:
        return None
    space = _Space(values, residuals, fold, sample[:: -(-len(sample) // _SEARCH_ROWS)])
    best = space.fit(tuple(features))
    if best.gain * len(space.known) < _LEAST_Z**2:
        return None
    while len(best.features) > 1:
        fewer = [space.fit(tuple(j for j in best.features if j != dropped)) for dropped in best.features]
        if max(fit.gain for fit in fewer) <= best.gain:
            break
        best = max(fewer, key=lambda fit: fit.gain)
    space = _Space(values, residuals, fold, sample)
    best = space.fit(best.features)
    if best.gain < _LEAST_GAIN:
        return None
    return np.asarray(space.averages(best.features, np.arange(len(values))) @ best.slopes)


class _Space(NamedTuple):
    """All rows, and those whose residuals are `known` to their neighbours. Distance is in ranks."""

    values: Array
    residuals: Array
    fold: Array
    known: Array

    def fit(self, features: tuple[int, ...]) -> _Fit:
        """How well the known rows predict each other."""
        from scipy.optimize import nnls

        own = self.residuals[self.known]
        slopes, error = nnls(self.averages(features, self.known), own)
        return _Fit(1 - (error**2 + 1e-12) / (own @ own + 1e-12), features, slopes)

    def averages(self, features: tuple[int, ...], rows: Array) -> Array:
        """The mean residual around some rows, as (rows, decays)."""
        from scipy.spatial import KDTree

        ordered = np.sort(self.values[self.known][:, features], axis=0)
        rng = np.random.default_rng(0)

        def places(block: Array) -> Array:
            ranks = [np.searchsorted(ordered[:, k], self.values[block, j]) for k, j in enumerate(features)]
            jitter = rng.random((len(block), len(features)))  # Ties are slow to search.
            return np.asarray(np.column_stack(ranks) + jitter)

        tree = KDTree(places(self.known))
        averages = np.empty((len(rows), len(_DECAYS)))
        for start in range(0, len(rows), _BLOCK_ROWS):
            block = rows[start : start + _BLOCK_ROWS]
            near = self.known[tree.query(places(block), _NEIGHBOURS)[1]]
            usable = self.fold[near] != self.fold[block, None]
            for place, decay in enumerate(_DECAYS):
                weights = usable * (decay ** np.arange(_NEIGHBOURS + 1))[usable.cumsum(axis=1)]
                totals = (weights * self.residuals[near]).sum(axis=1)
                averages[start : start + _BLOCK_ROWS, place] = totals / (weights.sum(axis=1) + 1e-12)
        return averages
