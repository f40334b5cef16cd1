"""The one way that numba kernels are made, so that their disk cache is safe."""

import hashlib
import inspect
import logging
import types
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numpy as np
import platformdirs
from numba.core import config, event

Function = TypeVar("Function", bound=Callable[..., Any])

_digests: dict[Callable[..., Any], str] = {}
_entry_points: dict[object, Callable[..., Any]] = {}


def kernel(function: Function, **options: bool) -> Function:
    """Compile `function` on its first call, and cache the machine code on disk.

    numba notices edits to a kernel's own file only. Here the cache folder is named after that file and the files of
    every kernel that it imports, so import kernels by name, and keep their constants beside them. Division is
    unchecked, which lets loops vectorise. With no writable cache folder the kernel is compiled in each process.
    """
    source = inspect.getfile(function)
    imported = {_digests[value] for value in _kernels_seen_by(function) if inspect.getfile(value.py_func) != source}
    digest = hashlib.sha256("".join([_file_digest(source), *sorted(imported)]).encode()).hexdigest()[:16]
    compiled = numba.njit(error_model="numpy", nogil=True, **options)(function)
    # numba would compile a kernel again for each constant that another kernel passes to it.
    resolve = compiled.get_call_template
    compiled.get_call_template = lambda given, named: resolve(tuple(map(numba.types.unliteral, given)), named)
    chosen = config.CACHE_DIR
    config.CACHE_DIR = str(Path(chosen or platformdirs.user_cache_dir("woulda"), digest))
    try:
        if not options.get("forceinline"):
            compiled.enable_caching()
    except RuntimeError:
        logging.getLogger("woulda").debug("No writable folder to cache %s in", function.__name__)
    finally:
        config.CACHE_DIR = chosen
    _digests[compiled] = digest
    return cast(Function, compiled)


def inplace_kernel(function: Function) -> Function:
    """A kernel that allocates nothing. It skips reference counting, so it compiles sooner and is cheaper to call."""
    return kernel(function, _nrt=False)


def inline_kernel(function: Function) -> Function:
    """A small piece of other kernels, merged into them so that their loops vectorise. Python cannot call it."""
    return kernel(function, _nrt=False, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


@cache
def specialise(template: Function, **callees: Callable[..., Any]) -> Function:
    """A kernel made from the plain function `template`, with some of the global names that it calls replaced.

    Passing kernels as arguments, or closing over them, would do the same but defeats the disk cache.
    """
    function = types.FunctionType(template.__code__, template.__globals__ | callees, template.__name__)
    names = "".join(f"{callee.__module__}.{callee.__qualname__}" for callee in callees.values())
    function.__qualname__ += "_" + hashlib.sha256(names.encode()).hexdigest()[:8]
    return cast(Function, inplace_kernel(function))


class Call(NamedTuple):
    """A kernel, and example arguments. As an argument of a `BoundKernel`, it is a pointer to that machine code.

    A kernel that calls another by name compiles it again. Through a pointer, each is compiled once.
    """

    compiled: Any
    arguments: tuple[Any, ...]


class BoundKernel(partial[Any]):
    """A kernel with its arguments. Calling it skips numba's dispatch, which takes microseconds on named tuples."""

    recipe: tuple[Any, ...]

    def __new__(cls, compiled: Any, *arguments: Any) -> "BoundKernel":
        key = _outline((compiled, *arguments))
        if key not in _entry_points:
            _entry_points[key] = compiled.compile(tuple(map(_type_of, arguments)))
        values = (each.compiled if isinstance(each, Call) else each for each in arguments)
        bound = super().__new__(cls, _entry_points[key], *values)
        bound.recipe = compiled, *arguments
        return bound

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundKernel, self.recipe


def _outline(value: Any) -> object:
    """What decides a value's numba type, and is far quicker to find."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim, value.flags.num
    if isinstance(value, tuple):
        return type(value), *map(_outline, value)
    return value if callable(value) else type(value)


def _type_of(argument: Any) -> Any:
    if not isinstance(argument, Call):
        return numba.typeof(argument)
    given = tuple(map(numba.typeof, argument.arguments))
    argument.compiled.compile(given)
    return numba.types.FunctionType(argument.compiled.overloads[given].signature)


def _kernels_seen_by(function: Callable[..., Any]) -> list[Any]:
    return [value for value in function.__globals__.values() if numba.extending.is_jitted(value) and value in _digests]


@cache
def _file_digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


class _Announcer(event.Listener):  # type: ignore[misc]
    """Explains the pause, once, when a kernel is not in the cache."""

    announced = False

    def on_start(self, compiling: Any) -> None:
        if not self.announced and compiling.data["dispatcher"] in _digests:
            self.announced = True
            logging.getLogger("woulda").info("Compiling kernels. This happens once; later runs start at once.")

    def on_end(self, compiling: Any) -> None:
        pass


event.register("numba:compile", _Announcer())
