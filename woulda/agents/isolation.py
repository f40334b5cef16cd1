"""Briefings of an agent's own, so that nothing that it writes can reach the world, its rivals or its other runs."""

import io
import pickle
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from woulda.envs.briefing import Briefing

_MOST_COPIED_BYTES = 2**20  # A larger array is shared, read-only.


def copier(briefing: Briefing) -> Callable[[], Briefing]:
    """A function that gives a new copy of a briefing, but for its logs, which are drawn afresh for each batch.

    Pickling copies far faster than `copy.deepcopy`. Functions and classes stay as they are, so any model can be copied.
    """
    shared: list[Any] = []
    views: dict[int, int] = {}

    class Writer(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            large = isinstance(item, np.ndarray) and item.nbytes > _MOST_COPIED_BYTES
            if not (large or callable(item)):
                return None
            if id(item) not in views:
                views[id(item)] = len(shared)
                shared.append(item)
            return views[id(item)]

    class Reader(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            item = shared[place]
            return np.broadcast_to(item, item.shape) if isinstance(item, np.ndarray) else item

    file = io.BytesIO()
    Writer(file, protocol=4).dump(replace(briefing, logs=None))
    written = file.getvalue()
    return lambda: replace(Reader(io.BytesIO(written)).load(), logs=briefing.logs)
