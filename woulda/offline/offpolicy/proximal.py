"""Proximal evaluation: two noisy readings of a hidden state stand in for the state that the behaviour policy saw.

Tennenholtz, Mannor and Shalit (2020), "Off-Policy Evaluation in Partially Observable Environments".
"""

import math
from typing import NamedTuple

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.limits import MAX_OPERATIONS
from woulda._base.rows import first_rows
from woulda.offline.estimation import divide, effective_size
from woulda.offline.offpolicy.estimate import RESAMPLES, CountStatistic, Estimate, noted, unreliable
from woulda.offline.offpolicy.task import OffPolicyTask

_ASSUMPTION = "the logger saw only the hidden state, and the context and the proxy each vary enough to reveal it"
_WORST_CONDITION = 50.0


def proximal(task: OffPolicyTask, proxy: pl.Series) -> Estimate:
    """The policy's value, where `proxy` holds, in each episode's first row, a second reading of the first state.

    At later steps the previous context is the second reading. At each step the rows are reweighted, by action and
    second reading, so that their contexts are distributed as they would be under the target policy.
    """
    data = task.data
    episodes = data.episodes
    proxies, first = columns.encode(proxy[episodes.starts])
    readings = max(len(proxies), data.shape[0] // int(episodes.lengths.max()))
    allowed = int(math.cbrt(MAX_OPERATIONS / RESAMPLES))  # Each resample solves for a square table of them.
    if not data.contexts.width or readings > allowed:
        note = f"It needs a context and a proxy with at most {allowed} values each."
        return Estimate("proximal", assumption=_ASSUMPTION, note=note)
    if task.among is not None:
        return Estimate("proximal", assumption=_ASSUMPTION, note="It cannot be asked among some of the rows.")
    if task.target.share_lost:
        return Estimate("proximal", assumption=_ASSUMPTION, note="Unsupported: the policy's action was never logged.")

    earlier = np.roll(data.context, 1)
    earlier[episodes.starts] = first
    after = np.roll(data.context, -1)
    after[episodes.ends] = -1
    rows = {
        "step": data.steps.t,
        "action": data.steps.action,
        "earlier": earlier,
        "context": data.context,
        "after": after,
    }
    count, kind = columns.encode_rows(pl.DataFrame(rows), episodes.rows)
    example = first_rows(kind, count)
    recursion = Recursion(task.target.probabilities, **{name: column[example] for name, column in rows.items()})
    weights, condition = recursion.weights(np.bincount(kind).astype(float))
    if not np.isfinite(condition):
        note = "Unsupported: at some step, an action's readings are too few to tell the hidden states apart."
        return Estimate("proximal", assumption=_ASSUMPTION, note=note)

    def value(counts: Array, totals: Array) -> Array:
        resampled, _ = recursion.weights(counts.ravel())
        return np.asarray((totals * task.discount**recursion.step) @ resampled)

    statistic = CountStatistic(value, kind, data.steps.reward, episodes.episode)
    ess = effective_size(data.by_episode(weights[kind]))
    row = task.compare.bootstrapped("proximal", statistic, ess, _ASSUMPTION, task.seed)
    row = noted(row, f"The worst condition number of its matrices is {condition:.3g}.")
    return unreliable(row, "Unreliable: the proxies are weak.") if condition > _WORST_CONDITION else row


class _ActionRows(NamedTuple):
    """The kinds of row that take one action at one step, with their contexts and second readings numbered afresh."""

    action: int
    kinds: Array
    context: Array
    reading: Array


class Recursion:
    """The forward recursion, over the distinct kinds of row, which are sorted by step and then by action.

    `earlier` is a row's second reading, and `after` its next context, which is negative after a last step.
    """

    def __init__(self, target: Array, step: Array, action: Array, earlier: Array, context: Array, after: Array) -> None:
        self.target = target
        self.step = step
        self.context = context
        self.after = after
        self.contexts = [np.unique(context[step == t]) for t in range(step.max() + 1)]
        self.stages: list[list[_ActionRows]] = [[] for _ in self.contexts]
        for kinds in np.split(np.arange(len(step)), np.flatnonzero(np.diff(step) | np.diff(action)) + 1):
            t = step[kinds[0]]
            _, reading = np.unique(earlier[kinds], return_inverse=True)
            place = np.searchsorted(self.contexts[t], context[kinds])
            self.stages[t].append(_ActionRows(action[kinds[0]], kinds, place, reading))

    def weights(self, counts: Array) -> tuple[Array, float]:
        """The weight of one row of each kind, and the worst condition number met (infinite if a solve failed)."""
        states = len(self.target)
        weights = np.zeros(len(counts))
        worst = 1.0
        is_first = self.step == 0
        wanted = np.bincount(self.context[is_first], counts[is_first], states) / counts[is_first].sum()
        for contexts, stage in zip(self.contexts, self.stages, strict=True):
            reached = np.zeros(states)
            covered = 0.0
            for action, kinds, context, reading in stage:
                probabilities = self.target[contexts, action]
                if not probabilities.any():
                    continue
                joint = np.zeros((len(contexts), reading.max() + 1))
                np.add.at(joint, (context, reading), counts[kinds])
                sizes = joint.sum(axis=0)
                mixture, _, rank, spectrum = np.linalg.lstsq(divide(joint, sizes), wanted[contexts])
                worst = max(worst, spectrum[0] / spectrum[-1] if rank == len(contexts) else np.inf)
                weights[kinds] = divide(mixture, sizes)[reading] * probabilities[context]
                onward = kinds[self.after[kinds] >= 0]
                reached += np.bincount(self.after[onward], weights[onward] * counts[onward], states)
                covered += probabilities.sum()
            if covered <= len(contexts) - 1e-6:
                worst = np.inf
            wanted = reached
        return weights, worst
