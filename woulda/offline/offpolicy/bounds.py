"""Bounds on a target policy's value that hold however strong the confounding is."""

from itertools import pairwise

import numpy as np

from woulda._base.arrays import Array
from woulda.offline.bounds import LOWER, UPPER, bellman_bounds, bellman_step
from woulda.offline.offpolicy.estimate import CONFIDENCE, Estimate, Scored, paired_by, without_difference
from woulda.offline.offpolicy.fqe import LoggedTransitions
from woulda.offline.offpolicy.task import OffPolicyTask


def manski(task: OffPolicyTask, common: Array | None = None) -> Estimate:
    """An episode is known for as long as it follows the policy. From then on it might have paid anything.

    Manski (1990); for several steps, Robins (1989). Confounders may last, and the context need not be the whole state.
    `common` is the part of a one-step policy that cancels in its difference from another.
    """
    data = task.data
    discount = task.discount
    least, most = task.reward_range
    agreement = data.at(task.target.probabilities)
    assumption = range_assumed(task.reward_range, task.given_range is not None)
    if not data.sequential:
        known = agreement * data.steps.reward
        unknown = 1 - agreement
        lower, upper = (task.mean(known + unknown * end) for end in (least, most))
        row = task.compare.bounds("manski", lower, upper, None, assumption)
        if common is None:
            return row
        unknown -= common.sum(axis=1)[data.context] - data.at(common)
        return paired_by(row, task.mean(known + unknown * least), task.mean(known + unknown * most))

    limit = data.horizon or (np.inf if discount < 1 else int(data.episodes.lengths.max()))
    left = limit - data.steps.t - 1
    later = task.discounts * (left if discount == 1 else discount * (1 - discount**left) / (1 - discount))
    followed = data.running_product(agreement)
    leaves = np.where(data.steps.t == 0, 1.0, np.roll(followed, 1)) - followed
    unknown = leaves.copy()
    unknown[data.episodes.cut_off] += followed[data.episodes.cut_off]

    def bound(reward: float, later_reward: float) -> Scored:
        now = task.discounts * (followed * data.steps.reward + leaves * reward)
        return Scored.mean(data.by_episode(now + unknown * later * later_reward))

    if limit < np.inf:
        assumption += f"; episodes have at most {limit} steps"
    # A later step may also pay 0, since the episode may be over by then.
    row = task.compare.bounds("manski", bound(least, min(least, 0)), bound(most, max(most, 0)), None, assumption)
    if limit == np.inf and data.has_cut_offs:  # The logged returns stop short, and these do not.
        return without_difference(row)
    return row


def bellman(task: OffPolicyTask) -> Estimate:
    """Causal Bellman bounds: tighter than Manski's over many steps, as a policy that strays lands in some state."""
    data = task.data
    assumption = range_assumed(task.reward_range, task.given_range is not None)
    assumption += "; the log shows every state, and confounders last one step"
    if not data.tabular or (not data.horizon and task.discount == 1):
        reason = "a horizon or a discount below 1" if data.tabular else "states that repeat"
        return Estimate("bellman", assumption=assumption, note=f"These bounds need {reason}.")
    mdp = LoggedTransitions(task)
    bounds = _StateBounds(mdp)
    solve = bounds.finite if data.horizon else bounds.discounted
    low, high = (float(values[mdp.first].mean()) for values in solve(None))
    lower, upper = (Scored.mean(values[mdp.first]) for values in solve(CONFIDENCE))
    return mdp.compare.with_bounds(mdp.compare.bounds("bellman", lower, upper, None, assumption), (low, high))


class _StateBounds:
    """Bounds on the value of each state, as `[side, state]`. One more action stands for all that were never logged."""

    def __init__(self, mdp: LoggedTransitions) -> None:
        self.task = mdp.task
        self.counts = np.pad(mdp.counts, ((0, 0), (0, 1)))
        self.totals = np.pad(mdp.totals(mdp.rewards), ((0, 0), (0, 1)))
        self.policy = np.column_stack([self.task.target.probabilities, self.task.target.lost])
        self.moves = mdp.moves(1.0, mdp.state * self.counts.shape[1] + mdp.action, self.counts.size)

    def discounted(self, confidence: float | None) -> Array:
        q = bellman_bounds(
            self.counts,
            self.totals,
            self.moves,
            self.task.reward_range,
            discount=self.task.discount,
            policy=self.policy,
            can_end=bool(self.task.data.steps.terminated.any()),
            confidence=confidence,
        )
        return np.asarray((np.array(q) * self.policy).sum(axis=2))

    def finite(self, confidence: float | None) -> Array:
        """The step is part of the state, so a step that strays can only land among the next step's states."""
        task = self.task
        states, actions = self.counts.shape
        step = np.empty(states, dtype=int)
        step[task.data.context] = task.data.steps.t
        stages = [slice(start, stop) for start, stop in pairwise([0, *np.cumsum(np.bincount(step))])]
        can_end = bool(task.data.episodes.lengths.min() < len(stages))
        if confidence is not None:
            confidence = 1 - (1 - confidence) / states
        values = np.zeros((2, states))
        ahead = slice(0, 1)  # After the last step nothing is earned, like in any state that has no value yet.
        for stage in reversed(stages):
            counts = self.counts[stage]
            totals = self.totals[stage]
            moves = self.moves[stage.start * actions : stage.stop * actions, ahead]
            for side in (LOWER, UPPER):
                later = values[side, ahead]
                q = bellman_step(counts, totals, moves, later, task.reward_range, task.discount, can_end, confidence)
                values[side, stage] = (q[side] * self.policy[stage]).sum(axis=1)
            ahead = stage
        return values


def range_assumed(reward_range: tuple[float, float], is_given: bool) -> str:
    """What bounds rest on."""
    least, most = reward_range
    return f"rewards lie in [{least:.6g}, {most:.6g}], {'as given' if is_given else 'the range in the log'}"
