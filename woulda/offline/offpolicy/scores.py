"""Doubly robust scores: each one-step row's own noisy estimate of what an action or a policy would have earned."""

import numpy as np

from woulda._base.arrays import Array
from woulda.offline import overlap
from woulda.offline.offpolicy.question import Question
from woulda.offline.offpolicy.task import OffPolicyTask

_SURPRISE = 7.0  # -log of the chance that a context lacks an action, beyond the log of the number of cells


def action_scores(task: OffPolicyTask) -> Array:
    """Each action's score, as `[row, action]`. Robins, Rotnitzky and Zhao (1994)."""
    steps = task.data.steps
    scores = np.array(task.nuisance.row_means, float)
    taken = np.arange(len(scores)), steps.action
    scores[taken] += (steps.reward - scores[taken]) / task.propensity
    return scores


def effect_scores(question: Question) -> Array:
    """Each row's part in the difference of two policies. Their sum, over the number of rows asked about, is that."""
    task = question.task
    asked = 1.0 if task.among is None else task.among
    reward = task.data.steps.reward

    def scores(each: OffPolicyTask) -> Array:
        taken, followed = each.nuisance.cross_fitted(each.evaluated)
        return np.asarray(asked * followed + np.mean(asked) * each.weights * (reward - taken))

    return scores(task) - (asked * reward if question.against is None else scores(question.against))


def gaps(task: OffPolicyTask) -> Array:
    """Where the log shows that an action is not taken, and not by chance, as `[row, action]`."""
    data = task.data
    action = data.steps.action
    ruled_out = np.zeros((len(action), len(data.actions)), bool) if task.allowed is None else ~task.allowed
    if not data.log.propensity and task.nuisance.supported.all():
        return ruled_out
    propensities = None if data.log.propensity else task.nuisance.row_propensities
    found = ~overlap.supported(task.nuisance.features.take(data.context), action, propensities)
    if data.tabular:
        shares = np.minimum(data.counts.sum(axis=0) / len(action), 1 - 1e-9)
        surprise = -data.sizes[:, None] * np.log1p(-shares)
        found |= ((data.counts == 0) & (surprise > _SURPRISE + np.log(surprise.size)))[data.context]
    if data.log.propensity:
        found |= (task.propensity[:, None] > 1 - 1e-9) & (action[:, None] != np.arange(len(data.actions)))
    return np.asarray(found | ruled_out)


def unsupported(task: OffPolicyTask) -> Array:
    """Where an action's score rests on the outcome model alone, whether by chance or not, as `[row, action]`."""
    return gaps(task) if task.data.log.propensity else ~task.nuisance.supported[task.data.context]


def units(task: OffPolicyTask) -> Array:
    """Each row's group, or else its own number."""
    return np.arange(len(task.data.log)) if task.groups is None else task.groups


def held_out(task: OffPolicyTask, share: float) -> Array:
    """Whether each row is in a random share of the groups or rows."""
    unit = units(task)
    count = int(unit.max()) + 1
    return np.asarray((np.random.default_rng([task.seed, 2]).permutation(count) < share * count)[unit])
