"""A variable's mean over one fixed sample of the noise, for many situations and actions, by a compiled program."""

import functools
from collections.abc import Mapping
from statistics import NormalDist

import numpy as np

from woulda.arrays import Array
from woulda.envs.played import ARM
from woulda.scm_core.finite.network import Network
from woulda.scm_core.kernels.assembler import Assembler
from woulda.scm_core.kernels.calculator import Calculator
from woulda.scm_core.kernels.frame import aligned
from woulda.scm_core.kernels.program import execute
from woulda.scm_core.kernels.registers import Registers
from woulda.scm_core.language.expression import Expr
from woulda.scm_core.noise import Law
from woulda.scm_core.system import System

_CACHED_ROWS, _CALLED_ROWS = 2**10, 2**14  # of a block: what the cache holds, or more where each block calls Python


class Averager:
    """Computes `name` in a system whose inputs are the action and a situation. `probe` has examples of those.

    The noise is a Latin hypercube, the same for every action and situation, so their differences are smooth.
    """

    def __init__(self, system: System, name: str, probe: Mapping[str, Array]) -> None:
        listed = {
            each: Expr("listed", (expr,), system.declared[each]) if each in system.declared else expr
            for each, expr in system.equations.items()
        }
        probe = system.probe({each: probe[each] for each in (*system.inputs, ARM)}, lenient=True)
        self._registers = registers = Registers(Assembler({}))
        self._inputs = {each: registers.place(probe[each]) for each in system.inputs if each != ARM}
        self._action, self._result = registers.place(probe[ARM]), registers.place(probe[name] * 1.0)
        self._calculator = Calculator(registers)
        places = {**self._inputs, ARM: self._action, name: self._result}
        self._calculator.use(System(listed, {}), Network(System({}, {}), {}, {}), probe, places)
        self._calculator.compute(listed)
        registers.assembler.end_stage()
        registers.finish()
        self._cubes: dict[tuple[str, int], Array] = {}

    def means(self, values: Mapping[str, Array], actions: Array, draws: int, spread: bool = False) -> Array:
        """The mean for `actions[row, option]` in its row's situation, or with `spread`, the standard deviation.

        A block is some rows, times some options, times the draws. Its situations stay while its options change.
        """
        (rows, options), assembler = actions.shape[:2], self._registers.assembler
        room = max(1, (_CALLED_ROWS if self._registers.calls else _CACHED_ROWS) // draws)
        tall = min(rows, room)
        wide = min(options, room // tall)

        def noise(site: str, law: Law, shape: tuple[int, ...], cases: int = tall * wide) -> Array:
            if (site, draws) not in self._cubes:
                self._cubes[site, draws] = hypercube(site, law, shape, draws)
            return np.tile(self._cubes[site, draws].reshape(draws, *shape), (cases, *[1] * len(shape)))

        block = tall * wide * draws
        frame = self._registers.frame(block, lambda state: functools.partial(noise, cases=state.shape[1] // draws))
        given = aligned(assembler.columns, block, float, np.empty)
        for draw in assembler.draws:
            given[draw.columns] = noise(draw.site, draw.law, (len(draw.columns),)).T
        program = assembler.packed._replace(given=given[:, None])
        arguments = program, 0, frame.state, aligned(3, block, float, np.empty), np.empty(0, np.int32)
        actions = np.concatenate([actions, actions[:, : -options % wide]], axis=1) if options % wide else actions
        found = np.empty(actions.shape[:2])
        for top in range(0, rows, tall):
            end = min(rows, top + tall)
            count = (end - top) * wide * draws
            for name, place in self._inputs.items():
                place.write(frame.registers, count, values[name][top:end].repeat(wide * draws, axis=0))
            for left in range(0, options, wide):
                part = np.s_[top:end, left : left + wide]
                self._action.write(
                    frame.registers, count, actions[part].repeat(draws, 1).reshape(count, *actions.shape[2:])
                )
                if status := execute(*arguments, count, frame.registers):
                    raise self._calculator.error(status, frame, count)
                outcomes = frame.registers[self._result.first, :count].reshape(-1, wide, draws)
                found[part] = (
                    outcomes.std(axis=2) if spread else outcomes.sum(axis=2) if draws > 1 else outcomes[..., 0]
                )
        return found[:, :options] / (1 if spread else draws)


def hypercube(site: str, law: Law, shape: tuple[int, ...], draws: int) -> Array:
    """Evenly spread quantiles of a law, in an order of the site's own for each element."""
    tiled = np.broadcast_to(_quantiles(law, draws).reshape(draws, *[1] * len(shape)), (draws, *shape))
    return np.random.default_rng(list(site.encode())).permuted(tiled, axis=0)


@functools.cache
def _quantiles(law: Law, draws: int) -> Array:
    levels = (np.arange(draws) + 0.5) / draws
    if law == "normal":
        return np.array(list(map(NormalDist().inv_cdf, levels.tolist())))
    return -np.log(-np.log(levels)) if law == "gumbel" else levels
