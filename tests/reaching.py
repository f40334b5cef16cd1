"""What an object can get at."""

import gc
import types

import numpy as np


def reachable(root):
    """Every object that can be reached from `root`, other than through modules and classes."""
    seen, queue = {}, [root]
    while queue:
        item = queue.pop()
        if id(item) not in seen and not isinstance(item, types.ModuleType | type):
            seen[id(item)] = item
            if isinstance(item, types.FunctionType):
                queue += [item.__closure__, item.__defaults__]
            elif isinstance(item, np.ndarray):
                queue.append(item.base)
            elif type(item).__module__.split(".")[0] not in ("numba", "torch"):
                queue += gc.get_referents(item)
    return list(seen.values())
