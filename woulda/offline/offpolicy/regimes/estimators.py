"""The estimators of a regime's value: the g-formula, sequential weighting, their doubly robust form, and bounds."""

from collections.abc import Callable
from dataclasses import replace

from woulda.offline.offpolicy.estimate import Estimate, Scored, noted, unreliable, widened
from woulda.offline.offpolicy.estimators import weighted_mean
from woulda.offline.offpolicy.regimes.task import UNCONFOUNDED_IN_TURN, RegimeTask


def naive(task: RegimeTask) -> Estimate:
    """The mean reward of the rows that happened to follow the regime, with no weighting."""
    found = weighted_mean(task.rewards, task.agreement)
    return task.compare.point("naive", found, task.agreement, "actions were chosen uniformly at random")


def ipw(task: RegimeTask) -> Estimate:
    """Each reward over the product of its decisions' propensities. Robins, Hernán and Brumback (2000)."""
    return _weighted(task, "ipw", Scored.mean(task.weights * task.rewards))


def snipw(task: RegimeTask) -> Estimate:
    """The same, divided by the sum of the weights."""
    return _weighted(task, "snipw", weighted_mean(task.rewards, task.weights))


def g_formula(task: RegimeTask) -> Estimate:
    """The reward's expectation under the last rule, then that one's under the rule before, and so on. Robins (1986)."""
    return _with_its_bias(task, "g-formula", task.iterated.value, UNCONFOUNDED_IN_TURN)


def doubly_robust(task: RegimeTask) -> Estimate:
    """The g-formula, corrected by weighting each decision's errors. Bang and Robins (2005)."""
    return _with_its_bias(task, "doubly-robust", task.iterated.robust.value, task.assumption)


def manski(task: RegimeTask) -> Estimate:
    """A row that follows the regime shows its reward, and any other might have paid anything. Robins (1989)."""
    lower, upper = (Scored.mean(end + task.agreement * (task.rewards - end)) for end in task.reward_range)
    return task.compare.bounds("manski", lower, upper, None, task.range_assumed)


def partly_adjusted(task: RegimeTask) -> Estimate:
    """Tighter bounds: adjust the decisions before the first confounded one, and take Manski's from there on."""
    name = "partly-adjusted"
    assumption = f"the graph; {task.range_assumed}"
    earlier, later = task.tasks[: task.unconfounded], task.tasks[task.unconfounded :]
    agreement = replace(task, tasks=later).agreement
    lower, upper = (
        replace(task, tasks=earlier, rewards=end + agreement * (task.rewards - end), confounding="")
        for end in task.reward_range
    )
    if reason := lower.violation or lower.failed_checks:
        return Estimate(name, assumption="none", note=reason)
    row = task.compare.bounds(name, lower.iterated.robust, upper.iterated.robust, lower.weights, assumption)
    return _diagnosed(lower, widened(row, max(lower.iterated.unresolved, upper.iterated.unresolved)))


ESTIMATORS: dict[str, Callable[[RegimeTask], Estimate]] = {
    "naive": naive,
    "ipw": ipw,
    "snipw": snipw,
    "g-formula": g_formula,
    "doubly-robust": doubly_robust,
    "manski": manski,
}


def _weighted(task: RegimeTask, name: str, found: Scored) -> Estimate:
    if task.has_propensities:
        return _diagnosed(task, task.compare.point(name, found, task.weights, task.assumption))
    return _with_its_bias(task, name, found.value, task.assumption)


def _with_its_bias(task: RegimeTask, name: str, value: float, assumption: str) -> Estimate:
    """An estimate that rests on one kind of model inherits its errors, which the doubly robust one measures."""
    _, robust, unresolved = task.iterated
    row = task.compare.point(name, Scored(value, robust.scores), task.weights, assumption)
    return _diagnosed(task, widened(row, abs(value - robust.value) + unresolved))


def _diagnosed(task: RegimeTask, row: Estimate) -> Estimate:
    if share := task.share_lost:
        least, most = task.reward_range
        note = f"In {100 * share:.2g}% of its episodes the policy is unsupported; the interval allows for that."
        row = noted(widened(row, share * (most - least)), note)
    if task.cap is not None:
        row = noted(
            row, f"{(task.uncapped > task.cap).sum():,} of {len(task.rewards):,} rows were capped at {task.cap:g}."
        )
    return unreliable(row, task.failed_checks) if task.failed_checks else row
