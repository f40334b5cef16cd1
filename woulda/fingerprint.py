"""Hashes of models and agents that are the same in every process, and change when their behaviour may."""

import dataclasses
import functools
import hashlib
import io
import pickle
import random
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def fingerprint(value: object) -> str:
    """A hash of data, or of a function or class together with the code and values that it refers to.

    Code is hashed as compiled, so this works in a notebook, and ignores comments. Installed libraries count by name.

    >>> fingerprint({"p": [0.1, 0.9]}) == fingerprint({"p": [0.1, 0.9]}) != fingerprint({"p": [0.9, 0.1]})
    True
    """
    digest = hashlib.sha256()
    for part in _parts(value, {}):
        digest.update(f"{part}\0".encode(errors="replace"))
    return digest.hexdigest()[:16]


def _parts(value: Any, seen: dict[int, object], names: tuple[str, ...] = ()) -> Iterator[object]:
    """What identifies `value`. Of a module, only the attributes among `names` count."""
    if value is None or isinstance(value, bool | int | float | str | bytes | range | np.generic):
        yield repr(value)
    elif isinstance(value, np.ndarray):
        yield (value.dtype.str, value.shape, value.tolist() if value.dtype.hasobject else value.tobytes())
    elif isinstance(value, set | frozenset):
        yield sorted(map(fingerprint, value))
    elif isinstance(value, tuple):
        yield len(value)
        for item in value:
            yield from _parts(item, seen)
    elif isinstance(value, types.ModuleType):
        yield value.__name__
        used = [] if _is_installed(value.__name__) else [vars(value)[name] for name in names if name in vars(value)]
        yield from _parts(tuple(item for item in used if not isinstance(item, types.ModuleType)), seen)
    elif id(value) in seen:
        yield "again"
    else:
        seen = seen if isinstance(value, type | types.FunctionType) else dict(seen)  # Equal data hashes alike.
        seen[id(value)] = value
        if isinstance(value, types.FunctionType) and not _is_installed(value.__module__):
            mentioned = _global_names(value.__code__)
            for name in mentioned:
                yield from _parts(value.__globals__.get(name), seen, mentioned)
        yield from _parts(_contents(value), seen)


def _contents(value: Any) -> tuple[object, ...]:
    if isinstance(value, list):
        return tuple(value)
    if isinstance(value, Mapping):
        return tuple(value.items())
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names, value.co_varnames
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, property | staticmethod | classmethod | types.MethodType):
        return getattr(value, "fget", None), getattr(value, "__func__", None), getattr(value, "__self__", None)
    if isinstance(value, types.FunctionType):
        cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
        code = value.__qualname__ if _is_installed(value.__module__) else value.__code__
        return code, value.__defaults__, value.__kwdefaults__, cells
    if isinstance(value, type):
        if _is_installed(value.__module__):
            return value.__module__, value.__qualname__
        own = vars(value).items()
        return value.__bases__, *((k, v) for k, v in own if not k.startswith(("__", "_abc")) or callable(v))
    if dataclasses.is_dataclass(value):
        return tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    if hasattr(value, "__wrapped__"):
        return (value.__wrapped__,)
    if hasattr(value, "fingerprint"):
        return (value.fingerprint,)
    if _is_installed(type(value).__module__) or not hasattr(value, "__dict__"):
        return type(value), _State(value).parts
    return type(value), vars(value)


class _State(pickle.Pickler):
    """What a library's object holds, such as a SciPy distribution's parameters. A lock or a file holds nothing."""

    def __init__(self, value: object) -> None:
        super().__init__(file := io.BytesIO(), protocol=4)
        self.parts: list[object] = []
        try:
            self.dump(value)
            self.parts.append(file.getvalue())
        except Exception:
            self.parts = [getattr(value, "__name__", None)]

    def persistent_id(self, part: Any) -> object:
        """Stand in for what cannot be pickled, or would pickle otherwise in another process."""
        if isinstance(part, type | types.FunctionType):
            self.parts += [] if _is_installed(part.__module__) else [part]
            return part.__qualname__
        if isinstance(part, set | frozenset):
            return sorted(map(repr, part))
        if hasattr(type(part), "data_ptr"):  # a tensor
            return part.tolist()
        return "generator" if isinstance(part, _GENERATORS) else None


def _global_names(code: types.CodeType) -> tuple[str, ...]:
    inner = (name for item in code.co_consts if isinstance(item, types.CodeType) for name in _global_names(item))
    return tuple(dict.fromkeys([*code.co_names, *inner]))


def _is_installed(module: str | None) -> bool:
    """Whether a module is part of Python, of a library or of woulda, and not the user's own."""
    name = (module or "").partition(".")[0]
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    return name == "woulda" or name in sys.stdlib_module_names or (name != "__main__" and path.startswith(_INSTALLED))
