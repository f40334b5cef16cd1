"""How a kernel hands an equation to Python. numba's own way, object mode, compiles again in every process."""

import weakref
from typing import Any

from llvmlite import binding, ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from woulda._base.compiled import inline_kernel

frames: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def _receive(frame: int, number: int, count: int) -> None:
    frames[frame].call(number, count)


binding.add_symbol("woulda_receive", id(_receive))  # Cached kernels find it by this name.


@intrinsic  # type: ignore[untyped-decorator]
def _send(typing_context: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        python, module = context.get_python_api(builder), builder.module
        receive = module.globals.get("woulda_receive") or ir.GlobalVariable(module, ir.IntType(8), "woulda_receive")
        lock = python.gil_ensure()
        numbers = [python.long_from_longlong(value) for value in cgutils.unpack_tuple(builder, values[0])]
        result = python.call_function_objargs(receive, numbers)
        for each in (*numbers, result):
            python.decref(each)
        python.gil_release(lock)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
            context.call_conv.return_exc(builder)

    return types.none(types.UniTuple(types.int64, 3)), generate


@inline_kernel
def call_python(frame: Any, number: int, count: int) -> None:
    """Run `frames[frame].call(number, count)`. An exception passes up through the kernels."""
    _send((frame, number, count))
