"""The one call that compiles a system for some outputs. It alone decides where each of them is kept."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.scm_core.finite.network import Network
from woulda.scm_core.kernels.assembler import Assembler, Operation, Registers
from woulda.scm_core.kernels.calculator import Calculator
from woulda.scm_core.kernels.frame import CompiledRoutine, CompiledSystem
from woulda.scm_core.kernels.places import Place
from woulda.scm_core.kernels.program import STOP
from woulda.scm_core.language.labels import is_text
from woulda.scm_core.system import System


class Index(NamedTuple):
    """The mixed-radix index of some finite variables' positions, the first most significant."""

    names: Sequence[str]


class IsTrue(NamedTuple):
    """1 where a variable is other than 0, or else 0. With no variable, it is `otherwise`."""

    name: str | None
    otherwise: int


class CopyOf(NamedTuple):
    """A variable as it is now. Under the name of an input, it sets that input."""

    name: str


class Vector(NamedTuple):
    """The numbers of some variables, end to end, and clipped to any `bounds`. A label counts as its position."""

    names: Sequence[str]
    bounds: Array | None = None


Derived = Index | IsTrue | CopyOf | Vector


@dataclass(frozen=True)
class Routine:
    """What one run of a program computes, in this order: `variables`, `paid`, and then each of the `derived` outputs.

    Their ancestors are computed too. Routines on one network follow each other, and use what the earlier computed.

    Attributes:
        network: The tables of the finite variables.
        system: The equations, unless tables cover everything.
        probe: Example rows of the system's variables and inputs, from `System.probe`.
        variables: Variables that are wanted as they are.
        paid: A variable whose value goes into `Frame.reals[PAID]`.
        derived: Further outputs, each under a name of its own.
        counters: For inputs that count without end, such as `t`, the pinned name whose slot holds the count.
    """

    network: Network
    system: System | None = None
    probe: Mapping[str, Array] = field(default_factory=dict)
    variables: Sequence[str] = ()
    paid: str | None = None
    derived: Mapping[str, Derived] = field(default_factory=dict)
    counters: Mapping[str, str] = field(default_factory=dict)

    @property
    def reads(self) -> list[str]:
        """The variables and inputs that its outputs are made of."""
        names = [*self.variables, self.paid]
        for output in self.derived.values():
            names += output.names if isinstance(output, Index | Vector) else [output.name]
        return [name for name in names if name is not None]


def compile_system(*routines: Routine, pinned: Sequence[str] = ()) -> CompiledSystem:
    """One program for some routines, which share its memory.

    The `pinned` names lie side by side in the order given, for kernels that read them by number: those that are finite
    in the slots from `FIRST_FREE_SLOT`, and the others in the registers from 0. One that no routine knows gets a slot.

    >>> from woulda import SCM
    >>> scm = SCM(equations={"A": "bernoulli(1)", "B": "A + normal(2, 0)"})
    >>> routine = Routine(scm.network, scm.system, scm.probe, variables=["B"])
    >>> frame = compile_system(routine).frame(rows=2, seed=0, stream="example")
    >>> frame.run(2)
    >>> frame.read("B").tolist()
    [3.0, 3.0]
    """
    compiler = _Compiler(routines, pinned)
    compiled = [compiler.add(routine) for routine in routines]
    compiler.registers.finish()
    return CompiledSystem(compiler.registers, compiled, pinned)


class _Compiler:
    """Writes routines into one program. The first one's network and probe say what kind of value each name has."""

    def __init__(self, routines: Sequence[Routine], pinned: Sequence[str]) -> None:
        self._assembler = Assembler()
        self.registers = Registers(self._assembler)
        self._calculator = Calculator(self.registers)
        self._first = routines[0]
        self._computed: dict[Network, set[str]] = {}

        derived: dict[str, Derived] = {}
        for routine in reversed(routines):
            derived |= routine.derived
        self._places: dict[str, Place] = {}
        for name in dict.fromkeys([*pinned, *self._named(routines), *derived]):
            self._allocate(name, derived.get(name))

    def add(self, routine: Routine) -> CompiledRoutine:
        """Write a routine's operations."""
        start = len(self._assembler.operations)
        if routine.system is None:
            self._assembler.compute(routine.network, self._fresh(routine, routine.network.ancestors(routine.reads)))
        else:
            self._calculate(routine, routine.system)
        if routine.paid in routine.network.values:
            self._assembler.pay(routine.paid, routine.network.values[routine.paid])
        elif routine.paid:
            self.registers.pay(self._calculator.read(routine.paid))
        for name, output in routine.derived.items():
            self._derive(routine, name, output)
        self._assembler.operations.append(Operation(STOP))
        if routine.system is None:
            return CompiledRoutine(start, System({}, {}), self._places)
        return CompiledRoutine(start, routine.system, self._calculator.places)

    def _calculate(self, routine: Routine, system: System) -> None:
        if routine.network not in self._computed:
            self._calculator.use(system, routine.network, routine.probe, self._places if routine is self._first else {})
        for name, counter in routine.counters.items():
            if name in self._places:
                self.registers.copy(self.registers.load(self._assembler.slot(counter)), self._places[name].first, name)
        self._calculator.compute(self._fresh(routine, system.ancestors(routine.reads)))

    def _named(self, routines: Sequence[Routine]) -> list[str]:
        """The names that need a place from the start: the inputs, or with no equations all that is read."""
        system = self._first.system
        read = [name for routine in routines if routine.network is self._first.network for name in routine.reads]
        if system is None:
            return read
        return [*system.inputs, *(name for name in read if name not in system.equations)]

    def _allocate(self, name: str, output: Derived | None) -> None:
        values, probe = self._first.network.values, self._first.probe
        like = output.name if isinstance(output, CopyOf) and name not in probe else name
        if isinstance(output, Vector):
            self._places[name] = self.registers.reserve((sum(probe[each][0].size for each in output.names),))
        elif like in values:
            self._places[name] = Place(self._assembler.slot(name), values[like])
        elif like in probe and isinstance(output, CopyOf):  # An input must hold its first values and its later ones.
            self._places[name] = self.registers.place(np.concatenate([probe[like], probe[output.name]]))
        elif like in probe:
            self._places[name] = self.registers.place(probe[like])
        else:
            self._assembler.slot(name)

    def _fresh(self, routine: Routine, names: Iterable[str]) -> list[str]:
        """Those that are still to be computed, which count as computed from here on."""
        computed = self._computed.setdefault(routine.network, set())
        fresh = [name for name in names if name not in computed]
        computed.update(fresh)
        return fresh

    def _derive(self, routine: Routine, name: str, output: Derived) -> None:
        if isinstance(output, Index):
            self._index(routine.network, output.names, name)
        elif isinstance(output, IsTrue):
            self._truth(routine.network, output, name)
        elif isinstance(output, Vector):
            self.registers.copy(self._vector(routine, output), self._places[name].first, output.names[0])
        elif self._places[name].values is None:
            self.registers.copy(self._calculator.read(output.name), self._places[name].first, output.name)
        else:
            self._index(routine.network, [output.name], name)
        if name in self._first.probe:  # An input has changed.
            self.registers.forget()

    def _index(self, network: Network, names: Sequence[str], out: str) -> None:
        self._assembler.index(dict(zip(names, network.sizes(names), strict=True)), out)

    def _truth(self, network: Network, output: IsTrue, out: str) -> None:
        if output.name is None:
            self._assembler.translate({}, np.array(output.otherwise), out)
        elif output.name in network.values:
            values = network.values[output.name]
            self._assembler.translate({output.name: len(values)}, (values != 0).astype(int), out)
        else:
            operands = [self._calculator.read(output.name), self.registers.constant(0)]
            self.registers.store(self._calculator.combine("!=", operands), out)

    def _vector(self, routine: Routine, output: Vector) -> Array:
        parts = []
        for name in output.names:
            if is_text(routine.probe[name]):
                part = self.registers.load(self._assembler.slot(name))
            else:
                part = self._calculator.read(name)
            parts.append(part.ravel())
        vector = np.concatenate(parts)
        if output.bounds is None:
            return vector
        low, high = self.registers.constant(output.bounds)
        return self._calculator.combine("clip", [vector, low, high])
