"""The ways into a kernel's machine code, made so that they compile quickly.

numba passes a named tuple of arrays as hundreds of arguments, and its wrapper for Python then takes longer to compile
than many a kernel. Here the arguments wait in a *record*: `fill` writes Python's values into it, and `relay` reads
them and calls the kernel.
"""

import ctypes
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice
from typing import Any

from llvmlite import binding, ir  # type: ignore[import-untyped]
from numba import types
from numba.core import callwrapper, cgutils, codegen, compiler, compiler_lock

_WORD = ir.IntType(64)  # A record has one for each argument of the machine code.
_PLAIN = types.Array, types.Number, types.Boolean, types.NoneType


class Pipeline(compiler.Compiler):  # type: ignore[misc]
    """numba's compiler, with a wrapper that uses a record."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        context = self.state.targetctx
        context.create_cpython_wrapper = partial(_wrap, context, context.create_cpython_wrapper)


class InlinePipeline(compiler.Compiler):  # type: ignore[misc]
    """For a kernel that has no way in. It makes no machine code, since each caller gets a copy of the source."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state.library = _OnlyLinked(self.state.targetctx.codegen(), "inline")


class _OnlyLinked(codegen.JITCodeLibrary):  # type: ignore[misc]
    """A library that hands the machine only its global variables."""

    _final_module: Any

    def _finalize_final_module(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # makes the copy
        variables = self._final_module.global_variables  # numba goes on to set the common one, its "environment".
        kept = [str(each) for each in variables if each.linkage == binding.Linkage.common]
        self._final_module = binding.parse_assembly("\n".join(kept))
        super()._finalize_final_module()


@cache
@compiler_lock.global_compiler_lock  # type: ignore[untyped-decorator]
def entries(library: Any, description: Any, context: Any) -> tuple[Any, int, int]:
    """A compiled kernel's `fill(arguments, record)`, the address of its relay, and the words in its record."""
    name = description.llvm_func_name
    if not library.get_pointer_to_function(f"{name}.relay"):  # numba rebuilds an unpickled kernel in its own way.
        linked, library = library, library.codegen.create_library(name)
        library.add_linking_library(linked)
        library.add_ir_module(_Entries(context, description).module)
    fill, relay = (library.get_pointer_to_function(f"{name}.{entry}") for entry in ("fill", "relay"))
    words = len(context.get_arg_packer(description.argtypes).argument_types)
    return ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(fill), relay, words


def _wrap(context: Any, usual: Any, library: Any, description: Any, env: Any, helper: Any, release_gil: bool) -> None:
    """A record holds no references, so it does not serve a kernel that might keep or return one."""
    plain = all(isinstance(leaf, _PLAIN) for leaf in _leaves(description.argtypes))
    if not plain or context.data_model_manager[description.restype].contains_nrt_meminfo():
        usual(library, description, env, helper, release_gil)
        return
    made = _Entries(context, description)
    _Wrapper(context, made.module, made, description, env, helper, release_gil).build()
    library.add_ir_module(made.module)


def _leaves(kinds: Any) -> Iterator[Any]:
    for kind in kinds:
        yield from _leaves(kind) if isinstance(kind, types.BaseTuple) else [kind]


class _Entries:
    """A module with one kernel's `fill`, which says whether it failed, and `relay`."""

    def __init__(self, context: Any, description: Any) -> None:
        self.context = context.subtarget(enable_nrt=False)
        self.description = description
        self.module = context.create_module("wrapper")
        self.fields = context.get_arg_packer(description.argtypes).argument_types
        self.fill = self._make_fill()
        self.relay = self._make_relay()

    def _start(self, entry: str, kind: Any) -> tuple[Any, Iterator[Any]]:
        """The builder of a function whose last argument is the record, and a pointer to each field in turn."""
        function = ir.Function(self.module, kind, f"{self.description.llvm_func_name}.{entry}")
        function.attributes.add("noinline")
        builder = ir.IRBuilder(function.append_basic_block())
        record = builder.bitcast(function.args[-1], _WORD.as_pointer())
        words = (builder.gep(record, [_WORD(at)], inbounds=True) for at in range(len(self.fields)))
        return builder, (builder.bitcast(next(words), field.as_pointer()) for field in self.fields)

    def _make_relay(self) -> Any:
        convention, result, name = self.context.call_conv, self.description.restype, self.description.llvm_func_name
        kernel = ir.Function(self.module, convention.get_function_type(result, self.description.argtypes), name)
        builder, fields = self._start("relay", convention.get_function_type(result, (types.voidptr,)))
        outcome = builder.function.args[:-1]  # where the result or the exception goes
        builder.ret(builder.call(kernel, [*outcome, *map(builder.load, fields)], attrs=("noinline",)))
        return builder.function

    def _make_fill(self) -> Any:
        context = self.context
        builder, fields = self._start("fill", ir.FunctionType(cgutils.int32_t, [cgutils.voidptr_t] * 2))
        python = context.get_python_api(builder)
        refusal = builder.append_basic_block()
        with builder.goto_block(refusal):
            python.err_set_string("PyExc_TypeError", f"{self.description.qualname} was compiled for other types")
            builder.ret(cgutils.int32_t(1))

        def require(condition: Any) -> None:
            onward = builder.append_basic_block()
            builder.cbranch(condition, onward, refusal)
            builder.position_at_end(onward)

        def write(kind: Any, value: Any) -> None:
            if isinstance(kind, types.BaseTuple):
                require(builder.icmp_signed("==", python.tuple_size(value), cgutils.intp_t(len(kind))))
                for at, each in enumerate(kind):
                    write(each, python.tuple_getitem(value, at))
            elif isinstance(kind, types.Array):
                first, _, _, itemsize, *_ = islice(fields, len(context.get_arg_packer((kind,)).argument_types))
                failed = python.numba_array_adaptor(value, builder.bitcast(first, cgutils.voidptr_t))
                require(cgutils.is_null(builder, failed))
                expected = context.get_abi_sizeof(context.get_data_type(kind.dtype))
                require(builder.icmp_signed("==", builder.load(itemsize), cgutils.intp_t(expected)))
            else:
                native = python.to_native_value(kind, value)
                with cgutils.if_unlikely(builder, native.is_error):
                    builder.ret(cgutils.int32_t(1))
                for part in context.get_arg_packer((kind,)).as_arguments(builder, [native.value]):
                    builder.store(part, next(fields))

        write(types.Tuple(self.description.argtypes), builder.function.args[0])
        builder.ret(cgutils.int32_t(0))
        return builder.function


class _Wrapper(callwrapper.PyCallWrapper):  # type: ignore[misc]
    """What Python calls: it fills a record on the stack, and runs the relay without the interpreter's lock."""

    def build_wrapper(self, python: Any, builder: Any, closure: Any, arguments: Any, named: Any) -> None:
        context, made, result = self.context, self.func, self.fndesc.restype
        environment = self.get_env(python, builder)
        record = builder.bitcast(cgutils.alloca_once(builder, _WORD, len(made.fields)), cgutils.voidptr_t)
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, builder.call(made.fill, [arguments, record]))):
            builder.ret(python.get_null_object())
        thread = python.save_thread()
        status, value = context.call_conv.call_function(builder, made.relay, result, (types.voidptr,), [record])
        python.restore_thread(thread)
        with builder.if_then(status.is_ok, likely=True):
            with builder.if_then(status.is_none):
                python.return_none()
            builder.ret(python.from_native_return(self._simplified_return_type(), value, environment))
        context.call_conv.raise_error(builder, python, status)
        builder.ret(python.get_null_object())
