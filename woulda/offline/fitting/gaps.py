"""Combinations of parents that no row shows. A few rare ones do no harm; ones that a new policy meets often do."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from woulda._base.arrays import Array
from woulda.envs.problem import Problem
from woulda.envs.rollout import rollout
from woulda.envs.simulator import Options
from woulda.errors import WouldaError
from woulda.offline.fitting.variables import Variable
from woulda.offline.offpolicy.trial import MOST_UNSUPPORTED
from woulda.scm_core.language.labels import positions

Steps = Literal["all", "first", "later"]
_TRIAL_STEPS = 20_000


class Gap(NamedTuple):
    """Which cells of a variable's table are `empty`, and the `steps` of an episode at which the table applies."""

    child: str
    parents: Sequence[Variable]
    empty: Array
    steps: Steps = "all"

    def __str__(self) -> str:
        return (
            f"{self.child}: no row shows {self.empty.sum():,} of the {self.empty.size:,} combinations of its parents. "
            "There it takes its overall distribution."
        )


def refuse_deciding_gaps(problem: Problem, gaps: Sequence[Gap]) -> None:
    """Play the fitted problem at random, and refuse it if that often lands where the data were silent."""
    if not gaps:
        return
    names = tuple({parent.name: None for gap in gaps for parent in gap.parents})
    episodes = max(_TRIAL_STEPS // (problem.horizon or problem.time_limit or 1), 10)
    trial = rollout(problem, "uniform", np.arange(episodes), 0, Options(record=names, time_limit=1000))
    applies = {"all": True, "first": trial.steps.t == 0, "later": trial.steps.t > 0}
    for gap in gaps:
        places = tuple(positions(np.asarray(p.values), trial.recorded[p.name]) for p in gap.parents)
        met = gap.empty[places] & applies[gap.steps]
        if met.mean() > MOST_UNSUPPORTED:
            case = ", ".join(
                f"{p.name}={p.literal(at[met.argmax()])}" for p, at in zip(gap.parents, places, strict=True)
            )
            raise WouldaError(
                f"The data do not show what other actions do to {gap.child!r}: under random actions, {met.mean():.0%} "
                f"of the steps meet a case with no rows, such as {case}. Log such cases, extrapolate with the kind "
                "'linear', or get bounds from `woulda evaluate`."
            )
