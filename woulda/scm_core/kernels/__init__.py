"""The engine: models as programs for one fixed kernel, with tables for what is finite and arithmetic for the rest.

`compile_system` gives a `CompiledSystem`, which runs in a `Frame`, where variables are read and written by name. The
constants, `Program` and `execute` are for other kernels, which cannot use Python objects.
"""

from woulda.scm_core.kernels.compiler import CopyOf, Derived, Index, IsTrue, Routine, Vector, compile_system
from woulda.scm_core.kernels.frame import CompiledSystem, Frame
from woulda.scm_core.kernels.program import EPISODE, FIRST_FREE_SLOT, LANE, PAID, RUN, STEP, Program, execute

__all__ = [
    "EPISODE",
    "FIRST_FREE_SLOT",
    "LANE",
    "PAID",
    "RUN",
    "STEP",
    "CompiledSystem",
    "CopyOf",
    "Derived",
    "Frame",
    "Index",
    "IsTrue",
    "Program",
    "Routine",
    "Vector",
    "compile_system",
    "execute",
]
