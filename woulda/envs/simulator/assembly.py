"""A problem as a program of three stages: before the action, after it, and `[initial]`."""

import math

import numpy as np

from woulda.arrays import Array
from woulda.envs.played import ARM, PHASE, following
from woulda.envs.problem import Problem
from woulda.envs.simulator import episodes as slot
from woulda.envs.simulator.base import Options, layout_of, stages_of
from woulda.scm_core.kernels.assembler import Assembler
from woulda.scm_core.kernels.calculator import Calculator, NoKernelError
from woulda.scm_core.language.expression import previous
from woulda.scm_core.language.labels import is_text

_SLOTS = {
    ARM: slot.ACTION, PHASE: slot.DRIFT, "@clock": slot.CLOCK, "@ended": slot.ENDED, "@allowed": slot.ALLOWED,
    "@obs": slot.OBS, "@last obs": slot.LAST_OBS, "@last intent": slot.LAST_INTENT, "@situation": slot.SITUATION,
}  # fmt: skip


class Assembly:
    """Where everything is kept, and the program. Making one raises `NoKernelError` if only the evaluator will do.

    The slots go on with the finite `prev(V)`, then copies of the finite feedback and record. The registers start with
    the other `prev(V)`, then `seen` (a vector observation, and a continuous intent), `last_seen` and `action`.
    """

    def __init__(self, problem: Problem, options: Options) -> None:
        played = problem.played
        self._problem, self._values = problem, played.network.values
        shown = problem.feedback if options.feedback else ()
        finite = [[name for name in names if name in self._values] for names in (shown, options.record)]
        carried = [previous(name) for name in problem.scm.carried]
        own = [*(name for name in carried if name in self._values)]
        self.feedback_slots = slice(slot.FIRST_CARRIED + len(own), slot.FIRST_CARRIED + len(own) + len(finite[0]))
        self.record_slots = slice(self.feedback_slots.stop, self.feedback_slots.stop + len(finite[1]))
        own += [f"@copy {place}" for place in range(len(finite[0]) + len(finite[1]))]
        slots = _SLOTS | {name: at for at, name in enumerate(own, slot.FIRST_CARRIED)}
        slots |= {} if "t" in played.system.equations else {"t": slot.CLOCK}
        slots |= {played.intent: slot.INTENT} if played.intent and len(problem.arms) else {}
        self.assembler = Assembler(slots, self.record_slots.stop)
        self.calculator = calculator = Calculator(self.assembler)

        def reserve(name: str) -> Array:
            if is_text(played.probe[name]):
                raise NoKernelError
            return calculator.reserve(played.probe[name].shape[1:])

        self._carried = {name: reserve(name) for name in carried if name not in self._values}
        carried_registers = calculator.size
        self._vector = () if problem.observations.count else problem.roles.observe
        self._vector += (played.intent,) if played.intent and not len(problem.arms) else ()
        width = (sum(math.prod(played.probe[name].shape[1:]) for name in self._vector),)
        self.seen, self.last_seen = calculator.reserve(width), calculator.reserve(width)
        inputs = self._carried | {name: reserve(name) for name in (ARM, "t") if name not in self._values}
        self.action = inputs.get(ARM)
        self.copies = {name: reserve(name) for name in (*shown, *options.record) if name not in self._values}

        before, after = stages_of(problem, options)
        calculator.use(played.system, played.network, played.probe, inputs)
        self._before(before, options)
        starts = [self.assembler.end_stage()]
        self._after(after, [*finite[0], *finite[1]])
        starts.append(self.assembler.end_stage())
        self.registers = calculator.registers
        self._start()
        self.sizes = *starts, len(carried) - len(self._carried), carried_registers, width[0]

    def layout(self, options: Options) -> slot.Layout:
        """The sizes that the kernels need."""
        return layout_of(self._problem, options, self.sizes)

    def _before(self, names: list[str], options: Options) -> None:
        system = self._problem.played.system
        timed = "t" in (*system.inputs, *options.record, *self._problem.feedback, *self._vector)
        if timed and "t" not in self._values and "t" not in system.equations:
            self.calculator.use_slot("@clock", "t")
        self.calculator.compute(names)
        self._show("@obs", self.seen)
        if options.situation:
            self._index(options.situation, "@situation")

    def _after(self, names: list[str], copied: list[str]) -> None:
        problem, calculator = self._problem, self.calculator
        reward = problem.roles.reward
        calculator.compute(names)
        if reward in self._values:
            self.assembler.pay(reward, self._values[reward])
        else:
            calculator.pay(reward)
        self._flag(problem.roles.terminal, self._values, "@ended", 0)
        for place, name in enumerate(copied):
            self._index((name,), f"@copy {place}")
        for name, registers in self.copies.items():
            calculator.copy(calculator.read(name), registers, name)
        self._carry()
        self._show("@last obs", self.last_seen)
        if problem.played.intent in self._values:
            self._index((problem.played.intent,), "@last intent")

    def _start(self) -> None:
        played = self._problem.played
        required = "require" if "require" in played.start.equations else None
        self.calculator.use(played.start, played.start_network, played.start.probe({}, lenient=True), {})
        self.calculator.compute(played.start.ancestors([*map(following, self._problem.scm.carried), "require"]))
        self._flag(required, played.start_network.values, "@allowed", 1)
        self._carry()
        self.assembler.end_stage()

    def _carry(self) -> None:
        for name in self._problem.scm.carried:
            if previous(name) in self._carried:
                self.calculator.copy(self.calculator.read(following(name)), self._carried[previous(name)], name)
            else:
                self.assembler.index({following(name): 0}, previous(name))

    def _show(self, index: str, vector: Array) -> None:
        observed = self._problem.roles.observe
        if observed and self._problem.observations.count:
            self._index(observed, index)
        parts = [
            self.calculator.load(name) if is_text(self._problem.played.probe[name]) else self.calculator.read(name)
            for name in self._vector
        ]
        if parts:
            self.calculator.copy(np.concatenate([part.ravel() for part in parts]), vector, self._vector[0])

    def _flag(self, name: str | None, values: dict[str, Array], out: str, default: int) -> None:
        """Set a slot to whether a variable is true."""
        if name is None:
            self.assembler.translate({}, np.array(default), out)
        elif name in values:
            self.assembler.translate({name: len(values[name])}, (values[name] != 0).astype(int), out)
        else:
            self.calculator.store(self.calculator.is_true(name), out)

    def _index(self, names: tuple[str, ...], out: str) -> None:
        self.assembler.index({name: len(self._values[name]) for name in names}, out)
