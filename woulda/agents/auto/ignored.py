"""What `auto` sees before it acts, but the graph lets it ignore. It counts its rewards by that too, to test the graph.

A *lens* is one such variable, or all together, with or without the intent. Through it, each case falls into groups that
should pay alike.
"""

import math
from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.auto.formulas import INTENT, MOST_PLACES
from woulda.agents.auto.structure import Structure
from woulda.envs.briefing import Briefing
from woulda.envs.observations import digits_of

NO_LENS = -1


class Ignored(NamedTuple):
    """Its own plays, once for each lens. A lens's rows go through the cases, and within each through the groups."""

    counts: Array  # [run, row, arm, statistic]
    row: Array  # [lens, context]
    starts: Array  # [lens]: its first row, and last the end
    heeded: Array  # [run]: the lens by which it plays, once the graph has failed

    @classmethod
    def of(cls, briefing: Briefing, structure: Structure, case: Array) -> "Ignored":
        """Empty counts, given the `case` of each context."""
        obs, intent = np.divmod(np.arange(briefing.contexts), briefing.intents)
        sizes, cases = _sizes(briefing, structure), structure.situations * structure.intents
        digits = {**digits_of(briefing.observations, obs), INTENT: intent} if sizes else {}
        rows, starts = [], [0]
        for names in lenses(briefing, structure):
            shape = cases, *(sizes[name] for name in names)
            rows.append(starts[-1] + np.ravel_multi_index((case, *(digits[name] for name in names)), shape))
            starts.append(starts[-1] + math.prod(shape))
        return cls(
            counts=np.zeros((briefing.runs, starts[-1], len(structure.menu), 3)),
            row=np.array(rows, np.int32).reshape(len(rows), len(case)),
            starts=np.array(starts),
            heeded=np.full(briefing.runs, NO_LENS),
        )


def _sizes(briefing: Briefing, structure: Structure) -> dict[str, int]:
    """How many values each ignored variable has."""
    sizes = {name: len(values) for name, values in briefing.observations.values.items()}
    sizes[INTENT] = briefing.intents // structure.intents
    return {name: size for name, size in sizes.items() if size > 1 and name not in structure.context}


def lenses(briefing: Briefing, structure: Structure) -> list[tuple[str, ...]]:
    """The variables of each lens, as far as there is room. All go together only if a run could fill their cells."""
    sizes = _sizes(briefing, structure)
    places = structure.situations * structure.intents * len(structure.menu)
    wanted: list[tuple[str, ...]] = [(name,) for name in sorted(sizes, key=sizes.__getitem__)]
    for names in (tuple(name for name in sizes if name != INTENT), tuple(sizes)):
        if names and names not in wanted and places * math.prod(sizes[name] for name in names) <= briefing.steps:
            wanted.append(names)
    room = MOST_PLACES // places
    found = []
    for names in wanted:
        room -= math.prod(sizes[name] for name in names)
        if room >= 0:
            found.append(names)
    return found
