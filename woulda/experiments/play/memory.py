"""Signs that a user's agent recommends from a memory, which decide how it can be judged."""

import dis
import inspect
import numbers
from typing import Any

import cloudpickle

from woulda.agents.single_run import OnePerRun, takes_t


def snapshots(agent: Any) -> list[bytes | None]:
    """The state of each instance, or of a batched agent as a whole. It is None where it cannot be pickled."""

    def snapshot(instance: Any) -> bytes | None:
        try:
            return bytes(cloudpickle.dumps(instance))
        except Exception:
            return None

    return [snapshot(instance) for instance in (agent.agents if isinstance(agent, OnePerRun) else [agent])]


def kept_by_update(instance: Any) -> str | None:
    """A whole number that `update` sets and `recommend` reads in place of `t`: a clock, or the last action."""
    if takes_t(instance.recommend):
        return None
    shared = _attributes(type(instance), "update", "STORE_ATTR") & _attributes(type(instance), "recommend", "LOAD_ATTR")
    kept = (name for name in sorted(shared) if isinstance(getattr(instance, name, 0.0), numbers.Integral | None))
    return next(kept, None)


def _attributes(kind: type, method: str, operation: str) -> set[str]:
    """The attributes that a method stores or loads, itself or through the class's other methods."""
    found, seen, waiting = set(), {method}, [method]
    while waiting:
        function = getattr(kind, waiting.pop(), None)
        if not inspect.isfunction(function):
            continue
        found |= {each.argval for each in dis.get_instructions(function) if each.opname == operation}
        waiting += set(function.__code__.co_names) - seen
        seen.update(function.__code__.co_names)
    return found
