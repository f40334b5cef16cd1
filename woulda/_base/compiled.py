"""The one way that numba kernels are made, so that their disk cache is safe, and how they call other code."""

import hashlib
import inspect
import logging
import pickle
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import numba
import numpy as np
import platformdirs
from llvmlite import binding, ir  # type: ignore[import-untyped]
from numba.core import caching, cgutils, config, event
from numba.extending import intrinsic

from woulda._base import entries
from woulda._base.arrays import Array
from woulda.errors import WouldaError

Function = TypeVar("Function", bound=Callable[..., Any])

_digests: dict[Callable[..., Any], str] = {}
_overloads: dict[object, Any] = {}


def kernel(function: Function, **options: Any) -> Function:
    """Compile `function` on its first call, and cache the machine code on disk.

    numba notices edits to a kernel's own file only. Here the cache folder is named after that file, this one and the
    files of every kernel that it imports, so import kernels by name, and keep their constants beside them. Division is
    unchecked, which lets loops vectorise. With no writable cache folder the kernel is compiled in each process.
    """
    if config.DISABLE_JIT:
        raise WouldaError(
            "NUMBA_DISABLE_JIT is set, but woulda's kernels call each other by address, so they only run compiled. "
            "Unset it, or set it to 0."
        )
    source = inspect.getfile(function)
    imported = {_digests[value] for value in _kernels_seen_by(function) if inspect.getfile(value.py_func) != source}
    parts = [*map(_file_digest, (__file__, entries.__file__, source)), *sorted(imported)]
    digest = hashlib.sha256("".join(parts).encode()).hexdigest()[:16]
    options |= {"error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}
    inlined = options.get("forceinline")
    compiled = numba.njit(pipeline_class=entries.InlinePipeline if inlined else entries.Pipeline, **options)(function)
    # numba would compile a kernel again for each constant that another kernel passes to it.
    resolve = compiled.get_call_template
    compiled.get_call_template = lambda given, named: resolve(tuple(map(numba.types.unliteral, given)), named)
    chosen = config.CACHE_DIR
    config.CACHE_DIR = str(Path(chosen or platformdirs.user_cache_dir("woulda"), digest))
    try:
        if not inlined:
            compiled.enable_caching()
            compiled._cache._cache_file = _IndexPerSignature(compiled._cache._cache_file)
    except RuntimeError:
        logging.getLogger("woulda").debug("No writable folder to cache %s in", function.__name__)
    finally:
        config.CACHE_DIR = chosen
    _digests[compiled] = digest
    return cast(Function, compiled)


def _kernels_seen_by(function: Callable[..., Any]) -> list[Any]:
    return [value for value in function.__globals__.values() if numba.extending.is_jitted(value) and value in _digests]


@cache
def _file_digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


class _IndexPerSignature:
    """An index of the cache for each signature, in place of numba's one for all of them.

    Workers that fill a shared index at once can file one's code under another's signature, and one entry that names a
    class which is gone, such as a user's, makes all of it unreadable.
    """

    def __init__(self, shared: Any) -> None:
        self.shared = shared

    def load(self, key: object) -> Any:
        try:
            return self._index(key).load(key)
        except (ImportError, AttributeError, EOFError, pickle.UnpicklingError):
            return None

    def save(self, key: object, code: object) -> None:
        with suppress(OSError):  # On a full disk, the kernel is compiled again in the next process.
            self._index(key).flush()
            self._index(key).save(key, code)

    def _index(self, key: object) -> Any:
        name = f"{self.shared._index_name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
        return caching.IndexDataCacheFile(self.shared._cache_path, name, self.shared._source_stamp)


def inplace_kernel(function: Function) -> Function:
    """A kernel that allocates nothing. It skips reference counting, so it compiles sooner and is cheaper to call."""
    return kernel(function, _nrt=False)


def inline_kernel(function: Function) -> Function:
    """A small piece of other kernels, merged into them so that their loops vectorise. Python cannot call it."""
    return kernel(function, _nrt=False, forceinline=True, no_cpython_wrapper=True)


def pasted_kernel(function: Function) -> Function:
    """A large piece of one other kernel. It is pasted in before either is compiled, and so is optimised only once."""
    return kernel(function, _nrt=False, forceinline=True, no_cpython_wrapper=True, inline="always")


class BoundKernel(partial[Any]):
    """A kernel with its arguments. Calling it skips numba's dispatch, which takes microseconds on named tuples."""

    compiled: Any

    def __new__(cls, compiled: Any, *arguments: Any) -> "BoundKernel":
        bound = super().__new__(cls, machine_code(compiled, *arguments), *arguments)
        bound.compiled = compiled
        return bound

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundKernel, (self.compiled, *self.args)


def machine_code(compiled: Any, *arguments: Any) -> Any:
    """A kernel for arguments of just these types, which it does not check."""
    return _overload(compiled, arguments).entry_point


def address_of(compiled: Any, *arguments: Any) -> int:
    """Where a kernel's machine code for arguments like these lies, for `call_at`."""
    code = _overload(compiled, arguments)
    return int(code.library.get_pointer_to_function(code.fndesc.llvm_func_name))


@intrinsic  # type: ignore[untyped-decorator]
def call_at(typing_context: Any, address: Any, arguments: Any) -> Any:
    """In a kernel, call the one at an address with a tuple of arguments, and give the integer that it returns, if any.

    A kernel that calls another by name compiles it again. Through an address, each is compiled once.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer, packed = values
        _, packed_type = signature.args
        result = signature.return_type
        given = tuple(packed_type)
        function = builder.inttoptr(pointer, context.call_conv.get_function_type(result, given).as_pointer())
        passed = cgutils.unpack_tuple(builder, packed)
        status, value = context.call_conv.call_function(builder, function, result, given, passed)
        with cgutils.if_unlikely(builder, status.is_error):
            context.call_conv.return_status_propagate(builder, status)
        return value

    return numba.int64(address, arguments), generate


def closure(compiled: Any, *arguments: Any) -> Array:
    """A kernel and its arguments as plain words, for `call_closure`. They point into the arrays, so keep those."""
    code = _overload(compiled, arguments)
    fill, relay, size = entries.entries(code.library, code.fndesc, code.target_context)
    words = np.empty(2 + size, np.int64)
    record = words[2:].ctypes.data
    words[:2] = relay, record
    fill(arguments, record)
    return words


@inline_kernel
def call_closure(words: Array) -> int:
    """In a kernel, `call_at` for a `closure`. The caller is then compiled once, whatever the arguments' types."""
    return int(call_at(words[0], (words[1],)))


class Callee(Protocol):
    """A Python object that kernels hand work to."""

    def call(self, number: int, count: int) -> None:
        """Do the job with this number, on so many rows."""


callees: "weakref.WeakValueDictionary[int, Callee]" = weakref.WeakValueDictionary()


def _receive(key: int, number: int, count: int) -> None:
    callees[key].call(number, count)


binding.add_symbol("woulda_receive", id(_receive))  # Cached kernels find it by this name.


@intrinsic  # type: ignore[untyped-decorator]
def call_python(typing_context: Any, key: Any, number: Any, count: Any) -> Any:
    """In a kernel, run `callees[key].call(number, count)`. An exception passes up through the kernels.

    numba's own way, object mode, compiles again in every process.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        python = context.get_python_api(builder)
        module = builder.module
        receive = module.globals.get("woulda_receive") or ir.GlobalVariable(module, ir.IntType(8), "woulda_receive")
        lock = python.gil_ensure()
        numbers = [python.long_from_longlong(value) for value in values]
        result = python.call_function_objargs(receive, numbers)
        for each in (*numbers, result):
            python.decref(each)
        python.gil_release(lock)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
            context.call_conv.return_exc(builder)

    return numba.none(numba.int64, numba.int64, numba.int64), generate


def _overload(compiled: Any, arguments: tuple[Any, ...]) -> Any:
    key = compiled, _type_key(arguments)
    if key not in _overloads:
        given = tuple(map(numba.typeof, arguments))
        compiled.compile(given)
        _overloads[key] = compiled.overloads[given]
    return _overloads[key]


def _type_key(value: Any) -> object:
    """What decides a value's numba type, and is far quicker to find."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim, value.flags.num
    if isinstance(value, tuple):
        return type(value), tuple(map(_type_key, value))
    return type(value)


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
