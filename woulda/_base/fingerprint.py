"""Hashes of models and agents that are the same in every process, and change when their behaviour may."""

import dataclasses
import functools
import hashlib
import io
import pickle
import random
import sys
import threading
import types
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from woulda._base.user_code import imported_inside, is_installed, mentions

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_LOOK_UP_BY_TEXT = ("getattr", "vars", "__dict__", "globals", "eval")
_MODULE_BY_TEXT = ("import_module", "__import__", "modules")


class CodeScan(NamedTuple):
    """A value's fingerprint, and the user's modules that went into it."""

    fingerprint: str
    defining_modules: set[str]  # of its functions and classes
    held_modules: dict[str, types.ModuleType]  # those that it refers to as a whole, or imports inside a function


def fingerprint(value: object) -> str:
    """A hash of data, or of a function or class together with the code and values that it refers to.

    Code is hashed as compiled, so this works in a notebook, and ignores comments. Installed libraries count by name.

    >>> fingerprint({"p": [0.1, 0.9]}) == fingerprint({"p": [0.1, 0.9]}) != fingerprint({"p": [0.9, 0.1]})
    True
    """
    return scan(value).fingerprint


def scan(value: object, transient: bool = False) -> CodeScan:
    """Hash a value, and note the modules that it reaches.

    With `transient`, it also covers what playing may change: what is cached, set for one thread or context, or found
    only at run time.
    """
    scanner = _Scanner(transient)
    digest = hashlib.sha256()
    for token in scanner.all_tokens(value):
        digest.update(f"{token}\0".encode(errors="replace"))
    return CodeScan(digest.hexdigest()[:16], scanner.defining_modules, scanner.held_modules)


def uses_library(kind: type, package: str) -> bool:
    """Whether a class, or the user's code that it refers to, names a package or anything from it."""
    scanner = _Scanner(transient=False)
    deque(scanner.all_tokens(kind), maxlen=0)
    for base in kind.__mro__:  # The code of an installed class is not scanned, so its whole module counts.
        if is_installed(base.__module__) and not base.__module__.startswith("woulda."):
            for value in vars(sys.modules[base.__module__]).values():
                scanner.libraries.add(value.__name__ if isinstance(value, types.ModuleType) else _module_of(value))
    return package in {str(module).partition(".")[0] for module in scanner.libraries}


class _Scanner:
    """Lists the tokens that identify a value. Stored results depend on them, and on their order.

    Each of the user's functions, classes and objects gets a number when it is first met, and is expanded once, breadth
    first. Data and libraries' objects are expanded in place.
    """

    def __init__(self, transient: bool) -> None:
        self._transient = transient
        self.defining_modules: set[str] = set()
        self.held_modules: dict[str, types.ModuleType] = {}
        self.libraries: set[str] = set()  # the modules of all else that it meets
        self._names: set[str] = set()  # Any of these may be looked up in any of the modules.
        self._numbers: dict[int, int] = {}  # by id
        self._met: list[object] = []  # held, so that their ids stay their own
        self._queue: deque[object] = deque()

    def all_tokens(self, value: object) -> Iterator[object]:
        yield from self._tokens(value, {})
        listed: set[tuple[str, str]] = set()
        while True:
            while self._queue:
                yield from self._user_tokens(self._queue.popleft())
            if self._transient:
                for found in self._found_at_run_time():
                    yield from self._tokens(found, {})
            if self._queue:
                continue
            attributes = sorted(self._named_attributes() - listed)
            if not attributes:
                return
            listed.update(attributes)
            for module, name in attributes:
                yield module, name
                yield from self._tokens(vars(self.held_modules[module])[name], {})

    def _found_at_run_time(self) -> list[object]:
        """The user's modules that code may look up by a name in a string, and subclasses that it may ask for."""
        found: list[object] = []
        if not self._names.isdisjoint(_MODULE_BY_TEXT):
            named = sorted(self._names & sys.modules.keys() - self.held_modules.keys() - {"__main__"})
            found += [sys.modules[name] for name in named if not is_installed(name)]
        if "__subclasses__" in self._names:
            children: list[type] = []
            for each in self._met:
                if isinstance(each, type):
                    children += type.__subclasses__(each)
            unmet = [child for child in children if id(child) not in self._numbers]
            for child in sorted(unmet, key=lambda child: (child.__module__, child.__qualname__)):
                found.append(child)
                if child.__module__ != "__main__":
                    found.append(sys.modules.get(child.__module__))
        return found

    def _named_attributes(self) -> set[tuple[str, str]]:
        """Code that computes names may read any of a module's settings."""
        computes_names = not self._names.isdisjoint(_LOOK_UP_BY_TEXT)
        return {
            (module, name)
            for module, loaded in self.held_modules.items()
            for name, item in vars(loaded).items()
            if name in self._names or (computes_names and isinstance(item, int | float | str))
            if not name.startswith("__")
        }

    def _tokens(self, value: Any, seen: dict[int, object]) -> Iterator[object]:
        if isinstance(value, types.ModuleType):
            yield value.__name__
            self.libraries.add(value.__name__)
            if not is_installed(value.__name__):
                self.held_modules.setdefault(value.__name__, value)
        elif is_installed(module := _module_of(value)):
            self.libraries.add(module)
            yield from self._data_tokens(value, seen)
        else:
            if id(value) not in self._numbers:
                self._numbers[id(value)] = len(self._met)
                self._met.append(value)
                self._queue.append(value)
            yield f"own {self._numbers[id(value)]}"

    def _user_tokens(self, value: Any) -> Iterator[object]:
        """One of the user's functions, classes or objects."""
        self.defining_modules.add(_module_of(value))
        if isinstance(value, types.FunctionType):
            mentioned = mentions(value.__code__)
            self._names |= mentioned.names
            self.libraries.update(statement.module for statement in mentioned.imports)
            yield from self._tokens(tuple(map(value.__globals__.get, mentioned.globals)), {})
            yield from self._tokens(tuple(imported_inside(value)), {})
            if _module_of(value) != "__main__" and not {"globals", "eval"}.isdisjoint(mentioned.globals):
                yield from self._tokens(sys.modules.get(_module_of(value)), {})
        yield from self._tokens((type(value), _attributes(value, self._transient)), {})
        yield from self._data_tokens(value, {})

    def _data_tokens(self, value: Any, seen: dict[int, object]) -> Iterator[object]:
        if isinstance(value, str):
            self._names.add(value)
            yield repr(value)
        elif value is None or isinstance(value, bool | int | float | bytes | range | np.generic):
            yield repr(value)
        elif isinstance(value, np.ndarray):
            yield (value.dtype.str, value.shape, value.tolist() if value.dtype.hasobject else value.tobytes())
        elif isinstance(value, set | frozenset):
            yield sorted(map(fingerprint, value))
        elif isinstance(value, tuple):
            yield len(value)
            for item in value:
                yield from self._tokens(item, seen)
        elif self._transient and isinstance(value, ContextVar):
            yield from self._tokens(value.get(None), seen)
        elif self._transient and type(value) is threading.local:
            yield from self._tokens(vars(value), seen)
        elif id(value) in seen:
            yield "again"
        else:
            if not isinstance(value, type | types.FunctionType):
                seen = dict(seen)  # Data is "again" only inside itself, so that equal data hashes alike.
            seen[id(value)] = value
            yield from self._tokens(_contents(value), seen)


def _module_of(value: Any) -> str:
    """The module of a function, of a class, or of an object's class. A decorator cannot disguise a function's."""
    if isinstance(value, types.FunctionType):
        return str(value.__globals__.get("__name__"))
    return value.__module__ if isinstance(value, type) else type(value).__module__


def _attributes(value: Any, cached: bool) -> list[tuple[str, object]]:
    """What is set on a function, a class or an object, but not by Python. Cached properties count if `cached`."""
    return [
        (name, item)
        for name, item in sorted(getattr(value, "__dict__", {}).items())
        if callable(item) or not name.startswith(("__", "_abc"))
        if cached or not isinstance(getattr(type(value), name, None), functools.cached_property)
    ]


def _contents(value: Any) -> tuple[object, ...] | None:
    """The values that stand for a container, a piece of code or an object."""
    if isinstance(value, list):
        return tuple(value)
    if isinstance(value, defaultdict):
        return value.default_factory, *value.items()
    if isinstance(value, Mapping):
        return tuple(value.items())
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names, value.co_varnames
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, functools.cached_property):
        return (value.func,)
    if isinstance(value, property):
        return value.fget, value.fset, value.fdel
    if isinstance(value, staticmethod | classmethod | types.MethodType):
        return None, value.__func__, getattr(value, "__self__", None)
    installed = is_installed(_module_of(value))
    if isinstance(value, types.FunctionType):
        cells = tuple(cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType())
        return value.__qualname__ if installed else value.__code__, value.__defaults__, value.__kwdefaults__, cells
    if isinstance(value, type):
        return (value.__module__, value.__qualname__) if installed else value.__bases__
    if dataclasses.is_dataclass(value):
        fields = [field for field in dataclasses.fields(value) if field.metadata.get("fingerprint", True)]
        return tuple(getattr(value, field.name, None) for field in fields)
    if not installed and hasattr(value, "__dict__"):
        return ()
    if hasattr(value, "__wrapped__"):
        return (value.__wrapped__,)
    if hasattr(value, "fingerprint"):
        return (value.fingerprint,)
    state = _StatePickler(value).parts
    if state == [None]:  # So a global counts alike before and after a lock or a connection is put into it.
        return None
    return type(value), state


class _StatePickler(pickle.Pickler):
    """What a library's object holds, such as a SciPy distribution's parameters. A lock or a file holds nothing."""

    def __init__(self, value: object) -> None:
        file = io.BytesIO()
        super().__init__(file, protocol=4)
        self.parts: list[object] = []
        try:
            self.dump(value)
            self.parts.append(file.getvalue())
        except Exception:
            self.parts = [getattr(value, "__name__", None)]

    def persistent_id(self, part: Any) -> object:
        """Stand in for what cannot be pickled, or would pickle otherwise in another process."""
        if isinstance(part, type | types.FunctionType):
            if not is_installed(part.__module__):
                self.parts.append(part)
            return part.__qualname__
        if isinstance(part, set | frozenset):
            return sorted(map(repr, part))
        if hasattr(type(part), "data_ptr"):  # a tensor
            return part.tolist()
        return "generator" if isinstance(part, _GENERATORS) else None
