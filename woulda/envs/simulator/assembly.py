"""A problem as a program of three stages: before the action, after it, and `[initial]`."""

import math

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.caching import cached_in_owner
from woulda.envs.intervened import ARM, PHASE, IntervenedModel, following
from woulda.envs.simulator import episodes as slot
from woulda.envs.simulator.base import Options
from woulda.scm_core.kernels.assembler import Assembler
from woulda.scm_core.kernels.calculator import Calculator
from woulda.scm_core.kernels.frame import Place
from woulda.scm_core.kernels.registers import Registers
from woulda.scm_core.language.expression import previous
from woulda.scm_core.language.labels import is_text

_SLOTS = {
    ARM: slot.ACTION, PHASE: slot.DRIFT, "@clock": slot.CLOCK, "@ended": slot.ENDED, "@allowed": slot.ALLOWED,
    "@obs": slot.OBS, "@last obs": slot.LAST_OBS, "@last intent": slot.LAST_INTENT, "@situation": slot.SITUATION,
}  # fmt: skip


def assemble(model: IntervenedModel, options: Options) -> "Assembly":
    """A problem's program, made once."""
    return _assembled(model, Options(feedback=options.feedback, record=options.record, situation=options.situation))


@cached_in_owner
def _assembled(model: IntervenedModel, options: Options) -> "Assembly":
    return Assembly(model, options)


class Assembly:
    """Where everything is kept, and the program.

    The slots go on with the finite `prev(V)`, then copies of the finite feedback and record. The registers start with
    the other `prev(V)`, then `width` from `seen` on (a vector observation, and a continuous intent), and as many for
    what was seen last.
    """

    def __init__(self, model: IntervenedModel, options: Options) -> None:
        probe = model.probe
        self._model, self._values = model, model.network.values
        shown = model.feedback if options.feedback else ()
        finite = [name for name in dict.fromkeys([*shown, *options.record]) if name in self._values]
        carried = {previous(name): name for name in model.scm.carried}
        own = [name for name in carried if name in self._values]
        first_copy = slot.FIRST_CARRIED + len(own)
        self.feedback_slots = slice(first_copy, first_copy + sum(name in self._values for name in shown))
        slots = _SLOTS | {name: at for at, name in enumerate(own + [f"@copy {n}" for n in finite], slot.FIRST_CARRIED)}
        slots |= {} if "t" in model.system.equations else {"t": slot.CLOCK}
        slots |= {model.intent: slot.INTENT} if model.intent and len(model.arms) else {}
        self.assembler = Assembler(slots, first_copy + len(finite))
        self.registers = registers = Registers(self.assembler)
        self.calculator = Calculator(registers)

        self._carried = {
            name: registers.place(np.concatenate([probe[name], probe[now]]))
            for name, now in carried.items()
            if name not in self._values
        }
        carried_registers = registers.size
        self._vector = () if model.observations.count else model.roles.observe
        self._vector += (model.intent,) if model.intent and not len(model.arms) else ()
        width = sum(math.prod(probe[name].shape[1:]) for name in self._vector)
        self.seen, self.width = carried_registers, width
        registers.reserve((2 * width,))
        inputs = self._carried | {name: registers.place(probe[name]) for name in (ARM, "t") if name not in self._values}
        self.copies = {  # as they were in the step just played
            name: Place(slots[f"@copy {name}"], self._values[name])
            if name in self._values
            else registers.place(probe[name])
            for name in dict.fromkeys([*shown, *options.record])
        }

        before, after = _stages(model, options)
        self.calculator.use(model.system, model.network, probe, inputs)
        self.places = self.calculator.places
        self._before(before, options)
        starts = [self.assembler.end_stage()]
        self._after(after)
        starts.append(self.assembler.end_stage())
        self._start()
        registers.finish()
        self._sizes = *starts, len(own), carried_registers, width

    def layout(self, options: Options, execute: int = 0) -> slot.Layout:
        """The sizes that the kernels need, and the address of `execute`."""
        model = self._model
        limit = min((limit for limit in (model.time_limit, options.time_limit) if limit), default=0)
        ends = model.horizon or 0, limit, model.horizon or model.time_limit or 0
        return slot.Layout._make([execute, *self._sizes, max(len(model.arms), 1), *ends, model.period, model.phases])

    def _before(self, names: list[str], options: Options) -> None:
        system = self._model.system
        timed = "t" in (*system.inputs, *self.copies, *self._vector)
        if timed and "t" not in self._values and "t" not in system.equations:
            self.registers.copy(self.registers.load(slot.CLOCK), self.places["t"].first, "t")
        self.calculator.compute(names)
        self._show("@obs", self.seen)
        if options.situation:
            self._index(options.situation, "@situation")

    def _after(self, names: list[str]) -> None:
        model, calculator = self._model, self.calculator
        reward = model.roles.reward
        calculator.compute(names)
        if reward in self._values:
            self.assembler.pay(reward, self._values[reward])
        else:
            self.registers.pay(calculator.read(reward))
        self._flag(model.roles.terminal, self._values, "@ended", 0)
        for name, place in self.copies.items():
            if name in self._values:
                self._index((name,), f"@copy {name}")
            else:
                self.registers.copy(calculator.read(name), place.first, name)
        self._carry()
        self._show("@last obs", self.seen + self.width)
        if model.intent in self._values:
            self._index((model.intent,), "@last intent")

    def _start(self) -> None:
        model = self._model
        required = "require" if "require" in model.start.equations else None
        self.calculator.use(model.start, model.start_network, model.start_probe, {})
        self.calculator.compute(model.start.ancestors([*map(following, self._model.scm.carried), "require"]))
        self._flag(required, model.start_network.values, "@allowed", 1)
        self._carry()
        self.assembler.end_stage()

    def _carry(self) -> None:
        for name in self._model.scm.carried:
            if place := self._carried.get(previous(name)):
                self.registers.copy(self.calculator.read(following(name)), place.first, name)
            else:
                self.assembler.index({following(name): 0}, previous(name))
        self.registers.forget()

    def _show(self, index: str, first: int) -> None:
        observed, probe = self._model.roles.observe, self._model.probe
        if observed and self._model.observations.count:
            self._index(observed, index)
        parts = [
            self.registers.load(self.places[name].first) if is_text(probe[name]) else self.calculator.read(name)
            for name in self._vector
        ]
        if (arms := self._model.arms).bounds is not None and not arms.optional:  # The intent becomes an action.
            parts[-1] = self.calculator.combine("clip", [parts[-1], *self.registers.constant(arms.bounds)])
        if parts:
            self.registers.copy(np.concatenate([part.ravel() for part in parts]), first, self._vector[0])

    def _flag(self, name: str | None, values: dict[str, Array], out: str, default: int) -> None:
        """Set a slot to whether a variable is true."""
        if name is None:
            self.assembler.translate({}, np.array(default), out)
        elif name in values:
            self.assembler.translate({name: len(values[name])}, (values[name] != 0).astype(int), out)
        else:
            self.registers.store(
                self.calculator.combine("!=", [self.calculator.read(name), self.registers.constant(0)]), out
            )

    def _index(self, names: tuple[str, ...], out: str) -> None:
        self.assembler.index({name: len(self._values[name]) for name in names}, out)


def _stages(model: IntervenedModel, options: Options) -> tuple[list[str], list[str]]:
    """The variables that a simulation must compute before the action, and after it."""
    roles, copies = model.roles, set(map(following, model.scm.carried))
    names = [roles.reward, roles.terminal, model.intent, *roles.observe, *options.situation, *options.record, *copies]
    needed = model.system.ancestors(name for name in (*names, *model.feedback * options.feedback) if name)
    late = model.after | copies
    return [name for name in needed if name not in late], [name for name in needed if name in late]
