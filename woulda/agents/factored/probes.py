"""Exploration that rests on no belief, so that a false graph or an unlucky start cannot keep an arm untried.

Each decision's contexts are sorted into *groups* in several ways: by all that is seen, by what the graph says to
matter, and by each variable alone. In every group, each arm is owed plays that grow with the cube root of its visits.
The groups of a sorting share them, so their total does not grow with the number of contexts.
"""

from typing import NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda._base.compiled import inline_kernel
from woulda.agents.factored.factors import Factors
from woulda.agents.factored.shown import digits
from woulda.agents.kernel_agent import Turn, is_allowed
from woulda.agents.state import restorable
from woulda.envs.briefing import Briefing

_THRIFT = 0.25
_HASTE = 3  # how many times as many plays are owed in a run that doubts its graph


@restorable(changing="plays")
class Probes(NamedTuple):
    """An arm is owed a play in a group while (plays + 1)^3 * thrift * arms * (groups met)^2 <= visits."""

    group: Array  # [context, sorting], or -1 past a decision's last sorting
    sorting: Array  # [group]: the number of its sorting, over all decisions
    plays: Array  # [run, group, arm], and last the visits
    met: Array  # [run, sorting]: how many of its groups have come up
    thrift: Array  # [run]

    @classmethod
    def of(cls, briefing: Briefing, factors: Factors, runs: int) -> "Probes":
        """Nothing played yet. An agent that does not probe has them for 0 runs."""
        decisions = [_sortings(digits(briefing, turn), view) for turn, view in enumerate(factors.views.values())]
        group = np.full((briefing.contexts, max(map(len, decisions))), -1, np.int32)
        sizes: list[int] = []
        first = 0
        for sortings in decisions:
            for place, groups in enumerate(sortings):
                group[first : first + len(groups), place] = sum(sizes) + groups
                sizes.append(int(groups.max()) + 1)
            first += len(sortings[0])
        plays = np.zeros((runs, sum(sizes), len(briefing.arms) + 1), np.int32)
        met = np.zeros((runs, len(sizes)))
        return cls(group, np.arange(len(sizes)).repeat(sizes), plays, met, np.full(runs, _THRIFT))

    def hasten(self, doubts: Array) -> None:
        """Probe more in just the runs that doubt their graph."""
        self.thrift[:] = np.where(doubts[: len(self.thrift)], _THRIFT / _HASTE**3, _THRIFT)


def _sortings(seen: dict[str, Array], view: tuple[str, ...]) -> list[Array]:
    """The group of each context of a decision, in each sorting. The finest is first."""
    varied = [name for name, values in seen.items() if values.any()]
    ways = [varied, [name for name in varied if name in view], *([name] for name in varied)]
    sortings = []
    for names in dict.fromkeys(map(tuple, ways)):
        groups = np.zeros_like(next(iter(seen.values())), int)
        for name in names:
            groups = groups * (int(seen[name].max()) + 1) + seen[name]
        sortings.append(groups)
    return sortings


@inline_kernel
def probe(probes: Probes, turn: Turn) -> None:
    """Replace each run's action by the least played arm that is owed a play, if any, and count what is played."""
    arms = probes.plays.shape[2] - 1
    for run in range(len(probes.plays)):
        context, plays = turn.context[run], probes.plays
        action, fewest = turn.action[run], np.inf
        for way in range(probes.group.shape[1]):
            group = probes.group[context, way]
            if group < 0:
                break
            sorting = probes.sorting[group]
            probes.met[run, sorting] += plays[run, group, arms] == 0
            plays[run, group, arms] += 1
            owed = plays[run, group, arms] / (probes.thrift[run] * arms * probes.met[run, sorting] ** 2)
            for arm in range(arms):
                need = (plays[run, group, arm] + 1.0) ** 3
                is_first = need < fewest or (need == fewest and arm == turn.action[run])
                if need <= owed and is_first and is_allowed(turn, arm, run):
                    action, fewest = arm, need
        turn.action[run] = action
        for way in range(probes.group.shape[1]):
            if probes.group[context, way] >= 0:
                plays[run, probes.group[context, way], action] += 1
