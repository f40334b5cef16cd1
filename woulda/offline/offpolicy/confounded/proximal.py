"""Proximal evaluation: two noisy readings of a hidden state stand in for the state that the logger acted on.

Tennenholtz, Mannor and Shalit (2020), "Off-Policy Evaluation in Partially Observable Environments".
"""

import numpy as np
import polars as pl

from woulda._base import columns
from woulda._base.arrays import Array
from woulda._base.rows import first_rows
from woulda.offline.offpolicy.estimate import Estimate, Tallies, divide, effective_size
from woulda.offline.offpolicy.trial import Trial

ASSUMPTION = "the logger saw only the hidden state, and the context and the proxy each vary enough to reveal it"
MAX_READINGS = 200
_WORST_CONDITION = 50.0


def proximal(trial: Trial, proxy: pl.Series) -> Estimate:
    """The policy's value, where `proxy` holds, in each episode's first row, a second reading of the first state.

    At later steps the previous context is the second reading. At each step the rows are reweighted, by action and
    second reading, so that their contexts are distributed as they would be under the policy.
    """
    data, episodes = trial.data, trial.data.episodes
    proxies, first = columns.encode(proxy[episodes.starts])
    if not data.contexts.width or max(len(proxies), data.shape[0] // int(episodes.lengths.max())) > MAX_READINGS:
        note = f"It needs a context and a proxy with at most {MAX_READINGS} values each."
        return Estimate("proximal", assumption=ASSUMPTION, note=note)
    if trial.asked.share_lost:
        return Estimate("proximal", assumption=ASSUMPTION, note="Unsupported: the policy's action was never logged.")
    earlier = np.roll(data.cell, 1)
    earlier[episodes.starts] = first
    after = np.where(np.append(data.steps.t[1:], 0) > 0, np.roll(data.cell, -1), -1)
    rows = pl.DataFrame(
        {"step": data.steps.t, "action": data.steps.action, "earlier": earlier, "cell": data.cell, "after": after}
    )
    count, kind = columns.encode_rows(rows, episodes.rows)
    solver = Recursion(trial.asked.chances, *rows[first_rows(kind, count)].to_numpy().T)
    weights, condition = solver.weights(np.bincount(kind).astype(float))
    if not np.isfinite(condition):
        note = "Unsupported: at some step, an action's readings are too few to tell the hidden states apart."
        return Estimate("proximal", assumption=ASSUMPTION, note=note)

    def value(counts: Array, totals: Array) -> Array:
        return np.asarray((totals * trial.discount**solver.step) @ solver.weights(counts[0])[0])

    ess = effective_size(data.by_episode(weights[kind]))
    row = trial.compare.bootstrapped(
        "proximal", Tallies(value, kind, data.steps.reward, data.episodes.episode), ess, ASSUMPTION, trial.seed
    )
    row = row.noted(f"The worst condition number of its matrices is {condition:.3g}.")
    return row.doubted("Unreliable: the proxies are weak.") if condition > _WORST_CONDITION else row


class Recursion:
    """The forward recursion, over the distinct kinds of row, which are sorted by step and then by action."""

    def __init__(self, asked: Array, step: Array, action: Array, earlier: Array, cell: Array, after: Array) -> None:
        self.step, self.cell, self.after, self.states = step, cell, after, len(asked)
        self.asked, self.action = asked, action
        blocks = np.split(np.arange(len(step)), np.flatnonzero(np.diff(step) | np.diff(action)) + 1)
        self.stages: list[list[tuple[Array, Array, Array]]] = [[] for _ in range(step.max() + 1)]
        self.cells = [np.unique(cell[step == now]) for now in range(len(self.stages))]
        for kinds in blocks:
            now = step[kinds[0]]
            reading = np.unique(earlier[kinds], return_inverse=True)[1]
            self.stages[now].append((kinds, np.searchsorted(self.cells[now], cell[kinds]), reading))

    def weights(self, counts: Array) -> tuple[Array, float]:
        """The weight of one row of each kind, and the worst condition number met (infinite if a solve failed)."""
        weights, worst = np.zeros(len(counts)), 1.0
        wanted = np.bincount(self.cell, counts * (self.step == 0), self.states) / counts[self.step == 0].sum()
        for cells, stage in zip(self.cells, self.stages, strict=True):
            reached, covered = np.zeros(self.states + 1), 0.0
            for kinds, context, reading in stage:
                chances = self.asked[cells, self.action[kinds[0]]]
                if not chances.any():
                    continue
                joint = np.zeros((len(cells), reading.max() + 1))
                np.add.at(joint, (context, reading), counts[kinds])
                sizes = joint.sum(axis=0)
                mixture, _, rank, spectrum = np.linalg.lstsq(divide(joint, sizes), wanted[cells])
                worst = max(worst, spectrum[0] / spectrum[-1] if rank == len(cells) else np.inf)
                weights[kinds] = divide(mixture, sizes)[reading] * chances[context]
                reached += np.bincount(self.after[kinds] + 1, weights[kinds] * counts[kinds], self.states + 1)
                covered += chances.sum()
            worst = worst if covered > len(cells) - 1e-6 else np.inf
            wanted = reached[1:]
        return weights, worst
