"""The tables of a sequential model, whose `prev(V)` takes every value that V can reach."""

import itertools
from collections.abc import Mapping

import numpy as np

from woulda._base.arrays import Array
from woulda.errors import WouldaError
from woulda.scm_core.finite.network import Network, fits_in_table
from woulda.scm_core.language.expression import previous
from woulda.scm_core.language.labels import is_text, positions
from woulda.scm_core.system import System

_MOST_ROUNDS = 200  # Values that still grow after so many steps are taken to grow for ever.


def tabulate_over_time(
    system: System,
    probe: Mapping[str, Array],
    first: Mapping[str, Array],
    given: Mapping[str, Array],
    steps: int | None,
) -> Network:
    """Start from the `first` values of the carried variables, and add those that a step gives until none is new.

    With a limit of `steps`, that many rounds are enough. A variable whose values keep growing is not finite.
    `given` lists the values of the other inputs.
    """

    def inputs() -> dict[str, Array]:
        return {**given, **{previous(name): values for name, values in carried.items()}}

    carried = dict(first)
    feeding = System({name: system.equations[name] for name in system.ancestors(first)}, system.declared)
    for rounds in itertools.count(1):
        found = Network(feeding, inputs(), probe, growing=True).values
        if steps is not None and rounds > steps and all(name in found for name in carried):
            break
        grown = {}
        for name, known in carried.items():
            if name in found:
                values = _union(name, known, found[name])
                may_grow = fits_in_table(len(values) ** 2) and rounds < _MOST_ROUNDS  # from each value to each
                if len(values) == len(known) or may_grow:
                    grown[name] = values
        if all(name in grown and len(grown[name]) == len(carried[name]) for name in carried):
            break
        carried = grown
    return Network(system, inputs(), probe)


def _union(name: str, known: Array, found: Array) -> Array:
    if is_text(known) != is_text(found):
        raise WouldaError(f"{name} is a label at one step and a number at another. List its labels under [values].")
    new = found[positions(known, found) < 0]
    if not len(new):
        return known
    return np.concatenate([known, new]) if is_text(known) else np.union1d(known, new)
