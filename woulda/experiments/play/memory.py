"""Signs that a user's agent recommends from a memory, which decide how it can be judged."""

import inspect
import numbers
from collections import deque
from typing import Any

import cloudpickle
import numpy as np

from woulda._base.user_code import mentions
from woulda.agents.single_run import OnePerRun, takes_t
from woulda.envs.step import Step

_WATCHED_STEPS = 100
_KINDS_OF_MEMORY = (numbers.Integral, np.bool_, tuple, deque, type(None))


class MemoryWatch:
    """Passes steps to an agent's `update`, and notes what the first of them change in what `recommend` reads.

    Test episodes never call `update`, so a memory of the episode that it keeps would stand still in them. Such a
    memory is an attribute that the end of an episode restores, or one that holds a whole number or a queue.
    """

    def __init__(self, agent: Any) -> None:
        self._update = agent.update
        self._instance = agent.agents[0] if isinstance(agent, OnePerRun) else agent
        self._rows = slice(1) if isinstance(agent, OnePerRun) else slice(None)
        self._has_t = not isinstance(agent, OnePerRun) or takes_t(self._instance.recommend)
        self._names = _names_in(type(self._instance), "recommend")
        self._first = self._state()
        self._steps = 0
        self._changed: set[str] = set()
        self._restored: set[str] = set()
        self._no_clock: set[str] = set()
        self._no_counter: set[str] = set()

    def update(self, step: Step) -> None:
        """The agent's `update`."""
        if self._steps == _WATCHED_STEPS:
            self._update(step)
            return
        self._steps += 1
        ended, t = bool((step.terminated | step.truncated)[self._rows].all()), int(step.t[0])
        values, before = dict(getattr(self._instance, "__dict__", {})), self._state(self._changed)
        self._update(step)
        after = self._state(set() if ended else self._changed)
        if ended:
            self._restored |= {name for name in self._changed & after.keys() if after[name] == self._first.get(name)}
        self._changed |= {name for name in after.keys() - self._changed if after[name] != before.get(name)}
        for name in self._changed:
            old, new = values.get(name), getattr(self._instance, name, None)
            if not (isinstance(new, numbers.Integral) and new == (0 if ended else t + 1)):
                self._no_clock.add(name)
            if not (
                isinstance(old, numbers.Integral)
                and isinstance(new, numbers.Integral)
                and int(new) - int(old) in (0, 1)
            ):
                self._no_counter.add(name)

    def memory(self) -> str | None:
        """The name of such an attribute, if there is one. A clock does no harm to a `recommend` that is told `t`."""
        for name in sorted(self._changed):
            value = getattr(self._instance, name, None)
            is_counter = name not in self._no_counter and isinstance(value, numbers.Integral) and int(value) > 1
            is_clock = name not in self._no_clock
            if is_clock and self._has_t:
                continue
            if is_clock or name in self._restored or (isinstance(value, _KINDS_OF_MEMORY) and not is_counter):
                return name
        return None

    def _state(self, skipped: set[str] | frozenset[str] = frozenset()) -> dict[str, bytes | None]:
        attributes = getattr(self._instance, "__dict__", {})
        return {name: _pickled(attributes[name]) for name in (self._names & attributes.keys()) - skipped}


def snapshots(agent: Any) -> list[bytes | None]:
    """The state of each instance, or of a batched agent as a whole."""
    return [_pickled(instance) for instance in (agent.agents if isinstance(agent, OnePerRun) else [agent])]


def _pickled(thing: Any) -> bytes | None:
    try:
        return bytes(cloudpickle.dumps(thing))
    except Exception:
        return None


def _names_in(kind: type, method: str) -> set[str]:
    """The attributes and globals that a method names, itself or through the class's other methods."""
    found, waiting = {method}, [method]
    while waiting:
        function = getattr(kind, waiting.pop(), None)
        if inspect.isfunction(function):
            names = set(mentions(function.__code__).names)
            waiting += names - found
            found |= names
    return found
