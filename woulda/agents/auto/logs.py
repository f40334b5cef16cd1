"""What `auto` takes from logs: counts where the graph says that they are fair samples, and otherwise bounds."""

from collections.abc import Iterator

import numpy as np

from woulda._base.arrays import Array
from woulda.agents.auto.beliefs import Beliefs
from woulda.agents.auto.plan import Plan
from woulda.agents.bandits.counts import PLAYS, TOTAL
from woulda.agents.rewards import Scale
from woulda.envs.briefing import Briefing, Logs
from woulda.envs.episodes import Episodes
from woulda.envs.step import feedback_codes
from woulda.offline.bounds import manski_bounds


def count_logs(beliefs: Beliefs, briefing: Briefing, plan: Plan, logs: Logs) -> None:
    """Add the logs to the counts. A natural action is its own intent, while an experiment's intent is unknown."""
    natural, imposed = (
        _counts(briefing, plan, beliefs.scale, records) for records in (logs.observational, logs.experimental)
    )
    if plan.intents > 1:
        arms = np.arange(plan.intents)
        beliefs.cells[:, :, arms, arms], beliefs.experiments[:] = natural, imposed
        beliefs.visits[:] = natural[..., PLAYS]
    else:
        beliefs.cells[:, :, 0] = imposed if plan.confounded else imposed + natural


def ceilings(briefing: Briefing, plan: Plan) -> Array:
    """The most that each arm can pay, as measured, by `[run, situation, arm]`, however confounded the logs are.

    All hold together but for a chance of 1 in `steps`, so that a wrong one adds little to the expected regret.
    """
    most = np.full((briefing.runs, plan.situations, len(plan.menu)), np.inf)
    scale = Scale.of(briefing)
    if briefing.logs is None or plan.intents > 1 or not scale.bounded:
        return most
    paid = scale.measured(briefing.logs.observational)
    families = list(_matches(briefing, plan, briefing.logs.observational))
    confidence = 1 - 1 / (max(briefing.steps, 100) * plan.situations * max(len(families), 1))
    for _, arms, cell in families:
        counts = _total(briefing.logs.observational, paid, plan, arms, cell, True)
        most[..., arms] = manski_bounds(counts[..., PLAYS], counts[..., TOTAL], (0, 1), confidence)[1]
    return most


def _counts(briefing: Briefing, plan: Plan, scale: Scale, records: Episodes) -> Array:
    """The plays, total and squares of the rounds that inform each arm, by `[run, situation, arm]`."""
    credit, counts = plan.credit, np.zeros((records.runs, plan.situations, len(plan.menu), 3))
    source = np.repeat(np.arange(len(credit.first)), np.diff(credit.informed_starts))
    paid = scale.measured(records)
    for family, arms, cell in _matches(briefing, plan, records, whole=False):
        fair = np.isin(credit.family[records.steps.action], source[credit.informed == family])
        counts[:, :, arms] = _total(records, paid, plan, arms, cell, fair)
    return counts


def _matches(
    briefing: Briefing, plan: Plan, records: Episodes, whole: bool = True
) -> Iterator[tuple[int, slice, Array]]:
    """Each kept family, its arms, and the cell that each round agrees with. If `whole`, only those always seen."""
    credit, steps = plan.credit, records.steps
    if not len(records.run):
        return
    feedback = feedback_codes(steps.feedback, briefing.finite_feedback, len(records.run))
    for family in np.flatnonzero(credit.first >= 0).tolist():
        code, size, known = plan.situation[steps.obs].astype(int), 1, True
        for target in credit.members[credit.member_starts[family] : credit.member_starts[family + 1]]:
            row, value = credit.feedback_row[target], credit.table[steps.action, target]
            value = value if row < 0 else np.where(value >= 0, value, feedback[row])
            known &= bool(value.min() >= 0)
            code, size = code * credit.sizes[target] + value.clip(0), size * int(credit.sizes[target])
        if known or not whole:
            yield family, slice(credit.first[family], credit.first[family] + size), code


def _total(records: Episodes, paid: Array, plan: Plan, arms: slice, cell: Array, fair: Array | bool) -> Array:
    cells = plan.situations * (arms.stop - arms.start)
    sums = [records.total(cell, cells, fair * paid**power) for power in range(3)]
    return np.stack(sums, axis=-1).reshape(records.runs, plan.situations, -1, 3)
