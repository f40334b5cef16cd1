"""The laws that two finite models give under matching interventions, and how far apart a map leaves them."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import rel_entr

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS
from woulda.errors import WouldaError, listing
from woulda.scm_core.finite.elimination import LazyFactor, contract, factor_of
from woulda.scm_core.model import SCM
from woulda.scm_core.walks import reach

_ROUNDING = 1e-14  # A divergence below this is that of equal laws, whose square root would show as 1e-8.


def laws_under(scm: SCM, causes: Sequence[str], effects: Sequence[str]) -> Array:
    """P(effects | do(causes)), as `[setting, outcome]`. In both, the first variable changes slowest."""
    nodes = scm.network.nodes
    reached = reach([*causes, *effects], lambda name: () if name in causes else nodes[name].parents)
    sizes = {name: len(node.values) for name, node in nodes.items() if name in reached}
    if math.prod(sizes[name] for name in (*causes, *effects)) > MAX_COMBINATIONS:
        raise WouldaError(
            f"In {scm.name!r}, {listing([*causes, *effects])} have over {MAX_COMBINATIONS:,} combinations of values. "
            "Give `pairs` of fewer variables."
        )
    factors: list[LazyFactor] = [
        ((name,), np.ones(size)) if name in causes else factor_of(name, nodes[name]) for name, size in sizes.items()
    ]
    table = contract(factors, [*causes, *effects], sizes).reshape(math.prod(sizes[name] for name in causes), -1)
    if not np.allclose(table.sum(axis=1), 1):
        raise WouldaError(f"An equation of {scm.name!r} fails under some setting of {listing(causes)}. Mend it.")
    return table


def jensen_shannon(one: Array, other: Array) -> Array:
    """The distance between laws along the last axis: the square root of their divergence, in natural logarithms."""
    middle = (one + other) / 2
    divergence = (rel_entr(one, middle) + rel_entr(other, middle)).sum(axis=-1) / 2
    return np.sqrt(np.where(divergence > _ROUNDING, divergence, 0))


class PairLaws(NamedTuple):
    """The laws of some abstract `effects` under some `causes`, and those of the base variables behind them."""

    causes: tuple[str, ...]
    effects: tuple[str, ...]
    base: Array
    abstract: Array
    sizes: Mapping[str, int]  # of the abstract variables

    def pushed(self, images: Mapping[str, Array]) -> tuple[Array, Array]:
        """For some maps, each base setting's image `[map, setting]`, and its law of the effects' images.

        `images[name][map]` holds the abstract position of each value of the base variables behind `name`.
        """
        count = len(next(iter(images.values())))
        settings, outcomes = (self._joint(names, images, count) for names in (self.causes, self.effects))
        width = self.abstract.shape[1]
        cell = np.arange(settings.size).reshape(count, -1, 1) * width + outcomes[:, None]
        laws = np.bincount(cell.ravel(), np.broadcast_to(self.base, cell.shape).ravel(), settings.size * width)
        return settings, laws.reshape(count, -1, width)

    def distances(self, images: Mapping[str, Array]) -> Array:
        """Between mapping and then intervening, and intervening and then mapping, as `[map, base setting]`."""
        settings, laws = self.pushed(images)
        return jensen_shannon(laws, self.abstract[settings])

    def _joint(self, names: Sequence[str], images: Mapping[str, Array], count: int) -> Array:
        index = np.zeros((count, 1), np.intp)
        for name in names:
            index = (index[:, :, None] * self.sizes[name] + images[name][:, None, :]).reshape(count, -1)
        return index
