"""A variable's mean over its noise, for many situations and actions, by a compiled program."""

import functools
import math
from collections.abc import Mapping

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.intervened import ARM
from woulda.envs.truth.enumeration import WEIGHTED, enumerate_draws
from woulda.scm_core.finite.network import Network
from woulda.scm_core.kernels.assembler import Assembler
from woulda.scm_core.kernels.calculator import Calculator
from woulda.scm_core.kernels.frame import aligned
from woulda.scm_core.kernels.program import execute
from woulda.scm_core.kernels.registers import Registers
from woulda.scm_core.language.expression import Expr
from woulda.scm_core.noise import Law, Noise
from woulda.scm_core.system import System

_CACHED_ROWS, _CALLED_ROWS = 2**10, 2**14  # of a block: what the cache holds, or more where each block calls Python
_SAMPLED_ROWS = 2**12  # where each block needs noise of its own


class Averager:
    """Computes `name` in a system whose inputs are the action and a situation. `probe` has examples of those.

    Few discrete draws are summed over, in so many `combinations`. If they are all the noise there is, means are
    `exact`. Any other noise is a Latin hypercube, shifted at random for each situation (Cranley and Patterson, 1976).
    So a mean is unbiased however rare an event is, and all actions in a situation meet the same noise.
    """

    def __init__(self, system: System, name: str, probe: Mapping[str, Array]) -> None:
        inputs = {each: probe[each] for each in (*system.inputs, ARM)}
        system, self._outcomes = enumerate_draws(system, name, system.probe(inputs, lenient=True))
        self.combinations = math.prod(self._outcomes.values())
        self.exact = all(expr.sites <= self._outcomes.keys() for expr in system.equations.values())
        listed = {
            each: Expr("listed", (expr,), system.declared[each]) if each in system.declared else expr
            for each, expr in system.equations.items()
        }
        probe = system.probe(inputs, lenient=True)
        self._registers = registers = Registers(Assembler({}))
        self._inputs = {each: registers.place(probe[each]) for each in system.inputs if each != ARM}
        self._action, self._result = registers.place(probe[ARM]), registers.place(probe[WEIGHTED] * 1.0)
        self._calculator = Calculator(registers)
        places = {**self._inputs, ARM: self._action, WEIGHTED: self._result}
        self._calculator.use(System(listed, {}), Network(System({}, {}), {}, {}), probe, places)
        self._calculator.compute(listed)
        registers.assembler.end_stage()
        registers.finish()

    def means(self, values: Mapping[str, Array], actions: Array, draws: int, shifts: Noise) -> Array:
        """The mean for `actions[row, option]` in its row's situation, over `draws` points that `shifts` places.

        A block is some rows, times some options, times the points. Its situations stay while its options change.
        """
        (rows, options), assembler = actions.shape[:2], self._registers.assembler
        points = draws * self.combinations
        most = _CALLED_ROWS if self._registers.calls else _CACHED_ROWS if self.exact else _SAMPLED_ROWS
        room = max(1, most // points)
        tall = min(rows, room)
        wide = min(options, room // tall)
        block, shifts = tall * wide * points, functools.cache(shifts)
        top, end = 0, tall

        @functools.cache
        def noise(site: str, law: Law, shape: tuple[int, ...]) -> Array:
            """The draws of the present block."""
            if site in self._outcomes:
                return np.tile(self._each_outcome(site), (end - top) * wide * draws).reshape(-1, *shape)
            cube = shifted_hypercube(site, law, draws, shifts(site, "uniform", (math.prod(shape),))[top:end])
            return cube.repeat(wide, axis=0).repeat(self.combinations, axis=1).reshape(-1, *shape)

        frame = self._registers.frame(block, lambda state: noise)
        given = aligned(assembler.columns, block, float, np.empty)
        program = assembler.packed._replace(given=given[:, None])
        arguments = program, 0, frame.state, aligned(3, block, float, np.empty), np.empty(0, np.int32)
        actions = np.concatenate([actions, actions[:, : -options % wide]], axis=1) if options % wide else actions
        found = np.empty(actions.shape[:2])
        for top in range(0, rows, tall):
            end = min(rows, top + tall)
            count = (end - top) * wide * points
            if not self.exact or end - top < tall:
                noise.cache_clear()
            for draw in assembler.draws:
                given[draw.columns, :count] = noise(draw.site, draw.law, (len(draw.columns),)).T
            for name, place in self._inputs.items():
                place.write(frame.registers, count, values[name][top:end].repeat(wide * points, axis=0))
            for left in range(0, options, wide):
                part = np.s_[top:end, left : left + wide]
                self._action.write(
                    frame.registers, count, actions[part].repeat(points, 1).reshape(count, *actions.shape[2:])
                )
                if status := execute(*arguments, count, frame.registers):
                    raise self._calculator.error(status, frame, count)
                outcomes = frame.registers[self._result.first, :count].reshape(-1, wide, points)
                found[part] = outcomes.sum(axis=2) if points > 1 else outcomes[..., 0]
        return found[:, :options] / points

    def _each_outcome(self, site: str) -> Array:
        """For each combination, the uniform draw that gives this site's outcome in it."""
        digits = np.indices(list(self._outcomes.values())).reshape(len(self._outcomes), -1)
        return np.asarray((digits[list(self._outcomes).index(site)] + 0.5) / self._outcomes[site])


def shifted_hypercube(site: str, law: Law, draws: int, shifts: Array) -> Array:
    """Evenly spread quantiles of a law, as `[row, draw, element]`, moved round the circle by `shifts[row, element]`."""
    from scipy.special import ndtri

    levels = _strata(site, draws, shifts.shape[1]) + shifts[:, None]
    levels -= levels >= 1
    if law == "uniform":
        return levels
    return np.asarray(ndtri(levels) if law == "normal" else -np.log(-np.log(levels)))


@functools.lru_cache(maxsize=256)
def _strata(site: str, draws: int, elements: int) -> Array:
    """The lower ends of equal parts of the unit interval, in an order of the site's own for each element."""
    ends = np.broadcast_to(np.arange(draws)[:, None] / draws, (draws, elements))
    return np.random.default_rng(list(site.encode())).permuted(ends, axis=0)
