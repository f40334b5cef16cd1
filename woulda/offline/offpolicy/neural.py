"""Estimates by Dragonnet and CEVAE. Each is computed only when it is named, and neither makes the headline."""

import importlib
from collections.abc import Sequence

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_COMBINATIONS
from woulda.envs.logs.log import Log
from woulda.errors import WouldaError, import_extra
from woulda.offline.estimation import divide
from woulda.offline.neural import Predicted
from woulda.offline.offpolicy.estimate import Estimate, without_error
from woulda.offline.offpolicy.estimators import with_its_bias
from woulda.offline.offpolicy.task import OffPolicyTask

EXTRAS = {"dragonnet": "deep", "cevae": "cevae"}
_FEWEST_ROWS = 100  # of each action
_ROUNDING = 0.005  # by which the logged chances of one action may differ in a plain trial
_NO_INTERVAL = "It has no interval, since the log cannot show how much confounding it leaves."


def dragonnet(task: OffPolicyTask) -> Estimate:
    """Dragonnet's means, moved along the weights as far as fits the rewards best: the paper's ε, refitted.

    A network's own errors can bias it by more than its influence function shows. So its interval is that of the doubly
    robust estimate, widened by the distance between the two.
    """
    means, chances = predictions(task, "dragonnet")
    assert chances is not None
    steps = task.data.steps
    taken = np.arange(len(means)), steps.action
    if task.data.log.propensity:
        chances = _logged_chances(task)
    policy = task.evaluated[task.data.context]
    weights = divide(policy, chances)
    if task.among is not None:
        weights *= (_asked_about(task) * chances).sum(axis=1, keepdims=True) / task.among.mean()
    own = weights[taken]
    epsilon = own @ (steps.reward - means[taken]) / (own @ own) if own.any() else 0.0
    value = task.mean((policy * (means + epsilon * weights)).sum(axis=1)).value
    return with_its_bias(task, "dragonnet", value, task.uncapped, task.assumption)


def cevae(task: OffPolicyTask) -> Estimate:
    """The policy's mean reward in CEVAE's model. Nothing measures that model's bias, so there is no error to give."""
    means = predictions(task, "cevae").means
    if task.among_share is not None:  # Rows that are picked by their action show its reward themselves.
        means = np.where(_is_taken(task), task.data.steps.reward[:, None], means)
    found = task.mean((task.evaluated[task.data.context] * means).sum(axis=1))
    row = task.compare.point("cevae", found, None, "its latent variable is the confounder, which nothing ensures")
    return without_error(row, _NO_INTERVAL)


def _is_taken(task: OffPolicyTask) -> Array:
    return np.asarray(task.data.steps.action[:, None] == np.arange(2))


def _logged_chances(task: OffPolicyTask) -> Array:
    return np.where(_is_taken(task), task.propensity[:, None], 1 - task.propensity[:, None])


def _asked_about(task: OffPolicyTask) -> Array:
    """Whether each row would be asked about under each action. Its share beyond its own action's is the other's."""
    assert task.among is not None
    with_other = task.among if task.among_share is None else task.among_share > task.among * task.propensity + 1e-9
    return np.where(_is_taken(task), task.among[:, None], with_other[:, None])


def require_one_step(names: Sequence[str], log: Log) -> None:
    """Refuse a network for a log of episodes or of several decisions."""
    for name in EXTRAS:
        if name in names and (log.decisions or log.sequential):
            raise WouldaError(f"{name} takes one decision a row, and this log has episodes of several. Leave it out.")


def require_trainable(task: OffPolicyTask, name: str, by_row: bool = False) -> None:
    """Refuse, before any training, a log that a network cannot take. Only Dragonnet's mean uses logged propensities."""
    data = task.data
    counts = data.counts.sum(axis=0)
    features = task.nuisance.features
    if len(counts) != 2:
        cause = f"needs two actions, and the log has {len(counts):,}. Keep the rows of two, or use bins=2"
    elif not features.names and not features.levels:
        cause = "learns from the context, and the log has none that varies. Name its columns"
    elif counts.min() < _FEWEST_ROWS:
        cause = f"needs {_FEWEST_ROWS} rows of each action, and one has {counts.min():,}. Log more"
    elif counts.sum() > MAX_COMBINATIONS:
        cause = f"takes at most {MAX_COMBINATIONS:,} rows, and the log has {counts.sum():,}. Give it a sample"
    elif name == "cevae" and task.reward_weights is not None:
        cause = 'needs every reward as it was, not weighted ones. Choose missing_rewards="drop"'
    elif (by_row or name == "cevae") and data.log.propensity and np.ptp(_logged_chances(task)[:, 0]) > _ROUNDING:
        cause = (
            "would ignore the logged propensities, which differ between rows. Leave them out if the context holds all "
            "that swayed the actions"
        )
    else:
        import_extra("torch", EXTRAS[name], f"The estimator {name}")
        return
    raise WouldaError(f"{name} {cause}, or use another estimator.")


def predictions(task: OffPolicyTask, name: str) -> Predicted:
    """A network's prediction of every row. It is trained once for all the questions of an evaluation."""
    trained = task.nuisance.networks
    if name not in trained:
        trained[name] = predicted(task, name, np.arange(len(task.data.log)), len(task.data.log))
    return trained[name]


def predicted(task: OffPolicyTask, name: str, rows: Array, known: int) -> Predicted:
    """Its prediction of some rows, learnt from the first so many."""
    steps = task.data.steps
    module = importlib.import_module(f"woulda.offline.neural.{name}")
    found: Predicted = module.predict(
        task.learner_of(rows), steps.action[rows[:known]], np.asarray(steps.reward[rows[:known]], float)
    )
    return found
