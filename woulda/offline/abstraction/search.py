"""The exhaustive search for the maps of values with the least error."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS, MAX_OPERATIONS
from woulda._base.progress import ProgressBar
from woulda.errors import WouldaError
from woulda.offline.abstraction.laws import PairLaws

TIE = 1e-9
_NUMBERS = 2**20  # in the laws of the maps that are scored together
_FEWER = "Give the `values` of some variables, or merge values first"


def onto_maps(name: str, values: int, images: int) -> Array:
    """Every map of so many values onto so many images, as `[map, value]`, in dictionary order."""
    if images ** min(values, 64) > MAX_COMBINATIONS:
        raise WouldaError(f"{name} has over {MAX_COMBINATIONS:,} maps to try, from {values:,} values. {_FEWER}.")
    maps = np.arange(images**values)[:, None] // images ** np.arange(values)[::-1] % images
    is_hit = np.zeros((len(maps), images), bool)
    is_hit[np.arange(len(maps))[:, None], maps] = True
    return np.asarray(maps[is_hit.all(axis=1)])


def best_maps(
    candidates: Mapping[str, Array], pairs: Sequence[PairLaws], progress: bool
) -> tuple[dict[str, Array], int]:
    """The first of the best combinations of each variable's `candidates`, and how many are as good.

    A combination is dropped at the first pair on which it does worse than the best so far.
    """
    counts = [len(maps) for maps in candidates.values()]
    total, cells = math.prod(counts), sum(pair.base.size for pair in pairs)
    if total * cells > MAX_OPERATIONS:
        raise WouldaError(
            f"The search would score over {MAX_OPERATIONS:,} probabilities: {cells:,} for each map. {_FEWER}."
        )
    pairs = sorted(pairs, key=lambda pair: pair.base.size)
    step = max(_NUMBERS // (cells + sum(maps.shape[1] for maps in candidates.values())), 1)
    least, first, ties = math.inf, 0, 0

    def images(numbers: Array) -> dict[str, Array]:
        places = np.unravel_index(numbers, counts)
        return {name: maps[place] for (name, maps), place in zip(candidates.items(), places, strict=True)}

    with closing(ProgressBar(total, "Trying maps", progress)) as bar:
        for start in range(0, total, step):
            numbers = np.arange(start, min(start + step, total))
            bar.advance(len(numbers))
            errors = np.zeros(len(numbers))
            for pair in pairs:
                if len(numbers):
                    errors = np.maximum(errors, pair.distances(images(numbers)).max(axis=1))
                    numbers, errors = numbers[errors <= least + TIE], errors[errors <= least + TIE]
            if errors.min(initial=math.inf) < least - TIE:
                least, ties = errors.min(), 0
                first = numbers[errors <= least + TIE][0]
            ties += int((errors <= least + TIE).sum())
    return {name: maps[0] for name, maps in images(np.array([first])).items()}, ties
