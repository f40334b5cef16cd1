"""A variable's mean over its noise, for many situations and actions, by a compiled program."""

import functools
import math
from collections.abc import Mapping

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.intervened import ARM
from woulda.envs.truth.enumeration import WEIGHTED, enumerate_draws
from woulda.scm_core.finite.network import Network
from woulda.scm_core.kernels import PAID, Routine, compile_system
from woulda.scm_core.language.expression import Expr
from woulda.scm_core.noise import Law, Noise
from woulda.scm_core.system import System

_CACHED_ROWS = 2**10  # in a block that the processor's cache holds
_SAMPLED_ROWS = 2**12  # in a block that needs noise of its own
_CALLED_ROWS = 2**14  # in a block that has the cost of calling Python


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
        self._situation = [each for each in system.inputs if each != ARM]
        routine = Routine(
            Network.of_nodes({}), System(listed, {}), system.probe(inputs, lenient=True), list(listed), paid=WEIGHTED
        )
        self._compiled = compile_system(routine, pinned=[ARM])

    def means(self, values: Mapping[str, Array], actions: Array, draws: int, shifts: Noise) -> Array:
        """The mean for `actions[row, option]` in its row's situation, over `draws` points that `shifts` places.

        A block is some rows, times some options, times the points. Its situations stay while its options change.
        """
        rows, options = actions.shape[:2]
        points = draws * self.combinations
        room = max(1, self._block_rows() // points)
        tall = min(rows, room)
        wide = min(options, room // tall)
        shifts = functools.cache(shifts)
        top, end = 0, tall

        @functools.cache
        def noise(site: str, law: Law, shape: tuple[int, ...]) -> Array:
            """The draws of the present block."""
            if site in self._outcomes:
                return np.tile(self._each_outcome(site), (end - top) * wide * draws).reshape(-1, *shape)
            cube = shifted_hypercube(site, law, draws, shifts(site, "uniform", (math.prod(shape),))[top:end])
            return cube.repeat(wide, axis=0).repeat(self.combinations, axis=1).reshape(-1, *shape)

        frame = self._compiled.frame_reading(tall * wide * points, noise)
        if options % wide:  # Repeats fill the last block.
            actions = np.concatenate([actions, actions[:, : -options % wide]], axis=1)
        totals = np.empty(actions.shape[:2])
        for top in range(0, rows, tall):
            end = min(rows, top + tall)
            count = (end - top) * wide * points
            if not self.exact or end - top < tall:
                noise.cache_clear()
            frame.load_noise(count)
            for name in self._situation:
                frame.write(name, count, values[name][top:end].repeat(wide * points, axis=0))
            for left in range(0, options, wide):
                block = np.s_[top:end, left : left + wide]
                frame.write(ARM, count, actions[block].repeat(points, axis=1).reshape(count, *actions.shape[2:]))
                frame.run(count)
                outcomes = frame.reals[PAID, :count].reshape(-1, wide, points)
                totals[block] = outcomes.sum(axis=2) if points > 1 else outcomes[..., 0]
        return totals[:, :options] / points

    def _block_rows(self) -> int:
        if self._compiled.calls_python:
            return _CALLED_ROWS
        return _CACHED_ROWS if self.exact else _SAMPLED_ROWS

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
