"""Faults in a user's agent that would give a wrong number in silence: a misspelt method, or a memory in `update`."""

import difflib
import dis
import inspect
import itertools
import numbers
import random
import re
from collections import deque
from collections.abc import Callable, Iterator, Set
from types import FunctionType

import cloudpickle
import numpy as np

from woulda._base.generators import global_states
from woulda._base.user_code import is_installed, mentions
from woulda.agents.protocol import BatchRng
from woulda.agents.state import restorable
from woulda.envs.step import Step
from woulda.errors import WouldaError

_LIKENESS = 0.8  # One wrong or swapped letter in "update" leaves 0.83.
_SAYS_UPDATE = re.compile(r"(^|_)(update|learn|observe|feedback|train|fit|tell)($|_)|^(on_|after_)?step$")
_NAMES_FOR_A_STEP = {"step", "transition", "reward"}
_WATCHED_STEPS = 100
_KINDS_OF_MEMORY = (numbers.Integral, np.bool_, tuple, deque, type(None))


def refuse_misspelt_methods(kind: type) -> None:
    """Refuse a class with a public method that none of its code calls, and that looks like one which it lacks.

    `update` and `recommend` are optional, so such a method would be ignored.
    """
    bases = [base for base in kind.__mro__ if not base.__module__.startswith("woulda.")]  # `Agent.update` does nothing.
    called = {name for base in bases for _, code in _functions(base) for name in mentions(code.__code__).names}
    for wanted, looks_like in (("update", _looks_like_update), ("recommend", _looks_like_recommend)):
        inherited = any(wanted in vars(base) for base in bases)
        for base in bases:
            if wanted in vars(base):
                break
            if is_installed(base.__module__):
                continue
            for name, function in _functions(base):
                if name.startswith("_") or name in called or vars(base)[name] is not function:
                    continue
                if looks_like(name, function) and (_is_near(name, wanted) or not inherited):
                    raise WouldaError(
                        f"Nothing would call {kind.__name__}.{name}. Did you mean {wanted!r}? Rename it, or if it is "
                        f"a helper, call it _{name}."
                    )


def _functions(kind: type) -> Iterator[tuple[str, FunctionType]]:
    """The functions behind a class's own methods and properties."""
    for name, member in vars(kind).items():
        for holder in (member, *(getattr(member, part, None) for part in ("fget", "fset", "func", "__wrapped__"))):
            if isinstance(holder, FunctionType):
                yield name, holder


def _looks_like_update(name: str, method: FunctionType) -> bool:
    arguments = _arguments(method)
    if _is_near(name, "update"):
        return len(arguments) > 0
    code = getattr(inspect.unwrap(method), "__code__", method.__code__)
    reads_reward = len(arguments) == 1 and "reward" in mentions(code).names
    takes_a_step = reads_reward or not _NAMES_FOR_A_STEP.isdisjoint(arguments)
    return takes_a_step and _SAYS_UPDATE.search(name.lower()) is not None


def _looks_like_recommend(name: str, method: FunctionType) -> bool:
    return len(_arguments(method)) >= 2 and (_is_near(name, "recommend") or name.lower().startswith("recommend"))


def _arguments(method: FunctionType) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def _is_near(name: str, wanted: str) -> bool:
    return difflib.SequenceMatcher(None, name.lower(), wanted).ratio() >= _LIKENESS


def left_for_update(kind: type) -> str | None:
    """An attribute that `act` sets afresh and `update` reads, such as the last action. It is wrong for a late step."""
    left = _first_uses(kind, "act", {})
    wanted = _first_uses(kind, "update", {})
    return next((name for name, use in wanted.items() if use == "read" and left.get(name) == "set"), None)


def _first_uses(kind: type, method: str, uses: dict[str, str]) -> dict[str, str]:
    """Whether each attribute is first "read" or "set", in a method and in the class's others as it names them."""
    function = getattr(kind, method, None)
    if inspect.isfunction(function) and not is_installed(function.__module__):
        code = list(dis.get_instructions(inspect.unwrap(function)))
        for place, instruction in enumerate(code):
            if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
                name, use = _use(instruction, code[place + 1 :])
                if name not in uses:
                    uses[name] = use
                    _first_uses(kind, instruction.argval, uses)
    return uses


def _use(attribute: dis.Instruction, later: list[dis.Instruction]) -> tuple[str, str]:
    """What is "read" or "set": an attribute, which `self.last[:] = ...` sets too, or an item like `self.kept["a"]`."""
    name = attribute.argval
    if attribute.opname == "STORE_ATTR":
        return name, "set"
    later = later[1:] if later[0].argval in ("get", "pop") else later
    key = list(itertools.takewhile(lambda each: each.opname in ("LOAD_CONST", "LOAD_SMALL_INT", "BUILD_SLICE"), later))
    if key and isinstance(key[0].argval, str):
        name = f"{name}[{key[0].argval!r}]"
    return name, "set" if key and later[len(key)].opname in ("STORE_SUBSCR", "STORE_SLICE") else "read"


@restorable(skipped="_instance _first")
class MemoryWatch:
    """Notes what the first steps of `update` change in what `recommend` reads, in the instance that plays `rows`.

    Test episodes never call `update`, so a memory of the episode that it keeps would stand still in them. Such a
    memory is an attribute that the end of an episode restores, or one that holds a whole number or a queue.
    """

    def __init__(self, instance: object, rows: slice, has_t: bool) -> None:
        self._instance = instance
        self._rows = rows
        self._has_t = has_t
        self._names = _names_in(type(self._instance), "recommend")
        self._first = self._state()
        self._steps = 0
        self._changed: set[str] = set()
        self._restored: set[str] = set()
        self._no_clock: set[str] = set()
        self._no_counter: set[str] = set()

    def observe(self, update: Callable[[Step], None], step: Step) -> None:
        """Call the agent's `update`."""
        if self._steps == _WATCHED_STEPS:
            update(step)
            return
        self._steps += 1
        ended = bool((step.terminated | step.truncated)[self._rows].all())
        t = int(step.t[0])
        values = dict(getattr(self._instance, "__dict__", {}))
        before = self._state(self._changed)
        update(step)
        after = self._state(set() if ended else self._changed)
        if ended:
            self._restored |= {name for name in self._changed & after.keys() if after[name] == self._first.get(name)}
        self._changed |= {name for name in after.keys() - self._changed if after[name] != before.get(name)}
        for name in self._changed:
            old = values.get(name)
            new = getattr(self._instance, name, None)
            if not (isinstance(new, numbers.Integral) and new == (0 if ended else t + 1)):
                self._no_clock.add(name)
            if not _counts_up(old, new):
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

    def _state(self, skipped: Set[str] = frozenset()) -> dict[str, bytes | None]:
        attributes = getattr(self._instance, "__dict__", {})
        return {name: snapshot(attributes[name]) for name in (self._names & attributes.keys()) - skipped}


def _counts_up(old: object, new: object) -> bool:
    return isinstance(old, numbers.Integral) and isinstance(new, numbers.Integral) and int(new) - int(old) in (0, 1)


def snapshot(thing: object) -> bytes | None:
    """Its whole state, or None if that cannot be pickled."""
    try:
        return bytes(cloudpickle.dumps(thing))
    except Exception:
        return None


def global_generators() -> bytes | None:
    """The states of the generators that `random`, `np.random` and torch draw from."""
    of_python, of_numpy, of_torch, _ = global_states()
    return snapshot([of_python, of_numpy, None if of_torch is None else of_torch.numpy()])


def generators_in(*holders: object) -> bytes | None:
    """The states of the generators that are attributes of some objects, classes or modules."""
    kinds = (np.random.Generator, np.random.RandomState, random.Random, BatchRng)
    held = [each for holder in holders for each in getattr(holder, "__dict__", {}).values() if isinstance(each, kinds)]
    return snapshot(held)


def _names_in(kind: type, method: str) -> set[str]:
    """The attributes and globals that a method names, itself or through the class's other methods."""
    found = {method}
    waiting = [method]
    while waiting:
        function = getattr(kind, waiting.pop(), None)
        if inspect.isfunction(function):
            names = set(mentions(function.__code__).names)
            waiting += names - found
            found |= names
    return found
