"""Which code is the user's own, and which names and modules a function refers to."""

import dis
import functools
import importlib.machinery
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

import numpy as np

# These count as installed even in a clone, since woulda's own modules hold their classes.
_LIBRARIES = frozenset({"woulda", "gymnasium", "stable_baselines3", *sys.stdlib_module_names})
_LIBRARY_FOLDERS = (Path(sysconfig.get_path("stdlib")), Path(np.__file__).parents[1])


class ImportStatement(NamedTuple):
    """`from MODULE import NAMES`, with `level` dots in front of the module."""

    module: str
    names: tuple[str, ...]
    level: int


class Mentions(NamedTuple):
    """What a function's code refers to, with that of the functions inside it."""

    names: frozenset[str]  # of globals and attributes, and its texts, which `getattr` may take for names
    globals: tuple[str, ...]
    imports: tuple[ImportStatement, ...]


def is_installed(module: str | None) -> bool:
    """Whether a module is part of Python, of a library or of woulda, and not the user's own."""
    package = (module or "").partition(".")[0]
    if package in _LIBRARIES:
        return True
    return package != "__main__" and _is_in_library(_location(sys.modules.get(package)))


def loaded_modules() -> dict[str, ModuleType]:
    """The user's modules that were imported from files. The script that is running is not one."""
    return {
        name: module
        for name, module in sys.modules.copy().items()
        if name not in ("__main__", "__mp_main__") and not is_installed(name) and _location(module)
    }


def pure_python(modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
    """Those whose packages have no compiled parts. Only they can be imported twice, or be pickled."""
    suffixes = tuple(importlib.machinery.EXTENSION_SUFFIXES)
    compiled = {name.partition(".")[0] for name, module in modules.items() if _location(module).endswith(suffixes)}
    return {name: module for name, module in modules.items() if name.partition(".")[0] not in compiled}


@functools.lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    """Read from the compiled code, so that it works in a notebook.

    >>> mentions((lambda step: RATE * step.reward).__code__).globals
    ('RATE',)
    """
    names = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    loaded, imports = [], []
    for index, instruction in enumerate(instructions):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            loaded.append(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            level, from_list = instructions[index - 2 : index]  # the two constants that it takes from the stack
            imports.append(ImportStatement(instruction.argval, from_list.argval or (), level.argval))
    for inner in (mentions(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        names |= inner.names
        loaded += inner.globals
        imports += inner.imports
    return Mentions(frozenset(names), tuple(dict.fromkeys(loaded)), tuple(imports))


def imported_inside(function: FunctionType) -> Iterator[ModuleType]:
    """The user's modules that a function imports when it is called, and their packages. They are imported here."""
    for statement in mentions(function.__code__).imports:
        with suppress(Exception, SystemExit):  # The function meets this error itself, if it gets that far.
            relative = "." * statement.level + statement.module
            name = importlib.util.resolve_name(relative, function.__globals__.get("__package__"))
            if _is_users_package(name.partition(".")[0]):
                importlib.__import__(name, fromlist=statement.names)
                while name:
                    yield sys.modules[name]
                    name = name.rpartition(".")[0]


def _is_users_package(package: str) -> bool:
    if package in sys.modules or package in _LIBRARIES:
        return not is_installed(package)
    spec = importlib.util.find_spec(package)
    if spec is None:
        return False
    return not _is_in_library(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))


def _location(module: object) -> str:
    """A module's file, or the first folder of a namespace package. Lazy modules are not woken."""
    if not isinstance(module, ModuleType):
        return ""
    attributes = object.__getattribute__(module, "__dict__")
    if attributes.get("__file__"):
        return str(attributes["__file__"])
    try:
        return str(next(iter(attributes.get("__path__") or ()), ""))
    except KeyError:  # A namespace package asks for its parent, which may have been unloaded.
        return ""


@functools.cache
def _is_in_library(location: str) -> bool:
    path = Path(location)
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return True
    return any(path.is_relative_to(folder) for folder in _LIBRARY_FOLDERS)
